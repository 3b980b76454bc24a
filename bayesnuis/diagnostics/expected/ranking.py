"""Quantiles of an expensive limit, from many toys of which only a few have it computed.

The upper end of the profile-likelihood interval is cheap in a batch, and orders toys nearly as any
limit does, so it serves as a *proxy*. The method runs on the toys nearest to each quantile, which
measures the mean and the variance of the *offset*, the limit minus the proxy.

A *toy* is a simulated data set with no signal, and λ is the profile likelihood ratio. The steps of
`estimate_ranked_quantiles` are:

1. Compute the proxy of every toy, and sort the toys by it.
2. Compute the limits of the few toys nearest in rank to each quantile, and their offsets.
3. Add a random offset with that mean and variance to every proxy, and take the quantiles.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr, ndtri, ndtri_exp

from bayesnuis.fitting.profile import compute_profile_statistics
from bayesnuis.methods.base import Method
from bayesnuis.methods.bayes import Bayes
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats, Ints
from bayesnuis.numerics.optimize.profile_crossing import CrossingOptions, find_profile_crossings

# The search for the profile end
_STEP_RTOL = 0.03  # Newton's next step would be about the square of this, 1e-3
_JUMP_RTOL = _STEP_RTOL**2
# In widths. An end this distant already ranks last, and the fits up to `INFINITE_DISTANCE_RATIO`
# would double the cost of a toy that has no end.
_MAX_DISTANCE_RATIO = 1e6
_BEST_FIT_TOLERANCE = 1e-7
_CONDITIONAL_FIT_TOLERANCE = 1e-5
_MIN_CUT = 0.5  # on √(−2 ln λ); it keeps the end away from the estimate at a low level
# The floor of the quadratic term of ln L, as a fraction of its decrease at the end. It keeps the
# Gaussian's width finite if ln L is linear, as for a count of 0.
_MIN_QUADRATIC_FRACTION = 0.02

_MAX_UNRANKED_FRACTION = 0.01  # of the toys, whose fits may fail
# Relative to the length of the profile interval:
_OFFSET_RTOL = 0.03  # the error of a mean offset at which a quantile needs no more limits
_MAX_OFFSET_SCATTER = 0.3  # the standard deviation beyond which the proxy is not usable
_MIN_SCALE_FRACTION = 1e-3  # the floor of that length, relative to the width of the observed fit
# A few toys constrain a variance poorly, so the pooled variance counts as this many more.
_POOLED_DEGREES_OF_FREEDOM = 3


class RankedQuantiles(NamedTuple):
    """The quantiles of the limit, their errors, and the number of limits that were computed."""

    limits: Floats
    errors: Floats
    limit_count: int


class _ProfileUpperEnds(NamedTuple):
    """The POI values above the estimates at which √(−2 ln λ) equals ``cut``.

    Attributes
    ----------
    ends : ndarray, shape (toy_count,)
        NaN if a fit fails, and the POI's upper bound if there is no end below it.
    lengths : ndarray, shape (toy_count,)
        The distances from the estimates to the ends.
    decay_rates : ndarray, shape (toy_count,)
        −d ln L / d POI at the ends; NaN at a discontinuity.
    """

    ends: Floats
    lengths: Floats
    decay_rates: Floats
    cut: float

    def approximate_credible_limits(self, lower_bound: float, level: float) -> Floats:
        """Return the upper limits under a flat prior above ``lower_bound``, for a Gaussian L.

        The parabola ln L has the true decrease from the estimate to the end, and the true
        derivative at the end. If there is no such parabola, the limit is the profile end.
        """
        decrease = self.cut**2 / 2
        with np.errstate(all="ignore"):
            # This is length² / (2σ²).
            quadratic_term = np.maximum(
                self.decay_rates * self.lengths - decrease, _MIN_QUADRATIC_FRACTION * decrease
            )
            sigmas = self.lengths / np.sqrt(2 * quadratic_term)
            means = self.ends - self.lengths * (decrease + quadratic_term) / (2 * quadratic_term)
            # Solve Φ((mean − limit) / σ) = (1 − level) Φ((mean − lower_bound) / σ), in logarithms.
            log_tails = np.log1p(-level) + log_ndtr((means - lower_bound) / sigmas)
            limits = means - sigmas * ndtri_exp(log_tails)
            return np.where(sigmas * self.decay_rates > 0, limits, self.ends)


class _OffsetSample(NamedTuple):
    """Measured offsets. Each array has shape (quantile_count,).

    Attributes
    ----------
    means, variances : ndarray
        The mean offset, and its variance between toys.
    numerical_variances : ndarray
        The part of ``variances`` that the numerical errors of the limits explain.
    counts : ndarray
        The number of toys whose limit was computed.
    """

    means: Floats
    variances: Floats
    numerical_variances: Floats
    counts: np.ndarray


def estimate_ranked_quantiles(
    model: Model,
    toys: Floats,
    probabilities: Floats,
    method: Method,
    level: float,
    compute_limits: Callable[[Floats], tuple[Floats, Floats]],
    round_sizes: Sequence[int],
    rng: np.random.Generator,
) -> RankedQuantiles | None:
    """Estimate quantiles of a method's upper end from the proxies of all toys and a few limits.

    Parameters
    ----------
    model : Model
        The model that the toys belong to.
    toys : ndarray, shape (toy_count, column_count)
        Data sets with no signal.
    probabilities : ndarray, shape (quantile_count,)
        The cumulative probabilities, in increasing order.
    method : Method
        The method, whose type and kind select the proxy.
    level : float
        The confidence or credibility level.
    compute_limits : callable
        Maps toys to the method's limits, which are NaN on failure, and the errors of those.
    round_sizes : sequence of int
        Increasing numbers of limits for each quantile. A later round runs only for the quantiles
        that are still imprecise.
    rng : numpy.random.Generator
        Draws the offsets of the remaining toys.

    Returns
    -------
    RankedQuantiles or None
        ``None`` if a quantile lies among toys that have no finite limit, or the proxy does not
        order the toys well enough.
    """
    lower_bound, upper_bound = model.bounds
    # Step 1. The cut is that of a limit on a Gaussian whose mean is at the POI's lower bound.
    one_sided_level = (1 + level) / 2 if method.kind == "central" else level
    cut = max(float(ndtri((1 + one_sided_level) / 2)), _MIN_CUT)
    profile_ends = _find_profile_upper_ends(model, toys, cut)
    proxies = profile_ends.ends
    if isinstance(method, Bayes):
        proxies = profile_ends.approximate_credible_limits(lower_bound, one_sided_level)
    if np.isnan(proxies).mean() > _MAX_UNRANKED_FRACTION:
        return None

    order = np.argsort(proxies)[: np.count_nonzero(~np.isnan(proxies))]  # NaN sorts last
    toys, proxies, lengths = toys[order], proxies[order], profile_ends.lengths[order]
    # Step 2. ``nearest_indices`` has shape (quantile_count, round_sizes[-1]), nearest toy first.
    rank_distances = np.abs(np.arange(len(proxies)) + 0.5 - len(proxies) * probabilities[:, None])
    nearest_indices = np.argsort(rank_distances, kind="stable")[:, : round_sizes[-1]]
    if not (proxies + lengths)[nearest_indices].max() < upper_bound:
        return None  # the POI's upper bound would distort the order
    scales = np.maximum(
        np.median(lengths[nearest_indices], axis=1), _MIN_SCALE_FRACTION * model.profile.width
    )

    offsets = _measure_offsets(
        toys[nearest_indices], proxies[nearest_indices], scales, compute_limits, round_sizes
    )
    if offsets is None or (offsets.variances > (_MAX_OFFSET_SCATTER * scales) ** 2).any():
        return None
    # Step 3.
    return _compute_corrected_quantiles(proxies, probabilities, offsets, model.bounds, rng)


def _find_profile_upper_ends(model: Model, data: Floats, cut: float) -> _ProfileUpperEnds:
    """Solve √(−2 ln λ) = ``cut`` for each row, to about 10⁻³ of the length."""
    profile = model.profile
    poi_index = model.layout.poi_index
    best_fits = profile.fit_data(data, tolerance=_BEST_FIT_TOLERANCE)
    fitted_rows = np.flatnonzero(best_fits.converged)

    # The callback of `find_profile_crossings`: −2 ln λ, d ln L / d POI, and the fitted points.
    def fit_batch(
        search_indices: Ints, poi_values: Floats, start_points: Floats
    ) -> tuple[Floats, Floats, Floats]:
        rows = fitted_rows[search_indices]
        fits = profile.fit_data(
            data[rows], poi=poi_values, start=start_points, tolerance=_CONDITIONAL_FIT_TOLERANCE
        )
        statistics = compute_profile_statistics(best_fits.value[rows], fits)
        # The program's first output column is ln L, and the gradient follows.
        gradients = model.likelihood.gradient_program(fits.point, data[rows])[:, 1:]
        return statistics, gradients[:, poi_index], fits.point

    options = CrossingOptions(
        parameter_index=poi_index,
        threshold=cut**2,
        width=profile.width,
        rtol=_STEP_RTOL,
        fit_tolerance=_CONDITIONAL_FIT_TOLERANCE,
        jump_rtol=_JUMP_RTOL,
        max_distance_ratio=_MAX_DISTANCE_RATIO,
    )
    crossings = find_profile_crossings(
        fit_batch,
        best_fits.point[fitted_rows],
        bounds=[model.bounds[1]] * len(fitted_rows),
        sides=[1] * len(fitted_rows),
        options=options,
    )
    ends, decay_rates = np.full((2, len(data)), np.nan)
    ends[fitted_rows] = [crossing.value if crossing else np.nan for crossing in crossings]
    decay_rates[fitted_rows] = [
        -crossing.derivative if crossing else np.nan for crossing in crossings
    ]
    return _ProfileUpperEnds(ends, ends - best_fits.point[:, poi_index], decay_rates, cut)


def _measure_offsets(
    toys: Floats,
    proxies: Floats,
    scales: Floats,
    compute_limits: Callable[[Floats], tuple[Floats, Floats]],
    round_sizes: Sequence[int],
) -> _OffsetSample | None:
    """Compute limits in rounds until each mean offset is precise; ``None`` if one is not finite.

    The first two axes of ``toys`` and ``proxies`` are the quantile, and the toys nearest to it in
    order of distance. ``scales`` has the typical length of the profile interval at each quantile.
    """
    offsets = np.full(proxies.shape, np.nan)
    limit_errors = np.full(proxies.shape, np.nan)
    is_imprecise = np.ones(len(proxies), dtype=bool)
    for round_size in round_sizes:
        is_in_round = np.arange(proxies.shape[1]) < round_size
        pending_mask = is_imprecise[:, None] & is_in_round & np.isnan(offsets)
        if not pending_mask.any():
            break
        limits, limit_errors[pending_mask] = compute_limits(toys[pending_mask])
        if not np.isfinite(limits).all():
            return None
        offsets[pending_mask] = limits - proxies[pending_mask]

        # Shrink each quantile's variance toward the one pooled over all, in units of ``scales``.
        counts = np.isfinite(offsets).sum(axis=1)
        degrees_of_freedom = counts - 1
        sample_variances = np.nanvar(offsets, axis=1, ddof=1)
        pooled_variances = (
            np.average(sample_variances / scales**2, weights=degrees_of_freedom) * scales**2
        )
        variances = (
            degrees_of_freedom * sample_variances + _POOLED_DEGREES_OF_FREEDOM * pooled_variances
        ) / (degrees_of_freedom + _POOLED_DEGREES_OF_FREEDOM)
        is_imprecise = variances / counts > (_OFFSET_RTOL * scales) ** 2
    numerical_variances = np.nanmean(limit_errors**2, axis=1)
    return _OffsetSample(np.nanmean(offsets, axis=1), variances, numerical_variances, counts)


def _compute_corrected_quantiles(
    proxies: Floats,
    probabilities: Floats,
    offsets: _OffsetSample,
    bounds: tuple[float, float],
    rng: np.random.Generator,
) -> RankedQuantiles:
    """Add a random offset to each proxy, and return the quantiles of the sums.

    The mean and the scatter of the offset are interpolated between the quantiles. If many toys
    have nearly the same proxy, as with no events, the scatter is what separates the bands.
    """
    proxy_quantiles = np.quantile(proxies, probabilities, method="inverted_cdf")
    scatters = np.sqrt(np.maximum(offsets.variances - offsets.numerical_variances, 0.0))
    toy_means = proxies + np.interp(proxies, proxy_quantiles, offsets.means)
    toy_scatters = np.interp(proxies, proxy_quantiles, scatters)
    toy_limits = np.clip(toy_means + toy_scatters * rng.standard_normal(len(proxies)), *bounds)

    # Evaluate each quantile at its probability, and one binomial error below and above it.
    probability_errors = np.sqrt(probabilities * (1 - probabilities) / len(proxies))
    varied_probabilities = probabilities + np.array([[-1], [0], [1]]) * probability_errors
    lower, limits, upper = np.quantile(
        toy_limits, np.clip(varied_probabilities, 0, 1), method="inverted_cdf"
    )
    error_components = [
        (upper - lower) / 2,  # from the finite number of toys
        np.sqrt(offsets.variances / offsets.counts),  # of the mean offset
        (limits - proxy_quantiles - offsets.means) / 2,  # half of the effect of the scatter
    ]
    errors = np.linalg.norm(error_components, axis=0)
    return RankedQuantiles(limits, errors, int(offsets.counts.sum()))
