"""The distributions of a PyMC model that can be integrated out as random effects.

`read_random_effect` writes a variable as a function of standardized variables, over which the
integral is computed. The other public functions classify a distribution by its location and scale.

A *random effect* is a variable that is drawn anew in each experiment, such as the offset of each
run. A *standardized* variable z has a location near 0 and a width near 1 whatever the parameters
are. For example, x ~ Normal(m, s) is written as x = m + s z, with z ~ Normal(0, 1).
"""

import math
from typing import Any

import numpy as np
from pymc.distributions.continuous import HalfCauchyRV, TruncatedNormalRV
from pymc.distributions.multivariate import ZeroSumNormalRV
from pymc.distributions.timeseries import AutoRegressiveRV, RandomWalkRV
from pytensor.tensor.random.basic import (
    BetaRV,
    CauchyRV,
    ExponentialRV,
    GammaRV,
    HalfNormalRV,
    LaplaceRV,
    LogisticRV,
    LogNormalRV,
    MvNormalRV,
    NormalRV,
    StudentTRV,
    UniformRV,
)

from bayesnuis.graph import expression as ex
from bayesnuis.graph import structure
from bayesnuis.graph.derivatives import build_gradient, build_tangents
from bayesnuis.graph.expression import Expr, apply_elementwise
from bayesnuis.graph.shaped import (
    ShapedExpr,
    cholesky,
    matmul,
    solve_lower_triangular,
    solve_transposed_triangular,
)
from bayesnuis.likelihood.latent.random_effects import (
    MAX_CORRELATED_EFFECTS,
    STANDARD_NORMAL,
    RandomEffect,
    StandardArcsinhStudentT,
    StandardLogGamma,
    StandardLogitBeta,
    StandardTruncatedNormal,
    get_standard_names,
)
from bayesnuis.pymc_adapter.tensor_operations import get_op_class
from bayesnuis.pymc_adapter.variables import FreeVariable, ModelVariables

# For each location-scale distribution, the indices of its location and scale arguments.
_LOCATION_SCALE_INDICES: dict[type, tuple[int, int]] = {
    NormalRV: (0, 1),
    TruncatedNormalRV: (0, 1),
    LogNormalRV: (0, 1),
    MvNormalRV: (0, 1),
    CauchyRV: (0, 1),
    LaplaceRV: (0, 1),
    LogisticRV: (0, 1),
    StudentTRV: (1, 2),
}
_SYMMETRIC_DISTRIBUTIONS = frozenset(_LOCATION_SCALE_INDICES) - {TruncatedNormalRV, LogNormalRV}
# The last argument of each of these is its scale.
_ONE_SIDED_DISTRIBUTIONS = (HalfNormalRV, HalfCauchyRV, ExponentialRV)
_GAUSSIAN_PROCESSES = (ZeroSumNormalRV, RandomWalkRV, AutoRegressiveRV)
# The distributions that `_standardize_univariate_effect` supports.
_UNIVARIATE_EFFECTS = frozenset(
    {
        BetaRV,
        CauchyRV,
        ExponentialRV,
        GammaRV,
        HalfNormalRV,
        LogNormalRV,
        NormalRV,
        StudentTRV,
        TruncatedNormalRV,
    }
)

_MIN_SCALE = 1e-60  # its inverse fourth power is still finite
# Larger shapes differ from their limits by less than the rounding error of their densities.
_MAX_BETA_SHAPE = 1e9
_MAX_DEGREES_OF_FREEDOM = 1e7
_PROBE_COUNT = 3  # random points at which a process is tested for being Gaussian
_PROBE_VALUE = 0.7  # valid as a location, a scale and an autoregressive coefficient
_GAUSSIAN_TOLERANCE = 1e-5  # in the log-density; PyMC stores some constants in single precision


def has_constant_scale(variables: ModelVariables, variable: Any) -> bool:
    """Return whether ``variable`` is a location-scale variable with no other varying argument.

    Only its location may depend on parameters. Its density is then bounded, so a fit over its
    elements has a maximum.
    """
    distribution = get_op_class(variable)
    if distribution not in _LOCATION_SCALE_INDICES:
        return False
    location_index, _ = _LOCATION_SCALE_INDICES[distribution]
    return all(
        argument.flat.op == "constant"
        for index, argument in enumerate(variables.translate_arguments(variable))
        if index != location_index
    )


def find_zero_mode_scale(variables: ModelVariables, variable: Any) -> float | None:
    """Find the scale of a distribution that has its mode at 0 and a constant width.

    Parameters
    ----------
    variables : ModelVariables
        The variables of the model.
    variable : TensorVariable
        A free variable.

    Returns
    -------
    float or None
        The largest scale of any element, or ``None`` for any other distribution. It is the
        half-width of a uniform distribution, and 1 for a zero-sum normal.
    """
    distribution = get_op_class(variable)
    if distribution is ZeroSumNormalRV:
        return None if variables.find_parents(variable) else 1.0
    if distribution not in (UniformRV, *_SYMMETRIC_DISTRIBUTIONS, *_ONE_SIDED_DISTRIBUTIONS):
        return None
    arguments = [argument.flat for argument in variables.translate_arguments(variable)]
    if distribution is UniformRV:
        lower, upper = (argument.uniform_value for argument in arguments)
        return upper if upper is not None and lower == -upper else None
    if distribution in _SYMMETRIC_DISTRIBUTIONS:
        location, scale = (arguments[index] for index in _LOCATION_SCALE_INDICES[distribution])
        if location.uniform_value != 0:
            return None
    else:
        scale = arguments[-1]
    return float(scale.detail.max()) if scale.op == "constant" else None


def is_standardized(variables: ModelVariables, variable: Any) -> bool:
    """Return whether ``variable`` is symmetric about 0, with a constant scale of at most 1."""
    scale = find_zero_mode_scale(variables, variable)
    is_one_sided = get_op_class(variable) in _ONE_SIDED_DISTRIBUTIONS
    return scale is not None and scale <= 1 and not is_one_sided


def read_random_effect(
    variables: ModelVariables, free_variable: FreeVariable
) -> RandomEffect | None:
    """Express a free variable as a function of standardized variables.

    Parameters
    ----------
    variables : ModelVariables
        The variables of the model.
    free_variable : FreeVariable
        The variable to integrate out.

    Returns
    -------
    RandomEffect or None
        ``None`` if its distribution, its transform or its number of correlated elements is not
        supported.
    """
    variable = free_variable.variable
    distribution = get_op_class(variable)
    standard = ex.parameters(*get_standard_names(free_variable.names))
    if variables.has_custom_transform(variable):
        return None  # the density is not normalized over the range that such a transform leaves
    # Correlated normal variables are linear maps of independent standard normal ones.
    if distribution in _GAUSSIAN_PROCESSES:
        density = variables.build_log_density(variable)
        value = _whiten_gaussian_process(density, free_variable.names, standard)
        if value is None:
            return None
        (value,) = _floor_positive_parameters(variables, [value])
        return _build_normal_effect(free_variable, value)
    if free_variable.log_jacobian is not None:
        return None

    shape = variables.translate.compute_shape(variable)
    if distribution is MvNormalRV:
        mean, covariance = variables.translate_arguments(variable)
        if shape[-1] > MAX_CORRELATED_EFFECTS:
            return None
        (floored_covariance,) = _floor_positive_parameters(variables, [covariance.flat])
        # The value is mean + L z, where L Lᵀ is the covariance.
        cholesky_factor = cholesky(ShapedExpr(floored_covariance, covariance.shape))
        offsets = matmul(cholesky_factor, ShapedExpr(standard, (*shape, 1)))
        return _build_normal_effect(free_variable, mean.broadcast_flat(shape) + offsets.flat)
    if distribution not in _UNIVARIATE_EFFECTS:
        return None
    arguments = [
        argument.broadcast_flat(shape) for argument in variables.translate_arguments(variable)
    ]
    if distribution not in (NormalRV, LogNormalRV):
        arguments = _floor_positive_parameters(variables, arguments)
    return _standardize_univariate_effect(free_variable, arguments, standard)


def _build_normal_effect(free_variable: FreeVariable, value: Expr) -> RandomEffect:
    """Build the effect whose ``value`` is a graph in standard normal variables."""
    names = tuple(free_variable.names)
    return RandomEffect(names, value, STANDARD_NORMAL, (ex.zeros(len(names)),))


def _standardize_univariate_effect(
    free_variable: FreeVariable, arguments: list[Expr], standard: Expr
) -> RandomEffect:
    """Build the effect for one of `_UNIVARIATE_EFFECTS`, in the variables ``standard``.

    ``arguments`` are those of its PyTensor operation, with one value for each element. A gamma
    variable is standardized in its logarithm, a beta variable in its logit, and a Student t
    variable in its arcsinh.
    """
    distribution = get_op_class(free_variable.variable)
    names = tuple(free_variable.names)
    if distribution is NormalRV:
        location, scale = arguments
        return _build_normal_effect(free_variable, location + scale * standard)
    if distribution is LogNormalRV:
        location, scale = arguments
        return _build_normal_effect(free_variable, ex.exp(location + scale * standard))
    if distribution in (TruncatedNormalRV, HalfNormalRV):
        location, scale, *_ = arguments
        limits = (
            _standardize_limit(free_variable.lower, location, scale),
            _standardize_limit(free_variable.upper, location, scale),
        )
        return RandomEffect(names, location + scale * standard, StandardTruncatedNormal(), limits)
    if distribution in (GammaRV, ExponentialRV):
        alpha = arguments[0] if distribution is GammaRV else ex.broadcast(1.0, len(names))
        scale = arguments[-1]
        inverse_alpha, width = StandardLogGamma.build_shapes(alpha)
        value = alpha * scale * ex.exp(width * standard)
        return RandomEffect(names, value, StandardLogGamma(), (inverse_alpha, width))
    if distribution is BetaRV:
        alpha, beta = arguments
        # Scaling both shapes by one factor limits them without changing the mean.
        factor = apply_elementwise(
            "minimum", _MAX_BETA_SHAPE / apply_elementwise("minimum", alpha, beta), 1.0
        )
        shapes = StandardLogitBeta.build_shapes(factor * alpha, factor * beta)
        _, _, width = shapes
        value = apply_elementwise("sigmoid", ex.log(alpha / beta) + width * standard)
        return RandomEffect(names, value, StandardLogitBeta(), shapes)
    assert distribution in (StudentTRV, CauchyRV)
    *_, location, scale = arguments
    nu = arguments[0] if distribution is StudentTRV else ex.broadcast(1.0, len(names))
    nu = apply_elementwise("minimum", nu, _MAX_DEGREES_OF_FREEDOM)
    value = location + scale * StandardArcsinhStudentT.build_pull(standard)
    return RandomEffect(names, value, StandardArcsinhStudentT(), (nu,))


def _floor_positive_parameters(variables: ModelVariables, graphs: list[Expr]) -> list[Expr]:
    """Clip the non-negative parameters in ``graphs`` at `_MIN_SCALE`, so that 1/σ² is finite."""
    used_names = structure.collect_parameter_names(graphs)
    names = [
        name
        for free_variable in variables.free_variables
        for name, lower in zip(free_variable.names, free_variable.lower, strict=True)
        if lower == 0 and name in used_names
    ]
    if not names:
        return graphs
    return ex.substitute(
        graphs, names, apply_elementwise("maximum", ex.parameters(*names), _MIN_SCALE)
    )


def _standardize_limit(limit: Any, location: Expr, scale: Expr) -> Expr:
    """Build (limit − location)/scale, whose derivative is 0 where ``limit`` is infinite."""
    is_finite = np.isfinite(limit)
    pull = ex.multiply_absorbing_zero(
        is_finite, (np.where(is_finite, limit, 0.0) - location) / scale
    )
    return pull + np.where(is_finite, 0.0, np.copysign(math.inf, limit))


def _whiten_gaussian_process(density: Expr, names: list[str], standard: Expr) -> Expr | None:
    """Build mean + L⁻ᵀ·standard, where L·Lᵀ is the precision of the log-``density`` in ``names``.

    The result is ``None`` if there are too many elements, or if the density is not Gaussian.
    """
    size = len(names)
    if size > MAX_CORRELATED_EFFECTS:
        return None
    # For a Gaussian, the Hessian is constant, and the gradient at 0 is precision × mean.
    score = build_gradient(density, names)
    precision = -ex.concat(build_tangents([score], [name])[0] for name in names)
    score, precision = ex.substitute([score, precision], names, np.zeros(size))
    # The mean is L⁻ᵀ·L⁻¹·score, for the score at 0.
    cholesky_factor = cholesky(ShapedExpr(precision, (size, size)))
    whitened = solve_lower_triangular(cholesky_factor, ShapedExpr(score, (size, 1))).flat + standard
    value = solve_transposed_triangular(cholesky_factor, ShapedExpr(whitened, (size, 1))).flat

    # The increments of a random walk, or its first element, may have any distribution. The
    # density is Gaussian only if this residual does not depend on the standardized variables.
    residual = ex.substitute([density], names, value)[0].sum() + 0.5 * (standard * standard).sum()
    other_names = sorted(structure.collect_parameter_names([residual]) - set(standard.detail))
    probe_points = np.hstack(
        [
            np.random.default_rng(0).standard_normal((_PROBE_COUNT, size)),
            np.full((_PROBE_COUNT, len(other_names)), _PROBE_VALUE),
        ]
    )
    (residuals,) = ex.evaluate([residual], [*standard.detail, *other_names], probe_points, {})
    return value if np.ptp(residuals) < _GAUSSIAN_TOLERANCE else None
