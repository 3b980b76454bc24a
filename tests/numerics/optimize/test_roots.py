"""The root finder for decreasing functions, against closed forms and SciPy."""

import math

import pytest
from scipy import special, stats

from bayesnuis.errors import ConvergenceError
from bayesnuis.numerics.optimize.roots import SearchDirection, expand_bracket, find_decreasing_root


@pytest.mark.parametrize("unit", [1e-30, 1.0, 1e30])
@pytest.mark.parametrize("guess", [1e-4, 5.0, 300.0])
def test_root_matches_the_poisson_upper_limit_in_any_unit(guess, unit):
    expected = stats.gamma.ppf(0.95, 4) * unit

    actual, error = find_decreasing_root(lambda x: special.pdtr(3, x / unit) - 0.05, guess * unit)

    assert actual == pytest.approx(expected, rel=1e-8, abs=0)
    assert error <= 1e-8 * expected


@pytest.mark.parametrize("guess", [0.01, 1.0, 3.3, 50.0])
@pytest.mark.parametrize(
    ("value_before_root", "value_beyond_root"),
    [(1.0, -1.0), (1.0, -2.0), (1.0, -1e9), (1.0, -1e12), (1.0, -math.inf), (1e12, -1.0)],
)
def test_root_of_a_step_function_is_within_the_reported_error(
    value_before_root, value_beyond_root, guess
):
    actual, error = find_decreasing_root(
        lambda x: value_before_root if x < math.pi else value_beyond_root, guess
    )

    assert error <= 1e-8 * math.pi
    # The result is in the final bracket, whose half width is the error.
    assert actual == pytest.approx(math.pi, abs=2 * error)


@pytest.mark.parametrize("guess", [0.5, 0.95, 2.0, 4.1, 30.0])
def test_root_between_two_large_jumps_is_found(guess):
    def compute_residual(x):
        return math.pi - x if 1 < x < 4 else math.copysign(1e12, math.pi - x)

    actual, _ = find_decreasing_root(compute_residual, guess)

    assert actual == pytest.approx(math.pi, rel=1e-8)


@pytest.mark.parametrize("upper", [10.0, math.inf])
@pytest.mark.parametrize("guess", [0.1, 5.0, 10.0])
def test_root_search_steps_back_from_nan(guess, upper):
    actual, _ = find_decreasing_root(lambda x: 9 - x**2 if x < 3.5 else math.nan, guess, upper)

    assert actual == pytest.approx(3, rel=1e-8)


@pytest.mark.parametrize("upper", [10.0, math.inf])
@pytest.mark.parametrize("first_nan", [0.0, 3.0])
def test_root_search_raises_if_the_function_is_nan_instead_of_negative(first_nan, upper):
    with pytest.raises(ConvergenceError, match="is NaN at"):
        find_decreasing_root(lambda x: 1.0 if x < first_nan else math.nan, 5.0, upper)


@pytest.mark.parametrize(("root", "expected"), [(0.5, 2.0), (50.0, 10.0)])
def test_root_outside_the_range_returns_the_nearer_end(root, expected):
    arguments = []

    def compute_residual(x):
        arguments.append(x)
        return root - x

    actual = find_decreasing_root(compute_residual, 5.0, 10.0, lower=2.0)

    assert actual == (expected, 0)
    assert 2 <= min(arguments) <= max(arguments) <= 10


@pytest.mark.parametrize(("value", "expected"), [(1.0, math.inf), (-1.0, 0.0)])
def test_root_search_terminates_if_the_sign_never_changes(value, expected):
    assert find_decreasing_root(lambda x: value, 1.0) == (expected, 0)


def test_root_search_uses_the_initial_derivative_for_its_first_step():
    arguments = []

    def compute_residual(x):
        arguments.append(x)
        return 6 - 2 * x

    actual = find_decreasing_root(compute_residual, 2.0, initial_derivative=-2.0)

    assert actual == (3, 0)
    assert arguments == [2, 3]


@pytest.mark.parametrize(("bound", "expected"), [(math.inf, 3.0), (-5.0, -1.0), (1.0, 1.0)])
def test_direction_converts_a_distance_toward_its_bound(bound, expected):
    assert SearchDirection(1.0, bound).convert_to_value(2.0) == expected


def test_direction_returns_exactly_the_bound_at_the_maximum_distance():
    direction = SearchDirection(1e8, 0.1)  # 1e8 − (1e8 − 0.1) is not 0.1 in double precision

    assert direction.convert_to_value(direction.max_distance) == 0.1


@pytest.mark.parametrize("side", [-1, 1])
def test_bracket_expansion_returns_the_first_value_beyond_the_root(side):
    values = []

    def is_beyond_root(value):
        values.append(value)
        return abs(value - 2) > 50

    actual = expand_bracket(is_beyond_root, SearchDirection(2.0, side * math.inf), 1.0)

    assert values[0] == 2 + side
    assert side * (values[-2] - 2) <= 50 < side * (actual - 2)
    assert actual == values[-1]


def test_bracket_expansion_stops_at_the_bound():
    assert expand_bracket(lambda value: False, SearchDirection(2.0, -7.0), 1.0) == -7


def test_bracket_expansion_stops_after_the_maximum_distance_ratio():
    actual = expand_bracket(lambda value: False, SearchDirection(0.0, math.inf), 2.0, 100.0)

    assert 200 < actual < 1000
