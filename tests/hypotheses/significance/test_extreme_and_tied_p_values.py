"""Significances far in the tail, and p-values as an uncertainty goes to 0."""

import math

import numpy as np
import pytest
from scipy import optimize, special, stats

import bayesnuis as bn
from bayesnuis.models import Gaussian, LogNormal, Sample, binned, counting


def compute_asimov_z(signal, background, kappa):
    count = signal + background

    def compute_twice_nll(theta):
        rate = background * kappa**theta
        return 2 * (rate - count + count * math.log(count / rate)) + theta**2

    bounds = (0, math.log(count / background) / math.log(kappa))
    return math.sqrt(optimize.minimize_scalar(compute_twice_nll, bounds=bounds).fun)


@pytest.mark.parametrize(
    ("signal", "background", "kappa"), [(200, 0.5, 1.2), (500, 0.5, 1.2), (1000, 3, 1.1)]
)
def test_large_significance_matches_the_profile_likelihood(signal, background, kappa):
    model = counting(
        signal + background, signal=signal, background=LogNormal(background, kappa=kappa)
    )
    result = bn.significance(model.with_data({"n": round(model.data[0])}), rtol=0.1, seed=1)
    # Terms of higher order, and the rounding of the count, change Z by under 0.1.
    assert not result.bound
    expected_z = compute_asimov_z(signal, background, kappa)
    assert (result.z, result.expected) == pytest.approx((expected_z, expected_z), abs=0.1)


def test_saturated_expected_significance_is_asymptotic_and_noted():
    model = counting(3, signal=30, background=Gaussian(3, 1))
    result = bn.significance(model, test="toys", toys=200, importance=False, seed=1)
    assert result.expected == bn.significance(model, test="likelihood").expected > 7
    assert any("their Z is asymptotic" in note for note in result.notes)


def test_saturated_automatic_test_gives_the_asymptotic_significance():
    backgrounds = [LogNormal(0.5, kappa=1.3), Gaussian(2, 0.3)]
    model = counting([300, 200], signal=[3, 1], background=backgrounds)
    result = bn.significance(model, rtol=0.3, seed=1)
    assert not result.bound
    assert result.z == pytest.approx(bn.significance(model, test="likelihood").z, abs=0.1)


def test_expected_z0_is_finite_when_p_underflows():
    model = counting(1, background=0.5)
    result = bn.hypothesis_test(model.fix(mu=0), model.fix(mu=500))
    counts = np.arange(stats.poisson.median(500.5), 600)
    log_p = special.logsumexp(stats.poisson.logpmf(counts, 0.5))
    assert result.expected_z0 == pytest.approx(-special.ndtri_exp(log_p), rel=1e-6)


PRECISE_MODELS = [
    counting(5, background=Gaussian(1, 1e-4)),
    counting(5, background=LogNormal(1, kappa=1.001)),
    counting([3, 2], signal=[0.5, 0.5], background=[Gaussian(0.5, 1e-3), Gaussian(0.5, 1e-2)]),
]


@pytest.mark.parametrize("model", PRECISE_MODELS)
def test_significance_tends_to_the_poisson_test(model):
    assert bn.significance(model, seed=1).p == pytest.approx(stats.poisson.sf(4, 1), rel=1e-6)


@pytest.mark.parametrize("model", PRECISE_MODELS)
def test_hypothesis_test_tends_to_the_poisson_tails(model):
    result = bn.hypothesis_test(model.fix(mu=0), model.fix(mu=9), toys=6000, seed=1)
    p0, p1 = stats.poisson.sf(4, 1), stats.poisson.cdf(5, 10)
    expected = (p0, p1, p1 / stats.poisson.cdf(5, 1))
    assert (result.p0, result.p1, result.cls) == pytest.approx(expected, rel=1e-6)


def test_peak_on_a_low_background_keeps_its_significance():
    """With the normalization fixed at its measured value, these data would be a deficit."""
    background = Sample([20.0] * 5, normsys={"rate": 1.5})
    model = binned([9, 8, 24, 10, 9], signal=[1, 1, 5, 1, 1], background=background)
    asymptotic = bn.significance(model, test="likelihood").z
    two_hypotheses = bn.hypothesis_test(model.fix(mu=0), model.fix(mu=3), toys=6000, seed=1)
    # At 10 events a bin, the asymptotic Z is good to 0.2.
    assert bn.significance(model, rtol=0.1, seed=1).z == pytest.approx(asymptotic, abs=0.2)
    assert two_hypotheses.z0 == pytest.approx(asymptotic, abs=0.2)
    assert asymptotic > 2.5
