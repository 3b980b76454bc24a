"""A normalized one-dimensional density, with its tail probabilities, quantiles and credible sets.

Terms used in this module:

- x is the variable, and t is its image on the whole real line under an `AxisTransform`, such as
  a logarithm for a positive x. Integrals are computed in t.
- A *cell* is one of the adjacent intervals into which the range of t is divided. Its *mass*, the
  integral of the density over it, is an input, so only parts of cells are integrated here.
- The *nodes* are the Gauss–Legendre points of all cells.
- A *highest-density set* ("hpd") is the set in which the density of x exceeds a threshold. It may
  consist of several disjoint intervals, its *pieces*.
"""

import math
from collections.abc import Callable
from functools import cache, cached_property

import numpy as np

from bayesnuis.numerics.arrays import Floats, Ints
from bayesnuis.numerics.integrate.axis import AxisTransform
from bayesnuis.numerics.integrate.rules import (
    build_chebyshev_basis,
    build_chebyshev_integration_matrix,
    build_chebyshev_interpolation_matrix,
    build_gauss_legendre_rule,
)

# The connected parts of a set, as pairs (lower, upper) in increasing order.
IntervalPieces = tuple[tuple[float, float], ...]

# A piece of a highest-density set with less probability is dropped, unless it is the largest.
MIN_PIECE_PROBABILITY = 1e-6

# The Gauss–Legendre rule on [0, 1] that integrates over a cell.
GAUSS_NODES, GAUSS_WEIGHTS = build_gauss_legendre_rule(8, lower=0.0)

# For quantiles, a cell's density is approximated by a polynomial and integrated in equal steps.
_CELL_DEGREE = 24
_CELL_STEP_COUNT = 512
# A cubic from (0, 0) to (1, 1) is monotonic if its derivatives at both ends are in [0, 3].
_MAX_HERMITE_DERIVATIVE = 3

_TINY = 1e-300  # a floor for divisors and for arguments of log
_MAX_LOG_DENSITY = 709  # exp overflows above this
_MAX_LOG_SUMMAND = 700  # lower, so that a weighted sum does not overflow

# The slope of a term that makes the highest-density set of a flat density unique.
_TIE_BREAK_COEFFICIENT = 1e-9
# To locate the end of a piece, an interval is divided into this many parts, this many times.
_CROSSING_SUBDIVISIONS = 16
_CROSSING_REFINEMENTS = 2
# The half-widths of the trial brackets of the density threshold, as numbers of sorted nodes.
_BRACKET_NODE_COUNTS = (4, 32)
# Subtracted from the lower end of a bracket, so that the node there is inside the set.
_BRACKET_MARGIN = 1e-12
# The tolerance of the density threshold, as a fraction of the bracket.
_THRESHOLD_RTOL = 1e-11


def accumulate_from_both_ends(masses: Floats) -> Floats:
    """Compute the total of ``masses``, shape (cell_count,), below and above each cell edge.

    Each is summed from the end of its tail, so a small tail keeps its relative precision.

    Returns
    -------
    ndarray, shape (2, cell_count + 1)
        The sums below, then the sums above.
    """
    sums = np.zeros((2, len(masses) + 1))
    masses.cumsum(out=sums[0, 1:])
    masses[::-1].cumsum(out=sums[1, -2::-1])  # fills the row backwards; its last element stays 0
    return sums


@cache
def _build_cell_matrix() -> Floats:
    """Build the matrix that tabulates a function on [0, 1] from its values at Chebyshev points.

    Returns
    -------
    ndarray, shape (_CELL_DEGREE + 1, 2 * (_CELL_STEP_COUNT + 1))
        ``values @ matrix`` holds the integrals from 0 to each point of a uniform grid, followed by
        the function's values on that grid.
    """
    grid = np.linspace(0, 1, _CELL_STEP_COUNT + 1)
    integration_matrix = build_chebyshev_integration_matrix(_CELL_DEGREE, grid)
    interpolation_matrix = build_chebyshev_interpolation_matrix(_CELL_DEGREE, grid)
    return np.hstack([integration_matrix, interpolation_matrix])


def _invert_step_cdf(
    mass_fraction: float, step_mass: float, start_density: float, end_density: float
) -> float:
    """Compute the fraction of a step's length that contains ``mass_fraction`` of its mass.

    A step is one of the `_CELL_STEP_COUNT` equal parts of a cell. Its inverse CDF is approximated
    by the cubic from (0, 0) to (1, 1) that has the correct derivatives at both ends (Hermite
    interpolation). ``step_mass`` and the densities at the ends are as from `_tabulate_cell`.
    """
    # Each derivative is (mean density of the step) / density, at most `_MAX_HERMITE_DERIVATIVE`.
    min_divisor = step_mass / _MAX_HERMITE_DERIVATIVE
    start_derivative = step_mass / max(start_density / _CELL_STEP_COUNT, min_divisor)
    end_derivative = step_mass / max(end_density / _CELL_STEP_COUNT, min_divisor)
    start_term = (start_derivative - 1) * (1 - mass_fraction)
    end_term = (end_derivative - 1) * mass_fraction
    return mass_fraction + mass_fraction * (1 - mass_fraction) * (start_term - end_term)


class DensityCurve:
    """A normalized density, defined by the masses of cells and its shape within them.

    Parameters
    ----------
    axis : AxisTransform
        The map between x and t.
    edges : ndarray, shape (cell_count + 1,)
        The edges of the cells, in t.
    masses : ndarray, shape (cell_count,)
        The unnormalized mass of each cell.
    log_density : callable
        Maps an array of t to the log of the mass per unit t, on the scale of ``masses``.

    Attributes
    ----------
    axis, edges
        The arguments.
    masses : ndarray, shape (cell_count,)
        The probability of each cell.
    total_mass : float
        The sum of the unnormalized masses.
    """

    def __init__(
        self,
        axis: AxisTransform,
        edges: Floats,
        masses: Floats,
        log_density: Callable[[Floats], Floats],
    ) -> None:
        self.axis = axis
        self.edges = edges
        self.total_mass = float(masses.sum())
        self.masses = masses / self.total_mass
        self._log_density = log_density
        # The probability below and above each edge.
        self._mass_below, self._mass_above = accumulate_from_both_ends(self.masses)
        self._cell_tables: dict[int, tuple[Floats, Floats]] = {}  # the cache of `_tabulate_cell`

    @cached_property
    def nodes(self) -> tuple[Floats, Floats]:
        """A quadrature rule: the expectation of f(t) is approximately ``probabilities @ f(t)``.

        Returns
        -------
        t, probabilities : ndarray, shape (node_count,)
            The nodes in increasing order, and their weights, which sum to 1.
        """
        # One row for each cell.
        t = self.edges[:-1, None] + np.diff(self.edges)[:, None] * GAUSS_NODES
        log_densities = self._log_density(t)
        weights = np.exp(log_densities - log_densities.max(axis=1, keepdims=True)) * GAUSS_WEIGHTS
        # Scale each row so that its sum is the probability of the cell.
        probabilities = weights * (self.masses / weights.sum(axis=1))[:, None]
        return t.reshape(-1), probabilities.reshape(-1)

    def pdf(self, x: Floats) -> Floats:
        """Compute the probability density at each of ``x``. It is 0 outside the support."""
        axis = self.axis
        t = axis.to_t(x)
        first_edge, last_edge = self.edges[0], self.edges[-1]
        # Between the outermost cell and a finite bound, the density has its limiting value.
        # Towards an infinite bound, the support ends with the outermost cell.
        is_above_start = (x >= axis.lower) if math.isfinite(axis.lower) else (t >= first_edge)
        is_below_end = (x <= axis.upper) if math.isfinite(axis.upper) else (t <= last_edge)
        support_mask = is_above_start & is_below_end
        clipped_t = np.minimum(np.maximum(t, first_edge), last_edge)
        log_pdf = self._compute_log_pdf(clipped_t)
        return np.where(support_mask, np.exp(np.minimum(log_pdf, _MAX_LOG_DENSITY)), 0.0)

    def compute_tail_probabilities(self, x: Floats) -> tuple[Floats, Floats]:
        """Compute the probabilities below and above each element of the vector ``x``."""
        return self._compute_tails_in_t(self.axis.to_t(x))

    def quantile(self, below: Floats, above: Floats | None = None) -> Floats:
        """Compute quantiles of x.

        Parameters
        ----------
        below : ndarray, shape (quantile_count,)
            The probability below each quantile. 0 and 1 give the bounds.
        above : ndarray, shape (quantile_count,), optional
            The probability above it, if that is known more precisely than as ``1 - below``.

        Returns
        -------
        ndarray, shape (quantile_count,)
        """
        above = 1 - below if above is None else above
        t = list(map(self._compute_quantile_in_t, below.tolist(), above.tolist(), strict=True))
        return self.axis.to_x(np.array(t))

    def approximate_cdf(self, x: Floats) -> Floats:
        """Interpolate the CDF at ``x`` linearly between cell edges, which suffices for a plot."""
        return np.interp(self.axis.to_t(x), self.edges, self._mass_below)

    def approximate_quantile(self, below: Floats) -> Floats:
        """Invert `approximate_cdf` at the probabilities ``below``."""
        return self.axis.to_x(np.interp(below, self._mass_below, self.edges))

    def compute_credible_set(self, level: float, kind: str) -> IntervalPieces:
        """Compute a credible set.

        Parameters
        ----------
        level : float
            The probability in the set.
        kind : {"central", "hpd", "upper", "lower"}
            The kind of set. Only a highest-density set can have several pieces.

        Returns
        -------
        tuple of (float, float)
            The ends of each piece.
        """
        if kind == "hpd":
            return self._compute_highest_density_set(level)
        alpha = 1 - level
        # The probabilities below and above the (lower, upper) ends.
        below, above = {
            "central": ([alpha / 2, 1 - alpha / 2], [1 - alpha / 2, alpha / 2]),
            "upper": ([0, level], [1, alpha]),
            "lower": ([alpha, 1], [level, 0]),
        }[kind]
        lower, upper = self.quantile(np.array(below), np.array(above))
        return ((float(lower), float(upper)),)

    def compute_denser_mass(self, x: float) -> float:
        """Compute the probability of the values at which the density is higher than at ``x``.

        This is the level of the smallest highest-density set that contains ``x``. A value at or
        beyond a bound is moved inside it by a probability of `MIN_PIECE_PROBABILITY`.
        """
        inner_lower, inner_upper = self.quantile(
            np.array([MIN_PIECE_PROBABILITY, 1 - MIN_PIECE_PROBABILITY])
        )
        if x <= self.axis.lower:
            x = inner_lower
        elif x >= self.axis.upper:
            x = inner_upper
        t = self.axis.to_t(np.array([x]))
        if not self.edges[0] <= t[0] <= self.edges[-1]:
            return 1.0
        threshold = float(self._compute_ranking_log_density(t)[0])
        _, excluded_mass = self._find_superlevel_set(threshold)
        return 1 - excluded_mass

    def compute_moment(self, order: int, about: float = 0.0) -> float:
        """Compute the expectation of (x − ``about``)^``order``."""
        t, probabilities = self.nodes
        nonzero_mask = probabilities > 0
        deviations = self.axis.to_x(t[nonzero_mask]) - about
        return float(probabilities[nonzero_mask] @ deviations**order)

    def _compute_log_pdf(self, t: Floats) -> Floats:
        """Compute the log of the normalized density per unit x, at each of ``t``."""
        return self._log_density(t) - self.axis.compute_log_jacobian(t) - math.log(self.total_mass)

    def _compute_tails_in_t(self, t: Floats) -> tuple[Floats, Floats]:
        """Compute the probabilities below and above each element of the vector ``t``."""
        t = np.minimum(np.maximum(t, self.edges[0]), self.edges[-1])
        cell_indices = np.searchsorted(self.edges, t, side="right") - 1
        cell_indices = np.minimum(cell_indices, len(self.masses) - 1)
        fractions = self._compute_mass_fractions(cell_indices, t)
        masses = self.masses[cell_indices]
        below = self._mass_below[cell_indices] + fractions * masses
        above = self._mass_above[cell_indices + 1] + (1 - fractions) * masses
        return below, above

    def _compute_mass_fractions(self, cell_indices: Ints, t: Floats) -> Floats:
        """Compute the fraction of each cell's mass that is below the corresponding ``t``."""
        starts = self.edges[cell_indices]
        # Two integrals are computed from the start of each cell: to t, and to the end of the cell.
        lengths = np.array([t - starts, self.edges[cell_indices + 1] - starts])
        points = starts[:, None] + lengths[..., None] * GAUSS_NODES  # (2, len(t), len(GAUSS_NODES))
        log_densities = self._log_density(points)
        # Dividing by the largest density in the cell prevents underflow, and cancels in the ratio.
        cell_maxima = log_densities[1].max(axis=1, keepdims=True)
        densities = np.exp(np.minimum(log_densities - cell_maxima, _MAX_LOG_SUMMAND))
        partial_masses, cell_masses = (densities @ GAUSS_WEIGHTS) * lengths
        return np.minimum(partial_masses / cell_masses, 1.0)

    def _compute_quantile_in_t(self, below: float, above: float) -> float:
        """Compute the t that has the probability ``below`` below it, and ``above`` above it.

        The two sum to 1. The smaller one is used, because it is the more precise.
        """
        if below <= 0:
            return -math.inf
        if above <= 0:
            return math.inf

        # Find the cell, and the probability between its start and the quantile.
        if below <= above:
            cell_index = int(self._mass_below.searchsorted(below)) - 1
            mass_in_cell = below - self._mass_below.item(cell_index)
        else:
            cell_index = len(self.masses) - int(self._mass_above[::-1].searchsorted(above))
            mass_in_cell = self._mass_above.item(cell_index) - above

        # Find the step of that cell, and the fraction of the step's mass below the quantile.
        integrals, densities = self._tabulate_cell(cell_index)
        cell_mass = max(self.masses.item(cell_index), _TINY)
        target_integral = mass_in_cell / cell_mass * integrals.item(-1)
        step_index = int(integrals.searchsorted(target_integral)) - 1
        step_index = min(max(step_index, 0), _CELL_STEP_COUNT - 1)
        start_integral, end_integral = integrals[step_index : step_index + 2].tolist()
        step_mass = max(end_integral - start_integral, _TINY)
        mass_fraction = min(max((target_integral - start_integral) / step_mass, 0.0), 1.0)

        # Interpolate within the step.
        start_density, end_density = densities[step_index : step_index + 2].tolist()
        length_fraction = _invert_step_cdf(mass_fraction, step_mass, start_density, end_density)
        start, end = self.edges[cell_index : cell_index + 2].tolist()
        return start + (end - start) * (step_index + length_fraction) / _CELL_STEP_COUNT

    def _tabulate_cell(self, cell_index: int) -> tuple[Floats, Floats]:
        """Tabulate the density of a cell, rescaled to the range [0, 1], and cache the result.

        Returns
        -------
        integrals, densities : ndarray, shape (_CELL_STEP_COUNT + 1,)
            The cumulative integral and the density on a uniform grid, with a common arbitrary
            normalization.
        """
        if cell_index not in self._cell_tables:
            start, end = self.edges[cell_index : cell_index + 2].tolist()
            chebyshev_points, _ = build_chebyshev_basis(_CELL_DEGREE)
            log_densities = self._log_density(start + (end - start) * chebyshev_points)
            table = np.exp(log_densities - log_densities.max()) @ _build_cell_matrix()
            integrals, densities = table.reshape(2, -1)
            # The polynomial can be slightly negative, but a search needs sorted integrals.
            self._cell_tables[cell_index] = np.maximum.accumulate(integrals), densities
        return self._cell_tables[cell_index]

    def _compute_ranking_log_density(self, t: Floats) -> Floats:
        """Compute the function whose highest values define a highest-density set.

        It is the log-density per unit x, plus a negligible decreasing term. That term breaks ties
        in favor of smaller x, so a flat density has a unique set.
        """
        return self._compute_log_pdf(t) - _TIE_BREAK_COEFFICIENT * np.arcsinh(t)

    @cached_property
    def _node_ranking_log_densities(self) -> Floats:
        """`_compute_ranking_log_density` at the `nodes`."""
        t, _ = self.nodes
        return self._compute_ranking_log_density(t)

    def _find_superlevel_set(self, threshold: float) -> tuple[Floats, float]:
        """Find the set in which `_compute_ranking_log_density` exceeds ``threshold``.

        Returns
        -------
        ends : ndarray, shape (piece_count, 2)
            The lower and upper end of each piece, in t. Negligible pieces are dropped.
        excluded_mass : float
            The probability outside those pieces.
        """
        inside_mask = self._node_ranking_log_densities > threshold
        # A piece that contains the first or the last node extends to the bound.
        lower_end = [-np.inf] if inside_mask[0] else []
        upper_end = [np.inf] if inside_mask[-1] else []
        ends = np.concatenate([lower_end, self._find_crossings(threshold, inside_mask), upper_end])
        if not len(ends):
            return ends.reshape(0, 2), 1.0

        # The tail probabilities of each end, with one row (lower, upper) for each piece.
        below, above = self._compute_tails_in_t(ends)
        below, above = below.reshape(-1, 2), above.reshape(-1, 2)
        piece_masses = below[:, 1] - below[:, 0]
        retained_mask = piece_masses >= min(MIN_PIECE_PROBABILITY, piece_masses.max())
        below, above = below[retained_mask], above[retained_mask]

        lower_tail_mass, upper_tail_mass = below[0, 0], above[-1, 1]
        gap_masses = below[1:, 0] - below[:-1, 1]  # between consecutive pieces
        excluded_mass = lower_tail_mass + upper_tail_mass + gap_masses.sum()
        return ends.reshape(-1, 2)[retained_mask], float(excluded_mass)

    def _find_crossings(self, threshold: float, inside_mask: np.ndarray) -> Floats:
        """Find the values of t at which `_compute_ranking_log_density` crosses ``threshold``.

        Parameters
        ----------
        threshold : float
            A log-density.
        inside_mask : ndarray of bool, shape (node_count,)
            Whether each node is above ``threshold``.

        Returns
        -------
        ndarray, shape (crossing_count,)
            One crossing between each pair of adjacent nodes that differ in ``inside_mask``.
        """
        t, _ = self.nodes
        node_indices = np.flatnonzero(inside_mask[1:] != inside_mask[:-1])
        left, right = t[node_indices], t[node_indices + 1]
        is_left_inside = inside_mask[node_indices, None]

        # Narrow each bracket [left, right] to the first interval of a grid in which the threshold
        # is crossed, or to the last if there is none. Each crossing is one row.
        rows = np.arange(len(node_indices))
        grid_fractions = np.linspace(0, 1, _CROSSING_SUBDIVISIONS + 1)
        last_column = _CROSSING_SUBDIVISIONS - 1
        for _ in range(_CROSSING_REFINEMENTS):
            grid = left[:, None] + (right - left)[:, None] * grid_fractions
            excess = self._compute_ranking_log_density(grid) - threshold
            crossed_mask = (excess[:, 1:] > 0) != is_left_inside
            columns = np.where(crossed_mask.any(axis=1), crossed_mask.argmax(axis=1), last_column)
            left, right = grid[rows, columns], grid[rows, columns + 1]

        # Interpolate linearly in the final bracket.
        left_excess, right_excess = excess[rows, columns], excess[rows, columns + 1]
        with np.errstate(invalid="ignore", divide="ignore"):
            fractions = np.nan_to_num(left_excess / (left_excess - right_excess))
        return left + (right - left) * np.clip(fractions, 0, 1)

    def _compute_highest_density_set(self, level: float) -> IntervalPieces:
        """Compute the pieces, in x, of the highest-density set with the probability ``level``."""
        from scipy.optimize import brentq  # imported here because it is slow to import

        def compute_log_mass_ratio(threshold: float) -> float:
            """Return ln(excluded mass / (1 − level)), which increases through 0 at the solution."""
            _, excluded_mass = self._find_superlevel_set(threshold)
            return math.log(max(excluded_mass, _TINY) / (1 - level))

        # Estimate the threshold: exclude nodes, lowest density first, up to a mass of 1 − level.
        t, probabilities = self.nodes
        node_count = len(t)
        order = np.argsort(self._node_ranking_log_densities)
        sorted_log_densities = self._node_ranking_log_densities[order]
        excluded_masses = np.cumsum(probabilities[order])
        estimate_index = min(int(np.searchsorted(excluded_masses, 1 - level)), node_count - 1)

        # Widen a bracket around that estimate until it contains the solution.
        for half_width in (*_BRACKET_NODE_COUNTS, node_count):
            lower = sorted_log_densities[max(estimate_index - half_width, 0)] - _BRACKET_MARGIN
            upper = sorted_log_densities[min(estimate_index + half_width, node_count - 1)]
            if compute_log_mass_ratio(lower) <= 0 <= compute_log_mass_ratio(upper):
                break
        tolerance = _THRESHOLD_RTOL * (upper - lower)
        threshold = brentq(compute_log_mass_ratio, lower, upper, xtol=tolerance, disp=False)

        ends, _ = self._find_superlevel_set(threshold)
        if not len(ends):  # the set is narrower than the spacing of the nodes
            densest_node = t[order[-1]]
            ends = np.full((1, 2), densest_node)
        return tuple((float(start), float(end)) for start, end in self.axis.to_x(ends))
