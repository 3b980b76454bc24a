"""Exact confidence belts for a Poisson rate, computed without a scan.

In each belt here, the counts that are accepted before the observed one form a *run*: consecutive
counts, adjacent to the observed one. The p-value is the probability outside that run. The run grows
by one count at rates that are known in closed form. Those *edges* divide the rates into *segments*,
and within a segment the p-value has a single minimum. Every piece of the accepted set is therefore
found, however narrow it is.

A *belt* is the set of counts that a test accepts at each rate. A *piece* is a range (low, high) of
accepted rates.

The entry points are `compute_unified_pieces` (Feldman and Cousins),
`compute_pooled_central_pieces` (Mandelkern and Schultz) and `compute_crow_gardner_ends`. They work
on the total rate, and ``alpha`` is always 1 − level.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise, product

from scipy import special

from bayesnuis.methods.counts import (
    compute_garwood_lower,
    compute_garwood_upper,
    compute_lower_tail,
    compute_upper_tail,
    find_bracketed_root,
)
from bayesnuis.methods.pieces import Pieces, merge_pieces

# The p-value is not monotonic across segments, so a scan stops only after this many consecutive
# segments that are entirely rejected (going outward) or entirely accepted (going inward).
_MAX_UNIFORM_SEGMENTS = 3
# The index that stands for an infinitely distant segment.
_LAST_SEGMENT = 2**60
# Above this count, a difference of `lgamma` values loses digits, and a series replaces it.
_MAX_LGAMMA_COUNT = 1e5
# The search for the highest peak of the saw-tooth examines at most this many peaks, and stops at
# one that is lower than the current upper end by more than the margin, in events.
_MAX_PEAK_COUNT = 64
_PEAK_MARGIN = 0.25


def _compute_outside_probability(first: int, last: int, rate: float) -> float:
    """Return the probability outside the run of counts from ``first`` to ``last``."""
    return compute_lower_tail(first - 1, rate) + compute_upper_tail(last + 1, rate)


def _compute_best_rate(first: int, last: int) -> float:
    """Return the rate that maximizes the probability of a run: the geometric mean of its counts."""
    if first <= 0:
        return 0.0
    if first > _MAX_LGAMMA_COUNT:
        mean = (first + last) / 2
        variance = ((last - first + 1) ** 2 - 1) / 12
        return mean - variance / (2 * mean)
    return math.exp((math.lgamma(last + 1) - math.lgamma(first)) / (last - first + 1))


def _find_segment_pieces(first: int, last: int, low: float, high: float, alpha: float) -> Pieces:
    """Return the rates from ``low`` to ``high`` at which more than ``alpha`` is outside a run."""
    if not low < high:
        return []
    if last < first:
        return [(low, high)]

    def compute_excess(rate: float) -> float:
        return _compute_outside_probability(first, last, rate) - alpha

    # The excess has one minimum, so at most one piece lies on each side of it.
    minimizer = min(max(_compute_best_rate(first, last), low), high)
    if compute_excess(minimizer) > 0:
        return [(low, high)]
    pieces = []
    if low < minimizer and compute_excess(low) > 0:
        pieces.append((low, find_bracketed_root(compute_excess, low, minimizer)))
    if minimizer < high and compute_excess(high) > 0:
        pieces.append((find_bracketed_root(compute_excess, minimizer, high), high))
    return pieces


def _find_side_pieces(
    get_run: Callable[[int], tuple[int, int]], compute_edge: Callable[[int], float], alpha: float
) -> tuple[Pieces, int]:
    """Find the accepted rates on one side of the estimate.

    A bisection finds a segment in which acceptance ends. The segments around it are then solved
    one by one, in both directions.

    Parameters
    ----------
    get_run : callable
        ``get_run(j)`` gives the first and the last count that are accepted before the observed one
        in segment j.
    compute_edge : callable
        Segment j extends from ``compute_edge(j)`` to ``compute_edge(j + 1)``. Edge 0 is the
        estimate, and the edges are constant once they reach a bound.
    alpha : float

    Returns
    -------
    pieces : list of (float, float)
        The accepted rates, neither sorted nor merged.
    outermost_segment : int
        The index of the last segment that contains accepted rates.
    """
    bound = compute_edge(_LAST_SEGMENT)

    def is_edge_accepted(segment: int) -> bool:
        rate = compute_edge(segment)
        return rate != bound and _compute_outside_probability(*get_run(segment), rate) > alpha

    # Double the index until an edge is rejected, and then bisect.
    accepted_segment, rejected_segment = 0, 4
    while is_edge_accepted(rejected_segment):
        accepted_segment = rejected_segment
        rejected_segment *= 2
    while rejected_segment - accepted_segment > 1:
        middle = (accepted_segment + rejected_segment) // 2
        if is_edge_accepted(middle):
            accepted_segment = middle
        else:
            rejected_segment = middle

    pieces: Pieces = []
    # Scan outward (step 1) until segments are consistently rejected, and then inward (step −1)
    # until they are consistently accepted.
    outermost_segment = accepted_segment
    for step, segment in ((1, accepted_segment + 1), (-1, accepted_segment)):
        uniform_count = 0
        while segment >= 0 and uniform_count < _MAX_UNIFORM_SEGMENTS:
            low, high = sorted((compute_edge(segment), compute_edge(segment + 1)))
            segment_pieces = _find_segment_pieces(*get_run(segment), low, high, alpha)
            pieces += segment_pieces
            if segment_pieces:
                outermost_segment = max(outermost_segment, segment)
            expected_pieces = [] if step > 0 or low == high else [(low, high)]
            uniform_count = uniform_count + 1 if segment_pieces == expected_pieces else 0
            segment += step
    # All rates between the estimate and the end of the inward scan are accepted.
    low, high = sorted((compute_edge(0), compute_edge(segment + 1)))
    return [*pieces, (low, high)], outermost_segment


def _compute_log_ratio(numerator: float, denominator: float) -> float:
    """Return ln(numerator / denominator), without cancellation if the two are close."""
    if denominator / 2 < numerator < 2 * denominator:
        return math.log1p((numerator - denominator) / denominator)
    return math.log(numerator) - math.log(denominator)


def _compute_tie_rate(count: float, other_count: float, min_rate: float, max_rate: float) -> float:
    """Return the rate at which two counts have equal likelihood ratios.

    With the counts n and m, and their estimates a and b within the bounds, it is

        a × exp[(m ln(b/a) − (b − a)) / (m − n)].
    """
    estimate = min(max(count, min_rate), max_rate)
    other_estimate = min(max(other_count, min_rate), max_rate)
    if estimate == other_estimate:
        return estimate
    if estimate == 0:
        return other_estimate * math.exp(-other_estimate / other_count)
    log_term = other_count * _compute_log_ratio(other_estimate, estimate) if other_estimate else 0.0
    log_factor = (log_term - (other_estimate - estimate)) / (other_count - count)
    if log_factor < 1:
        return estimate * math.exp(log_factor)
    return math.exp(math.log(estimate) + log_factor)  # the factor alone could overflow


def compute_unified_pieces(
    count: float, min_rate: float, max_rate: float, alpha: float, monotonic: bool = False
) -> Pieces:
    """Compute the rates that Feldman and Cousins' likelihood-ratio ordering accepts.

    Parameters
    ----------
    count : float
        The observed count.
    min_rate, max_rate : float
        The bounds of the rate. For a non-negative signal, ``min_rate`` is the background.
    alpha : float
        1 − level.
    monotonic : bool, default False
        Whether to extend the upper end so that the limit on the signal never increases with the
        background.

    Returns
    -------
    list of (float, float)
        The accepted rates, as sorted and disjoint pieces.
    """
    estimate = min(max(count, min_rate), max_rate)
    count_above = math.floor(count) + 1
    count_below = math.ceil(count) - 1
    # The runs start at the estimate, not at the count: all counts under `min_rate` rank above the
    # observed one as soon as the rate exceeds `min_rate`.
    upward_start = math.floor(estimate)
    downward_start = math.ceil(estimate)

    def get_upper_run(segment: int) -> tuple[int, int]:
        return count_above, upward_start + segment

    def get_lower_run(segment: int) -> tuple[int, int]:
        return downward_start - segment, count_below

    def compute_upper_edge(segment: int) -> float:
        if segment == 0:
            return estimate
        return min(_compute_tie_rate(count, upward_start + segment, min_rate, max_rate), max_rate)

    def compute_lower_edge(segment: int) -> float:
        if segment > downward_start:
            return min_rate
        if segment == 0:
            return estimate
        return max(_compute_tie_rate(count, downward_start - segment, min_rate, max_rate), min_rate)

    pieces = [(estimate, estimate)]
    if estimate > min_rate:
        pieces += _find_side_pieces(get_lower_run, compute_lower_edge, alpha)[0]
    if estimate < max_rate < math.inf and compute_lower_tail(count_above - 1, max_rate) > alpha:
        # All is accepted up to the bound, where infinitely many segments accumulate.
        pieces.append((estimate, max_rate))
    elif estimate < max_rate:
        upper_pieces, last_segment = _find_side_pieces(get_upper_run, compute_upper_edge, alpha)
        pieces = merge_pieces(pieces + upper_pieces)
        # Raise the upper end to the largest limit on the signal at any higher background.
        if monotonic and upward_start + last_segment + 2 < max_rate:
            low, high = pieces[-1]
            if high == compute_upper_edge(last_segment + 1):
                last_segment += 1
            max_signal = _find_max_signal_limit(
                count, min_rate, upward_start + last_segment, alpha, high - min_rate
            )
            if min_rate + max_signal > high:
                pieces[-1] = (low, min(min_rate + max_signal, max_rate))
    return merge_pieces(pieces)


def _compute_half_deviance(count: float, rate: float) -> float:
    """Return ln P(count | count) − ln P(count | rate)."""
    log_term = count * _compute_log_ratio(count, rate) if count else 0.0
    return log_term - (count - rate)


def _find_sawtooth_peak(count: float, last: int, alpha: float) -> tuple[float, float] | None:
    """Find one peak of the upper limit on the signal as a function of the background.

    The limit jumps up at the background at which a segment is first accepted at its far edge, and
    decreases between such backgrounds.

    Returns
    -------
    tuple of float, or None
        The background and the limit at the peak for the segment whose run ends at ``last``, or
        ``None`` if that segment has no peak.
    """
    first = math.floor(count) + 1
    if last < first:
        return None
    best_rate = _compute_best_rate(first, last)
    if _compute_outside_probability(first, last, best_rate) >= alpha:
        return None
    bracket_end = max(compute_garwood_upper(last, (1 - alpha) / 2), best_rate)
    rate = find_bracketed_root(
        lambda rate: _compute_outside_probability(first, last, rate) - alpha, best_rate, bracket_end
    )
    # At the far edge of the segment, `count` ties with `last + 1`. That determines the background.
    target = _compute_half_deviance(count, rate) - _compute_half_deviance(last + 1, rate)
    if target <= 0 or rate >= last + 1:
        return None
    if count:
        background = find_bracketed_root(
            lambda background: _compute_half_deviance(count, background) - target, count, rate
        )
    else:
        background = target
    return background, rate - background


def _find_max_signal_limit(
    count: float, min_background: float, last: int, alpha: float, signal_limit: float
) -> float:
    """Return the supremum of the limit on the signal over backgrounds from ``min_background`` up.

    At ``min_background`` the limit is ``signal_limit``, and the run there ends at ``last``.
    """
    previous_limit = -math.inf
    for run_end in range(last, last + _MAX_PEAK_COUNT):
        peak = _find_sawtooth_peak(count, run_end, alpha)
        if peak is None:
            continue
        background, peak_limit = peak
        if background < min_background:
            continue
        if peak_limit <= previous_limit or peak_limit < signal_limit - _PEAK_MARGIN:
            break
        previous_limit = peak_limit
        signal_limit = max(signal_limit, peak_limit)
    return signal_limit


def compute_pooled_central_pieces(count: float, min_rate: float, alpha: float) -> Pieces:
    """Compute the rates that Mandelkern and Schultz's belt accepts.

    Parameters
    ----------
    count : float
        The observed count.
    min_rate : float
        The lower bound of the rate. All counts up to it are pooled into one outcome.
    alpha : float
        1 − level.

    Returns
    -------
    list of (float, float)
        The accepted rates, as sorted and disjoint pieces.
    """
    pooled_count = math.floor(max(count, min_rate))
    lower = max(compute_garwood_lower(count, alpha / 2), min_rate) if count > min_rate else min_rate

    def get_run(segment: int) -> tuple[int, int]:
        return pooled_count + 1, pooled_count + segment

    def compute_edge(segment: int) -> float:
        if segment >= _LAST_SEGMENT:
            return math.inf
        if segment == 0:
            return lower
        return max(compute_garwood_lower(pooled_count + segment, alpha / 2), lower)

    pieces, _ = _find_side_pieces(get_run, compute_edge, alpha)
    return merge_pieces(pieces)


def _find_run_rate_range(first: int, length: int, alpha: float) -> tuple[float, float]:
    """Return the rates at which a run has probability 1 − ``alpha`` or more; (∞, −∞) if none."""
    if first < 0 or length < 1:
        return math.inf, -math.inf
    last = first + length - 1
    best_rate = _compute_best_rate(first, last)
    if _compute_outside_probability(first, last, best_rate) > alpha:
        return math.inf, -math.inf

    def compute_excess(rate: float) -> float:
        return _compute_outside_probability(first, last, rate) - alpha

    bracket_end = max(compute_garwood_upper(last, (1 - alpha) / 2), best_rate)
    low = find_bracketed_root(compute_excess, 0.0, best_rate) if first else 0.0
    return low, find_bracketed_root(compute_excess, best_rate, bracket_end)


def _find_shortest_run(rate: float, alpha: float) -> tuple[int, int]:
    """Return the first count and the length of the shortest run with probability 1 − ``alpha``.

    If there are several, the highest is returned.
    """

    def find_most_probable_start(length: int) -> int:
        # Invert the series of `_compute_best_rate` for an initial guess.
        guess = round(rate - (length - 1) / 2 + (length**2 - 1) / (24 * max(rate, length / 4)))
        first = max(guess, 0)
        # Shifting a run up replaces its first count by the one after its end. The two are equally
        # probable at the best rate of the shifted run.
        while first and _compute_best_rate(first, first + length - 1) > rate:
            first -= 1
        while _compute_best_rate(first + 1, first + length) <= rate:
            first += 1
        return first

    def is_sufficient(first: int, length: int) -> bool:
        return _compute_outside_probability(first, first + length - 1, rate) <= alpha

    # Start from the normal approximation, and adjust the length in both directions.
    length = max(round(-2 * special.ndtri(alpha / 2) * math.sqrt(rate)), 1)
    while not is_sufficient(find_most_probable_start(length), length):
        length += 1
    while length > 1 and is_sufficient(find_most_probable_start(length - 1), length - 1):
        length -= 1
    first = find_most_probable_start(length)
    while is_sufficient(first + 1, length):
        first += 1
    return first, length


def _find_run_transitions(
    predicate: Callable[[int, int], bool], low: float, high: float, alpha: float
) -> list[float]:
    """Return, in order, the rates at which ``predicate`` of the shortest run becomes true.

    ``predicate(first, length)`` is false at the rate ``low`` and true at ``high``. It can alternate
    near the transition, so a bisection is followed by an exact search of a window around it.
    """
    while high - low > min(0.5, 0.1 * high):
        middle = (low + high) / 2
        if predicate(*_find_shortest_run(middle, alpha)):
            high = middle
        else:
            low = middle

    # The shortest run changes only at rates where the probability of some run crosses the level.
    half_width = min(0.5 * high, 4.0)
    sampled_runs = {_find_shortest_run(high + half_width * i / 8, alpha) for i in range(-8, 9)}
    candidate_runs = {
        (first + first_shift, length + length_shift)
        for first, length in sampled_runs
        for first_shift, length_shift in product((-1, 0, 1), repeat=2)
    }
    crossings = {
        rate
        for run in candidate_runs
        for rate in _find_run_rate_range(*run, alpha)
        if abs(rate - high) < half_width
    }
    # The shortest run is constant between adjacent edges, so test one rate in each range.
    edges = sorted(crossings | {high - half_width, high + half_width})
    states = [
        predicate(*_find_shortest_run((left + right) / 2, alpha)) for left, right in pairwise(edges)
    ]
    return [
        rate
        for rate, (before, after) in zip(edges[1:-1], pairwise(states), strict=True)
        if after and not before
    ]


@lru_cache(maxsize=4096)
def compute_crow_gardner_ends(count: int, alpha: float) -> tuple[float, float]:
    """Return the lowest and the highest rate whose shortest run contains ``count``."""

    def is_run_above_count(first: int, length: int) -> bool:
        return first > count

    def has_run_reached_count(first: int, length: int) -> bool:
        return first + length > count

    bracket_end = compute_garwood_upper(count, alpha / 1000) + 2
    upper = _find_run_transitions(is_run_above_count, max(count - 1.0, 0.0), bracket_end, alpha)[-1]
    if count == 0:
        return 0.0, upper
    return _find_run_transitions(has_run_reached_count, 0.0, count + 1.0, alpha)[0], upper
