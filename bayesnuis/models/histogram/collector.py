"""Collection of a specification from the seven modifiers of HistFactory.

In HistFactory (Cranmer et al., CERN-OPEN-2012-016) parameters are not declared: each modifier
implies its parameters and their constraints. `SpecCollector` applies those rules for every parser
that follows them. It validates each item as it is added, so that the parser can say where in the
input an error is.

Factors run from 0 to infinity and the other parameters are unbounded: pyhf's default ranges are
settings of its minimizer, not part of the model. The modifiers are defined in `spec`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from bayesnuis import validation
from bayesnuis.errors import ModelError
from bayesnuis.models import kappas
from bayesnuis.models.histogram.spec import (
    BinnedModelSpec,
    BinValues,
    ChannelSpec,
    Constraint,
    HistFactoryModifier,
    HistoSys,
    LumiFactor,
    NormalConstraint,
    NormFactor,
    NormSys,
    ParameterSpec,
    PoissonConstraint,
    SampleSpec,
    ShapeFactor,
    ShapeSys,
    StatError,
    name_bin_parameters,
    name_staterror_parameters,
    validate_model_size,
    validate_yield_count,
)

RATE_FORMULA = "n ~ Poisson(Σ over samples of (nominal + shifts) × factors), in each bin"

# A *pull* is a parameter in units of standard deviations, with a standard normal constraint.
# A normsys and a histosys of one name share their pull, so they are of one kind.
_PULL_KIND = "normsys or histosys"
_PULL_PARAMETER = ParameterSpec(_PULL_KIND, constraint=NormalConstraint(0.0, 1.0))
_NORMFACTOR_PARAMETER = ParameterSpec("normfactor", lower=0.0, initial_value=1.0)
_SHAPEFACTOR_PARAMETER = ParameterSpec("shapefactor", lower=0.0, initial_value=1.0)
# The modifier gives no sigma: the parser must replace the NaN.
_LUMI_PARAMETER = ParameterSpec(
    "lumi", lower=0.0, initial_value=1.0, constraint=NormalConstraint(1.0, math.nan)
)
# A normsys with both factors above this needs no further check.
_MIN_PLAUSIBLE_FACTOR = kappas.MAX_RELATIVE_UNCERTAINTY
# A sum of yields below this fraction of its error is the rounding error of a cancellation.
_ZERO_YIELD_FRACTION = 1e-14


@dataclass
class _StatErrorSums:
    """The sums, by bin, over the samples of one channel that share a staterror."""

    yields: list[float]
    variances: list[float]


class SpecCollector:
    """An incremental builder of a `BinnedModelSpec` from HistFactory's modifiers.

    Call `add_channel`, `add_sample` for each of its samples, and `add_modifier` for each of that
    sample's modifiers. After the last channel call `declare_staterror_parameters`, apply any
    settings to `parameters`, and call `build_spec`.

    Attributes
    ----------
    parameters : dict of str to ParameterSpec
        The scalar parameters, in order of declaration. A parser may replace the values.
    parameter_names_by_modifier : dict of str to list of str
        The keys of `parameters` that belong to each modifier name.
    """

    def __init__(self) -> None:
        self.parameters: dict[str, ParameterSpec] = {}
        self.parameter_names_by_modifier: dict[str, list[str]] = {}
        self._channels: dict[str, ChannelSpec] = {}
        self._bin_count = 0
        # For each sample: its name, its channel's name, its nominal yields and its modifiers.
        self._samples: list[tuple[str, str, BinValues, list[HistFactoryModifier]]] = []
        self._kinds_by_modifier: dict[str, str] = {}
        # By modifier name, and then by channel name.
        self._staterror_sums: dict[str, dict[str, _StatErrorSums]] = {}
        self._implausible_factors: list[str] = []
        self._parameters_without_yield: list[str] = []

    def add_channel(self, name: str, observed_counts: Sequence[float]) -> None:
        """Start a channel. Raise `ModelError` if its name is in use or a count is invalid."""
        if name in self._channels:
            raise ModelError(f"two channels are named {name!r}")
        self._bin_count += len(observed_counts)
        validate_model_size(self._bin_count, len(self.parameters))
        label = f"the count of {name!r}"
        counts = tuple(validation.validate_count(count, label) for count in observed_counts)
        self._channel = self._channels[name] = ChannelSpec(name, counts)

    def add_sample(self, name: str, nominal_yields: Sequence[float]) -> None:
        """Start a sample of the latest channel. Raise `ModelError` if the lengths differ."""
        self._nominal_yields = tuple(nominal_yields)
        validate_yield_count(self._nominal_yields, self._channel)
        self._modifiers: list[HistFactoryModifier] = []
        self._samples.append((name, self._channel.name, self._nominal_yields, self._modifiers))

    def add_modifier(self, modifier: HistFactoryModifier) -> None:
        """Add a modifier to the latest sample, and declare its parameters if they are new.

        Raises
        ------
        ModelError
            If its values are invalid, or its name is in use for another kind of modifier.
        """
        # A large workspace has thousands of the first two types, so they are tested first.
        if isinstance(modifier, NormSys):
            if self._kinds_by_modifier.get(modifier.name) != _PULL_KIND:
                self._declare_scalar(modifier.name, _PULL_PARAMETER)
            if not (modifier.down > _MIN_PLAUSIBLE_FACTOR and modifier.up > _MIN_PLAUSIBLE_FACTOR):
                self._check_small_factors(modifier)
        elif isinstance(modifier, HistoSys):
            if self._kinds_by_modifier.get(modifier.name) != _PULL_KIND:
                self._declare_scalar(modifier.name, _PULL_PARAMETER)
            if not len(modifier.down) == len(modifier.up) == len(self._nominal_yields):
                raise ModelError(
                    f"{modifier.name!r} has {len(modifier.down)} and {len(modifier.up)} yields "
                    f"for {len(self._nominal_yields)} bins"
                )
        elif isinstance(modifier, NormFactor):
            self._declare_scalar(modifier.name, _NORMFACTOR_PARAMETER)
        elif isinstance(modifier, LumiFactor):
            self._declare_scalar(modifier.name, _LUMI_PARAMETER)
        elif isinstance(modifier, ShapeFactor):
            self._declare_shapefactor(modifier.name)
        elif isinstance(modifier, ShapeSys):
            self._declare_shapesys(modifier)
        else:
            self._accumulate_staterror(modifier)
        self._modifiers.append(modifier)

    def declare_staterror_parameters(self) -> None:
        """Declare the staterror parameters, whose widths depend on all their samples.

        The sigma of a bin is √(Σ error²) / |Σ yield|, over the samples that share the modifier.
        """
        for modifier_name, sums_by_channel in self._staterror_sums.items():
            bin_counts = {channel: len(sums.yields) for channel, sums in sums_by_channel.items()}
            parameters = {}
            for channel, names in name_staterror_parameters(modifier_name, bin_counts).items():
                sums = sums_by_channel[channel]
                for name, total, variance in zip(names, sums.yields, sums.variances, strict=True):
                    error = math.sqrt(variance)
                    has_effect = self._check_bin_error(name, total, error)
                    # A parameter with no effect is fixed, and its sigma of 1 is a placeholder.
                    constraint = NormalConstraint(1.0, error / abs(total) if has_effect else 1.0)
                    parameters[name] = _create_bin_factor("staterror", constraint, has_effect)
            self._declare_parameters(modifier_name, parameters)

    def build_spec(
        self,
        poi: str,
        *,
        is_default_poi: bool = True,
        notes: Sequence[str] = (),
        inputs: tuple[tuple[str, str], ...] = (),
    ) -> BinnedModelSpec:
        """Return the specification of everything that was added.

        Parameters
        ----------
        poi : str
            The name of the parameter of interest.
        is_default_poi : bool, default True
            Whether the input itself names ``poi`` as its POI.
        notes : sequence of str, default ()
            The parser's warnings. They follow the collector's own, on implausible or ineffective
            modifiers.
        inputs : tuple of (str, str), default ()
            The (label, value) rows that summarize the input in reports.

        Returns
        -------
        BinnedModelSpec
        """
        samples = tuple(
            SampleSpec(name, channel, nominal_yields, tuple(modifiers))
            for name, channel, nominal_yields, modifiers in self._samples
        )
        return BinnedModelSpec(
            channels=tuple(self._channels.values()),
            samples=samples,
            parameters=dict(self.parameters),
            poi=poi,
            is_default_poi=is_default_poi,
            notes=(*self._describe_modifiers(), *notes),
            inputs=inputs,
        )

    def _describe_modifiers(self) -> list[str]:
        """Return the notes on modifiers that are implausible or have no effect."""
        notes = kappas.describe_implausible_factors(self._implausible_factors)
        if self._parameters_without_yield:
            notes.append(
                f"The error of {validation.format_name_list(self._parameters_without_yield, 5)} "
                "has no effect, as in pyhf, because the yield that it scales is 0. Give the bin "
                "a small yield to apply it."
            )
        return notes

    def _register_kind(self, modifier_name: str, kind: str) -> bool:
        """Record the kind of a modifier name, and return whether the name is new."""
        known_kind = self._kinds_by_modifier.get(modifier_name)
        if known_kind is None:
            self._kinds_by_modifier[modifier_name] = kind
        elif known_kind != kind:
            raise ModelError(
                f"the name {modifier_name!r} is used for a {known_kind} and for a {kind}"
            )
        return known_kind is None

    def _declare_parameters(self, modifier_name: str, parameters: dict[str, ParameterSpec]) -> None:
        """Add the parameters of a new modifier name."""
        for name in parameters:
            if name in self.parameters:
                raise ModelError(f"two parameters are named {name!r}")
        self.parameters.update(parameters)
        self.parameter_names_by_modifier[modifier_name] = list(parameters)
        validate_model_size(self._bin_count, len(self.parameters))

    def _declare_scalar(self, name: str, parameter: ParameterSpec) -> None:
        """Declare the one parameter of a modifier, unless an earlier modifier did."""
        if self._register_kind(name, parameter.kind):
            self._declare_parameters(name, {name: parameter})

    def _check_small_factors(self, modifier: NormSys) -> None:
        """Raise if a factor is not positive, and record factors that are implausibly small."""
        name, down, up = modifier.name, modifier.down, modifier.up
        if not (down > 0 and up > 0):
            raise ModelError(f"the factors of {name!r} must be positive, got {down:g} and {up:g}")
        if kappas.is_likely_relative_uncertainty(down, up):
            self._implausible_factors.append(f"{name} (normsys {down:g}/{up:g})")

    def _declare_shapefactor(self, modifier_name: str) -> None:
        """Declare a free factor for each bin. Channels of equal length may share them."""
        bin_count = len(self._nominal_yields)
        if self._register_kind(modifier_name, "shapefactor"):
            names = name_bin_parameters(modifier_name, bin_count)
            self._declare_parameters(modifier_name, dict.fromkeys(names, _SHAPEFACTOR_PARAMETER))
        declared_count = len(self.parameter_names_by_modifier[modifier_name])
        if declared_count != bin_count:
            raise ModelError(
                f"the shapefactor {modifier_name!r} is shared by channels of {declared_count} "
                f"and {bin_count} bins"
            )

    def _declare_shapesys(self, modifier: ShapeSys) -> None:
        """Declare a factor for each bin, with a Poisson constraint of tau = (yield / error)²."""
        self._validate_error_count(modifier)
        if not self._register_kind(modifier.name, "shapesys"):
            raise ModelError(
                f"the shapesys {modifier.name!r} is on two samples; it cannot be shared"
            )
        names = name_bin_parameters(modifier.name, len(modifier.errors))
        parameters = {}
        for name, nominal, error in zip(names, self._nominal_yields, modifier.errors, strict=True):
            has_effect = self._check_bin_error(name, nominal, error)
            tau = (nominal / error) * (nominal / error) if has_effect else 1.0
            constraint = PoissonConstraint(observed=tau, tau=tau)
            parameters[name] = _create_bin_factor("shapesys", constraint, has_effect)
        self._declare_parameters(modifier.name, parameters)

    def _accumulate_staterror(self, modifier: StatError) -> None:
        """Add the latest sample's yields and variances to the sums of its channel."""
        self._validate_error_count(modifier)
        if self._register_kind(modifier.name, "staterror"):
            self._staterror_sums[modifier.name] = {}
        bin_count = len(modifier.errors)
        sums = self._staterror_sums[modifier.name].setdefault(
            self._channel.name, _StatErrorSums([0.0] * bin_count, [0.0] * bin_count)
        )
        for i, error in enumerate(modifier.errors):
            sums.yields[i] += self._nominal_yields[i]
            sums.variances[i] += error * error

    def _validate_error_count(self, modifier: ShapeSys | StatError) -> None:
        """Raise unless ``modifier`` has one error for each bin of the latest sample."""
        error_count, bin_count = len(modifier.errors), len(self._nominal_yields)
        if error_count != bin_count:
            raise ModelError(f"{modifier.name!r} has {error_count} errors for {bin_count} bins")

    def _check_bin_error(self, parameter_name: str, nominal: float, error: float) -> bool:
        """Return whether a factor on ``nominal``, of either sign, can represent ``error``.

        A non-zero error on a zero yield is recorded for a note.
        """
        if error and abs(nominal) <= _ZERO_YIELD_FRACTION * abs(error):
            self._parameters_without_yield.append(parameter_name)
            return False
        return error != 0


def _create_bin_factor(kind: str, constraint: Constraint, has_effect: bool) -> ParameterSpec:
    """Return the factor for one bin's statistical error, fixed at 1 unless ``has_effect``.

    It belongs to that bin alone, so its name is marked as generated even if a file gives it:
    `combine` does not share it between models.
    """
    return ParameterSpec(
        kind,
        lower=0.0,
        initial_value=1.0,
        constraint=constraint,
        is_fixed=not has_effect,
        has_generated_name=True,
    )
