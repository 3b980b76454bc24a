"""Scores a batch of toys for a coverage study, at much less than the cost of their posteriors.

`score_toys` selects the method. A few toys each get a full posterior. Many toys share the setup
of a typical toy, in `ToyQuadrature` or `ToyChains`, and only those whose score is close to a
coverage threshold are computed accurately.

A *toy* is a simulated data set, and its *score* determines whether its credible interval contains
the true value; see `scores`. The *typical toy* is the median of toys at the true value. A *tier* is
one level of accuracy, and a *gamma measurement* is a Poisson count that measures one nuisance
parameter.
"""

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from bayesnuis import progress, validation
from bayesnuis.bayes import propriety
from bayesnuis.bayes.batch.scores import CoverageScores, CredibleCoverageQuery
from bayesnuis.bayes.batch.toy_chains import ToyChains
from bayesnuis.bayes.batch.toy_quadrature import TIER_COUNT, ToyQuadrature
from bayesnuis.bayes.closed_forms import build_closed_form
from bayesnuis.bayes.quadrature.applicability import get_unsupported_reason
from bayesnuis.bayes.solver import PosteriorSolver
from bayesnuis.errors import ConvergenceError, ImproperPosterior, ModelError, NotApplicable
from bayesnuis.likelihood.simulation import find_unique_rows
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats, Ints
from bayesnuis.numerics.integrate.axis import CUTOFF_DECADES
from bayesnuis.numerics.integrate.density_curve import DensityCurve

Scorer = Callable[[Floats], CoverageScores]  # takes data of shape (toy_count, column_count)

# Up to these numbers of toys, full posteriors are cheap enough that no batch is set up.
_MAX_UNBATCHED_TOYS = 4
_MAX_UNBATCHED_CLOSED_FORM_TOYS = 100
_MAX_CACHED_POSTERIORS = 1024

_TYPICAL_TOY_SAMPLE_SIZE = 101  # odd, so that the median of a count is an integer
_TYPICAL_TOY_RTOL = 1e-4

# The number of *pilots*: toys that a tier always passes to the next, to measure its error.
_PILOT_COUNTS = (24, 6, 0)
_MAX_RELEVANT_DISTANCE = 2.0  # in log-odds from a threshold; only such toys measure the error
_ERROR_SAFETY_FACTOR = 1.5  # the largest measured change may underestimate the error


def score_toys(
    query: CredibleCoverageQuery, model: Model, data: Floats, rng: np.random.Generator
) -> CoverageScores:
    """Compute the coverage score of each toy.

    Parameters
    ----------
    query : CredibleCoverageQuery
        The prior, the kind of interval, the true value and the levels.
    model : Model
        The model, on which grids and posteriors are cached for later batches.
    data : ndarray, shape (toy_count, column_count)
        The toys.
    rng : numpy.random.Generator
        Seeds the chains, if the model needs NUTS.

    Returns
    -------
    CoverageScores
        A row for each toy. A score is accurate only as far as the decisions at ``query.levels``
        need.
    """
    unique_toys, toy_indices = find_unique_rows(data)
    scores = CoverageScores.allocate_rows(len(unique_toys))
    # A gamma measurement of 0 fixes its parameter, so each pattern of zeros is a separate model.
    zero_patterns = unique_toys[:, propriety.find_gamma_count_columns(model)] == 0
    unique_patterns, _ = find_unique_rows(zero_patterns.astype(float))
    for pattern in unique_patterns:
        rows = np.flatnonzero((zero_patterns == pattern).all(axis=1))
        reduced_model = propriety.fix_zero_count_parameters(model, unique_toys[rows[0]])
        with progress.use_display(None):
            scores.set_rows(rows, _score_unique_toys(query, reduced_model, unique_toys[rows], rng))
    return scores.select_rows(toy_indices)


def _score_unique_toys(
    query: CredibleCoverageQuery, model: Model, data: Floats, rng: np.random.Generator
) -> CoverageScores:
    """Score toys that all have the free parameters of ``model``."""
    score_fully = _build_full_scorer(query, model, rng)
    weight = PosteriorSolver(model, query.engine).resolve_prior(query.prior).weight
    has_closed_form = (
        query.engine in ("auto", "analytic") and build_closed_form(model, weight) is not None
    )
    needs_nuts = query.engine == "nuts" or (
        not has_closed_form and bool(get_unsupported_reason(model, weight))
    )
    max_unbatched = _MAX_UNBATCHED_CLOSED_FORM_TOYS if has_closed_form else _MAX_UNBATCHED_TOYS
    if not needs_nuts and len(data) <= max_unbatched:
        return score_fully(data)

    key = ("toy posteriors", query.true_value, query.engine, _build_prior_key(query.prior))
    try:
        batch = model.get_cached(key, lambda: _build_batch_scorer(query, model, needs_nuts))
    except ConvergenceError, ImproperPosterior:  # the typical toy has no usable posterior
        return score_fully(data)
    if isinstance(batch, ToyQuadrature):
        tiers: list[Scorer] = [
            partial(batch.score_toys, query, tier_index=index) for index in range(TIER_COUNT)
        ]
        return _score_in_tiers(query, data, [*tiers, score_fully])

    # NUTS: each toy that a short chain cannot score gets a full posterior.
    if batch.is_applicable:
        scores = batch.score_toys(query, data, rng)
    else:
        scores = CoverageScores.allocate_rows(len(data))
    is_failed = np.isnan(scores.log_odds).any(axis=1)
    scores.set_rows(is_failed, score_fully(data[is_failed]))
    return scores


class _IdentityKey:
    """A cache key that compares a prior by identity, and keeps it alive so its id is not reused."""

    def __init__(self, prior: object) -> None:
        self.prior = prior

    def __hash__(self) -> int:
        return id(self.prior)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _IdentityKey) and other.prior is self.prior


def _build_prior_key(prior: object) -> object:
    """Return a hashable key for any specification of a prior."""
    return prior if prior is None or isinstance(prior, str) else _IdentityKey(prior)


def _replace_data_with_typical_toy(model: Model, true_value: float) -> Model:
    """Return ``model`` with the median of toys at ``true_value`` as its data, if toys exist."""
    point = model.penalized_profile.compute_nominal_points()[0]
    point[model.layout.poi_index] = true_value
    try:
        toys = model.simulate(point, _TYPICAL_TOY_SAMPLE_SIZE, np.random.default_rng(0))
        # A gamma measurement keeps its observed count, since a median of 0 would fix its parameter.
        is_gamma_count = propriety.find_gamma_count_columns(model)
        return model.with_data(np.where(is_gamma_count, model.data, np.median(toys, axis=0)))
    except ModelError:
        return model


def _build_batch_scorer(
    query: CredibleCoverageQuery, model: Model, needs_nuts: bool
) -> ToyChains | ToyQuadrature:
    """Set up grids or tuning from a typical toy, so that they do not depend on the batch."""
    model = _replace_data_with_typical_toy(model, query.true_value)
    if not needs_nuts:
        solver = PosteriorSolver(model, "quadrature", rtol=_TYPICAL_TOY_RTOL, seed=0)
        prior = solver.resolve_prior(query.prior)
        try:
            return ToyQuadrature(solver, prior, query.true_value)
        except NotApplicable:  # quadrature supports the observed data, but not the typical toy
            if query.engine == "quadrature":
                raise
    solver = PosteriorSolver(model, "nuts", rtol=_TYPICAL_TOY_RTOL, seed=0)
    return ToyChains(solver, solver.resolve_prior(query.prior), query.true_value)


def _build_full_scorer(
    query: CredibleCoverageQuery, model: Model, rng: np.random.Generator
) -> Scorer:
    """Return a scorer that computes each toy's posterior as `posterior` would.

    Deterministic posteriors are cached on ``model``, for other true values.
    """

    def compute_curves(data_bytes: bytes, seed: int) -> list[DensityCurve]:
        solver = PosteriorSolver(
            model.with_data(np.frombuffer(data_bytes)), query.engine, seed=seed
        )
        _, density = solver.solve(solver.resolve_prior(query.prior))
        if density.divergent_mask.any():
            return [density.build_truncated_curve(CUTOFF_DECADES[0]), density.curve]
        return [density.curve]

    key = ("full posteriors", query.engine, _build_prior_key(query.prior))
    get_cached_curves = model.get_cached(
        key, lambda: lru_cache(maxsize=_MAX_CACHED_POSTERIORS)(compute_curves)
    )
    is_stochastic = query.engine == "nuts" or bool(get_unsupported_reason(model))

    def score_fully(data: Floats) -> CoverageScores:
        scores = CoverageScores.allocate_rows(len(data))
        for i, toy in enumerate(data):
            try:
                if is_stochastic:
                    curves = compute_curves(toy.tobytes(), validation.resolve_seed(rng))
                else:
                    curves = get_cached_curves(toy.tobytes(), 0)
                scores.set_rows(slice(i, i + 1), query.score_curves(curves))
            except ImproperPosterior:
                scores.log_odds[i] = 0.0
                scores.has_no_posterior[i] = True
            except ConvergenceError, ModelError:
                pass  # the score stays NaN, which marks a failure
        return scores

    return score_fully


def _select_pilot_rows(rows: Ints, distances: Floats, tier_index: int) -> Ints:
    """Return the toys that measure a tier's error: those nearest to a threshold.

    The first tier adds toys that are spread evenly over the relevant distances.
    """
    pilot_count = _PILOT_COUNTS[tier_index]
    sorted_rows = rows[np.argsort(distances[rows], kind="stable")]
    nearest_rows = sorted_rows[:pilot_count]
    if tier_index > 0:
        return nearest_rows
    relevant_rows = sorted_rows[distances[sorted_rows] < _MAX_RELEVANT_DISTANCE]
    stride = max(len(relevant_rows) // pilot_count, 1)
    return np.concatenate([nearest_rows, relevant_rows[::stride]])


def _score_in_tiers(
    query: CredibleCoverageQuery, data: Floats, tiers: list[Scorer]
) -> CoverageScores:
    """Score all toys with the first tier, and with the next while a decision is within its error.

    A tier's error is measured as the largest change that the next tier makes near a threshold.
    The last tier computes full posteriors.
    """
    scores = tiers[0](data)
    toy_tiers = np.zeros(len(data), dtype=int)  # the tier of each toy's current score
    max_changes = np.zeros(len(tiers) - 1)  # the measured error of each tier but the last
    is_first_pass = True
    # Rescoring can raise a measured error, which selects more toys, so repeat until none is left.
    while True:
        has_rescored = False
        for tier_index, next_scorer in enumerate(tiers[1:]):
            distances = query.compute_threshold_distances(scores.log_odds)
            # The last batched tier has no pilots, and gets at least a tenth of the previous error.
            errors = np.append(max_changes[:-1], max(max_changes[-1], max_changes[-2] / 10))
            tier_rows = np.flatnonzero(toy_tiers == tier_index)
            error_bound = _ERROR_SAFETY_FACTOR * errors[tier_index:].sum()
            rows = tier_rows[distances[tier_rows] <= error_bound]
            if is_first_pass and _PILOT_COUNTS[tier_index]:
                rows = np.union1d(rows, _select_pilot_rows(tier_rows, distances, tier_index))
            if not len(rows):
                continue

            # Rescore these toys, and update the error of the tier from the changes.
            refined = next_scorer(data[rows])
            refined_distances = query.compute_threshold_distances(refined.log_odds)
            is_relevant = np.minimum(distances[rows], refined_distances) < _MAX_RELEVANT_DISTANCE
            if next_scorer is tiers[-1]:  # its cutoffs differ for each toy, which is not an error
                is_relevant &= (
                    refined.log_odds[:, 0] == refined.log_odds[:, 1]
                ) & ~refined.has_no_posterior
            changes = np.abs(refined.log_odds - scores.log_odds[rows])[is_relevant]
            max_change = np.nan_to_num(changes).max(initial=0.0)
            max_changes[tier_index] = max(max_changes[tier_index], max_change)
            scores.set_rows(rows, refined)
            toy_tiers[rows] = tier_index + 1
            has_rescored = True
        if not has_rescored:
            return scores
        is_first_pass = False
