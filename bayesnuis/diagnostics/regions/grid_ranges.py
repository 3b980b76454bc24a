"""Chooses the ranges and the nodes of a `RidgeGrid`.

A *column* is the set of nodes at one value of x. Functions are logarithms, and ``depth`` is how
far below its maximum a function must be tabulated.

A *probe* is a value at which a function is evaluated to locate its range. A function is *large* at
a probe if it is within ``depth`` of its maximum, and its *support* is where it is above −∞.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from bayesnuis.numerics.arrays import Bools, Floats, Ints

# The fractions of a range at which each iteration evaluates a function.
_PROBE_FRACTIONS = np.linspace(0.0, 1.0, 13)
# The outer probes stay this fraction inside the range, as a density may be infinite on a bound.
_PROBE_INSET = 1e-3
_MAX_ITERATIONS = 60
# Each expansion of one end triples the range. A function that has not fallen by then is open.
_MAX_EXPANSION_COUNT = 8
# A range that shrinks to less than this fraction is probed again, at the finer spacing.
_MIN_RETAINED_FRACTION = 0.45
# These locate the edge of the support to 1e-7 of the spacing of the probes.
_BISECTION_COUNT = 24

_COLUMNS_PER_MODE = 4
_MIN_COLUMN_COUNT = 32
_MAX_COLUMN_COUNT = 4000
_MAX_REFINEMENT_COUNT = 20
# The largest error of linear interpolation between columns at the maximum, in the logarithm.
_MAX_INTERPOLATION_ERROR = 0.03
# A fraction of a range that keeps nodes off its bounds, and widths above 0.
_RELATIVE_EPSILON = 1e-9
# Replaces −∞, so that an empty column has finite moments.
_LOG_FLOOR = -1e30


@dataclass(frozen=True)
class AxisRange:
    """What is known about one variable before a function is tabulated.

    Attributes
    ----------
    lower_bound, upper_bound : float
        Its bounds, which may be infinite.
    initial_low, initial_high : float
        An estimate of the range in which the function is large.
    mode_count : int
        If not 0, the function has up to this many modes, anywhere between the bounds.
    """

    lower_bound: float
    upper_bound: float
    initial_low: float
    initial_high: float
    mode_count: int = 0


class FunctionRanges(NamedTuple):
    """The output of `find_ranges`.

    Attributes
    ----------
    ends : ndarray, shape (function_count, 2)
        The range of each function.
    maxima : ndarray, shape (function_count,)
        The largest value at the last probes.
    is_support_edge : ndarray of bool, shape (function_count, 2)
        Whether the function is −∞ beyond that end, as where a rate is negative.
    """

    ends: Floats
    maxima: Floats
    is_support_edge: Bools


def find_ranges(
    function: Callable[[Ints, Floats], Floats], function_count: int, axis: AxisRange, depth: float
) -> FunctionRanges:
    """Find the range in which each of several functions is within ``depth`` of its maximum.

    Each iteration evaluates evenly spaced probes. It expands an end at which the function is
    still large, and otherwise moves that end to the first probe outside the large values.

    Parameters
    ----------
    function : callable
        Takes the index of a function and a value of the variable, as arrays of equal length, and
        returns the log values.
    function_count : int
        The number of functions, such as one for each column of a grid.
    axis : AxisRange
        The bounds of the variable, and the range at which every search starts.
    depth : float
        The decrease from a function's maximum that its range must include.

    Returns
    -------
    FunctionRanges
    """
    # In every array of shape (function_count, 2), the last axis is (lower end, upper end).
    probe_count = len(_PROBE_FRACTIONS)
    bounds = np.array([axis.lower_bound, axis.upper_bound])
    initial_ends = [
        max(axis.initial_low, axis.lower_bound),
        min(axis.initial_high, axis.upper_bound),
    ]
    ends = np.tile(initial_ends, (function_count, 1))
    maxima = np.full(function_count, -np.inf)
    expansion_counts = np.zeros((function_count, 2))
    inner_probes, outer_probes = np.empty((2, function_count, 2))  # on both sides of each end
    is_support_edge = np.zeros((function_count, 2), dtype=bool)
    rows = np.arange(function_count)  # the functions whose range is not final
    for _ in range(_MAX_ITERATIONS):
        # Evaluate the probes, shape (len(rows), probe_count), and find the ends to expand.
        widths = np.diff(ends[rows])
        nodes = ends[rows, :1] + widths * np.clip(_PROBE_FRACTIONS, _PROBE_INSET, 1 - _PROBE_INSET)
        values = function(np.repeat(rows, probe_count), nodes.reshape(-1)).reshape(nodes.shape)
        maxima[rows] = values.max(axis=1)
        is_large = values >= maxima[rows, None] - depth
        must_expand = is_large[:, [0, -1]] & (ends[rows] != bounds)
        must_expand &= expansion_counts[rows] < _MAX_EXPANSION_COUNT

        # The inner probes are the outermost large ones, and the outer probes are next beyond them.
        first_large = is_large.argmax(axis=1)
        last_large = probe_count - 1 - is_large[:, ::-1].argmax(axis=1)
        inner_indices = np.column_stack([first_large, last_large])
        outer_indices = np.clip(inner_indices + np.array([-1, 1]), 0, probe_count - 1)
        inner_probes[rows] = np.take_along_axis(nodes, inner_indices, axis=1)
        outer_probes[rows] = np.take_along_axis(nodes, outer_indices, axis=1)
        is_support_edge[rows] = np.take_along_axis(values, outer_indices, axis=1) == -np.inf
        is_support_edge[rows] &= np.isfinite(maxima[rows, None])

        # Move each end to its outer probe, or outward by twice the width.
        fractions = _PROBE_FRACTIONS[outer_indices]
        # An end that does not move keeps its exact value, which may be a bound.
        shrunk_ends = np.where(fractions == 1, ends[rows, 1:], ends[rows, :1] + widths * fractions)
        ends[rows] = np.clip(shrunk_ends + 2 * widths * must_expand * [-1, 1], *bounds)
        expansion_counts[rows] += must_expand
        has_shrunk = np.diff(fractions)[:, 0] < _MIN_RETAINED_FRACTION
        rows = rows[must_expand.any(axis=1) | has_shrunk]
        if not len(rows):
            break

    # An end whose outer probe is −∞ moves to the edge of the support.
    if is_support_edge.any():
        ends[is_support_edge] = _bisect_support_edges(
            function,
            is_support_edge.nonzero()[0],
            inner_probes[is_support_edge],
            outer_probes[is_support_edge],
        )
    return FunctionRanges(ends, maxima, is_support_edge)


def _bisect_support_edges(
    function: Callable[[Ints, Floats], Floats], rows: Ints, inside: Floats, outside: Floats
) -> Floats:
    """Return the points between ``inside`` and ``outside`` beyond which the functions are −∞."""
    for _ in range(_BISECTION_COUNT):
        midpoints = (inside + outside) / 2
        is_finite = function(rows, midpoints) > -np.inf
        inside = np.where(is_finite, midpoints, inside)
        outside = np.where(is_finite, outside, midpoints)
    return inside


def build_clustered_rule(node_count: int) -> tuple[Floats, Floats]:
    """Return the nodes and weights of a midpoint rule on (0, 1) in the variable arcsin √x.

    The nodes cluster at both ends, where a bound may cause a singularity.
    """
    # The even points are the edges of the cells, and the odd points are their nodes.
    points = np.sin(np.linspace(0, np.pi / 2, 2 * node_count + 1)) ** 2
    return points[1::2], np.diff(points[::2])


def place_unimodal_columns(
    axis: AxisRange, ends: Floats, column_count: int
) -> tuple[Floats, Floats]:
    """Return the positions and widths of columns between ``ends``.

    The map x = center + scale × sinh(t) spaces them evenly within the initial range of ``axis``,
    and ever more widely in a long tail.

    Parameters
    ----------
    axis : AxisRange
        Its initial range gives the center and the scale.
    ends : ndarray, shape (2,)
        The lower and the upper edge of the grid in x.
    column_count : int
        The number of columns.

    Returns
    -------
    x, widths : ndarray, shape (column_count,)
        The nodes and the weights of a quadrature rule in x.
    """
    center = np.clip((axis.initial_low + axis.initial_high) / 2, *ends)
    scale = min(axis.initial_high - axis.initial_low, ends[1] - ends[0]) / 2
    t_ends = np.arcsinh((ends - center) / scale)
    nodes, weights = build_clustered_rule(column_count)
    t = t_ends[0] + np.diff(t_ends) * nodes
    return center + scale * np.sinh(t), scale * np.cosh(t) * np.diff(t_ends) * weights


def place_multimodal_columns(
    evaluate_columns: Callable[[Floats], tuple[Floats, Floats]], axis: AxisRange, depth: float
) -> tuple[Floats, Floats, Floats]:
    """Place columns across the bounds of ``axis``, and bisect where the function varies quickly.

    Parameters
    ----------
    evaluate_columns : callable
        Takes values of x, and returns ``y_ends`` and ``log_values`` for those columns.
    axis : AxisRange
        It must have finite bounds. Its ``mode_count`` sets the initial number of columns.
    depth : float
        No column is added where the function is more than this below its maximum.

    Returns
    -------
    x : ndarray, shape (column_count,)
        The positions of the columns, in increasing order.
    y_ends : ndarray, shape (column_count, 2)
        The range of y in each column.
    log_values : ndarray, shape (column_count, node_count)
        The function at the nodes of `build_clustered_rule` within that range.
    """
    column_count = max(_COLUMNS_PER_MODE * axis.mode_count, _MIN_COLUMN_COUNT)
    fractions = np.linspace(_RELATIVE_EPSILON, 1 - _RELATIVE_EPSILON, column_count)
    x = axis.lower_bound + (axis.upper_bound - axis.lower_bound) * fractions
    y_ends, log_values = evaluate_columns(x)
    for _ in range(_MAX_REFINEMENT_COUNT):
        must_bisect = _find_unresolved_gaps(x, y_ends, log_values, depth)
        if not must_bisect.any() or len(x) > _MAX_COLUMN_COUNT:
            break
        new_x = ((x[1:] + x[:-1]) / 2)[must_bisect]
        new_y_ends, new_log_values = evaluate_columns(new_x)
        order = np.argsort(np.append(x, new_x))
        x = np.concatenate([x, new_x])[order]
        y_ends = np.concatenate([y_ends, new_y_ends])[order]
        log_values = np.concatenate([log_values, new_log_values])[order]
    return x, y_ends, log_values


def _find_unresolved_gaps(x: Floats, y_ends: Floats, log_values: Floats, depth: float) -> Bools:
    """Return, for each gap between adjacent columns, whether it needs another column.

    The test interpolates the integral, the mean and the standard deviation of the columns. These
    are smooth in x, unlike the ends of their ranges.
    """
    # The moments of each column, as a density in y.
    fractions, weights = build_clustered_rule(log_values.shape[1])
    y_widths = np.diff(y_ends)[:, 0]
    y = y_ends[:, :1] + y_widths[:, None] * fractions
    log_masses = np.maximum(log_values, _LOG_FLOOR) + np.log(weights)
    log_integrals = special.logsumexp(log_masses, axis=1)
    probabilities = np.exp(log_masses - log_integrals[:, None])
    log_integrals += np.log(y_widths)
    means = (probabilities * y).sum(axis=1)
    variances = (probabilities * (y - means[:, None]) ** 2).sum(axis=1)
    sigmas = np.sqrt(variances) + _RELATIVE_EPSILON * y_widths

    # The error of interpolating each column from its two neighbors.
    moments = np.array([log_integrals, np.log(sigmas), means])
    t = (x[1:-1] - x[:-2]) / (x[2:] - x[:-2])
    errors = np.abs(moments[:, 1:-1] - (1 - t) * moments[:, :-2] - t * moments[:, 2:])
    errors[2] /= sigmas[1:-1]
    column_errors = np.pad(errors.max(axis=0), 1, mode="edge")
    gap_errors = np.maximum(column_errors[1:], column_errors[:-1])

    # A maximum within a gap may exceed both columns by the error.
    log_maxima = log_integrals - np.log(sigmas)
    gap_depths = log_maxima.max() - np.maximum(log_maxima[1:], log_maxima[:-1]) - gap_errors
    tolerances = _MAX_INTERPOLATION_ERROR * np.maximum(gap_depths, 1.0)
    return (gap_depths < depth) & (gap_errors > tolerances)
