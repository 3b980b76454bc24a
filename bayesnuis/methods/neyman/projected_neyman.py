"""The full Neyman construction in all parameters, projected onto the POI.

The p-value of a POI value is its maximum over a confidence region for the nuisance parameters.
`_build_nuisance_regions` represents that region by points along rays from the conditional fit.

The conditional fit is the best fit at a fixed POI value. The *region* holds the nuisance values
whose ln L is within a χ² threshold of that fit, and a *ray* is a direction in the nuisance
parameters. *Sources* are the points at which toys are drawn, to be reweighted to the others.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
from scipy import special

from bayesnuis.errors import ConvergenceError, NotApplicable
from bayesnuis.likelihood.simulation import find_unique_rows
from bayesnuis.methods.base import Method, Outcomes, build_outcomes
from bayesnuis.methods.counts import require_roles
from bayesnuis.methods.neyman import constructions
from bayesnuis.methods.pieces import build_interval_from_pieces
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.results import Interval
from bayesnuis.toys.batch_p_values import compute_log_p_values
from bayesnuis.toys.ensemble import StatisticDistribution, WeightedToyEnsemble
from bayesnuis.toys.hypothesis_tests import TailEstimate, ToyTest
from bayesnuis.toys.strata import combine_error_terms

# The fraction of 1 − level that allows for true nuisance parameters outside their region.
_REGION_ALPHA_FRACTION = 0.01
# The region is built for a probability that is smaller by this factor, because −2 ln λ is only
# approximately χ²-distributed at low counts.
_REGION_SAFETY_FACTOR = 10
# The relative error that the search for an end by toys is given.
_END_RTOL = 0.01
# Each toy is reweighted to every point of the region, so the numbers of toys are fixed.
_INTERVAL_TOY_COUNT = 30_000
_CLASSIFICATION_TOY_COUNT = 12_000
# For a smaller 1 − level, too few of those toys are in the tail.
_MIN_TOY_ALPHA = 0.002
# The number of random points of all regions from which classification toys are drawn.
_SOURCE_POINT_COUNT = 24
# Every fifth point of a region is tested first, since one accepting point ends the test.
_FIRST_PASS_POINTS = np.s_[::5]
# The number of rays, and of points on each, by the number of nuisance parameters.
_RAY_COUNTS = {1: 2, 2: 12}
_POINTS_PER_RAY = {1: 20, 2: 3}
# The boundary on each ray is found by geometric bisection in this range of standard deviations.
_MIN_RAY_LENGTH = 1e-3
_MAX_RAY_LENGTH = 1e3
_BISECTION_STEP_COUNT = 20


@dataclass(frozen=True)
class ProjectedNeyman(Method):
    """The POI values that are accepted for at least one value of the nuisance parameters.

    The ordering is the profile likelihood ratio (Cranmer, physics/0310108; Punzi, PhyStat05).
    Nuisance values far from their conditional fit are rejected without a test, and 1% of 1 − level
    is reserved for that (Berger and Boos, JASA 89 (1994) 1012). The interval covers for all true
    values of the nuisance parameters. The model must have one or two of them.
    """

    kind: ClassVar[str] = "unified"  # type: ignore[misc]

    @property
    def name(self) -> str:
        return "projected Neyman"

    def check(self, model: Model) -> None:
        require_roles(model)
        if len(model.nuisances) not in _RAY_COUNTS:
            raise NotApplicable(
                "the full construction needs one or two nuisance parameters; use FeldmanCousins"
            )

    def is_quick(self, model: Model, level: float) -> bool:
        """Return whether the method is fast enough to run by default, which it never is."""
        return False

    def sums_over_counts(self, model: Model, level: float) -> bool:
        return True

    def interval(self, model: Model, *, level: float, rng: np.random.Generator) -> Interval:
        """Invert the test by exact sums if possible, and otherwise by toys.

        The parameters and the result are those of `Method.interval`.
        """
        alpha = (1 - level) * (1 - _REGION_ALPHA_FRACTION)
        compute_true_points = partial(_build_observed_region, model, alpha)
        test = _SupremumTest(model, "both", int(rng.integers(2**32)), alpha=alpha)
        sides = [
            constructions.construct_side_by_sums(model, side, alpha, compute_true_points)
            or constructions.construct_side_by_toys(
                test, side, alpha, _END_RTOL, _INTERVAL_TOY_COUNT
            )
            for side in (-1, 1)
        ]
        accepted = constructions.merge_accepted_sets(*sides)
        accepted = constructions.add_secondary_modes(accepted, test, alpha, _END_RTOL)
        return build_interval_from_pieces(
            self, model, level, accepted.pieces, error=accepted.error, notes=accepted.format_notes()
        )

    def judge(
        self,
        model: Model,
        data: Floats,
        value: float,
        *,
        levels: Sequence[float],
        rng: np.random.Generator,
    ) -> Outcomes:
        """Test each toy at its conditional fit, and over its full region only if that rejects.

        The parameters and the result are those of `Method.judge`.
        """
        rows, inverse_indices = find_unique_rows(data)
        ratios = model.profile.compute_ratios(rows, value)
        seed = int(rng.integers(2**32))
        alphas = (1 - np.array(levels)) * (1 - _REGION_ALPHA_FRACTION)
        log_p = compute_log_p_values(ToyTest(model, "both", seed), rows, value, alphas.tolist())
        is_rejected = log_p <= np.log(alphas)[:, None]
        is_failed = np.isnan(log_p)

        # A rejection stands only if every point of the row's region also rejects. One ensemble per
        # level serves all those rows.
        for level_index, alpha in enumerate(alphas):
            undecided_rows = np.flatnonzero(is_rejected[level_index] & np.isfinite(ratios.q))
            if not len(undecided_rows):
                continue
            centers = ratios.conditional.point[undecided_rows]
            regions = _build_nuisance_regions(model, rows[undecided_rows], centers, alpha)
            ensemble = _build_shared_ensemble(model, regions, alpha, seed, rng)
            toy_q = ensemble.compute_statistics(value, "both")
            for row_index, region in zip(undecided_rows, regions, strict=True):
                passes = (region[_FIRST_PASS_POINTS], np.delete(region, _FIRST_PASS_POINTS, axis=0))
                distributions = (
                    StatisticDistribution(toy_q, ensemble.compute_log_weights(points))
                    for points in passes
                )
                try:
                    is_rejected[level_index, row_index] = all(
                        distribution.compute_max_p_value(ratios.q[row_index], alpha, value) <= alpha
                        for distribution in distributions
                    )
                except ConvergenceError:
                    is_failed[row_index] = True

        is_above = ratios.best.point[:, model.layout.poi_index] > value
        outcomes = build_outcomes(is_rejected & is_above, is_rejected & ~is_above, is_failed)
        return outcomes[:, inverse_indices]


@dataclass(frozen=True)
class _SupremumTest(ToyTest):
    """The test whose p-value is the maximum over the region, from one set of reweighted toys."""

    alpha: float = 0.05

    def build_ensemble(self, *values: float, stream: int = 0) -> WeightedToyEnsemble:
        """Return toys drawn from every second point of the regions of the POI ``values``."""
        _require_resolvable_alpha(self.alpha)
        regions = [_build_observed_region(self.model, self.alpha, value) for value in values]
        sources = np.vstack([region[::2] for region in regions])
        return WeightedToyEnsemble(self.model, sources, seed=(self.seed, stream), allow_exact=False)

    def estimate_tail(self, ensemble: WeightedToyEnsemble, value: float) -> TailEstimate:
        """Return the largest tail probability among the points of the region of ``value``.

        Raises `ConvergenceError` if failed fits make up more than 5% of max(p, ``alpha``).
        """
        region = _build_observed_region(self.model, self.alpha, value)
        observed_q = self.compute_observed_statistic(value)
        distribution = ensemble.compute_distribution(value, "both", region, observed_q)
        log_p, error_terms = distribution.compute_log_tail(observed_q)
        max_index = log_p.argmax()
        max_log_p = float(log_p[max_index])
        failed_count, failed_fraction = distribution.check_failed_fits(
            max(max_log_p, math.log(self.alpha)), value
        )
        log_error = math.hypot(combine_error_terms(error_terms[max_index]), failed_fraction)
        return TailEstimate(max_log_p, log_error, ensemble.toy_count, failed_count)


def _require_resolvable_alpha(alpha: float) -> None:
    """Raise `NotApplicable` if ``alpha`` is too small for the fixed number of toys."""
    if alpha < _MIN_TOY_ALPHA * (1 - _REGION_ALPHA_FRACTION):
        raise NotApplicable(
            f"the projected construction's toys reach only a level of {1 - _MIN_TOY_ALPHA:g}; "
            "use FeldmanCousins or RStar"
        )


def _build_shared_ensemble(
    model: Model, regions: Floats, alpha: float, seed: int, rng: np.random.Generator
) -> WeightedToyEnsemble:
    """Return outcomes or toys that can be reweighted to every point of all ``regions``."""
    points = regions.reshape(-1, regions.shape[2])
    random_points = points[rng.choice(len(points), _SOURCE_POINT_COUNT)]
    extreme_points = points[np.unique([points.argmin(axis=0), points.argmax(axis=0)])]
    ensemble = WeightedToyEnsemble(model, np.vstack([random_points, extreme_points]), seed=seed)
    if not ensemble.is_exact:
        _require_resolvable_alpha(alpha)
    ensemble.ensure_toy_count(_CLASSIFICATION_TOY_COUNT)
    return ensemble


def _build_observed_region(model: Model, alpha: float, value: float) -> Floats:
    """Return the points of the region of the observed data at the POI ``value``."""
    centers = model.profile.fit_hypothesis_point(value)[None]
    return _build_nuisance_regions(model, model.data[None], centers, alpha)[0]


def _build_rays(model: Model, rows: Floats, centers: Floats) -> Floats:
    """Return directions in the free nuisance parameters, one conditional standard deviation long.

    The shape is (row_count, ray_count, parameter_count).
    """
    free_indices = [model.parameters.index(name) for name in model.nuisances]
    with np.errstate(all="ignore"):
        _, hessians = model.likelihood.hessian_program.evaluate_with_jacobian(centers, rows)
        sigmas = 1 / np.sqrt(-hessians[:, free_indices, free_indices])
    start = model.profile.start[free_indices]
    fallback_sigmas = np.where(start != 0, np.abs(start), 1.0)
    sigmas = np.where((sigmas > 0) & (sigmas < np.inf), sigmas, fallback_sigmas)

    angles = np.linspace(0, 2 * math.pi, _RAY_COUNTS[len(free_indices)], endpoint=False)
    # With one nuisance parameter, the angles 0 and π give the directions +1 and −1.
    unit_vectors = np.column_stack([np.cos(angles), np.sin(angles)])[:, : len(free_indices)]
    rays = np.zeros((len(rows), len(angles), centers.shape[1]))
    rays[..., free_indices] = sigmas[:, None] * unit_vectors
    return rays


def _build_nuisance_regions(model: Model, rows: Floats, centers: Floats, alpha: float) -> Floats:
    """Build points that fill each row's likelihood region for the nuisance parameters.

    Parameters
    ----------
    model : Model
    rows : ndarray, shape (row_count, column_count)
        The data sets.
    centers : ndarray, shape (row_count, parameter_count)
        The conditional fit of each row at the tested POI value.
    alpha : float
        The size of the test on the POI.

    Returns
    -------
    ndarray, shape (row_count, point_count, parameter_count)
        The center, and evenly spaced points along rays from it to the boundary of the region.
    """
    likelihood = model.likelihood
    nuisances = model.layout.nuisance_indices
    nuisance_count = len(model.nuisances)
    rays = _build_rays(model, rows, centers)

    def build_points(lengths: Floats) -> Floats:
        points = centers[:, None] + lengths[..., None] * rays
        points[..., nuisances] = np.clip(
            points[..., nuisances], likelihood.lower[nuisances], likelihood.upper[nuisances]
        )
        return points

    # The boundary is where ln L is below its value at the center by half the χ² quantile.
    region_alpha = _REGION_ALPHA_FRACTION * alpha / _REGION_SAFETY_FACTOR
    max_decrease = special.chdtri(nuisance_count, region_alpha) / 2
    min_log_likelihoods = likelihood.compute_log_likelihood(centers, rows)[:, None] - max_decrease
    data = np.repeat(rows, rays.shape[1], axis=0)
    # Bisect all rays at once. The lengths have the shape (row_count, ray_count).
    inner_lengths = np.full(rays.shape[:2], _MIN_RAY_LENGTH)
    outer_lengths = np.full(rays.shape[:2], _MAX_RAY_LENGTH)
    for _ in range(_BISECTION_STEP_COUNT):
        lengths = np.sqrt(inner_lengths * outer_lengths)
        points = build_points(lengths)
        log_likelihoods = likelihood.compute_log_likelihood(points.reshape(len(data), -1), data)
        # A ray also ends where the bounds clip all of its components.
        is_unclipped = (points != build_points(0.999 * lengths)).any(axis=2)
        is_inside = (log_likelihoods.reshape(lengths.shape) > min_log_likelihoods) & is_unclipped
        inner_lengths = np.where(is_inside, lengths, inner_lengths)
        outer_lengths = np.where(is_inside, outer_lengths, lengths)

    fractions = np.linspace(0, 1, _POINTS_PER_RAY[nuisance_count] + 1)[1:]
    rings = [build_points(fraction * outer_lengths) for fraction in fractions]
    return np.concatenate([centers[:, None], *rings], axis=1)
