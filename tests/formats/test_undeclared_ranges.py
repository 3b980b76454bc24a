"""A declared parameter range is applied, and an undeclared one affects no result."""

import math

import numpy as np
import pytest
from model_files import (
    TWO_BIN_CARD,
    build_modifier,
    build_sample,
    build_signal,
    build_workspace,
    load_content,
)
from scipy import integrate, optimize, special, stats

import bayesnuis as bn
from bayesnuis.methods import Bayes, CLs, Minos
from bayesnuis.models import Channel, Sample, binned, combine, shapes, unbinned
from bayesnuis.priors import Power

UNBOUNDED = (-math.inf, math.inf)
EFT_CARD = """bin b1 b2
observation 96 27
bin b1 b1 b1 b2 b2 b2
process sm int quad sm int quad
process 0 1 2 0 1 2
rate 100 10 4 14 4 5
"""
EFT_FORMULAS = "kq rateParam * quad @0*@0 c\nki rateParam * int @0 c\n"


def build_on_off(counts, nominal_yields, kind):
    factor = build_modifier(kind, "k")
    signal_region = [build_signal(1), build_sample("b", nominal_yields[:1], factor)]
    control_region = [build_sample("b", nominal_yields[1:], factor)]
    return build_workspace({"SR": (counts[:1], signal_region), "CR": (counts[1:], control_region)})


def compute_excess_z(count, compute_rate, compute_penalty, search_range):
    """Return √q0 for one bin whose free signal fits ``count`` exactly."""

    def compute_deviance(theta):
        rate = compute_rate(theta)
        return 2 * (special.xlogy(count, count / rate) + rate - count) + compute_penalty(theta)

    return math.sqrt(optimize.minimize_scalar(compute_deviance, bounds=search_range).fun)


def get_parameter(model, name):
    return model.likelihood.parameters[model.parameters.index(name)]


@pytest.mark.parametrize("kind", ["normfactor", "shapefactor"])
def test_factor_fitted_above_10_gives_no_excess(kind, tmp_path):
    """The data equal the background at k = 30, so q0 is 0."""
    model = load_content(tmp_path, build_on_off([30, 300], [1, 10], kind))
    assert model.profile.best == pytest.approx([0, 30], abs=1e-3)
    assert bn.significance(model, test="likelihood").z == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize("kind", ["normfactor", "shapefactor"])
def test_posterior_of_a_factor_extends_above_10(kind, tmp_path):
    def integrate_tail(mu):
        return integrate.quad(lambda b: stats.poisson.cdf(9, mu + b) * b * math.exp(-b), 0, 60)[0]

    expected = optimize.brentq(lambda mu: integrate_tail(mu) / integrate_tail(0) - 0.95, 0, 20)
    model = load_content(tmp_path, build_on_off([9, 1], [0.25, 0.25], kind))
    assert bn.interval(model, Bayes(kind="lower"), level=0.95).lower == pytest.approx(expected)


@pytest.mark.parametrize(
    ("modifier", "nominal", "count", "compute_rate", "compute_penalty", "search_range"),
    [
        (
            build_modifier("normsys", "a", {"lo": 1 / 1.1, "hi": 1.1}),
            1000,
            2000,
            lambda a: 1000 * 1.1**a,
            lambda a: a**2,
            (5, 12),
        ),
        (
            build_modifier("histosys", "a", {"lo_data": [900], "hi_data": [1100]}),
            1000,
            1700,
            lambda a: 1000 + 100 * a,
            lambda a: a**2,
            (5, 12),
        ),
        (
            build_modifier("staterror", "a", [0.5]),
            0.05,
            5,
            lambda gamma: 0.05 * gamma,
            lambda gamma: ((gamma - 1) / 10) ** 2,
            (10, 99),
        ),
        (
            build_modifier("shapesys", "a", [0.2]),
            0.1,
            12,
            lambda gamma: 0.1 * gamma,
            lambda gamma: 2 * 0.25 * (gamma - 1 - math.log(gamma)),
            (10, 119),
        ),
    ],
    ids=["normsys", "histosys", "staterror", "shapesys"],
)
def test_constrained_modifier_can_exceed_the_default_range_of_pyhf(
    modifier, nominal, count, compute_rate, compute_penalty, search_range, tmp_path
):
    samples = [build_signal(1), build_sample("b", [nominal], modifier)]
    model = load_content(tmp_path, build_workspace({"SR": ([count], samples)}))
    expected = compute_excess_z(count, compute_rate, compute_penalty, search_range)
    assert model.profile.fit_conditional_point(0.0)[1] > search_range[0]
    assert bn.significance(model, test="likelihood").z == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("lines", "count", "compute_rate"),
    [
        ("x lnN - 1.1", 2500, lambda x: 1000 * 1.1**x),
        ("k rateParam a b 1\nk param 1 0.1", 1600, lambda x: 1000 + 100 * x),
        ("k rateParam a b 1\nk param 1 -0.05/+0.1", 1600, lambda x: 1000 + 100 * x),
        ("k rateParam a b 1+0.1*@0 x\nx param 0 1", 1600, lambda x: 1000 + 100 * x),
    ],
)
def test_constrained_line_can_exceed_the_default_range_of_combine(
    lines, count, compute_rate, tmp_path
):
    head = f"bin a\nobservation {count}\nbin a a\nprocess s b\nprocess 0 1\nrate 1 1000\n"
    model = load_content(tmp_path, head + lines)
    expected = compute_excess_z(count, compute_rate, lambda x: x**2, (4, 12))
    assert bn.significance(model, test="likelihood").z == pytest.approx(expected, rel=1e-6)


def test_unranged_rate_parameter_gives_the_limit_of_combine(tmp_path):
    """Combine v10.6.0 gives 3.374 with AsymptoticLimits; a bound at 0 would give 2.913."""
    lines = "lumi lnN 1.05 - 1.05 - 1.05\ntopnorm rateParam * top 1\n"
    limit = bn.interval(
        load_content(tmp_path, TWO_BIN_CARD + lines), CLs(calculator="asymptotic"), level=0.95
    )
    assert limit.upper == pytest.approx(3.374, abs=1e-3)


@pytest.mark.parametrize(
    "lines", ["k rateParam * top 1", "f rateParam * top 2*@0/2. k\nk extArg 1"]
)
@pytest.mark.parametrize(
    ("prior", "density"),
    [("flat", lambda k: 1.0), (Power(1.0), lambda k: k), (stats.norm(0, 1), stats.norm.pdf)],
)
def test_normalization_is_negative_in_fits_and_not_in_posteriors(lines, prior, density, tmp_path):
    model = load_content(tmp_path, TWO_BIN_CARD + lines).with_base_priors({"k": prior})
    assert get_parameter(model, "k").prior.support == (0, math.inf)
    assert model.profile.best == pytest.approx([13 / 9, -2 / 3], abs=1e-5)

    def integrate_tail(r):
        def compute_integrand(k):
            tail = stats.poisson.cdf(7, 3 * r + 2 * k + 4)
            return tail * stats.poisson.pmf(3, 3 * k + 5) * density(k)

        return integrate.fixed_quad(compute_integrand, 0, 8, n=60)[0]

    expected = optimize.brentq(lambda r: integrate_tail(r) / integrate_tail(0) - 0.05, 0, 9)
    limit = bn.interval(model, Bayes(kind="upper"), level=0.95)
    assert limit.upper == pytest.approx(expected, rel=1e-5)


def test_sensitivity_varies_the_base_prior_of_a_normalization(tmp_path):
    unranged, ranged = (
        bn.sensitivity(load_content(tmp_path, TWO_BIN_CARD + line), level=0.95, kind="upper")
        for line in ("k rateParam * top 1", "k rateParam * top 1 [0,inf]")
    )
    assert "1/sqrt(theta)" in [row.nuisance_prior for row in unranged.rows]
    expected = pytest.approx([row.upper for row in ranged.rows], rel=1e-5, nan_ok=True)
    assert [row.upper for row in unranged.rows] == expected


def test_base_prior_with_only_negative_support_is_rejected(tmp_path):
    model = load_content(tmp_path, TWO_BIN_CARD + "k rateParam * top 1")
    with pytest.raises(bn.ModelError, match="k is a normalisation"):
        model.with_base_priors({"k": stats.uniform(-2, 1)})


def test_combination_keeps_the_support_of_a_normalization(tmp_path):
    card = load_content(tmp_path, TWO_BIN_CARD + "k rateParam * top 1")
    ranged = load_content(tmp_path, TWO_BIN_CARD + "k rateParam * top 1 [-3,3]")
    shared = get_parameter(combine(ranged, card), "k")
    assert (shared.lower, shared.upper, shared.prior.support[0]) == (-3, 3, 0)
    separate = combine(card, card, separate="k").with_base_priors({"model0.k": "flat"})
    assert get_parameter(separate, "model0.k").prior.support[0] == 0


@pytest.mark.parametrize(
    ("card", "name", "fit_range", "prior_lower"),
    [
        (TWO_BIN_CARD + "k rateParam cr * 1", "k", (0, math.inf), -math.inf),
        (TWO_BIN_CARD + "k rateParam cr * 1\nk rateParam cr * 1", "k", UNBOUNDED, -math.inf),
        (TWO_BIN_CARD + "k rateParam * top 1 [0,5]\nk param 1 0.1", "k", (0, 5), -math.inf),
        (TWO_BIN_CARD + "k rateParam * top 1\nk param 1 0.5", "k", UNBOUNDED, 0),
        (TWO_BIN_CARD + "k rateParam * top 0\nk param 0 1", "k", UNBOUNDED, -math.inf),
        (EFT_CARD + EFT_FORMULAS + "c extArg 1", "c", UNBOUNDED, -math.inf),
        (EFT_CARD + "c rateParam * int 1\nkq rateParam * quad @0^2 c", "c", UNBOUNDED, -math.inf),
    ],
    ids=[
        "whole bin",
        "squared",
        "range",
        "param",
        "spurious signal",
        "coupling",
        "direct coupling",
    ],
)
def test_datacard_parameter_range_and_prior_support_follow_its_use(
    card, name, fit_range, prior_lower, tmp_path
):
    parameter = get_parameter(load_content(tmp_path, card), name)
    assert (parameter.lower, parameter.upper) == fit_range
    assert parameter.prior.support[0] == prior_lower


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        (EFT_CARD + EFT_FORMULAS + "c extArg 0 [-10,10]", (-10, 10)),
        (EFT_CARD + EFT_FORMULAS + "c extArg 1 [0,3]", (0, 3)),
        (EFT_CARD + EFT_FORMULAS + "c extArg 0", UNBOUNDED),
        (EFT_CARD + "k rateParam * sm 1+0.1*@0 c\nc extArg 0.5", UNBOUNDED),
        (EFT_CARD + "c rateParam * int 0 [-4,4]", (-4, 4)),
        (EFT_CARD + "c rateParam * quad 1 [-2,2]\nc rateParam * quad 1", (-2, 2)),
        (EFT_CARD + "c rateParam * quad 1", (0, math.inf)),
        (EFT_CARD + "c rateParam * quad 1 [0,5]", (0, math.inf)),
    ],
    ids=range(8),
)
def test_only_a_linear_signal_strength_is_bounded_at_zero(card, expected, tmp_path):
    assert load_content(tmp_path, card, poi="c").bounds == expected


def test_quadratic_poi_has_its_interval_at_negative_values(tmp_path):
    """The reference is the two Poisson terms on a grid in c."""
    model = load_content(tmp_path, EFT_CARD + EFT_FORMULAS + "c extArg 0 [-10,10]", poi="c")
    interval = bn.interval(model.fix(r=1), Minos(), level=0.6827)
    assert list(interval) == pytest.approx([-2.356, -1.739], abs=1e-3)


@pytest.mark.parametrize(
    ("yields", "expected"), [([5, -4], (-3, 3)), ([5, -0.01], (0, math.inf))], ids=["int", "MC"]
)
def test_workspace_poi_on_interference_keeps_its_range(yields, expected, tmp_path):
    samples = [build_signal(*yields), build_sample("b", [50, 50])]
    settings = [{"name": "mu", "bounds": [[-3, 3]]}]
    model = load_content(tmp_path, build_workspace({"SR": ([45, 54], samples)}, settings))
    assert model.bounds == expected


def test_factor_of_an_empty_bin_is_fixed(tmp_path):
    """Its flat prior has no finite integral, and it does not change the posterior of mu."""

    def build_model(signal_region_yields, control_region_yields, counts):
        size = len(counts)
        background = [Sample(signal_region_yields, shapefactor="f"), np.ones(size)]
        control = Sample(control_region_yields, shapefactor="f")
        return binned(
            [
                Channel("SR", counts, signal=[2, 0][:size], background=background),
                Channel("CR", [9, 0][:size], background=control),
            ]
        )

    model, reduced = build_model([3, 0], [9, 0], [5, 1]), build_model([3], [9], [5])
    assert model.nuisances == ("f[0]",)
    assert "No yield depends on f[1]" in model.notes[0]
    limit, expected = (bn.interval(m, Bayes(kind="upper"), level=0.95) for m in (model, reduced))
    assert limit.upper == pytest.approx(expected.upper, rel=1e-6)


@pytest.mark.parametrize("reverse", [False, True])
def test_parameter_without_effect_in_one_card_is_free_in_a_combination(reverse, tmp_path):
    text = TWO_BIN_CARD + "k rateParam * top 1"
    cards = [load_content(tmp_path, t) for t in (text.replace("3 2 4 3 5", "3 0 4 0 5"), text)]
    assert cards[0].nuisances == ()
    assert combine(cards[::-1] if reverse else cards).nuisances == ("k",)


@pytest.mark.parametrize("events", [[0.1, 0.3, 0.5, 0.8, 1.1, 1.6, 2.4, 5.0], [0.4, 1.2]])
def test_default_slope_range_contains_the_fit_of_few_events(events):
    """In a range of hundreds of lifetimes, the fitted slope is the inverse of the mean."""
    signal = shapes.gaussian(200, 5)
    model = unbinned(events, range=(0, 400), signal=signal, background=shapes.exponential())
    assert model.profile.best[2] == pytest.approx(1 / np.mean(events), rel=1e-3)
