"""Maximum-likelihood fits of many data sets at once.

`_plan_attempts` lists the strategies in the order in which they are tried, fastest first.
`solve_fit_problem` applies each to the fits that have not yet converged, and
`maximize_likelihood` is its interface for callers that need only the maxima.

A *strategy* is an optimizer that maps a `FitProblem` to `Maxima`, a batch of results with the
fields ``point``, ``value`` (ln L) and ``converged``. An *attempt* applies one strategy, from one
start, to the fits that still need it.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayesnuis.errors import ModelError
from bayesnuis.fitting.boundary_strategies import (
    maximize_at_infinite_poi,
    maximize_at_kinks,
    maximize_at_zero_rates,
    maximize_near_singular_bounds,
)
from bayesnuis.fitting.problem import (
    DEFAULT_TOLERANCE,
    FitProblem,
    ReplacementTolerance,
    build_failed_fits,
    select_batch_rows,
    update_best_fits,
)
from bayesnuis.fitting.strategies import (
    Strategy,
    can_share_hessian,
    maximize_with_bfgs,
    maximize_with_lbfgsb,
    maximize_with_minuit,
    maximize_with_newton,
)
from bayesnuis.graph.backends.program import Program
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.numerics.arrays import Bools, Floats, Ints
from bayesnuis.numerics.optimize.peak import locate_peak

if TYPE_CHECKING:
    from bayesnuis.numerics.optimize.newton import Maxima

MAX_HESSIAN_PARAMETERS = 400  # with more parameters, a Hessian costs more than it saves
MIN_SHARED_HESSIAN_FITS = 3  # a smaller batch does not repay the Hessian that BFGS starts from
# The strategies for kinks and singular bounds evaluate the model once for each parameter.
_MAX_PARAMETERS_FOR_SCANS = 100
# Up to this many parameters, Newton's method tries every start before a barrier is used.
_MAX_CHEAP_PARAMETERS = 8
_MAX_MINUIT_FITS = 200  # Minuit is not batched, so it is too slow for more failures
_MAX_BATCH_ROWS = 8192
_MAX_HESSIAN_FLOATS = 2**21  # limits the memory of a batch's Hessians
_NEAR_ZERO_RATE = 1e-4  # a failed fit with a smaller rate has probably stopped at a zero rate
# A maximum that is clearly lower than a point already seen is not the global one.
_ATTEMPT_TOLERANCE = ReplacementTolerance(
    converged=-1e-4, recovered=-1e-4, failed=0.0, is_inclusive=True
)


class FitReport(NamedTuple):
    """The result of `solve_fit_problem`.

    Attributes
    ----------
    maxima : Maxima
        The best result of each fit.
    strategy_names : ndarray of str objects, shape (fit_count,)
        The name of the strategy that gave each row of ``maxima``, such as
        ``"maximize_with_newton"``. If the row converged, that is the strategy that succeeded.
    """

    maxima: Maxima
    strategy_names: NDArray[np.object_]


def find_default_start(likelihood: Likelihood, data: Floats) -> Floats:
    """Find a start point for fits, with a scale for each parameter that has no start value.

    Each such parameter in turn is set to the maximum of ln L along its axis.

    Parameters
    ----------
    likelihood : Likelihood
    data : ndarray, shape (column_count,)
        The data for which ln L is maximized along each axis.

    Returns
    -------
    ndarray, shape (parameter_count,)
        A point within the bounds.
    """
    lower, upper = likelihood.lower, likelihood.upper
    declared_start = [parameter.start for parameter in likelihood.parameters]
    point = np.where(likelihood.fixed_mask, lower, declared_start)
    # A start value that is NaN or outside the bounds counts as unknown.
    unknown_indices = np.flatnonzero(~((point >= lower) & (point <= upper)))

    # The first guess is the middle of a finite range, or else 1, or else one unit inside the bound.
    with np.errstate(invalid="ignore"):
        guess = np.where(np.isfinite(upper - lower), (lower + upper) / 2, 1.0)
    guess = np.clip(guess, lower + (guess <= lower), upper - (guess >= upper))
    point[unknown_indices] = guess[unknown_indices]

    for index in unknown_indices[:MAX_HESSIAN_PARAMETERS]:
        evaluate_slice = partial(compute_likelihood_slice, likelihood, point, data, index)
        peak, width = locate_peak(evaluate_slice, lower[index], upper[index], [point[index]])
        if np.isfinite(width):
            # Stay off the bounds, so that the point also suits toys with more counts than the data.
            margin = min(width / 4, (upper[index] - lower[index]) / 4)
            point[index] = np.clip(peak, lower[index] + margin, upper[index] - margin)
    return point


def build_slice_points(point: Floats, index: int, values: Floats) -> Floats:
    """Build points that differ in one parameter only.

    Parameters
    ----------
    point : ndarray, shape (parameter_count,)
        The values of the other parameters.
    index : int
        The index of the parameter that varies.
    values : ndarray, shape (value_count,)
        The values of that parameter.

    Returns
    -------
    ndarray, shape (value_count, parameter_count)
        Copies of ``point``, with ``values`` in the column ``index``.
    """
    points = np.tile(point, (len(values), 1))
    points[:, index] = values
    return points


def compute_likelihood_slice(
    likelihood: Likelihood, point: Floats, data: Floats, index: int, values: Floats
) -> Floats:
    """Compute ln L along one parameter, with the others fixed.

    Parameters
    ----------
    likelihood : Likelihood
    point : ndarray, shape (parameter_count,)
        The values of the other parameters.
    data : ndarray, shape (column_count,)
        The values of the observations.
    index : int
        The index of the parameter that varies.
    values : ndarray, shape (value_count,)
        The values of that parameter.

    Returns
    -------
    ndarray, shape (value_count,)
        ln L at each of ``values``.
    """
    return likelihood.compute_log_likelihood(build_slice_points(point, index, values), data)


def maximize_likelihood(
    likelihood: Likelihood,
    data: Floats,
    starts: Sequence[Floats],
    fixed_mask: Bools,
    *,
    tolerance: float = DEFAULT_TOLERANCE,
    program: Program | None = None,
    retry: bool = True,
) -> Maxima:
    """Find a local maximum of ln L for each row of ``data``, or of the first of ``starts``.

    Each array may have one row, which then serves every fit.

    Parameters
    ----------
    likelihood : Likelihood
    data : ndarray, shape (fit_count, column_count)
        The data of each fit.
    starts : sequence of ndarray, shape (fit_count, parameter_count)
        The start points. Those after the first are used only for fits that fail.
    fixed_mask : ndarray of bool, shape (fit_count, parameter_count)
        The parameters that keep their values in the first start, besides those with equal bounds.
    tolerance : float, default 1e-10
        A fit has converged when its predicted remaining gain in ln L is below this.
    program : Program, optional
        An objective that replaces ``likelihood.hessian_program``.
    retry : bool, default True
        Whether the slower strategies are tried on fits that fail from every start.

    Returns
    -------
    Maxima
        The caller must check ``converged``.

    Raises
    ------
    ModelError
        If the likelihood has a ``missing_role_message``, and there is no ``program``.
    """
    if likelihood.missing_role_message and program is None:
        raise ModelError(likelihood.missing_role_message)
    data, first_start = np.atleast_2d(data, starts[0])
    fit_count = max(len(data), len(first_start)) if len(data) else 0
    if len(first_start) != fit_count:
        first_start = first_start.repeat(fit_count, axis=0)
    all_fixed_mask = np.atleast_2d(fixed_mask | likelihood.fixed_mask)
    problem = FitProblem(likelihood, data, first_start, all_fixed_mask, tolerance, program)
    return solve_fit_problem(problem, starts[1:], retry=retry).maxima


def solve_fit_problem(
    problem: FitProblem, fallback_starts: Sequence[Floats] = (), *, retry: bool = True
) -> FitReport:
    """Apply the strategies in order, until every fit has converged.

    Parameters
    ----------
    problem : FitProblem
        Its ``fixed_mask`` includes the parameters whose bounds are equal.
    fallback_starts : sequence of ndarray, shape (fit_count, parameter_count) or (parameter_count,)
        Further start points for the fits that fail from ``problem.start``.
    retry : bool, default True
        Whether the slower strategies are tried on fits that fail from every start.

    Returns
    -------
    FitReport
    """
    strategy_names = np.full(len(problem.start), "", dtype=object)
    report = FitReport(build_failed_fits(problem.start.copy()), strategy_names)
    for attempt in _plan_attempts(problem, [problem.start, *fallback_starts], retry):
        _run_attempt(problem, attempt, report)
        if report.maxima.converged.all():
            break
    return report


def _select_unconverged(problem: FitProblem, fits: Maxima) -> Bools:
    """Select the fits that have not converged."""
    return ~fits.converged


def _select_impossible(problem: FitProblem, fits: Maxima) -> Bools:
    """Select the fits that have found no point with a positive likelihood."""
    return fits.value == -np.inf


def _select_near_zero_rate(problem: FitProblem, fits: Maxima) -> Bools:
    """Select the fits that have stopped, without converging, where a rate is almost 0."""
    rates = problem.likelihood.compute_rates(fits.point, problem.data)
    return ~fits.converged & ((rates > 0) & (rates < _NEAR_ZERO_RATE)).any(axis=1)


class _Attempt(NamedTuple):
    """One application of a strategy, to the first ``max_fit_count`` fits of ``select_fits``.

    A ``start`` of None means the best point that each fit has found so far.
    """

    strategy: Strategy
    start: Floats | None = None
    select_fits: Callable[[FitProblem, Maxima], Bools] = _select_unconverged
    max_fit_count: int | None = None


def _plan_attempts(problem: FitProblem, starts: list[Floats], retry: bool) -> Iterator[_Attempt]:
    """Yield the attempts in order. It is lazy because most problems need only the first."""
    fit_count, parameter_count = problem.start.shape
    is_too_large_for_hessian = parameter_count > MAX_HESSIAN_PARAMETERS
    starts_with_gradients = problem.custom_program is None and (
        is_too_large_for_hessian
        or (fit_count >= MIN_SHARED_HESSIAN_FITS and can_share_hessian(problem.fixed_mask))
    )

    def plan_zero_rate_attempt() -> Iterator[_Attempt]:
        # Newton's method would spend dozens of costly steps on reaching the same zero rate again.
        if retry and problem.likelihood.poisson_mask.any():
            yield _Attempt(maximize_at_zero_rates, starts[0], _select_near_zero_rate)

    # A large model starts without a Hessian at each step. Every fit begins with ln L = −∞, so
    # `_select_impossible` selects all for the first start, and then only those still at −∞.
    if starts_with_gradients:
        strategy: Strategy = (
            maximize_with_lbfgsb if is_too_large_for_hessian else maximize_with_bfgs
        )
        for start in starts:
            yield _Attempt(strategy, start, _select_impossible)
        yield from plan_zero_rate_attempt()
        yield _Attempt(maximize_with_newton)

    # Newton's method from each start in turn.
    yield _Attempt(maximize_with_newton, starts[0])
    if not starts_with_gradients and parameter_count > _MAX_CHEAP_PARAMETERS:
        yield from plan_zero_rate_attempt()
    for start in starts[1:]:
        yield _Attempt(maximize_with_newton, start)

    if retry:
        yield from _list_retry_attempts(problem, starts)


def _list_retry_attempts(problem: FitProblem, starts: list[Floats]) -> list[_Attempt]:
    """List, in order, the slower attempts for fits at which Newton's method has failed."""
    layout = problem.likelihood.layout
    can_scan_parameters = len(layout.names) <= _MAX_PARAMETERS_FOR_SCANS
    attempts = []
    if can_scan_parameters:
        attempts.append(_Attempt(maximize_at_kinks))
    if layout.has_poi and not problem.fixed_mask[:, layout.poi_index].any():
        attempts.append(_Attempt(maximize_at_infinite_poi))
        attempts.append(_Attempt(maximize_with_newton))
    if problem.likelihood.poisson_mask.any():
        attempts.append(_Attempt(maximize_at_zero_rates, starts[0]))
        attempts.append(_Attempt(maximize_at_zero_rates, starts[-1]))
    if can_scan_parameters:
        attempts.append(_Attempt(maximize_near_singular_bounds))
        attempts.append(_Attempt(maximize_near_singular_bounds, starts[-1]))
    attempts.append(_Attempt(maximize_with_minuit, max_fit_count=_MAX_MINUIT_FITS))
    return attempts


def _run_attempt(problem: FitProblem, attempt: _Attempt, report: FitReport) -> None:
    """Run a strategy on the selected fits, in batches, and store its improvements in ``report``."""
    likelihood = problem.likelihood
    fits, strategy_names = report
    start = fits.point.copy() if attempt.start is None else attempt.start
    pending_rows = attempt.select_fits(problem, fits).nonzero()[0][: attempt.max_fit_count]
    for rows in _split_rows(problem, attempt.strategy, pending_rows):
        fixed_mask = select_batch_rows(problem.fixed_mask, rows)
        bounded_start = np.minimum(
            np.maximum(select_batch_rows(start, rows), likelihood.lower), likelihood.upper
        )
        # A fixed parameter keeps its value in the original start, even outside its bounds.
        batch = problem._replace(
            data=select_batch_rows(problem.data, rows),
            start=np.where(fixed_mask, problem.start[rows], bounded_start),
            fixed_mask=fixed_mask,
        )
        candidates = attempt.strategy(batch)
        is_accepted = update_best_fits(fits, rows, candidates, tolerance=_ATTEMPT_TOLERANCE)
        # Indexing by an array makes a copy, so the names are written back.
        batch_names = strategy_names[rows]
        batch_names[is_accepted] = attempt.strategy.__name__
        strategy_names[rows] = batch_names


def _split_rows(problem: FitProblem, strategy: Strategy, rows: Ints) -> list[Ints | slice]:
    """Split ``rows`` into batches that fit in memory. All rows are a slice, which avoids copies."""
    fit_count, parameter_count = problem.start.shape
    batch_size = _MAX_BATCH_ROWS
    if strategy is not maximize_with_bfgs:  # BFGS limits the memory of its own matrices
        batch_size = max(min(_MAX_HESSIAN_FLOATS // parameter_count**2, _MAX_BATCH_ROWS), 1)
    if 0 < len(rows) == fit_count <= batch_size:
        return [slice(None)]
    return [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
