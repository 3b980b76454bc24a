"""`ParameterLayout`, and fits of likelihoods that have no POI or two."""

import numpy as np
import pytest

from bayesnuis.errors import ModelError
from bayesnuis.fitting.profile import Profile
from bayesnuis.fitting.scale_profile import ScaleProfile
from bayesnuis.graph import expression as ex
from bayesnuis.likelihood.components import Parameter, build_observation
from bayesnuis.likelihood.description import ModelDescription
from bayesnuis.likelihood.families.standard import NORMAL, POISSON
from bayesnuis.likelihood.layout import ParameterLayout
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.models import Sample, binned, shapes, unbinned
from bayesnuis.models.model import Model

NAMES = ("intercept", "slope", "offset")
# A linear model with unit errors. Least squares gives its best fit and covariance exactly.
DESIGN_MATRIX = np.array([[1.0, 0, 1], [1, 1, 0], [1, 2, 0], [1, 3, 1], [0, 0, 1]])
OBSERVED_VALUES = np.array([1.2, 2.9, 5.1, 7.4, 0.3])
EXPECTED_COVARIANCE = np.linalg.inv(DESIGN_MATRIX.T @ DESIGN_MATRIX)
EXPECTED_BEST_FIT = EXPECTED_COVARIANCE @ DESIGN_MATRIX.T @ OBSERVED_VALUES


def build_linear_model(poi_count):
    means = sum(ex.parameters(name) * DESIGN_MATRIX[:, i] for i, name in enumerate(NAMES))
    likelihood = Likelihood(
        [Parameter(name) for name in NAMES],
        [build_observation("y", OBSERVED_VALUES, NORMAL, means, 1.0)],
        poi_count=poi_count,
    )
    return Model.from_likelihood(likelihood, ModelDescription())


def build_quadratic_likelihood():
    """The rate is symmetric about 1, and the start is nearer to the lower of the two maxima."""
    theta = ex.parameters("theta")
    return Likelihood(
        [Parameter("theta", start=2.0)],
        [
            build_observation("n", 26.0, POISSON, 1.0 + (theta - 1.0) * (theta - 1.0)),
            build_observation("y", -3.0, NORMAL, theta, 5.0),
        ],
    )


def build_ratio_likelihood():
    """An ABCD estimate with empty bins, whose maximum is where the ratio is 0/0."""
    mu, b, c, d = (ex.parameters(name) for name in ("mu", "b", "c", "d"))
    parameters = [Parameter(name, 0.0, 100.0, start=1.0) for name in ("mu", "b", "c", "d")]
    rates = ex.concat([mu + b * c / d, 0.2 * mu + b, 0.1 * mu + c, d])
    return Likelihood(parameters, [build_observation("n", [4.0, 0.0, 2.0, 0.0], POISSON, rates)])


def build_one_sided_likelihood():
    background = Sample([50.0, 30.0], histosys={"alpha": ([56.0, 31.0], [58.0, 33.0])})
    return binned([66, 36], signal=Sample([0.1, 2.0]), background=background).likelihood


def build_mass_search_likelihood():
    events = np.append(np.random.default_rng(1).uniform(100, 160, 60), [139.5, 140, 140.5] * 3)
    signal = shapes.gaussian(shapes.Free(105, 155), 1.0)
    model = unbinned(events, range=(100, 160), signal=signal, background=shapes.exponential())
    return model.likelihood


def copy_with_poi_count(likelihood, poi_count):
    return Likelihood(
        likelihood.parameters,
        likelihood.observations,
        penalty=likelihood.penalty,
        may_be_multimodal=likelihood.may_be_multimodal,
        poi_count=poi_count,
    )


@pytest.mark.parametrize(
    ("poi_count", "poi_names", "nuisance_names"),
    [(0, (), NAMES), (1, NAMES[:1], NAMES[1:]), (2, NAMES[:2], NAMES[1:])],
)
def test_layout_assigns_roles(poi_count, poi_names, nuisance_names):
    layout = ParameterLayout(NAMES, poi_count)

    assert layout.has_poi == bool(poi_names)
    assert layout.poi_names == poi_names
    assert layout.nuisance_names == nuisance_names
    assert layout.nuisance_mask.tolist() == [name in nuisance_names for name in NAMES]


@pytest.mark.parametrize("poi_count", [-1, 4])
def test_layout_rejects_poi_count_out_of_range(poi_count):
    with pytest.raises(ModelError, match=f"poi_count must be .* got {poi_count}"):
        ParameterLayout(NAMES, poi_count)


def test_build_points_broadcasts_leading_dimensions():
    layout = ParameterLayout(NAMES)
    poi_values = np.array([1.0, 2.0, 3.0])
    nuisance_values = np.array([[[10.0, 20.0]], [[30.0, 40.0]]])

    points = layout.build_points(poi_values, nuisance_values)

    assert points.shape == (2, 3, 3)
    assert points[1, 2].tolist() == [3.0, 30.0, 40.0]


@pytest.mark.parametrize("poi_count", [0, 1, 2])
def test_best_fit_and_covariance_match_least_squares(poi_count):
    profile = build_linear_model(poi_count).profile

    assert profile.best == pytest.approx(EXPECTED_BEST_FIT)
    assert profile.covariance == pytest.approx(EXPECTED_COVARIANCE)


@pytest.mark.parametrize("poi_count", [0, 2])
def test_toy_fits_match_least_squares(poi_count):
    model = build_linear_model(poi_count)
    toys = model.simulate(EXPECTED_BEST_FIT, 5, np.random.default_rng(0))

    fits = model.profile.fit_data(toys)

    assert fits.converged.all()
    assert fits.point == pytest.approx(toys @ DESIGN_MATRIX @ EXPECTED_COVARIANCE, abs=1e-6)


def test_profile_with_two_pois_is_in_primary_poi():
    profile = build_linear_model(poi_count=2).profile
    sigma = np.sqrt(EXPECTED_COVARIANCE[0, 0])
    poi_values = EXPECTED_BEST_FIT[0] + sigma * np.array([-2.0, 1.0, 3.0])

    assert profile.scan_profile_statistic(poi_values) == pytest.approx([4, 1, 9])
    assert profile.width == pytest.approx(sigma, rel=1e-3)


def test_profile_without_poi_raises_model_error():
    profile = build_linear_model(poi_count=0).profile

    with pytest.raises(ModelError, match="needs a parameter of interest"):
        profile.scan_profile_statistic([1.0])


@pytest.mark.parametrize("profile_type", [Profile, ScaleProfile])
@pytest.mark.parametrize(
    "build_likelihood",
    [
        build_quadratic_likelihood,
        build_ratio_likelihood,
        build_one_sided_likelihood,
        build_mass_search_likelihood,
    ],
)
def test_global_maximum_needs_no_poi(build_likelihood, profile_type):
    """Each likelihood triggers another of the searches for several maxima."""
    likelihood = build_likelihood()
    expected = Profile(likelihood, likelihood.observed).max_log_likelihood

    profile = profile_type(copy_with_poi_count(likelihood, 0), likelihood.observed)

    assert profile.max_log_likelihood == pytest.approx(expected, abs=1e-5)
    assert profile.fit_data(likelihood.observed[None]).value == pytest.approx([expected], abs=1e-5)
