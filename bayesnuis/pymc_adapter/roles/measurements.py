"""Conversion of priors to measurements, and of measurements to estimates.

A prior is equivalent to a measurement if it is the product of the likelihood of an auxiliary
observation and a base prior. The posterior is then unchanged, and toys can redraw the observation.

The *base prior* is the remaining factor, usually a power of the parameter θ, which enters only the
posterior. For example, the prior θ ~ Gamma(alpha, scale) with alpha > 1 is the likelihood of the
count alpha from Poisson(θ/scale), times the base prior 1/θ.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from pymc.distributions.continuous import TruncatedNormalRV
from pytensor.tensor.random.basic import (
    BetaRV,
    CauchyRV,
    ExponentialRV,
    GammaRV,
    HalfNormalRV,
    LogNormalRV,
    MvNormalRV,
    NormalRV,
    StudentTRV,
)

from bayesnuis.errors import ModelError
from bayesnuis.graph import expression as ex
from bayesnuis.graph import structure
from bayesnuis.graph.derivatives import build_tangents
from bayesnuis.graph.expression import Expr, Operand
from bayesnuis.likelihood.components import Observation, build_observation
from bayesnuis.likelihood.families.additional import GammaFamily, LogNormalFamily, StudentTFamily
from bayesnuis.likelihood.families.standard import (
    BINOMIAL,
    NORMAL,
    POISSON,
    BinomialFamily,
    Family,
    MultivariateNormalFamily,
    NormalFamily,
    PoissonFamily,
)
from bayesnuis.numerics.arrays import Floats, Ints
from bayesnuis.pymc_adapter.observed import build_multivariate_normal
from bayesnuis.pymc_adapter.tensor_operations import get_op_class
from bayesnuis.pymc_adapter.variables import FreeVariable, ModelVariables, get_distribution_name

_MIN_SAFE_COUNT = 20.0  # a toy redraws a larger count as 0 with a probability under about 2e-9


@dataclass(frozen=True)
class PriorMeasurement:
    """A prior, factorized as L(``observation``) × θ^``exponents`` × exp(``residual_term``).

    Attributes
    ----------
    observation : Observation
        The auxiliary observation, whose labels are the names of the parameters θ.
    label : str
        The type of the measurement, for notes.
    exponents : float or ndarray, shape (element_count,)
        The exponent of each parameter's power-law base prior.
    residual_term : Expr or None
        The logarithm of any remaining factor, which enters only the posterior.
    widths : float or ndarray, shape (element_count,)
        The standard deviations of the prior, or NaN if they are not computed.
    waiting_time : Observation or None
        An alternative to a small count, with the same likelihood: the time until that count is
        reached at the rate θ. Unlike a redrawn count of 0, its toys never imply θ = 0.
    """

    observation: Observation
    label: str
    exponents: Floats | float = 0.0
    residual_term: Expr | None = None
    widths: Floats | float = np.nan
    waiting_time: Observation | None = None

    @property
    def log_likelihood_terms(self) -> Expr:
        """The log-likelihood of `observation`, as a graph in the parameters alone."""
        observation = self.observation
        return observation.family.build_log_terms(
            ex.constant(observation.values), *observation.arguments
        )


class _MeasurementBuilder:
    """Builds the measurement for a prior on the parameters ``names`` of one variable.

    Each ``convert_`` method takes the constant arguments of the distribution in the order of its
    PyTensor operation, as arrays with one value for each parameter.
    """

    def __init__(self, variable_name: str, distribution_name: str, names: list[str]) -> None:
        self._variable_name = variable_name
        self._distribution_name = distribution_name
        self._names = names
        self.theta = ex.parameters(*names)

    def build_observation(
        self, values: Operand, family: Family, *arguments: Operand
    ) -> Observation:
        """Build the auxiliary observation, with one of ``values`` for each parameter."""
        name = f"{self._variable_name}_measured"
        return build_observation(
            name, values, family, *arguments, auxiliary=True, labels=self._names
        )

    def _validate_positive(self, *arguments: Floats) -> None:
        """Raise `ModelError` unless all ``arguments`` are positive and finite."""
        for value in np.concatenate(arguments):
            if not 0 < value < np.inf:
                raise ModelError(
                    f"the {self._distribution_name} prior of {self._variable_name} needs positive "
                    f"widths, got {value:g}"
                )

    def convert_normal(self, mean: Floats, sigma: Floats, *_: Floats) -> PriorMeasurement:
        """Convert to mean ~ Normal(θ, sigma). Any truncation is part of the bounds of θ."""
        self._validate_positive(sigma)
        observation = self.build_observation(mean, NORMAL, self.theta, sigma)
        return PriorMeasurement(observation, "Gaussian", widths=sigma)

    def convert_log_normal(self, log_median: Floats, sigma: Floats) -> PriorMeasurement:
        """Convert to log_median ~ Normal(ln θ, sigma), with the base prior 1/θ."""
        self._validate_positive(sigma)
        observation = self.build_observation(log_median, NORMAL, ex.log(self.theta), sigma)
        widths = sigma * np.exp(log_median)
        return PriorMeasurement(observation, "log-normal", exponents=-1.0, widths=widths)

    def convert_gamma(self, alpha: Floats, scale: Floats) -> PriorMeasurement:
        """Convert to count ~ Poisson(θ/scale), with the base prior θ^(alpha − count − 1)."""
        self._validate_positive(alpha, scale)
        # For alpha ≤ 1 the mode is at 0, as it is for a count of 0.
        count = np.where(alpha > 1, alpha, 0.0)
        waiting_time = None
        if (alpha > 1).all() and alpha.min() < _MIN_SAFE_COUNT:
            waiting_time = self.build_observation(1 / scale, GammaFamily(), alpha, 1.0 / self.theta)
        return PriorMeasurement(
            self.build_observation(count, POISSON, self.theta / scale),
            "Poisson count",
            exponents=alpha - count - 1,
            widths=np.sqrt(alpha) * scale,
            waiting_time=waiting_time,
        )

    def convert_exponential(self, scale: Floats) -> PriorMeasurement:
        """Convert as a gamma prior with alpha = 1."""
        return self.convert_gamma(np.ones(len(self._names)), scale)

    def convert_beta(self, alpha: Floats, beta: Floats) -> PriorMeasurement:
        """Convert to alpha − 1 successes and beta − 1 failures with the probability θ."""
        self._validate_positive(alpha, beta)
        # A shape below 1 would be a negative count, so its factor remains a prior.
        successes = np.maximum(alpha - 1, 0)
        failures = np.maximum(beta - 1, 0)
        residual = ex.multiply_absorbing_zero(alpha - 1 - successes, ex.log(self.theta))
        residual += ex.multiply_absorbing_zero(
            beta - 1 - failures, ex.apply_elementwise("log1p", -self.theta)
        )
        observation = self.build_observation(successes, BINOMIAL, successes + failures, self.theta)
        return PriorMeasurement(
            observation, "binomial", residual_term=None if residual.uniform_value == 0 else residual
        )

    def convert_student_t(self, nu: Floats, location: Floats, scale: Floats) -> PriorMeasurement:
        """Convert to location ~ StudentT(θ, scale, nu)."""
        self._validate_positive(nu, scale)
        observation = self.build_observation(location, StudentTFamily(), self.theta, scale, nu)
        return PriorMeasurement(observation, "Student t")

    def convert_cauchy(self, location: Floats, scale: Floats) -> PriorMeasurement:
        """Convert as a Student t prior with one degree of freedom."""
        return self.convert_student_t(np.ones(len(self._names)), location, scale)


_UNIVARIATE_CONVERTERS: dict[type, Callable[..., PriorMeasurement]] = {
    NormalRV: _MeasurementBuilder.convert_normal,
    TruncatedNormalRV: _MeasurementBuilder.convert_normal,
    HalfNormalRV: _MeasurementBuilder.convert_normal,
    LogNormalRV: _MeasurementBuilder.convert_log_normal,
    GammaRV: _MeasurementBuilder.convert_gamma,
    ExponentialRV: _MeasurementBuilder.convert_exponential,
    BetaRV: _MeasurementBuilder.convert_beta,
    StudentTRV: _MeasurementBuilder.convert_student_t,
    CauchyRV: _MeasurementBuilder.convert_cauchy,
}
# With constant arguments, priors with these distributions are equivalent to measurements.
MEASURABLE_DISTRIBUTIONS = frozenset({*_UNIVARIATE_CONVERTERS, MvNormalRV})


def convert_prior_to_measurement(
    variables: ModelVariables, free_variable: FreeVariable, element_indices: Ints
) -> PriorMeasurement | None:
    """Express the prior of some elements of a free variable as a measurement.

    Parameters
    ----------
    variables : ModelVariables
        The variables of the model.
    free_variable : FreeVariable
        The variable.
    element_indices : ndarray, shape (element_count,)
        The flat indices of the elements. For a multivariate normal their marginal is used.

    Returns
    -------
    PriorMeasurement or None
        ``None`` if the prior is not equivalent to a measurement. Only a univariate normal prior
        may have arguments that depend on other variables.

    Raises
    ------
    ModelError
        If a scale or shape argument is not positive, or a covariance is not positive definite.
    """
    variable = free_variable.variable
    distribution = get_op_class(variable)
    if distribution not in MEASURABLE_DISTRIBUTIONS or free_variable.log_jacobian is not None:
        return None
    names = [free_variable.names[index] for index in element_indices]
    builder = _MeasurementBuilder(variable.name, get_distribution_name(variable), names)
    shape = variables.translate.compute_shape(variable)
    shaped_arguments = variables.translate_arguments(variable)

    if distribution is MvNormalRV:
        shaped_mean, covariance = shaped_arguments
        mean = ex.take(shaped_mean.broadcast_flat(shape), element_indices)
        if mean.op != "constant":
            return None
        family = build_multivariate_normal(variable.name, covariance, shape)
        if family is None:
            return None
        if len(names) < len(free_variable.names):
            family = _marginalize_normal(family, element_indices)
        observation = builder.build_observation(mean.detail, family, builder.theta)
        return PriorMeasurement(observation, "correlated Gaussian")

    arguments = [
        ex.take(argument.broadcast_flat(shape), element_indices) for argument in shaped_arguments
    ]
    if all(argument.op == "constant" for argument in arguments):
        convert = _UNIVARIATE_CONVERTERS[distribution]
        return convert(builder, *(argument.detail for argument in arguments))
    # With a mean that depends on parameters, the measurement is 0 ~ Normal(θ − mean, sigma).
    if distribution is NormalRV:
        mean, sigma = arguments
        observation = builder.build_observation(
            np.zeros(len(names)), NORMAL, builder.theta - mean, sigma
        )
        return PriorMeasurement(observation, "Gaussian about its mean")
    return None


def _marginalize_normal(
    family: MultivariateNormalFamily, indices: Ints
) -> MultivariateNormalFamily:
    """Return the marginal distribution of the values at the flat ``indices``."""
    # The vectors are independent, so the covariance of all values is block diagonal.
    covariance = np.kron(np.eye(family.vector_count), family.covariance).astype(float)
    return MultivariateNormalFamily(covariance[np.ix_(indices, indices)])


def select_elements(observation: Observation, indices: Ints) -> Observation:
    """Restrict a measurement to some of its values.

    Parameters
    ----------
    observation : Observation
        The observation of a `PriorMeasurement`.
    indices : ndarray, shape (element_count,)
        The indices of the values to keep.

    Returns
    -------
    Observation
        Those values, with their marginal distribution.
    """
    family = observation.family
    if isinstance(family, MultivariateNormalFamily):
        family = _marginalize_normal(family, indices)
    return dataclasses.replace(
        observation,
        values=observation.values[indices],
        family=family,
        arguments=tuple(
            structure.restrict_to_elements(argument, indices) for argument in observation.arguments
        ),
        labels=tuple(observation.labels[index] for index in indices),
    )


def _is_waiting_time(observation: Observation) -> bool:
    """Return whether a gamma observation has a constant shape, and the scale 1/rate."""
    shape, scale = observation.arguments
    return shape.op == "constant" and scale.op == "divide" and scale.args[0].uniform_value == 1


def _build_estimating_equation(observation: Observation) -> tuple[Expr, Expr] | None:
    """Return the graphs (prediction, statistic), which are equal at the estimate.

    The prediction depends on the parameters, and the statistic on the observed values. The result
    is ``None`` for an unsupported family.
    """
    family, arguments = observation.family, observation.arguments
    statistic = observation.symbol
    if isinstance(family, NormalFamily | PoissonFamily | StudentTFamily | MultivariateNormalFamily):
        prediction = arguments[0]
    elif isinstance(family, LogNormalFamily):
        prediction = arguments[0]
        statistic = ex.log(statistic)
    elif isinstance(family, BinomialFamily):
        prediction = arguments[0] * arguments[1]
    elif isinstance(family, GammaFamily) and _is_waiting_time(observation):
        shape, scale = arguments
        prediction = scale.args[1]  # the rate
        statistic = shape / statistic
    else:
        return None
    if prediction.op == "log":  # solve ln θ = statistic as θ = exp(statistic)
        return prediction.args[0], ex.exp(statistic)
    return prediction, statistic


def build_estimates(observation: Observation, names: Sequence[str]) -> list[tuple[str, Expr]]:
    """Build the estimate from each value of an observation that measures exactly one parameter.

    A value measures a parameter if its expectation is linear in that parameter or in its
    logarithm, and depends on no other parameter.

    Parameters
    ----------
    observation : Observation
        An auxiliary observation.
    names : sequence of str
        The parameters that it may measure.

    Returns
    -------
    list of (str, Expr)
        For each such value, in order, the name of the parameter and its estimate as a graph in
        the observed values.
    """
    equation = _build_estimating_equation(observation)
    if equation is None:
        return []
    prediction, statistic = equation
    used_names = sorted(structure.collect_parameter_names([prediction]).intersection(names))
    # Write prediction = offset + coefficient × θ, and solve prediction = statistic for θ.
    (coefficients,) = build_tangents([prediction], used_names)
    (offsets,) = ex.substitute([prediction], used_names, np.zeros(len(used_names)))
    if coefficients.op != "constant" or offsets.op != "constant":
        return []
    estimates = (statistic - offsets) / coefficients
    # Bit i of a bitmask is set if the value depends on used_names[i].
    bitmasks = structure.compute_dependence_masks(prediction, used_names).tolist()
    return [
        (used_names[bitmask.bit_length() - 1], estimates[[index]])
        for index, bitmask in enumerate(bitmasks)
        if bitmask.bit_count() == 1 and coefficients.detail[index]
    ]
