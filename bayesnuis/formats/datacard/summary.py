"""The description of a datacard: notes on implausible lines, and rows that summarize the card.

A *note* is a warning that is printed with every result of the model. The *head* of a card and its
*columns* are described in `table`, and its directives in `directives`.
"""

from collections.abc import Sequence
from enum import StrEnum

from bayesnuis import validation
from bayesnuis.formats.datacard.table import RateTable
from bayesnuis.formats.datacard.tokens import COLUMN_DIRECTIVES, DIRECTIVES, CardLine, is_dash
from bayesnuis.models import kappas

# The summary lists this many rates, and this many lines.
_MAX_ROW_COUNT = 200


class NoteTemplate(StrEnum):
    """The text of a note, with ``{}`` for the list of names or lines that it concerns."""

    SURPLUS_ENTRY = "The number after the last column of {} is read as a comment, as in Combine."
    OVERRIDDEN_RANGE = (
        "The range or constant value on {} is not applied: as in Combine, a param line's range "
        "decides, or else the first line of that name."
    )
    REPEATED_FACTOR = (
        "Several lines apply {} to one process, which is scaled once for each, as in Combine."
    )
    UNUSED_ARGUMENT = "A formula does not use its argument {}."
    UNUSED_CONSTRAINT = "The param line of {} has no effect: no rateParam or formula uses it."


class NoteLog:
    """The input that is implausible or has no effect, collected into one note of each kind."""

    def __init__(self) -> None:
        self._implausible_factors: list[str] = []
        self._items_by_template: dict[NoteTemplate, list[str]] = {}

    def add_item(self, template: NoteTemplate, item: str) -> None:
        """Record a name or a line that the note ``template`` concerns."""
        self._items_by_template.setdefault(template, []).append(item)

    def add_implausible_factor(self, item: str) -> None:
        """Record an entry that is probably a relative uncertainty or a percentage."""
        self._implausible_factors.append(item)

    def format_notes(self) -> list[str]:
        """Return the note on implausible factors, and then the others in order of first use."""
        notes = kappas.describe_implausible_factors(self._implausible_factors)
        for template, items in self._items_by_template.items():
            notes.append(template.format(validation.format_name_list(dict.fromkeys(items), 5)))
        return notes


def summarize_card(table: RateTable, lines: Sequence[CardLine]) -> tuple[tuple[str, str], ...]:
    """Return (name, value) rows with each rate and each parameter's effect, in the card's terms.

    Parameters
    ----------
    table : RateTable
        The head of the card.
    lines : sequence of CardLine
        The validated lines that define parameters or formulas.

    Returns
    -------
    tuple of (str, str)
        Rows such as ``("lumi", "lnN 1.02 on signal")``: first the rates, and then the lines.
    """
    has_several_bins = len(table.observed_counts) > 1
    column_labels = [
        f"{column.process} in {column.bin}" if has_several_bins else column.process
        for column in table.columns
    ]
    rows = []
    for label, column in zip(column_labels, table.columns[:_MAX_ROW_COUNT], strict=False):
        suffix = " (signal)" if column.is_signal else ""
        rows.append((f"rate of {label}", f"{column.rate:.15g}{suffix}"))
    if len(table.columns) > _MAX_ROW_COUNT:
        rows.append(("further rates", str(len(table.columns) - _MAX_ROW_COUNT)))
    rows += [_summarize_line(line, column_labels) for line in lines[:_MAX_ROW_COUNT]]
    if len(lines) > _MAX_ROW_COUNT:
        rows.append(("further lines", str(len(lines) - _MAX_ROW_COUNT)))
    return tuple(rows)


def _summarize_line(line: CardLine, column_labels: list[str]) -> tuple[str, str]:
    """Return the name on a line, and the rest of it with each entry's column named."""
    name, keyword, *arguments = line.words
    directive = DIRECTIVES[keyword.lower()]
    if directive not in COLUMN_DIRECTIVES:
        return name, " ".join([directive, *arguments])
    prefix = directive
    if directive == "gmN":
        count, *arguments = arguments
        prefix = f"gmN {count} events, times"
    # Any words after the last column are a comment.
    effects = [
        f"{word} on {label}"
        for word, label in zip(arguments, column_labels, strict=False)
        if not is_dash(word)
    ]
    return name, f"{prefix} {validation.format_name_list(effects, 12)}"
