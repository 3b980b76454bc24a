"""The result of `bn.report`."""

from dataclasses import dataclass
from typing import Any

from bayesnuis.reporting.storage import AnyResult
from bayesnuis.results import SeededResult
from bayesnuis.status import Status


@dataclass(frozen=True, repr=False)
class Report(SeededResult):
    """The contents of a report that was written. It can be used as the path of the file.

    Attributes
    ----------
    path : str
        The file.
    answer : str
        The main result in one sentence.
    rows : tuple of dict
        The ``section``, its ``status`` and the ``reason`` for a failure, for each section.
    results : dict of str to Result
        Every result that was computed, by name, such as ``"interval"`` or ``"coverage"``.
    notes : tuple of str
        The calculations that were omitted to save time, and how to add them.
    seed : int
        The seed of every calculation.
    fingerprint : str
        The SHA-256 hash of the model and its data.
    """

    path: str
    answer: str
    rows: tuple[dict[str, str], ...]
    results: dict[str, AnyResult]
    fingerprint: str

    @property
    def title(self) -> str:
        return f"{self.answer}\nWrote {self.path}"

    def build_table_rows(self) -> list[dict[str, Any]]:
        return [{"section": row["section"], "status": row["status"]} for row in self.rows]

    def collect_remarks(self) -> tuple[str, ...]:
        failures = (row for row in self.rows if row["status"] in (Status.FAILED, Status.IMPROPER))
        return (*(f"{row['section']}: {row['reason']}" for row in failures), *self.notes)

    def __fspath__(self) -> str:
        return self.path
