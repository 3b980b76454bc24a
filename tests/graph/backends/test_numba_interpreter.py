"""The Numba interpreter, compared with NumPy for single points and for batches."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bayesnuis.graph import expression as ex
from bayesnuis.graph import structure
from bayesnuis.graph.backends.program import Program, build_hessian_program
from bayesnuis.graph.operations import ELEMENTWISE_OPERATIONS
from bayesnuis.graph.sparse import SparseMatrix

SPECIAL_VALUES = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 5e-324, 1e-310, 1.7e308]
X, Y = ex.parameters("x"), ex.parameters("y")


def run_program(graph, *columns):
    return Program(graph, ["x", "y"][: len(columns)], {})(np.column_stack(columns))[:, 0]


def test_exp_and_log_are_accurate_to_two_ulp():
    rng = np.random.default_rng(0)
    small_values = rng.normal(size=20_000) * 10 ** rng.uniform(-15, 0, 20_000)
    exponents = np.concatenate(
        [SPECIAL_VALUES, rng.uniform(-750, 712, 50_000), small_values, [709.78, -745.1]]
    )
    with np.errstate(all="ignore"):
        for op, x in (
            ("exp", exponents),
            ("log", np.concatenate([SPECIAL_VALUES, np.exp(exponents)])),
        ):
            actual, expected = (
                run_program(ex.apply_elementwise(op, X), x),
                ELEMENTWISE_OPERATIONS[op].evaluate(x),
            )
            finite_mask = np.isfinite(expected)
            np.testing.assert_array_equal(actual[~finite_mask], expected[~finite_mask])
            np.testing.assert_array_max_ulp(actual[finite_mask], expected[finite_mask], 2)


def test_poisson_is_precise_and_handles_invalid_rates():
    counts = np.array([0, -0.0, 0, 0, 3, 3, 3, 1e-8, 1e11])
    rates = np.array([0, 2, -1, np.inf, 0, -1, np.nan, 2, 1e11 + 1e6])
    small_count_term, large_count_term = (
        1e-8 * np.log(2e8) - 2 + 1e-8,
        -1e11 * (1e-10 / 2 - 1e-15 / 3 + 1e-20 / 4),
    )
    expected = [
        0,
        -2,
        -np.inf,
        -np.inf,
        -np.inf,
        -np.inf,
        -np.inf,
        small_count_term,
        large_count_term,
    ]
    assert run_program(ex.apply_elementwise("poisson", X, Y), counts, rates) == pytest.approx(
        expected, rel=1e-10
    )


def build_random_graph(rng, names):
    """Return a graph with matrices of random sparsity and interpolations of random run length."""
    theta, size = ex.parameters(*names), int(rng.integers(1, 60))
    indices = rng.integers(0, len(names), size)
    indices = np.sort(indices) if rng.random() < 0.7 else indices
    factors = ex.interpolate(theta[indices], rng.uniform(-0.1, 0.1, (size, 8)))
    pattern = SparseMatrix.from_entries(rng.integers(0, 12, size), np.arange(size), 1, (12, size))
    dense = rng.normal(size=(12, len(names))) * (rng.random((12, len(names))) < rng.random())
    shifts = ex.apply_matrix(SparseMatrix.from_dense(dense), theta)
    return ex.multiply_rows(pattern, factors) * ex.exp(0.1 * shifts)


@given(
    seed=st.integers(0, 2**32),
    parameter_count=st.sampled_from([1, 3, 40]),
    batch_size=st.sampled_from([1, 3, 150]),
)
def test_values_and_hessians_match_numpy(seed, parameter_count, batch_size):
    rng, names = np.random.default_rng(seed), [f"p{i}" for i in range(parameter_count)]
    program = build_hessian_program(build_random_graph(rng, names).sum(), names, {}, names)
    points = rng.uniform(-2, 2, (batch_size, parameter_count))
    outputs, hessians = program.evaluate_with_jacobian(points)
    assert outputs == pytest.approx(ex.evaluate([program.output], names, points, {})[0], abs=1e-11)
    assert program.bind_data([])(points[-1]) == pytest.approx(outputs[-1], abs=1e-11)
    step = 1e-7 * rng.normal(size=parameter_count)
    gradient_change = (program(points + step) - program(points - step))[:, 1:] / 2
    assert hessians @ step == pytest.approx(gradient_change, abs=1e-12)


def test_zero_entry_of_dense_matrix_ignores_infinite_input():
    matrix, names = np.ones((20, 20)), [f"p{i}" for i in range(20)]
    matrix[0, 5] = 0
    program = Program(
        ex.apply_matrix(SparseMatrix.from_dense(matrix), ex.parameters(*names)), names, {}
    )
    assert program(np.where(np.arange(20) == 5, np.inf, 1))[0, :2].tolist() == [19, np.inf]


@given(seed=st.integers(0, 2**32))
def test_restricted_and_staged_graphs_preserve_values(seed):
    rng, names = np.random.default_rng(seed), ["a", "b", "c", "d"]
    graph, points = build_random_graph(rng, names), rng.uniform(-2, 2, (3, 4))
    (expected,) = ex.evaluate([graph], names, points, {})
    rows = rng.integers(0, 12, 4)
    restricted = ex.evaluate([structure.restrict_to_elements(graph, rows)], names, points, {})[0]
    assert restricted == pytest.approx(expected[:, rows])
    first_stage, second_stage = structure.split_into_stages([graph], ["b"], "early")
    stored = {"early": ex.evaluate([first_stage], names, points, {})[0]}
    assert ex.evaluate(second_stage, ["b"], points[:, 1:2], stored)[0] == pytest.approx(expected)
