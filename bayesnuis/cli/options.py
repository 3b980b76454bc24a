"""The declaration of options, and the options that several commands share.

Options that belong together are the fields of a dataclass, such as `IntervalOptions`. A command
takes one parameter of that type, which `flatten_option_groups` presents to Typer as its fields.
"""

import dataclasses
import functools
import inspect
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bayesnuis.errors import ModelError
from bayesnuis.text_forms import parse_number

if TYPE_CHECKING:
    from bayesnuis.results import Result

ONE_SIGMA_LEVEL = 0.6826894921370859
DEFAULT_LIMIT_LEVEL = 0.95


def _convert_float(raw_value: Any) -> float:
    """Convert an option's value to a finite float, or raise Typer's error for a bad value."""
    try:
        return parse_number(str(raw_value), "it")
    except ModelError as error:
        raise typer.BadParameter(str(error)) from None


def _convert_integer(raw_value: Any) -> int:
    """Convert a value such as ``1e5`` to an int. Plain digits are exact, as a long seed needs."""
    if str(raw_value).isdecimal():
        return int(raw_value)
    value = _convert_float(raw_value)
    if not value.is_integer():
        raise typer.BadParameter(f"it needs a whole number, got {raw_value!r:.60}")
    return int(value)


# These replace Typer's converters, whose errors do not name the value.
_CONVERTERS_BY_METAVAR = {"INT": _convert_integer, "NUMBER": _convert_float, "P": _convert_float}


def declare_option(
    help_text: str, metavar: str | None = None, *flags: str, panel: str = "Options"
) -> Any:
    """Declare an option, for use in an ``Annotated`` type.

    Parameters
    ----------
    help_text : str
        Its description in ``--help``, which must state any default.
    metavar : str, optional
        The placeholder of its value. ``INT``, ``NUMBER`` and ``P`` also select a converter.
    *flags : str
        Its spellings. By default Typer derives one from the parameter's name.
    panel : str, default "Options"
        The heading under which ``--help`` lists it.

    Returns
    -------
    typer.models.OptionInfo
    """
    return typer.Option(
        *flags,
        help=help_text,
        metavar=metavar,
        parser=_CONVERTERS_BY_METAVAR.get(metavar or ""),
        rich_help_panel=panel,
        show_default=False,
    )


# The types of an option that is given at most once, and of one that may be repeated.
Text = str | None
Texts = list[str] | None

Seed = Annotated[
    int | None, declare_option("Seed of the random numbers. Default: a fresh one.", "INT")
]
Toys = Annotated[
    int | None, declare_option("Number of toys. Default: chosen to fit the model.", "INT")
]
_PRIOR_HELP = (
    "flat (the default), 1/mu, 1/sqrt(mu), jeffreys, reference, reference-marginal, "
    "jeffreys-joint, or a form such as uniform:0:10, power:-0.5 or halfnormal:5"
)
Prior = Annotated[Text, declare_option(f"Prior on the POI: {_PRIOR_HELP}.", "PRIOR")]
Priors = Annotated[Texts, declare_option(f"Priors, between commas: {_PRIOR_HELP}.", "PRIORS")]


@dataclass(frozen=True)
class IntervalOptions:
    """The kind and the level of an interval."""

    kind: Annotated[Text, declare_option("central (the default), hpd, upper or lower.", "KIND")] = (
        None
    )
    level: Annotated[
        float | None, declare_option("A probability. Default: 0.95 for a limit, else 0.6827.", "P")
    ] = None

    def build_arguments(self, methods: Sequence[Any] = ()) -> dict[str, Any]:
        """Return the keyword arguments ``kind`` and ``level``, with their defaults applied.

        If all ``methods`` (the objects that compute the intervals) have the kind "upper", that is
        the kind, and so the default level is that of a limit.
        """
        kind = "central" if self.kind is None else self.kind
        if methods and all(method.kind == "upper" for method in methods):
            kind = "upper"
        is_limit = kind.strip().lower() in ("upper", "lower")
        default_level = DEFAULT_LIMIT_LEVEL if is_limit else ONE_SIGMA_LEVEL
        return {"kind": kind, "level": default_level if self.level is None else self.level}


@dataclass(frozen=True)
class OutputOptions:
    """The destinations of a result. The files are checked on construction, before any work."""

    output: Annotated[
        list[Path] | None,
        declare_option(
            "Also write the result, as .json, .csv, .md, .tex, .txt, or its plot as .pdf, .png "
            "or .svg; may repeat.",
            "FILE",
            "--output",
            "-o",
            panel="Output",
        ),
    ] = None
    as_json: Annotated[
        bool, declare_option("Print strict JSON, not a table.", None, "--json", panel="Output")
    ] = False

    def __post_init__(self) -> None:
        for path in self.output or ():
            from bayesnuis.reporting.saving import validate_output_path

            validate_output_path(path)

    def write_result(self, result: Result) -> None:
        """Print ``result`` and save it to each file, even if standard output is closed."""
        try:
            print(json.dumps(result.to_dict(), allow_nan=False) if self.as_json else repr(result))
        finally:
            for path in self.output or ():
                from bayesnuis.reporting.saving import save

                save(result, path)


def _is_same_file(first: Path, second: Path) -> bool:
    """Compare inodes, as a file system may ignore letter case; or paths, if one is yet to exist."""
    paths = [os.path.expanduser(path) for path in (first, second)]
    try:
        return os.path.samefile(*paths)
    except OSError:
        return os.path.realpath(paths[0]) == os.path.realpath(paths[1])


def _reject_output_over_input(arguments: dict[str, Any]) -> None:
    """Raise if ``--output`` names an input, which may also end in .txt or .json."""
    input_paths = [
        value for name, value in arguments.items() if isinstance(value, Path) and name != "output"
    ]
    outputs = arguments["output"] or []
    for path in [outputs] if isinstance(outputs, Path) else outputs:
        if any(_is_same_file(path, input_path) for input_path in input_paths):
            raise ModelError(f"--output would overwrite {path}, which this command reads")


def flatten_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command for Typer, replacing each parameter that is a dataclass by its fields.

    Parameters
    ----------
    command : callable
        A function with keyword-only parameters.

    Returns
    -------
    callable
        A function with the flat signature, which builds the dataclasses and calls ``command``.
    """
    # The signature of a dataclass has one parameter for each field, with its annotation.
    group_classes: dict[str, Any] = {}
    flat_parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if dataclasses.is_dataclass(parameter.annotation):
            group_classes[parameter.name] = parameter.annotation
            flat_parameters += inspect.signature(group_classes[parameter.name]).parameters.values()
        else:
            flat_parameters.append(parameter)

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        _reject_output_over_input(arguments)
        groups = {}
        for name, group_class in group_classes.items():
            values = [arguments.pop(field.name) for field in dataclasses.fields(group_class)]
            groups[name] = group_class(*values)
        command(**arguments, **groups)

    # Typer reads the options from the signature and the annotations. As keyword-only parameters,
    # those with and without defaults may be in any order.
    run_command.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in flat_parameters]
    )
    run_command.__annotations__ = {
        parameter.name: parameter.annotation for parameter in flat_parameters
    }
    return run_command
