"""Finds the declared bounds that truncate a posterior.

A bound is active if the posterior has appreciable mass next to it. The POI is tested on its
density. Nuisance parameters are tested on the draws of NUTS, or else on conditional fits.

A bound is *declared* unless it is natural, such as 0 for a rate; see `models.active_bounds`. A
*conditional fit* maximizes over the nuisance parameters at a fixed POI. In an array, an axis of
length 2 holds the lower bounds, then the upper bounds.
"""

from typing import TYPE_CHECKING

import numpy as np

from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.models import active_bounds
from bayesnuis.models.active_bounds import BoundTable, ParameterBound
from bayesnuis.models.exact_forms import find_exact_form
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Bools, Floats
from bayesnuis.numerics.integrate.tabulation import DensityTabulation

if TYPE_CHECKING:
    from bayesnuis.bayes.mcmc.reweighting import ReweightedPosterior

# The density at a bound times the bound's distance from the median, which is the mass gained per
# e-fold of that distance. At this value an exponential posterior's 95% limit is 0.2% low.
_MIN_POI_EDGE_MASS = 2e-3
_EDGE_POSITION = 0.999  # the density is read just inside the bound, at which it may be infinite
# The quantiles of the POI at which the nuisance parameters are fitted.
_POI_PROBABILITIES = np.array([0.03, 0.5, 0.97])
_FIT_TOLERANCE = 1e-6
# A normal density cut at two standard deviations has 1.8% within a quarter of one from the cut.
_EDGE_WIDTH = 0.25
_MIN_EDGE_FRACTION = 0.015
_MAX_DRAW_COUNT = 4000
_FULL_TURN_TOLERANCE = 1e-5  # within which an upper bound is recognized as 2π
_MIN_CORRELATION = 0.1  # with the POI, below which a physical bound gets no note


def find_truncating_bounds(
    model: Model, density: DensityTabulation | ReweightedPosterior
) -> list[ParameterBound]:
    """Find the bounds that truncate a posterior.

    Parameters
    ----------
    model : Model
        The model and its data.
    density : DensityTabulation or ReweightedPosterior
        The posterior of the POI.

    Returns
    -------
    list of ParameterBound
        The active bounds that the model or the POI's prior declares, and each bound of 0 on an
        unmeasured parameter that affects the POI.
    """
    return [*_find_poi_bounds(model, density), *_find_nuisance_bounds(model, density)]


def _find_poi_bounds(
    model: Model, density: DensityTabulation | ReweightedPosterior
) -> list[ParameterBound]:
    """Return the nonzero ends of the POI's support next to which ``density`` has mass."""
    poi_index = model.layout.poi_index
    support = np.array([density.axis.lower, density.axis.upper])
    is_declared = np.isfinite(support) & (support != 0)
    if not is_declared.any():
        return []
    median = float(density.curve.quantile(np.array([0.5]))[0])
    distances = np.where(is_declared, support - median, 0.0)
    edge_masses = density.curve.pdf(median + _EDGE_POSITION * distances) * np.abs(distances)
    is_active = np.zeros((2, len(model.parameters)), dtype=bool)
    is_active[:, poi_index] = is_declared & (edge_masses > _MIN_POI_EDGE_MASS)
    if not is_active.any():
        return []
    # `select_bounds` needs a typical point. With no free nuisance parameter, the lower bounds are
    # the fixed values.
    point = (
        model.penalized_profile.start.copy() if model.nuisances else model.likelihood.lower.copy()
    )
    point[poi_index] = median
    limits = BoundTable(np.broadcast_to(support[:, None], is_active.shape), is_active)
    return active_bounds.select_bounds(model, limits, is_active, point)


def _find_nuisance_bounds(
    model: Model, density: DensityTabulation | ReweightedPosterior
) -> list[ParameterBound]:
    """Return the active declared bounds, and the 0 of an unmeasured parameter if it matters."""
    if not model.nuisances:
        return []
    likelihood = model.likelihood
    limits = active_bounds.get_bound_table(likelihood, with_base_priors=True)
    unmeasured_indices = np.flatnonzero(_find_unmeasured_rates(likelihood, limits)).tolist()
    if not (unmeasured_indices or limits.is_declared[:, model.layout.nuisance_indices].any()):
        return []
    if isinstance(density, DensityTabulation):
        # In a model with a closed form, the only bound is that of a control region's rate.
        if find_exact_form(model):
            return []
        profile = model.penalized_profile
        poi_values = density.curve.quantile(_POI_PROBABILITIES)
        points = profile.fit_data(poi=poi_values, tolerance=_FIT_TOLERANCE).point
        bounds = active_bounds.find_bounds_near(model, profile, limits, points)
        is_at_zero = (points <= limits.values[0]).any(axis=0)
    else:
        points = density.sample.get_natural_draws(_MAX_DRAW_COUNT)
        bounds, is_at_zero = _find_bounds_near_draws(model, limits, points)
    return bounds + [
        ParameterBound(index, False, model.parameters[index], 0.0, is_declared=False)
        for index in unmeasured_indices
        if is_at_zero[index]
    ]


def _find_bounds_near_draws(
    model: Model, limits: BoundTable, points: Floats
) -> tuple[list[ParameterBound], Bools]:
    """Return the declared nuisance bounds that have draws nearby, and a mask of parameters.

    The mask marks those that have draws near their lower bound and are correlated with the POI.
    """
    poi_index = model.layout.poi_index
    deviations = points - points.mean(axis=0)
    stds = points.std(axis=0)
    # Shape (draw_count, 2, parameter_count).
    is_near = np.abs(points[:, None] - limits.values) < _EDGE_WIDTH * stds
    is_active = is_near.mean(axis=0) > _MIN_EDGE_FRACTION
    is_active[:, poi_index] = False
    bounds = active_bounds.select_bounds(model, limits, is_active, points[0])
    covariances = deviations[:, poi_index] @ deviations / len(points)
    is_correlated = np.abs(covariances) > _MIN_CORRELATION * stds[poi_index] * stds
    return bounds, is_active[0] & is_correlated


def _find_unmeasured_rates(likelihood: Likelihood, limits: BoundTable) -> Bools:
    """Return which free nuisance parameters are bounded by 0 and have no constraint."""
    is_rate = np.isfinite(limits.values[0]) & ~limits.is_declared[0] & ~likelihood.fixed_mask
    is_rate &= np.abs(limits.values[1] - 2 * np.pi) > _FULL_TURN_TOLERANCE  # a phase is no rate
    is_rate &= likelihood.layout.nuisance_mask
    if is_rate.any():
        is_rate &= ~active_bounds.find_constrained_parameters(likelihood)
    return is_rate
