"""The protocol of an interval method, and `interval`, the function that runs one.

A `Method` computes the interval of one data set. For coverage studies it also classifies a batch
of toys, giving each an `Outcome` relative to the true value. `adapt_method` wraps a user-defined
object so that it implements the full protocol.
"""

import dataclasses
import math
from collections.abc import Sequence
from enum import Enum, IntEnum, auto
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from bayesnuis import validation
from bayesnuis.errors import ConvergenceError, ImproperPosterior, ModelError, NotApplicable
from bayesnuis.likelihood.simulation import find_unique_rows
from bayesnuis.models.active_bounds import describe_bounds, find_fit_bounds, select_bound_notes
from bayesnuis.models.model import Model, require_model
from bayesnuis.numerics.arrays import Bools, Floats
from bayesnuis.results import Interval
from bayesnuis.toys.fractional_counts import (
    FRACTIONAL_COUNTS_NOTE,
    compute_weighted_mean,
    list_integer_neighbors,
)

# An array of `Outcome` values.
Outcomes = NDArray[np.int8]

# The number of toys grows as 1 / rtol², so a smaller relative error is impractical.
_MIN_TOY_RTOL = 1e-4


class Outcome(IntEnum):
    """The position of one toy's interval relative to the true value.

    Attributes
    ----------
    COVERS
        The interval contains the true value.
    ABOVE, BELOW
        The entire interval is above, or below, the true value.
    MISSES
        The true value is in a gap between two pieces, or the method does not report the side.
    EMPTY
        The interval is the empty set.
    FAILED
        The calculation did not converge.
    IMPROPER
        The posterior is improper.
    """

    COVERS = 0
    ABOVE = 1
    BELOW = 2
    MISSES = 3
    EMPTY = 4
    FAILED = 5
    IMPROPER = 6


class _ToyClassifier(Enum):
    """The function that a method defines to classify toys; the first of these takes precedence."""

    JUDGE = auto()
    COVERS = auto()
    INTERVAL = auto()


class Method:
    """The base class of interval methods.

    A subclass must implement `interval`. To make coverage studies fast, it can also override
    `judge` or only `covers`, which process a batch of toys at once.

    Attributes
    ----------
    kind : str
        The kind of interval that the method gives, such as ``"central"`` or ``"upper"``.
    reports_bounds : bool
        Whether `interval` adds notes on the declared parameter bounds that affect its result. If
        false, `bayesnuis.interval` finds those bounds from fits at the ends of the interval.
    crude : bool
        Whether the method is known to be inaccurate, so that the verdict of `bayesnuis.compare`
        ignores it.
    """

    kind: str = "central"
    crude: ClassVar[bool] = False
    reports_bounds: ClassVar[bool] = False

    @property
    def name(self) -> str:
        """The label of the method in results and tables."""
        return type(self).__name__

    @property
    def is_builtin(self) -> bool:
        """Whether the method's class is part of this package, and not a user's."""
        return _is_package_object(self)

    @property
    def is_batched(self) -> bool:
        """Whether `judge` classifies a batch of toys without computing their intervals."""
        return self._toy_classifier is not _ToyClassifier.INTERVAL

    @property
    def is_batched_with_sides(self) -> bool:
        """Whether it `is_batched` and can tell `Outcome.ABOVE` from `Outcome.BELOW`.

        That is false for a method that defines only `covers`.
        """
        return self._toy_classifier is _ToyClassifier.JUDGE

    @property
    def _toy_classifier(self) -> _ToyClassifier:
        return _find_toy_classifier(self)

    def is_quick(self, model: Model, level: float) -> bool:
        """Return whether one interval on ``model`` is fast enough to compute by default."""
        return True

    def check(self, model: Model) -> None:
        """Verify that the method applies to ``model``.

        Raises
        ------
        NotApplicable
            If it does not. The message names a method that does.
        """

    def sums_over_counts(self, model: Model, level: float) -> bool:
        """Return whether the method sums over integer outcomes, and so jumps at integer counts.

        If so, `bayesnuis.interval` interpolates between integers for non-integer counts.
        """
        return False

    def interval(self, model: Model, *, level: float, rng: np.random.Generator) -> Interval:
        """Compute the interval on the POI.

        Parameters
        ----------
        model : Model
            The model, with the data to use.
        level : float
            The confidence level or credibility, between 0 and 1.
        rng : numpy.random.Generator
            The source of all random numbers.

        Returns
        -------
        Interval
            A user-defined method may return a pair ``(lower, upper)`` instead.
        """
        raise NotImplementedError

    def covers(
        self, model: Model, data: Floats, value: float, *, level: float, rng: np.random.Generator
    ) -> Bools:
        """Test whether the interval of each toy contains a POI value.

        Parameters
        ----------
        model, data, value, rng
            As for `judge`.
        level : float
            The confidence level or credibility.

        Returns
        -------
        ndarray of bool, shape (toy_count,)
        """
        # An overriding `covers` may call this one. `Method.judge` would call that override again.
        overrides_judge = _overrides_default(self, "judge")
        classify_toys = self.judge if overrides_judge else self._classify_by_intervals
        outcomes = classify_toys(model, np.atleast_2d(data), value, levels=[level], rng=rng)
        return outcomes[0] == Outcome.COVERS

    def judge(
        self,
        model: Model,
        data: Floats,
        value: float,
        *,
        levels: Sequence[float],
        rng: np.random.Generator,
    ) -> Outcomes:
        """Classify the interval of each toy relative to a POI value.

        The default calls `covers` if a subclass overrides it, and otherwise computes `interval`
        for each distinct toy.

        Parameters
        ----------
        model : Model
            The model that the toys belong to.
        data : ndarray, shape (toy_count, column_count)
            One row for each toy, as `Model.simulate` returns and `Model.with_data` accepts.
        value : float
            The true value of the POI.
        levels : sequence of float
            The confidence levels or credibilities.
        rng : numpy.random.Generator
            The source of all random numbers.

        Returns
        -------
        ndarray of int8, shape (level_count, toy_count)
            The `Outcome` of each toy at each level.
        """
        if _overrides_default(self, "covers"):
            return _classify_by_covers(self, model, data, value, levels, rng)
        return self._classify_by_intervals(model, data, value, levels=levels, rng=rng)

    def _classify_by_intervals(
        self,
        model: Model,
        data: Floats,
        value: float,
        *,
        levels: Sequence[float],
        rng: np.random.Generator,
    ) -> Outcomes:
        """Implement `judge` by computing `interval` for each distinct toy and each level."""
        unique_rows, inverse_indices = find_unique_rows(data)
        outcomes = np.empty((len(levels), len(unique_rows)), dtype=np.int8)
        for row_index, row in enumerate(unique_rows):
            toy_model = model.with_data(row)
            for level_index, level in enumerate(levels):
                try:
                    toy_interval = self.interval(toy_model, level=level, rng=rng)
                    outcome = classify_interval(toy_interval, value)
                except ImproperPosterior:
                    outcome = Outcome.IMPROPER
                except ConvergenceError:
                    outcome = Outcome.FAILED
                outcomes[level_index, row_index] = outcome
        return outcomes[:, inverse_indices]

    def build_interval(
        self, model: Model, level: float, lower: float, upper: float, **fields: Any
    ) -> Interval:
        """Build an `Interval` that is labeled with this method and the POI of ``model``.

        Parameters
        ----------
        model : Model
            Gives the name and unit of the POI. Its notes are appended to ``notes``.
        level : float
            The confidence level or credibility.
        lower, upper : float
            The ends.
        **fields
            Further fields of the `Interval`. They may override ``kind`` and ``method``.

        Returns
        -------
        Interval
        """
        fields["notes"] = (*fields.get("notes", ()), *model.notes)
        fields = {"kind": self.kind, "method": self.name, **fields}
        return Interval(lower, upper, level, poi=model.poi, unit=model.unit, **fields)


def _is_package_object(method: Any) -> bool:
    """Return whether the class of ``method`` is defined in this package."""
    return type(method).__module__.startswith("bayesnuis.")


def _overrides_default(method: Any, name: str) -> bool:
    """Return whether the class of ``method`` has a function ``name`` other than `Method`'s."""
    default_function = getattr(Method, name)
    return getattr(type(method), name, default_function) is not default_function


def _find_toy_classifier(method: Any) -> _ToyClassifier:
    """Return the function by which ``method``, which need not be a `Method`, classifies toys."""
    if _overrides_default(method, "judge"):
        return _ToyClassifier.JUDGE
    if _overrides_default(method, "covers"):
        return _ToyClassifier.COVERS
    return _ToyClassifier.INTERVAL


def _classify_by_covers(
    method: Any,
    model: Model,
    data: Floats,
    value: float,
    levels: Sequence[float],
    rng: np.random.Generator,
) -> Outcomes:
    """Implement `Method.judge` by calling ``method.covers`` at each level."""
    is_covered = [method.covers(model, data, value, level=level, rng=rng) for level in levels]
    return np.where(is_covered, Outcome.COVERS, Outcome.MISSES).astype(np.int8)


def validate_toy_rtol(rtol: Any) -> None:
    """Raise `ModelError` unless ``rtol`` is a relative error that toys can achieve."""
    if validation.validate_rtol(rtol) < _MIN_TOY_RTOL:
        raise ModelError(f"toys cannot reach an rtol below {_MIN_TOY_RTOL:g}, got {rtol}")


def classify_interval(result: Interval, value: float) -> Outcome:
    """Return the `Outcome` of the interval ``result`` if the true POI is ``value``."""
    if result.empty:
        return Outcome.EMPTY
    if math.isnan(result.lower) or math.isnan(result.upper):
        return Outcome.FAILED
    if value in result:
        return Outcome.COVERS
    if value < result.lower:
        return Outcome.ABOVE
    return Outcome.BELOW if value > result.upper else Outcome.MISSES


def build_outcomes(
    above_mask: Bools, below_mask: Bools, failed_mask: Bools | bool = False
) -> Outcomes:
    """Combine boolean masks into an array of `Outcome` values.

    Parameters
    ----------
    above_mask, below_mask : ndarray of bool
        Where the entire interval is above, or below, the true value.
    failed_mask : ndarray of bool or bool, default False
        Where the calculation failed. It takes precedence over the other masks.

    Returns
    -------
    ndarray of int8
        The outcomes, in the broadcast shape of the masks; `Outcome.COVERS` where none is true.
    """
    outcomes = np.where(below_mask, Outcome.BELOW, Outcome.COVERS)
    outcomes = np.where(above_mask, Outcome.ABOVE, outcomes)
    return np.where(failed_mask, Outcome.FAILED, outcomes).astype(np.int8)


@dataclasses.dataclass(frozen=True)
class _UserMethodAdapter(Method):
    """A wrapper for a user-defined method, which need not be a `Method` or return an `Interval`."""

    wrapped: Any
    wrapped_classifier: _ToyClassifier

    @property
    def is_builtin(self) -> bool:
        return False

    @property
    def _toy_classifier(self) -> _ToyClassifier:
        return self.wrapped_classifier

    @property
    def name(self) -> str:
        return str(getattr(self.wrapped, "name", type(self.wrapped).__name__))

    @property
    def kind(self) -> str:  # type: ignore[override]
        return str(getattr(self.wrapped, "kind", "central"))

    def check(self, model: Model) -> None:
        if hasattr(self.wrapped, "check"):
            self.wrapped.check(model)

    def sums_over_counts(self, model: Model, level: float) -> bool:
        if hasattr(self.wrapped, "sums_over_counts"):
            return bool(self.wrapped.sums_over_counts(model, level))
        return False

    def interval(self, model: Model, *, level: float, rng: np.random.Generator) -> Interval:
        """Call the wrapped method, and convert its result to a labeled `Interval`."""
        result = self.wrapped.interval(model, level=level, rng=rng)
        if not isinstance(result, Interval):
            lower, upper = result
            return self.build_interval(model, level, lower, upper)
        return dataclasses.replace(
            result, level=level, method=result.method or self.name, poi=model.poi, unit=model.unit
        )

    def judge(
        self,
        model: Model,
        data: Floats,
        value: float,
        *,
        levels: Sequence[float],
        rng: np.random.Generator,
    ) -> Outcomes:
        """Use the first of ``judge``, ``covers`` and ``interval`` that the user defined."""
        match self.wrapped_classifier:
            case _ToyClassifier.JUDGE:
                return self.wrapped.judge(model, data, value, levels=levels, rng=rng)
            case _ToyClassifier.COVERS:
                return _classify_by_covers(self.wrapped, model, data, value, levels, rng)
            case _ToyClassifier.INTERVAL:
                return self._classify_by_intervals(model, data, value, levels=levels, rng=rng)


def adapt_method(method: Any) -> Method:
    """Return an object that implements the full `Method` protocol.

    Parameters
    ----------
    method : object
        Any object with an ``interval`` method. A built-in method, or one that is already adapted,
        is returned unchanged.

    Raises
    ------
    ModelError
        If ``method`` is a class, or has no callable ``interval``.
    """
    if isinstance(method, type):
        raise ModelError(f"give a method object, not its class: {method.__name__}()")
    if not callable(getattr(method, "interval", None)):
        raise ModelError(f"a method is an object such as Bayes('flat') or Minos(), got {method!r}")
    if _is_package_object(method):
        return method
    return _UserMethodAdapter(method, _find_toy_classifier(method))


def _interpolate_intervals(weights: Sequence[float], intervals: Sequence[Interval]) -> Interval:
    """Return the interval whose ends are the weighted means of those of ``intervals``."""
    if any(result.empty for result in intervals):
        raise NotApplicable(
            f"{intervals[0].method} is interpolated between integer counts, but one of those "
            "gives an empty set; round the counts, or use Bayes or Minos"
        )
    lower = compute_weighted_mean(weights, [result.lower for result in intervals])
    upper = compute_weighted_mean(weights, [result.upper for result in intervals])
    error = compute_weighted_mean(weights, [result.error for result in intervals])
    notes = (FRACTIONAL_COUNTS_NOTE, *intervals[0].notes)
    return dataclasses.replace(
        intervals[0], lower=lower, upper=upper, error=error, pieces=((lower, upper),), notes=notes
    )


def _run_method(method: Method, model: Model, level: float, rng: np.random.Generator) -> Interval:
    """Compute the interval, interpolating between integer counts if ``method`` needs integers."""
    has_fractional_counts = (model.data[model.likelihood.poisson_mask] % 1).any()
    needs_integers = has_fractional_counts and method.sums_over_counts(model, level)
    neighbors = list_integer_neighbors(model) if needs_integers else []
    if not neighbors:
        return method.interval(model, level=level, rng=rng)
    weights = [weight for weight, _ in neighbors]
    intervals = [
        method.interval(model.with_data(row), level=level, rng=rng) for _, row in neighbors
    ]
    return _interpolate_intervals(weights, intervals)


def _add_bound_notes(result: Interval, model: Model, is_random: bool) -> Interval:
    """Prepend notes on the declared bounds that are active in fits at the ends of ``result``."""
    # The open end of a one-sided limit is a bound by definition, and no value is tested there.
    one_sided_ends = {"upper": [result.upper], "lower": [result.lower]}
    tested_ends = one_sided_ends.get(result.kind, result)
    bounds = find_fit_bounds(model, tested_ends, include_nearby=is_random)
    if not bounds:
        return result
    return dataclasses.replace(result, notes=(*describe_bounds(bounds), *result.notes))


def interval(model: Model, method: Any, *, level: float, seed: int | None = None) -> Interval:
    """Compute an interval or a limit on the parameter of interest.

    Parameters
    ----------
    model : Model
        The model and its observed data.
    method : Method
        A method from `bayesnuis.methods`, such as ``Minos()``, or any object with a compatible
        ``interval`` method.
    level : float
        The confidence level or credibility, between 0 and 1.
    seed : int, optional
        The seed for toys or sampling. By default a new one is drawn. The result records it if the
        method used random numbers.

    Returns
    -------
    Interval
        The ends, their numerical error, and notes on the calculation.

    Raises
    ------
    NotApplicable
        If ``method`` does not apply to ``model``.
    ModelError
        If an argument is invalid, or the POI is fixed.
    """
    adapted_method = adapt_method(method)
    level = validation.validate_level(level)
    seed = validation.resolve_seed(seed)
    require_model(model).require_free_poi()
    adapted_method.check(model)

    rng = np.random.default_rng(seed)
    # A change of this state shows that the method drew random numbers.
    initial_rng_state = rng.bit_generator.state
    result = _run_method(adapted_method, model, level, rng)
    is_random = rng.bit_generator.state != initial_rng_state or result.seed is not None
    if not (adapted_method.reports_bounds or select_bound_notes(result.notes)):
        result = _add_bound_notes(result, model, is_random)
    return dataclasses.replace(result, seed=seed) if is_random else result
