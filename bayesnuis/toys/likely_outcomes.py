"""Enumerate the likely outcomes of a model with a few counts, so that a sum can replace toys.

An outcome is a row of data. The *likely* outcomes at a parameter point are all but a set whose
probability is about `_OMITTED_PROBABILITY`.
"""

import math

import numpy as np
from scipy import special

from bayesnuis.likelihood.simulation import enumerate_data, find_varied_columns
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Bools, Floats
from bayesnuis.toys.mixture import compute_data_log_density, compute_poisson_rates

_DEFAULT_MAX_ROWS = 30_000
_UNION_ROW_FACTOR = 3  # the outcomes of all points may be this many times the limit for one
_OMITTED_PROBABILITY = 1e-11
# More counts than this, with rates above _NEGLIGIBLE_RATE, have too many outcomes.
_MAX_ENUMERATED_COUNTS = 12
_NEGLIGIBLE_RATE = 0.1
# An enumeration extends so far into its tails that it also serves rates that differ by this
# fraction of the rate or of its standard deviation, whichever is smaller.
_RATE_TOLERANCE = 0.5


def compute_outcome_log_probabilities(model: Model, point: Floats, rows: Floats) -> Floats:
    """Compute ln P at ``point`` of the enumerated ``rows``, normalized to sum to 1 over them.

    Parameters
    ----------
    model : Model
    point : ndarray, shape (parameter_count,)
        The true parameters.
    rows : ndarray, shape (row_count, column_count)
        Distinct outcomes, as from `enumerate_likely_outcomes`.

    Returns
    -------
    ndarray, shape (row_count,)
    """
    log_density = compute_data_log_density(model.likelihood, point, rows)
    log_probabilities = log_density + model.likelihood.compute_log_constant(rows)
    return log_probabilities - special.logsumexp(log_probabilities)


def _is_within_rate_tolerance(rates: Floats, enumerated_rates: Floats) -> Bools:
    """Return whether the outcomes of ``enumerated_rates`` also serve each row of ``rates``."""
    tolerances = _RATE_TOLERANCE * np.minimum(enumerated_rates, np.sqrt(np.abs(enumerated_rates)))
    return np.asarray((np.abs(rates - enumerated_rates) <= tolerances).all(axis=-1))


def has_same_outcomes(model: Model, enumerated_point: Floats, other_point: Floats) -> bool:
    """Return whether the likely outcomes of ``enumerated_point`` also serve ``other_point``.

    Parameters
    ----------
    model : Model
    enumerated_point, other_point : ndarray, shape (parameter_count,)
        Their Poisson rates are compared; see `_RATE_TOLERANCE`.

    Returns
    -------
    bool
    """
    rates = compute_poisson_rates(model.likelihood, np.array([other_point, enumerated_point]))
    other_rates, enumerated_rates = rates[:, find_varied_columns(model.likelihood)]
    return bool(_is_within_rate_tolerance(other_rates, enumerated_rates))


def enumerate_likely_outcomes(
    model: Model, points: Floats, max_rows: int = _DEFAULT_MAX_ROWS, fixed_mask: Bools | None = None
) -> Floats | None:
    """Enumerate the rows of data that are likely at any of ``points``.

    Parameters
    ----------
    model : Model
    points : ndarray, shape (point_count, parameter_count)
    max_rows : int, default 30000
        The limit on the outcomes of one point. Those of all points may be three times as many.
    fixed_mask : ndarray of bool, shape (column_count,), optional
        The columns that keep their observed values.

    Returns
    -------
    ndarray, shape (row_count, column_count), or None
        The distinct rows; ``None`` if the data are continuous or there are too many rows.
    """
    rates = compute_poisson_rates(model.likelihood, points)[
        :, find_varied_columns(model.likelihood, fixed_mask)
    ]
    # A count has √(36 × rate) values within 3σ of its mean.
    log_min_row_count = np.log(np.fmax(36 * rates, 1.0)).sum(axis=1).max() / 2
    varied_count = (rates > _NEGLIGIBLE_RATE).sum(axis=1).max()
    if log_min_row_count > math.log(max_rows) or varied_count > _MAX_ENUMERATED_COUNTS:
        return None

    # Enumerate the points in order of decreasing total rate, and skip any point whose rates are
    # close to those of one already enumerated.
    row_blocks = []
    is_covered = np.zeros(len(points), dtype=bool)
    for i in np.argsort(-rates.sum(axis=1), kind="stable"):
        if is_covered[i]:
            continue
        enumeration = enumerate_data(
            model.likelihood,
            points[i],
            model.data,
            fixed_mask,
            max_row_count=max_rows,
            omitted_probability=_OMITTED_PROBABILITY,
        )
        if enumeration is None:
            return None
        point_rows, _ = enumeration
        row_blocks.append(point_rows)
        is_covered |= _is_within_rate_tolerance(rates, rates[i])
    rows = np.unique(np.concatenate(row_blocks), axis=0)
    return rows if len(rows) <= _UNION_ROW_FACTOR * max_rows else None
