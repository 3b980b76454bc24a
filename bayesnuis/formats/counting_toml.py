"""The reader of counting models in TOML: the arguments of `models.counting`, as a file.

The `TypedDict` classes are the schema of the file. A channel's efficiency and background are each
a number, the table of a measurement, or the name of a shared measurement.

For example::

    version = 1

    [[channels]]
    n = 5
    background = { type = "gaussian", value = 3, sigma = 1 }
"""

import dataclasses
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, TypedDict

from pydantic import Discriminator, Field, Tag

from bayesnuis import validation
from bayesnuis.errors import ModelError
from bayesnuis.execution.files import PathLike
from bayesnuis.formats.documents import (
    FiniteNumber,
    Label,
    Name,
    RangeEnd,
    fold_case,
    forbid_extra_keys,
    parse_toml,
    validate_document,
)
from bayesnuis.formats.reader_utils import format_load_call
from bayesnuis.formats.text import locate_errors
from bayesnuis.likelihood.components import Observation
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.models.measurements import MEASUREMENT_TYPES, Measurement
from bayesnuis.models.model import Model
from bayesnuis.models.scalar_models import OptionalBounds, counting

FORMAT_VERSION = 1

# The keys of a channel that are arguments of `counting`. The schema requires "n".
_CHANNEL_DEFAULTS = {"n": None, "signal": 1, "efficiency": 1, "background": 0}


class _MeasurementOptions(TypedDict, total=False):
    name: Name
    prior: str
    category: Literal[1, 2, 3]
    groups: list[Name]


@forbid_extra_keys
class _GaussianTable(_MeasurementOptions):
    type: Literal["gaussian"]
    value: FiniteNumber
    sigma: FiniteNumber


@forbid_extra_keys
class _LogNormalTable(_MeasurementOptions):
    type: Literal["lognormal"]
    median: FiniteNumber
    kappa: FiniteNumber


@forbid_extra_keys
class _SidebandTable(_MeasurementOptions):
    type: Literal["sideband"]
    count: FiniteNumber
    tau: FiniteNumber


@forbid_extra_keys
class _GammaTable(_MeasurementOptions):
    type: Literal["gamma"]
    mean: FiniteNumber
    sigma: FiniteNumber


@forbid_extra_keys
class _BinomialTable(_MeasurementOptions):
    type: Literal["binomial"]
    passed: FiniteNumber
    trials: FiniteNumber


@forbid_extra_keys
class _UniformTable(_MeasurementOptions):
    type: Literal["uniform"]
    low: FiniteNumber
    high: FiniteNumber


def _get_value_tag(value: Any) -> str:
    """Return the tag of the member of `_ChannelValue` that validates ``value``."""
    if isinstance(value, dict):
        return "a table"
    return "a name" if isinstance(value, str) else "a number"


_MeasurementTable = Annotated[
    _GaussianTable
    | _LogNormalTable
    | _SidebandTable
    | _GammaTable
    | _BinomialTable
    | _UniformTable,
    Field(discriminator="type"),
]
_ChannelValue = Annotated[
    Annotated[FiniteNumber, Tag("a number")]
    | Annotated[Name, Tag("a name")]
    | Annotated[_MeasurementTable, Tag("a table")],
    Discriminator(_get_value_tag),
]


@forbid_extra_keys
class _ChannelTable(TypedDict):
    n: FiniteNumber
    name: NotRequired[Name]
    signal: NotRequired[FiniteNumber]
    efficiency: NotRequired[_ChannelValue]
    background: NotRequired[_ChannelValue]


@forbid_extra_keys
class _CountingDocument(TypedDict):
    version: int
    channels: Annotated[list[_ChannelTable], Field(min_length=1, fail_fast=True)]
    measurements: NotRequired[Annotated[list[_MeasurementTable], Field(fail_fast=True)]]
    title: NotRequired[str]
    unit: NotRequired[Label]
    bounds: NotRequired[tuple[RangeEnd, RangeEnd]]


def read_counting_model(
    path: PathLike, text: str, *, poi: str | None, bounds: OptionalBounds
) -> Model:
    """Build the model of a TOML file.

    Parameters
    ----------
    path : str or os.PathLike
        The file, for messages and the model's description.
    text : str
        Its content.
    poi : str or None
        The parameter of interest; ``None`` is ``mu``.
    bounds : (float or None, float or None) or None
        The POI's range; ``None`` keeps the range that it has in the file.

    Returns
    -------
    Model
        The model with its observed data.

    Raises
    ------
    ModelError
        If the file is invalid, or ``poi`` is not one of its parameters.
    """
    with locate_errors(path):
        document = _parse_document(text)
        arguments = _collect_counting_arguments(document)
        with locate_errors("/bounds"):
            signal_bounds = validation.validate_bounds(document.get("bounds"))
        model = counting(**arguments, bounds=signal_bounds, unit=document.get("unit", ""))
        observations = _label_channels(model.likelihood.observations, document["channels"])

        # `counting` makes mu the POI. Move the requested POI to index 0, and apply `bounds` to it.
        poi_name = validation.validate_choice(poi or model.poi, model.parameters, "POI")
        nuisance_parameters = list(model.likelihood.parameters)
        poi_parameter = nuisance_parameters.pop(model.parameters.index(poi_name))
        lower, upper = validation.validate_bounds(
            bounds, (poi_parameter.lower, poi_parameter.upper)
        )
        poi_parameter = dataclasses.replace(poi_parameter, lower=lower, upper=upper)
        likelihood = Likelihood(
            [poi_parameter, *nuisance_parameters], observations, poi_count=model.layout.poi_count
        )
        description = dataclasses.replace(
            model.description,
            title=document.get("title") or f"{model.description.title} {Path(path).name}",
            code=format_load_call(path, poi=poi, bounds=bounds),
            unit=model.unit if poi_name == model.poi else "",
            notes=model.notes + _describe_unused_prior(document, poi_name),
        )
        return Model.from_likelihood(likelihood, description)


def _parse_document(text: str) -> _CountingDocument:
    """Parse and validate a file. Its version is checked first, since it decides the schema."""
    document = fold_case(parse_toml(text))
    version = document.get("version")
    if type(version) is not int or version != FORMAT_VERSION:
        problem = "has no version" if version is None else f"has version {version!r:.40}"
        raise ModelError(
            f"{problem}; this release reads files that begin 'version = {FORMAT_VERSION}'"
        )
    return validate_document(_CountingDocument, document)


def _collect_counting_arguments(document: _CountingDocument) -> dict[str, Any]:
    """Return the arguments of `counting` that are lists with one value for each channel."""
    shared_measurements: dict[str, Measurement] = {}
    for i, table in enumerate(document.get("measurements", [])):
        with locate_errors(f"/measurements/{i}"):
            if "name" not in table or table["name"] in shared_measurements:
                raise ModelError("a shared measurement needs a name that is unique")
            shared_measurements[table["name"]] = _create_measurement(table)

    arguments: dict[str, list[Any]] = {key: [] for key in _CHANNEL_DEFAULTS}
    for i, channel in enumerate(document["channels"]):
        for key, default in _CHANNEL_DEFAULTS.items():
            with locate_errors(f"/channels/{i}/{key}"):
                value = _resolve_value(channel.get(key, default), key, shared_measurements)
            arguments[key].append(value)

    used_values = {*arguments["efficiency"], *arguments["background"]}
    for name, measurement in shared_measurements.items():
        if measurement not in used_values:
            raise ModelError(f"/measurements: no channel uses {name!r}")
    return arguments


def _create_measurement(table: Any) -> Measurement:
    """Return the measurement of a validated table, whose other keys are its arguments."""
    arguments = {key: value for key, value in table.items() if key != "type"}
    return MEASUREMENT_TYPES[table["type"]](**arguments)


def _resolve_value(
    value: Any, key: str, shared_measurements: dict[str, Measurement]
) -> float | Measurement:
    """Return the number or the measurement that a channel gives for ``key``."""
    if isinstance(value, dict):
        return _create_measurement(value)
    if not isinstance(value, str):
        return validation.validate_non_negative(value, key)
    if not shared_measurements:
        raise ModelError(f"{value!r:.40} is not a number, a table or the name of a measurement")
    return shared_measurements[
        validation.validate_choice(value, shared_measurements, "measurement")
    ]


def _label_channels(
    observations: tuple[Observation, ...], channels: list[_ChannelTable]
) -> list[Observation]:
    """Return ``observations``, with the counts labeled by the channels' names if any has one."""
    labels = tuple(channel.get("name", f"n[{i}]") for i, channel in enumerate(channels))
    if len(set(labels)) < len(labels):
        raise ModelError("/channels: two channels have the same name")
    counts, *auxiliary_observations = observations
    if any("name" in channel for channel in channels):
        counts = dataclasses.replace(counts, labels=labels)
    return [counts, *auxiliary_observations]


def _describe_unused_prior(document: _CountingDocument, poi: str) -> tuple[str, ...]:
    """Return a note if the measurement that is the POI has a ``prior`` key, which is ignored."""
    # Each measurement, with the names that its parameter may have if it has no "name".
    tables: list[tuple[Any, tuple[str, ...]]] = [
        (table, ()) for table in document.get("measurements", [])
    ]
    for i, channel in enumerate(document["channels"]):
        for key, value in channel.items():
            if isinstance(value, dict):
                tables.append((value, (key, f"{key}[{i}]")))
    for table, default_names in tables:
        names = (table["name"],) if "name" in table else default_names
        if "prior" in table and poi in names:
            return (
                f"The base prior {table['prior']} of {poi} is not applied, because {poi} is the "
                "POI; give its prior with prior= (--prior).",
            )
    return ()
