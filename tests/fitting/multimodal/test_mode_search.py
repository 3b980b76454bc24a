"""Models with a mass or a frequency to search over, against dense grids."""

import numpy as np
import pymc as pm
import pytest
from matplotlib.path import Path
from scipy import integrate, interpolate, optimize, stats

import bayesnuis as bn
from bayesnuis.methods import CLs, FeldmanCousins, Minos
from bayesnuis.models import Free, Gaussian, shapes, unbinned

ENERGIES = np.linspace(1, 8, 12)
FLUX = 2000 * np.exp(-((ENERGIES - 3.5) ** 2) / 6)
MIXINGS, SPLITTINGS = np.arange(0, 0.401, 0.002), np.linspace(0.1, 5, 1471)
RATES = FLUX * (1 - MIXINGS[:, None, None] * np.sin(12.7 * SPLITTINGS[:, None] / ENERGIES) ** 2)


def build_oscillation_model(seed, mixing=0.0):
    """Return a neutrino disappearance model and its simulated counts."""
    counts = np.random.default_rng(seed).poisson(FLUX * (1 - mixing * np.sin(25.4 / ENERGIES) ** 2))
    with pm.Model() as model:
        s, dm2 = pm.Uniform("s", 0, 1), pm.Uniform("dm2", 0.1, 5)
        survival = 1 - s * pm.math.sin(12.7 * dm2 / ENERGIES) ** 2
        pm.Poisson("n", pm.Normal("f", 1, 0.05) * FLUX * survival, observed=counts)
    return bn.Model(model, "s"), counts


def compute_grid_profile(counts, measured=1.0):
    """Return −2 ln λ at each of `MIXINGS`. The fitted flux factor is the root of a quadratic."""
    total_count, total_rates = counts.sum(), RATES.sum(axis=2)
    half_coefficient = (measured - 0.05**2 * total_rates) / 2
    f = half_coefficient + np.sqrt(half_coefficient**2 + total_count * 0.05**2)
    log_likelihoods = (
        np.log(RATES) @ counts
        + total_count * np.log(f)
        - total_rates * f
        - (f - measured) ** 2 / 0.005
    )
    return 2 * (log_likelihoods.max() - log_likelihoods.max(axis=1))


@pytest.mark.parametrize("seed", [127, 141, 1, 2])
def test_minos_profiles_global_maximum_at_every_mixing(seed):
    model, counts = build_oscillation_model(seed)
    q, threshold = compute_grid_profile(counts), stats.norm.ppf(0.9) ** 2
    bracket = np.flatnonzero(q < threshold)[-1] + np.arange(2)
    interval = bn.interval(model, Minos(kind="upper"), level=0.9)
    assert interval.upper == pytest.approx(
        np.interp(threshold, q[bracket], MIXINGS[bracket]), rel=3e-3
    )


def test_toy_profile_statistic_matches_grid():
    model, _ = build_oscillation_model(1)
    toys = model.simulate(np.array([0.04, 2.0, 1.0]), 60, np.random.default_rng(0))
    counts, measured = (
        toys[:, mask]
        for mask in (~model.likelihood.auxiliary_mask, model.likelihood.auxiliary_mask)
    )
    expected = [compute_grid_profile(n, f)[40] for n, (f,) in zip(counts, measured, strict=True)]
    assert model.profile.compute_ratios(toys, MIXINGS[40]).q == pytest.approx(expected, abs=0.02)


def test_default_cls_uses_toys_even_with_large_counts():
    assert (
        bn.interval(build_oscillation_model(1)[0], CLs(rtol=0.05), level=0.9, seed=1).method
        == "CLs (toys)"
    )


@pytest.mark.parametrize(("seed", "mixing"), [(141, 0), (1, 0), (2, 0.12), (3, 0.28)])
def test_oscillation_posterior_matches_grid(seed, mixing):
    model, counts = build_oscillation_model(seed, mixing)
    log_shape_terms = np.log(RATES) @ counts - (counts * np.log(counts) - counts).sum()
    density = sum(
        np.exp(
            log_shape_terms
            + counts.sum() * np.log(f)
            - RATES.sum(axis=2) * f
            - (f - 1) ** 2 / 0.005
        )
        for f in np.linspace(0.75, 1.3, 111)
    )
    cdf = integrate.cumulative_simpson(integrate.simpson(density), x=MIXINGS, initial=0)
    posterior = bn.posterior(model)
    assert posterior.engine == "quadrature"
    assert posterior.cdf(MIXINGS[10::10]) == pytest.approx(cdf[10::10] / cdf[-1], abs=2e-4)


@pytest.mark.parametrize(("seed", "mixing"), [(141, 0), (2, 0.08)])
def test_oscillation_posterior_with_five_systematics_matches_grid(seed, mixing):
    """Normal data, in which linear systematics integrate to a covariance."""
    shifts = np.polynomial.legendre.legvander(np.linspace(-1, 1, 12), 4) * [5, 2, 1, 1, 1]
    shifts *= FLUX[:, None] / 100
    counts = build_oscillation_model(seed, mixing)[1]
    with pm.Model() as model:
        s, dm2 = pm.Uniform("s", 0, 1), pm.Uniform("dm2", 0.1, 5)
        # Bounded variables make the transformed integrand strongly non-normal.
        pulls = pm.TruncatedNormal("pulls", 0, 1, lower=-5, upper=8, shape=5)
        mean = FLUX * (1 - s * pm.math.sin(12.7 * dm2 / ENERGIES) ** 2) + pm.math.dot(shifts, pulls)
        pm.Normal("n", mean, np.sqrt(FLUX), observed=counts)
    density = stats.multivariate_normal(counts, np.diag(FLUX) + shifts @ shifts.T).pdf(RATES)
    cdf = integrate.cumulative_simpson(integrate.simpson(density), x=MIXINGS, initial=0)
    posterior = bn.posterior(bn.Model(model, "s"))
    assert posterior.engine == "quadrature"
    assert posterior.cdf(MIXINGS[10::10]) == pytest.approx(cdf[10::10] / cdf[-1], abs=1e-3)


def build_bump_hunt_model(signal_events, mean=None, **options):
    """Return an unbinned model of a peak with unknown mass, and its simulated events."""
    rng = np.random.default_rng(11)
    x = np.append(100 + rng.exponential(30, 400), rng.normal(131, 1.5, signal_events))
    x, peak = x[x < 160], shapes.gaussian(mean or shapes.Free(105, 155), 1.5)
    return unbinned(x, range=(100, 160), signal=peak, **options), x


def compute_peak_density(x, mean):
    return stats.norm.pdf(x, mean, 1.5) / (
        1 - stats.norm.cdf(100, mean, 1.5) - stats.norm.sf(160, mean, 1.5)
    )


def compute_exponential_density(x, decay_rate):
    return decay_rate * np.exp(decay_rate * (100 - x)) / -np.expm1(-60 * decay_rate)


@pytest.mark.parametrize(
    ("signal_events", "mean"), [(0, None), (17, None), (400, None), (0, Gaussian(130, 4))]
)
def test_bump_hunt_posterior_matches_grid(signal_events, mean):
    model, x = build_bump_hunt_model(
        signal_events, mean, background=shapes.exponential(1 / 30), background_yield=345
    )
    mu = np.linspace(max(signal_events - 150, 0), signal_events + 60 + signal_events / 4, 201)
    masses = np.linspace(
        *((130, 132) if signal_events > 100 else (106, 154) if mean else (105, 155)), 401
    )
    log_likelihoods = np.array(
        [
            np.log(
                np.outer(mu, compute_peak_density(x, m))
                + 345 * compute_exponential_density(x, 1 / 30)
            ).sum(axis=1)
            - mu
            - (((m - 130) / 4) ** 2 / 2 if mean else 0)
            for m in masses
        ]
    )
    density = integrate.simpson(np.exp(log_likelihoods - log_likelihoods.max()), axis=0)
    cdf = integrate.cumulative_simpson(density, x=mu, initial=0)
    assert bn.posterior(model).cdf(mu[::10]) == pytest.approx(cdf[::10] / cdf[-1], abs=3e-4)


def test_hypothesis_test_profiles_peak_mass_and_decay_rate():
    model, x = build_bump_hunt_model(17, background=shapes.exponential())

    def minimize_twice_nll(mu, mean):
        def compute_twice_nll(p):
            density = mu * compute_peak_density(x, mean) + p[0] * compute_exponential_density(
                x, p[1] / 1e4
            )
            return 2 * (mu + p[0] - np.log(density).sum())

        return optimize.minimize(compute_twice_nll, [340, 400]).fun

    minimum = optimize.minimize_scalar(
        lambda mean: minimize_twice_nll(15, mean), bounds=(129, 133)
    ).fun
    result = bn.hypothesis_test(model.fix(mu=0), model.fix(mu=15), toys=40, seed=1)
    assert result.statistic == pytest.approx(minimize_twice_nll(0, 130) - minimum, abs=1e-3)


def test_look_elsewhere_p_value_matches_unweighted_toys():
    model, _ = build_bump_hunt_model(
        12, background=shapes.exponential(1 / 30), background_yield=345
    )
    result = bn.hypothesis_test(model.fix(mu=0), model, toys=4000, seed=1)
    rng, masses, mu = np.random.default_rng(0), np.linspace(105, 155, 101), np.arange(2.0, 41, 2)
    edges = np.linspace(100, 160, 241)
    centers = (edges[1:] + edges[:-1]) / 2
    background = 345 * compute_exponential_density(centers, 1 / 30)
    log_ratios = np.log1p(
        mu[:, None, None] * compute_peak_density(centers, masses[:, None]) / background
    )
    counts = rng.poisson(background / 4, (20_000, 240))
    q = 2 * np.max(
        [
            (counts @ bin_log_ratios.T).max(axis=1) - m
            for m, bin_log_ratios in zip(mu, log_ratios, strict=True)
        ],
        axis=0,
    )
    expected = np.mean(q >= result.statistic)
    assert 0.003 < expected < 0.1
    relative_error = np.hypot(result.tails[0].error, np.sqrt((1 - expected) / (expected * len(q))))
    assert relative_error < 0.07
    assert result.p0 == pytest.approx(expected, rel=3 * relative_error)


def compute_survival_rates(mixing, splitting):
    return FLUX * (1 - mixing * np.sin(12.7 * splitting / ENERGIES) ** 2)


def build_poisson_model(build_rates, counts):
    """Return a model of Poisson ``counts``, whose rates ``build_rates`` creates in PyMC."""
    with pm.Model() as model:
        pm.Poisson("n", build_rates(), observed=counts)
    return bn.Model(model, "poi")


BIN_CENTERS = np.arange(100.5, 160)
BACKGROUND_RATES = 40 * np.exp((100 - BIN_CENTERS) / 30)


def compute_peak_rates(signal, mass):
    return BACKGROUND_RATES + signal * np.exp(-0.5 * ((BIN_CENTERS - mass) / 1.2) ** 2) / 3


MASSES, SIGNALS = np.linspace(106, 154, 961)[:, None], np.linspace(0, 100, 401)
# Each case: PyMC rate builder, POI values, rates at those values, true rates, constraint term.
SEARCHES = {
    "a frequency as the POI": lambda: (
        lambda: compute_survival_rates(0.06, pm.Uniform("poi", 0.1, 5)),
        SPLITTINGS,
        compute_survival_rates(0.06, SPLITTINGS[:, None, None]),
        compute_survival_rates(0.06, 2),
        0,
    ),
    "a frequency in a logarithm": lambda: (
        lambda: compute_survival_rates(pm.Uniform("poi", 0, 0.4), 10 ** pm.Uniform("log", -2, 1)),
        MIXINGS,
        compute_survival_rates(MIXINGS[:, None, None], np.logspace(-2, 1, 4001)[:, None]),
        compute_survival_rates(0.05, 6),
        0,
    ),
    "a measured mass": lambda: (
        lambda: compute_peak_rates(pm.Uniform("poi", 0, 100), pm.Normal("mass", 130, 4)),
        SIGNALS,
        compute_peak_rates(SIGNALS[:, None, None], MASSES),
        BACKGROUND_RATES,
        -0.5 * ((MASSES[:, 0] - 130) / 4) ** 2,
    ),
}


@pytest.mark.parametrize("name", SEARCHES)
def test_search_profile_and_posterior_match_grid(name):
    build_rates, poi_values, rates, true_rates, constraint = SEARCHES[name]()
    toys, log_rates = (
        np.random.default_rng(26).poisson(true_rates, (30, len(true_rates))),
        np.log(rates),
    )
    log_likelihoods = [log_rates @ counts - rates.sum(axis=2) + constraint for counts in toys]
    q = np.array(
        [2 * (toy_values.max() - toy_values.max(axis=1)) for toy_values in log_likelihoods]
    )
    model = build_poisson_model(build_rates, toys[0])
    rows = np.tile(model.data, (len(toys), 1))
    rows[:, ~model.likelihood.auxiliary_mask] = toys
    k = len(poi_values) // 8
    assert model.profile.compute_ratios(rows, poi_values[k]).q == pytest.approx(q[:, k], abs=0.1)
    for row, toy_values in zip(rows[:10], q, strict=False):
        pieces = bn.interval(model.with_data(row), Minos(), level=0.9).pieces
        inside_mask = np.any([(poi_values >= a) & (poi_values <= b) for a, b in pieces], axis=0)
        assert toy_values[inside_mask].max() < 2.75
        assert toy_values[~inside_mask].min(initial=3) > 2.65
    density = np.exp(log_likelihoods[0] - log_likelihoods[0].max())
    density = density[:, 0] if density.shape[1] == 1 else integrate.simpson(density)
    cdf = integrate.cumulative_simpson(density, x=poi_values, initial=0)
    assert bn.posterior(model).cdf(poi_values[::10]) == pytest.approx(cdf[::10] / cdf[-1], abs=3e-4)


def test_credible_region_with_measured_mass_contains_its_level():
    build_rates, signals, rates, true_rates, constraint = SEARCHES["a measured mass"]()
    counts = np.random.default_rng(1).poisson(true_rates)
    log_likelihoods = np.log(rates) @ counts - rates.sum(axis=2) + constraint
    weights = np.exp(log_likelihoods - log_likelihoods.max())
    weights[0] /= 2
    sampled_indices = np.random.default_rng(0).choice(
        log_likelihoods.size, 2000, p=(weights / weights.sum()).ravel()
    )
    i, j = np.unravel_index(sampled_indices, log_likelihoods.shape)
    region = bn.region(
        build_poisson_model(build_rates, counts), ("poi", "mass"), level=0.9
    ).credible
    inside_mask = [point in region for point in zip(signals[i] + 1e-6, MASSES[j, 0], strict=True)]
    assert np.mean(inside_mask) == pytest.approx(0.9, abs=0.025)


def test_feldman_cousins_has_a_piece_around_each_accepted_frequency():
    rng, rates = np.random.default_rng(26), compute_survival_rates(0.06, SPLITTINGS[::3, None])
    counts = rng.poisson(compute_survival_rates(0.06, 2))
    model = build_poisson_model(
        lambda: compute_survival_rates(0.06, pm.Uniform("poi", 0.1, 5)), counts
    )
    interval = bn.interval(model, FeldmanCousins(rtol=0.03), level=0.9, seed=1)

    def compute_statistic(data, k):
        log_likelihoods = data @ np.log(rates).T - rates.sum(axis=1)
        return log_likelihoods.max(axis=-1) - log_likelihoods[..., k]

    candidate_indices = np.flatnonzero(compute_statistic(counts[None], slice(None))[0] < 4)
    exceedance_masks = (
        compute_statistic(rng.poisson(rates[k], (1500, 12)), k) >= compute_statistic(counts, k)
        for k in candidate_indices
    )
    p, values = (
        np.array([mask.mean() for mask in exceedance_masks]),
        SPLITTINGS[::3][candidate_indices],
    )
    inside_mask = np.any([(values >= a) & (values <= b) for a, b in interval.pieces], axis=0)
    assert len(interval.pieces) > 1
    assert p[inside_mask].min() > 0.07
    assert p[~inside_mask].max() < 0.135


def assert_contour_matches(contour, x, y, density):
    """Check that ``contour`` encloses its credible level and follows the matching isoline."""
    sorted_densities = np.sort(density.ravel())[::-1]
    points = np.concatenate(contour.rings)
    points = points[((points > [x[0], y[0]]) & (points < [x[-1], y[-1]])).all(axis=1)]
    contour_densities = np.exp(interpolate.interpn((x, y), np.log(density + 1e-300), points))
    levels = np.interp(
        -contour_densities, -sorted_densities, np.cumsum(sorted_densities) / sorted_densities.sum()
    )
    assert np.quantile(np.abs(levels - contour.level), 0.9) < 1.5 * contour.error < 0.015
    grid = np.stack(np.meshgrid(x, y, indexing="ij"), axis=-1).reshape(-1, 2)
    inside_mask = sum(Path(ring).contains_points(grid) for ring in contour.rings) % 2
    assert inside_mask @ density.ravel() / density.sum() == pytest.approx(0.9, abs=contour.error)


@pytest.mark.parametrize(
    ("seed", "mixing", "systematic_count"), [(1, 0, 1), (2, 0.08, 1), (2, 0.08, 4)]
)
def test_oscillation_credible_region_resolves_every_mode(seed, mixing, systematic_count):
    shifts = np.polynomial.legendre.legvander(np.linspace(-1, 1, 12), 3) * [5, 2, 1, 1]
    shifts = shifts[:, :systematic_count] * FLUX[:, None] / 100
    counts = build_oscillation_model(seed, mixing)[1]
    with pm.Model() as model:
        s, dm2 = pm.Uniform("s", 0, 1), pm.Uniform("dm2", 0.1, 5)
        pulls = pm.TruncatedNormal("pulls", 0, 1, lower=-5, upper=8, shape=systematic_count)
        mean = FLUX * (1 - s * pm.math.sin(12.7 * dm2 / ENERGIES) ** 2) + pm.math.dot(shifts, pulls)
        pm.Normal("n", mean, np.sqrt(FLUX), observed=counts)
    x, y = (np.arange(300) + 0.5) / 1000, SPLITTINGS
    rates = FLUX * (1 - x[:, None, None] * np.sin(12.7 * y[:, None] / ENERGIES) ** 2)
    density = stats.multivariate_normal(counts, np.diag(FLUX) + shifts @ shifts.T).pdf(rates)
    region = bn.region(bn.Model(model, "s"), ("s", "dm2"), level=0.9, methods="bayes", seed=1)
    assert_contour_matches(region.credible, x, y, density)


def test_credible_region_of_weak_peak_matches_grid():
    rng = np.random.default_rng(11)
    events = np.append(rng.uniform(0, 60, 100), rng.normal(31, 1, 5))
    peak = shapes.gaussian(Free(5, 55), 1.0)
    flat = shapes.exponential(0.0)
    model = unbinned(events, range=(0, 60), signal=peak, background=flat, background_yield=100)
    x, y = (np.arange(200) + 0.5) / 6, 5 + (np.arange(500) + 0.5) / 10
    signal = stats.norm.pdf(events, y[:, None])
    density = np.exp([np.log1p(0.6 * mu * signal).sum(axis=1) - mu for mu in x])
    region = bn.region(model, ("mu", "mean"), level=0.9, methods="bayes", seed=1)
    assert_contour_matches(region.credible, x, y, density)


def test_multimodal_region_from_draws_raises_convergence_error(monkeypatch):
    monkeypatch.setattr("bayesnuis.diagnostics.regions.surfaces.MAX_QUADRATURE_DIMENSION", 0)
    monkeypatch.setattr(bn.Posterior, "engine", "nuts")
    with pytest.raises(bn.ConvergenceError, match="blur the peaks along dm2"):
        bn.region(build_oscillation_model(1)[0], ("s", "dm2"), level=0.9, methods="bayes", seed=1)
