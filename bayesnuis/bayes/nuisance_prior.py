"""The density of the nuisance parameters given only their measurements and base priors.

Hybrid and prior-predictive methods average over this density. If the parameters are independent,
each one's density is tabulated on a fine grid, which gives draws by inverting the cumulative
distribution, and Gauss rules. Dependent parameters are sampled with NUTS.

A *base prior* is the prior of a nuisance parameter before its auxiliary measurement. The variables
u are the nuisance parameters transformed to the real line; see `Integrand`.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bayesnuis import validation
from bayesnuis.bayes import propriety
from bayesnuis.bayes.density.integrand import Integrand
from bayesnuis.bayes.mcmc.target import TargetDensity
from bayesnuis.bayes.quadrature.applicability import MAX_COUPLED_NUISANCES
from bayesnuis.errors import NotApplicable
from bayesnuis.graph import expression as ex
from bayesnuis.graph import structure
from bayesnuis.graph.backends.program import Program
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.likelihood.simulation import can_simulate
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats

# A node at t lies 2 sinh(t/2) standard deviations from the peak, which covers heavy tails.
_GRID_T = np.linspace(-22.0, 22.0, 2201)
_MAX_EDGE_MASS = 1e-9  # a density with more probability on an outermost node is improper
_MIN_NODE_MASS = 1e-40  # nodes with less probability are omitted from a Gauss rule
# Rejection sampling is abandoned if a batch of this size has a lower acceptance rate.
_MIN_TRIAL_COUNT = 2000
_MIN_ACCEPTANCE_RATE = 0.01


class _IndependentDensities(NamedTuple):
    """The tabulated density of each free nuisance parameter.

    ``grid`` holds values of the unbounded variables u, and ``masses`` their probabilities. Both
    have shape (node_count, free_nuisance_count).
    """

    integrand: Integrand
    grid: Floats
    masses: Floats


def _build_constraint_integrand(model: Model) -> Integrand:
    """Build the integrand in which only auxiliary observations depend on the parameters."""
    likelihood, layout = model.likelihood, model.layout

    def build_constraint_likelihood() -> Likelihood:
        # The start for the likelihood's original data, since models with other data share it.
        start = Model.from_likelihood(likelihood, model.description).penalized_profile.start
        # Evaluate the main observations and the POI at `start`, which makes them constants. The
        # data keep their columns.
        observations = []
        for observation in likelihood.observations:
            if observation.auxiliary:
                observations.append(observation)
            else:
                constants = ex.substitute(observation.arguments, likelihood.names, start)
                observations.append(dataclasses.replace(observation, arguments=tuple(constants)))
        penalty, prior = ex.substitute(
            [likelihood.penalty, likelihood.prior], (layout.poi_name,), start[[layout.poi_index]]
        )
        return Likelihood(
            likelihood.parameters,
            observations,
            penalty=penalty,
            prior=prior,
            poi_count=layout.poi_count,
        )

    constraints = likelihood.get_cached("calibrations", build_constraint_likelihood)
    integrand = Integrand.get_shared(constraints, transform_rates=False)
    # A parameter that is in no remaining term has a proper density only within two bounds.
    constrained_names = structure.collect_parameter_names(integrand.natural_terms)
    is_bounded = np.isfinite(integrand.transform.high - integrand.transform.low)
    unconstrained_names = [
        name
        for name, has_bounds in zip(integrand.layout.nuisance_names, is_bounded, strict=True)
        if not (has_bounds or name in constrained_names)
    ]
    if unconstrained_names:
        raise NotApplicable(
            f"{validation.format_name_list(unconstrained_names, 5)} has no measurement, prior or "
            "bounds to average over; give it one, fix it, or use a method that profiles it"
        )
    return integrand


def _build_start_point(model: Model, integrand: Integrand) -> Floats:
    """Return the measured values as a point of ``integrand``, with a POI of 0."""
    measured = model.likelihood.compute_measured_values(model.data)[0]
    point = np.where(np.isnan(measured), model.penalized_profile.start, measured)
    return integrand.layout.build_points(0.0, integrand.convert_to_unbounded(point))


def _tabulate_densities(model: Model) -> _IndependentDensities | None:
    """Tabulate each parameter's density, or return None if the parameters are dependent."""
    integrand = _build_constraint_integrand(model)
    if any(bitmask.bit_count() > 1 for bitmask in integrand.coupled_bitmasks):
        return None
    layout = integrand.layout

    def compile_programs() -> tuple[TargetDensity, Program]:
        terms = ex.concat(integrand.terms)
        # Output k + 1 sums the terms of variable k, and output 0 the constant terms.
        bitmasks = structure.compute_dependence_masks(terms, layout.nuisance_names)
        output_indices = [bitmask.bit_length() for bitmask in bitmasks]
        sums = ex.scatter_add(terms, output_indices, 1 + len(layout.nuisance_names))
        program = Program(sums, layout.names, integrand.likelihood.column_slices)
        return TargetDensity(integrand, None, 0.0), program

    target, program = integrand.likelihood.get_cached(("by parameter", integrand), compile_programs)
    peak, _, precision = target.find_conditional_mode(
        _build_start_point(model, integrand), model.data
    )
    # One grid for each variable, scaled to its width. cosh(t/2) is the spacing of the nodes.
    grid = peak + (2 * np.sinh(_GRID_T / 2))[:, None] / np.sqrt(np.diagonal(precision))
    log_masses = program(grid, model.data)[:, 1:] + np.log(np.cosh(_GRID_T / 2))[:, None]
    log_masses = np.where(log_masses < np.inf, log_masses, -np.inf)  # replaces NaN and +∞
    masses = np.exp(log_masses - log_masses.max(axis=0))
    masses /= masses.sum(axis=0)
    is_improper = masses[[0, -1]].max(axis=0) > _MAX_EDGE_MASS
    if is_improper.any():
        raise NotApplicable(
            f"the measurement and base prior of {layout.nuisance_names[is_improper.argmax()]} give "
            "no proper density to average over; give it another base prior"
        )
    return _IndependentDensities(integrand, grid[:, layout.nuisance_indices], masses)


def _get_densities(model: Model) -> _IndependentDensities | None:
    """Return `_tabulate_densities`, cached on ``model``."""
    return model.get_cached("prior tables", lambda: _tabulate_densities(model))


def _convert_to_points(integrand: Integrand, u: Floats) -> Floats:
    """Convert rows of unbounded variables to points of the likelihood, with a POI of NaN."""
    return integrand.convert_to_natural(integrand.layout.build_points(math.nan, u))


def draw_nuisances(model: Model, count: int, rng: np.random.Generator) -> Floats:
    """Draw the nuisance parameters from the density of their measurements and base priors.

    Parameters
    ----------
    model : Model
        The model. Only its auxiliary data are used.
    count : int
        The number of draws.
    rng : numpy.random.Generator
        The source of randomness.

    Returns
    -------
    ndarray, shape (count, parameter_count)
        Points whose POI is NaN. They may give negative rates: see `draw_feasible_points`.

    Raises
    ------
    NotApplicable
        If a parameter has no proper density.
    """
    model = propriety.fix_zero_count_parameters(model, model.data)
    if not model.nuisances:
        return _convert_to_points(Integrand.get_shared(model.likelihood), np.empty((count, 0)))
    densities = _get_densities(model)
    if densities is None:
        return _draw_with_nuts(model, count, rng)
    # Inverse transform sampling. Half of the mass of each node lies below it.
    cumulative = np.cumsum(densities.masses, axis=0) - densities.masses / 2
    columns = [
        np.interp(rng.random(count), probabilities, nodes)
        for probabilities, nodes in zip(cumulative.T, densities.grid.T, strict=True)
    ]
    return _convert_to_points(densities.integrand, np.column_stack(columns))


def _draw_with_nuts(model: Model, count: int, rng: np.random.Generator) -> Floats:
    """Return `draw_nuisances` for dependent parameters."""
    from bayesnuis.bayes.mcmc.sampling import NutsSampler

    integrand = _build_constraint_integrand(model)
    target = TargetDensity(integrand, None, 0.0)
    whitening = target.build_whitening(_build_start_point(model, integrand), model.data)
    sampler = NutsSampler(target, model.data, None, whitening, rng)
    sampler.warm_up()
    if sampler.draw_count < count:
        sampler.extend(count - sampler.draw_count)
    draws = sampler.target.to_integrand_points(sampler.flat_draws)
    rows = rng.choice(len(draws), count, replace=count > len(draws))
    return _convert_to_points(integrand, draws[rows, integrand.layout.nuisance_indices])


def draw_feasible_points(
    model: Model,
    fixed: float | Floats,
    count: int,
    rng: np.random.Generator,
    draw_poi: Callable[[int], Floats] | None = None,
) -> Floats:
    """Draw points from which toys can be simulated, rejecting those with a negative rate.

    Parameters
    ----------
    model : Model
        The model. Only its auxiliary data are used.
    fixed : float or ndarray, shape (parameter_count,) or (count, parameter_count)
        The value of the POI, or points that are NaN wherever a value is to be drawn.
    count : int
        The number of points.
    rng : numpy.random.Generator
        The source of randomness.
    draw_poi : callable, optional
        Returns the requested number of POI values, which replace those of ``fixed``. The
        rejection then truncates the density of the POI too.

    Returns
    -------
    ndarray, shape (count, parameter_count)
        The points.

    Raises
    ------
    NotApplicable
        If a parameter has no proper density, or over 99% of the draws are rejected.
    """
    layout = model.layout
    points = np.empty((count, len(model.parameters)))
    if np.ndim(fixed) == 0:
        fixed = layout.build_points(fixed, np.full(len(layout.nuisance_names), np.nan))
    fixed_points = np.broadcast_to(fixed, points.shape)
    pending_rows = np.arange(count)
    trials_per_row = 1
    while len(pending_rows):
        # As rows are filled, each pending row gets more trials, so that the batch stays large.
        rows = np.tile(pending_rows, trials_per_row)
        draws = draw_nuisances(model, len(rows), rng)
        candidates = np.where(np.isnan(fixed_points[rows]), draws, fixed_points[rows])
        if draw_poi is not None:
            candidates[:, layout.poi_index] = draw_poi(len(rows))
        is_feasible = can_simulate(model.likelihood, candidates)
        if len(rows) >= _MIN_TRIAL_COUNT and is_feasible.mean() < _MIN_ACCEPTANCE_RATE:
            raise NotApplicable(
                "nearly all of the nuisance parameters' prior gives a negative rate; bound them, "
                "or use a method that profiles them"
            )
        points[rows[is_feasible]] = candidates[is_feasible]
        pending_rows = np.setdiff1d(pending_rows, rows[is_feasible])
        trials_per_row = math.ceil(max(count, _MIN_TRIAL_COUNT) / max(len(pending_rows), 1))
    return points


def build_nuisance_rule(model: Model, order: int) -> tuple[Floats, Floats] | None:
    """Build a quadrature rule for the density: the product of a Gauss rule for each parameter.

    Parameters
    ----------
    model : Model
        The model. Only its auxiliary data are used.
    order : int
        The number of nodes for each parameter.

    Returns
    -------
    tuple of ndarray, or None
        The points, shape (node_count, parameter_count), whose POI is NaN, and their weights,
        shape (node_count,). None if the parameters are dependent or number more than
        `MAX_COUPLED_NUISANCES`.
    """
    model = propriety.fix_zero_count_parameters(model, model.data)
    if not model.nuisances:
        return draw_nuisances(model, 1, np.random.default_rng(0)), np.ones(1)
    if len(model.nuisances) > MAX_COUPLED_NUISANCES or (densities := _get_densities(model)) is None:
        return None
    integrand, transform = densities.integrand, densities.integrand.transform
    points = _convert_to_points(integrand, densities.grid[:1])
    weights = np.ones(1)
    natural_grid = transform.convert_to_natural(densities.grid)
    for variable, parameter_index in enumerate(integrand.free_indices):
        has_mass = densities.masses[:, variable] > _MIN_NODE_MASS
        masses = densities.masses[has_mass, variable]
        u, theta = densities.grid[has_mass, variable], natural_grid[has_mass, variable]
        # A rule converges fastest in the variable in which the density is more nearly normal.
        if _compute_kurtosis(u, masses) < _compute_kurtosis(theta, masses):
            u_nodes, node_weights = _build_gauss_rule(u, masses, order)
            u_rows = np.repeat(u_nodes[:, None], len(integrand.free_indices), axis=1)
            nodes = transform.convert_to_natural(u_rows)[:, variable]
        else:
            nodes, node_weights = _build_gauss_rule(theta, masses, order)
        # Extend the product rule: pair each existing point with each new node.
        points = np.repeat(points, len(nodes), axis=0)
        points[:, parameter_index] = np.tile(nodes, len(weights))
        weights = np.outer(weights, node_weights).reshape(-1)
    return points, weights


def _compute_kurtosis(values: Floats, masses: Floats) -> float:
    """Return the fourth standardized moment of a discrete distribution."""
    squares = (values - masses @ values) ** 2
    return float(masses @ squares**2 / (masses @ squares) ** 2)


def _build_gauss_rule(values: Floats, masses: Floats, order: int) -> tuple[Floats, Floats]:
    """Return the nodes and weights of Golub and Welsch's rule for a discrete distribution.

    The Lanczos process gives the Jacobi matrix, whose eigenvalues are the nodes.
    """
    mean = masses @ values
    std = math.sqrt(masses @ (values - mean) ** 2)
    standardized = (values - mean) / std
    order = min(order, len(values) // 2)
    # Row k is the orthonormal polynomial of degree k at `values`, times √masses.
    basis = np.zeros((order, len(values)))
    basis[0] = np.sqrt(masses / masses.sum())
    for k in range(1, order):
        vector = standardized * basis[k - 1]
        for _ in range(2):  # the second pass removes the rounding error of the first
            vector -= basis[:k].T @ (basis[:k] @ vector)
        basis[k] = vector / np.linalg.norm(vector)
    nodes, eigenvectors = np.linalg.eigh(basis * standardized @ basis.T)
    return np.clip(mean + std * nodes, values.min(), values.max()), eigenvectors[0] ** 2
