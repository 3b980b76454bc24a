"""Numba's disk cache, changed so that a cache failure is a cache miss.

Numba raises on a failed write and on an unreadable index. It also passes a data file to LLVM
unchecked, and writes the index before the data file, so a failed write leaves an index that
points to the compiled code of an older source file.
"""

import contextlib
import hashlib
import pickle
from collections.abc import Callable
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile, NullCache


class _ChecksummedCacheFile(IndexDataCacheFile):
    """Index and data files in which a damaged or outdated entry is a miss, and is overwritten."""

    def save(self, key: Any, data: Any) -> None:
        super().save(key, self._add_checksum((self._version, self._source_stamp, key, data)))

    def load(self, key: Any) -> Any:
        entry = super().load(key)
        if entry is None:
            return None
        *origin, data = self._verify_checksum(*entry)
        return data if origin == [self._version, self._source_stamp, key] else None

    def _save_index(self, overloads: dict[Any, str]) -> None:
        super()._save_index(self._add_checksum(overloads))

    def _load_index(self) -> dict[Any, str]:
        try:
            entry = super()._load_index()
            return self._verify_checksum(*entry) if entry else {}
        except Exception:  # unpickling damaged bytes can raise any exception
            return {}

    def _add_checksum(self, value: Any) -> tuple[bytes, bytes]:
        """Serialize ``value``, and return the pair (SHA-256 checksum, payload)."""
        payload = self._dump(value)
        return hashlib.sha256(payload).digest(), payload

    @staticmethod
    def _verify_checksum(checksum: bytes, payload: bytes) -> Any:
        """Deserialize ``payload``. Raise ``ValueError`` if it does not match ``checksum``."""
        if hashlib.sha256(payload).digest() != checksum:
            raise ValueError("the checksum of a Numba cache file does not match its content")
        return pickle.loads(payload)


class _FaultTolerantCache(FunctionCache):
    """A function cache that uses `_ChecksummedCacheFile` and ignores failed reads and writes."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        # The suffix keeps these files apart from those in Numba's default format.
        file_stem = f"{self._impl.filename_base}.checksummed"
        source_stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _ChecksummedCacheFile(self.cache_path, file_stem, source_stamp)

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(signature, target_context)
        except Exception:  # unpickling damaged bytes can raise any exception
            return None

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(signature, compile_result)


def create_cache(function: Callable[..., Any]) -> Any:
    """Create the disk cache of a kernel.

    Parameters
    ----------
    function : callable
        The Python function that Numba compiles.

    Returns
    -------
    FunctionCache or NullCache
        A value for the ``_cache`` attribute of a Numba dispatcher or ``CFunc``. It stores nothing
        if no cache directory is writable.
    """
    try:
        return _FaultTolerantCache(function)
    except RuntimeError:  # Numba's error for "no locator available"
        return NullCache()
