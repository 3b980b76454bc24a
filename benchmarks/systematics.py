"""Pulls and impacts on a published workspace, against nextstat's ranking."""

from collections.abc import Iterator

import bayesnuis as bn
from benchmarks.harness import Row, get_public_file, time_call


def generate_rows() -> Iterator[Row]:
    """Run the benchmarks and yield one row for each."""
    import nextstat

    path = get_public_file("histfactory/atlas_1lbb_700_250.json")
    peer_model = nextstat.HistFactoryModel.from_workspace(path.read_text())
    peer_seconds = time_call(lambda: nextstat.ranking(peer_model), repeats=1, warm_up=False)

    def time_systematics(posterior: bool) -> float:
        # Load the model in each call, so that no fit is cached.
        return time_call(
            lambda: bn.systematics(bn.load(path), posterior=posterior, seed=1),
            repeats=1,
            warm_up=not posterior,
        )

    remark = "ours adds profile errors, prefit impacts and the breakdown"
    yield Row(
        "Impacts on 1Lbb", time_systematics(False), "nextstat", peer_seconds, 2, remark=remark
    )
    yield Row(
        "The same, with impacts from the posterior",
        time_systematics(True),
        "nextstat",
        peer_seconds,
    )
