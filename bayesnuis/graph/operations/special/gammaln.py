"""ln |Γ(x)|, and the polygamma functions ψ⁽ⁿ⁾(x), which are its derivatives of order n + 1.

A partial derivative takes ``build``, which applies an operation by name, the result ``y``, and the
operands. See `definition.ElementwiseOperation`.
"""

import math

from bayesnuis.graph.operations.c_functions import NumbaFunction
from bayesnuis.graph.operations.definition import ElementwiseOperation, wrap_scipy_special

_MIN_ASYMPTOTIC_ARGUMENT = 15.0  # from here the series below is accurate to rounding
_BERNOULLI_NUMBERS = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730)  # B₂ to B₁₂


def _compute_polygamma(order: float, x: float, dispatch_flag: int) -> float:
    """Compute ψ^(order)(x), for x > 0, by recurrence and then by the asymptotic series.

    See Abramowitz and Stegun 6.4.11. SciPy's ``cython_special`` has only order 0: it exports
    neither ``polygamma`` nor the Hurwitz zeta function.
    """
    if not x > 0:
        return math.nan
    factorial = math.gamma(order + 1.0)
    # `total` is (−1)ⁿ⁺¹ ψ⁽ⁿ⁾(x), for n = order. Each step from x to x + 1 adds n! / xⁿ⁺¹.
    total = 0.0
    while x < _MIN_ASYMPTOTIC_ARGUMENT:
        total += factorial / x ** (order + 1.0)
        x += 1.0
    # The series: (n − 1)! / xⁿ + n! / (2 xⁿ⁺¹) + Σ Bₖ (n + k − 1)! / (k! xⁿ⁺ᵏ), over even k. For n
    # = 0 its first term is −ln x.
    total += -math.log(x) if order == 0 else factorial / (order * x**order)
    term = factorial / x ** (order + 1.0)
    total += term / 2
    term = term * (order + 1.0) / (2.0 * x)
    k = 2.0
    for bernoulli_number in _BERNOULLI_NUMBERS:
        total += bernoulli_number * term
        term *= (order + k) * (order + k + 1.0) / ((k + 1.0) * (k + 2.0) * x * x)
        k += 2.0
    return total if order % 2 == 1 else -total


OPERATIONS = (
    ElementwiseOperation(
        "gammaln",
        arity=1,
        evaluate=wrap_scipy_special("gammaln"),
        partials=(lambda build, y, x: build("polygamma", 0.0, x),),
        ufunc_name="gammaln",
        pytensor_op="pytensor.scalar.GammaLn",
    ),
    ElementwiseOperation(
        "polygamma",
        arity=2,
        evaluate=wrap_scipy_special("polygamma"),
        partials=(
            lambda build, y, order, x: 0.0,  # the order is an integer
            lambda build, y, order, x: build("polygamma", order + 1.0, x),
        ),
        pytensor_op="pytensor.scalar.PolyGamma",
        c_function=NumbaFunction(_compute_polygamma),
    ),
)
