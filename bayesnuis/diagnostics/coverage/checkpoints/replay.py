"""Verify a checkpoint in version 1 of the format by recomputing a sample of its chunks.

Such a file has no probe values, but each chunk follows from the seed and its name.

`coverage.chunks` defines chunks, their *jobs*, and their two kinds of result: *tallies* of outcomes
and *piece tables* of intervals. `probes` defines the probe values of version 2.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from bayesnuis.bayes.posterior import NUTS_RTOL
from bayesnuis.diagnostics.coverage.chunks import (
    LENGTH_MOMENTS,
    OUTCOME_COLUMNS,
    TALLY_COLUMN_COUNT,
    Chunk,
    CoverageJob,
)
from bayesnuis.diagnostics.coverage.plan import CoveragePlan
from bayesnuis.diagnostics.coverage.toy_evaluation import PIECE_COLUMN_COUNT, PIECE_LOWER
from bayesnuis.execution.checkpoint import ChunkResult
from bayesnuis.execution.chunks import map_chunks
from bayesnuis.numerics.arrays import Floats

_MAX_POINT_COUNT = 32  # at which a chunk of each job and method is recomputed
# The toys or data sets to recompute for each job and method, and for an expensive method.
_MIN_ITEM_COUNT = 2048
_MIN_EXPENSIVE_ITEM_COUNT = 128

_SUM_ATOL = 1e-6  # on the probabilities of an exact sum
_LENGTH_RTOL = 1e-4
# A sampler amplifies rounding differences to its Monte Carlo error, which moves interval ends and
# changes the outcome of the toys next to an end.
_MONTE_CARLO_RTOL = 7 * NUTS_RTOL
_MAX_CHANGED_OUTCOME_FRACTION = 0.02


def replay_chunks(plan: CoveragePlan, stored: dict[str, ChunkResult], executor: Any) -> list[str]:
    """Recompute some stored chunks, and report the first difference.

    Parameters
    ----------
    plan : CoveragePlan
        A study with the file's seed, points, levels and number of methods.
    stored : dict of str to ChunkResult
        The file's chunks by name.
    executor
        Where the chunks run.

    Returns
    -------
    list of str
        A description of what differs, or no element if the chunks match.
    """
    stored_chunks = [Chunk.from_name(name) for name in stored]
    if not _has_same_enumeration(plan, stored_chunks):
        return ["model, toys= or intervals=: its exact sums have other data sets"]
    # Recompute a sample of each job and method, since each has its own tolerance.
    chunk_groups: dict[tuple[CoverageJob, int], list[Chunk]] = defaultdict(list)
    for chunk in stored_chunks:
        chunk_groups[chunk.job, chunk.method_index].append(chunk)

    for (job, method_index), group in chunk_groups.items():
        evaluator = plan.runner.evaluators[method_index]
        min_item_count = _MIN_EXPENSIVE_ITEM_COUNT if evaluator.is_expensive else _MIN_ITEM_COUNT
        chunks = _select_chunks(group, min_item_count)
        results: list[ChunkResult] = map_chunks(
            plan.runner, chunks, executor=executor, description="Checkpoint"
        )
        values = np.concatenate([result.values for result in results])
        stored_values = np.concatenate([stored[chunk.name].values for chunk in chunks])
        if not _match_results(job, values, stored_values, is_monte_carlo=evaluator.is_expensive):
            return [f"model or methods: {evaluator.method.name} gives other results on its toys"]
    return []


def _has_same_enumeration(plan: CoveragePlan, chunks: Iterable[Chunk]) -> bool:
    """Return whether the ``chunks`` that index enumerated rows fit the rows of ``plan``."""
    planned_counts = {
        (chunk_range.job, chunk_range.method_index, chunk_range.point_index): chunk_range.stop
        for chunk_range in plan.chunk_ranges
    }
    for chunk in chunks:
        if chunk.job in (CoverageJob.TOYS, CoverageJob.SAMPLED_INTERVALS):
            continue  # toys can be drawn for any plan
        planned_count = planned_counts.get((chunk.job, chunk.method_index, chunk.point_index), 0)
        if planned_count < chunk.stop or chunk.total_count not in (0, planned_count):
            return False
    return True


def _select_chunks(chunks: Iterable[Chunk], min_item_count: int) -> list[Chunk]:
    """Select the first chunk of evenly spaced points, and more up to ``min_item_count`` items."""
    sorted_chunks = sorted(chunks, key=lambda chunk: (chunk.start, chunk.point_index))
    # In reverse order, the chunk with the lowest start is the last one stored for its point.
    first_chunks = list({chunk.point_index: chunk for chunk in reversed(sorted_chunks)}.values())
    stride = math.ceil(len(first_chunks) / _MAX_POINT_COUNT)
    selected_chunks = first_chunks[::stride]
    item_count = sum(chunk.item_count for chunk in selected_chunks)
    for chunk in sorted_chunks:
        if item_count >= min_item_count:
            break
        if chunk not in selected_chunks:
            selected_chunks.append(chunk)
            item_count += chunk.item_count
    return selected_chunks


def _match_results(
    job: CoverageJob, values: Floats, stored: Floats, *, is_monte_carlo: bool
) -> bool:
    """Compare the flattened results of a ``job`` within the precision of the method."""
    if values.shape != stored.shape:
        return False
    if job.returns_tally:
        return _match_tallies(values, stored, is_monte_carlo)
    if is_monte_carlo:
        return _match_intervals(values, stored, _MONTE_CARLO_RTOL)
    if job == CoverageJob.SAMPLED_INTERVALS:
        return _match_intervals(values, stored, NUTS_RTOL)  # see `ToyEvaluator.length_evaluator`
    return _match_intervals(values, stored, _LENGTH_RTOL)


def _match_intervals(values: Floats, stored: Floats, rtol: float) -> bool:
    """Compare piece tables: the ends within ``rtol`` of the larger one, and the rest exactly."""
    # The columns before `PIECE_LOWER` are the row index, the level index and the state.
    labels, ends = np.hsplit(values.reshape(-1, PIECE_COLUMN_COUNT), [PIECE_LOWER])
    stored_labels, stored_ends = np.hsplit(stored.reshape(-1, PIECE_COLUMN_COUNT), [PIECE_LOWER])
    scales = np.where(np.isfinite(ends), np.abs(ends), 0.0).max(axis=1, keepdims=True)
    return np.array_equal(labels, stored_labels) and np.allclose(
        ends, stored_ends, rtol=0, atol=rtol * scales, equal_nan=True
    )


def _match_tallies(values: Floats, stored: Floats, is_monte_carlo: bool) -> bool:
    """Compare tallies. A Monte Carlo method may change the outcomes of a few toys."""
    values = values.reshape(-1, TALLY_COLUMN_COUNT)
    stored = stored.reshape(-1, TALLY_COLUMN_COUNT)
    outcome_changes = np.abs(values - stored)[:, OUTCOME_COLUMNS] / 2  # a toy moves two counts
    if is_monte_carlo:
        total_weight = values[:, OUTCOME_COLUMNS].sum()
        return bool(outcome_changes.sum() <= _MAX_CHANGED_OUTCOME_FRACTION * total_weight)
    moments, stored_moments = values[:, LENGTH_MOMENTS], stored[:, LENGTH_MOMENTS]
    return bool(outcome_changes.max() <= _SUM_ATOL) and np.allclose(
        moments, stored_moments, rtol=_LENGTH_RTOL, atol=0, equal_nan=True
    )
