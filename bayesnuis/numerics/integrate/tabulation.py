"""Adaptive tabulation of an expensive one-dimensional log-density on Chebyshev panels.

The variable x is transformed to t by an `AxisTransform`. The range of t is divided into *panels*,
which are bisected until the integral is accurate, and extended until each tail is a power law. The
logarithm is interpolated instead of the density, because it is much smoother and keeps its
relative accuracy in the tails. Each panel is integrated in equal *cells*, which form a
`DensityCurve`.

A *tail exponent* is the outward slope of the log-density in t, which is measured at two *probes*
far in each tail. A tail without a finite integral is truncated at a *cutoff*; see
`AxisTransform.compute_cutoff`.
"""

import math
from collections.abc import Callable
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from bayesnuis.errors import ConvergenceError, ImproperPosterior
from bayesnuis.numerics.arrays import Bools, Floats, Ints
from bayesnuis.numerics.integrate.axis import (
    CUTOFF_DECADES,
    AxisTransform,
    compute_tail_exponents,
    is_divergent,
)
from bayesnuis.numerics.integrate.density_curve import (
    GAUSS_NODES,
    GAUSS_WEIGHTS,
    DensityCurve,
    IntervalPieces,
    accumulate_from_both_ends,
)
from bayesnuis.numerics.integrate.rules import (
    build_chebyshev_basis,
    build_chebyshev_interpolation_matrices,
)

# Maps (values of x, the absolute error allowed at each) to (the log-density per unit x, its
# absolute error). An infinite allowed error requests the cheapest approximation.
LogDensitySource = Callable[[Floats, Floats], tuple[Floats, Floats]]

# A panel is a row of an array: its ends in t, the absolute error of its values, and the values of
# the log-density per unit t at its Chebyshev points.
_START, _END, _NOISE = range(3)
_VALUES = slice(3, None)
_LOWER_SIDE, _UPPER_SIDE = range(2)

_NO_PROBES = np.empty(0)
_CELLS_PER_PANEL = 8
_CELL_STARTS = np.arange(_CELLS_PER_PANEL) / _CELLS_PER_PANEL
_TINY = 1e-300  # a floor for divisors

# Log-densities, relative to the maximum.
_LOG_FLOOR = -1e4  # replaces −∞, which cannot be interpolated
_MIN_EXP_ARGUMENT = -700  # exp is many times slower where it underflows
_MAX_EXP_ARGUMENT = 600  # prevents overflow where a polynomial overshoots

# The error allowed in a value is tolerance · exp(depth / divisor), at a depth below the maximum.
_DEPTH_DIVISOR = 3
_NEGLIGIBLE_DEPTH = 42.0  # 10⁻¹¹ of a 5σ tail
_NEGLIGIBLE_LOG_ALLOWANCE = 20  # added to the exponent beyond that depth
_MAX_DEPTH = 300  # prevents overflow
_ROUNDING_RTOL = 4e-15  # of x and of the log-density

# Refinement.
_MAX_REFINEMENTS = 80
_MAX_PANEL_COUNT = 600
_MAX_POLYNOMIAL_ERROR = 0.3  # above this, linear interpolation is safer than a polynomial
# The relative error of the 8-point Gauss rule on a cell is about coefficient · change¹⁶, for an
# exponential whose logarithm changes by that much. At the cap, it exceeds 1.
_GAUSS_ERROR_COEFFICIENT = 4e-23
_MAX_CELL_LOG_CHANGE = 30
_MASS_EXPONENT = 0.8  # below 1, so that the tails also get some relative accuracy
_MIN_ERROR_TO_NOISE_RATIO = 4  # bisection cannot reduce an error that is due to noise
_MIN_RELATIVE_PANEL_LENGTH = 1e-12  # near the resolution of t

# The tails. Exponents are outward derivatives of the log-density in t.
_MAX_EXTENDED_T = 200
_EXTENSION_LENGTH = 8  # in t
_MIN_DECAY_RATE = 1e-3  # keeps the estimated mass of a flat tail finite
_TAIL_TOLERANCE_FRACTION = 0.01  # the part of the tolerance that one tail's error may use
_MIN_TAIL_EXPONENT, _MAX_TAIL_EXPONENT = -50, -1e-4  # the range that is extrapolated
_TAIL_DEPTH = 30  # the decrease of the log-density across an extrapolated panel

# The errors of interval ends. The tail length is the nearer tail's probability over the density.
_DERIVATIVE_STEP = 1e-3  # in tail lengths
_HPD_ERROR_FLOOR = 1e-8  # of the log-density at the threshold, and in tail lengths
_QUANTILE_ERROR_FLOOR = 1e-11  # in tail lengths
_QUANTILE_ROUNDING_RTOL = 1e-14


@cache
def _build_cell_matrices(degree: int) -> tuple[Floats, Floats]:
    """Build the polynomial and the linear map from a panel's values to its cells' Gauss nodes."""
    targets = (np.arange(_CELLS_PER_PANEL)[:, None] + GAUSS_NODES) / _CELLS_PER_PANEL
    return build_chebyshev_interpolation_matrices(degree, targets.reshape(-1))


class _PanelNodes:
    """The points at which to evaluate a density, and what can be precomputed without it.

    They are the Chebyshev points of each of ``spans``, shape (panel_count, 2), followed by any
    tail ``probes``. Both are in t.
    """

    def __init__(
        self, axis: AxisTransform, spans: Floats, degree: int, probes: Floats = _NO_PROBES
    ) -> None:
        fractions, _ = build_chebyshev_basis(degree)
        panel_t = spans[:, :1] * (1 - fractions) + spans[:, 1:] * fractions
        t = np.concatenate([panel_t.reshape(-1), probes.reshape(-1)])
        self.spans = spans
        self.probes = probes
        self.panel_shape = panel_t.shape
        self.panel_point_count = panel_t.size
        self.x = axis.to_x(t)
        self.log_jacobian = axis.compute_log_jacobian(t)
        self.unlimited_errors = np.full(len(t), np.inf)
        lower_cutoff, upper_cutoff = axis.get_cutoffs(CUTOFF_DECADES[0])
        self.bulk_mask = (t >= lower_cutoff) & (t <= upper_cutoff)
        # |x| in units of the panel's length, which scales the effect of rounding x.
        panel_x = self.view_panels(self.x)
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            self.relative_x = np.abs(panel_x).max(axis=1) / (panel_x[:, -1] - panel_x[:, 0])

    @classmethod
    def from_edges(cls, axis: AxisTransform, edges: Floats, degree: int) -> _PanelNodes:
        """Build the nodes of the panels between ``edges``, with the tail probes beyond them."""
        spans = np.column_stack([edges[:-1], edges[1:]])
        return cls(axis, spans, degree, axis.build_tail_probes(edges[0], edges[-1]))

    def view_panels(self, values: Floats) -> Floats:
        """View one value per point as an array with a row for each panel, omitting the probes."""
        return values[: self.panel_point_count].reshape(self.panel_shape)


class _PanelEnd(NamedTuple):
    """The log-density at the outer end of an outermost panel. It is −∞ if there is no tail."""

    side: int  # _LOWER_SIDE or _UPPER_SIDE
    t: float
    log_density: float
    exponent: float  # the outward derivative in t
    noise: float


class DensityTabulation:
    """A piecewise polynomial approximation of an unnormalized density.

    Parameters
    ----------
    source : callable
        The log-density. See `LogDensitySource`.
    axis : AxisTransform
        The range of x, and the location and width of the density's peak.
    breakpoints : tuple of float, optional
        Values of x that must be panel edges, such as discontinuities.
    tolerance : float
        The target relative error of the density, where it has mass.
    degree : int
        The degree of the polynomial in each panel.
    warm_start : DensityTabulation, optional
        The tabulation of a similar density, whose panels are used as the initial ones to save
        time. It must have the same ``axis``, ``breakpoints`` and ``degree``.

    Attributes
    ----------
    axis : AxisTransform
        The argument.
    tail_exponents : ndarray, shape (2,)
        The outward derivative of the log-density in t, in the lower and the upper tail.
    divergent_mask : ndarray of bool, shape (2,)
        Whether each tail has no finite integral. Such a tail is truncated at the last cutoff.

    Raises
    ------
    ImproperPosterior
        If the density is 0 everywhere.
    ConvergenceError
        If the log-density is NaN or +∞ at a node.
    """

    def __init__(
        self,
        source: LogDensitySource,
        axis: AxisTransform,
        breakpoints: tuple[float, ...] = (),
        *,
        tolerance: float,
        degree: int,
        warm_start: DensityTabulation | None = None,
    ) -> None:
        self.axis = axis
        self._source = source
        self._degree = degree
        self._tolerance = tolerance
        self._bulk_maximum = -math.inf  # of the log-density inside the first cutoffs, so far

        if warm_start:
            nodes = warm_start._refined_nodes
        else:
            nodes = _PanelNodes.from_edges(axis, axis.build_panel_edges(breakpoints), degree)
        self._initial_spans = nodes.spans
        panels, probe_values = self._evaluate_panels(nodes)
        self.tail_exponents = compute_tail_exponents(nodes.probes, probe_values.reshape(2, 2))
        self.divergent_mask = is_divergent(self.tail_exponents)
        self._has_divergent_tail = bool(self.divergent_mask.any())
        panels = panels[self._select_within_cutoffs(panels, CUTOFF_DECADES[-1])]
        if not (panels[:, _VALUES] > -np.inf).any():
            raise ImproperPosterior(
                "the likelihood is zero wherever the prior is not; widen the prior or the bounds"
            )
        self._refine_panels(panels)

    @cached_property
    def curve(self) -> DensityCurve:
        """The normalized density, with each divergent tail truncated at the last cutoff."""
        return self.build_truncated_curve(CUTOFF_DECADES[-1])

    @property
    def log_mass(self) -> float:
        """The log of the integral of the density, over the range of `curve`."""
        return self._log_maximum + math.log(self.curve.total_mass)

    @property
    def relative_error(self) -> float:
        """The relative error of the integral, up to the first cutoff of a divergent tail."""
        selection = self._select_within_cutoffs(self._panels, CUTOFF_DECADES[0])
        masses = self._panel_masses[selection]
        return float(masses @ self._panel_errors[selection] / masses.sum())

    def build_truncated_curve(self, decades: float) -> DensityCurve:
        """Build the normalized density, with each divergent tail truncated.

        ``decades`` is one of `CUTOFF_DECADES`. See `AxisTransform.compute_cutoff`.
        """
        selection = self._select_within_cutoffs(self._panels, decades)
        panels = self._panels[selection]
        cell_starts = panels[:, _START, None] + self._lengths[selection, None] * _CELL_STARTS
        edges = np.concatenate([cell_starts.reshape(-1), panels[-1:, _END]])
        masses = self._cell_masses[selection].reshape(-1)
        return DensityCurve(self.axis, edges, masses, self._interpolate_in_t)

    def interpolate_log_density(self, x: Floats) -> tuple[Floats, Floats]:
        """Approximate the result of the source at ``x``.

        Returns
        -------
        log_densities, errors : ndarray, shape of ``x``
            The log-density per unit x, and its absolute error. The error is 1 outside the panels,
            and where the density is 0.
        """
        t = self.axis.to_t(x)
        clipped_t = np.clip(t, self._panels[0, _START], self._panels[-1, _END])
        relative_logs = self._interpolate_in_t(clipped_t)
        known_mask = (t == clipped_t) & (relative_logs > _LOG_FLOOR)
        errors = np.where(known_mask, self._panel_errors[self._find_panel_indices(t)], 1.0)
        return relative_logs + self._log_maximum - self.axis.compute_log_jacobian(clipped_t), errors

    def estimate_endpoint_errors(self, pieces: IntervalPieces, kind: str) -> Floats:
        """Propagate the errors of the panels to the ends of a credible set.

        Parameters
        ----------
        pieces : tuple of (float, float)
            The result of ``curve.compute_credible_set(level, kind)``.
        kind : str
            The kind in that call.

        Returns
        -------
        ndarray, shape (2 * len(pieces),)
            The absolute error of each end, in order. It is 0 for an end at a bound.
        """
        curve = self.curve
        ends = np.ravel(pieces)
        interior_mask = (ends > self.axis.lower) & (ends < self.axis.upper)
        x = ends[interior_mask]
        t = self.axis.to_t(x)

        def compute_tail_sums(cell_values: Floats) -> list[Floats]:
            sums = accumulate_from_both_ends(cell_values)
            return [np.interp(t, curve.edges, tail_sums) for tail_sums in sums]

        mass_below, mass_above = compute_tail_sums(curve.masses)
        cell_errors = curve.masses * self._panel_errors.repeat(_CELLS_PER_PANEL)
        error_below, error_above = compute_tail_sums(cell_errors)
        densities = np.maximum(curve.pdf(x), _TINY)
        # The error of the normalized cumulative probability, divided by the density, is that of a
        # quantile.
        end_errors = (mass_above * error_below + mass_below * error_above) / densities
        tail_lengths = np.minimum(mass_below, mass_above) / densities

        if kind == "hpd" and len(x):
            # The ends have equal densities, so an error of the density at one end moves them all.
            step = _DERIVATIVE_STEP * tail_lengths
            threshold_error = self._panel_errors[self._find_panel_indices(t)].sum()
            with np.errstate(divide="ignore", invalid="ignore"):
                differences = np.abs(curve.pdf(x + step) - curve.pdf(x - step))
                log_derivatives = differences / (2 * step * densities)
                shifts = (threshold_error + _HPD_ERROR_FLOOR) / log_derivatives
                shifts = np.fmin(shifts, tail_lengths) * (len(x) > 1)  # one end is a quantile
            end_errors = end_errors.sum() + shifts + _HPD_ERROR_FLOOR * tail_lengths

        errors = np.zeros(len(ends))
        errors[interior_mask] = (
            end_errors + _QUANTILE_ROUNDING_RTOL * np.abs(x) + _QUANTILE_ERROR_FLOOR * tail_lengths
        )
        return errors

    @cached_property
    def _refined_nodes(self) -> _PanelNodes:
        """The nodes of the initial panels after their bisections, for a warm start."""
        initial_spans = self._initial_spans
        edges = self._panels[:, [_START, _END]]
        interior_edges = edges[(edges > initial_spans[0, 0]) & (edges < initial_spans[-1, 1])]
        all_edges = np.union1d(initial_spans, interior_edges)
        return _PanelNodes.from_edges(self.axis, all_edges, self._degree)

    def _refine_panels(self, panels: Floats) -> None:
        """Bisect and extend ``panels`` until they meet the tolerance, and store the result."""
        for _ in range(_MAX_REFINEMENTS):
            # Fit the panels, with an extrapolated panel at each end if its tail is a power law.
            ends = [self._measure_end(panels, side) for side in (_LOWER_SIDE, _UPPER_SIDE)]
            lower_tail, upper_tail = (self._extrapolate_tail(end) for end in ends)
            self._fit_panels(np.concatenate([lower_tail, panels, upper_tail]))
            evaluated_rows = slice(len(lower_tail), len(lower_tail) + len(panels))
            split_mask = self._find_inaccurate_panels()[evaluated_rows]

            # The ranges to evaluate next: extensions of the tails, and the halves of inaccurate
            # panels.
            new_spans = [
                _compute_outward_span(end, _EXTENSION_LENGTH)
                for end in ends
                if self._needs_extension(end)
            ]
            for start, stop in panels[split_mask, _START : _END + 1].tolist():
                midpoint = (start + stop) / 2
                new_spans += [(start, midpoint), (midpoint, stop)]
            if not new_spans or len(panels) > _MAX_PANEL_COUNT:
                break
            new_nodes = _PanelNodes(self.axis, np.array(new_spans), self._degree)
            new_panels, _ = self._evaluate_panels(new_nodes)
            panels = np.concatenate([panels[~split_mask], new_panels])
            panels = panels[panels[:, _START].argsort()]

    def _evaluate_panels(self, nodes: _PanelNodes) -> tuple[Floats, Floats]:
        """Evaluate the source at ``nodes``. Return the panels, and the values at the probes."""
        # The cheapest approximation comes first, since the allowed errors depend on the values.
        values, errors = self._source(nodes.x, nodes.unlimited_errors)
        if errors.any():
            allowed_errors = self._compute_allowed_errors(nodes, values)
            if (errors > allowed_errors).any():
                values, errors = self._source(nodes.x, allowed_errors)
        if not values.max() < np.inf:
            raise ConvergenceError(
                f"the posterior density is not a number at {nodes.x[~(values < np.inf)][0]:g}; "
                "bound the parameter of interest to where the model is defined"
            )
        values = values + nodes.log_jacobian
        panel_values = nodes.view_panels(values)

        # The noise includes the rounding of x, which matters where the density is steep.
        maxima, minima = panel_values.max(axis=1), panel_values.min(axis=1)
        with np.errstate(invalid="ignore", over="ignore"):
            rounding_scales = nodes.relative_x * (maxima - minima) + np.maximum(maxima, -minima)
        noise = nodes.view_panels(errors).max(axis=1)
        noise += np.where(rounding_scales < np.inf, _ROUNDING_RTOL * rounding_scales, 0.0)
        panels = np.concatenate([nodes.spans, noise[:, None], panel_values], axis=1)
        return panels, values[nodes.panel_point_count :]

    def _compute_allowed_errors(self, nodes: _PanelNodes, approximate_values: Floats) -> Floats:
        """Compute the error allowed at each node, from its panel's depth below the maximum."""
        log_densities = np.where(approximate_values < np.inf, approximate_values, -np.inf)
        log_densities = log_densities + nodes.log_jacobian
        self._bulk_maximum = log_densities.max(where=nodes.bulk_mask, initial=self._bulk_maximum)
        panel_values = nodes.view_panels(log_densities)
        # This view writes to `log_densities`: each node gets its panel's maximum.
        panel_values[:] = panel_values.max(axis=1, keepdims=True)
        # The probes are used only in differences, in which their errors cancel.
        log_densities[nodes.panel_point_count :] = -np.inf
        with np.errstate(invalid="ignore"):
            depths = np.fmin(np.fmax(self._bulk_maximum - log_densities, 0), _MAX_DEPTH)
        extra_allowances = _NEGLIGIBLE_LOG_ALLOWANCE * (depths > _NEGLIGIBLE_DEPTH)
        return self._tolerance * np.exp(depths / _DEPTH_DIVISOR + extra_allowances)

    def _select_within_cutoffs(self, panels: Floats, decades: float) -> Bools | slice:
        """Return an index of the ``panels`` that are not beyond the cutoff of a divergent tail."""
        if not self._has_divergent_tail:
            return slice(None)
        lower, upper = np.where(
            self.divergent_mask, self.axis.get_cutoffs(decades), [-np.inf, np.inf]
        )
        return (panels[:, _START] >= lower) & (panels[:, _END] <= upper)

    def _fit_panels(self, panels: Floats) -> None:
        """Store ``panels`` with their polynomials, masses and relative errors."""
        values = panels[:, _VALUES]
        self._panels = panels
        self._lengths = panels[:, _END] - panels[:, _START]
        self._log_maximum = float(values.max())
        relative_logs = np.where(values > -np.inf, values - self._log_maximum, _LOG_FLOOR)
        self._relative_logs = relative_logs
        _, coefficient_matrix = build_chebyshev_basis(self._degree)
        self._coefficients = relative_logs @ coefficient_matrix
        # The last two coefficients estimate the truncation error of the Chebyshev series.
        series_errors = np.abs(self._coefficients[:, -1]) + np.abs(self._coefficients[:, -2])
        self._linear_mask = ~(series_errors < _MAX_POLYNOMIAL_ERROR)

        # Integrate each cell by the Gauss rule.
        polynomial_matrix, linear_matrix = _build_cell_matrices(self._degree)
        cell_logs = np.where(
            self._linear_mask[:, None],
            relative_logs @ linear_matrix,
            relative_logs @ polynomial_matrix,
        )
        cell_logs = np.minimum(cell_logs, _MAX_EXP_ARGUMENT)
        cell_logs = cell_logs.reshape(len(panels), _CELLS_PER_PANEL, -1)
        densities = np.zeros(cell_logs.shape)
        np.exp(cell_logs, where=cell_logs > _MIN_EXP_ARGUMENT, out=densities)
        self._cell_masses = densities @ GAUSS_WEIGHTS * (self._lengths[:, None] / _CELLS_PER_PANEL)
        self._panel_masses = self._cell_masses.sum(axis=1)

        log_changes = np.abs(cell_logs[..., -1] - cell_logs[..., 0]).max(axis=1)
        log_changes = np.minimum(log_changes, _MAX_CELL_LOG_CHANGE)
        quadrature_errors = _GAUSS_ERROR_COEFFICIENT * log_changes**16
        self._discretization_errors = np.minimum(series_errors + quadrature_errors, 1.0)
        self._panel_errors = np.minimum(self._discretization_errors + panels[:, _NOISE], 1.0)

    def _find_inaccurate_panels(self) -> Bools:
        """Find the panels that exceed the tolerance and that bisection can improve."""
        # Linear interpolation can miss a panel's mass, so such a panel counts at its maximum.
        max_masses = self._linear_mask * np.exp(self._relative_logs.max(axis=1)) * self._lengths
        masses = np.maximum(self._panel_masses, max_masses)
        errors = self._discretization_errors
        split_mask = errors * (masses / masses.sum()) ** _MASS_EXPONENT > self._tolerance
        if split_mask.any():
            min_lengths = _MIN_RELATIVE_PANEL_LENGTH * (1 + np.abs(self._panels[:, _START]))
            split_mask &= errors > _MIN_ERROR_TO_NOISE_RATIO * self._panels[:, _NOISE]
            split_mask &= self._lengths > min_lengths
        return split_mask

    def _measure_end(self, panels: Floats, side: int) -> _PanelEnd:
        """Measure the log-density and its outward derivative at one end of ``panels``."""
        if side == _UPPER_SIDE:
            start, stop, noise, *values = panels[-1].tolist()
            t, outer_value, inner_value = stop, values[-1], values[-2]
        else:
            start, stop, noise, *values = panels[0].tolist()
            t, outer_value, inner_value = start, values[0], values[1]
        if self.divergent_mask[side] or min(outer_value, inner_value) == -math.inf:
            return _PanelEnd(side, t, -math.inf, -math.inf, noise)
        fractions, _ = build_chebyshev_basis(self._degree)
        node_spacing = fractions[1] * (stop - start)
        return _PanelEnd(side, t, outer_value, (outer_value - inner_value) / node_spacing, noise)

    def _needs_extension(self, end: _PanelEnd) -> bool:
        """Test whether there is mass beyond ``end`` that is not yet described by a power law."""
        bound = self.axis.get_bound(1 if end.side == _UPPER_SIDE else -1)
        # Near any other bound, x has no more precision to resolve.
        is_extensible = abs(end.t) < _MAX_EXTENDED_T and bound in (0, -math.inf, math.inf)
        if not is_extensible or end.log_density == -math.inf:
            return False
        decay_rate = max(-end.exponent, _MIN_DECAY_RATE)
        # The integral of an exponential in t, from the end outward.
        tail_mass = math.exp(end.log_density - self._log_maximum) / decay_rate
        tail_error = tail_mass * min(self._compute_exponent_error(end), 1)
        total_mass = max(self._panel_masses.sum(), _TINY)
        return tail_error > _TAIL_TOLERANCE_FRACTION * self._tolerance * total_mass

    def _extrapolate_tail(self, end: _PanelEnd) -> Floats:
        """Build an array of one panel that continues ``end`` as a power law, or of no panels."""
        fractions, _ = build_chebyshev_basis(self._degree)
        if not _MIN_TAIL_EXPONENT < end.exponent < _MAX_TAIL_EXPONENT:
            return np.empty((0, _VALUES.start + len(fractions)))
        span = _compute_outward_span(end, _TAIL_DEPTH / -end.exponent)
        noise = min(_TAIL_DEPTH * self._compute_exponent_error(end), 1) + end.noise
        outward_fractions = fractions if end.side == _UPPER_SIDE else 1 - fractions
        values = end.log_density - _TAIL_DEPTH * outward_fractions
        return np.concatenate([(*span, noise), values])[None]

    def _compute_exponent_error(self, end: _PanelEnd) -> float:
        """Compute the relative difference of the exponents at ``end`` and at the probes."""
        return abs(end.exponent / self.tail_exponents[end.side] - 1)

    def _find_panel_indices(self, t: Floats) -> Ints:
        """Find the panel that contains each of ``t``, or the nearest one."""
        return self._panels[1:, _START].searchsorted(t)

    def _interpolate_in_t(self, t: Floats) -> Floats:
        """Interpolate the log-density per unit t, relative to its maximum."""
        starts = self._panels[:, _START]
        panel_indices = self._find_panel_indices(t)
        offsets = (t - starts[panel_indices]) / self._lengths[panel_indices] * 2 - 1
        # The Chebyshev polynomials are T_k(x) = cos(k · arccos x).
        angles = np.arccos(np.minimum(np.maximum(offsets, -1), 1))
        basis = np.cos(angles[..., None] * np.arange(self._degree + 1.0))
        log_densities = np.vecdot(basis, self._coefficients[panel_indices])
        linear_mask = self._linear_mask[panel_indices]
        if np.count_nonzero(linear_mask):
            fractions, _ = build_chebyshev_basis(self._degree)
            node_t = starts[:, None] + self._lengths[:, None] * fractions
            linear_values = np.interp(t, node_t.reshape(-1), self._relative_logs.reshape(-1))
            log_densities = np.where(linear_mask, linear_values, log_densities)
        return np.maximum(log_densities, _LOG_FLOOR)


def _compute_outward_span(end: _PanelEnd, length: float) -> tuple[float, float]:
    """Compute the range of t that has this ``length`` and adjoins ``end`` on the outside."""
    return (end.t, end.t + length) if end.side == _UPPER_SIDE else (end.t - length, end.t)
