"""Intervals from the modified likelihood root r*, which `higher_order` computes.

r* = r + ln(Q/r)/r corrects the signed root r of `signed_roots`, so that its distribution is closer
to the standard normal in small samples.
"""

import math
from dataclasses import dataclass

import numpy as np

from bayesnuis.methods.likelihood_ratio.higher_order import (
    TangentExponentialModel,
    compute_modified_roots,
    require_regular_family,
)
from bayesnuis.methods.likelihood_ratio.signed_roots import SignedRootMethod
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.results import Interval


@dataclass(frozen=True, kw_only=True)
class RStar(SignedRootMethod):
    """The POI values at which Barndorff-Nielsen's r* (Biometrika 73 (1986) 307) is within ±z.

    For counts, Φ(r*) is close to the mid-p value. The estimate is unbounded and the interval is
    clipped to the bounds, so a downward fluctuation can make it empty. If the fit lies on a
    boundary, as for a count of 0, r* does not exist and the signed root r is used.

    Parameters
    ----------
    kind : {"central", "upper", "lower"}, default "central"
        The kind of interval.
    """

    @property
    def name(self) -> str:
        return "r*"

    def check(self, model: Model) -> None:
        require_regular_family(model)

    def compute_signed_roots(self, model: Model, data: Floats, value: float) -> Floats:
        """Return r* at the POI ``value`` for each row of ``data``.

        The parameters and the result are those of `SignedRootMethod.compute_signed_roots`.
        """
        return compute_modified_roots(model, data, value).r_star

    def interval(self, model: Model, *, level: float, rng: np.random.Generator) -> Interval:
        """Solve r* = ±z for the observed data.

        The parameters and the result are those of `Method.interval`.
        """
        tangent_model = TangentExponentialModel(model, model.data[None])
        lower, upper, error = self.find_ends(
            model, level, lambda value: float(tangent_model.compute_roots(value).r_star[0])
        )
        notes = []
        if not tangent_model.regular_mask[0]:
            notes.append(
                "The fit is on a boundary or a ridge, where r* does not exist: "
                "the unbounded r is used."
            )
        if lower == upper and lower in model.bounds:
            notes.append(f"Every {model.poi} within the bounds is rejected; use FeldmanCousins.")
            return self.build_interval(model, level, math.nan, math.nan, empty=True, notes=notes)
        return self.build_interval(model, level, lower, upper, error=error, notes=notes)
