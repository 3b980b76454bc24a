"""Fits the logarithm of a density by a penalized spline (Eilers and Marx, Stat. Sci. 11 (1996) 89).

With basis functions B and coefficients c, the fit to draws xᵢ maximizes

    Σᵢ B(xᵢ) c − n ln ∫ exp(B(x) c) dx − (smoothing / 2) cᵀ R c.

R penalizes third differences, so a normal density is fitted without bias at any smoothing. The
integral runs over given nodes, so a bound causes no bias either.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import linalg, special
from scipy.interpolate import BSpline

from bayesnuis.numerics.arrays import Floats

# The values of the smoothing parameter that are tried, smoothest first.
_SMOOTHING_VALUES = 10.0 ** np.arange(5, -4, -1)
# The search stops once the score is this far above the best one.
_MAX_SCORE_INCREASE = 10
# Multiplies the complexity term of the score, which alone sometimes selects too rough a fit.
_COMPLEXITY_FACTOR = 1.8
# Fixes the additive constant of the spline, which the normalization leaves free.
_RIDGE_PENALTY = 1e-7
_MAX_ITERATIONS = 100
# In ln L: twice the gain that another step predicts, and the loss that counts as rounding.
_NEWTON_TOLERANCE = 1e-3
_LINE_SEARCH_TOLERANCE = 1e-6
# Nodes with less probability are left out of the Hessian, to save time.
_MIN_NODE_PROBABILITY = 1e-12


def evaluate_basis(x: Floats, ends: Floats, basis_size: int) -> Floats:
    """Evaluate cubic B-splines with evenly spaced knots.

    Parameters
    ----------
    x : ndarray, shape (point_count,)
        The values of the variable. Those beyond ``ends`` are clipped.
    ends : ndarray, shape (2,)
        The range that the splines span, which has ``basis_size`` − 3 knot intervals.
    basis_size : int
        The number of splines.

    Returns
    -------
    ndarray, shape (point_count, basis_size)
        The matrix B(x). Each row sums to 1.
    """
    knot_positions = np.clip((x - ends[0]) / (ends[1] - ends[0]), 0, 1) * (basis_size - 3)
    return BSpline.design_matrix(knot_positions, np.arange(-3.0, basis_size + 1), 3).toarray()


def build_roughness_matrix(basis_size: int) -> Floats:
    """Return R, for which cᵀ R c is the sum of the squared third differences of c."""
    differences = np.diff(np.eye(basis_size), 3, axis=0)
    return differences.T @ differences


class SplineFit(NamedTuple):
    """A fitted density: ln p(x) = B(x) @ ``coefficients`` − ``log_normalization``.

    ``score`` estimates −ln L of new draws, so a lower one is better.
    """

    coefficients: Floats
    log_normalization: float
    smoothing: float
    score: float


@dataclass(frozen=True)
class SplineProblem:
    """The sufficient statistics of the draws, and the quadrature rule of the normalization.

    Attributes
    ----------
    group_sums : ndarray, shape (group_count, basis_size)
        Each basis function, summed over each group of successive draws.
    group_sizes : ndarray, shape (group_count,)
        The number of draws in each group.
    node_basis : ndarray, shape (node_count, basis_size)
        The basis functions at the nodes of the integral.
    log_weights : ndarray, shape (node_count,)
        The log weights of those nodes.
    roughness : ndarray, shape (basis_size, basis_size)
        The matrix R.
    """

    group_sums: Floats
    group_sizes: Floats
    node_basis: Floats
    log_weights: Floats
    roughness: Floats

    def fit_coefficients(self, smoothing: float, start: Floats) -> SplineFit:
        """Maximize the penalized likelihood, which is concave, by Newton's method.

        Parameters
        ----------
        smoothing : float
            The factor of the roughness penalty.
        start : ndarray, shape (basis_size,)
            The initial coefficients.

        Returns
        -------
        SplineFit
        """
        draw_count = self.group_sizes.sum()
        basis_sums = self.group_sums.sum(axis=0)
        penalty = smoothing * self.roughness + _RIDGE_PENALTY * np.eye(len(basis_sums))

        def evaluate_objective(c: Floats) -> tuple[float, Floats, float]:
            """Return the objective, the probability of each node, and the log normalization."""
            log_masses = self.node_basis @ c + self.log_weights
            log_normalization = float(special.logsumexp(log_masses))
            value = float(basis_sums @ c - draw_count * log_normalization - c @ penalty @ c / 2)
            return value, np.exp(log_masses - log_normalization), log_normalization

        coefficients = start
        value, probabilities, log_normalization = evaluate_objective(start)
        for _ in range(_MAX_ITERATIONS):
            # The Hessian is the covariance of the basis functions under the fitted density.
            basis_means = probabilities @ self.node_basis
            node_mask = probabilities > _MIN_NODE_PROBABILITY
            root_weights = np.sqrt(draw_count * probabilities[node_mask])[:, None]
            deviations = (self.node_basis[node_mask] - basis_means) * root_weights
            cholesky = linalg.cho_factor(deviations.T @ deviations + penalty)
            gradient = basis_sums - draw_count * basis_means - penalty @ coefficients
            step = linalg.cho_solve(cholesky, gradient)
            if gradient @ step < _NEWTON_TOLERANCE:
                break
            trial = evaluate_objective(coefficients + step)
            # Halve the step while it decreases the objective, which is ``trial[0]``.
            while trial[0] < value - _LINE_SEARCH_TOLERANCE:
                step /= 2
                trial = evaluate_objective(coefficients + step)
            coefficients = coefficients + step
            value, probabilities, log_normalization = trial

        # Takeuchi's criterion, −ln L + tr(H⁻¹ J), where H is minus the Hessian and J is the
        # covariance of the gradient. Groups of successive draws allow for their autocorrelation.
        group_gradients = (self.group_sums - np.outer(self.group_sizes / draw_count, basis_sums)).T
        trace = np.sum(group_gradients * linalg.cho_solve(cholesky, group_gradients))
        complexity = _COMPLEXITY_FACTOR * trace
        score = float(complexity - basis_sums @ coefficients + draw_count * log_normalization)
        return SplineFit(coefficients, log_normalization, smoothing, score)

    def find_best_fit(self) -> SplineFit:
        """Return the fit at the smoothing that has the lowest score."""
        fits: list[SplineFit] = []
        start = np.zeros(len(self.roughness))
        for smoothing in _SMOOTHING_VALUES:
            fits.append(self.fit_coefficients(smoothing, start))
            start = fits[-1].coefficients
            if fits[-1].score > min(fit.score for fit in fits) + _MAX_SCORE_INCREASE:
                break
        return min(fits, key=lambda fit: fit.score)
