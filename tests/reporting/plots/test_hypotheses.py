"""Plots of significances, two-hypothesis tests and goodness-of-fit tests."""

import io

import numpy as np
import pytest

import bayesnuis as bn
from bayesnuis.models import Uniform, counting, on_off
from bayesnuis.models.normal_sample import normal_sample
from bayesnuis.reporting import plots


def render_axes(result, **options):
    figure = plots.create_figure(result, **options)
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    return figure.axes[0]


def find_line(ax, label):
    return next(line for line in ax.lines if line.get_label() == label)


def test_significance_plot_has_one_row_per_test():
    result = bn.significance(on_off(14, 5, tau=2), test="all")
    ax = render_axes(result)
    assert [tick.get_text() for tick in ax.get_yticklabels()] == [row.test for row in result.rows]
    assert ax.lines[0].get_xdata()[0] == result.z


def test_infinite_significance_is_shown_as_text():
    assert render_axes(bn.significance(counting(3))).texts[0].get_text() == "p = 0"


def test_hypothesis_test_views_show_the_observed_values():
    model = counting(8, background=3)
    result = bn.hypothesis_test(model.fix(mu=0), model.fix(mu=6))
    assert find_line(render_axes(result), "observed").get_xdata()[0] == result.statistic
    point = find_line(render_axes(result, view="p0-p1"), "observed").get_xydata()[0]
    assert point == pytest.approx([result.p0, result.p1])
    assert (np.diff(find_line(render_axes(result, view="power"), "exact").get_ydata()) >= 0).all()


def test_hypothesis_scan_plot_sorts_values_and_escapes_the_label():
    model = counting(8, background=Uniform(1, 4, name="$b$"))
    scan = bn.hypothesis_test(model.fix(mu=0), model.fix(mu=6), scan="$b$", values=[3, 1, 2])
    assert find_line(render_axes(scan), "observed").get_xdata().tolist() == [1, 2, 3]
    ax = render_axes(scan, view="significance")
    assert find_line(ax, "against H0").get_ydata()[0] == scan.rows[1].z0
    assert ax.get_xlabel() == r"\$b\$"


@pytest.mark.parametrize("model", [counting([9, 1, 4]), normal_sample(np.arange(30.0))])
def test_goodness_of_fit_plot_shows_data_and_pulls(model):
    result = bn.goodness_of_fit(model, toys=100, seed=1)
    spectrum = result.spectrum
    assert find_line(render_axes(result), "data").get_ydata() == pytest.approx(spectrum.observed)
    pulls = (spectrum.observed - spectrum.fitted) / spectrum.sigma
    assert find_line(render_axes(result, view="pulls"), "data").get_ydata() == pytest.approx(pulls)


def test_results_round_trip_through_storage(tmp_path):
    model = counting([8, 3], background=Uniform(1, 4))
    hypotheses = model.fix(mu=0), model.fix(mu=3)
    for result in (
        bn.significance(model, test="all"),
        bn.hypothesis_test(*hypotheses),
        bn.hypothesis_test(*hypotheses, scan="background", values=[2, 3]),
        bn.goodness_of_fit(hypotheses[0]),
    ):
        bn.save(result, tmp_path / "result.json")
        assert repr(bn.load_result(tmp_path / "result.json")) == repr(result)
