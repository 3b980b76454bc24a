"""A PyMC model as observations and prior terms with roles, and the likelihood that they define.

A `ModelSpecification` is immutable. Each step that assigns roles returns a new one, and
`ModelSpecification.build_likelihood` converts any of them to a likelihood.

The docstring of the package `roles` defines each role. The *joint fit* is the maximum of the
likelihood with all of its measurements and penalties. A *probe point* is a generic point inside the
bounds, at which graphs are evaluated to test their properties.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bayesnuis import validation
from bayesnuis.errors import ModelError
from bayesnuis.graph import expression as ex
from bayesnuis.graph import structure
from bayesnuis.graph.derivatives import build_tangents
from bayesnuis.graph.expression import Expr
from bayesnuis.likelihood.components import Observation, Parameter
from bayesnuis.likelihood.description import ModelDescription
from bayesnuis.likelihood.families.additional import OpaqueFamily
from bayesnuis.likelihood.families.standard import (
    BinomialFamily,
    MultivariateNormalFamily,
    NormalFamily,
    PoissonFamily,
)
from bayesnuis.likelihood.latent.variables import LatentVariables
from bayesnuis.likelihood.layout import ParameterLayout
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.numerics.arrays import Floats
from bayesnuis.pymc_adapter.roles.measurements import PriorMeasurement, build_estimates

# For each role, the start of the note that lists the terms with that role.
_ROLE_NOTES = {
    "measurement": "Priors read as measurements in fits and toys",
    "penalty": "Penalties, which enter fits and stay fixed in toys",
    "prior": "Priors that enter no fit",
    "latent": "Latent random effects, which are integrated out and redrawn in toys",
    "likelihood": "Potentials read as likelihood terms",
}
ROLES = tuple(_ROLE_NOTES)
# Above this number of data values, a description lists only the size of each observation.
_MAX_LISTED_VALUES = 50
# The graph operations that are monotone in each of their arguments.
_MONOTONE_OPERATIONS = frozenset(
    {"constant", "parameters", "take", "concat", "linear", "add", "subtract"}
    | {"exp", "log", "sqrt", "log1p", "expm1", "sigmoid", "softplus"}
)
# A probe point lies at random fractions of the ranges, away from the bounds and from symmetries.
_PROBE_FRACTION_RANGE = (0.3, 0.7)


@dataclass(frozen=True, eq=False)
class PriorTerm:
    """The prior of a free variable, or a Potential, and its role.

    Attributes
    ----------
    name : str
        The name of the variable or Potential. It is empty for the remainder of a term that enters
        fits with a weight below 1.
    role : str
        One of `ROLES`.
    elements : tuple of str
        The parameters whose prior this is. It is empty for a Potential.
    measurement : PriorMeasurement or None
        The equivalent measurement, if ``role`` is ``"measurement"``.
    density : Expr or None
        The log-density, if ``role`` is ``"penalty"`` or ``"prior"``.
    is_automatic : bool
        Whether the role changes to ``"prior"`` if the term is negligible at the joint fit.
    may_be_multimodal : bool
        Whether the density may have several maxima.
    remark : str
        The reason for the role, or its variant, for notes.
    """

    name: str
    role: str
    elements: tuple[str, ...] = ()
    measurement: PriorMeasurement | None = None
    density: Expr | None = None
    is_automatic: bool = False
    may_be_multimodal: bool = False
    remark: str = ""

    @property
    def label(self) -> str:
        """The name for notes, followed by the type of measurement or by the remark."""
        remark = self.measurement.label if self.measurement else self.remark
        return f"{self.name} ({remark})" if remark else self.name


@dataclass(frozen=True, eq=False)
class ModelSpecification:
    """Everything that is read from a PyMC model, with no reference to that model.

    Attributes
    ----------
    parameters : tuple of Parameter
        The parameters, in the order of `layout`.
    observations : tuple of Observation
        The observed variables, and the Potentials that are likelihood terms.
    terms : tuple of PriorTerm
        The nuisance priors and the Potentials.
    base_terms : tuple of Expr
        Terms that enter only the posterior whatever the roles are, such as Jacobians.
    poi_terms : tuple of Expr
        The terms of the log-prior that the model declares for the POI.
    description : ModelDescription
        The description, without the inputs and roles that `build_description` adds.
    fit_error_message : str
        Why no fit is possible, or an empty string if one is.
    latent : LatentVariables or None
        The random effects that are integrated out of ``observations``.
    unintegrated : ModelSpecification or None
        The specification to use instead if the integrals over ``latent`` are inaccurate.
    """

    parameters: tuple[Parameter, ...]
    observations: tuple[Observation, ...]
    terms: tuple[PriorTerm, ...]
    base_terms: tuple[Expr, ...]
    poi_terms: tuple[Expr, ...]
    description: ModelDescription
    fit_error_message: str = ""
    latent: LatentVariables | None = None
    unintegrated: ModelSpecification | None = None

    @property
    def layout(self) -> ParameterLayout:
        """The indices of the POI and of the nuisance parameters in `parameters`."""
        return ParameterLayout(tuple(parameter.name for parameter in self.parameters))

    @property
    def has_automatic_terms(self) -> bool:
        """Whether the role of any term depends on the joint fit."""
        return any(term.is_automatic for term in self.terms)

    def with_data(self, data: Mapping[str, Floats]) -> ModelSpecification:
        """Return a copy with other values for the observations that ``data`` names."""
        observations = tuple(
            dataclasses.replace(observation, values=data.get(observation.name, observation.values))
            for observation in self.observations
        )
        return dataclasses.replace(self, observations=observations)

    def _collect_densities(self, role: str) -> list[Expr]:
        """Return the log-densities of the terms with this ``role``."""
        return [term.density for term in self.terms if term.role == role and term.density]

    def build_likelihood(self) -> Likelihood:
        """Build the likelihood whose product with its priors is the model's posterior.

        Returns
        -------
        Likelihood
            Its observations are `observations`, followed by those of the measurements.

        Raises
        ------
        ModelError
            If no observation and no term depends on the POI.
        """
        layout = self.layout
        prior_observations = [
            term.measurement.observation for term in self.terms if term.measurement
        ]
        parameters, observations = _assign_measured_values(
            self.parameters, layout.nuisance_names, self.observations, prior_observations
        )
        penalty = ex.concat(self._collect_densities("penalty"))
        prior = ex.concat([*self.base_terms, *self._collect_densities("prior")])
        if layout.poi_name not in structure.collect_parameter_names(
            collect_arguments(observations)
        ):
            if layout.poi_name not in structure.collect_parameter_names([penalty, prior]):
                raise ModelError(
                    f"no observed variable or Potential depends on the POI {layout.poi_name}"
                )
            # This family makes toys and the Fisher information raise an error. Without it they
            # would wrongly show that the model has no information on the POI.
            family = OpaqueFamily("Potential's or hierarchical prior's")
            observations.append(Observation("potential", np.zeros(1), family, (ex.zeros(1),)))
        has_multimodal_penalty = any(
            term.may_be_multimodal and term.role == "penalty" for term in self.terms
        )
        return Likelihood(
            parameters,
            observations,
            penalty=penalty,
            prior=prior,
            poi_prior=ex.sum_all(self.poi_terms) if self.poi_terms else None,
            missing_role_message=self.fit_error_message,
            may_be_multimodal=has_multimodal_penalty
            or not _has_unimodal_structure(observations, parameters, layout),
        )

    def build_description(self, likelihood: Likelihood) -> ModelDescription:
        """Complete `description` with the inputs, the roles and a note for each role.

        Parameters
        ----------
        likelihood : Likelihood
            The result of `build_likelihood`.

        Returns
        -------
        ModelDescription
        """
        named_terms = [term for term in self.terms if term.name]
        role_notes = []
        for role, note_start in _ROLE_NOTES.items():
            labels = [term.label for term in named_terms if term.role == role]
            if labels:
                role_notes.append(f"{note_start}: {validation.format_name_list(labels)}.")
        rows = zip(likelihood.column_labels, likelihood.observed.tolist(), strict=True)
        inputs = tuple((label, f"{value:.15g}") for label, value in rows)
        if len(inputs) > _MAX_LISTED_VALUES:
            inputs = tuple(
                (observation.name, f"{len(observation.values)} values")
                for observation in likelihood.observations
            )
        return dataclasses.replace(
            self.description,
            inputs=inputs,
            notes=(*role_notes, *self.description.notes),
            roles=tuple((term.name, term.role) for term in named_terms),
        )


def collect_arguments(observations: Sequence[Observation]) -> list[Expr]:
    """Return the argument graphs of all ``observations``, in order."""
    return [argument for observation in observations for argument in observation.arguments]


def build_probe_point(parameters: Sequence[Parameter]) -> Floats:
    """Build a reproducible point inside the bounds at which no parameter is exactly 0.

    Parameters
    ----------
    parameters : sequence of Parameter
        The parameters. A start value is used if it is inside the bounds and is not 0.

    Returns
    -------
    ndarray, shape (parameter_count,)
    """
    lower, upper, start = np.array(
        [(parameter.lower, parameter.upper, parameter.start) for parameter in parameters]
    ).T
    fractions = np.random.default_rng(0).uniform(*_PROBE_FRACTION_RANGE, len(start))
    with np.errstate(invalid="ignore"):
        # Without two finite bounds, step by the fraction from the lower bound, or else below
        # min(upper, 1).
        unbounded_values = np.where(
            np.isfinite(lower), lower + fractions, np.minimum(upper, 1) - fractions
        )
        random_values = np.where(
            np.isfinite(upper - lower), lower + fractions * (upper - lower), unbounded_values
        )
    return np.where((lower < start) & (start < upper) & (start != 0), start, random_values)


def _assign_measured_values(
    parameters: Sequence[Parameter],
    nuisance_names: Sequence[str],
    observations: Sequence[Observation],
    prior_observations: Sequence[Observation],
) -> tuple[list[Parameter], list[Observation]]:
    """Link the nuisance parameters to the auxiliary values that measure them.

    ``prior_observations`` are the measurements that were converted from priors.

    Returns the parameters, with starts from their estimates and with a measured value if exactly
    one auxiliary value measures them, and all observations. An observation whose values each
    measure a different parameter is labeled with the names of those parameters.
    """
    all_observations = [*observations, *prior_observations]
    # Collect (parameter name, graph of its estimate) from every auxiliary value.
    estimates: list[tuple[str, Expr]] = []
    for index, observation in enumerate(all_observations):
        new_estimates = (
            build_estimates(observation, nuisance_names) if observation.auxiliary else []
        )
        measured_names = tuple(name for name, _ in new_estimates)
        if len(set(measured_names)) == len(observation.values):
            all_observations[index] = dataclasses.replace(observation, labels=measured_names)
        estimates += new_estimates

    # Evaluate the estimates on the observed values, and record them in the parameters.
    estimate_counts = Counter(name for name, _ in estimates)
    names_with_prior = {name for observation in prior_observations for name in observation.labels}
    blocks = {observation.name: observation.values[None] for observation in all_observations}
    values = ex.evaluate([graph for _, graph in estimates], (), np.empty((1, 0)), blocks)
    parameters_by_name = {parameter.name: parameter for parameter in parameters}
    for (name, estimate), value in zip(estimates, values, strict=True):
        parameter = parameters_by_name[name]
        is_unique = estimate_counts[name] == 1
        parameters_by_name[name] = dataclasses.replace(
            parameter,
            start=float(value[0, 0]) if math.isnan(parameter.start) else parameter.start,
            measured=estimate if is_unique else None,
            is_nominal_fitted=is_unique and name in names_with_prior,
        )
    return list(map(_clear_invalid_start, parameters_by_name.values())), all_observations


def _clear_invalid_start(parameter: Parameter) -> Parameter:
    """Replace a start that is not strictly inside the bounds by NaN."""
    if parameter.lower < parameter.start < parameter.upper:
        return parameter
    return dataclasses.replace(parameter, start=math.nan)


def _has_unimodal_structure(
    observations: Sequence[Observation], parameters: Sequence[Parameter], layout: ParameterLayout
) -> bool:
    """Return whether the structure of the model makes a search for several maxima unnecessary.

    That is assumed for the standard families with constant widths, if the expectations are linear
    or are sums of products of monotone factors of known sign.
    """
    for observation in observations:
        if not isinstance(
            observation.family,
            PoissonFamily | NormalFamily | BinomialFamily | MultivariateNormalFamily,
        ):
            return False
        if (
            isinstance(observation.family, NormalFamily)
            and observation.arguments[1].op != "constant"
        ):
            return False
    arguments = collect_arguments(observations)
    if not _has_only_monotone_factors(arguments):
        return False
    # A nuisance parameter that is non-negative or measured is taken to have a known sign.
    nuisances = parameters[layout.nuisance_indices]
    if all(parameter.lower >= 0 or parameter.measured is not None for parameter in nuisances):
        return True
    # The expectations are linear if their derivative along any direction is free of parameters.
    derivatives = build_tangents(
        arguments, layout.names, ex.input_block("direction", len(layout.names))
    )
    return not structure.collect_parameter_names(derivatives)


def _has_only_monotone_factors(graphs: list[Expr]) -> bool:
    """Return whether ``graphs`` have only monotone operations and products of disjoint factors."""
    # For each node, the parameters on which it depends.
    used_names: dict[Expr, frozenset[str]] = {}
    for node in ex.sort_topologically(graphs):
        operand_names = [used_names[operand] for operand in node.args]
        direct_names = frozenset(node.detail if node.op == "parameters" else ())
        used_names[node] = direct_names.union(*operand_names)
        if node.op in ("multiply", "divide"):
            is_monotone = operand_names[0].isdisjoint(operand_names[1])
        elif node.op == "power":
            is_monotone = not operand_names[0]  # an exponential with a constant base
        else:
            is_monotone = node.op in _MONOTONE_OPERATIONS
        if not is_monotone:
            return False
    return True
