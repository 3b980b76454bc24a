"""Unbinned extended likelihoods, against sums over events and brute force."""

import math
import pickle

import numpy as np
import pytest
from scipy import integrate, optimize, special, stats

import bayesnuis as bn
from bayesnuis import models
from bayesnuis.methods import Bayes, Minos
from bayesnuis.models import Free, Gaussian, Shape, counting, event_data, shapes, unbinned
from bayesnuis.models.events import grid

RANGE = (100, 160)


def draw_masses(background_count, signal_count, seed=1):
    rng = np.random.default_rng(seed)
    background_masses = 100 - 25 * np.log1p(rng.random(background_count) * math.expm1(-60 / 25))
    return np.concatenate([background_masses, rng.normal(125, 2, signal_count)])


def build_peak_model(x, mean=125, sigma=2, **options):
    signal, background = shapes.gaussian(mean, sigma), shapes.exponential()
    return unbinned(x, range=RANGE, signal=signal, background=background, **options)


def compute_twice_nll(x, mu, background, slope, mean=125, sigma=2):
    """The extended likelihood, summed event by event."""
    peak = stats.norm(mean, sigma)
    intensity = mu * peak.pdf(x) / (peak.cdf(160) - peak.cdf(100))
    intensity += background * slope * np.exp(-slope * (x - 100)) / -math.expm1(-60 * slope)
    return -2 * (np.log(intensity).sum() - mu - background)


@pytest.mark.parametrize(("background", "signal"), [(0, 0), (4, 2), (500, 40), (10**6, 3000)])
def test_likelihood_is_the_sum_over_events(background, signal):
    x, rng = draw_masses(background, signal), np.random.default_rng(2)
    model = build_peak_model(x, Free(105, 155), Free(0.5, 5))
    assert len(model.data) < 2500
    for _ in range(3):
        point = {
            "mu": rng.uniform(0, 3 * signal + 5),
            "background": (background + 1) * rng.uniform(0.8, 1.2),
            "slope": rng.uniform(0.02, 0.06),
            "mean": rng.uniform(105, 155),
            "sigma": rng.uniform(0.5, 5),
        }
        assert model.twice_nll(point) == pytest.approx(compute_twice_nll(x, **point), abs=1e-3)


@pytest.mark.parametrize(
    ("shape", "values", "density"),
    [
        (
            shapes.crystal_ball(Free(120, 130), 2, 1.2, 3),
            {"mean": 124.3},
            stats.crystalball(1.2, 3, 124.3, 2).pdf,
        ),
        (shapes.breit_wigner(125, Free(1, 6)), {"width": 3}, stats.cauchy(125, 1.5).pdf),
        (shapes.power_law(), {"index": 4}, lambda x: x**-4.0),
        (
            shapes.bernstein(2),
            {"c0": 0.5, "c1": 0.2},
            lambda x: 0.5 * (160 - x) ** 2 + 0.2 * (160 - x) * (x - 100) + 0.4 * (x - 100) ** 2,
        ),
        (shapes.template([100, 121, 160], [7, 39]), {}, lambda x: np.where(x < 121, 1 / 3, 1)),
        (Shape(lambda x: np.where(x < 121, 1, 3)), {}, lambda x: np.where(x < 121, 1, 3)),
        (
            Shape(lambda x, at: special.erfc((at - x) / 9) * np.sqrt(x), at=Free(100, 130)),
            {"at": 112},
            lambda x: special.erfc((112 - x) / 9) * np.sqrt(x),
        ),
    ],
    ids=range(7),
)
def test_shape_matches_its_normalized_density(shape, values, density):
    x = draw_masses(300, 20)
    model = unbinned(x, range=RANGE, signal=shape, background=shapes.uniform(), background_yield=90)
    total = integrate.quad(density, *RANGE, points=[121, 121.9, 125], epsabs=0)[0]
    expected = -2 * (np.log(200 * density(x) / total + 90 / 60).sum() - 290)
    assert model.twice_nll({"mu": 200, **values}) == pytest.approx(expected, abs=1e-3)


def test_likelihood_is_accurate_for_a_peak_of_relative_width_1e_6():
    x = np.array([110, 125.00002, 124.99993, 150])
    point = {"mu": 2, "background": 2, "slope": 0.01}
    actual = build_peak_model(x, sigma=6e-5).twice_nll(point)
    assert actual == pytest.approx(compute_twice_nll(x, **point, sigma=6e-5), abs=1e-3)


def test_equal_shapes_are_a_counting_experiment():
    flat, background = shapes.uniform(), Gaussian(3, 1)
    options = {"signal": flat, "background": flat, "background_yield": background}
    model = unbinned([1, 2, 2.5, 7, 9], range=(0, 10), signal_yield=1e45, **options)
    for method in (Minos(), Bayes(), Bayes("reference")):
        actual = bn.interval(model, method, level=0.9)
        expected = bn.interval(counting(5, background=background), method, level=0.9)
        assert actual.upper * 1e45 == pytest.approx(expected.upper, rel=1e-4)


def test_minos_matches_a_direct_profile():
    x = draw_masses(500, 40)
    model = build_peak_model(x)

    def compute_profile(mu):
        start, options = model.profile.best[1:], {"xatol": 1e-6, "fatol": 1e-7}
        compute_cost = lambda values: compute_twice_nll(x, mu, *values)  # noqa: E731
        return optimize.minimize(compute_cost, start, method="Nelder-Mead", options=options).fun

    minimum = compute_profile(model.profile.best[0])
    interval = bn.interval(model, Minos(), level=stats.chi2.cdf(1, 1))
    assert [compute_profile(end) - minimum for end in interval] == pytest.approx([1, 1], abs=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_free_mass_finds_the_highest_peak(seed):
    model = build_peak_model(draw_masses(300, 0, seed), Free(105, 155), 1)
    means = np.linspace(105, 155, 201)
    start = np.tile([1.0, 0, 300, 0.04], (len(means), 1))
    start[:, 1] = means
    assert model.parameters == ("mu", "mean", "background", "slope")
    scan = model.profile.fit_data(start=start, fixed_mask=np.array([False, True, False, False]))
    assert model.profile.max_log_likelihood >= scan.value.max() - 1e-6


@pytest.mark.parametrize("background", [30, 10**6])
def test_toys_have_the_fisher_information(background):
    model = build_peak_model(draw_masses(background, 10), Gaussian(125, 1))
    point = np.array([background / 3, 125, background, 0.04])
    toys = model.simulate(point, 4000, np.random.default_rng(3))
    information = model.likelihood.compute_fisher_information(point)[0]
    scores = model.likelihood.gradient_program(point, toys)[:, 1:] / np.sqrt(np.diag(information))
    correlation = information / np.sqrt(np.outer(*[np.diag(information)] * 2))
    assert scores.mean(axis=0) == pytest.approx(np.zeros(4), abs=4 / math.sqrt(4000))
    assert np.cov(scores.T) == pytest.approx(correlation, abs=0.09)
    asimov = model.profile.fit_data(model.likelihood.compute_asimov_data(point))
    assert asimov.point[0] == pytest.approx(point, rel=1e-4)


def test_toy_events_follow_the_cdf_and_match_their_rows():
    model, point = build_peak_model(draw_masses(50, 5)), np.array([1000, 3000, 0.04])

    def compute_cdf(x):
        return 0.25 * stats.norm.cdf(x, 125, 2) + 0.75 * stats.truncexpon.cdf(x, 2.4, 100, 25)

    rows, events = event_data.toy_events(model, point, 5, np.random.default_rng(4))
    assert stats.kstest(np.concatenate(events), compute_cdf).pvalue > 0.01
    assert model.with_data(rows[3]).twice_nll(point) == pytest.approx(
        compute_twice_nll(events[3], *point), abs=1e-3
    )
    x = np.array([100, 111.1, 124, 126.5, 160, np.nan])
    assert event_data.event_cdf(model, point, x)[0] == pytest.approx(
        compute_cdf(x), abs=1e-6, nan_ok=True
    )
    with pytest.raises(bn.ModelError, match="keeps no events"):
        event_data.get_observed_events(model.with_data(rows[0]))


def test_two_models_share_a_grid():
    x = draw_masses(200, 20)
    first, second = event_data.move_to_common_grid(
        build_peak_model(x).fix(mu=9), build_peak_model(x, 140, 0.5)
    )
    assert (first.data == second.data).all() and first.bounds == (9, 9)
    point = np.array([9, 190, 0.04])
    rows, events = event_data.toy_events(first, point, 1, np.random.default_rng(5))
    expected = compute_twice_nll(events[0], *point, mean=140, sigma=0.5)
    assert second.with_data(rows[0]).twice_nll(point) == pytest.approx(expected, abs=1e-3)
    with pytest.raises(bn.ModelError, match="same events"):
        event_data.move_to_common_grid(build_peak_model(x), build_peak_model(x[1:], 140))


def test_model_round_trips_through_source_code_and_pickle():
    model = build_peak_model(
        draw_masses(20, 3), Free(120, 130), Gaussian(2, 0.1), efficiency=0.5, unit="fb"
    )
    assert eval(model.description.code, vars(models)).fingerprint == model.fingerprint
    assert pickle.loads(pickle.dumps(model)).fingerprint == model.fingerprint


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"range": (0, 2)}, "event at 3 is outside"),
        ({"range": (0, None)}, "range must be a finite"),
        ({"signal": stats.norm()}, "signal must be a shape"),
        ({"signal": shapes.gaussian(Free(), 1)}, "mean needs a finite range"),
        ({"signal": shapes.gaussian(2, Free(0, 1))}, "sigma needs a finite, positive range"),
        ({"signal": shapes.gaussian(500, 1)}, "is 0 over the whole range"),
        ({"signal": shapes.template([0, 2], [1])}, "event at 3, where every shape is 0"),
        ({"signal": Shape(lambda x, a: 1 - a * x, a=Free(0, 1))}, "not negative, but is"),
        ({"signal": Shape(lambda x, a: np.tan(a) + x, a=Free(0, 1))}, "tan cannot be applied"),
        ({"signal": Shape(lambda x: math.exp(x))}, "fails on an array"),
        ({"signal": Shape(lambda x, a: 1.0 + (x > a), a=Free(1, 4))}, "more than 256 panels"),
        ({"background_yield": 3}, "1 background yields for 0 backgrounds"),
    ],
)
def test_unbinned_rejects_invalid_arguments(options, message, monkeypatch):
    monkeypatch.setattr(grid, "MAX_PANEL_COUNT", 256)
    with pytest.raises(bn.ModelError, match=message):
        unbinned([1, 3], **{"range": (0, 5), "signal": shapes.uniform(), **options})


@pytest.mark.parametrize("measured", [-0.4, 0.0, 0.1])
def test_measured_position_or_slope_may_be_negative(measured):
    """Shifting the observable must change nothing."""
    rng = np.random.default_rng(0)
    events = np.concatenate([rng.uniform(-5, 5, 100), rng.normal(-0.4, 0.3, 60)])

    def fit_shifted_model(shift):
        peak = shapes.gaussian(Gaussian(measured + shift, 0.3), 0.3)
        background = shapes.exponential(Gaussian(-0.02, 1e-4))
        event_range = (shift - 5, shift + 5)
        model = unbinned(events + shift, range=event_range, signal=peak, background=background)
        return dict(zip(model.parameters, model.profile.best, strict=True))

    unshifted, shifted = fit_shifted_model(0), fit_shifted_model(100)
    assert (unshifted["mu"], unshifted["mean"]) == pytest.approx(
        (shifted["mu"], shifted["mean"] - 100), rel=1e-3
    )
    assert unshifted["slope"] == pytest.approx(-0.02, abs=1e-5)


def test_negative_measurement_of_a_custom_shape_is_not_truncated_at_zero():
    tilted = Shape(lambda x, tilt: 1 + tilt * x, tilt=Gaussian(-0.2, 1e-3))
    model = unbinned([0.2, 0.7], range=(0, 1), signal=tilted)
    assert model.profile.best[1] == pytest.approx(-0.2, abs=1e-5)


def test_reference_prior_of_events_is_that_of_linear_poisson_rates():
    model = unbinned([110, 125], range=RANGE, signal=shapes.gaussian(125, 20))
    actual = bn.posterior(model, "reference").interval(0.95, kind="upper")
    assert actual.upper == pytest.approx(stats.gamma.ppf(0.95, 2.5), rel=1e-5)
    assert actual.notes == ()


@pytest.mark.parametrize(("mean", "sigma"), [(7, 0.3), (3, 0.6)])
def test_generator_may_have_another_grid(mean, sigma):
    """With no signal the generator's peak has no effect, so MINOS has its nominal coverage."""

    def build_model(mean, sigma):
        signal, background = shapes.gaussian(mean, sigma), shapes.exponential(0.3)
        return unbinned(
            [1, 4], range=(0, 10), signal=signal, background=background, background_yield=300
        )

    model, generator = build_model(3, 0.3), build_model(mean, sigma)
    options = {"truth": 0, "level": 0.6827, "toys": 1000, "intervals": 0, "seed": 1}
    (row,) = bn.coverage(model, Minos(), generator=generator, **options).rows
    assert row.coverage == pytest.approx(stats.norm.cdf(1), abs=3 * row.error)
    combined_models = [models.combine(part, part) for part in (model, generator)]
    with pytest.raises(bn.ModelError, match="toys of events"):
        bn.coverage(combined_models[0], Minos(), generator=combined_models[1], **options)


def test_feldman_cousins_on_one_event_matches_brute_force():
    """At the upper end, a tenth of brute-force toys are as extreme as the event."""
    shape = stats.truncexpon(7.5, loc=5, scale=6)
    model = unbinned(
        [12.0], range=(5, 50), signal=shapes.exponential(1 / 6), background=shapes.uniform()
    )
    mu = bn.interval(model, bn.methods.FeldmanCousins(), level=0.9, seed=1).upper
    signal_fractions, backgrounds = (
        np.linspace(0, 1, 41)[:, None],
        np.linspace(0, 3, 61)[:, None] ** 2,
    )

    def compute_statistic(density):
        n = len(density)
        max_log_likelihood = (
            np.log(n * (signal_fractions * density + (1 - signal_fractions) / 45)).sum(axis=1).max()
            - n
        )
        conditional_log_likelihoods = (
            np.log(mu * density + backgrounds / 45).sum(axis=1) - mu - backgrounds[:, 0]
        )
        return max_log_likelihood - conditional_log_likelihoods.max()

    rng = np.random.default_rng(0)
    event_counts = rng.poisson(mu, 10_000)
    toys = np.split(
        shape.pdf(shape.rvs(event_counts.sum(), random_state=rng)), np.cumsum(event_counts)[:-1]
    )
    is_extreme = (
        np.array([compute_statistic(toy) for toy in toys])
        >= compute_statistic(shape.pdf([12.0])) - 1e-9
    )
    assert is_extreme.mean() == pytest.approx(0.1, abs=0.015)
