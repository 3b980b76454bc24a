"""Substitutes for Asimov data, for observations whose distribution has no Asimov values.

Asimov data are the data whose fit returns the true parameters. A *surrogate* row is adjusted
numerically to have that property: its *score*, the gradient of ln L at the true point, is 0.
"""

from collections.abc import Callable

import numpy as np

from bayesnuis.errors import NotApplicable
from bayesnuis.fitting import fit as fits
from bayesnuis.graph import expression as ex
from bayesnuis.likelihood.components import Observation
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.likelihood.simulation import simulate_data
from bayesnuis.numerics.arrays import Bools, Floats

_TOY_COUNT = 400  # they give the starts, and the scale and range of each value and score
_MAX_ATTEMPTS = 6
_MAX_EVALUATIONS = 25
_DIFFERENCE_STEP = 1e-4  # in standard deviations of a value
_POI_SCORE_WEIGHT = 0.01  # the POI is fixed in the fit that must return the true point
# The gain in ln L from the true point to the fit: 0.05 and 0.3 standard deviations.
_TARGET_FIT_GAIN = 1e-3
_MAX_FIT_GAIN = 0.05


def has_asimov_values(observation: Observation) -> bool:
    """Return whether the family of ``observation`` defines Asimov values for its arguments."""
    try:
        observation.family.build_asimov_values(*observation.arguments)
    except NotApplicable:
        return False
    return True


def compute_partial_asimov(likelihood: Likelihood, points: Floats, data: Floats) -> Floats:
    """Compute the Asimov data at ``points``, with ``data`` in the columns that have none.

    Parameters
    ----------
    likelihood : Likelihood
    points : ndarray, shape (point_count, parameter_count) or (parameter_count,)
    data : ndarray, shape (column_count,)
        The values for the observations without Asimov values.

    Returns
    -------
    ndarray, shape (point_count, column_count)
    """
    if all(map(has_asimov_values, likelihood.observations)):
        return likelihood.compute_asimov_data(points)

    def build_graph() -> ex.Expr:
        return ex.concat(
            observation.family.build_asimov_values(*observation.arguments)
            if has_asimov_values(observation)
            else observation.symbol
            for observation in likelihood.observations
        )

    return likelihood.get_program("partial asimov", build_graph)(points, data)


def build_surrogate_data(
    likelihood: Likelihood, point: Floats, data: Floats, readable_mask: Bools
) -> Floats:
    """Build a row of data whose conditional fit, at the POI value of ``point``, is ``point``.

    Columns with Asimov values take them. The others are adjusted until the score at ``point`` is 0.

    Parameters
    ----------
    likelihood : Likelihood
    point : ndarray, shape (parameter_count,)
    data : ndarray, shape (column_count,)
    readable_mask : ndarray of bool, shape (column_count,)
        The columns that start from ``data``. The others start from a toy with a fixed seed.

    Returns
    -------
    ndarray, shape (column_count,)

    Raises
    ------
    NotApplicable
        If no such row is found.
    """
    is_varied = ~likelihood.select_columns(has_asimov_values)
    base_row = compute_partial_asimov(likelihood, point, np.where(readable_mask, data, 0.0))[0]
    if not is_varied.any():
        return base_row
    toys = simulate_data(likelihood, point, _TOY_COUNT, np.random.default_rng(0), base_row)
    compute_residuals = _build_score_residuals(likelihood, point, toys)
    fixed_mask = likelihood.fixed_mask | ~likelihood.layout.nuisance_mask

    # Start from the rows with the smallest scores. A row's quality is the gain in ln L from
    # ``point`` to its conditional fit, which is 0 for an exact solution.
    candidates = np.unique(np.where(is_varied & ~readable_mask, toys, base_row), axis=0)
    order = np.argsort(np.linalg.norm(compute_residuals(candidates), axis=1))
    best_row, min_gain = base_row, np.inf
    for start_row in candidates[order[:_MAX_ATTEMPTS]]:
        row = _minimize_residuals(compute_residuals, start_row, toys, is_varied)
        fit = fits.maximize_likelihood(likelihood, row[None], [point], fixed_mask)
        gain = fit.value[0] - likelihood.compute_log_likelihood(point, row)[0]
        if gain < min_gain:
            best_row, min_gain = row, gain
        if min_gain < _TARGET_FIT_GAIN:
            break
    if min_gain > _MAX_FIT_GAIN:
        names = ", ".join(
            observation.name
            for observation in likelihood.observations
            if not has_asimov_values(observation)
        )
        raise NotApplicable(
            f"no values of {names} reproduce the true nuisance parameters in a fit; fix the "
            "parameters of their dispersion with model.fix"
        )
    return best_row


def _build_score_residuals(
    likelihood: Likelihood, point: Floats, toys: Floats
) -> Callable[[Floats], Floats]:
    """Build the function from rows of data to their scores at ``point``, scaled by ``toys``."""
    poi_index = likelihood.layout.poi_index

    def compute_scores(rows: Floats) -> Floats:
        gradients = likelihood.gradient_program(point, rows)[:, 1:]
        return np.nan_to_num(gradients, posinf=0.0, neginf=0.0)

    deviations = compute_scores(toys).std(axis=0)
    weights = ~likelihood.fixed_mask / np.where(deviations > 0, deviations, np.inf)
    weights[poi_index] *= _POI_SCORE_WEIGHT

    def compute_residuals(rows: Floats) -> Floats:
        scores = compute_scores(rows) * weights
        # A nuisance parameter stays on its bound if its score points outwards.
        is_stationary = np.where(scores < 0, point == likelihood.lower, point == likelihood.upper)
        is_stationary[:, poi_index] = False
        return np.where(is_stationary, 0.0, scores)

    return compute_residuals


def _minimize_residuals(
    compute_residuals: Callable[[Floats], Floats], start_row: Floats, toys: Floats, is_varied: Bools
) -> Floats:
    """Adjust the ``is_varied`` columns of ``start_row``, within the range of ``toys``."""
    from scipy.optimize import least_squares

    deviations = toys.std(axis=0)
    indices = np.flatnonzero(is_varied & (deviations > 0))
    if not len(indices) or np.linalg.norm(compute_residuals(start_row[None])) < _TARGET_FIT_GAIN:
        return start_row

    def build_rows(shifts: Floats) -> Floats:
        rows = np.tile(start_row, (len(shifts), 1))
        rows[:, indices] += shifts * deviations[indices]
        return rows

    def compute_jacobian(shifts: Floats) -> Floats:
        # Forward differences in one batch: row 0 is no step, and row i + 1 a step in column i.
        steps = _DIFFERENCE_STEP * np.eye(len(indices) + 1, len(indices), k=-1)
        residuals = compute_residuals(build_rows(shifts + steps))
        return (residuals[1:] - residuals[0]).T / _DIFFERENCE_STEP

    # Including start_row keeps the initial shifts, 0, within the bounds.
    toy_shifts = (np.vstack([toys, start_row]) - start_row)[:, indices] / deviations[indices]
    solution = least_squares(
        lambda shifts: compute_residuals(build_rows(shifts[None]))[0],
        np.zeros(len(indices)),
        compute_jacobian,
        bounds=(toy_shifts.min(axis=0), toy_shifts.max(axis=0)),
        method="dogbox",
        max_nfev=_MAX_EVALUATIONS,
    )
    return build_rows(solution.x[None])[0]
