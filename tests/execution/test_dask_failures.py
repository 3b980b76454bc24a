"""Losing a Dask cluster raises `ExecutorError` with the cause. Each test has a local cluster."""

import json
import threading
import time

import pytest

import bayesnuis as bn
from bayesnuis.errors import ExecutorError
from bayesnuis.execution import dask_monitor
from bayesnuis.execution.checkpoint import Checkpoint
from bayesnuis.execution.chunks import map_chunks, run_chunks
from bayesnuis.methods import CLs, Minos
from bayesnuis.models import Gaussian, counting, gaussian_mean

distributed = pytest.importorskip("distributed")


@pytest.fixture
def cluster(monkeypatch):
    import dask

    monkeypatch.setattr("bayesnuis.execution.remote.POLL_SECONDS", 0.05)
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "5s"}),
        distributed.LocalCluster(
            n_workers=1,
            threads_per_worker=1,
            processes=False,
            protocol="tcp",
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as local_cluster,
    ):
        yield local_cluster


@pytest.fixture
def client(cluster):
    with distributed.Client(cluster.scheduler_address, set_as_default=False) as connected:
        yield connected


@pytest.mark.parametrize(
    ("interrupt", "cause"),
    [
        (lambda cluster, client: cluster.close(), "closed"),
        (lambda cluster, client: client.close(), "closed"),
        (lambda cluster, client: client.restart(wait_for_workers=False), "scheduler-restart"),
    ],
)
def test_lost_cluster_raises_its_cause(cluster, client, interrupt, cause):
    results = run_chunks(lambda chunk: time.sleep(0.1), range(200), executor=client)
    next(results)
    thread = threading.Thread(target=interrupt, args=(cluster, client))
    thread.start()
    with pytest.raises(ExecutorError, match=cause):
        list(results)
    thread.join()


def test_cluster_without_workers_warns_and_times_out(cluster, client, monkeypatch, caplog):
    monkeypatch.setattr(dask_monitor, "_NO_WORKERS_WARNING_SECONDS", 0.0)
    monkeypatch.setattr(dask_monitor, "_NO_WORKERS_TIMEOUT", "1s")
    cluster.scale(0)
    while client.nthreads():
        time.sleep(0.01)
    with pytest.raises(ExecutorError, match="no workers for 1s"):
        map_chunks(abs, [-1], executor=client)
    assert caplog.text.count("the Dask cluster has no workers") == 1


def test_slow_chunk_is_not_a_lost_cluster(client, monkeypatch):
    monkeypatch.setattr(dask_monitor, "_NO_WORKERS_TIMEOUT", "0.1s")
    assert map_chunks(lambda chunk: time.sleep(0.5) or chunk, [7], executor=client) == [7]


def test_every_entry_point_raises_on_closed_cluster(cluster, client):
    cluster.close()
    model = counting(5, background=Gaussian(3, 1))
    calls = [
        lambda: bn.coverage(model, Minos(), truth=1, level=0.9, executor=client),
        lambda: bn.ladder(model, Minos(), truth=1, level=0.9, executor=client),
        lambda: bn.calibrate(model, Minos(), truth=1, level=0.9, executor=client),
        lambda: bn.expected(model, Minos(kind="upper"), level=0.9, executor=client),
        lambda: bn.simulation_calibration(model, bn.priors.Power(0, high=9), executor=client),
        lambda: bn.interval(model, CLs(calculator="toys", executor=client), level=0.9),
    ]
    for call in calls:
        with pytest.raises(ExecutorError, match="closed"):
            call()


def test_study_resumes_after_its_scheduler_closes(cluster, client, tmp_path, monkeypatch):
    class SlowWald:
        def interval(self, model, *, level, rng):
            return 0.0, model.observed["x"] + 1

        def covers(self, model, data, value, *, level, rng):
            time.sleep(0.2 * (threading.current_thread() is not threading.main_thread()))
            return data[:, 0] + 1 > value

    def run_study(**options):
        options |= {"truth": range(30), "level": 0.9, "toys": 100, "seed": 1, "intervals": 0}
        return bn.coverage(gaussian_mean(0, 1), SlowWald(), **options).to_dict()

    def add_and_close(checkpoint, name, chunk_result):
        add_chunk(checkpoint, name, chunk_result)
        cluster.close()

    path, add_chunk = tmp_path / "study.json", Checkpoint.add_chunk
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "add_chunk", add_and_close)
        with pytest.raises(ExecutorError, match="resumes from its checkpoint"):
            run_study(executor=client, checkpoint=path)
    assert 0 < len(json.loads(path.read_text())["chunks"]) < 30
    assert run_study(executor=1, checkpoint=path) == run_study(executor=1)
