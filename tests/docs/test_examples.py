"""Execute the README, the manual and the notebooks, and check that they are up to date."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys

import matplotlib.pyplot as plt
import nbformat
import pytest
from paths import PROJECT_DIRECTORY

import bayesnuis as bn
from bayesnuis import cli, methods, models, reporting

PAGES = [PROJECT_DIRECTORY / "README.md", *sorted((PROJECT_DIRECTORY / "docs").glob("*.md"))]
NOTEBOOKS = sorted((PROJECT_DIRECTORY / "notebooks").glob("*.ipynb"))


def extract_code_blocks(page, language):
    """Return the fenced blocks, padded with newlines so that tracebacks give page line numbers."""
    text = page.read_text(encoding="utf-8")
    fences = re.finditer(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, fence.start(1)) + fence[1] for fence in fences]


def parametrize_pages(language):
    """Parametrize a test over the pages that have a code block in ``language``."""
    return pytest.mark.parametrize(
        "page",
        [page for page in PAGES if extract_code_blocks(page, language)],
        ids=lambda page: page.name,
    )


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """Change to a temporary directory that contains a copy of examples/."""
    shutil.copytree(PROJECT_DIRECTORY / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@parametrize_pages("python")
def test_python_examples_run(page, working_directory):
    scope = {"__name__": "example"}
    for block in extract_code_blocks(page, "python"):
        exec(compile(block, str(page), "exec"), scope)


@parametrize_pages("console")
def test_command_output_matches_documentation(page, working_directory, capsys):
    sessions = "".join(extract_code_blocks(page, "console"))
    for command, expected_output in re.findall(
        r"^\$ bayesnuis (.*)\n((?:[^$\n].*\n)*)", sessions, re.MULTILINE
    ):
        status = cli.main(shlex.split(command))
        output = capsys.readouterr()
        assert status == 0 or expected_output.startswith("bayesnuis: "), output.err
        actual_lines = [line.split() for line in (output.out + output.err).splitlines()]
        for line in expected_output.splitlines():
            assert line == "..." or any(
                match_tokens(line.split(), tokens) for tokens in actual_lines
            ), command


def match_tokens(expected, actual):
    """Compare two lists of tokens, ignoring small numerical errors, which depend on the CPU."""
    small_number = re.compile(r"[\d.]+e-\d+")
    pairs = zip(expected, actual, strict=False)
    return len(expected) == len(actual) and all(
        a == b or (small_number.fullmatch(a) and small_number.fullmatch(b)) for a, b in pairs
    )


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebooks_run_with_no_warning(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    nbclient = pytest.importorskip("nbclient")
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "store it without outputs"
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert not [output.text for output in outputs if output.get("name") == "stderr"]
    assert any("image/png" in output.get("data", ()) for output in outputs)


def test_manual_builds_with_no_warning(tmp_path):
    pytest.importorskip("mkdocs")
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", str(tmp_path)]
    process = subprocess.run(command, cwd=PROJECT_DIRECTORY, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_validation_page_is_current_and_has_no_mismatch():
    page = runpy.run_path(str(PROJECT_DIRECTORY / "docs" / "make_validation.py"))["build_page"]()
    assert "(differs)" not in page
    stored = (PROJECT_DIRECTORY / "docs" / "validation.md").read_text(encoding="utf-8")
    assert page == stored, "run python docs/make_validation.py"


def test_api_page_has_every_public_name():
    words = set(
        re.findall(r"\w+", (PROJECT_DIRECTORY / "docs" / "api.md").read_text(encoding="utf-8"))
    )
    assert not {*bn.__all__, *models.__all__, *methods.__all__, *reporting.__all__} - words


def test_readme_links_every_page():
    readme = (PROJECT_DIRECTORY / "README.md").read_text(encoding="utf-8")
    linked = set(re.findall(r"\]\(([^):#]+)[)#]", readme))
    assert [link for link in linked if not (PROJECT_DIRECTORY / link).exists()] == []
    assert {f"docs/{page.name}" for page in PAGES[1:]} - linked <= {"docs/index.md"}
