"""Workspaces in which a small sample has very large uncertainties, against integrals in SciPy."""

import json

import numpy as np
import pytest
from scipy import integrate, interpolate, stats

import bayesnuis as bn
from bayesnuis.bayes.density.integrand import Integrand
from bayesnuis.bayes.mcmc.funnels import FunnelTransform, Pivot, build_funnel_transform
from bayesnuis.bayes.mcmc.target import TargetDensity
from bayesnuis.numerics.integrate.axis import AxisTransform

MU = np.linspace(0, 7, 71)
SMALL_YIELD, BACKGROUND_SIGMA = 0.03, 2.0
CONTROL_SIGNAL, CONTROL_BACKGROUND, CONTROL_COUNT = 4.5, 25.0, 30
# Each bin is (count, signal, background, normsys factor, auxiliary count of the shapesys).
ONE_FUNNEL = [(51, 33.0, 52.0, 10.0, 0.06)]
TWO_FUNNELS = [(51, 20.0, 52.0, 10.0, 0.06), (110, 30.0, 100.0, 8.0, 0.02)]
LARGE_COUNT = [(1000, 120.0, 1000.0, 12.0, 0.02)]


def build_sample(name, nominal, *modifiers):
    entries = [dict(zip(("name", "type", "data"), entry, strict=True)) for entry in modifiers]
    return {"name": name, "data": [nominal], "modifiers": entries}


def build_histosys(name, nominal, shift):
    return name, "histosys", {"hi_data": [nominal + shift], "lo_data": [nominal - shift]}


def load_model(bins, directory):
    """One channel for each of ``bins``, and one without uncertainties that limits mu."""
    poi = ("mu", "normfactor", None)
    control = [
        build_sample("signal", CONTROL_SIGNAL, poi),
        build_sample("main", CONTROL_BACKGROUND),
    ]
    channels = [("control", CONTROL_COUNT, control)]
    for i, (count, signal, background, factor, auxiliary_count) in enumerate(bins):
        small = build_sample(
            "small",
            SMALL_YIELD,
            build_histosys(f"shape{i}", SMALL_YIELD, SMALL_YIELD),
            (f"norm{i}", "normsys", {"hi": factor, "lo": 1 / factor}),
            (f"stat{i}", "shapesys", [SMALL_YIELD / auxiliary_count**0.5]),
        )
        main = build_sample(
            "main", background, build_histosys(f"main{i}", background, BACKGROUND_SIGMA)
        )
        channels.append((f"bin{i}", count, [build_sample("signal", signal, poi), main, small]))
    workspace = {
        "version": "1.0.0",
        "channels": [{"name": name, "samples": samples} for name, _, samples in channels],
        "observations": [{"name": name, "data": [count]} for name, count, _ in channels],
        "measurements": [{"name": "limit", "config": {"poi": "mu", "parameters": []}}],
    }
    (path := directory / "workspace.json").write_text(json.dumps(workspace))
    return bn.load(path)


def compute_upper_limit(bins):
    """Given the two factors of the small sample, a rate is normal, so three integrals remain."""
    density = stats.poisson.pmf(CONTROL_COUNT, CONTROL_BACKGROUND + CONTROL_SIGNAL * MU)
    uniform = stats.qmc.Sobol(2, rng=0).random(2**14)
    for count, signal, background, factor, auxiliary_count in bins:
        gamma = stats.gamma.ppf(uniform[:, 0], auxiliary_count + 1) / auxiliary_count
        logs = np.log(SMALL_YIELD * gamma * factor ** stats.norm.ppf(uniform[:, 1]))
        weights, edges = np.histogram(logs, 300)
        yields = np.exp((edges[1:] + edges[:-1]) / 2)
        rates = np.linspace(*stats.gamma.ppf([1e-9, 1 - 1e-9], count + 1), 200)
        means = background + signal * MU[:, None] + yields
        normal = stats.norm.pdf(rates[:, None, None], means, np.hypot(yields, BACKGROUND_SIGMA))
        density *= stats.poisson.pmf(count, rates) @ (normal @ weights)
    cdf = integrate.cumulative_simpson(density, x=MU, initial=0)
    fine = np.linspace(0, MU[-1], 7001)
    return np.interp(0.95, interpolate.PchipInterpolator(MU, cdf / cdf[-1])(fine), fine)


@pytest.mark.parametrize("bins", [ONE_FUNNEL, TWO_FUNNELS, LARGE_COUNT])
def test_posterior_with_funnels_has_correct_limit_and_few_divergences(bins, tmp_path):
    posterior = bn.posterior(load_model(bins, tmp_path), engine="nuts", rtol=0.008, seed=1)
    limit = posterior.interval(0.95, kind="upper")
    assert limit.upper == pytest.approx(compute_upper_limit(bins), abs=4 * limit.error)
    diagnostics = posterior.diagnostics
    assert diagnostics["target_accept"] < 0.99
    assert diagnostics["divergences"] <= 2e-3 * diagnostics["draws"]


def test_funnel_transform_is_invertible_and_has_exact_jacobian(tmp_path):
    model = load_model(TWO_FUNNELS, tmp_path)
    integrand = Integrand(model.likelihood, transform_rates=False)
    counts = model.data[model.likelihood.poisson_mask].tolist()
    indices = [integrand.names.index(name) for name in ("shape0", "shape1")]
    pivots = tuple(
        Pivot(index, 0.2, 0.9, (counts.index(count),), (count,))
        for index, (count, *_) in zip(indices, TWO_FUNNELS, strict=True)
    )
    plain = TargetDensity(integrand, AxisTransform(0, np.inf, 0.5, 0.5))
    target = plain.add_funnel_transform(FunnelTransform(integrand, pivots))
    points = np.random.default_rng(0).uniform(0, 3, (20, len(integrand.names)))
    mapped = target.standardize_pivots(points)
    np.testing.assert_allclose(
        target.convert_to_natural(mapped), plain.convert_to_natural(points), atol=1e-10
    )

    # The map is linear in the pivots, so a unit step gives its derivatives exactly.
    points_stepped = points.copy()
    points_stepped[:, indices] += 1
    slopes = (target.standardize_pivots(points_stepped) - mapped)[:, indices]
    expected = plain.compute_log_densities(points, model.data, None) - np.log(slopes).sum(axis=1)
    assert slopes.max() > 10
    np.testing.assert_allclose(
        target.compute_log_densities(mapped, model.data, None), expected, rtol=1e-10
    )


def test_build_funnel_transform_selects_linear_parameter_only_at_large_slope(tmp_path):
    model = load_model(ONE_FUNNEL, tmp_path)
    integrand = Integrand(model.likelihood, transform_rates=False)
    draws = np.random.default_rng(0).normal(0, 1, (200, len(integrand.names)))
    divergences = draws[:10].copy()
    assert build_funnel_transform(integrand, model.data, draws, divergences) is None
    divergences[:, [integrand.names.index(name) for name in ("norm0", "stat0[0]")]] = 2.5
    funnels = build_funnel_transform(integrand, model.data, draws, divergences)
    assert [integrand.names[pivot.index] for pivot in funnels.pivots] == ["shape0"]


def test_build_funnel_transform_keeps_current_pivots(tmp_path):
    model = load_model(TWO_FUNNELS, tmp_path)
    integrand = Integrand(model.likelihood, transform_rates=False)
    draws = np.random.default_rng(0).normal(0, 1, (200, len(integrand.names)))
    funnels = None
    for names in (("norm0", "stat0[0]"), ("norm1", "stat1[0]")):
        divergences = draws[:10].copy()
        divergences[:, [integrand.names.index(name) for name in names]] = 3.0
        funnels = build_funnel_transform(integrand, model.data, draws, divergences, funnels)
    assert [integrand.names[pivot.index] for pivot in funnels.pivots] == ["shape0", "shape1"]
    assert build_funnel_transform(integrand, model.data, draws, divergences, funnels) is None


def test_loose_rtol_does_not_stop_a_run_with_a_funnel_early(tmp_path):
    posterior = bn.posterior(load_model(ONE_FUNNEL, tmp_path), engine="nuts", rtol=0.05, seed=3)
    limit = posterior.interval(0.95, kind="upper")

    assert posterior.diagnostics["draws"] >= 16_000
    assert limit.upper == pytest.approx(compute_upper_limit(ONE_FUNNEL), abs=4 * limit.error)
