"""Expected values from papers and brute-force calculations, and the public likelihood files."""

import json
import math

import pytest
from paths import DATA_DIRECTORY, SHARED_DIRECTORY

from bayesnuis import models

CASES = json.loads((DATA_DIRECTORY / "reference_cases.json").read_text())
LIKELIHOODS_DIRECTORY = SHARED_DIRECTORY / "likelihoods"

needs_likelihoods = pytest.mark.skipif(
    not LIKELIHOODS_DIRECTORY.is_dir(),
    reason="the public likelihoods are not in ../shared/likelihoods",
)


def select_reference_cases(*methods, coverage=False):
    """Return the reference cases of ``methods`` as pytest parameters."""
    return [
        pytest.param(case, id=case["id"])
        for case in CASES
        if case["method"] in methods and ("coverage" in case["quantity"]) == coverage
    ]


def build_measurement(spec):
    """Return the measurement, or the constant, that ``spec`` describes."""
    match spec["dist"]:
        case "fixed":
            return spec["value"]
        case "normal":
            return models.Gaussian(spec["mu"], spec["sigma"])
        case "poisson":
            return models.Sideband(spec["m"], spec["tau"])
        case "binomial":
            return models.Binomial(spec["passed"], spec["trials"])
        case "gamma":
            return models.Gamma(spec["shape"] / spec["rate"], spec["shape"] ** 0.5 / spec["rate"])
    return models.LogNormal(spec["median"], kappa=math.exp(spec["sigma_log"]))


def build_reference_model(case):
    """Return the model of a reference case."""
    spec = case["model"]
    match spec["kind"]:
        case "poisson":
            return models.counting(spec.get("n", 0), background=spec["b"])
        case "onoff":
            return models.on_off(spec["n"], spec["m"], tau=spec["tau"])
        case "gaussian":
            return models.gaussian_mean(spec.get("x", 0), spec["sigma"])
        case "ratio":
            return models.poisson_ratio(spec["x"], spec["y"])
    measurements = {name: build_measurement(spec[name]) for name in ("efficiency", "background")}
    return models.counting(spec["n"], **measurements)


def assert_matches_reference(interval, case):
    """Compare an interval with the quantity of a case, within the case's tolerance."""
    quantity, expected = case["quantity"], case["value"]
    if quantity == "interval":
        actual, expected = list(interval), [math.inf if end is None else end for end in expected]
    elif quantity == "pieces":
        actual = [end for piece in interval.pieces for end in piece]
        expected = [end for piece in expected for end in piece]
    else:
        actual = getattr(interval, quantity)
    assert actual == pytest.approx(expected, abs=case["tolerance"])
