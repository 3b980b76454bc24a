"""Student's interval for the mean of a normal sample."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from bayesnuis import validation
from bayesnuis.errors import NotApplicable
from bayesnuis.likelihood.families.standard import NormalFamily
from bayesnuis.methods.base import Method, Outcomes, build_outcomes
from bayesnuis.methods.classical_limits import build_unclipped_interval, compute_tail_probabilities
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.results import Interval

# Arbitrary values of the POI and of the nuisance parameter, to probe the structure of a model.
_PROBE_POI = -2.3
_PROBE_NUISANCE = 0.37


@dataclass(frozen=True, kw_only=True)
class StudentT(Method):
    """The interval x̄ ± t s/√n on the mean of a normal sample, where s² has the divisor n − 1.

    It is exact, and is not clipped to the bounds of the POI.

    Parameters
    ----------
    kind : {"central", "upper", "lower"}, default "central"
        The kind of interval.
    """

    kind: str = "central"

    def __post_init__(self) -> None:
        object.__setattr__(self, "kind", validation.validate_kind(self.kind))

    @property
    def name(self) -> str:
        return "Student's t"

    def check(self, model: Model) -> None:
        if not _is_normal_sample(model):
            raise NotApplicable(
                f"the method needs a normal sample with the mean {model.poi} and one unknown "
                "width; use Minos"
            )

    def _compute_ends(self, data: Floats, level: float) -> tuple[Floats, Floats]:
        """Return the lower and the upper end for each row of ``data``."""
        sample_size = data.shape[1]
        means = data.mean(axis=1)
        standard_errors = data.std(axis=1, ddof=1) / math.sqrt(sample_size)
        lower_quantile, upper_quantile = (
            special.stdtrit(sample_size - 1, tail) if tail else -math.inf
            for tail in compute_tail_probabilities(self.kind, level)
        )
        return means + lower_quantile * standard_errors, means - upper_quantile * standard_errors

    def interval(self, model: Model, *, level: float, rng: np.random.Generator) -> Interval:
        """Compute the interval in closed form.

        The parameters and the result are those of `Method.interval`.
        """
        self.check(model)
        (lower,), (upper,) = self._compute_ends(model.data[None], level)
        return build_unclipped_interval(self, model, level, lower, upper)

    def judge(
        self,
        model: Model,
        data: Floats,
        value: float,
        *,
        levels: Sequence[float],
        rng: np.random.Generator,
    ) -> Outcomes:
        """Classify toys by the ends of their intervals.

        The parameters and the result are those of `Method.judge`.
        """
        # Shape (level_count, 2, toy_count), with the lower ends first.
        ends = np.array([self._compute_ends(data, level) for level in levels])
        return build_outcomes(ends[:, 0] > value, ends[:, 1] < value)


def _is_normal_sample(model: Model) -> bool:
    """Return whether all data are normal, with the POI as their mean and one unknown width.

    The means and widths are evaluated at three points: a baseline, one with another POI value, and
    one with another value of the nuisance parameter.
    """
    likelihood = model.likelihood
    is_normal = all(
        type(observation.family) is NormalFamily and not observation.auxiliary
        for observation in likelihood.observations
    )
    if not is_normal or len(model.nuisances) != 1 or len(model.data) < 2:
        return False
    poi_index = model.layout.poi_index
    points = np.tile(np.clip(1.0, likelihood.lower, likelihood.upper), (3, 1))
    points[1, poi_index] = _PROBE_POI
    points[2, model.parameters.index(model.nuisances[0])] = _PROBE_NUISANCE
    # Both have the shape (3, column_count). The mean must equal the POI, and the width must be
    # common to all columns and depend only on the nuisance parameter.
    means, widths = map(np.hstack, zip(*likelihood.compute_family_arguments(points), strict=True))
    baseline_width, _, probed_width = widths[:, 0]
    expected_widths = np.array([baseline_width, baseline_width, probed_width])
    return bool(
        np.allclose(means, points[:, poi_index, None], rtol=1e-12)
        and (widths == expected_widths[:, None]).all()
        and baseline_width != probed_width
    )
