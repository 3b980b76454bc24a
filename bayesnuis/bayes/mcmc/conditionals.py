"""Rao-Blackwellization: the density p(mu | θ, data) of the POI on a grid, for each draw of θ.

The mean of these conditional densities estimates the marginal posterior with less variance than a
histogram of the draws of mu, above all in the tails. `build_cell_edges` defines the grid,
`ConditionalDensity` evaluates the integrand on it, and `iterate_cell_probabilities` normalizes.

θ stands for the nuisance parameters. The grid consists of *cells* in t, the unbounded variable of
the POI's axis. A *weight* is a factor of the prior that depends on θ, and the *sampling prior* is
the prior of the POI under which the chains ran.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from bayesnuis.bayes.density.integrand import Integrand
from bayesnuis.graph import expression as ex
from bayesnuis.graph import structure
from bayesnuis.graph.backends.program import Program
from bayesnuis.numerics.arrays import Floats
from bayesnuis.numerics.integrate.axis import CUTOFF_DECADES, AxisTransform
from bayesnuis.numerics.integrate.subgrid import SubgridInterpolator
from bayesnuis.priors.weights import PriorWeight

CELL_STEP = 0.065  # the width of a cell at a mode, in standard deviations
# The grid extends this far in t beyond the last cutoff at a bound of 0, where precision allows it.
_ZERO_BOUND_EXTENSION = 30
# Towards infinity it extends this many standard deviations beyond the extreme draws.
_LOWER_MARGIN = 6
_UPPER_MARGIN = 4

_STAGED_BLOCK = "\0staged"  # the data block that passes POI-independent values between programs
_MAX_BATCH_FLOATS = 2**18  # limits the memory for a batch of draws times cells

# A weight that is a Python function is slow, so it is interpolated from this many values.
_WEIGHT_NODE_COUNT = 24
_MIN_LOG_WEIGHT = -1e3  # keeps that spline finite where the weight is 0

# Interpolation between cells is used from this number of cells, and of staged values per draw.
_MIN_SIZE_TO_INTERPOLATE = 48
_MAX_INTERPOLATION_ERROR = 3e-4  # in ln L, by an estimate that is several times too high


@dataclass(frozen=True)
class Cells:
    """A grid of cells along the POI.

    Attributes
    ----------
    t, poi_values : ndarray, shape (cell_count,)
        The cell centers, in the axis variable and in the POI.
    log_prior : ndarray, shape (cell_count,)
        The log of the sampling prior's mass in each cell.
    """

    t: Floats
    poi_values: Floats
    log_prior: Floats

    @cached_property
    def subgrid(self) -> SubgridInterpolator:
        """A subset of the cells from which the others are interpolated."""
        return SubgridInterpolator(self.t)


class ConditionalDensity:
    """Evaluates the integrand and a weight along the POI, at fixed nuisance parameters.

    The graph is split in two stages, so that values that do not depend on the POI are computed
    once for each draw.

    Parameters
    ----------
    integrand : Integrand
        The sampled density. Its ``log_correction``, if any, is treated as part of the weight.
    weight : PriorWeight or None
        A factor of the prior that the integrand does not include.
    """

    def __init__(self, integrand: Integrand, weight: PriorWeight | None) -> None:
        likelihood = integrand.likelihood
        self._layout = likelihood.layout
        poi_names = (self._layout.poi_name,)
        graphs = [ex.sum_all(integrand.natural_terms)]
        log_weights = [
            graph for graph in (weight and weight.graph, integrand.log_correction) if graph
        ]
        if log_weights:
            graphs.append(ex.sum_all(log_weights))
        draw_graph, poi_graphs = structure.split_into_stages(graphs, poi_names, _STAGED_BLOCK)
        self._draw_program = Program(draw_graph, likelihood.names, likelihood.column_slices)
        self._poi_program = Program(
            ex.concat(poi_graphs), poi_names, {_STAGED_BLOCK: slice(0, draw_graph.size)}
        )
        self._weight_function = weight.function if weight else None
        self._log_weight_offset: float | None = None if weight else 0.0

    @classmethod
    def get_shared(cls, integrand: Integrand, weight: PriorWeight | None) -> ConditionalDensity:
        """Return the instance that is cached on the integrand's likelihood."""
        return integrand.likelihood.get_cached(
            ("conditional", integrand, weight), lambda: cls(integrand, weight)
        )

    def __call__(
        self, points: Floats, data: Floats, poi_values: Floats
    ) -> tuple[Floats, Floats | float]:
        """Evaluate every pair of a draw and a value of the POI.

        Parameters
        ----------
        points : ndarray, shape (draw_count, parameter_count)
            Points of the likelihood, whose POI is ignored.
        data : ndarray, shape (column_count,)
            The data.
        poi_values : ndarray, shape (poi_value_count,)
            The values of the POI.

        Returns
        -------
        log_likelihoods : ndarray, shape (draw_count, poi_value_count)
            The log of the integrand, up to a term that depends only on the draw.
        log_weights : ndarray of the same shape, or float
            The log of the weight; 0.0 if there is none.
        """
        outputs = self._evaluate_graphs(self._draw_program(points, data), poi_values)
        return self._split_outputs(outputs, points, poi_values)

    def evaluate_cells(
        self, points: Floats, data: Floats, cells: Cells
    ) -> tuple[Floats, Floats | float]:
        """Evaluate every pair of a draw and a cell, interpolating where that is fast and accurate.

        Parameters
        ----------
        points, data
            As in `__call__`.
        cells : Cells
            The grid, whose centers are the values of the POI.

        Returns
        -------
        log_likelihoods, log_weights
            As in `__call__`, with shape (draw_count, cell_count).
        """
        if min(self._draw_program.output.size, len(cells.t)) < _MIN_SIZE_TO_INTERPOLATE:
            return self(points, data, cells.poi_values)
        staged_values = self._draw_program(points, data)
        # Evaluate a subset of the cells, and interpolate the others.
        node_values = cells.poi_values[cells.subgrid.node_indices]
        with np.errstate(invalid="ignore", over="ignore"):
            outputs, errors = cells.subgrid.interpolate(
                self._evaluate_graphs(staged_values, node_values)
            )
            errors = errors.sum(axis=0)
            log_masses = outputs[0] + cells.log_prior
            log_masses -= log_masses.max(axis=1, keepdims=True)
            # Errors are weighted by the cube root of the mass, since a limit may lie in a tail.
            weighted_errors = errors * np.exp(np.clip((log_masses + errors) / 3, -200, 0))
        # Evaluate all cells for the draws whose error is too large or NaN.
        is_inaccurate = ~(weighted_errors.max(axis=1) < _MAX_INTERPOLATION_ERROR)
        if is_inaccurate.any():
            outputs[:, is_inaccurate] = self._evaluate_graphs(
                staged_values[is_inaccurate], cells.poi_values
            )
        return self._split_outputs(outputs, points, cells.poi_values)

    def get_log_weight_offset(self, points: Floats, data: Floats) -> float:
        """Return a typical log weight, fixed by the first call, that prevents overflow."""
        if self._log_weight_offset is None:
            _, log_weights = self(points, data, points[:, self._layout.poi_index])
            self._log_weight_offset = float(np.max(log_weights))
        return self._log_weight_offset

    def _evaluate_graphs(self, staged_values: Floats, poi_values: Floats) -> Floats:
        """Run the second stage. The result has shape (graph_count, draw_count, poi_value_count)."""
        draw_count = len(staged_values)
        # The program's variable is the POI, and its data are the row of staged values in `rows`.
        rows = np.repeat(np.arange(draw_count), len(poi_values))
        outputs = self._poi_program(np.tile(poi_values, draw_count)[:, None], staged_values, rows).T
        return np.where(outputs < np.inf, outputs, -np.inf).reshape(-1, draw_count, len(poi_values))

    def _split_outputs(
        self, outputs: Floats, points: Floats, poi_values: Floats
    ) -> tuple[Floats, Floats | float]:
        """Return the log integrand, and the log weight including its Python function."""
        if len(outputs) == 1:
            return outputs[0], 0.0
        return outputs[0], outputs[1] + self._interpolate_weight_function(points, poi_values)

    def _interpolate_weight_function(self, points: Floats, poi_values: Floats) -> Floats | float:
        """Return the weight's Python function, as a cubic spline through some of ``poi_values``."""
        if self._weight_function is None:
            return 0.0
        from scipy.interpolate import make_interp_spline

        positions = np.linspace(0, len(poi_values) - 1, _WEIGHT_NODE_COUNT)
        node_indices = np.unique(positions.round().astype(int))
        grid = self._layout.build_points(
            poi_values[node_indices], points[:, None, self._layout.nuisance_indices]
        )
        log_weights = self._weight_function(grid.reshape(-1, points.shape[1]))
        log_weights = np.maximum(log_weights, _MIN_LOG_WEIGHT).reshape(grid.shape[:2])
        if len(node_indices) == len(poi_values):
            return log_weights
        spline = make_interp_spline(node_indices, log_weights, k=3, axis=1)
        return spline(np.arange(len(poi_values)))


def build_cell_edges(
    axis: AxisTransform, poi_draws: Floats, poi_modes: Floats, extra_edges: ArrayLike = ()
) -> Floats:
    """Build cells that are narrow at each mode, contain all draws, and extend to each finite bound.

    Parameters
    ----------
    axis : AxisTransform
        The axis of the POI. All other arguments are in its variable t.
    poi_draws : ndarray
        The draws, in any shape.
    poi_modes : ndarray, shape (mode_count, 2)
        The center and the width of each mode.
    extra_edges : array_like, optional
        Values that must be edges, as the cutoffs are, if they lie within the grid.

    Returns
    -------
    ndarray, shape (cell_count + 1,)
        The edges, in ascending order.
    """
    centers, widths = poi_modes.T
    first, last = axis.get_cutoffs(CUTOFF_DECADES[-1])
    if axis.lower == 0:
        first -= _ZERO_BOUND_EXTENSION
    elif math.isinf(axis.lower):
        first = poi_draws.min() - _LOWER_MARGIN * widths.max()
    if axis.upper == 0:
        last += _ZERO_BOUND_EXTENSION
    elif math.isinf(axis.upper):
        last = poi_draws.max() + _UPPER_MARGIN * widths.max()

    # The number of cells below t is a sum of one inverse sinh for each mode. It is tabulated on a
    # fine grid, and inverted by interpolation.
    offsets = np.sinh(np.linspace(-25, 25, 5001))[:, None]
    fine_t = np.unique(np.clip(centers + widths * offsets, first, last))
    counts = 2 * np.arcsinh((fine_t[:, None] - centers) / (2 * widths)).sum(axis=1) / CELL_STEP
    edge_counts = np.linspace(counts[0], counts[-1], math.ceil(np.ptp(counts)) + 1)
    edges = np.interp(edge_counts, counts, fine_t)

    # A required edge replaces the nearest edge, unless that is required too.
    required_edges = np.append(
        [axis.get_cutoffs(decades) for decades in CUTOFF_DECADES], extra_edges
    )
    for edge in required_edges[(required_edges > edges[0]) & (required_edges < edges[-1])]:
        nearest_index = np.abs(edges - edge).argmin()
        if edges[nearest_index] not in required_edges:
            edges = np.delete(edges, nearest_index)
        edges = np.sort(np.append(edges, edge))
    return np.unique(edges)


def iterate_cell_probabilities(
    conditional: ConditionalDensity, points: Floats, data: Floats, cells: Cells, block_size: int
) -> Iterator[Floats]:
    """Yield p(cell | θ) under the sampling prior, times the weight, for batches of draws.

    Parameters
    ----------
    conditional : ConditionalDensity
        The integrand and the weight.
    points : ndarray, shape (draw_count, parameter_count)
        The draws, as points of the likelihood.
    data : ndarray, shape (column_count,)
        The data.
    cells : Cells
        The grid.
    block_size : int
        The size of each batch but the last is a multiple of this.

    Yields
    ------
    ndarray, shape (batch_size, cell_count)
        Without a weight, each row sums to 1, or to 0 if the integrand is 0 in every cell.
    """
    batch_size = block_size * max(_MAX_BATCH_FLOATS // (len(cells.t) * block_size), 1)
    offset = conditional.get_log_weight_offset(points[:block_size], data)
    for first in range(0, len(points), batch_size):
        batch = points[first : first + batch_size]
        log_likelihoods, log_weights = conditional.evaluate_cells(batch, data, cells)
        log_masses = log_likelihoods + cells.log_prior
        with np.errstate(invalid="ignore", over="ignore"):
            masses = np.nan_to_num(np.exp(log_masses - log_masses.max(axis=1, keepdims=True)))
            # The largest mass is 1, so the floor affects only rows that are all 0.
            masses /= np.maximum(masses.sum(axis=1, keepdims=True), 1.0)
            if np.ndim(log_weights):
                masses = np.where(masses > 0, masses * np.exp(log_weights - offset), 0.0)
        yield masses
