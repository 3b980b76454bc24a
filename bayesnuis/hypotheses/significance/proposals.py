"""Choose the proposal points at which the toys of a significance test are drawn.

Most toys are drawn where the observed data are typical, and are weighted back to the null. A
quarter are drawn at the null itself, so that no weight exceeds 4 (Hesterberg, Technometrics 37
(1995) 185). The cost then grows only as Z, where unweighted toys need 1/p.

`find_proposal_points` gives a first choice from Asimov data, `refine_proposal_points` improves it
with pilot toys, and `build_proposal_mixture` makes the distribution to draw from. Interior points
and the cross-entropy step come from `toys.proposals`.

The *true point* is the point at which the p-value is computed, and a *root* is the signed
√(−2 ln λ) of `statistics`. A *divergence* is twice the Kullback–Leibler divergence between the data
distributions at two points: about the typical −2 ln λ between them, for toys drawn at the first.
An *interior point* is a copy of a proposal point that is moved so that its counts with a rate
near 0 can occur.
"""

import contextlib
import math

import numpy as np

from bayesnuis.errors import NotApplicable
from bayesnuis.hypotheses.significance.analytic_tests import is_gaussian
from bayesnuis.hypotheses.significance.problem import SignificanceProblem
from bayesnuis.hypotheses.significance.search import build_search_grid
from bayesnuis.hypotheses.significance.statistics import StatisticFunction, build_root_statistic
from bayesnuis.likelihood.simulation import can_simulate
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.toys.mixture import ProposalMixture, compute_data_log_density, compute_poisson_rates
from bayesnuis.toys.proposals import (
    add_interior_points,
    clip_nuisance_parameters,
    find_cross_entropy_point,
)
from bayesnuis.toys.statistics import compute_tie_threshold

MAX_WEIGHT = 4.0  # the reciprocal of the fraction of toys that is drawn at the true point

_STEP_SCALES = np.geomspace(1 / 64, 64, 37)  # the multiples of a step that are tried
_DIVERGENCE_TOY_COUNT = 16  # their mean replaces Asimov data for a model that has none
_MIN_SEARCH_POINTS = 48

# Thresholds on the signed root, in standard deviations.
_MIN_SIGNAL_ROOT = 0.5  # a smaller excess gives no usable direction or scale
_MIN_RARE_ROOT = 2.0  # a smaller root is common among unweighted toys
_MIN_CURVED_PATH_ROOT = 3.0  # below it, toys at the null sample the tail whatever the proposal
_MAX_ASIMOV_ROOT_MISMATCH = 1.0
_MAX_MEDIAN_ROOT_MISMATCH = 0.75

_MAX_UNBIASED_NUISANCES = 8  # more nuisance parameters bias and scatter the statistic
_RESCALING_TOY_COUNT = 32
_MIN_CORRELATION_TOYS = 8
_MIN_EXPLAINED_VARIANCE = 0.5
# A cross-entropy pilot has a tenth of the toys, and is skipped if that is below the minimum.
_MIN_PILOT_TOYS = 200
_MAX_PILOT_TOYS = 2000
_MAX_PILOT_ROUNDS = 5


def _compute_divergences(model: Model, points: Floats, origin: Floats) -> Floats:
    """Compute twice the Kullback–Leibler divergence of each of ``points`` from ``origin``.

    Counts that cannot occur at ``origin`` are conditioned to be 0, as they are in the toys.
    """
    likelihood = model.likelihood
    zero_count_mask = compute_poisson_rates(likelihood, origin)[0] == 0

    def compute_twice_log_ratios(true_points: Floats, data: Floats) -> Floats:
        data = np.where(zero_count_mask, 0.0, data)
        # Conditioning a count on 0 divides the density by exp(−rate).
        omitted_rates = compute_poisson_rates(likelihood, true_points)[:, zero_count_mask].sum(
            axis=1
        )
        with np.errstate(invalid="ignore"):
            log_densities = compute_data_log_density(likelihood, true_points, data) + omitted_rates
            return 2 * (log_densities - compute_data_log_density(likelihood, origin, data))

    with contextlib.suppress(NotApplicable):
        return compute_twice_log_ratios(points, likelihood.compute_asimov_data(points))
    divergences = np.full(len(points), np.nan)  # there are no Asimov data, so average over toys
    for i in np.flatnonzero(np.isfinite(likelihood.compute_log_likelihood(points, model.data))):
        toys = model.simulate(points[i], _DIVERGENCE_TOY_COUNT, np.random.default_rng(0))
        divergences[i] = compute_twice_log_ratios(points[i], toys).mean()
    return divergences


def find_point_at_divergence(
    model: Model, origin: Floats, step: Floats, target_divergence: float
) -> Floats:
    """Find the point along ``step`` whose divergence from ``origin`` is about the target.

    The divergence is twice the Kullback–Leibler divergence. Nuisance parameters are clipped to
    their bounds. The result is ``origin`` if even the shortest step has no finite divergence.

    Parameters
    ----------
    model : Model
    origin : ndarray, shape (parameter_count,)
    step : ndarray, shape (parameter_count,)
        The direction. Multiples of it from 1/64 to 64 are tried.
    target_divergence : float
        The square of the Z that toys drawn at the result should typically have.

    Returns
    -------
    ndarray, shape (parameter_count,)
    """
    points = clip_nuisance_parameters(model.likelihood, origin + _STEP_SCALES[:, None] * step)
    divergences = _compute_divergences(model, points, origin)
    # Keep the steps before the first one whose divergence is not finite.
    is_valid = np.logical_and.accumulate(np.isfinite(divergences))
    if not is_valid.any():
        return origin
    # The root is about linear in the step. Make it monotone, and invert it to a fractional index.
    roots = np.sqrt(np.maximum.accumulate(np.maximum(divergences[is_valid], 0.0)))
    position = np.interp(math.sqrt(target_divergence), roots, np.arange(len(roots)))
    below, above = points[int(position)], points[math.ceil(position)]
    return below + position % 1 * (above - below)


def _compute_best_fit_divergence(problem: SignificanceProblem) -> float:
    """Compute the best fit's divergence from the null: −2 ln λ, if the estimates are sufficient."""
    divergences = _compute_divergences(problem.model, problem.best_point[None], problem.null_point)
    divergence = float(divergences[0])
    return max(divergence, 0.0) if math.isfinite(divergence) else problem.signed_root**2


def find_proposal_points(problem: SignificanceProblem, true_point: Floats) -> Floats:
    """Find the points at which data as extreme as those observed are typical.

    Parameters
    ----------
    problem : SignificanceProblem
    true_point : ndarray, shape (parameter_count,)
        ``problem.null_point`` itself, or another point with the null's POI value.

    Returns
    -------
    ndarray, shape (point_count, parameter_count)
        One point or, for a search, one for each position of the signal.
    """
    if problem.is_search:
        return _find_search_points(problem, true_point)
    model = problem.model
    is_null_fit = true_point is problem.null_point
    step = problem.best_point - problem.null_point
    if not is_null_fit:
        # Take the same step in standard deviations, which differ from point to point.
        with contextlib.suppress(NotApplicable), np.errstate(all="ignore"):
            null_information, true_information = model.likelihood.compute_fisher_information(
                np.array([problem.null_point, true_point])
            )
            ratios = np.sqrt(np.diagonal(null_information) / np.diagonal(true_information))
            step = step * np.where((ratios > 0) & (ratios < np.inf), ratios, 1.0)
    point = find_point_at_divergence(model, true_point, step, _compute_best_fit_divergence(problem))
    if not is_null_fit and _misses_tail(problem, point):
        point = problem.best_point
    return point[None]


def _find_search_points(problem: SignificanceProblem, true_point: Floats) -> Floats:
    """Find a signal at each position in the search range, as significant as the one observed."""
    model = problem.model
    step = np.where(problem.searched_mask, 0.0, problem.best_point - problem.null_point)
    if not problem.signed_root > _MIN_SIGNAL_ROOT:
        step[model.layout.poi_index] = model.profile.width
    divergence = max(_compute_best_fit_divergence(problem), 1.0)
    origins = build_search_grid(model, true_point, problem.searched_mask, _MIN_SEARCH_POINTS)
    return np.array(
        [find_point_at_divergence(model, origin, step, divergence) for origin in origins]
    )


def _misses_tail(problem: SignificanceProblem, point: Floats) -> bool:
    """Return whether the Asimov data of ``point`` and of the best fit differ much in significance.

    Far from the null, the path from a true point to the tail is curved. A straight step can miss
    the tail by many standard deviations, so that no toy would fall in it.
    """
    if not problem.signed_root > _MIN_CURVED_PATH_ROOT:
        return False
    with contextlib.suppress(NotApplicable):
        data = problem.model.likelihood.compute_asimov_data(np.array([point, problem.best_point]))
        root, best_fit_root = build_root_statistic(problem)(data)
        return not abs(root - best_fit_root) < _MAX_ASIMOV_ROOT_MISMATCH
    return False


def build_proposal_mixture(
    model: Model,
    true_point: Floats,
    proposal_points: Floats,
    true_point_fraction: float = 1 / MAX_WEIGHT,
) -> ProposalMixture:
    """Build the mixture of ``true_point`` and, in equal parts, the ``proposal_points``.

    Counts that cannot occur at ``true_point`` are conditioned to be 0. With no proposal points,
    every toy is drawn at ``true_point``.

    Parameters
    ----------
    model : Model
    true_point : ndarray, shape (parameter_count,)
    proposal_points : ndarray, shape (point_count, parameter_count)
        Points that cannot be simulated are dropped.
    true_point_fraction : float, default 0.25
        The fraction of the toys that is drawn at ``true_point``.

    Returns
    -------
    ProposalMixture
        Its first component is ``true_point``.
    """
    likelihood = model.likelihood
    if len(proposal_points):  # a point that was clipped to the bounds may have a negative rate
        proposal_points = proposal_points[can_simulate(likelihood, proposal_points)]
    proposal_weights = [(1 - true_point_fraction) / len(proposal_points) for _ in proposal_points]
    weights = np.append(true_point_fraction, proposal_weights)
    zero_count_mask = compute_poisson_rates(likelihood, true_point)[0] == 0
    return ProposalMixture(
        likelihood,
        model.data,
        np.vstack([true_point, proposal_points]),
        weights / weights.sum(),
        zero_count_mask=zero_count_mask if zero_count_mask.any() else None,
    )


def refine_proposal_points(
    problem: SignificanceProblem,
    compute_statistics: StatisticFunction,
    observed: float,
    true_point: Floats,
    proposal_points: Floats,
    rng: np.random.Generator,
) -> Floats:
    """Improve ``proposal_points`` with pilot toys, which do not enter the result.

    Many nuisance parameters bias the statistic, and the extreme toys may lie elsewhere than the
    Asimov data suggest. The steps are:

    1. Rescale the proposal so that the median root of its toys matches ``observed``.
    2. Add its interior point, if it needs one.
    3. Repeatedly add the best fit to the weighted mean of the pilot toys in the tail (the
       cross-entropy method), until `find_cross_entropy_point` returns no new point.

    Several points, or one for a small ``observed`` root, get only step 2.

    Parameters
    ----------
    problem : SignificanceProblem
    compute_statistics : callable
        Maps rows of data to their roots.
    observed : float
        The root at which the tail starts.
    true_point : ndarray, shape (parameter_count,)
    proposal_points : ndarray, shape (initial_count, parameter_count)
        The result of `find_proposal_points`.
    rng : numpy.random.Generator

    Returns
    -------
    ndarray, shape (point_count, parameter_count)
    """
    model = problem.model
    has_many_nuisances = len(model.nuisances) > _MAX_UNBIASED_NUISANCES
    min_root = _MIN_SIGNAL_ROOT if has_many_nuisances else _MIN_RARE_ROOT
    if not (len(proposal_points) == 1 and observed > min_root):
        return add_interior_points(model, proposal_points, true_point)

    points = _rescale_proposal(
        model, compute_statistics, observed, true_point, proposal_points, rng
    )
    points = add_interior_points(model, points, true_point)

    pilot_size = min((problem.toy_count or problem.max_toy_count) // 10, _MAX_PILOT_TOYS)
    can_fit_mean_data = all(
        observation.family.is_discrete or is_gaussian(observation)
        for observation in model.likelihood.observations
    )
    if not (can_fit_mean_data and pilot_size >= _MIN_PILOT_TOYS and observed > _MIN_RARE_ROOT):
        return points
    threshold = compute_tie_threshold(observed, shrink_near_zero=False)
    for _ in range(_MAX_PILOT_ROUNDS):
        mixture = build_proposal_mixture(model, true_point, points, true_point_fraction=0.0)
        toys = mixture.draw_toys(pilot_size, rng)
        extreme_toys = toys[compute_statistics(toys) >= threshold]  # excludes NaN, a failed fit
        if not len(extreme_toys):
            break
        new_point = find_cross_entropy_point(
            model,
            extreme_toys,
            mixture.compute_log_weights(true_point, extreme_toys),
            points[-1],
            # The best proposal gives an effective sample size of pilot_size / (1.25 Z).
            min_effective_count=pilot_size / (4 * observed),
            zero_count_mask=mixture.zero_count_mask,
        )
        if new_point is None:
            break
        points = np.vstack([points, new_point])
    return points


def _rescale_proposal(
    model: Model,
    compute_statistics: StatisticFunction,
    observed: float,
    true_point: Floats,
    points: Floats,
    rng: np.random.Generator,
) -> Floats:
    """Move the one row of ``points`` so that the median root of its toys matches ``observed``."""
    mixture = build_proposal_mixture(model, true_point, points, true_point_fraction=0.0)
    toys = mixture.draw_toys(_RESCALING_TOY_COUNT, rng)
    roots = compute_statistics(toys)
    valid_roots = roots[~np.isnan(roots)]
    median_root = float(np.median(valid_roots)) if len(valid_roots) else 0.0

    scale = 1.0
    if median_root > _MIN_SIGNAL_ROOT:
        if len(model.nuisances) > _MAX_UNBIASED_NUISANCES:
            # Many nuisance parameters scatter the root, so a smaller shift reaches the tail.
            log_weights = mixture.compute_log_weights(true_point, toys)
            scale = observed / median_root * _compute_explained_variance(roots, log_weights)
        elif abs(median_root - observed) > _MAX_MEDIAN_ROOT_MISMATCH:
            scale = observed / median_root
    if scale == 1:
        return points
    target_divergence = _compute_divergences(model, points, true_point)[0] * scale**2
    step = points[0] - true_point
    return find_point_at_divergence(model, true_point, step, target_divergence)[None]


def _compute_explained_variance(roots: Floats, log_weights: Floats) -> float:
    """Compute the squared correlation of ``roots`` with ``log_weights``, but at least 1/2.

    It is the fraction of the variance of ``roots`` that lies along the proposal's direction, and
    is taken as 1 if the toys are too few to estimate it.
    """
    is_finite = np.isfinite(roots + log_weights)
    roots, log_weights = roots[is_finite], log_weights[is_finite]
    if len(roots) < _MIN_CORRELATION_TOYS or not (np.ptp(roots) and np.ptp(log_weights)):
        return 1.0
    return max(float(np.corrcoef(roots, log_weights)[0, 1]) ** 2, _MIN_EXPLAINED_VARIANCE)
