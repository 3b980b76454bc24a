"""Parsing of JSON and TOML documents, and their validation against a schema by pydantic.

A schema is a `TypedDict` built from the field types defined here. Keys are case-insensitive.
"""

import functools
import json
import re
import tomllib
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any

import pydantic_core
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config

from bayesnuis.errors import ModelError
from bayesnuis.formats.text import INVALID_BYTE_MESSAGE, REPLACEMENT_CHARACTER

# These limits bound the recursion, time and memory that one document can use.
MAX_NESTING_DEPTH = 32
MAX_TOML_LENGTH = 16 * 2**20
_MAX_NAME_LENGTH = 1000
# The product of two numbers of this magnitude does not overflow.
_MAX_MAGNITUDE = 1e150

# A dotted TOML key with `MAX_NESTING_DEPTH` further parts, each bare or quoted.
_DEEP_KEY_PATTERN = re.compile(
    r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+)"""
    f"{{{MAX_NESTING_DEPTH}}}"
)
_NESTING_MESSAGE = f"is nested more than {MAX_NESTING_DEPTH} levels deep"
# The keys whose values name a type or an operation, and are therefore case-insensitive too.
_KEYWORD_KEYS = ("type", "op")
_MESSAGES_BY_ERROR_TYPE = {
    "missing": "is missing",
    "extra_forbidden": "is not a known key",
    "string_pattern_mismatch": INVALID_BYTE_MESSAGE,
}

# A decorator for a TypedDict that rejects keys other than its fields.
forbid_extra_keys = with_config(ConfigDict(extra="forbid"))

FiniteNumber = Annotated[
    float, Field(strict=True, allow_inf_nan=False, ge=-_MAX_MAGNITUDE, le=_MAX_MAGNITUDE)
]
RangeEnd = Annotated[float, Field(strict=True)]  # may be infinite
Label = Annotated[str, Field(pattern=f"^[^{REPLACEMENT_CHARACTER}]*$")]  # may be empty
Name = Annotated[Label, Field(min_length=1, max_length=_MAX_NAME_LENGTH)]


def parse_json(text: str) -> Any:
    """Return the JSON document in ``text``.

    Raises
    ------
    ModelError
        If the text is not valid JSON, or an object repeats a key.
    """
    # pydantic's parser is faster, but silently drops a repeated key. That shows as fewer colons
    # in the serialized document, unless an escape hides a colon in the text. After any failure, the
    # standard parser locates the error.
    with suppress(ValueError):
        document = pydantic_core.from_json(text)
        colon_count = text.count(":")
        if "\\u003" not in text and pydantic_core.to_json(document).count(b":") == colon_count:
            return document
    try:
        return json.loads(text, object_pairs_hook=_build_object)
    except ModelError:
        raise
    except json.JSONDecodeError as error:
        raise ModelError(
            f"line {error.lineno}, column {error.colno}: invalid JSON: {error.msg}"
        ) from None
    except RecursionError:
        raise ModelError(_NESTING_MESSAGE) from None
    except ValueError:
        raise ModelError("holds a number with thousands of digits") from None


def parse_toml(text: str) -> dict[str, Any]:
    """Return the TOML document in ``text``.

    Raises
    ------
    ModelError
        If the text is not valid TOML, or is too long or too deeply nested.
    """
    if len(text) > MAX_TOML_LENGTH:
        raise ModelError(f"a TOML model has at most {MAX_TOML_LENGTH // 2**20} MiB")
    if _DEEP_KEY_PATTERN.search(text):  # tomllib's memory grows as the square of a key's depth
        raise ModelError(_NESTING_MESSAGE)
    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise ModelError(f"invalid TOML: {error}") from None
    except RecursionError:
        raise ModelError(_NESTING_MESSAGE) from None


def fold_case(value: Any, depth: int = 0) -> Any:
    """Return a copy of a document with its keys, and its type and operation names, in lower case.

    Parameters
    ----------
    value : Any
        The document, or a part of it.
    depth : int, default 0
        The nesting depth of ``value``.

    Returns
    -------
    Any
        The copy. Values other than those of the keys ``type`` and ``op`` keep their case.

    Raises
    ------
    ModelError
        If two keys of an object differ only in case, or the nesting exceeds `MAX_NESTING_DEPTH`.
    """
    if depth > MAX_NESTING_DEPTH:
        raise ModelError(_NESTING_MESSAGE)
    if isinstance(value, list):
        return [fold_case(item, depth + 1) for item in value]
    if not isinstance(value, dict):
        return value
    result = {}
    for original_key, item in value.items():
        key = str(original_key).lower()
        if key in result:
            raise ModelError(f"the key {original_key!r} is given twice, in different letter case")
        is_keyword = key in _KEYWORD_KEYS and isinstance(item, str)
        result[key] = item.lower() if is_keyword else fold_case(item, depth + 1)
    return result


def validate_document(schema: Any, document: Any) -> Any:
    """Validate a document, whatever the letter case of its keys.

    Parameters
    ----------
    schema : type
        A `TypedDict`, or another type that pydantic validates.
    document : Any
        The result of `parse_json` or `parse_toml`.

    Returns
    -------
    Any
        A copy of the document that has the type ``schema``.

    Raises
    ------
    ModelError
        If it does not match. The message gives the JSON pointer of one error.
    """
    adapter = _get_type_adapter(schema)
    try:
        return adapter.validate_python(document)
    except ValidationError:
        document = fold_case(document)  # slow, so not done for the files that do not need it
    try:
        return adapter.validate_python(document)
    except ValidationError as error:
        raise ModelError(_describe_validation_error(error, document)) from None


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return a JSON object as a dict. `json` alone would keep the last of two equal keys."""
    members = dict(pairs)
    if len(members) < len(pairs):
        [(repeated_key, _)] = Counter(key for key, _ in pairs).most_common(1)
        context = f" of {members['name']!r:.60}" if "name" in members else ""
        raise ModelError(f"the key {repeated_key!r:.60}{context} is given twice in one JSON object")
    return members


@functools.cache
def _get_type_adapter(schema: Any) -> TypeAdapter[Any]:
    """Return pydantic's validator of ``schema``, which is built on first use."""
    return TypeAdapter(schema)


def _describe_validation_error(error: ValidationError, document: Any) -> str:
    """Return one line with the location and the cause of the most informative problem."""
    problems = error.errors(include_url=False)
    # A misspelled key is also a missing one, and the misspelling is the more useful report.
    unknown_keys = [problem for problem in problems if problem["type"] == "extra_forbidden"]
    problem = (unknown_keys or problems)[0]
    cause = _MESSAGES_BY_ERROR_TYPE.get(problem["type"])
    if cause is None:
        message = problem["msg"].removeprefix("Value error, ")
        cause = f"{message[0].lower()}{message[1:200]}, got {problem['input']!r:.60}"
    pointer = _format_pointer(document, problem["loc"], problem["type"] == "missing")
    return " ".join(f"{pointer}: {cause}".split())


def _format_pointer(document: Any, steps: Sequence[str | int], is_missing_key: bool) -> str:
    """Return the JSON pointer of an error, without pydantic's names for the members of a union."""
    pointer = ""
    node = document
    for i, step in enumerate(steps):
        is_index = isinstance(node, list) and step in range(len(node))
        is_key = isinstance(node, dict) and step in node
        if is_index or is_key:
            node = node[step]
            pointer += f"/{step}"
        elif is_missing_key and i == len(steps) - 1:
            pointer += f"/{step}"
    return pointer[:200] or "/"
