"""A corrupt or unwritable Numba cache causes a recompilation and no error."""

import errno
import importlib.util
import os
import sys

import numba
import pytest
from numba.core.caching import IndexDataCacheFile

from bayesnuis.numerics.jit import compile_c_function, jit


@pytest.fixture(params=["jit", "c_function"])
def run_kernel(request, tmp_path, monkeypatch):
    """Return a function that loads a kernel as a new process would: (value, cache hit count)."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    source_path = tmp_path / "scaling_kernel.py"

    def load_and_run(factor="2.0"):
        source = f"def scale(x):\n    return {factor} * x\n"
        if not source_path.exists() or source_path.read_text() != source:
            source_path.write_text(source)
        specification = importlib.util.spec_from_file_location("scaling_kernel", source_path)
        module = importlib.util.module_from_spec(specification)
        monkeypatch.setitem(sys.modules, "scaling_kernel", module)
        specification.loader.exec_module(module)
        if request.param == "jit":
            kernel = jit(module.scale)
            return kernel(3.0), kernel.stats.cache_hits.total()
        callback = compile_c_function(module.scale, numba.float64(numba.float64))
        return callback.ctypes(3.0), callback.cache_hits

    return load_and_run


def zero_object_code(content):
    """Keep the pickle valid, as a lost disk block inside a byte string does."""
    start = min(len(content) // 2, 600)
    return content[:start] + bytes(200) + content[start + 200 :]


CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "text": lambda content: b"not a pickle",
    "zeroed block": zero_object_code,
    "zeroed name": lambda content: content.replace(b"scale", bytes(5)),
}


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_cache_file_is_recompiled_and_repaired(run_kernel, tmp_path, pattern, corruption):
    assert run_kernel() == (6.0, 0)
    (path,) = tmp_path.rglob(pattern)
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    assert run_kernel() == (6.0, 0)
    assert run_kernel() == (6.0, 1)


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_cache_file_that_cannot_be_read_or_replaced_is_ignored(run_kernel, tmp_path, pattern):
    run_kernel()
    (path,) = tmp_path.rglob(pattern)
    path.unlink()
    path.mkdir()  # unlike a file mode, this also stops the superuser
    assert run_kernel() == (6.0, 0)


def test_failed_write_after_source_edit_does_not_load_old_code(run_kernel, monkeypatch):
    def raise_disk_full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    assert run_kernel("2.0") == (6.0, 0)
    with monkeypatch.context() as patch:
        patch.setattr(IndexDataCacheFile, "_save_data", raise_disk_full)
        assert run_kernel("10.0") == (30.0, 0)
    assert run_kernel("10.0") == (30.0, 0)
    assert run_kernel("10.0") == (30.0, 1)
