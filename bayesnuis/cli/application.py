"""The Typer application, which registers the subcommands and the ``--version`` option.

The subcommands are defined in `bayesnuis.cli.commands`. Each imports the numerical code only when
it runs, so that ``--help`` is fast. `bayesnuis.cli.main` runs `app` and reports errors.
"""

from collections.abc import Callable
from typing import Annotated

import typer

import bayesnuis as bn
from bayesnuis.cli.commands.documents import report, show
from bayesnuis.cli.commands.hypotheses import (
    bayes_factor,
    goodness_of_fit,
    hypothesis_test,
    significance,
)
from bayesnuis.cli.commands.intervals import compare, expected, interval, scan, sensitivity
from bayesnuis.cli.commands.studies import coverage, systematics
from bayesnuis.cli.options import flatten_option_groups

# The subcommands under each heading (a "panel" in Typer) of the `--help` output.
_COMMANDS_BY_PANEL: dict[str, list[Callable[..., None]]] = {
    "Intervals and limits": [interval, compare, sensitivity, expected, scan],
    "Studies": [coverage, systematics],
    "Hypothesis tests": [significance, bayes_factor, hypothesis_test, goodness_of_fit],
    "Documents": [report, show],
}

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)


def _register_commands() -> None:
    """Add every subcommand to `app`, named as its function but with hyphens."""
    for panel, commands in _COMMANDS_BY_PANEL.items():
        for command in commands:
            # Commands take related options as one dataclass, but Typer needs a parameter for each.
            typer_command = flatten_option_groups(command)
            app.command(rich_help_panel=panel)(typer_command)


_register_commands()


def _print_version(is_requested: bool) -> None:
    """Print the version and exit, if ``--version`` was given."""
    if is_requested:
        print(f"bayesnuis {bn.__version__}")
        raise typer.Exit


# This function only declares `--version`. Its docstring is the top-level `--help` text.
@app.callback()
def _handle_global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """Bayesian limits with nuisance parameters, and their frequentist diagnostics.

    Try: bayesnuis interval --n 5 --background 3+-1 --kind upper --level 0.95
    """
