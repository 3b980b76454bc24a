"""Refuses a posterior that is improper along a direction in which several parameters move.

Two free factors on one sample can be scaled against each other, and those of a positive and a
negative yield can grow together, with no change in any rate. `propriety` varies one parameter
at a time, so it cannot detect either. Here a linear program finds a direction in the null space
of the gradients at random points, and a long step along it confirms that ln L is constant.

A *base prior* is the prior of a nuisance parameter before its auxiliary measurement. A *probe* is
one of those random points, and a *candidate* is a parameter that may be part of the direction.
"""

import math

import numpy as np

from bayesnuis import validation
from bayesnuis.errors import ImproperPosterior
from bayesnuis.graph import expression as ex
from bayesnuis.graph.backends.program import Program, build_gradient_program
from bayesnuis.graph.structure import collect_parameter_names
from bayesnuis.likelihood.densities import Power
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.numerics.arrays import Bools, Floats
from bayesnuis.priors import base

_MAX_CANDIDATE_COUNT = 1000  # the null space costs the cube of this
_EXTRA_PROBE_COUNT = 8  # beyond one for each candidate, since a probe may have a negative rate
_PROBE_SPREAD = 0.1  # relative; enough to lift the rank, and rarely enough for a negative rate
_NULL_TOLERANCE = 1e-10  # relative singular value; an exact symmetry gives about 1e-16
_MIN_COMPONENT = 1e-6  # of a direction whose components are at most 1; the LP solver's tolerance
_CHECK_FACTOR = 1e3  # by which a direction is followed to confirm that the likelihood is constant
_CONSTANT_TOLERANCE = 1e-4  # of ln L after that step, which amplifies the direction's error
# A constraint that is lower at 0, relative to its peak, adds under 0.1% in 14 e-folds.
_MIN_LOG_HEIGHT = math.log(1e-3 / 14)


def require_no_flat_direction(likelihood: Likelihood, data: Floats, start: Floats) -> None:
    """Raise `ImproperPosterior` if base priors have infinite mass along a symmetry of the rates.

    Parameters
    ----------
    likelihood : Likelihood
        The model, with its base priors.
    data : ndarray, shape (column_count,)
        The observed data.
    start : ndarray, shape (parameter_count,)
        A point of finite likelihood.
    """
    if len(base.get_free_nuisances(likelihood)) < 2:
        return  # the POI's tails show a degeneracy with a single nuisance parameter
    # Find the parameters that can move without limit, and in which direction.
    lower, upper = np.array([base.get_prior_support(p) for p in likelihood.parameters]).T
    nuisance_mask = likelihood.layout.nuisance_mask
    is_unconstrained = _find_unconstrained_parameters(likelihood)
    can_reach_infinity = is_unconstrained & np.isinf(upper) & nuisance_mask
    if not can_reach_infinity.any():
        return
    is_weakly_constrained = _find_weakly_constrained_parameters(likelihood, data, start)
    can_reach_zero = (is_unconstrained | is_weakly_constrained) & (lower <= 0) & (start > 0)
    can_reach_minus_infinity = is_unconstrained & np.isinf(lower) & nuisance_mask
    candidate_count = int((can_reach_zero | is_unconstrained).sum())
    if not 2 <= candidate_count <= _MAX_CANDIDATE_COUNT:
        return

    # Evaluate the gradient of ln L, without the auxiliary measurements, at the probes.
    pairs = zip(likelihood.observations, likelihood.observation_terms, strict=True)
    main_terms = ex.sum_all([terms for observation, terms in pairs if not observation.auxiliary])
    program = build_gradient_program(main_terms, likelihood.names, likelihood.column_slices)
    points = _draw_probes(start, lower, upper, candidate_count + _EXTRA_PROBE_COUNT)
    outputs = program(points, data)
    is_finite = np.isfinite(outputs).all(axis=1)
    if is_finite.sum() < 2:
        return
    points, gradients = points[is_finite], outputs[is_finite, 1:]

    # Test for a scaling symmetry. `gradients * points` is the gradient in the logarithms.
    # Scaling by exp(t × direction) multiplies the prior mass by exp(t × direction · exponents).
    exponents = 1 + np.array([base.get_prior_exponent(p) for p in likelihood.parameters])
    scaling = _find_null_direction(
        gradients * points, can_reach_infinity & (start > 0), can_reach_zero, exponents
    )
    if scaling.any() and _is_constant(program, points, points * _CHECK_FACTOR**scaling, data):
        raise _build_error(likelihood, scaling, "product or ratio")

    # Test for a translation symmetry, with each parameter in units of its start value.
    sizes = np.where(start == 0, 1.0, np.abs(start))
    shift = _find_null_direction(
        gradients * sizes, can_reach_infinity, can_reach_minus_infinity, None
    )
    is_divergent = exponents[shift != 0].sum() >= 0
    moved_points = points + _CHECK_FACTOR * sizes * shift
    if shift.any() and is_divergent and _is_constant(program, points, moved_points, data):
        raise _build_error(likelihood, shift, "sum or difference")


def _find_unconstrained_parameters(likelihood: Likelihood) -> Bools:
    """Return the free parameters with a power-law prior and no constraint of any other kind."""
    graphs = [argument for o in likelihood.observations if o.auxiliary for argument in o.arguments]
    constrained = collect_parameter_names([*graphs, likelihood.prior, likelihood.penalty])
    if likelihood.poi_prior is not None:
        constrained.add(likelihood.layout.poi_name)
    return ~likelihood.fixed_mask & [
        isinstance(p.prior, Power) and p.name not in constrained for p in likelihood.parameters
    ]


def _find_weakly_constrained_parameters(
    likelihood: Likelihood, data: Floats, start: Floats
) -> Bools:
    """Return the measured parameters whose constraint does not keep them away from 0."""
    points = np.array([start, np.zeros_like(start)])
    weak_names: set[str] = set()
    for observation, terms in zip(
        likelihood.observations, likelihood.observation_terms, strict=True
    ):
        if observation.auxiliary and len(observation.labels) == terms.size:
            with np.errstate(all="ignore"):
                at_start, at_zero = likelihood.evaluate_graph(terms, points, data)
                is_weak = at_zero - at_start > _MIN_LOG_HEIGHT
            weak_names.update(np.array(observation.labels)[is_weak].tolist())
    return ~likelihood.fixed_mask & [
        isinstance(p.prior, Power) and p.name in weak_names for p in likelihood.parameters
    ]


def _draw_probes(start: Floats, lower: Floats, upper: Floats, count: int) -> Floats:
    """Return ``count`` generic points near ``start``, the same ones in every call."""
    noise = _PROBE_SPREAD * np.random.default_rng(0).standard_normal((count, len(start)))
    return np.clip(np.where(start == 0, noise, start * np.exp(noise)), lower, upper)


def _find_null_direction(
    gradients: Floats, can_increase: Bools, can_decrease: Bools, exponents: Floats | None
) -> Floats:
    """Return a direction that is orthogonal to every row of ``gradients``, or zeros.

    Its components have the allowed signs, one of ``can_increase`` is positive, and its product
    with ``exponents`` is not negative.
    """
    direction = np.zeros(gradients.shape[1])
    norms = np.linalg.norm(gradients, axis=0)
    columns = np.flatnonzero((can_increase | can_decrease) & (norms > 0))
    if len(columns) < 2:
        return direction
    _, singular_values, vectors = np.linalg.svd(gradients[:, columns] / norms[columns])
    rank = int((singular_values > _NULL_TOLERANCE * singular_values[0]).sum())
    if rank == len(columns):
        return direction
    from scipy.optimize import linprog

    # The first `rank` singular vectors span the gradients, and the others the null space.
    equalities = vectors[:rank] * norms[columns]
    equalities /= np.abs(equalities).max(axis=1, keepdims=True)
    is_involved = np.abs(vectors[rank:]).max(axis=0) > _MIN_COMPONENT
    # Maximize one component at a time over the null space, until one can be positive.
    for index in np.flatnonzero(is_involved & can_increase[columns]):
        solution = linprog(
            np.where(np.arange(len(columns)) == index, -1.0, 0.0),
            A_ub=None if exponents is None else -exponents[None, columns],
            b_ub=None if exponents is None else [0.0],
            A_eq=equalities,
            b_eq=np.zeros(rank),
            bounds=np.column_stack([-1.0 * can_decrease[columns], 1.0 * can_increase[columns]]),
        )
        if solution.success and solution.x[index] > _MIN_COMPONENT:
            direction[columns] = np.where(np.abs(solution.x) > _MIN_COMPONENT, solution.x, 0.0)
            break
    return direction


def _is_constant(program: Program, points: Floats, moved_points: Floats, data: Floats) -> bool:
    """Return whether ln L is the same at ``points`` and at ``moved_points``."""
    before, after = (program(rows, data)[:, 0] for rows in (points, moved_points))
    return bool(np.allclose(before, after, rtol=_CONSTANT_TOLERANCE, atol=_CONSTANT_TOLERANCE))


def _build_error(likelihood: Likelihood, direction: Floats, relation: str) -> ImproperPosterior:
    """Return the error that names the parameters with a component in ``direction``."""
    names = [likelihood.names[i] for i in np.flatnonzero(direction)]
    unbounded_names = [likelihood.names[i] for i in np.flatnonzero(direction > 0)]
    return ImproperPosterior(
        f"the posterior is improper: the rates depend only on a {relation} of "
        f"{validation.format_name_list(names, 6)}, and the base priors have infinite weight where "
        f"that is constant. Fix {unbounded_names[0]} (model.fix or --fix), or give it a "
        "measurement or a proper base prior"
    )
