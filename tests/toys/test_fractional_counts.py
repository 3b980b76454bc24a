"""Results for counts that are not integers."""

import numpy as np
import pytest
from scipy import stats

import bayesnuis as bn
from bayesnuis.methods import CLs, FeldmanCousins
from bayesnuis.methods.registry import build_method
from bayesnuis.models import Gaussian, counting, on_off
from bayesnuis.toys.fractional_counts import list_integer_neighbors

MODELS = {
    "known": lambda n: counting(n, background=1.5),
    "gaussian": lambda n: counting(n, background=Gaussian(1.5, 0.01)),
    "two channels": lambda n: counting([n, 1], signal=[0.7, 0.3], background=[1, 0.5]),
    "five channels": lambda n: counting([n, 0, 0, 1, 0], signal=[0.2] * 5, background=[0.3] * 5),
    "sideband": lambda n: on_off(4, n, tau=2),
}
OFFSET = 0.01  # one event moves these results by less than 1, so they may move by this much


def assert_continuous(compute_values, tolerance=OFFSET):
    """Check that moving the count from 3 by ±``OFFSET`` changes no value by ``tolerance``."""
    below, at, above = (np.array(compute_values(3 + x)) for x in (-OFFSET, 0, OFFSET))
    assert np.abs([below - at, above - at]).max() < tolerance


@pytest.mark.parametrize(
    ("method", "model"),
    [
        *((name, "known") for name in ("fc", "mandelkern-schultz", "neyman", "cls", "rolke")),
        *((name, "gaussian") for name in ("fc", "cls", "pcl", "cousins-highland")),
        *((name, "two channels") for name in ("fc", "cls", "pcl")),
    ],
)
def test_interval_is_continuous_at_an_integer(method, model):
    def compute_ends(count):
        return tuple(bn.interval(MODELS[model](count), build_method(method), level=0.9, seed=1))

    assert_continuous(compute_ends, 2 * OFFSET)  # one event moves an end by less than 2


@pytest.mark.parametrize(("method", "model"), [("cls", "five channels"), ("fc", "sideband")])
def test_blended_interval_is_continuous_at_an_integer(method, model):
    def compute_ends(count):
        return tuple(bn.interval(MODELS[model](count), build_method(method), level=0.9, seed=1))

    assert_continuous(compute_ends, 20 * OFFSET)  # the blend spans a tenth of an event


def test_feldman_cousins_lies_between_the_published_intervals():
    """Table IV of Feldman and Cousins (1998), b = 1.5: 0 to 5.92 and 0.24 to 7.10."""
    interval = bn.interval(counting(3.25, background=1.5), FeldmanCousins(), level=0.9)
    assert tuple(interval) == pytest.approx((0.06, 6.215), abs=0.01)
    assert "not integers" in interval.notes[0]


@pytest.mark.parametrize("method", ["roe-woodroofe", "crow-gardner"])
def test_methods_for_integer_counts_raise_not_applicable(method):
    with pytest.raises(bn.NotApplicable, match="integer count"):
        bn.interval(counting(2.99, background=1.5), build_method(method), level=0.9)


@pytest.mark.parametrize("model", ["known", "two channels"])
def test_p_values_are_continuous_at_an_integer(model):
    def compute_p_values(count):
        count_model = MODELS[model](count)
        two_hypotheses = bn.hypothesis_test(count_model.fix(mu=0), count_model.fix(mu=4))
        fit, cls = bn.goodness_of_fit(count_model.fix(mu=0)), CLs().test(count_model, 4.0)
        return (
            bn.significance(count_model, test="toys").p,
            two_hypotheses.p0,
            two_hypotheses.p1,
            fit.p,
            cls.cls,
        )

    assert_continuous(compute_p_values)


def test_significance_is_the_geometric_mean_halfway_between_counts():
    result = bn.significance(counting(5.5, background=1), test="toys")
    assert result.p == pytest.approx(stats.poisson.sf([4, 5], 1).prod() ** 0.5, rel=1e-6)


def test_weighted_integer_neighbors_average_to_the_data():
    counts = [0.3, 2.75, 4.0]
    model = counting(counts, signal=[1, 1, 1], background=[1, 2, 3])
    weights, rows = map(np.array, zip(*list_integer_neighbors(model), strict=True))
    assert weights @ rows == pytest.approx(counts)
    assert (rows % 1 == 0).all()
    assert list_integer_neighbors(model.with_data(np.array([0.0, 3, 4]))) == []
