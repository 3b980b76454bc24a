"""Coverage time per toy against pm.sample, iminuit and nextstat; two-core speedup; memory."""

import json
import logging
import math
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator

import numpy as np

import bayesnuis as bn
from bayesnuis.execution.chunks import count_workers
from bayesnuis.methods import Bayes, Minos
from benchmarks.harness import (
    Row,
    UnavailableError,
    get_workspace_paths,
    load_workspace_json,
    time_call,
)
from benchmarks.posteriors import build_counting_model

TRUTH, LEVEL = 3.0, 0.6827

# The first small study loads the kernels. The timed study includes its workers' start-up.
_STUDY_PROGRAM = """
import resource, sys, time
import bayesnuis as bn
from bayesnuis.models import Gaussian, LogNormal, counting
model = counting(5, background=Gaussian(3.0, 1.0), efficiency=LogNormal(0.85, kappa=1.1))
method, toys, cores = getattr(bn.methods, sys.argv[1])(), int(sys.argv[2]), int(sys.argv[3])
bn.coverage(model, method, truth=3, level=0.6827, toys=1000, executor=1)
start = time.perf_counter()
bn.coverage(model, method, truth=3, level=0.6827, toys=toys, executor=cores, seed=1)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
try:  # on Linux, ru_maxrss is inherited from the parent process
    peak = 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
except OSError:
    pass
print(time.perf_counter() - start, peak / 1e6)
"""


def generate_rows() -> Iterator[Row]:
    """Run the benchmarks and yield one row for each."""
    yield from _benchmark_posteriors()
    yield _benchmark_minos()
    yield _benchmark_memory()
    yield _benchmark_second_core()
    yield _benchmark_sbottom()


def _time_study_per_toy(method: object, toy_count: int) -> float:
    """Return the time per toy of a complete coverage study of a new model on one core."""

    def run_study() -> None:
        bn.coverage(
            build_counting_model(),
            method,
            truth=TRUTH,
            level=LEVEL,
            toys=toy_count,
            executor=1,
            seed=1,
        )

    bn.coverage(build_counting_model(), method, truth=TRUTH, level=LEVEL, toys=500, executor=1)
    return time_call(run_study, repeats=3, warm_up=False) / toy_count


def _simulate_toys(toy_count: int) -> np.ndarray:
    """Return toys with the columns n, ln(measured efficiency) and measured background."""
    return build_counting_model().simulate(
        np.array([TRUTH, 0.85, 3.0]), toy_count, np.random.default_rng(1)
    )


def _time_pm_sample(use_reference_prior: bool) -> float:
    """Return the time of `pm.sample` per toy. The model is compiled once; its data change."""
    import pymc as pm

    logging.getLogger("pymc").setLevel(logging.CRITICAL)
    warnings.simplefilter("ignore")
    toys = iter(_simulate_toys(8))
    with pm.Model() as peer_model:
        data = pm.Data("data", next(toys))
        mu = pm.HalfFlat("mu")
        efficiency = pm.LogNormal("efficiency", data[1], math.log(1.1))
        background = pm.TruncatedNormal("background", data[2], 1.0, lower=0.0)
        rate = efficiency * mu + background
        if use_reference_prior:
            pm.Potential("reference", pm.math.log(efficiency) - pm.math.log(rate) / 2)
        pm.Potential("n", pm.logp(pm.Poisson.dist(rate), data[0]))
        step = pm.NUTS()

    def sample_next_toy() -> None:
        pm.set_data({"data": next(toys)}, model=peer_model)
        options = {"progressbar": False, "compute_convergence_checks": False}
        pm.sample(model=peer_model, step=step, chains=4, cores=1, **options)

    return time_call(sample_next_toy, repeats=3)


def _benchmark_posteriors() -> Iterator[Row]:
    """Compare Bayesian coverage with one run of `pm.sample` per toy."""
    peer_seconds = {prior: _time_pm_sample(prior == "reference") for prior in ("flat", "reference")}
    for prior, kind in (("flat", "central"), ("reference", "central"), ("flat", "hpd")):
        seconds_per_toy = _time_study_per_toy(Bayes(prior, kind=kind), 30_000)
        description = f"Coverage per toy, {prior} prior, {kind}"
        yield Row(description, seconds_per_toy, "`pm.sample` per toy", peer_seconds[prior], 10_000)


def _benchmark_minos() -> Row:
    """Compare MINOS coverage with a loop of iminuit fits."""
    from iminuit import Minuit

    toys, log_kappa = _simulate_toys(1000), math.log(1.1)

    def check_coverage(n: float, log_efficiency: float, background: float) -> bool:
        def compute_twice_nll(mu: float, e: float, b: float) -> float:
            rate = max(e * mu + b, 1e-300)
            constraint_terms = ((math.log(e) - log_efficiency) / log_kappa) ** 2 + (
                b - background
            ) ** 2
            return 2 * (rate - n * math.log(rate)) + constraint_terms

        minuit = Minuit(compute_twice_nll, mu=TRUTH, e=0.85, b=3.0)
        minuit.limits, minuit.strategy = [(0, None), (1e-6, None), (0, None)], 0
        minuit.fixed["mu"] = True
        conditional_minimum = minuit.migrad().fval
        minuit.fixed["mu"] = False
        return bool(conditional_minimum - minuit.migrad().fval <= 1)

    peer_seconds = time_call(
        lambda: [check_coverage(*toy) for toy in toys.tolist()], repeats=3, warm_up=False
    )
    seconds_per_toy, remark = (
        _time_study_per_toy(Minos(), 200_000),
        "the peer makes two fits a toy and no interval",
    )
    return Row(
        "MINOS coverage per toy",
        seconds_per_toy,
        "iminuit loop",
        peer_seconds / len(toys),
        30,
        remark=remark,
    )


def _run_study_process(method: str, toy_count: int, core_count: int) -> list[float]:
    """Run a study in a new process, and return its seconds and the peak memory in MB."""
    command = [sys.executable, "-c", _STUDY_PROGRAM, method, str(toy_count), str(core_count)]
    return [float(token) for token in subprocess.check_output(command).split()]


def _benchmark_memory() -> Row:
    """Compare the peak memory of studies with 10⁷ and 10⁵ toys."""
    small_study_mb, large_study_mb = (
        _run_study_process("Minos", toy_count, 1)[1] for toy_count in (10**5, 10**7)
    )
    return Row(
        "Peak memory, 10⁷ toys",
        large_study_mb,
        "ours, 10⁵ toys",
        small_study_mb,
        0.9,
        "MB",
        "limit: 1,000 MB",
    )


def _benchmark_second_core() -> Row:
    """Compare a study on two cores with the same study on one."""
    if count_workers(None) < 2:
        raise UnavailableError("there is only one core")
    one_core_seconds, two_core_seconds = (
        _run_study_process("Bayes", 500_000, core_count)[0] for core_count in (1, 2)
    )
    remark = "includes starting the worker"
    return Row(
        "500,000 posteriors on two cores",
        two_core_seconds,
        "ours, one core",
        one_core_seconds,
        1.7,
        remark=remark,
    )


def _benchmark_sbottom(toy_count: int = 1000) -> Row:
    """Compare the time per toy on a published workspace with one NUTS run of nextstat."""
    import nextstat

    path, patch = get_workspace_paths("sbottom A")
    peer_model = nextstat.HistFactoryModel.from_workspace(
        json.dumps(load_workspace_json("sbottom A"))
    )
    peer_seconds = time_call(
        lambda: nextstat.sample(peer_model, n_chains=4, seed=1), repeats=1, warm_up=False
    )
    model, start = bn.load(path, patch=patch), time.perf_counter()
    options = {"truth": 4.0, "level": 0.95, "toys": toy_count, "executor": 1, "seed": 1}
    (row,) = bn.coverage(model, Bayes("flat", kind="upper"), **options).rows
    seconds_per_toy = (time.perf_counter() - start) / toy_count
    remark = (
        f"{toy_count:,} toys at mu = 4: {row.coverage:.1%} ± {row.error:.1%}, {row.failed} failed"
    )
    description = "Coverage per toy, 95% flat-prior limit, sbottom A"
    return Row(
        description, seconds_per_toy, "one nextstat NUTS run", peer_seconds, 50, remark=remark
    )
