"""Random counting models, and brute-force results that share no code with the package.

The tests run a few dozen. ``python tests/support/counting_sweep.py 3000`` runs 3,000 and prints
the failures.
"""

import math
import sys
import time
import warnings

import numpy as np
from scipy import optimize, special, stats

import bayesnuis as bn
from bayesnuis import models
from bayesnuis.methods import Minos

PRIORS = ("flat", "1/sqrt(mu)", "jeffreys", "reference", "1/mu")
LEVELS = (0.6827, 0.9, 0.95, 0.9973, 1 - 5.733e-7)


def draw_log_uniform(rng, low, high):
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def draw_measurement(rng, value, max_relative_error, is_efficiency):
    """Return a random measurement of about ``value``, and the density that it implies."""
    relative_error = draw_log_uniform(rng, 1e-4 if rng.random() < 0.2 else 0.02, max_relative_error)
    sigma = value * relative_error
    match rng.integers(7):
        case 0:
            return value, None
        case 1:
            return models.Gaussian(value, sigma), stats.truncnorm(
                -value / sigma, np.inf, value, sigma
            )
        case 2:
            kappa = math.exp(relative_error)
            return models.LogNormal(value, kappa=kappa), stats.lognorm(relative_error, scale=value)
        case 3:
            return models.Gamma(value, sigma), stats.gamma(
                relative_error**-2, scale=sigma**2 / value
            )
        case 4:
            low, high = value * max(1 - relative_error, 0), value * (1 + relative_error)
            return models.Uniform(low, high), stats.uniform(low, high - low)
        case 5 if is_efficiency:
            trials = math.ceil(2 / relative_error**2)
            passed = round(value * trials)
            return models.Binomial(passed, trials), stats.beta(passed + 1, trials - passed + 1)
    count = int(rng.poisson(relative_error**-2))
    tau = relative_error**-2 / value
    return models.Sideband(count, tau), stats.gamma(count + 1, scale=1 / tau)


def draw_case(seed, *, small):
    """Return a random case; with ``small``, one for which `build_brute_force_cdf` is accurate."""
    rng = np.random.default_rng([seed, small])
    background_yield = draw_log_uniform(
        rng, 0.01, 20 if small else 1e9 if rng.random() < 0.5 else 100
    )
    efficiency = draw_measurement(rng, rng.uniform(0.2, 1), 0.15 if small else 0.6, True)
    background = draw_measurement(rng, background_yield, 0.5 if small else 1.5, False)
    n = float(
        rng.poisson(
            min(background_yield * rng.choice([0, 0.5, 1, 1, 2]) + rng.choice([0, 0, 5]), 1e9)
        )
    )
    n += 0.37 * (rng.random() < 0.1)
    signal = 10.0 ** rng.choice([0, 0, 0, -45, 45, 3])
    return {
        "model": models.counting(
            n, signal=signal, efficiency=efficiency[0], background=background[0]
        ),
        "n": n,
        "signal": signal,
        "efficiency": efficiency,
        "background": background,
        "prior": PRIORS[rng.integers(2) * 3 if small else rng.integers(len(PRIORS))],
        "level": LEVELS[rng.integers(3 if small else len(LEVELS))],
        "kind": ("upper", "central", "hpd", "lower")[rng.integers(4)],
    }


def _build_quadrature_rule(value, density):
    """Return tanh-sinh nodes and weights in the cumulative probability of ``density``."""
    if density is None:
        return np.array([value]), np.ones(1)
    t = np.linspace(-3.2, 3.2, 257)
    u = np.pi * np.sinh(t)
    weights = np.cosh(t) * special.expit(u) * special.expit(-u)
    nodes = np.where(t < 0, density.ppf(special.expit(u)), density.isf(special.expit(-u)))
    return nodes, weights / weights.sum()


def build_brute_force_cdf(case):
    """Return the CDF of mu, an incomplete gamma function for the flat and reference priors."""
    (e, e_weights), (b, b_weights) = (
        _build_quadrature_rule(*case["efficiency"]),
        _build_quadrature_rule(*case["background"]),
    )
    shape = case["n"] + (1 if case["prior"] == "flat" else 0.5)
    nonzero_mask = e > 1e-6 * np.median(e)
    e, e_weights = (
        e[nonzero_mask],
        e_weights[nonzero_mask] / (e[nonzero_mask] if case["prior"] == "flat" else 1),
    )

    def compute_tail_mass(mu):
        return (
            e_weights @ special.gammaincc(shape, e[:, None] * case["signal"] * mu + b) @ b_weights
        )

    return lambda mu: 1 - compute_tail_mass(mu) / compute_tail_mass(0.0)


def check_against_brute_force(seed):
    """Check that the reported error of each endpoint bounds its distance from the exact value."""
    case = draw_case(seed, small=True)
    kind, level = case["kind"].replace("hpd", "central"), case["level"]
    interval = bn.posterior(case["model"], case["prior"]).interval(level, kind=kind)
    cdf, alpha = build_brute_force_cdf(case), (1 - level) / (2 if kind == "central" else 1)
    for endpoint, probability in ((interval.lower, alpha), (interval.upper, 1 - alpha)):
        if 0 < endpoint < math.inf:
            expected = (
                optimize.brentq(
                    lambda r: cdf(r * endpoint) - probability,  # noqa: B023
                    0.5,
                    2,
                    xtol=1e-12,
                )
                * endpoint
            )
            assert abs(endpoint - expected) <= interval.error + 1e-8 * expected, (
                endpoint,
                expected,
                interval.error,
            )
    assert interval.error <= 1e-3 * max(endpoint for endpoint in interval if endpoint < math.inf)


def check_against_finer_grid(seed):
    """Compare an interval with one at ``rtol=1e-9``, and return the outcome as a string."""
    case = draw_case(seed, small=False)
    model, level, kind = case["model"], case["level"], case["kind"]
    minos = bn.interval(model, Minos(kind=kind), level=level)
    assert minos.lower <= minos.upper
    try:
        posterior = bn.posterior(model, case["prior"], seed=seed)
        actual = posterior.interval(level, kind=kind)
    except bn.ImproperPosterior:
        return "improper"
    except bn.ConvergenceError:
        return "refused"
    if posterior.engine == "nuts":
        return "sampled"
    expected = bn.posterior(model, case["prior"], engine="quadrature", rtol=1e-9).interval(
        level, kind=kind
    )
    for endpoint, expected_endpoint in zip(actual, expected, strict=True):
        assert (
            endpoint == expected_endpoint
            or abs(endpoint - expected_endpoint) <= actual.error + expected.error
        ), (actual, expected)
    return "ok"


if __name__ == "__main__":
    warnings.simplefilter("error")
    first_seed = int(sys.argv[2]) if len(sys.argv) > 2 else 0
    for check in (check_against_brute_force, check_against_finer_grid):
        outcome_counts = {}
        for seed in range(first_seed, first_seed + int(sys.argv[1])):
            start = time.process_time()
            try:
                outcome = check(seed) or "ok"
            except Exception as error:
                outcome = "FAILED"
                case = draw_case(seed, small=check is check_against_brute_force)
                inputs = case["model"].description.code, case["prior"], case["level"], case["kind"]
                print(seed, *inputs, "\n   ", f"{error!r:.300}")
            outcome += " (over 2 s)" * (time.process_time() - start > 2)
            outcome_counts[outcome] = outcome_counts.get(outcome, 0) + 1
        print(check.__name__, outcome_counts)
