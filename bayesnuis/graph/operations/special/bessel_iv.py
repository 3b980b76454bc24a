"""The scaled modified Bessel function of any order, ive(v, x) = exp(−|x|) Iᵥ(x).

A partial derivative takes ``build``, which applies an operation by name, the result ``y``, and the
operands. See `definition.ElementwiseOperation`.
"""

from bayesnuis.graph.operations.central_difference import build_central_difference
from bayesnuis.graph.operations.definition import Node, NodeBuilder, define_scipy_operation


def _differentiate_order(build: NodeBuilder, y: Node, order: Node, x: Node) -> Node:
    """Build the derivative with respect to ``order``, which exists for x > 0."""
    return build_central_difference(lambda v: build("ive", v, x), order, scale=1.0)


def _differentiate_argument(build: NodeBuilder, y: Node, order: Node, x: Node) -> Node:
    """Build the derivative with respect to ``x``, from Iᵥ′ = (Iᵥ₋₁ + Iᵥ₊₁) / 2."""
    adjacent_sum = build("ive", order - 1.0, x) + build("ive", order + 1.0, x)
    return 0.5 * adjacent_sum - build("sign", x) * y


OPERATIONS = (
    define_scipy_operation(
        "ive",
        partials=(_differentiate_order, _differentiate_argument),
        pytensor_op="pytensor.scalar.math.Ive",
    ),
)
