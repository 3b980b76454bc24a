"""Credible intervals against papers, brute force and SciPy's distributions."""

import math

import counting_sweep
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_matches_reference, build_reference_model, select_reference_cases
from scipy import special, stats

import bayesnuis as bn
from bayesnuis.models import counting, gaussian_mean, on_off, poisson_ratio
from bayesnuis.priors import Power

PRIORS = {
    "flat": "flat",
    "1/s": "1/mu",
    "1/sqrt(s)": "1/sqrt(mu)",
    "1/sqrt(s+b)": "jeffreys",
    "reference1": "reference",
    "reference2": "reference-marginal",
}


@pytest.mark.parametrize("engine", ["auto", "quadrature"])
@pytest.mark.parametrize("case", select_reference_cases("bayes"))
def test_credible_interval_matches_reference_case(case, engine):
    cutoff = case.get("options", {}).get("cutoff")
    prior = Power(0, high=cutoff) if cutoff else PRIORS[case["prior"]]
    posterior = bn.posterior(build_reference_model(case), prior, engine=engine)
    if case["value"] == "improper":
        assert not posterior.proper
        with pytest.raises(bn.ImproperPosterior, match="cutoff"):
            posterior.interval(case["level"], kind=case["kind"])
    else:
        assert_matches_reference(posterior.interval(case["level"], kind=case["kind"]), case)


@given(
    n=st.floats(0, 1e9) | st.integers(0, 30),
    exponent=st.floats(-0.95, 2),
    sigmas=st.floats(0.2, 5),
    decades=st.integers(-45, 45),
)
def test_posterior_without_background_is_gamma(n, exponent, sigmas, decades):
    tail = stats.norm.sf(sigmas)
    expected = stats.gamma(n + exponent + 1, scale=10.0**-decades)
    posterior = bn.posterior(counting(n, signal=10.0**decades), Power(exponent))
    interval = posterior.interval(1 - 2 * tail)
    expected_endpoints = [expected.ppf(tail), expected.isf(tail)]
    if n > 1e5:  # SciPy's tail quantiles are imprecise here, so use the Cornish–Fisher series
        a, z = n + exponent + 1, np.array([-sigmas, sigmas])
        expected_endpoints = (
            a + z * a**0.5 + (z**2 - 1) / 3 + (z**3 - 7 * z) / 36 / a**0.5
        ) * 10.0**-decades
    assert list(interval) == pytest.approx(expected_endpoints, rel=1e-7, abs=0)
    assert posterior.mean() == pytest.approx(expected.mean(), rel=1e-7, abs=0)


@given(x=st.floats(-30, 1e6), sigma=st.floats(1e-3, 1e3))
def test_gaussian_mean_posterior_is_truncated_normal(x, sigma):
    expected = stats.truncnorm(-x, np.inf, x * sigma, sigma)
    posterior = bn.posterior(gaussian_mean(x * sigma, sigma))
    points = expected.ppf([0.01, 0.5, 0.9])
    assert posterior.cdf(points) == pytest.approx([0.01, 0.5, 0.9], abs=1e-8)
    assert posterior.pdf(points) == pytest.approx(expected.pdf(points), rel=1e-7)


@pytest.mark.parametrize("bounds", [(None, None), (None, 0.5), (-2, 3), (1e3, None)])
def test_gaussian_mean_posterior_is_truncated_at_bounds(bounds):
    low, high = (-np.inf if bounds[0] is None else bounds[0]), bounds[1] or np.inf
    expected = stats.truncnorm((low - 1) / 2, (high - 1) / 2, 1, 2)
    interval = bn.posterior(gaussian_mean(1, 2, bounds=bounds)).interval(0.9)
    assert list(interval) == pytest.approx(expected.ppf([0.05, 0.95]), abs=1e-6)


@pytest.mark.parametrize("engine", ["analytic", "quadrature"])
@pytest.mark.parametrize(("x", "y"), [(2, 5), (0, 1), (40.5, 3), (1e6, 2e6)])
def test_poisson_ratio_posterior_is_beta_prime(x, y, engine):
    interval = bn.posterior(poisson_ratio(x, y), "flat", engine=engine).interval(0.9)
    assert list(interval) == pytest.approx(stats.betaprime(x + 1, y).ppf([0.05, 0.95]), rel=2e-6)


def test_ratio_with_zero_denominator_is_improper_under_flat_prior():
    with pytest.raises(bn.ImproperPosterior):
        bn.posterior(poisson_ratio(3, 0), "flat").interval(0.9)
    interval = bn.posterior(poisson_ratio(3, 0), "reference").interval(0.9)
    assert list(interval) == pytest.approx(stats.betaprime(3.5, 1).ppf([0.05, 0.95]), rel=1e-5)


@given(n=st.integers(0, 300), m=st.integers(0, 300), tau=st.floats(0.1, 20))
def test_analytic_on_off_interval_matches_quadrature(n, m, tau):
    analytic, quadrature = (
        bn.posterior(on_off(n, m, tau=tau), engine=engine).interval(0.95, kind="hpd")
        for engine in ("analytic", "quadrature")
    )
    assert list(quadrature) == pytest.approx(list(analytic), abs=analytic.error + quadrature.error)


def test_gamma_prior_far_from_data_gives_conjugate_posterior():
    interval = bn.posterior(counting(3), stats.gamma(4000, scale=0.05)).interval(0.9)
    assert list(interval) == pytest.approx(stats.gamma(4003, scale=1 / 21).ppf([0.05, 0.95]))


@pytest.mark.parametrize("log_prior", [lambda mu: -mu / 2, lambda mu: -(math.sqrt(mu) ** 2) / 2])
def test_callable_prior_may_take_arrays_or_scalars(log_prior):
    interval = bn.posterior(counting(3), log_prior).interval(0.9, kind="upper")
    assert interval.upper == pytest.approx(special.gammaincinv(4, 0.9) / 1.5)


def test_callable_prior_may_be_discontinuous():
    posterior = bn.posterior(counting(3), lambda mu: np.where((mu > 2) & (mu < 4.5), 0.0, -np.inf))
    low, high = stats.gamma(4).cdf([2, 4.5])
    assert posterior.quantile(0.3) == pytest.approx(stats.gamma(4).ppf(low + 0.3 * (high - low)))


def test_bimodal_posterior_gives_two_hpd_pieces():
    def compute_log_prior(mu):
        return np.logaddexp(stats.norm.logpdf(mu, -5), stats.norm.logpdf(mu, 5))

    interval = bn.posterior(gaussian_mean(0, 1e4, bounds=(None, None)), compute_log_prior).interval(
        0.9, kind="hpd"
    )
    z = stats.norm.ppf(0.95)
    assert np.ravel(interval.pieces) == pytest.approx([-5 - z, -5 + z, 5 - z, 5 + z], abs=1e-5)
    assert 0 not in interval


@pytest.mark.parametrize("seed", range(12))
def test_random_model_interval_matches_brute_force(seed):
    counting_sweep.check_against_brute_force(seed)


# Seeds 339 and 410 give strongly correlated parameters at a bound.
# Seeds 1205 and 1337 give a limit in the far tail of a power law.
@pytest.mark.parametrize("seed", [*range(25), 339, 410, 1205, 1337])
def test_random_model_interval_matches_finer_grid(seed):
    # These seeds have the prior 1/mu, and data that the background alone explains.
    expected = "improper" if seed in (6, 10, 18, 24) else "ok"
    assert counting_sweep.check_against_finer_grid(seed) == expected
