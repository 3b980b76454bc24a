"""The style of all plots, and helpers for labels and axes.

The settings apply only inside `bn.plot`.
"""

from collections.abc import Sequence
from typing import Any

from cycler import cycler
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

from bayesnuis.results import format_endpoint_name, format_with_unit

# Okabe and Ito's palette, which readers with any common color blindness can tell apart.
BLUE = "#0072B2"
VERMILION = "#D55E00"
GREEN = "#009E73"
PURPLE = "#CC79A7"
ORANGE = "#E69F00"
SKY_BLUE = "#56B4E9"
BLACK = "#000000"
GRAY = "#707070"
COLORS = (BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY_BLUE, BLACK)
LINE_STYLES = ("-", "--", "-.", ":")
MARKERS = ("o", "s", "^", "D", "v", "P")
BAND_COLORS = ("#607641", "#F5BB54")  # of ±1σ and ±2σ; they also differ in grayscale
REFERENCE_LINE: dict[str, Any] = {"color": GRAY, "linestyle": ":", "linewidth": 1.0, "zorder": 1}

FIGURE_SIZE = (6.4, 3.8)  # in inches
SETTINGS: dict[Any, Any] = {
    "axes.formatter.limits": (-4, 6),
    "axes.prop_cycle": cycler(color=COLORS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": "medium",
    "image.cmap": "cividis",
    "legend.fontsize": "small",
    "legend.frameon": False,
    "lines.linewidth": 1.6,
    "lines.markersize": 4.5,
    "text.parse_math": True,
    "text.usetex": False,
}

_ROW_HEIGHT = 0.28  # in inches
# Marks a figure that bayesnuis created. A user's figure is never resized.
_RESIZABLE_FIGURE_ID = "bayesnuis-figure"


def escape_text(text: object) -> str:
    """Escape ``text``, so that Matplotlib shows it literally."""
    escaped = str(text).replace("$", r"\$")
    # A legend drops a label that starts with an underscore.
    return "\N{ZERO WIDTH SPACE}" + escaped if escaped.startswith("_") else escaped


def format_axis_label(name: str, unit: str = "", prefix: str = "") -> str:
    """Build the label ``prefix name [unit]``, such as ``true mu [fb]``.

    Parameters
    ----------
    name : str
        The quantity on the axis.
    unit, prefix : str, optional
        Each is omitted if it is empty.

    Returns
    -------
    str
        The label, escaped by `escape_text`.
    """
    return escape_text(format_with_unit(f"{prefix} {name}".strip(), unit))


def format_limit_label(result: Any) -> str:
    """Return the label of an axis that shows one end of the intervals of ``result``."""
    return format_axis_label(
        result.poi, result.unit, f"{format_endpoint_name(result.level, result.kind)} on"
    )


def get_line_style(index: int) -> dict[str, Any]:
    """Return the color and line style of curve ``index``. Curves also differ in grayscale."""
    return {
        "color": COLORS[index % len(COLORS)],
        "linestyle": LINE_STYLES[index % len(LINE_STYLES)],
    }


def compute_extent(values: Sequence[float]) -> float:
    """Return a positive scale for margins: the range of ``values``, else their size, else 1."""
    return max(values) - min(values) or abs(values[0]) or 1.0


def create_axes(figure: Figure) -> Axes:
    """Add axes to an empty figure, and allow `label_rows` to resize it."""
    figure.set_gid(_RESIZABLE_FIGURE_ID)
    figure.set_size_inches(FIGURE_SIZE)
    figure.set_layout_engine("constrained")
    return figure.add_subplot()


def typeset_axis_offsets(ax: Axes) -> None:
    """Write the common factor of an axis as ×10ⁿ, only where there is one: math text is slow."""
    min_exponent, max_exponent = SETTINGS["axes.formatter.limits"]
    for axis in (ax.xaxis, ax.yaxis):
        formatter = axis.get_major_formatter()
        magnitude = max(map(abs, axis.get_view_interval()))
        has_offset = not 10 ** (min_exponent + 1) <= magnitude < 10**max_exponent
        if isinstance(formatter, ScalarFormatter) and has_offset:
            formatter.set_useMathText(True)


def label_rows(ax: Axes, names: list[str], margin_inches: float = 1.2) -> None:
    """Label the rows at y = 0, 1, ... from top to bottom.

    Parameters
    ----------
    ax : matplotlib.axes.Axes
        If it is from `create_axes`, its figure is resized to fit the rows.
    names : list of str
        The label of each row.
    margin_inches : float, default 1.2
        The height for the title, the x axis and the legend.
    """
    ax.set_yticks(range(len(names)), [escape_text(name) for name in names])
    ax.set_ylim(len(names) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)
    if isinstance(ax.figure, Figure) and ax.figure.get_gid() == _RESIZABLE_FIGURE_ID:
        ax.figure.set_size_inches(FIGURE_SIZE[0], margin_inches + _ROW_HEIGHT * len(names))
