"""Any file content gives either a model or a one-line error that names the file."""

import json
import random
import re
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from paths import EXAMPLES_DIRECTORY

import bayesnuis as bn
from bayesnuis.formats import text
from bayesnuis.formats.datacard.formula import parse_formula
from bayesnuis.graph import expression as ex
from bayesnuis.models.histogram.formulas import build_term_graph

MUTATION_COUNT = 400
EXTRA_LINES = """
u lnU 2 - - - -
k rateParam SR f* 1
k param 1 -0.1/+0.2 [0,3]
c extArg 2 [0,4]
c flatParam
f rateParam CR fakes (@0/@1+sqrt(@0)) k,c
"""
REPLACEMENT_TOKENS = [
    "",
    "0",
    "-1",
    "1e-320",
    "1e-150",
    "1e150",
    "1e999",
    "nan",
    "inf",
    "9" * 5000,
    "*",
    "-",
]
REPLACEMENT_TOKENS += [
    "/",
    "[",
    "[]",
    "[,]",
    "[1,1]",
    "{}",
    '"',
    "@0",
    "@9",
    "\n",
    "\0",
    "é",
    "٣",
    "true",
    "r",
]
REPLACEMENT_VALUES = [
    None,
    True,
    0,
    -1,
    1e-320,
    1e-150,
    1e150,
    10**400,
    float("nan"),
    "",
    "mu",
    "\ud800",
    "a\nb",
]
REPLACEMENT_VALUES += [
    [],
    {},
    [[]],
    [0],
    [1e150, 1e-150, 1],
    "/",
    "/channels/0",
    "copy",
    "move",
    "remove",
    "lumi",
]


def mutate_text(source, rng):
    """Return ``source`` after one to three random token insertions or replacements."""
    tokens = re.findall(r"[\w.@]+|\s+|.", source)
    for _ in range(rng.randint(1, 3)):
        index = rng.randrange(len(tokens))
        tokens[index : index + rng.choice([0, 1, 1, 1, 5])] = [
            rng.choice(rng.choice([REPLACEMENT_TOKENS, tokens]))
        ]
    return "".join(tokens)


def mutate_json(source, rng):
    """Return the JSON text ``source`` with one random item deleted or replaced."""
    document = json.loads(source)
    locations, pending_nodes = [], [document]
    while pending_nodes:
        node = pending_nodes.pop()
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            locations.append((node, key))
            pending_nodes += [node[key]] * isinstance(node[key], dict | list)
    node, key = rng.choice(locations)
    other_node, other_key = rng.choice(locations)
    if rng.random() < 0.15:
        del node[key]
    else:
        node[key] = json.loads(
            json.dumps(rng.choice([*REPLACEMENT_VALUES, *[other_node[other_key]] * 10]))
        )
    return json.dumps(document)


def check_load(path, **options):
    """Return whether ``path`` loads, and assert that the model or the error is well formed."""
    with warnings.catch_warnings(action="error"):
        try:
            model = bn.load(path, **options)
        except bn.ModelError as error:
            message = str(error)
            assert len(message.splitlines()) == 1 and len(message) < 900, message
            assert re.search(r"\.(json|txt|toml)", message), message
            return False
    assert np.isfinite(model.data).all()
    assert (model.likelihood.lower <= model.likelihood.upper).all()
    constants = [
        n.detail
        for n in ex.sort_topologically([model.likelihood.log_likelihood_graph])
        if n.op == "constant"
    ]
    assert not any(np.isnan(values).any() for values in constants)
    return True


@pytest.mark.parametrize("name", ["datacard.txt", "two_channels.toml"])
def test_mutated_text_loads_or_raises_model_error(name, tmp_path):
    source, rng = (EXAMPLES_DIRECTORY / name).read_text(), random.Random(1)
    if name == "datacard.txt":
        source = source.replace("kmax 3", "kmax *") + EXTRA_LINES
    outcomes = set()
    for _ in range(MUTATION_COUNT):
        (tmp_path / name).write_text(mutate_text(source, rng), encoding="utf-8")
        outcomes.add(check_load(tmp_path / name))
    assert outcomes == {True, False}


@pytest.mark.parametrize("mutate", [mutate_text, mutate_json])
@pytest.mark.parametrize("name", ["workspace.json", "patchset.json"])
def test_mutated_json_loads_or_raises_model_error(name, mutate, tmp_path):
    source, rng = (EXAMPLES_DIRECTORY / name).read_text(), random.Random(1)
    files = {
        file_name: EXAMPLES_DIRECTORY / file_name
        for file_name in ("workspace.json", "patchset.json")
    }
    files[name] = tmp_path / name
    options = {"patch_name": "mass_400", "verify_digest": name == "patchset.json"}
    outcomes = set()
    for _ in range(MUTATION_COUNT):
        files[name].write_text(mutate(source, rng), encoding="utf-8")
        workspace, patch = files.values()
        outcomes.add(check_load(workspace, patch=patch, **options))
    assert outcomes == {True, False}


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*"+-*/^(),. 019ej_@", "@0", "pow", "exp", "if", "1e999"])))
def test_random_formula_gives_a_scalar_or_raises_model_error(parts):
    try:
        formula = parse_formula("".join(parts), ["x"])
    except bn.ModelError as error:
        assert "formula" in str(error)
    else:
        assert build_term_graph(formula.body, [ex.parameters("x")]).size == 1


DOUBLING_PATCH = json.dumps([{"op": "copy", "from": "/channels", "path": "/channels/-"}] * 60)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b"[" * 10**6, "nested"),
        ("a.json", b'{"a":' * 100 + b"1" + b"}" * 100, "nested"),
        ("a.json", b'{"channels": [}', "line 1, column 15"),
        ("a.json", b"3", "a.json: /: "),
        ("a.toml", b"version = 1\nx = " + b"[" * 10**5, "nested"),
        ("a.toml", b"version = 1\n" + b"x." * 10**5 + b"y = 1", "nested"),
        ("a.txt", b"\x1f\x8b\x08\xe9", "is not a HistFactory workspace"),
        ("a.txt", b" \n", "is empty"),
        ("a.txt", b"\n" * 10**6 + b"hello", "is not a HistFactory workspace"),
        ("a.txt", b"hello " * 10**6, "is not a HistFactory workspace"),
        ("a.root", b"root\0\0\xf3", "ROOT file"),
        ("a.xml", b"<!DOCTYPE Combination>", "is XML"),
    ],
    ids=range(12),
)
def test_deeply_nested_and_unsupported_files_are_rejected(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(bn.ModelError, match=message):
        bn.load(tmp_path / name)


def test_patch_cannot_grow_a_workspace_without_limit(tmp_path):
    (tmp_path / "patch.json").write_text(DOUBLING_PATCH)
    with pytest.raises(bn.ModelError, match="copies more than"):
        bn.load(EXAMPLES_DIRECTORY / "workspace.json", patch=tmp_path / "patch.json")


def test_file_above_the_size_limit_is_rejected(monkeypatch):
    monkeypatch.setattr(text, "MAX_FILE_BYTES", 100)
    with pytest.raises(bn.ModelError, match="larger than the limit"):
        bn.load(EXAMPLES_DIRECTORY / "workspace.json")
