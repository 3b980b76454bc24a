"""The columns of a result's table, and the formatting of their cells.

A result declares a `Column` for each one that needs more than the default format. The format never
depends on a column's name, which may come from the user.

A *numerical error* is the error of a calculation, such as a Monte Carlo error, and not a
statistical uncertainty. The *paper* style is for publication; see `TableStyle`.
"""

import math
import numbers
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import Enum, auto
from typing import Any

from bayesnuis.formatting import (
    DEFAULT_DIGITS,
    compute_last_digit_exponent,
    compute_pdg_exponent,
    format_interval_ends,
    format_number,
    format_significant_digits,
    format_to_exponent,
)

type TableRow = Mapping[str, Any]

MISSING_TEXT = "-"  # the cell of None and of NaN

_NUMBER_PATTERN = re.compile(r"[-+]?(\d+\.?\d*|∞)(e[-+]?\d+)?")
_FLOAT_DIGITS = 16  # the precision of a double
_WIDTH_DIGITS = 3  # digits of an interval's width that its printed ends must resolve
_MIN_RANGE_DIGITS = 4  # resolves about a thousandth of a range that is as wide as its ends
_MIN_PAPER_DIGITS, _MAX_PAPER_DIGITS = 4, 8
_MAX_FIXED_POINT_VALUE = 1e10  # below it a paper keeps every integer digit, as of an event count


class TableStyle(Enum):
    """How many digits a table keeps.

    Attributes
    ----------
    TERMINAL
        Up to six significant digits, for ``repr`` and notebooks.
    PAPER
        Three or four, with errors rounded by the Particle Data Group's rule.
    """

    TERMINAL = auto()
    PAPER = auto()


class ColumnKind(Enum):
    """The meaning of the floats in a column, which determines their precision.

    Attributes
    ----------
    PLAIN
        A number whose error is unknown.
    ERROR
        A numerical error, which has at most two digits.
    ESTIMATE
        A number that is rounded to its numerical error.
    INTERVAL_END
        An end of an interval. It is rounded to its numerical error, and resolves the width.
    RANGE_END
        An end of a range that is accurate to about a thousandth of its width.
    """

    PLAIN = auto()
    ERROR = auto()
    ESTIMATE = auto()
    INTERVAL_END = auto()
    RANGE_END = auto()


@dataclass(frozen=True)
class Column:
    """The format of one column of a table. It applies to floats; other values print as they are.

    Attributes
    ----------
    name : str
        The key of the column in each row.
    kind : ColumnKind, default ColumnKind.PLAIN
        The meaning of its floats, which determines their precision.
    error_column : str, optional
        The column that has the numerical error of an estimate or of an interval's end.
    end_columns : (str, str), optional
        For an end, the columns of the lower and the upper end. A one-sided limit has none.
    heading : str, optional
        The printed heading. By default, ``name``.
    format_spec : str, optional
        A format specification such as ``".3g"``, which replaces ``kind`` in both styles.
    texts : sequence of (str or None), optional
        The cell of each row in both styles, for a format that needs more than the row's values.
        ``None`` selects the format of the column.
    """

    name: str
    kind: ColumnKind = ColumnKind.PLAIN
    error_column: str | None = None
    _: KW_ONLY
    end_columns: tuple[str, str] | None = None
    heading: str | None = None
    format_spec: str | None = None
    texts: Sequence[str | None] | None = None


ERROR_COLUMN = Column("error", ColumnKind.ERROR)
# The columns of a table that has one number and its numerical error in each row.
VALUE_COLUMNS = (Column("value", ColumnKind.ESTIMATE, "error"), ERROR_COLUMN)
# The columns of a table that has one interval in each row.
INTERVAL_COLUMNS = (
    Column("lower", ColumnKind.INTERVAL_END, "error", end_columns=("lower", "upper")),
    Column("upper", ColumnKind.INTERVAL_END, "error", end_columns=("lower", "upper")),
    ERROR_COLUMN,
)


@dataclass(frozen=True)
class FormattedTable:
    """A table as text.

    Attributes
    ----------
    cells : list of list of str
        The headings, and then the rows. A table without rows has no headings.
    numeric_mask : list of bool
        For each column, whether all its values are numbers or missing.
    """

    cells: list[list[str]]
    numeric_mask: list[bool]

    @classmethod
    def from_text(cls, cells: list[list[str]]) -> FormattedTable:
        """Build a table from text alone. A column is numeric if all its cells look like numbers."""
        numeric_mask = [
            all(text == MISSING_TEXT or _NUMBER_PATTERN.fullmatch(text) for text in column[1:])
            for column in zip(*cells, strict=True)
        ]
        return cls(cells, numeric_mask)


def format_table(
    columns: Sequence[Column], rows: Sequence[TableRow], style: TableStyle
) -> FormattedTable:
    """Format a table.

    Parameters
    ----------
    columns : sequence of Column
        The columns to print, in order.
    rows : sequence of mapping
        The rows to print, each with a value under the name of every column.
    style : TableStyle
        How many digits to keep.

    Returns
    -------
    FormattedTable
        The headings and the cells as text. It is empty if there are no ``rows``.
    """
    if not rows:
        return FormattedTable([], [])
    text_columns = []
    numeric_mask = []
    for column in columns:
        values = [row[column.name] for row in rows]
        if style is TableStyle.PAPER:
            digit_count = _choose_paper_digit_count(values)
        else:
            digit_count = DEFAULT_DIGITS
        texts = [format_cell(column, rows, i, style, digit_count) for i in range(len(rows))]
        text_columns.append([column.heading or column.name, *texts])
        numeric_mask.append(all(map(_is_number_or_none, values)))
    return FormattedTable([list(row) for row in zip(*text_columns, strict=True)], numeric_mask)


def format_cell(
    column: Column, rows: Sequence[TableRow], row_index: int, style: TableStyle, digit_count: int
) -> str:
    """Format the value of ``column`` in ``rows[row_index]``.

    Parameters
    ----------
    column : Column
        The key and the format of the value.
    rows : sequence of mapping
        The table. The value's row also has its numerical error and the other end of its
        interval.
    row_index : int
        The index of the value's row, in ``rows`` and in ``column.texts``.
    style : TableStyle
        Whether to round for the terminal or for a paper.
    digit_count : int
        The number of significant digits of a plain number in this column.

    Returns
    -------
    str
        The cell, which is `MISSING_TEXT` for ``None`` and NaN.
    """
    row = rows[row_index]
    value = row[column.name]
    # Non-numbers, and formats that the column specifies itself, take precedence over its kind.
    if not isinstance(value, float):
        return MISSING_TEXT if value is None else str(value)
    if math.isnan(value):
        return MISSING_TEXT
    is_paper = style is TableStyle.PAPER
    if is_paper and math.isinf(value):
        return format_to_exponent(value, 0)
    if column.texts is not None and (text := column.texts[row_index]) is not None:
        return text
    if column.format_spec is not None:
        return format(value, column.format_spec)

    error = (row[column.error_column] or 0.0) if column.error_column else 0.0
    # Without end columns, the value is treated as an upper limit.
    lower, upper = -math.inf, value
    if column.end_columns:
        lower, upper = (row[name] for name in column.end_columns)

    # A case either returns the text, or continues to the default format below, possibly with more
    # digits.
    match column.kind:
        case ColumnKind.PLAIN:
            pass
        case ColumnKind.ERROR:
            if is_paper and value > 0:
                return format_to_exponent(value, compute_pdg_exponent(value))
            return f"{value:.2g}"
        case ColumnKind.ESTIMATE if is_paper and 0 < error < math.inf:
            last_exponent = compute_last_digit_exponent(value, digit_count)
            return format_to_exponent(value, max(compute_pdg_exponent(error), last_exponent))
        case ColumnKind.INTERVAL_END if is_paper:
            lower_text, upper_text = format_interval_ends(lower, upper, error)
            return upper_text if value == upper else lower_text
        case ColumnKind.INTERVAL_END:
            digit_count = max(digit_count, _count_interval_digits(value, upper - lower))
        case ColumnKind.RANGE_END:
            range_digit_count = _count_range_digits(lower, upper)
            value = float(f"{value:.{range_digit_count}g}")
            digit_count = max(digit_count, range_digit_count)
    if is_paper:
        return _format_paper_number(value, digit_count)
    return format_number(value, error, digit_count)


def _is_number_or_none(value: Any) -> bool:
    if isinstance(value, (str, bool)):
        return False
    return value is None or isinstance(value, (float, int, numbers.Real))


def _count_interval_digits(end: float, width: float) -> int:
    """Return the significant digits of ``end`` that resolve a narrow interval's ``width``."""
    if not 0 < width < abs(end) < math.inf:
        return 0
    return min(math.ceil(math.log10(abs(end) / width)) + _WIDTH_DIGITS, _FLOAT_DIGITS)


def _count_range_digits(lower: float, upper: float) -> int:
    """Return the significant digits that give both ends to about a thousandth of the range."""
    width = upper - lower
    relative_size = max(abs(lower), abs(upper)) / width if 0 < width < math.inf else 1.0
    return _MIN_RANGE_DIGITS + max(int(math.log10(relative_size)), 0)


def _choose_paper_digit_count(values: Sequence[Any]) -> int:
    """Return `_MIN_PAPER_DIGITS`, or more if at most half of ``values`` would then be distinct."""
    floats = {value for value in values if isinstance(value, float)}

    def count_distinct_texts(digit_count: int) -> int:
        return len({f"{value:.{digit_count}g}" for value in floats})

    distinct_count = count_distinct_texts(_MAX_PAPER_DIGITS)
    if count_distinct_texts(_MIN_PAPER_DIGITS) > distinct_count / 2:
        return _MIN_PAPER_DIGITS
    digit_counts = range(_MIN_PAPER_DIGITS, _MAX_PAPER_DIGITS + 1)
    return next(count for count in digit_counts if count_distinct_texts(count) == distinct_count)


def _format_paper_number(value: float, digit_count: int) -> str:
    """Round a finite ``value`` to ``digit_count`` digits. An exact one gets no trailing zeros."""
    if 10**digit_count <= abs(value) < _MAX_FIXED_POINT_VALUE:
        return f"{value:.0f}"
    short_text = f"{value:.{digit_count}g}"
    if float(short_text) == value:
        return short_text
    return format_significant_digits(value, digit_count)
