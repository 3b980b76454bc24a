"""A prior that two combined PyMC models share counts once, whatever its role in each."""

import itertools

import numpy as np
import pymc as pm
import pytest

import bayesnuis as bn
from bayesnuis.models import combine

PRIORS = {
    "normal": lambda: pm.TruncatedNormal("b", 90, 10, lower=0),
    "log-normal": lambda: pm.LogNormal("b", 4.5, 0.1),
    "gamma": lambda: pm.Gamma("b", 81, 0.9),
    "Weibull": lambda: pm.Weibull("b", 10, 95),
}
# A sideband's exposure: the prior is a measurement, has a reduced weight, or is negligible.
EXPOSURES = (1, 250, 10**5)


def build_model(build_prior, *exposures):
    with pm.Model() as experiment:
        mu, background = pm.HalfFlat("mu"), build_prior()
        for index, exposure in enumerate(exposures):
            pm.Poisson(f"off{index}", exposure * background, observed=100 * exposure)
            pm.Poisson(f"on{index}", mu + background, observed=108)
    return bn.Model(experiment, "mu")


def compute_log_posterior_differences(model):
    """Return differences of the log posterior, which do not depend on its normalization."""
    likelihood = model.likelihood
    points = np.array([[5.0, 95.0], [5.0, 100.0], [5.0, 110.0]])
    log_likelihood = likelihood.evaluate_graph(likelihood.log_likelihood_graph, points, model.data)[
        :, 0
    ]
    prior_terms = likelihood.evaluate_graph(likelihood.prior, points, model.data).sum(axis=1)
    base_prior = likelihood.parameters[1].prior.compute_log_density(points[:, 1])
    return np.diff(log_likelihood + prior_terms + base_prior)


@pytest.mark.parametrize("prior", PRIORS)
def test_combination_has_the_posterior_of_one_joint_model(prior):
    component_models = {exposure: build_model(PRIORS[prior], exposure) for exposure in EXPOSURES}
    assert component_models[1].roles["b"] != component_models[10**5].roles["b"] == "prior"
    for pair in itertools.product(EXPOSURES, repeat=2):
        combined = combine(component_models[pair[0]], component_models[pair[1]])
        expected = compute_log_posterior_differences(build_model(PRIORS[prior], *pair))
        # The log prior alone differs by more than 0.5 between the points.
        assert compute_log_posterior_differences(combined) == pytest.approx(expected, abs=1e-4)
        assert combined.profile.best == pytest.approx([8, 100], abs=4)


def test_combine_rejects_different_priors_on_shared_parameter():
    measured, negligible = build_model(PRIORS["normal"], 1), build_model(PRIORS["gamma"], 10**5)
    with pytest.raises(bn.ModelError, match="different priors for 'b'"):
        combine(measured, negligible)


def test_random_effects_of_one_name_must_be_declared_separate():
    with pm.Model() as experiment:
        offsets = pm.HalfNormal("tau", 5) * pm.Normal("z", 0, 1, shape=4)
        pm.Normal("y", pm.Flat("mu") + offsets, 1, observed=[1.0, 4.0, -2.0, 6.0])
    model = bn.Model(experiment, "mu")
    with pytest.raises(bn.ModelError, match=r"separate=\['z'\]"):
        combine(model, model)
    assert combine(model, model, separate="z").profile.best[0] == pytest.approx(2.25, abs=1e-5)
