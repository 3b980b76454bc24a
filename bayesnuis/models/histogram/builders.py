"""Binned models from arrays: samples with HistFactory's systematic uncertainties.

`Sample` and `Channel` hold the user's arguments as given. `parse_channels` validates them and
converts them to a `BinnedModelSpec`, from which `binned` builds the model.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np

from bayesnuis import validation
from bayesnuis.errors import ModelError
from bayesnuis.likelihood.description import ModelDescription
from bayesnuis.models.histogram.collector import RATE_FORMULA, SpecCollector
from bayesnuis.models.histogram.model_builder import build_model
from bayesnuis.models.histogram.spec import (
    BinnedModelSpec,
    BinValues,
    HistFactoryModifier,
    HistoSys,
    NormFactor,
    NormSys,
    ShapeFactor,
    ShapeSys,
    StatError,
)
from bayesnuis.models.kappas import MAX_RELATIVE_UNCERTAINTY
from bayesnuis.models.model import Model
from bayesnuis.models.scalar_models import NumberOrSequence, OptionalBounds, format_model_options

_POI_NAME = "mu"


@dataclass(frozen=True, eq=False)
class Sample:
    """The expected yields of one process, and the modifiers that may change them.

    The modifiers are HistFactory's. Parameters of equal name are one, in any sample or channel.

    Parameters
    ----------
    yields : float or array_like, shape (bin_count,)
        The nominal expected count in each bin.
    name : str, optional
        The name of the process. The default is ``"signal"`` or ``"background"``, followed by an
        index if the channel has several such samples.
    normfactor : str or sequence of str, optional
        The name of a free normalization, or several names.
    normsys : mapping, optional
        ``{name: (down, up)}``: the factors at −1 and +1 standard deviations. One number, such
        as 1.1, is a log-normal uncertainty, with factors of 1/1.1 and 1.1.
    histosys : mapping, optional
        ``{name: (down, up)}``: the yields at −1 and +1 standard deviations.
    staterror : array_like, shape (bin_count,), optional
        The Monte Carlo error of each bin. The samples of a channel share one Gaussian
        parameter for each bin.
    shapesys : array_like, shape (bin_count,), optional
        An error for each bin of this sample alone, with a Poisson constraint.
    shapefactor : str, optional
        The name of a free factor for each bin.
    """

    yields: NumberOrSequence
    _: KW_ONLY
    name: str = ""
    normfactor: str | Sequence[str] = ()
    normsys: Mapping[str, float | tuple[float, float]] = field(default_factory=dict)
    histosys: Mapping[str, tuple[NumberOrSequence, NumberOrSequence]] = field(default_factory=dict)
    staterror: NumberOrSequence | None = None
    shapesys: NumberOrSequence | None = None
    shapefactor: str | None = None


SampleInput = NumberOrSequence | Sample | Sequence[Sample | NumberOrSequence] | None


@dataclass(frozen=True, eq=False)
class Channel:
    """A region of the analysis, with its observed counts and its samples.

    Parameters
    ----------
    name : str
        The name of the channel.
    n : float or array_like, shape (bin_count,)
        The observed count in each bin.
    signal, background : array_like, Sample or list of them, optional
        The samples, none by default. The POI ``mu`` scales those of ``signal``.
    """

    name: str
    n: NumberOrSequence
    _: KW_ONLY
    signal: SampleInput = None
    background: SampleInput = None


def binned(
    n: NumberOrSequence | Channel | Sequence[Channel],
    *,
    signal: SampleInput = None,
    background: SampleInput = None,
    ranges: Mapping[str, OptionalBounds] | None = None,
    bounds: OptionalBounds = None,
    unit: str = "",
) -> Model:
    """Build the model n ~ Poisson(mu × signal + background), with HistFactory's modifiers.

    Parameters
    ----------
    n : array_like, Channel or list of Channel
        The observed counts of one channel, or complete channels.
    signal, background : array_like, Sample or list of them, optional
        The samples, if ``n`` gives counts. There are none by default.
    ranges : mapping of str to (float or None, float or None), optional
        The ranges of nuisance parameters, by modifier name. By default factors run from 0 to
        infinity, and the other nuisance parameters are unbounded.
    bounds : (float or None, float or None), optional
        The range of the POI ``mu``, 0 to infinity by default. ``None`` is no bound.
    unit : str, default ""
        The POI's unit, for plots and reports.

    Returns
    -------
    Model
        The model with its observed data.

    Raises
    ------
    ModelError
        If there is no signal, the lengths of arrays differ, or a value is invalid.
    """
    channels = _convert_to_channels(n, signal, background)
    spec = parse_channels(channels, ranges)
    options = format_model_options(bounds, unit)
    if ranges:
        options = f", ranges={_format_source(ranges)}{options}"
    description = ModelDescription(
        f"binned model of {spec.bin_count} bins",
        (RATE_FORMULA,),
        code=f"binned({_format_source(channels)}{options})",
        unit=unit,
    )
    return build_model(spec, description, bounds)


def parse_channels(
    channels: Sequence[Channel], ranges: Mapping[str, OptionalBounds] | None = None
) -> BinnedModelSpec:
    """Validate the arguments of `binned`, and convert them to a specification.

    Parameters
    ----------
    channels : sequence of Channel
        The channels, with their counts and samples.
    ranges : mapping of str to (float or None, float or None), optional
        The bounds of nuisance parameters, by modifier name.

    Returns
    -------
    BinnedModelSpec
        The specification, whose POI is ``mu``.
    """
    collector = SpecCollector()
    implausible_histosys: list[str] = []
    for channel in channels:
        counts = _convert_to_bin_values(channel.n, f"the counts of {channel.name!r}")
        collector.add_channel(_validate_name(channel.name), counts)
        for role, sample_input in (("signal", channel.signal), ("background", channel.background)):
            samples = _convert_to_samples(sample_input)
            for i, sample in enumerate(samples):
                default_name = f"{role}{i}" if len(samples) > 1 else role
                name = sample.name or default_name
                try:
                    collector.add_sample(name, _convert_to_bin_values(sample.yields, "yields"))
                    for modifier in _parse_modifiers(sample, channel.name, name, role == "signal"):
                        collector.add_modifier(modifier)
                except ModelError as error:
                    raise ModelError(f"{name} in {channel.name!r}: {error}") from None
                implausible_histosys += _find_implausible_histosys(sample)
    collector.declare_staterror_parameters()
    # Only a sample that mu scales declares it, as one scalar parameter.
    if collector.parameter_names_by_modifier.get(_POI_NAME) != [_POI_NAME]:
        raise ModelError("there is no signal, so the data say nothing of mu")
    _apply_ranges(collector, ranges or {})
    notes = _describe_implausible_histosys(implausible_histosys)
    return collector.build_spec(_POI_NAME, notes=notes)


def _convert_to_channels(n: Any, signal: SampleInput, background: SampleInput) -> list[Channel]:
    """Return the channels that either form of the arguments of `binned` describes."""
    items = n if isinstance(n, list | tuple) else [n]
    if not any(isinstance(item, Channel) for item in items):
        return [Channel("bin", n, signal=signal, background=background)]
    has_samples = signal is not None or background is not None
    if has_samples or not all(isinstance(item, Channel) for item in items):
        raise ModelError("give either counts with signal= and background=, or only Channels")
    return list(items)


def _convert_to_samples(sample_input: Any) -> list[Sample]:
    """Return the samples of a ``signal`` or ``background`` argument, in any of its forms."""
    if sample_input is None:
        return []
    # A flat list of numbers is the yields of one sample; a nested list is several samples.
    is_sample_list = isinstance(sample_input, list | tuple | np.ndarray) and any(
        isinstance(item, Sample | list | tuple | np.ndarray) for item in sample_input
    )
    items = sample_input if is_sample_list else [sample_input]
    return [item if isinstance(item, Sample) else Sample(item) for item in items]


def _convert_to_bin_values(values: Any, label: str) -> BinValues:
    """Return ``values`` as a tuple of finite floats. ``label`` names them in an error."""
    return tuple(validation.validate_array(values, label).tolist())


def _validate_name(value: Any) -> str:
    """Return ``value``, which must be a non-empty string."""
    if not (isinstance(value, str) and value):
        raise ModelError(f"a name must be text, got {value!r:.60}")
    return value


def _parse_modifiers(
    sample: Sample, channel_name: str, sample_name: str, is_signal: bool
) -> Iterator[HistFactoryModifier]:
    """Yield the modifiers of a sample, beginning with the POI if it is a signal."""
    yield from _parse_normfactors(sample.normfactor, is_signal)
    for name, pair in _parse_variations(sample.normsys, "normsys"):
        down, up = (validation.validate_number(factor, repr(name)) for factor in pair)
        yield NormSys(name, down, up)
    for name, pair in _parse_variations(sample.histosys, "histosys"):
        down_yields, up_yields = (_convert_to_bin_values(yields, repr(name)) for yields in pair)
        yield HistoSys(name, down_yields, up_yields)
    if sample.staterror is not None:
        errors = _parse_errors(sample.staterror, "staterror")
        yield StatError(f"staterror_{channel_name}", errors)
    if sample.shapesys is not None:
        errors = _parse_errors(sample.shapesys, "shapesys")
        yield ShapeSys(f"shapesys_{channel_name}_{sample_name}", errors)
    if sample.shapefactor is not None:
        yield ShapeFactor(_validate_name(sample.shapefactor))


def _parse_normfactors(normfactor: Any, is_signal: bool) -> Iterator[NormFactor]:
    """Yield the POI if ``is_signal``, and the factors of `Sample.normfactor`, each once."""
    items = normfactor if isinstance(normfactor, list | tuple) else [normfactor]
    names = [_validate_name(item) for item in items]
    if is_signal:
        if _POI_NAME in names:
            raise ModelError(
                "mu already scales every signal sample, so normfactor='mu' repeats it; remove it. "
                "For a rate that is not linear in the POI, use a datacard formula or a PyMC model"
            )
        names.insert(0, _POI_NAME)
    for name, count in Counter(names).items():
        if count > 1:
            raise ModelError(f"the normfactor {name!r} is given {count} times; give it once")
        yield NormFactor(name)


def _parse_variations(variations: Any, kind: str) -> Iterator[tuple[str, Any]]:
    """Yield the name and the pair (down, up) of each entry of a sample's normsys or histosys."""
    if not isinstance(variations, Mapping):
        raise ModelError(f"{kind} must be {{name: (down, up)}}, got {variations!r:.60}")
    for name, pair in variations.items():
        if kind == "normsys" and np.isscalar(pair):
            pair = _expand_kappa(name, pair)
        if not hasattr(pair, "__len__") or len(pair) != 2:
            raise ModelError(f"the {kind} {name!r} must be (down, up), got {pair!r:.60}")
        yield _validate_name(name), pair


def _expand_kappa(name: str, value: Any) -> tuple[float, float]:
    """Return the factors (down, up) of a normsys given as one factor ``value``, its kappa."""
    kappa = validation.validate_positive(value, f"the factor of {name!r}")
    if kappa < MAX_RELATIVE_UNCERTAINTY:
        raise ModelError(
            f"the normsys {name!r} is a factor, got {kappa:g}; write {1 + kappa:g} for an "
            f"uncertainty of {100 * kappa:g}%, or ({1 / kappa:g}, {kappa:g}) for these factors"
        )
    return 1 / kappa, kappa


def _parse_errors(values: Any, kind: str) -> BinValues:
    """Return the errors of a staterror or shapesys, which must not be negative."""
    errors = _convert_to_bin_values(values, kind)
    validation.validate_non_negative(min(errors), kind)
    return errors


def _apply_ranges(collector: SpecCollector, ranges: Mapping[str, OptionalBounds]) -> None:
    """Set the bounds of all the parameters of each modifier that ``ranges`` names."""
    names_by_modifier = collector.parameter_names_by_modifier
    nuisance_names = [name for name in names_by_modifier if name != _POI_NAME]
    for key, bounds in ranges.items():
        for name in names_by_modifier[
            validation.validate_choice(key, nuisance_names, "nuisance parameter")
        ]:
            parameter = collector.parameters[name]
            lower, upper = validation.validate_bounds(bounds, (parameter.lower, parameter.upper))
            collector.parameters[name] = parameter.with_bounds(lower, upper)


def _find_implausible_histosys(sample: Sample) -> list[str]:
    """Return the names of the histosys whose yields are both far below the nominal ones."""
    threshold = MAX_RELATIVE_UNCERTAINTY * np.sum(sample.yields)
    return [
        name
        for name, templates in sample.histosys.items()
        if threshold > 0 and all(np.sum(template) < threshold for template in templates)
    ]


def _describe_implausible_histosys(names: list[str]) -> list[str]:
    """Return a note on the result of `_find_implausible_histosys`, or none if it is empty."""
    if not names:
        return []
    return [
        f"Check {validation.format_name_list(dict.fromkeys(names), 5)}: both variations are below "
        "half of the nominal yield. A histosys takes the varied yields, not shifts or factors."
    ]


def _format_source(value: Any) -> str:
    """Return Python source for nested channels, samples and arrays, omitting empty fields."""
    if isinstance(value, Sample | Channel):
        arguments = []
        for data_field in dataclasses.fields(value):
            source = _format_source(getattr(value, data_field.name))
            if source not in ("None", "[]", "{}", "''"):
                arguments.append(f"{data_field.name}={source}")
        return f"{type(value).__name__}({', '.join(arguments)})"
    if isinstance(value, Mapping):
        items = [f"{key!r}: {_format_source(item)}" for key, item in value.items()]
        return "{" + ", ".join(items) + "}"
    if isinstance(value, str | None):
        return repr(value)
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_format_source, value))}]"
    builtin_value = np.asarray(value).tolist()
    # Infinity has no literal. It occurs only as a bound, where None means the same.
    return "None" if builtin_value in (math.inf, -math.inf) else repr(builtin_value)
