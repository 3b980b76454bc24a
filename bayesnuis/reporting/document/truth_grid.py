"""The default true values of a coverage study, for reports and the command line."""

import math

import numpy as np

from bayesnuis.models.model import Model

# The grid spans the values of the POI with √(−2 ln λ) below this.
_MAX_SIGNIFICANCE = 3.5
# The limit on its half-width, in standard errors, for a likelihood that levels off.
_MAX_HALF_WIDTH = 12.0
# The ends are rounded to the grid, so they need little precision.
_CROSSING_RTOL = 1e-2
_STEP_MANTISSAS = (1, 2, 2.5, 5, 10)


def choose_true_values(model: Model, max_count: int = 12) -> list[float]:
    """Choose evenly spaced round values of the POI over the range that the data allow.

    The grid starts at the POI's lower bound if that is near the range.

    Parameters
    ----------
    model : Model
        A model whose POI is free.
    max_count : int, default 12
        The maximum number of values.

    Returns
    -------
    list of float
        Increasing values within the POI's bounds.
    """
    model.require_free_poi()
    profile = model.profile
    lower_bound, upper_bound = model.bounds
    best_value = float(profile.best[model.layout.poi_index])
    half_width = _MAX_HALF_WIDTH * profile.width

    def find_end(direction: int) -> float:
        """Find the lower (−1) or upper (1) end of the range, within ``half_width`` of the fit."""
        crossing = profile.find_interval_end(_MAX_SIGNIFICANCE**2, direction, rtol=_CROSSING_RTOL)[
            0
        ]
        return float(np.clip(crossing, best_value - half_width, best_value + half_width))

    low, high = find_end(-1), find_end(1)
    if low - lower_bound < (high - low) / 2:
        low = lower_bound
    step = _round_step_up((high - low) / (max_count - 1))
    multiples = range(math.ceil(low / step), math.ceil(high / step) + 1)
    # With 15 digits, 3 × 0.1 is 0.3.
    values = [float(f"{multiple * step:.15g}") for multiple in multiples]
    return [value for value in values if lower_bound <= value <= upper_bound][:max_count]


def _round_step_up(min_step: float) -> float:
    """Return the smallest of 1, 2, 2.5 or 5 times a power of 10 that is at least ``min_step``."""
    power_of_ten = 10.0 ** math.floor(math.log10(min_step))
    steps = (mantissa * power_of_ten for mantissa in _STEP_MANTISSAS)
    return next(step for step in steps if step >= min_step)
