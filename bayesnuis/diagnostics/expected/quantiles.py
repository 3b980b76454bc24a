"""Quantiles of a method's upper end under no signal, from exact sums or toys.

The *upper end* is the upper limit, or the upper end of a two-sided interval. A *row* is one data
set: a *toy*, which is simulated, or one of the *outcomes* that an *exact sum* enumerates with their
probabilities. The *null point* is the fit with no signal. A quantile is specified by a signed
number of standard deviations σ, and has the cumulative probability Φ(σ).
"""

import dataclasses
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr

from bayesnuis import progress
from bayesnuis.bayes.posterior import NUTS_RTOL
from bayesnuis.diagnostics.expected.brackets import LimitBrackets
from bayesnuis.diagnostics.expected.ranking import estimate_ranked_quantiles
from bayesnuis.errors import ConvergenceError, ImproperPosterior
from bayesnuis.execution.chunks import create_chunk_rng, map_chunks
from bayesnuis.likelihood.latent.quadrature_marginal import QuadratureMarginal
from bayesnuis.likelihood.simulation import enumerate_data, find_unique_rows
from bayesnuis.methods.base import Method, Outcomes
from bayesnuis.methods.bayes import Bayes
from bayesnuis.methods.neyman.feldman_cousins import FeldmanCousins
from bayesnuis.methods.upper_limits.cls import CLs
from bayesnuis.methods.upper_limits.cls_calculators import compute_datum_quantile
from bayesnuis.models.exact_forms import KnownBackgroundForm, KnownSigmaForm, find_exact_form
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.results import Interval
from bayesnuis.toys.regimes import compute_toy_budget, get_background_only_poi

# Default toy counts
_BATCHED_TOY_COUNT = 4000  # for a method that overrides `Method.judge`
_REDUCED_TOY_COUNT = 1333  # the same, if the method is random or the model is not small
_UNBATCHED_TOY_COUNT = 400  # for a method that computes each limit, or an expensive one
_MAX_SMALL_MODEL_NUISANCES = 3
_FITS_PER_RANKED_TOY = 8  # ranking a toy takes several fits, each charged to the toy budget

# A method is expensive on a model that exceeds one of these sizes.
_MAX_CHEAP_NUISANCES = 12
_MAX_CHEAP_RANDOM_NUISANCES = 2  # for a method that uses toys or sampling
_MAX_CHEAP_BAYES_VALUES = 40  # observed values, for a posterior

# The limits of ranked toys use this multiple of the method's ``rtol``, up to a maximum.
_COARSE_RTOL_FACTOR = 3
_MAX_COARSE_RTOL = 0.03

_TAIL_PROBABILITY = 1e-6  # omitted by an exact sum; far below the 3e-5 beyond a 4σ band
_MAX_FAILED_FRACTION = 0.02  # of the outcomes; just below the 2.3% beyond the +2σ band
_MAX_CHUNK_COUNT = 64
_TOY_STREAM, _LIMIT_STREAM, _BISECTION_STREAM, _RANKING_STREAM = range(4)


class LimitQuantiles(NamedTuple):
    """The fields of `Expected` that depend on the calculation, and whether it used the seed."""

    limits: Floats | Sequence[float]
    errors: Floats | Sequence[float]
    calculation: str
    notes: list[str]
    is_random: bool = False


def compute_cls_quantiles(
    method: CLs, model: Model, sigmas: tuple[float, ...], level: float, seed: int, executor: Any
) -> LimitQuantiles:
    """Return the Φ(``sigmas``) quantiles of the CLs limit, from the method's calculator.

    Parameters
    ----------
    method : CLs
        The method, whose calculator chooses between toys, asymptotics and an exact calculation.
    model : Model
        The model, with the data to which the background is fitted.
    sigmas : tuple of float
        The signed numbers of standard deviations; 0 is the median.
    level, seed
        As in `expected`.
    executor
        If it is not ``None``, it replaces the method's executor.

    Returns
    -------
    LimitQuantiles
        One limit and one error for each of ``sigmas``.
    """
    if executor is not None:
        method = dataclasses.replace(method, executor=executor)
    rng = create_chunk_rng(seed, _TOY_STREAM)
    limits, calculator_name, notes = method.compute_limits(model, sigmas, level=level, rng=rng)
    is_random = any(limit.toy_count for limit in limits)
    if is_random:
        calculation = "toys"
    elif "asymptotic" in calculator_name:
        calculation = "asimov"
    else:
        calculation = "exact"
    values = [limit.value for limit in limits]
    errors = [limit.error for limit in limits]
    return LimitQuantiles(values, errors, calculation, notes, is_random)


@dataclass(frozen=True)
class LimitQuantileCalculator:
    """Computes the Φ(``sigmas``) quantiles of the upper end of any method.

    The data are distributed as ``model`` predicts at its fit with no signal. The other fields are
    the arguments of `expected`.
    """

    method: Method
    model: Model
    sigmas: tuple[float, ...]
    level: float
    seed: int
    executor: Any

    @property
    def _probabilities(self) -> Floats:
        """The cumulative probability of each quantile."""
        return ndtr(np.array(self.sigmas))

    def compute_quantiles(self, observed: Interval, toy_count: int | None) -> LimitQuantiles:
        """Compute the quantiles by the first calculation that applies.

        The order is: the quantiles of a single observation; ranked toys, for an expensive method;
        an exact sum; and toys.

        Parameters
        ----------
        observed : Interval
            The method's result on the model's data, which shows whether the method is random.
        toy_count : int or None
            A number of toys to use unconditionally, or ``None`` to choose automatically.

        Returns
        -------
        LimitQuantiles

        Raises
        ------
        ConvergenceError, ImproperPosterior
            If more than 2% of the outcomes have no limit.
        """
        model = self.model
        if toy_count is None and (quantiles := self._compute_from_single_observation()):
            return quantiles

        null_point = model.profile.fit_hypothesis_point(get_background_only_poi(model))
        if toy_count is None:
            is_random = observed.seed is not None
            is_expensive = self._is_expensive(is_random)
            if is_expensive and (quantiles := self._compute_from_ranking(null_point)):
                return quantiles
            if quantiles := self._compute_from_exact_sum(null_point):
                return quantiles
            toy_count = self._choose_toy_count(is_random, is_expensive)
        return self._compute_from_toys(null_point, int(toy_count))

    # Cost

    def _is_expensive(self, is_random: bool) -> bool:
        """Return whether classifying thousands of toys repeatedly would take many seconds."""
        model, method = self.model, self.method
        max_nuisance_count = _MAX_CHEAP_RANDOM_NUISANCES if is_random else _MAX_CHEAP_NUISANCES
        if len(model.nuisances) > max_nuisance_count:
            return True
        if isinstance(method, Bayes) and (is_random or len(model.data) > _MAX_CHEAP_BAYES_VALUES):
            return True
        if self._has_nested_integrals():
            return True
        return not method.is_quick(model, self.level)

    def _has_nested_integrals(self) -> bool:
        """Return whether each limit integrates a likelihood that is itself a quadrature."""
        return isinstance(self.method, Bayes) and any(
            isinstance(observation.family, QuadratureMarginal)
            for observation in self.model.likelihood.observations
        )

    def _choose_toy_count(self, is_random: bool, is_expensive: bool) -> int:
        """Return the default number of toys for `_compute_from_toys`."""
        if is_expensive or not self.method.is_batched_with_sides:
            return _UNBATCHED_TOY_COUNT
        if is_random or len(self.model.nuisances) > _MAX_SMALL_MODEL_NUISANCES:
            return _REDUCED_TOY_COUNT
        return _BATCHED_TOY_COUNT

    # The calculations. Those that may return None do so if they do not apply.

    def _compute_from_single_observation(self) -> LimitQuantiles | None:
        """Evaluate the limit at the quantiles of the model's only random observation."""
        model = self.model
        form = find_exact_form(model)
        if not isinstance(form, KnownBackgroundForm | KnownSigmaForm):
            return None
        rows = np.tile(model.data, (len(self.sigmas), 1))
        rows[:, form.column] = [
            compute_datum_quantile(form, get_background_only_poi(model), sigma)
            for sigma in self.sigmas
        ]
        limits, errors = self._compute_limits(rows, allow_failures=False)
        # These are the quantiles of the limit only if it increases with the observation.
        if (limits[1:] >= limits[:-1]).all():
            return LimitQuantiles(limits, errors, "exact", [])
        return None

    def _compute_from_ranking(self, null_point: Floats) -> LimitQuantiles | None:
        """Rank toys by their profile likelihood, and run the method on a few of them."""
        model = self.model
        affordable_count = compute_toy_budget(model) // _FITS_PER_RANKED_TOY
        toy_count = min(max(affordable_count, _UNBATCHED_TOY_COUNT), _BATCHED_TOY_COUNT)
        if self._has_nested_integrals():
            toy_count = _UNBATCHED_TOY_COUNT
        # A model that affords more toys also affords more limits for each quantile.
        if toy_count == _BATCHED_TOY_COUNT:
            round_sizes = [3, 8, 20]
        elif toy_count > 2 * _UNBATCHED_TOY_COUNT:
            round_sizes = [3, 8]
        else:
            round_sizes = [2]
        ranked = estimate_ranked_quantiles(
            model,
            model.simulate(null_point, toy_count, create_chunk_rng(self.seed, _TOY_STREAM)),
            self._probabilities,
            self.method,
            self.level,
            partial(self._build_coarse_calculator()._compute_limits, allow_failures=True),
            round_sizes,
            create_chunk_rng(self.seed, _RANKING_STREAM),
        )
        if ranked is None:
            return None
        note = (
            f"The bands are from {toy_count} toys, ranked by their profile likelihood. The method "
            f"ran on the {ranked.limit_count} nearest to the bands' edges."
        )
        return LimitQuantiles(ranked.limits, ranked.errors, "toys", [note], is_random=True)

    def _compute_from_exact_sum(self, null_point: Floats) -> LimitQuantiles | None:
        """Enumerate the outcomes, if they are at most twice as many as the default toys."""
        model = self.model
        max_row_count = 2 * (
            _BATCHED_TOY_COUNT if self.method.is_batched_with_sides else _UNBATCHED_TOY_COUNT
        )
        enumeration = enumerate_data(
            model.likelihood,
            null_point,
            model.data,
            max_row_count=max_row_count,
            omitted_probability=_TAIL_PROBABILITY,
        )
        if enumeration is None:
            return None
        rows, weights = enumeration
        limits, errors, failure_notes = self._compute_from_rows(rows, weights, toy_count=math.inf)
        note = f"The bands are from all {len(rows)} likely outcomes."
        return LimitQuantiles(limits, errors, "exact", [note, *failure_notes])

    def _compute_from_toys(self, null_point: Floats, toy_count: int) -> LimitQuantiles:
        """Draw toys, and weight each distinct one by its frequency."""
        toys = self.model.simulate(null_point, toy_count, create_chunk_rng(self.seed, _TOY_STREAM))
        rows, row_indices = find_unique_rows(toys)
        weights = np.bincount(row_indices) / toy_count
        limits, errors, failure_notes = self._compute_from_rows(rows, weights, toy_count)
        note = f"The bands are from {toy_count} toys."
        return LimitQuantiles(limits, errors, "toys", [note, *failure_notes], is_random=True)

    def _compute_from_rows(
        self, rows: Floats, weights: Floats, toy_count: float
    ) -> tuple[Floats, Floats, list[str]]:
        """Return the weighted quantiles of the limits of ``rows``, their errors, and any note.

        ``toy_count`` sets the sampling error, and is infinite for an exact sum.
        """
        probabilities = self._probabilities
        probability_errors = np.sqrt(probabilities * (1 - probabilities) / toy_count)
        brackets = LimitBrackets(
            self.model,
            rows,
            weights / weights.sum(),
            partial(self._compute_limits, allow_failures=True),
            self._classify_rows,
        )
        # Bisection needs `Method.judge` to tell above from below. Otherwise compute every limit.
        if not self.method.is_batched_with_sides:
            brackets.solve_rows(np.arange(len(rows)))
        # Refine each quantile to its sampling error, starting with the largest: the median's.
        targets = list(zip(probabilities, probability_errors, strict=True))
        for probability, tolerance in sorted(targets, key=lambda target: -target[1]):
            brackets.refine_quantile(probability, tolerance)
        if brackets.failed_fraction > _MAX_FAILED_FRACTION:
            self._raise_limit_failure(brackets)

        limits = np.array([brackets.compute_quantile(probability) for probability in probabilities])
        with np.errstate(invalid="ignore"):
            errors = np.nan_to_num([brackets.compute_error(*target) for target in targets])
        notes = []
        if failed_fraction := brackets.failed_fraction:
            notes.append(
                f"{failed_fraction:.2%} of the outcomes have no limit and count as infinite."
            )
        return limits, errors, notes

    def _raise_limit_failure(self, brackets: LimitBrackets) -> None:
        """Recompute the most probable row that has no limit, and raise its error."""
        summary = f"{brackets.failed_fraction:.1%} of the outcomes with no signal have no limit"
        try:
            self._compute_limits(brackets.find_likeliest_failed_row()[None], allow_failures=False)
        except (ConvergenceError, ImproperPosterior) as error:
            raise type(error)(f"{summary}: {error}") from None
        raise ConvergenceError(f"{summary}; try another method or prior")

    # Calls of the method

    def _build_coarse_calculator(self) -> LimitQuantileCalculator:
        """Return a copy whose limits are no more precise than ranked quantiles can be."""
        method = self.method
        if isinstance(method, FeldmanCousins | Bayes):
            requested_rtol = method.rtol or NUTS_RTOL
            coarse_rtol = min(_COARSE_RTOL_FACTOR * requested_rtol, _MAX_COARSE_RTOL)
            method = dataclasses.replace(method, rtol=max(coarse_rtol, requested_rtol))
        return dataclasses.replace(self, method=method)

    def _classify_rows(self, rows: Floats, value: float, step_number: int) -> Outcomes:
        """Return how the interval of each row lies relative to ``value``, shape (row_count,)."""
        rng = create_chunk_rng(self.seed, _BISECTION_STREAM, step_number)
        (outcomes,) = self.method.judge(self.model, rows, value, levels=[self.level], rng=rng)
        return outcomes

    def _compute_limits(self, rows: Floats, *, allow_failures: bool) -> tuple[Floats, Floats]:
        """Return the upper end for each row and its error, each of shape (row_count,).

        An empty set has the POI's lower bound as its limit. With ``allow_failures``, a
        `ConvergenceError` or an `ImproperPosterior` gives NaN.
        """
        # The closures are sent to workers, so they must not capture self with its executor.
        method, model, level, seed = self.method, self.model, self.level, self.seed

        def compute_limit(row: Floats) -> tuple[float, float]:
            try:
                with progress.use_display(None):
                    rng = create_chunk_rng(seed, _LIMIT_STREAM, zlib.crc32(row.tobytes()))
                    interval = method.interval(model.with_data(row), level=level, rng=rng)
            except ConvergenceError, ImproperPosterior:
                if not allow_failures:
                    raise
                return math.nan, math.nan
            return model.bounds[0] if interval.empty else interval.upper, interval.error

        # Compute each distinct row once; ``row_indices`` maps the results back to ``rows``.
        unique_rows, row_indices = find_unique_rows(rows)
        results = map_chunks(
            lambda chunk: [compute_limit(row) for row in chunk],
            np.array_split(unique_rows, min(len(unique_rows), _MAX_CHUNK_COUNT)),
            executor=self.executor,
            description="Expected limits" if len(unique_rows) > 1 else "",
        )
        limits, errors = np.concatenate(results)[row_indices].T
        return limits, errors
