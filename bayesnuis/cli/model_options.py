"""The options that define the model: a file, or the numbers of a simple experiment.

Each field of `ModelOptions` is one command-line option; see `options.flatten_option_groups`.
"""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import bayesnuis as bn
from bayesnuis.cli import parsers
from bayesnuis.cli.options import Text, Texts, declare_option
from bayesnuis.errors import ModelError
from bayesnuis.text_forms import parse_number

if TYPE_CHECKING:
    from bayesnuis.models.model import Model

_FILE_FIELDS = ("patch", "patch_name", "measurement", "poi")
_COUNTING_FIELDS = ("n", "background", "efficiency", "signal")
# The shell splits "--background 3 +-1", and the remainder is then taken for the model file.
_VALUE_FRAGMENT_PATTERN = re.compile(r"[-+±/\d.,%]+")

_declare_file_option = partial(declare_option, panel="A model from a file")
_declare_count_option = partial(declare_option, panel="A model from numbers")
_declare_model_option = partial(declare_option, panel="Any model")


@dataclass(frozen=True)
class ModelOptions:
    """A model file, or the numbers of a counting experiment or of a Gaussian measurement."""

    file: Annotated[
        Path | None,
        typer.Argument(help="HistFactory JSON, Combine datacard or TOML.", show_default=False),
    ] = None
    patch: Annotated[
        Path | None, _declare_file_option("A JSON patch or patchset with the signal.", "FILE")
    ] = None
    patch_name: Annotated[Text, _declare_file_option("Which patch of a patchset.", "NAME")] = None
    no_verify_digest: Annotated[
        bool | None,
        _declare_file_option(
            "Apply a patchset that was made for another workspace.", None, "--no-verify-digest"
        ),
    ] = None
    measurement: Annotated[
        Text, _declare_file_option("Which measurement of a workspace.", "NAME")
    ] = None
    poi: Annotated[
        Text, _declare_file_option("The parameter of interest, if not the file's.", "NAME")
    ] = None
    n: Annotated[
        Text, _declare_count_option("Observed count; commas give channels.", "COUNT", "--n")
    ] = None
    background: Annotated[
        Text,
        _declare_count_option(
            "Expected background: 3, 3+-1, 3+-20%, lognormal:3:1.2, gamma:3:1, sideband:9:3 or "
            "uniform:2:4.",
            "VALUE",
        ),
    ] = None
    efficiency: Annotated[
        Text,
        _declare_count_option("Signal efficiency, in the same forms, or binomial:85:100.", "VALUE"),
    ] = None
    signal: Annotated[
        Text, _declare_count_option("Expected signal events for mu = 1.", "EVENTS")
    ] = None
    x: Annotated[
        Text, _declare_count_option("A Gaussian measurement of mu.", "VALUE+-SIGMA", "--x")
    ] = None
    unit: Annotated[
        Text, _declare_count_option("The unit of mu, for titles and plots.", "TEXT")
    ] = None
    bounds: Annotated[
        Text, _declare_model_option("Range of the POI; leave out an open end.", "LOW:HIGH")
    ] = None
    fix: Annotated[Texts, _declare_model_option("Fix a parameter; may repeat.", "NAME=VALUE")] = (
        None
    )

    def build_model(self) -> Model:
        """Build the model, with the parameters of ``--fix`` fixed."""
        bounds = None if self.bounds is None else parsers.parse_bounds(self.bounds)
        if self.file is not None:
            model = self._load_model_file(self.file, bounds)
        elif self.x is not None:
            model = self._build_gaussian_model(self.x, bounds)
        elif self.n is not None:
            model = self._build_counting_model(bounds)
        else:
            raise ModelError("give a model file, or a count such as --n 5 --background 3+-1")
        fixed_values = parsers.parse_assignments(self.fix, "--fix")
        return model.fix(**fixed_values) if fixed_values else model

    def reject_options(self, conflict: str, *field_names: str) -> None:
        """Raise "--option does not go with ``conflict``" if one of ``field_names`` is set."""
        for name in self._collect_set_fields(*field_names):
            raise ModelError(f"--{name.replace('_', '-')} does not go with {conflict}")

    def _collect_set_fields(self, *field_names: str) -> dict[str, Any]:
        """Return the values of those of ``field_names`` that the user gave."""
        values = {name: getattr(self, name) for name in field_names}
        return {name: value for name, value in values.items() if value is not None}

    def _load_model_file(self, path: Path, bounds: Any) -> Model:
        """Load the model file ``path``, with the parsed ``bounds`` of its POI."""
        if not path.exists() and _VALUE_FRAGMENT_PATTERN.fullmatch(str(path)):
            raise ModelError(
                f"{path} stands alone; write a value with no spaces, as in 3+-1 or 1,2,5"
            )
        self.reject_options(f"a model file ({path})", *_COUNTING_FIELDS, "x", "unit")
        file_options = self._collect_set_fields(*_FILE_FIELDS)
        return bn.load(path, **file_options, bounds=bounds, verify_digest=not self.no_verify_digest)

    def _build_gaussian_model(self, text: str, bounds: Any) -> Model:
        """Build the model of a Gaussian mean from ``text``, the value of ``--x``."""
        self.reject_options("--x", "no_verify_digest", *_FILE_FIELDS, *_COUNTING_FIELDS)
        value, sigma = parsers.parse_uncertain_value(text, "--x")
        if sigma is None:
            raise ModelError(f"--x needs VALUE+-SIGMA, such as 1.2+-0.5, got {text!r}")
        return bn.models.gaussian_mean(value, sigma, bounds=bounds, unit=self.unit or "")

    def _build_counting_model(self, bounds: Any) -> Model:
        """Build the counting model from the options in `_COUNTING_FIELDS`."""
        self.reject_options("--n; it is for a model file", "no_verify_digest", *_FILE_FIELDS)
        arguments = {}
        for name, text in self._collect_set_fields(*_COUNTING_FIELDS).items():
            may_be_uncertain = name in ("background", "efficiency")
            parse_value = parsers.parse_measurement if may_be_uncertain else parse_number
            arguments[name] = parsers.parse_channels(text, f"--{name}", parse_value)
        return bn.models.counting(**arguments, bounds=bounds, unit=self.unit or "")
