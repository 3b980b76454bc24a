"""The policy for toys whose fits failed, which every estimate of a tail probability follows.

A failed fit has the statistic NaN, and counts as extreme. That can only raise p, by at most the
total probability f of the failed fits.

* If f is at most 5% of p, the estimate stands, and f/p is added to its relative error.
* Otherwise p is only an upper bound. A result that can be marked as a bound is marked, provided
  that f itself is at most 5%. Any other calculation raises `ConvergenceError`.

A p-value that is only compared with a test size alpha needs no relative precision below alpha, so
max(p, alpha) then replaces p. Quantiles, moments and histograms exclude failed fits.
"""

import numpy as np

from bayesnuis.errors import ConvergenceError
from bayesnuis.numerics.arrays import Floats

# A change of 5% in p moves Z by 0.02 at Z = 2, and by less beyond.
MAX_FAILED_FRACTION = 0.05
FAILED_FITS_BOUND_NOTE = (
    f"Failed fits make up more than {MAX_FAILED_FRACTION:.0%} of p, so it is an upper bound."
)


def compute_failed_fraction(
    statistics: Floats, log_weights: Floats, log_p: float | Floats
) -> Floats:
    """Compute f/p, the total probability of the failed fits over a tail probability.

    Parameters
    ----------
    statistics : ndarray, shape (toy_count,)
        NaN where a fit failed.
    log_weights : ndarray, shape (..., toy_count)
        The log-probabilities of the toys.
    log_p : float or ndarray, shape (...)
        ln p, or ln max(p, alpha). The tail includes the failed fits, so f is 0 if p is.

    Returns
    -------
    ndarray, shape (...)
    """
    is_failed = np.isnan(statistics)
    if not is_failed.any():
        return np.zeros(log_weights.shape[:-1])
    log_failed = np.logaddexp.reduce(log_weights[..., is_failed], axis=-1)
    return np.exp(log_failed - np.where(log_failed > -np.inf, log_p, 0.0))


def validate_failed_fraction(
    failed_fraction: float, failed_count: int, toy_count: int, poi_value: float | None = None
) -> None:
    """Raise `ConvergenceError` if ``failed_fraction`` exceeds `MAX_FAILED_FRACTION`.

    Parameters
    ----------
    failed_fraction : float
        The probability of the failed fits, relative to the probability that is estimated.
    failed_count, toy_count : int
        For the message.
    poi_value : float, optional
        The tested value, for the message.
    """
    if failed_fraction > MAX_FAILED_FRACTION:
        location = "" if poi_value is None else f" at the POI value {poi_value:g}"
        raise ConvergenceError(
            f"the fits of {failed_count} of {toy_count} toys failed{location}; bound or fix the "
            "parameters that the data do not constrain, or use a method without toys, such as "
            "Minos or an asymptotic calculator"
        )


def format_failed_fits_note(failed_count: int) -> str:
    """Format the note for a result in which ``failed_count`` fits failed."""
    return f"The fits of {failed_count} toys failed; they count as extreme."
