"""Poisson and binomial significances, compared with direct sums and asymptotic formulas."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from bayesnuis.numerics.special import compute_binomial_z, compute_poisson_z


def compute_z_from_pmf(log_pmf, n):
    """Return the significance of ``n`` from the smaller tail of ``log_pmf``, indexed by count."""
    log_upper_tail, log_lower_tail = special.logsumexp(log_pmf[n:]), special.logsumexp(log_pmf[:n])
    return (
        -special.ndtri_exp(log_upper_tail)
        if log_upper_tail < log_lower_tail
        else special.ndtri_exp(log_lower_tail)
    )


@given(st.integers(1, 3000), st.floats(-8, 3.5))
def test_poisson_z_matches_direct_sum(n, log10_mean):
    expected = compute_z_from_pmf(stats.poisson.logpmf(np.arange(9000), 10**log10_mean), n)
    assert compute_poisson_z(n, 10**log10_mean) == pytest.approx(expected, abs=1e-7)


@given(st.integers(1, 3000), st.integers(0, 3000), st.floats(-4, 4))
def test_binomial_z_matches_direct_sum(k, failure_count, log10_odds):
    odds = 10**log10_odds
    log_pmf = stats.binom.logpmf(
        np.arange(k + failure_count + 1), k + failure_count, odds / (1 + odds)
    )
    assert compute_binomial_z(k, failure_count, odds) == pytest.approx(
        compute_z_from_pmf(log_pmf, k), abs=1e-7
    )


@pytest.mark.parametrize("z", [-40, -5, 3.9, 4.1, 5, 8, 40])
def test_poisson_z_at_billion_counts_matches_wilson_hilferty(z):
    """Their cube root is accurate to about z³/n here. SciPy's gammainc gives 5.24 for 5."""
    n = 1e9 + z * 1e9**0.5
    expected = 3 * n**0.5 * (1 - 1 / (9 * n) - (1e9 / n) ** (1 / 3))
    assert compute_poisson_z(n, 1e9) == pytest.approx(expected, abs=1e-5)


def test_z_is_infinite_for_zero_count_or_zero_mean():
    assert compute_poisson_z([0, 0, 2], [3, 0, 0]).tolist() == [-np.inf, -np.inf, np.inf]
    assert compute_binomial_z([0, 2], 3, [1, 0]).tolist() == [-np.inf, np.inf]
