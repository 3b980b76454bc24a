"""A grid search over parameters, such as a mass or a frequency, that give a likelihood many modes.

Which mode is highest changes with the data and with the POI, so every fit examines all of them.
`ModeGrid` covers the ranges of those parameters with several points for each mode, and
`find_mode_starts` selects the grid points from which fits start.

A *mode* is a local maximum of ln L. The *searched* parameters are those that the grid covers, which
`mode_counts.find_mode_grid` selects. A *row* is one fit of a batch.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayesnuis.graph.backends.program import NO_ROWS
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.numerics.arrays import Bools, Floats, Ints
from bayesnuis.numerics.linalg import invert_scaled_hessian

MAX_FEW_MODES = 3  # up to this many modes along a parameter, `multistart` finds them all
_GRID_POINTS_PER_MODE = 8
_MIN_GRID_SIZE = 32
_MAX_GRID_SIZE = 1024
# Relative to the nearest point. At the end of a range the second nearest is two steps away, and
# is not a neighbor.
_MAX_NEIGHBOR_DISTANCE = 1.9
# Each row gets fits from this many modes. A small batch, such as the observed data, gets more.
_STARTS_PER_ROW = 3
_STARTS_PER_ROW_IN_SMALL_BATCH = 48
_MAX_SMALL_BATCH_ROWS = 8
_MAX_BATCH_FLOATS = 2**18
_REGULARIZATION = 1e-6  # of a Hessian with a unit diagonal; limits a step in a flat direction


@dataclass(frozen=True)
class ModeGrid:
    """A grid over the parameters along which the likelihood has several modes.

    Attributes
    ----------
    mode_counts : ndarray of int, shape (parameter_count,)
        The number of modes that fit into each parameter's range; 0 if it is not searched.
    low, high : ndarray, shape (parameter_count,)
        The ends of each range.
    nuisance_indices : slice
        The columns of the nuisance parameters; by default all.
    """

    mode_counts: Ints
    low: Floats
    high: Floats
    nuisance_indices: slice = slice(None)

    @property
    def searched_mask(self) -> Bools:
        """The mask of the parameters that the grid covers."""
        return self.mode_counts > 0

    @property
    def dominant_nuisance_index(self) -> int | None:
        """The index of the nuisance parameter with the most modes.

        It is None if two or more nuisance parameters have more than `MAX_FEW_MODES`.
        """
        indices = np.arange(len(self.mode_counts))[self.nuisance_indices]
        nuisance_counts = self.mode_counts[indices]
        if (nuisance_counts > MAX_FEW_MODES).sum() > 1:
            return None
        return int(indices[nuisance_counts.argmax()])

    def _build_unit_points(self, min_point_count: int = _MIN_GRID_SIZE) -> Floats:
        """Fill the unit box: evenly in one dimension, and with a Halton sequence in several."""
        searched_counts = self.mode_counts[self.searched_mask]
        ideal_count = np.prod(_GRID_POINTS_PER_MODE * searched_counts.astype(float))
        point_count = int(min(max(ideal_count, min_point_count), _MAX_GRID_SIZE))
        if len(searched_counts) == 1:
            return np.linspace(0, 1, point_count)[:, None]
        from scipy.stats import qmc

        return qmc.Halton(len(searched_counts), rng=0).random(point_count)

    def build_values(self, min_point_count: int = _MIN_GRID_SIZE) -> Floats:
        """Build values of the searched parameters that fill their ranges, several for each mode.

        Parameters
        ----------
        min_point_count : int, default 32
            The minimum number of points. There are never more than 1024.

        Returns
        -------
        ndarray, shape (point_count, searched_count)
            One row for each grid point, with a column for each parameter in `searched_mask`.
        """
        low, high = self.low[self.searched_mask], self.high[self.searched_mask]
        return np.minimum(low + (high - low) * self._build_unit_points(min_point_count), high)

    @cached_property
    def values(self) -> Floats:
        """The default result of `build_values`, shape (point_count, searched_count)."""
        return self.build_values()

    @cached_property
    def neighbor_indices(self) -> Ints:
        """For each row of `values`, its own index and those of its neighbors.

        The shape is (point_count, 2 × searched_count + 1). A row with fewer neighbors is padded
        with its own index.
        """
        # Distances are in units of the spacing of the modes along each parameter.
        positions = self._build_unit_points() * self.mode_counts[self.searched_mask]
        distances = np.linalg.norm(positions[:, None] - positions, axis=2)
        nearest = np.argsort(distances, axis=1, kind="stable")[:, : 2 * positions.shape[1] + 1]
        nearest_distances = np.take_along_axis(distances, nearest, axis=1)
        # Column 0 is the point itself, and column 1 is the nearest other point.
        is_neighbor = nearest_distances <= _MAX_NEIGHBOR_DISTANCE * nearest_distances[:, 1:2]
        return np.where(is_neighbor, nearest, nearest[:, :1])


def find_mode_starts(
    likelihood: Likelihood, mode_grid: ModeGrid, data: Floats, points: Floats, fixed_mask: Bools
) -> tuple[Floats, Ints]:
    """Find start points at the highest local maxima on ``mode_grid``, for each of ``points``.

    At each grid point the other parameters take one Newton step from ``points``, with a Hessian
    that all rows share. That approximates the profile likelihood on the grid.

    Parameters
    ----------
    likelihood : Likelihood
    mode_grid : ModeGrid
        The grid to search.
    data : ndarray, shape (row_count, column_count) or (1, column_count)
        The data of each row, or one row for all.
    points : ndarray, shape (row_count, parameter_count)
        The current fit of each row.
    fixed_mask : ndarray of bool, shape (parameter_count,)
        The parameters that keep their values in ``points``.

    Returns
    -------
    starts : ndarray, shape (start_count, parameter_count)
        The start points, with up to 3 for each row, or 48 in a small batch.
    row_indices : ndarray of int, shape (start_count,)
        The row of ``points`` for each start.
    """
    # Compute the shared inverse Hessians: one for each grid point, at the median of the fits.
    scanned_mask = mode_grid.searched_mask & ~fixed_mask
    grid_values = mode_grid.values[:, scanned_mask[mode_grid.searched_mask]]
    typical_points = np.tile(np.median(points, axis=0), (len(grid_values), 1))
    typical_points[:, scanned_mask] = grid_values
    covariances = _compute_covariances(
        likelihood, typical_points, data.mean(axis=0), ~(fixed_mask | scanned_mask)
    )

    is_small_batch = len(points) <= _MAX_SMALL_BATCH_ROWS
    starts_per_row = _STARTS_PER_ROW_IN_SMALL_BATCH if is_small_batch else _STARTS_PER_ROW
    starts_per_row = min(starts_per_row, len(grid_values))
    starts = np.empty((starts_per_row, *points.shape))
    is_valid = np.empty((starts_per_row, len(points)), dtype=bool)
    batch_size = max(_MAX_BATCH_FLOATS // typical_points.size, 1)
    for first_row in range(0, len(points), batch_size):
        rows = slice(first_row, first_row + batch_size)
        # The axes are (grid point, row, parameter).
        trial_points = np.tile(points[rows], (len(grid_values), 1, 1))
        trial_points[..., scanned_mask] = grid_values[:, None]
        trial_points, values = _take_newton_step(
            likelihood, trial_points, data[rows] if len(data) > 1 else data, covariances, fixed_mask
        )
        # A grid point is a mode if no neighbor is higher. Select the highest ones of each row;
        # `is_valid` excludes the surplus where a row has too few.
        is_mode = (values >= values[mode_grid.neighbor_indices].max(axis=1)) & (values > -np.inf)
        ranking = np.argsort(np.where(is_mode, -values, np.inf), axis=0, kind="stable")
        selection = (ranking[:starts_per_row], np.arange(values.shape[1]))
        starts[:, rows] = trial_points[selection]
        is_valid[:, rows] = is_mode[selection]
    return starts[is_valid], is_valid.nonzero()[1]


def _take_newton_step(
    likelihood: Likelihood, points: Floats, data: Floats, covariances: Floats, fixed_mask: Bools
) -> tuple[Floats, Floats]:
    """Return ``points`` after one Newton step, where that raises ln L, and ln L at the result.

    ``points`` has shape (grid_size, row_count, parameter_count), and there is one of
    ``covariances`` for each grid point.
    """
    grid_size, _, parameter_count = points.shape
    data_rows = np.tile(np.arange(len(data)), grid_size) if len(data) > 1 else NO_ROWS
    outputs = likelihood.gradient_program(points.reshape(-1, parameter_count), data, data_rows)
    outputs = outputs.reshape(grid_size, -1, parameter_count + 1)
    # `fmax` converts NaN to −∞.
    old_values = np.fmax(outputs[..., 0], -np.inf)
    gradients = np.nan_to_num(outputs[..., 1:], posinf=0.0, neginf=0.0)

    # The Newton step: (grid, row, parameter) @ (grid, parameter, parameter).
    new_points = points + gradients @ covariances
    if likelihood.layout.has_poi:
        _constrain_poi_to_bounds(likelihood, new_points, covariances)
    new_points = np.where(fixed_mask, points, new_points.clip(likelihood.lower, likelihood.upper))
    new_values = likelihood.compute_log_likelihood(
        new_points.reshape(-1, parameter_count), data, data_rows
    )
    new_values = new_values.reshape(grid_size, -1)

    is_better = (new_values > old_values)[..., None]
    return np.where(is_better, new_points, points), np.fmax(old_values, new_values)


def _constrain_poi_to_bounds(likelihood: Likelihood, points: Floats, covariances: Floats) -> None:
    """Move ``points`` back to the POI's bounds, in place, along the correlations with the POI."""
    poi_index = likelihood.layout.poi_index
    poi_rows = covariances[:, poi_index]
    with np.errstate(invalid="ignore"):
        # cov(POI, x) / var(POI) is the change in the best x for a unit change in the POI.
        regression_coefficients = np.nan_to_num(poi_rows / poi_rows[:, [poi_index]])
    poi_values = points[..., poi_index]
    excess = poi_values - poi_values.clip(likelihood.lower[poi_index], likelihood.upper[poi_index])
    points -= excess[..., None] * regression_coefficients[:, None]


def _compute_covariances(
    likelihood: Likelihood, points: Floats, data: Floats, free_mask: Bools
) -> Floats:
    """Return the inverse Hessian in the free parameters at each point, made positive definite."""
    _, hessians = likelihood.hessian_program.evaluate_with_jacobian(points, data)
    hessians = np.nan_to_num(hessians[:, free_mask][:, :, free_mask], posinf=0.0, neginf=0.0)
    inverses = invert_scaled_hessian(-hessians, _REGULARIZATION)
    covariances = np.zeros((len(points), len(free_mask), len(free_mask)))
    covariances[:, np.outer(free_mask, free_mask)] = inverses.reshape(len(points), -1)
    return covariances
