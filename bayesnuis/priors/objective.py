"""The objective priors, which follow from the Fisher information I.

With mu the POI and θ the nuisance parameters:

- ``"reference"`` is √I(mu | θ), inside the integral over θ (`build_conditional_jeffreys`).
- ``"jeffreys"`` is √I(mu | θ) at the nominal θ (`build_jeffreys_log_density`).
- ``"jeffreys-joint"`` is √det I(mu, θ) (`build_joint_jeffreys`).

I(mu | θ) is the information on mu with θ known. A *weight* is a factor of the prior that depends on
θ (`weights.PriorWeight`). `base` defines the base priors.
"""

from collections.abc import Callable

import numpy as np

from bayesnuis.errors import ConvergenceError, NotApplicable
from bayesnuis.graph import expression as ex
from bayesnuis.graph import structure
from bayesnuis.graph.derivatives import build_tangents
from bayesnuis.likelihood.families.events import EventFamily
from bayesnuis.likelihood.families.standard import PoissonFamily
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.priors.base import build_base_prior_terms
from bayesnuis.priors.prior import ResolvedPrior, compute_flat_log_density
from bayesnuis.priors.weights import PriorWeight

_MAX_NUMPY_FLOATS = 2**16  # a larger grid repays the time that Numba needs to load
_MAX_BATCH_FLOATS = 2**21  # limits the memory of a batch of information matrices
# An information matrix with a unit diagonal is singular if an eigenvalue is below this.
_MIN_EIGENVALUE = 1e-13


def build_jeffreys_prior(model: Model) -> ResolvedPrior:
    """Build the prior ``"jeffreys"``."""
    return ResolvedPrior("jeffreys", model.bounds, build_jeffreys_log_density(model))


def build_joint_jeffreys_prior(model: Model) -> ResolvedPrior:
    """Build the prior ``"jeffreys-joint"``."""
    weight = build_joint_jeffreys(model)
    return ResolvedPrior("jeffreys-joint", model.bounds, compute_flat_log_density, weight)


def build_reference_prior(model: Model) -> ResolvedPrior:
    """Build the prior ``"reference"``, with a note where it is not known to be that prior."""
    weight = build_conditional_jeffreys(model)
    notes: tuple[str, ...] = ()
    if not has_linear_rates(model):
        notes = (
            f"The rates are not Poisson and linear in {model.poi}, so this prior is the "
            f"conditional Jeffreys prior √I({model.poi} | nuisance parameters).",
        )
    return ResolvedPrior("reference", model.bounds, compute_flat_log_density, weight, notes=notes)


def build_conditional_jeffreys(model: Model) -> PriorWeight:
    """Build the weight √I(mu | θ).

    This is method 1 of Demortier, Jain and Prosper, Phys. Rev. D 82 (2010) 034002.

    Parameters
    ----------
    model : Model

    Returns
    -------
    PriorWeight
        A weight that has only ``information``. It is cached on the likelihood.

    Raises
    ------
    NotApplicable
        If no observation depends on the POI, or the information cannot be computed.
    """
    information = model.likelihood.poi_information_terms
    if information.uniform_value == 0:
        raise NotApplicable(f"no observation depends on {model.poi}, so it has no objective prior")
    model.get_cached("information check", lambda: _validate_numerical_information(model))
    return model.likelihood.get_cached_for_graph(
        "information weight", lambda: PriorWeight("information", information=information)
    )


def _validate_numerical_information(model: Model) -> None:
    """Raise `NotApplicable` if the information needs a quadrature that fails.

    Priors share one integration pass, so an error raised there would fail all of them.
    """
    information = model.likelihood.poi_information_terms
    if any(node.op == "external" for node in ex.sort_topologically([information])):
        model.likelihood.evaluate_graph(information, model.penalized_profile.start, model.data)


def has_linear_rates(model: Model) -> bool:
    """Return whether the POI enters only Poisson rates or event intensities, and those linearly."""

    def analyze_graph() -> bool:
        observations = [
            observation
            for observation in model.likelihood.observations
            if model.poi in structure.collect_parameter_names(observation.arguments)
        ]
        rates = [observation.arguments[0] for observation in observations]
        second_derivatives = build_tangents(build_tangents(rates, [model.poi]), [model.poi])
        is_poisson = all(
            isinstance(observation.family, PoissonFamily | EventFamily)
            for observation in observations
        )
        return is_poisson and all(
            derivative.uniform_value == 0 for derivative in second_derivatives
        )

    return model.likelihood.get_cached_for_graph("linear rates", analyze_graph)


def _compute_log_root_information(model: Model, poi_values: Floats, points: Floats) -> Floats:
    """Return ln √I(mu | θ), with a row for the θ of each point and a column for each POI value."""
    likelihood = model.likelihood
    graph = build_conditional_jeffreys(model).graph
    # Every combination of θ and POI value, shape (point_count, value_count, parameter_count).
    grid = model.layout.build_points(poi_values, points[:, None, model.layout.nuisance_indices])
    grid = grid.reshape(-1, points.shape[1])
    if grid.size <= _MAX_NUMPY_FLOATS:
        values = likelihood.evaluate_graph(graph, grid, model.data)
    else:
        values = likelihood.get_program("log root information", lambda: graph)(grid, model.data)
    # A negative rate gives NaN. The likelihood is 0 there, so the prior may be too.
    return np.where(np.isnan(values), -np.inf, values).reshape(len(points), len(poi_values))


def _fit_nominal_points(model: Model, data: Floats | None) -> Floats:
    """Return the nominal points from a fit with all priors as penalties, or else without them.

    The first fit fails if a prior is infinite at a bound, as Beta(1/2, 1/2) is.
    """
    if model.penalized_profile is model.profile or model.likelihood.missing_role_message:
        return model.penalized_profile.compute_nominal_points(data)
    try:
        points = model.penalized_profile.compute_nominal_points(data)
    except ConvergenceError:
        return model.profile.compute_nominal_points(data)
    has_failed = np.isnan(points[:, model.layout.nuisance_indices]).any(axis=1)
    if data is not None and has_failed.any():
        points[has_failed] = model.profile.compute_nominal_points(data[has_failed])
    return points


def build_jeffreys_log_density(model: Model) -> Callable[[Floats, Floats], Floats]:
    """Build ln √I(mu | θ), with θ at its nominal value: as measured, or else as fitted.

    Parameters
    ----------
    model : Model

    Returns
    -------
    callable
        A function of POI values and rows of data, as `ResolvedPrior.log_density`.

    Raises
    ------
    NotApplicable
        As `build_conditional_jeffreys` does.
    """
    likelihood = model.likelihood
    graph = build_conditional_jeffreys(model).graph
    nuisance_names = structure.collect_parameter_names([graph]) & set(model.nuisances)
    nuisance_indices = [likelihood.names.index(name) for name in nuisance_names]

    def find_nominal_points(data: Floats | None) -> Floats:
        points = likelihood.compute_measured_values(model.data if data is None else data)
        if np.isnan(points[:, nuisance_indices]).any():
            return _fit_nominal_points(model, data)
        return points

    def compute_log_density(poi_values: Floats, data: Floats) -> Floats:
        # The cached point serves if I does not depend on θ, or if the data are the observed ones.
        if not nuisance_names or (len(data) == 1 and (data[0] == model.data).all()):
            points = model.get_cached("jeffreys point", lambda: find_nominal_points(None))
        else:
            points = find_nominal_points(data)
        return _compute_log_root_information(model, poi_values, points)

    return compute_log_density


def build_joint_jeffreys(model: Model) -> PriorWeight:
    """Build the weight √det I over all free parameters, which replaces the base priors.

    Parameters
    ----------
    model : Model

    Returns
    -------
    PriorWeight
        Its terms cancel the base priors.

    Raises
    ------
    NotApplicable
        If I is singular at the start point of the fits.
    """
    likelihood = model.likelihood
    free_indices = np.flatnonzero(~likelihood.fixed_mask)

    def compute_scaled_information(points: Floats) -> tuple[Floats, Floats]:
        """Return I scaled to a unit diagonal, and the ln √det that the scaling removed."""
        information = likelihood.compute_fisher_information(points)[
            :, free_indices[:, None], free_indices
        ]
        scales = np.sqrt(np.diagonal(information, axis1=1, axis2=2))
        scaled = information / scales[:, :, None] / scales[:, None, :]
        return np.nan_to_num(scaled, posinf=0.0, neginf=0.0), np.log(scales).sum(axis=1)

    def compute_log_root_determinant(points: Floats) -> Floats:
        batch_count = len(points) * len(likelihood.names) ** 2 // _MAX_BATCH_FLOATS + 1
        batch_values = []
        for batch in np.array_split(points, batch_count):
            with np.errstate(all="ignore"):
                scaled, log_scale = compute_scaled_information(batch)
                sign, log_determinant = np.linalg.slogdet(scaled)
                batch_values.append(np.where(sign > 0, log_determinant / 2 + log_scale, -np.inf))
        values = np.concatenate(batch_values)
        return np.where(np.isfinite(values), values, -np.inf)

    # Reject a singular I, and name the largest component of its null vector.
    with np.errstate(all="ignore"):
        scaled_at_start, _ = compute_scaled_information(model.penalized_profile.start[None])
        eigenvalues, eigenvectors = np.linalg.eigh(scaled_at_start[0])
    if eigenvalues[0] < _MIN_EIGENVALUE:
        name = likelihood.names[free_indices[np.abs(eigenvectors[:, 0]).argmax()]]
        raise NotApplicable(
            f"the Fisher information is singular (the observations do not determine {name}), so "
            "there is no joint Jeffreys prior; use 'reference', or fix that parameter"
        )
    return PriorWeight(
        "determinant",
        terms=-build_base_prior_terms(likelihood),
        function=compute_log_root_determinant,
    )
