"""BFGS with bounds, for a batch of similar problems that start from the same inverse Hessian.

Where a Hessian costs as much as a hundred gradients, this is many times faster than Newton's
method, to which the caller should pass the rows that do not converge. `estimate_covariance`
prepares the initial inverse Hessian, and `maximize_bfgs` iterates the kernel `_advance_rows`.
"Inverse Hessian" means that of the negated objective, which is positive definite.

A *row* is one problem of the batch. A *kernel* is a function that Numba compiles; its state is kept
in plain arrays, which the constants below index.
"""

import math
from collections.abc import Callable

import numpy as np

from bayesnuis.numerics.arrays import Bools, Floats, Ints
from bayesnuis.numerics.jit import borrow_array, jit, jit_internal
from bayesnuis.numerics.linalg import invert_scaled_hessian
from bayesnuis.numerics.optimize.newton import Maxima

# The rows of the array `limits`. A variable whose initial variance is 0 is fixed.
_LOWER, _UPPER, _INITIAL_VARIANCE = range(3)
# The vectors of each problem. `_AT_BOUND` is 1 for a variable that a bound holds, and else 0.
_VECTOR_COUNT = 4
_POINT, _GRADIENT, _STEP, _AT_BOUND = range(_VECTOR_COUNT)
# The scalars of each problem. `_STEP_DERIVATIVE` is gradient · step, and `_STEP_FRACTION` is the
# fraction of the step that the trial point takes.
_STATE_SIZE = 4
_VALUE, _STEP_DERIVATIVE, _STEP_FRACTION, _CONVERGED = range(_STATE_SIZE)

_MAX_ITERATIONS = 200
_UNKNOWN_VARIANCE = 1e300  # marks a variable with no curvature
_LINEAR_STEP_SCALE = 10  # the σ of such a variable, in units of 1 / |gradient|
_REGULARIZATION = 1e-7  # added to the eigenvalues of the scaled Hessian, which may be singular
_MAX_CHUNK_FLOAT_COUNT = 2**19  # in the inverse Hessians of a chunk, so that they stay in cache
_CHUNK_ROW_MULTIPLE = 16  # the multiple in which the graph interpreter evaluates points
_MIN_CURVATURE_RATIO = 1e-4  # an update with less would make the inverse Hessian nearly singular
_VALUE_RTOL = 1e-13  # smaller relative changes of the objective are treated as rounding noise
_MIN_RELATIVE_TOLERANCE = 1e-12  # keeps the tolerance above that noise
_NONFINITE_BACKTRACK_FACTOR = 0.3
_MIN_BACKTRACK_FACTOR = 0.1
_BOUND_OVERSHOOT = 1.0 + 1e-15  # makes a step to a bound reach it despite rounding


def estimate_covariance(hessian: Floats, fixed_mask: Bools) -> Floats | None:
    """Approximate the inverse of −``hessian`` by a matrix that is positive definite.

    Parameters
    ----------
    hessian : ndarray, shape (variable_count, variable_count)
        The Hessian of the objective. It need not be negative definite.
    fixed_mask : ndarray of bool, shape (variable_count,)
        The fixed variables, whose rows and columns are 0 in the result.

    Returns
    -------
    ndarray, shape (variable_count, variable_count), or None
        The covariance. A variable with no curvature, such as the rate of a bin that is always
        empty, has a variance of 1e300, which `maximize_bfgs` replaces by a scale from the gradient.
        ``None`` if the Hessian of the other variables is not finite or has a 0 on its diagonal.
    """
    linear_mask = ~fixed_mask & ~hessian[:, ~fixed_mask].any(axis=1)
    curved_mask = ~(fixed_mask | linear_mask)
    block_indices = np.ix_(curved_mask, curved_mask)
    precision = -hessian[block_indices]
    if not (np.isfinite(precision).all() and np.diagonal(precision).all()):
        return None

    covariance = np.zeros_like(hessian)
    covariance[block_indices] = invert_scaled_hessian(precision, _REGULARIZATION)
    covariance[linear_mask, linear_mask] = _UNKNOWN_VARIANCE
    return covariance


def maximize_bfgs(
    objective: Callable[[Floats, Ints], Floats],
    start: Floats,
    lower: Floats,
    upper: Floats,
    covariance: Floats,
    tolerance: float,
) -> Maxima:
    """Maximize a batch of functions by the BFGS method.

    Parameters
    ----------
    objective : callable
        Maps (points, their row indices in the batch) to the values and gradients, shape
        (point_count, 1 + variable_count).
    start : ndarray, shape (row_count, variable_count)
        The start point of each problem, within the bounds.
    lower, upper : ndarray, shape (variable_count,)
        The bounds, which may be infinite.
    covariance : ndarray, shape (variable_count, variable_count)
        The initial inverse Hessian, from `estimate_covariance`. A variable with variance 0 is
        fixed.
    tolerance : float
        A row has converged when gradient · step, twice the predicted increase, is at most this.

    Returns
    -------
    Maxima
        The result of each row. A failure is reported in ``converged``, and raises no exception.
    """
    row_count, variable_count = start.shape
    covariance = _replace_unknown_variances(objective, start, covariance)
    vectors = np.zeros((row_count, _VECTOR_COUNT, variable_count))
    vectors[:, _POINT] = start
    states = np.zeros((row_count, _STATE_SIZE))
    states[:, _VALUE] = -np.inf
    limits = np.array([lower, upper, np.diagonal(covariance)])

    rows_in_cache = _MAX_CHUNK_FLOAT_COUNT // variable_count**2
    chunk_size = max(rows_in_cache // _CHUNK_ROW_MULTIPLE, 2) * _CHUNK_ROW_MULTIPLE
    for first_row in range(0, row_count, chunk_size):
        chunk = slice(first_row, first_row + chunk_size)
        trial_points = np.array(start[chunk], order="C")
        active_rows = np.arange(len(trial_points))
        inverse_hessians = np.repeat(covariance[None], len(trial_points), axis=0)
        solver_arrays = (vectors[chunk], states[chunk], inverse_hessians, limits)
        for _ in range(_MAX_ITERATIONS):
            values_and_gradients = objective(trial_points, active_rows + first_row)
            active_count = _advance_rows(
                values_and_gradients, active_rows, trial_points, *solver_arrays, tolerance
            )
            if not active_count:
                break
            active_rows, trial_points = active_rows[:active_count], trial_points[:active_count]
    return Maxima(vectors[:, _POINT].copy(), states[:, _VALUE].copy(), states[:, _CONVERGED] > 0)


def _replace_unknown_variances(
    objective: Callable[[Floats, Ints], Floats], start: Floats, covariance: Floats
) -> Floats:
    """Derive the variance of each variable with no curvature from its largest initial gradient."""
    linear_mask = np.diagonal(covariance) == _UNKNOWN_VARIANCE
    if not linear_mask.any():
        return covariance
    gradients = objective(np.array(start, order="C"), np.arange(len(start)))[:, 1:]
    magnitudes = np.abs(gradients[:, linear_mask])
    max_magnitudes = np.where(np.isfinite(magnitudes), magnitudes, 0.0).max(axis=0)
    sigmas = _LINEAR_STEP_SCALE / np.where(max_magnitudes > 0, max_magnitudes, 1.0)
    covariance = covariance.copy()
    covariance[linear_mask, linear_mask] = sigmas**2
    return covariance


@jit_internal
def _multiply_matrix_vector(matrix: Floats, vector: Floats, out: Floats) -> None:
    """Write ``matrix @ vector`` to ``out``."""
    for i in range(len(out)):
        row = matrix[i]
        total = 0.0
        for j in range(len(vector)):
            total += row[j] * vector[j]
        out[i] = total


@jit_internal
def _add_symmetric_product(matrix: Floats, a: Floats, b: Floats) -> None:
    """Add a bᵀ + b aᵀ to ``matrix``."""
    for i in range(len(a)):
        row, a_i, b_i = matrix[i], a[i], b[i]
        for j in range(len(a)):
            row[j] += a_i * b[j] + b_i * a[j]


@jit_internal
def _update_inverse_hessian(
    inverse_hessian: Floats, displacement: Floats, gradient_decrease: Floats, workspace: Floats
) -> None:
    """Apply the BFGS update, unless the curvature along ``displacement`` is too small.

    For the displacement s, the gradient decrease y and the inverse Hessian B, the update adds s wᵀ
    + w sᵀ, where w = (½ (1 + yᵀBy / sᵀy) s − By) / sᵀy.
    """
    _multiply_matrix_vector(inverse_hessian, gradient_decrease, workspace)
    curvature, expected_curvature = 0.0, 0.0
    for j in range(len(displacement)):
        curvature += displacement[j] * gradient_decrease[j]
        expected_curvature += workspace[j] * gradient_decrease[j]
    if curvature > _MIN_CURVATURE_RATIO * expected_curvature > 0:
        for j in range(len(displacement)):
            weight = 0.5 * (1 + expected_curvature / curvature)
            workspace[j] = (weight * displacement[j] - workspace[j]) / curvature
        _add_symmetric_product(inverse_hessian, displacement, workspace)


@jit_internal
def _compute_step(
    vectors: Floats, inverse_hessian: Floats, limits: Floats, workspace: Floats
) -> float:
    """Set the step of one problem, and update which variables the bounds hold.

    Returns gradient · step.
    """
    point, gradient = vectors[_POINT], vectors[_GRADIENT]
    step, at_bound = vectors[_STEP], vectors[_AT_BOUND]
    for j in range(len(point)):  # release each variable whose gradient points inward
        if at_bound[j] and (gradient[j] > 0) == (point[j] <= limits[_LOWER, j]):
            at_bound[j] = 0.0
            inverse_hessian[j, j] = limits[_INITIAL_VARIANCE, j]
    while True:
        _multiply_matrix_vector(inverse_hessian, gradient, step)
        step_derivative = 0.0
        blocked_index = -1
        for j in range(len(point)):
            step_derivative += step[j] * gradient[j]
            if (step[j] < 0 and point[j] <= limits[_LOWER, j]) or (
                step[j] > 0 and point[j] >= limits[_UPPER, j]
            ):
                blocked_index = j
        if blocked_index < 0:
            return step_derivative

        # Remove the blocked variable. The inverse Hessian of the others is a Schur complement.
        for j in range(len(point)):
            step[j] = inverse_hessian[blocked_index, j]
            workspace[j] = -0.5 * step[j] / inverse_hessian[blocked_index, blocked_index]
        _add_symmetric_product(inverse_hessian, step, workspace)
        for j in range(len(point)):
            inverse_hessian[blocked_index, j] = inverse_hessian[j, blocked_index] = 0.0
        at_bound[blocked_index] = 1.0


@jit
def _advance_rows(
    values_and_gradients: Floats,
    active_rows: Ints,
    trial_points: Floats,
    vectors: Floats,
    states: Floats,
    inverse_hessians: Floats,
    limits: Floats,
    tolerance: float,
) -> int:
    """Accept or reject each trial point, and propose the next.

    The first three arrays have one row for each active problem. The unfinished problems are moved
    to the front of ``active_rows`` and ``trial_points``, and their number is returned.
    """
    vectors, states = borrow_array(vectors), borrow_array(states)
    inverse_hessians, limits = borrow_array(inverse_hessians), borrow_array(limits)
    variable_count = trial_points.shape[1]
    displacement = np.empty(variable_count)
    gradient_decrease = np.empty(variable_count)
    workspace = np.empty(variable_count)
    active_count = 0
    for i in range(len(active_rows)):
        row = active_rows[i]
        value = values_and_gradients[i, 0]
        row_vectors, state = vectors[row], states[row]
        point, gradient, step = row_vectors[_POINT], row_vectors[_GRADIENT], row_vectors[_STEP]
        is_finite = math.isfinite(value)
        for j in range(variable_count):
            is_fixed = limits[_INITIAL_VARIANCE, j] == 0
            is_finite &= is_fixed or math.isfinite(values_and_gradients[i, 1 + j])
        noise = _VALUE_RTOL * (1.0 + abs(state[_VALUE]))

        if is_finite and value > state[_VALUE] - noise:  # accept
            for j in range(variable_count):
                is_fixed = limits[_INITIAL_VARIANCE, j] == 0
                new_gradient = 0.0 if is_fixed else values_and_gradients[i, 1 + j]
                displacement[j] = trial_points[i, j] - point[j]
                gradient_decrease[j] = gradient[j] - new_gradient
                point[j], gradient[j] = trial_points[i, j], new_gradient
            inverse_hessian = inverse_hessians[row]
            _update_inverse_hessian(inverse_hessian, displacement, gradient_decrease, workspace)
            step_derivative = _compute_step(row_vectors, inverse_hessian, limits, workspace)
            state[_VALUE] = value
            state[_STEP_DERIVATIVE] = step_derivative
            state[_STEP_FRACTION] = 1.0
            # The row has converged, or failed if the derivative is negative or NaN.
            if not step_derivative > max(tolerance, _MIN_RELATIVE_TOLERANCE * abs(value)):
                state[_CONVERGED] = step_derivative >= 0
                continue
            for j in range(variable_count):  # stop at the first bound
                if step[j] != 0:
                    bound = limits[_UPPER if step[j] > 0 else _LOWER, j]
                    bound_fraction = (bound - point[j]) / step[j] * _BOUND_OVERSHOOT
                    state[_STEP_FRACTION] = min(state[_STEP_FRACTION], bound_fraction)
        else:  # backtrack, to the maximum of the parabola through both points
            linear_gain = state[_STEP_FRACTION] * state[_STEP_DERIVATIVE]
            if not linear_gain > noise:
                continue
            if is_finite:
                factor = 0.5 * linear_gain / (linear_gain + state[_VALUE] - value)
            else:
                factor = _NONFINITE_BACKTRACK_FACTOR
            state[_STEP_FRACTION] *= max(factor, _MIN_BACKTRACK_FACTOR)

        # The row is unfinished, so write its next trial point.
        active_rows[active_count] = row
        for j in range(variable_count):
            target = point[j] + state[_STEP_FRACTION] * step[j]
            clipped = min(max(target, limits[_LOWER, j]), limits[_UPPER, j])
            trial_points[active_count, j] = clipped if limits[_INITIAL_VARIANCE, j] else point[j]
        active_count += 1
    return active_count
