"""A result does not depend on what was computed before, on the model or on a copy of it."""

import pytest

import bayesnuis as bn
from bayesnuis.methods import Bayes, CLs, CousinsHighland, FeldmanCousins, Minos
from bayesnuis.models import Gaussian, LogNormal, counting

VARIANTS = {
    "original": lambda model: model,
    "fixed": lambda model: model.fix(background=4),
    "bounded": lambda model: model.with_bounds((0.5, 6)),
    "base prior": lambda model: model.with_base_priors({"background": "1/sqrt(theta)"}),
    "other data": lambda model: model.with_data({"n": 9}),
}
CALLS = {
    "toy CLs": lambda model: compute_interval(model, CLs(calculator="toys", toys=600)),
    "Feldman-Cousins": lambda model: compute_interval(model, FeldmanCousins(rtol=0.03)),
    "Cousins-Highland": lambda model: compute_interval(model, CousinsHighland()),
    "MINOS": lambda model: compute_interval(model, Minos()),
    "reference prior": lambda model: compute_interval(model, Bayes("reference")),
    "impacts": lambda model: [row.impact_up for row in bn.systematics(model, posterior=False).rows],
}


def compute_interval(model, method):
    return list(bn.interval(model, method, level=0.95, seed=1))


def build_model():
    return counting(1, background=Gaussian(6, 2), efficiency=LogNormal(0.85, kappa=1.2))


@pytest.mark.parametrize("call", CALLS)
def test_copies_give_the_results_of_fresh_models_in_either_order(call):
    expected = {name: CALLS[call](derive(build_model())) for name, derive in VARIANTS.items()}
    for names in (list(VARIANTS), list(reversed(VARIANTS))):
        parent = build_model()
        assert {name: CALLS[call](VARIANTS[name](parent)) for name in names} == expected


def test_one_model_gives_the_results_of_fresh_models_in_either_order():
    expected = {name: call(build_model()) for name, call in CALLS.items()}
    for names in (list(CALLS), list(reversed(CALLS))):
        model = build_model()
        for name in names:
            # Fits start from earlier ones, and so agree to their tolerance.
            assert CALLS[name](model) == pytest.approx(expected[name], rel=1e-6), name
