"""Arithmetic, comparison and rounding. A boolean is 0.0 or 1.0.

In each of ``partials``, ``y`` is the result, ``a`` and ``b`` are the operands, and ``build``
applies an operation by name. See `definition.ElementwiseOperation`.
"""

import numpy as np

from bayesnuis.graph.operations.definition import ElementwiseOperation

OPERATIONS = (
    ElementwiseOperation(
        "add",
        arity=2,
        evaluate=np.add,
        partials=(lambda build, y, a, b: 1.0, lambda build, y, a, b: 1.0),
        ufunc_name="add",
        pytensor_op="pytensor.scalar.Add",
    ),
    ElementwiseOperation(
        "subtract",
        arity=2,
        evaluate=np.subtract,
        partials=(lambda build, y, a, b: 1.0, lambda build, y, a, b: -1.0),
        ufunc_name="subtract",
        pytensor_op="pytensor.scalar.Sub",
    ),
    ElementwiseOperation(
        "multiply",
        arity=2,
        evaluate=np.multiply,
        partials=(lambda build, y, a, b: b, lambda build, y, a, b: a),
        ufunc_name="multiply",
        pytensor_op="pytensor.scalar.Mul",
    ),
    ElementwiseOperation(
        "divide",
        arity=2,
        evaluate=np.divide,
        partials=(lambda build, y, a, b: 1.0 / b, lambda build, y, a, b: -y / b),
        ufunc_name="divide",
        pytensor_op="pytensor.scalar.TrueDiv",
    ),
    # A product that is 0 if either factor is 0, even if the other is NaN or infinite.
    ElementwiseOperation(
        "times",
        arity=2,
        evaluate=lambda a, b: np.where((a == 0) | (b == 0), 0.0, a * b),
        partials=(lambda build, y, a, b: b, lambda build, y, a, b: a),
    ),
    # A ratio that is 0 if the numerator is 0, even if the denominator is 0 or NaN.
    ElementwiseOperation(
        "quotient",
        arity=2,
        evaluate=lambda a, b: np.where(a == 0, 0.0, a / b),
        partials=(lambda build, y, a, b: 1.0 / b, lambda build, y, a, b: build("quotient", -y, b)),
    ),
    ElementwiseOperation(
        "less",
        arity=2,
        evaluate=lambda a, b: np.less(a, b).astype(float),
        partials=(),
        ufunc_name="less",
        pytensor_op="pytensor.scalar.LT",
    ),
    ElementwiseOperation(
        "equal",
        arity=2,
        evaluate=lambda a, b: np.equal(a, b).astype(float),
        partials=(),
        pytensor_op="pytensor.scalar.EQ",
    ),
    ElementwiseOperation(
        "maximum",
        arity=2,
        evaluate=np.maximum,
        partials=(
            lambda build, y, a, b: 1.0 - build("less", a, b),
            lambda build, y, a, b: build("less", a, b),
        ),
        ufunc_name="maximum",
        pytensor_op="pytensor.scalar.Maximum",
    ),
    ElementwiseOperation(
        "minimum",
        arity=2,
        evaluate=np.minimum,
        partials=(
            lambda build, y, a, b: 1.0 - build("less", b, a),
            lambda build, y, a, b: build("less", b, a),
        ),
        ufunc_name="minimum",
        pytensor_op="pytensor.scalar.Minimum",
    ),
    ElementwiseOperation(
        "abs",
        arity=1,
        evaluate=np.abs,
        partials=(lambda build, y, a: build("sign", a),),
        ufunc_name="absolute",
        pytensor_op="pytensor.scalar.Abs",
    ),
    ElementwiseOperation(
        "sign",
        arity=1,
        evaluate=np.sign,
        partials=(),
        ufunc_name="sign",
        pytensor_op="pytensor.scalar.Sign",
    ),
    ElementwiseOperation(
        "floor",
        arity=1,
        evaluate=np.floor,
        partials=(),
        pytensor_op="pytensor.scalar.Floor",
    ),
)
