"""The search for the ends of a profile-likelihood interval, against closed forms and SciPy."""

import math

import numpy as np
import pytest
from scipy import optimize, special

from bayesnuis.numerics.optimize.profile_crossing import (
    CrossingOptions,
    ProfileCrossing,
    find_profile_crossing,
    find_profile_crossings,
)

RTOL = 1e-8


def find_crossing(fit, origin, side, threshold, *, bound=None, width=1.0, guess=None):
    bound = side * math.inf if bound is None else bound
    options = CrossingOptions(0, threshold, width, RTOL, 1e-12)
    return find_profile_crossing(fit, np.array([origin, 0.0]), bound, side, options, guess)


def make_normal_fit(mean, sigma):
    """Make the fit of a normal likelihood, whose nuisance parameter is fitted to twice the pull."""

    def fit(value, start):
        pull = (value - mean) / sigma
        return pull**2, -pull / sigma, np.array([value, 2 * pull])

    return fit


def fit_poisson_rate(rate, start):
    """Fit an observed count of 3."""
    if rate <= 0:
        return math.inf, math.nan, start
    return 2 * (rate - 3 - 3 * math.log(rate / 3)), 3 / rate - 1, np.array([rate, 0.0])


@pytest.mark.parametrize("side", [-1, 1])
@pytest.mark.parametrize("width", [1e-6, 0.5, 1e6])
def test_crossing_of_a_normal_profile_does_not_depend_on_the_width_estimate(width, side):
    actual = find_crossing(make_normal_fit(3.0, 0.5), 3.0, side, 4.0, width=width)

    assert actual.value == pytest.approx(3 + side, abs=RTOL)
    assert actual.point == pytest.approx([3 + side, 4 * side], abs=1e-6)


@pytest.mark.parametrize("threshold", [1.0, 25.0, 80.0])
@pytest.mark.parametrize(("side", "bracket"), [(-1, (1e-30, 3)), (1, (3, 1e3))])
def test_crossing_of_a_poisson_profile_matches_brent(side, bracket, threshold):
    expected = optimize.brentq(
        lambda rate: fit_poisson_rate(rate, None)[0] - threshold, *bracket, xtol=1e-300
    )

    actual = find_crossing(fit_poisson_rate, 3.0, side, threshold, width=math.sqrt(3))

    # At a threshold of 80 the lower end is 2e-6, and still has its relative precision.
    assert actual.value == pytest.approx(expected, rel=1e-7, abs=0)
    assert abs(actual.value - expected) <= actual.error


@pytest.mark.parametrize("bound", [2.5, 3.0])
def test_crossing_beyond_the_bound_returns_the_bound(bound):
    actual = find_crossing(make_normal_fit(3.0, 1.0), 3.0, -1, 4.0, bound=bound)

    assert (actual.value, actual.error) == (bound, 0)


def test_crossing_is_infinite_if_the_profile_saturates_below_the_threshold():
    def fit(value, start):
        return math.tanh(value) ** 2, -math.tanh(value) * (1 - math.tanh(value) ** 2), start

    assert find_crossing(fit, 0.0, 1, 4.0).value == math.inf


def test_crossing_at_a_discontinuity_returns_the_shortest_decimal():
    def fit(value, start):
        return (value**2, -value, start) if value <= 0.7 else (math.inf, math.nan, start)

    actual = find_crossing(fit, 0.0, 1, 4.0)

    assert actual.value == 0.7
    assert actual.error <= RTOL


def test_crossing_search_starts_at_the_guess():
    calls = []

    def fit(value, start):
        calls.append((value, start.tolist()))
        return make_normal_fit(0.0, 1.0)(value, start)

    guess = ProfileCrossing(2.0, 0.1, np.array([2.0, 4.0]))
    actual = find_crossing(fit, 0.0, 1, 4.0, width=100.0, guess=guess)

    assert actual.value == 2
    assert calls == [(2, [2, 4])]


def test_crossing_is_none_if_the_search_does_not_converge():
    def fit(value, start):
        # This derivative is inconsistent with the statistic, and makes every step tiny.
        return 1.0, -1e3, start

    assert find_crossing(fit, 0.0, 1, 4.0) is None


def test_crossing_search_does_not_oscillate_if_the_derivative_is_too_small():
    values = []

    def fit(value, start):
        values.append(value)
        return value**2, -0.52 * value, start  # Newton's method overshoots by 92%

    actual = find_crossing(fit, 0.0, 1, 4.0, width=1.2)

    assert actual.value == pytest.approx(2, rel=RTOL)
    assert len(values) == 3


def test_crossing_does_not_step_beyond_the_bound():
    options = CrossingOptions(0, 4.0, 0.99, 0.03, 0.0)

    actual = find_profile_crossing(make_normal_fit(0.0, 1.0), np.zeros(2), 1.99, 1, options)

    assert actual.value == 1.99


def test_jump_rtol_sets_the_precision_of_a_discontinuity():
    def fit(value, start):
        return (0.0, 0.0, np.array([value])) if value < math.e else (math.inf, math.nan, start)

    options = CrossingOptions(0, 1.0, 1.0, 0.1, 0.0, jump_rtol=1e-4)
    actual = find_profile_crossing(fit, np.zeros(1), math.inf, 1, options)

    assert actual.is_jump
    assert actual.error == pytest.approx(0.75e-4 * math.e, abs=0.25e-4 * math.e)
    assert actual.value == pytest.approx(math.e, abs=actual.error)
    assert actual.point[0] < math.e


def test_batched_crossings_of_the_second_parameter_match_brent_with_shared_fits():
    counts = np.array([1.0, 3.0, 40.0, 1e4])
    sides = [-1, 1, -1, 1]
    batch_sizes = []

    def compute_statistic(rate, count):
        return 2 * special.kl_div(count, rate)

    def fit_batch(rows, rates, start_points):
        batch_sizes.append(len(rows))
        points = np.column_stack([start_points[:, 0], rates])
        return compute_statistic(rates, counts[rows]), counts[rows] / rates - 1, points

    origins = np.column_stack([np.arange(4), counts])
    options = CrossingOptions(1, 4.0, 1.0, RTOL, 0.0)
    actual = find_profile_crossings(fit_batch, origins, [1e-9, math.inf] * 2, sides, options)

    for row, (count, side) in enumerate(zip(counts, sides, strict=True)):
        expected = optimize.brentq(
            lambda rate, count=count: compute_statistic(rate, count) - 4, count, count * 100.0**side
        )
        assert actual[row].value == pytest.approx(expected, rel=1e-9)
        assert actual[row].derivative == pytest.approx(count / expected - 1, rel=1e-6)
        assert actual[row].point[0] == row
    assert batch_sizes[0] == 4
    assert batch_sizes == sorted(batch_sizes, reverse=True)


def test_batched_crossings_end_independently_at_a_bound_or_a_failed_fit():
    def fit_batch(rows, values, start_points):
        return np.where(rows == 1, np.nan, values**2), -values, values[:, None]

    bounds = [0.0, math.inf, 1.5, math.inf]
    options = CrossingOptions(0, 4.0, 0.3, RTOL, 0.0)
    actual = find_profile_crossings(fit_batch, np.zeros((4, 1)), bounds, [1] * 4, options)

    assert actual[1] is None
    assert [actual[row].value for row in (0, 2, 3)] == pytest.approx([0, 1.5, 2])
