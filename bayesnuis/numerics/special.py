"""Poisson and binomial tail probabilities as significances or logarithms, at any depth.

These forms neither underflow nor round to 1. Near the mean they come from SciPy's incomplete
gamma and beta functions. Those underflow beyond 38σ, and ``gammainc`` is inaccurate beyond 4.5σ
for counts above a million. In the far tail each function is therefore written as the density at
the endpoint times the integral of e⁻ᵛ and a slowly varying factor, for which a Gauss–Laguerre
rule is exact to rounding.

The *significance* Z of a probability p satisfies p = 1 − Φ(Z), for the standard normal distribution
function Φ.
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from bayesnuis.numerics.arrays import Bools, Floats
from bayesnuis.numerics.poisson import (
    MIN_STIRLING_COUNT,
    apply_stirling_series,
    compute_poisson_log_ratio,
)

# The significances beyond which the Gauss–Laguerre rule replaces SciPy's functions.
_POISSON_FAR_TAIL_Z = 4.0
_BINOMIAL_FAR_TAIL_Z = 20.0
_POISSON_FAR_TAIL_PROBABILITY = float(special.ndtr(-_POISSON_FAR_TAIL_Z))
_MIN_DIRECT_PROBABILITY = 1e-250  # safely above underflow
_LAGUERRE_NODES, _LAGUERRE_WEIGHTS = np.polynomial.laguerre.laggauss(32)


def compute_poisson_z(count: ArrayLike, rate: ArrayLike) -> Floats:
    """Compute the one-sided significance Z of P(N ≥ ``count``), for N ~ Poisson(``rate``).

    The probability is the regularized incomplete gamma function P(count, rate), so ``count`` need
    not be an integer.

    Returns
    -------
    ndarray
        Z, in the broadcast shape of the arguments. It is −∞ where ``count`` is 0.
    """
    counts, rates = np.broadcast_arrays(
        np.asarray(count, dtype=float), np.asarray(rate, dtype=float)
    )
    with np.errstate(all="ignore"):
        p_value = special.gammainc(counts, rates)
        complement = special.gammaincc(counts, rates)
        z = _convert_to_z(p_value, complement)
        far_mask, log_tail = _compute_far_gamma_tail(counts, rates, np.minimum(p_value, complement))
        z[far_mask] = np.sign(rates - counts)[far_mask] * special.ndtri_exp(log_tail)
    return np.where(counts == 0, -np.inf, z)


def compute_poisson_log_cdf(count: ArrayLike, rate: ArrayLike) -> Floats:
    """Compute ln P(N ≤ ``count``), for N ~ Poisson(``rate``).

    The probability is the regularized incomplete gamma function Q(count + 1, rate), so ``count``
    need not be an integer. The arguments broadcast.
    """
    cdf = special.gammaincc(np.add(count, 1.0), rate)
    if ((cdf > _MIN_DIRECT_PROBABILITY) & (cdf < 1 - _POISSON_FAR_TAIL_PROBABILITY)).all():
        return np.log(cdf)
    shapes, rates = np.broadcast_arrays(np.add(count, 1.0), np.asarray(rate, dtype=float))
    with np.errstate(all="ignore"):
        log_cdf = np.array(np.log(cdf))
        far_mask, log_tail = _compute_far_gamma_tail(shapes, rates, np.minimum(cdf, 1 - cdf))
        is_lower_tail = (rates > shapes)[far_mask]
        log_cdf[far_mask] = np.where(is_lower_tail, log_tail, np.log1p(-np.exp(log_tail)))
    return log_cdf


def compute_binomial_z(count: ArrayLike, failure_count: ArrayLike, odds: ArrayLike) -> Floats:
    """Compute the one-sided significance Z of P(K ≥ ``count``), for a binomial K.

    The probability is the regularized incomplete beta function I_p(a, b), with a = ``count``,
    b = ``failure_count`` + 1 and p = 1 − q = ``odds`` / (1 + ``odds``).

    Parameters
    ----------
    count, failure_count : array_like
        The observed numbers of successes and of failures, which need not be integers.
    odds : array_like
        The odds of a success in each trial.

    Returns
    -------
    ndarray
        Z, in the broadcast shape of the arguments. It is −∞ where ``count`` is 0.
    """
    a, b, odds = np.broadcast_arrays(
        np.asarray(count, dtype=float), np.add(failure_count, 1.0), odds
    )
    with np.errstate(all="ignore"):
        p, q = odds / (1 + odds), 1 / (1 + odds)
        z = _convert_to_z(special.betainc(a, b, p), special.betainc(b, a, q))
        far_mask = (np.abs(z) > _BINOMIAL_FAR_TAIL_Z) & (p > 0) & (a > 0)
        z[far_mask] = _compute_far_beta_z(a[far_mask], b[far_mask], p[far_mask], q[far_mask])
    return np.where(a == 0, -np.inf, z)


def _convert_to_z(p_value: Floats, complement: Floats) -> Floats:
    """Convert to a significance from ``p_value`` or 1 − ``p_value``, whichever is smaller."""
    return np.where(p_value < 0.5, -special.ndtri(p_value), special.ndtri(complement))


def _compute_saturated_log_pmf(count: Floats) -> Floats:
    """Compute ln P(count | count) for a Poisson distribution."""
    direct = special.xlogy(count, count) - count - special.gammaln(count + 1)
    return np.where(count < MIN_STIRLING_COUNT, direct, apply_stirling_series(count, np.log))


def _integrate_log_tail(decay_rate: Floats, log_density: Floats, log_factors: Floats) -> Floats:
    """Compute the log of a tail integral by the Gauss–Laguerre rule.

    ``log_density`` and ``decay_rate`` are the log-density and its derivative at the endpoint.
    ``log_factors``, shape (tail_count, node_count), is its deviation from that tangent.

    With v = |decay_rate| × distance, the integral is density / |decay_rate| × ∫ e⁻ᵛ factor(v) dv.
    """
    return log_density + np.log(np.exp(log_factors) @ _LAGUERRE_WEIGHTS / np.abs(decay_rate))


def _compute_far_gamma_tail(a: Floats, x: Floats, smaller_tail: Floats) -> tuple[Bools, Floats]:
    """Recompute ``smaller_tail``, the smaller of P(a, x) and Q(a, x), where it is a far tail.

    Returns the mask of those elements, and the logarithm of each. The integral is over ln x.
    """
    far_mask = (
        (smaller_tail < _POISSON_FAR_TAIL_PROBABILITY)
        & (np.abs(a - x) > _POISSON_FAR_TAIL_Z * np.sqrt(x))
        & (x > 0)
        & (x < np.inf)
    )
    a, x = a[far_mask], x[far_mask]
    # In s = ln x the density is exp(a·s − eˢ) / Γ(a), whose log has the derivative a − x. `offsets`
    # are the nodes in s, relative to the endpoint.
    offsets = -_LAGUERRE_NODES / (a - x)[:, None]
    log_density = np.log(a) + _compute_saturated_log_pmf(a) + compute_poisson_log_ratio(a, x)
    log_factors = -x[:, None] * (np.expm1(offsets) - offsets)
    return far_mask, _integrate_log_tail(a - x, log_density, log_factors)


def _compute_far_beta_z(a: Floats, b: Floats, p: Floats, q: Floats) -> Floats:
    """Compute the significance of I_p(a, b) in a far tail, by integrating over logit(p)."""
    total = a + b
    # In s = logit(p) the density is pᵃ qᵇ / B(a, b). It is written with Poisson terms, which avoids
    # cancellation at large counts.
    decay_rate = a * q - b * p
    max_log_density = (
        np.log(a * b / total)
        + _compute_saturated_log_pmf(a)
        + _compute_saturated_log_pmf(b)
        - _compute_saturated_log_pmf(total)
    )
    log_density = (
        max_log_density
        + compute_poisson_log_ratio(a, total * p)
        + compute_poisson_log_ratio(b, total * q)
    )
    offsets = -_LAGUERRE_NODES / decay_rate[:, None]
    nonlinear_terms = np.log1p(p[:, None] * np.expm1(offsets)) - p[:, None] * offsets
    log_tail = _integrate_log_tail(decay_rate, log_density, -total[:, None] * nonlinear_terms)
    return -np.sign(decay_rate) * special.ndtri_exp(log_tail)
