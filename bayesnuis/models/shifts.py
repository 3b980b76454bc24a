"""Conventions that convert a maximum shift Δ to a standard deviation (Sinervo, PHYSTAT 2003).

Δ is the full range over which a quantity moves as an assumption is varied.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from bayesnuis import validation
from bayesnuis.errors import ModelError


def sigma_half_range(shift: ArrayLike) -> float:
    """Compute σ = Δ/2, which assumes that the extreme values lie at ±1σ.

    Parameters
    ----------
    shift : float or sequence of float
        The full range Δ, or at least two values that the quantity took.

    Returns
    -------
    float

    Examples
    --------
    >>> sigma_half_range([2.5, 2.9, 3.5])
    0.5
    """
    return _compute_full_range(shift) / 2


def sigma_uniform(shift: ArrayLike) -> float:
    """Compute σ = Δ/√12, which assumes that the true value is uniform between the extremes.

    Parameters
    ----------
    shift : float or sequence of float
        The full range Δ, or at least two values that the quantity took.

    Returns
    -------
    float

    Examples
    --------
    >>> round(sigma_uniform(1.0), 4)
    0.2887
    """
    return _compute_full_range(shift) / math.sqrt(12)


def _compute_full_range(shift: ArrayLike) -> float:
    """Return Δ: ``shift`` itself if it is a scalar, otherwise its maximum minus its minimum."""
    values = validation.validate_array(shift, "the shift")
    if np.ndim(shift) == 0:
        return validation.validate_non_negative(shift, "the shift")
    if len(values) < 2:
        raise ModelError(f"a range needs at least two values, got {shift!r}")
    return float(np.ptp(values))
