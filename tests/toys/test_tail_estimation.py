"""The two estimators of a tail probability, against normal and Poisson tails."""

import math

import numpy as np
import pytest
from scipy import special, stats

from bayesnuis.toys.ensemble import StatisticDistribution, compute_log_sum_exp
from bayesnuis.toys.strata import combine_error_terms
from bayesnuis.toys.tail_estimation import TailSums, estimate_tail_probability


def draw_weighted_normal(toy_count, shift, rng):
    """Draw equally from N(0, 1) and N(shift, 1), with weights of at most 2 for N(0, 1)."""
    values = rng.normal(size=toy_count) + shift * rng.integers(2, size=toy_count)
    return values, math.log(2) - np.logaddexp(0, shift * values - shift**2 / 2)


def test_log_sum_exp_matches_scipy():
    log_values = np.array([[-900.0, -901.0, -np.inf], [-np.inf] * 3, [800.0, 1.0, 799.0]])

    actual = compute_log_sum_exp(log_values)

    assert actual == pytest.approx(special.logsumexp(log_values, axis=1, keepdims=True))


@pytest.mark.parametrize("count", [1, 4, 30])
def test_exact_sums_match_poisson_tail(count):
    counts = np.arange(100.0)
    log_probabilities = stats.poisson.logpmf(counts, 3)
    distribution = StatisticDistribution(counts, log_probabilities, is_exact=True)
    expected = pytest.approx(stats.poisson.logsf(count - 1, 3), rel=1e-10)

    sums = TailSums.from_toys(counts, log_probabilities, count)

    assert sums.compute_exact_p_value().log_p == expected
    assert distribution.compute_log_tail(count)[0] == expected
    assert math.log(distribution.compute_max_p_value(count, 0.05, 0.0)) == expected


@pytest.mark.parametrize("z", [-2.0, 1.0, 5.0])
def test_streaming_estimate_matches_normal_tail(z):
    rng = np.random.default_rng(1)

    actual = estimate_tail_probability(
        lambda toy_count: draw_weighted_normal(toy_count, z, rng),
        z,
        toy_count=None,
        max_toy_count=10**5,
        batch_size=1000,
        max_weight=2.0,
    )

    assert actual.error <= 0.02
    assert actual.p == pytest.approx(stats.norm.sf(z), rel=3 * actual.error)


def test_self_normalized_estimate_matches_normal_tail():
    values, log_weights = draw_weighted_normal(20_000, 5.0, np.random.default_rng(2))
    distribution = StatisticDistribution(values, special.log_softmax(log_weights))

    log_p, error_terms = distribution.compute_log_tail(5.0)

    error = combine_error_terms(error_terms)
    assert error < 0.03
    assert log_p == pytest.approx(stats.norm.logsf(5.0), abs=3 * error)


def test_empty_tail_gives_clopper_pearson_bound():
    sums = TailSums.from_toys(np.zeros(1000), np.zeros(1000), 1.0)

    actual = sums.estimate_unweighted_p_value()

    assert actual.bound
    assert actual.p == pytest.approx(1 - 0.05 ** (1 / 1000))
