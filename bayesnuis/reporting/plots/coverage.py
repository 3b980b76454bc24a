"""Plots of a coverage study: curves against the true value, and a map over a nuisance value.

A `CoverageRow` is the coverage of one method and level at one true point: ``truth`` is the true
POI, and ``nuisance`` has the true nuisance parameters. A *finding* summarizes one method and level
over all points, and a *verdict* says whether a point covers, under-covers or is undecided.
"""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm

from bayesnuis import validation
from bayesnuis.diagnostics.coverage.result import (
    Coverage,
    CoverageRow,
    decide_point,
    get_method_key,
)
from bayesnuis.diagnostics.coverage.verdicts import UNDECIDED, UNDER_COVERS
from bayesnuis.errors import ModelError
from bayesnuis.reporting.plots import draw, style
from bayesnuis.results import format_percent

# With more curves for one method, a map is clearer.
_MAX_CURVE_COUNT = 6
# With more points on a curve, its markers would overlap, and are drawn as dots.
_MAX_MARKER_COUNT = 60
_MAX_LEGEND_ROW_COUNT = 7
# A smaller fraction of failed toys gives a band that is too thin to see.
_MIN_VISIBLE_FRACTION = 1e-4
# Keeps the color scale valid if every cell equals the level.
_MIN_COLOR_HALF_RANGE = 1e-6


@draw.register(Coverage)
def _draw_coverage(
    result: Coverage,
    ax: Axes,
    *,
    view: str | None = None,
    method: str | None = None,
    level: float | None = None,
    nuisance: str | None = None,
) -> None:
    """Draw the ``view`` ``"curves"`` or ``"map"``.

    ``method`` and ``level`` select rows, and ``nuisance`` selects the parameter on an axis.
    """
    rows = _select_rows(result, method, level)
    scanned_names = _find_scanned_names(rows)
    truth_count = len({row.truth for row in rows})
    if view is None:
        setting_count = len({tuple(row.nuisance.values()) for row in rows})
        view = "map" if truth_count > 1 and setting_count > _MAX_CURVE_COUNT else "curves"
    view = validation.validate_choice(view, ("curves", "map"), "view")
    axis_nuisance = ""
    if scanned_names:
        axis_nuisance = validation.validate_choice(
            nuisance or scanned_names[0], scanned_names, "nuisance"
        )
    elif view == "map" or nuisance is not None:
        raise ModelError("the study scans no nuisance parameter; give nuisance= to bn.coverage")
    if view == "map":
        _draw_map(result, rows, axis_nuisance, ax)
    else:
        _draw_curves(result, rows, axis_nuisance if truth_count == 1 else "", ax)


def _select_rows(result: Coverage, method: str | None, level: float | None) -> list[CoverageRow]:
    """Return the rows with this ``method`` and ``level``; ``None`` selects all."""
    rows = list(result.rows)
    if method is not None:
        method = validation.validate_choice(
            method, dict.fromkeys(row.method for row in rows), "method"
        )
    if level is not None and level not in result.levels:
        raise ModelError(f"the study has no level {level!r}; it has {result.levels}")
    return [row for row in rows if method in (None, row.method) and level in (None, row.level)]


def _find_scanned_names(rows: list[CoverageRow]) -> list[str]:
    """Return the nuisance parameters whose true value differs among ``rows``."""
    return [name for name in rows[0].nuisance if len({row.nuisance[name] for row in rows}) > 1]


def _decide_points(result: Coverage, rows: list[CoverageRow]) -> np.ndarray:
    """Return the verdict at each row's point, by the tests that the study's findings use."""
    findings = {get_method_key(finding.worst): finding for finding in result.findings}
    verdicts = []
    for row in rows:
        finding = findings[get_method_key(row)]
        verdicts.append(decide_point(row, finding.points, finding.look_count))
    return np.array(verdicts)


def _group_into_curves(
    result: Coverage, rows: list[CoverageRow], x_nuisance: str
) -> dict[str, list[CoverageRow]]:
    """Group ``rows`` by their label, which names the method and all else that varies but x."""
    has_several_kinds = len({row.kind for row in result.rows}) > 1
    other_names = [name for name in _find_scanned_names(rows) if name != x_nuisance]
    curves: dict[str, list[CoverageRow]] = {}
    for row in rows:
        label_parts = [row.method]
        if has_several_kinds:
            label_parts.append(row.kind)
        if len(result.levels) > 1:
            label_parts.append(format_percent(row.level))
        label_parts.extend(f"{name} = {row.nuisance[name]:g}" for name in other_names)
        curves.setdefault(", ".join(label_parts), []).append(row)
    return curves


def _draw_curves(result: Coverage, rows: list[CoverageRow], x_nuisance: str, ax: Axes) -> None:
    """Draw coverage against the parameter ``x_nuisance`` or, if that is empty, against the POI."""

    def get_x(row: CoverageRow) -> float:
        return row.nuisance[x_nuisance] if x_nuisance else row.truth

    curves = _group_into_curves(result, rows, x_nuisance)
    # If a method has an exact saw-tooth curve, it replaces the lines between the markers.
    exact_curves = {get_method_key(curve): curve for curve in result.teeth}
    for index, (label, curve_rows) in enumerate(curves.items()):
        points = sorted((get_x(r), r.coverage, r.coverage_max, r.error) for r in curve_rows)
        x, coverage, max_coverage, error = np.array(points).T
        line_style = style.get_line_style(index)
        color = line_style["color"]
        if (exact_curve := exact_curves.get(get_method_key(curve_rows[0]))) is not None:
            ax.plot(exact_curve.truth, exact_curve.coverage, color=color, linewidth=1.1)
            line_style["linestyle"] = "none"
        ax.errorbar(
            x,
            coverage,
            None if result.exact else error,
            marker=style.MARKERS[index % len(style.MARKERS)]
            if len(x) <= _MAX_MARKER_COUNT
            else ".",
            linewidth=1.1,
            label=style.escape_text(label),
            **line_style,
        )
        # The band reaches the coverage that would result if every failed toy covered.
        if (max_coverage - coverage > _MIN_VISIBLE_FRACTION).any():
            band_label = style.escape_text(f"{label}: failed or improper")
            ax.fill_between(
                x, coverage, max_coverage, color=color, alpha=0.2, lw=0, label=band_label
            )

    if not result.exact:
        # Circle the points whose under-coverage is significant.
        failing_indices = np.flatnonzero(_decide_points(result, rows) == UNDER_COVERS)
        if failing_indices.size:
            x, coverage = np.array([(get_x(rows[i]), rows[i].coverage) for i in failing_indices]).T
            ring: dict[str, Any] = {"color": style.BLACK, "fillstyle": "none", "markersize": 11}
            ax.plot(x, coverage, "o", label=UNDER_COVERS, **ring)
    for level in dict.fromkeys(row.level for row in rows):
        ax.axhline(level, **style.REFERENCE_LINE)
    ax.set_ylim(top=min(ax.get_ylim()[1], 1.0 + 0.03 * np.ptp(ax.get_ylim())))
    x_unit = "" if x_nuisance else result.unit
    ax.set_xlabel(style.format_axis_label(x_nuisance or result.poi, x_unit, "true"))
    ax.set_ylabel("coverage")
    ax.set_title(style.escape_text(result.title))
    ax.legend(ncols=1 + len(curves) // _MAX_LEGEND_ROW_COUNT)


def _draw_map(result: Coverage, rows: list[CoverageRow], y_nuisance: str, ax: Axes) -> None:
    """Map the first method and level. A cell is the minimum over any other scanned parameters."""
    first_row = rows[0]
    level = first_row.level
    rows = [row for row in rows if get_method_key(row) == get_method_key(first_row)]
    x, x_indices = np.unique([row.truth for row in rows], return_inverse=True)
    y, y_indices = np.unique([row.nuisance[y_nuisance] for row in rows], return_inverse=True)
    # Each cell takes the minimum over the rows that have its indices.
    coverage = np.ones((len(y), len(x)))
    np.minimum.at(coverage, (y_indices, x_indices), [row.coverage for row in rows])

    norm = CenteredNorm(level, max(np.abs(coverage - level).max(), _MIN_COLOR_HALF_RANGE))
    mesh = ax.pcolormesh(x, y, coverage, shading="nearest", cmap="RdBu", norm=norm)
    label = "lowest coverage" if len(_find_scanned_names(rows)) > 1 else "coverage"
    colorbar_ax = ax.figure.colorbar(mesh, ax=ax, label=label).ax
    colorbar_ax.set_ylim(*np.clip(colorbar_ax.get_ylim(), 0.0, 1.0))
    colorbar_ax.axhline(level, color=style.BLACK, linewidth=1.0)
    ax.set_xlabel(style.format_axis_label(result.poi, result.unit, "true"))
    ax.set_ylabel(style.format_axis_label(y_nuisance, prefix="true"))

    if not result.exact:
        # A color may be a fluctuation, so the cells show their verdict.
        verdicts = _decide_points(result, rows)
        for verdict, marker in ((UNDER_COVERS, "x"), (UNDECIDED, ".")):
            mask = verdicts == verdict
            if mask.any():
                centers = x[x_indices[mask]], y[y_indices[mask]]
                ax.plot(*centers, marker, color=style.BLACK, markersize=4, label=verdict)
                ax.legend(ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.15))
    color_key = "red under-covers" if result.exact else "red is below the level"
    title = f"{first_row.method}, {format_percent(level)} {first_row.kind}: {color_key}"
    ax.set_title(style.escape_text(title))
