"""Interpolation of a systematic effect between its values at parameter values α = −1 and +1."""

import numpy as np

from bayesnuis.graph import expression as ex
from bayesnuis.graph.expression import Expr
from bayesnuis.graph.sparse import SparseMatrix
from bayesnuis.numerics.arrays import Floats, Ints

# An even part below this fraction of the odd part is the rounding error of a symmetric effect.
_SYMMETRY_TOLERANCE = 1e-14


def build_piecewise_linear_sums(
    alpha: Expr,
    row_indices: Ints,
    alpha_indices: Ints,
    down: Floats,
    up: Floats,
    *,
    row_count: int,
    threshold: float,
) -> Expr:
    """Return sums of effects that are α·up for α > ``threshold`` and −α·down below its negative.

    Each effect is an odd part times α plus an even part times a smoothed |α|, so all sums are two
    sparse matrix products. Within the threshold, |α| is replaced by the even polynomial of degree
    6 that is 0 at 0 and joins it with two continuous derivatives.

    Parameters
    ----------
    alpha : Expr
        The distinct parameters.
    row_indices, alpha_indices : ndarray of int, shape (effect_count,)
        For each effect, the sum that it enters and its element of ``alpha``.
    down, up : ndarray, shape (effect_count,)
        The effects at α = −1 and +1.
    row_count : int
        The number of sums.
    threshold : float
        The value of |α| beyond which the effects are linear.

    Returns
    -------
    Expr
        The sums, of size ``row_count``.
    """
    # Beyond the threshold, effect = odd_part × α + even_part × |α|.
    odd_part = (up - down) / 2
    even_part = (up + down) / 2
    even_part[np.abs(even_part) <= _SYMMETRY_TOLERANCE * np.abs(odd_part)] = 0.0

    # With t = threshold, the polynomial is t (15 u² − 10 u⁴ + 3 u⁶) / 8, where u = α / t.
    magnitude = ex.apply_elementwise("abs", alpha)
    square = alpha * alpha
    polynomial = square * (
        15 / 8 / threshold + square * (3 / 8 / threshold**5 * square - 10 / 8 / threshold**3)
    )
    smoothed_magnitude = ex.where(
        ex.apply_elementwise("less", magnitude, threshold), polynomial, magnitude
    )

    shape = (row_count, alpha.size)
    odd_matrix = SparseMatrix.from_entries(row_indices, alpha_indices, odd_part, shape)
    even_matrix = SparseMatrix.from_entries(row_indices, alpha_indices, even_part, shape)
    return ex.apply_matrix(odd_matrix, alpha) + ex.apply_matrix(even_matrix, smoothed_magnitude)


def compute_code4_table(down: Floats, up: Floats) -> Floats:
    """Return the table of `ex.interpolate` for HistFactory's interpolation code 4.

    The factor is up^α for α ≥ 1 and down^(−α) for α ≤ −1. In between it is the polynomial
    1 + Σ c_k α^k, k = 1 to 6, that matches their value and two derivatives at ±1 (Cranmer et al.,
    CERN-OPEN-2012-016).

    Parameters
    ----------
    down, up : ndarray, shape (factor_count,)
        The factors at α = −1 and +1.

    Returns
    -------
    ndarray, shape (factor_count, 8)
        The columns ln up, ln down and c_1 to c_6.
    """
    k = np.arange(1, 7)
    # The value and the first two derivatives of α^k at +1, and then with respect to −α at −1.
    conditions_at_one = np.array([np.ones(6), k, k * (k - 1)])
    conditions = np.vstack([conditions_at_one, conditions_at_one * (-1.0) ** k])
    # The same six quantities for factor^|α|. The constant term 1 is subtracted from the value.
    targets = []
    for factor in (up, down):
        log_factor = np.log(factor)
        targets += [factor - 1, factor * log_factor, factor * log_factor**2]
    coefficients = np.linalg.solve(conditions, targets).T
    return np.column_stack([np.log(up), np.log(down), coefficients])
