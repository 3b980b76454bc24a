"""Separate maxima in the nuisance parameters at a fixed POI: the branches of a profile.

A systematic that moves a yield the same way for both signs can explain a shift with either sign.
A fit that follows one branch may then miss a higher one, and an integral half of its mass.

`search_branches` first runs a cheap pilot search. If that finds a second branch, it searches with
many random starts at POI values on both sides of the best fit.

A *mode* is a local maximum of ln L, and a *branch* is a mode followed as the POI changes. The
*pull* of a systematic is the value of its nuisance parameter, in standard deviations from the
nominal one. A *POI step* is `LocalCurvature.poi_step`, roughly one standard deviation of the POI.
"""

import copy
from collections.abc import Callable, Iterator
from itertools import chain, pairwise, zip_longest

import numpy as np

from bayesnuis.fitting.fit import MAX_HESSIAN_PARAMETERS, maximize_likelihood
from bayesnuis.fitting.local_curvature import LocalCurvature
from bayesnuis.fitting.problem import concatenate_fits
from bayesnuis.graph import expression as ex
from bayesnuis.graph import structure
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.numerics.arrays import Bools, Floats
from bayesnuis.numerics.optimize.newton import Maxima

# (a point, a number of starts, a generator) -> that many random starts around the point
type StartSampler = Callable[[Floats, int, np.random.Generator], Floats]

MAX_MODE_DEPTH = 20.0  # in ln L below the highest mode; a lower mode has negligible probability
_MIN_DIP = 1e-3  # in ln L; two maxima with a shallower minimum between them are one mode
_SEARCH_TOLERANCE = 1e-7  # of each fit, in ln L; far below _MIN_DIP
_MAX_BRANCH_STARTS = 8  # known modes from which further fits start

# A systematic is asymmetric if the mean of its ±1σ rates differs from the nominal rates by this
# many standard deviations of the counts.
_MIN_ASYMMETRY = 0.1
_MIN_COUNT_VARIANCE = 1e-3  # avoids a division by 0 in an empty bin
_PULL_SIGMA = 0.8  # the standard deviation of the random pulls of a start
_MAX_PULL_HALVINGS = 3

_PILOT_POI_OFFSETS = np.array([-2.0, 0.0, 2.0, 5.0])  # from the best fit, in POI steps
_PILOT_START_COUNT = 8
_MAX_PILOT_PULL = 5.0  # standard deviations from the best fit
_MIN_PILOT_GAIN = 10 * _MIN_DIP  # in ln L, over the branch through the best fit

_STARTS_PER_ROUND = 96
_MAX_ROUNDS = 4
_MIN_CONFIRMATIONS = 3  # fits that must reach the highest mode before a search stops
_MAX_POI_STEPS = 30  # on each side of the best fit
_POI_DISTANCE_GROWTH = 1.5


class ProfileBranches:
    """The modes in the nuisance parameters at each of several values of the POI.

    Parameters
    ----------
    conditional_modes : list of Maxima
        For each POI value, in increasing order, its distinct modes, highest first.
    poi_index : int
        The column of the POI.
    """

    def __init__(self, conditional_modes: list[Maxima], poi_index: int) -> None:
        self.conditional_modes = conditional_modes
        self._poi_values = np.array([modes.point[0, poi_index] for modes in conditional_modes])

        # Each interval between two POI values, and each outer one, takes the modes of both its
        # ends alternately. Short lists are repeated, so that all have one length.
        interval_starts = []
        padded_modes = [conditional_modes[0], *conditional_modes, conditional_modes[-1]]
        for left_modes, right_modes in pairwise(padded_modes):
            interleaved = chain(*zip_longest(left_modes.point, right_modes.point))
            points = [point for point in interleaved if point is not None]
            interval_starts.append(points[:_MAX_BRANCH_STARTS])
        # `_starts` has shape (start_count, interval_count, parameter_count).
        shape = (max(map(len, interval_starts)), conditional_modes[0].point.shape[1])
        self._starts = np.stack([np.resize(points, shape) for points in interval_starts], axis=1)

    def get_starts(self, poi_values: Floats) -> Floats:
        """Return start points from the modes on both sides of each POI value.

        Parameters
        ----------
        poi_values : ndarray, shape (value_count,)
            The POI values of the fits to start.

        Returns
        -------
        ndarray, shape (start_count, value_count, parameter_count)
            The modes of the adjacent searched POI values. The caller must set their POI column.
        """
        return self._starts[:, self._poi_values.searchsorted(poi_values)]

    def get_highest_points(self, max_point_count: int) -> Floats:
        """Return the points of the highest modes at any POI value, highest first."""
        modes = concatenate_fits(self.conditional_modes)
        return modes.point[np.argsort(-modes.value)[:max_point_count]]


def evaluate_segments(
    likelihood: Likelihood, data: Floats, origins: Floats, target: Floats, sample_count: int = 10
) -> tuple[Floats, Floats]:
    """Evaluate ln L at equal steps on the segment from each of ``origins`` to ``target``.

    Parameters
    ----------
    likelihood : Likelihood
    data : ndarray, shape (column_count,)
        The observed data.
    origins : ndarray, shape (segment_count, parameter_count)
        The first end of each segment.
    target : ndarray, shape (parameter_count,)
        The second end, which all segments share.
    sample_count : int, default 10
        The number of points on each segment, which exclude its ends.

    Returns
    -------
    points : ndarray, shape (segment_count, sample_count, parameter_count)
        The points, in order from the origin to ``target``.
    values : ndarray, shape (segment_count, sample_count)
        ln L at each.
    """
    fractions = np.arange(1, sample_count + 1)[:, None] / (sample_count + 1)
    points = origins[:, None] + fractions * (target - origins)[:, None]
    values = likelihood.compute_log_likelihood(points.reshape(-1, len(target)), data)
    return points, values.reshape(points.shape[:2])


def select_distinct_modes(
    likelihood: Likelihood, data: Floats, fits: Maxima, min_dip: float = _MIN_DIP
) -> Maxima:
    """Select the highest converged fit of each distinct mode.

    Parameters
    ----------
    likelihood : Likelihood
    data : ndarray, shape (column_count,)
        The data of all ``fits``.
    fits : Maxima
        Fits from different start points.
    min_dip : float, default 1e-3
        Two fits are distinct if, on the segment between them, ln L falls this far below the lower.

    Returns
    -------
    Maxima
        The modes, highest first.
    """
    pending_rows = np.flatnonzero(fits.converged)
    pending_rows = pending_rows[np.argsort(-fits.value[pending_rows], kind="stable")]
    # Take the highest pending fit as a mode, and discard the fits that belong to the same mode.
    mode_rows = []
    while len(pending_rows):
        mode_row, pending_rows = pending_rows[0], pending_rows[1:]
        mode_rows.append(mode_row)
        if len(pending_rows):
            _, values = evaluate_segments(
                likelihood, data, fits.point[pending_rows], fits.point[mode_row]
            )
            is_same_mode = values.min(axis=1) > fits.value[pending_rows] - min_dip
            pending_rows = pending_rows[~is_same_mode]
    return fits.select_rows(np.array(mode_rows, dtype=np.intp))


def find_asymmetric_parameters(curvature: LocalCurvature) -> Bools:
    """Find the interpolated systematics whose two sides differ enough to give a second maximum.

    With the rates at pulls of −1, 0 and 1, the criterion is
    Σ ((down + up) / 2 − nominal)² / variance > `_MIN_ASYMMETRY`², summed over the Poisson counts.

    Parameters
    ----------
    curvature : LocalCurvature
        The best fit.

    Returns
    -------
    ndarray of bool, shape (parameter_count,)
    """
    likelihood = curvature.likelihood

    def find_interpolated_parameters() -> Bools:
        nodes = [
            node
            for node in ex.sort_topologically([likelihood.rate_graph])
            if node.op in ("abs", "interpolate")
        ]
        names = structure.collect_parameter_names(nodes)
        return np.array([name in names for name in likelihood.names])

    interpolated_mask = likelihood.get_cached_for_graph(
        "interpolated", find_interpolated_parameters
    )
    candidate_mask = interpolated_mask & ~(likelihood.fixed_mask | curvature.poi_mask)
    asymmetric_mask = np.zeros_like(candidate_mask)
    if not candidate_mask.any() or len(candidate_mask) > MAX_HESSIAN_PARAMETERS:
        return asymmetric_mask

    point = curvature.point
    if likelihood.layout.has_poi:  # add some signal, so that its systematics have an effect too
        point = point + 2 * curvature.poi_step * curvature.poi_mask
    # For each of the three pulls, one point for each candidate, in which only that one changes.
    is_varied = np.eye(len(point), dtype=bool)[candidate_mask]
    points = np.vstack([np.where(is_varied, pull, point) for pull in (-1.0, 0.0, 1.0)])
    down_rates, nominal_rates, up_rates = np.split(
        likelihood.compute_rates(points, curvature.data), 3
    )
    counts = curvature.data[likelihood.poisson_mask]
    variances = np.maximum(np.maximum(nominal_rates, counts), _MIN_COUNT_VARIANCE)
    asymmetries = (down_rates + up_rates) / 2 - nominal_rates
    asymmetric_mask[candidate_mask] = (asymmetries**2 / variances).sum(axis=1) > _MIN_ASYMMETRY**2
    return asymmetric_mask


def build_pull_sampler(curvature: LocalCurvature, asymmetric_mask: Bools) -> StartSampler:
    """Build a sampler that draws pairs of starts with opposite pulls.

    Parameters
    ----------
    curvature : LocalCurvature
        The best fit.
    asymmetric_mask : ndarray of bool, shape (parameter_count,)
        The parameters to vary.

    Returns
    -------
    StartSampler
        It needs an even number of starts.
    """

    def draw_starts(point: Floats, start_count: int, rng: np.random.Generator) -> Floats:
        pulls = _PULL_SIGMA * rng.standard_normal((start_count // 2, len(point)))
        starts = np.where(asymmetric_mask, np.vstack([pulls, -pulls]), point)
        for _ in range(_MAX_PULL_HALVINGS):  # many large pulls at once can make a rate negative
            is_invalid = ~(
                curvature.likelihood.compute_log_likelihood(starts, curvature.data) > -np.inf
            )
            starts[is_invalid] = (starts[is_invalid] + point) / 2
        return starts

    return draw_starts


def search_branches(curvature: LocalCurvature, draw_starts: StartSampler) -> ProfileBranches | None:
    """Find the branches of the profile of the observed data.

    Parameters
    ----------
    curvature : LocalCurvature
        The best fit so far, of a likelihood that has a POI.
    draw_starts : StartSampler
        It gets a generator with a fixed seed, so the result is reproducible.

    Returns
    -------
    ProfileBranches or None
        None if the pilot search finds only the branch through the best fit.
    """
    poi_index = curvature.likelihood.layout.poi_index
    rng = np.random.default_rng(0)
    if not _has_other_branch(curvature, draw_starts, rng):
        return None
    central_modes = _search_at_poi(
        curvature, draw_starts, rng, curvature.point[poi_index], curvature.point[None]
    )
    conditional_modes = [central_modes]
    for side in (-1, 1):
        conditional_modes += _search_outwards(curvature, draw_starts, rng, central_modes, side)
    conditional_modes = [modes for modes in conditional_modes if len(modes.value)]
    if not conditional_modes:
        return None
    conditional_modes.sort(key=lambda modes: modes.point[0, poi_index])
    return ProfileBranches(conditional_modes, poi_index)


def _has_other_branch(
    curvature: LocalCurvature, draw_starts: StartSampler, rng: np.random.Generator
) -> bool:
    """Run the pilot search: a few starts at each of a few POI values."""
    likelihood = curvature.likelihood
    poi_index = likelihood.layout.poi_index
    best_point = curvature.point
    poi_values = best_point[poi_index] + curvature.poi_step * _PILOT_POI_OFFSETS
    poi_values = np.unique(
        np.clip(poi_values, likelihood.lower[poi_index], likelihood.upper[poi_index])
    )
    # At each POI value, the first start follows the branch through the best fit.
    starts = np.array(
        [[best_point, *draw_starts(best_point, _PILOT_START_COUNT, rng)] for _ in poi_values]
    )
    starts[..., poi_index] = poi_values[:, None]
    all_fits = _fit_starts(_confine_pulls(curvature), starts.reshape(-1, len(best_point)))

    # Look for a second mode that is not negligible, or for one above the main branch.
    for rows in np.split(np.arange(len(all_fits.value)), len(poi_values)):
        fits = all_fits.select_rows(rows)
        if not fits.converged[0]:
            continue
        main_value = fits.value[0]
        mode_values = _confirm_modes(curvature, fits).value
        has_second_mode = (mode_values > main_value - MAX_MODE_DEPTH).sum() > 1
        if has_second_mode or (mode_values > main_value + _MIN_PILOT_GAIN).any():
            return True
    return False


def _confine_pulls(curvature: LocalCurvature) -> LocalCurvature:
    """Return ``curvature`` with unbounded systematics bounded near the best fit, for BFGS.

    A first step from a poor start can otherwise end 15σ away, and take 200 iterations to return.
    """
    likelihood = curvature.likelihood
    if curvature.bfgs_covariance is None or likelihood.may_be_multimodal:
        return curvature
    changes = {}
    for index in np.flatnonzero(likelihood.layout.nuisance_mask).tolist():
        parameter = likelihood.parameters[index]
        is_pull = parameter.measured is not None and parameter.start == 0
        if is_pull and np.isinf([parameter.lower, parameter.upper]).all():
            center = curvature.point[index]
            changes[index] = {"lower": center - _MAX_PILOT_PULL, "upper": center + _MAX_PILOT_PULL}
    confined_curvature = copy.copy(curvature)
    confined_curvature.likelihood = likelihood.with_parameter_fields(changes)
    return confined_curvature


def _search_outwards(
    curvature: LocalCurvature,
    draw_starts: StartSampler,
    rng: np.random.Generator,
    modes: Maxima,
    side: int,
) -> Iterator[Maxima]:
    """Yield the modes at growing distances on one ``side`` (±1) of the central ``modes``.

    It stops at the POI's bound, or where every mode is `MAX_MODE_DEPTH` below the highest.
    """
    likelihood = curvature.likelihood
    poi_index = likelihood.layout.poi_index
    low, high = likelihood.lower[poi_index], likelihood.upper[poi_index]
    bound = high if side > 0 else low
    poi_value = best_poi = curvature.point[poi_index]
    distance = 0.0
    max_value = modes.value.max(initial=curvature.value)
    for _ in range(_MAX_POI_STEPS):
        if poi_value == bound or not (modes.value > max_value - MAX_MODE_DEPTH).any():
            return
        distance = max(distance * _POI_DISTANCE_GROWTH, distance + curvature.poi_step)
        poi_value = min(max(best_poi + side * distance, low), high)
        known_points = modes.point[:_MAX_BRANCH_STARTS]
        modes = _search_at_poi(curvature, draw_starts, rng, poi_value, known_points)
        max_value = modes.value.max(initial=max_value)
        yield modes


def _search_at_poi(
    curvature: LocalCurvature,
    draw_starts: StartSampler,
    rng: np.random.Generator,
    poi_value: float,
    known_points: Floats,
) -> Maxima:
    """Return the modes at one POI value, from ``known_points`` and rounds of random starts."""
    batches = []
    for round_index in range(_MAX_ROUNDS):
        starts = draw_starts(known_points[0], _STARTS_PER_ROUND, rng)
        if round_index == 0:
            starts = np.vstack([known_points, starts])
        starts[:, curvature.likelihood.layout.poi_index] = poi_value
        batches.append(_fit_starts(curvature, starts))
        fits = concatenate_fits(batches)
        values = fits.value[fits.converged]
        # Stop if no fit has converged, or if enough fits agree on the highest value.
        if not len(values) or (values > values.max() - _MIN_DIP).sum() >= _MIN_CONFIRMATIONS:
            break
    return _confirm_modes(curvature, fits)


def _fit_starts(curvature: LocalCurvature, starts: Floats) -> Maxima:
    """Fit the nuisance parameters from each start: by BFGS if Hessians are expensive."""
    if curvature.bfgs_covariance is not None:
        return curvature.fit_with_bfgs(starts, _SEARCH_TOLERANCE)
    return _fit_starts_exactly(curvature, starts)


def _fit_starts_exactly(curvature: LocalCurvature, starts: Floats) -> Maxima:
    """Fit the nuisance parameters from each start by `maximize_likelihood`, without retries."""
    return maximize_likelihood(
        curvature.likelihood,
        curvature.data,
        [starts],
        curvature.poi_mask,
        tolerance=_SEARCH_TOLERANCE,
        retry=False,
    )


def _confirm_modes(curvature: LocalCurvature, fits: Maxima) -> Maxima:
    """Return the distinct modes of ``fits``, checked by Newton's method if they come from BFGS.

    A BFGS fit that stopped short of a maximum may otherwise appear to be a separate mode.
    """
    modes = select_distinct_modes(curvature.likelihood, curvature.data, fits)
    if curvature.bfgs_covariance is None or len(modes.value) < 2:
        return modes
    exact_fits = concatenate_fits(
        _fit_starts_exactly(curvature, point[None]) for point in modes.point[:_MAX_BRANCH_STARTS]
    )
    return select_distinct_modes(curvature.likelihood, curvature.data, exact_fits)
