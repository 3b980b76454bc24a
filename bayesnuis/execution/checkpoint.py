"""Finished chunks, saved as JSON so that an interrupted run can resume.

Every save takes a lock, merges in what other runs have saved, and replaces the file. A file that
belongs to another study is never replaced.

A *study* is one calculation, and a *chunk* is a named part of it whose result is an array. The file
is a JSON object with these keys::

    format, version  `FORMAT` and `VERSION`
    sha256           the checksum of all other entries except the version
    study            the *record*: the data from `StudyIdentity.build_record`
    seed             the seed of the study
    chunks           {name: [values, error message]}
"""

import contextlib
import hashlib
import json
import logging
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bayesnuis import validation
from bayesnuis.errors import ModelError
from bayesnuis.execution.files import PathLike, atomic_write, build_hidden_path, check_writable

FORMAT = "bayesnuis-checkpoint"
VERSION = 2
_MIN_SAVE_INTERVAL_SECONDS = 0.5
_SAVE_INTERVAL_FACTOR = 20  # times the duration of a save, so saving takes at most 5% of a run
_MAX_FILE_BYTES = 2**30  # far above any real checkpoint; a larger file is not read
_MAX_EXACT_INTEGER = 2**53  # above it, not every integer is a float
_LEASE_SECONDS = 10.0  # after which the lock of a killed process on another host expires
_LOCK_TIMEOUT_SECONDS = 120.0  # a live process holds the lock only while it saves
_REMEDY = "give another path, or delete the file to start again"

_log = logging.getLogger("bayesnuis")


class ChunkResult(NamedTuple):
    """The result of one chunk.

    Attributes
    ----------
    values : ndarray
        Its numbers. They are flattened when they are read from a file.
    error_message : str
        The first error that the chunk recorded without stopping, or ``""``.
    """

    values: NDArray[np.float64]
    error_message: str = ""


class StudyIdentity(Protocol):
    """What a checkpoint needs to tell its own study from others."""

    def build_record(self) -> dict[str, Any]:
        """Return the JSON data that identify the study."""

    def find_differences(self, record: dict[str, Any]) -> list[str]:
        """Return the parts of the study that differ from a stored ``record``."""

    def find_version_1_differences(
        self, settings: dict[str, Any], chunks: dict[str, ChunkResult]
    ) -> list[str]:
        """Return the parts of the study that differ from a file in version 1 of the format."""


class Checkpoint:
    """The chunks finished so far, by name. With a ``path`` they are read from it and kept there.

    Call `load` to verify the file and read its chunks, `claim_path` before the work, `add_chunk`
    for each chunk, and `close` at the end.

    Parameters
    ----------
    path : str, os.PathLike or None
        The file, or ``None`` to keep the chunks in memory only.
    seed : int or None
        The study's seed. ``None`` takes the file's, or else a new one.
    """

    _identity: StudyIdentity

    def __init__(self, path: PathLike | None, seed: Any) -> None:
        self.path = None if path is None else check_writable(path)
        stored = self._read_file() if seed is None else None
        self.seed = validation.resolve_seed(seed if stored is None else stored["seed"])
        self.chunks: dict[str, ChunkResult] = {}
        self._record: dict[str, Any] | None = None  # verified against this study
        self._known_content = b""  # that of the file when it was last merged or written
        self._next_save_time = 0.0
        self._has_unsaved_chunks = False
        self._has_warned = False

    def load(self, identity: StudyIdentity) -> None:
        """Read the file's chunks, or raise `ModelError` if they are from another study."""
        self._identity = identity
        self._merge_file()

    def claim_path(self) -> None:
        """Write a new or migrated file now, so that other studies on this path are refused."""
        if self.path is not None and self._record is None:
            self._record = self._identity.build_record()
            self._write_file()

    def add_chunk(self, name: str, result: ChunkResult) -> None:
        """Record the ``result`` of the chunk ``name``, and save the file if a save is due."""
        self.chunks[name] = result
        self._has_unsaved_chunks = True
        if time.monotonic() >= self._next_save_time:
            self.save()

    def save(self) -> None:
        """Save the chunks. A failure is logged and not raised, which would discard them."""
        if self.path is None or not self._has_unsaved_chunks:
            return
        start_time = time.monotonic()
        try:
            self._write_file()
            self._has_unsaved_chunks = self._has_warned = False
        except ModelError as error:
            if not self._has_warned:
                _log.warning("bayesnuis: %s. The study continues, and retries the save.", error)
            self._has_warned = True
        interval_seconds = _SAVE_INTERVAL_FACTOR * (time.monotonic() - start_time)
        self._next_save_time = start_time + max(_MIN_SAVE_INTERVAL_SECONDS, interval_seconds)

    def close(self) -> None:
        """Save the chunks or, if the study stopped before its first one, delete the file."""
        if self.chunks or self.path is None:
            self.save()
            return
        with contextlib.suppress(ModelError), self._lock_file() as target:
            if self._read_bytes() == self._known_content:
                target.unlink(missing_ok=True)

    def _read_bytes(self) -> bytes:
        """Return the content of the file, which is empty if the file does not exist."""
        if self.path is None:
            return b""
        try:
            with self.path.open("rb") as file:
                if os.fstat(file.fileno()).st_size > _MAX_FILE_BYTES:
                    raise ModelError(f"{self.path} is not a bayesnuis checkpoint; {_REMEDY}")
                return file.read()
        except FileNotFoundError:
            return b""
        except OSError as error:
            raise ModelError(f"cannot read {self.path}: {error.strerror}") from None

    def _read_file(self) -> dict[str, Any] | None:
        """Return the parsed file, or ``None`` if it is missing or empty."""
        return self._parse_content(content) if (content := self._read_bytes()) else None

    def _parse_content(self, content: bytes) -> dict[str, Any]:
        """Parse the file's content, and verify its format, version and checksum."""
        try:
            stored = json.loads(content)
        except ValueError, RecursionError:
            stored = None
        if not isinstance(stored, dict) or stored.get("format") != FORMAT:
            raise ModelError(f"{self.path} is not a bayesnuis checkpoint; {_REMEDY}")
        if (version := stored.pop("version", None)) not in (1, VERSION):
            raise ModelError(
                f"the checkpoint {self.path} has format version {version!r:.20}, and this "
                f"bayesnuis reads versions 1 and {VERSION}; upgrade bayesnuis"
            )
        if stored.pop("sha256", None) != _compute_checksum(stored):
            raise ModelError(f"the checkpoint {self.path} is damaged; {_REMEDY}")
        return stored | {"version": version}

    def _merge_file(self) -> None:
        """Add the chunks that other runs have saved, after verifying that the study is the same."""
        content = self._read_bytes()
        if not content or content == self._known_content:
            return
        stored = self._parse_content(content)
        chunks = {
            name: ChunkResult(np.array(values, dtype=float), error_message)
            for name, (values, error_message) in stored["chunks"].items()
        }
        # An identical record needs no comparison. Another one may match within its tolerances.
        if stored["seed"] != self.seed:
            differences = ["seed"]
        elif stored["version"] == 1:
            differences = self._identity.find_version_1_differences(stored["settings"], chunks)
        elif stored["study"] != self._record:
            differences = self._identity.find_differences(stored["study"])
        else:
            differences = []
        if differences:
            raise ModelError(
                f"the checkpoint {self.path} is from another study "
                f"(not the same {', '.join(differences)}); {_REMEDY}"
            )
        # The first record stays, so that differences within the tolerance cannot accumulate.
        self._record = stored.get("study", self._record)
        self.chunks = chunks | self.chunks
        self._known_content = content

    def _write_file(self) -> None:
        """Merge in the file's chunks and replace the file, both under its lock."""
        with self._lock_file() as target:
            self._merge_file()
            content = self._serialize_chunks()
            atomic_write(target, content)
            self._known_content = content

    @contextlib.contextmanager
    def _lock_file(self) -> Iterator[Path]:
        """Hold the lock of the file that the path links to, and yield that file's path."""
        # A lease needs only exclusive file creation. Unlike flock, that works between the hosts
        # of any shared file system, and leaves no file behind.
        from filelock import SoftFileLease

        assert self.path is not None
        target = Path(os.path.realpath(self.path))
        lock_path = build_hidden_path(target, ".lock")
        try:
            with SoftFileLease(
                lock_path, lease_duration=_LEASE_SECONDS, timeout=_LOCK_TIMEOUT_SECONDS
            ):
                yield target
        except OSError as error:  # filelock's Timeout is one
            raise ModelError(f"cannot write {self.path}: {error.strerror or error}") from None

    def _serialize_chunks(self) -> bytes:
        """Return the complete content of the file."""
        chunks = {
            name: [encode_numbers(values), error_message]
            for name, (values, error_message) in self.chunks.items()
        }
        stored = {"format": FORMAT, "study": self._record, "seed": self.seed, "chunks": chunks}
        header = {"format": FORMAT, "version": VERSION, "sha256": _compute_checksum(stored)}
        return json.dumps(header | stored, separators=(",", ":")).encode() + b"\n"


def _compute_checksum(stored: dict[str, Any]) -> str:
    """Return the SHA-256 digest of ``stored`` as JSON with sorted keys."""
    text = json.dumps(stored, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def encode_numbers(values: ArrayLike) -> list[float | int | str]:
    """Flatten ``values`` to strict JSON, which ``np.array(..., dtype=float)`` decodes."""
    return [_encode_number(value) for value in np.ravel(values).astype(float).tolist()]


def _encode_number(value: float) -> float | int | str:
    """Return the shortest JSON form of ``value``: a string if it is not finite."""
    if not math.isfinite(value):
        return str(value)
    return int(value) if value.is_integer() and abs(value) < _MAX_EXACT_INTEGER else value
