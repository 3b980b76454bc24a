"""The intervals of many repetitions of an experiment, for a plot that stacks them vertically.

Each experiment is one toy (simulated data set). `ladder` runs the job `CoverageJob.LADDER` of a
coverage study, which returns the interval of every toy instead of a count of outcomes.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from bayesnuis import validation
from bayesnuis.columns import Column, ColumnKind
from bayesnuis.diagnostics.coverage.chunks import CoverageChunkRunner, CoverageJob
from bayesnuis.diagnostics.coverage.ensembles import CoverageEnsemble
from bayesnuis.diagnostics.coverage.plan import ChunkRange
from bayesnuis.diagnostics.coverage.study import build_evaluators, run_method_trial
from bayesnuis.diagnostics.coverage.toy_evaluation import PIECE_COLUMN_COUNT, IntervalBatch
from bayesnuis.errors import ModelError
from bayesnuis.execution.checkpoint import ChunkResult
from bayesnuis.execution.chunks import map_chunks
from bayesnuis.methods.base import Outcome
from bayesnuis.models.model import Model
from bayesnuis.results import PoiResult, format_percent

MAX_EXPERIMENT_COUNT = 10_000
_CHUNK_SIZE = 16  # divides every block size; a random method, which is slow, gets 1


@dataclass(frozen=True)
class LadderRow:
    """The interval of one experiment in a `Ladder`.

    Attributes
    ----------
    experiment : int
        The number of the experiment, from 1.
    lower, upper : float
        The outermost ends of the interval, or NaN if there is none.
    outcome : {"covers", "above", "below", "misses", "empty", "failed", "improper"}
        ``"misses"`` means that the truth lies between two pieces of the interval.
    """

    experiment: int
    lower: float
    upper: float
    outcome: str


@dataclass(frozen=True, repr=False)
class Ladder(PoiResult):
    """The intervals of repeated experiments at one true point. `ladder` returns it.

    Attributes
    ----------
    rows : tuple of LadderRow
        One for each experiment.
    method, kind : str
        The name of the method, and its kind of interval.
    level, truth : float
        The confidence level, and the true value of the POI.
    ensemble : str
        A description of what varies between the experiments.
    """

    rows: tuple[LadderRow, ...]
    method: str
    kind: str
    level: float
    truth: float
    ensemble: str

    max_printed_row_count: ClassVar[int] = 10

    @property
    def covered(self) -> int:
        """The number of intervals that contain the truth."""
        return sum(row.outcome == "covers" for row in self.rows)

    @property
    def title(self) -> str:
        """The heading, with the number of intervals that contain the truth."""
        return (
            f"{self.method} at {format_percent(self.level)}: {self.covered} of {len(self.rows)} "
            f"intervals contain {self.poi} = {self.truth:g}"
        )

    def build_table_rows(self) -> list[dict[str, Any]]:
        """Return a record for each experiment."""
        return [dict(vars(row)) for row in self.rows]

    def declare_columns(self) -> Iterable[Column]:
        """Declare the ends of the intervals, whose numerical errors are not recorded."""
        ends = ("lower", "upper")
        return [Column(name, ColumnKind.INTERVAL_END, end_columns=ends) for name in ends]

    def collect_remarks(self) -> tuple[str, ...]:
        """Return the description of the ensemble, and the notes."""
        return (f"The ensemble is {self.ensemble}.", *self.notes)


def ladder(
    model: Model,
    method: Any,
    *,
    truth: float,
    level: float,
    experiments: int = 200,
    seed: int | None = None,
    executor: Any = None,
    ensemble: str = "frequentist",
    **options: Any,
) -> Ladder:
    """Compute the intervals of independent repetitions of the experiment at one true point.

    The experiments are the first toys of `coverage` under the same seed.

    Parameters
    ----------
    model : Model
        The model that the method analyzes.
    method : Method
        The interval method.
    truth : float
        The true value of the POI.
    level : float
        The confidence level.
    experiments : int, default 200
        The number of repetitions, at most 10,000.
    seed : int, optional
        The seed of the toys. By default a new one is drawn, and stored in the result.
    executor : optional
        Where the intervals are computed, as in `coverage`.
    ensemble : {"frequentist", "prior", "conditional"}, default "frequentist"
        As in `coverage`.
    **options
        The options ``nuisance``, ``hold``, ``generator`` and ``total`` of `coverage`, with one
        value for each name in ``nuisance``.

    Returns
    -------
    Ladder
    """
    truth = validation.validate_number(truth, "truth")
    level = validation.validate_level(level)
    seed = validation.resolve_seed(seed)
    experiment_count = validation.validate_integer(
        experiments, "experiments", 1, MAX_EXPERIMENT_COUNT
    )
    toy_ensemble = CoverageEnsemble(model, truth, kind=ensemble, **options)
    if len(toy_ensemble) > 1:
        raise ModelError("a ladder has one true value of each nuisance parameter")
    (evaluator,) = build_evaluators([method], toy_ensemble.model, [level])
    run_method_trial(evaluator, toy_ensemble)

    # Compute the intervals in parallel, and join the chunks' piece tables (see `toy_evaluation`).
    chunk_range = ChunkRange(
        CoverageJob.LADDER,
        method_index=0,
        point_index=0,
        stop=experiment_count,
        chunk_size=1 if evaluator.is_random else _CHUNK_SIZE,
    )
    runner = CoverageChunkRunner(toy_ensemble, [evaluator], seed)
    chunks = list(chunk_range.iterate_chunks())
    results: list[ChunkResult] = map_chunks(
        runner, chunks, executor=executor, description="Intervals"
    )
    intervals = IntervalBatch(
        np.concatenate([result.values for result in results]).reshape(-1, PIECE_COLUMN_COUNT)
    )

    notes = toy_ensemble.build_notes()
    error_messages = [result.error_message for result in results if result.error_message]
    if error_messages:
        notes.append(f"Some toys failed, the first with {error_messages[0]}")
    return Ladder(
        rows=_build_rows(intervals, truth),
        method=evaluator.method.name,
        kind=evaluator.method.kind,
        level=level,
        truth=truth,
        ensemble=toy_ensemble.format_description(),
        poi=model.poi,
        unit=model.unit,
        notes=(*notes, *model.notes),
        seed=seed,
    )


def _build_rows(intervals: IntervalBatch, truth: float) -> tuple[LadderRow, ...]:
    """Return a numbered record for each of ``intervals``."""
    outcomes = [Outcome(code).name.lower() for code in intervals.compute_outcomes(truth)]
    records = zip(intervals.lower.tolist(), intervals.upper.tolist(), outcomes, strict=True)
    return tuple(LadderRow(number, *record) for number, record in enumerate(records, start=1))
