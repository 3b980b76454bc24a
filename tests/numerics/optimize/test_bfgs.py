"""The batched BFGS maximizer and its initial covariance, against closed forms and SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

from bayesnuis.numerics.optimize.bfgs import estimate_covariance, maximize_bfgs

PRECISION = np.array([[2.0, 0.8, -0.3], [0.8, 1.0, 0.2], [-0.3, 0.2, 0.5]])
UNBOUNDED = np.full(3, np.inf)
NONE_FIXED = np.zeros(3, dtype=bool)
# A tolerance on the value allows about its square root in the point.
TOLERANCE = 1e-12
POINT_TOLERANCE = 2e-5


def make_quadratic(centers, precision=PRECISION):
    """Make the objective −½ (x − c)ᵀ P (x − c), with one center c for each row."""

    def evaluate(points, rows):
        deviations = points - centers[rows]
        gradients = -deviations @ precision
        return np.column_stack([0.5 * (deviations * gradients).sum(axis=1), gradients])

    return evaluate


def test_covariance_is_the_inverse_of_the_negated_hessian_in_any_units():
    units = np.array([1e-9, 1.0, 1e9])
    expected = np.linalg.inv(PRECISION) * np.outer(units, units)

    actual = estimate_covariance(-PRECISION / np.outer(units, units), NONE_FIXED)

    # The regularization is 1e-7, and is amplified by the correlations.
    assert_allclose(actual, expected, rtol=1e-5)


def test_covariance_is_zero_for_a_fixed_variable():
    expected = np.zeros((3, 3))
    expected[:2, :2] = np.linalg.inv(PRECISION[:2, :2])

    actual = estimate_covariance(-PRECISION, np.array([False, False, True]))

    assert_allclose(actual, expected, rtol=1e-5)


def test_covariance_of_an_indefinite_hessian_uses_absolute_eigenvalues():
    actual = estimate_covariance(np.diag([-4.0, 2.0, -1.0]), NONE_FIXED)

    assert_allclose(actual, np.diag([0.25, 0.5, 1.0]), rtol=1e-5)


@pytest.mark.parametrize("hessian", [[[-1.0, np.nan], [np.nan, -1.0]], [[0.0, 1.0], [1.0, -1.0]]])
def test_covariance_is_none_for_an_unusable_hessian(hessian):
    assert estimate_covariance(np.array(hessian), np.zeros(2, dtype=bool)) is None


def test_bfgs_with_bounds_matches_bounded_least_squares():
    centers = np.random.default_rng(1).normal(scale=2, size=(30, 3))
    factor = np.linalg.cholesky(PRECISION).T
    expected = [optimize.lsq_linear(factor, factor @ c, (-1, 1), "bvls").x for c in centers]

    bounds = np.full(3, -1.0), np.full(3, 1.0)
    actual = maximize_bfgs(
        make_quadratic(centers), np.zeros((30, 3)), *bounds, np.eye(3), TOLERANCE
    )

    assert actual.converged.all()
    assert_allclose(actual.point, expected, atol=POINT_TOLERANCE)


def test_bfgs_does_not_move_a_variable_with_zero_variance():
    # The others have the conditional mean of a normal distribution.
    full_covariance = np.linalg.inv(PRECISION)
    expected = full_covariance[0] / full_covariance[0, 0]
    covariance = estimate_covariance(-PRECISION, np.array([True, False, False]))

    objective = make_quadratic(np.zeros((1, 3)))
    actual = maximize_bfgs(objective, np.ones((1, 3)), -UNBOUNDED, UNBOUNDED, covariance, TOLERANCE)

    assert actual.point[0, 0] == 1
    assert_allclose(actual.point[0], expected, atol=POINT_TOLERANCE)


def test_bfgs_passes_batch_row_indices_to_the_objective_in_every_chunk():
    # With 130 variables, a chunk has 32 rows.
    centers = np.random.default_rng(2).normal(size=(70, 130))
    bounds = np.full(130, -np.inf), np.full(130, np.inf)

    objective = make_quadratic(centers, np.eye(130))
    actual = maximize_bfgs(objective, np.zeros_like(centers), *bounds, np.eye(130), TOLERANCE)

    assert_allclose(actual.point, centers, atol=POINT_TOLERANCE)


def test_bfgs_fits_poisson_rates_that_include_an_empty_bin():
    counts = np.array([0.0, 4.0, 30.0])
    start = np.full((1, 3), 10.0)

    def evaluate(points, rows):
        with np.errstate(all="ignore"):
            values = np.log(points[:, 1:]) @ counts[1:] - points.sum(axis=1)
            return np.column_stack([values, np.where(counts > 0, counts / points, 0) - 1])

    # The empty bin has no curvature, so its scale must come from the gradient.
    covariance = estimate_covariance(np.diag(-counts / start[0] ** 2), NONE_FIXED)
    actual = maximize_bfgs(evaluate, start, np.zeros(3), UNBOUNDED, covariance, TOLERANCE)

    assert actual.converged.all()
    assert_allclose(actual.point[0], counts, rtol=POINT_TOLERANCE)


def test_bfgs_reports_an_invalid_start_without_affecting_other_rows():
    objective = make_quadratic(np.array([[np.nan, 0, 0], [1.0, 2.0, 3.0]]))

    actual = maximize_bfgs(objective, np.zeros((2, 3)), -UNBOUNDED, UNBOUNDED, np.eye(3), TOLERANCE)

    assert_array_equal(actual.converged, [False, True])
    assert actual.value == pytest.approx([-np.inf, 0], abs=1e-10)
