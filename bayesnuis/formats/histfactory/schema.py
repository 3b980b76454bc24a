"""The schemas of a HistFactory workspace and of a patchset, version 1.0.0, as pyhf defines them.

Lists have ``fail_fast``, so that validation of a large invalid file stops at its first error.
"""

from typing import Annotated, Any, Literal, NotRequired, TypedDict

from pydantic import Field, StrictBool

from bayesnuis.formats.documents import FiniteNumber, Label, Name, RangeEnd, forbid_extra_keys

NumberList = Annotated[list[FiniteNumber], Field(min_length=1, fail_fast=True)]
SchemaVersion = Literal["1.0.0"]


@forbid_extra_keys
class NormSysData(TypedDict):
    """The factors at −1 and +1 standard deviations."""

    lo: FiniteNumber
    hi: FiniteNumber


@forbid_extra_keys
class HistoSysData(TypedDict):
    """The yields at −1 and +1 standard deviations."""

    lo_data: NumberList
    hi_data: NumberList


@forbid_extra_keys
class NormSysEntry(TypedDict):
    """A constrained factor on all bins of a sample."""

    name: Name
    type: Literal["normsys"]
    data: NormSysData


@forbid_extra_keys
class HistoSysEntry(TypedDict):
    """A constrained shift of all bins of a sample."""

    name: Name
    type: Literal["histosys"]
    data: HistoSysData


@forbid_extra_keys
class BinErrorEntry(TypedDict):
    """A modifier whose ``data`` is the absolute error of each bin."""

    name: Name
    type: Literal["shapesys", "staterror"]
    data: NumberList


@forbid_extra_keys
class FactorEntry(TypedDict):
    """A modifier that has no data."""

    name: Name
    type: Literal["normfactor", "shapefactor", "lumi"]
    data: NotRequired[None]


ModifierEntry = Annotated[
    NormSysEntry | HistoSysEntry | BinErrorEntry | FactorEntry, Field(discriminator="type")
]


@forbid_extra_keys
class SampleEntry(TypedDict):
    """A sample, whose ``data`` is its nominal yield in each bin."""

    name: Name
    data: NumberList
    modifiers: Annotated[list[ModifierEntry], Field(fail_fast=True)]


@forbid_extra_keys
class ChannelEntry(TypedDict):
    """A channel's samples. Its counts are in the `ObservationEntry` of the same name."""

    name: Name
    samples: Annotated[list[SampleEntry], Field(min_length=1, fail_fast=True)]


@forbid_extra_keys
class ObservationEntry(TypedDict):
    """The observed counts of the channel ``name``."""

    name: Name
    data: NumberList


@forbid_extra_keys
class ParameterSetting(TypedDict):
    """The settings of the modifier ``name``. Each list has one value for each of its parameters.

    ``inits`` are the initial values, ``auxdata`` the observed values of the constraints, ``sigmas``
    the widths of normal constraints, and ``factors`` the scale tau of Poisson constraints.
    """

    name: Name
    inits: NotRequired[NumberList]
    bounds: NotRequired[list[tuple[RangeEnd, RangeEnd]]]
    auxdata: NotRequired[NumberList]
    factors: NotRequired[NumberList]
    sigmas: NotRequired[NumberList]
    fixed: NotRequired[StrictBool]


@forbid_extra_keys
class MeasurementConfig(TypedDict):
    """The POI, which may be empty, and the parameter settings of a measurement."""

    poi: Label
    parameters: Annotated[list[ParameterSetting], Field(fail_fast=True)]


@forbid_extra_keys
class MeasurementEntry(TypedDict):
    """One of the alternative configurations of a workspace."""

    name: Name
    config: MeasurementConfig


@forbid_extra_keys
class WorkspaceDocument(TypedDict):
    """The root of a workspace file."""

    channels: Annotated[list[ChannelEntry], Field(min_length=1, fail_fast=True)]
    measurements: Annotated[list[MeasurementEntry], Field(min_length=1, fail_fast=True)]
    observations: Annotated[list[ObservationEntry], Field(min_length=1, fail_fast=True)]
    version: SchemaVersion


class PatchMetadata(TypedDict):
    """A patch's name, and its value for each of the patchset's labels."""

    name: Name
    values: list[int | FiniteNumber | str]


class PatchEntry(TypedDict):
    """A patch of a patchset. Its operations are validated when they are applied."""

    metadata: PatchMetadata
    patch: list[Any]


class PatchSetMetadata(TypedDict):
    """The axes of the signal grid, and the workspace's digest by hash algorithm."""

    labels: list[Label]
    digests: NotRequired[dict[str, str]]


class PatchSetDocument(TypedDict):
    """The root of a patchset file."""

    metadata: PatchSetMetadata
    patches: Annotated[list[PatchEntry], Field(min_length=1, fail_fast=True)]
    version: SchemaVersion
