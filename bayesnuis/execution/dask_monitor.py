"""Detects a Dask cluster that will never return a result.

A client whose scheduler has closed leaves its futures pending, and a restart cancels them with no
message. A scheduler with no workers keeps them pending too.
"""

import logging
import sys
import time
from concurrent.futures import CancelledError
from typing import Any

from bayesnuis.errors import ExecutorError

POLL_SECONDS = 1.0  # without a result, after which the cluster is checked
_REPLY_TIMEOUT_SECONDS = 2.0  # for one request; a busy scheduler may miss several
_SCHEDULER_TIMEOUT_SECONDS = 300.0  # for any reply at all
_NO_WORKERS_WARNING_SECONDS = 60.0
_NO_WORKERS_TIMEOUT = "6h"  # long enough for a batch queue to start a job
_NO_WORKERS_SETTING = "distributed.scheduler.no-workers-timeout"

_log = logging.getLogger("bayesnuis")


def is_dask_client(executor: Any) -> bool:
    """Return whether ``executor`` is a Dask ``Client``, without importing Dask."""
    distributed = sys.modules.get("distributed")
    return distributed is not None and isinstance(executor, distributed.Client)


def _create_error(cause: str) -> ExecutorError:
    return ExecutorError(
        f"the work on the Dask cluster stopped: {cause}. Run it again with a new Client; "
        "a coverage study resumes from its checkpoint"
    )


def require_running(client: Any) -> None:
    """Raise `ExecutorError` unless ``client`` is connected to its scheduler."""
    stream = client.scheduler_comm
    if client.status != "running" or stream is None or stream.closed():
        raise _create_error(
            f"the scheduler has closed, or the client has (its status is {client.status!r})"
        )


class DaskMonitor:
    """Checks the cluster of ``client`` while chunks are pending.

    Parameters
    ----------
    client : dask.distributed.Client
        The client that submits the chunks.
    work_future : dask.distributed.Future
        The future that every chunk depends on. A restart or a reconnection cancels it.
    """

    def __init__(self, client: Any, work_future: Any) -> None:
        self._client, self._work_future = client, work_future
        self._has_warned = False
        self.record_progress()

    def record_progress(self) -> None:
        """Restart the timeouts, because the cluster has returned a result or has workers."""
        self._last_reply_time = self._last_worker_time = time.monotonic()

    def raise_if_lost(self) -> None:
        """Raise `ExecutorError` if the scheduler has closed, restarted, or has no workers."""
        require_running(self._client)
        try:
            # The result of a cancelled future is a `CancelledError`, which has the reason.
            if self._work_future.cancelled():
                self._work_future.result(timeout=_REPLY_TIMEOUT_SECONDS)
            has_workers = bool(self._client.nthreads(callback_timeout=_REPLY_TIMEOUT_SECONDS))
        except CancelledError as error:
            reason = getattr(error, "reason", "unknown")
            raise _create_error(f"its tasks were cancelled ({reason})") from None
        except TimeoutError:
            if time.monotonic() - self._last_reply_time > _SCHEDULER_TIMEOUT_SECONDS:
                cause = f"the scheduler has not replied for {_SCHEDULER_TIMEOUT_SECONDS:g} seconds"
                raise _create_error(cause) from None
            return
        except Exception as error:  # a client that is closing raises errors of several types
            raise _create_error(f"the connection to the scheduler closed ({error})") from None
        self._last_reply_time = time.monotonic()
        if has_workers:
            self.record_progress()
        else:
            self._check_worker_timeout(self._last_reply_time - self._last_worker_time)

    def _check_worker_timeout(self, idle_seconds: float) -> None:
        """Warn once, and later raise `ExecutorError`, after ``idle_seconds`` with no workers."""
        import dask

        timeout = dask.config.get(_NO_WORKERS_SETTING, None) or _NO_WORKERS_TIMEOUT
        if idle_seconds > dask.utils.parse_timedelta(timeout):
            raise _create_error(
                f"it has had no workers for {timeout} (Dask's setting {_NO_WORKERS_SETTING})"
            )
        if idle_seconds > _NO_WORKERS_WARNING_SECONDS and not self._has_warned:
            _log.warning("bayesnuis: the Dask cluster has no workers; waiting up to %s.", timeout)
            self._has_warned = True
