"""The posterior of the POI from NUTS draws, under the sampling prior or any other.

Each draw contributes its conditional density of the POI (see `conditionals`), multiplied by the
ratio of the requested prior to the sampling prior. The product is not normalized again, which
weights the draw by the ratio of its two evidences. Errors come from a jackknife over groups of
consecutive draws.

The *sampling prior* is the one under which the chains ran. Densities are held as the masses of
*cells* in t, the unbounded variable of the POI's axis. A divergent end of that axis is truncated at
a *cutoff*; see `AxisTransform.compute_cutoff`.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bayesnuis.bayes.mcmc.conditionals import CELL_STEP
from bayesnuis.bayes.mcmc.sampled_model import PosteriorSample
from bayesnuis.bayes.mcmc.sampling import BLOCK_SIZE
from bayesnuis.numerics.arrays import Bools, Floats
from bayesnuis.numerics.integrate.axis import CUTOFF_DECADES, is_divergent
from bayesnuis.numerics.integrate.density_curve import DensityCurve, IntervalPieces
from bayesnuis.priors.prior import ResolvedPrior

_GROUP_COUNT = 32  # of the jackknife
# Sampling stops when the estimate of the error happens to be low. Over many seeds of five test
# models, results scattered 0.93 to 1.21 times as widely as the uncorrected jackknife estimate.
_STOPPING_BIAS = 1.15
# If one group gives this fraction of the variance of an endpoint far in a tail, another group may
# hold ten times as much of that tail, so the error is inflated.
_MAX_GROUP_VARIANCE_FRACTION = 0.6
_FAR_TAIL_PROBABILITY = 9e-3  # beyond a one-sided 99% limit
_FAR_TAIL_ERROR_FACTOR = 3

# The draws are thinned to these numbers, since each needs a conditional density.
_WIDTH_DRAW_COUNT = 100
_EFFICIENCY_DRAW_COUNT = 1000
_RESAMPLING_DRAW_COUNT = 8000

# The cells resolve conditional densities that are at least this fraction as wide as the posterior.
_MIN_CONDITIONAL_WIDTH_RATIO = 0.2
_MAX_MIDPOINT_CORRECTION = 0.2  # a larger second-order term shows that the expansion fails
_BANDWIDTH_FACTOR = 1.2  # times width × draw_count^(−1/5), as in a kernel density estimate
# Draws need no weights if the ratio of the priors is this constant over cells that have mass.
_MAX_RATIO_VARIATION = 1e-2
_MIN_CELL_MASS = 1e-6

_TAIL_CELLS_PER_CUTOFF = 8
# Limits on a logarithm that keep its exponential, and sums of those, positive and finite.
_MIN_LOG = -700
_MAX_LOG = 600
_TINY = 1e-300


class _TailCells(NamedTuple):
    """Cells beyond the chains' range, in ascending order of t, by Laplace's approximation."""

    edges: Floats
    masses: Floats


class ReweightedPosterior:
    """The posterior under ``prior``, from the draws that ``sample`` has at construction.

    `axis`, `curve`, the tail properties and the methods for cutoffs and errors match those of
    `DensityTabulation`, so that callers can use either.

    Parameters
    ----------
    sample : PosteriorSample
        Chains that have been started.
    prior : ResolvedPrior
        The prior of the result.

    Attributes
    ----------
    draw_count : int
        The number of draws used. The sample may gain more later.
    """

    def __init__(self, sample: PosteriorSample, prior: ResolvedPrior) -> None:
        self.sample = sample
        self.prior = prior
        self.axis = sample.axis
        self.draw_count = sample.sampler.draw_count
        self.tail_exponents = sample.compute_tail_slopes(prior)
        self.divergent_mask = is_divergent(self.tail_exponents)
        self._edges = sample.edges
        self._centers = (self._edges[1:] + self._edges[:-1]) / 2
        self._widths = np.diff(self._edges)

        log_priors = prior.log_density(self.axis.to_x(self._centers), sample.model.data[None])[0]
        log_ratios = log_priors - sample.compute_log_sampling_prior(self._centers)
        block_sums = sample.compute_block_sums(prior.weight)
        has_mass = block_sums.any(axis=0)
        self._sampled_masses = block_sums.sum(axis=0)
        # The ratios of the priors are scaled so that the largest mass of a cell is 1.
        log_masses = log_ratios + np.log(np.maximum(self._sampled_masses, _TINY))
        self._log_scale = float(log_masses[has_mass].max())
        self._prior_ratios = np.exp(np.where(has_mass, log_ratios - self._log_scale, -np.inf))

        # The reweighted masses of each jackknife group: shape (group_count, cell_count).
        groups = np.array_split(block_sums, _GROUP_COUNT)
        group_masses = np.array([group.sum(axis=0) for group in groups]) * self._prior_ratios
        self._midpoint_corrections = self._compute_midpoint_corrections(group_masses.sum(axis=0))
        self._group_masses = group_masses * self._midpoint_corrections
        self._smoothing_matrix = self._build_smoothing_matrix()
        self._tails = [self._build_tail_cells(side) for side in (0, 1)]

    # The density

    @cached_property
    def _conditional_and_marginal_widths(self) -> tuple[float, float]:
        """The typical width in t of one conditional density, and that of the narrowest mode."""
        sample = self.sample
        points = sample.get_natural_draws(_WIDTH_DRAW_COUNT)
        masses = next(
            sample.compute_cell_probabilities(points, None, sample.model.data, self._edges)
        )
        totals = masses.sum(axis=1)  # not 1 if the sampled boundaries are smoothed
        masses = masses[totals > 0] / totals[totals > 0, None]
        variances = masses @ self._centers**2 - (masses @ self._centers) ** 2
        _, mode_widths = sample.sampler.poi_modes.T
        return math.sqrt(max(np.median(variances), 0.0)), float(mode_widths.min())

    @property
    def has_wide_conditionals(self) -> bool:
        """Whether the conditional densities are wide enough for the cells to resolve them."""
        conditional_width, marginal_width = self._conditional_and_marginal_widths
        return conditional_width > _MIN_CONDITIONAL_WIDTH_RATIO * marginal_width

    def _compute_midpoint_corrections(self, masses: Floats) -> Floats:
        """Return each cell's integral divided by its midpoint estimate: 1 + width² f″/(24 f)."""
        if not self.has_wide_conditionals:
            return np.ones_like(masses)
        log_densities = np.log(np.maximum(masses / self._widths, _TINY))
        derivatives = np.gradient(log_densities, self._centers)
        # f″/f = (ln f)′² + (ln f)″
        terms = (derivatives**2 + np.gradient(derivatives, self._centers)) * self._widths**2 / 24
        return np.where(np.abs(terms) < _MAX_MIDPOINT_CORRECTION, 1 + terms, 1.0)

    def _build_smoothing_matrix(self) -> Floats | None:
        """Return a kernel that widens narrow conditionals, whose mean is noisy, or None."""
        conditional_width, marginal_width = self._conditional_and_marginal_widths
        bandwidth = _BANDWIDTH_FACTOR * marginal_width * self.draw_count**-0.2
        variance = bandwidth**2 - conditional_width**2
        if variance <= 0:
            return None
        distances = self._centers[:, None] - self._centers
        kernel = np.exp(-0.5 * distances**2 / variance) * self._widths
        return kernel / kernel.sum(axis=1, keepdims=True)

    def _build_tail_cells(self, side: int) -> _TailCells | None:
        """Return the cells beyond the nearest cutoff, at an infinite end that chains do not reach.

        ``side`` is 0 for the lower end and 1 for the upper.
        """
        sign, sample = 2 * side - 1, self.sample
        is_unsampled = sample.is_truncated[side] or self.divergent_mask[side]
        if not (math.isinf(self.axis.get_bound(sign)) and is_unsampled):
            return None
        t, log_densities = sample.tails.compute_log_densities(side, self.prior, sample.model.data)
        # The approximation is normalized to the draws at its first point, which is in the bulk.
        densities = self._group_masses.sum(axis=0) / self._widths
        log_densities += np.log(np.interp(t[0], self._centers, densities)) - log_densities[0]
        cutoffs = [self.axis.get_cutoffs(decades)[side] for decades in CUTOFF_DECADES]
        edges = np.unique(np.linspace(cutoffs[:-1], cutoffs[1:], _TAIL_CELLS_PER_CUTOFF + 1))
        # Interpolate between the probes, and continue with the tail exponent beyond the last. The
        # sign makes the positions increase outward, as `np.interp` requires.
        outward_centers = sign * (edges[1:] + edges[:-1]) / 2
        outward_t = sign * t
        cell_logs = np.interp(outward_centers, outward_t, np.maximum(log_densities, _MIN_LOG))
        extrapolations = np.maximum(outward_centers - outward_t[-1], 0)
        cell_logs += extrapolations * max(self.tail_exponents[side], _MIN_LOG)
        return _TailCells(edges, np.exp(np.minimum(cell_logs, _MAX_LOG)) * np.diff(edges))

    def _find_cells_within_cutoffs(self, decades: float, edges: Floats) -> Bools:
        """Return the mask of the cells that remain if the divergent ends are cut off."""
        low, high = np.where(self.divergent_mask, self.axis.get_cutoffs(decades), [-np.inf, np.inf])
        return (edges[:-1] >= low) & (edges[1:] <= high)

    def _build_curve(self, masses: Floats, decades: float) -> DensityCurve:
        """Build the posterior from the masses of the cells, with its tails and cutoffs."""
        edges = self._edges
        densities = masses / self._midpoint_corrections / self._widths
        if self._smoothing_matrix is not None:
            densities = self._smoothing_matrix @ densities
        for side, tail in enumerate(self._tails):
            if tail is not None:
                edges, masses, densities = _attach_tail(edges, masses, densities, tail, side)
        kept_cells = np.flatnonzero(self._find_cells_within_cutoffs(decades, edges))
        centers = (edges[1:] + edges[:-1]) / 2
        # The density per unit of the POI is interpolated, since it levels off towards a bound,
        # where the cells are wide.
        log_densities = np.log(np.maximum(densities, _TINY)) - self.axis.compute_log_jacobian(
            centers
        )

        def interpolate_log_density(t: Floats) -> Floats:
            return np.interp(t, centers, log_densities) + self.axis.compute_log_jacobian(t)

        kept_edges = edges[kept_cells[0] : kept_cells[-1] + 2]
        return DensityCurve(self.axis, kept_edges, masses[kept_cells], interpolate_log_density)

    def build_truncated_curve(self, decades: float) -> DensityCurve:
        """Return the posterior with its divergent ends cut off at one of `CUTOFF_DECADES`."""
        return self._build_curve(self._group_masses.sum(axis=0), decades)

    @cached_property
    def curve(self) -> DensityCurve:
        """The posterior under the farthest cutoff."""
        return self.build_truncated_curve(CUTOFF_DECADES[-1])

    @property
    def extrapolated_fraction(self) -> float:
        """The fraction of the posterior that comes from Laplace's approximation, not from draws."""
        return (
            sum(tail.masses.sum() for tail in self._tails if tail is not None)
            / self.curve.total_mass
        )

    # Errors

    @cached_property
    def jackknife_curves(self) -> list[DensityCurve]:
        """The posterior without each group of draws in turn."""
        total_masses = self._group_masses.sum(axis=0)
        scale = _GROUP_COUNT / (_GROUP_COUNT - 1)
        return [
            self._build_curve(np.maximum(total_masses - masses, 0) * scale, CUTOFF_DECADES[-1])
            for masses in self._group_masses
        ]

    def compute_jackknife_deviations(
        self, pieces: IntervalPieces, level: float, kind: str
    ) -> Floats:
        """Compute the jackknife deviations of an interval's endpoints.

        Parameters
        ----------
        pieces : tuple of (float, float)
            The interval, as `curve` gives it.
        level : float
            Its credibility level.
        kind : str
            Its kind. For ``"hpd"`` only the two outermost endpoints are used.

        Returns
        -------
        ndarray, shape (group_count, endpoint_count)
            The squares in a column sum to that endpoint's variance. Posteriors from the same
            draws share their groups, so deviations can be subtracted to get a correlated error.
        """
        endpoints = np.ravel(pieces)
        if kind == "hpd":
            endpoints = endpoints[[0, -1]]
            estimates = np.array(
                [
                    np.ravel(curve.compute_credible_set(level, kind))[[0, -1]]
                    for curve in self.jackknife_curves
                ]
            )
        else:
            estimates = self._linearize_quantiles(endpoints)
        estimates = np.where(np.isfinite(estimates) & np.isfinite(endpoints), estimates, 0.0)
        deviations = estimates - estimates.mean(axis=0)
        return deviations * _STOPPING_BIAS * math.sqrt(1 - 1 / _GROUP_COUNT)

    def _linearize_quantiles(self, quantiles: Floats) -> Floats:
        """Return the quantiles without each group, to first order and up to a constant.

        A change δ of the probability below a quantile moves it by −δ / density. The result has
        shape (group_count, quantile_count).
        """
        t = self.axis.to_t(quantiles)
        groups = self._group_masses
        below = np.array([np.interp(t, self._edges, np.append(0, np.cumsum(g))) for g in groups])
        above = np.array(
            [np.interp(t, self._edges, np.append(np.cumsum(g[::-1])[::-1], 0)) for g in groups]
        )
        # Convert each group's own masses to those of all other groups.
        below, above = below.sum(axis=0) - below, above.sum(axis=0) - above
        # The smaller tail is used, since it has the better precision.
        tail_probabilities = np.where(below[0] < above[0], -below, above) / (below + above)
        return tail_probabilities / np.maximum(self.curve.pdf(quantiles), _TINY)

    def estimate_endpoint_errors(self, pieces: IntervalPieces, kind: str) -> Floats:
        """Return each endpoint's error. See `compute_jackknife_deviations` for the arguments."""
        below, _ = self.curve.compute_tail_probabilities(np.ravel(pieces))
        # The endpoints alternate between lower and upper ends of pieces.
        level = float((below[1::2] - below[::2]).sum())
        if kind == "hpd":
            below = below[[0, -1]]
        squares = self.compute_jackknife_deviations(pieces, level, kind) ** 2
        errors = np.sqrt(squares.sum(axis=0))
        is_far = np.minimum(below, 1 - below) < _FAR_TAIL_PROBABILITY
        is_dominated = squares.max(axis=0) > _MAX_GROUP_VARIANCE_FRACTION * errors**2
        errors = np.where(is_far & is_dominated, _FAR_TAIL_ERROR_FACTOR * errors, errors)
        spread = np.ptp(self.curve.approximate_quantile(np.array([0.16, 0.84])))
        discretization_error = CELL_STEP**2 / 8 * spread
        return np.hypot(errors, discretization_error)

    # The weights of the draws

    def _compute_joint_masses(self, max_draw_count: int) -> tuple[Floats, Floats]:
        """Return thinned draws, and their reweighted masses, shape (draw_count, cell_count)."""
        sample = self.sample
        points = sample.get_natural_draws(max_draw_count)
        batches = sample.compute_cell_probabilities(
            points, self.prior.weight, sample.model.data, self._edges
        )
        return points, np.vstack(list(batches)) * self._prior_ratios

    @property
    def is_unweighted(self) -> bool:
        """Whether the draws are from this posterior itself, and need no weights."""
        integrand = self.sample.integrand
        if integrand.log_correction is not None:
            return False
        # A narrow prior leaves mass in one cell, so the cells of the draws themselves count too.
        masses = np.array([self._group_masses.sum(axis=0), self._sampled_masses])
        has_mass = (masses > _MIN_CELL_MASS * masses.sum(axis=1, keepdims=True)).any(axis=0)
        ratios = self._prior_ratios[has_mass]
        return (
            self.prior.weight == integrand.weight
            and np.ptp(ratios) < _MAX_RATIO_VARIATION * ratios.max()
        )

    @cached_property
    def efficiency(self) -> float:
        """The effective fraction of the n draws, (Σ w)² / (n Σ w²) for their weights w."""
        if self.is_unweighted:
            return 1.0
        _, masses = self._compute_joint_masses(_EFFICIENCY_DRAW_COUNT)
        cell_mask = self._find_cells_within_cutoffs(CUTOFF_DECADES[0], self._edges)
        weights = masses[:, cell_mask].sum(axis=1)
        return float(np.nan_to_num(weights.sum() ** 2 / (len(weights) * weights @ weights)))

    def compute_log_mean_weight(self) -> tuple[float, float]:
        """Return ln of this prior's evidence over that of the sampling prior, and its error."""
        masses = self._group_masses.sum(axis=1)
        groups = np.array_split(range(self.draw_count // BLOCK_SIZE), _GROUP_COUNT)
        block_counts = np.array([len(group) for group in groups])
        means = masses / (block_counts * BLOCK_SIZE)
        log_mean = math.log(masses.sum() / self.draw_count) + self._log_scale
        return log_mean, float(means.std(ddof=1) / means.mean() / math.sqrt(_GROUP_COUNT))

    def resample_points(self, count: int, rng: np.random.Generator) -> Floats:
        """Draw equally weighted points, by stratified resampling of pairs of a draw and a cell.

        Parameters
        ----------
        count : int
            The number of points.
        rng : numpy.random.Generator
            The source of randomness.

        Returns
        -------
        ndarray, shape (count, parameter_count)
            Points of the likelihood.
        """
        model = self.sample.model
        poi_index = model.layout.poi_index
        draws, masses = self._compute_joint_masses(_RESAMPLING_DRAW_COUNT)
        masses = masses * self._find_cells_within_cutoffs(CUTOFF_DECADES[-1], self._edges)
        # The sum runs over the flattened array, so an index encodes a draw and a cell. One position
        # is drawn in each of `count` equal strata.
        cumulative = np.cumsum(masses)
        positions = (np.arange(count) + rng.random(count)) / count * cumulative[-1]
        draw_indices, cells = np.divmod(np.searchsorted(cumulative, positions), masses.shape[1])
        points = draws[draw_indices]
        if self.has_wide_conditionals:  # otherwise the draw's POI is more accurate than a cell
            t = self._edges[cells] + rng.random(count) * self._widths[cells]
            points[:, poi_index] = self.axis.to_x(t)
        # A selected cell has nonzero density at its center, but may have a negative rate elsewhere.
        is_impossible = ~(model.likelihood.compute_log_likelihood(points, model.data) > -np.inf)
        points[is_impossible, poi_index] = self.axis.to_x(self._centers[cells[is_impossible]])
        return points


def _attach_tail(
    edges: Floats, masses: Floats, densities: Floats, tail: _TailCells, side: int
) -> tuple[Floats, Floats, Floats]:
    """Replace the cells beyond the start of ``tail``, and return edges, masses and densities."""
    sign = 2 * side - 1
    # Indexing with `outward` reverses the order for the lower tail, so one expression serves both
    # sides.
    outward = slice(None, None, sign)
    junction = tail.edges[outward][0]
    is_inner_edge = sign * (edges - junction) <= 0
    is_inner_cell = is_inner_edge[1:] & is_inner_edge[:-1]
    gap = [] if junction in edges else [0.0]  # an empty cell, if the grid ends before the tail

    def join_values(inner_values: Floats, tail_values: Floats) -> Floats:
        parts = [inner_values[is_inner_cell][outward], gap, tail_values[outward]]
        return np.concatenate(parts)[outward]

    return (
        np.unique(np.append(edges[is_inner_edge], tail.edges)),
        join_values(masses, tail.masses),
        join_values(densities, tail.masses / np.diff(tail.edges)),
    )
