"""Estimates the density of two bounded variables from draws.

The estimate is the product of the two marginal densities and their copula, each a `log_spline`.
A kernel estimate would smear a steep edge outwards, and with it the outline of a region.

With marginal densities p₁ and p₂, their CDFs F₁ and F₂, and the copula density c,

    p(x, y) = p₁(x) p₂(y) c(F₁(x), F₂(y)).

The copula is fitted in the *normal scores*: the values of a normal variable, truncated if there
are bounds, that have the same CDF as x and y. A *replica* is a refit without one group of draws,
for the jackknife error. The *level* of a point is the fraction of draws with a higher density.
"""

import math
from collections.abc import Callable
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
from scipy import special

from bayesnuis.diagnostics.regions.log_spline import (
    SplineFit,
    SplineProblem,
    build_roughness_matrix,
    evaluate_basis,
)
from bayesnuis.numerics.arrays import Floats

# Successive draws form this many groups, which are nearly independent of each other.
_GROUP_COUNT = 12
_MARGINAL_BASIS_SIZE = 60
_COPULA_BASIS_SIZE = 14  # along each axis
_COPULA_NODE_COUNT = 44  # along each axis
# The gain in ln L that a power law at a bound needs to be included.
_POWER_LAW_PENALTY = 4.0
# Jackknife replicas are smoothed less, so that they also show the bias of smoothing.
_REPLICA_SMOOTHING_FACTOR = 0.2
# How far the splines extend beyond the draws: in arcsinh units, and in standard deviations.
_MARGINAL_PADDING = 0.3
_COPULA_PADDING = 0.4
# Beyond its spline the copula falls by this much in the logarithm per standard deviation.
_COPULA_TAIL_RATE = 5
# Floors that keep logarithms and normal scores finite.
_LOG_FLOOR = -1e300
_MIN_TAIL_PROBABILITY = 1e-7
_MIN_CELL_HEIGHT = 1e-9

# The logarithm of a known factor of a density, as a function of one variable.
LogFactor = Callable[[Floats], Floats]


def _split_into_groups(draw_count: int) -> list[slice]:
    """Return `_GROUP_COUNT` consecutive slices of nearly equal size."""
    edges = np.linspace(0, draw_count, _GROUP_COUNT + 1).astype(int).tolist()
    return [slice(start, stop) for start, stop in pairwise(edges)]


def _get_group_sizes(groups: list[slice]) -> Floats:
    return np.array([group.stop - group.start for group in groups], dtype=float)


class _MarginalModel:
    """The density of one variable: a spline, times a known factor and power laws at the bounds.

    The spline is in t = arcsinh((x − median) / scale). Its knots are therefore close within the
    narrowest peak, and far apart in a long tail.

    Parameters
    ----------
    draws : ndarray, shape (draw_count,)
        The draws of the variable, in the order of their chains.
    bounds : ndarray, shape (2,)
        Its lower and upper bound, which may be infinite.
    log_factor : callable or None
        The logarithm of the known factor.
    """

    def __init__(self, draws: Floats, bounds: Floats, log_factor: LogFactor | None) -> None:
        self._draws = draws
        self._bounds = bounds
        self._log_factor = log_factor
        # The center and the scale of t. For a single peak, five deciles are about its width.
        low, self._median, high = np.quantile(draws, [0.16, 0.5, 0.84])
        sigma = (high - low) / 2
        narrowest_decile = np.diff(np.quantile(draws, np.linspace(0, 1, 11))).min()
        self._scale = max(5 * narrowest_decile, 1e-3 * sigma)
        # The spline spans the draws and a margin, within the bounds.
        padding = np.array([-_MARGINAL_PADDING, _MARGINAL_PADDING])
        padded_t = self._transform_to_t(np.array([draws.min(), draws.max()])) + padding
        ends = np.clip(self._transform_from_t(padded_t), *bounds)
        self._t_ends = self._transform_to_t(ends)
        self._is_at_bound = ends == bounds
        # A power law is cut off at a tenth of the distance from the end to the nearest draw.
        self._cutoffs = np.array([np.abs(draws - end)[draws != end].min() / 10 for end in ends])
        self._power_law_mask = np.zeros(2, dtype=bool)

        # A midpoint rule for the normalization, with the known factor in its weights.
        self._cell_edges = self._place_cell_edges(ends, sigma)
        self._nodes = (self._cell_edges[1:] + self._cell_edges[:-1]) / 2
        self._log_weights = np.log(np.diff(self._cell_edges)) + self._compute_log_factor(
            self._nodes
        )
        # Scores follow a normal that is truncated like the variable, so they are smooth at a bound.
        self._bound_probabilities = special.ndtr((bounds - self._median) / sigma)

    @property
    def score_bounds(self) -> Floats:
        """The normal scores of the two bounds."""
        return special.ndtri(self._bound_probabilities)

    def select_fit(self) -> SplineFit:
        """Fit all draws, and fix which bounds have a power law in later calls."""
        groups = _split_into_groups(len(self._draws))
        # Try each end that is at a bound with and without a power law.
        choices = [(False, True) if is_at_bound else (False,) for is_at_bound in self._is_at_bound]
        candidates = []
        for power_law_flags in product(*choices):
            self._power_law_mask = np.array(power_law_flags)
            candidates.append((self._build_problem(groups).find_best_fit(), self._power_law_mask))
        fit, self._power_law_mask = min(
            candidates, key=lambda pair: pair[0].score + _POWER_LAW_PENALTY * pair[1].sum()
        )
        return fit

    def fit_replica(self, fit: SplineFit, groups: list[slice]) -> SplineFit:
        """Fit the draws in ``groups``, starting from ``fit``."""
        smoothing = _REPLICA_SMOOTHING_FACTOR * fit.smoothing
        return self._build_problem(groups).fit_coefficients(smoothing, fit.coefficients)

    def compute_log_density(self, fit: SplineFit, x: Floats) -> Floats:
        """Return the normalized log density at ``x``."""
        log_densities = self._evaluate_basis(x) @ fit.coefficients + self._compute_log_factor(x)
        is_inside = (x >= self._cell_edges[0]) & (x <= self._cell_edges[-1])
        return np.where(is_inside, log_densities - fit.log_normalization, -np.inf)

    def compute_scores(self, fit: SplineFit, x: Floats) -> Floats:
        """Return the values of a truncated normal variable that have the same CDF as ``x``."""
        masses = np.exp(self.compute_log_density(fit, self._nodes)) * np.diff(self._cell_edges)
        cdf = np.interp(x, self._cell_edges, np.append(0, np.cumsum(masses)) / masses.sum())
        probabilities = self._bound_probabilities[0] + np.diff(self._bound_probabilities) * cdf
        return special.ndtri(
            np.clip(probabilities, _MIN_TAIL_PROBABILITY, 1 - _MIN_TAIL_PROBABILITY)
        )

    def _transform_to_t(self, x: Floats) -> Floats:
        return np.arcsinh((x - self._median) / self._scale)

    def _transform_from_t(self, t: Floats) -> Floats:
        return self._median + self._scale * np.sinh(t)

    def _place_cell_edges(self, ends: Floats, sigma: float) -> Floats:
        """Merge edges that are even in t, even in probability, and geometric near a bound."""
        edges = [
            ends,
            self._transform_from_t(np.linspace(self._t_ends[0], self._t_ends[1], 700)),
            np.quantile(self._draws, np.linspace(0, 1, 300)),
        ]
        for side, direction in ((0, 1), (1, -1)):
            if self._is_at_bound[side]:
                edges.append(ends[side] + direction * np.geomspace(self._cutoffs[side], sigma, 200))
        return np.unique(np.clip(np.concatenate(edges), *ends))

    def _compute_log_factor(self, x: Floats) -> Floats:
        """Return the known log factor, with ``x`` clipped off the ends, where it may diverge."""
        if self._log_factor is None:
            return np.zeros(len(x))
        interior_ends = self._cell_edges[[0, -1]] + self._cutoffs * [1, -1]
        return np.maximum(self._log_factor(np.clip(x, *interior_ends)), _LOG_FLOOR)

    def _evaluate_basis(self, x: Floats) -> Floats:
        """Return the B-splines, followed by the log distance from each bound with a power law."""
        splines = evaluate_basis(self._transform_to_t(x), self._t_ends, _MARGINAL_BASIS_SIZE)
        distances = np.abs(x[:, None] - self._bounds[self._power_law_mask])
        distances = np.maximum(distances, self._cutoffs[self._power_law_mask])
        return np.hstack([splines, np.log(distances / self._scale)])

    def _build_problem(self, groups: list[slice]) -> SplineProblem:
        """Return the problem of fitting the draws in ``groups``, with the current power laws."""
        power_law_count = int(self._power_law_mask.sum())  # their exponents have no penalty
        return SplineProblem(
            np.array([self._evaluate_basis(self._draws[group]).sum(axis=0) for group in groups]),
            _get_group_sizes(groups),
            self._evaluate_basis(self._nodes),
            self._log_weights,
            np.pad(build_roughness_matrix(_MARGINAL_BASIS_SIZE), (0, power_law_count)),
        )


class _CopulaModel:
    """The joint density of two normal scores, shape (2, point_count), as a tensor-product spline.

    The axes of the spline are the first score and the standardized residual of the second from
    their linear regression, so that a strong correlation needs no more knots.
    """

    def __init__(self, scores: Floats, score_bounds: Floats) -> None:
        # ``_axis_ends`` has the (lower, upper) end of each axis of the spline, shape (2, 2).
        self._regression = np.polyfit(scores[0], scores[1], 1)
        self._residual_sigma = np.std(scores[1] - np.polyval(self._regression, scores[0]))
        coordinates = np.array([scores[0], self._compute_residuals(*scores)])
        self._axis_ends = np.column_stack(
            [coordinates.min(axis=1) - _COPULA_PADDING, coordinates.max(axis=1) + _COPULA_PADDING]
        )
        self._axis_ends[0] = np.clip(self._axis_ends[0], *score_bounds[0])

        # A midpoint rule, in which each column of nodes ends at the second score's bounds.
        fractions = (np.arange(_COPULA_NODE_COUNT) + 0.5) / _COPULA_NODE_COUNT
        first_nodes = self._axis_ends[0, 0] + np.diff(self._axis_ends[0]) * fractions
        bound_residuals = self._compute_residuals(first_nodes[:, None], score_bounds[1])
        column_ends = np.clip(bound_residuals, *self._axis_ends[1])
        column_heights = np.maximum(np.diff(column_ends), _MIN_CELL_HEIGHT)
        residual_nodes = (column_ends[:, :1] + column_heights * fractions).ravel()
        first_basis, residual_basis = self._evaluate_bases(
            np.repeat(first_nodes, _COPULA_NODE_COUNT), residual_nodes
        )
        # The tensor product: every pair of one spline from each axis, at each node.
        products = first_basis[:, :, None] * residual_basis[:, None, :]
        self._node_basis = products.reshape(len(products), -1)
        self._log_weights = np.log(np.repeat(column_heights, _COPULA_NODE_COUNT))

    def build_problem(self, scores: Floats, groups: list[slice]) -> SplineProblem:
        """Return the problem of fitting the ``scores`` of the draws in ``groups``."""
        first_basis, residual_basis = self._evaluate_bases(
            scores[0], self._compute_residuals(*scores)
        )
        roughness = build_roughness_matrix(_COPULA_BASIS_SIZE)
        identity = np.eye(_COPULA_BASIS_SIZE)
        return SplineProblem(
            np.array([(first_basis[group].T @ residual_basis[group]).ravel() for group in groups]),
            _get_group_sizes(groups),
            self._node_basis,
            self._log_weights,
            np.kron(roughness, identity) + np.kron(identity, roughness),
        )

    def compute_log_density(self, fit: SplineFit, scores: Floats) -> Floats:
        """Return the log density relative to that of independent normals, up to a constant."""
        residuals = self._compute_residuals(*scores)
        first_basis, residual_basis = self._evaluate_bases(scores[0], residuals)
        coefficients = fit.coefficients.reshape(_COPULA_BASIS_SIZE, -1)
        # Σᵢⱼ Bᵢ(first score) cᵢⱼ Bⱼ(residual), at each point.
        log_densities = (first_basis @ coefficients * residual_basis).sum(axis=1)
        excess = np.abs(residuals - np.clip(residuals, *self._axis_ends[1]))
        return log_densities - _COPULA_TAIL_RATE * excess + (scores**2).sum(axis=0) / 2

    def _compute_residuals(self, first_scores: Floats, second_scores: Floats) -> Floats:
        return (second_scores - np.polyval(self._regression, first_scores)) / self._residual_sigma

    def _evaluate_bases(self, first_scores: Floats, residuals: Floats) -> tuple[Floats, Floats]:
        return (
            evaluate_basis(first_scores, self._axis_ends[0], _COPULA_BASIS_SIZE),
            evaluate_basis(residuals, self._axis_ends[1], _COPULA_BASIS_SIZE),
        )


class _JointFit(NamedTuple):
    """The fits of the two marginal densities, and that of their copula."""

    marginals: list[SplineFit]
    copula: SplineFit


class DrawDensity:
    """A density of two variables that is fitted to draws.

    Parameters
    ----------
    draws : ndarray, shape (draw_count, 2)
        In the order of their chains.
    bounds : ndarray, shape (2, 2)
        The lower and upper bound of each variable.
    log_factor : callable, optional
        The logarithm of a known factor of the density in the first variable, such as a prior.

    Attributes
    ----------
    draw_log_densities : ndarray, shape (draw_count,)
        `compute_log_density` at each draw.
    """

    def __init__(self, draws: Floats, bounds: Floats, log_factor: LogFactor | None = None) -> None:
        self._draws = draws.T
        self._marginals = [
            _MarginalModel(self._draws[0], bounds[0], log_factor),
            _MarginalModel(self._draws[1], bounds[1], None),
        ]
        marginal_fits = [marginal.select_fit() for marginal in self._marginals]
        scores = self._compute_scores(marginal_fits, self._draws)
        score_bounds = np.array([marginal.score_bounds for marginal in self._marginals])
        self._copula = _CopulaModel(scores, score_bounds)
        problem = self._copula.build_problem(scores, _split_into_groups(len(draws)))
        self._fit = _JointFit(marginal_fits, problem.find_best_fit())
        self.draw_log_densities = self.compute_log_density(*self._draws)

    def compute_log_density(self, x: Floats, y: Floats) -> Floats:
        """Return the log density at each (x, y), up to a constant."""
        return self._evaluate_fit(self._fit, np.array([x, y]))

    def compute_levels(self, points: Floats) -> Floats:
        """Return the fraction of draws that are denser than each of ``points``, shape (n, 2)."""
        return _compute_fractions_above(
            self.draw_log_densities, self.compute_log_density(*points.T)
        )

    def compute_level_errors(self, points: Floats) -> Floats:
        """Return the error of `compute_levels`.

        It is the jackknife error over the groups of draws, in quadrature with the shift that less
        smoothing causes.
        """
        draw_count = len(self.draw_log_densities)
        groups = _split_into_groups(draw_count)
        replica_levels = []
        for index, omitted_group in enumerate(groups):
            fit = self._fit_replica(groups[:index] + groups[index + 1 :])
            log_densities = self._evaluate_fit(fit, np.hstack([self._draws, points.T]))
            at_draws = np.delete(log_densities[:draw_count], omitted_group)
            replica_levels.append(_compute_fractions_above(at_draws, log_densities[draw_count:]))
        shifts = np.mean(replica_levels, axis=0) - self.compute_levels(points)
        return np.hypot(math.sqrt(_GROUP_COUNT - 1) * np.std(replica_levels, axis=0), shifts)

    def _fit_replica(self, groups: list[slice]) -> _JointFit:
        """Refit the marginals and the copula to the draws in ``groups``, with less smoothing."""
        marginal_fits = [
            marginal.fit_replica(fit, groups)
            for marginal, fit in zip(self._marginals, self._fit.marginals, strict=True)
        ]
        problem = self._copula.build_problem(
            self._compute_scores(marginal_fits, self._draws), groups
        )
        smoothing = _REPLICA_SMOOTHING_FACTOR * self._fit.copula.smoothing
        copula_fit = problem.fit_coefficients(smoothing, self._fit.copula.coefficients)
        return _JointFit(marginal_fits, copula_fit)

    def _compute_scores(self, marginal_fits: list[SplineFit], coordinates: Floats) -> Floats:
        """Convert ``coordinates``, shape (2, point_count), to normal scores of that shape."""
        variables = zip(self._marginals, marginal_fits, coordinates, strict=True)
        return np.array([marginal.compute_scores(fit, x) for marginal, fit, x in variables])

    def _evaluate_fit(self, fit: _JointFit, coordinates: Floats) -> Floats:
        """Return the log density of ``fit`` at ``coordinates``, shape (2, point_count)."""
        scores = self._compute_scores(fit.marginals, coordinates)
        log_densities = self._copula.compute_log_density(fit.copula, scores)
        for marginal, marginal_fit, x in zip(
            self._marginals, fit.marginals, coordinates, strict=True
        ):
            log_densities += marginal.compute_log_density(marginal_fit, x)
        return log_densities


def _compute_fractions_above(sample: Floats, thresholds: Floats) -> Floats:
    """Return the fraction of ``sample`` that is at or above each of ``thresholds``."""
    return 1 - np.searchsorted(np.sort(sample), thresholds) / len(sample)
