"""Roles of weak priors and Potentials, and the true values that toys use."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import bayesnuis as bn
from bayesnuis import models
from bayesnuis.graph import expression as ex
from bayesnuis.methods import Bayes, CLs, Minos, PlugIn


def build_on_off_model(build_background, off=800, on=410, **options):
    with pm.Model() as experiment:
        background = build_background()
        pm.Poisson("off", 2 * background, observed=off)
        pm.Poisson("on", pm.HalfFlat("mu") + background, observed=on)
    return bn.Model(experiment, "mu", **options)


def build_flat_background():
    return pm.HalfFlat("b")


def build_background_with_potential(build_density):
    b = pm.HalfFlat("b")
    pm.Potential("term", build_density(b))
    return b


def compute_minos_limit(model):
    return bn.interval(model, Minos(), level=0.95).upper


def compute_log_posterior(model, points):
    likelihood = model.likelihood
    graph = ex.sum_all([likelihood.log_likelihood_graph, likelihood.prior])
    base_prior_terms = [
        p.prior.compute_log_density(x) for p, x in zip(likelihood.parameters, points.T, strict=True)
    ]
    return likelihood.evaluate_graph(graph, points, model.data)[:, 0] + sum(base_prior_terms)


WEAK_PRIORS = {
    "normal of the logarithm": lambda: pt.exp(pm.Normal("log_b", 0, 10)),
    "truncated normal": lambda: pm.TruncatedNormal("b", 0, 1000, lower=0),
    "gamma": lambda: pm.Gamma("b", 0.001, 0.001),
    "gamma with shape 2": lambda: pm.Gamma("b", 2, 1e-4),
    "inverse gamma": lambda: pm.InverseGamma("b", 0.001, 0.001),
    "log-normal": lambda: pm.LogNormal("b", 0, 10),
    "half-normal": lambda: pm.HalfNormal("b", 1e4),
    "half-Cauchy": lambda: pm.HalfCauchy("b", 1000),
    "beta": lambda: 1e4 * pm.Beta("b", 0.5, 0.5),
    "Potential": lambda: build_background_with_potential(lambda b: -0.5 * (b / 1000) ** 2),
    "improper Potential": lambda: build_background_with_potential(lambda b: -pt.log(b)),
}


@pytest.mark.parametrize("name", WEAK_PRIORS)
def test_weak_prior_gives_the_results_of_no_prior(name):
    model, flat = build_on_off_model(WEAK_PRIORS[name]), build_on_off_model(build_flat_background)
    assert list(model.roles.values()) == ["prior"]
    assert "Priors that enter no fit" in model.notes[0]
    assert compute_minos_limit(model) == pytest.approx(compute_minos_limit(flat), rel=1e-6)
    medians = [
        bn.expected(m, CLs(calculator="asymptotic"), level=0.95).median for m in (model, flat)
    ]
    assert medians[0] == pytest.approx(medians[1], rel=1e-4)
    # The priors still enter the posterior: a factor 1/b moves the limit by 0.9%.
    limit = bn.posterior(model, "jeffreys").interval(0.95, kind="upper").upper
    assert limit == pytest.approx(55.77, rel=0.015)


def test_weak_gamma_prior_has_the_coverage_of_no_prior():
    rows = [
        bn.coverage(
            build_on_off_model(prior), Bayes(kind="upper"), truth=20, level=0.95, toys=300, seed=1
        ).to_frame()
        for prior in (WEAK_PRIORS["gamma"], build_flat_background)
    ]
    assert rows[0]["improper"][0] == 0
    assert rows[0]["coverage"][0] == pytest.approx(rows[1]["coverage"][0], abs=0.01)


@pytest.mark.parametrize(
    ("build_prior", "build_reference"),
    [
        (
            lambda s: pm.HalfNormal("b", s),
            lambda s: stats.halfnorm(scale=s),
        ),
        (lambda s: pm.Gamma("b", 2, 1 / s), lambda s: stats.gamma(2, scale=s)),
        (lambda s: pm.Weibull("b", 2, s), lambda s: stats.weibull_min(2, scale=s)),
        (lambda s: 100 * s * pm.Beta("b", 3, 200), None),
    ],
)
def test_limit_is_continuous_at_weak_prior_threshold(build_prior, build_reference):
    def build_model(scale):
        return build_on_off_model(lambda: build_prior(scale), off=6, on=4)

    narrow_scale, wide_scale = 3.0, 3e4
    for _ in range(9):
        scale = np.sqrt(narrow_scale * wide_scale)
        model = build_model(scale)
        narrow_scale, wide_scale = (
            (narrow_scale, scale) if model.roles["b"] == "prior" else (scale, wide_scale)
        )
        if build_reference:
            mu, b = np.array([[1.0, 2.0, 0.5], [3.0, 0.4, 9.0]])
            expected = stats.poisson.logpmf(6, 2 * b) + stats.poisson.logpmf(4, mu + b)
            expected += build_reference(scale).logpdf(b)
            actual = compute_log_posterior(model, np.column_stack([mu, b]))
            assert np.diff(actual) == pytest.approx(np.diff(expected), abs=1e-6)
    assert build_model(narrow_scale).roles["b"] != "prior"
    flat_limit = compute_minos_limit(build_on_off_model(build_flat_background, off=6, on=4))
    assert compute_minos_limit(build_model(wide_scale)) == pytest.approx(flat_limit, rel=1e-6)
    # The threshold is a shift of 0.03 σ, and the limit lies 3 σ above 0.
    assert compute_minos_limit(build_model(narrow_scale)) == pytest.approx(flat_limit, rel=0.01)


@pytest.mark.parametrize("is_correlated", [False, True])
def test_only_weak_vector_elements_are_excluded_from_fit(is_correlated):
    covariance = np.array([[1e6, 0.5 * is_correlated], [0.5 * is_correlated, 1e-2]])

    def build_model(build_prior):
        with pm.Model() as experiment:
            b = build_prior()
            pm.Normal("off", b[0], 10, observed=400)
            pm.Normal("on", pm.Flat("mu") + b[0] * b[1], 10, observed=450)
        return bn.Model(experiment, "mu")

    if is_correlated:
        model = build_model(lambda: pm.MvNormal("b", [0, 1], covariance))
    else:
        model = build_model(lambda: pm.Normal("b", [0, 1], [1000, 0.1]))
    reference = build_model(lambda: [pm.Flat("b0"), pm.Normal("b1", 1, 0.1)])
    assert model.roles == {"b[0]": "prior", "b[1]": "measurement"}
    assert compute_minos_limit(model) == pytest.approx(compute_minos_limit(reference), rel=1e-6)
    points = np.array([[10, 390, 1.1], [60, 420, 0.8]])
    mu, b0, b1 = points.T
    expected = stats.norm.logpdf(400, b0, 10) + stats.norm.logpdf(450, mu + b0 * b1, 10)
    expected += stats.multivariate_normal([0, 1], covariance).logpdf(points[:, 1:])
    assert np.diff(compute_log_posterior(model, points)) == pytest.approx(np.diff(expected))


def test_jointly_informative_priors_remain_in_fit():
    offset_count = 120
    with pm.Model() as experiment:
        offsets = pm.Normal("offsets", 0, 1, shape=offset_count)
        pm.Normal("differences", pt.diff(offsets), 1e-3, observed=np.zeros(offset_count - 1))
        pm.Normal("y", pm.Flat("mu") + offsets[0], 0.01, observed=0.0)
    limit = bn.interval(bn.Model(experiment, "mu"), Minos(delta=1), level=0.68).upper
    assert limit == pytest.approx(np.sqrt(1 / offset_count + 0.01**2), rel=0.005)


def test_explicit_role_overrides_the_test_of_information():
    model = build_on_off_model(WEAK_PRIORS["truncated normal"], roles={"b": "measurement"})
    assert model.roles == {"b": "measurement"}
    assert model.observed["b_measured"] == 0


def test_true_values_come_from_the_joint_fit():
    model = build_on_off_model(lambda: pm.Normal("b", 300, 50))
    assert model.roles == {"b": "measurement"}
    # The root of 800/b − 2 − (b − 300)/50² = 0.
    expected = (-4700 + np.sqrt(4700**2 + 4 * 800 * 2500)) / 2
    study = bn.coverage(model, Minos(), truth=20, level=0.9, toys=100, seed=1)
    assert f"b = {expected:.4g}" in " ".join(study.notes)
    assert model.profile.compute_nominal_points()[0, 1] == pytest.approx(expected)


@pytest.mark.parametrize("shape", [0.5, 2.0])
def test_proper_gamma_prior_gives_every_toy_a_proper_posterior(shape):
    with pm.Model() as experiment:
        background = pm.Gamma("b", shape, 1)
        pm.Poisson("off", 2 * background, observed=3)
        pm.Poisson("on", pm.HalfNormal("mu", 10) + background, observed=4)
    study = bn.coverage(bn.Model(experiment, "mu"), Bayes(), truth=3, level=0.9, toys=100, seed=1)
    assert study.to_frame()[["improper", "failed"]].to_numpy().tolist() == [[0, 0]]


@pytest.mark.parametrize(
    "build_background", [lambda: pm.Normal("b", 400, 30), WEAK_PRIORS["gamma"]]
)
def test_blind_expected_limit_ignores_the_signal_region(build_background):
    outputs = {
        str(
            bn.expected(
                build_on_off_model(build_background, on=on),
                CLs(calculator="asymptotic"),
                level=0.95,
                nuisance="measured",
            )
        )
        for on in (350, 410, 900)
    }
    assert len(outputs) == 1


EVENTS = np.array([0.2, 0.5, 1.1, 2.7, 0.9])


@pytest.mark.parametrize(
    "build_density",
    [
        lambda mu: pm.logp(pm.Exponential.dist(mu), EVENTS),
        lambda mu: (pt.log(mu) - mu * pm.Data("events", EVENTS)).sum(),
        lambda mu: len(EVENTS) * pt.log(mu) - EVENTS.sum() * mu,
    ],
)
def test_potential_with_data_is_a_likelihood_term(build_density):
    def build_model(add_events):
        with pm.Model() as experiment:
            mu = pm.HalfFlat("mu")
            pm.Poisson("n", 4 * mu, observed=3)
            add_events(mu)
        return bn.Model(experiment, "mu")

    model = build_model(lambda mu: pm.Potential("term", build_density(mu)))
    reference = build_model(lambda mu: pm.Exponential("events", mu, observed=EVENTS))
    assert model.roles == {"term": "likelihood"}
    assert compute_minos_limit(model) == pytest.approx(compute_minos_limit(reference))
    expected_mean = (3 + len(EVENTS) + 1) / (4 + EVENTS.sum())
    assert bn.posterior(model, "flat").mean() == pytest.approx(expected_mean, rel=1e-5)
    with pytest.raises(bn.NotApplicable, match="Fisher information of a Potential"):
        bn.posterior(model, "jeffreys")


def test_monotone_potential_of_the_poi_is_its_prior():
    with pm.Model() as experiment:
        mu = pm.HalfFlat("mu")
        pm.Potential("root", -0.5 * pt.log(mu))
        pm.Poisson("n", mu, observed=5)
    model = bn.Model(experiment, "mu")
    assert model.roles == {"root": "prior"}
    assert model.profile.best[0] == pytest.approx(5)
    assert bn.posterior(model).mean() == pytest.approx(5.5, rel=1e-5)


def test_hard_constraint_stays_in_the_fit():
    model = build_on_off_model(
        lambda: build_background_with_potential(lambda b: pt.switch(b > 300, 0, -np.inf))
    )
    assert model.roles == {"term": "penalty"}
    assert model.twice_nll([10, 299]) == np.inf


def test_plug_in_and_constraint_shapes_use_prior_center():
    with pm.Model() as experiment:
        pm.Poisson("n", pm.HalfFlat("mu") + pm.TruncatedNormal("b", 3, 1, lower=0), observed=1)
    equivalent_models = (
        bn.Model(experiment, "mu"),
        models.counting(1, background=models.Gaussian(3, 1)),
    )
    limits = [bn.interval(model, PlugIn(Minos()), level=0.95).upper for model in equivalent_models]
    assert limits[0] == pytest.approx(limits[1])
    tables = [
        bn.sensitivity(model, ["flat"], level=0.9, shapes=True).to_frame()
        for model in equivalent_models
    ]
    assert tables[0]["upper"].tolist() == pytest.approx(tables[1]["upper"].tolist(), rel=1e-4)
