"""Bayes factors and their prior-width scans, against closed forms."""

import math

import numpy as np
import pytest
from reference import build_reference_model, select_reference_cases
from scipy import stats

import bayesnuis as bn
from bayesnuis.bayes.evidence import compute_log_evidence
from bayesnuis.models import Gamma, LogNormal, counting, gaussian_mean
from bayesnuis.priors import Power


@pytest.mark.parametrize("case", select_reference_cases("bayes_factor"))
def test_bayes_factor_matches_reference_cases(case):
    spec = case["prior"]
    prior = stats.uniform(0, spec["max"]) if "max" in spec else stats.expon(scale=spec["mean"])
    result = bn.bayes_factor(build_reference_model(case), prior)
    assert result.value == pytest.approx(case["value"], abs=case["tolerance"])
    assert result.error < case["tolerance"]


@pytest.mark.parametrize("x", [2.5, 45.0])
def test_jeffreys_lindley_scan_matches_normal_closed_form(x):
    result = bn.bayes_factor(gaussian_mean(x, 1, bounds=(None, None)), stats.norm(0, 3))
    widths = 3 * np.array([row["width"] for row in result.scan])
    expected = stats.norm.logpdf(x, 0, np.hypot(1, widths)) - stats.norm.logpdf(x)
    assert len(widths) == 13
    assert [row["log_value"] for row in result.scan] == pytest.approx(expected, abs=1e-5)
    assert bn.plot(result).get_xscale() == "log"


@pytest.mark.parametrize("n", [8, 45], ids=["null in the bulk", "null far in the tail"])
def test_nuts_agrees_with_quadrature(n):
    model = counting(n, background=Gamma(3, 0.5), efficiency=LogNormal(1, kappa=1.2))
    exact = bn.bayes_factor(model, Power(0, high=60), widths=[10])
    sampled = bn.bayes_factor(model, Power(0, high=60), widths=[10], engine="nuts", seed=1)
    assert sampled.log_error < 0.05
    assert sampled.log_value == pytest.approx(exact.log_value, abs=4 * sampled.log_error)
    (wide_prior_row,) = sampled.scan
    assert wide_prior_row["log_value"] == pytest.approx(
        exact.scan[0]["log_value"], abs=4 * wide_prior_row["log_error"]
    )


def test_evidence_is_normalized():
    log_evidence, _ = compute_log_evidence(counting(4), stats.gamma(2, scale=3))
    assert log_evidence == pytest.approx(stats.nbinom.logpmf(4, 2, 1 / 4))
    assert compute_log_evidence(counting(4).fix(mu=2))[0] == pytest.approx(
        stats.poisson.logpmf(4, 2)
    )


@pytest.mark.parametrize("prior", ["flat", "1/mu", "jeffreys", "reference", Power(-0.5), None])
def test_improper_prior_raises_model_error(prior):
    with pytest.raises(bn.ModelError, match="improper"):
        bn.bayes_factor(counting(3, background=1), prior)


@pytest.mark.parametrize("null", [-1, math.nan])
def test_null_outside_the_bounds_raises_model_error(null):
    with pytest.raises(bn.ModelError, match="null"):
        bn.bayes_factor(counting(3, background=1), stats.expon(), null=null)


def test_scan_integrates_over_the_nuisance_parameters_once(monkeypatch):
    from bayesnuis.bayes.solver import PosteriorSolver

    priors, quadrature = [], PosteriorSolver.solve_by_quadrature
    monkeypatch.setattr(
        PosteriorSolver, "solve_by_quadrature", lambda s, p: priors.append(p) or quadrature(s, p)
    )
    result = bn.bayes_factor(counting(8, background=Gamma(3, 1)), stats.uniform(0, 10))
    upper_bounds, k = 10 * np.array([row["width"] for row in result.scan]), np.arange(9)
    background = stats.nbinom.pmf(8 - k, 9, 3 / 4)
    expected = (
        stats.gamma.cdf(upper_bounds[:, None], k + 1) @ background / upper_bounds / background[0]
    )
    assert [row["log_value"] for row in result.scan] == pytest.approx(np.log(expected), abs=1e-5)
    assert (len(upper_bounds), len(priors)) == (13, 2)
