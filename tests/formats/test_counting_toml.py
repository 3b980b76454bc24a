"""Counting models loaded from TOML files."""

import pytest
from paths import EXAMPLES_DIRECTORY

import bayesnuis as bn
from bayesnuis.models import Gaussian, LogNormal, Sideband, counting

TEXT = (EXAMPLES_DIRECTORY / "two_channels.toml").read_text()


def test_one_channel_is_the_counting_model():
    equivalent = counting(5, efficiency=LogNormal(0.85, kappa=1.1), background=Sideband(9, 3))
    assert bn.load(EXAMPLES_DIRECTORY / "counting.toml").fingerprint == equivalent.fingerprint


def test_channels_share_a_named_measurement():
    model = bn.load(EXAMPLES_DIRECTORY / "two_channels.toml")
    equivalent = counting(
        [4, 1],
        signal=[11.2, 14],
        efficiency=LogNormal(0.4, kappa=1.08, name="acceptance"),
        background=[Gaussian(2.9, 0.6, name="fakes"), Sideband(8, 4, name="cosmics")],
    )
    assert model.fingerprint == equivalent.fingerprint
    assert (model.unit, model.likelihood.column_labels[:2]) == ("fb", ["electrons", "muons"])


def test_another_parameter_can_be_the_poi():
    default, reassigned = (
        bn.load(EXAMPLES_DIRECTORY / "two_channels.toml", poi=poi) for poi in (None, "fakes")
    )
    point = {"mu": 0.2, "acceptance": 0.38, "fakes": 3.3, "cosmics": 1.7}
    assert (reassigned.poi, reassigned.unit) == ("fakes", "")
    assert reassigned.twice_nll(point) == pytest.approx(default.twice_nll(point))


def test_loading_ignores_bom_line_endings_and_letter_case(tmp_path):
    text = TEXT.replace("signal =", "Signal\t=").replace("lognormal", "LogNormal")
    (tmp_path / "model").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    expected = bn.load(EXAMPLES_DIRECTORY / "two_channels.toml").fingerprint
    assert bn.load(tmp_path / "model").fingerprint == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "", "has no version"),
        ("version = 1", "version = 2", "has version 2"),
        ("n = 4", "n = ", "invalid TOML: .*line 14"),
        ("n = 4", "n = -4", "/channels/0/n: n must not be negative"),
        ("n = 4", 'n = "4"', "/channels/0/n: .*valid number"),
        ("\nn = 1", "", "/channels/1/n: is missing"),
        ("sigma =", "sigam =", "/channels/0/background/sigam: is not a known key"),
        ("sigma = 0.6", "sigma = 0", "/channels/0/background: sigma must be positive"),
        ("kappa = 1.08", "kappa = 0.08", "/measurements/0: kappa must be above 1"),
        ('name = "acceptance"', 'name = "a"', "unknown measurement 'acceptance'; known: a"),
        ('efficiency = "acceptance"', "", "no channel uses 'acceptance'"),
        ('"muons"', '"electrons"', "same name"),
    ],
)
def test_invalid_file_error_names_the_location_and_cause(old, new, message, tmp_path):
    (tmp_path / "model.toml").write_text(TEXT.replace(old, new))
    with pytest.raises(bn.ModelError, match=f"model.toml: .*{message}"):
        bn.load(tmp_path / "model.toml")
