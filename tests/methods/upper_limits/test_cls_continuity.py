"""Default limits against the exact ones for known nuisance parameters, and against brute force."""

import math

import numpy as np
import pytest
from scipy import integrate, optimize, stats

import bayesnuis as bn
from bayesnuis.methods import CLs, PowerConstrained
from bayesnuis.models import (
    Binomial,
    Channel,
    Gamma,
    Gaussian,
    LogNormal,
    Sample,
    Sideband,
    binned,
    counting,
    on_off,
    shapes,
    unbinned,
)

MARGINAL = CLs(calculator="marginal")
THREE_EVENTS = -math.log(0.05)


def compute_limit(model, method=None):
    return bn.interval(model, method or CLs(), level=0.95, seed=1)


def solve_cls(compute_tail):
    """Return the signal at which ``compute_tail(mu) / compute_tail(0)`` is 0.05."""
    return optimize.brentq(lambda mu: compute_tail(mu) / compute_tail(0) - 0.05, 1e-3, 1e3)


def compute_known_limit(count, background):
    return solve_cls(lambda mu: stats.poisson.cdf(count, mu + background))


def assert_limit_equals(limit, expected):
    # 10⁻⁴ covers the effect of the small uncertainties themselves.
    assert limit.upper == pytest.approx(expected, abs=3 * limit.error + 1e-4 * expected)
    assert limit.error < 0.01 * expected


def build_control_region_model(count, control_count, contamination=0.0):
    signal_region = Channel("SR", [count], signal=[1.0], background=Sample([0.5], normfactor="k"))
    background = Sample([float(control_count)], normfactor="k")
    control = Channel("CR", [control_count], signal=[contamination], background=background)
    return binned([signal_region, control])


# Each has one event over a background of 0.5 that is known to 0.1% or better.
PRECISE_MODELS = {
    "gaussian": lambda: counting(1, background=Gaussian(0.5, 5e-5)),
    "lognormal": lambda: counting(1, background=LogNormal(0.5, kappa=1.001)),
    "gamma": lambda: counting(1, background=Gamma(0.5, 3e-4)),
    "on/off": lambda: on_off(1, 1_000_000, tau=2e6),
    "efficiency": lambda: counting(1, signal=2, background=0.5, efficiency=Binomial(5e6, 1e7)),
    "control region": lambda: build_control_region_model(1, 10**6),
    "contaminated control region": lambda: build_control_region_model(1, 10**6, 0.5),
    "equal channels": lambda: counting(
        [1, 0], signal=[0.5, 0.5], background=[Gaussian(0.25, 1e-5), Gaussian(0.25, 3e-4)]
    ),
    "bins": lambda: binned(
        [0, 1, 0], signal=[0.2, 0.4, 0.4], background=Sample([0.1, 0.2, 0.2], normsys={"a": 1.001})
    ),
}


@pytest.mark.parametrize("name", PRECISE_MODELS)
def test_default_limit_tends_to_the_known_limit(name):
    limit = compute_limit(PRECISE_MODELS[name]())
    assert_limit_equals(limit, compute_known_limit(1, 0.5))
    assert limit.method == "CLs (marginal + toys)"


def test_datacard_limit_tends_to_the_known_limit(tmp_path):
    lines = ["imax 1", "jmax 1", "kmax 1", "bin a", "observation 1", "bin a a", "process s b"]
    lines += ["process 0 1", "rate 1 0.5", "lumi lnN 1.001 1.001"]
    (path := tmp_path / "card.txt").write_text("\n".join(lines))
    assert_limit_equals(compute_limit(bn.load(path)), compute_known_limit(1, 0.5))


def test_pymc_limit_tends_to_the_known_limit():
    import pymc as pm

    with pm.Model() as graph:
        pm.Poisson("n", pm.HalfFlat("mu") + pm.Normal("b", 0.5, 1e-4), observed=1)
    assert_limit_equals(compute_limit(bn.Model(graph, "mu")), compute_known_limit(1, 0.5))


def test_unequal_channels_tend_to_the_exact_sum():
    known = compute_limit(counting([1, 4], signal=[1, 2], background=[0.5, 3]))
    backgrounds = [Gaussian(0.5, 1e-4), Gaussian(3, 1e-4)]
    limit = compute_limit(counting([1, 4], signal=[1, 2], background=backgrounds))
    assert known.method == "CLs (exact)"
    assert_limit_equals(limit, known.upper)


@pytest.mark.parametrize("sigma", [0.05, 0.2, 0.3])
def test_uncertain_efficiency_matches_the_averaged_poisson_probability(sigma):
    """With no events, CLs = E[exp(−mu × efficiency)], and a negative efficiency counts as 0."""

    def compute_tail(mu):
        positive_part = math.exp(-mu + (mu * sigma) ** 2 / 2) * stats.norm.cdf(
            1 / sigma - mu * sigma
        )
        return positive_part + stats.norm.cdf(-1 / sigma)

    expected = optimize.brentq(lambda mu: compute_tail(mu) - 0.05, 1, 10)
    limit = compute_limit(counting(0, background=0.5, efficiency=Gaussian(1, sigma)))
    assert expected > THREE_EVENTS
    assert_limit_equals(limit, expected)


def test_lognormal_background_matches_quadrature():
    def compute_tail(mu):
        def compute_integrand(z):
            return stats.norm.pdf(z) * stats.poisson.cdf(4, mu + 3 * 1.5**z)

        return integrate.quad(compute_integrand, -8, 8)[0]

    limit = compute_limit(counting(4, background=LogNormal(3, kappa=1.5)), MARGINAL)
    assert_limit_equals(limit, solve_cls(compute_tail))


@pytest.mark.parametrize("calculator", ["auto", "exact"])
def test_sideband_matches_the_negative_binomial_sum(calculator):
    counts = np.arange(4)

    def compute_tail(mu):
        return stats.nbinom.pmf(counts, 9, 3 / 4) @ stats.poisson.cdf(3 - counts, mu)

    limit = compute_limit(on_off(3, 9, tau=3), CLs(calculator=calculator))
    # The Wilson–Hilferty form of a gamma distribution of shape 9 is good to 10⁻³.
    assert limit.upper == pytest.approx(solve_cls(compute_tail), rel=1e-3)


def test_channels_with_a_shared_efficiency_match_one_count():
    """The total of channels of equal purity is sufficient, so toys must match its Poisson sum."""
    efficiency = LogNormal(1, kappa=1.3)
    split = counting([2, 1], signal=[0.6, 0.4], background=[1.2, 0.8], efficiency=efficiency)
    summed = counting(3, background=2, efficiency=efficiency)
    assert_limit_equals(compute_limit(split, MARGINAL), compute_limit(summed, MARGINAL).upper)


def test_no_events_never_exclude_fewer_than_three():
    rng = np.random.default_rng(0)
    for size in (1, 2, 3, 5):
        rates, widths = 10 ** rng.uniform(-1.5, 0.7, size), rng.uniform(0.05, 0.6, size)
        backgrounds = [
            (Gaussian(b, b * w), LogNormal(b, kappa=1 + w), Sideband(4, 4 / b))[i % 3]
            for i, (b, w) in enumerate(zip(rates, widths, strict=True))
        ]
        options = {"background": backgrounds, "efficiency": Gaussian(1, rng.uniform(0.01, 0.3))}
        limit = compute_limit(counting([0] * size, signal=rng.dirichlet([1] * size), **options))
        assert limit.upper > THREE_EVENTS - 3 * limit.error


def test_unbinned_limit_with_no_events_matches_one_count():
    efficiency = LogNormal(1, kappa=1.25)
    parts = {"signal": shapes.gaussian(5, 0.5), "background": shapes.uniform()}
    model = unbinned([], range=(0, 10), background_yield=2, efficiency=efficiency, **parts)
    expected = compute_limit(counting(0, background=2, efficiency=efficiency)).upper
    assert_limit_equals(compute_limit(model), expected)


@pytest.mark.parametrize(("count", "background"), [(1, 0.5), (3, 3), (8, 3), (20, 30)])
def test_limit_of_one_count_rises_with_the_uncertainty(count, background):
    limits = [compute_known_limit(count, background)] + [
        compute_limit(counting(count, background=Gaussian(background, x * background))).upper
        for x in (0.05, 0.15, 0.3)
    ]
    assert limits == sorted(limits)


@pytest.mark.parametrize("name", ["gaussian", "equal channels"])
def test_cls_value_and_bands_tend_to_those_of_a_known_background(name):
    model, known = PRECISE_MODELS[name](), counting(1, background=0.5)
    result, exact = CLs().test(model, 3.0, seed=1), CLs().test(known, 3.0)
    assert result.cls == pytest.approx(exact.cls, abs=3 * result.error + 1e-5)
    bands, exact_bands = (bn.expected(m, CLs(), level=0.95, seed=1) for m in (model, known))
    for limit, error, expected in zip(bands.limits, bands.errors, exact_bands.limits, strict=True):
        assert limit == pytest.approx(expected, abs=3 * error + 1e-4)


@pytest.mark.parametrize("name", ["gaussian", "equal channels"])
@pytest.mark.parametrize("method", [CLs(), PowerConstrained()], ids=["cls", "power-constrained"])
def test_covers_changes_at_the_known_limit(name, method):
    model, rng = PRECISE_MODELS[name](), np.random.default_rng(0)
    known = compute_limit(counting(1, background=0.5), method).upper
    assert_limit_equals(compute_limit(model, method), known)
    verdicts = [
        method.covers(model, model.data[None], x * known, level=0.95, rng=rng)[0]
        for x in (0.96, 1.04)
    ]
    assert verdicts == [True, False]


def test_default_limit_is_no_stronger_than_that_of_the_lhc_ensemble():
    model = counting(28, background=Gaussian(28, 15))
    limit, toys = compute_limit(model), compute_limit(model, CLs(calculator="toys"))
    assert compute_limit(model, MARGINAL).upper < 0.9 * toys.upper
    assert limit.upper == pytest.approx(toys.upper, abs=3 * math.hypot(limit.error, toys.error))
    assert "the LHC ensemble sets this limit" in limit.notes[0]


def test_asymptotic_default_states_the_error_of_the_approximation():
    model = counting([150, 150], signal=[0.5, 0.5], background=[Gaussian(150, 0.01), 150])
    limit = compute_limit(model)
    assert limit.method == "CLs (asymptotic)"
    assert limit.upper == pytest.approx(compute_known_limit(300, 300), abs=limit.error)
    assert limit.error < 0.03 * limit.upper


@pytest.mark.parametrize(
    ("model", "true_values"),
    [
        (counting(0, background=0.5, efficiency=Gaussian(1, 0.2)), (3.3, 5.0)),
        (on_off(3, 6, tau=2), (5.0, 12.0)),
        (counting([1, 3], signal=[0.6, 0.4], background=[Gaussian(1, 0.3), Sideband(6, 2)]), (6,)),
    ],
    ids=["efficiency", "on/off", "two channels"],
)
def test_default_limit_covers(model, true_values):
    rng, toys = np.random.default_rng(0), 2000
    for value in true_values:
        point = np.append(value, model.profile.compute_nominal_points()[0, 1:])
        covered = CLs().covers(model, model.simulate(point, toys, rng), value, level=0.95, rng=rng)
        assert covered.mean() > 0.95 - 2 * math.sqrt(0.05 * 0.95 / toys)


def test_default_limits_of_a_line_ignore_the_width_of_vague_priors():
    """The reference values are from the asymptotic formulas, with fits by iminuit."""
    import pymc as pm

    energies = np.linspace(1, 5, 13)[:-1] + 1 / 6
    with pm.Model() as graph:
        signal = pm.HalfFlat("mu") * stats.norm.pdf(energies, 3, 0.2) / 3
        background = pm.LogNormal("norm", 4.5, 1) * energies ** -pm.Normal("index", 2.5, 1)
        pm.Poisson("n", signal + background, observed=[60, 38, 25, 15, 13, 14, 12, 4, 3, 3, 1, 0])
    result = bn.expected(bn.Model(graph, "mu"), CLs(), level=0.9, bands=(2,), seed=1)
    assert (result.observed, result.median) == pytest.approx((22.48, 8.66), rel=0.03)
    assert result.limits[-1] < 2.2 * result.median


@pytest.mark.parametrize(
    ("counts", "signal", "kappa"),
    [([50], [1], 2.0), ([30, 22, 9], [0.01, 0.2, 0.8], 1.5), ([30, 22, 9], [0.01, 0.2, 0.8], 4.0)],
)
def test_default_limits_use_the_constraint_from_the_signal_region(counts, signal, kappa):
    model = binned(counts, signal=signal, background=Sample(counts, normsys={"a": kappa}))
    default, toys = (
        bn.expected(model, method, level=0.95, bands=(2,), seed=1)
        for method in (CLs(), CLs(calculator="toys", rtol=0.02))
    )
    ratios = np.divide((default.observed, *default.limits), (toys.observed, *toys.limits))
    assert ratios[:3] == pytest.approx(1, abs=0.07)  # three times the combined error of toys
    # The statistic along the profile path is least accurate for a large excess.
    assert 0.93 < ratios[3] < 1.15


@pytest.mark.parametrize("counts", [[0], [0, 0, 0], [2]])
def test_wide_background_prior_never_excludes_fewer_than_three_events(counts):
    size = len(counts)
    background = Sample(np.arange(1, size + 1) * 2.0, normsys={"a": 6.0})
    model = binned(counts, signal=[1 / size] * size, background=background)
    result = bn.expected(model, CLs(), level=0.95, bands=(2,), seed=1)
    assert result.observed > THREE_EVENTS - 3 * result.observed_error - 1e-4
    assert result.limits[0] > THREE_EVENTS - 3 * result.errors[0] - 1e-4
