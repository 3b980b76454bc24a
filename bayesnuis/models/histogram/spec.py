"""The specification of a binned model: immutable data, independent of any file format.

Each binned input (HistFactory JSON, a Combine datacard, the arguments of `binned` or
`simplified`) is parsed into a `BinnedModelSpec`, and `model_builder.build_model` turns that into
a `Model`. A specification holds only numbers, names and the records of this module, so it can be
compared, pickled or written in another format. It describes the likelihood

    Π over bins of Poisson(count | Σ over samples of (nominal + shifts) × factors)
    × Π over parameters of constraint.

*Modifiers* give the shifts and factors of a sample, and refer to parameters by name. Everything
else about a parameter is in its `ParameterSpec`. To support a new kind of shift or factor, add a
record to `Modifier` and a case to `yields.YieldGraph`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from bayesnuis import validation
from bayesnuis.errors import ModelError
from bayesnuis.numerics.arrays import Floats

# These limits bound the memory and time that one input can use.
MAX_BIN_COUNT = 100_000
MAX_PARAMETER_COUNT = 50_000
# Each free factor on a sample is one more layer of the graph.
MAX_FACTORS_PER_SAMPLE = 100

type BinValues = tuple[float, ...]  # one value for each bin of a channel


# Modifiers


@dataclass(frozen=True, slots=True)
class NormFactor:
    """A factor on all bins that equals the parameter ``name``."""

    name: str


@dataclass(frozen=True, slots=True)
class LumiFactor:
    """HistFactory's ``lumi``: a `NormFactor` whose parameter has a normal constraint."""

    name: str


@dataclass(frozen=True, slots=True)
class FormulaFactor:
    """A factor on all bins that equals the formula ``name`` of `BinnedModelSpec.formulas`."""

    name: str


# A large workspace has ten thousand `NormSys` and `HistoSys` records. They are named tuples because
# those are constructed faster than frozen dataclasses.
class NormSys(NamedTuple):
    """A factor on all bins, interpolated by HistFactory's code 4: exponential beyond ±1.

    Attributes
    ----------
    name : str
        The parameter.
    down, up : float
        The factors at parameter values of −1 and +1. Both are positive.
    """

    name: str
    down: float
    up: float


@dataclass(frozen=True, slots=True)
class LogNormalFactor:
    """A factor on all bins, interpolated as Combine's lnN and lnU: exponential beyond ±1/2.

    The attributes are those of `NormSys`.
    """

    name: str
    down: float
    up: float


class HistoSys(NamedTuple):
    """A shift of each bin, interpolated by HistFactory's code 4p: linear beyond ±1.

    Attributes
    ----------
    name : str
        The parameter.
    down, up : tuple of float
        The sample's yields at parameter values of −1 and +1.
    """

    name: str
    down: BinValues
    up: BinValues


@dataclass(frozen=True, slots=True)
class ShapeFactor:
    """A free factor for each bin: the parameter ``name[i]`` scales bin i."""

    name: str


@dataclass(frozen=True, slots=True)
class ShapeSys:
    """A factor for each bin of one sample: the parameter ``name[i]`` scales bin i.

    The parser derives the parameters' Poisson constraints from the absolute ``errors``.
    """

    name: str
    errors: BinValues


@dataclass(frozen=True, slots=True)
class StatError:
    """A factor for each bin, shared by the samples of a channel that have this ``name``.

    `name_staterror_parameters` gives the parameters. The parser derives their normal constraints
    from the absolute Monte Carlo ``errors`` of all those samples.
    """

    name: str
    errors: BinValues


@dataclass(frozen=True, slots=True, eq=False)
class CorrelatedShift:
    """The shift s + c s² of each bin, where s = R θ, as in a simplified likelihood.

    Attributes
    ----------
    names : tuple of str
        The parameters θ.
    loadings : ndarray, shape (bin_count, len(names))
        The matrix R. It is an array because it may have millions of entries.
    quadratic_coefficients : tuple of float
        The coefficient c of each bin.
    """

    names: tuple[str, ...]
    loadings: Floats
    quadratic_coefficients: BinValues

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, CorrelatedShift)
            and self.names == other.names
            and self.quadratic_coefficients == other.quadratic_coefficients
            and np.array_equal(self.loadings, other.loadings)
        )


type HistFactoryModifier = (
    NormFactor | LumiFactor | NormSys | HistoSys | ShapeFactor | ShapeSys | StatError
)
type Modifier = HistFactoryModifier | FormulaFactor | LogNormalFactor | CorrelatedShift


def name_bin_parameters(name: str, bin_count: int, first_index: int = 0) -> list[str]:
    """Return the names of a modifier's parameters, one for each bin.

    Parameters
    ----------
    name : str
        The name of the modifier.
    bin_count : int
        The number of names.
    first_index : int, default 0
        The index in the first name.

    Returns
    -------
    list of str
        ``name[first_index]``, ``name[first_index + 1]`` and so on.
    """
    return [f"{name}[{i}]" for i in range(first_index, first_index + bin_count)]


def name_staterror_parameters(name: str, bin_counts: Mapping[str, int]) -> dict[str, list[str]]:
    """Return the parameter names of a `StatError`, by channel.

    As in pyhf, the index runs through the channels in the sorted order of their names.

    Parameters
    ----------
    name : str
        The name of the modifier.
    bin_counts : mapping of str to int
        The number of bins of each channel that has the modifier.

    Returns
    -------
    dict of str to list of str
        For each channel, the parameter name of each bin.

    Examples
    --------
    >>> name_staterror_parameters("stat", {"SR": 1, "CR": 2})
    {'CR': ['stat[0]', 'stat[1]'], 'SR': ['stat[2]']}
    """
    names_by_channel = {}
    first_index = 0
    for channel in sorted(bin_counts):
        names_by_channel[channel] = name_bin_parameters(name, bin_counts[channel], first_index)
        first_index += bin_counts[channel]
    return names_by_channel


# Formulas


@dataclass(frozen=True, slots=True)
class FormulaArgument:
    """The value of the argument at ``index`` in `FormulaSpec.argument_names`."""

    index: int


@dataclass(frozen=True, slots=True)
class FormulaOperation:
    """An elementwise function, such as ``"add"`` or ``"exp"``, of one or two ``operands``."""

    function: str
    operands: tuple[FormulaTerm, ...]


type FormulaTerm = float | FormulaArgument | FormulaOperation


@dataclass(frozen=True, slots=True)
class FormulaSpec:
    """A scalar function of parameters and of other formulas.

    Attributes
    ----------
    argument_names : tuple of str
        Each is the name of a parameter or of an earlier formula.
    body : FormulaTerm
        The syntax tree.
    """

    argument_names: tuple[str, ...]
    body: FormulaTerm


# Parameters


@dataclass(frozen=True, slots=True)
class NormalConstraint:
    """The auxiliary observation ``observed`` ~ Normal(θ, ``sigma``) of a parameter θ."""

    observed: float
    sigma: float


@dataclass(frozen=True, slots=True)
class SplitNormalConstraint:
    """A `NormalConstraint` whose width depends on whether θ is below or above ``observed``."""

    observed: float
    sigma_below: float
    sigma_above: float


@dataclass(frozen=True, slots=True)
class PoissonConstraint:
    """The auxiliary count ``observed`` ~ Poisson(``tau`` θ) of a parameter θ."""

    observed: float
    tau: float


type Constraint = NormalConstraint | SplitNormalConstraint | PoissonConstraint


@dataclass(frozen=True, slots=True)
class ParameterSpec:
    """The settings and the constraint of one scalar parameter.

    Attributes
    ----------
    kind : str
        The input format's term for the parameter, such as ``"lnN"``, for messages and reports.
    lower, upper : float
        The bounds.
    initial_value : float
        The start of fits, and the value of a fixed parameter.
    constraint : Constraint or None
        The auxiliary observation, or None for an unconstrained parameter.
    is_fixed : bool
        Whether the parameter is fixed at ``initial_value``.
    groups : tuple of str
        The groups that it belongs to in `bn.systematics`.
    is_normalization : bool
        Whether posteriors restrict it to values of at least 0, whatever its bounds in fits.
    has_generated_name : bool
        Whether the name is local to this model, and not chosen by the analyst, so that `combine`
        does not share the parameter between models.
    """

    kind: str
    lower: float = -math.inf
    upper: float = math.inf
    initial_value: float = 0.0
    constraint: Constraint | None = None
    is_fixed: bool = False
    groups: tuple[str, ...] = ()
    is_normalization: bool = False
    has_generated_name: bool = False

    def with_bounds(self, lower: float, upper: float) -> ParameterSpec:
        """Return a copy with these bounds, and with the initial value clipped to them."""
        initial_value = min(max(self.initial_value, lower), upper)
        return replace(self, lower=lower, upper=upper, initial_value=initial_value)

    def validate_values(self, name: str) -> None:
        """Raise `ModelError`, quoting ``name``, if the initial value or constraint is invalid."""
        if not self.is_fixed and not self.lower <= self.initial_value <= self.upper:
            raise ModelError(
                f"{name!r} starts at {self.initial_value:g}, outside its bounds "
                f"({self.lower:g}, {self.upper:g})"
            )
        constraint = self.constraint
        if isinstance(constraint, NormalConstraint):
            validation.validate_positive(constraint.sigma, f"the sigma of {name!r}")
        elif isinstance(constraint, SplitNormalConstraint):
            validation.validate_positive(constraint.sigma_below, f"the sigma of {name!r}")
            validation.validate_positive(constraint.sigma_above, f"the sigma of {name!r}")
        elif isinstance(constraint, PoissonConstraint):
            validation.validate_positive(constraint.tau, f"the Poisson factor of {name!r}")
            validation.validate_non_negative(
                constraint.observed, f"the auxiliary count of {name!r}"
            )


# The model


@dataclass(frozen=True, slots=True)
class ChannelSpec:
    """A region of the analysis, with the observed count of each of its bins."""

    name: str
    observed_counts: BinValues


@dataclass(frozen=True, slots=True)
class SampleSpec:
    """The contribution of one process to one channel.

    Attributes
    ----------
    name : str
        The name of the process.
    channel : str
        The name of the channel.
    nominal_yields : tuple of float
        The expected count of each bin, before any shift or factor.
    modifiers : tuple of Modifier
        The shifts and factors.
    """

    name: str
    channel: str
    nominal_yields: BinValues
    modifiers: tuple[Modifier, ...] = ()


@dataclass(frozen=True)
class BinnedModelSpec:
    """A complete binned model with its observed data.

    Attributes
    ----------
    channels : tuple of ChannelSpec
        The channels, in the order of the model's data.
    samples : tuple of SampleSpec
        The samples of all channels. They are not nested in the channels because a datacard may
        interleave them, and their order is the order of summation.
    parameters : mapping of str to ParameterSpec
        Every scalar parameter, in the model's order, except that the model puts the POI first.
    poi : str
        The name of the parameter of interest.
    is_default_poi : bool
        Whether the input itself names ``poi`` as its POI, so that it may be a signal strength.
    formulas : mapping of str to FormulaSpec
        The formulas that a `FormulaFactor` refers to, each after those that it depends on.
    notes : tuple of str
        The parser's warnings on input that is implausible or has no effect.
    inputs : tuple of (str, str)
        Rows that summarize the input in its format's terms, for reports. Equality ignores them.

    Raises
    ------
    ModelError
        If there are too many bins or parameters, two channels have one name, or a sample does not
        match its channel.
    """

    channels: tuple[ChannelSpec, ...]
    samples: tuple[SampleSpec, ...]
    parameters: Mapping[str, ParameterSpec]
    poi: str
    is_default_poi: bool = True
    formulas: Mapping[str, FormulaSpec] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    inputs: tuple[tuple[str, str], ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        validate_model_size(self.bin_count, len(self.parameters))
        channels_by_name: dict[str, ChannelSpec] = {}
        for channel in self.channels:
            if channel.name in channels_by_name:
                raise ModelError(f"two channels are named {channel.name!r}")
            channels_by_name[channel.name] = channel
        for sample in self.samples:
            if sample.channel not in channels_by_name:
                raise ModelError(f"{sample.name!r} is in the unknown channel {sample.channel!r}")
            validate_yield_count(sample.nominal_yields, channels_by_name[sample.channel])

    @property
    def bin_count(self) -> int:
        """The number of bins in all channels."""
        return sum(len(channel.observed_counts) for channel in self.channels)


def validate_model_size(bin_count: int, parameter_count: int) -> None:
    """Raise `ModelError` if a count exceeds `MAX_BIN_COUNT` or `MAX_PARAMETER_COUNT`."""
    if bin_count > MAX_BIN_COUNT:
        raise ModelError(f"a model has at most {MAX_BIN_COUNT} bins")
    if parameter_count > MAX_PARAMETER_COUNT:
        raise ModelError(
            f"a model has at most {MAX_PARAMETER_COUNT} parameters, got {parameter_count}"
        )


def validate_yield_count(yields: BinValues, channel: ChannelSpec) -> None:
    """Raise `ModelError` unless ``yields`` has one value for each bin of ``channel``."""
    bin_count = len(channel.observed_counts)
    if len(yields) != bin_count:
        raise ModelError(f"{len(yields)} yields for the {bin_count} bins of {channel.name!r}")
