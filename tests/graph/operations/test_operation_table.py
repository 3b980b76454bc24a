"""Every element-wise operation, in each evaluator and translator that reads its definition."""

import pkgutil

import numpy as np
import pytensor.tensor as pt
import pytest
from scipy import special

from bayesnuis.graph import expression as ex
from bayesnuis.graph import operations
from bayesnuis.graph.backends.program import Program, build_hessian_program
from bayesnuis.graph.operations import ELEMENTWISE_OPERATIONS
from bayesnuis.graph.shaped import ShapedExpr
from bayesnuis.graph.tracing import trace_function
from bayesnuis.pymc_adapter.external_operations import PYTHON_MODE, suppress_warnings_and_compiler
from bayesnuis.pymc_adapter.graph_export import GraphExporter
from bayesnuis.pymc_adapter.graph_import import GraphImporter
from bayesnuis.pymc_adapter.scalar_operations import resolve_scalar_class

NAMES = ("a", "b", "c")
# Distinct values between 0 and 1 are in the domain of every operation, and on no discontinuity.
REGULAR_POINTS = np.array([[0.7, 0.4, 0.2], [0.15, 0.85, 0.6], [0.55, 0.9, 0.95]])
BOUNDARY_POINTS = np.array([[0.0, 0.0, 0.5], [0.0, 0.3, 0.5], [1.0, 1.0, 0.0], [2.0, 2.5, 1.0]])
MAGNITUDES = np.array([1e-300, 1e-45, 1e-9, 0.3, 0.5, 1.0, 2.0, 2.5, 9.7, 30.0, 700.0, 1e11, 1e45])
EXTREME_VALUES = np.concatenate([[0.0, np.inf, -np.inf, np.nan], MAGNITUDES, -MAGNITUDES])

for_each_operation = pytest.mark.parametrize("name", ELEMENTWISE_OPERATIONS)


def build_graph(name):
    """Apply an operation to parameters. The order of polygamma is a constant integer."""
    operands = [ex.parameters(parameter) for parameter in NAMES]
    if name == "polygamma":
        operands[0] = 1.0
    return ex.apply_elementwise(name, *operands[: ELEMENTWISE_OPERATIONS[name].arity])


def evaluate_in_numpy(graph, points):
    return ex.evaluate([graph], NAMES, points, {})[0]


def create_extreme_points(name):
    """Combine extreme values of all operands, within the domain that models use."""
    axes = [EXTREME_VALUES] * ELEMENTWISE_OPERATIONS[name].arity
    if name == "polygamma":
        axes = [np.arange(4.0), MAGNITUDES[1:]]
    elif name == "poisson":
        axes = [[0.0, *MAGNITUDES[1:]], EXTREME_VALUES[np.abs(EXTREME_VALUES) != 1e-300]]
    elif name == "gammaln":
        axes = [np.abs(EXTREME_VALUES)]
    return np.column_stack([values.ravel() for values in np.meshgrid(*axes)])


def test_every_module_is_registered_and_names_are_unique():
    modules = pkgutil.walk_packages(operations.__path__, f"{operations.__name__}.")
    defined_names = [
        operation.name
        for module in modules
        for operation in getattr(pkgutil.resolve_name(module.name), "OPERATIONS", ())
    ]

    assert sorted(defined_names) == sorted(ELEMENTWISE_OPERATIONS)


@for_each_operation
def test_interpreter_matches_numpy_at_extreme_values(name):
    points = create_extreme_points(name)
    names = NAMES[: points.shape[1]]
    graph = ex.apply_elementwise(name, *map(ex.parameters, names))
    (expected,) = ex.evaluate([graph], names, points, {})

    actual = Program(graph, names, {})(points)

    np.testing.assert_allclose(actual, expected, rtol=1e-11, atol=1e-300)


@for_each_operation
@pytest.mark.parametrize("point_count", [1, 200])
def test_interpreter_matches_numpy_on_vectors(name, point_count):
    """The last operand has three elements, and the others broadcast."""
    points = np.random.default_rng(1).uniform(0.1, 4, (point_count, 3))
    operands = [ex.parameters("b"), ex.parameters("a"), ex.parameters(*NAMES) / 4.0]
    if name == "polygamma":
        operands[1] = ex.apply_elementwise("floor", operands[1])
    graph = ex.apply_elementwise(name, *operands[-ELEMENTWISE_OPERATIONS[name].arity :])

    actual = Program(graph, NAMES, {})(points)

    assert actual.shape == (point_count, 3)
    np.testing.assert_allclose(actual, evaluate_in_numpy(graph, points), rtol=1e-11, atol=1e-14)


@for_each_operation
def test_gradient_and_hessian_match_central_differences(name):
    program = build_hessian_program(build_graph(name), NAMES, {})
    step = 1e-5  # gives a truncation error of about 1e-8 at these points
    offsets = step * np.eye(len(NAMES))
    for point in REGULAR_POINTS:
        expected = (program(point + offsets) - program(point - offsets)) / (2 * step)

        outputs, hessians = program.evaluate_with_jacobian(point)

        assert outputs[0, 1:] == pytest.approx(expected[:, 0], rel=1e-6, abs=1e-9)
        assert hessians[0] == pytest.approx(expected[:, 1:], rel=1e-5, abs=1e-6)


@for_each_operation
def test_exported_operation_matches_numpy(name):
    points = np.vstack([REGULAR_POINTS, BOUNDARY_POINTS])
    blocks = dict(zip(NAMES, points.T, strict=True))
    if name == "polygamma":
        blocks["a"] = np.floor(blocks["a"])
    operation = ELEMENTWISE_OPERATIONS[name]
    operand_names = NAMES[: operation.arity]
    graph = ex.apply_elementwise(name, *(ex.input_block(key, len(points)) for key in operand_names))

    with suppress_warnings_and_compiler(), np.errstate(all="ignore"):
        expected = operation.evaluate(*(blocks[key] for key in operand_names))
        actual = GraphExporter(None, (), blocks)(graph).eval(mode=PYTHON_MODE)

    assert actual.dtype == np.float64
    np.testing.assert_allclose(actual, expected, rtol=1e-12)


@for_each_operation
def test_export_and_import_preserve_the_operation(name):
    graph = build_graph(name)
    point = pt.dvector("point")
    importer = GraphImporter({point: ShapedExpr(ex.parameters(*NAMES), (len(NAMES),))})

    with suppress_warnings_and_compiler():
        imported = importer(GraphExporter(point, NAMES, {})(graph)).flat

    imported_ops = {node.op for node in ex.sort_topologically([imported])}
    assert "external" not in imported_ops
    if ELEMENTWISE_OPERATIONS[name].pytensor_op:
        assert name in imported_ops
    actual = evaluate_in_numpy(imported, REGULAR_POINTS)
    np.testing.assert_allclose(actual, evaluate_in_numpy(graph, REGULAR_POINTS), rtol=1e-12)


@pytest.mark.parametrize(
    "name", [name for name, operation in ELEMENTWISE_OPERATIONS.items() if operation.ufunc_name]
)
def test_traced_ufunc_matches_the_ufunc(name):
    operation = ELEMENTWISE_OPERATIONS[name]
    ufunc = getattr(special, operation.ufunc_name, None) or getattr(np, operation.ufunc_name)
    arguments = {key: ex.parameters(key) for key in NAMES[: operation.arity]}
    expected = ufunc(*REGULAR_POINTS.T[: operation.arity]).astype(float)

    graph = trace_function(lambda _, **tracers: ufunc(*tracers.values()), None, arguments)

    assert graph.op == name
    assert evaluate_in_numpy(graph, REGULAR_POINTS)[:, 0] == pytest.approx(expected, rel=1e-14)


@pytest.mark.parametrize("path", ["pytensor.scalar.Missing", "pytensor.scalar.exp"])
def test_path_that_is_not_a_scalar_class_raises(path):
    with pytest.raises(ImportError, match=path):
        resolve_scalar_class(path)
