"""The builder of a `Model` from a `BinnedModelSpec`, which every binned input goes through.

`yields.YieldGraph` gives the observation of the counts. This module adds the auxiliary
observations of the constraints, selects the POI's range, and completes the description.

An *auxiliary observation* is the calibration measurement that constrains a parameter, such as
0 ~ Normal(θ, 1). A parameter is *effective* if a yield depends on it.
"""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from bayesnuis import validation
from bayesnuis.errors import ModelError
from bayesnuis.graph import expression as ex
from bayesnuis.graph.expression import Expr
from bayesnuis.likelihood.components import Observation, Parameter, build_observation
from bayesnuis.likelihood.description import ModelDescription
from bayesnuis.likelihood.families.split_normal import SPLIT_NORMAL
from bayesnuis.likelihood.families.standard import NORMAL, POISSON
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.likelihood.parameter_types import GeneratedParameter, NormalizationParameter
from bayesnuis.models.histogram.spec import (
    BinnedModelSpec,
    NormalConstraint,
    ParameterSpec,
    PoissonConstraint,
    SplitNormalConstraint,
)
from bayesnuis.models.histogram.yields import YieldGraph
from bayesnuis.models.model import Model
from bayesnuis.models.scalar_models import OptionalBounds
from bayesnuis.models.similar_names import describe_similar_names

# Negative Monte Carlo weights give a signal less negative yield than this; interference, more.
_MAX_NEGATIVE_SIGNAL_FRACTION = 0.1
# The description of a model lists the counts of this many channels.
_MAX_LISTED_CHANNELS = 50
# The formula of each auxiliary observation, by its name.
_CONSTRAINT_FORMULAS = {
    "normal_constraints": "auxiliary value ~ Normal(parameter, sigma)",
    "poisson_constraints": "auxiliary count ~ Poisson(tau × parameter)",
    "asymmetric_constraints": "auxiliary value ~ SplitNormal(parameter, sigma below, sigma above)",
}


def build_model(
    spec: BinnedModelSpec, description: ModelDescription, bounds: OptionalBounds = None
) -> Model:
    """Build the model that a specification describes.

    Parameters
    ----------
    spec : BinnedModelSpec
        The channels, samples, parameters and POI.
    description : ModelDescription
        The title, code and unit of the model. Formulas, inputs and notes are appended to it.
    bounds : (float or None, float or None), optional
        The POI's range. By default a plain signal strength runs from 0 to infinity, and any
        other POI keeps its declared range.

    Returns
    -------
    Model
        The model. An unconstrained, unbounded parameter that affects no yield is fixed.

    Raises
    ------
    ModelError
        If the POI is unknown or affects no yield, a parameter is undeclared or has invalid
        settings, or a bin has events but expects none.
    """
    yield_graph = YieldGraph(spec)

    # Validate the parameters, and build the observation of the counts.
    poi = _resolve_poi(spec)
    for name, parameter in spec.parameters.items():
        if name != poi or parameter.constraint is not None:
            parameter.validate_values(name)
    main_observation = yield_graph.build_observation(poi)
    effective_names = yield_graph.find_effective_parameters()
    if undeclared_names := effective_names - spec.parameters.keys():
        raise ModelError(
            "modifiers use undeclared parameters: "
            f"{validation.format_name_list(sorted(undeclared_names))}"
        )
    if poi not in effective_names:
        raise ModelError(f"no yield depends on the POI {poi!r}, so the data say nothing of it")
    unused_parameters = _fix_unused_parameters(spec.parameters, effective_names)
    parameter_specs = {**spec.parameters, **unused_parameters}

    # Assemble the likelihood, with the POI as its first parameter.
    auxiliary_observations, estimates = _build_constraints(parameter_specs)
    poi_bounds, poi_notes = _select_poi_bounds(spec, poi, yield_graph, bounds)
    poi_parameter = Parameter(
        poi, *poi_bounds, measured=estimates.get(poi), groups=parameter_specs[poi].groups
    )
    nuisance_parameters = [
        _build_parameter(name, parameter, estimates.get(name))
        for name, parameter in parameter_specs.items()
        if name != poi
    ]
    likelihood = Likelihood(
        [poi_parameter, *nuisance_parameters], [main_observation, *auxiliary_observations]
    )

    # Extend the caller's description by the notes, constraints and summary of this model.
    notes = [*description.notes, *spec.notes, *describe_similar_names(parameter_specs)]
    if unused_parameters:
        notes.append(
            f"No yield depends on {validation.format_name_list(unused_parameters, 5)}; each is "
            "fixed at its initial value."
        )
    formulas = [_CONSTRAINT_FORMULAS[observation.name] for observation in auxiliary_observations]
    summary_rows = (*_summarize_counts(spec), *_summarize_parameters(parameter_specs, poi))
    description = dataclasses.replace(
        description,
        formulas=(*description.formulas, *formulas),
        inputs=(*description.inputs, *spec.inputs, *summary_rows),
        notes=(*notes, *poi_notes),
    )
    return Model.from_likelihood(likelihood, description)


def _resolve_poi(spec: BinnedModelSpec) -> str:
    """Return the POI's key in ``spec.parameters``. A vector of one element needs no index."""
    poi, parameters = spec.poi, spec.parameters
    if poi in parameters:
        return poi
    if f"{poi}[0]" in parameters and f"{poi}[1]" not in parameters:
        return f"{poi}[0]"
    # Unconstrained parameters are the likely candidates, so they are listed first.
    names = sorted(parameters, key=lambda name: parameters[name].constraint is not None)
    raise ModelError(
        f"the POI {poi!r} is not a parameter; known: {validation.format_name_list(names, 8)}"
    )


def _fix_unused_parameters(
    parameters: Mapping[str, ParameterSpec], effective_names: set[str]
) -> dict[str, ParameterSpec]:
    """Return fixed copies of the unconstrained, unbounded parameters that affect no yield.

    Nothing determines them, and under their flat priors the posterior would be improper.
    """
    return {
        name: dataclasses.replace(parameter, is_fixed=True)
        for name, parameter in parameters.items()
        if name not in effective_names
        and parameter.constraint is None
        and not parameter.is_fixed
        and math.isinf(parameter.upper - parameter.lower)
    }


def _select_poi_bounds(
    spec: BinnedModelSpec, poi: str, yield_graph: YieldGraph, bounds: OptionalBounds
) -> tuple[tuple[float, float], list[str]]:
    """Return the POI's range, and notes on its declared settings that are not applied."""
    parameter = spec.parameters[poi]
    declared_range = (0.0 if parameter.is_normalization else parameter.lower, parameter.upper)
    is_signal_strength = _is_signal_strength(spec, poi, yield_graph)
    default_range = (0.0, math.inf) if is_signal_strength else declared_range
    poi_bounds = validation.validate_bounds(bounds, default_range)
    notes = []
    if bounds is None and declared_range != poi_bounds:
        notes.append(
            f"The declared range of {poi}, {parameter.lower:g} to {parameter.upper:g}, is set "
            f"aside: unless bounds are given, {poi} runs from 0 to infinity."
        )
    if parameter.is_fixed:
        notes.append(f"{poi} is declared fixed, and is set free because it is the POI.")
    return poi_bounds, notes


def _is_signal_strength(spec: BinnedModelSpec, poi: str, yield_graph: YieldGraph) -> bool:
    """Return whether the rates are ``poi`` × signal + background, with no meaning below 0."""
    parameter = spec.parameters[poi]
    if parameter.constraint is not None:
        return False
    scaled_yields = yield_graph.get_scaled_yields(poi)
    if scaled_yields is None:
        return False
    # If the declared range has no lower bound of 0, the POI must be the input's own, and the yields
    # that it scales must not be an interference term.
    if parameter.lower == 0 or parameter.is_normalization:
        return True
    negative_yield = -scaled_yields[scaled_yields < 0].sum()
    is_interference = negative_yield > _MAX_NEGATIVE_SIGNAL_FRACTION * np.abs(scaled_yields).sum()
    return spec.is_default_poi and not is_interference


def _build_parameter(name: str, parameter: ParameterSpec, estimate: Expr | None) -> Parameter:
    """Convert a nuisance parameter. ``estimate`` is the graph of its measured value, if any."""
    lower, upper, start = parameter.lower, parameter.upper, parameter.initial_value
    if parameter.is_fixed:
        lower = upper = start
    if lower != upper and not lower < start < upper:
        start = math.nan  # a fit cannot start on a bound, so it must search for a start
    parameter_type: type[Parameter] = Parameter
    if parameter.is_normalization:
        parameter_type = NormalizationParameter
    elif parameter.has_generated_name:
        parameter_type = GeneratedParameter
    return parameter_type(name, lower, upper, start, estimate, groups=parameter.groups)


def _build_constraints(
    parameters: Mapping[str, ParameterSpec],
) -> tuple[list[Observation], dict[str, Expr]]:
    """Build the auxiliary observations of all constrained ``parameters``.

    Returns
    -------
    observations : list of Observation
        One vector observation for each type of constraint that occurs.
    estimates_by_name : dict of str to Expr
        The measured value of each constrained parameter. It is a graph in the auxiliary data, so
        that it varies from one simulated data set to the next.
    """
    # By observation and parameter: the observed value, then the constants of its distribution.
    rows: dict[str, dict[str, tuple[float, ...]]] = {label: {} for label in _CONSTRAINT_FORMULAS}
    for name, parameter in parameters.items():
        match parameter.constraint:
            case NormalConstraint(observed, sigma):
                rows["normal_constraints"][name] = (observed, sigma)
            case PoissonConstraint(observed, tau):
                rows["poisson_constraints"][name] = (observed, tau)
            case SplitNormalConstraint(observed, sigma_below, sigma_above):
                rows["asymmetric_constraints"][name] = (observed, sigma_below, sigma_above)

    observations = []
    estimates_by_name = {}
    for label, rows_by_name in rows.items():
        if not rows_by_name:
            continue
        names = list(rows_by_name)
        values, *constants = np.array(list(rows_by_name.values()), dtype=float).T
        theta = ex.parameters(*names)
        estimates = ex.input_block(label, len(names))
        distribution: tuple
        if label == "poisson_constraints":
            [taus] = constants
            distribution = (POISSON, theta * taus)
            estimates = estimates / taus  # a count of tau × θ measures θ
        elif label == "asymmetric_constraints":
            distribution = (SPLIT_NORMAL, theta, *constants)
        else:
            distribution = (NORMAL, theta, *constants)
        observations.append(
            build_observation(label, values, *distribution, auxiliary=True, labels=names)
        )
        for i, name in enumerate(names):
            estimates_by_name[name] = ex.take(estimates, [i])
    return observations, estimates_by_name


def _summarize_counts(spec: BinnedModelSpec) -> list[tuple[str, str]]:
    """Return the description's rows that list the observed counts of each channel."""
    rows = []
    for channel in spec.channels[:_MAX_LISTED_CHANNELS]:
        counts = [f"{count:g}" for count in channel.observed_counts]
        rows.append((f"observed in {channel.name}", validation.format_name_list(counts, 12)))
    if len(spec.channels) > _MAX_LISTED_CHANNELS:
        rows.append(("further channels", str(len(spec.channels) - _MAX_LISTED_CHANNELS)))
    return rows


def _summarize_parameters(
    parameters: Mapping[str, ParameterSpec], poi: str
) -> list[tuple[str, str]]:
    """Return the description's rows that list the nuisance parameters of each kind."""
    names_by_kind: dict[str, list[str]] = {}
    for name, parameter in parameters.items():
        if name != poi:
            kind = "fixed" if parameter.is_fixed else parameter.kind
            names_by_kind.setdefault(kind, []).append(name)
    return [
        (f"{kind} ({len(names)})", validation.format_name_list(names, 6))
        for kind, names in names_by_kind.items()
    ]
