"""Discovery p-values of each significance test, against closed forms and exact sums."""

import json
import math

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

import bayesnuis as bn
from bayesnuis.models import (
    Free,
    Gaussian,
    LogNormal,
    Sideband,
    counting,
    gaussian_mean,
    on_off,
    poisson_ratio,
    shapes,
    unbinned,
)
from bayesnuis.models.normal_sample import normal_sample


def assert_within_error(result, expected, max_relative_error=0.03):
    assert result.error < max_relative_error * result.p
    assert abs(result.p - expected) < 4 * result.error


@pytest.mark.parametrize("case", reference.select_reference_cases("z_bi", "z_li_ma", "z_n"))
def test_z_matches_reference_cases(case):
    spec, model = case["model"], reference.build_reference_model(case)
    if case["method"] == "z_n":
        background = Gaussian(spec["m"] / spec["tau"], math.sqrt(spec["m"]) / spec["tau"])
        model = counting(spec["n"], background=background)
    test = {"z_bi": "binomial", "z_li_ma": "likelihood", "z_n": "hybrid"}[case["method"]]
    assert bn.significance(model, test=test).z == pytest.approx(
        case["value"], abs=case["tolerance"]
    )


@pytest.mark.parametrize(
    ("model", "null", "test", "expected"),
    [
        (counting(9, background=3), 0, "poisson", stats.poisson.sf(8, 3)),
        (counting(9, signal=2, background=3), 1.5, "poisson", stats.poisson.sf(8, 6)),
        (counting(0, background=3), 0, "poisson", 1.0),
        (
            counting(9, background=3, efficiency=LogNormal(0.8, kappa=1.3)),
            0,
            "poisson",
            stats.poisson.sf(8, 3),
        ),
        (on_off(9, 0, tau=3), 0, "binomial", 0.25**9),
        (poisson_ratio(10, 3), 1, "binomial", stats.binom.sf(9, 13, 0.5)),
        (gaussian_mean(-3, 2), 0, "likelihood", special.ndtr(1.5)),
    ],
)
def test_auto_selects_an_exact_test_when_one_applies(model, null, test, expected):
    result = bn.significance(model, null=null)
    assert (result.test, result.seed) == (test, None)
    assert result.p == pytest.approx(expected, rel=1e-9)


def test_auto_selects_wilks_only_at_high_counts():
    assert bn.significance(counting(6, background=Gaussian(2, 1)), seed=1).test == "supremum"
    assert bn.significance(counting(1100, background=Gaussian(1e3, 30))).test == "likelihood"
    sparse = on_off([3] * 12, [2] * 12, tau=1)
    assert bn.significance(sparse, rtol=0.3, seed=1).test == "supremum"


@given(st.integers(1, 300), st.integers(1, 300), st.floats(0.1, 10))
def test_likelihood_test_matches_li_ma_and_hybrid_matches_binomial(n, m, tau):
    model, b = on_off(n, m, tau=tau), (n + m) / (1 + tau)
    q = 2 * (n * math.log(n / b) + m * math.log(m / (tau * b)))
    li_ma = math.copysign(math.sqrt(max(q, 0)), n - m / tau)
    assert bn.significance(model, test="likelihood").z == pytest.approx(li_ma, abs=1e-4)
    exact = bn.significance(model, test="binomial").z
    assert bn.significance(model, test="hybrid").z == pytest.approx(exact, abs=1e-6)


def test_r_star_of_one_count_has_a_closed_form():
    r, u = math.sqrt(2 * (12 * math.log(3) - 8)), math.sqrt(12) * math.log(3)
    result = bn.significance(counting(12, background=4), test="r*")
    assert result.z == pytest.approx(r + math.log(u / r) / r, abs=1e-5)


@pytest.mark.parametrize("test", ["likelihood", "toys", "hybrid", "feldman-cousins"])
def test_forty_sigma_is_finite(test):
    model = counting(1e9 + 4e8, background=Gaussian(1e9, 1e7))
    result = bn.significance(model, test=test, rtol=0.1, seed=1)
    assert result.z == pytest.approx(40, abs=0.02)
    assert result.log_p == pytest.approx(special.log_ndtr(-40), abs=0.5)
    assert "e-350" in repr(result)


def test_five_sigma_by_importance_sampling_agrees_with_the_exact_p():
    """Unweighted toys would need 100/p, which is 8 × 10⁸, for 10%."""
    result = bn.significance(counting(16, background=3), test="toys", toys=1000, seed=1)
    assert_within_error(result, stats.poisson.sf(15, 3), max_relative_error=0.1)


def test_toy_errors_give_standard_normal_pulls():
    model, exact = gaussian_mean(5, 1), special.ndtr(-5)
    runs = [bn.significance(model, test="toys", toys=2000, seed=seed) for seed in range(100)]
    pulls = np.array([(run.p - exact) / run.error for run in runs])
    assert abs(pulls.mean()) < 0.35
    assert 0.8 < pulls.std() < 1.25


def test_sampled_toys_agree_with_the_exact_sum():
    model = on_off(25, 6, tau=2)
    exact = bn.significance(model, test="toys")
    assert exact.z > 5
    assert_within_error(bn.significance(model, test="toys", toys=40_000, seed=1), exact.p)


def test_toys_with_empty_channels_match_the_exact_sum():
    """Under the null they stay empty, and only add −signal to the log-likelihood."""
    sidebands = [Sideband(6, 2), Sideband(0, 2)]
    model = counting([60, 0], signal=[1, 0.5], background=sidebands)
    n, m = np.indices((200, 200)).astype(float)
    b = np.maximum(n + m, 1e-9) / 3
    # The free fit has the rate n/1.5 in the first channel, and the background m/1.5.
    log_ratio = special.xlogy(n, n / 1.5 / b + 1e-300) + special.xlogy(m, m / 1.5 / b + 1e-300)
    q = np.where(n > m, 2 * log_ratio, 0.0)
    weights = stats.poisson.pmf(n, 22) * stats.poisson.pmf(m, 44)
    exact = weights[q >= q[60, 6] - 1e-9].sum()
    assert exact < 1e-12
    for seed in range(4):
        assert_within_error(bn.significance(model, test="toys", rtol=0.05, seed=seed), exact, 0.06)


@pytest.mark.parametrize("toys", [None, 20_000])
def test_toys_with_an_empty_sideband_match_the_exact_sum(toys):
    n, m = np.indices((250, 100)).astype(float)
    b = np.maximum(n + m, 1e-9) / 1.5
    q = np.where(n > 2 * m, special.xlogy(n, n / b) + special.xlogy(m, 2 * m / b), 0.0)
    exact = (stats.poisson.pmf(n, 40) * stats.poisson.pmf(m, 20))[q >= q[60, 0] - 1e-9].sum()
    result = bn.significance(on_off(60, 0, tau=0.5), test="toys", toys=toys, seed=1)
    assert result.p == pytest.approx(exact, rel=4 * result.error / result.p + 1e-5, abs=0)


def test_toys_of_a_normal_sample_give_students_t():
    values = [1.2, 0.3, 2.2, 1.7, 0.9]
    exact = stats.ttest_1samp(values, 0, alternative="greater").pvalue
    assert_within_error(bn.significance(normal_sample(values), rtol=0.04, seed=1), exact, 0.05)


def test_unweighted_toys_give_a_bound_and_never_zero():
    model = counting(16, background=3)
    result = bn.significance(model, test="toys", toys=1000, importance=False, seed=1)
    assert result.bound
    assert result.p == pytest.approx(1 - 0.05 ** (1 / 1000))
    assert "< 0.00299" in repr(result)


@pytest.mark.parametrize("background", [Gaussian(100, 10), Sideband(1, 0.02)])
def test_hybrid_toys_agree_with_quadrature(background):
    model = counting(200 if isinstance(background, Gaussian) else 900, background=background)
    exact = bn.significance(model, test="hybrid")
    assert exact.z > 4.5
    result = bn.significance(model, test="hybrid", toys=30_000, seed=1)
    assert_within_error(result, exact.p, max_relative_error=0.05)


def test_hybrid_with_a_log_normal_matches_quad():
    prior = stats.lognorm(math.log(1.4), scale=3)
    exact = integrate.quad(lambda b: stats.poisson.sf(14, b) * prior.pdf(b), 0, 80, epsabs=0)[0]
    model = counting(15, background=LogNormal(3, kappa=1.4), efficiency=Gaussian(1, 0.1))
    assert bn.significance(model, test="hybrid").p == pytest.approx(exact, rel=1e-7)


def test_free_mass_gives_the_gross_vitells_trial_factor():
    """Upcrossings of a Gaussian peak of width w on a flat background: L/(2π√2 w) e^(−Z²/2)."""
    events = np.append(
        np.linspace(0, 30, 900), stats.norm(15, 0.5).ppf(np.linspace(0.02, 0.98, 28))
    )
    model = unbinned(
        events,
        range=(0, 30),
        signal=shapes.gaussian(Free(3, 27), 0.5),
        background=shapes.uniform(),
        background_yield=900,
    )
    local = bn.significance(model, test="likelihood")
    assert "local" in " ".join(local.notes)
    result = bn.significance(model, toys=300, seed=1)
    # Poisson skewness raises Z by 1/(6√b), for the b = 40 background events under the peak.
    z = local.z + 1 / (6 * math.sqrt(40))
    expected = special.ndtr(-z) + 24 / (2 * math.pi * math.sqrt(2) * 0.5) * math.exp(-(z**2) / 2)
    assert result.p > 10 * local.p
    assert result.error < 3 / math.sqrt(300) * result.p
    assert result.p == pytest.approx(expected, abs=2.5 * result.error)


@pytest.mark.parametrize(
    "model", [gaussian_mean(-0.8, 1), gaussian_mean(2.5, 1), counting(6, background=3)]
)
def test_feldman_cousins_p_value_is_dual_to_the_interval(model):
    upper = bn.interval(model, bn.methods.FeldmanCousins(monotonic=False), level=0.9, seed=1).upper
    inside, outside = (
        bn.significance(model, test="feldman-cousins", null=upper * f).p for f in (0.998, 1.02)
    )
    assert outside < 0.1 < inside


def test_feldman_cousins_p_matches_table_x_and_samples_both_tails():
    """Table X of Feldman and Cousins: x = −0.8 has the 90% upper end 0.95."""
    result = bn.significance(gaussian_mean(-0.8, 1), test="fc", null=0.95)
    assert result.p == pytest.approx(0.1, abs=0.002)
    tail_result = bn.significance(gaussian_mean(15, 1), test="fc", null=10, toys=40_000, seed=1)
    assert_within_error(tail_result, 2 * special.ndtr(-5))


def test_expected_significance_is_that_of_the_asimov_data():
    result = bn.significance(counting(0, signal=5, background=20), test="likelihood", signal=2)
    assert result.expected == pytest.approx(math.sqrt(2 * (30 * math.log(1.5) - 10)))


@pytest.mark.parametrize("test", ["likelihood", "supremum", "hybrid"])
def test_z_is_independent_of_the_poi_unit(test):
    unscaled, scaled = (
        bn.significance(counting(9, signal=s, background=Gaussian(3, 1)), test=test, seed=1)
        for s in (1, 1e45)
    )
    assert scaled.z == pytest.approx(unscaled.z, abs=1e-3)
    assert math.isnan(scaled.expected)


def test_all_option_gives_one_row_per_applicable_test():
    result = bn.significance(on_off(14, 5, tau=2), test="all", signal=8)
    frame = result.to_frame()
    assert list(frame.test) == [
        "binomial", "likelihood", "rstar", "toys", "supremum", "hybrid", "feldman-cousins",
    ]  # fmt: skip
    assert (result.z, result.expected) == pytest.approx((frame.z[0], frame.expected_z[0]), abs=1e-3)
    assert frame.z.between(3.3, 3.7).all()
    assert (
        json.loads(json.dumps(result.to_dict(), allow_nan=False))["rows"][0]["test"] == "binomial"
    )


def test_recorded_seed_reproduces_the_result():
    model = counting(6, background=Gaussian(2, 1))
    first = bn.significance(model, test="toys", toys=500)
    assert bn.significance(model, test="toys", toys=500, seed=first.seed).p == first.p


def test_impossible_data_give_zero_p_and_a_note():
    result = bn.significance(counting([6, 1], background=[1, 0]))
    assert (result.p, result.z) == (0, math.inf)
    assert "impossible" in result.notes[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"null": -1}, "the null mu = -1 is outside its bounds"),
        ({"signal": -1}, "the signal mu = -1 is outside its bounds"),
        ({"test": "wilks"}, "unknown test 'wilks'"),
        ({"test": "binomial"}, "needs a ratio of two counts"),
        ({"test": "poisson"}, "known background"),
        ({"toys": 2.5}, "toys must be a whole number"),
        ({"rtol": 0}, "rtol must be"),
    ],
)
def test_significance_rejects_invalid_arguments(options, message):
    with pytest.raises(bn.ModelError, match=message):
        bn.significance(counting(5, background=Gaussian(2, 1)), **options)


def test_fixed_poi_raises_model_error():
    with pytest.raises(bn.ModelError, match="mu is fixed"):
        bn.significance(counting(5, background=2).fix(mu=1))


def test_very_large_excess_needs_no_toys():
    """The background is at its bound, which would otherwise select toys."""
    result = bn.significance(counting(1.7e8, background=bn.models.Uniform(7e7, 1e8)), seed=1)
    assert (result.test, result.seed) == ("likelihood", None)
    assert result.z == pytest.approx(math.sqrt(2 * (1.7e8 * math.log(1.7) - 7e7)), rel=1e-9)


def test_importance_sampling_matches_unweighted_toys_with_many_parameters():
    backgrounds = [bn.models.Sideband(count, 1) for count in (1, 2, 3) * 4]
    model = counting([4, 3, 5] * 4, background=backgrounds)
    weighted = bn.significance(model, test="toys", toys=2000, seed=1)
    unweighted = bn.significance(model, test="toys", toys=40_000, importance=False, seed=1)
    assert weighted.p == pytest.approx(
        unweighted.p, abs=3 * math.hypot(weighted.error, unweighted.error)
    )
    assert 2000 * weighted.error**2 < 40_000 * unweighted.error**2 / 5
