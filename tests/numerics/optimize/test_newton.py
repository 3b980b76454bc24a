"""The batched Newton maximizer, against closed forms and SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

from bayesnuis.numerics.optimize.newton import Maxima, maximize_newton

PRECISION = np.array([[2.0, 0.8, -0.3], [0.8, 1.0, 0.2], [-0.3, 0.2, 0.5]])
UNBOUNDED = np.full(3, np.inf)
NONE_FIXED = np.zeros(3, dtype=bool)


def make_quadratic(centers, precision=PRECISION):
    """Make the objective −½ (x − c)ᵀ P (x − c), with one center c for each row."""

    def evaluate(points, rows):
        deviations = points - centers[rows]
        gradients = -deviations @ precision
        values = 0.5 * (deviations * gradients).sum(axis=1)
        return np.column_stack([values, gradients]), np.tile(-precision, (len(rows), 1, 1))

    return evaluate


def make_scalar_objective(compute_derivatives):
    """Make an objective of one variable from a function that returns (f, f′, f″)."""

    def evaluate(points, rows):
        with np.errstate(all="ignore"):
            values, first, second = compute_derivatives(points[:, 0])
        return np.column_stack([values, first]), second[:, None, None]

    return evaluate


def maximize_scalar(objective, starts, lower=-np.inf, upper=np.inf, step_limit=None):
    bounds = np.array([lower]), np.array([upper])
    return maximize_newton(
        objective, np.array(starts)[:, None], *bounds, np.array([False]), max_step=step_limit
    )


def test_newton_finds_the_center_of_each_quadratic():
    centers = np.random.default_rng(0).normal(size=(20, 3))

    actual = maximize_newton(
        make_quadratic(centers), np.zeros((20, 3)), -UNBOUNDED, UNBOUNDED, NONE_FIXED
    )

    assert actual.converged.all()
    assert_allclose(actual.point, centers, atol=1e-12)
    assert_allclose(actual.value, 0, atol=1e-20)


def test_newton_with_bounds_matches_bounded_least_squares():
    centers = np.random.default_rng(1).normal(scale=2, size=(30, 3))
    factor = np.linalg.cholesky(PRECISION).T
    expected = [optimize.lsq_linear(factor, factor @ c, (-1, 1), "bvls").x for c in centers]

    bounds = np.full(3, -1.0), np.full(3, 1.0)
    actual = maximize_newton(make_quadratic(centers), np.zeros((30, 3)), *bounds, NONE_FIXED)

    assert actual.converged.all()
    assert_allclose(actual.point, expected, atol=1e-9)


def test_newton_applies_a_separate_fixed_mask_to_each_row():
    # Row i fixes variable i at 1. The others have the conditional mean of a normal distribution.
    covariance = np.linalg.inv(PRECISION)
    expected = covariance / np.diag(covariance)[:, None]

    objective = make_quadratic(np.zeros((3, 3)))
    actual = maximize_newton(
        objective, np.ones((3, 3)), -UNBOUNDED, UNBOUNDED, np.eye(3, dtype=bool)
    )

    assert_array_equal(np.diag(actual.point), 1)
    assert_allclose(actual.point, expected, atol=1e-12)


@pytest.mark.parametrize("unit", [1e-20, 1.0, 1e20])
def test_newton_follows_the_rosenbrock_ridge_in_any_unit(unit):
    def evaluate(points, rows):
        scaled = points / unit
        values = [[-optimize.rosen(x), *(-optimize.rosen_der(x) / unit)] for x in scaled]
        return np.array(values), np.array([-optimize.rosen_hess(x) / unit**2 for x in scaled])

    starts = unit * np.array([[-1.2, 1.0, 1.0], [0.0, 1.0, 0.0], [3.0, 3.0, 3.0]])

    actual = maximize_newton(evaluate, starts, -UNBOUNDED, UNBOUNDED, NONE_FIXED)

    assert actual.converged.all()
    # A tolerance of 1e-10 on the value allows about its square root in the point.
    assert_allclose(actual.point / unit, 1, atol=1e-4)


def test_newton_backtracks_from_a_nonfinite_value():
    # The first step from 50 ends at a negative rate, where the Poisson log-likelihood is NaN.
    objective = make_scalar_objective(lambda x: (3 * np.log(x) - x, 3 / x - 1, -3 / x**2))

    actual = maximize_scalar(objective, [50.0])

    assert actual.converged.all()
    assert_allclose(actual.point, 3, rtol=1e-5)


def test_newton_reports_an_invalid_start_without_affecting_other_rows():
    objective = make_scalar_objective(lambda x: (3 * np.log(x) - x, 3 / x - 1, -3 / x**2))

    actual = maximize_scalar(objective, [-1.0, 1.0])

    assert actual.converged.tolist() == [False, True]
    assert actual.value == pytest.approx([-np.inf, 3 * np.log(3) - 3])


def test_newton_ascends_from_a_point_of_positive_curvature():
    objective = make_scalar_objective(lambda x: (np.cos(x), -np.sin(x), -np.cos(x)))

    actual = maximize_scalar(objective, [2.5, -3.0])

    assert actual.converged.all()
    assert_allclose(actual.value, 1, atol=1e-9)


def test_newton_stops_exactly_at_the_bound_of_a_linear_objective():
    objective = make_scalar_objective(lambda x: (-x, -np.ones_like(x), np.zeros_like(x)))

    actual = maximize_scalar(objective, [5.0], lower=0.1)

    assert actual.converged.all()
    assert actual.point.item() == 0.1


def test_newton_limits_the_length_of_each_step():
    trial_values = []

    def compute_derivatives(x):
        trial_values.append(x.item())
        return -0.5 * (x - 10) ** 2, 10 - x, -np.ones_like(x)

    objective = make_scalar_objective(compute_derivatives)
    maximize_scalar(objective, [0.0], step_limit=np.array([3.0]))

    assert trial_values == pytest.approx([0, 3, 6, 9, 10])


def test_maxima_rows_are_selected_as_a_copy_and_assigned_in_place():
    maxima = Maxima(np.arange(6.0).reshape(3, 2), np.arange(3.0), np.array([False, True, True]))

    last_row = maxima.select_rows(np.array([2]))
    maxima.assign_rows(np.array([0]), last_row)
    last_row.value[:] = -1

    assert maxima.point.tolist() == [[4, 5], [2, 3], [4, 5]]
    assert maxima.value.tolist() == [2, 1, 2]
    assert maxima.converged.all()
