"""The compiled density that nutpie calls, against finite differences and the Python branch."""

import numpy as np
import pytest

from bayesnuis.bayes.density.integrand import Integrand
from bayesnuis.bayes.mcmc.chains import run_nuts
from bayesnuis.bayes.mcmc.target import SamplingPrior, TargetDensity
from bayesnuis.bayes.mcmc.whitening import Whitening
from bayesnuis.graph.backends.program import Program
from bayesnuis.models import Gaussian, LogNormal, counting
from bayesnuis.numerics.integrate.axis import AxisTransform

MODEL = counting(5, background=Gaussian(3, 1), efficiency=LogNormal(0.85, kappa=1.1))
FACTOR = np.array([[0.9, 0, 0], [0.1, 0.2, 0.05], [-0.2, 0.02, 0.3]])
CENTER = np.array([0.1, 0.0, -0.1])


@pytest.mark.parametrize(
    "prior", [None, SamplingPrior(np.array([-1.0, 0.3, 1.0]), np.array([0.0, -1, 0.5]))]
)
@pytest.mark.parametrize(
    "whitening",
    [
        Whitening(CENTER, FACTOR),
        Whitening(CENTER, np.diagonal(FACTOR)),
        Whitening(CENTER, FACTOR, np.array([0, 2]), np.array([-0.5, 0.2])),
    ],
)
@pytest.mark.parametrize("is_native", [True, False])
def test_log_density_has_correct_value_and_gradient(is_native, whitening, prior, monkeypatch):
    target = TargetDensity(Integrand(MODEL.likelihood), AxisTransform(0, np.inf, 2, 3))
    if not is_native:
        monkeypatch.setattr(Program, "kernel_arrays", None)
    density = target.build_log_density(MODEL.data, whitening, prior)
    evaluate_density = density.build_python_function() if is_native else density

    def compute_expected(z):
        return whitening.compute_log_densities(
            z, lambda points: target.compute_log_densities(points, MODEL.data, prior)
        )

    steps = 1e-6 * np.eye(3)
    for z in np.random.default_rng(0).normal(size=(12, 3)):
        value, gradient = evaluate_density(z)
        assert value + whitening.log_volume == pytest.approx(compute_expected(z[None])[0])
        differences = compute_expected(z + steps) - compute_expected(z - steps)
        assert gradient == pytest.approx(differences / 2e-6, abs=1e-6)


def test_native_density_is_minus_infinity_at_invalid_point():
    target = TargetDensity(Integrand(MODEL.likelihood), AxisTransform(0, np.inf, 2, 3))
    density = target.build_log_density(MODEL.data, Whitening(CENTER, FACTOR), None)

    actual, _ = density.build_python_function()(np.full(3, np.nan))

    assert actual == -np.inf


@pytest.mark.parametrize(("outside_value", "is_divergent"), [(-np.inf, False), (-1e6, True)])
def test_only_finite_discontinuity_counts_as_divergence(outside_value, is_divergent):
    def density(z):
        return (-0.5 * z @ z if z[0] > -1 else outside_value), -z

    chains = run_nuts(density, np.full((1, 2), 0.1), 300, 20, 0.6, 0)
    assert chains.draws[..., 0].min() > -1
    assert chains.diverging.any() == is_divergent
