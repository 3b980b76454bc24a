"""The base classes of all results, the `Interval` result, and the wording of their titles.

A result is a frozen dataclass. It gives its table as rows of values, and `columns` formats them.
`SeededResult` adds the notes and the random seed, and `PoiResult` the name and unit of the
parameter of interest (POI).
"""

import dataclasses
import html
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from bayesnuis.columns import INTERVAL_COLUMNS, Column, FormattedTable, TableStyle, format_table
from bayesnuis.status import Status

if TYPE_CHECKING:
    import pandas as pd

_ONE_SIDED_KINDS = ("upper", "lower")
_METADATA_FIELDS = ("notes", "seed", "poi", "unit")


def convert_to_json(value: Any) -> Any:
    """Convert ``value`` recursively to the types of strict JSON.

    Results, dataclasses and mappings are converted to dicts; arrays and tuples to lists; NaN and
    infinity to ``None``; a `Status` to its string. Any other value is returned unchanged.
    """
    if isinstance(value, Result):
        return value.to_dict()
    if dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        return {field.name: convert_to_json(getattr(value, field.name)) for field in fields}
    if isinstance(value, Mapping):
        return {str(key): convert_to_json(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return convert_to_json(value.tolist())
    if isinstance(value, list | tuple):
        return [convert_to_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return _convert_status(value)


def _convert_status(value: Any) -> Any:
    """Convert a `Status` to a plain string, and return any other value unchanged."""
    return value.value if isinstance(value, Status) else value


class Result:
    """Base class of results: immutable records that print as a table, in text or in HTML.

    A subclass is a frozen dataclass (with ``repr=False``) that implements `build_table_rows`. Its
    fields hold only data, so that it can be stored and plotted without the model.

    Attributes
    ----------
    max_printed_row_count : int or None
        The number of rows after which the printed table is truncated. `to_frame` has all rows.
    """

    max_printed_row_count: ClassVar[int | None] = None

    @property
    def title(self) -> str:
        """The line printed above the table."""
        return type(self).__name__

    def build_table_rows(self) -> list[dict[str, Any]]:
        """Build the rows that are printed and that `to_frame` returns.

        Returns
        -------
        list of dict
            For each row, the value in each column. All rows have the same keys.
        """
        raise NotImplementedError

    def declare_columns(self) -> Iterable[Column]:
        """Return the format of each column whose floats are not plain numbers."""
        return ()

    def select_printed_columns(self, rows: list[dict[str, Any]]) -> list[str]:
        """Return the names of the columns to print for the nonempty ``rows``: by default, all."""
        return list(rows[0])

    def collect_remarks(self) -> tuple[str, ...]:
        """Return the sentences printed below the table."""
        return ()

    def to_dict(self) -> dict[str, Any]:
        """Convert the result to strict JSON data.

        Returns
        -------
        dict
            The value of each field. Tables are under ``"rows"``. NaN and infinity are ``None``.
        """
        # Inherited fields are declared first, but the metadata belongs after the numbers.
        fields = sorted(
            dataclasses.fields(self),  # type: ignore[arg-type]
            key=lambda field: field.name in _METADATA_FIELDS,
        )
        return {field.name: convert_to_json(getattr(self, field.name)) for field in fields}

    def to_frame(self) -> pd.DataFrame:
        """Convert the printed table to a ``pandas.DataFrame``, without rounding."""
        import pandas as pd

        return pd.DataFrame(
            [
                {name: _convert_status(value) for name, value in row.items()}
                for row in self.build_table_rows()
            ]
        )

    def format_table(
        self, style: TableStyle = TableStyle.TERMINAL, *, truncate: bool = True
    ) -> FormattedTable:
        """Format the table as text.

        Parameters
        ----------
        style : TableStyle, default TableStyle.TERMINAL
            How many digits to keep.
        truncate : bool, default True
            Whether to omit the rows after `max_printed_row_count`.

        Returns
        -------
        FormattedTable
        """
        rows = self.build_table_rows()[: self.max_printed_row_count if truncate else None]
        names = self.select_printed_columns(rows) if rows else []
        declared_columns = {column.name: column for column in self.declare_columns()}
        columns = [declared_columns.get(name) or Column(name) for name in names]
        return format_table(columns, rows, style)

    def __repr__(self) -> str:
        rows = self.format_table().cells
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]
        notes = [f"Note: {note}" for note in self.collect_remarks()]
        return "\n".join([self.title, *lines, *notes])

    def _repr_html_(self) -> str:
        rows = ""
        for row_index, row in enumerate(self.format_table().cells):
            tag = "th" if row_index == 0 else "td"
            rows += "<tr>" + "".join(_format_html_element(tag, cell) for cell in row) + "</tr>"
        notes = "".join(_format_html_element("p", note) for note in self.collect_remarks())
        table = f"<table>{_format_html_element('caption', self.title)}{rows}</table>"
        # These classes stop a notebook's MathJax from parsing a user's "$" as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}{notes}</div>'


@dataclass(frozen=True, repr=False, kw_only=True)
class SeededResult(Result):
    """A result with notes and a seed. These fields are keyword-only.

    Attributes
    ----------
    notes : tuple of str, default ()
        The warnings and remarks printed below the table.
    seed : int or None, default None
        The seed that reproduces the result, if it used random numbers.
    """

    notes: tuple[str, ...] = ()
    seed: int | None = None

    def collect_remarks(self) -> tuple[str, ...]:
        """Return the sentences printed below the table: by default, the notes."""
        return self.notes


@dataclass(frozen=True, repr=False, kw_only=True)
class PoiResult(SeededResult):
    """A result on the parameter of interest. These fields are keyword-only.

    Attributes
    ----------
    poi : str, default "mu"
        The name of the parameter of interest.
    unit : str, default ""
        Its unit.
    """

    poi: str = "mu"
    unit: str = ""


def _format_html_element(tag: str, text: str) -> str:
    """Escape ``text`` and enclose it in an HTML element."""
    return f"<{tag}>{html.escape(text)}</{tag}>"


def format_percent(level: float) -> str:
    """Format a probability as a percentage, with enough digits to differ from 0% and 100%.

    Examples are ``68.27%``, ``95%`` and ``99.999943%``.
    """
    if not 0 < level < 1:
        return f"{100 * level:g}%"
    # Keep two significant digits of the distance to 0% or 100%, and at least two decimals.
    decimal_count = max(2, 1 - math.floor(math.log10(100 * min(level, 1 - level))))
    return f"{100 * level:.{decimal_count}f}".rstrip("0").rstrip(".") + "%"


def format_interval_name(level: float, kind: str) -> str:
    """Format the name of an interval, such as ``95% upper limit`` or ``68% central interval``."""
    noun = "limit" if kind in _ONE_SIDED_KINDS else "interval"
    return f"{format_percent(level)} {kind} {noun}"


def format_endpoint_name(level: float, kind: str) -> str:
    """Format the name of a one-sided limit, or of the upper end of a two-sided interval."""
    name = format_interval_name(level, kind)
    return name if kind in _ONE_SIDED_KINDS else f"upper end of the {name}"


def format_with_unit(name: str, unit: str) -> str:
    """Format a label as ``name [unit]``, or as ``name`` if ``unit`` is empty."""
    return f"{name} [{unit}]" if unit else name


@dataclass(frozen=True, repr=False)
class Interval(PoiResult):
    """A credible or confidence set for the parameter of interest.

    It unpacks as ``lower, upper = interval``, and ``value in interval`` tests whether ``value``
    is in one of its `pieces`.

    Attributes
    ----------
    lower, upper : float
        The smallest and the largest value in the set. Both are NaN if the set is empty.
    level : float, default NaN
        The credibility or confidence level.
    kind : str, default "central"
        The kind of interval, such as ``"central"``, ``"hpd"``, ``"upper"`` or ``"lower"``.
    method : str, default ""
        The name of the method that computed it.
    error : float, default 0
        The larger of the numerical errors (of integration or sampling) of the two ends.
    pieces : tuple of (float, float), default ()
        The connected parts of the set. If omitted, the one piece is (lower, upper). An empty set
        has none.
    empty : bool, default False
        Whether the set contains no value.
    notes, seed, poi, unit
        Keyword-only, as in `PoiResult`. Duplicate notes are removed.
    """

    lower: float
    upper: float
    level: float = math.nan
    kind: str = "central"
    method: str = ""
    error: float = 0.0
    pieces: tuple[tuple[float, float], ...] = ()
    empty: bool = False

    def __post_init__(self) -> None:
        # Convert NumPy scalars to built-in types. A frozen dataclass needs `object.__setattr__`.
        pieces = () if self.empty else (self.pieces or ((self.lower, self.upper),))
        pieces = tuple((float(lower), float(upper)) for lower, upper in pieces)
        for name in ("lower", "upper", "level", "error"):
            object.__setattr__(self, name, float(getattr(self, name)))
        object.__setattr__(self, "pieces", pieces)
        object.__setattr__(self, "empty", bool(self.empty))
        object.__setattr__(self, "notes", tuple(dict.fromkeys(map(str, self.notes))))

    def __iter__(self) -> Iterator[float]:
        return iter((self.lower, self.upper))

    def __contains__(self, value: float) -> bool:
        return any(lower <= value <= upper for lower, upper in self.pieces)

    @property
    def title(self) -> str:
        """The level, kind and parameter, such as ``95% upper limit on mu [fb]``."""
        poi = format_with_unit(self.poi, self.unit)
        title = f"{format_interval_name(self.level, self.kind)} on {poi}"
        return f"{title}: empty" if self.empty else title

    def build_table_rows(self) -> list[dict[str, Any]]:
        """Build one row for each piece, or one row of NaN for an empty set."""
        return [
            {"method": self.method, "lower": lower, "upper": upper, "error": self.error}
            for lower, upper in self.pieces or ((self.lower, self.upper),)
        ]

    def declare_columns(self) -> Iterable[Column]:
        """Declare the ends of the intervals, and their numerical error."""
        return INTERVAL_COLUMNS
