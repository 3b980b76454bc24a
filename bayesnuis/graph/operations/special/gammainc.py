"""The regularized incomplete gamma functions P(a, x) and Q(a, x) = 1 − P(a, x).

They are the distribution functions of gamma and Poisson variables.

A partial derivative takes ``build``, which applies an operation by name, the result ``y``, and the
operands. See `definition.ElementwiseOperation`.
"""

from bayesnuis.graph.operations.central_difference import build_shape_derivative
from bayesnuis.graph.operations.definition import Node, NodeBuilder, define_scipy_operation


def _build_gamma_density(build: NodeBuilder, a: Node, x: Node) -> Node:
    """Build ∂P/∂x = xᵃ⁻¹ e⁻ˣ / Γ(a)."""
    return build("exp", build("times", a - 1.0, build("log", x)) - x - build("gammaln", a))


def _differentiate_shape(build: NodeBuilder, name: str, a: Node, x: Node) -> Node:
    """Build the derivative of the operation ``name`` with respect to ``a``."""
    return build_shape_derivative(build, lambda shape: build(name, shape, x), a)


OPERATIONS = (
    define_scipy_operation(
        "gammainc",
        partials=(
            lambda build, y, a, x: _differentiate_shape(build, "gammainc", a, x),
            lambda build, y, a, x: _build_gamma_density(build, a, x),
        ),
        pytensor_op="pytensor.scalar.math.GammaInc",
    ),
    define_scipy_operation(
        "gammaincc",
        partials=(
            lambda build, y, a, x: _differentiate_shape(build, "gammaincc", a, x),
            lambda build, y, a, x: -_build_gamma_density(build, a, x),
        ),
        pytensor_op="pytensor.scalar.math.GammaIncC",
    ),
)
