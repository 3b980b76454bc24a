"""One seed gives one table: on any executor, and after any interruption."""

import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from types import SimpleNamespace
from unittest import mock

import pytest

import bayesnuis as bn
from bayesnuis.execution.remote import connect_dask_client
from bayesnuis.methods import Bayes, Minos
from bayesnuis.models import Gaussian, counting

MODEL = counting(5, background=Gaussian(3, 1))


def run_study(model=MODEL, methods=None, **options):
    options = {"truth": [1, 3], "level": 0.9, "toys": 9000, "seed": 4, "executor": 1, **options}
    return bn.coverage(model, methods or Minos(), **options).to_dict()


def test_result_is_independent_of_the_executor():
    methods = [Minos(), Bayes(lambda mu: -0.1 * mu, kind="upper")]
    options = {"methods": methods, "toys": 600, "intervals": 3}
    serial = run_study(**options)
    with ThreadPoolExecutor(3) as threads, ProcessPoolExecutor(1, get_context("spawn")) as pool:
        for executor in (threads, pool):
            with mock.patch.object(executor, "submit", wraps=executor.submit) as submit:
                assert run_study(executor=executor, **options) == serial
            assert submit.call_count == 8  # toys and lengths, for two methods at two points


def test_dask_cluster_matches_serial_run():
    distributed = pytest.importorskip("distributed")
    cluster = distributed.LocalCluster(
        n_workers=1,
        threads_per_worker=2,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )
    with cluster, connect_dask_client(cluster.scheduler_address) as client:
        assert run_study(executor=client) == run_study()
        assert cluster.scheduler.n_tasks >= 6  # the chunks ran there


def test_rows_of_a_method_are_independent_of_other_methods():
    expected = run_study()["rows"]
    assert run_study(methods=[Minos(kind="upper"), Minos()])["rows"][2:] == expected


def test_checkpoint_resumes_extends_and_keeps_its_seed(tmp_path, monkeypatch):
    path = tmp_path / "study.json"
    first = run_study(checkpoint=path, seed=None)
    assert run_study(checkpoint=path, seed=None, toys=20_000) == run_study(
        seed=first["seed"], toys=20_000
    )
    monkeypatch.delattr("bayesnuis.diagnostics.coverage.chunks.CoverageChunkRunner._tally_toys")
    assert run_study(checkpoint=path, seed=None) == first


@pytest.mark.parametrize(
    ("change", "setting"),
    [
        ({"model": counting(5, background=Gaussian(3, 2))}, "model"),
        ({"methods": Minos(delta=2)}, "methods"),
        ({"level": 0.95}, "level"),
        ({"truth": [1, 4]}, "truth"),
        ({"seed": 5}, "seed"),
        ({"hold": "background"}, "hold"),
        ({"nuisance": {"background": 2}}, "nuisance"),
    ],
)
def test_checkpoint_of_another_study_is_rejected(tmp_path, change, setting):
    options = {"checkpoint": tmp_path / "study.json", "toys": 10, "intervals": 0}
    run_study(**options)
    with pytest.raises(bn.ModelError, match=f"not the same {setting}"):
        run_study(**options, **change)


def test_invalid_checkpoint_file_is_rejected_and_not_modified(tmp_path):
    path = tmp_path / "study.json"
    run_study(checkpoint=path, toys=10, intervals=0)
    stored = json.loads(path.read_text())
    for text, message in (
        ("notes", "not a bayesnuis checkpoint"),
        (json.dumps(stored | {"version": 3}), "reads versions 1 and 2"),
        (json.dumps(stored | {"chunks": {}}), "damaged"),
    ):
        path.write_text(text)
        with pytest.raises(bn.ModelError, match=message):
            run_study(checkpoint=path)
        assert path.read_text() == text


SCRIPT = """
import json, signal, sys, time
import bayesnuis as bn

# A background job of a shell inherits an ignored SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)

class Wald:
    def interval(self, model, *, level, rng):
        if sys.argv[2] == "slow":
            time.sleep(0.001)
        return model.observed["x"] - 1, model.observed["x"] + 1

result = bn.coverage(
    bn.models.gaussian_mean(0, 1), Wald(), truth=5, level=0.68, toys=8000, seed=1,
    checkpoint=sys.argv[1] or None, executor=1,
)
print(json.dumps(result.to_dict()))
"""


def test_resume_after_sigint_and_sigkill_matches_uninterrupted_run(tmp_path):
    path, command = tmp_path / "study.json", [sys.executable, "-c", SCRIPT]

    def read_chunks():
        return json.loads(path.read_text())["chunks"] if path.exists() else {}

    for signal_number in (signal.SIGINT, signal.SIGKILL):
        before = read_chunks()
        with subprocess.Popen([*command, path, "slow"], stderr=subprocess.DEVNULL) as process:
            while len(read_chunks()) == len(before) and process.poll() is None:
                time.sleep(0.01)
            process.send_signal(signal_number)
        assert process.returncode != 0
        assert read_chunks() | before == read_chunks() != before
    resumed, uninterrupted = (subprocess.check_output([*command, p, "fast"]) for p in (path, ""))
    assert resumed == uninterrupted


def test_time_estimate_separates_batch_overhead_from_toy_cost(monkeypatch):
    class TimedMethod:
        """On the mock clock a batch takes 2 seconds, and each toy 1 ms more."""

        now = 0.0

        def interval(self, model, *, level, rng):
            return 0, 9

        def covers(self, model, data, value, *, level, rng):
            self.now += 2 + len(data) / 1000
            return data[:, 0] < 99

    method = TimedMethod()
    clock = SimpleNamespace(perf_counter=lambda: method.now)
    monkeypatch.setattr("bayesnuis.diagnostics.coverage.toy_evaluation.time", clock)
    rows = run_study(methods=method, toys=2000, intervals=0, max_seconds=60)["rows"]
    assert [row["coverage"] for row in rows] == [1, 1]
