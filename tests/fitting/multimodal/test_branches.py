"""Likelihoods that have several maxima in the nuisance parameters at one value of the POI."""

import numpy as np
import one_sided_sweep
import pymc as pm
import pytest
from scipy import integrate, stats

import bayesnuis as bn
from bayesnuis.fitting import fit
from bayesnuis.methods import Bayes, Minos
from bayesnuis.models import Sample, binned
from bayesnuis.priors import Power


def build_one_sided_model(n, down, up, **signal_modifiers):
    """Return a model of one bin of 10⁴ events, which a systematic lowers for both signs."""
    background = Sample([1e4], histosys={"a": ([1e4 * down], [1e4 * up])})
    return binned([n], signal=Sample([100.0], **signal_modifiers), background=background)


@pytest.mark.parametrize("seed", [1, 4, 6, 7, 13, 20, 26, 28])
def test_limits_match_uniform_grid(seed):
    assert one_sided_sweep.check_limits(seed) == "quadrature"


def test_minos_escapes_saddle_point_of_even_systematic():
    # At the upper limit the pull is about 1.96, and mu compensates for 1.96 × 1,500 events.
    upper_limit = bn.interval(build_one_sided_model(1e4, 0.85, 0.85), Minos(), level=0.95).upper
    assert upper_limit == pytest.approx(1.959964 * np.hypot(15, 1), rel=1e-3)


def test_limit_with_quadratic_pymc_nuisance_matches_integral():
    with pm.Model() as pymc_model:
        mu, theta = pm.HalfFlat("mu"), pm.Normal("theta", 0, 1)
        pm.Normal("x", mu - 6 * theta**2 + 2 * theta, 0.3, observed=-1.0)
    posterior = bn.posterior(bn.Model(pymc_model, "mu"), seed=1)
    theta = np.linspace(-8, 8, 40_001)

    def compute_tail_mass(mu):
        tails = stats.norm.sf(mu + 1 - 6 * theta**2 + 2 * theta, scale=0.3)
        return stats.norm.pdf(theta) @ tails

    limit = posterior.interval(0.95, kind="upper")
    tolerance = 1e-6 + 4 * limit.error * posterior.pdf(limit.upper)
    assert compute_tail_mass(limit.upper) / compute_tail_mass(0.0) == pytest.approx(
        0.05, abs=tolerance
    )


def test_bayes_factor_includes_every_branch():
    case = [np.array([x]) for x in (9700.0, 100.0, 1e4)]
    log_marginal = one_sided_sweep.build_grid_likelihoods(
        *case, np.array([[[-2000.0], [-1000.0]]])
    )[0]
    expected = (
        integrate.quad(lambda mu: np.exp(log_marginal(mu) - log_marginal(0.0)), 0, 30)[0] / 30
    )
    bayes_factor = bn.bayes_factor(build_one_sided_model(9700, 0.8, 0.9), Power(0, high=30))
    assert bayes_factor.value == pytest.approx(expected, rel=1e-5)


def test_covers_matches_per_toy_intervals():
    model, bayes, rng = (
        build_one_sided_model(9900, 0.8, 0.9),
        Bayes(kind="upper"),
        np.random.default_rng(0),
    )
    toys = model.simulate(np.array([15.0, 1.2]), 40, rng)
    for method in (bayes, Minos(kind="upper")):
        upper_limits = [bn.interval(model.with_data(toy), method, level=0.6).upper for toy in toys]
        covered = method.covers(model, toys, 15.0, level=0.6, rng=rng)
        assert 0 < covered.sum() < len(toys)
        assert covered.tolist() == [upper_limit > 15 for upper_limit in upper_limits]


def test_mode_unreachable_by_chains_raises_convergence_error():
    model = build_one_sided_model(9000, 0.85, 0.9, normsys={f"s{i}": 1.01 for i in range(3)})
    with pytest.raises(bn.ConvergenceError, match="separate maxima in a,"):
        bn.posterior(model, seed=1)


@pytest.mark.parametrize("seed", [0, 3, 5])
def test_multimodal_profile_matches_best_of_random_starts(seed):
    rng = np.random.default_rng(seed)
    yields = 1e4 * np.exp(-np.arange(20) / 10)
    histosys = {f"s{i}": tuple(yields * rng.lognormal(0, 0.02, (2, 20))) for i in range(26)}
    background = Sample(yields, histosys=histosys)
    model = binned(rng.poisson(yields), signal=Sample(np.sqrt(yields)), background=background)
    upper_limit = bn.interval(model, Minos(), level=0.95).upper
    starts = np.column_stack([np.full(600, upper_limit), rng.normal(0, 0.7, (600, 26))])
    fit_results = fit.maximize_likelihood(
        model.likelihood, model.data, [starts], np.arange(27) == 0, retry=False
    )
    assert np.ptp(fit_results.value[fit_results.converged]) > 0.05
    assert 2 * (model.profile.max_log_likelihood - fit_results.value.max()) == pytest.approx(
        3.841459, abs=1e-4
    )
