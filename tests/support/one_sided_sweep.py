"""Random binned models with systematics that shift a yield in one direction for both signs.

The expected values come from a uniform grid and an independent implementation of HistFactory's
interpolation. The tests run a few models. ``python tests/support/one_sided_sweep.py 300`` runs
300 and prints the failures.
"""

import sys
import warnings

import numpy as np
from scipy import optimize, special

import bayesnuis as bn
from bayesnuis.methods import Minos
from bayesnuis.models import Sample, binned


def interpolate_shift(alpha, down, up):
    """Return the yield shifts of interpolation code 4p, with shape (len(alpha), bin_count)."""
    a = alpha[:, None]
    smoothed_abs = np.where(abs(a) < 1, (15 * a**2 - 10 * a**4 + 3 * a**6) / 8, abs(a))
    return a * (up - down) / 2 + smoothed_abs * (up + down) / 2


def draw_case(seed):
    """Return random counts, signal yields, background yields and histosys variations."""
    rng = np.random.default_rng(seed)
    bin_count, systematic_count = rng.integers(1, 4), 1 + (seed % 3 == 0)
    background = 10 ** rng.uniform(1.5, 5 if systematic_count == 1 else 3.3) * rng.uniform(
        0.5, 1, bin_count
    )
    signal = 0.02 * background * rng.uniform(0.3, 2, bin_count)
    relative_shifts = rng.choice([-1, -1, 1], (systematic_count, 1, 1)) * rng.uniform(
        0.02, 0.09, (systematic_count, 2, bin_count)
    )
    variations = relative_shifts * background
    truth = background + sum(
        interpolate_shift(rng.normal(size=1), *variation)[0] for variation in variations
    )
    return rng.poisson(truth + rng.choice([0, 3]) * signal), signal, background, variations


def build_model(n, signal, background, variations):
    histosys = {f"a{i}": tuple(background + variation) for i, variation in enumerate(variations)}
    return binned(n, signal=Sample(signal), background=Sample(background, histosys=histosys))


def build_grid_likelihoods(n, signal, background, variations):
    """Return the log marginal and the log profile likelihood, as functions of mu."""
    alpha = np.linspace(-5, 5, 8001 if len(variations) == 1 else 401)
    rates, constraint_terms = background + interpolate_shift(alpha, *variations[0]), -(alpha**2) / 2
    if len(variations) == 2:
        rates = (rates[:, None] + interpolate_shift(alpha, *variations[1])).reshape(-1, len(n))
        constraint_terms = np.add.outer(constraint_terms, constraint_terms).ravel()

    def compute_log_likelihoods(mu):
        total_rates = np.maximum(rates + mu * signal, 1e-9)
        return (special.xlogy(n, total_rates / n) - total_rates + n).sum(axis=1) + constraint_terms

    return lambda mu: special.logsumexp(
        compute_log_likelihoods(mu)
    ), lambda mu: compute_log_likelihoods(mu).max()


def check_limits(seed):
    """Compare the credible and MINOS limits with the grid, and return the posterior's engine."""
    case = draw_case(seed)
    log_marginal, log_profile = build_grid_likelihoods(*case)
    model = build_model(*case)
    posterior = bn.posterior(model, seed=seed)
    limit = posterior.interval(0.95, kind="upper")
    nodes, weights = np.polynomial.legendre.leggauss(8)

    def integrate_marginal(low, high):
        edges = np.linspace(low, high, 13)
        mu = edges[:-1, None] + np.diff(edges)[:, None] * (nodes + 1) / 2
        return (np.exp(np.vectorize(log_marginal)(mu)) @ weights).sum() * (high - low)

    mu_min, mu_max = posterior.quantile([1e-9, 1 - 1e-9])
    mu_min, mu_max = max(2 * mu_min - limit.upper, 0), 2 * mu_max - limit.upper
    tail_mass = integrate_marginal(limit.upper, mu_max)
    tolerance = 1e-5 + 4 * limit.error * posterior.pdf(limit.upper)
    assert (
        abs(tail_mass / (tail_mass + integrate_marginal(mu_min, limit.upper)) - 0.05) < tolerance
    ), posterior.engine

    minos_upper = bn.interval(model, Minos(), level=0.95).upper
    mu = np.linspace(mu_min, mu_max, 100)
    profile_values = np.array([log_profile(value) for value in mu])
    bracket = mu[np.clip(profile_values.argmax() + np.array([-1, 1]), 0, 99)]
    maximum = max(
        -optimize.minimize_scalar(lambda x: -log_profile(x), bounds=bracket).fun,
        profile_values.max(),
    )
    # The grid underestimates each maximum by up to about 0.03.
    assert abs(2 * (maximum - log_profile(minos_upper)) - 3.8415) < 0.1
    assert (2 * (maximum - profile_values[mu > minos_upper]) > 3.74).all()
    return posterior.engine


if __name__ == "__main__":
    warnings.simplefilter("error")
    outcome_counts = {}
    for seed in range(int(sys.argv[1])):
        try:
            outcome = check_limits(seed)
        except bn.ConvergenceError:
            outcome = "refused"
        except Exception as error:
            outcome = "FAILED"
            print(seed, f"{error!r:.200}, line {error.__traceback__.tb_next.tb_lineno}")
        outcome_counts[outcome] = outcome_counts.get(outcome, 0) + 1
    print(outcome_counts)
