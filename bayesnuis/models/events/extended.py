"""The extended unbinned model: signal and background densities of one observable.

*Extended* means that the number of events is Poisson distributed. The *intensity* is the expected
number of events per unit of x, and a *component* is the signal or one background.

The likelihood is evaluated at the nodes of a quadrature grid (see `grid`), which is accurate only
for a finite range of each shape parameter. A range that the user did not give is *undeclared*: it
is chosen in `parameters`, and the model is rebuilt with a wider one if the fit comes near its end.
"""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bayesnuis import validation
from bayesnuis.errors import BayesnuisError, ModelError
from bayesnuis.graph import expression as ex
from bayesnuis.graph.tracing import trace_function
from bayesnuis.likelihood.components import Parameter, build_observation
from bayesnuis.likelihood.description import ModelDescription
from bayesnuis.likelihood.families.events import MIN_EVENT_RATE, EventFamily
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.models.events.grid import IntensityComponent, build_grid
from bayesnuis.models.events.parameters import POI_NAME, NuisanceCollector
from bayesnuis.models.measurements import Measurement
from bayesnuis.models.model import Model
from bayesnuis.models.scalar_models import NumberOrSequence, OptionalBounds, format_model_options
from bayesnuis.models.shapes import Argument, Free, Shape
from bayesnuis.numerics.arrays import Floats
from bayesnuis.numerics.integrate.panels import GaussPanels

_SIGNAL = "signal"
# This many steps widen a measured range to hundreds of standard deviations.
_MAX_WIDENING_STEPS = 6
# A peak is movable if its densities p and q at the two ends of a parameter's range have an overlap
# ∫ √(p q), the Bhattacharyya coefficient, below this.
_MIN_SHAPE_OVERLAP = 0.05
# With more events, the source code of the model would make a notebook unreadable.
_MAX_SOURCE_CODE_EVENTS = 20_000


@dataclass(frozen=True)
class _UnbinnedInputs:
    """The arguments of `unbinned`. The yield with the label "signal" is the efficiency."""

    events: Floats  # sorted
    low: float
    high: float
    shapes: dict[str, Shape]  # by label, the signal first
    yields: dict[str, Any]
    signal_yield: float
    bounds: OptionalBounds
    unit: str


def unbinned(
    events: NumberOrSequence,
    *,
    range: tuple[float, float],
    signal: Shape,
    background: Shape | Sequence[Shape] = (),
    signal_yield: float = 1,
    efficiency: Argument = 1,
    background_yield: Argument | Sequence[Argument | None] | None = None,
    bounds: OptionalBounds = None,
    unit: str = "",
) -> Model:
    """Build an extended unbinned model of one observable x.

    The events have the intensity

        mu × signal_yield × efficiency × signal(x) + Σ background_yield × background(x),

    in which each shape is normalized over ``range`` (Barlow, NIM A 297 (1990) 496). By default
    mu is therefore the number of signal events in that range.

    Parameters
    ----------
    events : array_like
        The observed values of x.
    range : tuple of float
        The finite range of x, which must contain every event.
    signal : Shape
        A shape from `models.shapes`.
    background : Shape or sequence of Shape, optional
        By default there is no background.
    signal_yield : float, default 1
        The expected number of signal events at mu = 1, before the efficiency.
    efficiency : float or Measurement, default 1
        The signal efficiency.
    background_yield : float, Measurement or a sequence of those, optional
        The expected number of events of each background. ``None`` is a free yield.
    bounds : tuple, optional
        The range of mu, by default from 0 to infinity.
    unit : str, optional
        The unit of mu, for plots and reports.

    Returns
    -------
    Model
        The model with its observed events.
    """
    low, high = validation.validate_bounds(range)
    if not math.isfinite(high - low) or range is None:
        raise ModelError(f"range must be a finite (low, high), got {range!r}")
    sorted_events = _validate_events(events, low, high)
    shapes, yields = _label_components(signal, background, background_yield, len(sorted_events))
    if not isinstance(efficiency, Measurement):
        validation.validate_positive(efficiency, "efficiency")
    yields = {_SIGNAL: efficiency, **yields}
    inputs = _UnbinnedInputs(sorted_events, low, high, shapes, yields, signal_yield, bounds, unit)
    model, nuisances = _build_model(inputs, Counter())
    if not nuisances.has_undeclared_ranges:
        return model
    # Widening needs a fit, so it is deferred to the first use of the model.
    return Model.from_factory(partial(_widen_ranges, inputs, model, nuisances))


def _validate_events(events: NumberOrSequence, low: float, high: float) -> Floats:
    """Return the events in increasing order, after checking that they are within the range."""
    if hasattr(events, "__len__") and np.size(events) == 0:
        return np.empty(0)
    sorted_events = np.sort(validation.validate_array(events, "events"))
    for event in sorted_events[[0, -1]]:
        if not low <= event <= high:
            raise ModelError(f"the event at {event:g} is outside the range ({low:g}, {high:g})")
    return sorted_events


def _label_components(
    signal: Any, background: Any, background_yield: Any, event_count: int
) -> tuple[dict[str, Shape], dict[str, Any]]:
    """Return all shapes and the yields of the backgrounds, by label."""
    backgrounds = list(background) if isinstance(background, list | tuple) else [background]
    if background_yield is None:
        raw_yields = [None] * len(backgrounds)
    elif isinstance(background_yield, list | tuple):
        raw_yields = list(background_yield)
    else:
        raw_yields = [background_yield]
    if len(raw_yields) != len(backgrounds):
        raise ModelError(f"{len(raw_yields)} background yields for {len(backgrounds)} backgrounds")

    shapes = {_SIGNAL: signal}
    yields = {}
    for index, (shape, raw_yield) in enumerate(zip(backgrounds, raw_yields, strict=True)):
        label = f"background{index}" if len(backgrounds) > 1 else "background"
        shapes[label] = shape
        equal_part = max(event_count, 1) / len(backgrounds)
        yields[label] = Free(guess=equal_part) if raw_yield is None else raw_yield
    for label, shape in shapes.items():
        if not isinstance(shape, Shape):
            raise ModelError(
                f"{label} must be a shape, such as shapes.gaussian(125, 2) or Shape(function), "
                f"got {shape!r:.60}"
            )
    return shapes, yields


def _widen_ranges(inputs: _UnbinnedInputs, model: Model, nuisances: NuisanceCollector) -> Model:
    """Rebuild ``model`` with wider undeclared ranges until its fit is far from their ends."""
    widening_counts = Counter[str]()
    # If a fit or a wider grid fails, the last model is kept, and its results report the bound.
    with suppress(BayesnuisError):
        for _ in range(_MAX_WIDENING_STEPS):
            narrow_names = nuisances.find_narrow_ranges(model)
            if not narrow_names:
                break
            widening_counts.update(narrow_names)
            model, nuisances = _build_model(inputs, widening_counts)
    return model


def _build_model(
    inputs: _UnbinnedInputs, widening_counts: Counter[str]
) -> tuple[Model, NuisanceCollector]:
    """Build the model, with each undeclared range widened ``widening_counts[name]`` times."""
    shapes = {
        label: shape.resolve_defaults(inputs.low, inputs.high, inputs.events)
        for label, shape in inputs.shapes.items()
    }
    # An argument that varies in several shapes gets their labels as prefixes.
    use_counts = Counter(name for shape in shapes.values() for name in shape.varying_arguments)

    # Declare the parameters of each component: its yield, and the varying arguments of its shape.
    nuisances = NuisanceCollector(widening_counts)
    components = []
    yield_graphs = []
    argument_graphs = []
    for label, shape in shapes.items():
        raw_yield = inputs.yields[label]
        yield_graphs.append(
            nuisances.add_yield(raw_yield, "efficiency" if label == _SIGNAL else label)
        )
        ranges = {}
        arguments: dict[str, Any] = dict(shape.arguments)
        for argument_name in shape.varying_arguments:
            prefix = f"{label}_" if use_counts[argument_name] > 1 else ""
            name = nuisances.add_shape_parameter(shape, argument_name, prefix + argument_name)
            parameter = nuisances.parameters[name]
            ranges[argument_name] = (parameter.lower, parameter.upper)
            arguments[argument_name] = ex.parameters(name)
        argument_graphs.append(arguments)
        # The grid must be accurate down to this yield: a number, or a measurement's start value.
        min_yield = 1.0 if label == _SIGNAL else getattr(raw_yield, "start", raw_yield)
        components.append(
            IntensityComponent(label, shape, ranges, min_yield if min_yield > 0 else 1.0)
        )

    # The rate of a node is its expected number of events, summed over the components.
    grid = build_grid(inputs.low, inputs.high, components, inputs.events)
    signal_rate, *background_rates = (
        yield_graph * _build_node_fractions(shape, arguments, grid)
        for shape, yield_graph, arguments in zip(
            shapes.values(), yield_graphs, argument_graphs, strict=True
        )
    )
    signal_rate = signal_rate * validation.validate_positive(inputs.signal_yield, "signal_yield")
    rate = ex.parameters(POI_NAME) * signal_rate + sum(background_rates, ex.zeros(1))
    family = EventFamily(grid, inputs.events)
    likelihood = Likelihood(
        [
            Parameter(POI_NAME, *validation.validate_bounds(inputs.bounds)),
            *nuisances.parameters.values(),
        ],
        [build_observation("events", family.observed, family, rate), *nuisances.observations],
        may_be_multimodal=any(_has_movable_peak(component, grid) for component in components),
    )
    if not likelihood.may_be_multimodal:
        _validate_event_rates(likelihood, rate, family)
    description = _build_description(inputs, shapes, nuisances)
    return Model.from_likelihood(likelihood, description), nuisances


def _build_node_fractions(shape: Shape, arguments: dict[str, Any], grid: GaussPanels) -> ex.Expr:
    """Return the graph of the fraction of the shape's integral at each node of ``grid``."""
    values = trace_function(shape.function, grid.nodes.copy(), arguments) * grid.weights
    return values * (1.0 / values.sum())


def _has_movable_peak(component: IntensityComponent, grid: GaussPanels) -> bool:
    """Return whether the likelihood may have a local maximum at each cluster of events.

    That is assumed of a signal with a free argument, and of any peak whose densities at the two
    ends of a parameter's range overlap by less than `_MIN_SHAPE_OVERLAP`.
    """
    shape = component.shape
    has_free_argument = any(isinstance(value, Free) for value in shape.arguments.values())
    if component.label == _SIGNAL and has_free_argument:
        return True
    midpoints = {name: sum(ends) / 2 for name, ends in component.ranges.items()}
    # Vary one argument at a time, with the others at the middle of their ranges.
    central_arguments = {**shape.arguments, **midpoints}
    for name, (low, high) in component.ranges.items():
        at_low, at_midpoint, at_high = (
            shape.function(grid.nodes.copy(), **{**central_arguments, name: value}) * grid.weights
            for value in (low, midpoints[name], high)
        )
        overlap = np.sqrt(at_low * at_high).sum() / np.sqrt(at_low.sum() * at_high.sum())
        has_interior_peak = 0 < (at_midpoint / grid.weights).argmax() < len(at_midpoint) - 1
        if overlap < _MIN_SHAPE_OVERLAP and has_interior_peak:
            return True
    return False


def _validate_event_rates(likelihood: Likelihood, rate: ex.Expr, family: EventFamily) -> None:
    """Raise `ModelError` if there is an event where the intensity at the start point is 0."""
    point = np.nan_to_num([parameter.start for parameter in likelihood.parameters], nan=1.0)
    rates = likelihood.evaluate_graph(rate, point, likelihood.observed)[0]
    is_impossible = (rates < MIN_EVENT_RATE) & (family.observed != 0)
    if is_impossible.any():
        node = family.grid.nodes[is_impossible.argmax()]
        nearest_event = family.events[np.abs(family.events - node).argmin()]
        raise ModelError(f"there is an event at {nearest_event:g}, where every shape is 0")


def _build_description(
    inputs: _UnbinnedInputs, shapes: dict[str, Shape], nuisances: NuisanceCollector
) -> ModelDescription:
    rows = [("events", f"{len(inputs.events)} from {inputs.low:g} to {inputs.high:g}")]
    for label, shape in shapes.items():
        text = shape.name
        for name, value in shape.arguments.items():
            if not isinstance(value, Measurement):
                text += f", {name} = {value:g}"
        if label != _SIGNAL and not isinstance(inputs.yields[label], Measurement):
            text += f"; {inputs.yields[label]:g} events"
        rows.append((f"{label} shape", text))
    rows += [(name, measurement.format_summary()) for measurement, name in nuisances.names.items()]
    return ModelDescription(
        f"unbinned model of {len(inputs.events)} events",
        ("intensity = mu × signal_yield × efficiency × signal(x) + Σ yield × background(x)",),
        tuple(rows),
        _format_source_code(inputs) if nuisances.has_source_code else None,
        unit=inputs.unit,
    )


def _format_source_code(inputs: _UnbinnedInputs) -> str | None:
    """Return the call to `unbinned`, or ``None`` for a user-defined shape or too many events."""
    shape_codes = [shape.code for shape in inputs.shapes.values() if shape.code]
    if len(inputs.events) > _MAX_SOURCE_CODE_EVENTS or len(shape_codes) < len(inputs.shapes):
        return None
    signal_code, *background_codes = shape_codes
    efficiency, *background_yields = (
        value if isinstance(value, Measurement) else float(value)
        for value in inputs.yields.values()
    )
    return (
        f"unbinned({inputs.events.tolist()}, range={(inputs.low, inputs.high)}, "
        f"signal={signal_code}, background=[{', '.join(background_codes)}], "
        f"efficiency={efficiency!r}, background_yield={background_yields!r}, "
        f"signal_yield={float(inputs.signal_yield)!r}"
        f"{format_model_options(inputs.bounds, inputs.unit)})"
    )
