"""The families that only models written in PyMC use. See `standard.Family` for the methods."""

import math
from typing import Any

import numpy as np

from bayesnuis.graph import expression as ex
from bayesnuis.graph.expression import Expr, Operand, apply_elementwise
from bayesnuis.likelihood.families.standard import NORMAL, POISSON, Family, build_log_poisson_peak
from bayesnuis.numerics.arrays import Bools, Floats


def _build_log_gamma(value: Operand) -> Expr:
    """Build ln Γ(``value``)."""
    return apply_elementwise("gammaln", value)


def _build_trigamma(value: Operand) -> Expr:
    """Build the second derivative of ln Γ at ``value``."""
    return apply_elementwise("polygamma", 1.0, value)


def _require_positive(log_terms: Expr, *arguments: Expr) -> Expr:
    """Return ``log_terms`` where all ``arguments`` are positive, and −∞ elsewhere."""
    for argument in arguments:
        log_terms = ex.where(apply_elementwise("less", 0.0, argument), log_terms, -np.inf)
    return log_terms


class LogNormalFamily(Family):
    """The log-normal distribution.

    Arguments: the mean and the standard deviation of ln y.
    """

    name = "log-normal"
    positive_arguments = (1,)

    def build_log_terms(self, y: Expr, *arguments: Expr) -> Expr:
        return NORMAL.build_log_terms(ex.log(y), *arguments)

    def build_log_constant(self, y: Expr, *arguments: Expr) -> Expr:
        return NORMAL.build_log_constant(y, *arguments) - ex.log(y)

    def build_information(self, *arguments: Expr) -> list[tuple[Expr, Expr]]:
        return NORMAL.build_information(*arguments)

    def build_asimov_values(self, *arguments: Expr) -> Expr:
        return ex.exp(NORMAL.build_asimov_values(*arguments))

    def draw_values(self, rng: np.random.Generator, *arguments: Floats) -> Floats:
        return np.exp(NORMAL.draw_values(rng, *arguments))


class GammaFamily(Family):
    """The gamma distribution, which for a shape of 1 is the exponential distribution.

    Arguments: the shape and the scale.
    """

    name = "gamma"
    positive_arguments = (0, 1)

    def build_log_terms(self, y: Expr, *arguments: Expr) -> Expr:
        shape, scale = arguments
        scaled_y = y / scale
        log_kernel = ex.multiply_absorbing_zero(shape - 1.0, ex.log(scaled_y)) - scaled_y
        return _require_positive(log_kernel - ex.log(scale) - _build_log_gamma(shape), shape, scale)

    def build_information(self, *arguments: Expr) -> list[tuple[Expr, Expr]]:
        shape, scale = arguments
        # The mean and the shape are orthogonal parameters, so there is no cross term.
        return [(ex.log(shape * scale), shape), (shape, _build_trigamma(shape) - 1.0 / shape)]

    def build_asimov_values(self, *arguments: Expr) -> Expr:
        shape, scale = arguments
        if shape.op != "constant":
            return super().build_asimov_values(*arguments)
        return shape * scale

    def draw_values(self, rng: np.random.Generator, *arguments: Floats) -> Floats:
        shape, scale = arguments
        return rng.gamma(shape, scale)


class BetaFamily(Family):
    """The beta distribution, with a density proportional to y^(α − 1) (1 − y)^(β − 1).

    Arguments: α and β.
    """

    name = "beta"
    positive_arguments = (0, 1)

    def build_log_terms(self, y: Expr, *arguments: Expr) -> Expr:
        alpha, beta = arguments
        log_kernel = ex.multiply_absorbing_zero(
            alpha - 1.0, ex.log(y)
        ) + ex.multiply_absorbing_zero(beta - 1.0, apply_elementwise("log1p", -y))
        log_density = (
            log_kernel
            + _build_log_gamma(alpha + beta)
            - _build_log_gamma(alpha)
            - _build_log_gamma(beta)
        )
        return _require_positive(log_density, alpha, beta)

    def build_information(self, *arguments: Expr) -> list[tuple[Expr, Expr]]:
        alpha, beta = arguments
        return [
            (alpha, _build_trigamma(alpha)),
            (beta, _build_trigamma(beta)),
            (alpha + beta, -_build_trigamma(alpha + beta)),
        ]

    def draw_values(self, rng: np.random.Generator, *arguments: Floats) -> Floats:
        alpha, beta = arguments
        return rng.beta(alpha, beta)


class StudentTFamily(Family):
    """Student's t distribution.

    Arguments: the location, the scale and the degrees of freedom ν. The information is that of
    Lange, Little and Taylor, JASA 84 (1989) 881.
    """

    name = "Student t"
    positive_arguments = (1, 2)

    def build_log_terms(self, y: Expr, *arguments: Expr) -> Expr:
        location, scale, nu = arguments
        pull = (y - location) / scale
        exponent = 0.5 * (nu + 1.0)
        log_normalization = (
            _build_log_gamma(exponent)
            - _build_log_gamma(0.5 * nu)
            - 0.5 * ex.log(math.pi * nu)
            - ex.log(scale)
        )
        log_density = log_normalization - exponent * apply_elementwise("log1p", pull * pull / nu)
        return _require_positive(log_density, scale, nu)

    def build_information(self, *arguments: Expr) -> list[tuple[Expr, Expr]]:
        location, scale, nu = arguments
        log_scale = ex.log(scale)
        cross_information = -2.0 / ((nu + 1.0) * (nu + 3.0))
        nu_information = 0.25 * (_build_trigamma(0.5 * nu) - _build_trigamma(0.5 * (nu + 1.0)))
        nu_information += cross_information * (nu + 5.0) / (4.0 * nu)
        # The last pair gives the cross term of (ln scale, ν). It also adds `cross_information` to
        # both diagonal elements, so their weights subtract it.
        return [
            (location, (nu + 1.0) / ((nu + 3.0) * scale * scale)),
            (log_scale, 2.0 * nu / (nu + 3.0) - cross_information),
            (nu, nu_information - cross_information),
            (log_scale + nu, cross_information),
        ]

    def draw_values(self, rng: np.random.Generator, *arguments: Floats) -> Floats:
        location, scale, nu = arguments
        return location + scale * rng.standard_t(nu)


class NegativeBinomialFamily(Family):
    """The negative binomial distribution, with variance m + m²/n.

    Arguments: the mean m and the shape n, which no parameter enters.
    """

    name = "negative binomial"
    positive_arguments = (1,)
    is_discrete = True

    def build_log_terms(self, y: Expr, *arguments: Expr) -> Expr:
        mean, shape = arguments
        # Up to a constant, P(y) = Poisson(y | s·m) × Poisson(n | s·n), with s = (y + n)/(m + n).
        scale = (y + shape) / (mean + shape)
        return apply_elementwise("poisson", y, scale * mean) + apply_elementwise(
            "poisson", shape, scale * shape
        )

    def build_log_constant(self, y: Expr, *arguments: Expr) -> Expr:
        _, shape = arguments
        return (
            build_log_poisson_peak(y)
            + build_log_poisson_peak(shape)
            - build_log_poisson_peak(y + shape)
            - apply_elementwise("log1p", y / shape)
        )

    def build_information(self, *arguments: Expr) -> list[tuple[Expr, Expr]]:
        mean, shape = arguments
        return [(mean, shape / (mean * (mean + shape)))]

    def build_asimov_values(self, *arguments: Expr) -> Expr:
        mean, _ = arguments
        return mean

    def can_draw(self, *arguments: Floats) -> Bools:
        mean, _ = arguments
        return super().can_draw(*arguments) & (mean >= 0).all(axis=1)

    def draw_values(self, rng: np.random.Generator, *arguments: Floats) -> Floats:
        mean, shape = arguments
        # A Poisson count whose rate has a gamma distribution.
        return rng.poisson(rng.gamma(shape, mean / shape)).astype(float)

    def build_scipy_distribution(self, *arguments: Floats) -> Any:
        from scipy import stats

        mean, shape = arguments
        return stats.nbinom(shape, shape / (mean + shape))


class MultinomialFamily(Family):
    """The multinomial distribution, written as Poisson counts with fixed totals.

    Arguments: the expected counts.

    Parameters
    ----------
    categories : int
        The number of categories. Each run of that many values has a fixed total.
    """

    name = "multinomial"
    is_discrete = True

    def __init__(self, categories: int) -> None:
        self.categories = categories

    def build_log_terms(self, y: Expr, *arguments: Expr) -> Expr:
        return POISSON.build_log_terms(y, *arguments)

    def build_log_constant(self, y: Expr, *arguments: Expr) -> Expr:
        # P(counts | total) = Π Poisson(count | expected count) / Poisson(total | total).
        totals = ex.scatter_add(y, np.arange(y.size) // self.categories, y.size // self.categories)
        return ex.concat([build_log_poisson_peak(y), -build_log_poisson_peak(totals)])

    def build_information(self, *arguments: Expr) -> list[tuple[Expr, Expr]]:
        return POISSON.build_information(*arguments)

    def build_asimov_values(self, *arguments: Expr) -> Expr:
        (expected_counts,) = arguments
        return expected_counts

    def draw_values(self, rng: np.random.Generator, *arguments: Floats) -> Floats:
        (expected_counts,) = arguments
        grouped_counts = expected_counts.reshape(-1, self.categories)
        totals = grouped_counts.sum(axis=1)
        probabilities = grouped_counts / np.where(totals > 0, totals, 1.0)[:, None]
        counts = rng.multinomial(np.rint(totals).astype(np.int64), probabilities)
        return counts.reshape(expected_counts.shape).astype(float)


class PotentialFamily(Family):
    """A PyMC ``Potential`` that is part of the likelihood.

    Arguments: the terms of the log-likelihood, whose data are constants in the graph.
    """

    name = "Potential"

    def build_log_terms(self, y: Expr, *arguments: Expr) -> Expr:
        return arguments[0]


class OpaqueFamily(Family):
    """A likelihood whose sampling distribution is unknown, so that it cannot be simulated.

    Parameters
    ----------
    name : str
        The name of the distribution in messages.
    family : Family, optional
        Supplies the log-density and defines the arguments. By default the log-density is 0, as
        a placeholder.
    """

    def __init__(self, name: str, family: Family | None = None) -> None:
        self.name = name
        self.family = family

    def build_log_terms(self, y: Expr, *arguments: Expr) -> Expr:
        if self.family is None:
            return ex.zeros(y.size)
        return ex.concat(
            [
                self.family.build_log_terms(y, *arguments),
                self.family.build_log_constant(y, *arguments),
            ]
        )
