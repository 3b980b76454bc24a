"""Each family's density against SciPy, and consistency of its toys, information and Asimov data."""

import numpy as np
import pytest
from scipy import stats

from bayesnuis.errors import NotApplicable
from bayesnuis.graph import expression as ex
from bayesnuis.likelihood.components import Parameter, build_observation
from bayesnuis.likelihood.families import additional
from bayesnuis.likelihood.families.standard import (
    BINOMIAL,
    NORMAL,
    POISSON,
    MultivariateNormalFamily,
)
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.likelihood.simulation import simulate_data

A, B = ex.parameters("a"), ex.parameters("b")
POINT = np.array([2.5, 1.5])
COVARIANCE = np.array([[2.0, -0.7], [-0.7, 0.5]])
FRACTIONS = ex.concat([A, B, 1.0]) / (A + B + 1.0)

# The family, its arguments, the distribution at POINT, and whether it has Asimov data.
CASES = {
    "Poisson": (POISSON, [A * B], stats.poisson(3.75), True),
    "Normal": (NORMAL, [A + B, 2.0], stats.norm(4, 2), True),
    "Normal width": (NORMAL, [A, A * B], stats.norm(2.5, 3.75), False),
    "Binomial": (BINOMIAL, [12, B / A], stats.binom(12, 0.6), True),
    "log-normal": (
        additional.LogNormalFamily(),
        [A - B, 0.4],
        stats.lognorm(0.4, scale=np.e),
        True,
    ),
    "exponential": (additional.GammaFamily(), [1.0, A / B], stats.expon(scale=5 / 3), True),
    "gamma": (additional.GammaFamily(), [A, B], stats.gamma(2.5, scale=1.5), False),
    "beta": (additional.BetaFamily(), [A, B], stats.beta(2.5, 1.5), False),
    "t location": (additional.StudentTFamily(), [A, B, 4.0], stats.t(4, 2.5, 1.5), False),
    "t degrees of freedom": (additional.StudentTFamily(), [1.0, B, A], stats.t(2.5, 1, 1.5), False),
    "negative binomial": (
        additional.NegativeBinomialFamily(),
        [A + B, 3.0],
        stats.nbinom(3, 3 / 7),
        True,
    ),
    "multinomial": (
        additional.MultinomialFamily(3),
        [9 * FRACTIONS],
        stats.multinomial(9, [0.5, 0.3, 0.2]),
        True,
    ),
    "correlated": (
        MultivariateNormalFamily(COVARIANCE),
        [ex.concat([A * B, B])],
        stats.multivariate_normal([3.75, 1.5], COVARIANCE),
        True,
    ),
}


def build_likelihood(family, arguments):
    size = ex.as_expression(arguments[0]).size
    observation = build_observation("y", np.ones(size), family, *arguments)
    return Likelihood([Parameter("a"), Parameter("b")], [observation])


@pytest.mark.parametrize("name", CASES)
def test_family_density_information_and_asimov_data_are_consistent(name):
    family, arguments, distribution, has_asimov = CASES[name]
    likelihood, toy_count = build_likelihood(family, arguments), 200_000
    toys = simulate_data(
        likelihood, POINT, toy_count, np.random.default_rng(1), likelihood.observed
    )

    toy_subset = toys[:20]
    log_density = likelihood.compute_log_likelihood(
        POINT, toy_subset
    ) + likelihood.compute_log_constant(toy_subset)
    expected = (distribution.logpmf if family.is_discrete else distribution.logpdf)(
        toy_subset.squeeze()
    )
    assert log_density == pytest.approx(expected, rel=1e-10)

    # The score has mean 0 and covariance I only if simulator, density and information all agree.
    information, score = (
        likelihood.compute_fisher_information(POINT)[0],
        likelihood.gradient_program(POINT, toys)[:, 1:],
    )
    score_sigmas = np.sqrt(np.diagonal(information))
    assert (np.abs(score.mean(axis=0)) < 4 * score_sigmas / toy_count**0.5).all()
    products = score[:, :, None] * score[:, None]
    error = products.std(axis=0) / toy_count**0.5
    assert (np.abs(products.mean(axis=0) - information) < 4 * error).all()
    poi_information = likelihood.evaluate_graph(
        likelihood.poi_information_terms, POINT, likelihood.observed
    ).sum()
    assert poi_information == pytest.approx(information[0, 0])

    if not has_asimov:
        with pytest.raises(NotApplicable, match="use toys"):
            likelihood.compute_asimov_data(POINT)
        return
    outputs, hessians = likelihood.hessian_program.evaluate_with_jacobian(
        POINT, likelihood.compute_asimov_data(POINT)
    )
    assert outputs[0, 1:] == pytest.approx([0, 0], abs=1e-12)
    assert -hessians[0] == pytest.approx(information)


def test_poisson_information_matches_closed_form():
    information = build_likelihood(POISSON, [0.8 * A + B]).compute_fisher_information(POINT)[0]
    assert information == pytest.approx(np.outer([0.8, 1], [0.8, 1]) / 3.5)


def test_binomial_draws_accept_noninteger_trials():
    draws = BINOMIAL.draw_values(
        np.random.default_rng(0), np.full((50_000, 1), 3.6), np.full((1, 1), 0.9)
    )
    assert draws.max() == 3.6
    assert draws.mean() == pytest.approx(3.24, abs=0.01)
