"""Every result type reports a declared bound that affects it, and no other bound."""

import json
import math

import numpy as np
import pymc as pm
import pytest
from scipy import integrate, optimize, stats

import bayesnuis as bn
from bayesnuis.methods import Bayes, CLs, EstimateRms, FeldmanCousins, Minos
from bayesnuis.models import Gaussian, Uniform, counting
from bayesnuis.priors import Power

OPTIONS = {"level": 0.9, "seed": 1}


def load_on_off(directory, counts, yields, upper_bound):
    """A background scaled by the normfactor k, which is declared to lie in [0, upper_bound]."""

    def build_sample(name, nominal_yield, factor):
        modifier = {"name": factor, "type": "normfactor", "data": None}
        return {"name": name, "data": [nominal_yield], "modifiers": [modifier]}

    config = {"poi": "mu", "parameters": [{"name": "k", "bounds": [[0, upper_bound]]}]}
    signal_region = [build_sample("s", 1.0, "mu"), build_sample("b", yields[0], "k")]
    workspace = {
        "channels": [
            {"name": "SR", "samples": signal_region},
            {"name": "CR", "samples": [build_sample("b", yields[1], "k")]},
        ],
        "observations": [{"name": "SR", "data": [counts[0]]}, {"name": "CR", "data": [counts[1]]}],
        "measurements": [{"name": "search", "config": config}],
        "version": "1.0.0",
    }
    path = directory / "workspace.json"
    path.write_text(json.dumps(workspace))
    return bn.load(path)


def get_bound_rows(study):
    return [row for row in study.rows if row.choice == "declared bounds"]


CALLS = {
    "posterior": bn.posterior,
    "posterior by NUTS": lambda model: bn.posterior(model, engine="nuts", seed=1),
    "credible interval": lambda model: bn.interval(model, Bayes(), **OPTIONS),
    "sensitivity": lambda model: bn.sensitivity(model, ["flat"], **OPTIONS),
    "MINOS region": lambda model: bn.region(model, ["mu", "k"], methods="minos", **OPTIONS),
    "credible region": lambda model: bn.region(model, ["mu", "k"], methods="bayes", **OPTIONS),
    "systematics": lambda model: bn.systematics(model, posterior=False),
    "breakdown": lambda model: bn.systematics(model, posterior=False).breakdown,
    "MINOS": lambda model: bn.interval(model, Minos(), **OPTIONS),
    "CLs": lambda model: bn.interval(model, CLs(rtol=0.03), **OPTIONS),
    "CLs at one value": lambda model: CLs(calculator="asymptotic").test(model, 5.0),
    "Feldman-Cousins": lambda model: bn.interval(model, FeldmanCousins(rtol=0.03), **OPTIONS),
    "estimate and error": lambda model: bn.interval(model, EstimateRms(), **OPTIONS),
    "profile likelihood": bn.profile_likelihood,
    "comparison": lambda model: bn.compare(model, [Bayes(), Minos()], **OPTIONS),
    "expected limit": lambda model: bn.expected(model, CLs(calculator="asymptotic"), **OPTIONS),
    "expected scan": lambda model: bn.expected_scan(
        {1: model}, CLs(calculator="asymptotic"), **OPTIONS
    ),
    "significance": lambda model: bn.significance(model, seed=1),
    "Bayes factor": lambda model: bn.bayes_factor(model, stats.expon(scale=5), seed=1),
    "two hypotheses": lambda model: bn.hypothesis_test(model.fix(mu=0), model.fix(mu=5), seed=1),
    "goodness of fit": lambda model: bn.goodness_of_fit(model.fix(mu=2), toys=100, seed=1),
    "coverage": lambda model: bn.coverage(model, Minos(), truth=3, toys=50, intervals=0, **OPTIONS),
    "ladder": lambda model: bn.ladder(model, Minos(), truth=3, experiments=5, **OPTIONS),
    "calibration": lambda model: bn.calibrate(model, Minos(), truth=3, toys=200, **OPTIONS),
    "nuisance scan": lambda model: bn.scan_nuisance(model, "k", [8, 9], **OPTIONS),
}


@pytest.mark.parametrize("call", CALLS)
def test_result_reports_the_bound_only_if_it_is_active(call, tmp_path):
    """The control region measures k = 12 ± 1.1."""
    truncated, untruncated = (
        load_on_off(tmp_path, (14, 120), (1.0, 10.0), bound) for bound in (10, 100)
    )
    assert "k ≤ 10" in repr(CALLS[call](truncated))
    assert "bound of k" not in repr(CALLS[call](untruncated))


@pytest.mark.parametrize("engine", ["quadrature", "nuts"])
def test_posterior_reports_a_bound_that_the_fit_does_not_reach(engine, tmp_path):
    model = load_on_off(tmp_path, (9, 1), (0.25, 0.25), 10)
    assert model.profile.best[1] == pytest.approx(4)
    assert "k ≤ 10" in repr(bn.posterior(model, engine=engine, seed=1))


def test_sensitivity_moves_the_bound_of_a_nuisance_parameter(tmp_path):
    def compute_tail(mu):
        def compute_density(b):
            return stats.poisson.cdf(9, mu + b) * stats.poisson.pmf(1, b)

        return integrate.quad(compute_density, 0, 20 * 0.25)[0]

    expected = optimize.brentq(lambda mu: compute_tail(mu) / compute_tail(0) - 0.95, 0, 20)
    model = load_on_off(tmp_path, (9, 1), (0.25, 0.25), 10)
    study = bn.sensitivity(model, level=0.95, kind="lower")
    (row,) = get_bound_rows(study)
    assert (row.nuisance_prior, row.lower) == ("bound moved to k ≤ 20", pytest.approx(expected))
    assert study.driver == "declared bounds"


def build_pymc_model(build_poi):
    with pm.Model() as experiment:
        pm.Poisson("n", build_poi(), observed=5)
    return bn.Model(experiment, "mu")


POI_RANGES = {
    "bounds=": lambda: (counting(5, bounds=(0, 8)), None),
    "Power": lambda: (counting(5), Power(0, high=8)),
    "SciPy": lambda: (counting(5), stats.uniform(0, 8)),
    "pm.Uniform": lambda: (build_pymc_model(lambda: pm.Uniform("mu", 0, 8)), None),
    "pm.TruncatedNormal": lambda: (
        build_pymc_model(lambda: pm.TruncatedNormal("mu", 0, 1e5, lower=0, upper=8)),
        None,
    ),
}


@pytest.mark.parametrize("declaration", POI_RANGES)
def test_sensitivity_moves_the_range_of_the_poi_prior(declaration):
    model, prior = POI_RANGES[declaration]()
    study = bn.sensitivity(model, [prior], level=0.95, kind="upper")
    posterior = stats.gamma(6)
    expected = [posterior.ppf(0.95 * posterior.cdf(bound)) for bound in (8, 16)]
    assert [row.upper for row in study.rows] == pytest.approx(expected, rel=1e-6)
    assert "mu ≤ 8" in " ".join(study.notes)


def test_sensitivity_halves_a_positive_lower_bound():
    study = bn.sensitivity(counting(0, bounds=(2, None)), ["flat"], level=0.9, kind="upper")
    assert [row.upper for row in study.rows] == pytest.approx(np.array([2, 1]) + math.log(10))


def test_finite_base_prior_support_is_a_declared_bound():
    model = counting(5, background=Gaussian(3, 1))
    truncated = model.with_base_priors({"background": stats.uniform(0, 4)})
    (row,) = get_bound_rows(bn.sensitivity(truncated, ["flat"], level=0.9, kind="upper"))
    narrower = model.with_base_priors({"background": stats.uniform(0, 3)})
    assert row.upper == pytest.approx(bn.posterior(narrower).quantile(0.9), rel=1e-5)


def test_many_parameters_share_one_row():
    model = counting([3] * 5, background=[Uniform(2, 4) for _ in range(5)])
    (row,) = get_bound_rows(bn.sensitivity(model, ["flat"], level=0.9, kind="upper"))
    wider = counting([3] * 5, background=[Uniform(1, 6) for _ in range(5)])
    assert row.upper == pytest.approx(bn.posterior(wider).quantile(0.9), rel=1e-5)


def build_model_with_a_phase():
    with pm.Model() as experiment:
        rate = pm.HalfFlat("mu") + 3 + pm.math.cos(pm.Uniform("phase", 0, 2 * np.pi))
        pm.Poisson("n", rate, observed=5)
    return bn.Model(experiment, "mu")


def build_model_of_an_efficiency():
    with pm.Model() as experiment:
        pm.Binomial("passed", 20, pm.Uniform("efficiency", 0, 1), observed=20)
    return bn.Model(experiment, "efficiency")


@pytest.mark.parametrize(
    "build_model",
    [
        lambda: counting(0, background=Gaussian(1, 1)),
        lambda: counting(5, bounds=(0, 60)),
        build_model_with_a_phase,
        build_model_of_an_efficiency,
    ],
    ids=["positive rate", "distant bound", "periodic", "edge of the domain"],
)
def test_physical_and_distant_bounds_get_no_row_and_no_note(build_model):
    study = bn.sensitivity(build_model(), ["flat"], level=0.9, seed=1)
    assert [row.status for row in study.rows] == ["ok"]
    assert "rests on" not in repr(study)
