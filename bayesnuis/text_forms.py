"""Parses numbers, and distributions that are written as text such as ``uniform:0:10``.

Such a text is a *form*: a name and its arguments, separated by colons.
"""

import math
from collections.abc import Mapping

from bayesnuis.errors import ModelError


def parse_number(text: str, label: str, *, finite: bool = True) -> float:
    """Parse one number, or raise `ModelError`. NaN is always rejected.

    Parameters
    ----------
    text : str
        The number. It may have the Unicode minus sign.
    label : str
        The source of ``text`` in error messages, such as ``"--prior"``.
    finite : bool, default True
        Whether to reject infinity.

    Returns
    -------
    float
    """
    try:
        value = float(text.replace("−", "-"))
    except ValueError:
        value = math.nan
    if math.isnan(value):
        raise ModelError(f"{label} needs a number, got {text!r:.60}")
    if finite and math.isinf(value):
        raise ModelError(f"{label} needs a finite number, got {text!r:.60}")
    return value


def split_form(text: str, label: str, syntax_by_name: Mapping[str, str]) -> tuple[str, list[str]]:
    """Split ``name:argument:...``, and check the name and the number of arguments.

    Parameters
    ----------
    text : str
        The form. The case of its name is ignored.
    label : str
        The source of ``text`` in error messages, such as ``"--prior"``.
    syntax_by_name : mapping of str to str
        The arguments of each form, such as ``"EXPONENT[:LOW:HIGH]"``. Those in brackets are
        optional.

    Returns
    -------
    name : str
        A key of ``syntax_by_name``.
    arguments : list of str
        The arguments, not yet parsed. They include all of the optional ones, or none.
    """
    name, *arguments = text.split(":")
    name = name.strip().lower()
    if name not in syntax_by_name:
        forms = ", ".join(f"{name}:{syntax}" for name, syntax in syntax_by_name.items())
        raise ModelError(f"{label} has the unknown form {text!r:.60}; known: {forms}")
    syntax = syntax_by_name[name]
    required_syntax = syntax.partition("[")[0]
    if len(arguments) not in (required_syntax.count(":") + 1, syntax.count(":") + 1):
        raise ModelError(f"{label} needs {name}:{syntax}, got {text!r:.60}")
    return name, arguments
