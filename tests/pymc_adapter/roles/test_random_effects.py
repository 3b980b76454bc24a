"""Random effects are integrated out of fits, and redrawn in toys."""

import pickle

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import integrate, optimize, stats

import bayesnuis as bn
from bayesnuis.methods import Minos

VALUES = np.array([877.8, 878.5, 880.2, 881.5, 878.3, 880.7, 882.5, 887.7, 877.7])
ERRORS = np.array([0.3, 0.8, 1.2, 0.9, 1.9, 1.8, 2.1, 2.2, 0.8])
GROUPS = np.arange(9) // 3
SAME_GROUP = (GROUPS[:, None] == GROUPS).astype(float)
SIGNAL, BACKGROUND = np.array([0.0, 3, 9, 2]), np.array([40.0, 20, 5, 0.5])
COUNTS = np.array([61, 14, 19, 0])


def build_model(add_observations, poi=lambda: pm.Flat("mu"), **options):
    with pm.Model() as experiment:
        add_observations(poi(), pm.HalfFlat("tau"))
    return bn.Model(experiment, "mu", **options)


def build_measurement_model(build_means, values=VALUES, **options):
    return build_model(
        lambda mu, tau: pm.Normal("y", build_means(mu, tau), ERRORS, observed=values), **options
    )


def build_noncentered_means(mu, tau):
    return mu + tau * pm.Normal("z", shape=9)


def build_nested_means(mu, tau):
    return pm.Normal("z", pm.Normal("group", mu, tau, shape=3)[GROUPS], 0.5 * tau)


def test_minos_with_default_roles_matches_marginal_likelihood():
    with pm.Model() as experiment:
        means = build_noncentered_means(pm.Normal("mu", 880, 20), pm.HalfNormal("tau", 5))
        pm.Normal("y", means, ERRORS, observed=VALUES)
    grid = np.linspace(878, 882, 2001)
    variances = ERRORS**2 + np.linspace(1, 4, 301)[:, None] ** 2
    twice_nll = (np.log(variances) + (VALUES - grid[:, None, None]) ** 2 / variances).sum(-1).min(1)
    expected = grid[twice_nll < twice_nll.min() + 1][[0, -1]]
    unconstrained_model = bn.Model(experiment, "mu", roles={"tau": "prior"})
    assert list(bn.interval(unconstrained_model, Minos(), level=0.6827)) == pytest.approx(
        expected, abs=0.003
    )
    default_model = bn.Model(experiment, "mu")
    assert default_model.roles == {"tau": "measurement", "z": "latent"}
    # The prior on tau then enters the fit, and narrows the interval a little.
    assert list(bn.interval(default_model, Minos(), level=0.6827)) == pytest.approx(
        expected, abs=0.05
    )


@pytest.mark.parametrize(
    ("build_means", "unit_covariance"),
    [
        (build_noncentered_means, np.eye(9)),
        (lambda mu, tau: mu + tau * pm.Normal("z", 0, 3, shape=9), 9 * np.eye(9)),
        (lambda mu, tau: pm.Normal("z", mu, tau, shape=9), np.eye(9)),
        (lambda mu, tau: pm.Normal("z", mu, tau, shape=3)[GROUPS], SAME_GROUP),
        (build_nested_means, SAME_GROUP + 0.25 * np.eye(9)),
        (lambda mu, tau: mu + pm.ZeroSumNormal("z", tau, shape=9), np.eye(9) - 1 / 9),
        (
            lambda mu, tau: pm.MvNormal("z", mu * np.ones(9), tau**2 * (SAME_GROUP + np.eye(9))),
            SAME_GROUP + np.eye(9),
        ),
        (
            lambda mu, tau: pm.GaussianRandomWalk(
                "z", 0, tau, init_dist=pm.Normal.dist(mu, tau), shape=9
            ),
            np.minimum.outer(np.arange(1, 10), np.arange(1, 10)),
        ),
    ],
)
def test_normal_effects_give_the_exact_marginal(build_means, unit_covariance):
    model = pickle.loads(pickle.dumps(build_measurement_model(build_means)))
    assert model.parameters == ("mu", "tau")
    assert set(model.roles.values()) == {"latent"}
    for mu, tau in [(1e7, 1e6), (879.0, 0.0), (880.0, 2.0)]:
        covariance = np.diag(ERRORS**2) + tau**2 * unit_covariance
        if tau < 1e6 or np.linalg.matrix_rank(unit_covariance) == 9:
            expected = -2 * stats.multivariate_normal(np.full(9, mu), covariance).logpdf(VALUES)
            assert model.twice_nll([mu, tau]) == pytest.approx(expected, rel=1e-7)

    precision = np.linalg.inv(covariance)
    scaled_derivative = precision @ (2 * tau * unit_covariance)
    information = np.diag([precision.sum(), np.trace(scaled_derivative @ scaled_derivative) / 2])
    assert model.likelihood.compute_fisher_information(np.array([[mu, tau]]))[0] == pytest.approx(
        information, abs=1e-7
    )

    toy_count = 20_000
    toys = model.simulate([mu, tau], toy_count, np.random.default_rng(0))
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), (toys - mu).T)
    assert whitened @ whitened.T / toy_count == pytest.approx(np.eye(9), abs=6 / toy_count**0.5)


def test_posterior_with_a_heavy_tail_matches_direct_integration():
    model = build_measurement_model(lambda mu, tau: pm.Normal("z", mu, tau, shape=3)[GROUPS])
    weights = 1 / np.bincount(GROUPS, ERRORS**-2)
    means = np.bincount(GROUPS, VALUES / ERRORS**2) * weights

    def integrate_tau(limit):
        def compute_density(tau):
            variances = weights + tau**2
            variance = 1 / (1 / variances).sum()
            center = variance * (means / variances).sum()
            density = stats.norm.pdf(means, center, variances**0.5).prod() * variance**0.5
            return density * stats.norm.cdf(limit, center, variance**0.5)

        return integrate.quad(compute_density, 0, np.inf, epsabs=0, epsrel=1e-7)[0]

    limit = bn.posterior(model).interval(0.95, kind="upper").upper
    assert integrate_tau(limit) / integrate_tau(np.inf) == pytest.approx(0.95, abs=1e-5)


@pytest.mark.parametrize(
    ("build_background", "build_distribution"),
    [
        (
            lambda tau: BACKGROUND * pt.exp(tau * pm.Normal("z", shape=4) - tau**2 / 2),
            lambda b, tau: stats.lognorm(tau, scale=b * np.exp(-(tau**2) / 2)),
        ),
        (
            lambda tau: pm.Gamma("z", mu=BACKGROUND, sigma=tau * BACKGROUND),
            lambda b, tau: stats.gamma(tau**-2, scale=b * tau**2),
        ),
        (
            lambda tau: pm.TruncatedNormal("z", BACKGROUND, tau * BACKGROUND, lower=0),
            lambda b, tau: stats.truncnorm(-1 / tau, np.inf, b, tau * b),
        ),
        (
            lambda tau: 2 * BACKGROUND * pm.Beta("z", tau**-2, tau**-2, shape=4),
            lambda b, tau: stats.beta(tau**-2, tau**-2, scale=2 * b),
        ),
    ],
)
def test_quadrature_matches_scipy_for_counts(build_background, build_distribution):
    model = build_model(
        lambda mu, tau: pm.Poisson("n", mu * SIGNAL + build_background(tau), observed=COUNTS),
        lambda: pm.HalfFlat("mu"),
    )
    assert "z (by quadrature)" in model.notes[0]
    for mu, tau in [(0.0, 0.05), (3.0, 0.9), (1.0, 0.4)]:
        distribution = build_distribution(BACKGROUND[:, None], tau)
        logits = np.linspace(-30, 30, 3001)
        levels = 1 / (1 + np.exp(-logits))
        rates = mu * SIGNAL[:, None] + distribution.ppf(levels)
        integrands = stats.poisson.pmf(COUNTS[:, None], rates) * levels * (1 - levels)
        expected = -2 * np.log(np.trapezoid(integrands, logits)).sum()
        assert model.twice_nll([mu, tau]) == pytest.approx(expected, abs=1e-5)
    toys = model.simulate([mu, tau], 20_000, np.random.default_rng(0))
    means = mu * SIGNAL + distribution.mean().ravel()
    assert toys.mean(axis=0) == pytest.approx(means, rel=0.02)
    assert toys.var(axis=0) == pytest.approx(means + distribution.var().ravel(), rel=0.06)


def test_minos_with_gamma_scatter_matches_negative_binomial():
    def add_counts(mu, tau):
        scatter = pm.Gamma("z", mu=1, sigma=tau, shape=4)
        pm.Poisson("n", (mu * SIGNAL + BACKGROUND) * scatter, observed=COUNTS)

    def compute_profile(mu):
        def compute_twice_nll(tau):
            probability = 1 / (1 + tau**2 * (mu * SIGNAL + BACKGROUND))
            return -2 * stats.nbinom.logpmf(COUNTS, tau**-2, probability).sum()

        return optimize.minimize_scalar(compute_twice_nll, bounds=(0.05, 3)).fun

    model = build_model(add_counts, lambda: pm.HalfFlat("mu"))
    upper = bn.interval(model, Minos(delta=4), level=0.95).upper
    minimum = optimize.minimize_scalar(compute_profile, bounds=(0, 3)).fun
    assert compute_profile(upper) - minimum == pytest.approx(4, abs=1e-5)


def test_observations_that_share_effects_are_integrated_together():
    def add_observations(mu, tau):
        offsets = tau * pm.StudentT("z", 4, shape=2)
        pm.Normal("on", mu + offsets, 1, observed=[3.0, -2.0])
        pm.Normal("off", offsets, 2, observed=[1.0, -4.0])

    model = build_model(add_observations).with_data({"off": [2.0, -4.0]})
    offsets = np.linspace(-30, 30, 6001)[:, None]
    integrands = stats.t(4, scale=1.5).pdf(offsets) * stats.norm.pdf([3, -2], 0.5 + offsets)
    integrands *= stats.norm.pdf([2, -4], offsets, 2)
    expected = -2 * np.log(np.trapezoid(integrands, offsets, axis=0)).sum()
    assert model.twice_nll([0.5, 1.5]) == pytest.approx(expected, abs=1e-6)

    names, draws = model.append_latent_draws(
        np.tile([0.5, 1.5], (4000, 1)), np.random.default_rng(0)
    )
    assert names == ("mu", "tau", "z[0]", "z[1]")
    means = (integrands * offsets).sum(axis=0) / integrands.sum(axis=0) / 1.5
    assert draws[:, 2:].mean(axis=0) == pytest.approx(means, abs=0.04)


def test_normal_effect_draws_follow_conditional_posterior():
    model = build_measurement_model(lambda mu, tau: pm.Normal("z", mu, tau, shape=9))
    points = np.tile([880.0, 2.0], (4000, 1))
    draws = model.append_latent_draws(points, np.random.default_rng(0))[1][:, 2:]
    variances = 1 / (ERRORS**-2 + 1 / 4)
    pulls = (draws - variances * (VALUES / ERRORS**2 + 880 / 4)) / variances**0.5
    assert pulls.mean(axis=0) == pytest.approx(0, abs=0.07)
    assert pulls.std(axis=0) == pytest.approx(1, abs=0.05)


def test_toy_fits_started_at_zero_scale_reach_maximum():
    model = build_measurement_model(build_noncentered_means, values=np.full(9, 880.0))
    assert model.profile.best[1] == pytest.approx(0, abs=1e-4)
    toys = model.simulate([880.0, 1.0], 100, np.random.default_rng(0))
    variances = ERRORS**2 + np.linspace(0, 6, 1201)[:, None] ** 2
    expected = -0.5 * (np.log(variances) + (toys[:, None] - 880) ** 2 / variances).sum(-1)
    assert model.profile.fit_data(toys, poi=880.0).value == pytest.approx(expected.max(1), abs=1e-3)


@pytest.mark.parametrize(
    "build_means",
    [
        lambda mu, tau: mu + tau * (1 + 0.1 * pm.Normal("z", shape=9)) * ERRORS,
        lambda mu, tau: mu + tau * ERRORS + pm.Normal("gain", 1, 0.01) * pm.Normal("z", shape=9),
    ],
)
def test_systematics_of_known_size_are_not_random_effects(build_means):
    assert build_measurement_model(build_means).roles["z"] == "measurement"


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_vague_rate_times_an_efficiency_is_not_a_random_effect(is_calibrated):
    with pm.Model() as experiment:
        efficiency = pm.HalfFlat("e") if is_calibrated else pm.Uniform("e", 0.8, 0.9)
        if is_calibrated:
            pm.Normal("calibration", efficiency, 0.02, observed=0.85)
        background = efficiency * pm.HalfNormal("b", 1e4, shape=2)
        pm.Poisson("off", background, observed=[50, 70])
        pm.Poisson("on", pm.HalfFlat("mu") + background, observed=[60, 75])
    assert "b[0]" in bn.Model(experiment, "mu").parameters


def test_nonintegrable_effects_raise_model_error():
    def add_counts(mu, tau):
        random_walk = pt.cumsum(tau * pm.Normal("z", shape=4))
        pm.Poisson("n", mu * SIGNAL + BACKGROUND * pt.exp(random_walk), observed=COUNTS)

    model = build_model(add_counts)
    assert "z[3]" in model.parameters
    message = "z cannot be integrated out: one observed value depends on several"
    with pytest.raises(bn.ModelError, match=message):
        bn.interval(model, Minos(), level=0.68)
    with pytest.raises(bn.ModelError, match=message):
        bn.coverage(model, Minos(), truth=1, level=0.68, toys=100)
    with pytest.raises(bn.ModelError, match=message):
        build_model(add_counts, roles={"z": "latent"})


def test_profiled_effects_with_unconstrained_scale_raise_model_error():
    model = build_measurement_model(build_noncentered_means, roles={"z": "measurement"})
    with pytest.raises(bn.ModelError, match="scale tau then grows without limit"):
        bn.interval(model, Minos(), level=0.68)


def test_arviz_output_has_the_integrated_effects():
    model = build_measurement_model(lambda mu, tau: pm.Normal("z", mu, tau, shape=9))
    draws = bn.posterior(model, seed=1).to_arviz()["posterior"]
    assert set(draws.data_vars) == {"mu", "tau", "z"}
    assert float(draws["z"][..., 0].mean()) == pytest.approx(VALUES[0], abs=ERRORS[0] / 3)


def test_uniform_effects_with_free_scale_raise_in_fits_and_toys():
    model = build_measurement_model(lambda mu, tau: mu + tau * pm.Uniform("z", -1, 1, shape=9))
    with pytest.raises(bn.ModelError, match="random effects z cannot be integrated out"):
        bn.interval(model, Minos(), level=0.6827)
    with pytest.raises(bn.ModelError, match="random effects z cannot be integrated out"):
        bn.coverage(model, Minos(), truth=880, level=0.6827, toys=10)
