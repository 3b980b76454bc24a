"""Choose between exact sums and toys, and split a coverage study into chunks.

No choice here depends on a timing or on the number of workers, so the seed determines the result.

Terms:

- A *truth* is a true value of the POI, a *setting* is a combination of true nuisance values, and
  a *point* is one of each; see `CoverageEnsemble`.
- A *row* is one data set. An *exact sum* enumerates the probable rows of discrete data, and
  weights each by its probability.
- The *saw-tooth* is the exact coverage as a function of the truth. It jumps at each end of each
  row's interval, so it needs the intervals of all rows.
- A *batched* method classifies many rows without computing their intervals, so its mean length
  needs a separate job. An *expensive* one runs a chain or draws toys for each row.
- `chunks` defines *jobs*, *tallies*, *blocks* of toys and the *stratified sample*.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bayesnuis.diagnostics.coverage.chunks import (
    MAX_INTEGRAL_ROW_COUNT,
    Chunk,
    CoverageChunkRunner,
    CoverageJob,
    compute_block_size,
)
from bayesnuis.diagnostics.coverage.toy_evaluation import ToyEvaluator
from bayesnuis.errors import NotApplicable
from bayesnuis.numerics.arrays import Floats

# Exact sums
_MAX_AUTOMATIC_ROW_COUNT = 30_000  # at one point; with more rows, toys are faster
_MAX_REQUESTED_ROW_COUNT = 1_000_000  # at one point, with toys="exact"
_MAX_ENUMERATED_ELEMENTS = 2**24  # in the rows of all truths, to bound the memory
MAX_PROBABILITY_ELEMENTS = 2**20  # in one array of shape (point_count, row_count), likewise

# Intervals of enumerated rows, which resolve the saw-tooth between the truths
_MAX_AUTOMATIC_INTERVAL_COUNT = 300  # over all levels, if ``intervals`` is not specified
_INTERMEDIATE_TRUTH_COUNT = 17  # equally spaced values at which the rows are checked to suffice
_MAX_OMITTED_PROBABILITY = 1e-8  # at such a value; if more is omitted, its rows are added
_PRUNED_PROBABILITY = 1e-6  # bounds the probability of the rows that get no interval
_MAX_PRUNING_FACTOR = 8  # pruning is not tried if it must shrink the rows by more than this

# The default toy count
_MAX_SMALL_MODEL_NUISANCES = 3
_EXPENSIVE_TOY_COUNT = 1_000  # for a larger model or an expensive method
_MIN_DEFAULT_TOY_COUNT, _MAX_DEFAULT_TOY_COUNT = 10_000, 1_000_000
_TARGET_MISS_COUNT = 100  # gives the miss probability a relative error of 10%
_LOG10_ROUNDING_TOLERANCE = 1e-9  # keeps an exact power of ten from being rounded up

# Chunk sizes. They are powers of two, so that no chunk spans two blocks of toys.
_EXPENSIVE_CHUNK_SIZE = 32
_UNBATCHED_CHUNK_SIZE = 256
_INTERVAL_CHUNK_SIZE = 32
# A batched chunk has about 2**17 Hessian elements (toys × parameters²), and at least 2**5 toys.
_LOG2_CHUNK_ELEMENTS = 17
_MIN_LOG2_CHUNK_SIZE = 5
_MIN_COUNTED_PARAMETERS = 4
_TOYS_PER_INTEGRAL_ROW = 256  # about the number of nodes at which one row is classified

# The number of intervals at each point for the mean length
_TOYS_PER_SAMPLED_INTERVAL = 2_000
_MIN_CHEAP_SAMPLE_SIZE, _MAX_CHEAP_SAMPLE_SIZE = 16, 200
_EXPENSIVE_SAMPLE_SIZE = 6
_MIN_SAMPLE_SIZE = 3
_MAX_TOTAL_SAMPLE_SIZE = 1_000  # over all points, by default
_MAX_EXACT_SAMPLE_SIZE = 10_000  # in an exact study, which has no toy count to bound it


class ChunkRange(NamedTuple):
    """The items ``start`` to ``stop`` of one job, method and point, in chunks of ``chunk_size``.

    The first three fields are those of `Chunk`. ``start`` is nonzero only for added toys.
    """

    job: CoverageJob
    method_index: int
    point_index: int
    stop: int
    chunk_size: int
    start: int = 0

    def iterate_chunks(self) -> Iterator[Chunk]:
        """Yield the chunks in order.

        They end at multiples of ``chunk_size``, so that none spans two blocks of toys.
        """
        # In these jobs an item is a stratum or an enumerated row, which changes with their number.
        depends_on_total = self.job in (
            CoverageJob.SAMPLED_INTERVALS,
            CoverageJob.ENUMERATED_INTERVALS,
            CoverageJob.SUM,
        )
        total_count = self.stop if depends_on_total else 0
        first_boundary = self.start - self.start % self.chunk_size
        for boundary in range(first_boundary, self.stop, self.chunk_size):
            start = max(boundary, self.start)
            stop = min(boundary + self.chunk_size, self.stop)
            yield Chunk(self.job, self.method_index, self.point_index, start, stop, total_count)


def _merge_rows(row_sets: list[Floats]) -> Floats:
    """Return the distinct rows of several arrays. A single array is returned unchanged."""
    return row_sets[0] if len(row_sets) == 1 else np.unique(np.concatenate(row_sets), axis=0)


def split_truths(truths: Floats, row_count: int) -> list[Floats]:
    """Split values of the POI into batches whose row probabilities fit in memory.

    Parameters
    ----------
    truths : ndarray, shape (truth_count,)
        The values to split.
    row_count : int
        The number of data sets whose probability is computed at each value.

    Returns
    -------
    list of ndarray
        Consecutive parts, each with about `MAX_PROBABILITY_ELEMENTS` / ``row_count`` values or
        fewer.
    """
    return np.array_split(truths, 1 + len(truths) * row_count // MAX_PROBABILITY_ELEMENTS)


class CoveragePlan:
    """The list of work in a coverage study.

    Parameters
    ----------
    runner : CoverageChunkRunner
        The ensemble and the methods. The plan stores the enumerated rows in it.
    toys : int, "exact" or None
        As in `coverage`.
    interval_count : float or None
        The number of intervals at each point for the mean length: ``None`` for a number that adds
        little to the time, or infinite for every data set.

    Attributes
    ----------
    toy_count : int
        The initial number of toys at each point, or 0 for an exact study.
    chunk_ranges : list of ChunkRange
        The work. The study appends the ranges of added toys.

    Raises
    ------
    NotApplicable
        If ``toys="exact"`` is impossible for this ensemble or these methods.
    """

    def __init__(
        self, runner: CoverageChunkRunner, toys: int | str | None, interval_count: float | None
    ) -> None:
        self.runner = runner
        self.ensemble = runner.ensemble
        self.chunk_ranges: list[ChunkRange] = []
        self._interval_count = interval_count
        self._integral_row_counts: list[int] = []  # by point, if a Gaussian is integrated
        self._rows_by_pruned_probability: dict[float, Floats] = {}
        self.toy_count = self._select_toy_count(toys)
        for method_index, evaluator in enumerate(runner.evaluators):
            self._plan_method(method_index, evaluator)

    @property
    def scans_only_truth(self) -> bool:
        """Whether the truths span a range at a single nuisance setting, as a saw-tooth requires."""
        return len(self.ensemble.nuisance_settings) == 1 and bool(np.ptp(self.ensemble.truths) > 0)

    def compute_chunk_size(self, evaluator: ToyEvaluator) -> int:
        """Return the number of toys in a chunk of this method, a power of two."""
        if evaluator.is_expensive:
            return _EXPENSIVE_CHUNK_SIZE
        block_size = compute_block_size(self.ensemble)
        if not evaluator.is_batched:
            return min(block_size, _UNBATCHED_CHUNK_SIZE)
        parameter_count = max(len(self.ensemble.model.parameters), _MIN_COUNTED_PARAMETERS)
        log2_size = _LOG2_CHUNK_ELEMENTS - math.ceil(2 * math.log2(parameter_count))
        return min(block_size, 2 ** max(log2_size, _MIN_LOG2_CHUNK_SIZE))

    # Exact sums or toys

    def _select_toy_count(self, toys: int | str | None) -> int:
        """Return the initial toy count, or enumerate the data and return 0."""
        # A user's randomized method has no fixed result for a data set, which a sum requires.
        is_randomized = any(
            evaluator.is_random and not evaluator.is_builtin for evaluator in self.runner.evaluators
        )
        if toys is None:
            if not is_randomized and self._try_exact_sum(_MAX_AUTOMATIC_ROW_COUNT):
                return 0
            return self._compute_default_toy_count()
        if toys != "exact":
            return int(toys)
        if not is_randomized and (
            self._try_exact_sum(_MAX_REQUESTED_ROW_COUNT) or self._try_gaussian_integral()
        ):
            return 0
        raise NotApplicable(
            "an exact study needs methods that are not randomised, fixed true values, and "
            "a few counts with at most one Gaussian observation; give a number of toys"
        )

    def _try_exact_sum(self, max_row_count: int) -> bool:
        """Enumerate the rows of each truth into the runner, and return whether that succeeded."""
        rows_by_truth = []
        element_count = 0
        for truth in self.ensemble.truths:
            row_sets = []
            for point in self.ensemble.build_setting_points(truth):
                enumeration = self.ensemble.enumerate_rows(point, max_row_count)
                if enumeration is None:
                    return False
                rows, _ = enumeration
                row_sets.append(rows)
            rows_by_truth.append(_merge_rows(row_sets))
            element_count += rows_by_truth[-1].size
            if element_count > _MAX_ENUMERATED_ELEMENTS:
                return False
        self.runner.rows_by_truth = rows_by_truth
        return True

    def _try_gaussian_integral(self) -> bool:
        """Count the discrete rows at each point, and return whether the integral is possible."""
        ensemble = self.ensemble
        column = ensemble.find_gaussian_column()
        if column is None:
            return False
        for point_index in range(len(ensemble)):
            enumeration = ensemble.enumerate_rows(
                ensemble.build_true_point(point_index),
                MAX_INTEGRAL_ROW_COUNT,
                excluded_column=column,
            )
            if enumeration is None:
                return False
            rows, _ = enumeration
            self._integral_row_counts.append(len(rows))
        return True

    def _is_cheap(self, evaluator: ToyEvaluator) -> bool:
        """Return whether the model is small and the method is not expensive."""
        is_small = len(self.ensemble.model.nuisances) <= _MAX_SMALL_MODEL_NUISANCES
        return is_small and not evaluator.is_expensive

    def _compute_default_toy_count(self) -> int:
        """Return a power of ten that gives `_TARGET_MISS_COUNT` misses, if that is affordable."""
        evaluators = self.runner.evaluators
        if not all(map(self._is_cheap, evaluators)):
            return _EXPENSIVE_TOY_COUNT
        required_count = _TARGET_MISS_COUNT / (1 - max(evaluators[0].levels))
        toy_count = 10 ** math.ceil(math.log10(required_count) - _LOG10_ROUNDING_TOLERANCE)
        return min(max(_MIN_DEFAULT_TOY_COUNT, toy_count), _MAX_DEFAULT_TOY_COUNT)

    # The jobs of one method

    def _plan_method(self, method_index: int, evaluator: ToyEvaluator) -> None:
        """Append the chunk ranges for one method's coverage, and those for its mean length."""

        def add_ranges(job: CoverageJob, item_counts: list[int], chunk_size: int) -> None:
            for point_index, item_count in enumerate(item_counts):
                chunk_range = ChunkRange(job, method_index, point_index, item_count, chunk_size)
                self.chunk_ranges.append(chunk_range)

        point_count = len(self.ensemble)
        chunk_size = self.compute_chunk_size(evaluator)
        sample_size = self._compute_sample_size(evaluator)
        # The job that gives the coverage.
        interval_rows = None
        if self.toy_count:
            add_ranges(CoverageJob.TOYS, [self.toy_count] * point_count, chunk_size)
            if not evaluator.is_batched:
                sample_size = 0  # the tallies include the length of every toy's interval
        elif self._integral_row_counts:
            rows_per_chunk = max(chunk_size // _TOYS_PER_INTEGRAL_ROW, 1)
            add_ranges(CoverageJob.INTEGRAL, self._integral_row_counts, rows_per_chunk)
        elif evaluator.is_batched:
            add_ranges(CoverageJob.SUM, list(map(len, self.runner.rows_by_truth)), chunk_size)
            interval_rows = self._select_interval_rows(evaluator, sample_size)
        else:
            # The intervals of all rows give both the coverage and the mean length.
            interval_rows = self._collect_rows(pruned_probability=0.0)

        # The job that gives the mean length: the intervals of enumerated rows, or else of a sample.
        intervals_per_chunk = 1 if evaluator.is_expensive else _INTERVAL_CHUNK_SIZE
        if interval_rows is not None:
            self.runner.rows_by_method[method_index] = interval_rows
            add_ranges(CoverageJob.ENUMERATED_INTERVALS, [len(interval_rows)], intervals_per_chunk)
        elif sample_size:
            sample_sizes = [sample_size] * point_count
            add_ranges(CoverageJob.SAMPLED_INTERVALS, sample_sizes, intervals_per_chunk)

    def _compute_sample_size(self, evaluator: ToyEvaluator) -> int:
        """Return the size of the stratified sample at each point that gives the mean length."""
        if self._interval_count is not None:
            return int(min(self._interval_count, self.toy_count or _MAX_EXACT_SAMPLE_SIZE))
        if self._is_cheap(evaluator):
            size = max(self.toy_count // _TOYS_PER_SAMPLED_INTERVAL, _MIN_CHEAP_SAMPLE_SIZE)
            size = min(size, _MAX_CHEAP_SAMPLE_SIZE)
        else:
            size = _EXPENSIVE_SAMPLE_SIZE
        # Bound the total over all points. Each sampled toy needs one interval for each level.
        size = min(size, _MAX_TOTAL_SAMPLE_SIZE // len(self.ensemble)) // len(evaluator.levels)
        return min(max(size, _MIN_SAMPLE_SIZE), self.toy_count or _MIN_CHEAP_SAMPLE_SIZE)

    def _select_interval_rows(self, evaluator: ToyEvaluator, sample_size: int) -> Floats | None:
        """Return the rows whose intervals replace the samples, or ``None`` if they are too many."""
        # The rows may need as many intervals as the samples of all points together.
        max_row_count: float = sample_size * len(self.ensemble)
        if self._interval_count == math.inf:
            max_row_count = math.inf
        elif self._interval_count is None and not evaluator.is_expensive:
            automatic_row_count = _MAX_AUTOMATIC_INTERVAL_COUNT / len(evaluator.levels)
            max_row_count = max(max_row_count, automatic_row_count)
        if max_row_count < min(map(len, self.runner.rows_by_truth)) / _MAX_PRUNING_FACTOR:
            return None
        rows = self._collect_rows(_PRUNED_PROBABILITY)
        return rows if len(rows) <= max_row_count else None

    def _collect_rows(self, pruned_probability: float) -> Floats:
        """Return the rows that are probable at any point, or between the truths.

        The rarest enumerated rows are removed, up to a total of ``pruned_probability`` at any
        point. The result is cached, since every method needs the same rows.
        """
        if pruned_probability not in self._rows_by_pruned_probability:
            truths = self.ensemble.truths
            rows = _merge_rows(self.runner.rows_by_truth)
            if self.scans_only_truth:
                grid = np.linspace(truths.min(), truths.max(), _INTERMEDIATE_TRUTH_COUNT)
                rows = self._add_missing_rows(rows, np.setdiff1d(grid, truths))
                truths = np.union1d(truths, grid)
            if pruned_probability:
                max_probabilities = self._compute_max_probabilities(rows, truths)
                # Fewer than len(rows) rows are removed, each with at most this probability.
                rows = rows[max_probabilities > pruned_probability / len(rows)]
            self._rows_by_pruned_probability[pruned_probability] = rows
        return self._rows_by_pruned_probability[pruned_probability]

    def _add_missing_rows(self, rows: Floats, truths: Floats) -> Floats:
        """Extend ``rows`` by those of each of ``truths`` at which they omit some probability."""
        if not len(truths):
            return rows
        ensemble = self.ensemble
        probabilities = ensemble.compute_probabilities(ensemble.build_points(truths), rows)
        row_sets = [rows]
        for truth in truths[1 - probabilities.sum(axis=1) > _MAX_OMITTED_PROBABILITY]:
            point = ensemble.build_points(truth)
            enumeration = ensemble.enumerate_rows(point, _MAX_AUTOMATIC_ROW_COUNT)
            if enumeration is not None:
                added_rows, _ = enumeration
                row_sets.append(added_rows)
        return _merge_rows(row_sets)

    def _compute_max_probabilities(self, rows: Floats, truths: Floats) -> Floats:
        """Return each row's largest probability over ``truths`` and all nuisance settings."""
        ensemble = self.ensemble
        max_probabilities = np.zeros(len(rows))
        for setting_index in range(len(ensemble.nuisance_settings)):
            for truth_batch in split_truths(truths, len(rows)):
                points = ensemble.build_points(truth_batch, setting_index)
                batch_maxima = ensemble.compute_probabilities(points, rows).max(axis=0, initial=0.0)
                max_probabilities = np.maximum(max_probabilities, batch_maxima)
        return max_probabilities
