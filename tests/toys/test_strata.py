"""Stratified toys: uniform ranks, and p-values whose stated errors match their scatter."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import bayesnuis as bn
from bayesnuis.methods import CLs, FeldmanCousins
from bayesnuis.models import (
    Binomial,
    Gamma,
    Gaussian,
    LogNormal,
    Sideband,
    Uniform,
    counting,
    on_off,
    shapes,
    unbinned,
)
from bayesnuis.toys import strata
from bayesnuis.toys.hypothesis_tests import ToyTest
from bayesnuis.toys.mixture import ProposalMixture
from bayesnuis.toys.statistics import compute_test_statistic


def build_mvnormal_and_student_t_model():
    with pm.Model() as graph:
        mu = pm.HalfFlat("mu")
        covariance = np.array([[1.0, 0.6], [0.6, 2.0]])
        pm.MvNormal("x", mu * np.array([1.0, -0.5]), covariance, observed=[1.0, 0.2])
        pm.StudentT("y", nu=4, mu=mu, sigma=2, observed=0.5)
    return bn.Model(graph, poi="mu")


MODELS = {
    "no events": lambda: counting(0, background=Gaussian(0.11, 0.011)),
    "only counts": lambda: on_off(3, 2, tau=1),
    "binomial": lambda: counting(5, efficiency=Binomial(8, 10), background=LogNormal(3, kappa=1.3)),
    "huge counts": lambda: counting(1e9, signal=1e-45, background=Sideband(1e9, 1)),
    "three events": lambda: unbinned(
        [3, 5, 5.1], range=(0, 10), signal=shapes.gaussian(5, 0.3), background=shapes.uniform()
    ),
    "PyMC": build_mvnormal_and_student_t_model,
}


@pytest.mark.parametrize("name", MODELS)
def test_ranks_are_uniform(name):
    model, rng = MODELS[name](), np.random.default_rng(0)
    profile = model.profile
    points = np.array(
        [profile.fit_conditional_point(profile.best[0] + 2 * profile.width), profile.best]
    )
    mixture = ProposalMixture(model.likelihood, model.data, points, np.array([0.7, 0.3]))
    ranks = strata.StratificationStatistic.from_points(mixture, *points).compute_ranks(
        mixture.draw_toys(40_000, rng), rng
    )
    assert stats.kstest(ranks, "uniform").pvalue > 0.01


def test_cell_probabilities_correct_for_omitted_toys():
    ranks = np.random.default_rng(0).random(4000)
    ranks = np.sort(ranks[(ranks < 0.2) | (np.arange(4000) % 10 == 0)])
    cells = strata.compute_cell_probabilities(ranks)
    assert (cells.sum(), cells @ ranks**2) == pytest.approx((1, 1 / 3), abs=2e-3)


def test_few_toys_give_the_exact_sum_within_their_errors():
    model = counting([1, 4], signal=[1, 2], background=[0.5, Sideband(6, 2)])
    exact = ToyTest(model, "upper", 0, null=0.0).estimate_p_value(2.5)
    estimates = [
        ToyTest(model, "upper", seed, 0.0, allow_exact=False).estimate_p_value(2.5, rtol=0.015)
        for seed in range(25)
    ]
    pulls = np.array([(estimate.p - exact.p) / estimate.error for estimate in estimates])
    assert exact.toy_count == 0
    assert abs(pulls.mean()) < 0.6
    assert 0.6 < pulls.std() < 1.35
    # Unweighted toys would need this many for the numerator alone.
    assert max(estimate.toy_count for estimate in estimates) < 0.1 / exact.p / 0.015**2


def test_only_toys_near_the_threshold_are_refitted():
    model = counting([2, 5], efficiency=LogNormal(1, kappa=1.2), background=[Gaussian(3, 1), 4])
    ensemble = ToyTest(model, "upper", 1, null=0.0).build_ensemble(3.5)
    ensemble.ensure_toy_count(3000)
    ensemble.compute_statistics(3.5, "upper")
    threshold = model.profile.compute_profile_statistic(3.9)
    screened, full = (
        ensemble.compute_statistics(3.9, "upper", threshold),
        ensemble.compute_statistics(3.9, "upper"),
    )
    assert ((screened >= threshold) == (full >= threshold)).all()
    assert np.mean(screened != full) > 0.5


def test_pilot_finds_a_tail_far_from_the_data():
    """Most of the tail has several events and a high measurement of the efficiency."""
    model = counting(2, background=Gaussian(20, 2), efficiency=Gaussian(1, 0.15))
    rngs = map(np.random.default_rng, range(12))
    limits = [CLs().compute_limits(model, [None], level=0.95, rng=rng)[0][0] for rng in rngs]
    assert max(limit.toy_count for limit in limits) < 40_000
    assert np.std([estimate.value for estimate in limits]) < 1.5 * np.mean(
        [estimate.error for estimate in limits]
    )


def test_error_includes_a_tail_region_without_a_proposal():
    """A fifth of the tail has a deficit in the first channel, where the data have none."""
    backgrounds = [Uniform(12.9, 63.6), Gamma(5.87, 2.08)]
    model = counting([22, 0], signal=[0.216, 0.129], background=backgrounds)
    estimates = [
        ToyTest(model, "upper", seed, null=0.0).estimate_p_value(28.0, rtol=0.1)
        for seed in range(8)
    ]
    median_p = np.median([estimate.p for estimate in estimates])
    assert all(abs(estimate.p - median_p) < 3.5 * estimate.error for estimate in estimates)
    assert min(estimate.toy_count for estimate in estimates) > 10_000


def test_both_tails_of_a_small_count_are_drawn_at_95_percent():
    """A count of 8 or more, where 0 was seen, is a fifth of the p-value at the upper end."""
    model = counting(0, signal=1.1, background=Gaussian(0.115, 0.001), bounds=(-0.1, None))
    method = FeldmanCousins(widen=False)
    intervals = [bn.interval(model, method, level=0.95, seed=seed) for seed in range(8)]
    value, rng = (
        float(np.median([interval.upper for interval in intervals])),
        np.random.default_rng(0),
    )
    assert all(abs(interval.upper - value) < 3.5 * interval.error for interval in intervals)
    q = compute_test_statistic(
        model,
        model.simulate(model.profile.fit_conditional_point(value), 60_000, rng),
        value,
        "both",
    )
    assert np.mean(q >= model.profile.compute_profile_statistic(value) - 1e-6) == pytest.approx(
        0.05, rel=0.06
    )


def test_deficit_that_no_toy_reaches_raises_convergence_error():
    """The second channel's rate reaches 0 first, so no signal can empty the third."""
    backgrounds = [Uniform(427, 517), Uniform(0.1334, 0.1335), Sideband(25, 0.098)]
    model = counting([426, 0, 0], signal=[0.21, 0.18, 0.27], background=backgrounds)
    with pytest.raises(bn.ConvergenceError, match="as deep a deficit"):
        bn.interval(model, CLs(), level=0.95, seed=1)
