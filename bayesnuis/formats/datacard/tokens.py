"""The lexical level of a datacard: lines, directive keywords, names, numbers and ranges.

A *word* is a run of characters between spaces. A *directive* is the second word of a line below
the rates (see `directives`), and a *column* is one process in one bin (see `table`).
"""

import io
import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from bayesnuis.errors import ModelError
from bayesnuis.formats.text import INVALID_BYTE_MESSAGE, REPLACEMENT_CHARACTER

# This limit bounds the time and memory that one datacard can use.
MAX_DATACARD_LENGTH = 32 * 2**20
# The product of two numbers of this magnitude does not overflow.
_MAX_MAGNITUDE = 1e150

# The directives that have one entry for each column of the rate line.
COLUMN_DIRECTIVES = ("lnN", "lnU", "gmN")
SUPPORTED_DIRECTIVES = (*COLUMN_DIRECTIVES, "param", "rateParam", "extArg", "flatParam", "group")
_UNSUPPORTED_DIRECTIVES = (
    "shape",
    "shape?",
    "shapeN",
    "shapeN2",
    "shapeU",
    "autoMCStats",
    "gmM",
    "trG",
    "unif",
    "dFD",
    "dFD2",
    "constr",
    "discrete",
    "edit",
)
# The canonical spelling of every directive, by its lower-case form.
DIRECTIVES = {word.lower(): word for word in SUPPORTED_DIRECTIVES + _UNSUPPORTED_DIRECTIVES}

_NUMBER_PATTERN = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_INTEGER_PATTERN = re.compile(r"[-+]?[0-9]{1,9}")
_INFINITIES = {"inf": math.inf, "+inf": math.inf, "-inf": -math.inf}


class CardLine(NamedTuple):
    """A line without its comment: its number, counted from 1, and its words."""

    number: int
    words: list[str]

    def __str__(self) -> str:
        return f"line {self.number}"


def split_lines(text: str) -> Iterator[CardLine]:
    """Yield the lines of a datacard, except blank lines, comments and separators.

    Raises
    ------
    ModelError
        If ``text`` is longer than `MAX_DATACARD_LENGTH`.
    """
    if len(text) > MAX_DATACARD_LENGTH:
        raise ModelError(f"a datacard has at most {MAX_DATACARD_LENGTH // 2**20} MiB")
    for line_number, line in enumerate(io.StringIO(text, newline=None), 1):
        content = line.partition("#")[0].strip()
        # A separator consists only of dashes, equals signs and underscores, or begins with "--".
        if content.strip("-=_ \t") and not content.startswith("--"):
            yield CardLine(line_number, content.split())


def is_number(word: str) -> bool:
    """Return whether ``word`` is a decimal number, with an optional exponent."""
    return _NUMBER_PATTERN.fullmatch(word) is not None


def is_integer(word: str) -> bool:
    """Return whether ``word`` is an integer of at most nine digits."""
    return _INTEGER_PATTERN.fullmatch(word) is not None


def is_dash(word: str) -> bool:
    """Return whether ``word`` is only dashes, which mark a column that a line does not affect."""
    return not word.strip("-")


def is_column_entry(word: str) -> bool:
    """Return whether ``word`` is dashes, a number or down/up, as in a nuisance line's column."""
    return is_dash(word) or all(map(is_number, word.split("/")))


def validate_decoded_names(names: Iterable[str]) -> None:
    """Raise `ModelError` if one of ``names`` had a byte that could not be decoded."""
    for name in names:
        if REPLACEMENT_CHARACTER in name:
            raise ModelError(f"the name {name!r:.60} {INVALID_BYTE_MESSAGE}")


def normalize_parameter_name(name: str) -> str:
    """Return Combine's name for a parameter, which has a prefix if it begins with a digit."""
    return "theta" + name if name[:1].isdigit() else name


def parse_number(word: str, label: str) -> float:
    """Return ``word`` as a finite float, or raise a `ModelError` that calls it ``label``."""
    if is_number(word) and abs(float(word)) <= _MAX_MAGNITUDE:
        return float(word)
    has_decimal_comma = "," in word and is_number(word.replace(",", ".", 1))
    hint = "; the decimal mark is a point" if has_decimal_comma else ""
    raise ModelError(f"{label} must be a number, got {word!r:.40}{hint}")


def join_range_words(words: list[str]) -> list[str]:
    """Return ``words``, with a final ``[low, high]`` as one word even if it has spaces."""
    for i in range(1, len(words)):
        if words[i].startswith("[") and words[-1].endswith("]"):
            return [*words[:i], "".join(words[i:])]
    return words


def parse_range(word: str) -> tuple[float, float]:
    """Return the ends of ``[low,high]``, which may be infinite, or raise `ModelError`."""
    ends = word[1:-1].split(",")
    if not (word.startswith("[") and word.endswith("]") and len(ends) == 2):
        raise ModelError(f"a range is written [low,high], got {word!r:.40}")
    lower, upper = (
        _INFINITIES.get(end.lower()) or parse_number(end, "the end of a range") for end in ends
    )
    if lower > upper:
        raise ModelError(f"a range must be in order, got {word}")
    return lower, upper
