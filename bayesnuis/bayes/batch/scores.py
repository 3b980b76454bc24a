"""Coverage scores: one number per toy that determines whether its credible interval covers.

An interval with equal tails, or a limit, contains the true value if the posterior probability
below that value lies within a range set by the level. A highest-posterior-density (HPD) region
contains it if the probability of all denser values is below the level. A toy's *score* is the
log-odds of that probability, so one score serves every level, and no interval is computed.

A *toy* is a simulated data set. A divergent posterior is truncated at a *cutoff* (see
`AxisTransform.compute_cutoff`), and t is the unbounded variable of the POI's `AxisTransform`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bayesnuis.numerics.arrays import Bools, Floats
from bayesnuis.numerics.integrate.axis import CUTOFF_DECADES, AxisTransform
from bayesnuis.numerics.integrate.density_curve import MIN_PIECE_PROBABILITY, DensityCurve

_MAX_LOG_ODDS = 40.0  # scores are clipped to this; a 5σ level corresponds to 15
_EDGE_TOLERANCE = 1e-12  # in t; absorbs rounding when a value is matched to a cell edge
_MIN_LOG_DENSITY_CHANGE = 1e-9  # across a cell; avoids a division by 0 where the density is flat


class CoverageScores(NamedTuple):
    """The scores of a batch of toys.

    Attributes
    ----------
    log_odds : ndarray, shape (toy_count, 2)
        The score under the nearest and the farthest cutoff, which are equal for a proper
        posterior. NaN marks a failed calculation.
    is_mostly_above : ndarray of bool, shape (toy_count,)
        Whether most of the posterior lies above the true value.
    has_no_posterior : ndarray of bool, shape (toy_count,)
        Whether the posterior is too improper to be computed.
    """

    log_odds: Floats
    is_mostly_above: Bools
    has_no_posterior: Bools

    @classmethod
    def allocate_rows(cls, toy_count: int) -> CoverageScores:
        """Return scores that are all NaN, to be filled with `set_rows`."""
        return cls(
            np.full((toy_count, 2), np.nan), np.zeros(toy_count, bool), np.zeros(toy_count, bool)
        )

    def select_rows(self, rows: Any) -> CoverageScores:
        """Return the scores at ``rows``, which is any NumPy index that keeps the first axis."""
        return CoverageScores(
            self.log_odds[rows], self.is_mostly_above[rows], self.has_no_posterior[rows]
        )

    def set_rows(self, rows: Any, other: CoverageScores) -> None:
        """Overwrite the scores at ``rows`` with ``other``."""
        for array, replacement in zip(self, other, strict=True):
            array[rows] = replacement


def _compute_log_odds(mass: Any, complement: Any) -> Floats:
    """Return ln(``mass`` / ``complement``), clipped to ±`_MAX_LOG_ODDS`."""
    with np.errstate(divide="ignore", invalid="ignore"):
        log_odds = np.log(np.maximum(mass, 0) / np.maximum(complement, 0))
        return np.clip(log_odds, -_MAX_LOG_ODDS, _MAX_LOG_ODDS)


@dataclass(frozen=True)
class CredibleCoverageQuery:
    """A test of whether credible intervals contain a true value.

    Attributes
    ----------
    prior : object
        The prior, in any form that `posterior` accepts.
    kind : {"central", "upper", "lower", "hpd"}
        The kind of interval.
    true_value : float
        The true value of the POI.
    levels : tuple of float
        The credibility levels.
    engine : str, default "auto"
        The engine for the posteriors.
    """

    prior: Any
    kind: str
    true_value: float
    levels: tuple[float, ...]
    engine: str = "auto"

    @property
    def tail_probabilities(self) -> Floats:
        """For each level, the probability beyond one endpoint, or outside an HPD region."""
        return (1 - np.array(self.levels)) / (2 if self.kind == "central" else 1)

    def _compute_margins(self, log_odds: Floats) -> tuple[Floats, Floats]:
        """Return by how much, in log-odds, intervals lie above and below the true value.

        Both have a leading axis of levels. For HPD the second is positive for a miss on any side.
        """
        tails = self.tail_probabilities
        # One threshold for each level, on a new leading axis.
        thresholds = _compute_log_odds(1 - tails, tails).reshape(-1, *[1] * log_odds.ndim)
        impossible = np.full_like(log_odds + thresholds, -np.inf)
        above = impossible if self.kind in ("upper", "hpd") else -log_odds - thresholds
        below = impossible if self.kind == "lower" else log_odds - thresholds
        return above, below

    def find_misses(self, log_odds: Floats, is_mostly_above: Bools) -> tuple[Bools, Bools]:
        """Find the intervals that exclude the true value.

        Parameters
        ----------
        log_odds : ndarray, shape (toy_count,)
            The scores under one cutoff.
        is_mostly_above : ndarray of bool, shape (toy_count,)
            See `CoverageScores`. It assigns the miss of an HPD region to a side.

        Returns
        -------
        is_above, is_below : ndarray of bool, shape (level_count, toy_count)
            Whether the interval lies above, and whether it lies below, the true value.
        """
        is_above, is_below = (margins > 0 for margins in self._compute_margins(log_odds))
        if self.kind == "hpd":
            return is_below & is_mostly_above, is_below & ~is_mostly_above
        return is_above, is_below

    def compute_threshold_distances(self, log_odds: Floats) -> Floats:
        """Return the smallest change of each toy's scores that would alter a coverage decision.

        ``log_odds`` has shape (toy_count, 2) and the result (toy_count,). It is 0 for a NaN score.
        """
        distances = np.minimum(*np.abs(self._compute_margins(log_odds))).min(axis=(0, 2))
        return np.nan_to_num(distances)

    def score_curves(self, curves: list[DensityCurve]) -> CoverageScores:
        """Score one toy from its posterior, or its posteriors under the two extreme cutoffs."""
        # Shape (curve_count, 2): the probability below and above the true value.
        masses = np.array(
            [curve.compute_tail_probabilities(np.array([self.true_value])) for curve in curves]
        )[..., 0]
        is_mostly_above = masses[-1:, 1] > masses[-1:, 0]
        if self.kind == "hpd":
            denser_masses = np.array(
                [curve.compute_denser_mass(self.true_value) for curve in curves]
            )
            masses = np.column_stack([denser_masses, 1 - denser_masses])
        # With one curve, both columns hold the same score.
        log_odds = _compute_log_odds(*masses.T)[None, [0, -1]]
        return CoverageScores(log_odds, is_mostly_above, np.zeros(1, bool))

    def score_cells(
        self, axis: AxisTransform, edges: Floats, masses: Floats, is_divergent: Bools
    ) -> CoverageScores:
        """Score toys whose posteriors are histograms on a common grid.

        Parameters
        ----------
        axis : AxisTransform
            The axis of the POI.
        edges : ndarray, shape (cell_count + 1,)
            The cell edges in t. They must include the true value and the cutoffs.
        masses : ndarray, shape (toy_count, cell_count)
            The unnormalized posterior mass of each cell.
        is_divergent : ndarray of bool, shape (toy_count, 2)
            Whether each toy's integral diverges at the lower and at the upper end.

        Returns
        -------
        CoverageScores
            A row for each toy.
        """
        true_t = axis.to_t(np.array([self.true_value]))[0]
        true_edge = min(int(np.searchsorted(edges, true_t - _EDGE_TOLERANCE)), len(edges) - 1)

        def score_rows(rows: Any, decades: float) -> tuple[Floats, Bools]:
            kept_masses = masses[rows]
            if is_divergent.any():
                low, high = axis.get_cutoffs(decades)
                is_beyond_cutoff = np.array(
                    [edges[1:] <= low + _EDGE_TOLERANCE, edges[:-1] >= high - _EDGE_TOLERANCE]
                )
                # The boolean product (toy, end) @ (end, cell) marks the cells beyond a divergent
                # end.
                kept_masses = kept_masses * ~(is_divergent[rows] @ is_beyond_cutoff)
            below = kept_masses[:, :true_edge].sum(axis=1)
            above = kept_masses[:, true_edge:].sum(axis=1)
            if self.kind == "hpd":
                denser, remainder = _compute_denser_masses(axis, edges, kept_masses, true_edge)
                return _compute_log_odds(denser, remainder), above > below
            return _compute_log_odds(below, above), above > below

        far_log_odds, is_mostly_above = score_rows(np.arange(len(masses)), CUTOFF_DECADES[-1])
        log_odds = np.column_stack([far_log_odds, far_log_odds])
        improper_rows = np.flatnonzero(is_divergent.any(axis=1))
        if len(improper_rows):
            log_odds[improper_rows, 0], _ = score_rows(improper_rows, CUTOFF_DECADES[0])
        return CoverageScores(log_odds, is_mostly_above, np.zeros(len(masses), bool))


def _compute_denser_masses(
    axis: AxisTransform, edges: Floats, masses: Floats, true_edge: int
) -> tuple[Floats, Floats]:
    """Return each toy's mass with a higher density than at ``edges[true_edge]``, and the rest."""
    t = (edges[1:] + edges[:-1]) / 2
    log_densities = np.log(masses + 1e-300) - (
        np.log(np.diff(edges)) + axis.compute_log_jacobian(t)
    )
    totals = masses.sum(axis=1)
    # The threshold is each toy's log-density at the true value, interpolated between the two
    # adjacent cells.
    if 0 < true_edge < len(t):
        left, right = true_edge - 1, true_edge
        fraction = (edges[true_edge] - t[left]) / (t[right] - t[left])
        thresholds = (1 - fraction) * log_densities[:, left] + fraction * log_densities[:, right]
    else:  # at a bound, skip the negligible mass that an interval would also omit
        inward = slice(None, None, 1 if true_edge == 0 else -1)
        is_past_bound = (
            np.cumsum(masses[:, inward], axis=1) > MIN_PIECE_PROBABILITY * totals[:, None]
        )
        thresholds = log_densities[:, inward][np.arange(len(masses)), is_past_bound.argmax(axis=1)]
    # A cell in which the density crosses the threshold contributes in proportion.
    changes = np.abs(np.gradient(log_densities, axis=1)) + _MIN_LOG_DENSITY_CHANGE
    denser_fractions = np.clip(0.5 + (log_densities - thresholds[:, None]) / changes, 0, 1)
    denser_masses = np.einsum("ij,ij->i", masses, denser_fractions)
    return denser_masses, totals - denser_masses
