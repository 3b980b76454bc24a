"""The location and the width of the maximum of a one-dimensional density of unknown scale.

Both searches start on a grid with a point at every power of ten, so they work in any unit.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from bayesnuis.numerics.arrays import Floats

# Maps an array of values of the variable to the log-density at each.
VectorizedLogDensity = Callable[[Floats], Floats]

_POWERS_OF_TEN = 10.0 ** np.arange(-100, 101)
_GRID_FRACTIONS = np.linspace(0.0, 1.0, 33)
_DECADE_GRID = 10.0 ** (_GRID_FRACTIONS - 1)  # from 0.1 to 1

_MAX_REFINEMENTS = 16
_PLATEAU_RTOL = 1e-12  # log-densities this close to the maximum differ from it only by rounding
_PEAK_TOLERANCE = 1e-3  # the search ends when the log-density varies by less across the bracket
_ONE_SIGMA_DECREASE = 0.5  # the decrease of a normal log-density at one standard deviation
_MAX_DECREASE = 1e300  # replaces infinity, which cannot be interpolated


def locate_peak(
    log_density: VectorizedLogDensity, lower: float, upper: float, hints: Sequence[float] = ()
) -> tuple[float, float]:
    """Locate the maximum of a log-density by successive refinement of a grid.

    Parameters
    ----------
    log_density : callable
        The vectorized log-density. NaN and +∞ are treated as −∞.
    lower, upper : float
        The range to search, which may be infinite.
    hints : sequence of float, optional
        Further points for the first grid.

    Returns
    -------
    peak : float
        The location of the maximum. On a plateau it is the grid point nearest to 0.
    half_width : float
        See `compute_half_width`. Both results are NaN if the log-density is nowhere finite.
    """
    grid = _build_multiscale_grid(lower, upper, *hints).copy()  # a user's density may modify it
    for _ in range(_MAX_REFINEMENTS):
        values = _replace_invalid_values(log_density(grid))
        maximum = float(values.max())
        if maximum == -math.inf:
            return math.nan, math.nan
        plateau_mask = values >= maximum - _PLATEAU_RTOL * (1 + abs(maximum))
        plateau_indices = plateau_mask.nonzero()[0].tolist()
        peak = min(grid[plateau_indices].tolist(), key=abs)

        # Bracket the entire plateau.
        left_index = max(plateau_indices[0] - 1, 0)
        right_index = min(plateau_indices[-1] + 1, len(grid) - 1)
        variation = maximum - min(values[left_index], values[right_index])
        if variation < _PEAK_TOLERANCE or len(plateau_indices) > 2:
            break
        refined = grid[left_index] + (grid[right_index] - grid[left_index]) * _GRID_FRACTIONS
        grid = np.array(sorted({peak, *refined.tolist()}))
    return peak, compute_half_width(log_density, lower, upper, peak, maximum)


def compute_half_width(
    log_density: VectorizedLogDensity, lower: float, upper: float, peak: float, maximum: float
) -> float:
    """Compute the distance from ``peak`` at which the log-density has decreased by 1/2.

    For a normal density this is the standard deviation.

    Parameters
    ----------
    log_density : callable
        The vectorized log-density.
    lower, upper : float
        The range of the variable, which may be infinite.
    peak, maximum : float
        The location of the maximum, and the log-density there.

    Returns
    -------
    float
        The distance above ``peak`` or, if the decrease does not occur there, below it. NaN if it
        occurs on neither side.
    """
    for side, distance_to_bound in ((1.0, upper - peak), (-1.0, peak - lower)):
        if not distance_to_bound > 0:
            continue
        # Find the first power of ten at which the decrease is reached.
        distances = _POWERS_OF_TEN
        if distance_to_bound < math.inf:
            distances = np.append(distances[distances < distance_to_bound], distance_to_bound)
        values = _replace_invalid_values(log_density(peak + side * distances))
        beyond_mask = values <= maximum - _ONE_SIGMA_DECREASE
        if not beyond_mask.any():
            continue
        # Interpolate within the decade below it. `np.interp` needs nondecreasing values.
        distances = distances[beyond_mask.argmax()] * _DECADE_GRID
        values = _replace_invalid_values(log_density(peak + side * distances))
        decreases = np.maximum.accumulate(np.minimum(maximum - values, _MAX_DECREASE))
        return float(np.interp(_ONE_SIGMA_DECREASE, decreases, distances))
    return math.nan


def _replace_invalid_values(values: Floats) -> Floats:
    """Replace NaN and +∞ by −∞."""
    return np.where(values < np.inf, values, -np.inf)


@lru_cache(maxsize=64)
def _build_multiscale_grid(lower: float, upper: float, *hints: float) -> Floats:
    """Build a sorted grid: ``hints``, and every power of ten from 0 and from each bound."""
    parts = [np.array(hints, dtype=float)]
    for origin in {lower, upper, 0.0}:
        if lower <= origin <= upper and math.isfinite(origin):
            parts += [np.array([origin]), origin + _POWERS_OF_TEN, origin - _POWERS_OF_TEN]
    grid = np.concatenate(parts)
    return np.unique(grid[(grid >= lower) & (grid <= upper)])
