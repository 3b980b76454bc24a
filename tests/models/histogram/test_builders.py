"""The `binned` and `simplified` builders, against equivalent models and closed forms."""

import math

import numpy as np
import pytest
from paths import EXAMPLES_DIRECTORY
from scipy import stats

import bayesnuis as bn
from bayesnuis import models
from bayesnuis.methods import Bayes, Minos
from bayesnuis.models import Channel, Sample, Sideband, binned, counting, simplified

COVARIANCE = np.array([[4.0, 1.2, -0.3], [1.2, 1.0, 0.1], [-0.3, 0.1, 0.25]])
BINS = {"n": [22, 9, 4], "signal": [1, 2, 2], "background": [20, 10, 3]}


def rebuild_from_code(model):
    return eval(model.description.code, vars(models))


def test_builder_gives_the_likelihood_of_the_same_workspace():
    top = Sample(
        [12, 5.5, 1.8],
        normfactor="top_norm",
        histosys={"jes": ([11.4, 4.9, 1.4], np.array([12.5, 6.2, 2.3]))},
        staterror=[0.9, 0.6, 0.3],
    )
    fakes = Sample([3, 1, 0.3], normsys={"fake_rate": (0.7, 1.3)})
    signal = Sample([2.5, 4.5, 4], normsys={"jes": (0.95, 1.05)})
    control = Sample(140, normfactor="top_norm", normsys={"jes": (0.97, 1.03)})
    built = binned(
        [
            Channel("SR", [16, 6, 3], signal=signal, background=[top, fakes]),
            Channel("CR", 133, background=control),
        ],
        ranges={"top_norm": (0, None), "jes": (-3, 3)},
    )
    loaded = bn.load(
        EXAMPLES_DIRECTORY / "workspace.json",
        patch=EXAMPLES_DIRECTORY / "patchset.json",
        patch_name="mass_600",
    )
    point = {
        "mu": 0.7,
        "top_norm": 0.9,
        "jes": -1.3,
        "fake_rate": 0.4,
        "staterror_SR": [1, 0.9, 1.2],
    }
    assert built.twice_nll(point) == pytest.approx(loaded.twice_nll(point), rel=1e-13)
    assert built.notes == ()
    assert rebuild_from_code(built).fingerprint == built.fingerprint


@pytest.mark.parametrize("unit", [1, 1e45])
def test_shapesys_is_a_sideband_in_any_unit(unit):
    model = binned(8, signal=unit, background=Sample(4, shapesys=1))
    equivalent = counting(8, background=Sideband(16, 4))
    for method in (Minos(), Bayes()):
        actual, expected = (bn.interval(m, method, level=0.9) for m in (model, equivalent))
        assert actual.upper * unit == pytest.approx(expected.upper, rel=1e-5)


@pytest.mark.parametrize(("method", "tolerance"), [(Minos, 1e-4), (Bayes, 0.01)])
def test_limit_for_large_yields_matches_the_log_normal_quantile(method, tolerance):
    """The counts are exact beside the 20% error, so mu = n − b with a log-normal b."""
    model = binned(1e7, signal=1, background=Sample(1e7, normsys={"b": 1.2}))
    limit = bn.interval(model, method(kind="upper"), level=0.99, seed=1)
    pull = stats.norm.ppf(0.01)
    if method is Bayes:  # half of the pulls are below 0, where mu > 0
        pull = stats.norm.ppf(0.005)
    # Beyond one standard deviation the interpolation is exactly exponential.
    assert limit.upper == pytest.approx(1e7 * (1 - 1.2**pull), rel=tolerance)


def test_simplified_is_poisson_times_a_multivariate_normal():
    model = simplified(**BINS, covariance=COVARIANCE)
    point = np.array([0.8, 0.3, -1.1, 0.6])
    rates = model.likelihood.compute_asimov_data(point)[0, :3]
    background = rates - 0.8 * np.array(BINS["signal"])
    expected = stats.poisson.logpmf(BINS["n"], rates).sum()
    expected += stats.multivariate_normal.logpdf(background, BINS["background"], COVARIANCE)
    expected += math.log(np.linalg.det(COVARIANCE)) / 2  # theta is in standard deviations
    assert model.twice_nll(point) == pytest.approx(-2 * expected)
    assert rebuild_from_code(model).fingerprint == model.fingerprint


@pytest.mark.parametrize(
    ("covariance", "third_moments"),
    [(COVARIANCE, [4.0, -0.3, 0.0]), (np.outer([2, 1, 0], [2, 1, 0]), None)],
)
def test_simplified_background_has_the_requested_moments(covariance, third_moments):
    model = simplified(**BINS, covariance=covariance, third_moments=third_moments)
    nodes, weights = np.polynomial.hermite_e.hermegauss(5)
    rank = np.linalg.matrix_rank(covariance)
    index = np.indices([5] * rank).reshape(rank, -1).T
    weights = (weights / weights.sum())[index].prod(axis=1)
    points = np.column_stack([np.zeros(len(index)), nodes[index]])
    deviations = model.likelihood.compute_asimov_data(points)[:, :3] - BINS["background"]
    assert weights @ deviations == pytest.approx([0, 0, 0], abs=1e-12)
    assert deviations.T * weights @ deviations == pytest.approx(covariance, abs=1e-12)
    assert weights @ deviations**3 == pytest.approx(third_moments or [0, 0, 0], abs=1e-12)


@pytest.mark.parametrize(
    ("build_model", "message"),
    [
        (lambda: binned([1, 2], background=[1, 2]), "no signal"),
        (lambda: binned([1, 2], signal=[1, 2, 3]), "signal in 'bin': 3 yields for the 2 bins"),
        (lambda: binned([1, 2], signal=[1, 0]), r"'bin\[1\]' has 2 events but expects none"),
        (lambda: binned([-1], signal=[1]), "must not be negative"),
        (lambda: binned(1, signal=Sample(1, normsys={"a": -0.1})), "'a' must be positive"),
        (lambda: binned(1, signal=Sample(1, normsys=1.1)), r"normsys must be \{name"),
        (lambda: binned(1, signal=Sample(1, histosys={"a": 2})), r"must be \(down, up\)"),
        (lambda: binned(1, signal=Sample(1, staterror=[1, 1])), "2 errors for 1 bins"),
        (lambda: binned(1, signal=1, ranges={"a": (0, 1)}), "unknown nuisance parameter 'a'"),
        (lambda: binned(Channel("a", 1), signal=np.ones(2)), "or only Channels"),
        (lambda: simplified(**BINS, covariance=np.eye(2)), "must be 3 × 3"),
        (lambda: simplified(**BINS, covariance=np.triu(COVARIANCE)), "symmetric"),
        (lambda: simplified(**BINS, covariance=2 - np.eye(3)), "positive semi-definite"),
        (lambda: simplified(**BINS, covariance=np.eye(3), third_moments=[0, 3, 0]), "bin 1"),
    ],
)
def test_builders_reject_invalid_arguments(build_model, message):
    with pytest.raises(bn.ModelError, match=message):
        build_model()
