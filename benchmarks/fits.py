"""Fits, scans and MINOS intervals, against iminuit and nextstat."""

import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import bayesnuis as bn
from bayesnuis import models
from bayesnuis.methods import CLs, Minos
from benchmarks.harness import WORKSPACES, Row, load_workspace_json, time_call, time_process
from benchmarks.surface import build_pymc_model, draw_exponential_masses

_TOY_COUNT = 1000
_LIMIT_PROGRAM = """
import sys, bayesnuis as bn
from bayesnuis.methods import CLs
bn.interval(bn.load(sys.argv[1]), CLs(calculator="asymptotic"), level=0.95)
"""
_PEER_LIMIT_PROGRAM = """
import sys, nextstat
nextstat.upper_limit(nextstat.HistFactoryModel.from_workspace(open(sys.argv[1]).read()))
"""


def generate_rows() -> Iterator[Row]:
    """Run the benchmarks and yield one row for each."""
    rng = np.random.default_rng()
    for bin_count, systematic_count in ((20, 2), (20, 10), (200, 100)):
        yield _benchmark_pymc_model(
            build_pymc_model(rng, bin_count, systematic_count), systematic_count
        )
    for power in (3, 4, 5, 6):
        yield _benchmark_unbinned(draw_exponential_masses(rng, 10**power), f"10{'³⁴⁵⁶'[power - 3]}")
    with tempfile.TemporaryDirectory() as directory:
        for name in WORKSPACES:
            path = Path(directory) / "workspace.json"
            path.write_text(json.dumps(load_workspace_json(name)))
            yield from _benchmark_workspace(name, path)


def _compute_minos_limit(model: bn.Model) -> float:
    """Return the upper endpoint of the 95% MINOS interval."""
    return bn.interval(model, Minos(), level=0.95).upper


def _compute_iminuit_limit(minuit: Any) -> float:
    """Return the upper endpoint of iminuit's 95% MINOS interval for the first parameter."""
    minuit.strategy = 0
    return minuit.migrad().minos(0, cl=0.95).values[0] + minuit.merrors[0].upper


def _benchmark_pymc_model(peer_model: Any, systematic_count: int) -> Row:
    """Compare MINOS with iminuit on the value and gradient that PyMC compiles with Numba."""
    from iminuit import Minuit

    start = time.perf_counter()
    graphs = [peer_model.logp(jacobian=False), peer_model.dlogp(jacobian=False)]
    value_and_gradient = peer_model.compile_fn(
        graphs, point_fn=False, inputs=peer_model.value_vars, mode="NUMBA"
    )
    value_and_gradient(0.0, np.zeros(systematic_count))
    compile_seconds, value_and_gradient.trust_input = time.perf_counter() - start, True

    def evaluate_peer(x: np.ndarray) -> list[np.ndarray]:
        return value_and_gradient(np.array(np.log(x[0])), x[1:])

    def compute_gradient(x: np.ndarray) -> np.ndarray:
        gradient = -2 * evaluate_peer(x)[1]
        gradient[0] /= x[0]
        return gradient

    def compute_peer_limit() -> float:
        minuit = Minuit(
            lambda x: -2 * evaluate_peer(x)[0],
            np.append(10.0, np.zeros(systematic_count)),
            grad=compute_gradient,
        )
        minuit.limits[0], minuit.errors = (1e-9, None), np.append(10.0, np.ones(systematic_count))
        return _compute_iminuit_limit(minuit)

    model = bn.Model(peer_model, "mu")
    limits_text = f"ends {_compute_minos_limit(model):.4g} and {compute_peer_limit():.4g}"
    return Row(
        f"MINOS, a PyMC model with {systematic_count} nuisance parameters",
        time_call(lambda: _compute_minos_limit(model.with_data(model.data))),
        "PyMC with iminuit",
        time_call(compute_peer_limit),
        2,
        remark=f"{limits_text}; the peer also compiles for {compile_seconds:.2g} s",
    )


def _benchmark_unbinned(masses: np.ndarray, size_label: str) -> Row:
    """Compare MINOS for a peak on an exponential. The time includes building the model."""
    from iminuit import Minuit

    def compute_limit() -> float:
        peak = models.shapes.gaussian(125, models.Gaussian(2, 0.1))
        exponential = models.shapes.exponential()
        return _compute_minos_limit(
            models.unbinned(masses, range=(100, 160), signal=peak, background=exponential)
        )

    offsets, exponents = masses - 100, -0.5 * (masses - 125) ** 2

    def compute_twice_nll(signal: float, background: float, rate: float, width: float) -> float:
        density = signal / (width * np.sqrt(2 * np.pi)) * np.exp(exponents / width**2)
        density += background * rate / -np.expm1(-60 * rate) * np.exp(-rate * offsets)
        return 2 * (signal + background - np.log(density).sum()) + ((width - 2) / 0.1) ** 2

    def compute_peer_limit() -> float:
        event_count = len(masses)
        minuit = Minuit(compute_twice_nll, event_count**0.5 / 2, event_count, 0.04, 2)
        minuit.errors = event_count**0.5 / 2, event_count**0.5, 0.05 / event_count**0.5, 0.1
        minuit.limits["signal", "background", "rate", "width"] = (0, None)
        return _compute_iminuit_limit(minuit)

    return Row(
        f"MINOS, {size_label} unbinned events",
        time_call(compute_limit),
        "NumPy with iminuit",
        time_call(compute_peer_limit, repeats=3, warm_up=False),
        2,
        remark=f"ends {compute_limit():.4g} and {compute_peer_limit():.4g}",
    )


def _benchmark_workspace(name: str, path: Path) -> Iterator[Row]:
    """Compare fits, scans and limits of a HistFactory workspace with nextstat."""
    import nextstat

    def load_peer_model() -> Any:
        return nextstat.HistFactoryModel.from_workspace(path.read_text())

    model, peer_model, is_small = bn.load(path), load_peer_model(), name == "two bins"
    peer_timing_options: dict[str, Any] = {} if is_small else {"repeats": 1, "warm_up": False}
    yield Row(
        f"Read and fit with errors, {name}",
        time_call(lambda: bn.load(path).profile.covariance),
        "nextstat",
        time_call(lambda: nextstat.fit(load_peer_model()), **peer_timing_options),
        2,
    )
    poi_values = np.linspace(0, 3, 21)
    yield Row(
        f"Profile scan of 21 points, {name}",
        time_call(lambda: model.with_data(model.data).profile.scan_profile_statistic(poi_values)),
        "nextstat",
        time_call(
            lambda: nextstat.profile_scan(peer_model, poi_values.tolist()), **peer_timing_options
        ),
        2,
    )
    if is_small:
        true_point, rng = model.profile.fit_conditional_point(1.0), np.random.default_rng()
        yield Row(
            f"Draw and fit a toy, in a batch of {_TOY_COUNT:,}, {name}",
            time_call(lambda: model.profile.fit_data(model.simulate(true_point, _TOY_COUNT, rng)))
            / _TOY_COUNT,
            "nextstat",
            time_call(lambda: nextstat.fit_toys(peer_model, true_point.tolist(), n_toys=_TOY_COUNT))
            / _TOY_COUNT,
            2,
        )
        method = CLs(calculator="asymptotic")
        yield Row(
            f"Asymptotic CLs limit, {name}",
            time_call(lambda: bn.interval(model.with_data(model.data), method, level=0.95)),
            "nextstat",
            time_call(lambda: nextstat.upper_limit(peer_model)),
            2,
        )
    if name != "ewkino":
        yield Row(
            f"Asymptotic CLs limit as a whole process, {name}",
            time_process("-c", _LIMIT_PROGRAM, str(path), repeats=3),
            "nextstat",
            time_process("-c", _PEER_LIMIT_PROGRAM, str(path), repeats=3 if is_small else 1),
            2,
            remark=f"importing NumPy takes {time_process('-c', 'import numpy', repeats=3):.2g} s"
            * is_small,
        )
