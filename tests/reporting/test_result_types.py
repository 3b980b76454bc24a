"""Every result type round-trips through storage, exports and plots, with names escaped."""

import dataclasses
import functools
import importlib
import json
import math
import pkgutil

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.cbook import is_math_text
from matplotlib.text import Text
from paths import PROJECT_DIRECTORY
from scipy import stats

import bayesnuis as bn
from bayesnuis.methods import Bayes, CLs, Minos
from bayesnuis.models import Gaussian, counting
from bayesnuis.reporting import plots, storage
from bayesnuis.results import Result

NAME = r"_b $\wrong$ <é>"
KNOWN_BACKGROUND = counting(5, background=3, unit=NAME)
MODEL = counting([5, 2], signal=[1, 0.2], background=Gaussian(3, 1, name=NAME), unit=NAME)
OPTIONS = {"level": 0.9, "seed": 1}

BUILDERS = {
    "BayesFactor": lambda: bn.bayes_factor(KNOWN_BACKGROUND, stats.expon(scale=3)),
    "Breakdown": lambda: build_result("Systematics").breakdown,
    "CLsTest": lambda: CLs().test(KNOWN_BACKGROUND, 4.0, seed=1),
    "Calibration": lambda: bn.calibrate(KNOWN_BACKGROUND, Minos(), truth=[1, 2], **OPTIONS),
    "Comparison": lambda: bn.compare(
        KNOWN_BACKGROUND, [Minos(kind="lower"), Bayes("1/mu")], **OPTIONS
    ),
    "Coverage": lambda: bn.coverage(
        MODEL, Minos(), truth=[1, 2], nuisance={NAME: [2, 3]}, toys=50, intervals=0, **OPTIONS
    ),
    "Expected": lambda: bn.expected(KNOWN_BACKGROUND, CLs(), **OPTIONS),
    "ExpectedScan": lambda: bn.expected_scan(
        {1: KNOWN_BACKGROUND, 2: KNOWN_BACKGROUND}, CLs(), label=NAME, **OPTIONS
    ),
    "GoodnessOfFit": lambda: bn.goodness_of_fit(MODEL, toys=200, seed=1),
    "HeldScan": lambda: bn.scan_nuisance(MODEL, NAME, [2, 3], method=Minos(), **OPTIONS),
    "HypothesisScan": lambda: bn.hypothesis_test(
        MODEL.fix(mu=0), MODEL.fix(mu=3), scan=NAME, values=[2, 3], seed=1
    ),
    "HypothesisTest": lambda: bn.hypothesis_test(
        KNOWN_BACKGROUND.fix(mu=0), KNOWN_BACKGROUND.fix(mu=3), seed=1
    ),
    "Interval": lambda: bn.interval(KNOWN_BACKGROUND, Bayes(kind="lower"), **OPTIONS),
    "Ladder": lambda: bn.ladder(KNOWN_BACKGROUND, Minos(), truth=2, experiments=10, **OPTIONS),
    "PatchScan": lambda: bn.scan_patches(
        PROJECT_DIRECTORY / "examples/workspace.json",
        PROJECT_DIRECTORY / "examples/patchset.json",
        Minos(kind="upper"),
    ),
    "PosteriorCurve": lambda: bn.posterior(KNOWN_BACKGROUND).summary(),
    "ProfileScan": lambda: bn.profile_likelihood(MODEL),
    "RankCalibration": lambda: bn.simulation_calibration(
        KNOWN_BACKGROUND, stats.expon(), toys=100, seed=1
    ),
    "Region": lambda: bn.region(MODEL, ("mu", NAME), methods=["minos"], **OPTIONS),
    "Sensitivity": lambda: bn.sensitivity(MODEL, **OPTIONS),
    "Significance": lambda: bn.significance(KNOWN_BACKGROUND, seed=1),
    "Systematics": lambda: bn.systematics(MODEL, posterior=False),
}


@functools.cache
def build_result(name):
    return BUILDERS[name]()


def test_every_result_class_is_registered_and_has_a_builder():
    for module in pkgutil.walk_packages(bn.__path__, "bayesnuis."):
        if module.name != "bayesnuis.__main__":
            importlib.import_module(module.name)
    classes = [Result]
    for result_class in classes:
        classes.extend(result_class.__subclasses__())
    # An abstract result has no fields, or no table.
    concrete_classes = {
        result_class
        for result_class in classes
        if result_class.__module__.startswith("bayesnuis.")
        and dataclasses.is_dataclass(result_class)
        and result_class.build_table_rows is not Result.build_table_rows
        and not result_class.__subclasses__()
    }
    assert concrete_classes == set(map(storage.get_result_class, storage.RESULT_CLASSES))
    assert set(storage.RESULT_CLASSES) - {"Report"} == set(BUILDERS)


@pytest.mark.parametrize("name", BUILDERS)
def test_result_round_trips_through_storage_and_exports_and_plots(name, tmp_path):
    result, settings = build_result(name), dict(matplotlib.rcParams)
    path = bn.save(result, tmp_path / "result.json")
    json.loads(path.read_text(), parse_constant=pytest.fail)
    loaded = bn.load_result(path)
    assert (type(loaded).__name__, repr(loaded)) == (name, repr(result))
    assert json.dumps(loaded.to_dict(), allow_nan=False) == json.dumps(result.to_dict())
    assert storage.serialize_result(loaded) == path.read_text()

    assert "<é>" not in loaded._repr_html_()
    assert len(loaded.to_frame()) == len(result.build_table_rows())
    for suffix in ("md", "tex"):
        assert r"$\wrong$" not in bn.save(loaded, tmp_path / f"a.{suffix}").read_text("utf-8")
    figure = plots.create_figure(loaded)
    figure.draw_without_rendering()
    assert figure.axes[0].get_xlabel() or figure.axes[0].get_ylabel()
    texts = [text.get_text() for text in figure.findobj(Text)]
    assert not [text for text in texts if "wrong" in text and is_math_text(text)]
    assert dict(matplotlib.rcParams) == settings


def test_plot_uses_the_passed_axes_without_resizing_their_figure():
    figure, ax = plt.subplots(figsize=(3, 2))
    assert bn.plot(build_result("Interval"), ax) is ax
    assert list(figure.get_size_inches()) == [3, 2]
    assert bn.plot(KNOWN_BACKGROUND, level=0.9).get_ylabel() == "−2 ln λ"
    plt.close("all")
    with pytest.raises(bn.ModelError, match="no plot of a list"):
        bn.plot([1, 2])
    assert not plt.get_fignums()


def test_profile_scan_is_the_poisson_deviance():
    scan = bn.profile_likelihood(KNOWN_BACKGROUND)
    mean = scan.values + 3
    assert scan.q == pytest.approx(2 * (mean - 5 + 5 * np.log(5 / mean)), abs=1e-8)


def test_file_of_version_1_still_loads():
    result = bn.load_result(PROJECT_DIRECTORY / "tests" / "data" / "sensitivity_version_1.json")
    flat, improper = result.rows
    assert (flat.lower, flat.upper) == (pytest.approx(-math.log(0.9)), math.inf)
    assert improper.status == "improper" and math.isnan(improper.upper)
    assert result.posteriors[0].pdf == pytest.approx(np.exp(-result.posteriors[0].x))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 2', '"version": 3', "version 3"),
        ("bayesnuis-result", "other", "not a result"),
        ('"Interval"', '"Popen"', "unknown type of result 'Popen'"),
        ('"Interval"', '"Model"', "unknown type"),
        ('"Interval"', "[]", "damaged"),
        ('"level": 0.9', '"level": "high"', "damaged"),
        ('"level"', '"height"', "height"),
        (
            "0.9",
            '{"$array": "object", "shape": [], "values": []}',
            "level: Input should be a valid number",
        ),
        ("}\n}", "", "not JSON"),
        ("0.9", "[" * 10**5, "not JSON"),
    ],
    ids=lambda text: text[:20],
)
def test_corrupt_file_is_rejected(old, new, message, tmp_path):
    path = tmp_path / "a.json"
    path.write_text(storage.serialize_result(bn.Interval(1, 2, 0.9)).replace(old, new))
    with pytest.raises(bn.ModelError, match=message):
        bn.load_result(path)


def test_file_with_bom_and_crlf_loads(tmp_path):
    interval, path = bn.Interval(1, math.inf, 0.9), tmp_path / "a.json"
    path.write_text(storage.serialize_result(interval), encoding="utf-8-sig", newline="\r\n")
    assert bn.load_result(path) == interval


def test_report_round_trips_with_all_its_results(tmp_path):
    report = bn.report(KNOWN_BACKGROUND, tmp_path / "a.html", level=0.9, sections=["model"])
    assert bn.load_result(bn.save(report, tmp_path / "a.json")) == report
    assert plots.create_figure(report).axes[0].get_xlabel()


def test_posterior_saves_for_arviz(tmp_path):
    import arviz

    draws = arviz.from_netcdf(bn.save(bn.posterior(counting(3), seed=1), tmp_path / "a.nc"))
    assert float(draws["posterior"]["mu"].mean()) == pytest.approx(4, abs=0.15)  # Gamma(4)
