"""Auxiliary measurements of nuisance parameters.

A `Measurement` defines an observed auxiliary variable and a base prior for a parameter θ, so that
fits, posteriors and toys use the same constraint. Measurements compare by identity: one object
that is used in several channels is one shared parameter. `build_measurement_components` converts
measurements to the parameters and observations of a likelihood.

A *base prior* is a nuisance parameter's prior before its measurement; it enters posteriors, but
never fits. The posterior of θ has the factor base prior × likelihood of the measurement. A *toy* is
a simulated data set, in which the measured value is drawn again.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from bayesnuis import validation
from bayesnuis.errors import ModelError
from bayesnuis.graph import expression as ex
from bayesnuis.graph.expression import Expr, Operand
from bayesnuis.likelihood.components import Observation, Parameter, build_observation
from bayesnuis.likelihood.densities import FLAT, Power
from bayesnuis.likelihood.families.standard import BINOMIAL, NORMAL, POISSON, Family
from bayesnuis.likelihood.parameter_types import GeneratedParameter
from bayesnuis.models.model import resolve_base_prior, validate_tags
from bayesnuis.numerics.arrays import Floats

# A start value must be strictly positive. These replace a measured value at or below 0.
_MIN_GAUSSIAN_START = 0.1  # in units of sigma
MIN_START_COUNT = 0.5


class SamplingDistribution(NamedTuple):
    """The auxiliary observation of several measurements of one class.

    Attributes
    ----------
    values : ndarray, shape (measurement_count,)
        The observed values.
    family : Family
        Their distribution.
    arguments : tuple
        The arguments of ``family``, as graphs in the parameters or as constants.
    estimate : Expr
        The estimate of each parameter, as a graph in the observed values.
    """

    values: Floats
    family: Family
    arguments: tuple[Operand, ...]
    estimate: Expr


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Measurement:
    """The base class of measurements. Every subclass accepts these keyword arguments.

    Parameters
    ----------
    name : str, optional
        The name of the parameter. By default the model generates one.
    prior : str, Power, SciPy distribution or callable, optional
        The base prior of the parameter. The default depends on the subclass.
    category : {1, 2, 3}, optional
        The class of the uncertainty (Sinervo, PHYSTAT 2003), for ``bn.systematics``. The default
        is no class.
    groups : str or sequence of str, default ()
        The groups that contain the parameter, for ``bn.systematics``.
    """

    name: str | None = None
    prior: Any = None
    category: int | None = None
    groups: str | Sequence[str] = ()

    default_prior: ClassVar[Power] = FLAT

    def __post_init__(self) -> None:
        if self.name is not None and not (isinstance(self.name, str) and self.name.strip()):
            raise ModelError(f"a measurement's name must be text, got {self.name!r}")
        validate_tags(self.category, self.groups)
        self._validate_fields()
        if self.prior is not None:
            resolve_base_prior(self.prior, self.name or "theta", self.bounds[0])

    def _validate_fields(self) -> None:
        """Raise `ModelError` if a field of the subclass is invalid."""
        raise NotImplementedError

    @property
    def bounds(self) -> tuple[float, float]:
        """The (lower, upper) bounds of θ."""
        return 0.0, math.inf

    @property
    def start(self) -> float:
        """The start value for fits: a likely value of θ strictly inside the bounds."""
        raise NotImplementedError

    def format_summary(self) -> str:
        """Format the estimate, its uncertainty and the type of measurement, for reports."""
        raise NotImplementedError

    @classmethod
    def format_formula(cls, name: str) -> str:
        """Format the distribution of a measurement of the parameter ``name``, for reports."""
        raise NotImplementedError

    @staticmethod
    def build_sampling_distribution(
        theta: Expr, y: Expr, *field_values: Floats
    ) -> SamplingDistribution | None:
        """Build the auxiliary observation of several measurements of this class.

        Parameters
        ----------
        theta : Expr
            The parameters, one for each measurement.
        y : Expr
            The symbol for the observed values, one for each measurement.
        *field_values : ndarray, shape (measurement_count,)
            The values of each of the `numeric_fields`, in order.

        Returns
        -------
        SamplingDistribution or None
            ``None`` if this class of measurement has no observation.
        """
        raise NotImplementedError

    @classmethod
    def get_field_names(cls) -> list[str]:
        """Return the names of the fields that the subclass adds, in order of declaration."""
        base_names = {field.name for field in dataclasses.fields(Measurement)}
        return [field.name for field in dataclasses.fields(cls) if field.name not in base_names]

    @property
    def numeric_fields(self) -> dict[str, float]:
        """The values of the fields of `get_field_names`, by name."""
        return {name: float(getattr(self, name)) for name in self.get_field_names()}

    def __repr__(self) -> str:
        arguments = [f"{name}={value!r}" for name, value in self.numeric_fields.items()]
        for field in dataclasses.fields(Measurement):
            if value := getattr(self, field.name):
                arguments.append(f"{field.name}={value!r}")
        return f"{type(self).__name__}({', '.join(arguments)})"


@dataclass(frozen=True, eq=False, repr=False)
class Gaussian(Measurement):
    """The measurement ``value`` ~ Normal(θ, ``sigma``), with a flat base prior on θ ≥ 0.

    Parameters
    ----------
    value : float
        The measured value. Its distribution is not truncated, so it may be negative.
    sigma : float
        The standard deviation, which must be positive.
    name, prior, category, groups : optional
        See `Measurement`.
    """

    value: float
    sigma: float

    def _validate_fields(self) -> None:
        validation.validate_number(self.value, "a Gaussian's value")
        validation.validate_positive(self.sigma, "sigma")

    @property
    def start(self) -> float:
        return max(self.value, _MIN_GAUSSIAN_START * self.sigma)

    def format_summary(self) -> str:
        return f"{self.value:g} ± {self.sigma:g} (Gaussian)"

    @classmethod
    def format_formula(cls, name: str) -> str:
        return f"measured {name} ~ Normal({name}, sigma)"

    @staticmethod
    def build_sampling_distribution(
        theta: Expr, y: Expr, *field_values: Floats
    ) -> SamplingDistribution:
        value, sigma = field_values
        return SamplingDistribution(value, NORMAL, (theta, sigma), estimate=y)


@dataclass(frozen=True, eq=False, repr=False)
class LogNormal(Measurement):
    """The measurement ln ``median`` ~ Normal(ln θ, ln ``kappa``), with the base prior 1/θ.

    Parameters
    ----------
    median : float
        The measured value, which must be positive.
    kappa : float
        The factor of a 1σ variation, which must exceed 1: 1.1 is a 10% uncertainty.
    name, prior, category, groups : optional
        See `Measurement`.
    """

    median: float
    _: KW_ONLY
    kappa: float

    default_prior: ClassVar[Power] = Power(-1.0)

    def _validate_fields(self) -> None:
        validation.validate_positive(self.median, "a LogNormal's median")
        if validation.validate_number(self.kappa, "kappa") <= 1:
            raise ModelError(f"kappa must be above 1 (1.1 is a 10% uncertainty), got {self.kappa}")

    @property
    def start(self) -> float:
        return self.median

    def format_summary(self) -> str:
        sigma = self.median * math.log(self.kappa)
        return f"{self.median:g} ± {sigma:.3g} (log-normal, kappa = {self.kappa:g})"

    @classmethod
    def format_formula(cls, name: str) -> str:
        return f"ln(measured {name}) ~ Normal(ln {name}, ln kappa)"

    @staticmethod
    def build_sampling_distribution(
        theta: Expr, y: Expr, *field_values: Floats
    ) -> SamplingDistribution:
        median, kappa = field_values
        arguments = (ex.log(theta), np.log(kappa))
        return SamplingDistribution(np.log(median), NORMAL, arguments, estimate=ex.exp(y))


@dataclass(frozen=True, eq=False, repr=False)
class Sideband(Measurement):
    """The measurement ``count`` ~ Poisson(``tau`` θ).

    The base prior is flat. For K sideband backgrounds in one model it is θ^(1/K − 1), which is
    flat in their sum.

    Parameters
    ----------
    count : float
        The number of events in the sideband.
    tau : float
        The ratio of the expected count in the sideband to θ, which must be positive.
    name, prior, category, groups : optional
        See `Measurement`.
    """

    count: float
    tau: float

    def _validate_fields(self) -> None:
        validation.validate_count(self.count, "the sideband count")
        validation.validate_positive(self.tau, "tau")

    @property
    def start(self) -> float:
        return max(self.count, MIN_START_COUNT) / self.tau

    def format_summary(self) -> str:
        estimate = f"{self.count / self.tau:g} ± {math.sqrt(self.count) / self.tau:.3g}"
        return f"{estimate} (sideband: {self.count:g} events, tau = {self.tau:g})"

    @classmethod
    def format_formula(cls, name: str) -> str:
        return f"sideband count ~ Poisson(tau × {name})"

    @staticmethod
    def build_sampling_distribution(
        theta: Expr, y: Expr, *field_values: Floats
    ) -> SamplingDistribution:
        count, tau = field_values
        return SamplingDistribution(count, POISSON, (tau * theta,), estimate=y / tau)


@dataclass(frozen=True, eq=False, repr=False)
class Gamma(Measurement):
    """The measurement (mean/sigma)² ~ Poisson(θ mean/sigma²), with the base prior 1/θ.

    The product of the likelihood and the base prior is the gamma density with that mean and
    standard deviation. The likelihood has its maximum at θ = ``mean``.

    Parameters
    ----------
    mean : float
        The mean of the gamma density, which must be positive.
    sigma : float
        Its standard deviation, which must be positive.
    name, prior, category, groups : optional
        See `Measurement`.
    """

    mean: float
    sigma: float

    default_prior: ClassVar[Power] = Power(-1.0)

    def _validate_fields(self) -> None:
        validation.validate_positive(self.mean, "a Gamma's mean")
        validation.validate_positive(self.sigma, "sigma")

    @property
    def start(self) -> float:
        return self.mean

    def format_summary(self) -> str:
        return f"{self.mean:g} ± {self.sigma:g} (gamma)"

    @classmethod
    def format_formula(cls, name: str) -> str:
        return f"(mean/sigma)² ~ Poisson({name} × mean/sigma²)"

    @staticmethod
    def build_sampling_distribution(
        theta: Expr, y: Expr, *field_values: Floats
    ) -> SamplingDistribution:
        mean, sigma = field_values
        count = (mean / sigma) ** 2
        return Sideband.build_sampling_distribution(theta, y, count, count / mean)


@dataclass(frozen=True, eq=False, repr=False)
class Binomial(Measurement):
    """The measurement ``passed`` ~ Binomial(``trials``, θ), with a flat base prior on [0, 1].

    Parameters
    ----------
    passed : float
        The number of successes, at most ``trials``.
    trials : float
        The number of trials, which must be positive.
    name, prior, category, groups : optional
        See `Measurement`.
    """

    passed: float
    trials: float

    def _validate_fields(self) -> None:
        validation.validate_positive(validation.validate_count(self.trials, "trials"), "trials")
        if validation.validate_count(self.passed, "passed") > self.trials:
            raise ModelError(f"passed ({self.passed}) must not exceed trials ({self.trials})")

    @property
    def bounds(self) -> tuple[float, float]:
        return 0.0, 1.0

    @property
    def start(self) -> float:
        return (self.passed + 0.5) / (self.trials + 1)

    def format_summary(self) -> str:
        fraction = self.passed / self.trials
        error = math.sqrt(fraction * (1 - fraction) / self.trials)
        return f"{fraction:g} ± {error:.3g} (binomial: {self.passed:g} of {self.trials:g})"

    @classmethod
    def format_formula(cls, name: str) -> str:
        return f"passed ~ Binomial(trials, {name})"

    @staticmethod
    def build_sampling_distribution(
        theta: Expr, y: Expr, *field_values: Floats
    ) -> SamplingDistribution:
        passed, trials = field_values
        return SamplingDistribution(passed, BINOMIAL, (trials, theta), estimate=y / trials)


@dataclass(frozen=True, eq=False, repr=False)
class Uniform(Measurement):
    """A range for θ with a flat base prior, and no observation.

    Parameters
    ----------
    low, high : float
        The finite bounds of θ, with 0 ≤ ``low`` < ``high``.
    name, prior, category, groups : optional
        See `Measurement`.
    """

    low: float
    high: float

    def _validate_fields(self) -> None:
        low = validation.validate_non_negative(self.low, "low")
        high = validation.validate_number(self.high, "high")
        validation.validate_bounds((low, high))

    @property
    def bounds(self) -> tuple[float, float]:
        return float(self.low), float(self.high)

    @property
    def start(self) -> float:
        return (self.low + self.high) / 2

    def format_summary(self) -> str:
        return f"{self.low:g} to {self.high:g} (uniform)"

    @classmethod
    def format_formula(cls, name: str) -> str:
        return f"{name} lies in its range"

    @staticmethod
    def build_sampling_distribution(theta: Expr, y: Expr, *field_values: Floats) -> None:
        return None


#: The measurements by their names on the command line and in TOML files.
MEASUREMENT_TYPES: dict[str, type[Measurement]] = {
    "gaussian": Gaussian,
    "lognormal": LogNormal,
    "sideband": Sideband,
    "gamma": Gamma,
    "binomial": Binomial,
    "uniform": Uniform,
}


def build_measurement_components(
    measurements: dict[str, Measurement],
    observation_name: str,
    default_prior: Power | None = None,
) -> tuple[list[Parameter], list[Observation]]:
    """Convert measurements of one class to parameters and one vector observation.

    Parameters
    ----------
    measurements : dict of str to Measurement
        The measurement of each parameter, by parameter name. All must have the same class.
    observation_name : str
        The name of the auxiliary observation.
    default_prior : Power, optional
        Replaces the default base prior of the class, for measurements without ``prior``.

    Returns
    -------
    parameters : list of Parameter
        One parameter for each measurement.
    observations : list of Observation
        The auxiliary observation, or an empty list if the class has none.
    """
    names = list(measurements)
    # One row for each measurement. The transpose gives one array for each field, such as sigma.
    field_rows = [
        list(measurement.numeric_fields.values()) for measurement in measurements.values()
    ]
    distribution = measurements[names[0]].build_sampling_distribution(
        ex.parameters(*names), ex.input_block(observation_name, len(names)), *np.array(field_rows).T
    )
    parameters = []
    for index, (name, measurement) in enumerate(measurements.items()):
        prior_spec = measurement.prior
        if prior_spec is None:
            prior_spec = default_prior or measurement.default_prior
        category, groups = validate_tags(measurement.category, measurement.groups)
        lower, upper = measurement.bounds
        # `combine` shares a parameter between models only if the user named it.
        parameter_class = GeneratedParameter if measurement.name is None else Parameter
        parameters.append(
            parameter_class(
                name,
                lower,
                upper,
                start=measurement.start,
                measured=ex.take(distribution.estimate, [index]) if distribution else None,
                prior=resolve_base_prior(prior_spec, name, lower),
                category=category,
                groups=groups,
            )
        )
    if distribution is None:
        return parameters, []
    observation = build_observation(
        observation_name,
        distribution.values,
        distribution.family,
        *distribution.arguments,
        auxiliary=True,
        labels=names,
    )
    return parameters, [observation]
