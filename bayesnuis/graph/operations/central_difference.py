"""Partial derivatives that have no closed form, as graphs of central differences.

These are the derivatives of special functions with respect to a shape or an order. Such a graph
uses only the operation itself, so it runs in the interpreter and can be differentiated again.
"""

from collections.abc import Callable

from bayesnuis.graph.operations.definition import Node, NodeBuilder

# The step, relative to the scale on which the function varies. It balances the truncation error,
# step⁴ / 30, against the rounding error, 10⁻¹⁵ / step.
_RELATIVE_STEP = 1e-3


def build_central_difference(function: Callable[[Node], Node], x: Node, scale: Node) -> Node:
    """Build f′(x) ≈ (8 [f(x + h) − f(x − h)] − [f(x + 2h) − f(x − 2h)]) / 12h.

    Parameters
    ----------
    function : callable
        Builds the graph of f at a node.
    x : Expr
        The argument.
    scale : Expr or float
        The distance in ``x`` over which f varies. The step h is proportional to it.

    Returns
    -------
    Expr
        The derivative, with an error of about 10⁻¹¹ f / ``scale``.
    """
    step = _RELATIVE_STEP * scale
    inner_difference = function(x + step) - function(x - step)
    outer_difference = function(x + 2.0 * step) - function(x - 2.0 * step)
    return (8.0 * inner_difference - outer_difference) / (12.0 * step)


def build_shape_derivative(
    build: NodeBuilder, function: Callable[[Node], Node], shape: Node
) -> Node:
    """Build the derivative of a gamma or beta distribution ``function`` in a positive ``shape``.

    Such a function varies on the scale √shape. Below a shape of 1 the scale is the shape itself,
    which keeps every argument positive.

    Parameters
    ----------
    build : callable
        Applies an element-wise operation by name, as `expression.apply_elementwise`.
    function : callable
        Builds the graph of the distribution function for a value of the shape parameter.
    shape : Expr
        The value of the shape parameter at which it is differentiated.

    Returns
    -------
    Expr
        The derivative, from `build_central_difference`.
    """
    return build_central_difference(function, shape, build("minimum", shape, build("sqrt", shape)))
