"""The result of a coverage study, and the wording of its verdicts.

A *point* is a true value of the POI (a *truth*) with true nuisance values. Its coverage comes from
*toys*, which are simulated data sets, or from an *exact sum* over enumerated data sets. A data set
is *failed* if the method gives no result, and *improper* if its posterior cannot be normalized.
`verdicts` defines the three verdicts and ``look_count``.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from bayesnuis.columns import ERROR_COLUMN, Column, ColumnKind
from bayesnuis.diagnostics.coverage import verdicts
from bayesnuis.diagnostics.coverage.verdicts import COVERS, UNDECIDED, UNDER_COVERS
from bayesnuis.formatting import compute_pdg_exponent, format_significant_digits, format_to_exponent
from bayesnuis.numerics.arrays import StoredFloats
from bayesnuis.results import PoiResult, convert_to_json, format_percent, format_with_unit

_EXACT_TOLERANCE = 1e-9  # rounding in an exact sum
_MIN_REPORTED_PROBABILITY = 1e-6  # a smaller error or difference in coverage is not mentioned
_MIN_PRINTED_P_VALUE = 1e-12
_LENGTH_DIGITS = 4
# Columns that are printed only if some row has a positive value.
_OPTIONAL_COLUMNS = ("failed", "improper", "above", "below", "empty", "mean_length")


@dataclass(frozen=True)
class CoverageRow:
    """The coverage of one method at one level and one true point.

    Attributes
    ----------
    method, kind : str
        The name of the method, and its kind of interval.
    truth : float
        The true value of the POI.
    coverage, coverage_max : float
        The coverage, with failed and improper toys counted as misses and as hits.
    error : float
        The binomial error of ``coverage``, or the probability that an exact sum omits or leaves
        unresolved.
    toys : int
        The number of toys, or 0 for an exact sum.
    failed, improper : int
        The numbers of toys, or of data sets in an exact sum, that have no interval.
    level : float
        The nominal confidence level.
    above, below, empty : float
        The fractions of intervals that lie entirely above the truth, lie entirely below it, and
        are empty.
    mean_length, length_error : float
        The mean length of the intervals and its error, or NaN if they were not computed.
    nuisance : dict of str to float
        The true values of the scanned nuisance parameters.
    """

    method: str
    kind: str
    truth: float
    coverage: float
    coverage_max: float
    error: float
    toys: int
    failed: int
    improper: int
    level: float
    above: float
    below: float
    empty: float
    mean_length: float
    length_error: float
    nuisance: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class SawTooth:
    """The exact coverage of one method at one level, between the scanned truths.

    Attributes
    ----------
    truth, coverage : ndarray, shape (node_count,)
        The curve, with a node on each side of every jump.
    error : float
        The largest probability that the sum omits at any node.
    """

    method: str
    kind: str
    level: float
    truth: StoredFloats
    coverage: StoredFloats
    error: float


@dataclass(frozen=True)
class Finding:
    """The verdict on one method at one level.

    Attributes
    ----------
    worst : CoverageRow
        The row with the lowest coverage among those that determine the verdict.
    points : int
        The number of true points.
    p_value : float
        A bound on the probability that a method with the nominal coverage gives so low a number
        at any of the ``points``, at any of ``look_count`` toy counts.
    undercovers : bool or None
        ``False``, ``True`` and ``None`` for the three values of ``status``, in their order.
    text : str
        The verdict in words.
    status : {"covers", "under-covers", "undecided"}
        The verdict. It is empty in a stored result whose verdict had only two values, until
        `Coverage` recomputes it.
    look_count : int
        The number of toy counts at which a point could be tested.
    """

    worst: CoverageRow
    points: int
    p_value: float
    undercovers: bool | None
    text: str
    status: str = ""
    look_count: int = 1


@dataclass(frozen=True, repr=False)
class Coverage(PoiResult):
    """How often each method's interval contains the true value. `coverage` returns it.

    Attributes
    ----------
    rows : tuple of CoverageRow
        One for each method, level and true point.
    ensemble : str
        A description of what varies between the toys.
    findings : tuple of Finding
        One for each method and level.
    teeth : tuple of SawTooth
        The exact coverage curves, for the methods and levels that have one.
    poi, unit : str
        The name and the unit of the POI.
    notes : tuple of str
        Caveats on the study and the model.
    seed : int or None
        The seed, or ``None`` if the result does not depend on one.
    """

    rows: tuple[CoverageRow, ...]
    ensemble: str
    findings: tuple[Finding, ...]
    teeth: tuple[SawTooth, ...] = ()

    def __post_init__(self) -> None:
        findings = tuple(
            finding if finding.status else self._recompute_finding(finding)
            for finding in self.findings
        )
        object.__setattr__(self, "findings", findings)

    def _recompute_finding(self, stored: Finding) -> Finding:
        """Replace a stored two-valued verdict, which may deny under-coverage without evidence."""
        key = get_method_key(stored.worst)
        rows = [row for row in self.rows if get_method_key(row) == key]
        curve = next((curve for curve in self.teeth if get_method_key(curve) == key), None)
        # The POI's bounds are not stored, but the text shows whether the worst point is on one.
        bounds = [stored.worst.truth] if "Off the bound" in stored.text else []
        return build_finding(rows, curve, self.poi, bounds)

    @property
    def levels(self) -> tuple[float, ...]:
        """The distinct confidence levels, in the order of the rows."""
        return tuple(dict.fromkeys(row.level for row in self.rows))

    @property
    def exact(self) -> bool:
        """Whether the coverage comes from exact sums, without toys."""
        return not any(row.toys for row in self.rows)

    @property
    def verdict(self) -> str:
        """The texts of all findings."""
        return " ".join(finding.text for finding in self.findings)

    def format_toy_counts(self) -> str:
        """Return the number of toys at a point, such as ``"500"`` or ``"500 to 32,000"``."""
        toy_counts = [row.toys for row in self.rows]
        return " to ".join(f"{count:,}" for count in sorted({min(toy_counts), max(toy_counts)}))

    @property
    def title(self) -> str:
        """The heading, with the levels and the number of toys."""
        calculation = "exact" if self.exact else f"{self.format_toy_counts()} toys at each point"
        levels = ", ".join(map(format_percent, self.levels))
        poi = format_with_unit(self.poi, self.unit)
        return f"Coverage of {levels} intervals on {poi} ({calculation})"

    def collect_remarks(self) -> tuple[str, ...]:
        """Return the verdicts, the description of the ensemble, and the notes."""
        texts = (finding.text for finding in self.findings)
        return (*texts, f"The ensemble is {self.ensemble}.", *self.notes)

    def build_table_rows(self) -> list[dict[str, Any]]:
        """Return a record for each row.

        A scanned nuisance parameter has a column under its name, or under ``true <name>`` if
        another column has that name.
        """
        records = []
        for row in self.rows:
            record = {column.name: getattr(row, column.name) for column in dataclasses.fields(row)}
            del record["nuisance"]
            true_values = {
                f"true {name}" if name in record else name: value
                for name, value in row.nuisance.items()
            }
            records.append(record | true_values)
        return records

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON data, with the rows as in `table`, and the verdict."""
        return super().to_dict() | {
            "rows": convert_to_json(self.build_table_rows()),
            "verdict": self.verdict,
        }

    def declare_columns(self) -> Iterable[Column]:
        """Declare the fractions and the mean length, each rounded to its precision."""
        for name in ("coverage", "coverage_max"):
            # An exact sum has the usual format of an estimate.
            texts = [_format_fraction(row, name) if row.toys else None for row in self.rows]
            yield Column(name, ColumnKind.ESTIMATE, "error", texts=texts)
        yield ERROR_COLUMN
        for name in ("above", "below", "empty"):
            yield Column(name, texts=[_format_fraction(row, name) for row in self.rows])
        length_texts = [
            format_significant_digits(row.mean_length, _LENGTH_DIGITS, row.length_error)
            for row in self.rows
        ]
        yield Column("mean_length", texts=length_texts)

    def select_printed_columns(self, rows: list[dict[str, Any]]) -> list[str]:
        """Return the informative columns, with the true values together."""
        header = list(rows[0])
        is_shown = {name: any(row[name] > 0 for row in rows) for name in _OPTIONAL_COLUMNS}
        is_shown["coverage_max"] = is_shown["failed"] or is_shown["improper"]
        is_shown["error"] = not self.exact or any(
            row["error"] > _MIN_REPORTED_PROBABILITY for row in rows
        )
        is_shown["toys"] = len({row.toys for row in self.rows}) > 1
        is_shown["length_error"] = False
        is_shown["level"] = False  # unless it is a leading column

        leading_columns = ["method", "kind"]
        if len(self.levels) > 1:
            leading_columns.append("level")
        # `build_table_rows` puts the scanned nuisance parameters last.
        nuisance_columns = header[len(header) - len(self.rows[0].nuisance) :]
        leading_columns += ["truth", *nuisance_columns]
        other_columns = [
            name for name in header if name not in leading_columns and is_shown.get(name, True)
        ]
        return leading_columns + other_columns


def _format_fraction(row: CoverageRow, name: str) -> str:
    """Format the field ``name`` of ``row``, a fraction of its data sets, to the row's precision."""
    if row.toys:
        decimal_exponent = compute_pdg_exponent(row.error)
    else:
        # Four decimals, or more if that gives 1 − level fewer than three digits.
        decimal_exponent = min(math.floor(math.log10(1 - row.level)) - 2, -4)
    return format_to_exponent(getattr(row, name), decimal_exponent)


def get_method_key(record: CoverageRow | SawTooth) -> tuple[str, str, float]:
    """Return the method, kind and level, which together have one `Finding`."""
    return record.method, record.kind, record.level


def decide_point(row: CoverageRow, point_count: int, look_count: int) -> str:
    """Return the verdict at one point, from toys or from an exact sum.

    Parameters
    ----------
    row : CoverageRow
        The coverage at that point.
    point_count, look_count : int
        The numbers of points and of toy counts for which the tests on toys are corrected. An exact
        sum ignores them.

    Returns
    -------
    str
        `UNDER_COVERS`, `COVERS` or `UNDECIDED`.
    """
    if row.toys:
        return verdicts.decide_from_toys(
            row.coverage, row.coverage_max, row.toys, row.level, point_count, look_count
        )
    if row.coverage_max + row.error + _EXACT_TOLERANCE < row.level:
        return UNDER_COVERS
    is_above_threshold = row.coverage - row.error > verdicts.get_coverage_threshold(row.level)
    return COVERS if is_above_threshold else UNDECIDED


def build_finding(
    rows: Sequence[CoverageRow],
    curve: SawTooth | None,
    poi: str,
    bounds: Sequence[float],
    look_count: int = 1,
) -> Finding:
    """Decide and describe the verdict on one method at one level, as `verdicts` defines it.

    Parameters
    ----------
    rows : sequence of CoverageRow
        The method's row at each point.
    curve : SawTooth or None
        The exact coverage between the points. A minimum in it can worsen the verdict.
    poi : str
        The name of the POI.
    bounds : sequence of float
        The bounds of the POI. If the worst point is on one, the worst interior point is also
        reported.
    look_count : int, default 1
        The number of toy counts at which a point could be tested.

    Returns
    -------
    Finding
    """
    point_count = len(rows)
    # The verdict is the worst of those at the points.
    rows_by_status: dict[str, list[CoverageRow]] = {}
    for row in rows:
        rows_by_status.setdefault(decide_point(row, point_count, look_count), []).append(row)
    status = min(rows_by_status, key=(UNDER_COVERS, UNDECIDED, COVERS).index)
    worst = min(rows_by_status[status], key=lambda row: row.coverage)
    if worst.toys:
        p_value = verdicts.compute_undercoverage_p_value(
            worst.coverage_max, worst.toys, worst.level, point_count, look_count
        )
    else:
        p_value = 0.0 if status == UNDER_COVERS else 1.0
    text = _describe_status(status, worst, p_value, poi, point_count, look_count)

    interior_rows = [row for row in rows if row.truth not in bounds]
    if status == UNDER_COVERS and worst.truth in bounds and interior_rows:
        worst_interior = min(interior_rows, key=lambda row: row.coverage)
        text += f" Off the bound, its lowest is {_describe_row(worst_interior, poi)}."

    # Report a minimum of the curve that is below both the worst point and the level.
    if curve is not None:
        min_index = int(curve.coverage.argmin())
        min_coverage = curve.coverage[min_index]
        upper_bound = min_coverage + curve.error
        threshold = verdicts.get_coverage_threshold(worst.level)
        if upper_bound + _MIN_REPORTED_PROBABILITY < min(worst.coverage, worst.level):
            if status != UNDER_COVERS and upper_bound <= threshold:
                # The curve counts failed and improper data sets as misses.
                failed_fraction = max(row.coverage_max - row.coverage for row in rows)
                if upper_bound + failed_fraction <= threshold:
                    status = UNDER_COVERS
                    p_value = 0.0
                else:
                    status = UNDECIDED
                verb = "under-covers" if status == UNDER_COVERS else "is undecided"
                lowest = _describe_row(worst, poi)
                text = f"{verb}, although its lowest at a scanned point is {lowest}."
            text += (
                f" Between the points it falls to {_format_coverage(min_coverage, worst)}, "
                f"at {poi} = {curve.truth[min_index]:.4g}."
            )

    return Finding(
        worst=worst,
        points=point_count,
        p_value=p_value,
        undercovers=None if status == UNDECIDED else status == UNDER_COVERS,
        text=f"{worst.method} ({worst.kind}, {format_percent(worst.level)}) {text}",
        status=status,
        look_count=look_count,
    )


def _format_coverage(value: float, row: CoverageRow) -> str:
    """Format ``value`` as a percentage that resolves the row's error, or the gap to its level."""
    resolution = row.error if row.toys else max(abs(value - row.level), row.error)
    resolution = max(resolution, _EXACT_TOLERANCE)
    decimal_count = max(math.floor(-math.log10(100 * resolution)) + 1, 1)
    if row.toys:
        return f"{100 * value:.{decimal_count}f}% ± {100 * row.error:.{decimal_count}f}%"
    # A fraction has two more decimals than its percentage.
    return format_percent(round(value, max(decimal_count, 2) + 2))


def _describe_row(row: CoverageRow, poi: str) -> str:
    """Return the coverage and the true values of ``row``, as in ``"89.2% at mu = 3, b = 2"``."""
    true_values = {poi: row.truth, **row.nuisance}
    assignments = ", ".join(f"{name} = {value:.6g}" for name, value in true_values.items())
    return f"{_format_coverage(row.coverage, row)} at {assignments}"


def _describe_status(
    status: str, worst: CoverageRow, p_value: float, poi: str, point_count: int, look_count: int
) -> str:
    """Return the verdict at the scanned points, as the text that follows the method's name."""
    lowest = _describe_row(worst, poi)
    if status == COVERS:
        if not worst.toys:
            return f"covers at every point scanned; its lowest is {lowest}."
        threshold = verdicts.get_coverage_threshold(worst.level)
        return (
            f"covers: {format_percent(threshold)} or less is excluded at every point scanned, and "
            f"its lowest is {lowest}."
        )

    if status == UNDECIDED:
        text = f"is undecided, with {lowest}.{_explain_undecided(worst, point_count, look_count)}"
    elif worst.toys:
        is_printable = p_value > _MIN_PRINTED_P_VALUE
        p_text = f"p = {p_value:.2g}" if is_printable else f"p < {_MIN_PRINTED_P_VALUE:g}"
        correction = f"allowing for {point_count} points" if point_count > 1 else "one point"
        text = f"under-covers, worst with {lowest} ({p_text}, {correction})."
    else:
        text = f"under-covers, worst with {lowest}."
    if worst.coverage_max - worst.coverage > _MIN_REPORTED_PROBABILITY:
        coverage_max = _format_coverage(worst.coverage_max, worst)
        text += f" With failed and improper toys as hits it is {coverage_max}."
    return text


def _explain_undecided(worst: CoverageRow, point_count: int, look_count: int) -> str:
    """Return a sentence on why ``worst`` is undecided, with a leading space, or ``""``."""
    threshold = verdicts.get_coverage_threshold(worst.level)
    decisive_count = verdicts.estimate_decisive_toy_count(worst.level, point_count, look_count)
    failed_fraction = worst.coverage_max - worst.coverage
    if not 0 < worst.toys < decisive_count or failed_fraction > worst.level - threshold:
        return " The verdict depends on the failed and improper toys." if failed_fraction else ""
    rounding_unit = 10 ** (len(str(decisive_count)) - 2)  # two significant digits
    rounded_count = math.ceil(decisive_count / rounding_unit) * rounding_unit
    return (
        f" Its {worst.toys:,} toys exclude neither {format_percent(worst.level)} nor "
        f"{format_percent(threshold)}; {rounded_count:,} at each point would decide."
    )
