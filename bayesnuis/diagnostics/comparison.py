"""`compare`: one interval by every method that applies, with a verdict on their agreement.

`compare` selects the methods, computes each interval, and compares the ends. Two ends agree if

    |difference| ≤ 0.1 × (median length of the intervals) + 3 × (their numerical error).

An interval's *kind* is ``"upper"`` or ``"lower"`` for a limit, or one of `TWO_SIDED_KINDS`.
"""

import math
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from bayesnuis import progress, validation
from bayesnuis.columns import INTERVAL_COLUMNS, Column
from bayesnuis.errors import BayesnuisError, ModelError
from bayesnuis.formatting import format_number
from bayesnuis.methods.base import Method, adapt_method, interval
from bayesnuis.methods.likelihood_ratio.higher_order import TangentExponentialModel
from bayesnuis.methods.likelihood_ratio.r_star import RStar
from bayesnuis.methods.registry import METHOD_REGISTRY, TWO_SIDED_KINDS, build_method
from bayesnuis.models.model import Model, require_model
from bayesnuis.results import PoiResult, format_percent, format_with_unit
from bayesnuis.status import Failure, Status, run_with_status

# Two ends agree if they differ by less than this fraction of the median interval length, plus
# this multiple of their numerical error.
AGREEMENT_FRACTION = 0.1
_ERROR_MULTIPLE = 3
# With more nuisance parameters, asymptotic CLs is added: it is what most such analyses publish.
_MAX_SMALL_MODEL_NUISANCES = 3

_DEFAULT_METHOD_NAMES = (
    "bayes",
    "minos",
    "r-star",
    "modified-profile",
    "neyman",
    "crow-gardner",
    "student-t",
    "feldman-cousins",
    "projected-neyman",
    "roe-woodroofe",
    "mandelkern-schultz",
    "cls",
    "power-constrained",
    "cousins-highland",
    "rolke",
    "plug-in",
    "rms",
)


@dataclass(frozen=True)
class ComparisonRow:
    """One method's interval in a `Comparison`.

    Attributes
    ----------
    method, kind : str
        The name of the method, and its kind of interval.
    lower, upper, error : float
        The ends and their numerical error, or NaN if the method has no result.
    status : {"ok", "empty", "improper", "not applicable", "failed"}
        If the method has no result, the first of ``notes`` gives the reason.
    pieces : tuple of (float, float)
        The connected pieces of the interval.
    notes : tuple of str
        The method's notes, without those of the model.
    crude : bool
        Whether the method is known to be inaccurate. The verdict then ignores its ends.
    """

    method: str
    kind: str
    lower: float = math.nan
    upper: float = math.nan
    error: float = math.nan
    status: Status = Status.OK
    pieces: tuple[tuple[float, float], ...] = ()
    notes: tuple[str, ...] = ()
    crude: bool = False


@dataclass(frozen=True, repr=False)
class Comparison(PoiResult):
    """Intervals by several methods. `compare` returns it.

    Attributes
    ----------
    rows : tuple of ComparisonRow
        One for each method.
    level : float
        The confidence or credibility level.
    kind : str
        The requested kind of interval.
    verdict : str
        Whether the methods agree, in words.
    agree : bool or None
        ``None`` if there are not two intervals of one kind to compare.
    estimate : float
        The best fit of the POI, or NaN if the fit fails.
    left_out : tuple of (str, str)
        The default methods that were omitted, each with the reason.
    """

    rows: tuple[ComparisonRow, ...]
    level: float
    kind: str
    verdict: str
    agree: bool | None
    estimate: float = math.nan
    left_out: tuple[tuple[str, str], ...] = ()

    @property
    def title(self) -> str:
        """The heading, with the level and the kind of interval."""
        subject = "intervals" if self.kind in TWO_SIDED_KINDS else f"{self.kind} limits"
        poi = format_with_unit(self.poi, self.unit)
        return f"{format_percent(self.level)} {subject} on {poi}, by method"

    def build_table_rows(self) -> list[dict[str, Any]]:
        """Return a record for each method."""
        columns = ("method", "kind", "lower", "upper", "error", "status")
        return [{column: getattr(row, column) for column in columns} for row in self.rows]

    def declare_columns(self) -> Iterable[Column]:
        """Declare the ends of the intervals, and their numerical error."""
        return INTERVAL_COLUMNS

    def collect_remarks(self) -> tuple[str, ...]:
        """Return the verdict, the notes of the model and the methods, and the omitted methods."""
        method_notes = _group_notes((row.method, note) for row in self.rows for note in row.notes)
        omissions = (f"Left out: {line}" for line in _group_notes(self.left_out))
        return (self.verdict, *self.notes, *method_notes, *omissions)


def _group_notes(method_notes: Iterable[tuple[str, str]]) -> list[str]:
    """Merge (method, note) pairs into one line per note, prefixed by all of its methods."""
    methods_by_note: dict[str, list[str]] = {}
    for method, note in method_notes:
        methods_by_note.setdefault(note, []).append(method)
    return [f"{', '.join(names)}: {note.rstrip('.')}." for note, names in methods_by_note.items()]


def compare(
    model: Model,
    methods: Iterable[Any] | None = None,
    *,
    level: float,
    kind: str = "central",
    seed: int | None = None,
) -> Comparison:
    """Compute the interval by several methods, and report whether they agree.

    A method that fails gives a row with its status, not an error.

    Parameters
    ----------
    model : Model
        The model and its data.
    methods : iterable of Method or str, optional
        Method objects, or their command-line names. The default is every method that applies and
        is fast on this model; the result gives the reason for omitting each of the others.
    level : float
        The confidence or credibility level.
    kind : str, default "central"
        The kind of interval, for the default methods and for names. An object keeps its kind.
    seed : int, optional
        The seed for each method that uses toys or sampling. By default a new one is drawn.

    Returns
    -------
    Comparison
    """
    level = validation.validate_level(level)
    kind = validation.validate_kind(kind)
    seed = validation.resolve_seed(seed)
    require_model(model).require_free_poi()
    if methods is None:
        selected_methods, omissions = _select_default_methods(model, level, kind)
    else:
        selected_methods, omissions = _resolve_methods(methods, kind), []

    rows: list[ComparisonRow] = []
    with progress.track_task("Comparing methods", len(selected_methods)) as advance:
        for method in selected_methods:
            row = _compute_row(model, method, level, seed)
            # A requested method always has a row. A default one that does not apply is omitted.
            if methods is not None:
                rows.append(row)
            elif row.status == Status.NOT_APPLICABLE:
                omissions.append((row.method, row.notes[0]))
            elif all(row.method != other.method for other in rows):
                rows.append(row)  # two default methods may resolve to the same calculation
            advance(1)

    try:
        estimate = float(model.profile.best[model.layout.poi_index])
    except BayesnuisError:
        estimate = math.nan
    agree, verdict = _decide_agreement(
        rows, estimate if math.isfinite(estimate) else 0.0, model.bounds
    )
    return Comparison(
        rows=tuple(rows),
        level=level,
        kind=kind,
        verdict=verdict,
        agree=agree,
        estimate=estimate,
        left_out=tuple(omissions),
        notes=model.notes,
        seed=seed,
        poi=model.poi,
        unit=model.unit,
    )


def _resolve_methods(methods: Any, kind: str) -> list[Method]:
    """Convert one or several method objects or names to a nonempty list of `Method`."""
    resolved_methods = [
        build_method(method, kind=kind) if isinstance(method, str) else adapt_method(method)
        for method in validation.convert_to_list(methods)
    ]
    if not resolved_methods:
        raise ModelError("methods is empty; leave it out to compare all that apply")
    return resolved_methods


def _select_default_methods(
    model: Model, level: float, kind: str
) -> tuple[list[Method], list[tuple[str, str]]]:
    """Return the default methods to run, and (name, reason) for each one that is omitted."""
    selected_methods = []
    omissions = []
    for name in _DEFAULT_METHOD_NAMES:
        # A method with a ``fixed_kind`` gives only that kind of interval.
        fixed_kind = METHOD_REGISTRY[name].fixed_kind
        method = build_method(name, kind=None if fixed_kind else kind)
        # Feldman–Cousins chooses between a limit and an interval, so it is compared with both.
        is_two_sided_only = fixed_kind not in (None, "upper") and name != "feldman-cousins"
        if fixed_kind == "upper" and kind != "upper":
            reason = "for upper limits only"
        elif is_two_sided_only and kind not in TWO_SIDED_KINDS:
            reason = "for two-sided intervals only"
        else:
            reason = _find_omission_reason(model, method, name, level)
        if reason:
            omissions.append((method.name, reason))
            continue
        selected_methods.append(method)
        if name == "cls" and len(model.nuisances) > _MAX_SMALL_MODEL_NUISANCES:
            selected_methods.append(build_method("cls-asymptotic"))
    return selected_methods, omissions


def _find_omission_reason(model: Model, method: Method, name: str, level: float) -> str:
    """Return why a default method is omitted for this model, or ``""`` if it is not."""
    try:
        method.check(model)
    except ModelError as error:
        return str(error)
    if name in ("modified-profile", "plug-in") and not model.nuisances:
        return "the same as MINOS without nuisance parameters"
    if (
        isinstance(method, RStar)
        and not TangentExponentialModel(model, model.data[None]).regular_mask[0]
    ):
        return "it does not exist where the fit is on a boundary, as for a count of 0"
    if not method.is_quick(model, level):
        return "slow on this model; ask for it by name"
    return ""


def _compute_row(model: Model, method: Method, level: float, seed: int) -> ComparisonRow:
    """Run one method, and convert its interval or its error to a row."""
    result = run_with_status(lambda: interval(model, method, level=level, seed=seed))
    if isinstance(result, Failure):
        return ComparisonRow(method.name, method.kind, status=result.status, notes=(result.reason,))
    return ComparisonRow(
        method=result.method,
        kind=result.kind,
        lower=result.lower,
        upper=result.upper,
        error=result.error,
        status=Status.EMPTY if result.empty else Status.OK,
        pieces=result.pieces,
        notes=tuple(note for note in result.notes if note not in model.notes),
        crude=method.crude,
    )


def _decide_agreement(
    rows: list[ComparisonRow], estimate: float, bounds: tuple[float, float]
) -> tuple[bool | None, str]:
    """Return `Comparison.agree` and the verdict.

    Upper limits, lower limits and two-sided intervals are compared in three separate groups.
    """
    rows_by_side: dict[str | None, list[ComparisonRow]] = {}
    for row in rows:
        if row.status == Status.OK and not row.crude:
            # The part of a classical interval beyond the bounds is not a disagreement.
            clipped = replace(row, lower=max(row.lower, bounds[0]), upper=min(row.upper, bounds[1]))
            side = row.kind if row.kind in ("upper", "lower") else None
            rows_by_side.setdefault(side, []).append(clipped)
    groups = {side: group for side, group in rows_by_side.items() if len(group) > 1}
    if not groups:
        return None, "There are not two results of one kind to compare."

    disagreements: list[str] = []
    for side, group in groups.items():
        disagreements += _describe_disagreements(group, side, estimate)
    disagreements += [
        f"{row.method} gives an empty set" for row in rows if row.status == Status.EMPTY
    ]
    if disagreements:
        details = "; ".join(disagreements)
        return False, f"The methods disagree: {details}. State which one you quote."
    return True, (
        f"The methods agree to {AGREEMENT_FRACTION:.0%} of the interval's length, "
        "as they do in the asymptotic regime."
    )


def _describe_disagreements(
    rows: list[ComparisonRow], side: str | None, estimate: float
) -> Iterator[str]:
    """Yield a phrase for each end at which ``rows`` disagree.

    ``side`` is ``"lower"`` or ``"upper"`` for limits, whose length is measured from ``estimate``,
    and ``None`` for two-sided intervals.
    """
    if side is None:
        end_names = ["lower", "upper"]
        lengths = [row.upper - row.lower for row in rows]
    else:
        end_names = [side]
        lengths = [abs(getattr(row, side) - estimate) for row in rows]
    finite_lengths = [length for length in lengths if math.isfinite(length)]
    tolerance = AGREEMENT_FRACTION * (statistics.median(finite_lengths) if finite_lengths else 0.0)
    for end in end_names:
        # The lowest and the highest end, after moving each inward by its allowed error.
        min_row = min(rows, key=lambda row: getattr(row, end) + _ERROR_MULTIPLE * row.error)
        max_row = max(rows, key=lambda row: getattr(row, end) - _ERROR_MULTIPLE * row.error)
        min_end, max_end = getattr(min_row, end), getattr(max_row, end)
        error = math.hypot(min_row.error, max_row.error)
        if max_end - min_end > tolerance + _ERROR_MULTIPLE * error:
            resolution = tolerance / 10
            yield (
                f"the {end} end runs from {format_number(min_end, resolution)} ({min_row.method}) "
                f"to {format_number(max_end, resolution)} ({max_row.method})"
            )
