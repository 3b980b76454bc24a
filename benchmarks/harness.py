"""What the benchmarks share: timing, and a row that sets our figure beside a peer's."""

import json
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from bayesnuis.formats.histfactory.patches import read_patches

LIKELIHOODS = Path(__file__).resolve().parents[2] / "shared" / "likelihoods"
WORKSPACES = {
    "two bins": ("pyhf_2bin_1channel", None),
    "sbottom A": ("atlas_sbottom_regionA", "patch.sbottom_1300_205_60"),
    "1Lbb": ("atlas_1lbb_700_250", None),
    "ewkino": ("atlas_compressed_ewkino", "patchset"),
}


class Unavailable(Exception):
    """A peer or a public file is absent. The runner says so and goes on."""


@dataclass(frozen=True)
class Row:
    """``ours`` and ``theirs`` are in ``unit``; ``target`` is the least ratio theirs/ours."""

    work: str
    ours: float
    peer: str = ""
    theirs: float = math.nan
    target: float = math.nan
    unit: str = "s"
    remark: str = ""


def seconds(work: Callable[[], object], *, repeats: int = 5, warm: bool = True) -> float:
    """The median wall time of ``work``. Calls under a millisecond are timed in batches."""
    calls = 1
    if warm:
        work()
        start = time.perf_counter()
        work()
        calls = math.ceil(0.01 / max(time.perf_counter() - start, 1e-7))
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        for _ in range(calls):
            work()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times)


def public_file(relative: str) -> Path:
    if not (LIKELIHOODS / relative).exists():
        raise Unavailable(f"../shared/likelihoods/{relative} is absent")
    return LIKELIHOODS / relative


def workspace_files(name: str) -> tuple[Path, Path | None]:
    """One of `WORKSPACES`, and its signal patch."""
    stem, patch = WORKSPACES[name]
    path = public_file(f"histfactory/{stem}.json")
    return path, public_file(f"histfactory/{stem}.{patch}.json") if patch else None


def workspace_json(name: str) -> dict[str, Any]:
    """The patched workspace, as a peer reads it."""
    path, patch = workspace_files(name)
    workspace = json.loads(path.read_text())
    return read_patches(patch)[0].apply_to_workspace(workspace) if patch else workspace


def process_seconds(*arguments: str, repeats: int = 1, **environment: str) -> float:
    """The wall time of a fresh Python process."""
    command, env = [sys.executable, *arguments], {**os.environ, **environment}
    run = partial(subprocess.run, command, env=env, check=True, capture_output=True)
    return seconds(run, repeats=repeats, warm=False)


def root_python(program: str) -> str:
    """What ``program`` prints in the Python that BAYESNUIS_ROOT_PYTHON names, which has ROOT."""
    python = os.environ.get("BAYESNUIS_ROOT_PYTHON", sys.executable)
    run = subprocess.run([python, "-c", program], capture_output=True, text=True)
    if "No module named 'ROOT'" in run.stderr:
        raise Unavailable("ROOT is absent; set BAYESNUIS_ROOT_PYTHON to a Python that has it")
    run.check_returncode()
    return run.stdout


def spelled(value: float, unit: str) -> str:
    if math.isnan(value):
        return ""
    if unit == "s" and value < 1:
        value, unit = (value * 1e6, "µs") if value < 1e-3 else (value * 1e3, "ms")
    return f"{float(f'{value:.3g}'):,g} {unit}".strip()
