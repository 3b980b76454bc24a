"""Estimate the tail probability of a fixed statistic from batches of weighted pseudo-data.

`TailSums` accumulates the sums that the estimators need, so no toy is stored, and
`estimate_tail_probability` draws batches until the estimate is precise enough. For toys that are
stored and reweighted to several true points, see `ensemble.StatisticDistribution`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from bayesnuis import progress, validation
from bayesnuis.errors import ModelError
from bayesnuis.fitting.multimodal.mode_counts import find_mode_grid
from bayesnuis.likelihood.families.events import EventFamily
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.numerics.arrays import Floats
from bayesnuis.toys import failed_fits
from bayesnuis.toys.p_values import PValue
from bayesnuis.toys.statistics import is_at_least_as_extreme

_MIN_REQUESTED_TOYS = 10
_MAX_REQUESTED_TOYS = 10**10
_COST_BUDGET = 4 * 10**7  # toys × parameters × (parameters + observed values)
_EXTRA_COST_PER_EVENT_COLUMN = 7  # unbinned events are drawn one by one
_MIN_DEFAULT_TOYS = 300
_MAX_BATCH_FLOATS = 2**21  # 16 MiB
_MIN_BATCH_SIZE = 10
_MAX_BATCH_SIZE = 2**16

_MIN_EFFECTIVE_TAIL_TOYS = 5  # with fewer, the variance of their weights is unknown
_BOUND_CONFIDENCE_LEVEL = 0.95
# The smaller of two tails is at most 1/2, but its estimate may exceed that by sampling noise.
_MAX_LOG_SMALLER_TAIL = math.log(0.5) + 0.1

# The factor by which a sample grows in one round. The margin avoids one more small round.
_GROWTH_MARGIN = 1.1
_MAX_GROWTH = 10
_BOUND_BUDGET_FACTOR = 5  # for weighted toys that would otherwise give only a bound
_EARLY_STOP_SIGMAS = 3


def validate_toy_count(toy_count: Any, max_toy_count: int = _MAX_REQUESTED_TOYS) -> int | None:
    """Return a user's ``toys`` argument as an integer, or ``None`` if it is ``None``.

    Raises
    ------
    ModelError
        If it is not an integer from 10 to ``max_toy_count``.
    """
    if toy_count is None:
        return None
    is_integer = not validation.validate_number(toy_count, "toys") % 1
    if not (is_integer and _MIN_REQUESTED_TOYS <= toy_count <= max_toy_count):
        raise ModelError(
            f"toys must be a whole number from {_MIN_REQUESTED_TOYS} to {max_toy_count:g}, "
            f"got {toy_count!r}"
        )
    return int(toy_count)


def compute_default_toy_count(likelihood: Likelihood, max_toy_count: int) -> int:
    """Compute the number of toys to fit by default, at most ``max_toy_count``.

    It follows from the size of the model and not from a timing, so that results are reproducible.
    """
    parameter_count = len(likelihood.names)
    is_event_column = likelihood.select_columns(
        lambda observation: isinstance(observation.family, EventFamily)
    )
    data_cost = len(likelihood.observed) + _EXTRA_COST_PER_EVENT_COLUMN * int(is_event_column.sum())
    if mode_search := find_mode_grid(likelihood):
        data_cost *= len(mode_search.values) // 8
    cost_per_toy = (parameter_count + 4) * (parameter_count + data_cost)
    return min(max(_COST_BUDGET // cost_per_toy, _MIN_DEFAULT_TOYS), max_toy_count)


def compute_batch_size(likelihood: Likelihood) -> int:
    """Compute the largest number of toys to keep in memory at once."""
    return min(max(_MAX_BATCH_FLOATS // len(likelihood.observed), _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)


def _compute_log_sum(log_values: Floats) -> float:
    """Compute ln Σ exp(``log_values``), which is −∞ if there is no positive term."""
    return float(special.logsumexp(log_values)) if (log_values > -np.inf).any() else -math.inf


class TailSums(NamedTuple):
    """Sums of the weights w of toys, inside and outside the tail of a statistic.

    The tail is that of `is_at_least_as_extreme`, with a tolerance that does not shrink near 0.
    Each estimator follows `failed_fits`: it returns a bound if they make up more than 5% of p, and
    raises `ConvergenceError` if their probability exceeds 5%.

    Attributes
    ----------
    toy_count : int
    failed_count : int
        The number of toys with w > 0 whose fits failed.
    log_tail, log_complement, log_failed : float
        ln Σw over the tail, over the other toys, and over the failed fits.
    log_tail_squares, log_complement_squares : float
        ln Σw² over the tail, and over the other toys.
    """

    toy_count: int = 0
    failed_count: int = 0
    log_tail: float = -math.inf
    log_complement: float = -math.inf
    log_failed: float = -math.inf
    log_tail_squares: float = -math.inf
    log_complement_squares: float = -math.inf

    @classmethod
    def from_toys(cls, statistics: Floats, log_weights: Floats, observed: float) -> TailSums:
        """Sum the weights of one batch of toys.

        Parameters
        ----------
        statistics : ndarray, shape (toy_count,)
            NaN where a fit failed.
        log_weights : ndarray, shape (toy_count,)
            ln w; 0 for unweighted toys.
        observed : float
            The statistic at which the tail starts.

        Returns
        -------
        TailSums
        """
        is_in_tail = is_at_least_as_extreme(statistics, observed, shrink_near_zero=False)
        tail_log_weights = log_weights[is_in_tail]
        complement_log_weights = log_weights[~is_in_tail]
        failed_log_weights = log_weights[np.isnan(statistics)]
        return cls(
            toy_count=len(statistics),
            failed_count=int((failed_log_weights > -np.inf).sum()),
            log_tail=_compute_log_sum(tail_log_weights),
            log_complement=_compute_log_sum(complement_log_weights),
            log_failed=_compute_log_sum(failed_log_weights),
            log_tail_squares=_compute_log_sum(2 * tail_log_weights),
            log_complement_squares=_compute_log_sum(2 * complement_log_weights),
        )

    def merge_with(self, other: TailSums) -> TailSums:
        """Return the sums over the toys of both."""
        toy_count, failed_count, *log_sums = self
        other_toy_count, other_failed_count, *other_log_sums = other
        return TailSums(
            toy_count + other_toy_count,
            failed_count + other_failed_count,
            *np.logaddexp(log_sums, other_log_sums).tolist(),
        )

    @property
    def failed_fraction(self) -> float:
        """The fraction of the tail's weight that belongs to failed fits."""
        return math.exp(self.log_failed - self.log_tail) if self.failed_count else 0.0

    @property
    def is_limited_by_failed_fits(self) -> bool:
        """Whether `failed_fraction` is so large that p is only an upper bound."""
        return self.failed_fraction > failed_fits.MAX_FAILED_FRACTION

    def compute_exact_p_value(self) -> PValue:
        """Compute p = Σw over the tail, where w are the probabilities of all likely outcomes.

        Z comes from the smaller of p and 1 − p. The error is the fraction of p from failed fits.
        """
        if self.log_tail < self.log_complement:
            z = -special.ndtri_exp(self.log_tail)
        else:
            z = special.ndtri_exp(self.log_complement)
        notes = self._check_failed_fits(total_weight=1.0)
        if self.is_limited_by_failed_fits:
            return PValue(float(z), math.nan, bound=True, notes=notes)
        return PValue(float(z), self.failed_fraction, notes=notes)

    def estimate_unweighted_p_value(self) -> PValue:
        """Estimate p = (k + 1)/(N + 1) from k of N unweighted toys in the tail.

        This is never too small on average (Phipson and Smyth, Stat. Appl. Genet. Mol. Biol. 9
        (2010) 39). Its relative error is √((1 − p)/(k + 1)), and `failed_fraction` is added in
        quadrature. For k = 0 the result is a bound.
        """
        tail_count = round(math.exp(self.log_tail))
        if not tail_count or self.is_limited_by_failed_fits:
            return self._compute_upper_bound(max_weight=1.0)
        p = (tail_count + 1) / (self.toy_count + 1)
        error = math.hypot(math.sqrt((1 - p) / (tail_count + 1)), self.failed_fraction)
        notes = self._check_failed_fits(total_weight=self.toy_count)
        return PValue.from_log(math.log(p), error=error, toys=self.toy_count, notes=notes)

    def estimate_weighted_p_value(self, max_weight: float) -> PValue:
        """Estimate p from N toys whose weights have mean 1 and never exceed ``max_weight``.

        The smaller of p and 1 − p is the better known, and is estimated by Σw/N. Its relative error
        is √(1/n − 1/N), with the effective toy count n = (Σw)²/Σw². The fraction of p from failed
        fits is added in quadrature. If p is the smaller and n < 5, the result is a bound.
        """
        uses_complement = self.log_tail >= self.log_complement
        if uses_complement:
            log_sum, log_squares = self.log_complement, self.log_complement_squares
        else:
            log_sum, log_squares = self.log_tail, self.log_tail_squares
        effective_count = math.exp(2 * log_sum - log_squares) if log_sum > -math.inf else 0.0
        has_sparse_tail = effective_count < _MIN_EFFECTIVE_TAIL_TOYS and not uses_complement
        if has_sparse_tail or self.is_limited_by_failed_fits:
            return self._compute_upper_bound(max_weight)

        log_probability = min(log_sum - math.log(self.toy_count), _MAX_LOG_SMALLER_TAIL)
        error = math.sqrt(max(1 / max(effective_count, 1) - 1 / self.toy_count, 0.0))
        z = float(special.ndtri_exp(log_probability))
        if uses_complement:
            error *= math.exp(log_probability) / -math.expm1(log_probability)  # relative to p
        else:
            z = -z
        error = math.hypot(error, self.failed_fraction)
        notes = self._check_failed_fits(total_weight=self.toy_count)
        return PValue(z, error, toys=self.toy_count, notes=notes)

    def _compute_upper_bound(self, max_weight: float) -> PValue:
        """Bound p by ``max_weight`` × the Clopper–Pearson limit for Σw/``max_weight`` hits."""
        success_count = math.exp(self.log_tail) / max_weight
        failure_count = max(self.toy_count - success_count, 1e-9)  # betaincinv needs b > 0
        limit = special.betaincinv(success_count + 1, failure_count, _BOUND_CONFIDENCE_LEVEL)
        notes = self._check_failed_fits(total_weight=self.toy_count)
        if not self.is_limited_by_failed_fits:
            note = (
                f"Too few of {self.toy_count} toys are as extreme as the data: p is a "
                f"{_BOUND_CONFIDENCE_LEVEL:.0%} upper bound."
            )
            notes = (note, *notes)
        return PValue.from_log(
            math.log(max_weight * limit),
            error=math.nan,
            bound=True,
            toys=self.toy_count,
            notes=notes,
        )

    def _check_failed_fits(self, total_weight: float) -> tuple[str, ...]:
        """Return the notes on failed fits. Raise `ConvergenceError` above a probability of 5%."""
        if not self.failed_count:
            return ()
        failed_probability = math.exp(self.log_failed) / total_weight
        failed_fits.validate_failed_fraction(failed_probability, self.failed_count, self.toy_count)
        note = failed_fits.format_failed_fits_note(self.failed_count)
        if not self.is_limited_by_failed_fits:
            return (note,)
        return (note, failed_fits.FAILED_FITS_BOUND_NOTE)


def has_too_few_toys(p_value: PValue) -> bool:
    """Return whether ``p_value`` is a bound for lack of extreme toys, and not from failed fits.

    Such a bound may be far above p. A bound from failed fits is an estimate that errs upwards, so
    corrections that raise p still apply to it.
    """
    return p_value.bound and failed_fits.FAILED_FITS_BOUND_NOTE not in p_value.notes


def estimate_tail_probability(
    draw_batch: Callable[[int], tuple[Floats, Floats]],
    observed: float,
    *,
    toy_count: int | None,
    max_toy_count: int,
    batch_size: int,
    max_weight: float = 1.0,
    rtol: float = 0.02,
    log_p_threshold: float = -math.inf,
) -> PValue:
    """Estimate P(statistic ≥ ``observed``) from toys, with the estimators of `TailSums`.

    Parameters
    ----------
    draw_batch : callable
        ``draw_batch(n)`` returns the statistics and the log-weights of n new toys.
    observed : float
    toy_count : int or None
        A fixed number of toys. With ``None``, toys are drawn until the relative error is ``rtol``.
    max_toy_count : int
        The limit if ``toy_count`` is ``None``. Weighted toys that would give only a bound may
        continue to five times as many.
    batch_size : int
        The largest argument of ``draw_batch``.
    max_weight : float, default 1
        An upper bound on the weights; 1 for unweighted toys.
    rtol : float, default 0.02
    log_p_threshold : float, default -inf
        Stop early once ln p is clearly below this, for a caller that needs only the larger.

    Returns
    -------
    PValue

    Raises
    ------
    ConvergenceError
        If the probability of the toys whose fits failed exceeds 5%.
    """
    min_count = min(max_toy_count, math.ceil(1.6 / rtol**2 + 400))  # before any test of the error
    if toy_count:
        target_count = toy_count
    elif log_p_threshold > -math.inf:
        target_count = min_count // 3
    else:
        target_count = min_count

    sums = TailSums()
    with progress.track_task("Drawing toys", toy_count) as advance:
        while True:
            while sums.toy_count < target_count:
                size = min(target_count - sums.toy_count, batch_size)
                sums = sums.merge_with(TailSums.from_toys(*draw_batch(size), observed))
                advance(size)
            if max_weight == 1:
                p_value = sums.estimate_unweighted_p_value()
            else:
                p_value = sums.estimate_weighted_p_value(max_weight)
            if toy_count or _is_clearly_below(p_value, log_p_threshold):
                return p_value
            # The smaller first round served only the early stop.
            if target_count < min_count:
                target_count = min_count
                continue

            # Stop at the target error or the limit. Otherwise grow, as the error is ∝ 1/√count.
            count_limit = max_toy_count
            if p_value.bound and max_weight > 1 and not sums.is_limited_by_failed_fits:
                count_limit *= _BOUND_BUDGET_FACTOR
            error_ratio = p_value.error / rtol
            if target_count >= count_limit or error_ratio <= 1:
                return p_value
            growth = _MAX_GROWTH if p_value.bound else _GROWTH_MARGIN * error_ratio**2
            target_count = min(int(target_count * min(growth, _MAX_GROWTH)), count_limit)


def _is_clearly_below(p_value: PValue, log_p_threshold: float) -> bool:
    """Return whether an upper confidence bound on ln p is below ``log_p_threshold``."""
    margin = 0.0 if p_value.bound else math.log1p(_EARLY_STOP_SIGMAS * p_value.error)
    return p_value.log_p + margin < log_p_threshold
