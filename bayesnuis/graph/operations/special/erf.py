"""The error function, its complement, and the scaled complement erfcx(x) = exp(x²) erfc(x).

A partial derivative takes ``build``, which applies an operation by name, the result ``y``, and the
operands. See `definition.ElementwiseOperation`.
"""

import math

from bayesnuis.graph.operations.definition import (
    ElementwiseOperation,
    define_scipy_operation,
    wrap_scipy_special,
)

_TWO_OVER_SQRT_PI = 2 / math.sqrt(math.pi)

OPERATIONS = (
    ElementwiseOperation(
        "erf",
        arity=1,
        evaluate=wrap_scipy_special("erf"),
        partials=(lambda build, y, x: _TWO_OVER_SQRT_PI * build("exp", -x * x),),
        ufunc_name="erf",
        pytensor_op="pytensor.scalar.Erf",
    ),
    ElementwiseOperation(
        "erfc",
        arity=1,
        evaluate=wrap_scipy_special("erfc"),
        partials=(lambda build, y, x: -_TWO_OVER_SQRT_PI * build("exp", -x * x),),
        ufunc_name="erfc",
        pytensor_op="pytensor.scalar.Erfc",
    ),
    define_scipy_operation(
        "erfcx",
        partials=(lambda build, y, x: 2.0 * x * y - _TWO_OVER_SQRT_PI,),
        pytensor_op="pytensor.scalar.Erfcx",
    ),
)
