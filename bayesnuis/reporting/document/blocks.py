"""The structure of a report, independent of its output format.

A `Document` has sections, and a `Section` has blocks: text, tables, results and figures.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from bayesnuis.results import Result
from bayesnuis.status import Status

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A longer table is collapsed in a page, and not printed in a notebook.
MAX_EXPANDED_ROW_COUNT = 30


@dataclass(frozen=True)
class TextBlock:
    """One paragraph. ``style`` is its CSS class in a page, and selects its markup in a notebook."""

    text: str
    style: Literal["plain", "verdict", "failure", "formula", "item", "reference"] = "plain"


@dataclass(frozen=True)
class TableBlock:
    """A table of formatted text. The first row of ``cells`` holds the headings."""

    caption: str
    cells: list[list[str]]


@dataclass(frozen=True)
class ResultBlock:
    """A result, shown as its table.

    Attributes
    ----------
    name : str
        The variable that holds the result in a notebook.
    code : str
        The Python expression that computes it.
    result : Result
        The result, or the summary of a posterior.
    value : Result or Posterior
        The value of ``code``.
    """

    name: str
    code: str
    result: Result
    value: Any


@dataclass(frozen=True)
class FigureBlock:
    """A figure.

    Attributes
    ----------
    name : str
        The stem of its file in an export.
    code : str
        The Python expression that draws it.
    figure : matplotlib.figure.Figure
    caption : str
    """

    name: str
    code: str
    figure: Figure
    caption: str


Block = TextBlock | TableBlock | ResultBlock | FigureBlock


@dataclass
class Section:
    """One section of a report.

    Attributes
    ----------
    name : str
        Its name in ``sections=``, which is also its anchor in a page.
    heading : str
    blocks : list of Block
        After a failure, the blocks that were finished, followed by the error message.
    status : Status
        ``"ok"``, ``"not applicable"``, ``"improper"`` or ``"failed"``.
    reason : str
        The error message, or ``""`` if the status is ``"ok"``.
    """

    name: str
    heading: str
    blocks: list[Block] = field(default_factory=list)
    status: Status = Status.OK
    reason: str = ""


@dataclass(frozen=True)
class Document:
    """A whole report.

    Attributes
    ----------
    title : str
    answer : str
        The main result in one sentence.
    summary : tuple of str
        The verdicts and the failures of the sections.
    sections : tuple of Section
    setup_code : str
        The first cell of a notebook, which defines ``model``.
    setup_explanation : str
        The text above that cell.
    model_notes : tuple of str
        The notes that every result repeats. A page shows them once.
    """

    title: str
    answer: str
    summary: tuple[str, ...]
    sections: tuple[Section, ...]
    setup_code: str
    setup_explanation: str
    model_notes: tuple[str, ...]
