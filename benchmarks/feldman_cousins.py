"""Known-background Feldman–Cousins intervals, against ROOT's TFeldmanCousins.

ROOT runs in the Python that BAYESNUIS_ROOT_PYTHON names, by default this one. It keeps its
default scan, from 0 to 50 in steps of 0.005. The endpoints of bayesnuis are exact and include
the adjustment in b.
"""

import json
from collections.abc import Iterator
from functools import partial

import bayesnuis as bn
from bayesnuis.methods import FeldmanCousins
from bayesnuis.models import counting
from benchmarks.harness import Row, run_root_program, time_call

LEVEL = 0.9
# Pairs of observed count and known background.
CASES = ((0, 0.0), (0, 3.5), (3, 3.0), (10, 3.0), (20, 5.0), (40, 40.0))

_ROOT_PROGRAM = """
import json, statistics, timeit
import ROOT
peer = ROOT.TFeldmanCousins(level)
calls = [lambda n=n, b=b: peer.CalculateUpperLimit(n, b) for n, b in cases]
limits = [call() for call in calls]
times = [statistics.median(timeit.repeat(call, number=10)) / 10 for call in calls]
print(json.dumps(list(zip(times, limits))))
"""


def generate_rows() -> Iterator[Row]:
    """Run the benchmarks and yield one row for each."""
    peer_results = json.loads(
        run_root_program(f"level, cases = {LEVEL}, {CASES}{_ROOT_PROGRAM}").splitlines()[-1]
    )
    for (n, b), (peer_seconds, peer_limit) in zip(CASES, peer_results, strict=True):
        compute_interval = partial(
            bn.interval, counting(n, background=b), FeldmanCousins(), level=LEVEL
        )
        yield Row(
            f"Feldman–Cousins, n = {n}, b = {b:g}",
            time_call(compute_interval),
            "ROOT TFeldmanCousins",
            peer_seconds,
            target=2,
            remark=f"upper end {compute_interval().upper:.3f}; ROOT gives {peer_limit:.3f}",
        )
