"""LaTeX, Markdown and CSV tables, and the methods paragraph."""

import csv
import io
import math
import shutil
import subprocess

import pytest

import bayesnuis as bn
from bayesnuis.reporting import methods_paragraph, to_csv, to_latex, to_markdown

NAMES = [
    *("<b>", "a_b & c", "$x", "$y$ 5%", "=1+1", "@SUM(A1)", "'q' \"q\"", "é ñ ü", r"\input{x}"),
    *("a|b", "*a* [b](c) `d` ~~e~~", "#1", "- 1. x", "σ ± √μ cm⁻²"),
]


def build_named_interval(name):
    return bn.Interval(0.0, 2.302585, 0.9, "upper", name, 1e-9, notes=(name,), poi=name)


def test_latex_numbers_are_rounded_and_in_math_mode():
    interval = bn.Interval(1.23456e-45, math.inf, 0.9, "lower", "a_b & c")
    assert r"a\_b \& c & $1.23 \times 10^{-45}$ & $\infty$ & $0$ \\" in to_latex(interval)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_compiles_with_no_package(tmp_path):
    tables = [to_latex(build_named_interval(name)) + r"\clearpage" for name in NAMES]
    body = [*tables, methods_paragraph(*map(build_named_interval, [*NAMES, "Rolke"])).latex()]
    source = [r"\documentclass{article}\begin{document}", *body, r"\end{document}"]
    (tmp_path / "a.tex").write_text("\n".join(source), encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "-draftmode", "a.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, stdin=subprocess.DEVNULL)
    assert process.returncode == 0, process.stdout[-600:]


@pytest.mark.parametrize("name", NAMES)
def test_names_are_escaped_in_markdown(name):
    markdown = pytest.importorskip("markdown")
    from xml.etree import ElementTree

    html = markdown.markdown(to_markdown(build_named_interval(name)), extensions=["tables"])
    page = ElementTree.fromstring(f"<div>{html}</div>")
    for element in (page.find(".//td"), page[-1]):
        assert "".join(element.itertext()) == name
        assert {child.tag for child in element} <= {"span"}
        assert all(text.count("$") < 2 for text in element.itertext())


@pytest.mark.parametrize("name", NAMES)
def test_names_are_not_formulas_in_csv(name):
    (row,) = csv.DictReader(io.StringIO(to_csv(build_named_interval(name))))
    assert row["method"] == "'" * (name[0] in "=@-") + name
    assert float(row["upper"]) == 2.302585


def test_negative_numbers_are_not_escaped_in_csv():
    assert to_csv(bn.Interval(-1.5, 2.0)).splitlines()[1] == ",-1.5,2.0,0.0"


def test_methods_paragraph_cites_only_the_methods_used():
    paragraph = methods_paragraph(bn.Interval(0, 1, 0.95, "upper", "CLs (asymptotic)"))
    assert "CLs (asymptotic) [1, 2, 3]" in paragraph.text
    assert paragraph.reference_keys == ["junk", "read", "cowan"]
    assert r"\cite{junk,read,cowan}" in paragraph.latex()
