"""Combine datacards: their likelihoods, formulas and error messages."""

import json
import math

import numpy as np
import pytest
from paths import EXAMPLES_DIRECTORY
from reference import LIKELIHOODS_DIRECTORY, needs_likelihoods
from scipy import integrate, stats

import bayesnuis as bn
from bayesnuis.formats.datacard.formula import parse_formula
from bayesnuis.graph import expression as ex
from bayesnuis.methods import Bayes
from bayesnuis.models.histogram.formulas import build_term_graph

EXAMPLE = EXAMPLES_DIRECTORY / "datacard.txt"
INDEX = LIKELIHOODS_DIRECTORY / "index.json"
PUBLIC_CARDS = (
    {e["name"]: e for e in json.loads(INDEX.read_text())["datacards"]} if INDEX.exists() else {}
)
CARD_HEADER = """imax *
jmax *
kmax *
bin a1 a2
observation 7 3
bin a1 a1 a2 a2
process s b s b
process 0 1 -1 1
rate 2 5 1 4
"""


@pytest.fixture
def load(tmp_path):
    def write_and_load(text, **options):
        (tmp_path / "card.txt").write_bytes(text.encode())
        return bn.load(tmp_path / "card.txt", **options)

    return write_and_load


def compute_rates(model, **values):
    point = [values[name] for name in model.parameters]
    return model.likelihood.compute_asimov_data(np.array(point))[0, :2]


def compute_combine_factor(theta, down, up):
    """The formula in Combine's documentation of asymmetric log-normals."""
    if abs(theta) >= 0.5:
        return up**theta if theta > 0 else down**-theta
    step = (48 * theta**5 - 40 * theta**3 + 15 * theta) / 4
    return math.exp(theta * (math.log(up / down) + step * math.log(up * down)) / 2)


@needs_likelihoods
@pytest.mark.parametrize("name", PUBLIC_CARDS)
def test_public_card_matches_its_counts_and_reference_limit(name):
    entry = PUBLIC_CARDS[name]
    check = entry.get("cross_check")
    model = bn.load(LIKELIHOODS_DIRECTORY / entry["file"], bounds=check and check["r_range"])
    assert np.atleast_1d(model.observed["n"]).tolist() == entry["observed"]
    if check:
        limit = bn.interval(model, Bayes("flat", kind="upper"), level=0.95, seed=1)
        assert limit.upper == pytest.approx(check["value"], rel=0.02)


@pytest.mark.parametrize("jes", [-2.0, -0.5, -0.2, 0.0, 0.35, 0.7])
def test_example_matches_an_explicit_likelihood(jes):
    r, lumi, fakes, top = 1.3, -0.4, 6.5, 0.9
    signal_region = r * 3.1 * 1.025**lumi * 1.06**jes + 0.15 * fakes
    signal_region += 4.2 * top * compute_combine_factor(jes, 0.88, 1.09)
    control_region = 105 * top * compute_combine_factor(jes, 0.97, 1.02) + 0.5 * fakes
    expected = stats.poisson.logpmf([7, 112, 8], [signal_region, control_region, fakes]).sum()
    expected += stats.norm.logpdf([lumi, jes]).sum()
    point = {"r": r, "lumi": lumi, "jes": jes, "fakes": fakes, "top_norm": top}
    assert bn.load(EXAMPLE).twice_nll(point) == pytest.approx(-2 * expected, rel=1e-12)


def test_only_declared_ranges_and_groups_are_applied(load):
    model = load(
        CARD_HEADER
        + "1 lnN 1.1 - 0 -\nu lnU - 2 - 2\nk rateParam a* b 1 [0, 3]\nk param 1 0.1\n"
        + "w param 0 -1/+2\nf rateParam a1 s 1\ng rateParam a2 * 1\n"
        + "x group = 1 u\nx group += k\ny group = u"
    )
    actual = {p.name: (p.lower, p.upper, p.groups) for p in model.likelihood.parameters}
    assert actual == {
        "r": (0, math.inf, ()),
        "theta1": (-math.inf, math.inf, ("x",)),
        "u": (-1, 1, ("x", "y")),
        "k": (0, 3, ("x",)),
        "w": (-math.inf, math.inf, ()),
        "f": (-math.inf, math.inf, ()),
        "g": (0, math.inf, ()),
    }
    assert any("param line of w has no effect" in note for note in model.notes)
    values = {"r": 2, "theta1": 1, "u": 0.5, "k": 1.2, "w": 0, "f": 3, "g": 0.5}
    background = 1.2 * math.sqrt(2)
    expected = [2 * 2 * 1.1 * 3 + 5 * background, 0.5 * (2 + 4 * background)]
    assert compute_rates(model, **values) == pytest.approx(expected)


def test_formulas_may_use_later_lines_and_other_formulas(load):
    model = load(
        CARD_HEADER
        + "twice rateParam a2 b 2*@0 ratio\nratio rateParam a1 b (@0/@1) top,bottom\n"
        + "top extArg 3 [0,9]\nbottom extArg 2 [const]\n"
    )
    assert model.nuisances == ("top",)
    assert compute_rates(model, r=0, top=5, bottom=2) == pytest.approx([5 * 2.5, 4 * 5])


def test_empty_sideband_keeps_its_process(load):
    model = load(CARD_HEADER.replace("2 5 1 4", "2 5 1 0") + "g gmN 0 - - - 0.3")
    assert compute_rates(model, r=1, g=2)[1] == pytest.approx(1.6)


def test_asymmetric_param_is_a_normalized_density_that_toys_follow(load):
    model = load(CARD_HEADER + "k rateParam * b 1\nk param 1 -0.1/+0.3")
    point = np.array([1.0, 1.0])

    def compute_density(y):
        counts = stats.poisson.logpmf([7, 3], [7, 5]).sum()
        return math.exp(-model.with_data([7, 3, y]).twice_nll(point) / 2 - counts)

    # The true value may be far above the measured one, and only a little below it.
    below, above = (
        integrate.fixed_quad(np.vectorize(compute_density), *r, n=30)[0] for r in [(-1, 1), (1, 2)]
    )
    assert (below, above) == pytest.approx((0.75, 0.25))
    toys = model.simulate(point, 20_000, np.random.default_rng(1))
    assert (toys[:, 2] < 1).mean() == pytest.approx(0.75, abs=0.01)
    scores = model.likelihood.gradient_program(point, toys)[:, 1:]
    assert model.likelihood.compute_fisher_information(point)[0] == pytest.approx(
        np.cov(scores.T), rel=0.05
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace(" ", "\t"),
        lambda text: text.replace("lnN", "LNN").replace("rate", "Rate").replace("imax", "IMAX"),
        lambda text: "Observation of a new state\nRate limits, 2024\n\n" + text + "\n\n# end",
        lambda text: text.replace("kmax 3", "kmax *\nshapes * * FAKE"),
        lambda text: text.replace("0.5\n", "0.5  50% from the sideband\n"),
    ],
)
def test_loading_ignores_formatting_differences(change, load):
    assert load(change(EXAMPLE.read_text())).fingerprint == bn.load(EXAMPLE).fingerprint


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("x shape 1 1 1 1", "'shape' is not supported, because it needs ROOT"),
        ("* autoMCStats 10", "'autoMCStats' is not supported"),
        ("nuisance edit freeze x", "'nuisance edit' is not supported"),
        ("x trG 1 1 1 1", "'trG' is not supported"),
        ("x lnN 1.1 1.1 1.1", "3 entries for the 4 columns"),
        ("x lnN 1.1 - - - 1.2", "5 entries for the 4 columns"),
        ("x lnN 1,1 - - -", "got '1,1'; the decimal mark is a point"),
        ("x lnN -1.1 - - -", "kappa must be positive"),
        ("r lnN 1.1 - - -", "'r' is already"),
        ("x gmN 10 - 2 - -", "20 is not the rate 5"),
        ("x rateParam a3 b 1", "no process 'b' is in a bin 'a3'"),
        ("x rateParam a1 b 7 [0,5]", "outside its bounds"),
        ("x rateParam a1 b file.root:w", "needs ROOT"),
        ("x rateParam a1 b @0 y", "'y' is not a parameter"),
        ("x rateParam a1 b @0 x", "depends on itself"),
        ("x rateParam a1 b 1/(@0-1) r", "inf at the initial values"),
        ("x param 1 0", "sigma must be positive"),
        ("g group += r", "not yet defined"),
        ("g group = y", "'y' is not a parameter"),
    ],
)
def test_invalid_line_error_names_the_line_and_cause(lines, message, load):
    with pytest.raises(bn.ModelError, match=f"card.txt: line 10: .*{message}"):
        load(CARD_HEADER + lines)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("imax *", "imax 3", "line 1: imax is 3, but the number of bins is 2"),
        ("kmax *", "kmax 1", "line 3: kmax is 1"),
        ("kmax *", "shapes * * in.root $PROCESS", "line 3: shapes from 'in.root' need ROOT"),
        ("kmax *", "x lnN 1.1 - - -", "line 3: a lnN line must come after"),
        ("7 3", "7", "line 5: 1 observations for 2"),
        ("7 3", "7 -3", "line 5: a count must not be negative"),
        ("a2 a2", "a2 a3", "line 6: bin 'a3' has no observation"),
        ("0 1 -1 1", "2 1 2 1", "line 8: there is no signal"),
        ("0 1 -1 1", "0 1 2 1", "line 8: 's' is both"),
        ("rate 2 5 1 4", "rate 2 5 1", "line 9: rate has 3 entries"),
        ("rate 2 5 1 4", "", "has no rate line"),
        ("rate 2 5 1 4", "rate 0 5 0 4", "no yield depends on the POI"),
    ],
)
def test_invalid_table_is_rejected(old, new, message, load):
    with pytest.raises(bn.ModelError, match=message):
        load(CARD_HEADER.replace(old, new))


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("(@0*@1/2)", 3.0),
        ("-@0^2+2^3^2", 503.0),
        ("TMath::Power(@0,@1)+pow(2,-1)", 9.5),
        ("exp(log(@0))*sqrt(4.)*1e-1", 0.6),
        ("TMath::Max(1-@0,0.25)+log10(100)", 2.25),
        ("lambda/b+4/2", 3.5),
    ],
)
def test_formula_evaluates_as_in_root(formula, expected):
    body = parse_formula(formula, ["lambda", "b"]).body
    graph = build_term_graph(body, [ex.constant(3.0), ex.constant(2.0)])
    assert graph.uniform_value == pytest.approx(expected)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("__import__('os')", "holds the character"),
        ("@0.real", "may contain only"),
        ("print(@0)", "calls print"),
        ("@1", "uses @1"),
        ("1/2*@0", "ROOT rounds down"),
        ("(@0", "not well formed"),
        ("-" * 500 + "@0", "nested"),
        ("(" * 500 + "@0" + ")" * 500, "nested"),
        ("@0+" * 1000 + "1", "at most 2000 characters"),
    ],
    ids=lambda text: text[:20],
)
def test_invalid_formula_is_rejected(formula, message):
    with pytest.raises(bn.ModelError, match=message):
        parse_formula(formula, ["x"])


def test_description_lists_every_rate_and_effect():
    inputs = dict(bn.load(EXAMPLE).description.inputs)
    assert (inputs["rate of signal in SR"], inputs["rate of top in CR"]) == ("3.1 (signal)", "105")
    assert (
        inputs["jes"] == "lnN 1.06 on signal in SR, 0.88/1.09 on top in SR, 0.97/1.02 on top in CR"
    )
    assert inputs["fakes"] == "gmN 8 events, times 0.15 on fakes in SR, 0.5 on fakes in CR"
    assert inputs["top_norm"] == "rateParam * top 1 [0,5]"
