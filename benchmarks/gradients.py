"""Published workspaces: gradients against nextstat and pyhf, start-up, memory and scaling."""

import json
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import bayesnuis as bn
from benchmarks.harness import Row, get_workspace_paths, load_workspace_json, time_call

_POINT_COUNT = 20

# Runs in a fresh process, and prints the time of each step and the peak memory.
_START_UP_PROGRAM = """
import json, resource, sys, time
timestamps = [time.perf_counter()]
import bayesnuis as bn
model = bn.load(sys.argv[1], patch=sys.argv[2:], verify_digest=False)
timestamps.append(time.perf_counter())
model.likelihood.gradient_program(model.likelihood.upper.clip(max=1.0), model.data)
timestamps.append(time.perf_counter())
if {limit}:
    bn.posterior(model, seed=1).interval(0.95, kind="upper")
unit = 1 if sys.platform == "darwin" else 1024
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
print(json.dumps([timestamps[1] - timestamps[0], timestamps[2] - timestamps[1], peak]))
"""


def generate_rows() -> Iterator[Row]:
    """Run the benchmarks and yield one row for each."""
    yield from _benchmark_scaling()
    yield from _benchmark_start_up()
    for name in ("sbottom A", "1Lbb", "ewkino"):
        yield from _benchmark_gradients(name)


def _benchmark_gradients(name: str) -> Iterator[Row]:
    """Compare gradients at draws from the fit's covariance, like the points of a sampler."""
    path, patch = get_workspace_paths(name)
    # The ewkino patchset was made for a simplified copy of its workspace.
    model, workspace = bn.load(path, patch=patch, verify_digest=False), load_workspace_json(name)
    likelihood, profile = model.likelihood, model.profile
    draws = np.random.default_rng(1).multivariate_normal(profile.best, profile.covariance, 2000)
    draws = np.clip(draws, likelihood.lower, likelihood.upper)
    points = draws[np.isfinite(likelihood.compute_log_likelihood(draws, model.data))][:_POINT_COUNT]

    def time_per_point(compute_gradient: Callable[[Any], Any], inputs: list[Any]) -> float:
        return time_call(lambda: [compute_gradient(point) for point in inputs]) / len(inputs)

    evaluate_gradient = likelihood.gradient_program.bind_data(model.data)
    for peer_name, target, prepare_peer in (
        ("nextstat", 8, _prepare_nextstat),
        ("pyhf on JAX", 15, _prepare_pyhf),
    ):
        start = time.perf_counter()
        compute_gradient, names, convert_point = prepare_peer(workspace)
        order = [model.parameters.index(n if n in model.parameters else f"{n}[0]") for n in names]
        inputs = [convert_point(point[order]) for point in points]
        peer_gradient = -np.asarray(compute_gradient(inputs[0]))
        peer_setup_seconds = time.perf_counter() - start
        reference_gradient = evaluate_gradient(points[0])[1:][order]
        difference = np.linalg.norm(peer_gradient - reference_gradient) / np.linalg.norm(
            reference_gradient
        )
        yield Row(
            f"Gradient, {name}",
            time_per_point(evaluate_gradient, list(points)),
            peer_name,
            time_per_point(compute_gradient, inputs),
            target,
            remark=(
                f"gradients differ by {difference:.0e}; "
                f"the peer starts in {peer_setup_seconds:.2g} s"
            ),
        )
    yield Row(f"Read {name}", time_call(lambda: bn.load(path, patch=patch, verify_digest=False)))


def _prepare_nextstat(workspace: dict[str, Any]) -> tuple[Any, list[str], Any]:
    """Return nextstat's gradient function, its parameter names and its array constructor."""
    import nextstat

    model = nextstat.HistFactoryModel.from_workspace(json.dumps(workspace))
    return model.grad_nll, model.parameter_names(), np.ascontiguousarray


def _prepare_pyhf(workspace: dict[str, Any]) -> tuple[Any, list[str], Any]:
    """Return pyhf's compiled gradient function, its parameter names and its array constructor."""
    os.environ.setdefault(
        "XLA_FLAGS", "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
    )
    import jax
    import pyhf

    pyhf.set_backend("jax", precision="64b")
    peer_workspace = pyhf.Workspace(workspace, validate=False)
    model = peer_workspace.model(validate=False)
    data = jax.numpy.array(peer_workspace.data(model))
    compiled = jax.jit(jax.value_and_grad(lambda point: -model.logpdf(point, data)[0]))
    return (
        lambda point: compiled(point)[1].block_until_ready(),
        model.config.par_names,
        jax.numpy.array,
    )


def _benchmark_start_up() -> Iterator[Row]:
    """Measure import, compilation and peak memory in new processes."""
    files = list(map(str, get_workspace_paths("ewkino")))

    def run_process(limit: bool, **environment: str) -> list[float]:
        command = [sys.executable, "-c", _START_UP_PROGRAM.format(limit=limit), *files]
        output = subprocess.check_output(command, env=os.environ | environment)
        return json.loads(output)

    with tempfile.TemporaryDirectory() as cache_directory:
        cold, cached = (run_process(False, NUMBA_CACHE_DIR=cache_directory) for _ in range(2))
    yield Row("Import and read ewkino, in a new process", cached[0])
    yield Row("First gradient, cold cache", cold[1], remark="compiles once for all models")
    yield Row("First gradient, cached", cached[1], remark="includes importing Numba")
    yield Row(
        "Peak memory of a credible limit, ewkino",
        run_process(True)[2] / 1e6,
        "limit",
        2000,
        1,
        "MB",
    )


def generate_workspace(bin_count: int, parameter_count: int) -> dict[str, Any]:
    """Return a workspace of ten-bin channels: five samples, each with 20 normsys, 10 histosys."""
    rng, pull_count = np.random.default_rng(bin_count), parameter_count - bin_count - 1
    pull_indices = iter(np.resize(rng.permutation(pull_count), 15 * bin_count))
    channels, observations = [], []
    for channel in (f"region{i}" for i in range(bin_count // 10)):
        samples = []
        for index in range(5):
            nominal = rng.uniform(5, 50, 10)
            modifiers = [(f"stat_{channel}", "staterror", (0.05 * nominal).tolist())]
            modifiers += [("mu", "normfactor", None)] * (index == 0)
            for down, up in rng.uniform(0, 0.03, (20, 2)):
                modifiers.append(
                    (f"pull{next(pull_indices)}", "normsys", {"lo": 1 - down, "hi": 1 + up})
                )
            for down, up in (nominal * rng.uniform(0.98, 1.02, (10, 2, 10))).tolist():
                templates = {"lo_data": down, "hi_data": up}
                modifiers.append((f"pull{next(pull_indices)}", "histosys", templates))
            modifier_entries = [
                dict(zip(("name", "type", "data"), m, strict=True)) for m in modifiers
            ]
            samples.append(
                {"name": f"sample{index}", "data": nominal.tolist(), "modifiers": modifier_entries}
            )
        counts = rng.poisson(np.sum([sample["data"] for sample in samples], axis=0))
        channels.append({"name": channel, "samples": samples})
        observations.append({"name": channel, "data": counts.tolist()})
    return {
        "channels": channels,
        "observations": observations,
        "measurements": [{"name": "all", "config": {"poi": "mu", "parameters": []}}],
        "version": "1.0.0",
    }


def _measure_costs(bin_count: int, parameter_count: int) -> dict[str, float]:
    """Return the file size, timings and peak memory of a generated workspace."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "workspace.json"
        path.write_text(json.dumps(generate_workspace(bin_count, parameter_count)))
        model = bn.load(path)
        evaluate_gradient, point = (
            model.likelihood.gradient_program.bind_data(model.data),
            model.profile.best,
        )
        costs = {
            "file": float(path.stat().st_size),
            "Read": time_call(lambda: bn.load(path)),
            "Gradient": time_call(lambda: evaluate_gradient(point)),
            "Read and fit": time_call(lambda: bn.load(path).profile.best, repeats=3, warm_up=False),
        }
        tracemalloc.start()
        bn.load(path).profile.best  # noqa: B018
        costs["Memory to read and fit"] = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
    return costs


def _benchmark_scaling() -> Iterator[Row]:
    """Compare the costs of a large generated workspace with those of a small one."""
    small_costs, large_costs = _measure_costs(50, 200), _measure_costs(500, 2000)
    size_ratio = large_costs.pop("file") / small_costs["file"]
    for description, cost in large_costs.items():
        yield Row(
            f"{description}, 2,000 parameters and 500 bins",
            cost,
            unit="MB" if description.startswith("Memory") else "s",
            remark=(
                f"{cost / small_costs[description]:.1f} times the cost of a file "
                f"{size_ratio:.1f} times smaller"
            ),
        )
