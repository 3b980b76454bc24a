"""Demotion of the terms that are negligible at the joint fit to the role "prior".

Each automatic term is split into components whose roles can change independently, and each
component gets a weight in fits from 0 to 1. The weights are defined so that no result is
discontinuous where a role changes. A component with a negligible fraction of the information has
the weight 0 if it does not shift the fit either. If it does shift the fit, as a vague prior does
far from its center, its weight decreases gradually to 0 with that fraction.

A term is *automatic* if the fit, and not the user, decides its role. A *precision* is minus a
Hessian. `demote_negligible_terms` has these steps:

1. Split the terms into components, and keep those that may be weak (`_find_weak_components`).
2. Compute each one's fraction of the information, and its shift of the fit (`_compute_influence`).
3. Choose weights whose joint effect is still negligible (`_select_jointly_negligible`).
4. Split each term into weight × log-density, which enters fits, and a remainder that enters only
   the posterior (`_reweight_term`).
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from bayesnuis import validation
from bayesnuis.fitting.local_curvature import LocalCurvature
from bayesnuis.graph import expression as ex
from bayesnuis.graph import structure
from bayesnuis.graph.backends.program import build_hessian_program
from bayesnuis.graph.derivatives import build_tangents
from bayesnuis.graph.expression import Expr
from bayesnuis.likelihood.components import Observation
from bayesnuis.likelihood.densities import Power
from bayesnuis.likelihood.families.standard import (
    BinomialFamily,
    MultivariateNormalFamily,
    NormalFamily,
    PoissonFamily,
)
from bayesnuis.numerics.arrays import Bools, Floats, Ints
from bayesnuis.pymc_adapter.roles.measurements import PriorMeasurement, select_elements
from bayesnuis.pymc_adapter.roles.prior_terms import (
    ModelSpecification,
    PriorTerm,
    collect_arguments,
)

# Omitting a term with this fraction of the information widens an interval by at most 0.5%.
MAX_INFORMATION_FRACTION = 0.01
# Omitting a term may move an estimate by at most this many standard deviations.
MAX_SHIFT = 0.03
# Without signal the data carry no information on a parameter that scales with the POI, so its
# prior matters for expected limits unless the signal is so large that those are irrelevant.
_MAX_SIGNAL_ONLY_FRACTION = 1e-4
# Below this multiple of the largest negligible fraction, a term that shifts the fit has weight 0.
_ZERO_WEIGHT_RATIO = 0.1
# Weights are rounded, so that a small change of the data usually leaves the model unchanged.
_WEIGHT_STEP_COUNT = 20
_MIN_EIGENVALUE = 1e-12  # of the normalized Hessian; a smaller one is a flat direction
_MIN_INFORMATION = 1e-200  # replaces 0, so that the variance is finite
# A penalty that is −∞ within this many standard deviations of the fit is a hard constraint.
_HARD_CONSTRAINT_DISTANCE = 5.0
# The width of a density is measured on a grid with these offsets on each side of the fit, in
# standard deviations, as half the distance between the quantiles that are ±1σ for a Gaussian.
_WIDTH_GRID_OFFSETS = np.geomspace(1e-2, 1e30, 257)
_WIDTH_QUANTILES = (0.16, 0.84)
_MAX_LISTED_ELEMENTS = 8  # in the name of a part of a term


@dataclass(frozen=True, eq=False)
class _TermComponent:
    """A part of a term whose role can change independently: one element, or the entire term.

    Attributes
    ----------
    term : PriorTerm
        The term.
    element_index : int or None
        The index of the element in the term, or ``None`` for the entire term.
    parameter_indices : ndarray, shape (count,)
        The parameters on which the component depends.
    gradient : ndarray, shape (count,)
        The gradient of its log-density at the fit.
    precision : ndarray, shape (count, count)
        Minus the Hessian of its log-density at the fit.
    information : float
        The expected information of an element, or infinity if it is unknown. Unlike ``precision``
        it ignores a local power law, such as that of Gamma(2, 0.001) near 0.
    """

    term: PriorTerm
    element_index: int | None
    parameter_indices: Ints
    gradient: Floats
    precision: Floats
    information: float = math.inf


def demote_negligible_terms(
    specification: ModelSpecification, best_fit: LocalCurvature
) -> ModelSpecification:
    """Give the role "prior" to the automatic terms that are negligible, entirely or in part.

    Parameters
    ----------
    specification : ModelSpecification
        The model.
    best_fit : LocalCurvature
        The maximum of its likelihood.

    Returns
    -------
    ModelSpecification
        A specification with the same posterior, or ``specification`` itself if no role changes.
    """
    # Collect one weight for each element of every term that changes.
    weights_by_term: dict[PriorTerm, Floats] = {}
    for component, weight in _compute_weights(specification, best_fit).items():
        term = component.term
        weights = weights_by_term.setdefault(term, np.ones(len(term.elements)))
        if component.element_index is None:
            weights[:] = weight
        else:
            weights[component.element_index] = weight
    if not weights_by_term:
        return specification

    terms: list[PriorTerm] = []
    for term in specification.terms:
        terms += _reweight_term(term, weights_by_term[term]) if term in weights_by_term else [term]
    # The center of a weak prior remains the start, since a search over all reals may miss a mode.
    parameters = {
        parameter.name: dataclasses.replace(parameter, start=fitted_parameter.start)
        for parameter, fitted_parameter in zip(
            specification.parameters, best_fit.likelihood.parameters, strict=True
        )
    }
    for term, weights in weights_by_term.items():
        changes = _compute_exponent_changes(term, weights).tolist()
        for name, change in zip(term.elements, changes, strict=True):
            if change:  # a positive count has the base prior 1/θ
                parameters[name] = dataclasses.replace(parameters[name], prior=Power(change - 1))
    return dataclasses.replace(
        specification, terms=tuple(terms), parameters=tuple(parameters.values())
    )


# The weight of each component


def _compute_weights(
    specification: ModelSpecification, best_fit: LocalCurvature
) -> dict[_TermComponent, float]:
    """Return the weight in fits of each component for which it is below 1."""
    precision = _compute_precision(best_fit)
    components = _find_weak_components(specification, best_fit, precision)
    if not components:
        return {}
    covariance = _invert_precision(precision)
    is_signal_only = _find_signal_only_parameters(specification, best_fit)
    # Each ratio is an influence divided by the largest negligible one. The local ratio uses the
    # derivatives at the fit, and the expected ratio uses the expected information.
    local_ratios, expected_ratios = {}, {}
    for component in components:
        if _is_hard_constraint(component, best_fit, covariance):
            continue
        indices = component.parameter_indices
        fraction, shift = _compute_influence(
            component.gradient, component.precision, indices, covariance
        )
        max_fraction = (
            _MAX_SIGNAL_ONLY_FRACTION if is_signal_only[indices].any() else MAX_INFORMATION_FRACTION
        )
        local_ratios[component] = float(np.maximum(fraction / max_fraction, shift / MAX_SHIFT))
        variance = float(covariance[indices[0], indices[0]])
        expected_ratios[component] = component.information * variance / max_fraction
    return _select_jointly_negligible(local_ratios, expected_ratios, covariance)


def _find_weak_components(
    specification: ModelSpecification, best_fit: LocalCurvature, precision: Floats
) -> list[_TermComponent]:
    """Return the components of automatic terms that may be negligible, without a matrix inverse."""
    # The fraction of the information with the other parameters fixed is a lower bound.
    max_information = MAX_INFORMATION_FRACTION * np.abs(np.diagonal(precision))
    components = []
    for term in specification.terms:
        if not term.is_automatic or _is_informative_gaussian(term, best_fit, max_information):
            continue
        for component in _split_term(term, best_fit):
            information = np.fmin(np.abs(component.precision.diagonal()), component.information)
            if (information <= max_information[component.parameter_indices]).all():
                components.append(component)
    return components


def _select_jointly_negligible(
    local_ratios: dict[_TermComponent, float],
    expected_ratios: dict[_TermComponent, float],
    covariance: Floats,
) -> dict[_TermComponent, float]:
    """Return the weights below 1, for the largest threshold at which their sum is negligible.

    Many components that are each negligible may together have all the information on a
    combination of parameters, so the threshold on the ratios is halved until they do not.
    """
    parameter_count = len(covariance)
    threshold = 1.0
    while True:
        weights = {}
        # Sum the derivatives that this threshold removes from the fit.
        removed_gradient = np.zeros(parameter_count)
        removed_precision = np.zeros((parameter_count, parameter_count))
        for component, expected_ratio in expected_ratios.items():
            indices = component.parameter_indices
            if local_ratios[component] < threshold:
                weights[component] = 0.0
                removed_gradient[indices] += component.gradient
                removed_precision[np.ix_(indices, indices)] += component.precision
            elif expected_ratio < threshold:
                weight = _compute_partial_weight(expected_ratio / threshold)
                weights[component] = weight
                removed_precision[indices, indices] += (1 - weight) * component.information
        fraction, shift = _compute_influence(
            removed_gradient, removed_precision, np.arange(parameter_count), covariance
        )
        if not weights or (fraction < MAX_INFORMATION_FRACTION and shift < MAX_SHIFT):
            return {component: weight for component, weight in weights.items() if weight < 1}
        threshold /= 2


def _compute_partial_weight(ratio: float) -> float:
    """Return a rounded weight, linear in ln ``ratio``: 1 at 1, and 0 up to `_ZERO_WEIGHT_RATIO`."""
    weight = 1 - math.log(max(ratio, _ZERO_WEIGHT_RATIO), _ZERO_WEIGHT_RATIO)
    return round(weight * _WEIGHT_STEP_COUNT) / _WEIGHT_STEP_COUNT


def _compute_precision(best_fit: LocalCurvature) -> Floats:
    """Return minus the Hessian, plus gradient² for nuisance parameters at a bound or zero rate."""
    likelihood = best_fit.likelihood
    # Column 0 of the program's output is ln L, and the gradient follows it.
    gradient = likelihood.hessian_program(best_fit.point, best_fit.data)[0, 1:]
    gradient[likelihood.layout.poi_index] = 0.0
    return np.nan_to_num(np.diag(gradient**2) - best_fit.hessian, posinf=0.0, neginf=0.0)


def _invert_precision(precision: Floats) -> Floats:
    """Return the covariance, which is very large along flat directions."""
    # Scale to a unit diagonal, so that the floor on the eigenvalues does not depend on units.
    scales = np.sqrt(np.maximum(np.abs(np.diagonal(precision)), _MIN_INFORMATION))
    eigenvalues, eigenvectors = np.linalg.eigh(precision / scales / scales[:, None])
    eigenvectors /= scales[:, None]
    return (eigenvectors / np.maximum(np.abs(eigenvalues), _MIN_EIGENVALUE)) @ eigenvectors.T


def _compute_influence(
    gradient: Floats, precision: Floats, parameter_indices: Ints, covariance: Floats
) -> tuple[float, float]:
    """Return the first-order effect of removing a term, maximized over the parameters.

    With the covariance C, and the term's gradient g and precision P in ``parameter_indices``, the
    results are its fraction of the information, |(C P C)ᵢᵢ|/Cᵢᵢ, and the shift of the estimate in
    standard deviations, |(C g)ᵢ|/√Cᵢᵢ.
    """
    with np.errstate(all="ignore"):
        columns = covariance[:, parameter_indices] / np.sqrt(np.diagonal(covariance))[:, None]
        fractions = ((columns @ precision) * columns).sum(axis=1)
        return float(np.abs(fractions).max()), float(np.abs(columns @ gradient).max())


def _find_signal_only_parameters(
    specification: ModelSpecification, best_fit: LocalCurvature
) -> Bools:
    """Return the mask of the parameters that do not affect the data when the POI is 0."""
    likelihood = best_fit.likelihood
    layout = likelihood.layout
    if not likelihood.lower[layout.poi_index] <= 0 <= likelihood.upper[layout.poi_index]:
        return np.zeros(len(likelihood.names), dtype=bool)
    arguments = collect_arguments(specification.observations)
    background_names = structure.collect_parameter_names(
        ex.substitute(arguments, [layout.poi_name], 0.0)
    )
    return np.array([name not in background_names for name in likelihood.names])


def _is_hard_constraint(
    component: _TermComponent, best_fit: LocalCurvature, covariance: Floats
) -> bool:
    """Return whether ``component`` is a penalty that is −∞ near the fit, inside the bounds."""
    if component.term.measurement:
        return False
    likelihood = best_fit.likelihood
    indices = component.parameter_indices
    # Row i moves parameter i by that many σ, and the others along their correlations with it.
    steps = _HARD_CONSTRAINT_DISTANCE * covariance[indices]
    steps /= np.sqrt(np.diagonal(covariance))[indices, None]
    points = best_fit.point + np.vstack([steps, -steps])
    is_inside = (likelihood.lower < points) & (points < likelihood.upper)
    points = points[is_inside[:, indices].all(axis=1)]
    values = likelihood.evaluate_graph(_build_log_density(component.term), points, best_fit.data)
    return bool(len(points)) and not np.isfinite(values).all()


def _is_informative_gaussian(
    term: PriorTerm, best_fit: LocalCurvature, max_information: Floats
) -> bool:
    """Return whether ``term`` is Gaussian with each 1/σ² above its parameter's ``max_information``.

    This is the most common case, and needs no derivative graph.
    """
    if not (term.measurement and isinstance(term.measurement.observation.family, NormalFamily)):
        return False
    mean, sigma = term.measurement.observation.arguments
    elements = set(term.elements)
    is_element = [name in elements for name in best_fit.likelihood.names]
    return mean.op == "parameters" and bool((sigma.detail**-2 > max_information[is_element]).all())


# The components of a term


def _build_log_density(term: PriorTerm) -> Expr:
    """Return the graph with which a measurement or a penalty enters fits."""
    density = term.measurement.log_likelihood_terms if term.measurement else term.density
    assert density is not None
    return density


def _split_term(term: PriorTerm, best_fit: LocalCurvature) -> Iterator[_TermComponent]:
    """Yield a component for each element of ``term``, or a single one if it does not factorize."""
    likelihood, point = best_fit.likelihood, best_fit.point
    index_by_name = {name: index for index, name in enumerate(likelihood.names)}
    indices = np.array([index_by_name[name] for name in term.elements], dtype=np.intp)
    observation = term.measurement.observation if term.measurement else None
    if observation and isinstance(observation.family, MultivariateNormalFamily):
        # The component of an element is its conditional density given the other elements.
        family = observation.family
        precision = np.kron(np.eye(family.vector_count), np.linalg.inv(family.covariance))
        residuals = point[indices] - observation.values
        # The conditional log-density of element i is −(rowᵢ · residuals)²/2, up to a constant.
        for element_index, row in enumerate(precision / np.sqrt(np.diagonal(precision))[:, None]):
            nonzero_indices = np.flatnonzero(row)
            coefficients = row[nonzero_indices]
            yield _TermComponent(
                term,
                element_index,
                indices[nonzero_indices],
                gradient=-(row @ residuals) * coefficients,
                precision=np.outer(coefficients, coefficients),
            )
        return

    density = _build_log_density(term)
    if observation or _is_elementwise(density, term.elements):
        # Element i depends only on parameter i, so one tangent gives all of the derivatives.
        (first_derivatives,) = build_tangents([density], term.elements)
        (second_derivatives,) = build_tangents([first_derivatives], term.elements)
        graph = ex.concat([first_derivatives, -second_derivatives])
        gradients, precisions = likelihood.evaluate_graph(graph, point, best_fit.data).reshape(
            2, -1, 1
        )
        information = _compute_information(term, indices, best_fit).tolist()
        for element_index in range(len(gradients)):
            yield _TermComponent(
                term,
                element_index,
                indices[element_index : element_index + 1],
                gradient=gradients[element_index],
                precision=precisions[element_index][None],
                information=information[element_index],
            )
        return

    # The term does not factorize, so it is one component, with its full Hessian.
    names = sorted(structure.collect_parameter_names([density]))
    if names:
        program = build_hessian_program(
            density.sum(), likelihood.names, likelihood.column_slices, names
        )
        value_and_gradient, hessian = program.evaluate_with_jacobian(point, best_fit.data)
        yield _TermComponent(
            term,
            None,
            np.array([index_by_name[name] for name in names]),
            gradient=value_and_gradient[0, 1:],
            precision=-hessian[0],
        )


def _is_elementwise(density: Expr, names: Sequence[str]) -> bool:
    """Return whether element i of ``density`` depends on no parameter other than ``names[i]``."""
    if density.size != len(names) or structure.collect_parameter_names([density]) - set(names):
        return False
    # Bit j of an element's bitmask is set if it depends on names[j].
    bitmasks = structure.compute_dependence_masks(density, names)
    return all(bitmask in (0, 1 << i) for i, bitmask in enumerate(bitmasks))


def _compute_information(
    term: PriorTerm, parameter_indices: Ints, best_fit: LocalCurvature
) -> Floats:
    """Return each element's Fisher information, or 1/width² if ``term`` is not a measurement."""
    likelihood, point = best_fit.likelihood, best_fit.point
    if term.measurement:
        observation = term.measurement.observation
        # The information is weight × (d argument / dθ)².
        argument, weight = observation.family.build_information(*observation.arguments)[0]
        (derivative,) = build_tangents([argument], term.elements)
        return likelihood.evaluate_graph(derivative * derivative * weight, point, best_fit.data)[0]

    # Integrate each element's density by the midpoint rule, and interpolate its quantiles.
    with np.errstate(all="ignore"):
        sigmas = np.abs(np.diagonal(best_fit.hessian)) ** -0.5
        offsets = np.outer([*-_WIDTH_GRID_OFFSETS[::-1], *_WIDTH_GRID_OFFSETS], sigmas)
        grid = np.clip(point + offsets, likelihood.lower, likelihood.upper)
        midpoints = (grid[1:] + grid[:-1]) / 2
        edges = grid[:, parameter_indices]
        log_densities = likelihood.evaluate_graph(
            _build_log_density(term), midpoints, best_fit.data
        )
        # fmax replaces NaN by −∞.
        log_masses = np.fmax(log_densities + np.log(np.diff(edges, axis=0)), -np.inf)
        cumulative_masses = np.cumsum(np.exp(log_masses - log_masses.max(axis=0)), axis=0)
        quantiles = [
            np.interp(_WIDTH_QUANTILES, masses / masses[-1], upper_edges)
            for masses, upper_edges in zip(cumulative_masses.T, edges[1:].T, strict=True)
        ]
        lower, upper = np.transpose(quantiles)
        return np.nan_to_num((2 / (upper - lower)) ** 2, nan=np.inf)


# Terms with weights


def _reweight_term(term: PriorTerm, weights: Floats) -> list[PriorTerm]:
    """Split ``term`` into terms with which its elements enter fits with ``weights``.

    ``weights`` has one value from 0 to 1 for each element. The result has up to four terms:

    - a measurement, of the weighted elements that can remain measured;
    - a penalty, of the other elements with a positive weight;
    - a prior, of the elements with the weight 0;
    - an unnamed prior, with the remainder of the elements whose weight is between 0 and 1.

    Their total density, together with `_compute_exponent_changes`, is that of ``term``.
    """
    density = _build_log_density(term)
    if not weights.any():
        return [PriorTerm(term.name, "prior", term.elements, density=density, remark="negligible")]

    is_partial = weights % 1 > 0  # strictly between 0 and 1
    weight_remark = f"weight {weights[is_partial].min():.2g}" if is_partial.any() else ""
    remainder = density * (1 - weights)  # the part that enters only the posterior
    is_measured = np.zeros(len(weights), dtype=bool)
    parts = []
    if term.measurement:
        observation = term.measurement.observation
        is_measured, measurement = _reweight_measurement(term.measurement, weights, weight_remark)
        if measurement:
            part = _select_part(term, "measurement", is_measured, density)
            parts.append(dataclasses.replace(part, measurement=measurement, density=None))
        if isinstance(observation.family, MultivariateNormalFamily):
            # The conditional density of the other elements is divided equally between them.
            assert measurement is not None  # the weights of its elements are 0 or 1
            conditional = density.sum() - measurement.log_likelihood_terms.sum()
            remainder = ex.broadcast(conditional / float((~is_measured).sum()), len(weights))
        elif isinstance(observation.family, PoissonFamily):
            # The power of θ is omitted here, because it moves to the base prior.
            rates = observation.arguments[0]
            remainder = ex.where(is_partial, rates * (weights - 1), remainder)

    is_penalty = (weights > 0) & ~is_measured
    if is_penalty.any():
        parts.append(_select_part(term, "penalty", is_penalty, density * weights, weight_remark))
    is_omitted = weights == 0
    if is_omitted.any():
        parts.append(_select_part(term, "prior", is_omitted, remainder, "negligible"))
    if is_partial.any():
        part = _select_part(term, "prior", is_partial, remainder)
        parts.append(dataclasses.replace(part, name=""))
    return parts


def _select_part(
    term: PriorTerm, role: str, element_mask: Bools, density: Expr, remark: str = ""
) -> PriorTerm:
    """Return a term with this ``role``, for the masked elements of ``term`` and ``density``."""
    elements = tuple(compress(term.elements, element_mask))
    return PriorTerm(
        term.name
        if element_mask.all()
        else validation.format_name_list(elements, _MAX_LISTED_ELEMENTS),
        role,
        elements,
        density=structure.restrict_to_elements(density, np.flatnonzero(element_mask)),
        may_be_multimodal=term.may_be_multimodal,
        remark=remark,
    )


def _reweight_measurement(
    measurement: PriorMeasurement, weights: Floats, weight_remark: str
) -> tuple[Bools, PriorMeasurement | None]:
    """Return the mask of the elements that remain measured, and their measurement if any do.

    If the family cannot be weighted, only the elements with the weight 1 remain measured.
    """
    scaled = _scale_observation(measurement.observation, weights)
    is_measured = weights > 0 if scaled else weights == 1
    indices = np.flatnonzero(is_measured)
    if not len(indices):
        return is_measured, None
    label = measurement.label
    if scaled and weight_remark:
        label += f", {weight_remark}"
    waiting_time = None
    if measurement.waiting_time and not weight_remark:
        waiting_time = select_elements(measurement.waiting_time, indices)
    observation = select_elements(scaled or measurement.observation, indices)
    return is_measured, PriorMeasurement(observation, label, waiting_time=waiting_time)


def _scale_observation(observation: Observation, weights: Floats) -> Observation | None:
    """Return an observation with ``weights`` times the log-likelihood, if the family has one."""
    if isinstance(observation.family, PoissonFamily | BinomialFamily):
        rate_or_trials, *other_arguments = observation.arguments
        return dataclasses.replace(
            observation,
            values=observation.values * weights,
            arguments=(rate_or_trials * weights, *other_arguments),
        )
    if isinstance(observation.family, NormalFamily):
        mean, sigma = observation.arguments
        scaled_sigma = sigma / np.sqrt(np.where(weights > 0, weights, 1.0))
        return dataclasses.replace(observation, arguments=(mean, scaled_sigma))
    return None


def _compute_exponent_changes(term: PriorTerm, weights: Floats) -> Floats:
    """Return the powers of θ that move from partly weighted counts to the base priors.

    In a prior term they would make a toy with a count of 0 impossible at its limit θ = 0.
    """
    if not (term.measurement and isinstance(term.measurement.observation.family, PoissonFamily)):
        return np.zeros(len(weights))
    return np.where(weights > 0, 1 - weights, 0.0) * term.measurement.observation.values
