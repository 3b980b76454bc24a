"""Evaluate a study's models, priors and methods at fixed inputs, to identify its checkpoint.

Each evaluation is a `Probe`: values, with the tolerances within which another run must reproduce
them. Checkpoints store the values, so their order and the inputs must not change.

A *point* is a vector of parameter values, and a *toy* is a simulated data set. The *generator* is
the model that draws the toys. An *octave* is a range from 2ᵏ to 2ᵏ⁺¹.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from bayesnuis.diagnostics.coverage.chunks import compute_block_size
from bayesnuis.diagnostics.coverage.ensembles import CoverageEnsemble
from bayesnuis.diagnostics.coverage.toy_evaluation import ToyEvaluator
from bayesnuis.errors import ImproperPosterior
from bayesnuis.execution.chunks import create_chunk_rng
from bayesnuis.likelihood.densities import Power, UnivariateDensity
from bayesnuis.methods.base import Outcome
from bayesnuis.methods.bayes import Bayes
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.priors.prior import parse_prior

# Relative tolerances. Each is far above the differences between platforms, and far below an edit
# that changes a coverage by its error.
_INPUT_RTOL = 1e-12
_DENSITY_RTOL = 1e-7  # allows for a user's operation in single precision
_TOY_RTOL = 1e-5  # true nuisance values may come from a fit
_INTERVAL_RTOL = 1e-4  # of the interval's length; a user's method may stop an optimizer early
_ERROR_MULTIPLE = 7.0  # 5σ of the difference between two intervals with Monte Carlo errors

_POINT_COUNT = 32  # true points at which toys are drawn; a power of two
_DISPLACEMENTS = np.geomspace(0.003, 1.0, 16)  # relative, from true points to other probe points
_OCTAVES = np.arange(-20, 12)  # around a parameter's scale, in which a prior is evaluated
_NODES_PER_OCTAVE = 64
_TOY_COUNT = 1024  # over all points
_BATCH_SIZE = 256  # toys in one call of a user's `covers` or `judge`
_PROBE_SECONDS = 0.3  # for one method, once it has the minimum number of probes
_MIN_USER_INTERVALS = 16
_MIN_USER_BATCHES = 3
_MAX_BUILT_IN_INTERVALS = 8  # the settings of a built-in method are compared as well
_TOY_STREAM, _METHOD_STREAM, _BATCH_STREAM, _POINT_STREAM = range(4)


class Probe(NamedTuple):
    """Computed ``values``, and the absolute difference that each may have between two runs."""

    values: Floats
    tolerances: Floats

    @classmethod
    def from_inputs(cls, *inputs: Any) -> Probe:
        """Create the probe of input numbers or arrays, which may differ only by rounding."""
        values = np.concatenate([np.ravel(array) for array in inputs]).astype(float)
        return cls(values, _INPUT_RTOL * _compute_finite_magnitudes(values))

    @classmethod
    def concatenate(cls, probes: Iterable[Probe]) -> Probe:
        """Join probes along their first axis. No probes give an empty one."""
        probe_list = list(probes)
        if not probe_list:
            return cls(np.empty(0), np.empty(0))
        values, tolerances = zip(*probe_list, strict=True)
        return cls(np.concatenate(values), np.concatenate(tolerances))

    def matches(self, stored: Any) -> bool:
        """Return whether the ``stored`` values equal these within the tolerances."""
        stored_values = np.array(stored, dtype=float).ravel()
        if stored_values.size != self.values.size:
            return False
        values, tolerances = self.values.ravel(), self.tolerances.ravel()
        is_close = np.isclose(stored_values, values, rtol=0, atol=tolerances, equal_nan=True)
        return bool(is_close.all())


def _compute_finite_magnitudes(values: Floats) -> Floats:
    """Return the absolute ``values``, with 0 for those that are not finite."""
    return np.where(np.isfinite(values), np.abs(values), 0.0)


def _evaluate_rows(function: Callable[[Floats], Floats], inputs: Floats) -> Floats:
    """Return ``function(inputs)``, with NaN for each row of ``inputs`` at which it raises.

    A user's code need not be defined far from the data. The result of ``function`` is broadcast
    to the shape of its argument.
    """
    try:
        with np.errstate(all="ignore"):
            return np.broadcast_to(np.asarray(function(inputs), dtype=float), inputs.shape)
    except Exception:
        # Bisect ``inputs`` to isolate the rows that raise.
        if len(inputs) == 1:
            return np.full(inputs.shape, np.nan)
        return np.vstack([_evaluate_rows(function, half) for half in np.array_split(inputs, 2)])


def _build_density_nodes(probe_values: Floats, lower: float, upper: float) -> Floats:
    """Return nodes in [lower, upper], with a row for each octave around ``probe_values``."""
    # Powers of two make the nodes identical on every platform.
    _, scale_exponent = math.frexp(np.abs(probe_values).max())
    mantissas = 1 + np.arange(_NODES_PER_OCTAVE) / _NODES_PER_OCTAVE
    positive_nodes = np.ldexp(mantissas, (_OCTAVES + scale_exponent)[:, None])
    octave_nodes = np.vstack([-positive_nodes, positive_nodes])
    overlaps_support = ((octave_nodes >= lower) & (octave_nodes <= upper)).any(axis=1)
    # These rows resolve a range that is narrow for its position, such as that of a mass.
    ranges = [(float(probe_values.min()), float(probe_values.max()))]
    if math.isfinite(upper - lower):
        ranges.append((lower, upper))
    range_nodes = [np.linspace(start, stop, _NODES_PER_OCTAVE) for start, stop in ranges]
    return np.clip(np.vstack([octave_nodes[overlaps_support], *range_nodes]), lower, upper)


def _probe_density(
    density: UnivariateDensity, model: Model, parameter_index: int, points: Floats
) -> Probe:
    """Sum a prior's log-density over each octave around the scale of one parameter."""
    if isinstance(density, Power):
        return Probe.from_inputs(density.exponent, density.support)
    lower = max(model.likelihood.lower[parameter_index], density.support[0])
    upper = min(model.likelihood.upper[parameter_index], density.support[1])
    nodes = _build_density_nodes(points[:, parameter_index], lower, upper)
    log_densities = _evaluate_rows(
        lambda rows: density.compute_log_density(rows.ravel()).reshape(rows.shape), nodes
    )
    # Each row of nodes gives two values: its number of finite log-densities, and their sum.
    is_finite = np.isfinite(log_densities)
    sum_probe = Probe(
        np.where(is_finite, log_densities, 0.0).sum(axis=1),
        _DENSITY_RTOL * (1 + _compute_finite_magnitudes(log_densities)).sum(axis=1),
    )
    return Probe.concatenate([Probe.from_inputs(is_finite.sum(axis=1), lower, upper), sum_probe])


def _probe_log_density(function: Callable[[Floats], Floats], points: Floats) -> Probe:
    """Evaluate a log-density, of shape (point_count, 1), relative to its first finite value.

    The subtraction removes constant terms, which change no result.
    """
    log_densities = _evaluate_rows(function, points)[:, 0]  # all columns are equal
    finite_values = log_densities[np.isfinite(log_densities)]
    reference = finite_values[0] if len(finite_values) else 0.0
    tolerances = _DENSITY_RTOL * (1 + abs(reference) + _compute_finite_magnitudes(log_densities))
    return Probe(log_densities - reference, tolerances)


def probe_model(model: Model, points: Floats) -> Probe:
    """Evaluate a model's data, bounds, likelihood and prior terms.

    Parameters
    ----------
    model : Model
        The analyzed model or the generator.
    points : ndarray, shape (point_count, parameter_count)
        Parameter values, from `Prober.choose_points`.

    Returns
    -------
    Probe
        A one-dimensional probe.
    """
    likelihood = model.likelihood

    def compute_log_likelihood(rows: Floats) -> Floats:
        return likelihood.compute_log_likelihood(rows, model.data)[:, None]

    probes = [
        Probe.from_inputs(model.data, likelihood.lower, likelihood.upper),
        _probe_log_density(compute_log_likelihood, points),
    ]
    for graph in (likelihood.prior, likelihood.poi_prior):
        if graph is not None and graph.size:
            compute_log_prior = partial(likelihood.evaluate_graph, graph.sum(), data=model.data)
            probes.append(_probe_log_density(compute_log_prior, points))
    for index, parameter in enumerate(likelihood.parameters):
        probes.append(_probe_density(parameter.prior, model, index, points))
    return Probe.concatenate(probes)


def probe_prior(evaluator: ToyEvaluator, points: Floats) -> Probe:
    """Evaluate the prior of a `Bayes` method around the POI values of ``points``.

    The probe is empty for another method, and for a prior that is specified by name.
    """
    model, method = evaluator.model, evaluator.method
    density = parse_prior(method.prior, model.poi) if isinstance(method, Bayes) else None
    if density is None or isinstance(density, str):
        return Probe.concatenate([])
    return _probe_density(density, model, model.layout.poi_index, points)


def _take_probes(
    probes: Iterator[Probe], count: int | None, min_count: int, max_count: int
) -> list[Probe]:
    """Take ``count`` probes or, if it is ``None``, as many as fit in `_PROBE_SECONDS`.

    The checkpoint stores that count, so the clock affects no result.
    """
    if count is not None:
        return list(itertools.islice(probes, count))
    deadline = time.perf_counter() + _PROBE_SECONDS
    taken_probes = []
    for probe in itertools.islice(probes, max_count):
        taken_probes.append(probe)
        if len(taken_probes) >= min_count and time.perf_counter() > deadline:
            break
    return taken_probes


def _select_point_indices(point_count: int) -> list[int]:
    """Return evenly spaced point indices: the ends, the middle, the quarters and so on.

    In this order any prefix spans the scan.
    """

    def compute_spacing(step: int) -> int:
        return math.gcd(step, _POINT_COUNT)  # the largest power of two that divides the step

    # With 32 steps the order is 32, 0, 16, 24, 8, 28, 20, ...
    steps = sorted(range(_POINT_COUNT, -1, -1), key=compute_spacing, reverse=True)
    return list(dict.fromkeys(step * (point_count - 1) // _POINT_COUNT for step in steps))


class Prober:
    """Draws the probe toys of an ensemble, and evaluates methods on them.

    The random streams are fixed, and independent of the seed of the study.
    """

    def __init__(self, ensemble: CoverageEnsemble) -> None:
        self._ensemble = ensemble
        self._point_indices = _select_point_indices(len(ensemble))

    def choose_points(self, model: Model) -> Floats:
        """Return true points of the model or the generator, and points displaced from them.

        The result has shape (point_count, parameter_count), and is within the bounds.
        """
        ensemble, likelihood = self._ensemble, model.likelihood
        poi_index = model.layout.poi_index
        # Repeat or truncate the true points to one for each displacement.
        point_indices = np.resize(self._point_indices, len(_DISPLACEMENTS))
        truths = ensemble.get_truths(point_indices)
        if model is ensemble.generator:
            points = ensemble.build_points(truths, point_indices)
        else:
            # The generator's true nuisance values do not apply to another model.
            starts = np.nan_to_num([parameter.start for parameter in likelihood.parameters])
            measured_point = likelihood.compute_measured_values(model.data)
            nominal_point = np.where(np.isnan(measured_point), starts, measured_point)
            points = np.tile(nominal_point, (len(truths), 1))
            points[:, poi_index] = truths
        # Displace each point by Gaussian steps, relative to the magnitude of each parameter.
        scales = np.where(points == 0, 1.0, np.abs(points))
        scales[:, poi_index] = np.abs(ensemble.truths).max() or model.penalized_profile.width
        steps = _DISPLACEMENTS[:, None] * create_chunk_rng(0, _POINT_STREAM).normal(
            size=points.shape
        )
        points = np.vstack([points[: len(self._point_indices)], points + scales * steps])
        return np.clip(points, likelihood.lower, likelihood.upper)

    @cached_property
    def _toys(self) -> Floats:
        """The probe toys, shape (probe_point_count, toy_count, column_count)."""
        ensemble = self._ensemble
        toy_count = min(_TOY_COUNT // len(self._point_indices), compute_block_size(ensemble))
        return np.array(
            [
                ensemble.draw_toys(
                    point_index, toy_count, create_chunk_rng(0, _TOY_STREAM, point_index)
                )
                for point_index in self._point_indices
            ]
        )

    def probe_toys(self) -> Probe:
        """Average each data column over the probe toys, which tests the code that draws them."""
        rows = self._toys.reshape(-1, self._toys.shape[-1])
        rows = np.where(np.isfinite(rows), rows, 0.0)
        tolerances = _TOY_RTOL * rows.std(axis=0) + _DENSITY_RTOL * np.abs(rows).mean(axis=0)
        return Probe(rows.mean(axis=0), tolerances)

    def probe_intervals(self, evaluator: ToyEvaluator, count: int | None = None) -> list[Probe]:
        """Compute the intervals of probe toys.

        Parameters
        ----------
        evaluator : ToyEvaluator
            The method.
        count : int, optional
            The number of toys. By default it is as many as fit in `_PROBE_SECONDS`.

        Returns
        -------
        list of Probe
            One of shape (1, 4 × level_count) for each toy. It is empty for a sampled posterior,
            which is slow, and which the model and the prior define.
        """
        if isinstance(evaluator.method, Bayes) and evaluator.is_random:
            return []
        point_count, toy_count = self._toys.shape[:2]
        probes = (
            self._probe_toy(evaluator, probe_point_index, toy_index)
            for toy_index in range(toy_count)
            for probe_point_index in range(point_count)
        )
        if evaluator.is_builtin:
            return _take_probes(probes, count, 1, _MAX_BUILT_IN_INTERVALS)
        return _take_probes(probes, count, _MIN_USER_INTERVALS, _TOY_COUNT)

    def _probe_toy(self, evaluator: ToyEvaluator, probe_point_index: int, toy_index: int) -> Probe:
        """Compute the intervals of one probe toy at all levels, as a probe with one row."""
        truth = self._ensemble.get_truth(self._point_indices[probe_point_index])
        rng = create_chunk_rng(0, _METHOD_STREAM, probe_point_index, toy_index)
        row = self._toys[probe_point_index, toy_index]
        probe = Probe.concatenate(
            _probe_interval(evaluator, row, level, truth, rng) for level in evaluator.levels
        )
        return Probe(probe.values[None], probe.tolerances[None])

    def probe_outcomes(self, evaluator: ToyEvaluator, count: int | None = None) -> list[Probe]:
        """Call a user's ``covers`` or ``judge`` on a batch of toys at each of several points.

        Parameters
        ----------
        evaluator : ToyEvaluator
            The method.
        count : int, optional
            The number of points. By default it is as many as fit in `_PROBE_SECONDS`.

        Returns
        -------
        list of Probe
            One of shape (toy_count, level_count) for each point. It is empty for a built-in or
            unbatched method.
        """
        if evaluator.is_builtin or not evaluator.is_batched:
            return []
        ensemble = self._ensemble
        toy_count = min(_BATCH_SIZE, compute_block_size(ensemble))

        def probe_batch(point_index: int) -> Probe:
            rng = create_chunk_rng(0, _BATCH_STREAM, point_index)
            toys = ensemble.draw_toys(point_index, toy_count, rng)
            outcomes = evaluator.classify_toys(toys, ensemble.get_truth(point_index), rng).T
            return Probe(outcomes.astype(float), np.zeros(outcomes.shape))

        probes = map(probe_batch, self._point_indices)
        return _take_probes(probes, count, _MIN_USER_BATCHES, len(self._point_indices))


def _probe_interval(
    evaluator: ToyEvaluator, row: Floats, level: float, truth: float, rng: np.random.Generator
) -> Probe:
    """Return an interval's two ends, its total length, and an `Outcome` code."""
    try:
        with np.errstate(all="ignore"):
            model = evaluator.model.with_data(row)
            interval = evaluator.method.interval(model, level=level, rng=rng)
    except Exception as error:  # the study counts such toys too
        outcome = Outcome.IMPROPER if isinstance(error, ImproperPosterior) else Outcome.FAILED
        return Probe(np.array([np.nan, np.nan, np.nan, outcome]), np.zeros(4))
    length = sum(upper - lower for lower, upper in interval.pieces)
    outcome = Outcome.COVERS if truth in interval else Outcome.MISSES
    values = np.array([interval.lower, interval.upper, length, outcome])
    # An end may differ by an optimizer's tolerance, by rounding, and by its Monte Carlo error.
    magnitude = _compute_finite_magnitudes(values[:2]).max()
    end_tolerance = (
        _INTERVAL_RTOL * (abs(length) if math.isfinite(length) else magnitude)
        + _INPUT_RTOL * magnitude
        + _ERROR_MULTIPLE * np.nan_to_num(interval.error)
    )
    # An end that is uncertain may lie on either side of the truth.
    outcome_tolerance = Outcome.MISSES - Outcome.COVERS if interval.error > 0 else 0
    tolerances = np.array([end_tolerance, end_tolerance, 2 * end_tolerance, outcome_tolerance])
    return Probe(values, tolerances)
