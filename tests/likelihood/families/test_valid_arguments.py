"""`Family.can_draw` rejects the arguments from which `draw_values` cannot draw."""

import numpy as np
import pytest

from bayesnuis.likelihood.families import additional, standard


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        (standard.NormalFamily(), [True, True, False]),
        (additional.LogNormalFamily(), [True, True, False]),
        (additional.GammaFamily(), [True, False, False]),
        (additional.BetaFamily(), [True, False, False]),
        (additional.NegativeBinomialFamily(), [True, False, False]),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_can_draw_rejects_negative_scale_or_shape(family, expected):
    first, second = np.array([[[2.0], [-2.0], [2.0]], [[3.0], [3.0], [-3.0]]])

    assert family.can_draw(first, second).tolist() == expected
