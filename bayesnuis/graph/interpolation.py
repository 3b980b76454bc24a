"""The NumPy definition of the "interpolate" node of a graph.

It describes how a systematic uncertainty scales a rate. α is the systematic's nuisance parameter:
the factor is 1 at α = 0, exp(up) at α = 1 and exp(down) at α = −1.
"""

import numpy as np

from bayesnuis.numerics.arrays import Floats


def evaluate_interpolation(alpha: Floats, table: Floats, order: int) -> Floats:
    """Evaluate a polynomial interpolation with exponential extrapolation, or a derivative of it.

    The function is exp(α·up) for α ≥ 1, exp(−α·down) for α ≤ −1, and 1 + Σ cₖαᵏ between.

    Parameters
    ----------
    alpha : ndarray, shape (batch_size, size)
        The values of α.
    table : ndarray, shape (size, 8)
        The row (up, down, c₁, …, c₆) of each element.
    order : int
        The order of the derivative with respect to α.

    Returns
    -------
    ndarray, shape (batch_size, size)
        The function, or its derivative, at each α.
    """
    growth_rate = np.where(alpha > 0, table[:, 0], -table[:, 1])
    coefficients = np.vstack([np.ones(len(table)), table[:, 2:].T])
    polynomial = np.zeros_like(alpha)
    # Horner's rule, from the highest power.
    for coefficient in np.polynomial.polynomial.polyder(coefficients, order)[::-1]:
        polynomial = polynomial * alpha + coefficient
    exponential = growth_rate**order * np.exp(growth_rate * alpha)
    return np.where(np.abs(alpha) < 1, polynomial, exponential)
