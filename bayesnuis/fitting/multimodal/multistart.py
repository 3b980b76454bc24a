"""Repeats fits from several values of each parameter that enters the likelihood non-linearly.

The start values lie between and beyond the turning points of the expected data, so each range in
which the expectation is monotonic has at least one.

A *turning point* is a value of the parameter at which an argument of a distribution, such as a
Poisson rate, changes between rising and falling. For the rate 5 + (c − 1)², it is c = 1, and starts
on both sides of it find both maxima. A *slice* is ln L along one parameter, with the others fixed.
A parameter is *measured* if an auxiliary observation constrains it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import batched

import numpy as np

from bayesnuis.fitting.fit import (
    MIN_SHARED_HESSIAN_FITS,
    build_slice_points,
    compute_likelihood_slice,
    find_default_start,
    maximize_likelihood,
)
from bayesnuis.fitting.local_curvature import has_expensive_hessian
from bayesnuis.fitting.multimodal.mode_counts import compute_constrained_ranges
from bayesnuis.fitting.problem import ReplacementTolerance, select_batch_rows, update_best_fits
from bayesnuis.graph import expression as ex
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.likelihood.nonlinearity import get_variable_arguments
from bayesnuis.numerics.arrays import Bools, Floats, Ints
from bayesnuis.numerics.optimize.newton import Maxima
from bayesnuis.numerics.optimize.peak import compute_half_width

# A clearly higher fit that did not converge also replaces a converged one, since it shows that
# the latter is not the global maximum.
MULTISTART_TOLERANCE = ReplacementTolerance(converged=1e-9, recovered=-1e-4, failed=1e-3)

# Distances from 0, each bound and the reference value at which turning points are sought.
_SCAN_OFFSETS = np.geomspace(1e-12, 1e12, 24 * 8 + 1)
_UNIFORM_SCAN_SIZE = 65  # further points across a finite range
_ROUNDING_TOLERANCE = 1e-10  # a smaller relative change in an argument has no reliable sign
_MIN_LOG_LIKELIHOOD = -1e300  # replaces −∞, so that differences are defined
_MIN_COLUMN_NORM = 1e-300  # avoids 0/0 for an argument that is always 0
_CONSTRAINT_SIGMAS = 5.0  # a maximum further from a measurement is not the global one

# Distances of starts beyond the outermost turning points, in units of `ParameterStarts.scale`.
_OUTER_OFFSETS = np.array([0.4, 3.0])
_DENSE_OUTER_OFFSETS = np.logspace(-3, 5, 9, base=2.0, dtype=np.float64)
_SINGULAR_START_OFFSETS = np.array([-0.03, -1e-4, 1e-4, 0.03])  # from a singular value
_SINGULAR_CHECK_OFFSETS = (-1e-9, 1e-9)  # where ln L must not exceed that at a singular value
# The number of starts between the turning points of one parameter.
_MAX_INNER_STARTS = 5
_MAX_DENSE_INNER_STARTS = 32
# The number of random starts that vary all parameters at once.
_JOINT_STARTS_PER_PARAMETER = 12
_MAX_JOINT_STARTS = 64
_DENSE_JOINT_STARTS = 192
# With more measured parameters than this, as with third moments, only the observed data get
# starts in them, and toys start from the maxima of the observed data.
_MAX_MEASURED_PARAMETERS = 3
_MAX_ROUNDS = 3  # of restarts from an improved fit
_MIN_ROUND_GAIN = 1e-6  # in ln L; a fit that gains less gets no further round
_MAX_BATCH_ROWS = 4096


@dataclass(frozen=True)
class ParameterStarts:
    """The start values of one parameter.

    Attributes
    ----------
    index : int
        The index of the parameter.
    values : ndarray
        The few start values that every fit uses.
    dense_values : ndarray
        The many start values for the observed data.
    singular_values : ndarray
        The values at which a derivative is not finite, as for √mu at 0. Newton's method cannot
        converge there, so the parameter is fixed at each instead.
    scale : float
        A typical distance between the features of the likelihood along the parameter.
    """

    index: int
    values: Floats
    dense_values: Floats
    singular_values: Floats
    scale: float


class Multistart:
    """The start values of a likelihood's non-linear parameters, and the fits from them.

    Parameters
    ----------
    likelihood : Likelihood
    data : ndarray, shape (column_count,)
        The observed data.
    reference_point : ndarray, shape (parameter_count,)
        A point at which the likelihood of ``data`` is finite. Each parameter is scanned from it.
    nonlinear_mask : ndarray of bool, shape (parameter_count,)
        The parameters to examine.

    Attributes
    ----------
    all_starts : list of ParameterStarts
        One for each parameter whose non-linearity may cause a second maximum.
    per_fit_starts : list of ParameterStarts
        Those of ``all_starts`` that every fit uses, and not only that of the observed data.
    """

    def __init__(
        self, likelihood: Likelihood, data: Floats, reference_point: Floats, nonlinear_mask: Bools
    ) -> None:
        self.likelihood = likelihood
        self._data = data
        self._reference_point = reference_point
        self._nuisance_mask = likelihood.layout.nuisance_mask
        candidates = map(self._build_parameter_starts, np.flatnonzero(nonlinear_mask).tolist())
        self.all_starts = [starts for starts in candidates if starts is not None]
        unmeasured_starts = [
            starts for starts in self.all_starts if not self._is_measured_nuisance(starts.index)
        ]
        measured_count = len(self.all_starts) - len(unmeasured_starts)
        has_many_measured = measured_count > _MAX_MEASURED_PARAMETERS
        self.per_fit_starts = unmeasured_starts if has_many_measured else self.all_starts

    # Choosing the start values

    def _is_measured_nuisance(self, index: int) -> bool:
        """Return whether the parameter ``index`` is a nuisance parameter with a measured value."""
        is_measured = self.likelihood.parameters[index].measured is not None
        return is_measured and bool(self._nuisance_mask[index])

    def _get_range(self, index: int) -> tuple[float, float]:
        """Return the parameter's bounds, narrowed to `_CONSTRAINT_SIGMAS` if it is measured."""
        likelihood = self.likelihood

        def compute_ranges() -> tuple[Floats, Floats]:
            start = find_default_start(likelihood, likelihood.observed)
            return compute_constrained_ranges(likelihood, start, _CONSTRAINT_SIGMAS)

        low, high = likelihood.lower, likelihood.upper
        if self._is_measured_nuisance(index):
            low, high = likelihood.get_cached("constrained ranges", compute_ranges)
        return float(low[index]), float(high[index])

    def _evaluate_arguments(self, index: int, values: Floats) -> Floats:
        """Return a row of all variable arguments for each of ``values`` of one parameter."""
        likelihood = self.likelihood
        program = likelihood.get_program(
            "variable arguments", lambda: ex.concat(get_variable_arguments(likelihood))
        )
        return program(build_slice_points(self._reference_point, index, values), self._data)

    def _find_special_values(
        self, index: int, grid: Floats, low: float, high: float
    ) -> tuple[Floats, Floats]:
        """Return the turning points of one parameter on ``grid``, and its singular values."""
        arguments = self._evaluate_arguments(index, grid)
        # Where the parameter is unbounded, 0 may still be the edge of a square root's domain.
        edges = np.unique([x for x in (low, 0.0, high) if low <= x <= high and math.isfinite(x)])
        outputs, hessians = self.likelihood.hessian_program.evaluate_with_jacobian(
            build_slice_points(self._reference_point, index, edges), self._data
        )
        is_possible = np.isfinite(outputs[:, 0])
        derivatives = outputs[:, 1 + index]
        is_smooth = np.isfinite(derivatives) & np.isfinite(hessians[:, index, index])
        singular_values = edges[is_possible & ~is_smooth]

        # A fit stops at a bound where the gradient is 0, as for κ² at 0, even if it is a minimum.
        has_effect = bool((arguments != arguments[0]).any())
        stationary_edges = edges[is_possible & (derivatives == 0) & has_effect]
        turning_points = np.union1d(grid[_find_turning_rows(arguments)], stationary_edges)
        return turning_points, singular_values

    def _build_parameter_starts(self, index: int) -> ParameterStarts | None:
        """Return the starts of one parameter; None if it cannot cause a second maximum."""
        low, high = self._get_range(index)
        grid = _build_scan_grid(low, high, float(self._reference_point[index]))
        turning_points, singular_values = self._find_special_values(index, grid, low, high)
        is_monotonic = not (len(turning_points) or len(singular_values))
        if is_monotonic and self._nuisance_mask[index]:
            return None

        evaluate_slice = partial(
            compute_likelihood_slice, self.likelihood, self._reference_point, self._data, index
        )
        # The *knots* are the turning points and the peak of the slice. They set the scale.
        log_values = np.fmax(evaluate_slice(grid), -np.inf)
        peak = float(grid[log_values.argmax()])
        knots = np.unique([*turning_points, peak])
        width = compute_half_width(evaluate_slice, low, high, peak, float(log_values.max()))
        scale = float(np.fmax(width, np.median(np.abs(knots - peak)))) or abs(peak) or 1.0

        def build_start_values(max_inner_count: int, outer_offsets: Floats) -> Floats:
            # Starts lie between adjacent knots (evenly thinned to `max_inner_count`), beyond the
            # outermost knots, and on both sides of each singular value.
            midpoints = (knots[1:] + knots[:-1]) / 2
            positions = np.linspace(0, len(midpoints) - 1, min(max_inner_count, len(midpoints)))
            groups = [
                midpoints[positions.round().astype(int)],
                knots[0] - scale * outer_offsets,
                knots[-1] + scale * outer_offsets,
                np.add.outer(singular_values, scale * _SINGULAR_START_OFFSETS).ravel(),
            ]
            return np.unique(np.clip(np.concatenate(groups), low, high))

        # The extrema of the slice cover ranges that negative rates separate from all other starts.
        finite_log_values = np.maximum(log_values, _MIN_LOG_LIKELIHOOD)
        slice_extrema = grid[_find_turning_rows(finite_log_values[:, None])]
        dense_values = np.union1d(
            build_start_values(_MAX_DENSE_INNER_STARTS, _DENSE_OUTER_OFFSETS),
            slice_extrema[:_MAX_DENSE_INNER_STARTS],
        )
        if is_monotonic and _is_straight_line(self._evaluate_arguments(index, dense_values)):
            return None  # a change of variable, such as a lifetime for a decay rate
        values = build_start_values(_MAX_INNER_STARTS, _OUTER_OFFSETS)
        return ParameterStarts(
            index,
            np.setdiff1d(values, singular_values),
            np.setdiff1d(dense_values, singular_values),
            singular_values,
            scale,
        )

    # The observed data

    def draw_starts(self, point: Floats, start_count: int, rng: np.random.Generator) -> Floats:
        """Draw random starts, as a `branches.StartSampler`.

        Parameters
        ----------
        point : ndarray, shape (parameter_count,)
            The values of the parameters that are not in `per_fit_starts`.
        start_count : int
            The number of starts.
        rng : numpy.random.Generator

        Returns
        -------
        ndarray, shape (start_count, parameter_count)
            Copies of ``point``, with each parameter of `per_fit_starts` at one of its
            ``dense_values``.
        """
        points = np.tile(point, (start_count, 1))
        for starts in self.per_fit_starts:
            points[:, starts.index] = rng.choice(starts.dense_values, start_count)
        return points

    def build_dense_starts(self, point: Floats) -> Floats:
        """Build the start points for the observed data.

        Parameters
        ----------
        point : ndarray, shape (parameter_count,)
            The values of the parameters that a start does not change.

        Returns
        -------
        ndarray, shape (start_count, parameter_count)
            Copies of ``point`` in which one parameter is changed, or all of `per_fit_starts` are.
        """
        per_fit_indices = {starts.index for starts in self.per_fit_starts}
        blocks = []
        for starts in self.all_starts:
            if starts.index in per_fit_indices:
                values = starts.dense_values
            else:
                values = starts.values[[0, -1]]
            blocks.append(build_slice_points(point, starts.index, values))
        if len(self.per_fit_starts) > 1:
            blocks.append(self.draw_starts(point, _DENSE_JOINT_STARTS, np.random.default_rng(0)))
        return np.vstack(blocks)

    def fit_singular_values(self, point: Floats) -> Iterator[Maxima]:
        """Fit the observed data with a parameter fixed at each of its singular values.

        Parameters
        ----------
        point : ndarray, shape (parameter_count,)
            The start values of the other parameters.

        Yields
        ------
        Maxima
            Each single fit that is also a local maximum in the fixed parameter.
        """
        likelihood = self.likelihood
        for starts in self.all_starts:
            fixed_mask = np.arange(len(point)) == starts.index
            offsets = np.outer(_SINGULAR_CHECK_OFFSETS, fixed_mask) * starts.scale
            for value in starts.singular_values:
                start_points = [
                    np.where(fixed_mask, value, origin) for origin in (point, self._reference_point)
                ]
                fits = maximize_likelihood(likelihood, self._data, start_points, fixed_mask)
                neighbors = np.clip(fits.point + offsets, likelihood.lower, likelihood.upper)
                if not (
                    likelihood.compute_log_likelihood(neighbors, self._data) > fits.value
                ).any():
                    yield fits

    # Any data

    def improve_fits(self, fits: Maxima, data: Floats, fixed_mask: Bools, tolerance: float) -> None:
        """Replace each fit, in place, by the highest maximum that any start leads to.

        Parameters
        ----------
        fits : Maxima
            The local fits to improve.
        data, fixed_mask, tolerance
            Those of ``fits``, as in `FitProblem`.
        """
        fixed_mask = np.atleast_2d(fixed_mask | self.likelihood.fixed_mask)
        free_starts = [
            starts for starts in self.per_fit_starts if not fixed_mask[:, starts.index].all()
        ]
        refit_rows = partial(self._refit_rows, fits, data, fixed_mask, tolerance)
        all_rows = np.arange(len(fits.value))

        # Most starts vary one parameter, so with several, a fit that improves gets another round.
        round_count = _MAX_ROUNDS if len(free_starts) > 1 else len(free_starts)
        rows = all_rows
        for round_index in range(round_count):
            previous_values = fits.value.copy()
            origins = np.where(np.isfinite(fits.value)[:, None], fits.point, self._reference_point)
            overrides = self._list_overrides(free_starts, include_joint=round_index == 0)
            for group in batched(overrides, self._get_group_size(len(rows)), strict=False):
                refit_rows(rows, origins, np.array(group))
            rows = np.flatnonzero(fits.value > previous_values + _MIN_ROUND_GAIN)
            if not len(rows):
                break

        # Finally, fit with each parameter fixed at each of its singular values.
        for starts in free_starts:
            singular_mask = np.arange(fixed_mask.shape[1]) == starts.index
            for value in starts.singular_values:
                override = np.where(singular_mask, value, np.nan)
                refit_rows(all_rows, fits.point, override[None], singular_mask)

    def _get_group_size(self, row_count: int) -> int:
        """Return how many overrides of ``row_count`` fits go into one batch."""
        if has_expensive_hessian(self.likelihood) and row_count >= MIN_SHARED_HESSIAN_FITS:
            return 1  # the batch shares one Hessian, which suits only one start value
        return max(_MAX_BATCH_ROWS // max(row_count, 1), 1)

    def _list_overrides(
        self, free_starts: list[ParameterStarts], include_joint: bool
    ) -> list[Floats]:
        """List *overrides*: points with start values for some parameters, and NaN elsewhere."""
        indices = np.arange(len(self._reference_point))
        overrides = [
            np.where(indices == starts.index, value, np.nan)
            for starts in free_starts
            for value in starts.values
        ]
        if include_joint and len(free_starts) > 1:
            rng = np.random.default_rng(0)
            joint_count = min(_JOINT_STARTS_PER_PARAMETER * len(free_starts), _MAX_JOINT_STARTS)
            joint_overrides = np.full((joint_count, len(indices)), np.nan)
            for starts in free_starts:
                # Each value occurs about equally often, in an independent order per parameter.
                repeated_values = np.resize(starts.values, joint_count)
                joint_overrides[:, starts.index] = rng.permutation(repeated_values)
            overrides += list(joint_overrides)
        return overrides

    def _refit_rows(
        self,
        fits: Maxima,
        data: Floats,
        fixed_mask: Bools,
        tolerance: float,
        rows: Ints,
        origins: Floats,
        overrides: Floats,
        singular_mask: Bools | bool = False,
    ) -> None:
        """Fit each of ``rows`` from its origin with each of ``overrides``, and store any gain.

        The parameters in ``singular_mask`` are fixed at their overrides.
        """
        # One fit for each pair (override, row), with the row varying fastest.
        repeated_overrides = np.repeat(overrides, len(rows), axis=0)
        rows = np.tile(rows, len(overrides))
        fixed_mask = select_batch_rows(fixed_mask, rows)
        starts = np.where(np.isnan(repeated_overrides), origins[rows], repeated_overrides)
        starts = np.where(fixed_mask, fits.point[rows], starts)
        candidates = maximize_likelihood(
            self.likelihood,
            select_batch_rows(data, rows),
            [starts],
            fixed_mask | singular_mask,
            tolerance=tolerance,
            retry=False,
        )
        update_best_fits(fits, rows, candidates, tolerance=MULTISTART_TOLERANCE)


def _build_scan_grid(low: float, high: float, reference_value: float) -> Floats:
    """Return sorted values in [low, high], at every scale around 0, the ends and the reference."""
    origins = [x for x in (low, high, 0.0, reference_value) if math.isfinite(x)]
    values = np.add.outer(origins, [*-_SCAN_OFFSETS, 0.0, *_SCAN_OFFSETS]).ravel()
    if math.isfinite(high - low):
        values = np.append(values, np.linspace(low, high, _UNIFORM_SCAN_SIZE))
    return np.unique(values[(values >= low) & (values <= high)])


def _find_turning_rows(values: Floats) -> Ints:
    """Return the rows at which any column of ``values`` changes between rising and falling."""
    with np.errstate(invalid="ignore", over="ignore"):
        differences = np.diff(values, axis=0)
        is_significant = np.abs(differences) > _ROUNDING_TOLERANCE * np.abs(values[1:])
    # List the significant differences column by column, and compare the signs of successive ones.
    columns, rows = np.nonzero(is_significant.T)
    is_rising = differences[rows, columns] > 0
    is_turn = (columns[1:] == columns[:-1]) & (is_rising[1:] != is_rising[:-1])
    # A turn lies midway between the end of one significant difference and the start of the next.
    return np.unique((rows[:-1] + 1 + rows[1:])[is_turn] // 2)


def _is_straight_line(points: Floats) -> bool:
    """Return whether the finite rows of ``points`` are at least three, and collinear."""
    points = points[np.isfinite(points).all(axis=1)]
    if len(points) < 3:
        return False
    offsets = (points[1:] - points[0]) / np.maximum(np.abs(points).max(axis=0), _MIN_COLUMN_NORM)
    return bool(np.linalg.matrix_rank(offsets, tol=_ROUNDING_TOLERANCE) < 2)
