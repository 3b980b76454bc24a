"""Conversion of a NumPy function to a graph, by calling it on tracers that record operations.

A *tracer* replaces an array argument, and wraps a node of the graph. NumPy passes each operation on
it to ``__array_ufunc__`` or ``__array_function__``, which return a tracer of the resulting node.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from bayesnuis import validation
from bayesnuis.errors import ModelError
from bayesnuis.graph import expression as ex
from bayesnuis.graph.expression import Expr, apply_elementwise
from bayesnuis.graph.operations import ELEMENTWISE_OPERATIONS

# The function that builds the graph of each supported ufunc, by the name of the ufunc.
_UFUNC_BUILDERS: dict[str, Callable[..., Expr]] = {
    **{
        operation.ufunc_name: partial(apply_elementwise, operation.name)
        for operation in ELEMENTWISE_OPERATIONS.values()
        if operation.ufunc_name
    },
    # The ufuncs that are expressed through other operations.
    "negative": lambda a: -a,
    "positive": lambda a: a,
    "square": lambda a: a * a,
    "greater": lambda a, b: apply_elementwise("less", b, a),
    "less_equal": lambda a, b: 1.0 - apply_elementwise("less", b, a),
    "greater_equal": lambda a, b: 1.0 - apply_elementwise("less", a, b),
}


def trace_function(
    function: Callable[..., Any], first_argument: Any, arguments: Mapping[str, Expr | float]
) -> Expr:
    """Build the graph of ``function(first_argument, **arguments)``.

    Parameters
    ----------
    function : callable
        A function written with arithmetic, NumPy's or SciPy's ufuncs, and ``numpy.where``.
    first_argument : object
        The positional argument, which is passed unchanged.
    arguments : mapping of str to Expr or float
        The keyword arguments. Each node is passed as a tracer.

    Returns
    -------
    Expr
        The graph of the return value. It is a constant if that value depends on no node.

    Raises
    ------
    ModelError
        If ``function`` applies an unsupported operation to a tracer, or branches on its value.
    """
    traced_arguments = {
        name: _Tracer(value) if isinstance(value, Expr) else value
        for name, value in arguments.items()
    }
    with np.errstate(all="ignore"):
        return _convert_to_graph(function(first_argument, **traced_arguments))


class _Tracer(np.lib.mixins.NDArrayOperatorsMixin):
    """An array-like object that has no values, and builds ``graph`` as NumPy operates on it."""

    def __init__(self, graph: Expr) -> None:
        self.graph = graph

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name = ufunc.__name__
        if method != "__call__" or name not in _UFUNC_BUILDERS:
            raise _create_unsupported_error(name)
        result = _UFUNC_BUILDERS[name](*map(_convert_to_graph, inputs))
        if not options:
            return _Tracer(result)
        # An augmented assignment, such as ``tracer += 1``, passes the tracer as `out`.
        if list(options) != ["out"] or not isinstance(options["out"][0], _Tracer):
            raise _create_unsupported_error(f"{name} in place")
        target = options["out"][0]
        target.graph = result
        return target

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function is not np.where:
            raise _create_unsupported_error(function.__name__)
        return _Tracer(ex.where(*map(_convert_to_graph, args)))

    def __array__(self, *args: Any, **options: Any) -> Any:
        raise _create_unsupported_error("a function that needs its values")

    def __bool__(self) -> bool:
        raise _create_unsupported_error("'if'")

    def __float__(self) -> float:
        raise _create_unsupported_error("a function of the math module")


def _convert_to_graph(value: Any) -> Expr:
    """Return the graph of a tracer, or a constant node for any other value."""
    return value.graph if isinstance(value, _Tracer) else ex.constant(value)


def _create_unsupported_error(operation: str) -> ModelError:
    """Create the error for an ``operation`` that cannot be traced, listing all that can."""
    names = [*_UFUNC_BUILDERS, "where"]
    supported = validation.format_name_list(names, len(names))
    return ModelError(
        f"{operation} cannot be applied to a parameter; use NumPy's or SciPy's {supported}"
    )
