"""The interior points and the cross-entropy step that improve the proposals of any test."""

import numpy as np
import pytest

from bayesnuis.models import gaussian_mean, on_off
from bayesnuis.toys.proposals import add_interior_points, find_cross_entropy_point

TAIL_DATA = np.array([[4.0], [6.0], [1.0], [9.0]])
TAIL_LOG_WEIGHTS = np.array([np.log(3), 0.0, 0.0, -np.inf])  # the effective size is 25/11


def test_interior_copy_moves_point_off_zero_rate():
    model = on_off(6, 0, tau=3)
    proposal_point, true_point = np.array([6.0, 0.0]), np.array([0.0, 1.6])
    expected_copy = [5.25, 0.2]  # a quarter of the way to the mean of both

    actual = add_interior_points(model, proposal_point[None], true_point)

    assert actual == pytest.approx(np.array([proposal_point, expected_copy]))


def test_true_point_on_bound_is_not_copied():
    points = np.array([[6.0, 1.0]])

    actual = add_interior_points(on_off(6, 0, tau=3), points, np.array([3.0, 0.0]))

    assert actual.tolist() == points.tolist()


@pytest.mark.parametrize(
    ("is_above", "expected"), [(None, 19 / 5), (TAIL_DATA[:, 0] > 2, 18 / 4)], ids=["all", "side"]
)
def test_cross_entropy_point_is_weighted_mean(is_above, expected):
    actual = find_cross_entropy_point(
        gaussian_mean(1.0, 1),
        TAIL_DATA,
        TAIL_LOG_WEIGHTS,
        np.ones(1),
        min_effective_count=3,
        is_above=is_above,
    )

    assert actual == pytest.approx([expected])


@pytest.mark.parametrize("log_weights", [TAIL_LOG_WEIGHTS, np.full(4, -np.inf)])
def test_no_cross_entropy_point_for_filled_or_empty_tail(log_weights):
    model = gaussian_mean(1.0, 1)

    actual = find_cross_entropy_point(
        model, TAIL_DATA, log_weights, np.ones(1), min_effective_count=2
    )

    assert actual is None
