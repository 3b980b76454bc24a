"""The definitions of a datacard's parameters, and Combine's rules for merging them.

Several lines may define one parameter: a rateParam line for each bin, for example, and a param
line that constrains it.

A *directive* is the second word of a line. ``rateParam`` and ``extArg`` define a free parameter,
``param`` gives one a Gaussian constraint, and the *column directives* ``lnN``, ``lnU`` and ``gmN``
have an entry for each column of the rate line. `directives` has examples.
"""

import math
from typing import NamedTuple

from bayesnuis import validation
from bayesnuis.errors import ModelError
from bayesnuis.formats.datacard.summary import NoteLog, NoteTemplate
from bayesnuis.formats.datacard.tokens import COLUMN_DIRECTIVES, CardLine, parse_number, parse_range
from bayesnuis.models.histogram.spec import (
    Constraint,
    NormalConstraint,
    ParameterSpec,
    SplitNormalConstraint,
)

SIGNAL_STRENGTH = "r"


class ParameterDefinition(NamedTuple):
    """A parameter as one line defines it.

    Attributes
    ----------
    parameter : ParameterSpec
        The settings, with the line's directive as ``kind``.
    has_range : bool
        Whether the line gives a range or ``[const]``, or its directive implies the range.
    line : CardLine
        The line.
    """

    parameter: ParameterSpec
    has_range: bool
    line: CardLine


def parse_free_definition(
    name: str, directive: str, words: list[str], line: CardLine
) -> ParameterDefinition:
    """Parse the words ``value``, ``value [low,high]`` or ``value [const]`` of a free parameter.

    Parameters
    ----------
    name : str
        The parameter.
    directive : {"rateParam", "extArg"}
        The line's directive.
    words : list of str
        The words of ``line`` from the value on, with a range as one word.
    line : CardLine
        The line.

    Returns
    -------
    ParameterDefinition
        Unbounded, unless ``words`` has a range.
    """
    if words and ":" in words[0]:
        raise ModelError(f"{directive} from the workspace {words[0]!r:.80} needs ROOT")
    if len(words) not in (1, 2):
        raise ModelError(f"{directive} takes a value and an optional range: 1.0 [0,5]")
    initial_value = parse_number(words[0], f"the value of {name!r}")
    has_range = len(words) == 2
    is_fixed = has_range and words[1] == "[const]"
    lower, upper = -math.inf, math.inf
    if has_range and not is_fixed:
        lower, upper = parse_range(words[1])
    parameter = ParameterSpec(directive, lower, upper, initial_value, is_fixed=is_fixed)
    return ParameterDefinition(parameter, has_range, line)


def parse_param_definition(words: list[str], line: CardLine) -> ParameterDefinition:
    """Parse the words ``mean sigma`` or ``mean -low/+high`` of a param line.

    The parameter is unbounded unless a range follows, as one word.
    """
    if len(words) < 2:
        raise ModelError("write 'name param mean sigma' or 'name param mean -low/+high'")
    mean = parse_number(words[0], "the mean")
    widths = words[1].split("/", 1)
    if len(widths) == 2:
        if not (widths[0].startswith("-") and widths[1].startswith("+")):
            raise ModelError(f"asymmetric errors are written -low/+high, got {words[1]!r:.40}")
        widths = [width[1:] for width in widths]
    sigmas = [
        validation.validate_positive(parse_number(width, "sigma"), "sigma") for width in widths
    ]
    sigma_below, sigma_above = sigmas[0], sigmas[-1]
    constraint: Constraint = NormalConstraint(mean, sigma_below)
    if sigma_above != sigma_below:
        constraint = SplitNormalConstraint(mean, sigma_below, sigma_above)
    parameter = ParameterSpec("param", initial_value=mean, constraint=constraint)
    has_range = len(words) > 2
    if has_range:
        parameter = parameter.with_bounds(*parse_range(" ".join(words[2:])))
    return ParameterDefinition(parameter, has_range, line)


def append_definition(
    name: str, definitions: list[ParameterDefinition], new_definition: ParameterDefinition
) -> None:
    """Append a definition of a parameter, unless an equal one is already there.

    Parameters
    ----------
    name : str
        The name of the parameter, for error messages.
    definitions : list of ParameterDefinition
        Its definitions on earlier lines. The list is modified in place.
    new_definition : ParameterDefinition
        Its definition on the current line.

    Raises
    ------
    ModelError
        If ``new_definition`` is invalid, or conflicts with an earlier one.
    """
    new_parameter = new_definition.parameter
    new_parameter.validate_values(name)
    is_repeated = False
    # A column directive excludes every other directive, and a constraint every different one of
    # its kind. Other differences are valid, and `merge_definitions` resolves them.
    for parameter, has_range, line in definitions:
        if parameter.kind != new_parameter.kind:
            if parameter.kind in COLUMN_DIRECTIVES or new_parameter.kind in COLUMN_DIRECTIVES:
                raise ModelError(f"{name!r} is already a {parameter.kind}, on {line}")
        elif parameter == new_parameter:
            is_repeated |= has_range == new_definition.has_range
        elif parameter.constraint is not None:
            raise ModelError(f"{name!r} is already defined on {line}, with other values")
    # One line for each of many bins is common, and repeats one definition.
    if not is_repeated:
        definitions.append(new_definition)


def merge_definitions(
    name: str, definitions: list[ParameterDefinition], notes: NoteLog
) -> ParameterDefinition:
    """Return the effective definition of a parameter: a param line's, or else the first.

    This is Combine's rule, except that a param line without a range takes that of the first other
    line.

    Parameters
    ----------
    name : str
        The name of the parameter, for the notes.
    definitions : list of ParameterDefinition
        Its definitions in the order of the card, at least one.
    notes : NoteLog
        Receives each line whose range is overridden.

    Returns
    -------
    ParameterDefinition
    """
    param_definitions = [item for item in definitions if item.parameter.kind == "param"]
    merged = (param_definitions or definitions)[0]
    if param_definitions and not merged.has_range:
        # Combine would replace a declared range by ±4 sigma, which the card does not declare.
        other = next((item for item in definitions if item is not merged), merged)
        if other.has_range and not other.parameter.is_fixed:
            parameter = merged.parameter.with_bounds(other.parameter.lower, other.parameter.upper)
            merged = ParameterDefinition(parameter, True, merged.line)
    for parameter, has_range, line in definitions:
        if has_range and _get_range(parameter) != _get_range(merged.parameter):
            notes.add_item(NoteTemplate.OVERRIDDEN_RANGE, f"{line} ({name})")
    return merged


def _get_range(parameter: ParameterSpec) -> tuple[float, float]:
    """Return the range of values that ``parameter`` can take, a single one if it is fixed."""
    if parameter.is_fixed:
        return parameter.initial_value, parameter.initial_value
    return parameter.lower, parameter.upper
