"""Three-valued verdicts, and the toys that are added to reach them."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from paths import DATA_DIRECTORY
from scipy import stats

import bayesnuis as bn
from bayesnuis.diagnostics.coverage import verdicts
from bayesnuis.methods import Bayes, FeldmanCousins, Minos
from bayesnuis.methods.base import Method, Outcome
from bayesnuis.models import Gaussian, LogNormal, counting, gaussian_mean
from bayesnuis.priors import Power
from bayesnuis.reporting import methods_paragraph, plots

NORMAL_MODEL = gaussian_mean(50, 1)


@dataclass(frozen=True)
class KnownCoverage(Method):
    """Covers with probability ``coverage``, and fails with probability ``failure_rate``."""

    coverage: float
    failure_rate: float = 0.0

    def judge(self, model, data, value, *, levels, rng):
        ranks = stats.norm.cdf(data[:, 0] - value)
        conditions = [ranks < self.coverage, ranks < self.coverage + self.failure_rate]
        outcomes = np.select(conditions, [Outcome.COVERS, Outcome.FAILED], Outcome.MISSES)
        return np.tile(outcomes, (len(levels), 1))


def run_study(methods, model=NORMAL_MODEL, **options):
    defaults = {"truth": 50, "level": 0.95, "seed": 1, "executor": 1, "intervals": 0}
    return bn.coverage(model, methods, **defaults | options)


@given(st.integers(1, 5000), st.floats(0.8, 1), st.sampled_from([0.6827, 0.9, 0.95, 0.99]))
def test_point_verdict_matches_scipy_binomial_tests(toy_count, fraction, level):
    hit_count = round(min(fraction * level * 1.1, 1) * toy_count)
    lower_p = stats.binomtest(hit_count, toy_count, level, "less").pvalue
    upper_p = stats.binomtest(hit_count, toy_count, 1 - 1.1 * (1 - level), "greater").pvalue
    expected = "under-covers" if lower_p < 0.01 else "covers" if upper_p < 0.01 else "undecided"
    hit_fraction = hit_count / toy_count
    assert verdicts.decide_from_toys(hit_fraction, hit_fraction, toy_count, level) == expected


@pytest.mark.parametrize("level", [0.3, 0.6827, 0.95, 0.999])
@pytest.mark.parametrize(("point_count", "look_count"), [(1, 1), (12, 8)])
def test_decisive_toy_count_leaves_no_hit_fraction_undecided(level, point_count, look_count):
    toy_count = verdicts.estimate_decisive_toy_count(level, point_count, look_count)
    hit_fractions = np.linspace(verdicts.get_coverage_threshold(level), level, 200)
    statuses = {
        verdicts.decide_from_toys(
            hit_fraction, hit_fraction, toy_count, level, point_count, look_count
        )
        for hit_fraction in hit_fractions
    }
    assert statuses == {"covers", "under-covers"}


@pytest.mark.parametrize(
    ("true_coverage", "wrong_status"), [(0.9, "under-covers"), (0.89, "covers")]
)
def test_sequential_looks_keep_the_error_rate(true_coverage, wrong_status):
    """Sum the probability of every path through the looks, with no simulation."""
    options = {"level": 0.9, "toys": 64, "budget_seconds": 1000}
    look_count = run_study(KnownCoverage(1.0), **options).findings[0].look_count
    assert look_count > 8
    probabilities, toy_count, error_rate = np.ones(1), 0, 0.0
    for look in range(look_count):
        added_count, toy_count = (64 << look) - toy_count, 64 << look
        added = stats.binom.pmf(np.arange(added_count + 1), added_count, true_coverage)
        probabilities = np.convolve(probabilities, np.trim_zeros(added, "b"))
        for hit_count in np.flatnonzero(probabilities > 1e-12):
            hit_fraction = hit_count / toy_count
            status = verdicts.decide_from_toys(
                hit_fraction, hit_fraction, toy_count, 0.9, 1, look_count
            )
            error_rate += probabilities[hit_count] * (status == wrong_status)
            probabilities[hit_count] *= status == "undecided"
    assert 0.002 < error_rate < 0.01
    assert probabilities.sum() < 1e-8


@pytest.mark.parametrize(
    ("true_coverage", "level", "expected"),
    [
        (0.95, 0.95, "covers"),
        (0.944, 0.95, "under-covers"),
        (0.99, 0.99, "covers"),
        (0.9885, 0.99, "under-covers"),
        (0.65, 0.6827, "under-covers"),
    ],
)
def test_default_toys_decide_a_known_coverage(true_coverage, level, expected):
    (finding,) = run_study(KnownCoverage(true_coverage), truth=[50, 60], level=level).findings
    assert finding.status == expected
    assert finding.undercovers is (expected == "under-covers")


def test_explicit_toy_count_is_kept_and_can_be_undecided():
    result = run_study(Minos(), toys=2000)  # the true coverage is 95%
    assert [row.toys for row in result.rows] == [2000]
    assert (result.findings[0].status, result.findings[0].undercovers) == ("undecided", None)
    assert "exclude neither 95% nor 94.5%" in result.verdict
    assert "did not decide the coverage of MINOS" in methods_paragraph(result).text


def test_toys_are_added_only_for_undecided_methods_and_points():
    # At the bound an upper limit always covers. Far from it the coverage is exactly 95%.
    methods = [Minos(kind="upper"), Minos(delta=9), Minos(delta=1)]
    result = run_study(methods, truth=[0, 50], toys=500, budget_seconds=5)
    toy_counts = [row.toys for row in result.rows]
    assert toy_counts.pop(1) >= 8000
    assert toy_counts == [500] * 5
    assert [finding.status for finding in result.findings] == ["covers", "covers", "under-covers"]
    assert result.title.startswith("Coverage of 95% intervals on mu (500 to ")


def test_budget_ends_an_undecided_study():
    (finding,) = run_study(Minos(), level=0.999, toys=1000, budget_seconds=0.01).findings
    assert (finding.status, finding.worst.toys, finding.look_count) == ("undecided", 4000, 3)


def test_slow_added_toys_of_a_user_method_log_a_warning(caplog, monkeypatch):
    monkeypatch.setattr("bayesnuis.diagnostics.coverage.study.LONG_SECONDS", 0.0)
    run_study(KnownCoverage(0.95), toys=100, budget_seconds=0.1)
    assert "adding toys at undecided points" in caplog.text


def test_added_toys_equal_those_of_a_fixed_study():
    (row,) = run_study(Minos(), toys=700, budget_seconds=5).rows
    assert row.toys > 8192  # more than one block
    assert row.coverage == run_study(Minos(), toys=row.toys).rows[0].coverage


def test_added_toys_do_not_depend_on_executor_or_resume(tmp_path):
    options = {"truth": [40, 50, 60], "toys": 300, "budget_seconds": 5}
    expected = run_study(Minos(), **options).to_dict()
    with ThreadPoolExecutor(2) as executor:
        assert run_study(Minos(), executor=executor, **options).to_dict() == expected
    options["checkpoint"] = tmp_path / "study.json"
    run_study(Minos(), **options | {"budget_seconds": 0.01})
    assert run_study(Minos(), **options).to_dict() == expected


@pytest.mark.parametrize(
    ("true_coverage", "failure_rate", "expected"),
    [(0.90, 0.08, "undecided"), (0.90, 0.02, "under-covers"), (0.97, 0.02, "covers")],
)
def test_failed_toys_never_cause_a_decision(true_coverage, failure_rate, expected):
    (finding,) = run_study(KnownCoverage(true_coverage, failure_rate)).findings
    assert (finding.status, finding.worst.toys) == (expected, 10_000)
    assert ("depends on the failed" in finding.text) is (expected == "undecided")


def test_exact_verdict_follows_the_coverage_between_points():
    options = {"truth": [1, 3], "level": 0.9, "intervals": None}
    result = run_study([Minos(), FeldmanCousins()], counting(3, background=2), **options)
    assert min(row.coverage for row in result.rows) > 0.9
    assert [finding.status for finding in result.findings] == ["under-covers", "covers"]
    assert "Between the points it falls to 85.79%" in result.findings[0].text


def test_plots_mark_only_significant_undercoverage():
    model, scan = counting(5, background=Gaussian(3, 1)), {"background": [2, 3]}
    result = run_study(Bayes("flat"), model, truth=[0, 8], toys=200, nuisance=scan)
    for view in ("curves", "map"):
        lines = plots.create_figure(result, view=view).axes[0].lines
        (marks,) = (line for line in lines if line.get_label() == "under-covers")
        assert marks.get_xdata().tolist() == [0, 0]  # a central interval never contains the bound
    assert "under-covers" not in plots.create_figure(result, view="map").axes[0].get_title("left")


def test_report_finds_the_undercoverage_of_minos(tmp_path):
    """200,000 toys at each of six true values from 8 to 20 give 94.3% to 94.5% ± 0.05%."""
    model = counting(5, background=Gaussian(3.0, 1.0), efficiency=LogNormal(0.85, kappa=1.1))
    options = {"level": 0.95, "kind": "upper", "sections": ["coverage", "methods"], "seed": 0}
    result = bn.report(model, tmp_path / "report.html", **options).results["coverage"]
    assert [finding.status for finding in result.findings] == ["covers", "under-covers"]
    assert "Under-coverage was found for MINOS" in (tmp_path / "report.html").read_text()


def test_stored_two_valued_verdicts_are_recomputed(tmp_path):
    path = DATA_DIRECTORY / "coverage_version_1.json"
    assert "shows no under-coverage" in path.read_text()
    result = bn.load_result(path)
    assert [f.status for f in result.findings] == ["undecided", "covers", "under-covers"]
    assert "no under-coverage" not in repr(result)
    assert "Off the bound" in result.findings[2].text
    bn.save(result, tmp_path / "again.json")
    assert bn.load_result(tmp_path / "again.json").verdict == result.verdict


def test_calibration_claims_coverage_only_from_enough_toys():
    options = {"truth": 50, "level": 0.95, "seed": 1, "executor": 1}
    assert bn.calibrate(NORMAL_MODEL, Minos(), toys=200, **options).status == "undecided"
    result = bn.calibrate(NORMAL_MODEL, Minos(), **options)
    assert result.status == "covers"
    assert 2 * NormalDist().cdf(math.sqrt(result.delta)) - 1 > 0.945
    stored = bn.load_result(DATA_DIRECTORY / "calibration_version_1.json")
    assert stored.status == "undecided"
    assert "coverage holds" not in repr(stored)


def test_simulation_calibration_decides_only_from_enough_toys():
    model, options = counting(5, background=3), {"seed": 1, "executor": 1}

    def compute_statuses(**changes):
        result = bn.simulation_calibration(model, Power(0, high=20), **options, **changes)
        return {row["verdict"] for row in result.build_table_rows()}

    assert compute_statuses(toys=50) == {"undecided"}
    assert compute_statuses() == {"covers"}
    assert compute_statuses(generator=counting(5, background=5)) == {"under-covers"}
