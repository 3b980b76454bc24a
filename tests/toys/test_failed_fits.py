"""The policy for failed fits, in each estimator and in each calculation that uses toys."""

import math

import numpy as np
import pytest
from scipy import special, stats

import bayesnuis as bn
from bayesnuis.fitting.profile import Profile
from bayesnuis.hypotheses.model_comparison.ratio_ensemble import (
    LikelihoodRatioEnsemble,
    summarize_distributions,
)
from bayesnuis.methods import FeldmanCousins, Outcome, ProjectedNeyman
from bayesnuis.models import Gaussian, counting, gaussian_mean
from bayesnuis.toys.batch_p_values import compute_log_p_values
from bayesnuis.toys.ensemble import StatisticDistribution
from bayesnuis.toys.failed_fits import FAILED_FITS_BOUND_NOTE
from bayesnuis.toys.hypothesis_tests import ToyTest
from bayesnuis.toys.tail_estimation import TailSums

TOY_COUNT = 10_000
TAIL_COUNT = 1000
MIN_TOY_BATCH_SIZE = 20  # smaller batches are fits of the observed data


def build_statistics(failed_count):
    """Return statistics of which `TAIL_COUNT` are extreme at 1, failed fits included."""
    statistics = np.zeros(TOY_COUNT)
    statistics[:TAIL_COUNT] = 2.0
    statistics[:failed_count] = np.nan
    return statistics


def estimate_with_tail_sums(estimator, failed_count):
    log_weight = -math.log(TOY_COUNT) if estimator == "exact" else 0.0
    sums = TailSums.from_toys(build_statistics(failed_count), np.full(TOY_COUNT, log_weight), 1.0)
    if estimator == "exact":
        return sums.compute_exact_p_value()
    if estimator == "unweighted":
        return sums.estimate_unweighted_p_value()
    return sums.estimate_weighted_p_value(max_weight=2.0)


def build_counting_model():
    """Return a model with one nuisance parameter, for which every construction needs toys."""
    return counting(530, background=Gaussian(500, 10))


def inject_fit_failures(monkeypatch, period):
    """Make about one in ``period`` fits of toys fail, chosen by a hash of their data."""
    fit_data = Profile.fit_data

    def fit_with_failures(self, data=None, **options):
        fits = fit_data(self, data, **options)
        if np.ndim(data) == 2 and len(data) >= MIN_TOY_BATCH_SIZE:
            hashes = (1e6 * np.sin(data).sum(axis=1)).astype(int)
            fits.converged[hashes % period == 1] = False
        return fits

    monkeypatch.setattr(Profile, "fit_data", fit_with_failures)


@pytest.mark.parametrize("estimator", ["exact", "unweighted", "weighted"])
class TestTailSums:
    def test_few_failures_add_to_error(self, estimator):
        expected = estimate_with_tail_sums(estimator, 0)

        actual = estimate_with_tail_sums(estimator, 40)

        assert (actual.z, actual.bound) == (expected.z, False)
        assert actual.error == pytest.approx(math.hypot(expected.error, 40 / TAIL_COUNT))
        assert actual.notes == ("The fits of 40 toys failed; they count as extreme.",)

    def test_large_fraction_of_p_gives_bound(self, estimator):
        actual = estimate_with_tail_sums(estimator, 60)

        assert actual.bound
        assert 0.0999 < actual.p < 0.11
        assert FAILED_FITS_BOUND_NOTE in actual.notes

    def test_large_probability_raises(self, estimator):
        with pytest.raises(bn.ConvergenceError, match="600 of 10000 toys failed"):
            estimate_with_tail_sums(estimator, 600)


def test_many_failures_of_negligible_weight_are_accepted():
    log_weights = np.where(np.arange(TOY_COUNT) < 600, -30.0, 0.0)
    sums = TailSums.from_toys(build_statistics(600), log_weights, 1.0)

    actual = sums.estimate_weighted_p_value(max_weight=2.0)

    assert not actual.bound
    assert actual.p == pytest.approx(400 / TOY_COUNT)


def test_distribution_limit_is_relative_to_larger_of_p_and_alpha():
    distribution = StatisticDistribution.from_unweighted_toys(build_statistics(60))

    assert distribution.compute_max_p_value(1.0, 0.2, 3.0) == pytest.approx(0.1)
    with pytest.raises(bn.ConvergenceError, match="60 of 10000 toys failed at the POI value 3"):
        distribution.compute_max_p_value(1.0, 0.01, 3.0)


def test_tabulated_tails_count_failures_like_p_values():
    statistics = np.array([np.nan, -1.0, 0.0, 2.0])
    log_weights = special.log_softmax(np.log([[1.0, 50, 30, 19], [2, 18, 30, 50]]), axis=1)
    ensemble = LikelihoodRatioEnsemble(statistics, log_weights, max_weight=None)

    (null, _), thresholds, _ = summarize_distributions(ensemble)

    assert thresholds.tolist() == [-1.0, 0.0, 2.0]
    assert null.above == pytest.approx([1.0, 0.5, 0.2])
    assert null.below == pytest.approx([0.51, 0.81, 1.0])
    assert null.above[2] == pytest.approx(ensemble.estimate_tail(0, 1, 2.0).p)
    assert null.mean == pytest.approx(-12 / 99)


@pytest.mark.parametrize("method", [ProjectedNeyman(), FeldmanCousins(nuisance="marginal")])
def test_construction_refuses_many_failures(monkeypatch, method):
    model = build_counting_model()
    inject_fit_failures(monkeypatch, period=30)

    with pytest.raises(bn.ConvergenceError, match="toys failed"):
        bn.interval(model, method, level=0.9, seed=1)


@pytest.mark.parametrize("method", [ProjectedNeyman(), FeldmanCousins(nuisance="marginal")])
def test_classification_does_not_accept_value_through_failures(monkeypatch, method):
    """The value is 5σ from the data, but failed fits alone would give p > alpha."""
    model = build_counting_model()
    inject_fit_failures(monkeypatch, period=3)

    actual = method.judge(
        model, model.data[None], 160.0, levels=[0.9], rng=np.random.default_rng(1)
    )

    assert actual.tolist() == [[Outcome.FAILED]]


def test_shared_toys_do_not_decide_row_through_failures(monkeypatch):
    model = gaussian_mean(3.0, 1)
    inject_fit_failures(monkeypatch, period=3)

    actual = compute_log_p_values(ToyTest(model, "both", 1), model.data[None], 6.0, [0.05])

    assert np.isnan(actual).all()


def test_supremum_with_failures_bounds_poisson_p_value(monkeypatch):
    """Redrawn auxiliary data lower the bound at the null fit below the Poisson p-value."""
    model = counting(3, background=Gaussian(1.5, 1e-2))
    inject_fit_failures(monkeypatch, period=50)

    actual = bn.significance(model, test="supremum", toys=4000, seed=1)

    assert actual.bound
    assert actual.p >= stats.poisson.sf(2, 1.5)
