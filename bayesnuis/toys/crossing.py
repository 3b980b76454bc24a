"""Invert a `ToyTest`: find the POI value at which its p-value crosses a threshold.

Toys are informative only near the POI value for which they were drawn. The search therefore has two
phases: it moves a pilot ensemble until the crossing lies near it, and then adds toys until the
crossing has the requested precision. An exact ensemble needs only a root finder.

A *pilot* is a small ensemble, drawn for one POI value, its *center*. An *exact* ensemble enumerates
all likely outcomes. A *distance* is measured along the POI from ``origin``, a value that is not
rejected. The *width* is ``model.profile.width``, about one standard deviation.
"""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from bayesnuis.numerics.optimize.roots import (
    INFINITE_DISTANCE_RATIO,
    SearchDirection,
    find_decreasing_root,
)
from bayesnuis.toys.ensemble import WeightedToyEnsemble
from bayesnuis.toys.failed_fits import format_failed_fits_note
from bayesnuis.toys.hypothesis_tests import TailEstimate, ToyTest
from bayesnuis.toys.likely_outcomes import has_same_outcomes
from bayesnuis.toys.proposals import find_values_releasing_bounds

# The toys for a POI value at which an exact search meets too many outcomes to enumerate.
_FALLBACK_TOY_COUNT = 20_000
# Up to this many toys, adding more is cheap, so no test for a jump of the p-value is made.
_MIN_TOYS_FOR_JUMP_TEST = 5000
_DECISION_SIGMAS = 3  # standard errors by which a p-value must differ from alpha

# In units of the initial distance: where to start testing for a plateau of the likelihood.
_PLATEAU_TEST_FACTOR = 100.0
_PLATEAU_TOLERANCE = 0.01  # the change in −2 ln λ over a factor of 10 in distance
# In widths. Nearer to the origin, the statistic is below the tolerance of the fits.
_MIN_DISTANCE_WIDTHS = 1e-4

# Relative tolerances of the root finder.
_PILOT_RTOL = 0.03
_EXACT_COARSE_RTOL = 1e-3  # on predicted statistics
_EXACT_FINE_RTOL = 1e-7  # on fitted statistics

# d ln p / d ln(distance) is a backward difference over this fraction of the distance. It is capped
# below 0, since noise could give it the wrong sign.
_DERIVATIVE_STEP = 0.2
_MAX_LOG_DERIVATIVE = -0.05
_DERIVATIVE_REUSE_FACTOR = 1.3  # times the target error, below which a derivative is not updated
_ERROR_NOTE_FACTOR = 1.5  # times the requested error, above which a result gets a note


class PValueCrossing(NamedTuple):
    """The POI value at which a p-value crosses a threshold.

    Attributes
    ----------
    value, error : float
        The POI value and its numerical error.
    toy_count : int
        The number of toys; 0 for exact sums.
    failed_count : int
        The number of toys whose fits failed.
    ensemble_name : str
        The ensemble that gave the value, if several were used.
    """

    value: float
    error: float
    toy_count: int
    failed_count: int
    ensemble_name: str = ""

    def build_notes(self, rtol: float) -> list[str]:
        """Build the notes on failed fits, and on a relative error well above ``rtol``."""
        notes = []
        if self.failed_count:
            notes.append(format_failed_fits_note(self.failed_count))
        if self.toy_count and self.error > _ERROR_NOTE_FACTOR * rtol * abs(self.value) > 0:
            notes.append(
                f"{self.toy_count} toys gave a relative error above the {rtol:g} asked for."
            )
        return notes


@dataclass
class PilotBracket:
    """What successive pilots have shown about the distance of a crossing.

    A pilot is valid only in a range around its center. If the crossing is outside that range, the
    nearer end of the range becomes an edge of the bracket. Pilots are noisy, so edges can cross.

    Attributes
    ----------
    accepted_distance, rejected_distance : float
        The inner and the outer edge.
    """

    accepted_distance: float = 0.0
    rejected_distance: float = math.inf

    @property
    def is_closed(self) -> bool:
        """Whether the edges have met, so that a further pilot would not locate the crossing."""
        return self.rejected_distance <= self.accepted_distance

    def update_edge(self, center: float, range_end: float) -> None:
        """Record that the pilot at ``center`` found the crossing to be beyond ``range_end``."""
        if range_end > center:
            self.accepted_distance = range_end
        else:
            self.rejected_distance = range_end

    def choose_next_center(self, center: float, range_end: float, pilot_index: int) -> float:
        """Return the geometric mean of the edges, or if one is missing, a step beyond the other.

        Parameters
        ----------
        center, range_end : float
            The distances that were last passed to `update_edge`.
        pilot_index : int
            The number of earlier pilots. The step grows with it.

        Returns
        -------
        float
            The distance at which to draw the next pilot.
        """
        if self.accepted_distance and self.rejected_distance < math.inf:
            return math.sqrt(self.accepted_distance * self.rejected_distance)
        return range_end * (range_end / center) ** (2 * pilot_index + 0.5)


def find_p_value_crossing(
    test: ToyTest,
    alpha: float,
    initial_guess: float,
    origin: float,
    *,
    rtol: float = 0.01,
    toy_count: int | None = None,
) -> PValueCrossing:
    """Find the POI value at which the p-value of ``test`` decreases to ``alpha``.

    Parameters
    ----------
    test : ToyTest
    alpha : float
        The threshold on the p-value.
    initial_guess : float
        The first POI value to try. The search stays on its side of ``origin``.
    origin : float
        A POI value that is not rejected.
    rtol : float, default 0.01
        The target error, relative to the distance from ``origin`` or to a hundredth of the POI's
        width, whichever is larger.
    toy_count : int, optional
        A fixed number of toys, which overrides ``rtol``.

    Returns
    -------
    PValueCrossing
        Its value is the POI's bound if no value before that is rejected.
    """
    return _CrossingSearch(test, alpha, initial_guess, origin, rtol, toy_count).find_crossing()


class _CrossingSearch:
    """The state of `find_p_value_crossing`. Positions are distances from ``origin``."""

    ensemble: WeightedToyEnsemble
    ensemble_distance: float  # the distance for which ``ensemble`` was built

    def __init__(
        self,
        test: ToyTest,
        alpha: float,
        initial_guess: float,
        origin: float,
        rtol: float,
        toy_count: int | None,
    ) -> None:
        self.test = test
        self.rtol = rtol
        self.toy_count = toy_count
        self.log_alpha = math.log(alpha)
        self.target_root = math.sqrt(-2 * self.log_alpha)
        lower, upper = test.model.bounds
        self.direction = SearchDirection(origin, upper if initial_guess >= origin else lower)
        self.initial_distance = min(abs(initial_guess - origin), self.direction.max_distance)
        self.width = min(test.model.profile.width, self.initial_distance)

    def find_crossing(self) -> PValueCrossing:
        """Move a pilot ensemble until the crossing is within its valid range, and then refine."""
        distance = self.initial_distance
        if not distance:
            return PValueCrossing(self.direction.origin, 0.0, 0, 0)
        max_distance = self.direction.max_distance
        bracket = PilotBracket()
        range_factor = 1 + 1 / max(self.target_root, 2.0)  # about one standard deviation
        for stream in itertools.count():
            center = distance
            low, high = center / range_factor, min(center * range_factor, max_distance)
            self._build_pilot_ensemble(center, low, high, stream)
            if self.ensemble.is_exact:
                return self._solve_exactly(center)
            self.ensemble = self.test.run_pilot(
                self.ensemble, self.direction.convert_to_value(center), self.toy_count
            )
            distance, _ = find_decreasing_root(
                self._compute_residual, center, high, lower=low, rtol=_PILOT_RTOL
            )
            if low < distance < high or distance == max_distance:
                break

            # The root finder stopped at an end of the range, so the crossing is beyond that end.
            bracket.update_edge(center, distance)
            limit = self._find_range_limit(bracket.accepted_distance, bracket.rejected_distance)
            if limit is not None:
                return PValueCrossing(limit, 0.0, self.ensemble.toy_count, 0)
            if bracket.is_closed:
                break
            distance = min(bracket.choose_next_center(center, distance, stream), max_distance)
        return self._refine_with_toys(distance)

    def _build_pilot_ensemble(self, center: float, low: float, high: float, stream: int) -> None:
        """Set ``ensemble`` to a new one at ``center``, valid from ``low`` to ``high``."""
        center_value = self.direction.convert_to_value(center)
        end_values = (self.direction.convert_to_value(low), self.direction.convert_to_value(high))
        extra_values = find_values_releasing_bounds(self.test.model, center_value, end_values)
        self.ensemble = self.test.build_ensemble(center_value, *extra_values, stream=stream)
        self.ensemble_distance = center

    def _estimate_tail(self, distance: float) -> TailEstimate:
        """Estimate p at ``distance``, replacing an exact ensemble that lacks its outcomes."""
        poi_value = self.direction.convert_to_value(distance)
        if self.ensemble.is_exact and not self._has_outcomes_for(distance):
            new_ensemble = self.test.build_ensemble(poi_value)
            if not new_ensemble.is_exact:
                new_ensemble.ensure_toy_count(self.toy_count or _FALLBACK_TOY_COUNT)
                return self.test.estimate_tail(new_ensemble, poi_value)
            self.ensemble = new_ensemble
            self.ensemble_distance = distance
        return self.test.estimate_tail(self.ensemble, poi_value)

    def _has_outcomes_for(self, distance: float) -> bool:
        """Return whether the exact ensemble has the likely outcomes at ``distance``."""
        if distance == self.ensemble_distance:
            return True
        model = self.test.model
        enumerated_point = model.profile.fit_conditional_point(
            self.direction.convert_to_value(self.ensemble_distance)
        )
        point = model.profile.fit_conditional_point(self.direction.convert_to_value(distance))
        return has_same_outcomes(model, enumerated_point, point)

    def _compute_residual(self, distance: float) -> float:
        """Compute √(−2 ln alpha) − √(−2 ln p), which is nearly linear in the POI."""
        return self.target_root - math.sqrt(-2 * self._estimate_tail(distance).log_p)

    def _find_range_limit(self, accepted_distance: float, rejected_distance: float) -> float | None:
        """Return the bound or the origin if the search has reached it in effect, else ``None``."""
        if (
            rejected_distance == math.inf
            and accepted_distance > _PLATEAU_TEST_FACTOR * self.initial_distance
            and self._is_on_plateau(accepted_distance)
        ):
            return self.direction.bound
        if (
            accepted_distance > INFINITE_DISTANCE_RATIO * self.initial_distance
            or rejected_distance < _MIN_DISTANCE_WIDTHS * self.width
        ):
            return self.direction.bound if accepted_distance else self.direction.origin
        return None

    def _is_on_plateau(self, distance: float) -> bool:
        """Return whether ln L has stopped decreasing. Farther out, only rounding changes p."""
        far_statistic = self.test.compute_observed_statistic(
            self.direction.convert_to_value(distance)
        )
        near_statistic = self.test.compute_observed_statistic(
            self.direction.convert_to_value(distance / 10)
        )
        return abs(far_statistic - near_statistic) < _PLATEAU_TOLERANCE

    def _solve_exactly(self, distance: float) -> PValueCrossing:
        """Find the crossing from exact sums, starting at ``distance``."""
        distance, error = find_decreasing_root(
            self._compute_residual, distance, self.direction.max_distance, rtol=_EXACT_COARSE_RTOL
        )
        if 0 < distance < math.inf:
            # Move the ensemble to the root, and fit every outcome there instead of predicting it.
            self._estimate_tail(distance)
            self.ensemble.compute_statistics(
                self.direction.convert_to_value(distance), self.test.side
            )
            distance, error = find_decreasing_root(
                self._compute_residual, distance, self.direction.max_distance, rtol=_EXACT_FINE_RTOL
            )
        if not 0 < distance < math.inf:
            return PValueCrossing(self.direction.convert_to_value(distance), 0.0, 0, 0)
        estimate = self._estimate_tail(distance)
        # Convert the error of ln p to a distance: if ln p ∝ −distance², then its derivative at the
        # crossing is −target_root² / distance.
        error += estimate.log_error * distance / self.target_root**2
        return self._build_result(distance, error, estimate)

    def _refine_with_toys(self, distance: float) -> PValueCrossing:
        """Add toys, and update the root near ``distance``, until its error meets the target."""
        next_toy_count = self.toy_count or 0
        derivative = math.nan  # of ln p with respect to the distance
        while True:
            # Add the planned toys, and solve again. The first round may use the pilot as it is.
            if next_toy_count:
                self.ensemble.ensure_toy_count(next_toy_count)
                distance, _ = find_decreasing_root(
                    self._compute_residual,
                    distance,
                    self.direction.max_distance,
                    initial_derivative=derivative / self.target_root,
                    rtol=self.rtol / 4,
                )
            if not 0 < distance < math.inf:
                return PValueCrossing(
                    self.direction.convert_to_value(distance), 0.0, self.ensemble.toy_count, 0
                )
            estimate = self._estimate_tail(distance)
            if distance >= self.direction.max_distance and self._is_clearly_accepted(estimate):
                return self._build_result(distance, 0.0, estimate)

            # Propagate the error of ln p to the distance.
            target_error = self.rtol * max(distance, self.width / 100)
            # The derivative costs a fit of every toy, but a poor one may ask for far too many toys.
            if not estimate.log_error < -_DERIVATIVE_REUSE_FACTOR * derivative * target_error:
                derivative = self._estimate_derivative(distance, estimate)
            if estimate.log_p == 0:  # the accepted side of a jump, which does not locate the jump
                error = target_error
            elif estimate.log_p > -math.inf:
                error = estimate.log_error / -derivative
            else:
                error = self.rtol * distance / 4

            # Stop, or plan the next round.
            if self.toy_count:
                return self._build_result(distance, error, estimate)
            next_toy_count = self.test.plan_toy_count(self.ensemble, estimate, error / target_error)
            if not next_toy_count:
                return self._build_result(distance, error, estimate)
            toy_count = self.ensemble.toy_count
            is_expensive = toy_count > _MIN_TOYS_FOR_JUMP_TEST and next_toy_count > 2 * toy_count
            if is_expensive and self._is_bracketed_within_rtol(distance):
                return self._build_result(distance, self.rtol * distance, estimate)

    def _estimate_derivative(self, distance: float, estimate: TailEstimate) -> float:
        """Estimate d ln p / d distance, given the ``estimate`` at ``distance``. It is negative."""
        nearer = self._estimate_tail((1 - _DERIVATIVE_STEP) * distance)
        log_derivative = (estimate.log_p - nearer.log_p) / _DERIVATIVE_STEP
        return min(log_derivative, _MAX_LOG_DERIVATIVE) / distance

    def _is_bracketed_within_rtol(self, distance: float) -> bool:
        """Return whether p is clearly above and below alpha at ``distance`` × (1 ∓ rtol).

        At a jump of p or at a zero-rate boundary, this holds although the derivative gives a large
        error.
        """
        nearer = self._estimate_tail(distance * (1 - self.rtol))
        farther = self._estimate_tail(distance * (1 + self.rtol))
        return self._is_clearly_accepted(nearer) and self._is_clearly_rejected(farther)

    def _is_clearly_accepted(self, estimate: TailEstimate) -> bool:
        """Return whether p exceeds alpha by several standard errors."""
        return estimate.log_p - _DECISION_SIGMAS * estimate.log_error > self.log_alpha

    def _is_clearly_rejected(self, estimate: TailEstimate) -> bool:
        """Return whether p is 0, or below alpha by several standard errors."""
        upper_log_p = estimate.log_p + _DECISION_SIGMAS * estimate.log_error
        return estimate.p == 0 or upper_log_p < self.log_alpha

    def _build_result(
        self, distance: float, error: float, estimate: TailEstimate
    ) -> PValueCrossing:
        """Build the result at ``distance``, with the toy counts of ``estimate``."""
        return PValueCrossing(
            self.direction.convert_to_value(distance),
            error,
            estimate.toy_count,
            estimate.failed_count,
        )
