"""The test statistic of significance tests with toys: the signed root of −2 ln λ.

`toys.statistics.compute_test_statistic` is its counterpart for intervals. That one is not a root,
and gives every downward fluctuation the same value, 0. Both take −2 ln λ and its failed fits from
`Profile.compute_ratios`.
"""

from collections.abc import Callable

import numpy as np

from bayesnuis.fitting.profile import ProfileRatios
from bayesnuis.hypotheses.significance.problem import SignificanceProblem
from bayesnuis.likelihood.simulation import find_unique_rows
from bayesnuis.numerics.arrays import Floats
from bayesnuis.toys.statistics import extract_max_log_likelihoods

# Maps data, shape (row_count, column_count), to a statistic for each row; NaN where a fit failed.
type StatisticFunction = Callable[[Floats], Floats]

_MIN_SECANT_CHANGE = -1e3  # in ln L; replaces −∞ for data that are impossible one width away


def build_root_statistic(
    problem: SignificanceProblem, *, two_sided: bool = False
) -> StatisticFunction:
    """Build the function that computes √(−2 ln λ) at the null, within the bounds of the POI.

    Unless ``two_sided``, the root is negative for an estimate below the null. Where the lower bound
    stops the estimate at the null, the root would be 0. The score, d ln L / d POI times the POI's
    width, then replaces it, so that downward fluctuations are ranked too.

    Parameters
    ----------
    problem : SignificanceProblem
    two_sided : bool, default False
        Whether to omit the sign, so that estimates on either side of the null are extreme.

    Returns
    -------
    callable
        Maps data, shape (row_count, column_count), to roots, shape (row_count,); NaN where a fit
        failed.
    """
    model, null = problem.model, problem.null
    is_search = problem.is_search

    def compute_roots(data: Floats) -> Floats:
        # Toys of small counts repeat, so fit each distinct row once. q is −2 ln λ.
        rows, inverse_indices = find_unique_rows(data)
        if is_search:
            q, best_fits, null_fits = _compute_search_ratios(problem, rows)
        else:
            q, best_fits, null_fits = model.profile.compute_ratios(rows, null)
        roots = np.sqrt(q)
        if not two_sided:
            estimates = best_fits.point[:, model.layout.poi_index]
            roots *= np.sign(estimates - null)
            at_null = np.flatnonzero((estimates == null) & ~np.isnan(q))
            if null == model.bounds[0] and not is_search and len(at_null):
                scores = _compute_scaled_scores(
                    problem, rows[at_null], null_fits.point[at_null], null_fits.value[at_null]
                )
                roots[at_null] = np.minimum(scores, 0.0)
        return roots[inverse_indices]

    return compute_roots


def _compute_search_ratios(problem: SignificanceProblem, rows: Floats) -> ProfileRatios:
    """Compute −2 ln λ of each row, with the searched parameters fixed in the fit under the null."""
    profile = problem.model.profile
    null_fits = profile.fit_data(
        rows, start=problem.null_point, poi=problem.null, fixed_mask=problem.searched_mask
    )
    best_fits = profile.fit_data(rows)
    best_maxima = np.where(best_fits.converged, best_fits.value, np.nan)
    q = np.maximum(2 * (best_maxima - extract_max_log_likelihoods(null_fits)), 0.0)
    return ProfileRatios(q, best_fits, null_fits)


def _compute_scaled_scores(
    problem: SignificanceProblem, rows: Floats, null_points: Floats, null_log_likelihoods: Floats
) -> Floats:
    """Compute d ln L / d POI times the POI's width, for each row at its fit under the null."""
    model = problem.model
    poi_index = model.layout.poi_index
    # Column 0 of the program's output is ln L, and the gradient follows it.
    gradients = model.likelihood.gradient_program(null_points, rows)[:, 1:]
    scores = gradients[:, poi_index] * model.profile.width
    # A term in √mu has no finite derivative at 0, so use the change in ln L over one width.
    is_singular = ~np.isfinite(scores)
    if is_singular.any():
        shifted_points = null_points[is_singular]
        shifted_points[:, poi_index] = problem.poi_one_width_above_null
        log_likelihoods = model.likelihood.compute_log_likelihood(shifted_points, rows[is_singular])
        changes = log_likelihoods - null_log_likelihoods[is_singular]
        scores[is_singular] = np.fmax(changes, _MIN_SECANT_CHANGE)
    return scores
