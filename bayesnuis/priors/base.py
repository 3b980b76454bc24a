"""The base priors of the nuisance parameters, as terms of a graph.

A base prior is the prior of a nuisance parameter before its auxiliary measurement. Power laws are
kept apart from the other terms, because integrators absorb them in a change of variable.

*Terms* are a graph whose elements are to be summed. A user's density becomes an *external
operation*, a node that a Python function evaluates (`expression.ExternalOperation`).
"""

import math
from collections.abc import Sequence

import numpy as np

from bayesnuis.graph import expression as ex
from bayesnuis.graph.expression import Expr
from bayesnuis.likelihood.components import Parameter
from bayesnuis.likelihood.densities import CustomDensity, Power
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.numerics.arrays import Floats

# The finite-difference step, as a fraction of the scale or of the distance to a singularity.
_RELATIVE_STEP = 1e-3
_KEY_PROBE_FACTORS = np.geomspace(0.1, 10, 17)  # multiples of the scale


class _CustomDensityOperation:
    """An external graph operation for a user's log-density, or for a derivative of it.

    Derivatives of order ``derivative_order`` are nested central differences. ``scale`` is a
    typical size of the parameter.
    """

    def __init__(self, density: CustomDensity, scale: float, derivative_order: int = 0) -> None:
        self.density = density
        self.scale = scale
        self.derivative_order = derivative_order
        self.size = 1
        # A function's identity differs between processes, so its values identify it in digests.
        probe_values = density.compute_log_density(
            np.clip(scale * _KEY_PROBE_FACTORS, *density.support)
        )
        self.key = f"{density.name} {probe_values.tolist()} {scale} {derivative_order}"

    def __call__(self, *values: Floats) -> Floats:
        x = values[0]
        if self.derivative_order == 0:
            is_finite = np.isfinite(x)
            log_densities = np.full(x.shape, -np.inf)
            log_densities[is_finite] = self.density.compute_log_density(x[is_finite])
            return log_densities

        # The density may be singular at the ends of its support, and at 0.
        low, high = self.density.support
        distance_to_end = np.minimum(x - low, high - x)
        distance_to_singularity = np.minimum(distance_to_end, np.where(x > 0, x, np.inf))
        step = _RELATIVE_STEP * np.minimum(self.scale, distance_to_singularity)
        antiderivative = self._shift_order(-1)
        return (antiderivative(x + step) - antiderivative(x - step)) / (2 * step)

    def _shift_order(self, shift: int) -> _CustomDensityOperation:
        """Return the operation whose derivative order is higher by ``shift``."""
        return _CustomDensityOperation(self.density, self.scale, self.derivative_order + shift)

    def build_tangent(self, args: Sequence[Expr], tangents: Sequence[Expr]) -> Expr:
        """Build the Jacobian-vector product."""
        return ex.multiply_absorbing_zero(
            tangents[0], ex.apply_external(self._shift_order(1), args)
        )

    def build_adjoints(self, args: Sequence[Expr], adjoint: Expr) -> Sequence[Expr]:
        """Build the vector-Jacobian product."""
        # The Jacobian is 1 × 1, so it equals its transpose.
        return [self.build_tangent(args, [adjoint])]


def get_free_nuisances(likelihood: Likelihood) -> list[Parameter]:
    """Return the nuisance parameters that are not fixed."""
    nuisance_parameters = likelihood.parameters[likelihood.layout.nuisance_indices]
    return [parameter for parameter in nuisance_parameters if parameter.lower < parameter.upper]


def get_prior_exponent(parameter: Parameter) -> float:
    """Return the exponent of a parameter's base prior, or 0 if that is not a power law."""
    return parameter.prior.exponent if isinstance(parameter.prior, Power) else 0.0


def get_prior_support(parameter: Parameter) -> tuple[float, float]:
    """Return the intersection of a parameter's bounds with the support of its base prior."""
    low, high = parameter.prior.support
    return max(parameter.lower, low), min(parameter.upper, high)


def get_parameter_scale(parameter: Parameter) -> float:
    """Return the magnitude of a parameter's start value, or 1 if that is 0 or not finite."""
    if math.isfinite(parameter.start) and parameter.start != 0:
        return abs(parameter.start)
    return 1.0


def build_non_power_prior_terms(likelihood: Likelihood) -> Expr:
    """Build the logarithms of the base priors that are not power laws.

    Parameters
    ----------
    likelihood : Likelihood

    Returns
    -------
    Expr
        The terms of ``likelihood.prior``, and one for each free nuisance parameter whose base
        prior is a `CustomDensity`.
    """
    terms = [likelihood.prior]
    for parameter in get_free_nuisances(likelihood):
        if isinstance(parameter.prior, CustomDensity):
            operation = _CustomDensityOperation(parameter.prior, get_parameter_scale(parameter))
            terms.append(ex.apply_external(operation, [ex.parameters(parameter.name)]))
    return ex.concat(terms)


def build_base_prior_terms(likelihood: Likelihood) -> Expr:
    """Build the logarithms of all base priors.

    Parameters
    ----------
    likelihood : Likelihood

    Returns
    -------
    Expr
        At least one term. Their sum is the log of the product of the base priors.
    """
    parameters = [
        parameter for parameter in get_free_nuisances(likelihood) if get_prior_exponent(parameter)
    ]
    names = [parameter.name for parameter in parameters]
    exponents = [get_prior_exponent(parameter) for parameter in parameters]
    # A power law x^k contributes k ln x. The final 0 ensures at least one term.
    log_values = ex.log(ex.parameters(*names)) if names else ex.zeros(0)
    return ex.concat([log_values * exponents, build_non_power_prior_terms(likelihood), 0.0])
