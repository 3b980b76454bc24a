"""How `bn.Model` imports the priors, Potentials, supports and data of a PyMC model."""

import math
import pickle

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import bayesnuis as bn
from bayesnuis import models
from bayesnuis.methods import Minos
from bayesnuis.models.exact_forms import OnOffForm, find_exact_form


def build_count_model(background, n=5, signal=lambda: pm.HalfFlat("mu"), **options):
    """Return a model of one count, given functions that create its signal and background."""
    with pm.Model() as model:
        pm.Poisson("n", signal() + background(), observed=n)
    return bn.Model(model, "mu", **options)


def build_observed_model(add_observations, build_poi=lambda: pm.HalfFlat("mu"), **options):
    """Return a model, given functions that create its observations and its POI."""
    with pm.Model() as model:
        add_observations(build_poi())
    return bn.Model(model, "mu", **options)


def compute_minos_endpoints(model):
    return list(bn.interval(model, Minos(), level=0.6827))


@pytest.mark.parametrize(
    ("build_prior", "measurement"),
    [
        (lambda: pm.TruncatedNormal("b", 1, 2, lower=0), models.Gaussian(1, 2)),
        (lambda: pm.LogNormal("b", math.log(3), math.log(1.5)), models.LogNormal(3, kappa=1.5)),
        (lambda: pm.Gamma("b", mu=3, sigma=1), models.Gamma(3, 1)),
        (lambda: pm.Beta("b", 9, 3), models.Binomial(8, 10)),
        (lambda: pm.Uniform("b", 1, 2), models.Uniform(1, 2)),
    ],
)
def test_prior_is_imported_as_equivalent_measurement(build_prior, measurement):
    """No Jacobian, no truncation constant and no prior on the POI enters a fit."""
    imported = build_count_model(build_prior, signal=lambda: pm.Exponential("mu", 0.5))
    built_in = models.counting(5, background=measurement)
    assert compute_minos_endpoints(imported) == pytest.approx(
        compute_minos_endpoints(built_in), rel=1e-6
    )
    assert imported.likelihood.parameters[1].prior == built_in.likelihood.parameters[1].prior
    assert imported.likelihood.compute_constraint_centers(imported.data) == pytest.approx(
        built_in.likelihood.compute_measured_values(built_in.data), nan_ok=True
    )
    toys = [m.simulate([2, 0.7], 50, np.random.default_rng(0)) for m in (imported, built_in)]
    assert toys[0] == pytest.approx(toys[1])
    assert bool(imported.notes) == (not isinstance(measurement, models.Uniform))
    assert not imported.likelihood.may_be_multimodal


def test_role_determines_how_prior_enters_fit():
    def build_background():
        return pm.Normal("b", 3, 1)

    measured = build_count_model(build_background)
    penalized = build_count_model(build_background, roles={"b": "penalty"})
    assert "b (Gaussian)" in measured.notes[0]
    assert compute_minos_endpoints(penalized) == pytest.approx(compute_minos_endpoints(measured))
    assert list(penalized.observed) == ["n"]
    prior_only = build_count_model(build_background, roles={"b": "prior"})
    assert prior_only.twice_nll([1, 4]) == pytest.approx(prior_only.twice_nll([4, 1]))


@pytest.mark.parametrize("is_potential", [False, True])
def test_other_priors_and_potentials_enter_fits_without_a_role(is_potential):
    def build_background():
        if not is_potential:
            return pm.HalfNormal("pull", 2)
        b = pm.HalfFlat("b")
        pm.Potential("pull", -(b**2) / 8)
        return b

    expected = compute_minos_endpoints(models.counting(5, background=models.Gaussian(0, 2)))
    assert build_count_model(build_background).roles == {
        "pull": "penalty" if is_potential else "measurement"
    }
    assert compute_minos_endpoints(build_count_model(build_background)) == pytest.approx(expected)
    for role in ("penalty",) if is_potential else ("penalty", "measurement"):
        assert compute_minos_endpoints(
            build_count_model(build_background, roles={"pull": role})
        ) == pytest.approx(expected)


def test_potential_on_poi_can_be_declared_its_prior():
    def build_poi():
        mu = pm.HalfFlat("mu")
        pm.Potential("root", -0.5 * pt.log(mu))
        return mu

    model = build_count_model(lambda: 0, signal=build_poi, roles={"root": "prior"})
    assert bn.posterior(model).mean() == pytest.approx(5.5, rel=1e-5)
    assert bn.posterior(model, "flat").mean() == pytest.approx(6, rel=1e-5)


def test_auxiliary_observations_measure_their_parameter():
    def build_background():
        b = pm.HalfFlat("b")
        pm.Poisson("off", 2 * b, observed=7)
        return b

    model = build_count_model(build_background, auxiliary=["off"])
    assert model.likelihood.compute_measured_values(model.data)[0, 1] == 3.5
    assert find_exact_form(model) == OnOffForm(1, 0, 1.0, 2.0)
    assert (model.simulate([1, 3], 20, np.random.default_rng(0), hold="b")[:, 0] == 7).all()


def test_data_containers_keep_fractions_and_their_current_values():
    with pm.Model() as pymc_model:
        rate = pm.Data("signal", 1.0) * pm.HalfFlat("mu", initval=2.0)
        pm.Poisson("n", rate, observed=pm.Data("counts", 4.7))
        original_model = bn.Model(pymc_model, "mu")
        pm.set_data({"signal": 2.0, "counts": 9.0})
    assert original_model.profile.best[0] == pytest.approx(4.7)
    assert bn.Model(pymc_model, "mu").profile.best[0] == pytest.approx(4.5)


def test_poisson_is_precise_at_zero_rate_and_large_count():
    zero_count_model = build_observed_model(lambda mu: pm.Poisson("n", 0.85 * mu, observed=0))
    assert zero_count_model.likelihood.gradient_program([0.0], zero_count_model.data)[
        0, 1
    ] == pytest.approx(-0.85)
    large_count_model = build_observed_model(lambda mu: pm.Poisson("n", mu, observed=10**11))
    assert np.diff(compute_minos_endpoints(large_count_model))[0] == pytest.approx(
        2 * 1.00002171 * 10**5.5, rel=1e-6
    )


def test_invalid_point_does_not_affect_other_rows_of_batch():
    model = build_observed_model(
        lambda mu: pm.Laplace("y", 0, mu, observed=[1.0, 2.0]), lambda: pm.Flat("mu")
    )
    values = model.likelihood.compute_log_likelihood(np.array([[1.0], [-1.0], [2.0]]), model.data)
    expected = [stats.laplace(0, b).logpdf([1, 2]).sum() for b in (1, 2)]
    assert values == pytest.approx([expected[0], -np.inf, expected[1]])


def test_toys_of_any_distribution_are_independent_and_seeded():
    model = build_observed_model(
        lambda mu: pm.TruncatedNormal("y", mu, 1, lower=0, observed=[1.0, 2.0])
    )
    model, rng = pickle.loads(pickle.dumps(model)), np.random.default_rng(0)
    first, second = model.simulate([1.0], 2000, rng), model.simulate([1.0], 2000, rng)
    assert len(np.unique([first, second])) == 8000
    assert (model.simulate([1.0], 2000, np.random.default_rng(0)) == first).all()
    assert stats.kstest(first.ravel(), stats.truncnorm(-1, np.inf, 1).cdf).pvalue > 0.01
    per_point_toys = model.simulate(np.array([[10.0], [100.0]]), 2, rng)
    assert per_point_toys == pytest.approx(np.array([[10, 10], [100, 100]]), abs=5)


def compute_truncated_normal_information(mu):
    return 3 * stats.truncnorm(-mu, 3 - mu).var()


def compute_zero_inflated_information(mu):
    zero_probability = 0.2 + 0.8 * math.exp(-mu)
    nonzero_term = 1 / mu - math.exp(-mu)
    return (0.8 * math.exp(-mu)) ** 2 / zero_probability + 0.8 * nonzero_term


@pytest.mark.parametrize(
    ("add_observations", "compute_expected"),
    [
        (
            lambda mu: pm.TruncatedNormal("y", mu, 1, lower=0, upper=3, observed=[1, 2, 2.5]),
            compute_truncated_normal_information,
        ),
        (lambda mu: pm.Weibull("y", 0.7, mu, observed=1.0), lambda mu: (0.7 / mu) ** 2),
        (lambda mu: pm.Logistic("y", mu * np.array([1, 2]), 1, observed=[0, 1]), lambda mu: 5 / 3),
        (
            lambda mu: pm.ZeroInflatedPoisson("y", 0.8, mu, observed=2),
            compute_zero_inflated_information,
        ),
        (
            lambda mu: pm.NormalMixture("y", [0.3, 0.7], pt.stack([mu, 40]), 1, observed=0.0),
            lambda mu: 0.3,
        ),
        (
            lambda mu: pm.Mixture(
                "y",
                [mu / 5, 1 - mu / 5],
                [pm.Normal.dist(9, 0.1), pm.Uniform.dist(0, 5)],
                observed=1.0,
            ),
            lambda mu: 1 / (mu * (5 - mu)),
        ),
    ],
)
def test_numerical_fisher_information_matches_closed_form(add_observations, compute_expected):
    values = [1e-4, 0.3, 0.31, 2.0, 4.0]
    actual = build_observed_model(add_observations).likelihood.compute_fisher_information(
        np.array(values)[:, None]
    )
    assert actual[:, 0, 0] == pytest.approx([compute_expected(mu) for mu in values], rel=1e-5)


def test_parameter_dependent_support_has_no_fisher_information():
    model = build_observed_model(lambda mu: pm.Uniform("y", 0, mu, observed=1.0))
    with pytest.raises(bn.NotApplicable, match="support that depends on parameters"):
        model.likelihood.compute_fisher_information(np.array([[2.0]]))


@pytest.mark.parametrize(
    ("build_prior", "expected"),
    [
        (lambda: pm.Wald("mu", mu=1, lam=2, alpha=3), (3, math.inf)),
        (lambda: pm.VonMises("mu", 0, 1), (-math.pi, math.pi)),
        (lambda: pm.Pareto("mu", 2, 5), (5, math.inf)),
        (lambda: pm.HalfNormal("mu", default_transform=None), (0, math.inf)),
        (lambda: pm.Truncated("mu", pm.Gamma.dist(2, 1), upper=4), (0, 4)),
        (lambda: pm.Normal("mu", transform=pm.distributions.transforms.log), (0, math.inf)),
        (lambda: pm.CustomDist("mu", dist=lambda size: 2 + pm.Beta.dist(2, 2, size=size)), (2, 3)),
    ],
)
def test_poi_bounds_match_prior_support(build_prior, expected):
    model = build_observed_model(lambda mu: pm.Normal("y", mu, observed=1.0), build_prior)
    assert model.bounds == pytest.approx(expected)


@pytest.mark.parametrize("poi", ["theta[1]", "theta[em]"])
@pytest.mark.parametrize("correlation", [0.0, 0.6])
def test_vector_element_can_be_poi(poi, correlation):
    covariance = np.array([[1, correlation], [correlation, 1]])
    with pm.Model(coords={"channel": ["ee", "em"]}) as pymc_model:
        if correlation:
            theta = pm.MvNormal("theta", [1, 0], covariance, dims="channel")
        else:
            theta = pm.Normal("theta", [1, 0], dims="channel")
        pm.Normal("y", theta.sum(), observed=4.0)
    model = bn.Model(pymc_model, poi)
    assert model.parameters == ("theta[1]", "theta[0]")
    assert compute_minos_endpoints(model) == pytest.approx([3 - 2**0.5, 3 + 2**0.5], rel=1e-4)
    gain = covariance.sum(axis=0)[1] / (covariance.sum() + 1)
    assert bn.posterior(model, seed=1).mean() == pytest.approx(3 * gain, rel=0.01)


def test_minos_finds_both_maxima_of_squared_poi():
    model = build_observed_model(
        lambda mu: pm.Normal("y", mu**2, 0.1, observed=4), lambda: pm.Flat("mu")
    )
    assert len(bn.interval(model, Minos(), level=0.9).pieces) == 2


def test_potential_likelihood_can_be_fitted_but_not_simulated():
    model = build_observed_model(
        lambda mu: pm.Potential("data", 5 * pt.log(mu) - mu), roles={"data": "penalty"}
    )
    assert compute_minos_endpoints(model) == pytest.approx(
        compute_minos_endpoints(models.counting(5))
    )
    with pytest.raises(bn.NotApplicable, match="cannot be simulated"):
        model.simulate([1.0], 5, np.random.default_rng(0))


@pytest.mark.parametrize(
    ("build_background", "options", "message"),
    [
        (lambda: pm.Poisson("k", 3), {}, "k is a discrete parameter"),
        (lambda: pm.Normal.dist(), {}, "not one of its variables"),
        (lambda: pm.Normal("b", 1, -1), {}, "positive widths, got -1"),
        (lambda: pm.Censored("b", pm.Normal.dist(), 0, None), {}, "point masses"),
        (lambda: 0, {"n": -2}, "must not be negative, got -2"),
        (lambda: 0, {"auxiliary": ["off"]}, "unknown observed variable 'off'; known: n"),
        (lambda: pm.Normal("b"), {"roles": {"c": "prior"}}, "'c'; known: b"),
        (lambda: pm.Normal("b"), {"roles": {"b": "fixed"}}, "unknown role 'fixed'"),
        (lambda: pm.Normal("b"), {"roles": {"mu": "prior"}}, "mu is the POI"),
        (lambda: pm.Weibull("b", 1, 1), {"roles": {"b": "measurement"}}, "no measurement"),
        (lambda: 0, {"signal": lambda: pm.HalfFlat("s")}, "unknown POI 'mu'; known: s"),
        (lambda: 0, {"signal": lambda: pm.HalfFlat("mu", shape=2).sum()}, "has 2 elements"),
        (lambda: 0, {"signal": lambda: pm.Uniform("mu", 0, pm.HalfFlat("a"))}, "not a fixed range"),
        (lambda: 1, {"signal": lambda: pm.Deterministic("mu", pm.Flat("a"))}, "Deterministic"),
        (lambda: 1, {"signal": lambda: pm.HalfFlat("s") + 0 * pm.Flat("mu")}, "depends on the POI"),
        (lambda: pm.Binomial("k", 3, 0.5, observed=4), {}, "values of k are impossible"),
    ],
)
def test_invalid_model_raises_model_error(build_background, options, message):
    with pytest.raises(bn.ModelError, match=message):
        build_count_model(build_background, **options)


def test_cms_higgs_to_ww_limit_matches_combine():
    """The counting card of Combine's tutorial, whose flat-prior 95% limit is 2.18."""
    with pm.Model() as pymc_model:
        r = pm.HalfFlat("r")
        lumi, xs_ggh, xs_ggww, others = (
            pm.Normal(name) for name in ("lumi", "xs_ggH", "xs_ggWW", "bg_others")
        )
        sideband = pm.HalfFlat("WW_norm")
        pm.Poisson("sideband", sideband, observed=4)
        gluons = 1.11**lumi * (r * 1.47 * 1.16**xs_ggh + 0.06 * 1.5**xs_ggww)
        pm.Poisson("n", gluons + 0.16 * sideband + 0.22 * 1.3**others, observed=0)
    posterior = bn.posterior(bn.Model(pymc_model, "r", auxiliary=["sideband"]), "flat", seed=1)
    assert posterior.engine == "nuts"
    assert posterior.interval(0.95, kind="upper").upper == pytest.approx(2.18, rel=0.01)


@pytest.mark.parametrize("prior", ["jeffreys", "reference", "reference-marginal", "jeffreys-joint"])
def test_objective_prior_is_invariant_under_reparametrization(prior):
    endpoints = []
    for power in (1, 2):
        model = build_count_model(
            lambda: pm.Gamma("b", mu=3, sigma=1),
            n=8,
            signal=lambda power=power: pm.HalfFlat("mu") ** power,
        )
        endpoints.append([end**power for end in bn.posterior(model, prior).interval(0.9)])
    assert endpoints[1] == pytest.approx(endpoints[0], rel=1e-4)
