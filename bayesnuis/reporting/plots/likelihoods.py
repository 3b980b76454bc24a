"""Plots of the profile likelihood, and of one interval."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from bayesnuis.diagnostics.scans.profile_scan import ProfileScan, profile_likelihood
from bayesnuis.models.model import Model
from bayesnuis.reporting.plots import draw, style
from bayesnuis.results import Interval, format_percent


@draw.register(Model)
def _draw_model(model: Model, ax: Axes, **options: Any) -> None:
    """Draw the profile likelihood. The ``options`` are those of `bn.profile_likelihood`."""
    draw(profile_likelihood(model, **options), ax)


@draw.register(ProfileScan)
def _draw_profile_scan(scan: ProfileScan, ax: Axes) -> None:
    """Draw −2 ln λ, its threshold, and the MINOS interval."""
    x_min, x_max = scan.values[0], scan.values[-1]
    ax.plot(scan.values, scan.q, color=style.BLUE, label="profile likelihood")
    label = f"{format_percent(scan.interval.level)} MINOS ({scan.interval.kind})"
    for index, piece in enumerate(scan.interval.pieces):
        ends = np.clip(piece, x_min, x_max)
        ax.axvspan(
            *ends, color=style.SKY_BLUE, alpha=0.25, linewidth=0, label=None if index else label
        )
    ax.axhline(scan.cut, label=f"cut at {scan.cut:.3g}", **style.REFERENCE_LINE)
    ax.set(xlim=(x_min, x_max), ylim=(0, 1.25 * max(2 * scan.cut, 6.0)), ylabel="−2 ln λ")
    ax.set_xlabel(style.format_axis_label(scan.poi, scan.unit))
    ax.legend(loc="upper center")


@draw.register(Interval)
def _draw_interval(interval: Interval, ax: Axes) -> None:
    """Draw each disjoint segment of the interval as a bar, with an arrow at an infinite end."""
    finite_ends = [end for piece in interval.pieces for end in piece if math.isfinite(end)] or [0.0]
    margin = 0.3 * style.compute_extent(finite_ends)
    for piece in interval.pieces:
        visible_ends = np.clip(piece, min(finite_ends) - margin, max(finite_ends) + margin)
        ax.plot(visible_ends, [0, 0], color=style.BLUE, linewidth=2.5)
        for end, x, arrow in zip(piece, visible_ends, "<>", strict=True):
            ax.plot(x, 0, "|" if math.isfinite(end) else arrow, color=style.BLUE, markersize=11)
    style.label_rows(ax, [interval.method])
    ax.set_title(style.escape_text(interval.title))
    ax.set_xlabel(style.format_axis_label(interval.poi, interval.unit))
