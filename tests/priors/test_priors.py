"""Resolved priors and base priors, against their closed forms."""

import numpy as np
import pytest
from scipy import stats

from bayesnuis.errors import ModelError
from bayesnuis.models import counting, gaussian_mean, on_off
from bayesnuis.priors import Power
from bayesnuis.priors.base import build_base_prior_terms
from bayesnuis.priors.prior import format_prior_label, resolve_prior

POI_VALUES = np.array([0.5, 2.0, 7.0])


def compute_log_density(model, prior_spec):
    return resolve_prior(model, prior_spec).log_density(POI_VALUES, model.data[None])[0]


@pytest.mark.parametrize(
    ("prior_spec", "expected"),
    [
        (None, np.zeros(3)),
        ("1/mu", -np.log(POI_VALUES)),
        ("1 / SQRT(mu)", -0.5 * np.log(POI_VALUES)),
        (Power(2), 2 * np.log(POI_VALUES)),
        (stats.expon(scale=4), -POI_VALUES / 4 - np.log(4)),
        ("jeffreys", -0.5 * np.log(POI_VALUES + 3)),
    ],
)
def test_log_density_matches_closed_form(prior_spec, expected):
    assert compute_log_density(counting(5, background=3), prior_spec) == pytest.approx(expected)


def test_jeffreys_prior_uses_measured_background():
    model = on_off(9, 12, tau=3)

    assert compute_log_density(model, "jeffreys") == pytest.approx(-0.5 * np.log(POI_VALUES + 4))


@pytest.mark.parametrize(
    ("name", "expected_information"),
    [("reference", 1 / (2 + 5)), ("jeffreys-joint", 3 / ((2 + 5) * 5))],
)
def test_on_off_weight_matches_closed_form(name, expected_information):
    """I(mu | b) = 1/(mu + b) and det I = τ/((mu + b) b), here at mu = 2, b = 5 and τ = 3."""
    model = on_off(9, 12, tau=3).with_base_priors({"background": "flat"})
    weight = resolve_prior(model, name).weight

    actual = weight.compute_log_weights(model.likelihood, np.array([[2.0, 5.0]]), model.data)

    assert actual == pytest.approx([0.5 * np.log(expected_information)])


@pytest.mark.parametrize(
    ("base_prior", "expected"),
    [("1/sqrt(theta)", -0.5 * np.log(5)), (stats.expon(scale=2), -5 / 2 - np.log(2))],
)
def test_base_prior_terms_match_closed_form(base_prior, expected):
    model = on_off(9, 12, tau=3).with_base_priors({"background": base_prior})
    graph = build_base_prior_terms(model.likelihood)

    terms = model.likelihood.evaluate_graph(graph, np.array([2.0, 5.0]), model.data)

    assert terms.sum() == pytest.approx(expected)


def test_breakpoints_surround_narrow_peak():
    prior = resolve_prior(counting(5, background=3), lambda mu: -0.5 * ((mu - 40) / 0.01) ** 2)

    # The half-width is interpolated on a coarse grid, to within a few percent.
    assert prior.breakpoints == pytest.approx(40 + 0.01 * np.array([-8, -2, 2, 8]), abs=2e-3)


def test_power_law_rejects_negative_poi():
    model = gaussian_mean(0.4, 1).with_bounds((None, None))

    with pytest.raises(ModelError, match="needs mu ≥ 0"):
        resolve_prior(model, "1/mu")


@pytest.mark.parametrize(
    ("prior_spec", "expected"),
    [
        (None, "model prior"),
        ("1/sqrt(rate)", "1/sqrt(mu)"),
        (Power(1.5, low=1, high=20), "mu^1.5 above 1 below 20"),
        (stats.gamma(2, scale=3), "gamma(2, scale=3)"),
    ],
)
def test_label_describes_prior(prior_spec, expected):
    assert format_prior_label(prior_spec) == expected
