"""Run a method on toys, recording a failure as an outcome so that no toy can abort a study.

`ToyEvaluator` calls the method. It returns intervals as a *piece table*, an array with one line
for each connected piece of each interval, which `IntervalBatch` reads.

A *toy*, or data *row*, is one simulated data set. For example, if at one level row 0 has the
interval [0, 1] ∪ [2, 3] and row 1 has the empty set, the piece table is::

    row  level index  state           lower  upper
    0    0            Outcome.COVERS  0      1
    0    0            Outcome.COVERS  2      3
    1    0            Outcome.EMPTY   NaN    NaN
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bayesnuis.bayes.posterior import NUTS_RTOL
from bayesnuis.errors import ConvergenceError, ImproperPosterior
from bayesnuis.methods.base import Method, Outcome, Outcomes
from bayesnuis.methods.bayes import Bayes
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Bools, Floats

# The columns of a piece table, as checkpoints store it. The state is `Outcome.COVERS` for a piece
# of a nonempty interval, and otherwise the reason why there is none.
PIECE_ROW, PIECE_LEVEL, PIECE_STATE, PIECE_LOWER, PIECE_UPPER = range(5)
PIECE_COLUMN_COUNT = 5

_ATTEMPT_COUNT = 2  # a random method may succeed on a toy at the second attempt
_MAX_ERROR_MESSAGE_LENGTH = 300
# The interval cache holds `_MAX_CACHE_ENTRIES` short data rows. To bound its memory, a row counts
# as one more entry for every `_VALUES_PER_CACHE_ENTRY` values.
_MAX_CACHE_ENTRIES = 50_000
_VALUES_PER_CACHE_ENTRY = 50

# Settings of `ToyEvaluator.estimate_seconds`.
_FIRST_TRIAL_SIZE = 16
_FIRST_RANDOM_TRIAL_SIZE = 2  # random methods tend to be slow
_TRIAL_GROWTH = 8
_MIN_TOYS_PER_TRIAL_TOY = 30  # keeps the trials a small part of the study
_MIN_TRIAL_SECONDS = 0.1  # a shorter trial may be dominated by the fixed cost of a call
_NEGLIGIBLE_SECONDS = 1.0  # a smaller estimate is not refined
_LONG_ESTIMATE_SECONDS = 30.0  # a larger estimate is refined until it stops decreasing


@dataclass(frozen=True)
class IntervalBatch:
    """The intervals of many data rows at one level.

    Each property has shape (row_count,).

    Attributes
    ----------
    pieces : ndarray, shape (piece_count, PIECE_COLUMN_COUNT)
        A piece table, in the order of the data rows. Each data row has at least one line.
    """

    pieces: Floats

    @classmethod
    def split_by_level(cls, pieces: Floats, level_count: int) -> list[IntervalBatch]:
        """Split a piece table, which may be flattened, into one batch for each level."""
        table = pieces.reshape(-1, PIECE_COLUMN_COUNT)
        return [cls(table[table[:, PIECE_LEVEL] == i]) for i in range(level_count)]

    def _reduce_by_row(self, operation: np.ufunc, values: np.ndarray) -> np.ndarray:
        """Reduce ``values``, whose last axis runs over the pieces, to one value per data row."""
        # The pieces of a data row are adjacent, so each row starts where the row index changes.
        first_piece_indices = np.flatnonzero(np.diff(self.pieces[:, PIECE_ROW], prepend=-1))
        return operation.reduceat(values, first_piece_indices, axis=-1)

    @property
    def states(self) -> Outcomes:
        """`Outcome.COVERS` for a nonempty interval; else ``EMPTY``, ``FAILED`` or ``IMPROPER``."""
        return self._reduce_by_row(np.maximum, self.pieces[:, PIECE_STATE]).astype(np.int8)

    @property
    def lower(self) -> Floats:
        """The lowest end of each interval, or NaN if it has no piece."""
        return self._reduce_by_row(np.minimum, self.pieces[:, PIECE_LOWER])

    @property
    def upper(self) -> Floats:
        """The highest end of each interval, or NaN if it has no piece."""
        return self._reduce_by_row(np.maximum, self.pieces[:, PIECE_UPPER])

    @property
    def lengths(self) -> Floats:
        """The total length of each interval: 0 for an empty set, and NaN if there is no result."""
        piece_lengths = self.pieces[:, PIECE_UPPER] - self.pieces[:, PIECE_LOWER]
        lengths = self._reduce_by_row(np.add, piece_lengths)
        return np.where(self.states == Outcome.EMPTY, 0.0, lengths)

    def contains(self, values: float | Floats) -> Bools:
        """Return whether each interval contains each value, shape (*values.shape, row_count)."""
        values = np.asarray(values)[..., None]
        is_inside = (self.pieces[:, PIECE_LOWER] <= values) & (
            values <= self.pieces[:, PIECE_UPPER]
        )
        return self._reduce_by_row(np.logical_or, is_inside)

    def compute_outcomes(self, truth: float) -> Outcomes:
        """Return each interval's `Outcome` for the true value ``truth``, shape (row_count,)."""
        states = self.states
        # The first true condition selects the outcome. With none, ``truth`` is between two pieces.
        conditions = [
            states != Outcome.COVERS,
            self.contains(truth),
            truth < self.lower,
            truth > self.upper,
        ]
        outcomes: list[Any] = [states, Outcome.COVERS, Outcome.ABOVE, Outcome.BELOW]
        return np.select(conditions, outcomes, Outcome.MISSES).astype(np.int8)


def _get_rng_state(rng: np.random.Generator) -> tuple[object, object]:
    """Return a value that changes whenever ``rng`` draws a number or spawns a generator."""
    bit_generator = rng.bit_generator
    return bit_generator.state, getattr(bit_generator.seed_seq, "n_children_spawned", 0)


class ToyEvaluator:
    """Applies one method to toys of one model, at one or more confidence levels.

    A toy on which the method fails is tried once more, and then has the outcome
    `Outcome.FAILED`. An evaluator has mutable state, so threads must not share one.

    Attributes
    ----------
    is_batched, is_builtin : bool
        Whether the method classifies a batch of toys without computing their intervals, and
        whether its class is part of this package. Both are copied from the `Method`.
    is_random : bool
        Whether the method draws random numbers. `run_trial` sets it.
    first_error : str
        A description of the first error since the attribute was last cleared, or ``""``.
    """

    def __init__(self, method: Method, model: Model, levels: Sequence[float]) -> None:
        self.method = method
        self.model = model
        self.levels = list(levels)
        self.is_batched = method.is_batched
        self.is_builtin = method.is_builtin
        self.is_random = False
        self.first_error = ""
        self._trial_errors: list[Exception] | None = None  # a list only during `run_trial`
        self._interval_cache: dict[bytes, list[tuple[float, ...]]] = {}

    @property
    def is_expensive(self) -> bool:
        """Whether the method is a built-in that runs a chain or draws toys for each data set."""
        return self.is_random and self.is_builtin

    @cached_property
    def length_evaluator(self) -> ToyEvaluator:
        """The evaluator for mean lengths, which need less precision than quadrature's default."""
        if type(self.method) is not Bayes or self.method.rtol:
            return self
        return ToyEvaluator(replace(self.method, rtol=NUTS_RTOL), self.model, self.levels)

    def run_trial(self, data: Floats, truth: float) -> None:
        """Run the method on a few toys, in order to set `is_random` and to detect a broken method.

        Parameters
        ----------
        data : ndarray, shape (toy_count, column_count)
            The toys. Only the first is used, unless it and the observed data both fail.
        truth : float
            The true value of the POI.

        Raises
        ------
        Exception
            The method's first error other than a `ConvergenceError`, if it fails on every toy and
            on the observed data.
        """
        rng = np.random.default_rng(0)
        initial_state = _get_rng_state(rng)
        self._trial_errors = []
        try:
            always_fails = all(
                (self.classify_toys(rows, truth, rng) == Outcome.FAILED).all()
                for rows in (data[:1], self.model.data[None], data[1:])
            )
            if always_fails and self._trial_errors:
                raise self._trial_errors[0]
        finally:
            self.is_random = _get_rng_state(rng) != initial_state
            self._trial_errors = None

    def estimate_seconds(
        self, draw_toys: Callable[[int], Floats], truth: float, toy_count: int, max_batch_size: int
    ) -> float:
        """Estimate the time of `classify_toys` by timing batches of increasing size.

        Parameters
        ----------
        draw_toys : callable
            Returns the requested number of toys.
        truth : float
            The true value of the POI.
        toy_count : int
            The number of toys whose time is to be estimated.
        max_batch_size : int
            The number of toys that the study passes to the method at once.

        Returns
        -------
        float
            The time on one core, in seconds.
        """
        rng = np.random.default_rng(1)
        batch_size = _FIRST_RANDOM_TRIAL_SIZE if self.is_random else _FIRST_TRIAL_SIZE
        final_batch_size = min(max_batch_size, toy_count / _MIN_TOYS_PER_TRIAL_TOY)
        previous_estimate = np.inf
        while True:
            data = draw_toys(min(batch_size, max_batch_size))
            start_time = time.perf_counter()
            self.classify_toys(data, truth, rng)
            elapsed_seconds = time.perf_counter() - start_time
            estimate = elapsed_seconds * toy_count / len(data)
            # A batch has a fixed cost, so a long estimate is final only once it stops decreasing.
            is_decreasing = _LONG_ESTIMATE_SECONDS < estimate < previous_estimate / 2
            is_stable = elapsed_seconds > _MIN_TRIAL_SECONDS and not is_decreasing
            if estimate < _NEGLIGIBLE_SECONDS or is_stable or batch_size >= final_batch_size:
                return estimate
            batch_size = min(_TRIAL_GROWTH * batch_size, toy_count // _TRIAL_GROWTH)
            previous_estimate = estimate

    def classify_toys(self, data: Floats, truth: float, rng: np.random.Generator) -> Outcomes:
        """Determine how the interval of each toy lies relative to ``truth``.

        Parameters
        ----------
        data : ndarray, shape (toy_count, column_count)
            The toys.
        truth : float
            The true value of the POI.
        rng : numpy.random.Generator
            The method's source of random numbers.

        Returns
        -------
        ndarray of int8, shape (level_count, toy_count)
            `Outcome` codes.
        """
        if not self.is_batched:
            batches = IntervalBatch.split_by_level(self.compute_pieces(data, rng), len(self.levels))
            return np.array([intervals.compute_outcomes(truth) for intervals in batches])
        outcomes = np.full((len(self.levels), len(data)), Outcome.FAILED, dtype=np.int8)
        # Each attempt classifies only the toys that have failed at some level so far.
        pending_mask = self._find_valid_rows(data)
        for _ in range(_ATTEMPT_COUNT):
            if pending_mask.any():
                pending_data = data if pending_mask.all() else data[pending_mask]
                outcomes[:, pending_mask] = self._classify_batch(pending_data, truth, rng)
                pending_mask &= (outcomes == Outcome.FAILED).any(axis=0)
        return outcomes

    def compute_pieces(
        self, data: Floats, rng: np.random.Generator, first_row_index: int = 0
    ) -> Floats:
        """Compute the interval of each data row at each level.

        Parameters
        ----------
        data : ndarray, shape (row_count, column_count)
            The data sets.
        rng : numpy.random.Generator
            The method's source of random numbers.
        first_row_index : int, default 0
            The value of the column `PIECE_ROW` for ``data[0]``.

        Returns
        -------
        ndarray, shape (piece_count, PIECE_COLUMN_COUNT)
            The piece table.
        """
        table: list[tuple[float, ...]] = []
        for row_index, row in enumerate(data, first_row_index):
            table += [(row_index, *piece) for piece in self._compute_row_pieces(row, rng)]
        return np.array(table, dtype=float)

    def _record_error(self, error: Exception) -> None:
        """Store ``error`` in `first_error` if that is empty, and for `run_trial` if it runs."""
        if not self.first_error:
            single_line = " ".join(f"{type(error).__name__}: {error}".split())
            self.first_error = single_line[:_MAX_ERROR_MESSAGE_LENGTH]
        if self._trial_errors is not None and not isinstance(error, ConvergenceError):
            self._trial_errors.append(error)

    def _find_valid_rows(self, data: Floats) -> Bools:
        """Return a mask of the rows without NaN, which marks a toy that could not be translated."""
        if not np.isnan(data).any():
            return np.ones(len(data), dtype=bool)
        self.first_error = self.first_error or "the model cannot express a toy of the generator"
        return np.asarray(~np.isnan(data).any(axis=1))

    def _classify_batch(self, data: Floats, truth: float, rng: np.random.Generator) -> Outcomes:
        """Call `Method.judge`. If it raises, bisect ``data`` to isolate the toys that fail."""
        shape = (len(self.levels), len(data))
        try:
            with np.errstate(all="ignore"):
                outcomes = self.method.judge(self.model, data, truth, levels=self.levels, rng=rng)
            outcomes = np.asarray(outcomes)
            if outcomes.shape != shape or outcomes.dtype.kind not in "iu":
                raise TypeError(
                    f"expected outcomes of shape {shape}, got {outcomes.shape} of {outcomes.dtype}"
                )
            return outcomes
        except Exception as error:
            if len(data) > 1:
                halves = np.array_split(data, 2)
                return np.hstack([self._classify_batch(half, truth, rng) for half in halves])
            if isinstance(error, ImproperPosterior):
                return np.full(shape, Outcome.IMPROPER, dtype=np.int8)
            self._record_error(error)
            return np.full(shape, Outcome.FAILED, dtype=np.int8)

    def _compute_row_pieces(self, row: Floats, rng: np.random.Generator) -> list[tuple[float, ...]]:
        """Return (level index, state, lower, upper) for each piece of one row, using the cache."""
        cache_key = row.tobytes()
        pieces = self._interval_cache.get(cache_key)
        if pieces is not None:
            return pieces
        initial_state = _get_rng_state(rng)
        with np.errstate(all="ignore"):
            pieces = [
                (level_index, *piece)
                for level_index, level in enumerate(self.levels)
                for piece in self._compute_interval(row, level, rng)
            ]
        cache_capacity = _MAX_CACHE_ENTRIES / (1 + len(row) / _VALUES_PER_CACHE_ENTRY)
        has_failed = any(state == Outcome.FAILED for _, state, _, _ in pieces)
        # Equal toys have equal intervals unless the method drew random numbers.
        if (
            len(self._interval_cache) < cache_capacity
            and not has_failed
            and _get_rng_state(rng) == initial_state
        ):
            self._interval_cache[cache_key] = pieces
        return pieces

    def _compute_interval(
        self, row: Floats, level: float, rng: np.random.Generator
    ) -> list[tuple[float, float, float]]:
        """Return (state, lower, upper) for each piece of one interval. A NaN end is a failure."""
        for _ in range(_ATTEMPT_COUNT):
            try:
                interval = self.method.interval(self.model.with_data(row), level=level, rng=rng)
            except ImproperPosterior:
                return [(Outcome.IMPROPER, np.nan, np.nan)]
            except Exception as error:
                self._record_error(error)
                continue
            if interval.empty or interval.lower > interval.upper:
                return [(Outcome.EMPTY, np.nan, np.nan)]
            # With a NaN end this comparison is false too, and the attempt has failed.
            if interval.lower <= interval.upper:
                return [(Outcome.COVERS, *piece) for piece in interval.pieces]
        return [(Outcome.FAILED, np.nan, np.nan)]
