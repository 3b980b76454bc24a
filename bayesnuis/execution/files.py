"""Atomic file output: neither a concurrent reader nor a crash can see a partly written file."""

import os
import secrets
import shutil
from pathlib import Path

from bayesnuis.errors import ModelError

PathLike = str | os.PathLike[str]

# A derived name must stay under the usual limit of 255 bytes, also in a multi-byte encoding.
_MAX_NAME_PREFIX_LENGTH = 40


def build_hidden_path(path: Path, suffix: str) -> Path:
    """Return the path of a hidden auxiliary file beside ``path``, whose name ends in ``suffix``."""
    return path.with_name(f".{path.name[:_MAX_NAME_PREFIX_LENGTH]}{suffix}")


def check_writable(path: PathLike) -> Path:
    """Check that a file can be written, so that a calculation fails before it starts.

    Parameters
    ----------
    path : str or os.PathLike
        The name of the file, which need not exist.

    Returns
    -------
    pathlib.Path
        ``path`` with ``~`` expanded.

    Raises
    ------
    ModelError
        If ``path`` is not a regular file in an existing directory, or permission is denied.
    """
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in str(path):
        raise ModelError(f"expected the name of a file, got {path!r}")
    target = Path(os.path.expanduser(path))
    try:
        directory = Path(os.path.realpath(target)).parent
        if target.is_dir() or os.fspath(path).endswith(os.sep):
            raise ModelError(f"cannot write {path}: it is a directory")
        if target.exists() and not target.is_file():
            raise ModelError(f"cannot write {path}: it is not an ordinary file")
        if not directory.is_dir():
            raise ModelError(f"cannot write {path}: there is no directory {target.parent}")
        if not os.access(directory, os.W_OK) or (
            target.exists() and not os.access(target, os.W_OK)
        ):
            raise ModelError(f"cannot write {path}: permission denied")
    except OSError as error:
        raise ModelError(f"cannot write {path}: {error.strerror}") from None
    return target


def atomic_write(path: PathLike, content: bytes | str) -> Path:
    """Write a temporary file, and rename it to ``path``.

    An existing file keeps its permissions. A symbolic link is followed, not replaced.

    Parameters
    ----------
    path : str or os.PathLike
        The name of the file.
    content : bytes or str
        Text is encoded as UTF-8.

    Returns
    -------
    pathlib.Path
        ``path`` with ``~`` expanded.

    Raises
    ------
    ModelError
        If the file cannot be written. An existing file is then unchanged.
    """
    expanded_path = check_writable(path)
    target = Path(os.path.realpath(expanded_path))
    temporary_path = build_hidden_path(target, f".{secrets.token_hex(4)}.tmp")
    try:
        with temporary_path.open("xb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)
    except OSError as error:
        raise ModelError(f"cannot write {path}: {error.strerror}") from None
    finally:
        temporary_path.unlink(missing_ok=True)
    return expanded_path
