"""The compiled whitening and sampling prior, against their formulas in NumPy and SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from bayesnuis.bayes.mcmc.target import SamplingPrior
from bayesnuis.bayes.mcmc.whitening import Whitening

CENTER = np.array([0.1, 0.0, -0.1])
FACTOR = np.array([[0.9, 0, 0], [0.1, 0.2, 0.05], [-0.2, 0.02, 0.3]])
INDICES, OFFSETS = np.array([0, 2]), np.array([-0.5, 0.2])
Z = 5 * np.random.default_rng(0).normal(size=(20, 3))


@pytest.mark.parametrize(
    ("factor", "matrix"),
    [(FACTOR, FACTOR), (FACTOR.T, FACTOR.T), (FACTOR.diagonal(), np.diag(FACTOR.diagonal()))],
    ids=["dense", "column-major", "diagonal"],
)
def test_unwhiten_points_applies_affine_map_to_strided_batch(factor, matrix):
    z = Z.reshape(4, 5, 3)[:, 1:]

    assert_allclose(Whitening(CENTER, factor).unwhiten_points(z), CENTER + z @ matrix.T)


def test_unwhiten_points_accepts_empty_batch():
    assert Whitening(CENTER, FACTOR).unwhiten_points(np.empty((0, 3))).shape == (0, 3)


def test_softplus_transform_matches_formula_and_is_inverted_by_whiten_points():
    whitening = Whitening(CENTER, FACTOR, INDICES, OFFSETS)
    expected = CENTER + Z @ FACTOR.T
    expected[:, INDICES] = OFFSETS + np.log(special.softplus(expected[:, INDICES]))

    assert_allclose(whitening.unwhiten_points(Z), expected, rtol=1e-12)
    assert_allclose(whitening.whiten_points(expected), Z, rtol=1e-10)


def test_compute_log_densities_includes_jacobian():
    v = (CENTER + Z @ FACTOR.T)[:, INDICES]
    jacobians = np.linalg.det(FACTOR) * (special.expit(v) / special.softplus(v)).prod(axis=1)
    whitening = Whitening(CENTER, FACTOR, INDICES, OFFSETS)

    actual = whitening.compute_log_densities(Z, lambda points: np.zeros(len(points)))

    assert_allclose(actual, np.log(jacobians), rtol=1e-12)


def test_sampling_prior_is_piecewise_linear_and_constant_beyond_knots():
    knots, log_densities = np.array([-1.0, 0.0, 2.0]), np.array([0.0, -1.0, 3.0])
    t = np.array([-np.inf, -2.0, -0.5, 0.0, 1.0, 3.0, np.inf])
    prior = SamplingPrior(knots, log_densities)

    assert_allclose(prior(t), np.interp(t, knots, log_densities))
    assert_allclose(prior.evaluate_with_derivatives(t)[:, 1], [0, 0, -1, 2, 2, 0, 0])
