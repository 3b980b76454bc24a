"""The modified Bessel function I₀(x), and i0e(x) = exp(−|x|) I₀(x).

PyMC's ``VonMises`` and ``Rice`` distributions use the scaled form.

A partial derivative takes ``build``, which applies an operation by name, the result ``y``, and the
operands. See `definition.ElementwiseOperation`.
"""

from bayesnuis.graph.operations.definition import define_scipy_operation

OPERATIONS = (
    define_scipy_operation(
        "i0",
        partials=(lambda build, y, x: build("i1", x),),
        pytensor_op="pytensor.scalar.math.I0",
    ),
    define_scipy_operation(
        "i0e",
        partials=(lambda build, y, x: build("i1e", x) - build("sign", x) * y,),
        pytensor_op="pymc.distributions.dist_math.I0e",
    ),
)
