"""CLs limits from each calculator, against published values, pyhf, Combine and brute force."""

import json
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats

import bayesnuis as bn
from bayesnuis.methods import CLs, Outcome
from bayesnuis.models import Gaussian, Sideband, counting, gaussian_mean, on_off, poisson_ratio
from bayesnuis.toys.statistics import compute_test_statistic

ASYMPTOTIC = CLs(calculator="asymptotic")
TOYS, COMBINED = CLs(calculator="toys"), "CLs (marginal + toys)"
INDEX = reference.LIKELIHOODS_DIRECTORY / "index.json"
WORKSPACES = json.loads(INDEX.read_text())["histfactory"] if INDEX.exists() else []


def compute_limit(model, method=None, level=0.95, seed=1):
    return bn.interval(model, method or CLs(), level=level, seed=seed)


@pytest.mark.parametrize("case", reference.select_reference_cases("cls"))
def test_limit_matches_published_values(case):
    actual = compute_limit(reference.build_reference_model(case), level=case["level"])
    reference.assert_matches_reference(actual, case)
    assert (actual.method, actual.lower, actual.seed) == ("CLs (exact)", 0, None)


@reference.needs_likelihoods
@pytest.mark.parametrize("entry", WORKSPACES, ids=lambda entry: entry["name"])
def test_workspaces_match_pyhf(entry):
    patch, pyhf_values = entry.get("patch"), entry["expected"]
    model = bn.load(
        reference.LIKELIHOODS_DIRECTORY / entry["file"],
        patch=patch and reference.LIKELIHOODS_DIRECTORY / patch["file"],
        verify_digest=(patch or {}).get("digest_matches_workspace", True),
    )
    # pyhf's own rounding is 2e-3 on the workspace with an auxiliary count of 1e11.
    assert model.twice_nll(model.profile.best) == pytest.approx(
        pyhf_values["best_fit"]["twice_nll"], abs=2e-3 if "erjr" in entry["name"] else 1e-5
    )
    cls_test = ASYMPTOTIC.test(model, 1.0)
    assert cls_test.cls == pytest.approx(pyhf_values["cls_at_poi_1"]["observed"], rel=2e-3)
    assert cls_test.expected == pytest.approx(
        pyhf_values["cls_at_poi_1"]["expected_band"], rel=2e-3
    )
    bands, pyhf_limits = bn.expected(model, ASYMPTOTIC, level=0.95), pyhf_values["upper_limit_95"]
    assert bands.observed == pytest.approx(pyhf_limits["observed"], rel=2e-3)
    if "expected_median" in pyhf_limits:
        assert bands.median == pytest.approx(pyhf_limits["expected_median"], rel=2e-3)


@reference.needs_likelihoods
def test_realistic_card_matches_combine():
    """The values in Combine's manual: AsymptoticLimits, and HybridNew's 1.910 ± 0.039."""
    model = bn.load(
        reference.LIKELIHOODS_DIRECTORY / "datacards" / "realistic-counting-experiment.txt"
    )
    bands = bn.expected(model, ASYMPTOTIC, level=0.95, bands=(1, 1.96))
    assert bands.observed == pytest.approx(1.6281, rel=0.01)
    assert bands.limits == pytest.approx((0.964, 1.4329, 2.3281, 3.98, 6.6194), rel=0.01)
    toy_limit = compute_limit(model, CLs(calculator="toys", rtol=0.01))
    assert toy_limit.method == "CLs (toys)"
    assert toy_limit.upper == pytest.approx(1.910, abs=2 * math.hypot(0.039, toy_limit.error))


def test_no_events_exclude_three_for_any_background():
    """All toys with no events tie, so CLs = exp(−mu). Asymptotics would give 2.03."""
    actual = compute_limit(counting(0, background=Gaussian(0.11, 0.011)), TOYS)
    assert (actual.method, actual.seed) == ("CLs (toys)", 1)
    assert actual.error < 0.004 * actual.upper
    assert actual.upper == pytest.approx(-math.log(0.05), abs=3 * actual.error)
    assert compute_limit(counting(0, background=1e6)).upper == pytest.approx(
        -math.log(0.05), rel=1e-8
    )


def compute_reference_cls(n, b, sigma, mu, toys=400_000):
    """CLs for n ~ Poisson(mu + b) and b ± sigma: unweighted toys, and fits in closed form."""

    def fit_background(n, z, mu):
        half_linear_term = (z + mu - sigma**2) / 2
        return np.maximum(half_linear_term + np.sqrt(half_linear_term**2 + n * sigma**2) - mu, 0)

    def compute_deviance(n, z, mu):
        b = fit_background(n, z, mu)
        return 2 * (mu + b - special.xlogy(n, mu + b)) + ((z - b) / sigma) ** 2

    def compute_statistic(n, z):
        estimate = np.clip(n - np.maximum(z, 0), 0, mu)
        return compute_deviance(n, z, mu) - compute_deviance(n, z, estimate)

    rng, tails = np.random.default_rng(0), []
    for true_signal in (mu, 0.0):
        true_b = fit_background(n, b, true_signal)
        toy_data = rng.poisson(true_signal + true_b, toys), rng.normal(true_b, sigma, toys)
        tails.append(np.mean(compute_statistic(*toy_data) >= compute_statistic(n, b) - 1e-9))
    return tails[0] / tails[1]


@pytest.mark.parametrize(
    ("n", "b", "sigma", "signal", "level"),
    [(28, 28, 5, 0.005, 0.95), (5, 3, 1, 1e45, 0.9), (1, 4, 0.8, 1, 0.6827)],
)
def test_toy_limit_matches_unweighted_toys(n, b, sigma, signal, level):
    actual = compute_limit(counting(n, signal=signal, background=Gaussian(b, sigma)), TOYS, level)
    assert actual.method == "CLs (toys)"
    # The two calculations each have about 1% of noise in CLs.
    assert compute_reference_cls(n, b, sigma, actual.upper * signal) == pytest.approx(
        1 - level, rel=0.04
    )


def test_high_counts_are_gaussian():
    actual = compute_limit(counting(40_000, background=Gaussian(40_000, 1000)))
    assert actual.method == "CLs (asymptotic)"
    assert not actual.notes
    assert actual.upper == pytest.approx(1.95996 * math.hypot(1000, 200), rel=1e-4)


def test_high_count_control_region_does_not_select_asymptotics():
    shared_efficiency = Gaussian(1.0, 0.1)
    model = counting([1, 1e6], signal=[1, 1e-6], efficiency=shared_efficiency, background=[1, 1e6])
    assert compute_limit(model, CLs(rtol=0.05)).method == COMBINED
    assert "approximate" in compute_limit(model, ASYMPTOTIC).notes[0]


@pytest.mark.parametrize("level", [0.1, 0.6827, 0.999, 1 - 2.87e-7])
def test_toy_limit_matches_closed_form_at_any_level(level):
    def compute_residual(mu):
        return stats.poisson.cdf(3, mu + 3) / stats.poisson.cdf(3, 3) - (1 - level)

    expected = optimize.brentq(compute_residual, 0, 100, xtol=1e-12)
    assert compute_limit(counting(3, background=3), level=level).upper == pytest.approx(
        expected, rel=1e-8
    )
    actual = compute_limit(counting(3, background=3), CLs(calculator="toys", rtol=0.01), level)
    assert actual.error <= 0.011 * expected
    assert actual.upper == pytest.approx(expected, abs=3 * actual.error)


@given(st.floats(-6, 6), st.floats(0.55, 0.9999), st.sampled_from(["q", "qtilde"]))
def test_asymptotics_are_exact_for_a_gaussian(x, level, statistic):
    actual = compute_limit(
        gaussian_mean(x, 1), CLs(calculator="asymptotic", statistic=statistic), level
    )
    expected = x + stats.norm.isf((1 - level) * stats.norm.cdf(x))
    assert actual.upper == pytest.approx(expected, rel=1e-5)


def test_exact_calculator_matches_a_direct_sum():
    """Two channels with known backgrounds, with the estimate found on a fine grid."""
    s, b, mu = np.array([1.0, 2.0]), np.array([0.5, 3.0]), 2.0
    counts = np.indices((25, 35)).reshape(2, -1).T
    rates = np.linspace(0, mu, 2001)[:, None] * s + b
    log_likelihoods = counts @ np.log(rates).T - rates.sum(axis=1)
    q = 2 * (log_likelihoods.max(axis=1) - log_likelihoods[:, -1])
    is_extreme = q >= q[35 * 1 + 4] - 1e-9
    tails = [stats.poisson.pmf(counts, m * s + b).prod(axis=1)[is_extreme].sum() for m in (mu, 0)]
    actual = CLs().test(counting([1, 4], signal=s, background=b), mu)
    assert (actual.method, actual.toys, actual.seed) == ("CLs (exact)", 0, None)
    assert (actual.p_sb, actual.cl_b) == pytest.approx(tails, rel=1e-7)
    assert actual.cls == pytest.approx(tails[0] / tails[1], rel=1e-7)


def test_expected_cls_from_toys_matches_the_gaussian():
    actual = CLs(toys=40_000).test(gaussian_mean(0.3, 1), 2.5, seed=3)
    expected = [stats.norm.cdf(n - 2.5) / stats.norm.cdf(n) for n in (0.3, -2, -1, 0, 1, 2)]
    assert actual.cls == pytest.approx(expected[0], abs=3 * actual.error)
    # 2,400 toys give an expected CLs to 5%.
    assert actual.expected == pytest.approx(expected[1:], rel=3 * 0.05 * math.sqrt(2400 / 40_000))


def test_deep_deficit_needs_no_more_toys():
    """CL_b is 10⁻¹⁹ here, and the background is so well known that the closed form holds."""
    actual = compute_limit(counting(5, background=Gaussian(60, 0.01)), CLs(calculator="toys"))
    assert actual.upper == pytest.approx(compute_limit(counting(5, background=60)).upper, rel=0.015)


def test_unconstrained_limit_is_infinite_or_at_the_bound():
    assert compute_limit(poisson_ratio(3, 0)).upper == math.inf
    weak_efficiency_model = counting(3, background=1, efficiency=Gaussian(1, 0.6))
    assert (
        compute_limit(weak_efficiency_model).upper
        == compute_limit(weak_efficiency_model, ASYMPTOTIC).upper
        == math.inf
    )
    bounded = compute_limit(counting(5, background=Gaussian(3, 1), bounds=(0, 4)))
    assert bounded.upper == 4
    assert "bound of mu" in bounded.notes[-1]


def test_toys_do_not_depend_on_the_executor():
    model = counting(5, background=Gaussian(3, 1))
    with ThreadPoolExecutor(2) as pool:
        method = CLs(toys=40_000, executor=pool)
        assert compute_limit(model, method) == compute_limit(model, CLs(toys=40_000, executor=1))
        assert pickle.loads(pickle.dumps(method)) == method


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (counting(5, background=3), CLs()),
        (on_off(5, 6, tau=2), CLs()),
        (counting(5, background=Gaussian(3, 1)), CLs(rtol=0.01)),
        (counting(5, background=Gaussian(3, 1)), ASYMPTOTIC),
    ],
)
def test_judge_agrees_with_the_limits(model, method):
    rng = np.random.default_rng(0)
    data = model.simulate(model.profile.fit_conditional_point(0.0), 16, rng)
    outcomes = method.judge(model, data, 5.0, levels=[0.95], rng=rng)[0]
    limits = np.array([compute_limit(model.with_data(row), method).upper for row in data])
    is_decisive = np.abs(limits - 5) > 0.15
    expected = np.where(limits < 5, Outcome.BELOW, Outcome.COVERS)
    assert set(expected[is_decisive]) == {Outcome.BELOW, Outcome.COVERS}
    assert (outcomes == expected)[is_decisive].all()


@given(st.floats(0, 20), st.floats(0.01, 30), st.floats(0.5, 0.999))
def test_known_background_never_undercovers(b, mu, level):
    counts = np.arange(200.0)[:, None]
    is_covered = CLs().covers(counting(0, background=b), counts, mu, level=level, rng=None)
    assert stats.poisson.pmf(counts[is_covered], mu + b).sum() >= level - 1e-12


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: CLs(calculator="hybrid"), "unknown calculator 'hybrid'"),
        (lambda: CLs(kind="central"), "FeldmanCousins"),
        (lambda: CLs(toys=2.5), "2.5"),
        (lambda: CLs(rtol=0), "rtol"),
        (lambda: CLs(calculator="asymptotic", toys=1000), "takes no toys"),
        (lambda: CLs().test(counting(3), -1), "-1"),
        (
            lambda: compute_limit(counting(3, background=Gaussian(1, 1)), CLs(calculator="exact")),
            "toys",
        ),
    ],
)
def test_cls_rejects_invalid_arguments(call, message):
    with pytest.raises(bn.ModelError, match=message):
        call()


def test_many_unbinned_events_need_no_toys():
    from bayesnuis.models import shapes, unbinned

    events = np.random.default_rng(0).uniform(0, 10, 100_000)
    model = unbinned(
        events, range=(0, 10), signal=shapes.gaussian(5, 0.3), background=shapes.uniform()
    )
    actual = bn.interval(model, CLs(), level=0.95)
    assert actual.method == "CLs (asymptotic)"
    # For a Gaussian estimate, CLs and the flat prior give the same limit.
    assert actual.upper == pytest.approx(bn.posterior(model).quantile(0.95), rel=0.01)


def compute_unweighted_cls(model, value, toys):
    """Return CLs from unweighted toys at each hypothesis, and its relative error."""
    rng, tails = np.random.default_rng(0), []
    for true_value in (value, 0.0):
        rows = model.simulate(model.profile.fit_conditional_point(true_value), toys, rng)
        q = compute_test_statistic(model, rows, value, "upper")
        tails.append(np.mean(q >= model.profile.compute_profile_statistic(value) - 1e-6))
    return tails[0] / tails[1], math.sqrt(sum((1 - p) / p for p in tails) / toys)


def test_few_events_select_toys_even_with_many_parameters():
    backgrounds = [Gaussian(0.01, 0.001) for _ in range(105)]
    model = counting([0] * 105, signal=[1 / 105] * 105, background=backgrounds)
    actual = compute_limit(model)
    assert actual.method == COMBINED
    assert actual.upper == pytest.approx(-math.log(0.05), abs=3 * actual.error)
    assert compute_limit(model, ASYMPTOTIC).upper < 0.85 * actual.upper


def test_pilot_toys_detect_inaccurate_asymptotics_at_high_counts():
    """The fits offset a signal with a lower efficiency, so the rate is nearly constant."""
    model = counting(6, efficiency=Gaussian(0.44, 0.2), background=Sideband(48_793, 2068))
    assert compute_limit(model).method == COMBINED
    actual = compute_limit(model, CLs(calculator="toys", rtol=0.01))
    assert compute_limit(model, ASYMPTOTIC).upper > 2 * actual.upper
    cls, error = compute_unweighted_cls(model, actual.upper, 150_000)
    assert cls == pytest.approx(0.05, rel=3 * math.hypot(error, 0.015))
    for limit_fraction in (0.8, 1.25):
        rng = np.random.default_rng(1)
        covered = TOYS.covers(
            model, model.data[None], limit_fraction * actual.upper, level=0.95, rng=rng
        )
        assert covered[0] == (limit_fraction < 1)


def test_large_excess_gives_cl_b_of_one():
    actual = CLs(calculator="toys").test(counting(400, background=3), 440.0, seed=1)
    assert actual.cl_b == 1
    assert actual.cls == pytest.approx(stats.poisson.cdf(400, 443), abs=3 * actual.error)
