"""The first cell of a report's notebook, which imports the package and defines the model."""

import re

from bayesnuis import models
from bayesnuis.reporting.document.context import ReportContext
from bayesnuis.reporting.document.source_code import Variable

# The methods that sections use whatever the user's methods are.
_DEFAULT_METHOD_CLASSES = ("Bayes", "CLs", "Minos")
# A name that is called or has an attribute taken, and is not itself an attribute.
_USED_NAME_PATTERN = re.compile(r"(?<![\w.])(\w+)[(.]")


def build_notebook_setup(context: ReportContext, user_code: str | None) -> tuple[str, str]:
    """Build the first cell of a notebook.

    Parameters
    ----------
    context : ReportContext
    user_code : str or None
        The argument ``setup`` of `bn.report`. Without it, the model's description gives the code.

    Returns
    -------
    code : str
        The cell. It raises `NameError` if an object that has no source code is not defined.
    explanation : str
        The text above the cell.
    """
    model = context.model
    generated_code = ""
    if model.description.code and not user_code:
        generated_code = f"model = {model.description.code}"
    code = user_code or generated_code

    lines = _build_import_lines(context, code, generated_code)
    explanation = (
        "Every result below comes from the cell above it. Run the cells in order to repeat them."
    )
    if code:
        lines += ["", code]
    if "bn.load(" in code:
        explanation += (
            " The first reads the model's file: start in the directory where this was made."
        )
    # Objects that have no source code must be defined by the user; check for each of them.
    undefined_names = [] if user_code else _find_undefined_names(context)
    for name in undefined_names:
        explanation += (
            f" Your own code, which this notebook does not hold, made the {name}: define "
            f"“{name}” at the top of the first cell, or give that code to bn.report as setup=."
        )
        lines += [
            "",
            f'if "{name}" not in globals():',
            f'    raise NameError("define {name} at the top of this cell")',
        ]
    lines += [
        "",
        f"if model.fingerprint != {model.fingerprint!r}:",
        '    print("The model or its data are not those that this report was made from.")',
    ]
    return "\n".join(lines), explanation


def _build_import_lines(context: ReportContext, code: str, generated_code: str) -> list[str]:
    """Return the imports of the later cells, and of the model's code if that was generated."""
    inline_methods = [item for item in context.method_arguments if not isinstance(item, Variable)]
    method_classes = {*_DEFAULT_METHOD_CLASSES, *(type(item).__name__ for item in inline_methods)}
    lines = [
        "import bayesnuis as bn",
        f"from bayesnuis.methods import {', '.join(sorted(method_classes))}",
    ]
    used_names = _USED_NAME_PATTERN.findall(generated_code)
    if model_names := [name for name in models.__all__ if name in used_names]:
        lines.append(f"from bayesnuis.models import {', '.join(model_names)}")
    if "Power(" in f"{code}{context.prior!r}{inline_methods}":
        lines.append("from bayesnuis.priors import Power")
    return lines


def _find_undefined_names(context: ReportContext) -> list[str]:
    """Return the variables that the cells use and for which no source code can be generated."""
    names = []
    if not context.model.description.code:
        names.append("model")
    if isinstance(context.prior_argument, Variable):
        names.append("prior")
    if any(isinstance(item, Variable) for item in context.method_arguments):
        names.append("methods")
    return names
