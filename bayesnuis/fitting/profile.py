"""The best fit and the profile likelihood, of the observed data and of batches of toys.

The profile statistic is −2 ln λ(mu) = 2 (max ln L − max ln L at a fixed POI mu). A fit at a fixed
POI is a *conditional fit*. `Profile` makes local fits, and `GlobalSearch` finds the maxima of the
observed data and checks each local fit against other maxima.

POI means parameter of interest, and a *toy* is a simulated data set. A *crossing* is a POI value at
which −2 ln λ equals a threshold. Fits are returned as `Maxima`, with one row for each fit in the
fields ``point``, ``value`` (ln L) and ``converged``.
"""

from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bayesnuis.errors import ConvergenceError
from bayesnuis.fitting.fit import MIN_SHARED_HESSIAN_FITS, maximize_likelihood
from bayesnuis.fitting.local_curvature import LocalCurvature
from bayesnuis.fitting.multimodal.branches import ProfileBranches
from bayesnuis.fitting.multimodal.global_search import GlobalSearch
from bayesnuis.fitting.multimodal.mode_search import ModeGrid
from bayesnuis.fitting.problem import (
    DEFAULT_TOLERANCE,
    ReplacementTolerance,
    select_batch_rows,
    update_best_fits,
)
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.numerics.arrays import Bools, Floats
from bayesnuis.numerics.optimize.newton import Maxima
from bayesnuis.numerics.optimize.profile_crossing import (
    ConditionalFit,
    CrossingOptions,
    ProfileCrossing,
    find_profile_crossing,
)

_CONDITIONAL_FIT_TOLERANCE = 1e-11  # for the cached fits of the observed data
_MAX_RECENT_FITS = 64  # cached conditional fits among which a start point is sought
_WIDTH_RTOL = 1e-3
# The fits of a crossing search have a tolerance of this × rtol × threshold, within the limits.
_CROSSING_TOLERANCE_FACTOR = 0.03
_MIN_CROSSING_TOLERANCE = 1e-12
_MAX_CROSSING_TOLERANCE = 1e-7
# A restarted fit must gain more than the error of either fit.
_RESTART_TOLERANCE = ReplacementTolerance(converged=1e-6, recovered=1e-6)


class ProfileRatios(NamedTuple):
    """Profile likelihood ratios of a batch, with the fits that they come from.

    Attributes
    ----------
    q : ndarray, shape (fit_count,)
        −2 ln λ. It is ∞ where the data are impossible at the POI value, and NaN where a fit failed.
    best : Maxima
        The fits with a free POI.
    conditional : Maxima
        The fits at the POI value.
    """

    q: Floats
    best: Maxima
    conditional: Maxima


class Profile:
    """The fits of a likelihood to observed data, whose results also start the fits of toys.

    Everything is computed on first use and cached. With several POIs, the profile is in the
    primary one. With none, `best`, `modes`, `covariance` and `fit_data` work, and whatever needs a
    POI raises `ModelError`.

    Parameters
    ----------
    likelihood : Likelihood
    data : ndarray, shape (column_count,)
        The observed data.
    """

    def __init__(self, likelihood: Likelihood, data: Floats) -> None:
        self.likelihood = likelihood
        self.data = data
        self._poi_mask = ~likelihood.layout.nuisance_mask
        self._search = GlobalSearch(likelihood, data)
        self._conditional_fits: dict[float, Maxima] = {}

    # The search for the global maximum

    @property
    def start(self) -> Floats:
        """The default start point of fits, shape (parameter_count,). It needs no fit."""
        return self._search.start

    def set_start_points(self, start: Floats, guess: Floats) -> None:
        """Skip the search for a `start`. Call this before any fit.

        Parameters
        ----------
        start : ndarray, shape (parameter_count,)
            The new `start`.
        guess : ndarray, shape (parameter_count,)
            The point from which the best fit is sought first.
        """
        self._search.start = start
        self._search.initial_guess = guess

    @property
    def is_nonlinear(self) -> bool:
        """Whether every fit is repeated from several values of some non-linear parameter."""
        return self._search.is_nonlinear

    @property
    def has_nonlinear_nuisances(self) -> bool:
        """Whether `is_nonlinear` holds for a nuisance parameter."""
        return self._search.has_nonlinear_nuisances

    @property
    def may_be_multimodal(self) -> bool:
        """Whether the likelihood may have maxima that are far apart."""
        return self.likelihood.may_be_multimodal or self.is_nonlinear or self.mode_grid is not None

    @property
    def mode_grid(self) -> ModeGrid | None:
        """The grid of the parameters whose full ranges every fit searches, if there are any."""
        return self._search.mode_grid

    @property
    def nuisance_mode_grid(self) -> ModeGrid | None:
        """`mode_grid`, if a nuisance parameter is among those that it searches."""
        return self._search.nuisance_mode_grid

    @property
    def modes(self) -> Maxima:
        """The distinct local maxima that the search has found, highest first."""
        return self._search.result.modes

    @property
    def local_curvature(self) -> LocalCurvature:
        """The quadratic approximation around the best fit."""
        return self._search.result.local_curvature

    @property
    def branches(self) -> ProfileBranches | None:
        """The local maxima at fixed values of the POI, if there is more than one at any value."""
        return self._search.result.branches

    # The best fit

    @property
    def best(self) -> Floats:
        """The best-fit point within the bounds, shape (parameter_count,).

        Raises `ConvergenceError` if the fit finds no maximum.
        """
        return self.modes.point[0]

    @property
    def max_log_likelihood(self) -> float:
        """ln L at `best`, up to the constant that `Likelihood.compute_log_likelihood` omits."""
        return float(self.modes.value[0])

    @property
    def covariance(self) -> Floats:
        """The inverse Hessian of −ln L at `best`; 0 for parameters that are fixed or at a bound."""
        return self.local_curvature.covariance

    @property
    def conditional_width(self) -> float:
        """The POI's width with the other parameters fixed at `best`. It needs no further fit."""
        return self.local_curvature.conditional_width

    @cached_property
    def width(self) -> float:
        """The distance in the POI from `best` to −2 ln λ = 1.

        It is measured upwards, or downwards if the upper bound comes first. If both bounds come
        first, it is `conditional_width`.
        """
        best_poi = float(self.best[self.likelihood.layout.poi_index])
        for side in (1, -1):
            crossing = self.find_crossing(1.0, side, self.best, _WIDTH_RTOL).value
            if crossing not in (self._get_poi_bound(side), best_poi):
                return abs(crossing - best_poi)
        return self.conditional_width

    def _get_poi_bound(self, side: int) -> float:
        """Return the POI's upper bound for a positive ``side``, and else its lower bound."""
        bounds = self.likelihood.upper if side > 0 else self.likelihood.lower
        return float(bounds[self.likelihood.layout.poi_index])

    # Fits of any data

    def fit_data(
        self,
        data: Floats | None = None,
        *,
        poi: float | Floats | None = None,
        start: Floats | None = None,
        fixed_mask: Bools | None = None,
        tolerance: float = DEFAULT_TOLERANCE,
    ) -> Maxima:
        """Find the global maximum of ln L for each row of data.

        Each array may have one row, which then serves every fit.

        Parameters
        ----------
        data : ndarray, shape (fit_count, column_count), optional
            By default the observed data.
        poi : float or ndarray, shape (fit_count,), optional
            The value at which the POI is fixed. By default it is free.
        start : ndarray, shape (fit_count, parameter_count), optional
            By default `best`, or for other data at one POI value, the conditional fit of the
            observed data.
        fixed_mask : ndarray of bool, shape (fit_count, parameter_count), optional
            Further parameters that keep their values in ``start``.
        tolerance : float, default 1e-10
            A fit has converged when its predicted remaining gain in ln L is below this.

        Returns
        -------
        Maxima
            The caller must check ``converged``.
        """
        if data is None:
            data = self.data
        is_observed = data is self.data
        if start is None:
            if poi is not None and np.ndim(poi) == 0 and not is_observed:
                start = self.fit_conditional_point(float(poi))
            else:
                start = self.best

        # Fix the POI, with one start point for each of its values.
        all_fixed_mask = np.zeros_like(self._poi_mask) if fixed_mask is None else fixed_mask
        if poi is not None:
            all_fixed_mask = all_fixed_mask | self._poi_mask
            start = np.array(start, ndmin=2)
            if len(start) == 1:
                start = start.repeat(np.size(poi), axis=0)
            start[:, self.likelihood.layout.poi_index] = poi
            # A small batch gets no Hessian of its own for BFGS, but can reuse that of the best fit.
            can_reuse_hessian = (
                is_observed and fixed_mask is None and len(start) < MIN_SHARED_HESSIAN_FITS
            )
            if can_reuse_hessian and self.local_curvature.bfgs_covariance is not None:
                start = self.local_curvature.fit_with_bfgs(start).point

        # Find a local maximum, and then check it against the other maxima.
        fits = maximize_likelihood(
            self.likelihood,
            data,
            [start, self.start],
            all_fixed_mask,
            tolerance=tolerance,
            retry=not self._search.retries_failed_fits,
        )
        self._search.improve_fits(fits, data, start, all_fixed_mask, tolerance)
        return fits

    def compute_ratios(
        self, data: Floats, poi_value: float | Floats, *, tolerance: float = 1e-9
    ) -> ProfileRatios:
        """Compute −2 ln λ for each row of data.

        Parameters
        ----------
        data : ndarray, shape (fit_count, column_count) or (1, column_count)
            The data of each fit, or one row for all POI values.
        poi_value : float or ndarray, shape (fit_count,)
            The tested value. It may be outside the POI's bounds.
        tolerance : float, default 1e-9
            As in `fit_data`.

        Returns
        -------
        ProfileRatios
            The statistics, with the free and the conditional fits.
        """
        poi_index = self.likelihood.layout.poi_index
        conditional_fits = self.fit_data(data, poi=poi_value, tolerance=tolerance)

        # Starting from the conditional fit keeps the ratio from being negative.
        low, high = self.likelihood.lower[poi_index], self.likelihood.upper[poi_index]
        start = np.where(conditional_fits.converged[:, None], conditional_fits.point, self.start)
        start_poi = np.clip(start[:, poi_index], low, high)
        start[:, poi_index] = start_poi
        best_fits = self.fit_data(data, start=start, tolerance=tolerance)

        # Where the conditional fit has no signal, as with an efficiency of 0, the gradient in the
        # POI is 0 and the free fit does not move. Restart those fits from the observed best fit.
        is_stationary = best_fits.point[:, poi_index] == start_poi
        stationary_rows = np.flatnonzero(is_stationary & (start_poi > low) & (start_poi < high))
        if len(stationary_rows):
            stationary_data = select_batch_rows(np.atleast_2d(data), stationary_rows)
            candidates = self.fit_data(stationary_data, tolerance=tolerance)
            if len(stationary_data) == 1:  # its one fit serves every POI value
                candidates = candidates.select_rows(np.zeros_like(stationary_rows))
            update_best_fits(best_fits, stationary_rows, candidates, tolerance=_RESTART_TOLERANCE)

        with np.errstate(invalid="ignore"):
            statistics = np.maximum(2 * (best_fits.value - conditional_fits.value), 0.0)
        is_valid = best_fits.converged & _is_converged_or_impossible(conditional_fits)
        return ProfileRatios(np.where(is_valid, statistics, np.nan), best_fits, conditional_fits)

    def compute_nominal_points(self, data: Floats | None = None) -> Floats:
        """Compute the nuisance parameters' nominal values: as measured, or else as fitted.

        Parameters
        ----------
        data : ndarray, shape (row_count, column_count), optional
            By default the observed data.

        Returns
        -------
        ndarray, shape (row_count, parameter_count)
            NaN where a needed fit failed. The POI is never fitted, so it is NaN unless it is fixed
            or measured.
        """
        points = np.array(
            self.likelihood.compute_measured_values(self.data if data is None else data)
        )
        unmeasured_mask = np.isnan(points).any(axis=0) & ~self._poi_mask
        if unmeasured_mask.any():
            fits = self.modes if data is None else self.fit_data(data)
            # `modes` may have several rows, of which the first is the best fit.
            fitted_points = np.where(fits.converged[:, None], fits.point, np.nan)[: len(points)]
            points[:, unmeasured_mask] = fitted_points[:, unmeasured_mask]
        return points

    # The profile of the observed data

    def fit_conditional_point(self, poi_value: float) -> Floats:
        """Fit the observed data at a fixed POI, without raising if the fit fails.

        Parameters
        ----------
        poi_value : float
            The value at which the POI is fixed. The fit is cached by this value.

        Returns
        -------
        ndarray, shape (parameter_count,)
            The conditional fit, or if that failed, `start` with the POI at ``poi_value``.
        """
        conditional_fit = self._get_conditional_fit(poi_value)
        if conditional_fit.converged[0]:
            return conditional_fit.point[0]
        return np.where(self._poi_mask, poi_value, self.start)

    def fit_hypothesis_point(self, poi_value: float) -> Floats:
        """Return `fit_conditional_point`, for use as the true values under a hypothesis.

        Raises
        ------
        ConvergenceError
            If the fit failed, unless the data are impossible at ``poi_value``.
        """
        self._validate_conditional_fit(self._get_conditional_fit(poi_value), poi_value)
        return self.fit_conditional_point(poi_value)

    def compute_profile_statistic(self, poi_value: float) -> float:
        """Compute −2 ln λ(``poi_value``) of the observed data; ∞ if they are impossible there.

        Raises
        ------
        ConvergenceError
            If the conditional fit failed.
        """
        return self._compute_statistic(self._get_conditional_fit(poi_value), poi_value)

    def scan_profile_statistic(self, poi_values: Floats) -> Floats:
        """Compute −2 ln λ of the observed data at many POI values, in one batch.

        Parameters
        ----------
        poi_values : array_like, shape (value_count,)
            The values at which the POI is fixed.

        Returns
        -------
        ndarray, shape (value_count,)
            NaN where the fit failed.
        """
        fits = self.fit_data(poi=np.asarray(poi_values, dtype=float))
        return compute_profile_statistics(self.max_log_likelihood, fits)

    def _get_conditional_fit(self, poi_value: float) -> Maxima:
        """Return the cached fit of the observed data at ``poi_value``, making it if necessary."""
        if poi_value not in self._conditional_fits:
            start = self._find_nearest_fit(poi_value)
            fits = self.fit_data(poi=poi_value, start=start, tolerance=_CONDITIONAL_FIT_TOLERANCE)
            self._conditional_fits[poi_value] = fits
        return self._conditional_fits[poi_value]

    def _find_nearest_fit(self, poi_value: float) -> Floats:
        """Return `best` or a recent conditional fit, whichever is nearest to ``poi_value``."""
        poi_index = self.likelihood.layout.poi_index
        recent_fits = list(self._conditional_fits.values())[-_MAX_RECENT_FITS:]
        points = [self.best, *(fits.point[0] for fits in recent_fits if fits.converged[0])]
        return min(points, key=lambda point: abs(point[poi_index] - poi_value))

    def _validate_conditional_fit(self, conditional_fit: Maxima, poi_value: float) -> None:
        """Raise `ConvergenceError` if a single fit failed although the data are possible."""
        if not conditional_fit.converged[0] and conditional_fit.value[0] > -np.inf:
            raise ConvergenceError(
                f"the fit at {self.likelihood.layout.poi_name} = {poi_value:g} did not converge; "
                "bound or fix the parameters that the data do not constrain"
            )

    def _compute_statistic(self, conditional_fit: Maxima, poi_value: float) -> float:
        """Validate a single conditional fit of the observed data, and return its −2 ln λ."""
        self._validate_conditional_fit(conditional_fit, poi_value)
        return max(2 * (self.max_log_likelihood - float(conditional_fit.value[0])), 0.0)

    # Crossings of the profile

    def find_interval_end(
        self, threshold: float, side: int, *, rtol: float = 1e-9
    ) -> tuple[float, float]:
        """Find one end of the interval in which −2 ln λ is below ``threshold``.

        This is `find_crossing` from the best fit, or if `is_nonlinear`, from the outermost maximum
        that is within ``threshold``.

        Parameters
        ----------
        threshold, side, rtol
            As in `find_crossing`.

        Returns
        -------
        poi_value, error : float
            The end of the interval, and the estimate of its numerical error.
        """
        origin = self.best
        if self.is_nonlinear:
            points = self.modes.point[2 * (self.max_log_likelihood - self.modes.value) <= threshold]
            origin = points[np.argmax(side * points[:, self.likelihood.layout.poi_index])]
        crossing = self.find_crossing(threshold, side, origin, rtol)
        return crossing.value, crossing.error

    def find_crossing(
        self, threshold: float, side: int, origin: Floats, rtol: float = 1e-9
    ) -> ProfileCrossing:
        """Find where −2 ln λ first reaches ``threshold`` on one side of a point.

        Parameters
        ----------
        threshold : float
            The value of −2 ln λ, such as 1 for an interval of one standard deviation.
        side : {1, -1}
            The direction of the search in the POI.
        origin : ndarray, shape (parameter_count,)
            The point from which the search starts, such as a maximum.
        rtol : float, default 1e-9
            The error allowed in the POI, relative to the distance from ``origin``.

        Returns
        -------
        ProfileCrossing
            Its value is the POI's bound, which may be infinite, if that comes first.

        Raises
        ------
        ConvergenceError
            If a fit fails, or the search does not converge.
        """
        layout = self.likelihood.layout
        tolerance = _CROSSING_TOLERANCE_FACTOR * rtol * threshold
        tolerance = min(max(tolerance, _MIN_CROSSING_TOLERANCE), _MAX_CROSSING_TOLERANCE)

        def summarize_fit(fits: Maxima, poi_value: float) -> ConditionalFit:
            # By the envelope theorem, the derivative of the profile is the partial derivative.
            gradient = self.likelihood.gradient_program(fits.point, self.data)[0, 1:]
            statistic = self._compute_statistic(fits, poi_value)
            return statistic, float(gradient[layout.poi_index]), fits.point[0]

        def fit_exactly(poi_value: float, start: Floats) -> ConditionalFit:
            fits = self.fit_data(poi=poi_value, start=start, tolerance=tolerance)
            return summarize_fit(fits, poi_value)

        def fit_approximately(poi_value: float, start: Floats) -> ConditionalFit:
            fits = self.local_curvature.fit_with_bfgs(
                np.where(self._poi_mask, poi_value, start)[None]
            )
            return summarize_fit(fits, poi_value)

        bound = self._get_poi_bound(side)
        width = self.local_curvature.poi_step
        options = CrossingOptions(layout.poi_index, threshold, width, rtol, tolerance)
        guess = None
        if self.local_curvature.bfgs_covariance is not None:
            # A first search without Hessians leaves the exact one only a step or two.
            guess_options = options._replace(rtol=rtol / 10)
            with suppress(ConvergenceError):
                guess = find_profile_crossing(fit_approximately, origin, bound, side, guess_options)
        crossing = find_profile_crossing(fit_exactly, origin, bound, side, options, guess)
        if crossing is None:
            raise ConvergenceError(f"the profile likelihood of {layout.poi_name} is not smooth")
        return crossing


def compute_profile_statistics(
    max_log_likelihood: float | Floats, conditional_fits: Maxima
) -> Floats:
    """Compute −2 ln λ from a batch of conditional fits.

    Parameters
    ----------
    max_log_likelihood : float or ndarray, shape (fit_count,)
        ln L at the best fit.
    conditional_fits : Maxima
        The fits at fixed values of the POI.

    Returns
    -------
    ndarray, shape (fit_count,)
        ∞ where the data are impossible, and NaN where the fit failed.
    """
    statistics = np.maximum(2 * (max_log_likelihood - conditional_fits.value), 0.0)
    return np.where(_is_converged_or_impossible(conditional_fits), statistics, np.nan)


def _is_converged_or_impossible(fits: Maxima) -> Bools:
    """Return where the maximum is known: the fit converged, or the likelihood is 0."""
    return fits.converged | (fits.value == -np.inf)
