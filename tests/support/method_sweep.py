"""Run every method and hypothesis test on random counting models, in several POI units.

The tests run a few calls. ``python tests/support/method_sweep.py FIRST LAST [NAME ...]`` prints
each call that fails, does not converge, or takes over 10 CPU-seconds.
"""

import math
import signal
import sys
import traceback
import warnings
from contextlib import contextmanager

import numpy as np
from counting_sweep import draw_case, draw_log_uniform, draw_measurement
from scipy import stats

import bayesnuis as bn
from bayesnuis import models
from bayesnuis.methods.registry import METHOD_NAMES, build_method
from bayesnuis.priors import Power

METHODS = tuple(name for name in METHOD_NAMES if name not in ("bayes", "student-t"))
HYPOTHESIS_TESTS = (
    "significance",
    "significance-all",
    "hypothesis-test",
    "goodness-of-fit",
    "bayes-factor",
)
CALLS = (*METHODS, *HYPOTHESIS_TESTS, "expected", "compare")


def draw_method_case(seed):
    """Return a random case and a function that builds its model for a given POI unit.

    Some models have other bounds, fixed nuisance parameters or additional channels.
    """
    case, rng = draw_case(seed, small=False), np.random.default_rng(seed)
    n, efficiency, background = case["n"], case["efficiency"][0], case["background"][0]
    median_background = getattr(case["background"][1], "median", lambda: background)()
    if (
        median_background > 100 and n < 0.9 * median_background and rng.random() < 0.6
    ):  # within 5σ of the mean
        n = min(round(median_background - 5 * rng.random() * math.sqrt(median_background)), 1e9)
    poi_scale = 3 + 3 * math.sqrt(n)
    bounds = [(0, math.inf), (-math.inf, math.inf), (0, poi_scale), (0.1 * poi_scale, math.inf)]
    low, high = bounds[rng.choice(4, p=[0.7, 0.1, 0.1, 0.1])]
    fixed_names = [name for name in ("efficiency", "background") if rng.random() < 0.25]
    signal_yields = 1.0
    if seed % 4 == 2:
        background_yields = [
            draw_log_uniform(rng, 0.05, 10 * median_background + 1)
            for _ in range(rng.integers(1, 3))
        ]
        background_yields = np.minimum(background_yields, 1e9)
        n = [
            n,
            *rng.poisson(background_yields * rng.choice([0, 1, 1, 1, 1.5], len(background_yields))),
        ]
        background = [
            background,
            *(draw_measurement(rng, b, 1, False)[0] for b in background_yields),
        ]
        signal_yields = np.append(1.0, rng.uniform(0, 2, len(background_yields)))

    def build_model(unit):
        options = {"efficiency": efficiency, "background": background}
        model = models.counting(
            n, signal=signal_yields * unit, bounds=(low / unit, high / unit), **options
        )
        start = dict(zip(model.parameters, model.profile.start, strict=True))
        fixed_values = {name: start[name] for name in fixed_names if name in start}
        return model.fix(**fixed_values) if fixed_values else model

    return case, build_model


def check_interval(name, case, build_model):
    """Check the endpoints' order, their invariance under the POI unit, and `covers`."""
    kind = (
        "upper" if (case["kind"], name[:2]) in {("lower", p) for p in ("cl", "co", "po")} else None
    )
    method, level = build_method(name, kind=kind or case["kind"]), case["level"]
    unit, model = case["signal"], build_model(case["signal"])
    interval = bn.interval(model, method, level=level, seed=1)
    if interval.empty:
        return
    assert interval.lower <= interval.upper, interval
    assert 0 <= interval.error < math.inf, interval
    endpoints = [endpoint for endpoint in interval if math.isfinite(endpoint)]
    tolerance = 5 * interval.error + 1e-5 * max([*map(abs, endpoints), 1 / unit])
    if unit != 1:
        unscaled = bn.interval(build_model(1.0), method, level=level, seed=1)
        for endpoint, unscaled_endpoint in zip(interval, unscaled, strict=True):
            assert (
                endpoint == unscaled_endpoint / unit
                or abs(endpoint - unscaled_endpoint / unit) <= tolerance
            ), (*interval, *unscaled)
    # `covers` classifies toys with a lower precision than `interval` locates endpoints.
    length = min(
        interval.upper - interval.lower,
        5 * model.profile.width + max(map(abs, endpoints), default=0),
    )
    margin = (
        tolerance
        + 1e-4 * model.profile.width
        + (0.15 if interval.seed is not None else 0.01) * length
    )
    for value in (endpoint + sign * margin for endpoint in endpoints for sign in (-1, 1)):
        is_unambiguous = (
            all(abs(value - endpoint) > 0.99 * margin for endpoint in endpoints)
            and len(interval.pieces) < 2
        )
        is_in_bounds = model.bounds[0] < value < model.bounds[1]
        if (
            is_unambiguous
            and is_in_bounds
            and model.profile.compute_profile_statistic(value) < math.inf
        ):
            rng = np.random.default_rng(1)
            (covered,) = method.covers(model, model.data[None], value, level=level, rng=rng)
            assert covered == (interval.lower <= value <= interval.upper), (
                value,
                covered,
                *interval,
            )


def check_significance(test, case, build_model):
    """Check the range of the p-value and the invariance of Z under the POI unit."""

    def compute_significance(unit):
        model = build_model(unit)
        null = max(model.bounds[0], 0)
        return bn.significance(model, test=test, null=null, signal=null + 2 / unit, seed=1)

    result = compute_significance(case["signal"])
    assert 0 <= result.p <= 1, result
    assert not any(math.isnan(row.observed.z) for row in result.rows if row.observed.status == "ok")
    if case["signal"] != 1:
        assert math.isclose(result.z, compute_significance(1.0).z, rel_tol=0.01, abs_tol=0.1), (
            result
        )


def choose_poi_values(model):
    """Return the null POI value, and an alternative two widths above it or the best fit."""
    low, high = model.bounds
    null = max(low, 0)
    return null, min(max(model.profile.best[0], null) + 2 * model.profile.width, high)


def check_hypothesis_test(case, build_model):
    """Check the ranges of the p-values, and compare those of one count with Poisson tails."""

    def run_test(unit):
        model = build_model(unit)
        hypotheses = [model.fix(mu=value * case["signal"] / unit) for value in poi_values]
        return bn.hypothesis_test(*hypotheses, seed=1)

    poi_values = choose_poi_values(model := build_model(case["signal"]))
    result = run_test(case["signal"])
    assert all(0 <= p <= 1 for p in (result.p0, result.p1, result.cls, result.power(0.05))), result
    assert not math.isnan(result.statistic), result
    if not model.nuisances and len(model.data) == 1 and model.data[0] % 1 == 0:
        rates = [
            model.likelihood.compute_asimov_data(model.profile.fit_conditional_point(value))[0, 0]
            for value in poi_values
        ]
        n = model.data[0]
        expected_p_values = stats.poisson.sf(n - 1, rates[0]), stats.poisson.cdf(n, rates[1])
        for tail, p in zip(result.tails, expected_p_values, strict=True):
            tolerance = 4 * tail.error * tail.p + 1e-4 * p
            assert p < 1e-300 or (tail.p >= p if tail.bound else abs(tail.p - p) <= tolerance), (
                tail,
                p,
            )


def check_goodness_of_fit(case, build_model):
    """Check the range of the p-value and its invariance under the POI unit."""

    def run_test(unit):
        model = build_model(unit)
        return bn.goodness_of_fit(model.fix(mu=max(model.bounds[0], 0)), test="all", seed=1)

    result = run_test(case["signal"])
    assert 0 <= result.p <= 1, result
    assert result.statistic >= 0, result
    if case["signal"] != 1:
        assert math.isclose(result.p, run_test(1.0).p, rel_tol=0.2, abs_tol=1e-3), result


def check_bayes_factor(case, build_model):
    """Check that the Bayes factor is positive and invariant under the POI unit."""

    def compute_bayes_factor(unit):
        null, high = (value * case["signal"] / unit for value in poi_values)
        prior = Power(0, low=null, high=high)
        return bn.bayes_factor(build_model(unit), prior, null=null, widths=(), seed=1)

    poi_values = choose_poi_values(build_model(case["signal"]))
    result = compute_bayes_factor(case["signal"])
    assert result.log_value > -math.inf, result
    assert 0 <= result.log_error < math.inf, result
    if case["signal"] != 1:
        tolerance = 5 * result.log_error + 1e-6
        assert math.isclose(
            result.log_value, compute_bayes_factor(1.0).log_value, abs_tol=tolerance
        ), result


CHECKS = {
    "hypothesis-test": check_hypothesis_test,
    "goodness-of-fit": check_goodness_of_fit,
    "bayes-factor": check_bayes_factor,
}


def check_call(name, seed):
    """Run one of `CALLS`, and return "ok", "refused" or "unconverged: <message>"."""
    case, build_model = draw_method_case(seed)
    try:
        if name.startswith("significance"):
            check_significance(name[13:] or "auto", case, build_model)
        elif name in CHECKS:
            CHECKS[name](case, build_model)
        elif name == "compare":
            model = build_model(case["signal"])
            result = bn.compare(model, level=case["level"], kind=case["kind"], seed=1)
            assert all(row.lower <= row.upper for row in result.rows if row.status == "ok"), result
        elif name == "expected":
            method = build_method(("cls", "minos", "fc", "rolke")[seed % 4], kind="upper")
            result = bn.expected(build_model(case["signal"]), method, level=case["level"], seed=1)
            assert not np.isnan([*result.limits, *result.errors]).any(), result
        else:
            check_interval(name, case, build_model)
    except bn.ConvergenceError as error:
        return f"unconverged: {error}"
    except bn.ModelError, bn.ImproperPosterior:
        return "refused"
    return "ok"


@contextmanager
def limit_cpu_time(seconds):
    """Raise `TimeoutError` in the block after ``seconds`` of CPU time."""

    def raise_timeout(*_):
        raise TimeoutError(f"over {seconds} CPU-seconds")

    signal.signal(signal.SIGVTALRM, raise_timeout)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


if __name__ == "__main__":
    warnings.simplefilter("error")
    success_count = 0
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        for name in sys.argv[3:] or CALLS:
            try:
                with limit_cpu_time(10):
                    outcome = check_call(name, seed)
            except Exception as error:
                frames = traceback.extract_tb(error.__traceback__)[3:]
                location = " ".join(f"{frame.name}:{frame.lineno}" for frame in frames[:8])
                outcome = " ".join(f"{error!r:.330} {location}".split())
            success_count += outcome == "ok"
            if outcome not in ("ok", "refused"):
                case, build_model = draw_method_case(seed)
                code = build_model(case["signal"]).description.code
                print(seed, name, code, case["level"], case["kind"], "\n   ", outcome, flush=True)
    print(success_count, "calls answered")
