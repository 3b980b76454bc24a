"""The general-purpose fit strategies: Newton's method, BFGS, L-BFGS-B and Minuit.

A strategy takes a `FitProblem` and returns `Maxima`, with one fit for each start point. It reports
a failure through ``converged``, not by raising. `fit` sets the order in which strategies are
tried, and `boundary_strategies` has those for maxima at which the gradient is not 0.

The optimizers are imported on first use, because Numba, SciPy and iminuit are slow to load.

A *covariance* here is an estimate of the inverse Hessian of −ln L. `parameter_scales` defines the
*scale* of a parameter.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from bayesnuis.fitting.parameter_scales import (
    estimate_parameter_scales,
    estimate_scales_without_hessian,
)
from bayesnuis.fitting.problem import FitProblem, build_failed_fits
from bayesnuis.graph.backends.program import NO_ROWS
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.numerics.arrays import Bools, Floats, Ints

if TYPE_CHECKING:
    from bayesnuis.numerics.optimize.newton import Maxima

type Strategy = Callable[[FitProblem], Maxima]
# The result of one fit: its point, ln L there, and whether it converged.
type _SingleFit = tuple[Floats, float, bool]

# From this many free parameters, a batch of fits shares one Hessian and continues by BFGS.
_MIN_BFGS_PARAMETERS = 24

_MINUIT_TOLERANCE = 1e-3  # ``Minuit.tol``, which scales its limit on the distance to the minimum
_MINUIT_INFINITY = 1e30  # replaces a value that is not finite, which Minuit cannot handle
# Newton's method checks Minuit's result, and replaces it if it gains this much in ln L.
_MINUIT_CHECK_GAIN = 1e-4
_MINUIT_CHECK_TOLERANCE = 1e-9

_LBFGSB_OPTIONS = {"maxcor": 12, "ftol": 1e-15, "gtol": 1e-6, "maxiter": 20_000, "maxfun": 40_000}
# L-BFGS-B steps exactly onto bounds, where a count may be impossible, and then stops early. So it
# is restarted, and each run may go only this fraction of the way to the bounds.
_LBFGSB_BOUND_FRACTIONS = (1.0, 0.9, 0.99, 1.0, 0.99, 1.0)
_LBFGSB_INVALID_PENALTY = 1e3  # the cost of an impossible point, relative to the current one
_LBFGSB_MAX_SQUARED_GRADIENT = 1e-7  # of the projected gradient, in units of the scales


def can_share_hessian(fixed_mask: Bools) -> bool:
    """Return whether all fits have the same free parameters, and enough that BFGS is faster.

    ``fixed_mask`` is as in `FitProblem`.
    """
    return len(fixed_mask) == 1 and int((~fixed_mask).sum()) >= _MIN_BFGS_PARAMETERS


def maximize_with_newton(problem: FitProblem) -> Maxima:
    """Maximize by Newton's method within the bounds, with the exact Hessian at every step."""
    from bayesnuis.numerics.optimize import newton

    program = problem.hessian_program
    data = problem.data

    def evaluate_objective(points: Floats, rows: Ints) -> tuple[Floats, Floats]:
        return program.evaluate_with_jacobian(points, data, rows if len(data) > 1 else NO_ROWS)

    return newton.maximize_newton(
        evaluate_objective,
        problem.start,
        problem.likelihood.lower,
        problem.likelihood.upper,
        problem.fixed_mask,
        tolerance=problem.tolerance,
    )


def maximize_with_bfgs(problem: FitProblem, hessian_points: Floats | None = None) -> Maxima:
    """Maximize by BFGS, starting all fits from one Hessian of ln L for the mean of the data.

    Parameters
    ----------
    problem : FitProblem
        It must have one row of ``fixed_mask``, and no ``custom_program``.
    hessian_points : ndarray, shape (point_count, parameter_count), optional
        The Hessian is evaluated at their mean. By default they are ``problem.start``.

    Returns
    -------
    Maxima
        All fits fail if the Hessian gives no covariance.
    """
    from bayesnuis.numerics.optimize import bfgs

    if hessian_points is None:
        hessian_points = problem.start
    _, hessians = problem.likelihood.hessian_program.evaluate_with_jacobian(
        hessian_points.mean(axis=0), problem.data.mean(axis=0)
    )
    covariance = bfgs.estimate_covariance(hessians[0], problem.fixed_mask[0])
    if covariance is None:
        return build_failed_fits(problem.start)
    return maximize_from_covariance(
        problem.likelihood, problem.data, problem.start, covariance, problem.tolerance
    )


def maximize_from_covariance(
    likelihood: Likelihood, data: Floats, start: Floats, covariance: Floats, tolerance: float
) -> Maxima:
    """Maximize ln L by BFGS, from a given estimate of the inverse Hessian.

    Parameters
    ----------
    likelihood, data, start, tolerance
        As in `FitProblem`.
    covariance : ndarray, shape (parameter_count, parameter_count)
        The first inverse Hessian of −ln L. It is 0 for the parameters that are fixed.

    Returns
    -------
    Maxima
    """
    from bayesnuis.numerics.optimize import bfgs

    data = np.atleast_2d(data)

    def evaluate_objective(points: Floats, rows: Ints) -> Floats:
        return likelihood.gradient_program(points, data, rows if len(data) > 1 else NO_ROWS)

    return bfgs.maximize_bfgs(
        evaluate_objective, start, likelihood.lower, likelihood.upper, covariance, tolerance
    )


def maximize_with_minuit(problem: FitProblem) -> Maxima:
    """Maximize by Minuit's MIGRAD, one fit at a time. ``problem.tolerance`` is not used."""
    return _solve_each_row(_run_minuit, problem)


def maximize_with_lbfgsb(problem: FitProblem) -> Maxima:
    """Maximize ln L by L-BFGS-B, whose time and memory grow only linearly with the model.

    It does one fit at a time. ``problem.tolerance`` and ``problem.custom_program`` are not used.
    """
    return _solve_each_row(_run_lbfgsb, problem)


def _solve_each_row(solve_row: Callable[[FitProblem], _SingleFit], problem: FitProblem) -> Maxima:
    """Apply ``solve_row`` to a problem of one fit for each start point, and stack the results."""
    from bayesnuis.numerics.optimize.newton import Maxima

    fit_count = len(problem.start)
    data = np.broadcast_to(problem.data, (fit_count, problem.data.shape[1]))
    fixed_mask = np.broadcast_to(problem.fixed_mask, problem.start.shape)
    fits = []
    for index in range(fit_count):
        row = slice(index, index + 1)
        row_problem = problem._replace(
            data=data[row], start=problem.start[row], fixed_mask=fixed_mask[row]
        )
        fits.append(solve_row(row_problem))
    points, values, converged = zip(*fits, strict=True)
    return Maxima(np.array(points), np.array(values), np.array(converged))


def _run_minuit(problem: FitProblem) -> _SingleFit:
    """Run MIGRAD on a problem of one fit, and check its result by Newton's method."""
    likelihood = problem.likelihood
    start = problem.start[0]
    fixed_mask = problem.fixed_mask[0]
    start_value = problem.compute_objective(start)[0]
    if not np.isfinite(start_value):
        return start, -np.inf, False
    if fixed_mask.all():
        return start, start_value, True

    # Minuit minimizes −2 ln L in scaled offsets from the start, so its result is converted back.
    parameter_scales = estimate_parameter_scales(problem.hessian_program, start, problem.data)
    minuit = _build_minuit(problem, parameter_scales)
    minuit.migrad()
    point = start + parameter_scales * np.array(minuit.values)
    point = np.where(fixed_mask, start, np.clip(point, likelihood.lower, likelihood.upper))
    value = -minuit.fval / 2

    # With strongly correlated parameters, Minuit may report convergence too early.
    check = maximize_with_newton(
        problem._replace(start=point[None], tolerance=_MINUIT_CHECK_TOLERANCE)
    )
    if check.value[0] > value + _MINUIT_CHECK_GAIN:
        return check.point[0], check.value[0], check.converged[0]
    return point, value, bool(minuit.valid)


def _build_minuit(problem: FitProblem, parameter_scales: Floats) -> Any:
    """Set up iminuit on −2 ln L with exact gradients, for a problem of one fit.

    Its variables are offsets from the start in units of ``parameter_scales``, so that its internal
    tolerances do not depend on the parameters' units.
    """
    from iminuit import Minuit

    start = problem.start[0]
    fixed_mask = problem.fixed_mask[0]
    lower = np.where(fixed_mask, -np.inf, problem.likelihood.lower)
    upper = np.where(fixed_mask, np.inf, problem.likelihood.upper)
    evaluate_point = problem.gradient_program.bind_data(problem.data)

    def evaluate_offsets(offsets: Floats) -> Floats:
        return evaluate_point(np.clip(start + parameter_scales * offsets, lower, upper))

    def compute_cost(offsets: Floats) -> float:
        cost = -2 * float(evaluate_offsets(offsets)[0])
        return cost if np.isfinite(cost) else _MINUIT_INFINITY

    def compute_gradient(offsets: Floats) -> Floats:
        gradient = -2 * parameter_scales * evaluate_offsets(offsets)[1:]
        return np.nan_to_num(gradient, posinf=_MINUIT_INFINITY, neginf=-_MINUIT_INFINITY)

    minuit = Minuit(compute_cost, np.zeros(len(start)), grad=compute_gradient)
    minuit.errordef = 1.0
    minuit.errors = np.ones(len(start))
    # In iminuit 2.34 and later, print_level applies to this instance and is restored after a fit.
    minuit.print_level = -1
    minuit.limits = list(
        zip((lower - start) / parameter_scales, (upper - start) / parameter_scales, strict=True)
    )
    minuit.fixed = fixed_mask.tolist()
    minuit.tol = _MINUIT_TOLERANCE
    return minuit


def _run_lbfgsb(problem: FitProblem) -> _SingleFit:
    """Run L-BFGS-B on a problem of one fit, with restarts until the projected gradient is small."""
    from scipy.optimize import Bounds, minimize

    likelihood = problem.likelihood
    start = problem.start[0]
    lower = np.where(problem.fixed_mask[0], start, likelihood.lower)
    upper = np.where(problem.fixed_mask[0], start, likelihood.upper)
    evaluate_point = likelihood.gradient_program.bind_data(problem.data)
    parameter_scales = estimate_scales_without_hessian(likelihood, start)
    point = start
    value = evaluate_point(start)[0]
    if not np.isfinite(value):
        return start, -np.inf, False

    def compute_cost_and_gradient(offsets: Floats) -> tuple[float, Floats]:
        """Evaluate −ln L at scaled offsets from the current ``point``."""
        output = evaluate_point(np.clip(point + parameter_scales * offsets, lower, upper))
        if not np.isfinite(output).all():
            return _LBFGSB_INVALID_PENALTY - value, 0 * offsets
        return -output[0], -parameter_scales * output[1:]

    for bound_fraction in _LBFGSB_BOUND_FRACTIONS:
        # The variables are offsets from `point`, in units of the scales.
        min_offsets = (lower - point) / parameter_scales
        max_offsets = (upper - point) / parameter_scales
        result = minimize(
            compute_cost_and_gradient,
            np.zeros(len(start)),
            jac=True,
            method="L-BFGS-B",
            bounds=Bounds(bound_fraction * min_offsets, bound_fraction * max_offsets),
            options=_LBFGSB_OPTIONS,
        )
        point = np.clip(point + parameter_scales * result.x, lower, upper)
        # Undo the rounding of the rescaling for parameters that ended at a bound.
        point = np.where(result.x >= max_offsets, upper, point)
        point = np.where(result.x <= min_offsets, lower, point)
        value = -result.fun
        # The step of steepest descent, clipped to the full bounds, is 0 at a constrained maximum.
        projected_gradient = np.clip(result.x - result.jac, min_offsets, max_offsets) - result.x
        if projected_gradient @ projected_gradient < _LBFGSB_MAX_SQUARED_GRADIENT:
            return point, value, True
    return point, value, False
