"""The composite Gauss–Legendre rule, against closed forms and direct sums."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bayesnuis.numerics.integrate.panels import (
    NODES,
    ORDER,
    GaussPanels,
    compute_lagrange_basis,
    integrate_lagrange_basis,
)

PANELS = GaussPanels(np.array([-1.0, 0.0, 0.5, 2.0]))
OFFSETS = np.linspace(-1, 1, 21)
POLYNOMIAL = np.polynomial.Polynomial(np.random.default_rng(0).normal(size=ORDER))


@pytest.mark.parametrize("power", [0, 1, 2 * ORDER - 1])
def test_panel_weights_integrate_polynomials_exactly(power):
    expected = (2 ** (power + 1) - (-1) ** (power + 1)) / (power + 1)

    assert PANELS.weights @ PANELS.nodes**power == pytest.approx(expected, rel=1e-13)


def test_lagrange_basis_reproduces_a_polynomial():
    actual = compute_lagrange_basis(OFFSETS) @ POLYNOMIAL(NODES)

    assert_allclose(actual, POLYNOMIAL(OFFSETS), atol=1e-13)


def test_lagrange_integrals_give_the_antiderivative_of_a_polynomial():
    actual = integrate_lagrange_basis(OFFSETS) @ POLYNOMIAL(NODES)

    assert_allclose(actual, POLYNOMIAL.integ(lbnd=-1)(OFFSETS), atol=1e-13)


def test_point_location_assigns_edges_to_the_upper_panel_and_clips_to_the_range():
    panel_indices, offsets = PANELS.locate_points(np.array([-7.0, -0.25, 0.0, 1.25, 2.0, 9.0]))

    assert panel_indices.tolist() == [0, 0, 1, 2, 2, 2]
    assert offsets.tolist() == [-1, 0.5, -1, 0, 1, 1]


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("event_count", [0, 1, 20_000])
def test_event_weights_reproduce_the_sum_of_a_piecewise_polynomial(event_count, is_sorted):
    def evaluate(x):
        return np.where(x < 0.5, POLYNOMIAL(x), 3 * x**7)

    events = np.random.default_rng(1).uniform(-1, 2, event_count)
    events = np.sort(events) if is_sorted else events

    actual = PANELS.compute_event_weights(events) @ evaluate(PANELS.nodes)

    assert actual == pytest.approx(evaluate(events).sum(), rel=1e-11)


def test_bisection_splits_only_the_selected_panels():
    actual = PANELS.bisect_panels(np.array([True, False, True]))

    assert len(actual) == 5
    assert actual.edges.tolist() == [-1, -0.5, 0, 0.5, 1.25, 2]
