"""The prior density of the nuisance parameters, and integrals over one of them.

The prior is the product of these factors, none of which depends on the main data:

- the likelihood of the auxiliary measurements;
- the graphs `Likelihood.penalty`, which also enters fits, and `Likelihood.prior`, which does not;
- the *base prior* of each parameter, `Parameter.prior`, which multiplies its measurement.
"""

from collections.abc import Callable

import numpy as np
from scipy import special

from bayesnuis.fitting.parameter_scales import estimate_parameter_scales
from bayesnuis.graph import expression as ex
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.toys.mixture import compute_data_log_constant

# The edges of the integration panels about a center, in units of the parameter's scale.
_PANEL_OFFSETS = np.concatenate([-(4.0 ** np.arange(14)), [0.0], 4.0 ** np.arange(14)])
_MIN_PANEL_WIDTH = 1e-6  # in the same units; closer edges are merged
# Replaces ln 0, since `tanhsinh` takes −∞ for a singularity and substitutes a nearby value.
_LOG_DENSITY_FLOOR = -1e200
_QUADRATURE_RTOL = 1e-10
_MAX_QUADRATURE_LEVEL = 5
_NEGLIGIBLE_LOG_FRACTION = -40  # a panel with less of the integral is below rounding error


def compute_log_nuisance_prior(model: Model, points: Floats) -> Floats:
    """Compute the log prior density of the nuisance parameters.

    It is not normalized, but has every constant that an evidence includes.

    Parameters
    ----------
    model : Model
    points : ndarray, shape (point_count, parameter_count)

    Returns
    -------
    ndarray, shape (point_count,)
        −∞ where a free nuisance parameter is outside its bounds or the support of its base prior.
    """
    likelihood = model.likelihood
    auxiliary_names = tuple(
        observation.name for observation in likelihood.observations if observation.auxiliary
    )

    def build_graph() -> ex.Expr:
        pairs = zip(likelihood.observations, likelihood.observation_terms, strict=True)
        auxiliary_terms = [terms for observation, terms in pairs if observation.auxiliary]
        return ex.sum_all([*auxiliary_terms, likelihood.penalty, likelihood.prior])

    # Evaluate inside the bounds; the points that were clipped get −∞ in the loop below.
    clipped = np.clip(points, likelihood.lower, likelihood.upper)
    log_density = likelihood.get_program("nuisance prior", build_graph)(clipped, model.data)[:, 0]
    log_density = log_density + compute_data_log_constant(likelihood, model.data, auxiliary_names)
    for i in np.flatnonzero(model.layout.nuisance_mask & ~likelihood.fixed_mask):
        prior = likelihood.parameters[i].prior
        low, high = prior.support
        values = points[:, i]
        is_allowed = (values == clipped[:, i]) & (values >= low) & (values <= high)
        with np.errstate(invalid="ignore"):
            log_density = log_density + prior.compute_log_density(clipped[:, i])
        log_density = np.where(is_allowed, log_density, -np.inf)
    return np.fmax(log_density, -np.inf)  # replaces NaN by −∞


def integrate_over_parameter(
    model: Model, log_density: Callable[[Floats], Floats], point: Floats, parameter_index: int
) -> tuple[float, float]:
    """Integrate a density over the range of one parameter, by tanh-sinh quadrature.

    Panels grow geometrically away from ``point``, near which an integrand in the far tail has its
    mass, and from the measured value, near which the prior has its mass.

    Parameters
    ----------
    model : Model
    log_density : callable
        Maps points, shape (point_count, parameter_count), to the log of the integrand.
    point : ndarray, shape (parameter_count,)
        The values of the other parameters, and one center of the panels.
    parameter_index : int
        The column of the parameter to integrate over.

    Returns
    -------
    log_integral, relative_error : float
        The logarithm of the integral, and the sum of the panels' errors over the integral.
    """
    from scipy.integrate import tanhsinh

    parameter = model.likelihood.parameters[parameter_index]
    low = max(parameter.lower, parameter.prior.support[0])
    high = min(parameter.upper, parameter.prior.support[1])
    scales = estimate_parameter_scales(model.likelihood.hessian_program, point, model.data)
    scale = min(scales[parameter_index], high - low)
    # Build the sorted panel edges, in units of `scale`, and merge those that nearly coincide.
    centers = np.array([point[parameter_index], model.profile.start[parameter_index]])[:, None]
    edges = [low, *(centers + scale * _PANEL_OFFSETS).flat, high]
    scaled_edges = np.unique(np.clip(edges, low, high)) / scale
    scaled_edges = scaled_edges[np.append(True, np.diff(scaled_edges) > _MIN_PANEL_WIDTH)]

    def compute_log_integrand(scaled_values: Floats) -> Floats:
        points = np.tile(point, (scaled_values.size, 1))
        points[:, parameter_index] = scale * scaled_values.reshape(-1)
        return np.maximum(log_density(points), _LOG_DENSITY_FLOOR).reshape(scaled_values.shape)

    # Integrate all panels in one call, and sum them in log space.
    with np.errstate(all="ignore"):
        result = tanhsinh(
            compute_log_integrand,
            scaled_edges[:-1],
            scaled_edges[1:],
            log=True,
            maxlevel=_MAX_QUADRATURE_LEVEL,
            rtol=np.log(_QUADRATURE_RTOL),
        )
        panel_log_integrals = result.integral.real
        log_integral = special.logsumexp(panel_log_integrals)
        is_significant = panel_log_integrals > log_integral + _NEGLIGIBLE_LOG_FRACTION
        # A panel's error is at most its integral, which also replaces an error of NaN.
        panel_log_errors = np.fmin(result.error.real, panel_log_integrals)
        relative_error = np.exp(panel_log_errors[is_significant] - log_integral).sum()
    return float(log_integral + np.log(scale)), float(relative_error)
