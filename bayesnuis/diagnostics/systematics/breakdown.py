"""Split the POI's uncertainty by source, by fixing groups of nuisance parameters in turn.

A *source* is a set of nuisance parameters: a group that the user has tagged, a class, or all that
count as systematic. The *class* (``category``) is 1 for a parameter that an auxiliary measurement
constrains, 2 for an assumption and 3 for theory. An error is the pair of distances (down, up) from
the POI's best fit to Δ(−2 ln L) = 1.
"""

from collections.abc import Sequence

import numpy as np

from bayesnuis.diagnostics.systematics.refits import fix_parameters
from bayesnuis.diagnostics.systematics.result import (
    SPLIT_SOURCES,
    NuisanceImpact,
    UncertaintyComponent,
)
from bayesnuis.errors import ConvergenceError
from bayesnuis.fitting.profile import Profile
from bayesnuis.numerics.arrays import Floats

NEGLIGIBLE_ERROR_FRACTION = 1e-6  # a smaller fraction of an error is numerical noise of the fits
# For each value of the option ``class1``, the lowest class that counts as systematic.
_MIN_SYSTEMATIC_CATEGORY = {"systematic": 1, "statistical": 2}


def compute_poi_errors(profile: Profile, fixed_indices: Sequence[int] = ()) -> Floats:
    """Compute the POI's distances to Δ(−2 ln L) = 1.

    Parameters
    ----------
    profile : Profile
        The fit.
    fixed_indices : sequence of int, default ()
        The parameters to fix at their best fit.

    Returns
    -------
    ndarray, shape (2,)
        The positive errors (down, up).
    """
    best_point = profile.best
    estimate = best_point[profile.likelihood.layout.poi_index]
    if fixed_indices:
        indices = list(fixed_indices)
        start_point = profile.start.copy()
        start_point[indices] = best_point[indices]
        profile = Profile(fix_parameters(profile.likelihood, best_point, indices), profile.data)
        profile.set_start_points(start_point, best_point)
    errors = np.abs(
        [profile.find_crossing(1.0, side, best_point).value - estimate for side in (-1, 1)]
    )
    # A fit converges only approximately to a zero-rate boundary, where the error is exactly 0.
    min_error = NEGLIGIBLE_ERROR_FRACTION * errors[np.isfinite(errors)].max(initial=0)
    return np.where(errors < min_error, 0.0, errors)


def compute_components(
    profile: Profile, rows: Sequence[NuisanceImpact]
) -> tuple[UncertaintyComponent, ...]:
    """Compute the total error, both statistical/systematic splits, and each class and group.

    The component of a source is √(total² − remaining²), where the remaining error is that with
    the source's parameters fixed. It is NaN if that fit fails.

    Parameters
    ----------
    profile : Profile
        The fit.
    rows : sequence of NuisanceImpact
        The nuisance parameters, with their classes and groups.

    Returns
    -------
    tuple of UncertaintyComponent
    """
    index_by_name = {name: index for index, name in enumerate(profile.likelihood.names)}
    total_errors = compute_poi_errors(profile)
    error_cache: dict[tuple[int, ...], Floats] = {(): total_errors}

    def compute_remaining_errors(members: Sequence[NuisanceImpact]) -> Floats:
        fixed_indices = tuple(index_by_name[row.name] for row in members)
        if fixed_indices not in error_cache:
            try:
                error_cache[fixed_indices] = compute_poi_errors(profile, fixed_indices)
            except ConvergenceError:
                error_cache[fixed_indices] = np.full(2, np.nan)
        return error_cache[fixed_indices]

    def compute_contribution(members: Sequence[NuisanceImpact]) -> Floats:
        if not members:
            return np.zeros(2)
        remaining_errors = compute_remaining_errors(members)
        # The difference of squares is factored, because squares overflow in extreme units.
        with np.errstate(invalid="ignore"):
            difference = np.maximum(total_errors - remaining_errors, 0.0)
            return np.sqrt(difference) * np.sqrt(total_errors + remaining_errors)

    # A parameter without a class is statistical in both splits.
    errors_by_source = {"total": total_errors}
    for class1, (statistical_source, systematic_source) in SPLIT_SOURCES.items():
        members = [row for row in rows if (row.category or 0) >= _MIN_SYSTEMATIC_CATEGORY[class1]]
        errors_by_source[statistical_source] = compute_remaining_errors(members)
        errors_by_source[systematic_source] = compute_contribution(members)
    for category in sorted({row.category for row in rows if row.category}):
        members = [row for row in rows if row.category == category]
        errors_by_source[f"class {category}"] = compute_contribution(members)
    for group in dict.fromkeys(group for row in rows for group in row.groups):
        members = [row for row in rows if group in row.groups]
        # The prefix keeps a group named "total", for example, from replacing that source.
        source = f"group {group}" if group in errors_by_source else group
        errors_by_source[source] = compute_contribution(members)
    return tuple(
        UncertaintyComponent(source, *errors.tolist())
        for source, errors in errors_by_source.items()
    )
