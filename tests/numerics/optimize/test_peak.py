"""The search for a density's peak and half width, against closed forms."""

import math

import numpy as np
import pytest

from bayesnuis.numerics.optimize.peak import compute_half_width, locate_peak

# The half width is interpolated linearly between points that are 7% apart.
WIDTH_RTOL = 2e-3


def make_normal_log_density(mean, sigma):
    return lambda x: -0.5 * ((x - mean) / sigma) ** 2


@pytest.mark.parametrize("sigma", [1e-30, 1e-3, 1.0, 1e30])
@pytest.mark.parametrize("standardized_mean", [-40.0, 0.0, 7.3])
def test_peak_search_finds_a_normal_density_of_any_scale(standardized_mean, sigma):
    log_density = make_normal_log_density(standardized_mean * sigma, sigma)

    actual_peak, actual_width = locate_peak(log_density, -math.inf, math.inf)

    # The search stops when the log-density varies by 1e-3, which is at 0.045σ.
    assert actual_peak / sigma == pytest.approx(standardized_mean, abs=0.045)
    assert actual_width / sigma == pytest.approx(1, abs=0.045)


def test_peak_search_returns_the_bound_of_a_decreasing_density():
    actual_peak, actual_width = locate_peak(lambda x: -x / 4, 2.0, math.inf)

    assert actual_peak == 2
    assert actual_width == pytest.approx(2)


def test_peak_search_returns_the_point_nearest_zero_of_a_flat_density():
    actual_peak, actual_width = locate_peak(np.zeros_like, -5.0, -2.0)

    assert actual_peak == -2
    assert math.isnan(actual_width)


@pytest.mark.parametrize("value", [-math.inf, math.nan, math.inf])
def test_peak_search_returns_nan_if_the_density_is_nowhere_finite(value):
    actual = locate_peak(lambda x: np.full_like(x, value), 0.0, 1.0)

    assert np.isnan(actual).all()


def test_peak_search_uses_a_hint_to_find_a_narrow_support():
    def compute_log_density(x):
        return np.where(np.abs(x - 37.2) < 0.1, -0.5 * ((x - 37.2) / 0.01) ** 2, -np.inf)

    actual_peak, _ = locate_peak(compute_log_density, 0.0, math.inf, hints=[37.25])

    assert actual_peak == pytest.approx(37.2, abs=5e-4)


def test_peak_search_is_repeatable_if_the_density_modifies_its_argument():
    def compute_log_density(x):
        x -= 3
        return -0.5 * x**2

    expected = locate_peak(make_normal_log_density(3, 1), 0.0, 50.0)
    locate_peak(compute_log_density, 0.0, 50.0)

    assert locate_peak(make_normal_log_density(3, 1), 0.0, 50.0) == expected


@pytest.mark.parametrize(("upper", "expected"), [(math.inf, 5.0), (1.0, 2.0), (0.0, 2.0)])
def test_half_width_is_measured_below_the_peak_only_if_a_bound_is_too_close(upper, expected):
    def compute_log_density(x):
        return -0.5 * (x / np.where(x > 0, 5.0, 2.0)) ** 2

    actual = compute_half_width(compute_log_density, -math.inf, upper, 0.0, 0.0)

    assert actual == pytest.approx(expected, rel=WIDTH_RTOL)
