"""Interpolation from a subset of a grid, against closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bayesnuis.numerics.integrate.subgrid import SubgridInterpolator

NONUNIFORM_GRID = np.sinh(np.linspace(-1, 1.5, 121))


@pytest.mark.parametrize("point_count", [28, 121, 130])
def test_subgrid_has_a_quarter_of_the_points_and_both_ends(point_count):
    node_indices = SubgridInterpolator(np.linspace(0, 1, point_count)).node_indices

    assert (node_indices[0], node_indices[-1]) == (0, point_count - 1)
    assert set(np.diff(node_indices)) <= {3, 4, 5}


def test_subgrid_interpolation_is_exact_up_to_degree_seven():
    interpolator = SubgridInterpolator(NONUNIFORM_GRID)
    expected = NONUNIFORM_GRID ** np.arange(8)[:, None]

    actual, errors = interpolator.interpolate(expected[:, interpolator.node_indices])

    assert_allclose(actual, expected, atol=1e-11)
    # The error estimate is the difference from a polynomial of degree 5.
    assert errors[:6].max() < 1e-11 < errors[6].max()


def test_subgrid_error_estimate_bounds_the_error_of_a_smooth_function():
    interpolator = SubgridInterpolator(NONUNIFORM_GRID)
    expected = np.exp(2 * NONUNIFORM_GRID)

    actual, errors = interpolator.interpolate(expected[interpolator.node_indices])

    assert (np.abs(actual - expected) <= errors + 1e-13).all()
    assert (errors < 1e-4 * expected).all()


def test_subgrid_error_estimate_is_large_only_near_a_discontinuity():
    interpolator = SubgridInterpolator(NONUNIFORM_GRID)

    _, errors = interpolator.interpolate(np.sign(NONUNIFORM_GRID[interpolator.node_indices] - 0.3))

    assert errors.max() > 1e-2
    assert errors[np.abs(NONUNIFORM_GRID - 0.3) > 0.5].max() < 1e-13
