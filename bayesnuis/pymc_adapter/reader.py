"""Reading of a PyMC model: which of its terms are data, measurements, penalties and priors.

`read_model` assigns the roles that follow from the structure of the model and from the user's
overrides. The roles that depend on a fit are revised later, by `roles.revision`.

A *role* says how a prior or a Potential enters fits and toys; the package `roles` defines each one.
An *element* is one scalar of a free variable, and is one parameter of the likelihood. A
*calibration* is an observed variable that measures nuisance parameters: an auxiliary observation.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pymc.distributions.continuous import FlatRV, HalfFlatRV, InterpolatedRV
from pymc.distributions.mixture import MixtureRV
from pytensor.tensor.random.basic import BetaRV, ExponentialRV, GammaRV, HalfNormalRV, UniformRV

from bayesnuis import validation
from bayesnuis.errors import ModelError
from bayesnuis.graph import expression as ex
from bayesnuis.graph import structure
from bayesnuis.graph.expression import Expr
from bayesnuis.likelihood.components import Observation, Parameter, find_name_indices
from bayesnuis.likelihood.densities import Power
from bayesnuis.likelihood.description import ModelDescription
from bayesnuis.likelihood.families.additional import PotentialFamily
from bayesnuis.numerics.arrays import Floats
from bayesnuis.pymc_adapter.external_operations import suppress_warnings_and_compiler
from bayesnuis.pymc_adapter.observed import read_observed_variable
from bayesnuis.pymc_adapter.potentials import has_embedded_data
from bayesnuis.pymc_adapter.roles.effect_distributions import has_constant_scale
from bayesnuis.pymc_adapter.roles.latent_effects import assign_latent_roles
from bayesnuis.pymc_adapter.roles.measurements import (
    MEASURABLE_DISTRIBUTIONS,
    PriorMeasurement,
    convert_prior_to_measurement,
)
from bayesnuis.pymc_adapter.roles.prior_terms import (
    ROLES,
    ModelSpecification,
    PriorTerm,
    build_probe_point,
)
from bayesnuis.pymc_adapter.tensor_operations import get_op_class
from bayesnuis.pymc_adapter.variables import (
    CUSTOM_DISTRIBUTIONS,
    FreeVariable,
    ModelVariables,
    get_distribution_name,
)

_MULTIMODAL_DISTRIBUTIONS = (MixtureRV, InterpolatedRV, *CUSTOM_DISTRIBUTIONS)
# The measured values of these priors may lie on a bound, so a fit starts from a typical value.
_ONE_SIDED_DISTRIBUTIONS = (HalfNormalRV, ExponentialRV, GammaRV)
# A density is probed at these two distances from a bound, relative to that of the probe point.
_PROBE_DISTANCES = np.array([1e-6, 1e-12])
# The smallest significant rise of a log-density. Between those distances x^-0.001 rises by 0.014.
_MIN_LOG_DENSITY_RISE = 0.01
# A function of the POI is searched for a maximum at these magnitudes, 10 in each decade.
_POI_SCAN_MAGNITUDES = np.geomspace(1e-60, 1e60, 1201)


def read_model(
    model: Any,
    poi: str,
    auxiliary: Sequence[str],
    roles: Mapping[str, str],
    bounds: tuple[float | None, float | None] | None,
    unit: str,
) -> ModelSpecification:
    """Read and validate a PyMC model, without fitting it.

    Parameters
    ----------
    model : pymc.Model
        The model.
    poi : str
        The name of the parameter of interest, or of one element.
    auxiliary : sequence of str
        The names of the observed variables that are calibrations.
    roles : mapping of str to str
        The user's roles for nuisance priors and Potentials, by name.
    bounds : (float or None, float or None) or None
        The range of the POI, or ``None`` for its support.
    unit : str
        The unit of the POI.

    Returns
    -------
    ModelSpecification
        The observations and prior terms, whose product is the posterior of ``model``.

    Raises
    ------
    ModelError
        If an argument is invalid, or if ``model`` uses an unsupported feature.
    """
    if not hasattr(model, "free_RVs"):
        raise ModelError(f"expected a PyMC model, got {type(model).__name__}")
    if not isinstance(roles, Mapping):
        raise ModelError(f"roles must map names to {', '.join(ROLES)}, got {roles!r}")
    with suppress_warnings_and_compiler():
        variables = ModelVariables(model)
        reader = _ModelReader(variables, poi, roles, bounds)
        reader.read_observations([auxiliary] if isinstance(auxiliary, str) else auxiliary)
        for free_variable in variables.free_variables:
            reader.read_prior(free_variable)
        for potential in model.potentials:
            reader.read_potential(potential)
        specification = reader.build_specification(unit)
        _validate_observed_values(specification.observations)
        return assign_latent_roles(specification, variables, reader.roles)


class _ModelReader:
    """Accumulates the contents of a `ModelSpecification`.

    The observations must be read first, then the priors, and then the Potentials.

    Attributes
    ----------
    parameters : dict of str to Parameter
        Every element, by name, in the model's order.
    roles : dict of str to str
        The user's validated overrides.
    observations, terms, base_terms, poi_terms : list
        The fields of `ModelSpecification` with these names.
    formulas : list of str
        A line for each variable and Potential, for the model's description.
    """

    def __init__(
        self,
        variables: ModelVariables,
        poi: str,
        roles: Mapping[str, str],
        bounds: tuple[float | None, float | None] | None,
    ) -> None:
        self.variables = variables
        self.parameters = {
            name: Parameter(
                name,
                float(free_variable.lower[index]),
                float(free_variable.upper[index]),
                float(free_variable.initial_values[index]),
            )
            for free_variable in variables.free_variables
            for index, name in enumerate(free_variable.names)
        }
        self.poi_name = _resolve_poi_name(variables, poi, list(self.parameters))
        poi_parameter = self.parameters[self.poi_name]
        lower, upper = validation.validate_bounds(
            bounds, (poi_parameter.lower, poi_parameter.upper)
        )
        self._update_parameter(self.poi_name, lower=lower, upper=upper)
        self.roles = _validate_roles(variables.model, roles, self.poi_name)
        self.observations: list[Observation] = []
        self.terms: list[PriorTerm] = []
        self.base_terms: list[Expr] = []
        self.poi_terms: list[Expr] = []
        self.formulas: list[str] = []

    def build_specification(self, unit: str) -> ModelSpecification:
        """Collect everything that has been read."""
        nuisances = [
            parameter for name, parameter in self.parameters.items() if name != self.poi_name
        ]
        description = ModelDescription(
            title=f"PyMC model {self.variables.model.name}".strip(),
            formulas=tuple(self.formulas),
            notes=tuple(self.variables.notes),
            unit=unit,
        )
        return ModelSpecification(
            parameters=(self.parameters[self.poi_name], *nuisances),
            observations=tuple(self.observations),
            terms=tuple(self.terms),
            base_terms=tuple(self.base_terms),
            poi_terms=tuple(self.poi_terms),
            description=description,
        )

    def _update_parameter(self, name: str, **fields: Any) -> None:
        """Replace ``fields`` of the parameter ``name``."""
        self.parameters[name] = dataclasses.replace(self.parameters[name], **fields)

    def _evaluate_graph(self, graph: Expr, points: Floats) -> Floats:
        """Evaluate ``graph`` on the observed data, at points in the order of `parameters`."""
        blocks = {observation.name: observation.values[None] for observation in self.observations}
        return ex.evaluate([graph], list(self.parameters), points, blocks)[0]

    # Observed variables

    def read_observations(self, auxiliary: Sequence[str]) -> None:
        """Read all non-empty observed variables, of which ``auxiliary`` names the calibrations."""
        observed_variables = self.variables.model.observed_RVs
        observed_names = [variable.name for variable in observed_variables]
        auxiliary_names = {
            validation.validate_choice(name, observed_names, "observed variable")
            for name in auxiliary
        }
        for variable in observed_variables:
            if not self.variables.data[variable].size:
                continue
            is_tagged = getattr(variable.tag, "auxiliary", False)  # set by `Model.to_pymc`
            is_auxiliary = variable.name in auxiliary_names or is_tagged
            observation = read_observed_variable(self.variables, variable, is_auxiliary)
            self.observations.append(observation)
            self.formulas.append(f"{variable.name} ~ {observation.family.name}")

    # Priors of free variables

    def read_prior(self, free_variable: FreeVariable) -> None:
        """Read the prior of a free variable as a measurement, a penalty or a prior term.

        A flat or constant uniform prior only sets bounds, and adds no term. If the POI is an
        element of the variable, its factor of the density is added to `poi_terms`.
        """
        variable = free_variable.variable
        name, distribution = variable.name, get_op_class(variable)
        distribution_name = get_distribution_name(variable)
        role = self.roles.get(name)
        if role == "likelihood":
            raise ModelError(f"{name} is a free variable; only a Potential is a likelihood term")
        if free_variable.log_jacobian is not None:
            self.base_terms.append(free_variable.log_jacobian)

        # The arguments are inspected only for a standard distribution with constant bounds.
        is_standard = free_variable.log_jacobian is None and (
            distribution in MEASURABLE_DISTRIBUTIONS or distribution is UniformRV
        )
        arguments = self.variables.translate_arguments(variable) if is_standard else []
        is_constant = is_standard and all(argument.flat.op == "constant" for argument in arguments)
        is_uniform = distribution is UniformRV or (
            distribution is BetaRV
            and all(
                argument.flat.uniform_value == 1
                for argument in self.variables.translate_arguments(variable)
            )
        )
        if distribution in (FlatRV, HalfFlatRV) or (is_constant and is_uniform):
            if role == "latent":
                raise ModelError(
                    f"{name} has a {distribution_name} prior, so it cannot have the role 'latent'"
                )
            return
        self.formulas.append(f"{name} ~ {distribution_name} (prior)")

        # Convert the prior of the nuisance elements to a measurement, if possible or requested.
        nuisance_names = tuple(
            element for element in free_variable.names if element != self.poi_name
        )
        has_poi = len(nuisance_names) < len(free_variable.names)
        is_measurable = is_constant or (
            is_standard and has_constant_scale(self.variables, variable)
        )
        measurement = None
        if nuisance_names and (role == "measurement" or (role is None and is_measurable)):
            measurement = self._convert_to_measurement(free_variable, is_required=role is not None)
        starts_at_measured_value = (
            measurement is not None and is_constant and distribution not in _ONE_SIDED_DISTRIBUTIONS
        )
        if nuisance_names and not starts_at_measured_value:
            self._set_starts_from_prior(free_variable)
        if measurement is not None:
            self._add_measurement(name, measurement, is_automatic=role is None and is_constant)
            if not has_poi:
                return

        # The rest is a density: that of the POI, and that of any unconverted nuisance elements.
        density = self.variables.build_log_density(variable)
        if has_poi:
            density = self._extract_poi_prior(free_variable, density, measurement)
        if nuisance_names and measurement is None:
            self._add_density_term(free_variable, nuisance_names, density, is_uniform=is_uniform)

    def _convert_to_measurement(
        self, free_variable: FreeVariable, *, is_required: bool
    ) -> PriorMeasurement | None:
        """Return the measurement that is equivalent to the prior of the nuisance elements."""
        element_indices = np.flatnonzero([name != self.poi_name for name in free_variable.names])
        measurement = convert_prior_to_measurement(self.variables, free_variable, element_indices)
        if measurement is None and is_required:
            variable = free_variable.variable
            raise ModelError(
                f"the {get_distribution_name(variable)} prior of {variable.name} is equivalent to "
                "no measurement; give it the role 'penalty' or 'prior', or write the measurement "
                "as an observed variable"
            )
        return measurement

    def _add_measurement(
        self, name: str, measurement: PriorMeasurement, *, is_automatic: bool
    ) -> None:
        """Add the term of ``measurement``, and the base priors that complete the original prior."""
        elements = measurement.observation.labels
        self.terms.append(
            PriorTerm(name, "measurement", elements, measurement, is_automatic=is_automatic)
        )
        if measurement.residual_term is not None:
            self.base_terms.append(measurement.residual_term)
        if np.any(measurement.exponents):
            exponents = np.broadcast_to(measurement.exponents, len(elements)).tolist()
            for element, exponent in zip(elements, exponents, strict=True):
                self._update_parameter(element, prior=Power(exponent))

    def _add_density_term(
        self,
        free_variable: FreeVariable,
        elements: tuple[str, ...],
        density: Expr,
        *,
        is_uniform: bool,
    ) -> None:
        """Add the prior of ``elements``, which is not a measurement, as a penalty or prior term."""
        variable = free_variable.variable
        role = self.roles.get(variable.name)
        is_multimodal = issubclass(get_op_class(variable), _MULTIMODAL_DISTRIBUTIONS)
        term = PriorTerm(
            variable.name,
            "penalty",
            elements,
            density=density,
            is_automatic=role is None,
            may_be_multimodal=role is not None or is_multimodal,
        )
        if role == "prior" or (role is None and is_uniform):
            term = dataclasses.replace(term, role="prior", is_automatic=False)
        elif role is None and not self.variables.find_parents(variable):
            is_logarithmic = free_variable.log_jacobian is not None
            term = self._demote_if_unbounded(term, is_logarithmic=is_logarithmic)
        self.terms.append(term)

    def _demote_if_unbounded(self, term: PriorTerm, *, is_logarithmic: bool = False) -> PriorTerm:
        """Return ``term``, with the role "prior" if its density diverges at a bound.

        As a penalty, such a density would move every fit to that bound. ``is_logarithmic`` says
        that the parameters are unconstrained coordinates, in which a bound lies at infinity.
        """
        assert term.density is not None
        parameters = list(self.parameters.values())
        used_names = structure.collect_parameter_names([term.density])
        origin = build_probe_point(parameters)
        # For each end of each range, build two points: the second is much closer to that end.
        point_pairs = []
        for index, parameter in enumerate(parameters):
            if parameter.name not in used_names:
                continue
            for sign, bound in ((-1, parameter.lower), (1, parameter.upper)):
                pair = np.tile(origin, (2, 1))
                if math.isfinite(bound):
                    pair[:, index] = bound + (origin[index] - bound) * _PROBE_DISTANCES
                elif is_logarithmic:
                    pair[:, index] -= sign * np.log(_PROBE_DISTANCES)
                else:
                    pair[:, index] += sign * abs(origin[index]) / _PROBE_DISTANCES
                point_pairs.append(pair)
        if not point_pairs:  # the density is constant
            return dataclasses.replace(term, role="prior", is_automatic=False, remark="")
        log_densities = self._evaluate_graph(term.density.sum(), np.vstack(point_pairs))
        farther, nearer = log_densities.reshape(-1, 2).T
        if not (nearer > farther + _MIN_LOG_DENSITY_RISE).any():
            return term
        return dataclasses.replace(
            term, role="prior", is_automatic=False, remark="unbounded density"
        )

    def _extract_poi_prior(
        self, free_variable: FreeVariable, density: Expr, measurement: PriorMeasurement | None
    ) -> Expr:
        """Add the POI's part of the log-``density`` to `poi_terms`, and return the remainder."""
        variable = free_variable.variable
        poi_mask = np.array([name == self.poi_name for name in free_variable.names])
        is_elementwise = (
            density.size == len(poi_mask) and getattr(variable.owner.op, "ndim_supp", 0) == 0
        )
        if is_elementwise:
            self.poi_terms.append(structure.restrict_to_elements(density, np.flatnonzero(poi_mask)))
            if len(poi_mask) == 1:
                return density
            return structure.restrict_to_elements(density, np.flatnonzero(~poi_mask))
        if measurement is not None:
            # The measurement is the marginal of the other elements; the POI keeps the conditional.
            observation = measurement.observation
            values = ex.constant(observation.values)
            marginal_terms = [
                observation.family.build_log_terms(values, *observation.arguments),
                observation.family.build_log_constant(values, *observation.arguments),
            ]
            density = density.sum() - ex.sum_all(marginal_terms)
        elif self.roles.get(variable.name) == "penalty":
            raise ModelError(
                f"the prior of {variable.name} joins the POI to other parameters, "
                "so it cannot be a penalty"
            )
        self.poi_terms.append(density)
        return ex.zeros(1)

    def _set_starts_from_prior(self, free_variable: FreeVariable) -> None:
        """Use PyMC's support point as the start of each nuisance element that has none."""
        if free_variable.log_jacobian is not None:
            return
        start_point = np.array([[parameter.start for parameter in self.parameters.values()]])
        graph = self.variables.build_support_point(free_variable.variable)
        support_point = self._evaluate_graph(graph, start_point)[0]
        for name, value in zip(free_variable.names, support_point.tolist(), strict=True):
            if name != self.poi_name and math.isnan(self.parameters[name].start):
                self._update_parameter(name, start=value)

    # Potentials

    def read_potential(self, potential: Any) -> None:
        """Read a Potential as a likelihood term, a penalty or a prior term."""
        name = potential.name
        # The tags ``base_priors`` and ``role``, and the role "poi", come from `Model.to_pymc`.
        if name not in self.roles and hasattr(potential.tag, "base_priors"):
            for element, prior in potential.tag.base_priors.items():
                self._update_parameter(element, prior=prior)
            return
        role = self.roles.get(name, getattr(potential.tag, "role", None))
        if role in ("measurement", "latent"):
            raise ModelError(
                f"the Potential {name} cannot be simulated, so it cannot have the role {role!r}; "
                "give it the role 'likelihood', 'penalty' or 'prior', or write it as a variable"
            )
        density = self.variables.translate(potential).flat
        used_names = structure.collect_parameter_names([density])
        self.formulas.append(f"Potential {name}")
        if role == "poi":
            self.poi_terms.append(density)
            return
        if not used_names:
            return
        term = PriorTerm(name, role or "penalty", density=density, may_be_multimodal=True)
        if role is None:
            term = self._select_potential_role(potential, term, used_names)
        if term.role == "likelihood":
            self.observations.append(Observation(name, np.zeros(1), PotentialFamily(), (density,)))
        elif term.role == "prior" and used_names == {self.poi_name}:
            self.poi_terms.append(density)
            term = PriorTerm(name, "prior", remark=f"part of the prior of {self.poi_name}")
        self.terms.append(term)

    def _select_potential_role(
        self, potential: Any, term: PriorTerm, used_names: set[str]
    ) -> PriorTerm:
        """Return the penalty ``term`` with the role that ``potential`` has by default.

        The first rule that applies decides:

        1. "likelihood" if it contains data, or if it is the only term with the POI.
        2. For a function of the POI alone: "likelihood" if it has an interior maximum, and
           otherwise "prior".
        3. "prior" if it diverges at a bound, and otherwise "penalty".

        ``used_names`` are the parameters on which ``potential`` depends.
        """
        assert term.density is not None
        if has_embedded_data(self.variables, potential):
            return PriorTerm(term.name, "likelihood")

        uses_only_poi = used_names == {self.poi_name}
        other_graphs = [
            argument for observation in self.observations for argument in observation.arguments
        ]
        other_graphs += [other.density for other in self.terms if other.density and other.elements]
        if uses_only_poi:
            other_graphs += [
                self.variables.translate(other).flat
                for other in self.variables.model.potentials
                if other is not potential
            ]
        if self.poi_name in used_names - structure.collect_parameter_names(other_graphs):
            return PriorTerm(term.name, "likelihood")  # it is the only term with the POI
        if uses_only_poi:
            is_measurement = self._has_interior_maximum(term.density)
            return PriorTerm(term.name, "likelihood" if is_measurement else "prior")
        # A step is a hard constraint, whose derivatives do not show its information.
        has_steps = any(
            node.op in ("less", "equal") for node in ex.sort_topologically([term.density])
        )
        return self._demote_if_unbounded(dataclasses.replace(term, is_automatic=not has_steps))

    def _has_interior_maximum(self, density: Expr) -> bool:
        """Return whether a function of the POI alone is lower at both ends of its domain."""
        poi_values = np.append(-_POI_SCAN_MAGNITUDES[::-1], _POI_SCAN_MAGNITUDES)
        points = np.zeros((len(poi_values), len(self.parameters)))
        points[:, list(self.parameters).index(self.poi_name)] = poi_values
        values = self._evaluate_graph(density.sum(), points).ravel()
        values = values[np.isfinite(values)]
        return bool(len(values) and values.max() > values[[0, -1]].max() + _MIN_LOG_DENSITY_RISE)


def _resolve_poi_name(variables: ModelVariables, poi: Any, parameter_names: list[str]) -> str:
    """Return the name of the parameter that ``poi`` selects, by indices or coordinate labels."""
    model = variables.model
    if not isinstance(poi, str):
        raise ModelError(
            f"poi is a name, one of {validation.format_name_list(parameter_names)}; got {poi!r}"
        )
    # Split "name[subscript]", unless the entire string is the name of a variable.
    variable_name, subscript = poi, ""
    if poi not in model.named_vars:
        variable_name, _, subscript = poi.partition("[")
    free_by_name = {free.variable.name: free for free in variables.free_variables}
    free_variable = free_by_name.get(variable_name)
    if free_variable is not None and free_variable.log_jacobian is not None:
        raise ModelError(
            f"the support of {variable_name} is not a fixed range, so it cannot be the POI; "
            "write the POI as a variable with constant bounds"
        )
    deterministic_names = [variable.name for variable in model.deterministics]
    if free_variable is None and variable_name in deterministic_names:
        raise ModelError(
            f"{variable_name} is a Deterministic; the POI must be a free variable, one of "
            f"{validation.format_name_list(parameter_names)}. Write the model in terms of "
            f"{variable_name}"
        )
    if subscript and poi not in parameter_names:
        poi = _convert_labels_to_indices(model, variable_name, subscript.removesuffix("]"))
    indices = find_name_indices(poi, parameter_names)
    if len(indices) > 1:
        raise ModelError(
            f"{poi} has {len(indices)} elements; choose one, such as "
            f"{parameter_names[indices[0]]!r}"
        )
    if indices:
        return parameter_names[indices[0]]
    return validation.validate_choice(poi, parameter_names, "POI")


def _convert_labels_to_indices(model: Any, variable_name: str, subscript: str) -> str:
    """Return ``variable_name[subscript]``, with each coordinate label replaced by its index."""
    entries = [entry.strip(" '\"") for entry in subscript.split(",")]
    dimensions = model.named_vars_to_dims.get(variable_name, ())
    for axis, dimension in enumerate(dimensions[: len(entries)]):
        labels = [str(label) for label in model.coords.get(dimension) or ()]
        if entries[axis] in labels and not entries[axis].isdigit():
            entries[axis] = str(labels.index(entries[axis]))
    return f"{variable_name}[{','.join(entries)}]"


def _validate_roles(model: Any, roles: Mapping[str, str], poi_name: str) -> dict[str, str]:
    """Return ``roles`` after checking its names against ``model``, and its values."""
    if poi_name in roles:
        raise ModelError(f"{poi_name} is the POI, whose prior takes no role")
    valid_names = [
        variable.name
        for variable in (*model.free_RVs, *model.potentials)
        if variable.name != poi_name
    ]
    validated_roles = {}
    for raw_name, role in roles.items():
        name = validation.validate_choice(raw_name, valid_names, "nuisance parameter or Potential")
        validated_roles[name] = validation.validate_choice(role, ROLES, "role")
    return validated_roles


def _validate_observed_values(observations: Sequence[Observation]) -> None:
    """Raise `ModelError` if the parameter-free part of a log-density is not finite."""
    for observation in observations:
        family = observation.family
        constant = family.build_log_constant(
            ex.constant(observation.values), *observation.arguments
        )
        if constant.op == "constant" and not np.isfinite(constant.detail).all():
            raise ModelError(
                f"the observed values of {observation.name} are impossible under its "
                f"{family.name} distribution, or its arguments are invalid"
            )
