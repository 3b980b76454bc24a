"""Each supported PyTensor operation is translated to operations of the compiled kernel.

An operation that is not matched is wrapped as an external operation. Its results are still
correct, so only these tests detect that a change in PyTensor has selected the slow path.
"""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.distributions import dist_math
from pytensor.assumptions.specify import assume
from pytensor.compile.ops import deep_copy_op, view_op
from pytensor.graph.traversal import ancestors
from pytensor.printing import Print
from pytensor.raise_op import Assert
from pytensor.tensor.basic import TensorFromScalar
from pytensor.tensor.blas import BatchedDot
from pytensor.tensor.shape import Shape_i

from bayesnuis.graph import expression as ex
from bayesnuis.graph.shaped import ShapedExpr
from bayesnuis.pymc_adapter.external_operations import suppress_warnings_and_compiler
from bayesnuis.pymc_adapter.graph_import import IDENTITY_OPS, SELECTION_OPS, GraphImporter
from bayesnuis.pymc_adapter.scalar_operations import SCALAR_BUILDERS
from bayesnuis.pymc_adapter.tensor_operations import TENSOR_TRANSLATORS, get_op_class

PARAMETER_NAMES = [f"x[{index}]" for index in range(4)]

# Functions of pytensor.tensor, by the types of their operands.
UNARY_FUNCTIONS = [
    *("abs", "sign", "neg", "reciprocal", "sqr", "sqrt", "identity", "isnan", "isinf"),
    *("floor", "ceil", "trunc", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
    *("log1mexp", "sigmoid", "softplus", "deg2rad", "rad2deg", "sin", "cos", "tan", "arcsin"),
    *("arccos", "arctan", "sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh", "erf"),
    *("erfc", "erfcx", "gammaln", "psi", "tri_gamma", "sum", "prod", "max", "min", "all", "any"),
    *("cumsum", "cumprod", "logsumexp", "erfinv", "erfcinv", "i0", "i1"),
]
BINARY_FUNCTIONS = [
    *("add", "sub", "mul", "true_div", "int_div", "mod", "pow", "maximum", "minimum", "arctan2"),
    *("lt", "le", "gt", "ge", "eq", "neq", "second", "logaddexp", "dot", "searchsorted"),
    *("gammainc", "gammaincc", "ive"),
]
LOGICAL_FUNCTIONS = ["and_", "or_", "xor"]

# Each case maps a vector of four parameters to a PyTensor graph.
CASES = {
    **{name: lambda x, name=name: getattr(pt, name)(x) for name in UNARY_FUNCTIONS},
    **{name: lambda x, name=name: getattr(pt, name)(x, x[::-1]) for name in BINARY_FUNCTIONS},
    **{name: lambda x, name=name: getattr(pt, name)(x > 0, x < 1) for name in LOGICAL_FUNCTIONS},
    "invert": lambda x: ~(x > 0),
    "cast": lambda x: x.astype("int64"),
    "switch": lambda x: pt.switch(x > 0, x, -x),
    "ifelse": lambda x: pytensor.ifelse(x[0] > 0, x, -x),
    "clip": lambda x: pt.clip(x, 0.0, 1.0),
    "betainc": lambda x: pt.betainc(x, x, x),
    "i0e": dist_math.i0e,
    "i1e": dist_math.i1e,
    "polygamma": lambda x: pt.polygamma(2, x),
    "softmax": lambda x: pt.special.softmax(x, axis=-1),
    "log_softmax": lambda x: pt.special.log_softmax(x, axis=-1),
    "shape": lambda x: x * x.shape[0] * Shape_i(0)(x),
    "specify_shape": lambda x: pt.specify_shape(x, (4,)),
    "assume": lambda x: assume(pt.outer(x, x), symmetric=True),
    "assert": lambda x: Assert()(x, x[0] > 0),
    "print": lambda x: Print()(x),
    "copy": lambda x: view_op(deep_copy_op(x)),
    "scalar_conversion": lambda x: TensorFromScalar()(pt.scalar_from_tensor(x[0])),
    "stack": lambda x: pt.stack([x[1], x[0]]),
    "concatenate": lambda x: pt.concatenate([x, x]),
    "split": lambda x: pt.split(x, [1, 3], n_splits=2)[1],
    "broadcast_to": lambda x: pt.broadcast_to(x, (3, 4)),
    "repeat": lambda x: pt.repeat(x, np.array([1, 0, 2, 3])),
    "diagonal": lambda x: pt.diagonal(x.reshape((2, 2))),
    "constant_indices": lambda x: x[[0, 0, 3]],
    "symbolic_index": lambda x: x[x[0].astype("int64")],
    "symbolic_indices": lambda x: x[x.astype("int64")],
    "set_slice": lambda x: x[:2].set(x[2:]),
    "increment_indices": lambda x: x[[0, 0]].inc(x[2:]),
    "matmul": lambda x: x.reshape((2, 1, 2)) @ x.reshape((2, 2, 1)),
    "batched_dot": lambda x: BatchedDot()(x.reshape((2, 1, 2)), x.reshape((2, 2, 1))),
    "cholesky": lambda x: pt.linalg.cholesky(x.reshape((2, 2))),
    "solve": lambda x: pt.linalg.solve(np.array([[2.0, 1.0], [0.5, 3.0]]), x[:2]),
    "solve_triangular": lambda x: pt.linalg.solve_triangular(x.reshape((2, 2)), x[:2]),
    "interpolated_logp": lambda x: pm.logp(
        pm.Interpolated.dist(np.array([0.0, 1.0, 2.0]), np.array([1.0, 2.0, 1.0])), x
    ),
}


def has_external_operation(build_graph):
    x = pt.dvector("x")
    parameters = ShapedExpr(ex.parameters(*PARAMETER_NAMES), (len(PARAMETER_NAMES),))
    with suppress_warnings_and_compiler():
        translated = GraphImporter({x: parameters})(build_graph(x))
    return any(node.op == "external" for node in ex.sort_topologically([translated.flat]))


@pytest.mark.parametrize("case_name", CASES)
def test_supported_operation_is_native(case_name):
    assert not has_external_operation(CASES[case_name])


def test_unsupported_operation_is_external():
    assert has_external_operation(pt.j0)


def test_operation_that_changes_the_gradient_is_not_an_identity():
    assert has_external_operation(pytensor.gradient.zero_grad)


def test_cases_use_every_supported_operation_class():
    """A class that no case produces is either untested or no longer used by PyTensor."""
    with suppress_warnings_and_compiler():
        graphs = [build_graph(pt.dvector("x")) for build_graph in CASES.values()]
    used_classes = {get_op_class(variable) for variable in ancestors(graphs)}
    supported_classes = {*SCALAR_BUILDERS, *TENSOR_TRANSLATORS, *IDENTITY_OPS, *SELECTION_OPS}

    assert supported_classes - used_classes == set()
