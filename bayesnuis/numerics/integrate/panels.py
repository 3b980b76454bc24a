"""Piecewise polynomials on Gauss–Legendre nodes: integrals, interpolation and sums over events.

A range is divided into *panels*, each with `ORDER` nodes. An *offset* is a position within a
panel, from −1 at its lower edge to 1 at its upper edge.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.polynomial import legendre

from bayesnuis.numerics.arrays import Floats, Ints
from bayesnuis.numerics.integrate.rules import (
    build_gauss_legendre_rule,
    build_legendre_coefficient_matrix,
)

ORDER = 8  # nodes per panel
NODES, WEIGHTS = build_gauss_legendre_rule(ORDER)  # on [−1, 1]

_COEFFICIENT_MATRIX = build_legendre_coefficient_matrix(ORDER)
_EVENT_CHUNK_SIZE = 2**13  # limits the size of the temporary arrays


def compute_lagrange_basis(offsets: Floats) -> Floats:
    """Compute the weight of each node in the interpolation at ``offsets``, shape (..., ORDER)."""
    return legendre.legvander(offsets, ORDER - 1) @ _COEFFICIENT_MATRIX


def integrate_lagrange_basis(offsets: Floats) -> Floats:
    """Integrate `compute_lagrange_basis` from −1 to ``offsets``. The shape is (..., ORDER)."""
    return legendre.legvander(offsets, ORDER) @ legendre.legint(_COEFFICIENT_MATRIX, lbnd=-1)


def compute_event_weights(panel_indices: Ints, offsets: Floats, panel_count: int) -> Floats:
    """Compute node weights w that replace a sum over events: Σ g(event) = Σ w · g(node).

    This is exact if g is a polynomial of degree below `ORDER` in each panel.

    Parameters
    ----------
    panel_indices, offsets : ndarray, shape (event_count,)
        The panel of each event, and its offset in that panel.
    panel_count : int
        The number of panels.

    Returns
    -------
    ndarray, shape (panel_count * ORDER,)
        The weight of each node, panel after panel.
    """
    # Sum each Legendre polynomial over the events of each panel. The weights are linear in these
    # sums.
    moments = np.zeros((ORDER, panel_count))
    for start in range(0, len(panel_indices), _EVENT_CHUNK_SIZE):
        chunk = slice(start, start + _EVENT_CHUNK_SIZE)
        # Events are mostly sorted by panel, and summing a run is much faster than `np.bincount`.
        run_starts = np.flatnonzero(np.diff(panel_indices[chunk], prepend=-1))
        polynomials = legendre.legvander(offsets[chunk], ORDER - 1).T
        run_sums = np.add.reduceat(polynomials, run_starts, axis=1)
        run_panels = panel_indices[chunk][run_starts]
        first_panel, end_panel = run_panels.min(), run_panels.max() + 1
        for degree, sums in enumerate(run_sums):
            moments[degree, first_panel:end_panel] += np.bincount(run_panels - first_panel, sums)
    return (moments.T @ _COEFFICIENT_MATRIX).reshape(-1)


@dataclass(frozen=True, eq=False)
class GaussPanels:
    """A composite Gauss–Legendre rule. Its length is the number of panels.

    Attributes
    ----------
    edges : ndarray, shape (panel_count + 1,)
        The edges of the panels, in increasing order.
    """

    edges: Floats

    def __len__(self) -> int:
        return len(self.edges) - 1

    @cached_property
    def half_widths(self) -> Floats:
        """Half the width of each panel, shape (panel_count,)."""
        return np.diff(self.edges) / 2

    @cached_property
    def nodes(self) -> Floats:
        """The nodes of all panels in increasing order, shape (panel_count * ORDER,)."""
        return self.compute_points(NODES).reshape(-1)

    @cached_property
    def weights(self) -> Floats:
        """The quadrature weight of each of `nodes`."""
        return np.outer(self.half_widths, WEIGHTS).reshape(-1)

    def compute_points(self, offsets: Floats) -> Floats:
        """Compute the points at ``offsets`` in every panel, shape (panel_count, offset_count)."""
        return self.edges[:-1, None] + self.half_widths[:, None] * (offsets + 1)

    def locate_points(self, x: Floats) -> tuple[Ints, Floats]:
        """Find the panel index and the offset of each of ``x``, which is clipped to the range."""
        panel_indices = np.clip(np.searchsorted(self.edges, x, side="right") - 1, 0, len(self) - 1)
        offsets = (x - self.edges[panel_indices]) / self.half_widths[panel_indices] - 1
        return panel_indices, np.clip(offsets, -1, 1)

    def compute_event_weights(self, x: Floats) -> Floats:
        """Compute weights w on `nodes` such that Σ g(x) = Σ w · g(node), for a smooth g."""
        return compute_event_weights(*self.locate_points(x), len(self))

    def bisect_panels(self, selection: np.ndarray) -> GaussPanels:
        """Return a rule in which the panels ``selection``, a mask or indices, are split in two."""
        midpoints = self.edges[:-1] + self.half_widths
        return GaussPanels(np.union1d(self.edges, midpoints[selection]))
