"""Tail probabilities of one count in the marginal ensemble, without toys.

The count is its own test statistic, so each tail is a Poisson CDF averaged over the nuisance
parameters. `marginal_tails` defines the *offsets* over which the average is taken.

The *deviates* are the standard normal variables that `NuisanceDensity.build_points` maps to the
nuisance parameters. With the offsets u, and the deviates s of the fit under the hypothesis,

    P(N ≤ n) ≈ mean of PoissonCDF(n; rate(u + s)) × exp(−s·u − s·s/2).

The last factor is the importance weight of the shift s.
"""

import math

import numpy as np
from scipy import special

from bayesnuis.methods.upper_limits.marginal_ensemble import MarginalEnsemble
from bayesnuis.methods.upper_limits.marginal_tails import MarginalTails, TailThreshold
from bayesnuis.numerics.arrays import Floats
from bayesnuis.numerics.special import compute_poisson_log_cdf
from bayesnuis.toys.ensemble import compute_log_sum_exp

# The quantile of a very large count is located to this relative precision, instead of to 1.
_QUANTILE_RTOL = 1e-9


class CountTailEstimator:
    """The Poisson CDF of each row's count, averaged over a fixed set of offsets.

    Parameters
    ----------
    ensemble : MarginalEnsemble
        An ensemble whose signal data are one count.
    offset_count : int
        The number of offsets. They do not depend on a seed.
    threshold : TailThreshold
        The count at which the tails start.
    """

    toy_count = 0

    def __init__(
        self, ensemble: MarginalEnsemble, offset_count: int, threshold: TailThreshold
    ) -> None:
        self._ensemble = ensemble
        dimension = len(ensemble.density.indices)
        self._offsets = np.random.default_rng(0).standard_normal((offset_count, dimension))
        # The first axis is a midpoint rule, and is later aligned with the gradient of the rate.
        self._offsets[:, 0] = special.ndtri((np.arange(offset_count) + 0.5) / offset_count)
        self._counts = ensemble.signal_data
        if threshold.band is not None:
            quantiles = self._find_quantiles(threshold.band)
            self._counts = np.maximum(quantiles, self._counts) if threshold.is_floor else quantiles
        self._log_background, self._background_terms = self._average_cdf(ensemble.null_points)

    def _find_quantiles(self, band: float) -> Floats:
        """Return each row's smallest count whose CDF without signal is at least Φ(``band``)."""
        rates, _ = self._compute_rates(self._ensemble.null_points, np.zeros(1))
        rates = np.fmax(rates, 0.0)
        # The quantile for the highest rate bounds that of the average.
        max_rates = rates.max(axis=1, keepdims=True)
        high = np.ceil(max_rates + (abs(band) + 1) * (np.sqrt(max_rates) + abs(band)))
        low = np.full_like(high, -1.0)
        while (high - low > np.maximum(1.0, _QUANTILE_RTOL * high)).any():
            middle = np.ceil((low + high) / 2)
            cdf = special.gammaincc(middle + 1, rates).mean(axis=1, keepdims=True)
            is_below = cdf < special.ndtr(band)
            low = np.where(is_below, middle, low)
            high = np.where(is_below, high, middle)
        return high

    def _compute_rates(self, points: Floats, shifts: Floats) -> tuple[Floats, Floats]:
        """Return the rate at each offset from the deviates ``shifts``, and the aligned offsets."""
        ensemble = self._ensemble
        density = ensemble.density
        offsets = self._offsets
        dimension = offsets.shape[1]
        if dimension > 1:
            # The gradient of the rate in the deviates, by forward differences with a step of 1.
            probes = shifts + np.vstack([np.zeros(dimension), np.eye(dimension)])
            probe_rates = ensemble.compute_rates(density.build_points(points, probes))
            gradients = probe_rates[:, 1:] - probe_rates[:, :1]
            offsets = _reflect_first_axis(offsets, gradients)
        return ensemble.compute_rates(density.build_points(points, offsets + shifts)), offsets

    def _average_cdf(self, points: Floats) -> tuple[Floats, Floats]:
        """Return ln E[P(N ≤ count)] for each row, and terms whose norm is its error."""
        ensemble = self._ensemble
        density = ensemble.density
        shifts = density.compute_deviates(points)
        # If the rate is below the count, the CDF is large, and needs no importance sampling.
        central_rates = ensemble.compute_rates(density.build_points(points, 0 * shifts))
        is_in_tail = central_rates > self._counts
        shifts = np.where(is_in_tail[..., None], shifts, 0.0)
        rates, offsets = self._compute_rates(points, shifts)
        log_terms = compute_poisson_log_cdf(self._counts, np.maximum(rates, 0.0))
        log_terms -= (shifts * (offsets + shifts / 2)).sum(axis=-1)  # the importance weights
        log_sum = compute_log_sum_exp(log_terms)
        # The first axis is stratified, so the variance is estimated from adjacent differences.
        error_terms = np.diff(np.exp(log_terms - np.maximum(log_sum, -1e300))) / math.sqrt(2)
        return np.minimum(log_sum[:, 0] - math.log(log_terms.shape[1]), 0.0), error_terms

    def estimate_tails(self, value: float) -> MarginalTails:
        """Return the tails of each row at the POI ``value``."""
        log_signal, signal_terms = self._average_cdf(self._ensemble.fit_hypothesis(value))
        return MarginalTails(
            log_signal,
            self._log_background,
            ratio_error=np.linalg.norm(signal_terms - self._background_terms, axis=1),
            signal_error=np.linalg.norm(signal_terms, axis=1),
            tie_fraction=np.ones(len(signal_terms)),
        )


def _reflect_first_axis(offsets: Floats, directions: Floats) -> Floats:
    """Apply, for each row of ``directions``, the reflection that maps the first axis onto it."""
    tiny = np.finfo(float).tiny
    normals = directions / np.maximum(np.linalg.norm(directions, axis=1, keepdims=True), tiny)
    # Householder's reflection: its normal is the unit direction minus the first axis.
    normals[:, 0] -= 1
    normals /= np.maximum(np.linalg.norm(normals, axis=1, keepdims=True), tiny)
    return offsets - 2 * (normals @ offsets.T)[..., None] * normals[:, None]
