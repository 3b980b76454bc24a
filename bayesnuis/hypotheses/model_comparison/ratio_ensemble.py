"""The distribution of t = −2 ln(L₀/L₁) under two hypotheses, from one set of weighted rows.

A row is either a toy (`draw_ensemble`) or an enumerated outcome of a few counts
(`enumerate_ensemble`). It has one value of t, and one weight under each hypothesis. The rows come
from *sources* (`SharedDataSource`): those of H0 and H1, and those of `proposals`, which fill the
tails.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from bayesnuis import progress
from bayesnuis.hypotheses.model_comparison.hypothesis import (
    HypothesisPair,
    SharedDataSource,
    compute_ratio_statistic,
)
from bayesnuis.hypotheses.model_comparison.results import RatioDistribution
from bayesnuis.likelihood.simulation import enumerate_data, find_unique_rows
from bayesnuis.numerics.arrays import Floats
from bayesnuis.toys.p_values import PValue
from bayesnuis.toys.statistics import compute_tie_threshold
from bayesnuis.toys.tail_estimation import TailSums, compute_batch_size

_MAX_OUTCOMES_PER_POINT = 20_000
# Thresholds step through each tail of each distribution evenly in Z, from 8σ to the median.
_THRESHOLD_TAIL_PROBABILITIES = special.ndtr(np.linspace(-8, 0, 201))
_HISTOGRAM_BIN_COUNT = 80
_HISTOGRAM_TAIL_PROBABILITY = 5e-4  # omitted at each end
# A statistic with fewer distinct values, evenly spaced, is that of one count. Each gets a bin.
_MAX_LATTICE_VALUES = 4 * _HISTOGRAM_BIN_COUNT
_LATTICE_DECIMALS = 5
_LATTICE_SPACING_TOLERANCE = 1e-3


@dataclass(frozen=True)
class LikelihoodRatioEnsemble:
    """Values of the statistic t, with their weights under each hypothesis.

    Attributes
    ----------
    statistics : ndarray, shape (row_count,)
        NaN where a fit failed.
    log_weights : ndarray, shape (2, row_count)
        Under H0 and H1: log-probabilities of outcomes, or the logs of toy weights of mean 1.
    max_weight : float or None
        An upper bound on the weights of toys; ``None`` for enumerated outcomes.
    """

    statistics: Floats
    log_weights: Floats
    max_weight: float | None

    @property
    def toy_count(self) -> int:
        """The number of toys; 0 for enumerated outcomes."""
        return 0 if self.max_weight is None else len(self.statistics)

    def estimate_tail(self, hypothesis_index: int, sign: int, threshold: float) -> PValue:
        """Estimate P(t ≥ ``threshold``) if ``sign`` is 1, or P(t ≤ ``threshold``) if it is −1.

        The estimator, the tie tolerance and the failure policy are those of `TailSums`. A failed
        fit therefore counts in both tails.

        Parameters
        ----------
        hypothesis_index : {0, 1}
            The hypothesis, H0 or H1, under which the probability is computed.
        sign : {1, -1}
            1 for the upper tail, and −1 for the lower tail.
        threshold : float
            The value of t at which the tail starts.

        Returns
        -------
        PValue
        """
        log_weights = self.log_weights[hypothesis_index]
        sums = TailSums.from_toys(sign * self.statistics, log_weights, sign * threshold)
        if self.max_weight is None:
            return sums.compute_exact_p_value()
        return sums.estimate_weighted_p_value(self.max_weight)


def enumerate_ensemble(
    hypotheses: HypothesisPair, sources: Sequence[SharedDataSource]
) -> LikelihoodRatioEnsemble | None:
    """Enumerate the likely outcomes of all ``sources``; ``None`` unless they are a few counts."""
    row_blocks = []
    for source in sources:
        mixture = source.mixture
        # The columns that the models do not share stay as observed.
        fixed_mask = ~mixture.likelihood.select_named_columns(source.observation_names)
        for point in mixture.points:
            enumeration = enumerate_data(
                mixture.likelihood,
                point,
                mixture.data,
                fixed_mask,
                max_row_count=_MAX_OUTCOMES_PER_POINT,
            )
            if enumeration is None:
                return None
            point_rows, _ = enumeration
            row_blocks.append(point_rows[:, source.column_indices])
    rows = np.unique(np.concatenate(row_blocks), axis=0)
    log_densities = np.array(
        [hypothesis.source.compute_log_density(rows) for hypothesis in hypotheses]
    )
    # Normalize over the enumerated rows, for each hypothesis.
    log_probabilities = log_densities - special.logsumexp(log_densities, axis=1)[:, None]
    statistics = compute_ratio_statistic(hypotheses, rows)
    return LikelihoodRatioEnsemble(statistics, log_probabilities, max_weight=None)


def draw_ensemble(
    hypotheses: HypothesisPair,
    sources: Sequence[SharedDataSource],
    toy_count: int,
    rng: np.random.Generator,
) -> LikelihoodRatioEnsemble:
    """Draw toys equally from all ``sources``, and weight them under each hypothesis.

    The weight of a toy under a hypothesis is its density there, over the mean of its densities in
    all sources (the balance heuristic). No weight can exceed the number of sources.

    Parameters
    ----------
    hypotheses : (Hypothesis, Hypothesis)
    sources : sequence of SharedDataSource
        The first two must be those of the ``hypotheses``.
    toy_count : int
        The total number of toys, which is rounded up to a multiple of the number of sources.
    rng : numpy.random.Generator

    Returns
    -------
    LikelihoodRatioEnsemble
    """
    toys_per_source = math.ceil(toy_count / len(sources))
    batch_size = compute_batch_size(hypotheses[0].model.likelihood)
    statistic_batches, log_ratio_batches = [], []
    with progress.track_task("Drawing toys", toys_per_source * len(sources)) as advance:
        for source in sources:
            for start in range(0, toys_per_source, batch_size):
                toys = source.draw_toys(min(batch_size, toys_per_source - start), rng)
                rows, inverse_indices = find_unique_rows(toys)
                # Shape (source_count, row_count). Its first two rows are those of H0 and H1.
                log_densities = np.array([other.compute_log_density(rows) for other in sources])
                log_ratios = log_densities[:2] - np.logaddexp.reduce(log_densities)
                log_ratio_batches.append(log_ratios[:, inverse_indices])
                statistic_batches.append(compute_ratio_statistic(hypotheses, rows)[inverse_indices])
                advance(len(toys))
    log_weights = np.concatenate(log_ratio_batches, axis=1) + math.log(len(sources))
    return LikelihoodRatioEnsemble(
        np.concatenate(statistic_batches), log_weights, max_weight=len(sources)
    )


def summarize_distributions(
    ensemble: LikelihoodRatioEnsemble,
) -> tuple[tuple[RatioDistribution, RatioDistribution], Floats, Floats]:
    """Summarize the distribution of t under each hypothesis.

    Failed fits count in both tabulated tails, as in `LikelihoodRatioEnsemble.estimate_tail`. The
    moments, the median and the histogram exclude them.

    Returns
    -------
    spreads : (RatioDistribution, RatioDistribution)
        The summaries under H0 and H1.
    thresholds : ndarray
        The values of t at which their tail probabilities are tabulated.
    edges : ndarray
        The bin edges of their histograms.
    """
    is_failed = np.isnan(ensemble.statistics)
    failed_probabilities = np.zeros(2)
    if is_failed.any():
        failed_probabilities = special.softmax(ensemble.log_weights, axis=1) @ is_failed
    # Sort the valid rows by t. The weights and both tails have shape (2, valid_count).
    valid_count = np.count_nonzero(~is_failed)
    order = np.argsort(ensemble.statistics)[:valid_count]  # NaN sorts last
    t = ensemble.statistics[order]
    weights = special.softmax(ensemble.log_weights[:, order], axis=1)
    lower_tails = np.minimum(np.cumsum(weights, axis=1), 1.0)
    upper_tails = np.minimum(np.cumsum(weights[:, ::-1], axis=1)[:, ::-1], 1.0)

    # The thresholds are quantiles of both tails under both hypotheses. Upper tails decrease, so
    # they are negated for the search.
    indices = [np.searchsorted(tail, _THRESHOLD_TAIL_PROBABILITIES) for tail in lower_tails]
    indices += [np.searchsorted(-tail, -_THRESHOLD_TAIL_PROBABILITIES) for tail in upper_tails]
    thresholds = np.unique(t[np.minimum(np.concatenate(indices), len(t) - 1)])
    # The first and the last of the statistics that tie with each threshold.
    first_ties = compute_tie_threshold(thresholds, shrink_near_zero=False)
    last_ties = -compute_tie_threshold(-thresholds, shrink_near_zero=False)
    first_indices = np.searchsorted(t, first_ties)
    last_indices = np.searchsorted(t, last_ties, side="right") - 1
    edges = _choose_histogram_edges(t, lower_tails, upper_tails)

    def build_spread(hypothesis_index: int) -> RatioDistribution:
        """Summarize the distribution of t under one hypothesis."""
        probabilities = weights[hypothesis_index]
        failed = failed_probabilities[hypothesis_index]
        is_possible = probabilities > 0  # avoids 0 × ∞ for an infinite t
        with np.errstate(invalid="ignore"):
            mean = probabilities[is_possible] @ t[is_possible]
            variance = probabilities[is_possible] @ (t[is_possible] - mean) ** 2
        return RatioDistribution(
            mean=float(mean),
            sd=float(np.sqrt(variance)),
            median=float(t[np.searchsorted(lower_tails[hypothesis_index], 0.5)]),
            above=failed + (1 - failed) * upper_tails[hypothesis_index, first_indices],
            below=failed + (1 - failed) * lower_tails[hypothesis_index, last_indices],
            density=np.histogram(t, edges, weights=probabilities)[0] / np.diff(edges),
        )

    return (build_spread(0), build_spread(1)), thresholds, edges


def _choose_histogram_edges(statistics: Floats, lower_tails: Floats, upper_tails: Floats) -> Floats:
    """Choose bins that span the central part of both distributions of the sorted ``statistics``."""
    is_central = np.minimum(lower_tails, upper_tails) > _HISTOGRAM_TAIL_PROBABILITY
    central = statistics[np.isfinite(statistics) & is_central.any(axis=0)]
    # If t takes few, evenly spaced values, center one bin on each.
    values = np.unique(central.round(_LATTICE_DECIMALS))
    if 1 < len(values) < _MAX_LATTICE_VALUES:
        spacings = np.diff(values)
        if np.ptp(spacings) < _LATTICE_SPACING_TOLERANCE:
            return np.append(values, values[-1] + spacings[0]) - spacings[0] / 2
    return np.histogram_bin_edges(central, _HISTOGRAM_BIN_COUNT)
