"""Runs chunks on a user's executor: a ``concurrent.futures`` executor or a Dask ``Client``.

A *chunk* is one argument of the *task*, the function to run. Each chunk is one future, and is tried
up to `_MAX_ATTEMPTS` times. An executor is *broken* once it rejects submissions, as after a worker
process has crashed; the remaining chunks then run locally. A *lost* Dask cluster (see
`dask_monitor`) raises `ExecutorError` instead.
"""

import queue
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import closing, contextmanager
from typing import Any

from bayesnuis.errors import BayesnuisError, ExecutorError, ModelError
from bayesnuis.execution import local, serialization
from bayesnuis.execution.dask_monitor import (
    POLL_SECONDS,
    DaskMonitor,
    is_dask_client,
    require_running,
)

# Enough to keep a large cluster busy, while it bounds the memory of the scheduler.
_MAX_PENDING_FUTURES = 2048
# A chunk that fails this often is taken to fail deterministically, and its error is raised.
_MAX_ATTEMPTS = 3


@contextmanager
def connect_dask_client(address: str, *, timeout: float = 10.0) -> Iterator[Any]:
    """Connect to a Dask scheduler for the duration of a ``with`` block.

    Parameters
    ----------
    address : str
        The scheduler's address, such as ``"tcp://host:8786"``.
    timeout : float, default 10
        The time in seconds to wait for the connection.

    Yields
    ------
    dask.distributed.Client

    Raises
    ------
    ModelError
        If Dask is not installed, or no scheduler answers.
    """
    try:
        from distributed import Client
    except ImportError:
        raise ModelError("a scheduler needs Dask: pip install 'bayesnuis[dask]'") from None
    if not address.strip():
        raise ModelError(f"a scheduler's address looks like tcp://host:8786, got {address!r}")
    try:
        client = Client(address, timeout=timeout, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ModelError(f"no Dask scheduler answers at {address!r}: {error}") from None
    with client:
        yield client


class _Dispatcher:
    """Submits chunks to an executor, and submits failed ones again.

    Attributes
    ----------
    unsubmitted_indices : deque of int
        The chunks that are neither finished nor held by the executor.
    """

    def __init__(self, task: Callable[[Any], Any], chunks: Sequence[Any], executor: Any) -> None:
        self.unsubmitted_indices = deque(range(len(chunks)))
        self._chunks = chunks
        self._executor = executor
        self._monitor: DaskMonitor | None = None
        self._pending_futures: dict[Any, int] = {}  # the chunk index of each
        self._completed_futures: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._is_broken = False
        self._has_submitted = False
        self._payload: Any
        try:
            self._task_id, self._payload = serialization.serialize_task(task)
        except Exception as error:
            raise ModelError(
                f"the model or a method cannot be sent to the executor ({error}); "
                "leave executor out to run in this process"
            ) from None
        if is_dask_client(executor):
            require_running(executor)
            # As the result of a Dask task, the payload is sent to each worker once, and is
            # recomputed if it is lost.
            self._payload = executor.submit(bytes, self._payload, key=f"bayesnuis-{self._task_id}")
            self._monitor = DaskMonitor(executor, self._payload)
            self._executor = executor.get_executor(pure=False)

    def iterate_results(self) -> Generator[tuple[int, Any]]:
        """Yield (chunk index, result) until all chunks are finished or the executor is broken."""
        failure_counts = Counter[int]()
        try:
            self._submit_chunks()
            while self._pending_futures:
                future = self._wait_for_future()
                index = self._pending_futures.pop(future)
                try:
                    (result,) = future.result()
                except BayesnuisError:  # an error of the calculation, which a retry would repeat
                    raise
                except Exception:
                    self._raise_if_cluster_lost()
                    failure_counts[index] += 1
                    if failure_counts[index] == _MAX_ATTEMPTS:
                        raise
                    self.unsubmitted_indices.append(index)
                else:
                    yield index, result
                self._submit_chunks()
        except ExecutorError:
            # Cancelling a future sends a request, which a lost scheduler would never answer.
            self._pending_futures.clear()
            raise
        finally:
            for future in self._pending_futures:
                future.cancel()

    def _submit_chunks(self) -> None:
        """Submit chunks until `_MAX_PENDING_FUTURES` are pending, or the executor is broken."""
        while (
            self.unsubmitted_indices
            and not self._is_broken
            and len(self._pending_futures) < _MAX_PENDING_FUTURES
        ):
            chunk = self._chunks[self.unsubmitted_indices[0]]
            try:
                future = self._executor.submit(
                    serialization.run_serialized_task, self._task_id, self._payload, [chunk]
                )
            except Exception as error:
                self._raise_if_cluster_lost()
                # An executor that is shut down or broken raises `RuntimeError`. One that was shut
                # down before the first submission is an invalid argument.
                if not isinstance(error, RuntimeError):
                    raise
                if not (self._has_submitted or isinstance(error, BrokenExecutor)):
                    raise ModelError(f"the executor takes no work: {error}") from None
                self._is_broken = True
            else:
                self._pending_futures[future] = self.unsubmitted_indices.popleft()
                self._has_submitted = True
                future.add_done_callback(self._completed_futures.put)

    def _wait_for_future(self) -> Any:
        """Return the next completed future, and check a Dask cluster while waiting."""
        if self._monitor is None:
            return self._completed_futures.get()
        self._monitor.record_progress()
        while True:
            try:
                return self._completed_futures.get(timeout=POLL_SECONDS)
            except queue.Empty:
                pass
            self._monitor.raise_if_lost()

    def _raise_if_cluster_lost(self) -> None:
        if self._monitor is not None:
            self._monitor.raise_if_lost()


def run_on_executor(
    task: Callable[[Any], Any], chunks: Sequence[Any], executor: Any
) -> Generator[tuple[int, Any]]:
    """Run chunks on ``executor``. If it breaks, run the remaining ones on this machine.

    Parameters
    ----------
    task, chunks
        As for `chunks.run_chunks`.
    executor : concurrent.futures.Executor or dask.distributed.Client

    Yields
    ------
    index : int
        An index into ``chunks``. Each occurs once.
    result
        ``task(chunks[index])``.

    Raises
    ------
    ExecutorError
        If a Dask cluster is lost, since its work may be too much for one machine.
    """
    dispatcher = _Dispatcher(task, chunks, executor)
    yield from dispatcher.iterate_results()
    # Chunks remain only if the executor is broken.
    remaining_indices = list(dispatcher.unsubmitted_indices)
    remaining_chunks = [chunks[index] for index in remaining_indices]
    with closing(local.run_on_local_cores(task, remaining_chunks, None, 0.0)) as results:
        for position, result in results:
            yield remaining_indices[position], result
