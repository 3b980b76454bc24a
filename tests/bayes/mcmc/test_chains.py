"""Starting points, reproducibility and failures of NUTS chains."""

import dataclasses

import numba
import numpy as np
import pytest

from bayesnuis import ConvergenceError
from bayesnuis.bayes.density.integrand import Integrand
from bayesnuis.bayes.mcmc import chains
from bayesnuis.bayes.mcmc.target import SamplingPrior, TargetDensity
from bayesnuis.bayes.mcmc.whitening import Whitening
from bayesnuis.models import Gaussian, counting
from bayesnuis.numerics.integrate.axis import AxisTransform

MODE_SPACING = 1e6  # standard deviations, so no trajectory leaves its mode


def evaluate_periodic_density(z):
    offset = z - MODE_SPACING * np.round(z / MODE_SPACING)
    return -0.5 * offset @ offset, -offset


@pytest.mark.parametrize("seed", range(5))
def test_run_nuts_starts_each_chain_at_its_row_of_starts(seed):
    starts = MODE_SPACING * np.arange(4.0)[:, None] + np.array([0.5, -0.5])
    draws = chains.run_nuts(evaluate_periodic_density, starts, 20, 20, 0.8, seed).draws
    assert np.abs(draws - starts[:, None]).max() < MODE_SPACING / 10


@pytest.fixture
def density():
    model = counting(5, background=Gaussian(3, 1))
    target = TargetDensity(Integrand(model.likelihood), AxisTransform(0, np.inf, 2, 3))
    prior = SamplingPrior(np.array([-1.0, 1.0]), np.array([0.0, -1.0]))
    return target.build_log_density(model.data, Whitening(np.zeros(2), np.eye(2)), prior)


def remove_model_class(monkeypatch):
    monkeypatch.delattr("nutpie.compile_pymc.CompiledPyMCModel")


def require_unknown_field(monkeypatch):
    from nutpie.compile_pymc import CompiledPyMCModel

    @dataclasses.dataclass(frozen=True)
    class ExtendedModel(CompiledPyMCModel):
        options: dict = None

        def _make_model(self, init_mean):
            return super()._make_model(self.options["init_mean"])

    monkeypatch.setattr("nutpie.compile_pymc.CompiledPyMCModel", ExtendedModel)


def store_wrong_draws(monkeypatch):
    def store_doubled_draw(dimension, output_size, z, output, user_data):
        output[0] = 2 * z[0]
        return 0

    evaluate_log_density, store_draw = chains.compile_callbacks()
    callbacks = evaluate_log_density, numba.cfunc(store_draw._sig)(store_doubled_draw)
    monkeypatch.setattr(chains, "compile_callbacks", lambda: callbacks)


def test_installed_nutpie_passes_check_of_native_interface():
    assert chains._check_native_interface()


@pytest.mark.parametrize(
    ("change_nutpie", "message"),
    [
        (remove_model_class, "ImportError"),
        (require_unknown_field, "TypeError"),
        (store_wrong_draws, "do not match its log-density"),
    ],
)
def test_run_nuts_falls_back_to_python_with_identical_draws(
    change_nutpie, message, density, monkeypatch, request
):
    settings = (np.full((2, 2), 0.1), 50, 20, 0.8, 7)
    expected = chains.run_nuts(density, *settings)
    change_nutpie(monkeypatch)
    chains._check_native_interface.cache_clear()
    request.addfinalizer(chains._check_native_interface.cache_clear)

    with pytest.warns(RuntimeWarning, match=message):
        actual = chains.run_nuts(density, *settings)

    np.testing.assert_array_equal(actual.draws, expected.draws)
    np.testing.assert_array_equal(actual.diverging, expected.diverging)


def test_run_nuts_gives_identical_draws_for_any_thread_count(density, monkeypatch):
    draws = []
    for thread_count in (1, 2, 3, 8):
        monkeypatch.setattr(chains, "_get_thread_count", lambda count=thread_count: count)
        draws.append(chains.run_nuts(density, np.full((4, 2), 0.1), 50, 20, 0.8, 7).draws)
    assert all(np.array_equal(draws[0], other) for other in draws[1:])
    assert len(np.unique(draws[0][:, -1, 0])) == 4


def test_run_nuts_raises_convergence_error_if_a_start_has_zero_density():
    def evaluate_density(z):
        return (-0.5 * z @ z if z[0] > 0 else -np.inf), -z

    with pytest.raises(ConvergenceError, match="the sampler stopped"):
        chains.run_nuts(evaluate_density, np.array([[1.0], [-1.0]]), 20, 10, 0.8, 0)
