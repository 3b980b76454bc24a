"""Fits and profile likelihoods, compared with iminuit and closed forms."""

import math

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from iminuit import Minuit
from scipy import optimize
from scipy.special import xlogy

import bayesnuis as bn
from bayesnuis.fitting import fit, strategies
from bayesnuis.fitting.boundary_strategies import maximize_at_zero_rates
from bayesnuis.fitting.problem import FitProblem
from bayesnuis.fitting.profile import Profile
from bayesnuis.graph import expression as ex
from bayesnuis.likelihood.components import Parameter, build_observation
from bayesnuis.likelihood.families.standard import Family
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.methods import Minos
from bayesnuis.models import (
    Binomial,
    Gaussian,
    LogNormal,
    Sample,
    Sideband,
    Uniform,
    binned,
    counting,
    on_off,
    poisson_ratio,
)

HALF_CHI2_95 = 1.920729410347062


def simulate_toys(model, poi_value, toy_count=500):
    """Simulate ``toy_count`` toys at the conditional fit for ``poi_value``."""
    return model.simulate(
        model.profile.fit_conditional_point(poi_value), toy_count, np.random.default_rng(0)
    )


@given(st.integers(25, 400), st.floats(0.5, 10), st.floats(0.02, 0.25), st.floats(1.01, 1.3))
def test_minos_agrees_with_iminuit(n, b, b_error, kappa):
    def compute_twice_nll(mu, log_e, background):
        rate = mu * math.exp(log_e) + background
        constraint_terms = (log_e / math.log(kappa)) ** 2 + ((background - b) / (b * b_error)) ** 2
        return 2 * (rate - n * math.log(rate)) + constraint_terms

    minuit = Minuit(compute_twice_nll, mu=n - b, log_e=0, background=b)
    minuit.tol, minuit.strategy, minuit.limits["mu"] = 1e-4, 2, (0, None)
    expected = minuit.migrad().minos("mu", cl=0.9).merrors["mu"]
    efficiency = LogNormal(1, kappa=kappa)
    model = counting(n, background=Gaussian(b, b * b_error), efficiency=efficiency)
    actual = np.array(list(bn.interval(model, Minos(), level=0.9))) - (n - b)
    # Minuit's crossing stops within 1% of the cut, which is 0.5% of the distance.
    assert actual == pytest.approx([expected.lower, expected.upper], rel=5e-3)


@given(
    st.integers(0, 60),
    st.floats(0.1, 30),
    st.floats(0.02, 0.6),
    st.floats(0.02, 0.3),
    st.floats(0, 40),
)
def test_profile_agrees_with_iminuit(n, b, b_error, e_error, mu):
    def compute_twice_nll(mu, e, background):
        rate = mu * e + background
        constraint_terms = ((e - 1) / e_error) ** 2 + ((background - b) / (b_error * b)) ** 2
        return 2 * (rate - xlogy(n, rate)) + constraint_terms

    minuit = Minuit(compute_twice_nll, mu=mu, e=1, background=b)
    minuit.limits, minuit.tol, minuit.fixed["mu"] = (1e-12, None), 1e-5, True
    conditional = minuit.migrad().fval
    minuit.fixed["mu"], minuit.values = False, (max(n - b, 0.1), 1, b)
    model = counting(n, efficiency=Gaussian(1, e_error), background=Gaussian(b, b_error * b))
    assert model.profile.compute_profile_statistic(mu) == pytest.approx(
        conditional - minuit.migrad().fval, abs=1e-4
    )


@pytest.mark.parametrize(("x", "y"), [(3, 1), (1, 1), (1e4, 2), (1e9, 3), (1, 1e9)])
def test_poisson_ratio_toy_statistic_matches_binomial(x, y):
    """Toys with y = 0 have their best fit at infinity."""
    model, mu = poisson_ratio(x, y), x / y
    data = simulate_toys(model, mu)
    means = data.sum(axis=1, keepdims=True) * np.array([mu, 1]) / (1 + mu)
    expected = 2 * xlogy(data, data / np.maximum(means, 1e-300)).sum(axis=1)
    assert model.profile.compute_ratios(data, mu).q == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize("n", [1e3, 1e7, 1e9])
def test_toy_fits_converge_with_strong_nonlinear_correlation(n):
    """With as many parameters as data, every toy can be fitted perfectly."""
    model = counting(n, efficiency=LogNormal(1, kappa=1.5), background=LogNormal(n / 50, kappa=1.2))
    best_fits = model.profile.compute_ratios(simulate_toys(model, n), n).best
    assert best_fits.converged.all()
    assert best_fits.value == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    "model",
    [
        counting(3, background=1, efficiency=Gaussian(1, 0.5)),
        counting(2, background=Sideband(0, 2), efficiency=Binomial(1, 2)),
        counting(5, background=Uniform(1, 4), efficiency=Uniform(0.5, 1)),
        counting(0, background=Gaussian(3, 1), bounds=(None, None)),
        counting(
            [1e7, 2e7], signal=[1e6, 1e5], background=[Gaussian(1e7, 2e6), Gaussian(2e7, 4e6)]
        ),
        on_off(0, 0, tau=1, bounds=(None, None)),
    ],
    ids=["no efficiency", "none passed", "degenerate", "zero rate", "large yields", "zero rates"],
)
def test_toy_statistics_are_finite_for_degenerate_models(model):
    poi_value = float(model.profile.best[0] + model.profile.width)
    assert np.isfinite(
        model.profile.compute_ratios(simulate_toys(model, poi_value), poi_value).q
    ).all()


@pytest.mark.parametrize("unit", [1e-45, 1e45])
def test_minos_is_invariant_under_poi_unit(unit):
    def compute_scaled_endpoints(signal):
        model = counting(9, signal=signal, background=Gaussian(3, 1), efficiency=Gaussian(1, 0.1))
        return np.array(list(bn.interval(model, Minos(), level=0.9))) * signal

    assert compute_scaled_endpoints(unit) == pytest.approx(compute_scaled_endpoints(1), rel=1e-8)


def test_endpoint_is_precise_with_best_fit_at_infinity():
    interval = bn.interval(poisson_ratio(3, 0), Minos(), level=0.95)
    assert interval.lower == pytest.approx(1 / math.expm1(HALF_CHI2_95 / 3), rel=1e-6)
    assert interval.upper == math.inf
    assert interval.error < 1e-6


@pytest.mark.parametrize("b", [0, 3])
def test_unbounded_interval_ends_exactly_at_zero_rate(b):
    interval = bn.interval(counting(0, background=b), Minos(bounded=False), level=0.95)
    assert interval.lower == -b
    assert interval.upper == pytest.approx(HALF_CHI2_95 - b, abs=1e-8)


class Laplace(Family):
    def build_log_terms(self, y, *arguments):
        mean, scale = arguments
        return -ex.apply_elementwise("abs", y - mean) / scale - ex.log(scale)


def test_fit_finds_nondifferentiable_maximum():
    """The estimates of a Laplace sample are its median and its mean absolute deviation."""
    sample = build_observation(
        "y", [0.3, 1.2, -0.5, 0.8, 2.0], Laplace(), *map(ex.parameters, ("mu", "b"))
    )
    likelihood = Likelihood([Parameter("mu"), Parameter("b", 0.0)], [sample])
    data = np.random.default_rng(0).laplace(size=(300, 5))
    deviations = [
        np.abs(data - center).sum(axis=1) for center in (0.5, np.median(data, 1)[:, None])
    ]
    q = Profile(likelihood, likelihood.observed).compute_ratios(data, 0.5).q
    assert q == pytest.approx(10 * np.log(deviations[0] / deviations[1]), abs=1e-5)


def compute_on_off_deviance(on, off, mu):
    """−2 ln L of channels with tau = 1, at the backgrounds' closed-form fit."""
    half_coefficient = (on + off - 2 * mu) / 4
    b = half_coefficient + np.sqrt(half_coefficient**2 + off * mu / 2)
    return 2 * (mu + 2 * b - xlogy(on, mu + b) - xlogy(off, b)).sum()


@pytest.mark.parametrize(("channel_count", "toy_count"), [(40, 12), (2000, 1)])
def test_many_channel_fits_with_active_bounds_match_closed_form(channel_count, toy_count):
    """With 40 channels the fits share a Hessian; with 2,000 they use no Hessian."""
    assert 40 < fit.MAX_HESSIAN_PARAMETERS < 2000
    rng, mu = np.random.default_rng(1), 0.7
    model = on_off(rng.poisson(1.5, channel_count), rng.poisson(1, channel_count), tau=1)
    data = simulate_toys(model, 0.5, toy_count)
    for row, q in zip(data, model.profile.compute_ratios(data, mu).q, strict=True):
        on, off = row.reshape(2, -1)
        best = optimize.minimize_scalar(
            lambda mu, on=on, off=off: compute_on_off_deviance(on, off, mu),
            bounds=(1e-9, 3),
            options={"xatol": 1e-9},
        )
        assert q == pytest.approx(compute_on_off_deviance(on, off, mu) - best.fun, abs=1e-5)


@reference.needs_likelihoods
def test_workspace_toy_fits_at_zero_rates_match_newton(monkeypatch):
    """Shape variations take the rates of this workspace's empty bins to 0."""
    model = bn.load(reference.LIKELIHOODS_DIRECTORY / "histfactory" / "atlas_1lbb_700_250.json")
    data = simulate_toys(model, 0.0, 40)
    toy_fits = model.profile.fit_data(data, tolerance=1e-8)
    min_rates = model.likelihood.compute_asimov_data(toy_fits.point)[
        :, model.likelihood.poisson_mask
    ].min(axis=1)
    selected_rows = np.argsort(min_rates)[[0, 1, -1]]
    assert toy_fits.converged.all()
    assert min_rates[selected_rows[1]] < 0.01
    monkeypatch.setattr(strategies, "_MIN_BFGS_PARAMETERS", math.inf)
    newton_fits = model.profile.fit_data(data[selected_rows], start=toy_fits.point[selected_rows])
    assert toy_fits.value[selected_rows] == pytest.approx(newton_fits.value, abs=2e-5)


@pytest.mark.parametrize("count", [0.0, 2e-8])
def test_negligible_count_gives_zero_rate_boundary(count):
    # The second bin's rate is 1 + α, and the first bin pulls α well below −1.
    background = Sample([100.0, 1.0], histosys={"alpha": ([80.0, 0.0], [120.0, 2.0])})
    model = binned([50, 0], signal=Sample([1.0, 0.0]), background=background)
    data = model.with_data({"n": [50, count]}).data
    start, fixed_mask = np.array([[1.0, 0.0]]), np.array([[True, False]])
    fit_result = maximize_at_zero_rates(FitProblem(model.likelihood, data[None], start, fixed_mask))
    assert fit_result.converged[0]
    assert fit_result.point[0] == pytest.approx([1, -1], abs=1e-7)
