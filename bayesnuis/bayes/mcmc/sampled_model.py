"""Sets up and runs the NUTS chains for a model.

`PosteriorSample` selects the sampling prior and the whitening, runs a `NutsSampler`, and reduces
its draws to conditional probabilities on a grid of the POI. `reweighting` turns those into the
posterior under any prior.

The *sampling prior* is the piecewise approximation to the POI's prior under which the chains run.
The grid consists of *cells* in t, the unbounded variable of the POI's axis. A *side* is 0 for the
lower end of that axis and 1 for the upper. Other terms are defined in `bayesnuis.bayes`.
"""

import math
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache, partial

import numpy as np

from bayesnuis.bayes.density.integrand import Integrand
from bayesnuis.bayes.density.smooth_boundaries import (
    PROBE_STEP,
    select_boundary_widths,
    smooth_boundaries,
)
from bayesnuis.bayes.mcmc import conditionals
from bayesnuis.bayes.mcmc.chains import Chains
from bayesnuis.bayes.mcmc.conditionals import Cells, ConditionalDensity
from bayesnuis.bayes.mcmc.folding import ModeFolding
from bayesnuis.bayes.mcmc.sampling import BLOCK_SIZE, INITIAL_DRAW_COUNT, NutsSampler
from bayesnuis.bayes.mcmc.tails import LaplaceTails, move_inside_bounds
from bayesnuis.bayes.mcmc.target import SamplingPrior, TargetDensity
from bayesnuis.bayes.mcmc.whitening import Whitening
from bayesnuis.errors import ConvergenceError
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.numerics.integrate.axis import (
    CUTOFF_DECADES,
    AxisTransform,
    compute_tail_exponents,
    is_divergent,
)
from bayesnuis.priors.prior import ResolvedPrior
from bayesnuis.priors.weights import PriorWeight, split_weight

_MAX_MODE_COUNT = 16  # a folded gradient costs one gradient for each mode
_MAX_MODE_DEPTH = 8.0  # in ln L; a lower maximum cannot move a limit by its error

# Thresholds on the log height of a divergent tail, relative to the center of the posterior.
_HEAVY_TAIL_LOG_HEIGHT = -12
_DOMINANT_TAIL_LOG_HEIGHT = 3
_SLOPE_DRAW_COUNT = 200  # draws of θ at which the slope of the density at a bound is evaluated

_KNOTS_PER_SEGMENT = 33  # of the sampling prior, between two breakpoints of the axis
_MIN_LOG_PRIOR = -1e12  # relative to its maximum; keeps the interpolation finite
# The sampling prior falls at this rate in t beyond a cutoff towards infinity, which confines the
# chains.
_TRUNCATION_DECAY_RATE = 4.0


class PosteriorSample:
    """One set of chains, under an approximation to ``prior``. Call `start` to run them.

    Parameters
    ----------
    model : Model
        The model and its data.
    axis : AxisTransform
        The axis of the POI, over the support of ``prior``.
    prior : ResolvedPrior
        The prior to approximate.
    modes : ndarray, shape (mode_count, parameter_count)
        The local maxima of the likelihood, highest first.
    seed, stream_index : int
        Together they seed the chains.

    Attributes
    ----------
    integrand : Integrand
        The sampled integrand, which `start` may replace by a smoothed one.
    sampler : NutsSampler
        The chains.
    sampling_prior : SamplingPrior or None
        The prior of the POI under which they run; None if it is flat.
    tails : LaplaceTails
        The marginal likelihood beyond their range.
    is_truncated : ndarray of bool, shape (2,)
        The ends at which the posterior under ``prior`` diverges. There the sampling prior keeps
        the chains near or within the nearest cutoff.
    has_heavy_tail : bool
        Whether such a tail holds appreciable mass. It is then difficult to sample, and another
        prior may suppress it.
    has_dominant_tail : bool
        Whether such a tail is much higher than the center, so that no result is possible.
    """

    def __init__(
        self,
        model: Model,
        axis: AxisTransform,
        prior: ResolvedPrior,
        modes: Floats,
        seed: int,
        stream_index: int,
    ) -> None:
        self.model = model
        self.axis = axis
        self.integrand = Integrand.get_shared(model.likelihood, split_weight(prior.weight)[0])
        self._modes = modes
        self._rng = np.random.default_rng([seed, stream_index])
        self._conditionals: dict[PriorWeight | None, ConditionalDensity] = {}
        self._block_sums: dict[PriorWeight | None, list[Floats]] = {}

        # Find the ends at which the posterior diverges, and how high those tails are.
        target = TargetDensity(self.integrand, axis)
        nuisance_start = self.integrand.convert_to_unbounded(modes)[0]
        self.tails = LaplaceTails(target, axis, model.data, nuisance_start)
        slopes = [self._compute_tail_slope(side, prior, modes[:1]) for side in (0, 1)]
        self.is_truncated = is_divergent(np.array(slopes))
        log_heights = [
            self.tails.compute_log_height(side, prior, model.data)
            for side in (0, 1)
            if self.is_truncated[side]
        ]
        max_log_height = max(log_heights, default=-np.inf)
        self.has_heavy_tail = max_log_height > _HEAVY_TAIL_LOG_HEIGHT
        self.has_dominant_tail = max_log_height > _DOMINANT_TAIL_LOG_HEIGHT

        knots, log_priors = self._tabulate_sampling_prior(prior)
        self.sampling_prior = SamplingPrior(knots, log_priors) if np.ptp(log_priors) > 0 else None

        # The maxima of asymmetric systematics are far from normal, which folding needs, and chains
        # usually move between them. `start` verifies that they do.
        whitening: Whitening | ModeFolding
        if len(modes) > 1 and model.penalized_profile.may_be_multimodal:
            whitening = self._build_folding(target)
        else:
            t_center, t_width = _estimate_poi_location(axis, knots, log_priors)
            start = target.layout.build_points(t_center, nuisance_start)
            whitening = target.build_whitening(start, model.data, t_width)

        # A report requests the same runs under one seed, so those of the last seed are kept.
        get_run_cache: Callable[[int], dict[object, Chains]]
        get_run_cache = model.get_cached("runs", lambda: lru_cache(maxsize=1)(lambda seed: {}))
        self._run_cache: dict[object, Chains] = get_run_cache(seed)
        self.sampler = self._build_sampler(target, whitening)

    @property
    def target(self) -> TargetDensity:
        """The target in the variables that the sampler has selected."""
        return self.sampler.target

    # Setup

    def _tabulate_sampling_prior(self, prior: ResolvedPrior) -> tuple[Floats, Floats]:
        """Return knots in t and the log of ``prior``, modified beyond a truncating cutoff."""
        axis = self.axis
        breakpoints = axis.build_panel_edges(prior.breakpoints)
        knots = np.unique(np.linspace(breakpoints[:-1], breakpoints[1:], _KNOTS_PER_SEGMENT))
        log_priors = prior.log_density(axis.to_x(knots), self.model.data[None])[0]
        max_log_prior = log_priors[np.isfinite(log_priors)].max(initial=-1e300)
        log_priors = np.maximum(log_priors - max_log_prior, _MIN_LOG_PRIOR)
        for side, cutoff in enumerate(axis.get_cutoffs(CUTOFF_DECADES[0])):
            if self.is_truncated[side]:
                sign = 2 * side - 1
                distances = (knots - cutoff) * sign
                # Towards a finite bound a constant prior suffices, since the Jacobian decays.
                decay_rate = _TRUNCATION_DECAY_RATE if math.isinf(axis.get_bound(sign)) else 0.0
                continuation = np.interp(cutoff, knots, log_priors) - decay_rate * distances
                log_priors = np.where(distances > 0, continuation, log_priors)
        return knots, log_priors

    def _convert_to_target_points(self, modes: Floats) -> Floats:
        """Map points of the likelihood to the target, moving a POI off its bounds."""
        poi_values = modes[:, self.model.layout.poi_index]
        t = self.axis.to_t(np.array([move_inside_bounds(self.axis, value) for value in poi_values]))
        return self.integrand.layout.build_points(t, self.integrand.convert_to_unbounded(modes))

    def _build_folding(self, target: TargetDensity) -> ModeFolding:
        """Return the folding of all modes of the likelihood."""
        if len(self._modes) > _MAX_MODE_COUNT:
            raise ConvergenceError(
                f"the likelihood has {len(self._modes)} separate maxima, and at most "
                f"{_MAX_MODE_COUNT} can be sampled together; bound the parameters that are "
                "periodic or symmetric"
            )
        data, sampling_prior = self.model.data, self.sampling_prior
        starts = self._convert_to_target_points(self._modes)
        whitenings = [target.build_whitening(start, data) for start in starts]
        return ModeFolding(
            whitenings,
            lambda points: target.compute_log_densities(points, data, sampling_prior),
            self._rng,
        )

    def _build_sampler(
        self, target: TargetDensity, whitening: Whitening | ModeFolding
    ) -> NutsSampler:
        """Return an untuned sampler that shares this sample's generator and run cache."""
        return NutsSampler(
            target, self.model.data, self.sampling_prior, whitening, self._rng, self._run_cache
        )

    def start(self) -> None:
        """Tune the sampler and draw an initial sample.

        Raises
        ------
        ConvergenceError
            If the chains fail their diagnostics, or do not reach a mode of significant height.
        """
        self.sampler.tune()
        self._smooth_boundaries()
        self.sampler.extend(INITIAL_DRAW_COUNT)
        if len(self._modes) == 1 or isinstance(self.sampler.whitening, ModeFolding):
            return
        # Without folding, verify that chains started at each other mode reach the same region.
        log_likelihoods = self.model.likelihood.compute_log_likelihood(self._modes, self.model.data)
        significant_modes = self._modes[log_likelihoods > log_likelihoods[0] - _MAX_MODE_DEPTH]
        for point in self._convert_to_target_points(significant_modes[1:_MAX_MODE_COUNT]):
            if name := self.sampler.find_unmixed_parameter(point):
                raise ConvergenceError(
                    f"the likelihood has separate maxima in {name}, between which the sampler does "
                    "not move. Symmetrise any systematic that shifts a yield the same way for both "
                    "signs, or fix all but three nuisance parameters, which quadrature supports"
                )

    def _smooth_boundaries(self) -> None:
        """If the pilot draws lie next to zero-rate boundaries, smooth those and tune again."""
        whitening, draws = self.sampler.whitening, self.sampler.flat_draws
        steps = PROBE_STEP * np.random.default_rng(0).standard_normal(draws.shape)
        stepped_draws = self.target.convert_to_natural(
            whitening.unwhiten_points(whitening.whiten_points(draws) + steps)
        )
        widths = select_boundary_widths(self.integrand, self.get_natural_draws(), stepped_draws)
        if widths is None:
            return
        self.integrand = self.model.get_cached(
            ("smoothed", self.integrand, widths.tobytes()),
            partial(smooth_boundaries, self.integrand, widths),
        )
        target = TargetDensity(self.integrand, self.axis, funnels=self.target.funnels)
        if isinstance(whitening, ModeFolding):
            whitening = self._build_folding(target)
        self.sampler = self._build_sampler(target, whitening)
        self.sampler.tune()

    # Tails

    def _compute_tail_slope(self, side: int, prior: ResolvedPrior, points: Floats) -> float:
        """Return the outward slope in t of the log posterior at the lower (0) or upper (1) end.

        At a finite bound it is the largest slope of the conditional densities at ``points``.
        """
        axis, data = self.axis, self.model.data
        if math.isinf(axis.get_bound(2 * side - 1)):
            return self.tails.compute_slope(side, prior, data)
        t = axis.build_tail_probes(*axis.get_cutoffs(CUTOFF_DECADES[-1]))[side]
        poi_values = axis.to_x(t)
        log_likelihoods, log_weights = self._get_conditional(prior.weight)(points, data, poi_values)
        log_priors = prior.log_density(poi_values, data[None])[0]
        log_densities = log_likelihoods + log_weights + log_priors + axis.compute_log_jacobian(t)
        return float(compute_tail_exponents(t[None], log_densities[:, None]).max())

    def compute_tail_slopes(self, prior: ResolvedPrior) -> Floats:
        """Return the outward slope in t of the log posterior under ``prior``, at both ends."""
        points = self.get_natural_draws(_SLOPE_DRAW_COUNT)
        return np.array([self._compute_tail_slope(side, prior, points) for side in (0, 1)])

    # Draws and conditional densities

    def get_natural_draws(self, max_count: int | None = None) -> Floats:
        """Return the draws as points of the likelihood, one chain after another.

        With ``max_count`` they are thinned evenly to at most that number.
        """
        draws = self.sampler.flat_draws
        stride = math.ceil(len(draws) / (max_count or len(draws)))
        return self.target.convert_to_natural(draws[::stride])

    @cached_property
    def edges(self) -> Floats:
        """The cell edges in t, which are fixed by the draws at first use."""
        sampler = self.sampler
        return conditionals.build_cell_edges(self.axis, sampler.poi_draws, sampler.poi_modes)

    def compute_log_sampling_prior(self, t: Floats) -> Floats:
        """Return the log of the sampling prior at ``t``, per unit of the POI."""
        return self.sampling_prior(t) if self.sampling_prior else np.zeros_like(t)

    def _get_conditional(self, weight: PriorWeight | None) -> ConditionalDensity:
        """Return the cached conditional density with ``weight``, unless the integrand has it."""
        if weight == self.integrand.weight:
            weight = None
        if self.integrand.log_correction is None:
            return ConditionalDensity.get_shared(self.integrand, weight)
        # A smoothed integrand belongs to one data set, so the likelihood must not cache it.
        if weight not in self._conditionals:
            self._conditionals[weight] = ConditionalDensity(self.integrand, weight)
        return self._conditionals[weight]

    def compute_cell_probabilities(
        self, points: Floats, weight: PriorWeight | None, data: Floats, edges: Floats
    ) -> Iterator[Floats]:
        """Compute p(cell | θ) under the sampling prior, times ``weight``, for each draw.

        Parameters
        ----------
        points : ndarray, shape (draw_count, parameter_count)
            The draws, as points of the likelihood.
        weight : PriorWeight or None
            The factor of a prior that depends on the nuisance parameters θ.
        data : ndarray, shape (column_count,)
            The data from whose posterior the draws come.
        edges : ndarray, shape (cell_count + 1,)
            The cell edges in t.

        Returns
        -------
        iterator of ndarray, shape (batch_size, cell_count)
            Consecutive batches of draws.
        """
        t = (edges[1:] + edges[:-1]) / 2
        # The midpoint rule: a cell's width in the POI is its width in t times dPOI/dt.
        log_poi_widths = np.log(np.diff(edges)) + self.axis.compute_log_jacobian(t)
        cells = Cells(t, self.axis.to_x(t), log_poi_widths + self.compute_log_sampling_prior(t))
        conditional = self._get_conditional(weight)
        return conditionals.iterate_cell_probabilities(conditional, points, data, cells, BLOCK_SIZE)

    def compute_block_sums(self, weight: PriorWeight | None) -> Floats:
        """Sum `compute_cell_probabilities` over each block of `BLOCK_SIZE` draws.

        The result has shape (block_count, cell_count), one chain after another. Only draws that
        are new since the last call with this ``weight`` are evaluated.
        """
        sums = self._block_sums.setdefault(weight, [])
        chain_count, draws_per_chain, dimension = self.sampler.draws.shape
        cell_count = len(self.edges) - 1
        summed_count = sum(part.shape[1] for part in sums) * BLOCK_SIZE
        if summed_count < draws_per_chain:
            new_draws = self.sampler.draws[:, summed_count:].reshape(-1, dimension)
            batches = self.compute_cell_probabilities(
                self.target.convert_to_natural(new_draws), weight, self.model.data, self.edges
            )
            # Each chain has a multiple of `BLOCK_SIZE` new draws, so no block spans two chains.
            blocks = [batch.reshape(-1, BLOCK_SIZE, cell_count).sum(axis=1) for batch in batches]
            sums.append(np.vstack(blocks).reshape(chain_count, -1, cell_count))
        return np.concatenate(sums, axis=1).reshape(-1, cell_count)


def _estimate_poi_location(
    axis: AxisTransform, knots: Floats, log_priors: Floats
) -> tuple[float, float]:
    """Return the posterior's median and standard deviation in t, for a normal likelihood."""
    with np.errstate(over="ignore"):
        pulls = (axis.to_x(knots) - axis.center) / axis.width
        log_densities = log_priors + axis.compute_log_jacobian(knots) - 0.5 * pulls**2
    cumulative = np.cumsum(np.exp(log_densities - log_densities.max()) * np.gradient(knots))
    low, median, high = np.interp([0.16, 0.5, 0.84], cumulative / cumulative[-1], knots)
    return median, (high - low) / 2
