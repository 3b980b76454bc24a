"""Detection of the random effects among the priors of a PyMC model, and their integration.

A fit over random effects drives their scale to 0 or to infinity, so they are integrated out of the
likelihood. An effect is *centered* if its distribution has free parameters, as in z ~ Normal(0, τ),
and *non-centered* if free parameters scale it elsewhere, as in τ·z with z ~ Normal(0, 1).

The *scale* of a non-centered effect is the parameter τ. A *candidate* is a variable that should be
integrated out; it then gets the role ``"latent"``. If a required candidate cannot be integrated
out, fits are *disabled*: they raise ``fit_error_message``, and only the posterior is available.
"""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from pytensor.tensor.random.basic import UniformRV

from bayesnuis import validation
from bayesnuis.errors import ModelError
from bayesnuis.graph import expression as ex
from bayesnuis.graph import structure
from bayesnuis.graph.expression import Expr
from bayesnuis.likelihood.components import Parameter
from bayesnuis.likelihood.latent import random_effects
from bayesnuis.likelihood.latent.marginal_families import NotIntegrable
from bayesnuis.likelihood.latent.random_effects import RandomEffect
from bayesnuis.likelihood.latent.variables import integrate_effects
from bayesnuis.pymc_adapter.observed import PyMCFamily
from bayesnuis.pymc_adapter.roles.effect_distributions import (
    find_zero_mode_scale,
    has_constant_scale,
    is_standardized,
    read_random_effect,
)
from bayesnuis.pymc_adapter.roles.prior_terms import (
    ModelSpecification,
    PriorTerm,
    build_probe_point,
)
from bayesnuis.pymc_adapter.tensor_operations import get_op_class
from bayesnuis.pymc_adapter.variables import FreeVariable, ModelVariables

# A fit over N effects biases the logarithm of their scale by N times its prior variance. Below
# this bias the scale is effectively known, and the effects are ordinary nuisance parameters.
_MAX_SCALE_BIAS = 0.25


@dataclass(frozen=True, eq=False)
class _EffectCandidate:
    """A variable that should be integrated out.

    Attributes
    ----------
    term : PriorTerm
        Its prior.
    effect : RandomEffect or None
        Its standardized form, or ``None`` if it has none.
    is_optional : bool
        Whether a fit over its elements has a maximum, so that it may remain a parameter.
    """

    term: PriorTerm
    effect: RandomEffect | None
    is_optional: bool


def assign_latent_roles(
    specification: ModelSpecification, variables: ModelVariables, roles: Mapping[str, str]
) -> ModelSpecification:
    """Integrate out the random effects of a model, or disable fits if that is not possible.

    Parameters
    ----------
    specification : ModelSpecification
        The model, with no latent terms.
    variables : ModelVariables
        The variables from which it was read.
    roles : mapping of str to str
        The user's overrides.

    Returns
    -------
    ModelSpecification
        A specification with the same posterior for the remaining parameters.

    Raises
    ------
    ModelError
        If the integration fails and ``roles`` gives a variable the role ``"latent"``.
    """
    specification, candidates = _find_candidates(specification, variables, roles)
    if not candidates:
        return specification

    required = [candidate for candidate in candidates if not candidate.is_optional]
    # The fallback that `revision` uses if the integrals are inaccurate at the fit.
    unintegrated = _disable_fits(
        specification,
        required,
        "the quadrature over them is inaccurate, as for an integrand with several modes",
    )
    # Try to integrate out all candidates, and then only the required ones.
    cause = ""
    for selection in (candidates, required):
        if not selection:
            return specification
        try:
            integrated = _integrate_candidates(specification, selection)
        except NotIntegrable as error:
            cause = str(error)
        else:
            return dataclasses.replace(integrated, unintegrated=unintegrated)
    specification = _disable_fits(specification, required, cause)
    if any(candidate.term.name in roles for candidate in required):
        raise ModelError(specification.fit_error_message)
    return specification


def _find_candidates(
    specification: ModelSpecification, variables: ModelVariables, roles: Mapping[str, str]
) -> tuple[ModelSpecification, list[_EffectCandidate]]:
    """Find the variables to integrate out.

    Also returns ``specification``, updated for the effects to which ``roles`` gives another role.
    """
    terms = {term.name: term for term in specification.terms}
    poi_name = specification.layout.poi_name
    candidates = []
    for free_variable in variables.free_variables:
        name = free_variable.variable.name
        if name not in terms:  # a uniform prior only sets bounds, and has no term
            is_nuisance_vector = (
                len(free_variable.names) > 1 and poi_name not in free_variable.names
            )
            if is_nuisance_vector and _find_free_scales(specification, variables, free_variable):
                candidates.append(
                    _EffectCandidate(PriorTerm(name, "prior"), effect=None, is_optional=False)
                )
            continue
        is_centered = _is_centered(variables, free_variable)
        scale_names = (
            [] if is_centered else _find_free_scales(specification, variables, free_variable)
        )
        # A role from the user takes precedence over the structure of the model.
        if roles.get(name, "latent") != "latent":
            specification = _keep_scale_constraints(specification, name, scale_names)
        elif name in roles or is_centered or scale_names:
            is_optional = (
                not scale_names
                and name not in roles
                and has_constant_scale(variables, free_variable.variable)
            )
            excludes_poi = len(terms[name].elements) == len(free_variable.names)
            effect = read_random_effect(variables, free_variable) if excludes_poi else None
            candidates.append(_EffectCandidate(terms[name], effect, is_optional))
    return specification, candidates


def _is_centered(variables: ModelVariables, free_variable: FreeVariable) -> bool:
    """Return whether ``free_variable`` is a sample from a distribution with free parameters.

    One value with a known width, or with a range that other parameters set, is a constraint.
    """
    variable = free_variable.variable
    if all(parent in variables.data for parent in variables.find_parents(variable)):
        return False
    is_constraint = get_op_class(variable) is UniformRV or has_constant_scale(variables, variable)
    return len(free_variable.names) > 1 or not is_constraint


def _find_free_scales(
    specification: ModelSpecification, variables: ModelVariables, free_variable: FreeVariable
) -> list[str]:
    """Return the poorly known parameters that make ``free_variable`` a non-centered effect."""
    if find_zero_mode_scale(variables, free_variable.variable) is None:
        return []
    # Find the parameters that multiply the variable, first by structure and then numerically.
    effect_names = free_variable.names
    graphs = _collect_downstream_graphs(specification, variables, free_variable)
    if not random_effects.find_multiplying_parameters(graphs, effect_names):
        return []
    likelihood = specification.build_likelihood()
    graph = ex.concat(graphs)
    point = build_probe_point(likelihood.parameters)
    scale_names = random_effects.find_scale_parameters(likelihood, graph, effect_names, point)

    # In τ·z each factor scales the other; the effect is the longer or the standardized one.
    is_standard = is_standardized(variables, free_variable.variable)
    for other in variables.free_variables:
        if len(other.names) >= len(effect_names) and (
            not is_standard or is_standardized(variables, other.variable)
        ):
            scale_names = [name for name in scale_names if name not in other.names]
    if not is_standard:
        # It may be a vague prior on a rate times an efficiency. It is an effect only if the fit has
        # no maximum: the scale is unbounded, and no value without the effect depends on it.
        unaffected_indices = np.flatnonzero(
            structure.compute_dependence_masks(graph, effect_names) == 0
        )
        calibrated_names = structure.collect_parameter_names(
            [structure.restrict_to_elements(graph, unaffected_indices)]
        )
        upper_bounds = {parameter.name: parameter.upper for parameter in likelihood.parameters}
        scale_names = [
            name
            for name in scale_names
            if name not in calibrated_names and upper_bounds[name] == math.inf
        ]

    # A scale that its prior determines well enough does not make the variable an effect.
    scales = [parameter for parameter in likelihood.parameters if parameter.name in scale_names]
    log_scale_variance = random_effects.compute_log_scale_variance(
        likelihood, graph, effect_names, point, _compute_prior_widths(specification, scales)
    )
    return [] if len(effect_names) * log_scale_variance < _MAX_SCALE_BIAS else scale_names


def _collect_downstream_graphs(
    specification: ModelSpecification, variables: ModelVariables, free_variable: FreeVariable
) -> list[Expr]:
    """Return the graphs of all observations, and the arguments of the variable's free children."""
    graphs: list[Expr] = []
    for observation in specification.observations:
        if isinstance(observation.family, PyMCFamily):
            graphs.append(observation.family.log_density)
        else:
            graphs += observation.arguments
    for other in variables.free_variables:
        if free_variable.variable in variables.find_parents(other.variable):
            graphs += [argument.flat for argument in variables.translate_arguments(other.variable)]
    return graphs


def _compute_prior_widths(
    specification: ModelSpecification, parameters: list[Parameter]
) -> dict[str, float]:
    """Return the prior standard deviation of each of ``parameters``, or NaN if it is unknown.

    It is that of the parameter's measurement, or else that of a uniform prior on a positive range.
    """
    widths = {}
    for parameter in parameters:
        uniform_width = (parameter.upper - parameter.lower) / math.sqrt(12)
        widths[parameter.name] = uniform_width if parameter.lower > 0 else math.nan
    for term in specification.terms:
        if term.measurement:
            term_widths = np.broadcast_to(term.measurement.widths, len(term.elements)).tolist()
            for name, width in zip(term.elements, term_widths, strict=True):
                if name in widths:
                    widths[name] = width
    return widths


def _keep_scale_constraints(
    specification: ModelSpecification, effect_name: str, scale_names: list[str]
) -> ModelSpecification:
    """Keep the constraints on the scales of a profiled effect in fits, however weak they are.

    If a scale has no constraint, it would grow without limit, so fits are disabled.
    """
    unconstrained_names = set(scale_names)
    terms = []
    for term in specification.terms:
        if term.role in ("measurement", "penalty") and set(term.elements) & set(scale_names):
            unconstrained_names -= set(term.elements)
            term = dataclasses.replace(term, is_automatic=False)
        terms.append(term)
    message = specification.fit_error_message
    if unconstrained_names:
        message = (
            f"a fit over the random effects {effect_name} has no maximum, since their scale "
            f"{validation.format_name_list(sorted(unconstrained_names))} then grows without "
            f"limit; remove {effect_name} from roles=, so that they are integrated out, or "
            "constrain the scale"
        )
    return dataclasses.replace(specification, terms=tuple(terms), fit_error_message=message)


def _integrate_candidates(
    specification: ModelSpecification, candidates: list[_EffectCandidate]
) -> ModelSpecification:
    """Return ``specification`` with ``candidates`` integrated out, or raise `NotIntegrable`."""
    effects = [candidate.effect for candidate in candidates if candidate.effect]
    if len(effects) < len(candidates):
        raise NotIntegrable(
            "their distribution, transform or number is not supported, or one of them is the POI"
        )
    # Only the observations and the priors of the effects may depend on the effects.
    latent_term_names = {candidate.term.name for candidate in candidates}
    latent_names = {name for effect in effects for name in effect.names}
    other_graphs = [*specification.base_terms, *specification.poi_terms]
    for term in specification.terms:
        density = term.measurement.log_likelihood_terms if term.measurement else term.density
        if density is not None and term.name not in latent_term_names:
            other_graphs.append(density)
    if latent_names & structure.collect_parameter_names(other_graphs):
        raise NotIntegrable("a Potential or another prior depends on them")

    # Replace the observations by their marginals, and remove the effects from the parameters.
    observations, latent = integrate_effects(specification.observations, effects)
    terms = tuple(
        PriorTerm(term.name, "latent", remark=latent.get_method(term.elements[0]))
        if term.name in latent_term_names
        else term
        for term in specification.terms
    )
    parameters = tuple(
        parameter for parameter in specification.parameters if parameter.name not in latent_names
    )
    return dataclasses.replace(
        specification,
        parameters=parameters,
        observations=tuple(observations),
        terms=terms,
        latent=latent,
    )


def _disable_fits(
    specification: ModelSpecification, candidates: list[_EffectCandidate], cause: str
) -> ModelSpecification:
    """Return ``specification`` with the same posterior, and with an error message for fits.

    ``cause`` says why ``candidates`` are not integrated out. Without candidates nothing changes.
    """
    if not candidates:
        return specification
    names = [candidate.term.name for candidate in candidates]
    message = (
        f"the random effects {validation.format_name_list(names)} cannot be integrated out: "
        f"{cause}. A fit over them would drive their scale to 0 or to infinity. Use a posterior, "
        "write their marginal distribution (pm.NegativeBinomial, pm.MvNormal), or make the scale "
        "a constant"
    )
    terms = tuple(
        dataclasses.replace(term, role="prior", remark="random effects")
        if term.name in names and not term.measurement
        else term
        for term in specification.terms
    )
    return dataclasses.replace(specification, terms=terms, fit_error_message=message)
