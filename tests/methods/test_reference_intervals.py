"""Published and brute-force intervals, each within the tolerance of its reference case."""

import numpy as np
import pytest
from reference import assert_matches_reference, build_reference_model, select_reference_cases
from scipy import stats

import bayesnuis as bn
from bayesnuis import methods


def build_case_method(case):
    options = case.get("options") or {}
    match case["method"]:
        case "neyman" if case["model"]["kind"] == "gaussian":
            return methods.PowerConstrained(min_power=0.5)
        case "neyman" | "clopper_pearson":
            return methods.Neyman(kind=case["kind"])
        case "likelihood":
            return methods.Minos(**options)
        case "feldman_cousins" | "fc_profile":
            return methods.FeldmanCousins(**options)
    return METHODS[case["method"]]


METHODS = {
    "rms": methods.EstimateRms(),
    "crow_gardner": methods.Neyman(kind="shortest"),
    "rolke": methods.Rolke(),
    "roe_woodroffe": methods.RoeWoodroofe(),
    "mandelkern_schultz": methods.MandelkernSchultz(),
    "cousins_highland": methods.CousinsHighland(),
    "pcl": methods.PowerConstrained(),
}
METHOD_NAMES = (
    *METHODS,
    "neyman",
    "clopper_pearson",
    "likelihood",
    "feldman_cousins",
    "fc_profile",
)


@pytest.mark.parametrize("case", select_reference_cases(*METHOD_NAMES))
def test_interval_matches_reference_case(case):
    assert_matches_reference(
        bn.interval(
            build_reference_model(case), build_case_method(case), level=case["level"], seed=1
        ),
        case,
    )


@pytest.mark.parametrize("case", select_reference_cases(*METHOD_NAMES, coverage=True))
def test_coverage_matches_reference_case(case):
    model, counts, rng = build_reference_model(case), np.arange(80.0), np.random.default_rng(0)
    actual = [
        stats.poisson.pmf(counts, truth)
        @ build_case_method(case).covers(
            model, counts[:, None], truth, level=case["level"], rng=rng
        )
        for truth in case["model"]["s_true"]
    ]
    assert actual == pytest.approx(case["value"], abs=case["tolerance"])
