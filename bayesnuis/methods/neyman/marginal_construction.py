"""The unified construction with the nuisance parameters integrated out.

One count is ranked by the ratio of its averaged probabilities (Conrad, Botner, Hallgren and Pérez
de los Heros, Phys. Rev. D 67 (2003) 012002). Other data are drawn from the averaged distribution
and ranked by the profile likelihood ratio, which is Laplace's approximation to that ratio.

`run_marginal_construction` gives the accepted set of the observed data, and
`compute_marginal_p_values` tests one POI value for a batch of toys. ``alpha`` is 1 − level.

A *rule* is a set of values of the nuisance parameters, its *nodes*, with weights that sum to 1. It
is a Gauss rule or a set of random draws; see `methods.averaging`.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial

import numpy as np
from scipy import sparse, special

from bayesnuis.bayes.nuisance_prior import draw_nuisances
from bayesnuis.errors import ConvergenceError, NotApplicable
from bayesnuis.likelihood.simulation import can_simulate
from bayesnuis.methods import averaging, counts
from bayesnuis.methods.neyman import constructions, inversion
from bayesnuis.methods.neyman.constructions import AcceptedSet
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.numerics.optimize.roots import SearchDirection, find_decreasing_root
from bayesnuis.toys.ensemble import StatisticDistribution
from bayesnuis.toys.statistics import compute_test_statistic

# A larger count is nearly continuous, and toys are then faster than sums.
_MAX_SUMMED_COUNT = 400
# Sums omit counts whose total probability is about this fraction of alpha.
_NEGLIGIBLE_ALPHA_FRACTION = 1e-5
# The number of random draws of the nuisance parameters if there is no Gauss rule, the number of
# them that must be expected in the tail, and the error that they give relative to the interval.
_DRAW_COUNT = 4000
_MIN_TAIL_DRAW_COUNT = 8
_DRAWS_RTOL = 0.02
# The number of POI values on which the probability of each count is maximized.
_POI_GRID_SIZE = 120
# The factor by which the search range exceeds the MINOS end, and by which it then grows.
_RANGE_GROWTH = 1.5

# The grid of rates, in √rate, where a Poisson standard deviation is 0.5: its spacing, and how far
# it extends beyond the last count. It is used only for at least `_MIN_INTERPOLATED_COUNTS` counts.
_RATE_GRID_STEP = 0.02
_RATE_GRID_MARGIN = 6
_MIN_INTERPOLATED_COUNTS = 60

_MAX_TOY_COUNT = 400_000
# A p-value from a subset of the toys suffices if it is this many standard errors from alpha: in
# the search for an end, and in the classification of toys.
_SEARCH_DECISION_SIGMAS = 5
_CLASSIFICATION_DECISION_SIGMAS = 4
# Classification draws enough toys to expect this many in the tail. It refuses a level at which an
# end could not have the relative error `_CLASSIFICATION_RTOL`.
_TAIL_TOY_COUNT = 400
_CLASSIFICATION_RTOL = 0.03


class _AveragedPoissonTable:
    """The Poisson probabilities of the counts from 0 up, averaged over an integration rule.

    Parameters
    ----------
    model : Model
        A model whose main data are one count.
    points : ndarray, shape (point_count, parameter_count)
        The nodes of the rule.
    max_count : float
        The last count, which is rounded.
    """

    def __init__(self, model: Model, points: Floats, max_count: float) -> None:
        self._model = model
        self._points = points
        self._counts = np.arange(round(max_count) + 1.0)
        self._max_sqrt_rate = math.sqrt(self._counts[-1]) + _RATE_GRID_MARGIN

    def _compute_poisson_pmf(self, rates: Floats) -> Floats:
        """Return the probabilities, shape (rate_count, outcome_count), floored at exp(−700)."""
        rates = np.maximum(rates, 1e-300)[:, None]
        log_pmf = self._counts * np.log(rates) - rates - special.gammaln(self._counts + 1)
        return np.exp(np.maximum(log_pmf, -700.0))

    @cached_property
    def _grid_pmf(self) -> Floats:
        """The probabilities on a grid of rates that is uniform in √rate."""
        return self._compute_poisson_pmf(np.arange(0, self._max_sqrt_rate, _RATE_GRID_STEP) ** 2)

    def _average_pmf(self, weights: Floats, rates: Floats) -> Floats:
        """Average the probabilities at ``rates``, one for each node, with ``weights``."""
        has_few_nodes = len(rates) * _RATE_GRID_STEP < self._max_sqrt_rate
        if len(self._counts) < _MIN_INTERPOLATED_COUNTS or has_few_nodes:
            return weights @ self._compute_poisson_pmf(rates)
        # There are more nodes than grid rates, so each node is interpolated quadratically from the
        # three nearest grid rates.
        grid_size = len(self._grid_pmf)
        positions = np.minimum(np.sqrt(np.maximum(rates, 0.0)) / _RATE_GRID_STEP, grid_size - 2)
        nearest_indices = np.maximum(np.rint(positions), 1).astype(np.intp)
        offsets = (positions - nearest_indices)[:, None]
        coefficients = np.hstack(
            [offsets * (offsets - 1) / 2, 1 - offsets**2, offsets * (offsets + 1) / 2]
        ).ravel()
        # A sparse matrix from nodes to grid rates, with three Lagrange coefficients in each row.
        column_indices = (nearest_indices[:, None] + np.arange(-1, 2)).ravel()
        row_starts = 3 * np.arange(len(rates) + 1)
        interpolation = sparse.csr_array(
            (coefficients, column_indices, row_starts), (len(rates), grid_size)
        )
        return np.maximum(weights @ interpolation @ self._grid_pmf, 1e-300)

    def compute_pmf(self, weights: Floats, poi_values: Floats) -> Floats:
        """Compute the averaged probabilities.

        Parameters
        ----------
        weights : ndarray, shape (..., point_count)
        poi_values : ndarray, shape (value_count,)

        Returns
        -------
        ndarray, shape (..., value_count, outcome_count)
        """
        rate_rows = counts.compute_count_rates(self._model, self._points, poi_values)
        return np.stack([self._average_pmf(weights, rates) for rates in rate_rows], axis=-2)

    def build_poi_grid(self, weights: Floats) -> Floats:
        """Return POI values whose range contains the estimate for every count."""
        low, high = self._model.bounds
        step = self._model.profile.width
        first_rates, second_rates = counts.compute_count_rates(
            self._model, self._points, low + step * np.arange(2.0)
        )
        events_per_step = weights @ (second_rates - first_rates)
        # Extend to the signal that gives 1.5 times the last count. The grid is uniform in √signal,
        # like the Poisson resolution.
        span = min(1.5 * self._counts[-1] * step / events_per_step, high - low)
        return low + span * np.linspace(0, 1, _POI_GRID_SIZE) ** 2


def _find_max_count(
    model: Model, points: Floats, weights: Floats, value: float, alpha: float
) -> float:
    """Return a count that is exceeded with negligible probability at the POI ``value``."""
    tail = _NEGLIGIBLE_ALPHA_FRACTION * alpha
    rates = counts.compute_count_rates(model, points, value)[0]
    # The rate that nodes with a total weight of `tail` exceed.
    order = np.argsort(-rates)
    max_rate = rates[order][np.searchsorted(np.cumsum(weights[order]), tail)]
    return counts.compute_garwood_upper(max(max_rate, 0.0), tail)


def _can_sum(point_count: int, max_count: float, alpha: float) -> bool:
    """Return whether the counts are few enough, and a random rule has enough draws in the tail."""
    has_sparse_tail = point_count == _DRAW_COUNT and alpha * point_count < _MIN_TAIL_DRAW_COUNT
    return max_count <= 2 * _MAX_SUMMED_COUNT and not has_sparse_tail


def _find_summable_column(model: Model) -> int | None:
    """Return the column of the single integer count, if the construction can sum over it."""
    column = counts.find_signal_count_column(model)
    if column is None:
        return None
    count = model.data[column]
    is_summable = count % 1 == 0 and count < _MAX_SUMMED_COUNT and model.bounds[0] >= 0
    return column if is_summable else None


def run_marginal_construction(
    model: Model, alpha: float, rng: np.random.Generator, rtol: float
) -> AcceptedSet:
    """Find the accepted set, by sums for one small count and otherwise by toys.

    Parameters
    ----------
    model : Model
    alpha : float
        1 − level.
    rng : numpy.random.Generator
        For the draws of the nuisance parameters and for the toys.
    rtol : float
        The error of an end from toys, relative to its distance from the best fit.

    Returns
    -------
    AcceptedSet

    Raises
    ------
    NotApplicable
        If toys are needed, and either ``alpha`` is too small or the likelihood is multimodal.
    """
    column = _find_summable_column(model)
    if column is not None:
        accepted = _construct_by_sums(model, round(model.data[column]), alpha, rng)
        if accepted is not None:
            return accepted
    seed = int(rng.integers(2**32))
    sides = [_construct_side_by_toys(model, side, alpha, seed, rtol) for side in (-1, 1)]
    accepted = constructions.merge_accepted_sets(*sides)
    if mode_values := constructions.find_secondary_modes(model, accepted, alpha):
        raise NotApplicable(
            f"the likelihood has another maximum, at {model.poi} = {mode_values[0]:g}, which the "
            "marginal construction does not follow; use nuisance='profile'"
        )
    return accepted


def _construct_by_sums(
    model: Model, count: int, alpha: float, rng: np.random.Generator
) -> AcceptedSet | None:
    """Return the accepted set for one ``count``, or ``None`` if the sums are not feasible."""
    low, high = model.bounds
    best_value = float(model.profile.best[model.layout.poi_index])
    end_distance = constructions.estimate_end_distance(model, 1, alpha)
    search_end = best_value + _RANGE_GROWTH * end_distance + model.profile.width
    # Extend the search range until its end is clearly rejected. The rule and the list of counts
    # depend on that end, so each iteration rebuilds them.
    while True:
        search_end = min(search_end, high)
        points, weights = averaging.build_rule(model, search_end, rng, draw_count=_DRAW_COUNT)
        max_count = max(_find_max_count(model, points, weights, search_end, alpha), count)
        if not _can_sum(len(points), max_count, alpha):
            return None
        table = _AveragedPoissonTable(model, points, max_count)
        poi_grid = table.build_poi_grid(weights)
        grid_pmf = table.compute_pmf(weights, poi_grid)
        ordering = inversion.CountOrdering(
            partial(table.compute_pmf, weights), inversion.compute_log_maxima(grid_pmf), count
        )
        rejection_threshold = alpha / inversion.REJECTION_MARGIN
        if search_end == high or ordering.compute_p_value(search_end) < rejection_threshold:
            break
        search_end = best_value + _RANGE_GROWTH * (search_end - best_value)

    estimate = float(poi_grid[grid_pmf[:, count].argmax()])
    pieces = ordering.find_pieces(estimate, low, search_end, alpha)
    relative_error = _DRAWS_RTOL if len(points) == _DRAW_COUNT else 10 * inversion.END_RTOL
    return AcceptedSet(pieces, relative_error * (pieces[-1][1] - pieces[0][0]))


def _estimate_p_value(
    model: Model, points: Floats, value: float, alpha: float, rng: np.random.Generator
) -> float:
    """Return the fraction of toys, one at each of ``points``, that are as extreme as the data.

    The POI column of ``points`` is overwritten with ``value``. Raises `ConvergenceError` if the
    fit of the data fails, or if failed fits make up more than 5% of max(p, ``alpha``).
    """
    likelihood = model.likelihood
    auxiliary_names = [
        observation.name for observation in likelihood.observations if observation.auxiliary
    ]
    points[:, model.layout.poi_index] = value
    is_allowed = can_simulate(likelihood, points)
    if is_allowed.any():
        points = points[is_allowed]  # as in a posterior, the prior excludes negative rates
    toys = model.simulate(points, len(points), rng, hold=auxiliary_names)
    q = compute_test_statistic(model, np.vstack([model.data, toys]), value, "both")
    observed_q, toy_q = q[0], q[1:]
    if math.isnan(observed_q):
        raise ConvergenceError(
            f"the fit of the data at {model.poi} = {value:g} did not converge; "
            "bound or fix the parameters that the data do not constrain"
        )
    distribution = StatisticDistribution.from_unweighted_toys(toy_q)
    return distribution.compute_max_p_value(observed_q, alpha, value)


def _estimate_in_stages(
    estimate_p_value: Callable[[int], float],
    toy_counts: Sequence[int],
    alphas: Sequence[float],
    decision_sigmas: float,
) -> float:
    """Return the first p-value that is ``decision_sigmas`` from all ``alphas``, or else the last.

    ``estimate_p_value`` is called with each of the increasing ``toy_counts``. Only the last call
    may raise `ConvergenceError`, since one failed fit can exceed the limit in a small sample.
    """
    for toy_count in toy_counts[:-1]:
        with suppress(ConvergenceError):
            p = estimate_p_value(toy_count)
            if all(
                abs(p - alpha) > decision_sigmas * math.sqrt(max(p, alpha) / toy_count)
                for alpha in alphas
            ):
                return p
    return estimate_p_value(toy_counts[-1])


def _compute_toy_count(alpha: float, rtol: float) -> int:
    """Return the number of toys that give an end the relative error ``rtol``.

    The formula assumes a normal estimate. Raises `NotApplicable` above `_MAX_TOY_COUNT`.
    """
    z = -float(special.ndtri(alpha / 2))
    # The binomial error of p for one toy, over abs(dp/dz) = 2φ(z), and relative to z.
    single_toy_error = math.sqrt(alpha * (1 - alpha) * math.pi / 2) * math.exp(z**2 / 2) / z
    toy_count = round((single_toy_error / rtol) ** 2)
    if toy_count > _MAX_TOY_COUNT:
        raise NotApplicable(
            f"the marginalised construction would need {toy_count:.2g} toys at this level; "
            "use FeldmanCousins() or RStar()"
        )
    return toy_count


def _construct_side_by_toys(
    model: Model, side: int, alpha: float, seed: int, rtol: float
) -> AcceptedSet:
    """Find the accepted range below (``side`` = −1) or above (``side`` = 1) the best fit."""
    estimate = float(model.profile.best[model.layout.poi_index])
    bound = model.bounds[side > 0]
    if estimate == bound:
        return AcceptedSet([(estimate, estimate)], 0.0)
    z = -float(special.ndtri(alpha / 2))
    direction = SearchDirection(estimate, bound)
    toy_count = _compute_toy_count(alpha, rtol)
    points = draw_nuisances(model, toy_count, np.random.default_rng(seed))

    def compute_excess(distance: float) -> float:
        """Return z minus the significance with which the value at ``distance`` is rejected."""
        value = direction.convert_to_value(distance)

        def estimate_p_value(size: int) -> float:
            # The same seed at every distance makes the function deterministic for the root finder.
            rng = np.random.default_rng([seed, 1])
            return _estimate_p_value(model, points[:size], value, alpha, rng)

        toy_counts = (toy_count // 16 + 1, toy_count)  # far from the end, a subset is sufficient
        p = _estimate_in_stages(estimate_p_value, toy_counts, [alpha], _SEARCH_DECISION_SIGMAS)
        return z + float(special.ndtri(max(p, 0.5 / toy_count) / 2))

    guess = constructions.estimate_end_distance(model, side, alpha)
    max_distance = direction.max_distance
    distance, _ = find_decreasing_root(
        compute_excess, guess, max_distance, initial_derivative=-z / guess, rtol=rtol / 2
    )
    if 0 < distance < max_distance:
        end = direction.convert_to_value(distance)
        # For a normal estimate the excess at 0.8 of the distance is 0.2 z. A flatter p-value gives
        # a larger error with the same number of toys.
        flatness = min(0.2 * z / max(compute_excess(0.8 * distance), 1e-9), 1 / rtol)
        error = rtol * distance * max(flatness, 1.0)
    else:
        end = bound if distance else estimate
        error = 0.0
    return AcceptedSet([(min(estimate, end), max(estimate, end))], error, toy_count)


def compute_marginal_p_values(
    model: Model, rows: Floats, value: float, alphas: Sequence[float], rng: np.random.Generator
) -> Floats:
    """Compute the p-value of a POI value for each row, under the density that the row implies.

    Parameters
    ----------
    model : Model
    rows : ndarray, shape (row_count, column_count)
        The data sets.
    value : float
        The tested value of the POI.
    alphas : sequence of float
        Each p-value is precise enough for a comparison with these probabilities.
    rng : numpy.random.Generator

    Returns
    -------
    ndarray, shape (row_count,)
        The p-values; NaN where the fit of the row, or of too many of its toys, failed.
    """
    min_alpha = min(alphas)
    p_values = _sum_p_values(model, rows, value, min_alpha, rng)
    pending_rows = np.flatnonzero(np.isnan(p_values))
    if not len(pending_rows):
        return p_values

    _compute_toy_count(min_alpha, _CLASSIFICATION_RTOL)  # raises if unweighted toys are too few
    max_toy_count = min(round(_TAIL_TOY_COUNT / min_alpha), _MAX_TOY_COUNT)
    toy_counts = (max_toy_count // 40 + 1, max_toy_count // 6 + 1, max_toy_count)

    def estimate_p_value(row_model: Model, points: Floats, size: int) -> float:
        return _estimate_p_value(row_model, points[:size], value, min_alpha, rng)

    for row_index in pending_rows:
        row_model = model.with_data(rows[row_index])
        points = draw_nuisances(row_model, max_toy_count, rng)
        with suppress(ConvergenceError):
            p_values[row_index] = _estimate_in_stages(
                partial(estimate_p_value, row_model, points),
                toy_counts,
                alphas,
                _CLASSIFICATION_DECISION_SIGMAS,
            )
    return p_values


def _sum_p_values(
    model: Model, rows: Floats, value: float, min_alpha: float, rng: np.random.Generator
) -> Floats:
    """Return each row's p-value as a sum over one count; NaN where the sum is not feasible."""
    p_values = np.full(len(rows), np.nan)
    column = _find_summable_column(model)
    if column is None or not rows[:, column].max() < _MAX_SUMMED_COUNT:
        return p_values
    rules = averaging.generate_toy_rules(model, column, rows, value, rng, draw_count=_DRAW_COUNT)
    for row_indices, points, weights in rules:
        observed_counts = rows[row_indices, column].astype(int)
        mean_weights = weights.mean(axis=0)
        max_count = _find_max_count(model, points, mean_weights, value, min_alpha)
        max_count = max(max_count, *observed_counts)
        if not _can_sum(len(points), max_count, min_alpha):
            continue
        table = _AveragedPoissonTable(model, points, max_count)
        # The test of `inversion.CountOrdering`, for all rows at once. `probabilities` and
        # `log_ratios` have the shape (batch_size, outcome_count).
        grid_pmf = table.compute_pmf(weights, table.build_poi_grid(mean_weights))
        probabilities = table.compute_pmf(weights, np.array([value]))[:, 0]
        log_ratios = np.log(probabilities) - inversion.compute_log_maxima(grid_pmf)
        observed_ratios = log_ratios[np.arange(len(row_indices)), observed_counts, None]
        extreme_mask = log_ratios <= observed_ratios + inversion.TIE_TOLERANCE
        p_values[row_indices] = (probabilities * extreme_mask).sum(axis=1)
    return p_values
