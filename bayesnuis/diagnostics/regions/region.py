"""`bn.region`: confidence and credible regions of two parameters.

`region` validates the arguments, and calls `contours` for each method. *MINOS* is the method that
puts a threshold on the profile likelihood.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from bayesnuis import validation
from bayesnuis.diagnostics.regions import contours, surfaces
from bayesnuis.diagnostics.regions.result import Contour, Region
from bayesnuis.diagnostics.regions.surfaces import IndexPair
from bayesnuis.errors import (
    ConvergenceError,
    ImproperPosterior,
    ModelError,
    NotApplicable,
)
from bayesnuis.models.model import Model, require_model
from bayesnuis.status import Failure, run_with_status

_METHOD_LABELS = {"minos": "MINOS", "bayes": "Bayes"}
# Any other `ModelError` is an invalid argument, such as an unknown prior, and propagates.
_ROW_ERROR_TYPES = (ConvergenceError, ImproperPosterior, NotApplicable)


def region(
    model: Model,
    parameters: Sequence[str],
    *,
    level: float | Sequence[float],
    prior: Any = None,
    methods: Sequence[str] = ("minos", "bayes"),
    seed: int | None = None,
) -> Region:
    """Compute the joint region of two parameters, with the others profiled or integrated out.

    The MINOS contour is at Δ(−2 ln L) = −2 ln(1 − level), which is 2.30 at 68.27%. The credible
    region is that of highest posterior density. It comes from quadrature if at most two other
    parameters are free, and otherwise from draws.

    Parameters
    ----------
    model : Model
        The model and its data.
    parameters : sequence of str
        The names of two free parameters. An element of a vector is named as ``"theta[2]"``.
    level : float or sequence of float
        One or more probabilities.
    prior : optional
        The prior on the POI, as for `bn.posterior`.
    methods : sequence of str, default ("minos", "bayes")
        The regions to compute.
    seed : int, optional
        The seed of the draws. By default a new one, which the result records.

    Returns
    -------
    Region
        If one of two methods fails, its rows have the status, and a note has the cause.

    Raises
    ------
    ConvergenceError, ImproperPosterior, NotApplicable
        If no method gives a region.
    """
    indices = _find_parameter_indices(require_model(model), parameters)
    seed = validation.resolve_seed(seed)
    levels = [
        validation.validate_level(value)
        for value in validation.validate_array(level, "level").tolist()
    ]
    requested_methods = {
        validation.validate_choice(name, _METHOD_LABELS, "method")
        for name in validation.convert_to_list(methods)
    }
    if not requested_methods:
        raise ModelError("methods must include 'minos', 'bayes' or both")
    # The grid may need the two parameters exchanged; `reorder_axes` restores their order.
    axis_order = _choose_axis_order(model, indices)
    grid_indices = (indices[axis_order[0]], indices[axis_order[1]])

    contour_finders = {
        "minos": partial(contours.find_minos_contours, model, grid_indices, levels),
        "bayes": partial(contours.find_credible_contours, model, grid_indices, levels, prior, seed),
    }
    rows: list[Contour] = []
    notes: list[str] = []
    failure_count = 0
    for name, label in _METHOD_LABELS.items():
        if name not in requested_methods:
            continue
        output = run_with_status(contour_finders[name], _ROW_ERROR_TYPES)
        if isinstance(output, Failure):
            failure_count += 1
            if failure_count == len(requested_methods):
                raise output.error
            new_rows = [Contour(label, value, status=output.status) for value in levels]
            new_notes = [f"{label}: {output.reason}"]
        else:
            new_rows, new_notes = output
        rows += [contours.reorder_axes(row, axis_order) for row in new_rows]
        notes += new_notes

    first_index, second_index = indices
    best_fit = model.penalized_profile.best
    return Region(
        parameters=(model.parameters[first_index], model.parameters[second_index]),
        rows=tuple(rows),
        best=(float(best_fit[first_index]), float(best_fit[second_index])),
        notes=tuple(dict.fromkeys([*notes, *model.notes])),
        seed=seed if any(row.engine == "draws" for row in rows) else None,
        poi=model.poi,
        unit=model.unit,
    )


def _find_parameter_indices(model: Model, parameters: Any) -> IndexPair:
    """Return the indices of two distinct, scalar, free parameters, or raise `ModelError`."""
    names = list(parameters) if isinstance(parameters, list | tuple) else []
    if len(names) != 2 or not all(isinstance(name, str) for name in names) or len(set(names)) < 2:
        raise ModelError(f"a region needs the names of two parameters, got {parameters!r}")
    indices = []
    for name in names:
        index, *other_indices = model.likelihood.find_parameter_indices(name)
        if other_indices:
            raise ModelError(f"{name} is a vector; name one element, as {model.parameters[index]}")
        if model.likelihood.fixed_mask[index]:
            raise ModelError(f"{name} is fixed, so it has no region")
        indices.append(index)
    return indices[0], indices[1]


def _choose_axis_order(model: Model, indices: IndexPair) -> IndexPair:
    """Return the order that puts on the grid's x axis the parameter that needs more nodes.

    That is the one with more modes or else the POI, whose tail is the longest.
    """
    mode_counts = surfaces.count_searched_modes(model)
    # The tuples compare by the number of modes first, and then by being the POI.
    first, second = ((mode_counts[index], index == model.layout.poi_index) for index in indices)
    return (1, 0) if second > first else (0, 1)
