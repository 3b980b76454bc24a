"""Plots of repeated experiments: their intervals, a calibrated level, and posterior ranks."""

import numpy as np
from matplotlib.axes import Axes

from bayesnuis.diagnostics.coverage.calibration import Calibration
from bayesnuis.diagnostics.coverage.ladder import Ladder
from bayesnuis.diagnostics.coverage.rank_calibration import RankCalibration
from bayesnuis.diagnostics.coverage.verdicts import ERROR_RATE
from bayesnuis.reporting.plots import draw, style
from bayesnuis.results import format_percent


@draw.register(Ladder)
def _draw_ladder(result: Ladder, ax: Axes) -> None:
    """Draw the interval of each experiment, colored by whether it contains the true value."""
    experiment, lower, upper = np.array([(r.experiment, r.lower, r.upper) for r in result.rows]).T
    values = np.concatenate([lower, upper, [result.truth]])
    finite_values = values[np.isfinite(values)].tolist()
    margin = 0.04 * style.compute_extent(finite_values)
    y_min = min(finite_values) - margin
    y_max = max(finite_values) + margin
    is_covering = np.array([row.outcome == "covers" for row in result.rows])
    is_missing = np.isnan(lower)
    for mask, color, label in (
        (is_covering, style.SKY_BLUE, "covers"),
        (~is_covering & ~is_missing, style.VERMILION, "misses"),
    ):
        if mask.any():
            visible_ends = np.clip([lower[mask], upper[mask]], y_min, y_max)
            ax.vlines(experiment[mask], *visible_ends, color=color, linewidth=1.1, label=label)
    if is_missing.any():
        y = np.full(is_missing.sum(), result.truth)
        ax.plot(experiment[is_missing], y, "x", color=style.BLACK, label="empty or no interval")
    ax.axhline(result.truth, color=style.BLACK, linewidth=1.0)
    ax.set_ylim(y_min, y_max + 3 * margin)  # with space for the legend
    ax.set_xlabel("experiment")
    ax.set_ylabel(style.format_axis_label(result.poi, result.unit))
    ax.set_title(style.escape_text(result.title))
    ax.legend(ncols=3, loc="upper right", borderpad=0)


@draw.register(Calibration)
def _draw_calibration(result: Calibration, ax: Axes) -> None:
    """Draw the lowest coverage against the nominal level, and mark the calibrated level."""
    # `tried` has the nominal levels that were evaluated, and `floors` the lowest coverage at each.
    ax.plot(result.tried, result.floors, marker=".", label=style.escape_text(result.method))
    ax.plot(result.nominal, result.after, "o", label=f"nominal level {result.nominal:.4g}")
    ax.axhline(result.level, **style.REFERENCE_LINE)
    ax.axline((result.level, result.level), slope=1, **style.REFERENCE_LINE)
    ax.set_xlabel("nominal level")
    ax.set_ylabel("lowest coverage")
    ax.set_title(style.escape_text(result.title))
    ax.legend()


@draw.register(RankCalibration)
def _draw_rank_calibration(result: RankCalibration, ax: Axes) -> None:
    """Draw the empirical CDF of the ranks minus the uniform CDF, within Kolmogorov's band."""
    from scipy import stats

    toy_count = len(result.ranks)
    half_width = stats.kstwo.isf(ERROR_RATE, toy_count)
    band_label = f"{format_percent(1 - ERROR_RATE)} band"
    ax.axhspan(-half_width, half_width, color=style.SKY_BLUE, alpha=0.25, lw=0, label=band_label)
    # A rank is the posterior CDF at the true value. The ranks are sorted, and are uniform if the
    # posterior is calibrated.
    empirical_cdf = (np.arange(toy_count) + 0.5) / toy_count
    ax.plot(result.ranks, empirical_cdf - result.ranks, label=f"p = {result.p:.2g}")
    ax.axhline(0.0, **style.REFERENCE_LINE)
    ax.set_xlim(0, 1)
    ax.margins(y=0.25)
    ax.set_xlabel("posterior CDF at the true value")
    ax.set_ylabel("share of toys below, less expected")
    ax.set_title(style.escape_text(result.title))
    ax.legend()
