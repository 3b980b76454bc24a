"""Expressions that can be both evaluated and printed as Python source code.

A report computes through these, so the cells of its notebook are the code that gave its outputs.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Variable:
    """A ``value`` that the notebook refers to by ``name``."""

    name: str
    value: Any


class Call:
    """A call to the public interface.

    Parameters
    ----------
    name : str
        The source code of the function, such as ``"bn.interval"``.
    function : callable
        The function itself.
    *arguments, **options
        Its arguments: each a `Variable`, a `Call`, a value whose ``repr`` is source code, or a
        list of those.
    """

    def __init__(self, name: str, function: Any, /, *arguments: Any, **options: Any) -> None:
        self.name = name
        self.function = function
        self.arguments = arguments
        self.options = options

    def __repr__(self) -> str:
        arguments = [format_expression(argument) for argument in self.arguments]
        options = [f"{key}={format_expression(value)}" for key, value in self.options.items()]
        return f"{self.name}({', '.join(arguments + options)})"


def evaluate_expression(expression: Any) -> Any:
    """Return the value of a `Variable`, a `Call`, a plain value, or a list of those."""
    if isinstance(expression, list):
        return [evaluate_expression(item) for item in expression]
    if isinstance(expression, Call):
        options = {key: evaluate_expression(value) for key, value in expression.options.items()}
        return expression.function(*map(evaluate_expression, expression.arguments), **options)
    return expression.value if isinstance(expression, Variable) else expression


def format_expression(expression: Any) -> str:
    """Return the source code of a `Variable`, a `Call`, a plain value, or a list of those."""
    if isinstance(expression, list):
        return f"[{', '.join(map(format_expression, expression))}]"
    return expression.name if isinstance(expression, Variable) else repr(expression)
