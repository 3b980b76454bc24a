"""Select the control data of a blind analysis, and check that they determine the background.

No function here depends on the observed value of a column that is not marked as readable.

A data set has one *column* for each observed value. A column is *readable* if a blind analysis may
use it, and otherwise *blind*. An observation is *separable* if its columns are independent Poisson,
normal or binomial values; its *arguments* are those of its distribution, such as the rates.
`blinding` calls these functions.
"""

import numpy as np

from bayesnuis.graph import expression as ex
from bayesnuis.graph.backends.program import build_hessian_program
from bayesnuis.graph.derivatives import build_tangents
from bayesnuis.likelihood.families.standard import BinomialFamily, NormalFamily, PoissonFamily
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.numerics.arrays import Bools, Floats, Ints
from bayesnuis.toys.mixture import compute_poisson_rates
from bayesnuis.toys.subsidiary import is_separable, select_columns
from bayesnuis.toys.surrogate_data import compute_partial_asimov

_SHAPE_TEST_STEP = 0.1  # relative to a parameter's size or range; enough to move a peak
_LIMIT_CHI_SQUARE = 4.0  # of a signal near the expected limit, against no signal
_POI_DISTANCES = np.geomspace(1e-60, 1e60, 401)  # span any unit of the POI

# A background is undetermined if its error exceeds this multiple of itself plus this many events.
_MAX_RELATIVE_ERROR = 1.5
_MAX_ABSOLUTE_ERROR = 3.0
# A typical value of a prior is no estimate. This rejects Uniform(0, x) and HalfNormal(x) alone.
_UNFITTED_ERROR_FACTOR = 3.0
_MAX_ERROR_INFLATION = 1e4  # by correlations; more indicates a flat direction
_MIN_EIGENVALUE = 1e-12  # of the normalized Hessian
_MIN_CURVATURE = 1e-100  # replaces 0, so that the variance is finite
_BOUND_OFFSET = 1e-3  # moves a parameter off a bound, where the curvature may be singular
_RELATIVE_STEP = 1e-6  # of a finite difference


def has_fixed_signal_shape(likelihood: Likelihood, point: Floats, free_mask: Bools) -> bool:
    """Return whether the POI and the parameters in ``free_mask`` only scale the signal.

    The signal shape is the normalized derivative of the observations' arguments with respect to
    the POI. It is compared between ``point`` and a point at which those parameters are displaced.

    Parameters
    ----------
    likelihood : Likelihood
        The likelihood of the model. Only its separable observations are compared.
    point : ndarray, shape (parameter_count,)
        The parameter values at which the first shape is computed.
    free_mask : ndarray of bool, shape (parameter_count,)
        The nuisance parameters to displace, in addition to the POI.

    Returns
    -------
    bool
        False if the shape changes, as when a free mass moves a peak.
    """
    layout = likelihood.layout
    arguments = [
        argument
        for observation in likelihood.observations
        if is_separable(observation)
        for argument in observation.arguments
    ]
    (poi_derivative,) = build_tangents([ex.concat(arguments or [0.0])], (layout.poi_name,))
    # Step upward, or downward where that would reach the upper bound.
    steps = _SHAPE_TEST_STEP * np.minimum(1 + np.abs(point), likelihood.upper - likelihood.lower)
    steps[layout.nuisance_indices] *= free_mask[layout.nuisance_indices]
    displaced_point = np.where(point + steps < likelihood.upper, point + steps, point - steps)
    points = np.array([point, displaced_point])
    with np.errstate(all="ignore"):
        shapes = likelihood.evaluate_graph(poi_derivative, points, likelihood.observed)
        shapes = shapes / np.abs(shapes).sum(axis=1, keepdims=True)
    return bool(np.allclose(shapes[0], shapes[-1]))


def _compute_chi_squares(likelihood: Likelihood, points: Floats, use_variances: bool) -> Floats:
    """Return the squared change of each column's mean from ``points[0]``, over its larger variance.

    The result has shape (point_count, column_count). It is NaN for a column that cannot be read
    separately from the others.
    """
    chi_squares = np.full((len(points), len(likelihood.observed)), np.nan)
    pairs = zip(likelihood.observations, likelihood.compute_family_arguments(points), strict=True)
    for observation, arguments in pairs:
        if not is_separable(observation):
            continue
        if isinstance(observation.family, PoissonFamily):
            means = variances = arguments[0]
        elif isinstance(observation.family, BinomialFamily):
            trial_counts, probabilities = arguments
            means = trial_counts * probabilities
            variances = means * (1 - probabilities)
        elif isinstance(observation.family, NormalFamily):
            means, sigmas = arguments
            if not (sigmas == sigmas[:1]).all():
                continue  # the signal changes the width, which this χ² does not measure
            variances = sigmas**2
        else:
            continue
        divisors = np.maximum(variances, variances[:1]) if use_variances else 1.0
        squares = (means - means[:1]) ** 2
        columns = likelihood.column_slices[observation.name]
        chi_squares[:, columns] = np.where(squares == 0, 0.0, squares / divisors)
    return chi_squares


def find_negligible_columns(
    likelihood: Likelihood,
    point: Floats,
    included_mask: Bools,
    max_fraction: float,
    *,
    use_variances: bool,
) -> Bools:
    """Find the data columns that together carry a negligible fraction of the signal.

    The measure is χ² between no signal and a signal near the expected limit.

    Parameters
    ----------
    likelihood : Likelihood
        The likelihood of the model.
    point : ndarray, shape (parameter_count,)
        Parameter values with no signal.
    included_mask : ndarray of bool, shape (column_count,)
        Columns that are already read as negligible. They count first toward ``max_fraction``.
    max_fraction : float
        The bound on the selected columns' fraction of the total χ².
    use_variances : bool
        If false, as for an unknown background, every column has the variance 1.

    Returns
    -------
    ndarray of bool, shape (column_count,)
    """
    poi_index = likelihood.layout.poi_index
    # Scan the POI geometrically, and take the first value whose total χ² is that of a limit.
    poi_values = point[poi_index] + np.append(0.0, _POI_DISTANCES)
    poi_values = np.unique(np.minimum(poi_values, likelihood.upper[poi_index]))
    points = likelihood.layout.build_points(poi_values, point[likelihood.layout.nuisance_indices])
    with np.errstate(all="ignore"):
        chi_squares_by_point = _compute_chi_squares(likelihood, points, use_variances)
        totals = np.nansum(chi_squares_by_point, axis=1)
    limit_index = np.argmax(totals >= min(_LIMIT_CHI_SQUARE, totals.max()))
    chi_squares = chi_squares_by_point[limit_index]
    chi_squares = np.where(chi_squares >= 0, chi_squares, np.nan)  # a negative rate has no χ²
    # Select the included columns first, and then the others by increasing χ². NaN sorts last.
    order = np.lexsort((chi_squares, ~included_mask))
    total = chi_squares[np.isfinite(chi_squares)].sum()
    negligible_mask = np.zeros_like(included_mask)
    negligible_mask[order] = np.cumsum(chi_squares[order]) < max_fraction * total
    return negligible_mask


def find_undetermined_parameters(
    likelihood: Likelihood,
    point: Floats,
    data: Floats,
    readable_mask: Bools,
    checked_mask: Bools,
    fitted_mask: Bools,
) -> Bools:
    """Find the parameters that leave the total background in the blind counts unknown.

    The covariance from the readable columns, the priors and the finite ranges is propagated
    linearly to that total.

    Parameters
    ----------
    likelihood : Likelihood
        The likelihood of the model.
    point : ndarray, shape (parameter_count,)
        Parameter values with no signal.
    data : ndarray, shape (column_count,)
        The observed data, of which only the readable columns are used.
    readable_mask : ndarray of bool, shape (column_count,)
        The columns that are not blind.
    checked_mask, fitted_mask : ndarray of bool, shape (parameter_count,)
        The parameters to check, and those whose values in ``point`` come from a fit.

    Returns
    -------
    ndarray of bool, shape (parameter_count,)
        If the total variance is too large, the parameters that contribute more than an equal
        part of the allowed variance. Otherwise none.
    """
    undetermined_mask = np.zeros_like(checked_mask)
    indices = np.flatnonzero(checked_mask)
    blind_count_mask = likelihood.poisson_mask & ~readable_mask
    if not (len(indices) and blind_count_mask.any()):
        return undetermined_mask
    point = _move_off_bounds(likelihood, point, checked_mask)

    # The covariance and the gradient are for parameters that are scaled to a precision of 1.
    precision = _compute_precision(likelihood, point, data, readable_mask, indices)
    scales = np.sqrt(np.maximum(np.abs(np.diagonal(precision)), _MIN_CURVATURE))
    eigenvalues, eigenvectors = np.linalg.eigh(precision / scales / scales[:, None])
    covariance = (eigenvectors / np.maximum(np.abs(eigenvalues), _MIN_EIGENVALUE)) @ eigenvectors.T
    background, gradient = _differentiate_background(likelihood, point, blind_count_mask, indices)
    gradient = gradient / scales * np.where(fitted_mask[indices], 1.0, _UNFITTED_ERROR_FACTOR)

    # The terms of gᵀ C g, the variance of the total background: one for each parameter.
    variance_terms = gradient * (covariance @ gradient)
    max_error = min(
        _MAX_RELATIVE_ERROR * background + _MAX_ABSOLUTE_ERROR,
        _MAX_ERROR_INFLATION * np.linalg.norm(gradient),
    )
    # The comparisons are negated so that NaN counts as undetermined.
    if not variance_terms.sum() <= max_error**2:
        undetermined_mask[indices] = ~(np.abs(variance_terms) < max_error**2 / len(indices))
    return undetermined_mask


def _move_off_bounds(likelihood: Likelihood, point: Floats, parameter_mask: Bools) -> Floats:
    """Return ``point`` with the masked parameters that are on a bound moved slightly inside."""
    ranges = likelihood.upper - likelihood.lower
    margins = np.where(parameter_mask, _BOUND_OFFSET * np.minimum(ranges, 1.0), 0.0)
    is_on_bound = (point == likelihood.lower) | (point == likelihood.upper)
    interior_point = np.clip(point, likelihood.lower + margins, likelihood.upper - margins)
    return np.where(is_on_bound, interior_point, point)


def _compute_precision(
    likelihood: Likelihood, point: Floats, data: Floats, readable_mask: Bools, indices: Ints
) -> Floats:
    """Return the inverse covariance of the parameters ``indices``, without the blind data."""
    # The precision is minus the Hessians of ln L and of the log prior, plus a term for each range.
    hessians = []
    if readable_mask.any():
        subsidiary = select_columns(likelihood, readable_mask, with_penalty=False)
        asimov_data = compute_partial_asimov(subsidiary, point, data[readable_mask])
        _, data_hessians = subsidiary.hessian_program.evaluate_with_jacobian(point, asimov_data)
        hessians.append(data_hessians[0])
    if likelihood.penalty.size or likelihood.prior.size:
        log_prior = ex.sum_all([likelihood.penalty, likelihood.prior])
        names = likelihood.names
        program = build_hessian_program(log_prior, names, likelihood.column_slices, names)
        _, prior_hessians = program.evaluate_with_jacobian(point, data)
        hessians.append(prior_hessians[0])
    ranges = (likelihood.upper - likelihood.lower)[indices]
    precision = np.diag(12 / ranges**2)  # that of a uniform distribution
    for hessian in hessians:
        precision -= np.nan_to_num(hessian[np.ix_(indices, indices)], posinf=0.0, neginf=0.0)
    return precision


def _differentiate_background(
    likelihood: Likelihood, point: Floats, count_mask: Bools, indices: Ints
) -> tuple[float, Floats]:
    """Return the total rate in ``count_mask``, and its forward differences along ``indices``."""
    steps = _RELATIVE_STEP * np.where(point[indices] == 0, 1.0, np.abs(point[indices]))
    points = np.tile(point, (len(indices) + 1, 1))  # the first is not displaced
    points[np.arange(len(indices)) + 1, indices] += steps
    totals = compute_poisson_rates(likelihood, points)[:, count_mask].sum(axis=1)
    return totals[0], (totals[1:] - totals[0]) / steps
