"""Scores many toys by quadrature on one grid of the POI.

The axis of the POI is divided into panels: *core* panels over the bulk of the toys' posteriors,
and *tail* panels out to the cutoffs. In each panel the log marginal likelihood of every toy is
computed at a few Chebyshev nodes, and interpolated to many cells. There are three tiers of
accuracy, which differ in the cubature rule and in the numbers of nodes and cells.

A *toy* is a simulated data set, and its *score* determines whether its credible interval contains
the true value; see `scores`. The *typical toy* is the median of toys at the true value. Panels and
cells are ranges of t, the unbounded variable of the POI's axis, and a *cutoff* is where a divergent
tail is truncated.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from bayesnuis.bayes.batch.scores import CoverageScores, CredibleCoverageQuery
from bayesnuis.bayes.quadrature.nuisance_integral import LAPLACE_APPROXIMATION
from bayesnuis.bayes.quadrature.sectors import SectorIntegral
from bayesnuis.bayes.solver import PosteriorSolver
from bayesnuis.fitting.profile import Profile
from bayesnuis.numerics.arrays import Bools, Floats
from bayesnuis.numerics.integrate.axis import CUTOFF_DECADES, AxisTransform, is_divergent
from bayesnuis.numerics.integrate.cubature import CubatureRule
from bayesnuis.numerics.integrate.density_curve import DensityCurve
from bayesnuis.numerics.integrate.rules import (
    build_chebyshev_basis,
    build_chebyshev_interpolation_matrices,
)
from bayesnuis.priors.prior import ResolvedPrior
from bayesnuis.priors.weights import split_weight

_BATCH_SIZE = 2048  # toys at a time, which limits the memory for their cells
_LOG_ZERO = -300.0  # replaces −∞ in an interpolation, relative to the panel's maximum
# If the last Chebyshev coefficient is larger, the polynomial may oscillate, and is not used.
_MAX_LAST_COEFFICIENT = 0.5
# A tail with a larger outward slope may pass below the threshold of neglect and rise again.
_MIN_RISING_SLOPE = 0.01
_REMAINDER_CELL_WIDTH = 2.0  # in t, of the cell that holds the mass beyond the last cutoff

_BOUND_MARGIN = 0.03  # of the posterior's width; keeps the core off a bound, where t is infinite
_MAX_MODE_DEPTH = 40.0  # in ln L; a toy must fluctuate by 4.5σ to put its maximum this far down
_PANELS_PER_MODE = 6
_MAX_CORE_WIDTHS = 100.0  # limits the core panels where the profile becomes flat
_PROFILE_TOLERANCE = 1e-3  # coarse, since the result only positions panels


@dataclass(frozen=True)
class _Tier:
    """The settings of one level of accuracy."""

    rule: CubatureRule
    core_subdivisions: int  # panels between two breakpoints of the core
    core_degree: int
    tail_degree: int
    cell_count: int  # in each core panel; a tail panel has a third as many
    neglected_fraction: float  # of a tail probability, which may be left out


_TIERS = (
    _Tier(LAPLACE_APPROXIMATION, 1, 8, 3, 96, 3e-2),
    _Tier(CubatureRule(1.1, 8), 1, 12, 4, 240, 3e-3),
    _Tier(CubatureRule(0.7, 15), 2, 12, 8, 480, 1e-4),
)
TIER_COUNT = len(_TIERS)


@dataclass(frozen=True)
class _Panel:
    """A range of t with its Chebyshev nodes and its cells.

    The matrices map values at `nodes` to Chebyshev coefficients, and to values at the cell
    centers by polynomial and by piecewise linear interpolation.
    """

    nodes: Floats
    edges: Floats
    coefficient_matrix: Floats
    polynomial_matrix: Floats
    linear_matrix: Floats

    @classmethod
    def from_range(
        cls, start: float, end: float, degree: int, cell_count: int, required_edges: Floats
    ) -> _Panel:
        """Build a panel of about ``cell_count`` cells, none of which spans a required edge."""
        is_inside = (required_edges > start) & (required_edges < end)
        breakpoints = np.unique([start, end, *required_edges[is_inside]])
        counts = np.ceil(cell_count * np.diff(breakpoints) / (end - start)).astype(int)
        segments = [
            np.linspace(low, high, count + 1)
            for (low, high), count in zip(pairwise(breakpoints), counts, strict=True)
        ]
        edges = np.unique(np.concatenate(segments))
        unit_nodes, coefficient_matrix = build_chebyshev_basis(degree)
        unit_centers = ((edges[1:] + edges[:-1]) / 2 - start) / (end - start)
        nodes = start * (1 - unit_nodes) + end * unit_nodes
        return cls(
            nodes,
            edges,
            coefficient_matrix,
            *build_chebyshev_interpolation_matrices(degree, unit_centers),
        )

    def interpolate_to_cells(self, node_logs: Floats) -> Floats:
        """Map logarithms of shape (toy_count, node_count) to shape (toy_count, cell_count)."""
        max_logs = node_logs.max(axis=1, keepdims=True)
        with np.errstate(invalid="ignore"):
            node_logs = np.where(node_logs > -np.inf, node_logs - max_logs, _LOG_ZERO)
        cell_logs = node_logs @ self.polynomial_matrix
        is_unresolved = np.abs(node_logs @ self.coefficient_matrix[:, -1]) > _MAX_LAST_COEFFICIENT
        cell_logs[is_unresolved] = node_logs[is_unresolved] @ self.linear_matrix
        return cell_logs + max_logs


class _PanelGrid(NamedTuple):
    """One tier's panels: the core in ascending order, and each tail from the core outward."""

    core: list[_Panel]
    tails: list[list[_Panel]]


class _Cells(NamedTuple):
    """Adjacent cells: their edges in t, and log masses of shape (toy_count, cell_count)."""

    edges: Floats
    log_masses: Floats


def _find_unimodal_core(axis: AxisTransform, typical: DensityCurve, true_value: float) -> Floats:
    """Return a range of the POI that holds ``true_value`` and the bulk of most toys' posteriors."""
    low_quantile, median, high_quantile = typical.quantile(np.array([0.02, 0.5, 0.9]))
    spread = min(max(high_quantile - median, axis.width), 5 * axis.width)
    margin = _BOUND_MARGIN * min(spread, axis.span)
    low = min(median - 3.5 * (median - low_quantile), true_value - spread)
    high = max(median, true_value) + 7 * spread
    return np.array([max(low, axis.lower + margin), min(high, axis.upper - margin)])


def _find_multimodal_core(profile: Profile, axis: AxisTransform, true_value: float) -> Floats:
    """Return breakpoints of core panels that resolve every mode that a toy's posterior may have.

    A toy can have a mode wherever the typical toy's ``profile`` is within `_MAX_MODE_DEPTH` of its
    maximum, so panels cover that range around each mode, and ``true_value``.
    """
    margin = _BOUND_MARGIN * min(axis.width, axis.span)
    max_distance = _MAX_CORE_WIDTHS * axis.width
    breakpoints = [true_value]
    for point, log_likelihood in zip(profile.modes.point, profile.modes.value, strict=True):
        if log_likelihood > profile.max_log_likelihood - _MAX_MODE_DEPTH:
            crossings = [
                profile.find_crossing(2 * _MAX_MODE_DEPTH, side, point, _PROFILE_TOLERANCE).value
                for side in (-1, 1)
            ]
            center = point[profile.likelihood.layout.poi_index]
            first, last = np.clip(crossings, center - max_distance, center + max_distance)
            breakpoints += np.linspace(first, last, _PANELS_PER_MODE + 1).tolist()
    interior = np.unique(np.clip(breakpoints, axis.lower + margin, axis.upper - margin))
    # Drop each breakpoint that nearly coincides with the previous one.
    return interior[np.append(True, np.diff(interior) > margin)]


def _build_panel_grid(
    axis: AxisTransform, core_breakpoints: Floats, true_t: float, tier: _Tier
) -> _PanelGrid:
    """Build one tier's panels around ``core_breakpoints``, which are in t."""
    cutoffs = np.unique([axis.get_cutoffs(decades) for decades in CUTOFF_DECADES])
    required_edges = np.append(cutoffs, true_t)
    core_edges = np.unique(
        np.linspace(core_breakpoints[:-1], core_breakpoints[1:], tier.core_subdivisions + 1)
    )
    core = [
        _Panel.from_range(start, end, tier.core_degree, tier.cell_count, required_edges)
        for start, end in pairwise(core_edges)
    ]

    # Towards infinity, a panel ends at each cutoff. Towards a finite bound the marginal
    # likelihood is nearly a power law, so one panel suffices.
    first, last = core_breakpoints[[0, -1]]
    lowest, highest = axis.get_cutoffs(CUTOFF_DECADES[-1])
    lower_edges = [first, *(cutoffs[cutoffs < first][::-1] if math.isinf(axis.lower) else [lowest])]
    upper_edges = [last, *(cutoffs[cutoffs > last] if math.isinf(axis.upper) else [highest])]

    def build_tail(edges: list[float]) -> list[_Panel]:
        cell_count = tier.cell_count // 3
        return [
            _Panel.from_range(min(ends), max(ends), tier.tail_degree, cell_count, required_edges)
            for ends in pairwise(edges)
            if ends[0] != ends[1]
        ]

    return _PanelGrid(core, [build_tail(lower_edges), build_tail(upper_edges)])


class ToyQuadrature:
    """Scores toys of a model that quadrature supports.

    Parameters
    ----------
    solver : PosteriorSolver
        Its model's data are the typical toy, whose posterior positions the panels.
    prior : ResolvedPrior
        The prior of the POI.
    true_value : float
        The true value of the POI.
    """

    def __init__(self, solver: PosteriorSolver, prior: ResolvedPrior, true_value: float) -> None:
        _, typical = solver.solve(prior)
        self._prior = prior
        self._axis = axis = typical.axis
        integrand_weight, column_weight = split_weight(prior.weight)
        column_weights = [column_weight] if column_weight else []
        self._integral = SectorIntegral(solver.model, integrand_weight, column_weights)
        self._is_tail_rising = typical.tail_exponents > _MIN_RISING_SLOPE
        self._true_t = axis.to_t(np.array([true_value]))[0]

        profile = solver.original_model.penalized_profile
        if profile.is_nonlinear:
            core_values = _find_multimodal_core(profile, axis, true_value)
        else:
            core_values = _find_unimodal_core(
                axis, typical.build_truncated_curve(CUTOFF_DECADES[0]), true_value
            )
        core = np.unique(np.clip(axis.to_t(core_values), *axis.get_cutoffs(CUTOFF_DECADES[-1])))
        self._grids = [_build_panel_grid(axis, core, self._true_t, tier) for tier in _TIERS]

    def score_toys(
        self, query: CredibleCoverageQuery, data: Floats, tier_index: int
    ) -> CoverageScores:
        """Score toys at one tier of accuracy.

        Parameters
        ----------
        query : CredibleCoverageQuery
            The kind of interval, the true value and the levels.
        data : ndarray, shape (toy_count, column_count)
            The toys.
        tier_index : int
            The accuracy, from 0, the coarsest, to `TIER_COUNT` − 1.

        Returns
        -------
        CoverageScores
            A row for each toy.
        """
        scores = CoverageScores.allocate_rows(len(data))
        for first in range(0, len(data), _BATCH_SIZE):
            rows = slice(first, first + _BATCH_SIZE)
            with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
                scores.set_rows(rows, self._score_batch(query, data[rows], tier_index))
        return scores

    def _evaluate_panel(
        self, panel: _Panel, data: Floats, rule: CubatureRule
    ) -> tuple[Floats, Floats]:
        """Return the log posterior per unit t at the nodes, and the log masses of the cells."""
        axis, node_count = self._axis, len(panel.nodes)
        table, _ = self._integral(axis.to_x(panel.nodes), rule, data)
        log_marginals = table[..., -1]  # with the prior's weight, if that is a column
        # The prior is cheap, so it is evaluated at the nodes and at the cell centers, and only the
        # marginal likelihood is interpolated.
        t = np.append(panel.nodes, (panel.edges[1:] + panel.edges[:-1]) / 2)
        log_priors = self._prior.log_density(axis.to_x(t), data) + axis.compute_log_jacobian(t)
        log_prior_masses = log_priors[:, node_count:] + np.log(np.diff(panel.edges))
        log_masses = panel.interpolate_to_cells(log_marginals) + log_prior_masses
        return log_marginals + log_priors[:, :node_count], log_masses

    def _score_batch(
        self, query: CredibleCoverageQuery, data: Floats, tier_index: int
    ) -> CoverageScores:
        """Evaluate the core and both tails, and score the resulting histograms."""
        tier, grid = _TIERS[tier_index], self._grids[tier_index]
        core_cells, core_node_logs = [], []
        for panel in grid.core:
            node_logs, log_masses = self._evaluate_panel(panel, data, tier.rule)
            core_node_logs.append(node_logs)
            core_cells.append(_Cells(panel.edges, log_masses))
        max_log_masses = np.hstack([cells.log_masses for cells in core_cells]).max(axis=1)
        negligible_probability = tier.neglected_fraction * query.tail_probabilities.min()
        log_thresholds = max_log_masses + math.log(negligible_probability)

        lower_cells, diverges_below = self._evaluate_tail(
            tier_index, 0, data, core_node_logs[0], log_thresholds
        )
        upper_cells, diverges_above = self._evaluate_tail(
            tier_index, 1, data, core_node_logs[-1], log_thresholds
        )
        all_cells = [*reversed(lower_cells), *core_cells, *upper_cells]
        log_masses = np.hstack([cells.log_masses for cells in all_cells])
        masses = np.exp(log_masses - log_masses.max(axis=1, keepdims=True))
        edges = np.concatenate([all_cells[0].edges[:1], *(cells.edges[1:] for cells in all_cells)])
        is_divergent = np.column_stack([diverges_below, diverges_above])
        return query.score_cells(self._axis, edges, masses, is_divergent)

    def _evaluate_tail(
        self, tier_index: int, side: int, data: Floats, node_logs: Floats, log_thresholds: Floats
    ) -> tuple[list[_Cells], Bools]:
        """Return the cells of one tail, from the core outward, and which toys diverge there.

        ``side`` is 0 for the lower tail and 1 for the upper. ``node_logs`` belongs to the adjacent
        core panel. A toy is dropped once its log-density falls to its ``log_thresholds``.
        """
        grid, rule = self._grids[tier_index], _TIERS[tier_index].rule
        outermost, second_outermost = (0, 1) if side == 0 else (-1, -2)
        active_rows = np.arange(len(data))
        tail_cells = []
        panel = grid.core[outermost]  # used after the loop if the tail has no panels
        for panel in grid.tails[side]:
            is_significant = node_logs[:, outermost] > log_thresholds[active_rows]
            active_rows = active_rows[is_significant | self._is_tail_rising[side]]
            log_masses = np.full((len(data), len(panel.edges) - 1), -np.inf)
            node_logs = np.empty((0, len(panel.nodes)))
            if len(active_rows):
                node_logs, log_masses[active_rows] = self._evaluate_panel(
                    panel, data[active_rows], rule
                )
            if len(active_rows) or panel.edges[0] <= self._true_t <= panel.edges[-1]:
                tail_cells.append(_Cells(panel.edges, log_masses))
            else:  # a single empty cell keeps the edges contiguous
                tail_cells.append(_Cells(panel.edges[[0, -1]], log_masses[:, :1]))

        # Beyond the last cutoff the density is a power law, whose mass goes into one more cell.
        last_t, last_logs = panel.nodes[outermost], node_logs[:, outermost]
        node_distance = abs(last_t - panel.nodes[second_outermost])
        slopes = (last_logs - node_logs[:, second_outermost]) / node_distance
        divergent_mask = np.zeros(len(data), dtype=bool)
        divergent_mask[active_rows] = is_divergent(slopes)
        log_remainders = np.full((len(data), 1), -np.inf)
        log_remainders[active_rows, 0] = np.where(slopes < 0, last_logs - np.log(-slopes), -np.inf)
        log_remainders[divergent_mask] = -np.inf
        edges = np.sort(last_t + (2 * side - 1) * np.array([0.0, _REMAINDER_CELL_WIDTH]))
        return [*tail_cells, _Cells(edges, log_remainders)], divergent_mask
