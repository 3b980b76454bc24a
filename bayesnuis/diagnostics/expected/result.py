"""The results of `expected` and `expected_scan`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from bayesnuis import validation
from bayesnuis.columns import ERROR_COLUMN, Column, ColumnKind
from bayesnuis.errors import ModelError
from bayesnuis.methods.upper_limits.cls import format_band_name
from bayesnuis.results import PoiResult, format_endpoint_name, format_with_unit
from bayesnuis.status import Status


@dataclass(frozen=True, repr=False)
class Expected(PoiResult):
    """Quantiles of a method's upper end under no signal, and the observed upper end.

    Attributes
    ----------
    sigmas : tuple of float
        The signed numbers of standard deviations, in increasing order; 0 is the median.
    limits : tuple of float
        ``limits[i]`` is the Φ(``sigmas[i]``) quantile: the lowest limit whose cumulative
        probability is at least that.
    errors : tuple of float
        The numerical error of each of ``limits``.
    observed, observed_error : float
        The observed upper end and its numerical error; NaN if the result is ``blind``.
    level : float
        The confidence or credibility level.
    method, kind : str
        The name of the method, and its kind of interval.
    calculation : {"exact", "asimov", "toys"}
        How the quantiles were computed.
    blind : bool
        Whether the result was computed without the data of the signal region.
    """

    sigmas: tuple[float, ...]
    limits: tuple[float, ...]
    errors: tuple[float, ...]
    observed: float
    observed_error: float
    level: float
    method: str
    calculation: str
    kind: str = "upper"
    blind: bool = False

    @property
    def median(self) -> float:
        """The median expected limit."""
        return self.limits[self.sigmas.index(0.0)]

    def band(self, n_sigma: float) -> tuple[float, float]:
        """Return the limits ``n_sigma`` standard deviations below and above the median.

        Raises
        ------
        ModelError
            If ``n_sigma`` was not among the requested ``bands``.
        """
        if validation.validate_non_negative(n_sigma, "n_sigma") not in self.sigmas:
            available = validation.format_name_list(
                f"{sigma:g}" for sigma in self.sigmas if sigma > 0
            )
            raise ModelError(f"there are bands of {available} σ; ask for bands=({n_sigma:g},)")
        return self.limits[self.sigmas.index(-n_sigma)], self.limits[self.sigmas.index(n_sigma)]

    @property
    def title(self) -> str:
        """The heading, with the level and the method."""
        subject = format_endpoint_name(self.level, self.kind)
        return f"Expected {subject} on {format_with_unit(self.poi, self.unit)}: {self.method}"

    def build_table_rows(self) -> list[dict[str, Any]]:
        """Return a record for the observed limit, unless it is blind, and for each quantile."""
        rows = [] if self.blind else [("observed", self.observed, self.observed_error)]
        rows += zip(map(format_band_name, self.sigmas), self.limits, self.errors, strict=True)
        return [{"data": name, "upper": limit, "error": error} for name, limit, error in rows]

    def declare_columns(self) -> Iterable[Column]:
        """Declare the limits and their numerical error."""
        return Column("upper", ColumnKind.INTERVAL_END, "error"), ERROR_COLUMN

    def to_dict(self) -> dict[str, Any]:
        """Return the fields and the median as JSON data."""
        fields = super().to_dict()
        return {**fields, "median": fields["limits"][self.sigmas.index(0.0)]}


@dataclass(frozen=True)
class ExpectedScanRow:
    """The limits at one ``value`` of a scan, or ``None`` and the reason in ``status``."""

    value: float
    expected: Expected | None
    status: Status = Status.OK


@dataclass(frozen=True, repr=False)
class ExpectedScan(PoiResult):
    """Observed and expected limits as a function of a quantity such as a mass.

    Attributes
    ----------
    rows : tuple of ExpectedScanRow
        One for each value, in increasing order. At least one has a result.
    label : str
        The name of the scanned quantity.
    level : float
        The confidence or credibility level.
    method, kind : str
        The name of the method, and its kind of interval.
    """

    rows: tuple[ExpectedScanRow, ...]
    label: str
    level: float
    method: str
    kind: str = "upper"

    @property
    def title(self) -> str:
        """The heading, with the level and the method."""
        prefix = "Expected" if self.blind else "Observed and expected"
        subject = format_endpoint_name(self.level, self.kind)
        return f"{prefix} {subject} on {format_with_unit(self.poi, self.unit)}: {self.method}"

    @property
    def blind(self) -> bool:
        """Whether the results have no observed limit."""
        return any(row.expected.blind for row in self.rows if row.expected)

    @property
    def sigmas(self) -> tuple[float, ...]:
        """`Expected.sigmas`, which is the same in every row."""
        return next(row.expected.sigmas for row in self.rows if row.expected)

    def build_table_rows(self) -> list[dict[str, Any]]:
        """Return a record for each value. The limits of a point that failed are NaN."""
        columns = ["observed", *(f"{sigma:+g}σ" if sigma else "median" for sigma in self.sigmas)]
        records = []
        for row in self.rows:
            if row.expected:
                limits = [row.expected.observed, *row.expected.limits]
            else:
                limits = [math.nan] * len(columns)
            limits_by_column = dict(zip(columns, limits, strict=True))
            if self.blind:
                del limits_by_column["observed"]
            records.append({self.label: row.value, **limits_by_column, "status": row.status})
        return records
