"""Finds the modes of the observed data, and improves local fits of any data with other starts.

Each of the searches in this package is used only if the likelihood's graph calls for it, so a
likelihood with one mode costs one local fit.

A *mode* is a local maximum of ln L. The searches, each described in its module, are:

- `multistart`: further start values for the parameters that enter non-linearly
- `mode_search`: a *mode grid* over the parameters that have many modes
- `branches`: the *branches*, which are the separate modes at fixed values of the POI
- `singular_boundaries`: the modes at a *singular boundary*, where a rate is 0/0

The *slower strategies* are those that `fit.maximize_likelihood` tries with ``retry=True``.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from bayesnuis.errors import ConvergenceError
from bayesnuis.fitting.fit import find_default_start, maximize_likelihood
from bayesnuis.fitting.local_curvature import (
    STRICT_BFGS_TOLERANCE,
    LocalCurvature,
    has_expensive_hessian,
)
from bayesnuis.fitting.multimodal.branches import (
    ProfileBranches,
    StartSampler,
    build_pull_sampler,
    find_asymmetric_parameters,
    search_branches,
    select_distinct_modes,
)
from bayesnuis.fitting.multimodal.mode_counts import find_mode_grid
from bayesnuis.fitting.multimodal.mode_search import MAX_FEW_MODES, ModeGrid, find_mode_starts
from bayesnuis.fitting.multimodal.multistart import MULTISTART_TOLERANCE, Multistart
from bayesnuis.fitting.multimodal.singular_boundaries import (
    find_singular_boundary_parameters,
    search_singular_boundaries,
)
from bayesnuis.fitting.parameter_scales import estimate_parameter_scales
from bayesnuis.fitting.problem import (
    CONVERGENCE_BONUS,
    DEFAULT_TOLERANCE,
    FitProblem,
    ReplacementTolerance,
    concatenate_fits,
    select_batch_rows,
    update_best_fits,
)
from bayesnuis.fitting.strategies import maximize_with_bfgs
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.likelihood.nonlinearity import find_nonlinear_parameters
from bayesnuis.numerics.arrays import Bools, Floats, Ints
from bayesnuis.numerics.optimize.newton import Maxima

_GLOBAL_START_COUNT = 48  # starts of one round of free fits to the observed data
_MAX_DISPERSION = 1e3  # of a random start, in units of each parameter's scale
_SIGN_FLIP_PROBABILITY = 0.3  # for a random start of a parameter that may be negative
# Branches are sought from random starts only if those have found at most this many modes.
_MAX_MODES_FOR_BRANCH_SEARCH = 2
# A fit of other data is repeated from this many modes of the observed data; from fewer if the
# branches provide starts too.
_MAX_MODE_STARTS = 8
_MAX_MODE_STARTS_WITH_BRANCHES = 2
_ANY_GAIN = ReplacementTolerance(converged=0.0, recovered=0.0)
_SNAP_TOLERANCE = 1e-12  # the loss in ln L that setting the POI to 0 may cause
# The typical point of a search of singular boundaries has each parameter of a ratio at no less
# than this fraction of its start, and the POI raised by this many small signals.
_MIN_TYPICAL_FRACTION = 0.05
_TYPICAL_SIGNAL_MULTIPLE = 3


class GlobalSearchResult(NamedTuple):
    """The maxima of the likelihood of the observed data.

    Attributes
    ----------
    modes : Maxima
        The distinct local maxima, highest first.
    local_curvature : LocalCurvature
        The quadratic approximation around the highest.
    branches : ProfileBranches or None
        The local maxima at fixed values of the POI, if there is more than one at any value.
    """

    modes: Maxima
    local_curvature: LocalCurvature
    branches: ProfileBranches | None


class GlobalSearch:
    """The searches for other maxima that one likelihood needs. Each is set up on first use.

    Parameters
    ----------
    likelihood : Likelihood
    data : ndarray, shape (column_count,)
        The observed data.

    Attributes
    ----------
    initial_guess : ndarray, shape (parameter_count,), or None
        The point from which the best fit is sought first, in place of `start`.
    """

    def __init__(self, likelihood: Likelihood, data: Floats) -> None:
        self.likelihood = likelihood
        self.data = data
        self.initial_guess: Floats | None = None
        self._layout = likelihood.layout

    # The searches that the likelihood needs

    @cached_property
    def start(self) -> Floats:
        """The default start point of fits, shape (parameter_count,). It may be assigned."""
        return find_default_start(self.likelihood, self.data)

    @cached_property
    def mode_grid(self) -> ModeGrid | None:
        """The grid of the parameters whose full ranges every fit searches, if there are any."""
        return find_mode_grid(self.likelihood)

    @property
    def nuisance_mode_grid(self) -> ModeGrid | None:
        """`mode_grid`, if a nuisance parameter is among those that it searches."""
        grid = self.mode_grid
        if grid is not None and grid.searched_mask[self._layout.nuisance_indices].any():
            return grid
        return None

    @cached_property
    def _multistart(self) -> Multistart | None:
        """The starts in the non-linear parameters that have only a few modes, if there are any."""
        nonlinear_mask = find_nonlinear_parameters(self.likelihood)
        if self.mode_grid is not None:
            nonlinear_mask = nonlinear_mask & (self.mode_grid.mode_counts <= MAX_FEW_MODES)
        if not nonlinear_mask.any():
            return None
        multistart = Multistart(self.likelihood, self.data, self.start, nonlinear_mask)
        return multistart if multistart.all_starts else None

    @cached_property
    def _singular_boundary_mask(self) -> Bools:
        """The parameters that make a rate undefined when all of them are 0."""
        return find_singular_boundary_parameters(self.likelihood, self.start)

    @property
    def is_nonlinear(self) -> bool:
        """Whether every fit is repeated from several values of some non-linear parameter."""
        return self._multistart is not None and bool(self._multistart.per_fit_starts)

    @property
    def has_nonlinear_nuisances(self) -> bool:
        """Whether `is_nonlinear` holds for a nuisance parameter."""
        if self._multistart is None:
            return False
        nuisance_mask = self._layout.nuisance_mask
        return any(nuisance_mask[starts.index] for starts in self._multistart.per_fit_starts)

    @property
    def retries_failed_fits(self) -> bool:
        """Whether `improve_fits` applies the slower strategies, so that a local fit need not."""
        return bool(self._singular_boundary_mask.any()) or self.is_nonlinear

    @cached_property
    def _small_signal(self) -> float:
        """A POI value one scale above 0, or above a positive lower bound, and within the bounds."""
        poi_index = self._layout.poi_index
        low, high = self.likelihood.lower[poi_index], self.likelihood.upper[poi_index]
        width = estimate_parameter_scales(self.likelihood.hessian_program, self.start, self.data)[
            poi_index
        ]
        width = min(width, (high - low) / 4)
        return float(min(max(low, 0.0) + width, high - width))

    # The observed data

    @cached_property
    def result(self) -> GlobalSearchResult:
        """The maxima for the observed data. Raises `ConvergenceError` if there is none."""
        # Fit with a free POI: from the initial starts, at singular boundaries and from the grid.
        modes = self._find_initial_modes()
        if self._singular_boundary_mask.any():
            best_fit = modes.select_rows(np.arange(1))
            self._search_singular_boundaries(
                best_fit, modes.point[0], self.data, self.likelihood.fixed_mask, DEFAULT_TOLERANCE
            )
            if best_fit.converged[0] and best_fit.value[0] > modes.value[0]:
                modes = best_fit
        if self.mode_grid is not None:
            starts, _ = self._find_grid_starts(
                self.data[None], modes.point[:1], self.likelihood.fixed_mask
            )
            modes = self._add_modes(modes, starts)

        # Search for branches around the best fit. Free fits from them may reach a higher mode.
        curvature = self._build_local_curvature(modes)
        draw_starts = self._select_start_sampler(modes, curvature)
        if draw_starts is None:
            return GlobalSearchResult(modes, curvature, None)
        if self._layout.has_poi:
            branches = search_branches(curvature, draw_starts)
            if branches is None:
                return GlobalSearchResult(modes, curvature, None)
            starts = branches.get_highest_points(_GLOBAL_START_COUNT)
        else:  # there is no profile to follow, so the same starts go to free fits
            branches = None
            starts = draw_starts(curvature.point, _GLOBAL_START_COUNT, np.random.default_rng(0))
        modes = self._add_modes(modes, starts)
        return GlobalSearchResult(modes, self._build_local_curvature(modes), branches)

    def _find_initial_modes(self) -> Maxima:
        """Fit from the first guess, and from random and multistart points where they apply."""
        multistart = self._multistart
        guess = self.start if self.initial_guess is None else self.initial_guess
        starts = guess[None]
        if self.likelihood.may_be_multimodal:
            random_starts = self._draw_dispersed_starts(
                guess, _GLOBAL_START_COUNT, np.random.default_rng(0)
            )
            starts = np.vstack([starts, random_starts])
        if multistart is not None:
            starts = np.vstack([starts, multistart.build_dense_starts(starts[0])])
        modes = self._find_distinct_modes(starts)
        if multistart is not None and len(multistart.per_fit_starts) > 1:
            # Most starts vary one parameter, so they are worth repeating around a better point.
            modes = self._add_modes(modes, multistart.build_dense_starts(modes.point[0]))
        return modes

    def _build_local_curvature(self, modes: Maxima) -> LocalCurvature:
        """Return the quadratic approximation around the first of ``modes``."""
        return LocalCurvature(
            self.likelihood, self.data, modes.point[0], float(modes.value[0]), self.start
        )

    def _select_start_sampler(
        self, modes: Maxima, curvature: LocalCurvature
    ) -> StartSampler | None:
        """Return the source of starts for a search of branches, or None if none is needed."""
        if self.nuisance_mode_grid is not None:  # every fit searches the grid instead
            return None
        if self.has_nonlinear_nuisances:
            return self._build_combined_sampler(curvature)
        if not self.likelihood.may_be_multimodal:
            asymmetric_mask = find_asymmetric_parameters(curvature)
            return build_pull_sampler(curvature, asymmetric_mask) if asymmetric_mask.any() else None
        has_free_nuisances = not self.likelihood.fixed_mask[self._layout.nuisance_indices].all()
        if has_free_nuisances and len(modes.value) <= _MAX_MODES_FOR_BRANCH_SEARCH:
            return self._draw_dispersed_starts
        return None

    def _build_combined_sampler(self, curvature: LocalCurvature) -> StartSampler:
        """Return a sampler of both the non-linear parameters and the asymmetric systematics."""
        multistart = self._multistart
        assert multistart is not None
        asymmetric_mask = find_asymmetric_parameters(curvature)
        draw_pulls = build_pull_sampler(curvature, asymmetric_mask)

        def draw_starts(point: Floats, start_count: int, rng: np.random.Generator) -> Floats:
            starts = multistart.draw_starts(point, start_count, rng)
            return np.where(asymmetric_mask, draw_pulls(point, start_count, rng), starts)

        return draw_starts

    def _draw_dispersed_starts(
        self, point: Floats, start_count: int, rng: np.random.Generator
    ) -> Floats:
        """Draw starts from 1 to 1000 scales around `start`.

        In every second start, the parameters with finite ranges are uniform in them instead. This
        is a `StartSampler` that ignores ``point``.
        """
        lower, upper = self.likelihood.lower, self.likelihood.upper
        parameter_scales = estimate_parameter_scales(
            self.likelihood.hessian_program, self.start, self.data
        )
        shape = (start_count, len(parameter_scales))
        dispersions = np.geomspace(1, _MAX_DISPERSION, start_count)[:, None]
        offsets = dispersions * parameter_scales * rng.standard_normal(shape)
        is_flipped = (lower < 0) & (rng.random(shape) < _SIGN_FLIP_PROBABILITY)
        # The offsets grow geometrically from row to row, and some signs are flipped.
        starts = self.start * np.where(is_flipped, -1, 1) + offsets
        with np.errstate(invalid="ignore"):
            starts = np.where(starts < lower, 2 * lower - starts, starts)  # reflect at the bounds
            starts = np.where(starts > upper, 2 * upper - starts, starts)
            uniform_starts = lower + (upper - lower) * rng.random(shape)
        is_even_row = (np.arange(start_count) % 2 == 0)[:, None]
        is_uniform = (starts < lower) | (starts > upper) | is_even_row
        return np.where(is_uniform & np.isfinite(uniform_starts), uniform_starts, starts)

    def _add_modes(self, modes: Maxima, starts: Floats) -> Maxima:
        """Return the distinct modes that fits from ``modes`` and from ``starts`` reach."""
        return self._find_distinct_modes(np.vstack([modes.point, starts]))

    def _find_distinct_modes(self, starts: Floats) -> Maxima:
        """Fit the observed data from each start, and return the distinct modes, highest first.

        Only the first start, or with `_multistart` the highest fit, gets the slower strategies.
        """
        likelihood = self.likelihood
        multistart = self._multistart
        fixed_mask = np.zeros(len(likelihood.names), dtype=bool)
        first_start = starts[:1]
        # BFGS approaches the maximum first, so that Newton's method needs few Hessians.
        if has_expensive_hessian(likelihood):
            problem = FitProblem(
                likelihood,
                self.data[None],
                first_start,
                likelihood.fixed_mask[None],
                STRICT_BFGS_TOLERANCE,
            )
            first_start = maximize_with_bfgs(problem).point
        fits = maximize_likelihood(
            likelihood, self.data, [first_start, self.start], fixed_mask, retry=multistart is None
        )
        if len(starts) > 1:
            other_fits = maximize_likelihood(
                likelihood, self.data, [starts[1:]], fixed_mask, retry=False
            )
            fits = concatenate_fits([fits, other_fits])
        if multistart is not None:
            singular_fits = multistart.fit_singular_values(fits.point[fits.value.argmax()])
            fits = concatenate_fits([fits, *singular_fits])
            best_row = np.argmax(fits.value + CONVERGENCE_BONUS * fits.converged, keepdims=True)
            self._retry_failures(fits, best_row, self.data, fixed_mask, DEFAULT_TOLERANCE)

        # A failed fit that is clearly above every converged one shows that the maximum was missed.
        converged_values = fits.value[fits.converged]
        if (
            not len(converged_values)
            or converged_values.max() < fits.value.max() - CONVERGENCE_BONUS
        ):
            raise ConvergenceError(
                "the fit found no maximum of the likelihood. Check that the data are possible "
                "under the model and that they constrain every parameter, or bound those that "
                "they do not"
            )
        modes = select_distinct_modes(likelihood, self.data, fits)
        if self._layout.has_poi:
            self._snap_poi_to_zero(modes)
        return modes

    def _snap_poi_to_zero(self, modes: Maxima) -> None:
        """Set the POI to exactly 0 in each mode where that lowers ln L by at most 1e-12.

        A fit only approaches 0 if a rate vanishes there, or if it is a bound with a gradient of 0.
        """
        likelihood = self.likelihood
        poi_index = self._layout.poi_index
        if not likelihood.lower[poi_index] <= 0 <= likelihood.upper[poi_index]:
            return
        snapped_points = modes.point.copy()
        snapped_points[:, poi_index] = 0.0
        snapped_values = likelihood.compute_log_likelihood(snapped_points, self.data)
        min_values = modes.value - _SNAP_TOLERANCE
        is_accepted = snapped_values >= min_values
        if self.is_nonlinear:  # 0 may be a separate mode with the same ln L
            midpoints = (snapped_points + modes.point) / 2
            is_accepted &= likelihood.compute_log_likelihood(midpoints, self.data) >= min_values
        modes.point[is_accepted] = snapped_points[is_accepted]
        modes.value[is_accepted] = snapped_values[is_accepted]

    # Any data

    def improve_fits(
        self, fits: Maxima, data: Floats, start: Floats, fixed_mask: Bools, tolerance: float
    ) -> None:
        """Replace each local fit, in place, by the highest maximum that the searches find.

        Parameters
        ----------
        fits : Maxima
            The result of `maximize_likelihood`.
        data, start, fixed_mask, tolerance
            The data, first start, fixed parameters and tolerance of that call.
        """
        has_singular_boundary = self._singular_boundary_mask.any()
        if self._multistart is not None and self.is_nonlinear:
            self._multistart.improve_fits(fits, np.atleast_2d(data), fixed_mask, tolerance)
            if not has_singular_boundary:
                self._retry_failures(fits, np.arange(len(fits.value)), data, fixed_mask, tolerance)
        if has_singular_boundary:
            best_point = self.result.modes.point[0]
            self._search_singular_boundaries(fits, best_point, data, fixed_mask, tolerance)
        if self.mode_grid is not None:
            self._search_mode_grid(fits, np.atleast_2d(data), fixed_mask, tolerance)
            # The grid replaces the modes of the observed data, unless its only parameter is fixed.
            if self.nuisance_mode_grid or not fixed_mask[..., self._layout.poi_index].all():
                return
        # Repeat every fit from each mode of the observed data.
        for mode_start in self._list_mode_starts(start):
            starts = [np.where(fixed_mask, start, mode_start)]
            candidates = maximize_likelihood(
                self.likelihood, data, starts, fixed_mask, tolerance=tolerance, retry=False
            )
            update_best_fits(fits, slice(None), candidates, tolerance=_ANY_GAIN)

    def _list_mode_starts(self, start: Floats) -> list[Floats]:
        """List further starts: the observed modes, and the branches near the POI of ``start``."""
        modes, _, branches = self.result
        mode_points = list(modes.point) if len(modes.point) > 1 else []
        if branches is None:
            return mode_points[:_MAX_MODE_STARTS]
        poi_values = np.atleast_2d(start)[:, self._layout.poi_index]
        return [*mode_points[:_MAX_MODE_STARTS_WITH_BRANCHES], *branches.get_starts(poi_values)]

    def _retry_failures(
        self, fits: Maxima, rows: Ints, data: Floats, fixed_mask: Bools, tolerance: float
    ) -> None:
        """Repeat, with the slower strategies, the fits among ``rows`` that did not converge."""
        failed_rows = rows[~fits.converged[rows]]
        if not len(failed_rows):
            return
        candidates = maximize_likelihood(
            self.likelihood,
            select_batch_rows(data, failed_rows),
            [fits.point[failed_rows], self.start],
            select_batch_rows(fixed_mask, failed_rows),
            tolerance=tolerance,
        )
        update_best_fits(fits, failed_rows, candidates, tolerance=MULTISTART_TOLERANCE)

    def _search_singular_boundaries(
        self, fits: Maxima, best_point: Floats, data: Floats, fixed_mask: Bools, tolerance: float
    ) -> None:
        """Call `search_singular_boundaries`, with a typical point derived from ``best_point``."""
        singular_mask = self._singular_boundary_mask
        raised_point = np.maximum(best_point, _MIN_TYPICAL_FRACTION * self.start)
        typical_point = np.where(singular_mask, raised_point, best_point)
        if self._layout.has_poi:
            typical_point[self._layout.poi_index] += _TYPICAL_SIGNAL_MULTIPLE * self._small_signal
        fixed_mask = fixed_mask | self.likelihood.fixed_mask
        search_singular_boundaries(
            self.likelihood, singular_mask, typical_point, fits, data, fixed_mask, tolerance
        )

    def _search_mode_grid(
        self, fits: Maxima, data: Floats, fixed_mask: Bools, tolerance: float
    ) -> None:
        """Replace each fit, in place, by one from `mode_grid` that is higher."""
        assert self.mode_grid is not None
        fixed_masks = np.atleast_2d(fixed_mask | self.likelihood.fixed_mask)
        # `find_mode_starts` needs one mask for all fits.
        if len(fixed_masks) > 1 or not len(fits.value):
            return
        (fixed_mask,) = fixed_masks
        if fixed_mask[self.mode_grid.searched_mask].all():
            return
        is_poi_fixed = self._layout.has_poi and fixed_mask[self._layout.poi_index]
        if is_poi_fixed and self._is_flat_on_grid(fits.point, data):
            return
        starts, rows = self._find_grid_starts(data, fits.point, fixed_mask)
        row_data = select_batch_rows(data, rows)
        candidates = maximize_likelihood(
            self.likelihood, row_data, [starts], fixed_mask, tolerance=tolerance, retry=False
        )
        update_best_fits(fits, rows, candidates, tolerance=MULTISTART_TOLERANCE)

    def _is_flat_on_grid(self, points: Floats, data: Floats) -> bool:
        """Return whether ``points`` share one POI at which ln L is constant on `mode_grid`.

        That is so for the mass of a signal whose strength is 0.
        """
        assert self.mode_grid is not None
        grid_points = np.tile(points[0], (len(self.mode_grid.values), 1))
        grid_points[:, self.mode_grid.searched_mask] = self.mode_grid.values
        values = self.likelihood.compute_log_likelihood(grid_points, data[0])
        poi_values = points[:, self._layout.poi_index]
        return bool((poi_values == poi_values[0]).all() and (values == values[0]).all())

    def _find_grid_starts(
        self, data: Floats, points: Floats, fixed_mask: Bools
    ) -> tuple[Floats, Ints]:
        """Call `find_mode_starts`, with a small signal if the POI is free and not on the grid.

        With no signal the grid may show no modes, and a large signal suits only one of them.
        """
        assert self.mode_grid is not None
        if self._layout.has_poi:
            poi_index = self._layout.poi_index
            if not (fixed_mask[poi_index] or self.mode_grid.searched_mask[poi_index]):
                points = points.copy()
                points[:, poi_index] = self._small_signal
        return find_mode_starts(self.likelihood, self.mode_grid, data, points, fixed_mask)
