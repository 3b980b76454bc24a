"""Densities of one observable, for unbinned models. None needs to be normalised.

Each argument is a number, a `Free` parameter or a measurement such as ``Gaussian(2.0, 0.1)``.

The model integrates the shapes on a grid that it refines until it is accurate (see
`events.grid`). A shape's *knots* are values of x at which the grid starts with an edge.
"""

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bayesnuis import validation
from bayesnuis.errors import ModelError
from bayesnuis.graph.expression import Expr
from bayesnuis.models.measurements import Gaussian, Measurement
from bayesnuis.numerics.arrays import Floats

__all__ = [
    "Free",
    "Shape",
    "bernstein",
    "breit_wigner",
    "crystal_ball",
    "exponential",
    "gaussian",
    "power_law",
    "template",
    "uniform",
]

# The initial edges of the grid around a peak, in widths from its center.
_PEAK_KNOT_OFFSETS = np.array([-8.0, -4, -2, 0, 2, 4, 8])
# The initial range of a default slope allows at least this many e-folds across the observable,
# and this multiple of the slope that the mean of the events suggests.
_MIN_SLOPE_RANGE = 50
_SLOPE_RANGE_MARGIN = 10
# exp overflows at 709.
_MAX_EXPONENT = 600
_MAX_BERNSTEIN_DEGREE = 12


@dataclass(frozen=True, eq=False, repr=False)
class Free(Measurement):
    """A parameter that only the events constrain, with a flat prior by default.

    Parameters
    ----------
    low, high : float, default 0 and infinity
        Its range. That of a shape's argument must be finite.
    guess : float, optional
        The value at which fits start. By default, the middle of the range.
    """

    low: float = 0.0
    high: float = math.inf
    guess: float = math.nan

    def _validate_fields(self) -> None:
        low, high = validation.validate_bounds(
            (validation.validate_number(self.low, "low"), self.high)
        )
        has_no_guess = isinstance(self.guess, float) and math.isnan(self.guess)
        if not (has_no_guess or low <= validation.validate_number(self.guess, "guess") <= high):
            raise ModelError(f"the guess {self.guess:g} is outside ({self.low:g}, {self.high:g})")

    @property
    def bounds(self) -> tuple[float, float]:
        return float(self.low), float(self.high)

    @property
    def start(self) -> float:
        midpoint = (self.low + self.high) / 2 if math.isfinite(self.high) else math.nan
        return midpoint if math.isnan(self.guess) else self.guess

    @property
    def numeric_fields(self) -> dict[str, float]:
        return {
            name: value for name, value in super().numeric_fields.items() if math.isfinite(value)
        }

    def format_summary(self) -> str:
        return f"free from {self.low:g} to {self.high:g}"

    @classmethod
    def format_formula(cls, name: str) -> str:
        return f"{name} is free"

    @staticmethod
    def build_sampling_distribution(theta: Expr, y: Expr, *numbers: Floats) -> None:
        return None


@dataclass(frozen=True, eq=False, repr=False)
class DefaultSlope(Free):
    """A free decay constant whose range the user did not declare, so that it may be widened.

    Below ``minimum`` the shape overflows.
    """

    minimum: float = -math.inf

    def scale_range(self, factor: float) -> DefaultSlope:
        """Return a copy whose bounds are multiplied by ``factor``, down to ``minimum``."""
        return replace(self, low=max(self.low * factor, self.minimum), high=self.high * factor)


Argument = float | Measurement


class Shape:
    """A density of one observable, up to a factor: ``function(x, **arguments)``.

    Parameters
    ----------
    function : callable
        Written with NumPy. What depends on a parameter is restricted to arithmetic, ``np.exp``,
        ``np.log``, ``np.where``, ``scipy.special.erf`` and similar functions.
    knots : sequence of float, optional
        The values of x at which it jumps, or has a very narrow feature.
    **arguments : float, Free or Measurement
        The other arguments of ``function``.

    Attributes
    ----------
    name : str
        Its name in a report.
    code : str or None
        The source code of a built-in shape.
    positive_arguments : tuple of str
        The arguments whose range must exclude 0, such as widths.
    signed_arguments : tuple of str
        The arguments that may be negative, although a `Gaussian` is otherwise truncated at 0.

    Examples
    --------
    >>> decay = Shape(lambda x, tau: np.exp(-x / tau), tau=Free(0.5, 20))
    """

    def __init__(
        self, function: Callable[..., Any], /, *, knots: Sequence[float] = (), **arguments: Argument
    ) -> None:
        if not callable(function):
            raise ModelError(f"a shape needs a function of x, got {function!r:.60}")
        self.function = function
        self.knots = validation.validate_array(knots, "knots") if len(knots) else np.empty(0)
        self.arguments = {
            name: value
            if isinstance(value, Measurement)
            else validation.validate_number(value, name)
            for name, value in arguments.items()
        }
        self.name = getattr(function, "__name__", "shape").strip("<>_")
        self.code: str | None = None
        self.positive_arguments: tuple[str, ...] = ()
        self.signed_arguments = tuple(
            name
            for name, value in arguments.items()
            if isinstance(value, Gaussian) and value.value <= 0
        )

    @property
    def varying_arguments(self) -> list[str]:
        """The names of the arguments that are parameters of the model."""
        return [name for name, value in self.arguments.items() if isinstance(value, Measurement)]

    def resolve_defaults(self, low: float, high: float, events: Floats) -> Shape:
        """Return the shape with the defaults that depend on the data, such as a slope's range.

        Parameters
        ----------
        low, high : float
            The range of the observable.
        events : ndarray, shape (event_count,)
            The observed values.

        Returns
        -------
        Shape
            This shape itself, unless it has such defaults.
        """
        return self


class _DeferredShape(Shape):
    """A shape that can be built only once the range and the events are known."""

    def __init__(self, build_shape: Callable[[float, float, Floats], Shape], code: str) -> None:
        self._build_shape = build_shape
        self.code = code

    def resolve_defaults(self, low: float, high: float, events: Floats) -> Shape:
        return self._build_shape(low, high, events)


def _format_call(name: str, *arguments: Any) -> str:
    """Return the source code of a call to the function ``name`` of this module."""
    formatted_arguments = (
        repr(float(argument) if isinstance(argument, np.floating) else argument)
        for argument in arguments
    )
    return f"shapes.{name}({', '.join(formatted_arguments)})"


def _build_peak(
    function: Callable[..., Any], mean: Argument, **positive_arguments: Argument
) -> Shape:
    """Build a peak at ``mean``. The first of the ``positive_arguments`` is its width."""
    shape = Shape(function, mean=mean, **positive_arguments)  # type: ignore[arg-type]
    # The typical value of each argument: the number itself, or the start value of fits.
    center, *other_values = (
        argument if isinstance(argument, float) else argument.start
        for argument in shape.arguments.values()
    )
    for name, value in zip(positive_arguments, other_values, strict=True):
        if not math.isnan(value):
            validation.validate_positive(value, name)
    # The start value of a Gaussian is always positive, but a mean may be negative.
    center = mean.value if isinstance(mean, Gaussian) else center
    shape.knots = center + other_values[0] * _PEAK_KNOT_OFFSETS
    shape.positive_arguments = tuple(positive_arguments)
    shape.code = _format_call(shape.name, *shape.arguments.values())
    return _allow_either_sign(shape, "mean")


def _allow_either_sign(shape: Shape, argument: str) -> Shape:
    """Mark ``argument`` as the one that may be negative, and return the modified ``shape``."""
    shape.signed_arguments = (argument,)
    return shape


def _gaussian(x: Any, mean: Any, sigma: Any) -> Any:
    return np.exp(-0.5 * ((x - mean) / sigma) ** 2)


def gaussian(mean: Argument, sigma: Argument) -> Shape:
    """Build a normal density.

    Parameters
    ----------
    mean, sigma : float, Free or Measurement
        Its mean and its standard deviation.

    Returns
    -------
    Shape
    """
    return _build_peak(_gaussian, mean, sigma=sigma)


def _breit_wigner(x: Any, mean: Any, width: Any) -> Any:
    return 1 / (1 + (2 * (x - mean) / width) ** 2)


def breit_wigner(mean: Argument, width: Argument) -> Shape:
    """Build a non-relativistic resonance, which is a Cauchy density.

    Parameters
    ----------
    mean, width : float, Free or Measurement
        Its position, and its full width at half maximum.

    Returns
    -------
    Shape
    """
    return _build_peak(_breit_wigner, mean, width=width)


def _crystal_ball(x: Any, mean: Any, sigma: Any, alpha: Any, n: Any) -> Any:
    pull = (x - mean) / sigma
    # In the core the second term of the exponent is 0; in the tail the first is constant.
    core = np.maximum(pull, -alpha)
    return np.exp(-0.5 * core**2 - n * np.log1p((core - pull) * alpha / n))


def crystal_ball(mean: Argument, sigma: Argument, alpha: Argument, n: Argument) -> Shape:
    """Build a Gaussian core with a power-law tail on its lower side.

    Parameters
    ----------
    mean, sigma : float, Free or Measurement
        The mean and the standard deviation of the core.
    alpha, n : float, Free or Measurement
        The tail starts ``alpha`` standard deviations below the mean, and has the power −``n``.

    Returns
    -------
    Shape
    """
    return _build_peak(_crystal_ball, mean, sigma=sigma, alpha=alpha, n=n)


def _build_default_slope(distances: Floats, length: float) -> DefaultSlope:
    """Build a free decay constant for events at ``distances`` along a range of ``length``."""
    # The slope of an exponential is about 1 / (mean distance from the end where it is highest).
    mean_distance = (
        min(distances.mean(), length - distances.mean()) if len(distances) > 1 else length
    )
    max_slope = max(
        _MIN_SLOPE_RANGE / length, _SLOPE_RANGE_MARGIN / max(mean_distance, 1e-6 * length)
    )
    minimum = -_MAX_EXPONENT / length
    return DefaultSlope(max(-max_slope, minimum), max_slope, 1 / length, minimum)


def exponential(slope: Argument | None = None) -> Shape:
    """Build the density exp(−slope × x).

    Parameters
    ----------
    slope : float, Free or Measurement, optional
        By default it is free, and may have either sign.

    Returns
    -------
    Shape
    """

    def build_shape(low: float, high: float, events: Floats) -> Shape:
        def exponential(x: Any, slope: Any) -> Any:
            return np.exp(slope * (low - x))

        default_slope = _build_default_slope(events - low, high - low)
        return _allow_either_sign(
            Shape(exponential, slope=default_slope if slope is None else slope), "slope"
        )

    return _DeferredShape(build_shape, _format_call("exponential", slope))


def power_law(index: Argument | None = None) -> Shape:
    """Build the density x^(−index), for a positive range of x.

    Parameters
    ----------
    index : float, Free or Measurement, optional
        By default it is free, and may have either sign.

    Returns
    -------
    Shape
    """

    def build_shape(low: float, high: float, events: Floats) -> Shape:
        def power_law(x: Any, index: Any) -> Any:
            return np.exp(index * np.log(low / x))

        validation.validate_positive(low, "the lower end of a power law's range")
        default_index = _build_default_slope(np.log(events / low), math.log(high / low))
        knots = np.geomspace(low, high, 9).tolist()
        shape = Shape(power_law, knots=knots, index=default_index if index is None else index)
        return _allow_either_sign(shape, "index")

    return _DeferredShape(build_shape, _format_call("power_law", index))


def bernstein(degree: int) -> Shape:
    """Build a free polynomial that is never negative: a mixture of the Bernstein basis.

    The basis polynomial k has the weight c_k (1 − c_0) ... (1 − c_(k−1)), and the last one has the
    remainder. The parameters ``c<k>`` run from 0 to 1, and start where the density is flat.

    Parameters
    ----------
    degree : int
        From 0 to 12. It is also the number of parameters.

    Returns
    -------
    Shape
    """
    if not isinstance(degree, numbers.Integral) or not 0 <= degree <= _MAX_BERNSTEIN_DEGREE:
        raise ModelError(
            f"degree must be a whole number from 0 to {_MAX_BERNSTEIN_DEGREE}, got {degree!r}"
        )

    def build_shape(low: float, high: float, events: Floats) -> Shape:
        def bernstein(x: Any, **fractions: Any) -> Any:
            t = (x - low) / (high - low)
            total = t**degree
            for k in reversed(range(degree)):
                basis = math.comb(degree, k) * t**k * (1 - t) ** (degree - k)
                total = fractions[f"c{k}"] * basis + (1 - fractions[f"c{k}"]) * total
            return total

        coefficients: dict[str, Any] = {
            f"c{k}": Free(0, 1, 1 / (degree + 1 - k)) for k in range(degree)
        }
        return Shape(bernstein, **coefficients)

    return _DeferredShape(build_shape, _format_call("bernstein", int(degree)))


def uniform() -> Shape:
    """Build a flat density."""
    shape = Shape(np.ones_like)
    shape.name = "uniform"
    shape.code = _format_call("uniform")
    return shape


def template(edges: Sequence[float], contents: Sequence[float]) -> Shape:
    """Build a histogram, which is flat in each bin and 0 outside.

    Parameters
    ----------
    edges : sequence of float
        The increasing edges of the bins.
    contents : sequence of float
        The non-negative content of each bin.

    Returns
    -------
    Shape
    """
    bin_edges, values = (
        validation.validate_array(edges, "edges"),
        validation.validate_array(contents, "contents"),
    )
    if len(bin_edges) != len(values) + 1 or (np.diff(bin_edges) <= 0).any():
        raise ModelError(f"{len(values)} contents need {len(values) + 1} increasing edges")
    validation.validate_non_negative(values.min(), "contents")
    # The padding is the density of 0 below the first edge and above the last.
    densities = np.pad(values / np.diff(bin_edges), 1)
    shape = Shape(lambda x: densities[np.searchsorted(bin_edges, x)], knots=bin_edges.tolist())
    shape.name = "template"
    shape.code = _format_call("template", bin_edges.tolist(), values.tolist())
    return shape
