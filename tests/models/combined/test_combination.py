"""Combining models: shared and separate parameters, their priors, and invalid input."""

import pickle

import numpy as np
import pytest
from paths import EXAMPLES_DIRECTORY

import bayesnuis as bn
from bayesnuis import models
from bayesnuis.methods import Bayes, Minos
from bayesnuis.models import Gaussian, LogNormal, Sample, Sideband, binned, combine, counting

CARD = EXAMPLES_DIRECTORY / "datacard.txt"
ON_OFF = models.on_off(5, 9, tau=3)


def test_two_counts_without_background_add_up():
    joint, total = combine(counting(3, signal=2), counting(1, signal=3)), counting(4, signal=5)
    for method in (Minos(), Bayes("jeffreys")):
        actual, expected = (list(bn.interval(m, method, level=0.9)) for m in (joint, total))
        assert actual == pytest.approx(expected, rel=1e-5)


def test_shared_measurement_counts_once():
    efficiency = LogNormal(0.8, kappa=1.2, name="efficiency")
    backgrounds = [Gaussian(3, 1, name="b1"), Sideband(5, 2, name="b2")]
    parts = [
        counting(n, efficiency=efficiency, background=b)
        for n, b in zip([5, 2], backgrounds, strict=True)
    ]
    joint, equivalent = (
        combine(parts),
        counting([5, 2], efficiency=efficiency, background=backgrounds),
    )
    point = {"mu": 1.5, "efficiency": 0.7, "b1": 2.5, "b2": 3.0}
    assert joint.twice_nll(point) == pytest.approx(equivalent.twice_nll(point))
    assert joint.likelihood.column_labels == ["model0.n", "efficiency", "b1", "model1.n", "b2"]
    assert joint.likelihood.compute_measured_values(joint.data)[0, 1:] == pytest.approx(
        [0.8, 3, 2.5]
    )
    assert eval(joint.description.code, vars(models)).fingerprint == joint.fingerprint
    assert pickle.loads(pickle.dumps(joint)).fingerprint == joint.fingerprint


def test_datacard_and_binned_model_share_common_constraints():
    card = bn.load(CARD).with_data({"SR": 9}).fix(top_norm=1.1)
    binned_model = binned(
        4, signal=2, background=Sample(3, normsys={"own": 1.3, "jes": 1.1, "last": 1.2})
    )
    joint = combine({"card": card, "other": binned_model})
    card_values = {"lumi": 0.3, "jes": -0.8, "fakes": 7.0}
    binned_values = {"own": 0.5, "jes": -0.8, "last": -1.5}
    summed_twice_nll = card.twice_nll({"r": 1.2, **card_values}) + binned_model.twice_nll(
        {"mu": 1.2, **binned_values}
    )
    constraint = 0.8**2 + np.log(2 * np.pi)
    assert joint.twice_nll({"r": 1.2, **card_values, **binned_values}) == pytest.approx(
        summed_twice_nll - constraint
    )

    toy = joint.with_data({"jes": 0.25, "own": 0.5, "last": -0.75})
    measured = dict(
        zip(toy.parameters, toy.likelihood.compute_measured_values(toy.data)[0], strict=True)
    )
    assert [measured[name] for name in ("jes", "own", "last")] == [0.25, 0.5, -0.75]


def test_different_measurements_of_one_name_must_be_separated():
    parts = {
        "a": counting(5, background=Gaussian(3, 1, name="background")),
        "b": counting(2, background=Gaussian(3, 2, name="background")),
    }
    with pytest.raises(bn.ModelError, match=r"a and b have different.*separate=\['background'\]"):
        combine(parts)
    joint = combine(parts, separate="background")
    expected = sum(
        part.twice_nll({"mu": 1, "background": b})
        for part, b in zip(parts.values(), (2, 4), strict=True)
    )
    point = {"mu": 1, "a.background": 2, "b.background": 4}
    assert joint.twice_nll(point) == pytest.approx(expected)
    assert joint.likelihood.column_labels == ["a.n", "a.background", "b.n", "b.background"]


def build_unbinned_model(events):
    peak, background = models.shapes.gaussian(5, 0.3), models.shapes.exponential()
    return models.unbinned(events, range=(0, 10), signal=peak, background=background)


@pytest.mark.parametrize(
    ("parts", "names"),
    [
        ([ON_OFF, models.on_off(2, 9, tau=3)], ["background"]),
        ([build_unbinned_model([1, 2]), build_unbinned_model([3, 4, 9])], ["background", "slope"]),
        ([counting(3, efficiency=models.Uniform(low, 1)) for low in (0.2, 0.5)], ["efficiency"]),
        ([models.poisson_ratio(5, 9), models.poisson_ratio(200, 80)], ["rate"]),
        ([models.normal_sample([1, 2]), models.normal_sample([5, 90])], ["sigma"]),
        ([models.simplified(3, signal=1, background=3, covariance=v) for v in (1, 2)], ["theta"]),
        (
            [binned(3, signal=1, background=Sample(b, staterror=b / 10)) for b in (1, 2)],
            ["staterror_bin"],
        ),
    ],
)
def test_generated_names_are_shared_only_on_request(parts, names):
    separate, shared = combine(parts, separate=names), combine(parts, shared=names)
    assert (len(separate.nuisances), separate.notes) == (2 * len(names), ())
    assert combine(parts).fingerprint == separate.fingerprint
    assert f"keeps its own {', '.join(names)}," in combine(parts).notes[0]
    assert shared.nuisances == parts[0].nuisances
    assert shared.notes == (f"The combined models share {', '.join(shared.nuisances)}.",)
    assert eval(shared.description.code, vars(models)).fingerprint == shared.fingerprint


def test_sideband_priors_are_flat_in_their_sum_over_all_models():
    parts = [counting(n, background=Sideband(2, 1)) for n in (1, 3, 2)]
    joint = combine(parts, separate="background")
    equivalent = counting([1, 3, 2], background=[Sideband(2, 1) for _ in range(3)])
    actual, expected = (
        bn.interval(m, Bayes(kind="upper"), level=0.95) for m in (joint, equivalent)
    )
    assert actual.upper == pytest.approx(expected.upper, rel=1e-6)
    explicit_prior_model = combine(
        *parts,
        counting(1, background=Sideband(2, 1, prior="flat", name="own")),
        shared="background",
    )
    assert [p.prior.exponent for p in explicit_prior_model.likelihood.parameters[1:]] == [0, 0]


def test_stack_of_dwarfs_matches_direct_integration():
    rng = np.random.default_rng(15)
    medians, kappas = 10 ** rng.uniform(-1, 1, 15), 10 ** rng.uniform(0.15, 0.4, 15)
    counts = rng.poisson(30, 15)
    dwarfs = [
        counting(n, efficiency=LogNormal(median, kappa=kappa), background=30)
        for n, median, kappa in zip(counts, medians, kappas, strict=True)
    ]
    stack = combine(dwarfs, separate="efficiency")
    limit = bn.interval(stack, Bayes(kind="upper"), level=0.95, seed=1)

    mu, pulls = np.linspace(0, 8, 801), np.linspace(-7, 7, 141)
    density = np.ones(len(mu))
    for n, median, kappa in zip(counts, medians, kappas, strict=True):
        rate = 30 + np.outer(mu, median * kappa**pulls)
        density *= np.exp(n * np.log(rate / 30) - (rate - 30) - pulls**2 / 2).sum(axis=1)
    cdf = np.cumsum(density[1:] + density[:-1])
    assert limit.upper == pytest.approx(np.interp(0.95, cdf / cdf[-1], mu[1:]), rel=0.01)


@pytest.mark.parametrize(
    ("build_model", "message"),
    [
        (lambda: combine([]), "at least one"),
        (lambda: combine(counting(1), 3), "expected a bayesnuis model"),
        (lambda: combine(counting(1), separate="b"), "unknown parameter 'b'"),
        (lambda: combine(ON_OFF, separate="background", shared="background"), "in both"),
        (lambda: combine(counting(1, unit="fb"), counting(1, unit="pb")), "different units"),
        (lambda: combine(counting(1).fix(mu=1), counting(1).fix(mu=2)), "fixed values for 'mu'"),
    ],
)
def test_combine_rejects_invalid_arguments(build_model, message):
    with pytest.raises(bn.ModelError, match=message):
        build_model()
