"""`combine` shares a parameter only if both models name it explicitly."""

import pickle

import pytest
from model_files import build_modifier, build_sample, build_signal, build_workspace, load_content

import bayesnuis as bn
from bayesnuis.methods import CLs
from bayesnuis.models import Channel, Gaussian, LogNormal, Sample, binned, combine, counting, on_off


def build_analysis(**modifiers):
    return binned([Channel("SR", [100], signal=[10.0], background=Sample([100.0], **modifiers))])


def test_equal_channel_names_do_not_share_monte_carlo_statistics(tmp_path):
    """pyhf gives 2.519 for the combination with distinct channel names."""
    background = build_sample("b", [100], build_modifier("staterror", "staterror_SR", [15]))
    workspace = build_workspace({"SR": ([100], [build_signal(10), background])})
    for model in (build_analysis(staterror=[15.0]), load_content(tmp_path, workspace)):
        limit = bn.interval(combine(model, model), CLs(calculator="asymptotic"), level=0.95)
        assert limit.upper == pytest.approx(2.519, abs=1e-3)


@pytest.mark.parametrize(
    "model",
    [
        build_analysis(shapesys=[15.0]),
        counting(3, efficiency=LogNormal(0.8, kappa=1.2)),
        on_off(5, 9, tau=3).tag("background", category=1).with_data({"n": 4}),
        pickle.loads(pickle.dumps(on_off(5, 9, tau=3).with_base_priors({"background": "flat"}))),
    ],
    ids=["shapesys", "efficiency", "variant", "pickled"],
)
def test_likelihoods_with_generated_names_multiply(model):
    (name,) = model.nuisances
    point = {"mu": 1.0, f"model0.{name}": 0.9, f"model1.{name}": 1.2}
    expected = sum(model.twice_nll({"mu": 1.0, name: value}) for value in (0.9, 1.2))
    assert combine(model, model).twice_nll(point) == pytest.approx(expected)


def test_explicit_name_is_shared_even_if_it_equals_a_default():
    named = counting(5, background=Gaussian(3, 1, name="background"))
    assert combine(named, named).nuisances == ("background",)
    unnamed = counting(5, background=Gaussian(3, 1))
    assert combine(named, unnamed, named).nuisances == ("background", "model1.background")


def test_nested_combinations_keep_every_parameter():
    model = on_off(5, 9, tau=3)
    pair = combine(model, model)
    assert len(combine(pair, pair).nuisances) == len(combine(pair, model, model).nuisances) == 4
    scaled = build_analysis(normfactor="k")
    separate = combine(scaled, scaled, separate="k")
    assert len(combine(separate, separate).nuisances) == 4


def test_names_that_differ_in_letter_case_are_noted():
    joint = combine(build_analysis(normsys={"JES": 1.1}), build_analysis(normsys={"jes": 1.1}))
    assert "'JES' and 'jes'" in joint.notes[0]


def test_shapefactor_of_two_lengths_is_rejected():
    longer = binned([3, 4], signal=[1, 1], background=Sample([3, 4], shapefactor="f"))
    with pytest.raises(bn.ModelError, match="'f' has 1 elements in model0 and 2 in model1"):
        combine(build_analysis(shapefactor="f"), longer)


def test_shared_name_of_one_model_is_rejected():
    with pytest.raises(bn.ModelError, match="only one model has it"):
        combine(on_off(5, 9, tau=3), counting(3), shared="background")
