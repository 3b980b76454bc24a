"""The package on cluster nodes: shared or unwritable caches, no compiler, no home directory."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import bayesnuis

PROGRAM = """
from bayesnuis.models import counting
print(counting(0).twice_nll([1.5]))
"""


def start_process(directory, program=PROGRAM, **environment):
    """Start a Python process that runs ``program`` with no compiler on its PATH."""
    env = {**os.environ, "PATH": str(directory), "PYTHONPATH": str(directory), **environment}
    env = {name: value for name, value in env.items() if value}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", program], cwd=directory, env=env, **pipes)


def test_two_processes_share_a_cold_cache(tmp_path):
    processes = [start_process(tmp_path, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert [process.communicate() for process in processes] == [("3.0\n", "")] * 2
    modification_times = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nb?")}
    assert start_process(tmp_path, NUMBA_CACHE_DIR=str(tmp_path)).communicate() == ("3.0\n", "")
    assert modification_times
    assert modification_times == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nb?")}


@pytest.mark.skipif(os.name != "posix", reason="needs /dev/null")
def test_kernel_runs_without_writable_cache_directory(tmp_path):
    """Files occupy the paths of the cache directories, which also stops the superuser."""
    package_directory = tmp_path / "bayesnuis"
    shutil.copytree(
        Path(bayesnuis.__file__).parent,
        package_directory,
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    for init_path in package_directory.rglob("__init__.py"):
        (init_path.parent / "__pycache__").touch()
    process = start_process(tmp_path, HOME=os.devnull, XDG_CACHE_HOME="", NUMBA_CACHE_DIR="")
    assert process.communicate() == ("3.0\n", "")


@pytest.mark.skipif(os.name != "posix", reason="needs /dev/null")
def test_sampling_works_without_home_directory(tmp_path):
    program = (
        "import bayesnuis as bn\n"
        "print(round(bn.posterior(bn.models.counting(0), engine='nuts').quantile(0.9), 1))"
    )
    assert (
        start_process(tmp_path, program, HOME=os.devnull, XDG_CACHE_HOME="").communicate()[0]
        == "2.3\n"
    )
