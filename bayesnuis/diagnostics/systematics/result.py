"""The result of `systematics`.

`study` defines pulls, constraints, impacts and the three *classes* of nuisance parameter. A
*source* is a set of nuisance parameters whose contribution to the POI's uncertainty is quoted.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from bayesnuis import validation
from bayesnuis.columns import Column
from bayesnuis.formatting import (
    compute_last_digit_exponent,
    compute_pdg_exponent,
    format_to_exponent,
)
from bayesnuis.results import PoiResult, Result, format_with_unit
from bayesnuis.status import Status

# For each value of the option ``class1``, the statistical and the systematic source in `Breakdown`.
SPLIT_SOURCES = {
    "systematic": ("statistical", "systematic"),
    "statistical": ("statistical with class 1", "systematic without class 1"),
}

_IMPACT_DIGITS = 3
_IMPACT_FORMAT = f"+.{_IMPACT_DIGITS}g"
# An error below this fraction of the other side's is noise of the fits, and sets no digits.
_MIN_SIDE_FRACTION = 1e-3


@dataclass(frozen=True)
class UncertaintyComponent:
    """The contribution of one ``source`` to the POI's uncertainty, as positive distances."""

    source: str
    down: float
    up: float

    @property
    def size(self) -> float:
        """The mean of the two sides."""
        return (self.down + self.up) / 2

    @property
    def decimal_exponent(self) -> int:
        """The power of ten of the last digit to quote, by the PDG rule."""
        errors = [error for error in (self.down, self.up) if 0 < error < math.inf]
        if not errors:
            return 0
        return min(
            compute_pdg_exponent(error)
            for error in errors
            if error > _MIN_SIDE_FRACTION * max(errors)
        )

    def format_errors(self, decimal_exponent: int) -> str:
        """Return ``"± 0.3"`` or ``"+0.4 −0.3"``, rounded to ``10**decimal_exponent``."""
        down = format_to_exponent(self.down, decimal_exponent)
        up = format_to_exponent(self.up, decimal_exponent)
        return f"± {up}" if down == up else f"+{up} −{down}"

    def __str__(self) -> str:
        return self.format_errors(self.decimal_exponent)


@dataclass(frozen=True, repr=False)
class Breakdown(Result):
    """The uncertainty by source. Index it by a source's name: ``breakdown["class 2"]``.

    Attributes
    ----------
    rows : tuple of UncertaintyComponent
        ``"total"``, the four sources in `SPLIT_SOURCES`, each class, and each group.
    """

    rows: tuple[UncertaintyComponent, ...]
    poi: str = "mu"
    unit: str = ""
    notes: tuple[str, ...] = ()

    def __getitem__(self, source: str) -> UncertaintyComponent:
        rows_by_source = {row.source: row for row in self.rows}
        return rows_by_source[validation.validate_choice(source, rows_by_source, "source")]

    @property
    def title(self) -> str:
        """The heading of the table."""
        return f"Uncertainty on {format_with_unit(self.poi, self.unit)}, by source"

    def build_table_rows(self) -> list[dict[str, Any]]:
        """Return a record for each source."""
        return [{"source": row.source, "down": row.down, "up": row.up} for row in self.rows]

    def collect_remarks(self) -> tuple[str, ...]:
        """Return the notes."""
        return self.notes


@dataclass(frozen=True)
class NuisanceImpact:
    """The fit of one nuisance parameter, and its effect on the POI.

    Each ``_down``, ``_up`` pair is for the parameter moving down and up.

    Attributes
    ----------
    name : str
        The name of the parameter.
    category : int or None
        Sinervo's class, or ``None`` if the main data alone determine the parameter.
    groups : tuple of str
        The groups that it is tagged with.
    value, down, up : float
        Its best fit, and its positive profile errors.
    nominal : float
        Its fit to its constraint alone, or NaN if it has none.
    pull, constraint : float
        Its shift from ``nominal`` and its fitted error, in units of the constraint's error.
    impact_down, impact_up : float
        The change of the POI's fit with the parameter fixed at its fitted error.
    prefit_down, prefit_up : float
        The same, at the constraint's error.
    posterior_down, posterior_up, posterior_error : float
        The change of the POI's posterior median, and its Monte Carlo error.
    status : {"ok", "unconstrained", "failed"}
        Whether the profile errors are finite, infinite or unavailable.
    """

    name: str
    category: int | None
    groups: tuple[str, ...]
    value: float
    down: float
    up: float
    nominal: float
    pull: float
    constraint: float
    impact_down: float
    impact_up: float
    prefit_down: float
    prefit_up: float
    posterior_down: float = math.nan
    posterior_up: float = math.nan
    posterior_error: float = math.nan
    status: Status = Status.OK

    @property
    def impact(self) -> float:
        """The larger absolute impact, by which rows are ranked."""
        sizes = (abs(shift) for shift in (self.impact_down, self.impact_up))
        return max((size for size in sizes if not math.isnan(size)), default=math.nan)


@dataclass(frozen=True, repr=False)
class Systematics(PoiResult):
    """The POI's best fit, its uncertainty by source, and the nuisance parameters by impact.

    Index it by the name of a nuisance parameter to get its `NuisanceImpact`.

    Attributes
    ----------
    rows : tuple of NuisanceImpact
        The nuisance parameters, by decreasing impact.
    breakdown : Breakdown
        The uncertainty by source.
    estimate : float
        The best fit of the POI, which may be outside its bounds.
    class1 : {"systematic", "statistical"}
        How `statistical` and `systematic` count class 1.
    prior : str
        The label of the prior for the impacts from the posterior, or ``""`` if there are none.
    """

    rows: tuple[NuisanceImpact, ...]
    breakdown: Breakdown
    estimate: float
    class1: str = "systematic"
    prior: str = ""

    max_printed_row_count: ClassVar[int] = 20

    def __getitem__(self, name: str) -> NuisanceImpact:
        rows_by_name = {row.name: row for row in self.rows}
        return rows_by_name[validation.validate_choice(name, rows_by_name, "nuisance parameter")]

    def split(self, class1: str) -> tuple[UncertaintyComponent, UncertaintyComponent]:
        """Return the statistical and the systematic uncertainty.

        Parameters
        ----------
        class1 : {"systematic", "statistical"}
            How class 1 is counted.
        """
        statistical, systematic = SPLIT_SOURCES[
            validation.validate_choice(class1, SPLIT_SOURCES, "class1")
        ]
        return self.breakdown[statistical], self.breakdown[systematic]

    @property
    def total(self) -> UncertaintyComponent:
        """The uncertainty with every nuisance parameter free."""
        return self.breakdown["total"]

    @property
    def statistical(self) -> UncertaintyComponent:
        """The uncertainty with the systematic parameters fixed."""
        return self.split(self.class1)[0]

    @property
    def systematic(self) -> UncertaintyComponent:
        """The difference in quadrature between `total` and `statistical`."""
        return self.split(self.class1)[1]

    @property
    def _decimal_exponent(self) -> int:
        """The last digit of the estimate and all its errors, which is that of the total error."""
        if any(0 < error < math.inf for error in (self.total.down, self.total.up)):
            return self.total.decimal_exponent
        return compute_last_digit_exponent(self.estimate, 3)

    def _format_split(self, class1: str) -> str:
        """Return the two uncertainties of `split`, as in ``"± 0.3 (stat) ± 0.1 (syst)"``."""
        statistical, systematic = (
            component.format_errors(self._decimal_exponent) for component in self.split(class1)
        )
        return f"{statistical} (stat) {systematic} (syst)"

    @property
    def verdict(self) -> str:
        """The estimate with its uncertainties, and the parameter with the largest impact."""
        estimate = format_to_exponent(self.estimate, self._decimal_exponent)
        text = (
            f"{self.poi} = {estimate} {self._format_split(self.class1)} {self.unit}".strip() + "."
        )
        if any(row.category == 1 for row in self.rows):
            (alternative,) = set(SPLIT_SOURCES) - {self.class1}
            text += f" With class 1 counted as {alternative}: {self._format_split(alternative)}."
        if self.rows and self.rows[0].impact > 0:
            text += f" The largest impact is that of {self.rows[0].name}."
        return text

    @property
    def title(self) -> str:
        """The heading of the table."""
        return f"Nuisance parameters by their impact on {format_with_unit(self.poi, self.unit)}"

    def build_table_rows(self) -> list[dict[str, Any]]:
        """Return a record for each nuisance parameter."""
        columns = ["name", "category", "pull", "constraint", "impact_down", "impact_up"]
        if self.prior:
            columns += ["posterior_down", "posterior_up", "posterior_error"]
        columns.append("status")
        return [{column: getattr(row, column) for column in columns} for row in self.rows]

    def declare_columns(self) -> Iterable[Column]:
        """Declare two decimals for the fit, and a sign and three digits for the impacts."""
        for name in ("pull", "constraint"):
            yield Column(name, format_spec="z.2f")
        for name in ("impact_down", "impact_up"):
            yield Column(name, format_spec=_IMPACT_FORMAT)
        for name in ("posterior_down", "posterior_up"):
            texts = [
                _format_sampled_impact(getattr(row, name), row.posterior_error) for row in self.rows
            ]
            yield Column(name, texts=texts)
        yield Column("posterior_error", format_spec=".1g")

    def select_printed_columns(self, rows: list[dict[str, Any]]) -> list[str]:
        """Return all columns, but without the status if it is ``"ok"`` in all ``rows``."""
        names = list(rows[0])
        if all(row["status"] == Status.OK for row in rows):
            names.remove("status")
        return names

    def collect_remarks(self) -> tuple[str, ...]:
        """Return the verdict, the sources that it does not quote, and the notes."""
        split_sources = {source for pair in SPLIT_SOURCES.values() for source in pair}
        components = "; ".join(
            f"{row.source} {row}" for row in self.breakdown.rows if row.source not in split_sources
        )
        remarks = [self.verdict, f"By source: {components}."]
        hidden_count = len(self.rows) - self.max_printed_row_count
        if hidden_count > 0:
            remarks.append(f"{hidden_count} more parameters are in the full table.")
        return (*remarks, *self.notes)


def _format_sampled_impact(value: float, error: float) -> str:
    """Format an impact with its sign, and no digit beyond the first of its ``error``."""
    if not (0 < error < math.inf and math.isfinite(value)):
        return format(value, _IMPACT_FORMAT)
    exponent = max(
        compute_last_digit_exponent(error, 1), compute_last_digit_exponent(value, _IMPACT_DIGITS)
    )
    text = format_to_exponent(value, exponent)
    return f"+{text}" if float(text) > 0 else text
