"""Every item of a model's input is applied, rejected by name, or named in a note."""

import hashlib
import json
import math

import numpy as np
import pytest
from model_files import (
    TWO_BIN_CARD,
    build_modifier,
    build_sample,
    build_signal,
    build_workspace,
    load_content,
    write_file,
)
from scipy import optimize, stats

import bayesnuis as bn
from bayesnuis import cli
from bayesnuis.formats.loading import load_patches
from bayesnuis.methods import Minos
from bayesnuis.models import Sample, binned

TOP_NORM = build_modifier("normfactor", "top_norm")
STATERROR = build_modifier("staterror", "stat", [1.0])
UPPER = Minos(kind="upper")
TOML_MODEL = 'version = 1\ntitle = "{title}"\nunit = "{unit}"\n[[channels]]\nn = 3 # ± 1\n'


def build_normsys(name, down, up):
    return build_modifier("normsys", name, {"lo": down, "hi": up})


def build_one_bin(*modifiers, settings=(), nominal=10.0, poi="mu"):
    samples = [build_signal(5), build_sample("top", [nominal], *modifiers)]
    return build_workspace({"SR": ([10], samples)}, settings, poi)


def compute_rates(model, **values):
    point = np.array([values[name] for name in model.parameters])
    return model.likelihood.compute_asimov_data(point)[0, model.likelihood.column_slices["n"]]


@pytest.mark.parametrize(
    ("workspace", "message"),
    [
        (
            build_one_bin(build_normsys("theory", 0.7, 1.3), build_normsys("theory", 0.99, 1.01)),
            "/modifiers/1: the normsys 'theory' is already modifier 0",
        ),
        (build_one_bin(TOP_NORM, STATERROR, TOP_NORM), "/modifiers/2: the normfactor 'top_norm'"),
        (build_one_bin(STATERROR, STATERROR), "the staterror 'stat' is already"),
        (
            build_one_bin(TOP_NORM, settings=[{"name": "Top_norm", "fixed": True}]),
            "/parameters/0: 'Top_norm' matches no parameter.*write 'top_norm'",
        ),
        (build_one_bin(TOP_NORM, settings=[{"name": "top_norm "}]), "write 'top_norm'"),
        (build_one_bin(poi="MU"), "/config/poi: 'MU' matches no parameter"),
        (
            build_one_bin(STATERROR, settings=[{"name": "stat[0]", "fixed": True}]),
            "is one bin of 'stat'",
        ),
        (
            build_one_bin(
                TOP_NORM, settings=[{"name": "top_norm", "fixed": v} for v in (True, False)]
            ),
            "/parameters/1: 'top_norm' has two different settings of fixed",
        ),
        (
            build_one_bin()
            | {"measurements": [build_one_bin(poi=p)["measurements"][0] for p in ("mu", "k")]},
            "/measurements/1: 'search' is defined twice",
        ),
        (
            json.dumps(build_one_bin(TOP_NORM)).replace("null}]}]", 'null}], "modifiers": []}]'),
            "the key 'modifiers' of 'top' is given twice",
        ),
    ],
    ids=range(10),
)
def test_contradictory_workspace_is_rejected(workspace, message, tmp_path):
    with pytest.raises(bn.ModelError, match=message):
        load_content(tmp_path, workspace)


@pytest.mark.parametrize(
    ("workspace", "note"),
    [
        (
            build_one_bin(TOP_NORM, settings=[{"name": "top_nrom", "fixed": True}]),
            "not applied: top_nrom (did you mean top_norm?)",
        ),
        (
            build_one_bin(build_normsys("jes", 0.9, 1.1), settings=[{"name": "alpha_jes"}]),
            "alpha_jes (did you mean jes?)",
        ),
        (build_one_bin(build_normsys("lumi", 0.025, 0.025)), "lumi (normsys 0.025/0.025)"),
        (build_one_bin(build_normsys("lumi", 0.975, 0.025)), "lumi (normsys 0.975/0.025)"),
        (build_one_bin(*(build_normsys(n, 0.9, 1.1) for n in ("a", "a "))), "'a' and 'a '"),
        (build_one_bin(STATERROR, nominal=0), "The error of stat[0] has no effect"),
        (
            build_one_bin() | {"observations": [{"name": n, "data": [1]} for n in ("SR", "VR")]},
            "match no channel are not used: VR",
        ),
    ],
    ids=range(7),
)
def test_unused_or_implausible_workspace_item_is_noted(workspace, note, tmp_path):
    (actual,) = load_content(tmp_path, workspace).notes
    assert note in actual


def test_published_extreme_normsys_has_no_note(tmp_path):
    workspace = build_one_bin(build_normsys("a", 0.01, 2.63), build_normsys("b", 0.16, 0.998))
    assert load_content(tmp_path, workspace).notes == ()


def test_settings_of_one_name_are_merged(tmp_path):
    settings = [{"name": "top_norm", "inits": [20]}, {"name": "top_norm", "fixed": True}]
    model = load_content(tmp_path, build_one_bin(TOP_NORM, settings=settings))
    assert (model.nuisances, model.likelihood.lower[1]) == ((), 20)


def test_unfixed_bin_without_error_gains_no_uncertainty(tmp_path):
    modifier, settings = (
        build_modifier("staterror", "stat", [0]),
        [{"name": "stat", "fixed": False}],
    )
    assert load_content(tmp_path, build_one_bin(modifier, settings=settings)).nuisances == ()


def compute_normal_penalty(gamma):
    return ((gamma - 1) / (25 / 40)) ** 2


def compute_poisson_penalty(gamma):
    return 2 * (40 / 25) ** 2 * (gamma - 1 - math.log(gamma))


@pytest.mark.parametrize(
    ("kind", "yields", "errors", "compute_penalty"),
    [
        ("staterror", [-40], [25], compute_normal_penalty),
        ("staterror", [20, -60], [15, 20], compute_normal_penalty),
        ("shapesys", [-40], [25], compute_poisson_penalty),
        # `pyhf xml2json` multiplies a relative error by the yield.
        ("shapesys", [-40], [-25], compute_poisson_penalty),
    ],
)
def test_error_of_a_negative_yield_is_applied(kind, yields, errors, compute_penalty, tmp_path):
    def compute_profile(mu):
        def compute_cost(gamma):
            rate = 10 * mu + 400 - 40 * gamma
            return 2 * (rate - 360 * math.log(rate)) + compute_penalty(gamma)

        return optimize.minimize_scalar(compute_cost, bounds=(1e-3, 8)).fun

    threshold = compute_profile(0) + stats.norm.ppf(0.95) ** 2
    expected = optimize.brentq(lambda mu: compute_profile(mu) - threshold, 0, 20)
    samples = [build_signal(10), build_sample("background", [400])]
    for i, (nominal, error) in enumerate(zip(yields, errors, strict=True)):
        samples.append(build_sample(f"part{i}", [nominal], build_modifier(kind, "stat", [error])))
    model = load_content(tmp_path, build_workspace({"SR": ([360], samples)}))
    assert bn.interval(model, UPPER, level=0.95).upper == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"signal": Sample(4, normfactor="mu")}, "mu already scales every signal"),
        ({"signal": Sample(4, normfactor=["k", "k"])}, "normfactor 'k' is given 2 times"),
        ({"signal": 1, "background": Sample(4, normfactor=["mu", "mu"])}, "'mu' is given 2"),
        ({"signal": Sample(4, normsys={"lumi": 0.025})}, "'lumi' is a factor.*write 1.025"),
    ],
)
def test_ambiguous_sample_is_rejected(arguments, message):
    with pytest.raises(bn.ModelError, match=message):
        binned(5, **arguments)


def test_histosys_of_shifts_is_noted():
    model = binned(9, signal=1, background=Sample(10, histosys={"jes": (-0.5, 0.5)}))
    assert "Check jes" in model.notes[0]


def test_range_of_none_leaves_a_normsys_unbounded():
    model = binned(9, signal=Sample(1, normsys={"a": 1.1}), ranges={"a": None})
    assert model.likelihood.lower[1] == -math.inf


def build_backgrounds(**counts):
    return build_workspace({k: ([n], [build_sample("b", [n])]) for k, n in counts.items()})


def build_patchset(algorithms=("sha256",), key="digests"):
    """Return a patchset for the workspace whose only channel is SR, with 4 events."""
    content = json.dumps(build_backgrounds(SR=4), sort_keys=True).encode()
    digests = {name: hashlib.new(name, content).hexdigest() for name in algorithms}
    operation = {"op": "add", "path": "/channels/0/samples/-", "value": build_signal(10)}
    return {
        "metadata": {key: digests, "labels": ["mass"]},
        "patches": [{"metadata": {"name": "mass_400", "values": [400]}, "patch": [operation]}],
        "version": "1.0.0",
    }


@pytest.mark.parametrize(
    "patchset",
    [build_patchset(), build_patchset(["md5"]), build_patchset(["md5", "sha256"], "Digests")],
    ids=["sha256", "md5", "both"],
)
@pytest.mark.parametrize(
    "read",
    [
        lambda path, patch, **options: bn.load(path, patch=patch, **options),
        lambda path, patch, **options: next(iter(load_patches(path, patch, **options)))[2],
        lambda path, patch, **options: bn.scan_patches(path, patch, UPPER, executor=1, **options),
    ],
    ids=["load", "load_patches", "scan_patches"],
)
def test_patchset_for_another_workspace_is_rejected(patchset, read, tmp_path):
    patch = write_file(tmp_path, "patchset.json", patchset)
    assert read(write_file(tmp_path, "original.json", build_backgrounds(SR=4)), patch).notes == ()
    edited = write_file(tmp_path, "edited.json", build_backgrounds(VR=200, SR=4))
    with pytest.raises(bn.ModelError, match="made for another workspace"):
        read(edited, patch)
    assert "is not verified" in read(edited, patch, verify_digest=False).notes[0]


@pytest.mark.parametrize("verb", ["interval", "scan"])
def test_command_line_verifies_the_digest(verb, tmp_path, capsys):
    workspace = write_file(tmp_path, "edited.json", build_backgrounds(SR=5))
    patch = write_file(tmp_path, "patchset.json", build_patchset(["md5"]))
    arguments = [verb, str(workspace), "--patch", str(patch), "--method", "minos"]
    assert cli.main(arguments) != 0
    assert "--no-verify-digest" in capsys.readouterr().err
    assert cli.main([*arguments, "--no-verify-digest"]) == 0


def test_one_wrong_digest_of_two_is_rejected_with_a_working_remedy(tmp_path):
    patchset = build_patchset(["md5", "sha256"])
    digests = patchset["metadata"]["digests"]
    correct_digest, digests["md5"] = digests["md5"], "0" * 32
    patch = write_file(tmp_path, "patchset.json", patchset)
    with pytest.raises(bn.ModelError, match=f'write "md5": "{correct_digest}" in'):
        load_content(tmp_path, build_backgrounds(SR=4), patch=patch)


def test_patchset_is_verified_after_an_earlier_patch(tmp_path):
    validation = build_backgrounds(VR=200)
    edit = [
        {"op": "add", "path": f"/{key}/0", "value": validation[key][0]}
        for key in ("channels", "observations")
    ]
    paths = [write_file(tmp_path, n, c) for n, c in [("edit", edit), ("set", build_patchset())]]
    with pytest.raises(bn.ModelError, match="made for another workspace"):
        load_content(tmp_path, build_backgrounds(SR=4), patch=paths)
    model = load_content(tmp_path, build_backgrounds(SR=4), patch=paths[::-1])
    assert compute_rates(model, mu=1) == pytest.approx([200, 14])


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"labels": ["mass"], "digests": {"sha265": "0"}}, "unknown digest algorithm 'sha265'"),
        ({"labels": ["mass", "mass"]}, "a label is repeated"),
    ],
)
def test_invalid_patchset_metadata_is_rejected(metadata, message, tmp_path):
    patch = write_file(tmp_path, "patchset.json", build_patchset() | {"metadata": metadata})
    with pytest.raises(bn.ModelError, match=message):
        load_content(tmp_path, build_backgrounds(SR=4), patch=patch)


@pytest.mark.parametrize(("count", "alpha"), [(1, 0.9), (0, 0.9), (4, 0.01)])
def test_sideband_replaces_a_rate_of_0(count, alpha, tmp_path):
    card = TWO_BIN_CARD.replace("3 2 4", "3 0 4") + f"fakes gmN {count} - {alpha} - - -"
    rates = compute_rates(load_content(tmp_path, card), r=1, fakes=2)
    assert rates == pytest.approx([7 + 2 * alpha, 8])


def test_lines_of_one_name_share_a_parameter(tmp_path):
    split = load_content(tmp_path, TWO_BIN_CARD + "x lnN 1.1 - - - -\nx lnN - - - 0.9/1.2 1")
    joined = load_content(tmp_path, TWO_BIN_CARD + "x lnN 1.1 - - 0.9/1.2 -")
    assert split.fingerprint == joined.fingerprint


def test_character_class_matches_beside_a_wildcard(tmp_path):
    model = load_content(tmp_path, TWO_BIN_CARD + "k rateParam * [tx]op 1")
    assert compute_rates(model, r=0, k=2) == pytest.approx([8, 11])


@pytest.mark.parametrize(
    ("card", "message"),
    [
        (TWO_BIN_CARD + "x lnN 1.1 - - - -\nx lnN 1.3 - - - -", "line 9: 'x' is already defined"),
        (TWO_BIN_CARD + "x lnN 1.1 - - - -\nx lnU - 1.3 - - -", "'x' is already a lnN"),
        (TWO_BIN_CARD + "x lnN 1.1 - - - -\nx rateParam * top 1", "'x' is already a lnN"),
        (TWO_BIN_CARD + "x param 1 0.1\nx param 1 0.2", "already defined on line 8"),
        (TWO_BIN_CARD + "top rateParam * top 1\nTop param 1 0.1", "line 9: 'Top' matches no"),
        (TWO_BIN_CARD + "k rateParam x* top 1", "no process 'top' is in a bin"),
        ("lumi lnN - - 1.1 - -\n" + TWO_BIN_CARD, "line 1: a lnN line must come after"),
        ("k rateParam sr top 1\n" + TWO_BIN_CARD, "a rateParam line must come after"),
        ("* autoMCStats 10\n" + TWO_BIN_CARD, "autoMCStats line must come after"),
        ("nuisance edit freeze x\n" + TWO_BIN_CARD, "edit line must come after"),
        (
            TWO_BIN_CARD.replace("bin sr cr\nobservation 7 3", "observation 3 7\nbin cr sr"),
            "line 3: this bin line is not used",
        ),
    ],
    ids=range(11),
)
def test_contradictory_datacard_is_rejected(card, message, tmp_path):
    with pytest.raises(bn.ModelError, match=message):
        load_content(tmp_path, card)


@pytest.mark.parametrize(
    ("lines", "note"),
    [
        ("lumi lnN 0.025 - 0.025 - -", "Check lumi (lnN 0.025, line 8):"),
        ("jes lnN - 0.02/0.03 - - -", "jes (lnN 0.02/0.03, line 8)"),
        ("fakes lnN - 30 - - -", "fakes (lnN 30, line 8)"),
        ("x lnU - 0.3 - - -", "x (lnU 0.3, line 8)"),
        ("x lnN - - - - 1.1 1.2 muon fakes", "after the last column of line 8"),
        ("k rateParam sr top 1\nk rateParam cr top 1 [0,5]", "on line 9 (k) is not applied"),
        ("k rateParam * top 1 [0,5]\nk param 1 0.1 [0,2]", "on line 8 (k) is not applied"),
        ("k rateParam * top 1\nk rateParam sr top 1", "Several lines apply k"),
        ("a param 1 1\nf rateParam * top @0*@0 a,r", "its argument r (line 9)"),
        ("top rateParam * top 1\ntpo param 1 0.1", "param line of tpo has no effect"),
        ("jes lnN 1.1 - - - -\nJES lnN - 1.1 - - -", "parameters: 'jes' and 'JES'"),
        ("c extArg 1", "No yield depends on c"),
        ("r extArg 1 [0,5]", "The declared range of r, 0 to 5"),
    ],
)
def test_unused_or_implausible_datacard_item_is_noted(lines, note, tmp_path):
    (actual,) = load_content(tmp_path, TWO_BIN_CARD + lines).notes
    assert note in actual


def test_ordinary_datacard_has_no_note(tmp_path):
    titles = "Higgs group 2024\nThe shape of 2 bins\nBin 3 of the search\n"
    lines = (
        "a lnN 0.01/2.6 0.7 2.0 - - 50% of the fakes\nb lnU - 10 - 10 -\n"
        "k rateParam sr other 1 [0,5]\nk rateParam cr other 1 [0,5]\n"
    )
    assert load_content(tmp_path, titles + TWO_BIN_CARD + lines).notes == ()


def test_base_prior_of_a_toml_poi_is_noted(tmp_path):
    text = TOML_MODEL.format(title="", unit="")
    text += 'background = { type = "sideband", count = 4, tau = 2, prior = "1/theta" }'
    assert load_content(tmp_path, text).notes == ()
    assert "1/theta of background" in load_content(tmp_path, text, poi="background").notes[0]


@pytest.mark.parametrize(
    "text",
    [
        "# Müller: 3 ± 0.3\n" + TWO_BIN_CARD,
        "Recherche à 13 TeV\n" + TWO_BIN_CARD + "x lnN 1.1 - - - - ±10% on Zµµ",
        TOML_MODEL.format(title="Müller", unit="fb"),
    ],
    ids=["comment", "title", "TOML"],
)
def test_windows_1252_byte_outside_a_name_is_accepted(text, tmp_path):
    model = load_content(tmp_path, text, "cp1252")
    assert model.fingerprint == load_content(tmp_path, text).fingerprint
    assert repr(model.description).encode().decode() == repr(model.description)


def test_windows_1252_byte_in_a_patchset_description_is_accepted(tmp_path):
    patchset = build_patchset()
    patchset["metadata"]["description"] = "Müller's signals"
    patch = write_file(tmp_path, "patchset.json", patchset, "cp1252")
    model = load_content(tmp_path, build_backgrounds(SR=4), patch=patch)
    assert compute_rates(model, mu=1) == pytest.approx([14])


@pytest.mark.parametrize(
    ("content", "location"),
    [
        (TWO_BIN_CARD + "eff_é lnN 1.1 - - - -\neff_µ lnN - 1.1 - - -", "line 8"),
        (TWO_BIN_CARD.replace("other", "Zµµ"), "line 5"),
        (build_one_bin(*(build_normsys(n, 0.9, 1.1) for n in "éµ")), "/modifiers/0/name"),
        (TOML_MODEL.format(title="", unit="µb"), "/unit"),
    ],
    ids=["nuisance", "process", "modifier", "unit"],
)
def test_windows_1252_byte_in_a_name_is_rejected(content, location, tmp_path):
    assert load_content(tmp_path, content).poi in ("r", "mu")
    with pytest.raises(bn.ModelError, match=f"{location}: .*save the file as UTF-8"):
        load_content(tmp_path, content, "cp1252")
