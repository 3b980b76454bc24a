"""CLs limits in the marginal ensemble: the hybrid method of Cousins and Highland.

See Nucl. Instrum. Meth. A 320 (1992) 331, and Read, J. Phys. G 28 (2002) 2693.

`MarginalCalculator` implements the calculator interface of `cls_calculators`, with one of the two
estimators that `marginal_tails` describes. `_LimitSearch` finds its limits.

`marginal_ensemble` defines the ensemble, and `cls_calculators` the terms *band* and *null*. A
*pilot* is a small set of toys, and its *center* is the POI value near which it is efficient. A
*distance* is measured along the POI from the null.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from bayesnuis.errors import ConvergenceError
from bayesnuis.likelihood.simulation import find_unique_rows
from bayesnuis.methods.upper_limits.cls_calculators import (
    Band,
    CLsTails,
    find_band_point,
    guess_limit,
)
from bayesnuis.methods.upper_limits.marginal_count_tails import CountTailEstimator
from bayesnuis.methods.upper_limits.marginal_ensemble import MarginalEnsemble
from bayesnuis.methods.upper_limits.marginal_tails import MarginalTails, TailThreshold
from bayesnuis.methods.upper_limits.marginal_toy_tails import ToyTailEstimator
from bayesnuis.methods.upper_limits.marginal_toys import SOURCE_COUNT, MarginalToys
from bayesnuis.numerics.arrays import Floats, Ints
from bayesnuis.numerics.optimize.roots import (
    INFINITE_DISTANCE_RATIO,
    SearchDirection,
    find_decreasing_root,
)
from bayesnuis.toys.crossing import PilotBracket, PValueCrossing
from bayesnuis.toys.surrogate_data import compute_partial_asimov

type TailEstimator = CountTailEstimator | ToyTailEstimator

# This gives the limit for one count to about 0.1%.
_OFFSET_COUNT = 2048
# A pilot locates a limit to about 2%, so its root is solved to a similar tolerance.
_PILOT_TOY_COUNT = 900
_PILOT_RTOL = 0.03
_MAX_PILOT_COUNT = 24
# The target error of the logarithm of an expected CLs.
_BAND_LOG_ERROR = 0.05
# Toys are reweighted to distances from the null that are within this factor of their center's.
_REWEIGHTING_FACTOR = 1.3
# A limit below this multiple of the first guess is reported as the null. Nearer to the null,
# rounding errors decide the order of the toys.
_MIN_DISTANCE_RATIO = 1e-6

# Two limits on toys × (parameters + data columns): in memory at once, and for one limit at the
# default precision. The latter never allows fewer than `_MIN_TOY_BUDGET` toys.
_MAX_BATCH_FLOATS = 2**22
_DEFAULT_FLOAT_BUDGET = 120_000
_MIN_TOY_BUDGET = 3000

# The successive sample sizes for each row of a batch, until it is decided.
_STAGE_TOY_COUNTS = (60, 240, 1500, 9000)
_STAGE_OFFSET_COUNTS = (64, 256, _OFFSET_COUNT)
# A row is decided once ln p is this many errors from each ln alpha, unless the error is so large
# that it is itself unreliable.
_DECISION_SIGMAS = 3.5
_MAX_RELIABLE_LOG_ERROR = 0.5
# A margin in ln p, because few offsets may misplace the quantile of a count by one event.
_QUANTILE_MARGIN = 0.7

MARGINAL_NOTE = (
    "In the marginal (Cousins–Highland) ensemble the auxiliary and signal-free data stay fixed, "
    "and the nuisance parameters are averaged over the distribution that those data give them."
)


@dataclass(frozen=True)
class MarginalCalculator:
    """The calculator of CLs in the marginal ensemble.

    Attributes
    ----------
    ensemble : MarginalEnsemble
        The ensemble of the observed data.
    rng : numpy.random.Generator
        The source of one seed, which is drawn only if toys are needed.
    rtol : float
        The relative error of a limit from toys.
    toy_count : int or None
        A fixed number of toys to use instead of ``rtol``.
    has_budget : bool
        Whether the number of toys is capped by a budget that shrinks as the model grows.
    power_band : float or None
        If given, the test is power-constrained. Its p-value is then not CLs, but the larger of
        p_{s+b} of the data and p_{s+b} of the outcome at this band.
    """

    ensemble: MarginalEnsemble
    rng: np.random.Generator
    rtol: float
    toy_count: int | None = None
    has_budget: bool = True
    power_band: float | None = None
    name: ClassVar[str] = "marginal"

    @property
    def null(self) -> float:
        """The POI value without signal."""
        return self.ensemble.null

    @cached_property
    def _seed(self) -> int:
        """The seed of all toys. It is drawn lazily, so that a result without toys records none."""
        return int(self.rng.integers(2**32))

    @property
    def _floats_per_toy(self) -> int:
        return len(self.ensemble.model.parameters) + len(self.ensemble.model.data)

    def _get_band_ensemble(self, band: Band) -> MarginalEnsemble:
        """Return the ensemble for ``band``: that of the Asimov data of the fit without signal."""
        if band is None:
            return self.ensemble
        model = self.ensemble.model

        def build_ensemble() -> MarginalEnsemble:
            point = model.profile.fit_hypothesis_point(self.null)
            asimov_data = compute_partial_asimov(model.likelihood, point, model.data)[0]
            asimov_model = model.with_data(asimov_data)
            asimov_model.profile.set_start_points(model.profile.start, point)
            return dataclasses.replace(self.ensemble, model=asimov_model)

        return model.get_cached(("marginal band ensemble", self.null), build_ensemble)

    def _get_threshold(self, band: Band) -> TailThreshold:
        """Return the outcome at which the tails of ``band`` start."""
        if self.power_band is None:
            return TailThreshold(band)
        return TailThreshold(self.power_band, is_floor=True)

    def _can_use_count_estimator(self, value: float, band: Band) -> bool:
        """Return whether `CountTailEstimator` applies at the POI ``value``.

        Its bands are quantiles of the count over the entire density, which must not be wider than
        the observed count allows.
        """
        return self.ensemble.is_single_count(value) and (
            band is None or self._get_band_ensemble(band).shrinkage is None
        )

    def _build_count_estimator(self, band: Band) -> CountTailEstimator:
        """Return the estimator of the tails of one count for ``band``."""
        ensemble = self._get_band_ensemble(band)
        return CountTailEstimator(ensemble, _OFFSET_COUNT, self._get_threshold(band))

    def build_toy_estimator(
        self, center: float, toy_count: int, band: Band, stream: int
    ) -> ToyTailEstimator:
        """Draw toys, and return the estimator of their tails.

        Parameters
        ----------
        center : float
            The POI value near which the toys are efficient.
        toy_count : int
            The number of toys. It is rounded down to a multiple of `SOURCE_COUNT`.
        band : float or None
            The standard deviations of an expected result, or ``None`` for the observed data.
        stream : int
            Each value gives independent random numbers.

        Returns
        -------
        ToyTailEstimator
        """
        ensemble = self._get_band_ensemble(band)
        proposal_point = None if band is None else find_band_point(ensemble.model, self.null, band)
        rng = np.random.default_rng([self._seed, stream])
        toys = MarginalToys(ensemble, center, toy_count, rng, proposal_point)
        return ToyTailEstimator(toys, self._get_threshold(band))

    def _compute_log_p(self, tails: MarginalTails) -> tuple[Floats, Floats]:
        """Return each row's ln p and its error: ln CLs, or ln p_{s+b} with a power constraint."""
        if self.power_band is not None:
            return tails.log_signal, tails.signal_error
        log_cls = np.minimum(tails.log_signal - np.maximum(tails.log_background, -1e300), 0.0)
        return log_cls, tails.ratio_error

    def evaluate_estimator(self, estimator: TailEstimator, value: float) -> CLsTails:
        """Return the tails at the POI ``value`` from an estimator for a single row.

        Raises
        ------
        ConvergenceError
            If CL_b is 0, so that CLs is undefined.
        """
        tails = estimator.estimate_tails(value)
        log_p, log_errors = self._compute_log_p(tails)
        log_background = float(tails.log_background[0])
        if log_background == -math.inf and self.power_band is None:
            raise ConvergenceError(
                "no outcome without signal has as deep a deficit as the data; check the "
                "background, or use CLs(calculator='asymptotic') or Bayes"
            )
        return CLsTails(
            float(log_p[0]),
            log_background,
            float(log_errors[0]),
            estimator.toy_count,
            tie_fraction=float(tails.tie_fraction[0]),
        )

    def compute_next_toy_count(self, toy_count: int, error_ratio: float) -> int:
        """Return the size of the next set of toys, or 0 if the current ``toy_count`` is final.

        ``error_ratio`` is the current error divided by the target error.
        """
        if self.toy_count:
            # A set has up to SOURCE_COUNT − 1 fewer toys than were requested.
            return self.toy_count if toy_count <= self.toy_count - SOURCE_COUNT else 0
        max_toy_count = max(_DEFAULT_FLOAT_BUDGET // self._floats_per_toy, _MIN_TOY_BUDGET)
        if not self.has_budget:
            max_toy_count = max(8 * _MAX_BATCH_FLOATS // self._floats_per_toy, max_toy_count)
        # A new set replaces the current one, so it is drawn only if it is substantially larger.
        if error_ratio <= 1 or toy_count >= 0.8 * max_toy_count:
            return 0
        growth = max(1.15 * error_ratio**2, 1.5)
        return int(min(toy_count * growth, max_toy_count))

    def compute_tails(self, value: float, bands: list[Band]) -> list[CLsTails]:
        """Return the tails of the POI ``value`` for each of ``bands``."""

        def compute_band_tails(band: Band) -> CLsTails:
            if self._can_use_count_estimator(value, band):
                return self.evaluate_estimator(self._build_count_estimator(band), value)
            target_error = 2 * self.rtol if band is None else _BAND_LOG_ERROR
            toy_count = self.toy_count or _PILOT_TOY_COUNT
            while toy_count:
                estimator = self.build_toy_estimator(value, toy_count, band, stream=toy_count)
                tails = self.evaluate_estimator(estimator, value)
                error_ratio = tails.log_error / target_error
                toy_count = self.compute_next_toy_count(tails.toy_count, error_ratio)
            return tails

        return [compute_band_tails(band) for band in bands]

    def estimate_tails(self, value: float, band: Band) -> CLsTails:
        """Return approximate tails of the POI ``value``, from a pilot run of toys."""
        pilot_calculator = dataclasses.replace(self, toy_count=_PILOT_TOY_COUNT)
        return pilot_calculator.compute_tails(value, [band])[0]

    def find_limit(self, alpha: float, band: Band) -> PValueCrossing:
        """Return the POI value at which p falls to ``alpha``, or the bound if that comes first."""
        model = self._get_band_ensemble(band).model
        guess = guess_limit(model, self.null, alpha, band)
        search = _LimitSearch(self, SearchDirection(self.null, model.bounds[1]), alpha, band)
        if self._can_use_count_estimator(guess, band):
            return search.find_count_limit(self._build_count_estimator(band), guess - self.null)
        return search.find_toy_limit(guess - self.null)

    def compute_log_cls(self, data: Floats, value: float, alphas: Sequence[float]) -> Floats:
        """Return ln p of ``value`` for each row, precise enough to compare with ``alphas``.

        Each stage uses a larger sample, for the rows that are still too close to a threshold. The
        parameters and the result are those of `EnsembleCalculator.compute_log_cls`.
        """
        rows, inverse_indices = find_unique_rows(data)
        log_p = np.full(len(rows), np.nan)
        undecided_rows = np.arange(len(rows))
        rng = np.random.default_rng(self._seed)
        is_single_count = self.ensemble.is_single_count(value)
        threshold = self._get_threshold(None)

        def build_estimator(row_indices: Ints, sample_size: int) -> TailEstimator:
            ensemble = dataclasses.replace(self.ensemble, data=rows[row_indices])
            if is_single_count:
                return CountTailEstimator(ensemble, sample_size, threshold)
            return ToyTailEstimator(MarginalToys(ensemble, value, sample_size, rng), threshold)

        for sample_size in _STAGE_OFFSET_COUNTS if is_single_count else _STAGE_TOY_COUNTS:
            # Estimate the undecided rows in batches that fit in memory. The others keep an error of
            # 0, and so remain decided.
            errors = np.zeros(len(rows))
            floats_per_row = self._floats_per_toy * max(sample_size, self._floats_per_toy)
            batch_count = 1 + len(undecided_rows) * floats_per_row // _MAX_BATCH_FLOATS
            for batch in np.array_split(undecided_rows, min(batch_count, len(undecided_rows))):
                tails = build_estimator(batch, sample_size).estimate_tails(value)
                log_p[batch], errors[batch] = self._compute_log_p(tails)

            # A row stays undecided if ln p is close to some ln alpha, or if its error is large.
            distances = np.abs(log_p - np.log(alphas)[:, None]).min(axis=0)
            if is_single_count and self.power_band is not None:
                distances -= _QUANTILE_MARGIN
            is_close = distances <= _DECISION_SIGMAS * errors
            if not is_single_count:
                is_close &= errors > self.rtol
            undecided_rows = np.flatnonzero(is_close | (errors > _MAX_RELIABLE_LOG_ERROR))
            if not len(undecided_rows):
                break
        return log_p[inverse_indices]


@dataclass(frozen=True)
class _LimitSearch:
    """The search for the root of p = ``alpha``, in the distance of the POI from the null."""

    calculator: MarginalCalculator
    direction: SearchDirection
    alpha: float
    band: Band

    @property
    def _target(self) -> float:
        """√(−2 ln p) at the limit. It is nearly linear in the POI, so a secant search is fast."""
        return math.sqrt(-2 * math.log(self.alpha))

    def _draw_toys(self, distance: float, toy_count: int, stream: int) -> ToyTailEstimator:
        """Return an estimator whose toys are centered at ``distance``."""
        center = self.direction.convert_to_value(distance)
        return self.calculator.build_toy_estimator(center, toy_count, self.band, stream)

    def _compute_tails(self, estimator: TailEstimator, distance: float) -> CLsTails:
        """Return the tails at ``distance``, from new toys if reweighting is not possible."""
        value = self.direction.convert_to_value(distance)
        # Uncertainties far above the Poisson errors leave no overlap between values of the POI.
        if isinstance(estimator, ToyTailEstimator) and not estimator.can_reweight(value):
            estimator = self._draw_toys(distance, estimator.toy_count, stream=estimator.toy_count)
        return self.calculator.evaluate_estimator(estimator, value)

    def _find_root(
        self,
        estimator: TailEstimator,
        guess: float,
        min_distance: float,
        max_distance: float,
        rtol: float,
        derivative: float = math.nan,
    ) -> tuple[float, float]:
        """Return the distance at which p is ``alpha``, clipped to the range, and its error."""

        def compute_excess(distance: float) -> float:
            return self._target - math.sqrt(-2 * self._compute_tails(estimator, distance).log_cls)

        max_distance = min(max_distance, self.direction.max_distance)
        return find_decreasing_root(
            compute_excess,
            guess,
            max_distance,
            lower=min_distance,
            initial_derivative=derivative,
            rtol=rtol,
        )

    def _estimate_decay_rate(self, estimator: TailEstimator, distance: float) -> float:
        """Return −d ln p / d distance over the 15% below a root, or a small positive floor."""
        log_p = self._compute_tails(estimator, 0.85 * distance).log_cls
        return max((log_p - math.log(self.alpha)) / 0.15, 0.05) / distance

    def find_count_limit(self, estimator: CountTailEstimator, guess: float) -> PValueCrossing:
        """Find the limit for one count, starting from the distance ``guess``."""
        distance, error = self._find_root(estimator, guess, 0.0, math.inf, rtol=1e-6)
        if distance >= self.direction.max_distance:
            return PValueCrossing(self.direction.bound, 0.0, 0, 0)
        if distance > 0:
            log_error = self._compute_tails(estimator, distance).log_error
            error += log_error / self._estimate_decay_rate(estimator, distance)
        return PValueCrossing(self.direction.convert_to_value(distance), error, 0, 0)

    def _run_pilots(self, guess: float) -> tuple[ToyTailEstimator, float]:
        """Move small sets of toys until the reweighting range of one contains its root.

        Returns the last set and the distance of the root, which is inf if no value is excluded and
        0 if all are.
        """
        distance = min(guess, self.direction.max_distance)
        bracket = PilotBracket()
        for stream in range(_MAX_PILOT_COUNT):
            center = distance
            low, high = center / _REWEIGHTING_FACTOR, center * _REWEIGHTING_FACTOR
            pilot = self._draw_toys(center, _PILOT_TOY_COUNT, stream)
            distance, _ = self._find_root(pilot, center, low, high, rtol=_PILOT_RTOL)
            if low < distance < high or distance == self.direction.max_distance:
                break
            # The root is at an end of the range, so the limit is beyond that end.
            bracket.update_edge(center, distance)
            if bracket.is_closed:
                break
            if bracket.accepted_distance > INFINITE_DISTANCE_RATIO * guess:
                return pilot, math.inf
            if bracket.rejected_distance < _MIN_DISTANCE_RATIO * guess:
                return pilot, 0.0
            next_center = bracket.choose_next_center(center, distance, stream)
            distance = min(next_center, self.direction.max_distance)
        return pilot, distance

    def find_toy_limit(self, guess: float) -> PValueCrossing:
        """Locate the limit with pilots, then refine it with larger sets of toys."""
        rtol = self.calculator.rtol
        estimator, distance = self._run_pilots(guess)
        if not 0 < distance < math.inf:
            return PValueCrossing(
                self.direction.convert_to_value(distance), 0.0, estimator.toy_count, 0
            )
        # The pilot's slope converts every later error of ln p to an error of the distance.
        decay_rate = self._estimate_decay_rate(estimator, distance)
        tails = self._compute_tails(estimator, distance)
        while True:
            is_at_bound = distance >= self.direction.max_distance
            if is_at_bound and tails.log_cls - 3 * tails.log_error > math.log(self.alpha):
                return PValueCrossing(self.direction.bound, 0.0, estimator.toy_count, 0)
            # Just below a jump from p = 1 the error of p is 0, but the root is not exact.
            error = max(tails.log_error / decay_rate, rtol * distance / 4)
            if estimator.toy_count <= _PILOT_TOY_COUNT:
                error = max(error, _PILOT_RTOL * distance / 4)
            error_ratio = error / (rtol * distance)
            toy_count = self.calculator.compute_next_toy_count(estimator.toy_count, error_ratio)
            if not toy_count:
                return PValueCrossing(
                    self.direction.convert_to_value(distance), error, estimator.toy_count, 0
                )

            center = distance
            estimator = self._draw_toys(center, toy_count, stream=toy_count)
            tails = self._compute_tails(estimator, center)
            distance, _ = self._find_root(
                estimator,
                center,
                center / _REWEIGHTING_FACTOR,
                center * _REWEIGHTING_FACTOR,
                rtol=rtol / 2,
                derivative=-decay_rate / self._target,
            )
