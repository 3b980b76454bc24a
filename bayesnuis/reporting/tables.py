"""Formats the table of a result as LaTeX, Markdown or CSV, escaping all text from the user."""

import csv
import io
import re
import unicodedata
from typing import Any

from bayesnuis.columns import MISSING_TEXT, FormattedTable, TableStyle
from bayesnuis.results import Result

_LATEX_TEXT_ESCAPES = {
    **{special: "\\" + special for special in "&%$#_{}"},
    **{bracket: "{" + bracket + "}" for bracket in "[]*"},  # after \\ they would be its options
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "–": "--",
    "“": "``",
    "”": "''",
    "\N{COMBINING TILDE}": r"\textasciitilde{}",
    "\N{COMBINING CIRCUMFLEX ACCENT}": r"\textasciicircum{}",
}
_LATEX_MATH_SYMBOLS = {
    "±": r"\pm", "×": r"\times", "−": "-", "√": r"\surd", "∞": r"\infty", "≤": r"\leq",
    "≥": r"\geq", "≈": r"\approx", "≠": r"\neq", "→": r"\to", "∝": r"\propto", "∫": r"\int",
    "∪": r"\cup", "⁻": "{}^{-}", "µ": r"\mu", "λ": r"\lambda", "Λ": r"\Lambda",
}  # fmt: skip
_GREEK_LETTERS = "αβγδεζηθικμνξπρστυφχψωΓΔΘΞΠΣΦΨΩ"


def _escape_latex_character(character: str) -> str:
    """Return the LaTeX for one character; an unprintable one becomes a space."""
    if character in _LATEX_TEXT_ESCAPES:
        return _LATEX_TEXT_ESCAPES[character]
    if character in _LATEX_MATH_SYMBOLS:
        return f"${_LATEX_MATH_SYMBOLS[character]}$"
    name = unicodedata.name(character, "")
    if character in _GREEK_LETTERS:
        letter = name.split()[-1]  # "GREEK SMALL LETTER ALPHA" gives \alpha
        return f"$\\{letter.capitalize() if character.isupper() else letter.lower()}$"
    if name.startswith(("SUPERSCRIPT", "SUBSCRIPT")) and character.isdigit():
        # For example, ² becomes ${}^2$.
        return f"${{}}{'^' if 'SUPER' in name else '_'}{unicodedata.digit(character)}$"
    return character if character.isprintable() else " "


def escape_latex(text: str) -> str:
    """Escape ``text`` for pdfLaTeX, with commands that need no package."""
    return "".join(map(_escape_latex_character, unicodedata.normalize("NFC", text)))


def _format_latex_number(text: str) -> str:
    """Typeset a cell of a numeric column in math mode. It may be a bound or a percentage."""
    if text == MISSING_TEXT:
        return "--"
    # For example, "1.2e-05" becomes $1.2 \times 10^{-5}$.
    mantissa, _, exponent = text.removesuffix("%").partition("e")
    power = rf" \times 10^{{{int(exponent)}}}" if exponent else ""
    percent_sign = r"\%" if text.endswith("%") else ""
    return "$" + mantissa.replace("∞", r"\infty") + power + percent_sign + "$"


def _format_latex_row(row: list[str], numeric_mask: list[bool]) -> str:
    """Typeset the numbers of one row, and escape its other cells."""
    cells = (
        _format_latex_number(text) if is_numeric or text == MISSING_TEXT else escape_latex(text)
        for text, is_numeric in zip(row, numeric_mask, strict=True)
    )
    return " & ".join(cells) + r" \\"


def to_latex(result: Result) -> str:
    """Format the table of a result for LaTeX, rounded as a paper prints it.

    Parameters
    ----------
    result : Result
        Any result.

    Returns
    -------
    str
        A ``table`` environment, with the title and the notes as its caption.
    """
    table = result.format_table(TableStyle.PAPER)
    headings, *rows = table.cells or [[""]]
    alignment = "".join("r" if is_numeric else "l" for is_numeric in table.numeric_mask or [True])
    caption = " ".join([result.title.rstrip(".") + ".", *result.collect_remarks()])
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{escape_latex(caption)}}}",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\hline",
        " & ".join(map(escape_latex, headings)) + r" \\",
        r"\hline",
        *(_format_latex_row(row, table.numeric_mask) for row in rows),
        r"\hline",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def escape_markdown(text: str) -> str:
    """Return ``text`` on one line, with nothing that Markdown, HTML or MathJax would interpret."""
    text = " ".join(text.split())
    # Escape Markdown's characters with a backslash, and HTML's as character references.
    text = re.sub(r"[\\`*_\[\]|#]", r"\\\g<0>", text)
    text = re.sub(r"[&<>~]", lambda match: f"&#{ord(match[0])};", text)
    # MathJax runs on the rendered page, where only an element boundary separates two "$".
    text = text.replace("$", "<span>&#36;</span>")
    # A leading "1. " or "- " would start a list.
    return re.sub(r"^(\d+(?=[.)] )|(?=[-+=] ))", r"\1\\", text)


def format_markdown_table(cells: list[list[str]], numeric_mask: list[bool] | None = None) -> str:
    """Return ``cells``, whose first row holds the headings, as a pipe table.

    The columns in ``numeric_mask`` are aligned to the right; by default, those whose text is
    numeric.
    """
    if not cells:
        return ""
    if numeric_mask is None:
        numeric_mask = FormattedTable.from_text(cells).numeric_mask
    headings, *rows = [[escape_markdown(cell) for cell in row] for row in cells]
    delimiters = ["---:" if is_numeric else "---" for is_numeric in numeric_mask]
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, delimiters, *rows])


def to_markdown(result: Result) -> str:
    """Format a result as Markdown, rounded as a paper prints it.

    Parameters
    ----------
    result : Result
        Any result.

    Returns
    -------
    str
        The title, a pipe table and the notes.
    """
    table = result.format_table(TableStyle.PAPER)
    parts = [
        f"**{escape_markdown(result.title)}**",
        format_markdown_table(table.cells, table.numeric_mask),
    ]
    return "\n\n".join([*parts, *map(escape_markdown, result.collect_remarks())]) + "\n"


def _escape_csv_cell(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r\n")):
        return "'" + value  # or a spreadsheet would run it as a formula
    return value


def to_csv(result: Result) -> str:
    """Format the table of a result as CSV.

    Parameters
    ----------
    result : Result
        Any result.

    Returns
    -------
    str
        A row of headings, and the rows with all their digits.
    """
    rows = result.build_table_rows()
    output = io.StringIO()
    writer = csv.writer(output)
    # Iterating over the first row, a dictionary, gives the headings.
    writer.writerows(map(_escape_csv_cell, row) for row in rows[:1])
    writer.writerows(map(_escape_csv_cell, row.values()) for row in rows)
    return output.getvalue()
