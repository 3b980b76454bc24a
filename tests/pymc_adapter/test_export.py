"""Models exported to PyMC, compared with the log-density that PyMC computes."""

import numpy as np
import pymc as pm
import pytensor
import pytest
from pytensor.graph.replace import clone_replace
from reference import LIKELIHOODS_DIRECTORY, needs_likelihoods
from scipy import stats

import bayesnuis as bn
from bayesnuis import models
from bayesnuis.pymc_adapter.external_operations import PYTHON_MODE, suppress_warnings_and_compiler


def build_channel_model():
    luminosity = models.LogNormal(0.85, kappa=1.1, name="lumi")
    return models.counting(
        [5, 4.7, 0, 2],
        efficiency=[luminosity, luminosity, models.Binomial(8, 10), models.Uniform(0.2, 0.9)],
        background=[models.Gaussian(3, 1), models.Gamma(2, 0.7), models.Sideband(4, 2), 1.0],
    )


def build_unbinned_model():
    masses = np.random.default_rng(0).uniform(100, 160, 30)
    shapes = models.shapes
    return models.unbinned(
        masses, range=(100, 160), signal=shapes.gaussian(125, 2), background=shapes.exponential()
    )


def build_file_case(name):
    """Return a pytest parameter that loads the public likelihood ``name``."""
    return pytest.param(
        lambda: bn.load(LIKELIHOODS_DIRECTORY / name), id=name, marks=needs_likelihoods
    )


MODELS = [
    build_channel_model,
    build_unbinned_model,
    pytest.param(lambda: models.on_off([3, 1], [5, 0], tau=2), id="vector"),
    pytest.param(lambda: models.gaussian_mean(-1, 2, bounds=(None, 3)), id="upper bound"),
    pytest.param(lambda: build_channel_model().fix(lumi=0.8), id="fixed"),
    pytest.param(lambda: models.on_off(1e11 + 1e6, 1e11, tau=1), id="huge counts"),
    pytest.param(
        lambda: models.counting(3, background=models.Gaussian(3, 1, prior=stats.gamma(2))),
        id="custom base prior",
    ),
    build_file_case("histfactory/pyhf_xmlimport_example.json"),
    build_file_case("datacards/realistic-counting-experiment.txt"),
]


def compute_log_posterior(model, points):
    likelihood = model.likelihood
    base_prior_terms = [
        p.prior.compute_log_density(x) for p, x in zip(likelihood.parameters, points.T, strict=True)
    ]
    return likelihood.compute_log_likelihood(points, model.data) + sum(base_prior_terms)


@pytest.mark.parametrize("build_model", MODELS)
def test_exported_model_matches_density_and_round_trips(build_model):
    model = build_model()
    likelihood, exported = model.likelihood, model.to_pymc()
    scale_factors = np.random.default_rng(0).uniform(0.999, 1.001, (3, len(model.parameters)))
    points = np.where(
        likelihood.fixed_mask, likelihood.lower, (model.profile.start + 1e-3) * scale_factors
    )

    with suppress_warnings_and_compiler():
        values = [variable.type() for variable in exported.free_RVs]
        observed = [pm.logp(v, exported.rvs_to_values[v]).sum() for v in exported.observed_RVs]
        outputs = [sum(observed + exported.potentials), sum(observed)]
        outputs = clone_replace(outputs, dict(zip(exported.free_RVs, values, strict=True)))
        outputs += pytensor.grad(outputs[0], values)
        density = pm.pytensorf.compile(values, outputs, mode=PYTHON_MODE)
        indices = [likelihood.find_parameter_indices(v.name) for v in exported.free_RVs]
        pymc_outputs = [
            density(
                *(point[i].reshape([-1] * v.ndim) for i, v in zip(indices, values, strict=True))
            )
            for point in points
        ]
    log_posteriors = compute_log_posterior(model, points)
    assert np.diff([float(row[0]) for row in pymc_outputs]) == pytest.approx(
        np.diff(log_posteriors), rel=1e-7
    )
    normalized = [-0.5 * model.twice_nll(point) for point in points]
    assert [float(row[1]) for row in pymc_outputs] == pytest.approx(normalized, rel=1e-7)
    steps = np.diag(1e-5 * np.abs(points[0]))[np.concatenate(indices)]
    differences = compute_log_posterior(model, points[0] + steps) - compute_log_posterior(
        model, points[0] - steps
    )
    gradient = np.concatenate([np.ravel(part) for part in pymc_outputs[0][2:]])
    assert gradient == pytest.approx(differences / (2 * steps.sum(axis=1)), rel=1e-4, abs=1e-4)

    reimported = bn.Model(exported, model.poi)
    order = [model.parameters.index(name) for name in reimported.parameters]
    assert sorted(reimported.nuisances) == sorted(model.nuisances)
    assert np.diff(compute_log_posterior(reimported, points[:, order])) == pytest.approx(
        np.diff(log_posteriors), rel=1e-7
    )
    assert reimported.data.tolist() == model.data.tolist()
    assert reimported.likelihood.auxiliary_mask.tolist() == likelihood.auxiliary_mask.tolist()
    assert reimported.likelihood.lower.tolist() == likelihood.lower[order].tolist()
    assert reimported.likelihood.upper.tolist() == likelihood.upper[order].tolist()
    assert not reimported.likelihood.missing_role_message


def test_exported_model_can_be_sampled_in_pymc():
    """With no background the posterior of 4.7 counts is Gamma(5.7); 4 would give a mean of 5."""
    exported = models.counting(4.7).to_pymc()
    with suppress_warnings_and_compiler(), exported:
        trace = pm.sample(
            1500,
            tune=300,
            chains=1,
            random_seed=1,
            progressbar=False,
            compute_convergence_checks=False,
            nuts_sampler="pymc",
            compile_kwargs={"mode": PYTHON_MODE},
        )
        draws = pm.draw(pm.do(exported, {"mu": 4.0})["n"], 400, random_seed=1, mode=PYTHON_MODE)
    assert float(trace["posterior"]["mu"].values.mean()) == pytest.approx(5.7, abs=0.3)
    assert draws.mean() == pytest.approx(4, abs=0.3)


def test_export_replaces_slash_in_name():
    exported = models.counting(3, background=models.Gamma(3, 1, name="t/W")).to_pymc()
    assert bn.Model(exported, "mu").likelihood.parameters[1].name == "t_W"


def test_export_sets_initial_value_for_extreme_scale():
    exported = models.counting(3, signal=1e45).to_pymc()
    assert 1e-46 < exported.rvs_to_initial_values[exported["mu"]] < 1e-44
