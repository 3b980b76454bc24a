"""The common parts of scans, which compute one method's interval for each of many models."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from bayesnuis.columns import INTERVAL_COLUMNS, Column
from bayesnuis.methods.base import Method, interval
from bayesnuis.models.model import Model
from bayesnuis.results import Interval, PoiResult, format_interval_name
from bayesnuis.status import Failure, Status, run_with_status


@dataclass(frozen=True, repr=False, kw_only=True)
class IntervalScan(PoiResult):
    """The settings that every row of a scan shares.

    Attributes
    ----------
    level : float
        The confidence or credibility level.
    kind, method : str
        The kind of interval, such as ``"upper"``, and the name of the method.
    """

    level: float
    kind: str
    method: str

    @property
    def interval_label(self) -> str:
        """A phrase such as "95% upper limit on mu"."""
        return f"{format_interval_name(self.level, self.kind)} on {self.poi}"

    def declare_columns(self) -> Iterable[Column]:
        """Declare the ends of the intervals, and their numerical error."""
        return INTERVAL_COLUMNS


def try_interval(model: Model, method: Method, level: float, seed: int) -> tuple[Interval, Status]:
    """Compute an interval, and turn a failure into a status.

    Parameters
    ----------
    model, method, level, seed
        As for `bn.interval`.

    Returns
    -------
    interval : Interval
        After a failure its ends are NaN, and its note is the cause.
    status : Status
        ``"ok"``, ``"empty"``, ``"improper"``, ``"not applicable"`` or ``"failed"``.
    """
    result = run_with_status(lambda: interval(model, method, level=level, seed=seed))
    if isinstance(result, Failure):
        return Interval(math.nan, math.nan, error=math.nan, notes=(result.reason,)), result.status
    return result, Status.EMPTY if result.empty else Status.OK
