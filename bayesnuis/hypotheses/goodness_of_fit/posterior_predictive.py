"""The posterior predictive check (Gelman, Meng and Stern, Statistica Sinica 6 (1996) 733).

For each draw θ from the posterior, one *replicated* row of data is simulated at θ. The p-value is
the fraction of the draws at which that row is at least as far from the model at θ as the observed
data. `data_parts` defines that discrepancy, and the parts of the data.
"""

import dataclasses

import numpy as np

from bayesnuis.errors import ModelError
from bayesnuis.hypotheses.goodness_of_fit.data_parts import DataPartition, compute_fisher_terms
from bayesnuis.hypotheses.goodness_of_fit.problem import (
    MIN_DEFAULT_TOYS,
    SAMPLE_VALUE_BUDGET,
    GoodnessOfFitProblem,
)
from bayesnuis.hypotheses.goodness_of_fit.result import GoodnessOfFitRow
from bayesnuis.likelihood.densities import FLAT
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.toys.tail_estimation import TailSums

_MAX_DEFAULT_DRAWS = 4000
_MAX_DRAWS = 10**6  # they are all stored


def run_posterior_predictive_test(problem: GoodnessOfFitProblem) -> GoodnessOfFitRow:
    """Estimate P(replicated discrepancy ≥ observed), with both at each draw from the posterior.

    The discrepancy is that of the main data: their deviance, their Kolmogorov–Smirnov distance, or
    Fisher's sum over their parts. The row's statistic is the posterior mean of the observed one.
    """
    model = problem.model
    rng = np.random.default_rng(problem.seed)
    partition = DataPartition(model, include_measurements=False)
    # This raises `NotApplicable` for data without a deviance, before any sampling.
    partition.compute_deviance(problem.best_point[None], model.data)

    cost_per_draw = 2 * max(partition.cost_per_toy, 1)  # the observed and the replicated data
    affordable_count = max(SAMPLE_VALUE_BUDGET // cost_per_draw, MIN_DEFAULT_TOYS)
    draw_count = problem.toy_count or min(_MAX_DEFAULT_DRAWS, affordable_count)
    draws = _draw_from_posterior(problem, min(draw_count, _MAX_DRAWS))

    # Compute the discrepancies of the observed and the replicated data at each draw.
    batch_size = problem.compute_batch_size(partition.cost_per_toy)
    observed_batches, replicated_batches = [], []
    for start in range(0, len(draws), batch_size):
        points = draws[start : start + batch_size]
        toys, sample_values = partition.draw_toys(points, len(points), rng)
        observed_batches.append(partition.compute_observed_discrepancies(points, rng))
        replicated_batches.append(partition.compute_discrepancies(points, toys, sample_values, rng))
    observed_by_part = np.concatenate(observed_batches)
    replicated_by_part = np.concatenate(replicated_batches)

    def combine_parts(discrepancies: Floats) -> Floats:
        """Reduce shape (draw_count, part_count) to one discrepancy for each draw."""
        if not partition.samples:
            return discrepancies[:, 0]
        if problem.is_single_sample:
            sample_size = max(len(partition.samples[0].observed_values), 1)
            return np.sqrt(discrepancies[:, 0] / sample_size)  # from n D² to D
        return compute_fisher_terms(discrepancies, replicated_by_part).sum(axis=1)

    observed = combine_parts(observed_by_part)
    replicated = combine_parts(replicated_by_part)
    # The tail is replicated − observed ≥ 0, and every draw has the log-weight 0.
    sums = TailSums.from_toys(replicated - observed, np.zeros(len(draws)), 0.0)
    p_value = sums.estimate_unweighted_p_value()
    note = "A posterior predictive p-value uses the data twice, and is conservative."
    p_value = dataclasses.replace(p_value, notes=(*p_value.notes, note))
    return GoodnessOfFitRow("posterior-predictive", "toys", float(observed.mean()), 0, p_value)


def _draw_from_posterior(problem: GoodnessOfFitProblem, draw_count: int) -> Floats:
    """Draw points, shape (draw_count, parameter_count), from the joint posterior.

    `posterior` needs a free POI. If the POI is fixed, the first free parameter takes that role,
    with its base prior, `Parameter.prior`, as the prior on the POI.
    """
    from bayesnuis.bayes.posterior import posterior

    model, likelihood = problem.model, problem.model.likelihood
    if model.has_free_poi:
        return posterior(model, problem.prior, seed=problem.seed).draws(draw_count)
    if problem.prior is not None:
        raise ModelError("the model has no free parameter of interest, so it takes no prior")
    if not problem.has_free_parameters:
        return np.tile(likelihood.lower, (draw_count, 1))

    order = np.argsort(likelihood.fixed_mask, kind="stable")  # the free parameters first
    new_poi, *other_parameters = (likelihood.parameters[i] for i in order)
    reordered_likelihood = Likelihood(
        [dataclasses.replace(new_poi, prior=FLAT), *other_parameters],
        likelihood.observations,
        penalty=likelihood.penalty,
        prior=likelihood.prior,
        may_be_multimodal=likelihood.may_be_multimodal,
        poi_count=1,  # new_poi alone
    )
    reordered_model = Model.from_likelihood(reordered_likelihood, model.description)
    reordered_model = reordered_model.with_data(model.data)
    draws = posterior(reordered_model, new_poi.prior, seed=problem.seed).draws(draw_count)
    return draws[:, np.argsort(order)]  # restores the original order of the parameters
