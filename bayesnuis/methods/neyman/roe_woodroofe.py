"""The unified construction, conditional on no more background events than observed events.

The total count is a Poisson signal plus a Poisson background that is truncated at the observed
count. `inversion.CountOrdering` ranks its values and inverts the test. Here a *signal* is an
expected number of events, ``form.signal`` × POI.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy import special

from bayesnuis.errors import NotApplicable
from bayesnuis.methods import counts
from bayesnuis.methods.base import Method, Outcomes, build_outcomes
from bayesnuis.methods.neyman import inversion
from bayesnuis.methods.pieces import build_interval_from_pieces
from bayesnuis.models.exact_forms import KnownBackgroundForm
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.results import Interval

# Each grid point needs a convolution, whose cost is quadratic in the count.
_MAX_COUNT = 1000
# The list of counts ends where the remaining probability is below this.
_NEGLIGIBLE_TAIL = 1e-14
# The background count exceeds its mean by at most this many standard deviations.
_BACKGROUND_SIGMAS = 8
# The spacing of the grid of signals, in √signal, for lists of counts below and above a length.
_FINE_GRID_STEP = 0.01
_COARSE_GRID_STEP = 0.04
_MAX_FINE_GRID_COUNT = 400


@dataclass(frozen=True)
class RoeWoodroofe(Method):
    """Likelihood-ratio ordering of P(k | at most n background events), where n is observed.

    For n = 0 the interval does not depend on the background. It can under-cover (Roe and
    Woodroofe, Phys. Rev. D 60 (1999) 053009). It needs one count with a known background.
    """

    kind: ClassVar[str] = "unified"  # type: ignore[misc]

    @property
    def name(self) -> str:
        return "Roe–Woodroofe"

    def check(self, model: Model) -> None:
        _require_form(model)

    def interval(self, model: Model, *, level: float, rng: np.random.Generator) -> Interval:
        """Invert the conditional test for the observed count.

        The parameters and the result are those of `Method.interval`.
        """
        form = _require_form(model)
        count = round(model.data[form.column])
        alpha = 1 - level
        max_signal = counts.compute_garwood_upper(count, alpha / 10) + 1
        ordering, estimate = _build_ordering(count, form.background, max_signal)
        signal_pieces = ordering.find_pieces(estimate, 0.0, max_signal, alpha)
        pieces = [(low / form.signal, high / form.signal) for low, high in signal_pieces]
        error = inversion.END_RTOL * pieces[-1][1]
        return build_interval_from_pieces(self, model, level, pieces, error=error)

    def judge(
        self,
        model: Model,
        data: Floats,
        value: float,
        *,
        levels: Sequence[float],
        rng: np.random.Generator,
    ) -> Outcomes:
        """Classify toys by the p-value of ``value`` for each distinct count.

        The parameters and the result are those of `Method.judge`.
        """
        form = _require_form(model)
        unique_counts, inverse_indices = np.unique(data[:, form.column], return_inverse=True)
        signal = form.signal * value
        p_values = np.empty(len(unique_counts))
        is_above = np.empty(len(unique_counts), dtype=bool)
        for i, count in enumerate(unique_counts):
            ordering, estimate = _build_ordering(round(count), form.background, signal)
            p_values[i] = ordering.compute_p_value(signal)
            is_above[i] = estimate > signal
        is_rejected = p_values <= 1 - np.array(levels)[:, None]
        return build_outcomes(is_rejected & is_above, is_rejected & ~is_above)[:, inverse_indices]


def _require_form(model: Model) -> KnownBackgroundForm:
    """Return the closed form of ``model``; raise `NotApplicable` if the method does not apply."""
    form = counts.require_known_background(model, alternative="FeldmanCousins")
    count = model.data[form.column]
    if model.bounds != (0, math.inf) or count % 1 or count > _MAX_COUNT:
        raise NotApplicable(
            f"the method needs an integer count of at most {_MAX_COUNT}, and {model.poi} bounded "
            "by 0 alone; use FeldmanCousins"
        )
    return form


def _build_ordering(
    count: int, background: float, max_signal: float
) -> tuple[inversion.CountOrdering, float]:
    """Return the ordering for signals up to ``max_signal``, and the estimate of the signal."""
    max_background_count = min(count, background + _BACKGROUND_SIGMAS * math.sqrt(background))
    max_count = counts.compute_garwood_upper(max_background_count + max_signal, _NEGLIGIBLE_TAIL)
    outcomes = np.arange(max(round(max_count), count) + 1.0)
    log_factorials = special.gammaln(outcomes + 1)
    # The distribution of the background count, given that it is at most `count`.
    log_weights = special.xlogy(outcomes, background) - log_factorials
    background_pmf = special.softmax(log_weights[: count + 1])

    def compute_pmf(signals: Floats) -> Floats:
        rates = signals[:, None]
        signal_pmfs = np.exp(special.xlogy(outcomes, rates) - rates - log_factorials)
        return np.array([np.convolve(pmf, background_pmf)[: len(outcomes)] for pmf in signal_pmfs])

    # The denominator of each count's likelihood ratio: its maximum over a grid of signals.
    grid_step = _FINE_GRID_STEP if max_count < _MAX_FINE_GRID_COUNT else _COARSE_GRID_STEP
    signal_grid = np.arange(0.0, math.sqrt(max_count) + 1, grid_step) ** 2
    max_log_probabilities = inversion.compute_log_maxima(compute_pmf(signal_grid))
    # If count ≤ background, P(count) decreases with the signal, and is highest at 0.
    estimate = max(count - background, 0.0)
    return inversion.CountOrdering(compute_pmf, max_log_probabilities, count), estimate
