"""Selection of the calculator for a limit, by the number of events and then by a pilot of toys.

High counts are not sufficient for the asymptotic formulas. Many nuisance parameters bias the
estimate, and an efficiency that may be near 0 makes the likelihood non-Gaussian, however many
events there are.

A *calculator* computes the tail probabilities of CLs; see `cls_calculators`. The number of events
is that of `count_effective_events`. The *pilot* is a small set of toys at the asymptotic limit,
which measures how far toys would shift that limit. The package docstring of `upper_limits` defines
the LHC and the marginal ensemble.
"""

import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayesnuis.errors import ConvergenceError, NotApplicable
from bayesnuis.methods.upper_limits.cls_calculators import (
    AsymptoticCalculator,
    ToyCalculator,
    guess_limit,
)
from bayesnuis.methods.upper_limits.marginal_ensemble import MarginalEnsemble
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.toys.hypothesis_tests import ToyTest
from bayesnuis.toys.regimes import (
    MIN_ASYMPTOTIC_EVENTS,
    count_effective_events,
    get_background_only_poi,
)
from bayesnuis.toys.subsidiary import find_signal_columns
from bayesnuis.toys.surrogate_data import has_asimov_values

_PILOT_TOY_COUNT = 240
# The formulas are accepted if the pilot's relative shift of the limit, with its error added in
# quadrature, is below this.
_MAX_PILOT_SHIFT = 0.025
# One count is cheap in the marginal ensemble, so the formulas are used only once they are accurate
# to 0.3%.
_MIN_SINGLE_COUNT_EVENTS = 10_000
# The formulas ignore discreteness, which shifts a limit by this fraction, divided by √events.
_DISCRETENESS_COEFFICIENT = 0.35


class CalculatorSelection(NamedTuple):
    """The name of a ``calculator`` and, for the asymptotic one, the relative error of its limit."""

    calculator: str
    relative_error: float = 0.0


def select_calculator(model: Model, alpha: float) -> CalculatorSelection:
    """Select the calculator for a limit on the data of ``model`` at the level 1 − ``alpha``.

    The pilot has a fixed seed, so the selection is deterministic.
    """
    value = guess_limit(model, get_background_only_poi(model), alpha)
    event_count = float(count_effective_events(model, model.data[None], value)[0])
    # Test the cheap conditions first, since `_get_event_threshold` builds the marginal ensemble.
    may_have_few_events = event_count < _MIN_SINGLE_COUNT_EVENTS and (
        event_count < MIN_ASYMPTOTIC_EVENTS or _has_one_signal_column(model)
    )
    if may_have_few_events:
        min_event_count, low_count_calculator = _get_event_threshold(model, value)
        if event_count < min_event_count:
            return CalculatorSelection(low_count_calculator)
    calculator, pilot_shift = _select_by_pilot(model, value, alpha)
    discreteness_shift = _DISCRETENESS_COEFFICIENT / math.sqrt(event_count)
    return CalculatorSelection(calculator, math.hypot(pilot_shift, discreteness_shift))


def select_row_calculators(
    model: Model, data: Floats, value: float, alpha: float
) -> NDArray[np.str_]:
    """Select the calculator that tests a POI value, for each row of data.

    One pilot, on a typical row, decides for all rows that have many events.

    Parameters
    ----------
    model : Model
    data : ndarray, shape (row_count, column_count)
    value : float
        The tested value of the POI.
    alpha : float
        1 − level.

    Returns
    -------
    ndarray of str, shape (row_count,)
        ``"asymptotic"``, ``"marginal"`` or ``"toys"``.
    """
    min_event_count, low_count_calculator = _get_event_threshold(model, value)
    has_few_events = count_effective_events(model, data, value) < min_event_count
    high_count_calculator = "asymptotic"
    rows = data[~has_few_events]
    if len(rows):
        # The typical row is the one nearest to the mean, in standard deviations of each column.
        pulls = (rows - rows.mean(axis=0)) / np.maximum(rows.std(axis=0), 1e-300)
        typical_model = model.with_data(rows[np.abs(pulls).sum(axis=1).argmin()])
        with suppress(ConvergenceError):
            high_count_calculator = _select_by_pilot(typical_model, value, alpha).calculator
    return np.where(has_few_events, low_count_calculator, high_count_calculator)


def _has_one_signal_column(model: Model) -> bool:
    """Return whether exactly one data column depends on the POI."""
    return bool(find_signal_columns(model.likelihood).sum() == 1)


def _get_event_threshold(model: Model, value: float) -> tuple[float, str]:
    """Return the effective events that the formulas need, and the calculator for fewer."""
    ensemble = MarginalEnsemble.build(model, get_background_only_poi(model))
    if ensemble is None:
        return MIN_ASYMPTOTIC_EVENTS, "toys"
    if ensemble.is_single_count(value):
        return _MIN_SINGLE_COUNT_EVENTS, "marginal"
    return MIN_ASYMPTOTIC_EVENTS, "marginal"


def _select_by_pilot(model: Model, value: float, alpha: float) -> CalculatorSelection:
    """Select for data with many events: the formulas, if a pilot of toys agrees with them."""
    null = get_background_only_poi(model)
    shift = model.get_cached(
        ("pilot", null, alpha), lambda: _measure_pilot_shift(model, null, alpha)
    )
    if shift < _MAX_PILOT_SHIFT:
        return CalculatorSelection("asymptotic", shift)
    # Ties do not matter here, and the LHC ensemble accounts for parameters that the main data
    # constrain. Only a single count keeps the marginal ensemble.
    min_event_count, low_count_calculator = _get_event_threshold(model, value)
    return CalculatorSelection(
        low_count_calculator if min_event_count > MIN_ASYMPTOTIC_EVENTS else "toys"
    )


def _measure_pilot_shift(model: Model, null: float, alpha: float) -> float:
    """Return the relative shift of the asymptotic limit by toys, with their error in quadrature.

    The result is infinite if it would exceed `_MAX_PILOT_SHIFT`, or there are no Asimov data.
    """
    if not all(map(has_asimov_values, model.likelihood.observations)):
        return math.inf
    if not model.nuisances:
        return 0.0
    asymptotic = AsymptoticCalculator(model, null)
    limit = asymptotic.find_limit(alpha, None).value
    upper_bound = model.bounds[1]
    # If the formulas give no limit inside the bounds, toys need only confirm that.
    value = limit if limit < upper_bound else min(limit, 10 * guess_limit(model, null, alpha))
    if not value > null:
        return 0.0

    toy_calculator = ToyCalculator(
        ToyTest(model, "upper", 0, null, allow_exact=False), null, 0.0, None
    )
    test = toy_calculator.build_band_test(None, value)
    try:
        tail = test.estimate_p_value(value, toy_count=_PILOT_TOY_COUNT)
    except NotApplicable, ConvergenceError:
        return 0.0  # toys are not available, so the formulas are the only option
    log_alpha = math.log(alpha)
    if limit == upper_bound:
        return math.inf if tail.log_p - tail.log_error < log_alpha else 0.0

    # The formulas convert the difference in ln CLs to a shift of the limit.
    (shifted_tails,) = asymptotic.compute_tails(value - _MAX_PILOT_SHIFT * (value - null), [None])
    difference = math.hypot(tail.log_p - log_alpha, tail.log_error)
    max_difference = shifted_tails.log_cls - log_alpha
    if difference < max_difference:
        return _MAX_PILOT_SHIFT * difference / max_difference
    return math.inf
