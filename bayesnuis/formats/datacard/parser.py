"""The parser of a counting datacard into a `BinnedModelSpec`.

Each bin becomes a channel with one bin, and each column of the rate line a sample. After all lines
are read, this module resolves their references to one another. It converts formulas to graphs
only to check them: the specification holds their syntax trees.

A *column* is one process in one bin (see `table`). The directives, such as rateParam, param and
gmN, are described in `directives`.
"""

import dataclasses
import graphlib
from collections.abc import Mapping

import numpy as np

from bayesnuis.errors import ModelError
from bayesnuis.formats.datacard.definitions import SIGNAL_STRENGTH, merge_definitions
from bayesnuis.formats.datacard.directives import CardDirectives, FormulaDefinition
from bayesnuis.formats.datacard.formula import find_unused_arguments, parse_formula
from bayesnuis.formats.datacard.signs import SignAnalysis
from bayesnuis.formats.datacard.summary import NoteLog, NoteTemplate, summarize_card
from bayesnuis.formats.datacard.table import RateTable, parse_rate_table
from bayesnuis.formats.datacard.tokens import CardLine, normalize_parameter_name, split_lines
from bayesnuis.formats.text import locate_errors, reject_case_mismatch
from bayesnuis.graph import expression as ex
from bayesnuis.graph import structure
from bayesnuis.graph.expression import Expr
from bayesnuis.models.histogram.formulas import build_formula_graphs
from bayesnuis.models.histogram.spec import (
    MAX_FACTORS_PER_SAMPLE,
    BinnedModelSpec,
    ChannelSpec,
    FormulaFactor,
    FormulaSpec,
    NormFactor,
    ParameterSpec,
    SampleSpec,
)

_SIGNAL_STRENGTH_PARAMETER = ParameterSpec("signal strength", lower=0.0, initial_value=1.0)
_OTHER_POI_NOTE = (
    "The signal strength r is a nuisance parameter unless it is fixed, as by --fix r=1."
)


def parse_datacard(text: str, *, poi: str | None = None) -> BinnedModelSpec:
    """Convert a counting datacard to a specification.

    Parameters
    ----------
    text : str
        The content of the datacard.
    poi : str, optional
        The parameter of interest, by default the signal strength ``r``.

    Returns
    -------
    BinnedModelSpec
        The specification.

    Raises
    ------
    ModelError
        If the datacard is invalid, or uses an unsupported directive. The message gives the line.
    """
    # `lines` is an iterator: the table consumes the head, and the loop gets the remaining lines.
    lines = split_lines(text)
    table = parse_rate_table(lines)
    note_log = NoteLog()
    directives = CardDirectives(table, note_log)
    for line in lines:
        with locate_errors(line):
            directives.parse_line(line)
    table.validate_size("kmax", len(directives.systematic_lines), "nuisance parameters")

    # Resolve the references between lines, and derive the bounds that the card leaves implicit.
    parameters, names_without_range = _declare_parameters(directives, note_log)
    formulas = _parse_formulas(directives.formulas, parameters, note_log)
    formula_graphs = build_formula_graphs(formulas)
    _validate_initial_values(formula_graphs, directives.formulas, parameters)
    samples = _build_samples(table, directives, note_log)
    _check_unused_constraints(directives, parameters, formula_graphs, note_log)
    _apply_signs(SignAnalysis(samples, formula_graphs), parameters, names_without_range)

    poi = poi or SIGNAL_STRENGTH
    notes = note_log.format_notes()
    if poi != SIGNAL_STRENGTH:
        notes.append(_OTHER_POI_NOTE)
    parameter_lines = [*directives.systematic_lines, *directives.free_parameter_lines]
    return BinnedModelSpec(
        channels=tuple(ChannelSpec(name, (n,)) for name, n in table.observed_counts.items()),
        samples=samples,
        parameters=parameters,
        poi=poi,
        is_default_poi=poi == SIGNAL_STRENGTH,
        formulas=formulas,
        notes=tuple(notes),
        inputs=summarize_card(table, parameter_lines),
    )


def _declare_parameters(
    directives: CardDirectives, notes: NoteLog
) -> tuple[dict[str, ParameterSpec], set[str]]:
    """Return all parameters with their groups, and the names of those with no range in the card."""
    parameters = {SIGNAL_STRENGTH: _SIGNAL_STRENGTH_PARAMETER}
    names_without_range = set()
    for name, definitions in directives.definitions.items():
        definition = merge_definitions(name, definitions, notes)
        if definition.has_range:
            parameters[name] = definition.parameter
        # A line for r without a range leaves the default definition of r.
        elif name != SIGNAL_STRENGTH:
            parameters[name] = definition.parameter
            names_without_range.add(name)
    # A flatParam line changes nothing, but a misspelled name on it is an error.
    for raw_name, line in directives.flat_parameters:
        _resolve_parameter_name(raw_name, parameters, line)
    for group, members in directives.groups.items():
        for raw_name, line in members:
            name = _resolve_parameter_name(raw_name, parameters, line)
            parameter = parameters[name]
            if group not in parameter.groups:
                parameters[name] = dataclasses.replace(parameter, groups=(*parameter.groups, group))
    return parameters, names_without_range


def _resolve_parameter_name(
    raw_name: str, parameters: Mapping[str, ParameterSpec], line: CardLine
) -> str:
    """Return the key of ``parameters`` that ``line`` refers to as ``raw_name``."""
    name = normalize_parameter_name(raw_name)
    if name not in parameters:
        raise ModelError(f"{line}: {raw_name!r:.40} is not a parameter of this datacard")
    return name


def _parse_formulas(
    definitions: Mapping[str, FormulaDefinition],
    parameters: Mapping[str, ParameterSpec],
    notes: NoteLog,
) -> dict[str, FormulaSpec]:
    """Return the formulas, each after those that it depends on."""
    dependencies = {
        name: tuple(map(normalize_parameter_name, definition.argument_names))
        for name, definition in definitions.items()
    }
    try:
        sorted_names = list(graphlib.TopologicalSorter(dependencies).static_order())
    except graphlib.CycleError as error:
        name = error.args[1][0]
        raise ModelError(f"{definitions[name].line}: {name!r} depends on itself") from None

    formulas: dict[str, FormulaSpec] = {}
    for name in sorted_names:
        if name not in definitions:
            continue  # the sorted names include the parameters that are arguments
        text, raw_argument_names, line = definitions[name]
        for argument in dependencies[name]:
            if argument not in formulas:
                _resolve_parameter_name(argument, parameters, line)
        with locate_errors(line):
            if name in parameters:
                raise ModelError(f"{name!r} is a formula and also a {parameters[name].kind}")
            body = parse_formula(text, raw_argument_names).body
        formulas[name] = FormulaSpec(dependencies[name], body)
        for argument in find_unused_arguments(text, raw_argument_names):
            notes.add_item(NoteTemplate.UNUSED_ARGUMENT, f"{argument} ({line})")
    return formulas


def _validate_initial_values(
    formula_graphs: Mapping[str, Expr],
    definitions: Mapping[str, FormulaDefinition],
    parameters: Mapping[str, ParameterSpec],
) -> None:
    """Raise if a formula is not finite at the initial values of the parameters."""
    initial_point = np.array([[parameter.initial_value for parameter in parameters.values()]])
    values = ex.evaluate(list(formula_graphs.values()), list(parameters), initial_point, {})
    for name, value in zip(formula_graphs, values, strict=True):
        if not np.isfinite(value).all():
            line = definitions[name].line
            raise ModelError(f"{line}: {name!r} is {value.item()} at the initial values")


def _build_samples(
    table: RateTable, directives: CardDirectives, notes: NoteLog
) -> tuple[SampleSpec, ...]:
    """Return the sample of each column. Its free factors are the gmN, r and the rateParams."""
    factors_by_column: list[list[NormFactor | FormulaFactor]] = [[] for _ in table.columns]
    rates = [column.rate for column in table.columns]
    # The yield of a gmN column is alpha × parameter, so alpha replaces its rate.
    for i, sideband in directives.sidebands.items():
        factors_by_column[i].append(NormFactor(sideband.name))
        rates[i] = sideband.alpha
    for factors, column in zip(factors_by_column, table.columns, strict=True):
        if column.is_signal:
            factors.append(NormFactor(SIGNAL_STRENGTH))
    for name, column_indices in directives.rate_factors:
        factor = FormulaFactor(name) if name in directives.formulas else NormFactor(name)
        for i in column_indices:
            factors = factors_by_column[i]
            if len(factors) > MAX_FACTORS_PER_SAMPLE:
                continue  # the model builder rejects this sample
            if factor in factors:
                notes.add_item(NoteTemplate.REPEATED_FACTOR, name)
            factors.append(factor)
    return tuple(
        SampleSpec(
            column.process,
            column.bin,
            nominal_yields=(rates[i],),
            modifiers=(*factors_by_column[i], *directives.log_normal_factors[i]),
        )
        for i, column in enumerate(table.columns)
    )


def _check_unused_constraints(
    directives: CardDirectives,
    parameters: Mapping[str, ParameterSpec],
    formula_graphs: Mapping[str, Expr],
    notes: NoteLog,
) -> None:
    """Note each param line that no factor uses, or raise if only its letter case is wrong.

    A param line scales nothing itself, so a misspelled one leaves its rateParam unconstrained.
    """
    used_names = {SIGNAL_STRENGTH}
    used_names.update(sideband.name for sideband in directives.sidebands.values())
    used_names.update(name for name, _ in directives.rate_factors if name not in formula_graphs)
    used_names |= structure.collect_parameter_names(list(formula_graphs.values()))
    for name, definitions in directives.definitions.items():
        if parameters[name].kind == "param" and name not in used_names:
            with locate_errors(definitions[0].line):
                reject_case_mismatch(name, used_names)
            notes.add_item(NoteTemplate.UNUSED_CONSTRAINT, name)


def _apply_signs(
    signs: SignAnalysis, parameters: dict[str, ParameterSpec], names_without_range: set[str]
) -> None:
    """Add to ``parameters`` the bounds that a bin's total implies, and mark normalizations.

    A *normalization* has no range in the card, and a yield changes sign with it. It may be negative
    in fits, but not in posteriors.
    """
    # The likelihood is zero below such a bound anyway, and fits converge faster with it.
    non_negative_names = signs.find_implied_non_negative(parameters)
    for name in non_negative_names:
        if parameters[name].initial_value >= 0:
            parameters[name] = dataclasses.replace(parameters[name], lower=0.0)
    for name in signs.find_normalizations() & (names_without_range - non_negative_names):
        parameter = parameters[name]
        # An extArg or param that is centered on 0 is a coefficient of either sign.
        is_zero_rate = parameter.initial_value == 0 and parameter.kind == "rateParam"
        if parameter.initial_value > 0 or is_zero_rate:
            parameters[name] = dataclasses.replace(parameter, is_normalization=True)
