"""Stores results as versioned JSON, and reads them back.

The fields of a result are converted and validated by pydantic, following their annotations.
Reading builds only the classes in `RESULT_CLASSES` and the records that those declare, and runs no
code from the file.

A document holds ``format``, ``version``, ``written_by`` and ``result``. The last has the name of
its type under ``"$type"``, and one key for each field. Arrays are nested lists. Floats that are not
finite are the strings ``"Infinity"``, ``"-Infinity"`` and ``"NaN"``, so the JSON is strict.
"""

import json
import pkgutil
from functools import cache
from typing import Annotated, Any

import numpy as np
import pydantic
import pydantic_core

import bayesnuis
from bayesnuis.errors import ModelError
from bayesnuis.execution.files import PathLike
from bayesnuis.formats.text import read_text
from bayesnuis.results import Result

FORMAT = "bayesnuis-result"
VERSION = 2
_TYPE_KEY = "$type"
# Text fields that are copied from the user without validation, and so may be stored as null.
_USER_LABEL_FIELDS = ("unit", "kind", "method")

# The name of each type in a file, which must never change, and its class within the package.
# A class is imported only when a file holds it.
RESULT_CLASSES = {
    "BayesFactor": "hypotheses.model_comparison.bayes_factor:BayesFactor",
    "Breakdown": "diagnostics.systematics.result:Breakdown",
    "CLsTest": "methods.upper_limits.cls:CLsTest",
    "Calibration": "diagnostics.coverage.calibration:Calibration",
    "Comparison": "diagnostics.comparison:Comparison",
    "Coverage": "diagnostics.coverage.result:Coverage",
    "Expected": "diagnostics.expected.result:Expected",
    "ExpectedScan": "diagnostics.expected.result:ExpectedScan",
    "GoodnessOfFit": "hypotheses.goodness_of_fit.result:GoodnessOfFit",
    "HeldScan": "diagnostics.scans.nuisance_scan:HeldScan",
    "HypothesisScan": "hypotheses.model_comparison.results:HypothesisScan",
    "HypothesisTest": "hypotheses.model_comparison.results:HypothesisTest",
    "Interval": "results:Interval",
    "Ladder": "diagnostics.coverage.ladder:Ladder",
    "PatchScan": "diagnostics.scans.patch_scan:PatchScan",
    "PosteriorCurve": "bayes.posterior:PosteriorCurve",
    "ProfileScan": "diagnostics.scans.profile_scan:ProfileScan",
    "RankCalibration": "diagnostics.coverage.rank_calibration:RankCalibration",
    "Region": "diagnostics.regions.result:Region",
    "Report": "reporting.report_result:Report",
    "Sensitivity": "diagnostics.sensitivity.result:Sensitivity",
    "Significance": "hypotheses.significance.significance:Significance",
    "Systematics": "diagnostics.systematics.result:Systematics",
}


def get_result_class(type_name: str) -> type[Result]:
    """Import and return the class that has the name ``type_name`` in `RESULT_CLASSES`."""
    return pkgutil.resolve_name(f"bayesnuis.{RESULT_CLASSES[type_name]}")


@cache
def _build_adapter(type_name: str) -> pydantic.TypeAdapter[Any]:
    """Build the adapter of a one-element tuple, since pydantic takes no config for a dataclass."""
    result_class: Any = get_result_class(type_name)
    # A user's label or note may be a number, such as ``unit=1``.
    config = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True)
    return pydantic.TypeAdapter(tuple[result_class], config=config)


def _encode_result(result: Result) -> dict[str, Any]:
    """Return the fields of ``result``, preceded by the name of its type."""
    class_name = type(result).__name__
    for type_name, class_path in RESULT_CLASSES.items():
        if class_path.endswith(f":{class_name}") and get_result_class(type_name) is type(result):
            # Fields may hold NumPy scalars, about which pydantic would warn.
            (fields,) = _build_adapter(type_name).dump_python((result,), warnings=False)
            return {_TYPE_KEY: type_name, **fields}
    raise ModelError(f"a {class_name} cannot be stored as JSON")


def _decode_result(record: Any) -> Result:
    """Build the result from the output of `_encode_result`, validating every field."""
    fields = dict(record)
    type_name = fields.pop(_TYPE_KEY)
    if type_name not in RESULT_CLASSES:
        raise ValueError(f"unknown type of result {type_name!r}")
    (result,) = _build_adapter(type_name).validate_python((fields,))
    return result


# The annotation of a field that holds a result of any type.
# Pydantic reads it with `_decode_result`, and writes it with `_encode_result`.
AnyResult = Annotated[
    Result,
    pydantic.GetPydanticSchema(
        lambda source_type, handler: pydantic_core.core_schema.no_info_plain_validator_function(
            _decode_result,
            serialization=pydantic_core.core_schema.plain_serializer_function_ser_schema(
                _encode_result
            ),
        )
    ),
]


def serialize_result(result: Result) -> str:
    """Convert a result to the JSON text that `load_result` reads.

    Parameters
    ----------
    result : Result
        An instance of one of `RESULT_CLASSES`.

    Returns
    -------
    str
        Strict JSON, which keeps infinities and NaN.
    """
    document = {
        "format": FORMAT,
        "version": VERSION,
        "written_by": f"bayesnuis {bayesnuis.__version__}",
        "result": _encode_result(result),
    }
    content = pydantic_core.to_json(
        document, indent=1, ensure_ascii=True, inf_nan_mode="strings", fallback=np.generic.item
    )
    return content.decode() + "\n"


def is_stored_result(path: PathLike) -> bool:
    """Return whether the file at ``path`` begins as the output of `serialize_result` does."""
    header = json.dumps({"format": FORMAT}, indent=1).removesuffix("\n}")
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read(len(header)) == header
    except OSError:
        return False


def load_result(path: PathLike) -> Result:
    """Read a result that `bn.save` wrote to a ``.json`` file.

    Parameters
    ----------
    path : str or os.PathLike
        The file, in any released version of the format.

    Returns
    -------
    Result
        An object of the class that was saved. A posterior is stored as its ``summary()``.

    Raises
    ------
    ModelError
        If the file is not a stored result, is damaged, or is from a later version of bayesnuis.
    """
    content = read_text(path)
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not JSON: {error}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ModelError(f"{path} is not a result that bn.save or --output wrote")
    version = document.get("version")
    if version not in (1, VERSION):
        raise ModelError(
            f"{path} has format version {version!r:.20}, and this bayesnuis reads "
            f"versions 1 and {VERSION}; upgrade bayesnuis"
        )
    try:
        record = document["result"]
        if version == 1:
            record = _migrate_version_1(record)
        result = _decode_result(_replace_null_labels(record))
        repr(result)  # fields that contradict each other fail here, and not in a later call
    except pydantic.ValidationError as error:
        first_error = error.errors()[0]
        # The first entry of the location is the index in the one-element tuple of the adapter.
        location = "/".join(map(str, first_error["loc"][1:]))
        raise ModelError(f"{path} is damaged: {location:.100}: {first_error['msg']:.200}") from None
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ModelError(f"{path} is damaged: {error!s:.200}") from None
    return result


def _replace_null_labels(value: Any) -> Any:
    """Replace ``None`` by ``""`` in each of `_USER_LABEL_FIELDS`, at any depth of ``value``."""
    if isinstance(value, list):
        return [_replace_null_labels(item) for item in value]
    if isinstance(value, dict):
        return {
            key: "" if item is None and key in _USER_LABEL_FIELDS else _replace_null_labels(item)
            for key, item in value.items()
        }
    return value


def _migrate_version_1(record: Any) -> dict[str, Any]:
    """Convert a result from version 1 of the format, which tags values with their types."""
    migrated = {_TYPE_KEY: record[_TYPE_KEY], **_remove_type_tags(record)}
    if record[_TYPE_KEY] == "Report":
        results = dict(record["results"])
        migrated["results"] = {name: _migrate_version_1(results[name]) for name in results}
    return migrated


def _remove_type_tags(value: Any) -> Any:
    """Replace each tagged value of version 1, such as ``{"$float": "inf"}``, by plain data."""
    match value:
        case {"$float": text}:
            return float(text)
        case {"$array": _, "shape": shape, "values": values}:
            return np.reshape(_remove_type_tags(values), shape)
        case {"$list": items}:
            return _remove_type_tags(items)
        case {"$pairs": pairs}:
            return dict(_remove_type_tags(pairs))
        case dict():
            return {key: _remove_type_tags(item) for key, item in value.items() if key != _TYPE_KEY}
        case list():
            return [_remove_type_tags(item) for item in value]
    return value
