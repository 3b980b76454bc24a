"""The parser of the formulas of rateParam lines, which are in ROOT's notation.

A formula is rewritten in Python's syntax and parsed by `ast`. Only arithmetic and the functions
listed here are converted to a `FormulaSpec`. Nothing is ever executed.
"""

import ast
import math
import re
import warnings
from collections.abc import Mapping, Sequence

from bayesnuis import validation
from bayesnuis.errors import ModelError
from bayesnuis.models.histogram.formulas import build_term_graph
from bayesnuis.models.histogram.spec import (
    FormulaArgument,
    FormulaOperation,
    FormulaSpec,
    FormulaTerm,
)

# These limits bound the time and the recursion that one formula can use.
MAX_FORMULA_LENGTH = 2000
MAX_FORMULA_DEPTH = 100
# An integer literal below this converts to a finite float.
_MAX_CONSTANT = 1e300

# Every name gets a prefix, so that none is a keyword of Python, such as "lambda".
_NAME_PREFIX = "n_"
# This replaces the @ of an argument's index, to make it an identifier.
_INDEX_PREFIX = "at_"

_OPERATORS = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.Pow: "power",
}
# The graph's operation for each lower-case function name.
_UNARY_FUNCTIONS = {
    **{name: name for name in ("exp", "log", "sqrt", "abs", "sin", "cos", "tanh", "erf", "erfc")},
    "fabs": "abs",
    "atan": "arctan",
}
_BINARY_FUNCTIONS = {"pow": "power", "power": "power", "min": "minimum", "max": "maximum"}


def parse_formula(text: str, argument_names: Sequence[str]) -> FormulaSpec:
    """Parse a formula.

    Parameters
    ----------
    text : str
        The formula, such as ``(@0*@1/@2)``.
    argument_names : sequence of str
        The arguments. The formula refers to each by its name, or by its index: ``@0``.

    Returns
    -------
    FormulaSpec
        The syntax tree, with ``argument_names``.

    Raises
    ------
    ModelError
        If the formula is malformed, too large or unsupported, or if it has an integer division
        with a remainder, which ROOT would round down.
    """
    if len(text) > MAX_FORMULA_LENGTH:
        raise ModelError(f"a formula has at most {MAX_FORMULA_LENGTH} characters, got {len(text)}")
    indices_by_identifier = {}
    for i, name in enumerate(argument_names):
        indices_by_identifier[f"{_INDEX_PREFIX}{i}"] = i
        indices_by_identifier[f"{_NAME_PREFIX}{name}"] = i
    try:
        body = _convert_node(_parse_syntax_tree(text), indices_by_identifier, depth=0)
    except ModelError as error:
        raise ModelError(f"the formula {text!r:.80} {error}") from None
    return FormulaSpec(tuple(argument_names), body)


def find_unused_arguments(text: str, argument_names: Sequence[str]) -> list[str]:
    """Return the ``argument_names`` that the formula ``text`` uses neither by index nor by name."""
    tokens = set(re.findall(r"@?\w+", text))
    used_names = {
        name for i, name in enumerate(argument_names) if name in tokens or f"@{i}" in tokens
    }
    return [name for name in argument_names if name not in used_names]


def _parse_syntax_tree(text: str) -> ast.expr:
    """Return Python's syntax tree of a formula, in which every identifier has a prefix."""
    source = text.strip("\"' ").replace("TMath::", "").replace("^", "**")
    if invalid_match := re.search(r"[^A-Za-z0-9_@.+\-*/(), ]", source):
        raise ModelError(f"holds the character {invalid_match[0]!r}, which is not supported")
    # Insert the prefix before each name. The lookbehind skips the "e" of 1e5 and of 1.e5.
    source = re.sub(r"(?<![\w.])(?=[A-Za-z_])", _NAME_PREFIX, source).replace("@", _INDEX_PREFIX)
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source, mode="eval").body
    except SyntaxError, ValueError, RecursionError, MemoryError:
        raise ModelError("is not well formed, or is nested too deeply") from None


def _convert_node(
    node: ast.expr, indices_by_identifier: Mapping[str, int], depth: int
) -> FormulaTerm:
    """Convert a node of Python's syntax tree that has ``depth`` ancestors."""
    if depth == MAX_FORMULA_DEPTH:
        raise ModelError(f"is nested more than {MAX_FORMULA_DEPTH} levels deep")

    def convert_child(child: ast.expr) -> FormulaTerm:
        return _convert_node(child, indices_by_identifier, depth + 1)

    match node:
        case ast.Constant(value=int() | float() as value):
            if not value < _MAX_CONSTANT:
                raise ModelError("holds a number that is too large")
            return float(value)
        case ast.Name(id=identifier):
            if identifier not in indices_by_identifier:
                original = _restore_identifier(identifier)
                raise ModelError(f"uses {original:.40}, which is not among its arguments")
            return FormulaArgument(indices_by_identifier[identifier])
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
            factor = -1.0 if isinstance(sign, ast.USub) else 1.0
            return FormulaOperation("multiply", (convert_child(operand), factor))
        case ast.BinOp(left=left, op=operator, right=right) if type(operator) in _OPERATORS:
            operands = (convert_child(left), convert_child(right))
            term = FormulaOperation(_OPERATORS[type(operator)], operands)
            return _evaluate_integer_term(term) if _has_integer_type(node) else term
        case ast.Call(func=ast.Name(id=identifier), args=arguments, keywords=[]):
            name = _restore_identifier(identifier)
            return _convert_call(name, tuple(map(convert_child, arguments)))
    raise ModelError("may contain only numbers, arguments, + - * / ^ and functions")


def _restore_identifier(identifier: str) -> str:
    """Return an identifier as the formula has it, without the prefix for Python's parser."""
    if identifier.startswith(_NAME_PREFIX):
        return identifier.removeprefix(_NAME_PREFIX)
    return "@" + identifier.removeprefix(_INDEX_PREFIX)


def _has_integer_type(node: ast.expr) -> bool:
    """Return whether C++ would give this expression an integer type."""
    match node:
        case ast.UnaryOp(operand=operand):
            return _has_integer_type(operand)
        case ast.BinOp(op=ast.Pow()):
            return False
        case ast.BinOp(left=left, right=right):
            return _has_integer_type(right) and _has_integer_type(left)
    return isinstance(node, ast.Constant) and isinstance(node.value, int)


def _evaluate_integer_term(term: FormulaTerm) -> float:
    """Return the value of an operation on integer constants, which must have no remainder."""
    value = float(build_term_graph(term, []).detail[0])
    if not value.is_integer():
        raise ModelError("divides integers, which ROOT rounds down; write 1.0/2 for 1/2")
    return value


def _convert_call(name: str, operands: tuple[FormulaTerm, ...]) -> FormulaTerm:
    """Convert a call of the function ``name``, in any letter case."""
    key = name.lower()
    if len(operands) == 1 and key == "log10":
        return FormulaOperation("divide", (FormulaOperation("log", operands), math.log(10)))
    if len(operands) == 1 and key in _UNARY_FUNCTIONS:
        return FormulaOperation(_UNARY_FUNCTIONS[key], operands)
    if len(operands) == 2 and key in _BINARY_FUNCTIONS:
        return FormulaOperation(_BINARY_FUNCTIONS[key], operands)
    raise ModelError(
        f"calls {name:.40} with {len(operands)} arguments; known: "
        f"{validation.format_name_list([*_UNARY_FUNCTIONS, 'log10'])} of one, "
        f"{validation.format_name_list(_BINARY_FUNCTIONS)} of two"
    )
