"""The far tails of the POI's marginal posterior, which chains do not visit.

Laplace's approximation is too inaccurate for a limit, but it shows whether a tail becomes flat, so
that the posterior is improper, and at what height.

A *probe* is a value of the POI at which that approximation is evaluated. The variables t and u are
the unbounded transforms of the POI and of the nuisance parameters; see `target`.
"""

import math

import numpy as np

from bayesnuis.bayes.mcmc.target import TargetDensity
from bayesnuis.numerics.arrays import Floats
from bayesnuis.numerics.integrate.axis import AxisTransform, compute_tail_exponents
from bayesnuis.priors.prior import ResolvedPrior

# The distances of the probes from the peak, in decades of its width. Further out, the Hessian
# loses its precision.
_PROBE_DECADES = (1, 1.5, 2, 3, 4, 5, 5.5)
# The position of the probe at the nearest cutoff, 2 decades, in a tail that starts at the center.
_CUTOFF_PROBE_INDEX = 3
_SLOPE_RESOLUTION = 0.02  # in t; the approximation cannot distinguish a smaller slope from 0
# Probing stops where the log-density is this far below the center and falls by this much from one
# probe to the next, since no prior reverses that.
_NEGLIGIBLE_LOG_DEPTH = 200
_NEGLIGIBLE_LOG_STEP = 100


def move_inside_bounds(axis: AxisTransform, poi_value: float) -> float:
    """Return ``poi_value``, moved to about one width from a bound of ``axis`` if it is closer."""
    margin = min(axis.width, axis.span / 3)
    return min(max(poi_value, axis.lower + margin), axis.upper - margin)


class LaplaceTails:
    """The marginal likelihood at a sequence of probes towards each infinite end of the POI.

    Methods take a ``side``, which is 0 for the lower end and 1 for the upper.

    Parameters
    ----------
    target : TargetDensity
        The joint density.
    axis : AxisTransform
        Its axis.
    data : ndarray, shape (column_count,)
        The data.
    nuisance_start : ndarray, shape (variable_count,)
        The variables u at the best fit.
    """

    def __init__(
        self, target: TargetDensity, axis: AxisTransform, data: Floats, nuisance_start: Floats
    ) -> None:
        self._target = target
        layout = target.layout

        def probe_marginal(poi_value: float, u: Floats) -> tuple[Floats, float]:
            t = axis.to_t(np.array([poi_value]))[0]
            return target.compute_laplace_approximation(layout.build_points(t, u), data)

        center, log_center = probe_marginal(move_inside_bounds(axis, axis.center), nuisance_start)
        # For each end, the conditional modes and the log marginals, starting with the center.
        self._probes: list[tuple[Floats, Floats]] = []
        for sign in (-1, 1):
            points, log_marginals = [center], [log_center]
            for decades in _PROBE_DECADES if math.isinf(axis.get_bound(sign)) else ():
                poi_value = axis.compute_cutoff(sign, decades)
                # Each search for a mode starts from that of the previous probe.
                point, log_marginal = probe_marginal(poi_value, points[-1][layout.nuisance_indices])
                if not log_marginal > -np.inf:  # the previous mode has a negative rate here
                    point, log_marginal = probe_marginal(poi_value, nuisance_start)
                points.append(point)
                log_marginals.append(log_marginal if log_marginal < np.inf else -np.inf)
                if (
                    len(log_marginals) > 2
                    and log_center - log_marginals[-1] > _NEGLIGIBLE_LOG_DEPTH
                    and log_marginals[-2] - log_marginals[-1] > _NEGLIGIBLE_LOG_STEP
                ):
                    break
            self._probes.append((np.array(points), np.array(log_marginals)))

    def compute_log_densities(
        self, side: int, prior: ResolvedPrior, data: Floats
    ) -> tuple[Floats, Floats]:
        """Compute the log posterior at the center and at each probe of one end.

        Parameters
        ----------
        side : {0, 1}
            The lower or the upper end.
        prior : ResolvedPrior
            The prior by which the marginal likelihood is multiplied.
        data : ndarray, shape (column_count,)
            The data, on which the prior may depend.

        Returns
        -------
        t, log_densities : ndarray, shape (1 + probe_count,)
            The positions, from the center outward, and the unnormalized log posterior per unit t. A
            finite end has no probes.
        """
        points, log_marginals = self._probes[side]
        integrand = self._target.integrand
        natural_points = self._target.convert_to_natural(points)
        poi_values = natural_points[:, integrand.likelihood.layout.poi_index]
        log_densities = log_marginals + prior.log_density(poi_values, data[None])[0]
        if prior.weight and prior.weight != integrand.weight:
            log_densities += prior.weight.compute_log_weights(
                integrand.likelihood, natural_points, data
            )
        t = points[:, integrand.layout.poi_index]
        return t, np.where(np.isnan(log_densities), -np.inf, log_densities)

    def compute_slope(self, side: int, prior: ResolvedPrior, data: Floats) -> float:
        """Return the outward slope in t of the log posterior between the last two probes.

        The parameters are those of `compute_log_densities`.
        """
        t, log_densities = self.compute_log_densities(side, prior, data)
        slope = float(compute_tail_exponents(t[None, -2:], log_densities[None, -2:])[0])
        return 0.0 if abs(slope) < _SLOPE_RESOLUTION else slope

    def compute_log_height(self, side: int, prior: ResolvedPrior, data: Floats) -> float:
        """Return the largest log posterior from the nearest cutoff outward, less the center's.

        The parameters are those of `compute_log_densities`. The result is −∞ if no probe is that
        far out.
        """
        _, log_densities = self.compute_log_densities(side, prior, data)
        return float(log_densities[_CUTOFF_PROBE_INDEX:].max(initial=-np.inf) - log_densities[0])
