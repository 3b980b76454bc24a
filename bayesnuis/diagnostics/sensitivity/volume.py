"""Volume effects: differences between marginalizing and profiling the nuisance parameters.

The *marginal* likelihood of the POI integrates over the nuisance parameters, and the *profile*
likelihood maximizes over them. Their shapes differ if the volume of nuisance values that fit the
data changes with the POI. `compute_volume_effect` normalizes each as a density in the POI, and
compares their quantiles.
"""

from dataclasses import dataclass

import numpy as np

from bayesnuis.bayes.density.integrand import Integrand
from bayesnuis.bayes.mcmc.target import TargetDensity
from bayesnuis.bayes.posterior import Posterior
from bayesnuis.errors import ConvergenceError
from bayesnuis.formatting import format_significant_digits
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats, StoredFloats
from bayesnuis.numerics.integrate.tabulation import DensityTabulation

# Two quantiles disagree if they differ by this fraction of the posterior's central 68% range, plus
# this multiple of the numerical error.
_MIN_DIFFERENCE_FRACTION = 0.1
_ERROR_MULTIPLE = 3
_MIN_TAIL_PROBABILITY = 1e-3  # keeps the compared quantiles within the tabulated range

_NODE_COUNT = 301
# The fits of the profile likelihood, as fractions of the range. They are denser at its lower end,
# because the range extends far into the upper tail.
_KNOT_FRACTIONS = np.linspace(0, 1, 21) ** 1.5
_MAX_PROFILE_STATISTIC = 1e3  # keeps −2 ln λ finite, for interpolation

_MEAN_DRAW_COUNT = 8000
_MAX_CAUSE_COUNT = 5
_MIN_CAUSE_FRACTION = 0.15  # of the largest shift


@dataclass(frozen=True)
class VolumeEffect:
    """A comparison of the marginal likelihood of the POI with its profile likelihood.

    Attributes
    ----------
    x : ndarray, shape (node_count,)
        Values of the POI.
    marginal, profile : ndarray, shape (node_count,)
        The two likelihoods at ``x``, each scaled to a maximum of 1.
    marginal_end, profile_end : float
        The same quantile of each, taken as a density in the POI.
    parted : bool
        Whether those quantiles disagree.
    causes : tuple of (str, float)
        If they do, the nuisance parameters that are responsible, each with the shift of the POI
        that it explains.
    """

    x: StoredFloats
    marginal: StoredFloats
    profile: StoredFloats
    marginal_end: float
    profile_end: float
    parted: bool
    causes: tuple[tuple[str, float], ...] = ()

    @property
    def sentence(self) -> str:
        """The comparison in words."""
        if not self.parted:
            return "The marginal and the profile likelihood agree."
        text = (
            "Integrating over the nuisance parameters and fitting them disagree: the same "
            f"quantile is {format_significant_digits(self.marginal_end)} for the marginal "
            f"likelihood and {format_significant_digits(self.profile_end)} for the profile "
            "likelihood, so Bayesian and likelihood-based limits will differ."
        )
        if self.causes:
            shifts = ", ".join(f"{name} ({shift:+.2g})" for name, shift in self.causes)
            text += (
                " On average these nuisance parameters sit away from their fitted values, which "
                f"moves the POI by the amount shown: {shifts}."
            )
        return text


def compute_volume_effect(flat_posterior: Posterior, level: float, kind: str) -> VolumeEffect:
    """Compare the marginal and the profile likelihood at the ends of an interval.

    Parameters
    ----------
    flat_posterior : Posterior
        The posterior under a flat prior, which is the marginal likelihood.
    level : float
        The level of the interval.
    kind : str
        Its kind. Every two-sided kind is compared at the central quantiles.

    Returns
    -------
    VolumeEffect
        The comparison at the end where the two differ most.

    Raises
    ------
    ConvergenceError
        If a fit of the profile likelihood fails.
    """
    model, curve = flat_posterior.model, flat_posterior.density.curve
    probabilities = _compute_end_probabilities(level, kind)
    lower_tail, lower_68, median, upper_68, upper_tail, *marginal_ends = flat_posterior.quantile(
        [1e-4, 0.16, 0.5, 0.84, 0.999, *probabilities]
    )
    central_width = upper_68 - lower_68
    # The range extends beyond the posterior, since the profile likelihood may be wider.
    lower = max(lower_tail - central_width, model.bounds[0])
    upper = min(upper_tail + (upper_tail - median), model.bounds[1])
    poi_values, profile_likelihood = _tabulate_profile_likelihood(model, lower, upper)
    # The trapezoidal rule, without the constant step, which the normalization removes.
    profile_cdf = np.append(0, np.cumsum(profile_likelihood[1:] + profile_likelihood[:-1]))
    profile_ends = np.interp(probabilities, profile_cdf / profile_cdf[-1], poi_values)

    # Take the end that differs most, and test it against the tolerance and the numerical error.
    end_index = np.abs(profile_ends - marginal_ends).argmax()
    marginal_end, profile_end = marginal_ends[end_index], profile_ends[end_index]
    excess = abs(profile_end - marginal_end) - _MIN_DIFFERENCE_FRACTION * central_width
    is_significant = False
    if excess > 0:
        pieces = ((marginal_end, marginal_end),)
        error = flat_posterior.density.estimate_endpoint_errors(pieces, "central").max()
        is_significant = bool(excess > _ERROR_MULTIPLE * error)
    marginal_likelihood = curve.pdf(poi_values)
    return VolumeEffect(
        x=poi_values,
        marginal=marginal_likelihood / marginal_likelihood.max(),
        profile=profile_likelihood,
        marginal_end=float(marginal_end),
        profile_end=float(profile_end),
        parted=is_significant,
        causes=_find_causes(flat_posterior, median, central_width / 2) if is_significant else (),
    )


def _compute_end_probabilities(level: float, kind: str) -> Floats:
    """Return the cumulative probability of each finite end of an interval."""
    tail_probability = max(1 - level, _MIN_TAIL_PROBABILITY)
    if kind == "upper":
        return np.array([1 - tail_probability])
    if kind == "lower":
        return np.array([tail_probability])
    return np.array([tail_probability / 2, 1 - tail_probability / 2])


def _tabulate_profile_likelihood(model: Model, lower: float, upper: float) -> tuple[Floats, Floats]:
    """Return equally spaced POI values and λ at them, by interpolating the signed √(−2 ln λ)."""
    profile = model.profile
    estimate = profile.best[model.layout.poi_index]
    knots = np.append(lower + (upper - lower) * _KNOT_FRACTIONS, estimate)
    knots = np.unique(np.clip(knots, lower, upper))
    statistics = np.minimum(profile.scan_profile_statistic(knots), _MAX_PROFILE_STATISTIC)
    signed_roots = np.sign(knots - estimate) * np.sqrt(statistics)
    if np.isnan(signed_roots).any():
        raise ConvergenceError("the profile likelihood could not be fitted across the posterior")
    poi_values = np.linspace(lower, upper, _NODE_COUNT)
    return poi_values, np.exp(-0.5 * np.interp(poi_values, knots, signed_roots) ** 2)


def _estimate_posterior_mean(flat_posterior: Posterior, poi_median: float) -> Floats:
    """Return an approximate posterior mean of all parameters, shape (parameter_count,)."""
    model = flat_posterior.model
    if not isinstance(flat_posterior.density, DensityTabulation):
        return flat_posterior.density.sample.get_natural_draws(_MEAN_DRAW_COUNT).mean(axis=0)
    # The mode in the unconstrained variables includes their Jacobian, and lies near the mean.
    integrand = Integrand.get_shared(model.likelihood)
    target = TargetDensity(integrand, None, poi_median)
    # A point of the target starts with a coordinate for the POI, which is unused if it is fixed.
    start = np.append(0.0, integrand.convert_to_unbounded(model.profile.start))
    mode, _, _ = target.find_conditional_mode(start, model.data)
    return target.convert_to_natural(mode[None])[0]


def _find_causes(
    flat_posterior: Posterior, poi_median: float, poi_sigma: float
) -> tuple[tuple[str, float], ...]:
    """Return the largest shifts of the POI from moving one parameter from its fit to its mean."""
    model = flat_posterior.model
    poi_index = model.layout.poi_index
    mean_point = _estimate_posterior_mean(flat_posterior, poi_median)
    fitted_point = model.profile.fit_conditional_point(float(mean_point[poi_index]))
    # Row i is the fitted point, with only parameter i replaced by its posterior mean.
    displaced_points = np.where(np.eye(len(fitted_point), dtype=bool), mean_point, fitted_point)
    # The program's first output column is ln L, and the gradient follows.
    outputs = model.likelihood.gradient_program(
        np.vstack([fitted_point, displaced_points]), model.data
    )
    poi_derivatives = outputs[:, 1 + poi_index]
    # A change in d ln L / d POI moves the POI by its variance times as much.
    shifts = (poi_derivatives[1:] - poi_derivatives[0]) * poi_sigma**2
    shifts = np.nan_to_num(shifts, posinf=0.0, neginf=0.0)
    min_shift = _MIN_CAUSE_FRACTION * np.abs(shifts).max()
    return tuple(
        (model.parameters[index], float(shifts[index]))
        for index in np.argsort(-np.abs(shifts))[:_MAX_CAUSE_COUNT]
        if abs(shifts[index]) > min_shift
    )
