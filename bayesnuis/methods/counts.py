"""Helpers for methods whose main data are one Poisson count.

They cover Poisson tail probabilities and their inverses, conversion between the POI and the rate
(the Poisson mean), and checks that a model has the required structure.
"""

import bisect
import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy import special
from scipy.special import cython_special  # scalar functions, without the overhead of arrays

from bayesnuis.errors import ModelError, NotApplicable
from bayesnuis.methods.base import Outcomes, build_outcomes
from bayesnuis.methods.pieces import Pieces
from bayesnuis.models.exact_forms import KnownBackgroundForm, find_exact_form
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.numerics.special import compute_poisson_z

# Above this count, SciPy's lower incomplete gamma function is inaccurate in the far tail, which
# starts at `_FAR_TAIL_SIGMAS` standard deviations.
_MAX_GAMMA_COUNT = 1e5
_FAR_TAIL_SIGMAS = 4
# A normal tail underflows beyond this many standard deviations, so the range brackets any root.
_BRACKET_SIGMAS = 40
# The Poisson tails are exact, so roots are solved to nearly double precision.
_ROOT_RTOL = 1e-12
# Allows for rounding in the second difference of a rate that is linear in the POI.
_LINEARITY_RTOL = 1e-9


def compute_lower_tail(count: float, rate: float) -> float:
    """Return P(N ≤ ``count``) for a Poisson variable N with the mean ``rate``."""
    return cython_special.gammaincc(count + 1, rate) if count > -1 else 0.0


def compute_upper_tail(count: float, rate: float) -> float:
    """Return P(N ≥ ``count``) for a Poisson variable N with the mean ``rate``."""
    if count > _MAX_GAMMA_COUNT and rate < count - _FAR_TAIL_SIGMAS * math.sqrt(count):
        return float(special.ndtr(-compute_poisson_z(count, rate)).item())
    return cython_special.gammainc(count, rate) if count > 0 else 1.0


def find_bracketed_root(function: Callable[[float], float], low: float, high: float) -> float:
    """Find a root of ``function``, which changes sign between ``low`` and ``high``.

    Parameters
    ----------
    function : callable
        Maps a float to a float.
    low, high : float
        The ends of the bracket.

    Returns
    -------
    float
        The root by Brent's method, to a relative tolerance of `_ROOT_RTOL`.
    """
    from scipy.optimize import brentq

    return float(brentq(function, low, high, xtol=1e-300, rtol=_ROOT_RTOL, maxiter=500))


def compute_garwood_lower(count: float, tail: float) -> float:
    """Return Garwood's lower limit: the rate at which P(N ≥ ``count``) = ``tail``."""
    if count > _MAX_GAMMA_COUNT:
        half_width = _BRACKET_SIGMAS * math.sqrt(count)
        return find_bracketed_root(
            lambda rate: compute_upper_tail(count, rate) - tail,
            count - half_width,
            count + half_width,
        )
    return float(special.gammaincinv(count, tail)) if count > 0 else 0.0


def compute_garwood_upper(count: float, tail: float) -> float:
    """Return Garwood's upper limit: the rate at which P(N ≤ ``count``) = ``tail``."""
    return float(special.gammainccinv(count + 1, tail))


def compute_rate_range(model: Model, form: KnownBackgroundForm) -> tuple[float, float]:
    """Return the lowest and the highest non-negative rate that the bounds of the POI allow."""
    min_rate, max_rate = (form.signal * bound + form.background for bound in model.bounds)
    return max(min_rate, 0.0), max_rate


def convert_rate_pieces(model: Model, form: KnownBackgroundForm, rate_pieces: Pieces) -> Pieces:
    """Convert ranges of the rate to ranges of the POI, without rounding error at its bounds.

    Parameters
    ----------
    model : Model
        Gives the bounds of the POI.
    form : KnownBackgroundForm
        Defines rate = signal × POI + background.
    rate_pieces : list of (float, float)
        The lower and upper end of each range of the rate.

    Returns
    -------
    list of (float, float)
        The same ranges in the POI.
    """

    def convert_rate(rate: float) -> float:
        for bound in model.bounds:
            if rate == form.signal * bound + form.background:
                return bound
        return (rate - form.background) / form.signal

    return [(convert_rate(low), convert_rate(high)) for low, high in rate_pieces]


def classify_by_monotonic_ends(
    statistics: Floats,
    value: float,
    levels: Sequence[float],
    compute_ends: Callable[[float, float], tuple[float, float]],
) -> Outcomes:
    """Classify toys whose interval ends both increase with one statistic of the data.

    Two bisections for each level classify all toys, so few intervals are computed.

    Parameters
    ----------
    statistics : ndarray, shape (toy_count,)
        The statistic of each toy.
    value : float
        The true value of the POI.
    levels : sequence of float
        The confidence levels.
    compute_ends : callable
        ``compute_ends(statistic, level)`` returns ``(lower, upper)``.

    Returns
    -------
    ndarray of int8, shape (level_count, toy_count)
    """
    sorted_statistics = np.unique(statistics).tolist()

    def find_first(predicate: Callable[[float], bool]) -> float:
        # The predicate is false and then true along the sorted statistics, and False < True.
        index = bisect.bisect_left(sorted_statistics, True, key=predicate)
        return float(sorted_statistics[index]) if index < len(sorted_statistics) else math.inf

    def classify_toys(level: float) -> Outcomes:
        first_above = find_first(lambda statistic: compute_ends(statistic, level)[0] > value)
        first_not_below = find_first(lambda statistic: compute_ends(statistic, level)[1] >= value)
        return build_outcomes(statistics >= first_above, statistics < first_not_below)

    return np.array([classify_toys(level) for level in levels])


def find_count_column(model: Model) -> int | None:
    """Return the column of the only non-auxiliary datum if it is a Poisson count, else ``None``."""
    likelihood = model.likelihood
    main_columns = np.flatnonzero(~likelihood.auxiliary_mask)
    if len(main_columns) == 1 and likelihood.poisson_mask[main_columns[0]]:
        return int(main_columns[0])
    return None


def compute_count_rates(model: Model, points: Floats, poi_values: Floats | float) -> Floats:
    """Compute the rate of the single main count for all pairs of POI values and points.

    Parameters
    ----------
    model : Model
        A model for which `find_count_column` finds a column.
    points : ndarray, shape (point_count, parameter_count)
        The values of the nuisance parameters. The POI column is ignored.
    poi_values : float or ndarray, shape (value_count,)

    Returns
    -------
    ndarray, shape (value_count, point_count)
    """
    likelihood = model.likelihood
    rate_graph = next(
        observation.family.build_rates(*observation.arguments)
        for observation in likelihood.observations
        if not observation.auxiliary
    )
    batch = np.tile(points, (np.size(poi_values), 1))
    batch[:, model.layout.poi_index] = np.repeat(poi_values, len(points))
    program = likelihood.get_program("main rate", lambda: rate_graph)  # type: ignore[arg-type, return-value]
    return program(batch, model.data).reshape(-1, len(points))


def require_known_background(model: Model, alternative: str) -> KnownBackgroundForm:
    """Return the closed form of a model that is one count with a known background.

    Raises
    ------
    NotApplicable
        For any other model. The message recommends the method named ``alternative``.
    """
    form = find_exact_form(model)
    if not isinstance(form, KnownBackgroundForm):
        raise NotApplicable(
            f"the method needs one count with a known background; use {alternative}"
        )
    return form


def find_signal_count_column(model: Model) -> int | None:
    """Return the column of the single main count if its rate increases linearly with the POI.

    Returns ``None`` for any other model. Raises `ModelError` as `require_roles` does.
    """
    require_roles(model)
    column = find_count_column(model)
    if column is None:
        return None
    start = model.profile.start
    # Evaluate the rate at 1, 2 and 3 times the POI's start value.
    poi_step = start[model.layout.poi_index]
    rates = compute_count_rates(model, start[None], poi_step * np.arange(1.0, 4.0))
    first, second, third = rates[:, 0]
    is_increasing = (third - first) * poi_step >= 0
    is_linear = math.isclose(third + first, 2 * second, rel_tol=_LINEARITY_RTOL)
    return column if is_increasing and is_linear else None


def require_signal_count(model: Model, alternative: str) -> int:
    """Return the column that `find_signal_count_column` finds.

    Raises
    ------
    NotApplicable
        If it finds none. The message recommends the method named ``alternative``.
    """
    column = find_signal_count_column(model)
    if column is None:
        raise NotApplicable(
            f"the method needs one count whose mean is efficiency × {model.poi} + background; "
            f"use {alternative}"
        )
    return column


def require_roles(model: Model) -> None:
    """Raise `ModelError` if ``model`` cannot be fitted because a parameter's role is undeclared."""
    if model.likelihood.missing_role_message:
        raise ModelError(model.likelihood.missing_role_message)
