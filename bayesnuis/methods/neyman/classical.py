"""Neyman's construction for one count, one Gaussian value, or a ratio of Poisson means.

Each of these models has a closed *form*, which `models.exact_forms` detects. The form holds the
column of the datum and the constants that relate its mean to the POI.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from bayesnuis import validation
from bayesnuis.errors import NotApplicable
from bayesnuis.methods import counts
from bayesnuis.methods.base import Method, Outcomes, build_outcomes
from bayesnuis.methods.classical_limits import build_unclipped_interval, compute_tail_probabilities
from bayesnuis.methods.neyman import belts
from bayesnuis.models.exact_forms import (
    KnownBackgroundForm,
    KnownSigmaForm,
    PoissonRatioForm,
    find_exact_form,
)
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.results import Interval


@dataclass(frozen=True, kw_only=True)
class Neyman(Method):
    """The classical interval, which never under-covers and is not clipped to the POI's bounds.

    For a count it is Garwood's interval (Biometrika 28 (1936) 437) minus the background. For a
    ratio of Poisson means it is that of Clopper and Pearson, conditional on the total count.

    Parameters
    ----------
    kind : {"central", "upper", "lower", "shortest"}, default "central"
        The kind of interval. ``"shortest"`` accepts the shortest run of counts, and the highest
        such run if there are several (Crow and Gardner, Biometrika 46 (1959) 441).
    """

    kind: str = "central"

    def __post_init__(self) -> None:
        kind = validation.validate_choice(
            self.kind, (*validation.INTERVAL_KINDS, "shortest"), "kind"
        )
        object.__setattr__(self, "kind", "central" if kind == "hpd" else kind)

    @property
    def name(self) -> str:
        return "Crow–Gardner" if self.kind == "shortest" else "Neyman"

    def _require_form(
        self, model: Model
    ) -> KnownBackgroundForm | KnownSigmaForm | PoissonRatioForm:
        """Return the closed form of ``model``; raise `NotApplicable` if it has no suitable one."""
        form = find_exact_form(model)
        if not isinstance(form, KnownBackgroundForm | KnownSigmaForm | PoissonRatioForm):
            raise NotApplicable(
                "the construction needs one count with a known background, one Gaussian value or "
                "a ratio of two counts; use FeldmanCousins or Minos"
            )
        if self.kind == "shortest":
            if isinstance(form, PoissonRatioForm):
                raise NotApplicable("the shortest run is for one count, not a ratio; use Neyman()")
            if isinstance(form, KnownBackgroundForm) and model.data[form.column] % 1:
                raise NotApplicable("the shortest run needs an integer count; use Neyman()")
        return form

    def check(self, model: Model) -> None:
        self._require_form(model)

    def _compute_count_ends(
        self, form: KnownBackgroundForm, count: float, level: float
    ) -> tuple[float, float]:
        """Return the ends of the interval on the POI for one observed ``count``."""
        if self.kind == "shortest":
            lower, upper = belts.compute_crow_gardner_ends(round(count), 1 - level)
        else:
            lower_tail, upper_tail = compute_tail_probabilities(self.kind, level)
            lower = counts.compute_garwood_lower(count, lower_tail) if lower_tail else 0.0
            upper = counts.compute_garwood_upper(count, upper_tail)
        return (lower - form.background) / form.signal, (upper - form.background) / form.signal

    def _compute_batch_ends(
        self, form: KnownSigmaForm | PoissonRatioForm, data: Floats, level: float
    ) -> tuple[Floats, Floats]:
        """Return the lower and the upper end for each row of ``data``."""
        lower_tail, upper_tail = compute_tail_probabilities(self.kind, level)
        observed = data[:, form.column]
        if isinstance(form, KnownSigmaForm):
            deviates = special.ndtri(lower_tail), -special.ndtri(upper_tail)
            lower, upper = (
                (observed - form.offset + z * form.sigma) / form.coefficient for z in deviates
            )
            return lower, upper
        denominators = data[:, form.other_column]
        with np.errstate(divide="ignore"):
            lower = _compute_lower_odds(observed, denominators, lower_tail) / form.scale
            upper = 1 / _compute_lower_odds(denominators, observed, upper_tail) / form.scale
        return lower, upper

    def interval(self, model: Model, *, level: float, rng: np.random.Generator) -> Interval:
        """Compute the interval in closed form.

        The parameters and the result are those of `Method.interval`.
        """
        form = self._require_form(model)
        if isinstance(form, KnownBackgroundForm):
            lower, upper = self._compute_count_ends(form, float(model.data[form.column]), level)
        else:
            (lower,), (upper,) = self._compute_batch_ends(form, model.data[None], level)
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
        form = self._require_form(model)
        if isinstance(form, KnownBackgroundForm):
            return counts.classify_by_monotonic_ends(
                data[:, form.column],
                value,
                levels,
                lambda count, level: self._compute_count_ends(form, count, level),
            )
        # Shape (level_count, 2, toy_count), with the lower ends first.
        ends = np.array([self._compute_batch_ends(form, data, level) for level in levels])
        return build_outcomes(ends[:, 0] > value, ends[:, 1] < value)


def _compute_lower_odds(successes: Floats, failures: Floats, tail: float) -> Floats:
    """Return p / (1 − p) at the Clopper–Pearson lower limit on a binomial probability p."""
    probability = special.betaincinv(successes, failures + 1, tail)
    complement = special.betainccinv(failures + 1, successes, tail)  # 1 − p, without cancellation
    return np.where(successes > 0, probability / complement, 0.0)
