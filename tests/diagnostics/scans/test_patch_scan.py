"""Limits for each signal patch of a HistFactory patchset."""

import dataclasses
import json

import pytest
from paths import EXAMPLES_DIRECTORY

import bayesnuis as bn
from bayesnuis.diagnostics.scans.patch_scan import PatchRow, scan_patches
from bayesnuis.methods import Bayes, Minos

WORKSPACE, PATCHSET = EXAMPLES_DIRECTORY / "workspace.json", EXAMPLES_DIRECTORY / "patchset.json"
UPPER = Minos(kind="upper")


def test_rows_are_the_limits_of_each_patch():
    scan = scan_patches(WORKSPACE, PATCHSET, UPPER, level=0.9)
    frame = scan.to_frame()
    assert list(frame.columns) == ["patch", "mass", "lower", "upper", "error", "excluded", "status"]
    assert frame["excluded"].tolist() == (frame["upper"] < 1).tolist() == [True, True, False]
    for row in scan.rows:
        model = bn.load(WORKSPACE, patch=PATCHSET, patch_name=row.patch)
        assert row.upper == bn.interval(model, UPPER, level=0.9).upper
    unverified = scan_patches(WORKSPACE, PATCHSET, UPPER, verify_digest=False)
    assert repr(unverified).count("is not verified") == 1


def test_default_method_is_the_bayesian_limit():
    model = bn.load(WORKSPACE, patch=PATCHSET, patch_name="mass_600")
    expected = bn.interval(model, Bayes(kind="upper"), level=0.95, seed=2)
    scan = scan_patches(WORKSPACE, PATCHSET, seed=1, executor=1)
    assert scan.rows[1].upper == pytest.approx(expected.upper, rel=0.02)


def test_invalid_patch_gives_a_failed_row(tmp_path):
    patchset = json.loads(PATCHSET.read_text())
    patchset["patches"][0]["patch"][0]["path"] = "/channels/7/samples/0"
    (tmp_path / "set.json").write_text(json.dumps(patchset))
    scan = scan_patches(WORKSPACE, tmp_path / "set.json", UPPER)
    assert [row.status for row in scan.rows] == ["failed", "ok", "ok"]
    assert "/channels/7" in scan.rows[0].notes[0]
    with pytest.raises(bn.ModelError, match="unknown measurement"):
        scan_patches(WORKSPACE, PATCHSET, UPPER, measurement="other")


def test_plot_axes_follow_the_patch_labels():
    scan = scan_patches(WORKSPACE, PATCHSET, UPPER)
    assert bn.plot(scan).get_xlabel() == "mass"
    grid = [(a, b) for a in (100, 200, 300) for b in (0, 50)]
    rows = tuple(PatchRow(f"p{a}_{b}", {"m1": a, "m2": b}, 0, (a + b) / 220) for a, b in grid)
    ax = bn.plot(dataclasses.replace(scan, rows=rows))
    assert (ax.get_ylabel(), ax.get_legend().texts[0].get_text()) == ("m2", "limit = 1")
    ax = bn.plot(dataclasses.replace(scan, rows=rows[:1]))
    assert [tick.get_text() for tick in ax.get_yticklabels()] == ["p100_0"]
