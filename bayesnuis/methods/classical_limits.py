"""Conventions of classical intervals: the tail probabilities, and ends that are not clipped."""

from bayesnuis.methods.base import Method
from bayesnuis.models.model import Model
from bayesnuis.results import Interval


def compute_tail_probabilities(kind: str, level: float) -> tuple[float, float]:
    """Divide 1 − ``level`` between the two ends of an interval.

    Returns
    -------
    lower_tail, upper_tail : float
        The probability beyond each end. It is 0 at the open end of an ``"upper"`` or ``"lower"``
        limit. For any other ``kind`` the two are equal.
    """
    alpha = 1 - level
    if kind == "upper":
        return 0.0, alpha
    if kind == "lower":
        return alpha, 0.0
    return alpha / 2, alpha / 2


def build_unclipped_interval(
    method: Method, model: Model, level: float, lower: float, upper: float
) -> Interval:
    """Build the result of a ``method`` whose ends may lie outside the bounds of the POI.

    The open end of a one-sided limit is clipped to its bound, unless the limit itself is beyond
    that bound. The result has a note if either end is outside the bounds.

    Parameters
    ----------
    method : Method
        Gives the label and the ``kind``.
    model : Model
        Gives the bounds.
    level : float
        The confidence level.
    lower, upper : float
        The ends, before any clipping.

    Returns
    -------
    Interval
    """
    lower_bound, upper_bound = model.bounds
    if method.kind == "upper" and lower_bound <= upper:
        lower = max(lower, lower_bound)
    if method.kind == "lower" and lower <= upper_bound:
        upper = min(upper, upper_bound)
    notes = []
    if lower < lower_bound or upper > upper_bound:
        notes.append(f"The ends are not clipped to the bounds of {model.poi}.")
    return method.build_interval(model, level, lower, upper, notes=notes)
