"""The result of a goodness-of-fit test."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from bayesnuis.columns import Column
from bayesnuis.numerics.arrays import StoredFloats
from bayesnuis.results import SeededResult, convert_to_json
from bayesnuis.toys.p_values import PValue, declare_p_value_columns


@dataclass(frozen=True)
class GoodnessOfFitRow:
    """The result of one test.

    Attributes
    ----------
    test : str
        The name of the test.
    calculator : {"asymptotic", "exact", "toys"}
        The source of the p-value.
    statistic : float
    dof : int
        The degrees of freedom; 0 for a statistic that has none.
    found : PValue
        The p-value.
    """

    test: str
    calculator: str
    statistic: float
    dof: int
    found: PValue


@dataclass(frozen=True)
class Spectrum:
    """The main data beside the fitted model, in bins.

    Attributes
    ----------
    observed, fitted, sigma : ndarray, shape (bin_count,)
        The data, their fitted means, and their standard deviations about those means.
    labels : tuple of str
        A name for each bin.
    edges : ndarray, shape (bin_count + 1,), or None
        The bin edges, if one sample is all the main data.
    """

    observed: StoredFloats
    fitted: StoredFloats
    sigma: StoredFloats
    labels: tuple[str, ...] = ()
    edges: StoredFloats | None = None


@dataclass(frozen=True, repr=False)
class GoodnessOfFit(SeededResult):
    """The result of `goodness_of_fit`.

    Attributes
    ----------
    p, z : float
        The p-value of ``test``, and its one-sided normal deviate.
    error : float
        The numerical error of ``p``.
    bound : bool
        Whether ``p`` is only an upper bound.
    statistic, dof, test, calculator
        As in the first of ``rows``.
    rows : tuple of GoodnessOfFitRow
        The results of every requested test.
    spectrum : Spectrum
        The data and the fit, for plots.
    notes : tuple of str
    seed : int or None
        The seed, if toys were drawn.
    """

    p: float
    z: float
    error: float
    bound: bool
    statistic: float
    dof: int
    test: str
    calculator: str
    rows: tuple[GoodnessOfFitRow, ...]
    spectrum: Spectrum

    @property
    def title(self) -> str:
        """The heading of the printed table."""
        return "Goodness of fit"

    def build_table_rows(self) -> list[dict[str, Any]]:
        """Return one row for each test."""
        return [
            {
                "test": row.test,
                "calculator": row.calculator,
                "statistic": row.statistic,
                "dof": row.dof or None,
                **row.found.to_columns(),
            }
            for row in self.rows
        ]

    def declare_columns(self) -> Iterable[Column]:
        """Declare the columns of the p-values."""
        return declare_p_value_columns(row.found for row in self.rows)

    def to_dict(self) -> dict[str, Any]:
        """Return the result as strict JSON data, with the table under ``"rows"``."""
        return {**super().to_dict(), "rows": convert_to_json(self.build_table_rows())}
