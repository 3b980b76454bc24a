"""HistFactory workspaces and patchsets, against pyhf, and their error messages."""

import copy
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from paths import EXAMPLES_DIRECTORY
from reference import LIKELIHOODS_DIRECTORY, needs_likelihoods

import bayesnuis as bn
from bayesnuis.formats.loading import load_patches
from bayesnuis.graph import expression as ex
from bayesnuis.graph import structure
from bayesnuis.methods import Bayes, Minos

WORKSPACE, PATCHSET = EXAMPLES_DIRECTORY / "workspace.json", EXAMPLES_DIRECTORY / "patchset.json"
INDEX = LIKELIHOODS_DIRECTORY / "index.json"
PUBLIC_WORKSPACES = (
    {e["name"]: e for e in json.loads(INDEX.read_text())["histfactory"]} if INDEX.exists() else {}
)


def load_public_workspace(name):
    patch = PUBLIC_WORKSPACES[name].get("patch", {})
    return bn.load(
        LIKELIHOODS_DIRECTORY / PUBLIC_WORKSPACES[name]["file"],
        patch=LIKELIHOODS_DIRECTORY / patch["file"] if patch else None,
        verify_digest=patch.get("digest_matches_workspace", True),
    )


def build_signal_workspace(index=1):
    """Return the example workspace with the signal sample of patch ``index`` added."""
    workspace = json.loads(WORKSPACE.read_text())
    patch = json.loads(PATCHSET.read_text())["patches"][index]["patch"]
    workspace["channels"][0]["samples"].append(patch[0]["value"])
    return workspace


@pytest.fixture
def load(tmp_path):
    def write_and_load(document, **options):
        (tmp_path / "model.json").write_text(json.dumps(document))
        return bn.load(tmp_path / "model.json", **options)

    return write_and_load


@needs_likelihoods
@pytest.mark.parametrize("name", PUBLIC_WORKSPACES)
def test_public_workspace_matches_pyhf(name):
    model, expected = load_public_workspace(name), PUBLIC_WORKSPACES[name]["expected"]
    assert (len(model.parameters), len(model.nuisances) + 1) == (
        expected["n_parameters"],
        expected["n_free"],
    )
    # pyhf's own value is rounded where an auxiliary count is 2e11.
    tolerance = 1e-2 if name == "atlas_3l_erjr" else 1e-6
    initial = np.array([expected["poi_init"], *(p.start for p in model.likelihood.parameters[1:])])
    assert model.twice_nll(initial) == pytest.approx(expected["twice_nll_init"], abs=tolerance)
    displaced, best_fit = expected["off_init"], expected["best_fit"]
    assert model.twice_nll(displaced["point"]) == pytest.approx(
        displaced["twice_nll"], abs=tolerance
    )
    assert model.twice_nll(model.profile.best) == pytest.approx(
        best_fit["twice_nll"], abs=tolerance + 1e-5
    )
    if "litehf" not in name:  # where the POI is degenerate
        assert model.profile.best[0] == pytest.approx(best_fit["poi"], abs=2e-3)


@needs_likelihoods
@pytest.mark.parametrize("prior", ["flat", "reference"])
@pytest.mark.parametrize("name", ["atlas_sbottom_regionA", "atlas_displaced_leptons"])
def test_public_credible_limits_match_reference_values(name, prior):
    limit = bn.interval(load_public_workspace(name), Bayes(prior, kind="upper"), level=0.95, seed=1)
    assert limit.upper == pytest.approx(
        PUBLIC_WORKSPACES[name]["expected"]["credible_limit_95"][prior], 0.02
    )


@needs_likelihoods
@pytest.mark.parametrize("method", [Bayes(kind="upper", rtol=0.05), Minos(kind="upper")])
def test_degenerate_poi_notes_the_active_bound(method):
    limit = bn.interval(
        load_public_workspace("litehf_wz_cr_single_bin"), method, level=0.95, seed=1
    )
    assert any("bound of mu_ON_WZSF_0j" in note for note in limit.notes)


def build_random_workspace(rng):
    """Every modifier, with shared names, empty bins, fixed parameters and other settings."""
    channels, observations, bin_count = [], [], int(rng.integers(1, 4))
    for name in map(str, rng.permutation(["a", "b", "c"])[: rng.integers(1, 4)]):
        samples = []
        for s in range(rng.integers(2, 4)):
            nominal = rng.uniform(5, 50, bin_count) * (rng.random(bin_count) > 0.2 * (s != 1))
            errors = (rng.uniform(0, 3, bin_count) * (rng.random(bin_count) > 0.2)).tolist()
            candidates = [
                ("lumi", "lumi", None),
                (f"k{rng.integers(2)}", "normfactor", None),
                ("free", "shapefactor", None),
                (f"own_{name}{s}", "shapesys", errors),
                (f"stat_{name}", "staterror", errors),
            ]
            for pull in ("x", "y", "z"):
                factors = rng.choice([1.0, *rng.uniform(0.6, 1.5, 3)], 2).tolist()
                templates = (nominal * rng.uniform(0.95, 1.05, (2, bin_count))).tolist()
                candidates += [
                    (pull, "normsys", dict(zip(("lo", "hi"), factors, strict=True))),
                    (pull, "histosys", dict(zip(("lo_data", "hi_data"), templates, strict=True))),
                ]
            selected = [("mu", "normfactor", None)] * (s == 0)
            selected += [modifier for modifier in candidates if rng.random() < 0.5]
            modifiers = [dict(zip(("name", "type", "data"), m, strict=True)) for m in selected]
            nominal[0] += s == 0
            samples.append({"name": f"s{s}", "data": nominal.tolist(), "modifiers": modifiers})
        channels.append({"name": name, "samples": samples})
        observations.append({"name": name, "data": rng.integers(0, 90, bin_count).tolist()})
    settings = [
        {"name": "lumi", "auxdata": [1.1], "sigmas": [0.05], "inits": [1], "bounds": [[0.5, 2]]},
        {"name": "x", "auxdata": [0.4], "bounds": [[-3, 4]]},
        {"name": "y", "fixed": True, "inits": [0.3]},
    ]
    measurement = {"name": "m", "config": {"poi": "mu", "parameters": settings}}
    return {
        "channels": channels,
        "observations": observations,
        "measurements": [measurement],
        "version": "1.0.0",
    }


@given(seed=st.integers(0, 2**32))
def test_random_workspaces_match_pyhf(seed, tmp_path_factory):
    pyhf = pytest.importorskip("pyhf")
    rng = np.random.default_rng(seed)
    document, path = build_random_workspace(rng), tmp_path_factory.getbasetemp() / "random.json"
    path.write_text(json.dumps(document))
    model, workspace = bn.load(path), pyhf.Workspace(document)
    pyhf_model = workspace.model()
    order = [pyhf_model.config.par_names.index(name) for name in model.parameters]
    assert sorted(order) == list(range(pyhf_model.config.npars))
    likelihood, fixed = model.likelihood, np.array(pyhf_model.config.suggested_fixed())[order]
    # A free factor on which no yield depends is fixed too.
    is_unused = [name[0] in "kf" for name in model.parameters] & (
        likelihood.gradient_program(np.full(len(order), 1.1), model.data)[0, 1:] == 0
    )
    assert (likelihood.fixed_mask == fixed | is_unused).all()
    suggested_bounds = np.array(pyhf_model.config.suggested_bounds())[order]
    for name, lower, upper, pyhf_bounds in zip(
        model.parameters, likelihood.lower, likelihood.upper, suggested_bounds.tolist(), strict=True
    ):
        if name in model.nuisances:
            undeclared = [-np.inf if pyhf_bounds[0] < 0 else 0, np.inf]
            assert [lower, upper] == (pyhf_bounds if name in ("lumi", "x") else undeclared)

    def compute_pyhf_twice_nll(point):
        return -2 * pyhf_model.logpdf(point[np.argsort(order)], workspace.data(pyhf_model))[0]

    is_pull = suggested_bounds[:, 0] < 0
    point = np.where(is_pull, rng.uniform(-2, 2, len(order)), rng.uniform(0.7, 1.3, len(order)))
    assert model.twice_nll(point) == pytest.approx(compute_pyhf_twice_nll(point), rel=1e-8)
    step = 1e-5 * rng.standard_normal(len(order))
    change = -4 * likelihood.gradient_program(point, model.data)[0, 1:] @ step
    assert change == pytest.approx(
        compute_pyhf_twice_nll(point + step) - compute_pyhf_twice_nll(point - step), abs=1e-5
    )


def test_poi_stage_excludes_interpolation_and_products(load):
    _, (poi_stage,) = structure.split_into_stages(
        [load(build_signal_workspace()).likelihood.log_likelihood_graph], ["mu"], "early"
    )
    assert not any(
        node.op in ("interpolate", "product") for node in ex.sort_topologically([poi_stage])
    )


@pytest.mark.parametrize("method", [Bayes, Minos])
def test_limit_beyond_the_declared_range_is_found(method, load):
    weak_workspace = build_signal_workspace()
    weak_workspace["channels"][0]["samples"][-1]["data"] = [0.025, 0.045, 0.04]
    weak_workspace["measurements"][0]["config"]["parameters"] = [
        {"name": "mu", "bounds": [[0, 10]]}
    ]
    nominal_limit, weak_limit = (
        bn.interval(load(document), method(kind="upper"), level=0.95, seed=1)
        for document in (build_signal_workspace(), weak_workspace)
    )
    assert weak_limit.upper == pytest.approx(100 * nominal_limit.upper, rel=0.02)
    assert any("0 to 10, is set aside" in note for note in weak_limit.notes)
    assert load(weak_workspace, bounds=(0, 10)).notes == ()


def test_each_patch_equals_the_edited_workspace(load):
    scanned = list(load_patches(WORKSPACE, PATCHSET))
    assert [values for _, values, _ in scanned] == [{"mass": 400}, {"mass": 600}, {"mass": 800}]
    for index, (name, _, model) in enumerate(scanned):
        single_patch_model = bn.load(WORKSPACE, patch=PATCHSET, patch_name=name.upper())
        assert (
            model.fingerprint
            == single_patch_model.fingerprint
            == load(build_signal_workspace(index)).fingerprint
        )
        assert eval(single_patch_model.description.code).fingerprint == model.fingerprint
        assert not any("digest" in note for note in model.notes)


def test_patches_apply_in_order(tmp_path):
    edit = [{"op": "replace", "path": "/observations/1/data/0", "value": 150}]
    (tmp_path / "edit.json").write_text(json.dumps(edit))
    model = bn.load(WORKSPACE, patch=[PATCHSET, tmp_path / "edit.json"], patch_name="mass_400")
    assert model.observed["n"].tolist() == [16, 6, 3, 150]


def test_measurement_and_poi_can_be_selected(load):
    workspace = build_signal_workspace()
    setting = {"name": "jes", "fixed": True, "inits": [0.5]}
    workspace["measurements"].append(
        {"name": "top", "config": {"poi": "top_norm", "parameters": [setting]}}
    )
    model = load(workspace, measurement="top")
    assert (model.poi, "jes" in model.nuisances, "mu" in model.nuisances) == (
        "top_norm",
        False,
        True,
    )
    assert load(workspace, poi="jes").bounds == (-np.inf, np.inf)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_loading_ignores_encoding_line_endings_and_letter_case(encoding, tmp_path, load):
    text = json.dumps(build_signal_workspace(), indent="\t").replace("\n", "\r\n")
    text = text.replace('"samples"', '"Samples"').replace('"normsys"', '"NormSys"')
    (tmp_path / "MODEL.TXT").write_bytes(text.encode(encoding))
    assert bn.load(tmp_path / "MODEL.TXT").fingerprint == load(build_signal_workspace()).fingerprint


MODIFIER = ("channels", 0, "samples", 1, "modifiers", 0)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ((*MODIFIER, "type"), "norm", "/channels/0/samples/1/modifiers/0: .*'norm'"),
        ((*MODIFIER, "data", "hi"), "1.3", "/modifiers/0/data/hi: .*valid number, got '1.3'"),
        ((*MODIFIER, "data", "lo"), 0, "/samples/1/modifiers/0: .*must be positive"),
        ((*MODIFIER, "data", "up"), 1, "/data/up: is not a known key"),
        ((*MODIFIER, "name"), "top_norm", "used for a normfactor and for a normsys"),
        (("channels", 0, "samples", 1, "data"), [1], "/samples/1: 1 yields for the 3 bins"),
        (("channels", 1, "samples", 0, "data"), [0], "'CR' has 133 events but expects none"),
        (("channels", 1, "name"), "VR", "no entry for 'VR'"),
        (("observations", 1, "data"), [-1], "must not be negative"),
        (("observations", 1, "data"), [float("nan")], "/observations/1/data/0: .*finite"),
        (
            ("measurements", 0, "config", "parameters"),
            [{"name": "jes", "bounds": [[1]]}],
            "/parameters/0/bounds/0/1: is missing",
        ),
        (("version",), "2.0.0", "/version"),
    ],
)
def test_invalid_workspace_error_names_the_location_and_cause(path, value, message, load):
    node = workspace = copy.deepcopy(build_signal_workspace())
    for step in path[:-1]:
        node = node[step]
    node[path[-1]] = value
    with pytest.raises(bn.ModelError, match=f"model.json: .*{message}"):
        load(workspace)


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        (WORKSPACE, {}, "background-only workspace, which needs a signal patch"),
        (WORKSPACE, {"patch": PATCHSET}, "mass_400, mass_600, mass_800"),
        (WORKSPACE, {"patch": PATCHSET, "patch_name": "x"}, "known: mass_400"),
        (WORKSPACE, {"patch_name": "mass_400"}, "needs a patchset"),
        (WORKSPACE, {"measurement": "x"}, "known: search"),
        (WORKSPACE, {"poi": "x"}, "'x' is not a parameter; known: top_norm"),
        (WORKSPACE, {"patch": WORKSPACE}, "neither a JSON patch"),
        (PATCHSET, {}, r"is a patchset \(mass_400"),
        (EXAMPLES_DIRECTORY / "datacard.txt", {"patch": PATCHSET}, "belong to HistFactory"),
        (EXAMPLES_DIRECTORY / "absent.json", {}, "absent.json: cannot be read"),
        (EXAMPLES_DIRECTORY, {}, "cannot be read"),
    ],
)
def test_load_rejects_invalid_paths_and_options(path, options, message):
    with pytest.raises(bn.ModelError, match=message):
        bn.load(path, **options)
