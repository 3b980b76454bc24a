"""A transform of a variable x to an unbounded variable t, in which power-law tails are linear.

A density that is a power law near a bound or at infinity has a log-density that is linear in t.
Its slope there, the *tail exponent*, determines whether the integral converges.

A *cutoff* is a value at which a divergent density is truncated. A *panel* is a range of t with one
interpolating polynomial; see `tabulation`. A *probe* is a value of t far in a tail, at which the
tail exponent is measured.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayesnuis.numerics.arrays import Floats

# The cutoffs at which a divergent density is truncated. See `AxisTransform.compute_cutoff`.
CUTOFF_DECADES = (2, 4, 8)

# Closer to a nonzero bound than this fraction of it, x loses the digits of its distance from the
# bound. The second fraction, of the span, limits that margin in a narrow range.
_MIN_RELATIVE_BOUND_GAP = 1e-9
_MAX_SPAN_FRACTION_GAP = 1e-3

# The initial panel edges, in widths from the center.
_EDGE_OFFSETS = (-30, -8, -3, -0.5, 2.5, 8)
_SIGNED_AXIS_EDGE_OFFSET = 30  # a further edge, if x can be negative
_LOWER_BOUND_EDGE_OFFSET = 0.3  # a further edge, in widths from the lower bound
_MAX_PANEL_LENGTH = 10  # in t

# The offsets in t of the two tail probes beyond the outermost edge, by the kind of bound.
_INFINITE_BOUND_PROBES = (5, 9)
_ZERO_BOUND_PROBES = (45, 50)  # x can approach 0 without loss of precision
_NONZERO_BOUND_PROBES = (-1, 0)  # x cannot come closer to the bound than the edge does

# A tail with a larger exponent decreases by less than a tenth in twenty decades.
_MAX_CONVERGENT_EXPONENT = -2e-3


@dataclass(frozen=True)
class AxisTransform:
    """An increasing map from t in (−∞, ∞) to x in (``lower``, ``upper``).

    It is logistic if both bounds are finite, exponential if one is, and sinh if neither is.

    Attributes
    ----------
    lower, upper : float
        The bounds of x, which may be infinite.
    center, width : float
        The location and the width of the density's peak, in x.
    """

    lower: float
    upper: float
    center: float
    width: float

    @property
    def span(self) -> float:
        """The length of the range of x, which may be infinite."""
        return self.upper - self.lower

    def to_x(self, t: Floats) -> Floats:
        """Transform values of t to x."""
        with np.errstate(over="ignore"):
            if math.isfinite(self.span):
                distance_to_bound = self.span / (1 + np.exp(np.abs(t)))
                return np.where(
                    t < 0, self.lower + distance_to_bound, self.upper - distance_to_bound
                )
            if math.isfinite(self.lower):
                return self.lower + self.width * np.exp(t)
            if math.isfinite(self.upper):
                return self.upper - self.width * np.exp(-t)
            return self.center + self.width * np.sinh(t)

    def to_t(self, x: Floats) -> Floats:
        """Transform values of x to t. A value at or beyond a bound gives ±∞."""
        x = np.minimum(np.maximum(x, self.lower), self.upper)
        with np.errstate(divide="ignore", over="ignore"):
            if math.isfinite(self.span):
                return np.log((x - self.lower) / (self.upper - x))
            if math.isfinite(self.lower):
                return np.log((x - self.lower) / self.width)
            if math.isfinite(self.upper):
                return -np.log((self.upper - x) / self.width)
            return np.arcsinh((x - self.center) / self.width)

    def compute_log_jacobian(self, t: Floats) -> Floats:
        """Compute ln(dx/dt) at each of ``t``."""
        if math.isfinite(self.span):
            return math.log(self.span) - np.abs(t) - 2 * np.log1p(np.exp(-np.abs(t)))
        if math.isfinite(self.lower):
            return math.log(self.width) + t
        if math.isfinite(self.upper):
            return math.log(self.width) - t
        return math.log(self.width / 2) + np.logaddexp(t, -t)

    def get_bound(self, side: int) -> float:
        """Return the upper bound for ``side`` = 1, and the lower bound for −1."""
        return self.upper if side > 0 else self.lower

    def compute_cutoff(self, side: int, decades: float) -> float:
        """Compute the x at which to truncate a divergent density, on one ``side`` (±1).

        It is 10^``decades`` widths from the center if the bound is infinite, and otherwise
        10^−``decades`` widths inside the bound.
        """
        bound = self.get_bound(side)
        if math.isinf(bound):
            return self.center + side * self.width * 10.0**decades
        gap = min(self.width, self.span) * 10.0**-decades
        min_gap = min(_MIN_RELATIVE_BOUND_GAP * abs(bound), _MAX_SPAN_FRACTION_GAP * self.span)
        return bound - side * max(gap, min_gap)

    def get_cutoffs(self, decades: float) -> Floats:
        """Return the lower and the upper cutoff in t, for ``decades`` in `CUTOFF_DECADES`."""
        return self._cutoff_table[CUTOFF_DECADES.index(decades)]

    @cached_property
    def _cutoff_table(self) -> Floats:
        """All cutoffs in t, shape (len(CUTOFF_DECADES), 2)."""
        x = [[self.compute_cutoff(side, decades) for side in (-1, 1)] for decades in CUTOFF_DECADES]
        return self.to_t(np.array(x))

    def build_panel_edges(self, extra_edges: tuple[float, ...] = ()) -> Floats:
        """Build the initial panel edges for a density with this peak.

        Parameters
        ----------
        extra_edges : tuple of float, optional
            Values of x that must be edges, such as the density's discontinuities.

        Returns
        -------
        ndarray, shape (panel_count + 1,)
            Increasing values of t, which include every cutoff.
        """
        offsets = list(_EDGE_OFFSETS)
        if self.lower < 0:
            offsets.append(_SIGNED_AXIS_EDGE_OFFSET)
        peak_edges = self.center + self.width * np.array(offsets)
        bound_edge = self.lower + _LOWER_BOUND_EDGE_OFFSET * min(self.width, self.span / 2)
        x = np.concatenate([peak_edges, [bound_edge], extra_edges])
        t = self.to_t(x[(x > self.lower) & (x < self.upper)])
        edges = np.unique(np.concatenate([self._cutoff_table.reshape(-1), t]))
        edges = edges[np.isfinite(edges)]

        # Divide each panel that is too long into equal parts.
        split_counts = np.ceil(np.diff(edges) / _MAX_PANEL_LENGTH).astype(int)
        subdivisions = [
            np.linspace(edges[i], edges[i + 1], split_counts[i] + 1)
            for i in np.flatnonzero(split_counts > 1)
        ]
        return np.unique(np.concatenate([edges, *subdivisions]))

    def build_tail_probes(self, first_edge: float, last_edge: float) -> Floats:
        """Build the values of t at which to measure the tail exponents.

        Returns
        -------
        ndarray, shape (2, 2)
            A row for the tail below ``first_edge`` and one for the tail above ``last_edge``. The
            second probe in each row is further out.
        """
        lower_probes = first_edge - np.array(_get_probe_offsets(self.lower))
        upper_probes = last_edge + np.array(_get_probe_offsets(self.upper))
        return np.array([lower_probes, upper_probes])


def _get_probe_offsets(bound: float) -> tuple[int, int]:
    """Return the outward offsets in t of the two tail probes, for the side with this ``bound``."""
    if math.isinf(bound):
        return _INFINITE_BOUND_PROBES
    return _ZERO_BOUND_PROBES if bound == 0 else _NONZERO_BOUND_PROBES


def compute_tail_exponents(probes: Floats, log_densities: Floats) -> Floats:
    """Compute the outward derivative of a log-density in t, in each tail.

    Parameters
    ----------
    probes : ndarray, shape (tail_count, 2)
        The inner and the outer value of t in each tail, as from `AxisTransform.build_tail_probes`.
    log_densities : ndarray, shape (..., tail_count, 2)
        The log-density per unit t at the probes.

    Returns
    -------
    ndarray, shape (..., tail_count)
        The exponent of each tail. It is −∞ where the density is 0.
    """
    with np.errstate(invalid="ignore"):
        increases = log_densities[..., 1] - log_densities[..., 0]
        exponents = increases / np.abs(probes[:, 1] - probes[:, 0])
    return np.where(np.isnan(exponents), -np.inf, exponents)


def is_divergent(tail_exponents: Floats) -> np.ndarray:
    """Test for each tail whether it decreases too slowly to have a usable integral."""
    return tail_exponents > _MAX_CONVERGENT_EXPONENT
