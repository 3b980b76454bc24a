"""Plots of observed limits and CLs values, against the bands that are expected with no signal.

The bands lie between quantiles of the expected result. ``sigmas`` gives those quantiles as normal
deviates: 0 is the median, and ±1 enclose the central 68%.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from bayesnuis.diagnostics.expected import Expected, ExpectedScan
from bayesnuis.methods.upper_limits.cls import BAND_SIGMAS, CLsTest
from bayesnuis.reporting.plots import draw, style

# A scan whose limits span a larger ratio gets a logarithmic axis.
_MAX_LINEAR_RATIO = 20
# An infinite edge of a band is drawn at this multiple of the largest finite value, off the axes.
_INFINITE_EDGE_FACTOR = 100
_OUTER_BAND_COLOR = "0.88"  # light gray


class _Band(NamedTuple):
    """The indices of a band's two edges among the quantiles, and its Matplotlib options."""

    lower_index: int
    upper_index: int
    options: dict[str, Any]


def _list_bands(sigmas: Sequence[float]) -> list[_Band]:
    """Return the bands for symmetric ``sigmas`` such as (−2, −1, 0, 1, 2), the widest first."""
    median_index = len(sigmas) // 2
    bands = []
    for offset in range(median_index, 0, -1):
        is_outer = offset > len(style.BAND_COLORS)
        options = {
            "color": _OUTER_BAND_COLOR if is_outer else style.BAND_COLORS[offset - 1],
            "label": f"expected ±{sigmas[median_index + offset]:g}σ",
            "linewidth": 0,
        }
        bands.append(_Band(median_index - offset, median_index + offset, options))
    return bands


def _add_legend(ax: Axes) -> None:
    """Add a legend in the reverse order of drawing, so that the observed value is first."""
    handles, labels = ax.get_legend_handles_labels()
    ax.legend(
        handles[::-1], labels[::-1], loc="upper left", ncols=4, columnspacing=1.0, borderaxespad=0.2
    )


def _draw_band_row(
    ax: Axes, name: str, sigmas: Sequence[float], quantiles: Sequence[float], observed: float
) -> None:
    """Draw the bands, the median and the observed value as one row."""
    finite_values = [value for value in (*quantiles, observed) if np.isfinite(value)] or [1.0]
    left = min(1.15 * min(finite_values), 0.0)
    right = max(1.15 * max(finite_values), 0.0)
    quantiles = [min(value, right) for value in quantiles]
    y_range = [-0.25, 0.25]
    for lower_index, upper_index, options in _list_bands(sigmas):
        ax.fill_betweenx(y_range, quantiles[lower_index], quantiles[upper_index], **options)
    median = quantiles[len(quantiles) // 2]
    ax.plot([median, median], y_range, "--", color=style.BLACK, label="expected median")
    if not np.isnan(observed):  # a blind result has none
        ax.plot([observed], [0], "o", color=style.BLACK, markersize=7, label="observed")
    ax.set_xlim(left, right)
    style.label_rows(ax, [name, ""])  # the second row is space for the legend
    ax.set_ylim(0.5, -1.0)
    _add_legend(ax)


@draw.register(Expected)
def _draw_expected(result: Expected, ax: Axes) -> None:
    _draw_band_row(ax, result.method, result.sigmas, result.limits, result.observed)
    ax.set_xlabel(style.format_limit_label(result))


@draw.register(CLsTest)
def _draw_cls_test(result: CLsTest, ax: Axes) -> None:
    _draw_band_row(ax, result.method, BAND_SIGMAS, result.expected, result.cls)
    ax.set_xlabel(style.escape_text(f"CLs at {result.poi} = {result.value:g} {result.unit}"))


@draw.register(ExpectedScan)
def _draw_expected_scan(result: ExpectedScan, ax: Axes) -> None:
    """Draw the bands, the median and the observed limit against the scanned variable."""
    x = [row.value for row in result.rows]
    quantile_count = len(result.sigmas)
    # The columns are the expected quantiles, then the observed limit.
    limits = np.full((len(x), quantile_count + 1), np.nan)
    for index, row in enumerate(result.rows):
        if row.expected:
            limits[index] = [*row.expected.limits, row.expected.observed]

    finite_limits = limits[np.isfinite(limits)]
    if finite_limits.size and finite_limits.max() > _MAX_LINEAR_RATIO * finite_limits.min() > 0:
        ax.set_yscale("log")
    ax.margins(x=0, y=0.15)  # space for the legend
    ax.plot(x, limits, alpha=0)  # only the finite values set the range
    y_min, y_max = ax.get_ylim()
    ax.set_ylim(y_min if ax.get_yscale() == "log" else finite_limits.min(initial=0.0), y_max)

    edges = np.minimum(limits, _INFINITE_EDGE_FACTOR * finite_limits.max(initial=0.0))
    for lower_index, upper_index, options in _list_bands(result.sigmas):
        ax.fill_between(x, edges[:, lower_index], edges[:, upper_index], **options)
    ax.plot(x, limits[:, quantile_count // 2], "--", color=style.BLACK, label="expected median")
    if not result.blind:
        ax.plot(x, limits[:, -1], "o-", color=style.BLACK, markersize=3.5, label="observed")
    ax.set_xlabel(style.escape_text(result.label))
    ax.set_ylabel(style.format_limit_label(result))
    ax.set_title(style.escape_text(result.method))
    _add_legend(ax)
