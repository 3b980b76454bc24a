"""Fits and posteriors of models whose rates are not linear in a parameter, against grids."""

import numpy as np
import pytest
from scipy import integrate, special, stats

import bayesnuis as bn
from bayesnuis.likelihood.nonlinearity import find_nonlinear_parameters
from bayesnuis.methods import Bayes, CLs, FeldmanCousins, Minos
from bayesnuis.methods.base import Outcome
from bayesnuis.models import Gaussian, LogNormal, Sample, binned, counting

QUADRATIC_YIELDS = {"sm": [100, 14], "linear": [10, 4], "square": [4, 5]}
QUADRATIC_LINES = """c extArg 0 [-10,10]
k1 rateParam * linear @0 c
k2 rateParam * square @0*@0 c
"""
INTERFERENCE_LINES = """c extArg 1 [0,100]
k1 rateParam * linear sqrt(@0) c
k2 rateParam * square @0 c
"""
GRID = np.linspace(-10, 10, 8001)


@pytest.fixture
def load_datacard(tmp_path):
    """Return a function that writes and loads a datacard whose POI is the coefficient c."""

    def write_and_load(counts, yields, lines, bounds=(-10, 10)):
        columns = [(b, i, p) for b in range(len(counts)) for i, p in enumerate(yields)]
        rows = [
            ("bin", *(f"b{b}" for b in range(len(counts)))),
            ("observation", *counts),
            ("bin", *(f"b{b}" for b, _, _ in columns)),
            ("process", *(process for _, _, process in columns)),
            ("process", *(index for _, index, _ in columns)),
            ("rate", *(yields[process][b] for b, _, process in columns)),
        ]
        path = tmp_path / "card.txt"
        path.write_text("".join(" ".join(map(str, row)) + "\n" for row in rows) + lines)
        return bn.load(path, poi="c", bounds=bounds).fix(r=1)

    return write_and_load


def compute_rates(yields, c):
    sm, linear, square = (np.array(values, dtype=float) for values in yields.values())
    c = np.asarray(c)[..., None]
    return sm + linear * c + square * c * c


def compute_log_likelihoods(counts, rates):
    return np.asarray(counts) @ np.log(rates).T - rates.sum(axis=1)


def find_crossings(grid, log_likelihoods, threshold):
    """Return the positions on ``grid`` where −2 ln λ crosses ``threshold``."""
    excess = 2 * (log_likelihoods.max() - log_likelihoods) - threshold
    i = np.flatnonzero(np.diff(excess > 0))
    return grid[i] - excess[i] * (grid[i + 1] - grid[i]) / (excess[i + 1] - excess[i])


def integrate_cdf(grid, log_densities):
    densities = np.exp(log_densities - log_densities.max(axis=-1, keepdims=True))
    cdf = integrate.cumulative_trapezoid(densities, grid, initial=0)
    return cdf / cdf[..., -1:]


@pytest.mark.parametrize("bounds", [(-10, 10), (None, None)])
def test_minos_finds_the_global_minimum_of_quadratic_rates(load_datacard, bounds):
    model = load_datacard([96, 27], QUADRATIC_YIELDS, QUADRATIC_LINES, bounds)
    interval = bn.interval(model, Minos(), level=0.6827)
    assert [interval.lower, interval.upper] == pytest.approx([-2.356, -1.739], abs=1e-3)
    log_likelihoods = compute_log_likelihoods([96, 27], compute_rates(QUADRATIC_YIELDS, GRID))
    pieces = bn.interval(model, Minos(delta=9), level=0.99).pieces
    assert np.ravel(pieces) == pytest.approx(find_crossings(GRID, log_likelihoods, 9), abs=1e-4)


@pytest.mark.parametrize("seed", range(12))
def test_toy_fits_reach_the_grid_maximum_for_random_quadratic_rates(load_datacard, seed):
    rng = np.random.default_rng(seed)
    sm = 10 ** rng.uniform(0.5, 3) * rng.uniform(0.2, 1, 3)
    square = sm * 10 ** rng.uniform(-2, 0, 3)
    linear = 2 * np.sqrt(sm * square) * rng.uniform(-0.9, 0.9, 3) * rng.choice([0.05, 1])
    yields = {"sm": sm, "linear": linear, "square": square}
    model = load_datacard(rng.poisson(sm), yields, QUADRATIC_LINES, (None, None))
    toys = rng.poisson(compute_rates(yields, rng.uniform(-4, 4, 40))).astype(float)
    toy_fits = model.profile.fit_data(toys)
    fit_maxima = np.diagonal(
        compute_log_likelihoods(toys, compute_rates(yields, toy_fits.point[:, 0]))
    )
    grid_maxima = compute_log_likelihoods(toys, compute_rates(yields, GRID)).max(axis=1)
    assert toy_fits.converged.all()
    assert (fit_maxima > grid_maxima - 1e-8).all()


def test_minos_profiles_free_normalization_across_both_minima(load_datacard):
    counts = np.array([210, 52])
    lines = QUADRATIC_LINES + "norm rateParam * * 1 [0,50]\n"
    rates = compute_rates(QUADRATIC_YIELDS, GRID)
    profiled = rates * counts.sum() / rates.sum(axis=1, keepdims=True)
    expected = find_crossings(GRID, compute_log_likelihoods(counts, profiled), 1)
    model = load_datacard(counts, QUADRATIC_YIELDS, lines)
    assert len(expected) == 4
    assert np.ravel(bn.interval(model, Minos(delta=1), level=0.68).pieces) == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.parametrize("count", [100, 104])
def test_interference_gives_two_disjoint_interval_pieces(load_datacard, count):
    yields = {"sm": [100], "linear": [-60], "square": [20]}
    model = load_datacard([count], yields, INTERFERENCE_LINES, (0, None))
    roots = np.linspace(0, 5, 20001)
    log_likelihoods = compute_log_likelihoods([count], compute_rates(yields, roots))
    expected = [0, *find_crossings(roots, log_likelihoods, 4) ** 2]
    pieces = bn.interval(model, Minos(delta=4), level=0.95).pieces
    assert np.ravel(pieces) == pytest.approx(expected, abs=1e-4)
    assert len(bn.interval(model, FeldmanCousins(), level=0.95, seed=1).pieces) == 2


def test_toy_fits_converge_at_the_square_root_singularity(load_datacard):
    yields = {"sm": [100, 40], "linear": [-30, 8], "square": [10, 1]}
    model = load_datacard([101, 38], yields, INTERFERENCE_LINES, (0, None))
    toys = np.random.default_rng(1).poisson([100, 40], (200, 2)).astype(float)
    log_likelihoods = compute_log_likelihoods(toys, compute_rates(yields, np.linspace(0, 6, 6001)))
    expected = 2 * (log_likelihoods.max(axis=1) - log_likelihoods[:, 0])
    assert (expected == 0).sum() > 20
    assert model.profile.compute_ratios(toys, 0.0).q == pytest.approx(expected, abs=1e-4)


def test_asymptotic_cls_limit_is_the_outermost_crossing(load_datacard):
    yields = {"sm": [400], "linear": [-240], "square": [80]}
    model = load_datacard([400], yields, INTERFERENCE_LINES, (0, None))
    roots = np.linspace(0, 5, 20001)
    log_likelihoods = compute_log_likelihoods([400], compute_rates(yields, roots))
    expected = find_crossings(roots, log_likelihoods, stats.norm.ppf(0.975) ** 2)[-1] ** 2
    result = bn.expected(model, CLs(calculator="asymptotic"), level=0.95)
    assert result.median == pytest.approx(expected, abs=1e-4)
    observed = bn.interval(model, CLs(calculator="asymptotic"), level=0.95)
    assert observed.upper == pytest.approx(expected, abs=1e-4)


def test_toy_fits_do_not_stop_at_the_stationary_bound_of_a_squared_coupling(load_datacard):
    yields = {"sm": [20, 30], "linear": [0, 0], "square": [10, 3]}
    lines = "c extArg 1 [0,10]\nk rateParam * square @0*@0 c\n"
    model = load_datacard([15, 28], yields, lines, (0, 10))
    toys = np.random.default_rng(2).poisson([24, 31], (100, 2)).astype(float)
    log_likelihoods = compute_log_likelihoods(toys, compute_rates(yields, GRID[GRID >= 0]))
    expected = 2 * (log_likelihoods.max(axis=1) - log_likelihoods[:, 0])
    assert model.profile.compute_ratios(toys, 0.0).q == pytest.approx(expected, abs=1e-3)


# |a + b·c + e·d|² + background, for two coefficients c and d.
AMPLITUDES = np.array([[6.0, 2.0, 1.0], [4.0, -1.0, 2.5], [5.0, 0.5, -1.5], [3.0, 1.5, 0.5]])
TWO_COEFFICIENT_LINES = """c extArg 0 [-20,20]
k1 rateParam * lc @0 c
k2 rateParam * ld @0 d
k3 rateParam * qc @0*@0 c
k4 rateParam * qd @0*@0 d
k5 rateParam * cd @0*@1 c,d
"""


@pytest.mark.parametrize(
    ("declaration", "precision"), [("d extArg 0 [-8,8]\n", 0.0), ("d param 0 2 [-8,8]\n", 0.25)]
)
def test_profile_and_posterior_cover_every_mode_of_a_second_coefficient(
    load_datacard, declaration, precision
):
    a, b, e = AMPLITUDES.T
    yields = {"sm": a * a + 10, "lc": 2 * a * b, "ld": 2 * a * e, "qc": b * b, "qd": e * e}
    counts = [18, 22, 50, 14]
    lines = declaration + TWO_COEFFICIENT_LINES
    model = load_datacard(counts, {**yields, "cd": 2 * b * e}, lines)
    c, d = np.linspace(-10, 10, 401), np.linspace(-8, 8, 3201)
    rates = 10 + (a + b * c[:, None, None] + e * d[:, None]) ** 2
    log_likelihoods = (special.xlogy(counts, rates) - rates).sum(axis=2) - precision * d * d / 2
    profile = log_likelihoods.max(axis=1)
    near_maximum_mask = profile > profile.max() - 30
    assert (
        np.ptp(np.diff(d[log_likelihoods.argmax(axis=1)][near_maximum_mask])) > 1
    )  # the maximum changes branch
    scan = model.profile.scan_profile_statistic(c[near_maximum_mask])
    assert scan - scan.min() == pytest.approx(
        2 * (profile.max() - profile[near_maximum_mask]), abs=2e-3
    )
    cdf = integrate_cdf(c, special.logsumexp(log_likelihoods, axis=1))
    assert bn.posterior(model, "flat").cdf(c[::20]) == pytest.approx(cdf[::20], abs=3e-3)


def test_fit_finds_the_global_minimum_of_a_periodic_formula(load_datacard):
    frequencies, flux = np.array([3.0, 4.1, 5.3]), np.array([900, 700, 800])
    yields = {f"p{i}": row for i, row in enumerate(np.diag(flux))}
    lines = "c extArg 1 [0,10]\n" + "".join(
        f"k{i} rateParam * p{i} 1+0.5*cos({frequency}*@0) c\n"
        for i, frequency in enumerate(frequencies)
    )
    counts = np.round(flux * (1 + 0.5 * np.cos(frequencies * 7.3)))
    model = load_datacard(counts, yields, lines, (0, 10))
    assert model.profile.best[0] == pytest.approx(7.3, abs=2e-3)


@pytest.mark.parametrize("engine", ["quadrature", "nuts"])
def test_posterior_weights_both_modes_of_quadratic_rates(load_datacard, engine):
    counts, lines = [112, 40], QUADRATIC_LINES + "lumi lnN" + " 1.1" * 6 + "\n"
    model = load_datacard(counts, QUADRATIC_YIELDS, lines)
    nodes, weights = np.polynomial.hermite_e.hermegauss(61)
    rates = compute_rates(QUADRATIC_YIELDS, GRID)
    log_likelihoods = np.array(
        [compute_log_likelihoods(counts, rates * 1.1**node) for node in nodes]
    )
    cdf = integrate_cdf(GRID, special.logsumexp(log_likelihoods, b=weights[:, None], axis=0))
    interval = bn.posterior(model, "flat", engine=engine, seed=1, rtol=0.02).interval(0.9)
    assert 0.1 < cdf[len(GRID) // 2] < 0.9
    assert [interval.lower, interval.upper] == pytest.approx(
        np.interp([0.05, 0.95], cdf, GRID), abs=4 * interval.error + 1e-4
    )


def test_bayesian_toy_verdicts_match_grid_posteriors_with_two_modes(load_datacard):
    model = load_datacard([100, 24], QUADRATIC_YIELDS, QUADRATIC_LINES, (None, None))
    rng = np.random.default_rng(0)
    toys = rng.poisson(compute_rates(QUADRATIC_YIELDS, 1.0), (400, 2)).astype(float)
    log_likelihoods = compute_log_likelihoods(toys, compute_rates(QUADRATIC_YIELDS, GRID))
    mass_below = integrate_cdf(GRID, log_likelihoods)[:, np.abs(GRID - 1).argmin()]
    (outcomes,) = Bayes("flat").judge(model, toys, 1.0, levels=[0.68], rng=rng)
    assert np.array_equal(outcomes == Outcome.COVERS, np.abs(mass_below - 0.5) < 0.34)


def test_pymc_toy_fits_find_a_mode_that_the_observed_data_lack():
    import pymc as pm

    sm, linear, square = np.array(list(QUADRATIC_YIELDS.values()), dtype=float)
    with pm.Model() as pymc_model:
        c = pm.Flat("c")
        pm.Poisson("n", sm + linear * c + square * c**2, observed=[90, 10])
    profile = bn.Model(pymc_model, "c").profile
    toys = compute_rates(QUADRATIC_YIELDS, [-6.0, -3.0, 2.0, 5.0])
    assert len(profile.modes.value) == 1
    assert profile.fit_data(toys).point[:, 0] == pytest.approx([-6, -3, 2, 5], abs=1e-4)


def test_find_nonlinear_parameters_ignores_ordinary_systematics():
    background = Sample(
        [50, 20],
        normfactor="k",
        normsys={"a": (0.8, 1.1)},
        histosys={"b": ([45, 19], [58, 22])},
        staterror=[2, 1],
    )
    for model in (
        binned([55, 25], signal=Sample([3, 5], normfactor="k"), background=background),
        counting(5, background=Gaussian(3, 1), efficiency=LogNormal(0.85, kappa=1.1)),
    ):
        assert not find_nonlinear_parameters(model.likelihood).any()
