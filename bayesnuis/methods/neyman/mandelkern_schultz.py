"""Intervals for one count from the distribution of the bounded estimate of the signal.

The *belt* is the set of counts that are accepted at each signal; `belts` solves it. The *hull* of
the accepted set extends from its lowest value to its highest.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bayesnuis.methods import counts
from bayesnuis.methods.base import Method, Outcomes
from bayesnuis.methods.neyman import belts
from bayesnuis.methods.pieces import Pieces, build_interval_from_pieces, get_hull, merge_pieces
from bayesnuis.models.exact_forms import KnownBackgroundForm
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.results import Interval


@dataclass(frozen=True)
class MandelkernSchultz(Method):
    """A belt in max(n − b, 0), so that all counts n up to the background b give one interval.

    The upper edge of the belt leaves a probability of at most (1 − level) / 2 above it. The lower
    edge is then as high as the level allows (Mandelkern and Schultz, J. Math. Phys. 41 (2000)
    5701). It needs one count with a known background.
    """

    kind: ClassVar[str] = "two-sided"  # type: ignore[misc]

    @property
    def name(self) -> str:
        return "Mandelkern–Schultz"

    def check(self, model: Model) -> None:
        _require_form(model)

    def sums_over_counts(self, model: Model, level: float) -> bool:
        return True

    def interval(self, model: Model, *, level: float, rng: np.random.Generator) -> Interval:
        """Solve the belt for the observed count.

        The parameters and the result are those of `Method.interval`.
        """
        count = float(model.data[_require_form(model).column])
        return build_interval_from_pieces(self, model, level, _compute_pieces(model, count, level))

    def judge(
        self,
        model: Model,
        data: Floats,
        value: float,
        *,
        levels: Sequence[float],
        rng: np.random.Generator,
    ) -> Outcomes:
        """Classify toys by the hull of the accepted set of their count.

        The parameters and the result are those of `Method.judge`.
        """
        return counts.classify_by_monotonic_ends(
            data[:, _require_form(model).column],
            value,
            levels,
            lambda count, level: get_hull(_compute_pieces(model, count, level)),
        )


def _require_form(model: Model) -> KnownBackgroundForm:
    """Return the closed form of ``model``; raise `NotApplicable` if the method does not apply."""
    return counts.require_known_background(model, alternative="FeldmanCousins")


def _compute_pieces(model: Model, count: float, level: float) -> Pieces:
    """Return the POI values, within their bounds, that the belt accepts for ``count``."""
    form = _require_form(model)
    min_rate, max_rate = counts.compute_rate_range(model, form)
    rate_pieces = belts.compute_pooled_central_pieces(count, min_rate, 1 - level)
    clipped_pieces = np.minimum(rate_pieces, max_rate).tolist()
    return merge_pieces(counts.convert_rate_pieces(model, form, clipped_pieces))
