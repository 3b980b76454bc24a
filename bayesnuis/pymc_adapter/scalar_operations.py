"""The expression graph for each supported scalar operation of PyTensor.

The tables are keyed by the exact class of the operation. The expression graph has only floats, so
a boolean is 0.0 or 1.0. In the formulas ``x`` and ``y`` are the operands.

The main table is `SCALAR_BUILDERS`. It maps each class to a function of the operands: for example,
``SCALAR_BUILDERS[ps.Sqr](x)`` builds the graph ``x * x``.
"""

import math
import operator
import pkgutil
from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import pytensor.scalar as ps

from bayesnuis.graph import expression as ex
from bayesnuis.graph.expression import Expr, Operand, apply_elementwise
from bayesnuis.graph.operations import ELEMENTWISE_OPERATIONS


def resolve_scalar_class(path: str) -> type:
    """Import the class of a PyTensor scalar operation from its dotted ``path``.

    Raises
    ------
    ImportError
        If ``path`` names no such class. Ignoring a renamed class would make every model that uses
        it run in NumPy, without notice.
    """
    try:
        op_class = pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise ImportError(f"the installed PyTensor and PyMC have no class {path}") from error
    if not (isinstance(op_class, type) and issubclass(op_class, ps.ScalarOp)):
        raise ImportError(f"{path} is {op_class!r}, not a subclass of pytensor.scalar.ScalarOp")
    return op_class


def convert_to_boolean(x: Expr) -> Expr:
    """Build the graph that is 0 where ``x`` is 0, and 1 elsewhere."""
    return 1.0 - apply_elementwise("equal", x, 0.0)


def truncate_to_integer(x: Expr) -> Expr:
    """Build the graph that rounds ``x`` toward 0."""
    return apply_elementwise("sign", x) * apply_elementwise("floor", apply_elementwise("abs", x))


def _build_less_equal(x: Expr, y: Expr) -> Expr:
    """Build x ≤ y, which is false if an operand is NaN."""
    return apply_elementwise("less", x, y) + apply_elementwise("equal", x, y)


def _build_log1mexp(x: Expr) -> Expr:
    """Build ln(1 − eˣ), in the form that avoids cancellation on each side of x = −ln 2."""
    is_far_from_zero = apply_elementwise("less", x, -math.log(2))
    return ex.where(
        is_far_from_zero,
        apply_elementwise("log1p", -ex.exp(x)),
        ex.log(-apply_elementwise("expm1", x)),
    )


def _build_arctan2(y: Expr, x: Expr) -> Expr:
    """Build the polar angle of (x, y), from whichever of x/y and y/x is at most 1 in magnitude."""
    y_sign = 1.0 - 2.0 * apply_elementwise("less", y, 0.0)
    near_y_axis = y_sign * (math.pi / 2) - apply_elementwise("arctan", x / y)
    # Add ±π in the left half-plane. "quotient" defines 0/0 as 0, so the origin has the angle 0.
    near_x_axis = (
        apply_elementwise("arctan", apply_elementwise("quotient", y, x))
        + apply_elementwise("less", x, 0.0) * y_sign * math.pi
    )
    return ex.where(
        apply_elementwise("less", apply_elementwise("abs", x), apply_elementwise("abs", y)),
        near_y_axis,
        near_x_axis,
    )


def _build_arcsinh(x: Expr) -> Expr:
    """Build sign(x) ln(1 + |x| + x²/(1 + √(1 + x²))), which has no cancellation."""
    sign = 1.0 - 2.0 * apply_elementwise("less", x, 0.0)
    return sign * apply_elementwise(
        "log1p", sign * x + x * x / (1.0 + apply_elementwise("sqrt", 1.0 + x * x))
    )


def _reduce_operands(graph_op: str, *operands: Operand) -> Operand:
    """Combine any number of ``operands`` from the left with the binary operation ``graph_op``."""
    return reduce(partial(apply_elementwise, graph_op), operands)


class AssociativeOperation(NamedTuple):
    """An operation that takes any number of operands, and that also reduces an array.

    Attributes
    ----------
    graph_op : str
        The binary operation of the expression graph.
    identity : float
        The result for no operands.
    """

    graph_op: str
    identity: float


# The class that is equivalent to each element-wise operation of the expression graph, if any is.
SCALAR_CLASSES: dict[str, type] = {
    name: resolve_scalar_class(operation.pytensor_op)
    for name, operation in ELEMENTWISE_OPERATIONS.items()
    if operation.pytensor_op
}

ASSOCIATIVE_OPERATIONS: dict[type, AssociativeOperation] = {
    ps.Add: AssociativeOperation("add", 0.0),
    ps.Mul: AssociativeOperation("multiply", 1.0),
    ps.Maximum: AssociativeOperation("maximum", -np.inf),
    ps.Minimum: AssociativeOperation("minimum", np.inf),
    ps.AND: AssociativeOperation("minimum", 1.0),
    ps.OR: AssociativeOperation("maximum", 0.0),
}

# PyTensor applies these bitwise to integers. Their translations are valid only for booleans.
LOGICAL_OPERATIONS: frozenset[type] = frozenset({ps.AND, ps.OR, ps.XOR, ps.Invert})

# For each supported operation, the function that builds its graph from the operands.
SCALAR_BUILDERS: dict[type, Callable[..., Operand]] = {
    **{op_class: partial(apply_elementwise, name) for name, op_class in SCALAR_CLASSES.items()},
    # These replace the binary forms above, since they take any number of operands.
    **{
        op_class: partial(_reduce_operands, operation.graph_op)
        for op_class, operation in ASSOCIATIVE_OPERATIONS.items()
    },
    # Arithmetic
    ps.Identity: lambda x: x,
    ps.Second: lambda _, y: y,
    ps.Neg: operator.neg,
    ps.Reciprocal: lambda x: 1.0 / x,
    ps.Sqr: lambda x: x * x,
    # Comparison and selection
    ps.GT: lambda x, y: apply_elementwise("less", y, x),
    ps.LE: _build_less_equal,
    ps.GE: lambda x, y: _build_less_equal(y, x),
    ps.NEQ: lambda x, y: 1.0 - apply_elementwise("equal", x, y),
    ps.XOR: lambda x, y: 1.0 - apply_elementwise("equal", x, y),
    ps.Invert: lambda x: 1.0 - x,
    ps.IsNan: lambda x: 1.0 - apply_elementwise("equal", x, x),
    ps.IsInf: lambda x: apply_elementwise("equal", apply_elementwise("abs", x), np.inf),
    ps.Switch: lambda condition, x, y: ex.where(convert_to_boolean(condition), x, y),
    ps.Clip: lambda x, lower, upper: apply_elementwise(
        "minimum", apply_elementwise("maximum", x, lower), upper
    ),
    # Rounding
    ps.Ceil: lambda x: -apply_elementwise("floor", -x),
    ps.Trunc: truncate_to_integer,
    ps.IntDiv: lambda x, y: apply_elementwise("floor", x / y),
    ps.Mod: lambda x, y: x - y * apply_elementwise("floor", x / y),
    # Logarithms and exponentials
    ps.Log2: lambda x: ex.log(x) / math.log(2),
    ps.Log10: lambda x: ex.log(x) / math.log(10),
    ps.Exp2: lambda x: ex.exp(x * math.log(2)),
    ps.Log1mexp: _build_log1mexp,
    # Trigonometric and hyperbolic functions
    ps.Tan: lambda x: apply_elementwise("sin", x) / apply_elementwise("cos", x),
    ps.ArcSin: lambda x: _build_arctan2(x, apply_elementwise("sqrt", (1.0 - x) * (1.0 + x))),
    ps.ArcCos: lambda x: _build_arctan2(apply_elementwise("sqrt", (1.0 - x) * (1.0 + x)), x),
    ps.ArcTan2: _build_arctan2,
    ps.Sinh: lambda x: 0.5 * (apply_elementwise("expm1", x) - apply_elementwise("expm1", -x)),
    ps.Cosh: lambda x: 0.5 * (ex.exp(x) + ex.exp(-x)),
    ps.ArcSinh: _build_arcsinh,
    ps.ArcCosh: lambda x: ex.log(x + apply_elementwise("sqrt", (x - 1.0) * (x + 1.0))),
    ps.ArcTanh: lambda x: 0.5 * (apply_elementwise("log1p", x) - apply_elementwise("log1p", -x)),
    # Derivatives of ln Γ
    ps.Psi: lambda x: apply_elementwise("polygamma", 0.0, x),
    ps.TriGamma: lambda x: apply_elementwise("polygamma", 1.0, x),
}
