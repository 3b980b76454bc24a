"""Methods for models with nuisance parameters, and the agreement of `covers` with `interval`."""

import json
import math

import numpy as np
import pytest
from scipy import optimize, special, stats

import bayesnuis as bn
from bayesnuis.methods import (
    CousinsHighland,
    EstimateRms,
    FeldmanCousins,
    MandelkernSchultz,
    Minos,
    ModifiedProfile,
    Neyman,
    PlugIn,
    PowerConstrained,
    ProjectedNeyman,
    RoeWoodroofe,
    Rolke,
    RStar,
    StudentT,
)
from bayesnuis.methods.likelihood_ratio.higher_order import compute_modified_roots
from bayesnuis.models import Binomial, Gaussian, counting, gaussian_mean, on_off, poisson_ratio
from bayesnuis.models.normal_sample import normal_sample

SAMPLE = np.array([1.2, 2.3, 0.7, 3.1, 1.9])
KNOWN_BACKGROUND, ON_OFF = counting(3, background=1.5), on_off(5, 4, tau=2)
TWO_NUISANCES = counting(5, background=Gaussian(3, 0.7), efficiency=Gaussian(0.9, 0.1))
MARGINAL = FeldmanCousins(nuisance="marginal")


def compute_endpoints(model, method, level=0.9):
    return list(bn.interval(model, method, level=level, seed=1))


@pytest.mark.parametrize(
    ("method", "model"),
    [
        *(
            (m, KNOWN_BACKGROUND)
            for m in (RoeWoodroofe(), MandelkernSchultz(), Rolke(), EstimateRms())
        ),
        *((m, ON_OFF) for m in (FeldmanCousins(), ProjectedNeyman(), PowerConstrained(), Rolke())),
        *(
            (m, TWO_NUISANCES)
            for m in (MARGINAL, CousinsHighland(), Rolke(), RStar(), EstimateRms())
        ),
        *(
            (m, TWO_NUISANCES)
            for m in (ModifiedProfile(), PlugIn(), PlugIn(Neyman()), FeldmanCousins())
        ),
        (ModifiedProfile(adjustment="cox-reid"), ON_OFF),
        (StudentT(), normal_sample(SAMPLE)),
    ],
    ids=lambda x: getattr(x, "name", ""),
)
def test_covers_changes_at_the_interval_endpoints(method, model):
    rng = np.random.default_rng(3)
    data = np.tile(model.data, (3, 1))
    data[:, 0] = 0, 2, 9
    data[2, 1:] += 1 if model is ON_OFF else 0.05
    for i, row in enumerate(data):
        interval = bn.interval(model.with_data(row), method, level=0.9, seed=2)
        margin = 1e-3 + 8 * interval.error
        for end, inward in ((interval.lower, 1), (interval.upper, -1)):
            for value in (end + inward * margin, end - inward * margin) if end > margin else ():
                covered = method.covers(model, data, value, level=0.9, rng=rng)
                assert covered[i] == (value in interval), (row, value, interval)


@pytest.mark.parametrize("method", [FeldmanCousins(), MARGINAL])
@pytest.mark.parametrize(("n", "b"), [(0, 3.0), (6, 3.0)])
def test_unified_interval_is_continuous_as_the_uncertainty_vanishes(method, n, b):
    known = compute_endpoints(counting(n, background=b), FeldmanCousins())
    interval = bn.interval(counting(n, background=Gaussian(b, 1e-4)), method, level=0.9, seed=1)
    assert tuple(interval) == pytest.approx(known, abs=3 * interval.error + 1e-3)


@pytest.mark.parametrize("method", [FeldmanCousins(), MARGINAL])
def test_uncertain_background_does_not_lower_the_limit(method):
    known = compute_endpoints(counting(0, background=0.6), FeldmanCousins())[1]
    assert (
        known
        <= compute_endpoints(counting(0, background=Gaussian(0.6, 0.06)), method)[1]
        < 1.1 * known
    )


def test_marginal_construction_matches_negative_binomial_sums():
    """A sideband of 4 with tau = 2 implies a negative binomial number of background events."""
    k, signals = np.arange(70), np.arange(0, 60, 0.01)
    background = stats.nbinom.pmf(k, 5, 2 / 3)
    pmf = np.array(
        [np.convolve(p, background)[:70] for p in stats.poisson.pmf(k, signals[:, None])]
    )
    ranks = pmf / pmf.max(axis=0)
    accepted = signals[((pmf * (ranks > ranks[:, [8]])).sum(axis=1) < 0.9) & (signals < 30)]
    actual = compute_endpoints(
        on_off(8, 4, tau=2), FeldmanCousins(nuisance="marginal", widen=False)
    )
    assert actual == pytest.approx([accepted[0], accepted[-1]], abs=0.015)


@pytest.mark.parametrize("method", [FeldmanCousins(), MARGINAL, PowerConstrained()])
def test_high_counts_give_the_gaussian_interval(method):
    model = counting(41_000, background=Gaussian(40_000, 1000))
    expected = compute_endpoints(gaussian_mean(1000, math.hypot(1000, 205)), method)
    assert compute_endpoints(model, method) == pytest.approx(expected, rel=0.03)


def test_r_star_of_one_count_matches_its_closed_form():
    n, rate = 4.0, 7.0
    r = -math.sqrt(2 * (n * math.log(n / rate) - n + rate))
    expected = r + math.log(math.sqrt(n) * math.log(n / rate) / r) / r
    model = counting(n, background=2)
    assert compute_modified_roots(model, model.data, 5.0).r_star[0] == pytest.approx(
        expected, rel=1e-6
    )


def test_r_star_is_smooth_through_the_estimate():
    roots = [
        compute_modified_roots(ON_OFF, ON_OFF.data, v).r_star[0] for v in np.linspace(2.7, 3.3, 13)
    ]
    assert np.abs(np.diff(roots, 2)).max() < 1e-3


def test_r_star_approximates_mid_p_and_student_t():
    model = on_off(12, 6, tau=2)
    mid_p = stats.binom.sf(12, 18, 1 / 3) + stats.binom.pmf(12, 18, 1 / 3) / 2
    roots = compute_modified_roots(model, model.data, 0.0)
    assert roots.r_star[0] == pytest.approx(-special.ndtri(mid_p), abs=0.06)
    sample = normal_sample(SAMPLE)
    assert compute_endpoints(sample, RStar()) == pytest.approx(
        compute_endpoints(sample, StudentT()), abs=0.02
    )


@pytest.mark.parametrize(
    ("adjustment", "lost_degrees"), [("barndorff-nielsen", 2), ("cox-reid", 1)]
)
def test_adjusted_profiles_of_a_normal_sample_lose_degrees_of_freedom(adjustment, lost_degrees):
    def compute_residual(mean):
        return (5 - lost_degrees) * math.log(
            np.mean((SAMPLE - mean) ** 2) / SAMPLE.var()
        ) - 1.644854**2

    upper = compute_endpoints(normal_sample(SAMPLE), ModifiedProfile(adjustment=adjustment))[1]
    assert upper == pytest.approx(optimize.brentq(compute_residual, SAMPLE.mean(), 10), rel=1e-5)


@pytest.mark.parametrize("adjustment", ["barndorff-nielsen", "cox-reid"])
def test_ratio_needs_no_adjustment(adjustment):
    """Its profile likelihood is already the likelihood given the total."""
    model = poisson_ratio(4, 7)
    actual = compute_endpoints(model, ModifiedProfile(adjustment=adjustment))
    assert actual == pytest.approx(compute_endpoints(model, Minos()), rel=1e-4)


def test_exact_coverage_of_r_star_and_minos_at_low_counts():
    """The table in docs/methods.md: on/off with b = 3 and tau = 1, at 90%, signals 1 to 10."""
    data = np.stack(np.meshgrid(np.arange(45.0), np.arange(20.0)), axis=-1).reshape(-1, 2)
    model, rng, table = on_off(3, 3, tau=1), np.random.default_rng(0), {}
    for kind in ("central", "upper", "lower"):
        for method in (Minos(kind=kind), RStar(kind=kind)):
            coverage = np.array(
                [
                    stats.poisson.pmf(data, [s + 3, 3]).prod(axis=1)
                    @ method.covers(model, data, s, level=0.9, rng=rng)
                    for s in np.arange(1, 10.1, 0.5)
                ]
            )
            table[method.name, kind] = [coverage.min(), coverage.mean(), coverage.max()]
    assert table["MINOS", "central"] == pytest.approx([0.886, 0.901, 0.942], abs=1e-3)
    assert table["r*", "central"] == pytest.approx([0.890, 0.899, 0.907], abs=1e-3)
    for kind in ("central", "upper", "lower"):
        minos_deviations, r_star_deviations = (
            np.abs(np.array(table[name, kind]) - 0.9) for name in ("MINOS", "r*")
        )
        assert r_star_deviations.max() < minos_deviations.max()


@pytest.mark.parametrize(
    "method",
    [Neyman(), StudentT(), RoeWoodroofe(), MandelkernSchultz(), Rolke(), CousinsHighland()],
)
def test_not_applicable_error_suggests_another_method(method):
    with pytest.raises(bn.NotApplicable, match=r"use (FeldmanCousins|Minos|CLs)"):
        bn.interval(counting([1, 2], background=Gaussian(1, 0.2)), method, level=0.9)


def test_higher_order_methods_reject_interpolated_systematics(tmp_path):
    samples = [
        {
            "name": "s",
            "data": [3],
            "modifiers": [{"name": "mu", "type": "normfactor", "data": None}],
        },
        {
            "name": "b",
            "data": [9],
            "modifiers": [{"name": "jes", "type": "normsys", "data": {"hi": 1.3, "lo": 1.1}}],
        },
    ]
    workspace = {
        "channels": [{"name": "c", "samples": samples}],
        "observations": [{"name": "c", "data": [14]}],
        "measurements": [{"name": "m", "config": {"poi": "mu", "parameters": []}}],
        "version": "1.0.0",
    }
    (path := tmp_path / "workspace.json").write_text(json.dumps(workspace))
    with pytest.raises(bn.NotApplicable, match="interpolated"):
        compute_endpoints(bn.load(path), RStar())
    fixed_model = bn.load(path).fix(jes=0.0)
    assert compute_endpoints(fixed_model, RStar()) == pytest.approx(
        compute_endpoints(counting(14, signal=3, background=9), RStar())
    )


def test_infinite_estimate_gives_an_unbounded_interval_or_raises():
    model = poisson_ratio(3, 0)
    for method in (RStar(), ModifiedProfile()):
        assert compute_endpoints(model, method) == pytest.approx(
            compute_endpoints(model, Minos()), rel=1e-3
        )
    lower, upper = compute_endpoints(model, FeldmanCousins())
    assert compute_endpoints(model, Neyman())[0] < lower < compute_endpoints(model, Minos())[0]
    assert upper == math.inf
    for method in (PlugIn(), EstimateRms()):
        with pytest.raises(bn.NotApplicable, match="infinite mu"):
            compute_endpoints(model, method)


@pytest.mark.parametrize(
    ("background", "efficiency", "expected"),
    [
        (Gaussian(3, 0.5), Gaussian(0.85, 0.075), [1.2804, 12.7425]),
        (3, Binomial(40, 50), [1.4989, 13.3967]),
    ],
)
def test_rolke_models_3_and_6_match_root(background, efficiency, expected):
    """ROOT's TRolke at 90%. The reference cases contain the other five models."""
    model = counting(8, background=background, efficiency=efficiency)
    assert compute_endpoints(model, Rolke()) == pytest.approx(expected, rel=1e-3)
