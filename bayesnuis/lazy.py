"""Short start-up time: lazy imports of a package's public names, and less garbage collection."""

import gc
import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

# Net allocations between collections. Imports allocate many objects that are never garbage.
_GC_THRESHOLD = 30_000


def reduce_gc_frequency() -> None:
    """Raise the garbage collector's threshold, because frequent collections slow down imports.

    The setting is process-wide, so call this only in a process that bayesnuis started.
    """
    gc.set_threshold(_GC_THRESHOLD)


def create_lazy_getattr(package: str, export_modules: Mapping[str, str]) -> Callable[[str], Any]:
    """Create a module-level ``__getattr__`` that imports each public name on first use.

    Parameters
    ----------
    package : str
        The ``__name__`` of the package.
    export_modules : mapping of str to str
        For each public name, the module that defines it, relative to ``package``. A name that
        maps to itself exports that module, unless the module defines the name.

    Returns
    -------
    callable
        The ``__getattr__`` function. It stores each value in the package, so it runs once per
        name.
    """

    def import_attribute(name: str) -> Any:
        if name not in export_modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package}.{export_modules[name]}")
        is_module_export = export_modules[name] == name and not hasattr(module, name)
        value = module if is_module_export else getattr(module, name)
        setattr(sys.modules[package], name, value)
        return value

    return import_attribute
