"""Significance for models with a zero-rate boundary, a spectrum endpoint or a free mass."""

import numpy as np
import pytest
from scipy import integrate, special, stats

import bayesnuis as bn
from bayesnuis.hypotheses.significance import significance
from bayesnuis.models import Free, Gaussian, counting, shapes, simplified, unbinned


@pytest.mark.parametrize("toys", [None, 20_000])
def test_hybrid_prior_is_truncated_at_zero_rate(toys):
    prior = stats.truncnorm(-1, np.inf, loc=1)
    expected = integrate.quad(lambda b: prior.pdf(b) * stats.poisson.sf(5, b), 0, 12)[0]
    model = simplified([6], signal=[1], background=[1], covariance=[[1.0]])
    result = bn.significance(model, test="hybrid", toys=toys, seed=1)
    assert result.p == pytest.approx(expected, abs=3 * result.error + 1e-9)
    assert result.error < 0.03 * expected


@pytest.mark.parametrize("failing_test", ["hybrid", "supremum"])
def test_failing_test_gives_a_failed_row(failing_test, monkeypatch):
    def raise_model_error(problem):
        raise bn.ModelError("no toys here")

    monkeypatch.setitem(significance._TESTS, failing_test, raise_model_error)
    result = bn.significance(counting(5, background=Gaussian(2, 1)), test="all", toys=200, seed=1)
    statuses = {row.test: row.observed.status for row in result.rows}
    assert (statuses.pop(failing_test), set(statuses.values())) == ("failed", {"ok"})
    assert "no toys here" in str(result)
    bn.plot(result)


def test_search_for_a_negligible_signal_has_zero_expected_z():
    """With no signal the global p-value is uniform, so its median is a half."""
    events = np.random.default_rng(1).uniform(0, 10, 80)
    peak = shapes.gaussian(Free(1, 9), 0.4)
    model = unbinned(events, range=(0, 10), signal=peak, background=shapes.uniform())
    result = bn.significance(model, signal=0.01, toys=600, seed=1)
    assert result.expected == pytest.approx(0, abs=0.22)


def test_toys_of_an_endpoint_fit_agree_with_wilks():
    """Bins past the endpoint are where the spectrum is not smooth, and the counts are high."""
    import pymc as pm

    voltages = np.linspace(18540, 18580, 21)
    counts = np.random.default_rng(1).poisson(5 * np.maximum(18573.9 - voltages, 0) ** 3 + 800)
    with pm.Model() as graph:
        endpoint_distance = pm.math.maximum(pm.Normal("endpoint", 18574, 0.3) - voltages, 0)
        spectrum = pm.math.maximum(endpoint_distance**2 - pm.HalfFlat("m2"), 0) ** 1.5
        pm.Poisson("n", pm.HalfFlat("a") * spectrum + pm.HalfFlat("b"), observed=counts)
    model = bn.Model(graph, "m2")
    result = bn.significance(model, test="toys", seed=1)
    assert not any("failed" in note for note in result.notes)
    asymptotic = special.ndtr(-bn.significance(model, test="likelihood").z)
    assert result.p == pytest.approx(asymptotic, abs=0.02)


def test_interference_in_the_root_of_the_poi_gives_a_finite_z(tmp_path):
    """The score is infinite at r = 0. The reference sums the same ordering over both counts."""
    card = tmp_path / "card.txt"
    card.write_text(
        "bin a b\nobservation 7 3\nbin a a a b b\nprocess sig int bkg sig bkg\n"
        "process 0 1 2 0 2\nrate 6 -3 6.4 5 3\nfi rateParam a int sqrt(@0) r\n"
    )
    model = bn.load(card)
    r = np.linspace(0, 3, 3001)[:, None, None] ** 2
    first_counts, second_counts = np.meshgrid(np.arange(30), np.arange(20), indexing="ij")

    def compute_log_likelihood(r):
        first_rate = 6 * r - 3 * np.sqrt(r) + 6.4
        return stats.poisson.logpmf(first_counts, first_rate) + stats.poisson.logpmf(
            second_counts, 5 * r + 3
        )

    null = compute_log_likelihood(0.0)
    log_ratio = compute_log_likelihood(r).max(axis=0) - null
    statistic = np.where(
        log_ratio > 1e-9, log_ratio, compute_log_likelihood(model.profile.width) - null
    )
    expected = np.exp(null)[statistic >= statistic[7, 3] - 1e-9].sum()
    result = bn.significance(model, test="toys", seed=1)
    assert 0.5 < expected < 0.95
    assert result.p == pytest.approx(expected, abs=4 * result.error + 1e-6)
