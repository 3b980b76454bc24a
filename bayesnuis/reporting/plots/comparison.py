"""The plot of a comparison: the interval of each method, one above another."""

import math
from collections import Counter

from matplotlib.axes import Axes

from bayesnuis.diagnostics.comparison import Comparison
from bayesnuis.reporting.plots import draw, style
from bayesnuis.status import Status

_ONE_SIDED_KINDS = ("upper", "lower")
_TITLE_SUFFIXES = {True: ": they agree", False: ": they disagree", None: ""}


@draw.register(Comparison)
def _draw_comparison(result: Comparison, ax: Axes) -> None:
    """Draw each interval as a bar. An infinite end is an arrow at the edge of the axes."""
    values = [*(end for row in result.rows for end in (row.lower, row.upper)), result.estimate]
    finite_values = [value for value in values if math.isfinite(value)] or [0.0, 1.0]
    margin = 0.06 * style.compute_extent(finite_values)
    left = min(finite_values) - margin
    right = max(finite_values) + margin
    for y, row in enumerate(result.rows):
        if row.status != Status.OK:
            ax.text(left + margin, y, row.status, color=style.GRAY, style="italic", va="center")
            continue
        # A method that is known to be inaccurate is gray. The pieces are the disjoint segments of
        # the interval.
        color = style.GRAY if row.crude else style.BLUE
        for lower, upper in row.pieces:
            ax.plot([max(lower, left), min(upper, right)], [y, y], color=color)
        for end, edge, arrow in ((row.lower, left, "<"), (row.upper, right, ">")):
            x, marker = (end, "|") if math.isfinite(end) else (edge, arrow)
            ax.plot(x, y, marker=marker, markersize=8, color=color, clip_on=False)
    if math.isfinite(result.estimate):
        ax.axvline(result.estimate, **style.REFERENCE_LINE)
    style.label_rows(ax, _format_row_labels(result))
    ax.set_xlim(left - margin / 2, right + margin / 2)
    ax.set_xlabel(style.format_axis_label(result.poi, result.unit))
    ax.set_title(style.escape_text(result.title + _TITLE_SUFFIXES[result.agree]))


def _format_row_labels(result: Comparison) -> list[str]:
    """Return each method's name, with its kind of interval where the name alone would mislead."""
    kinds = {result.kind, *(row.kind for row in result.rows)}
    has_limits = not kinds.isdisjoint(_ONE_SIDED_KINDS)
    name_counts = Counter(row.method for row in result.rows)
    labels = []
    for row in result.rows:
        needs_kind = name_counts[row.method] > 1 or (has_limits and row.kind != result.kind)
        labels.append(f"{row.method}, {row.kind}" if needs_kind else row.method)
    return labels
