"""The modified Bessel function I₁(x), and i1e(x) = exp(−|x|) I₁(x).

The derivative is I₁′ = (I₀ + I₂) / 2. Unlike I₀ − I₁ / x, that form is defined at x = 0.

A partial derivative takes ``build``, which applies an operation by name, the result ``y``, and the
operands. See `definition.ElementwiseOperation`.
"""

from bayesnuis.graph.operations.definition import Node, NodeBuilder, define_scipy_operation


def _differentiate_i1(build: NodeBuilder, y: Node, x: Node) -> Node:
    """Build the derivative of y = I₁(x)."""
    return 0.5 * (build("i0", x) + build("ive", 2.0, x) * build("exp", build("abs", x)))


def _differentiate_i1e(build: NodeBuilder, y: Node, x: Node) -> Node:
    """Build the derivative of y = exp(−|x|) I₁(x)."""
    return 0.5 * (build("i0e", x) + build("ive", 2.0, x)) - build("sign", x) * y


OPERATIONS = (
    define_scipy_operation(
        "i1", partials=(_differentiate_i1,), pytensor_op="pytensor.scalar.math.I1"
    ),
    define_scipy_operation(
        "i1e", partials=(_differentiate_i1e,), pytensor_op="pymc.distributions.dist_math.I1e"
    ),
)
