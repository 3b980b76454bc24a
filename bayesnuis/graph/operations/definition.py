"""`ElementwiseOperation`, the record that defines an operation for every consumer of a graph."""

from collections.abc import Callable
from typing import Any, NamedTuple

from bayesnuis.graph.operations.c_functions import CFunction, SciPyFunction

# An `expression.Expr`. That module imports this package to fold constants, so a derivative gets its
# constructor as an argument: a `NodeBuilder` is `expression.apply_elementwise`.
type Node = Any
type NodeBuilder = Callable[..., Node]
type PartialDerivative = Callable[..., Node]


class ElementwiseOperation(NamedTuple):
    """The definition of an element-wise operation y = f(a, ...).

    Attributes
    ----------
    name : str
        The ``op`` of its nodes. It enters the digests of models, so it must never change.
    arity : int
        The number of operands, from 1 to 3.
    evaluate : callable
        Computes f on NumPy arrays of floats.
    partials : tuple of callable
        For each operand, the function ``(build, y, a, ...)`` that builds the graph of the partial
        derivative. ``y`` and the operands are nodes, and ``build(name, *operands)`` applies any
        element-wise operation. The tuple is empty if f is piecewise constant.
    ufunc_name : str or None
        The ``__name__`` of the NumPy or SciPy ufunc that `tracing` converts to this operation.
    pytensor_op : str or None
        The dotted path of the class of the equivalent PyTensor scalar operation, which only
        `pymc_adapter` imports. If it is ``None``, ``graph_export`` needs a formula for f.
    c_function : CFunction or None
        The function that the interpreter calls for each element. If it is ``None``, the
        interpreter has a dedicated instruction, whose opcode is ``name`` in upper case.
    """

    name: str
    arity: int
    evaluate: Callable[..., Any]
    partials: tuple[PartialDerivative, ...]
    ufunc_name: str | None = None
    pytensor_op: str | None = None
    c_function: CFunction | None = None

    @property
    def is_piecewise_constant(self) -> bool:
        """Whether every partial derivative is 0 wherever it exists."""
        return not self.partials


def wrap_scipy_special(name: str) -> Callable[..., Any]:
    """Wrap ``scipy.special.<name>`` so that SciPy is imported only at the first call."""

    def call_function(*values: Any) -> Any:
        from scipy import special  # takes a quarter of a second, and simple models do not need it

        return getattr(special, name)(*values)

    return call_function


def define_scipy_operation(
    name: str, *, partials: tuple[PartialDerivative, ...], pytensor_op: str
) -> ElementwiseOperation:
    """Define the operation that is ``scipy.special.<name>`` in NumPy, tracing and the interpreter.

    Parameters
    ----------
    name : str
        The name of the operation, of SciPy's ufunc and of its C function in ``cython_special``.
    partials, pytensor_op
        As in `ElementwiseOperation`. There is one partial derivative for each operand.

    Returns
    -------
    ElementwiseOperation
    """
    return ElementwiseOperation(
        name,
        arity=len(partials),
        evaluate=wrap_scipy_special(name),
        partials=partials,
        ufunc_name=name,
        pytensor_op=pytensor_op,
        c_function=SciPyFunction(name),
    )
