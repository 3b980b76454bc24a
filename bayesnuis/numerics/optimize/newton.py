"""Newton's method with bounds, for a batch of independent maximization problems.

`maximize_newton` alternates between one call of the objective on all unfinished rows and one call
of the kernel `_advance_rows`, which accepts or rejects each row's trial point and proposes the
next. A step is a Newton step in the variables that are not held by a bound, with Marquardt
damping where the Hessian is not negative definite, followed by a backtracking line search.

A *row* is one problem of the batch, and the *gain* is an increase of its objective. A *kernel* is a
function that Numba compiles; its state is kept in plain arrays, which the constants below index. A
*correction* is a damped step from a rejected trial point, which follows a curved ridge.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bayesnuis.numerics.arrays import Bools, Floats, Ints
from bayesnuis.numerics.jit import borrow_array, jit, jit_internal

# Maps (points, their row indices in the batch) to (values and gradients, Hessians), with shapes
# (point_count, 1 + variable_count) and (point_count, variable_count, variable_count).
NewtonObjective = Callable[[Floats, Ints], tuple[Floats, Floats]]

_RUNNING, _CONVERGED, _FAILED = range(3)

# The rows of the array `limits`.
_LOWER, _UPPER, _MAX_STEP = range(3)

# The columns of the array `states`, which has one row for each problem.
_VALUE = 0  # the objective at the current point
_PREDICTED_GAIN = 1  # the increase that the quadratic model predicts for the current step
_STEP_FRACTION = 2  # the fraction of the step that the trial point takes
_BOUND_FRACTION = 3  # the fraction of the step at which it meets the first bound, at most 1
_NONFINITE_COUNT = 4  # trial points at which the objective was not finite
_BACKTRACK_COUNT = 5  # rejected trial points
_PREVIOUS_DECREASE = 6  # the decrease at the trial point being corrected; otherwise ∞
_STEP_DERIVATIVE = 7  # gradient · step, at the current point
_STATE_SIZE = 8

_MAX_ITERATIONS = 400
_MAX_NONFINITE_COUNT = 40
_VALUE_RTOL = 1e-13  # smaller relative changes of the objective are treated as rounding noise
# A row that cannot improve has converged if its predicted gain is below this plus some noise.
_STALLED_GAIN_TOLERANCE = 1e-6
_STALLED_NOISE_FACTOR = 1e3
_BOUND_OVERSHOOT = 1.0 + 1e-15  # makes a step to a bound reach it despite rounding

# The line search.
_BACKTRACK_FACTOR = 0.3
_MIN_BACKTRACK_FACTOR = 1e-4
_KINK_FRACTION_TOLERANCE = 1e-9  # accepts a kink at the current point despite rounding
_MIN_BACKTRACKS_FOR_CORRECTION = 3  # after this many, the ridge is assumed to be curved
_CORRECTION_DAMPING = 1e-3
_MIN_CORRECTION_RECOVERY = 0.3  # the fraction of the decrease that a correction must predict

# Damping, as a fraction of the Hessian's diagonal. A narrow ridge is nearly singular and needs the
# smallest damping that suffices, so a small problem, whose factorization is cheap, searches finely.
_MAX_SMALL_PROBLEM_SIZE = 16
_SMALL_PROBLEM_DAMPING = (1e-13, 10.0)  # (first value, growth factor)
_LARGE_PROBLEM_DAMPING = (1e-9, 100.0)
_MODERATE_DAMPING = 1e-3  # above this, the growth factor is the following
_MODERATE_DAMPING_GROWTH = 4.0
_HEAVY_DAMPING = 100.0  # above this, the predicted gain is scaled up
_MAX_DAMPING = 1e40
_MIN_LINEAR_DAMPING = 1e-6  # for a variable with no curvature, in units of its squared gradient
_MAX_SQUARED_GRADIENT = 1e300  # avoids overflow
_MIN_RELATIVE_PIVOT = 1e-14  # a smaller Cholesky pivot is rounding noise


class Maxima(NamedTuple):
    """The results of a batch of maximizations.

    Attributes
    ----------
    point : ndarray, shape (row_count, variable_count)
        The last accepted point of each row.
    value : ndarray, shape (row_count,)
        The objective there. It is −∞ if the objective was not finite at the start.
    converged : ndarray of bool, shape (row_count,)
        Whether the row met the tolerance.
    """

    point: Floats
    value: Floats
    converged: Bools

    def select_rows(self, rows: Bools | Ints) -> Maxima:
        """Return a copy of the rows selected by a mask or by indices."""
        return Maxima._make(field[rows] for field in self)

    def assign_rows(self, rows: Bools | Ints | slice, other: Maxima) -> None:
        """Overwrite the selected ``rows``, in place, with the rows of ``other``."""
        for field, new_values in zip(self, other, strict=True):
            field[rows] = new_values


def maximize_newton(
    objective: NewtonObjective,
    start: Floats,
    lower: Floats,
    upper: Floats,
    fixed_mask: Bools,
    *,
    tolerance: float = 1e-10,
    max_step: Floats | None = None,
) -> Maxima:
    """Maximize a batch of functions by Newton's method. No step depends on the variables' units.

    Parameters
    ----------
    objective : callable
        See `NewtonObjective`. It is called with the unfinished rows only.
    start : ndarray, shape (row_count, variable_count)
        The start point of each problem, within the bounds.
    lower, upper : ndarray, shape (variable_count,)
        The bounds, which may be infinite.
    fixed_mask : ndarray of bool, shape (variable_count,) or (row_count, variable_count)
        The variables that keep their start values.
    tolerance : float, default 1e-10
        A row has converged when the predicted increase of its objective is smaller.
    max_step : ndarray, shape (variable_count,), optional
        The largest change of each variable in one step. By default there is no limit.

    Returns
    -------
    Maxima
        The result of each row. A failure is reported in ``converged``, and raises no exception.
    """
    trial_points = np.array(start, dtype=float, order="C")
    row_count, variable_count = trial_points.shape
    points = trial_points.copy()
    steps = np.zeros_like(trial_points)
    states = np.zeros((row_count, _STATE_SIZE))
    states[:, _VALUE] = -np.inf
    states[:, _PREVIOUS_DECREASE] = np.inf
    statuses = np.zeros(row_count, dtype=np.int8)  # _RUNNING
    step_limits = np.full(variable_count, np.inf) if max_step is None else max_step
    limits = np.array([lower, upper, step_limits], dtype=float)
    fixed_masks = np.array(fixed_mask, dtype=bool, ndmin=2, order="C")
    workspace = np.empty((variable_count + 2, variable_count))
    free_indices = np.empty(variable_count, dtype=np.intp)
    solver_arrays = (points, steps, states, statuses, limits, fixed_masks, workspace, free_indices)

    active_rows = np.arange(row_count)
    for _ in range(_MAX_ITERATIONS):
        if not len(active_rows):
            break
        values_and_gradients, hessians = objective(trial_points, active_rows)
        hessians = np.ascontiguousarray(hessians)
        active_count = _advance_rows(
            values_and_gradients, hessians, active_rows, trial_points, *solver_arrays, tolerance
        )
        active_rows, trial_points = active_rows[:active_count], trial_points[:active_count]
    return Maxima(points, states[:, _VALUE].copy(), statuses == _CONVERGED)


@jit_internal
def factor_cholesky(matrix: Floats, size: int) -> bool:
    """Overwrite the lower triangle of ``matrix[:size, :size]`` with its Cholesky factor.

    Only kernels can call this. It returns whether the block is positive definite; if not, the
    block is left partly overwritten.
    """
    for i in range(size):
        row = matrix[i]
        for j in range(i + 1):
            pivot_row = matrix[j]
            total = 0.0
            for k in range(j):
                total += row[k] * pivot_row[k]
            if j < i:
                row[j] = (row[j] - total) / pivot_row[j]
            elif row[j] - total > _MIN_RELATIVE_PIVOT * row[j]:
                row[j] = math.sqrt(row[j] - total)
            else:
                return False
    return True


@jit_internal
def _solve_damped_system(
    gradient: Floats,
    hessian: Floats,
    free_indices: Ints,
    free_count: int,
    damping: float,
    factor: Floats,
    solution: Floats,
) -> float:
    """Solve (−H + damping · |diag H|) · solution = gradient, in the free variables.

    ``damping`` is increased until the matrix is positive definite, so that the solution is an
    ascent direction. ``factor`` is workspace. Returns the damping used, or NaN if none sufficed.
    """
    is_small = free_count <= _MAX_SMALL_PROBLEM_SIZE
    min_damping, initial_growth = _SMALL_PROBLEM_DAMPING if is_small else _LARGE_PROBLEM_DAMPING
    has_margin = True
    while True:
        for i in range(free_count):
            for j in range(i + 1):
                factor[i, j] = -hessian[free_indices[i], free_indices[j]]
            if factor[i, i] == 0:  # with no curvature, the gradient sets the scale
                squared_gradient = min(gradient[free_indices[i]] ** 2, _MAX_SQUARED_GRADIENT)
                factor[i, i] = max(damping, _MIN_LINEAR_DAMPING) * squared_gradient
            else:
                factor[i, i] += damping * abs(factor[i, i])
        if not factor_cholesky(factor, free_count):
            growth = initial_growth if damping < _MODERATE_DAMPING else _MODERATE_DAMPING_GROWTH
            damping = max(damping * growth, min_damping)
            has_margin = False
            if damping > _MAX_DAMPING:
                return math.nan
        elif has_margin:
            break
        else:  # a barely definite matrix would make the step arbitrarily long
            damping = 2 * damping
            has_margin = True

    # Forward substitution, then back substitution.
    for i in range(free_count):
        total = gradient[free_indices[i]]
        for k in range(i):
            total -= factor[i, k] * solution[k]
        solution[i] = total / factor[i, i]
    for i in range(free_count - 1, -1, -1):
        solution[i] /= factor[i, i]
        for k in range(i):
            solution[k] -= factor[i, k] * solution[i]
    return damping


@jit_internal
def _compute_step(
    point: Floats,
    gradient: Floats,
    hessian: Floats,
    fixed_mask: Bools,
    limits: Floats,
    damping: float,
    factor: Floats,
    free_indices: Ints,
    step: Floats,
) -> float:
    """Fill ``step`` with the Newton step of the variables that can move.

    ``factor``, shape (variable_count + 1, variable_count), and ``free_indices`` are workspace.
    Returns the predicted gain, or NaN if there is no step.
    """
    lower, upper, max_step = limits[_LOWER], limits[_UPPER], limits[_MAX_STEP]
    solution = factor[-1]
    # Select the variables that can move.
    free_count = int(np.intp(0))  # with a literal 0, Numba would compile the callee twice
    for j in range(len(point)):
        step[j] = 0.0
        is_at_bound = (point[j] <= lower[j] and gradient[j] <= 0) or (
            point[j] >= upper[j] and gradient[j] >= 0
        )
        is_flat = gradient[j] ** 2 == 0 and hessian[j, j] == 0
        if not (fixed_mask[j] or is_at_bound or is_flat):
            free_indices[free_count] = j
            free_count += 1

    # Remove the variables whose step points out through their bound, and solve again.
    used_damping = damping
    while free_count:
        used_damping = _solve_damped_system(
            gradient, hessian, free_indices, free_count, damping, factor, solution
        )
        if math.isnan(used_damping):
            return math.nan
        feasible_count = 0
        for k in range(free_count):
            j = free_indices[k]
            is_blocked = point[j] <= lower[j] if solution[k] < 0 else point[j] >= upper[j]
            if not is_blocked:
                free_indices[feasible_count] = j
                feasible_count += 1
        if feasible_count == free_count:
            break
        free_count = feasible_count

    # The quadratic model predicts a gain of ½ gradient · solution. The step is then shortened
    # uniformly to satisfy `max_step`.
    gain = 0.0
    shrink_factor = 1.0
    for k in range(free_count):
        gain += 0.5 * gradient[free_indices[k]] * solution[k]
        shrink_factor = max(shrink_factor, abs(solution[k]) / max_step[free_indices[k]])
    for k in range(free_count):
        step[free_indices[k]] = solution[k] / shrink_factor
    # A step that is short only because of heavy damping must not count as convergence.
    return gain * max(used_damping / _HEAVY_DAMPING, 1.0)


@jit_internal
def _start_line_search(
    point: Floats, gradient: Floats, step: Floats, state: Floats, limits: Floats
) -> None:
    """Initialize the line search along a new ``step`` in ``state``."""
    bound_fraction = 1.0
    state[_STEP_DERIVATIVE] = 0.0
    for j in range(len(point)):
        if step[j] != 0:
            state[_STEP_DERIVATIVE] += gradient[j] * step[j]
            bound = limits[_UPPER, j] if step[j] > 0 else limits[_LOWER, j]
            bound_fraction = min(bound_fraction, (bound - point[j]) / step[j])
    state[_STEP_FRACTION] = 1.0
    state[_BOUND_FRACTION] = bound_fraction


@jit_internal
def _estimate_backtrack_factor(
    point: Floats, trial: Floats, gradient: Floats, step: Floats, state: Floats, decrease: float
) -> float:
    """Estimate which fraction of the way to a rejected ``trial`` point to try next.

    ``gradient`` and ``decrease`` are those at ``trial``. The tangents at the two ends intersect at
    a kink if there is one, and otherwise near the middle.
    """
    start_increase = state[_STEP_FRACTION] * state[_STEP_DERIVATIVE]
    end_decrease = 0.0
    for j in range(len(point)):
        end_decrease -= gradient[j] * (trial[j] - point[j]) if step[j] != 0 else 0.0
    is_on_line = (
        state[_PREVIOUS_DECREASE] == math.inf and state[_STEP_FRACTION] <= state[_BOUND_FRACTION]
    )
    if is_on_line and end_decrease > 0:
        intersection = (end_decrease - decrease) / (start_increase + end_decrease)
        if intersection > -_KINK_FRACTION_TOLERANCE:
            return min(max(intersection, _MIN_BACKTRACK_FACTOR), _BACKTRACK_FACTOR)
    return _BACKTRACK_FACTOR


@jit_internal
def _backtrack(
    point: Floats, step: Floats, state: Floats, limits: Floats, noise: float, factor: float
) -> None:
    """Shorten a rejected step by ``factor``, or to 0 if its gain would be below ``noise``."""
    # If the full step was clipped to the bounds, first try stopping at the first bound.
    stops_at_bound = state[_STEP_FRACTION] == 1 and state[_BOUND_FRACTION] < 1
    if stops_at_bound:
        state[_STEP_FRACTION] = state[_BOUND_FRACTION]
    else:
        state[_STEP_FRACTION] = factor * state[_STEP_FRACTION]
    state[_BACKTRACK_COUNT] += 1
    if state[_STEP_FRACTION] * state[_PREDICTED_GAIN] >= noise:
        return
    if stops_at_bound:  # the bound is too close for a measurable gain, so move onto it
        for j in range(len(point)):
            if step[j] != 0:
                distance = (limits[_UPPER, j] if step[j] > 0 else limits[_LOWER, j]) - point[j]
                step[j] = distance if distance / step[j] <= state[_BOUND_FRACTION] else 0.0
    state[_STEP_FRACTION] = 1.0 if stops_at_bound else 0.0
    state[_BOUND_FRACTION] = 1.0


@jit
def _advance_rows(
    values_and_gradients: Floats,
    hessians: Floats,
    active_rows: Ints,
    trial_points: Floats,
    points: Floats,
    steps: Floats,
    states: Floats,
    statuses: np.ndarray,
    limits: Floats,
    fixed_masks: Bools,
    workspace: Floats,
    free_indices: Ints,
    tolerance: float,
) -> int:
    """Accept or reject each trial point, and propose the next.

    The first four arrays have one row for each active problem. The unfinished problems are moved
    to the front of ``active_rows`` and ``trial_points``, and their number is returned.
    """
    values_and_gradients, hessians = borrow_array(values_and_gradients), borrow_array(hessians)
    trial_points, points = borrow_array(trial_points), borrow_array(points)
    steps, states, limits = borrow_array(steps), borrow_array(states), borrow_array(limits)
    fixed_masks, free_indices = borrow_array(fixed_masks), borrow_array(free_indices)
    correction, factor = borrow_array(workspace)[0], borrow_array(workspace)[1:]
    variable_count = points.shape[1]
    active_count = 0
    for i in range(len(active_rows)):
        row = active_rows[i]
        trial, hessian = trial_points[i], hessians[i]
        value, gradient = values_and_gradients[i, 0], values_and_gradients[i, 1:]
        point, step, state = points[row], steps[row], states[row]
        fixed_mask = fixed_masks[row if len(fixed_masks) > 1 else 0]
        is_finite = math.isfinite(value)
        for j in range(variable_count):
            is_finite &= fixed_mask[j] or (
                math.isfinite(gradient[j]) and math.isfinite(hessian[j, j])
            )
        noise = _VALUE_RTOL * (1.0 + abs(state[_VALUE]))
        stalled_tolerance = _STALLED_GAIN_TOLERANCE + _STALLED_NOISE_FACTOR * noise
        decrease = state[_VALUE] - value
        is_full_step = state[_STEP_FRACTION] == 1 and state[_PREVIOUS_DECREASE] == math.inf
        is_correcting = False

        if is_finite and (decrease < 0 or (is_full_step and decrease < noise)):  # accept
            for j in range(variable_count):
                point[j] = trial[j]
            gain = _compute_step(
                point, gradient, hessian, fixed_mask, limits, 0.0, factor, free_indices, step
            )
            _start_line_search(point, gradient, step, state, limits)
            state[_VALUE], state[_PREDICTED_GAIN] = value, gain
            if not math.isfinite(gain):
                statuses[row] = _FAILED
            elif gain < tolerance or (decrease >= 0 and gain < stalled_tolerance):
                statuses[row] = _CONVERGED
        elif state[_VALUE] == -math.inf:  # the start point is invalid
            statuses[row] = _FAILED
        elif (
            is_finite
            and state[_BACKTRACK_COUNT] >= _MIN_BACKTRACKS_FOR_CORRECTION
            and noise < decrease < 0.5 * state[_PREVIOUS_DECREASE]
        ):
            # A straight step leaves a curved ridge. Damped steps from the trial point return to
            # the ridge further along it. They continue while each halves the decrease.
            gain = _compute_step(
                trial, gradient, hessian, fixed_mask, limits, _CORRECTION_DAMPING,
                factor, free_indices, correction,
            )  # fmt: skip
            is_correcting = gain > _MIN_CORRECTION_RECOVERY * decrease
            if not is_correcting:
                fraction = _estimate_backtrack_factor(point, trial, gradient, step, state, decrease)
                _backtrack(point, step, state, limits, noise, fraction)
        else:  # reject, and shorten the step
            state[_NONFINITE_COUNT] += 0 if is_finite else 1
            _backtrack(point, step, state, limits, noise, _BACKTRACK_FACTOR)
        state[_PREVIOUS_DECREASE] = decrease if is_correcting else math.inf

        # Finish a row that cannot progress. For any other, write the next trial point.
        is_stalled = state[_STEP_FRACTION] == 0 or state[_NONFINITE_COUNT] > _MAX_NONFINITE_COUNT
        if statuses[row] == _RUNNING and is_stalled:
            statuses[row] = _CONVERGED if state[_PREDICTED_GAIN] < stalled_tolerance else _FAILED
        if statuses[row] == _RUNNING:
            active_rows[active_count] = row
            fraction = state[_STEP_FRACTION] * _BOUND_OVERSHOOT
            for j in range(variable_count):
                target = (
                    trial[j] + correction[j] if is_correcting else point[j] + fraction * step[j]
                )
                clipped = min(max(target, limits[_LOWER, j]), limits[_UPPER, j])
                trial_points[active_count, j] = point[j] if fixed_mask[j] else clipped
            active_count += 1
    return active_count
