"""Quantiles of a limit from ranked toys, against closed forms."""

import numpy as np
import pytest
from scipy import special

from bayesnuis import models
from bayesnuis.diagnostics.expected.ranking import estimate_ranked_quantiles
from bayesnuis.methods import Bayes, Minos

PROBABILITIES = special.ndtr(np.array([-1.0, 0.0, 1.0]))


def compute_shifted_limits(observations):
    return observations + 3


def compute_credible_limits(observations):
    """Compute the 95% limit on a positive mean with a flat prior, for a standard deviation of 1."""
    return observations - special.ndtri(0.05 * special.ndtr(observations))


@pytest.mark.parametrize(
    ("method", "lower_bound", "compute_limits"),
    [
        (Minos(kind="upper"), None, compute_shifted_limits),
        (Bayes(kind="upper"), 0, compute_credible_limits),
    ],
)
def test_ranked_quantiles_match_the_limits_at_the_quantiles_of_the_data(
    method, lower_bound, compute_limits
):
    model = models.gaussian_mean(0.4, 1).with_bounds((lower_bound, None))
    toys = special.ndtri((np.arange(2000) + 0.5) / 2000)[:, None]

    actual = estimate_ranked_quantiles(
        model,
        toys,
        PROBABILITIES,
        method,
        0.95,
        lambda rows: (compute_limits(rows[:, 0]), np.zeros(len(rows))),
        [3],
        np.random.default_rng(1),
    )

    # Adjacent toys are 2e-3 apart at ±1σ.
    assert actual.limits == pytest.approx(compute_limits(np.array([-1.0, 0.0, 1.0])), abs=3e-3)
    assert actual.limit_count == 9
