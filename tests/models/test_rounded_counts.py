"""A count within rounding error of an integer gives the result for that integer."""

import numpy as np
import pymc as pm
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bayesnuis as bn
from bayesnuis import validation
from bayesnuis.methods import FeldmanCousins, MandelkernSchultz, RoeWoodroofe
from bayesnuis.models import Sideband, binned, counting, on_off

SUM_OF_WEIGHTS = float(np.cumsum([0.3] * 10)[-1])
SINGLE_PRECISION_SUM = float(np.cumsum(np.full(10, 0.3, dtype=np.float32))[-1])


def build_from_pymc(count, wrap):
    with pm.Model() as experiment:
        pm.Poisson("n", pm.HalfFlat("mu") + 1.5, observed=wrap(count))
    return bn.Model(experiment, "mu")


BUILDERS = {
    "counting": lambda count: counting(count, background=1.5),
    "binned": lambda count: binned([count], signal=[1.0], background=[1.5]),
    "with_data": lambda count: counting(0, background=1.5).with_data({"n": count}),
    "pm.Data": lambda count: build_from_pymc(count, lambda value: pm.Data("counts", value)),
}


@pytest.mark.parametrize("builder", BUILDERS)
@pytest.mark.parametrize("count", [SUM_OF_WEIGHTS, 3 - 1e-12, SINGLE_PRECISION_SUM])
def test_feldman_cousins_gives_the_published_interval(builder, count):
    """Feldman and Cousins (1998), table IV, n = 3 and b = 1.5."""
    assert count != 3
    interval = bn.interval(BUILDERS[builder](count), FeldmanCousins(), level=0.9)
    assert interval.upper == pytest.approx(5.92, abs=0.01)


@pytest.mark.parametrize("method", [MandelkernSchultz(), RoeWoodroofe()])
def test_other_constructions_match_the_integer_count_interval(method):
    actual, expected = (
        bn.interval(counting(count, background=1.5), method, level=0.9)
        for count in (SUM_OF_WEIGHTS, 3)
    )
    assert actual == expected


def test_datacard_and_auxiliary_counts_are_rounded_too(tmp_path):
    card = tmp_path / "card.txt"
    card.write_text(
        f"bin a\nobservation {SUM_OF_WEIGHTS!r}\nbin a a\nprocess s b\nprocess 0 1\nrate 1 1.5\n"
    )
    assert bn.load(card).data.tolist() == [3]
    assert on_off(SUM_OF_WEIGHTS, 0.3 - 0.1 - 0.2, tau=2).data.tolist() == [3, 0]
    assert counting(1, background=Sideband(SUM_OF_WEIGHTS, tau=2)).data.tolist() == [1, 3]


@given(st.integers(0, 10**9), st.floats(0.002, 0.998))
def test_fractional_count_is_not_rounded(integer, fraction):
    assert validation.snap_counts(integer + fraction) == integer + fraction


def test_tiny_expected_count_is_not_rounded():
    assert counting(1e-9).data.tolist() == [1e-9]
