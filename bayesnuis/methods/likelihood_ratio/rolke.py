"""Rolke, López and Conrad's profile-likelihood interval for one count.

n is the main count, and U(n) the upper end that the profile likelihood gives for it. The signed
root r and its thresholds are defined in `signed_roots`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bayesnuis.errors import NotApplicable
from bayesnuis.likelihood.simulation import find_unique_rows
from bayesnuis.methods.base import Outcomes, build_outcomes
from bayesnuis.methods.counts import require_signal_count
from bayesnuis.methods.likelihood_ratio.minos import remove_poi_bounds
from bayesnuis.methods.likelihood_ratio.signed_roots import SignedRootMethod
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats, Ints
from bayesnuis.results import Interval

# The signed root is clipped to this size, because the root finder needs finite values.
_MAX_SIGNED_ROOT = 50
# The bracket of an upper end, in widths of the profile, starts at `_BRACKET_GROWTH` and grows by
# that factor. An end beyond `_MAX_BRACKET_WIDTHS` is infinite.
_BRACKET_GROWTH = 8.0
_MAX_BRACKET_WIDTHS = 1e12
_UPPER_END_RTOL = 1e-9


@dataclass(frozen=True, kw_only=True)
class Rolke(SignedRootMethod):
    """The interval of Nucl. Instrum. Meth. A 551 (2005) 493, for any auxiliary measurements.

    The estimate may be negative, and the ends are clipped at 0. With U(n) the upper end for the
    count n, the upper end for n = 0 is 2 U(1) − U(2). If the upper end is not positive, n is
    increased until it is.

    Parameters
    ----------
    kind : {"central", "upper", "lower"}, default "central"
        The kind of interval.
    """

    def check(self, model: Model) -> None:
        _require_count_column(model)

    def compute_signed_roots(self, model: Model, data: Floats, value: float | Floats) -> Floats:
        """Return each row's signed root with an unbounded estimate; ``value`` may vary by row.

        The parameters and the result are those of `SignedRootMethod.compute_signed_roots`.
        """
        ratios = remove_poi_bounds(model).profile.compute_ratios(data, value)
        estimates = ratios.best.point[:, model.layout.poi_index]
        return np.sign(estimates - value) * np.sqrt(ratios.q)

    def _increase_counts(self, model: Model, rows: Floats, threshold: float) -> Floats:
        """Return ``rows``, each with the smallest increase that gives n > 0 and U(n) > 0."""
        counts = rows[:, _require_count_column(model)]
        counts = np.where(counts == 0, 1.0, counts)
        # The increase doubles until it is sufficient, and is then found by bisection.
        insufficient = np.full(len(rows), -1.0)
        sufficient = np.full(len(rows), np.inf)
        while (pending_rows := np.flatnonzero(sufficient - insufficient > 1)).size:
            midpoints = np.floor((insufficient + sufficient) / 2)
            increases = np.where(sufficient < np.inf, midpoints, 2 * insufficient + 2)[pending_rows]
            trial_rows = _replace_count(model, rows[pending_rows], counts[pending_rows] + increases)
            # The root decreases with the POI, so U(n) > 0 if the root at 0 exceeds the threshold.
            is_insufficient = self.compute_signed_roots(model, trial_rows, 0.0) <= threshold
            insufficient[pending_rows[is_insufficient]] = increases[is_insufficient]
            sufficient[pending_rows[~is_insufficient]] = increases[~is_insufficient]
        return _replace_count(model, rows, counts + sufficient)

    def _find_upper_ends(self, model: Model, rows: Floats, threshold: float) -> Floats:
        """Return U(n) for each row: the POI at which the root is ``threshold``, clipped at 0."""
        from scipy.optimize.elementwise import find_root

        width = model.profile.width

        def compute_excess(scaled_values: Floats, row_indices: Ints) -> Floats:
            selected_rows = rows[row_indices.astype(int)]
            roots = self.compute_signed_roots(model, selected_rows, scaled_values * width)
            return np.clip(roots, -_MAX_SIGNED_ROOT, _MAX_SIGNED_ROOT) - threshold

        # Expand each row's bracket, in units of `width`, until its far end is rejected.
        row_indices = np.arange(len(rows))
        bracket_ends = np.full(len(rows), _BRACKET_GROWTH)
        while True:
            is_accepted = compute_excess(bracket_ends, row_indices) > 0
            expand_mask = is_accepted & (bracket_ends < _MAX_BRACKET_WIDTHS)
            if not expand_mask.any():
                break
            bracket_ends[expand_mask] *= _BRACKET_GROWTH
        solution = find_root(
            compute_excess,
            (np.zeros(len(rows)), bracket_ends),
            args=(row_indices,),
            tolerances={"xrtol": _UPPER_END_RTOL},
        )
        # Without a sign change, the end is ∞ if all of the bracket is accepted, and 0 if none is.
        excess_at_zero, excess_at_end = solution.f_bracket
        fallback = np.select([excess_at_end > 0, excess_at_zero <= 0], [np.inf, 0.0], np.nan)
        return width * np.where(solution.success, solution.x, fallback)

    def _extrapolate_upper_ends(self, model: Model, rows: Floats, threshold: float) -> Floats:
        """Return max(2 U(1) − U(2), 0) for the rows with n = 0, and 0 for the other rows."""
        upper_ends = np.zeros(len(rows))
        is_empty = rows[:, _require_count_column(model)] == 0
        if is_empty.any():
            trial_rows = np.vstack(
                [_replace_count(model, rows[is_empty], count) for count in (1.0, 2.0)]
            )
            at_one, at_two = self._find_upper_ends(model, trial_rows, threshold).reshape(2, -1)
            # Avoid ∞ − ∞, so that an infinite U(1) gives an infinite end.
            at_two = np.where(at_two < np.inf, at_two, 0.0)
            upper_ends[is_empty] = np.maximum(2 * at_one - at_two, 0.0)
        return upper_ends

    def interval(self, model: Model, *, level: float, rng: np.random.Generator) -> Interval:
        """Compute the interval, applying the rules for n = 0 and for a non-positive upper end.

        The parameters and the result are those of `Method.interval`.
        """
        column = _require_count_column(model)
        observed = model.data[None]
        _, threshold = self.compute_thresholds(level)
        adjusted_model = model
        extrapolated_upper = 0.0
        if math.isfinite(threshold):
            extrapolated_upper = float(self._extrapolate_upper_ends(model, observed, threshold)[0])
            adjusted_model = model.with_data(self._increase_counts(model, observed, threshold)[0])

        def compute_root(value: float) -> float:
            roots = self.compute_signed_roots(adjusted_model, adjusted_model.data[None], value)
            return float(roots[0])

        lower, upper, error = self.find_ends(adjusted_model, level, compute_root)
        count = model.data[column]
        adjusted_count = adjusted_model.data[column]
        notes = []
        if extrapolated_upper > 0:
            upper = min(extrapolated_upper, model.bounds[1])
            notes.append("The upper end is 2 U(1) − U(2).")
        elif adjusted_count != count:
            notes.append(
                f"The upper end is that of n = {adjusted_count:g}, the first positive one."
            )
        if adjusted_count != count or count <= 0:
            lower = 0.0
        return self.build_interval(model, level, lower, upper, error=error, notes=notes)

    def judge(
        self,
        model: Model,
        data: Floats,
        value: float,
        *,
        levels: Sequence[float],
        rng: np.random.Generator,
    ) -> Outcomes:
        """Classify toys by their signed roots, then apply the special rules to those below.

        The parameters and the result are those of `Method.judge`.
        """
        rows, inverse_indices = find_unique_rows(data)
        has_events = rows[:, _require_count_column(model)] > 0
        roots = np.full(len(rows), -np.inf)
        roots[has_events] = self.compute_signed_roots(model, rows[has_events], value)
        outcomes = []
        for level in levels:
            lower_threshold, upper_threshold = self.compute_thresholds(level)
            below_mask = roots < upper_threshold
            failed_mask = np.isnan(roots)
            # The special rules can raise an upper end, so test again the rows that are below.
            candidates = np.flatnonzero(below_mask)
            if candidates.size:
                upper_ends = self._extrapolate_upper_ends(model, rows[candidates], upper_threshold)
                adjusted_rows = self._increase_counts(model, rows[candidates], upper_threshold)
                adjusted_roots = self.compute_signed_roots(model, adjusted_rows, value)
                below_mask[candidates] = np.where(
                    upper_ends > 0, upper_ends < value, adjusted_roots < upper_threshold
                )
                failed_mask[candidates] = np.isnan(upper_ends) | np.isnan(adjusted_roots)
            outcomes.append(build_outcomes(roots > lower_threshold, below_mask, failed_mask))
        return np.array(outcomes)[:, inverse_indices]


def _require_count_column(model: Model) -> int:
    """Return the column of the main count; raise `NotApplicable` if the method does not apply."""
    column = require_signal_count(model, alternative="Minos")
    if model.bounds[0] != 0:
        raise NotApplicable(f"the method needs the bound {model.poi} ≥ 0; use Minos")
    return column


def _replace_count(model: Model, rows: Floats, count: Floats | float) -> Floats:
    """Return a copy of ``rows`` with the main count set to ``count``."""
    new_rows = rows.copy()
    new_rows[:, _require_count_column(model)] = count
    return new_rows
