"""The parser of a HistFactory workspace into a `BinnedModelSpec`, with pyhf's conventions.

The channels are passed to a `SpecCollector`, which declares the parameters. The settings of the
selected measurement are then applied to those. Errors begin with a JSON pointer.

A *measurement* is one named configuration of a workspace: a POI and a list of *settings*, each of
which overrides the defaults of one modifier's parameters (see `schema.ParameterSetting`).
"""

import dataclasses
import difflib
import math
from collections.abc import Iterable
from operator import itemgetter
from typing import Any

from bayesnuis import validation
from bayesnuis.errors import ModelError
from bayesnuis.formats.documents import validate_document
from bayesnuis.formats.histfactory.schema import ParameterSetting, WorkspaceDocument
from bayesnuis.formats.text import locate_errors, reject_case_mismatch
from bayesnuis.models.histogram.collector import SpecCollector
from bayesnuis.models.histogram.spec import (
    BinnedModelSpec,
    HistFactoryModifier,
    HistoSys,
    LumiFactor,
    NormalConstraint,
    NormFactor,
    NormSys,
    ParameterSpec,
    ShapeFactor,
    ShapeSys,
    StatError,
)

_MIN_NAME_SIMILARITY = 0.8  # difflib's ratio for one wrong character in five
# The keys of a setting that have one value for each parameter, in the order of validation.
_LIST_SETTING_KEYS = ("inits", "auxdata", "sigmas", "factors", "bounds")
# The attribute of a constraint that each key of a setting replaces.
_CONSTRAINT_ATTRIBUTES = {"auxdata": "observed", "sigmas": "sigma", "factors": "tau"}


def parse_workspace(
    document: Any, *, measurement: str | None = None, poi: str | None = None
) -> BinnedModelSpec:
    """Convert a workspace to a specification.

    Parameters
    ----------
    document : Any
        The parsed JSON, with any patches applied.
    measurement : str, optional
        The name of the measurement, by default the first.
    poi : str, optional
        The parameter of interest, by default the measurement's.

    Returns
    -------
    BinnedModelSpec
        The specification.

    Raises
    ------
    ModelError
        If the workspace is invalid, or has no signal.
    """
    workspace: WorkspaceDocument = validate_document(WorkspaceDocument, document)
    # Select the measurement. The index by name is built only to reject conflicting duplicates.
    measurements = workspace["measurements"]
    _index_by_name(measurements, "measurements", "is defined twice")
    measurement_names = [entry["name"] for entry in measurements]
    measurement_index = 0
    if measurement is not None:
        name = validation.validate_choice(
            measurement, dict.fromkeys(measurement_names), "measurement"
        )
        measurement_index = measurement_names.index(name)
    measurement_name = measurement_names[measurement_index]
    config = measurements[measurement_index]["config"]
    config_pointer = f"/measurements/{measurement_index}/config"

    collector = _collect_channels(workspace)
    notes = _describe_unused_observations(workspace)
    notes += _apply_settings(collector, config["parameters"], f"{config_pointer}/parameters")

    # The model builder validates a POI that the caller gives.
    if poi is None:
        poi = config["poi"]
        if not poi:
            raise ModelError(
                f"the measurement {measurement_name!r} names no POI; give poi= (--poi)"
            )
        if poi not in collector.parameter_names_by_modifier and poi not in collector.parameters:
            with locate_errors(f"{config_pointer}/poi"):
                reject_case_mismatch(poi, collector.parameter_names_by_modifier)
            raise ModelError(
                f"no sample carries the POI {poi!r}: this is a background-only workspace, "
                "which needs a signal patch; give patch= (--patch)"
            )
    return collector.build_spec(
        poi,
        is_default_poi=any(entry["config"]["poi"] == poi for entry in measurements),
        notes=notes,
        inputs=(("measurement", measurement_name),),
    )


def _index_by_name(entries: list[Any], key: str, conflict_message: str) -> dict[str, Any]:
    """Return the ``entries`` of the list ``key`` by name. Entries of one name must be equal."""
    entries_by_name: dict[str, Any] = {}
    for i, entry in enumerate(entries):
        if entries_by_name.setdefault(entry["name"], entry) != entry:
            raise ModelError(f"/{key}/{i}: {entry['name']!r} {conflict_message}")
    return entries_by_name


# Channels


def _collect_channels(workspace: WorkspaceDocument) -> SpecCollector:
    """Return a collector with all the channels of ``workspace``, and their parameters declared."""
    observations = _index_by_name(workspace["observations"], "observations", "is observed twice")
    collector = SpecCollector()
    for channel_index, channel in enumerate(workspace["channels"]):
        channel_name = channel["name"]
        with locate_errors(f"/channels/{channel_index}"):
            if channel_name not in observations:
                raise ModelError(f"/observations has no entry for {channel_name!r}")
            collector.add_channel(channel_name, observations[channel_name]["data"])
        sample_names = set()
        for sample_index, sample in enumerate(channel["samples"]):
            pointer = f"/channels/{channel_index}/samples/{sample_index}"
            with locate_errors(pointer):
                if sample["name"] in sample_names:
                    raise ModelError(f"two samples of a channel are named {sample['name']!r}")
                sample_names.add(sample["name"])
                collector.add_sample(sample["name"], sample["data"])
            _collect_modifiers(collector, sample["modifiers"], pointer)
    collector.declare_staterror_parameters()
    return collector


def _collect_modifiers(collector: SpecCollector, entries: list[Any], sample_pointer: str) -> None:
    """Add the modifiers of the collector's latest sample."""
    _validate_distinct_modifiers(entries, sample_pointer)
    for i, entry in enumerate(entries):
        # `locate_errors` would be too slow for the thousands of modifiers of a large workspace.
        try:
            collector.add_modifier(_parse_modifier(entry))
        except ModelError as error:
            raise ModelError(f"{sample_pointer}/modifiers/{i}: {error}") from None


def _parse_modifier(entry: Any) -> HistFactoryModifier:
    """Return the record of a validated `schema.ModifierEntry`."""
    name = entry["name"]
    match entry["type"]:
        case "normsys":
            data = entry["data"]
            return NormSys(name, data["lo"], data["hi"])
        case "histosys":
            data = entry["data"]
            return HistoSys(name, tuple(data["lo_data"]), tuple(data["hi_data"]))
        case "staterror":
            return StatError(name, tuple(entry["data"]))
        case "shapesys":
            return ShapeSys(name, tuple(entry["data"]))
        case "shapefactor":
            return ShapeFactor(name)
        case "lumi":
            return LumiFactor(name)
    return NormFactor(name)


def _validate_distinct_modifiers(entries: list[Any], sample_pointer: str) -> None:
    """Raise if two modifiers of a sample have the same type and name."""
    keys = list(map(itemgetter("type", "name"), entries))
    if len(set(keys)) == len(keys):
        return
    first_indices: dict[tuple[str, str], int] = {}
    for i, (kind, name) in enumerate(keys):
        first_index = first_indices.setdefault((kind, name), i)
        if first_index != i:
            raise ModelError(
                f"{sample_pointer}/modifiers/{i}: the {kind} {name!r} is already modifier "
                f"{first_index} of this sample; remove one, or rename it"
            )


def _describe_unused_observations(workspace: WorkspaceDocument) -> list[str]:
    """Return a note on observations with no channel, which a published patch may leave behind."""
    channel_names = {channel["name"] for channel in workspace["channels"]}
    observation_names = [entry["name"] for entry in workspace["observations"]]
    unused_names = [name for name in observation_names if name not in channel_names]
    if not unused_names:
        return []
    return [
        "Observations that match no channel are not used: "
        f"{validation.format_name_list(unused_names, 5)}."
    ]


# Parameter settings


def _apply_settings(
    collector: SpecCollector, settings: list[ParameterSetting], pointer: str
) -> list[str]:
    """Apply a measurement's ``settings``, and return a note on those of absent parameters.

    Published workspaces configure parameters that only other signals or regions have.
    """
    names_by_modifier = collector.parameter_names_by_modifier
    unused_labels = []
    for name, (first_index, setting) in _merge_settings(settings, pointer).items():
        with locate_errors(f"{pointer}/{first_index}"):
            if name in names_by_modifier:
                _apply_setting(setting, names_by_modifier[name], collector.parameters)
            elif name in collector.parameters:
                raise ModelError(
                    f"{name!r} is one bin of {name.rpartition('[')[0]!r}; a setting takes the "
                    "modifier's name, with one value for each bin"
                )
            else:
                reject_case_mismatch(name, names_by_modifier)
                unused_labels.append(_describe_absent_parameter(name, names_by_modifier))
    for name, parameter in collector.parameters.items():
        constraint = parameter.constraint
        # Only a lumi is declared without a sigma.
        if isinstance(constraint, NormalConstraint) and math.isnan(constraint.sigma):
            raise ModelError(f"{pointer}: {name!r} needs its sigmas")
    if not unused_labels:
        return []
    return [
        "Settings that match no modifier are not applied: "
        f"{validation.format_name_list(unused_labels, 5)}."
    ]


def _merge_settings(
    settings: list[ParameterSetting], pointer: str
) -> dict[str, tuple[int, dict[str, Any]]]:
    """Return, by name, the index of the first setting and the union of all, which must agree."""
    settings_by_name: dict[str, tuple[int, dict[str, Any]]] = {}
    for i, setting in enumerate(settings):
        name = setting["name"]
        _, merged_setting = settings_by_name.setdefault(name, (i, {}))
        for key, value in setting.items():
            if merged_setting.setdefault(key, value) != value:
                raise ModelError(f"{pointer}/{i}: {name!r} has two different settings of {key}")
    return settings_by_name


def _apply_setting(
    setting: dict[str, Any], parameter_names: list[str], parameters: dict[str, ParameterSpec]
) -> None:
    """Replace the entries ``parameter_names`` of ``parameters``, which belong to one modifier."""
    _validate_setting(setting, parameters[parameter_names[0]], len(parameter_names))
    for index, name in enumerate(parameter_names):
        parameters[name] = _configure_parameter(parameters[name], setting, index)


def _validate_setting(
    setting: dict[str, Any], parameter: ParameterSpec, parameter_count: int
) -> None:
    """Raise unless ``setting`` suits a modifier with ``parameter_count`` such parameters."""
    name = setting["name"]
    is_applicable = {
        "auxdata": parameter.constraint is not None,
        "sigmas": parameter.kind in ("lumi", "staterror"),
        "factors": parameter.kind == "shapesys",
    }
    for key in _LIST_SETTING_KEYS:
        if key not in setting:
            continue
        if not is_applicable.get(key, True):
            raise ModelError(f"{name!r} is a {parameter.kind}, which takes no {key}")
        if len(setting[key]) != parameter_count:
            raise ModelError(f"{name!r} needs {parameter_count} {key}, got {len(setting[key])}")
    for lower, upper in setting.get("bounds", ()):
        if not lower <= upper:
            raise ModelError(f"the bounds of {name!r} must be in order, got {[lower, upper]}")


def _configure_parameter(
    parameter: ParameterSpec, setting: dict[str, Any], index: int
) -> ParameterSpec:
    """Return ``parameter`` with the values at ``index`` of a validated setting."""
    constraint = parameter.constraint
    constraint_changes = {
        attribute: setting[key][index]
        for key, attribute in _CONSTRAINT_ATTRIBUTES.items()
        if key in setting
    }
    if constraint is not None and constraint_changes:
        constraint = dataclasses.replace(constraint, **constraint_changes)

    lower, upper = parameter.lower, parameter.upper
    if "bounds" in setting:
        lower, upper = setting["bounds"][index]

    # A bin with no error stays fixed unless it is given a width: its sigma or tau is a placeholder.
    has_placeholder = parameter.is_fixed and "sigmas" not in setting and "factors" not in setting
    is_fixed = setting.get("fixed", parameter.is_fixed) or has_placeholder

    # Without "inits", a lumi starts at its measured value, and a free parameter is clipped to its
    # bounds.
    if "inits" in setting:
        initial_value = setting["inits"][index]
    else:
        initial_value = parameter.initial_value
        if parameter.kind == "lumi" and constraint is not None:
            initial_value = constraint.observed
        if not is_fixed:
            initial_value = min(max(initial_value, lower), upper)
    return dataclasses.replace(
        parameter,
        lower=lower,
        upper=upper,
        initial_value=initial_value,
        constraint=constraint,
        is_fixed=is_fixed,
    )


def _describe_absent_parameter(name: str, modifier_names: Iterable[str]) -> str:
    """Return ``name``, followed by the most similar modifier name if there is one."""
    # ROOT puts these prefixes before a modifier's name, and pyhf does not.
    stem = name.removeprefix("alpha_").removeprefix("gamma_")
    matches = difflib.get_close_matches(stem, modifier_names, n=1, cutoff=_MIN_NAME_SIMILARITY)
    return f"{name} (did you mean {matches[0]}?)" if matches else name
