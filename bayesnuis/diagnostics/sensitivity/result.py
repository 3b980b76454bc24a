"""The result of a sensitivity study, and the wording of its verdict.

Each row of the result is the credible interval under one *variation* of the priors; see
`variations`. MINOS, the profile-likelihood interval, is quoted for comparison.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from bayesnuis.bayes.posterior import PosteriorCurve
from bayesnuis.columns import INTERVAL_COLUMNS, Column
from bayesnuis.diagnostics.sensitivity.variations import DEFAULT_NUISANCE_PRIOR
from bayesnuis.diagnostics.sensitivity.volume import VolumeEffect
from bayesnuis.formatting import format_significant_digits
from bayesnuis.results import Interval, PoiResult, format_interval_name
from bayesnuis.status import ERROR_STATUSES, Status
from bayesnuis.validation import format_name_list

_TABLE_COLUMNS = ("prior", "nuisance_prior", "kind", "lower", "upper", "error", "status")

# The thresholds between the three wordings of a spread, as fractions of the interval's width.
_SMALL_SPREAD_FRACTION = 0.05
_DOMINANT_SPREAD_FRACTION = 0.3
_MIN_SIGNIFICANCE = 3  # a spread within this many numerical errors is not attributed to a choice
_MAX_PRINTED_SIGNIFICANCE = 1e3
_MIN_DIGIT_COUNT, _MAX_DIGIT_COUNT = 3, 12


@dataclass(frozen=True)
class SensitivityRow:
    """The interval under one variation in a `Sensitivity` result.

    Attributes
    ----------
    prior : str
        The label of the prior on the POI.
    nuisance_prior : str
        The label of any other change to the model, or ``"default"``.
    kind : str
        The kind of interval.
    lower, upper, error : float
        The ends and their numerical error, or NaN if there is no result.
    status : {"ok", "improper", "not applicable", "failed"}
        If it is not ``"ok"``, ``note`` gives the reason.
    shift, shift_error : float
        The shift of the end that moves most, from the first row that has a result, and its
        numerical error.
    choice : str
        What the row varies.
    setting : float
        The varied value, if the row is part of a scan.
    """

    prior: str
    nuisance_prior: str
    kind: str
    lower: float = math.nan
    upper: float = math.nan
    error: float = math.nan
    status: Status = Status.OK
    shift: float = math.nan
    shift_error: float = math.nan
    choice: str = ""
    setting: float = math.nan
    note: str = ""

    @property
    def name(self) -> str:
        """The label of the row in verdicts, notes and plots."""
        if self.nuisance_prior == DEFAULT_NUISANCE_PRIOR:
            return self.prior
        return f"{self.prior}; {self.nuisance_prior}"


@dataclass(frozen=True, repr=False)
class Sensitivity(PoiResult):
    """A credible interval under each of several priors. `sensitivity` returns it.

    Attributes
    ----------
    rows : tuple of SensitivityRow
        One for each variation.
    level : float
        The credibility level.
    kind : str
        The kind of interval.
    verdict : str
        How much the choices matter, in words.
    spread : float
        The range of the end that moves most, or NaN if fewer than two rows have a result.
    driver : str or None
        The ``choice`` that moves that end most, if the spread exceeds the numerical error.
    anchor : Interval or None
        The MINOS interval, which needs no prior.
    volume : VolumeEffect or None
        The comparison of the marginal with the profile likelihood, if a row has the flat prior.
    posteriors : tuple of PosteriorCurve
        The posterior under each prior on the POI, for plots.
    """

    rows: tuple[SensitivityRow, ...]
    level: float
    kind: str
    verdict: str
    spread: float
    driver: str | None
    anchor: Interval | None = None
    volume: VolumeEffect | None = None
    posteriors: tuple[PosteriorCurve, ...] = ()

    @property
    def subject(self) -> str:
        """The name of the varied quantity, such as ``"95% upper limit"``."""
        return format_interval_name(self.level, self.kind)

    @property
    def title(self) -> str:
        """The heading of the table."""
        return f"Prior sensitivity of the {self.subject} on {self.poi}"

    def build_table_rows(self) -> list[dict[str, Any]]:
        """Return a record for each variation."""
        return [{column: getattr(row, column) for column in _TABLE_COLUMNS} for row in self.rows]

    def declare_columns(self) -> Iterable[Column]:
        """Declare the ends of the intervals, and their numerical error."""
        return INTERVAL_COLUMNS

    def collect_remarks(self) -> tuple[str, ...]:
        """Return the verdict, any volume effect, the reasons for missing rows, and the notes."""
        remarks = [self.verdict]
        if self.volume and self.volume.parted:
            remarks.append(self.volume.sentence)
        remarks += [f"{row.name}: {row.note}" for row in self.rows if row.note]
        return (*remarks, *self.notes)


def build_verdict(
    rows: Sequence[SensitivityRow], width: float, minos_interval: Interval | None
) -> tuple[str, float, str | None]:
    """Summarize how much the rows differ, at the end of the interval that moves most.

    Parameters
    ----------
    rows : sequence of SensitivityRow
        All rows of the study.
    width : float
        The width of the first interval, to which the spread is compared.
    minos_interval : Interval or None
        A result without a prior, to quote for comparison.

    Returns
    -------
    verdict, spread, driver
        The fields of `Sensitivity` with these names.
    """
    valid_rows = [row for row in rows if row.status == Status.OK]
    failure_text = _describe_failed_rows(rows)
    if len(valid_rows) < 2:
        return f"Fewer than two choices give a result to compare.{failure_text}", math.nan, None

    # Find the end with the largest spread, and the two rows at its extremes.
    kind = valid_rows[0].kind
    is_limit = kind in ("upper", "lower")
    end_names = [kind] if is_limit else ["upper", "lower"]
    end_name = max(end_names, key=lambda name: _compute_spread(valid_rows, name))
    get_end = attrgetter(end_name)
    spread = _compute_spread(valid_rows, end_name)
    min_row = min(valid_rows, key=get_end)
    max_row = max(valid_rows, key=get_end)
    error = math.hypot(min_row.shift_error, max_row.shift_error)

    # Quote that range. If it is significant, name the choice of the row farthest from the first.
    digit_count = _choose_digit_count(max(abs(get_end(min_row)), abs(get_end(max_row))), spread)
    min_text, max_text = (
        f"{format_significant_digits(get_end(row), digit_count, row.error)} ({row.name})"
        for row in (min_row, max_row)
    )
    text = f"The {end_name} {'limit' if is_limit else 'end'} runs from {min_text} to {max_text}"
    if spread <= _MIN_SIGNIFICANCE * error:
        driver = None
        text += ", which is within the numerical error: no choice matters."
    else:
        baseline_end = get_end(valid_rows[0])
        driver = max(valid_rows, key=lambda row: abs(get_end(row) - baseline_end)).choice
        text += f", {_describe_spread(spread, width, error)}; "
        text += f"the choice that drives it is the {driver}."
    if minos_interval is not None:
        minos_end = format_significant_digits(get_end(minos_interval), digit_count)
        text += f" MINOS, which needs no prior, gives {minos_end}."
    return text + failure_text, spread, driver


def _compute_spread(rows: Sequence[SensitivityRow], end_name: str) -> float:
    """Return the range of the ``"lower"`` or ``"upper"`` ends of ``rows``."""
    ends = [getattr(row, end_name) for row in rows]
    return max(ends) - min(ends)


def _choose_digit_count(magnitude: float, spread: float) -> int:
    """Return the significant digits that distinguish two numbers that differ by ``spread``."""
    if not spread > 0:
        return _MIN_DIGIT_COUNT
    required_count = 2 + math.floor(math.log10(magnitude / spread))
    return min(max(_MIN_DIGIT_COUNT, required_count), _MAX_DIGIT_COUNT)


def _describe_spread(spread: float, width: float, error: float) -> str:
    """Compare a significant ``spread`` with the interval's ``width`` and with its ``error``."""
    fraction = spread / width
    if fraction < _SMALL_SPREAD_FRACTION:
        effect = "matters little"
    elif fraction < _DOMINANT_SPREAD_FRACTION:
        effect = "matters"
    else:
        effect = "sets much of the result"
    is_printable = spread < _MAX_PRINTED_SIGNIFICANCE * error
    ratio = f"{spread / error:.0f} times" if is_printable else "far above"
    return (
        f"a spread of {fraction:.0%} of the interval's width and {ratio} its numerical error. "
        f"The prior {effect}"
    )


def _describe_failed_rows(rows: Sequence[SensitivityRow]) -> str:
    """List the rows that have no result by status, each sentence with a leading space."""
    text = ""
    for status in ERROR_STATUSES:
        if names := [row.name for row in rows if row.status == status]:
            text += f" {status.capitalize()}: {format_name_list(names, 4)}."
    return text
