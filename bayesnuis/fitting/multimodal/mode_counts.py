"""Finds the parameters along which a likelihood has many modes, and counts those modes.

A coarse scan of each parameter with a finite range selects those along which ln L oscillates. Fine
scans then count the maxima, in the observed data and in a few toys. The result is a `ModeGrid`.

A *mode* is a local maximum of ln L. A *scan* evaluates one parameter at equal steps, with the
others fixed at a point, its *origin*. Scans use only the *main* observations, which are those that
are not auxiliary (calibration) measurements. A *constraint* is an auxiliary observation or a
penalty.
"""

import math
from contextlib import suppress
from functools import partial

import numpy as np

from bayesnuis.errors import ModelError
from bayesnuis.fitting.fit import build_slice_points, find_default_start
from bayesnuis.fitting.multimodal.mode_search import MAX_FEW_MODES, ModeGrid
from bayesnuis.graph import expression as ex
from bayesnuis.graph.backends.program import Program
from bayesnuis.graph.expression import Expr
from bayesnuis.graph.structure import collect_parameter_names
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.likelihood.nonlinearity import find_nonlinear_parameters
from bayesnuis.likelihood.simulation import simulate_data
from bayesnuis.numerics.arrays import Floats, Ints
from bayesnuis.numerics.optimize.peak import compute_half_width

_COARSE_SCAN_SIZE = 96
_FINE_SCAN_SIZE = 2048
_SCANNED_TOY_COUNT = 8
_MAX_SHIFTED_ORIGINS = 16  # scans in which another parameter is at an end of its range
_MAX_ORIGIN_DROP = 10  # in ln L; a scan through a less likely point is skipped
_SCANNED_SIGMAS = 6.0  # the range of a measured parameter, in standard deviations on each side
# Smaller differences of ln L may be rounding noise.
_MIN_RELATIVE_DIFFERENCE = 1e-11
_MIN_SECOND_DIFFERENCE = 1e-9
# From this many maxima, the count is extrapolated from their spacing: this quantile of it, times
# an allowance for its random variation.
_MIN_MAXIMA_FOR_SPACING = 6
_SPACING_QUANTILE = 0.25
_SPACING_ALLOWANCE = 1.5


def find_mode_grid(likelihood: Likelihood) -> ModeGrid | None:
    """Find the parameters that every fit must search on a grid.

    Parameters
    ----------
    likelihood : Likelihood
        The result is cached on it, and depends on its ``observed`` data.

    Returns
    -------
    ModeGrid or None
        None if no parameter has enough modes.
    """
    if not (likelihood.may_be_multimodal or _has_confined_nonlinear_parameter(likelihood)):
        return None
    return likelihood.get_cached("mode grid", lambda: _count_modes(likelihood))


def compute_constrained_ranges(
    likelihood: Likelihood, start: Floats, sigma_count: float = _SCANNED_SIGMAS
) -> tuple[Floats, Floats]:
    """Narrow the bounds of the nuisance parameters to the ranges that their constraints allow.

    Parameters
    ----------
    likelihood : Likelihood
    start : ndarray, shape (parameter_count,)
        The center of each range.
    sigma_count : float, default 6
        The half-width of a range, in standard deviations of the auxiliary terms and penalties.

    Returns
    -------
    low, high : ndarray, shape (parameter_count,)
        The bounds themselves for the POI, and for a parameter without a constraint.
    """
    lower, upper = likelihood.lower, likelihood.upper
    program = _get_terms_program(likelihood, is_auxiliary=True)
    start_value = float(program(start, likelihood.observed)[0, 0])
    sigmas = np.full(len(start), np.nan)
    for i in np.flatnonzero(likelihood.layout.nuisance_mask & ~likelihood.fixed_mask).tolist():
        evaluate_slice = partial(_evaluate_slice, program, start, likelihood.observed, i)
        sigmas[i] = compute_half_width(evaluate_slice, lower[i], upper[i], start[i], start_value)
    half_widths = sigma_count * sigmas
    # `fmax` and `fmin` ignore NaN, so the bounds remain where there is no σ.
    return np.fmax(lower, start - half_widths), np.fmin(upper, start + half_widths)


def _has_confined_nonlinear_parameter(likelihood: Likelihood) -> bool:
    """Return whether bounds or a constraint give a non-linear parameter a range to scan."""
    nonlinear_mask = find_nonlinear_parameters(likelihood)
    if not nonlinear_mask.any():
        return False
    constraint_graphs = [likelihood.penalty]
    for observation in likelihood.observations:
        if observation.auxiliary:
            constraint_graphs += observation.arguments
    constrained_names = collect_parameter_names(constraint_graphs)
    is_confined = np.isfinite(likelihood.upper - likelihood.lower)
    is_confined |= [name in constrained_names for name in likelihood.names]
    return bool((nonlinear_mask & is_confined).any())


def _get_terms_program(likelihood: Likelihood, is_auxiliary: bool) -> Program:
    """Return the program of ln L of the main observations, or of the others and the penalties."""

    def build_graph() -> Expr:
        pairs = zip(likelihood.observations, likelihood.observation_terms, strict=True)
        selected = [terms for observation, terms in pairs if observation.auxiliary == is_auxiliary]
        if is_auxiliary:
            selected.append(likelihood.penalty)
        return ex.sum_all(selected)

    return likelihood.get_program(("terms", is_auxiliary), build_graph)


def _evaluate_slice(
    program: Program, origin: Floats, data: Floats, index: int, values: Floats
) -> Floats:
    """Run ``program`` at ``origin``, with the parameter ``index`` at each of ``values``."""
    return program(build_slice_points(origin, index, values), data)[:, 0]


def _count_modes(likelihood: Likelihood) -> ModeGrid | None:
    """Scan the main terms of ln L along each candidate parameter, and build the grid."""
    start = find_default_start(likelihood, likelihood.observed)
    low, high = compute_constrained_ranges(likelihood, start)
    program = _get_terms_program(likelihood, is_auxiliary=False)
    finite_indices = [i for i in range(len(start)) if 0 < high[i] - low[i] < math.inf]

    if likelihood.may_be_multimodal:
        candidate_indices = finite_indices
        # `branches` handles a measured systematic with two maxima.
        is_constrained = (low > likelihood.lower) | (high < likelihood.upper)
        min_mode_counts = np.where(is_constrained, 3, 2)
    else:
        # `multistart` finds a few maxima; only a periodic formula needs a search in every fit.
        nonlinear_mask = find_nonlinear_parameters(likelihood)
        candidate_indices = [i for i in finite_indices if nonlinear_mask[i]]
        min_mode_counts = np.full(len(start), MAX_FEW_MODES + 1)

    def scan_parameter(index: int, origin: Floats, data: Floats, scan_size: int) -> Floats:
        values = np.linspace(low[index], high[index], scan_size)
        return _evaluate_slice(program, origin, data, index, values)

    # Coarse scans discard the candidates that cannot have enough modes.
    scanned_indices = []
    for index in candidate_indices:
        coarse_values = scan_parameter(index, start, likelihood.observed, _COARSE_SCAN_SIZE)
        if _may_have_modes(coarse_values, min_mode_counts[index]):
            scanned_indices.append(index)
    if not scanned_indices:
        return None

    # The count of each remaining parameter is the maximum over its fine scans.
    scan_inputs = _list_scan_inputs(likelihood, start, low, high, finite_indices)
    mode_counts = np.zeros(len(start), dtype=np.intp)
    for index in scanned_indices:
        mode_counts[index] = max(
            _estimate_mode_count(scan_parameter(index, origin, data, _FINE_SCAN_SIZE))
            for origin, data in scan_inputs
        )
    mode_counts[mode_counts < min_mode_counts] = 0
    if not mode_counts.any():
        return None
    return ModeGrid(mode_counts, low, high, likelihood.layout.nuisance_indices)


def _may_have_modes(log_values: Floats, min_mode_count: int) -> bool:
    """Return whether the curvature along a coarse scan allows ``min_mode_count`` modes."""
    second_differences = np.diff(log_values[np.isfinite(log_values)], 2)
    is_convex = second_differences[np.abs(second_differences) > _MIN_SECOND_DIFFERENCE] > 0
    # With several modes the curvature changes sign often; in a flattening tail only once or twice.
    if np.count_nonzero(np.diff(is_convex)) > 2:
        return True
    return min_mode_count == 2 and bool(is_convex.any())


def _list_scan_inputs(
    likelihood: Likelihood, start: Floats, low: Floats, high: Floats, finite_indices: list[int]
) -> list[tuple[Floats, Floats]]:
    """List the (origin, data) pairs of the fine scans.

    They are the observed data and toys at ``start``, and the observed data with one nuisance
    parameter at an end of its range: a mass shows more modes when a free width is at its minimum.
    """
    observed = likelihood.observed
    scan_inputs = [(start, observed)]
    with suppress(ModelError):  # the model may be impossible to simulate
        toys = simulate_data(
            likelihood, start, _SCANNED_TOY_COUNT, np.random.default_rng(0), observed
        )
        scan_inputs += [(start, toy) for toy in toys]

    nuisance_mask = likelihood.layout.nuisance_mask
    # One row for each nuisance parameter with a finite range, true in its own column.
    is_shifted = np.eye(len(start), dtype=bool)[[i for i in finite_indices if nuisance_mask[i]]]
    origins = np.vstack(
        [start, np.where(is_shifted, low, start), np.where(is_shifted, high, start)]
    )
    values = likelihood.compute_log_likelihood(origins, observed)
    likely_origins = origins[values > values[0] - _MAX_ORIGIN_DROP]
    shifted_origins = likely_origins[1 : 1 + _MAX_SHIFTED_ORIGINS]
    return scan_inputs + [(origin, observed) for origin in shifted_origins]


def _estimate_mode_count(log_values: Floats) -> int:
    """Return how many modes would fill the range of a fine scan at a small observed spacing.

    That exceeds the number of maxima if they are denser at one end, as in a logarithm.
    """
    maximum_indices = _find_local_maxima(log_values)
    if len(maximum_indices) < _MIN_MAXIMA_FOR_SPACING:
        return len(maximum_indices)
    spacing = np.quantile(np.diff(maximum_indices), _SPACING_QUANTILE)
    return max(len(maximum_indices), math.ceil(_FINE_SCAN_SIZE / spacing / _SPACING_ALLOWANCE))


def _find_local_maxima(log_values: Floats) -> Ints:
    """Return the indices of the local maxima of a scan, including those at its ends."""
    finite_indices = np.flatnonzero(np.isfinite(log_values))
    finite_values = log_values[finite_indices]
    differences = np.diff(finite_values)
    is_significant = np.abs(differences) > _MIN_RELATIVE_DIFFERENCE * (
        1 + np.abs(finite_values[1:])
    )
    # A maximum is where a rise is followed by a fall. The padding lets both ends qualify.
    is_rising = np.concatenate([[True], differences[is_significant] > 0, [False]])
    candidate_indices = np.append(finite_indices[:-1][is_significant], len(log_values) - 1)
    return candidate_indices[is_rising[:-1] & ~is_rising[1:]]
