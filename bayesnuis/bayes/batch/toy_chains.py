"""Scores toys with one short NUTS chain each.

All chains reuse the compiled density and the whitening of a typical toy. A chain is extended only
while its Monte Carlo error could change whether the toy's interval covers.

A *toy* is a simulated data set, and its *score* determines whether its credible interval contains
the true value; see `scores`. The *typical toy* is the median of toys at the true value, and the
*whitening* is the change of variables that was tuned for it.
"""

import numpy as np

from bayesnuis.bayes.batch.scores import CoverageScores, CredibleCoverageQuery
from bayesnuis.bayes.mcmc.chains import run_nuts
from bayesnuis.bayes.mcmc.conditionals import build_cell_edges
from bayesnuis.bayes.mcmc.sampling import BLOCK_SIZE, TARGET_ACCEPTANCE_RATES
from bayesnuis.bayes.solver import PosteriorSolver
from bayesnuis.errors import ConvergenceError
from bayesnuis.numerics.arrays import Floats
from bayesnuis.priors.prior import ResolvedPrior

_INITIAL_DRAW_COUNT = 4 * BLOCK_SIZE
_MAX_DRAW_COUNT = 128 * BLOCK_SIZE
_TUNING_DRAW_COUNT = 50  # few, since the whitening is already known
_START_CANDIDATE_COUNT = 32  # draws of the typical toy, of which each chain starts at the best
_MAX_DIVERGENT_FRACTION = 0.05  # above it, the run is repeated with a smaller step size
_MAX_EXTRAPOLATED_FRACTION = 1e-6  # of the typical posterior, in tails that chains do not enter

_JACKKNIFE_GROUP_COUNT = 10
# A chain stops when its score is this many errors from every threshold. The number is large
# because the errors have only 9 degrees of freedom.
_DECISION_SIGMAS = 3.5
# In log-odds. A score far in a tail has a large error, but its side of the threshold is certain.
_DECISIVE_DISTANCE = 6.0


class ToyChains:
    """Scores toys of a model that needs NUTS.

    Parameters
    ----------
    solver : PosteriorSolver
        Its model's data are the typical toy.
    prior : ResolvedPrior
        The prior of the POI.
    true_value : float
        The true value of the POI.

    Attributes
    ----------
    is_applicable : bool
        False if the posterior has several modes or mass in a far tail, which need a full run.
    """

    def __init__(self, solver: PosteriorSolver, prior: ResolvedPrior, true_value: float) -> None:
        typical = solver.solve_by_sampling(prior)
        self._sample = typical.sample
        self._prior = prior
        self._is_divergent = typical.divergent_mask
        axis, sampler = typical.axis, typical.sample.sampler
        profile = solver.original_model.penalized_profile
        # A maximum that is negligible in the typical toy may be the highest in another.
        has_second_maximum = profile.is_nonlinear and len(profile.modes.value) > 1
        self.is_applicable = (
            typical.extrapolated_fraction < _MAX_EXTRAPOLATED_FRACTION
            and len(sampler.poi_modes) == 1
            and not has_second_maximum
        )
        true_t = axis.to_t(np.array([true_value]))
        self._edges = build_cell_edges(axis, sampler.poi_draws, sampler.poi_modes, true_t)
        stride = sampler.draw_count // _START_CANDIDATE_COUNT
        self._start_candidates = sampler.flat_draws[::stride]

    def score_toys(
        self, query: CredibleCoverageQuery, data: Floats, rng: np.random.Generator
    ) -> CoverageScores:
        """Score each toy with a separate chain.

        Parameters
        ----------
        query : CredibleCoverageQuery
            The kind of interval, the true value and the levels.
        data : ndarray, shape (toy_count, column_count)
            The toys.
        rng : numpy.random.Generator
            Spawns one generator for each toy.

        Returns
        -------
        CoverageScores
            A row for each toy. Its score is NaN if the chain failed.
        """
        scores = CoverageScores.allocate_rows(len(data))
        for i, (toy, toy_rng) in enumerate(zip(data, rng.spawn(len(data)), strict=True)):
            try:
                scores.set_rows(slice(i, i + 1), self._score_toy(query, toy, toy_rng))
            except ConvergenceError:  # the caller retries toys whose score is NaN
                continue
        return scores

    def _score_toy(
        self, query: CredibleCoverageQuery, data: Floats, rng: np.random.Generator
    ) -> CoverageScores:
        """Double one toy's chain until its score is decisive."""
        sample, edges = self._sample, self._edges
        target, whitening = sample.target, sample.sampler.whitening
        density = target.build_log_density(data, whitening, sample.sampling_prior)
        best_index = target.compute_log_densities(
            self._start_candidates, data, sample.sampling_prior
        ).argmax()
        start = whitening.whiten_points(self._start_candidates[best_index : best_index + 1])
        target_accept = sample.sampler.target_accept

        # At each cell center, the ratio of the requested prior to the one under which the chain
        # runs.
        t = (edges[1:] + edges[:-1]) / 2
        log_prior = self._prior.log_density(sample.axis.to_x(t), data[None])[0]
        log_prior_ratios = log_prior - sample.compute_log_sampling_prior(t)
        prior_ratios = np.exp(log_prior_ratios - log_prior_ratios.max())

        probabilities = np.empty((0, len(t)))  # of each cell, given each draw
        while True:
            chain = run_nuts(
                density,
                start,
                draws=max(_INITIAL_DRAW_COUNT, len(probabilities)),
                tune=_TUNING_DRAW_COUNT,
                target_accept=target_accept,
                seed=int(rng.integers(2**63)),
            )
            start = chain.draws[:, -1]
            if chain.diverging.mean() > _MAX_DIVERGENT_FRACTION:
                if target_accept == TARGET_ACCEPTANCE_RATES[-1]:
                    return CoverageScores.allocate_rows(1)
                rate_index = TARGET_ACCEPTANCE_RATES.index(target_accept)
                target_accept = TARGET_ACCEPTANCE_RATES[rate_index + 1]
                continue
            # Add the new draws, and stop once the score is far enough from every threshold.
            points = target.convert_to_natural(whitening.unwhiten_points(chain.draws[0]))
            batches = sample.compute_cell_probabilities(points, self._prior.weight, data, edges)
            probabilities = np.vstack([probabilities, *batches])
            scores, error = self._score_with_jackknife(query, probabilities, prior_ratios)
            distance = query.compute_threshold_distances(scores.log_odds)[0]
            is_undecided = distance < min(_DECISION_SIGMAS * error, _DECISIVE_DISTANCE)
            if not is_undecided or len(probabilities) >= _MAX_DRAW_COUNT:
                return scores

    def _score_with_jackknife(
        self, query: CredibleCoverageQuery, probabilities: Floats, prior_ratios: Floats
    ) -> tuple[CoverageScores, float]:
        """Return the score of one toy's draws, and its Monte Carlo error."""
        groups = probabilities.reshape(_JACKKNIFE_GROUP_COUNT, -1, len(prior_ratios))
        group_masses = groups.sum(axis=1) * prior_ratios
        total_masses = group_masses.sum(axis=0)
        # Row 0 uses all draws, and each later row omits one group.
        masses = np.vstack([total_masses, np.maximum(total_masses - group_masses, 0)])
        is_divergent = np.tile(self._is_divergent, (len(masses), 1))
        scores = query.score_cells(self._sample.axis, self._edges, masses, is_divergent)
        error = np.sqrt(_JACKKNIFE_GROUP_COUNT - 1) * scores.log_odds[1:].std(axis=0).max()
        return scores.select_rows([0]), error
