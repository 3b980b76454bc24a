"""Tunes NUTS for a target, checks the chains, and extends them on demand.

`NutsSampler.tune` makes pilot runs, which refit the whitening. If trajectories diverge, it tries
a funnel transform and then smaller steps. `NutsSampler.extend` adds draws until R-hat and the
effective sample size are acceptable, or raises `ConvergenceError`.

The *target* is the posterior in unbounded variables (t, u), where t is the POI's; see `target`.
NUTS runs in variables z, which a *whitening* maps to the target; see `whitening` and `folding`. A
*pilot run* is a short run to tune on. For the *funnel transform*, see `funnels`.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from bayesnuis import progress
from bayesnuis.bayes.mcmc.chains import Chains, compute_rhat_and_ess, run_nuts
from bayesnuis.bayes.mcmc.folding import ModeFolding
from bayesnuis.bayes.mcmc.funnels import build_funnel_transform
from bayesnuis.bayes.mcmc.target import SamplingPrior, TargetDensity
from bayesnuis.bayes.mcmc.whitening import Whitening
from bayesnuis.errors import ConvergenceError
from bayesnuis.graph.structure import compute_graph_digest
from bayesnuis.numerics.arrays import Bools, Floats

CHAIN_COUNT = 4
BLOCK_SIZE = 50  # consecutive draws that are summed together; every run is a multiple of this
INITIAL_DRAW_COUNT = 2000  # over all chains, as is the maximum
MAX_DRAW_COUNT = 400_000
TARGET_ACCEPTANCE_RATES = (0.8, 0.95, 0.99)  # tried in turn; a higher rate means smaller steps

# The numbers of draws in each chain of a run.
_PILOT_DRAW_COUNT = 250
_PILOT_TUNING_COUNT = 150
_EXTENSION_TUNING_COUNT = 100
_MIXING_TEST_DRAW_COUNT = 150

# Chains start from the mode plus normal noise of these widths in z. A perturbation is rejected if
# it lowers the log-density by more than the second constant plus the dimension.
_START_NOISE_WIDTHS = (0.01, 0.1, 0.5)
_MAX_START_LOG_DROP = 10

# Fractions of divergent transitions: above the first the sampler adapts, and adds a note if that
# fails; above the second the draws are refused.
_TOLERATED_DIVERGENT_FRACTION = 1e-3
_MAX_DIVERGENT_FRACTION = 2e-2
# A funnel transform slows each gradient, so it may leave at most this fraction of the divergences.
_MAX_REMAINING_DIVERGENCES = 0.5
# It may lengthen trajectories by at most this factor; the next target acceptance doubles them.
_MAX_TRAJECTORY_GROWTH = 1.5

_MAX_RHAT = 1.01
_MIN_EFFECTIVE_SAMPLE_SIZE = 400
_CHECKED_VARIABLE_COUNT = 3  # besides the POI, since the diagnostics are slow for many variables
# Sampling is abandoned early if R-hat exceeds this after this number of draws.
_ABANDON_RHAT = 1.3
_MIN_DRAWS_TO_ABANDON = 6000
_MAX_MEAN_SEPARATION = 2.0  # in standard deviations, between chains that sample the same mode


@dataclasses.dataclass(frozen=True)
class _TargetRun:
    """`Chains` as points of the target, which stay valid when the whitening changes."""

    draws: Floats
    divergence_starts: Floats
    diverging: Bools
    gradients_per_iteration: float  # of all chains together


class NutsSampler:
    """Four NUTS chains for one target and one set of data.

    Parameters
    ----------
    target : TargetDensity
        The density. Tuning may replace it by one with a funnel transform.
    data : ndarray, shape (column_count,)
        The data.
    sampling_prior : SamplingPrior or None
        The prior of the POI; None for a flat one.
    whitening : Whitening or ModeFolding
        The initial map from the sampler's variables z to points of the target.
    rng : numpy.random.Generator
        The source of start points and of the runs' seeds.
    run_cache : dict, optional
        Earlier runs on the same data, so that an identical run is not repeated.

    Attributes
    ----------
    draws : ndarray, shape (chain_count, draws_per_chain, dimension)
        Points of the current `target`, including those of the last pilot run.
    diverging : ndarray of bool, shape (chain_count, draws_per_chain)
        The divergent transitions.
    diagnostics : dict
        The results of the last convergence check.
    """

    def __init__(
        self,
        target: TargetDensity,
        data: Floats,
        sampling_prior: SamplingPrior | None,
        whitening: Whitening | ModeFolding,
        rng: np.random.Generator,
        run_cache: dict[object, Chains] | None = None,
    ) -> None:
        self.target = target
        self.data = data
        self.sampling_prior = sampling_prior
        self.whitening = whitening
        self.target_accept = TARGET_ACCEPTANCE_RATES[0]
        self.draws = np.empty((CHAIN_COUNT, 0, len(whitening.center)))
        self.diverging = np.empty((CHAIN_COUNT, 0), dtype=bool)
        self.diagnostics: dict[str, Any] = {}
        self._rng = rng
        self._run_cache = {} if run_cache is None else run_cache
        self._gradient_count = 0

    @property
    def draw_count(self) -> int:
        """The number of draws in all chains together."""
        return self.draws.shape[0] * self.draws.shape[1]

    @property
    def flat_draws(self) -> Floats:
        """`draws`, one chain after another: shape (draw_count, dimension)."""
        return self.draws.reshape(self.draw_count, -1)

    @property
    def poi_draws(self) -> Floats:
        """The draws of t, shape (chain_count, draws_per_chain)."""
        return self.draws[..., self.target.layout.poi_index]

    @property
    def poi_modes(self) -> Floats:
        """The center of each mode in t, and its width up to 1: shape (mode_count, 2)."""
        if isinstance(self.whitening, ModeFolding):
            poi_index = self.target.layout.poi_index
            widths = np.linalg.norm(self.whitening.factors[:, poi_index], axis=1)
            return np.column_stack([self.whitening.centers[:, poi_index], np.minimum(widths, 1.0)])
        low, median, high = np.quantile(self.poi_draws, [0.16, 0.5, 0.84])
        return np.array([[median, min(median - low, high - median, 1.0)]])

    @property
    def notes(self) -> tuple[str, ...]:
        """A note on the divergences, if there are more than the tolerated fraction."""
        if self.diverging.mean() <= _TOLERATED_DIVERGENT_FRACTION:
            return ()
        return (
            f"{self.diverging.sum()} of {self.draw_count} trajectories diverged at a target "
            f"acceptance of {self.target_accept}.",
        )

    def compute_log_densities(self, z: Floats) -> Floats:
        """Return the sampled log-density, including Jacobians, at each row of ``z``."""

        def compute_log_target(points: Floats) -> Floats:
            return self.target.compute_log_densities(points, self.data, self.sampling_prior)

        return self.whitening.compute_log_densities(z, compute_log_target)

    # Runs

    def _select_starts(self) -> Floats:
        """Return a z of finite density for each chain: its last draw, or a point near the mode."""
        if self.draw_count:
            return self.whitening.whiten_points(self.draws[:, -1])
        dimension = self.draws.shape[2]
        starts = np.zeros((CHAIN_COUNT, dimension))
        for width in _START_NOISE_WIDTHS:
            candidates = starts + width * self._rng.standard_normal(starts.shape)
            thresholds = self.compute_log_densities(starts) - _MAX_START_LOG_DROP - dimension
            is_accepted = self.compute_log_densities(candidates) > thresholds
            starts[is_accepted] = candidates[is_accepted]
        if not np.isfinite(self.compute_log_densities(starts)).all():
            raise ConvergenceError(
                "no point of non-zero posterior density was found to start the sampler from; "
                "check that the data are possible under the model and the prior"
            )
        return starts

    def _run_chains(self, draws_per_chain: int, tuning_count: int, starts: Floats) -> Chains:
        """Run NUTS in z from ``starts``, or return the identical run from the cache."""
        target, whitening, prior = self.target, self.whitening, self.sampling_prior
        seed = int(self._rng.integers(2**63))
        settings = (draws_per_chain, tuning_count, self.target_accept, seed)
        arrays = (starts, whitening.center, whitening.factor, prior.log_densities if prior else 0)
        key = (
            target.integrand,
            target.axis,
            target.funnels,
            compute_graph_digest([], *arrays),
            *settings,
        )
        if key not in self._run_cache:
            density = target.build_log_density(self.data, whitening, prior)
            self._run_cache[key] = self._unmark_pole_divergences(
                run_nuts(density, starts, *settings)
            )
        chains = self._run_cache[key]
        self._gradient_count += chains.gradient_count
        return chains

    def _unmark_pole_divergences(self, chains: Chains) -> Chains:
        """Unmark the divergences at a pole of the rate transform, where the density is 0."""
        integrand, whitening = self.target.integrand, self.whitening
        if not (integrand.rate_transform and chains.diverging.any()):
            return chains
        _, divergence_count, dimension = chains.divergence_points.shape
        z = chains.divergence_points.reshape(-1, dimension)
        with np.errstate(all="ignore"):
            # A folded density has a pole wherever the image of z in any mode has one.
            if isinstance(whitening, ModeFolding):
                images = whitening.compute_images(z)
            else:
                images = whitening.unwhiten_points(z)
            points = self.target.to_integrand_points(images.reshape(-1, dimension))
        # The axes are (start or end of the divergent step, divergence, mode).
        is_near_pole = integrand.is_near_pole(points).reshape(2, divergence_count, -1)
        diverging = chains.diverging.copy()
        diverging[chains.diverging] = ~is_near_pole.any(axis=(0, 2))
        return dataclasses.replace(chains, diverging=diverging)

    def _continue_chains(
        self, draws_per_chain: int, tuning_count: int
    ) -> tuple[Chains, _TargetRun]:
        """Run from the last draws, and return the result in z and as points of the target."""
        chains = self._run_chains(draws_per_chain, tuning_count, self._select_starts())
        run = _TargetRun(
            draws=self.whitening.unwhiten_points(chains.draws),
            divergence_starts=self.whitening.unwhiten_points(chains.divergence_points[0]),
            diverging=chains.diverging,
            gradients_per_iteration=chains.gradient_count / (draws_per_chain + tuning_count),
        )
        return chains, run

    # Tuning

    def warm_up(self) -> None:
        """Tune the sampler, and draw an initial sample that passes the convergence check."""
        self.tune()
        self.extend(INITIAL_DRAW_COUNT)

    def tune(self) -> None:
        """Make pilot runs to select the variables and the step size. This replaces `draws`."""
        with progress.track_task("Tuning the sampler"):
            initial = self.whitening
            run = self._run_pilot()
            if isinstance(initial, Whitening) and initial.has_ridge(self.target.layout.poi_index):
                run = self._try_softplus_transform(initial, run)
            while self._reduce_divergences(run):
                run = self._run_pilot()

    def _run_pilot(self) -> _TargetRun:
        """Replace the draws with those of a short run, and fit the whitening to them."""
        chains, run = self._continue_chains(_PILOT_DRAW_COUNT, _PILOT_TUNING_COUNT)
        self.draws, self.diverging = run.draws, run.diverging
        self.whitening = self.whitening.fit_to_draws(chains.draws.reshape(self.draw_count, -1))
        return run

    def _try_softplus_transform(self, initial: Whitening, run: _TargetRun) -> _TargetRun:
        """Adopt a softplus transform unless it mixes worse than ``run``. Return the kept run."""
        indices = self.target.additive_indices
        if not len(indices):
            return run
        previous_state = self.whitening, self.draws, self.diverging
        self.whitening = initial.add_softplus_transform(indices, self.flat_draws)
        trial = self._run_pilot()
        if self._compute_jump_efficiency(trial) < self._compute_jump_efficiency(run):
            self.whitening, self.draws, self.diverging = previous_state
            return run
        return trial

    def _compute_jump_efficiency(self, run: _TargetRun) -> float:
        """Return the mean squared jump of the POI per gradient evaluation."""
        axis, t = self.target.axis, run.draws[..., self.target.layout.poi_index]
        jumps = np.diff(axis.to_x(t)) if axis else 0.0
        return float(np.mean(jumps**2)) / run.gradients_per_iteration

    def _reduce_divergences(self, run: _TargetRun, tolerance_factor: float = 1.0) -> bool:
        """Change the variables or else the step size if ``run`` diverged too often.

        Returns whether anything changed. ``tolerance_factor`` multiplies the tolerated fraction.
        """
        if run.diverging.mean() <= tolerance_factor * _TOLERATED_DIVERGENT_FRACTION:
            return False
        return self._try_funnel_transform(run) or self._raise_target_accept()

    def _try_funnel_transform(self, run: _TargetRun) -> bool:
        """Adopt a funnel transform if one explains the divergences and a pilot run confirms it."""
        old_target, old_whitening = self.target, self.whitening
        if isinstance(old_whitening, ModeFolding):
            return False
        dimension = run.draws.shape[2]
        draws = run.draws.reshape(-1, dimension)
        funnels = build_funnel_transform(
            old_target.integrand,
            self.data,
            old_target.to_integrand_points(draws),
            old_target.to_integrand_points(run.divergence_starts),
            old_target.funnels,
        )
        if funnels is None:
            return False

        # Make a trial run in the new variables, and revert unless it is clearly better.
        self.target = old_target.add_funnel_transform(funnels)
        draws = self.target.standardize_pivots(draws, old_target)
        self.whitening = old_whitening.fit_to_draws(old_whitening.whiten_points(draws))
        starts = self.whitening.whiten_points(draws.reshape(run.draws.shape)[:, -1])
        trial = self._run_chains(_PILOT_DRAW_COUNT, _PILOT_TUNING_COUNT, starts)
        iteration_count = _PILOT_DRAW_COUNT + _PILOT_TUNING_COUNT
        growth = trial.gradient_count / iteration_count / run.gradients_per_iteration
        remaining_fraction = trial.diverging.mean() / run.diverging.mean()
        if remaining_fraction > _MAX_REMAINING_DIVERGENCES or growth > _MAX_TRAJECTORY_GROWTH:
            self.target, self.whitening = old_target, old_whitening
            return False

        # Keep the transform, and convert the stored draws to its variables.
        self.whitening = self.whitening.fit_to_draws(trial.draws.reshape(-1, dimension))
        stored_draws = self.target.standardize_pivots(self.flat_draws, old_target)
        self.draws = stored_draws.reshape(self.draws.shape)
        return True

    def _raise_target_accept(self) -> bool:
        """Use smaller steps from now on, or return False if they are already the smallest."""
        higher_rates = [rate for rate in TARGET_ACCEPTANCE_RATES if rate > self.target_accept]
        self.target_accept = min(higher_rates, default=self.target_accept)
        return bool(higher_rates)

    # Sampling and diagnostics

    def extend(self, count: int) -> None:
        """Add draws, and keep doubling their number until the convergence check passes.

        Parameters
        ----------
        count : int
            The minimum number of new draws in all chains together, up to `MAX_DRAW_COUNT` in total.

        Raises
        ------
        ConvergenceError
            If too many trajectories diverge, or the chains do not mix.
        """
        while True:
            new_count = min(count, MAX_DRAW_COUNT - self.draw_count)
            draws_per_chain = BLOCK_SIZE * math.ceil(new_count / CHAIN_COUNT / BLOCK_SIZE)
            with progress.track_task(f"Sampling {CHAIN_COUNT * draws_per_chain} draws"):
                _, run = self._continue_chains(draws_per_chain, _EXTENSION_TUNING_COUNT)
            if self._reduce_divergences(run, tolerance_factor=2):
                continue  # the run is discarded, and repeated with the new settings
            self.draws = np.concatenate([self.draws, run.draws], axis=1)
            self.diverging = np.concatenate([self.diverging, run.diverging], axis=1)
            if self._check_convergence():
                return
            count = self.draw_count

    def find_unmixed_parameter(self, point: Floats) -> str:
        """Test whether chains that start at another mode reach the same region as the draws.

        Parameters
        ----------
        point : ndarray, shape (dimension,)
            The mode, as a point of the target without a funnel transform.

        Returns
        -------
        str
            The parameter in which the two sets of chains differ most, or ``""`` if they agree.
        """
        start = self.whitening.whiten_points(self.target.standardize_pivots(point[None]))
        starts = np.repeat(start, CHAIN_COUNT, axis=0)
        chains = self._run_chains(_MIXING_TEST_DRAW_COUNT, _PILOT_TUNING_COUNT, starts)
        test_draws = self.whitening.unwhiten_points(chains.draws)
        separations = np.abs(test_draws.mean(axis=(0, 1)) - self.draws.mean(axis=(0, 1)))
        separations /= np.minimum(test_draws.std(axis=(0, 1)), self.draws.std(axis=(0, 1))) + 1e-300
        if separations.max() > _MAX_MEAN_SEPARATION:
            return self.target.layout.names[int(separations.argmax())]
        return ""

    def _select_checked_variables(self) -> set[int]:
        """Return the POI and the variables whose means differ most between halves of chains."""
        halves = np.array_split(self.draws, 2, axis=1)
        means = np.concatenate([half.mean(axis=1) for half in halves])
        with np.errstate(invalid="ignore", divide="ignore"):
            ratios = np.nan_to_num(means.std(axis=0) / self.draws.std(axis=(0, 1)), nan=np.inf)
        worst_indices = np.argsort(-ratios)[:_CHECKED_VARIABLE_COUNT]
        return {self.target.layout.poi_index, *worst_indices.tolist()}

    def _check_convergence(self) -> bool:
        """Update `diagnostics`, and return whether they pass. Raise if more draws will not help."""
        layout = self.target.layout
        rhats, effective_sizes = {}, {}
        for index in self._select_checked_variables():
            rhats[index], effective_sizes[index] = compute_rhat_and_ess(self.draws[..., index])
        worst_index = max(rhats, key=lambda index: rhats[index])
        rhat = rhats[worst_index]
        effective_size = min(effective_sizes.values())
        self.diagnostics = {
            "draws": self.draw_count,
            "chains": CHAIN_COUNT,
            "r_hat": rhat,
            "ess": effective_size,
            "ess_poi": effective_sizes[layout.poi_index],
            "divergences": int(self.diverging.sum()),
            "target_accept": self.target_accept,
            "gradients": self._gradient_count,
        }
        if self.diverging.mean() > _MAX_DIVERGENT_FRACTION:
            raise ConvergenceError(
                f"{self.diverging.mean():.1%} of the sampler's trajectories diverged even with "
                "small steps, so it may be missing part of the posterior. Turn hard edges into "
                "bounds, or write hierarchical parameters in non-centred form"
            )
        if rhat <= _MAX_RHAT and effective_size >= _MIN_EFFECTIVE_SAMPLE_SIZE:
            return True
        is_unmixed = rhat > _ABANDON_RHAT and self.draw_count >= _MIN_DRAWS_TO_ABANDON
        if is_unmixed or self.draw_count >= MAX_DRAW_COUNT / 4:
            raise ConvergenceError(
                f"the chains disagree on {layout.names[worst_index]} (R-hat {rhat:.3g} after "
                f"{self.draw_count} draws): the posterior has separate modes, a funnel or no "
                "integral. Bound the parameters to one mode, write hierarchies in non-centred "
                "form, or give proper priors"
            )
        return False
