"""Posteriors that are improper along a direction that involves several parameters."""

import pytest
from scipy import stats

import bayesnuis as bn
from bayesnuis.bayes.flat_directions import require_no_flat_direction
from bayesnuis.models import Channel, Sample, binned


def check_flat_directions(model):
    require_no_flat_direction(model.likelihood, model.data, model.profile.start)


def build_model(background, signal=(2, 0), **options):
    return binned([8, 20], signal=signal, background=background, **options)


PRODUCT = Sample([4, 20], normfactor=["a", "b"])
CANCELING = [Sample([8, 40], normfactor="a"), Sample([-4, -20], normfactor="b")]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (build_model(PRODUCT), "product or ratio of a, b.*Fix a"),
        (build_model(PRODUCT, ranges={"a": (0, 5)}), "product or ratio of a, b.*Fix b"),
        (build_model(Sample([4, 20], normfactor="a", shapefactor="f")), r"a, f\[0\], f\[1\]"),
        (build_model(Sample([4, 20], normsys={"x": 1.1}), Sample([2, 1], normfactor="a")), "mu, a"),
        (build_model(CANCELING), "sum or difference of a, b"),
        (binned(8, signal=2, background=Sample(4, normfactor="a", staterror=1.6)), "a, staterror"),
    ],
    ids=["product", "one bounded", "shapefactor", "POI", "cancellation", "weak constraint"],
)
def test_flat_direction_raises_improper_posterior(model, message):
    with pytest.raises(bn.ImproperPosterior, match=message):
        bn.posterior(model, seed=1).interval(0.95, kind="upper")


def test_proper_posteriors_are_accepted():
    abcd_factors = {"A": ["a"], "B": ["a", "b"], "C": ["a", "c"], "D": ["a", "b", "c"]}
    abcd = [
        Channel(name, 9, signal=float(name == "A"), background=Sample(9, normfactor=factors))
        for name, factors in abcd_factors.items()
    ]
    models = [
        binned(abcd),
        build_model(PRODUCT, ranges={"a": (0.5, 5)}),
        build_model(PRODUCT).with_base_priors({"a": stats.lognorm(0.2)}),
        build_model([Sample([2, 10], normfactor=name) for name in "abc"]),
        build_model(CANCELING, ranges={"b": (0, 2)}),
        binned(8, signal=2, background=Sample(4, normfactor="a", staterror=0.4)),
    ]
    assert [check_flat_directions(model) for model in models] == [None] * len(models)
