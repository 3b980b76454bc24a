"""The format of a table's cells follows the declared columns."""

import math

import pytest

from bayesnuis.columns import (
    INTERVAL_COLUMNS,
    VALUE_COLUMNS,
    Column,
    FormattedTable,
    TableStyle,
    format_table,
)


def format_row(columns, values, style):
    row = {column.name: value for column, value in zip(columns, values, strict=True)}
    return format_table(columns, [row], style).cells[1]


@pytest.mark.parametrize(
    ("columns", "values", "expected_terminal", "expected_paper"),
    [
        (VALUE_COLUMNS, [1.234567, 0.0123], ["1.23", "0.012"], ["1.235", "0.012"]),
        (VALUE_COLUMNS, [1.234567, 0.0456], ["1.23", "0.046"], ["1.23", "0.05"]),
        (VALUE_COLUMNS, [1.2345678, None], ["1.23457", "-"], ["1.235", "-"]),
        (VALUE_COLUMNS, [math.nan, math.inf], ["-", "inf"], ["-", "∞"]),
        (INTERVAL_COLUMNS, [0.0, 2.302585, 0.0], ["0", "2.30259", "0"], ["0", "2.30", "0"]),
        (
            INTERVAL_COLUMNS,
            [1000.00123, 1000.00323, 0.0],
            ["1000.00123", "1000.00323", "0"],
            ["1000.0012", "1000.0032", "0"],
        ),
        ([Column("count")], [123456.7], ["123457"], ["123457"]),
        ([Column("pull", format_spec="z.2f")], [-0.001], ["0.00"], ["0.00"]),
        ([Column("p", texts=["< 0.01"])], [0.01], ["< 0.01"], ["< 0.01"]),
        ([Column("p", texts=[None])], [0.1234567], ["0.123457"], ["0.1235"]),
    ],
)
def test_cell_has_precision_of_its_column(columns, values, expected_terminal, expected_paper):
    assert format_row(columns, values, TableStyle.TERMINAL) == expected_terminal
    assert format_row(columns, values, TableStyle.PAPER) == expected_paper


def test_column_name_does_not_affect_format():
    columns = [Column("value"), Column("error")]
    assert format_row(columns, [1.23456, 0.54321], TableStyle.TERMINAL) == ["1.23456", "0.54321"]


def test_paper_style_adds_digits_to_distinguish_rows():
    rows = [{"mass": mass} for mass in (125.01, 125.02, 125.03)]
    actual = format_table([Column("mass", heading="m")], rows, TableStyle.PAPER).cells
    assert actual == [["m"], ["125.01"], ["125.02"], ["125.03"]]


def test_numeric_mask_follows_value_types():
    row = {"name": "1e5", "count": 3, "flag": True, "missing": None}
    table = format_table(list(map(Column, row)), [row], TableStyle.PAPER)
    assert table.numeric_mask == [False, True, False, True]


def test_text_table_recognizes_numeric_columns():
    table = FormattedTable.from_text([["a", "b"], ["1e-5", "1"], ["-", "1 σ"]])
    assert table.numeric_mask == [True, False]
