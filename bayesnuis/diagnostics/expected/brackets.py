"""Find quantiles of the limits of many data sets by bisection, without computing most limits.

A batched `Method.judge` reports which limits are below a value, far faster than the method
computes them. Each call is applied only to the rows in the bracket that contains the quantile.

A *row* is one data set, and its *bracket* is a range of the POI that contains its upper limit. To
refine a quantile, `LimitBrackets.refine_quantile` repeats these steps:

1. Sort the rows by bracket, and find the bracket at the quantile's cumulative weight.
2. Choose a POI value within it, and classify its rows as below or above that value.
3. Replace one end of each of those rows' brackets by that value.

To *solve* a row is to compute its limit with the method itself.
"""

import math
from collections.abc import Callable

import numpy as np

from bayesnuis.methods.base import Outcome, Outcomes
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats, Ints
from bayesnuis.numerics.optimize.roots import INFINITE_DISTANCE_RATIO, SearchDirection
from bayesnuis.toys.regimes import get_background_only_poi

# Distances are from the POI's no-signal value, and the scale is the approximate width of its fit.
_BRACKET_RTOL = 1e-4  # a narrower bracket, relative to its distance or the scale, is converged
_MAX_DIRECT_ROW_COUNT = 2  # for so few rows, the limits are computed instead of bisected
_MAX_SOLVED_ROW_COUNT = 40  # represent a bracket that has converged on the no-signal value


class LimitBrackets:
    """A bracket around the upper limit of each weighted data row.

    The brackets start as (−∞, ∞). Two rows have either the same bracket or disjoint ones, except
    that a computed limit is a bracket of zero width. A row that has no limit is at +∞.

    Parameters
    ----------
    model : Model
        The model, which gives the POI's scale and bounds.
    rows : ndarray, shape (row_count, column_count)
        The data sets.
    weights : ndarray, shape (row_count,)
        Their probabilities, which sum to 1.
    compute_limits : callable
        Maps rows to their limits, which are NaN on failure, and the errors of those.
    classify_rows : callable
        Maps (rows, POI value, step number) to an `Outcome` code for each row. The step number
        selects the random stream.
    """

    def __init__(
        self,
        model: Model,
        rows: Floats,
        weights: Floats,
        compute_limits: Callable[[Floats], tuple[Floats, Floats]],
        classify_rows: Callable[[Floats, float, int], Outcomes],
    ) -> None:
        self._model = model
        self._rows = rows
        self._weights = weights
        self._compute_limits = compute_limits
        self._classify_rows = classify_rows
        self._lower = np.full(len(rows), -np.inf)
        self._upper = np.full(len(rows), np.inf)
        self._errors = np.zeros(len(rows))
        self._failed_mask = np.zeros(len(rows), dtype=bool)
        self._step_count = 0

    @property
    def failed_fraction(self) -> float:
        """The total weight of the rows that are known to have no limit."""
        return float(self._weights[self._failed_mask].sum())

    def find_likeliest_failed_row(self) -> Floats:
        """Return the data row with the largest weight among those that have no limit."""
        return self._rows[(self._weights * self._failed_mask).argmax()]

    def compute_quantile(self, probability: float) -> float:
        """Return a quantile, assuming that the limits within a bracket are uniform over it."""
        row_index = self._find_quantile_row(probability)
        lower, upper = self._lower[row_index], self._upper[row_index]
        if lower == upper or not math.isfinite(upper - lower):
            return float(upper if math.isfinite(upper) else lower)
        weight_below = self._weights[self._upper <= lower].sum()
        bracket_weight = self._weights[self._find_bracket_rows(row_index)].sum()
        fraction = (probability - weight_below) / bracket_weight
        return float(lower + min(max(fraction, 0.0), 1.0) * (upper - lower))

    def compute_error(self, probability: float, probability_error: float) -> float:
        """Return a quantile's error, from the sampling error of ``probability`` and the method."""
        upper = self.compute_quantile(probability + probability_error)
        lower = self.compute_quantile(probability - probability_error)
        return math.hypot((upper - lower) / 2, self._errors[self._find_quantile_row(probability)])

    def solve_rows(self, row_indices: Ints) -> None:
        """Compute the limits of these rows, which reduces their brackets to zero width."""
        limits, errors = self._compute_limits(self._rows[row_indices])
        self._set_limits(row_indices, limits)
        self._errors[row_indices] = np.nan_to_num(errors)
        self._mark_failed(row_indices[np.isnan(limits)])

    def refine_quantile(self, probability: float, tolerance: float) -> None:
        """Bisect until the quantile's bracket has a weight of ``tolerance``, or zero width."""
        null_value = get_background_only_poi(self._model)
        _, upper_bound = self._model.bounds
        direction = SearchDirection(null_value, upper_bound)
        scale = self._model.profile.conditional_width
        while True:
            row_index = self._find_quantile_row(probability)
            lower, upper = self._lower[row_index], self._upper[row_index]
            row_indices = self._find_bracket_rows(row_index)
            # Stop if the quantile is a computed limit, or its bracket has little weight.
            if lower == upper:
                return
            if math.isfinite(upper - lower) and self._weights[row_indices].sum() <= tolerance:
                return
            if len(row_indices) <= _MAX_DIRECT_ROW_COUNT:
                self.solve_rows(self._sort_by_weight(row_indices))
                return
            min_distance = max(lower - null_value, 0.0)
            max_distance = upper - null_value
            # Rows that have nearly equal limits cannot be separated by further bisection.
            if max_distance - min_distance <= _BRACKET_RTOL * max(min_distance, scale):
                self._solve_converged_bracket(row_indices, upper - lower)
                return
            # If the limits are beyond every value that is searched, they are the POI's bound.
            if min_distance > INFINITE_DISTANCE_RATIO * scale or lower >= upper_bound:
                self._set_limits(row_indices, upper_bound)
            else:
                distance = _choose_split_distance(min_distance, max_distance, scale)
                self._split_bracket(row_indices, direction.convert_to_value(distance))

    def _find_quantile_row(self, probability: float) -> int:
        """Return the index of the row at this cumulative weight, in the order of the brackets."""
        # Without the last cumulative weight, the index stays in range for any ``probability``.
        order = np.lexsort((self._upper, self._lower))
        return int(order[np.searchsorted(np.cumsum(self._weights[order])[:-1], probability)])

    def _find_bracket_rows(self, row_index: int) -> Ints:
        """Return the indices of all rows that have the same bracket as ``row_index``."""
        lower, upper = self._lower[row_index], self._upper[row_index]
        return np.flatnonzero((self._lower == lower) & (self._upper == upper))

    def _sort_by_weight(self, row_indices: Ints) -> Ints:
        """Return ``row_indices`` by decreasing weight."""
        return row_indices[np.argsort(-self._weights[row_indices], kind="stable")]

    def _set_limits(self, row_indices: Ints, limits: Floats | float) -> None:
        """Set both ends of the brackets of these rows to ``limits``."""
        self._lower[row_indices] = limits
        self._upper[row_indices] = limits

    def _mark_failed(self, row_indices: Ints) -> None:
        """Record that these rows have no limit."""
        self._failed_mask[row_indices] = True
        self._set_limits(row_indices, np.inf)

    def _solve_converged_bracket(self, row_indices: Ints, width: float) -> None:
        """Compute the limits of the most probable rows of a bracket, and copy them to the others.

        One row represents a finite bracket, whose ``width`` adds to the error of the copies.
        """
        is_finite = math.isfinite(width)
        solved_count = 1 if is_finite else _MAX_SOLVED_ROW_COUNT
        solved_indices, copied_indices = np.split(self._sort_by_weight(row_indices), [solved_count])
        self.solve_rows(solved_indices)
        # `np.resize` repeats the solved values cyclically.
        copy_count = len(copied_indices)
        self._set_limits(copied_indices, np.resize(self._lower[solved_indices], copy_count))
        self._failed_mask[copied_indices] = np.resize(self._failed_mask[solved_indices], copy_count)
        copied_errors = np.resize(self._errors[solved_indices], copy_count)
        self._errors[copied_indices] = copied_errors + (width if is_finite else 0)

    def _split_bracket(self, row_indices: Ints, value: float) -> None:
        """Move one end of each row's bracket to ``value``, according to the method's outcome."""
        self._step_count += 1
        outcomes = self._classify_rows(self._rows[row_indices], value, self._step_count)
        is_below = np.isin(outcomes, (Outcome.BELOW, Outcome.EMPTY))
        self._upper[row_indices[is_below]] = value
        self._lower[row_indices[~is_below]] = value
        self._mark_failed(row_indices[np.isin(outcomes, (Outcome.FAILED, Outcome.IMPROPER))])
        # A miss on an unknown side may be in a gap of the interval, or beyond either end.
        ambiguous_indices = row_indices[outcomes == Outcome.MISSES]
        if len(ambiguous_indices):
            self.solve_rows(ambiguous_indices)


def _choose_split_distance(min_distance: float, max_distance: float, scale: float) -> float:
    """Return the distance at which to split a bracket.

    An unbounded bracket starts at two scales and grows by a factor of 1.5, and faster from twelve
    scales on. A finite one is split at its geometric mean, or at a third if it starts at 0.
    """
    if max_distance == math.inf:
        growth = max(1.5, min_distance / scale / 8)
        return max(min_distance * growth, 2 * scale)
    return math.sqrt(min_distance * max_distance) if min_distance else max_distance / 3
