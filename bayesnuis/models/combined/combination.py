"""The combination of independent experiments with one POI and common nuisance parameters.

`combine` labels the models, decides which nuisance parameters are shared and renames the others,
and then passes the models to `CombinedLikelihoodBuilder`.

The *parts* are the models to combine, by label. A parameter's name is *generated* if the analyst
did not choose it (see `GeneratedParameter`), so that equal names do not imply one quantity. The
*elements* of a vector parameter ``theta`` are the scalars ``theta[0]``, ``theta[1]`` and so on.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

from bayesnuis import validation
from bayesnuis.errors import ModelError
from bayesnuis.likelihood.components import find_name_indices
from bayesnuis.likelihood.description import ModelDescription
from bayesnuis.likelihood.parameter_types import GeneratedParameter
from bayesnuis.models.combined.builder import CombinedLikelihoodBuilder, strip_element_index
from bayesnuis.models.combined.shared_priors import find_repeated_priors
from bayesnuis.models.model import Model, require_model
from bayesnuis.models.scalar_models import OptionalBounds, format_model_options
from bayesnuis.models.similar_names import describe_similar_names
from bayesnuis.numerics.arrays import Floats

# For each model label, the new name of each nuisance parameter that is kept separate.
_Renames = dict[str, dict[str, str]]

_MAX_NAMES_IN_NOTE = 8


def combine(
    *models: Model | Sequence[Model] | Mapping[str, Model],
    separate: str | Iterable[str] = (),
    shared: str | Iterable[str] = (),
    bounds: OptionalBounds = None,
) -> Model:
    """Multiply the likelihoods of independent experiments that measure one POI.

    Nuisance parameters to which several analyses gave the same name are one parameter, whose
    measurement is counted once. Parameters with generated names, such as ``background`` or
    ``staterror_SR[0]``, are separate. Separate parameters whose names coincide are renamed to
    ``label.name``, and so is every observation.

    Parameters
    ----------
    *models : Model, sequence of Model, or mapping of str to Model
        The models, one list of them, or ``{label: model}``. The default labels are ``model0``,
        ``model1`` and so on.
    separate : str or iterable of str, default ()
        Nuisance parameters to keep separate although they have the same name.
    shared : str or iterable of str, default ()
        Nuisance parameters to share although their names are generated.
    bounds : (float or None, float or None), optional
        The range of the POI. The default is the intersection of its ranges in the models.

    Returns
    -------
    Model
        The combination. Its POI has the name of the first model's POI.

    Raises
    ------
    ModelError
        If a name is unknown, or if the models disagree on a shared parameter or on the POI.
    """
    parts = _label_models(models)
    # Validate the options, and expand each vector name in them to its elements.
    separate = validation.validate_names(separate, "separate")
    shared = validation.validate_names(shared, "shared")
    effect_names = _validate_random_effects(parts, separate)
    separate_elements = _expand_names(
        [name for name in separate if name not in effect_names], parts
    )
    shared_elements = _expand_names(shared, parts)
    if conflicting_names := sorted(separate_elements & shared_elements):
        raise ModelError(f"{conflicting_names[0]} is in both separate and shared")
    unit = _find_common_unit(parts)

    # Rename the separate parameters. Those that still have equal names are merged.
    poi_name = next(iter(parts.values())).poi
    renames = _assign_separate_names(parts, poi_name, separate_elements, shared_elements)
    _validate_vector_lengths(parts, renames)
    builder = _merge_models(parts, poi_name, renames)
    for name in shared:
        if not find_name_indices(name, builder.shared_names):
            raise ModelError(f"{name!r} is in shared, but only one model has it")
    likelihood = builder.build_likelihood(bounds)

    description = _build_description(
        parts,
        builder.free_shared_names,
        _format_combine_options(separate, shared, bounds),
        unit,
    )
    naming_notes = _build_naming_notes(likelihood.names, renames, separate_elements)
    notes = tuple(dict.fromkeys([*description.notes, *naming_notes]))
    combined = Model.from_likelihood(likelihood, dataclasses.replace(description, notes=notes))
    # If the roles of a part's priors depend on its data, new data need a new combination; see
    # `Model.reselect_roles`.
    if any(model.rebuild for model in parts.values()):
        combined.rebuild = partial(_rebuild_combination, parts, separate, shared, bounds)
    return combined


def _label_models(arguments: tuple[Any, ...]) -> dict[str, Model]:
    """Convert the positional arguments of `combine` to a dictionary of models by label."""
    if len(arguments) == 1 and isinstance(arguments[0], Mapping):
        parts = {str(label): model for label, model in arguments[0].items()}
    else:
        is_single_list = len(arguments) == 1 and isinstance(arguments[0], Iterable)
        models = arguments[0] if is_single_list else arguments
        parts = {f"model{index}": model for index, model in enumerate(models)}
    if not parts:
        raise ModelError("combine needs at least one model")
    return {label: require_model(model) for label, model in parts.items()}


def _validate_random_effects(parts: dict[str, Model], separate: list[str]) -> set[str]:
    """Raise `ModelError` if an integrated random effect would be shared, which is impossible.

    Returns the names of the integrated effects that are not a parameter of any model.
    """
    effect_names = {
        label: {strip_element_index(name) for name in model.latent.names}
        for label, model in parts.items()
        if model.latent
    }
    parameter_names = {
        label: {strip_element_index(name) for name in model.parameters}
        for label, model in parts.items()
    }
    for label, names in effect_names.items():
        for other_label in parts:
            other_names = effect_names.get(other_label, set()) | parameter_names[other_label]
            common_names = sorted((names & other_names) - set(separate))
            if other_label != label and common_names:
                raise ModelError(
                    f"{label} and {other_label} both have {common_names[0]!r}, a random effect "
                    f"that {label} integrates out; give separate={common_names!r} if they are "
                    "independent, or else write both experiments as one PyMC model"
                )
    return set(chain(*effect_names.values())) - set(chain(*parameter_names.values()))


def _expand_names(names: list[str], parts: dict[str, Model]) -> set[str]:
    """Return the nuisance parameters that ``names`` match, with each vector expanded."""
    nuisance_names = list(
        dict.fromkeys(name for model in parts.values() for name in model.layout.nuisance_names)
    )
    elements: set[str] = set()
    for name in names:
        indices = find_name_indices(name, nuisance_names)
        if not indices:
            raise ModelError(
                f"unknown parameter {name!r}; known: {validation.format_name_list(nuisance_names)}"
            )
        elements.update(nuisance_names[index] for index in indices)
    return elements


def _find_common_unit(parts: dict[str, Model]) -> str:
    """Return the unit of the POIs, or an empty string if no model declares one."""
    units = sorted({model.unit for model in parts.values() if model.unit})
    if len(units) > 1:
        raise ModelError(f"the POIs have different units: {validation.format_name_list(units)}")
    return units[0] if units else ""


def _assign_separate_names(
    parts: dict[str, Model], poi_name: str, separate_elements: set[str], shared_elements: set[str]
) -> _Renames:
    """Prefix the model label to the requested names, and to generated names that collide."""
    renames = {
        label: {
            name: f"{label}.{name}"
            for name in model.layout.nuisance_names
            if name in separate_elements
        }
        for label, model in parts.items()
    }
    # A new name can collide with one that a nested combination generated, so repeat until stable.
    while True:
        model_counts = Counter([poi_name])  # the number of models that use each vector name
        for label, model in parts.items():
            names = [renames[label].get(name, name) for name in model.layout.nuisance_names]
            model_counts.update({strip_element_index(name) for name in names})
        collisions = [
            (label, parameter.name)
            for label, model in parts.items()
            for parameter in model.likelihood.parameters[model.layout.nuisance_indices]
            if isinstance(parameter, GeneratedParameter)
            and parameter.name not in shared_elements
            and parameter.name not in renames[label]
            and model_counts[strip_element_index(parameter.name)] > 1
        ]
        if not collisions:
            return renames
        for label, name in collisions:
            renames[label][name] = f"{label}.{name}"


def _validate_vector_lengths(parts: dict[str, Model], renames: _Renames) -> None:
    """Raise `ModelError` if a shared vector, such as a shapefactor, has two different lengths."""
    first_lengths: dict[str, tuple[str, int]] = {}
    for label, model in parts.items():
        lengths = Counter(
            strip_element_index(name)
            for name in model.parameters
            if "[" in name and name not in renames[label]
        )
        for vector_name, length in lengths.items():
            first_label, first_length = first_lengths.setdefault(vector_name, (label, length))
            if length != first_length:
                raise ModelError(
                    f"{vector_name!r} has {first_length} elements in {first_label} and {length} "
                    f"in {label}; rename one of them or give separate=[{vector_name!r}]"
                )


def _merge_models(
    parts: dict[str, Model], poi_name: str, renames: _Renames
) -> CombinedLikelihoodBuilder:
    """Return a builder to which all ``parts`` have been added."""
    model_counts = Counter(
        name
        for label, model in parts.items()
        for name in model.nuisances
        if name not in renames[label]
    )
    shared_names = [name for name, count in model_counts.items() if count > 1]
    builder = CombinedLikelihoodBuilder(poi_name, find_repeated_priors(parts, shared_names))
    for label, model in parts.items():
        builder.add_model(label, model, renames[label])
    return builder


def _rebuild_combination(
    parts: dict[str, Model],
    separate: list[str],
    shared: list[str],
    bounds: OptionalBounds,
    main_data: Mapping[str, Floats] | None,
) -> Model:
    """Combine ``parts`` again, with the roles of their priors selected for ``main_data``."""
    rebuilt_parts = {}
    for label, model in parts.items():
        part_data = None
        if main_data is not None:
            part_data = {
                name: main_data[f"{label}.{name}"]
                for name in model.likelihood.column_slices
                if f"{label}.{name}" in main_data
            }
        rebuilt_parts[label] = model.reselect_roles(part_data)
    return combine(rebuilt_parts, separate=separate, shared=shared, bounds=bounds)


def _format_combine_options(separate: list[str], shared: list[str], bounds: OptionalBounds) -> str:
    """Format the non-default keyword arguments of `combine`, each with a leading comma."""
    code = ""
    if separate:
        code += f", separate={separate!r}"
    if shared:
        code += f", shared={shared!r}"
    return code + format_model_options(bounds, "")


def _build_description(
    parts: dict[str, Model], shared_names: list[str], options_code: str, unit: str
) -> ModelDescription:
    """Merge the descriptions of ``parts``. The result has code only if every part has."""
    inputs = [("shared parameters", validation.format_name_list(shared_names) or "none")]
    formulas: list[str] = []
    notes: list[str] = []
    code_entries = []
    for label, model in parts.items():
        description = model.description
        inputs.append((label, description.title))
        inputs += [(f"{label}.{name}", text) for name, text in description.inputs]
        formulas += description.formulas
        notes += description.notes
        if description.code:
            code_entries.append(f"{label!r}: {description.code}")
    if shared_names:
        listed_names = validation.format_name_list(shared_names, _MAX_NAMES_IN_NOTE)
        notes.append(f"The combined models share {listed_names}.")
    code = None
    if len(code_entries) == len(parts):
        code = f"combine({{{', '.join(code_entries)}}}{options_code})"
    return ModelDescription(
        title=f"combination of {len(parts)} models",
        formulas=tuple(dict.fromkeys(formulas)),
        inputs=tuple(inputs),
        code=code,
        notes=tuple(notes),
        unit=unit,
    )


def _build_naming_notes(
    parameter_names: Sequence[str], renames: _Renames, separate_elements: set[str]
) -> list[str]:
    """Return notes on the parameters that are separate although their names suggest otherwise."""
    notes = []
    generated_names = dict.fromkeys(
        strip_element_index(name)
        for model_renames in renames.values()
        for name in model_renames
        if name not in separate_elements
    )
    if generated_names:
        listed_names = validation.format_name_list(generated_names, _MAX_NAMES_IN_NOTE)
        notes.append(
            f"Each model keeps its own {listed_names}, because generated names are not shared."
        )
    return [*notes, *describe_similar_names(parameter_names)]
