"""Fit strategies for maxima that are not smooth stationary points, where Newton's method fails.

Each reduces a `FitProblem` to a sequence of smooth ones:

- `maximize_at_kinks`: the gradient is discontinuous at the maximum.
- `maximize_at_infinite_poi`: the likelihood has a supremum at an infinite POI.
- `maximize_at_zero_rates`: the rate of an empty bin is 0 at the maximum.
- `maximize_near_singular_bounds`: the likelihood is undefined where several bounds meet.

Each returns `Maxima`, with one fit for each row of ``problem.start``. A *barrier* is a term that is
added to ln L and tends to −∞ at a constraint, so that the maximum is in the interior. Its *weight*
is decreased from one fit to the next. `parameter_scales` defines the *scale* of a parameter.
"""

import math
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from bayesnuis.fitting.parameter_scales import estimate_batch_scales
from bayesnuis.fitting.problem import FitProblem, build_failed_fits, select_batch_rows
from bayesnuis.fitting.strategies import (
    can_share_hessian,
    maximize_with_bfgs,
    maximize_with_newton,
)
from bayesnuis.graph import expression as ex
from bayesnuis.graph.backends.program import NO_ROWS, Program, build_hessian_program
from bayesnuis.numerics.arrays import Bools, Floats, Ints

if TYPE_CHECKING:
    from bayesnuis.numerics.optimize.newton import Maxima

# The gradient is compared at this fraction of a parameter's scale on either side of a point.
_KINK_STEP = 1e-7
# The jump in the gradient, times the step. A smooth maximum gives about 2 × _KINK_STEP² = 2e-14.
_MIN_KINK_JUMP = 1e-11
_MAX_KINK_ROUNDS = 6

_MAX_POI_DECADES = 16
_MAX_PLATEAU_LOSS = 1e-9  # in ln L; a larger loss in one decade is not rounding error
_MAX_PLATEAU_GAIN = 1e-8  # in ln L; with a smaller gain in one decade, the profile is flat

# A barrier's weight bounds its effect on ln L, so the last one sets the accuracy of the fit.
_RATE_BARRIER_WEIGHTS = np.geomspace(0.1, 1e-9, 7)
_BOUND_BARRIER_WEIGHTS = np.geomspace(1e-3, 1e-9, 7)
_BARRIER_TOLERANCE = 1e-11  # of the fit at each weight; well below the last weight

# Asimov data from a fit at a zero rate have tiny positive counts, which also count as empty.
_MAX_EMPTY_COUNT = 1e-4
# The interior start has each rate above _MIN_START_RATE + _MIN_START_FRACTION × its count.
_MIN_START_RATE = 0.01
_MIN_START_FRACTION = 0.05
_INTERIOR_START_TOLERANCE = 1e-4
# Fits of a large model with at least this tolerance, as toys have, use only the first barriers.
_MIN_APPROXIMATE_TOLERANCE = 1e-9
_APPROXIMATE_BARRIER_COUNT = 3
_APPROXIMATE_BFGS_TOLERANCE = 1e-8
_APPROXIMATE_NEWTON_TOLERANCE = 1e-7

_SCALE_TO_MARGIN_RATIO = 100  # a fit starts a hundredth of a scale inside the bounds
_MIN_BARRIER_RANGE = 1e-300  # avoids 0/0 for a parameter whose bounds are equal
# Close to a singularity, rounding may stop a later fit. Convergence at a barrier weight below
# this suffices, since such a barrier changes ln L by too little to matter.
_MAX_NEGLIGIBLE_WEIGHT = 2e-7


def maximize_at_kinks(problem: FitProblem) -> Maxima:
    """Fix each parameter that is at a kink, as |θ| has at 0, and fit the others.

    This is repeated, because the fit may move kinks. A fit has converged only if every parameter
    that was fixed is still at one. If no start point is at a kink, all fits fail.
    """
    fits = build_failed_fits(problem.start)
    kink_mask = _find_kinks(problem, problem.start)
    if not kink_mask.any():
        return fits
    for _ in range(_MAX_KINK_ROUNDS):
        fits = maximize_with_newton(
            problem._replace(start=fits.point, fixed_mask=problem.fixed_mask | kink_mask)
        )
        previous_kink_mask = kink_mask
        kink_mask = _find_kinks(problem, fits.point)
        # A fit has failed if a parameter that it fixed is no longer at a kink.
        fits.converged[(previous_kink_mask & ~kink_mask).any(axis=1)] = False
        if fits.converged[(kink_mask | previous_kink_mask).any(axis=1)].all():
            break
    return fits


def _find_kinks(problem: FitProblem, points: Floats) -> Bools:
    """Return the mask of the elements of ``points`` at which the gradient jumps from + to −."""
    steps = _KINK_STEP * estimate_batch_scales(problem.hessian_program, points, problem.data)
    kink_mask = np.zeros(points.shape, dtype=bool)
    for index in np.flatnonzero(~problem.fixed_mask.all(axis=0)):
        shifts = steps * (np.arange(points.shape[1]) == index)
        left_outputs = problem.gradient_program(points - shifts, problem.data)
        right_outputs = problem.gradient_program(points + shifts, problem.data)
        # Column 0 of the outputs is ln L, and the gradient follows.
        left_gradient = left_outputs[:, 1 + index]
        right_gradient = right_outputs[:, 1 + index]
        with np.errstate(all="ignore"):
            is_maximum = (left_gradient >= 0) & (right_gradient <= 0)
            has_jump = (left_gradient - right_gradient) * steps[:, index] > _MIN_KINK_JUMP
            is_finite = np.isfinite(left_outputs[:, 0] + right_outputs[:, 0])
        kink_mask[:, index] = is_maximum & has_jump & is_finite
    return kink_mask


def maximize_at_infinite_poi(problem: FitProblem) -> Maxima:
    """Fix the POI at successive powers of 10 times its start, until the profile is flat.

    The supremum is at an infinite POI if, for example, the estimate of an efficiency is 0.
    """
    likelihood = problem.likelihood
    poi_index = likelihood.layout.poi_index
    problem = problem._replace(fixed_mask=problem.fixed_mask | ~likelihood.layout.nuisance_mask)
    fits = maximize_with_newton(problem)
    # A row is active while its profile rises, and converges when the profile becomes flat.
    active_rows = np.flatnonzero(fits.converged)
    fits.converged[:] = False
    previous_gains = np.full(len(problem.start), -np.inf)
    for _ in range(_MAX_POI_DECADES):
        # Multiply the POI by 10, and drop the rows in which it is 0 or outside its bounds.
        starts = fits.point[active_rows]
        starts[:, poi_index] *= 10
        poi_values = starts[:, poi_index]
        can_advance = (
            (likelihood.lower[poi_index] <= poi_values)
            & (poi_values <= likelihood.upper[poi_index])
            & (poi_values != 0)
        )
        active_rows = active_rows[can_advance]
        if not len(active_rows):
            break
        next_fits = maximize_with_newton(
            problem._replace(
                data=select_batch_rows(problem.data, active_rows),
                start=starts[can_advance],
                fixed_mask=select_batch_rows(problem.fixed_mask, active_rows),
            )
        )
        # Accept the fits that converged without a loss in ln L, and drop the other rows.
        gains = next_fits.value - fits.value[active_rows]
        is_rising = next_fits.converged & (gains > -_MAX_PLATEAU_LOSS)
        active_rows = active_rows[is_rising]
        gains = gains[is_rising]
        fits.point[active_rows] = next_fits.point[is_rising]
        fits.value[active_rows] = next_fits.value[is_rising]
        # A POI that is too small to matter also gains little, but it gains more with each step.
        is_flat = gains < np.minimum(previous_gains[active_rows], _MAX_PLATEAU_GAIN)
        fits.converged[active_rows] = is_flat
        previous_gains[active_rows] = gains
        active_rows = active_rows[~is_flat]
    return fits


def maximize_at_zero_rates(problem: FitProblem) -> Maxima:
    """Maximize subject to non-negative Poisson rates, by an interior-point method.

    A small count ε in an empty bin adds ε ln(rate) to ln L, which is a logarithmic barrier at a
    rate of 0. The fit is repeated with decreasing ε.
    """
    likelihood = problem.likelihood
    interior_points = _find_interior_points(problem)
    # The bins that get a barrier: those with no counts whose rate can be positive.
    empty_mask = np.zeros((len(interior_points), problem.data.shape[1]), dtype=bool)
    empty_mask[:, likelihood.poisson_mask] = (
        likelihood.compute_rates(interior_points, problem.data) > 0
    )
    empty_mask &= problem.data < _MAX_EMPTY_COUNT

    can_approximate = (
        problem.custom_program is None
        and can_share_hessian(problem.fixed_mask)
        and problem.tolerance >= _MIN_APPROXIMATE_TOLERANCE
    )
    problem = problem._replace(start=interior_points)
    if can_approximate and empty_mask.any():
        return _follow_barriers_approximately(problem, empty_mask)
    return _follow_barriers(problem, empty_mask)


def _find_interior_points(problem: FitProblem) -> Floats:
    """Move the start points to where each rate is clearly positive, as far as that is possible.

    This maximizes −Σ min(rate / min_rate − 1, 0)², which is 0 if every rate reaches its minimum.
    """
    likelihood = problem.likelihood

    def build_shortfall_program() -> Program:
        data = ex.concat(observation.symbol for observation in likelihood.observations)
        min_rates = _MIN_START_RATE + _MIN_START_FRACTION * data[likelihood.poisson_mask]
        shortfalls = ex.apply_elementwise("minimum", likelihood.rate_graph / min_rates - 1.0, 0.0)
        objective = -(shortfalls * shortfalls).sum()
        return build_hessian_program(objective, likelihood.names, likelihood.column_slices)

    program = likelihood.get_cached_for_graph("shortfall", build_shortfall_program)
    return maximize_with_newton(
        problem._replace(custom_program=program, tolerance=_INTERIOR_START_TOLERANCE)
    ).point


def _add_rate_barrier(data: Floats, empty_mask: Bools, weight: float) -> Floats:
    """Return a row of data for each fit, with a count of at least ``weight`` in the empty bins."""
    return np.where(empty_mask, np.maximum(data, weight), data)


def _follow_barriers(problem: FitProblem, empty_mask: Bools) -> Maxima:
    """Fit by Newton's method at each barrier weight; the values returned are without a barrier."""
    likelihood = problem.likelihood
    weights = _RATE_BARRIER_WEIGHTS if empty_mask.any() else np.zeros(1)
    points = previous_points = problem.start
    for stage, weight in enumerate(weights):
        barrier_problem = problem._replace(
            data=_add_rate_barrier(problem.data, empty_mask, weight),
            tolerance=min(problem.tolerance, _BARRIER_TOLERANCE),
        )
        starts = points
        if stage > 1:
            # The maximum is linear in the weight, so extrapolate from the last two. A Newton step
            # from the last one would make a rate negative.
            predictions = points + (points - previous_points) * (weight / weights[stage - 1])
            predictions = predictions.clip(likelihood.lower, likelihood.upper)
            predictions = np.where(problem.fixed_mask, points, predictions)
            current_values = barrier_problem.compute_objective(points)
            is_better = barrier_problem.compute_objective(predictions) > current_values
            starts = np.where(is_better[:, None], predictions, points)
        fits = maximize_with_newton(barrier_problem._replace(start=starts))
        previous_points = points
        points = fits.point
    return fits._replace(value=problem.compute_objective(points))


def _follow_barriers_approximately(problem: FitProblem, empty_mask: Bools) -> Maxima:
    """Fit by BFGS at the first barrier weights only, and correct ln L for the last barrier."""
    likelihood = problem.likelihood
    points = problem.start
    for weight in _RATE_BARRIER_WEIGHTS[:_APPROXIMATE_BARRIER_COUNT]:
        barrier_problem = problem._replace(
            data=_add_rate_barrier(problem.data, empty_mask, weight),
            start=points,
            tolerance=_APPROXIMATE_BFGS_TOLERANCE,
        )
        fits = maximize_with_bfgs(barrier_problem, hessian_points=problem.start)
        points = fits.point
    if fits.converged.all():
        values = problem.compute_objective(points)
    else:
        fits = maximize_with_newton(
            barrier_problem._replace(start=points, tolerance=_APPROXIMATE_NEWTON_TOLERANCE)
        )
        values = likelihood.compute_log_likelihood(fits.point, problem.data)

    # Each active constraint, whose rate is of the order of the weight, has cost one weight in ln L.
    is_small_rate = likelihood.compute_rates(fits.point, problem.data) < math.sqrt(weight)
    active_counts = (empty_mask[:, likelihood.poisson_mask] & is_small_rate).sum(axis=1)
    return fits._replace(value=values + weight * active_counts)


def maximize_near_singular_bounds(problem: FitProblem) -> Maxima:
    """Maximize near bounds at which the likelihood is undefined, as b/d is at b = d = 0.

    The fit is repeated with a logarithmic barrier of decreasing weight at every bound. For a gap
    g to the bound the barrier is ln(g / (g + r)), which tends to 0 beyond the parameter's scale r.
    """
    from bayesnuis.numerics.optimize import newton

    program = problem.hessian_program
    data = problem.data
    lower, upper = problem.likelihood.lower, problem.likelihood.upper
    free_mask = np.broadcast_to(~problem.fixed_mask, problem.start.shape)
    diagonal = np.arange(len(lower))
    parameter_scales = estimate_batch_scales(program, problem.start, data)
    margins = np.minimum(parameter_scales, upper - lower) / _SCALE_TO_MARGIN_RATIO
    barrier_ranges = np.maximum(_SCALE_TO_MARGIN_RATIO * margins, _MIN_BARRIER_RANGE)

    def evaluate_objective(weight: float, points: Floats, rows: Ints) -> tuple[Floats, Floats]:
        # Evaluate ln L, then add the barriers to the value, the gradient and the Hessian diagonal.
        outputs, hessians = program.evaluate_with_jacobian(
            points, data, rows if len(data) > 1 else NO_ROWS
        )
        with np.errstate(all="ignore"):
            for sign, gaps in ((1, points - lower), (-1, upper - points)):
                # An infinite gap gives a fixed parameter no barrier.
                gaps = np.where(free_mask[rows], gaps, np.inf)
                padded_gaps = gaps + barrier_ranges[rows]
                outputs[:, 0] -= weight * np.log1p(barrier_ranges[rows] / gaps).sum(axis=1)
                outputs[:, 1:] += weight * sign * (1 / gaps - 1 / padded_gaps)
                hessians[:, diagonal, diagonal] -= weight * (gaps**-2.0 - padded_gaps**-2.0)
        return outputs, hessians

    # Start inside the bounds, and start each later fit from the previous result.
    interior_points = np.clip(problem.start, lower + margins, upper - margins)
    points = np.where(free_mask, interior_points, problem.start)
    converged = np.zeros(len(points), dtype=bool)
    tolerance = min(problem.tolerance, _BARRIER_TOLERANCE)
    for weight in _BOUND_BARRIER_WEIGHTS:
        objective = partial(evaluate_objective, weight)
        fits = newton.maximize_newton(
            objective, points, lower, upper, problem.fixed_mask, tolerance=tolerance
        )
        points = fits.point
        if weight < _MAX_NEGLIGIBLE_WEIGHT:
            converged |= fits.converged
    fits = fits._replace(value=problem.compute_objective(points), converged=converged)
    _snap_to_bounds(problem, fits, margins)
    return fits


def _snap_to_bounds(problem: FitProblem, fits: Maxima, margins: Floats) -> None:
    """Move each free parameter within ``margins`` of a bound onto it, unless that lowers ln L."""
    likelihood = problem.likelihood
    free_mask = np.broadcast_to(~problem.fixed_mask, fits.point.shape)
    for index in np.flatnonzero(free_mask.any(axis=0)):
        for bound in (likelihood.lower[index], likelihood.upper[index]):
            distances = np.abs(fits.point[:, index] - bound)
            is_near = free_mask[:, index] & (distances < margins[:, index])
            if not is_near.any():
                continue
            snapped_points = fits.point.copy()
            snapped_points[is_near, index] = bound
            snapped_values = problem.compute_objective(snapped_points)
            is_accepted = snapped_values >= fits.value
            fits.point[is_accepted] = snapped_points[is_accepted]
            fits.value[is_accepted] = snapped_values[is_accepted]
