"""Files written by the first release load with every value intact."""

import json

import pytest
from paths import DATA_DIRECTORY

import bayesnuis as bn
from bayesnuis.reporting import plots, storage

STORED_DIRECTORY = DATA_DIRECTORY / "stored"
RESULT_PATHS = sorted(STORED_DIRECTORY.glob("*.json"))


# Claims of coverage that too few toys supported are restated when a file is opened.
MIGRATED_VALUES = {
    "coverage/findings/0/undercovers": "None",
    "coverage/findings/0/text": "MINOS (central, 90%) is undecided, with 94.0% ± 3.4% at mu = 1",
    "calibration/notes/0": "Coverage was checked over the whole range.",
}


def assert_contained(stored, actual, path):
    """Every value of a version 1 file is unchanged in the object; a record may have more fields."""
    match stored:
        case {"$float": text}:
            assert str(actual) == text, path
        case {"$array": _, "shape": shape, "values": values}:
            assert list(actual.shape) == shape, path
            assert_contained(values, actual.ravel().tolist(), path)
        case {"$type": _, **fields}:
            for name, value in fields.items():
                assert_contained(value, getattr(actual, name), f"{path}/{name}")
        case dict():
            for key, value in stored.items():
                assert_contained(value, actual[key], f"{path}/{key}")
        case list():
            for index, (value, actual_value) in enumerate(zip(stored, actual, strict=True)):
                assert_contained(value, actual_value, f"{path}/{index}")
        case _ if path in MIGRATED_VALUES:
            assert str(actual).startswith(MIGRATED_VALUES[path])
        case _:
            assert stored == actual, path


def test_each_result_type_of_the_release_is_stored():
    assert len({type(bn.load_result(path)) for path in RESULT_PATHS}) == 23


@pytest.mark.parametrize("path", RESULT_PATHS, ids=lambda path: path.stem)
def test_stored_result_keeps_every_value_and_prints_and_plots(path):
    result = bn.load_result(path)
    stored = json.loads(path.read_text())["result"]
    assert type(result) is storage.get_result_class(stored["$type"])
    assert_contained(stored, result, path.stem)
    assert repr(result).startswith(result.title)
    assert plots.create_figure(result).axes


def test_stored_model_gives_the_limit_of_the_release():
    model = bn.load(STORED_DIRECTORY / "two_channels.toml")
    assert model.parameters == ("mu", "acceptance", "fakes", "cosmics")
    limit = bn.posterior(model).interval(0.95, kind="upper").upper
    assert limit == pytest.approx(0.612526, abs=1e-6)


def test_stored_draws_open_in_arviz():
    import arviz

    draws = arviz.from_netcdf(STORED_DIRECTORY / "posterior.nc")["posterior"]
    assert draws.attrs["bayesnuis_format"] == 1
    # Gamma(4) has a standard deviation of 2, so the mean of 4,000 draws has an error of 0.03.
    assert float(draws["mu"].mean()) == pytest.approx(4, abs=0.12)
