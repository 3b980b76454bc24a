"""Powers, exponentials, logarithms and trigonometric functions.

In each of ``partials``, ``y`` is the result, ``a`` and ``b`` are the operands, and ``build``
applies an operation by name. See `definition.ElementwiseOperation`.
"""

import numpy as np

from bayesnuis.graph.operations.definition import ElementwiseOperation, Node, NodeBuilder


def _differentiate_power(build: NodeBuilder, power: Node, base: Node, exponent: Node) -> Node:
    """Build the derivative of ``power = base ** exponent`` with respect to ``base``.

    For an exponent between 1 and 2 the second derivative at a base of 0 is infinite. The form
    used there makes it 0 instead, which is its value beyond an endpoint such as that of
    max(E₀ − E, 0)^1.5, where a fit can converge.
    """
    regular_form = build("times", exponent, base ** (exponent - 1.0))
    singular_form = exponent * build("quotient", power, base)
    is_singular = build("less", 1.0, exponent) * build("less", exponent, 2.0)
    singular_term = build("times", is_singular, singular_form)
    return singular_term + build("times", 1.0 - is_singular, regular_form)


OPERATIONS = (
    ElementwiseOperation(
        "power",
        arity=2,
        evaluate=np.power,
        partials=(_differentiate_power, lambda build, y, a, b: build("times", y, build("log", a))),
        ufunc_name="power",
        pytensor_op="pytensor.scalar.Pow",
    ),
    ElementwiseOperation(
        "sqrt",
        arity=1,
        evaluate=np.sqrt,
        partials=(lambda build, y, a: 0.5 / y,),
        ufunc_name="sqrt",
        pytensor_op="pytensor.scalar.Sqrt",
    ),
    ElementwiseOperation(
        "exp",
        arity=1,
        evaluate=np.exp,
        partials=(lambda build, y, a: y,),
        ufunc_name="exp",
        pytensor_op="pytensor.scalar.Exp",
    ),
    ElementwiseOperation(
        "expm1",
        arity=1,
        evaluate=np.expm1,
        partials=(lambda build, y, a: y + 1.0,),
        ufunc_name="expm1",
        pytensor_op="pytensor.scalar.Expm1",
    ),
    ElementwiseOperation(
        "log",
        arity=1,
        evaluate=np.log,
        partials=(lambda build, y, a: 1.0 / a,),
        ufunc_name="log",
        pytensor_op="pytensor.scalar.Log",
    ),
    ElementwiseOperation(
        "log1p",
        arity=1,
        evaluate=np.log1p,
        partials=(lambda build, y, a: 1.0 / (1.0 + a),),
        ufunc_name="log1p",
        pytensor_op="pytensor.scalar.Log1p",
    ),
    ElementwiseOperation(
        "sigmoid",
        arity=1,
        evaluate=lambda a: np.exp(-np.logaddexp(0.0, -a)),
        partials=(lambda build, y, a: y * build("sigmoid", -a),),
        ufunc_name="expit",
        pytensor_op="pytensor.scalar.Sigmoid",
    ),
    ElementwiseOperation(
        "softplus",
        arity=1,
        evaluate=lambda a: np.logaddexp(0.0, a),
        partials=(lambda build, y, a: build("sigmoid", a),),
        pytensor_op="pytensor.scalar.Softplus",
    ),
    ElementwiseOperation(
        "sin",
        arity=1,
        evaluate=np.sin,
        partials=(lambda build, y, a: build("cos", a),),
        ufunc_name="sin",
        pytensor_op="pytensor.scalar.Sin",
    ),
    ElementwiseOperation(
        "cos",
        arity=1,
        evaluate=np.cos,
        partials=(lambda build, y, a: -build("sin", a),),
        ufunc_name="cos",
        pytensor_op="pytensor.scalar.Cos",
    ),
    ElementwiseOperation(
        "arctan",
        arity=1,
        evaluate=np.arctan,
        partials=(lambda build, y, a: 1.0 / (1.0 + a * a),),
        ufunc_name="arctan",
        pytensor_op="pytensor.scalar.ArcTan",
    ),
    ElementwiseOperation(
        "tanh",
        arity=1,
        evaluate=np.tanh,
        partials=(lambda build, y, a: 1.0 - y * y,),
        ufunc_name="tanh",
        pytensor_op="pytensor.scalar.Tanh",
    ),
)
