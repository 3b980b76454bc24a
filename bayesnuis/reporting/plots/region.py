"""MINOS contours as lines over shaded credible regions.

Each row of a `Region` is one method at one level. Its ``rings`` are its closed outlines, and its
``ranges`` are its extents along both axes. An *open* region has an infinite extent.
"""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import PathPatch
from matplotlib.path import Path

from bayesnuis.diagnostics.regions.result import Region
from bayesnuis.reporting.plots import draw, style
from bayesnuis.results import format_percent


@draw.register(Region)
def _draw_region(result: Region, ax: Axes) -> None:
    """Draw each MINOS contour as a line, over each credible region as a shaded area."""
    levels = sorted({row.level for row in result.rows})
    contours = [row for row in result.rows if row.rings]
    # Draw the credible regions first, and then the MINOS contours.
    for row in sorted(contours, key=lambda row: (row.method == "MINOS", row.level)):
        level_index = levels.index(row.level)
        if row.method == "MINOS":
            line_style = style.LINE_STYLES[level_index % len(style.LINE_STYLES)]
            options = {
                "fill": False,
                "edgecolor": style.VERMILION,
                "linestyle": line_style,
                "zorder": 3,
            }
            options["linewidth"] = 1.6
        else:
            fill_color = (style.BLUE, 0.35 / (1 + level_index))
            options = {"facecolor": fill_color, "edgecolor": style.BLUE, "linewidth": 0.6}
        outline = Path.make_compound_path(*(Path(ring, closed=True) for ring in row.rings))
        label = style.escape_text(f"{row.method}, {format_percent(row.level)}")
        ax.add_patch(PathPatch(outline, label=label, **options))
    ax.plot(*result.best, "+", color=style.BLACK, markersize=9, label="best fit", zorder=4)
    ax.autoscale_view()

    # An open region would stretch the axes until nothing else could be seen.
    for axis, limit_option in enumerate(("xlim", "ylim")):
        ends = np.array([row.ranges[axis] for row in contours])  # shape (contour_count, 2)
        if np.isinf(ends).any() and np.isfinite(ends).any():
            finite_ends = np.append(ends[np.isfinite(ends)], result.best[axis])
            # The (lower, upper) margins: wide on an open side, and narrow on a closed one.
            margins = np.where(np.isinf(ends).any(axis=0), 4.0, 0.05) * np.ptp(finite_ends)
            if margins.all():
                ax.set(
                    **{
                        limit_option: (
                            finite_ends.min() - margins[0],
                            finite_ends.max() + margins[1],
                        )
                    }
                )
    x_label, y_label = (
        style.format_axis_label(name, result.unit if name == result.poi else "")
        for name in result.parameters
    )
    ax.set(xlabel=x_label, ylabel=y_label)
    ax.legend(loc="upper left", bbox_to_anchor=(1.0, 1.0))
