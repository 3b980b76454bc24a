"""Merging of several likelihoods, in which each shared constraint is counted once.

A parameter is *shared* if several models have it under one name. Each model then brings its own
copy of the parameter's constraint, which has one of these forms:

- a *measurement*: a value of an auxiliary observation, labeled with the parameter's name;
- a *penalty* or a *prior term*: an element of `Likelihood.penalty` or `Likelihood.prior`;
- a *base prior*: `Parameter.prior`, the prior before any measurement.

The first copy is kept, and later ones are dropped. A *block* is the graph node that reads one
observation's values from the data; blocks are replaced because observations are renamed or dropped.
A *placeholder* is a parameter that is fixed and has no effect in its model.
"""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bayesnuis import validation
from bayesnuis.errors import ModelError
from bayesnuis.graph import expression as ex
from bayesnuis.graph import structure
from bayesnuis.graph.expression import Expr
from bayesnuis.likelihood.components import Observation, Parameter
from bayesnuis.likelihood.densities import Power
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.likelihood.parameter_types import (
    NormalizationParameter,
    mark_generated,
    mark_normalization,
)
from bayesnuis.models.model import Model
from bayesnuis.models.scalar_models import OptionalBounds

# Two measurements are compared at these parameter values, which are valid for a probability too.
_PROBE_VALUES = (0.3, 0.7)


def strip_element_index(name: str) -> str:
    """Return ``"theta"`` for ``"theta[2]"``, and a name without an index unchanged."""
    return name.partition("[")[0]


class CombinedLikelihoodBuilder:
    """Accumulates the parameters, observations and terms of several models.

    Call `add_model` for each model, and then `build_likelihood`.

    Parameters
    ----------
    poi_name : str
        The name of the POI in the combination.
    repeated_priors : set of str
        The shared parameters whose one prior has different roles in the models; see
        `find_repeated_priors`. Only the first model that has such a prior contributes it.
    """

    def __init__(self, poi_name: str, repeated_priors: set[str]) -> None:
        self._poi_name = poi_name
        self._repeated_priors = repeated_priors
        # The repeated priors that an earlier model has contributed.
        self._counted_priors: set[str] = set()
        self._likelihoods: list[Likelihood] = []
        self._parameters: dict[str, Parameter] = {}
        self._observations: list[Observation] = []
        self._shared_names: dict[str, None] = {}  # an ordered set
        # Terms are keyed by their digest, so that a prior on a shared parameter is counted once.
        self._penalty_terms: dict[str, Expr] = {}
        self._prior_terms: dict[str, Expr] = {}
        self._poi_prior_terms: dict[str, Expr] = {}
        # The label of the model that defined each parameter, for error messages.
        self._source_labels: dict[str, str] = {}
        # The parameters that are fixed and have no effect in every model so far.
        self._placeholder_names: set[str] = set()
        # The observation and the index in it of the value that measures each parameter.
        self._measurements: dict[str, tuple[Observation, int]] = {}

    @property
    def shared_names(self) -> list[str]:
        """The names of the nuisance parameters that several of the added models use."""
        return list(self._shared_names)

    @property
    def free_shared_names(self) -> list[str]:
        """The `shared_names` of the parameters that are not fixed."""
        return [
            name
            for name in self._shared_names
            if self._parameters[name].lower < self._parameters[name].upper
        ]

    def add_model(self, label: str, model: Model, separate_names: dict[str, str]) -> None:
        """Add the likelihood and the data of one model.

        Parameters
        ----------
        label : str
            The prefix for the names of the model's observations.
        model : Model
            The model to add.
        separate_names : dict of str to str
            The new name of each nuisance parameter that must not be shared.

        Raises
        ------
        ModelError
            If the model disagrees with an earlier one on a shared parameter.
        """
        if self._poi_name in model.layout.nuisance_names and self._poi_name not in separate_names:
            raise ModelError(
                f"{self._poi_name} is the POI, and a nuisance parameter of {label}; "
                f"give separate=[{self._poi_name!r}]"
            )
        renames = dict(separate_names)
        if model.poi != self._poi_name:
            renames[model.poi] = self._poi_name
        renamer = _GraphRenamer(renames)
        likelihood = model.likelihood
        self._likelihoods.append(likelihood)

        blocks = self._add_observations(label, model, renamer)

        # Add the parameters. `measured` is the graph of a parameter's measured value; an empty
        # graph stands in where there is none.
        estimates = renamer.rename_graphs(
            [parameter.measured or ex.zeros(0) for parameter in likelihood.parameters], blocks
        )
        placeholder_names = _find_placeholders(likelihood)
        for parameter, estimate in zip(likelihood.parameters, estimates, strict=True):
            renamed = dataclasses.replace(
                parameter,
                name=renamer.get_new_name(parameter.name),
                measured=estimate if parameter.measured else None,
            )
            if parameter.name in separate_names:
                renamed = mark_generated(renamed)
            self._add_parameter(renamed, label, parameter.name in placeholder_names)

        # Add the penalties and priors, and record the repeated priors that are now counted.
        for graph, terms in (
            (likelihood.penalty, self._penalty_terms),
            (likelihood.prior, self._prior_terms),
            (likelihood.poi_prior, self._poi_prior_terms),
        ):
            if graph is not None:
                (renamed_graph,) = renamer.rename_graphs([graph], blocks)
                self._add_terms(renamed_graph, terms)
        constrained_names = structure.collect_parameter_names(
            [likelihood.penalty, likelihood.prior]
        )
        self._counted_priors |= self._repeated_priors & {*constrained_names, *self._measurements}

    def build_likelihood(self, bounds: OptionalBounds) -> Likelihood:
        """Build the product of the added likelihoods.

        Parameters
        ----------
        bounds : (float or None, float or None) or None
            The range of the POI, or ``None`` for the intersection of its ranges in the models.

        Returns
        -------
        Likelihood

        Raises
        ------
        ModelError
            If ``bounds`` is invalid, or if the models declare different priors for the POI.
        """
        parameters = dict(self._parameters)
        poi = parameters[self._poi_name]
        lower, upper = validation.validate_bounds(bounds, (poi.lower, poi.upper))
        parameters[self._poi_name] = dataclasses.replace(poi, lower=lower, upper=upper)

        poi_priors = [term for term in self._poi_prior_terms.values() if term.op != "constant"]
        if len(poi_priors) > 1:
            raise ModelError(f"the models declare different priors for {self._poi_name}; keep one")
        fit_errors = [
            part.missing_role_message for part in self._likelihoods if part.missing_role_message
        ]
        return Likelihood(
            _pool_sideband_priors(list(parameters.values())),
            self._observations,
            penalty=ex.concat(self._penalty_terms.values()),
            prior=ex.concat(self._prior_terms.values()),
            poi_prior=poi_priors[0] if poi_priors else None,
            missing_role_message=fit_errors[0] if fit_errors else "",
            may_be_multimodal=any(part.may_be_multimodal for part in self._likelihoods),
        )

    def _add_observations(
        self, label: str, model: Model, renamer: _GraphRenamer
    ) -> dict[str, Expr]:
        """Add the observations of ``model``, and return the graph that replaces each data block."""
        likelihood = model.likelihood
        parameter_names = {renamer.get_new_name(name) for name in model.parameters}
        column_labels = likelihood.column_labels
        first_new_index = len(self._observations)
        blocks = {}
        for observation in likelihood.observations:
            columns = likelihood.column_slices[observation.name]
            # The label of a measurement stays the name of its parameter, without a prefix.
            element_labels = tuple(
                name if observation.auxiliary and name in parameter_names else f"{label}.{name}"
                for name in map(renamer.get_new_name, column_labels[columns])
            )
            renamed = dataclasses.replace(
                observation,
                name=f"{label}.{observation.name}",
                values=model.data[columns],
                arguments=tuple(renamer.rename_graphs(observation.arguments, {})),
                labels=element_labels,
            )
            blocks[observation.name] = self._add_observation(renamed, label)

        # Arguments may read other observations, so this needs all replacement blocks.
        for index in range(first_new_index, len(self._observations)):
            observation = self._observations[index]
            arguments = tuple(ex.substitute(observation.arguments, blocks=blocks))
            self._observations[index] = dataclasses.replace(observation, arguments=arguments)
            for element_index, name in enumerate(observation.labels):
                if name in parameter_names:
                    self._measurements[name] = (observation, element_index)
        return blocks

    def _add_observation(self, observation: Observation, label: str) -> Expr:
        """Add the values of ``observation`` that no earlier model has contributed.

        Returns a graph for all of its values, in their original order. In it a repeated
        measurement reads the earlier observation, and an already counted prior is a constant.
        """
        # Find the values to remove. A repeated measurement must equal the earlier one.
        omitted_indices = []
        earlier_measurements = {}
        if observation.auxiliary:
            for index, name in enumerate(observation.labels):
                if name in self._counted_priors:
                    omitted_indices.append(index)
                elif name in self._measurements:
                    earlier_measurements[index] = self._measurements[name]
        for index, earlier in earlier_measurements.items():
            if _compute_signature(observation, index) != _compute_signature(*earlier):
                raise self._build_conflict_error(observation.labels[index], label, "measurements")

        # Collect the graphs in the order omitted, repeated, kept. The final `argsort` is the
        # inverse of that permutation.
        graphs = [ex.as_expression(observation.values[[index]]) for index in omitted_indices]
        graphs += [
            ex.take(earlier_observation.symbol, [earlier_index])
            for earlier_observation, earlier_index in earlier_measurements.values()
        ]
        removed_indices = [*omitted_indices, *earlier_measurements]
        kept_indices = np.setdiff1d(np.arange(len(observation.values)), removed_indices)
        if len(kept_indices):
            if removed_indices:
                observation = dataclasses.replace(
                    observation,
                    values=observation.values[kept_indices],
                    arguments=tuple(
                        structure.restrict_to_elements(argument, kept_indices)
                        for argument in observation.arguments
                    ),
                    labels=tuple(observation.labels[index] for index in kept_indices),
                )
            self._observations.append(observation)
            graphs.append(observation.symbol)
        return ex.take(ex.concat(graphs), np.argsort([*removed_indices, *kept_indices]))

    def _add_terms(self, graph: Expr, terms: dict[str, Expr]) -> None:
        """Add to ``terms`` the elements of ``graph`` that no earlier model has contributed."""
        # Equal terms within one model are all kept, so the key includes the occurrence number.
        occurrence_counts: Counter[str] = Counter()
        for index in range(graph.size):
            term = structure.restrict_to_elements(graph, np.array([index]))
            if self._counted_priors & structure.collect_parameter_names([term]):
                continue
            term_digest = structure.compute_graph_digest([term])
            occurrence_counts[term_digest] += 1
            terms.setdefault(f"{term_digest} {occurrence_counts[term_digest]}", term)

    def _add_parameter(self, parameter: Parameter, label: str, is_placeholder: bool) -> None:
        """Add ``parameter``, or merge it with the earlier parameter of the same name."""
        name = parameter.name
        # A model in which a parameter has no effect must not fix it for the other models.
        if name not in self._parameters or name in self._placeholder_names:
            self._parameters[name] = parameter
            self._source_labels[name] = label
            if is_placeholder:
                self._placeholder_names.add(name)
            else:
                self._placeholder_names.discard(name)
        elif not is_placeholder:
            self._parameters[name] = self._merge_parameters(
                self._parameters[name], parameter, label
            )
            if name != self._poi_name:
                self._shared_names[name] = None

    def _merge_parameters(self, earlier: Parameter, new: Parameter, label: str) -> Parameter:
        """Intersect the bounds and merge the tags. A measured definition takes precedence."""
        if new.name in self._counted_priors:
            new = dataclasses.replace(new, prior=earlier.prior, measured=earlier.measured)
        if isinstance(earlier, NormalizationParameter) or isinstance(new, NormalizationParameter):
            earlier = mark_normalization(earlier)
            new = mark_normalization(new)
        lower = max(earlier.lower, new.lower)
        upper = min(earlier.upper, new.upper)
        if lower > upper:
            raise self._build_conflict_error(new.name, label, "ranges or fixed values")

        is_earlier_measured = earlier.measured is not None
        is_new_measured = new.measured is not None
        has_same_prior = earlier.prior == new.prior or (
            _has_pooled_prior(earlier) and _has_pooled_prior(new)
        )
        if not has_same_prior and is_earlier_measured == is_new_measured:
            raise self._build_conflict_error(new.name, label, "base priors")
        return dataclasses.replace(
            new if is_new_measured and not is_earlier_measured else earlier,
            lower=lower,
            upper=upper,
            category=earlier.category or new.category,
            groups=tuple(dict.fromkeys(earlier.groups + new.groups)),
        )

    def _build_conflict_error(self, name: str, label: str, attribute: str) -> ModelError:
        """Return the error for a model ``label`` that redefines the parameter ``name``."""
        message = f"{self._source_labels[name]} and {label} have different {attribute} for {name!r}"
        if name != self._poi_name:
            message += (
                "; if these are two quantities, rename one of them or give "
                f"separate=[{strip_element_index(name)!r}]"
            )
        return ModelError(message)


class _GraphRenamer:
    """Applies a mapping from old to new parameter names to names and to graphs."""

    def __init__(self, renames: dict[str, str]) -> None:
        self._renames = renames
        self._new_parameters = ex.parameters(*renames.values())

    def get_new_name(self, name: str) -> str:
        """Return the new name for ``name``, or ``name`` if it is not renamed."""
        return self._renames.get(name, name)

    def rename_graphs(self, graphs: Sequence[Expr], blocks: Mapping[str, Expr]) -> list[Expr]:
        """Return ``graphs`` with renamed parameters, and with the data ``blocks`` replaced."""
        return ex.substitute(graphs, list(self._renames), self._new_parameters, blocks)


def _compute_signature(observation: Observation, index: int) -> tuple[Any, ...]:
    """Return a key that is equal for measurements with the same value and distribution.

    The key has the family, the parameter names, the observed value at ``index``, and the
    arguments of the distribution evaluated at `_PROBE_VALUES`.
    """
    arguments = [
        structure.restrict_to_elements(argument, np.array([index]))
        for argument in observation.arguments
    ]
    names = sorted(structure.collect_parameter_names(arguments))
    probe_points = np.outer(_PROBE_VALUES, np.ones(len(names)))
    argument_values = np.concatenate(ex.evaluate(arguments, names, probe_points, {})).ravel()
    # Ten significant digits ignore differences that are only rounding errors.
    formatted = [f"{value:.10g}" for value in (observation.values[index], *argument_values)]
    return (observation.family.name, *names, *formatted)


def _find_placeholders(likelihood: Likelihood) -> set[str]:
    """Return the fixed nuisance parameters on which no term of ``likelihood`` depends."""
    fixed_names = [likelihood.names[index] for index in np.flatnonzero(likelihood.fixed_mask)]
    if not fixed_names:
        return set()
    # Bit i of a term's dependence mask is set if the term depends on fixed_names[i].
    terms = ex.concat([*likelihood.observation_terms, likelihood.penalty, likelihood.prior])
    used_bitmask = np.bitwise_or.reduce(structure.compute_dependence_masks(terms, fixed_names))
    unused_names = {name for bit, name in enumerate(fixed_names) if not (used_bitmask >> bit) & 1}
    return unused_names - {likelihood.layout.poi_name}


def _has_pooled_prior(parameter: Parameter) -> bool:
    """Return whether ``parameter`` is a sideband background with the default base prior."""
    return isinstance(parameter.prior, Power) and parameter.prior.pooled


def _pool_sideband_priors(parameters: list[Parameter]) -> list[Parameter]:
    """Make the default priors of all sideband backgrounds flat in their sum, as in `counting`.

    For K such backgrounds in the combination, each gets the prior θ^(1/K − 1).
    """
    pooled_count = sum(map(_has_pooled_prior, parameters))
    updated_parameters = []
    for parameter in parameters:
        if isinstance(parameter.prior, Power) and parameter.prior.pooled:
            prior = dataclasses.replace(parameter.prior, exponent=1 / pooled_count - 1)
            parameter = dataclasses.replace(parameter, prior=prior)
        updated_parameters.append(parameter)
    return updated_parameters
