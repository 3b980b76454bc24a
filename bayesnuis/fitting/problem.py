"""The input of a fit strategy, `FitProblem`, and operations on its output, `Maxima`.

A *strategy* is an optimizer (see `strategies`). `Maxima` is a batch of results, with one row for
each fit in its fields ``point``, ``value`` (ln L) and ``converged``.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayesnuis.graph.backends.program import Program
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.numerics.arrays import Bools, Floats, Ints

if TYPE_CHECKING:
    from bayesnuis.numerics.optimize.newton import Maxima

DEFAULT_TOLERANCE = 1e-10  # in ln L
# In ranking fits, one that converged is preferred to a failed one that is less than this higher.
CONVERGENCE_BONUS = 1e-3


class FitProblem(NamedTuple):
    """A batch of independent maximizations of one likelihood, within its bounds.

    Attributes
    ----------
    likelihood : Likelihood
    data : ndarray, shape (fit_count, column_count) or (1, column_count)
        The data of each fit, or one row for all.
    start : ndarray, shape (fit_count, parameter_count)
        The start point of each fit.
    fixed_mask : ndarray of bool, shape (fit_count, parameter_count) or (1, parameter_count)
        The parameters that keep their values in ``start``.
    tolerance : float
        A fit has converged when its predicted remaining gain in ln L is below this.
    custom_program : Program or None
        An objective that replaces ln L, with the outputs of `Likelihood.hessian_program`.
    """

    likelihood: Likelihood
    data: Floats
    start: Floats
    fixed_mask: Bools
    tolerance: float = DEFAULT_TOLERANCE
    custom_program: Program | None = None

    @property
    def gradient_program(self) -> Program:
        """The program whose rows hold the objective in column 0, followed by its gradient."""
        return self.custom_program or self.likelihood.gradient_program

    @property
    def hessian_program(self) -> Program:
        """The program with the output of `gradient_program`, and the Hessian as its Jacobian."""
        return self.custom_program or self.likelihood.hessian_program

    def compute_objective(self, points: Floats) -> Floats:
        """Compute the objective at one point for each fit.

        Parameters
        ----------
        points : ndarray, shape (fit_count, parameter_count)
            The point of each fit.

        Returns
        -------
        ndarray, shape (fit_count,)
            ln L for the data of each fit, or the value of ``custom_program``.
        """
        return self.gradient_program(points, self.data)[:, 0]


class ReplacementTolerance(NamedTuple):
    """The gain in ln L that a candidate fit needs in order to replace the current one.

    A negative gain lets a slightly lower candidate replace the current fit.

    Attributes
    ----------
    converged : float
        The gain needed if both fits converged.
    recovered : float
        The gain needed if only the candidate converged.
    failed : float or None
        The gain needed if the candidate did not converge. None rejects such a candidate.
    is_inclusive : bool
        Whether exactly the needed gain suffices.
    """

    converged: float
    recovered: float
    failed: float | None = None
    is_inclusive: bool = False


def update_best_fits(
    best_fits: Maxima, rows: Ints | slice, candidates: Maxima, *, tolerance: ReplacementTolerance
) -> Bools:
    """Replace fits, in place, by the candidates that improve on them.

    Parameters
    ----------
    best_fits : Maxima
        The current fits.
    rows : ndarray of int, shape (candidate_count,), or slice
        The row of ``best_fits`` with which each candidate competes. If a row repeats, the highest
        of its accepted candidates is stored, with `CONVERGENCE_BONUS` for one that converged.
    candidates : Maxima
        The new fits, one for each of ``rows``.
    tolerance : ReplacementTolerance
        The gain in ln L that a candidate needs.

    Returns
    -------
    ndarray of bool, shape (candidate_count,)
        Whether each candidate was accepted.
    """
    converged_gain = np.where(best_fits.converged[rows], tolerance.converged, tolerance.recovered)
    needed_gain = np.where(candidates.converged, converged_gain, tolerance.failed or 0.0)
    compare = np.greater_equal if tolerance.is_inclusive else np.greater
    is_accepted = compare(candidates.value, best_fits.value[rows] + needed_gain)
    if tolerance.failed is None:
        is_accepted &= candidates.converged

    # A slice has no repeated rows, so a batch that is accepted in full needs no sorting.
    if isinstance(rows, slice):
        if is_accepted.all():
            best_fits.assign_rows(rows, candidates)
            return is_accepted
        rows = np.arange(len(best_fits.value))[rows]
    indices = np.flatnonzero(is_accepted)
    ranks = candidates.value[indices] + CONVERGENCE_BONUS * candidates.converged[indices]
    indices = indices[np.argsort(ranks)]  # of several assignments to one row, the last one stays
    best_fits.assign_rows(rows[indices], candidates.select_rows(indices))
    return is_accepted


def build_failed_fits(points: Floats) -> Maxima:
    """Return fits at ``points``, which is not copied, that have ln L = −∞ and did not converge."""
    from bayesnuis.numerics.optimize.newton import Maxima

    return Maxima(points, np.full(len(points), -np.inf), np.zeros(len(points), dtype=bool))


def concatenate_fits(batches: Iterable[Maxima]) -> Maxima:
    """Join one or more batches of fits into a new batch."""
    from bayesnuis.numerics.optimize.newton import Maxima

    return Maxima._make(map(np.concatenate, zip(*batches, strict=True)))


def select_batch_rows[T: np.generic](array: NDArray[T], rows: Ints | slice) -> NDArray[T]:
    """Return ``array[rows]``, or ``array`` itself if it is a single row that serves every fit.

    Parameters
    ----------
    array : ndarray, shape (fit_count, width), (1, width) or (width,)
        Data, start points or a mask, as in `FitProblem`.
    rows : ndarray of int, or slice
        The fits to select.

    Returns
    -------
    ndarray
        An array that broadcasts against the selected fits.
    """
    return array[rows] if array.ndim == 2 and len(array) > 1 else array
