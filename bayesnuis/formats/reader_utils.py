"""Utilities for the readers of all formats."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from bayesnuis.execution.files import PathLike
from bayesnuis.models.scalar_models import OptionalBounds, format_model_options


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the cyclic garbage collector, as a context manager or a decorator.

    A large file is a million small objects and no cycles: collecting would triple the time.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def format_load_call(path: PathLike, *, bounds: OptionalBounds, **options: Any) -> str:
    """Return the source of the `bn.load` call with these arguments, omitting those of ``None``."""
    arguments = "".join(f", {key}={value!r}" for key, value in options.items() if value is not None)
    return f"bn.load({os.fspath(path)!r}{arguments}{format_model_options(bounds, '')})"
