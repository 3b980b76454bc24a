"""The part of ``scipy.stats.poisson`` that exact sums use, built on `scipy.special` alone.

Importing ``scipy.stats`` takes about as long as a whole command on a small model.
"""

import numpy as np
from scipy import special

from bayesnuis.numerics.arrays import Floats


class FrozenPoisson:
    """Poisson distributions with these ``rates``. The methods are named and broadcast as SciPy's.

    A negative rate gives NaN.
    """

    def __init__(self, rates: Floats) -> None:
        self._rates = np.where(rates >= 0, rates, np.nan)

    def logpmf(self, counts: Floats) -> Floats:
        """Return the log probabilities, which are −∞ except at non-negative integers."""
        is_possible = (counts >= 0) & (counts == np.floor(counts))
        k = np.where(is_possible, counts, 0.0)
        log_probabilities = special.xlogy(k, self._rates) - special.gammaln(k + 1) - self._rates
        return np.where(is_possible | np.isnan(self._rates), log_probabilities, -np.inf)

    def pmf(self, counts: Floats) -> Floats:
        """Return the probabilities."""
        return np.exp(self.logpmf(counts))

    def ppf(self, probability: float) -> Floats:
        """Return the smallest counts whose CDF reaches ``probability``, which is in (0, 1)."""
        # The continuous inverse can exceed an integer by a rounding error.
        counts = np.ceil(special.pdtrik(probability, self._rates))
        previous_counts = np.maximum(counts - 1, 0)
        is_reached = special.pdtr(previous_counts, self._rates) >= probability
        return np.where(is_reached, previous_counts, counts)

    def isf(self, probability: float) -> Floats:
        """Return the smallest counts that are exceeded with at most ``probability``."""
        return self.ppf(1.0 - probability)
