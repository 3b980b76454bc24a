"""PyMC models whose densities need special functions run in the compiled interpreter."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import integrate, special, stats

import bayesnuis as bn

VALUES = np.array([1.0, 2.0, 3.0])

# Each case has a function that declares the observation, and its log-density in SciPy.
CASES = {
    "von_mises": (
        lambda mu: pm.VonMises("y", 2.0, mu, observed=VALUES),
        lambda mu: stats.vonmises(mu, 2.0).logpdf(VALUES),
    ),
    "rice": (
        lambda mu: pm.Rice("y", nu=mu, sigma=1.0, observed=VALUES),
        lambda mu: stats.rice(mu).logpdf(VALUES),
    ),
    "erfinv": (
        lambda mu: pm.Normal("y", pt.erfinv(mu / 10), 1.0, observed=VALUES),
        lambda mu: stats.norm(special.erfinv(mu / 10)).logpdf(VALUES),
    ),
    "truncated_gamma": (
        lambda mu: pm.Truncated("y", pm.Gamma.dist(mu, 1.0), upper=4.0, observed=VALUES),
        lambda mu: stats.gamma(mu).logpdf(VALUES) - stats.gamma(mu).logcdf(4.0),
    ),
    "truncated_poisson": (
        lambda mu: pm.Truncated("y", pm.Poisson.dist(mu), lower=1, observed=VALUES),
        lambda mu: stats.poisson(mu).logpmf(VALUES) - stats.poisson(mu).logsf(0),
    ),
    "censored_student_t": (
        lambda mu: pm.Censored("y", pm.StudentT.dist(mu, mu=mu), None, 3.0, observed=VALUES),
        lambda mu: np.append(stats.t(mu, mu).logpdf(VALUES[:2]), stats.t(mu, mu).logsf(3.0)),
    ),
}


def create_model(case_name):
    declare_observation, _ = CASES[case_name]
    with pm.Model() as pymc_model:
        declare_observation(pm.Uniform("mu", 0.1, 8.0))
    return bn.Model(pymc_model, "mu")


def compute_reference(case_name, mu):
    _, compute_log_densities = CASES[case_name]
    return compute_log_densities(mu).sum()


@pytest.mark.parametrize("case_name", CASES)
def test_compiled_likelihood_and_derivatives_match_scipy(case_name):
    model = create_model(case_name)
    program = model.likelihood.hessian_program
    step = 1e-3  # gives a truncation error of about 1e-7
    points = 2.3 + step * np.array([[-1.0], [0.0], [1.0]])
    lower, center, upper = (compute_reference(case_name, mu) for mu in points[:, 0])

    outputs, hessians = program.evaluate_with_jacobian(points, model.data)

    assert program.kernel_arrays is not None
    assert outputs[2, 0] - outputs[0, 0] == pytest.approx(upper - lower, rel=1e-9)
    assert outputs[1, 1] == pytest.approx((upper - lower) / (2 * step), abs=1e-6)
    assert hessians[1, 0, 0] == pytest.approx((upper - 2 * center + lower) / step**2, abs=1e-6)


def test_nuts_calls_special_functions_from_its_callback():
    def compute_density(mu):
        return np.exp(compute_reference("rice", mu))

    normalization, _ = integrate.quad(compute_density, 0.1, 8.0)

    interval = bn.posterior(create_model("rice"), engine="nuts", seed=1).interval(0.9, kind="upper")

    # The default target error of 0.5% on the limit is 0.003 in probability.
    actual = integrate.quad(compute_density, 0.1, interval.upper)[0] / normalization
    assert actual == pytest.approx(0.9, abs=0.01)
