"""Parsers of command-line values: measurements, grids, bounds and priors."""

import contextlib
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bayesnuis import ModelError, models
from bayesnuis.cli import parsers


@pytest.mark.parametrize(
    "text", ["3+-1.5", "3±1.5", " 3 +/- 1.5 ", "3+-50%", "3+−1.5", ".3e+1+-15E-1", "Gaussian:3:1.5"]
)
def test_parse_measurement_accepts_gaussian_notations(text):
    measurement = parsers.parse_measurement(text, "--background")
    assert (type(measurement), measurement.value, measurement.sigma) == (models.Gaussian, 3, 1.5)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2.9", 2.9),
        ("lognormal:3:1.2", models.LogNormal(3, kappa=1.2)),
        ("gamma:3:1", models.Gamma(3, 1)),
        ("sideband:9:3", models.Sideband(9, 3)),
        ("binomial:85:100", models.Binomial(85, 100)),
        ("uniform:2:4", models.Uniform(2, 4)),
    ],
)
def test_parse_measurement_builds_each_type(text, expected):
    assert repr(parsers.parse_measurement(text, "--background")) == repr(expected)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "+-",
        "3+-",
        "+-1",
        "3+-1+-2",
        "3+--1",
        "3+-0",
        "nan+-1",
        "3+-inf",
        "1e999",
        "3-+1",
        "a:1",
    ],
)
def test_parse_measurement_error_names_option_and_value(text):
    with pytest.raises(ModelError) as raised:
        parsers.parse_measurement(text, "--background")
    assert "--background" in str(raised.value)
    assert repr(text) in str(raised.value)


@given(st.floats(-1e300, 1e300), st.floats(0, 1e300), st.sampled_from(["+-", "±", " +/- "]))
def test_parse_uncertain_value_round_trips_floats(value, sigma, separator):
    assert parsers.parse_uncertain_value(f"{value!r}{separator}{sigma!r}", "--x") == (value, sigma)


TOKENS = [*"0123456789.e+-±/%:, \n−_", "+-", "inf", "nan", "1e308", "power:", "uniform:", "gamma:"]


@given(st.lists(st.sampled_from(TOKENS), max_size=8).map("".join) | st.text(max_size=8))
def test_any_text_gives_finite_numbers_or_a_one_line_error(text):
    for parse in (
        parsers.parse_measurement,
        parsers.parse_prior,
        parsers.parse_grid,
        parsers.parse_bounds,
    ):
        try:
            parse(text, "--option")
        except ModelError as error:
            assert "\n" not in str(error)
    with contextlib.suppress(ModelError):
        measurement = parsers.parse_measurement(text, "--option")
        assert all(
            map(
                math.isfinite,
                getattr(measurement, "numeric_fields", {"known": measurement}).values(),
            )
        )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2", [2]),
        ("0:3", [0, 1, 2, 3]),
        ("0:0.3:0.1,5", [0, 0.1, 0.2, 0.3, 5]),
        ("0:1:0.6", [0, 0.6]),
    ],
)
def test_parse_grid_expands_ranges(text, expected):
    assert parsers.parse_grid(text, "--truth") == expected


@pytest.mark.parametrize("text", ["3:1", "0:1:0", "0:1e9", "0:1:1:1", "1,,2"])
def test_parse_grid_rejects_invalid_ranges(text):
    with pytest.raises(ModelError, match="--truth"):
        parsers.parse_grid(text, "--truth")


@pytest.mark.parametrize(
    ("text", "expected_mean"),
    [
        ("normal:2:1", 2),
        ("halfnormal:5", 5 * math.sqrt(2 / math.pi)),
        ("exponential:5", 5),
        ("lognormal:2:1.5", 2 * math.exp(math.log(1.5) ** 2 / 2)),
    ],
)
def test_parse_prior_builds_distribution_with_expected_mean(text, expected_mean):
    assert parsers.parse_prior(text).mean() == pytest.approx(expected_mean)


def test_parse_prior_reads_power_law_cutoffs():
    assert parsers.parse_prior("uniform:0:20").support == (0, 20)
    prior = parsers.parse_prior("power:-1:0.01:")
    assert (prior.exponent, prior.support) == (-1, (0.01, math.inf))
