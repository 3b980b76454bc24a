"""Plots of significances, of tests of two hypotheses, and of data against the fitted model.

`bayesnuis.plot` calls the function that is registered here for the type of a result, and passes
its ``view`` option. Each function draws on the Matplotlib axes ``ax``.

Notation:

- H0, H1: the null and the alternative hypothesis
- t = −2 ln(L₀/L₁): the test statistic, from their likelihoods; large values favor H1
- p0, p1: the p-values P(t ≥ observed | H0) and P(t ≤ observed | H1)
- Z: the significance, which is a one-sided p-value expressed in Gaussian standard deviations
"""

import math

import numpy as np
from matplotlib.axes import Axes
from scipy import special

from bayesnuis import validation
from bayesnuis.hypotheses.goodness_of_fit.result import GoodnessOfFit, Spectrum
from bayesnuis.hypotheses.model_comparison.results import HypothesisScan, HypothesisTest
from bayesnuis.hypotheses.significance.significance import Significance
from bayesnuis.numerics.arrays import Floats
from bayesnuis.reporting.plots import draw, style
from bayesnuis.status import Status
from bayesnuis.toys.p_values import PValue

# With more bins their labels would overlap, so the axis shows indices.
_MAX_TICK_LABEL_COUNT = 24
# Labels are rotated if they have more characters in total than fit along the axis.
_MAX_HORIZONTAL_CHARACTERS = 50
# The y axis is logarithmic if the largest fitted value exceeds the smallest by a larger factor.
_MAX_LINEAR_RATIO = 300
# The thresholds for "evidence" and "observation", in standard deviations.
_SIGNIFICANCE_THRESHOLDS = (3, 5)
# The Z axis extends at least this far, so that the first threshold is visible.
_MIN_Z_AXIS_END = 3.3
# The power curve starts at the size of a test with a 5σ threshold.
_MIN_TEST_SIZE = special.ndtr(-5.0)
# The axes of the p0–p1 plot start a decade below the smaller p-value, clipped to this range.
_P_AXIS_START_RANGE = (1e-16, 1e-3)
# The p0–p1 plot shades the region in which CLs = p1 / (1 − p0) is below this value.
_CLS_THRESHOLD = 0.05
# The y axis is extended by this factor, to leave space for a legend above the histograms.
_LEGEND_SPACE_FACTOR = 1.25
# A periodic scan is closed if the gap at its end is at most this multiple of its largest step.
_MAX_CLOSING_GAP_RATIO = 1.01

_STATISTIC_LABEL = r"$-2 \ln (L_0 / L_1)$"


@draw.register(Significance)
def _draw_significance(result: Significance, ax: Axes) -> None:
    """Draw the observed and expected Z of each test, with its p-value in the right margin."""
    style.label_rows(ax, [row.test for row in result.rows])
    p_values = [row.observed for row in result.rows]
    y = np.arange(len(result.rows))
    z = np.array([p_value.z for p_value in p_values])
    z_errors = np.array([p_value.z_error for p_value in p_values])
    expected_z = np.array([row.expected.z for row in result.rows])
    # A test with too few simulated data sets in the tail gives only a lower bound on Z.
    is_bound = np.array([p_value.bound for p_value in p_values])
    is_estimate = np.isfinite(z) & ~is_bound

    ax.errorbar(
        z[is_estimate],
        y[is_estimate],
        xerr=z_errors[is_estimate],
        fmt="o",
        color=style.BLUE,
        label="observed",
    )
    if is_bound.any():
        ax.plot(z[is_bound], y[is_bound], ">", color=style.BLUE, markersize=7, label="lower bound")
    if np.isfinite(expected_z).any():
        label = style.escape_text(f"expected at {result.poi} = {result.signal:g}")
        ax.plot(expected_z, y, "s", color=style.VERMILION, markerfacecolor="none", label=label)
    for row_index, p_value in enumerate(p_values):
        ax.annotate(
            _format_p_value_label(p_value),
            (1.01, row_index),  # just outside the right edge of the axes
            xycoords=("axes fraction", "data"),
            va="center",
            size="small",
        )

    ax.margins(x=0.1)
    x_min, x_max = ax.get_xlim()
    ax.set_xlim(min(x_min, 0.0), max(x_max, _MIN_Z_AXIS_END))
    for threshold in _SIGNIFICANCE_THRESHOLDS:
        if threshold < ax.get_xlim()[1]:
            ax.axvline(threshold, **style.REFERENCE_LINE)
    ax.set_xlabel(style.escape_text(f"Z against {result.poi} = {result.null:g}"))
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3)


def _format_p_value_label(p_value: PValue) -> str:
    """Format a label such as ``p = 0.012``, ``p < 0.001`` or ``p failed``."""
    p_text = p_value.format_columns().get("p", p_value.status)
    if p_value.status != Status.OK:
        return f"p {p_text}"
    return f"p {_add_equals_sign(p_text, p_value.bound)}"


def _add_equals_sign(p_text: str, is_bound: bool) -> str:
    """Prefix a formatted p-value with ``=``, unless it is a bound, which starts with ``<``."""
    return p_text if is_bound else f"= {p_text}"


@draw.register(HypothesisTest)
def _draw_hypothesis_test(result: HypothesisTest, ax: Axes, *, view: str = "distributions") -> None:
    """Draw a test of H0 against H1, in the ``view`` "distributions", "power" or "p0-p1"."""
    views = {"distributions": _draw_distributions, "power": _draw_power, "p0-p1": _draw_p0_p1}
    draw_view = views[validation.validate_choice(view, views, "view")]
    draw_view(result, ax)


def _draw_distributions(result: HypothesisTest, ax: Axes) -> None:
    """Draw the histogram of t under each hypothesis, with a Gaussian of equal mean and width."""
    edges = result.edges
    x = np.linspace(edges[0], edges[-1], num=300)
    for index in (0, 1):  # H0 and H1
        distribution = result.spreads[index]
        p_value = result.tails[index]
        color = style.COLORS[index]
        p_text = _add_equals_sign(p_value.format_columns()["p"], p_value.bound)
        label = f"under H{index}: $p_{index}$ {p_text}"
        ax.stairs(distribution.density, edges, fill=True, color=color, alpha=0.35, label=label)
        if 0 < distribution.sd < math.inf:
            gaussian = np.exp(-0.5 * ((x - distribution.mean) / distribution.sd) ** 2)
            normalization = distribution.sd * math.sqrt(2 * math.pi)
            ax.plot(x, gaussian / normalization, "--", color=color, lw=1.2)
    # An empty line gives the two Gaussians one entry in the legend.
    ax.plot([], [], "--", color=style.GRAY, lw=1.2, label="Gaussian approximations")
    if math.isfinite(result.statistic):
        ax.axvline(result.statistic, color=style.BLACK, ymax=0.8, label="observed")
    ax.set(xlabel=_STATISTIC_LABEL, ylabel="probability density")
    ax.set_ylim(0, _LEGEND_SPACE_FACTOR * ax.get_ylim()[1])
    ax.legend(ncols=2, loc="upper left")


def _draw_power(result: HypothesisTest, ax: Axes) -> None:
    """Draw the power, P(reject H0 | H1), against the size of the test, α = P(reject H0 | H0)."""
    under_h0, under_h1 = result.spreads  # the distributions of t
    alpha = np.geomspace(_MIN_TEST_SIZE, 1, num=400)
    ax.plot(alpha, result.power(alpha), color=style.BLUE, label="toys" if result.toys else "exact")
    if 0 < under_h1.sd < math.inf and math.isfinite(under_h0.sd):
        # H0 is rejected if t exceeds the critical value. `ndtr` is the standard normal CDF, and
        # `ndtri` its inverse.
        critical_value = under_h0.mean - under_h0.sd * special.ndtri(alpha)
        power = special.ndtr((under_h1.mean - critical_value) / under_h1.sd)
        ax.plot(alpha, power, "--", color=style.GRAY, label="Gaussian approximation")
    ax.set(xscale="log", xlabel="size α", ylabel="power 1 − β", ylim=(0, 1.02))
    ax.legend()


def _draw_p0_p1(result: HypothesisTest, ax: Axes) -> None:
    """Draw the p-value under H1 against that under H0 (Demortier and Lyons, arXiv:1408.6123)."""
    under_h0, under_h1 = result.spreads  # the distributions of t
    min_p_value = np.clip(min(result.p0, result.p1) / 10, *_P_AXIS_START_RANGE)
    p0 = np.geomspace(min_p_value, 1, num=200)
    max_excluded_p1 = _CLS_THRESHOLD * (1 - p0)
    label = f"CLs < {_CLS_THRESHOLD}"
    ax.fill_between(p0, 0, max_excluded_p1, color=style.ORANGE, alpha=0.25, lw=0, label=label)

    # The p-values that each value of t would give. Exact results are discrete, so they get markers.
    possible_p0, possible_p1 = under_h0.above, under_h1.below
    line_format = "-" if result.toys else ".-"
    ax.plot(possible_p0, possible_p1, line_format, color=style.BLUE, label="possible outcomes")
    # If t has the same distribution under both hypotheses, then p1 = 1 − p0.
    ax.plot(p0, 1 - p0, label="no separation", **style.REFERENCE_LINE)
    observed = np.maximum([result.p0, result.p1], min_p_value)
    ax.plot(*observed, "*", color=style.BLACK, markersize=11, label="observed", clip_on=False)

    ax.set(xscale="log", yscale="log", xlim=(min_p_value, 1), ylim=(min_p_value, 1))
    ax.set(xlabel="$p_0$", ylabel="$p_1$")
    ax.legend(loc="best")


@draw.register(HypothesisScan)
def _draw_hypothesis_scan(result: HypothesisScan, ax: Axes, *, view: str = "statistic") -> None:
    """Draw t (``view="statistic"``) or Z (``"significance"``) against the scanned parameter."""
    x, tests = _sort_scan_points(result)
    if validation.validate_choice(view, ("statistic", "significance"), "view") == "statistic":
        for index in (0, 1):  # H0 and H1
            mean = np.array([test.spreads[index].mean for test in tests])
            sd = np.array([test.spreads[index].sd for test in tests])
            color = style.COLORS[index]
            ax.fill_between(x, mean - sd, mean + sd, color=color, alpha=0.25, lw=0)
            ax.plot(x, mean, color=color, linestyle="--", label=f"under H{index}, ±1σ")
        ax.plot(x, [test.statistic for test in tests], ".-", color=style.BLACK, label="observed")
        ax.set_ylabel(_STATISTIC_LABEL)
    else:
        ax.plot(x, [test.z0 for test in tests], label="against H0", **style.get_line_style(0))
        ax.plot(x, [test.z1 for test in tests], label="against H1", **style.get_line_style(1))
        expected_z = [test.expected_z0 for test in tests]
        ax.plot(x, expected_z, label="against H0, median if H1", **style.get_line_style(2))
        ax.set_ylabel("Z")
    ax.axhline(0, **style.REFERENCE_LINE)
    ax.set_xlabel(style.format_axis_label(result.parameter))
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3)


def _sort_scan_points(result: HypothesisScan) -> tuple[Floats, list[HypothesisTest]]:
    """Return the scanned values in increasing order, and the test at each.

    If the scan covers a whole period of a periodic parameter, such as a phase, the first point is
    repeated one period later.
    """
    order = np.argsort(result.values)
    values = result.values[order]
    tests = [result.rows[i] for i in order]
    if len(values) > 1:
        period_end = values[0] + result.period  # NaN if the parameter is not periodic
        closing_gap = period_end - values[-1]
        if 0 < closing_gap <= _MAX_CLOSING_GAP_RATIO * np.diff(values).max():
            return np.append(values, period_end), [*tests, tests[0]]
    return values, tests


@draw.register(GoodnessOfFit)
def _draw_goodness_of_fit(result: GoodnessOfFit, ax: Axes, *, view: str = "data") -> None:
    """Draw the data over the fitted model (``view="data"``), or (data − fit) / σ (``"pulls"``)."""
    spectrum = result.spectrum
    data, fitted, sigma = spectrum.observed, spectrum.fitted, spectrum.sigma
    if spectrum.edges is None:
        edges = np.arange(len(data) + 1) - 0.5  # bins of width 1, centered on their indices
        ax.set_ylabel("observed value")
    else:
        edges = spectrum.edges
        ax.set_ylabel("events per bin")

    if validation.validate_choice(view, ("data", "pulls"), "view") == "pulls":
        data = (data - fitted) / np.where(sigma > 0, sigma, np.nan)
        fitted, sigma = np.zeros(len(data)), np.ones(len(data))
        ax.set_ylabel("(data − fit) / σ")
    elif fitted.min() > 0 and fitted.max() > _MAX_LINEAR_RATIO * fitted.min():
        ax.set_yscale("symlog", linthresh=1.0)  # linear below 1, so that empty bins are visible

    # The band is clipped at 0 for non-negative data, such as counts.
    is_nonnegative = view == "data" and (fitted >= 0).all() and (data >= 0).all()
    band_bottom = np.maximum(fitted - sigma, 0.0 if is_nonnegative else -np.inf)
    ax.stairs(
        fitted + sigma,
        edges,
        baseline=band_bottom,
        fill=True,
        color=style.BLUE,
        alpha=0.25,
        label="±1σ of the data",
    )
    ax.stairs(fitted, edges, baseline=None, color=style.BLUE, linewidth=1.6, label="fit")
    bin_centers = (edges[1:] + edges[:-1]) / 2
    ax.plot(bin_centers, data, "o", color=style.BLACK, label="data", clip_on=False)

    _label_bin_axis(spectrum, ax)
    p_value = result.rows[0].found  # that of `result.test`
    p_text = _add_equals_sign(p_value.format_columns().get("p", "unknown"), result.bound)
    ax.set_title(f"{result.test}: p {p_text}", pad=22)  # above the legend
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, borderaxespad=0)


def _label_bin_axis(spectrum: Spectrum, ax: Axes) -> None:
    """Label the x axis: with the names of the bins if they have no edges and are few enough."""
    bin_count = len(spectrum.observed)
    if spectrum.edges is not None:
        ax.set_xlabel("observable")
    elif bin_count <= _MAX_TICK_LABEL_COUNT:
        names = [style.escape_text(label) for label in spectrum.labels]
        is_rotated = max(map(len, names)) * len(names) > _MAX_HORIZONTAL_CHARACTERS
        ax.set_xticks(
            range(bin_count),
            names,
            rotation=45 if is_rotated else 0,
            ha="right" if is_rotated else "center",
        )
    else:
        ax.set_xlabel("bin")
