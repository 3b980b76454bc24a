"""Loading of a model file in any supported format.

`READERS` is the table of formats. To add one, write a module with a function
``read(path, text, **options) -> Model`` and add a `FileReader` to the table. A reader's module is
imported only when a file of its format is loaded.

A *patch* is a JSON Patch that adds a signal to a HistFactory workspace. A *patchset* is a file of
named patches, with *digests* (hashes) of the workspace that they were made for.
"""

import pkgutil
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bayesnuis import validation
from bayesnuis.errors import ModelError
from bayesnuis.execution.files import PathLike
from bayesnuis.formats.reader_utils import pause_garbage_collection
from bayesnuis.formats.text import locate_errors, read_text
from bayesnuis.models.model import Model
from bayesnuis.models.scalar_models import OptionalBounds

if TYPE_CHECKING:
    from bayesnuis.formats.histfactory.reader import PatchedModels

# A datacard's process line is near its start, so only this many characters are searched.
_DATACARD_SEARCH_LENGTH = 2**22


@dataclass(frozen=True, kw_only=True)
class FileReader:
    """The registration of a file format.

    Attributes
    ----------
    file_type : str
        The name of such a file in messages, as in "is a datacard".
    format_name : str
        The name of the format in messages.
    is_match : callable
        ``is_match(suffix, text)`` returns whether a file is of this format, given its lower-case
        suffix and its content.
    function_path : str
        The reader, as ``"module:function"``. It is called with the path, the text and each of
        ``option_names`` as a keyword, returns a `Model`, and names the path in its errors.
    option_names : tuple of str
        The keyword options of `load` that the reader takes.
    """

    file_type: str
    format_name: str
    is_match: Callable[[str, str], bool]
    function_path: str
    option_names: tuple[str, ...] = ("poi", "bounds")


def _is_datacard(suffix: str, text: str) -> bool:
    """Return whether a file that is not named ``.json`` has a datacard's process line."""
    if suffix == ".json":
        return False
    return bool(re.search(r"(?im)^[ \t]*process[ \t]+[^=\s]", text[:_DATACARD_SEARCH_LENGTH]))


def _is_json(suffix: str, text: str) -> bool:
    """Return whether a file is named ``.json``, or begins as a JSON object or list of objects."""
    return suffix == ".json" or bool(re.match(r"\s*(\{|\[\s*[{\]])", text))


def _is_toml(suffix: str, text: str) -> bool:
    """Return whether a file is named ``.toml``, or has a line that assigns ``version``."""
    return suffix == ".toml" or bool(re.search(r"(?im)^[ \t]*version[ \t]*=", text))


_DATACARD_READER = FileReader(
    file_type="datacard",
    format_name="Combine datacards",
    is_match=_is_datacard,
    function_path="bayesnuis.formats.datacard.reader:read_datacard",
)
_WORKSPACE_READER = FileReader(
    file_type="workspace",
    format_name="HistFactory JSON",
    is_match=_is_json,
    function_path="bayesnuis.formats.histfactory.reader:read_workspace",
    option_names=("patch", "patch_name", "measurement", "poi", "bounds", "verify_digest"),
)
# The first reader that matches a file reads it.
READERS = (
    _DATACARD_READER,
    _WORKSPACE_READER,
    FileReader(
        file_type="TOML model",
        format_name="TOML models",
        is_match=_is_toml,
        function_path="bayesnuis.formats.counting_toml:read_counting_model",
    ),
)


@pause_garbage_collection()
def load(
    path: PathLike,
    *,
    patch: PathLike | Sequence[PathLike] | None = None,
    patch_name: str | None = None,
    measurement: str | None = None,
    poi: str | None = None,
    bounds: OptionalBounds = None,
    verify_digest: bool = True,
) -> Model:
    """Read a HistFactory workspace (JSON), a Combine counting datacard or a TOML counting model.

    Parameters
    ----------
    path : str or os.PathLike
        The file. Its content and suffix decide the format.
    patch : path or sequence of paths, optional
        For a workspace: a JSON patch or a patchset, or several, which are applied in order. By
        default there is none.
    patch_name : str, optional
        The name of a patch in the patchset. It is required if the patchset has several.
    measurement : str, optional
        For a workspace: the name of the measurement, by default the first.
    poi : str, optional
        The parameter of interest, by default the one that the file names.
    bounds : (float or None, float or None), optional
        The POI's range. By default a signal strength runs from 0 to infinity, and any other
        POI keeps the range that the file declares.
    verify_digest : bool, default True
        Whether to reject a patchset whose digests are not those of the workspace.

    Returns
    -------
    Model
        The model with its observed data.

    Raises
    ------
    ModelError
        If a file is unreadable or invalid, or an option does not apply to its format. The message
        is one line, and gives the location in the file.
    """
    text = read_text(path)
    validation.validate_bounds(bounds)
    for key, value in (("patch_name", patch_name), ("measurement", measurement), ("poi", poi)):
        if not isinstance(value, str | None):
            raise ModelError(f"{key} must be a name, got {value!r:.80}")
    if isinstance(patch, list | tuple) and not patch:
        patch = None
    # Reject the options that are set but belong to another format, and pass on the reader's own.
    options: dict[str, Any] = {
        "patch": patch,
        "patch_name": patch_name,
        "measurement": measurement,
        "poi": poi,
        "bounds": bounds,
    }
    reader = _find_reader(path, text)
    with locate_errors(path):
        _validate_options(reader, [key for key, value in options.items() if value is not None])
    # This option has no effect without a patch, so every format accepts it.
    options["verify_digest"] = verify_digest
    read_model = pkgutil.resolve_name(reader.function_path)
    return read_model(path, text, **{key: options[key] for key in reader.option_names})


@pause_garbage_collection()
def load_patches(
    path: PathLike,
    patch: PathLike,
    *,
    measurement: str | None = None,
    poi: str | None = None,
    bounds: OptionalBounds = None,
    verify_digest: bool = True,
) -> PatchedModels:
    """Read a HistFactory workspace and a patchset once, to build the model of each patch.

    Parameters
    ----------
    path : str or os.PathLike
        The workspace.
    patch : str or os.PathLike
        The patchset, or a single JSON patch.
    measurement, poi, bounds, verify_digest : optional
        As in `load`, with the same defaults.

    Returns
    -------
    PatchedModels
        An iterable of ``(name, values, model)``, which builds each model on demand. ``values``
        maps the patchset's labels, such as two masses, to the coordinates of the patch.

    Raises
    ------
    ModelError
        If a file is unreadable or invalid, or ``path`` is not a workspace.
    """
    from bayesnuis.formats.histfactory.reader import PatchedModels, WorkspaceOptions

    text = read_text(path)
    reader = _find_reader(path, text)
    if reader is not _WORKSPACE_READER:
        raise ModelError(f"{path}: is a {reader.file_type}; patches belong to HistFactory JSON")
    options = WorkspaceOptions(measurement, poi, bounds, verify_digest)
    return PatchedModels(path, text, patch, options)


def _find_reader(path: PathLike, text: str) -> FileReader:
    """Return the first of `READERS` that matches a file, or else the datacard reader."""
    suffix = Path(path).suffix.lower()
    for reader in READERS:
        if reader.is_match(suffix, text):
            return reader
    if text.lstrip().startswith("<"):
        raise ModelError(f"{path}: is XML; convert the workspace with `pyhf xml2json`")
    # A datacard has no signature. Its reader reports a missing line, or an unknown format.
    return _DATACARD_READER


def _validate_options(reader: FileReader, option_names: Sequence[str]) -> None:
    """Raise if ``reader`` does not take one of the options that the caller of `load` set."""
    for name in option_names:
        if name not in reader.option_names:
            formats = [other.format_name for other in READERS if name in other.option_names]
            raise ModelError(
                f"is a {reader.file_type}; options such as {name}= belong to "
                f"{validation.format_name_list(formats)}"
            )
