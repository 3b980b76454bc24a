"""Reduce the finished chunks of a study to a `Coverage` result.

The chunks are summed in the order of the plan, so the result does not depend on the executor.

The result of a chunk is a *tally* of outcomes (see `chunks`) or a *piece table* of intervals (see
`toy_evaluation`). `plan` defines *points*, *exact sums* and the *saw-tooth*. Coverage is the
fraction of a tally's weight that has `Outcome.COVERS`. Mean lengths come from a stratified sample
of intervals if the plan has one, and otherwise from the length moments in the tallies.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from bayesnuis.diagnostics.coverage import chunks
from bayesnuis.diagnostics.coverage.chunks import CoverageJob
from bayesnuis.diagnostics.coverage.plan import (
    MAX_PROBABILITY_ELEMENTS,
    ChunkRange,
    CoveragePlan,
    split_truths,
)
from bayesnuis.diagnostics.coverage.result import Coverage, CoverageRow, SawTooth, build_finding
from bayesnuis.diagnostics.coverage.toy_evaluation import PIECE_LOWER, PIECE_UPPER, IntervalBatch
from bayesnuis.execution.checkpoint import ChunkResult
from bayesnuis.methods.base import Outcome
from bayesnuis.numerics.arrays import Floats

# The saw-tooth curve
_CURVE_NODE_COUNT = 201  # equally spaced, in addition to the nodes at the jumps
_JUMP_OFFSET = 1e-9  # from a jump to the node on either side, as a fraction of the scanned range
_MAX_CURVE_ELEMENTS = 2e8  # nodes × data rows; it bounds the time
_MAX_CURVE_ERROR = 1e-3  # in the coverage; a less accurate curve is omitted

_MIN_NOTED_WEIGHT = 1e-9  # failed or improper rows with less probability get no note


def summarize_study(
    plan: CoveragePlan,
    method_names: Sequence[str],
    chunk_results: Mapping[str, ChunkResult],
    look_counts: Sequence[int],
) -> Coverage:
    """Build the result of a study.

    Parameters
    ----------
    plan : CoveragePlan
        The study, including its added toys.
    method_names : sequence of str
        The name of each method in the table.
    chunk_results : mapping of str to ChunkResult
        The result of every chunk of the plan, by name.
    look_counts : sequence of int
        `ToyAllocator.look_count` for each method.

    Returns
    -------
    Coverage
        The rows are ordered by method, then level, then point.
    """
    ensemble = plan.ensemble
    model = ensemble.model
    rows: list[CoverageRow] = []
    findings = []
    curves = []
    notes = ensemble.build_notes()
    sample_sizes = set()
    # Each method and level gives a row for each point, one verdict, and possibly a saw-tooth.
    for method_index, name in enumerate(method_names):
        summary = _MethodSummary(plan, method_index, name, chunk_results)
        look_count = look_counts[method_index]
        for level_index in range(len(summary.evaluator.levels)):
            level_rows = [summary.build_row(i, level_index) for i in range(len(ensemble))]
            curve = summary.build_saw_tooth(level_index)
            findings.append(build_finding(level_rows, curve, model.poi, model.bounds, look_count))
            rows += level_rows
            if curve is not None:
                curves.append(curve)
        notes += summary.build_notes()
        if summary.sample_size:
            sample_sizes.add(summary.sample_size)
    if sample_sizes:
        notes.append(_format_sample_note(plan, sample_sizes))
    has_random_method = any(evaluator.is_random for evaluator in plan.runner.evaluators)
    depends_on_seed = plan.toy_count or sample_sizes or has_random_method
    return Coverage(
        rows=tuple(rows),
        ensemble=ensemble.format_description(),
        findings=tuple(findings),
        teeth=tuple(curves),
        poi=model.poi,
        unit=model.unit,
        notes=tuple(dict.fromkeys([*notes, *model.notes])),
        seed=plan.runner.seed if depends_on_seed else None,
    )


def _format_sample_note(plan: CoveragePlan, sample_sizes: set[int]) -> str:
    """Return the note that mean lengths are estimated from samples of ``sample_sizes``."""
    sizes = " or ".join(map(str, sorted(sample_sizes)))
    advice = ""
    if plan.runner.rows_by_truth and plan.scans_only_truth:
        advice = ", and intervals='all' resolves the saw-tooth"
    return (
        f"Mean lengths come from a stratified sample of {sizes} intervals at each point "
        f"(see length_error); intervals= sets that number{advice}."
    )


class _MethodSummary:
    """The tallies and mean lengths of one method, at every point and level.

    Attributes
    ----------
    sample_size : int
        The size of the stratified sample that gives the mean lengths, or 0 if there is none.
    """

    def __init__(
        self,
        plan: CoveragePlan,
        method_index: int,
        name: str,
        chunk_results: Mapping[str, ChunkResult],
    ) -> None:
        self.evaluator = plan.runner.evaluators[method_index]
        self.sample_size = 0
        self._plan = plan
        self._ensemble = plan.ensemble
        self._name = name
        shape = (len(plan.ensemble), len(self.evaluator.levels))
        self._tallies = np.zeros((*shape, chunks.TALLY_COLUMN_COUNT))
        self._mean_lengths = np.full(shape, np.nan)
        self._length_errors = np.full(shape, np.nan)
        self._enumerated_rows = plan.runner.rows_by_method.get(method_index)
        self._enumerated_intervals: list[IntervalBatch] = []  # by level
        self._first_error = ""
        self._has_missing_intervals = False
        for chunk_range in plan.chunk_ranges:
            if chunk_range.method_index == method_index:
                results = [chunk_results[chunk.name] for chunk in chunk_range.iterate_chunks()]
                self._add_results(chunk_range, results)
        if not self.sample_size:
            self._set_lengths_from_tallies()

    def _add_results(self, chunk_range: ChunkRange, results: list[ChunkResult]) -> None:
        """Accumulate the ``results`` of the chunks of ``chunk_range``."""
        for result in results:
            self._first_error = self._first_error or result.error_message
        point_index = chunk_range.point_index
        if chunk_range.job.returns_tally:
            # An exact sum has one tally for each nuisance setting; the other jobs have one in all.
            flat_tallies = sum(result.values for result in results)
            tallies = np.reshape(flat_tallies, (-1, *self._tallies.shape[1:]))
            start = point_index * len(tallies)
            self._tallies[start : start + len(tallies)] += tallies
            return

        pieces = np.concatenate([result.values for result in results])
        batches = IntervalBatch.split_by_level(pieces, len(self.evaluator.levels))
        self._has_missing_intervals |= any(np.isnan(batch.lengths).any() for batch in batches)
        if chunk_range.job == CoverageJob.ENUMERATED_INTERVALS:
            self._enumerated_intervals = batches
            self._tally_enumerated_intervals()
            return

        # The remaining job is `CoverageJob.SAMPLED_INTERVALS`.
        self.sample_size = chunk_range.stop
        stratum_size = chunks.compute_stratum_size(self._ensemble, self.sample_size)
        for level_index, batch in enumerate(batches):
            mean, error = _compute_stratified_mean(batch.lengths, stratum_size)
            self._mean_lengths[point_index, level_index] = mean
            self._length_errors[point_index, level_index] = error

    def _tally_enumerated_intervals(self) -> None:
        """Weight the intervals of the enumerated rows by their probabilities at each point.

        That gives the length moments, and also the outcomes unless the method is batched.
        """
        ensemble = self._ensemble
        rows = self._enumerated_rows
        assert rows is not None
        batches = self._enumerated_intervals
        lengths_by_level = [batch.lengths for batch in batches]
        points_per_step = max(MAX_PROBABILITY_ELEMENTS // len(rows), 1)
        for start in range(0, len(ensemble), points_per_step):
            point_indices = np.arange(start, min(start + points_per_step, len(ensemble)))
            truths = ensemble.get_truths(point_indices)
            points = ensemble.build_points(truths, point_indices)
            probabilities = ensemble.compute_probabilities(points, rows)
            for index, truth, weights in zip(point_indices, truths, probabilities, strict=True):
                if not self.evaluator.is_batched:
                    outcomes = np.array([batch.compute_outcomes(truth) for batch in batches])
                    self._tallies[index] = chunks.tally_outcomes(outcomes, weights)
                self._tallies[index, :, chunks.LENGTH_MOMENTS] = [
                    chunks.compute_length_moments(lengths, weights) for lengths in lengths_by_level
                ]

    def _set_lengths_from_tallies(self) -> None:
        """Compute the mean lengths from the length moments.

        The error is the standard error for toys. For an exact sum it is the mean times the
        probability of the rows that have no length.
        """
        moments = self._tallies[..., chunks.LENGTH_MOMENTS]
        total_weights, length_sums, square_sums = np.moveaxis(moments, -1, 0)
        with np.errstate(all="ignore"):
            means = length_sums / total_weights
            if self._plan.toy_count:
                variances = np.maximum(square_sums / total_weights - means**2, 0.0)
                self._length_errors = np.sqrt(variances / (total_weights - 1))
            else:
                self._length_errors = means * np.abs(1 - total_weights)
        self._mean_lengths = means

    def build_row(self, point_index: int, level_index: int) -> CoverageRow:
        """Return the table row of one point and level."""
        tally = self._tallies[point_index, level_index]
        total_weight = tally[chunks.OUTCOME_COLUMNS].sum()
        toy_count = int(total_weight) if self._plan.toy_count else 0
        fractions = tally / total_weight
        coverage = fractions[Outcome.COVERS]
        if toy_count:
            # A point with no miss, or no hit, gets the binomial error of a single one.
            variance = max(coverage * (1 - coverage), 1 / (toy_count + 1))
            error = math.sqrt(variance / toy_count)
        else:
            # The probability of the rows that were not enumerated, and of unresolved cells.
            error = abs(1 - total_weight) + tally[chunks.UNRESOLVED_PROBABILITY]
        return CoverageRow(
            method=self._name,
            kind=self.evaluator.method.kind,
            truth=self._ensemble.get_truth(point_index),
            coverage=float(coverage),
            coverage_max=float(tally[chunks.POSSIBLE_HIT_OUTCOMES].sum() / total_weight),
            error=float(error),
            toys=toy_count,
            failed=int(tally[chunks.FAILED_ROW_COUNT]),
            improper=int(tally[chunks.IMPROPER_ROW_COUNT]),
            level=self.evaluator.levels[level_index],
            above=float(fractions[Outcome.ABOVE]),
            below=float(fractions[Outcome.BELOW]),
            empty=float(fractions[Outcome.EMPTY]),
            mean_length=float(self._mean_lengths[point_index, level_index]),
            length_error=float(self._length_errors[point_index, level_index]),
            nuisance=self._ensemble.get_nuisance_values(point_index),
        )

    def build_saw_tooth(self, level_index: int) -> SawTooth | None:
        """Return the exact coverage between the truths, or ``None`` if it is not available."""
        rows = self._enumerated_rows
        if rows is None or not self._plan.scans_only_truth:
            return None
        ensemble = self._ensemble
        intervals = self._enumerated_intervals[level_index]
        nodes = _build_curve_nodes(ensemble.truths, intervals)
        if len(nodes) * len(rows) > _MAX_CURVE_ELEMENTS:
            return None

        # coverage(mu) = Σ P(row | mu) over the rows whose interval contains mu.
        coverage_parts = []
        total_probability_parts = []
        for node_batch in split_truths(nodes, len(rows)):
            probabilities = ensemble.compute_probabilities(ensemble.build_points(node_batch), rows)
            coverage_parts.append((probabilities * intervals.contains(node_batch)).sum(axis=1))
            total_probability_parts.append(probabilities.sum(axis=1))
        coverage = np.concatenate(coverage_parts)
        error = float(np.abs(1 - np.concatenate(total_probability_parts)).max())
        if error > _MAX_CURVE_ERROR:  # the enumerated rows are incomplete between the truths
            return None

        # With cutoffs, a batched method may classify a data set that has no interval. The curve
        # counts that data set as a miss, and would then contradict the table.
        if np.isin(intervals.states, (Outcome.FAILED, Outcome.IMPROPER)).any():
            table_coverage = self._tallies[:, level_index, Outcome.COVERS]
            differences = np.interp(ensemble.truths, nodes, coverage) - table_coverage
            if np.abs(differences).max() > _MAX_CURVE_ERROR:
                return None
        level = self.evaluator.levels[level_index]
        return SawTooth(self._name, self.evaluator.method.kind, level, nodes, coverage, error)

    def build_notes(self) -> list[str]:
        """Return notes on toys that have no interval, and on Monte Carlo noise in an exact sum."""
        name, first_error = self._name, self._first_error
        notes = []
        if self._tallies[..., Outcome.FAILED].max() > _MIN_NOTED_WEIGHT:
            detail = f" The first error was {first_error}" if first_error else ""
            notes.append(f"{name} failed twice on some toys, which count as misses.{detail}")
        if self._tallies[..., Outcome.IMPROPER].max() > _MIN_NOTED_WEIGHT:
            notes.append(
                f"{name} has an improper posterior for some toys. They count as misses in "
                "coverage and as hits in coverage_max, and have no length."
            )
        if self._has_missing_intervals and not notes:
            reason = f" ({first_error})" if first_error else ", their posterior being improper"
            notes.append(f"The mean length of {name} leaves out toys with no interval{reason}.")
        if self.evaluator.is_random and not self._plan.toy_count:
            notes.append(f"The sum is exact, but {name} itself has Monte Carlo noise.")
        return notes


def _build_curve_nodes(truths: Floats, intervals: IntervalBatch) -> Floats:
    """Return sorted values of the POI that resolve the coverage over the range of ``truths``.

    Coverage jumps at each end of each data set's interval, and is smooth in between.
    """
    lower, upper = truths.min(), truths.max()
    jumps = intervals.pieces[:, [PIECE_LOWER, PIECE_UPPER]].reshape(-1)
    jumps = jumps[(jumps >= lower) & (jumps <= upper)]
    offset = _JUMP_OFFSET * (upper - lower)
    grid = np.linspace(lower, upper, _CURVE_NODE_COUNT)
    nodes = np.concatenate([grid, truths, jumps - offset, jumps + offset])
    return np.unique(np.clip(nodes, lower, upper))


def _compute_stratified_mean(lengths: Floats, stratum_size: int) -> tuple[float, float]:
    """Return the mean of ``lengths``, one from each stratum in order, and its standard error.

    Differences between adjacent strata estimate the variance within a stratum. The second term is
    the variance from drawing a pool of only ``stratum_size`` toys for each.
    """
    lengths = lengths[~np.isnan(lengths)]
    if len(lengths) == 0:
        return math.nan, math.nan
    if len(lengths) == 1 or np.isinf(lengths).any():
        return float(lengths.max()), math.nan
    variance = np.mean(np.diff(lengths) ** 2) / 2 + lengths.var(ddof=1) / stratum_size
    return float(lengths.mean()), math.sqrt(variance / len(lengths))
