"""Fixed quadrature rules and matrices of polynomial interpolation.

Unless stated otherwise, a matrix multiplies a row of values at the nodes from the right. The
results of the cached functions are shared, and must not be modified.
"""

from functools import cache

import numpy as np
from numpy.polynomial import legendre
from numpy.polynomial.chebyshev import chebint, chebvander

from bayesnuis.numerics.arrays import Floats

# Gauss rules


@cache
def build_gauss_legendre_rule(
    node_count: int, *, lower: float = -1.0, upper: float = 1.0
) -> tuple[Floats, Floats]:
    """Build the rule that is exact for polynomials of degree below 2 × ``node_count``.

    Parameters
    ----------
    node_count : int
        The number of nodes.
    lower, upper : float, default −1 and 1
        The range of integration.

    Returns
    -------
    nodes, weights : ndarray, shape (node_count,)
        The nodes are in increasing order.
    """
    return _rescale_rule(*legendre.leggauss(node_count), lower, upper)


def build_gauss_lobatto_rule(
    node_count: int, *, lower: float = -1.0, upper: float = 1.0
) -> tuple[Floats, Floats]:
    """Build the rule with a node at each end that is exact below degree 2 × ``node_count`` − 2.

    The parameters and the results are as in `build_gauss_legendre_rule`.
    """
    polynomial = legendre.Legendre.basis(node_count - 1)
    nodes = np.array([-1.0, *polynomial.deriv().roots().real, 1.0])
    weights = 2 / (node_count * (node_count - 1) * polynomial(nodes) ** 2)
    return _rescale_rule(nodes, weights, lower, upper)


def _rescale_rule(
    nodes: Floats, weights: Floats, lower: float, upper: float
) -> tuple[Floats, Floats]:
    """Map a rule from [−1, 1] to [``lower``, ``upper``]."""
    half_width = (upper - lower) / 2
    return (lower + upper) / 2 + half_width * nodes, half_width * weights


def build_legendre_coefficient_matrix(node_count: int) -> Floats:
    """Build the map from values at the Gauss–Legendre nodes to the interpolating Legendre series.

    The matrix, shape (node_count, node_count), multiplies a column of values from the left.
    """
    nodes, weights = build_gauss_legendre_rule(node_count)
    # Coefficient k is (k + ½) ∫ f P_k dx, for which the Gauss rule is exact.
    inverse_norms = np.arange(node_count) + 0.5
    return inverse_norms[:, None] * legendre.legvander(nodes, node_count - 1).T * weights


# Interpolation at the ``degree + 1`` Chebyshev points of [0, 1]


@cache
def build_chebyshev_basis(degree: int) -> tuple[Floats, Floats]:
    """Build the Chebyshev extreme points on [0, 1], and the transform to series coefficients.

    Returns
    -------
    points : ndarray, shape (degree + 1,)
        The points in increasing order, including 0 and 1.
    coefficient_matrix : ndarray, shape (degree + 1, degree + 1)
        Maps values at the points to the coefficients of the Chebyshev series in 2x − 1.
    """
    points = -np.cos(np.pi * np.arange(degree + 1) / degree)
    return (points + 1) / 2, np.linalg.inv(chebvander(points, degree)).T.astype(float)


def build_chebyshev_interpolation_matrix(degree: int, targets: Floats) -> Floats:
    """Build the matrix, shape (degree + 1, len(targets)), that interpolates at ``targets``."""
    _, coefficient_matrix = build_chebyshev_basis(degree)
    return coefficient_matrix @ chebvander(2 * targets - 1, degree).T


def build_chebyshev_interpolation_matrices(degree: int, targets: Floats) -> tuple[Floats, Floats]:
    """Build the matrices of polynomial and of piecewise linear interpolation at ``targets``.

    Returns
    -------
    polynomial_matrix, linear_matrix : ndarray, shape (degree + 1, len(targets))
    """
    points, _ = build_chebyshev_basis(degree)
    linear_rows = [np.interp(targets, points, unit_vector) for unit_vector in np.eye(degree + 1)]
    return build_chebyshev_interpolation_matrix(degree, targets), np.array(linear_rows)


def build_chebyshev_integration_matrix(degree: int, targets: Floats) -> Floats:
    """Build the matrix, shape (degree + 1, len(targets)), that integrates from 0 to ``targets``."""
    _, coefficient_matrix = build_chebyshev_basis(degree)
    integral_coefficients = chebint(coefficient_matrix, lbnd=-1, scl=0.5, axis=1)
    return integral_coefficients @ chebvander(2 * targets - 1, degree + 1).T


# Interpolation at arbitrary nodes


def build_local_lagrange_matrix(nodes: Floats, targets: Floats, window_size: int) -> Floats:
    """Build the matrix that interpolates at each target from the nodes around it.

    Parameters
    ----------
    nodes : ndarray, shape (node_count,)
        The nodes, in increasing order.
    targets : ndarray, shape (target_count,)
        The positions at which to interpolate.
    window_size : int
        The number of nodes in each polynomial, at most ``node_count``.

    Returns
    -------
    ndarray, shape (node_count, target_count)
        ``values @ matrix`` interpolates ``values`` at the nodes to the targets.
    """
    window_starts = nodes.searchsorted(targets) - window_size // 2
    window_starts = np.clip(window_starts, 0, len(nodes) - window_size)
    window_indices = window_starts[:, None] + np.arange(window_size)
    window_nodes = nodes[window_indices]

    # The weight of node i is the product over j ≠ i of (target − node j) / (node i − node j).
    diagonal_mask = np.eye(window_size, dtype=bool)
    numerators = (targets[:, None] - window_nodes)[:, None, :]
    denominators = np.where(diagonal_mask, 1.0, window_nodes[:, :, None] - window_nodes[:, None, :])
    weights = np.where(diagonal_mask, 1.0, numerators / denominators).prod(axis=2)
    matrix = np.zeros((len(nodes), len(targets)))
    matrix[window_indices, np.arange(len(targets))[:, None]] = weights
    return matrix
