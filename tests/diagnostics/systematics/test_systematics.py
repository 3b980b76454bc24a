"""Pulls, impacts and the error breakdown, and scans of a fixed nuisance parameter."""

import dataclasses
import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import LIKELIHOODS_DIRECTORY, needs_likelihoods

import bayesnuis as bn
from bayesnuis.diagnostics.scans.nuisance_scan import scan_nuisance
from bayesnuis.graph import expression as ex
from bayesnuis.likelihood.components import Parameter, build_observation
from bayesnuis.likelihood.description import ModelDescription
from bayesnuis.likelihood.families.standard import NORMAL
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.methods import Bayes, Minos
from bayesnuis.models import Gaussian, LogNormal, Uniform, counting, on_off, poisson_ratio
from bayesnuis.models.shifts import sigma_half_range, sigma_uniform
from bayesnuis.reporting import plots


def build_linear_model(a=0.6, b=-2.0):
    """y ~ N(mu + a α + b β, 1) and c ~ N(α, 0.5), with unit constraints on α and β."""
    mu, alpha, beta = map(ex.parameters, ("mu", "alpha", "beta"))
    observations = [
        build_observation("y", 3.0, NORMAL, mu + a * alpha + b * beta, 1.0),
        build_observation("c", 1.0, NORMAL, alpha, 0.5),
        build_observation("nominal", [0, 0], NORMAL, ex.concat([alpha, beta]), 1.0, auxiliary=True),
    ]
    parameters = [Parameter("mu"), Parameter("alpha", start=0), Parameter("beta", start=0)]
    return bn.Model.from_likelihood(Likelihood(parameters, observations), ModelDescription())


@given(st.floats(0.1, 5), st.floats(-5, -0.1))
def test_impacts_of_a_linear_model_match_closed_form(a, b):
    model = build_linear_model(a, b).tag("beta", category=3, groups="theory")
    result = bn.systematics(model, posterior=False)
    alpha, width = result["alpha"], 0.2**0.5
    assert (alpha.pull, alpha.constraint) == pytest.approx((0.8, width), rel=1e-4)
    assert (alpha.impact_up, alpha.prefit_down) == pytest.approx((-a * width, a), rel=1e-4)
    assert result["beta"].impact_up == pytest.approx(-b, rel=1e-4)
    assert result.rows[0].impact >= result.rows[1].impact
    sizes = {row.source: row.size for row in result.breakdown.rows}
    assert sizes == pytest.approx(
        {
            "total": math.hypot(1, a * width, b),
            "statistical": 1,
            "systematic": math.hypot(a * width, b),
            "statistical with class 1": math.hypot(1, a * width),
            "systematic without class 1": -b,
            "class 1": a * width,
            "class 3": -b,
            "theory": -b,
        },
        rel=1e-5,
    )


def test_posterior_impacts_equal_refits_for_a_gaussian():
    result = bn.systematics(build_linear_model(), seed=1)
    for row in result.rows:
        assert 0 < row.posterior_error < 0.1
        assert row.posterior_up == pytest.approx(row.impact_up, abs=4 * row.posterior_error + 0.03)
    assert (result.prior, result.seed) == ("flat", 1)
    json.dumps(result.to_dict(), allow_nan=False)


def test_breakdown_matches_sinervo_w_cross_section():
    """Sinervo 2003, equations 1 to 6: 2.64 ± 0.01 (stat) ± 0.18 (syst) nb from 38,000 events.

    The paper gives only the totals, so the inputs are chosen to add up to them.
    """
    import pymc as pm

    signal, acceptance, luminosity, background = 38_000 - 1_600, 0.025, 0.06, 750
    with pm.Model() as source:
        scale = signal / 2.64 * pm.Normal("acceptance", 1, acceptance)
        rate = pm.HalfFlat("sigma") * scale * pm.Normal("luminosity", 1, luminosity)
        pm.Poisson("candidates", rate + pm.Normal("background", 1_600, background), observed=38_000)
    model = bn.Model(source, "sigma", unit="nb").tag("luminosity", "background", category=2)
    default = bn.systematics(model, posterior=False)
    reclassified = bn.systematics(model, class1="statistical", posterior=False)

    counting_error, class_2_errors = 38_000**0.5 / signal, (luminosity, background / signal)
    assert default.estimate == pytest.approx(2.64)
    assert (round(default.statistical.size, 2), round(default.systematic.size, 2)) == (0.01, 0.18)
    assert default.statistical.size == pytest.approx(2.64 * counting_error, rel=1e-4)
    # The paper's formulas are linear, and a 6% luminosity adds a relative term of order 0.06².
    assert default.systematic.size == pytest.approx(
        2.64 * math.hypot(acceptance, *class_2_errors), rel=0.01
    )
    assert reclassified.statistical.size == pytest.approx(
        2.64 * math.hypot(counting_error, acceptance), rel=1e-3
    )
    assert reclassified.systematic.size == pytest.approx(
        2.64 * math.hypot(*class_2_errors), rel=0.01
    )
    assert reclassified.total == default.total


@pytest.mark.parametrize("signal", [1, 1e45])
@pytest.mark.parametrize("n", [0, 2, 9])
def test_impacts_on_one_count_match_closed_form_below_the_bound(n, signal):
    model = counting(n, signal=signal, background=Gaussian(3, 1), efficiency=LogNormal(1, kappa=2))
    result = bn.systematics(model, posterior=False)
    efficiency, excess = result["efficiency"], n - 3
    assert result.estimate * signal == pytest.approx(excess, rel=1e-4)
    assert result["background"].impact_up * signal == pytest.approx(-1, rel=1e-3)
    assert (efficiency.down, efficiency.up) == pytest.approx((0.5, 1), rel=1e-3)
    shifts = np.array([efficiency.impact_down, efficiency.impact_up, efficiency.prefit_up])
    assert shifts * signal == pytest.approx(excess * np.array([1, -0.5, -0.5]), rel=1e-3)
    # The lower error reaches 0 unless the excess is significant: 6 ± 3.2 events at n = 9.
    assert any("leave its bounds" in note for note in result.notes) == (n < 9)


def test_efficiency_compatible_with_zero_has_infinite_impact():
    result = bn.systematics(counting(5, efficiency=Gaussian(1, 1.2)), seed=1)
    assert result["efficiency"].impact_down == result.total.up == math.inf
    assert result["efficiency"].prefit_down == math.inf
    assert any(note.startswith("No impacts from the posterior") for note in result.notes)
    assert plots.create_figure(result).axes


def test_default_classes_follow_the_measurement_type():
    def get_classes(model):
        return [row.category for row in bn.systematics(model, posterior=False).rows]

    assert get_classes(on_off(4, 0, tau=2)) == [1]
    assert get_classes(counting(9, background=Uniform(2, 4))) == [2]
    assert get_classes(poisson_ratio(5, 9)) == [None]
    assert bn.systematics(counting(3)).systematic.size == 0


@needs_likelihoods
def test_batched_refits_equal_separate_fits_on_a_published_workspace():
    model = bn.load(
        LIKELIHOODS_DIRECTORY / "histfactory" / "atlas_1lbb_700_250.json", bounds=(None, None)
    )
    result = bn.systematics(model, posterior=False)
    assert {row.status for row in result.rows} == {"ok"}
    for row in (*result.rows[:3], result.rows[40]):
        refit = model.fix(**{row.name: row.value + row.up}).profile
        assert 2 * (model.profile.max_log_likelihood - refit.max_log_likelihood) == pytest.approx(
            1, abs=2e-3
        )
        assert refit.best[0] - result.estimate == pytest.approx(row.impact_up, rel=2e-3, abs=1e-5)


def test_nuisance_scan_matches_known_background_limits():
    model = counting(3, background=Gaussian(2, 0.5))
    scan = scan_nuisance(model, "background", [0, 1], method=Bayes(kind="upper"), level=0.9)
    # Flat-prior limits for n = 3 with b = 0 and 1, as in Conrad 2015.
    assert [row.upper for row in scan.rows] == pytest.approx([6.68, 5.71], abs=0.005)
    assert [row.deficit for row in scan.rows] == pytest.approx([16, 4])
    default_scan = scan_nuisance(model, "background", method=Minos(), level=0.68)
    assert default_scan.rows[0].held == pytest.approx(1, abs=0.01)
    assert default_scan.overall == tuple(bn.interval(model, Minos(), level=0.68))
    assert len(plots.create_figure(default_scan).axes[0].lines) == 5


def test_nuisance_scan_continues_after_an_improper_value():
    model = counting(3, background=Gaussian(2, 0.5))
    scan = scan_nuisance(model, "background", [0, 1], method=Bayes("1/mu"), level=0.9)
    assert [row.status for row in scan.rows] == ["ok", "improper"]


def test_ranking_plot_shows_the_impacts():
    result = bn.systematics(build_linear_model(), posterior=False)
    ax = plots.create_figure(result).axes[0]
    assert [label.get_text() for label in ax.get_yticklabels()] == ["beta", "alpha"]
    assert ax.patches[0].get_width() == pytest.approx(2, rel=1e-4)
    assert len(plots.create_figure(result.breakdown).axes[0].patches) == len(result.breakdown.rows)


def test_shift_conversions_give_half_range_and_uniform_sigma():
    assert sigma_half_range(3) == sigma_half_range([4, 1, 2]) == 1.5
    assert sigma_uniform(3) == pytest.approx(np.linspace(0, 3, 10**5).std(), rel=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sigma_uniform(-1), "must not be negative, got -1"),
        (lambda: sigma_uniform([1]), "at least two values"),
        (lambda: bn.systematics(counting(3), class1="both"), "unknown class1 'both'"),
        (lambda: bn.systematics(counting(3).fix(mu=1)), "mu is fixed"),
        (lambda: scan_nuisance(on_off(3, 1, tau=1), "b", level=0.9), "known: background"),
        (lambda: scan_nuisance(on_off(3, 1, tau=1), "background", [-1], level=0.9), "bounds"),
    ],
)
def test_invalid_arguments_raise_model_error(call, message):
    with pytest.raises(bn.ModelError, match=message):
        call()


def test_same_sign_impacts_are_noted_and_errors_are_rounded():
    """y ~ N(mu + α²/4, 1) with a unit constraint on α: either shift lowers mu by 1/4."""
    mu, alpha = map(ex.parameters, ("mu", "alpha"))
    observations = [
        build_observation("y", 3.1234, NORMAL, mu + 0.25 * alpha * alpha, 1),
        build_observation("a", 0, NORMAL, alpha, 1, auxiliary=True),
    ]
    parameters = [Parameter(name, -math.inf, math.inf) for name in ("mu", "alpha")]
    model = bn.Model.from_likelihood(
        Likelihood(parameters, observations), ModelDescription("one-sided")
    )
    result = bn.systematics(model, posterior=False)
    assert (result["alpha"].impact_down, result["alpha"].impact_up) == pytest.approx(
        (-0.25, -0.25), abs=1e-3
    )
    assert any("the same way for both shifts of alpha" in note for note in result.notes)
    assert result.verdict.startswith("mu = 3.1 ± 1.0 (stat) ± 0")

    noisy = dataclasses.replace(
        result["alpha"], posterior_down=0.00696, posterior_up=-0.0041, posterior_error=0.01
    )
    cells = dataclasses.replace(result, rows=(noisy,), prior="flat").format_table().cells
    assert cells[1][-3:] == ["+0.01", "0.00", "0.01"]


def test_negligible_error_side_does_not_set_the_precision():
    result = bn.systematics(bn.models.on_off(0, 0, tau=1), posterior=False)
    assert str(result.breakdown["class 1"]) == "+0.0 −0.5"
