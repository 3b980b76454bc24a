"""Searches outward from an origin, for expensive and possibly discontinuous functions.

A search runs in the distance from its origin, which `SearchDirection` converts to a value.
`expand_bracket` only finds a point beyond a root. `find_decreasing_root` brackets and refines in
one loop, and so needs fewer evaluations than a bracket search followed by Brent's method. If a
bracket of a continuous function is already known, use `scipy.optimize.brentq`.

A *bracket* is a pair of points between which the function changes sign.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from bayesnuis.errors import ConvergenceError

# A distance above this multiple of a search's scale, such as its first guess, counts as infinite.
# There, double precision still resolves the scale to about 10⁻⁴.
INFINITE_DISTANCE_RATIO = 1e12

# The factor by which `expand_bracket` first grows the distance, and the growth of that factor. Both
# are small because the cost of a test, such as a sum over counts, can grow with the distance.
_INITIAL_BRACKET_GROWTH = 1.25
_BRACKET_GROWTH_ACCELERATION = 1.15

# Until `find_decreasing_root` has a bracket, x changes by at most a factor that grows each step.
_INITIAL_EXPANSION = 2.0
_EXPANSION_GROWTH = 1.5
_FIRST_RELATIVE_STEP = 0.1  # used if there is no estimate of the derivative
# A secant step shorter than this fraction of the tolerance ends the search, provided that the last
# step was a secant step too and reduced the smallest |y| so far by the following factor. A short
# step alone can be caused by a discontinuity, across which the secant is arbitrarily steep.
_CONVERGED_STEP_FRACTION = 0.2
_CONVERGED_RESIDUAL_RATIO = 0.1
_MIN_STEP_FRACTION = 0.5  # of the tolerance, so that a step near the root closes the bracket


class SearchDirection(NamedTuple):
    """The range from ``origin`` to ``bound``, in which a position is a distance from ``origin``.

    Attributes
    ----------
    origin : float
        The value at a distance of 0.
    bound : float
        The last value. It may be on either side of ``origin``, and infinite.
    """

    origin: float
    bound: float

    @property
    def max_distance(self) -> float:
        """The distance of ``bound``."""
        return abs(self.bound - self.origin)

    def convert_to_value(self, distance: float) -> float:
        """Return the value at ``distance``, or exactly ``bound`` from `max_distance` on."""
        if distance >= self.max_distance:
            return self.bound
        return self.origin + math.copysign(distance, self.bound - self.origin)


def expand_bracket(
    is_beyond_root: Callable[[float], bool],
    direction: SearchDirection,
    initial_distance: float,
    max_distance_ratio: float = INFINITE_DISTANCE_RATIO,
) -> float:
    """Take growing steps from the origin of ``direction`` until a value is beyond a root.

    Parameters
    ----------
    is_beyond_root : callable
        The test of a value. It is not called at the bound.
    direction : SearchDirection
        The origin and the bound of the search.
    initial_distance : float
        The distance of the first value; positive.
    max_distance_ratio : float, default `INFINITE_DISTANCE_RATIO`
        The search ends at the first value beyond this multiple of ``initial_distance``.

    Returns
    -------
    float
        The first value that passes the test; or else the bound or the last value, whichever
        comes first.
    """
    distance = initial_distance
    growth = _INITIAL_BRACKET_GROWTH
    while distance < direction.max_distance:
        value = direction.convert_to_value(distance)
        if is_beyond_root(value) or distance > max_distance_ratio * initial_distance:
            return value
        distance *= growth
        growth *= _BRACKET_GROWTH_ACCELERATION
    return direction.bound


def find_decreasing_root(
    function: Callable[[float], float],
    guess: float,
    upper: float = math.inf,
    *,
    lower: float = 0.0,
    initial_derivative: float = math.nan,
    rtol: float = 1e-8,
) -> tuple[float, float]:
    """Find the x > 0 at which y = ``function(x)`` changes from positive to negative.

    The search takes secant steps. Once it has a bracket, it bisects whenever a step would leave
    the bracket or two steps have not halved it. All tolerances are relative, so x has any unit.

    Parameters
    ----------
    function : callable
        The function, which may be discontinuous or infinite. The search steps back from NaN as
        from a negative value.
    guess : float
        A positive estimate of the root.
    upper : float, default infinity
        The upper end of the range to search.
    lower : float, default 0
        The lower end of the range to search.
    initial_derivative : float, optional
        An estimate of dy/dx, for the first step.
    rtol : float, default 1e-8
        The relative tolerance of the root.

    Returns
    -------
    root : float
        The root. It is ``lower`` or ``upper`` if the sign does not change before that end, or
        within a factor of `INFINITE_DISTANCE_RATIO` of ``guess``.
    error : float
        An estimate of its absolute error, which is 0 at an end of the range.

    Raises
    ------
    ConvergenceError
        If the function changes from positive to NaN, or is NaN down to ``lower``.
    """
    x = min(max(guess, lower), upper)
    derivative = initial_derivative
    bracket_lower, bracket_upper = -math.inf, math.inf
    recent_widths = [math.inf] * 3  # of the bracket, oldest first
    expansion = _INITIAL_EXPANSION
    previous_x = previous_y = math.nan
    min_residual = math.inf  # the smallest |y| before the current one
    is_first_step = is_secant_step = True
    is_upper_nan = False
    while True:
        y = function(x)
        if y == 0:
            return x, 0.0
        if y > 0:
            bracket_lower = x
        else:
            bracket_upper = x
            is_upper_nan = math.isnan(y)

        # Test for an end of the range, and for convergence.
        if bracket_lower >= upper or bracket_lower > INFINITE_DISTANCE_RATIO * guess:
            return upper, 0.0
        width = bracket_upper - bracket_lower
        is_at_lower = bracket_upper <= lower or bracket_upper < guess / INFINITE_DISTANCE_RATIO
        is_narrow = width <= rtol * x
        if is_upper_nan and (is_at_lower or is_narrow):
            raise ConvergenceError(
                f"the root search failed: the function is NaN at a distance of {bracket_upper:g}, "
                "before it changes sign"
            )
        if is_at_lower:
            return lower, 0.0
        if not is_first_step:
            derivative = (y - previous_y) / (x - previous_x)
        step = -y / derivative if -math.inf < derivative < 0 else math.nan
        midpoint = (bracket_lower + bracket_upper) / 2
        if is_narrow:
            root = x + step if bracket_lower <= x + step <= bracket_upper else midpoint
            return root, width / 2
        is_converging = is_secant_step and abs(y) < _CONVERGED_RESIDUAL_RATIO * min_residual
        if abs(step) <= _CONVERGED_STEP_FRACTION * rtol * x and is_converging:
            return min(max(x + step, lower), upper), abs(step)

        # Choose the next x.
        step = math.copysign(max(abs(step), _MIN_STEP_FRACTION * rtol * x), step)
        secant_x = x + step
        previous_x, previous_y = x, y
        min_residual = min(min_residual, abs(y))
        recent_widths = [*recent_widths[1:], width]
        if math.isinf(width):  # no bracket yet
            if math.isnan(step):
                length = _FIRST_RELATIVE_STEP * x if is_first_step else math.inf
                step = length if y > 0 else -length
            x = min(max(x + step, x / expansion, lower), x * expansion, upper)
            expansion *= _EXPANSION_GROWTH
        elif bracket_lower < secant_x < bracket_upper and width < 0.5 * recent_widths[0]:
            x = secant_x
        else:
            x = midpoint
        is_secant_step = x == secant_x
        is_first_step = False
