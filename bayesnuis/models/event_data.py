"""The events of an unbinned model: observed, expected and simulated.

The range of the observable is divided into a *grid* of *panels*, each with `ORDER` quadrature
*nodes* (see `numerics.integrate.panels`). A row of data holds no events, but one *weight* for each
node, which is a sufficient statistic (see `likelihood.families.events`). These functions give the
events themselves. A *toy* is a simulated data set.

In a combination of several unbinned models, ``name`` selects one set of events.
"""

import dataclasses

import numpy as np

from bayesnuis.errors import ModelError, NotApplicable
from bayesnuis.graph import expression as ex
from bayesnuis.graph.sparse import SparseMatrix
from bayesnuis.likelihood.components import Observation
from bayesnuis.likelihood.families.events import MIN_EVENT_RATE, EventFamily
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.numerics.integrate import panels
from bayesnuis.numerics.integrate.panels import ORDER, GaussPanels


def find_event_observation(model: Model) -> Observation | None:
    """Return the model's only observation of events, or ``None`` if it has none or several."""
    candidates = [
        observation
        for observation in model.likelihood.observations
        if isinstance(observation.family, EventFamily)
    ]
    return candidates[0] if len(candidates) == 1 else None


def _require_event_family(model: Model, name: str | None = None) -> tuple[Observation, EventFamily]:
    """Return the observation of events called ``name``, or the only one, and its family."""
    matches = (
        observation for observation in model.likelihood.observations if observation.name == name
    )
    observation = find_event_observation(model) if name is None else next(matches, None)
    if observation is None or not isinstance(observation.family, EventFamily):
        raise NotApplicable("this needs an unbinned model, with one set of events or its name")
    return observation, observation.family


def get_observed_events(model: Model, name: str | None = None) -> Floats:
    """Return the observed events in increasing order, shape (event_count,)."""
    observation, family = _require_event_family(model, name)
    if not np.array_equal(
        model.data[model.likelihood.column_slices[observation.name]], family.observed
    ):
        raise ModelError("with_data keeps no events; give the new events to unbinned()")
    return family.events


def get_event_range(model: Model, name: str | None = None) -> tuple[float, float]:
    """Return the lower and upper end of the range of the observable."""
    edges = _require_event_family(model, name)[1].grid.edges
    return float(edges[0]), float(edges[-1])


def _compute_node_rates(model: Model, points: Floats, name: str | None) -> Floats:
    """Return the expected weight at each node of the grid, shape (point_count, node_count)."""
    observation = _require_event_family(model, name)[0]
    program = model.likelihood.get_program(
        ("event rates", observation.name), lambda: observation.arguments[0]
    )
    return program(points, model.data)


def compute_expected_total(model: Model, points: Floats, name: str | None = None) -> Floats:
    """Compute the expected number of events in the whole range.

    Parameters
    ----------
    model : Model
        An unbinned model.
    points : ndarray, shape (point_count, parameter_count)
        Values of all parameters. A single point may be one-dimensional.
    name : str, optional
        The set of events, if the model has several.

    Returns
    -------
    ndarray, shape (point_count,)
    """
    return _compute_node_rates(model, points, name).sum(axis=1)


def compute_expected_below(
    model: Model, points: Floats, x: Floats, name: str | None = None
) -> Floats:
    """Compute the expected number of events below each value of ``x``.

    Parameters
    ----------
    model : Model
        An unbinned model.
    points : ndarray, shape (point_count, parameter_count)
        Values of all parameters. A single point may be one-dimensional.
    x : array_like, shape (value_count,) or (point_count, value_count)
        Values of the observable.
    name : str, optional
        The set of events, if the model has several.

    Returns
    -------
    ndarray, shape (point_count, value_count)
    """
    family = _require_event_family(model, name)[1]
    return family.compute_cumulative_counts(
        _compute_node_rates(model, points, name), np.asarray(x, dtype=float)
    )


def event_cdf(model: Model, points: Floats, x: Floats, name: str | None = None) -> Floats:
    """Compute the cumulative distribution of the observable. NaN in ``x`` gives NaN.

    Parameters
    ----------
    model : Model
        An unbinned model.
    points : ndarray, shape (point_count, parameter_count)
        Values of all parameters. A single point may be one-dimensional.
    x : array_like, shape (value_count,) or (point_count, value_count)
        Values of the observable.
    name : str, optional
        The set of events, if the model has several.

    Returns
    -------
    ndarray, shape (point_count, value_count)
    """
    with np.errstate(invalid="ignore"):  # a fit to no events may expect none
        return (
            compute_expected_below(model, points, x, name)
            / compute_expected_total(model, points, name)[:, None]
        )


def toy_events(
    model: Model, point: Floats, toys: int, rng: np.random.Generator, name: str | None = None
) -> tuple[Floats, list[Floats]]:
    """Simulate toys, with their events.

    Parameters
    ----------
    model : Model
        An unbinned model.
    point : ndarray, shape (parameter_count,)
        The true values of all parameters.
    toys : int
        The number of toys.
    rng : numpy.random.Generator
        The source of random numbers.
    name : str, optional
        The set of events, if the model has several.

    Returns
    -------
    data : ndarray, shape (toys, column_count)
        Rows of data.
    events : list of ndarray
        The sorted events of each row.
    """
    data = model.simulate(point, toys, rng)
    return data, redraw_events(model, point, data, rng, name)


def redraw_events(
    model: Model, point: Floats, data: Floats, rng: np.random.Generator, name: str | None = None
) -> list[Floats]:
    """Draw events for each row of ``data``, and overwrite the row's weights with theirs.

    Parameters
    ----------
    model : Model
        An unbinned model.
    point : ndarray, shape (parameter_count,) or (toy_count, parameter_count)
        The true values of all parameters.
    data : ndarray, shape (toy_count, column_count)
        Rows of data, which are modified in place. Other observations keep their values.
    rng : numpy.random.Generator
        The source of random numbers.
    name : str, optional
        The set of events, if the model has several.

    Returns
    -------
    list of ndarray
        The sorted events of each row.
    """
    observation, family = _require_event_family(model, name)
    toy_count = len(data)
    rates = np.broadcast_to(
        _compute_node_rates(model, point, name), (toy_count, len(observation.values))
    )
    events = family.draw_events(rng, rates)
    # Give each toy its own range of panel indices, so that one call computes all the weights.
    panel_indices, offsets = family.grid.locate_points(np.concatenate([np.empty(0), *events]))
    panel_indices += np.repeat(
        np.arange(toy_count) * len(family.grid), [len(toy) for toy in events]
    )
    weights = panels.compute_event_weights(panel_indices, offsets, toy_count * len(family.grid))
    data[:, model.likelihood.column_slices[observation.name]] = weights.reshape(rates.shape)
    return events


def move_to_common_grid(first: Model, second: Model) -> tuple[Model, Model]:
    """Return two models of the same events on one grid, so each can evaluate the other's toys.

    The common grid has the panel edges of both. Unless each model has exactly one set of events,
    they are returned unchanged.
    """
    if find_event_observation(first) is None or find_event_observation(second) is None:
        return first, second
    edges = [_require_event_family(model)[1].grid.edges for model in (first, second)]
    if np.array_equal(edges[0], edges[1]):
        return first, second
    has_same_range = np.array_equal(edges[0][[0, -1]], edges[1][[0, -1]])
    if not (
        has_same_range and np.array_equal(get_observed_events(first), get_observed_events(second))
    ):
        raise ModelError("two unbinned models can be compared only on the same events and range")
    family = EventFamily(GaussPanels(np.union1d(*edges)), get_observed_events(first))
    return _interpolate_to_grid(first, family), _interpolate_to_grid(second, family)


def align_generator_grid(model: Model, generator: Model) -> tuple[Model, Model]:
    """Return both models, such that the toys of ``generator`` are rows of data for ``model``."""
    model, generator = move_to_common_grid(model, generator)
    if _list_grid_edges(model) != _list_grid_edges(generator):
        raise ModelError(
            "toys of events pass only between two unbinned models of one set of events, or "
            "between combinations with the same shapes"
        )
    return model, generator


def _list_grid_edges(model: Model) -> list[list[float]]:
    families = [observation.family for observation in model.likelihood.observations]
    return [family.grid.edges.tolist() for family in families if isinstance(family, EventFamily)]


def _interpolate_to_grid(model: Model, fine_family: EventFamily) -> Model:
    """Return the model on a finer grid, to which the logarithm of its intensity is interpolated."""
    observation, family = _require_event_family(model)
    source = model.likelihood
    node_count = len(fine_family.observed)
    # Row i interpolates to fine node i from the ORDER nodes of the coarse panel that contains it.
    panel_indices, offsets = family.grid.locate_points(fine_family.grid.nodes)
    matrix = SparseMatrix.from_entries(
        np.repeat(np.arange(node_count), ORDER),
        (panel_indices[:, None] * ORDER + np.arange(ORDER)).reshape(-1),
        panels.compute_lagrange_basis(offsets).reshape(-1),
        (node_count, len(observation.values)),
    )
    # The rate of a node is the intensity there times the node's quadrature weight.
    log_intensity = ex.log(
        ex.apply_elementwise(
            "maximum", observation.arguments[0] / family.grid.weights, MIN_EVENT_RATE
        )
    )
    rate = ex.exp(ex.apply_matrix(matrix, log_intensity)) * fine_family.grid.weights
    observations = [
        Observation(observation.name, fine_family.observed, fine_family, (rate,))
        if other is observation
        else dataclasses.replace(other, values=model.data[source.column_slices[other.name]])
        for other in source.observations
    ]
    likelihood = Likelihood(
        source.parameters,
        observations,
        penalty=source.penalty,
        prior=source.prior,
        poi_prior=source.poi_prior,
        missing_role_message=source.missing_role_message,
        may_be_multimodal=source.may_be_multimodal,
        poi_count=source.layout.poi_count,
    )
    return Model.from_likelihood(likelihood, model.description)
