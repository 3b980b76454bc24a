"""Choose the proposal points at which toys are drawn, so that they fill the tail of a test.

`add_interior_points` and `find_cross_entropy_point` improve the proposals of any test. The other
functions give the first proposals of `hypothesis_tests.ToyTest`; those of a discovery test are in
`hypotheses.significance.proposals`.

A *point* is a vector of all parameters. The *true point* is the one under which the p-value is
defined. Toys drawn at other, *proposal*, points are reweighted to it.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special

from bayesnuis.errors import NotApplicable
from bayesnuis.fitting import fit as fits
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.likelihood.simulation import can_simulate
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Bools, Floats
from bayesnuis.numerics.optimize.newton import Maxima
from bayesnuis.toys.mixture import compute_poisson_rates

_LOW_RATE_FRACTION = 0.02  # of the mean rate over all points; such a count is nearly always 0
_INTERIOR_STEP_FRACTION = 0.25  # of the way from a point to the mean of all points
_MAX_RATE_FACTOR = 2  # times the largest rate of the original points

# Toys drawn at the true point exceed a smaller statistic often enough.
_MIN_RARE_STATISTIC = 1.5
# The candidate steps to the opposite tail, in units of the step to the proposal point.
_MIRROR_SCALES = np.geomspace(0.25, 16, 25)[:, None]
_MAX_MIRROR_MISMATCH = 2  # standard deviations: the difference in √q from the target

# Proposal points affect only the variance, so their fits can be approximate.
_MIRROR_FIT_TOLERANCE = 1e-4
_UNBOUNDED_FIT_TOLERANCE = 1e-3
_IMPUTATION_ITERATIONS = 8


def add_interior_points(model: Model, points: Floats, true_point: Floats | None = None) -> Floats:
    """Append a copy, moved towards their mean, of each point at which some count cannot occur.

    The fit to an empty bin has a rate of 0, yet much of the tail beyond it has a count there.

    Parameters
    ----------
    model : Model
    points : ndarray, shape (point_count, parameter_count)
    true_point : ndarray, shape (parameter_count,), optional
        A further point that enters the mean and the comparison of rates, but is neither copied nor
        returned.

    Returns
    -------
    ndarray, shape (point_count + copy_count, parameter_count)
    """
    likelihood = model.likelihood
    all_points = points if true_point is None else np.vstack([points, true_point])
    # A point needs a copy if it has a nuisance parameter on a bound while some other point does
    # not, or a rate far below the mean of all points.
    is_on_bound = (all_points == likelihood.lower) | (all_points == likelihood.upper)
    is_on_unshared_bound = is_on_bound & ~is_on_bound.all(axis=0)
    rates = np.nan_to_num(compute_poisson_rates(likelihood, all_points))
    needs_copy = is_on_unshared_bound[:, model.layout.nuisance_indices].any(axis=1)
    needs_copy |= (rates < _LOW_RATE_FRACTION * rates.mean(axis=0)).any(axis=1)
    originals = points[needs_copy[: len(points)]]
    if not len(originals):
        return points

    steps_to_mean = (all_points - originals[:, None]).mean(axis=1)
    copies = originals + _INTERIOR_STEP_FRACTION * steps_to_mean
    # A product of parameters can be far larger between two points than at either.
    has_high_rate = (
        compute_poisson_rates(likelihood, copies) > _MAX_RATE_FACTOR * rates.max(axis=0)
    ).any(axis=1)
    return np.vstack([points, copies[~has_high_rate & can_simulate(likelihood, copies)]])


def find_values_releasing_bounds(
    model: Model, center_value: float, poi_values: Sequence[float]
) -> list[float]:
    """Return the ``poi_values`` at which a nuisance parameter leaves its bound at ``center_value``.

    Toys drawn on the bound may lack outcomes that occur off it, and no weight can correct for that.

    Parameters
    ----------
    model : Model
    center_value : float
        The POI value whose conditional fit determines which parameters are on a bound.
    poi_values : sequence of float
        The candidates.

    Returns
    -------
    list of float
        The candidates whose conditional fit moves one of those parameters.
    """
    likelihood = model.likelihood
    center_point = model.profile.fit_hypothesis_point(center_value)
    is_on_bound = (center_point == likelihood.lower) | (center_point == likelihood.upper)
    is_on_bound &= ~likelihood.fixed_mask & model.layout.nuisance_mask
    if not is_on_bound.any():
        return []
    return [
        poi_value
        for poi_value in poi_values
        if (model.profile.fit_conditional_point(poi_value) != center_point)[is_on_bound].any()
    ]


def clip_nuisance_parameters(likelihood: Likelihood, points: Floats) -> Floats:
    """Return ``points`` with the nuisance parameters, but not the POI, clipped to their bounds."""
    clipped = np.clip(points, likelihood.lower, likelihood.upper)
    return np.where(likelihood.layout.nuisance_mask, clipped, points)


def find_opposite_tail_points(
    model: Model, true_point: Floats, proposal_point: Floats, target_statistic: float
) -> list[Floats]:
    """Find a proposal point for the other half of a two-sided tail.

    Toys drawn at ``true_point`` and ``proposal_point`` would never sample that half.

    Parameters
    ----------
    model : Model
    true_point, proposal_point : ndarray, shape (parameter_count,)
        The result lies on the far side of ``true_point`` from ``proposal_point``.
    target_statistic : float
        The value of −2 ln λ that should be typical at the result.

    Returns
    -------
    list of ndarray
        One point, or none if none is needed or found.
    """
    if not _MIN_RARE_STATISTIC < target_statistic < math.inf:
        return []
    likelihood = model.likelihood
    poi_index = model.layout.poi_index
    try:
        true_data, proposal_data = likelihood.compute_asimov_data(
            np.array([true_point, proposal_point])
        )
    except NotApplicable:
        # Without Asimov data, reflect the proposal point through the true point.
        mirrored = np.clip(2 * true_point - proposal_point, likelihood.lower, likelihood.upper)
        is_possible = np.isfinite(likelihood.compute_log_likelihood(mirrored, model.data)[0])
        return [mirrored] if is_possible else []

    # After a large downward fluctuation, the POI's bound keeps the statistic far below −2 ln λ
    # between the two points. Shorter steps are needed then.
    scales = _MIRROR_SCALES
    proposal_log_likelihood, true_log_likelihood = likelihood.compute_log_likelihood(
        np.array([proposal_point, true_point]), proposal_data
    ).tolist()
    log_ratio = proposal_log_likelihood - true_log_likelihood
    if 16 * target_statistic < 2 * log_ratio < math.inf:
        scales = scales * math.sqrt(target_statistic / log_ratio / 8)

    def select_best_match(rows: Floats, points: Floats | None = None) -> list[Floats]:
        """Return the point (by default the fit) of the row whose statistic matches best."""
        ratios = model.profile.compute_ratios(
            rows, true_point[poi_index], tolerance=_MIRROR_FIT_TOLERANCE
        )
        mismatches = np.abs(np.sqrt(ratios.q) - math.sqrt(target_statistic))
        mismatches = np.nan_to_num(mismatches, nan=np.inf)
        candidates = ratios.best.point if points is None else points
        return [candidates[mismatches.argmin()]] if mismatches.min() < _MAX_MIRROR_MISMATCH else []

    # Mirror the data, since a straight line in the parameters would leave a curved ridge of ln L.
    rows = true_data + scales * (true_data - proposal_data)
    rows = rows[(rows[:, likelihood.poisson_mask] >= 0).all(axis=1)]
    if len(rows):
        rows = rows[np.isfinite(likelihood.compute_log_likelihood(true_point, rows))]
    matches = select_best_match(rows) if len(rows) else []
    if matches and matches[0][poi_index] not in model.bounds:
        return matches

    # No fit lies beyond a bound of the POI, but a proposal point may.
    points = true_point + scales * (true_point - proposal_point)
    points = clip_nuisance_parameters(likelihood, points)
    points = points[can_simulate(likelihood, points)]
    return select_best_match(likelihood.compute_asimov_data(points), points) if len(points) else []


def find_unbounded_best_fit(model: Model) -> Floats:
    """Find the point at which the data are most likely, even if the POI must leave its bounds."""

    def compute_point() -> Floats:
        best_point = model.profile.best
        if best_point[model.layout.poi_index] not in model.bounds:
            return best_point
        fit = _fit_with_unbounded_poi(model, model.data, best_point)
        return fit.point[0] if fit.value[0] > model.profile.max_log_likelihood else best_point

    return model.get_cached("unbounded best fit", compute_point)


def _fit_with_unbounded_poi(model: Model, row: Floats, start_point: Floats) -> Maxima:
    """Fit one row of data approximately, ignoring the bounds of the POI."""
    likelihood = model.likelihood.unbounded_poi_copy
    starts = [start_point, model.profile.start]
    return fits.maximize_likelihood(
        likelihood,
        row,
        starts,
        likelihood.fixed_mask,
        tolerance=_UNBOUNDED_FIT_TOLERANCE,
        retry=False,
    )


def compute_effective_sample_size(log_weights: Floats) -> float:
    """Compute the effective sample size (Σw)² / Σw² from ln w; 0 if every weight is 0."""
    if not (log_weights > -np.inf).any():
        return 0.0
    weights = special.softmax(log_weights)
    return float(1 / (weights @ weights))


def find_cross_entropy_point(
    model: Model,
    data: Floats,
    log_weights: Floats,
    start_point: Floats,
    *,
    min_effective_count: float,
    is_above: Bools | None = None,
    zero_count_mask: Bools | None = None,
) -> Floats | None:
    """Find a further proposal point if a few toys dominate a pilot's tail: the fit to their mean.

    Far from the asymptotic regime, the most likely extreme data need not resemble those observed.
    Drawing at the center of a pilot's extreme toys finds them (the cross-entropy method;
    Rubinstein, Eur. J. Oper. Res. 99 (1997) 89).

    Parameters
    ----------
    model : Model
    data : ndarray, shape (toy_count, column_count)
    log_weights : ndarray, shape (toy_count,)
        Unnormalized; −∞ for a toy outside the tail.
    start_point : ndarray, shape (parameter_count,)
        The start of the fit, and the result if the mean is impossible at the fitted point.
    min_effective_count : float
        No point is needed if the effective sample size of the tail is at least this.
    is_above : ndarray of bool, shape (toy_count,), optional
        The side of each toy in a two-sided tail. Only the side with the largest weight is used,
        since the mean of both lies in neither.
    zero_count_mask : ndarray of bool, shape (column_count,), optional
        The counts that were not drawn. They are imputed as missing data.

    Returns
    -------
    ndarray, shape (parameter_count,), or None
        The point, whose POI may be outside the bounds. ``None`` if none is needed, or if the tail
        is empty.
    """
    if not 0 < compute_effective_sample_size(log_weights) < min_effective_count:
        return None
    if is_above is not None:
        log_weights = np.where(is_above == is_above[log_weights.argmax()], log_weights, -np.inf)
    mean_row = special.softmax(log_weights) @ data
    point = start_point
    # Expectation-maximization: alternately set the missing counts to their rates, and refit.
    for _ in range(1 if zero_count_mask is None else _IMPUTATION_ITERATIONS):
        row = mean_row
        if zero_count_mask is not None:
            row = np.where(
                zero_count_mask, compute_poisson_rates(model.likelihood, point)[0], mean_row
            )
        fit = _fit_with_unbounded_poi(model, row, point)
        if fit.value[0] > -np.inf:
            point = fit.point[0]
    return point
