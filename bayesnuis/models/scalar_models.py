"""Built-in models of counting experiments, a Gaussian mean and a ratio of Poisson means.

Each model has the POI ``mu``, with mu ≥ 0 by default. `counting` expands each of its inputs to a
list with one entry for each channel, where an entry is a number or a `Measurement`; the private
functions convert these lists to parameters, graphs and the model's description.

POI is the parameter of interest. The *base prior* of a nuisance parameter is its prior before its
measurement, and an *auxiliary observation* is the measured value; see `measurements`.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bayesnuis import validation
from bayesnuis.errors import ModelError
from bayesnuis.graph import expression as ex
from bayesnuis.likelihood.components import Observation, Parameter, build_observation
from bayesnuis.likelihood.densities import Power
from bayesnuis.likelihood.description import ModelDescription
from bayesnuis.likelihood.families.standard import NORMAL, POISSON
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.likelihood.parameter_types import GeneratedParameter
from bayesnuis.models.measurements import (
    MIN_START_COUNT,
    Measurement,
    Sideband,
    build_measurement_components,
)
from bayesnuis.models.model import Model

OptionalBounds = tuple[float | None, float | None] | None
NumberOrSequence = float | Sequence[float] | np.ndarray
MeasurableInput = NumberOrSequence | Measurement | Sequence[float | Measurement]
# For each argument name of `counting`, the number or `Measurement` of each channel.
_ChannelInputs = dict[str, list[Any]]

MAX_CHANNEL_COUNT = 100_000
_MEASURABLE_INPUTS = ("efficiency", "background")


def counting(
    n: NumberOrSequence,
    *,
    signal: NumberOrSequence = 1,
    efficiency: MeasurableInput = 1,
    background: MeasurableInput = 0,
    bounds: OptionalBounds = None,
    unit: str = "",
) -> Model:
    """Build the model n ~ Poisson(efficiency × signal × mu + background).

    A sequence gives one value for each channel, and a single value applies to all channels. One
    `Measurement` object that is used in several channels is one shared parameter.

    Parameters
    ----------
    n : float or sequence of float
        The observed count in each channel.
    signal : float or sequence of float, default 1
        The expected signal for mu = 1 and an efficiency of 1.
    efficiency : float, Measurement or sequence of them, default 1
        The signal efficiency.
    background : float, Measurement or sequence of them, default 0
        The expected background.
    bounds : (float or None, float or None), optional
        The range of mu, where ``None`` means unbounded. The default is mu ≥ 0.
    unit : str, default ""
        The unit of mu, for plots and reports.

    Returns
    -------
    Model

    Raises
    ------
    ModelError
        If a value is invalid, the lengths differ, no channel has signal, or a channel has events
        but neither signal nor background.
    """
    counts = _validate_channel_values(n, "n", validation.validate_count)
    inputs = _broadcast_inputs(
        {"signal": signal, "efficiency": efficiency, "background": background}, len(counts)
    )
    _validate_rates(counts, inputs)

    # Each distinct measurement becomes one nuisance parameter, and each input a vector with one
    # element for each channel.
    names = _assign_parameter_names(inputs)
    nuisances, auxiliary_observations, formulas = _build_measurements(inputs, names)
    graphs = {
        input_name: _build_input_graph(values, names) for input_name, values in inputs.items()
    }
    rate = (graphs["efficiency"] * graphs["signal"]) * ex.parameters("mu") + graphs["background"]
    all_inputs = {"n": counts, **inputs}
    description = ModelDescription(
        title="counting experiment" + (f" in {len(counts)} channels" if len(counts) > 1 else ""),
        formulas=("n ~ Poisson(efficiency × signal × mu + background)", *formulas),
        inputs=_format_input_rows(all_inputs, names),
        code=_format_counting_code(all_inputs, names, format_model_options(bounds, unit)),
        unit=unit,
    )
    observations = [build_observation("n", counts, POISSON, rate), *auxiliary_observations]
    return _build_model(bounds, nuisances, observations, description)


def on_off(
    n_on: NumberOrSequence,
    n_off: NumberOrSequence,
    *,
    tau: NumberOrSequence,
    bounds: OptionalBounds = None,
    unit: str = "",
) -> Model:
    """Build the model ``n_on`` ~ Poisson(mu + b) and ``n_off`` ~ Poisson(``tau`` b).

    Parameters
    ----------
    n_on : float or sequence of float
        The count in the signal region of each channel.
    n_off : float or sequence of float
        The count in the sideband of each channel.
    tau : float or sequence of float
        The ratio of the expected background in the sideband to that in the signal region. A
        single value applies to all channels.
    bounds : (float or None, float or None), optional
        The range of mu, where ``None`` means unbounded. The default is mu ≥ 0.
    unit : str, default ""
        The unit of mu, for plots and reports.

    Returns
    -------
    Model
        The `counting` model with a `Sideband` background in each channel.
    """
    on_counts = _validate_channel_values(n_on, "n_on", validation.validate_count)
    off_counts = _validate_channel_values(n_off, "n_off", validation.validate_count)
    taus = _validate_channel_values(tau, "tau", validation.validate_positive)
    if not _is_sequence(tau):
        taus *= len(on_counts)
    if not len(on_counts) == len(off_counts) == len(taus):
        raise ModelError(
            f"n_on, n_off and tau have lengths {len(on_counts)}, {len(off_counts)} and {len(taus)}"
        )
    sidebands = list(map(Sideband, off_counts, taus, strict=True))
    return counting(on_counts, background=sidebands, bounds=bounds, unit=unit)


def gaussian_mean(
    x: float, sigma: float, *, bounds: OptionalBounds = None, unit: str = ""
) -> Model:
    """Build the model ``x`` ~ Normal(mu, ``sigma``).

    Parameters
    ----------
    x : float
        The observed value.
    sigma : float
        The known standard deviation.
    bounds : (float or None, float or None), optional
        The range of mu. The default is mu ≥ 0, as in every built-in model; ``(None, None)``
        removes the bound.
    unit : str, default ""
        The unit of mu, for plots and reports.

    Returns
    -------
    Model
    """
    x = validation.validate_number(x, "x")
    sigma = validation.validate_positive(sigma, "sigma")
    description = ModelDescription(
        title="Gaussian mean",
        formulas=("x ~ Normal(mu, sigma)",),
        inputs=(("x", f"{x:g} ± {sigma:g}"),),
        code=f"gaussian_mean({x!r}, {sigma!r}{format_model_options(bounds, unit)})",
        unit=unit,
    )
    observation = build_observation("x", x, NORMAL, ex.parameters("mu"), sigma)
    return _build_model(bounds, [], [observation], description)


def poisson_ratio(x: float, y: float, *, bounds: OptionalBounds = None, unit: str = "") -> Model:
    """Build the model ``x`` ~ Poisson(mu × rate) and ``y`` ~ Poisson(rate).

    Parameters
    ----------
    x, y : float
        The observed counts.
    bounds : (float or None, float or None), optional
        The range of mu, where ``None`` means unbounded. The default is mu ≥ 0.
    unit : str, default ""
        The unit of mu, for plots and reports.

    Returns
    -------
    Model
        The model, whose nuisance parameter ``rate`` has a flat base prior.
    """
    x = validation.validate_count(x, "x")
    y = validation.validate_count(y, "y")
    mu = ex.parameters("mu")
    rate = ex.parameters("rate")
    description = ModelDescription(
        title="ratio of Poisson means",
        formulas=("x ~ Poisson(mu × rate)", "y ~ Poisson(rate)"),
        inputs=(("x", f"{x:g}"), ("y", f"{y:g}")),
        code=f"poisson_ratio({x!r}, {y!r}{format_model_options(bounds, unit)})",
        unit=unit,
    )
    observations = [
        build_observation("x", x, POISSON, rate * mu),
        build_observation("y", y, POISSON, rate),
    ]
    nuisance = GeneratedParameter("rate", 0.0, start=max(y, MIN_START_COUNT))
    return _build_model(bounds, [nuisance], observations, description)


def format_model_options(bounds: OptionalBounds, unit: str) -> str:
    """Format the keyword arguments that all built-in models accept, as Python code.

    Parameters
    ----------
    bounds : (float or None, float or None) or None
        The range of the POI. ``None`` is the default, and is omitted.
    unit : str
        The unit of the POI. An empty string is the default, and is omitted.

    Returns
    -------
    str
        The arguments, each with a leading comma, as in ``", bounds=(0.0, None)"``.
    """
    code = ""
    if bounds is not None:
        literal = tuple(
            bound if math.isfinite(bound) else None for bound in validation.validate_bounds(bounds)
        )
        code += f", bounds={literal}"
    if unit:
        code += f", unit={unit!r}"
    return code


def _build_model(
    bounds: OptionalBounds,
    nuisances: list[Parameter],
    observations: list[Observation],
    description: ModelDescription,
) -> Model:
    """Build a model with the POI ``mu`` in the range ``bounds``."""
    poi = Parameter("mu", *validation.validate_bounds(bounds))
    return Model.from_likelihood(Likelihood([poi, *nuisances], observations), description)


def _is_sequence(value: Any) -> bool:
    """Return whether ``value`` has a length and is neither a string nor a 0-d array."""
    return (
        hasattr(value, "__len__") and not isinstance(value, str) and getattr(value, "ndim", 1) > 0
    )


def _validate_channel_values(
    raw_value: Any, input_name: str, validate_value: Callable[[Any, str], float]
) -> list[Any]:
    """Convert a scalar or a sequence to a list of validated numbers and measurements."""
    values = raw_value if _is_sequence(raw_value) else [raw_value]
    if not 0 < len(values) <= MAX_CHANNEL_COUNT:
        raise ModelError(
            f"{input_name} must have 1 to {MAX_CHANNEL_COUNT} channels, got {len(values)}"
        )
    is_measurable = input_name in _MEASURABLE_INPUTS
    return [
        value
        if is_measurable and isinstance(value, Measurement)
        else validate_value(value, input_name)
        for value in values
    ]


def _broadcast_inputs(raw_inputs: dict[str, Any], channel_count: int) -> _ChannelInputs:
    """Validate the inputs of `counting`, and repeat each scalar for all channels."""
    inputs = {
        input_name: _validate_channel_values(
            raw_value, input_name, validation.validate_non_negative
        )
        for input_name, raw_value in raw_inputs.items()
    }
    for input_name, values in inputs.items():
        if not _is_sequence(raw_inputs[input_name]):
            inputs[input_name] = values * channel_count
        elif len(values) != channel_count:
            raise ModelError(f"n has {channel_count} channels but {input_name} has {len(values)}")
    return inputs


def _validate_rates(counts: list[float], inputs: _ChannelInputs) -> None:
    """Raise `ModelError` if no rate depends on mu, or if a positive count has a rate of 0."""
    has_signal = [
        signal != 0 and efficiency != 0
        for signal, efficiency in zip(inputs["signal"], inputs["efficiency"], strict=True)
    ]
    if not any(has_signal):
        raise ModelError(
            "signal × efficiency is 0 in every channel, so the likelihood does not depend on mu"
        )
    for channel, count in enumerate(counts):
        if count > 0 and not has_signal[channel] and inputs["background"][channel] == 0:
            raise ModelError(
                f"channel {channel} has n = {count:g} but neither signal nor background"
            )


def _assign_parameter_names(inputs: _ChannelInputs) -> dict[Measurement, str]:
    """Return the parameter name of each measurement.

    An unnamed measurement takes the name of its input. If that input has several unnamed
    measurements, the index of the first channel that uses each is appended: ``background[2]``.
    """
    names: dict[Measurement, str] = {}
    for input_name, values in inputs.items():
        first_channels: dict[Measurement, int] = {}
        for channel, value in enumerate(values):
            if isinstance(value, Measurement) and value not in names:
                first_channels.setdefault(value, channel)
        unnamed_count = sum(measurement.name is None for measurement in first_channels)
        for measurement, channel in first_channels.items():
            generated_name = f"{input_name}[{channel}]" if unnamed_count > 1 else input_name
            names[measurement] = measurement.name or generated_name
    return names


def _build_measurements(
    inputs: _ChannelInputs, names: dict[Measurement, str]
) -> tuple[list[Parameter], list[Observation], list[str]]:
    """Return the nuisance parameters, the auxiliary observations and their formulas.

    Each class of measurement in each input forms one vector observation.
    """
    parameters, observations, formulas = [], [], []
    seen: set[Measurement] = set()
    for input_name, values in inputs.items():
        measurements = [
            value
            for value in dict.fromkeys(values)
            if isinstance(value, Measurement) and value not in seen
        ]
        seen.update(measurements)
        groups = _group_by_class(measurements, names)
        for measurement_class, group in groups.items():
            suffix = "measured" if len(groups) == 1 else measurement_class.__name__.lower()
            default_prior = None
            if measurement_class is Sideband and input_name == "background":
                # Flat priors on K sidebands would add K events to the total background. The priors
                # θ^(1/K − 1) are flat in the sum; `pooled` lets `combine` recount K.
                default_prior = Power(1 / len(group) - 1, pooled=True)
            group_parameters, group_observations = build_measurement_components(
                group, f"{input_name}_{suffix}", default_prior
            )
            parameters += group_parameters
            observations += group_observations
            formula_name = next(iter(group)) if len(group) == 1 else input_name
            formulas.append(measurement_class.format_formula(formula_name))
    return parameters, observations, formulas


def _group_by_class(
    measurements: list[Measurement], names: dict[Measurement, str]
) -> dict[type[Measurement], dict[str, Measurement]]:
    """Group distinct measurements by class, and key each group by parameter name."""
    groups: dict[type[Measurement], dict[str, Measurement]] = {}
    for measurement in measurements:
        group = groups.setdefault(type(measurement), {})
        name = names[measurement]
        if name in group:
            raise ModelError(
                f"two measurements are named {name!r}; to share a parameter, "
                "use one object for both"
            )
        group[name] = measurement
    return groups


def _build_input_graph(values: list[Any], names: dict[Measurement, str]) -> ex.Expr:
    """Build the vector with a constant for each number and a parameter for each measurement."""
    is_measured = np.array([isinstance(value, Measurement) for value in values])
    if not is_measured.any():
        return ex.constant(values)
    constants = [value for value in values if not isinstance(value, Measurement)]
    parameter_names = [names[value] for value in values if isinstance(value, Measurement)]
    # The concatenation is sorted by `is_measured`; the inverse permutation restores channel order.
    inverse_permutation = np.argsort(np.argsort(is_measured, kind="stable"))
    return ex.take(ex.concat([constants, ex.parameters(*parameter_names)]), inverse_permutation)


def _format_input_rows(
    inputs: _ChannelInputs, names: dict[Measurement, str]
) -> tuple[tuple[str, str], ...]:
    """Format a (label, value) row for each input of each channel."""
    channel_count = len(inputs["n"])
    rows = []
    for channel in range(channel_count):
        for input_name, values in inputs.items():
            value = values[channel]
            if isinstance(value, Measurement):
                text = value.format_summary()
                if names[value] != input_name:
                    text += f", parameter {names[value]}"
            else:
                text = f"{value:.15g}"
            label = input_name if channel_count == 1 else f"{input_name}[{channel}]"
            rows.append((label, text))
    return tuple(rows)


def _format_counting_code(
    inputs: _ChannelInputs, names: dict[Measurement, str], options_code: str
) -> str | None:
    """Format the call of `counting`, or return ``None`` if a base prior has no literal.

    A measurement that occurs several times in the code is assigned to a variable at its first
    occurrence, so that the code also creates one shared parameter.
    """
    if not all(isinstance(measurement.prior, str | Power | None) for measurement in names):
        return None
    use_counts = Counter(value for values in inputs.values() for value in values if value in names)
    variable_names: dict[Measurement, str] = {}

    def format_value(value: Any, is_reused: bool) -> str:
        if value in variable_names:
            return variable_names[value]
        if not is_reused:
            return repr(value)
        variable_names[value] = f"shared_{len(variable_names)}"
        return f"({variable_names[value]} := {value!r})"

    arguments = []
    for input_name, values in inputs.items():
        # The length of n sets the number of channels, so equal counts are not merged.
        is_uniform = input_name != "n" and all(value == values[0] for value in values)
        if len(values) == 1 or is_uniform:
            # One value stands for all channels. It needs a variable only if another input uses it.
            code = format_value(values[0], use_counts[values[0]] > len(values))
        else:
            elements = [format_value(value, use_counts[value] > 1) for value in values]
            code = f"[{', '.join(elements)}]"
        arguments.append(code if input_name == "n" else f"{input_name}={code}")
    return f"counting({', '.join(arguments)}{options_code})"
