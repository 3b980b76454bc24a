"""The terms of the Poisson log-probability, against SciPy and series expansions."""

import numpy as np
import pytest
from scipy import stats

from bayesnuis.numerics.poisson import (
    MIN_STIRLING_COUNT,
    apply_stirling_series,
    compute_poisson_log_ratio,
)


def test_log_ratio_matches_scipy():
    counts, rates = np.meshgrid([0.0, 1.0, 7.0, 40.0], [0.0, 1e-9, 0.8, 7.0, 45.0, 1e4])
    expected = stats.poisson.logpmf(counts, rates) - stats.poisson.logpmf(counts, counts)

    with np.errstate(all="ignore"):
        actual = compute_poisson_log_ratio(counts, rates)

    np.testing.assert_allclose(actual, expected, rtol=1e-12)


def test_log_ratio_is_accurate_at_large_counts():
    count, excess = 1e11, 1e-5
    expected = -count * (excess**2 / 2 - excess**3 / 3 + excess**4 / 4)

    actual = compute_poisson_log_ratio(np.array(count), np.array(count + 1e6))

    assert actual == pytest.approx(expected, rel=1e-10)


def test_stirling_series_matches_scipy_at_its_threshold():
    expected = stats.poisson.logpmf(MIN_STIRLING_COUNT, MIN_STIRLING_COUNT)

    # SciPy subtracts terms of about 7,000, so its rounding error is about 1e-12.
    assert apply_stirling_series(MIN_STIRLING_COUNT, np.log) == pytest.approx(expected, abs=3e-12)
