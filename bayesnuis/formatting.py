"""Rounding and formatting of numbers for the terminal and for publication.

A precision is specified as the decimal *exponent* of the last printed digit: −2 prints 3.14.
Rounding is half-up on the shortest decimal representation of a float, so 0.145 gives 0.15.

A *numerical error* is the error of a calculation, such as a Monte Carlo error. PDG is the Particle
Data Group, whose rounding rule is in `compute_pdg_exponent`.
"""

import math
from decimal import ROUND_HALF_UP, Context, Decimal

from bayesnuis.errors import ModelError

DEFAULT_DIGITS = 6  # significant digits of a number in the terminal
LIMIT_DIGITS = 3  # significant digits of a limit

# Has enough digits to round any float at the last digit of any other float.
_EXACT_CONTEXT = Context(prec=800, rounding=ROUND_HALF_UP)
# Numbers whose leading digit has an exponent outside this range use scientific notation.
_MIN_FIXED_POINT_EXPONENT = -4
_MAX_FIXED_POINT_EXPONENT = 9
_PDG_TWO_DIGIT_LIMIT = 3.55  # an error with a smaller mantissa keeps two digits


def format_number(value: float, error: float = 0.0, max_digits: int = DEFAULT_DIGITS) -> str:
    """Format a number in ``g`` notation, without the digits that its error makes meaningless.

    Parameters
    ----------
    value : float
        The number. NaN is formatted as ``"-"``.
    error : float, default 0
        Its numerical error. No digit beyond the first digit of ``error`` is printed.
    max_digits : int, default 6
        The maximum number of significant digits.

    Returns
    -------
    str
        For example ``"3.14"`` for the value 3.14159 with the error 0.02.
    """
    if math.isnan(value):
        return "-"
    if value != 0 and math.isfinite(value) and 0 < error < math.inf:
        digit_count = math.floor(math.log10(abs(value))) - math.floor(math.log10(error)) + 1
        digit_count = min(max(digit_count, 1), max_digits)
        value = float(f"{value:.{digit_count}g}")
    return f"{value:.{max_digits}g}"


def compute_pdg_exponent(error: float) -> int:
    """Compute the exponent of the last digit to print, by the Particle Data Group's rule.

    If the three leading digits of ``error`` are 100 to 354 it keeps two digits, and from 355 to
    949 one. From 950 it is rounded to 1000 and keeps two (Review of Particle Physics,
    Introduction, 5.3).
    """
    mantissa, exponent = f"{error:.2e}".split("e")
    if float(mantissa) < _PDG_TWO_DIGIT_LIMIT:
        return int(exponent) - 1
    return int(exponent)


def compute_last_digit_exponent(value: float, digits: int) -> int:
    """Compute the exponent of the last of ``digits`` significant digits of ``value``.

    The result is 0 if ``value`` is 0 or is not finite.
    """
    if not value or not math.isfinite(value):
        return 0
    leading_exponent = int(f"{value:.{digits - 1}e}".split("e")[1])
    return leading_exponent - digits + 1


def format_to_exponent(value: float, exponent: int) -> str:
    """Format ``value`` rounded to a multiple of 10^``exponent``. NaN is ``-``, infinity ``∞``."""
    if math.isnan(value):
        return "-"
    if math.isinf(value):
        return "∞" if value > 0 else "-∞"
    rounded = _round_to_exponent(value, exponent)
    # Zero has no scientific notation, so a long row of zeros is shortened to "0".
    if not rounded and (value == 0 or exponent < _MIN_FIXED_POINT_EXPONENT):
        return "0"
    return _format_decimals([rounded], "{}")


def pdg_round(value: float, error: float, error_down: float | None = None) -> str:
    """Format a value and its uncertainty, rounded by the Particle Data Group's rule.

    Parameters
    ----------
    value : float
        The central value.
    error : float
        The uncertainty, or the upward uncertainty if ``error_down`` is specified.
    error_down : float, optional
        The downward uncertainty, as a positive number. By default it equals ``error``.

    Returns
    -------
    str
        ``value ± error``, or ``value +error −error_down`` if the rounded uncertainties differ.
        If both are 0, ``value`` alone.

    Raises
    ------
    ModelError
        If an argument is not finite, or an uncertainty is negative.

    Examples
    --------
    >>> pdg_round(0.827, 0.119), pdg_round(0.827, 0.367)
    ('0.83 ± 0.12', '0.8 ± 0.4')
    """
    errors = [error] if error_down is None else [error, error_down]
    if not (math.isfinite(value) and all(0 <= side_error < math.inf for side_error in errors)):
        raise ModelError(f"need a finite value and errors of 0 or more, got {value} and {errors}")
    if not any(errors):
        return f"{value:.15g}"
    exponent = min(compute_pdg_exponent(side_error) for side_error in errors if side_error)
    rounded = [_round_to_exponent(number, exponent) for number in (value, *errors)]
    if rounded[1] == rounded[-1]:
        return _format_decimals(rounded[:2], "{} ± {}")
    return _format_decimals(rounded, "{} +{} −{}")


def format_significant_digits(value: float, digits: int = LIMIT_DIGITS, error: float = 0.0) -> str:
    """Format ``value`` with at most ``digits`` significant digits, keeping trailing zeros.

    Parameters
    ----------
    value : float
        The number.
    digits : int, default 3
        The maximum number of significant digits.
    error : float, default 0
        The numerical error of ``value``. No digit beyond its first digit is printed.

    Returns
    -------
    str
        For example ``"2.50"`` for 2.5.
    """
    exponent = _limit_exponent_by_error(value, compute_last_digit_exponent(value, digits), error)
    return format_to_exponent(value, exponent)


def format_interval_ends(lower: float, upper: float, error: float = 0.0) -> tuple[str, str]:
    """Format the two ends of an interval.

    Each has `LIMIT_DIGITS` significant digits, or the PDG precision for half the interval's width
    if that is finer.

    Parameters
    ----------
    lower, upper : float
        The ends, which may be infinite.
    error : float, default 0
        Their numerical error. No digit beyond its first digit is printed.

    Returns
    -------
    (str, str)
        The lower and the upper end.
    """
    half_width = (upper - lower) / 2
    pdg_exponent = compute_pdg_exponent(half_width) if 0 < half_width < math.inf else math.inf

    def format_end(value: float) -> str:
        exponent = int(min(compute_last_digit_exponent(value, LIMIT_DIGITS), pdg_exponent))
        return format_to_exponent(value, _limit_exponent_by_error(value, exponent, error))

    return format_end(lower), format_end(upper)


def _compute_leading_exponent(value: float) -> int:
    """Compute the decimal exponent of the first significant digit of ``value``."""
    return Decimal(repr(float(value))).adjusted()


def _limit_exponent_by_error(value: float, exponent: int, error: float) -> int:
    """Raise ``exponent`` to that of the first digit of ``error``, but keep one digit."""
    if not (0 < error < math.inf and value and math.isfinite(value)):
        return exponent
    return max(exponent, min(_compute_leading_exponent(error), _compute_leading_exponent(value)))


def _round_to_exponent(value: float, exponent: int) -> Decimal:
    """Round ``value`` to a multiple of 10^``exponent``. A result of 0 has no minus sign."""
    quantum = Decimal(1).scaleb(exponent)
    rounded = Decimal(repr(float(value))).quantize(quantum, context=_EXACT_CONTEXT)
    return rounded or rounded.copy_abs()


def _format_decimals(numbers: list[Decimal], template: str) -> str:
    """Insert ``numbers`` in ``template``, with a common power of ten if they are large or small."""
    exponent = max((number.adjusted() for number in numbers if number), default=0)
    if _MIN_FIXED_POINT_EXPONENT <= exponent <= _MAX_FIXED_POINT_EXPONENT:
        return template.format(*(f"{number:f}" for number in numbers))
    mantissas = [number.scaleb(-exponent, _EXACT_CONTEXT) for number in numbers]
    text = template.format(*(f"{mantissa:f}" for mantissa in mantissas))
    return f"({text})e{exponent}" if len(numbers) > 1 else f"{text}e{exponent}"
