"""Inverses and square roots of Hessians whose variables have very different units.

A matrix H is first scaled to S H S, where S = diag(|H_ii|^(−1/2)), so a threshold on its
eigenvalues does not depend on the units. Every function takes one symmetric matrix or a batch,
shape (..., size, size). A Hessian is that of the function to be minimized, such as −ln L.
"""

from collections.abc import Callable

import numpy as np

from bayesnuis.numerics.arrays import Bools, Floats

_MIN_DIAGONAL = 1e-300  # keeps the product of two scales finite


def scale_to_unit_diagonal(matrices: Floats, mask: Bools | bool = True) -> tuple[Floats, Floats]:
    """Scale each matrix H to S H S, whose diagonal is ±1.

    Parameters
    ----------
    matrices : ndarray, shape (..., size, size)
        The symmetric matrices H.
    mask : ndarray of bool, shape (..., size), optional
        The variables to keep. The others, and those whose diagonal element is 0, have a scale of 0
        and become rows and columns of zeros.

    Returns
    -------
    scaled_matrices : ndarray, shape (..., size, size)
        The matrices S H S.
    scales : ndarray, shape (..., size)
        The diagonal of S.
    """
    diagonals = np.abs(matrices.diagonal(axis1=-2, axis2=-1))
    scales = np.where(mask & (diagonals > 0), np.maximum(diagonals, _MIN_DIAGONAL) ** -0.5, 0.0)
    scale_products = _compute_outer_products(scales)
    return np.where(scale_products > 0, matrices, 0.0) * scale_products, scales


def transform_eigenvalues(matrices: Floats, transform: Callable[[Floats], Floats]) -> Floats:
    """Compute V f(Λ) Vᵀ for each symmetric matrix V Λ Vᵀ.

    Parameters
    ----------
    matrices : ndarray, shape (..., size, size)
    transform : callable
        The function f, which maps the eigenvalues, shape (..., size), to new ones.

    Returns
    -------
    ndarray, shape (..., size, size)
    """
    eigenvalues, eigenvectors = np.linalg.eigh(matrices)
    return (eigenvectors * transform(eigenvalues)[..., None, :]) @ eigenvectors.mT


def invert_scaled_hessian(hessians: Floats, regularization: float) -> Floats:
    """Compute a positive definite approximate inverse, as the step of an optimizer needs.

    Each eigenvalue λ of the scaled Hessian is replaced by |λ| + ``regularization``.

    Parameters
    ----------
    hessians : ndarray, shape (..., size, size)
        Finite matrices, which may be singular or indefinite.
    regularization : float
        A small positive number. Its inverse is the scaled variance along a flat direction.

    Returns
    -------
    ndarray, shape (..., size, size)
        Symmetric matrices, with zeros for each variable whose diagonal element is 0.
    """
    scaled_hessians, scales = scale_to_unit_diagonal(hessians)
    try:
        # These two calls together are several times faster than an eigendecomposition.
        np.linalg.cholesky(scaled_hessians)  # raises unless all are positive definite
        inverses = np.linalg.inv(scaled_hessians + regularization * np.eye(hessians.shape[-1]))
    except np.linalg.LinAlgError:
        inverses = transform_eigenvalues(
            scaled_hessians, lambda eigenvalues: 1 / (np.abs(eigenvalues) + regularization)
        )
    return (inverses + inverses.mT) / 2 * _compute_outer_products(scales)


def pseudo_invert_scaled_hessian(
    hessians: Floats, rtol: float, free_mask: Bools | bool = True
) -> Floats:
    """Compute a covariance matrix without regularization, ignoring flat directions.

    Parameters
    ----------
    hessians : ndarray, shape (..., size, size)
        The matrices H, which may be singular.
    rtol : float
        A direction is flat if its scaled eigenvalue is below this fraction of the largest.
    free_mask : ndarray of bool, shape (..., size), optional
        The variables that are free. One whose diagonal element is not positive counts as fixed.

    Returns
    -------
    ndarray, shape (..., size, size)
        S (S H S)⁺ S, with zeros for the fixed variables.
    """
    is_curved = hessians.diagonal(axis1=-2, axis2=-1) > 0
    scaled_hessians, scales = scale_to_unit_diagonal(hessians, free_mask & is_curved)
    inverses = np.linalg.pinv(scaled_hessians, rcond=rtol, hermitian=True)
    return inverses * _compute_outer_products(scales)


def compute_square_roots(matrices: Floats) -> Floats:
    """Compute a root R with RᵀR = M of each positive semidefinite matrix M.

    R is the symmetric root of the scaled matrix, scaled back. It is therefore smooth in M, and its
    precision does not depend on the variables' units.

    Parameters
    ----------
    matrices : ndarray, shape (..., size, size)

    Returns
    -------
    ndarray, shape (..., size, size)
    """
    scaled_matrices, scales = scale_to_unit_diagonal(matrices)
    roots = transform_eigenvalues(
        scaled_matrices, lambda eigenvalues: np.sqrt(np.maximum(eigenvalues, 0))
    )
    return roots / np.where(scales > 0, scales, np.inf)[..., None, :]


def _compute_outer_products(vectors: Floats) -> Floats:
    """Return v vᵀ for each vector v along the last axis."""
    return vectors[..., :, None] * vectors[..., None, :]
