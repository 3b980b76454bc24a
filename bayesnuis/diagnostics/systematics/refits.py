"""Fits with one nuisance parameter fixed at a time: profile errors, and impacts on the POI.

Arrays of shape (2,) refer to the parameter moving down and up, in the order of `SIDE_SIGNS`.

The *profile errors* of a parameter are the distances from its best fit to −2 ln λ = 1, where λ is
its profile likelihood ratio. Such a point is a *crossing*, or a *jump* if −2 ln λ is discontinuous
there, as at a *zero-rate boundary*, beyond which a Poisson rate would be negative. An *impact* is
the shift of the POI's fit with the parameter fixed at a crossing. A *constraint* is an auxiliary
observation or a *penalty*, which is a term of ln L that has no data.
"""

from typing import NamedTuple

import numpy as np

from bayesnuis.fitting import fit, strategies
from bayesnuis.fitting.parameter_scales import estimate_parameter_scales
from bayesnuis.fitting.profile import Profile, compute_profile_statistics
from bayesnuis.graph import structure
from bayesnuis.likelihood.components import build_observation
from bayesnuis.likelihood.families.standard import NORMAL
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.numerics.arrays import Bools, Floats, Ints
from bayesnuis.numerics.optimize import bfgs
from bayesnuis.numerics.optimize.newton import Maxima
from bayesnuis.numerics.optimize.profile_crossing import (
    CrossingOptions,
    ProfileCrossing,
    find_profile_crossings,
)

SIDE_SIGNS = np.array([-1.0, 1.0])

_FIT_TOLERANCE = 1e-10
# A variance above this multiple of the parameter's squared scale indicates a nearly singular
# Hessian, with which BFGS can stop early.
_MAX_VARIANCE_INFLATION = 1e6

# The search for √(−2 ln λ) = 1
_ROOT_RTOL = 3e-3  # a last linear step then leaves an error near its square
_JUMP_RTOL = _ROOT_RTOL**2


class ProfileErrors(NamedTuple):
    """The profile errors of one parameter, and its impacts on the POI.

    Attributes
    ----------
    distances : ndarray, shape (2,)
        The positive distances from the best fit to Δ(−2 ln L) = 1. A distance stops at a bound,
        may be infinite, and is NaN if a fit failed.
    poi_shifts : ndarray, shape (2,)
        The change of the POI's fit with the parameter fixed at those distances.
    """

    distances: Floats
    poi_shifts: Floats


class Refitter:
    """Conditional fits around the best fit of ``profile``, all of which reuse its Hessian.

    Attributes
    ----------
    likelihood : Likelihood
        The likelihood of ``profile``.
    best_point : ndarray, shape (parameter_count,)
        Its best fit.
    """

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self.likelihood = profile.likelihood
        self.best_point = profile.best
        self._poi_index = self.likelihood.layout.poi_index
        self._covariance = bfgs.estimate_covariance(
            profile.local_curvature.hessian, self.likelihood.fixed_mask
        )
        self._scales = estimate_parameter_scales(
            self.likelihood.hessian_program, self.best_point, profile.data
        )

    def compute_poi_shifts(self, index: int, offsets: Floats) -> Floats:
        """Compute how the POI's fit changes when one parameter is fixed away from its best fit.

        Parameters
        ----------
        index : int
            The parameter to fix.
        offsets : ndarray, shape (fit_count,)
            Signed distances from its best fit. They are clipped to just inside its bounds.

        Returns
        -------
        ndarray, shape (fit_count,)
            NaN if a fit fails, and infinite if the POI diverges at a bound.
        """
        # Index 0 selects the distance to the lower bound, and 1 that to the upper bound.
        side_indices = (offsets > 0).astype(int)
        max_offsets = self._compute_bound_distances(index)[side_indices] * (1 - _JUMP_RTOL)
        best_points = np.tile(self.best_point, (len(offsets), 1))
        fits = self._fit_at_offsets(index, np.clip(offsets, -max_offsets, max_offsets), best_points)
        poi_shifts = np.where(fits.converged, self._extract_poi_shifts(fits), np.nan)
        return self._mark_divergent_shifts(poi_shifts, np.abs(offsets) > max_offsets)

    def find_profile_errors(self, index: int) -> ProfileErrors:
        """Find the profile errors of the parameter ``index``, on both sides at once.

        The derivative of the profile comes from a secant of √(−2 ln λ). Unlike the gradient, that
        costs no evaluation, and is also valid at a zero-rate boundary.
        """
        profile, best_point = self._profile, self.best_point
        previous_offsets, previous_roots = np.zeros((2, 2))  # of the last fit on each side

        # The callback of `find_profile_crossings`: −2 ln λ, d ln L / dθ, and the fitted points.
        # With r = √(−2 ln λ), that derivative is −r dr/dθ.
        def fit_batch(
            side_indices: Ints, values: Floats, nearby_points: Floats
        ) -> tuple[Floats, Floats, Floats]:
            offsets = values - best_point[index]
            fits = self._fit_at_offsets(index, offsets, nearby_points)
            statistics = compute_profile_statistics(profile.max_log_likelihood, fits)
            roots = np.sqrt(statistics)
            with np.errstate(all="ignore"):  # the search bisects if a derivative is not finite
                root_changes = roots - previous_roots[side_indices]
                derivatives = -roots * root_changes / (offsets - previous_offsets[side_indices])
            previous_offsets[side_indices], previous_roots[side_indices] = offsets, roots
            return statistics, derivatives, fits.point

        # Search on both sides, with the error from the Hessian as the scale of the steps.
        parabolic_error = np.sqrt(max(profile.covariance[index, index], 0))
        options = CrossingOptions(
            parameter_index=index,
            threshold=1.0,
            width=float(max(parabolic_error, self._scales[index])),
            rtol=_ROOT_RTOL,
            fit_tolerance=_FIT_TOLERANCE,
            jump_rtol=_JUMP_RTOL,
        )
        crossings = find_profile_crossings(
            fit_batch,
            np.tile(best_point, (2, 1)),
            bounds=[float(self.likelihood.lower[index]), float(self.likelihood.upper[index])],
            sides=[-1, 1],
            options=options,
        )
        values = np.array([crossing.value if crossing else np.nan for crossing in crossings])
        poi_shifts = np.array([self._compute_crossing_shift(index, end) for end in crossings])
        is_jump = np.array([bool(crossing and crossing.is_jump) for crossing in crossings])
        distances = np.abs(values - best_point[index])
        # Where the POI diverges at a bound its fits stall, which makes a jump look continuous.
        bound_distances = self._compute_bound_distances(index)
        is_near_bound = distances > (1 - _ROOT_RTOL) * bound_distances
        is_just_inside = is_near_bound & (distances < bound_distances)
        poi_shifts = self._mark_divergent_shifts(poi_shifts, is_jump | is_just_inside)
        return ProfileErrors(distances, poi_shifts)

    def _compute_crossing_shift(self, index: int, crossing: ProfileCrossing | None) -> float:
        """Return the POI's shift at a crossing of the parameter ``index``; NaN if there is none."""
        if crossing is None or np.isinf(crossing.value):
            return np.nan
        point = crossing.point
        if crossing.error and not crossing.is_jump:  # the last Newton step has no fit
            offset = np.array([crossing.value - self.best_point[index]])
            (point,) = self._extrapolate_points(index, offset, point[None])
        return float(point[self._poi_index] - self.best_point[self._poi_index])

    def _extrapolate_points(self, index: int, offsets: Floats, nearby_points: Floats) -> Floats:
        """Predict the fits at ``offsets``, on the lines from the best fit through other fits.

        A row of ``nearby_points`` that is the best fit defines no line, and follows the covariance.
        """
        column = self._profile.covariance[index]
        directions = nearby_points - self.best_point
        directions[directions[:, index] == 0] = column
        lengths = directions[:, index]
        factors = offsets / np.where(lengths == 0, 1.0, lengths)
        return self.best_point + factors[:, None] * directions

    def _fit_at_offsets(self, index: int, offsets: Floats, nearby_points: Floats) -> Maxima:
        """Fit with the parameter ``index`` fixed at each of ``offsets`` from its best value.

        The start points are extrapolated from ``nearby_points``. BFGS from the conditional
        covariance runs first, and the general fit only if that is unreliable.
        """
        likelihood, data = self.likelihood, self._profile.data
        fixed_mask = np.arange(len(self.best_point)) == index
        start_points = self._extrapolate_points(index, offsets, nearby_points)
        # In the fallback points, only the fixed parameter differs from the best fit.
        fixed_values = self.best_point[index] + offsets[:, None]
        fallback_points = np.where(fixed_mask, fixed_values, self.best_point)
        fallback_points = np.clip(fallback_points, likelihood.lower, likelihood.upper)
        start_points = np.clip(start_points, likelihood.lower, likelihood.upper)
        start_points = np.where(fixed_mask, fallback_points, start_points)

        if self._covariance is not None:
            column = self._covariance[index]
            # The covariance given parameter i is C − C[:, i] C[i, :] / C[i, i].
            conditional_covariance = self._covariance - np.outer(column, column / column[index])
            conditional_covariance[index] = 0.0
            conditional_covariance[:, index] = 0.0
            fits = strategies.maximize_from_covariance(
                likelihood, data, start_points, conditional_covariance, _FIT_TOLERANCE
            )
            is_well_conditioned = column[index] < _MAX_VARIANCE_INFLATION * self._scales[index] ** 2
            if fits.converged.all() and is_well_conditioned:
                return fits
            start_points = np.where(np.isfinite(fits.value)[:, None], fits.point, fallback_points)
        return fit.maximize_likelihood(
            likelihood, data, [start_points, fallback_points], fixed_mask, tolerance=_FIT_TOLERANCE
        )

    def _compute_bound_distances(self, index: int) -> Floats:
        """Return the distances from a parameter's best fit to its two bounds."""
        bounds = np.array([self.likelihood.lower[index], self.likelihood.upper[index]])
        return np.abs(bounds - self.best_point[index])

    def _extract_poi_shifts(self, fits: Maxima) -> Floats:
        """Return the POI of each of ``fits`` minus its best fit."""
        return fits.point[:, self._poi_index] - self.best_point[self._poi_index]

    def _mark_divergent_shifts(self, poi_shifts: Floats, is_at_edge: Bools) -> Floats:
        """Replace a very large shift at the edge of the allowed range by ±∞.

        As an efficiency approaches 0 the POI diverges, and no finite shift describes that.
        """
        max_shift = self._scales[self._poi_index] / _ROOT_RTOL
        is_divergent = is_at_edge & (np.abs(poi_shifts) > max_shift)
        return np.where(is_divergent, np.copysign(np.inf, poi_shifts), poi_shifts)


def compute_prefit_constraints(profile: Profile) -> tuple[Floats, Floats]:
    """Fit the nuisance parameters to their auxiliary observations and penalties alone.

    Parameters
    ----------
    profile : Profile
        The full fit. The parameters that have no constraint stay at its best values.

    Returns
    -------
    values : ndarray, shape (parameter_count,)
        The pre-fit values, or NaN for a parameter without a constraint of finite width.
    errors : ndarray, shape (parameter_count, 2)
        Their profile errors (down, up), or NaN likewise.
    """
    likelihood, best_point = profile.likelihood, profile.best
    values = np.full(len(best_point), np.nan)
    errors = np.full((len(best_point), 2), np.nan)
    constrained_names = {
        *find_measured_names(likelihood),
        *structure.collect_parameter_names([likelihood.penalty]),
    }
    is_constrained = np.array([name in constrained_names for name in likelihood.names])
    fitted_mask = is_constrained & likelihood.layout.nuisance_mask & ~likelihood.fixed_mask
    if not fitted_mask.any():
        return values, errors

    # Build the likelihood of the constraints, with all other parameters fixed.
    constraints = likelihood.get_cached_for_graph(
        "constraints", lambda: _build_constraint_likelihood(likelihood)
    )
    constraints = constraints.with_parameters(likelihood.parameters)
    constraints = fix_parameters(constraints, best_point, np.flatnonzero(~fitted_mask).tolist())
    has_auxiliary = any(observation.auxiliary for observation in likelihood.observations)
    data = profile.data[likelihood.auxiliary_mask] if has_auxiliary else constraints.observed
    constraint_profile = Profile(constraints, data)
    start_point = np.where(constraints.fixed_mask, best_point, profile.start)
    constraint_profile.set_start_points(start_point, start_point)
    # Its best fit gives the pre-fit values, and its profile errors their widths.
    refitter = Refitter(constraint_profile)
    for index in np.flatnonzero(fitted_mask).tolist():
        distances = refitter.find_profile_errors(index).distances
        if np.isfinite(distances).all():
            values[index] = constraint_profile.best[index]
            errors[index] = distances
    return values, errors


def find_measured_names(likelihood: Likelihood) -> set[str]:
    """Return the names of the parameters on which an auxiliary observation depends."""
    arguments = [
        argument
        for observation in likelihood.observations
        if observation.auxiliary
        for argument in observation.arguments
    ]
    return structure.collect_parameter_names(arguments)


def fix_parameters(likelihood: Likelihood, point: Floats, indices: list[int]) -> Likelihood:
    """Return a copy of ``likelihood`` in which some parameters have equal bounds.

    Parameters
    ----------
    likelihood : Likelihood
        The original, which is unchanged.
    point : ndarray, shape (parameter_count,)
        The values at which to fix them. Only the elements ``indices`` are read.
    indices : list of int
        The parameters to fix.

    Returns
    -------
    Likelihood
    """
    return likelihood.with_parameter_fields(
        {i: {"lower": point[i], "upper": point[i]} for i in indices}
    )


def _build_constraint_likelihood(likelihood: Likelihood) -> Likelihood:
    """Return the likelihood of the auxiliary observations and the penalties alone."""
    observations = [observation for observation in likelihood.observations if observation.auxiliary]
    if not observations:
        # A likelihood needs some observation, even if penalties are its only terms.
        observations = [build_observation("none", 0, NORMAL, 0, 1)]
    return Likelihood(
        likelihood.parameters,
        observations,
        penalty=likelihood.penalty,
        poi_count=likelihood.layout.poi_count,
    )
