"""The result of `bn.region`."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesnuis.columns import ERROR_COLUMN, Column, ColumnKind
from bayesnuis.errors import ModelError
from bayesnuis.numerics.arrays import Floats, StoredFloats
from bayesnuis.results import PoiResult, format_percent
from bayesnuis.status import Status


@dataclass(frozen=True)
class Contour:
    """The region of one method at one level. ``(x, y) in contour`` tests a point.

    Attributes
    ----------
    method : str
        ``"MINOS"``, or ``"Bayes"`` followed by the prior.
    level : float
        The confidence or credibility level.
    rings : tuple of ndarray, each of shape (point_count, 2)
        Closed outlines. One that lies inside another is a hole.
    ranges : tuple of (float, float)
        The lower and upper extent in each parameter. An open region has an infinite end.
    error : float
        The numerical error of the level that the outline represents.
    engine : str
        ``"profile"``, ``"quadrature"`` or ``"draws"``.
    status : Status
        ``"ok"``, ``"improper"``, ``"failed"`` or ``"not applicable"``.
    """

    method: str
    level: float
    rings: tuple[StoredFloats, ...] = ()
    ranges: tuple[tuple[float, float], ...] = ((math.nan, math.nan),) * 2
    error: float = math.nan
    engine: str = ""
    status: Status = Status.OK

    def __contains__(self, point: Sequence[float]) -> bool:
        return contains_point(self.rings, *point)


@dataclass(frozen=True, repr=False)
class Region(PoiResult):
    """MINOS contours and highest-density credible regions of two parameters.

    Attributes
    ----------
    parameters : tuple of str
        The names of the two parameters.
    rows : tuple of Contour
        One for each method and level.
    best : tuple of float
        The best fit of the two parameters.
    """

    parameters: tuple[str, str]
    rows: tuple[Contour, ...]
    best: tuple[float, float]

    @property
    def minos(self) -> Contour:
        """The profile-likelihood region at the first level."""
        return self._find_first_contour("MINOS")

    @property
    def credible(self) -> Contour:
        """The credible region at the first level."""
        return self._find_first_contour("Bayes")

    def _find_first_contour(self, method_prefix: str) -> Contour:
        for contour in self.rows:
            if contour.method.startswith(method_prefix):
                return contour
        raise ModelError(f"no {method_prefix} region was asked for")

    @property
    def title(self) -> str:
        return "Regions of {} and {}".format(*self.parameters)

    def build_table_rows(self) -> list[dict[str, Any]]:
        rows = []
        for contour in self.rows:
            row: dict[str, Any] = {"method": contour.method, "level": format_percent(contour.level)}
            for name, (lower, upper) in zip(self.parameters, contour.ranges, strict=True):
                row[f"{name} lower"] = float(lower)
                row[f"{name} upper"] = float(upper)
            rows.append(row | {"error": contour.error, "status": contour.status})
        return rows

    def declare_columns(self) -> Iterable[Column]:
        """Declare the range of each parameter, and the numerical error of the level."""
        for name in self.parameters:
            end_columns = (f"{name} lower", f"{name} upper")
            for end_column in end_columns:
                yield Column(end_column, ColumnKind.RANGE_END, end_columns=end_columns)
        yield ERROR_COLUMN


def contains_point(rings: tuple[Floats, ...], x: float, y: float) -> bool:
    """Return whether (x, y) is on one of the closed ``rings``, or inside an odd number of them.

    This counts the segments that a horizontal ray from the point crosses.

    Parameters
    ----------
    rings : tuple of ndarray, each of shape (point_count, 2)
        Polygons, each with its last vertex equal to its first.
    x, y : float
        The coordinates of the point.

    Returns
    -------
    bool
    """
    crossing_count = 0
    for ring in rings:
        # The segments run from (x0, y0) to (x1, y1).
        x0, y0 = ring[:-1].T
        x1, y1 = ring[1:].T
        is_in_box = (np.minimum(x0, x1) <= x) & (x <= np.maximum(x0, x1))
        is_in_box &= (np.minimum(y0, y1) <= y) & (y <= np.maximum(y0, y1))
        # Positive if the point is to the left of a segment's direction, and 0 if it is on its line.
        cross_products = (x1 - x0) * (y - y0) - (y1 - y0) * (x - x0)
        if (is_in_box & (cross_products == 0)).any():
            return True
        spans_y = (y0 <= y) != (y1 <= y)
        is_to_the_right = (cross_products > 0) == (y1 > y0)
        crossing_count += int((spans_y & is_to_the_right).sum())
    return crossing_count % 2 == 1
