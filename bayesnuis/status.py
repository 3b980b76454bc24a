"""The status of a table row, and the conversion of an exception to one.

A study such as `bn.compare` has one row for each calculation. If one raises, its row gets a
`Status` and a reason, and the other rows are still computed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

from bayesnuis.errors import BayesnuisError, ImproperPosterior, NotApplicable


class Status(StrEnum):
    """How the calculation of one row ended. A member compares and prints as its string.

    The strings are written to files, so they must never change.

    Attributes
    ----------
    OK
        The row has a result.
    EMPTY
        The result is an empty set.
    UNCONSTRAINED
        The result has an infinite uncertainty.
    IMPROPER
        The calculation raised `ImproperPosterior`.
    NOT_APPLICABLE
        It raised `NotApplicable`.
    FAILED
        It raised any other exception, or did not converge.
    """

    OK = "ok"
    EMPTY = "empty"
    UNCONSTRAINED = "unconstrained"
    IMPROPER = "improper"
    NOT_APPLICABLE = "not applicable"
    FAILED = "failed"

    def __repr__(self) -> str:
        return repr(self.value)

    @classmethod
    def from_error(cls, error: Exception) -> Status:
        """Return the status of a calculation that raised ``error``."""
        if isinstance(error, ImproperPosterior):
            return cls.IMPROPER
        if isinstance(error, NotApplicable):
            return cls.NOT_APPLICABLE
        return cls.FAILED


# The statuses of a row that has no result.
ERROR_STATUSES = (Status.IMPROPER, Status.NOT_APPLICABLE, Status.FAILED)


@dataclass(frozen=True)
class Failure:
    """The exception of a calculation that gave no result."""

    error: Exception

    @property
    def status(self) -> Status:
        """The one of `ERROR_STATUSES` that describes the exception."""
        return Status.from_error(self.error)

    @property
    def reason(self) -> str:
        """The message, with the exception's type if it is unexpected or there is no message."""
        if isinstance(self.error, BayesnuisError) and str(self.error):
            return str(self.error)
        return f"{type(self.error).__name__}: {self.error}"


def run_with_status[T](
    compute: Callable[[], T],
    error_types: type[Exception] | tuple[type[Exception], ...] = BayesnuisError,
) -> T | Failure:
    """Run the calculation of one row, so that its failure does not stop the other rows.

    Parameters
    ----------
    compute : callable
        The calculation, which takes no arguments.
    error_types : exception class or tuple of them, default BayesnuisError
        The exceptions to catch. Any other propagates.

    Returns
    -------
    object or Failure
        The value of ``compute()``, or the status and the reason if it raised.
    """
    try:
        return compute()
    except error_types as error:
        return Failure(error)
