"""Neyman constructions, in profile-likelihood order, for models with nuisance parameters.

Each side of the best fit is solved separately: by `construct_side_by_sums` if the likely outcomes
can be enumerated, and otherwise by `construct_side_by_toys`. `add_secondary_modes` then tests the
other modes of the likelihood. `run_profile_construction` combines these steps.

Throughout, ``alpha`` is 1 − level, and ``side`` is −1 below the best fit and 1 above it.

An *outcome* is a possible data set; see `toys.likely_outcomes`. A *true point* is a parameter
vector under which a p-value is computed. A *secondary mode* is a local maximum of the likelihood
other than the best fit, and a *width* is ``model.profile.width``, about one standard deviation.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from bayesnuis.methods.neyman import inversion
from bayesnuis.methods.pieces import Pieces, get_hull, merge_pieces
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.toys.crossing import find_p_value_crossing
from bayesnuis.toys.ensemble import WeightedToyEnsemble
from bayesnuis.toys.hypothesis_tests import ToyTest
from bayesnuis.toys.likely_outcomes import enumerate_likely_outcomes
from bayesnuis.toys.statistics import is_at_least_as_extreme

# Maps a POI value to the true point, or the rows of true points, under which it is tested.
TruePointsFunction = Callable[[float], Floats]

# The number of POI values, spread over the search range, whose likely outcomes are enumerated.
_SOURCE_VALUE_COUNT = 5
# The search for a rejected value starts this many times farther out than the MINOS end.
_INITIAL_STEP_FACTOR = 1.4
# The look-elsewhere effect may raise a threshold by this many standard deviations.
_LOOK_ELSEWHERE_MARGIN = 2.5
# Outcomes that together have less than this fraction of alpha are not fitted.
_NEGLIGIBLE_ALPHA_FRACTION = 1e-4
# A secondary mode is first tested with this relative error. The test is repeated more precisely if
# ln p is within `_UNDECIDED_SIGMAS` errors of ln alpha.
_MODE_PILOT_RTOL = 0.15
_UNDECIDED_SIGMAS = 3
# Secondary modes are solved with this multiple of the requested relative error.
_MODE_RTOL_FACTOR = 3


class AcceptedSet(NamedTuple):
    """The POI values that a construction accepts.

    Attributes
    ----------
    pieces : list of (float, float)
        Sorted and disjoint ranges.
    error : float
        The numerical error of their ends.
    toy_count : int
        The number of toys that were used; 0 for exact sums.
    notes : tuple of str
    """

    pieces: Pieces
    error: float
    toy_count: int = 0
    notes: tuple[str, ...] = ()

    def contains_value(self, value: float) -> bool:
        """Return whether the POI ``value`` is in one of the pieces."""
        return any(low <= value <= high for low, high in self.pieces)

    def format_notes(self) -> list[str]:
        """Return a note on the number of toys, followed by `notes`."""
        return [f"{self.toy_count} toys." if self.toy_count else "Exact sums.", *self.notes]


class _TooManyOutcomesError(Exception):
    """The likely outcomes are too many to enumerate."""


def merge_accepted_sets(*accepted_sets: AcceptedSet) -> AcceptedSet:
    """Return the union of the sets, with their largest error and their total number of toys."""
    return AcceptedSet(
        merge_pieces([piece for accepted in accepted_sets for piece in accepted.pieces]),
        max(accepted.error for accepted in accepted_sets),
        sum(accepted.toy_count for accepted in accepted_sets),
        tuple(note for accepted in accepted_sets for note in accepted.notes),
    )


def estimate_end_distance(model: Model, side: int, alpha: float) -> float:
    """Return the distance from the best fit to the MINOS end, or a few widths if there is none.

    Parameters
    ----------
    model : Model
    side : {-1, 1}
        The lower or the upper end.
    alpha : float
        1 − level of the central interval.

    Returns
    -------
    float
        A positive distance in the POI, as the first step of a search.
    """
    profile = model.profile
    z = -float(special.ndtri(alpha / 2))
    minos_end = profile.find_interval_end(z**2, side, rtol=1e-2)[0]
    distance = abs(minos_end - profile.best[model.layout.poi_index])
    return float(distance) if 0 < distance < math.inf else (1 + z) * profile.width


def _select_extreme_points(model: Model, points: Floats) -> Floats:
    """Return those of ``points`` at which the mean of some data column is lowest or highest."""
    if len(points) <= 2:
        return points
    means = model.likelihood.compute_asimov_data(points)
    return points[np.unique([means.argmin(axis=0), means.argmax(axis=0)])]


def has_few_outcomes(model: Model, max_outcome_count: int) -> bool:
    """Return whether the best fit has at most ``max_outcome_count`` likely outcomes."""
    return enumerate_likely_outcomes(model, model.profile.best[None], max_outcome_count) is not None


def compute_fixed_nuisance_p_values(
    model: Model, rows: Floats, points: Floats, value: float, alpha: float
) -> Floats:
    """Compute p-values with known nuisance parameters, by sums over the main counts.

    Parameters
    ----------
    model : Model
    rows : ndarray, shape (row_count, column_count)
        The data sets.
    points : ndarray, shape (row_count, parameter_count)
        The known nuisance parameters for each row. The POI column is ignored.
    value : float
        The tested value of the POI.
    alpha : float
        The sums are precise enough for a comparison with this probability.

    Returns
    -------
    ndarray, shape (row_count,)
        The p-values; 0 for a row with too many likely outcomes to enumerate.
    """
    p_values = np.zeros(len(rows))
    if not len(rows):
        return p_values
    likelihood = model.likelihood
    main_mask = ~likelihood.auxiliary_mask
    nuisance_mask = model.layout.nuisance_mask
    points = np.where(nuisance_mask, points, value)
    outcomes = enumerate_likely_outcomes(
        model, _select_extreme_points(model, points), fixed_mask=~main_mask
    )
    if outcomes is None:
        if len(rows) > 1:  # rows with similar means share a shorter list of outcomes
            total_means = likelihood.compute_asimov_data(points)[:, main_mask].sum(axis=1)
            for half in np.array_split(np.argsort(total_means), 2):
                p_values[half] = compute_fixed_nuisance_p_values(
                    model, rows[half], points[half], value, alpha
                )
        return p_values

    log_constants = likelihood.compute_log_constant(outcomes)
    for i, (row, point) in enumerate(zip(rows, points, strict=True)):
        # Combine every outcome of the main counts with this row's auxiliary data.
        data = np.where(main_mask, outcomes, row)
        log_weights = likelihood.compute_log_likelihood(point, data) + log_constants
        if not log_weights.max() > -np.inf:
            continue
        weights = np.exp(log_weights - log_weights.max())
        weights /= weights.sum()
        is_significant = weights > _NEGLIGIBLE_ALPHA_FRACTION * alpha / len(weights)
        # Fit only the POI, for the row itself (index 0) and for the probable outcomes.
        data = np.vstack([row, data[is_significant]])
        best_fit = model.profile.fit_data(data, start=point, fixed_mask=nuisance_mask)
        q = np.maximum(2 * (best_fit.value - likelihood.compute_log_likelihood(point, data)), 0.0)
        observed_q, outcome_q = q[0], q[1:]
        if observed_q < np.inf:
            p_values[i] = weights[is_significant] @ is_at_least_as_extreme(outcome_q, observed_q)
    return p_values


def _compute_tail(
    model: Model,
    ensemble: WeightedToyEnsemble,
    compute_true_points: TruePointsFunction,
    value: float,
    alpha: float,
) -> inversion.DiscreteTail:
    """Test the POI ``value`` on the outcomes that ``ensemble`` enumerates; see `failed_fits`."""
    distribution = ensemble.compute_distribution(value, "both", compute_true_points(value))
    observed_q = model.profile.compute_profile_statistic(value)
    tail = inversion.DiscreteTail(
        np.exp(distribution.log_weights),
        is_at_least_as_extreme(distribution.statistics, observed_q),
    )
    distribution.check_failed_fits(math.log(max(inversion.compute_p_value(*tail), alpha)), value)
    return tail


def construct_side_by_sums(
    model: Model, side: int, alpha: float, compute_true_points: TruePointsFunction
) -> AcceptedSet | None:
    """Find the accepted set on one side of the best fit, by exact sums over outcomes.

    Parameters
    ----------
    model : Model
    side : {-1, 1}
        Below or above the best fit.
    alpha : float
        1 − level.
    compute_true_points : callable
        Maps a POI value to an array of shape (parameter_count,) or (point_count, parameter_count).
        The p-value of the POI value is the largest among those points.

    Returns
    -------
    AcceptedSet or None
        ``None`` if the likely outcomes cannot be enumerated.
    """
    estimate = float(model.profile.best[model.layout.poi_index])
    bound = model.bounds[side > 0]
    if estimate == bound:
        return AcceptedSet([(estimate, estimate)], 0.0)

    def enumerate_outcomes(*values: float) -> WeightedToyEnsemble:
        true_points = (np.atleast_2d(compute_true_points(value)) for value in values)
        sources = np.vstack([_select_extreme_points(model, points) for points in true_points])
        ensemble = WeightedToyEnsemble(model, sources, seed=0)
        if not ensemble.is_exact:
            raise _TooManyOutcomesError
        return ensemble

    def compute_p(value: float) -> float:
        tail = _compute_tail(model, enumerate_outcomes(value), compute_true_points, value, alpha)
        return inversion.compute_p_value(*tail)

    # Find a clearly rejected value, and then enumerate one list of outcomes for the entire range up
    # to it, as `find_accepted_pieces` requires.
    step = _INITIAL_STEP_FACTOR * estimate_end_distance(model, side, alpha)
    try:
        search_end = inversion.find_search_end(compute_p, estimate, step, bound, alpha)
        source_values = np.linspace(estimate, search_end, _SOURCE_VALUE_COUNT).tolist()
        shared_ensemble = enumerate_outcomes(*source_values)
    except _TooManyOutcomesError:
        return None
    pieces = inversion.find_accepted_pieces(
        lambda value: _compute_tail(model, shared_ensemble, compute_true_points, value, alpha),
        estimate,
        search_end,
        alpha,
    )
    error = max(inversion.compute_end_tolerance(end, estimate) for piece in pieces for end in piece)
    if search_end in get_hull(pieces):  # the farthest value is accepted: extend to the bound
        pieces = merge_pieces([*pieces, (min(search_end, bound), max(search_end, bound))])
    return AcceptedSet(pieces, error)


def construct_side_by_toys(
    test: ToyTest, side: int, alpha: float, rtol: float, toy_count: int | None = None
) -> AcceptedSet:
    """Find the range from the best fit to where the p-value of ``test`` falls to ``alpha``.

    Parameters
    ----------
    test : ToyTest
        A two-sided test, which holds the model and the seed.
    side : {-1, 1}
        Below or above the best fit.
    alpha : float
        1 − level.
    rtol : float
        The target error of the end, relative to its distance from the best fit.
    toy_count : int, optional
        A fixed number of toys, which overrides ``rtol``.

    Returns
    -------
    AcceptedSet
        It has one piece.
    """
    model = test.model
    estimate = float(model.profile.best[model.layout.poi_index])
    step = side * estimate_end_distance(model, side, alpha)
    return _search_outward(test, estimate, step, alpha, rtol, toy_count)


def _search_outward(
    test: ToyTest,
    origin: float,
    step: float,
    alpha: float,
    rtol: float,
    toy_count: int | None = None,
) -> AcceptedSet:
    """Find the range from the accepted ``origin`` to a crossing near ``origin + step``."""
    if origin == test.model.bounds[step > 0]:
        return AcceptedSet([(origin, origin)], 0.0)
    end = find_p_value_crossing(test, alpha, origin + step, origin, rtol=rtol, toy_count=toy_count)
    piece = (min(origin, end.value), max(origin, end.value))
    return AcceptedSet([piece], end.error, end.toy_count, tuple(end.build_notes(math.inf)))


def find_secondary_modes(model: Model, accepted: AcceptedSet, alpha: float) -> list[float]:
    """Return the POI value of each mode outside ``accepted`` that a test might accept.

    Parameters
    ----------
    model : Model
    accepted : AcceptedSet
        The values that are already accepted.
    alpha : float
        1 − level, with the two-sided normal quantile z.

    Returns
    -------
    list of float
        The modes at which √(−2 ln λ) is below z + `_LOOK_ELSEWHERE_MARGIN`.
    """
    profile = model.profile
    z = -float(special.ndtri(alpha / 2))
    is_candidate = (
        2 * (profile.max_log_likelihood - profile.modes.value) < (z + _LOOK_ELSEWHERE_MARGIN) ** 2
    )
    mode_values = profile.modes.point[is_candidate, model.layout.poi_index].tolist()
    return [value for value in mode_values if not accepted.contains_value(value)]


def add_secondary_modes(
    accepted: AcceptedSet, test: ToyTest, alpha: float, rtol: float
) -> AcceptedSet:
    """Return ``accepted`` together with the values that ``test`` accepts around other modes.

    Parameters
    ----------
    accepted : AcceptedSet
        The set around the best fit.
    test : ToyTest
        A two-sided test, which is applied to each of `find_secondary_modes`.
    alpha : float
        1 − level.
    rtol : float
        The relative error requested for the main ends; see `_MODE_RTOL_FACTOR`.

    Returns
    -------
    AcceptedSet
    """
    profile = test.model.profile
    mode_rtol = _MODE_RTOL_FACTOR * rtol
    for value in find_secondary_modes(test.model, accepted, alpha):
        if accepted.contains_value(value):
            continue
        tail = test.estimate_p_value(value, rtol=_MODE_PILOT_RTOL)
        if abs(tail.log_p - math.log(alpha)) < _UNDECIDED_SIGMAS * tail.log_error:
            tail = test.estimate_p_value(value, rtol=mode_rtol)
        if tail.p > alpha:
            lower_side = _search_outward(test, value, -profile.width, alpha, mode_rtol)
            upper_side = _search_outward(test, value, profile.width, alpha, mode_rtol)
            accepted = merge_accepted_sets(accepted, lower_side, upper_side)
    return accepted


def run_profile_construction(model: Model, alpha: float, seed: int, rtol: float) -> AcceptedSet:
    """Find the accepted set, testing each POI value at its conditional fit to the observed data.

    Parameters
    ----------
    model : Model
    alpha : float
        1 − level.
    seed : int
        The seed of the toys, if they are needed.
    rtol : float
        The target error of an end from toys, relative to its distance from the best fit.

    Returns
    -------
    AcceptedSet
    """
    test = ToyTest(model, "both", seed)
    sides = [
        construct_side_by_sums(model, side, alpha, model.profile.fit_hypothesis_point)
        or construct_side_by_toys(test, side, alpha, rtol)
        for side in (-1, 1)
    ]
    return add_secondary_modes(merge_accepted_sets(*sides), test, alpha, rtol)
