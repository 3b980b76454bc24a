"""The supremum test: the largest p-value of the toy test over several true nuisance parameters.

A *true point* is a parameter point, with the POI at the null, at which a p-value is computed.
*Subsidiary* data are those that the POI does not enter: auxiliary measurements and control regions.
The *purity* of a bin is its ratio of signal to background. A *tie* is an outcome whose statistic
equals the observed one, and which therefore counts towards p.
"""

import dataclasses
import math

import numpy as np
from scipy import special

from bayesnuis.errors import ConvergenceError
from bayesnuis.hypotheses.significance.analytic_tests import run_poisson_test
from bayesnuis.hypotheses.significance.problem import SignificanceProblem
from bayesnuis.hypotheses.significance.proposals import find_proposal_points
from bayesnuis.hypotheses.significance.statistics import build_root_statistic
from bayesnuis.hypotheses.significance.toy_tests import estimate_p_value, run_toy_test
from bayesnuis.methods.upper_limits.marginal_ensemble import MarginalEnsemble
from bayesnuis.models import exact_forms
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.toys.mixture import compute_poisson_rates
from bayesnuis.toys.p_values import PValue
from bayesnuis.toys.subsidiary import find_signal_columns
from bayesnuis.toys.tail_estimation import has_too_few_toys

_NUISANCE_SHIFTS = (-2.0, 2.0)  # standard deviations from the fit under the null
_MAX_FRACTION_TO_BOUND = 0.9  # of the way from that fit, since a rate may be 0 on a bound
_MIN_SQUARED_STEP = 1e-8  # in standard deviations; a shorter step defines no direction
# Of the p-value. It is small because fitted purities can split real ties.
_NEGLIGIBLE_TIE_FRACTION = 1e-4
_PURITY_RESOLUTION = 0.05  # in the logarithm; bins this close count as equally pure
# Changes of √(−2 ln λ) on fixing the nuisance parameters: a gain that ties cannot offset, and a
# loss that shows the fixed values to be wrong.
_MAX_ROOT_GAIN = 0.6
_MAX_ROOT_LOSS = 0.05


def run_supremum_test(problem: SignificanceProblem) -> PValue:
    """Return the largest toy p-value at the fitted nuisance parameters and 2σ to either side.

    For counts it is also at least the p-value for nuisance parameters that are known to equal
    their subsidiary estimates. Redrawn auxiliary data break the ties between equal counts, so an
    uncertainty, however small, would otherwise raise Z.
    """
    if problem.is_impossible:
        return PValue(math.inf)
    p_values = [run_toy_test(problem)] if problem.signed_root <= 0 else _scan_true_points(problem)
    largest = min(p_values, key=lambda p_value: p_value.z)
    if not has_too_few_toys(largest):
        fixed_p_value = _test_with_known_nuisances(problem, largest.log_p)
        if fixed_p_value is not None:
            p_values.append(fixed_p_value)
            if fixed_p_value.z < largest.z and not has_too_few_toys(fixed_p_value):
                largest = fixed_p_value
    return dataclasses.replace(largest, toys=sum(p_value.toys for p_value in p_values))


def _scan_true_points(problem: SignificanceProblem) -> list[PValue]:
    """Estimate the p-values at the fit under the null and at the shifted true points."""
    compute_statistics = build_root_statistic(problem)
    true_points = [problem.null_point, *_find_shifted_true_points(problem)]
    budget_problem = dataclasses.replace(problem, p_value_count=len(true_points))
    p_values: list[PValue] = []
    for true_point in true_points:
        # Only the largest p matters, so drawing can stop once a point is clearly below it.
        max_log_p = max((p_value.log_p for p_value in p_values), default=-math.inf)
        points = find_proposal_points(problem, true_point)
        p_values.append(
            estimate_p_value(budget_problem, compute_statistics, true_point, points, max_log_p)
        )
        if has_too_few_toys(p_values[0]):  # the other points would give only more bounds
            break
    return p_values


def _find_shifted_true_points(problem: SignificanceProblem) -> list[Floats]:
    """Shift the nuisance parameters of the fit under the null by ±2σ.

    The direction is that from this fit to the best fit, along which they can absorb the signal.
    Points at which the data are impossible are omitted.
    """
    model, null_point = problem.model, problem.null_point
    likelihood = model.likelihood
    is_shifted = model.layout.nuisance_mask & ~problem.absent_mask
    step = np.where(is_shifted, problem.best_point - null_point, 0.0)
    # Measure the step in standard deviations: its squared length is stepᵀ (−Hessian) step.
    _, hessians = likelihood.hessian_program.evaluate_with_jacobian(null_point, model.data)
    is_moving = step != 0
    information = -hessians[0][np.ix_(is_moving, is_moving)]
    squared_length = step[is_moving] @ information @ step[is_moving]
    if not _MIN_SQUARED_STEP < squared_length < math.inf:
        return []
    scales = np.array(_NUISANCE_SHIFTS)[:, None] / math.sqrt(squared_length)
    shifts = np.clip(
        scales * step,
        _MAX_FRACTION_TO_BOUND * (likelihood.lower - null_point),
        _MAX_FRACTION_TO_BOUND * (likelihood.upper - null_point),
    )
    points = null_point + np.where(is_shifted, shifts, 0.0)
    return [
        point
        for point in points
        if np.isfinite(likelihood.compute_log_likelihood(point, model.data)[0])
    ]


def _compute_log_tie_probability(problem: SignificanceProblem) -> float:
    """Compute ln P under the null of the observed total in each set of bins of equal purity.

    Those are the outcomes that tie with the data if the nuisance parameters are known. The result
    is 0 unless all data with signal are Poisson counts.
    """
    model, likelihood = problem.model, problem.model.likelihood
    has_signal = find_signal_columns(likelihood)
    if not likelihood.poisson_mask[has_signal].all():
        return 0.0
    signal_point = problem.null_point.copy()
    signal_point[model.layout.poi_index] = problem.poi_one_width_above_null
    points = np.array([problem.null_point, signal_point])
    null_rates, signal_rates = compute_poisson_rates(likelihood, points)[:, has_signal]
    with np.errstate(all="ignore"):
        log_purities = np.log(np.abs(signal_rates / null_rates - 1))
    # Group the bins by purity. The total of each group is a Poisson count.
    _, group_indices = np.unique(np.rint(log_purities / _PURITY_RESOLUTION), return_inverse=True)
    counts = np.bincount(group_indices, model.data[has_signal])
    means = np.bincount(group_indices, null_rates)
    return float((special.xlogy(counts, means) - means - special.gammaln(counts + 1)).sum())


def _test_with_known_nuisances(
    problem: SignificanceProblem, log_p_threshold: float
) -> PValue | None:
    """Compute p with the parameters that subsidiary data constrain fixed at their estimates.

    The estimates are those from the subsidiary data or, if the main data contradict them, the best
    fit. The result is ``None`` unless ties could make ln p exceed ``log_p_threshold``.
    """
    model, likelihood = problem.model, problem.model.likelihood
    if problem.is_search or not likelihood.discrete_mask[find_signal_columns(likelihood)].all():
        return None
    if _compute_log_tie_probability(problem) < log_p_threshold + math.log(_NEGLIGIBLE_TIE_FRACTION):
        return None
    # The ensemble splits off the subsidiary data, and fits the parameters that they constrain.
    ensemble = MarginalEnsemble.build(model, problem.null)
    if ensemble is None:
        return None

    indices = ensemble.density.indices
    for values in (ensemble.density.estimates[0, 0], problem.best_point[indices]):
        # Build the model of the remaining data, with those parameters fixed by equal bounds.
        changes = {
            index: {"lower": value, "upper": value}
            for index, value in zip(indices.tolist(), values.tolist(), strict=True)
        }
        fixed_model = Model.from_likelihood(
            ensemble.split.signal.with_parameter_fields(changes), model.description
        )
        fixed_problem = dataclasses.replace(
            problem,
            model=fixed_model.with_data(ensemble.signal_data[0]),
            p_value_count=len(_NUISANCE_SHIFTS) + 1,
        )
        try:
            if fixed_problem.is_impossible:
                return None
            root_gain = fixed_problem.signed_root - problem.signed_root
        except ConvergenceError:
            continue  # the data exclude these values
        # After a large gain, ties cannot make this p the largest. After a loss, try the next
        # values.
        if root_gain > _MAX_ROOT_GAIN:
            return None
        if root_gain < -_MAX_ROOT_LOSS:
            continue
        if isinstance(fixed_problem.exact_form, exact_forms.KnownBackgroundForm):
            return run_poisson_test(fixed_problem)
        return run_toy_test(fixed_problem, log_p_threshold)
    return None
