"""The parsing of JSON documents."""

import pytest

from bayesnuis.errors import ModelError
from bayesnuis.formats.documents import parse_json


@pytest.mark.parametrize("value", ["plain", ":", r"\u003a", r"\u003A"])
def test_repeated_key_is_rejected_beside_any_colon(value):
    with pytest.raises(ModelError, match="'a'"):
        parse_json(f'{{"a": 1, "a": 2, "b": "{value}"}}')
