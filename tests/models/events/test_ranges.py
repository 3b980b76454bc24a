"""The ranges that `unbinned` selects for shape parameters do not constrain the fit."""

import numpy as np
import pytest
from scipy import stats

from bayesnuis.models import Gaussian, shapes, unbinned
from bayesnuis.models.active_bounds import find_fit_bounds


def build_quantile_events(distribution, event_count):
    """Return events at evenly spaced quantiles of ``distribution``."""
    return distribution.ppf((np.arange(event_count) + 0.5) / event_count)


def get_fitted_value(model, name):
    return model.profile.best[model.parameters.index(name)]


@pytest.mark.parametrize(("measured", "true_mean"), [(5.0, 6.5), (5.0, 3.5), (0.7, -1.0)])
def test_measured_mean_is_fitted_beyond_six_standard_deviations(measured, true_mean):
    events = build_quantile_events(stats.norm(true_mean, 1), 400)
    model = unbinned(events, range=(-10, 15), signal=shapes.gaussian(Gaussian(measured, 0.1), 1))
    weighted_mean = (400 * true_mean + 100 * measured) / 500
    assert get_fitted_value(model, "mean") == pytest.approx(weighted_mean, abs=1e-3)
    assert find_fit_bounds(model, include_nearby=True) == []


def test_measured_width_is_fitted_below_a_tenth_of_its_value():
    events = build_quantile_events(stats.norm(0, 0.05), 200)
    model = unbinned(events, range=(-5, 5), signal=shapes.gaussian(0, Gaussian(1, 0.3)))
    # The measurement shifts the width by sigma² / (2 × 200) × 0.95 / 0.3², or 0.13%.
    assert get_fitted_value(model, "sigma") == pytest.approx(events.std(), rel=3e-3)


def test_default_slope_is_fitted_when_the_signal_dominates_the_mean():
    background = build_quantile_events(stats.expon(scale=0.5), 100)
    events = np.append(background, build_quantile_events(stats.norm(80, 2), 100))
    model = unbinned(
        events, range=(0, 100), signal=shapes.gaussian(80, 2), background=shapes.exponential()
    )
    assert get_fitted_value(model, "slope") == pytest.approx(1 / background.mean(), rel=1e-3)
    assert find_fit_bounds(model, include_nearby=True) == []


def test_declared_range_is_not_widened():
    events = build_quantile_events(stats.expon(scale=0.5), 100)
    model = unbinned(events, range=(0, 20), signal=shapes.exponential(shapes.Free(0, 1)))
    assert [str(bound) for bound in find_fit_bounds(model)] == ["slope ≤ 1"]
