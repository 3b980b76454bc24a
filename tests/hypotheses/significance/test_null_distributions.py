"""How often each test of significance rejects a true null, summed exactly over the data."""

import numpy as np
import pytest
from scipy import interpolate, optimize, special, stats

import bayesnuis as bn
from bayesnuis.models import Gaussian, Sideband, counting, on_off

# Models have signal=1e20 to skip the cost of the expected significance at mu = 1.
ALPHAS = (0.2, 0.05, 0.01, 0.00135)


def compute_size_ratios(p_values, probabilities):
    """Return the false discovery probability at each α of ``ALPHAS``, divided by α."""
    return np.array([probabilities[p_values <= alpha].sum() / alpha for alpha in ALPHAS])


def compute_p_value(model, test):
    return bn.significance(model, test=test).p


@pytest.mark.parametrize("test", ["poisson", "toys", "feldman-cousins"])
def test_known_backgrounds_are_conservative(test):
    n = np.arange(20)
    p = np.array([compute_p_value(counting(k, signal=1e20, background=2.3), test) for k in n])
    assert (compute_size_ratios(p, stats.poisson.pmf(n, 2.3)) <= 1).all()


@pytest.mark.parametrize("test", ["binomial", "supremum", "toys", "likelihood"])
def test_only_the_likelihood_test_exceeds_its_size_at_low_counts(test):
    n, m = np.indices((13, 9))
    base = counting(1, signal=1e20, background=Sideband(1, 0.7))
    p = np.ones(n.shape)
    for i, j in np.argwhere(n > m / 0.7):
        p[i, j] = bn.significance(base.with_data([i, j]), test=test).p
    ratios = [
        compute_size_ratios(p, stats.poisson.pmf(n, b) * stats.poisson.pmf(m, 0.7 * b))
        for b in (0.5, 1.5, 3)
    ]
    assert (np.max(ratios) <= 1) == (test != "likelihood")


@pytest.mark.parametrize("test", ["likelihood", "rstar"])
def test_asymptotic_tests_are_uniform_at_high_counts(test):
    n = np.arange(1000, 1130)
    p = np.array([compute_p_value(counting(k, signal=1e20, background=1000), test) for k in n])
    probabilities = np.append(stats.poisson.pmf(n[:-1], 1000), stats.poisson.sf(n[-2], 1000))
    # One step in n changes a tail by up to 10% here.
    assert compute_size_ratios(p, probabilities) == pytest.approx(1, abs=0.07)


def compute_true_z_at_five_sigma(compute_z):
    """Return the true Z of a 5σ threshold, for b = 100 measured by a sideband with tau = 1."""

    def find_min_count(m):
        return optimize.brentq(
            lambda n: compute_z(n, m) - 5, m + 4 * m**0.5, m + 12 * m**0.5, xtol=1e-3
        )

    nodes, m = np.linspace(30, 160, 6), np.arange(30, 161)
    min_counts = np.ceil(interpolate.CubicSpline(nodes, list(map(find_min_count, nodes)))(m))
    return -special.ndtri(stats.poisson.pmf(m, 100) @ stats.poisson.sf(min_counts - 1, 100))


@pytest.mark.parametrize(
    ("sigma", "documented_z"),
    [(np.sqrt, 4.7), (lambda m: 0.1 * m, 4.4)],
    ids=["root", "ten percent"],
)
def test_hybrid_test_under_covers_at_five_sigma_with_a_gaussian_background(sigma, documented_z):
    def compute_hybrid_z(n, m):
        model = counting(n, signal=1e20, background=Gaussian(m, sigma(m)))
        return bn.significance(model, test="hybrid").z

    def compute_brute_force_z(n, m):
        b = np.linspace(0, 400, 2001)
        return -special.ndtri(
            np.average(special.gammainc(n, b), weights=stats.norm.pdf(b, m, sigma(m)))
        )

    actual = compute_true_z_at_five_sigma(compute_hybrid_z)
    assert actual == pytest.approx(compute_true_z_at_five_sigma(compute_brute_force_z), abs=1e-3)
    assert actual == pytest.approx(documented_z, abs=0.05)  # the figures in the manual


def test_binomial_test_covers_at_five_sigma():
    true_z = compute_true_z_at_five_sigma(lambda n, m: bn.significance(on_off(n, m, tau=1)).z)
    assert true_z >= 5
