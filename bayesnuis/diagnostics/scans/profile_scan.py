"""The profile likelihood on a grid, kept as data so that it can be stored and plotted.

λ is the likelihood maximized at a fixed POI, divided by its global maximum. The MINOS interval is
the set of POI values at which −2 ln λ is below a threshold.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesnuis import validation
from bayesnuis.columns import INTERVAL_COLUMNS, Column
from bayesnuis.methods.base import interval
from bayesnuis.methods.likelihood_ratio.minos import Minos
from bayesnuis.models.model import Model, require_model
from bayesnuis.numerics.arrays import StoredFloats
from bayesnuis.results import Interval, Result

# The scan extends to twice the threshold of the interval, and at least to this value of −2 ln λ.
_MIN_SCAN_DEPTH = 6.0
# The limit on its half-width, in standard errors, for a likelihood that tends to a constant.
_MAX_HALF_WIDTH = 12.0
# It always includes a finite end of the interval, with this factor as a margin.
_INTERVAL_MARGIN_FACTOR = 1.15
# The ends of a plot need little precision.
_CROSSING_RTOL = 1e-2
# Each point costs a fit, so a large model gets fewer.
_POINT_COUNT = 121
_LARGE_MODEL_POINT_COUNT = 41
_LARGE_MODEL_PARAMETER_COUNT = 20


@dataclass(frozen=True, repr=False)
class ProfileScan(Result):
    """The profile likelihood ratio λ on a grid of the POI.

    Attributes
    ----------
    values : ndarray, shape (point_count,)
        Increasing values of the POI.
    q : ndarray, shape (point_count,)
        −2 ln λ at those values.
    best : float
        The best fit.
    cut : float
        The threshold on ``q`` that defines ``interval``.
    interval : Interval
        The MINOS interval.
    """

    values: StoredFloats
    q: StoredFloats
    best: float
    cut: float
    interval: Interval
    poi: str = "mu"
    unit: str = ""

    @property
    def title(self) -> str:
        return f"Profile likelihood: {self.interval.title}"

    def build_table_rows(self) -> list[dict[str, Any]]:
        common = {"best fit": self.best, "cut on −2 ln λ": self.cut}
        return [{**row, **common} for row in self.interval.build_table_rows()]

    def declare_columns(self) -> Iterable[Column]:
        """Declare the ends of the intervals, and their numerical error."""
        return INTERVAL_COLUMNS

    def collect_remarks(self) -> tuple[str, ...]:
        return self.interval.notes


def profile_likelihood(
    model: Model, *, level: float = 0.6826894921370859, kind: str = "central"
) -> ProfileScan:
    """Tabulate the profile likelihood ratio around the best fit, beyond the MINOS interval.

    Parameters
    ----------
    model : Model
        The model and its data.
    level : float, default 0.6827
        The confidence level of the interval.
    kind : {"central", "upper", "lower"}, default "central"
        Its kind. ``"hpd"`` is taken as ``"central"``.

    Returns
    -------
    ProfileScan
    """
    require_model(model)
    method = Minos(kind="central" if validation.validate_kind(kind) == "hpd" else kind)
    minos_interval = interval(model, method, level=level)
    profile = model.profile
    threshold = method.compute_root_threshold(level) ** 2
    best_value = float(profile.best[model.layout.poi_index])

    def find_scan_end(direction: int, interval_end: float) -> float:
        """Return the end of the grid below (``direction`` −1) or above (+1) the best fit."""
        depth = max(2 * threshold, _MIN_SCAN_DEPTH)
        crossing = profile.find_interval_end(depth, direction, rtol=_CROSSING_RTOL)[0]
        distance = min(abs(crossing - best_value), _MAX_HALF_WIDTH * profile.width)
        if math.isfinite(interval_end):
            distance = max(
                distance, _INTERVAL_MARGIN_FACTOR * direction * (interval_end - best_value)
            )
        return float(np.clip(best_value + direction * distance, *model.bounds))

    low = find_scan_end(-1, minos_interval.lower)
    high = find_scan_end(1, minos_interval.upper)
    is_large = len(model.parameters) >= _LARGE_MODEL_PARAMETER_COUNT
    grid = np.linspace(low, high, _LARGE_MODEL_POINT_COUNT if is_large else _POINT_COUNT)
    values = np.union1d(grid, [best_value])
    q = profile.scan_profile_statistic(values)
    return ProfileScan(values, q, best_value, threshold, minos_interval, model.poi, model.unit)
