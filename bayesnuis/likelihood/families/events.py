"""The extended likelihood of unbinned events, at a cost that does not grow with their number.

For an intensity f, ln L = Σ ln f(event) − ∫ f. Where ln f is a polynomial on each panel of a grid,
the sum over events equals a weighted sum over the grid's nodes. Those weights are sufficient
statistics, and take the place of the events in a row of data.

A *panel* is one interval of the grid, with `ORDER` Gauss-Legendre nodes, and an *offset* is a
position in a panel, from −1 to 1 (see `numerics.integrate.panels`). The *node weight* of node j is
Σ ℓⱼ(event) over the events in its panel, where ℓⱼ is the node's Lagrange basis polynomial. A *toy*
is a simulated data set.
"""

import math
from collections.abc import Iterator

import numpy as np

from bayesnuis.graph import expression as ex
from bayesnuis.graph.expression import Expr, apply_elementwise
from bayesnuis.likelihood.families.standard import MAX_POISSON_RATE, Family, is_row_in_range
from bayesnuis.numerics.arrays import Bools, Floats, Ints
from bayesnuis.numerics.integrate import panels
from bayesnuis.numerics.integrate.panels import ORDER, GaussPanels

MIN_EVENT_RATE = 1e-300  # a floor that keeps the logarithm and the reciprocal of a rate finite
# With more events than this in a panel, its node weights are drawn from a normal approximation.
_MAX_EXPLICIT_EVENT_COUNT = 1000
_MAX_BATCH_FLOATS = 2**18
# Rejection sampling needs an upper bound on the intensity in a panel: its maximum on a fine grid,
# times a margin for the values between the grid points.
_ENVELOPE_INTERPOLATION_MATRIX = panels.compute_lagrange_basis(np.linspace(-1, 1, 4 * ORDER + 1))
_ENVELOPE_MARGIN = 1.02


class EventFamily(Family):
    """A Poisson point process in one variable, represented on the nodes of a quadrature grid.

    Arguments: the rate at each node, which is the intensity times the node's quadrature weight.
    The values y are the weights that the events contribute to the nodes. They add up to the
    number of events, and some may be negative.

    Parameters
    ----------
    grid : GaussPanels
        The quadrature grid.
    events : ndarray, shape (event_count,)
        The observed events, in ascending order.

    Attributes
    ----------
    observed : ndarray, shape (node_count,)
        The node weights of ``events``.
    """

    name = "point process"

    def __init__(self, grid: GaussPanels, events: Floats) -> None:
        self.grid = grid
        self.events = events
        self.observed = grid.compute_event_weights(events)

    def build_log_terms(self, y: Expr, *arguments: Expr) -> Expr:
        (rate,) = arguments
        # Relative to the weights, so that the terms stay small for any number of events.
        ratio = apply_elementwise("maximum", rate, MIN_EVENT_RATE) / apply_elementwise(
            "maximum", y, 1.0
        )
        # ln L is −∞ if a rate is negative, or if it is 0 at a node that has weight.
        min_rate = MIN_EVENT_RATE * (1.0 - apply_elementwise("equal", y, 0.0))
        invalid_rate_terms = ex.multiply_absorbing_zero(
            apply_elementwise("less", rate, min_rate), -math.inf
        )
        return ex.multiply_absorbing_zero(y, ex.log(ratio)) - (rate - y) + invalid_rate_terms

    def build_log_constant(self, y: Expr, *arguments: Expr) -> Expr:
        # Restores what `build_log_terms` subtracts, and converts rates to intensities.
        return y * (ex.log(apply_elementwise("maximum", y, 1.0) / self.grid.weights) - 1.0)

    def build_information(self, *arguments: Expr) -> list[tuple[Expr, Expr]]:
        (rate,) = arguments
        return [(rate, 1.0 / apply_elementwise("maximum", rate, MIN_EVENT_RATE))]

    def build_asimov_values(self, *arguments: Expr) -> Expr:
        (rate,) = arguments
        return rate

    def can_draw(self, *arguments: Floats) -> Bools:
        (rates,) = arguments
        return is_row_in_range(rates, 0.0, MAX_POISSON_RATE)

    def draw_values(self, rng: np.random.Generator, *arguments: Floats) -> Floats:
        (rates,) = arguments
        batches = [
            _draw_node_weights(panel_rates, rng).reshape(-1, len(self.observed))
            for panel_rates in _iterate_toy_batches(rates, _MAX_EXPLICIT_EVENT_COUNT)
        ]
        return np.concatenate(batches) if batches else np.empty(rates.shape)

    def draw_events(self, rng: np.random.Generator, rates: Floats) -> list[Floats]:
        """Draw toys as lists of events.

        Parameters
        ----------
        rng : numpy.random.Generator
        rates : ndarray, shape (toy_count, node_count)
            The expected number of events at each node, for each toy.

        Returns
        -------
        list of ndarray
            The sorted events of each toy.
        """
        toys = []
        panel_count = len(self.grid)
        for panel_rates in _iterate_toy_batches(rates, math.inf):
            counts = rng.poisson(panel_rates.sum(axis=1))
            row_indices, offsets = _draw_event_positions(panel_rates, counts, rng)
            # `panel_rates` has `panel_count` consecutive rows for each toy.
            panel_indices = row_indices % panel_count
            half_widths = self.grid.half_widths[panel_indices]
            events = self.grid.edges[panel_indices] + half_widths * (offsets + 1)
            toy_ends = counts.reshape(-1, panel_count).sum(axis=1).cumsum()
            toys += [np.sort(toy_events) for toy_events in np.split(events, toy_ends[:-1])]
        return toys

    def compute_cumulative_counts(self, rates: Floats, x: Floats) -> Floats:
        """Compute the expected number of events below each of ``x``.

        Parameters
        ----------
        rates : ndarray, shape (row_count, node_count)
            The expected number of events at each node.
        x : ndarray, shape (x_count,) or (row_count, x_count)
            The upper limits of the integrals: the same for all rows, or separate ones.

        Returns
        -------
        ndarray, shape (row_count, x_count)
            The integral of the intensity from the lower end of the grid to each limit.
        """
        # Add the complete panels below x, and the integral of the polynomial in the panel of x.
        rates = rates.reshape(len(rates), -1, ORDER)
        panel_totals = rates.sum(axis=2)
        preceding_totals = panel_totals.cumsum(axis=1) - panel_totals
        panel_indices, offsets = self.grid.locate_points(np.atleast_2d(x))
        rows = np.arange(len(rates))[:, None]
        node_fractions = panels.integrate_lagrange_basis(offsets) / panels.WEIGHTS
        partial_rates = rates[rows, panel_indices] * node_fractions
        return preceding_totals[rows, panel_indices] + partial_rates.sum(axis=2)


def _iterate_toy_batches(rates: Floats, max_events_per_panel: float) -> Iterator[Floats]:
    """Yield the rates of as many toys as fit in memory, with a row for each panel of each toy."""
    if not ((rates >= 0) & (rates < math.inf)).all():
        raise ValueError("the intensity is negative or not finite")
    max_panel_rates = rates.max(axis=0, initial=0).reshape(-1, ORDER).sum(axis=1)
    event_count = np.minimum(max_panel_rates, max_events_per_panel).sum()
    batch_size = max(int(_MAX_BATCH_FLOATS / (ORDER * event_count + rates.shape[1])), 1)
    for start in range(0, len(rates), batch_size):
        yield rates[start : start + batch_size].reshape(-1, ORDER)


def _draw_node_weights(panel_rates: Floats, rng: np.random.Generator) -> Floats:
    """Draw the events of each panel, and return their node weights, shaped as ``panel_rates``."""
    counts = rng.poisson(panel_rates.sum(axis=1))
    is_approximated = counts > _MAX_EXPLICIT_EVENT_COUNT
    explicit_counts = np.where(is_approximated, 0, counts)
    row_indices, offsets = _draw_event_positions(panel_rates, explicit_counts, rng)
    weights = panels.compute_event_weights(row_indices, offsets, len(panel_rates)).reshape(
        -1, ORDER
    )

    # By Gauss quadrature, the weights have the mean and the covariance of a multinomial.
    high_rates = panel_rates[is_approximated]
    fractions = high_rates / high_rates.sum(axis=1, keepdims=True)
    means = counts[is_approximated, None] * fractions
    noise = np.sqrt(means) * rng.standard_normal(means.shape)
    # The last term makes the noise sum to 0, so that each panel keeps its drawn count.
    weights[is_approximated] = means + noise - fractions * noise.sum(axis=1, keepdims=True)
    return weights


def _draw_event_positions(
    panel_rates: Floats, counts: Ints, rng: np.random.Generator
) -> tuple[Ints, Floats]:
    """Draw ``counts`` events in each panel, by rejection sampling of the interpolated intensity.

    Return each event's row of ``panel_rates``, and its offset in that panel, from −1 to 1.
    """
    # Scale the intensity in each panel to at most 1, which makes it an acceptance probability.
    occupied_rows = np.flatnonzero(counts)
    intensities = panel_rates[occupied_rows] / panels.WEIGHTS
    max_intensities = (intensities @ _ENVELOPE_INTERPOLATION_MATRIX.T).max(axis=1, keepdims=True)
    intensities /= _ENVELOPE_MARGIN * max_intensities

    # Propose a uniform offset for each pending event, until all have been accepted.
    event_rows = np.repeat(np.arange(len(occupied_rows)), counts[occupied_rows])
    offsets = np.empty(len(event_rows))
    pending_events = np.arange(len(event_rows))
    while len(pending_events):
        proposals = rng.uniform(-1, 1, len(pending_events))
        offsets[pending_events] = proposals
        acceptance_probabilities = np.einsum(
            "ij,ij->i",
            panels.compute_lagrange_basis(proposals),
            intensities[event_rows[pending_events]],
        )
        is_rejected = rng.random(len(pending_events)) >= acceptance_probabilities
        pending_events = pending_events[is_rejected]
    return occupied_rows[event_rows], offsets
