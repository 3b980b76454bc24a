"""Weighted pseudo-data, and the distributions of profile likelihood statistics that they give.

A `WeightedToyEnsemble` draws toys at several points at once and reweights them to any true point.
One set of toys then serves both hypotheses and all nearby values of the POI, and extends far into
the tails. A `StatisticDistribution` is its view for one tested value and one or more true points.

A *row* is one toy or enumerated outcome. A *true point* is a parameter vector under which
probabilities are computed. A toy's *rank* is the CDF of the stratification statistic at that toy,
and its *cell probability* is the probability that it represents; see `strata`.
"""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from bayesnuis.execution.chunks import map_chunks
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.toys import failed_fits, strata
from bayesnuis.toys.likely_outcomes import enumerate_likely_outcomes
from bayesnuis.toys.mixture import ProposalMixture, compute_data_log_density
from bayesnuis.toys.proposals import add_interior_points
from bayesnuis.toys.statistics import (
    Side,
    ToyFitCache,
    compute_chunk_size,
    compute_tie_threshold,
    is_at_least_as_extreme,
)

# Replaces ln 0 where a logarithm is subtracted, since −∞ − (−∞) is NaN.
LOG_FLOOR = -1e300

_MAX_STORED_FLOATS = 2**24  # 128 MiB
_FIT_FLOATS_PER_TOY = 5  # the size of a toy's record in `ToyFitCache`
_RANK_BIN_COUNT = 24
_BIN_SMOOTHING_KERNEL = (0.25, 0.5, 0.25)
# The fraction of toys that is fitted at ranks where the pilot showed no sampling noise.
_MIN_ACCEPTANCE_RATE = 0.1
_OVERSAMPLING_FACTOR = 1.05  # so that one round of draws usually gives enough accepted toys


def compute_log_sum_exp(log_values: Floats) -> Floats:
    """Compute ln Σ exp(``log_values``) over the last axis, which is kept.

    With `scipy.special.logsumexp` instead, a default CLs limit for one count and one or two
    nuisance parameters takes 5% to 25% longer.
    """
    maximum = np.maximum(log_values.max(axis=-1, keepdims=True), LOG_FLOOR)
    with np.errstate(divide="ignore"):
        return maximum + np.log(np.exp(log_values - maximum).sum(axis=-1, keepdims=True))


@dataclass(frozen=True)
class StatisticDistribution:
    """The weighted empirical distribution of a test statistic.

    Attributes
    ----------
    statistics : ndarray, shape (row_count,)
        The statistic of each row of pseudo-data; NaN where its fit failed.
    log_weights : ndarray, shape (row_count,) or (true_point_count, row_count)
        The log-probabilities of the rows, normalized to sum to 1 for each true point.
    is_exact : bool
        Whether the rows are all likely outcomes, so that there is no sampling error.
    cell_probabilities : ndarray, shape (row_count,), or None
        Those of stratified toys; see `strata.compute_cell_probabilities`.
    """

    statistics: Floats
    log_weights: Floats
    is_exact: bool = False
    cell_probabilities: Floats | None = None

    @classmethod
    def from_unweighted_toys(cls, statistics: Floats) -> StatisticDistribution:
        """Build the distribution of toys that were drawn under the hypothesis itself."""
        return cls(statistics, np.full(len(statistics), -math.log(len(statistics))))

    def check_failed_fits(self, log_p: float, poi_value: float) -> tuple[int, float]:
        """Apply the limit of `failed_fits` to a tail probability.

        Parameters
        ----------
        log_p : float
            ln p, or ln max(p, alpha). With several true points, it is the largest.
        poi_value : float
            The tested value, for the error message.

        Returns
        -------
        failed_count : int
            The number of failed fits that have weight.
        failed_fraction : float
            Their probability over p; with several true points, the largest.

        Raises
        ------
        ConvergenceError
            If that fraction exceeds 5%.
        """
        is_failed = np.isnan(self.statistics)
        if not is_failed.any():
            return 0, 0.0
        has_weight = np.atleast_2d(self.log_weights > -np.inf).any(axis=0)
        failed_count = int((is_failed & has_weight).sum())
        fractions = failed_fits.compute_failed_fraction(self.statistics, self.log_weights, log_p)
        fraction = float(fractions.max())
        failed_fits.validate_failed_fraction(fraction, failed_count, len(is_failed), poi_value)
        return failed_count, fraction

    def compute_max_p_value(self, observed: float, alpha: float, poi_value: float) -> float:
        """Compute the largest P(q ≥ ``observed``) among the true points, to compare with ``alpha``.

        It is the p of `compute_log_tail`, without the cost of its logarithms and error terms.

        Parameters
        ----------
        observed : float
            The statistic of the observed data.
        alpha : float
            The test size. It enters only the check of failed fits.
        poi_value : float
            The tested value, for the error message.

        Returns
        -------
        float

        Raises
        ------
        ConvergenceError
            If failed fits make up more than 5% of max(p, ``alpha``) at the tested ``poi_value``.
        """
        is_extreme = is_at_least_as_extreme(self.statistics, observed)
        p = min(float(np.max(np.exp(self.log_weights) @ is_extreme)), 1.0)
        self.check_failed_fits(math.log(max(p, alpha)), poi_value)
        return p

    def compute_log_tail(self, observed: float | Floats) -> tuple[Floats, Floats]:
        """Estimate ln P(q ≥ ``observed``) by self-normalized importance sampling.

        With normalized weights wᵢ and tail indicators Iᵢ, p = Σ wᵢ Iᵢ, and toy i adds the term
        wᵢ Iᵢ / p − wᵢ to the error of ln p. For stratified toys, the terms are differences of
        those. The tail is that of `is_at_least_as_extreme`, so the caller must apply
        `check_failed_fits`. `tail_estimation.TailSums` has the estimators for weights that are not
        normalized.

        Parameters
        ----------
        observed : float or ndarray, shape (true_point_count,)

        Returns
        -------
        log_p : ndarray, shape () or (true_point_count,)
        error_terms : ndarray, shape (..., term_count)
            The input of `strata.combine_error_terms`. There are none for an exact sum.
        """
        is_extreme = is_at_least_as_extreme(self.statistics, np.asarray(observed)[..., None])
        tail_log_weights = np.where(is_extreme, self.log_weights, -np.inf)
        log_p = compute_log_sum_exp(tail_log_weights)
        tail_fractions = np.exp(tail_log_weights - np.maximum(log_p, LOG_FLOOR))
        error_terms = tail_fractions - np.exp(self.log_weights)
        if self.cell_probabilities is not None:
            error_terms = strata.compute_stratified_error_terms(
                error_terms, self.cell_probabilities
            )
        if self.is_exact:
            error_terms = error_terms[..., :0]
        return np.minimum(log_p[..., 0], 0.0), error_terms

    def compute_log_survival(self, thresholds: Floats) -> Floats:
        """Compute ln P(q ≥ x), without errors, for each x in ``thresholds``, at one true point."""
        order = np.argsort(self.statistics)
        # log_tails[i] sums the weights of sorted rows i and above. Its extra last element, −∞,
        # serves a threshold above every statistic.
        descending_log_weights = np.append(-np.inf, self.log_weights[order][::-1])
        log_tails = np.logaddexp.accumulate(descending_log_weights)[::-1]
        return np.minimum(
            log_tails[np.searchsorted(self.statistics[order], compute_tie_threshold(thresholds))],
            0.0,
        )

    def compute_quantiles(self, probabilities: Floats) -> Floats:
        """Compute the smallest statistics at which the CDF is at least ``probabilities``.

        Failed fits are excluded. There must be one true point.
        """
        valid_count = np.count_nonzero(~np.isnan(self.statistics))
        order = np.argsort(self.statistics)[:valid_count]  # NaN sorts last
        cdf = np.cumsum(np.exp(self.log_weights[order]))
        return self.statistics[order][np.searchsorted(cdf[:-1], probabilities * cdf[-1])]


class WeightedToyEnsemble:
    """Pseudo-data, main and auxiliary, that cover the likely outcomes at several points.

    If there are few likely outcomes, the ensemble enumerates them all. Otherwise it starts empty,
    and `ensure_toy_count` draws toys.

    Parameters
    ----------
    model : Model
    proposal_points : ndarray, shape (point_count, parameter_count)
        The points at which toys are drawn, in equal numbers.
    seed : int or sequence of int
    executor : optional
        Runs the chunks of draws and fits; see `map_chunks`. No result depends on it.
    allow_exact : bool, default True
        ``False`` draws toys even if the outcomes could be enumerated.
    stratification_points : pair of ndarray, optional
        Toys are stratified by the likelihood ratio of these two points, and their fits start at
        the first.

    Attributes
    ----------
    is_exact : bool
        Whether the outcomes are enumerated.
    """

    def __init__(
        self,
        model: Model,
        proposal_points: Floats,
        *,
        seed: Any,
        executor: Any = None,
        allow_exact: bool = True,
        stratification_points: tuple[Floats, Floats] | None = None,
    ) -> None:
        self.model = model
        self._proposal_points = proposal_points
        self._stratification_points = stratification_points
        points = add_interior_points(model, np.unique(proposal_points, axis=0))
        component_weights = np.full(len(points), 1 / len(points))
        self._mixture = ProposalMixture(model.likelihood, model.data, points, component_weights)
        self._seed_sequence = np.random.SeedSequence(seed)
        start_point = stratification_points[0] if stratification_points else None
        self._fit_cache = ToyFitCache(model, executor, start_point)

        # A row's weight is its density over the reference density, times its cell probability.
        self._log_reference_densities = np.empty(0)
        self._ranks = np.empty(0)
        self._cell_probabilities: Floats | None = None
        self._acceptance_rates = np.ones(_RANK_BIN_COUNT)
        self._log_weight_cache: dict[bytes, Floats] = {}

        rows = enumerate_likely_outcomes(model, points) if allow_exact else None
        self.is_exact = rows is not None
        if rows is not None:
            self._fit_cache.add_toys(rows)
            # This reference makes each weight the probability of its row.
            self._log_reference_densities = np.zeros(
                len(rows)
            ) - model.likelihood.compute_log_constant(rows)

    @cached_property
    def _stratification(self) -> strata.StratificationStatistic | None:
        """The statistic by which toys are stratified, if there is one."""
        if self._stratification_points is None:
            return None
        return strata.StratificationStatistic.from_points(
            self._mixture, *self._stratification_points
        )

    @property
    def toy_count(self) -> int:
        """The number of toys; 0 if the ensemble is exact."""
        return 0 if self.is_exact else len(self.data)

    @property
    def capacity(self) -> int:
        """The largest number of toys within the memory limit."""
        return _MAX_STORED_FLOATS // (len(self.model.data) + _FIT_FLOATS_PER_TOY)

    @property
    def data(self) -> Floats:
        """The pseudo-data, shape (row_count, column_count). Adding toys may reorder them."""
        return self._fit_cache.data

    @property
    def poi_estimates(self) -> Floats:
        """The POI estimate of each row, shape (row_count,); NaN where the fit failed."""
        return self._fit_cache.poi_estimates

    def with_proposal_point(self, point: Floats) -> WeightedToyEnsemble:
        """Return a new, empty ensemble that also draws at ``point``."""
        return WeightedToyEnsemble(
            self.model,
            np.vstack([self._proposal_points, point]),
            seed=self._seed_sequence.spawn(1)[0].generate_state(4),
            executor=self._fit_cache.executor,
            allow_exact=False,
            stratification_points=self._stratification_points,
        )

    def update_allocation(self, error_terms: Floats) -> float:
        """Concentrate later toys at the ranks with large ``error_terms`` (Neyman's allocation).

        Returns
        -------
        float
            The expected factor, at most 1, on the number of toys that a given error needs.
        """
        cells = self._cell_probabilities
        if cells is None or not error_terms.any():
            return 1.0
        # Sum the variance in bins of rank. Each error term belongs to two adjacent toys, so there
        # is one term fewer than toys. The divisor removes the effect of the present allocation.
        bin_indices = np.minimum(self._ranks[1:] * _RANK_BIN_COUNT, _RANK_BIN_COUNT - 1)
        bin_variances = np.bincount(
            bin_indices.astype(np.intp),
            error_terms**2 / np.sqrt(cells[1:] * cells[:-1]),
            _RANK_BIN_COUNT,
        )
        # Smooth over neighboring bins, since a pilot has few of the toys that matter.
        deviations = np.sqrt(np.convolve(bin_variances, _BIN_SMOOTHING_KERNEL, "same"))
        # The optimal density of toys is proportional to the standard deviation in each bin.
        rates = np.maximum(deviations / deviations.max(), _MIN_ACCEPTANCE_RATE)
        self._acceptance_rates = rates
        expected_variance = (deviations**2 / rates).sum() * rates.mean() / self.toy_count
        return min(float(expected_variance / (error_terms @ error_terms)), 1.0)

    def ensure_toy_count(self, toy_count: int) -> None:
        """Draw and fit toys until there are at least ``toy_count``. An exact ensemble is final."""
        missing_count = toy_count - self.toy_count
        if self.is_exact or missing_count <= 0:
            return
        chunk_count = math.ceil(missing_count / compute_chunk_size(self.model))
        draw_chunk = partial(
            _draw_chunk,
            self._mixture,
            self._stratification,
            self._acceptance_rates,
            math.ceil(missing_count / chunk_count),
        )
        seeds = self._seed_sequence.spawn(chunk_count)
        chunks = map_chunks(draw_chunk, seeds, executor=self._fit_cache.executor)
        data, log_densities, ranks = map(np.concatenate, zip(*chunks, strict=True))

        self._log_reference_densities = np.append(self._log_reference_densities, log_densities)
        # Stratified toys are stored in order of rank, so merge the new ones into that order.
        order = None
        if self._stratification is not None:
            ranks = np.append(self._ranks, ranks)
            order = np.argsort(ranks)
            self._ranks = ranks[order]
            self._log_reference_densities = self._log_reference_densities[order]
            self._cell_probabilities = strata.compute_cell_probabilities(self._ranks)
        self._fit_cache.add_toys(data, order)
        self._log_weight_cache.clear()

    def compute_statistics(
        self, poi_value: float, side: Side, threshold: float | None = None
    ) -> Floats:
        """Compute each row's statistic at ``poi_value``.

        The parameters and the result are those of `ToyFitCache.compute_statistics`.
        """
        return self._fit_cache.compute_statistics(poi_value, side, threshold)

    def compute_log_weights(self, true_points: Floats) -> Floats:
        """Compute the normalized log-probability of each row at one or more true points.

        Parameters
        ----------
        true_points : ndarray, shape (parameter_count,) or (true_point_count, parameter_count)

        Returns
        -------
        ndarray, shape (row_count,) or (true_point_count, row_count)
        """
        key = true_points.tobytes()
        log_weights = self._log_weight_cache.pop(key, None)
        if log_weights is None:
            log_weights = self._evaluate_log_weights(np.atleast_2d(true_points))
        # Keep the two latest entries: a search asks for the null's weights at every step.
        previous_entries = list(self._log_weight_cache.items())[-1:]
        self._log_weight_cache = dict([*previous_entries, (key, log_weights)])
        return log_weights if np.ndim(true_points) > 1 else log_weights[0]

    def _evaluate_log_weights(self, true_points: Floats) -> Floats:
        """Compute the log-weights, shape (true_point_count, row_count), without the cache."""
        likelihood = self.model.likelihood
        point_count, row_count = len(true_points), len(self.data)
        if point_count > 1:
            log_densities = compute_data_log_density(
                likelihood,
                np.repeat(true_points, row_count, axis=0),
                self.data,
                row_indices=np.tile(np.arange(row_count), point_count),
            )
        else:
            log_densities = compute_data_log_density(likelihood, true_points, self.data)
        log_densities = log_densities.reshape(point_count, row_count)
        with np.errstate(invalid="ignore"):
            # fmax turns the NaN of −∞ − (−∞) into a weight of 0.
            log_weights = np.fmax(log_densities - self._log_reference_densities, -np.inf)
        if self._cell_probabilities is not None:
            log_weights += np.log(self._cell_probabilities)
        log_weights -= np.maximum(compute_log_sum_exp(log_weights), LOG_FLOOR)
        return log_weights

    def compute_distribution(
        self, poi_value: float, side: Side, true_points: Floats, threshold: float | None = None
    ) -> StatisticDistribution:
        """Compute the distribution of the statistic for ``poi_value`` at one or more true points.

        Parameters
        ----------
        poi_value : float
            The tested value, which defines the statistic.
        side : {"upper", "lower", "both"}
            The estimates that count against ``poi_value``; see `statistics.Side`.
        true_points : ndarray, shape (parameter_count,) or (true_point_count, parameter_count)
            The points to which the rows are reweighted.
        threshold : float, optional
            If given, statistics far from it are predicted instead of fitted, so only the tail
            probability at ``threshold`` is accurate.

        Returns
        -------
        StatisticDistribution
        """
        statistics = self.compute_statistics(poi_value, side, threshold)
        return StatisticDistribution(
            statistics,
            self.compute_log_weights(true_points),
            self.is_exact,
            self._cell_probabilities,
        )


def _draw_chunk(
    mixture: ProposalMixture,
    stratification: strata.StratificationStatistic | None,
    acceptance_rates: Floats,
    toy_count: int,
    seed: np.random.SeedSequence,
) -> tuple[Floats, Floats, Floats]:
    """Draw toys, and return their data, their mixture log-densities and their ranks.

    Stratified toys are thinned: ``acceptance_rates`` is the fraction kept in each bin of ranks.
    """
    rng = np.random.default_rng(seed)
    if stratification is None:
        data = mixture.draw_toys(toy_count, rng)
        return data, mixture.compute_log_density(data), np.empty(0)

    bin_centers = (np.arange(len(acceptance_rates)) + 0.5) / len(acceptance_rates)
    data = np.empty((0, len(mixture.data)))
    ranks = np.empty(0)
    while len(data) < toy_count:
        missing_count = toy_count - len(data)
        draw_count = min(toy_count, _OVERSAMPLING_FACTOR * missing_count / acceptance_rates.mean())
        candidates = mixture.draw_toys(math.ceil(draw_count), rng)
        candidate_ranks = stratification.compute_ranks(candidates, rng)
        probabilities = np.interp(candidate_ranks, bin_centers, acceptance_rates)
        accepted_indices = np.flatnonzero(rng.random(len(candidate_ranks)) < probabilities)
        # The candidates are grouped by component, so shuffle them before dropping the excess.
        accepted_indices = rng.permutation(accepted_indices)[:missing_count]
        data = np.vstack([data, candidates[accepted_indices]])
        ranks = np.append(ranks, candidate_ranks[accepted_indices])
    return data, mixture.compute_log_density(data), ranks
