"""Expression graphs: the interpreter against NumPy, derivatives, and graph transformations."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayesnuis.graph import expression as ex
from bayesnuis.graph import structure
from bayesnuis.graph.backends.program import Program, build_hessian_program
from bayesnuis.graph.backends.program_cache import GraphTemplate
from bayesnuis.graph.derivatives import build_gradient, build_tangents
from bayesnuis.graph.sparse import SparseMatrix

NAMES = ("a", "b", "c", "d")
COLUMNS = {"y": slice(1, 4)}
SEEDS = st.integers(0, 2**32 - 1)


def assert_derivatives_match(graph, point, data):
    """Compare the gradient and the Hessian of ``graph.sum()`` with central differences."""
    program = build_hessian_program(graph.sum(), NAMES, COLUMNS, NAMES)
    outputs, hessians = program.evaluate_with_jacobian(point, data)
    steps = 1e-6 * np.eye(4)
    differences = (program(point + steps, data) - program(point - steps, data)) / 2e-6
    tolerance = 1e-7 * (1 + np.abs(outputs).max())
    assert outputs[0, 1:] == pytest.approx(differences[:, 0], rel=1e-5, abs=tolerance)
    assert hessians[0] == pytest.approx(differences[:, 1:], rel=1e-4, abs=tolerance)


def build_random_graph(rng):
    """A smooth graph of every kind of node, with shared parts and repeated parameters."""
    nodes = [ex.parameters(*rng.choice(NAMES, rng.integers(1, 6)).tolist()) for _ in range(3)]
    nodes += [ex.input_block("y", 3), ex.constant(rng.integers(0, 3, 3))]

    def draw_node(size=None):
        node = nodes[rng.integers(len(nodes))]
        return node if size is None else ex.take(node, rng.integers(node.size, size=size))

    def make_positive(node):
        return 0.5 + ex.apply_elementwise("sigmoid", node)

    for _ in range(12):
        x, row_count = draw_node(), int(rng.integers(1, 5))
        pattern = (rng.random((row_count, x.size)) < 0.6).astype(float)
        match rng.integers(9):
            case 0:
                new_node = ex.apply_elementwise(
                    rng.choice(["add", "subtract", "multiply", "times"]), x, draw_node(x.size)
                )
            case 1:
                op = rng.choice(["divide", "quotient", "power", "poisson"])
                new_node = ex.apply_elementwise(
                    op, make_positive(x), make_positive(draw_node(x.size))
                )
            case 2:
                new_node = ex.apply_elementwise(
                    rng.choice(["sin", "tanh", "erf", "softplus", "arctan"]), x
                )
            case 3:
                new_node = ex.concat([x, draw_node(), 1.5])
            case 4:
                new_node = ex.apply_matrix(
                    SparseMatrix.from_dense(pattern * rng.normal(size=pattern.shape)), x
                )
            case 5:
                new_node = ex.multiply_rows(SparseMatrix.from_dense(pattern), make_positive(x))
            case 6:
                new_node = ex.interpolate(
                    1.7 * ex.apply_elementwise("sin", x), rng.normal(0, 0.3, (x.size, 8))
                )
            case 7:
                new_node = ex.scatter_add(x, rng.integers(row_count, size=x.size), row_count)
            case _:
                new_node = x * x * draw_node(1)
        nodes.append(new_node)
    return ex.concat(nodes[-5:])


def draw_case(seed, batch_size=3):
    """Return a generator, a random graph, and ``batch_size`` random points and data rows."""
    rng = np.random.default_rng(seed)
    return (
        rng,
        build_random_graph(rng),
        rng.normal(size=(batch_size, 4)),
        rng.normal(size=(batch_size, 5)),
    )


def evaluate_with_numpy(graph, points, data, **blocks):
    return ex.evaluate([graph], NAMES, points, {"y": data[:, COLUMNS["y"]], **blocks})[0]


def approximate_values(values):
    return pytest.approx(values, rel=1e-9, abs=1e-11)


@settings(max_examples=60)
@given(SEEDS, st.sampled_from([1, 3, 17, 150]))
def test_interpreter_matches_numpy_on_random_graphs(seed, batch_size):
    rng, graph, points, data = draw_case(seed, batch_size)
    program = Program(pickle.loads(pickle.dumps(graph)), NAMES, COLUMNS)
    assert np.allclose(
        program(points, data), evaluate_with_numpy(graph, points, data), rtol=1e-9, atol=1e-11
    )
    rows = rng.integers(batch_size, size=batch_size)
    assert np.allclose(program(points, data, rows), evaluate_with_numpy(graph, points, data[rows]))
    assert program.bind_data(data[0])(points[0]) == approximate_values(
        evaluate_with_numpy(graph, points, data)[0]
    )


@settings(max_examples=60)
@given(SEEDS, st.sampled_from([1, 150]))
def test_graphs_of_equal_structure_share_program_but_not_constants(seed, batch_size):
    rng, graph, points, data = draw_case(seed, batch_size)
    built_programs = []

    def build_and_record(*arguments):
        built_programs.append(build_hessian_program(*arguments))
        return built_programs[-1]

    def build_with_constants(a, b):
        scale = ex.log(ex.constant(a))
        return (ex.apply_elementwise("sin", graph * scale + b) / (ex.constant(a) * 3.3)).sum()

    variants = [build_with_constants(*rng.uniform(3, 9, (2, graph.size))) for _ in range(2)]
    variants.append(variants[0] * ex.parameters("a"))
    programs = [
        GraphTemplate([variant], NAMES, COLUMNS).build_program(build_and_record)
        for variant in variants
    ]
    assert len(built_programs) == 2
    for variant, program in zip(variants, programs, strict=True):
        uncached_outputs = build_hessian_program(variant, NAMES, COLUMNS).evaluate_with_jacobian(
            points, data
        )
        for actual, expected in zip(
            program.evaluate_with_jacobian(points, data), uncached_outputs, strict=True
        ):
            assert np.allclose(actual, expected, rtol=1e-9, atol=1e-11)


@settings(max_examples=60)
@given(SEEDS)
def test_random_graph_derivatives_match_differences_and_forward_mode(seed):
    rng, graph, points, data = draw_case(seed)
    assert_derivatives_match(graph, points[0], data[0])
    direction = rng.normal(size=4)
    forward = evaluate_with_numpy(build_tangents([graph], NAMES, direction)[0], points, data).sum(
        axis=1
    )
    assert forward == approximate_values(
        evaluate_with_numpy(build_gradient(graph, NAMES), points, data) @ direction
    )


@settings(max_examples=60)
@given(SEEDS)
def test_graph_transformations_preserve_values(seed):
    rng, graph, points, data = draw_case(seed)
    expected = evaluate_with_numpy(graph, points, data)
    indices = rng.integers(graph.size, size=3)
    assert evaluate_with_numpy(
        structure.restrict_to_elements(graph, indices), points, data
    ) == approximate_values(expected[:, indices])

    first_stage, (second_stage,) = structure.split_into_stages([graph], ["b", "c"], "stored")
    assert structure.collect_parameter_names([first_stage]) <= {"a", "d"}
    assert structure.collect_parameter_names([second_stage]) <= {"b", "c"}
    assert evaluate_with_numpy(
        second_stage, points, data, stored=evaluate_with_numpy(first_stage, points, data)
    ) == approximate_values(expected)

    (substituted,) = ex.substitute([graph], ["c", "a"], ex.concat([0.25, ex.parameters("d") * 2]))
    points[:, 2], points[:, 0] = 0.25, 2 * points[:, 3]
    assert "c" not in structure.collect_parameter_names([substituted])
    assert evaluate_with_numpy(substituted, points, data) == approximate_values(
        evaluate_with_numpy(graph, points, data)
    )


@given(SEEDS)
def test_dependence_masks_include_every_dependency(seed):
    _, graph, points, data = draw_case(seed)
    masks = structure.compute_dependence_masks(graph, NAMES)
    for i, step in enumerate(np.eye(4)):
        changed_mask = (
            evaluate_with_numpy(graph, points + step, data)
            != evaluate_with_numpy(graph, points, data)
        ).any(axis=0)
        assert all(mask >> i & 1 for mask in masks[changed_mask])


def test_dependence_separates_channels():
    rates = ex.parameters("a", "b", "c") * [1, 1, 0] + ex.parameters("b", "b", "d")
    masks = structure.compute_dependence_masks(rates, NAMES)
    assert masks.tolist() == [0b0011, 0b0010, 0b1000]
    assert sorted(structure.find_coupled_groups(masks)) == [0b0011, 0b1000]


def test_where_ignores_nan_in_unselected_branch():
    a = ex.parameters("a")
    graph = ex.where(ex.apply_elementwise("less", 0.0, a), ex.apply_elementwise("sqrt", a), 3 * a)
    outputs, hessians = build_hessian_program(graph, "a", {}, "a").evaluate_with_jacobian(
        np.array([[-1.0], [4.0]])
    )
    assert outputs.tolist() == [[-3, 3], [2, 0.25]]
    assert hessians.ravel().tolist() == [0, -1 / 32]
