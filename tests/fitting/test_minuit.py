"""Minuit fits neither change nor read iminuit's global print level."""

import numpy as np
import pytest
from iminuit._core import MnPrint

from bayesnuis.fitting.problem import FitProblem
from bayesnuis.fitting.strategies import maximize_with_minuit
from bayesnuis.models import Gaussian, counting


@pytest.mark.parametrize("user_level", [0, 3])
def test_minuit_preserves_global_print_level_and_prints_nothing(user_level, capfd, monkeypatch):
    model = counting(8, background=Gaussian(3, 1))
    monkeypatch.setattr(MnPrint, "global_level", user_level)
    start, fixed_mask = np.array([[1.0, 2.0]]), np.zeros((1, 2), dtype=bool)
    result = maximize_with_minuit(FitProblem(model.likelihood, model.data[None], start, fixed_mask))
    assert result.point[0] == pytest.approx([5, 3], abs=0.01)
    assert MnPrint.global_level == user_level
    assert capfd.readouterr() == ("", "")
