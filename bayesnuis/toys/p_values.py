"""A p-value that keeps its precision in both tails, and its columns in a table."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from scipy import special

from bayesnuis.columns import Column, ColumnKind
from bayesnuis.errors import BayesnuisError
from bayesnuis.status import Status
from bayesnuis.toys.fractional_counts import FRACTIONAL_COUNTS_NOTE, compute_weighted_mean

_MIN_FLOAT_EXPONENT = -300  # a smaller p is near underflow, so it is formatted from its logarithm
_MIN_DISPLAYED_ERROR = 1e-6  # a smaller relative error is not shown as a percentage


@dataclass(frozen=True)
class PValue:
    """The result of one test. It stores Z, which resolves p near both 0 and 1.

    Attributes
    ----------
    z : float
        The one-sided normal deviate of the p-value.
    error : float
        The relative numerical error of p.
    bound : bool
        Whether p is only an upper bound at 95% confidence, and ``z`` a lower bound.
    toys : int
        The number of toys; 0 if none were drawn.
    notes : tuple of str
    status : Status
        ``"ok"``, or the kind of failure of a test that gave no result. ``notes`` has the reason.
    """

    z: float
    error: float = 0.0
    bound: bool = False
    toys: int = 0
    notes: tuple[str, ...] = ()
    status: Status = Status.OK

    @classmethod
    def from_error(cls, error: BayesnuisError) -> PValue:
        """Build the result of a test that raised ``error``."""
        return cls(math.nan, math.nan, notes=(str(error),), status=Status.from_error(error))

    @classmethod
    def from_log(cls, log_p: float, **fields: Any) -> PValue:
        """Build a result from ln p, which is capped at 0, and any other ``fields``."""
        z = -float(special.ndtri_exp(min(log_p, 0.0)))
        return cls(z + 0.0, **fields)  # adding 0.0 turns −0.0 into 0.0

    @property
    def p(self) -> float:
        """The p-value. It underflows to 0 beyond Z = 38; `log_p` does not."""
        return float(special.ndtr(-self.z))

    @property
    def log_p(self) -> float:
        """The natural logarithm of the p-value."""
        return float(special.log_ndtr(-self.z))

    @property
    def z_error(self) -> float:
        """The numerical error of Z, ``error`` × p / φ(Z); 0 for a bound or a non-finite Z."""
        if not math.isfinite(self.z) or self.bound:
            return 0.0
        return self.error * math.sqrt(math.pi / 2) * float(special.erfcx(self.z / math.sqrt(2)))

    def to_columns(self) -> dict[str, Any]:
        """Return the values of a table row, by column name. Its error is absolute."""
        return {
            "p": self.p,
            "z": self.z,
            "log10_p": self.log_p / math.log(10),
            "error": self.error * self.p,
            "toys": self.toys,
            "status": "bound" if self.bound else self.status,
        }

    def format_columns(self) -> dict[str, str]:
        """Format the columns that need more than a float: bounds, underflow and relative errors.

        The result is empty if the test gave no result.
        """
        if math.isnan(self.z):
            return {}
        decimals = 2 if self.toys else 3
        log10_p = self.log_p / math.log(10)
        if -math.inf < log10_p < _MIN_FLOAT_EXPONENT:
            # The mantissa and the exponent are the fractional and integer parts of log₁₀ p.
            p_text = f"{10 ** (log10_p % 1):.{decimals}f}e{math.floor(log10_p)}"
        else:
            p_text = f"{self.p:.{decimals + 1}g}"
        z_text = f"{self.z:.{decimals}f}"
        if self.bound:
            p_text, z_text = f"< {p_text}", f"> {z_text}"
        texts = {"p": p_text, "z": z_text}
        if self.error > _MIN_DISPLAYED_ERROR:
            texts["error"] = f"{100 * self.error:.2g}%"
        texts["log10_p"] = f"{log10_p:z.{decimals}f}"
        return texts


def interpolate_p_values(weights: Sequence[float], p_values: Sequence[PValue]) -> PValue:
    """Combine the p-values of integer counts into that of the non-integer counts between them.

    ln p and the relative error are means with the ``weights`` of `list_integer_neighbors`.
    """
    if len(p_values) == 1:
        return p_values[0]
    notes = [FRACTIONAL_COUNTS_NOTE]
    for p_value in p_values:
        notes += p_value.notes
    return PValue.from_log(
        compute_weighted_mean(weights, [p_value.log_p for p_value in p_values]),
        error=compute_weighted_mean(weights, [p_value.error for p_value in p_values]),
        bound=any(p_value.bound for p_value in p_values),
        toys=max(p_value.toys for p_value in p_values),
        notes=tuple(dict.fromkeys(notes)),
    )


def declare_p_value_columns(p_values: Iterable[PValue]) -> list[Column]:
    """Declare the columns of `PValue.to_columns`, for a table with a row for each p-value."""
    row_texts = [p_value.format_columns() for p_value in p_values]
    kinds = dict.fromkeys(("p", "z", "log10_p"), ColumnKind.PLAIN) | {"error": ColumnKind.ERROR}
    return [
        Column(name, kind, texts=[texts.get(name) for texts in row_texts])
        for name, kind in kinds.items()
    ]
