"""PDG rounding, and the digits shown for interval endpoints and table cells."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bayesnuis import Interval, ModelError
from bayesnuis.columns import TableStyle
from bayesnuis.formatting import (
    format_interval_ends,
    format_significant_digits,
    format_to_exponent,
    pdg_round,
)


@pytest.mark.parametrize(
    ("numbers", "expected"),
    [
        ((0.827, 0.119), "0.83 ± 0.12"),  # the two examples in the Review of Particle Physics
        ((0.827, 0.367), "0.8 ± 0.4"),
        ((0.827, 0.354), "0.83 ± 0.35"),
        ((0.827, 0.355), "0.8 ± 0.4"),
        ((0.827, 0.0949), "0.83 ± 0.09"),
        ((0.827, 0.0951), "0.83 ± 0.10"),
        ((0.827, 0.09999), "0.83 ± 0.10"),
        ((1234.5, 67), "1230 ± 70"),
        ((-0.001, 0.5), "0.0 ± 0.5"),
        ((2.36, 3.27, 0.61), "2.4 +3.3 −0.6"),
        ((3.14e-45, 0.52e-45), "(3.1 ± 0.5)e-45"),
        ((2.5, 0), "2.5"),
    ],
)
def test_pdg_round_follows_the_pdg_rule(numbers, expected):
    assert pdg_round(*numbers) == expected


@pytest.mark.parametrize("numbers", [(1, -1), (math.nan, 1), (1, math.inf)])
def test_pdg_round_rejects_negative_and_non_finite_input(numbers):
    with pytest.raises(ModelError, match="finite value"):
        pdg_round(*numbers)


@pytest.mark.parametrize(
    ("ends", "expected"),
    [
        ((0, 2.302585), ("0", "2.30")),
        ((0, 9.9971), ("0", "10.0")),
        ((0, 2.00612, 0.011), ("0", "2.01")),
        ((0, 2.00612, 0.3), ("0", "2.0")),
        ((0, 2.00612, 30), ("0", "2")),
        ((1.1021, math.inf), ("1.10", "∞")),
        ((999968378.2, 1000031623.9), ("999968000", "1000032000")),
        ((0, 2.302585e-45), ("0", "2.30e-45")),
        ((math.nan, math.nan), ("-", "-")),
    ],
)
def test_format_interval_ends_rounds_to_width_and_error(ends, expected):
    assert format_interval_ends(*ends) == expected


@given(st.floats(-1e300, 1e300), st.floats(0, 1e300))
def test_rounding_moves_a_number_by_less_than_its_last_digit(value, error):
    rounded = float(format_significant_digits(value, error=error))
    assert abs(rounded - value) <= max(0.00501 * abs(value), 0.501 * error) + 5e-324


def test_table_keeps_no_digit_past_its_error():
    interval = Interval(0.0, 2.00612, 0.95, "upper", "Bayes", error=0.123)
    assert interval.format_table(TableStyle.PAPER).cells[1] == ["Bayes", "0", "2.0", "0.12"]


def test_format_to_exponent_gives_unsigned_zero_below_the_last_digit():
    assert (format_to_exponent(-0.004, -2), format_to_exponent(-4e-48, -47)) == ("0.00", "0")
