"""Tail probabilities in the marginal ensemble, as weighted sums over toys.

Each toy has a *membership* in the tail: 1 if its statistic reaches the threshold, a value from 0 to
1 if it does not but its signal data tie with those at the threshold, and otherwise 0.

A tail probability is Σ weight × membership, with the weights of the hypothesis from `MarginalToys`.
The statistic is that of `path_statistic`, which also defines ties. `nuisance_shrinkage` defines the
*shrinkage*, and `cls_calculators` the term *band*.
"""

import math

import numpy as np
from scipy import special

from bayesnuis.methods.upper_limits.marginal_tails import MarginalTails, TailThreshold
from bayesnuis.methods.upper_limits.marginal_toys import (
    OBSERVED_INDEX,
    ROUNDED_OBSERVED_INDEX,
    SOURCE_COUNT,
    MarginalToys,
)
from bayesnuis.methods.upper_limits.path_statistic import PathStatistic
from bayesnuis.numerics.arrays import Bools, Floats
from bayesnuis.toys.ensemble import LOG_FLOOR, compute_log_sum_exp
from bayesnuis.toys.proposals import compute_effective_sample_size
from bayesnuis.toys.statistics import is_at_least_as_extreme

# In the log-likelihood ratio that identifies equal signal data. It involves no fit, so this only
# needs to exceed the rounding error.
_RATIO_TOLERANCE = 1e-7
# If ln CL_b is this close to that of the band, the quantile is the threshold, not the data.
_QUANTILE_TOLERANCE = 0.1
# The effective fraction of the toys that reweighting must keep. At their center it is over a third.
_MIN_EFFECTIVE_FRACTION = 0.05
# The effective number of toys in the tail without signal that a reliable error needs.
_MIN_TAIL_TOY_COUNT = 10


class ToyTailEstimator:
    """The tails of each row of data, for POI values near the center of a set of toys.

    Parameters
    ----------
    toys : MarginalToys
    threshold : TailThreshold
        The outcome at which the tails start.

    Attributes
    ----------
    toy_count : int
        The number of toys for each row.
    """

    def __init__(self, toys: MarginalToys, threshold: TailThreshold) -> None:
        self.toy_count = toys.toy_count
        self._toys = toys
        self._threshold = threshold
        self._statistic = PathStatistic(toys)
        self._tie_weights = self._compute_tie_weights()

    def _compute_tie_weights(self) -> Floats:
        """Return the membership of each toy if its signal data tie with those at the threshold.

        Equal counts with shifted subsidiary data are not a tie, so it decreases with the shrinkage.
        Toys without events always tie, so that no signal under 3 events is excluded.
        """
        shrinkage = self._toys.ensemble.shrinkage
        if shrinkage is None:
            return np.ones(1)
        has_events = self._toys.data[:, : self.toy_count].any(axis=-1)
        return 1 - has_events * shrinkage.max(axis=-1)

    def _compare_toys(
        self,
        statistics: Floats,
        threshold_statistics: Floats,
        threshold_ratios: Floats,
        tie_factors: Floats | float,
    ) -> tuple[Floats, Bools]:
        """Return each toy's membership and whether it ties, for one threshold in each row."""
        toy_ratios = self._statistic.tie_ratios[:, : self.toy_count]
        is_tied = np.abs(toy_ratios - threshold_ratios) <= _RATIO_TOLERANCE
        is_extreme = is_at_least_as_extreme(statistics[:, : self.toy_count], threshold_statistics)
        return np.where(is_extreme, 1.0, is_tied * tie_factors * self._tie_weights), is_tied

    def _compare_with_observed(self, statistics: Floats) -> tuple[Floats, Bools]:
        """Apply `_compare_toys` with the observed data as the threshold."""
        # Non-integer counts tie in part with the nearest integers, which keeps p continuous.
        data = self._toys.data
        distances = np.abs(data[:, OBSERVED_INDEX] - data[:, ROUNDED_OBSERVED_INDEX])
        return self._compare_toys(
            statistics,
            statistics[:, OBSERVED_INDEX, None],
            self._statistic.tie_ratios[:, ROUNDED_OBSERVED_INDEX, None],
            tie_factors=(1 - 2 * distances).prod(axis=1, keepdims=True),
        )

    def _compare_with_quantile(self, statistics: Floats, band: float) -> tuple[Floats, Bools]:
        """Apply `_compare_toys` with the toy at the Φ(``band``) quantile without signal."""
        # Sort from background-like to signal-like, and find the first toy at which the cumulative
        # weight without signal reaches Φ(band).
        order = np.argsort(-statistics[:, : self.toy_count], axis=1)
        sorted_weights = np.exp(np.take_along_axis(self._toys.null_log_weights, order, axis=1))
        cdf = np.cumsum(sorted_weights, axis=1)
        ranks = (cdf[:, :-1] < special.ndtr(band)).sum(axis=1, keepdims=True)
        quantile_indices = np.take_along_axis(order, ranks, axis=1)
        return self._compare_toys(
            statistics,
            np.take_along_axis(statistics, quantile_indices, axis=1),
            np.take_along_axis(self._statistic.tie_ratios, quantile_indices, axis=1),
            tie_factors=1.0,
        )

    def _compute_memberships(self, statistics: Floats) -> tuple[Floats, Bools]:
        """Return each toy's membership in the tail, and whether it ties with the threshold."""
        band = self._threshold.band
        if band is None:
            return self._compare_with_observed(statistics)
        memberships, is_tied = self._compare_with_quantile(statistics, band)
        if not self._threshold.is_floor:
            return memberships, is_tied
        observed_memberships, is_tied_with_observed = self._compare_with_observed(statistics)
        return np.maximum(observed_memberships, memberships), is_tied_with_observed | is_tied

    def _compute_tail_slope_ratios(self, log_signal: Floats, log_background: Floats) -> Floats:
        """Return d ln p_{s+b} / d ln CL_b where a quantile is the threshold, and otherwise 0.

        An error in the tail without signal moves the quantile, and with it the other tail.
        """
        band, is_floor = self._threshold
        if band is None:
            return np.zeros(len(log_signal))
        is_quantile = np.abs(log_background - special.log_ndtr(band)) < _QUANTILE_TOLERANCE
        ratios = _compute_hazard(log_signal) / _compute_hazard(log_background)
        return np.where(is_quantile | (not is_floor), ratios, 0.0)

    def can_reweight(self, value: float) -> bool:
        """Return whether enough toys of the first row have weight at the POI ``value``."""
        log_weights = self._toys.compute_log_weights(value)[0]
        return (
            compute_effective_sample_size(log_weights) >= _MIN_EFFECTIVE_FRACTION * self.toy_count
        )

    def estimate_tails(self, value: float) -> MarginalTails:
        """Return the tails of each row at the POI ``value``; ln p_{s+b} is NaN if a fit failed."""
        ensemble = self._toys.ensemble
        tested_points = ensemble.replace_failed_fits(ensemble.fit_hypothesis(value))
        log_weights = self._toys.compute_log_weights(value)
        with np.errstate(invalid="ignore", divide="ignore"):
            statistics = self._statistic.compute_statistics(value, tested_points)
            memberships, is_tied = self._compute_memberships(statistics)
            log_memberships = np.log(memberships)
        # The same memberships give both tails; only the weights differ.
        log_signal, signal_terms, _ = _sum_tail(log_weights, log_memberships)
        log_background, background_terms, tail_toy_counts = _sum_tail(
            self._toys.null_log_weights, log_memberships
        )
        tied_log_weights = np.where(is_tied, log_weights + log_memberships, -np.inf)
        log_ties = compute_log_sum_exp(tied_log_weights)[:, 0]

        # The tails share their toys, so their error terms are combined before taking the norm.
        slope_ratios = self._compute_tail_slope_ratios(log_signal, log_background)[:, None]
        ratio_terms = signal_terms - np.maximum(slope_ratios, 1.0) * background_terms
        with np.errstate(divide="ignore"):
            has_sparse_tail = tail_toy_counts < _MIN_TAIL_TOY_COUNT
            min_ratio_errors = np.where(has_sparse_tail, 1 / np.sqrt(tail_toy_counts), 0.0)
        return MarginalTails(
            np.where(self._toys.is_fitted, log_signal, np.nan),
            log_background,
            ratio_error=np.maximum(np.linalg.norm(ratio_terms, axis=1), min_ratio_errors),
            signal_error=np.linalg.norm(signal_terms - slope_ratios * background_terms, axis=1),
            tie_fraction=np.exp(log_ties - np.maximum(log_signal, LOG_FLOOR)),
        )


def _sum_tail(log_weights: Floats, log_memberships: Floats) -> tuple[Floats, Floats, Floats]:
    """Sum the weights of the toys in the tail. Both arguments are (row_count, toy_count).

    Returns
    -------
    log_p : ndarray, shape (row_count,)
    error_terms : ndarray, shape (row_count, toy_count)
        The norm of each row is the error of ``log_p``, with each source treated as a stratum.
    effective_counts : ndarray, shape (row_count,)
        The effective number of toys in the tail.
    """
    log_terms = log_weights + log_memberships
    log_p = compute_log_sum_exp(log_terms)
    fractions = np.exp(log_terms - np.maximum(log_p, LOG_FLOOR))
    # The number of toys from each source is fixed, so only deviations from its mean add error.
    error_terms = (fractions - np.exp(log_weights)).reshape(len(log_terms), SOURCE_COUNT, -1)
    error_terms = (error_terms - error_terms.mean(axis=-1, keepdims=True)).reshape(log_terms.shape)
    square_sums = np.einsum("ij,ij->i", fractions, fractions)
    effective_counts = 1 / np.where(square_sums > 0, square_sums, np.inf)
    return np.minimum(log_p[:, 0], 0.0), error_terms, effective_counts


def _compute_hazard(log_tail: Floats) -> Floats:
    """Return φ(z)/Φ(z) at the normal deviate z of each tail probability."""
    deviates = special.ndtri_exp(np.clip(log_tail, -700.0, -1e-3))
    return math.sqrt(2 / math.pi) / special.erfcx(-deviates / math.sqrt(2))
