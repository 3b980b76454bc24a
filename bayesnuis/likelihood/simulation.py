"""Pseudo-data from a likelihood.

`simulate_data` draws toys at random. For a few discrete observations, `enumerate_data` lists the
outcomes with their probabilities instead, so that sums over them have no Monte Carlo error. Both
have a form that is conditional on the total of some Poisson counts.

A *toy* is one simulated row of data. `Likelihood` defines points, rows of data and their columns.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from bayesnuis.errors import ModelError
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.numerics.arrays import Bools, Floats, Ints

# Each column omits probability three times: in its two tails, and when unlikely rows are pruned.
_TRUNCATIONS_PER_COLUMN = 3
# An enumeration may hold this many times its row limit before unlikely rows are pruned.
_MAX_UNPRUNED_FACTOR = 8
# A float64 represents every integer of this many bits exactly.
_MAX_KEY_BITS = 52


def can_simulate(likelihood: Likelihood, points: Floats) -> Bools:
    """Return whether each point gives a valid distribution. A negative rate, for one, does not.

    Parameters
    ----------
    likelihood : Likelihood
    points : ndarray, shape (point_count, parameter_count)
        The candidate true values.

    Returns
    -------
    ndarray of bool, shape (point_count,)
    """
    is_valid = np.ones(len(np.atleast_2d(points)), dtype=bool)
    all_arguments = likelihood.compute_family_arguments(points)
    for observation, arguments in zip(likelihood.observations, all_arguments, strict=True):
        is_valid &= observation.family.can_draw(*arguments)
    return is_valid


def simulate_data(
    likelihood: Likelihood,
    points: Floats,
    toy_count: int,
    rng: np.random.Generator,
    data: Floats,
    fixed_column_mask: Bools | None = None,
) -> Floats:
    """Draw toys.

    Parameters
    ----------
    likelihood : Likelihood
    points : ndarray, shape (parameter_count,) or (toy_count, parameter_count)
        The true values: one point, or one for each toy.
    toy_count : int
        The number of rows to draw.
    rng : numpy.random.Generator
    data : ndarray, shape (column_count,)
        The source of the fixed columns.
    fixed_column_mask : ndarray of bool, shape (column_count,), optional
        The columns that keep their values in ``data``.

    Returns
    -------
    ndarray, shape (toy_count, column_count)
        One row of data for each toy.

    Raises
    ------
    ModelError
        If a point gives no valid distribution.
    """
    toys = np.empty((toy_count, len(likelihood.observed)))
    all_arguments = likelihood.compute_family_arguments(points)
    for observation, arguments in zip(likelihood.observations, all_arguments, strict=True):
        toy_arguments = [
            np.broadcast_to(argument, (toy_count, argument.shape[1])) for argument in arguments
        ]
        columns = likelihood.column_slices[observation.name]
        try:
            toys[:, columns] = observation.family.draw_values(rng, *toy_arguments)
        except ModelError:
            raise
        except ValueError as error:
            raise ModelError(
                f"{observation.name} cannot be simulated at these true values: {error}"
            ) from None
    if fixed_column_mask is None:
        return toys
    return np.where(fixed_column_mask, data, toys)


def simulate_given_total(
    likelihood: Likelihood,
    points: Floats,
    toy_count: int,
    rng: np.random.Generator,
    data: Floats,
    fixed_column_mask: Bools,
    summed_mask: Bools,
) -> Floats:
    """Draw toys conditional on the total of some Poisson counts, which are then multinomial.

    Parameters
    ----------
    likelihood, points, toy_count, rng, data, fixed_column_mask
        As in `simulate_data`.
    summed_mask : ndarray of bool, shape (column_count,)
        The Poisson counts that keep the total that they have in ``data``.

    Returns
    -------
    ndarray, shape (toy_count, column_count)
    """
    toys = simulate_data(likelihood, points, toy_count, rng, data, fixed_column_mask)
    total = round(data[summed_mask].sum())
    fractions = _compute_rate_fractions(likelihood, points, summed_mask)
    toys[:, summed_mask] = rng.multinomial(total, fractions, size=toy_count)
    return toys


def _compute_rate_fractions(likelihood: Likelihood, points: Floats, summed_mask: Bools) -> Floats:
    """Return each summed count's fraction of their total rate: (point_count, summed_count)."""
    all_rates = likelihood.compute_rates(points, likelihood.observed)
    rates = all_rates[:, summed_mask[likelihood.poisson_mask]]
    totals = rates.sum(axis=1, keepdims=True)
    if not ((rates >= 0).all() and (totals > 0).all()):
        raise ModelError(
            "the counts have no positive rate at these true values, so their total cannot be fixed"
        )
    return rates / totals


def find_varied_columns(likelihood: Likelihood, fixed_column_mask: Bools | None = None) -> Bools:
    """Find the data columns that an enumeration varies.

    Parameters
    ----------
    likelihood : Likelihood
    fixed_column_mask : ndarray of bool, shape (column_count,), optional
        Columns to exclude.

    Returns
    -------
    ndarray of bool, shape (column_count,)
        False for the fixed columns, and for auxiliary ones that no free parameter enters.
    """
    varied_mask = likelihood.informative_mask | ~likelihood.auxiliary_mask
    if fixed_column_mask is None:
        return varied_mask
    return varied_mask & ~fixed_column_mask


def _iterate_distributions(
    likelihood: Likelihood, points: Floats, column_mask: Bools
) -> Iterator[tuple[int, Any]]:
    """Yield each selected column's index and its SciPy distribution, of shape (point_count, 1).

    The distribution is None unless the column is discrete and independent of the others.
    """
    all_arguments = likelihood.compute_family_arguments(points)
    for observation, arguments in zip(likelihood.observations, all_arguments, strict=True):
        columns = likelihood.column_slices[observation.name]
        is_separable = observation.family.is_discrete and all(
            argument.shape[1] == len(observation.values) for argument in arguments
        )
        for offset in np.flatnonzero(column_mask[columns]).tolist():
            distribution = None
            if is_separable:
                column_arguments = (argument[:, [offset]] for argument in arguments)
                distribution = observation.family.build_scipy_distribution(*column_arguments)
            yield columns.start + offset, distribution


class _OutcomeTable:
    """Data ``rows`` and their ``probabilities``, which grow by one column at a time."""

    def __init__(self, data: Floats, max_row_count: int, tail_probability: float) -> None:
        self.rows = np.array(data, dtype=float, ndmin=2)
        self.probabilities = np.ones(1)
        self._max_row_count = max_row_count
        self._tail_probability = tail_probability

    def expand_column(self, column_index: int, distribution: Any) -> bool:
        """Repeat each row for every likely value of a column; return False if rows are too many.

        ``distribution`` is a SciPy distribution of shape (1, 1), or (row_count, 1).
        """
        # The range of values that covers all but the tails, in every row.
        low = np.min(distribution.ppf(self._tail_probability))
        high = np.max(distribution.isf(self._tail_probability))
        if not (high - low + 1) * len(self.rows) <= _MAX_UNPRUNED_FACTOR * self._max_row_count:
            return False
        values = np.arange(low, high + 1)
        joint_probabilities = (self.probabilities[:, None] * distribution.pmf(values)).reshape(-1)

        # Drop the least likely rows, up to a total of the tail probability.
        order = np.argsort(joint_probabilities, kind="stable")
        is_kept = np.cumsum(joint_probabilities[order]) > self._tail_probability
        kept_indices = np.sort(order[is_kept])

        # A flat index is row × len(values) + the index of the value.
        self.rows = self.rows[kept_indices // len(values)]
        self.rows[:, column_index] = values[kept_indices % len(values)]
        self.probabilities = joint_probabilities[kept_indices]
        return len(kept_indices) <= self._max_row_count

    def expand_multinomial(self, summed_mask: Bools, total: int, fractions: Floats) -> bool:
        """Expand columns with a fixed ``total``; return False if rows are too many.

        A multinomial is a chain of binomials, each in the total that earlier columns leave.
        """
        from scipy import stats

        column_indices = np.flatnonzero(summed_mask).tolist()
        self.rows[:, summed_mask] = 0.0
        for i, column_index in enumerate(column_indices):
            remainder = total - self.rows[:, summed_mask].sum(axis=1, keepdims=True)
            if i == len(column_indices) - 1:
                self.rows[:, [column_index]] = remainder
                break
            # This column's probability, given that the event is in no earlier column.
            probability = fractions[i] / fractions[i:].sum() if fractions[i] else 0.0
            if not self.expand_column(column_index, stats.binom(remainder, probability)):
                return False
        return True


def enumerate_data(
    likelihood: Likelihood,
    point: Floats,
    data: Floats,
    fixed_column_mask: Bools | None = None,
    *,
    max_row_count: int,
    omitted_probability: float = 1e-10,
    summed_mask: Bools | None = None,
) -> tuple[Floats, Floats] | None:
    """List every likely row of data at ``point``, with its probability.

    Parameters
    ----------
    likelihood : Likelihood
    point : ndarray, shape (parameter_count,)
        The true values.
    data : ndarray, shape (column_count,)
        The source of all columns but those of `find_varied_columns`.
    fixed_column_mask : ndarray of bool, shape (column_count,), optional
        The columns that keep their values in ``data``.
    max_row_count : int
        The limit on the number of rows.
    omitted_probability : float, default 1e-10
        The approximate total probability of the rows that are left out.
    summed_mask : ndarray of bool, shape (column_count,), optional
        The Poisson counts that keep the total that they have in ``data``.

    Returns
    -------
    tuple of ndarray, or None
        The rows, shape (row_count, column_count), and their probabilities, shape (row_count,).
        None if a varied column has no discrete SciPy distribution, or if there are more than
        ``max_row_count`` rows.
    """
    varied_mask = find_varied_columns(likelihood, fixed_column_mask)
    if (varied_mask & ~likelihood.discrete_mask).any():
        return None
    # Start from the one row `data`, and expand it by one varied column at a time.
    truncation_count = _TRUNCATIONS_PER_COLUMN * max(int(varied_mask.sum()), 1)
    table = _OutcomeTable(data, max_row_count, omitted_probability / truncation_count)
    if summed_mask is not None:
        fractions = _compute_rate_fractions(likelihood, point, summed_mask)[0]
        if not table.expand_multinomial(summed_mask, round(data[summed_mask].sum()), fractions):
            return None
        varied_mask = varied_mask & ~summed_mask
    for column_index, distribution in _iterate_distributions(likelihood, point, varied_mask):
        if distribution is None or not table.expand_column(column_index, distribution):
            return None
    return table.rows, table.probabilities


def compute_row_probabilities(
    likelihood: Likelihood,
    points: Floats,
    rows: Floats,
    fixed_column_mask: Bools | None = None,
    summed_mask: Bools | None = None,
) -> Floats:
    """Compute the probability of each enumerated row at each point.

    Parameters
    ----------
    likelihood : Likelihood
    points : ndarray, shape (point_count, parameter_count)
        The true values.
    rows : ndarray, shape (row_count, column_count)
        Rows from `enumerate_data`.
    fixed_column_mask, summed_mask : ndarray of bool, shape (column_count,), optional
        As passed to `enumerate_data`.

    Returns
    -------
    ndarray, shape (point_count, row_count)
        The joint probability of the varied columns, given the total of any summed ones.
    """
    from scipy import special

    varied_mask = find_varied_columns(likelihood, fixed_column_mask)
    log_probabilities = np.zeros((len(np.atleast_2d(points)), len(rows)))
    if summed_mask is not None:
        varied_mask = varied_mask & ~summed_mask
        counts = rows[:, summed_mask]
        fractions = _compute_rate_fractions(likelihood, points, summed_mask)
        # The multinomial: ln N! − Σ ln nᵢ! + Σ nᵢ ln pᵢ.
        log_total_factorial = special.gammaln(counts.sum(axis=1) + 1)
        log_probabilities += log_total_factorial - special.gammaln(counts + 1).sum(axis=1)
        log_probabilities += special.xlogy(counts, fractions[:, None, :]).sum(axis=2)
    for column_index, distribution in _iterate_distributions(likelihood, points, varied_mask):
        # A column has few distinct values, so each is evaluated once.
        values, inverse_indices = np.unique(rows[:, column_index], return_inverse=True)
        log_probabilities += distribution.logpmf(values)[:, inverse_indices]
    return np.exp(log_probabilities)


def find_unique_rows(data: Floats) -> tuple[Floats, Ints]:
    """Remove duplicates from rows of counts, so that each is fitted once.

    Each row is encoded as one mixed-radix integer. If that is impossible, because values are
    continuous or counts are many, duplicates are rare and ``data`` is returned unchanged.

    Parameters
    ----------
    data : ndarray, shape (row_count, column_count)
        Rows of data, such as toys.

    Returns
    -------
    unique_rows : ndarray, shape (unique_count, column_count)
        The distinct rows, or all rows if they cannot be encoded.
    inverse_indices : ndarray of int, shape (row_count,)
        Indices such that ``unique_rows[inverse_indices]`` equals ``data``.
    """
    if len(data) < 2:
        return data, np.zeros(len(data), dtype=np.intp)
    varied_values = data[:, (data != data[0]).any(axis=0)]
    radices = np.ptp(varied_values, axis=0) + 1
    if (varied_values != np.rint(varied_values)).any() or np.log2(radices).sum() > _MAX_KEY_BITS:
        return data, np.arange(len(data))
    # Each column is a digit, multiplied by the product of the radices before it.
    keys = (varied_values - varied_values.min(axis=0)) @ (np.cumprod(radices) / radices)
    _, first_indices, inverse_indices = np.unique(keys, return_index=True, return_inverse=True)
    return data[first_indices], inverse_indices
