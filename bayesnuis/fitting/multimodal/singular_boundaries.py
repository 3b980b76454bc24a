"""Searches for maxima where a rate that is a ratio of free parameters, as A = B C / D, is 0/0.

With few counts the signal alone may explain some bins, so that their parameters vanish. Each such
choice of bins can be a separate maximum. Where the parameters may be negative, the poles of the
ratio separate further maxima.

The parameters are assigned in turn to three *groups*, so that the three parameters of one ratio,
if they are consecutive, are in different groups.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from bayesnuis.fitting.fit import maximize_likelihood
from bayesnuis.fitting.problem import ReplacementTolerance, update_best_fits
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.numerics.arrays import Bools, Floats, Ints
from bayesnuis.numerics.optimize.newton import Maxima

_MAX_LOW_COUNT = 3  # only data with a bin of at most this many counts are searched
_GROUP_COUNT = 3  # the parameters of one ratio
# Start values, as multiples of a parameter's typical value.
_SMALL_MULTIPLE = 0.02
_VANISHING_MULTIPLE = 1e-8
# A negative multiple must be small enough for a signal to offset.
_SIGNED_MULTIPLES = (4.0, 1.0, 0.1, 1e-3, -1e-4, -1e-2, -0.3, -1.5)
_MAX_BATCH_FLOATS = 2**20
# A vanishing parameter is only close to 0, so smaller differences in ln L are not significant.
_REPLACEMENT_TOLERANCE = ReplacementTolerance(converged=1e-6, recovered=-1e-6, failed=1e-4)


def find_singular_boundary_parameters(likelihood: Likelihood, start: Floats) -> Bools:
    """Find the unmeasured nuisance parameters that may be 0, if a rate is undefined when all are.

    Parameters
    ----------
    likelihood : Likelihood
    start : ndarray, shape (parameter_count,)
        The values of the other parameters in the test.

    Returns
    -------
    ndarray of bool, shape (parameter_count,)
        All false if there are fewer than two, or if the likelihood has ``may_be_multimodal``.
    """
    parameters = likelihood.parameters
    is_normalization = [parameter.prior.support[0] == 0 for parameter in parameters]
    is_unmeasured = [parameter.measured is None for parameter in parameters]
    candidate_mask = ((likelihood.lower == 0) | is_normalization) & is_unmeasured
    candidate_mask &= likelihood.layout.nuisance_mask & ~likelihood.fixed_mask
    if (
        candidate_mask.sum() < 2
        or likelihood.may_be_multimodal
        or not likelihood.poisson_mask.any()
    ):
        return np.zeros_like(candidate_mask)
    boundary_point = np.where(candidate_mask, 0.0, start)
    with np.errstate(all="ignore"):
        rates = likelihood.evaluate_graph(
            likelihood.rate_graph, boundary_point, likelihood.observed
        )
    return np.zeros_like(candidate_mask) if np.isfinite(rates).all() else candidate_mask


def search_singular_boundaries(
    likelihood: Likelihood,
    singular_mask: Bools,
    typical_point: Floats,
    fits: Maxima,
    data: Floats,
    fixed_mask: Bools,
    tolerance: float,
) -> None:
    """Replace each fit to low counts, in place, by a higher one at a singular boundary.

    Any fit that has still not converged is then repeated with the slower strategies.

    Parameters
    ----------
    likelihood : Likelihood
    singular_mask : ndarray of bool, shape (parameter_count,)
        The result of `find_singular_boundary_parameters`.
    typical_point : ndarray, shape (parameter_count,)
        A point with some signal, at which the parameters of ``singular_mask`` are not 0.
    fits : Maxima
        The local fits to improve.
    data, fixed_mask, tolerance
        Those of ``fits``, as in `FitProblem`.
    """
    data = np.broadcast_to(data, (len(fits.value), data.shape[-1]))
    fixed_mask = np.broadcast_to(fixed_mask, fits.point.shape)
    low_count_rows = np.flatnonzero(
        (data[:, likelihood.poisson_mask] <= _MAX_LOW_COUNT).any(axis=1)
    )
    is_improved = np.zeros(len(fits.value), dtype=bool)

    def refit_rows(
        rows: Ints, starts: list[Floats], vanishing_mask: Bools | bool = False, retry: bool = False
    ) -> None:
        """Fit ``rows`` with the parameters in ``vanishing_mask`` fixed too, and store any gain."""
        if not len(rows):
            return
        starts = [np.where(fixed_mask[rows], fits.point[rows], start) for start in starts]
        row_fixed_mask = fixed_mask[rows] | vanishing_mask
        candidates = maximize_likelihood(
            likelihood, data[rows], starts, row_fixed_mask, tolerance=tolerance, retry=retry
        )
        is_accepted = update_best_fits(fits, rows, candidates, tolerance=_REPLACEMENT_TOLERANCE)
        is_improved[rows[is_accepted]] = True

    # First start with all parameters of the ratios small.
    small_start = np.where(singular_mask, _SMALL_MULTIPLE * typical_point, typical_point)
    refit_rows(low_count_rows, [small_start])

    # Then let each pair of groups vanish. The group index is −1 outside `singular_mask`.
    group_indices = np.where(singular_mask, np.cumsum(singular_mask) % _GROUP_COUNT, -1)
    for group_index in range(_GROUP_COUNT):
        # Two groups vanish. With one of them fixed, their ratio is a smooth function of the other.
        is_vanishing = singular_mask & (group_indices != (group_index + 1) % _GROUP_COUNT)
        start = np.where(is_vanishing, _VANISHING_MULTIPLE * typical_point, typical_point)
        refit_rows(low_count_rows, [start], group_indices == group_index)

    # Poles separate the patterns of signs, so each pattern needs its own start.
    if (likelihood.lower[singular_mask] < 0).any() and len(low_count_rows):
        signed_starts = _iterate_signed_starts(
            likelihood,
            group_indices,
            typical_point,
            fits.point[low_count_rows],
            data[low_count_rows],
            fixed_mask[low_count_rows],
        )
        for starts, is_valid in signed_starts:
            refit_rows(low_count_rows[is_valid], [starts[is_valid]])

    # Release the parameters that were fixed near 0.
    improved_rows = np.flatnonzero(is_improved)
    refit_rows(improved_rows, [fits.point[improved_rows]])
    failed_rows = np.flatnonzero(~fits.converged)
    refit_rows(failed_rows, [fits.point[failed_rows], typical_point], retry=True)


def _iterate_signed_starts(
    likelihood: Likelihood,
    group_indices: Ints,
    typical_point: Floats,
    points: Floats,
    data: Floats,
    fixed_mask: Bools,
) -> Iterator[tuple[Floats, Bools]]:
    """Yield, for each pattern of the groups' signs, each row's best start and whether it is valid.

    ``group_indices`` is −1 for a parameter that is in no ratio. Fixed parameters keep their values
    in ``points``.
    """
    # A candidate multiplies each group by one of `_SIGNED_MULTIPLES`; all combinations are listed.
    multiples = np.array(list(itertools.product(_SIGNED_MULTIPLES, repeat=_GROUP_COUNT)))
    scaled_points = multiples[:, group_indices] * np.abs(typical_point)
    all_candidates = np.where(group_indices < 0, typical_point, scaled_points)
    all_candidates = np.clip(all_candidates, likelihood.lower, likelihood.upper)
    # Bit g of a pattern is set if group g is negative.
    sign_patterns = (multiples < 0) @ 2 ** np.arange(_GROUP_COUNT)
    for sign_pattern in range(2**_GROUP_COUNT):
        candidates = all_candidates[sign_patterns == sign_pattern]
        best_starts = points.copy()
        best_values = np.full(len(points), -np.inf)
        batch_size = max(_MAX_BATCH_FLOATS // candidates.size, 1)
        for first_row in range(0, len(points), batch_size):
            rows = slice(first_row, first_row + batch_size)
            # The axes are (row, candidate, parameter).
            starts = np.where(fixed_mask[rows, None], points[rows, None], candidates)
            values = likelihood.compute_log_likelihood(
                starts.reshape(-1, len(typical_point)), data[rows].repeat(len(candidates), axis=0)
            )
            values = np.fmax(values, -np.inf).reshape(len(starts), -1)
            best_starts[rows] = starts[np.arange(len(starts)), values.argmax(axis=1)]
            best_values[rows] = values.max(axis=1)
        yield best_starts, best_values > -np.inf
