"""Models with no parameter of interest, or with several."""

import numpy as np
import pytest
from scipy import stats

import bayesnuis as bn
from bayesnuis.graph import expression as ex
from bayesnuis.likelihood.components import Parameter, build_observation
from bayesnuis.likelihood.description import ModelDescription
from bayesnuis.likelihood.families.standard import NORMAL
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.methods import Minos

X = np.arange(6.0)
Y = np.array([0.9, 3.4, 4.1, 7.6, 9.9, 10.2])
DESIGN_MATRIX = np.column_stack([X, np.ones(len(X))])
ESTIMATES, (CHI2,), *_ = np.linalg.lstsq(DESIGN_MATRIX, Y)
GRADIENT_ERROR = np.sqrt(np.linalg.inv(DESIGN_MATRIX.T @ DESIGN_MATRIX)[0, 0])


def build_line_model(poi_count):
    """Return a straight line through points with unit errors. The declared bounds are far away."""
    means = ex.parameters("gradient") * X + ex.parameters("intercept")
    likelihood = Likelihood(
        [Parameter("gradient", -50.0, 50.0), Parameter("intercept", -50.0, 50.0, start=0.0)],
        [build_observation("y", Y, NORMAL, means, 1.0)],
        poi_count=poi_count,
    )
    return bn.Model.from_likelihood(likelihood, ModelDescription())


@pytest.mark.parametrize(
    ("poi_count", "expected"),
    [(0, "no POI, 2 nuisance"), (1, "POI gradient, 1 nuisance"), (2, "POI gradient, intercept, 0")],
)
def test_repr_lists_every_poi(poi_count, expected):
    assert expected in repr(build_line_model(poi_count))


@pytest.mark.parametrize("poi_count", [0, 1, 2])
def test_goodness_of_fit_matches_chi2_for_any_poi_count(poi_count):
    result = bn.goodness_of_fit(build_line_model(poi_count), calculator="asymptotic")

    assert result.statistic == pytest.approx(CHI2)
    assert result.p == pytest.approx(stats.chi2.sf(CHI2, len(X) - 2))


def test_posterior_predictive_test_does_not_depend_on_poi_count():
    without_poi, with_poi = (
        bn.goodness_of_fit(build_line_model(count), test="posterior-predictive", seed=1)
        for count in (0, 1)
    )

    assert without_poi.p == pytest.approx(with_poi.p, abs=4 * np.sqrt(2) * with_poi.error)


def test_intervals_are_for_the_first_of_several_pois():
    model = build_line_model(2)
    expected = stats.norm.interval(0.9, ESTIMATES[0], GRADIENT_ERROR)

    assert tuple(bn.interval(model, Minos(), level=0.9)) == pytest.approx(expected, rel=1e-5)
    assert tuple(bn.posterior(model).interval(0.9)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "compute", [bn.posterior, bn.significance, lambda m: bn.interval(m, Minos(), level=0.9)]
)
def test_result_about_the_poi_is_refused_without_one(compute):
    with pytest.raises(bn.ModelError, match="needs a parameter of interest"):
        compute(build_line_model(0))
