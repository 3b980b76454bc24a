"""Tests between two hypotheses, against closed forms and brute force."""

import json
import math

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

import bayesnuis as bn
from bayesnuis.graph import expression as ex
from bayesnuis.likelihood.components import Parameter, build_observation
from bayesnuis.likelihood.description import ModelDescription
from bayesnuis.likelihood.families.standard import POISSON
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.models import Gaussian, LogNormal, Shape, counting, gaussian_mean, on_off, unbinned

PERIOD = 2 * math.pi


def compare_gaussians(x, distance, **options):
    """Test mu = 0 against mu = ``distance`` for a unit Gaussian measurement ``x``."""
    model = gaussian_mean(x, 1)
    return bn.hypothesis_test(model.fix(mu=0), model.fix(mu=distance), seed=1, **options)


@pytest.mark.parametrize("case", reference.select_reference_cases("cls_ratio"))
def test_cls_matches_cms_spin_parity_result(case):
    """0⁺ is H0 and 0⁻ is H1. Two unit Gaussians are placed to give the published p-values."""
    p0, p1 = case["model"]["p_null"], case["model"]["p_alternative"]
    x = stats.norm.isf(p0)
    result = compare_gaussians(x, x + stats.norm.isf(p1))
    assert (result.p0, result.p1, result.cls) == pytest.approx((p0, p1, case["value"]), rel=0.03)
    assert result.cls == pytest.approx(result.p1 / (1 - result.p0), rel=1e-9)


@given(st.integers(0, 40), st.floats(0.5, 10), st.floats(0.5, 20))
def test_one_count_is_summed_exactly(n, b, s):
    model = counting(n, background=b)
    result = bn.hypothesis_test(model.fix(mu=0), model.fix(mu=s))
    null, alternative = stats.poisson(b), stats.poisson(s + b)
    assert result.statistic == pytest.approx(2 * (alternative.logpmf(n) - null.logpmf(n)), abs=1e-9)
    expected = (
        null.sf(n - 1),
        alternative.cdf(n),
        alternative.cdf(n) / null.cdf(n),
        alternative.pmf(n) / null.pmf(n),
    )
    assert (result.p0, result.p1, result.cls, result.bayes_factor) == pytest.approx(
        expected, rel=1e-6
    )
    assert result.power(0.05) == pytest.approx(alternative.sf(null.isf(0.05)), rel=1e-6)
    assert (result.toys, result.seed) == (0, None)


def test_well_separated_gaussians_give_their_z_values():
    result = compare_gaussians(7, 15)
    assert (result.z0, result.z1) == pytest.approx((7, 8), abs=0.02)
    assert [p.z for p in result.gaussian] == pytest.approx([7, 8], rel=0.02)
    assert result.separation == pytest.approx(15, rel=0.02)


def test_z0_is_accurate_far_beyond_both_hypotheses():
    assert compare_gaussians(40, 1).z0 == pytest.approx(40, abs=0.02)


def test_power_matches_gaussian_closed_form():
    alpha = special.ndtr(-np.array([1.0, 3, 5]))
    result = compare_gaussians(1, 4)
    assert result.power(alpha) == pytest.approx(special.ndtr([3, 1, -1]), abs=0.015)
    assert result.expected_z0 == pytest.approx(4, abs=0.05)


def test_p0_is_uniform_under_the_null():
    xs = special.ndtri((np.arange(20) + 0.5) / 20)
    p0 = [compare_gaussians(x, 2, toys=6000).p0 for x in xs]
    assert p0 == pytest.approx(special.ndtr(-xs), abs=0.025)


def compute_spin_1_density(cosine):
    return 3 / 8 * (1 + cosine**2)


def compute_spin_2_density(cosine):
    return 5 / 8 * (1 - 3 * cosine**2 + 4 * cosine**4)


def test_spin_separation_grows_as_the_root_of_the_number_of_events():
    """The angular distributions of qq̄ → Z′ and qq̄ → G*, with the yield fitted under each."""

    def compute_moment(density, power):
        def compute_log_ratio(cosine):
            return 2 * math.log(compute_spin_2_density(cosine) / compute_spin_1_density(cosine))

        return integrate.quad(lambda c: density(c) * compute_log_ratio(c) ** power, -1, 1)[0]

    distance = compute_moment(compute_spin_2_density, 1) - compute_moment(compute_spin_1_density, 1)
    per_event = distance / math.sqrt(
        (compute_moment(compute_spin_1_density, 2) + compute_moment(compute_spin_2_density, 2)) / 2
    )
    for n in (25, 100, 400):
        cosines = np.linspace(-0.99, 0.99, n)
        models = (
            unbinned(cosines, range=(-1, 1), signal=Shape(f))
            for f in (compute_spin_1_density, compute_spin_2_density)
        )
        result = bn.hypothesis_test(*models, toys=6000, seed=1)
        expected_statistic = (
            2 * np.log(compute_spin_2_density(cosines) / compute_spin_1_density(cosines)).sum()
        )
        assert result.statistic == pytest.approx(expected_statistic, abs=1e-4)
        assert result.log_bayes_factor == pytest.approx(expected_statistic / 2, abs=1e-4)
        assert result.separation / math.sqrt(n) == pytest.approx(per_event, rel=0.04)


ENERGIES = np.linspace(1, 4, 6)
COUNTS = np.array([26.0, 27, 31, 25, 33, 32])


def compute_appearance_rate(ordering, sine, cosine):
    return 30 * (1 + 0.06 * ordering * ENERGIES - 0.2 * sine + 0.1 * cosine * (ENERGIES - 2.5))


def build_oscillation_model(ordering, low=0.0, high=PERIOD):
    """Build a neutrino appearance model with mass ordering ±1 and a free phase delta."""
    delta = ex.parameters("delta")
    rate = compute_appearance_rate(
        ordering, ex.apply_elementwise("sin", delta), ex.apply_elementwise("cos", delta)
    )
    parameters = [Parameter("flux", 1.0, 1.0), Parameter("delta", low, high)]
    observed = build_observation("n", COUNTS, POISSON, ex.parameters("flux") * rate)
    return bn.Model.from_likelihood(Likelihood(parameters, [observed]), ModelDescription())


def compute_rates(ordering, phases):
    phases = np.atleast_1d(phases)[:, None]
    return compute_appearance_rate(ordering, np.sin(phases), np.cos(phases))


def compute_log_likelihoods(ordering, counts, phases):
    """Return ln L with shape (phase_count, toy_count), without the terms in the counts alone."""
    means = compute_rates(ordering, phases)
    return np.log(means) @ np.atleast_2d(counts).T - means.sum(axis=1)[:, None]


def test_phase_scan_of_mass_ordering_matches_direct_likelihoods():
    models = (
        build_oscillation_model(-1, -math.inf, math.inf),
        build_oscillation_model(1, -math.inf, math.inf),
    )
    scan = bn.hypothesis_test(*models, scan="delta", periodic={"delta": PERIOD}, toys=3000, seed=1)
    assert scan.values == pytest.approx(np.arange(24) * PERIOD / 24)
    expected_statistics = 2 * (
        compute_log_likelihoods(1, COUNTS, scan.values)
        - compute_log_likelihoods(-1, COUNTS, scan.values)
    )
    assert [row.statistic for row in scan.rows] == pytest.approx(
        expected_statistics[:, 0], abs=1e-8
    )
    assert (
        expected_statistics.min() < -10 < 10 < expected_statistics.max()
    )  # the preferred ordering depends on the phase
    for value, row in zip(scan.values, scan.rows, strict=True):
        null, alternative = compute_rates(-1, value)[0], compute_rates(1, value)[0]
        assert row.spreads[0].sd == pytest.approx(
            2 * (null @ np.log(alternative / null) ** 2) ** 0.5,
            # 4σ, as there are 24 rows; H0 gets a third of the toys.
            rel=4 / math.sqrt(2 * row.toys / 3),
        )
    assert scan.p0 == max(row.p0 for row in scan.rows)
    assert len(json.loads(json.dumps(scan.to_dict(), allow_nan=False))["rows"]) == 24


@pytest.mark.parametrize("nuisance", ["profile", "marginal"])
def test_eliminating_the_phase_matches_brute_force(nuisance):
    phases, rng = np.linspace(0, PERIOD, 360, endpoint=False), np.random.default_rng(2)
    reduce = np.max if nuisance == "profile" else special.logsumexp

    def compute_statistic(counts, reduce=reduce):
        null, alternative = (
            reduce(compute_log_likelihoods(o, counts, phases), axis=0) for o in (-1, 1)
        )
        return 2 * (alternative - null)

    result = bn.hypothesis_test(
        build_oscillation_model(-1),
        build_oscillation_model(1),
        nuisance=nuisance,
        toys=9000,
        seed=1,
    )
    assert result.statistic == pytest.approx(compute_statistic(COUNTS)[0], abs=5e-3)
    assert result.log_bayes_factor == pytest.approx(
        compute_statistic(COUNTS, special.logsumexp)[0] / 2, abs=3e-3
    )
    best_phase = phases[compute_log_likelihoods(-1, COUNTS, phases).argmax()]
    true_phases = (
        np.full(10_000, best_phase) if nuisance == "profile" else rng.uniform(0, PERIOD, 10_000)
    )
    p0 = (
        compute_statistic(rng.poisson(compute_rates(-1, true_phases))) >= compute_statistic(COUNTS)
    ).mean()
    assert result.p0 == pytest.approx(p0, abs=0.025)


@pytest.mark.parametrize("case", [(25, 6, 2, 5), (30, 1, 1, 60), (12, 0, 1, 40)])
def test_profiled_toys_agree_with_the_exact_sum_in_far_tails(case):
    """In the last case the fit under H1 has no background, but toys under H0 must."""
    model = on_off(*case[:2], tau=case[2])
    hypotheses = model.fix(mu=0), model.fix(mu=case[3])
    exact, result = (
        bn.hypothesis_test(*hypotheses),
        bn.hypothesis_test(*hypotheses, toys=20_000, seed=1),
    )
    for tail, exact_tail in zip(result.tails, exact.tails, strict=True):
        assert tail.error < 0.1
        assert tail.log_p == pytest.approx(exact_tail.log_p, abs=4 * tail.error + 1e-4)


def test_marginalizing_a_sideband_gives_the_binomial_p_value():
    model = on_off(12, 5, tau=2)
    result = bn.hypothesis_test(model.fix(mu=0), model.fix(mu=6), nuisance="marginal", seed=1)
    assert result.p0 == pytest.approx(stats.binom.sf(11, 17, 1 / 3), rel=0.04)


def test_bayes_factor_normalizes_priors_that_are_not_shared():
    def compute_evidence(efficiency, mu):
        prior = stats.truncnorm(-3, np.inf, loc=3)
        b = np.linspace(0, 10, 2001)
        means = np.multiply.outer(efficiency, mu)[..., None] + b
        return integrate.simpson(stats.poisson.pmf(8, means) * prior.pdf(b), x=b)

    nodes, weights = np.polynomial.hermite_e.hermegauss(30)
    expected = compute_evidence(1.2**nodes, 6) @ weights / weights.sum() / compute_evidence(1, 0)
    null = counting(8, background=Gaussian(3, 1)).fix(mu=0)
    model = counting(8, background=Gaussian(3, 1), efficiency=LogNormal(1, kappa=1.2))
    for null_model in (null, model.fix(mu=0), model.fix(mu=0, efficiency=1)):
        result = bn.hypothesis_test(null_model, model.fix(mu=6), toys=300, seed=1)
        assert result.bayes_factor == pytest.approx(expected, rel=1e-5)


def test_free_poi_has_a_bayes_factor_only_within_bounds():
    model = counting(10, background=3)
    unbounded = bn.hypothesis_test(model.fix(mu=0), model)
    assert math.isnan(unbounded.bayes_factor)
    assert "improper" in " ".join(unbounded.notes)
    assert unbounded.p0 == pytest.approx(stats.poisson.sf(9, 3))
    bounded = bn.hypothesis_test(model.fix(mu=0), model.with_bounds((0, 20)))
    assert bounded.bayes_factor == pytest.approx(61.5768, abs=1e-3)  # incomplete gamma functions


def test_data_impossible_under_the_null_give_an_infinite_statistic():
    result = bn.hypothesis_test(counting(2).fix(mu=0), counting(2).fix(mu=1))
    assert (result.statistic, result.p0, result.p1) == (math.inf, 0, 1)
    json.dumps(result.to_dict(), allow_nan=False)


@pytest.mark.parametrize(
    ("alternative", "message"),
    [
        (on_off(6, 4, tau=1), "n is 5 in one and 6 in the other"),
        (on_off(5, 3, tau=1), "background is 4 in one and 3 in the other"),
        (counting([5, 5], background=1), "one has 1 observed values and the other 2"),
        (gaussian_mean(5, 1), "a count in one and continuous in the other"),
    ],
)
def test_models_with_different_data_are_rejected(alternative, message):
    with pytest.raises(bn.ModelError, match=f"same data.*{message}"):
        bn.hypothesis_test(on_off(5, 4, tau=1).fix(mu=0), alternative.fix(mu=1))


def test_models_with_different_events_are_rejected():
    models = (
        unbinned(x, range=(-1, 1), signal=Shape(compute_spin_1_density))
        for x in ([0.1, 0.2], [0.1, 0.3])
    )
    with pytest.raises(bn.ModelError, match="same"):
        bn.hypothesis_test(*models)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nuisance": "ignore"}, "unknown treatment"),
        ({"scan": "theta"}, "unknown parameter 'theta'"),
        ({"scan": "flux"}, "flux is fixed in both"),
        ({"values": [1]}, "needs scan="),
        ({"scan": "delta", "values": [7]}, "outside its bounds"),
        ({"periodic": {"delta": 3}}, "not periodic in delta"),
        ({"periodic": "delta"}, "each angle's period"),
    ],
)
def test_hypothesis_test_rejects_invalid_arguments(options, message):
    with pytest.raises(bn.ModelError, match=message):
        bn.hypothesis_test(build_oscillation_model(-1), build_oscillation_model(1), **options)
