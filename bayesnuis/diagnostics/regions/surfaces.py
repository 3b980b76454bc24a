"""The profile likelihood and the posterior density of a model, as functions of two parameters.

`ridge_grid` tabulates these functions. A ``depth`` is a decrease of a logarithm from its maximum,
and λ is the profile likelihood ratio. A parameter is *searched over* if the likelihood has many
modes along it, as for a mass, so that the global fit scans it on a grid.
"""

import math
from collections.abc import Iterable

import numpy as np

from bayesnuis.bayes.density.integrand import BoundsTransform, Integrand
from bayesnuis.diagnostics.regions.grid_ranges import AxisRange
from bayesnuis.diagnostics.regions.ridge_grid import LogFunction
from bayesnuis.errors import ConvergenceError
from bayesnuis.fitting.parameter_scales import estimate_parameter_scales
from bayesnuis.graph import expression as ex
from bayesnuis.graph.backends.program import Program, build_hessian_program
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats, Ints
from bayesnuis.numerics.integrate.cubature import CubatureRule, IntegrandFamily, integrate_family
from bayesnuis.numerics.integrate.multimodal import integrate_by_importance_sampling
from bayesnuis.priors import base
from bayesnuis.priors.prior import ResolvedPrior

IndexPair = tuple[int, int]

# The number of parameters that are integrated out on a grid. More use importance sampling.
MAX_QUADRATURE_DIMENSION = 2
# In ln L, which is far below what a contour can show.
_FIT_TOLERANCE = 1e-7
# The spacing of the nodes in standard deviations, and the depth in ln density that they reach.
_QUADRATURE_RULE = CubatureRule(0.7, 12)


def count_searched_modes(model: Model) -> Ints:
    """Return the number of modes along each parameter that is searched over, such as a mass.

    Returns
    -------
    ndarray of int, shape (parameter_count,)
        0 for the other parameters.
    """
    mode_search = model.penalized_profile.mode_grid
    if mode_search is None:
        return np.zeros(len(model.parameters), dtype=np.intp)
    if mode_search.dominant_nuisance_index is None:
        return mode_search.mode_counts
    searched_indices = (model.layout.poi_index, mode_search.dominant_nuisance_index)
    is_searched = np.isin(np.arange(len(mode_search.mode_counts)), searched_indices)
    return np.where(is_searched, mode_search.mode_counts, 0)


def estimate_axis_range(
    model: Model, index: int, bounds: tuple[float, float], depth: float
) -> AxisRange:
    """Estimate the range of one parameter in which ln L is within ``depth`` of its maximum.

    Parameters
    ----------
    model : Model
        The model, whose fit with the priors as penalties gives the modes and the widths.
    index : int
        The index of the parameter in ``model.parameters``.
    bounds : tuple of float
        Its lower and upper bound, which may be infinite.
    depth : float
        The decrease of ln L at the ends of the range.

    Returns
    -------
    AxisRange
        Its initial range covers each such mode, with a Gaussian approximation of the tails.
    """
    profile = model.penalized_profile
    mode_values = profile.modes.point[
        profile.modes.value > profile.max_log_likelihood - depth, index
    ]
    if index == model.layout.poi_index:
        width = profile.width
    else:
        conditional_width = estimate_parameter_scales(
            model.likelihood.hessian_program, profile.best, model.data
        )[index]
        width = max(math.sqrt(max(profile.covariance[index, index], 0.0)), conditional_width)
    lower_bound, upper_bound = bounds
    first_mode, last_mode = np.clip([mode_values.min(), mode_values.max()], *bounds)
    # A Gaussian's logarithm decreases by ``depth`` at √(2 depth) standard deviations.
    tail_length = math.sqrt(2 * depth) * width
    low = max(first_mode - tail_length, lower_bound)
    high = min(last_mode + tail_length, upper_bound)
    mode_count = int(count_searched_modes(model)[index])
    if mode_count and profile.mode_grid:
        # A measured mass is searched only as far as its measurement allows.
        lower_bound = max(min(profile.mode_grid.low[index], low), lower_bound)
        upper_bound = min(max(profile.mode_grid.high[index], high), upper_bound)
    return AxisRange(lower_bound, upper_bound, low, high, mode_count)


def estimate_axis_ranges(
    model: Model, indices: IndexPair, bounds: Iterable[tuple[float, float]], depth: float
) -> list[AxisRange]:
    """Call `estimate_axis_range` for each of two parameters.

    Parameters
    ----------
    model, depth
        As for `estimate_axis_range`.
    indices : tuple of int
        The parameters on the x and y axes.
    bounds : iterable of (float, float)
        The lower and upper bound of each.

    Returns
    -------
    list of AxisRange
        Those of x and y.
    """
    return [
        estimate_axis_range(model, index, axis_bounds, depth)
        for index, axis_bounds in zip(indices, bounds, strict=True)
    ]


def compute_profile_log_ratio(
    model: Model, indices: tuple[int, ...], depth: float, *values: Floats
) -> Floats:
    """Compute ln λ with some parameters fixed, and the others fitted.

    Parameters
    ----------
    model : Model
        The model and its data.
    indices : tuple of int
        The indices of the fixed parameters.
    depth : float
        A fit that fails is an error, unless its ln λ is below −2 × ``depth``.
    *values : ndarray, shape (point_count,)
        The values of each fixed parameter.

    Returns
    -------
    ndarray, shape (point_count,)
        ln L of each fit, minus that of the best fit.
    """
    profile = model.profile
    start_points = np.tile(profile.best, (len(values[0]), 1))
    start_points[:, indices] = np.column_stack(values)
    fixed_mask = np.isin(np.arange(len(model.parameters)), indices)
    fit_result = profile.fit_data(
        start=start_points, fixed_mask=fixed_mask, tolerance=_FIT_TOLERANCE
    )
    log_ratios = fit_result.value - profile.max_log_likelihood
    has_failed = ~fit_result.converged & (log_ratios > -2 * depth)
    if has_failed.any():
        point = start_points[has_failed.argmax()]
        location = ", ".join(f"{model.parameters[index]} = {point[index]:g}" for index in indices)
        raise ConvergenceError(
            f"the fit at {location} did not converge; bound or fix the parameters that the data "
            "do not constrain"
        )
    return log_ratios


def get_prior_supports(model: Model, prior: ResolvedPrior) -> Floats:
    """Return the range in which each parameter's prior is positive, shape (parameter_count, 2)."""
    supports = np.empty((len(model.parameters), 2))
    supports[model.layout.poi_index] = prior.support
    for index in np.flatnonzero(model.layout.nuisance_mask):
        supports[index] = base.get_prior_support(model.likelihood.parameters[index])
    return supports


def build_marginal_log_density(
    model: Model, indices: IndexPair, prior: ResolvedPrior
) -> LogFunction:
    """Build the log posterior density of two parameters, with the others integrated out.

    Parameters
    ----------
    model : Model
        The model and its data.
    indices : tuple of int
        The parameters on the x and y axes.
    prior : ResolvedPrior
        The prior on the POI.

    Returns
    -------
    callable
        A function of two arrays of shape (point_count,). It omits the normalization.
    """
    # Map the other free parameters to unbounded variables, scaled by the distance from a bound.
    free_indices = np.flatnonzero(~model.likelihood.fixed_mask).tolist()
    other_indices = [index for index in free_indices if index not in indices]
    start_values = model.penalized_profile.start[other_indices]
    lower, upper = get_prior_supports(model, prior)[other_indices].T
    bound_distances = np.abs(start_values - np.where(np.isfinite(lower), lower, upper))
    scales = np.where(np.isfinite(bound_distances) & (bound_distances > 0), bound_distances, 1.0)
    other_names = [model.parameters[index] for index in other_indices]
    transform = BoundsTransform(other_names, lower, upper, scales)
    integrands = _build_integrands(model, indices, other_indices, prior, transform)
    unbounded_start = transform.convert_to_unbounded(start_values)

    def compute_log_density(x: Floats, y: Floats) -> Floats:
        # Each row is (x, y) and the start of its integral. ``labels`` is required, but unused here.
        points = np.column_stack([x, y, np.tile(unbounded_start, (len(x), 1))])
        labels = np.zeros(len(x), dtype=np.intp)
        if len(other_indices) <= MAX_QUADRATURE_DIMENSION:
            log_integrals = integrate_family(integrands, points, labels, _QUADRATURE_RULE).table
        else:
            # Laplace's approximation finds the modes, at which importance sampling is centered.
            laplace_rule = CubatureRule(0, _QUADRATURE_RULE.depth)
            log_integrals, _, modes = integrate_family(integrands, points, labels, laplace_rule)
            is_finite = np.isfinite(log_integrals[:, 0])
            if is_finite.any():
                log_integrals[is_finite] = integrate_by_importance_sampling(
                    integrands, modes[is_finite], labels[is_finite], _QUADRATURE_RULE
                )[0]
        return np.fmax(log_integrals[:, 0], -np.inf)  # replaces NaN

    return compute_log_density


def _build_integrands(
    model: Model,
    indices: IndexPair,
    other_indices: list[int],
    prior: ResolvedPrior,
    transform: BoundsTransform,
) -> IntegrandFamily:
    """Build the joint log density in (x, y) and the unbounded variables of ``transform``."""
    likelihood = model.likelihood
    fixed_indices = np.flatnonzero(likelihood.fixed_mask).tolist()
    axis_names = [likelihood.names[index] for index in indices]
    other_names = [likelihood.names[index] for index in other_indices]
    fixed_names = [likelihood.names[index] for index in fixed_indices]
    # The exponents of the nuisance parameters' power-law priors, which `natural_terms` omits. The
    # POI's prior is applied in NumPy below.
    exponents = np.zeros(len(likelihood.names))
    for index in np.flatnonzero(model.layout.nuisance_mask):
        exponents[index] = base.get_prior_exponent(likelihood.parameters[index])
    other_values, log_volume = transform.build_graphs(exponents[other_indices])

    # Sum the log terms, with the other parameters as functions of their unbounded variables, and
    # the fixed ones as constants. ``log_volume`` has the Jacobian and the other parameters' power
    # laws.
    terms = list(Integrand.get_shared(likelihood).natural_terms)
    if prior.weight:
        terms.append(prior.weight.graph)
    terms.append(
        ex.multiply_absorbing_zero(exponents[list(indices)], ex.log(ex.parameters(*axis_names)))
    )
    replacements = ex.concat([other_values, likelihood.lower[fixed_indices]])
    terms = ex.substitute(terms, other_names + fixed_names, replacements)
    log_density = ex.sum_all([*terms, log_volume])
    names = axis_names + other_names
    program = Program(ex.concat([log_density, other_values]), names, likelihood.column_slices)
    hessian_program = program
    if other_indices:
        hessian_program = build_hessian_program(
            log_density, names, likelihood.column_slices, other_names
        )

    def compute_log_integrands(grid_points: Floats, labels: np.ndarray) -> Floats:
        # Column 0 of the output is the log density, and the other parameters' values follow.
        outputs = program(grid_points, model.data)
        points = np.tile(likelihood.lower, (len(grid_points), 1))
        points[:, indices] = grid_points[:, :2]
        points[:, other_indices] = outputs[:, 1:]
        # Evaluate the POI's prior once for each distinct value.
        poi_values, inverse_indices = np.unique(
            np.nan_to_num(points[:, model.layout.poi_index]), return_inverse=True
        )
        with np.errstate(all="ignore"):
            log_priors = prior.log_density(poi_values, model.data[None])[0]
            log_values = outputs[:, 0] + log_priors[inverse_indices]
            if prior.weight and prior.weight.function:
                log_values += prior.weight.function(points)
        return np.where(log_values < np.inf, log_values, -np.inf)[:, None]

    return IntegrandFamily(
        compute_log_integrands,
        lambda points, labels, softened: hessian_program.evaluate_with_jacobian(points, model.data),
        transform.is_logarithmic,
    )
