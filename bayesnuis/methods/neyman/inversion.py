"""Inversion of a test on discrete data, whose p-value is a saw-tooth function of the POI.

A test is a function from a POI value to a `DiscreteTail`. `find_search_end` finds how far to
search, and `find_accepted_pieces` finds all accepted values in that range. `CountOrdering` is such
a test for one count.

An *outcome* is a possible data set, and a *true point* is a parameter vector under which its
probability is computed. A *cell* is a range of POI values in the search, and a *piece* is an
accepted range.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from bayesnuis.methods.pieces import Pieces, merge_pieces
from bayesnuis.numerics.arrays import Bools, Floats
from bayesnuis.numerics.optimize.roots import SearchDirection, expand_bracket

# The relative precision to which an end is located.
END_RTOL = 2e-5
# The saw-tooth can rise above alpha again, so a search ends only where p < alpha / this factor.
REJECTION_MARGIN = 2.5
# Log-likelihood ratios that differ by less than this are ties, which count in the tail.
TIE_TOLERANCE = 1e-10

# The number of cells into which the search range is divided before bisection.
_INITIAL_CELL_COUNT = 6
# A cell cannot be halved below this fraction of the search range in double precision.
_MIN_CELL_FRACTION = 1e-15
# The search for a rejected value stops at this multiple of its first step. It is below
# `INFINITE_DISTANCE_RATIO` so that the smallest cell still resolves that step to `END_RTOL`.
_MAX_DISTANCE_RATIO = 1e9
# A lower log-probability is close to the floor of ln 1e-300, and unsuitable for interpolation.
_MIN_INTERPOLATED_LOG = -600


class DiscreteTail(NamedTuple):
    """The test of one POI value on a fixed list of outcomes.

    Attributes
    ----------
    probabilities : ndarray, shape (outcome_count,) or (point_count, outcome_count)
        The probability of each outcome, under one true point or under each of several.
    extreme_mask : ndarray of bool, shape (outcome_count,)
        The outcomes that are at least as extreme as the observed one.
    """

    probabilities: Floats
    extreme_mask: Bools


def compute_p_value(probabilities: Floats, extreme_mask: Bools) -> float:
    """Return the probability of the extreme outcomes, maximized over the true points."""
    return float(np.max(probabilities @ extreme_mask))


def compute_end_tolerance(value: float, origin: float) -> float:
    """Return the precision of an end at ``value``, even if the estimate ``origin`` is larger."""
    return END_RTOL * min(abs(value - origin), abs(value))


def find_search_end(
    compute_p: Callable[[float], float], origin: float, step: float, bound: float, alpha: float
) -> float:
    """Step from ``origin`` toward ``bound`` until a POI value is clearly rejected.

    Parameters
    ----------
    compute_p : callable
        Maps a POI value to its p-value.
    origin : float
        The estimate of the POI.
    step : float
        The distance of the first trial value; positive.
    bound : float
        The bound of the POI on the side to search.
    alpha : float
        1 − level.

    Returns
    -------
    float
        The rejected value; or else ``bound``, or the farthest trial value, if that comes first.
    """

    def is_clearly_rejected(value: float) -> bool:
        return compute_p(value) < alpha / REJECTION_MARGIN

    direction = SearchDirection(origin, bound)
    return expand_bracket(is_clearly_rejected, direction, step, _MAX_DISTANCE_RATIO)


def find_accepted_pieces(
    compute_tail: Callable[[float], DiscreteTail], origin: float, search_end: float, alpha: float
) -> Pieces:
    """Find the POI values between ``origin`` and ``search_end`` whose p-value exceeds ``alpha``.

    A cell is resolved if the outcomes that enter or leave the tail within it are too improbable to
    change the decision, and is halved otherwise. Narrow accepted pieces between two rejected values
    are therefore found too.

    Parameters
    ----------
    compute_tail : callable
        Maps a POI value to its `DiscreteTail`, always for the same list of outcomes.
    origin : float
        The estimate of the POI, which counts as accepted.
    search_end : float
        The other end of the range, on either side of ``origin``.
    alpha : float
        1 − level.

    Returns
    -------
    list of (float, float)
        Sorted and disjoint pieces.
    """
    pieces = [(origin, origin)]
    min_cell_width = _MIN_CELL_FRACTION * abs(search_end - origin)

    def resolve_cell(
        start: float, start_tail: DiscreteTail, end: float, end_tail: DiscreteTail
    ) -> None:
        tails = (start_tail, end_tail)
        # The outcomes that are extreme at either end bound p from above, and those that are extreme
        # at both ends bound it from below.
        union_mask = start_tail.extreme_mask | end_tail.extreme_mask
        if max(compute_p_value(tail.probabilities, union_mask) for tail in tails) <= alpha:
            return
        common_mask = start_tail.extreme_mask & end_tail.extreme_mask
        min_p = min(compute_p_value(tail.probabilities, common_mask) for tail in tails)
        is_narrow = abs(end - start) <= max(compute_end_tolerance(end, origin), min_cell_width)
        if min_p > alpha or is_narrow:
            if max(compute_p_value(*start_tail), compute_p_value(*end_tail)) > alpha:
                pieces.append((min(start, end), max(start, end)))
            return
        middle = (start + end) / 2
        middle_tail = compute_tail(middle)
        resolve_cell(start, start_tail, middle, middle_tail)
        resolve_cell(middle, middle_tail, end, end_tail)

    if search_end != origin:
        grid = np.linspace(origin, search_end, _INITIAL_CELL_COUNT + 1).tolist()
        # `start` and `end` are pairs of a POI value and its tail.
        for start, end in pairwise((value, compute_tail(value)) for value in grid):
            resolve_cell(*start, *end)
    return merge_pieces(pieces)


@dataclass(frozen=True)
class CountOrdering:
    """The likelihood-ratio ordering of one count under any family of distributions.

    Attributes
    ----------
    compute_pmf : callable
        Maps an array of POI values to the probabilities of consecutive counts, with the shape
        (value_count, outcome_count).
    max_log_probabilities : ndarray, shape (outcome_count,)
        The log-probability of each count, maximized over the POI.
    observed_index : int
        The index of the observed count.
    """

    compute_pmf: Callable[[Floats], Floats]
    max_log_probabilities: Floats
    observed_index: int

    def compute_tail(self, value: float) -> DiscreteTail:
        """Rank the counts at the POI ``value``; those not above the observed one are extreme."""
        probabilities = self.compute_pmf(np.array([value]))[0]
        log_ratios = np.log(np.maximum(probabilities, 1e-300)) - self.max_log_probabilities
        extreme_mask = log_ratios <= log_ratios[self.observed_index] + TIE_TOLERANCE
        return DiscreteTail(probabilities, extreme_mask)

    def compute_p_value(self, value: float) -> float:
        """Return the p-value of the POI ``value``."""
        return compute_p_value(*self.compute_tail(value))

    def find_pieces(self, estimate: float, low: float, high: float, alpha: float) -> Pieces:
        """Find the accepted POI values from ``low`` to ``high``, on both sides of ``estimate``.

        Parameters
        ----------
        estimate : float
            The estimate of the POI, which counts as accepted.
        low, high : float
            The ends of the search range.
        alpha : float
            1 − level.

        Returns
        -------
        list of (float, float)
            Sorted and disjoint pieces.
        """
        lower_pieces = find_accepted_pieces(self.compute_tail, estimate, low, alpha)
        upper_pieces = find_accepted_pieces(self.compute_tail, estimate, high, alpha)
        return merge_pieces(lower_pieces + upper_pieces)


def compute_log_maxima(table: Floats) -> Floats:
    """Return the log of the maximum of smooth functions that are tabulated on a grid.

    An interior maximum is refined by a parabola through three values of the logarithm.

    Parameters
    ----------
    table : ndarray, shape (..., grid_size, function_count)

    Returns
    -------
    ndarray, shape (..., function_count)
    """
    logs = np.log(np.maximum(table, 1e-300))
    peak_indices = logs.argmax(axis=-2)[..., None, :]
    middle_indices = np.clip(peak_indices, 1, logs.shape[-2] - 2)
    left, middle, right = (
        np.take_along_axis(logs, middle_indices + offset, axis=-2) for offset in (-1, 0, 1)
    )
    curvatures = 2 * middle - left - right
    can_refine = (peak_indices == middle_indices) & (left > _MIN_INTERPOLATED_LOG)
    # The height of the parabola's vertex above its middle value.
    refinements = (right - left) ** 2 / (8 * np.maximum(curvatures, 1e-300)) * can_refine
    return logs.max(axis=-2) + refinements[..., 0, :]
