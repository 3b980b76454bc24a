"""Integration rules that average a function of one count over the nuisance parameters.

The density of the nuisance parameters is the one that their measurements and base priors imply.
`build_rule` serves the observed data, and `generate_toy_rules` a batch of toys.

A *rule* is a set of parameter points, its *nodes*, with weights that sum to 1. A nuisance
parameter's *base prior* is its prior before its measurement; see `bayes.nuisance_prior`.
"""

from collections.abc import Iterator

import numpy as np

from bayesnuis.bayes.nuisance_prior import build_nuisance_rule, draw_nuisances
from bayesnuis.methods.counts import compute_count_rates
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats, Ints

# A Gauss rule with more nodes in total, or along one axis, is replaced by random draws.
_MAX_NODE_COUNT = 70_000
_MAX_ORDER = 400
# The order of the coarse rule that estimates the variance of the rate.
_PILOT_ORDER = 5
# Nodes with a smaller weight are below double precision in a sum of order 1.
_MIN_WEIGHT = 1e-18
# Toys share a rule if their measurements fall in one cell of this size, in standard deviations.
_CELL_SIGMAS = 1.5
# Limits the memory of one batch: the number of pairs of a toy and a node.
_MAX_BATCH_SIZE = 2**19


def build_rule(
    model: Model,
    value: float,
    rng: np.random.Generator,
    order_scale: float = 1.0,
    draw_count: int = 20_000,
) -> tuple[Floats, Floats]:
    """Build an integration rule for the density of the nuisance parameters.

    The rule is a Gauss rule whose order grows with the ratio of the variance of the rate to the
    Poisson variance. If no such rule exists, or it is too large, random draws are used.

    Parameters
    ----------
    model : Model
        A model whose main data are one count.
    value : float
        The POI value at which the rule must resolve the Poisson distribution.
    rng : numpy.random.Generator
    order_scale : float, default 1.0
        A factor on the order of the Gauss rule.
    draw_count : int, default 20000
        The number of random draws, if they are used.

    Returns
    -------
    points : ndarray, shape (node_count, parameter_count)
    weights : ndarray, shape (node_count,)
    """
    pilot_rule = build_nuisance_rule(model, _PILOT_ORDER)
    if pilot_rule is not None:
        pilot_points, pilot_weights = pilot_rule
        rates = np.maximum(compute_count_rates(model, pilot_points, value)[0], 0.0)
        mean = pilot_weights @ rates
        variance = pilot_weights @ (rates - mean) ** 2
        order = round(order_scale * (12 + 8 * variance / (mean + 1)))
        if order <= _MAX_ORDER and order ** len(model.nuisances) <= _MAX_NODE_COUNT:
            points, weights = build_nuisance_rule(model, order)  # type: ignore[misc]
            is_significant = weights > _MIN_WEIGHT
            return points[is_significant], weights[is_significant]
    return draw_nuisances(model, draw_count, rng), np.full(draw_count, 1 / draw_count)


def _group_measurements(measurements: Floats) -> Ints:
    """Return a group index for each row, such that the rows of a group can share a rule."""
    sigmas = measurements.std(axis=0)
    cells = np.floor(measurements / np.where(sigmas > 0, _CELL_SIGMAS * sigmas, 1.0))
    # A count of 0 can imply a point mass at 0, which cannot be reweighted to other counts.
    keys = np.hstack([cells, measurements == 0])
    return np.unique(keys, axis=0, return_inverse=True)[1].ravel()


def generate_toy_rules(
    model: Model,
    count_column: int,
    data: Floats,
    value: float,
    rng: np.random.Generator,
    order_scale: float = 1.0,
    draw_count: int = 4000,
) -> Iterator[tuple[Ints, Floats, Floats]]:
    """Yield integration rules for batches of toys.

    The measurements of each toy imply a different density. Toys whose measurements agree within
    about a standard deviation share the nodes of one toy's rule, reweighted by the ratio of their
    likelihoods.

    Parameters
    ----------
    model, value, rng, order_scale, draw_count
        As for `build_rule`.
    count_column : int
        The column of the main count in ``data``.
    data : ndarray, shape (toy_count, column_count)

    Yields
    ------
    row_indices : ndarray, shape (batch_size,)
        The rows of ``data`` in the batch.
    points : ndarray, shape (node_count, parameter_count)
        The nodes, with the POI at ``value``.
    weights : ndarray, shape (batch_size, node_count)
        The normalized weights for each row.
    """
    likelihood = model.likelihood
    # With the same main count in every row, its term cancels in the likelihood ratios below.
    measurements = data.copy()
    measurements[:, count_column] = 0
    group_indices = _group_measurements(measurements)
    for group_index in range(group_indices.max() + 1):
        group_rows = np.flatnonzero(group_indices == group_index)
        # Build the group's rule from its toy with the smallest sum of measurements.
        reference_row = group_rows[measurements[group_rows].sum(axis=1).argmin()]
        reference_model = model.with_data(data[reference_row])
        points, weights = build_rule(reference_model, value, rng, order_scale, draw_count)
        points[:, model.layout.poi_index] = value
        log_reference = likelihood.compute_log_likelihood(points, measurements[reference_row])

        batch_count = 1 + len(group_rows) * len(points) // _MAX_BATCH_SIZE
        for row_indices in np.array_split(group_rows, batch_count):
            # Evaluate every pair of a toy and a node: shape (batch_size, node_count).
            log_likelihoods = likelihood.compute_log_likelihood(
                np.tile(points, (len(row_indices), 1)),
                np.repeat(measurements[row_indices], len(points), axis=0),
            ).reshape(len(row_indices), -1)
            with np.errstate(invalid="ignore"):
                log_ratios = np.nan_to_num(log_likelihoods - log_reference, nan=0.0)
            row_weights = weights * np.exp(log_ratios - log_ratios.max(axis=1, keepdims=True))
            yield row_indices, points, row_weights / row_weights.sum(axis=1, keepdims=True)
