"""Random effects, written as functions of standardized variables of roughly unit width.

In those variables the integrand stays regular as the scale of an effect tends to 0. The module has
the distributions of the variables, the `RandomEffect` record, and functions that identify the
parameters that act as the scale of an effect.

A *random effect* is an unobserved random variable on which observations depend. For example, the
effect x ~ Normal(m, τ) is written as x = m + τ·z, where z ~ Normal(0, 1) is its *standardized
variable* and τ is its *scale*. The *shapes* of a distribution are the arguments that remain after
standardization, such as the degrees of freedom of Student's t; they are not array shapes.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from bayesnuis.graph import expression as ex
from bayesnuis.graph import structure
from bayesnuis.graph.derivatives import build_gradient
from bayesnuis.graph.expression import Expr, apply_elementwise
from bayesnuis.likelihood.families.additional import StudentTFamily
from bayesnuis.likelihood.families.standard import build_log_poisson_peak
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.numerics.arrays import Floats

MAX_CORRELATED_EFFECTS = 50  # a Cholesky factor in the graph grows with the cube of this
_LOG_NORMAL_CONSTANT = -0.5 * math.log(2 * math.pi)
_SERIES_RADIUS = 0.01  # below it, six terms of (exp(t) − 1 − t)/t² are exact to rounding error
_MIN_STIRLING_SHAPE = 1e3  # from here the omitted term, 1/(1260 α⁵), is below rounding error
_ZERO_RATIO = 1e-10  # a derivative this much smaller than its generic value is a rounding error
_MULTIPLICATIVE_OPS = frozenset({"multiply", "times", "divide", "power", "external"})


class StandardDistribution(Protocol):
    """The distribution of independent standardized variables, given shape arguments."""

    def build_log_density(self, values: Expr, *shapes: Expr) -> Expr:
        """Build the normalized log-density of each of ``values``."""

    def draw_values(self, rng: np.random.Generator, *shapes: Floats) -> Floats:
        """Draw one value for each element of the first of ``shapes``."""


class StandardNormal:
    """The standard normal distribution.

    Shapes: one placeholder, which sets the number of draws.
    """

    def build_log_density(self, values: Expr, *shapes: Expr) -> Expr:
        return _LOG_NORMAL_CONSTANT - 0.5 * (values * values)

    def draw_values(self, rng: np.random.Generator, *shapes: Floats) -> Floats:
        return rng.standard_normal(shapes[0].shape)


STANDARD_NORMAL = StandardNormal()


class StandardTruncatedNormal:
    """The standard normal distribution between two limits.

    Shapes: the lower and upper limits, in standard deviations from the location.
    """

    def build_log_density(self, values: Expr, *shapes: Expr) -> Expr:
        lower_erfc, upper_erfc = (
            apply_elementwise("erfc", limit * math.sqrt(0.5)) for limit in shapes
        )
        log_mass = ex.log(0.5 * (lower_erfc - upper_erfc))
        return STANDARD_NORMAL.build_log_density(values) - log_mass

    def draw_values(self, rng: np.random.Generator, *shapes: Floats) -> Floats:
        from scipy import stats

        return stats.truncnorm.rvs(*shapes, size=shapes[0].shape, random_state=rng)


class StandardLogGamma:
    """The distribution of ln(x / mean) / width, for a gamma variable x of shape α.

    Shapes: 1/α and the width.
    """

    @staticmethod
    def build_shapes(alpha: Expr) -> tuple[Expr, Expr]:
        """Build 1/α and the width √(1/α + 1/α²), which approximates the spread of ln x."""
        inverse_alpha = 1.0 / alpha
        return inverse_alpha, apply_elementwise("sqrt", inverse_alpha * (1.0 + inverse_alpha))

    def build_log_density(self, values: Expr, *shapes: Expr) -> Expr:
        # Written in 1/α, so that neither the value nor its derivatives cancel as α → ∞.
        inverse_alpha, width = shapes
        alpha = 1.0 / inverse_alpha
        log_constant = ex.where(
            apply_elementwise("less", alpha, _MIN_STIRLING_SHAPE),
            build_log_poisson_peak(alpha) + 0.5 * ex.log(alpha),
            _LOG_NORMAL_CONSTANT
            - inverse_alpha / 12
            + inverse_alpha * inverse_alpha * inverse_alpha / 360,
        )
        # With t = width × value, the exponent is α (exp(t) − 1 − t), and α·width² = 1 + 1/α.
        remainder = _build_exponential_remainder(width * values)
        exponent = (1.0 + inverse_alpha) * (values * values) * remainder
        return log_constant + 0.5 * apply_elementwise("log1p", inverse_alpha) - exponent

    def draw_values(self, rng: np.random.Generator, *shapes: Floats) -> Floats:
        inverse_alpha, width = shapes
        return _draw_log_gamma_ratio(rng, 1 / inverse_alpha) / width


class StandardLogitBeta:
    """The distribution of (logit(x) − ln(a/b)) / width, for x ~ Beta(a, b).

    Shapes: a, b and the width.
    """

    @staticmethod
    def build_shapes(a: Expr, b: Expr) -> tuple[Expr, Expr, Expr]:
        """Build a, b and a width that approximates the spread of logit(x)."""
        return a, b, apply_elementwise("sqrt", (1.0 + 1.0 / a) / a + (1.0 + 1.0 / b) / b)

    def build_log_density(self, values: Expr, *shapes: Expr) -> Expr:
        a, b, width = shapes
        logit = ex.log(a / b) + width * values
        total = a + b
        # With the Jacobian, the density is ∝ xᵃ (1 − x)ᵇ. As two Poisson terms, that has no
        # cancellation at large a and b.
        log_kernel = apply_elementwise("poisson", a, total * apply_elementwise("sigmoid", logit))
        log_kernel += apply_elementwise("poisson", b, total * apply_elementwise("sigmoid", -logit))
        log_peaks = (
            build_log_poisson_peak(a) + build_log_poisson_peak(b) - build_log_poisson_peak(total)
        )
        return log_kernel + (log_peaks + ex.log(width * a * b / total))

    def draw_values(self, rng: np.random.Generator, *shapes: Floats) -> Floats:
        a, b, width = shapes
        return (_draw_log_gamma_ratio(rng, a) - _draw_log_gamma_ratio(rng, b)) / width


class StandardArcsinhStudentT:
    """The distribution of arcsinh(t) for a Student variable t. Its tails are exponential.

    Shapes: the degrees of freedom ν.
    """

    @staticmethod
    def build_pull(values: Expr) -> Expr:
        """Build t = sinh(``values``)."""
        return 0.5 * (apply_elementwise("expm1", values) - apply_elementwise("expm1", -values))

    def build_log_density(self, values: Expr, *shapes: Expr) -> Expr:
        pull = self.build_pull(values)
        location = ex.zeros(values.size)
        scale = ex.broadcast(1.0, values.size)
        log_jacobian = 0.5 * apply_elementwise("log1p", pull * pull)
        return StudentTFamily().build_log_terms(pull, location, scale, shapes[0]) + log_jacobian

    def draw_values(self, rng: np.random.Generator, *shapes: Floats) -> Floats:
        return np.arcsinh(rng.standard_t(shapes[0]))


def _build_exponential_remainder(t: Expr) -> Expr:
    """Build (exp(t) − 1 − t)/t², by its Taylor series near t = 0."""
    series = ex.as_expression(1 / math.factorial(7))
    for order in range(6, 1, -1):
        series = series * t + 1 / math.factorial(order)
    direct = (apply_elementwise("expm1", t) - t) / (t * t)
    return ex.where(
        apply_elementwise("less", apply_elementwise("abs", t), _SERIES_RADIUS), series, direct
    )


def _draw_log_gamma_ratio(rng: np.random.Generator, alpha: Floats) -> Floats:
    """Draw ln(x/α) for x ~ Gamma(α), without the underflow of x at small α."""
    # x = Gamma(α + 1) × U^(1/α) for a uniform U, and −ln U is standard exponential.
    return np.log(rng.gamma(alpha + 1) / alpha) - rng.standard_exponential(alpha.shape) / alpha


@dataclass(frozen=True, eq=False)
class RandomEffect:
    """Parameters of a model that are functions of standardized random variables.

    Attributes
    ----------
    names : tuple of str
        The parameters. The standardized variables are named ``get_standard_names(names)``.
    value : Expr
        The parameters, as a graph in the standardized variables and in other parameters.
    distribution : StandardDistribution
        The distribution of the standardized variables.
    shapes : tuple of Expr
        The arguments of ``distribution``, each with one element for each variable.
    """

    names: tuple[str, ...]
    value: Expr
    distribution: StandardDistribution
    shapes: tuple[Expr, ...]

    @property
    def limits(self) -> tuple[Expr, ...]:
        """The lower and upper limits of the standardized variables."""
        if isinstance(self.distribution, StandardTruncatedNormal):
            return self.shapes
        return tuple(ex.broadcast(limit, len(self.names)) for limit in (-math.inf, math.inf))


def get_standard_names(names: Sequence[str]) -> list[str]:
    """Return the names of the standardized variables of ``names``, which no model can use."""
    return [f"\0{name}" for name in names]


def find_multiplying_parameters(graphs: Sequence[Expr], names: Sequence[str]) -> set[str]:
    """Find the other parameters in any product with a function of the parameters ``names``.

    Parameters
    ----------
    graphs : sequence of Expr
        The graphs to search. Ratios, powers and external operations count as products.
    names : sequence of str
        The parameters whose factors are sought.

    Returns
    -------
    set of str
        The parameters in those factors, without ``names``.
    """
    effect_names = frozenset(names)
    factor_names: set[str] = set()
    names_by_node: dict[Expr, frozenset[str]] = {}
    for node in ex.sort_topologically(graphs):
        operands = [names_by_node[arg] for arg in node.args]
        leaf_names = frozenset(node.detail if node.op == "parameters" else ())
        names_by_node[node] = leaf_names.union(*operands)
        if node.op in _MULTIPLICATIVE_OPS:
            for index, operand_names in enumerate(operands):
                if not effect_names.isdisjoint(operand_names):
                    factor_names.update(*operands[:index], *operands[index + 1 :])
    return factor_names - effect_names


def find_scale_parameters(
    likelihood: Likelihood, graph: Expr, names: Sequence[str], point: Floats
) -> list[str]:
    """Find the parameters that act on ``graph`` as a scale of the zero-mean parameters ``names``.

    A scale has no effect where ``names`` are 0, as in τ·z, or none at first order around a scale
    of 0, as in exp(τ·z − τ²/2). A factor such as b in b·(1 + 0.1·z) is not a scale.

    Parameters
    ----------
    likelihood : Likelihood
    graph : Expr
        A graph in the parameters and the data of ``likelihood``.
    names : sequence of str
        The parameters z, whose mean is 0.
    point : ndarray, shape (parameter_count,)
        Any point inside the bounds at which no parameter is 0.

    Returns
    -------
    list of str
        The scale parameters, sorted.
    """
    candidates = sorted(find_multiplying_parameters([graph], names))
    if not candidates:
        return []
    dependent_part = structure.restrict_to_elements(
        graph, np.flatnonzero(structure.compute_dependence_masks(graph, names))
    )
    # Random weights keep the derivatives of different elements from canceling.
    weights = np.random.default_rng(0).uniform(1, 2, dependent_part.size)
    gradient_graph = build_gradient(dependent_part * weights, candidates)

    # The axes are (is the candidate 0, are the effects 0, candidate, parameter).
    rows = np.arange(len(candidates))
    points = np.tile(point, (2, 2, len(candidates), 1))
    points[1, :, rows, [likelihood.names.index(name) for name in candidates]] = 0.0
    points[:, 1, :, [likelihood.names.index(name) for name in names]] = 0.0
    gradients = likelihood.evaluate_graph(
        gradient_graph, points.reshape(-1, len(point)), likelihood.observed
    )
    # Keep the derivative with respect to each row's own candidate. A candidate is a scale if
    # setting the effects to 0 makes that derivative vanish, at either of its two values.
    magnitudes = np.abs(gradients.reshape(2, 2, len(rows), len(rows))[..., rows, rows])
    with_effects, without_effects = magnitudes[:, 0], magnitudes[:, 1]
    is_vanishing = (without_effects < _ZERO_RATIO * with_effects) & np.isfinite(with_effects)
    return [candidates[index] for index in np.flatnonzero(is_vanishing.any(axis=0))]


def compute_log_scale_variance(
    likelihood: Likelihood,
    graph: Expr,
    names: Sequence[str],
    point: Floats,
    widths: Mapping[str, float],
) -> float:
    """Compute the prior variance of the logarithm of the effect of ``names`` on ``graph``.

    The effect is the norm of the change in ``graph`` when ``names`` are set to 0. Each scale
    parameter is shifted by one standard deviation, and the changes are added in quadrature.

    Parameters
    ----------
    likelihood, graph, names, point
        As in `find_scale_parameters`.
    widths : mapping of str to float
        The prior standard deviation of each scale parameter.

    Returns
    -------
    float
        Σ (ln effect with one scale shifted − ln effect at ``point``)², over the scales.
    """
    # The axes are (are the effects 0, no shift or the shifted scale, parameter).
    points = np.tile(point, (2, len(widths) + 1, 1))
    for row, (name, width) in enumerate(widths.items(), start=1):
        points[:, row, likelihood.names.index(name)] += width
    points[1, :, [likelihood.names.index(name) for name in names]] = 0.0
    values = likelihood.evaluate_graph(graph, points.reshape(-1, len(point)), likelihood.observed)
    with_effects, without_effects = np.split(values, 2)
    with np.errstate(all="ignore"):
        log_sizes = np.log(np.linalg.norm(with_effects - without_effects, axis=1))
        return float(np.sum((log_sizes[1:] - log_sizes[0]) ** 2))
