"""Credible limits against pm.sample, RooStats and nextstat; sensitivity; start-up."""

import json
import logging
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator

import numpy as np

import bayesnuis as bn
from bayesnuis.models import Gaussian, LogNormal, counting
from bayesnuis.priors import Power
from benchmarks.harness import (
    Row,
    get_workspace_paths,
    load_workspace_json,
    run_root_program,
    time_call,
    time_process,
)
from benchmarks.surface import build_pymc_model

FIVE_PRIORS = ("flat", "1/sqrt(mu)", Power(-0.25), "jeffreys", "reference")
# Relative variation of the inputs between timed calls, so that no cached result is reused.
_JITTER = 0.1
_RNG = np.random.default_rng()

_ROOSTATS_PROGRAM = """
import json, time, ROOT
ROOT.RooMsgService.instance().setGlobalKillBelow(ROOT.RooFit.FATAL)
w = ROOT.RooWorkspace()
w.factory("Poisson::count(n[5,0,100], sum::rate(prod::s(mu[2,0,40], e[0.85,0.5,1.4]), b[3,0,9]))")
w.factory("PROD::model(count, Lognormal::pe(e, 0.85, 1.1), Gaussian::pb(b, 3, 1))")
w.factory("Uniform::flat(mu)")
data = ROOT.RooDataSet("data", "", ROOT.RooArgSet(w["n"]))
data.add(ROOT.RooArgSet(w["n"]))
times = []
for _ in range(3):
    start = time.perf_counter()
    poi, others = ROOT.RooArgSet(w["mu"]), ROOT.RooArgSet(w["e"], w["b"])
    calculator = ROOT.RooStats.BayesianCalculator(data, w["model"], poi, w["flat"], others)
    calculator.SetConfidenceLevel(0.95)
    calculator.SetLeftSideTailFraction(0)
    limit = calculator.GetInterval().UpperLimit()
    times.append(time.perf_counter() - start)
print(json.dumps([min(times), limit]))
"""


def generate_rows() -> Iterator[Row]:
    """Run the benchmarks and yield one row for each."""
    yield _benchmark_start_up()
    yield from _benchmark_one_count()
    yield from _benchmark_pymc_model()
    yield from _benchmark_sbottom()
    yield _benchmark_sensitivity()
    yield _benchmark_roostats()


def build_counting_model(jitter: float = 0.0) -> bn.Model:
    """Return a one-count model whose inputs vary randomly by the fraction ``jitter``."""
    b, sigma, efficiency, width = (1 + jitter * _RNG.uniform(-1, 1, 4)).tolist()
    return counting(
        5,
        background=Gaussian(3.0 * b, sigma),
        efficiency=LogNormal(0.85 * efficiency, kappa=1.1**width),
    )


def compute_upper_limit(model: bn.Model, prior: object = "flat", **options: int) -> bn.Interval:
    """Return the 95% credible upper limit."""
    return bn.posterior(model, prior, **options).interval(0.95, kind="upper")


def _benchmark_start_up() -> Row:
    """Compare the run time of the simplest command with the import time of scipy.stats."""
    elapsed_seconds = time_process("-m", "bayesnuis", "interval", "--n", "3", repeats=5)
    peer_seconds = time_process("-c", "import scipy.stats", repeats=5)
    return Row(
        "`bayesnuis interval --n 3`", elapsed_seconds, "`import scipy.stats`", peer_seconds, 0.5
    )


def _benchmark_one_count() -> Iterator[Row]:
    """Compare limits of one count. Each run builds a new model; the peer's is precompiled."""
    import pymc as pm

    logging.getLogger("pymc").setLevel(logging.CRITICAL)
    warnings.simplefilter("ignore")
    with pm.Model() as peer_model:
        mu = pm.HalfFlat("mu")
        efficiency = pm.LogNormal("efficiency", np.log(0.85), np.log(1.1))
        background = pm.TruncatedNormal("background", 3.0, 1.0, lower=0.0)
        pm.Poisson("n", efficiency * mu + background, observed=5)
        step = pm.NUTS()
    peer_limits = []

    def sample_peer() -> None:
        options = {"progressbar": False, "compute_convergence_checks": False}
        trace = pm.sample(model=peer_model, step=step, chains=4, cores=1, **options)
        peer_limits.append(np.quantile(trace["posterior"]["mu"], 0.95))

    # Interleave the timings, so that a change in system load does not bias their ratios.
    functions = (
        lambda: compute_upper_limit(build_counting_model(_JITTER)),
        _compute_five_limits,
        lambda: bn.sensitivity(build_counting_model(_JITTER), level=0.95, kind="upper"),
    )
    durations = [
        [time_call(function, repeats=1, warm_up=False) for function in functions] for _ in range(60)
    ]
    one_prior_seconds, five_prior_seconds, table_seconds = np.median(durations, axis=0)
    expected = compute_upper_limit(build_counting_model())
    peer_seconds = time_call(sample_peer, repeats=3)
    peer_rms_error = np.sqrt(np.mean((np.array(peer_limits) / expected.upper - 1) ** 2))
    remark = (
        f"ours to {expected.error / expected.upper:.0e}; the peer's is off by {peer_rms_error:.1%}"
    )
    yield Row(
        "Credible limit, one count, two nuisance parameters",
        one_prior_seconds,
        "`pm.sample`",
        peer_seconds,
        100,
        remark=remark,
    )

    yield Row(
        "The same under five priors", five_prior_seconds, "ours, one prior", one_prior_seconds, 0.5
    )
    remark = "8 rows, MINOS and the volume check"
    yield Row(
        "Its default sensitivity table",
        table_seconds,
        "ours, one prior",
        one_prior_seconds,
        0.5,
        remark=remark,
    )


def _compute_five_limits() -> None:
    """Compute the limit of one new model under each of `FIVE_PRIORS`."""
    model = build_counting_model(_JITTER)
    for prior in FIVE_PRIORS:
        compute_upper_limit(model, prior)


def _benchmark_roostats() -> Row:
    """Compare the limit of one count with RooStats' BayesianCalculator."""
    peer_seconds, peer_limit = json.loads(run_root_program(_ROOSTATS_PROGRAM).splitlines()[-1])
    expected_limit = compute_upper_limit(build_counting_model()).upper
    remark = f"its limit is off by {abs(peer_limit / expected_limit - 1):.1e}"
    elapsed_seconds = time_call(
        lambda: compute_upper_limit(build_counting_model(_JITTER)), repeats=31
    )
    return Row(
        "Credible limit, one count, two nuisance parameters",
        elapsed_seconds,
        "RooStats",
        peer_seconds,
        100,
        remark=remark,
    )


def _benchmark_sbottom() -> Iterator[Row]:
    """Compare the limit of a published workspace with nextstat's NUTS, at equal precision."""
    import arviz
    import nextstat

    path, patch = get_workspace_paths("sbottom A")
    interval = compute_upper_limit(bn.load(path, patch=patch), seed=0)
    elapsed_seconds = time_call(
        lambda: compute_upper_limit(bn.load(path, patch=patch)), repeats=5, warm_up=False
    )
    peer_model = nextstat.HistFactoryModel.from_workspace(
        json.dumps(load_workspace_json("sbottom A"))
    )
    start = time.perf_counter()
    draws = np.array(nextstat.sample(peer_model, n_chains=4, seed=1)["posterior"]["mu_SIG"])
    peer_run_seconds = time.perf_counter() - start
    peer_error = float(arviz.mcse(draws, method="quantile", prob=0.95)) / np.quantile(draws, 0.95)
    # Its warm-up, a third of the run, need not be repeated for more draws.
    peer_seconds = peer_run_seconds * (1 + 2 * (peer_error / 0.005) ** 2) / 3
    remark = (
        f"ours to {interval.error / interval.upper:.2%}; "
        f"the peer took {peer_run_seconds:.3g} s for {peer_error:.1%}, "
        "and its draws are scaled to 0.5%"
    )
    yield Row(
        "Credible limit to 0.5%, sbottom A",
        elapsed_seconds,
        "nextstat NUTS",
        peer_seconds,
        20,
        remark=remark,
    )
    command = ("-m", "bayesnuis", "interval", str(path), "--patch", str(patch), "--kind", "upper")
    with tempfile.TemporaryDirectory() as cache_directory:
        for cache_state, target in (("cold", 5), ("warm", np.nan)):
            process_duration = time_process(*command, NUMBA_CACHE_DIR=cache_directory)
            yield Row(
                f"The same as a whole process, {cache_state} cache",
                process_duration,
                "nextstat NUTS",
                peer_seconds,
                target,
            )


def _benchmark_sensitivity() -> Row:
    """Compare the default sensitivity table with a single limit."""
    path, _ = get_workspace_paths("1Lbb")

    def time_over_seeds(function: Callable[[int], object]) -> float:
        return float(
            np.mean([time_call(lambda s=s: function(s), repeats=1, warm_up=False) for s in (1, 2)])
        )

    one_prior_seconds = time_over_seeds(lambda seed: compute_upper_limit(bn.load(path), seed=seed))
    table_seconds = time_over_seeds(
        lambda seed: bn.sensitivity(bn.load(path), level=0.95, kind="upper", seed=seed)
    )
    return Row(
        "Default sensitivity table, 1Lbb",
        table_seconds,
        "ours, one prior",
        one_prior_seconds,
        1 / 3,
    )


def _benchmark_pymc_model() -> Iterator[Row]:
    """Compare the limit of a PyMC model with 10 nuisance parameters with nutpie."""
    import arviz
    import nutpie

    peer_model = build_pymc_model(np.random.default_rng(), 20, 10)
    interval = compute_upper_limit(bn.Model(peer_model, "mu"))
    elapsed_seconds = time_call(
        lambda: compute_upper_limit(bn.Model(peer_model, "mu")), repeats=7, warm_up=False
    )
    start = time.perf_counter()
    compiled = nutpie.compile_pymc_model(peer_model)
    compile_seconds, traces = time.perf_counter() - start, []
    options = {"draws": 10_000, "chains": 4, "cores": 1, "progress_bar": False}
    peer_run_seconds = time_call(
        lambda: traces.append(nutpie.sample(compiled, **options)), repeats=1, warm_up=False
    )
    peer_error = float(
        arviz.mcse(traces[0]["posterior"]["mu"].values, method="quantile", prob=0.95)
    )
    remark = f"scaled to our error; the peer also compiles for {compile_seconds:.2g} s"
    peer_seconds = peer_run_seconds * (peer_error / interval.error) ** 2
    yield Row(
        "Credible limit, a PyMC model", elapsed_seconds, "nutpie", peer_seconds, 2, remark=remark
    )
