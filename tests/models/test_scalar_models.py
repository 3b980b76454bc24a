"""Likelihoods, priors and argument validation of the built-in scalar models."""

import math

import numpy as np
import pytest
from scipy import stats

import bayesnuis as bn
from bayesnuis import models
from bayesnuis.methods import Minos
from bayesnuis.models import (
    Binomial,
    Gamma,
    Gaussian,
    LogNormal,
    Sideband,
    Uniform,
    counting,
    gaussian_mean,
    on_off,
)
from bayesnuis.models.exact_forms import KnownBackgroundForm, OnOffForm, find_exact_form


@pytest.mark.parametrize(
    ("measurement", "log_density"),
    [
        (Gaussian(0.5, 0.2), stats.norm.logpdf(0.5, 0.6, 0.2)),
        (LogNormal(0.5, kappa=1.3), stats.norm.logpdf(math.log(0.5), math.log(0.6), math.log(1.3))),
        (Sideband(4, 5), stats.poisson.logpmf(4, 3)),
        (Gamma(0.5, 0.25), stats.poisson.logpmf(4, 4.8)),
        (Binomial(7, 10), stats.binom.logpmf(7, 10, 0.6)),
        (Uniform(0.1, 0.9), 0.0),
    ],
)
def test_measurement_adds_its_log_density_to_the_likelihood(measurement, log_density):
    model = counting(3, signal=2, efficiency=measurement, background=1)
    expected = stats.poisson.logpmf(3, 0.6 * 2 * 1.5 + 1) + log_density
    assert model.twice_nll({"mu": 1.5, "efficiency": 0.6}) == pytest.approx(-2 * expected)


def test_one_object_is_one_parameter_and_equal_objects_are_two():
    shared = Gaussian(1, 0.1)
    model = counting(
        [1, 2, 3], efficiency=[shared, 1, shared], background=[Gamma(1, 1), Gamma(1, 1), 0]
    )
    assert model.parameters == ("mu", "efficiency", "background[0]", "background[1]")


def test_k_sidebands_are_flat_in_their_sum():
    """With signal everywhere absent, the total background is then that of one merged sideband."""
    from bayesnuis.bayes.nuisance_prior import draw_nuisances

    model = on_off([0] * 8, [0, 1, 0, 3, 0, 0, 2, 0], tau=2)
    totals = draw_nuisances(model, 20_000, np.random.default_rng(0))[:, 1:].sum(axis=1)
    assert stats.kstest(totals, stats.gamma(7, scale=0.5).cdf).pvalue > 0.01


def test_fixing_parameters_gives_an_exact_form():
    model = counting(4, signal=2, efficiency=Gaussian(1, 0.1), background=Sideband(3, 2))
    assert find_exact_form(model) is None
    assert find_exact_form(model.fix(efficiency=0.5)) == OnOffForm(0, 2, 1.0, 2.0)
    assert find_exact_form(model.fix(efficiency=0.5, background=1.5)) == KnownBackgroundForm(
        0, 1.0, 1.5
    )


def test_description_code_rebuilds_the_model():
    shared = LogNormal(1, kappa=1.2, name="lumi")
    model = counting([1, 2], efficiency=shared, background=[shared, Sideband(2, 3)], bounds=(0, 9))
    model = model.fix(background=0.5)
    assert eval(model.description.code, dict(vars(models))).fingerprint == model.fingerprint


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: counting(-1), "-1"),
        (lambda: counting(math.nan), "nan"),
        (lambda: counting("3"), "'3'"),
        (lambda: counting([]), "0"),
        (lambda: counting(1, background=Gaussian(3, 0)), "sigma.*0"),
        (lambda: counting(1, background=-2), "-2"),
        (lambda: counting([1, 2], background=[1, 2, 3]), "2 channels.*3"),
        (lambda: counting([1, 2], signal=[0, 0], background=1), "every channel"),
        (lambda: counting([1, 2], signal=[1, 0]), "channel 1"),
        (lambda: counting(1, bounds=(2, 1)), r"\(2, 1\)"),
        (lambda: counting(1, efficiency=Gamma(1, 1, name="mu")), "two parameters"),
        (lambda: on_off(1, 2, tau=0), "tau"),
        (lambda: gaussian_mean(1, -1), "-1"),
        (lambda: LogNormal(1, kappa=0.1), "0.1"),
        (lambda: Binomial(5, 4), "5"),
        (lambda: Gaussian(1, 1, prior="wide"), "known: flat"),
        (lambda: counting(1).fix(nu=1), "known: mu"),
        (lambda: counting(1).fix(mu=-1), "outside"),
        (lambda: bn.posterior(counting(1).fix(mu=1)), "is fixed"),
        (lambda: bn.posterior(counting(1), "uniform"), "known: flat, 1/mu"),
        (lambda: bn.posterior(counting(1), stats.norm), "arguments"),
        (lambda: bn.posterior(counting(1), stats.poisson(3)), "continuous"),
        (lambda: bn.posterior(counting(1, bounds=(-1, None)), "1/mu"), "mu ≥ 0"),
        (lambda: bn.posterior(counting(1), engine="mcmc"), "known: auto"),
        (lambda: bn.posterior(counting(1)).interval(95), "0.95"),
        (lambda: bn.posterior(counting(1)).interval(0.9, kind="widest"), "known: central"),
        (lambda: bn.interval(counting(1), Minos, level=0.9), r"Minos\(\)"),
        (lambda: bn.posterior(3), "int"),
    ],
)
def test_error_message_names_the_invalid_input(call, message):
    with pytest.raises(bn.ModelError, match=message):
        call()
