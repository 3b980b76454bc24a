"""The saturated p-value is continuous as an uncertainty goes to 0."""

import numpy as np
import pytest
from scipy import special, stats

import bayesnuis as bn
from bayesnuis.models import Gaussian, LogNormal, Sideband, counting


@pytest.mark.parametrize("counts", [[0], [3, 0], [1, 0, 3]])
@pytest.mark.parametrize(
    "build_background",
    [lambda: Gaussian(1, 1e-6), lambda: LogNormal(1, kappa=1.001), lambda: Sideband(1e8, 1e8)],
)
def test_negligible_uncertainty_gives_the_p_value_of_a_known_background(counts, build_background):
    bin_count = len(counts)
    outcomes = np.indices([20] * bin_count).reshape(bin_count, -1).T
    is_extreme = special.kl_div(outcomes, 1).sum(axis=1) >= special.kl_div(counts, 1).sum() - 1e-9
    expected = stats.poisson.pmf(outcomes, 1).prod(axis=1) @ is_extreme
    backgrounds = [build_background() for _ in counts]
    model = counting(counts, signal=[1] * bin_count, background=backgrounds).fix(mu=0)
    result = bn.goodness_of_fit(model, toys=20_000, seed=1)
    assert result.p == pytest.approx(expected, abs=3.5 * result.error)
