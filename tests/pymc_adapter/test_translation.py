"""Imported PyTensor graphs: values against PyTensor, derivatives against finite differences."""

import pickle

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile import ops

from bayesnuis.graph import expression as ex
from bayesnuis.graph.backends.program import build_hessian_program
from bayesnuis.graph.shaped import ShapedExpr
from bayesnuis.pymc_adapter.external_operations import PYTHON_MODE, suppress_warnings_and_compiler
from bayesnuis.pymc_adapter.graph_import import GraphImporter

NAMES = [f"x[{i}]" for i in range(6)]
POINTS = np.random.default_rng(1).uniform(0.1, 0.9, (3, 6))
MATRIX = np.arange(12.0).reshape(2, 6) - 3


def build_positive_definite_matrix(x):
    return x[:4].reshape((2, 2)) @ x[:4].reshape((2, 2)).T + np.eye(2)


def build_scan_graph(x):
    steps = pytensor.scan(lambda a, s: a * s + 1, x, pt.ones(()), return_updates=False)
    return steps[-2:]


def build_python_op_graph(x):
    """Return the output of a wrapped Python function, which has no gradient."""
    wrap = getattr(ops, "wrap_py", None) or ops.as_op
    return wrap([pt.dvector], [pt.dvector])(lambda v: np.sin(v) * v[::-1])(x[:2])


NATIVE_CASES = {
    "arithmetic": lambda x: (x + 2) * x / (3 - x) - x**2.5 + 2**x + pt.reciprocal(x) + pt.sqr(x),
    "logs": lambda x: pt.log2(x) + pt.log10(x) + pt.exp2(x) + pt.log1p(x) + pt.log1mexp(-x),
    "circular": lambda x: (
        pt.tan(x) + pt.arcsin(x) * pt.arccos(-x) + pt.arctan2(x - 0.5, x[::-1] - 0.5)
    ),
    "hyperbolic": lambda x: (
        pt.sinh(x) * pt.cosh(x) + pt.arcsinh(x - 0.5) * pt.arctanh(x) + pt.arccosh(1 + x)
    ),
    "special": lambda x: pt.gammaln(x) + pt.psi(x) + pt.erf(x) * pt.erfcx(x) + pt.softplus(x),
    "steps": lambda x: x * pt.ceil(5 * x) + (7 * x) % 2 + (7 * x) // 2 + (5 * x).astype("int64"),
    "switch": lambda x: pt.switch((x > 0.5) & ~(x >= 0.8), pt.log(x - 0.5), pt.clip(x, 0.2, 0.85)),
    "ifelse": lambda x: pytensor.ifelse(x[0] > 0.5, x**2, -x),
    "broadcast": lambda x: x[:2, None] * x[None, 2:5] + pt.ones((4, 1, 1)) * x.shape[0],
    "indexing": lambda x: x.reshape((2, 3)).T[[0, 2, 2], ::-1] * x[np.arange(6) > 3],
    "joining": lambda x: pt.concatenate([x[:2], pt.stack([x[3], 2.0]), pt.tile(x[4:], 2)]) ** 2,
    "repeat": lambda x: pt.repeat(x[:2], 3) * pt.roll(x, 2),
    "diagonal": lambda x: pt.diag(pt.diag(x) @ pt.outer(x, x)),
    "set": lambda x: pt.set_subtensor(pt.set_subtensor(x[1:5:2], x[0] ** 2)[[0, 5]], 3.0),
    "inc": lambda x: pt.inc_subtensor(x[[0, 0, 3]], x[3:] ** 2),
    "inc matrix": lambda x: pt.inc_subtensor(x.reshape((2, 3))[:, [0, 0]], x[:2] ** 2),
    "reductions": lambda x: (
        x.reshape((2, 3)).prod(1) + x.reshape((3, 2)).max(0) + x.min() + x.std()
    ),
    "running": lambda x: pt.cumsum(x) * pt.cumprod(x.reshape((2, 3)), axis=1).ravel(),
    "dots": lambda x: (MATRIX @ x) * (x @ MATRIX.T) + x @ x,
    "batched dots": lambda x: x.reshape((3, 1, 2)) @ x.reshape((3, 2, 1)),
    "einsum": lambda x: pt.einsum("ij,kj->ik", x.reshape((2, 3)), x.reshape((2, 3))),
    "softmax": lambda x: pt.special.softmax(x.reshape((2, 3)), axis=-1),
    "logsumexp": lambda x: pt.logsumexp(x.reshape((2, 3)), axis=0) + pt.logaddexp(x[0], x[3:]),
    "cholesky": lambda x: pt.linalg.cholesky(pt.outer(x, x) + np.eye(6), lower=False),
    "lower": lambda x: pt.linalg.solve_triangular(
        build_positive_definite_matrix(x), x.reshape((3, 2)), lower=True, b_ndim=1
    ),
    "upper": lambda x: pt.linalg.solve_triangular(
        build_positive_definite_matrix(x), x.reshape((2, 3)), lower=False
    ),
    "known matrix": lambda x: pt.linalg.solve(MATRIX[:, :2], x[:2]),
    "interp": lambda x: pt.interp(x[2:], np.array([0.2, 0.5, 0.8]), x[:3] ** 2),
}
EXTERNAL_CASES = {
    "bessel": lambda x: pt.j0(x) * x,
    "solve": lambda x: pt.linalg.solve(build_positive_definite_matrix(x), x[4:]),
    "sort": lambda x: pt.sort(x) * x[pt.argmax(x)],
    "scan": build_scan_graph,
    "no gradient": build_python_op_graph,
}


def import_graph(build_graph):
    """Return the imported expression of ``build_graph``, and its compiled PyTensor function."""
    x = pt.dvector("x")
    with suppress_warnings_and_compiler():
        graph = build_graph(x)
        imported = GraphImporter({x: ShapedExpr(ex.parameters(*NAMES), (6,))})(graph)
        return imported, pytensor.function([x], graph, mode=PYTHON_MODE)


@pytest.mark.parametrize("name", [*NATIVE_CASES, *EXTERNAL_CASES])
def test_imported_graph_has_correct_values_and_derivatives(name):
    imported, pytensor_function = import_graph({**NATIVE_CASES, **EXTERNAL_CASES}[name])
    assert any(node.op == "external" for node in ex.sort_topologically([imported.flat])) == (
        name in EXTERNAL_CASES
    )
    (values,) = ex.evaluate([pickle.loads(pickle.dumps(imported.flat))], NAMES, POINTS, {})
    with suppress_warnings_and_compiler():
        expected = np.array([pytensor_function(point) for point in POINTS])
    assert imported.shape == expected.shape[1:]
    assert values == pytest.approx(expected.reshape(3, -1), rel=1e-12)

    program = build_hessian_program((imported.flat * imported.flat).sum(), NAMES, {}, NAMES)
    outputs, hessians = program.evaluate_with_jacobian(POINTS[0])
    steps = 1e-5 * np.eye(6)
    differences = (program(POINTS[0] + steps) - program(POINTS[0] - steps)) / 2e-5
    assert outputs[0, 1:] == pytest.approx(differences[:, 0], rel=1e-5, abs=1e-6)
    assert hessians[0] == pytest.approx(differences[:, 1:], rel=1e-5, abs=1e-5)


def test_log_sum_exp_does_not_underflow():
    imported, _ = import_graph(lambda x: pt.logsumexp(x - 5000.0))
    expected = np.log(np.exp(POINTS).sum(axis=1)) - 5000
    assert ex.evaluate([imported.flat], NAMES, POINTS, {})[0][:, 0] == pytest.approx(
        expected, rel=1e-14
    )


def test_invalid_row_of_external_operation_does_not_affect_other_rows():
    imported, _ = import_graph(lambda x: pt.linalg.cholesky(x[0] * np.eye(60))[0, 0])
    points = np.array([[4.0] * 6, [-1.0] * 6, [9.0] * 6])
    values = ex.evaluate([imported.flat], NAMES, points, {})[0][:, 0]
    assert values == pytest.approx([2, np.nan, 3], nan_ok=True)
