"""Locates the likelihood's peak, and decides whether quadrature can integrate a model.

Quadrature needs a smooth integrand, few coupled nuisance parameters, and maxima that
`bayesnuis.bayes.quadrature.sectors` can separate. The integration code is imported only when it
is needed, so that a closed-form posterior loads quickly.

Parameters are *coupled* if terms of the integrand connect them, so that they need a joint grid. A
*sweep* integrates one nuisance parameter with many modes across its entire range. The *penalized*
likelihood includes the prior terms.
"""

from dataclasses import dataclass

from bayesnuis.bayes.density.integrand import Integrand
from bayesnuis.errors import ConvergenceError
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.numerics.integrate.axis import AxisTransform
from bayesnuis.priors.weights import PriorWeight, split_weight

# The number of nuisance parameters in one grid, whose size grows exponentially with it.
MAX_COUPLED_NUISANCES = 3
# The limit if one nuisance parameter has many modes, between which chains mix poorly.
_MAX_COUPLED_WITH_SWEEP = 24
# In ln L. Chains cross a local minimum of this depth, so the maxima beside it count as one mode.
_MAX_MERGED_BARRIER_DEPTH = 4.0
# In units of `LikelihoodPeak.width`: the distance below which two modes share their breakpoints,
# and the offsets of the breakpoints from a mode.
_MIN_MODE_SEPARATION = 2
_BREAKPOINT_OFFSETS = (-4, -1, 1, 4)


@dataclass(frozen=True)
class LikelihoodPeak:
    """The maxima of a likelihood, from which grids and chains are initialized.

    Attributes
    ----------
    modes : ndarray, shape (mode_count, parameter_count)
        The local maxima, highest first. For a closed form, only the POI's column.
    width : float
        The width of the highest maximum along the POI.
    poi_index : int
        The POI's column in `modes`.
    """

    modes: Floats
    width: float
    poi_index: int

    def build_axis(self, support: tuple[float, float]) -> AxisTransform:
        """Return the POI's axis over ``support``, centered on the highest mode or nearest bound."""
        low, high = support
        center = min(max(float(self.modes[0, self.poi_index]), low), high)
        return AxisTransform(low, high, center, self.width)

    @property
    def breakpoints(self) -> tuple[float, ...]:
        """POI values around each secondary mode, at which a tabulation must split its panels."""
        highest, *others = self.modes[:, self.poi_index].tolist()
        centers = [highest]
        for value in others:
            if all(abs(value - center) > _MIN_MODE_SEPARATION * self.width for center in centers):
                centers.append(value)
        return tuple(
            center + offset * self.width for center in centers[1:] for offset in _BREAKPOINT_OFFSETS
        )


def find_likelihood_peak(model: Model) -> LikelihoodPeak:
    """Return the modes of the penalized likelihood. The result is cached on ``model``.

    Parameters
    ----------
    model : Model
        The model and its data.

    Returns
    -------
    LikelihoodPeak
        The modes of non-negligible height, or the fit's start point if no fit converges.
    """

    def fit_modes() -> LikelihoodPeak:
        from bayesnuis.fitting.multimodal.branches import MAX_MODE_DEPTH, select_distinct_modes

        profile, poi_index = model.penalized_profile, model.layout.poi_index
        try:
            modes = profile.modes
            if not model.likelihood.may_be_multimodal:
                # Merge the shallow local maxima that asymmetric systematics add.
                modes = select_distinct_modes(
                    profile.likelihood, model.data, modes, _MAX_MERGED_BARRIER_DEPTH
                )
            is_relevant = modes.value > profile.max_log_likelihood - MAX_MODE_DEPTH
            return LikelihoodPeak(modes.point[is_relevant], profile.width, poi_index)
        except ConvergenceError:  # a posterior may exist where a maximum does not
            width = abs(float(profile.start[poi_index])) or 1.0
            return LikelihoodPeak(profile.start[None], width, poi_index)

    return model.get_cached("peak", fit_modes)


def count_coupled_nuisances(model: Model, integrand_weight: PriorWeight | None = None) -> int:
    """Return the size of the largest set of nuisance parameters that are integrated jointly.

    Parameters
    ----------
    model : Model
        The model.
    integrand_weight : PriorWeight, optional
        A factor of the prior that is part of the integrand, and may couple more parameters.

    Returns
    -------
    int
        The dimension of the largest grid; 0 without free nuisance parameters.
    """
    integrand = Integrand.get_shared(model.likelihood, integrand_weight)
    return max((bitmask.bit_count() for bitmask in integrand.coupled_bitmasks), default=0)


def _has_rate_boundary(model: Model) -> bool:
    """Return whether a Poisson rate reaches 0 close to the best fit."""
    from bayesnuis.bayes.density.smooth_boundaries import has_boundary_near_mode

    def check_best_fit() -> bool:
        try:
            return has_boundary_near_mode(
                Integrand.get_shared(model.likelihood), model.penalized_profile
            )
        except ConvergenceError:  # a posterior may exist where a maximum does not
            return False

    return model.get_cached("rate boundary", check_best_fit)


def get_unsupported_reason(model: Model, weight: PriorWeight | None = None) -> str:
    """Return why quadrature cannot integrate over the nuisance parameters of ``model``.

    Parameters
    ----------
    model : Model
        The model and its data.
    weight : PriorWeight, optional
        The factor of the prior that depends on the nuisance parameters.

    Returns
    -------
    str
        A clause for an error message, or ``""`` if quadrature applies.
    """
    if weight is not None and weight.function is not None:  # a callable cannot be factorized
        dimension = len(model.nuisances)
    else:
        dimension = count_coupled_nuisances(model, split_weight(weight)[0])
    if not dimension:
        return ""
    # A sweep samples the other parameters if necessary, so it allows a higher dimension.
    mode_grid = model.penalized_profile.nuisance_mode_grid
    if (
        mode_grid
        and mode_grid.dominant_nuisance_index is not None
        and dimension <= _MAX_COUPLED_WITH_SWEEP
    ):
        return ""
    if dimension > MAX_COUPLED_NUISANCES:
        return (
            f"{dimension} nuisance parameters are coupled, and quadrature supports at most "
            f"{MAX_COUPLED_NUISANCES}"
        )
    from bayesnuis.bayes.quadrature.sectors import has_separate_nuisance_modes, split_into_sectors

    if dimension == MAX_COUPLED_NUISANCES and _has_rate_boundary(model):
        return "a rate reaches 0 close to the best fit, so the integrand is not smooth"
    multimodal_reason = "the likelihood has separate maxima in its nuisance parameters"
    sectors = split_into_sectors(model)
    if mode_grid or sectors is None:
        return multimodal_reason
    # The search that defines the sectors covers one peak in the POI, and there may be others.
    if model.likelihood.may_be_multimodal or model.penalized_profile.has_nonlinear_nuisances:
        for sector in sectors:
            if has_separate_nuisance_modes(sector, find_likelihood_peak(sector).modes):
                return multimodal_reason
    return ""
