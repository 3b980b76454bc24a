"""A checkpoint resumes only the study that wrote it, and concurrent runs lose no chunks."""

import errno
import json
import logging
import math
import os
import random
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from paths import DATA_DIRECTORY
from scipy import interpolate, stats

import bayesnuis as bn
from bayesnuis.diagnostics.coverage.chunks import CoverageChunkRunner
from bayesnuis.methods import Bayes, FeldmanCousins, Minos
from bayesnuis.models import Gaussian, LogNormal, counting, gaussian_mean

MODEL = counting(5, background=Gaussian(3, 1))
NORMAL_MODEL = gaussian_mean(0, 1)
SETTINGS = {}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "study.json"


def run_study(checkpoint, methods=None, model=MODEL, **options):
    defaults = {"truth": [1, 3], "level": 0.9, "toys": 16, "seed": 4, "executor": 1, "intervals": 0}
    return bn.coverage(model, methods or Minos(), checkpoint=checkpoint, **defaults | options)


@pytest.fixture(autouse=True)
def shorten_probes(monkeypatch):
    monkeypatch.setattr("bayesnuis.diagnostics.coverage.checkpoints.probes._PROBE_SECONDS", 0.0)


def probe_all_toys(monkeypatch):
    """Remove the time limit, so that the number of probes does not depend on CPU load."""
    monkeypatch.setattr(
        "bayesnuis.diagnostics.coverage.checkpoints.probes._PROBE_SECONDS", math.inf
    )


class RootN:
    """n ± width √n. It counts its calls, which is state that changes no result."""

    def __init__(self, width=1.0):
        self.settings, self.call_count = {"width": width}, 0

    def interval(self, model, *, level, rng):
        self.call_count += 1
        n = model.observed["n"]
        return n - self.settings["width"] * n**0.5, n + self.settings["width"] * n**0.5


class BatchedCut:
    """A method whose batched ``covers`` depends on ``cut`` and whose ``interval`` does not."""

    def __init__(self, cut):
        self.cut = cut

    def interval(self, model, *, level, rng):
        return 0.0, 100.0

    def covers(self, model, data, value, *, level, rng):
        return np.abs(data[:, 0] - data[:, 1] - value) < self.cut


class Bootstrap:
    """An interval with Monte Carlo noise, from the study's generator or from an unseeded one."""

    def __init__(self, width, is_seeded):
        self.width, self.is_seeded = width, is_seeded

    def interval(self, model, *, level, rng):
        noise = rng.normal(0, 0.01) if self.is_seeded else random.gauss(0, 0.01)
        return 0.0, model.observed["n"] + self.width + noise


def build_global_dictionary_prior(scale):
    SETTINGS["scale"] = scale
    return {"methods": Bayes(lambda mu: -mu / SETTINGS["scale"])}


def build_interpolated_prior(scale):
    log_density = interpolate.interp1d([0, 1e9], [0, -1e9 / scale], fill_value="extrapolate")
    return {"methods": Bayes(lambda mu: log_density(mu))}


def build_pymc_model(log_likelihood_scale=1.0, toy_scale=1.0, prior_scale=5.0, op_scale=1.0):
    import pymc as pm
    import pytensor
    import pytensor.tensor as pt

    @pytensor.wrap_py(itypes=[pt.dscalar], otypes=[pt.dscalar])
    def compute_response(mu):
        return np.asarray(op_scale * mu)

    with pm.Model() as model:
        mu = pm.Normal("mu", 0, prior_scale)
        pm.CustomDist(
            "x",
            compute_response(mu),
            logp=lambda x, mean: -0.5 * ((x - mean) / log_likelihood_scale) ** 2,
            random=lambda mean, rng, size: rng.normal(mean, toy_scale, size),
            observed=1.0,
        )
    return {"model": bn.Model(model, "mu")}


# Each builds the arguments of a study from a number, and names the part that the number changes.
EDITS = {
    "global dictionary": (build_global_dictionary_prior, "methods"),
    "interpolator": (build_interpolated_prior, "methods"),
    "keyword default": (lambda x: {"methods": Bayes(lambda mu, *, x=x: -mu / x)}, "methods"),
    "histogram prior": (
        lambda x: {"methods": Bayes(stats.rv_histogram(([1, x], [0, 5, 10]), density=True)())},
        "methods",
    ),
    "prior of a sampled posterior": (
        lambda x: {"methods": Bayes(lambda mu: -mu / x, engine="nuts"), "toys": 1, "truth": 1},
        "methods",
    ),
    "base prior": (
        lambda x: {"model": MODEL.with_base_priors({"background": lambda theta: -theta / x})},
        "model",
    ),
    "bound": (lambda x: {"model": MODEL.with_bounds((0, 100 * x))}, "model"),
    "generator": (lambda x: {"generator": counting(5, background=LogNormal(3, kappa=x))}, "gen"),
    "attribute": (lambda x: {"methods": RootN(x)}, "methods"),
    "batched method": (lambda x: {"methods": BatchedCut(x)}, "methods"),
    "seeded randomness": (lambda x: {"methods": Bootstrap(x, is_seeded=True)}, "methods"),
    "built-in setting": (lambda x: {"methods": Minos(delta=x)}, "methods"),
    "PyMC operation": (lambda x: build_pymc_model(op_scale=x), "model"),
    "PyMC logp": (lambda x: build_pymc_model(log_likelihood_scale=x), "model"),
    "PyMC random": (lambda x: build_pymc_model(toy_scale=x), "model"),
    "PyMC prior": (lambda x: build_pymc_model(prior_scale=x), "model"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_checkpoint_resumes_after_rounding_and_is_rejected_after_an_edit(path, edit):
    build_arguments, part = EDITS[edit]
    expected = run_study(path, **build_arguments(2.0)).to_dict()
    content = path.read_bytes()
    resumed = run_study(path, **build_arguments(2.0 + 1e-14)).to_dict()
    assert resumed["rows"] == expected["rows"]
    with pytest.raises(bn.ModelError, match=f"not the same {part}"):
        run_study(path, **build_arguments(2.05))
    assert path.read_bytes() == content


def test_base_prior_in_a_narrow_range_is_probed(path):
    def build_model(slope):
        model = counting(130, background=Gaussian(125.3, 0.1))
        model = model.with_parameter_fields(1, lower=125.2, upper=125.4)
        return model.with_base_priors({"background": lambda theta: slope * theta})

    run_study(path, RootN(), build_model(1.0))
    with pytest.raises(bn.ModelError, match="not the same model"):
        run_study(path, RootN(), build_model(2.0))


def test_study_interrupted_before_its_first_chunk_leaves_no_file(path, monkeypatch):
    def raise_interrupt():
        assert path.exists()
        raise KeyboardInterrupt

    run_during_first_chunk(monkeypatch, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_study(path)
    assert os.listdir(path.parent) == []


def test_checkpoint_is_rejected_after_an_edit_that_affects_few_toys(path, monkeypatch):
    class FlipFlop:
        def __init__(self, threshold):
            self.threshold = threshold

        def interval(self, model, *, level, rng):
            x = model.observed["x"]
            return (-math.inf, x + 1.28) if x < self.threshold else (x - 1.64, x + 1.64)

    probe_all_toys(monkeypatch)
    run_study(path, FlipFlop(3.0), NORMAL_MODEL, truth=range(8))
    with pytest.raises(bn.ModelError, match="not the same methods: FlipFlop"):
        run_study(path, FlipFlop(3.1), NORMAL_MODEL, truth=range(8))


def test_method_with_unseeded_randomness_is_compared_statistically(path):
    random.seed(0)
    expected = run_study(path, Bootstrap(2.0, is_seeded=False)).to_dict()
    assert run_study(path, Bootstrap(2.0, is_seeded=False)).to_dict() == expected
    with pytest.raises(bn.ModelError, match="not the same methods"):
        run_study(path, Bootstrap(2.05, is_seeded=False))


def test_checkpoint_resumes_after_a_rewrite_and_an_upgrade(path, monkeypatch):
    expected = run_study(path, Bayes(lambda mu: -mu / 4)).to_dict()
    monkeypatch.setattr(bn, "__version__", "99.0")
    monkeypatch.delattr(CoverageChunkRunner, "_tally_toys")
    assert run_study(path, Bayes(lambda x: -0.25 * x)).to_dict() == expected


def test_checkpoint_is_rejected_when_a_built_in_method_changes(path, monkeypatch):
    run_study(path)
    monkeypatch.setattr(Minos, "compute_root_threshold", lambda self, level: 1.7)
    with pytest.raises(bn.ModelError, match="not the same methods: MINOS"):
        run_study(path)


def test_checkpoint_of_a_method_that_draws_toys_resumes(path):
    options = {"methods": FeldmanCousins(rtol=0.1), "truth": 3, "toys": 4}
    assert run_study(path, **options).to_dict() == run_study(path, **options).to_dict()


# Version 1 of the format


def get_version_1_arguments(name, scale=20, width=1.0):
    """Return the arguments of the study that wrote the stored checkpoint ``name``."""
    return {
        "toys": {
            "methods": [Minos(), Bayes(lambda mu: -mu / scale, kind="upper"), RootN(width)],
            "toys": 512,
            "intervals": 3,
        },
        "exact": {
            "model": counting(3, background=2),
            "methods": [Minos(), RootN(width)],
            "toys": None,
            "intervals": None,
        },
        "sampled": {"methods": Bayes("flat", engine="nuts"), "toys": 32, "intervals": 2},
    }[name]


@pytest.mark.parametrize("name", ["toys", "exact", "sampled"])
def test_version_1_checkpoint_is_migrated_with_all_its_chunks(path, name, monkeypatch):
    shutil.copy(DATA_DIRECTORY / f"checkpoint_version_1_{name}.json", path)
    original = json.loads(path.read_text())
    result = run_study(path, **get_version_1_arguments(name), seed=None)
    migrated = json.loads(path.read_text())
    assert (original["version"], migrated["version"]) == (1, 2)
    assert (migrated["seed"], migrated["chunks"]) == (4, original["chunks"])
    monkeypatch.delattr(CoverageChunkRunner, "__call__")
    assert run_study(path, **get_version_1_arguments(name)).to_dict() == result.to_dict()


def test_version_1_checkpoint_extends_to_the_table_of_a_new_run(path):
    shutil.copy(DATA_DIRECTORY / "checkpoint_version_1_toys.json", path)
    options = get_version_1_arguments("toys") | {"toys": 768}
    resumed, expected = (run_study(checkpoint, **options).rows for checkpoint in (path, None))
    assert [row.coverage for row in resumed] == [row.coverage for row in expected]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("toys", get_version_1_arguments("toys", scale=15)),
        ("toys", get_version_1_arguments("toys", width=1.01)),
        ("toys", {"model": counting(5, background=Gaussian(3, 1.1))}),
        ("toys", {"methods": Minos()}),
        ("toys", {"level": 0.95}),
        ("exact", {"model": counting(3, background=2.01)}),
        ("exact", get_version_1_arguments("exact", width=1.01)),
        ("sampled", {"methods": Bayes("1/sqrt(mu)", engine="nuts")}),
    ],
)
def test_version_1_checkpoint_of_another_study_is_rejected(path, name, changes):
    source = DATA_DIRECTORY / f"checkpoint_version_1_{name}.json"
    shutil.copy(source, path)
    with pytest.raises(bn.ModelError, match="from another study"):
        run_study(path, **get_version_1_arguments(name) | changes)
    assert path.read_bytes() == source.read_bytes()


# Several runs on one path


def run_during_first_chunk(monkeypatch, action):
    """Call ``action`` once, between the start of a study and its first finished chunk."""
    compute_chunk = CoverageChunkRunner.__call__

    def intercept_chunk(runner, chunk):
        monkeypatch.setattr(CoverageChunkRunner, "__call__", compute_chunk)
        action()
        return compute_chunk(runner, chunk)

    monkeypatch.setattr(CoverageChunkRunner, "__call__", intercept_chunk)


def test_second_study_is_rejected_while_the_first_runs(path, monkeypatch):
    def start_second_study():
        with pytest.raises(bn.ModelError, match="not the same level"):
            run_study(path, level=0.68)

    expected = run_study(None).to_dict()
    run_during_first_chunk(monkeypatch, start_second_study)
    assert run_study(path).to_dict() == expected


def test_study_that_claims_the_path_second_is_rejected(path):
    has_started, may_continue = threading.Event(), threading.Event()

    class Blocking(RootN):
        def interval(self, model, *, level, rng):
            has_started.set()
            may_continue.wait(60)
            return super().interval(model, level=level, rng=rng)

    with ThreadPoolExecutor(1) as executor:
        blocked_study = executor.submit(run_study, path, Blocking())
        has_started.wait(60)
        run_study(path)
        content = path.read_bytes()
        may_continue.set()
        with pytest.raises(bn.ModelError, match="from another study"):
            blocked_study.result()
    assert path.read_bytes() == content


def test_runs_of_one_study_keep_both_sets_of_chunks(path, monkeypatch):
    run_during_first_chunk(monkeypatch, lambda: run_study(path, toys=50))
    run_study(path, toys=20)
    stops = {name.split("/")[4] for name in json.loads(path.read_text())["chunks"]}
    assert stops == {"20", "50"}
    assert os.listdir(path.parent) == [path.name]


def test_running_study_does_not_overwrite_a_replaced_file(path, monkeypatch, caplog):
    def replace_checkpoint():
        path.unlink()
        run_study(path, level=0.68)

    expected = run_study(None).to_dict()
    run_during_first_chunk(monkeypatch, replace_checkpoint)
    assert run_study(path).to_dict() == expected
    assert json.loads(path.read_text())["study"]["settings"]["level"] == [0.68]
    assert "from another study" in caplog.text


WRITER = """
import sys
import numpy as np
from bayesnuis.execution.checkpoint import Checkpoint, ChunkResult

class Identity:
    def build_record(self):
        return {}
    def find_differences(self, record):
        return []

store = Checkpoint(sys.argv[1], 1)
store.load(Identity())
print(flush=True)
input()
store.claim_path()
for index in range(20):
    store.add_chunk(f"{sys.argv[2]}/{index}", ChunkResult(np.ones(1)))
    store.save()
"""


def test_concurrent_saves_lose_no_chunk(path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, path, n], **pipes) for n in "abc"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
        writer.stdin.flush()
    assert [writer.communicate(timeout=120) and writer.returncode for writer in writers] == [0] * 3
    assert len(json.loads(path.read_text())["chunks"]) == 60
    assert os.listdir(path.parent) == [path.name]


KILLED_HOLDER = """
import os, signal, socket, sys
socket.gethostname = lambda name=sys.argv[2] or socket.gethostname(): name
from filelock import SoftFileLease
with SoftFileLease(sys.argv[1], lease_duration=0.3):
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("hostname", ["", "another-host"])
def test_lock_of_a_killed_process_does_not_block(path, hostname, monkeypatch):
    monkeypatch.setattr("bayesnuis.execution.checkpoint._LEASE_SECONDS", 0.3)
    lock_path = path.with_name(".study.json.lock")
    subprocess.run([sys.executable, "-c", KILLED_HOLDER, lock_path, hostname])
    assert lock_path.exists()
    run_study(path)
    assert os.listdir(path.parent) == [path.name]


# A full disk


def raise_disk_full(*arguments):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_full_disk_is_reported_before_any_chunk_runs(path, monkeypatch):
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    monkeypatch.delattr(CoverageChunkRunner, "__call__")
    with pytest.raises(bn.ModelError, match="No space left"):
        run_study(path)
    assert os.listdir(path.parent) == []


def test_disk_that_fills_during_a_study_loses_no_result(path, monkeypatch, caplog):
    expected = run_study(None).to_dict()
    with monkeypatch.context() as patch, caplog.at_level(logging.WARNING):
        run_during_first_chunk(patch, lambda: patch.setattr(os, "fsync", raise_disk_full))
        assert run_study(path).to_dict() == expected
    assert caplog.text.count("No space left") == 1
    assert run_study(path).to_dict() == expected
