"""ABCD cards with few counts, whose fits and posteriors reach the singularity B = D = 0."""

import math

import numpy as np
import pytest
from scipy import integrate, special, stats

import bayesnuis as bn
from bayesnuis.methods import Bayes, CLs

SIGNAL = np.array([3.0, 0.5, 0.4, 0.05])
CARD = """
bin A B C D
observation {counts}
bin A A B B C C D D
process sig bkg sig bkg sig bkg sig bkg
process 0 1 0 1 0 1 0 1
rate {0} 1 {1} 1 {2} 1 {3} 1
bA rateParam A bkg (@0*@1/@2) bB,bC,bD
bB rateParam B bkg 7 {range}
bC rateParam C bkg 11 {range}
bD rateParam D bkg 48 {range}
"""


@pytest.fixture
def load_abcd(tmp_path):
    def write_and_load(counts, range="", signal=SIGNAL, extra_lines=""):
        text = CARD.format(*signal, counts=" ".join(map(str, counts)), range=range) + extra_lines
        (path := tmp_path / "abcd.txt").write_text(text)
        return bn.load(path)

    return write_and_load


@pytest.mark.parametrize("counts", [(1, 1, 1, 3), (0, 0, 3, 25)])
def test_backgrounds_with_no_range_stay_positive(load_abcd, counts):
    """The reference integrates over positive backgrounds by importance sampling."""
    proposal = stats.gamma(0.64 * np.array(counts[1:]) + 0.84, scale=1 / 0.64)
    control_rates = proposal.rvs((60_000, 3), random_state=0)
    backgrounds = np.column_stack(
        [control_rates[:, 0] * control_rates[:, 1] / control_rates[:, 2], control_rates]
    )
    weights, r = np.exp(-proposal.logpdf(control_rates).sum(axis=1)), np.linspace(0, 2.5, 51) ** 2
    rates = (value * SIGNAL + backgrounds for value in r)
    density = [weights @ np.exp((special.xlogy(counts, x) - x).sum(axis=1)) for x in rates]
    mass = integrate.cumulative_simpson(density, x=r, initial=0)
    interval = bn.interval(load_abcd(counts), Bayes(kind="upper"), level=0.9, seed=1)
    assert interval.upper == pytest.approx(np.interp(0.9 * mass[-1], mass, r), rel=0.015)


def test_only_a_factor_with_no_range_has_a_non_negative_prior(load_abcd):
    extra_lines = (
        "given rateParam A sig 1 [-inf,inf]\nloose rateParam B sig 1\nloose param 1 0.5\n"
        "f rateParam C sig 2*@0/@1 top,bottom\ntop extArg 1\nbottom extArg 1\n"
        "g rateParam D sig 1+@0 slope\nslope extArg 0.1\n"
    )
    parameters = load_abcd((1, 1, 1, 3), extra_lines=extra_lines).likelihood.parameters
    assert [p.lower for p in parameters[1:]] == [-math.inf] * 8
    prior_lower_bounds = {p.name: p.prior.support[0] for p in parameters}
    names = ("given", "loose", "top", "bottom", "slope", "bD")
    assert [prior_lower_bounds[name] for name in names] == [-math.inf, 0, 0, 0, -math.inf, 0]


def test_fit_reaches_the_boundary_where_the_ratio_is_undefined(load_abcd):
    """There the signal alone fills B and D, and A and C are fitted exactly."""
    rows = np.array([[5.0, 0, 1, 0], [6, 1, 2, 0], [5, 1, 4, 0], [9, 0, 0, 0]])
    model, signal = load_abcd((1, 1, 1, 3), "[0,200]"), 1.35 * SIGNAL
    fit_result = model.profile.fit_data(rows, poi=1.35)
    rates = np.where([True, False, True, False], np.maximum(rows, signal), signal)
    expected = (stats.poisson.logpmf(rows, rates) - stats.poisson.logpmf(rows, rows)).sum(axis=1)
    assert fit_result.converged.all()
    assert (fit_result.value > expected - 1e-6).all()
    assert fit_result.value[[0, 3]] == pytest.approx(expected[[0, 3]], abs=1e-6)


def test_cls_has_no_failed_toys(load_abcd):
    model = load_abcd((1, 1, 1, 3), "[0,200]", extra_lines="closure lnN - 1.3 - - - - - -")
    interval = bn.interval(model, CLs(executor=1), level=0.9, seed=1)
    assert not any("failed" in note for note in interval.notes)


def test_hybrid_test_matches_brute_force(load_abcd):
    """With a signal in A alone, the statistic is that of the G-test of a 2 × 2 table."""

    def compute_statistic(n):
        table = np.reshape(n, (-1, 2, 2))
        mean = table.sum(1)[:, None] * table.sum(2)[..., None] / table.sum((1, 2))[:, None, None]
        g = 2 * (special.xlogy(table, table) - special.xlogy(table, mean)).sum((1, 2))
        return np.sign(table[:, 0, 0] - mean[:, 0, 0]) * g

    counts, rng = (6, 7, 11, 48), np.random.default_rng(0)
    b, c, d = rng.uniform(0, 60, (3, 100_000))
    toys = rng.poisson(np.column_stack([b * c / d, b, c, d]))
    result = bn.significance(
        load_abcd(counts, "[0,60]", [3, 0, 0, 0]), test="hybrid", toys=6000, seed=1
    )
    assert result.error < 0.2 * result.p
    assert result.p == pytest.approx(
        (compute_statistic(toys) >= compute_statistic(counts)).mean(), abs=3 * result.error
    )


def maximize_by_em(rows, r=None):
    """Return max ln L by EM, with the backgrounds as an outer product, smooth at B = D = 0."""
    rng, n, signal = np.random.default_rng(0), rows.reshape(-1, 2, 2), SIGNAL.reshape(2, 2)
    u, v = np.exp(3 * rng.normal(size=(2, 12, len(n), 2)))
    b = u[..., None] * v[..., None, :]
    mu = rng.exponential(size=(12, len(n), 1, 1)) if r is None else r
    for _ in range(1500):
        count_ratios = n / (mu * signal + b + 1e-300)
        background_counts = count_ratios * b
        total = background_counts.sum(axis=(2, 3), keepdims=True) + 1e-300
        b = (
            background_counts.sum(axis=3, keepdims=True)
            * background_counts.sum(axis=2, keepdims=True)
            / total
        )
        if r is None:
            mu = mu * (count_ratios * signal).sum(axis=(2, 3), keepdims=True) / signal.sum()
    return stats.poisson.logpmf(n, mu * signal + b).sum(axis=(2, 3)).max(axis=0)


@pytest.mark.parametrize("r", [0.0, 1.35])
def test_toy_fits_find_the_global_maximum_on_singular_boundaries(load_abcd, r):
    rows = np.random.default_rng(1).poisson([5, 1, 1, 1], (120, 4)).astype(float)
    expected = 2 * (maximize_by_em(rows) - maximize_by_em(rows, r))
    ratios = load_abcd((3, 1, 1, 1), "[0,200]").profile.compute_ratios(rows, r)
    assert ratios.q == pytest.approx(expected, abs=0.01)


def compute_signed_profile(row, r, angles):
    """Return ln L, maximized over backgrounds u × (cos, sin) of either sign, at each angle."""
    v = np.stack([np.cos(angles), np.sin(angles)], axis=-1)[:, None, :]
    signal, counts = r * SIGNAL.reshape(2, 2), row.reshape(2, 2)
    # At a fixed angle ln L is concave in each u, between the values that give a rate of 0.
    lower = np.where(v > 0, -signal / v, -1e3).max(axis=-1).clip(min=-1e3)
    upper = np.where(v < 0, -signal / v, 1e3).min(axis=-1).clip(max=1e3)
    for _ in range(40):
        u = (lower + upper) / 2
        rates = np.maximum(signal + u[..., None] * v, 1e-200)
        is_rising = ((counts / rates - 1) * v).sum(axis=-1) > 0
        lower, upper = np.where(is_rising, u, lower), np.where(is_rising, upper, u)
    return stats.poisson.logpmf(counts, rates).sum(axis=(1, 2))


@pytest.mark.parametrize("counts", [(0, 1, 1, 0), (3, 0, 0, 0), (3, 0, 0, 1), (0, 2, 3, 0)])
def test_fit_of_unranged_backgrounds_crosses_the_pole(load_abcd, counts):
    """The reference's final step of 3e-6 in the angle gives an error below 1e-4."""
    row, angles = np.array(counts, dtype=float), np.linspace(0.1, 0.1 + np.pi, 2000)
    best_angle = angles[compute_signed_profile(row, 0.3, angles).argmax()]
    expected = compute_signed_profile(row, 0.3, best_angle + np.linspace(-3e-3, 3e-3, 2000)).max()
    model = load_abcd((3, 1, 1, 1))
    fitted = model.profile.fit_data(row, poi=0.3).value + model.likelihood.compute_log_constant(row)
    assert fitted[0] == pytest.approx(expected, abs=1e-4)
