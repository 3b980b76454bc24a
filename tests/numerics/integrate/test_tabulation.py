"""Adaptive tabulation of a log-density, against SciPy's distributions and closed forms."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from bayesnuis.errors import ConvergenceError, ImproperPosterior
from bayesnuis.numerics.integrate.axis import CUTOFF_DECADES, AxisTransform
from bayesnuis.numerics.integrate.tabulation import DensityTabulation

TOLERANCE = 1e-9
POSITIVE_AXIS = AxisTransform(0, math.inf, 1, 1)
# Each kind of range, with light and heavy tails and with an integrable pole.
DISTRIBUTIONS = {
    "normal": stats.norm(3, 0.5),
    "cauchy": stats.cauchy(),
    "gamma": stats.gamma(4, scale=1e-20),
    "gamma with a pole": stats.gamma(0.5),
    "beta": stats.beta(2, 5),
    "bounded above": stats.weibull_max(2),
}


def tabulate(log_density, axis, breakpoints=(), previous_table=None) -> DensityTabulation:
    def evaluate(x, allowed_errors):
        return log_density(x), np.zeros_like(x)

    return DensityTabulation(
        evaluate, axis, breakpoints, tolerance=TOLERANCE, degree=16, warm_start=previous_table
    )


def tabulate_distribution(distribution) -> DensityTabulation:
    """Tabulate e⁵ times the density of a SciPy distribution."""
    lower_quartile, median, upper_quartile = distribution.ppf([0.25, 0.5, 0.75])
    axis = AxisTransform(*distribution.support(), median, upper_quartile - lower_quartile)
    return tabulate(lambda x: distribution.logpdf(x) + 5, axis)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_tabulation_reproduces_the_integral_and_the_quantiles(name):
    distribution = DISTRIBUTIONS[name]
    probabilities = np.array([1e-6, 0.1, 0.6, 0.999])

    table = tabulate_distribution(distribution)

    assert not table.divergent_mask.any()
    assert table.log_mass == pytest.approx(5, abs=10 * TOLERANCE)
    assert table.relative_error < 10 * TOLERANCE
    assert_allclose(table.curve.quantile(probabilities), distribution.ppf(probabilities), rtol=1e-6)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_endpoint_errors_bound_the_actual_errors(name):
    distribution = DISTRIBUTIONS[name]
    expected = np.array(distribution.interval(0.9))
    table = tabulate_distribution(distribution)

    pieces = table.curve.compute_credible_set(0.9, "central")
    errors = table.estimate_endpoint_errors(pieces, "central")

    assert (np.abs(np.ravel(pieces) - expected) <= errors).all()
    assert (errors < 1e-6 * np.abs(expected)).all()


def test_endpoint_error_is_zero_at_a_bound():
    table = tabulate(lambda x: -x, POSITIVE_AXIS)

    lower_error, upper_error = table.estimate_endpoint_errors(
        table.curve.compute_credible_set(0.9, "upper"), "upper"
    )

    assert lower_error == 0 < upper_error


def test_tail_exponents_are_those_of_the_power_laws():
    # Per unit ln x, this density is x² near 0 and x⁻³ at infinity.
    table = tabulate(stats.betaprime(2, 3).logpdf, POSITIVE_AXIS)

    assert_allclose(table.tail_exponents, [-2, -3], rtol=1e-6)


@pytest.mark.parametrize("decades", CUTOFF_DECADES)
def test_divergent_tail_is_detected_and_truncated_at_the_cutoff(decades):
    # The CDF of 1 / (1 + x) up to a cutoff c is ln(1 + x) / ln(1 + c).
    cutoff = 1 + 10**decades
    expected_median = math.sqrt(1 + cutoff) - 1

    table = tabulate(lambda x: -np.log1p(x), POSITIVE_AXIS)

    assert table.divergent_mask.tolist() == [False, True]
    assert_allclose(
        table.build_truncated_curve(decades).quantile(np.array([0.5])), expected_median, rtol=1e-7
    )


@pytest.mark.parametrize("breakpoints", [(), (2.3,)])
def test_tabulation_resolves_a_kink_with_or_without_a_breakpoint(breakpoints):
    table = tabulate(lambda x: -np.abs(x - 2.3), POSITIVE_AXIS, breakpoints)

    assert table.log_mass == pytest.approx(math.log(2 - math.exp(-2.3)), abs=10 * TOLERANCE)


def test_interpolation_matches_the_source_and_flags_points_outside_the_panels():
    table = tabulate(stats.gamma(4).logpdf, POSITIVE_AXIS)
    x = np.array([0.1, 2.0, 11.0])

    actual, errors = table.interpolate_log_density(np.append(x, 1e200))

    assert_allclose(actual[:-1], stats.gamma(4).logpdf(x), atol=1e-8)
    assert errors[:-1].max() < 1e-6
    assert errors[-1] == 1


def test_tabulation_requests_more_accuracy_from_an_approximate_source():
    def evaluate(x, allowed_errors):
        errors = np.minimum(allowed_errors, 0.1)
        return -x + errors, errors

    table = DensityTabulation(evaluate, POSITIVE_AXIS, tolerance=1e-6, degree=12)

    assert abs(table.log_mass) <= 1.01 * table.relative_error < 1e-5


def test_warm_start_gives_the_same_integral_in_fewer_calls():
    calls = []

    def compute_log_density(x):
        calls.append(x)
        return stats.norm(5, 0.2).logpdf(x)

    first_table = tabulate(compute_log_density, POSITIVE_AXIS)
    cold_call_count = len(calls)
    calls.clear()
    second_table = tabulate(compute_log_density, POSITIVE_AXIS, previous_table=first_table)

    assert len(calls) < cold_call_count
    assert second_table.log_mass == pytest.approx(0, abs=10 * TOLERANCE)


def test_tabulation_rejects_a_density_that_is_zero_everywhere():
    with pytest.raises(ImproperPosterior, match="likelihood is zero"):
        tabulate(lambda x: np.full_like(x, -np.inf), POSITIVE_AXIS)


def test_tabulation_rejects_a_density_that_is_nan():
    with pytest.raises(ConvergenceError, match="not a number"):
        tabulate(lambda x: np.where(x > 5, np.nan, -x), POSITIVE_AXIS)
