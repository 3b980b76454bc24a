"""Serialization of a task for another process, and its execution there.

A *task* is a callable that takes one chunk. It is serialized once and identified by a random
string, so a worker deserializes it once and keeps its caches between chunks.
"""

import pickle
import secrets
import threading
from collections.abc import Callable, Sequence
from typing import Any

from bayesnuis import progress

# Thread-local, because a model's programs and caches are not thread-safe.
_thread_state = threading.local()


def is_inside_chunk() -> bool:
    """Return whether the calling thread is running a chunk."""
    return getattr(_thread_state, "is_inside_chunk", False)


def run_chunk[C, R](task: Callable[[C], R], chunk: C) -> R:
    """Return ``task(chunk)``, with nested parallelism and progress displays turned off."""
    was_inside_chunk = is_inside_chunk()
    _thread_state.is_inside_chunk = True
    try:
        with progress.use_display(None):
            return task(chunk)
    finally:
        _thread_state.is_inside_chunk = was_inside_chunk


def serialize_task(task: Callable[[Any], Any]) -> tuple[str, bytes]:
    """Serialize a task with cloudpickle, which also handles closures and a notebook's classes.

    Parameters
    ----------
    task : callable
        A function of one chunk.

    Returns
    -------
    task_id : str
        A unique identifier.
    payload : bytes
        The serialized task.
    """
    import cloudpickle

    return secrets.token_hex(16), cloudpickle.dumps(task)


def run_serialized_task(task_id: str, payload: bytes, chunks: Sequence[Any]) -> list[Any]:
    """Run a serialized task in a worker.

    Parameters
    ----------
    task_id, payload
        The output of `serialize_task`. The payload is deserialized only if the previous call in
        this thread had another ``task_id``.
    chunks : sequence
        The chunks to run.

    Returns
    -------
    list
        The result of each chunk.
    """
    if getattr(_thread_state, "task_id", None) != task_id:
        _thread_state.task = pickle.loads(payload)
        _thread_state.task_id = task_id
    return [run_chunk(_thread_state.task, chunk) for chunk in chunks]
