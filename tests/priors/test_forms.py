"""Priors that are written as text, and the registry of named priors."""

import pytest
from scipy import stats

import bayesnuis as bn
from bayesnuis.models import counting
from bayesnuis.priors import registry


@pytest.mark.parametrize(
    ("form", "expected_posterior"),
    [
        ("exponential:4", stats.gamma(4, scale=1 / (1 + 1 / 4))),
        ("power:-0.5", stats.gamma(3.5)),
        (" Uniform:0:1000", stats.gamma(4)),
    ],
)
def test_prior_form_gives_the_conjugate_posterior(form, expected_posterior):
    interval = bn.posterior(counting(3), form).interval(0.9)

    assert tuple(interval) == pytest.approx(expected_posterior.interval(0.9), rel=1e-6)


@pytest.mark.parametrize(
    ("form", "message"),
    [("cauchy:1", "unknown form"), ("normal:1", "MEAN:SIGMA"), ("halfnormal:x", "needs a number")],
)
def test_invalid_prior_form_names_the_cause(form, message):
    with pytest.raises(bn.ModelError, match=message):
        bn.posterior(counting(3), form)


@pytest.mark.parametrize("name", registry.OBJECTIVE_PRIORS)
def test_every_objective_prior_is_jeffreys_for_one_count(name):
    posterior = bn.posterior(counting(3), name)

    assert posterior.prior == name
    assert tuple(posterior.interval(0.9)) == pytest.approx(stats.gamma(3.5).interval(0.9), rel=1e-4)
