"""Builds a grid on each panel of which the log intensity is a polynomial, for all parameters.

The likelihood of events then depends on them only through weights at the nodes (see
`likelihood.families.events`). Panels are bisected until random values of the parameters and
yields, called *trials*, show no panel whose error exceeds `TOLERANCE`.

A *panel* is one interval of the grid, with `ORDER` Gauss–Legendre *nodes*. The *intensity* is the
expected number of events per unit of x. A panel has two errors: that of each shape's integral, and
that of the polynomial through the log intensity at its nodes.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bayesnuis.errors import ModelError
from bayesnuis.likelihood.families.events import MIN_EVENT_RATE
from bayesnuis.models.shapes import Shape
from bayesnuis.numerics.arrays import Bools, Floats
from bayesnuis.numerics.integrate import panels
from bayesnuis.numerics.integrate.panels import NODES, ORDER, WEIGHTS, GaussPanels

# Bounds the time and memory of one evaluation of the likelihood.
MAX_PANEL_COUNT = 4096
# The r.m.s. error that one panel may add to ln L, at the worst values of the parameters.
TOLERANCE = 3e-4
_INITIAL_PANEL_COUNT = 8
_TRIAL_COUNT = 48
# The grid is accepted after this many successive rounds of trials without an inaccurate panel.
_REQUIRED_PASS_COUNT = 3
# In a narrower panel, relative to the size of x, the nodes would not be distinct floats.
_MIN_RELATIVE_HALF_WIDTH = 1e-12
# A yield may exceed the number of observed events by this much, as at an upper limit.
_EXTRA_YIELD = 30.0
# The trial yields of every component extend down to at least this fraction of the largest.
_MIN_YIELD_FRACTION = 0.05
# Where the intensity is below this fraction of its maximum, a trial is excluded by any event.
_NEGLIGIBLE_INTENSITY = 1e-30

# A panel is tested on the nodes of its two halves, and just inside its two ends.
_HALF_PANEL_NODES = np.concatenate([(NODES - 1) / 2, (NODES + 1) / 2])
_HALF_PANEL_WEIGHTS = np.concatenate([WEIGHTS / 2, WEIGHTS / 2])
_TEST_NODES = np.concatenate([_HALF_PANEL_NODES, [-1 + 1e-3, 1 - 1e-3]])
_TEST_WEIGHTS = np.concatenate([_HALF_PANEL_WEIGHTS, [0.01, 0.01]])
_INTERPOLATION_MATRIX = panels.compute_lagrange_basis(_TEST_NODES).T


class IntensityComponent(NamedTuple):
    """The signal or one background.

    Attributes
    ----------
    label : str
        Its name in error messages.
    shape : Shape
        Its density, up to a factor.
    ranges : mapping of str to (float, float)
        The range of each argument of the shape that varies.
    min_yield : float
        The smallest yield at which the grid must be accurate.
    """

    label: str
    shape: Shape
    ranges: Mapping[str, tuple[float, float]]
    min_yield: float


def build_grid(
    low: float, high: float, components: Sequence[IntensityComponent], events: Floats
) -> GaussPanels:
    """Build the grid of an unbinned model.

    Parameters
    ----------
    low, high : float
        The range of the observable.
    components : sequence of IntensityComponent
        The signal and the backgrounds. The knots of their shapes become panel edges.
    events : ndarray, shape (event_count,)
        The observed events, in increasing order.

    Returns
    -------
    GaussPanels
        The trials have a fixed seed, so the same inputs give the same grid.

    Raises
    ------
    ModelError
        If a shape is invalid, or if more than `MAX_PANEL_COUNT` panels are needed.
    """
    knots = np.concatenate([component.shape.knots for component in components])
    knots = np.union1d(knots[(knots > low) & (knots < high)], [low, high])
    # Evenly spaced edges are added, except within a quarter of a panel from a knot.
    even_edges = np.linspace(low, high, _INITIAL_PANEL_COUNT + 1)
    knot_distances = np.abs(even_edges[:, None] - knots).min(axis=1)
    even_edges = even_edges[knot_distances > (high - low) / (4 * _INITIAL_PANEL_COUNT)]
    grid = GaussPanels(np.union1d(knots, even_edges))

    rng = np.random.default_rng(0)
    pass_count = 0
    while pass_count < _REQUIRED_PASS_COUNT:
        if len(grid) > MAX_PANEL_COUNT:
            raise ModelError(
                f"the shapes need more than {MAX_PANEL_COUNT} panels. Narrow the ranges of their "
                "parameters (keep widths away from 0), or give the knots at which a shape jumps"
            )
        must_bisect = _find_inaccurate_panels(grid, components, events, rng)
        must_bisect &= grid.half_widths > _MIN_RELATIVE_HALF_WIDTH * max(abs(low), abs(high))
        pass_count = 0 if must_bisect.any() else pass_count + 1
        grid = grid.bisect_panels(must_bisect)
    return grid


def _find_inaccurate_panels(
    grid: GaussPanels,
    components: Sequence[IntensityComponent],
    events: Floats,
    rng: np.random.Generator,
) -> Bools:
    """Run one round of trials, and return which panels integrate or interpolate too coarsely.

    The result has shape (panel_count,). Intermediate arrays have the axes (trial, panel, point).
    The points of a panel are its `ORDER` nodes, the 2 × `ORDER` nodes of its halves, and its two
    ends.
    """
    x = grid.compute_points(np.concatenate([NODES, _TEST_NODES]))
    max_yield = len(events) + _EXTRA_YIELD
    intensities = np.zeros((_TRIAL_COUNT, *x.shape))
    is_inaccurate = np.zeros(len(grid), dtype=bool)
    for component in components:
        values = _evaluate_trial_shapes(component, x, rng)
        # Integrate each panel with its own nodes, and more accurately with those of its halves.
        integrals = values[..., :ORDER] @ WEIGHTS * grid.half_widths
        refined_integrals = values[..., ORDER:-2] @ _HALF_PANEL_WEIGHTS * grid.half_widths
        totals = refined_integrals.sum(axis=1, keepdims=True)
        if not totals.all():  # a peak lies between the nodes, or outside the range
            if 2 * len(grid) > MAX_PANEL_COUNT:
                raise ModelError(
                    f"the {component.label} shape is 0 over the whole range, for some values of "
                    "its parameters; narrow their ranges, or give the knots of a narrow peak"
                )
            return np.ones(len(grid), dtype=bool)
        integral_errors = np.abs(integrals - refined_integrals) * np.sqrt(max_yield)
        is_inaccurate |= (integral_errors > TOLERANCE * totals).any(axis=0)
        # Add the normalized shape to the trial intensities, with a log-uniform yield.
        min_yield = min(component.min_yield, _MIN_YIELD_FRACTION * max_yield)
        yields = min_yield * (max_yield / min_yield) ** _draw_trial_fractions(rng)
        intensities += yields * (values / totals[..., None])

    # The variance that the error of interpolating the log intensity adds to ln L.
    log_intensities = np.log(np.maximum(intensities, MIN_EVENT_RATE))
    interpolated = log_intensities[..., :ORDER] @ _INTERPOLATION_MATRIX
    squared_errors = (interpolated - log_intensities[..., ORDER:]) ** 2
    variances = (squared_errors * intensities[..., ORDER:]) @ _TEST_WEIGHTS * grid.half_widths
    # An observed event contributes even where the model expects almost none.
    has_event = np.diff(np.searchsorted(events, grid.edges)) > 0
    is_possible = intensities.min(axis=2) > _NEGLIGIBLE_INTENSITY * intensities.max()
    variances += has_event * is_possible * squared_errors.mean(axis=2)
    return is_inaccurate | (variances.max(axis=0) > TOLERANCE**2)


def _draw_trial_fractions(rng: np.random.Generator) -> Floats:
    """Draw numbers in [0, 1], as an array of shape (trial_count, 1, 1).

    A quarter are exactly 0 or 1, because shapes are most extreme at the ends of a range.
    """
    return np.clip(rng.uniform(-1 / 6, 7 / 6, (_TRIAL_COUNT, 1, 1)), 0, 1)


def _evaluate_trial_shapes(
    component: IntensityComponent, x: Floats, rng: np.random.Generator
) -> Floats:
    """Evaluate a shape at random arguments, as an array of shape (trial_count or 1, *x.shape)."""
    arguments: dict[str, Any] = dict(component.shape.arguments)
    for name, (low, high) in component.ranges.items():
        arguments[name] = (low + (high - low) * _draw_trial_fractions(rng))[:, 0]
    try:
        with np.errstate(all="ignore"):
            values = np.asarray(component.shape.function(x.reshape(-1), **arguments), dtype=float)
        values = np.broadcast_to(values, (_TRIAL_COUNT if component.ranges else 1, x.size))
    except (TypeError, ValueError) as error:
        raise ModelError(f"the {component.label} shape fails on an array of x: {error}") from error
    is_valid = (values >= 0) & (values < np.inf)
    if not is_valid.all():
        trial_index, x_index = np.argwhere(~is_valid)[0]
        location = [f"x = {x.flat[x_index]:g}"]
        location += [f"{name} = {arguments[name][trial_index, 0]:g}" for name in component.ranges]
        raise ModelError(
            f"the {component.label} shape must be finite and not negative, but is "
            f"{values[trial_index, x_index]:g} at {', '.join(location)}"
        )
    return values.reshape(-1, *x.shape)
