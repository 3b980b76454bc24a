"""Supports under transforms, and models whose Fisher information is unknown."""

import math

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.distributions import transforms
from scipy import special

import bayesnuis as bn


@pytest.mark.parametrize(
    ("build_prior", "expected", "has_note"),
    [
        (lambda: pm.HalfNormal("x", transform=transforms.log), (1, math.inf), True),
        (
            lambda: pm.Uniform("x", 0, 2, transform=transforms.logodds),
            (1, 2 * special.expit(1)),
            True,
        ),
        (lambda: pm.Gamma("x", 2, 1, transform=transforms.Interval(0, 2)), (1, math.e**2), True),
        (
            lambda: pm.TruncatedNormal("x", 0, 1, upper=3, transform=transforms.log),
            (-math.inf, 2),
            True,
        ),
        (lambda: pm.Uniform("x", 0, 6, default_transform=transforms.circular), (0, math.pi), True),
        (lambda: pm.Uniform("x", -1, 2, default_transform=transforms.log), (0, 2), False),
        (lambda: pm.LogitNormal("x", 0, 1), (0, 1), False),
        (
            lambda: pm.CustomDist(
                "x", logp=lambda x: pt.switch(abs(x - 1.02) < 0.001, 0, -np.inf), initval=1.02
            ),
            (1.019, 1.021),
            False,
        ),
    ],
)
def test_bounds_are_the_range_that_pymc_samples(build_prior, expected, has_note):
    with pm.Model() as experiment:
        pm.Normal("y", build_prior(), observed=1.0)
    model = bn.Model(experiment, "x")
    assert model.bounds == pytest.approx(expected)
    assert bool(model.notes) == has_note


def test_limit_with_chained_circular_transform_matches_integral():
    with pm.Model() as experiment:
        phase = pm.Uniform("phase", 0, 2 * np.pi, transform=transforms.circular)
        pm.Poisson("n", pm.HalfFlat("mu") + 10 + 6 * pt.sin(phase), observed=15)
    limit = bn.posterior(bn.Model(experiment, "mu")).interval(0.95, kind="upper").upper
    phases = np.linspace(*2 * np.pi * special.expit([-np.pi, np.pi]), 2001)
    tail_mass, total_mass = (
        np.trapezoid(special.gammaincc(16, mu + 10 + 6 * np.sin(phases))) for mu in (limit, 0)
    )
    assert tail_mass / total_mass == pytest.approx(0.05, rel=1e-4)


VALUES = np.array([0.3, 0.9, 0.5, 0.7, 0.1])


@pytest.mark.parametrize(
    ("add_observation", "cause"),
    [
        (
            lambda rate: pm.CustomDist(
                "y", rate, logp=lambda y, r: pt.log(r) - r * y, observed=VALUES
            ),
            "cannot be simulated",
        ),
        (
            lambda rate: pm.Censored(
                "y", pm.Exponential.dist(rate), lower=None, upper=0.9, observed=VALUES
            ),
            "cannot be integrated",
        ),
    ],
)
def test_sensitivity_without_fisher_information_keeps_its_other_rows(add_observation, cause):
    with pm.Model() as experiment:
        add_observation(pm.HalfFlat("mu") * pm.LogNormal("scale", 0, 0.1))
    model = bn.Model(experiment, "mu")
    result = bn.sensitivity(model, level=0.9, nuisance_priors=False)
    frame = result.to_frame().set_index("prior")
    assert frame["status"].tolist() == ["ok"] * 3 + ["not applicable"] * 2
    assert frame["upper"]["flat"] == pytest.approx(bn.posterior(model).interval(0.9).upper)
    assert cause in str(result)
    assert "MINOS" in result.verdict


@pytest.mark.parametrize(("shape", "expected_role"), [(5, "penalty"), (1, "prior")])
def test_ordered_beta_prior_enters_fits_unless_it_is_uniform(shape, expected_role):
    with pm.Model() as pymc_model:
        mu = pm.HalfFlat("mu")
        ordered = pm.distributions.transforms.ordered
        efficiency = pm.Beta(
            "efficiency", shape, shape, transform=ordered, initval=[0.4, 0.6], shape=2
        )
        pm.Poisson("n", mu * efficiency + 1, observed=[4, 7])

    assert bn.Model(pymc_model, "mu").roles["efficiency"] == expected_role
