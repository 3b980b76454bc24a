"""Runs independent chunks of work in this process, on local cores, or on a user's executor.

A *task* is a function of one argument, and a *chunk* is one such argument.

The result of a chunk must depend only on the chunk, with random numbers from `create_chunk_rng`.
Results are then independent of the executor, of the order of completion, and of retries.
"""

import numbers
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from bayesnuis import progress
from bayesnuis.errors import ModelError
from bayesnuis.execution import local, serialization
from bayesnuis.execution.dask_monitor import is_dask_client, require_running


def create_chunk_rng(seed: int, *key: int) -> np.random.Generator:
    """Create the random generator of one chunk.

    Parameters
    ----------
    seed : int
        The seed of the whole calculation.
    *key : int
        Non-negative integers that identify the chunk. Different keys give independent streams.

    Returns
    -------
    numpy.random.Generator
    """
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


def compute_chunk_sizes(total_size: int, chunk_size: int) -> list[int]:
    """Split ``total_size`` into parts of ``chunk_size``, followed by any remainder."""
    return [min(chunk_size, total_size - start) for start in range(0, total_size, chunk_size)]


def validate_executor(executor: Any) -> None:
    """Raise `ModelError` unless ``executor`` is one that `run_chunks` accepts."""
    is_integer = isinstance(executor, numbers.Integral) and not isinstance(executor, bool)
    can_submit = callable(getattr(executor, "submit", None)) and not isinstance(executor, type)
    if not (executor is None or can_submit or (is_integer and executor >= 1)):
        raise ModelError(
            "executor is a number of local cores, a concurrent.futures executor or a Dask Client, "
            f"got {executor!r}"
        )


def count_workers(executor: Any) -> int:
    """Return how many chunks ``executor`` runs at once, or 1 if it does not report that."""
    if executor is None:
        return local.count_available_cores()
    if isinstance(executor, numbers.Integral):
        return int(executor)
    if is_dask_client(executor):
        require_running(executor)
        return max(sum(executor.nthreads().values()), 1)
    return int(getattr(executor, "_max_workers", 1))


def run_chunks[C, R](
    task: Callable[[C], R],
    chunks: Sequence[C],
    *,
    executor: Any = None,
    predicted_seconds: float = 0.0,
) -> Generator[tuple[int, R]]:
    """Run ``task`` on every chunk, and yield the results in the order of completion.

    Chunks that are lost with a worker are run again. A call from inside a chunk runs in the
    calling thread. Close the generator to stop early.

    Parameters
    ----------
    task : callable
        A function of one chunk. It may be a closure or a lambda. Each worker deserializes it
        once, and so keeps its caches.
    chunks : sequence
        The arguments of ``task``.
    executor : int, concurrent.futures.Executor or dask.distributed.Client, optional
        An integer is the maximum number of local cores. By default all local cores are used, if
        the work takes long enough to repay starting the workers.
    predicted_seconds : float, default 0
        The time that all chunks would take on one core, if known.

    Yields
    ------
    index : int
        An index into ``chunks``. Each occurs once.
    result
        ``task(chunks[index])``.
    """
    validate_executor(executor)
    if serialization.is_inside_chunk():
        executor = 1
    if executor is None or isinstance(executor, numbers.Integral):
        max_core_count = None if executor is None else int(executor)
        return local.run_on_local_cores(task, chunks, max_core_count, predicted_seconds)
    from bayesnuis.execution import remote

    return remote.run_on_executor(task, chunks, executor)


def map_chunks[C, R](
    task: Callable[[C], R], chunks: Sequence[C], *, executor: Any = None, description: str = ""
) -> list[R]:
    """Compute ``[task(chunk) for chunk in chunks]`` in parallel.

    Parameters
    ----------
    task, chunks, executor
        As for `run_chunks`.
    description : str, optional
        The label of a progress display. Without one no progress is shown.

    Returns
    -------
    list
        The results, in the order of ``chunks``.
    """
    results: dict[int, R] = {}
    with closing(run_chunks(task, chunks, executor=executor)) as completed_chunks:
        if not description:
            results.update(completed_chunks)
        else:
            with progress.track_task(description, len(chunks)) as advance:
                for index, result in completed_chunks:
                    results[index] = result
                    advance(1)
    return [results[index] for index in range(len(chunks))]
