"""Three calculators of the tail probabilities of CLs: closed forms, asymptotic formulas, and toys.

Every calculator has the same three methods:

``compute_tails(value, bands)``
    The `CLsTails` of a POI value, for each band.
``find_limit(alpha, band)``
    The POI value at which CLs falls to ``alpha``, as a `PValueCrossing`.
``compute_log_cls(data, value, alphas)``
    ln CLs of a POI value for each row of ``data``, precise enough to compare with ``alphas``.

A *band* is a number of standard deviations N. It denotes the outcome without signal whose limit is
the Φ(N) quantile of all limits. The band ``None`` denotes the observed data. ``null`` is the POI
value that means no signal.

CLs = p_{s+b} / CL_b, where both are the probability of data at least as background-like as the
given ones: with the tested signal, and without signal. A *form* describes a model with a closed
solution; see `models.exact_forms`. `toys.hypothesis_tests` defines the LHC ensemble.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
from scipy.special import log_ndtr, ndtr, ndtri_exp

from bayesnuis.errors import ConvergenceError, NotApplicable
from bayesnuis.likelihood.simulation import find_unique_rows
from bayesnuis.models.exact_forms import KnownBackgroundForm, KnownSigmaForm
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.numerics.optimize.roots import SearchDirection, find_decreasing_root
from bayesnuis.numerics.special import compute_poisson_log_cdf
from bayesnuis.toys.batch_p_values import compute_log_p_values
from bayesnuis.toys.crossing import PValueCrossing, find_p_value_crossing
from bayesnuis.toys.ensemble import WeightedToyEnsemble
from bayesnuis.toys.hypothesis_tests import ToyTest
from bayesnuis.toys.statistics import compute_test_statistic

Band = float | None

# Beyond this significance of the signal, CL_b equals 1 to about double precision.
_CERTAIN_SIGNAL_SIGMAS = 8.0
# These give the observed CLs, and an expected CLs, to about 5%.
_PILOT_TOY_COUNT = 600
_BAND_TOY_COUNT = 2400
# The Asimov data come from a fit, whose precision moves a limit by up to 10⁻⁷ of its value.
_ASIMOV_RELATIVE_ERROR = 2e-7
# The formula for q̃ divides by √q of the Asimov data. CLs does not use it if that is smaller.
_MIN_ASIMOV_ROOT = 1e-6
# q must exceed its Asimov value by more than rounding before the formula for a bound applies.
_STATISTIC_TOLERANCE = 1e-9
# The median expected 95% limit is about 2 standard deviations, so one is about this fraction of it.
_SIGMA_PER_MEDIAN_LIMIT = 0.45
# A band's point may be impossible, so its displacement is shortened repeatedly by a factor.
_BACKTRACK_FACTOR = 0.8
_BACKTRACK_COUNT = 12
# Adjacent bands of an expected limit differ by roughly this factor.
_BAND_LIMIT_RATIO = 1.4


class CLsTails(NamedTuple):
    """The result of a CLs test of one POI value.

    Attributes
    ----------
    log_cls : float
        ln CLs.
    log_background : float
        ln CL_b, the denominator of CLs.
    log_error : float
        The error of ln CLs.
    toy_count, failed_count : int
        The number of toys, and of those whose fit failed.
    tie_fraction : float
        The fraction of p_{s+b} from outcomes that tie with the data; 1 if it was not measured.
    """

    log_cls: float
    log_background: float
    log_error: float = 0.0
    toy_count: int = 0
    failed_count: int = 0
    tie_fraction: float = 1.0


@dataclass(frozen=True)
class ClosedFormCalculator:
    """Exact CLs for one count or one Gaussian value, which is itself the test statistic."""

    model: Model
    null: float
    form: KnownBackgroundForm | KnownSigmaForm
    name: ClassVar[str] = "exact"

    def _compute_log_cdf(self, data: Floats | float, value: float) -> Floats:
        """Return ln P(X ≤ ``data``) if the POI is ``value``."""
        form = self.form
        if isinstance(form, KnownBackgroundForm):
            return compute_poisson_log_cdf(data, form.signal * value + form.background)
        return log_ndtr((data - form.offset - form.coefficient * value) / form.sigma)

    def _get_datum(self, band: Band) -> float:
        """Return the observed datum, or its quantile for ``band``."""
        if band is None:
            return float(self.model.data[self.form.column])
        return compute_datum_quantile(self.form, self.null, band)

    def compute_tails(self, value: float, bands: list[Band]) -> list[CLsTails]:
        """Return the tails of the POI ``value`` for each of ``bands``."""
        data = np.array([self._get_datum(band) for band in bands])
        log_signals = self._compute_log_cdf(data, value)
        log_backgrounds = self._compute_log_cdf(data, self.null)
        return [
            CLsTails(float(log_signal - log_background), float(log_background))
            for log_signal, log_background in zip(log_signals, log_backgrounds, strict=True)
        ]

    def find_limit(self, alpha: float, band: Band) -> PValueCrossing:
        """Return the POI value at which CLs is ``alpha``, or the upper bound if that is lower."""
        form = self.form
        datum = self._get_datum(band)
        direction = SearchDirection(self.null, self.model.bounds[1])
        log_target = math.log(alpha) + float(self._compute_log_cdf(datum, self.null))
        # The change of the POI that gives one event, or one standard deviation.
        scale = (
            1 / form.signal
            if isinstance(form, KnownBackgroundForm)
            else form.sigma / form.coefficient
        )

        def compute_excess(distance: float) -> float:
            value = direction.convert_to_value(distance)
            return float(self._compute_log_cdf(datum, value)) - log_target

        distance, error = find_decreasing_root(
            compute_excess, 3 * scale, direction.max_distance, rtol=1e-10
        )
        return PValueCrossing(direction.convert_to_value(distance), error, 0, 0)

    def compute_log_cls(self, data: Floats, value: float, alphas: Sequence[float]) -> Floats:
        """Compute ln CLs of one POI value for each row of data.

        Parameters
        ----------
        data : ndarray, shape (row_count, column_count)
            One data set in each row.
        value : float
            The tested value of the POI.
        alphas : sequence of float
            The thresholds with which CLs will be compared. Only calculators that sample use them,
            to choose their precision.

        Returns
        -------
        ndarray, shape (row_count,)
        """
        observed = data[:, self.form.column]
        return self._compute_log_cdf(observed, value) - self._compute_log_cdf(observed, self.null)


def compute_datum_quantile(
    form: KnownBackgroundForm | KnownSigmaForm, value: float, band: float
) -> float:
    """Compute a quantile of the single datum of a model with a closed form.

    Parameters
    ----------
    form : KnownBackgroundForm or KnownSigmaForm
        The Poisson or normal distribution of the datum.
    value : float
        The true value of the POI.
    band : float
        The quantile is at the probability Φ(``band``).

    Returns
    -------
    float
        For a count, the smallest one whose CDF reaches that probability.
    """
    if isinstance(form, KnownSigmaForm):
        return form.offset + form.coefficient * value + form.sigma * band
    from scipy.stats import poisson

    return float(poisson.ppf(ndtr(band), form.signal * value + form.background))


@dataclass(frozen=True)
class AsymptoticCalculator:
    """CLs from the formulas of Cowan, Cranmer, Gross and Vitells, EPJC 71 (2011) 1554.

    Attributes
    ----------
    model : Model
        Its bounds limit the estimate: the statistic is q̃ if the lower bound is ``null``, and q if
        there is none.
    null : float
        The POI value without signal. The Asimov data are those of the conditional fit there.
    relative_error : float
        The relative error that the approximation itself gives a limit, if it was estimated.
    """

    model: Model
    null: float
    relative_error: float = 0.0
    name: ClassVar[str] = "asymptotic"

    @cached_property
    def _asimov_model(self) -> Model:
        return self.model.get_cached(
            ("asimov", self.null), lambda: build_asimov_model(self.model, self.null)
        )

    def _compute_log_tails(
        self, q: Floats | float, q_asimov: Floats | float
    ) -> tuple[Floats, Floats]:
        """Return ln CLs and ln CL_b, from equations 59 and 66 and the CDFs without signal.

        With the deviate d, p_{s+b} = Φ(−d) and CL_b = Φ(√``q_asimov`` − d). For the statistic q,
        d = √``q``; for q̃, see `compute_bounded_deviate`.
        """
        deviate = np.sqrt(q)
        asimov_root = np.sqrt(q_asimov)
        if self.model.bounds[0] == self.null:
            bounded_deviate = compute_bounded_deviate(q, q_asimov)
            deviate = np.where(asimov_root > _MIN_ASIMOV_ROOT, bounded_deviate, deviate)
        with np.errstate(invalid="ignore"):
            log_background = log_ndtr(asimov_root - deviate)
            log_cls = np.where(deviate == np.inf, -np.inf, log_ndtr(-deviate) - log_background)
        return log_cls, log_background

    def compute_tails(self, value: float, bands: list[Band]) -> list[CLsTails]:
        """Return the tails of the POI ``value`` for each of ``bands``."""
        q_asimov = (
            self._asimov_model.profile.compute_profile_statistic(value)
            if value > self.null
            else 0.0
        )

        def compute_band_tails(band: Band) -> CLsTails:
            if band is not None:
                log_signal = float(log_ndtr(band - math.sqrt(q_asimov)))
                return CLsTails(log_signal - float(log_ndtr(band)), float(log_ndtr(band)))
            q = compute_observed_statistic(self.model, value)
            log_cls, log_background = map(float, self._compute_log_tails(q, q_asimov))
            # ln CLs is between linear and quadratic in the POI.
            log_error = 2 * self.relative_error * abs(log_cls) if self.relative_error else 0.0
            return CLsTails(log_cls, log_background, log_error)

        return [compute_band_tails(band) for band in bands]

    def find_limit(self, alpha: float, band: Band) -> PValueCrossing:
        """Return the POI value at which CLs is ``alpha``, or the upper bound if that is lower."""
        if band is not None:
            # The expected CLs is Φ(band − √q_A) / Φ(band). Solve it for the Asimov statistic q_A,
            # and find the POI value that has this q_A.
            asimov_root = band - float(ndtri_exp(math.log(alpha) + log_ndtr(band)))
            limit, error = self._asimov_model.profile.find_interval_end(
                asimov_root**2, 1, rtol=1e-7
            )
            return self._build_crossing(limit, error)

        profile = self.model.profile
        poi_index = self.model.layout.poi_index
        direction = SearchDirection(self.null, self.model.bounds[1])
        # √(−2 ln CLs) is nearly linear in the POI, so few secant steps are needed.
        target = math.sqrt(-2 * math.log(alpha))

        def compute_excess(distance: float) -> float:
            (tails,) = self.compute_tails(direction.convert_to_value(distance), [None])
            return target - math.sqrt(max(-2 * tails.log_cls, 0.0))

        # With several modes, the limit lies beyond the last one that is not excluded.
        accepted_distances = []
        if profile.is_nonlinear:
            mode_distances = profile.modes.point[1:, poi_index] - self.null  # all but the highest
            accepted_distances = [
                distance
                for distance in mode_distances
                if distance > 0 and compute_excess(distance) > 0
            ]
        start = max([profile.best[poi_index] - self.null, 0.0, *accepted_distances])
        guess = start + target * profile.conditional_width
        distance, error = find_decreasing_root(
            compute_excess,
            guess,
            direction.max_distance,
            initial_derivative=-target / guess,
            rtol=1e-6,
        )
        return self._build_crossing(direction.convert_to_value(distance), error)

    def _build_crossing(self, limit: float, error: float) -> PValueCrossing:
        """Return ``limit``, adding the errors of the Asimov data and the formulas to ``error``."""
        if limit < self.model.bounds[1]:
            error += (_ASIMOV_RELATIVE_ERROR + self.relative_error) * abs(limit - self.null)
        return PValueCrossing(limit, error, 0, 0)

    def compute_log_cls(self, data: Floats, value: float, alphas: Sequence[float]) -> Floats:
        """Return ln CLs of the POI ``value`` for each row of ``data``; NaN where a fit failed.

        The parameters and the result are those of `ClosedFormCalculator.compute_log_cls`. Each row
        has its own Asimov data, from its fit without signal.
        """
        rows, inverse_indices = find_unique_rows(data)
        null_fit = self.model.profile.fit_data(rows, poi=self.null)
        asimov_rows = self.model.likelihood.compute_asimov_data(null_fit.point)
        q_asimov = compute_test_statistic(self.model, asimov_rows, value, "upper")
        q = compute_test_statistic(self.model, rows, value, "upper")
        log_cls, _ = self._compute_log_tails(q, q_asimov)
        is_valid = null_fit.converged | (null_fit.value == -np.inf)
        return np.where(is_valid, log_cls, np.nan)[inverse_indices]


def compute_bounded_deviate(q: Floats | float, q_asimov: Floats | float) -> Floats:
    """Compute −Φ⁻¹(CL_{s+b}) for the statistic q̃, whose estimate is bounded at no signal.

    It is √q̃ up to the Asimov value q_A, and (q̃ + q_A) / (2 √q_A) above it, where the estimate is
    at the bound. See equation 65 of Cowan, Cranmer, Gross and Vitells, EPJC 71 (2011) 1554.

    Parameters
    ----------
    q, q_asimov : float or ndarray, shape (row_count,)
        The statistic of the data, and of the Asimov data without signal.

    Returns
    -------
    ndarray, shape () or (row_count,)
        Infinite if only ``q_asimov`` is 0.
    """
    with np.errstate(all="ignore"):
        is_at_bound = q > q_asimov + _STATISTIC_TOLERANCE
        return np.where(is_at_bound, (q + q_asimov) / (2 * np.sqrt(q_asimov)), np.sqrt(q))


def compute_observed_statistic(model: Model, value: float) -> float:
    """Return the one-sided statistic: −2 ln λ(``value``) above the estimate, and 0 below it."""
    profile = model.profile
    return (
        profile.compute_profile_statistic(value)
        if value > profile.best[model.layout.poi_index]
        else 0.0
    )


def build_asimov_model(model: Model, value: float) -> Model:
    """Return ``model`` with the Asimov data of its conditional fit at the POI ``value``."""
    point = model.profile.fit_hypothesis_point(value)
    asimov_model = model.with_data(model.likelihood.compute_asimov_data(point)[0])
    asimov_model.profile.set_start_points(model.profile.start, point)
    return asimov_model


@dataclass(frozen=True)
class ToyCalculator:
    """CLs in the LHC ensemble, by toys or by exact sums. Bands are quantiles of the statistic.

    Attributes
    ----------
    test : ToyTest
        The test that generates and fits the toys.
    null : float
        The POI value without signal.
    rtol : float
        The relative error of a limit.
    toy_count : int or None
        A fixed number of toys to use instead of ``rtol``.
    """

    test: ToyTest
    null: float
    rtol: float
    toy_count: int | None
    name: ClassVar[str] = "toys"

    def build_band_test(self, band: Band, value: float) -> ToyTest:
        """Return the test of ``band``, for POI values near ``value``.

        Toys are also drawn near the band, which is at a negative signal if it is below the median.
        """
        if band is None:
            return replace(self.test, null=None) if self._is_signal_certain(value) else self.test
        return replace(
            self.test, proposal_point=find_band_point(self.test.model, self.null, band), band=band
        )

    def _is_signal_certain(self, value: float) -> bool:
        """Return whether CL_b is 1 near ``value``, so that toys without signal are unnecessary."""
        model = self.test.model
        try:
            if model.profile.best[model.layout.poi_index] <= self.null:
                return False
            if model.profile.compute_profile_statistic(self.null) < _CERTAIN_SIGNAL_SIGMAS**2:
                return False
            (tails,) = AsymptoticCalculator(model, self.null).compute_tails(value, [None])
        except NotApplicable, ConvergenceError:
            return False
        return bool(tails.log_background > log_ndtr(_CERTAIN_SIGNAL_SIGMAS))

    def compute_tails(self, value: float, bands: list[Band]) -> list[CLsTails]:
        """Return the tails of the POI ``value`` for each of ``bands``."""

        def compute_band_tails(band: Band) -> CLsTails:
            test = self.build_band_test(band, value)
            if band is None:
                ensemble = test.build_precise_ensemble(
                    value, toy_count=self.toy_count, rtol=2 * self.rtol
                )
            else:
                ensemble = test.build_ensemble(value)
                ensemble.ensure_toy_count(self.toy_count or _BAND_TOY_COUNT)
            return _compute_ensemble_tails(test, ensemble, value)

        return [compute_band_tails(band) for band in bands]

    def estimate_tails(self, value: float, band: Band) -> CLsTails:
        """Return approximate tails of the POI ``value``, from a pilot run of toys."""
        test = replace(self.build_band_test(band, value), allow_exact=False)
        ensemble = test.run_pilot(test.build_ensemble(value), value, _PILOT_TOY_COUNT)
        return _compute_ensemble_tails(test, ensemble, value)

    def find_limit(self, alpha: float, band: Band) -> PValueCrossing:
        """Return the POI value at which CLs is ``alpha``, or the upper bound if that is lower."""
        guess = guess_limit(self.test.model, self.null, alpha, band)
        test = self.build_band_test(band, guess)
        return find_p_value_crossing(
            test, alpha, guess, self.null, rtol=self.rtol, toy_count=self.toy_count
        )

    def compute_log_cls(self, data: Floats, value: float, alphas: Sequence[float]) -> Floats:
        """Return ln CLs of ``value`` for each row, precise enough to compare with ``alphas``.

        The parameters and the result are those of `toys.batch_p_values.compute_log_p_values`.
        """
        return compute_log_p_values(self.test, data, value, alphas)


def _compute_ensemble_tails(test: ToyTest, ensemble: WeightedToyEnsemble, value: float) -> CLsTails:
    """Return the tails of the POI ``value`` from the toys or outcomes in ``ensemble``."""
    tail = test.estimate_tail(ensemble, value)
    threshold = test.compute_tail_threshold(ensemble, value)
    # A test without a null hypothesis has no second distribution, and CL_b is then 1.
    null_distributions = test.compute_distributions(ensemble, value, threshold)[1:]
    log_background = sum(
        float(distribution.compute_log_tail(threshold)[0]) for distribution in null_distributions
    )
    return CLsTails(tail.log_p, log_background, tail.log_error, tail.toy_count, tail.failed_count)


def find_band_point(model: Model, null: float, band: float) -> Floats:
    """Return a point whose typical data lie ``band`` standard deviations above the background.

    The point is on the line through the conditional fits at ``null`` and at the median limit. It is
    moved toward the former until the observed data have a non-zero likelihood.

    Parameters
    ----------
    model : Model
    null : float
        The POI value without signal.
    band : float
        A number of standard deviations. If it is negative, the POI of the point is below ``null``.

    Returns
    -------
    ndarray, shape (parameter_count,)
        A point at which to draw toys for that band.
    """
    likelihood = model.likelihood
    nuisances = model.layout.nuisance_indices
    null_point = model.profile.fit_hypothesis_point(null)
    direction = (
        model.profile.fit_conditional_point(guess_limit(model, null, 0.05, 0.0)) - null_point
    )
    backtrack_factors = _BACKTRACK_FACTOR ** np.arange(_BACKTRACK_COUNT)[:, None]
    points = null_point + _SIGMA_PER_MEDIAN_LIMIT * band * backtrack_factors * direction
    points[:, nuisances] = np.clip(
        points[:, nuisances], likelihood.lower[nuisances], likelihood.upper[nuisances]
    )
    is_possible = np.isfinite(likelihood.compute_log_likelihood(points, model.data))
    return points[is_possible.argmax()] if is_possible.any() else null_point


def guess_limit(model: Model, null: float, alpha: float, band: Band = None) -> float:
    """Return a POI value near the limit of ``band``, from the observed likelihood alone.

    Parameters
    ----------
    model : Model
    null : float
        The POI value without signal.
    alpha : float
        1 − level.
    band : float, optional
        The standard deviations of an expected limit. By default the limit is the observed one.

    Returns
    -------
    float
        A start for a search, above ``null``.
    """
    profile = model.profile
    # A rough −2 ln λ at the limit: 4.8 for alpha = 0.05.
    threshold = -1.6 * math.log(alpha)
    guess = model.get_cached(
        ("limit guess", alpha), lambda: profile.find_interval_end(threshold, 1, rtol=1e-2)[0]
    )
    estimate = max(profile.best[model.layout.poi_index], null)
    if not null < guess < math.inf:
        guess = estimate + 3 * profile.conditional_width
    if band is not None:  # shift the estimate to no signal
        guess = null + (guess - estimate) * _BAND_LIMIT_RATIO**band
    return float(min(guess, model.bounds[1]) if guess > null else null + profile.conditional_width)
