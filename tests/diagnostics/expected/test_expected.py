"""Expected limits and their bands, against closed forms and brute force."""

import json
import math

import numpy as np
import pytest
from scipy import stats

import bayesnuis as bn
from bayesnuis.diagnostics.expected import expected_scan
from bayesnuis.methods import Bayes, CLs, Method, Minos
from bayesnuis.models import Gaussian, LogNormal, counting, gaussian_mean, on_off
from bayesnuis.reporting import plots

SIGMAS = np.arange(-2, 3)
GAUSSIAN_BANDS = SIGMAS + stats.norm.isf(0.05 * stats.norm.cdf(SIGMAS))
UPPER = Minos(kind="upper")


@pytest.mark.parametrize(
    "method", [CLs(), CLs(calculator="asymptotic"), Bayes("flat", kind="upper")], ids=str
)
def test_gaussian_bands_match_closed_form(method):
    result = bn.expected(gaussian_mean(0.7, 2), method, level=0.95)
    assert result.limits == pytest.approx(2 * GAUSSIAN_BANDS, rel=1e-6)
    assert result.band(1) == (result.limits[1], result.limits[3])
    assert (result.median, result.seed) == (result.limits[2], None)
    assert json.loads(json.dumps(result.to_dict()))["median"] == result.median


def test_cls_toy_bands_match_closed_form():
    result = bn.expected(gaussian_mean(0.7, 1), CLs(calculator="toys"), level=0.95, seed=2)
    assert (result.calculation, result.seed) == ("toys", 2)
    assert (np.abs(result.limits - GAUSSIAN_BANDS) < 4 * np.array(result.errors)).all()


def test_bayesian_bands_of_one_count_match_conrad():
    """Conrad's 90% limits for b = 3 at n = 0, 1 and 3, which are the lower three quantiles."""
    result = bn.expected(counting(9, background=3), Bayes("flat", kind="upper"), level=0.9)
    assert result.limits[:3] == pytest.approx((2.30259, 2.83892, 4.36239), abs=1e-4)


@pytest.mark.parametrize("method", [UPPER, Bayes("flat", kind="upper")], ids=str)
def test_exact_sum_matches_the_sorted_limits(method):
    counts = np.indices((9, 9)).reshape(2, -1).T
    weights = stats.poisson.pmf(counts, 1.0).prod(axis=1)
    limits = np.array([bn.interval(on_off(*n, tau=1), method, level=0.9).upper for n in counts])
    expected = np.quantile(limits, stats.norm.cdf(SIGMAS), weights=weights, method="inverted_cdf")
    result = bn.expected(on_off(2, 0, tau=1), method, level=0.9)
    assert result.calculation == "exact"
    assert result.limits == pytest.approx(expected, rel=2e-4)


@pytest.mark.parametrize("channels", [2, 40])
def test_many_counts_give_the_gaussian_bands(channels):
    backgrounds = [Gaussian(1e6, 1e3) for _ in range(channels)]
    result = bn.expected(
        counting([1e6] * channels, background=backgrounds), UPPER, level=0.95, seed=1
    )
    z = stats.norm.isf(0.05)
    expected = (
        np.where(SIGMAS < 0, SIGMAS + np.hypot(SIGMAS, z), SIGMAS + z) * (2e6 / channels) ** 0.5
    )
    assert result.calculation == "toys"
    assert (np.abs(result.limits - expected) < 1e-3 * expected + 3 * np.array(result.errors)).all()


def test_sampled_bands_with_many_events_are_gaussian():
    model = counting(400, background=Gaussian(400, 15))
    result = bn.expected(model, Bayes("flat", kind="upper", engine="nuts"), level=0.95, seed=1)
    assert result.calculation == "toys"
    # The count's variance grows with the signal, which the Gaussian bands ignore.
    assert result.limits == pytest.approx(25 * GAUSSIAN_BANDS, rel=0.06)


def test_sampled_bands_with_few_events_match_brute_force():
    signal, b, sigma = np.array([1, 0.5, 0.3]), np.array([0.1, 0.4, 0.5]), 0.15
    backgrounds = [LogNormal(value, kappa=np.exp(sigma)) for value in b]
    efficiency = LogNormal(1, kappa=np.exp(sigma))
    model = counting([0, 1, 0], signal=signal, background=backgrounds, efficiency=efficiency)
    result = bn.expected(
        model, Bayes("flat", kind="upper"), level=0.95, nuisance="measured", seed=1
    )

    rng, (z, weights) = np.random.default_rng(0), np.polynomial.hermite_e.hermegauss(7)
    factors, mu, limits = np.exp(sigma * z), np.linspace(0, 15, 301), []
    for _ in range(3000):
        n, measured = rng.poisson(b), np.append(b, 1) * np.exp(sigma * rng.normal(size=4))
        signals = np.multiply.outer(np.outer(mu, measured[3] * factors), signal)
        rates = signals[:, :, None] + np.outer(factors, measured[:3])
        density = np.tensordot(rates**n * np.exp(-rates), weights, (2, 0)).prod(axis=2) @ weights
        cdf = np.cumsum(np.append(0, density[1:] + density[:-1]))
        limits.append(np.interp(0.95 * cdf[-1], cdf, mu))
    expected = np.quantile(limits, stats.norm.cdf(SIGMAS))
    assert result.calculation == "toys"
    assert (np.abs(result.limits - expected) < 4 * np.array(result.errors)).all()
    assert (np.array(result.errors) < 0.025 * expected).all()


@pytest.mark.parametrize("bounds", [(0, None), (0, 2)])
def test_ranked_toys_match_the_limits_of_all_toys(bounds):
    backgrounds = [Gaussian(0.3, 0.1) for _ in range(13)]
    model = counting(
        [0] * 13, signal=np.linspace(0, 0.6, 13), background=backgrounds, bounds=bounds
    )
    ranked = bn.expected(model, UPPER, level=0.95, seed=1)
    unranked = bn.expected(model, UPPER, level=0.95, toys=10_000, seed=2)
    assert any("ranked" in note for note in ranked.notes) == (bounds[1] is None)
    tolerance = 4 * np.hypot(ranked.errors, unranked.errors)
    assert (np.abs(np.subtract(ranked.limits, unranked.limits)) <= tolerance).all()


def test_blind_bands_ignore_the_count():
    method = CLs(calculator="asymptotic")
    models = [counting(n, background=Gaussian(3, 1)) for n in (3, 20)]
    blind = [bn.expected(m, method, level=0.95, nuisance="measured").limits for m in models]
    assert blind[0] == pytest.approx(blind[1], rel=1e-6)
    assert bn.expected(models[1], method, level=0.95).median > 1.1 * blind[1][2]


class DecreasingLimit(Method):
    """A user method whose limit decreases with the count, and raises above ``max_count``."""

    kind = "upper"

    def __init__(self, max_count=math.inf):
        self.max_count = max_count

    def interval(self, model, *, level, rng):
        if model.data[0] > self.max_count:
            raise bn.ConvergenceError("too many")
        return 0.0, 100 - model.data[0]


def test_user_method_need_not_increase_with_the_count():
    result = bn.expected(counting(3, background=3), DecreasingLimit(), level=0.9)
    assert result.limits == tuple(100 - stats.poisson.ppf(stats.norm.sf(SIGMAS), 3))


def test_failed_outcomes_are_noted_if_rare_and_raise_otherwise():
    model = on_off(3, 3, tau=1)
    assert "no limit" in bn.expected(model, DecreasingLimit(8), level=0.9).notes[-1]
    with pytest.raises(bn.ConvergenceError, match="have no limit: too many"):
        bn.expected(model, DecreasingLimit(4), level=0.9)


def test_scan_keeps_a_failed_point_as_a_row():
    models = {300: counting(3, background=3), 100: counting(50, background=3), 200: counting(1)}
    scan = expected_scan(models, DecreasingLimit(20), level=0.9, label="m [$GeV]")
    assert [(row.value, row.status) for row in scan.rows] == [
        (100, "failed"),
        (200, "ok"),
        (300, "ok"),
    ]
    assert scan.to_frame()["median"].tolist()[1:] == [100, 97]
    (ax,) = plots.create_figure(scan).axes
    assert len(ax.collections) == 2
    assert ax.lines[-1].get_ydata()[1:].tolist() == [99, 97]


def test_plots_show_the_observed_value():
    model = counting(5, background=3)
    bands, cls_test = bn.expected(model, CLs(), level=0.95), CLs().test(model, 4.0)
    for result, observed in ((bands, bands.observed), (cls_test, cls_test.cls)):
        assert plots.create_figure(result).axes[0].lines[-1].get_xdata() == [observed]


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        (Minos(kind="lower"), {}, "lower limit"),
        (UPPER, {"bands": (9,)}, "bands"),
        (UPPER, {"toys": 3}, "toys"),
        (UPPER, {"nuisance": "prior"}, "nuisance"),
    ],
)
def test_expected_rejects_invalid_arguments(method, options, message):
    with pytest.raises(bn.ModelError, match=message):
        bn.expected(counting(3), method, level=0.95, **options)


def test_central_interval_end_is_not_labeled_as_a_limit():
    model = gaussian_mean(0, 1, bounds=(None, None))
    bands = bn.expected(model, Bayes(), level=0.95)
    assert bands.median == pytest.approx(stats.norm.ppf(0.975))
    scan = expected_scan({1: model, 2: model}, Bayes(), level=0.95)
    axes = [plots.create_figure(result).axes[0] for result in (bands, scan)]
    for label in (bands.title, scan.title, axes[0].get_xlabel(), axes[1].get_ylabel()):
        assert "upper end of the 95% central interval on mu" in label
    assert "95% upper limit" in bn.expected(model, UPPER, level=0.95).title
