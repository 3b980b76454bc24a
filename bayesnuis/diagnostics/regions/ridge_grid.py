"""A peaked function of two variables on a grid that follows its ridge, and its level sets.

Each column, which is one value of x, has its own range of y. A thin or curved ridge is therefore
resolved as well as a round peak. `grid_ranges` chooses the columns and their ranges.

The *ridge* is the curve of the function's maxima over y. Function values are logarithms, and a
``depth`` is a decrease from the maximum. A *support edge* is a boundary beyond which the log value
is −∞, as where a Poisson rate would be negative. A *ring* is a closed polygon of an outline.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.interpolate import CubicSpline

from bayesnuis.diagnostics.regions.grid_ranges import (
    AxisRange,
    FunctionRanges,
    build_clustered_rule,
    find_ranges,
    place_multimodal_columns,
    place_unimodal_columns,
)
from bayesnuis.numerics.arrays import Bools, Floats

# The logarithm of a function, of two arrays of shape (point_count,).
LogFunction = Callable[[Floats, Floats], Floats]

# Each column is interpolated to this many nodes.
_FINE_NODE_COUNT = 512
# The relative log value at an edge of the support: below every contour, yet finite.
_EDGE_LOG_VALUE = -1e4
# An outline within this fraction of a column from such an edge follows that edge.
_EDGE_MARGIN = 0.02
# Floors that keep logarithms and their differences finite.
_LOG_FLOOR = -1e300
_MIN_WIDTH = 1e-300
_MIN_INTERPOLATED_ROOT = 1e-10
# The number of nodes in each column of the grid on which outlines are traced.
_RIDGE_TRACE_NODE_COUNT = 120
_MULTIMODAL_TRACE_NODE_COUNT = 400
# That grid extends this far below the contour, in the logarithm.
_TRACE_MARGIN = 0.3
# Keeps the argument of a square root above 0 at the maximum.
_MAXIMUM_OFFSET = 1e-3


@dataclass(frozen=True)
class RidgeGrid:
    """A tabulated log function. `tabulate_function` builds one.

    Attributes
    ----------
    x : ndarray, shape (column_count,)
        The position of each column, in increasing order.
    y : ndarray, shape (column_count, node_count)
        The nodes of each column, in increasing order.
    log_values : ndarray, shape (column_count, node_count)
        The function at ``x[i]``, ``y[i, j]``.
    areas : ndarray, shape (column_count, node_count)
        The area of each node's cell.
    x_ends : ndarray, shape (2,)
        The edges of the grid in x.
    y_ends : ndarray, shape (column_count, 2)
        The edges of each column.
    """

    x: Floats
    y: Floats
    log_values: Floats
    areas: Floats
    x_ends: Floats
    y_ends: Floats

    def find_threshold(self, mass: float, columns: slice = slice(None)) -> float:
        """Return the log value above which these ``columns`` have the fraction ``mass``."""
        log_values = self.log_values[columns].ravel()
        order = np.argsort(-log_values)
        masses = np.exp(log_values[order] - log_values.max()) * self.areas[columns].ravel()[order]
        # Accumulate the cells by decreasing density. Each node is at the middle of its cell's mass.
        cumulative_masses = np.cumsum(masses) - masses / 2
        return float(np.interp(mass * masses.sum(), cumulative_masses, log_values[order]))

    def compute_masses_above(self, thresholds: Sequence[float] | Floats) -> Floats:
        """Return the fraction of the integral in which the log value is above each threshold."""
        masses = np.exp(self.log_values - self.log_values.max()) * self.areas
        masses_above = [masses.sum(where=self.log_values >= threshold) for threshold in thresholds]
        return np.array(masses_above) / masses.sum()

    def is_near_support_edge(self, points: Floats) -> Bools:
        """Return which ``points``, shape (point_count, 2), adjoin a region of log value −∞."""
        x, y = points.T
        # `tabulate_function` marks the nodes at a support edge by `_EDGE_LOG_VALUE`.
        is_edge_node = self.log_values < self.log_values.max() + _EDGE_LOG_VALUE / 2
        y_low, y_high = (np.interp(x, self.x, ends) for ends in self.y_ends.T)
        is_near = np.zeros(len(points), dtype=bool)
        # Test the lower and the upper end of the columns, and then the first and the last column.
        for node_index, distances in ((0, y - y_low), (-1, y_high - y)):
            has_edge = np.interp(x, self.x, is_edge_node[:, node_index].astype(float)) > 0
            is_near |= has_edge & (distances <= _EDGE_MARGIN * (y_high - y_low))
        is_near |= is_edge_node[0].all() & (x <= self.x[1])
        is_near |= is_edge_node[-1].all() & (x >= self.x[-2])
        return is_near

    def trace_rings(self, threshold: float) -> list[Floats]:
        """Trace the outlines of the set in which the log value is above ``threshold``.

        Returns
        -------
        list of ndarray, each of shape (point_count, 2)
            Closed outlines, including those of holes.
        """
        from contourpy import contour_generator

        # Interpolate each column to nodes that span the outline.
        y = self._place_trace_nodes(threshold)
        columns = zip(y, self.y, self.log_values, strict=True)
        log_values = np.array([np.interp(*column) for column in columns])
        log_values[(y < self.y_ends[:, :1]) | (y > self.y_ends[:, 1:])] = -np.inf
        # The distance from the maximum in standard deviations is nearly linear across a cell.
        maximum = max(self.log_values.max(), threshold) + _MAXIMUM_OFFSET
        distances = np.sqrt(np.minimum(maximum - log_values, -_EDGE_LOG_VALUE))

        # Copies of the outer columns extend the grid to its edges.
        x = np.concatenate([self.x_ends[:1], self.x, self.x_ends[1:]])
        y = np.pad(y, ((1, 1), (0, 0)), mode="edge")
        distances = np.pad(distances, ((1, 1), (0, 0)), mode="edge")
        generator = contour_generator(np.broadcast_to(x[:, None], y.shape), y, distances)
        # The filled contour is the set up to the threshold's distance. Each polygon has the points
        # of all its rings, and the offsets at which they start.
        polygons: Any = generator.filled(-1.0, np.sqrt(maximum - threshold))
        return [
            ring
            for points, offsets in zip(*polygons, strict=True)
            for ring in np.split(points, offsets[1:-1])
        ]

    def _place_trace_nodes(self, threshold: float) -> Floats:
        """Return the y values, shape (column_count, node_count), on which to trace an outline.

        Between columns an outline follows lines of equal node index, so those must join
        corresponding points. With a single ridge, each column spans that ridge. Otherwise all
        columns share one range.
        """
        # In each column, find the first and the last node that is near that column's maximum.
        column_maxima = self.log_values.max(axis=1, keepdims=True)
        contour_depth = self.log_values.max() - threshold
        is_on_ridge = self.log_values >= column_maxima - contour_depth - _TRACE_MARGIN
        last_node = _FINE_NODE_COUNT - 1
        first_indices = is_on_ridge.argmax(axis=1)
        last_indices = last_node - is_on_ridge[:, ::-1].argmax(axis=1)
        columns = np.arange(len(self.x))
        y_low = np.where(first_indices == 0, self.y_ends[:, 0], self.y[columns, first_indices])
        y_high = np.where(
            last_indices == last_node, self.y_ends[:, 1], self.y[columns, last_indices]
        )

        # A column that has low nodes between those two has several ridges.
        is_inside = column_maxima[:, 0] >= threshold
        has_gap = is_on_ridge.sum(axis=1) <= last_indices - first_indices
        is_multimodal = has_gap[is_inside].any()
        log_widths = np.log(np.maximum(y_high - y_low, _MIN_WIDTH))
        has_width_jump = (np.abs(np.diff(log_widths)) > 1.0)[is_inside[1:] & is_inside[:-1]].any()
        if is_multimodal or has_width_jump:
            y_low[:] = y_low[is_inside].min()
            y_high[:] = y_high[is_inside].max()
        node_count = _MULTIMODAL_TRACE_NODE_COUNT if is_multimodal else _RIDGE_TRACE_NODE_COUNT
        return np.linspace(y_low, y_high, node_count, axis=1)


def tabulate_function(
    function: LogFunction,
    x_axis: AxisRange,
    y_axis: AxisRange,
    depth: float,
    shape: tuple[int, int],
    compute_ridge: Callable[[Floats], Floats] | None = None,
) -> RidgeGrid:
    """Tabulate a log function wherever it is within ``depth`` of its maximum.

    Parameters
    ----------
    function : callable
        Maps x and y, each of shape (point_count,), to log values of that shape.
    x_axis, y_axis : AxisRange
        The bounds and the initial range of each variable. Only x may have several modes.
    depth : float
        The decrease of the log value that the grid must reach.
    shape : tuple of int
        The number of columns, if x has one mode, and the number of evaluations in each.
    compute_ridge : callable, optional
        The maximum of ``function`` over y, as a function of x, if that is cheaper than a search.

    Returns
    -------
    RidgeGrid
        The function, interpolated to `_FINE_NODE_COUNT` nodes in each column.
    """
    column_count, node_count = shape
    y_edge_masks: dict[float, Bools] = {}  # by x

    def find_y_ranges(x: Floats) -> FunctionRanges:
        return find_ranges(lambda columns, y: function(x[columns], y), len(x), y_axis, depth)

    def evaluate_columns(x: Floats) -> tuple[Floats, Floats]:
        """Return the y range of each column and the log values in it, and record its edges."""
        y_ends, _, is_support_edge = find_y_ranges(x)
        y_edge_masks.update(zip(x.tolist(), is_support_edge, strict=True))
        y = y_ends[:, :1] + np.diff(y_ends) * build_clustered_rule(node_count)[0]
        return y_ends, function(np.repeat(x, node_count), y.ravel()).reshape(y.shape)

    # Place the columns, and evaluate the function at ``node_count`` nodes in each.
    if x_axis.mode_count:
        x_ends = np.array([x_axis.lower_bound, x_axis.upper_bound])
        x_edge_mask = np.zeros(2, dtype=bool)
        x, y_ends, coarse_values = place_multimodal_columns(evaluate_columns, x_axis, depth)
        x_widths = np.diff(np.concatenate([x_ends[:1], (x[1:] + x[:-1]) / 2, x_ends[1:]]))
    else:
        compute_maxima = compute_ridge or (lambda x: find_y_ranges(x).maxima)
        (x_ends,), _, (x_edge_mask,) = find_ranges(lambda _, x: compute_maxima(x), 1, x_axis, depth)
        x, x_widths = place_unimodal_columns(x_axis, x_ends, column_count)
        y_ends, coarse_values = evaluate_columns(x)

    log_values = _interpolate_columns(coarse_values, depth)
    # The outermost cells have a negligible area. Lowering them closes contours along an edge.
    y_edge_mask = np.array([y_edge_masks[value] for value in x.tolist()])
    edge_value = log_values.max() + _EDGE_LOG_VALUE
    log_values[:, [0, -1]] = np.where(y_edge_mask, edge_value, log_values[:, [0, -1]])
    log_values[[0, -1]] = np.where(x_edge_mask[:, None], edge_value, log_values[[0, -1]])

    fractions, weights = build_clustered_rule(_FINE_NODE_COUNT)
    y_widths = np.diff(y_ends)
    y = y_ends[:, :1] + y_widths * fractions
    return RidgeGrid(x, y, log_values, x_widths[:, None] * y_widths * weights, x_ends, y_ends)


def _interpolate_columns(log_values: Floats, depth: float) -> Floats:
    """Interpolate each column to `_FINE_NODE_COUNT` nodes.

    The spline is of a root of the function, which is smooth both at the maximum and where the
    function vanishes.
    """
    maxima = np.maximum(log_values.max(axis=1, keepdims=True), _LOG_FLOOR)
    root_degree = max(depth / 3, 2.0)
    coarse_nodes, fine_nodes = (
        (np.arange(count) + 0.5) / count for count in (log_values.shape[1], _FINE_NODE_COUNT)
    )
    spline = CubicSpline(coarse_nodes, np.exp((log_values - maxima) / root_degree), axis=1)
    return maxima + root_degree * np.log(np.maximum(spline(fine_nodes), _MIN_INTERPOLATED_ROOT))
