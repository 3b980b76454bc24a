"""CLs against nextstat and pyhf: toys, per toy, and asymptotic limits."""

import json
import os
from collections.abc import Iterator
from typing import Any

import bayesnuis as bn
from bayesnuis.methods import CLs
from bayesnuis.toys.hypothesis_tests import ToyTest
from benchmarks.harness import Row, get_workspace_paths, load_workspace_json, time_call

# For each workspace: toy count, nextstat's toy count, target ratios for toys and for the limit.
CASES = {
    "two bins": (40_000, 40_000, 3, None),
    "sbottom A": (2000, 200, 5, 5),
    "1Lbb": (600, 20, 5, 5),
}


def generate_rows() -> Iterator[Row]:
    """Run the benchmarks and yield one row for each."""
    for name, case in CASES.items():
        yield from _compare_with_nextstat(name, *case)
    yield from _compare_with_pyhf()


def _load_workspace(name: str) -> tuple[dict[str, Any], bn.Model]:
    """Return the JSON document and the model of the workspace ``name``."""
    path, patch = get_workspace_paths(name)
    return load_workspace_json(name), bn.load(path, patch=patch, verify_digest=False)


def _compute_toy_p_value(model: bn.Model, toy_count: int) -> float:
    """Return the toy p-value at mu = 1."""
    # `with_data` returns a model with no cached fit.
    test = ToyTest(model.with_data(model.data), "upper", 1, null=0.0, executor=1, allow_exact=False)
    return test.estimate_p_value(1.0, toy_count=toy_count).p


def _compute_asymptotic_limit(model: bn.Model) -> float:
    """Return the asymptotic 95% CLs limit, without cached fits."""
    method = CLs(calculator="asymptotic")
    return bn.interval(model.with_data(model.data), method, level=0.95).upper


def _compare_with_nextstat(
    name: str, toy_count: int, peer_toy_count: int, toy_target: float, limit_target: float | None
) -> Iterator[Row]:
    """Compare the time per toy and, if there is a ``limit_target``, that of the limit."""
    os.environ.setdefault("RAYON_NUM_THREADS", "1")
    import nextstat

    workspace, model = _load_workspace(name)
    peer_model = nextstat.HistFactoryModel.from_workspace(json.dumps(workspace))

    def run_peer_toys() -> None:  # it draws n_toys under each of the two hypotheses
        nextstat.hypotest_toys(1.0, peer_model, n_toys=peer_toy_count // 2, seed=1)

    yield Row(
        f"Toy CLs, per toy, {name}",
        time_call(lambda: _compute_toy_p_value(model, toy_count), repeats=3) / toy_count,
        "nextstat",
        time_call(run_peer_toys, repeats=1, warm_up=False) / peer_toy_count,
        toy_target,
        remark="nextstat holds the auxiliary data fixed",
    )
    if limit_target:
        limits = [_compute_asymptotic_limit(model)]
        peer_seconds = time_call(
            lambda: limits.append(nextstat.upper_limit(peer_model)), repeats=1, warm_up=False
        )
        yield Row(
            f"Asymptotic CLs limit, {name}",
            time_call(lambda: _compute_asymptotic_limit(model), repeats=3),
            "nextstat",
            peer_seconds,
            limit_target,
            remark="limits {:.4f} and {:.4f}".format(*limits),
        )


def _compare_with_pyhf() -> Iterator[Row]:
    """Compare the time per toy and that of the expected limits, on two bins."""
    import pyhf

    pyhf.set_backend("numpy")
    workspace, model = _load_workspace("two bins")
    peer_workspace = pyhf.Workspace(workspace)
    peer_model = peer_workspace.model()
    data, toy_count = peer_workspace.data(peer_model), 400
    calculator = pyhf.infer.calculators.ToyCalculator(
        data, peer_model, ntoys=toy_count // 2, track_progress=False
    )
    yield Row(
        "Toy CLs, per toy, two bins",
        time_call(lambda: _compute_toy_p_value(model, 40_000), repeats=3) / 40_000,
        "pyhf",
        time_call(lambda: calculator.distributions(1.0), repeats=1, warm_up=False) / toy_count,
    )

    def compute_peer_limit() -> float:
        return float(pyhf.infer.intervals.upper_limits.upper_limit(data, peer_model)[0])

    def compute_expected_limits() -> object:
        uncached_model = model.with_data(model.data)
        return bn.expected(uncached_model, CLs(calculator="asymptotic"), level=0.95)

    limits = [_compute_asymptotic_limit(model)]
    peer_seconds = time_call(lambda: limits.append(compute_peer_limit()), repeats=1, warm_up=False)
    yield Row(
        "Asymptotic CLs limit and its bands, two bins",
        time_call(compute_expected_limits),
        "pyhf",
        peer_seconds,
        remark="limits {:.4f} and {:.4f}".format(*limits),
    )
