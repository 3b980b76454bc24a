"""Quadrature rules and interpolation matrices, against closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bayesnuis.numerics.integrate.rules import (
    build_chebyshev_basis,
    build_chebyshev_integration_matrix,
    build_chebyshev_interpolation_matrices,
    build_chebyshev_interpolation_matrix,
    build_gauss_legendre_rule,
    build_gauss_lobatto_rule,
    build_legendre_coefficient_matrix,
    build_local_lagrange_matrix,
)

TARGETS = np.linspace(0, 1, 41)


@pytest.mark.parametrize("node_count", [3, 7, 8])
@pytest.mark.parametrize(("lower", "upper"), [(-1.0, 1.0), (0.0, 1.0), (0.5, 3.0)])
@pytest.mark.parametrize(
    ("build_rule", "fixed_node_count"),
    [(build_gauss_legendre_rule, 0), (build_gauss_lobatto_rule, 2)],
)
def test_gauss_rule_integrates_polynomials_exactly(
    build_rule, fixed_node_count, lower, upper, node_count
):
    powers = np.arange(2 * node_count - fixed_node_count)
    expected = (upper ** (powers + 1) - lower ** (powers + 1)) / (powers + 1)

    nodes, weights = build_rule(node_count, lower=lower, upper=upper)

    assert_allclose(weights @ nodes[:, None] ** powers, expected, rtol=1e-13, atol=1e-14)


def test_three_point_lobatto_rule_is_simpsons_rule():
    nodes, weights = build_gauss_lobatto_rule(3, lower=0.0)

    assert_allclose(nodes, [0, 0.5, 1])
    assert_allclose(weights, [1 / 6, 4 / 6, 1 / 6])


def test_legendre_coefficient_matrix_recovers_a_legendre_series():
    expected = np.random.default_rng(0).normal(size=8)
    nodes, _ = build_gauss_legendre_rule(8)

    actual = build_legendre_coefficient_matrix(8) @ np.polynomial.legendre.legval(nodes, expected)

    assert_allclose(actual, expected, atol=1e-13)


def test_local_lagrange_matrix_reproduces_a_cubic_from_four_nodes():
    nodes = np.linspace(0, 1, 11) ** 2

    matrix = build_local_lagrange_matrix(nodes, TARGETS, 4)

    assert_allclose(nodes**3 @ matrix, TARGETS**3, atol=1e-14)
    assert np.count_nonzero(matrix, axis=0).max() == 4


def test_chebyshev_points_are_the_extrema_on_the_unit_interval():
    actual, _ = build_chebyshev_basis(4)

    assert_allclose(actual, [0, (2 - 2**0.5) / 4, 0.5, (2 + 2**0.5) / 4, 1], atol=1e-15)


@pytest.mark.parametrize("degree", [3, 12, 24])
def test_coefficient_matrix_recovers_a_chebyshev_series(degree):
    expected = np.random.default_rng(0).normal(size=degree + 1)
    points, coefficient_matrix = build_chebyshev_basis(degree)

    actual = np.polynomial.chebyshev.chebval(2 * points - 1, expected) @ coefficient_matrix

    assert_allclose(actual, expected, atol=1e-12)


def test_interpolation_matrix_reproduces_an_analytic_function():
    points, _ = build_chebyshev_basis(16)

    actual = np.exp(points) @ build_chebyshev_interpolation_matrix(16, TARGETS)

    assert_allclose(actual, np.exp(TARGETS), rtol=1e-13)


def test_interpolation_matrices_are_polynomial_and_piecewise_linear():
    points, _ = build_chebyshev_basis(5)

    polynomial_matrix, linear_matrix = build_chebyshev_interpolation_matrices(5, TARGETS)

    assert_allclose(points**5 @ polynomial_matrix, TARGETS**5, atol=1e-14)
    assert_allclose(points**5 @ linear_matrix, np.interp(TARGETS, points, points**5), atol=1e-14)


def test_integration_matrix_gives_the_antiderivative():
    points, _ = build_chebyshev_basis(16)

    actual = np.cos(3 * points) @ build_chebyshev_integration_matrix(16, TARGETS)

    assert_allclose(actual, np.sin(3 * TARGETS) / 3, atol=1e-13)
