"""The regularized incomplete beta function Iₓ(a, b).

It gives the distribution functions of beta, binomial, negative binomial and Student's t variables.

A partial derivative takes ``build``, which applies an operation by name, the result ``y``, and the
operands. See `definition.ElementwiseOperation`.
"""

from bayesnuis.graph.operations.central_difference import build_shape_derivative
from bayesnuis.graph.operations.definition import Node, NodeBuilder, define_scipy_operation


def _differentiate_first_shape(build: NodeBuilder, y: Node, a: Node, b: Node, x: Node) -> Node:
    """Build the derivative with respect to ``a``."""
    return build_shape_derivative(build, lambda shape: build("betainc", shape, b, x), a)


def _differentiate_second_shape(build: NodeBuilder, y: Node, a: Node, b: Node, x: Node) -> Node:
    """Build the derivative with respect to ``b``."""
    return build_shape_derivative(build, lambda shape: build("betainc", a, shape, x), b)


def _build_beta_density(build: NodeBuilder, y: Node, a: Node, b: Node, x: Node) -> Node:
    """Build the derivative with respect to ``x``, which is xᵃ⁻¹ (1 − x)ᵇ⁻¹ / B(a, b)."""
    log_beta = build("gammaln", a) + build("gammaln", b) - build("gammaln", a + b)
    log_lower_factor = build("times", a - 1.0, build("log", x))
    log_upper_factor = build("times", b - 1.0, build("log1p", -x))
    return build("exp", log_lower_factor + log_upper_factor - log_beta)


OPERATIONS = (
    define_scipy_operation(
        "betainc",
        partials=(_differentiate_first_shape, _differentiate_second_shape, _build_beta_density),
        pytensor_op="pytensor.scalar.math.BetaInc",
    ),
)
