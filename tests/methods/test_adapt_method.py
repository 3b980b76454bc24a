"""`adapt_method` gives every form of a user's method the full protocol."""

import numpy as np
import pytest

import bayesnuis as bn
from bayesnuis.methods import Minos
from bayesnuis.methods.base import Method, Outcome, adapt_method
from bayesnuis.models import counting


class IntervalOnly:
    def interval(self, model, *, level, rng):
        return 0.0, model.data[0] ** 2


class WithCovers(IntervalOnly):
    def covers(self, model, data, value, *, level, rng):
        return value <= data[:, 0] ** 2


class WithJudge(WithCovers):
    def judge(self, model, data, value, *, levels, rng):
        return np.where([value <= data[:, 0] ** 2], Outcome.COVERS, Outcome.BELOW)


@pytest.mark.parametrize("base_classes", [(), (Method,)], ids=["plain", "subclass"])
@pytest.mark.parametrize(
    ("user_class", "is_batched", "has_sides", "miss_outcome"),
    [
        (IntervalOnly, False, False, Outcome.BELOW),
        (WithCovers, True, False, Outcome.MISSES),
        (WithJudge, True, True, Outcome.BELOW),
    ],
)
def test_adapted_method_reports_and_uses_its_classifier(
    base_classes, user_class, is_batched, has_sides, miss_outcome
):
    method = adapt_method(type("UserMethod", (user_class, *base_classes), {})())
    assert (method.is_batched, method.is_batched_with_sides) == (is_batched, has_sides)
    assert not method.is_builtin
    assert adapt_method(method) is method

    toys = np.array([[1.0], [3.0]])
    actual = method.judge(counting(3), toys, 4.0, levels=[0.9], rng=np.random.default_rng(1))
    assert actual.tolist() == [[miss_outcome, Outcome.COVERS]]


def test_builtin_method_is_not_wrapped():
    method = Minos()
    assert adapt_method(method) is method
    assert method.is_builtin and method.is_batched


def test_user_method_that_sums_over_counts_is_interpolated():
    class SumsOverCounts(IntervalOnly, Method):
        def sums_over_counts(self, model, level):
            return True

    actual = bn.interval(counting(2.5), SumsOverCounts(), level=0.9, seed=1)
    assert actual.upper == pytest.approx((2**2 + 3**2) / 2)
