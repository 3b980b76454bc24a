"""Agreement between the posterior engines, and detection of improper posteriors."""

import json
import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

import bayesnuis as bn
from bayesnuis.models import Gamma, Gaussian, LogNormal, Sideband, Uniform, counting, on_off
from bayesnuis.priors import Power


def build_counting_model(signal=1.0):
    return counting(
        5, signal=signal, background=Gaussian(3, 1), efficiency=LogNormal(0.85, kappa=1.1)
    )


def compute_upper_limit(model, prior="flat", **options):
    return bn.posterior(model, prior, **options).interval(0.95, kind="upper")


@pytest.mark.parametrize("n", [0, 0.4, 3, 12, 60, 10_000])
def test_quantiles_are_precise_in_both_far_tails(n):
    posterior = bn.posterior(counting(n))
    for alpha in (0.5, 0.05, 1e-4, 2.0**-22, 2.0**-40):
        upper, lower = (posterior.interval(1 - alpha, kind=kind) for kind in ("upper", "lower"))
        assert abs(upper.upper - stats.gamma.isf(1 - (1 - alpha), n + 1)) <= upper.error
        assert abs(lower.lower - stats.gamma.ppf(1 - (1 - alpha), n + 1)) <= lower.error
        assert alpha < 1e-7 or max(upper.error / upper.upper, lower.error / lower.lower) < 1e-5


def test_auto_selects_cheapest_engine():
    shared_efficiency = LogNormal(1, kappa=1.1)
    sidebands = [Sideband(2, 1) for _ in range(4)]
    engines = [
        bn.posterior(model, seed=0).engine
        for model in (
            counting(3, background=1),
            on_off(3, 4, tau=2),
            build_counting_model(),
            counting([1] * 4, background=sidebands),
            counting([1] * 4, background=sidebands, efficiency=shared_efficiency),
        )
    ]
    assert engines == ["analytic", "analytic", "quadrature", "quadrature", "nuts"]


@pytest.mark.parametrize(
    ("prior", "kind"),
    [
        ("flat", "upper"),
        ("1/sqrt(mu)", "upper"),
        ("jeffreys", "central"),
        ("reference", "hpd"),
        ("jeffreys-joint", "upper"),
        (stats.norm(15, 1), "lower"),
        (Power(0, high=4), "central"),
    ],
)
def test_nuts_agrees_with_quadrature(prior, kind):
    expected = bn.posterior(build_counting_model(), prior).interval(0.9, kind=kind)
    actual = bn.posterior(build_counting_model(), prior, engine="nuts", rtol=0.01, seed=1).interval(
        0.9, kind=kind
    )
    assert list(actual) == pytest.approx(list(expected), abs=4 * actual.error)
    assert 0 < actual.error < 0.01 * max(end for end in expected if end < np.inf)


def test_nuts_limit_pulls_are_standard_normal():
    model, expected = build_counting_model(), compute_upper_limit(build_counting_model()).upper
    limits = [compute_upper_limit(model, engine="nuts", seed=seed) for seed in range(30)]
    pulls = np.array([(interval.upper - expected) / interval.error for interval in limits])
    # For 30 standard normals these hold with probability 0.999.
    assert abs(pulls.mean()) < 0.62
    assert 0.6 < pulls.std(ddof=1) < 1.45
    assert max(interval.error / interval.upper for interval in limits) <= 0.005


def test_nuts_density_matches_quadrature_at_bound():
    expected, actual = (
        bn.posterior(build_counting_model(), engine=e, seed=8) for e in ("quadrature", "nuts")
    )
    assert actual.pdf([0, 1e-6, 3]) == pytest.approx(expected.pdf([0, 1e-6, 3]), rel=0.06)


def test_recorded_seed_reproduces_result():
    original = compute_upper_limit(build_counting_model(), engine="nuts")
    assert (
        compute_upper_limit(build_counting_model(), engine="nuts", seed=original.seed) == original
    )
    assert compute_upper_limit(build_counting_model()).seed is None


@pytest.mark.parametrize("engine", ["quadrature", "nuts"])
@pytest.mark.parametrize("signal", [1e45, 1e-45])
def test_limit_is_invariant_under_poi_unit(engine, signal):
    scaled = compute_upper_limit(build_counting_model(signal), "reference", engine=engine, seed=2)
    expected = compute_upper_limit(build_counting_model(), "reference").upper
    assert scaled.upper * signal == pytest.approx(expected, abs=4 * scaled.error * signal)


@pytest.mark.parametrize("prior", ["flat", "reference"])
def test_factorized_channels_agree_with_nuts(prior):
    model = on_off([0, 3, 1, 2, 5, 0], [0, 4, 2, 0, 6, 1], tau=2)
    exact, sampled = (
        compute_upper_limit(model, prior),
        compute_upper_limit(model, prior, engine="nuts", seed=3, rtol=0.01),
    )
    assert sampled.upper == pytest.approx(exact.upper, abs=4 * sampled.error)


def test_factorized_reference_prior_matches_coupled_prior():
    """A shared efficiency with a negligible error couples the channels but keeps the limit."""
    backgrounds = [Gamma(2, 1), Sideband(3, 2)]
    factorized = compute_upper_limit(
        counting([4, 1], signal=[1, 3], background=backgrounds), "reference"
    )
    precise_efficiency = LogNormal(1, kappa=1 + 1e-6)
    coupled = compute_upper_limit(
        counting([4, 1], signal=[1, 3], background=backgrounds, efficiency=precise_efficiency),
        "reference",
    )
    assert factorized.upper == pytest.approx(coupled.upper, rel=1e-5)


def test_limit_at_ten_million_counts_matches_normal_quantile():
    """The Poisson error is negligible, so mu = n − b has the reflected density of b."""
    interval = compute_upper_limit(counting(1e7, background=Gaussian(1e7, 2e6)))
    assert interval.upper == pytest.approx(2e6 * stats.norm.ppf(0.975), rel=1e-4)


def test_exponential_base_prior_matches_equivalent_sideband():
    model = counting(3, background=Sideband(4, 2, prior=stats.expon(scale=1)))
    # e^(−b) times the sideband's b⁴ e^(−2b) is the density of a sideband with tau = 3.
    assert compute_upper_limit(model).upper == pytest.approx(
        compute_upper_limit(on_off(3, 4, tau=3)).upper, rel=1e-5
    )


@pytest.mark.parametrize("engine", ["auto", "nuts"])
@pytest.mark.parametrize(
    ("model", "prior"),
    [
        (counting(5, background=Gamma(3, 0.5)), "1/mu"),
        (counting(0, efficiency=Gamma(1, 0.1)), "1/mu"),
        (counting(3, background=1, efficiency=Gaussian(1, 0.3)), "flat"),
    ],
)
def test_improper_posterior_raises_with_cutoff_table(model, prior, engine):
    posterior = bn.posterior(model, prior, engine=engine, seed=4)
    assert not posterior.proper
    with pytest.raises(bn.ImproperPosterior, match="Power") as raised:
        posterior.interval(0.9, kind="upper")
    assert len(raised.value.cutoffs) == 3


@pytest.mark.parametrize("engine", ["auto", "nuts"])
def test_negligible_divergence_gives_interval_with_note_but_no_mean(engine):
    posterior = bn.posterior(counting(25, background=Gamma(3, 0.01)), "1/mu", engine=engine, seed=5)
    actual = posterior.interval(0.9)
    assert not posterior.proper
    assert "changing the cutoff moves" in " ".join(actual.notes)
    expected = bn.posterior(counting(25, background=3), Power(-1, low=1e-3)).interval(0.9)
    assert list(actual) == pytest.approx(list(expected), abs=1e-3 + 4 * actual.error)
    with pytest.raises(bn.ImproperPosterior):
        posterior.mean()


def test_divergent_nuisance_integral_raises_improper_posterior():
    with pytest.raises(bn.ImproperPosterior, match="integral over background"):
        compute_upper_limit(counting(3, background=Gaussian(2, 1, prior="1/theta")))


def test_limit_that_depends_on_nuisance_bound_has_note():
    assert "bound of background" in " ".join(
        compute_upper_limit(counting(0, background=Uniform(1, 3))).notes
    )
    assert compute_upper_limit(build_counting_model()).notes == ()


def test_joint_jeffreys_prior_rejects_singular_information():
    with pytest.raises(bn.ModelError, match="singular"):
        bn.posterior(counting(3, background=Uniform(1, 3)), "jeffreys-joint")


def test_on_off_joint_jeffreys_prior_matches_reference_prior():
    """√det I is 1/√(b (mu + b)): the reference prior with 1/√b on the sideband."""
    actual = compute_upper_limit(on_off(4, 3, tau=2), "jeffreys-joint")
    expected = compute_upper_limit(
        counting(4, background=Sideband(3, 2, prior="1/sqrt(theta)")), "reference"
    )
    assert actual.upper == pytest.approx(expected.upper, rel=1e-5)


def build_bimodal_model():
    """Return a model in which x measures a², so that mu has a mode for each sign of a."""
    import pymc as pm

    with pm.Model() as model:
        mu, a = pm.Flat("mu"), pm.Flat("a")
        others = pm.Normal("others", 0, 1, shape=4)
        pm.Normal("x", a**2, 0.1, observed=9.0)
        pm.Normal("y", mu - a + 0.05 * others.sum(), 0.3, observed=0.0)
        pm.Normal("z", a, 3.0, observed=np.log(7 / 3) * 1.5)  # makes the odds of a = ±3 7 to 3
    return bn.Model(model, poi="mu")


def test_nuts_weights_separate_modes_correctly():
    posterior = bn.posterior(build_bimodal_model(), "flat", seed=6)
    assert posterior.engine == "nuts"
    assert posterior.cdf(0.0) == pytest.approx(0.3, abs=0.01)
    interval = posterior.interval(0.9, kind="hpd")
    assert [round(sum(piece) / 2) for piece in interval.pieces] == [-3, 3]


def test_posterior_exports_draws_netcdf_and_json(tmp_path):
    import arviz

    posterior = bn.posterior(build_counting_model(), "reference", seed=7)
    draws = posterior.draws(4000)
    assert draws.shape == (4000, 3)
    assert draws[:, 0].mean() == pytest.approx(posterior.mean(), rel=0.05)
    stored = arviz.from_netcdf(posterior.to_netcdf(tmp_path / "posterior.nc"))
    assert stored["posterior"]["background"].shape == (4, 1000)
    assert json.dumps(posterior.to_dict(), allow_nan=False)


def test_closed_forms_load_no_compiler_and_no_sampler():
    program = (
        "import sys, bayesnuis as bn; from bayesnuis.models import *\n"
        "for m in counting(3, background=1), on_off(3, 4, tau=2), gaussian_mean(1, 2):\n"
        "    bn.posterior(m, 'jeffreys').interval(0.9)\n"
        "print(sorted({'pymc', 'numba', 'scipy.stats', 'pandas'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


def build_linear_efficiency_model(n, sigma, shift_count=1):
    """Return a model whose efficiency can be negative, so that it has a zero-rate boundary."""
    import pymc as pm

    with pm.Model() as model:
        efficiency = (
            1 + sigma / shift_count**0.5 * pm.Normal("shift", 0, 1, shape=shift_count).sum()
        )
        pm.Poisson("n", pm.HalfFlat("mu") * efficiency + 1, observed=n)
    return bn.Model(model, poi="mu")


def test_divergent_tail_at_zero_rate_boundary_is_detected():
    posterior = bn.posterior(build_linear_efficiency_model(3, 0.2))
    assert not posterior.proper
    # Heinrich et al. (2004) truncate the efficiency at 0, which is negligible at 5σ.
    assert posterior.interval(0.9, kind="upper").upper == pytest.approx(6.4666, abs=1e-3)


@pytest.mark.parametrize(("n", "shift_count"), [(0, 1), (3, 1), (0, 4), (2, 4)])
def test_significant_divergent_tail_raises_improper_posterior(n, shift_count):
    with pytest.raises(bn.ImproperPosterior):
        bn.posterior(build_linear_efficiency_model(n, 0.3, shift_count), seed=9).interval(
            0.9, kind="upper"
        )


def test_nuts_matches_quadrature_with_many_empty_sidebands():
    """Their default prior θ^(1/K − 1) spreads each over K e-folds."""
    backgrounds = [Sideband(count, 2) for count in [0, 0, 3, 1, 0, 6] * 20]
    model = counting([0, 1, 2, 0, 0, 4] * 20, background=backgrounds)
    exact, sampled = (
        compute_upper_limit(model),
        compute_upper_limit(model, engine="nuts", seed=10, rtol=0.01),
    )
    assert sampled.upper == pytest.approx(exact.upper, abs=4 * sampled.error)
    assert sampled.notes == ()
