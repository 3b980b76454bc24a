"""`coverage`: validate the options, estimate the run time, run the chunks and summarize them.

A *toy* is a simulated data set, and a *point* is a true value of the parameter of interest (POI)
with true nuisance values. A *chunk* is a range of toys or enumerated data sets for one method and
point; see `chunks`. A *verdict* is the decision whether a method covers; see `verdicts`.
"""

import logging
import math
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from bayesnuis import progress, validation
from bayesnuis.diagnostics.coverage.budget import (
    DEFAULT_BUDGET_SECONDS,
    ToyAllocator,
    predict_seconds,
)
from bayesnuis.diagnostics.coverage.checkpoints.identity import CoverageIdentity
from bayesnuis.diagnostics.coverage.chunks import Chunk, CoverageChunkRunner, CoverageJob
from bayesnuis.diagnostics.coverage.ensembles import CoverageEnsemble, Names
from bayesnuis.diagnostics.coverage.plan import ChunkRange, CoveragePlan
from bayesnuis.diagnostics.coverage.result import Coverage
from bayesnuis.diagnostics.coverage.summary import summarize_study
from bayesnuis.diagnostics.coverage.toy_evaluation import ToyEvaluator
from bayesnuis.errors import ModelError
from bayesnuis.execution.checkpoint import Checkpoint
from bayesnuis.execution.chunks import count_workers, run_chunks, validate_executor
from bayesnuis.execution.files import PathLike
from bayesnuis.execution.serialization import run_chunk
from bayesnuis.methods.base import adapt_method
from bayesnuis.models.model import Model

MAX_CHUNK_COUNT = 1_000_000
LONG_SECONDS = 60.0  # a longer study logs its estimated time
_NODES_PER_INTEGRAL_ROW = 320  # the initial grid of a Gaussian integral, and typical bisections
_MIN_TIMED_INTERVAL_COUNT = 100  # fewer intervals are a small part of the study
_TRIAL_TOY_COUNT = 8
_SECONDS_PER_UNIT = {"years": 3.156e7, "days": 86400, "hours": 3600, "minutes": 60}

_logger = logging.getLogger("bayesnuis")


def coverage(
    model: Model,
    methods: Any,
    *,
    truth: Any,
    level: float | Iterable[float],
    nuisance: Mapping[str, Any] | None = None,
    hold: Names = (),
    toys: int | str | None = None,
    executor: Any = None,
    checkpoint: PathLike | None = None,
    seed: int | None = None,
    ensemble: str = "frequentist",
    generator: Model | None = None,
    total: Names = (),
    intervals: int | str | None = None,
    max_seconds: float | None = None,
    budget_seconds: float | None = None,
) -> Coverage:
    """Compute the probability that each method's interval contains the true value of the POI.

    True values stay fixed while main and auxiliary observations are redrawn. All methods and
    levels use the same toys. A toy that fails twice, or whose posterior is improper, counts as a
    miss in ``coverage`` and as a hit in ``coverage_max``; none is dropped.

    Parameters
    ----------
    model : Model
        The model that the methods analyze.
    methods : Method or sequence of Method
        A user-defined method needs only ``interval(model, *, level, rng)``.
    truth : float or sequence of float
        The true values of the POI.
    level : float or sequence of float
        The confidence levels.
    nuisance : mapping of str to float or sequence of float, optional
        True values by name, to scan on a grid. The other nuisance parameters take their measured
        values, or else their best fit.
    hold : str or sequence of str, default ()
        Observations that keep their observed values: by name, by the name of their parameter or
        group, or as ``"class 2"``, ``"class 3"`` or ``"auxiliary"``.
    toys : int or "exact", optional
        The number of toys at each point. By default the study sums exactly over discrete data if
        it can; otherwise it chooses a number, and adds toys while a verdict is undecided.
        ``"exact"`` requires the sum, and also integrates over one Gaussian observation.
    executor : int, concurrent.futures.Executor or dask.distributed.Client, optional
        Where the chunks run; an integer is a number of cores. By default all local cores are used
        if that saves time. It never changes the result.
    checkpoint : path-like, optional
        A file of finished chunks. Call again to resume, or with more ``toys`` to extend.
    seed : int, optional
        The seed of the toys. By default it is the checkpoint's, or a new one.
    ensemble : {"frequentist", "prior", "conditional"}, default "frequentist"
        With ``"prior"``, each toy draws its nuisance values from their priors, and auxiliary
        observations are fixed. ``"conditional"`` conditions on the total count.
    generator : Model, optional
        Another model to draw the toys from. ``nuisance`` then names its parameters.
    total : str or sequence of str, default ()
        The counts whose total a conditional ensemble fixes. By default they are the main counts,
        or both counts of an on/off experiment.
    intervals : int or "all", optional
        The number of intervals to compute at each point for the mean length; it may be 0. The
        default is a number that adds little to the time.
    max_seconds : float, optional
        Refuse a study whose estimated time is longer. By default there is no limit.
    budget_seconds : float, optional
        The time on one core that each method may spend on added toys, as predicted from the size
        of the model. The default is 10 with ``toys=None``, and 0 with a number of toys.

    Returns
    -------
    Coverage
        A row for each method, level and true point, and a verdict for each method and level.

    Raises
    ------
    ModelError
        If an option is invalid, or the estimated time exceeds ``max_seconds``.
    NotApplicable
        If a method does not apply to the model, or ``toys="exact"`` is impossible.
    """
    levels = _validate_levels(level)
    toys = _validate_toys(toys)
    interval_count = _validate_intervals(intervals)
    time_limit = math.inf
    if max_seconds is not None:
        time_limit = validation.validate_non_negative(max_seconds, "max_seconds")
    validate_executor(executor)
    toy_ensemble = CoverageEnsemble(
        model, truth, nuisance=nuisance, hold=hold, kind=ensemble, generator=generator, total=total
    )
    evaluators = build_evaluators(methods, toy_ensemble.model, levels)
    if budget_seconds is None:
        # The methods divide ``max_seconds`` equally.
        default_seconds = min(DEFAULT_BUDGET_SECONDS, time_limit / len(evaluators))
        budget_seconds = default_seconds if toys is None else 0.0
    budget_seconds = validation.validate_non_negative(budget_seconds, "budget_seconds")
    store = Checkpoint(checkpoint, seed)

    for evaluator in evaluators:
        # The trial detects whether the method is random, on which the plan depends.
        run_method_trial(evaluator, toy_ensemble)
    plan = CoveragePlan(
        CoverageChunkRunner(toy_ensemble, evaluators, store.seed), toys, interval_count
    )
    # Only the chunks that the checkpoint lacks count toward the estimated time.
    if checkpoint is not None:
        store.load(CoverageIdentity(plan, executor))
    _validate_chunk_count(plan, executor)
    chunks = _find_missing_chunks(plan.chunk_ranges, store)
    seconds = _estimate_chunk_seconds(plan, chunks)
    _check_duration(seconds, time_limit, executor, has_checkpoint=bool(store.path))

    # Run the planned chunks, and then the added toys. `close` saves them also after an error.
    store.claim_path()
    try:
        _run_and_store_chunks(plan, chunks, store, executor, seconds)
        look_counts = _add_toys(plan, store, executor, budget_seconds)
    finally:
        store.close()
    return summarize_study(plan, _build_unique_names(evaluators), store.chunks, look_counts)


# Options and methods


def _validate_levels(level: Any) -> list[float]:
    """Return one level or several as a nonempty list without duplicates."""
    levels = list(dict.fromkeys(map(validation.validate_level, validation.convert_to_list(level))))
    if not levels:
        raise ModelError("give at least one level")
    return levels


def _validate_toys(toys: Any) -> int | str | None:
    """Return ``toys`` if it is ``None``, ``"exact"`` or a positive integer."""
    if isinstance(toys, str) and toys == "exact":
        return toys
    return None if toys is None else validation.validate_integer(toys, "toys")


def _validate_intervals(intervals: Any) -> float | None:
    """Return the option ``intervals`` as ``None`` or a count, which is infinite for ``"all"``."""
    if isinstance(intervals, str) and intervals == "all":
        return math.inf
    return None if intervals is None else validation.validate_integer(intervals, "intervals", 0)


def build_evaluators(methods: Any, model: Model, levels: Sequence[float]) -> list[ToyEvaluator]:
    """Return an evaluator for each of one or several ``methods``.

    Parameters
    ----------
    methods : Method or sequence of Method
        As in `coverage`.
    model : Model
        The model whose data the toys replace.
    levels : sequence of float
        The confidence levels at which each method runs.

    Returns
    -------
    list of ToyEvaluator
        In the order of ``methods``.

    Raises
    ------
    ModelError
        If there is no method, or one of them does not apply to ``model``.
    """
    method_list = [adapt_method(method) for method in validation.convert_to_list(methods)]
    if not method_list:
        raise ModelError("give at least one method")
    for method in method_list:
        method.check(model)
    return [ToyEvaluator(method, model, levels) for method in method_list]


def run_method_trial(evaluator: ToyEvaluator, ensemble: CoverageEnsemble) -> None:
    """Call `ToyEvaluator.run_trial` on toys of the middle point, with no worker pool."""
    point_index = len(ensemble) // 2
    data = ensemble.draw_toys(point_index, _TRIAL_TOY_COUNT, np.random.default_rng(0))
    run_chunk(partial(evaluator.run_trial, data), ensemble.get_truth(point_index))


def _build_unique_names(evaluators: Sequence[ToyEvaluator]) -> list[str]:
    """Return the methods' names, with a number on each repetition of a name and kind."""
    occurrences = Counter[tuple[str, str]]()
    names = []
    for evaluator in evaluators:
        name = evaluator.method.name
        key = (name, evaluator.method.kind)
        occurrences[key] += 1
        names.append(name if occurrences[key] == 1 else f"{name} #{occurrences[key]}")
    return names


# Time estimates


def _format_duration(seconds: float) -> str:
    """Format ``seconds`` to two digits, in the largest unit of which there are at least two."""
    for unit, unit_seconds in _SECONDS_PER_UNIT.items():
        if seconds >= 2 * unit_seconds:
            rounded_value = float(f"{seconds / unit_seconds:.2g}")
            return f"{rounded_value:,.10g} {unit}"
    rounded_value = float(f"{seconds:.2g}")
    return f"{rounded_value:g} seconds"


def _format_time_estimate(seconds: float, core_count: int) -> str:
    """Describe the time of a study that takes ``seconds`` on one core."""
    cores = f"{core_count} cores" if core_count > 1 else f"{core_count} core"
    duration = _format_duration(seconds / core_count)
    return f"this coverage study would take about {duration} on {cores}"


def _estimate_seconds(
    plan: CoveragePlan, item_counts: Mapping[tuple[int, CoverageJob], int]
) -> float:
    """Estimate the time on one core of ``item_counts``, by (method index, job), from trials."""
    point_index = len(plan.ensemble) // 2
    truth = plan.ensemble.get_truth(point_index)
    draw_toys = partial(plan.ensemble.draw_toys, point_index, rng=np.random.default_rng(1))
    seconds = 0.0
    for (method_index, job), item_count in item_counts.items():
        evaluator = plan.runner.evaluators[method_index]
        # Time `classify_toys` for a job that counts outcomes, or else one interval.
        if job.returns_tally:
            toys_per_item = _NODES_PER_INTEGRAL_ROW if job == CoverageJob.INTEGRAL else 1
            seconds += evaluator.estimate_seconds(
                draw_toys, truth, item_count * toys_per_item, plan.compute_chunk_size(evaluator)
            )
        elif item_count >= _MIN_TIMED_INTERVAL_COUNT:
            start_time = time.perf_counter()
            evaluator.compute_pieces(draw_toys(1), np.random.default_rng(1))
            seconds += item_count * (time.perf_counter() - start_time)
    return seconds


def _estimate_chunk_seconds(plan: CoveragePlan, chunks: Iterable[Chunk | ChunkRange]) -> float:
    """Estimate the time on one core of ``chunks``, with trials that start no worker pool."""
    item_counts = Counter[tuple[int, CoverageJob]]()
    for chunk in chunks:
        item_counts[chunk.method_index, chunk.job] += chunk.stop - chunk.start
    return run_chunk(partial(_estimate_seconds, plan), item_counts)


def _validate_chunk_count(plan: CoveragePlan, executor: Any) -> None:
    """Raise `ModelError`, with a time estimate, if the chunks are too many to list."""
    chunk_count = sum(
        (chunk_range.stop + chunk_range.chunk_size - 1) // chunk_range.chunk_size
        for chunk_range in plan.chunk_ranges
    )
    if chunk_count > MAX_CHUNK_COUNT:
        seconds = _estimate_chunk_seconds(plan, plan.chunk_ranges)
        estimate = _format_time_estimate(seconds, count_workers(executor))
        raise ModelError(f"{estimate}, in more than {MAX_CHUNK_COUNT:,} chunks; ask for fewer toys")


def _check_duration(
    seconds: float, time_limit: float, executor: Any, *, has_checkpoint: bool
) -> None:
    """Refuse a study of ``seconds`` on one core that exceeds ``time_limit``, or log a long one."""
    if seconds <= min(time_limit, LONG_SECONDS):
        return
    core_count = count_workers(executor)
    estimate = _format_time_estimate(seconds, core_count)
    if seconds / core_count > time_limit:
        raise ModelError(f"{estimate}, and max_seconds is {time_limit:g}")
    if seconds / core_count > LONG_SECONDS:
        advice = "" if has_checkpoint else "; checkpoint= would let it resume"
        _logger.warning("bayesnuis: %s%s.", estimate, advice)


def _log_added_toy_duration(plan: CoveragePlan, chunks: Sequence[Chunk], executor: Any) -> None:
    """Time the user-defined methods, whose cost the budget cannot predict, and log a long wait."""
    evaluators = plan.runner.evaluators
    user_chunks = (chunk for chunk in chunks if not evaluators[chunk.method_index].is_builtin)
    seconds = _estimate_chunk_seconds(plan, user_chunks)
    if seconds <= LONG_SECONDS:
        return
    parallel_seconds = seconds / count_workers(executor)
    if parallel_seconds > LONG_SECONDS:
        _logger.warning(
            "bayesnuis: adding toys at undecided points, for about %s; budget_seconds=0 adds none.",
            _format_duration(parallel_seconds),
        )


# Running the chunks


def _find_missing_chunks(chunk_ranges: Iterable[ChunkRange], store: Checkpoint) -> list[Chunk]:
    """Return the chunks of ``chunk_ranges`` that have no result in ``store``."""
    return [
        chunk
        for chunk_range in chunk_ranges
        for chunk in chunk_range.iterate_chunks()
        if chunk.name not in store.chunks
    ]


def _run_and_store_chunks(
    plan: CoveragePlan, chunks: Sequence[Chunk], store: Checkpoint, executor: Any, seconds: float
) -> None:
    """Run ``chunks``, which take about ``seconds`` on one core, and store each as it finishes."""
    if not chunks:
        return
    results = run_chunks(plan.runner, chunks, executor=executor, predicted_seconds=seconds)
    with closing(results), progress.track_task("Coverage", len(chunks)) as advance:
        for chunk_index, result in results:
            store.add_chunk(chunks[chunk_index].name, result)
            advance(1)


def _add_toys(
    plan: CoveragePlan, store: Checkpoint, executor: Any, budget_seconds: float
) -> list[int]:
    """Add toys until each verdict is decided or the budget is exhausted.

    Return each method's `ToyAllocator.look_count`: the number of toy counts at which a point could
    be tested, for which the verdicts are corrected.
    """
    evaluators = plan.runner.evaluators
    if not (plan.toy_count and budget_seconds):
        return [1] * len(evaluators)
    allocators = [ToyAllocator(plan, i, budget_seconds) for i in range(len(evaluators))]
    while True:
        added_ranges: list[ChunkRange] = []
        for allocator in allocators:
            added_ranges += allocator.allocate_toys(store.chunks)
        if not added_ranges:
            return [allocator.look_count for allocator in allocators]
        plan.chunk_ranges += added_ranges
        chunks = _find_missing_chunks(added_ranges, store)
        seconds = sum(
            predict_seconds(evaluators[chunk.method_index], chunk.item_count) for chunk in chunks
        )
        _log_added_toy_duration(plan, chunks, executor)
        _run_and_store_chunks(plan, chunks, store, executor, seconds)
