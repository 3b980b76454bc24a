"""Output, exit status and error messages of the ``bayesnuis`` commands."""

import io
import json
import math
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from paths import EXAMPLES_DIRECTORY
from scipy import stats

import bayesnuis as bn
from bayesnuis import cli, progress
from bayesnuis.cli import application, progress_bars
from bayesnuis.cli.commands import intervals


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    """Return a function from a command line to (status, stdout, stderr); ``@`` is examples/."""
    monkeypatch.chdir(tmp_path)

    def run_line(line):
        status = cli.main([word.replace("@", f"{EXAMPLES_DIRECTORY}/") for word in line.split()])
        return status, *capsys.readouterr()

    return run_line


@pytest.fixture
def run_json(run_cli):
    """Return a function that runs a command line with ``--json`` and parses its output."""

    def run_line(line):
        status, output, errors = run_cli(line + " --json")
        assert (status, errors) == (0, "")
        return json.loads(output, parse_constant=pytest.fail)

    return run_line


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--n 3", (2.09, 5.92)),  # Cousins' table
        ("--n 3 --prior 1/mu --kind hpd", (0.86, 3.85)),
        ("--n 3 --method minos", (1.58, 5.08)),
        ("--n 3 --method feldman-cousins", (1.10, 5.30)),
        ("--n 0 --background 2.9 --kind upper --level 0.9", (0, 2.30)),  # KARMEN
        ("--n 0 --method cls", (0, 3.00)),
        ("--n 0 --kind upper --efficiency 0.5 --signal 4", (0, 1.50)),
        ("--n 0,0 --signal 1,2 --background 1,5+-1 --kind upper", (0, 1.00)),
        ("--n 8 --background sideband:15:5 --method minos --level 0.95", (0.28, 12.02)),  # Rolke
        (
            "--n 0 --background 3+-1 --fix background=2 --prior uniform:0:100 --kind upper",
            (0, 3.00),
        ),
        ("--x -1+-2 --bounds :", (-3, 1)),
    ],
)
def test_interval_matches_published_endpoints(run_json, options, expected):
    interval = run_json(f"interval {options}")
    assert (interval["lower"], interval["upper"]) == pytest.approx(expected, abs=0.006)


def test_infinite_endpoint_is_null_in_json(run_json):
    assert run_json("interval --n 3 --kind lower")["upper"] is None


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ("@counting.toml", {}),
        ("@datacard.txt --poi top_norm", {"poi": "top_norm"}),
        (
            "@workspace.json --patch @patchset.json --patch-name mass_600",
            {"patch": EXAMPLES_DIRECTORY / "patchset.json", "patch_name": "mass_600"},
        ),
    ],
)
def test_interval_from_file_matches_python_api(run_json, options, arguments):
    model = bn.load(EXAMPLES_DIRECTORY / options.split()[0][1:], **arguments)
    expected = bn.interval(model, bn.methods.Minos(), level=0.9)
    assert run_json(f"interval {options} --method minos --level 0.9") == expected.to_dict()


def test_compare_and_sensitivity_rows_match_known_limits(run_json):
    rows = run_json("compare --n 3 --method bayes,minos --prior flat,1/mu")["rows"]
    assert [row["upper"] for row in rows] == pytest.approx([5.92, 4.64, 5.08], abs=0.005)
    rows = run_json("sensitivity --n 0 --background 2.9 --kind upper --level 0.9")["rows"]
    rows_by_prior = {row["prior"]: row for row in rows}
    assert rows_by_prior["flat"]["upper"] == pytest.approx(math.log(10))
    assert rows_by_prior["1/mu"]["status"] == "improper"


def test_exact_coverage_needs_no_count(run_json):
    (row,) = run_json("coverage --method bayes --kind upper --level 0.9 --truth 2.5")["rows"]
    assert row["coverage"] == pytest.approx(1 - math.exp(-2.5))  # only n = 0 misses


def test_coverage_needs_no_count_if_nuisance_truth_is_specified(run_json):
    command = "coverage --background uniform:1:5 --nuisance background=2 --method minos --truth 1"
    assert run_json(command)["rows"] == run_json(f"{command} --n 4")["rows"]


def test_default_level_is_independent_of_method_order(run_json):
    for methods, level in (("cls,minos", 0.6827), ("minos,cls", 0.6827), ("cls,pcl", 0.95)):
        options = f"--n 5 --background 3 --method {methods}"
        outputs = [
            run_json(f"compare {options}"),
            run_json(f"coverage {options} --truth 1")["rows"][0],
        ]
        assert [output["level"] for output in outputs] == pytest.approx([level] * 2, abs=1e-4)


def test_explicit_bounds_give_no_note_about_ignored_range(run_json):
    interval = run_json("interval @datacard.txt --poi top_norm --method minos --bounds 0:1")
    assert interval["upper"] == 1
    assert not [note for note in interval["notes"] if "set aside" in note]


def test_coverage_resumes_from_its_checkpoint_and_runs_on_a_cluster(run_json):
    distributed = pytest.importorskip("distributed")
    command = "coverage --n 4 --background 3+-1 --method minos --truth 2:4:2 --toys 2e2"
    expected = run_json(f"{command} --seed 5 --checkpoint study.checkpoint --workers 1")
    assert run_json(f"{command} --checkpoint study.checkpoint") == expected
    cluster_options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    with distributed.LocalCluster(n_workers=1, processes=False, **cluster_options) as cluster:
        assert run_json(f"{command} --seed 5 --scheduler {cluster.scheduler_address}") == expected


def test_hypothesis_commands_match_closed_forms(run_json):
    significance = run_json("significance --n 9 --background 3 --test poisson")
    assert significance["p"] == pytest.approx(stats.poisson.sf(8, 3))
    bayes_factor = run_json("bayes-factor --n 0 --background 1 --prior exponential:5")
    assert bayes_factor["value"] == pytest.approx(1 / 6)
    hypothesis_test = run_json("hypothesis-test --n 9 --background 3 --alternative 6")
    assert hypothesis_test["statistic"] == pytest.approx(2 * (9 * math.log(3) - 6))
    assert 0 < run_json("goodness-of-fit --n 3,9,4 --background 4,5,3 --seed 1")["p"] < 1


def test_expected_systematics_and_scan_commands_return_results(run_json):
    assert run_json("expected --n 2 --background 0.1")["median"] == pytest.approx(math.log(20))
    assert "background" in json.dumps(
        run_json("systematics --n 5 --background 3+-1 --seed 1")["rows"]
    )
    rows = run_json("scan @workspace.json --patch @patchset.json --method cls-asymptotic")["rows"]
    assert len(rows) == len(
        json.loads((EXAMPLES_DIRECTORY / "patchset.json").read_text())["patches"]
    )


def test_output_files_are_written_and_show_reprints_result(run_cli):
    status, printed, _ = run_cli("interval --n 3 --kind lower -o a.json -o a.tex")
    assert status == 0
    assert run_cli("show a.json -o a.pdf")[1] == printed
    assert r"$\infty$" in Path("a.tex").read_text()
    assert Path("a.pdf").read_bytes().startswith(b"%PDF")


def test_report_writes_html_that_contains_result(run_json):
    report = run_json("report --n 0 --kind upper --level 0.9 --sections model -o k.html")
    assert report["results"]["interval"]["upper"] == pytest.approx(math.log(10))
    assert report["answer"][:45] in Path("k.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("line", "expected_text"),
    [
        ("interval", "--n 5"),
        ("intervl --n 3", "intervl"),
        ("interval --n", "--n"),
        ("interval --n 3 --colour red", "--colour"),
        ("interval --n -1", "-1"),
        ("interval --n nan", "nan"),
        ("interval --n 3 --level 95", "0.95"),
        ("interval --n 3 --level high", "high"),
        ("interval --n 3 --background 3+-0", "3+-0"),
        ("interval --n 3,4 --background 1,2,3", "3"),
        ("interval --n 3 --signal 0", "signal"),
        ("interval --n 3 --prior cauchy", "jeffreys"),
        ("interval --n 3 --method best", "minos"),
        ("interval --n 3 --method minos --prior flat", "--prior"),
        ("interval --n 3 --kind left", "upper"),
        ("interval --n 3 --seed -1", "-1"),
        ("interval --n 3 --seed 1.5", "1.5"),
        ("interval --n 3 --poi r", "--poi"),
        ("interval --n 3 --fix b=1", "'b'"),
        ("interval --n 3 -o missing/a.json", "missing"),
        ("interval --n 3 -o a.docx", ".tex"),
        ("interval nothing.json", "nothing.json"),
        ("interval @datacard.txt --n 3", "--n"),
        ("interval @workspace.json", "patch"),
        ("interval @workspace.json --patch @patchset.json", "mass_400"),
        ("coverage --n 3 --truth -1", "-1"),
        ("coverage --background sideband:9:3 --truth 1 --ensemble conditional", "--n"),
        ("coverage --background 3+-1 --truth 1 --hold n", "--n"),
        ("coverage --background uniform:1:5 --truth 1", "--nuisance background="),
        ("interval --n 1,000 --background 900", "commas separate channels"),
        ("report --n 3 -o a.pdf", ".ipynb"),
        ("report --n 3 --prior cauchy", "jeffreys"),
        ("report --n 3 --sections all,extras", "extras"),
        ("bayes-factor --n 3", "--prior"),
        ("bayes-factor --n 3 --prior flat", "uniform:0:20"),
        ("scan --n 3", "--patch"),
        ("show @workspace.json", "workspace.json"),
    ],
)
def test_invalid_input_prints_one_line_and_exits_with_status_2(run_cli, line, expected_text):
    status, output, errors = run_cli(line)
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert expected_text in errors
    assert not list(Path().iterdir())


def test_improper_posterior_exits_with_status_1_and_suggests_prior(run_cli):
    status, output, errors = run_cli("interval --n 5 --background 3 --prior 1/mu --json")
    assert (status, output) == (1, "")
    assert "improper" in errors and "--prior reference" in errors


def test_internal_error_prints_one_line_unless_debugging(run_cli, monkeypatch):
    monkeypatch.setattr(intervals, "build_method", lambda *_: 1 / 0)
    status, _, errors = run_cli("interval --n 3")
    assert (status, errors.count("\n")) == (3, 1)
    monkeypatch.setenv("BAYESNUIS_DEBUG", "1")
    with pytest.raises(ZeroDivisionError):
        run_cli("interval --n 3")


def test_every_command_has_help_and_manual_entry(run_cli):
    manual = (EXAMPLES_DIRECTORY.parent / "docs" / "command-line.md").read_text(encoding="utf-8")
    for command in application.app.registered_commands:
        command_name = command.callback.__name__.replace("_", "-")
        status, output, _ = run_cli(f"{command_name} --help")
        assert status == 0 and "--json" in output
        assert f"| `{command_name}` |" in manual


def test_help_and_closed_forms_load_no_heavy_library():
    script = """
import sys
from bayesnuis.cli import main
assert main(["--help"]) == 0 and "numpy" not in sys.modules
for model in ("--n 3", "--n 0 --background 2.9", "--n 8 --background sideband:15:5", "--x 1+-1"):
    assert main(["interval", *model.split()]) == 0
loaded = {"pymc", "pytensor", "numba", "pandas", "matplotlib", "scipy.stats"} & set(sys.modules)
assert not loaded, loaded
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")


@pytest.mark.parametrize("is_terminal", [True, False])
def test_long_task_displays_progress(is_terminal, monkeypatch):
    progress_written = threading.Event()

    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

        def write(self, text):
            if "[toys]" in text and "25%" in text:
                progress_written.set()
            return super().write(text)

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress_bars, "_BAR_DELAY_SECONDS", 0.0)
    monkeypatch.setattr(progress_bars, "_LOG_INTERVAL_SECONDS", 0.01)
    with (
        progress.use_display(progress_bars.create_display(Stream())),
        progress.track_task("[toys]", 4) as advance,
    ):
        advance(1)
        assert progress_written.wait(60)


def test_truth_options_accumulate_and_extra_argument_is_reported(run_json, run_cli):
    rows = run_json("coverage --method minos --truth 1 --truth 2,3")["rows"]
    assert [row["truth"] for row in rows] == [1, 2, 3]
    status, _, errors = run_cli("coverage --n 3 --truth 1 2")
    assert status == 2 and "2 stands alone" in errors


@pytest.mark.parametrize(
    "line",
    [
        "interval card.txt -o a.csv -o ./card.txt",
        "interval @workspace.json --patch kept.json -o kept.json",
        "hypothesis-test @datacard.txt --against card.txt -o card.txt",
        "coverage --n 3 --truth 1 --checkpoint kept.json -o kept.json",
    ],
)
def test_output_never_overwrites_input(run_cli, line):
    files = {"card.txt": (EXAMPLES_DIRECTORY / "datacard.txt").read_text(), "kept.json": "[]"}
    for name, text in files.items():
        Path(name).write_text(text)
    status, _, errors = run_cli(line)
    assert (status, "would overwrite" in errors) == (2, True)
    assert {path.name: path.read_text() for path in Path().iterdir()} == files


def test_output_file_is_written_if_stdout_is_closed(run_cli, monkeypatch):
    closed_stream = io.StringIO()
    closed_stream.close()
    monkeypatch.setattr(sys, "stdout", closed_stream)
    run_cli("interval --n 0 --kind upper -o limit.json")
    assert bn.load_result("limit.json").upper == pytest.approx(-math.log(0.05))
