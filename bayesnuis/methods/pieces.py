"""Accepted sets that are unions of closed intervals, or *pieces*."""

from typing import Any

from bayesnuis.methods.base import Method
from bayesnuis.models.model import Model
from bayesnuis.results import Interval

# The (lower, upper) ends of each piece.
Pieces = list[tuple[float, float]]


def merge_pieces(pieces: Pieces) -> Pieces:
    """Return the union of ``pieces`` as disjoint pieces in increasing order."""
    union: Pieces = []
    for lower, upper in sorted(pieces):
        if union and lower <= union[-1][1]:
            union[-1] = (union[-1][0], max(upper, union[-1][1]))
        else:
            union.append((lower, upper))
    return union


def get_hull(pieces: Pieces) -> tuple[float, float]:
    """Return the lowest and the highest end of sorted, disjoint ``pieces``."""
    return pieces[0][0], pieces[-1][1]


def build_interval_from_pieces(
    method: Method, model: Model, level: float, pieces: Pieces, **fields: Any
) -> Interval:
    """Build the `Interval` that spans ``pieces``, with a note on any gaps.

    Parameters
    ----------
    method : Method
        Its `Method.build_interval` receives ``model``, ``level`` and ``fields``.
    pieces : list of (float, float)
        The accepted ranges of the POI: at least one, disjoint and in increasing order.

    Returns
    -------
    Interval
    """
    if len(pieces) > 1:
        note = "The accepted set has holes: the ends are its hull, and `pieces` lists its parts."
        fields["notes"] = (*fields.get("notes", ()), note)
    return method.build_interval(model, level, *get_hull(pieces), pieces=pieces, **fields)
