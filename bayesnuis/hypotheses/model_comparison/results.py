"""The results of a test of two hypotheses, and of a scan of such tests."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from bayesnuis.columns import Column
from bayesnuis.errors import ModelError
from bayesnuis.numerics.arrays import StoredFloats
from bayesnuis.results import SeededResult, convert_to_json
from bayesnuis.toys.p_values import PValue, declare_p_value_columns

MAX_LOG_FLOAT = 709  # `math.exp` overflows just above it

_MAX_PRINTED_LOG_FACTOR = 700  # a Bayes factor nearer to overflow is printed as its logarithm
_SIZE_RTOL = 1e-12  # a tail probability that equals alpha up to rounding is within the size
_APPROXIMATION_COLUMNS = ("gaussian_p", "gaussian_z", "mean", "sd")


@dataclass(frozen=True)
class RatioDistribution:
    """The distribution of the statistic under one hypothesis.

    Attributes
    ----------
    mean, sd, median : float
    above, below : ndarray, shape (threshold_count,)
        The probabilities of at least, and of at most, each of the result's ``thresholds``.
    density : ndarray, shape (bin_count,)
        The probability density in the bins between the result's ``edges``.
    """

    mean: float
    sd: float
    median: float
    above: StoredFloats
    below: StoredFloats
    density: StoredFloats


@dataclass(frozen=True, repr=False)
class HypothesisTest(SeededResult):
    """The result of `hypothesis_test`.

    Attributes
    ----------
    statistic : float
        The observed t = −2 ln(L₀/L₁). Large values favor H1.
    p0, p1 : float
        P(t ≥ observed | H0) and P(t ≤ observed | H1).
    cls : float
        ``p1`` over P(t ≤ observed | H0).
    bayes_factor, log_bayes_factor, log_bayes_factor_error : float
        B₁₀, its logarithm and the error of that; NaN if a note says why there is none.
    tails : (PValue, PValue)
        ``p0`` and ``p1`` with their Z, errors and bounds.
    spreads : (RatioDistribution, RatioDistribution)
        The distributions of t under H0 and H1.
    thresholds, edges : ndarray
        The values of t at which ``spreads`` tabulate their tails, and their histograms' bin edges.
    nuisance : {"profile", "marginal"}
        The treatment of the nuisance parameters.
    toys : int
        The number of toys; 0 for exact sums.
    notes : tuple of str
    seed : int or None
        The seed, if the result may depend on it.
    expected_tail : PValue or None
        p0 at the median of t under H1.
    """

    statistic: float
    p0: float
    p1: float
    cls: float
    bayes_factor: float
    log_bayes_factor: float
    log_bayes_factor_error: float
    tails: tuple[PValue, PValue]
    spreads: tuple[RatioDistribution, RatioDistribution]
    thresholds: StoredFloats
    edges: StoredFloats
    nuisance: str
    toys: int
    expected_tail: PValue | None = None

    @property
    def z0(self) -> float:
        """The one-sided normal deviate of ``p0``."""
        return self.tails[0].z

    @property
    def z1(self) -> float:
        """The one-sided normal deviate of ``p1``."""
        return self.tails[1].z

    @property
    def separation(self) -> float:
        """The distance between the two means, over their root-mean-square width."""
        null, alternative = self.spreads
        width = math.sqrt((null.sd**2 + alternative.sd**2) / 2)
        return (alternative.mean - null.mean) / width if width else math.nan

    @property
    def gaussian(self) -> tuple[PValue, PValue]:
        """p0 and p1 if each distribution were normal, with the mean and width of its toys."""
        null, alternative = self.spreads
        with np.errstate(all="ignore"):
            distances = [self.statistic - null.mean, alternative.mean - self.statistic]
            z0, z1 = np.divide(distances, [null.sd or np.nan, alternative.sd or np.nan]).tolist()
        return PValue(z0), PValue(z1)

    @property
    def expected_z0(self) -> float:
        """The Z against H0 that the median experiment would give if H1 were true.

        It is NaN if the toys give only a lower bound, which ``expected_tail`` has.
        """
        if self.expected_tail is not None:
            return math.nan if self.expected_tail.bound else self.expected_tail.z
        null, alternative = self.spreads
        # Without `expected_tail`, read p0 at the median of H1 from the tabulated tail of H0.
        index = np.searchsorted(self.thresholds[:-1], alternative.median)
        return -float(special.ndtri(null.above[index]))

    def power(self, alpha: ArrayLike) -> Any:
        """Compute the probability under H1 of rejecting H0, in a test of size at most ``alpha``.

        Parameters
        ----------
        alpha : float or array_like
            Probabilities above 0.

        Returns
        -------
        float or ndarray
            The power, with the shape of ``alpha``.
        """
        sizes = np.asarray(alpha, dtype=float)
        if not ((sizes > 0) & (sizes <= 1)).all():
            raise ModelError(f"alpha is a probability above 0, got {alpha!r}")
        null, alternative = self.spreads
        # Find the first threshold with P(t ≥ threshold | H0) ≤ alpha; `above` decreases, so it is
        # negated. If there is none, the index selects the appended power of 0.
        threshold_indices = np.searchsorted(-null.above, -sizes * (1 + _SIZE_RTOL))
        powers = np.append(alternative.above, 0.0)[threshold_indices]
        return powers if sizes.ndim else float(powers)

    @property
    def title(self) -> str:
        """The heading of the printed table."""
        return f"H0 against H1: −2 ln(L0/L1) = {self.statistic:.4g}"

    def build_table_rows(self) -> list[dict[str, Any]]:
        """Return a row for each hypothesis, with its p-value and the normal approximation."""
        rows = []
        for i, approximation in enumerate(self.gaussian):
            tail_columns = self.tails[i].to_columns()
            del tail_columns["toys"]
            rows.append(
                {
                    "hypothesis": f"H{i}",
                    **tail_columns,
                    "gaussian_p": approximation.p,
                    "gaussian_z": approximation.z,
                    "mean": self.spreads[i].mean,
                    "sd": self.spreads[i].sd,
                }
            )
        return rows

    def declare_columns(self) -> Iterable[Column]:
        """Declare the columns of the p-values, and three digits for the normal approximation."""
        yield from declare_p_value_columns(self.tails)
        for name in _APPROXIMATION_COLUMNS:
            yield Column(name, format_spec=".3g")

    def collect_remarks(self) -> tuple[str, ...]:
        """Return a summary of CLs, the Bayes factor and the power, and then the notes."""
        summary = f"CLs {_get_relation_symbol(self.tails[1])} {self.cls:.3g}"
        if abs(self.log_bayes_factor) < _MAX_PRINTED_LOG_FACTOR:
            summary += f"; Bayes factor B10 = {self.bayes_factor:.4g}"
        elif not math.isnan(self.log_bayes_factor):
            summary += f"; ln B10 = {self.log_bayes_factor:.6g}"
        if math.isfinite(self.separation):
            summary += f"; separation {self.separation:.3g} widths"
        return (f"{summary}; power {self.power(0.05):.3f} at α = 0.05.", *self.notes)

    def to_dict(self) -> dict[str, Any]:
        """Return the result as strict JSON data, with ``"separation"`` and ``"rows"``."""
        derived = {"separation": self.separation, "rows": self.build_table_rows()}
        return {**super().to_dict(), **convert_to_json(derived)}


@dataclass(frozen=True, repr=False)
class HypothesisScan(SeededResult):
    """The result of `hypothesis_test` with ``scan=``.

    Attributes
    ----------
    parameter : str
        The name of the scanned parameter.
    values : ndarray, shape (value_count,)
        The values at which it was fixed.
    rows : tuple of HypothesisTest
        The test at each value.
    p0, p1, cls : float
        The largest over the scan: a hypothesis is rejected only if it is rejected at every value.
    period : float
        NaN unless the parameter is periodic.
    notes : tuple of str
    seed : int or None
        The seed, if the result may depend on it.
    """

    parameter: str
    values: StoredFloats
    rows: tuple[HypothesisTest, ...]
    p0: float
    p1: float
    cls: float
    period: float = math.nan

    @property
    def title(self) -> str:
        """The heading of the printed table."""
        return f"H0 against H1, with the same {self.parameter} in both"

    def build_table_rows(self) -> list[dict[str, Any]]:
        """Return a row for each value of the parameter."""
        names = ("statistic", "p0", "z0", "p1", "z1", "cls", "bayes_factor", "separation")
        return [
            {"value": value, **{name: getattr(row, name) for name in names}}
            for value, row in zip(self.values.tolist(), self.rows, strict=True)
        ]

    def declare_columns(self) -> Iterable[Column]:
        """Declare every column. The parameter's name is the heading of its values."""
        yield Column("value", heading=self.parameter, format_spec=".4g")
        for name in ("statistic", "bayes_factor", "separation"):
            yield Column(name, format_spec=".4g")
        for hypothesis_index in (0, 1):
            row_texts = [row.tails[hypothesis_index].format_columns() for row in self.rows]
            for name in ("p", "z"):
                texts = [texts_by_name.get(name) for texts_by_name in row_texts]
                yield Column(f"{name}{hypothesis_index}", texts=texts)
        bound_texts = [f"< {row.cls:.4g}" if row.tails[1].bound else None for row in self.rows]
        yield Column("cls", format_spec=".4g", texts=bound_texts)

    def collect_remarks(self) -> tuple[str, ...]:
        """Return a summary of the largest p0, p1 and CLs, and then the notes."""
        p0_row = max(self.rows, key=lambda row: row.p0)
        p1_row = max(self.rows, key=lambda row: row.p1)
        cls_row = max(self.rows, key=lambda row: row.cls)
        summary = (
            f"The largest over {self.parameter}: "
            f"p0 {_get_relation_symbol(p0_row.tails[0])} {p0_row.p0:.3g}, "
            f"p1 {_get_relation_symbol(p1_row.tails[1])} {p1_row.p1:.3g}, "
            f"CLs {_get_relation_symbol(cls_row.tails[1])} {cls_row.cls:.3g}."
        )
        return (summary, *self.notes)

    def to_dict(self) -> dict[str, Any]:
        """Return the result as strict JSON data, with the table under ``"rows"``."""
        return {**super().to_dict(), "rows": convert_to_json(self.build_table_rows())}


def _get_relation_symbol(p_value: PValue) -> str:
    """Return ``"<"`` for a p-value that is an upper bound, and otherwise ``"="``."""
    return "<" if p_value.bound else "="
