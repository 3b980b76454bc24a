"""Renders a report as a Jupyter notebook with stored outputs, whose cells can be run again.

The entry point is `render_document`. A `Document` consists of blocks: text and tables become
Markdown, and results and figures become code cells. No cell is executed here; its stored output
is built from the result or figure that the block already holds.
"""

import base64
from collections.abc import Iterator
from itertools import groupby

import nbformat
from nbformat import v4

from bayesnuis.reporting.document.blocks import (
    MAX_EXPANDED_ROW_COUNT,
    Document,
    FigureBlock,
    ResultBlock,
    TableBlock,
    TextBlock,
)
from bayesnuis.reporting.saving import render_figure
from bayesnuis.reporting.tables import escape_markdown, format_markdown_table

# The Markdown template for each `TextBlock.style`. Any other style is a plain paragraph.
_TEMPLATE_BY_STYLE = {"verdict": "**{}**", "failure": "> {}", "formula": "- {}", "item": "- {}"}
_KERNEL_SPEC = {"display_name": "Python 3", "language": "python", "name": "python3"}
# Matplotlib's default, which sets the displayed width of a figure. The PNG has more pixels.
_DISPLAY_PIXELS_PER_INCH = 100


def _format_text_block(block: TextBlock) -> str:
    """Format a paragraph as Markdown: bold, a quotation, a list item or plain text."""
    template = _TEMPLATE_BY_STYLE.get(block.style, "{}")
    return template.format(escape_markdown(block.text))


def _format_table_block(block: TableBlock) -> str:
    """Format a table as Markdown, below its caption in bold if it has one."""
    caption = f"**{escape_markdown(block.caption)}**\n\n" if block.caption else ""
    return caption + format_markdown_table(block.cells)


def _build_figure_cell(block: FigureBlock) -> nbformat.NotebookNode:
    """Build a cell with the code that draws the figure, and the PNG image as its output."""
    image = base64.b64encode(render_figure(block.figure, ".png")).decode()
    width = round(_DISPLAY_PIXELS_PER_INCH * block.figure.get_figwidth())
    output = v4.new_output(
        "display_data",
        {"image/png": image, "text/plain": block.caption},
        metadata={"image/png": {"width": width}},
    )
    # The semicolon suppresses the repr of the axes.
    return v4.new_code_cell(block.code + ";", outputs=[output])


def _build_result_cell(block: ResultBlock) -> nbformat.NotebookNode:
    """Build a cell that computes a result and assigns it to the variable ``block.name``.

    The output is the result's table. It is omitted if it has more than `MAX_EXPANDED_ROW_COUNT`
    rows.
    """
    assignment = f"{block.name} = {block.code}"
    if len(block.result.build_table_rows()) > MAX_EXPANDED_ROW_COUNT:
        return v4.new_code_cell(f"{assignment}\n# {block.name}.to_frame() has all the rows.")
    mime_bundle = {"text/html": block.value._repr_html_(), "text/plain": repr(block.value)}
    output = v4.new_output("execute_result", mime_bundle)
    return v4.new_code_cell(f"{assignment}\n{block.name}", outputs=[output])


def _generate_paragraphs_and_cells(document: Document) -> Iterator[str | nbformat.NotebookNode]:
    """Yield the notebook's content in order: paragraphs of Markdown as strings, and code cells."""
    yield f"# {escape_markdown(document.title)}"
    yield _format_text_block(TextBlock(document.answer, style="verdict"))
    for line in document.summary:
        yield _format_text_block(TextBlock(line, style="item"))
    yield escape_markdown(document.setup_explanation)
    yield v4.new_code_cell(document.setup_code)
    for section in document.sections:
        yield f"## {section.heading}"
        for block in section.blocks:
            match block:
                case TextBlock():
                    yield _format_text_block(block)
                case TableBlock():
                    yield _format_table_block(block)
                case ResultBlock():
                    yield _build_result_cell(block)
                case FigureBlock():
                    yield _build_figure_cell(block)
                    yield f"*{escape_markdown(block.caption)}*"


def _number_cells(cells: list[nbformat.NotebookNode]) -> None:
    """Set reproducible cell identifiers, and the execution counts of one run from the top."""
    for index, cell in enumerate(cells):
        cell.id = f"cell-{index}"
    code_cells = [cell for cell in cells if cell.cell_type == "code"]
    for execution_count, cell in enumerate(code_cells, start=1):
        cell.execution_count = execution_count
        for output in cell.outputs:
            if output.output_type == "execute_result":
                output.execution_count = execution_count


def render_document(document: Document) -> str:
    """Render a report as a notebook.

    Parameters
    ----------
    document : Document
        The content of the report.

    Returns
    -------
    str
        The JSON text of an ``.ipynb`` file. Adjacent paragraphs share one Markdown cell.
    """
    cells = []
    items = _generate_paragraphs_and_cells(document)
    for is_markdown, group in groupby(items, key=lambda item: isinstance(item, str)):
        if is_markdown:
            paragraphs = map(str, group)
            cells.append(v4.new_markdown_cell("\n\n".join(paragraphs)))
        else:
            cells.extend(group)
    _number_cells(cells)
    metadata = {"kernelspec": _KERNEL_SPEC, "language_info": {"name": "python"}}
    notebook = v4.new_notebook(cells=cells, metadata=metadata)
    return str(nbformat.writes(notebook)) + "\n"
