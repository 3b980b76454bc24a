"""Integrals of a batch of unimodal functions over a few unbounded variables.

Each function has a grid centered on its peak: the trapezoid rule in t, where each variable is
peak + σ·a·sinh(t/a). For smooth integrands this converges geometrically in the step, and the sinh
transform covers exponential tails with few additional nodes.

`integrate_family` finds the peaks, estimates σ from their Hessians, probes how far each grid must
extend, and sums over it. Weakly correlated variables use a product grid. Strongly correlated ones
use a nested grid, which integrates the inner variables recursively at each node of the outermost.
The compiled steps are in `cubature_kernels`.

In that formula σ is the width of the peak and a is a constant. A *row* is one integral of the
batch. A *ray* is one side of one axis of a row's grid. A *zero-rate boundary* is where a Poisson
mean reaches 0, beyond which a likelihood is 0.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bayesnuis.numerics.arrays import Bools, Floats, Ints
from bayesnuis.numerics.integrate import cubature_kernels
from bayesnuis.numerics.integrate.cubature_kernels import PROBE_DISTANCES
from bayesnuis.numerics.optimize.newton import maximize_newton

# Maps (points, labels, softened) to (the log-integrand and its gradient, its Hessian), as a
# `NewtonObjective` does. With `softened`, the integrand must decrease continuously to 0 at a
# zero-rate boundary instead of jumping there, so that its peak is in the interior.
DerivativeFunction = Callable[[Floats, Ints, bool], tuple[Floats, Floats]]

_MAX_CHUNK_NODE_COUNT = 2**13  # more would not stay in the cache
_PROBE_BATCH_SIZE = 3000  # the number of points per call that amortizes the overhead of the call
_NO_EDGE_FRACTIONS = np.empty(0)

# Tolerances on the log-integrand at the peak. A grid only needs to be centered near the peak,
# while Laplace's approximation depends directly on the value and the Hessian there.
_GRID_PEAK_TOLERANCE = 1e-5
_LAPLACE_PEAK_TOLERANCE = 1e-9
_APPROXIMATE_PEAK_TOLERANCE = 1e-3
_MAX_ATTEMPTS = 60
_MIN_RESTART_GAIN = 0.1  # the search restarts only while the log-integrand increases by this much
_MAX_LOGARITHMIC_STEP = 4.0  # the largest Newton step in a logarithm or a logit


@dataclass(frozen=True)
class CubatureRule:
    """The accuracy and the structure of a cubature grid.

    Attributes
    ----------
    step : float
        The spacing of the nodes in t, in standard deviations. 0 selects Laplace's approximation.
    depth : float, default 0
        The grid extends to where the log-integrand has decreased by this much. For Laplace's
        approximation, a depth of 0 accepts an approximate peak.
    nested : bool, default False
        Whether to always use a nested grid. It finds the peak of each variable again at every
        node of the variables before it, and so follows curved ridges.
    reverse_order : bool, default False
        Whether to nest the variables in reverse order. A thin ridge that ends at the bound of one
        variable is smooth only if that variable is outermost.
    """

    step: float
    depth: float = 0.0
    nested: bool = False
    reverse_order: bool = False


@dataclass(frozen=True)
class IntegrandFamily:
    """A family of integrands, whose variables are the last columns of a point.

    The other columns of a point, and its integer *label*, select the member of the family.

    Attributes
    ----------
    compute_values : callable
        Maps (points, labels) to an array of shape (point_count, 1 + factor_count): the
        log-integrand, then the *factors* whose means under the integrand are required.
    compute_derivatives : callable
        The derivatives with respect to the variables. See `DerivativeFunction`.
    logarithmic_mask : ndarray of bool, shape (variable_count,)
        The variables that are logarithms or logits, in which features are about 1 wide.
    grid_factor_count : int, default 0
        The number of leading factors that are positive and that the grid must cover too.
    """

    compute_values: Callable[[Floats, Ints], Floats]
    compute_derivatives: DerivativeFunction
    logarithmic_mask: np.ndarray
    grid_factor_count: int = 0


class CubatureResult(NamedTuple):
    """A batch of integrals.

    Attributes
    ----------
    table : ndarray, shape (row_count, 1 + factor_count)
        The log of each integral, then the mean of each factor.
    edge_mass_fraction : ndarray, shape (row_count,)
        The fraction of the integral on the edge of the grid, which estimates the truncation error.
    peaks : ndarray, shape (row_count, column_count)
        The point at which each integrand is largest.
    """

    table: Floats
    edge_mass_fraction: Floats
    peaks: Floats


def integrate_family(
    family: IntegrandFamily,
    start: Floats,
    labels: Ints,
    rule: CubatureRule,
    shifted: Bools | None = None,
    fixed_count: int = 0,
) -> CubatureResult:
    """Integrate one member of ``family`` for each row of ``start``.

    Parameters
    ----------
    family : IntegrandFamily
        The integrands.
    start : ndarray, shape (row_count, column_count)
        The points. The search for each peak starts at their values of the variables.
    labels : ndarray of int, shape (row_count,)
        The label of each row.
    rule : CubatureRule
        The grid.
    shifted : ndarray of bool, shape (row_count,), optional
        The rows whose grid is shifted by half a step, which reverses the sign of the leading
        error. By default none is.
    fixed_count : int, default 0
        The number of leading variables that are fixed at ``start`` instead of integrated.

    Returns
    -------
    CubatureResult
        The log integral, the means of the factors and the peak, for each row.
    """
    row_count = len(start)
    shifted = np.zeros(row_count, dtype=bool) if shifted is None else shifted
    if rule.reverse_order:
        return _integrate_in_reverse_order(family, start, labels, rule, shifted)
    variable_count = len(family.logarithmic_mask) - fixed_count
    if variable_count == 0:
        return CubatureResult(family.compute_values(start, labels), np.zeros(row_count), start)

    # Find each peak and its normal approximation, which is the result if the step is 0.
    peaks, hessians = find_integrand_peaks(
        family.compute_derivatives,
        family.logarithmic_mask,
        start,
        labels,
        fixed_count,
        _get_peak_tolerance(rule),
    )
    conditional_widths, marginal_widths, log_volumes, correlated_mask = (
        cubature_kernels.compute_widths(hessians, fixed_count, family.logarithmic_mask)
    )
    table = family.compute_values(peaks, labels)
    edge_fractions = np.zeros(row_count)
    if rule.step == 0:
        table[:, 0] += log_volumes
        return CubatureResult(table, edge_fractions, peaks)

    # Integrate the rows with a product grid, then those with a nested grid. A row whose peak is not
    # finite keeps that value.
    finite_mask = np.isfinite(table[:, 0])
    nested_mask = finite_mask & (correlated_mask | rule.nested) & (variable_count > 1)
    for is_nested, row_mask in ((False, finite_mask & ~nested_mask), (True, nested_mask)):
        rows = row_mask.nonzero()[0]
        if not len(rows):
            continue
        grid_widths = marginal_widths[rows, :1] if is_nested else marginal_widths[rows]
        scales = grid_widths if is_nested else conditional_widths[rows]
        grid = _CubatureGrid(
            family, peaks[rows], labels[rows], rule, fixed_count, scales, is_nested
        )
        extents = grid.find_extents(table[rows])
        table[rows], edge_fractions[rows] = grid.sum_nodes(extents, grid_widths, shifted[rows])
    return CubatureResult(table, edge_fractions, peaks)


def _get_peak_tolerance(rule: CubatureRule) -> float:
    """Return the tolerance on the log-integrand at the peak that ``rule`` requires."""
    if rule.step:
        return _GRID_PEAK_TOLERANCE
    return _LAPLACE_PEAK_TOLERANCE if rule.depth else _APPROXIMATE_PEAK_TOLERANCE


def _integrate_in_reverse_order(
    family: IntegrandFamily, start: Floats, labels: Ints, rule: CubatureRule, shifted: Bools
) -> CubatureResult:
    """Apply `integrate_family` to a copy of ``family`` whose variables are in reverse order."""
    variable_count = len(family.logarithmic_mask)
    column_order = np.arange(start.shape[1])  # this permutation is its own inverse
    column_order[-variable_count:] = column_order[-variable_count:][::-1].copy()

    def compute_values(points: Floats, labels: Ints) -> Floats:
        return family.compute_values(points[:, column_order], labels)

    def compute_derivatives(points: Floats, labels: Ints, softened: bool) -> tuple[Floats, Floats]:
        values_and_gradients, hessians = family.compute_derivatives(
            points[:, column_order], labels, softened
        )
        # Reverse the gradient, and keep the value in column 0.
        values_and_gradients[:, 1:] = values_and_gradients[:, :0:-1].copy()
        return values_and_gradients, hessians[:, ::-1, ::-1]

    reversed_family = IntegrandFamily(
        compute_values,
        compute_derivatives,
        family.logarithmic_mask[::-1].copy(),
        family.grid_factor_count,
    )
    reversed_start = np.ascontiguousarray(start[:, column_order])
    forward_rule = dataclasses.replace(rule, reverse_order=False)
    table, edge_fractions, peaks = integrate_family(
        reversed_family, reversed_start, labels, forward_rule, shifted
    )
    return CubatureResult(table, edge_fractions, peaks[:, column_order])


def find_integrand_peaks(
    compute_derivatives: DerivativeFunction,
    logarithmic_mask: np.ndarray,
    start: Floats,
    labels: Ints,
    fixed_count: int,
    tolerance: float,
) -> tuple[Floats, Floats]:
    """Maximize each member of a family of integrands by Newton's method.

    Parameters
    ----------
    compute_derivatives, logarithmic_mask
        As in `IntegrandFamily`.
    start, labels, fixed_count
        As in `integrate_family`.
    tolerance : float
        The tolerance on the log-integrand.

    Returns
    -------
    peaks : ndarray, shape (row_count, column_count)
        The maxima. A row that does not converge has its best point.
    hessians : ndarray, shape (row_count, variable_count, variable_count)
        The Hessians of the log-integrand there.
    """
    row_count, variable_count = len(start), len(logarithmic_mask)
    peaks = start.copy()
    hessians = np.empty((row_count, variable_count, variable_count))
    pending_rows = np.arange(row_count)
    previous_values = np.full(row_count, -np.inf)
    infinite_bounds = np.full(variable_count, np.inf)
    max_step = np.where(logarithmic_mask, _MAX_LOGARITHMIC_STEP, np.inf)

    def evaluate_objective(variables: Floats, pending_indices: Ints) -> tuple[Floats, Floats]:
        rows = pending_rows[pending_indices]
        points = peaks[rows]
        points[:, -variable_count:] = variables
        softened = attempt > 0
        values_and_gradients, row_hessians = compute_derivatives(points, labels[rows], softened)
        hessians[rows] = row_hessians  # the last trial point of a converged row is its peak
        return values_and_gradients, row_hessians

    # In the far tail the peak is close to a zero-rate boundary, where Newton's method converges
    # slowly. Restart on the softened integrand, for as long as the value increases.
    for attempt in range(_MAX_ATTEMPTS):
        maxima = maximize_newton(
            evaluate_objective,
            peaks[pending_rows, -variable_count:],
            -infinite_bounds,
            infinite_bounds,
            np.arange(variable_count) < fixed_count,
            tolerance=tolerance,
            max_step=max_step,
        )
        peaks[pending_rows, -variable_count:] = maxima.point
        if maxima.converged.all():
            break
        failed_mask = ~maxima.converged
        # This call is for its side effect: it sets `hessians` at the best point of these rows.
        evaluate_objective(maxima.point[failed_mask], np.flatnonzero(failed_mask))
        improved_mask = maxima.value > previous_values[pending_rows] + _MIN_RESTART_GAIN
        # The first attempt's values are not softened, so they are not comparable.
        previous_values[pending_rows] = maxima.value if attempt else -np.inf
        pending_rows = pending_rows[failed_mask & improved_mask]
        if not len(pending_rows):
            break
    return peaks, hessians


@dataclass(frozen=True)
class _CubatureGrid:
    """The grids of a batch of integrals.

    Each has an axis for every variable after the first ``fixed_count`` or, if ``is_nested``, for
    only the first of those. ``scales``, shape (row_count, axis_count), is the σ of each axis.
    """

    family: IntegrandFamily
    peaks: Floats
    labels: Ints
    rule: CubatureRule
    fixed_count: int
    scales: Floats
    is_nested: bool

    @property
    def first_column(self) -> int:
        """The column of a point that the first axis varies."""
        return self.peaks.shape[1] - len(self.family.logarithmic_mask) + self.fixed_count

    def find_extents(self, peak_values: Floats) -> Floats:
        """Find how far in t each ray must extend, given the family's values at the peaks."""
        family = self.family
        ray_count = 2 * self.scales.size
        active_rays = np.arange(ray_count)
        root_decreases = np.zeros(ray_count)
        extents = np.full(ray_count, PROBE_DISTANCES[-1])
        start = 1  # probe 0 is the peak
        while len(active_rays) and start < len(PROBE_DISTANCES):
            # A few rays take several probes in one call. Many rays take only those that they need.
            probe_count = max(_PROBE_BATCH_SIZE // len(active_rays), 1)
            stop = min(start + probe_count, len(PROBE_DISTANCES))
            points, labels = cubature_kernels.build_probe_points(
                self.peaks, self.labels, self.first_column, self.scales, active_rays, start, stop
            )
            if self.is_nested:
                # A probe needs only Laplace's approximation of the inner integral.
                laplace_rule = CubatureRule(0)
                inner = integrate_family(
                    family, points, labels, laplace_rule, None, self.fixed_count + 1
                )
                values = inner.table
            else:
                values = family.compute_values(points, labels)
            active_count = cubature_kernels.update_extents(
                values,
                peak_values,
                family.grid_factor_count,
                float(self.rule.depth),
                active_rays,
                start,
                root_decreases,
                extents,
            )
            active_rays = active_rays[:active_count]
            start = stop
        return extents

    def sum_nodes(
        self, extents: Floats, marginal_widths: Floats, shifted: Bools
    ) -> tuple[Floats, Floats]:
        """Sum over each grid, and return the table and edge fractions of a `CubatureResult`."""
        scales = self.scales.copy()  # `plan_grids` modifies them
        step = float(self.rule.step)
        min_t, node_counts, row_ends = cubature_kernels.plan_grids(
            extents, scales, marginal_widths, step, shifted
        )
        tables = []
        edge_fractions = np.empty(len(row_ends))
        first_row = first_node = 0
        while first_row < len(row_ends):
            # A chunk is as many whole rows as fit in `_MAX_CHUNK_NODE_COUNT` nodes, and at least
            # one.
            end_row = int(row_ends.searchsorted(first_node + _MAX_CHUNK_NODE_COUNT))
            chunk = slice(first_row, max(end_row, first_row + 1))
            chunk_ends = row_ends[chunk] - first_node
            points, volumes, labels = cubature_kernels.build_grid_nodes(
                self.peaks[chunk],
                self.labels[chunk],
                self.first_column,
                scales[chunk],
                min_t[chunk],
                node_counts[chunk],
                step,
                int(chunk_ends[-1]),
            )
            if self.is_nested:
                inner_shifted = np.repeat(shifted[chunk], node_counts[chunk, 0])
                values, inner_fractions, _ = integrate_family(
                    self.family, points, labels, self.rule, inner_shifted, self.fixed_count + 1
                )
            else:
                values, inner_fractions = (
                    self.family.compute_values(points, labels),
                    _NO_EDGE_FRACTIONS,
                )

            # A log-sum-exp over the nodes of each row.
            table = np.empty((len(chunk_ends), values.shape[1]))
            weights = np.exp(cubature_kernels.subtract_row_maxima(values, chunk_ends, table))
            cubature_kernels.sum_rows(
                weights, values, volumes, inner_fractions, chunk_ends, table, edge_fractions[chunk]
            )
            tables.append(table)
            first_row = chunk.stop
            first_node += len(points)
        return np.concatenate(tables), edge_fractions
