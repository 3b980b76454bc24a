"""Toy p-values and their crossings, and the root finder and Poisson tail that they use."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import bayesnuis as bn
from bayesnuis.fitting.profile import Profile
from bayesnuis.models import Gaussian, counting, gaussian_mean, on_off
from bayesnuis.numerics.optimize.roots import find_decreasing_root
from bayesnuis.numerics.special import compute_poisson_log_cdf
from bayesnuis.toys.crossing import find_p_value_crossing
from bayesnuis.toys.hypothesis_tests import ToyTest


def test_five_sigma_p_value_needs_few_toys():
    estimate = ToyTest(gaussian_mean(5, 1), "lower", seed=1).estimate_p_value(0.0)
    assert estimate.toy_count < 100_000
    assert estimate.log_error <= 0.02
    assert estimate.p == pytest.approx(stats.norm.sf(5), abs=3 * estimate.error)


def test_ties_are_included_in_exact_and_toy_p_values():
    model, expected = counting(7, background=2), stats.poisson.sf(6, 2)
    exact = ToyTest(model, "lower", seed=1).estimate_p_value(0.0)
    assert (exact.p, exact.toy_count) == (pytest.approx(expected, rel=1e-8), 0)
    sampled = ToyTest(model, "lower", seed=1, allow_exact=False).estimate_p_value(0.0)
    assert sampled.p == pytest.approx(expected, abs=3 * sampled.error)


def test_toys_sample_the_tail_beyond_an_empty_sideband():
    """The best fit gives no sideband count, but a sixth of this tail has one."""
    n, m = np.meshgrid(np.arange(60.0), np.arange(60.0))
    b = (n + m) / 5
    q = 2 * (special.rel_entr(n, b) + special.rel_entr(m, 4 * b))
    is_extreme = (n > m / 4) & (q > q[0, 8] - 1e-9)
    expected = (stats.poisson.pmf(n, 1.6) * stats.poisson.pmf(m, 6.4))[is_extreme].sum()
    estimate = ToyTest(on_off(8, 0, tau=4), "both", seed=1, allow_exact=False).estimate_p_value(0.0)
    assert estimate.p == pytest.approx(expected, abs=3 * estimate.error)


def test_two_sided_crossings_match_feldman_and_cousins():
    """Table X of Feldman and Cousins: x = 2 gives 0.58 to 3.64 at 90%."""
    test = ToyTest(gaussian_mean(2, 1), "both", seed=1)
    for start, published in ((1.9, 0.58), (500.0, 3.64)):
        crossing = find_p_value_crossing(test, 0.1, start, 2.0)
        assert crossing.value == pytest.approx(published, abs=0.005 + 3 * crossing.error)
    assert (
        find_p_value_crossing(ToyTest(gaussian_mean(1, 1), "both", seed=1), 0.1, 0.5, 1.0).value
        == 0
    )


def test_stated_error_matches_the_scatter_across_seeds():
    model = counting(5, background=Gaussian(3, 1))
    estimates = [
        ToyTest(model, "upper", seed, null=0.0).estimate_p_value(7.0, toy_count=900)
        for seed in range(30)
    ]
    ratio = np.std([estimate.p for estimate in estimates]) / np.mean(
        [estimate.error for estimate in estimates]
    )
    assert 0.4 < ratio < 1.2


@pytest.mark.parametrize(("failure_period", "is_tolerated"), [(400, True), (3, False)])
def test_failed_fits_are_counted_if_rare_and_raise_otherwise(
    monkeypatch, failure_period, is_tolerated
):
    fit_data = Profile.fit_data

    def fit_with_failures(self, data=None, **options):
        fit_result = fit_data(self, data, **options)
        if data is not None and np.ndim(data) == 2:
            fit_result.converged[(1e6 * data[:, 0]).astype(int) % failure_period == 0] = False
        return fit_result

    monkeypatch.setattr(Profile, "fit_data", fit_with_failures)
    test = ToyTest(gaussian_mean(0.5, 1), "upper", seed=1)
    if is_tolerated:
        estimate = test.estimate_p_value(1.5, toy_count=6000)
        assert estimate.failed_count > 0
        assert estimate.p == pytest.approx(stats.norm.sf(1), abs=3 * estimate.error)
    else:
        with pytest.raises(bn.ConvergenceError, match="toys failed"):
            test.estimate_p_value(1.5, toy_count=6000)


@given(st.floats(-40, 40), st.floats(-6, 6), st.booleans())
def test_find_decreasing_root_is_scale_invariant(exponent, start_offset, is_discontinuous):
    root = 10.0**exponent

    def compute_residual(x):
        return math.copysign(1, root - x) if is_discontinuous else math.tanh(1 - x / root)

    actual, error = find_decreasing_root(compute_residual, root * 10**start_offset)
    assert actual == pytest.approx(root, rel=1e-7, abs=0)
    assert error <= 1e-7 * root


@pytest.mark.parametrize(("n", "mean"), [(0, 1e6), (3, 2.0), (5, 900.0), (20_000, 26_000.0)])
def test_log_poisson_cdf_does_not_underflow(n, mean):
    expected = special.logsumexp(stats.poisson.logpmf(np.arange(n + 1), mean))
    assert compute_poisson_log_cdf(n, mean) == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("sigmas", [-5, 5])
def test_log_poisson_cdf_is_accurate_for_a_large_count(sigmas):
    n = 1e8
    mean = n + sigmas * 1e4
    k = n - np.arange(5e4) if sigmas > 0 else n + 1 + np.arange(5e4)
    excess = mean / k - 1
    tail = (np.exp(k * (np.log1p(excess) - excess)) / np.sqrt(2 * np.pi * k)).sum()
    expected = math.log(tail) if sigmas > 0 else math.log1p(-tail)
    assert compute_poisson_log_cdf(n, mean) == pytest.approx(expected, rel=1e-6)
