"""Integrals in which one variable has many modes.

That *outer* variable is integrated by an adaptive trapezoid rule across its entire range, which is
mapped to a position in (0, 1). At each node, a single *inner* variable is integrated by `cubature`.
Two or more are integrated by Laplace's approximation, which is then corrected at a sample of the
nodes by a cubature grid or by importance sampling.

A *row* is one integral of the batch. `_refine_nodes` selects the nodes of the outer variable, and
`_sum_nodes` sums over them and applies the correction. For *labels* and *factors*, see
`cubature.IntegrandFamily`.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from bayesnuis.numerics.arrays import Bools, Floats, Ints
from bayesnuis.numerics.integrate.cubature import (
    CubatureResult,
    CubatureRule,
    IntegrandFamily,
    integrate_family,
)

MAX_GRID_DIMENSION = 2  # the most inner variables for a cubature grid; more use importance sampling

_CHUNK_ROW_COUNT = 256  # limits the number of nodes in memory
_SMALL_ANGLE = 1e-2  # below this, θ − sin θ is computed from its series, to avoid cancellation

# The adaptive trapezoid rule. Its tolerance is exp(−offset − coefficient · rule.depth).
_INTERVALS_PER_MODE = 3
_MIN_INTERVAL_COUNT = 12
_MAX_BISECTIONS = 24
_MAX_NODES_PER_INTERVAL = 8  # a row stops once one bisection adds this many per initial interval
_LOG_TOLERANCE_OFFSET = 3
_LOG_TOLERANCE_COEFFICIENT = 0.45
_EXTRA_DEPTH = 10  # an interval is dropped once it is this much further down than rule.depth
_ERROR_REDUCTION = 8  # the assumed ratio of the last change of a sum to its remaining error
_MAX_RESOLVED_NONLINEARITY = 2  # of the log-integrand across an interval

# The correction of Laplace's approximation.
_CORRECTION_NODE_FACTOR = 4  # the number of corrected nodes, times rule.step
_SAMPLE_PAIR_FACTOR = 24  # the number of antithetic pairs of draws, times rule.step²
_EXTRA_DEGREES_OF_FREEDOM = 4.0  # of Student's t, in addition to the number of variables
_MIN_LOGARITHMIC_CURVATURE = 0.25  # features in a logarithm are about 1 wide, even at a flat peak
_MIN_CURVATURE = 1e-300  # avoids division by zero


class ModeLayout(NamedTuple):
    """The expected modes of the outer variable.

    Attributes
    ----------
    mode_count : int
        The number of modes.
    center, scale : float, default 0 and 1
        The modes are evenly spaced in the fraction whose logit is (variable − center) / scale.
    """

    mode_count: int
    center: float = 0.0
    scale: float = 1.0


class _OuterNodes(NamedTuple):
    """Nodes of the outer variable, with the `CubatureResult` of the inner integral at each."""

    rows: Ints  # the integral to which each node belongs
    positions: Floats  # in (0, 1)
    table: Floats  # its log-integral includes the Jacobian of the logit
    edge_fractions: Floats
    peaks: Floats


def integrate_multimodal(
    family: IntegrandFamily,
    start: Floats,
    labels: Ints,
    rule: CubatureRule,
    shifted: Bools,
    variable_index: int,
    modes: ModeLayout,
) -> CubatureResult:
    """Integrate a family of integrands that is multimodal in one variable.

    Parameters
    ----------
    family, start, labels, rule, shifted
        As in `cubature.integrate_family`.
    variable_index : int
        The index of the multimodal variable among the variables of ``family``.
    modes : ModeLayout
        The number and the spacing of its modes.

    Returns
    -------
    CubatureResult
        Its ``edge_mass_fraction`` includes the estimated relative error of the outer integral,
        and its ``peaks`` are the nodes with the largest contributions.
    """
    variable_count = len(family.logarithmic_mask)
    first_column = start.shape[1] - variable_count
    inner_indices = np.delete(np.arange(variable_count), variable_index)
    # Move the outer variable before the inner ones, where `cubature` does not integrate it.
    variable_order = np.append(variable_index, inner_indices)
    column_order = np.concatenate([np.arange(first_column), first_column + variable_order])
    inverse_order = np.argsort(column_order)

    def compute_values(points: Floats, labels: Ints) -> Floats:
        return family.compute_values(points[:, inverse_order], labels)

    def compute_derivatives(points: Floats, labels: Ints, softened: bool) -> tuple[Floats, Floats]:
        values_and_gradients, hessians = family.compute_derivatives(
            points[:, inverse_order], labels, softened
        )
        return (
            values_and_gradients.take(np.append(0, 1 + inner_indices), axis=1),
            hessians[:, inner_indices][:, :, inner_indices],
        )

    inner_family = IntegrandFamily(
        compute_values,
        compute_derivatives,
        family.logarithmic_mask[inner_indices],
        family.grid_factor_count,
    )
    # With two or more inner variables, the nodes use Laplace's approximation (a step of 0).
    node_rule = rule if len(inner_indices) < 2 else CubatureRule(0, rule.depth)
    results = []
    for first_row in range(0, len(start), _CHUNK_ROW_COUNT):
        chunk = slice(first_row, first_row + _CHUNK_ROW_COUNT)
        evaluate_nodes = partial(
            _evaluate_nodes, inner_family, modes, labels[chunk], node_rule, shifted[chunk]
        )
        nodes, steps, errors = _refine_nodes(
            evaluate_nodes, start[chunk][:, column_order], rule, modes.mode_count
        )
        table, edge_fractions, peaks = _sum_nodes(
            inner_family, nodes, labels[chunk], rule, shifted[chunk]
        )
        table[:, 0] += np.log(steps * modes.scale)
        results.append((table, edge_fractions + errors, peaks[:, inverse_order]))
    return CubatureResult._make(map(np.concatenate, zip(*results, strict=True)))


def _evaluate_nodes(
    inner_family: IntegrandFamily,
    modes: ModeLayout,
    labels: Ints,
    rule: CubatureRule,
    shifted: Bools,
    rows: Ints,
    positions: Floats,
    starts: Floats,
) -> _OuterNodes:
    """Integrate the inner variables at each of ``positions``. This modifies ``starts``.

    A position u maps to the fraction (θ − sin θ) / 2π, with θ = 2πu. That concentrates the nodes
    at both ends, so that the rule converges fast even if the integrand does not vanish there.
    """
    # Compute from the nearer end, for precision.
    angles = 2 * np.pi * np.minimum(positions, 1 - positions)
    series = angles**3 / 6 * (1 - angles**2 / 20)
    fractions = np.where(angles < _SMALL_ANGLE, series, angles - np.sin(angles)) / (2 * np.pi)
    logits = np.sign(positions - 0.5) * np.log(1 / fractions - 1)
    outer_column = -1 - len(inner_family.logarithmic_mask)
    starts[:, outer_column] = modes.center + modes.scale * logits

    table, edge_fractions, peaks = integrate_family(
        inner_family, starts, labels[rows], rule, shifted[rows]
    )
    table[:, 0] = np.fmax(table[:, 0], -np.inf)  # replaces NaN
    # The Jacobian: d(logit)/du = (1 − cos θ) / (fraction · (1 − fraction)).
    table[:, 0] += np.log(2 * np.sin(angles / 2) ** 2 / (fractions * (1 - fractions)))
    return _OuterNodes(rows, positions, table, edge_fractions, peaks)


def _compute_log_sums(log_values: Floats, rows: Ints, row_count: int) -> Floats:
    """Compute ln Σ exp(``log_values``) separately for each row."""
    log_sums = np.full(row_count, -np.inf)
    np.logaddexp.at(log_sums, rows, log_values)
    return log_sums


def _refine_nodes(
    evaluate_nodes: Callable[[Ints, Floats, Floats], _OuterNodes],
    start: Floats,
    rule: CubatureRule,
    mode_count: int,
) -> tuple[_OuterNodes, Floats, Floats]:
    """Halve the step of each row until its sum converges, skipping negligible intervals.

    Returns the nodes, sorted by row and position, and each row's final step and relative error.
    """
    row_count = len(start)
    interval_count = max(_INTERVALS_PER_MODE * mode_count, _MIN_INTERVAL_COUNT)
    tolerance = math.exp(-_LOG_TOLERANCE_OFFSET - _LOG_TOLERANCE_COEFFICIENT * rule.depth)
    depth = _EXTRA_DEPTH + rule.depth

    # The initial nodes. The transformed integrand is 0 at the positions 0 and 1.
    rows = np.repeat(np.arange(row_count), interval_count - 1)
    positions = np.tile(np.arange(1, interval_count) / interval_count, row_count)
    nodes = evaluate_nodes(rows, positions, start[rows])
    node_batches = [nodes]
    log_sums = _compute_log_sums(nodes.table[:, 0], rows, row_count)
    log_values = nodes.table[:, 0].reshape(row_count, -1)
    log_values = np.pad(log_values, [(0, 0), (1, 1)], constant_values=-np.inf)

    # Each interval has a row, a midpoint, the log-integrand at its ends, and a start point.
    rows = np.repeat(np.arange(row_count), interval_count)
    midpoints = np.tile((np.arange(interval_count) + 0.5) / interval_count, row_count)
    end_values = np.column_stack([log_values[:, :-1].ravel(), log_values[:, 1:].ravel()])
    adjacent_nodes = np.tile(np.arange(interval_count).clip(0, interval_count - 2), row_count)
    starts = nodes.peaks[rows * (interval_count - 1) + adjacent_nodes]

    step = 1 / interval_count
    steps, errors = np.empty(row_count), np.zeros(row_count)
    for _ in range(_MAX_BISECTIONS):
        step /= 2
        nodes = evaluate_nodes(rows, midpoints, starts)
        node_batches.append(nodes)
        middle_values = nodes.table[:, 0]
        previous_log_sums = log_sums
        log_sums = np.logaddexp(log_sums, _compute_log_sums(middle_values, rows, row_count))
        new_errors, nonlinearities = _estimate_sum_errors(
            rows, middle_values, end_values, log_sums, previous_log_sums
        )
        refined_rows = np.unique(rows)
        errors[refined_rows] = new_errors[refined_rows]
        steps[refined_rows] = step

        # Split each interval, and keep the halves that can contribute to an unconverged row.
        added_counts = np.bincount(rows, minlength=row_count)
        max_added_count = _MAX_NODES_PER_INTERVAL * interval_count
        active_mask = (errors > tolerance) & (added_counts < max_added_count)
        end_values = np.column_stack(
            [end_values[:, 0], middle_values, middle_values, end_values[:, 1]]
        ).reshape(-1, 2)
        rows = rows.repeat(2)
        upper_estimates = end_values.max(axis=1) + nonlinearities.repeat(2) / 2
        retained_mask = active_mask[rows] & (upper_estimates > log_sums[rows] - depth)
        if not retained_mask.any():
            break
        midpoints = (midpoints[:, None] + np.array([-step, step]) / 2).ravel()[retained_mask]
        rows, end_values = rows[retained_mask], end_values[retained_mask]
        starts = nodes.peaks.repeat(2, axis=0)[retained_mask]

    nodes = _OuterNodes._make(map(np.concatenate, zip(*node_batches, strict=True)))
    order = np.lexsort((nodes.positions, nodes.rows))
    return _OuterNodes._make(field[order] for field in nodes), steps, errors


def _estimate_sum_errors(
    rows: Ints,
    middle_values: Floats,
    end_values: Floats,
    log_sums: Floats,
    previous_log_sums: Floats,
) -> tuple[Floats, Floats]:
    """Estimate the relative error of each row's sum after a bisection.

    Also returns each interval's nonlinearity: the absolute difference between the log-integrand
    at its midpoint and the mean of that at its ends.
    """
    with np.errstate(invalid="ignore"):
        nonlinearities = np.nan_to_num(np.abs(middle_values - end_values.mean(axis=1)), posinf=0.0)
        # The sums omit the step, so that of a converged row doubles with each bisection.
        changes = np.nan_to_num(np.abs(log_sums - previous_log_sums - math.log(2)), posinf=1.0)
        log_fractions = np.maximum(middle_values, end_values.max(axis=1)) - log_sums[rows]
    # Two sums can agree by chance while a peak, at a node or between nodes, is unresolved.
    unresolved_fractions = np.where(
        nonlinearities > _MAX_RESOLVED_NONLINEARITY,
        np.exp(np.fmin(log_fractions + nonlinearities / 4, 0.0)),
        0.0,
    )
    errors = changes / _ERROR_REDUCTION + np.bincount(rows, unresolved_fractions, len(log_sums))
    return np.minimum(errors, 1.0), nonlinearities


def _sum_nodes(
    inner_family: IntegrandFamily,
    nodes: _OuterNodes,
    labels: Ints,
    rule: CubatureRule,
    shifted: Bools,
) -> CubatureResult:
    """Sum over the sorted nodes of each row, without the factor of the step.

    If the nodes used Laplace's approximation and ``rule`` is finer, the sums are corrected.
    """
    rows = nodes.rows
    row_count, inner_count = len(labels), len(inner_family.logarithmic_mask)
    row_starts = np.searchsorted(rows, np.arange(row_count))
    log_sums = _compute_log_sums(nodes.table[:, 0], rows, row_count)
    with np.errstate(invalid="ignore"):
        fractions = np.nan_to_num(np.exp(nodes.table[:, 0] - log_sums[rows]))
        terms = np.where(fractions[:, None] > 0, fractions[:, None] * nodes.table[:, 1:], 0.0)
    means = np.add.reduceat(terms, row_starts)
    edge_fractions = np.add.reduceat(fractions * nodes.edge_fractions, row_starts)
    # Sort by row and then by decreasing mass, and take the first node of each row.
    peaks = nodes.peaks[np.lexsort((-fractions, rows))[row_starts]]
    if not rule.step or inner_count < 2 or not fractions.any():
        return CubatureResult(np.column_stack([log_sums, means]), edge_fractions, peaks)

    # Integrate a sample of the nodes accurately.
    sample_size = math.ceil(_CORRECTION_NODE_FACTOR / rule.step)
    node_indices, weights = _sample_nodes(fractions, rows, row_starts, shifted, sample_size)
    sample_rows = rows[node_indices]
    points, sample_labels = nodes.peaks[node_indices], labels[sample_rows]
    laplace = integrate_family(
        inner_family, points, sample_labels, CubatureRule(0, rule.depth)
    ).table
    if inner_count > MAX_GRID_DIMENSION:
        accurate, errors = integrate_by_importance_sampling(
            inner_family, points, sample_labels, rule
        )
        errors *= np.sqrt(np.bincount(sample_rows, weights**2))[sample_rows]  # they are independent
    else:
        accurate, errors, _ = integrate_family(
            inner_family, points, sample_labels, rule, shifted[sample_rows]
        )

    # Scale each sum by the weighted mean of accurate / Laplace over its sample, and correct the
    # means of the factors likewise.
    ratios = np.exp(accurate[:, 0] - laplace[:, 0])
    corrections = np.ones(row_count)
    np.add.at(corrections, sample_rows, weights * (ratios - 1))
    mean_changes = ratios[:, None] * accurate[:, 1:] - laplace[:, 1:]
    np.add.at(means, sample_rows, weights[:, None] * mean_changes)
    np.add.at(edge_fractions, sample_rows, weights * errors)
    table = np.column_stack([log_sums + np.log(corrections), means / corrections[:, None]])
    return CubatureResult(table, edge_fractions, peaks)


def _sample_nodes(
    fractions: Floats, rows: Ints, row_starts: Ints, shifted: Bools, sample_size: int
) -> tuple[Ints, Floats]:
    """Select nodes at ``sample_size`` evenly spaced quantiles of each row's mass.

    A shifted row uses the quantiles halfway between. Returns the indices of the selected nodes,
    and their weights, which sum to 1 in each row.
    """
    cumulative = np.cumsum(fractions)
    # Restart the cumulative sum at the first node of each row.
    cumulative -= (cumulative - fractions)[row_starts][rows]
    node_ranges = np.array([cumulative - fractions, cumulative])
    # The number of quantiles below each end of a node's range. The difference falls on that node.
    quantile_counts = np.floor(sample_size * node_ranges + 0.25 + 0.5 * shifted[rows])
    weights = np.diff(quantile_counts, axis=0)[0] / sample_size
    node_indices = np.flatnonzero(weights)
    return node_indices, weights[node_indices]


def integrate_by_importance_sampling(
    family: IntegrandFamily, peaks: Floats, labels: Ints, rule: CubatureRule
) -> tuple[Floats, Floats]:
    """Integrate by importance sampling around each peak, with a fixed seed.

    Antithetic pairs are drawn from Student's t, whose heavy tails keep the weights bounded. The
    estimate is the ratio to the normal approximation on the same draws, so only the integrand's
    deviation from that approximation has a sampling error.

    Parameters
    ----------
    family : IntegrandFamily
        The integrands.
    peaks : ndarray, shape (row_count, column_count)
        The maximum of each.
    labels : ndarray of int, shape (row_count,)
        The label of each.
    rule : CubatureRule
        Its ``step``, which must be positive, sets the number of draws.

    Returns
    -------
    table : ndarray, shape (row_count, 1 + factor_count)
        As in `CubatureResult`.
    errors : ndarray, shape (row_count,)
        The relative standard error of each integral.
    """
    variable_count = len(family.logarithmic_mask)
    pair_count = math.ceil(_SAMPLE_PAIR_FACTOR / rule.step**2)
    degrees_of_freedom = _EXTRA_DEGREES_OF_FREEDOM + variable_count
    _, hessians = family.compute_derivatives(peaks, labels, False)
    # The proposal is scaled along the principal axes of each Hessian.
    eigenvalues, eigenvectors = np.linalg.eigh(-hessians)
    min_curvatures = _MIN_LOGARITHMIC_CURVATURE * family.logarithmic_mask @ eigenvectors**2
    widths = np.maximum(np.abs(eigenvalues), min_curvatures + _MIN_CURVATURE) ** -0.5
    principal_axes = eigenvectors * widths[:, None]

    rng = np.random.default_rng(0)
    table_rows, errors = [], []
    for peak, label, axes, row_widths in zip(peaks, labels, principal_axes, widths, strict=True):
        normal_draws = rng.standard_normal((pair_count, variable_count))
        chi_squares = rng.chisquare(degrees_of_freedom, (pair_count, 1))
        draws = normal_draws / np.sqrt(chi_squares / degrees_of_freedom)
        points = np.tile(peak, (2 * pair_count + 1, 1))  # the first is the peak itself
        points[1:, -variable_count:] += np.vstack([draws, -draws]) @ axes.T
        values = family.compute_values(points, np.full(len(points), label))

        # All densities are relative to their values at the peak.
        squared_norms = (draws * draws).sum(axis=1)
        exponent = (degrees_of_freedom + variable_count) / 2
        log_inverse_proposal = exponent * np.log1p(squared_norms / degrees_of_freedom)
        normal_weights = np.exp(log_inverse_proposal - squared_norms / 2)
        log_integrands = np.fmax(values[1:, 0] - values[0, 0], -np.inf)  # replaces NaN
        weights = np.exp(log_integrands + np.tile(log_inverse_proposal, 2))
        pair_weights = (weights[:pair_count] + weights[pair_count:]) / 2

        ratio = pair_weights.sum() / normal_weights.sum()
        log_volume = np.log(row_widths * math.sqrt(2 * math.pi)).sum()
        nonzero_mask = weights > 0
        means = weights[nonzero_mask] @ values[1:][nonzero_mask, 1:] / weights.sum()
        table_rows.append([values[0, 0] + np.log(ratio) + log_volume, *means])
        errors.append(np.linalg.norm(pair_weights - ratio * normal_weights) / pair_weights.sum())
    return np.array(table_rows), np.array(errors)
