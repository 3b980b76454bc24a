"""The inverses of the error function and of its complement.

A partial derivative takes ``build``, which applies an operation by name, the result ``y``, and the
operands. See `definition.ElementwiseOperation`.
"""

import math

from bayesnuis.graph.operations.definition import define_scipy_operation

_HALF_SQRT_PI = math.sqrt(math.pi) / 2

OPERATIONS = (
    define_scipy_operation(
        "erfinv",
        partials=(lambda build, y, x: _HALF_SQRT_PI * build("exp", y * y),),
        pytensor_op="pytensor.scalar.math.Erfinv",
    ),
    define_scipy_operation(
        "erfcinv",
        partials=(lambda build, y, x: -_HALF_SQRT_PI * build("exp", y * y),),
        pytensor_op="pytensor.scalar.math.Erfcinv",
    ),
)
