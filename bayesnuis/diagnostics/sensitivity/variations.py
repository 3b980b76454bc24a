"""The choices that a sensitivity study varies. Each ``vary_`` function defines one row.

The argument ``baseline`` is the prior on the POI under which a row varies something else, in any
form that `posterior` accepts.

A *base prior* is the prior of a nuisance parameter before its auxiliary measurement, and the
*constraint shape* is the distribution of that measurement. A prior's *weight* (`PriorWeight`) is
its factor that involves the nuisance parameters. A row that changes only the prior on the POI or
that weight keeps the study's `PosteriorSolver`; one that changes the model needs a new solver.
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesnuis import validation
from bayesnuis.bayes import propriety
from bayesnuis.bayes.quadrature.applicability import find_likelihood_peak
from bayesnuis.bayes.solver import PosteriorSolver
from bayesnuis.errors import ModelError, NotApplicable
from bayesnuis.graph import expression as ex
from bayesnuis.graph import structure
from bayesnuis.graph.derivatives import build_tangents
from bayesnuis.likelihood.components import Observation, Parameter
from bayesnuis.likelihood.densities import FLAT, Power
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.likelihood.parameter_types import get_prior_floor
from bayesnuis.models.measurements import (
    Gamma,
    Gaussian,
    LogNormal,
    Measurement,
    build_measurement_components,
)
from bayesnuis.models.model import Model, resolve_base_prior
from bayesnuis.numerics.arrays import Floats
from bayesnuis.priors import base
from bayesnuis.priors.prior import ResolvedPrior, format_prior_label
from bayesnuis.priors.weights import PriorWeight

SHAPES = ("gaussian", "log-normal", "gamma", "uniform")
DEFAULT_NUISANCE_PRIOR = "default"  # the label of a row that changes only the prior on the POI

# Values of `Variation.choice`.
POI_PRIOR = "prior on the POI"
BASE_PRIORS = "base priors"
CONSTRAINT_SHAPES = "constraint shapes"
EXPONENT = "exponent"
CUTOFF = "cutoff"
POWER_SCALING = "power-scaling"

_MIN_LOG_ARGUMENT = 1e-300  # keeps a power of a parameter that has underflowed finite
_MAX_LOG_KAPPA = 10  # keeps a log-normal finite for a measurement that is compatible with 0
_UNIFORM_HALF_WIDTH = 3**0.5  # in standard deviations
# The default cutoffs lie this many decades of the likelihood's width above its peak.
_CUTOFF_DECADES = (0.5, 1, 2, 4, 6, 8)


@dataclass(frozen=True)
class Variation:
    """The definition of one row of a sensitivity study.

    Attributes
    ----------
    prior_label, nuisance_label : str
        The columns ``prior`` and ``nuisance_prior`` of the row.
    choice : str
        What the row varies.
    build_problem : callable
        Maps the study's solver to the solver and the prior of this row. It returns another solver
        only if the row changes the model. It may raise a `BayesnuisError`, which becomes the
        row's status.
    setting : float
        The varied value, if the row is part of a scan.
    """

    prior_label: str
    nuisance_label: str
    choice: str
    build_problem: Callable[[PosteriorSolver], tuple[PosteriorSolver, ResolvedPrior]]
    setting: float = math.nan


def vary_poi_prior(
    prior_spec: Any, choice: str = POI_PRIOR, setting: float = math.nan
) -> Variation:
    """Define the row that uses ``prior_spec`` on the POI, and leaves the model unchanged.

    Parameters
    ----------
    prior_spec
        The prior, in any form that `posterior` accepts.
    choice : str, default `POI_PRIOR`
        What the row varies; `EXPONENT` or `CUTOFF` if it is part of such a scan.
    setting : float, optional
        The exponent or the cutoff, in such a scan.

    Returns
    -------
    Variation
    """

    def build_problem(solver: PosteriorSolver) -> tuple[PosteriorSolver, ResolvedPrior]:
        return solver, solver.resolve_prior(prior_spec)

    return Variation(
        format_prior_label(prior_spec), DEFAULT_NUISANCE_PRIOR, choice, build_problem, setting
    )


def _multiply_prior(
    prior: ResolvedPrior, key: str, log_terms: ex.Expr, *, is_in_integrand: bool = False
) -> ResolvedPrior:
    """Multiply the weight of ``prior`` by exp(Σ ``log_terms``), which ``key`` identifies.

    ``is_in_integrand`` marks a factor that moves the nuisance parameters too far for reweighting.
    """
    weight = prior.weight or PriorWeight("")
    terms = log_terms if weight.terms is None else ex.concat([weight.terms, log_terms])
    product = PriorWeight(
        key=weight.key + key,
        terms=terms,
        information=weight.information,
        function=weight.function,
        is_in_integrand=weight.is_in_integrand or is_in_integrand,
    )
    return dataclasses.replace(prior, weight=product)


# Base priors


def vary_base_prior(model: Model, baseline: Any, base_prior_spec: Any) -> Variation | None:
    """Define the row that gives every positive nuisance parameter one power-law base prior.

    Parameters
    ----------
    model : Model
        Only its parameters whose base prior is already a power law are changed.
    baseline
        The prior on the POI.
    base_prior_spec : str or Power
        The new base prior, without cutoffs.

    Returns
    -------
    Variation or None
        ``None`` if that changes no parameter.
    """
    power = resolve_base_prior(base_prior_spec, "theta", 0.0)
    if not (isinstance(power, Power) and power.low is None and power.high is None):
        raise ModelError(
            f"a base prior to scan is a name or a Power without cutoffs, got {base_prior_spec!r}"
        )
    # The new prior over the old one is Π θ^change, which the row applies as a weight.
    eligible_parameters = [
        parameter
        for parameter in base.get_free_nuisances(model.likelihood)
        if get_prior_floor(parameter) >= 0 and isinstance(parameter.prior, Power)
    ]
    exponent_changes = {
        parameter.name: power.exponent - base.get_prior_exponent(parameter)
        for parameter in eligible_parameters
    }
    parameters = [
        parameter for parameter in eligible_parameters if exponent_changes[parameter.name]
    ]
    if not parameters:
        return None
    names = [parameter.name for parameter in parameters]

    def build_problem(solver: PosteriorSolver) -> tuple[PosteriorSolver, ResolvedPrior]:
        prior = solver.resolve_prior(baseline)
        changes = np.array([exponent_changes.get(name, 0.0) for name in solver.model.nuisances])
        divergent_names = propriety.find_diverging_nuisances(
            solver.model, model.penalized_profile.start, changes
        )
        # A power that makes the posterior diverge at 0 is regularized by a small offset.
        offsets = [
            propriety.NUISANCE_CUTOFF * base.get_parameter_scale(parameter)
            if parameter.name in divergent_names
            else 0.0
            for parameter in parameters
        ]
        log_values = ex.log(ex.parameters(*names) + np.maximum(offsets, _MIN_LOG_ARGUMENT))
        log_terms = log_values * [exponent_changes[name] for name in names]
        key = f"base {list(exponent_changes.items())} {offsets}"
        return solver, _multiply_prior(prior, key, log_terms)

    return Variation(
        format_prior_label(baseline), power.format_label("theta"), BASE_PRIORS, build_problem
    )


# Constraint shapes


def vary_constraint_shape(model: Model, baseline: Any, shape: str) -> Variation:
    """Define the row that gives the measurements of ``model`` one of `SHAPES`.

    Parameters
    ----------
    model : Model
        Each of its measurements keeps its value and its standard error.
    baseline
        The prior on the POI.
    shape : {"gaussian", "log-normal", "gamma", "uniform"}
        The new distribution. ``"uniform"`` replaces a measurement by a flat prior on a range.

    Returns
    -------
    Variation
        Its ``build_problem`` raises `NotApplicable` if no measurement can have that shape.
    """
    shape = validation.validate_choice(
        "log-normal" if shape == "lognormal" else shape, SHAPES, "constraint shape"
    )

    def build_problem(solver: PosteriorSolver) -> tuple[PosteriorSolver, ResolvedPrior]:
        varied_model = _replace_constraint_shapes(model, shape)
        varied_solver = PosteriorSolver(varied_model, solver.engine, solver.rtol, solver.seed)
        return varied_solver, varied_solver.resolve_prior(baseline)

    return Variation(
        format_prior_label(baseline), f"{shape} constraints", CONSTRAINT_SHAPES, build_problem
    )


def _replace_constraint_shapes(model: Model, shape: str) -> Model:
    """Replace each measurement by one of this ``shape`` with the same value and standard error.

    A parameter that may be negative keeps its Gaussian unless the shape is uniform.
    """
    likelihood = model.likelihood
    # The value and the standard error of each existing measurement.
    values = likelihood.compute_constraint_centers(model.data)[0]
    point = np.where(np.isnan(values), model.penalized_profile.start, values)
    sigmas = _compute_standard_errors(likelihood, point, model.data)

    # Choose the replacement for each measured nuisance parameter.
    parameters = list(likelihood.parameters)
    replaced_indices = []
    measurements: dict[str, Measurement] = {}
    for index in np.flatnonzero(likelihood.layout.nuisance_mask & ~likelihood.fixed_mask).tolist():
        parameter = parameters[index]
        value, sigma = float(values[index]), float(sigmas[index])
        if parameter.measured is None or not 0 < sigma < math.inf:
            continue
        if shape == "uniform":
            parameters[index] = _build_uniform_parameter(parameter, value, sigma)
            replaced_indices.append(index)
        elif get_prior_floor(parameter) >= 0 and value > 0:
            measurements[parameter.name] = _build_measurement(shape, value, sigma)
            replaced_indices.append(index)
    if not replaced_indices:
        raise NotApplicable(f"the model has no measurement that could have a {shape} shape")

    # Disconnect the old observations from those parameters, and append the new ones.
    replaced_names = [likelihood.names[index] for index in replaced_indices]
    observations = _detach_measurements(model, replaced_names, values[replaced_indices])
    if measurements:
        measured_parameters, added_observations = build_measurement_components(
            measurements, f"{shape} constraints"
        )
        observations += added_observations
        for index, replacement in zip(replaced_indices, measured_parameters, strict=True):
            parameters[index] = dataclasses.replace(
                parameters[index], measured=replacement.measured, prior=replacement.prior
            )
    varied_likelihood = Likelihood(
        parameters,
        observations,
        penalty=likelihood.penalty,
        prior=likelihood.prior,
        poi_prior=likelihood.poi_prior,
        missing_role_message=likelihood.missing_role_message,
        may_be_multimodal=likelihood.may_be_multimodal,
        poi_count=likelihood.layout.poi_count,
    )
    description = dataclasses.replace(model.description, code=None)
    return Model.from_likelihood(varied_likelihood, description)


def _build_uniform_parameter(parameter: Parameter, value: float, sigma: float) -> Parameter:
    """Return ``parameter`` with a flat prior of this mean and width in place of its measurement."""
    lower = max(value - sigma * _UNIFORM_HALF_WIDTH, parameter.lower)
    upper = min(value + sigma * _UNIFORM_HALF_WIDTH, parameter.upper)
    return dataclasses.replace(
        parameter, lower=lower, upper=upper, start=(lower + upper) / 2, prior=FLAT, measured=None
    )


def _build_measurement(shape: str, value: float, sigma: float) -> Measurement:
    """Return a Gaussian, log-normal or gamma measurement of ``value`` ± ``sigma``."""
    if shape == "gaussian":
        return Gaussian(value, sigma)
    if shape == "log-normal":
        return LogNormal(value, kappa=math.exp(min(sigma / value, _MAX_LOG_KAPPA)))
    return Gamma(value, sigma)


def _detach_measurements(model: Model, names: list[str], values: Floats) -> list[Observation]:
    """Return the observations, with the parameters ``names`` set to ``values`` in auxiliary ones.

    The old measurements stay in the data, but no longer constrain those parameters.
    """
    observations = []
    for observation in model.likelihood.observations:
        arguments = observation.arguments
        if observation.auxiliary:
            arguments = tuple(ex.substitute(arguments, names, values))
        data = model.data[model.likelihood.column_slices[observation.name]]
        observations.append(dataclasses.replace(observation, values=data, arguments=arguments))
    return observations


def _compute_standard_errors(likelihood: Likelihood, point: Floats, data: Floats) -> Floats:
    """Return each parameter's error from the Fisher information of its auxiliary measurements.

    It is NaN if such a measurement involves another parameter, and not finite if there is none.
    """
    # The information on θ is Σ weight × (∂ argument / ∂θ)², over the distributions' arguments.
    information_pairs = [
        pair
        for observation in likelihood.observations
        if observation.auxiliary
        for pair in observation.family.build_information(*observation.arguments)
    ]
    if not information_pairs:
        return np.full(len(point), np.nan)
    arguments = ex.concat(argument for argument, _ in information_pairs)
    weights = ex.concat(weight for _, weight in information_pairs)
    (derivatives,) = build_tangents([arguments], likelihood.names)
    terms = likelihood.evaluate_graph(
        ex.multiply_absorbing_zero(derivatives * derivatives, weights), point, data
    )[0]
    information = np.zeros(len(point))
    # Bit i of a term's mask is set if the term depends on parameter i.
    for bit_mask, term in zip(
        structure.compute_dependence_masks(arguments, likelihood.names), terms, strict=True
    ):
        indices = [i for i in range(bit_mask.bit_length()) if (bit_mask >> i) & 1]
        information[indices] += term if len(indices) == 1 else np.nan
    with np.errstate(divide="ignore"):
        return 1 / np.sqrt(information)


# Power-scaling and cutoffs


def vary_power(baseline: Any, factor: str, power: float) -> Variation:
    """Define the row that raises one factor of the posterior to a power.

    This is the power-scaling of Kallioinen et al., Stat. Comput. 34 (2024) 57.

    Parameters
    ----------
    baseline
        The prior on the POI.
    factor : {"likelihood", "prior"}
        The main observations, or everything else: auxiliary measurements count as prior.
    power : float
        The positive exponent.

    Returns
    -------
    Variation
    """
    validation.validate_positive(power, "a power for power-scaling")
    scales_prior = factor == "prior"

    def build_problem(solver: PosteriorSolver) -> tuple[PosteriorSolver, ResolvedPrior]:
        prior = solver.resolve_prior(baseline)
        likelihood = solver.model.likelihood
        # Collect the log terms of the factor f. The weight f^(power − 1) then turns f into f^power.
        pairs = zip(likelihood.observations, likelihood.observation_terms, strict=True)
        terms = [term for observation, term in pairs if observation.auxiliary == scales_prior]
        if scales_prior:
            terms += [likelihood.penalty, base.build_base_prior_terms(likelihood)]
            if prior.weight:
                terms.append(prior.weight.graph)
            log_density = prior.log_density
            prior = dataclasses.replace(
                prior, log_density=lambda poi_values, data: power * log_density(poi_values, data)
            )
        log_terms = ex.concat(terms)
        # Where the likelihood is 0 it must stay 0, whatever the power.
        finite_terms = ex.multiply_absorbing_zero(
            ex.apply_elementwise("less", -np.inf, log_terms), log_terms
        )
        key = f"{factor}^{power}"
        return solver, _multiply_prior(prior, key, finite_terms * (power - 1), is_in_integrand=True)

    return Variation(
        format_prior_label(baseline), f"{factor}^{power:g}", POWER_SCALING, build_problem, power
    )


def compute_default_cutoffs(model: Model) -> list[float]:
    """Return upper cutoffs for a flat prior, from 3 to 10⁸ widths above the likelihood's peak."""
    peak = find_likelihood_peak(model)
    estimate = peak.modes[0, model.layout.poi_index]
    cutoffs = []
    for decade in _CUTOFF_DECADES:
        distance = peak.width * 10.0**decade
        # Round to two digits of the distance, which may be a small part of the value.
        decimal_count = 1 - math.floor(math.log10(distance))
        cutoffs.append(round(float(estimate + distance), decimal_count))
    return cutoffs
