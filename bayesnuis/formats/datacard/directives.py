"""The lines of a datacard below its rates, each of the form ``name directive arguments``.

These lines may refer to one another in any order. `CardDirectives` validates each line and records
its content; `parser` resolves the references afterwards.

A *column* is one process in one bin (see `table`). For a card with two columns::

    lumi   lnN        1.02  0.95/1.04     # factors kappa or down/up at ±1 sigma, by column
    wide   lnU        -     2.0           # the same, with a uniform parameter; "-" is no effect
    stat   gmN 16     -     0.2           # 16 sideband events; the yield is alpha = 0.2 times them
    scale  rateParam  sr bkg 1.0 [0,5]    # a free factor on the process bkg in the bin sr
    ratio  rateParam  sr bkg @0/@1 a,b    # a factor that is a formula in a and b
    a      extArg     1.0 [0,5]           # a free parameter for formulas
    b      param      1.0 0.1             # a Gaussian constraint: mean and sigma
    scale  flatParam                      # no effect
    theory group = lumi wide              # a named set of parameters
"""

import fnmatch
import re
from collections.abc import Collection
from typing import NamedTuple

from bayesnuis import validation
from bayesnuis.errors import ModelError
from bayesnuis.formats.datacard.definitions import (
    SIGNAL_STRENGTH,
    ParameterDefinition,
    append_definition,
    parse_free_definition,
    parse_param_definition,
)
from bayesnuis.formats.datacard.summary import NoteLog, NoteTemplate
from bayesnuis.formats.datacard.table import RateTable
from bayesnuis.formats.datacard.tokens import (
    DIRECTIVES,
    SUPPORTED_DIRECTIVES,
    CardLine,
    is_column_entry,
    is_dash,
    join_range_words,
    normalize_parameter_name,
    parse_number,
    validate_decoded_names,
)
from bayesnuis.models import kappas
from bayesnuis.models.histogram.spec import (
    LogNormalFactor,
    NormalConstraint,
    ParameterSpec,
    PoissonConstraint,
)

# The reciprocal of a kappa is a factor too, and must be within the limit on a number's magnitude.
_MIN_KAPPA = 1e-150
# A card rounds its numbers, so N × alpha of a gmN may differ from the rate by this fraction of the
# rate (or of 1, if that is larger), or by one sideband event.
_SIDEBAND_RATE_TOLERANCE = 0.05
# A gmN with a count of 0 starts here, inside its bounds.
_MIN_SIDEBAND_INITIAL_VALUE = 0.5

_LOG_NORMAL_PARAMETERS = {
    "lnN": ParameterSpec("lnN", constraint=NormalConstraint(0.0, 1.0)),
    "lnU": ParameterSpec("lnU", lower=-1.0, upper=1.0),
}


class FormulaDefinition(NamedTuple):
    """The formula of a rateParam line, not yet parsed, with its arguments as written."""

    text: str
    argument_names: list[str]
    line: CardLine


class SidebandEffect(NamedTuple):
    """A gmN entry: the column's yield is ``alpha`` times the parameter ``name``."""

    name: str
    alpha: float


class CardDirectives:
    """The content of the lines below the rates, which `parse_line` adds one at a time.

    Parameters
    ----------
    table : RateTable
        The head of the card.
    notes : NoteLog
        Receives the entries that are implausible.

    Attributes
    ----------
    definitions : dict of str to list of ParameterDefinition
        The distinct definitions of each parameter.
    formulas : dict of str to FormulaDefinition
        The formulas, by name.
    log_normal_factors : list of list of LogNormalFactor
        The lnN and lnU entries of each column.
    sidebands : dict of int to SidebandEffect
        The gmN entry of each column index that has one.
    rate_factors : list of (str, list of int)
        For each rateParam line, its parameter or formula and the column indices that it scales.
    groups : dict of str to list of (str, CardLine)
        The members of each group as written, each with the line that adds it.
    flat_parameters : list of (str, CardLine)
        The name on each flatParam line as written, with the line.
    systematic_lines : list of CardLine
        The lnN, lnU, gmN and param lines, which kmax counts.
    free_parameter_lines : list of CardLine
        The rateParam and extArg lines.
    """

    def __init__(self, table: RateTable, notes: NoteLog) -> None:
        self.definitions: dict[str, list[ParameterDefinition]] = {}
        self.formulas: dict[str, FormulaDefinition] = {}
        self.log_normal_factors: list[list[LogNormalFactor]] = [[] for _ in table.columns]
        self.sidebands: dict[int, SidebandEffect] = {}
        self.rate_factors: list[tuple[str, list[int]]] = []
        self.groups: dict[str, list[tuple[str, CardLine]]] = {}
        self.flat_parameters: list[tuple[str, CardLine]] = []
        self.systematic_lines: list[CardLine] = []
        self.free_parameter_lines: list[CardLine] = []
        self._columns = table.columns
        self._notes = notes
        # By parameter name and column index.
        self._effect_lines: dict[tuple[str, int], CardLine] = {}
        # By bin, and then by process.
        self._column_indices: dict[str, dict[str, int]] = {
            name: {} for name in table.observed_counts
        }
        for i, column in enumerate(table.columns):
            self._column_indices[column.bin][column.process] = i

    def parse_line(self, line: CardLine) -> None:
        """Record one line.

        Raises
        ------
        ModelError
            If it is malformed or unsupported, or conflicts with an earlier line.
        """
        directive = _identify_directive(line)
        # This suffix concerns only some of Combine's methods.
        raw_name = line.words[0].removesuffix("[nofloat]")
        validate_decoded_names([raw_name])
        name = normalize_parameter_name(raw_name)
        arguments = line.words[2:]
        match directive:
            case "group":
                self._parse_group(raw_name, arguments, line)
            case "flatParam":
                self.flat_parameters.append((raw_name, line))
            case "rateParam":
                self.free_parameter_lines.append(line)
                self._parse_rate_parameter(name, join_range_words(arguments), line)
            case "extArg":
                self.free_parameter_lines.append(line)
                words = join_range_words(arguments)
                self._add_definition(name, parse_free_definition(name, directive, words, line))
            case _:
                self.systematic_lines.append(line)
                self._parse_systematic(name, directive, arguments, line)

    def _add_definition(self, name: str, definition: ParameterDefinition) -> None:
        """Record one line's definition of ``name``, which must be compatible with earlier ones."""
        append_definition(name, self.definitions.setdefault(name, []), definition)

    def _parse_systematic(
        self, name: str, directive: str, arguments: list[str], line: CardLine
    ) -> None:
        """Record an lnN, lnU, gmN or param line."""
        if name == SIGNAL_STRENGTH:
            raise ModelError(f"{name!r} is already a signal strength")
        if directive == "param":
            definition = parse_param_definition(join_range_words(arguments), line)
        elif directive == "gmN":
            definition = ParameterDefinition(
                self._parse_sideband(name, arguments, line), True, line
            )
        else:
            self._parse_log_normal(name, directive, arguments, line)
            definition = ParameterDefinition(_LOG_NORMAL_PARAMETERS[directive], True, line)
        self._add_definition(name, definition)

    def _parse_column_entries(self, words: list[str], line: CardLine) -> list[tuple[int, str]]:
        """Return the column index and the text of each entry that is not a dash.

        A comment may follow the last column. It gets a note if it begins like another entry.
        """
        column_count = len(self._columns)
        entries, comment = words[:column_count], words[column_count:]
        if len(entries) < column_count or (comment and all(map(is_column_entry, comment))):
            raise ModelError(
                f"{len(words)} entries for the {column_count} columns of the rate line"
            )
        if comment and not is_dash(comment[0]) and is_column_entry(comment[0]):
            self._notes.add_item(NoteTemplate.SURPLUS_ENTRY, str(line))
        # This is `is_dash` inlined, since a large card has millions of entries.
        return [(i, word) for i, word in enumerate(entries) if word.strip("-")]

    def _register_effect(self, name: str, column_index: int, line: CardLine) -> None:
        """Raise if another line of the parameter ``name`` already affects this column."""
        first_line = self._effect_lines.setdefault((name, column_index), line)
        if first_line is not line:
            column = self._columns[column_index]
            raise ModelError(
                f"{name!r} is already defined on {first_line} for {column.process!r} in bin "
                f"{column.bin!r}; remove one entry, or rename one line"
            )

    def _parse_log_normal(
        self, name: str, directive: str, arguments: list[str], line: CardLine
    ) -> None:
        """Record the entries, ``kappa`` or ``down/up``, of an lnN or lnU line."""
        for column_index, word in self._parse_column_entries(arguments, line):
            factors = [parse_number(part, "kappa") for part in word.split("/", 1)]
            if factors in ([0], [1]):  # Combine reads 0 as a dash
                continue
            if min(factors) < _MIN_KAPPA:
                raise ModelError(f"kappa must be positive, got {word}")
            self._register_effect(name, column_index, line)
            if len(factors) == 2:
                down, up = factors
                is_implausible = kappas.is_likely_relative_uncertainty(down, up)
            else:
                down, up = 1 / factors[0], factors[0]
                # A wide lnU is the standard way to leave a process free.
                is_percentage = directive == "lnN" and up >= kappas.MIN_PERCENTAGE
                is_implausible = up < kappas.MAX_RELATIVE_UNCERTAINTY or is_percentage
            if is_implausible:
                self._notes.add_implausible_factor(f"{name} ({directive} {word}, {line})")
            self.log_normal_factors[column_index].append(LogNormalFactor(name, down, up))

    def _parse_sideband(self, name: str, arguments: list[str], line: CardLine) -> ParameterSpec:
        """Record the entries of a gmN line, and return its parameter: the sideband's rate."""
        label = "the count of a gmN"
        count = validation.validate_count(
            parse_number(arguments[0] if arguments else "", label), label
        )
        for column_index, word in self._parse_column_entries(arguments[1:], line):
            alpha = validation.validate_non_negative(parse_number(word, "alpha"), "alpha")
            if alpha == 0:
                continue
            self._register_effect(name, column_index, line)
            column = self._columns[column_index]
            column_label = f"{column.process!r} in bin {column.bin!r}"
            # The rate line must agree with count × alpha, which replaces it.
            tolerance = max(_SIDEBAND_RATE_TOLERANCE * max(column.rate, 1), alpha)
            if abs(alpha * count - column.rate) > tolerance:
                raise ModelError(
                    f"N × alpha = {count * alpha:g} is not the rate {column.rate:g} of "
                    f"{column_label}"
                )
            first_effect = self.sidebands.setdefault(column_index, SidebandEffect(name, alpha))
            if first_effect.name != name:
                raise ModelError(f"{column_label} already has the gmN {first_effect.name!r}")
        return ParameterSpec(
            "gmN",
            lower=0.0,
            initial_value=max(count, _MIN_SIDEBAND_INITIAL_VALUE),
            constraint=PoissonConstraint(observed=count, tau=1.0),
        )

    def _parse_rate_parameter(self, name: str, arguments: list[str], line: CardLine) -> None:
        """Record a rateParam line, which defines a free parameter or a formula."""
        if len(arguments) < 3:
            raise ModelError(
                "write 'name rateParam bin process value [low,high]' "
                "or 'name rateParam bin process formula arguments'"
            )
        bin_pattern, process_pattern, *words = arguments
        self.rate_factors.append((name, self._find_columns(bin_pattern, process_pattern)))
        # A value, with or without a range, is a free parameter. Otherwise the last word lists the
        # arguments of a formula.
        if len(words) == 1 or words[-1].startswith("["):
            self._add_definition(name, parse_free_definition(name, "rateParam", words, line))
            return
        text, argument_names = " ".join(words[:-1]), words[-1].split(",")
        first = self.formulas.setdefault(name, FormulaDefinition(text, argument_names, line))
        if first.text != text or first.argument_names != argument_names:
            raise ModelError(f"{name!r} has another formula on {first.line}")

    def _find_columns(self, bin_pattern: str, process_pattern: str) -> list[int]:
        """Return the indices of the columns that a rateParam line selects, at least one."""
        is_glob = bool(re.search(r"[*?]", bin_pattern + process_pattern))
        column_indices = []
        for bin_name in _match_names(bin_pattern, self._column_indices, is_glob):
            indices_by_process = self._column_indices[bin_name]
            for process in _match_names(process_pattern, indices_by_process, is_glob):
                column_indices.append(indices_by_process[process])
        if not column_indices:
            raise ModelError(f"no process {process_pattern!r:.40} is in a bin {bin_pattern!r:.40}")
        return column_indices

    def _parse_group(self, name: str, arguments: list[str], line: CardLine) -> None:
        """Record a line that defines a group, or adds members to it."""
        if len(arguments) < 2 or arguments[0] not in ("=", "+="):
            raise ModelError("write 'name group = members' or 'name group += members'")
        operator, *members = arguments
        is_defined = name in self.groups
        if operator != ("+=" if is_defined else "="):
            state = "already" if is_defined else "not yet"
            raise ModelError(f"the group {name!r} is {state} defined; '=' defines and '+=' adds")
        self.groups.setdefault(name, []).extend((member, line) for member in members)


def _identify_directive(line: CardLine) -> str:
    """Return the canonical spelling of a line's directive, which must be supported."""
    if len(line.words) < 2:
        raise ModelError(f"{line.words[0]!r:.40} is not a nuisance parameter or a directive")
    name, keyword = line.words[:2]
    directive = DIRECTIVES.get(keyword.lower(), keyword)
    if directive in SUPPORTED_DIRECTIVES:
        return directive
    if name.lower() == "shapes":
        raise ModelError("a shapes line must come before the rate line")
    label = "nuisance edit" if directive == "edit" else directive
    reason = ", because it needs ROOT shapes" if label.startswith(("shape", "autoMC")) else ""
    raise ModelError(
        f"{label!r:.40} is not supported{reason}; "
        f"supported: {validation.format_name_list(SUPPORTED_DIRECTIVES)}"
    )


def _match_names(pattern: str, names: Collection[str], is_glob: bool) -> list[str]:
    """Return the ``names`` that match ``pattern``, which is literal unless ``is_glob``."""
    if is_glob and re.search(r"[*?[]", pattern):
        return [name for name in names if fnmatch.fnmatchcase(name, pattern)]
    return [pattern] if pattern in names else []
