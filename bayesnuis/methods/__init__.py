"""Interval methods: small frozen objects that implement one protocol, `Method`.

The subpackages group the methods by principle: `likelihood_ratio`, `neyman`, `upper_limits` and
`approximate`. The modules beside them hold the code that several groups use. Each class listed in
`registry` is exported from here, and is imported on first use.
"""

from bayesnuis import lazy
from bayesnuis.methods.registry import METHOD_REGISTRY

_EXPORT_MODULES = {
    "Method": "base",
    "Outcome": "base",
    **{entry.class_name: entry.module for entry in METHOD_REGISTRY.values()},
}

__all__ = list(_EXPORT_MODULES)
__getattr__ = lazy.create_lazy_getattr(__name__, _EXPORT_MODULES)


def __dir__() -> list[str]:
    return __all__
