"""Estimates each parameter's scale, so that steps and tolerances do not depend on its unit.

The scale is roughly the distance over which ln L changes by 1/2, the other parameters being fixed.
"""

import numpy as np

from bayesnuis.errors import ModelError
from bayesnuis.graph.backends.program import Program
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.likelihood.simulation import simulate_data
from bayesnuis.numerics.arrays import Floats

_SCORE_TOY_COUNT = 32  # gives a standard deviation to about 13%, which suffices for a scale


def estimate_batch_scales(hessian_program: Program, points: Floats, data: Floats) -> Floats:
    """Estimate the scales at each of several points, from the derivatives of an objective f.

    The scale of x is the first that is finite of 1/√|∂²f/∂x²| and 0.5/|∂f/∂x|. If neither is, or
    if the result is 0, the scale is |x|, or 1 at x = 0.

    Parameters
    ----------
    hessian_program : Program
        A program such as `Likelihood.hessian_program`.
    points : ndarray, shape (row_count, parameter_count)
        The points at which f is differentiated.
    data : ndarray, shape (row_count, column_count)
        The data for each point, or one row for all.

    Returns
    -------
    ndarray, shape (row_count, parameter_count)
        A positive scale for each parameter at each point.
    """
    outputs, hessians = hessian_program.evaluate_with_jacobian(points, data)
    with np.errstate(all="ignore"):
        estimates = 1 / np.sqrt(np.abs(np.diagonal(hessians, axis1=1, axis2=2)))
        estimates = np.where(np.isfinite(estimates), estimates, 0.5 / np.abs(outputs[:, 1:]))
    magnitudes = np.where(points != 0, np.abs(points), 1.0)
    return np.where(np.isfinite(estimates) & (estimates > 0), estimates, magnitudes)


def estimate_parameter_scales(hessian_program: Program, point: Floats, data: Floats) -> Floats:
    """Estimate the scales at one point, as `estimate_batch_scales` does.

    Parameters
    ----------
    hessian_program : Program
        A program such as `Likelihood.hessian_program`.
    point : ndarray, shape (parameter_count,)
        The point at which the objective is differentiated.
    data : ndarray, shape (column_count,)
        The values of the observations.

    Returns
    -------
    ndarray, shape (parameter_count,)
        A positive scale for each parameter.
    """
    return estimate_batch_scales(hessian_program, point, data)[0]


def estimate_scales_without_hessian(likelihood: Likelihood, start: Floats) -> Floats:
    """Estimate the scales from toys, for a model whose Hessian is too expensive.

    The result is cached at a point that many fits share and that no earlier fit changes. That
    point has each `Parameter`'s start value, or else the power of 16 nearest to ``start``.

    Parameters
    ----------
    likelihood : Likelihood
    start : ndarray, shape (parameter_count,)
        The start point of the fit that needs the scales.

    Returns
    -------
    ndarray, shape (parameter_count,)
        1/√I for each parameter, where I is the variance of ∂ ln L in simulated data (toys),
        or 1 where I is 0.
    """
    with np.errstate(divide="ignore"):
        rounded_start = np.sign(start) * np.exp2(4 * np.rint(np.log2(np.abs(start)) / 4))
    declared_start = np.array([parameter.start for parameter in likelihood.parameters])
    point = np.where(np.isnan(declared_start), rounded_start, declared_start)
    point = np.clip(point, likelihood.lower, likelihood.upper)
    try:
        return likelihood.get_cached(
            ("scales", point.tobytes()), lambda: _estimate_scales_from_scores(likelihood, point)
        )
    except ModelError:  # a rate is negative at the shared point
        return _estimate_scales_from_scores(likelihood, start)


def _estimate_scales_from_scores(likelihood: Likelihood, point: Floats) -> Floats:
    """Return 1/√I, where the Fisher information I is the variance of the score in toys."""
    rng = np.random.default_rng(0)
    toys = simulate_data(likelihood, point, _SCORE_TOY_COUNT, rng, likelihood.observed)
    score_deviations = np.nan_to_num(likelihood.gradient_program(point, toys)[:, 1:].std(axis=0))
    return 1 / np.where(score_deviations > 0, score_deviations, 1.0)
