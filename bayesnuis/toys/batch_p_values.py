"""The p-values of many data sets at one value of the POI, for coverage studies.

All rows first share one ensemble, which is reweighted to each row's conditional fit. A row that
this leaves undecided gets a dedicated ensemble.

A row is one data set, and its conditional fit is its best fit with the POI fixed. It is *decided*
once its p-value differs from every threshold alpha by several standard errors. `bayesnuis.toys`
defines true points, proposal points and exact ensembles.
"""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from scipy.special import ndtri

from bayesnuis.errors import ConvergenceError
from bayesnuis.likelihood.simulation import find_unique_rows
from bayesnuis.numerics.arrays import Floats, Ints
from bayesnuis.toys.ensemble import WeightedToyEnsemble
from bayesnuis.toys.failed_fits import MAX_FAILED_FRACTION, compute_failed_fraction
from bayesnuis.toys.hypothesis_tests import ToyTest, compute_log_error, compute_log_tail_ratio
from bayesnuis.toys.proposals import find_opposite_tail_points
from bayesnuis.toys.statistics import (
    compute_test_statistic,
    compute_tie_threshold,
    extract_max_log_likelihoods,
)

# The ensemble sizes of successive rounds.
_SHARED_TOY_COUNTS = (240, 2400, 14_400)
_DEDICATED_TOY_COUNTS = (120, 400, 1600)
# The standard errors by which ln p must differ from every ln alpha for a row to be decided.
_SHARED_DECISION_SIGMAS = 4
_DEDICATED_DECISION_SIGMAS = 3
_MAX_RELIABLE_LOG_ERROR = 0.5  # a larger estimated error is itself too uncertain to decide a row
_ACCEPTABLE_LOG_ERROR = 0.1  # with this error, a shared estimate is final even if undecided
_MAX_ROWS_ALWAYS_REFINED = 4

_SHARED_TRUE_POINT_COUNT = 60
_SHARED_TAIL_POINT_COUNT = 30
_MIN_Z_FOR_TAIL_POINTS = 2.5  # below it, toys drawn at the true points fill the tail
_MAX_SHARED_NUISANCES = 12  # with more, toys drawn at one fit say little about another
_MAX_WEIGHTS_PER_BATCH = 2**17  # rows × toys; limits the memory
# A ratio of smaller tails depends on outcomes that an exact ensemble does not enumerate.
_MIN_EXACT_LOG_TAIL = math.log(1e-6)


def compute_log_p_values(
    test: ToyTest, data: Floats, poi_value: float, alphas: Sequence[float]
) -> Floats:
    """Compute ln p of ``poi_value`` for each row of ``data``, each under its conditional fit.

    Parameters
    ----------
    test : ToyTest
        Gives the model, side, null and seed. The data of its model are not tested.
    data : ndarray, shape (row_count, column_count)
    poi_value : float
    alphas : sequence of float
        Each p-value is only as precise as comparing it with these thresholds needs.

    Returns
    -------
    ndarray, shape (row_count,)
        ln p, or ln CLs if ``test`` has a null; NaN where the calculation failed.
    """
    rows, inverse_indices = find_unique_rows(data)
    model = test.model
    statistics = compute_test_statistic(model, rows, poi_value, test.side)
    # A statistic of 0 gives p = 1, and an infinite one p = 0. Only the other rows need toys.
    log_p = np.where(np.isnan(statistics), np.nan, np.where(statistics == np.inf, -np.inf, 0.0))
    pending_indices = np.flatnonzero(
        (compute_tie_threshold(statistics) > 0) & (statistics < np.inf)
    )

    # Each row's true points are its conditional fits. If one of them failed, p is NaN.
    true_values = [poi_value] if test.null is None else [poi_value, test.null]
    fits = [model.profile.fit_data(rows[pending_indices], poi=value) for value in true_values]
    is_valid = ~np.isnan([extract_max_log_likelihoods(fit) for fit in fits]).any(axis=0)
    log_p[pending_indices[~is_valid]] = np.nan
    pending_indices = pending_indices[is_valid]
    if not len(pending_indices):
        return log_p[inverse_indices]

    true_points = np.array([fit.point[is_valid] for fit in fits])
    shared = _SharedEstimator(
        test, poi_value, alphas, rows[pending_indices], statistics[pending_indices], true_points
    )
    shared.refine_estimates()
    log_p[pending_indices] = shared.log_p
    # An undecided row takes its dedicated estimate, unless the shared one is both acceptable and at
    # least as precise.
    undecided = shared.undecided_indices
    for i, shared_error in zip(
        pending_indices[undecided], shared.log_errors[undecided], strict=True
    ):
        dedicated_log_p, dedicated_error = _estimate_with_dedicated_toys(
            test, rows[i], poi_value, shared.log_alphas, stream=int(i)
        )
        if not shared_error <= min(dedicated_error, _ACCEPTABLE_LOG_ERROR):
            log_p[i] = dedicated_log_p
    return log_p[inverse_indices]


class _SharedEstimator:
    """The p-values of several rows of data from one ensemble.

    ``true_points`` holds the rows' conditional fits at the tested value and, if the test has one,
    at the null: shape (hypothesis_count, row_count, parameter_count). The results are in ``log_p``
    and ``log_errors``, and ``undecided_indices`` are the rows that need more precision.
    """

    def __init__(
        self,
        test: ToyTest,
        poi_value: float,
        alphas: Sequence[float],
        rows: Floats,
        statistics: Floats,
        true_points: Floats,
    ) -> None:
        self.test = test
        self.poi_value = poi_value
        self.log_alphas = np.log(alphas)[:, None]
        self.statistics = statistics
        self.true_points = true_points
        self.log_p = np.zeros(len(rows))
        self.log_errors = np.full(len(rows), np.inf)
        self.undecided_indices = np.arange(len(rows))

        proposal_points = self._select_true_points()
        max_threshold = math.inf
        if test.null is None:
            # Beyond max_threshold an upper bound on p is enough, so no toys are needed there.
            critical_z = -float(ndtri(min(alphas) / 2))
            max_threshold = (critical_z + 1) ** 2
            if critical_z > _MIN_Z_FOR_TAIL_POINTS:
                tail_points = self._find_tail_points(rows, critical_z)
                proposal_points = np.vstack([proposal_points, tail_points])
        self.ensemble = WeightedToyEnsemble(
            test.model,
            proposal_points,
            seed=test.seed,
            executor=test.executor,
            allow_exact=test.allow_exact,
        )
        # The statistic at which each row's tail starts. A row is "capped" if it is max_threshold.
        self.thresholds = (
            statistics if self.ensemble.is_exact else np.minimum(statistics, max_threshold)
        )

    def _select_true_points(self) -> Floats:
        """Select true points evenly through the rows, ordered by the sum of their parameters."""
        hypothesis_count, row_count, parameter_count = self.true_points.shape
        order = np.argsort(self.true_points[0].sum(axis=1), kind="stable")
        positions = np.linspace(0, row_count - 1, _SHARED_TRUE_POINT_COUNT // hypothesis_count)
        return self.true_points[:, order[positions.astype(int)]].reshape(-1, parameter_count)

    def _find_tail_points(self, rows: Floats, critical_z: float) -> Floats:
        """Return the best fits of the rows just beyond ``critical_z``, mirrored if two-sided."""
        model = self.test.model
        # √statistic is a row's significance. Prefer rows half a standard deviation into the tail.
        distances = np.abs(np.sqrt(self.statistics) - critical_z - 0.5)
        nearest_indices = np.argsort(distances)[:_SHARED_TAIL_POINT_COUNT]
        best_points = model.profile.fit_data(rows[nearest_indices]).point
        opposite_points = []
        if self.test.side == "both":
            true_points = self.true_points[0, nearest_indices]
            for true_point, best_point in zip(true_points, best_points, strict=True):
                opposite_points += find_opposite_tail_points(
                    model, true_point, best_point, (critical_z + 0.5) ** 2
                )
        return np.vstack([best_points, *opposite_points])

    def refine_estimates(self) -> None:
        """Add toys in rounds, and after each one estimate the rows that are still undecided."""
        if len(self.test.model.nuisances) > _MAX_SHARED_NUISANCES:
            return
        is_capped = self.thresholds < self.statistics
        for toy_count in _SHARED_TOY_COUNTS:
            self.ensemble.ensure_toy_count(toy_count)
            indices = self.undecided_indices
            batch_size = max(_MAX_WEIGHTS_PER_BATCH // len(self.ensemble.data), 1)
            for start in range(0, len(indices), batch_size):
                self._estimate_rows(indices[start : start + batch_size])

            # The estimate of a capped row is an upper bound, which decides only a rejection.
            is_unbounded = is_capped[indices] & (self.log_p[indices] >= self.log_alphas.min())
            self.log_errors[indices[is_unbounded]] = np.inf
            errors = self.log_errors[indices]
            distances = np.abs(self.log_p[indices] - self.log_alphas).min(axis=0)
            is_decided = distances > _SHARED_DECISION_SIGMAS * errors
            is_decided &= errors < _MAX_RELIABLE_LOG_ERROR
            # Shared toys are not stratified, so dedicated ones are more precise. They are
            # affordable for every undecided row only if there are few rows.
            is_final = (
                toy_count == _SHARED_TOY_COUNTS[-1] and len(self.log_p) > _MAX_ROWS_ALWAYS_REFINED
            )
            acceptable_error = _ACCEPTABLE_LOG_ERROR if is_final else 0.0
            self.undecided_indices = indices[~(is_decided | (errors <= acceptable_error))]

    def _estimate_rows(self, indices: Ints) -> None:
        """Update ``log_p`` and ``log_errors`` at ``indices`` from the present toys."""
        distributions = [
            self.ensemble.compute_distribution(self.poi_value, self.test.side, points[indices])
            for points in self.true_points
        ]
        log_p, error_terms = compute_log_tail_ratio(distributions, self.thresholds[indices])
        errors = compute_log_error(log_p, error_terms, self.ensemble)
        # ln max(p, alpha), with which the probability of failed fits is compared below.
        log_reference = np.maximum(log_p, self.log_alphas.min())
        if self.test.null is not None:
            null_log_p, null_error_terms = distributions[1].compute_log_tail(
                self.statistics[indices]
            )
            # If a few toys dominate both tails, the error of the ratio is underestimated.
            null_errors = compute_log_error(null_log_p, null_error_terms, self.ensemble)
            errors = np.maximum(errors, null_errors)
            if self.ensemble.is_exact:
                errors[null_log_p < _MIN_EXACT_LOG_TAIL] = np.inf
            log_reference += null_log_p  # from the scale of CLs to that of its numerator
        tested = distributions[0]
        fractions = compute_failed_fraction(tested.statistics, tested.log_weights, log_reference)
        errors[fractions > MAX_FAILED_FRACTION] = np.inf  # these rows need dedicated toys
        self.log_p[indices] = log_p
        self.log_errors[indices] = errors


def _estimate_with_dedicated_toys(
    test: ToyTest, row: Floats, poi_value: float, log_alphas: Floats, stream: int
) -> tuple[float, float]:
    """Return ln p of one row and its error, from a new ensemble; (NaN, ∞) if that fails."""
    row_test = ToyTest(
        test.model.with_data(row), test.side, test.seed, test.null, allow_exact=test.allow_exact
    )
    log_p, log_error = math.nan, math.inf
    with suppress(ConvergenceError):
        ensemble = row_test.build_ensemble(poi_value, stream=stream)
        ensemble = row_test.run_pilot(ensemble, poi_value, _DEDICATED_TOY_COUNTS[0])
        for toy_count in _DEDICATED_TOY_COUNTS:
            ensemble.ensure_toy_count(toy_count)
            try:
                estimate = row_test.estimate_tail(ensemble, poi_value)
                log_p, log_error = estimate.log_p, estimate.log_error
            except ConvergenceError:  # more toys may still include a large downward fluctuation
                log_p, log_error = math.nan, math.inf
            if np.abs(log_p - log_alphas).min() > _DEDICATED_DECISION_SIGMAS * log_error:
                break
    return log_p, log_error
