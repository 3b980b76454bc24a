"""Coverage against published values and brute-force calculations."""

import math

import numpy as np
import pytest
import reference
from scipy import special, stats

import bayesnuis as bn
from bayesnuis import methods
from bayesnuis.methods import Bayes, Minos
from bayesnuis.models import Gaussian, LogNormal, Sideband, counting, gaussian_mean


def compute_coverages(*arguments, **options):
    """Run a seeded serial study and return the coverage of each row."""
    result = bn.coverage(*arguments, **{"seed": 1, "executor": 1, "intervals": 0, **options})
    return np.array([row.coverage for row in result.rows])


@pytest.mark.parametrize(
    "case",
    reference.select_reference_cases("bayes", "likelihood", "feldman_cousins", coverage=True),
)
def test_exact_coverage_matches_reference_cases(case):
    method = {
        "bayes": lambda: Bayes(case["prior"].replace("/s", "/mu")),
        "likelihood": Minos,
        "feldman_cousins": lambda: methods.FeldmanCousins(**case["options"]),
    }[case["method"]]()
    truth = case["model"]["s_true"]
    actual = compute_coverages(
        reference.build_reference_model(case), method, truth=truth, level=case["level"]
    )
    assert actual == pytest.approx(case["value"], abs=case["tolerance"])


class FlipFlop:
    """An upper limit below 3σ and a central interval above."""

    def interval(self, model, *, level, rng):
        x, z = model.observed["x"], {0.9: (1.2815515655446, 1.6448536269515)}[level]
        return (-math.inf, x + z[0]) if x < 3 else (x - z[1], x + z[1])


def test_flip_flopping_undercovers_in_the_published_range():
    """The reference's range of under-coverage is that in which it stays at 85%."""
    cases = {case["quantity"]: case for case in reference.CASES if case["method"] == "flip_flop"}
    start, end = cases["undercoverage_from"], cases["undercoverage_to"]
    truth = [2.5] + [c["value"] + s * c["tolerance"] for c in (start, end) for s in (-1, 1)]
    middle, before, first, last, after = compute_coverages(
        gaussian_mean(0, 1), FlipFlop(), truth=truth, level=0.9, toys="exact"
    )
    assert [middle, first, last] == pytest.approx([cases["coverage"]["value"]] * 3, abs=1e-8)
    assert min(before, after) > 0.85 + 1e-6
    toy_coverage = compute_coverages(
        gaussian_mean(0, 1), FlipFlop(), truth=2.5, level=0.9, toys=5000
    )
    assert toy_coverage == pytest.approx(0.85, abs=4 * math.sqrt(0.85 * 0.15 / 5000))


BACKGROUNDS = np.linspace(0.5, 8, 16)


def compute_minos_coverages(model, delta=1.0, truth=0, **options):
    """The slides' scan: their Δ is half our delta, and their estimate may be negative."""
    method = Minos(bounded=False, delta=delta)
    return compute_coverages(model, method, truth=truth, level=0.6827, toys="exact", **options)


def test_minos_coverage_matches_poisson_sum_for_each_delta():
    model = counting(3, background=Gaussian(3, 1)).fix(background=3)
    n, min_coverages = np.arange(1, 80), {}
    for delta in (1.0, 1.6):
        actual = [
            compute_minos_coverages(model.fix(background=b), delta)[0]
            for b in BACKGROUNDS[BACKGROUNDS > 1]
        ]
        expected = [
            stats.poisson.pmf(n, b) @ (2 * (b - n + n * np.log(n / b)) <= delta)
            for b in BACKGROUNDS[BACKGROUNDS > 1]
        ]
        assert actual == pytest.approx(expected, abs=1e-8)
        min_coverages[delta] = min(actual)
    assert min_coverages[1.0] < 0.62 < 0.6827 < min_coverages[1.6]


def test_uncertainty_in_the_background_smooths_minos():
    def compute_expected_coverage(b, sigma):
        """At mu = 0 the profiled background solves a quadratic."""
        n, y = np.arange(40)[:, None], stats.norm.ppf((np.arange(20_000) + 0.5) / 20_000, b, sigma)
        fitted = (y - sigma**2 + np.sqrt((y - sigma**2) ** 2 + 4 * n * sigma**2)) / 2
        pulls = ((y - fitted) ** 2 - np.minimum(y, 0) ** 2) / sigma**2
        q = 2 * special.kl_div(n, fitted) + pulls
        return stats.poisson.pmf(n[:, 0], b) @ (q <= 1).mean(axis=1)

    max_deviations, backgrounds = {}, [2, 3, 4, 5, 6]
    for sigma in (0.01, 1.0):
        model = counting(3, background=Gaussian(3, sigma))
        actual = compute_minos_coverages(model, nuisance={"background": backgrounds})
        assert actual == pytest.approx(
            [compute_expected_coverage(b, sigma) for b in backgrounds], abs=1e-4
        )
        max_deviations[sigma] = np.abs(actual - 0.6827).max()
    assert max_deviations[1.0] < max_deviations[0.01] / 2


def test_uncertainty_in_the_scale_smooths_minos():
    def compute_max_deviation(sigma):
        model = counting(3, background=2, efficiency=Gaussian(5, sigma))
        return np.abs(
            compute_minos_coverages(model, truth=1, nuisance={"efficiency": [4, 5, 6, 7]}) - 0.6827
        ).max()

    assert compute_max_deviation(0.01) > 0.03 > 0.015 > compute_max_deviation(1.0)


def test_cls_and_cousins_highland_overcover():
    truth = np.linspace(0.5, 10, 20)
    neyman, cls = compute_coverages(
        counting(3, background=3),
        [methods.Neyman(kind="upper"), methods.CLs()],
        truth=truth,
        level=0.9,
    ).reshape(2, -1)
    assert (cls >= neyman - 1e-9).all()
    assert neyman.min() >= 0.9
    assert cls[truth < 2.3] == pytest.approx(1)
    assert cls.mean() > neyman.mean() + 0.01
    model = counting(3, efficiency=LogNormal(1, kappa=1.2))
    hybrid = compute_coverages(
        model, methods.CousinsHighland(), truth=[1, 3, 5, 7], level=0.9, toys=2000
    )
    assert hybrid.min() > 0.9


@pytest.mark.parametrize(("channel_count", "flat_coverage"), [(10, 0.90), (20, 0.66), (40, 0.10)])
def test_flat_sideband_priors_undercover_and_the_default_does_not(channel_count, flat_coverage):
    def compute_coverage(prior):
        sidebands = [Sideband(1, 1, prior=prior) for _ in range(channel_count)]
        model = counting([1] * channel_count, signal=1 / channel_count, background=sidebands)
        options = {"truth": 10, "level": 0.95, "nuisance": {"background": 10 / channel_count}}
        return compute_coverages(model, Bayes("flat", kind="upper"), toys=1000, **options)[0]

    assert compute_coverage("flat") == pytest.approx(flat_coverage, abs=0.06)
    assert compute_coverage(None) > 0.95


def test_nuts_coverage_matches_quadrature_on_the_same_toys():
    model = counting(5, background=Gaussian(3, 1), efficiency=LogNormal(0.85, kappa=1.1))
    bayes_methods = [Bayes("flat", engine=engine) for engine in ("nuts", "quadrature")]
    sampled, integrated = compute_coverages(model, bayes_methods, truth=4, level=0.6827, toys=128)
    assert sampled == pytest.approx(integrated, abs=2.5 / 128)
