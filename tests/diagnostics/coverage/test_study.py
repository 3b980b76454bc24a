"""Coverage studies against explicit sums, and their ensembles, verdicts and errors."""

import json
import logging
import math
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import bayesnuis as bn
from bayesnuis.methods import Bayes, Minos
from bayesnuis.methods.base import Method
from bayesnuis.models import (
    Gaussian,
    LogNormal,
    Sideband,
    counting,
    gaussian_mean,
    on_off,
    poisson_ratio,
)
from bayesnuis.priors import Power
from bayesnuis.reporting import plots

ONE_SIGMA = 0.682689492137


def run_study(*arguments, **options):
    return bn.coverage(*arguments, **{"seed": 1, "executor": 1, "intervals": 0, **options})


@dataclass(frozen=True)
class RootN:
    """n ± width √n, and empty for n = 0."""

    width: float = 1.0

    def interval(self, model, *, level, rng):
        n = model.observed["n"]
        return bn.Interval(n - self.width * n**0.5, n + self.width * n**0.5, empty=n == 0)


class Recorder(Method):
    """A method that always covers and records each batch of toys."""

    def __init__(self):
        self.batches = []

    def covers(self, model, data, value, *, level, rng):
        self.batches.append(data.copy())
        return np.ones(len(data), dtype=bool)


def record_toys(model, **options):
    """Run a study and return its last batch of toys and its result."""
    recorder = Recorder()
    result = run_study(model, recorder, truth=2, level=0.9, toys=8192, **options)
    return recorder.batches[-1], result


def test_frame_and_dictionary_have_the_same_columns():
    result = run_study(counting(3), [Minos(), RootN(), RootN(2)], truth=range(3), level=[0.68, 0.9])
    frame = result.to_frame()
    leading_columns = "method kind truth coverage coverage_max error toys failed improper"
    assert " ".join(frame.columns[:9]) == leading_columns
    assert list(frame.method.unique()) == ["MINOS", "RootN", "RootN #2"]
    assert len(frame) == 18
    stored = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert list(stored["rows"][0]) == list(frame.columns)


@given(st.floats(0.05, 30))
def test_exact_row_matches_poisson_sums(mu):
    (row,) = run_study(counting(3), RootN(), truth=mu, level=0.68).rows
    n = np.arange(1, 200)
    p, lower, upper = stats.poisson.pmf(n, mu), n - n**0.5, n + n**0.5
    expected = [p @ ((lower <= mu) & (mu <= upper)), p @ (lower > mu), p @ (upper < mu)]
    assert [row.coverage, row.above, row.below] == pytest.approx(expected, abs=1e-9)
    assert row.empty == pytest.approx(math.exp(-mu), abs=1e-9)
    assert row.mean_length == pytest.approx(p @ (upper - lower), rel=1e-8)


@pytest.mark.parametrize("ensemble", ["frequentist", "conditional"])
def test_toys_agree_with_exact_sums(ensemble):
    options = {"truth": [1, 4], "level": [0.68, 0.95], "ensemble": ensemble}
    options["nuisance"] = {"background": [1, 3]}
    model, methods = on_off(5, 6, tau=2), [Minos(), Bayes("flat", kind="upper")]
    exact, simulated = (
        run_study(model, methods, **options),
        run_study(model, methods, toys=8000, **options),
    )
    assert exact.exact
    assert {row.toys for row in simulated.rows} == {8000}
    for exact_row, toy_row in zip(exact.rows, simulated.rows, strict=True):
        assert abs(exact_row.coverage - toy_row.coverage) < 4 * toy_row.error


def test_saw_tooth_finds_the_minimum_between_points():
    result = run_study(counting(3), Minos(), truth=[0.2, 3], level=ONE_SIGMA, intervals=None)
    (curve,) = result.teeth
    # Just above 1/2 the interval of n = 0 ends, and only n = 1 covers.
    assert curve.coverage.min() == pytest.approx(stats.poisson.pmf(1, 0.5), abs=1e-6)
    assert "falls to 30.33%, at mu = 0.5" in result.verdict


def test_sampled_lengths_agree_with_exact_ones():
    options = {"truth": 4, "level": 0.9, "intervals": None}
    (exact,) = run_study(counting(3, background=2), Minos(), **options).rows
    result = run_study(counting(3, background=2), Minos(), toys=1000, **options)
    (row,) = result.rows
    assert abs(row.mean_length - exact.mean_length) < 4 * row.length_error < 0.2 * row.mean_length
    assert "sample of 16 intervals" in result.notes[-1]


def test_infinite_interval_makes_the_mean_length_infinite():
    options = {"truth": 2, "level": 0.68, "ensemble": "conditional", "intervals": None}
    assert run_study(poisson_ratio(3, 5), Minos(), **options).rows[0].mean_length == math.inf


def test_ensembles_have_the_expected_moments():
    model = counting(5, background=Gaussian(9, 2))
    default_toys, _ = record_toys(model)
    assert default_toys.mean(axis=0) == pytest.approx([11, 9], abs=0.15)
    assert default_toys.var(axis=0) == pytest.approx([11, 4], rel=0.07)
    fixed_auxiliary_toys, result = record_toys(model, hold="background", nuisance={"background": 4})
    assert (fixed_auxiliary_toys[:, 1] == 9).all()
    assert fixed_auxiliary_toys[:, 0].mean() == pytest.approx(6, abs=0.12)
    assert "held as observed: background" in result.ensemble
    prior_toys, _ = record_toys(model, ensemble="prior")
    assert (prior_toys[:, 1] == 9).all()
    assert prior_toys[:, 0].var() == pytest.approx(11 + 4, rel=0.07)
    conditional_toys, _ = record_toys(counting([1, 2, 7], signal=[1, 1, 2]), ensemble="conditional")
    assert (conditional_toys.sum(axis=1) == 10).all()
    assert conditional_toys.mean(axis=0) == pytest.approx([2.5, 2.5, 5], abs=0.07)


def test_generator_with_another_constraint_shape_supplies_the_estimate():
    normal = counting(5, background=Gaussian(3, 1.5))
    lognormal = counting(5, background=LogNormal(3, kappa=1.5))
    data, _ = record_toys(normal, generator=lognormal)
    assert stats.kstest(data[:, 1], stats.lognorm(math.log(1.5), scale=3).cdf).pvalue > 1e-3
    data, _ = record_toys(normal, generator=counting(5, background=Sideband(6, 2)))
    assert data[:, 1].var() == pytest.approx(1.5, rel=0.07)
    (row,) = record_toys(lognormal, generator=normal)[1].rows  # no logarithm below 0
    assert row.failed / row.toys == pytest.approx(stats.norm.cdf(-2), abs=0.007)


def test_underestimated_sigma_undercovers_as_in_closed_form():
    options = {"truth": 50, "level": ONE_SIGMA, "toys": "exact"}
    (row,) = run_study(gaussian_mean(1, 1), Minos(), generator=gaussian_mean(1, 2), **options).rows
    assert row.coverage == pytest.approx(2 * stats.norm.cdf(0.5) - 1, abs=1e-7)


def test_classes_without_an_ensemble_are_noted_and_can_be_fixed():
    model = counting(5, background=Gaussian(3, 1), efficiency=Gaussian(1, 0.1, category=3))
    assert "no real ensemble for efficiency (class 3)" in " ".join(record_toys(model)[1].notes)
    data, result = record_toys(model, hold="class 3", nuisance={"efficiency": [0.9, 1.1]})
    assert (np.ptp(data, axis=0) == 0).tolist() == [False, True, False]
    assert "held and the true value is scanned" in " ".join(result.notes)


def test_verdict_corrects_for_the_number_of_points():
    options = {"truth": np.linspace(10, 20, 200), "level": ONE_SIGMA, "toys": 1000}
    finding = run_study(gaussian_mean(1, 1), Minos(), **options).findings[0]
    assert finding.worst.coverage < ONE_SIGMA - 2 * finding.worst.error
    local_p_value = stats.binom.cdf(round(1000 * finding.worst.coverage), 1000, ONE_SIGMA)
    assert finding.p_value == pytest.approx(1 - (1 - local_p_value) ** 200)
    assert finding.status == "undecided"
    assert run_study(gaussian_mean(1, 1), Minos(delta=0.8), **options).findings[0].undercovers


@pytest.mark.parametrize("batched", [False, True])
def test_failed_toy_is_counted_and_does_not_affect_the_others(batched):
    class FailingMethod(Method):
        def interval(self, model, *, level, rng):
            if model.observed["n"] == 0:
                raise bn.ImproperPosterior("none")
            return 0, 100 + 1 / (model.observed["n"] - 4)

    class BatchedFailingMethod(FailingMethod):
        def covers(self, model, data, value, *, level, rng):
            toys = (model.with_data(row) for row in data)
            return [self.interval(toy, level=level, rng=rng)[1] > value for toy in toys]

    result = run_study(
        counting(3), BatchedFailingMethod() if batched else FailingMethod(), truth=2, level=0.9
    )
    (row,) = result.rows
    assert row.coverage == pytest.approx(1 - stats.poisson.pmf([0, 4], 2).sum())
    assert (row.coverage_max, row.failed, row.improper) == (pytest.approx(1), 1, 1)
    assert result.findings[0].undercovers is None
    assert "ZeroDivisionError" in " ".join(result.notes)


def test_method_that_always_fails_propagates_its_exception():
    with pytest.raises(KeyError):
        run_study(gaussian_mean(1, 1), RootN(), truth=1, level=0.9)


def test_randomized_method_gets_independent_draws_for_equal_toys():
    class RandomInterval:
        def interval(self, model, *, level, rng):
            return (0, math.inf) if rng.random() < level else (-2, -1)

    (row,) = run_study(counting(0), RandomInterval(), truth=0, level=0.7).rows
    assert row.toys > 0
    assert row.coverage == pytest.approx(0.7, abs=4 * row.error)


def test_results_do_not_depend_on_the_unit():
    unscaled, scaled = (
        run_study(counting(3, signal=s), Minos(), truth=[1 / s, 4 / s], level=0.9, intervals=None)
        for s in (1, 1e45)
    )
    assert scaled.rows[1].coverage == pytest.approx(unscaled.rows[1].coverage)
    assert scaled.rows[1].mean_length * 1e45 == pytest.approx(unscaled.rows[1].mean_length)
    assert scaled.teeth[0].coverage.min() == pytest.approx(unscaled.teeth[0].coverage.min())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"truth": [1, -1]}, "truth -1 is outside the bounds"),
        ({"truth": []}, "non-empty"),
        ({"truth": 1e30}, "cannot be simulated"),
        ({"level": 95}, "did you mean"),
        ({"toys": 0}, "toys must be"),
        ({"toys": 10**14}, r"would take about .* (days|years)"),
        ({"max_seconds": 0}, "would take about"),
        ({"hold": "nothing"}, "unknown observation"),
        ({"hold": ["n", "auxiliary"]}, "nothing to redraw"),
        ({"nuisance": {"background": -1}}, "outside its bounds"),
        ({"nuisance": {"mu": 1}}, "is the POI"),
        ({"ensemble": "conditional"}, "two or more Poisson counts"),
        ({"ensemble": "prior", "toys": "exact"}, "an exact study needs"),
        ({"generator": counting([1, 2])}, "must match"),
    ],
)
def test_coverage_rejects_invalid_arguments(options, message):
    model = counting(5, background=Gaussian(3, 1))
    with pytest.raises(bn.ModelError, match=message):
        run_study(model, Minos(), **{"truth": 1, "level": 0.9, **options})


def test_long_study_logs_its_estimated_time(caplog, monkeypatch):
    monkeypatch.setattr("bayesnuis.diagnostics.coverage.study.LONG_SECONDS", 0.0)
    with caplog.at_level(logging.WARNING):
        run_study(counting(3), Minos(), truth=1, level=0.9, toys=100)
    assert "would take about" in caplog.text


def test_calibration_finds_delta_for_a_misspecified_sigma():
    options = {"truth": [50, 60], "level": ONE_SIGMA, "generator": gaussian_mean(1, 1.5)}
    exact = bn.calibrate(gaussian_mean(1, 1), Minos(), toys="exact", **options)
    assert exact.delta == pytest.approx(1.5**2, abs=1e-3)
    simulated = bn.calibrate(gaussian_mean(1, 1), Minos(), seed=1, **options)
    assert simulated.nominal == pytest.approx(exact.nominal, abs=4 * simulated.error)
    assert (
        plots.create_figure(simulated).axes[0].lines[0].get_ydata().tolist()
        == simulated.floors.tolist()
    )


def test_calibrated_level_covers_between_the_true_values():
    model, method = counting(3), Bayes("1/sqrt(mu)", kind="upper")
    result = bn.calibrate(model, method, truth=[2, 6], level=0.9)
    mu, n = np.linspace(2, 6, 4001)[:, None], np.arange(60)

    def compute_min_coverage(level):
        return (stats.poisson.pmf(n, mu) * (stats.gamma.ppf(level, n + 0.5) >= mu)).sum(1).min()

    assert compute_min_coverage(result.nominal) >= 0.9 > compute_min_coverage(result.nominal - 1e-3)
    with pytest.raises(bn.NotApplicable, match="no level gives"):
        bn.calibrate(model, Bayes("flat"), truth=[0, 1], level=0.9)


def test_simulation_calibration_detects_a_misspecified_generator():
    model, prior = counting(5, background=Gaussian(3, 1)), stats.gamma(2, scale=3)
    result = bn.simulation_calibration(model, prior, toys=2000, seed=1)
    assert result.p > 0.01
    generator = counting(5, background=Gaussian(5, 1))
    assert bn.simulation_calibration(model, prior, generator=generator, seed=1).p < 1e-6
    assert bn.simulation_calibration(model, Power(-0.5, high=10), seed=1).p > 0.01
    assert (
        plots.create_figure(result).axes[0].lines[0].get_xdata().tolist() == result.ranks.tolist()
    )
    for improper in ("flat", Power(-1, high=10)):
        with pytest.raises(bn.NotApplicable, match="improper"):
            bn.simulation_calibration(model, improper)


def test_ladder_shows_the_first_toys_of_a_study():
    model, options = counting(3, background=Gaussian(3, 0.1)), {"truth": 1, "level": 0.68}
    ladder = bn.ladder(model, Minos(), seed=1, executor=1, **options)
    assert ladder.covered == round(
        200 * run_study(model, Minos(), toys=200, **options).rows[0].coverage
    )
    assert (
        sum(len(c.get_segments()) for c in plots.create_figure(ladder).axes[0].collections) == 200
    )


def test_coverage_is_plotted_as_a_map_and_as_curves():
    scan = {"background": np.linspace(1, 4, 7)}
    result = run_study(on_off(3, 4, tau=2), Minos(), truth=[1, 2], level=0.9, nuisance=scan)
    (mesh,) = plots.create_figure(result).axes[0].collections
    assert mesh.get_array().T.ravel().tolist() == [row.coverage for row in result.rows]
    assert len(plots.create_figure(result, view="curves").axes[0].containers) == 7


def test_prior_ensemble_excludes_negative_rates():
    """A sixth of this background's normal density is negative."""
    model = bn.models.simplified([2], signal=[1], background=[1], covariance=[[1.0]])
    options = {"truth": [0], "level": 0.9, "toys": 200, "executor": 1, "seed": 1}
    frame = bn.coverage(model, [bn.methods.Minos()], ensemble="prior", **options).to_frame()
    assert (frame["toys"][0], frame["failed"][0]) == (200, 0)


def test_interval_error_during_length_estimation_is_noted(monkeypatch):
    def raise_convergence_error(*arguments, **options):
        raise bn.ConvergenceError("no interval here")

    monkeypatch.setattr(Bayes, "interval", raise_convergence_error)
    model = counting(5, background=Gaussian(3, 1), efficiency=Gaussian(1, 0.05))
    result = bn.coverage(model, [Bayes()], truth=[2], level=0.9, toys=200, executor=1, seed=1)
    assert any("no interval here" in note for note in result.notes)
