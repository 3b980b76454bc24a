"""The `Family` interface, and the distributions that the built-in models use.

A family defines everything about one type of distribution: its log-density, Fisher information,
Asimov values and random draws. In formulas and signatures, ``y`` is the observed values.

The *arguments* of a family are the parameters of its distribution, such as a mean and a standard
deviation. *Asimov values* are the data without statistical fluctuation. A *toy* is a simulated data
set, and a *pull* is a residual in units of its standard deviation.
"""

import math
from typing import Any

import numpy as np

from bayesnuis.errors import NotApplicable
from bayesnuis.graph import expression as ex
from bayesnuis.graph.expression import Expr, apply_elementwise
from bayesnuis.graph.sparse import SparseMatrix
from bayesnuis.numerics.arrays import Bools, Floats
from bayesnuis.numerics.poisson import MIN_STIRLING_COUNT, apply_stirling_series

MAX_POISSON_RATE = 1e18  # NumPy draws counts as int64, which ends near 9e18


def is_row_in_range(values: Floats, low: float, high: float) -> Bools:
    """Return for each row of ``values`` whether all its elements are in [``low``, ``high``].

    Parameters
    ----------
    values : ndarray, shape (row_count, column_count)
        The values to test. NaN is outside every range.
    low, high : float
        The inclusive limits.

    Returns
    -------
    ndarray of bool, shape (row_count,)
    """
    return np.asarray(((values >= low) & (values <= high)).all(axis=1))


def build_log_poisson_peak(count: Expr) -> Expr:
    """Build ln Poisson(n | n) = n ln n − n − ln Γ(n + 1) for n = ``count``.

    For large n, Stirling's series avoids the cancellation between the terms.
    """
    direct = (
        ex.multiply_absorbing_zero(count, ex.log(count))
        - count
        - apply_elementwise("gammaln", count + 1.0)
    )
    stirling = apply_stirling_series(count, ex.log)
    return ex.where(apply_elementwise("less", count, MIN_STIRLING_COUNT), direct, stirling)


class Family:
    """A type of distribution of observed values, given a list of arguments.

    The ``build_*`` methods take the arguments as graphs in the parameters, and the other methods
    as arrays. Each subclass documents its arguments. It must implement `build_log_terms`; the
    other methods are needed only by the calculations that use them.

    Attributes
    ----------
    name : str
        The name of the distribution in messages.
    is_discrete : bool
        Whether the distribution is on the integers.
    positive_arguments : tuple of int
        The indices of the arguments that must be above 0, such as a width.
    """

    name = "distribution"
    is_discrete = False
    positive_arguments: tuple[int, ...] = ()

    def build_log_terms(self, y: Expr, *arguments: Expr) -> Expr:
        """Build the terms of the log-density that fits and integrals need.

        Parameters
        ----------
        y : Expr
            The values.
        *arguments : Expr
            The arguments of the distribution, as graphs in the parameters.

        Returns
        -------
        Expr
            Terms whose sum, plus that of `build_log_constant`, is the log-density.
        """
        raise NotImplementedError

    def build_log_constant(self, y: Expr, *arguments: Expr) -> Expr:
        """Build the remaining terms of the log-density, which no parameter enters.

        Parameters
        ----------
        y : Expr
            The values.
        *arguments : Expr
            The arguments of the distribution, as graphs in the parameters.

        Returns
        -------
        Expr
            Terms that depend only on ``y`` and on constant arguments. By default, 0.
        """
        return ex.zeros(1)

    def build_information(self, *arguments: Expr) -> list[tuple[Expr, Expr]]:
        """Build the expected Fisher information.

        Returns
        -------
        list of (Expr, Expr)
            Pairs of a coordinate a and a weight w, of equal size. The information is
            Σ w ∇a ∇aᵀ, summed over pairs and elements, with gradients in the parameters.

        Raises
        ------
        NotApplicable
            If the information is not known.
        """
        raise NotApplicable(
            f"the Fisher information of a {self.name} observation is not known; "
            "use a flat or a custom prior"
        )

    def build_asimov_values(self, *arguments: Expr) -> Expr:
        """Build the Asimov values, at which ln L equals its expectation up to a constant.

        Raises
        ------
        NotApplicable
            If there are no such values.
        """
        raise NotApplicable(f"this {self.name} observation has no Asimov values; use toys")

    def build_rates(self, *arguments: Expr) -> Expr | None:
        """Build the Poisson rates, or return None if the values are not Poisson counts."""
        return None

    def can_draw(self, *arguments: Floats) -> Bools:
        """Return whether `draw_values` accepts each row of the arguments.

        Parameters
        ----------
        *arguments : ndarray, shape (row_count, argument_size)
            The values of each argument of the distribution.

        Returns
        -------
        ndarray of bool, shape (row_count,)
            It has one element if there are no arguments.
        """
        if not arguments:
            return np.ones(1, bool)
        is_valid = ~np.isnan(np.hstack(arguments)).any(axis=1)
        for index in self.positive_arguments:
            is_valid &= (arguments[index] > 0).all(axis=1)
        return is_valid

    def draw_values(self, rng: np.random.Generator, *arguments: Floats) -> Floats:
        """Draw one set of values for each row of the arguments.

        Parameters
        ----------
        rng : numpy.random.Generator
        *arguments : ndarray, shape (toy_count, argument_size)
            The values of each argument of the distribution.

        Returns
        -------
        ndarray, shape (toy_count, value_count)
            The simulated values, as floats.

        Raises
        ------
        NotApplicable
            If the family cannot be simulated.
        """
        raise NotApplicable(f"a {self.name} observation cannot be simulated")

    def build_scipy_distribution(self, *arguments: Floats) -> Any:
        """Return a frozen SciPy distribution of independent values, for exact sums, or None."""
        return None


class PoissonFamily(Family):
    """The Poisson distribution. Counts need not be integers.

    Arguments: the rate. The graph operation ``poisson`` is ln Poisson(y | rate) −
    ln Poisson(y | y), which stays small for large counts.
    """

    name = "Poisson"
    is_discrete = True

    def build_log_terms(self, y: Expr, *arguments: Expr) -> Expr:
        (rate,) = arguments
        return apply_elementwise("poisson", y, rate)

    def build_log_constant(self, y: Expr, *arguments: Expr) -> Expr:
        return build_log_poisson_peak(y)

    def build_information(self, *arguments: Expr) -> list[tuple[Expr, Expr]]:
        (rate,) = arguments
        return [(rate, 1.0 / rate)]

    def build_asimov_values(self, *arguments: Expr) -> Expr:
        (rate,) = arguments
        return rate

    def build_rates(self, *arguments: Expr) -> Expr:
        (rate,) = arguments
        return rate

    def can_draw(self, *arguments: Floats) -> Bools:
        (rate,) = arguments
        return is_row_in_range(rate, 0.0, MAX_POISSON_RATE)

    def draw_values(self, rng: np.random.Generator, *arguments: Floats) -> Floats:
        (rate,) = arguments
        return rng.poisson(rate).astype(float)

    def build_scipy_distribution(self, *arguments: Floats) -> Any:
        from bayesnuis.likelihood.families.frozen_poisson import FrozenPoisson

        return FrozenPoisson(*arguments)


class NormalFamily(Family):
    """The normal distribution.

    Arguments: the mean and the standard deviation.
    """

    name = "Normal"
    positive_arguments = (1,)

    def build_log_terms(self, y: Expr, *arguments: Expr) -> Expr:
        mean, sigma = arguments
        if sigma.op == "constant":
            scaled_residual = (y - mean) * (math.sqrt(0.5) / sigma)
            return -(scaled_residual * scaled_residual)
        pull = (y - mean) / sigma
        return ex.where(
            apply_elementwise("less", 0.0, sigma), -0.5 * (pull * pull) - ex.log(sigma), -np.inf
        )

    def build_log_constant(self, y: Expr, *arguments: Expr) -> Expr:
        _, sigma = arguments
        if sigma.op != "constant":  # −ln σ is then among the other terms
            sigma = ex.broadcast(1.0, y.size)
        return -ex.log(math.sqrt(2 * math.pi) * sigma)

    def build_information(self, *arguments: Expr) -> list[tuple[Expr, Expr]]:
        mean, sigma = arguments
        return [(mean, 1.0 / (sigma * sigma)), (sigma, 2.0 / (sigma * sigma))]

    def build_asimov_values(self, *arguments: Expr) -> Expr:
        mean, sigma = arguments
        if sigma.op != "constant":  # values at their means would give a fitted σ of 0
            return super().build_asimov_values(*arguments)
        return mean

    def draw_values(self, rng: np.random.Generator, *arguments: Floats) -> Floats:
        mean, sigma = arguments
        return mean + sigma * rng.standard_normal(mean.shape)


class BinomialFamily(Family):
    """The binomial distribution, written as two Poisson counts with a fixed total.

    Arguments: the number of trials, which no parameter enters, and the success probability.

    P(y | n, p) = Poisson(y | n p) × Poisson(n − y | n (1 − p)) / Poisson(n | n).
    """

    name = "Binomial"
    is_discrete = True

    def build_log_terms(self, y: Expr, *arguments: Expr) -> Expr:
        trial_count, probability = arguments
        success_terms = apply_elementwise("poisson", y, trial_count * probability)
        failure_terms = apply_elementwise(
            "poisson", trial_count - y, trial_count * (1.0 - probability)
        )
        return success_terms + failure_terms

    def build_log_constant(self, y: Expr, *arguments: Expr) -> Expr:
        trial_count, _ = arguments
        return (
            build_log_poisson_peak(y)
            + build_log_poisson_peak(trial_count - y)
            - build_log_poisson_peak(trial_count)
        )

    def build_information(self, *arguments: Expr) -> list[tuple[Expr, Expr]]:
        trial_count, probability = arguments
        return [(probability, trial_count / (probability * (1.0 - probability)))]

    def build_asimov_values(self, *arguments: Expr) -> Expr:
        trial_count, probability = arguments
        return trial_count * probability

    def can_draw(self, *arguments: Floats) -> Bools:
        _, probability = arguments
        return is_row_in_range(probability, 0.0, 1.0)

    def draw_values(self, rng: np.random.Generator, *arguments: Floats) -> Floats:
        trial_count, probability = arguments
        # An effective number of trials, as from a Beta prior, need not be an integer. Rescaling
        # the draws keeps their mean at trial_count × probability.
        rounded_count = np.maximum(np.rint(trial_count), 1)
        successes = rng.binomial(rounded_count.astype(np.int64), probability)
        return np.minimum(successes * (trial_count / rounded_count), trial_count)

    def build_scipy_distribution(self, *arguments: Floats) -> Any:
        from scipy import stats

        trial_count, probability = arguments
        if np.any(trial_count % 1):
            return None
        return stats.binom(trial_count, probability)


class MultivariateNormalFamily(Family):
    """The multivariate normal distribution with a constant covariance.

    Arguments: the means of all values.

    Parameters
    ----------
    covariance : ndarray, shape (dimension, dimension)
        The positive definite covariance of one vector.
    vector_count : int, default 1
        The number of independent vectors, which are stored one after the other.
    """

    name = "multivariate Normal"

    def __init__(self, covariance: Floats, vector_count: int = 1) -> None:
        self.covariance = covariance
        self.vector_count = vector_count
        self._cholesky_factor = np.linalg.cholesky(covariance)

        # The factor of the correlation matrix is inverted, so that units do not affect precision.
        sigmas = np.sqrt(np.diagonal(covariance))
        inverse_factor = np.tril(np.linalg.inv(self._cholesky_factor / sigmas[:, None])) / sigmas
        # The whitening matrix maps residuals to independent standard normal pulls. It is block
        # diagonal, with one copy of the inverse factor for each vector.
        rows, columns = np.nonzero(inverse_factor)
        block_offsets = len(sigmas) * np.arange(vector_count)[:, None]
        value_count = len(sigmas) * vector_count
        self._whitening_matrix = SparseMatrix.from_entries(
            (block_offsets + rows).ravel(),
            (block_offsets + columns).ravel(),
            np.tile(inverse_factor[rows, columns], vector_count),
            (value_count, value_count),
        )

    def build_log_terms(self, y: Expr, *arguments: Expr) -> Expr:
        (mean,) = arguments
        pulls = ex.apply_matrix(self._whitening_matrix, y - mean)
        return -0.5 * (pulls * pulls)

    def build_log_constant(self, y: Expr, *arguments: Expr) -> Expr:
        diagonal = np.tile(np.diagonal(self._cholesky_factor), self.vector_count)
        return -ex.log(math.sqrt(2 * math.pi) * diagonal)

    def build_information(self, *arguments: Expr) -> list[tuple[Expr, Expr]]:
        (mean,) = arguments
        return [(ex.apply_matrix(self._whitening_matrix, mean), ex.broadcast(1.0, mean.size))]

    def build_asimov_values(self, *arguments: Expr) -> Expr:
        (mean,) = arguments
        return mean

    def draw_values(self, rng: np.random.Generator, *arguments: Floats) -> Floats:
        (mean,) = arguments
        pulls = rng.standard_normal((len(mean) * self.vector_count, len(self._cholesky_factor)))
        return mean + (pulls @ self._cholesky_factor.T).reshape(mean.shape)


POISSON = PoissonFamily()
NORMAL = NormalFamily()
BINOMIAL = BinomialFamily()
