"""Parsers of the values of options: numbers, measurements, priors, ranges and grids.

Each takes the ``text`` that the user typed and the name of the ``option``, such as
``"--background"``, and raises `ModelError` with both if the text is invalid.

A *form* is a name and its arguments, separated by colons, as in ``sideband:9:3``.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

from bayesnuis.errors import ModelError
from bayesnuis.text_forms import parse_number, split_form

# Far above any real scan. A larger grid is a typing error, such as a step of 1e-9.
MAX_GRID_SIZE = 10_000
# Keeps the last point of 0:0.3:0.1, whose number of steps is computed as 2.9999999999999996.
_STEP_COUNT_TOLERANCE = 1e-9
_PLUS_MINUS_PATTERN = re.compile(r"\+/?-|±")
# "1,000" is more likely a thousand than the two channels 1 and 000.
_THOUSANDS_SEPARATOR_PATTERN = re.compile(r"\d,0\d\d(?!\d)")

ValueParser = Callable[[str, str], Any]


def parse_channels(text: str, option: str, parse_value: ValueParser = parse_number) -> Any:
    """Parse one value, or one value for each channel of a counting experiment.

    Parameters
    ----------
    text : str
        The values between commas, such as ``"3,5,2"``.
    option : str
        The name of the option, for error messages.
    parse_value : callable, default parse_number
        ``parse_value(text, option)`` parses one value.

    Returns
    -------
    object or list
        The value itself if there is only one, and otherwise the list of values.
    """
    if _THOUSANDS_SEPARATOR_PATTERN.search(text):
        raise ModelError(
            f"{option} {text!r:.60}: commas separate channels; write a number without them"
        )
    values = [parse_value(item, option) for item in text.split(",")]
    return values if len(values) > 1 else values[0]


def parse_uncertain_value(text: str, option: str) -> tuple[float, float | None]:
    """Parse ``3``, ``3+-1`` or ``3+-10%`` into the value and its absolute uncertainty, if any."""
    value_text, *sigma_texts = _PLUS_MINUS_PATTERN.split(text.replace("−", "-"))
    try:
        value = parse_number(value_text, option)
        if not sigma_texts:
            return value, None
        (sigma_text,) = map(str.strip, sigma_texts)
        sigma = parse_number(sigma_text.removesuffix("%"), option)
    except ValueError:
        raise ModelError(
            f"{option} needs a number or VALUE+-SIGMA, such as 3+-1 or 3+-10%, got {text!r:.60}"
        ) from None
    if sigma_text.endswith("%"):
        sigma = sigma * abs(value) / 100
    return value, sigma


def parse_measurement(text: str, option: str) -> Any:
    """Parse a known number, a Gaussian such as ``3+-1``, or a form such as ``sideband:9:3``."""
    from bayesnuis.models.measurements import MEASUREMENT_TYPES

    # The arguments of a form are the fields of its class, as in sideband:COUNT:TAU.
    field_names = {name: kind.get_field_names() for name, kind in MEASUREMENT_TYPES.items()}
    if ":" in text:
        syntax_by_name = {name: ":".join(fields).upper() for name, fields in field_names.items()}
        name, arguments = split_form(text, option, syntax_by_name)
        values = [parse_number(argument, option) for argument in arguments]
    else:
        value, sigma = parse_uncertain_value(text, option)
        if sigma is None:
            return value
        name, values = "gaussian", [value, sigma]
    fields: dict[str, Any] = dict(zip(field_names[name], values, strict=True))
    try:
        return MEASUREMENT_TYPES[name](**fields)
    except ModelError as error:
        raise ModelError(f"{option} {text!r:.60}: {error}") from None


def parse_prior(text: str | None, option: str = "--prior") -> Any:
    """Build the density of a form such as ``uniform:0:10``. A plain name is returned unchanged."""
    if text is None or ":" not in text:
        return text
    from bayesnuis.priors.forms import parse_prior_form

    return parse_prior_form(text, option)


def parse_bounds(text: str, option: str = "--bounds") -> tuple[float | None, float | None]:
    """Parse ``LOW:HIGH``. An empty end gives ``None``, which is no bound."""
    ends = re.split("[:,]", text)
    if len(ends) != 2:
        raise ModelError(f"{option} needs LOW:HIGH, such as 0:10 or 0:, got {text!r:.60}")
    low, high = (parse_number(end, option, finite=False) if end.strip() else None for end in ends)
    return low, high


def parse_grid(text: str, option: str) -> list[float]:
    """Parse a comma-separated list of numbers and of ``START:STOP[:STEP]``, which has both ends.

    Examples
    --------
    >>> parse_grid("0:1:0.5,5", "--truth")
    [0.0, 0.5, 1.0, 5.0]
    """
    values: list[float] = []
    for item in text.split(","):
        numbers = [parse_number(part, option) for part in item.split(":")]
        start = numbers[0]
        stop = numbers[1] if len(numbers) > 1 else start
        step = numbers[2] if len(numbers) > 2 else 1.0
        if len(numbers) > 3 or step <= 0 or stop < start:
            raise ModelError(f"{option} needs START:STOP[:STEP] going upwards, got {item!r:.60}")
        step_count = (stop - start) / step
        if len(values) + step_count >= MAX_GRID_SIZE:
            raise ModelError(f"{option} {text!r:.60} has more than {MAX_GRID_SIZE} values")
        for index in range(int(step_count + _STEP_COUNT_TOLERANCE) + 1):
            values.append(float(f"{start + index * step:.15g}"))  # so 3 × 0.1 is 0.3
    return values


def parse_assignments(
    texts: Sequence[str] | None, option: str, parse_value: ValueParser = parse_number
) -> dict[str, Any]:
    """Parse a repeated option of the form ``NAME=VALUE``.

    Parameters
    ----------
    texts : sequence of str or None
        The text of each occurrence, or ``None`` if the option is absent.
    option : str
        The name of the option, for error messages.
    parse_value : callable, default parse_number
        ``parse_value(text, option)`` parses one value.

    Returns
    -------
    dict
        The values by name. The last value of a repeated name is kept.
    """
    values = {}
    for text in texts or ():
        name, _, value_text = text.rpartition("=")
        if not name:
            raise ModelError(f"{option} needs NAME=VALUE, got {text!r:.60}")
        values[name] = parse_value(value_text, f"{option} {name}")
    return values


def parse_names(texts: Sequence[str] | None) -> list[str]:
    """Return the names in an option that may be repeated, or may contain commas."""
    return [name.strip() for text in texts or () for name in text.split(",")]
