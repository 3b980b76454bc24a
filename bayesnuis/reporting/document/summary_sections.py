"""The parts that every report has: the answer, the notes, and the provenance."""

import datetime
import importlib.metadata
import math
import platform

import bayesnuis
from bayesnuis.formatting import format_interval_ends, format_significant_digits
from bayesnuis.reporting.document.blocks import Block, ResultBlock, Section, TableBlock, TextBlock
from bayesnuis.reporting.document.context import ReportContext
from bayesnuis.reporting.document.paragraph import describe_kind, describe_prior
from bayesnuis.results import Interval, format_percent

_LIBRARY_NAMES = ("numpy", "scipy", "numba", "iminuit", "pymc", "nutpie", "arviz", "matplotlib")
# A smaller numerical error cannot affect the three digits of the answer, and is not stated.
_MIN_STATED_RELATIVE_ERROR = 1e-4


def format_answer(interval: Interval, prior_label: str) -> str:
    """State a credible ``interval``, its numerical error and its prior in one sentence."""
    # The pieces are the disjoint (lower, upper) segments of the interval, in increasing order.
    formatted_pieces = [format_interval_ends(*piece, interval.error) for piece in interval.pieces]
    if interval.kind == "upper":
        value = formatted_pieces[-1][1]
    elif interval.kind == "lower":
        value = formatted_pieces[0][0]
    else:
        value = " ∪ ".join(f"[{lower}, {upper}]" for lower, upper in formatted_pieces)
    if interval.unit:
        value += f" {interval.unit}"
    scale = max((abs(end) for end in interval if math.isfinite(end)), default=0.0)
    if interval.error > _MIN_STATED_RELATIVE_ERROR * scale:
        value += f" (numerical error {format_significant_digits(interval.error, 1)})"

    kind_name = describe_kind(interval.kind)
    if kind_name.endswith("interval"):
        kind_name = kind_name.replace("interval", "credible interval")
    else:
        kind_name = f"credible {kind_name}"
    return (
        f"The {format_percent(interval.level)} {kind_name} on {interval.poi} is {value}, "
        f"with {describe_prior(prior_label)}."
    )


def build_notes_section(
    context: ReportContext, sections: list[Section], skipped_names: list[str]
) -> Section:
    """Collect every note once, and list what the report omits.

    Parameters
    ----------
    context : ReportContext
    sections : list of Section
        The sections that were run, including those that failed.
    skipped_names : list of str
        The names of the sections that the user did not select.

    Returns
    -------
    Section
    """
    notes = _collect_notes(context, sections)
    blocks: list[Block] = [TextBlock(note, "item") for note in notes]
    if not notes:
        blocks.append(TextBlock("No result has a note."))

    omissions = list(context.omissions)
    for section in sections:
        if section.reason:
            cause = section.reason.splitlines()[0].rstrip(".:")
            omissions.append(f"{section.heading}: {section.status} ({cause}).")
    if skipped_names:
        omissions.append(
            f"Sections not chosen: {', '.join(skipped_names)}. Name them in sections= (--sections)."
        )
    if omissions:
        blocks.append(TextBlock("Left out", "verdict"))
        blocks.extend(TextBlock(omission, "item") for omission in omissions)
    return Section("notes", "Notes", blocks)


def _collect_notes(context: ReportContext, sections: list[Section]) -> list[str]:
    """Return each note once: those of the model and the interval, and then those of the sections.

    A note of a section is prefixed with the heading of the first section that has it.
    """
    interval_notes = getattr(context.results.get("interval"), "notes", ())
    text_by_note = {note: note for note in (*context.model.notes, *interval_notes)}
    for section in sections:
        for block in section.blocks:
            if isinstance(block, ResultBlock):
                for note in getattr(block.result, "notes", ()):
                    text_by_note.setdefault(note, f"{section.heading}: {note}")
    return list(text_by_note.values())


def _list_versions() -> list[str]:
    """Return the names and versions of Python and of the installed numerical libraries."""
    versions = [f"Python {platform.python_version()}"]
    for name in _LIBRARY_NAMES:
        try:
            versions.append(f"{name} {importlib.metadata.version(name)}")
        except importlib.metadata.PackageNotFoundError:
            continue
    return versions


def build_provenance_section(context: ReportContext) -> Section:
    """Return the section with the versions, the date, the seed and the model's fingerprint."""
    cells = [
        ["item", "value"],
        ["made by", f"bayesnuis {bayesnuis.__version__}"],
        ["with", ", ".join(_list_versions())],
        ["on", f"{datetime.datetime.now(datetime.UTC):%Y-%m-%d %H:%M} UTC"],
        ["seed of every calculation", str(context.seed)],
        ["SHA-256 hash of the model and its data", context.model.fingerprint],
    ]
    return Section("provenance", "Versions, seed and inputs", [TableBlock("", cells)])
