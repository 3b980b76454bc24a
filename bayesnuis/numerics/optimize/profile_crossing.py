"""The search for the value of a parameter at which its profile, −2 ln λ, crosses a threshold.

The search goes outward from a maximum. It applies Newton's method to √(−2 ln λ), which is nearly
linear, and bisects where that fails.

The algorithm is a generator, `_search_crossing`, that yields each fit that it needs. So one search
has no array overhead (`find_profile_crossing`), and many searches share each batch of fits
(`find_profile_crossings`).

λ is the likelihood at a fixed value of the *scanned* parameter, maximized over the others by a
*conditional fit*, and divided by its global maximum. A position is *inside* if −2 ln λ is below the
threshold, and otherwise *outside*.
"""

import math
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bayesnuis.numerics.arrays import Floats, Ints
from bayesnuis.numerics.optimize.roots import INFINITE_DISTANCE_RATIO

# The results of a conditional fit: (−2 ln λ, the derivative of ln λ with respect to the scanned
# parameter, the fitted point). −2 ln λ is ∞ if the data are impossible, and NaN if the fit failed.
type ConditionalFit = tuple[float, float, Floats]
# Maps (a value of the scanned parameter, a start point) to the fit at that value.
type ConditionalFitFunction = Callable[[float, Floats], ConditionalFit]
# Maps (row indices, values, start points) to the parts of `ConditionalFit`, each with a row for
# each of those indices.
type BatchFitFunction = Callable[[Ints, Floats, Floats], tuple[Floats, Floats, Floats]]

_MAX_STEPS = 400
_INITIAL_EXPANSION = 4.0  # the largest factor on the distance in one step; it doubles each step
_ROUNDING_ULPS = 4  # the smallest tolerance, in units in the last place of the value
_MIN_SCALE_IN_WIDTHS = 1e-6  # keeps the relative tolerance of a bracket around 0 positive
_MAX_WARM_START_STEP = 0.1  # as a fraction of the distance from the origin
# A step that passes the crossing and leaves more than this fraction of the residual shows that the
# derivative is too small. At a zero-rate boundary, a partial derivative is not the profile's.
_MAX_OVERSHOOT = 0.25
_MAX_LINEAR_BRACKET_RATIO = 100  # a bracket whose ends differ by more is split geometrically
_ZERO_BRACKET_DIVISOR = 8  # a bracket that ends at 0 is split near 0, as its scale is unknown


class CrossingOptions(NamedTuple):
    """The equation −2 ln λ = ``threshold``, and the precision of its solution.

    Attributes
    ----------
    parameter_index : int
        The index of the scanned parameter in a point.
    threshold : float
        The value of −2 ln λ to find.
    width : float
        An estimate of the standard deviation of the scanned parameter. It sets the first step.
    rtol : float
        The last Newton step is at most this fraction of the distance from the origin. The
        remaining error is near its square if the profile is smooth.
    fit_tolerance : float
        The error of ln λ in each fit, which contributes to the error of the result.
    jump_rtol : float, optional
        The precision of a discontinuity, relative to its distance from the origin. By default it
        is ``rtol``, relative to the smaller of ``width`` and the value, which takes more fits.
    max_distance_ratio : float, default `INFINITE_DISTANCE_RATIO`
        A crossing beyond this multiple of ``width`` is treated as absent.
    """

    parameter_index: int
    threshold: float
    width: float
    rtol: float
    fit_tolerance: float
    jump_rtol: float | None = None
    max_distance_ratio: float = INFINITE_DISTANCE_RATIO


class ProfileCrossing(NamedTuple):
    """One end of a profile-likelihood interval.

    Attributes
    ----------
    value : float
        The value of the scanned parameter.
    error : float
        An estimate of its numerical error. It is 0 at a bound.
    point : ndarray, shape (parameter_count,)
        The conditional fit nearest to ``value``.
    derivative : float
        The derivative of ln λ at ``point``; NaN at a discontinuity, or if no fit was needed.
    is_jump : bool
        Whether the profile crosses the threshold at a discontinuity. ``point`` is then inside it.
    """

    value: float
    error: float
    point: Floats
    derivative: float = math.nan
    is_jump: bool = False


def find_profile_crossing(
    fit: ConditionalFitFunction,
    origin: Floats,
    bound: float,
    side: int,
    options: CrossingOptions,
    guess: ProfileCrossing | None = None,
) -> ProfileCrossing | None:
    """Search outward from a maximum for the first value at which −2 ln λ equals a threshold.

    Parameters
    ----------
    fit : callable
        The conditional fit. See `ConditionalFitFunction`.
    origin : ndarray, shape (parameter_count,)
        The point from which to search.
    bound : float
        The bound of the scanned parameter on this side, which may be infinite.
    side : {-1, 1}
        The direction of the search.
    options : CrossingOptions
        The scanned parameter, the threshold and the tolerances.
    guess : ProfileCrossing, optional
        An approximate result, to use as the first step.

    Returns
    -------
    ProfileCrossing or None
        The crossing, or ``bound`` if there is none before it. ``None`` if a fit fails, or the
        profile is too irregular for the search to converge.
    """
    search = _search_crossing(origin, bound, side, options, guess)
    try:
        request = next(search)
        while True:
            request = search.send(fit(*request))
    except StopIteration as stop:
        return stop.value


def find_profile_crossings(
    fit_batch: BatchFitFunction,
    origins: Floats,
    bounds: Sequence[float],
    sides: Sequence[int],
    options: CrossingOptions,
) -> list[ProfileCrossing | None]:
    """Run `find_profile_crossing` for many rows, with one batch of fits for each step.

    Parameters
    ----------
    fit_batch : callable
        The conditional fits of the rows that are still searched. See `BatchFitFunction`.
    origins : ndarray, shape (row_count, parameter_count)
        The point from which each search starts.
    bounds : sequence of float, length row_count
        The bound of the scanned parameter in the direction of each search.
    sides : sequence of {-1, 1}, length row_count
        The direction of each search.
    options : CrossingOptions
        The scanned parameter, the threshold and the tolerances, which all rows share.

    Returns
    -------
    list of (ProfileCrossing or None), length row_count
        The result of each search, as in `find_profile_crossing`.
    """
    searches = [
        _search_crossing(origin, bound, side, options)
        for origin, bound, side in zip(origins, bounds, sides, strict=True)
    ]
    crossings: list[ProfileCrossing | None] = [None] * len(searches)
    active_rows = list(range(len(searches)))
    fits: Iterable[Any] = [None] * len(searches)  # sending None starts a generator
    while True:
        # Send each search its fit, and collect the (value, start point) that it yields next.
        requests = {}
        for row, fit in zip(active_rows, fits, strict=True):
            try:
                requests[row] = searches[row].send(fit)
            except StopIteration as stop:
                crossings[row] = stop.value
        if not requests:
            return crossings
        active_rows = list(requests)
        values = np.array([value for value, _ in requests.values()])
        start_points = np.array([start_point for _, start_point in requests.values()])
        statistics, derivatives, points = fit_batch(np.array(active_rows), values, start_points)
        fits = zip(statistics.tolist(), derivatives.tolist(), points, strict=True)


def _search_crossing(
    origin: Floats,
    bound: float,
    side: int,
    options: CrossingOptions,
    guess: ProfileCrossing | None = None,
) -> Generator[tuple[float, Floats], ConditionalFit, ProfileCrossing | None]:
    """Yield (value, start point), receive the fit there, and finally return the crossing."""
    width, rtol = options.width, options.rtol
    max_distance = options.max_distance_ratio * width
    # A position is side × value, so it increases outward. A distance from the origin would lose
    # the digits of a crossing that is much nearer to 0 than the origin is.
    origin_position = side * float(origin[options.parameter_index])
    bound_position = side * bound
    if origin_position >= bound_position:
        return ProfileCrossing(bound, 0.0, origin)
    target_root = math.sqrt(options.threshold)
    inside, outside = origin_position, math.inf  # the bracket
    inside_point = origin
    expansion = _INITIAL_EXPANSION
    position, start_point = origin_position + target_root * width, origin
    if guess and origin_position < side * guess.value < math.inf:
        position, start_point = side * guess.value, guess.point
    previous_position = previous_residual = math.nan

    for _ in range(_MAX_STEPS):
        position = min(position, bound_position)
        value = side * position + 0.0  # adding 0 turns -0.0 into 0.0
        distance = position - origin_position
        statistic, derivative, fitted_point = yield value, start_point
        if math.isnan(statistic):
            return None
        root = math.sqrt(statistic)
        residual = target_root - root
        if residual > 0:
            inside, inside_point = position, fitted_point
            if position == bound_position or distance > max_distance:
                return ProfileCrossing(bound, 0.0, fitted_point, derivative)
        else:
            outside = position

        # Test for convergence, of the Newton step or of the bracket.
        decay_rate = -side * derivative  # of ln λ, outward
        rounding_error = _ROUNDING_ULPS * math.ulp(value)
        step = math.nan
        if 0 < root < math.inf and 0 < decay_rate < math.inf:
            # The outward derivative of root = √(−2 ln λ) is decay_rate / root.
            step = residual * root / decay_rate
            if abs(step) <= rtol * min(distance, statistic / decay_rate) + rounding_error:
                error = abs(step) + options.fit_tolerance / decay_rate + rounding_error
                crossing = side * min(position + step, bound_position) + 0.0
                return ProfileCrossing(crossing, error, fitted_point, derivative)
        if outside < math.inf and outside - inside <= (
            _compute_jump_tolerance(inside, distance, options) + rounding_error
        ):
            crossing = side * _find_shortest_decimal(inside, outside) + 0.0
            return ProfileCrossing(crossing, outside - inside, inside_point, is_jump=True)

        # After an overshoot, take a secant step instead.
        has_changed_sign = residual * previous_residual < 0 and not math.isnan(step)
        if has_changed_sign and _MAX_OVERSHOOT < abs(residual / previous_residual) < 1:
            step = residual * (position - previous_position) / (previous_residual - residual)
        previous_position, previous_residual = position, residual

        # A fit far beyond the crossing may have left the ridge that starts at the origin.
        is_near_crossing = abs(step) < _MAX_WARM_START_STEP * distance
        start_point = fitted_point if is_near_crossing else inside_point
        # Choose the next position: expand until there is a bracket, then step within it or split
        # it.
        if outside == math.inf:
            # Along a flat direction, the statistic and its derivative are errors of the fits.
            is_flat = statistic <= 2 * options.fit_tolerance
            newton_position = position + step if step > 0 and not is_flat else math.inf
            next_distance = min(distance * expansion, 2 * max_distance)
            position = min(newton_position, origin_position + next_distance)
            expansion *= 2
        elif inside < position + step < outside and not _is_multiscale_bracket(inside, outside):
            position += step
        else:
            position = _split_bracket(inside, outside)
    return None


def _compute_jump_tolerance(position: float, distance: float, options: CrossingOptions) -> float:
    """Return the width at which a bracket, ``distance`` from the origin, has converged."""
    min_scale = _MIN_SCALE_IN_WIDTHS * options.width
    if options.jump_rtol is not None:
        return options.jump_rtol * max(distance, min_scale)
    return options.rtol * min(options.width, max(abs(position), min_scale))


def _is_multiscale_bracket(lower: float, upper: float) -> bool:
    """Test whether the ends have the same sign and differ by orders of magnitude."""
    smaller, larger = sorted((abs(lower), abs(upper)))
    return lower * upper >= 0 and larger > _MAX_LINEAR_BRACKET_RATIO * smaller > 0


def _split_bracket(lower: float, upper: float) -> float:
    """Choose a point inside a bracket: 0 if possible, else a geometric or an arithmetic mean."""
    if lower < 0 < upper:
        return 0.0
    if _is_multiscale_bracket(lower, upper):
        return math.copysign(math.sqrt(abs(lower)) * math.sqrt(abs(upper)), lower)
    if lower == 0 or upper == 0:
        return (lower + upper) / _ZERO_BRACKET_DIVISOR
    return (lower + upper) / 2


def _find_shortest_decimal(lower: float, upper: float) -> float:
    """Find the number in [lower, upper] with the shortest decimal representation.

    A discontinuity of the likelihood, such as a zero-rate boundary, is often at such a number.
    """
    if lower <= 0 <= upper:
        return 0.0
    for decimal_count in range(17):
        rounded = float(f"{(lower + upper) / 2:.{decimal_count}e}")
        if lower <= rounded <= upper:
            return rounded
    return lower
