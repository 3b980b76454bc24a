"""HTML and notebook reports: their content, escaping, failure handling and export."""

import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import matplotlib.pyplot as plt
import nbformat
import pytest
from paths import EXAMPLES_DIRECTORY
from scipy import stats

import bayesnuis as bn
from bayesnuis.models import Gaussian, LogNormal, counting, shapes, unbinned
from bayesnuis.reporting.document import sections
from bayesnuis.reporting.document.context import ReportContext
from bayesnuis.reporting.document.truth_grid import choose_true_values

NAME_WITH_MARKUP = "<b>a_b & c $x$ \"é\" '''"


class Page(HTMLParser):
    """The tags and text of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def get_attribute_values(self, attribute, tag=None):
        return [a[attribute] for t, a in self.tags if attribute in a and tag in (t, None)]


@pytest.fixture(scope="module")
def karmen_report(tmp_path_factory):
    path = tmp_path_factory.mktemp("karmen") / "karmen.html"
    return path, bn.report(counting(0, background=2.9), path, level=0.9, kind="upper", seed=1)


def run_cells(path, scope=None):
    """Validate a notebook, execute its code cells in ``scope``, and return both."""
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    scope = {} if scope is None else scope
    for cell in notebook.cells:
        if cell.cell_type == "code":
            exec(cell.source, scope)
    plt.close("all")
    return notebook, scope


def test_karmen_report_has_the_limit_sections_and_figures(karmen_report):
    path, report = karmen_report
    page = Page(path)
    assert report.answer.startswith("The 90% credible upper limit on mu is 2.30,")
    assert page.text.index(report.answer) < page.text.index("Model and inputs")
    assert {row["status"] for row in report.rows} == {"ok", "not applicable"}
    assert re.search(r"1/mu.{0,80}improper", page.text, re.DOTALL)
    assert {"sensitivity", "likelihood", "comparison", "coverage"} < set(
        page.get_attribute_values("id")
    )
    assert len(page.get_attribute_values("src", "img")) >= 6
    assert counting(0, background=2.9).fingerprint in page.text


def test_page_needs_no_network(karmen_report):
    page = Page(karmen_report[0])
    assert all(
        link.startswith(("data:", "#"))
        for link in page.get_attribute_values("src") + page.get_attribute_values("href")
    )
    assert {f"#{name}" for name in page.get_attribute_values("id")} >= set(
        page.get_attribute_values("href", "a")
    )
    assert "script" not in {tag for tag, _ in page.tags}


def test_browser_draws_every_figure_within_the_window(karmen_report, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if browser is None:
        pytest.skip("Chromium is not installed")
    probe = """<script>onload = () => document.title = JSON.stringify({
        widths: [...document.images].map(image => image.naturalWidth),
        overflow: document.documentElement.scrollWidth - innerWidth})</script>"""
    html = (
        karmen_report[0]
        .read_text(encoding="utf-8")
        .replace("img-src", "script-src 'unsafe-inline'; img-src")
    )
    (tmp_path / "probe.html").write_text(html + probe, encoding="utf-8")
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update", "--window-size=500,900"),
        *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    command = [browser, *flags, "--dump-dom", (tmp_path / "probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=300).stdout
    measurements = json.loads(re.search("<title>(.*?)</title>", dom)[1])
    assert len(measurements["widths"]) >= 6 and min(measurements["widths"]) > 300
    assert measurements["overflow"] <= 0


def test_names_are_escaped_in_html(tmp_path):
    model = counting(5, background=Gaussian(3, 1, name=NAME_WITH_MARKUP), unit=NAME_WITH_MARKUP)
    section_names = ["model", "systematics"]
    report = bn.report(
        model, tmp_path / "a.html", level=0.9, sections=section_names, title=NAME_WITH_MARKUP
    )
    page = Page(tmp_path / "a.html")
    assert {row["status"] for row in report.rows} == {"ok"}
    assert page.text.count(NAME_WITH_MARKUP) > 4 and "3 ± 1" in page.text
    assert "b" not in {tag for tag, _ in page.tags}
    assert "Sections not chosen: posterior," in page.text


def test_file_model_shows_its_data_and_measurements(tmp_path):
    card = EXAMPLES_DIRECTORY / "datacard.txt"
    bn.report(bn.load(card), tmp_path / "a.ipynb", level=0.9, sections="model")
    notebook, _ = run_cells(tmp_path / "a.ipynb")
    text = "".join(cell.source for cell in notebook.cells)
    assert "| SR | 7 |" in text
    assert "| lumi | 0 | 1 |" in text


def test_rerun_notebook_reproduces_the_results(tmp_path, capsys):
    model = counting(
        5, efficiency=LogNormal(0.8, kappa=1.1, name=NAME_WITH_MARKUP), unit=NAME_WITH_MARKUP
    )
    report = bn.report(
        model, tmp_path / "a.ipynb", level=0.9, kind="upper", prior=bn.priors.Power(-0.5), toys=100,
        sections=["model", "posterior", "likelihood", "coverage"],
    )  # fmt: skip
    notebook, scope = run_cells(tmp_path / "a.ipynb")
    assert capsys.readouterr().out == ""  # the first cell found the same fingerprint
    for name, result in report.results.items():
        assert scope[name].to_dict() == result.to_dict()
    code_cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert all(cell.outputs for cell in code_cells[1:])
    assert all("<b>" not in cell.source for cell in notebook.cells if cell not in code_cells)


def test_notebook_requires_objects_that_have_no_source_code(tmp_path):
    model, prior, path = counting(1).with_data({"n": 4}), stats.expon(scale=5), tmp_path / "a.ipynb"
    options = {"level": 0.9, "prior": prior, "sections": "posterior"}
    report = bn.report(model, path, **options)
    with pytest.raises(NameError, match="define model"):
        run_cells(path)
    assert (
        run_cells(path, {"model": model, "prior": prior})[1]["interval"]
        == report.results["interval"]
    )
    setup = "from scipy import stats\nmodel, prior = bn.models.counting(4), stats.expon(scale=5)"
    bn.report(model, path, setup=setup, **options)
    assert run_cells(path)[1]["interval"].upper == pytest.approx(
        stats.gamma(5, scale=5 / 6).ppf(0.95)
    )


def test_failed_section_reports_its_error_and_others_still_run(tmp_path, monkeypatch):
    def raise_runtime_error(context):
        yield from ()
        raise RuntimeError("out of <luck>")

    monkeypatch.setitem(
        sections.SECTIONS, "coverage", sections.SectionSpec("Coverage", raise_runtime_error)
    )
    path = tmp_path / "a.html"
    report = bn.report(counting(3), path, level=0.9, sections=["coverage", "methods"])
    assert [row["status"] for row in report.rows] == ["failed", "ok"]
    assert "RuntimeError: out of <luck>" in Page(path).text


def test_improper_posterior_is_stated_in_the_answer(tmp_path):
    model, path = counting(5, background=3), tmp_path / "a.html"
    report = bn.report(model, path, level=0.9, prior="1/mu", sections=["posterior", "likelihood"])
    assert report.answer.startswith("There is no Bayesian 90% central interval on mu")
    assert [row["status"] for row in report.rows] == ["improper", "ok"]


def test_interrupted_report_keeps_the_existing_file(tmp_path, monkeypatch):
    def raise_interrupt(context):
        raise KeyboardInterrupt

    (path := tmp_path / "a.html").write_text("old")
    monkeypatch.setitem(sections.SECTIONS, "model", sections.SectionSpec("Model", raise_interrupt))
    with pytest.raises(KeyboardInterrupt):
        bn.report(counting(3), path, level=0.9)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("name", ["missing/a.html", "a.docx", "directory.html"])
def test_invalid_path_is_rejected_before_any_computation(name, tmp_path, monkeypatch):
    (tmp_path / "directory.html").mkdir()
    monkeypatch.setattr(bn, "posterior", pytest.fail)
    with pytest.raises(bn.ModelError, match=name.split("/")[0]):
        bn.report(counting(3), tmp_path / name, level=0.9)


def test_export_writes_every_table_and_figure(tmp_path):
    directory = tmp_path / "paper"
    bn.report(counting(3), tmp_path / "a.html", level=0.9, sections="likelihood", export=directory)
    tables = {f"{r}.{s}" for r in ("interval", "profile") for s in ("tex", "md", "csv", "json")}
    expected = {*tables, "profile.pdf", "methods.tex", ".bayesnuis-export.json"}
    assert {file.name for file in directory.iterdir()} == expected


@pytest.mark.parametrize(("n", "signal"), [(0, 1), (3, 1e45), (1e9, 1)])
def test_default_true_values_bracket_the_data_in_any_unit(n, signal):
    values = choose_true_values(counting(n, signal=signal))
    assert 5 <= len(set(values)) <= 12
    assert 0 <= values[0] <= n / signal < values[-1] < (n + 20 + 6 * n**0.5) / signal


def test_report_accepts_methods_and_its_notebook_reruns_them(tmp_path):
    class AlwaysCovers:
        def interval(self, model, *, level, rng):
            return 0.0, 1000.0

    model, path = counting(3), tmp_path / "custom.ipynb"
    options = {"level": 0.9, "kind": "upper", "sections": ["comparison", "coverage"]}
    results = bn.report(model, path, methods=[AlwaysCovers(), "neyman"], **options).results
    assert [row.method for row in results["comparison"].rows] == [
        "Bayes (flat)",
        "AlwaysCovers",
        "Neyman",
    ]
    coverages = [row.coverage for row in results["coverage"].rows if row.method == "AlwaysCovers"]
    assert coverages and coverages == pytest.approx([1.0] * len(coverages))
    with pytest.raises(NameError, match="define methods"):
        run_cells(path)

    bn.report(model, path, methods="neyman", **options | {"sections": "comparison"})
    run_cells(path, scope := {})
    assert scope["comparison"].rows[1].upper == pytest.approx(stats.gamma.ppf(0.9, 4))
    plt.close("all")
    with pytest.raises(bn.ModelError, match="a method is an object"):
        bn.report(model, path, methods=[3], **options)


@pytest.mark.parametrize(("prior", "count"), [("reference", 5), (stats.expon(scale=5), 6)])
def test_sensitivity_starts_from_the_prior_of_the_answer(tmp_path, prior, count):
    model = counting(4, background=1, efficiency=LogNormal(0.8, kappa=1.2))
    options = {"level": 0.95, "kind": "upper", "prior": prior, "sections": "sensitivity"}
    results = bn.report(model, tmp_path / "r.html", **options).results
    rows = results["sensitivity"].rows
    assert rows[0].upper == pytest.approx(results["interval"].upper, rel=1e-5)
    assert len({row.prior for row in rows}) == count
    assert [row.prior for row in rows[count:]] == [rows[0].prior] * 2


def test_expensive_unbinned_model_skips_toy_posteriors_unless_full():
    peak = shapes.gaussian(Gaussian(5, 0.1), 0.3)
    model = unbinned([1, 2, 6], range=(0, 10), signal=peak, background=shapes.exponential())
    cases = [(model, False), (model, True), (model.fix(mean=5), False)]
    contexts = [
        ReportContext(case_model, None, 0.95, "upper", 1, full=full) for case_model, full in cases
    ]
    assert [context.skips_toy_posteriors for context in contexts] == [True, False, False]


def test_coverage_verdict_appears_once_in_each_output_format(tmp_path):
    report = bn.report(counting(3), tmp_path / "r.html", level=0.6827, sections="coverage")
    study, verdict = report.results["coverage"], "MINOS (central, 68.27%) under-covers"
    section = (tmp_path / "r.html").read_text(encoding="utf-8").partition("<main>")[2]
    for text in (repr(study), study._repr_html_(), bn.reporting.to_markdown(study), section):
        assert text.count(verdict) == 1


def test_paths_expand_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    options = {"level": 0.9, "sections": "model", "export": "~/tables"}
    report = bn.report(counting(3), "~/r.html", **options)
    assert Path(report) == tmp_path / "r.html"
    interval = bn.load_result("~/tables/interval.json")
    assert interval == report.results["interval"]
    assert bn.save(interval, "~/again.json") == tmp_path / "again.json"
