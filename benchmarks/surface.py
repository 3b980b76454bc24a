"""Time every public function and command, on inputs that are drawn at random for each run.

Each model has a separate process. A cell is the time of one call on a new model object.
"""

import json
import os
import resource
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import bayesnuis as bn
from bayesnuis import methods, models
from bayesnuis.priors import Power
from benchmarks.harness import LIKELIHOODS_DIRECTORY, format_quantity, get_public_file

UPPER_LIMIT_OPTIONS: dict[str, Any] = {"level": 0.95, "kind": "upper"}
LIMIT_FUNCTIONS = ("posterior", "MINOS", "CLs")
ModelFactory = Callable[[np.random.Generator], bn.Model]


def _create_count_factory(background_scale: float) -> ModelFactory:
    """Return a factory of one-count models with a background of about ``background_scale``."""

    def build_model(rng: np.random.Generator) -> bn.Model:
        background = background_scale * rng.uniform(0.7, 1.4)
        return models.counting(
            rng.poisson(background),
            background=models.Gaussian(background, background * rng.uniform(0.1, 0.3)),
            efficiency=models.LogNormal(rng.uniform(0.5, 1), kappa=rng.uniform(1.05, 1.2)),
        )

    return build_model


def _create_channel_factory(channel_count: int, has_shared_efficiency: bool) -> ModelFactory:
    """Return a factory of counting models with one sideband per channel."""

    def build_model(rng: np.random.Generator) -> bn.Model:
        rates = rng.uniform(1, 8, channel_count)
        return models.counting(
            rng.poisson(rates),
            signal=rng.uniform(0.5, 2, channel_count),
            background=[models.Sideband(rng.poisson(4 * rate), 4) for rate in rates],
            efficiency=models.LogNormal(1, kappa=1.1) if has_shared_efficiency else 1,
        )

    return build_model


def _create_binned_factory(bin_count: int, systematic_count: int) -> ModelFactory:
    """Return a factory of binned models with ``systematic_count`` shape systematics."""

    def build_model(rng: np.random.Generator) -> bn.Model:
        yields = 200 * np.exp(-4 * np.arange(bin_count) / bin_count)
        shifts = {
            f"s{i}": 0.03 * yields * rng.normal(size=bin_count) for i in range(systematic_count)
        }
        histosys = {name: (yields - shift, yields + shift) for name, shift in shifts.items()}
        background = models.Sample(yields, normsys={"rate": 1.1}, histosys=histosys)
        signal = models.Sample(rng.uniform(0.5, 3, bin_count), normsys={"luminosity": 1.03})
        return models.binned(rng.poisson(yields), signal=signal, background=background)

    return build_model


def draw_exponential_masses(rng: np.random.Generator, event_count: int) -> np.ndarray:
    """Return draws from an exponential distribution truncated to (100, 160)."""
    return 100 - 25 * np.log1p(rng.random(event_count) * np.expm1(-60 / 25))


def _create_unbinned_factory(event_count: int, has_free_mass: bool = False) -> ModelFactory:
    """Return a factory of unbinned models of a peak on an exponential background."""

    def build_model(rng: np.random.Generator) -> bn.Model:
        masses = draw_exponential_masses(rng, event_count)
        peak = models.shapes.gaussian(rng.uniform(115, 140), models.Gaussian(2, 0.1))
        if has_free_mass:
            peak = models.shapes.gaussian(models.shapes.Free(105, 155), 2)
        return models.unbinned(
            masses, range=(100, 160), signal=peak, background=models.shapes.exponential()
        )

    return build_model


def build_pymc_model(rng: np.random.Generator, bin_count: int, systematic_count: int) -> Any:
    """Return a PyMC model of a peak on an exponential spectrum with log-normal distortions."""
    import pymc as pm

    x = np.linspace(0, 1, bin_count)
    yields, peak = (
        2000 / bin_count * np.exp(-3 * x),
        np.exp(-0.5 * ((x - rng.uniform(0.3, 0.7)) / 0.1) ** 2),
    )
    distortions = 0.05 * rng.normal(size=(bin_count, systematic_count))
    with pm.Model() as model:
        mu, theta = pm.HalfFlat("mu"), pm.Normal("theta", 0, 1, shape=systematic_count)
        rate = mu * peak / peak.sum() + yields * pm.math.exp(pm.math.dot(distortions, theta))
        pm.Poisson("n", rate, observed=rng.poisson(yields))
    return model


def _build_oscillation_model(rng: np.random.Generator) -> bn.Model:
    """Return a neutrino disappearance model, which is multimodal in the mass splitting."""
    import pymc as pm

    energies, flux = np.linspace(1, 8, 12), rng.uniform(200, 2000, 12)
    with pm.Model() as model:
        mixing, splitting = pm.Uniform("mu", 0, 1), pm.Uniform("splitting", 0.1, 5)
        survival = 1 - mixing * pm.math.sin(12.7 * splitting / energies) ** 2
        pm.Poisson("n", pm.Normal("flux", 1, 0.05) * flux * survival, observed=rng.poisson(flux))
    return bn.Model(model, "mu")


GENERATED_MODELS: dict[str, ModelFactory] = {
    "known background": lambda rng: models.counting(rng.poisson(4), background=rng.uniform(2, 5)),
    "one count, 2 nuisances": _create_count_factory(4),
    "10 bins, 10 nuisances": _create_binned_factory(10, 8),
    "100 bins, 100 nuisances": _create_binned_factory(100, 98),
    "one count of 10⁴": _create_count_factory(1e4),
    "one count of 10⁹": _create_count_factory(7e8),
    **{f"{k} channels": _create_channel_factory(k, False) for k in (1, 10, 100, 1000)},
    **{
        f"{k} channels, shared efficiency": _create_channel_factory(k, True)
        for k in (2, 3, 100, 1000)
    },
    **{
        f"unbinned, 10{'³⁴⁵⁶'[k - 3]} events": _create_unbinned_factory(10**k) for k in (3, 4, 5, 6)
    },
    "bump hunt, 10³ events": _create_unbinned_factory(1000, has_free_mass=True),
    "PyMC, an oscillation": _build_oscillation_model,
    "PyMC, 20 bins, 2 nuisances": lambda rng: bn.Model(build_pymc_model(rng, 20, 2), "mu"),
    "PyMC, 20 bins, 10 nuisances": lambda rng: bn.Model(build_pymc_model(rng, 20, 10), "mu"),
    "PyMC, 200 bins, 100 nuisances": lambda rng: bn.Model(build_pymc_model(rng, 200, 100), "mu"),
}
# These models are timed with all of FUNCTIONS, and the others only with LIMIT_FUNCTIONS.
FULLY_TIMED_MODELS = tuple(GENERATED_MODELS)[:4]


def _choose_signal_strength(model: bn.Model) -> float:
    """Return a POI value two widths above the best fit."""
    return float(model.profile.best[0] + 2 * model.profile.width)


def _write_report(model: bn.Model) -> None:
    """Write a report to a temporary directory."""
    with tempfile.TemporaryDirectory() as directory:
        bn.report(model, Path(directory) / "report.html", **UPPER_LIMIT_OPTIONS)


FUNCTIONS: dict[str, Callable[[bn.Model], object]] = {
    "posterior": lambda m: bn.posterior(m).interval(**UPPER_LIMIT_OPTIONS),
    "MINOS": lambda m: bn.interval(m, methods.Minos(), level=0.95),
    "CLs": lambda m: bn.interval(m, methods.CLs(), level=0.95),
    "Feldman–Cousins": lambda m: bn.interval(m, methods.FeldmanCousins(), level=0.95),
    "compare": lambda m: bn.compare(m, **UPPER_LIMIT_OPTIONS),
    "sensitivity": lambda m: bn.sensitivity(m, **UPPER_LIMIT_OPTIONS),
    "coverage, 100 toys": lambda m: bn.coverage(
        m,
        [methods.Bayes(kind="upper"), methods.Minos()],
        truth=[_choose_signal_strength(m)],
        level=0.95,
        toys=100,
        executor=1,
    ),
    "expected, CLs": lambda m: bn.expected(m, methods.CLs(), level=0.95),
    "expected, Bayes": lambda m: bn.expected(m, methods.Bayes(kind="upper"), level=0.95),
    "region": lambda m: bn.region(m, m.parameters[:2], level=0.68),
    "systematics": bn.systematics,
    "significance": bn.significance,
    "bayes_factor": lambda m: bn.bayes_factor(m, Power(0, high=5 * _choose_signal_strength(m))),
    "hypothesis_test": lambda m: bn.hypothesis_test(
        m.fix(mu=0), m.fix(mu=_choose_signal_strength(m))
    ),
    "goodness_of_fit": bn.goodness_of_fit,
    "report": _write_report,
}

COMMANDS = (
    "interval",
    "compare",
    "sensitivity",
    "coverage",
    "expected",
    "systematics",
    "significance",
    "bayes-factor --prior exponential:5",
    "hypothesis-test --alternative 5",
    "goodness-of-fit",
    "report --output report.html",
)


def _create_file_factories() -> dict[str, ModelFactory]:
    """Return a factory for each public likelihood, or none if they are missing."""
    if not LIKELIHOODS_DIRECTORY.is_dir():
        return {}
    index = json.loads(get_public_file("index.json").read_text())

    def create_factory(entry: dict[str, Any]) -> ModelFactory:
        patch = entry.get("patch") and LIKELIHOODS_DIRECTORY / entry["patch"]["file"]
        verify = entry.get("patch", {}).get("digest_matches_workspace", True)
        return lambda rng: bn.load(
            LIKELIHOODS_DIRECTORY / entry["file"], patch=patch, verify_digest=verify
        )

    return {
        entry["name"]: create_factory(entry) for entry in index["histfactory"] + index["datacards"]
    }


def _format_peak_megabytes(usage: resource.struct_rusage) -> str:
    """Format ``ru_maxrss``, which is in bytes on macOS and in kilobytes on Linux."""
    return f"{usage.ru_maxrss / (2**20 if sys.platform == 'darwin' else 2**10):.0f}"


def measure_model(name: str, functions: list[str], seed: int) -> None:
    """Print the cells of one model: building it, each function, and the peak memory."""
    build_model, cells = {**GENERATED_MODELS, **_create_file_factories()}[name], []
    # Exclude the start-up costs, which the table of commands reports.
    bn.posterior(
        _create_count_factory(4)(np.random.default_rng(0)), engine="nuts", rtol=0.1
    ).interval(0.9)
    build_model(np.random.default_rng(seed + 1))
    for function in ["build", *functions]:
        start = time.perf_counter()
        model = build_model(np.random.default_rng(seed))
        if function != "build":
            start = time.perf_counter()
        try:
            FUNCTIONS.get(function, id)(model)
            cells.append(format_quantity(time.perf_counter() - start, "s"))
        except bn.BayesnuisError as error:
            cells.append("n/a" if isinstance(error, bn.ModelError) else "refused")
    print(json.dumps([*cells, _format_peak_megabytes(resource.getrusage(resource.RUSAGE_SELF))]))


def _measure_in_subprocess(name: str, functions: list[str], seed: int) -> list[str]:
    """Run `measure_model` in a new process, and return its cells."""
    program = (
        "from benchmarks.surface import measure_model; "
        f"measure_model({name!r}, {functions!r}, {seed})"
    )
    output = subprocess.run(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, check=True
    ).stdout
    return json.loads(output.splitlines()[-1])


def _format_line(*cells: str) -> str:
    """Format one line of a Markdown table."""
    return "| " + " | ".join(cells) + " |"


def _format_header(*cells: str) -> str:
    """Format the header of a Markdown table."""
    return f"\n{_format_line(*cells)}\n" + "|---" * len(cells) + "|"


def _time_command(arguments: list[str], directory: str, cache_directory: str) -> tuple[str, str]:
    """Run a command in a new process, and return its formatted time and peak memory."""
    start, env = time.perf_counter(), {**os.environ, "NUMBA_CACHE_DIR": cache_directory}
    redirections = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(
        [sys.executable, "-m", "bayesnuis", *arguments], cwd=directory, env=env, **redirections
    )
    _, status, usage = os.wait4(process.pid, 0)
    return "n/a" if status else format_quantity(
        time.perf_counter() - start, "s"
    ), _format_peak_megabytes(usage)


def generate_rows() -> Iterator[str]:
    """Run the benchmarks and yield the lines of their Markdown tables."""
    seed = int(os.environ.get("BAYESNUIS_BENCHMARK_SEED") or secrets.randbits(31))
    yield f"Inputs are drawn with the seed {seed}."
    yield _format_header(
        "Verb, on three channels with two nuisances", "Empty cache", "Cached", "Peak MB"
    )
    counts = ",".join(map(str, np.random.default_rng(seed).poisson(3, 3)))
    model_arguments = ["--n", counts, "--background", "3+-1", "--efficiency", "lognormal:0.85:1.1"]
    for command in COMMANDS:
        with tempfile.TemporaryDirectory() as directory:
            (cold_time, _), cached_cells = (
                _time_command([*command.split(), *model_arguments], directory, directory)
                for _ in range(2)
            )
        yield _format_line(f"`{command.split()[0]}`", cold_time, *cached_cells)

    yield _format_header("Function", *FULLY_TIMED_MODELS)
    columns = [_measure_in_subprocess(name, list(FUNCTIONS), seed) for name in FULLY_TIMED_MODELS]
    for cells in zip(["build", *FUNCTIONS, "peak MB"], *columns, strict=True):
        yield _format_line(*cells)

    yield _format_header("Model", "Build", *LIMIT_FUNCTIONS, "Peak MB")
    for name in [*tuple(GENERATED_MODELS)[len(FULLY_TIMED_MODELS) :], *_create_file_factories()]:
        yield _format_line(name, *_measure_in_subprocess(name, list(LIMIT_FUNCTIONS), seed))
