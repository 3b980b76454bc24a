"""Interpolation of smooth functions on a fine grid from their values on a subset of it."""

import numpy as np

from bayesnuis.numerics.arrays import Floats
from bayesnuis.numerics.integrate.rules import build_local_lagrange_matrix

_STRIDE = 4  # grid points per node
_WINDOW_SIZE = 8  # nodes in each local polynomial
_ERROR_WINDOW_SIZE = 6  # nodes in the polynomial whose difference from it estimates the error


class SubgridInterpolator:
    """Local polynomial interpolation from about every fourth point of a grid to all its points.

    Parameters
    ----------
    grid : ndarray, shape (point_count,)
        The increasing grid. It needs at least 28 points, for one window of nodes.

    Attributes
    ----------
    node_indices : ndarray, shape (node_count,)
        The grid points at which to evaluate a function. They include both ends.
    """

    def __init__(self, grid: Floats) -> None:
        node_count = len(grid) // _STRIDE + 1
        self.node_indices = np.linspace(0, len(grid) - 1, node_count).round().astype(np.intp)
        node_values = grid[self.node_indices]
        self._interpolation_matrix = build_local_lagrange_matrix(node_values, grid, _WINDOW_SIZE)
        low_order_matrix = build_local_lagrange_matrix(node_values, grid, _ERROR_WINDOW_SIZE)
        self._error_matrix = self._interpolation_matrix - low_order_matrix

    def interpolate(self, values: Floats) -> tuple[Floats, Floats]:
        """Interpolate ``values`` at the nodes, shape (..., node_count), to the full grid.

        Returns
        -------
        interpolated, errors : ndarray, shape (..., point_count)
            The values, and estimates of their absolute errors.
        """
        return values @ self._interpolation_matrix, np.abs(values @ self._error_matrix)
