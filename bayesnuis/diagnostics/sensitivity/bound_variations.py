"""The rows of a sensitivity study that move the declared bounds on which a posterior depends.

A *declared* bound is one that is not natural, such as an arbitrary upper end of a range. It is
*active* if the posterior has mass near it; see `models.active_bounds`. Each row recomputes the
interval with the bound moved *outward*, which widens the range, or else *inward*. The *support* of
a prior is the range in which it is positive.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from bayesnuis import validation
from bayesnuis.bayes.solver import PosteriorSolver
from bayesnuis.diagnostics.sensitivity.variations import Variation
from bayesnuis.models.active_bounds import ParameterBound, get_bound_table
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.priors import base
from bayesnuis.priors.prior import ResolvedPrior, format_prior_label

DECLARED_BOUNDS = "declared bounds"  # a value of `Variation.choice`
# Each row needs a separate posterior, so more nuisance parameters than this are moved in one row.
_MAX_SEPARATE_ROWS = 3
_INWARD_FRACTION = 0.25  # of the range, for a bound beyond which the prior is zero


def build_bound_variations(
    solver: PosteriorSolver, prior_spec: Any, bounds: Sequence[ParameterBound]
) -> list[Variation]:
    """Define rows that move active bounds.

    Parameters
    ----------
    solver : PosteriorSolver
        The study's solver.
    prior_spec
        The prior on the POI for these rows.
    bounds : sequence of ParameterBound
        The bounds to move.

    Returns
    -------
    list of Variation
        One for the POI's bounds, if there are any. Then one for each nuisance parameter, or one
        for all of them if they are more than three.
    """
    model = solver.original_model
    prior_label = format_prior_label(prior_spec)
    bounds_by_parameter: dict[int, list[ParameterBound]] = {}
    for bound in bounds:
        bounds_by_parameter.setdefault(bound.parameter_index, []).append(bound)
    variations = []

    # The row for the POI. Removing its bounds leaves those of the nuisance parameters.
    if poi_bounds := bounds_by_parameter.pop(model.layout.poi_index, None):
        support = solver.resolve_prior(prior_spec).support
        moved_bounds = [_move_outward(bound, support) for bound in poi_bounds]
        build_problem = partial(_build_with_poi_bounds, prior_spec, moved_bounds)
        label = _format_label(moved_bounds)
        variations.append(Variation(prior_label, label, DECLARED_BOUNDS, build_problem))

    bound_groups = list(bounds_by_parameter.values())
    if len(bound_groups) > _MAX_SEPARATE_ROWS:
        bound_groups = [list(itertools.chain(*bound_groups))]
    for group in bound_groups:
        moved_bounds = [_move_nuisance_bound(model, bound) for bound in group]
        build_problem = partial(_build_with_nuisance_bounds, prior_spec, moved_bounds)
        label = _format_label(moved_bounds)
        variations.append(Variation(prior_label, label, DECLARED_BOUNDS, build_problem))
    return variations


def _format_label(moved_bounds: Sequence[ParameterBound]) -> str:
    """Return the column ``nuisance_prior`` of a row."""
    return f"bound moved to {validation.format_name_list(map(str, moved_bounds), 2)}"


def _compute_outward_step(bound: ParameterBound, limits: tuple[float, float]) -> float:
    """Return the signed step that doubles a finite range, or else the bound's distance from 0."""
    lower, upper = limits
    distance = upper - lower if math.isfinite(upper - lower) else abs(bound.value)
    return distance if bound.is_upper else -distance


def _move_outward(bound: ParameterBound, limits: tuple[float, float]) -> ParameterBound:
    """Move ``bound`` one step outward. If that would change its sign or make it 0, halve it."""
    value = bound.value + _compute_outward_step(bound, limits)
    keeps_sign = value * bound.value > 0
    return bound._replace(value=value if keeps_sign else bound.value / 2)


def _move_nuisance_bound(model: Model, bound: ParameterBound) -> ParameterBound:
    """Move ``bound`` outward, or inward if the parameter's prior is zero beyond it."""
    likelihood, index = model.likelihood, bound.parameter_index
    lower, upper = get_bound_table(likelihood, with_base_priors=True).values[:, index].tolist()
    # Just beyond the bound, test both the declared support and the value of the log prior.
    outside_point = model.penalized_profile.start.copy()
    outside_point[index] = bound.step_outside()
    prior_lower, prior_upper = likelihood.parameters[index].prior.support
    if prior_lower < outside_point[index] < prior_upper:
        log_prior_graph = base.build_base_prior_terms(likelihood).sum()
        if np.isfinite(likelihood.evaluate_graph(log_prior_graph, outside_point, model.data)).all():
            return _move_outward(bound, (lower, upper))
    step = _compute_outward_step(bound, (lower, upper))
    return bound._replace(value=bound.value - _INWARD_FRACTION * step)


def _build_solver(solver: PosteriorSolver, bounds: Sequence[ParameterBound]) -> PosteriorSolver:
    """Return a solver for the model with these ``bounds``. A start outside them is dropped."""
    model = solver.original_model
    for bound in bounds:
        parameter = model.likelihood.parameters[bound.parameter_index]
        lower = parameter.lower if bound.is_upper else bound.value
        upper = bound.value if bound.is_upper else parameter.upper
        start = parameter.start if lower < parameter.start < upper else math.nan
        side = "upper" if bound.is_upper else "lower"
        model = model.with_parameter_fields(
            bound.parameter_index, start=start, **{side: bound.value}
        )
    return PosteriorSolver(model, solver.engine, solver.rtol, solver.seed)


def _build_with_nuisance_bounds(
    prior_spec: Any, bounds: Sequence[ParameterBound], solver: PosteriorSolver
) -> tuple[PosteriorSolver, ResolvedPrior]:
    """Return the solver and the prior of a row that moves nuisance parameters' bounds."""
    moved_solver = _build_solver(solver, bounds)
    return moved_solver, moved_solver.resolve_prior(prior_spec)


def _build_with_poi_bounds(
    prior_spec: Any, bounds: Sequence[ParameterBound], solver: PosteriorSolver
) -> tuple[PosteriorSolver, ResolvedPrior]:
    """Extend the prior to ``bounds``; or stretch it, if it is zero beyond its present support."""
    moved_solver = _build_solver(solver, bounds)
    prior = moved_solver.resolve_prior(prior_spec)
    old_support = solver.resolve_prior(prior_spec).support
    # As an index, ``is_upper`` selects the end: 0 for the lower one, 1 for the upper one.
    new_support = list(old_support)
    for bound in bounds:
        new_support[bound.is_upper] = bound.value
    extended_prior = dataclasses.replace(prior, support=(new_support[0], new_support[1]))
    # The prior can be extended if it is positive in the middle of each added range.
    added_midpoints = np.array(
        [(bound.value + old_support[bound.is_upper]) / 2 for bound in bounds]
    )
    if np.isfinite(prior.log_density(added_midpoints, solver.original_model.data[None])).all():
        return moved_solver, extended_prior

    # The affine map x → offset + scale × x takes the old support to the new one.
    old_length, new_length = np.ptp(old_support), np.ptp(new_support)
    scale = new_length / old_length if math.isfinite(old_length) else 1.0
    offset = bounds[0].value - scale * old_support[bounds[0].is_upper]

    def compute_stretched_log_density(poi_values: Floats, data: Floats) -> Floats:
        return prior.log_density(np.clip((poi_values - offset) / scale, *old_support), data)

    return moved_solver, dataclasses.replace(
        extended_prior,
        log_density=compute_stretched_log_density,
        breakpoints=tuple(offset + scale * value for value in prior.breakpoints),
    )
