"""The profile likelihood ratio statistic of pseudo-data.

`compute_test_statistic` fits every row. `ToyFitCache` serves searches that test many nearby POI
values on the same toys, and refits only the toys that can change a p-value.
`is_at_least_as_extreme` defines the tail of any statistic, ties and failed fits included.

A *free fit* maximizes ln L over all parameters, and a *conditional fit* does so at a fixed POI. The
statistic q = −2 ln λ is twice the difference of the two maxima.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np

from bayesnuis.execution.chunks import map_chunks
from bayesnuis.likelihood.simulation import find_unique_rows
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Bools, Floats, Ints
from bayesnuis.numerics.optimize.newton import Maxima

# The estimates that count against the tested value: "upper" counts only those below it (q of Cowan
# and others, EPJC 71 (2011) 1554), "lower" only those above it (their q0), "both" all (their t).
Side = Literal["upper", "lower", "both"]

# In the statistic: well above the error of a converged fit, and far below what changes a p-value.
TIE_TOLERANCE = 2e-6
# Allowances for rounding error in a very large statistic, and in one that should be 0.
_TIE_RTOL = 1e-9
_TIE_ATOL = 1e-12
_FIT_TOLERANCE = 1e-8  # in ln L; must be well below TIE_TOLERANCE
# In ln L. A conditional fit that exceeds the free fit by more shows a local maximum.
_LOCAL_MAXIMUM_TOLERANCE = 5e-6

_CHUNK_COST = 2**19  # toys × parameters², the size of a chunk's Hessians
_MIN_CHUNK_SIZE = 256
_MAX_CHUNK_SIZE = 16_384

# The error bounds of predicted statistics are scaled to exceed this quantile of the actual errors
# by this margin. The floor keeps a bound near 0 from dominating the scale.
_CALIBRATION_QUANTILE = 0.95
_CALIBRATION_MARGIN = 1.5
_CALIBRATION_FLOOR = 1e-3

# The columns of a toy's record: the POI estimate and ln L of its free fit, then the POI value at
# which it was last tested, with the statistic q and dq/dPOI there.
_RECORD_SIZE = 5
_ESTIMATE, _MAX_LOG_LIKELIHOOD, _TESTED_VALUE, _STATISTIC, _DERIVATIVE = range(_RECORD_SIZE)
_FREE_FIT_COLUMNS = slice(_ESTIMATE, _MAX_LOG_LIKELIHOOD + 1)


def compute_test_statistic(model: Model, data: Floats, poi_value: float, side: Side) -> Floats:
    """Compute the profile likelihood ratio statistic −2 ln λ(``poi_value``) of each row of data.

    The POI estimate respects the model's bounds, so with a bound at 0 this is q̃ or t̃.

    Parameters
    ----------
    model : Model
    data : ndarray, shape (row_count, column_count) or (column_count,)
    poi_value : float
        The tested value of the POI.
    side : {"upper", "lower", "both"}
        The statistic is 0 where `is_on_untested_side` holds for the estimate.

    Returns
    -------
    ndarray, shape (row_count,)
        The statistics; NaN where a fit failed.
    """
    unique_rows, inverse_indices = find_unique_rows(np.atleast_2d(data))
    ratios = model.profile.compute_ratios(unique_rows, poi_value)
    estimates = ratios.best.point[:, model.layout.poi_index]
    is_zero = is_on_untested_side(estimates, poi_value, side) & ratios.best.converged
    return np.where(is_zero, 0.0, ratios.q)[inverse_indices]


def is_on_untested_side(estimates: Floats, poi_value: float, side: Side) -> Bools:
    """Return whether each POI estimate is no evidence against ``poi_value`` in a ``side`` test.

    Parameters
    ----------
    estimates : ndarray, shape (row_count,)
    poi_value : float
        The tested value.
    side : {"upper", "lower", "both"}
        ``"upper"`` is true for estimates ≥ ``poi_value``, ``"lower"`` for estimates ≤
        ``poi_value``, and ``"both"`` for none.

    Returns
    -------
    ndarray of bool, shape (row_count,)
    """
    if side == "both":
        return np.zeros(len(estimates), dtype=bool)
    return estimates >= poi_value if side == "upper" else estimates <= poi_value


def extract_max_log_likelihoods(fits: Maxima) -> Floats:
    """Return the maximum ln L of each fit: NaN if it failed, and −∞ if the data are impossible."""
    return np.where(fits.converged | (fits.value == -np.inf), fits.value, np.nan)


def compute_tie_threshold(observed: float | Floats, *, shrink_near_zero: bool = True) -> Floats:
    """Compute the smallest statistic that counts as at least as extreme as ``observed``.

    Ties count as extreme. For the statistic x, the threshold is x − 10⁻⁹ abs(x) − 2·10⁻⁶ s − 10⁻¹².

    Parameters
    ----------
    observed : float or ndarray
        The statistic of the data.
    shrink_near_zero : bool, default True
        If true, s = min(√abs(x), 1). That suits q = −2 ln λ, in which distinct outcomes are
        arbitrarily close near its minimum, 0. Otherwise s = 1, as other statistics need: a
        difference of two fits is no more precise at 0 than elsewhere.

    Returns
    -------
    ndarray
        The thresholds, with the shape of ``observed``.
    """
    scale = np.minimum(np.sqrt(np.abs(observed)), 1.0) if shrink_near_zero else 1.0
    # A product, since subtracting a multiple of an infinite statistic would give NaN.
    rounded_down = observed * (1 - np.copysign(_TIE_RTOL, observed))
    return rounded_down - TIE_TOLERANCE * scale - _TIE_ATOL


def is_at_least_as_extreme(
    statistics: Floats, observed: float | Floats, *, shrink_near_zero: bool = True
) -> Bools:
    """Return whether each statistic is in the tail that starts at ``observed``.

    The tail includes ties, and failed fits (NaN); see `failed_fits`.

    Parameters
    ----------
    statistics : ndarray
    observed : float or ndarray
        It broadcasts against ``statistics``.
    shrink_near_zero : bool, default True
        As in `compute_tie_threshold`.

    Returns
    -------
    ndarray of bool
    """
    return ~(statistics < compute_tie_threshold(observed, shrink_near_zero=shrink_near_zero))


def compute_chunk_size(model: Model) -> int:
    """Compute the number of toys in one job. It does not depend on the executor."""
    return min(max(_CHUNK_COST // len(model.parameters) ** 2, _MIN_CHUNK_SIZE), _MAX_CHUNK_SIZE)


class ToyFitCache:
    """Rows of pseudo-data, with the results of their latest fits.

    The search for an interval's endpoint tests many nearby POI values. A toy's statistic at the
    next value is predicted from its value and derivative at the last one, so only toys that may
    cross the observed statistic are fitted again.

    Parameters
    ----------
    model : Model
    executor : Any
        Runs the chunks of fits; see `map_chunks`.
    start_point : ndarray, shape (parameter_count,), optional
        The start of each free fit. By default it is the best fit to the observed data.

    Attributes
    ----------
    data : ndarray, shape (toy_count, column_count)
    """

    def __init__(self, model: Model, executor: Any, start_point: Floats | None = None) -> None:
        self.model = model
        self.executor = executor
        self.data = np.empty((0, len(model.data)))
        self._start_point = start_point
        self._records = np.empty((0, _RECORD_SIZE))
        self._error_bound_scale = 1.0

    @property
    def poi_estimates(self) -> Floats:
        """The POI estimate of each toy, shape (toy_count,); NaN where the fit failed."""
        return self._records[:, _ESTIMATE]

    def add_toys(self, data: Floats, order: Ints | None = None) -> None:
        """Fit and append the rows of ``data``, then permute all toys by ``order``, if given."""
        records = np.full((len(data), _RECORD_SIZE), np.nan)
        fit_chunk = partial(_run_free_fits, self.model, self._start_point)
        records[:, _FREE_FIT_COLUMNS] = self._run_in_chunks(fit_chunk, "Fitting toys", data)
        permutation = slice(None) if order is None else order
        self.data = np.concatenate([self.data, data])[permutation]
        self._records = np.concatenate([self._records, records])[permutation]

    def compute_statistics(
        self, poi_value: float, side: Side, threshold: float | None = None
    ) -> Floats:
        """Compute the statistic of each toy at ``poi_value``.

        Parameters
        ----------
        poi_value : float
        side : {"upper", "lower", "both"}
        threshold : float, optional
            If given, only toys that may lie on either side of it are fitted. The statistics of the
            others are predictions.

        Returns
        -------
        ndarray, shape (toy_count,)
            The statistics; NaN where a fit failed.
        """
        # Repeat until no toy needs a fit, since each round of fits may widen the error bounds.
        while True:
            is_zero = is_on_untested_side(self.poi_estimates, poi_value, side)
            is_zero |= self.poi_estimates == poi_value
            predicted, error_bounds = self._predict_statistics(poi_value)
            needs_fit = error_bounds > 0
            if threshold is not None:
                scaled_bounds = self._error_bound_scale * error_bounds
                with np.errstate(invalid="ignore"):
                    # The negation also selects toys without a prediction (NaN).
                    needs_fit &= ~(np.abs(predicted - threshold) > scaled_bounds)
                # A fit that failed is the most expensive, and would most likely fail again.
                was_tested = ~np.isnan(self._records[:, _TESTED_VALUE])
                needs_fit &= ~(np.isnan(self._records[:, _STATISTIC]) & was_tested)
            indices = np.flatnonzero(needs_fit & ~is_zero)
            if not len(indices):
                return np.where(is_zero, 0.0, np.maximum(predicted, 0.0))

            start_point = self.model.profile.fit_conditional_point(poi_value)
            self._records[indices] = self._run_in_chunks(
                partial(_run_conditional_fits, self.model, start_point),
                f"Testing {self.model.poi} = {poi_value:.4g}",
                self.data[indices],
                self._records[indices],
            )
            self._calibrate_error_bounds(
                self._records[indices, _STATISTIC], predicted[indices], error_bounds[indices]
            )

    def _calibrate_error_bounds(
        self, fitted: Floats, predicted: Floats, error_bounds: Floats
    ) -> None:
        """Widen later error bounds if the ``fitted`` statistics show that they were too narrow.

        A parameter bound or a zero-rate boundary changes the curvature of the statistic abruptly.
        """
        with np.errstate(invalid="ignore"):
            relative_errors = np.abs(fitted - predicted) / (error_bounds + _CALIBRATION_FLOOR)
        relative_errors = relative_errors[np.isfinite(relative_errors + error_bounds)]
        if len(relative_errors):
            quantile = float(np.quantile(relative_errors, _CALIBRATION_QUANTILE))
            self._error_bound_scale = max(self._error_bound_scale, _CALIBRATION_MARGIN * quantile)

    def _predict_statistics(self, poi_value: float) -> tuple[Floats, Floats]:
        """Return each toy's predicted statistic at ``poi_value``, and a bound on its error.

        The prediction is the parabola that is 0 at the POI estimate and has the recorded value and
        derivative at the last tested value. The bound is 0 at that value, and infinite if
        ``poi_value`` is farther from it than the estimate is.
        """
        estimates, _, tested_values, statistics, derivatives = self._records.T
        steps = poi_value - tested_values
        spans = tested_values - estimates
        with np.errstate(all="ignore"):
            linear_terms = derivatives * steps
            quadratic_terms = (derivatives * spans - statistics) * (steps / spans) ** 2
            predicted = statistics + linear_terms + quadratic_terms
            error_bounds = 2 * np.abs(quadratic_terms) + 0.1 * np.abs(linear_terms)
            is_predictable = (np.abs(steps) <= np.abs(spans)) & np.isfinite(error_bounds)
        error_bounds = np.where(is_predictable, error_bounds + 10 * TIE_TOLERANCE, np.inf)
        return (
            np.where(is_predictable, predicted, statistics),
            np.where(steps == 0, 0.0, error_bounds),
        )

    def _run_in_chunks(
        self, function: Callable[..., Floats], description: str, *arrays: Floats
    ) -> Floats:
        """Apply ``function`` to tuples of matching chunks of ``arrays``, and join the results."""
        chunk_count = math.ceil(len(arrays[0]) / compute_chunk_size(self.model))
        chunked_arrays = [np.array_split(array, chunk_count) for array in arrays]
        results = map_chunks(
            function,
            list(zip(*chunked_arrays, strict=True)),
            executor=self.executor,
            description=description if chunk_count > 2 else "",
        )
        return np.concatenate(results)


def _extract_free_fit_columns(model: Model, fits: Maxima) -> Floats:
    """Return the POI estimate and ln L of each fit, shape (fit_count, 2); NaN where it failed."""
    columns = np.column_stack([fits.point[:, model.layout.poi_index], fits.value])
    return np.where(fits.converged[:, None], columns, np.nan)


def _run_free_fits(model: Model, start_point: Floats | None, chunk: tuple[Floats]) -> Floats:
    """Fit a chunk of toys with the POI free, and return those columns of their records."""
    (data,) = chunk
    unique_rows, inverse_indices = find_unique_rows(data)
    fits = model.profile.fit_data(unique_rows, start=start_point, tolerance=_FIT_TOLERANCE)
    return _extract_free_fit_columns(model, fits)[inverse_indices]


def _run_conditional_fits(
    model: Model, start_point: Floats, chunk: tuple[Floats, Floats]
) -> Floats:
    """Fit a chunk of toys at the POI value of ``start_point``, and return their new records."""
    data, old_records = chunk
    records = old_records.copy()
    poi_index = model.layout.poi_index
    poi_value = float(start_point[poi_index])
    unique_rows, inverse_indices = find_unique_rows(data)
    fits = model.profile.fit_data(
        unique_rows, poi=poi_value, start=start_point, tolerance=_FIT_TOLERANCE
    )
    log_likelihoods = extract_max_log_likelihoods(fits)[inverse_indices]

    # A higher conditional fit shows that the free fit stopped at a local maximum. Restart it there.
    maxima = records[:, _MAX_LOG_LIKELIHOOD]
    is_local_maximum = log_likelihoods > maxima + _LOCAL_MAXIMUM_TOLERANCE
    refit_indices = np.flatnonzero(np.isnan(maxima) | is_local_maximum)
    if len(refit_indices):
        starts = np.where(fits.converged[:, None], fits.point, model.profile.start)
        starts = starts[inverse_indices[refit_indices]]
        starts[:, poi_index] = np.clip(starts[:, poi_index], *model.bounds)
        free_fits = model.profile.fit_data(
            data[refit_indices], start=starts, tolerance=_FIT_TOLERANCE
        )
        records[refit_indices, _FREE_FIT_COLUMNS] = _extract_free_fit_columns(model, free_fits)

    records[:, _TESTED_VALUE] = poi_value
    records[:, _STATISTIC] = np.maximum(
        2 * (records[:, _MAX_LOG_LIKELIHOOD] - log_likelihoods), 0.0
    )
    # The nuisance parameters are at a maximum, so their change adds nothing to the derivative.
    # Column 0 of the program's output is ln L itself.
    gradients = model.likelihood.gradient_program(fits.point, unique_rows)[:, 1:]
    records[:, _DERIVATIVE] = -2 * gradients[inverse_indices, poi_index]
    return records
