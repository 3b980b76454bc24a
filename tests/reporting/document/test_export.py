"""No command or export overwrites a user file that is not named as the output."""

import shutil

import pytest
from paths import EXAMPLES_DIRECTORY

import bayesnuis as bn
from bayesnuis import cli
from bayesnuis.models import Gaussian, counting
from bayesnuis.reporting.document import export, export_manifest
from bayesnuis.reporting.document.sections import SECTIONS

OPTIONS = {"level": 0.9, "kind": "upper", "seed": 1}


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("name", ["expected.json", "interval.json", "methods.tex", "expected.md"])
def test_export_does_not_overwrite_the_input(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    is_workspace = name.endswith(".json")
    shutil.copy(EXAMPLES_DIRECTORY / ("workspace.json" if is_workspace else "datacard.txt"), name)
    patch = ["--patch", str(EXAMPLES_DIRECTORY / "patchset.json"), "--patch-name", "mass_600"]
    before = read_directory(tmp_path)
    arguments = ["report", name, "--kind", "upper", "--sections", "expected", "--export", "."]
    assert cli.main(arguments + (patch if is_workspace else [])) == 2
    assert f"would overwrite {name}" in capsys.readouterr().err
    assert read_directory(tmp_path) == before


@pytest.mark.parametrize("name", ["methods.tex", "systematics.tex", "coverage.csv", "priors.pdf"])
def test_export_rejects_existing_user_files_before_any_computation(name, tmp_path):
    (tmp_path / name).write_text("The user's own text")
    with pytest.raises(bn.ModelError, match=name):
        bn.report(counting(3), tmp_path / "report.html", export=tmp_path, **OPTIONS)
    assert read_directory(tmp_path) == {name: b"The user's own text"}


def test_export_replaces_an_earlier_export_and_ignores_other_names(tmp_path):
    (tmp_path / "coverage.csv").write_text("not of a chosen section")
    for count in (3, 7):
        options = {"sections": "likelihood", "export": tmp_path, **OPTIONS}
        report = bn.report(counting(count), tmp_path / "report.html", **options)
        assert bn.load_result(tmp_path / "interval.json") == report.results["interval"]
    assert (tmp_path / "coverage.csv").read_text() == "not of a chosen section"


def test_export_removes_the_result_of_a_section_that_no_longer_applies(tmp_path):
    options = {"sections": "systematics", "export": tmp_path / "export", **OPTIONS}
    bn.report(counting(3, background=Gaussian(2, 1)), tmp_path / "report.html", **options)
    assert (tmp_path / "export" / "breakdown.pdf").exists()
    bn.report(counting(3), tmp_path / "report.html", **options)
    assert {path.stem for path in (tmp_path / "export").glob("[!.]*")} == {"interval", "methods"}


def export_report(directory, sections, count=3, **model_options):
    model, page = counting(count, **model_options), directory.parent / "report.html"
    return bn.report(model, page, sections=sections, export=directory, **OPTIONS)


def test_export_keeps_user_files_that_it_does_not_write(tmp_path):
    directory = tmp_path / "export"
    report = export_report(directory, "sensitivity")
    (directory / "volume.pdf").write_text("user figure")
    bn.save(report.results["interval"], directory / "coverage.json")
    export_report(directory, "sensitivity", count=7)
    assert (directory / "volume.pdf").read_text() == "user figure"
    assert bn.load_result(directory / "coverage.json") == report.results["interval"]


@pytest.mark.parametrize("name", ["coverage.json", "interval.json", "methods.tex"])
def test_export_does_not_overwrite_a_saved_result_or_modified_file(name, tmp_path):
    directory = tmp_path / "export"
    export_report(directory, "methods")
    bn.save(bn.interval(counting(9), bn.methods.Minos(), level=0.9), directory / name)
    before = read_directory(directory)
    with pytest.raises(bn.ModelError, match=f"would overwrite {name}"):
        export_report(directory, "coverage")
    assert read_directory(directory) == before


def test_export_does_not_overwrite_a_user_file_named_like_a_rare_figure(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_RARE_FILES", {"profile.pdf"})
    directory = tmp_path / "export"
    directory.mkdir()
    (directory / "profile.pdf").write_text("user figure")
    with pytest.raises(bn.ModelError, match=r"would overwrite profile\.pdf"):
        export_report(directory, "likelihood")
    assert read_directory(directory) == {"profile.pdf": b"user figure"}


def test_export_keeps_other_sections_only_for_the_same_analysis(tmp_path):
    directory = tmp_path / "export"
    export_report(directory, "likelihood")
    (directory / "profile.tex").write_text("edited table")
    export_report(directory, "methods")
    assert len(list(directory.glob("profile.*"))) == 5
    export_report(directory, "methods", count=7)
    assert [path.read_text() for path in directory.glob("profile.*")] == ["edited table"]


def test_export_backs_up_an_export_without_a_manifest(tmp_path):
    directory = tmp_path / "export"
    export_report(directory, "likelihood")
    (directory / export_manifest.FILE_NAME).unlink()
    (directory / "profile.tex").write_text("edited table")
    before = read_directory(directory)
    report = export_report(directory, "methods", count=7)
    assert read_directory(directory / "export-backup-1") == before
    assert not list(directory.glob("profile.*"))
    assert bn.load_result(directory / "interval.json") == report.results["interval"]


def test_export_replaces_an_interrupted_export(tmp_path, monkeypatch):
    directory, atomic_write = tmp_path / "export", export.atomic_write

    def write_until_paragraph(path, content):
        if path.name == "methods.tex":
            raise KeyboardInterrupt
        atomic_write(path, content)

    export_report(directory, "methods")
    with monkeypatch.context() as patch:
        patch.setattr(export, "atomic_write", write_until_paragraph)
        with pytest.raises(KeyboardInterrupt):
            export_report(directory, "methods", count=5)
    report = export_report(directory, "methods", count=7)
    assert bn.load_result(directory / "interval.json") == report.results["interval"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": "bayesnuis-export", "version": 2}', "format version 2"),
        ('{"format": "bayesnuis-export", "version": 1}', "not a valid export manifest"),
        ('{"format"', "cannot read the export manifest"),
    ],
)
def test_export_rejects_an_unreadable_manifest(content, message, tmp_path):
    (tmp_path / export_manifest.FILE_NAME).write_text(content)
    with pytest.raises(bn.ModelError, match=message):
        export.prepare_directory(tmp_path, SECTIONS)


def test_prepare_directory_checks_every_exported_name(tmp_path):
    model = counting([5, 2], signal=[1, 0.2], background=Gaussian(3, 1, name="b"))
    bn.report(model, tmp_path / "a.html", toys=20, export=tmp_path / "export", **OPTIONS)
    exported = [p for p in (tmp_path / "export").glob("[!.]*") if p.name != "volume.pdf"]
    assert len(exported) > 40
    for path in exported:
        directory = tmp_path / path.name
        directory.mkdir()
        (directory / path.name).write_text("")
        with pytest.raises(bn.ModelError, match=path.name):
            export.prepare_directory(directory, SECTIONS)


def test_output_does_not_overwrite_a_hard_link_to_the_input(tmp_path, capsys):
    card, link = tmp_path / "card.txt", tmp_path / "CARD.txt"
    shutil.copy(EXAMPLES_DIRECTORY / "datacard.txt", card)
    link.hardlink_to(card)  # as on a file system that ignores letter case
    assert cli.main(["interval", str(card), "--output", str(link)]) == 2
    assert "would overwrite" in capsys.readouterr().err
