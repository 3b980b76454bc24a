"""Results for non-integer counts, as weighted means of results for neighboring integer counts.

A tail probability over integer outcomes includes the observed outcome at n = 3 and leaves it out at
n = 2.999. Sums of weights and Asimov data would therefore give results that jump at the integers.

The integer rows are the *neighbors* of the data. To *blend* is to interpolate only within 0.1 of
the integers, between the rounded row and the row itself.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Bools, Floats
from bayesnuis.toys.subsidiary import find_signal_columns

# A weight, and a row of data.
type WeightedRow = tuple[float, Floats]

_MAX_INTERPOLATED_COLUMNS = 3  # each costs one more evaluation
_BLEND_DISTANCE = 0.1  # from the integers, within which data with more columns are blended
_MIN_WEIGHT = 5e-3  # a neighbor with less moves a result by under 0.2%, so it is not evaluated
_MAX_COUNT = 1e5  # above it, one event moves a limit by under 0.2%

FRACTIONAL_COUNTS_NOTE = (
    "The counts are not integers, so the result is interpolated between integer counts."
)


def _list_simplex_vertices(data: Floats, column_mask: Bools) -> list[WeightedRow]:
    """Return the integer rows, in the masked columns, whose weighted mean is ``data``.

    For example, (2.25, 0.5) gives (3, 1) and (2, 1) with weights 0.25 each, and (2, 0) with 0.5.
    """
    fractions = np.where(column_mask, data % 1, 0.0)
    # For u uniform in (0, 1), round up the columns whose fraction exceeds u. The row is constant
    # between breakpoints, and its mean over u is the data.
    breakpoints = np.unique([0.0, *fractions, 1.0]).tolist()
    return [
        (high - low, np.where(column_mask, np.floor(data) + (fractions > low), data))
        for low, high in itertools.pairwise(breakpoints)
    ]


def _blend_with_integers(neighbors: list[WeightedRow], column_mask: Bools) -> list[WeightedRow]:
    """Move part of each weight to the rounded row, if all masked columns are near integers."""
    blended = []
    for weight, row in neighbors:
        rounded_row = np.where(column_mask, np.rint(row), row)
        fraction = min(float(np.abs(row - rounded_row).max()) / _BLEND_DISTANCE, 1.0)
        blended += [(weight * (1 - fraction), rounded_row), (weight * fraction, row)]
    return [(weight, row) for weight, row in blended if weight > 0]


def list_integer_neighbors(model: Model, *, all_main: bool = False) -> list[WeightedRow]:
    """List the rows of data between whose results that of non-integer counts is interpolated.

    Up to three counts that depend on the POI are interpolated linearly, over the simplex of integer
    outcomes that contains them. With more, an outcome ties with the data only if all are close to
    integers, so only then are the data blended with it. The other counts of a small model, such as
    a sideband's, are blended one by one.

    Parameters
    ----------
    model : Model
    all_main : bool, default False
        Interpolate all main counts, whether or not they depend on the POI.

    Returns
    -------
    list of (float, ndarray)
        Weights that sum to 1, in decreasing order, each with its row. The list is empty if the data
        need no interpolation.
    """
    likelihood, data = model.likelihood, model.data
    is_count = likelihood.poisson_mask & (data < _MAX_COUNT)
    if not (data[is_count] % 1).any():
        return []
    is_interpolated = is_count & ~likelihood.auxiliary_mask
    if not all_main and (data[is_interpolated] % 1).any():
        is_interpolated &= find_signal_columns(likelihood.unbounded_poi_copy)

    if is_interpolated.sum() <= _MAX_INTERPOLATED_COLUMNS:
        neighbors = _list_simplex_vertices(data, is_interpolated)
    else:
        neighbors = _blend_with_integers([(1.0, data)], is_interpolated)
    if is_count.sum() <= _MAX_INTERPOLATED_COLUMNS:
        for column_index in np.flatnonzero(is_count & ~is_interpolated):
            neighbors = _blend_with_integers(neighbors, np.arange(len(data)) == column_index)

    neighbors = [(weight, row) for weight, row in neighbors if weight > _MIN_WEIGHT]
    neighbors.sort(key=lambda neighbor: -neighbor[0])
    if len(neighbors) == 1 and np.array_equal(neighbors[0][1], data):
        return []
    total_weight = sum(weight for weight, _ in neighbors)
    return [(weight / total_weight, row) for weight, row in neighbors]


def compute_weighted_mean(weights: Sequence[float], values: Sequence[float]) -> float:
    """Compute the weighted mean of ``values``, exactly if they are all equal, as at a bound."""
    if all(value == values[0] for value in values):
        return values[0]
    return float(np.dot(weights, values))
