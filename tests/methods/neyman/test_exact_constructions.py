"""Exact confidence belts against brute force, and their guaranteed coverage."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import bayesnuis as bn
from bayesnuis.methods import (
    FeldmanCousins,
    MandelkernSchultz,
    Neyman,
    PowerConstrained,
    ProjectedNeyman,
    RoeWoodroofe,
    StudentT,
)
from bayesnuis.models import counting, gaussian_mean, on_off, poisson_ratio
from bayesnuis.models.normal_sample import normal_sample

COUNTS = np.arange(200.0)
UNADJUSTED = FeldmanCousins(monotonic=False)
LEVELS = st.sampled_from([0.5, 0.6827, 0.9, 0.95, 0.999])


def compute_covered_mask(method, model, data, value, level):
    return method.covers(model, data, value, level=level, rng=np.random.default_rng(0))


def build_count_pairs(first_size, second_size):
    """Return every pair of counts below the two sizes, with shape (pair_count, 2)."""
    return np.stack(np.meshgrid(COUNTS[:first_size], COUNTS[:second_size]), axis=-1).reshape(-1, 2)


@given(st.integers(0, 25), st.floats(0, 20), LEVELS, st.sampled_from([None, 6.0]))
def test_unified_interval_matches_a_dense_scan(n, b, level, upper_bound):
    interval = bn.interval(
        counting(n, background=b, bounds=(0, upper_bound)), UNADJUSTED, level=level
    )
    signals = np.linspace(1e-4, upper_bound or 50, 1500)
    rates = signals[:, None] + b
    best_rates = np.clip(COUNTS, b, b + (upper_bound or math.inf))
    ranks = special.xlogy(COUNTS, rates) - rates - special.xlogy(COUNTS, best_rates) + best_rates
    preceding_mass = (stats.poisson.pmf(COUNTS, rates) * (ranks > ranks[:, [n]])).sum(axis=1)
    assert [s in interval for s in signals] == (preceding_mass < level).tolist()


@pytest.mark.parametrize(
    ("n", "b", "level"), [(0, 2.3, 0.9), (1, 5, 0.6827), (4, 9.1, 0.95), (3, 2, 0.9), (0, 1, 0.5)]
)
def test_adjustment_is_the_supremum_over_larger_backgrounds(n, b, level):
    unadjusted_limits = [
        bn.interval(counting(n, background=larger_background), UNADJUSTED, level=level).upper
        for larger_background in b + np.arange(0, 3, 0.01)
    ]
    actual = bn.interval(counting(n, background=b), FeldmanCousins(), level=level)
    assert max(unadjusted_limits) - 1e-9 <= actual.upper <= max(unadjusted_limits) + 0.01


@given(st.integers(0, 30), LEVELS)
def test_shortest_interval_matches_a_dense_scan(n, level):
    rates = np.linspace(1e-3, 60, 3000)
    lower_tails = stats.poisson.cdf(COUNTS[:110] - 1, rates[:, None])
    lengths = np.array([np.searchsorted(row, row + level) - COUNTS[:110] for row in lower_tails])
    lengths[lower_tails + level > lower_tails[:, -1:]] = np.inf
    first_counts = 109 - lengths[:, ::-1].argmin(axis=1)
    accepted_rates = rates[(first_counts <= n) & (n < first_counts + lengths.min(axis=1))]
    actual = bn.interval(counting(n), Neyman(kind="shortest"), level=level)
    assert list(actual) == pytest.approx([accepted_rates[0], accepted_rates[-1]], abs=0.021)


@pytest.mark.parametrize(
    "method",
    [
        *(Neyman(kind=kind) for kind in ("central", "upper", "lower", "shortest")),
        UNADJUSTED,
        FeldmanCousins(),
        MandelkernSchultz(),
        PowerConstrained(),
    ],
    ids=lambda method: f"{method.name} {method.kind}",
)
@given(st.floats(0, 30), st.floats(0, 15), LEVELS)
def test_known_background_belts_never_under_cover(method, signal, b, level):
    covered = compute_covered_mask(
        method, counting(0, background=b), COUNTS[:, None], signal, level
    )
    assert stats.poisson.pmf(COUNTS, signal + b) @ covered >= level - 1e-9


@given(st.floats(0.05, 5), st.floats(0.2, 8), LEVELS)
def test_ratio_never_under_covers(ratio, rate, level):
    data = build_count_pairs(110, 45)
    weights = stats.poisson.pmf(data, [ratio * rate, rate]).prod(axis=1)
    assert (
        weights @ compute_covered_mask(Neyman(), poisson_ratio(1, 1), data, ratio, level)
        >= level - 1e-9
    )


@pytest.mark.parametrize(("signal", "b"), [(2.5, 0.7), (4.0, 3.0)])
def test_projection_never_under_covers(signal, b):
    data = build_count_pairs(24, 14)
    weights = stats.poisson.pmf(data, [signal + b, b]).prod(axis=1)
    assert (
        weights @ compute_covered_mask(ProjectedNeyman(), on_off(3, 2, tau=1), data, signal, 0.9)
        >= 0.9
    )


@pytest.mark.parametrize("bounds", [(0, None), (0, 2), (None, None)])
@pytest.mark.parametrize("mean", [0.1, 1.0, 1.9])
def test_gaussian_unified_belt_has_exact_coverage(bounds, mean):
    data = stats.norm.ppf((np.arange(20_000) + 0.5) / 20_000, mean)[:, None]
    covered = compute_covered_mask(
        FeldmanCousins(), gaussian_mean(0, 1, bounds=bounds), data, mean, 0.9
    )
    assert covered.mean() == pytest.approx(0.9, abs=1e-4)


@pytest.mark.parametrize("method", [Neyman(), UNADJUSTED, FeldmanCousins(), MandelkernSchultz()])
def test_billion_events_at_five_sigma_are_gaussian(method):
    actual = bn.interval(counting(1e9, signal=1e45), method, level=special.erf(5 / math.sqrt(2)))
    assert [(1e45 * end - 1e9) / 1e9**0.5 for end in actual] == pytest.approx([-5, 5], abs=2e-3)


def test_roe_woodroofe_without_background_is_feldman_cousins():
    actual, expected = (
        bn.interval(counting(4), m, level=0.9) for m in (RoeWoodroofe(), UNADJUSTED)
    )
    assert list(actual) == pytest.approx(list(expected), abs=1e-3)


def test_student_matches_scipy():
    values = [1.2, 2.3, 0.7, 3.1, 1.9]
    expected = stats.ttest_1samp(values, 0).confidence_interval(0.9)
    assert list(bn.interval(normal_sample(values), StudentT(), level=0.9)) == pytest.approx(
        expected
    )


def test_normal_sample_rejects_identical_values():
    with pytest.raises(bn.ModelError, match="two different values"):
        normal_sample([2.0, 2.0])
