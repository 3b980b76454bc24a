"""Interval methods on random models, and regression tests for extreme inputs."""

import math

import method_sweep
import numpy as np
import pytest
from scipy import optimize, stats

import bayesnuis as bn
from bayesnuis.fitting.problem import FitProblem
from bayesnuis.fitting.strategies import maximize_with_bfgs
from bayesnuis.methods import (
    CLs,
    CousinsHighland,
    FeldmanCousins,
    Minos,
    PowerConstrained,
    ProjectedNeyman,
    RStar,
)
from bayesnuis.methods.neyman import marginal_construction
from bayesnuis.methods.neyman.constructions import compute_fixed_nuisance_p_values
from bayesnuis.models import (
    Binomial,
    Gaussian,
    LogNormal,
    Sideband,
    Uniform,
    counting,
    gaussian_mean,
    on_off,
)
from bayesnuis.toys.batch_p_values import compute_log_p_values
from bayesnuis.toys.hypothesis_tests import ToyTest

COSTLY = ("projected-neyman", "expected", "compare", "significance-all", "cls-exact", "cls-toys")
COSTLY += ("feldman-cousins-raw",)


# Seeds 0 and 3 have a nuisance parameter, and seed 25 has none. At seed 0 it is an efficiency that
# nothing measures, so the fit has no regular maximum and no degree of freedom.
NEED_KNOWN_BACKGROUND = ("neyman", "crow-gardner", "roe-woodroofe", "mandelkern-schultz")
NEED_IDENTIFIED_FIT = ("r-star", "modified-profile", "cox-reid", "rms", "goodness-of-fit")


def get_expected_outcomes(name):
    if name in NEED_KNOWN_BACKGROUND:
        return {3: "refused", 25: "ok"}
    if name in NEED_IDENTIFIED_FIT:
        return {0: "refused", 3: "ok"}
    is_slow = name in ("feldman-cousins", "cls", "power-constrained")
    return {3: "ok"} if is_slow else {0: "ok", 3: "ok"}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [name for name in method_sweep.CALLS if name not in COSTLY])
def test_random_models_have_the_pinned_outcome(name):
    expected = get_expected_outcomes(name)
    assert {seed: method_sweep.check_call(name, seed) for seed in expected} == expected


def test_feldman_cousins_reaches_a_low_upper_bound():
    """P(N ≤ 1) is 0.09 at the bound, so nothing below it is rejected."""
    actual = bn.interval(counting(1, bounds=(0, 4)), FeldmanCousins(), level=0.95)
    assert (actual.lower, actual.upper) == (pytest.approx(-math.log(0.95)), 4)


def test_r_star_falls_back_to_minos_on_a_nearly_flat_ridge():
    """The empty sideband puts the fit on a bound, along a ridge that is nearly flat."""
    measurements = {"efficiency": Binomial(193, 262), "background": Sideband(0, 2e-7)}
    model = counting(3e6, **measurements)
    actual, expected = (bn.interval(model, m(kind="upper"), level=0.9973) for m in (RStar, Minos))
    assert actual.upper == pytest.approx(expected.upper, rel=1e-6)


def test_cls_covers_after_a_deficit_outside_the_likely_outcomes():
    model, rng = on_off(7, 21, tau=1e-7), np.random.default_rng(1)
    limit = bn.interval(model, CLs(), level=0.95).upper
    for limit_fraction in (0.5, 1.5):
        covered = CLs().covers(model, model.data[None], limit_fraction * limit, level=0.95, rng=rng)
        assert covered[0] == (limit_fraction < 1)


def test_fixed_nuisance_p_values_match_a_direct_sum():
    signal, value = np.array([1.0, 2.0]), 2.0
    model = counting([3, 4], signal=signal, background=[Gaussian(3, 1), Gaussian(2, 0.5)])
    rows = model.simulate(np.array([0.0, 3.0, 2.0]), 2, np.random.default_rng(2))
    points, main_mask = model.profile.fit_data(rows).point, ~model.likelihood.auxiliary_mask
    outcomes = np.indices((30, 30)).reshape(2, -1).T
    p_values = compute_fixed_nuisance_p_values(model, rows, points, value, 0.05)
    for row, point, p in zip(rows, points, p_values, strict=True):
        rates = np.linspace(0, 25, 1251)[:, None] * signal + point[1:]
        max_log_likelihoods = (outcomes @ np.log(rates).T - rates.sum(axis=1)).max(axis=1)
        tested_rates = value * signal + point[1:]
        q = max_log_likelihoods - (outcomes @ np.log(tested_rates) - tested_rates.sum())
        is_extreme = q >= q[(outcomes == row[main_mask]).all(axis=1)] - 1e-9
        expected = stats.poisson.pmf(outcomes, tested_rates).prod(axis=1) @ is_extreme
        assert p == pytest.approx(expected, rel=1e-3)


def test_five_sigma_intervals_count_both_tails():
    model, level = counting(1e6, background=Gaussian(9e5, 1000)), 1 - 2 * stats.norm.sf(5)
    actual = bn.interval(model, FeldmanCousins(widen=False), level=level, seed=1)
    assert [(end - 1e5) / math.sqrt(2e6) for end in actual] == pytest.approx([-5, 5], abs=0.05)
    with pytest.raises(bn.ModelError, match="use FeldmanCousins"):
        bn.interval(model, ProjectedNeyman(), level=level)


def test_cousins_highland_rejects_a_level_beyond_its_draws():
    model = counting(1e6, background=Gaussian(9e5, 1e4))
    with pytest.raises(bn.ModelError, match="do not reach"):
        bn.interval(model, CousinsHighland(), level=stats.norm.cdf(5), seed=1)


def test_shared_toys_resolve_the_five_sigma_threshold():
    x = np.array([[0.5], [4.93], [5.07], [9.0]])
    alpha = 2 * stats.norm.sf(5)
    test = ToyTest(gaussian_mean(0, 1, bounds=(None, None)), "both", seed=1)
    assert (compute_log_p_values(test, x, 0.0, [alpha]) < math.log(alpha)).tolist() == [0, 0, 1, 1]


def test_band_error_includes_the_quantile_error():
    model, method = gaussian_mean(0, 1), CLs(toys=1000)
    limits = [
        method.compute_limits(model, [0.0], level=0.95, rng=np.random.default_rng(seed))[0][0]
        for seed in range(40)
    ]
    pulls = np.array([(limit.value - stats.norm.isf(0.025)) / limit.error for limit in limits])
    assert 0.6 < np.sqrt(np.mean(pulls**2)) < 1.25


def test_bfgs_converges_with_an_always_empty_bin():
    counts = [0, *[3] * 29]
    model = counting(counts, signal=[0.1] * 30, background=[Sideband(n, 1) for n in counts])
    data, fixed_mask = np.tile(model.data, (3, 1)), np.arange(31)[None] == 0
    start = np.tile(np.append(1.0, np.full(30, 2.0)), (3, 1))
    fit_result = maximize_with_bfgs(FitProblem(model.likelihood, data, start, fixed_mask))
    expected_background = optimize.brentq(lambda b: 3 / (b + 0.1) + 3 / b - 2, 1, 5)
    assert fit_result.converged.all()
    assert fit_result.point[0, 1:] == pytest.approx([0, *[expected_background] * 29], abs=1e-4)


@pytest.mark.parametrize("background", [Gaussian(2.6e8, 1e3), Sideband(2.6e8, 1)])
@pytest.mark.parametrize("sigmas", [1.5, 5])
def test_feldman_cousins_limit_matches_closed_form_for_an_extreme_deficit(background, sigmas):
    """The data have −2 ln λ = 2 mu, which only an upward fluctuation of √(2 mu) can reach."""
    model, level = counting(1, background=background), stats.norm.cdf(sigmas)
    actual = bn.interval(model, FeldmanCousins(widen=False), level=level, seed=1)
    assert actual.upper == pytest.approx(sigmas**2 / 2, abs=3 * actual.error)
    assert int(actual.notes[0].split()[0]) < 100_000


def test_marginal_construction_covers_up_to_the_limit_for_an_extreme_deficit():
    model = counting(1, background=Gaussian(2.6e8, 1e3))
    method, rng = FeldmanCousins(nuisance="marginal", widen=False), np.random.default_rng(1)
    limit = stats.norm.isf(0.1) ** 2 / 2
    for limit_fraction in (0.6, 1.5):
        assert method.covers(
            model, model.data[None], limit_fraction * limit, level=0.9, rng=rng
        ) == (limit_fraction < 1)


def test_averaged_poisson_table_matches_a_direct_sum():
    model, rng = counting(100, background=Gaussian(80, 20)), np.random.default_rng(0)
    points = np.column_stack([np.zeros(3000), rng.uniform(20, 160, 3000)])
    actual = marginal_construction._AveragedPoissonTable(model, points, 300).compute_pmf(
        np.ones(3000) / 3000, np.ones(1)
    )
    expected = stats.poisson.pmf(np.arange(301), 1 + points[:, 1:]).mean(axis=0)
    assert actual[0] == pytest.approx(expected, rel=1e-3, abs=1e-12)


def test_limit_at_zero_needs_few_toys():
    backgrounds = [Sideband(1994, 2620), LogNormal(0.6, kappa=1.27)]
    model = counting([0, 0], signal=[1, 0.5], background=backgrounds)
    actual = bn.interval(model, PowerConstrained(), level=0.6827, seed=1)
    # With no signal, 26% of experiments see no event: fewer than 1 − level.
    assert actual.upper == 0
    assert int(actual.notes[0].split()[0]) < 5000


def test_cousins_highland_covers_rejects_only_levels_beyond_its_draws():
    model, rng = counting(1e6, background=Gaussian(9e5, 1e4)), np.random.default_rng(1)

    def is_covered(sigmas, value_sigmas):
        value, level = 1e5 + value_sigmas * math.hypot(1e3, 1e4), stats.norm.cdf(sigmas)
        return CousinsHighland().covers(model, model.data[None], value, level=level, rng=rng)[0]

    assert is_covered(3.5, value_sigmas=3.35)
    assert not is_covered(3.5, value_sigmas=3.65)
    with pytest.raises(bn.ModelError, match="do not reach"):
        is_covered(5, value_sigmas=4.5)


def test_r_star_falls_back_to_minos_on_a_flat_ridge():
    """Nothing measures the efficiency, so only its product with mu is known."""
    for unit in (1, 1e45):
        backgrounds = [Sideband(30, 8.9), Gaussian(2.7, 0.1), 26.2]
        signal = unit * np.array([1, 0.65, 1.8])
        model = counting(
            [9, 7, 36], signal=signal, efficiency=Uniform(0.75, 1.04), background=backgrounds
        )
        actual, expected = (bn.interval(model, m(), level=0.6827) for m in (RStar, Minos))
        assert tuple(actual) == pytest.approx(tuple(expected), rel=1e-5, abs=0)


@pytest.mark.parametrize(
    ("seed", "name"),
    [(34, "cox-reid"), (102, "r-star"), (49, "power-constrained"), (18, "significance")],
)
def test_sweep_regression_cases_pass(seed, name):
    assert method_sweep.check_call(name, seed) == "ok"


@pytest.mark.parametrize("method", [CLs(calculator="toys"), FeldmanCousins()])
def test_toy_limit_is_infinite_when_the_likelihood_plateaus(method):
    """The efficiency is within 1.8 standard deviations of 0, so no signal is excluded at 3."""
    model = method_sweep.draw_method_case(6)[1](1.0)
    assert bn.interval(model, method, level=0.9973, seed=1).upper == math.inf


@pytest.mark.parametrize(("name", "seed"), [("cox-reid", 523), ("rms", 610)])
def test_stated_errors_cover_a_change_of_unit(name, seed):
    assert method_sweep.check_call(name, seed) == "ok"


def test_profile_fit_finds_the_maximum_at_zero_efficiency():
    """Past some signal the efficiency drops to 0, which adds its squared pull to q."""
    model = counting(0, efficiency=Gaussian(0.5, 0.1), background=3)
    assert model.profile.compute_ratios(model.data[None], 1000.0).q == pytest.approx([25.0])


@pytest.mark.parametrize(
    ("name", "seed"), [("power-constrained", 10), ("power-constrained", 534), ("cls", 5046)]
)
def test_verdict_on_a_deficit_agrees_with_the_interval(name, seed):
    assert method_sweep.check_call(name, seed) == "ok"


@pytest.mark.parametrize("limit_fraction", [0.97, 1.03])
def test_power_constrained_verdict_changes_at_the_limit_after_a_deep_deficit(limit_fraction):
    model, method, level = method_sweep.draw_method_case(18)[1](1.0), PowerConstrained(), 0.9973
    value = limit_fraction * bn.interval(model, method, level=level, seed=1).upper
    rng = np.random.default_rng(1)
    (is_covered,) = method.covers(model, model.data[None], value, level=level, rng=rng)
    assert is_covered == (limit_fraction < 1)


def test_significance_of_a_deep_deficit_beside_empty_channels():
    """The toy proposal has a negative signal, which the empty channels barely allow."""
    actual = bn.significance(method_sweep.draw_method_case(20022)[1](1.0), seed=1)
    assert actual.p == pytest.approx(1, abs=1e-3)
