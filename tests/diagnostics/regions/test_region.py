"""Two-parameter confidence and credible regions, against closed forms and sampling."""

import json
import math

import numpy as np
import pytest
from matplotlib.path import Path
from scipy import stats
from scipy.special import xlogy

import bayesnuis as bn
from bayesnuis.diagnostics.regions import surfaces
from bayesnuis.diagnostics.regions.contours import find_contours_from_draws
from bayesnuis.diagnostics.regions.grid_ranges import AxisRange
from bayesnuis.diagnostics.regions.result import contains_point
from bayesnuis.diagnostics.regions.ridge_grid import tabulate_function
from bayesnuis.models import Gamma, Gaussian, Sample, binned, counting, on_off, poisson_ratio
from bayesnuis.reporting import plots

PAIR = ("mu", "background")


def compute_fraction_inside(contour, points):
    (ring,) = contour.rings
    return Path(ring).contains_points(points).mean()


def test_minos_contour_lies_at_the_chi_square_quantile():
    result = bn.region(on_off(20, 12, tau=2), PAIR, level=[0.6827, 0.95], methods="minos")
    for contour in result.rows:
        mu, b = contour.rings[0].T
        q = 2 * (xlogy(20, 20 / (mu + b)) + xlogy(12, 6 / b) + mu + 3 * b - 32)
        assert q == pytest.approx(stats.chi2.ppf(contour.level, 2), abs=0.02)
    assert result.best == pytest.approx((14, 6), rel=1e-4)
    assert result.best in result.minos
    assert (30, 6) not in result.minos


def test_minos_region_projects_onto_the_minos_interval():
    model = counting(9, signal=1e45, background=Gaussian(3, 1), efficiency=Gaussian(1, 0.1))
    contour = bn.region(model, ("efficiency", "mu"), level=0.6827, methods="minos").minos
    interval = bn.interval(model, bn.methods.Minos(delta=stats.chi2.ppf(0.6827, 2)), level=0.5)
    assert contour.ranges[1] == pytest.approx(tuple(interval), rel=1e-3, abs=0)


@pytest.mark.parametrize(("x", "y"), [(5, 3), (3000, 30)])
def test_credible_region_of_a_ratio_contains_its_level(x, y):
    """Under flat priors the two means are independent gamma variables, on a curved ridge."""
    rng = np.random.default_rng(0)
    numerator, rate = rng.gamma(x + 1, size=200_000), rng.gamma(y, size=200_000)
    contour = bn.region(poisson_ratio(x, y), ("mu", "rate"), level=0.9, methods="bayes").credible
    assert contour.engine == "quadrature"
    fraction_inside = compute_fraction_inside(contour, np.column_stack([numerator / rate, rate]))
    assert fraction_inside == pytest.approx(0.9, abs=0.003)


@pytest.mark.parametrize("engine", ["quadrature", "draws"])
def test_marginal_credible_region_contains_its_level(engine, monkeypatch):
    if engine == "draws":
        monkeypatch.setattr(surfaces, "MAX_QUADRATURE_DIMENSION", 0)
    model = counting(5, background=Gamma(3, 1), efficiency=Gamma(1, 0.2))
    result = bn.region(model, PAIR, level=0.6827, methods="bayes", seed=1)

    # Rejection sampling from the priors, which the measurements make gamma densities.
    rng, size = np.random.default_rng(0), 1_500_000
    mu, b, e = rng.uniform(0, 40, size), rng.gamma(9, 1 / 3, size), rng.gamma(25, 1 / 25, size)
    is_accepted = rng.random(size) < stats.poisson.pmf(5, e * mu + b) / stats.poisson.pmf(5, 5)
    fraction_inside = compute_fraction_inside(
        result.credible, np.column_stack([mu, b])[is_accepted]
    )
    assert result.credible.engine == engine
    assert result.seed == (1 if engine == "draws" else None)
    assert result.credible.ranges[0][0] == 0
    assert fraction_inside == pytest.approx(
        0.6827, abs=min(0.003 + 3 * result.credible.error, 0.025)
    )


def test_improper_posterior_and_open_contour_are_reported():
    model = counting(3, background=1, efficiency=Gaussian(1, 0.5))
    result = bn.region(model, ("mu", "efficiency"), level=0.95)
    assert result.minos.ranges[0] == (0, math.inf)
    assert plots.create_figure(result).axes[0].get_xlim()[1] < 100
    assert (result.credible.status, result.credible.rings) == ("improper", ())
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["rows"][0]["ranges"][0] == [
        0,
        None,
    ]
    with pytest.raises(bn.ImproperPosterior):
        bn.region(model, ("mu", "efficiency"), level=0.95, methods="bayes")


def test_annular_region_excludes_its_center():
    axis_range = AxisRange(-math.inf, math.inf, -4.0, 4.0)
    surface = tabulate_function(
        lambda x, y: -((np.hypot(x, y) - 3) ** 2) / 0.5, axis_range, axis_range, 4, (120, 40)
    )
    rings = tuple(surface.trace_rings(-0.5))
    radii = sorted((np.hypot(*ring.T) for ring in rings), key=np.mean)
    assert len(radii) == 2
    assert radii[0] == pytest.approx(2.5, abs=0.03)
    assert radii[1] == pytest.approx(3.5, abs=0.03)
    assert contains_point(rings, 0, 3)
    assert not contains_point(rings, 0, 0)


def test_both_regions_are_plotted():
    (ax,) = plots.create_figure(bn.region(on_off(10, 6, tau=2), PAIR, level=0.95)).axes
    assert [patch.get_label() for patch in ax.patches] == ["Bayes (flat), 95%", "MINOS, 95%"]
    assert (ax.get_xlabel(), ax.get_ylabel()) == PAIR


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ("mu", "two parameters"),
        (("mu", "mu"), "two parameters"),
        (("mu", "x"), "unknown parameter"),
    ],
)
def test_region_rejects_invalid_parameters(parameters, message):
    with pytest.raises(bn.ModelError, match=message):
        bn.region(on_off(10, 6, tau=2), parameters, level=0.95)


def test_contour_far_from_its_level_raises_convergence_error():
    """The fit has mu = ∞, so the grid ends at a rate of 1e-4 while the region reaches 1.1."""
    with pytest.raises(bn.ConvergenceError, match="did not reach"):
        bn.region(poisson_ratio(3, 0), ("mu", "rate"), level=0.68, methods="minos")


def test_contour_from_draws_follows_a_steep_density():
    """Eight events over 1.5. The reference averages the other factors with a Gauss rule."""
    signal = Sample([1.0], normsys={"lumi": 1.02, "a": 1.1})
    model = binned([8], signal=signal, background=Sample([1.5], normsys={"b": 1.1, "c": 1.1}))
    result = bn.region(model, ("mu", "lumi"), level=[0.9, 0.6827], methods="bayes", seed=1)

    def compute_density(mu, lumi):
        rule = list(zip(*np.polynomial.hermite_e.hermegauss(7), strict=True))
        return stats.norm.pdf(lumi) * sum(
            u * v * stats.poisson.pmf(8, mu * 1.02**lumi * 1.1**a + 1.5 * 1.1 ** (b * 2**0.5))
            for a, u in rule
            for b, v in rule
        )

    grid = compute_density(np.linspace(0, 35, 351)[:, None], np.linspace(-5, 5, 51))
    for contour in result.rows:
        levels = [
            grid[grid > threshold].sum() / grid.sum()
            for threshold in compute_density(*contour.rings[0].T)
        ]
        assert contour.engine == "draws"
        assert np.abs(np.array(levels) - contour.level).max() < 3 * contour.error
    assert result.credible.error < 0.015
    assert result.credible.ranges[0][0] == pytest.approx(1.775, abs=0.15)


@pytest.mark.parametrize(
    "marginals",
    [
        (stats.expon(scale=1e-45), stats.gamma(2)),
        (stats.gamma(0.5), stats.beta(1, 2)),
        (stats.lognorm(0.7), stats.t(3, loc=18574, scale=0.01)),
    ],
)
def test_contours_from_draws_lie_at_their_level_near_bounds(marginals):
    def compute_log_density(points):
        return sum(marginal.logpdf(x) for marginal, x in zip(marginals, points.T, strict=True))

    rng, bounds = np.random.default_rng(1), np.array([m.support() for m in marginals], dtype=float)
    draws = np.column_stack([marginal.rvs(100_000, random_state=rng) for marginal in marginals])
    (contour,) = find_contours_from_draws("", draws[:8000], bounds, None, [0.9])
    points = np.concatenate(contour.rings)
    points = points[(points[:, :, None] != bounds).all(axis=(1, 2))]
    levels = 1 - np.searchsorted(
        np.sort(compute_log_density(draws)), compute_log_density(points)
    ) / len(draws)
    assert np.quantile(np.abs(levels - 0.9), 0.9) < 2 * contour.error < 0.07
