"""A change of variables for the sampler that removes funnels caused by products of modifiers.

Suppose that a rate is linear in a parameter x, with a slope that other parameters multiply, such
as a large ``normsys`` or a poorly known ``shapesys`` factor. Where the slope is large, the count
confines x to a small fraction of its typical width. No single step size suits both regions, so NUTS
diverges at the narrow one and undersamples it, which biases a limit.

Such an x, a *pivot*, is sampled relative to its conditional mean and standard deviation given the
other parameters. These come from a normal approximation to the counts and do not depend on any
pivot, so the map is triangular: its inverse and Jacobian are exact, whatever the approximation.

A *modifier* is a parameter that scales a sample's rate, as in HistFactory. With the rates r_b
linearized at the pivot's posterior mean, their derivatives d_b, the counts n_b and the pivot's
posterior variance v::

    precision = 1 + v Σ_b d_b² / (n_b + 1)
    location  = mean − v Σ_b d_b (r_b − n_b − 1) / (n_b + 1) / precision
    scale     = 1 / √precision
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayesnuis.bayes.density.integrand import Integrand
from bayesnuis.graph import expression as ex
from bayesnuis.graph.backends.program import Program
from bayesnuis.graph.derivatives import build_tangents
from bayesnuis.graph.expression import Expr
from bayesnuis.graph.structure import restrict_to_elements
from bayesnuis.numerics.arrays import Floats, Ints

_MAX_PROBE_COUNT = 48  # of draws, and of divergences, at which each candidate is evaluated
# The typical conditional width over that at divergences. The leapfrog integrator is stable up to
# about this ratio, so a smaller one does not explain a divergence.
_MIN_WIDTH_RATIO = 2.0
# The error of a linearized rate at divergences, in standard deviations of the count. It grows with
# the slope, so beyond this the transform would misplace the narrowest part of the funnel.
_MAX_NONLINEARITY = 0.25
_MAX_PIVOT_COUNT = 8  # each adds a derivative of the rates to every gradient
_DIFFERENCE_STEP = 1e-4  # of the numerical derivative of a rate, in widths of the candidate


@dataclass(frozen=True)
class Pivot:
    """Variable ``index`` of an integrand, with its posterior ``mean`` and ``variance``.

    ``bins`` are the indices of the rates that confine it, and ``counts`` their observed values.
    """

    index: int
    mean: float
    variance: float
    bins: tuple[int, ...]
    counts: tuple[float, ...]


@dataclass(frozen=True)
class FunnelTransform:
    """x = location + scale · (y − mean) for each of ``pivots``, where y is the sampled variable."""

    integrand: Integrand
    pivots: tuple[Pivot, ...]

    @property
    def _indices(self) -> list[int]:
        """The columns of the pivots."""
        return [pivot.index for pivot in self.pivots]

    @property
    def _names(self) -> list[str]:
        """The names of the pivots."""
        return [self.integrand.names[index] for index in self._indices]

    @property
    def _means(self) -> Floats:
        """The posterior means of the pivots."""
        return np.array([pivot.mean for pivot in self.pivots])

    @cached_property
    def _moments(self) -> list[Expr]:
        """Graphs of the locations and of the scales, in the variables that are not pivots."""
        (all_rates,) = self.integrand.transform_graphs([self.integrand.likelihood.rate_graph])
        locations, scales = [], []
        for pivot, name in zip(self.pivots, self._names, strict=True):
            rates = restrict_to_elements(all_rates, np.array(pivot.bins))
            (derivatives,) = build_tangents([rates], [name])
            # As a function of the rate, a count n has a mean and a variance of n + 1.
            expected = np.array(pivot.counts) + 1
            # A rate that has no value at the pivot's mean may have one elsewhere, so it is skipped.
            is_finite = ex.apply_elementwise(
                "less", ex.apply_elementwise("abs", rates + derivatives), np.inf
            )
            derivatives = ex.multiply_absorbing_zero(is_finite, derivatives)
            residuals = ex.multiply_absorbing_zero(is_finite, rates - expected)
            weights = derivatives * (pivot.variance / expected)
            precision = (weights * derivatives).sum() + 1.0
            locations.append(pivot.mean - (weights * residuals).sum() / precision)
            scales.append(1.0 / ex.apply_elementwise("sqrt", precision))
        graphs = [ex.concat(locations), ex.concat(scales)]
        return ex.substitute(graphs, self._names, ex.constant(self._means))

    @cached_property
    def _program(self) -> Program:
        """Gives the locations, then the scales."""
        integrand = self.integrand
        return Program(
            ex.concat(self._moments), integrand.names, integrand.likelihood.column_slices
        )

    def _compute_moments(self, points: Floats) -> list[Floats]:
        """Return the locations and the scales, each of shape (point_count, pivot_count)."""
        return np.hsplit(self._program(points, self.integrand.likelihood.observed), 2)

    def transform_terms(self, terms: list[Expr]) -> list[Expr]:
        """Rewrite the ``terms`` of a log-density in y, and append the log of the Jacobian."""
        locations, scales = self._moments
        values = locations + scales * (ex.parameters(*self._names) - self._means)
        return [*ex.substitute(terms, self._names, values), ex.log(scales)]

    def map_forward(self, points: Floats) -> Floats:
        """Return rows of points of the integrand, with each y replaced by its x."""
        locations, scales = self._compute_moments(points)
        mapped = points.copy()
        mapped[:, self._indices] = locations + scales * (points[:, self._indices] - self._means)
        return mapped

    def map_backward(self, points: Floats) -> Floats:
        """Invert `map_forward`."""
        locations, scales = self._compute_moments(points)
        mapped = points.copy()
        mapped[:, self._indices] = self._means + (points[:, self._indices] - locations) / scales
        return mapped


def build_funnel_transform(
    integrand: Integrand,
    data: Floats,
    draws: Floats,
    divergences: Floats,
    current: FunnelTransform | None = None,
) -> FunnelTransform | None:
    """Build the transform of the funnels that explain ``divergences``.

    Parameters
    ----------
    integrand : Integrand
        The sampled density.
    data : ndarray, shape (column_count,)
        The data.
    draws, divergences : ndarray, shape (point_count, dimension)
        Points of the integrand: posterior draws, and starts of divergent leapfrog steps.
    current : FunnelTransform, optional
        The transform in use, whose pivots are kept.

    Returns
    -------
    FunnelTransform or None
        None if there is no new pivot.
    """
    likelihood = integrand.likelihood
    current_pivots = current.pivots if current else ()
    unbounded_indices = np.flatnonzero(integrand.layout.nuisance_mask)[
        ~integrand.transform.is_logarithmic
    ]
    candidates = np.setdiff1d(unbounded_indices, [pivot.index for pivot in current_pivots])
    if not (likelihood.rate_graph.size and len(candidates)):
        return None
    ratios = _compute_width_ratios(integrand, data, draws, divergences, candidates)

    # A bin gets one pivot, since two would both correct the same residual.
    counts = data[likelihood.poisson_mask]
    means, widths = draws.mean(axis=0), draws.std(axis=0)
    pivots = list(current_pivots)
    for pivot in current_pivots:
        ratios[:, list(pivot.bins)] = 0.0
    while ratios.any() and len(pivots) < _MAX_PIVOT_COUNT:
        # Select the candidate with the largest ratio in a bin that has no pivot yet.
        row = int(ratios.max(axis=1).argmax())
        index = int(candidates[row])
        bins = np.flatnonzero(ratios[row])
        mean, variance = float(means[index]), float(widths[index] ** 2)
        pivots.append(
            Pivot(index, mean, variance, tuple(bins.tolist()), tuple(counts[bins].tolist()))
        )
        ratios[:, bins] = 0.0
    return FunnelTransform(integrand, tuple(pivots)) if len(pivots) > len(current_pivots) else None


def _compute_width_ratios(
    integrand: Integrand, data: Floats, draws: Floats, divergences: Floats, candidates: Ints
) -> Floats:
    """Return how much narrower each bin makes each candidate at divergences than at draws.

    The result has shape (candidate_count, bin_count), and is 0 where a pivot would not help.
    """
    likelihood = integrand.likelihood
    (rates,) = integrand.transform_graphs([likelihood.rate_graph])
    program = Program(rates, integrand.names, likelihood.column_slices)
    count_stds = np.sqrt(data[likelihood.poisson_mask] + 1)
    typical_probes = draws[:: len(draws) // _MAX_PROBE_COUNT + 1]
    divergent_probes = divergences[:: len(divergences) // _MAX_PROBE_COUNT + 1]
    probes = np.vstack([typical_probes, divergent_probes])
    is_divergent = np.arange(len(probes)) >= len(typical_probes)

    def compute_scaled_rates(index: int, value: float) -> Floats:
        points = probes.copy()
        points[:, index] = value
        return program(points, data) / count_stds

    means, widths = draws.mean(axis=0), draws.std(axis=0)
    exact_rates = program(probes, data) / count_stds
    ratios = np.zeros((len(candidates), len(count_stds)))
    max_ratios = np.zeros(len(count_stds))
    with np.errstate(all="ignore"):
        for row, index in enumerate(candidates.tolist()):
            # Linearize the rates in this candidate. Arrays have shape (probe_count, bin_count),
            # with rates in standard deviations of the count and the candidate in its widths.
            at_mean = compute_scaled_rates(index, means[index])
            stepped = compute_scaled_rates(index, means[index] + _DIFFERENCE_STEP * widths[index])
            derivatives = (stepped - at_mean) / _DIFFERENCE_STEP
            pulls = (probes[:, index, None] - means[index]) / widths[index]
            errors = np.abs(at_mean + derivatives * pulls - exact_rates)
            # The marginal width of the candidate over its conditional width, given one bin.
            inverse_widths = np.hypot(1.0, derivatives)
            # The upper quartile, because some divergences may have another cause.
            bin_ratios = np.quantile(inverse_widths[is_divergent], 0.75, axis=0)
            bin_ratios /= np.median(inverse_widths[~is_divergent], axis=0)
            max_ratios = np.fmax(max_ratios, bin_ratios)
            is_narrow = bin_ratios > _MIN_WIDTH_RATIO
            is_linear = np.quantile(errors[is_divergent], 0.9, axis=0) < _MAX_NONLINEARITY
            if is_linear[is_narrow].all():
                ratios[row, is_narrow] = bin_ratios[is_narrow]
    # A funnel remains if it is much narrower in another parameter than in the pivot.
    ratios[ratios < max_ratios / _MIN_WIDTH_RATIO] = 0.0
    return ratios
