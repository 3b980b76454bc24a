"""The nuisance parameters of an unbinned model, and the ranges of its shape parameters.

The grid of an unbinned model is built for a finite range of each shape parameter. Where the user
declared none, an initial range is chosen here, and is widened if the fit comes near its ends.

Such a range is *undeclared*. Its *thresholds* lie halfway from the start value (or from 0, for a
default slope) to its ends, and a best fit beyond one calls for another widening step.
"""

import dataclasses
import math
from collections import Counter
from typing import Any

import numpy as np

from bayesnuis import validation
from bayesnuis.errors import ModelError
from bayesnuis.graph import expression as ex
from bayesnuis.likelihood.components import Observation, Parameter
from bayesnuis.likelihood.densities import FLAT
from bayesnuis.models.measurements import Gaussian, Measurement, build_measurement_components
from bayesnuis.models.model import Model
from bayesnuis.models.shapes import DefaultSlope, Shape

POI_NAME = "mu"

# The initial range of a measured parameter, in standard deviations of its measurement.
_INITIAL_SIGMA_RANGE = 6.0
# A width is also bounded below at its measured value over this, since the grid must resolve it.
_MAX_WIDTH_REDUCTION = 10
# The factors by which one step widens a range.
_MEASURED_RANGE_FACTOR = 2.0
_SLOPE_RANGE_FACTOR = 4.0
# In ln L. If the fit gains less over the starting slope, the events do not constrain the slope.
_MIN_SLOPE_LOG_RATIO = 2.0
# The offsets at which a constraint is evaluated, relative to the distance from the lower bound.
_RELATIVE_OFFSETS = np.geomspace(1e-12, 1e6, 4000)


class NuisanceCollector:
    """Collects the nuisance parameters. One `Measurement` object is one parameter.

    Parameters
    ----------
    widening_counts : Counter of str
        How often the undeclared range of each parameter is widened.

    Attributes
    ----------
    names : dict of Measurement to str
        The name of the parameter of each measurement.
    parameters : dict of str to Parameter
        The nuisance parameters, by name.
    observations : list of Observation
        The auxiliary observations.
    has_source_code : bool
        Whether the ``repr`` of the measurements reproduces the parameters.
    """

    def __init__(self, widening_counts: Counter[str]) -> None:
        self.names: dict[Measurement, str] = {}
        self.parameters: dict[str, Parameter] = {}
        self.observations: list[Observation] = []
        self.has_source_code = True
        self._widening_counts = widening_counts
        # By parameter name: a fit outside these values shows that its range is too narrow.
        self._widening_thresholds: dict[str, tuple[float, float]] = {}

    @property
    def has_undeclared_ranges(self) -> bool:
        """Whether the range of a parameter was chosen here, so that it may be widened."""
        return bool(self._widening_thresholds)

    def add_yield(self, value: Any, default_name: str) -> ex.Expr:
        """Return the graph of a yield or an efficiency, which is a number or a measurement."""
        if not isinstance(value, Measurement):
            return ex.constant(
                validation.validate_non_negative(value, f"the yield of {default_name}")
            )
        validation.validate_non_negative(value.bounds[0], f"the lower end of {default_name}")
        return ex.parameters(self._add_measurement(value, default_name))

    def add_shape_parameter(self, shape: Shape, argument_name: str, default_name: str) -> str:
        """Add the parameter for a varying argument of a shape, with a finite range.

        Parameters
        ----------
        shape : Shape
            The shape, with its defaults resolved.
        argument_name : str
            One of ``shape.varying_arguments``.
        default_name : str
            The name of the parameter, unless its measurement has one.

        Returns
        -------
        str
            The parameter's key in `parameters`.
        """
        measurement = shape.arguments[argument_name]
        assert isinstance(measurement, Measurement)
        if isinstance(measurement, DefaultSlope):
            factor = _SLOPE_RANGE_FACTOR ** self._widening_counts[default_name]
            measurement = measurement.scale_range(factor)
        name = self._add_measurement(measurement, default_name)
        if argument_name in shape.signed_arguments and isinstance(measurement, Gaussian):
            self._allow_negative_values(name, measurement)
        self._set_finite_range(name, measurement, argument_name in shape.positive_arguments)
        return name

    def find_narrow_ranges(self, model: Model) -> list[str]:
        """Fit ``model``, and return the parameters that are over halfway to an undeclared bound."""
        best_fit = model.profile.best
        narrow_names = []
        for measurement, name in self.names.items():
            index = model.parameters.index(name)
            lower, upper = self._widening_thresholds.get(name, (-math.inf, math.inf))
            if lower <= best_fit[index] <= upper:
                continue
            if isinstance(measurement, DefaultSlope):
                # The slope of a component with no events is arbitrary in any range.
                points = np.array([best_fit, best_fit])
                points[1, index] = measurement.start
                at_fit, at_start = model.likelihood.compute_log_likelihood(points, model.data)
                if at_fit - at_start < _MIN_SLOPE_LOG_RATIO:
                    continue
            narrow_names.append(name)
        return narrow_names

    def _add_measurement(self, measurement: Measurement, default_name: str) -> str:
        """Add the parameter and the observation of a new ``measurement``, and return its name."""
        is_new = measurement not in self.names
        # Source code would turn one shared object into two, and cannot hold a prior object.
        self.has_source_code &= is_new and isinstance(measurement.prior, str | None)
        if is_new:
            name = self.names[measurement] = measurement.name or default_name
            if name in (*self.parameters, POI_NAME):
                raise ModelError(f"two parameters are named {name!r}; give one another name=")
            (parameter,), observations = build_measurement_components(
                {name: measurement}, f"{name}_measured"
            )
            self.parameters[name] = parameter
            self.observations += observations
        return self.names[measurement]

    def _get_range_factor(self, name: str) -> float:
        """Return the factor by which the range of the measured parameter ``name`` is widened."""
        return _MEASURED_RANGE_FACTOR ** self._widening_counts[name]

    def _allow_negative_values(self, name: str, measurement: Gaussian) -> None:
        """Lower the bound at 0, if the range reaches it and the parameter's prior is flat."""
        parameter = self.parameters[name]
        sigma_range = _INITIAL_SIGMA_RANGE * self._get_range_factor(name)
        lower = measurement.value - sigma_range * measurement.sigma
        if lower < 0 and parameter.prior == FLAT:
            self.parameters[name] = dataclasses.replace(
                parameter, lower=lower, start=measurement.value
            )

    def _set_finite_range(self, name: str, measurement: Measurement, is_positive: bool) -> None:
        """Bound a shape parameter, and record the thresholds of its undeclared bounds."""
        parameter = self.parameters[name]
        lower, upper, start = parameter.lower, parameter.upper, parameter.start
        factor = self._get_range_factor(name)
        # A measured parameter gets the range that its auxiliary observation allows.
        for observation in self.observations:
            if observation.labels != (name,):
                continue
            low, upper = _find_constraint_range(
                observation, parameter, _INITIAL_SIGMA_RANGE * factor
            )
            lower = max(low, start / (_MAX_WIDTH_REDUCTION * factor) if is_positive else lower)
            # A positive parameter, such as a width, is a scale, so its midpoint is geometric.
            lower_midpoint = math.sqrt(lower * start) if is_positive else (lower + start) / 2
            declared_lower, declared_upper = measurement.bounds
            self._widening_thresholds[name] = (
                -math.inf if lower == declared_lower else lower_midpoint,
                math.inf if upper == declared_upper else (start + upper) / 2,
            )
        if isinstance(measurement, DefaultSlope):
            lower_threshold = lower / 2 if lower > measurement.minimum else -math.inf
            self._widening_thresholds[name] = (lower_threshold, upper / 2)
        if not math.isfinite(upper) or (is_positive and lower <= 0):
            requirement = "finite, positive" if is_positive else "finite"
            raise ModelError(
                f"the shape parameter {name} needs a {requirement} range, "
                f"got ({lower:g}, {upper:g})"
            )
        self.parameters[name] = dataclasses.replace(
            parameter, lower=float(lower), upper=float(upper)
        )


def _find_constraint_range(
    observation: Observation, parameter: Parameter, sigma_count: float
) -> tuple[float, float]:
    """Return the range in which −2 ln L of ``observation`` rises by under ``sigma_count``²."""
    # Scan a geometric sequence of offsets on both sides of the start, which is element 0.
    start = parameter.start
    offsets = (start - parameter.lower) * _RELATIVE_OFFSETS
    values = np.concatenate([[start, parameter.lower], start - offsets, start + offsets])
    values = values[(values >= parameter.lower) & (values <= parameter.upper)]
    terms = observation.family.build_log_terms(
        ex.constant(observation.values), *observation.arguments
    )
    log_likelihoods = ex.evaluate([terms], [parameter.name], values[:, None], {})[0][:, 0]
    allowed_values = values[log_likelihoods > log_likelihoods[0] - sigma_count**2 / 2]
    return allowed_values.min(), allowed_values.max()
