"""The reader of datacard files."""

from pathlib import Path

from bayesnuis.execution.files import PathLike
from bayesnuis.formats.datacard.parser import parse_datacard
from bayesnuis.formats.reader_utils import format_load_call
from bayesnuis.formats.text import locate_errors
from bayesnuis.likelihood.description import ModelDescription
from bayesnuis.models.histogram.model_builder import build_model
from bayesnuis.models.model import Model
from bayesnuis.models.scalar_models import OptionalBounds

_RATE_FORMULA = (
    "n ~ Poisson(Σ over processes of rate × factors), in each bin; r scales every signal"
)


def read_datacard(path: PathLike, text: str, *, poi: str | None, bounds: OptionalBounds) -> Model:
    """Build the model of a counting datacard.

    Parameters
    ----------
    path : str or os.PathLike
        The file, for messages and the model's description.
    text : str
        Its content.
    poi, bounds
        As in `bn.load`.

    Returns
    -------
    Model
        The model with its observed data.

    Raises
    ------
    ModelError
        If the datacard is invalid, or uses an unsupported directive.
    """
    with locate_errors(path):
        description = ModelDescription(
            f"Combine datacard {Path(path).name}",
            formulas=(_RATE_FORMULA,),
            code=format_load_call(path, poi=poi, bounds=bounds),
        )
        return build_model(parse_datacard(text, poi=poi), description, bounds)
