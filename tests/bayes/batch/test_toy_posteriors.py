"""Batched coverage outcomes, compared with the interval computed for each toy."""

import numpy as np
import pytest
from scipy import stats

from bayesnuis.bayes.nuisance_prior import build_nuisance_rule, draw_nuisances
from bayesnuis.methods import Bayes, Method, Outcome
from bayesnuis.models import Gamma, Gaussian, LogNormal, counting, gaussian_mean, on_off

COUNTING_MODEL = counting(5, background=Gaussian(3, 1), efficiency=LogNormal(0.85, kappa=1.1))
LEVELS = [0.6827, 0.95]


@pytest.mark.parametrize(
    ("model", "truth", "method"),
    [
        (COUNTING_MODEL, [3, 0.85, 3], Bayes("flat", kind="upper")),
        (COUNTING_MODEL, [0, 0.85, 3], Bayes("reference", kind="hpd")),
        (COUNTING_MODEL, [40, 0.85, 3], Bayes("jeffreys")),
        (COUNTING_MODEL, [1, 0.85, 3], Bayes("1/sqrt(mu)", kind="lower")),
        (counting(3, background=Gamma(1, 0.9)), [2, 1], Bayes("flat")),
        (on_off([2] * 5, [1] * 5, tau=1), [1] * 6, Bayes("reference", kind="upper")),
        (gaussian_mean(0, 1, bounds=(None, None)), [-2], Bayes(stats.laplace(), kind="hpd")),
    ],
)
def test_batched_outcomes_match_per_toy_intervals(model, truth, method):
    rng = np.random.default_rng(0)
    data = model.simulate(np.array(truth, dtype=float), 2000, rng)
    outcomes = method.judge(model, data, truth[0], levels=LEVELS, rng=rng)
    # Select up to 10 toys of each outcome, because few toys fail to cover.
    selected_rows = np.concatenate([np.flatnonzero(outcomes[0] == code)[:10] for code in range(3)])
    expected = Method._classify_by_intervals(
        method, model, data[selected_rows], truth[0], levels=LEVELS, rng=rng
    )
    assert (outcomes[:, selected_rows] == expected).all()
    assert not (outcomes == Outcome.FAILED).any()


def test_gaussian_limit_coverage_matches_closed_form():
    model, rng = gaussian_mean(0, 1), np.random.default_rng(1)
    x = rng.normal(2.5, 1, (20_000, 1))
    covered = Bayes("flat", kind="upper").covers(model, x, 2.5, level=0.9, rng=rng)
    expected = stats.norm.cdf(x[:, 0] - 2.5) >= 0.1 * stats.norm.cdf(x[:, 0])
    assert (covered != expected).sum() <= 1


def test_toy_outcome_is_improper_only_if_cutoffs_disagree():
    model, rng = counting(0), np.random.default_rng(2)
    outcomes = [
        Bayes("1/mu").judge(model, np.zeros((1, 1)), value, levels=[0.6827], rng=rng)[0, 0]
        for value in (0.1, 3.0)
    ]
    assert outcomes == [Outcome.IMPROPER, Outcome.BELOW]


@pytest.mark.parametrize("kind", ["upper", "hpd"])
def test_nuts_for_each_toy_agrees_with_quadrature(kind):
    rng = np.random.default_rng(3)
    data = COUNTING_MODEL.simulate(np.array([6, 0.85, 3]), 100, rng)
    expected, actual = (
        Bayes("reference", kind=kind, engine=engine).covers(
            COUNTING_MODEL, data, 6.0, level=0.8, rng=rng
        )
        for engine in ("quadrature", "nuts")
    )
    assert 10 < (~expected).sum() < 35
    assert (expected != actual).sum() <= 2


def test_nuisance_rule_and_draws_match_measurement_densities():
    background, efficiency = (
        stats.truncnorm(-3, np.inf, 3, 1),
        stats.lognorm(np.log(1.1), scale=0.85),
    )
    points, weights = build_nuisance_rule(COUNTING_MODEL, 10)
    assert weights @ points[:, 1:] ** 3 == pytest.approx(
        [efficiency.moment(3), background.moment(3)]
    )
    draws = draw_nuisances(COUNTING_MODEL, 20_000, np.random.default_rng(4))
    assert stats.kstest(draws[:, 2], background.cdf).pvalue > 0.01
