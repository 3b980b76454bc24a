"""A blind expected limit must not depend on the data in bins with a non-negligible signal."""

import io
import math
import re

import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import optimize, stats

import bayesnuis as bn
from bayesnuis import cli
from bayesnuis.diagnostics.expected.blinding import build_blind_model
from bayesnuis.methods import Bayes, CLs, FeldmanCousins, Minos, PowerConstrained
from bayesnuis.models import (
    Channel,
    Gaussian,
    Sample,
    binned,
    combine,
    counting,
    gaussian_mean,
    normal_sample,
    on_off,
    shapes,
    unbinned,
)

ASYMPTOTIC = CLs(calculator="asymptotic")
BLIND = {"level": 0.95, "nuisance": "measured", "seed": 1}


def build_regions(count, control_count=60, contamination=0.0):
    """Build a signal and a control region that share the background normalization k."""
    control_background = Sample([40.0], normfactor="k")
    return binned(
        [
            Channel("SR", [count], signal=[5.0], background=Sample([10.0], normfactor="k")),
            Channel("CR", [control_count], signal=[contamination], background=control_background),
        ]
    )


def build_datacard(count, directory):
    lines = ["imax 2", "jmax 1", "kmax 1", "bin sr cr", f"observation {count} 30"]
    lines += ["bin sr sr cr", "process s b b", "process 0 1 1", "rate 2 3 20"]
    lines += ["lumi lnN 1.1 - -", "k rateParam * b 1 [0,10]"]
    (path := directory / "card.txt").write_text("\n".join(lines))
    return bn.load(path)


def build_pymc_model(count, directory):
    import pymc as pm

    with pm.Model() as graph:
        mu, rate = pm.HalfFlat("mu"), pm.HalfFlat("rate")
        pm.Poisson("n", mu * np.array([1, 0]) + rate * np.array([1, 4]), observed=[count, 12])
    return bn.Model(graph, "mu")


MODELS = {
    "known": lambda n, _: counting(n, background=3),
    "gaussian mean": lambda n, _: gaussian_mean(n, 2),
    "measured": lambda n, _: counting(n, background=Gaussian(3, 1)),
    "on/off": lambda n, _: on_off(n, 6, tau=2),
    "control region": lambda n, _: build_regions(n),
    "contaminated": lambda n, _: build_regions(n, 40 + n, 1.0),
    "datacard": build_datacard,
    "pymc": build_pymc_model,
}
METHODS = {
    "cls": CLs(),
    "asymptotic": ASYMPTOTIC,
    "minos": Minos(kind="upper"),
    "bayes": Bayes(kind="upper"),
    "feldman-cousins": FeldmanCousins(),
    "power-constrained": PowerConstrained(),
}
CASES = [(model, method) for model in MODELS for method in ("asymptotic", "minos")]
CASES += [(model, "cls") for model in ("known", "measured", "contaminated", "datacard")]
CASES += [(model, "bayes") for model in ("gaussian mean", "control region")]
CASES += [("known", "feldman-cousins"), ("known", "power-constrained")]


def serialize_result(result, directory):
    """Return the result's text, CSV table and saved bytes."""
    bn.save(result, path := directory / "result.json", overwrite=True)
    return str(result), result.to_frame().to_csv(), path.read_bytes()


def render_plot(result):
    """Return the raw pixels of the result's plot."""
    bn.plot(result)
    plt.savefig(image := io.BytesIO(), format="raw")
    plt.close("all")
    return image.getvalue()


@pytest.mark.parametrize(("model", "method"), CASES)
def test_result_is_independent_of_the_signal_region(model, method, tmp_path):
    first, second = (
        bn.expected(MODELS[model](count, tmp_path), METHODS[method], **BLIND) for count in (0, 400)
    )
    assert serialize_result(first, tmp_path) == serialize_result(second, tmp_path)
    assert first.blind
    assert math.isnan(first.observed)
    assert "observed" not in first.to_frame()["data"].tolist()


def test_scan_and_plots_are_independent_of_the_signal_region(tmp_path):
    first, second = (
        bn.expected_scan({1: build_regions(n), 2: build_regions(n + 3, 80)}, ASYMPTOTIC, **BLIND)
        for n in (2, 40)
    )
    assert serialize_result(first, tmp_path) == serialize_result(second, tmp_path)
    assert render_plot(first) == render_plot(second)
    assert render_plot(first.rows[0].expected) == render_plot(second.rows[0].expected)
    assert "observed" not in str(first).lower()


def test_normalization_is_fitted_to_the_signal_free_control_region():
    result = bn.expected(build_regions(99), ASYMPTOTIC, **BLIND)
    asimov = bn.interval(build_regions(15), ASYMPTOTIC, level=0.95)
    assert result.median == pytest.approx(asimov.upper, rel=1e-5)
    assert "Fitted to the auxiliary and control data with no signal: k = 1.5." in result.notes


def test_contaminated_control_region_is_read_only_if_named():
    model = build_regions(99, 60, 1.0)
    nominal = bn.expected(model, ASYMPTOTIC, **BLIND)
    named = bn.expected(model, ASYMPTOTIC, control_regions="CR", **BLIND)
    for result, counts in ((nominal, (10, 40)), (named, (15, 60))):
        asimov = bn.interval(build_regions(*counts, 1.0), ASYMPTOTIC, level=0.95)
        assert result.median == pytest.approx(asimov.upper, rel=1e-5)
    assert any("nominal values" in note and "k = 1" in note for note in nominal.notes)
    assert "except CR" in named.notes[0]


def test_unbinned_model_is_blind_only_without_events():
    parts = {"range": (0, 10), "signal": shapes.gaussian(5, 1), "background": shapes.uniform()}
    empty = unbinned([], background_yield=Gaussian(500, 20), **parts)
    assert 20 < bn.expected(empty, ASYMPTOTIC, **BLIND).median < 40  # 1.96 √(50 × 2√π) = 26 or more
    for model in (unbinned([1.0, 5.0], background_yield=5, **parts), unbinned([], **parts)):
        with pytest.raises(bn.NotApplicable, match=r"events=\[\]"):
            bn.expected(model, ASYMPTOTIC, **BLIND)


def test_control_regions_need_a_blind_result():
    with pytest.raises(bn.ModelError, match="needs nuisance='measured'"):
        bn.expected(build_regions(1), ASYMPTOTIC, level=0.95, control_regions="CR")


def build_with_prior(count, width=20.0, control_count=None):
    """Build a PyMC count whose background has a truncated normal prior."""
    import pymc as pm

    with pm.Model() as graph:
        background = pm.TruncatedNormal("b", 30, width, lower=0)
        pm.Poisson("n", pm.HalfFlat("mu") + background, observed=count)
        if control_count:
            pm.Poisson("control", 4 * background, observed=control_count)
    return bn.Model(graph, "mu")


PRIOR_MODELS = {
    "alone": build_with_prior,
    "near the threshold": lambda count: build_with_prior(count, 28.0, 120),
    "other bounds": lambda count: build_with_prior(count, 28.0, 120).with_bounds((0, 500)),
    "data replaced": lambda count: build_with_prior(30, 28.0, 120).with_data({"n": count}),
    "combined": lambda count: combine(
        build_with_prior(count), counting(count, background=20), separate="b"
    ),
}


@pytest.mark.parametrize("model", PRIOR_MODELS)
def test_roles_of_pymc_priors_are_independent_of_the_signal_region(model, tmp_path):
    results = [bn.expected(PRIOR_MODELS[model](n), ASYMPTOTIC, **BLIND) for n in (0, 30, 400)]
    assert len({str(serialize_result(result, tmp_path)) for result in results}) == 1


def test_changes_to_a_pymc_model_persist_when_roles_are_reassigned():
    model = build_with_prior(400, 28.0, 120)
    for changed, equivalent in (
        (model.fix(b=12), counting(0, background=12)),
        (model.with_data({"control": 60}), build_with_prior(0, 28.0, 60)),
    ):
        actual, expected = (bn.expected(m, ASYMPTOTIC, **BLIND) for m in (changed, equivalent))
        assert actual.median == pytest.approx(expected.median, rel=1e-6)


def test_command_line_is_blind(capsys):
    outputs = []
    for count in ("0", "40"):
        arguments = ["--n", count, "--background", "3+-1", "--nuisance", "measured", "--seed", "1"]
        assert cli.main(["expected", *arguments]) == 0
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1]
    assert "observed" not in outputs[0]


def test_control_region_with_negligible_signal_is_fitted_and_named(tmp_path):
    first, second = (bn.expected(build_regions(n, 60, 0.1), ASYMPTOTIC, **BLIND) for n in (0, 99))
    asimov = bn.interval(build_regions(15, 60, 0.1), ASYMPTOTIC, level=0.95)
    assert first.median == pytest.approx(asimov.upper, rel=1e-5)
    assert first.notes[1].endswith("0.1% of the information on mu: CR.")
    assert serialize_result(first, tmp_path) == serialize_result(second, tmp_path)


def test_signal_tail_without_background_does_not_unblind_the_peak(tmp_path):
    def build_model(count):
        background = Sample([10.0, 0.0, 40.0], normfactor="k")
        return binned([count, 0, 60], signal=[5.0, 1e-6, 0.0], background=background)

    first, second = (bn.expected(build_model(n), ASYMPTOTIC, **BLIND) for n in (0, 99))
    assert serialize_result(first, tmp_path) == serialize_result(second, tmp_path)


ENERGIES = np.linspace(1, 5, 13)[:-1] + 1 / 6
LINE = stats.norm.pdf(ENERGIES, 3, 0.2) / 3
SPECTRUM = np.array([60, 38, 25, 15, 13, 14, 12, 4, 3, 3, 1, 0])
IS_SIDEBAND = np.abs(ENERGIES - 3) > 0.6


def build_spectrum(prior_width, counts=SPECTRUM, template=LINE):
    """Build a signal template over a power law; ``prior_width=None`` gives flat priors."""
    import pymc as pm

    with pm.Model() as graph:
        norm = pm.LogNormal("norm", 0, prior_width) if prior_width else pm.HalfFlat("norm")
        index = pm.Normal("index", 0, prior_width) if prior_width else pm.Flat("index")
        signal = template(pm) if callable(template) else template
        pm.Poisson("n", pm.HalfFlat("mu") * signal + norm * ENERGIES**-index, observed=counts)
    return bn.Model(graph, "mu")


@pytest.mark.parametrize("prior_width", [100, None])
def test_power_law_is_fitted_to_the_tails_of_a_line(prior_width, tmp_path):
    def compute_background(parameters):
        return np.exp(parameters[0]) * ENERGIES ** -parameters[1]

    fit = optimize.minimize(
        lambda x: -stats.poisson.logpmf(SPECTRUM, compute_background(x))[IS_SIDEBAND].sum(), [4, 2]
    )
    asimov = build_spectrum(None).with_data({"n": compute_background(fit.x)})
    first, second = (
        bn.expected(build_spectrum(prior_width, counts), ASYMPTOTIC, **BLIND)
        for counts in (SPECTRUM, np.where(IS_SIDEBAND, SPECTRUM, 300))
    )
    assert first.median == pytest.approx(bn.interval(asimov, ASYMPTOTIC, level=0.95).upper, 1e-4)
    assert serialize_result(first, tmp_path) == serialize_result(second, tmp_path)


UNDETERMINED_TEMPLATES = {
    "no control bin": np.ones(12),
    "one empty control bin": np.append(np.ones(11), 0.0),
    "one full control bin": np.append(0.0, np.ones(11)),
    "moving peak": lambda pm: pm.math.exp(-12 * (ENERGIES - pm.Uniform("mass", 1, 5)) ** 2),
}


@pytest.mark.parametrize("prior_width", [100, None])
@pytest.mark.parametrize("template", UNDETERMINED_TEMPLATES)
def test_undetermined_power_law_is_not_applicable(template, prior_width):
    model = build_spectrum(prior_width, template=UNDETERMINED_TEMPLATES[template])
    with pytest.raises(bn.NotApplicable, match=r"do not determine .*control_regions=.*model\.fix"):
        bn.expected(model, ASYMPTOTIC, **BLIND)


def build_count_model(build_background):
    import pymc as pm

    with pm.Model() as graph:
        pm.Poisson("n", pm.HalfFlat("mu") + build_background(pm), observed=7)
    return bn.Model(graph, "mu")


@pytest.mark.parametrize(
    "build_model",
    [
        lambda: build_count_model(lambda pm: pm.HalfNormal("b", 100)),
        lambda: build_count_model(lambda pm: pm.Uniform("b", 0, 1000)),
        lambda: build_count_model(lambda pm: pm.LogNormal("b", 3, 5)),
        lambda: normal_sample([1.0, 2.5, 0.3]),
    ],
    ids=["half-normal", "uniform", "log-normal", "normal sample"],
)
def test_parameter_without_a_nominal_value_is_not_applicable(build_model):
    with pytest.raises(bn.NotApplicable, match="do not determine"):
        bn.expected(build_model(), Minos(kind="upper"), **BLIND)


@pytest.mark.parametrize(
    "build_background",
    [lambda pm: pm.Uniform("b", 9, 11), lambda pm: pm.StudentT("b", nu=5, mu=10, sigma=1)],
    ids=["uniform", "student t"],
)
def test_informative_prior_gives_the_true_background(build_background):
    truth, _ = build_blind_model(build_count_model(build_background))
    assert truth.observed["n"] == pytest.approx(10)


def build_without_asimov_values(kind, count):
    """Build a PyMC model in which some observation has no Asimov value."""
    import pymc as pm

    with pm.Model() as graph:
        mu, rate = pm.HalfFlat("mu"), pm.HalfFlat("rate")
        if kind == "random effects":
            effects = pm.HalfNormal("scatter", 0.5) * pm.Normal("z", 0, 1, shape=4)
            pm.Poisson("off", 20 * rate * pm.math.exp(effects), observed=[48, 95, 35, 82])
        elif kind == "unknown sigma":
            pm.Normal("off", rate, pm.HalfFlat("noise"), observed=[3.1, 2.5, 3.9, 3.3, 2.8])
        else:
            alpha = pm.Gamma("alpha", 2, 0.1)
            pm.NegativeBinomial("off", mu=5 * rate, alpha=alpha, observed=[12, 25, 9, 20])
        if kind == "overdispersed signal":
            pm.NegativeBinomial("on", mu=mu + rate, alpha=alpha, observed=[count, count + 1])
        else:
            pm.Poisson("on", mu + rate, observed=count)
    return bn.Model(graph, "mu")


NON_ASIMOV_KINDS = ["random effects", "unknown sigma", "overdispersed", "overdispersed signal"]


@pytest.mark.parametrize("kind", NON_ASIMOV_KINDS)
def test_surrogate_data_keep_the_true_point_and_are_blind(kind):
    first, second = (build_blind_model(build_without_asimov_values(kind, n)) for n in (0, 40))
    assert first[0].data.tobytes() == second[0].data.tobytes()
    assert first[1] == second[1]
    (noted_rate,) = re.findall(r"rate = (\d+\.?\d*)", " ".join(first[1]))
    fitted_rate = first[0].profile.fit_hypothesis_point(0.0)[first[0].parameters.index("rate")]
    # 0.05 standard deviations of a rate that is known to 20% or better.
    assert fitted_rate == pytest.approx(float(noted_rate), rel=0.01)


@pytest.mark.parametrize("kind", NON_ASIMOV_KINDS[1:3])
def test_default_bands_need_no_asimov_values(kind):
    """The count of 3 is at its expectation, so it is the median outcome."""
    model = build_without_asimov_values(kind, 3)
    unblinded, blind = (
        bn.expected(model, CLs(), **options, bands=(1,))
        for options in (BLIND | {"nuisance": "fit"}, BLIND)
    )
    assert blind.median == pytest.approx(unblinded.observed, rel=0.02)
    assert unblinded.median == pytest.approx(unblinded.observed, rel=0.02)


@pytest.mark.parametrize("method", [ASYMPTOTIC, Minos(kind="upper")], ids=["cls", "minos"])
def test_upper_limit_does_not_report_a_distant_lower_bound(method):
    model = counting(20, background=Gaussian(20, 2), bounds=(-15, None))
    results = bn.expected(model, method, **BLIND), bn.interval(model, method, level=0.95)
    assert not [note for result in results for note in result.notes if "bound" in note]
