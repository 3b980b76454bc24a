"""The intersection–union test of two ensembles: a value is excluded only if both exclude it.

The LHC ensemble accounts for nuisance parameters that bias the estimate, but its redrawn auxiliary
data break the ties between equal counts. The marginal ensemble keeps the ties, but has no
guaranteed coverage. The larger of their p-values covers wherever either does, and is continuous
where the two exchange roles.

The package docstring of `upper_limits` defines the two ensembles, and `cls_calculators` the terms
*calculator* and *band*. A *tie* is an outcome whose statistic equals that of the data. A *pilot* is
a small set of toys. The *excess* is how far the second ensemble's ln p may exceed the first's.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np

from bayesnuis.errors import ConvergenceError
from bayesnuis.methods.upper_limits.cls_calculators import Band, CLsTails
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.toys.crossing import PValueCrossing
from bayesnuis.toys.subsidiary import find_signal_columns

# In ln p. It corresponds to about 1% of a 95% limit.
_MAX_ACCEPTED_EXCESS = 0.04
# As a fraction of p_{s+b}. Fewer ties move a limit by under 1%.
_MIN_TIE_FRACTION = 0.05
# With more nuisance parameters or signal bins, or fewer sideband events, the LHC ensemble usually
# gives the larger p-value. These only determine which ensemble runs first.
_MAX_TIED_NUISANCES = 8
_MAX_TIED_COLUMNS = 4
_MIN_SIDEBAND_COUNT = 100


def describe_combination(ensemble_name: str = "") -> str:
    """Return the note on a combined result, naming the ensemble that set the limit if known."""
    detail = f"; the {ensemble_name} ensemble sets this limit" if ensemble_name else ""
    return (
        "A value is excluded only if both the marginal (Cousins–Highland) ensemble and the LHC "
        f"ensemble exclude it{detail}."
    )


class EnsembleCalculator(Protocol):
    """A calculator, as defined in `cls_calculators`, that can also run a pilot of toys."""

    @property
    def null(self) -> float:
        """The POI value without signal."""

    def find_limit(self, alpha: float, band: Band) -> PValueCrossing:
        """Return the POI value at which the p-value falls to ``alpha``."""

    def compute_tails(self, value: float, bands: list[Band]) -> list[CLsTails]:
        """Return the tails of the POI ``value`` for each of ``bands``."""

    def estimate_tails(self, value: float, band: Band) -> CLsTails:
        """Return approximate tails of the POI ``value``, from a pilot run of toys."""

    def compute_log_cls(self, data: Floats, value: float, alphas: Sequence[float]) -> Floats:
        """Return ln p of ``value`` for each row, precise enough to compare with ``alphas``.

        Parameters
        ----------
        data : ndarray, shape (row_count, column_count)
            One data set in each row.
        value : float
            The tested value of the POI.
        alphas : sequence of float
            The thresholds on p.

        Returns
        -------
        ndarray, shape (row_count,)
            ln CLs, or ln p_{s+b} for a power-constrained test; NaN where the calculation failed.
        """


@dataclass(frozen=True)
class CombinedCalculator:
    """The calculator whose p-value is the larger of those of two ensembles.

    The ensemble that usually gives the larger one runs first. The second runs in full only if its
    pilot might exceed that result, and replaces the result only if it exceeds it by more than the
    second's error. If one ensemble raises `ConvergenceError`, the other is used alone.

    Attributes
    ----------
    model : Model
    marginal, lhc : EnsembleCalculator
        The calculators of the two ensembles.
    has_budget : bool
        Whether the precision is the default one. If so, a small excess of the second ensemble is
        added to the error of the result instead of being computed.
    """

    model: Model
    marginal: EnsembleCalculator
    lhc: EnsembleCalculator
    has_budget: bool = True
    name: ClassVar[str] = "marginal + toys"

    @property
    def null(self) -> float:
        """The POI value without signal."""
        return self.marginal.null

    def _order_calculators(self) -> tuple[EnsembleCalculator, EnsembleCalculator]:
        """Return the two calculators, first the one that usually gives the larger p-value."""
        likelihood = self.model.likelihood
        signal_mask = find_signal_columns(likelihood)
        sideband_counts = self.model.data[likelihood.poisson_mask & ~signal_mask]
        has_dominant_ties = (
            signal_mask.sum() <= _MAX_TIED_COLUMNS
            and len(self.model.nuisances) <= _MAX_TIED_NUISANCES
            and (not len(sideband_counts) or sideband_counts.sum() >= _MIN_SIDEBAND_COUNT)
        )
        if signal_mask.sum() == 1 or has_dominant_ties:
            return self.marginal, self.lhc
        return self.lhc, self.marginal

    def _estimate_excess(
        self, calculator: EnsembleCalculator, value: float, band: Band, log_p: float
    ) -> float:
        """Return by how much ``calculator`` may exceed ``log_p``; inf if it must run in full."""
        pilot = calculator.estimate_tails(value, band)
        excess = pilot.log_cls - log_p
        min_tie_fraction = _MIN_TIE_FRACTION if self.has_budget else 0.0
        if calculator is self.marginal and pilot.tie_fraction < min_tie_fraction:
            # Without ties the two ensembles differ little, so an excess must be significant.
            return max(excess, 0.0) if excess < pilot.log_error < math.inf else math.inf
        excess += pilot.log_error
        max_excess = _MAX_ACCEPTED_EXCESS if self.has_budget else 0.0
        return max(excess, 0.0) if excess <= max_excess else math.inf

    def _find_labeled_limit(
        self, calculator: EnsembleCalculator, alpha: float, band: Band
    ) -> PValueCrossing:
        """Return the limit of one calculator, labeled with the name of its ensemble."""
        ensemble_name = "marginal" if calculator is self.marginal else "LHC"
        return calculator.find_limit(alpha, band)._replace(ensemble_name=ensemble_name)

    def find_limit(self, alpha: float, band: Band) -> PValueCrossing:
        """Return the higher of the limits of the two ensembles."""
        first, second = self._order_calculators()
        try:
            limit = self._find_labeled_limit(first, alpha, band)
        except ConvergenceError:
            return self._find_labeled_limit(second, alpha, band)

        upper_bound = self.model.bounds[1]
        if limit.value < upper_bound:
            with suppress(ConvergenceError):
                # A limit on a discontinuity of p is tested on the excluded side.
                value = min(limit.value + limit.error, upper_bound)
                distance = value - self.null
                log_alpha = math.log(alpha)
                excess = math.inf
                if distance:
                    excess = self._estimate_excess(second, value, band, log_alpha)
                if excess < math.inf:  # ln p decreases at least linearly with the distance
                    max_shift = distance * excess / -log_alpha
                    return limit._replace(error=math.hypot(limit.error, max_shift))
                # The pilot did not rule out a higher limit, so run the second ensemble in full.
                second_limit = self._find_labeled_limit(second, alpha, band)
                if second_limit.value - second_limit.error > limit.value:
                    return second_limit
        return limit

    def compute_tails(self, value: float, bands: list[Band]) -> list[CLsTails]:
        """Return, for each of ``bands``, the tails of the ensemble with the larger p-value."""
        first, second = self._order_calculators()

        def compute_band_tails(band: Band) -> CLsTails:
            try:
                (tails,) = first.compute_tails(value, [band])
            except ConvergenceError:
                return second.compute_tails(value, [band])[0]
            with suppress(ConvergenceError):
                excess = self._estimate_excess(second, value, band, tails.log_cls)
                if excess < math.inf:
                    return tails._replace(log_error=math.hypot(tails.log_error, excess))
                (second_tails,) = second.compute_tails(value, [band])
                if second_tails.log_cls - second_tails.log_error > tails.log_cls:
                    return second_tails
            return tails

        return [compute_band_tails(band) for band in bands]

    def compute_log_cls(self, data: Floats, value: float, alphas: Sequence[float]) -> Floats:
        """Return ln p of ``value`` for each row; a lower bound where it exceeds all ``alphas``.

        The parameters and the result are those of `EnsembleCalculator.compute_log_cls`.
        """
        # All rows share the LHC toys, so that ensemble is the cheaper one here.
        log_p = self.lhc.compute_log_cls(data, value, alphas)
        # The rows that the LHC ensemble excludes at some level, or for which it failed (NaN).
        undecided_mask = ~(log_p >= math.log(max(alphas)))
        if undecided_mask.any():
            marginal_log_p = self.marginal.compute_log_cls(data[undecided_mask], value, alphas)
            log_p[undecided_mask] = np.fmax(log_p[undecided_mask], marginal_log_p)
        return log_p
