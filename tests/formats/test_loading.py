"""The table of readers in `formats.loading`."""

import inspect
import pkgutil

import pytest

import bayesnuis as bn
from bayesnuis.formats import loading


def read_count_file(path, text, *, bounds):
    """Read a format for these tests, in which a file is one observed count."""
    return bn.models.counting(int(text), bounds=bounds)


@pytest.fixture
def count_path(tmp_path, monkeypatch):
    """Register the format of `read_count_file`, and return the path of such a file."""
    reader = loading.FileReader(
        file_type="count file",
        format_name="count files",
        is_match=lambda suffix, text: suffix == ".count",
        function_path=f"{__name__}:read_count_file",
        option_names=("bounds",),
    )
    monkeypatch.setattr(loading, "READERS", (*loading.READERS, reader))
    path = tmp_path / "observed.count"
    path.write_text("7")
    return path


def test_one_registration_adds_a_format(count_path):
    model = bn.load(count_path, bounds=(0, 20))
    assert model.fingerprint == bn.models.counting(7, bounds=(0, 20)).fingerprint


def test_option_of_another_format_is_rejected(count_path):
    with pytest.raises(bn.ModelError, match="is a count file; options such as poi= belong to"):
        bn.load(count_path, poi="mu")


@pytest.mark.parametrize("reader", loading.READERS, ids=lambda reader: reader.file_type)
def test_reader_takes_its_registered_options(reader):
    signature = inspect.signature(pkgutil.resolve_name(reader.function_path))
    assert tuple(signature.parameters) == ("path", "text", *reader.option_names)
