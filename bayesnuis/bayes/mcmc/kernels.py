"""The whitening and the sampling prior as compiled functions, for Python and for `callbacks`.

`Whitening` and `SamplingPrior` call the same functions as the C callback, so the density that the
chains sample is the one by which their draws are mapped and reweighted.

All arrays are contiguous. ``factor`` is the flattened factor of a `Whitening`: it has ``dimension``
elements if it is diagonal, and ``dimension``² otherwise.

A *point of the target* is a point in the posterior's unbounded variables; see `target`. The
sampler's variables z are mapped to it by `Whitening`, which defines the softplus transform.
"""

import math

from bayesnuis.numerics.arrays import Floats, Ints
from bayesnuis.numerics.jit import jit

_MIN_SOFTPLUS_ARGUMENT = -600.0  # keeps the softplus from underflowing to 0


@jit
def unwhiten_rows(
    z: Floats,
    center: Floats,
    factor: Floats,
    softplus_indices: Ints,
    softplus_offsets: Floats,
    points: Floats,
    softplus_terms: Floats,
) -> None:
    """Map each row of ``z`` to v = center + factor · z, and apply the softplus transform.

    Parameters
    ----------
    z : ndarray, shape (row_count, dimension)
        Points in the sampler's variables.
    center, factor, softplus_indices, softplus_offsets : ndarray
        The fields of a `Whitening`.
    points : ndarray, shape (row_count, dimension)
        Receives the points of the target.
    softplus_terms : ndarray, shape (row_count, 2 * softplus_count)
        Receives the derivative of ln softplus(v) for each transformed variable, then the logistic
        function of each. The product of the derivatives is the transform's Jacobian.
    """
    row_count, dimension = z.shape
    softplus_count = len(softplus_indices)
    for row in range(row_count):
        for i in range(dimension):
            offset = 0.0
            if len(factor) == dimension:
                offset = factor[i] * z[row, i]
            else:
                factor_row = factor[i * dimension :]
                for j in range(dimension):
                    offset += factor_row[j] * z[row, j]
            points[row, i] = center[i] + offset
        for k in range(softplus_count):
            v = max(points[row, softplus_indices[k]], _MIN_SOFTPLUS_ARGUMENT)
            softplus = max(v, 0.0) + math.log1p(math.exp(-abs(v)))
            logistic = math.exp(v - softplus)
            points[row, softplus_indices[k]] = softplus_offsets[k] + math.log(softplus)
            softplus_terms[row, k] = logistic / softplus
            softplus_terms[row, softplus_count + k] = logistic


@jit
def whiten_density(
    outputs: Floats,
    factor: Floats,
    softplus_indices: Ints,
    softplus_terms: Floats,
    gradient: Floats,
) -> float:
    """Convert the log-density and the gradient at one point of the target to those in z.

    Parameters
    ----------
    outputs : ndarray, shape (1 + dimension,)
        The log-density of the target, then its gradient. It is overwritten.
    factor, softplus_indices : ndarray
        The fields of a `Whitening`.
    softplus_terms : ndarray, shape (2 * softplus_count,)
        The point's row from `unwhiten_rows`.
    gradient : ndarray, shape (dimension,)
        Receives the gradient in z.

    Returns
    -------
    float
        The log-density of z, without the constant ln |det factor|.
    """
    dimension, softplus_count = len(gradient), len(softplus_indices)
    log_density = outputs[0]
    for k in range(softplus_count):
        derivative, logistic = softplus_terms[k], softplus_terms[softplus_count + k]
        log_density += math.log(derivative)
        # The chain rule, plus the derivative of the log Jacobian, 1 − logistic − derivative.
        index = 1 + softplus_indices[k]
        outputs[index] = (outputs[index] - 1) * derivative + 1 - logistic

    # The gradient in z is factorᵀ times the gradient in v.
    is_diagonal = len(factor) == dimension
    for i in range(dimension):
        gradient[i] = factor[i] * outputs[1 + i] if is_diagonal else 0.0
    if not is_diagonal:
        for i in range(dimension):
            factor_row = factor[i * dimension :]
            component = outputs[1 + i]
            for j in range(dimension):
                gradient[j] += factor_row[j] * component
    return log_density


@jit
def add_log_prior(t: Floats, knots: Floats, log_priors: Floats, outputs: Floats) -> None:
    """Add a piecewise linear log-density, constant beyond its knots, and its derivative.

    Parameters
    ----------
    t : ndarray, shape (row_count,)
        Values of the POI's axis variable.
    knots, log_priors : ndarray, shape (knot_count,)
        The fields of a `SamplingPrior`, with at least two knots.
    outputs : ndarray, shape (row_count, 2)
        The log-density is added to the first column, and its derivative to the second.
    """
    for row in range(len(t)):
        # Binary search for the segment that contains t, or the nearest one.
        low, high = 0, len(knots) - 1
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if knots[middle] <= t[row] else (low, middle)
        clipped_t = min(max(t[row], knots[low]), knots[high])
        derivative = (log_priors[high] - log_priors[low]) / (knots[high] - knots[low])
        outputs[row, 0] += log_priors[low] + derivative * (clipped_t - knots[low])
        outputs[row, 1] += derivative if clipped_t == t[row] else 0.0
