"""The input and the output of the estimators of CLs tail probabilities in the marginal ensemble.

`marginal_ensemble` defines the ensemble, using the distribution of the nuisance parameters from
`nuisance_density` and its correction from `nuisance_shrinkage`. There are two estimators:
`marginal_count_tails` for one count, and `marginal_toy_tails` for other data. The latter ranks the
weighted toys of `marginal_toys` by the statistic of `path_statistic`. `marginal_calculator` turns
the estimates into limits.

Both estimators write the standard normal deviates of the density as an *offset* plus the deviates
of the fit under the hypothesis. Small offsets then give data like those observed under every
hypothesis, which keeps the importance weights even when the uncertainties dominate.
"""

from typing import NamedTuple

from bayesnuis.numerics.arrays import Floats


class TailThreshold(NamedTuple):
    """The outcome at which the tails start.

    Attributes
    ----------
    band : float or None
        If given, the outcome is this many standard deviations above the median without signal.
        Otherwise it is the observed one.
    is_floor : bool
        If true, the outcome is the more signal-like of the observed one and that of ``band``.
    """

    band: float | None = None
    is_floor: bool = False


class MarginalTails(NamedTuple):
    """The tail probabilities of each row of data. Every field has the shape (row_count,).

    Attributes
    ----------
    log_signal, log_background : ndarray
        ln p_{s+b} and ln CL_b.
    ratio_error, signal_error : ndarray
        The errors of ln CLs and of ln p_{s+b}.
    tie_fraction : ndarray
        The fraction of p_{s+b} from ties. For one count it is the upper bound, 1.
    """

    log_signal: Floats
    log_background: Floats
    ratio_error: Floats
    signal_error: Floats
    tie_fraction: Floats
