"""The subcommands that write a report or show a stored result.

Each public function is one subcommand, and its docstring is its ``--help`` text. A parameter is one
option, or a dataclass of options such as `OutputOptions` (see `options.flatten_option_groups`).
"""

from pathlib import Path
from typing import Annotated

import typer

import bayesnuis as bn
from bayesnuis.cli import parsers
from bayesnuis.cli.method_options import Methods
from bayesnuis.cli.model_options import ModelOptions
from bayesnuis.cli.options import (
    IntervalOptions,
    OutputOptions,
    Prior,
    Seed,
    Text,
    Texts,
    Toys,
    declare_option,
)


def report(
    *,
    model_options: ModelOptions,
    interval_options: IntervalOptions,
    prior: Prior = None,
    method: Methods = None,
    sections: Annotated[Texts, declare_option("Only these sections, or all.", "NAMES")] = None,
    skip: Annotated[Texts, declare_option("Sections to leave out.", "NAMES")] = None,
    title: Annotated[Text, declare_option("The report's heading.", "TEXT")] = None,
    full: Annotated[
        bool,
        declare_option(
            "Also do the Bayesian toys that take long on a large model.", None, "--full"
        ),
    ] = False,
    export: Annotated[
        Path | None, declare_option("Also write every table and figure into this directory.", "DIR")
    ] = None,
    toys: Toys = None,
    seed: Seed = None,
    output: Annotated[
        Path,
        declare_option("An .html or .ipynb file. Default: report.html.", "FILE", "--output", "-o"),
    ] = Path("report.html"),
    as_json: Annotated[
        bool, declare_option("Print every result as strict JSON.", None, "--json")
    ] = False,
) -> None:
    """Write the answer and all its diagnostics as one HTML page or a notebook."""
    result = bn.report(
        model_options.build_model(),
        output,
        **interval_options.build_arguments(),
        prior=parsers.parse_prior(prior),
        methods=parsers.parse_names(method) or None,
        sections=parsers.parse_names(sections) or None,
        skip=parsers.parse_names(skip),
        title=title,
        full=full,
        export=export,
        toys=toys,
        seed=seed,
    )
    OutputOptions(as_json=as_json).write_result(result)


def show(
    *,
    stored: Annotated[Path, typer.Argument(help="A .json file that --output or bn.save wrote.")],
    output_options: OutputOptions,
) -> None:
    """Print a stored result, or turn it into a table or a plot."""
    from bayesnuis.reporting.storage import load_result

    output_options.write_result(load_result(stored))
