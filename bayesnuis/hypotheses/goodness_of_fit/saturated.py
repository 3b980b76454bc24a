"""The saturated-model test, for counts and normal values of known width.

The saturated model has a free mean for each value. The statistic is the *deviance*: −2 ln λ of the
best fit against that model. The p-value comes from χ², from an exact sum over a few counts, or
from toys that are each fitted again.
"""

import dataclasses
import math
from functools import partial

import numpy as np

from bayesnuis.errors import NotApplicable
from bayesnuis.hypotheses.goodness_of_fit.discrepancies import (
    compute_deviance,
    has_deviance,
    is_binned,
)
from bayesnuis.hypotheses.goodness_of_fit.problem import GoodnessOfFitProblem
from bayesnuis.hypotheses.goodness_of_fit.result import GoodnessOfFitRow
from bayesnuis.hypotheses.significance.analytic_tests import is_gaussian
from bayesnuis.likelihood.families.standard import PoissonFamily
from bayesnuis.likelihood.simulation import find_unique_rows
from bayesnuis.numerics.arrays import Bools, Floats
from bayesnuis.numerics.special import compute_poisson_z
from bayesnuis.toys.fractional_counts import list_integer_neighbors
from bayesnuis.toys.likely_outcomes import (
    compute_outcome_log_probabilities,
    enumerate_likely_outcomes,
)
from bayesnuis.toys.p_values import PValue, interpolate_p_values
from bayesnuis.toys.statistics import TIE_TOLERANCE
from bayesnuis.toys.tail_estimation import TailSums

_MAX_PARAMETERS_FOR_RANK = 400  # limits the cost; with more, the information is taken as full rank
_RANK_TOLERANCE = 1e-10  # on the eigenvalues of the information, scaled to a unit diagonal
# χ² needs rates of at least this size, and a total bias of at most this many standard deviations.
_MIN_CHI2_RATE = 25
_MAX_CHI2_BIAS = 0.02

# In −2 ln λ. This window holds the ties that a 1% uncertainty splits, and adds at most about 5% to
# a small p-value.
_TIE_WINDOW = 0.1

# Below this p-value, the outcomes that an exact sum omits begin to matter. The result is then a
# bound that includes their probability.
_MIN_EXACT_P = 1e-8
_MAX_OMITTED_PROBABILITY = 1e-10


def run_saturated_test(problem: GoodnessOfFitProblem) -> GoodnessOfFitRow:
    """Test the deviance of the main data and of the measurements of free parameters.

    Raises
    ------
    NotApplicable
        If some main data have no deviance, or there are no degrees of freedom.
    """
    model, likelihood = problem.model, problem.model.likelihood
    best_point = problem.best_point
    if not is_binned(model):
        raise NotApplicable(
            'the saturated test needs counts, or normal data of known σ; use the test "auto"'
        )
    # Test all main data, and each auxiliary value that depends on a free parameter.
    is_testable = likelihood.informative_mask & likelihood.select_columns(has_deviance)
    column_mask = is_testable | ~likelihood.auxiliary_mask
    observed = float(compute_deviance(likelihood, best_point, model.data, column_mask)[0])
    dof = _count_degrees_of_freedom(problem, column_mask)
    if dof <= 0:
        raise NotApplicable(
            "the model has as many free parameters as data, so it fits whatever is observed; "
            f"fix one, as in model.fix({model.poi}=0)"
        )

    # Use the first calculator that applies: χ², an exact sum, and then toys.
    is_automatic = problem.calculator == "auto" and problem.toy_count is None
    chi2_z = -float(compute_poisson_z(dof / 2, observed / 2))  # the χ² CDF is a Poisson tail
    if problem.calculator == "asymptotic" or (
        is_automatic and _is_chi2_accurate(problem, column_mask, dof)
    ):
        return GoodnessOfFitRow("saturated", "asymptotic", observed, dof, PValue(chi2_z))
    if observed == math.inf:
        return GoodnessOfFitRow("saturated", "exact", observed, dof, PValue(math.inf))

    calibration = _DevianceCalibration(problem, column_mask, observed)
    outcomes = enumerate_likely_outcomes(model, best_point[None]) if is_automatic else None
    if outcomes is not None:
        return GoodnessOfFitRow(
            "saturated", "exact", observed, dof, calibration.sum_outcomes(outcomes)
        )
    p_value = calibration.estimate_with_toys()
    if p_value.bound:
        note = f"The χ² approximation, which may be poor here, gives Z = {chi2_z:.1f}."
        p_value = dataclasses.replace(p_value, notes=(*p_value.notes, note))
    return GoodnessOfFitRow("saturated", "toys", observed, dof, p_value)


def _count_degrees_of_freedom(problem: GoodnessOfFitProblem, column_mask: Bools) -> int:
    """Count the tested values, less fixed totals and the parameter combinations that were fitted.

    A parameter on a bound does not count as fitted.
    """
    likelihood, best_point = problem.model.likelihood, problem.best_point
    is_fitted = (best_point > likelihood.lower) & (best_point < likelihood.upper)
    fitted_count = int(is_fitted.sum())
    has_information = all(map(has_deviance, likelihood.observations))
    # Degenerate parameters remove fewer degrees of freedom: the rank of their information.
    if 1 < fitted_count <= _MAX_PARAMETERS_FOR_RANK and has_information:
        information = likelihood.compute_fisher_information(best_point)[0][
            np.ix_(is_fitted, is_fitted)
        ]
        if np.isfinite(information).all():
            diagonal = np.diagonal(information)
            scales = np.sqrt(np.where(diagonal > 0, diagonal, 1.0))
            scaled = information / np.outer(scales, scales)
            fitted_count = int(np.linalg.matrix_rank(scaled, _RANK_TOLERANCE, hermitian=True))
    # Each multinomial vector has one fixed total.
    multinomial_count = sum(
        len(observation.values) // observation.family.categories
        for observation in likelihood.observations
        if hasattr(observation.family, "categories")
    )
    return int(column_mask.sum()) - multinomial_count - fitted_count


def _is_chi2_accurate(problem: GoodnessOfFitProblem, column_mask: Bools, dof: int) -> bool:
    """Return whether the deviance follows χ²: a regular model of normal data and high counts."""
    model, likelihood = problem.model, problem.model.likelihood
    if not all(
        is_gaussian(observation) or isinstance(observation.family, PoissonFamily)
        for observation in likelihood.observations
    ):
        return False
    # A search over several maxima, or a penalty, changes the distribution of the deviance.
    if model.profile.mode_grid or likelihood.penalty.op != "constant":
        return False
    rates = likelihood.evaluate_graph(likelihood.rate_graph, problem.best_point, model.data)[0]
    rates = rates[column_mask[likelihood.poisson_mask]]
    if not (rates >= _MIN_CHI2_RATE).all():
        return False
    bias = (1 / (6 * rates)).sum()  # the mean deviance of a count is 1 + 1/(6 × rate)
    return bool(bias < _MAX_CHI2_BIAS * math.sqrt(2 * dof))


class _DevianceCalibration:
    """The tail probability of the ``observed`` deviance at the best fit, refitting each outcome.

    For non-integer counts it is interpolated between neighboring integer rows of data (see
    `toys.fractional_counts`). ``thresholds`` has their deviances, and ``weights`` their weights.
    """

    def __init__(self, problem: GoodnessOfFitProblem, column_mask: Bools, observed: float) -> None:
        self.problem = problem
        self.model = problem.model
        self.column_mask = column_mask
        self.weights = [1.0]
        self.thresholds = [observed]
        if neighbors := list_integer_neighbors(self.model, all_main=True):
            self.weights = [weight for weight, _ in neighbors]
            rows = np.array([row for _, row in neighbors])
            self.thresholds = self._compute_statistics(rows).tolist()

    def sum_outcomes(self, outcomes: Floats) -> PValue:
        """Compute the p-value as a sum over the likely ``outcomes``."""
        statistics = self._compute_statistics(outcomes)
        log_probabilities = compute_outcome_log_probabilities(
            self.model, self.problem.best_point, outcomes
        )
        p_values = []
        for threshold in self.thresholds:
            tied_statistics = self._restore_ties(outcomes, statistics, threshold)
            sums = TailSums.from_toys(tied_statistics, log_probabilities, threshold)
            p_values.append(sums.compute_exact_p_value())
        p_value = interpolate_p_values(self.weights, p_values)
        if p_value.p < _MIN_EXACT_P:
            log_bound = math.log(p_value.p + _MAX_OMITTED_PROBABILITY)
            return PValue.from_log(log_bound, error=math.nan, bound=True, notes=p_value.notes)
        return p_value

    def estimate_with_toys(self) -> PValue:
        """Estimate the p-value from unweighted toys."""
        rng = np.random.default_rng(self.problem.seed)

        def draw_statistics(threshold: float, toy_count: int) -> Floats:
            toys = self.model.simulate(self.problem.best_point, toy_count, rng)
            return self._restore_ties(toys, self._compute_statistics(toys), threshold)

        p_values = [
            self.problem.estimate_p_value(partial(draw_statistics, threshold), threshold)
            for threshold in self.thresholds
        ]
        return interpolate_p_values(self.weights, p_values)

    def _compute_statistics(self, data: Floats) -> Floats:
        """Compute the deviance of each row at its best fit; NaN where the fit failed."""
        rows, inverse_indices = find_unique_rows(data)
        points, is_converged = self.problem.fit_toys(rows)
        deviances = compute_deviance(self.model.likelihood, points, rows, self.column_mask)
        return np.where(is_converged, deviances, np.nan)[inverse_indices]

    def _restore_ties(self, data: Floats, statistics: Floats, threshold: float) -> Floats:
        """Raise to ``threshold`` the statistics that are just below it by auxiliary data alone.

        Redrawn auxiliary data put half of the outcomes with tied counts below ``threshold``,
        however small the uncertainties are.
        """
        likelihood = self.model.likelihood
        indices = np.flatnonzero((statistics < threshold) & (statistics > threshold - _TIE_WINDOW))
        is_main = ~likelihood.auxiliary_mask
        if not len(indices) or is_main.all() or not likelihood.poisson_mask[is_main].all():
            return statistics
        # A row is a tie if its main data, with the observed auxiliary data, give the threshold.
        rows_with_observed_auxiliary = np.where(is_main, data[indices], self.model.data)
        differences = self._compute_statistics(rows_with_observed_auxiliary) - threshold
        statistics = statistics.copy()
        statistics[indices[np.abs(differences) < TIE_TOLERANCE]] = threshold
        return statistics
