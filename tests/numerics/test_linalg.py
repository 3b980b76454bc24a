"""Scaled inverses and square roots, against closed forms and SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg

from bayesnuis.numerics.linalg import (
    compute_square_roots,
    invert_scaled_hessian,
    pseudo_invert_scaled_hessian,
    scale_to_unit_diagonal,
    transform_eigenvalues,
)

CORRELATION = np.array([[1.0, 0.5, -0.2], [0.5, 1.0, 0.3], [-0.2, 0.3, 1.0]])
UNITS = np.array([1e-12, 1.0, 1e12])
UNIT_PRODUCTS = np.outer(UNITS, UNITS)


def test_scale_to_unit_diagonal_removes_units_and_keeps_signs():
    actual, scales = scale_to_unit_diagonal(-CORRELATION * UNIT_PRODUCTS)

    assert_allclose(actual, -CORRELATION, rtol=1e-14)
    assert_allclose(scales, 1 / UNITS, rtol=1e-14)


def test_scale_to_unit_diagonal_zeroes_masked_and_flat_variables():
    matrix = np.array([[4.0, np.nan, 1.0], [np.nan, np.inf, 1.0], [1.0, 1.0, 0.0]])

    actual, scales = scale_to_unit_diagonal(matrix, np.array([True, False, True]))

    assert_array_equal(actual, np.diag([1.0, 0.0, 0.0]))
    assert_array_equal(scales, [0.5, 0.0, 0.0])


def test_transform_eigenvalues_gives_matrix_exponential():
    actual = transform_eigenvalues(np.array([CORRELATION, -CORRELATION]), np.exp)

    assert_allclose(actual, [linalg.expm(CORRELATION), linalg.expm(-CORRELATION)], atol=1e-13)


@pytest.mark.parametrize("signs", [(1, 1), (1, -1)], ids=["definite", "indefinite"])
def test_invert_scaled_hessian_regularizes_independently_of_units(signs):
    hessians = np.array([sign * CORRELATION * UNIT_PRODUCTS for sign in signs])
    expected = linalg.inv(CORRELATION + 1e-3 * np.eye(3)) / UNIT_PRODUCTS

    actual = invert_scaled_hessian(hessians, 1e-3)

    assert_allclose(actual, [expected, expected], rtol=1e-12)
    assert_array_equal(actual, actual.mT)


def test_invert_scaled_hessian_limits_variance_of_flat_direction():
    flat_direction = np.array([1.0, -1.0])

    actual = invert_scaled_hessian(np.ones((2, 2)), 1e-6)

    assert_allclose(actual @ flat_direction, 1e6 * flat_direction, rtol=1e-8)


def test_invert_scaled_hessian_is_zero_for_variable_without_curvature():
    actual = invert_scaled_hessian(np.array([[4.0, 1.0], [1.0, 0.0]]), 1e-12)

    assert_allclose(actual, np.diag([0.25, 0.0]), rtol=1e-11)


def test_pseudo_inverse_is_exact_for_very_different_units():
    actual = pseudo_invert_scaled_hessian(CORRELATION * UNIT_PRODUCTS, 1e-13)

    assert_allclose(actual, linalg.inv(CORRELATION) / UNIT_PRODUCTS, rtol=1e-12)


def test_pseudo_inverse_ignores_flat_direction():
    assert_allclose(pseudo_invert_scaled_hessian(np.ones((2, 2)), 1e-13), np.full((2, 2), 0.25))


def test_pseudo_inverse_omits_fixed_and_negatively_curved_variables():
    hessians = np.array([CORRELATION, CORRELATION - np.diag([0.0, 0.0, 2.0])])
    free_masks = np.array([[True, True, False], [True, True, True]])
    expected = linalg.block_diag(linalg.inv(CORRELATION[:2, :2]), 0.0)

    actual = pseudo_invert_scaled_hessian(hessians, 1e-13, free_masks)

    assert_allclose(actual, [expected, expected], rtol=1e-13)


def test_square_root_is_scaled_symmetric_root():
    actual = compute_square_roots(CORRELATION * UNIT_PRODUCTS)

    assert_allclose(actual, linalg.sqrtm(CORRELATION) * UNITS, rtol=1e-12)


def test_square_root_reproduces_singular_matrix():
    matrix = np.outer([2.0, 0.0, -3.0], [2.0, 0.0, -3.0])

    root = compute_square_roots(matrix)

    assert_allclose(root.T @ root, matrix, atol=1e-13)
