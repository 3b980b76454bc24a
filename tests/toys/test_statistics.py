"""The test statistics of toys, and the tolerance for their ties."""

import numpy as np
import pytest

from bayesnuis.hypotheses.significance.problem import SignificanceProblem
from bayesnuis.hypotheses.significance.statistics import build_root_statistic
from bayesnuis.models import counting
from bayesnuis.toys.statistics import compute_test_statistic, is_at_least_as_extreme
from bayesnuis.toys.tail_estimation import TailSums


@pytest.mark.parametrize("shrink_near_zero", [True, False])
@pytest.mark.parametrize("observed", [-4.0, 4.0])
def test_tail_includes_ties_and_failed_fits(observed, shrink_near_zero):
    statistics = observed + np.array([-1e-5, -1e-6, 1.0, np.nan])

    actual = is_at_least_as_extreme(statistics, observed, shrink_near_zero=shrink_near_zero)

    assert actual.tolist() == [False, True, True, True]


@pytest.mark.parametrize(
    ("observed", "expected"), [(np.inf, [False, False, True]), (-np.inf, [True, True, True])]
)
def test_infinite_statistics_tie(observed, expected):
    assert is_at_least_as_extreme(np.array([-np.inf, 0, np.inf]), observed).tolist() == expected


def test_tolerance_shrinks_near_zero_only_on_request():
    assert not is_at_least_as_extreme(np.zeros(1), 1e-8)[0]
    assert is_at_least_as_extreme(np.zeros(1), 1e-8, shrink_near_zero=False)[0]


def test_tail_sums_keep_ties_at_zero():
    """For nested hypotheses, half of the toys have t = 0 up to the error of two fits."""
    statistics = np.array([-1e-10, 0.0, 1e-10, -0.5])

    sums = TailSums.from_toys(statistics, np.log(np.full(4, 0.25)), 0.0)

    assert sums.compute_exact_p_value().p == pytest.approx(0.75)


def test_both_statistics_match_poisson_likelihood_ratio():
    model = counting(5, background=3)
    counts = np.array([2.0, 5.0, 9.0, 14.0])
    expected = 2 * (counts * np.log(counts / 7) - counts + 7)
    expected[0] = 2 * (2 * np.log(3 / 7) + 4)  # the estimate is on its bound

    q = compute_test_statistic(model, counts[:, None], 4.0, "both")
    roots = build_root_statistic(SignificanceProblem(model, 4.0, 1))(counts[:, None])

    assert q == pytest.approx(expected)
    assert roots == pytest.approx(np.sign(counts - 7) * np.sqrt(expected))
