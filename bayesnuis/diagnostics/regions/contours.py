"""The outlines of MINOS and credible regions, and the errors of their levels.

Throughout, ``indices`` are those of the parameters on the x and y axes of the grid.

A *MINOS* region is where the profile likelihood ratio λ exceeds a threshold. Each method tabulates
a log function on a `RidgeGrid`, down to ``depth`` below its maximum, and traces the outline as
*rings*, which are closed polygons. The error of a contour is the difference between its nominal
level and the level that is recomputed at *test points* on the outline.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayesnuis.bayes.posterior import Posterior
from bayesnuis.bayes.solver import PosteriorSolver
from bayesnuis.diagnostics.regions import surfaces
from bayesnuis.diagnostics.regions.draw_density import DrawDensity, LogFactor
from bayesnuis.diagnostics.regions.grid_ranges import AxisRange
from bayesnuis.diagnostics.regions.result import Contour
from bayesnuis.diagnostics.regions.ridge_grid import RidgeGrid, tabulate_function
from bayesnuis.diagnostics.regions.surfaces import IndexPair
from bayesnuis.errors import ConvergenceError, NotApplicable
from bayesnuis.models.active_bounds import describe_bounds, find_bounds_at, find_fit_bounds
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.priors.prior import ResolvedPrior
from bayesnuis.results import format_percent

# The numbers of nodes in x and y. A grid is coarser where each node costs more.
_PROFILE_GRID_SHAPE = (120, 40)
_LARGE_MODEL_PROFILE_GRID_SHAPE = (40, 16)
_LARGE_MODEL_NUISANCE_COUNT = 24
_QUADRATURE_GRID_SHAPE = (160, 40)
_NESTED_QUADRATURE_GRID_SHAPE = (96, 28)  # with two or more parameters integrated out
_DRAW_GRID_SHAPE = (160, 48)
# The posterior is tabulated this far below the log of the mass outside the region, so that the
# mass outside the grid is negligible in comparison.
_POSTERIOR_EXTRA_DEPTH = 9
# If the error of quadrature exceeds this fraction of the mass outside the region, draws are used.
_MAX_QUADRATURE_ERROR = 0.03
# Enough draws are taken for this many to lie outside the region, within the two limits.
_OUTSIDE_DRAW_COUNT = 100
_MIN_DRAW_COUNT = 8000
_MAX_DRAW_COUNT = 40_000
# The error of a contour is this quantile of the errors at about this many points along it.
_ERROR_QUANTILE = 0.9
_TEST_POINT_COUNT = 60

# The rings, and the (lower, upper) range in each axis: the fields of `Contour` with those names.
Outline = tuple[tuple[Floats, ...], tuple[tuple[float, float], ...]]


def reorder_axes(contour: Contour, order: IndexPair) -> Contour:
    """Return ``contour`` with its two coordinates in the ``order`` (0, 1) or (1, 0)."""
    rings = tuple(np.ascontiguousarray(ring[:, order]) for ring in contour.rings)
    ranges = tuple(contour.ranges[axis] for axis in order)
    return replace(contour, rings=rings, ranges=ranges)


def _trace_outline(grid: RidgeGrid, threshold: float, axes: list[AxisRange]) -> Outline:
    """Return the rings at ``threshold``, and their range in each axis.

    If the region reaches an edge of the grid that is not a bound, its range extends to the bound.
    """
    rings = tuple(grid.trace_rings(threshold))
    if not rings:
        raise ConvergenceError("the region is too small for the grid; ask for a higher level")
    points = np.concatenate(rings)
    ranges = np.array([points.min(axis=0), points.max(axis=0)]).T
    bounds = np.array([(axis.lower_bound, axis.upper_bound) for axis in axes])
    # An end is open if the region includes an outermost node there, and that edge is no bound.
    is_inside = grid.log_values >= threshold
    column_mask = is_inside.any(axis=1)
    is_open_in_x = is_inside[[0, -1]].any(axis=1) & (grid.x_ends != bounds[0])
    is_column_open = is_inside[column_mask][:, [0, -1]] & (grid.y_ends[column_mask] != bounds[1])
    ranges = np.where([is_open_in_x, is_column_open.any(axis=0)], bounds, ranges)
    return rings, tuple(map(tuple, ranges.tolist()))


def _select_test_points(rings: tuple[Floats, ...], grid: RidgeGrid, y_bounds: ArrayLike) -> Floats:
    """Return some points of the outline, except where it follows a bound or a zero rate."""
    points = np.concatenate(rings)
    # Keep the points whose x and y each differ from both edges of their axis.
    edges = np.array([grid.x_ends, y_bounds])
    points = points[(points[:, :, None] != edges).all(axis=(1, 2))]
    points = points[~grid.is_near_support_edge(points)]
    return points[:: len(points) // _TEST_POINT_COUNT + 1]


def find_minos_contours(
    model: Model, indices: IndexPair, levels: list[float]
) -> tuple[list[Contour], list[str]]:
    """Find the contours on which the profile likelihood ratio is λ = 1 − level.

    That is the threshold of a χ² distribution with two degrees of freedom on −2 ln λ.

    Parameters
    ----------
    model : Model
        The model and its data.
    indices : tuple of int
        The parameters on the x and y axes.
    levels : list of float
        The confidence levels.

    Returns
    -------
    contours : list of Contour
        One for each level.
    notes : list of str
        Caveats on open regions, and on parameter bounds that shape the widest one.
    """
    likelihood = model.likelihood
    if likelihood.missing_role_message:
        raise NotApplicable(likelihood.missing_role_message)
    depth = 0.5 - 1.1 * math.log1p(-max(levels))  # in ln λ: a margin below the lowest contour
    bounds = [(likelihood.lower[index], likelihood.upper[index]) for index in indices]
    axes = surfaces.estimate_axis_ranges(model, indices, bounds, depth)
    compute_log_ratio = partial(surfaces.compute_profile_log_ratio, model, indices, depth)
    compute_ridge = partial(surfaces.compute_profile_log_ratio, model, indices[:1], depth)
    is_large = len(model.nuisances) >= _LARGE_MODEL_NUISANCE_COUNT
    shape = _LARGE_MODEL_PROFILE_GRID_SHAPE if is_large else _PROFILE_GRID_SHAPE
    grid = tabulate_function(compute_log_ratio, axes[0], axes[1], depth, shape, compute_ridge)

    contours = []
    notes = []
    for level in levels:
        rings, ranges = _trace_outline(grid, math.log1p(-level), axes)
        # Refit at test points. The residuals of λ are those of the level.
        points = _select_test_points(rings, grid, bounds[1])
        residuals = np.zeros(1)
        if len(points):
            residuals = np.exp(compute_log_ratio(*points.T)) - (1 - level)
        if np.median(residuals) > level / 2:  # the outline runs along the likelihood's maximum
            raise ConvergenceError(
                "the grid did not reach the MINOS contour, as when the best fit is at infinity; "
                "bound the parameters"
            )
        error = float(np.quantile(np.abs(residuals), _ERROR_QUANTILE))
        contours.append(Contour("MINOS", level, rings, ranges, error, "profile"))
        if np.isinf(ranges).any():
            notes.append("The MINOS region is open; its outline stops where the search did.")
    widest_contour = contours[int(np.argmax(levels))]
    return contours, [*notes, *_describe_active_bounds(model, indices, widest_contour)]


def _describe_active_bounds(model: Model, indices: IndexPair, contour: Contour) -> tuple[str, ...]:
    """Return the note on the declared bounds that shape a MINOS ``contour``, if there are any."""
    corners = np.tile(model.profile.best, (2, 1))
    corners[:, indices] = np.transpose(contour.ranges)
    reached_bounds = find_bounds_at(model, np.vstack([model.profile.best, corners]))
    poi_values = corners[:, model.layout.poi_index].tolist()
    return describe_bounds(reached_bounds + find_fit_bounds(model, poi_values, include_nearby=True))


def find_credible_contours(
    model: Model, indices: IndexPair, levels: list[float], prior_spec: Any, seed: int
) -> tuple[list[Contour], list[str]]:
    """Find the regions of highest posterior density, by quadrature if possible, else from draws.

    Parameters
    ----------
    model, indices, levels
        As for `find_minos_contours`.
    prior_spec
        The prior on the POI, as for `bn.posterior`.
    seed : int
        The seed of the draws.

    Returns
    -------
    contours : list of Contour
        One for each level.
    notes : list of str
        The notes of the posterior.
    """
    poi_index = model.layout.poi_index
    if model.likelihood.fixed_mask[poi_index]:
        raise NotApplicable(f"a posterior needs {model.poi} to be free")
    solver = PosteriorSolver(model, seed=seed)
    prior = solver.resolve_prior(prior_spec)
    posterior = Posterior(solver, prior)
    # This raises if the posterior is improper, so that a cutoff would determine the region.
    poi_low, poi_high = posterior.interval(max(levels))
    bounds = surfaces.get_prior_supports(solver.model, prior)[list(indices)]

    contours = None
    if _can_use_quadrature(model, indices, prior, posterior):
        depth = _POSTERIOR_EXTRA_DEPTH - math.log1p(-max(levels))
        axes = surfaces.estimate_axis_ranges(model, indices, bounds, depth)
        if poi_index in indices:
            poi_axis = indices.index(poi_index)
            axes[poi_axis] = replace(axes[poi_axis], initial_low=poi_low, initial_high=poi_high)
        contours = _find_contours_by_quadrature(solver.model, indices, prior, axes, depth, levels)
    if contours is None:
        contours = _sample_contours(model, indices, prior, posterior, bounds, levels)
    return contours, list(posterior.notes)


def _count_integrated_parameters(model: Model) -> int:
    """Return the number of free parameters beside the two, given that the POI is free."""
    return len(model.nuisances) - 1


def _can_use_quadrature(
    model: Model, indices: IndexPair, prior: ResolvedPrior, posterior: Posterior
) -> bool:
    """Return whether the other parameters can be integrated out at each node of a grid."""
    mode_counts = surfaces.count_searched_modes(model)
    x_index = indices[0]
    # The integral follows a single mode, under a prior on the POI that has no narrow features.
    if np.delete(mode_counts, x_index).any():
        return False
    if prior.is_informative and model.layout.poi_index not in indices:
        return False
    if _count_integrated_parameters(model) <= surfaces.MAX_QUADRATURE_DIMENSION:
        return True
    # Draws would blur the modes along x, so importance sampling at each node is worth its cost.
    return bool(mode_counts[x_index]) and posterior.engine != "nuts"


def _find_contours_by_quadrature(
    model: Model,
    indices: IndexPair,
    prior: ResolvedPrior,
    axes: list[AxisRange],
    depth: float,
    levels: list[float],
) -> list[Contour] | None:
    """Return the contours of the tabulated posterior, or ``None`` if the grid is too coarse."""
    compute_log_density = surfaces.build_marginal_log_density(model, indices, prior)
    is_nested = _count_integrated_parameters(model) >= 2
    shape = _NESTED_QUADRATURE_GRID_SHAPE if is_nested else _QUADRATURE_GRID_SHAPE
    x_axis, y_axis = axes
    grid = tabulate_function(compute_log_density, x_axis, y_axis, depth, shape)
    contours = []
    is_accurate = True
    for level in levels:
        rings, ranges = _trace_outline(grid, grid.find_threshold(level), axes)
        # The even and the odd columns each give a threshold at half the resolution.
        thresholds = [grid.find_threshold(level, slice(start, None, 2)) for start in (0, 1)]
        error = float(np.abs(grid.compute_masses_above(thresholds) - level).max())
        is_accurate &= bool(x_axis.mode_count) or error < _MAX_QUADRATURE_ERROR * (1 - level)
        points = _select_test_points(rings, grid, (y_axis.lower_bound, y_axis.upper_bound))
        if len(points):
            residuals = grid.compute_masses_above(compute_log_density(*points.T)) - level
            error += float(np.quantile(np.abs(residuals), _ERROR_QUANTILE))
        method = f"Bayes ({prior.label})"
        contours.append(Contour(method, level, rings, ranges, error, "quadrature"))
    return contours if is_accurate else None


def _sample_contours(
    model: Model,
    indices: IndexPair,
    prior: ResolvedPrior,
    posterior: Posterior,
    bounds: Floats,
    levels: list[float],
) -> list[Contour]:
    """Draw from ``posterior``, and return the contours of the draws' density."""
    draw_count = max(math.ceil(_OUTSIDE_DRAW_COUNT / (1 - max(levels))), _MIN_DRAW_COUNT)
    if draw_count > _MAX_DRAW_COUNT:
        max_level = format_percent(1 - _OUTSIDE_DRAW_COUNT / _MAX_DRAW_COUNT)
        raise ConvergenceError(f"draws outline a credible region only up to a level of {max_level}")
    draws = posterior.draws(draw_count)[:, indices]

    x_index, y_index = indices
    if surfaces.count_searched_modes(model)[x_index]:
        x_axis = surfaces.estimate_axis_range(model, x_index, bounds[0], depth=1.0)
        # Refuse draws that span more than the average spacing of the modes.
        if np.ptp(draws[:, 0]) * x_axis.mode_count > x_axis.upper_bound - x_axis.lower_bound:
            raise ConvergenceError(
                f"draws blur the peaks along {model.parameters[x_index]}, and the model is too "
                "large for a grid; fix some nuisance parameters, or narrow the range to one peak"
            )

    def compute_log_prior(poi_values: Floats) -> Floats:
        return prior.log_density(poi_values, model.data[None])[0]

    # A known factor of the density must be in the first variable.
    poi_index = model.layout.poi_index
    order = (1, 0) if y_index == poi_index else (0, 1)
    contours = find_contours_from_draws(
        f"Bayes ({prior.label})",
        draws[:, order],
        bounds[list(order)],
        compute_log_prior if poi_index in indices else None,
        levels,
    )
    return [reorder_axes(contour, order) for contour in contours]


def find_contours_from_draws(
    method: str, draws: Floats, bounds: Floats, log_factor: LogFactor | None, levels: list[float]
) -> list[Contour]:
    """Find highest-density regions: a fitted density gives the shape, and the draws the mass.

    Parameters
    ----------
    method : str
        The label of the contours.
    draws, bounds, log_factor
        As for `DrawDensity`.
    levels : list of float
        The fractions of the draws that the regions contain.

    Returns
    -------
    list of Contour
        One for each level.
    """
    density = DrawDensity(draws, bounds, log_factor)
    thresholds = np.quantile(density.draw_log_densities, 1 - np.array(levels))
    axes = [
        AxisRange(*axis_bounds, *np.quantile(values, [0.002, 0.998]))
        for axis_bounds, values in zip(bounds, draws.T, strict=True)
    ]
    # The density may be infinite on a bound, so a high quantile stands for its maximum.
    depth = np.quantile(density.draw_log_densities, 0.99) - thresholds.min() + 1
    grid = tabulate_function(density.compute_log_density, axes[0], axes[1], depth, _DRAW_GRID_SHAPE)
    outlines = [_trace_outline(grid, threshold, axes) for threshold in thresholds.tolist()]
    test_points = [_select_test_points(rings, grid, bounds[1]) for rings, _ in outlines]
    # The jackknife refits run once, for the test points of all levels together.
    split_indices = np.cumsum([len(points) for points in test_points])[:-1]
    fit_errors = np.split(density.compute_level_errors(np.concatenate(test_points)), split_indices)

    contours = []
    for index, level in enumerate(levels):
        # The straight segments of an outline deviate from the true contour of the density.
        grid_errors = density.compute_levels(test_points[index]) - level
        binomial_error = math.sqrt(level * (1 - level) / len(draws))
        errors = np.append(np.hypot(fit_errors[index], grid_errors), binomial_error)
        error = float(np.quantile(errors, _ERROR_QUANTILE))
        contours.append(Contour(method, level, *outlines[index], error, "draws"))
    return contours
