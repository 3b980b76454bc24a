"""Saturated, Kolmogorov-Smirnov, posterior predictive and combined goodness-of-fit tests."""

import json

import numpy as np
import pytest
from scipy import special, stats

import bayesnuis as bn
from bayesnuis.models import Gaussian, combine, counting, gaussian_mean, on_off, shapes, unbinned
from bayesnuis.models.normal_sample import normal_sample

BACKGROUND = np.array([3.0, 2, 1, 0.6, 0.3, 0.2])


def compute_deviance(n, rates):
    return 2 * (special.xlogy(n, n / rates) - n + rates).sum(axis=-1)


def build_spectrum_model(events, **options):
    signal, background = shapes.gaussian(5, 0.3), shapes.exponential()
    return unbinned(events, range=(0, 10), signal=signal, background=background, **options)


def assert_uniform(p_values):
    assert stats.kstest(p_values, "uniform").pvalue > 0.01


def test_high_counts_follow_chi2_and_match_the_g_test():
    n, shape = np.array([410, 290, 220, 95]), np.array([4.0, 3, 2, 1])
    result = bn.goodness_of_fit(counting(n, signal=shape))
    expected = stats.power_divergence(n, n.sum() * shape / 10, lambda_="log-likelihood")
    assert (result.calculator, result.dof) == ("asymptotic", 3)
    assert (result.statistic, result.p) == pytest.approx(tuple(expected))
    assert result.spectrum.fitted == pytest.approx(n.sum() * shape / 10)


def test_gaussian_data_give_closed_form_p_and_finite_z_when_p_underflows():
    assert bn.goodness_of_fit(gaussian_mean(5, 2).fix(mu=1)).p == pytest.approx(
        2 * special.ndtr(-2)
    )
    assert bn.goodness_of_fit(gaussian_mean(50, 1).fix(mu=0)).z == pytest.approx(49.986, abs=1e-3)


def test_auxiliary_measurements_count_as_data():
    result = bn.goodness_of_fit(counting(1100, background=Gaussian(1e3, 30)).fix(mu=0))
    z = bn.significance(counting(1100, background=Gaussian(1e3, 30)), test="likelihood").z
    assert (result.dof, result.statistic) == (1, pytest.approx(z**2))


def test_low_counts_match_brute_force_and_not_chi2():
    n, b = np.array([1, 0, 0, 2] * 10), np.full(40, 0.3)
    result = bn.goodness_of_fit(counting(n, background=b).fix(mu=0.2), seed=1)
    toys = np.random.default_rng(2).poisson(0.5, (50_000, 40))
    p = (compute_deviance(toys, 0.5) >= compute_deviance(n, 0.5) - 1e-9).mean()
    assert result.calculator == "toys"
    variance = p * (1 - p) * (1 / result.rows[0].found.toys + 1 / len(toys))
    assert result.p == pytest.approx(p, abs=3 * variance**0.5)
    assert stats.chi2.sf(result.statistic, 40) > 2 * p


def test_few_counts_are_summed():
    result, k = bn.goodness_of_fit(counting(7, background=2).fix(mu=0)), np.arange(40)[:, None]
    is_extreme = compute_deviance(k, 2.0) >= compute_deviance(np.array([7]), 2.0)
    assert (result.calculator, result.seed) == ("exact", None)
    assert result.p == pytest.approx(stats.poisson.pmf(k[is_extreme], 2).sum(), rel=1e-6)


def test_p_below_toy_resolution_is_reported_as_a_bound():
    result = bn.goodness_of_fit(
        counting([0] * 6, background=BACKGROUND).fix(mu=9), toys=1000, seed=1
    )
    assert result.bound
    assert 0 < result.p < 0.003


def test_saturated_p_values_are_uniform_at_low_counts():
    model, rng = counting([0] * 6, background=BACKGROUND), np.random.default_rng(1)
    rows = rng.poisson(BACKGROUND + 2, (200, 6))
    assert_uniform([bn.goodness_of_fit(model.with_data(n), toys=300, seed=rng).p for n in rows])


def test_kolmogorov_smirnov_with_nothing_fitted_matches_scipy():
    events = np.random.default_rng(1).normal(0.1, 1, 200)
    model = unbinned(events, range=(-9, 9), signal=shapes.gaussian(0, 1)).fix(mu=200)
    expected, result = stats.kstest(events, "norm"), bn.goodness_of_fit(model, test="ks")
    assert (result.statistic, result.p) == pytest.approx(
        (expected.statistic, expected.pvalue), rel=1e-5
    )
    assert result.spectrum.observed.sum() == 200
    assert bn.goodness_of_fit(model, test="ks", toys=2000, seed=1).p == pytest.approx(
        expected.pvalue, abs=0.04
    )


def test_fitted_normal_sample_is_lilliefors_test():
    values = np.random.default_rng(3).gamma(6, size=60)
    result = bn.goodness_of_fit(normal_sample(values), seed=1)
    fit = {"loc": values.mean(), "scale": values.std()}
    expected = stats.goodness_of_fit(stats.norm, values, statistic="ks", rng=1)
    assert result.statistic == pytest.approx(stats.kstest(values, stats.norm(**fit).cdf).statistic)
    assert result.p == pytest.approx(expected.pvalue, abs=0.04)  # SciPy's width divides by n − 1


def test_toys_calibrate_kolmogorov_smirnov_after_a_fit():
    rng, p_values, uncalibrated_p_values = np.random.default_rng(1), [], []
    for _ in range(40):
        events = stats.truncexpon(2.5, scale=4).rvs(60, random_state=rng)
        result = bn.goodness_of_fit(build_spectrum_model(events).fix(mu=0), toys=60, seed=rng)
        p_values.append(result.p)
        uncalibrated_p_values.append(stats.kstwo.sf(result.statistic, 60))
    assert_uniform(p_values)
    assert np.mean(uncalibrated_p_values) > 0.68


def test_posterior_predictive_matches_brute_force():
    n, rng = np.array([9, 1, 4]), np.random.default_rng(2)
    result = bn.goodness_of_fit(counting(n), test="posterior-predictive", toys=20_000, seed=1)
    rates = rng.gamma(n.sum() + 1, 1 / 3, (100_000, 1)) * np.ones(3)
    assert result.p == pytest.approx(
        (compute_deviance(rng.poisson(rates), rates) >= compute_deviance(n, rates)).mean(),
        abs=0.008,
    )


def test_posterior_predictive_with_fixed_poi_matches_brute_force():
    rng = np.random.default_rng(2)
    result = bn.goodness_of_fit(on_off(12, 6, tau=2).fix(mu=0), test="all", seed=1).rows[1].found
    b = rng.gamma(19, 1 / 3, (100_000, 1))
    assert result.p == pytest.approx(
        (compute_deviance(rng.poisson(b), b) >= compute_deviance(12, b)).mean(), abs=0.02
    )


def test_posterior_predictive_p_values_are_conservative():
    model, rng = counting([0] * 3), np.random.default_rng(1)
    options = {"test": "posterior-predictive", "toys": 400, "seed": rng}
    p = np.array(
        [bn.goodness_of_fit(model.with_data(n), **options).p for n in rng.poisson(8, (150, 3))]
    )
    assert (p <= 0.1).mean() < 0.1
    assert p.mean() == pytest.approx(0.5, abs=0.06)


def test_result_is_strict_json():
    record = bn.goodness_of_fit(counting([9, 1, 4]), test="all", seed=1).to_dict()
    assert len(json.loads(json.dumps(record, allow_nan=False))["rows"]) == 2


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (counting(5, background=3), {}, "as many free parameters as data"),
        (counting([5, 3]), {"test": "ks"}, "needs continuous data"),
        (counting([5, 3]), {"calculator": "guess"}, "unknown calculator"),
        (normal_sample([1, 2, 4]), {"test": "saturated"}, "known σ"),
        (normal_sample([1, 2, 4]), {"calculator": "asymptotic"}, "were fitted"),
    ],
)
def test_inapplicable_tests_and_options_raise_model_error(model, options, message):
    with pytest.raises(bn.ModelError, match=message):
        bn.goodness_of_fit(model, **options)


def test_any_pymc_sample_is_tested_against_replicas():
    import pymc as pm

    def run_goodness_of_fit(values):
        with pm.Model() as graph:
            pm.Weibull("x", 1.0, pm.HalfFlat("scale"), observed=values)
        return bn.goodness_of_fit(bn.Model(graph, poi="scale"), toys=300, seed=1)

    quantiles = (np.arange(100) + 0.5) / 100
    assert run_goodness_of_fit(stats.expon.ppf(quantiles)).p > 0.5
    misspecified = run_goodness_of_fit(values := stats.gamma(2).ppf(quantiles))
    expected = stats.kstest(values, stats.expon(scale=values.mean()).cdf).statistic
    assert misspecified.statistic == pytest.approx(
        expected, abs=0.03
    )  # the CDF is estimated from 1600 values
    assert misspecified.p < 0.02


def build_flat_background_model(events, **options):
    signal, background = shapes.exponential(1), shapes.uniform()
    return unbinned(events, range=(0, 10), signal=signal, background=background, **options)


UNIFORM_EVENTS = np.linspace(0.25, 9.75, 20)


@pytest.mark.parametrize(
    ("second_part", "worst_part"),
    [
        (counting([40, 2, 60], signal=[1, 1, 1], background=[10, 30, 10]), "the counts"),
        (
            build_flat_background_model(np.linspace(7, 8, 20), background_yield=20),
            "the shape of b.",
        ),
        (
            build_flat_background_model(
                UNIFORM_EVENTS, background_yield=Gaussian(90, 3, name="known")
            ),
            "the counts",
        ),
    ],
)
def test_every_part_of_a_combination_is_tested(second_part, worst_part):
    model = combine({"a": build_flat_background_model(UNIFORM_EVENTS), "b": second_part})
    result = bn.goodness_of_fit(model, toys=500, seed=1)
    assert (result.test, result.bound) == ("combined", True)
    assert result.p < 0.01
    assert any(worst_part in note for note in result.notes)
    assert len(result.spectrum.labels) == len(result.spectrum.observed) > 8


def test_combined_test_with_nothing_fitted_matches_fisher_method():
    events, n, b = np.random.default_rng(4).uniform(0, 9.5, 110), [230, 290], np.array([200, 300])
    parts = {
        "a": build_flat_background_model(events, background_yield=100),
        "b": counting(n, background=b),
    }
    model = combine(parts).fix(mu=0)
    shape_p = stats.kstest(events / 10, "uniform").pvalue
    counts_p = stats.chi2.sf(compute_deviance(np.array([*n, 110]), np.array([*b, 100])), 3)
    expected = stats.combine_pvalues([shape_p, counts_p]).pvalue
    toys = 12_000
    result = bn.goodness_of_fit(model, test="all", toys=toys, seed=1)
    # The moments that scale the parts come from the same toys, which doubles the variance.
    error = (2 * expected * (1 - expected) / toys) ** 0.5
    assert [row.found.p for row in result.rows] == pytest.approx([expected] * 2, abs=3 * error)
    assert bn.goodness_of_fit(model, calculator="asymptotic").p == pytest.approx(expected, rel=0.1)


def test_combined_p_values_are_uniform_after_a_fit():
    rng, p_values = np.random.default_rng(1), []
    for _ in range(40):
        events = [*rng.uniform(0, 10, rng.poisson(15)), *rng.exponential(1, rng.poisson(4))]
        counts = counting(rng.poisson(BACKGROUND + 4), background=BACKGROUND)
        model = combine({"a": build_flat_background_model(events), "b": counts})
        p_values.append(bn.goodness_of_fit(model, toys=60, seed=rng).p)
    assert_uniform(p_values)
