"""The evidence, which is the likelihood integrated over all free parameters, and Bayes factors.

Quadrature gives these integrals directly. With NUTS they come from bridge sampling or, for a
Bayes factor against a fixed value of the POI, from the Savage-Dickey density ratio. In the
formulas, mu is the POI, π its prior, and θ the nuisance parameters, whose base priors are implied.

A *base prior* is the prior of θ before its auxiliary measurement. Other terms are defined in
`bayesnuis.bayes`.
"""

import dataclasses
import math
from contextlib import suppress
from typing import Any

import numpy as np

from bayesnuis.bayes.density.integrand import Integrand
from bayesnuis.bayes.mcmc.reweighting import ReweightedPosterior
from bayesnuis.bayes.mcmc.sampling import NutsSampler
from bayesnuis.bayes.mcmc.target import TargetDensity
from bayesnuis.bayes.mcmc.whitening import Whitening
from bayesnuis.bayes.quadrature.applicability import find_likelihood_peak, get_unsupported_reason
from bayesnuis.bayes.solver import PosteriorSolver
from bayesnuis.errors import ConvergenceError, ImproperPosterior, ModelError
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.numerics.integrate.axis import AxisTransform
from bayesnuis.numerics.integrate.tabulation import DensityTabulation, LogDensitySource
from bayesnuis.priors.prior import ResolvedPrior

LogEstimate = tuple[float, float]  # a natural logarithm and its absolute error

# Errors of a log evidence from draws: the target, and the value at which it is refused.
_TARGET_SAMPLING_ERROR = 0.02
_MAX_SAMPLING_ERROR = 0.5
_MAX_BRIDGE_DRAW_COUNT = 40_000
_MAX_BRIDGE_ITERATIONS = 200
_BRIDGE_TOLERANCE = 1e-8  # of the fixed-point iteration; far below the sampling error
_BRIDGE_BATCH_COUNT = 32  # batch means account for the autocorrelation of the draws
_FIXED_POI_STREAM = 2**31  # a random stream that no sample of the solver uses

# Relative tolerances of quadrature.
_PRIOR_TOLERANCE = 1e-10
_FIXED_POI_TOLERANCE = 1e-7
_INTERPOLATION_TOLERANCE = 5e-7
_PRIOR_GRID_TOLERANCE = 1e-6

# Limits on reusing the flat prior's posterior: the relative error of its interpolation, and for
# draws the relative error of the mean prior and the mass beyond the chains' range.
_MAX_INTERPOLATION_ERROR = 1e-5
_MAX_REWEIGHTING_ERROR = 0.3
_MAX_EXTRAPOLATED_FRACTION = 1e-3
_MIN_NODE_MASS = 1e-14  # a node with less of the prior's mass is skipped


def compute_log_evidence(
    model: Model, prior: Any = None, *, seed: int | None = None
) -> LogEstimate:
    """Compute ln ∫ L π dmu dθ, or ln ∫ L dθ if the POI is fixed.

    Base priors are not normalized, so compare only models that share them.

    Parameters
    ----------
    model : Model
        The model and its data.
    prior : optional
        A proper prior of the POI, in any form that `posterior` accepts. Unused for a fixed POI.
    seed : int, optional
        The seed of the sampler, if one is needed.

    Returns
    -------
    log_evidence, error : float
        The logarithm and its absolute error.
    """
    solver = PosteriorSolver(model, seed=seed)
    log_constant = float(model.likelihood.compute_log_constant(model.data)[0])
    if model.likelihood.fixed_mask[model.layout.poi_index]:
        log_integral, error = _integrate_at_poi(solver, model.bounds[0])
        return log_integral + log_constant, error
    resolved_prior = solver.resolve_prior(prior)
    log_integral, error = _integrate_over_prior(solver, resolved_prior)
    return log_integral - compute_log_normalization(resolved_prior, model) + log_constant, error


def compute_log_normalization(prior: ResolvedPrior, model: Model) -> float:
    """Compute ln ∫ π dmu over the support of ``prior``.

    Raises
    ------
    ModelError
        If the prior is improper or depends on the nuisance parameters.
    """
    tabulation = None if prior.weight else _tabulate_prior(prior, model)
    if tabulation is None or tabulation.divergent_mask.any():
        raise ModelError(
            f"the prior {prior.label} is improper or has no fixed normalisation, and a Bayes "
            "factor would be proportional to that arbitrary constant. Give a proper density, such "
            "as scipy.stats.uniform(0, 20) or Power(0, high=20)"
        )
    return tabulation.log_mass


def _build_prior_source(prior: ResolvedPrior, model: Model) -> LogDensitySource:
    """Return the log-density of ``prior`` in the form that `DensityTabulation` takes."""

    def compute_log_prior(poi_values: Floats, _: Floats) -> tuple[Floats, Floats]:
        return prior.log_density(poi_values, model.data[None])[0], np.zeros(len(poi_values))

    return compute_log_prior


def _tabulate_prior(prior: ResolvedPrior, model: Model) -> DensityTabulation:
    """Tabulate ``prior`` on an axis that is scaled to its breakpoints and bounds."""
    low, high = prior.support
    positions = [x for x in (*prior.breakpoints, low, high) if math.isfinite(x)] or [0.0]
    center = float(np.median(prior.breakpoints)) if prior.breakpoints else positions[0]
    width = float(np.subtract(*np.quantile(positions, [0.75, 0.25]))) or abs(center) or 1.0
    axis = AxisTransform(low, high, min(max(center, low), high), width)
    source = _build_prior_source(prior, model)
    return DensityTabulation(source, axis, prior.breakpoints, tolerance=_PRIOR_TOLERANCE, degree=24)


def uses_quadrature(solver: PosteriorSolver) -> bool:
    """Return whether evidences from ``solver`` are computed by quadrature, and not by NUTS."""
    return solver.engine != "nuts" and not get_unsupported_reason(solver.model)


def _integrate_over_prior(solver: PosteriorSolver, prior: ResolvedPrior) -> LogEstimate:
    """Return ln ∫ L π dmu dθ, without the likelihood's constant or a normalization of π."""
    if uses_quadrature(solver):
        tabulation = solver.solve_by_quadrature(prior)
        return tabulation.log_mass, tabulation.relative_error
    log_integral, error = _run_bridge_sampling(solver.solve_by_sampling(prior).sample.sampler)
    # Bridge sampling may have added draws, so the weights are computed again.
    log_ratio, ratio_error = solver.solve_by_sampling(prior).compute_log_mean_weight()
    return log_integral + log_ratio, math.hypot(error, ratio_error)


def _integrate_at_poi(solver: PosteriorSolver, poi_value: float) -> LogEstimate:
    """Return ln ∫ L dθ at ``poi_value``, without the likelihood's constant."""
    model = solver.model
    if uses_quadrature(solver):
        marginal = solver.get_marginal_likelihood()
        log_values, errors = marginal(np.array([poi_value]), np.array([_FIXED_POI_TOLERANCE]))
        return float(log_values[0]), float(errors[0])
    integrand = Integrand.get_shared(model.likelihood)
    target = TargetDensity(integrand, None, poi_value)
    conditional_fit = model.penalized_profile.fit_conditional_point(poi_value)
    start = integrand.layout.build_points(0.0, integrand.convert_to_unbounded(conditional_fit))
    whitening = target.build_whitening(start, model.data)
    rng = np.random.default_rng([solver.seed, _FIXED_POI_STREAM])
    sampler = NutsSampler(target, model.data, None, whitening, rng)
    sampler.warm_up()
    return _run_bridge_sampling(sampler)


def compute_log_evidence_ratio(
    solver: PosteriorSolver,
    prior: ResolvedPrior,
    null_value: float,
    reuse_flat_posterior: bool = False,
) -> LogEstimate:
    """Compute ln(∫ L π dmu dθ / ∫ L dθ), with the POI at ``null_value`` in the denominator.

    Subtract `compute_log_normalization` to get the log Bayes factor.

    Parameters
    ----------
    solver : PosteriorSolver
        The model and the engine.
    prior : ResolvedPrior
        The prior π, which is not normalized here.
    null_value : float
        The POI under the null hypothesis.
    reuse_flat_posterior : bool, default False
        Derive the result from the flat prior's posterior, which is cheap for many priors.
        Quadrature does so only where its interpolation is accurate enough.

    Returns
    -------
    log_ratio, error : float
        The logarithm and its absolute error.

    Raises
    ------
    ConvergenceError
        If the draws are too few, as when reused ones do not cover ``prior``.
    """
    if not uses_quadrature(solver):
        if reuse_flat_posterior:
            return _reweight_flat_draws(solver, prior, null_value)
        estimate = _estimate_savage_dickey_ratio(solver.solve_by_sampling(prior), null_value)
        if estimate is not None:
            return estimate
    interpolated = _integrate_flat_interpolant(solver, prior) if reuse_flat_posterior else None
    log_alternative, error = interpolated or _integrate_over_prior(solver, prior)
    log_null, null_error = solver.original_model.get_cached(
        ("at value", null_value, solver.engine, solver.seed),
        lambda: _integrate_at_poi(solver, null_value),
    )
    return log_alternative - log_null, math.hypot(error, null_error)


def _integrate_flat_interpolant(
    solver: PosteriorSolver, prior: ResolvedPrior
) -> LogEstimate | None:
    """Return `_integrate_over_prior` from the flat prior's tabulation, or None if inaccurate."""
    model = solver.original_model

    def tabulate_marginal() -> DensityTabulation | None:
        with suppress(ConvergenceError, ImproperPosterior):
            return solver.solve_by_quadrature(solver.resolve_prior("flat"))
        return None

    marginal = model.get_cached(("flat table", solver.rtol), tabulate_marginal)
    if marginal is None:
        return None

    def compute_log_posterior(poi_values: Floats, _: Floats) -> tuple[Floats, Floats]:
        log_marginals, errors = marginal.interpolate_log_density(poi_values)
        return log_marginals + prior.log_density(poi_values, model.data[None])[0], errors

    peak = find_likelihood_peak(model)
    tabulation = DensityTabulation(
        compute_log_posterior,
        peak.build_axis(prior.support),
        prior.breakpoints + peak.breakpoints,
        tolerance=_INTERPOLATION_TOLERANCE,
        degree=12,
    )
    if tabulation.relative_error < max(_MAX_INTERPOLATION_ERROR, 3 * marginal.relative_error):
        return tabulation.log_mass, tabulation.relative_error
    return None


def _reweight_flat_draws(
    solver: PosteriorSolver, prior: ResolvedPrior, null_value: float
) -> LogEstimate:
    """Return the flat prior's evidence ratio times the mean of ``prior`` over its posterior.

    That is B(π) = B(flat) × ∫ π(mu) p(mu | data, flat) dmu, where B is the evidence ratio. The
    error of the integral comes from the jackknife curves of the flat prior's posterior.
    """

    def solve_flat_prior() -> tuple[LogEstimate, ReweightedPosterior]:
        flat_prior = solver.resolve_prior("flat")
        return compute_log_evidence_ratio(solver, flat_prior, null_value), solver.solve_by_sampling(
            flat_prior
        )

    (log_ratio, error), flat_posterior = solver.original_model.get_cached(
        ("flat", null_value, solver.seed), solve_flat_prior
    )
    axis = dataclasses.replace(flat_posterior.axis, lower=prior.support[0], upper=prior.support[1])
    # The grid must resolve the narrower of the prior and the posterior.
    quantiles = tuple(flat_posterior.curve.quantile(np.linspace(0.01, 0.99, 9)))
    tabulation = DensityTabulation(
        _build_prior_source(prior, solver.original_model),
        axis,
        prior.breakpoints + quantiles,
        tolerance=_PRIOR_GRID_TOLERANCE,
        degree=12,
    )
    # Average the posterior density over the normalized prior, once for each jackknife curve.
    t, masses = tabulation.curve.nodes
    has_mass = masses > _MIN_NODE_MASS
    poi_values, masses = axis.to_x(t[has_mass]), masses[has_mass]
    means = np.array([curve.pdf(poi_values) @ masses for curve in flat_posterior.jackknife_curves])
    relative_error = means.std() / max(means.mean(), 1e-300) * math.sqrt(len(means) - 1)
    is_accurate = means.min() > 0 and relative_error < _MAX_REWEIGHTING_ERROR
    if flat_posterior.extrapolated_fraction > _MAX_EXTRAPOLATED_FRACTION or not is_accurate:
        raise ConvergenceError("the prior lies where the flat prior's posterior has too few draws")
    return (
        log_ratio + tabulation.log_mass + math.log(means.mean()),
        math.hypot(error, relative_error),
    )


def _run_bridge_sampling(sampler: NutsSampler) -> LogEstimate:
    """Estimate ln of the sampled density's integral, doubling the draws until it is accurate."""
    while True:
        log_integral, error = _estimate_bridge_integral(sampler)
        if error <= _TARGET_SAMPLING_ERROR or sampler.draw_count >= _MAX_BRIDGE_DRAW_COUNT:
            break
        sampler.extend(sampler.draw_count)
    if not error < _MAX_SAMPLING_ERROR:
        raise ConvergenceError(
            "the evidence could not be estimated to better than a factor of 2; "
            "fix or constrain the least well known nuisance parameters"
        )
    return log_integral, error


def _estimate_bridge_integral(sampler: NutsSampler) -> LogEstimate:
    """Apply Meng and Wong's optimal bridge between the draws and a normal proposal.

    The proposal is fitted to the first third of each chain, and the rest enters the estimate.

    With the ratio r = density / proposal, the integral Z is the fixed point of Z ← Z × mean(r / (r
    + Z)) / mean(Z / (r + Z)). The first mean is over draws of the proposal, and the second over
    those of the chains.
    """
    _, chain_length, dimension = sampler.draws.shape
    draws = sampler.whitening.whiten_points(sampler.draws.reshape(-1, dimension))
    draws = draws.reshape(sampler.draws.shape)
    training_draws = draws[:, : chain_length // 3].reshape(-1, dimension)
    target_draws = draws[:, chain_length // 3 :].reshape(-1, dimension)
    proposal = Whitening(np.zeros(dimension), np.eye(dimension)).fit_to_draws(training_draws)
    rng = np.random.default_rng(sampler.draw_count)
    proposal_draws = proposal.unwhiten_points(rng.standard_normal(target_draws.shape))

    def compute_log_ratios(points: Floats) -> Floats:
        squared_distances = (proposal.whiten_points(points) ** 2).sum(axis=1)
        log_normal = -0.5 * squared_distances - dimension / 2 * math.log(2 * math.pi)
        return sampler.compute_log_densities(points) - log_normal + proposal.log_volume

    target_log_ratios = compute_log_ratios(target_draws)
    proposal_log_ratios = compute_log_ratios(proposal_draws)
    log_integral = float(np.median(target_log_ratios))
    for _ in range(_MAX_BRIDGE_ITERATIONS):
        numerators = np.exp(-np.logaddexp(0, log_integral - proposal_log_ratios))
        denominators = np.exp(-np.logaddexp(0, target_log_ratios - log_integral))
        step = math.log(max(numerators.mean(), 1e-300) / denominators.mean())
        log_integral += step
        if abs(step) < _BRIDGE_TOLERANCE:
            break
    # The variance of ln Z is the sum of the relative variances of the two means. Only the draws of
    # the chains are autocorrelated.
    batches = np.array_split(denominators, _BRIDGE_BATCH_COUNT)
    batch_means = np.array([batch.mean() for batch in batches])
    variance = (
        numerators.var() / numerators.mean() ** 2 / len(numerators)
        + batch_means.var(ddof=1) / denominators.mean() ** 2 / _BRIDGE_BATCH_COUNT
    )
    return log_integral, math.sqrt(variance)


def _estimate_savage_dickey_ratio(
    posterior: ReweightedPosterior, null_value: float
) -> LogEstimate | None:
    """Return ln(prior / posterior density) at ``null_value``, or None if draws there are few."""
    poi_values = np.array([null_value])
    data = posterior.sample.model.data[None]
    log_prior = float(posterior.prior.log_density(poi_values, data)[0, 0])
    densities = np.array([curve.pdf(poi_values)[0] for curve in posterior.jackknife_curves])
    if not (math.isfinite(log_prior) and densities.min() > 0 and posterior.has_wide_conditionals):
        return None
    # The jackknife standard error.
    error = float(np.log(densities).std() * math.sqrt(len(densities) - 1))
    if not error < _TARGET_SAMPLING_ERROR:
        return None
    return log_prior - math.log(posterior.curve.pdf(poi_values)[0]), error
