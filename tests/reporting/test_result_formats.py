"""The paper tables of specific results, and the storage of unusual field values."""

import json
import math

import pytest

import bayesnuis as bn
from bayesnuis.columns import TableStyle
from bayesnuis.diagnostics.coverage.ladder import Ladder, LadderRow
from bayesnuis.diagnostics.regions.result import Contour, Region
from bayesnuis.diagnostics.scans.patch_scan import PatchRow, PatchScan
from bayesnuis.hypotheses.significance.significance import Significance, SignificanceRow
from bayesnuis.methods import Minos
from bayesnuis.models import counting
from bayesnuis.reporting import to_latex
from bayesnuis.toys.p_values import PValue


def test_narrow_region_prints_distinct_ends_and_exports_all_digits():
    contour = Contour("MINOS", 0.9, ranges=((125.011234, 125.031234), (1.0, 2.0)))
    region = Region(("mass", "b"), (contour,), (125.02, 1.5))
    assert region.format_table(TableStyle.PAPER).cells[1][2:4] == ["125.0112", "125.0312"]
    assert region.to_frame()["mass lower"][0] == 125.011234


def test_truncated_table_is_rounded_for_paper():
    rows = tuple(LadderRow(number, 0.123456, 2.345678, "covers") for number in range(12))
    ladder = Ladder(rows, "MINOS", "central", 0.9, 1.0, "")
    cells = ladder.format_table(TableStyle.PAPER).cells
    assert (len(cells), cells[1][1:3]) == (11, ["0.123", "2.35"])
    assert len(ladder.format_table(truncate=False).cells) == 13


def test_latex_keeps_numeric_name_as_text():
    scan = PatchScan((PatchRow("1e5", {}, 0.0, 2.0, 0.0),), level=0.9, kind="upper", method="")
    assert "\n1e5 & $0$ & $2.00$ &" in to_latex(scan)


def test_latex_typesets_bounds_and_percentages():
    p_values = [PValue.from_log(math.log(3e-7), bound=True), PValue(0.0, error=0.05, toys=400)]
    rows = tuple(SignificanceRow("toys", p_value, PValue(math.nan)) for p_value in p_values)
    actual = to_latex(Significance(0.5, 0.0, 0.0, 0.0, False, 0.0, "toys", 0.0, math.nan, rows))
    assert r"$< 3 \times 10^{-7}$" in actual
    assert r"$5\%$" in actual


@pytest.mark.parametrize(("unit", "expected"), [(None, ""), (1, "1")])
def test_stored_result_opens_if_unit_is_not_string(unit, expected, tmp_path):
    result = bn.compare(counting(5, background=3), [Minos()], level=0.9, seed=1)
    path = bn.save(result, tmp_path / "result.json")
    document = json.loads(path.read_text())
    document["result"]["unit"] = unit
    path.write_text(json.dumps(document))
    assert bn.load_result(path).unit == expected


def test_user_interval_with_loose_types_survives_storage(tmp_path):
    expected = bn.Interval(1, 2, 0.9, empty=None, notes=[1, ValueError("cause")])
    assert bn.load_result(bn.save(expected, tmp_path / "result.json")) == expected
