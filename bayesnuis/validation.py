"""Validation of the arguments that many public functions have in common.

Each ``validate_*`` function returns its argument converted to a standard type, or raises
`ModelError`. The parameter ``label`` is the name of the argument in the error message.
"""

import math
import numbers
import secrets
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bayesnuis.errors import ModelError

INTERVAL_KINDS = ("central", "hpd", "upper", "lower")
MAX_COUNT = 1e15  # below 2⁵³, up to which a double represents every integer

# A sum of weights differs from an integer by rounding, in single precision if it is from a ROOT
# histogram of floats (TH1F).
_COUNT_RTOL = 4 * float(np.finfo(np.float32).eps)
_MIN_COUNT_TOLERANCE = 1e-12  # accepts a difference of weights that should be 0
_MAX_COUNT_TOLERANCE = 1e-3  # the largest change made to any count
_SEED_BITS = 32


def validate_number(value: Any, label: str, *, finite: bool = True) -> float:
    """Convert a real number, or an array with no dimensions, to a float.

    Parameters
    ----------
    value : object
        The argument to validate.
    label : str
        Its name in the error message.
    finite : bool, default True
        Whether to reject infinity.

    Raises
    ------
    ModelError
        If ``value`` is not a real number, is a bool or is NaN.
    """
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, numbers.Real) or isinstance(value, bool) or math.isnan(value):
        raise ModelError(f"{label} must be a number, got {value!r}")
    if finite and math.isinf(value):
        raise ModelError(f"{label} must be finite, got {value!r}")
    return float(value)


def validate_positive(value: Any, label: str) -> float:
    """Convert ``value`` to a float. Raise `ModelError` unless it is finite and above 0."""
    if validate_number(value, label) <= 0:
        raise ModelError(f"{label} must be positive, got {value}")
    return float(value)


def validate_non_negative(value: Any, label: str) -> float:
    """Convert ``value`` to a float. Raise `ModelError` unless it is finite and at least 0."""
    if validate_number(value, label) < 0:
        raise ModelError(f"{label} must not be negative, got {value}")
    return float(value)


def validate_count(value: Any, label: str) -> float:
    """Validate a number of events, which need not be an integer.

    Returns
    -------
    float
        ``value`` after `snap_counts`.

    Raises
    ------
    ModelError
        If ``value`` is not a number from 0 to `MAX_COUNT`.
    """
    snapped_count = validate_number(value, label)
    if not snapped_count.is_integer():
        snapped_count = float(snap_counts(snapped_count))
    # A negative rounding error that was snapped to 0 is valid.
    if snapped_count != 0 and validate_non_negative(value, label) > MAX_COUNT:
        raise ModelError(f"{label} must be at most {MAX_COUNT:g}, got {value}")
    return snapped_count


def snap_counts(counts: ArrayLike) -> NDArray[np.float64]:
    """Round each count that differs from an integer only by a rounding error.

    Intervals for discrete data are discontinuous at the integers, so 2.9999999999999996 must give
    the result for 3.

    Parameters
    ----------
    counts : array_like
        Numbers of events, in any shape. Those that are not near an integer are unchanged.

    Returns
    -------
    ndarray
        The counts as floats, in the same shape.
    """
    values = np.asarray(counts, dtype=float)
    integers = np.rint(values) + 0.0  # adding 0 turns -0.0 into 0.0
    if integers.tobytes() == values.tobytes():  # the common case, at a fifth of the cost
        return integers
    tolerance = np.minimum(_COUNT_RTOL * integers + _MIN_COUNT_TOLERANCE, _MAX_COUNT_TOLERANCE)
    return np.where(np.abs(values - integers) <= tolerance, integers, values)


def validate_integer(
    value: Any, label: str, min_value: int = 1, max_value: float = math.inf
) -> int:
    """Convert an integer, or a float with an integer value such as ``1e4``, to an int.

    Parameters
    ----------
    value : object
        The argument to validate.
    label : str
        Its name in the error message.
    min_value, max_value : default 1 and infinity
        The inclusive range of valid values.

    Raises
    ------
    ModelError
        If ``value`` is not an integer in that range.
    """
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_real and min_value <= value < math.inf and value == int(value)):
        raise ModelError(f"{label} must be a whole number, {min_value} or more, got {value!r}")
    if value > max_value:
        raise ModelError(f"{label} must be at most {max_value:,}, got {value:,}")
    return int(value)


def convert_to_list(value: Any) -> list[Any]:
    """Convert an argument that takes one item or an iterable of items to a list.

    A string and an array with no dimensions each count as one item.
    """
    is_single_item = (
        isinstance(value, str) or not isinstance(value, Iterable) or getattr(value, "ndim", 1) == 0
    )
    return [value] if is_single_item else list(value)


def validate_names(value: Any, label: str) -> list[str]:
    """Convert a string, an iterable of strings or ``None`` to a list, or raise `ModelError`."""
    items = [] if value is None else convert_to_list(value)
    if not all(isinstance(item, str) for item in items):
        raise ModelError(f"{label} takes names, got {value!r:.80}")
    return items


def validate_array(values: Any, label: str) -> NDArray[np.float64]:
    """Convert a number or a sequence of numbers to a new array of floats.

    Returns
    -------
    ndarray, shape (value_count,)

    Raises
    ------
    ModelError
        If ``values`` is empty or nested, or has an element that is not a finite number.
    """
    try:
        result = np.atleast_1d(np.array(values, dtype=float))
    except TypeError, ValueError:
        raise ModelError(f"{label} must be numbers, got {values!r:.80}") from None
    if result.ndim != 1 or result.size == 0:
        raise ModelError(f"{label} must be a flat, non-empty sequence, got shape {result.shape}")
    if not np.isfinite(result).all():
        raise ModelError(f"{label} must be finite, got {result[~np.isfinite(result)][0]}")
    return result


def validate_level(value: Any) -> float:
    """Convert a confidence level to a float. Raise `ModelError` unless it is in (0, 1)."""
    if not 0 < validate_number(value, "level") < 1:
        hint = f"; did you mean {value / 100:g}?" if 1 < value < 100 else ""
        raise ModelError(f"level is a probability between 0 and 1, got {value:g}{hint}")
    return float(value)


def validate_rtol(value: Any) -> float:
    """Convert a relative tolerance to a float. Raise `ModelError` unless it is in (0, 1)."""
    if not 0 < validate_number(value, "rtol") < 1:
        raise ModelError(f"rtol is a relative error between 0 and 1, got {value}")
    return float(value)


def validate_choice(value: Any, choices: Iterable[str], label: str) -> str:
    """Return the member of ``choices`` that ``value`` matches.

    An exact match has priority. Otherwise case and surrounding whitespace are ignored.

    Parameters
    ----------
    value : object
        The argument to validate.
    choices : iterable of str
        The valid values.
    label : str
        What is chosen, such as ``"kind"``, for the error message.

    Returns
    -------
    str
        The match, as it is spelled in ``choices``.

    Raises
    ------
    ModelError
        If there is no match, or more than one. The message lists ``choices``.
    """
    options = list(choices)
    if isinstance(value, str):
        if value in options:
            return value
        matches = [option for option in options if option.lower() == value.strip().lower()]
        if len(matches) == 1:
            return matches[0]
    raise ModelError(f"unknown {label} {value!r}; known: {format_name_list(options)}")


def format_name_list(items: Iterable[str], max_count: int = 20) -> str:
    """Join the first ``max_count`` names with commas, and state how many more there are."""
    items = list(items)
    suffix = f" and {len(items) - max_count} more" if len(items) > max_count else ""
    return ", ".join(items[:max_count]) + suffix


def validate_kind(value: Any) -> str:
    """Return the member of `INTERVAL_KINDS` that ``value`` matches, or raise `ModelError`."""
    return validate_choice(value, INTERVAL_KINDS, "kind")


def validate_bounds(
    value: Any, default: tuple[float, float] = (0.0, math.inf)
) -> tuple[float, float]:
    """Convert a pair (lower, upper), in which ``None`` means unbounded, to a pair of floats.

    Parameters
    ----------
    value : pair or None
        The argument to validate.
    default : (float, float), default (0, infinity)
        The result if ``value`` itself is ``None``.

    Raises
    ------
    ModelError
        If ``value`` is not a pair of numbers with lower < upper.
    """
    if value is None:
        return default
    try:
        lower, upper = value
    except TypeError, ValueError:
        raise ModelError(f"bounds must be a (lower, upper) pair, got {value!r}") from None
    lower = -math.inf if lower is None else validate_number(lower, "the lower bound", finite=False)
    upper = math.inf if upper is None else validate_number(upper, "the upper bound", finite=False)
    if not lower < upper:
        raise ModelError(f"bounds must have lower < upper, got {value!r}")
    return lower, upper


def resolve_seed(value: Any) -> int:
    """Return the integer seed to use and to record in a result.

    Parameters
    ----------
    value : int, numpy.random.Generator or None
        An integer is the seed itself. A seed is drawn from a generator, or for ``None`` from the
        operating system.

    Raises
    ------
    ModelError
        If ``value`` is negative or has another type.
    """
    if value is None:
        return secrets.randbits(_SEED_BITS)
    if isinstance(value, np.random.Generator):
        return int(value.integers(2**_SEED_BITS))
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < 0:
        raise ModelError(f"seed must be a whole number, 0 or more, got {value!r}")
    return int(value)
