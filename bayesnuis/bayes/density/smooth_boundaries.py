"""Smooths, for the sampler, the zero-rate boundaries that `rate_transform` cannot remove.

Asymmetric shape systematics, negative samples and singular covariances give such boundaries. A NUTS
trajectory that crosses one is discarded, so chains next to it barely move. The sampler instead
draws from a density that falls smoothly across the boundary, and each draw is weighted by the
ratio of the exact density to that one. The weight is 0 at a negative rate and at most about 2 for
each bin, so the result is exact.

A *rate* is the expected count of a Poisson bin, and its *boundary* is where it reaches 0.
"""

import copy

import numpy as np

from bayesnuis.bayes.density.integrand import Integrand
from bayesnuis.fitting.profile import Profile
from bayesnuis.graph import expression as ex
from bayesnuis.numerics.arrays import Floats

PROBE_STEP = 0.5  # standard deviations; about one leapfrog step
_MIN_CROSSING_FRACTION = 0.03  # of steps; if fewer cross a boundary, the chains lose little
# The width of a smoothed boundary, in standard deviations of its rate. Narrower ones mix more
# slowly, and wider ones put more draws at negative rates.
_RELATIVE_WIDTH = 0.45
# With more boundaries than this at a typical draw, widths shrink so that weights stay uniform.
_MAX_ACTIVE_BOUNDARIES = 4.0
# A boundary is near the mode if this fraction of points, drawn from the fit's covariance, cross it.
_MIN_MODE_CROSSING_FRACTION = 0.2
_MODE_PROBE_COUNT = 64


def select_boundary_widths(
    integrand: Integrand, draws: Floats, stepped_draws: Floats
) -> Floats | None:
    """Select the boundaries to smooth, and their widths.

    Parameters
    ----------
    integrand : Integrand
        The exact integrand.
    draws, stepped_draws : ndarray, shape (draw_count, parameter_count)
        Points of the likelihood from a pilot run, before and after a random step of `PROBE_STEP`.

    Returns
    -------
    ndarray, shape (bin_count,), or None
        The width for each Poisson rate, or 0 to leave it exact. None if few steps cross a boundary.
    """
    likelihood = integrand.likelihood
    if not likelihood.rate_graph.size:
        return None
    is_negative = likelihood.compute_rates(stepped_draws, likelihood.observed) < 0
    if integrand.rate_transform:
        is_negative[:, integrand.rate_transform.bins] = False
    if is_negative.any(axis=1).mean() < _MIN_CROSSING_FRACTION:
        return None
    rates = likelihood.compute_rates(draws, likelihood.observed)
    # Only rates that became negative are smoothed. A boundary is active at a draw if the rate is
    # within one standard deviation of 0.
    spreads = np.where(is_negative.any(axis=0), rates.std(axis=0), 0.0)
    active_count = float((rates < spreads).sum(axis=1).mean())
    return spreads * _RELATIVE_WIDTH / max(active_count / _MAX_ACTIVE_BOUNDARIES, 1.0)


def smooth_boundaries(integrand: Integrand, widths: Floats) -> Integrand:
    """Smooth the zero-rate boundaries of an integrand.

    For a rate r and a width w, the Poisson term is evaluated at w softplus(r/w), and
    softplus(−r/w) is subtracted from it.

    Parameters
    ----------
    integrand : Integrand
        The exact integrand.
    widths : ndarray, shape (bin_count,)
        The result of `select_boundary_widths`.

    Returns
    -------
    Integrand
        A smoothed copy, with its ``log_correction`` set.
    """
    likelihood = integrand.likelihood
    replacements = {}
    corrections = []
    start = 0
    for observation, exact_terms in zip(
        likelihood.observations, likelihood.observation_terms, strict=True
    ):
        rates = observation.family.build_rates(*observation.arguments)
        if rates is None:
            continue
        # `widths` lists the bins of all Poisson observations consecutively.
        bin_widths = widths[start : start + rates.size]
        start += rates.size
        bins = np.flatnonzero(bin_widths)
        if not len(bins):
            continue
        penalty = ex.apply_elementwise("softplus", rates[bins] / -bin_widths[bins])
        positive_rates = (
            ex.apply_elementwise("softplus", rates[bins] / bin_widths[bins]) * bin_widths[bins]
        )
        smooth_terms = (
            ex.apply_elementwise("poisson", observation.symbol[bins], positive_rates) - penalty
        )
        exact_bins = np.flatnonzero(bin_widths == 0)
        unchanged_terms = ex.apply_elementwise(
            "poisson", observation.symbol[exact_bins], rates[exact_bins]
        )
        # The terms are only ever summed, so their order may change.
        replacements[exact_terms] = ex.concat([smooth_terms, unchanged_terms])
        corrections.append(exact_terms[bins] - smooth_terms)
    smoothed = copy.copy(integrand)
    smoothed.replace_terms([replacements.get(term, term) for term in integrand.natural_terms])
    smoothed.log_correction = ex.sum_all(corrections)
    return smoothed


def has_boundary_near_mode(integrand: Integrand, profile: Profile) -> bool:
    """Return whether an untransformed rate becomes negative within the errors of the best fit."""
    likelihood = profile.likelihood
    if not likelihood.rate_graph.size:
        return False
    points = np.random.default_rng(0).multivariate_normal(
        profile.best, profile.covariance, _MODE_PROBE_COUNT, check_valid="ignore"
    )
    points = np.clip(points, likelihood.lower, likelihood.upper)
    points[:, integrand.free_indices] = np.clip(
        points[:, integrand.free_indices], integrand.transform.low, integrand.transform.high
    )
    is_negative = likelihood.compute_rates(points, profile.data) < 0
    if integrand.rate_transform:
        # Beyond a transformed boundary, the rates that depend on it linearly are negative too.
        is_negative[is_negative[:, integrand.rate_transform.bins].any(axis=1)] = False
    return bool(is_negative.any(axis=1).mean() > _MIN_MODE_CROSSING_FRACTION)
