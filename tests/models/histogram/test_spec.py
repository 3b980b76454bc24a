"""Every binned input parses into a `BinnedModelSpec`, and one builder makes its model."""

import dataclasses
import json
import pickle

import pytest

import bayesnuis as bn
from bayesnuis.formats.datacard.parser import parse_datacard
from bayesnuis.formats.histfactory.parser import parse_workspace
from bayesnuis.likelihood.description import ModelDescription
from bayesnuis.models import Channel, Sample, binned
from bayesnuis.models.histogram.builders import parse_channels
from bayesnuis.models.histogram.model_builder import build_model
from bayesnuis.models.histogram.spec import (
    BinnedModelSpec,
    ChannelSpec,
    FormulaArgument,
    FormulaFactor,
    FormulaOperation,
    FormulaSpec,
    LogNormalFactor,
    NormalConstraint,
    NormFactor,
    NormSys,
    ParameterSpec,
    PoissonConstraint,
    SampleSpec,
)

CHANNELS = [
    Channel(
        "sr",
        [12, 7],
        signal=Sample([2, 3], normsys={"jes": (0.9, 1.2)}),
        background=Sample(
            [10, 5],
            normfactor="k",
            histosys={"jes": ([9, 4.5], [11, 6])},
            staterror=[1, 0.25],
            shapesys=[2, 1],
        ),
    ),
    Channel("cr", [40], background=Sample([38], normfactor="k", shapefactor="shape")),
]

DATACARD = """
bin          b    a
observation  3    4
bin          a    b    a    b
process      sig  sig  bkg  bkg
process      0    0    1    1
rate         1    2    3    4
lumi  lnN        0.9/1.2  -  -  -
side  gmN 6      -  -  0.5  -
k     extArg     2 [0,5]
half  rateParam  b bkg @0/2 k
"""


def create_workspace():
    """Return the analysis `CHANNELS` as a HistFactory workspace."""

    def create_sample(name, yields, *modifiers):
        entries = [{"type": kind, "name": key, "data": data} for kind, key, data in modifiers]
        return {"name": name, "data": yields, "modifiers": entries}

    signal = create_sample(
        "signal", [2, 3], ("normfactor", "mu", None), ("normsys", "jes", {"lo": 0.9, "hi": 1.2})
    )
    background = create_sample(
        "background",
        [10, 5],
        ("normfactor", "k", None),
        ("histosys", "jes", {"lo_data": [9, 4.5], "hi_data": [11, 6]}),
        ("staterror", "staterror_sr", [1, 0.25]),
        ("shapesys", "shapesys_sr_background", [2, 1]),
    )
    control = create_sample(
        "background", [38], ("normfactor", "k", None), ("shapefactor", "shape", None)
    )
    return {
        "channels": [
            {"name": "sr", "samples": [signal, background]},
            {"name": "cr", "samples": [control]},
        ],
        "observations": [{"name": "sr", "data": [12, 7]}, {"name": "cr", "data": [40]}],
        "measurements": [{"name": "fit", "config": {"poi": "mu", "parameters": []}}],
        "version": "1.0.0",
    }


def create_spec(**changes):
    """Return the specification of 5 ~ Poisson(2 mu + 3), with ``changes`` to its attributes."""
    spec = BinnedModelSpec(
        channels=(ChannelSpec("sr", (5.0,)),),
        samples=(
            SampleSpec("signal", "sr", (2.0,), (NormFactor("mu"),)),
            SampleSpec("background", "sr", (3.0,)),
        ),
        parameters={"mu": ParameterSpec("normfactor", lower=0.0, initial_value=1.0)},
        poi="mu",
    )
    return dataclasses.replace(spec, **changes)


def test_workspace_and_binned_give_equal_specs():
    actual = parse_workspace(create_workspace())
    expected = parse_channels(CHANNELS)
    assert actual == expected
    assert list(actual.parameters) == list(expected.parameters)


def test_workspace_and_binned_give_equal_fingerprints(tmp_path):
    path = tmp_path / "workspace.json"
    path.write_text(json.dumps(create_workspace()))
    assert bn.load(path).fingerprint == binned(CHANNELS).fingerprint


def test_workspace_bounds_equal_binned_ranges():
    workspace = create_workspace()
    workspace["measurements"][0]["config"]["parameters"] = [{"name": "k", "bounds": [[2, 3]]}]
    spec = parse_workspace(workspace)
    assert spec == parse_channels(CHANNELS, ranges={"k": (2, 3)})
    assert spec != parse_channels(CHANNELS)
    assert spec.parameters["k"] == ParameterSpec("normfactor", 2.0, 3.0, initial_value=2.0)


def test_bin_errors_parse_to_constraints():
    parameters = parse_channels(CHANNELS).parameters
    assert parameters["staterror_sr[1]"].constraint == NormalConstraint(1.0, 0.25 / 5)
    assert parameters["shapesys_sr_background[0]"].constraint == PoissonConstraint(25.0, 25.0)


def test_datacard_columns_parse_to_samples():
    spec = parse_datacard(DATACARD)
    assert spec.channels == (ChannelSpec("b", (3.0,)), ChannelSpec("a", (4.0,)))
    assert spec.samples == (
        SampleSpec("sig", "a", (1.0,), (NormFactor("r"), LogNormalFactor("lumi", 0.9, 1.2))),
        SampleSpec("sig", "b", (2.0,), (NormFactor("r"),)),
        SampleSpec("bkg", "a", (0.5,), (NormFactor("side"),)),
        SampleSpec("bkg", "b", (4.0,), (FormulaFactor("half"),)),
    )
    quotient = FormulaOperation("divide", (FormulaArgument(0), 2.0))
    assert spec.formulas == {"half": FormulaSpec(("k",), quotient)}
    assert spec.parameters["side"].constraint == PoissonConstraint(6.0, 1.0)


def test_spec_is_plain_data():
    spec = parse_datacard(DATACARD)
    assert pickle.loads(pickle.dumps(spec)) == spec
    # This would raise on a graph node.
    json.dumps(dataclasses.asdict(spec))
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.poi = "k"


def test_modifiers_of_different_types_are_unequal():
    assert NormSys("lumi", 0.9, 1.1) != LogNormalFactor("lumi", 0.9, 1.1)


def test_build_model_accepts_a_constructed_spec():
    expected = binned(Channel("sr", [5], signal=[2], background=[3]))
    assert build_model(create_spec(), ModelDescription()).fingerprint == expected.fingerprint


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (SampleSpec("fake", "cr", (1.0,)), "unknown channel 'cr'"),
        (SampleSpec("fake", "sr", (1.0, 2.0)), "2 yields for the 1 bins"),
        (SampleSpec("fake", "sr", (1.0,), (NormFactor("k"),)), "undeclared parameters: k"),
        (SampleSpec("fake", "sr", (1.0,), (LogNormalFactor("x", 0.9, 1.1),)), "parameters: x"),
    ],
)
def test_inconsistent_spec_is_rejected(sample, message):
    with pytest.raises(bn.ModelError, match=message):
        build_model(create_spec(samples=(*create_spec().samples, sample)), ModelDescription())
