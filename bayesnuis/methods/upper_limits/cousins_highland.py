"""The classical upper limit for one count, averaged over the nuisance parameters.

The count N is Poisson, and n is its observed value. The average uses a *rule*: values of the
nuisance parameters with weights, from Gauss quadrature or random draws; see `methods.averaging`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
from scipy import special

from bayesnuis.errors import NotApplicable
from bayesnuis.methods import averaging, counts
from bayesnuis.methods.base import Method, Outcomes, build_outcomes
from bayesnuis.methods.classical_limits import build_unclipped_interval
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.numerics.optimize.roots import find_decreasing_root
from bayesnuis.results import Interval

# The number of random draws of the nuisance parameters, if there is no Gauss rule. A limit uses the
# maximum. Classification uses enough to expect `_TAIL_DRAW_COUNT` of them in the tail.
_MAX_DRAW_COUNT = 200_000
_MIN_DRAW_COUNT = 4000
_TAIL_DRAW_COUNT = 50
# A sampled tail probability with a larger relative error is refused.
_MAX_RELATIVE_ERROR = 0.25
# Factors on the order of the Gauss rule. The difference between the limits estimates their error.
_COARSE_ORDER_SCALE = 1.5
_FINE_ORDER_SCALE = 3.0
# Classification uses the fine rule for a tail probability of this size or less.
_MAX_FINE_RULE_TAIL = 1e-3
# The step of the finite difference that converts an error of p to one of the limit, in widths.
_DIFFERENCE_STEP = 0.1


@dataclass(frozen=True)
class CousinsHighland(Method):
    """The limit that solves E[P(N ≤ n)] = 1 − level (Nucl. Instrum. Meth. A 320 (1992) 331).

    The mean is over the densities that the measurements imply. It is computed in full, without the
    second-order approximation. Like the classical limit, this one is negative after a large
    downward fluctuation. The main data must be one count.
    """

    kind: ClassVar[str] = "upper"  # type: ignore[misc]

    @property
    def name(self) -> str:
        return "Cousins–Highland"

    def check(self, model: Model) -> None:
        _require_count_column(model)

    def interval(self, model: Model, *, level: float, rng: np.random.Generator) -> Interval:
        """Locate the limit with a default rule, and refine it with two finer rules built there.

        The parameters and the result are those of `Method.interval`.
        """
        count = float(model.data[_require_count_column(model)])
        find_limit = partial(_find_limit, model, count, level, rng)
        guess = float(model.profile.best[model.layout.poi_index]) + 2 * model.profile.width
        upper, error = find_limit(1.0, guess)
        if math.isfinite(upper):
            coarse_upper, _ = find_limit(_COARSE_ORDER_SCALE, upper)
            upper, error = find_limit(_FINE_ORDER_SCALE, upper)
            error = max(error, abs(upper - coarse_upper))

        # As for Neyman's limit, a negative one extends down to where the expected count is 0.
        lower = _find_zero_rate_value(model)
        if model.nuisances and model.bounds[0] <= upper:
            lower = model.bounds[0]  # the POI value with a zero rate is uncertain
        lower = min(lower, upper) + 0.0  # turns −0.0 into 0.0
        unclipped = build_unclipped_interval(self, model, level, lower, upper)
        return self.build_interval(
            model, level, unclipped.lower, upper, error=error, notes=unclipped.notes
        )

    def judge(
        self,
        model: Model,
        data: Floats,
        value: float,
        *,
        levels: Sequence[float],
        rng: np.random.Generator,
    ) -> Outcomes:
        """Classify toys by E[P(N ≤ n)] at ``value``, under the density that each toy implies.

        The parameters and the result are those of `Method.judge`.
        """
        column = _require_count_column(model)
        min_tail = min(min(level, 1 - level) for level in levels)
        order_scale = 1.0 if min_tail > _MAX_FINE_RULE_TAIL else _FINE_ORDER_SCALE
        draw_count = round(min(max(_TAIL_DRAW_COUNT / min_tail, _MIN_DRAW_COUNT), _MAX_DRAW_COUNT))
        rules = averaging.generate_toy_rules(
            model, column, data, value, rng, order_scale, draw_count
        )
        p_values = np.empty(len(data))
        is_precision_checked = False
        for row_indices, points, weights in rules:
            if len(points) == _MAX_DRAW_COUNT and not is_precision_checked:
                rates = counts.compute_count_rates(model, points, value)[0]
                _require_sufficient_draws(rates, levels)
                is_precision_checked = True
            # The CDF has one row for each distinct count, and one column for each node of the rule.
            toy_counts, inverse_indices = np.unique(data[row_indices, column], return_inverse=True)
            cdf = _compute_poisson_cdf(model, toy_counts[:, None], points, value)
            p_values[row_indices] = (weights * cdf[inverse_indices]).sum(axis=1)
        is_excluded = p_values < 1 - np.array(levels)[:, None]
        return build_outcomes(np.zeros_like(is_excluded), is_excluded, np.isnan(p_values))


def _require_count_column(model: Model) -> int:
    """Return the column of the main count; raise `NotApplicable` if the method does not apply."""
    return counts.require_signal_count(model, alternative="CLs")


def _compute_poisson_cdf(
    model: Model, count: float | Floats, points: Floats, value: float
) -> Floats:
    """Return P(N ≤ ``count``) at the POI ``value``, with one column for each of ``points``."""
    rates = np.maximum(counts.compute_count_rates(model, points, value), 0.0)
    return special.gammaincc(count + 1, rates)


def _find_limit(
    model: Model,
    count: float,
    level: float,
    rng: np.random.Generator,
    order_scale: float,
    guess: float,
) -> tuple[float, float]:
    """Return the limit from a rule built at ``guess``, and its sampling error (0 for Gauss)."""
    estimate = float(model.profile.best[model.layout.poi_index])
    width = model.profile.width
    points, weights = averaging.build_rule(model, guess, rng, order_scale, _MAX_DRAW_COUNT)

    def compute_excess(value: float) -> float:
        return float(weights @ _compute_poisson_cdf(model, count, points, value)[0]) - (1 - level)

    # The excess decreases with the POI, so its sign gives the direction of the limit.
    side = 1 if compute_excess(estimate) > 0 else -1
    distance, _ = find_decreasing_root(
        lambda distance: side * compute_excess(estimate + side * distance), width, rtol=1e-10
    )
    limit = estimate + side * distance
    if len(weights) != _MAX_DRAW_COUNT or not math.isfinite(limit):
        return limit, 0.0
    # For random draws, convert the sampling error of p to the limit by the slope of p.
    p_error = _compute_sampling_error(_compute_poisson_cdf(model, count, points, limit)[0])
    step = _DIFFERENCE_STEP * width
    decay_rate = (compute_excess(limit - step) - compute_excess(limit + step)) / (2 * step)
    return limit, p_error / decay_rate if decay_rate > 0 else 0.0


def _find_zero_rate_value(model: Model) -> float:
    """Return the POI value at which the nominal rate is 0; −inf if the rate does not increase."""
    width = model.profile.width
    rates = counts.compute_count_rates(
        model, model.profile.compute_nominal_points(), np.array([0.0, width])
    )
    background, rate = rates[:, 0]
    return -background * width / (rate - background) if rate > background else -math.inf


def _compute_sampling_error(probabilities: Floats) -> float:
    """Return the standard error of the mean of P(N ≤ n) over random draws.

    Raises `NotApplicable` if the error is large, because a few draws dominate the mean.
    """
    mean = float(probabilities.mean())
    error = float(probabilities.std()) / math.sqrt(len(probabilities))
    if not error < _MAX_RELATIVE_ERROR * min(mean, 1 - mean):
        raise NotApplicable(
            f"{len(probabilities)} draws of the nuisance parameters do not reach this level; "
            "use CLs or Minos"
        )
    return error


def _require_sufficient_draws(rates: Floats, levels: Sequence[float]) -> None:
    """Raise `NotApplicable` unless the drawn ``rates`` locate the critical count of each level."""
    rates = np.maximum(rates, 0.0)

    def compute_excess(level: float, count: float) -> float:
        """Return 1 − ``level`` − E[P(N < ``count``)]."""
        return 1 - level - float(special.gammaincc(count, rates).mean())

    for level in levels:
        critical_count, _ = find_decreasing_root(
            partial(compute_excess, level), float(rates.mean()) + 1, lower=1.0, rtol=1e-9
        )
        if critical_count > 1:  # otherwise not even a count of 0 is rejected
            _compute_sampling_error(special.gammaincc(critical_count, rates))
