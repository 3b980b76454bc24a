"""Profile errors of nuisance parameters and their impacts on the POI, against closed forms."""

import math

import numpy as np
import pytest
from scipy import optimize, special

from bayesnuis import models
from bayesnuis.diagnostics.systematics.refits import Refitter

# The last Newton step is at most 3e-3 of the distance, and leaves an error near its square.
DISTANCE_RTOL = 2e-5


def test_profile_errors_of_a_sideband_match_the_poisson_interval():
    # The signal absorbs any change of the background, so only the sideband constrains it.
    model = models.on_off(40, 12, tau=1)
    expected = np.array(
        [
            optimize.brentq(lambda rate: 2 * special.kl_div(12, rate) - 1, 12, end) - 12
            for end in (1, 30)
        ]
    )

    actual = Refitter(model.profile).find_profile_errors(1)

    assert actual.distances == pytest.approx(np.abs(expected), rel=DISTANCE_RTOL)
    assert actual.poi_shifts == pytest.approx(-expected, rel=DISTANCE_RTOL)


def test_poi_shift_is_infinite_if_the_efficiency_can_reach_zero():
    model = models.counting(5, background=models.Gaussian(3, 1), efficiency=models.Gaussian(1, 1.2))

    actual = Refitter(model.profile).find_profile_errors(model.parameters.index("efficiency"))

    assert actual.distances == pytest.approx([1, 1.2], rel=DISTANCE_RTOL)
    # The POI is (5 − 3) / efficiency.
    assert actual.poi_shifts == pytest.approx([math.inf, 2 / 2.2 - 2], rel=1e-4)


@pytest.mark.parametrize("count", [5, 5000])
def test_profile_errors_are_infinite_along_a_flat_direction(count):
    # Only the sum of the signal and the background is measured.
    model = models.counting(count, background=models.Free(0, math.inf)).with_bounds((None, None))

    actual = Refitter(model.profile).find_profile_errors(1)

    assert actual.distances[1] == math.inf
