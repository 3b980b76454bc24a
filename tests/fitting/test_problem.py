"""`update_best_fits`, and the record of the strategy that solved each fit."""

import numpy as np
import pytest

from bayesnuis.fitting.fit import solve_fit_problem
from bayesnuis.fitting.problem import FitProblem, ReplacementTolerance, update_best_fits
from bayesnuis.graph import expression as ex
from bayesnuis.likelihood.components import Parameter, build_observation
from bayesnuis.likelihood.families.standard import NORMAL
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.numerics.optimize.newton import Maxima


def build_fits(values, converged):
    """Each point equals its value, so that a test can tell which fit was stored."""
    values = np.array(values, dtype=float)
    return Maxima(values[:, None].copy(), values, np.array(converged))


@pytest.mark.parametrize(
    ("current_converged", "candidate_converged", "improvement", "expected"),
    [
        (True, True, 0.5, False),
        (True, True, 1.5, True),
        (False, True, -0.5, True),
        (False, True, -1.5, False),
        (True, False, 1.5, False),
        (True, False, 2.5, True),
    ],
)
def test_required_improvement_depends_on_convergence(
    current_converged, candidate_converged, improvement, expected
):
    fits = build_fits([0.0], [current_converged])
    candidates = build_fits([improvement], [candidate_converged])
    tolerance = ReplacementTolerance(converged=1.0, recovered=-1.0, failed=2.0)

    is_accepted = update_best_fits(fits, slice(None), candidates, tolerance=tolerance)

    assert is_accepted.tolist() == [expected]
    assert fits.point[0, 0] == (improvement if expected else 0.0)


def test_repeated_row_keeps_highest_converged_candidate():
    fits = build_fits([0.0, 0.0], [True, True])
    candidates = build_fits([3.0, 9.0, 2.0], [True, False, True])
    tolerance = ReplacementTolerance(converged=0.0, recovered=0.0)

    update_best_fits(fits, np.array([1, 1, 1]), candidates, tolerance=tolerance)

    assert fits.point[:, 0].tolist() == fits.value.tolist() == [0.0, 3.0]


def test_report_names_successful_strategy():
    """With the penalty |theta|, the maximum is y − 1 for y > 1, and at the kink for |y| < 1."""
    theta = ex.parameters("theta")
    likelihood = Likelihood(
        [Parameter("theta")],
        [build_observation("y", 0.0, NORMAL, theta, 1.0)],
        penalty=-ex.apply_elementwise("abs", theta),
    )
    data = np.array([[3.0], [0.4]])
    problem = FitProblem(likelihood, data, np.ones((2, 1)), likelihood.fixed_mask[None])

    report = solve_fit_problem(problem)

    assert report.maxima.converged.all()
    assert report.maxima.point[:, 0] == pytest.approx([2.0, 0.0], abs=1e-6)
    assert report.strategy_names.tolist() == ["maximize_with_newton", "maximize_at_kinks"]
