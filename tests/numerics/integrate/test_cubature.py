"""Batched cubature around the peak of each integrand, against closed forms."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from bayesnuis.numerics.integrate.cubature import (
    CubatureResult,
    CubatureRule,
    IntegrandFamily,
    find_integrand_peaks,
    integrate_family,
)

FINE_RULE = CubatureRule(0.4, 25)
GAMMA_SHAPES = np.array([1.0, 4.0, 500.0])


def make_normal_family(covariance) -> IntegrandFamily:
    """Make exp(−½ dᵀ Σ⁻¹ d) with d = x − m, for points (m, x₁, x₂, …). Its factor is x₁²."""
    precision = np.linalg.inv(covariance)

    def compute_derivatives(points, labels, softened):
        deviations = points[:, 1:] - points[:, :1]
        gradients = -deviations @ precision
        values = 0.5 * (deviations * gradients).sum(axis=1)
        return np.column_stack([values, gradients]), np.tile(-precision, (len(points), 1, 1))

    def compute_values(points, labels):
        values_and_gradients, _ = compute_derivatives(points, labels, False)
        return np.column_stack([values_and_gradients[:, 0], points[:, 1] ** 2])

    return IntegrandFamily(
        compute_values, compute_derivatives, np.zeros(len(covariance), dtype=bool)
    )


def make_gamma_family() -> IntegrandFamily:
    """Make exp(a·u − eᵘ), whose integral is Γ(a), for a = GAMMA_SHAPES[label]. Its factor is eᵘ."""

    def compute_values(points, labels):
        with np.errstate(over="ignore"):
            x = np.exp(points[:, 0])
        return np.column_stack([GAMMA_SHAPES[labels] * points[:, 0] - x, x])

    def compute_derivatives(points, labels, softened):
        values, x = compute_values(points, labels).T
        return np.column_stack([values, GAMMA_SHAPES[labels] - x]), -x[:, None, None]

    return IntegrandFamily(compute_values, compute_derivatives, np.array([True]), 1)


def make_curved_family() -> IntegrandFamily:
    """Make exp(−½ x² − ½ (y − x²)²), whose integral is 2π. Its factor is y, whose mean is 1."""

    def compute_values(points, labels):
        x, y = points.T
        return np.column_stack([-0.5 * x**2 - 0.5 * (y - x**2) ** 2, y])

    def compute_derivatives(points, labels, softened):
        x, y = points.T
        residual = y - x**2
        values = compute_values(points, labels)[:, 0]
        hessians = np.array([[2 * residual - 4 * x**2 - 1, 2 * x], [2 * x, -np.ones_like(x)]])
        return np.column_stack([values, 2 * x * residual - x, -residual]), hessians.T

    return IntegrandFamily(compute_values, compute_derivatives, np.zeros(2, dtype=bool))


def build_covariance(correlation):
    sigmas = np.array([2.0, 1e-3])
    return np.array([[1, correlation], [correlation, 1]]) * np.outer(sigmas, sigmas)


def integrate_gamma_family(rule, shifted=None) -> CubatureResult:
    return integrate_family(make_gamma_family(), np.zeros((3, 1)), np.arange(3), rule, shifted)


@pytest.mark.parametrize("correlation", [0.0, 0.3, 0.99])
@pytest.mark.parametrize(
    "rule",
    [FINE_RULE, CubatureRule(0.4, 25, nested=True), CubatureRule(0.4, 25, reverse_order=True)],
)
def test_cubature_integrates_a_correlated_normal_density(rule, correlation):
    covariance = build_covariance(correlation)
    means = np.linspace(-3, 3, 40)  # enough rows for several chunks of nodes
    start = np.column_stack([means, np.zeros((40, 2))])
    expected_log_integral = 0.5 * np.linalg.slogdet(2 * math.pi * covariance)[1]

    actual = integrate_family(
        make_normal_family(covariance), start, np.zeros(40, dtype=np.intp), rule
    )

    assert_allclose(actual.table[:, 0], expected_log_integral, atol=1e-7)
    assert_allclose(actual.table[:, 1], means**2 + covariance[0, 0], rtol=1e-6)
    assert_allclose(actual.peaks, np.tile(means[:, None], 3), atol=1e-9)
    assert actual.edge_mass_fraction.max() < 1e-7


def test_laplace_rule_is_exact_for_a_normal_density():
    covariance = build_covariance(0.9)
    expected = 0.5 * np.linalg.slogdet(2 * math.pi * covariance)[1]

    family = make_normal_family(covariance)
    actual = integrate_family(
        family, np.array([[1.0, 0, 0]]), np.zeros(1, dtype=np.intp), CubatureRule(0)
    )

    assert actual.table[0, 0] == pytest.approx(expected, abs=1e-12)


def test_cubature_does_not_integrate_over_fixed_variables():
    # At x₁ = 2, which is 1σ, the conditional σ of x₂ is 1e-3 · √(1 − 0.6²).
    expected = -0.5 + math.log(math.sqrt(2 * math.pi) * 0.8e-3)

    family = make_normal_family(build_covariance(0.6))
    start, labels = np.array([[0.0, 2.0, 0.0]]), np.zeros(1, dtype=np.intp)
    actual = integrate_family(family, start, labels, FINE_RULE, None, 1)

    assert_allclose(actual.table, [[expected, 4]], atol=1e-7)


def test_cubature_gives_the_gamma_function_for_each_label():
    actual = integrate_gamma_family(FINE_RULE)

    assert_allclose(actual.table[:, 0], special.gammaln(GAMMA_SHAPES), rtol=0, atol=1e-7)
    assert_allclose(actual.table[:, 1], GAMMA_SHAPES, rtol=1e-6)


def test_shifted_grid_reverses_the_leading_error():
    rule = CubatureRule(1.3, 25)
    expected = special.gammaln(GAMMA_SHAPES)

    errors = integrate_gamma_family(rule).table[:, 0] - expected
    shifted_errors = integrate_gamma_family(rule, np.ones(3, dtype=bool)).table[:, 0] - expected

    assert_allclose(shifted_errors, -errors, rtol=0.1)


def test_edge_mass_fraction_indicates_a_truncated_grid():
    actual = integrate_gamma_family(CubatureRule(0.4, 3))

    missing_fractions = -np.expm1(actual.table[:, 0] - special.gammaln(GAMMA_SHAPES))

    assert (missing_fractions > 1e-5).all()
    assert (actual.edge_mass_fraction > missing_fractions / 2).all()


def test_nested_grid_follows_a_curved_ridge():
    rule = CubatureRule(0.3, 25, nested=True)

    actual = integrate_family(
        make_curved_family(), np.ones((1, 2)), np.zeros(1, dtype=np.intp), rule
    )

    assert_allclose(actual.table, [[math.log(2 * math.pi), 1]], atol=1e-6)


def test_peak_search_returns_the_maxima_and_their_hessians():
    family = make_gamma_family()

    peaks, hessians = find_integrand_peaks(
        family.compute_derivatives,
        family.logarithmic_mask,
        np.zeros((3, 1)),
        np.arange(3),
        0,
        1e-14,
    )

    assert_allclose(peaks[:, 0], np.log(GAMMA_SHAPES), atol=1e-6)
    assert_allclose(hessians[:, 0, 0], -GAMMA_SHAPES, rtol=1e-6)
