"""Comparison of several interval methods on one model."""

import json
import math

import pytest

import bayesnuis as bn
from bayesnuis.methods import Bayes, Minos, Neyman
from bayesnuis.methods.registry import METHOD_NAMES, build_method
from bayesnuis.models import Gaussian, counting
from bayesnuis.reporting import plots


def test_methods_disagree_for_few_events_and_agree_for_many():
    few, many = (bn.compare(counting(n, background=1), level=0.6827) for n in (3, 3000))
    assert (few.agree, many.agree) == (False, True)
    assert "disagree" in repr(few)
    assert list(few.to_frame()) == ["method", "kind", "lower", "upper", "error", "status"]


def test_every_method_is_a_row_or_has_a_reason():
    model = counting(5, background=Gaussian(3, 1))
    comparison = bn.compare(model, level=0.95, kind="upper", seed=4)
    assert {row.status for row in comparison.rows} == {"ok"}
    assert any(row.method.startswith("CLs") for row in comparison.rows)
    assert "use FeldmanCousins" in dict(comparison.left_out)["Neyman"]
    assert comparison.to_dict() == bn.compare(model, level=0.95, kind="upper", seed=4).to_dict()


def test_unsupported_method_gives_a_status_row_and_is_plotted():
    model = counting(5, background=Gaussian(3, 1))
    comparison = bn.compare(model, [Bayes("1/mu"), Neyman(), Minos(kind="lower"), "r*"], level=0.9)
    assert [row.status for row in comparison.rows] == ["improper", "not applicable", "ok", "ok"]
    assert math.isinf(comparison.rows[2].upper)
    assert json.loads(json.dumps(comparison.to_dict(), allow_nan=False))["rows"][0]["upper"] is None
    (ax,) = plots.create_figure(comparison).axes
    assert [text.get_text() for text in ax.texts] == ["improper", "not applicable"]


def test_limits_are_not_compared_with_intervals():
    assert bn.compare(counting(3), [Minos(kind="upper"), Minos()], level=0.9).agree is None


def test_method_names_build_distinct_methods():
    assert len({build_method(name) for name in METHOD_NAMES}) == len(METHOD_NAMES)
    assert build_method("FeldmanCousins") == build_method("fc")
    with pytest.raises(bn.ModelError, match="unknown method 'hesse'"):
        build_method("hesse")
    with pytest.raises(bn.ModelError, match="upper limits only"):
        build_method("cls", kind="lower")


def test_few_events_get_cls_from_toys_and_no_r_star_on_a_boundary():
    rates = [Gaussian(0.2, 0.02) for _ in range(4)]
    comparison = bn.compare(counting([0] * 4, background=rates), level=0.95, kind="upper", seed=1)
    limits = {row.method: row.upper for row in comparison.rows}
    # With no events CLs is close to exp(−4 mu); the asymptotic formulas give a much lower limit.
    assert limits["CLs (marginal + toys)"] == pytest.approx(2.996 / 4, rel=0.05)
    assert limits["CLs (asymptotic)"] < 0.85 * limits["CLs (marginal + toys)"]
    assert "r*" in dict(comparison.left_out)
