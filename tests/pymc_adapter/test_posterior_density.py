"""The imported likelihood times the imported priors equals PyMC's posterior density."""

import pickle

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import bayesnuis as bn
from bayesnuis.graph import expression as ex
from bayesnuis.pymc_adapter.external_operations import PYTHON_MODE, suppress_warnings_and_compiler

COVARIANCE = np.array([[1.0, 0.3, 0.1], [0.3, 2.0, -0.4], [0.1, -0.4, 0.5]])


def add_measured_priors(mu):
    terms = [
        pm.Normal("a", 1, 0.1),
        pm.TruncatedNormal("b", 1, 2, lower=0, upper=5),
        pm.LogNormal("c", [0.0, 0.2], 0.3).sum(),
        pm.Gamma("d", mu=2, sigma=0.5),
        pm.Beta("e", [8.5, 0.5], [2.25, 3]).sum(),
        pm.MvNormal("f", [5, 6, 7], cov=COVARIANCE, shape=(2, 3)).sum() ** 2,
        pm.Uniform("g", 0, 2),
    ]
    pm.Poisson("n", mu + sum(terms), observed=[30, 0])


def add_hierarchy(mu):
    spread = pm.HalfCauchy("spread", 1)
    theta = pm.Normal("theta", mu, spread, dims="channel")
    pm.StudentT("y", nu=pm.Exponential("nu", 0.1), mu=theta, sigma=2, observed=[1.0, -2.0, 0.5])
    pm.Interpolated("tabulated", np.array([-3.0, 0, 1, 4]), np.array([0.1, 1, 3, 0]))
    pm.Potential("smooth", -pt.sum(pt.diff(theta) ** 2))


def add_standard_families(mu):
    p = pm.Deterministic("p", mu / (1 + mu))
    pm.Binomial("k", 10, p, observed=[3, 10])
    pm.Bernoulli("hit", logit_p=mu, observed=[1, 0])
    pm.LogNormal("size", mu, 0.5 + mu, observed=[1.0, 3.0])
    pm.Exponential("time", mu, observed=[0.0, 3.0])
    pm.Gamma("g", 1 + mu, mu, observed=2.0)
    pm.Beta("share", mu, 2, observed=0.3)
    pm.Cauchy("c", mu, 2, observed=0.3)
    pm.NegativeBinomial("m", mu=mu, alpha=3, observed=[0, 7])
    pm.NegativeBinomial("m2", n=3, p=p, observed=[0, 7])
    pm.Multinomial("split", 6, pt.stack([p / 2, p / 2, 1 - p]), observed=[[1, 2, 3], [0, 0, 6]])
    pm.MvNormal("v", mu * np.arange(3), cov=COVARIANCE, observed=np.eye(3)[:2])


def add_derived_families(mu):
    pm.NormalMixture("mix", w=[0.3, 0.7], mu=pt.stack([mu, 0]), sigma=1, observed=[0.5, 3.0])
    pm.TruncatedNormal("cut", mu, 1, lower=0, upper=3, observed=[0.5, 2.0])
    pm.Truncated("tail", pm.Exponential.dist(mu), upper=4, observed=[1.0, 2.0])
    pm.Censored("seen", pm.Normal.dist(mu, 1), lower=None, upper=1, observed=[1.0, 0.2])
    pm.ZeroInflatedPoisson("z", 0.8, mu, observed=[0, 2])
    pm.Categorical("which", pt.stack([mu, 1, 2]) / (mu + 3), observed=[0, 2])
    pm.CustomDist("own", mu, logp=lambda y, m: -pt.abs(y - m) - np.log(2), observed=1.0)
    pm.CustomDist(
        "shifted", mu, dist=lambda m, size: m + pm.Gumbel.dist(0, 1, size=size), observed=1.0
    )


def add_constrained_supports(mu):
    fractions = pm.Dirichlet("share", [2.0, 3.0, 4.0])
    steps = pm.Normal(
        "steps", 0, 1, shape=3, transform=pm.distributions.transforms.ordered, initval=[-1, 0, 1]
    )
    below = pm.Uniform("below", 0, mu)
    pm.Normal(
        "y", fractions * mu + steps + below + pm.ZeroSumNormal("z", shape=3), observed=[1, 2, 3]
    )


def add_free_covariance(mu):
    cholesky_factor, _, _ = pm.LKJCholeskyCov("root", n=2, eta=2, sd_dist=pm.Exponential.dist(1))
    pm.MvNormal("y", [mu, 0], chol=cholesky_factor, observed=[[1.0, 2.0], [0.0, 0.5]])


def add_chained_and_missing_data(mu):
    total = pm.Poisson("total", 10 * mu, observed=9)
    pm.Binomial("passed", total, 1 / (1 + mu), observed=4)
    pm.Normal("y", mu * pm.Data("x", [1.0, 2.0, 3.0]), observed=[1.0, np.nan, 2.0])


def compute_log_posterior(model, points):
    likelihood = model.likelihood
    graph = ex.sum_all(
        [likelihood.log_likelihood_graph, likelihood.prior, likelihood.poi_prior or 0.0]
    )
    base_prior_terms = sum(
        p.prior.compute_log_density(x) for p, x in zip(likelihood.parameters, points.T, strict=True)
    )
    return likelihood.evaluate_graph(graph, points, model.data)[:, 0] + base_prior_terms


@pytest.mark.parametrize(
    "add_variables",
    [
        add_measured_priors,
        add_hierarchy,
        add_standard_families,
        add_derived_families,
        add_constrained_supports,
        add_free_covariance,
        add_chained_and_missing_data,
    ],
)
def test_log_posterior_matches_pymc(add_variables):
    with (
        suppress_warnings_and_compiler(),
        pm.Model(coords={"channel": ["ee", "em", "mm"]}) as pymc_model,
    ):
        add_variables(pm.Gamma("mu", 3, 2))
    model = pickle.loads(pickle.dumps(bn.Model(pymc_model, "mu")))

    # PyMC's density is in unconstrained coordinates. The imported model has the Jacobians only of
    # the variables that it keeps in those coordinates.
    transformed_variables = [
        v
        for v in pymc_model.free_RVs
        if not any(n.split("[")[0] == v.name for n in model.parameters)
    ]
    bounded_variables = [v for v in pymc_model.free_RVs if v not in transformed_variables]
    with suppress_warnings_and_compiler():
        terms = pymc_model.logp(transformed_variables, sum=False) if transformed_variables else []
        terms += pymc_model.logp(
            [*bounded_variables, *pymc_model.observed_RVs, *pymc_model.potentials],
            jacobian=False,
            sum=False,
        )
        outputs = [
            sum(t.sum() for t in terms),
            *pymc_model.replace_rvs_by_values(bounded_variables),
        ]
        function = pymc_model.compile_fn(outputs, inputs=pymc_model.value_vars, mode=PYTHON_MODE)
        origin = {
            name: np.zeros(shape)
            for name, shape in pymc_model.eval_rv_shapes().items()
            if name in [v.name for v in pymc_model.value_vars]
        }
        rng, expected, points = np.random.default_rng(0), [], np.empty((4, len(model.parameters)))
        for point in points:
            inputs = {name: rng.normal(0, 0.5, zero.shape) for name, zero in origin.items()}
            density, *values = function(inputs)
            expected.append(float(density))
            transformed_values = {
                pymc_model.rvs_to_values[v].name: inputs[pymc_model.rvs_to_values[v].name]
                for v in transformed_variables
            }
            for name, value in {
                **transformed_values,
                **{v.name: x for v, x in zip(bounded_variables, values, strict=True)},
            }.items():
                point[model.likelihood.find_parameter_indices(name)] = np.ravel(value)
    actual = compute_log_posterior(model, points)
    assert np.isfinite(actual).all()
    # PyTensor keeps some constants in single precision.
    assert np.diff(actual) == pytest.approx(np.diff(expected), rel=1e-6, abs=1e-6)
    if add_variables is add_standard_families:
        assert actual + model.likelihood.compute_log_constant(model.data) == pytest.approx(
            expected, rel=1e-6
        )
