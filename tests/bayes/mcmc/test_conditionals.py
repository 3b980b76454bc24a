"""Conditional densities of models with many bins, which are mostly interpolated."""

import numpy as np
import pytest
from scipy import special, stats

from bayesnuis.bayes.density.integrand import Integrand
from bayesnuis.bayes.mcmc.conditionals import Cells, ConditionalDensity, iterate_cell_probabilities
from bayesnuis.models import LogNormal, counting


@pytest.mark.parametrize("low", [0.01, -3.0], ids=["smooth", "with a wall where a rate is 0"])
def test_they_match_the_poisson_product(low):
    rng = np.random.default_rng(0)
    signal, background = rng.uniform(0.02, 0.2, 60), rng.uniform(0.1, 3, 60)
    n, scale = rng.poisson(background), LogNormal(1, kappa=1.3)
    model = counting(n, signal=signal, background=background, efficiency=scale, bounds=(-5, None))
    t = np.linspace(0, 3.5, 200)
    mu, points = low + np.expm1(t), np.column_stack([np.ones(50), rng.lognormal(0, 0.25, 50)])

    conditional = ConditionalDensity(Integrand.get_shared(model.likelihood), None)
    (found,) = iterate_cell_probabilities(conditional, points, model.data, Cells(t, mu, t), 50)
    rates = points[:, 1, None, None] * mu[:, None] * signal + background
    logs = np.where(rates > 0, stats.poisson.logpmf(n, np.abs(rates)), -np.inf).sum(axis=2)
    expected = special.softmax(logs + t, axis=1)
    assert (expected == 0).any() == (low < 0)
    assert found == pytest.approx(expected, rel=1e-4, abs=1e-15)
