"""`FrozenPoisson` against SciPy's Poisson distribution."""

import numpy as np
import pytest
from scipy import stats

from bayesnuis.likelihood.families.frozen_poisson import FrozenPoisson

RATES = np.array([-1.0, 0.0, 1e-12, 0.3, 7.0, 1e4, 1e9])[:, None]


def test_probabilities_match_scipy():
    counts = np.array([-1.0, 0.0, 1.0, 2.5, 9.0, 1e4])

    np.testing.assert_array_equal(
        FrozenPoisson(RATES).logpmf(counts), stats.poisson.logpmf(counts, RATES)
    )
    np.testing.assert_array_equal(
        FrozenPoisson(RATES).pmf(counts), stats.poisson.pmf(counts, RATES)
    )


@pytest.mark.parametrize("probability", [1e-14, 1e-7, 0.3])
def test_quantiles_match_scipy(probability):
    distribution = FrozenPoisson(RATES)

    np.testing.assert_array_equal(
        distribution.ppf(probability), stats.poisson.ppf(probability, RATES)
    )
    np.testing.assert_array_equal(
        distribution.isf(probability), stats.poisson.isf(probability, RATES)
    )
