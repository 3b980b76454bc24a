"""Goodness-of-fit tests of samples: Kolmogorov–Smirnov, alone or combined with other data.

A *sample* is a set of continuous values or events. `discrepancies` defines its distance D from the
model, and `data_parts` defines the parts of the data and their discrepancies.
"""

import dataclasses
import math

import numpy as np
from scipy import special

from bayesnuis.errors import NotApplicable
from bayesnuis.hypotheses.goodness_of_fit.data_parts import DataPartition, compute_fisher_terms
from bayesnuis.hypotheses.goodness_of_fit.discrepancies import build_single_sample, is_binned
from bayesnuis.hypotheses.goodness_of_fit.problem import GoodnessOfFitProblem
from bayesnuis.hypotheses.goodness_of_fit.result import GoodnessOfFitRow
from bayesnuis.numerics.arrays import Floats
from bayesnuis.numerics.special import compute_poisson_z
from bayesnuis.toys.p_values import PValue

_MIN_P_VALUE = 1e-300  # a smaller one is near underflow

# The number of reference toys, whose moments define the combined statistic. The default is what
# `estimate_tail_probability` draws before it looks at the error, so none is wasted.
_DEFAULT_REFERENCE_TOYS = 4400
_MIN_REFERENCE_TOYS = 100
_MAX_REFERENCE_TOYS = 100_000  # they are all stored


def _validate_calculator(problem: GoodnessOfFitProblem) -> None:
    """Raise `NotApplicable` if Kolmogorov's distribution is requested for a fitted model."""
    if problem.calculator == "asymptotic" and problem.has_free_parameters:
        raise NotApplicable(
            "Kolmogorov's distribution does not hold when parameters were fitted; use toys"
        )


def run_kolmogorov_smirnov_test(problem: GoodnessOfFitProblem) -> GoodnessOfFitRow:
    """Test the largest gap between the CDF of one sample and that of the fitted model.

    The p-value is exact if nothing is fitted and the CDF has a formula. Otherwise it comes from
    toys, each fitted again.
    """
    best_point = problem.best_point
    sample = build_single_sample(problem.model)
    rng = np.random.default_rng(problem.seed)
    sample_size = len(sample.observed_values)
    scaled_distance = float(
        sample.compute_scaled_distances(best_point[None], sample.observed_values[None], rng)[0]
    )
    distance = scaled_distance / math.sqrt(sample_size)
    _validate_calculator(problem)

    requires_toys = problem.calculator == "toys" or problem.toy_count is not None
    if sample.has_exact_cdf and not problem.has_free_parameters and not requires_toys:
        from scipy import stats

        p = stats.kstwo.sf(distance, sample_size)
        if p > _MIN_P_VALUE:
            p_value = PValue.from_log(math.log(p))
        else:  # the Dvoretzky–Kiefer–Wolfowitz inequality, p ≤ 2 exp(−2 n D²)
            log_bound = math.log(2) - 2 * scaled_distance**2
            p_value = PValue.from_log(log_bound, error=math.nan, bound=True)
        return GoodnessOfFitRow("kolmogorov-smirnov", "exact", distance, 0, p_value)

    def draw_statistics(toy_count: int) -> Floats:
        """Draw toys, and return √n D of each at its own fit; NaN where that fit failed."""
        toys, samples = sample.draw_toys(best_point, toy_count, rng)
        points, is_converged = problem.fit_toys(toys)
        points = np.where(is_converged[:, None], points, best_point)
        return np.where(is_converged, sample.compute_scaled_distances(points, samples, rng), np.nan)

    p_value = problem.estimate_p_value(draw_statistics, scaled_distance, sample.cost_per_toy)
    if not sample.has_exact_cdf:
        note = "The model's CDF is simulated, so the distance itself varies a little with the seed."
        p_value = dataclasses.replace(p_value, notes=(*p_value.notes, note))
    return GoodnessOfFitRow("kolmogorov-smirnov", "toys", distance, 0, p_value)


def run_combined_test(problem: GoodnessOfFitProblem) -> GoodnessOfFitRow:
    """Test Fisher's sum of −2 ln p over the parts of the data.

    One fit correlates the parts, so toys calibrate the sum.
    """
    if is_binned(problem.model):
        raise NotApplicable('these data have no sample to combine; use the test "saturated"')
    _validate_calculator(problem)
    partition, best_point = problem.partition, problem.best_point
    rng = np.random.default_rng(problem.seed)
    observed = partition.compute_observed_discrepancies(best_point[None], rng)
    if problem.calculator == "asymptotic":
        return _combine_independent_parts(partition, observed[0])

    def draw_discrepancies(toy_count: int) -> Floats:
        """Draw and fit toys. The result has shape (toy_count, part_count); NaN for a failed fit."""
        toys, sample_values = partition.draw_toys(best_point, toy_count, rng)
        points, is_converged = problem.fit_toys(toys)
        points = np.where(is_converged[:, None], points, best_point)
        discrepancies = partition.compute_discrepancies(points, toys, sample_values, rng)
        return np.where(is_converged[:, None], discrepancies, np.nan)

    # The statistic depends on the moments of these toys, so they must be many. They are also the
    # first toys of the p-value.
    batch_size = problem.compute_batch_size(partition.cost_per_toy)
    reference_count = _choose_reference_toy_count(problem)
    reference = np.vstack(
        [
            draw_discrepancies(min(batch_size, reference_count - start))
            for start in range(0, reference_count, batch_size)
        ]
    )
    unused = reference

    def draw_statistics(toy_count: int) -> Floats:
        """Return Fisher's sums of the unused reference toys, and then of new toys."""
        nonlocal unused
        rows, unused = unused[:toy_count], unused[toy_count:]
        if len(rows) < toy_count:
            rows = np.vstack([rows, draw_discrepancies(toy_count - len(rows))])
        return compute_fisher_terms(rows, reference).sum(axis=1)

    terms = compute_fisher_terms(observed, reference)[0]
    statistic = float(terms.sum())
    p_value = problem.estimate_p_value(draw_statistics, statistic, partition.cost_per_toy)
    note = f"Of the parts of the data, the fit is worst for {partition.part_names[terms.argmax()]}."
    p_value = dataclasses.replace(p_value, notes=(*p_value.notes, note))
    return GoodnessOfFitRow("combined", "toys", statistic, 0, p_value)


def _choose_reference_toy_count(problem: GoodnessOfFitProblem) -> int:
    """Choose as many toys as the p-value draws in any case, but enough to estimate moments."""
    toy_count = problem.toy_count
    if toy_count is None:
        max_count = problem.compute_max_toy_count(problem.partition.cost_per_toy)
        toy_count = min(max_count, _DEFAULT_REFERENCE_TOYS)
    return min(max(toy_count, _MIN_REFERENCE_TOYS), _MAX_REFERENCE_TOYS)


def _combine_independent_parts(partition: DataPartition, discrepancies: Floats) -> GoodnessOfFitRow:
    """Combine the asymptotic p-values of k parts with nothing fitted: −2 Σ ln p follows χ²(2k)."""
    squared_distances, deviance = discrepancies[:-1], discrepancies[-1]
    sample_p_values = special.kolmogorov(np.sqrt(squared_distances))
    log_p_values = np.log(np.maximum(sample_p_values, _MIN_P_VALUE)).tolist()
    deviance_dof = int(partition.deviance_mask.sum()) + len(partition.event_samples)
    if deviance_dof:
        # The χ² survival function of the deviance, as a Poisson tail, which does not underflow.
        log_p_values.append(special.log_ndtr(compute_poisson_z(deviance_dof / 2, deviance / 2)))
    log_p_sum, part_count = sum(log_p_values), len(log_p_values)
    z = -float(compute_poisson_z(part_count, -log_p_sum))  # the χ² CDF is a Poisson tail
    return GoodnessOfFitRow(
        "combined", "asymptotic", -2 * float(log_p_sum), 2 * part_count, PValue(z)
    )
