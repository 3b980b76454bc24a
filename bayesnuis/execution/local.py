"""Runs chunks on the cores of this machine.

The calling process runs chunks too and never waits for a worker to start, so workers cannot make
a short calculation slower. The workers are loky's: fresh interpreters that, unlike those of
``multiprocessing``, neither fork a threaded process nor import the user's script again.

A *chunk* is one argument of the *task*, the function to run. The calling process and one thread for
each worker take chunk indices from a common queue; a thread sends its worker several at once, as a
*batch*. A chunk may run twice, after a crash or if a worker is slow, and the first result
is used.
"""

import atexit
import contextlib
import math
import os
import queue
import signal
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import Any

from bayesnuis import lazy
from bayesnuis.execution import serialization

# The time in which a new process imports the package and loads its compiled code.
_COLD_START_SECONDS = 0.7
# The time in which an idle worker deserializes a new task.
_WARM_START_SECONDS = 0.05
# The work in one message to a worker: enough to make the latency of messages negligible.
_BATCH_SECONDS = 0.4
# Idle workers are kept this long, so that successive calls share the cost of starting them.
_IDLE_TIMEOUT_SECONDS = 60
# A worker that crashes more often is not restarted; the calling process runs its chunks.
_MAX_RESTART_COUNT = 3
_PARENT_POLL_SECONDS = 0.5
# With no chunk pending, the calling process waits for twice the time of a chunk, within these
# limits, before it repeats the chunk of a slow worker.
_MIN_WAIT_SECONDS = 0.02
_MAX_WAIT_SECONDS = 3600
# A floor on a measured duration, which is a divisor.
_MIN_CHUNK_SECONDS = 1e-6
# The workers already occupy every core.
_SINGLE_THREAD_ENVIRONMENT = {
    f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL", "NUMBA", "RAYON")
}

_idle_executors: list[tuple[Any, float]] = []  # each with the time of its last use
_all_executors: weakref.WeakSet[Any] = weakref.WeakSet()


@atexit.register
def _shut_down_executors() -> None:
    """Stop all workers, since an executor that outlives its modules prints an error at exit."""
    for executor in list(_all_executors):
        executor.shutdown(kill_workers=True)
    _idle_executors.clear()


def count_available_cores() -> int:
    """Return the number of usable cores, or 1 in a process that is itself a worker."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is not None and multiprocessing.parent_process() is not None:
        return 1
    import loky

    return int(loky.cpu_count())


def _initialize_worker(parent_pid: int) -> None:
    """Leave Ctrl-C to the parent process, and exit when that process has ended."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    lazy.reduce_gc_frequency()

    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(_PARENT_POLL_SECONDS)
        os._exit(0)

    if os.name == "posix":
        threading.Thread(target=exit_with_parent, daemon=True).start()


def _is_recent(last_use_time: float) -> bool:
    """Return whether a worker that has been idle since ``last_use_time`` can be reused."""
    return time.monotonic() - last_use_time < _IDLE_TIMEOUT_SECONDS


def _acquire_executor() -> Any:
    """Return an executor with one worker: an idle one if possible, else a new one."""
    import loky

    with contextlib.suppress(IndexError):
        while True:
            executor, last_use_time = _idle_executors.pop()
            if _is_recent(last_use_time):
                return executor
            # loky would respawn the expired worker, but not notice if the new one is killed.
            executor.shutdown(wait=False)
    executor = loky.ProcessPoolExecutor(
        1,
        timeout=2 * _IDLE_TIMEOUT_SECONDS,
        initializer=_initialize_worker,
        initargs=(os.getpid(),),
        env=_SINGLE_THREAD_ENVIRONMENT,
    )
    _all_executors.add(executor)
    return executor


def _count_useful_processes(remaining_seconds: float) -> int:
    """Return how many processes would each get work for twice the time of starting a worker."""
    has_idle_worker = any(_is_recent(last_use_time) for _, last_use_time in _idle_executors)
    start_seconds = _WARM_START_SECONDS if has_idle_worker else _COLD_START_SECONDS
    return int(remaining_seconds / start_seconds / 2) + 1


class _WorkerPool:
    """Workers that take chunks from `pending_indices` and put their results in `completed_batches`.

    Each worker has its own executor and its own dispatching thread. A crash breaks a whole loky
    executor, so this confines the loss to the chunks that one worker held.

    Attributes
    ----------
    pending_indices : deque of int
        The chunks that no process has taken.
    completed_batches : queue.SimpleQueue
        Lists of (chunk index, result). An empty list signals that chunks are pending again.
    chunk_seconds : float
        The duration of the last chunk in the calling process; infinite before the first.
    process_count : int
        The number of workers plus the calling process, or 0 before `start_workers`.
    """

    def __init__(self, chunks: Sequence[Any]) -> None:
        self.pending_indices = deque(range(len(chunks)))
        self.completed_batches: queue.SimpleQueue[list[tuple[int, Any]]] = queue.SimpleQueue()
        self.chunk_seconds = math.inf
        self.process_count = 0
        self._chunks = chunks
        self._busy_executors: set[Any] = set()
        self._is_stopped = False

    def start_workers(self, task: Callable[[Any], Any], worker_count: int) -> None:
        """Start ``worker_count`` workers, or none if ``task`` cannot be serialized."""
        self.process_count = worker_count + 1
        try:
            task_id, payload = serialization.serialize_task(task)
        except Exception:  # such as for a lock or an open file; the calling process runs it
            return
        for _ in range(worker_count):
            threading.Thread(
                target=self._dispatch_batches, args=(task_id, payload), daemon=True
            ).start()

    def stop_workers(self) -> None:
        """Kill the workers that are running a chunk."""
        self._is_stopped = True
        for executor in list(self._busy_executors):
            executor.shutdown(wait=False, kill_workers=True)

    def take_pending_indices(self, max_count: int) -> list[int]:
        """Remove and return up to ``max_count`` pending chunk indices. This is thread-safe."""
        indices: list[int] = []
        with contextlib.suppress(IndexError):
            while len(indices) < max_count:
                indices.append(self.pending_indices.popleft())
        return indices

    def wait_for_batch(self) -> list[tuple[int, Any]] | None:
        """Return a completed batch, or ``None`` if the calling process should run a chunk."""
        timeout = 0.0
        if not self.pending_indices:
            timeout = min(2 * self.chunk_seconds, _MAX_WAIT_SECONDS) + _MIN_WAIT_SECONDS
        try:
            return self.completed_batches.get(timeout=timeout)
        except queue.Empty:
            return None

    def _dispatch_batches(self, task_id: str, payload: bytes) -> None:
        """Send batches of chunks to one worker until none is pending."""
        from concurrent.futures import BrokenExecutor

        executor = None
        batch_size = 1
        crash_count = 0
        while crash_count <= _MAX_RESTART_COUNT and not self._is_stopped:
            indices = self.take_pending_indices(batch_size)
            if not indices:
                break
            try:
                executor = executor or _acquire_executor()
                self._busy_executors.add(executor)
                chunks = [self._chunks[index] for index in indices]
                future = executor.submit(
                    serialization.run_serialized_task, task_id, payload, chunks
                )
                results = future.result()
            except BaseException as error:
                # The calling process runs these chunks, and raises any real error itself.
                self.pending_indices.extendleft(indices)
                self.completed_batches.put([])
                self._busy_executors.discard(executor)
                # A crashed worker is replaced. Any other error ends this thread.
                if not isinstance(error, BrokenExecutor):
                    break
                executor = None
                batch_size = 1
                crash_count += 1
            else:
                self._busy_executors.discard(executor)
                self.completed_batches.put(list(zip(indices, results, strict=True)))
                batch_size = self._compute_next_batch_size(batch_size)
        if executor is not None and not self._is_stopped:
            _idle_executors.append((executor, time.monotonic()))

    def _compute_next_batch_size(self, batch_size: int) -> int:
        """Double the size, up to `_BATCH_SECONDS` of work and half of one process's remainder."""
        size_by_time = _BATCH_SECONDS / self.chunk_seconds
        size_by_balance = len(self.pending_indices) / (2 * self.process_count)
        return max(int(min(size_by_time, size_by_balance, 2 * batch_size)), 1)


def run_on_local_cores(
    task: Callable[[Any], Any],
    chunks: Sequence[Any],
    max_core_count: int | None,
    predicted_seconds: float,
) -> Generator[tuple[int, Any]]:
    """Run chunks in this process, and in workers once the remaining time repays starting them.

    Parameters
    ----------
    task, chunks, predicted_seconds
        As for `chunks.run_chunks`.
    max_core_count : int or None
        The maximum number of processes, including this one. ``None`` allows all cores.

    Yields
    ------
    index : int
        An index into ``chunks``. Each occurs once.
    result
        ``task(chunks[index])``.
    """
    pool = _WorkerPool(chunks)
    unfinished_indices = set(range(len(chunks)))
    remaining_seconds = predicted_seconds
    # The first chunk may load compiled code, which the prediction for the others must not include.
    warm_up_seconds = _COLD_START_SECONDS
    try:
        while unfinished_indices:
            # Start the workers, at most once, when enough work is predicted to remain.
            pending_count = len(pool.pending_indices)
            if not pool.process_count and max_core_count != 1 and pending_count > 1:
                process_count = min(_count_useful_processes(remaining_seconds), pending_count)
                if process_count > 1:
                    pool.start_workers(
                        task, min(process_count, max_core_count or count_available_cores()) - 1
                    )

            # Collect a worker's results, or else run one chunk here and update the prediction.
            results = pool.wait_for_batch()
            if results is None:
                # If no chunk is pending, repeat one that a slow worker holds.
                (index,) = pool.take_pending_indices(1) or [max(unfinished_indices)]
                if index not in unfinished_indices:
                    continue
                start_time = time.perf_counter()
                results = [(index, serialization.run_chunk(task, chunks[index]))]
                pool.chunk_seconds = max(time.perf_counter() - start_time, _MIN_CHUNK_SECONDS)
                seconds_per_chunk = pool.chunk_seconds - warm_up_seconds
                remaining_seconds = seconds_per_chunk * len(pool.pending_indices)
                warm_up_seconds = 0.0

            # Discard the second result of a chunk that ran twice.
            for index, result in results:
                if index in unfinished_indices:
                    unfinished_indices.remove(index)
                    yield index, result
    finally:
        pool.pending_indices.clear()
        # A worker that finishes its chunk sooner than a new one could start is kept.
        if unfinished_indices or pool.chunk_seconds > _COLD_START_SECONDS:
            pool.stop_workers()
