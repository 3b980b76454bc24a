"""Marginalization over priors that are truncated where a Poisson rate is negative."""

import numpy as np
import pytest
from scipy import stats

import bayesnuis as bn
from bayesnuis.models import simplified
from bayesnuis.priors import Power

WIDE_PRIOR_MODEL = simplified([1], signal=[1], background=[1], covariance=[[1.0]])


def compute_averaged_pmf(mean, sigma):
    """Return P(n) for n up to 69, averaged over a normal rate truncated at 0."""
    rates = (np.arange(4000) + 0.5) / 4000 * (mean + 9 * sigma)
    weights = stats.norm.pdf(rates, mean, sigma)
    return stats.poisson.pmf(np.arange(70)[:, None], rates) @ weights / weights.sum()


def test_marginal_hypothesis_test_matches_direct_sum():
    signal, background, sigma = np.array([[1, 2, 2], [20, 10, 1], [2, 1, 0.5]])
    n = (22, 9, 1)
    model = simplified(n, signal=signal, background=background, covariance=np.diag(sigma**2))
    h0, h1 = (
        np.einsum(
            "i,j,k->ijk", *map(compute_averaged_pmf, background + mu * signal, sigma, strict=True)
        )
        for mu in (0, 1)
    )
    log_ratios = np.log(h1 / h0)
    result = bn.hypothesis_test(model.fix(mu=0), model.fix(mu=1), nuisance="marginal", seed=1)
    assert abs(result.statistic / 2 - log_ratios[n]) < 3 * result.log_bayes_factor_error < 0.09
    expected_p_values = h0[log_ratios >= log_ratios[n]].sum(), h1[log_ratios <= log_ratios[n]].sum()
    for tail, p in zip(result.tails, expected_p_values, strict=True):
        assert tail.p == pytest.approx(p, rel=3 * tail.error)


def test_calibration_truncates_joint_prior_like_posterior():
    calibration = bn.simulation_calibration(
        WIDE_PRIOR_MODEL, Power(0, high=2), toys=40_000, seed=1, executor=1
    )
    assert calibration.p > 0.01


def test_marginal_reference_prior_rejects_signal_dependent_truncation():
    with pytest.raises(bn.BayesnuisError, match="negative rate"):
        bn.posterior(WIDE_PRIOR_MODEL, "reference-marginal")
