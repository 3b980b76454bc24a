"""Probabilities, quantiles and credible sets of a density curve, against SciPy."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

from bayesnuis.numerics.integrate.axis import AxisTransform
from bayesnuis.numerics.integrate.density_curve import DensityCurve, accumulate_from_both_ends

GAMMA = stats.gamma(4)
UNNORMALIZED_MASS = 7.0


def build_curve(distributions, axis, edges) -> DensityCurve:
    """Build the curve of an equal mixture of SciPy distributions, with exact cell masses."""
    x = axis.to_x(edges)
    masses = sum(
        np.where(x[1:] < component.median(), np.diff(component.cdf(x)), -np.diff(component.sf(x)))
        for component in distributions
    )

    def compute_log_density(t):
        log_pdfs = [component.logpdf(axis.to_x(t)) for component in distributions]
        return (
            np.logaddexp.reduce(log_pdfs)
            + axis.compute_log_jacobian(t)
            + math.log(UNNORMALIZED_MASS)
        )

    return DensityCurve(axis, edges, UNNORMALIZED_MASS * masses, compute_log_density)


@pytest.fixture(scope="module")
def gamma_curve():
    return build_curve([GAMMA], AxisTransform(0, math.inf, 3, 2), np.linspace(-16, 4, 201))


def test_accumulation_from_both_ends_keeps_small_tails():
    actual = accumulate_from_both_ends(np.array([1e-30, 1.0, 2.0, 1e-40]))

    assert actual.tolist() == [[0, 1e-30, 1, 3, 3], [3, 3, 2, 1e-40, 0]]


def test_curve_pdf_is_normalized_and_zero_outside_the_support(gamma_curve: DensityCurve):
    x = np.array([-1.0, 0.01, 3.0, 30.0, 1e6])

    assert gamma_curve.total_mass == pytest.approx(UNNORMALIZED_MASS)
    assert_allclose(gamma_curve.pdf(x), GAMMA.pdf(x), rtol=1e-12)


def test_curve_tail_probabilities_have_relative_precision_in_both_tails(gamma_curve: DensityCurve):
    x = np.array([1e-3, 0.5, 4.0, 40.0])

    actual_below, actual_above = gamma_curve.compute_tail_probabilities(x)

    assert_allclose(actual_below, GAMMA.cdf(x), rtol=1e-9)
    assert_allclose(actual_above, GAMMA.sf(x), rtol=1e-9)


def test_curve_quantiles_match_scipy_and_end_at_the_bounds(gamma_curve: DensityCurve):
    probabilities = np.array([0, 1e-12, 0.05, 0.5, 0.95, 1])

    assert_allclose(gamma_curve.quantile(probabilities), GAMMA.ppf(probabilities), rtol=1e-10)


def test_curve_quantile_uses_the_upper_tail_probability_if_it_is_smaller(gamma_curve: DensityCurve):
    actual = gamma_curve.quantile(np.array([1.0]), np.array([1e-20]))

    assert_allclose(actual, GAMMA.isf(1e-20), rtol=1e-10)


def test_curve_approximate_quantile_inverts_the_approximate_cdf(gamma_curve: DensityCurve):
    x = np.array([1.0, 4.0, 9.0])

    probabilities = gamma_curve.approximate_cdf(x)

    assert_allclose(probabilities, GAMMA.cdf(x), atol=2e-3)
    assert_allclose(gamma_curve.approximate_quantile(probabilities), x)


@pytest.mark.parametrize(
    ("kind", "probabilities"), [("central", [0.05, 0.95]), ("upper", [0, 0.9]), ("lower", [0.1, 1])]
)
def test_credible_interval_ends_are_quantiles(gamma_curve: DensityCurve, kind, probabilities):
    assert_allclose(
        gamma_curve.compute_credible_set(0.9, kind), [GAMMA.ppf(probabilities)], rtol=1e-10
    )


def test_highest_density_interval_has_equal_densities_at_its_ends(gamma_curve: DensityCurve):
    def compute_ends(lower_tail):
        return GAMMA.ppf([lower_tail, lower_tail + 0.9])

    lower_tail = optimize.brentq(lambda p: np.diff(GAMMA.pdf(compute_ends(p))).item(), 1e-6, 0.09)
    expected = compute_ends(lower_tail)

    assert_allclose(gamma_curve.compute_credible_set(0.9, "hpd"), [expected], rtol=1e-6)
    assert gamma_curve.compute_denser_mass(expected[1]) == pytest.approx(0.9, abs=1e-6)


def test_highest_density_interval_of_a_decreasing_density_starts_at_the_bound():
    curve = build_curve([stats.expon()], AxisTransform(0, math.inf, 0, 1), np.linspace(-30, 4, 341))

    assert_allclose(curve.compute_credible_set(0.9, "hpd"), [(0, math.log(10))], rtol=1e-8)


def test_highest_density_set_of_two_separate_modes_has_two_pieces():
    modes = [stats.norm(-10, 1), stats.norm(10, 1)]
    curve = build_curve(
        modes, AxisTransform(-math.inf, math.inf, 0, 10), np.linspace(-1.5, 1.5, 201)
    )

    assert_allclose(
        curve.compute_credible_set(0.9, "hpd"), [mode.interval(0.9) for mode in modes], rtol=1e-7
    )


def test_curve_moments_match_the_mean_and_the_variance(gamma_curve: DensityCurve):
    assert gamma_curve.compute_moment(1) == pytest.approx(GAMMA.mean(), rel=1e-12)
    assert gamma_curve.compute_moment(2, about=GAMMA.mean()) == pytest.approx(
        GAMMA.var(), rel=1e-12
    )
