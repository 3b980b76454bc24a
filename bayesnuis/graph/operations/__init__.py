"""The element-wise operations of a graph, each defined once by an `ElementwiseOperation`.

The NumPy evaluator, the bytecode assembler, automatic differentiation, tracing and the PyMC adapter
all read `ELEMENTWISE_OPERATIONS`. To add an operation, write a module with a tuple ``OPERATIONS``,
such as `special.erfinv`, and register it in `_MODULES`.
"""

from bayesnuis.graph.operations import arithmetic, elementary, poisson
from bayesnuis.graph.operations.definition import ElementwiseOperation
from bayesnuis.graph.operations.special import (
    bessel_i0,
    bessel_i1,
    bessel_iv,
    betainc,
    erf,
    erfinv,
    gammainc,
    gammaln,
)

_MODULES = (
    arithmetic,
    elementary,
    poisson,
    bessel_i0,
    bessel_i1,
    bessel_iv,
    betainc,
    erf,
    erfinv,
    gammainc,
    gammaln,
)

ELEMENTWISE_OPERATIONS: dict[str, ElementwiseOperation] = {
    operation.name: operation for module in _MODULES for operation in module.OPERATIONS
}
