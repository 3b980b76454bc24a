"""Test a value of the POI with p-values from toys, or from exact sums.

The ensemble is the LHC's (ATL-PHYS-PUB-2011-11): the nuisance parameters are set to their fit to
the observed data at the hypothesis, and the main and auxiliary observations are all drawn again.
`ToyTest` builds that ensemble, decides how many toys it needs, and returns a `TailEstimate`.

A *pilot* is a small first sample, used to improve the proposal points at which toys are drawn. An
*exact* ensemble enumerates all likely outcomes. *Error terms* are the toys' contributions to the
error of ln p; see `StatisticDistribution.compute_log_tail`.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr

from bayesnuis.errors import ConvergenceError
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.toys.ensemble import LOG_FLOOR, StatisticDistribution, WeightedToyEnsemble
from bayesnuis.toys.proposals import (
    compute_effective_sample_size,
    find_cross_entropy_point,
    find_opposite_tail_points,
    find_unbounded_best_fit,
)
from bayesnuis.toys.regimes import compute_toy_budget
from bayesnuis.toys.statistics import (
    Side,
    compute_tie_threshold,
    is_at_least_as_extreme,
    is_on_untested_side,
)
from bayesnuis.toys.strata import combine_error_terms

PILOT_TOY_COUNT = 600
MAX_TOY_COUNT = 2_000_000

_MAX_PILOT_RESTARTS = 8
# The effective toys in the tail, over all toys. Good proposals give more, even at 5σ.
_MIN_EFFECTIVE_FRACTION = 0.03
# With fewer effective toys in the null's tail, the estimated error of a ratio is unreliable.
_MIN_EFFECTIVE_TAIL_TOYS = 10

# Exploration draws enough toys to expect this many in the tail without importance sampling, but
# at most _MAX_EXPLORATION_TOYS and the toy budget over _EXPLORATION_BUDGET_DIVISOR.
_EXPLORATION_TAIL_TOYS = 40
_MAX_EXPLORATION_TOYS = 30_000
_EXPLORATION_BUDGET_DIVISOR = 50
_MIN_EXPLORATION_GROWTH = 1.5  # a smaller increase does not justify another round
_MIN_LOG_P = -50.0  # keeps 1/p finite

# The factor by which an ensemble grows in one round. The margin avoids one more small round, and
# the maximum limits the cost of an overestimated error.
_GROWTH_MARGIN = 1.15
_MIN_GROWTH = 1.3
_MAX_GROWTH = 8

_SLOPE_HALF_STEP = 0.15  # standard deviations, for the finite difference of a log tail


class TailEstimate(NamedTuple):
    """An estimated p-value, or a ratio of two such as CLs.

    Attributes
    ----------
    log_p, log_error : float
        The logarithm of the value, and the standard error of that logarithm.
    toy_count : int
        The number of toys; 0 for an exact sum.
    failed_count : int
        The number of toys whose fits failed. They count as extreme.
    error_terms : ndarray
        The contribution of each toy to the sampling error.
    log_numerator : float
        ln p under the tested hypothesis, before any division by the null's tail.
    """

    log_p: float
    log_error: float
    toy_count: int
    failed_count: int
    error_terms: Floats = np.empty(0)
    log_numerator: float = 0.0

    @property
    def p(self) -> float:
        """The p-value or ratio."""
        return math.exp(self.log_p)

    @property
    def error(self) -> float:
        """The standard error of `p`."""
        return self.p * self.log_error if self.log_p > -math.inf else 0.0


@dataclass(frozen=True)
class ToyTest:
    """The profile likelihood ratio test of a model's data, calibrated by toys.

    Attributes
    ----------
    model : Model
    side : {"upper", "lower", "both"}
    seed : int
    null : float, optional
        A value of the POI. Every p-value is divided by the probability of the same tail under that
        hypothesis, which makes it CLs.
    executor : optional
        Runs the chunks of draws and fits.
    allow_exact : bool, default True
        ``False`` draws toys even for a few counts.
    proposal_point : ndarray, shape (parameter_count,), optional
        Some toys are drawn at this point, to fill the tail. By default it is the best fit.
    band : float, optional
        If given, the data are replaced by the outcome whose limit is this many standard deviations
        above the median under ``null``.
    max_toy_count : int, default MAX_TOY_COUNT
        No toys are added for precision beyond this number.
    """

    model: Model
    side: Side
    seed: int
    null: float | None = None
    executor: Any = None
    allow_exact: bool = True
    proposal_point: Floats | None = None
    band: float | None = None
    max_toy_count: int = MAX_TOY_COUNT

    @property
    def _null_values(self) -> list[float]:
        """``null`` as a list of one value, or of none."""
        return [] if self.null is None else [self.null]

    def compute_observed_statistic(self, poi_value: float) -> float:
        """Compute the statistic of the observed data at ``poi_value``."""
        profile = self.model.profile
        estimate = profile.best[[self.model.layout.poi_index]]
        if is_on_untested_side(estimate, poi_value, self.side)[0]:
            return 0.0
        return profile.compute_profile_statistic(poi_value)

    def build_ensemble(self, *poi_values: float, stream: int = 0) -> WeightedToyEnsemble:
        """Build an ensemble for testing ``poi_values`` and their neighborhood.

        It is empty unless it is exact. Each ``stream`` gives independent random numbers.
        """
        model = self.model
        proposal_point = (
            find_unbounded_best_fit(model) if self.proposal_point is None else self.proposal_point
        )
        true_points = [
            model.profile.fit_hypothesis_point(x) for x in (*poi_values, *self._null_values)
        ]
        points = [*true_points, proposal_point]
        if self.side == "both":
            observed = self.compute_observed_statistic(poi_values[0])
            points += find_opposite_tail_points(model, true_points[0], proposal_point, observed)
        # Near the data, the statistic follows the likelihood ratio of the two fits that define it.
        # For a band, the fit under the null replaces the best fit.
        alternative_point = model.profile.best if self.band is None else true_points[-1]
        return WeightedToyEnsemble(
            model,
            np.array(points),
            seed=(self.seed, stream),
            executor=self.executor,
            allow_exact=self.allow_exact,
            stratification_points=(true_points[0], alternative_point),
        )

    def compute_distributions(
        self, ensemble: WeightedToyEnsemble, poi_value: float, threshold: float
    ) -> list[StatisticDistribution]:
        """Compute the statistic's distribution under ``poi_value`` and, if set, under ``null``.

        Parameters
        ----------
        ensemble : WeightedToyEnsemble
            The toys, which are reweighted to the conditional fit at each hypothesis.
        poi_value : float
            The tested value, which defines the statistic for both hypotheses.
        threshold : float
            The statistic at which the tail probabilities must be accurate. Statistics far from it
            are predicted instead of fitted.

        Returns
        -------
        list of StatisticDistribution
            That under ``poi_value`` first.
        """
        profile = self.model.profile
        return [
            ensemble.compute_distribution(
                poi_value, self.side, profile.fit_conditional_point(true_value), threshold
            )
            for true_value in (poi_value, *self._null_values)
        ]

    def compute_tail_threshold(self, ensemble: WeightedToyEnsemble, poi_value: float) -> float:
        """Compute the statistic at which the tail starts: the data's, or the ``band`` quantile."""
        if self.band is None:
            return self.compute_observed_statistic(poi_value)
        quantile, previous_quantile = math.inf, math.nan
        while quantile != previous_quantile:  # fitting the toys near the quantile may move it
            previous_quantile = quantile
            _, null_distribution = self.compute_distributions(ensemble, poi_value, quantile)
            # The larger the statistic, the lower the limit.
            quantile = float(null_distribution.compute_quantiles(ndtr([-self.band]))[0])
        return quantile

    def estimate_tail(self, ensemble: WeightedToyEnsemble, poi_value: float) -> TailEstimate:
        """Estimate the p-value of ``poi_value`` from the toys that ``ensemble`` has now.

        The estimator is `StatisticDistribution.compute_log_tail`. Failed fits count as extreme,
        and their fraction of the p-value is added to the relative error in quadrature.

        Raises
        ------
        ConvergenceError
            If failed fits make up more than 5% of the p-value, or if no toy is in the null's tail.
        """
        threshold = self.compute_tail_threshold(ensemble, poi_value)
        # The statistic is never negative, so such a tail contains every toy and p = 1.
        if compute_tie_threshold(threshold) <= 0:
            return TailEstimate(0.0, 0.0, ensemble.toy_count, 0)
        distributions = self.compute_distributions(ensemble, poi_value, threshold)
        slope_ratio = 1.0
        if self.band is not None:
            slope_ratio = _compute_tail_slope_ratio(*distributions, band=self.band)
        log_p, error_terms = compute_log_tail_ratio(distributions, threshold, slope_ratio)

        tested = distributions[0]
        log_numerator = float(tested.compute_log_tail(threshold)[0])
        # Failed fits raise the null's tail too, but by a smaller fraction: outside the tail, the
        # ratio of the null's weights to the tested ones is smaller than inside it.
        failed_count, failed_fraction = tested.check_failed_fits(log_numerator, poi_value)
        log_error = math.hypot(compute_log_error(log_p, error_terms, ensemble), failed_fraction)

        if self.null is not None and not ensemble.is_exact:
            null = distributions[1]
            if threshold < math.inf:
                log_error = max(log_error, _compute_min_ratio_error(null, threshold))
            if self.band is not None:
                # An empirical quantile moves in steps of one toy's weight.
                log_toy_weight = null.log_weights[null.statistics == threshold].max()
                relative_step = math.exp(log_toy_weight - null.compute_log_tail(threshold)[0])
                log_error = math.hypot(log_error, (slope_ratio - 1) * relative_step)
        return TailEstimate(
            float(log_p), log_error, ensemble.toy_count, failed_count, error_terms, log_numerator
        )

    def plan_toy_count(
        self, ensemble: WeightedToyEnsemble, estimate: TailEstimate, error_ratio: float
    ) -> int:
        """Return the toy count for the next round, and update the ensemble's allocation for it.

        Parameters
        ----------
        ensemble : WeightedToyEnsemble
        estimate : TailEstimate
            The result from the present toys.
        error_ratio : float
            The present error over the target error.

        Returns
        -------
        int
            The new total number of toys, or 0 if no more are to be drawn.
        """
        max_count = min(self.max_toy_count, MAX_TOY_COUNT, ensemble.capacity)
        if ensemble.is_exact or ensemble.toy_count >= max_count:
            return 0
        # A part of the tail that no proposal point covers adds nothing to the estimated error until
        # a toy falls in it. Where toys are cheap, draw enough for that to happen by chance.
        affordable_count = min(
            compute_toy_budget(self.model) // _EXPLORATION_BUDGET_DIVISOR,
            _MAX_EXPLORATION_TOYS,
            max_count,
        )
        p_value = math.exp(max(estimate.log_numerator, _MIN_LOG_P))
        exploration_count = min(_EXPLORATION_TAIL_TOYS / p_value, affordable_count)
        if _MIN_EXPLORATION_GROWTH * ensemble.toy_count < exploration_count:
            return int(exploration_count)
        if error_ratio <= 1:
            return 0
        # The error decreases as 1/√toy_count, and a better allocation needs fewer toys.
        growth = _GROWTH_MARGIN * error_ratio**2 * ensemble.update_allocation(estimate.error_terms)
        return int(min(ensemble.toy_count * min(max(growth, _MIN_GROWTH), _MAX_GROWTH), max_count))

    def run_pilot(
        self, ensemble: WeightedToyEnsemble, poi_value: float, toy_count: int | None = None
    ) -> WeightedToyEnsemble:
        """Draw pilot toys, and add proposal points while a few toys dominate the tail.

        Parameters
        ----------
        ensemble : WeightedToyEnsemble
            As from `build_ensemble`. It is modified in place.
        poi_value : float
            The tested value, which defines the tail.
        toy_count : int, optional
            The size of the pilot, if it is less than `PILOT_TOY_COUNT`.

        Returns
        -------
        WeightedToyEnsemble
            ``ensemble`` with its pilot toys, or a new one with more proposal points.
        """
        max_restarts = min(_MAX_PILOT_RESTARTS, self.max_toy_count // (2 * PILOT_TOY_COUNT))
        for attempt in range(max_restarts + 1):
            ensemble.ensure_toy_count(min(toy_count or PILOT_TOY_COUNT, PILOT_TOY_COUNT))
            if ensemble.is_exact or attempt == max_restarts:
                break
            threshold = self.compute_tail_threshold(ensemble, poi_value)
            tested = self.compute_distributions(ensemble, poi_value, threshold)[0]
            is_in_tail = tested.statistics >= compute_tie_threshold(threshold)  # no failed fits
            point = find_cross_entropy_point(
                self.model,
                ensemble.data,
                np.where(is_in_tail, tested.log_weights, -np.inf),
                self.model.profile.fit_conditional_point(poi_value),
                min_effective_count=_MIN_EFFECTIVE_FRACTION * ensemble.toy_count,
                is_above=ensemble.poi_estimates > poi_value,
            )
            if point is None:
                break
            ensemble = ensemble.with_proposal_point(point)
        return ensemble

    def build_precise_ensemble(
        self, poi_value: float, *, toy_count: int | None = None, rtol: float = 0.02
    ) -> WeightedToyEnsemble:
        """Build an ensemble, run its pilot, and add toys until the p-value is precise enough.

        Parameters
        ----------
        poi_value : float
            The tested value.
        toy_count : int, optional
            A fixed number of toys, which overrides ``rtol``.
        rtol : float, default 0.02
            The target relative error of p. ``max_toy_count`` takes precedence.

        Returns
        -------
        WeightedToyEnsemble
        """
        ensemble = self.run_pilot(self.build_ensemble(poi_value), poi_value, toy_count)
        if toy_count:
            ensemble.ensure_toy_count(toy_count)
            return ensemble
        while True:
            estimate = self.estimate_tail(ensemble, poi_value)
            next_count = self.plan_toy_count(ensemble, estimate, estimate.log_error / rtol)
            if not next_count:
                return ensemble
            ensemble.ensure_toy_count(next_count)

    def estimate_p_value(
        self, poi_value: float, *, toy_count: int | None = None, rtol: float = 0.02
    ) -> TailEstimate:
        """Estimate the p-value of ``poi_value`` from new toys.

        The parameters are those of `build_precise_ensemble`, and the result that of
        `estimate_tail`.
        """
        return self.estimate_tail(
            self.build_precise_ensemble(poi_value, toy_count=toy_count, rtol=rtol), poi_value
        )


def _compute_min_ratio_error(null: StatisticDistribution, threshold: float) -> float:
    """Compute a lower bound on the relative error of CLs if the null's tail has few toys, or 0."""
    effective_count = compute_effective_sample_size(
        null.log_weights[is_at_least_as_extreme(null.statistics, threshold)]
    )
    if not effective_count:
        raise ConvergenceError(
            f"none of {len(null.statistics)} toys has as large a downward fluctuation as the "
            "data; check the background, or use CLs(calculator='asymptotic') or Bayes"
        )
    return 1 / math.sqrt(effective_count) if effective_count < _MIN_EFFECTIVE_TAIL_TOYS else 0.0


def _compute_tail_slope_ratio(
    tested: StatisticDistribution, null: StatisticDistribution, *, band: float
) -> float:
    """Compute d ln P_tested / d ln P_null along the tail, at the null's ``band`` quantile.

    The quantile comes from the same toys. An error in the null's tail moves it, and so moves the
    tested tail by this factor times as much.
    """
    thresholds = null.compute_quantiles(
        ndtr(np.array([-_SLOPE_HALF_STEP, _SLOPE_HALF_STEP]) - band)
    )
    with np.errstate(invalid="ignore"):
        tested_decrease = float(-np.diff(tested.compute_log_survival(thresholds))[0])
        null_decrease = float(-np.diff(null.compute_log_survival(thresholds))[0])
    if null_decrease > 0 and math.isfinite(tested_decrease):
        return tested_decrease / null_decrease
    return 1.0


def compute_log_tail_ratio(
    distributions: list[StatisticDistribution], observed: float | Floats, slope_ratio: float = 1.0
) -> tuple[Floats, Floats]:
    """Compute the log of the first distribution's tail probability over the second's, if any.

    Parameters
    ----------
    distributions : list of StatisticDistribution
        That under the tested value, and optionally that under the null, from the same toys.
    observed : float or ndarray, shape (true_point_count,)
    slope_ratio : float, default 1
        The factor on the null's error terms.

    Returns
    -------
    log_p, error_terms : ndarray
        As from `StatisticDistribution.compute_log_tail`. ``log_p`` is at most 0.
    """
    tested, *nulls = distributions
    log_p, error_terms = tested.compute_log_tail(observed)
    for null in nulls:
        null_log_p, null_error_terms = null.compute_log_tail(observed)
        log_p = np.minimum(log_p - np.maximum(null_log_p, LOG_FLOOR), 0.0)
        error_terms = error_terms - slope_ratio * null_error_terms
    return log_p, error_terms


def compute_log_error(log_p: Floats, error_terms: Floats, ensemble: WeightedToyEnsemble) -> Floats:
    """Compute the standard error of ``log_p``. It is infinite if no toy is in the tail.

    Parameters
    ----------
    log_p : ndarray, shape (...)
    error_terms : ndarray, shape (..., term_count)
        With ``log_p``, the result of `compute_log_tail_ratio`.
    ensemble : WeightedToyEnsemble
        Their source. If it is exact, an empty tail has an error of 0.

    Returns
    -------
    ndarray, shape (...)
    """
    is_unknown = (log_p == -np.inf) & (not ensemble.is_exact)
    return np.where(is_unknown, np.inf, combine_error_terms(error_terms))
