"""The two binomial tests behind a coverage verdict.

A method *under-covers* if coverage at its nominal level is excluded at some point. It *covers* if
a shortfall of `TOLERATED_SHORTFALL` × (1 − level) is excluded at every point. Otherwise the verdict
is *undecided*. Failed and improper toys count as hits in the first test and as misses in the
second, so they never cause a decision.

A *point* is one set of true parameter values. A toy (a simulated data set) is a *hit* if its
interval contains the true value, and otherwise a *miss*. A *look* is a test at one toy count.

A sequential study tests each point at some of ``look_count`` toy counts that are fixed in advance.
Both p-values are multiplied by that number (Bonferroni), which bounds the error rates whatever rule
chooses the points that get more toys.
"""

import math
from statistics import NormalDist

COVERS = "covers"
UNDER_COVERS = "under-covers"
UNDECIDED = "undecided"
ERROR_RATE = 0.01  # bounds the probability of a false "covers", and of a false "under-covers"
TOLERATED_SHORTFALL = 0.1  # as a fraction of 1 − level


def get_coverage_threshold(level: float) -> float:
    """Return the coverage that the verdict "covers" excludes: 94.5% at a level of 95%."""
    return max(level - TOLERATED_SHORTFALL * (1 - level), 0.0)


def compute_lower_tail(hit_fraction: float, toy_count: int, probability: float) -> float:
    """Return the binomial probability of at most the observed number of hits.

    Parameters
    ----------
    hit_fraction : float
        The observed number of hits, divided by ``toy_count``.
    toy_count : int
        The number of trials.
    probability : float
        The probability of a hit in each trial.

    Returns
    -------
    float
        P(N ≤ ``hit_fraction`` × ``toy_count``) for N ~ Binomial(``toy_count``, ``probability``).
    """
    from scipy.special import betaincc

    hit_count = round(hit_fraction * toy_count)
    if hit_count == toy_count:
        return 1.0
    # P(N ≤ k) = 1 − I_p(k + 1, n − k), where I is the regularized incomplete beta function.
    return float(betaincc(hit_count + 1, toy_count - hit_count, probability))


def compute_undercoverage_p_value(
    coverage: float, toy_count: int, level: float, point_count: int = 1, look_count: int = 1
) -> float:
    """Bound the probability of observing at most ``coverage`` at any point and any look.

    Parameters
    ----------
    coverage : float
        The fraction of the toys at one point that cover.
    toy_count : int
        The number of toys at that point.
    level : float
        The coverage under the null hypothesis.
    point_count : int, default 1
        The number of independent points, for Šidák's correction.
    look_count : int, default 1
        The number of toy counts at which a point may be tested.

    Returns
    -------
    float
        1 − (1 − ``look_count`` × p)^``point_count``, where p is the binomial lower tail.
    """
    p_value = look_count * compute_lower_tail(coverage, toy_count, level)
    return 1.0 if p_value >= 1 else -math.expm1(point_count * math.log1p(-p_value))


def excludes_shortfall(coverage: float, toy_count: int, level: float, look_count: int = 1) -> bool:
    """Return whether ``coverage`` in ``toy_count`` toys excludes the tolerated shortfall.

    "Covers" needs this at every point, so it needs no correction for the number of points.

    Parameters
    ----------
    coverage, toy_count, look_count
        As in `compute_undercoverage_p_value`.
    level : float
        The nominal level. The null hypothesis is a coverage of `get_coverage_threshold` at it.

    Returns
    -------
    bool
        Whether ``look_count`` × P(at most the observed number of misses) is below `ERROR_RATE`.
    """
    p_value = compute_lower_tail(1 - coverage, toy_count, 1 - get_coverage_threshold(level))
    return look_count * p_value < ERROR_RATE


def decide_from_toys(
    coverage: float,
    coverage_max: float,
    toy_count: int,
    level: float,
    point_count: int = 1,
    look_count: int = 1,
) -> str:
    """Apply both tests to the toys at one point.

    Parameters
    ----------
    coverage, coverage_max : float
        The fraction of the toys that cover, with failed toys counted as misses and as hits.
    toy_count, level, point_count, look_count
        As in `compute_undercoverage_p_value`.

    Returns
    -------
    str
        `UNDER_COVERS`, `COVERS` or `UNDECIDED`. A significant shortfall is under-coverage even if
        it is smaller than the tolerated one.
    """
    p_value = compute_undercoverage_p_value(coverage_max, toy_count, level, point_count, look_count)
    if p_value < ERROR_RATE:
        return UNDER_COVERS
    return COVERS if excludes_shortfall(coverage, toy_count, level, look_count) else UNDECIDED


def estimate_decisive_toy_count(level: float, point_count: int = 1, look_count: int = 1) -> int:
    """Return the toy count from which every observed coverage passes one of the two tests.

    It uses the normal approximation, with the larger of the two hypotheses' variances.

    Parameters
    ----------
    level, point_count, look_count
        As in `compute_undercoverage_p_value`.

    Returns
    -------
    int
        ((z₁ + z₂) σ / δ)² + 2 / δ, rounded up. z₁ and z₂ are the critical z-scores of the two
        tests, σ is the standard deviation of one toy's hit, and δ is the tolerated shortfall.
    """
    threshold = get_coverage_threshold(level)
    sigma = math.sqrt(max(level * (1 - level), threshold * (1 - threshold)))
    shortfall_z_score = -NormalDist().inv_cdf(ERROR_RATE / look_count)
    undercoverage_z_score = -NormalDist().inv_cdf(ERROR_RATE / look_count / point_count)
    shortfall = TOLERATED_SHORTFALL * (1 - level)
    toy_count = ((shortfall_z_score + undercoverage_z_score) * sigma / shortfall) ** 2
    continuity_correction = 2 / shortfall
    return math.ceil(toy_count + continuity_correction)
