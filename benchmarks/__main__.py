"""``python -m benchmarks [NAME ...]`` prints a Markdown table for each benchmark.

Each benchmark runs in a separate process, with one thread for bayesnuis and for every peer.
"""

import importlib
import math
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import Row, UnavailableError, format_quantity

SINGLE_THREAD_ENVIRONMENT = {
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"), "1"),
    "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1",
}


def format_row(row: Row) -> str:
    """Format ``row`` as a line of a Markdown table."""
    ratio = row.peer_cost / row.cost
    target = "" if math.isnan(row.target) else f"{row.target:,.3g}×".replace("1e+04", "10,000")
    target += " **missed**" if ratio < row.target else ""
    ratio_text = format_quantity(ratio, "") + "×" * (not math.isnan(ratio))
    cells = (
        row.description,
        format_quantity(row.cost, row.unit),
        row.peer_name,
        format_quantity(row.peer_cost, row.unit),
    )
    return "| " + " | ".join((*cells, ratio_text, target, row.remark)) + " |"


def print_table(name: str) -> None:
    """Run the benchmark ``name``, which yields either `Row` objects or formatted lines."""
    print(f"\n### {name}\n")
    try:
        for i, row in enumerate(importlib.import_module(f"benchmarks.{name}").generate_rows()):
            if isinstance(row, Row) and i == 0:
                print(
                    "| Work | Ours | Peer | Peer's | Ratio | Target | Remark |\n" + "|---" * 7 + "|"
                )
            print(format_row(row) if isinstance(row, Row) else row, flush=True)
    except (UnavailableError, ImportError) as error:
        print(f"\nThe rest is skipped: {error}")


def main(requested_names: list[str]) -> int:
    """Run the requested benchmarks, by default all, and return the exit status."""
    modules = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
    names = [name for name in modules if name not in ("__main__", "harness")]
    if unknown := set(requested_names) - set(names):
        print(f"unknown benchmark {min(unknown)}; known: {', '.join(names)}", file=sys.stderr)
        return 2
    processes = (
        subprocess.run(
            [
                sys.executable,
                "-c",
                f"from benchmarks.__main__ import print_table; print_table({name!r})",
            ],
            env={**os.environ, **SINGLE_THREAD_ENVIRONMENT},
        )
        for name in requested_names or names
    )
    return max(process.returncode for process in processes)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
