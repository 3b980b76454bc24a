"""Profile-likelihood intervals, as computed by MINUIT's MINOS.

The search goes outward from each sufficiently high mode of the likelihood until −2 ln λ reaches
the threshold. With several modes, the accepted set can have several *pieces*: disjoint ranges of
the POI. λ is the profile likelihood ratio, and a *mode* is a local maximum of the likelihood.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from bayesnuis import validation
from bayesnuis.errors import ModelError
from bayesnuis.likelihood.simulation import find_unique_rows
from bayesnuis.methods.base import Method, Outcomes, build_outcomes
from bayesnuis.methods.pieces import Pieces
from bayesnuis.models.active_bounds import describe_bounds, find_bounds_at
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.results import Interval

# The number of POI values that are scanned for a gap between two adjacent modes.
_GAP_SCAN_POINT_COUNT = 32
# The precision of the edge of a gap, relative to the distance between the outermost modes.
_GAP_RTOL = 1e-12
# Replaces an infinite −2 ln λ, which Brent's method cannot use.
_MAX_STATISTIC = 1e300


def remove_poi_bounds(model: Model) -> Model:
    """Return the cached copy of ``model`` whose POI is unbounded."""
    return model.get_cached("unbounded", lambda: model.with_bounds((None, None)))


@dataclass(frozen=True, kw_only=True)
class Minos(Method):
    """The values of the POI at which −2 ln λ is below the χ² quantile of the level.

    Parameters
    ----------
    kind : {"central", "upper", "lower"}, default "central"
        The kind of interval. A one-sided limit uses the threshold z(level)², so 1.645² at 0.95.
    bounded : bool, default True
        If false, the estimate and the ends may lie outside the bounds of the POI.
    delta : float, optional
        A threshold on Δ(−2 ln L) to use instead of the quantile.
    """

    kind: str = "central"
    bounded: bool = True
    delta: float | None = None
    reports_bounds = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "kind", validation.validate_kind(self.kind))
        if self.delta is not None:
            validation.validate_positive(self.delta, "delta")

    @property
    def name(self) -> str:
        options = []
        if not self.bounded:
            options.append("unbounded")
        if self.delta:
            options.append(f"delta={self.delta:g}")
        return f"MINOS ({', '.join(options)})" if options else "MINOS"

    @property
    def _is_one_sided(self) -> bool:
        return self.kind in ("upper", "lower")

    def _is_open_end(self, side: int) -> bool:
        """Return whether ``side`` (−1 for lower, 1 for upper) is the open end of a limit."""
        return self.kind == ("upper" if side < 0 else "lower")

    def check(self, model: Model) -> None:
        if model.likelihood.missing_role_message:
            raise ModelError(model.likelihood.missing_role_message)

    def compute_root_threshold(self, level: float) -> float:
        """Return the threshold on ±√(−2 ln λ). It is negative for a one-sided level under 1/2."""
        if self.delta is not None:
            return math.sqrt(self.delta)
        tail_count = 1 if self._is_one_sided else 2
        return -NormalDist().inv_cdf((1 - level) / tail_count)

    def _get_fit_model(self, model: Model) -> Model:
        """Return ``model`` with the POI bounds that the fits use."""
        return model if self.bounded else remove_poi_bounds(model)

    def interval(self, model: Model, *, level: float, rng: np.random.Generator) -> Interval:
        """Compute the interval; ``rng`` is not used.

        The parameters and the result are those of `Method.interval`.
        """
        return self.compute_interval(model, level)

    def compute_interval(self, model: Model, level: float) -> Interval:
        """Compute the interval of ``model`` at ``level``: `interval` without a generator."""
        fit_model = self._get_fit_model(model)
        root_threshold = self.compute_root_threshold(level)
        threshold = root_threshold**2
        pieces, error, end_fits = self._find_pieces(fit_model, root_threshold)
        lower = pieces[0][0]
        upper = max(piece_upper for _, piece_upper in pieces)
        if self._is_one_sided:
            pieces = [(lower, upper)]
        else:
            pieces = [
                part for piece in pieces for part in _split_at_gaps(fit_model, *piece, threshold)
            ]

        # Note each end that is a bound of the POI, and the other bounds that the fits reach.
        # `side > 0` indexes the pair (lower, upper).
        notes = []
        fit_points = [fit_model.profile.best]
        for side, end_name, end in ((-1, "lower", lower), (1, "upper", upper)):
            if end != fit_model.bounds[side > 0]:
                fit_points.append(end_fits[end])
            elif not self._is_open_end(side):
                state = "is infinite" if math.isinf(end) else f"is the bound of {model.poi}"
                notes.append(
                    f"The {end_name} end {state}: −2 ln λ stays below {threshold:.4g} there."
                )
        notes += describe_bounds(find_bounds_at(fit_model, np.array(fit_points)))
        return self.build_interval(
            model, level, lower, upper, error=error, pieces=tuple(pieces), notes=notes
        )

    def _find_pieces(
        self, model: Model, root_threshold: float
    ) -> tuple[Pieces, float, dict[float, Floats]]:
        """Find the accepted range around each mode of the likelihood.

        Returns
        -------
        pieces : list of (float, float)
            The ranges, in increasing order.
        error : float
            The largest numerical error of an end.
        end_fits : dict
            The conditional fit at each end, keyed by the POI value.
        """
        profile = model.profile
        poi_index = model.layout.poi_index
        threshold = root_threshold**2
        end_fits: dict[float, Floats] = {}

        def find_end(side: int, mode: Floats) -> tuple[float, float]:
            if self._is_open_end(side):
                return model.bounds[side > 0], 0.0
            if root_threshold == 0:
                end, error, point = float(mode[poi_index]), 0.0, mode
            else:
                # A negative threshold puts the end on the opposite side of the mode.
                direction = side if root_threshold > 0 else -side
                crossing = profile.find_crossing(threshold, direction, mode)
                end, error, point = crossing.value, crossing.error, crossing.point
            end_fits[end] = point
            return end, error

        pieces: Pieces = []
        max_error = 0.0
        for mode, log_likelihood in zip(profile.modes.point, profile.modes.value, strict=True):
            # The first mode is the global maximum, which is always accepted.
            is_accepted = (
                not pieces or 2 * (profile.max_log_likelihood - log_likelihood) < threshold
            )
            if not is_accepted or any(low <= mode[poi_index] <= high for low, high in pieces):
                continue
            lower, lower_error = find_end(-1, mode)
            upper, upper_error = find_end(1, mode)
            # The new range replaces each earlier one whose midpoint it contains.
            pieces = [piece for piece in pieces if not lower <= sum(piece) / 2 <= upper]
            pieces.append((lower, upper))
            max_error = max(max_error, lower_error, upper_error)
        return sorted(pieces), max_error, end_fits

    def compute_signed_roots(self, model: Model, data: Floats, value: float) -> Floats:
        """Return sign(estimate − ``value``) √(−2 ln λ(``value``)) for each row of ``data``.

        The parameters and the result are those of `SignedRootMethod.compute_signed_roots`.
        """
        unique_rows, inverse_indices = find_unique_rows(data)
        ratios = self._get_fit_model(model).profile.compute_ratios(unique_rows, value)
        estimates = ratios.best.point[:, model.layout.poi_index]
        return (np.sign(estimates - value) * np.sqrt(ratios.q))[inverse_indices]

    def judge(
        self,
        model: Model,
        data: Floats,
        value: float,
        *,
        levels: Sequence[float],
        rng: np.random.Generator,
    ) -> Outcomes:
        """Classify toys by comparing their signed root at ``value`` with the threshold.

        The parameters and the result are those of `Method.judge`.
        """
        roots = self.compute_signed_roots(model, data, value)
        thresholds = np.array([self.compute_root_threshold(level) for level in levels])[:, None]
        above_mask = (roots > thresholds) & (self.kind != "upper")
        below_mask = (-roots > thresholds) & (self.kind != "lower")
        return build_outcomes(above_mask, below_mask, np.isnan(roots))


def _split_at_gaps(model: Model, lower: float, upper: float, threshold: float) -> Pieces:
    """Split a range wherever −2 ln λ exceeds ``threshold`` between two modes inside it.

    The search for the ends takes large steps, and can step over such a gap.
    """
    profile = model.profile
    if len(profile.modes.value) < 2:
        return [(lower, upper)]
    is_accepted = 2 * (profile.max_log_likelihood - profile.modes.value) < threshold
    mode_values = profile.modes.point[is_accepted, model.layout.poi_index]
    mode_values = np.unique(mode_values[(mode_values >= lower) & (mode_values <= upper)])
    if len(mode_values) < 2:
        return [(lower, upper)]
    from scipy.optimize import brentq

    grid = np.unique(np.linspace(mode_values[:-1], mode_values[1:], _GAP_SCAN_POINT_COUNT))
    excesses = np.nan_to_num(
        profile.scan_profile_statistic(grid) - threshold, nan=-1.0, posinf=_MAX_STATISTIC
    )

    def compute_excess(value: float, bracket: dict[float, float]) -> float:
        # The scanned values are reused at the ends of the bracket, so that their signs differ.
        return (
            bracket.get(value)
            or min(profile.compute_profile_statistic(value), _MAX_STATISTIC) - threshold
        )

    tolerance = _GAP_RTOL * np.ptp(mode_values)
    # Solve each sign change of the excess. The edges alternately start and end a piece.
    edges = [lower]
    for i in np.flatnonzero(np.diff(excesses > 0)):
        bracket = {grid[i]: excesses[i], grid[i + 1]: excesses[i + 1]}
        edges.append(brentq(compute_excess, *bracket, args=(bracket,), xtol=tolerance))
    return list(zip(edges[::2], [*edges[1::2], upper], strict=True))
