"""Decoding of a file as text, and error messages that give a location in the file."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from bayesnuis.errors import ModelError
from bayesnuis.execution.files import PathLike

# A file is read into memory in one piece, so its size is limited.
MAX_FILE_BYTES = 256 * 2**20
REPLACEMENT_CHARACTER = "\ufffd"
INVALID_BYTE_MESSAGE = "holds a byte that is not UTF-8; save the file as UTF-8"

_ROOT_FILE_SIGNATURE = b"root\0"
# A message quotes at most 300 characters of any one word of the input.
_LONG_WORD_PATTERN = re.compile(r"(\S{300})\S+")


def read_text(path: PathLike) -> str:
    """Read a file in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark.

    Parameters
    ----------
    path : str or os.PathLike
        The file or pipe. A leading ``~`` is expanded.

    Returns
    -------
    str
        The text. An invalid byte becomes `REPLACEMENT_CHARACTER`, which readers reject in a name,
        because two different names could become equal.

    Raises
    ------
    ModelError
        If the file is unreadable, empty, larger than `MAX_FILE_BYTES` or a ROOT file.
    """
    if not isinstance(path, str | os.PathLike):
        raise ModelError(f"expected the path of a file, got {path!r:.80}")
    with locate_errors(path):
        try:
            with open(os.path.expanduser(path), "rb") as file:
                size = os.fstat(file.fileno()).st_size
                # A pipe reports a size of 0, so it is read up to one byte past the limit.
                content = file.read(size or MAX_FILE_BYTES + 1) if size <= MAX_FILE_BYTES else b""
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot be read: {getattr(error, 'strerror', error)}") from None
        if max(size, len(content)) > MAX_FILE_BYTES:
            raise ModelError(f"is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
        if content.startswith(_ROOT_FILE_SIGNATURE):
            raise ModelError("is a ROOT file; convert the workspace with `pyhf xml2json`")
        text = content.decode(json.detect_encoding(content), errors="replace")
        if not text or text.isspace():
            raise ModelError("is empty")
    return text


def reject_case_mismatch(name: str, known_names: Iterable[str]) -> None:
    """Raise `ModelError` if ``name`` differs from a known name only in case or outer spaces."""
    key = name.strip().casefold()
    for known_name in known_names:
        if known_name != name and known_name.strip().casefold() == key:
            raise ModelError(
                f"{name!r:.80} matches no parameter, and names are case-sensitive; "
                f"write {known_name!r:.80}"
            )


@contextmanager
def locate_errors(location: object) -> Iterator[None]:
    """Prefix the message of any `ModelError` with ``location``, and keep it to one line.

    Parameters
    ----------
    location : object
        A path, a line or a JSON pointer, formatted by `str`. Nested uses accumulate.
    """
    try:
        yield
    except ModelError as error:
        message = _LONG_WORD_PATTERN.sub(r"\1...", str(error))
        escaped_characters = (
            character if character.isprintable() else repr(character)[1:-1]
            for character in f"{location}: {message}"
        )
        raise ModelError("".join(escaped_characters)) from None
