"""Likelihood ratio tests of one value of the POI, by exact sums or importance-sampled toys.

`estimate_p_value` computes the tail probability at one true point. The tests differ in their
statistic (see `statistics`) and in the points at which they draw (see `proposals`).
"""

import math

import numpy as np
from scipy import special

from bayesnuis.hypotheses.significance import proposals
from bayesnuis.hypotheses.significance.problem import SignificanceProblem
from bayesnuis.hypotheses.significance.statistics import StatisticFunction, build_root_statistic
from bayesnuis.models import exact_forms
from bayesnuis.numerics.arrays import Floats
from bayesnuis.toys.failed_fits import validate_failed_fraction
from bayesnuis.toys.likely_outcomes import (
    compute_outcome_log_probabilities,
    enumerate_likely_outcomes,
)
from bayesnuis.toys.p_values import PValue
from bayesnuis.toys.proposals import add_interior_points
from bayesnuis.toys.tail_estimation import TailSums, compute_batch_size, estimate_tail_probability

_MEDIAN_TOY_COUNT = 601  # gives the median Z to about 0.05


def _compute_observed_statistic(
    problem: SignificanceProblem, compute_statistics: StatisticFunction
) -> float:
    """Compute the statistic of the data, or the median of toys at ``problem.median_toy_point``."""
    model = problem.model
    if problem.median_toy_point is None:
        return float(compute_statistics(model.data[None])[0])
    # This random stream is independent of the one that draws the toys of the p-value.
    rng = np.random.default_rng([problem.seed, 1])
    toys = model.simulate(problem.median_toy_point, _MEDIAN_TOY_COUNT, rng)
    statistics = compute_statistics(toys)
    fitted = np.sort(statistics[~np.isnan(statistics)])
    failed_count = len(toys) - len(fitted)
    validate_failed_fraction(failed_count / len(toys), failed_count, len(toys))
    return float(fitted[len(fitted) // 2])


def estimate_p_value(
    problem: SignificanceProblem,
    compute_statistics: StatisticFunction,
    true_point: Floats,
    proposal_points: Floats,
    log_p_threshold: float = -math.inf,
) -> PValue:
    """Estimate P(statistic ≥ observed) at ``true_point``, with the estimators of `TailSums`.

    If the data are a few counts and ``problem`` sets no toy count, it is an exact sum over the
    likely outcomes.

    Parameters
    ----------
    problem : SignificanceProblem
    compute_statistics : callable
        Maps rows of data to their statistics, as from `build_root_statistic`.
    true_point : ndarray, shape (parameter_count,)
        The parameters under which the probability is computed, with the POI at the null.
    proposal_points : ndarray, shape (point_count, parameter_count)
        Points whose toys or likely outcomes fill the tail.
    log_p_threshold : float, default -inf
        Stop drawing once ln p is clearly below this.

    Returns
    -------
    PValue
    """
    model = problem.model
    observed = _compute_observed_statistic(problem, compute_statistics)
    # Try the exact sum, over the outcomes that are likely at the true point or at a proposal.
    if problem.toy_count is None:
        points = add_interior_points(model, proposal_points, true_point)
        outcomes = enumerate_likely_outcomes(model, np.vstack([true_point, points]))
        if outcomes is not None:
            statistics = compute_statistics(outcomes)
            log_probabilities = compute_outcome_log_probabilities(model, true_point, outcomes)
            sums = TailSums.from_toys(statistics, log_probabilities, observed)
            p_value = sums.compute_exact_p_value()
            if p_value.z < math.inf:  # otherwise no enumerated outcome is in the tail
                return p_value

    # Otherwise draw toys from the proposals, and weight them back to the true point.
    rng = np.random.default_rng(problem.seed)
    is_weighted = problem.uses_importance_sampling
    if is_weighted:
        proposal_points = proposals.refine_proposal_points(
            problem, compute_statistics, observed, true_point, proposal_points, rng
        )
    else:
        proposal_points = np.empty((0, len(true_point)))
    mixture = proposals.build_proposal_mixture(model, true_point, proposal_points)

    def draw_batch(toy_count: int) -> tuple[Floats, Floats]:
        toys = mixture.draw_toys(toy_count, rng)
        if not is_weighted:
            return compute_statistics(toys), np.zeros(toy_count)
        return compute_statistics(toys), mixture.compute_log_weights(true_point, toys)

    return estimate_tail_probability(
        draw_batch,
        observed,
        toy_count=problem.toy_count,
        max_toy_count=problem.max_toy_count,
        batch_size=compute_batch_size(model.likelihood),
        rtol=problem.rtol,
        max_weight=proposals.MAX_WEIGHT if is_weighted else 1.0,
        log_p_threshold=log_p_threshold,
    )


def run_toy_test(problem: SignificanceProblem, log_p_threshold: float = -math.inf) -> PValue:
    """Run the LHC's test (ATL-PHYS-PUB-2011-11): all data are drawn at the fit under the null.

    Drawing stops once ln p is clearly below ``log_p_threshold``.
    """
    if problem.is_impossible:
        return PValue(math.inf)
    true_point = problem.null_point
    compute_statistics = build_root_statistic(problem)
    points = proposals.find_proposal_points(problem, true_point)
    return estimate_p_value(problem, compute_statistics, true_point, points, log_p_threshold)


def run_feldman_cousins_test(problem: SignificanceProblem) -> PValue:
    """Compute 1 − the level at which the null enters the unified interval (PRD 57 (1998) 3873)."""
    if problem.is_impossible:
        return PValue(math.inf)
    model, form = problem.model, problem.exact_form
    if (
        isinstance(form, exact_forms.KnownSigmaForm)
        and problem.toy_count is None
        and not problem.absent_mask.any()
    ):
        return _compute_unified_gaussian_p_value(problem, form)

    true_point = problem.null_point
    compute_statistics = build_root_statistic(problem, two_sided=True)
    points = proposals.find_proposal_points(problem, true_point)
    if problem.null not in model.bounds:
        # Draw as many toys for the tail on the other side of the null.
        observed = float(compute_statistics(model.data[None])[0])
        opposite_point = proposals.find_point_at_divergence(
            model, true_point, true_point - problem.best_point, observed**2
        )
        points = np.vstack([points, np.tile(opposite_point, (len(points), 1))])
    return estimate_p_value(problem, compute_statistics, true_point, points)


def _compute_unified_gaussian_p_value(
    problem: SignificanceProblem, form: exact_forms.KnownSigmaForm
) -> PValue:
    """Compute the two-sided p-value of one normal value in closed form.

    In standard deviations from the null, let x be the value and x̂ its clip to the POI's bounds.
    Then q = x² − (x − x̂)². On a side whose bound is at distance d, the tail starts at √q if
    q ≤ d², and otherwise at (q/d + d)/2, since q grows only linearly beyond the bound.
    """
    scale = form.coefficient / form.sigma
    x = (problem.model.data[form.column] - form.offset) / form.sigma - problem.null * scale
    lower_distance, upper_distance = (
        abs(bound - problem.null) * scale for bound in problem.model.bounds
    )
    q = x**2 - (x - min(max(x, -lower_distance), upper_distance)) ** 2
    if q == 0:
        return PValue(-math.inf)
    tail_starts = [
        math.sqrt(q) if q <= d**2 else (q / d + d) / 2
        for d in (lower_distance, upper_distance)
        if d > 0
    ]
    return PValue.from_log(float(special.logsumexp(special.log_ndtr(-np.array(tail_starts)))))
