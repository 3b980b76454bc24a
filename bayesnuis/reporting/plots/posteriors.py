"""Plots of posteriors, priors and Bayes factors."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from bayesnuis import validation
from bayesnuis.bayes.posterior import Posterior, PosteriorCurve
from bayesnuis.hypotheses.model_comparison.bayes_factor import BayesFactor
from bayesnuis.reporting.plots import draw, style
from bayesnuis.results import format_percent

# The y axis extends to at most this multiple of the maximum away from the outer 4% of a curve.
_MAX_EDGE_HEIGHT_RATIO = 1.6


def draw_densities(
    curves: Sequence[PosteriorCurve], ax: Axes, *, show_priors: bool = False
) -> None:
    """Draw several posterior densities, or their priors, on the same axes.

    Parameters
    ----------
    curves : sequence of PosteriorCurve
        Posteriors of one POI.
    ax : matplotlib.axes.Axes
    show_priors : bool, default False
        Draw the priors instead, each scaled to 1 at the median of the first posterior.
    """
    if not curves:
        ax.text(0.5, 0.5, "No prior gives a posterior.", ha="center", transform=ax.transAxes)
        return
    median = float(np.interp(0.5, curves[0].cdf, curves[0].x))
    peak_heights = []
    for index, curve in enumerate(curves):
        y = curve.pdf
        if show_priors:
            y = curve.prior_density / (np.interp(median, curve.x, curve.prior_density) or 1.0)
        ax.plot(curve.x, y, label=style.escape_text(curve.prior), **style.get_line_style(index))
        # A density that is infinite at a bound must not flatten the others.
        interior = y[len(y) // 25 : -len(y) // 25]
        peak_heights.append(min(y.max(), _MAX_EDGE_HEIGHT_RATIO * interior.max()))
    x_min, x_max = min(c.x[0] for c in curves), max(c.x[-1] for c in curves)
    ax.set_xlim(x_min - 0.002 * (x_max - x_min), x_max)  # curves stop just short of a bound
    ax.set_ylim(0, 1.1 * max(peak_heights))
    ax.set_xlabel(style.format_axis_label(curves[0].poi, curves[0].unit))
    ax.set_ylabel(
        "prior density (1 at the posterior median)" if show_priors else "posterior density"
    )
    ax.legend(title="prior", loc="upper right")


@draw.register(PosteriorCurve)
def _draw_posterior_curve(result: PosteriorCurve, ax: Axes, *, view: str = "posterior") -> None:
    draw_densities(
        [result],
        ax,
        show_priors=validation.validate_choice(view, ("posterior", "prior"), "view") == "prior",
    )


@draw.register(Posterior)
def _draw_posterior(
    result: Posterior,
    ax: Axes,
    *,
    level: float | None = None,
    kind: str = "central",
    view: str = "posterior",
) -> None:
    """Draw the density, and shade the credible interval if a ``level`` is given."""
    interval = None if level is None else result.interval(level, kind=kind)
    curve = result.summary()
    draw(curve, ax, view=view)
    if interval is None or view != "posterior":
        return
    label = f"{format_percent(interval.level)} {interval.kind}"
    for lower, upper in interval.pieces:
        x = np.linspace(max(lower, curve.x[0]), min(upper, curve.x[-1]), 200)
        ax.fill_between(
            x,
            np.interp(x, curve.x, curve.pdf),
            color=style.BLUE,
            alpha=0.2,
            linewidth=0,
            label=label,
        )
        label = ""  # only the first segment of the interval has a legend entry
    ax.legend(loc="upper right")


@draw.register(BayesFactor)
def _draw_bayes_factor(result: BayesFactor, ax: Axes) -> None:
    """Draw the Bayes factor against the width of the prior, with 1/p for comparison."""
    ln_10 = math.log(10)
    widths = [row["width"] for row in result.scan]
    log10_values, log10_errors = (
        np.array([row[key] for row in result.scan]) / ln_10 for key in ("log_value", "log_error")
    )
    ax.errorbar(widths, log10_values, log10_errors, label="Bayes factor", **style.get_line_style(0))
    ax.plot(
        [1],
        [result.log_value / ln_10],
        "o",
        color=style.BLUE,
        label=style.escape_text(result.prior),
    )
    if result.p > 0:
        ax.axhline(
            -math.log10(result.p), label=f"1/p (Z = {result.z:.2f})", **style.get_line_style(1)
        )
    ax.axhline(0, **style.REFERENCE_LINE)
    ax.set_xscale("log")
    ax.set_xlabel("width of the prior, relative to the one given")
    ax.set_ylabel(r"$\log_{10} B_{10}$")
    ax.legend()
