"""Splits the range of the nuisance parameters into sectors that each contain one mode.

A cubature grid covers one peak. `split_into_sectors` therefore bisects the range at the local
minima between modes, and `SectorIntegral` adds up the integrals over the sectors.
`has_separate_nuisance_modes` detects modes that this splitting has not separated.

A *barrier* is the lowest point of ln L on the straight segment between two modes. A *ridge* is the
curve that a maximum in the nuisance parameters follows as the POI varies.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bayesnuis.bayes.density.integrand import Integrand
from bayesnuis.bayes.quadrature.nuisance_integral import NuisanceIntegral
from bayesnuis.errors import ConvergenceError
from bayesnuis.fitting.fit import maximize_likelihood
from bayesnuis.fitting.multimodal.branches import MAX_MODE_DEPTH, evaluate_segments
from bayesnuis.fitting.parameter_scales import estimate_parameter_scales
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Bools, Floats
from bayesnuis.numerics.integrate.cubature import CubatureRule
from bayesnuis.priors.weights import PriorWeight

_MAX_SPLIT_DEPTH = 3  # nested bisections, which give at most eight sectors
# In ln L. One grid extends across a barrier of this depth, and resolves the peaks on both sides.
_MAX_UNSPLIT_BARRIER_DEPTH = 2.0
_BARRIER_SCAN_COUNT = 255  # points between two modes; the lowest becomes the sectors' boundary

# The test for remaining modes compares pairs of modes, so it takes only the highest few.
_MAX_COMPARED_MODES = 8
_SEGMENT_POINT_COUNT = 12
_MIN_SEPARATING_DEPTH = 3  # in ln L, of the barrier on a segment between two modes
_RIDGE_POI_COUNT = 9
_SAME_MAXIMUM_TOLERANCE = 1e-3  # in ln L, between fits that converge to one maximum


class _Barrier(NamedTuple):
    """The lowest point on the segment between two modes, and its depth below the second mode."""

    depth: float
    point: Floats
    modes: Floats


class _Bisection(NamedTuple):
    """A boundary in one parameter, and that parameter's values at the mode on each side."""

    parameter_index: int
    boundary: float
    mode_values: Floats


def split_into_sectors(model: Model, max_depth: int = _MAX_SPLIT_DEPTH) -> list[Model] | None:
    """Partition the range of the nuisance parameters. The result is cached on ``model``.

    Parameters
    ----------
    model : Model
        The model and its data.
    max_depth : int, default 3
        The maximum number of nested bisections.

    Returns
    -------
    list of Model or None
        Copies of ``model`` with narrower bounds, or None if ``max_depth`` does not suffice.
    """

    def bisect_recursively() -> list[Model] | None:
        bisection = _find_bisection(model)
        if bisection is None:
            return [model]
        if max_depth == 0:
            return None
        index, boundary, mode_values = bisection
        lower_start, upper_start = sorted(mode_values)
        lower_half = model.with_parameter_fields(index, start=lower_start, upper=boundary)
        upper_half = model.with_parameter_fields(index, start=upper_start, lower=boundary)
        lower_sectors = split_into_sectors(lower_half, max_depth - 1)
        upper_sectors = split_into_sectors(upper_half, max_depth - 1)
        return lower_sectors + upper_sectors if lower_sectors and upper_sectors else None

    return model.get_cached("sectors", bisect_recursively)


def _find_bisection(model: Model) -> _Bisection | None:
    """Return where to split the range, or None if no deep barrier separates two modes."""
    profile = model.penalized_profile
    try:
        if profile.branches is None:
            return None
    except ConvergenceError:  # a posterior may exist where a maximum does not
        return None
    likelihood = profile.likelihood
    # At each scanned POI value, find the barrier between the highest maximum and each other one.
    barriers = []
    for maxima in profile.branches.conditional_modes:
        secondary_indices = np.flatnonzero(
            maxima.value > profile.max_log_likelihood - MAX_MODE_DEPTH
        )[1:]
        segments, log_likelihoods = evaluate_segments(
            likelihood,
            model.data,
            maxima.point[secondary_indices],
            maxima.point[0],
            _BARRIER_SCAN_COUNT,
        )
        for index, segment, values in zip(
            secondary_indices, segments, log_likelihoods, strict=True
        ):
            depth = maxima.value[index] - values.min()
            barriers.append(_Barrier(depth, segment[values.argmin()], maxima.point[[0, index]]))
    if not any(barrier.depth > _MAX_UNSPLIT_BARRIER_DEPTH for barrier in barriers):
        return None
    # The position of a barrier is best determined where its modes are about to merge.
    _, lowest_point, modes = min(barriers, key=lambda barrier: barrier.depth)
    # Split the parameter in which the modes are furthest apart, relative to its scale.
    separations = np.abs(modes[1] - modes[0]) / estimate_parameter_scales(
        likelihood.hessian_program, modes[0], model.data
    )
    parameter_index = int(separations.argmax())
    return _Bisection(
        parameter_index, float(lowest_point[parameter_index]), modes[:, parameter_index]
    )


def has_separate_nuisance_modes(model: Model, modes: Floats) -> bool:
    """Return whether the nuisance parameters have several maxima at one value of the POI.

    Parameters
    ----------
    model : Model
        The model and its data.
    modes : ndarray, shape (mode_count, parameter_count)
        The local maxima in all parameters, highest first.
    """
    if len(modes) < 2:
        return False
    likelihood, layout = model.penalized_profile.likelihood, model.layout
    fractions = np.linspace(0, 1, _SEGMENT_POINT_COUNT)[:, None]
    for mode in modes[:_MAX_COMPARED_MODES]:
        for other in modes[:_MAX_COMPARED_MODES]:
            # At the POI of `mode`, move to the nuisance parameters of `other`. They are a separate
            # maximum if ln L is significant there, and much lower in between.
            end = layout.build_points(mode[layout.poi_index], other[layout.nuisance_indices])
            values = likelihood.compute_log_likelihood(mode + fractions * (end - mode), model.data)
            if values[-1] > max(values[0] - MAX_MODE_DEPTH, values.min() + _MIN_SEPARATING_DEPTH):
                return True
    # Modes that differ in both the POI and the nuisance parameters may still lie on one ridge.
    return _has_multiple_ridges(model, modes)


def _has_multiple_ridges(model: Model, modes: Floats) -> bool:
    """Return whether conditional fits from different modes reach different maxima."""
    profile, layout = model.penalized_profile, model.layout
    mode_poi_values = modes[:, layout.poi_index]
    poi_values = np.linspace(mode_poi_values.min(), mode_poi_values.max(), _RIDGE_POI_COUNT)
    nuisance_values = modes[:_MAX_COMPARED_MODES, None, layout.nuisance_indices]
    starts = layout.build_points(poi_values, nuisance_values).reshape(-1, modes.shape[1])
    fits = maximize_likelihood(
        profile.likelihood, model.data, [starts], ~layout.nuisance_mask, retry=False
    )
    # Shape (mode_count, poi_value_count).
    maxima = fits.value.reshape(-1, len(poi_values))
    is_relevant = maxima.max(axis=0) > profile.max_log_likelihood - MAX_MODE_DEPTH
    is_unique = np.ptp(maxima, axis=0) < _SAME_MAXIMUM_TOLERANCE
    return bool((is_relevant & ~is_unique).any())


class SectorIntegral:
    """The sum of a `NuisanceIntegral` for each sector of a model, with the same interface.

    Parameters
    ----------
    model : Model
        A model for which `split_into_sectors` succeeds.
    integrand_weight : PriorWeight or None
        A factor of the prior that is included in the integrand.
    weights, include_score
        See `NuisanceIntegral`.
    """

    def __init__(
        self,
        model: Model,
        integrand_weight: PriorWeight | None,
        weights: Sequence[PriorWeight],
        include_score: bool = False,
    ) -> None:
        sectors = split_into_sectors(model)
        assert sectors is not None
        self._integrals = [
            NuisanceIntegral(
                sector,
                Integrand.get_shared(sector.likelihood, integrand_weight),
                weights,
                include_score,
            )
            for sector in sectors
        ]
        self.weights = self._integrals[0].weights
        self.grid_dimension = self._integrals[0].grid_dimension
        self.uses_sampling = self._integrals[0].uses_sampling

    def set_start(self, point: Floats) -> None:
        """Start the search for peaks from ``point``, unless each sector needs a separate start."""
        if len(self._integrals) == 1:
            self._integrals[0].set_start(point)

    def __call__(
        self,
        poi_values: Floats,
        rule: CubatureRule,
        toys: Floats | None = None,
        shift_mask: Bools | None = None,
    ) -> tuple[Floats, Floats]:
        """Evaluate the integrals. See `NuisanceIntegral.__call__`."""
        results = [integral(poi_values, rule, toys, shift_mask) for integral in self._integrals]
        if len(results) == 1:
            return results[0]
        tables = np.array([table for table, _ in results])
        edge_mass_fractions = np.array([fractions for _, fractions in results])
        log_column_count = 1 + len(self.weights)
        with np.errstate(invalid="ignore"):
            log_totals = np.logaddexp.reduce(tables[..., :log_column_count], axis=0)
            # The score and the edge mass are averages, weighted by each sector's mass.
            masses = np.nan_to_num(np.exp(tables[..., 0] - log_totals[..., 0]))
            scores = masses[..., None] * tables[..., log_column_count:]
            scores = np.where(masses[..., None] > 0, scores, 0.0)
        table = np.concatenate([log_totals, scores.sum(axis=0)], axis=-1)
        return table, (masses * edge_mass_fractions).sum(axis=0)
