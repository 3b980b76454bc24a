"""Chunked execution on local workers and user executors, and atomic file output."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bayesnuis import ModelError
from bayesnuis.execution.chunks import compute_chunk_sizes, create_chunk_rng, map_chunks, run_chunks
from bayesnuis.execution.files import atomic_write, check_writable


@given(st.integers(0, 10_000), st.integers(1, 500))
def test_chunk_sizes_sum_to_total(total, max_size):
    sizes = compute_chunk_sizes(total, max_size)
    assert sum(sizes) == total
    assert all(0 < size <= max_size for size in sizes)


def test_chunk_rng_is_reproducible_and_distinct_per_key():
    assert create_chunk_rng(1, 2, 3).random() == create_chunk_rng(1, 2, 3).random()
    assert (
        len({create_chunk_rng(*key).random() for key in [(1, 2, 3), (1, 3, 2), (2, 2, 3), (1,)]})
        == 4
    )


def test_killed_local_worker_is_replaced_without_losing_chunks(tmp_path):
    parent_pid, killed_marker, replaced_marker = (
        os.getpid(),
        tmp_path / "killed",
        tmp_path / "replaced",
    )
    deadline = time.monotonic() + 60

    def process_chunk(chunk):
        if os.getpid() == parent_pid:
            while not replaced_marker.exists() and time.monotonic() < deadline:
                time.sleep(0.01)
        elif killed_marker.exists():
            replaced_marker.touch()
        else:
            killed_marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return chunk**2

    results = list(run_chunks(process_chunk, range(20), executor=2, predicted_seconds=100))
    assert sorted(results) == [(i, i**2) for i in range(20)]
    assert replaced_marker.exists()


def test_broken_executor_falls_back_to_local_execution():
    parent_pid = os.getpid()

    def process_chunk(chunk):
        if chunk == 3 and os.getpid() != parent_pid:
            os.kill(os.getpid(), signal.SIGKILL)
        return -chunk

    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        assert map_chunks(process_chunk, range(8), executor=pool) == [-i for i in range(8)]
        with pytest.raises(BrokenExecutor):
            pool.submit(abs, 1)


def test_pools_do_not_nest():
    def process_chunk(chunk):
        inner_results = run_chunks(
            lambda _: os.getpid(), range(50), executor=2, predicted_seconds=100
        )
        return {pid for _, pid in inner_results}, threading.active_count()

    initial_thread_count = threading.active_count()
    ((pids, thread_count),) = map_chunks(process_chunk, [0])
    assert pids == {os.getpid()}
    assert thread_count <= initial_thread_count


def test_unpicklable_task_runs_in_process_but_executor_rejects_it():
    lock = threading.Lock()

    def process_chunk(chunk):
        return lock.locked()

    results = run_chunks(process_chunk, range(3), executor=2, predicted_seconds=100)
    assert dict(results) == dict.fromkeys(range(3), False)
    with ThreadPoolExecutor(1) as pool, pytest.raises(ModelError, match="cannot be sent"):
        map_chunks(process_chunk, range(3), executor=pool)


def test_task_exception_propagates_to_caller():
    with ThreadPoolExecutor(2) as pool:
        for executor in (None, pool):
            with pytest.raises(ZeroDivisionError):
                map_chunks(lambda chunk: 1 / chunk, [1, 0], executor=executor)


@pytest.mark.parametrize("executor", [0, -1, True, "dask", ThreadPoolExecutor])
def test_invalid_executor_raises_model_error(executor):
    with pytest.raises(ModelError, match="executor is"):
        map_chunks(abs, [1], executor=executor)


def test_script_needs_no_main_guard(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, time\n"
        "from bayesnuis.execution.chunks import run_chunks\n"
        "print('started')\n"
        "work = lambda chunk: (time.sleep(0.02), os.getpid())[1]\n"
        "for _, pid in run_chunks(work, range(3000), executor=2):\n"
        "    if pid != os.getpid():\n"
        "        print('helped')\n"
        "        break\n"
    )
    process = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert (process.returncode, process.stdout, process.stderr) == (0, "started\nhelped\n", "")


def test_atomic_write_keeps_links_and_permissions(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.write_text("old")
    target.chmod(0o640)
    link.symlink_to(target)
    atomic_write(link, "µ")
    assert target.read_bytes() == "µ".encode()
    assert link.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o640
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link", "target"]


def test_check_writable_rejects_invalid_paths(tmp_path):
    for path, message in (
        (tmp_path, "a directory"),
        (tmp_path / "no" / "x", "no directory"),
        ("", "name"),
    ):
        with pytest.raises(ModelError, match=message):
            check_writable(path)
