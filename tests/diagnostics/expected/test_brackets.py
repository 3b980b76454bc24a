"""The bisection of the limits of many toys."""

import numpy as np
import pytest

from bayesnuis.diagnostics.expected.brackets import LimitBrackets
from bayesnuis.methods import Outcome
from bayesnuis.models import gaussian_mean

ROW_COUNT = 200
LIMIT = 2.5


@pytest.mark.parametrize(("computed_limit", "expected_fraction"), [(LIMIT, 0.0), (np.nan, 1.0)])
def test_rows_that_share_a_limit_share_its_failure(computed_limit, expected_fraction):
    def compute_limits(rows):
        return np.full(len(rows), computed_limit), np.zeros(len(rows))

    def classify_rows(rows, value, step_index):
        return np.full(len(rows), Outcome.BELOW if value > LIMIT else Outcome.COVERS)

    rows, weights = np.zeros((ROW_COUNT, 1)), np.full(ROW_COUNT, 1 / ROW_COUNT)
    brackets = LimitBrackets(gaussian_mean(0, 1), rows, weights, compute_limits, classify_rows)
    brackets.refine_quantile(0.5, tolerance=0.01)

    assert brackets.failed_fraction == pytest.approx(expected_fraction)
