"""Plots of a sensitivity study, which repeats an interval under several priors.

The ``view`` selects one of:

- ``"intervals"``: the interval under each variation of the priors.
- ``"posteriors"`` and ``"priors"``: the densities of the POI.
- ``"volume"``: the marginal likelihood against the profile likelihood.
- ``"exponents"`` and ``"cutoffs"``: the ends of the interval against the exponent of a power-law
  prior, or against the cutoff of the prior.
"""

import math
from typing import NamedTuple

from matplotlib.axes import Axes

from bayesnuis import validation
from bayesnuis.diagnostics.sensitivity import variations
from bayesnuis.diagnostics.sensitivity.result import Sensitivity
from bayesnuis.errors import ModelError
from bayesnuis.reporting.plots import draw, style
from bayesnuis.reporting.plots.posteriors import draw_densities
from bayesnuis.status import Status

VIEWS = ("intervals", "posteriors", "priors", "volume", "exponents", "cutoffs")


@draw.register(Sensitivity)
def _draw_sensitivity(result: Sensitivity, ax: Axes, *, view: str = "intervals") -> None:
    view = validation.validate_choice(view, VIEWS, "view")
    if view == "intervals":
        _draw_intervals(result, ax)
    elif view == "volume":
        _draw_volume_effect(result, ax)
    elif view in ("posteriors", "priors"):
        draw_densities(result.posteriors, ax, show_priors=view == "priors")
    else:
        _draw_prior_scan(result, ax, view)


class _Bar(NamedTuple):
    """The interval in one row of the plot. Unless ``status`` is OK, it is shown as that text."""

    label: str
    lower: float
    upper: float
    status: str
    color: str


def _draw_intervals(result: Sensitivity, ax: Axes) -> None:
    """Draw each row's interval as a bar, with one color for each type of variation."""
    choices = list(dict.fromkeys(row.choice for row in result.rows))
    bars = [
        _Bar(row.name, row.lower, row.upper, row.status, style.COLORS[choices.index(row.choice)])
        for row in result.rows
    ]
    if minos := result.anchor:
        bars.append(_Bar("MINOS (no prior)", minos.lower, minos.upper, Status.OK, style.BLACK))
    ends = [end for bar in bars for end in (bar.lower, bar.upper)]
    finite_ends = [end for end in ends if math.isfinite(end)] or [0.0, 1.0]
    margin = 0.06 * style.compute_extent(finite_ends)
    # A bar with an infinite end extends visibly past the others.
    left = min(finite_ends) - (5 * margin if -math.inf in ends else margin)
    right = max(finite_ends) + (5 * margin if math.inf in ends else margin)
    for y, bar in enumerate(bars):
        if bar.status == Status.OK:
            x = [max(bar.lower, left), min(bar.upper, right)]
            ax.plot(x, [y, y], "|-", color=bar.color, markersize=8)
        else:
            ax.text(left + margin, y, bar.status, va="center", color=style.GRAY, style="italic")
    # Vertical lines mark the first valid interval, with which the others are compared.
    baseline_ends = next(((bar.lower, bar.upper) for bar in bars if bar.status == Status.OK), ())
    for end in baseline_ends:
        if math.isfinite(end):
            ax.axvline(end, **style.REFERENCE_LINE)
    style.label_rows(ax, [bar.label for bar in bars])
    ax.set_xlim(left, right)
    ax.set_xlabel(style.format_axis_label(result.poi, result.unit, f"{result.subject} on"))


def _draw_volume_effect(result: Sensitivity, ax: Axes) -> None:
    """Draw the marginal and the profile likelihood, each with the end of its interval."""
    volume = result.volume
    if volume is None:
        raise ModelError("this view needs nuisance parameters and a result under the flat prior")
    curves = (
        ("marginal", volume.marginal, volume.marginal_end),
        ("profile", volume.profile, volume.profile_end),
    )
    for index, (name, y, end) in enumerate(curves):
        ax.plot(volume.x, y, label=f"{name} likelihood", **style.get_line_style(index))
        ax.axvline(end, **{**style.REFERENCE_LINE, "color": style.COLORS[index]})
    ax.set_ylim(0, 1.05)
    ax.set_xlabel(style.format_axis_label(result.poi, result.unit))
    ax.set_ylabel("likelihood relative to its peak")
    ax.legend()


def _draw_prior_scan(result: Sensitivity, ax: Axes, view: str) -> None:
    """Draw the ends of the interval against the prior's exponent or its cutoff."""
    choice = variations.EXPONENT if view == "exponents" else variations.CUTOFF
    rows = sorted((row for row in result.rows if row.choice == choice), key=lambda row: row.setting)
    if not rows:
        raise ModelError(f"this view needs bn.sensitivity(..., {view}=True)")
    end_names = [result.kind] if result.kind in ("upper", "lower") else ["upper", "lower"]
    for index, end in enumerate(end_names):
        values, errors = [getattr(row, end) for row in rows], [row.error for row in rows]
        ax.errorbar(
            [row.setting for row in rows],
            values,
            errors,
            marker="o",
            label=f"{end} end",
            **style.get_line_style(index),
        )
    if view == "cutoffs" and rows[0].setting > 0:
        ax.set_xscale("log")
    exponent_label = style.escape_text(f"exponent α of the prior {result.poi}^α")
    ax.set_xlabel(
        exponent_label
        if view == "exponents"
        else style.format_axis_label(result.poi, result.unit, "cutoff on")
    )
    ax.set_ylabel(style.format_axis_label(result.poi, result.unit))
    ax.legend()
