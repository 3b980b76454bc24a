"""ArviZ output contains every free parameter, at the correct index and with a distinct name."""

import arviz
import numpy as np
import pymc as pm
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bayesnuis as bn
from bayesnuis.bayes.export import build_data_tree
from bayesnuis.graph import expression as ex
from bayesnuis.likelihood.components import Parameter, build_observation
from bayesnuis.likelihood.description import ModelDescription
from bayesnuis.likelihood.families.standard import NORMAL
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.models import Gaussian, Sample, binned, counting


def compute_posterior_means(model, name):
    draws = bn.posterior(model, seed=1).to_arviz()["posterior"][name]
    return draws.mean(("chain", "draw"))


@pytest.mark.parametrize("poi", ["flux[e]", "flux[mu]"])
def test_vector_element_poi_keeps_its_index(poi):
    with pm.Model(coords={"flavor": ["e", "mu", "tau"]}) as experiment:
        flux = pm.HalfFlat("flux", dims="flavor")
        pm.Poisson("n", flux, observed=[10, 100, 1000], dims="flavor")
    # Each element's posterior is Gamma(n + 1); the first mean has an error of about 0.5%.
    means = compute_posterior_means(bn.Model(experiment, poi), "flux")
    assert means.values == pytest.approx([11, 101, 1001], rel=0.03)


def test_matrix_keeps_shape_and_fixed_element():
    values = np.array([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])
    with pm.Model() as experiment:
        pm.Normal("y", pm.Flat("a", shape=(2, 3)), 0.01, observed=values)
    means = compute_posterior_means(bn.Model(experiment, "a[1,1]").fix(**{"a[0,2]": 3.0}), "a")
    assert means.values == pytest.approx(values, abs=0.002)


@pytest.mark.filterwarnings("ignore:invalid value")  # ArviZ's error of a fixed element's sd
def test_vector_with_fixed_element_keeps_labels():
    model = binned([22, 9], signal=[3, 4], background=Sample([20, 8], staterror=[0, 2]))
    summary = arviz.summary(bn.posterior(model, seed=1).to_arviz(), round_to="none")
    assert summary.loc["staterror_bin[0]", "sd"] == 0
    assert 0.15 < summary.loc["staterror_bin[1]", "sd"] < 0.25


@pytest.mark.parametrize(
    ("name", "expected"), [("W/Z", "W_Z"), ("chain", "chain_"), ("draw", "draw_"), (".", "_")]
)
def test_reserved_names_are_escaped_in_netcdf(name, expected, tmp_path):
    posterior = bn.posterior(counting(3, background=Gaussian(2, 0.5, name=name)), seed=1)
    draws = arviz.from_netcdf(bn.save(posterior, tmp_path / "a.nc"))["posterior"]
    assert list(draws.data_vars) == ["mu", expected]
    assert draws[expected].attrs["parameter"] == name
    assert draws[expected].values.ravel() == pytest.approx(posterior.draws()[:, 1])


STEMS = st.sampled_from(["a", "a/b", "a_b", "a_dim_0", "chain", "chain_", "draw", "a[x]", "é b"])
SUFFIXES = st.sampled_from(["", "", "[0]", "[1]", "[01]", "[10]", "[0,1]", "[1,0]", "[1,1]"])


@given(st.lists(st.builds(str.__add__, STEMS, SUFFIXES), min_size=1, max_size=8, unique=True))
def test_arbitrary_parameter_names_round_trip_through_netcdf(tmp_path_factory, names):
    observation = build_observation("y", np.zeros(len(names)), NORMAL, ex.parameters(*names), 1.0)
    likelihood = Likelihood([Parameter(name) for name in names], [observation])
    points = np.tile(np.arange(len(names), dtype=float), (8, 1))
    tree = build_data_tree(
        bn.Model.from_likelihood(likelihood, ModelDescription()), points, None, {}
    )
    path = tmp_path_factory.mktemp("draws") / "a.nc"
    tree.to_netcdf(path, engine="h5netcdf")

    columns = {}
    for variable in arviz.from_netcdf(path)["posterior"].data_vars.values():
        draw = variable.isel(chain=0, draw=0)
        for position in np.ndindex(draw.shape):
            index = ",".join(
                str(draw[d].values[i]) for d, i in zip(draw.dims, position, strict=True)
            )
            name = variable.attrs["parameter"] + (f"[{index}]" if index else "")
            columns[name] = draw.values[position]
    assert columns == {name: column for column, name in enumerate(names)}
