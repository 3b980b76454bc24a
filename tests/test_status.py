"""`Status` acts as a plain string, and `run_with_status` converts exceptions to one."""

import pytest

import bayesnuis as bn
from bayesnuis.diagnostics.comparison import Comparison, ComparisonRow
from bayesnuis.errors import ConvergenceError, ImproperPosterior, ModelError, NotApplicable
from bayesnuis.reporting import to_csv
from bayesnuis.status import Status, run_with_status


def raise_error(error):
    raise error


@pytest.mark.parametrize(
    ("error_type", "expected"),
    [
        (ImproperPosterior, "improper"),
        (NotApplicable, "not applicable"),
        (ModelError, "failed"),
        (ConvergenceError, "failed"),
    ],
)
def test_run_with_status_returns_status_and_reason(error_type, expected):
    failure = run_with_status(lambda: raise_error(error_type("cause")))
    assert (failure.status, failure.reason) == (expected, "cause")


def test_run_with_status_returns_value():
    assert run_with_status(lambda: 3) == 3


def test_run_with_status_catches_only_requested_types():
    with pytest.raises(ZeroDivisionError):
        run_with_status(lambda: 1 / 0)
    assert run_with_status(lambda: 1 / 0, Exception).reason.startswith("ZeroDivisionError: ")


def test_status_exports_as_plain_string(tmp_path):
    row = ComparisonRow("MINOS", "upper", status=Status.NOT_APPLICABLE)
    path = bn.save(Comparison((row,), 0.9, "upper", "", None), tmp_path / "result.json")
    assert '"status": "not applicable"' in path.read_text()

    result = bn.load_result(path)
    assert result.rows[0].status is Status.NOT_APPLICABLE
    assert repr([result.rows[0].status]) == "['not applicable']"
    assert type(result.to_dict()["rows"][0]["status"]) is str
    assert type(result.to_frame()["status"][0]) is str
    assert to_csv(result).splitlines()[1].endswith(",not applicable")
