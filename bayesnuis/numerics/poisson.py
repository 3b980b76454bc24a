"""The two terms of a Poisson log-probability, in forms that stay accurate at large counts.

ln P(count | rate) is the sum of the *log-ratio* ln P(count | rate) − ln P(count | count), which is
minus half the deviance, and the *saturated* term ln P(count | count). `bayesnuis.graph` imports
this module at start-up, so it does not import SciPy.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from bayesnuis.numerics.arrays import Floats

# Below this value of |rate/count − 1|, log1p is more accurate than the logarithm of the ratio.
MAX_LOG1P_ARGUMENT = 0.5
MIN_STIRLING_COUNT = 1e3  # from here the omitted term, 1/(1260 n⁵), is below rounding error


def compute_poisson_log_ratio(count: Floats, rate: Floats) -> Floats:
    """Compute count × ln(rate / count) − (rate − count), accurately even at 10¹¹ counts.

    Parameters
    ----------
    count, rate : ndarray
        They broadcast. The caller must silence NumPy's floating-point warnings.

    Returns
    -------
    ndarray
        ln P(count | rate) − ln P(count | count). It is −∞ for a negative or non-finite rate.
    """
    relative_excess = (rate - count) / count
    is_small = np.abs(relative_excess) < MAX_LOG1P_ARGUMENT
    log_ratio = np.where(is_small, np.log1p(relative_excess), np.log(rate / count))
    value = np.where(count == 0, -rate, count * log_ratio - (rate - count))
    return np.where((rate >= 0) & (rate < np.inf), value, -np.inf)


def apply_stirling_series(count: Any, log: Callable[[Any], Any]) -> Any:
    """Approximate ln P(n | n) by −½ ln 2πn − 1/(12 n) + 1/(360 n³), for n = ``count``.

    This avoids the cancellation in n ln n − n − ln Γ(n + 1).

    Parameters
    ----------
    count : ndarray or Expr
        The series is accurate to rounding from `MIN_STIRLING_COUNT` on.
    log : callable
        The natural logarithm for the type of ``count``.

    Returns
    -------
    ndarray or Expr
        The approximation, with the type and the shape of ``count``.
    """
    return -0.5 * log(2 * math.pi * count) - (1 / 12 - 1 / 360 / (count * count)) / count
