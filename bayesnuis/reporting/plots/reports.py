"""The plot of a report: its posterior if it has that section, and otherwise its interval."""

from matplotlib.axes import Axes

from bayesnuis.errors import ModelError
from bayesnuis.reporting.plots import draw
from bayesnuis.reporting.report_result import Report


@draw.register(Report)
def _draw_report(report: Report, ax: Axes) -> None:
    if "interval" not in report.results:
        raise ModelError(f"this report has no interval to plot. {report.answer}")
    draw(report.results.get("posterior", report.results["interval"]), ax)
