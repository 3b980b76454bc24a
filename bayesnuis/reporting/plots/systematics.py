"""The ranking plot, the breakdown by source, and a result against a fixed nuisance parameter.

An *impact* is the shift of the POI's estimate when a nuisance parameter moves by ±1σ: its fitted σ,
or the *prefit* σ of its constraint. A *pull* is the distance of the parameter's fit from its
measured value, in prefit σ.
"""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import offset_copy

from bayesnuis import validation
from bayesnuis.diagnostics.scans.nuisance_scan import HeldScan
from bayesnuis.diagnostics.systematics.result import Breakdown, Systematics
from bayesnuis.reporting.plots import draw, style
from bayesnuis.results import format_percent


@draw.register(Systematics)
def _draw_ranking(result: Systematics, ax: Axes, *, view: str = "ranking", top: int = 20) -> None:
    """Draw the impacts of the ``top`` parameters as bars, and their pulls on a second axis."""
    rows = result.rows[: int(validation.validate_positive(top, "top"))]
    if (
        validation.validate_choice(view, ("ranking", "breakdown"), "view") == "breakdown"
        or not rows
    ):
        draw(result.breakdown, ax)
        return

    # The x axis is symmetric, and spans the largest finite shift of any kind.
    shift_names = [
        f"{impact_kind}_{direction}"
        for impact_kind in ("impact", "prefit", "posterior")
        for direction in ("up", "down")
    ]
    shift_sizes = np.abs([getattr(row, name) for row in rows for name in shift_names])
    x_max = 1.1 * shift_sizes[np.isfinite(shift_sizes)].max(initial=0.0) or 1.0

    def get_shifts(name: str) -> np.ndarray:
        values = np.array([getattr(row, name) for row in rows])
        return np.clip(values, -x_max, x_max)  # an infinite shift ends at the axis limit

    y = np.arange(len(rows))
    for side, color, sign in (("up", style.SKY_BLUE, "+"), ("down", style.ORANGE, "−")):
        # Half a row each, since both shifts may go the same way.
        bar_y = y + (-0.19 if side == "up" else 0.19)
        ax.barh(bar_y, get_shifts(f"impact_{side}"), 0.38, color=color, label=f"fitted {sign}1σ")
        prefit_shifts = get_shifts(f"prefit_{side}")
        ax.barh(bar_y, prefit_shifts, 0.38, fill=False, edgecolor=color, label=f"prefit {sign}1σ")
    if result.prior:
        ax.plot(get_shifts("posterior_up"), y - 0.2, "v", color=style.BLUE, label="posterior +1σ")
    ax.set(
        xlim=(-x_max, x_max), xlabel=style.format_axis_label(result.poi, result.unit, "shift of")
    )
    style.label_rows(ax, [row.name for row in rows], margin_inches=2.0)

    # The pulls use the upper x axis. Each error bar is the fitted σ over the prefit σ.
    pull_ax = ax.twiny()
    pull, width = np.array([(row.pull, row.constraint) for row in rows]).T
    pull_ax.errorbar(pull, y, xerr=width, fmt="o", color=style.BLACK, linewidth=1, label="pull")
    max_pull = max(2.2, 1.1 * np.nanmax(np.abs(pull) + np.nan_to_num(width), initial=0.0))
    pull_ax.set(
        xlim=(-max_pull, max_pull), xlabel="pull, in widths of the constraint", ylim=ax.get_ylim()
    )
    pull_ax.spines["top"].set_visible(True)
    for x in (-1, 0, 1):
        pull_ax.axvline(x, **style.REFERENCE_LINE)
    handles = [*ax.get_legend_handles_labels()[0], *pull_ax.get_legend_handles_labels()[0]]
    # Below the axis label, since long names leave no space at the side.
    legend_transform = offset_copy(ax.transAxes, ax.figure, y=-34, units="points")  # type: ignore[arg-type]
    legend_position = {"bbox_to_anchor": (1, 0), "bbox_transform": legend_transform}
    ax.legend(handles=handles, loc="upper right", ncols=3, borderaxespad=0, **legend_position)


@draw.register(Breakdown)
def _draw_breakdown(result: Breakdown, ax: Axes) -> None:
    """Draw the downward and upward error of the POI from each source."""
    errors = np.array([(row.down, row.up) for row in result.rows])
    # An infinite error ends at the axis limit.
    x_max = 1.1 * errors[np.isfinite(errors)].max(initial=0.0) or 1.0
    down, up = np.minimum(errors, x_max).T
    # The rows are the total, two pairs that each split it, and then the groups.
    colors = [style.GRAY, *[style.BLUE, style.VERMILION] * 2, *[style.ORANGE] * (len(errors) - 5)]
    ax.barh(np.arange(len(errors)), down + up, 0.6, left=-down, color=colors)
    ax.axvline(0, **style.REFERENCE_LINE)
    ax.set(
        xlim=(-x_max, x_max),
        xlabel=style.format_axis_label(result.poi, result.unit, "uncertainty on"),
    )
    style.label_rows(ax, [row.source for row in result.rows])


@draw.register(HeldScan)
def _draw_nuisance_scan(result: HeldScan, ax: Axes) -> None:
    """Draw the interval and the best fit against the value at which a parameter is fixed."""
    table = np.array(sorted((r.held, r.lower, r.upper, r.estimate) for r in result.rows))
    fixed_values, lower, upper, estimate = np.where(np.isfinite(table), table, np.nan).T
    # The ends of the interval to draw: 0 is the lower, and 1 the upper.
    sides = {"upper": [1], "lower": [0]}.get(result.kind, [0, 1])
    interval_label = (
        f"{format_percent(result.level)} {'interval' if len(sides) > 1 else result.kind + ' limit'}"
    )
    ax.fill_between(fixed_values, lower, upper, color=style.BLUE, alpha=0.15, linewidth=0)
    for side in sides:
        is_first = side == sides[0]
        ax.plot(
            fixed_values,
            (lower, upper)[side],
            "o-",
            color=style.BLUE,
            label=interval_label if is_first else None,
        )
        # The same end with the parameter free, as a reference line.
        if np.isfinite(result.overall[side]):
            name = style.escape_text(f"{result.name} eliminated") if side == sides[-1] else None
            ax.axhline(result.overall[side], label=name, **style.REFERENCE_LINE)
    ax.plot(fixed_values, estimate, label="best fit", **style.get_line_style(1))
    ax.set(
        xlabel=style.format_axis_label(result.name, prefix="fixed"),
        ylabel=style.format_axis_label(result.poi, result.unit),
    )
    ax.set_title(style.escape_text(result.method))
    ax.legend()
