"""Runs nutpie's NUTS on a log-density, and computes convergence diagnostics with ArviZ.

This is the only module that calls nutpie. It is independent of models: a density is a Python
function or a `NativeDensity`, in variables that are already whitened, which is to say roughly
standard normal.
"""

import dataclasses
import logging
import math
import os
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from bayesnuis.bayes.mcmc.callbacks import (
    LogDensity,
    NativeDensity,
    build_standard_normal_density,
    compile_callbacks,
)
from bayesnuis.errors import ConvergenceError
from bayesnuis.execution.local import count_available_cores
from bayesnuis.execution.serialization import is_inside_chunk
from bayesnuis.numerics.arrays import Bools, Floats

_MAX_TREE_DEPTH = 12  # a trajectory has at most 2 to this power of leapfrog steps
_DEFAULT_MAX_THREAD_COUNT = 64
_SELF_CHECK_DRAW_COUNT = 5  # and as many tuning draws


@dataclass(frozen=True)
class Chains:
    """The result of one run, without its tuning draws.

    Attributes
    ----------
    draws : ndarray, shape (chain_count, draw_count, dimension)
        The draws.
    diverging : ndarray of bool, shape (chain_count, draw_count)
        The divergent transitions. A trajectory that ends where the density is 0 causes no bias,
        and is not marked.
    gradient_count : int
        The number of gradient evaluations, including those of tuning.
    divergence_points : ndarray, shape (2, divergence_count, dimension)
        The start and the end of each divergent leapfrog step.
    """

    draws: Floats
    diverging: Bools
    gradient_count: int
    divergence_points: Floats


@contextmanager
def _suppress_library_warnings() -> Iterator[None]:
    """Silence nutpie and ArviZ, whose warnings duplicate this package's diagnostics."""
    logger = logging.getLogger("arviz")
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.disabled = was_disabled


def run_nuts(
    density: LogDensity | NativeDensity,
    starts: Floats,
    draws: int,
    tune: int,
    target_accept: float,
    seed: int,
) -> Chains:
    """Run one chain from each start point.

    Parameters
    ----------
    density : callable or NativeDensity
        The log-density, in roughly standardized variables. Only native chains run in parallel.
        If nutpie's interface for C functions fails, a `NativeDensity` is called through Python,
        with a `RuntimeWarning` the first time.
    starts : ndarray, shape (chain_count, dimension)
        The start points.
    draws, tune : int
        The numbers of kept and of tuning draws in each chain.
    target_accept : float
        The acceptance rate to which the step size is tuned.
    seed : int
        It determines the draws, which do not depend on the number of threads.

    Returns
    -------
    Chains
        The draws and their divergences.

    Raises
    ------
    ConvergenceError
        If nutpie fails, as when a start has a density of 0.
    """
    if isinstance(density, NativeDensity) and not _check_native_interface():
        density = density.build_python_function()
    # A Python density holds the GIL, so its chains run one at a time.
    thread_count = _get_thread_count() if isinstance(density, NativeDensity) else 1
    chain_seeds = np.random.SeedSequence(seed).generate_state(len(starts), np.uint64).tolist()
    running_samplers: deque[Any] = deque()
    traces = []

    def collect_oldest_trace() -> None:
        traces.append(running_samplers[0].wait().get_arrow_trace())
        running_samplers.popleft()

    with _suppress_library_warnings():
        import nutpie

        try:
            # nutpie passes its initial-point callback a random seed and no chain index, so each
            # chain needs a separate sampler to get a particular start.
            for start, chain_seed in zip(starts, chain_seeds, strict=True):
                if len(running_samplers) == thread_count:
                    collect_oldest_trace()
                sampler = nutpie.sample(
                    _build_nutpie_model(density, start),
                    draws=draws,
                    tune=tune,
                    chains=1,
                    cores=1,
                    seed=chain_seed,
                    target_accept=target_accept,
                    maxdepth=_MAX_TREE_DEPTH,
                    store_divergences=True,
                    progress_bar=False,
                    return_raw_trace=True,
                    blocking=False,  # a blocking run would catch Ctrl-C and return short chains
                )
                running_samplers.append(sampler)
            while running_samplers:
                collect_oldest_trace()
        except RuntimeError as error:
            raise ConvergenceError(f"the sampler stopped: {str(error).splitlines()[0]}") from error
        finally:
            for sampler in running_samplers:
                sampler.cancel()
    return _read_traces(traces, starts.shape[1], tune)


def _read_traces(traces: list[Any], dimension: int, tune: int) -> Chains:
    """Convert nutpie's Arrow traces, of one chain each, dropping the first ``tune`` draws."""
    with _suppress_library_warnings():
        import pyarrow

    draw_tables = [pyarrow.record_batch(batch) for (batch,), _ in traces]
    statistics_tables = [pyarrow.record_batch(batch) for _, (batch,) in traces]
    draws = np.array([table.column("z").flatten().to_numpy() for table in draw_tables])
    # nutpie stores the end of a divergence only if the density there was not 0.
    diverging = np.array([table.column("divergence_end").is_valid() for table in statistics_tables])
    gradient_count = sum(
        int(table.column("n_steps").to_numpy().sum()) for table in statistics_tables
    )
    # Keep the rows of divergent transitions, except those that occurred during tuning.
    divergence_tables = [
        table.filter(mask)[mask[:tune].sum() :]
        for table, mask in zip(statistics_tables, diverging, strict=True)
    ]
    divergence_points = [
        np.concatenate([table.column(name).flatten().to_numpy() for table in divergence_tables])
        for name in ("divergence_start", "divergence_end")
    ]
    return Chains(
        draws.reshape(len(traces), -1, dimension)[:, tune:],
        diverging[:, tune:],
        gradient_count,
        np.array(divergence_points).reshape(2, -1, dimension),
    )


def _get_thread_count() -> int:
    """Return how many chains may run at once: 1 in a parallel study, else up to OMP_NUM_THREADS."""
    if is_inside_chunk():
        return 1
    setting = os.environ.get("OMP_NUM_THREADS", "")
    max_count = int(setting) if setting.isdigit() else _DEFAULT_MAX_THREAD_COUNT
    return max(min(count_available_cores(), max_count), 1)


def _build_nutpie_model(density: LogDensity | NativeDensity, start: Floats) -> Any:
    """Return nutpie's model of ``density``, with one vector variable named z."""
    if isinstance(density, NativeDensity):
        return _build_native_model(density, start)
    from nutpie.compiled_pyfunc import from_pyfunc

    return from_pyfunc(
        len(start),
        make_logp_fn=lambda: density,
        make_expand_fn=lambda *_: lambda z: {"z": z},
        expanded_dtypes=[np.dtype(float)],
        expanded_shapes=[start.shape],
        expanded_names=["z"],
        make_initial_point_fn=lambda seed: np.array(start),
    )


def _build_native_model(density: NativeDensity, start: Floats) -> Any:
    """Return a model that nutpie samples without Python, through an interface that is private.

    nutpie takes C functions only in the record that it makes for a PyMC model, of whose fields
    sampling reads just those set here. `_check_native_interface` tests that assumption.
    """
    from nutpie.compile_pymc import CompiledPyMCModel

    dimension = len(start)
    evaluate_log_density, store_draw = compile_callbacks()
    fields = {
        "compiled_logp_func": evaluate_log_density,
        "compiled_expand_func": store_draw,
        "initial_point_func": lambda seed: np.array(start),
        "user_data": density.build_address_table(),
        "shared_data": density,  # keeps the table's arrays alive
        "n_expanded": dimension,
        "shape_info": (["z"], None, [(dimension,)]),
        "_n_dim": dimension,
    }
    names = (field.name for field in dataclasses.fields(CompiledPyMCModel))
    return CompiledPyMCModel(**{name: fields.get(name) for name in names})


@cache
def _check_native_interface() -> bool:
    """Return whether `_build_native_model` works with the installed nutpie. Warn if it does not.

    A change in the C signature of the callbacks could crash the process instead of failing this
    check, so nutpie's version is also pinned below the next minor one.
    """
    density = build_standard_normal_density()
    compile_callbacks()  # the fallback needs them too, so a failure here must propagate
    try:
        _sample_and_verify_standard_normal(density)
    except Exception as error:  # a changed private interface can raise any exception
        warnings.warn(
            f"nutpie's interface for C functions failed ({error!r:.200}); NUTS calls the density "
            "through Python instead, which is slower and runs one chain at a time",
            RuntimeWarning,
            stacklevel=3,
        )
        return False
    return True


def _sample_and_verify_standard_normal(density: NativeDensity) -> None:
    """Run a short native chain. Raise `ValueError` unless it moves and records ln p = −z²/2."""
    with _suppress_library_warnings():
        import nutpie
        import pyarrow

        sampler = nutpie.sample(
            _build_native_model(density, np.ones(1)),
            draws=_SELF_CHECK_DRAW_COUNT,
            tune=_SELF_CHECK_DRAW_COUNT,
            chains=1,
            cores=1,
            seed=1,
            progress_bar=False,
            return_raw_trace=True,
            blocking=False,
        )
        (draw_batch,), (statistics_batch,) = sampler.wait().get_arrow_trace()
    z = pyarrow.record_batch(draw_batch).column("z").flatten().to_numpy()
    log_densities = pyarrow.record_batch(statistics_batch).column("logp").to_numpy()
    if not (np.ptp(z) > 0 and np.allclose(log_densities, -0.5 * z**2)):
        raise ValueError("the draws of a standard normal variable do not match its log-density")


def compute_rhat_and_ess(draws: Floats) -> tuple[float, float]:
    """Compute the convergence diagnostics of one variable.

    Parameters
    ----------
    draws : ndarray, shape (chain_count, draw_count)
        The variable's draws.

    Returns
    -------
    rhat, ess : float
        R-hat and the bulk effective sample size; ∞ and 0 where they are undefined.
    """
    with _suppress_library_warnings():
        from arviz_stats.base import array_stats

        rhat, ess = float(array_stats.rhat(draws)), float(array_stats.ess(draws))
    return (math.inf if math.isnan(rhat) else rhat), (0.0 if math.isnan(ess) else ess)
