"""The chunks of a coverage study: the units of work that run in parallel and are checkpointed.

The result of a chunk depends only on the seed and on the fields of `Chunk`. It is either a piece
table (see `toy_evaluation`) or a *tally*, an array of shape (level_count, TALLY_COLUMN_COUNT) that
is additive over chunks.

A *row* is one data set, either a toy or one of those that an exact sum enumerates. `ensembles`
defines *points*, *truths* and nuisance *settings*. Toys are drawn in *blocks* of a fixed size, each
with its own random stream. A *stratified sample* is a few toys that span the distribution of the
data, whose intervals give the mean length; see `CoverageChunkRunner._draw_stratified_toys`.

Checkpoints store the chunk names and both array layouts, and the stream numbers determine the
toys. A change to any of them invalidates existing checkpoints.
"""

import zlib
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from bayesnuis.diagnostics.coverage.ensembles import CoverageEnsemble
from bayesnuis.diagnostics.coverage.toy_evaluation import IntervalBatch, ToyEvaluator
from bayesnuis.execution.checkpoint import ChunkResult
from bayesnuis.execution.chunks import create_chunk_rng
from bayesnuis.methods.base import Outcome, Outcomes
from bayesnuis.numerics.arrays import Floats, Ints

# A tally starts with the total weight of each `Outcome`: a toy count, or a probability.
OUTCOME_COLUMNS = slice(0, len(Outcome))
# These columns follow.
FAILED_ROW_COUNT = len(Outcome)
IMPROPER_ROW_COUNT = len(Outcome) + 1
UNRESOLVED_PROBABILITY = len(Outcome) + 2  # of integration cells in which the outcome changes
LENGTH_MOMENTS = slice(len(Outcome) + 3, len(Outcome) + 6)  # see `compute_length_moments`
TALLY_COLUMN_COUNT = len(Outcome) + 6

# The outcomes that ``coverage_max`` counts as hits.
POSSIBLE_HIT_OUTCOMES = [Outcome.COVERS, Outcome.FAILED, Outcome.IMPROPER]

# The largest number of discrete data rows for which a Gaussian observation is integrated.
MAX_INTEGRAL_ROW_COUNT = 2_000
# A less probable data row is not counted as failed or improper, and does not enter a mean length.
_NEGLIGIBLE_PROBABILITY = 1e-12

# The initial grid of the Gaussian integral, in standard deviations. It omits a probability of
# 3e-12, and has a spacing of 0.05.
_MAX_STANDARD_SCORE = 7.0
_INITIAL_NODE_COUNT = 281
_MIN_SPLIT_PROBABILITY = 1e-10  # a less probable cell is not bisected
# Bisection ends at this many cells per initial node, so that a noisy method cannot exhaust memory.
_MAX_SPLITS_PER_NODE = 20

# A block of toys has about 2**17 array elements, and from 2**5 to 2**13 toys.
_LOG2_BLOCK_ELEMENTS = 17
_MIN_LOG2_BLOCK_SIZE, _MAX_LOG2_BLOCK_SIZE = 5, 13
# The pool of a stratified sample has at most this many blocks, and this many toys per stratum.
_MAX_POOL_BLOCKS = 4
_MAX_STRATUM_SIZE = 128

# Independent random streams: for the toys, for the method, and for the pool of a sample.
_TOY_STREAM, _METHOD_STREAM, _POOL_STREAM = range(3)


class CoverageJob(StrEnum):
    """What a chunk computes. The values are part of chunk names and of random seeds."""

    TOYS = "toys"
    """A tally of toys at one point."""
    SUM = "sum"
    """A tally of the rows enumerated for one truth, for each nuisance setting."""
    INTEGRAL = "integral"
    """A tally of enumerated rows at one point, integrated over a Gaussian observation."""
    ENUMERATED_INTERVALS = "listed"
    """The intervals of the rows enumerated for all points together."""
    SAMPLED_INTERVALS = "sample"
    """The intervals of a stratified sample of toys at one point."""
    LADDER = "ladder"
    """The intervals of toys at one point."""

    @property
    def returns_tally(self) -> bool:
        """Whether the result is a tally, as opposed to a piece table."""
        return self in (CoverageJob.TOYS, CoverageJob.SUM, CoverageJob.INTEGRAL)


class Chunk(NamedTuple):
    """A range of items (toys or enumerated rows) of one job, method and point.

    Attributes
    ----------
    job : CoverageJob
        What to compute.
    method_index : int
        The index into `CoverageChunkRunner.evaluators`.
    point_index : int
        The point of the ensemble. For `CoverageJob.SUM` it is the index of a truth, and for
        `CoverageJob.ENUMERATED_INTERVALS` it is 0.
    start, stop : int
        The half-open range of item indices.
    total_count : int
        The number of items in all chunks of this job, method and point, if the meaning of an item
        index depends on it; otherwise 0.
    """

    job: CoverageJob
    method_index: int
    point_index: int
    start: int
    stop: int
    total_count: int = 0

    @classmethod
    def from_name(cls, name: str) -> Chunk:
        """Parse the `name` of a chunk."""
        job, *numbers = name.split("/")
        return cls(CoverageJob(job), *map(int, numbers))

    @property
    def name(self) -> str:
        """The key of the chunk in a checkpoint, such as ``"toys/0/3/0/256/0"``."""
        return "/".join(map(str, self))

    @property
    def item_count(self) -> int:
        """The number of items in this chunk."""
        return self.stop - self.start


def tally_outcomes(outcomes: Outcomes, weights: Floats | None = None) -> Floats:
    """Sum the weights of the data rows by outcome.

    Parameters
    ----------
    outcomes : ndarray, shape (level_count, row_count)
        `Outcome` codes.
    weights : ndarray, shape (row_count,), optional
        The probability of each row. By default each row has the weight 1.

    Returns
    -------
    ndarray, shape (level_count, TALLY_COLUMN_COUNT)
        A tally whose columns `UNRESOLVED_PROBABILITY` and `LENGTH_MOMENTS` are 0.
    """
    # An `Outcome` code is also the index of its column. The other columns are padded with 0.
    tally = np.array(
        [np.bincount(level_outcomes, weights, TALLY_COLUMN_COUNT) for level_outcomes in outcomes],
        dtype=float,
    )
    row_count_columns = {Outcome.FAILED: FAILED_ROW_COUNT, Outcome.IMPROPER: IMPROPER_ROW_COUNT}
    for outcome, column in row_count_columns.items():
        if weights is None:
            tally[:, column] = tally[:, outcome]
        else:
            is_counted = (outcomes == outcome) & (weights > _NEGLIGIBLE_PROBABILITY)
            tally[:, column] = is_counted.sum(axis=1)
    return tally


def compute_length_moments(lengths: Floats, weights: Floats | None = None) -> Floats:
    """Return the columns `LENGTH_MOMENTS` of a tally.

    Parameters
    ----------
    lengths : ndarray, shape (row_count,)
        The length of each row's interval. Rows with NaN are omitted.
    weights : ndarray, shape (row_count,), optional
        The probability w of each row, by default 1. Rows with a negligible one are omitted.

    Returns
    -------
    ndarray, shape (3,)
        Σ w, Σ w × length and Σ w × length².
    """
    weights = np.ones(len(lengths)) if weights is None else weights
    is_used = ~np.isnan(lengths) & (weights > _NEGLIGIBLE_PROBABILITY)
    return np.array([(weights[is_used] * lengths[is_used] ** power).sum() for power in range(3)])


def compute_block_size(ensemble: CoverageEnsemble) -> int:
    """Return the number of toys that are drawn at once, a power of two.

    Toys are drawn in complete blocks, so that they do not depend on how many are requested.
    """
    elements_per_toy = max(len(ensemble.generator.data), len(ensemble.generator.parameters))
    log2_size = _LOG2_BLOCK_ELEMENTS - np.ceil(np.log2(elements_per_toy))
    return 2 ** int(np.clip(log2_size, _MIN_LOG2_BLOCK_SIZE, _MAX_LOG2_BLOCK_SIZE))


def compute_stratum_size(ensemble: CoverageEnsemble, stratum_count: int) -> int:
    """Return the number of toys in each stratum of a stratified sample."""
    max_pool_size = _MAX_POOL_BLOCKS * compute_block_size(ensemble)
    return int(np.clip(max_pool_size // stratum_count, 1, _MAX_STRATUM_SIZE))


class CoverageChunkRunner:
    """A callable that computes any `Chunk` of one study. It is sent to the worker processes.

    Attributes
    ----------
    ensemble : CoverageEnsemble
        The true points.
    evaluators : sequence of ToyEvaluator
        One for each method.
    seed : int
        The seed of the study.
    rows_by_truth : list of ndarray
        The generator's enumerated rows for each truth, for `CoverageJob.SUM`. `CoveragePlan`
        sets it.
    rows_by_method : dict of int to ndarray
        The rows of each method that has the job `CoverageJob.ENUMERATED_INTERVALS`.
        `CoveragePlan` sets it.
    """

    def __init__(
        self, ensemble: CoverageEnsemble, evaluators: Sequence[ToyEvaluator], seed: int
    ) -> None:
        self.ensemble = ensemble
        self.evaluators = evaluators
        self.seed = seed
        self.rows_by_truth: list[Floats] = []
        self.rows_by_method: dict[int, Floats] = {}
        # The last block of toys, which consecutive chunks reuse: ((point, block index), toys).
        self._cached_block: tuple[tuple[int, int], Floats] | None = None

    def __call__(self, chunk: Chunk) -> ChunkResult:
        """Return the flattened result of ``chunk``, and the method's first error in it."""
        evaluator = self.evaluators[chunk.method_index]
        if chunk.job == CoverageJob.SAMPLED_INTERVALS:
            evaluator = evaluator.length_evaluator
        evaluator.first_error = ""
        # The stream depends on the method's name and not on its index, so that its result does
        # not depend on the other methods in the study.
        method = evaluator.method
        stream = zlib.crc32(f"{chunk.job} {method.name} {method.kind}".encode())
        rng = create_chunk_rng(self.seed, _METHOD_STREAM, stream, chunk.point_index, chunk.start)
        match chunk.job:
            case CoverageJob.TOYS:
                values = self._tally_toys(chunk, evaluator, rng)
            case CoverageJob.SUM:
                values = self._tally_enumerated_rows(chunk, evaluator, rng)
            case CoverageJob.INTEGRAL:
                values = self._tally_gaussian_integral(chunk, evaluator, rng)
            case CoverageJob.ENUMERATED_INTERVALS:
                rows = self.rows_by_method[chunk.method_index][chunk.start : chunk.stop]
                data = self.ensemble.convert_to_model_data(rows)
                values = evaluator.compute_pieces(data, rng, chunk.start)
            case CoverageJob.SAMPLED_INTERVALS:
                data = self._draw_stratified_toys(chunk)
                values = evaluator.compute_pieces(data, rng, chunk.start)
            case CoverageJob.LADDER:
                values = evaluator.compute_pieces(self._draw_toys(chunk), rng, chunk.start)
        return ChunkResult(values.reshape(-1), evaluator.first_error)

    def _draw_toys(self, chunk: Chunk) -> Floats:
        """Return the toys of ``chunk``, which must lie within one block."""
        block_size = compute_block_size(self.ensemble)
        block_index, offset = divmod(chunk.start, block_size)
        block_key = (chunk.point_index, block_index)
        if self._cached_block is None or self._cached_block[0] != block_key:
            rng = create_chunk_rng(self.seed, _TOY_STREAM, chunk.point_index, block_index)
            toys = self.ensemble.draw_toys(chunk.point_index, block_size, rng)
            self._cached_block = block_key, toys
        _, toys = self._cached_block
        return toys[offset : offset + chunk.item_count].copy()

    def _draw_stratified_toys(self, chunk: Chunk) -> Floats:
        """Return one random toy from each of the strata ``chunk.start`` to ``chunk.stop``.

        A pool of toys is sorted by the sum of the main observations, and divided into
        ``chunk.total_count`` strata of equal size.
        """
        stratum_count = chunk.total_count
        stratum_size = compute_stratum_size(self.ensemble, stratum_count)
        rng = create_chunk_rng(self.seed, _POOL_STREAM, chunk.point_index, stratum_count)
        pool = self.ensemble.draw_toys(chunk.point_index, stratum_size * stratum_count, rng)
        main_totals = pool[:, ~self.ensemble.model.likelihood.auxiliary_mask].sum(axis=1)
        # Every chunk draws the offsets of all strata, so the sample is independent of the chunks.
        offsets = rng.integers(stratum_size, size=stratum_count)
        ranks = stratum_size * np.arange(stratum_count) + offsets
        return pool[np.argsort(main_totals, kind="stable")[ranks[chunk.start : chunk.stop]]]

    def _tally_toys(
        self, chunk: Chunk, evaluator: ToyEvaluator, rng: np.random.Generator
    ) -> Floats:
        """Tally the toys of ``chunk``, and their lengths if the method computes intervals."""
        data = self._draw_toys(chunk)
        truth = self.ensemble.get_truth(chunk.point_index)
        if evaluator.is_batched:
            return tally_outcomes(evaluator.classify_toys(data, truth, rng))
        pieces = evaluator.compute_pieces(data, rng)
        batches = IntervalBatch.split_by_level(pieces, len(evaluator.levels))
        tally = tally_outcomes(np.array([batch.compute_outcomes(truth) for batch in batches]))
        tally[:, LENGTH_MOMENTS] = [compute_length_moments(batch.lengths) for batch in batches]
        return tally

    def _tally_enumerated_rows(
        self, chunk: Chunk, evaluator: ToyEvaluator, rng: np.random.Generator
    ) -> Floats:
        """Classify rows once, and return a tally weighted for each nuisance setting."""
        ensemble = self.ensemble
        truth_index = chunk.point_index
        truth = float(ensemble.truths[truth_index])
        rows = self.rows_by_truth[truth_index][chunk.start : chunk.stop]
        outcomes = evaluator.classify_toys(ensemble.convert_to_model_data(rows), truth, rng)
        probabilities = ensemble.compute_probabilities(ensemble.build_setting_points(truth), rows)
        return np.array([tally_outcomes(outcomes, weights) for weights in probabilities])

    def _tally_gaussian_integral(
        self, chunk: Chunk, evaluator: ToyEvaluator, rng: np.random.Generator
    ) -> Floats:
        """Integrate the outcome over the Gaussian observation, for each row of discrete data.

        The outcome is piecewise constant in the standard score of that observation. A grid cell
        with the same outcome at both ends contributes its exact probability to that outcome. Any
        other cell is bisected until its probability is negligible.
        """
        from scipy.special import ndtr

        ensemble = self.ensemble
        truth = ensemble.get_truth(chunk.point_index)
        column = ensemble.find_gaussian_column()
        point = ensemble.build_true_point(chunk.point_index)
        enumeration = ensemble.enumerate_rows(point, MAX_INTEGRAL_ROW_COUNT, excluded_column=column)
        assert enumeration is not None and column is not None  # `CoveragePlan` has checked both
        rows, row_probabilities = enumeration
        mean, sigma = ensemble.compute_gaussian_moments(chunk.point_index, column)

        def classify_nodes(row_indices: Ints, standard_scores: Floats) -> Outcomes:
            data = rows[row_indices]
            data[:, column] = mean + sigma * standard_scores
            return evaluator.classify_toys(ensemble.convert_to_model_data(data), truth, rng)

        # Classify every row at the nodes of the initial grid.
        level_count = len(evaluator.levels)
        row_count = chunk.item_count
        row_indices = np.arange(chunk.start, chunk.stop)
        nodes = np.linspace(-_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE, _INITIAL_NODE_COUNT)
        node_outcomes = classify_nodes(
            np.repeat(row_indices, len(nodes)), np.tile(nodes, row_count)
        ).reshape(level_count, row_count, len(nodes))

        # The last axis of these four arrays runs over the cells of all rows.
        left_outcomes = node_outcomes[..., :-1].reshape(level_count, -1)
        right_outcomes = node_outcomes[..., 1:].reshape(level_count, -1)
        cell_rows = np.repeat(row_indices, len(nodes) - 1)
        left_edges = np.tile(nodes[:-1], row_count)
        cell_width = nodes[1] - nodes[0]
        max_split_count = _MAX_SPLITS_PER_NODE * len(nodes) * row_count
        tally = np.zeros((level_count, TALLY_COLUMN_COUNT))
        while True:
            # All remaining cells have the same width. ``ndtr`` is the standard normal CDF.
            gaussian_masses = ndtr(left_edges + cell_width) - ndtr(left_edges)
            probabilities = row_probabilities[cell_rows] * gaussian_masses
            change_mask = (left_outcomes != right_outcomes).any(axis=0)
            split_mask = change_mask & (probabilities > _MIN_SPLIT_PROBABILITY)
            if change_mask.sum() > max_split_count:
                split_mask[:] = False
            # A cell that is not split is final, with the outcome of its left edge.
            tally += tally_outcomes(left_outcomes[:, ~split_mask], probabilities[~split_mask])
            tally[:, UNRESOLVED_PROBABILITY] += probabilities[change_mask & ~split_mask].sum()
            if not split_mask.any():
                return tally

            # Replace the split cells by all of their left halves, followed by their right halves.
            cell_width = cell_width / 2
            midpoints = left_edges[split_mask] + cell_width
            middle_outcomes = classify_nodes(cell_rows[split_mask], midpoints)
            left_outcomes = np.hstack([left_outcomes[:, split_mask], middle_outcomes])
            right_outcomes = np.hstack([middle_outcomes, right_outcomes[:, split_mask]])
            cell_rows = np.tile(cell_rows[split_mask], 2)
            left_edges = np.concatenate([left_edges[split_mask], midpoints])
