"""The limit on every signal of a patchset.

A *patchset* is a HistFactory JSON file with one *patch* for each signal hypothesis, such as a pair
of masses. Applying a patch to the background-only workspace gives the model of that signal.
"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from bayesnuis import validation
from bayesnuis.diagnostics.scans.base import IntervalScan, try_interval
from bayesnuis.errors import ModelError
from bayesnuis.execution.chunks import create_chunk_rng, map_chunks
from bayesnuis.execution.files import PathLike
from bayesnuis.formats.loading import load_patches
from bayesnuis.methods.base import adapt_method
from bayesnuis.models.scalar_models import OptionalBounds
from bayesnuis.status import ERROR_STATUSES, Failure, Status, run_with_status

_COLUMNS = ("patch", "lower", "upper", "error", "excluded", "status")


@dataclass(frozen=True)
class PatchRow:
    """The interval for one patch.

    Attributes
    ----------
    patch : str
        Its name.
    values : dict
        Its coordinates, such as masses, by the labels of the patchset.
    lower, upper, error : float
        The interval of the POI, and its numerical error.
    excluded : bool or None
        Whether a signal strength of 1 is outside the interval; ``None`` after a failure.
    status : Status
        ``"ok"``, or why there is no interval. The cause is then in ``notes``.
    notes : tuple of str
        The notes of the interval, or the cause of a failure.
    """

    patch: str
    values: dict[str, int | float | str]
    lower: float = math.nan
    upper: float = math.nan
    error: float = math.nan
    excluded: bool | None = None
    status: Status = Status.OK
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, repr=False)
class PatchScan(IntervalScan):
    """One interval for each patch of a patchset."""

    rows: tuple[PatchRow, ...]

    @property
    def title(self) -> str:
        return f"{self.interval_label} by {self.method}, for each patch"

    def build_table_rows(self) -> list[dict[str, Any]]:
        table = []
        for row in self.rows:
            cells: dict[str, Any] = {"patch": row.patch}
            for label, value in row.values.items():
                cells[f"{label} (label)" if label in _COLUMNS else label] = value
            table.append(cells | {column: getattr(row, column) for column in _COLUMNS})
        return table

    def collect_remarks(self) -> tuple[str, ...]:
        patch_names_by_note: dict[str, list[str]] = {}
        for row in self.rows:
            for note in (note for note in row.notes if note not in self.notes):
                patch_names_by_note.setdefault(note, []).append(row.patch)
        row_notes = (
            f"{validation.format_name_list(names, 3)}: {note}"
            for note, names in patch_names_by_note.items()
        )
        return (*self.notes, *row_notes)


def scan_patches(
    path: PathLike,
    patch: PathLike,
    method: Any = None,
    *,
    level: float = 0.95,
    measurement: str | None = None,
    poi: str | None = None,
    bounds: OptionalBounds = None,
    verify_digest: bool = True,
    seed: int | None = None,
    executor: Any = None,
) -> PatchScan:
    """Compute the interval of the POI for every signal of a patchset.

    Parameters
    ----------
    path : str or os.PathLike
        The background-only workspace.
    patch : str or os.PathLike
        The patchset.
    method : Method, optional
        By default, the Bayesian upper limit with a flat prior.
    level : float, default 0.95
        The confidence or credibility level.
    measurement, poi, bounds, verify_digest
        As for `bn.load`.
    seed : int, optional
        By default a new one, which the result records.
    executor : optional
        As for `bn.coverage`. It does not change the numbers.

    Returns
    -------
    PatchScan
        A patch that fails is a row with its status.
    """
    from bayesnuis.methods import Bayes

    interval_method = adapt_method(Bayes(kind="upper") if method is None else method)
    level, seed = validation.validate_level(level), validation.resolve_seed(seed)
    patchset = load_patches(
        path, patch, measurement=measurement, poi=poi, bounds=bounds, verify_digest=verify_digest
    )

    def compute_row(index: int) -> tuple[PatchRow, str | None]:
        """Return the row, and the name of the POI if the patch gave a model."""
        entry = patchset.patches[index]
        model = run_with_status(lambda: patchset.build_model(entry))
        if isinstance(model, Failure):
            row = PatchRow(entry.name, entry.values, status=model.status, notes=(model.reason,))
            return row, None
        interval, status = try_interval(
            model, interval_method, level, validation.resolve_seed(create_chunk_rng(seed, index))
        )
        excluded = None if status in ERROR_STATUSES else 1.0 not in interval
        ends = (interval.lower, interval.upper, interval.error)
        return PatchRow(
            entry.name, entry.values, *ends, excluded, status, interval.notes
        ), model.poi

    outputs = map_chunks(
        compute_row, range(len(patchset)), executor=executor, description="Patches"
    )
    rows = tuple(row for row, _ in outputs)
    # If no patch gave a model, raise the error of the first one.
    poi_names = [name for _, name in outputs if name]
    if not poi_names:
        raise ModelError(rows[0].notes[0])
    # A note that every row has becomes a note of the scan.
    note_counts = Counter(note for row in rows for note in row.notes)
    common_notes = tuple(note for note, count in note_counts.items() if count == len(rows))
    return PatchScan(
        rows,
        level=level,
        kind=interval_method.kind,
        method=interval_method.name,
        notes=common_notes,
        seed=seed,
        poi=poi_names[0],
    )
