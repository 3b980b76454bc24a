"""Plots of the limits across the signals of a HistFactory patchset.

A *patch* is one signal hypothesis, and its *coordinates* are the values that label it, such as two
masses. An upper limit on the signal strength below 1 excludes the patch.
"""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm

from bayesnuis.diagnostics.scans.patch_scan import PatchRow, PatchScan
from bayesnuis.reporting.plots import draw, style


@draw.register(PatchScan)
def _draw_patch_scan(result: PatchScan, ax: Axes) -> None:
    """Draw a map over two coordinates, a curve over one, or else a row for each patch."""
    end_name = "lower" if result.kind == "lower" else "upper"
    limit_label = style.format_limit_label(result)
    limits = np.array([getattr(row, end_name) for row in result.rows])
    limits[~((limits > 0) & (limits < math.inf))] = np.nan
    coordinates = _find_scanned_coordinates(result.rows) if np.isfinite(limits).any() else {}
    ax.set_title(style.escape_text(result.title))
    if len(coordinates) == 2:
        _draw_limit_map(ax, coordinates, limits, limit_label)
    elif len(coordinates) == 1:
        ((label, x),) = coordinates.items()
        order = np.argsort(x)
        ax.plot(x[order], limits[order], marker="o")
        ax.axhline(1.0, **style.REFERENCE_LINE)
        ax.set(xlabel=style.format_axis_label(label), ylabel=limit_label, yscale="log")
    else:
        ax.plot(limits, np.arange(len(limits)), "o")
        ax.axvline(1.0, **style.REFERENCE_LINE)
        ax.set(xlabel=limit_label, xscale="log")
        style.label_rows(ax, [row.patch for row in result.rows])


def _find_scanned_coordinates(rows: tuple[PatchRow, ...]) -> dict[str, np.ndarray]:
    """Return the values of each label that varies among the patches, if all are numbers."""
    columns = {label: [row.values[label] for row in rows] for label in rows[0].values}
    varying_columns = {label: values for label, values in columns.items() if len(set(values)) > 1}
    if any(isinstance(value, str) for values in varying_columns.values() for value in values):
        return {}
    return {label: np.array(values, dtype=float) for label, values in varying_columns.items()}


def _draw_limit_map(
    ax: Axes, coordinates: dict[str, np.ndarray], limits: np.ndarray, limit_label: str
) -> None:
    """Draw the limits as colored points, and the contour on which the limit is 1."""
    (x_label, x), (y_label, y) = coordinates.items()
    has_limit = np.isfinite(limits)
    ax.use_sticky_edges = False  # or the contour would remove the margins of the axes
    points = ax.scatter(
        x[has_limit], y[has_limit], c=limits[has_limit], norm=LogNorm(), s=45, zorder=2
    )
    ax.figure.colorbar(points, ax=ax, label=limit_label)
    ax.set(xlabel=style.format_axis_label(x_label), ylabel=style.format_axis_label(y_label))
    if not has_limit.all():
        ax.plot(x[~has_limit], y[~has_limit], "x", color=style.GRAY, label="no limit")
    # Collinear points cannot be triangulated.
    positions = np.column_stack([x, y])[has_limit]
    dimension_count = np.linalg.matrix_rank(positions - positions[0])
    if dimension_count == 2 and limits[has_limit].min() < 1 < limits[has_limit].max():
        ax.tricontour(
            x[has_limit], y[has_limit], np.log(limits[has_limit]), [0.0], colors=style.VERMILION
        )
        # An empty line gives the contour an entry in the legend.
        ax.plot([], [], color=style.VERMILION, label="limit = 1")
    if ax.get_legend_handles_labels()[0]:
        ax.legend()
