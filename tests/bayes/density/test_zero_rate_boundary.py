"""Posteriors whose mode lies where a Poisson rate is 0, against integrals in SciPy."""

import json

import numpy as np
import pytest
from paths import SHARED_DIRECTORY
from scipy import integrate, special, stats

import bayesnuis as bn
from bayesnuis.bayes.density.integrand import Integrand
from bayesnuis.bayes.evidence import compute_log_evidence
from bayesnuis.methods import Bayes, CLs, Minos
from bayesnuis.methods.base import Outcome
from bayesnuis.models import Sample, binned, simplified

FORMATS_DIRECTORY = SHARED_DIRECTORY / "formats"
CMS_FILE = "simplified/CMS-SUS-20-004-eff.json"
MU_GRID = np.linspace(0, 14, 141)


def compute_upper_limit(density, grid=MU_GRID):
    """Return the 95% quantile of the unnormalized ``density`` on ``grid``."""
    cdf = integrate.cumulative_simpson(density, x=grid, initial=0)
    return np.interp(0.95, cdf / cdf[-1], grid)


def compute_averaged_poisson_pmf(count, means, sigma):
    """∫ Poisson(count | rate) Normal(rate | mean, sigma) over rate ≥ 0, for each of ``means``."""
    rates = np.linspace(0, count + 10 * np.sqrt(count + 1) + 10, 401)
    normal = stats.norm.pdf(rates, means[..., None], sigma)
    return integrate.simpson(stats.poisson.pmf(count, rates) * normal, x=rates)


def compute_marginal(counts, signal, backgrounds, weights):
    """The likelihood at `MU`, averaged over rows of ``backgrounds``; 0 at a negative rate."""
    marginal = []
    for mu in MU_GRID:
        rates = backgrounds + mu * np.asarray(signal)
        log_likelihoods = (special.xlogy(counts, np.abs(rates)) - rates).sum(axis=1)
        marginal.append(
            np.exp(np.where((rates >= 0).all(axis=1), log_likelihoods, -np.inf)) @ weights
        )
    return np.array(marginal)


def build_normal_grid(dimension, size):
    """Return standard normal quadrature nodes and weights, with ``size`` nodes per axis."""
    axes = np.meshgrid(*[np.linspace(-6, 6, size)] * dimension)
    nodes = np.column_stack([axis.ravel() for axis in axes])
    weights = np.exp(-0.5 * (nodes**2).sum(axis=1))
    return nodes, weights / weights.sum()


def assert_limit_matches(posterior, expected):
    """Allow four times the reported error, plus 0.2% for the grid of the reference."""
    limit = posterior.interval(0.95, kind="upper")
    assert limit.upper == pytest.approx(expected, abs=4 * limit.error + 2e-3 * abs(expected))


@pytest.mark.parametrize("empty_bin_count", [1, 12])
def test_simplified_limit_with_correlated_empty_bins(empty_bin_count):
    bins = [(31, 28, 4, 1), (14, 10, 2.5, 2), (25, 7, 2, 6), (6, 3, 1, 1.5), (0, 0.7, 1.8, 0.3)]
    repeats, correlation = [1, 1, 1, 1, empty_bin_count], 0.15
    nodes, weights = np.polynomial.hermite_e.hermegauss(31)
    marginal = np.ones((len(MU_GRID), len(nodes)))
    for (count, mean, sigma, signal), repeat in zip(bins, repeats, strict=True):
        means = mean + sigma * np.sqrt(correlation) * nodes + signal * MU_GRID[:, None]
        marginal *= (
            compute_averaged_poisson_pmf(count, means, sigma * np.sqrt(1 - correlation)) ** repeat
        )
    counts, background, sigma, signal = np.repeat(bins, repeats, axis=0).T
    covariance = np.outer(sigma, sigma) * (correlation + (1 - correlation) * np.eye(len(sigma)))
    model = simplified(counts, signal=signal, background=background, covariance=covariance)
    posterior = bn.posterior(model, "flat", seed=1)
    assert_limit_matches(posterior, compute_upper_limit(marginal @ weights))
    draws = posterior.draws(400)
    rates = background + draws[:, :1] * signal + draws[:, 1:] @ np.linalg.cholesky(covariance).T
    assert rates.min() > -1e-9


@pytest.mark.parametrize("bounds", [(0, None), (None, None)])
def test_independent_empty_bins_keep_the_accuracy_of_quadrature(bounds):
    counts, background, sigma = [0, 0, 2, 0], np.array([0.5, 1, 2, 3]), np.array([1, 2, 1.5, 0.4])
    grid = np.linspace(0 if bounds[0] == 0 else -8, 8, 3201)
    marginal = np.prod(
        [
            compute_averaged_poisson_pmf(n, b + grid, s)
            for n, b, s in zip(counts, background, sigma, strict=True)
        ],
        axis=0,
    )
    model = simplified(
        counts, signal=[1] * 4, background=background, covariance=np.diag(sigma**2), bounds=bounds
    )
    posterior = bn.posterior(model, "flat")
    assert posterior.engine == "quadrature"
    limit = posterior.interval(0.95, kind="upper").upper
    assert limit == pytest.approx(compute_upper_limit(marginal, grid), abs=1e-4)


@pytest.mark.parametrize("quadratic_term", [0.6, 0.03, -0.3])
def test_third_moments_include_every_range_of_positive_rate(quadratic_term):
    counts, signal, background = [0, 4], [0.6, 1.0], np.array([0.6, 2.0])
    linear_terms, quadratic_terms, correlation = (
        np.array([1.2, 0.8]),
        np.array([quadratic_term, 0.1]),
        0.5,
    )
    correlations = np.array([[1, correlation], [correlation, 1]])
    nodes, weights = build_normal_grid(2, 161)
    z = nodes @ np.linalg.cholesky(correlations).T
    backgrounds = background + linear_terms * z + quadratic_terms * (z * z - 1)
    covariance = np.outer(linear_terms, linear_terms) * correlations
    covariance += 2 * np.outer(quadratic_terms, quadratic_terms) * correlations**2
    model = simplified(
        counts,
        signal=signal,
        background=background,
        covariance=covariance,
        third_moments=6 * linear_terms**2 * quadratic_terms + 8 * quadratic_terms**3,
    )
    expected = compute_upper_limit(compute_marginal(counts, signal, backgrounds, weights))
    assert_limit_matches(bn.posterior(model, "flat", engine="nuts", seed=1, rtol=0.015), expected)


@pytest.mark.parametrize("seed", range(6))
def test_rate_transform_has_positive_rates_and_correct_jacobian(seed):
    rng = np.random.default_rng(seed)
    sigma = rng.uniform(0.5, 2, 5)
    model = simplified(
        np.zeros(5),
        signal=rng.uniform(0.1, 1, 5),
        background=rng.uniform(0.1, 1, 5),
        covariance=np.outer(sigma, sigma) * (0.3 + 0.7 * np.eye(5)),
        third_moments=sigma**3 * np.array([0, 0.1, 1.5, -0.8, rng.uniform(-1, 2)]),
    )
    likelihood, integrand = model.likelihood, Integrand.get_shared(model.likelihood)
    points = np.column_stack([rng.uniform(0, 1, 20), 1.5 * rng.standard_normal((20, 5))])
    assert integrand.compute_rates(points).min() > 0
    steps = 1e-6 * np.eye(6)[1:]
    differences = [
        integrand.convert_to_natural(points + s) - integrand.convert_to_natural(points - s)
        for s in steps
    ]
    expected = np.linalg.slogdet(np.stack(differences, axis=1)[..., 1:] / 2e-6)[1]
    log_jacobian_terms = likelihood.evaluate_graph(
        integrand.rate_transform.log_jacobian, points, model.data
    )
    assert log_jacobian_terms.sum(axis=1) == pytest.approx(expected, abs=1e-4)


def build_singular_case():
    counts, signal, background = [0, 0, 0, 3], [0.3, 0.5, 0.2, 1], np.array([0.5, 0.8, 0.4, 2])
    modes = np.array([[1, 0.2], [-0.3, 1.1], [-0.6, -0.5], [0.4, 0.4]])
    nodes, weights = build_normal_grid(2, 161)
    model = simplified(counts, signal=signal, background=background, covariance=modes @ modes.T)
    return model, compute_marginal(counts, signal, background + nodes @ modes.T, weights)


def build_negative_sample_case():
    counts, signal = [0, 2, 0], [1, 0.5, 0]
    positive, negative = np.array([3, 4, 0]), np.array([-3.2, -1, 0])
    nodes, weights = build_normal_grid(2, 161)
    backgrounds = positive * 1.3 ** nodes[:, :1] + negative * 1.4 ** nodes[:, 1:]
    samples = [Sample(positive, normsys={"a": 1.3}), Sample(negative, normsys={"b": 1.4})]
    model = binned(counts, signal=signal, background=samples)
    return model, compute_marginal(counts, signal, backgrounds, weights)


def build_histosys_case():
    counts, signal, nominal = [0, 3], [1, 1], np.array([0.5, 3])
    down, up = np.array([-0.3, 2.5]), np.array([1.0, 3.3])
    alpha, weights = build_normal_grid(1, 12001)
    # HistFactory's interpolation code 4p.
    smoothed_abs = np.where(
        abs(alpha) < 1, alpha**2 * (15 - 10 * alpha**2 + 3 * alpha**4) / 8, abs(alpha)
    )
    backgrounds = nominal + alpha * (up - down) / 2 + smoothed_abs * ((up + down) / 2 - nominal)
    model = binned(counts, signal=signal, background=Sample(nominal, histosys={"a": (down, up)}))
    return model, compute_marginal(counts, signal, backgrounds, weights)


@pytest.mark.parametrize(
    "build_case", [build_singular_case, build_negative_sample_case, build_histosys_case]
)
def test_nuts_is_exact_at_boundaries_without_a_transform(build_case):
    model, marginal = build_case()
    posterior = bn.posterior(model, "flat", engine="nuts", seed=1, rtol=0.015)
    assert_limit_matches(posterior, compute_upper_limit(marginal))
    assert np.isfinite(
        model.likelihood.compute_log_likelihood(posterior.draws(400), model.data)
    ).all()
    prior = stats.expon(scale=2)
    posterior = bn.posterior(model, prior, engine="nuts", seed=1, rtol=0.015)
    assert_limit_matches(posterior, compute_upper_limit(marginal * prior.pdf(MU_GRID)))


def test_evidence_of_a_smoothed_boundary_equals_the_integral():
    counts, signal, background = [0] * 5 + [3], [0.2] * 5 + [1], np.array([0.5] * 5 + [2])
    modes = np.vstack([np.eye(4), -0.5 * np.ones(4), 0.3 * np.ones(4)])
    model = simplified(counts, signal=signal, background=background, covariance=modes @ modes.T)
    uniforms = stats.qmc.Sobol(5, rng=1).random(2**17)
    rates = background + stats.norm.ppf(uniforms[:, 1:]) @ modes.T + 3 * uniforms[:, :1] * signal
    expected = np.nan_to_num(stats.poisson.pmf(counts, rates)).prod(axis=1).mean()
    log_value, error = compute_log_evidence(model, stats.uniform(0, 3), seed=1)
    assert log_value == pytest.approx(np.log(expected), abs=4 * error + 0.01)


def test_pymc_normal_background_with_luminosity_matches_integral():
    import pymc as pm

    with pm.Model() as pymc_model:
        mu, background = pm.HalfFlat("mu"), pm.Normal("b", [0.4, 2.0], [1.0, 1.5])
        luminosity = pm.LogNormal("lumi", 0, 0.1)
        pm.Poisson("n", luminosity * (mu + background), observed=[0, 0])
    nodes, weights = np.polynomial.hermite_e.hermegauss(21)
    factors, marginal = np.exp(0.1 * nodes), 1.0
    for mean, sigma in ((0.4, 1.0), (2.0, 1.5)):
        center = MU_GRID[:, None] + mean
        tail = stats.norm.cdf(center / sigma - factors * sigma)
        marginal = marginal * np.exp(-factors * center + (factors * sigma) ** 2 / 2) * tail
    posterior = bn.posterior(bn.Model(pymc_model, "mu"), "flat")
    assert posterior.engine == "quadrature"
    assert_limit_matches(posterior, compute_upper_limit(marginal @ weights))


def test_bayesian_toy_verdicts_with_empty_bins_match_the_integrals():
    background, sigma = np.array([0.5, 1.0]), np.array([1.0, 1.5])
    model = simplified([0, 1], signal=[1, 1], background=background, covariance=np.diag(sigma**2))
    rng = np.random.default_rng(0)
    toys = np.hstack([rng.poisson(1.0, (40, 2)), rng.standard_normal((40, 2))])
    limits = []
    for toy in toys:
        means = background + sigma * toy[2:] + MU_GRID[:, None]
        first, second = (
            compute_averaged_poisson_pmf(toy[i], means[:, i], sigma[i]) for i in range(2)
        )
        limits.append(compute_upper_limit(first * second))
    truth = np.mean(np.sort(limits)[19:21])
    (outcomes,) = Bayes("flat", kind="upper").judge(model, toys, truth, levels=[0.95], rng=rng)
    assert np.array_equal(outcomes == Outcome.COVERS, np.greater(limits, truth))


def test_regions_end_at_the_zero_rate_boundary():
    model = simplified([0], signal=[1], background=[0.5], covariance=[[1.0]])
    minos, credible = bn.region(model, ("mu", "theta[0]"), level=0.68, seed=1).rows
    # Along mu + 0.5 + θ = 0 the log-likelihood is −θ²/2, and its maximum is −1/8.
    lowest_theta = -np.sqrt(0.25 - 2 * np.log(0.32))
    assert minos.ranges[1][0] == pytest.approx(lowest_theta, abs=0.02)
    # The largest mu is at θ = −1, where the log-likelihood is −mu.
    assert minos.ranges[0][1] == pytest.approx(0.125 - np.log(0.32), abs=0.02)
    assert np.isfinite(credible.ranges).all()
    assert max(minos.error, credible.error) < 0.01


@pytest.mark.skipif(
    not (FORMATS_DIRECTORY / CMS_FILE).exists(), reason=f"the public file {CMS_FILE} is absent"
)
def test_cms_covariance_matrix_gives_the_reference_values():
    inputs = json.loads((FORMATS_DIRECTORY / CMS_FILE).read_text(encoding="utf-8"))
    index = json.loads((FORMATS_DIRECTORY / "index.json").read_text(encoding="utf-8"))
    (expected,) = (entry["reference"] for entry in index["simplified"] if entry["file"] == CMS_FILE)
    model = simplified(
        inputs["data"],
        signal=inputs["signal_yields"],
        background=inputs["background_yields"],
        covariance=inputs["covariance_matrix"],
    )
    assert model.profile.best[0] == pytest.approx(expected["best_fit"], abs=1e-5)
    minos = bn.interval(model, Minos(delta=1), level=0.68)
    assert [minos.lower, minos.upper] == pytest.approx(expected["minos_delta_1"], abs=1e-5)
    for value, expected_statistic in expected["twice_delta_nll"].items():
        assert model.profile.compute_profile_statistic(float(value)) == pytest.approx(
            expected_statistic, abs=1e-5
        )
    cls = bn.interval(model, CLs(calculator="asymptotic"), level=0.95)
    assert cls.upper == pytest.approx(expected["asymptotic_cls_limit_95"], abs=1e-5)
    limit = bn.posterior(model, "flat", seed=1).interval(0.95, kind="upper")
    assert limit.upper == pytest.approx(expected["flat_prior_limit_95"]["value"], rel=0.02)
