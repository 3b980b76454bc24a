"""Renders a report as one HTML page that needs no network and runs no script."""

import base64
from typing import TYPE_CHECKING

import jinja2

from bayesnuis.columns import FormattedTable, TableStyle
from bayesnuis.reporting.document.blocks import MAX_EXPANDED_ROW_COUNT, Document
from bayesnuis.reporting.saving import render_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _encode_data_url(figure: Figure) -> str:
    """Encode ``figure`` as an SVG data URL, which embeds it in the page."""
    return "data:image/svg+xml;base64," + base64.b64encode(render_figure(figure, ".svg")).decode()


def render_document(document: Document) -> str:
    """Return ``document`` as HTML, with its figures embedded and all of its text escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bayesnuis.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html").render(
        document=document,
        get_type_name=lambda block: type(block).__name__,
        encode_data_url=_encode_data_url,
        paper_style=TableStyle.PAPER,
        build_text_table=FormattedTable.from_text,
        max_expanded_row_count=MAX_EXPANDED_ROW_COUNT,
    )
