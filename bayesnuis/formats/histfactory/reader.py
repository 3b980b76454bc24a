"""The reader of HistFactory JSON files: it applies patches, and builds the model of the result.

A *patch* is a list of JSON Patch operations, which typically adds a signal to a background-only
workspace. A *patchset* is a file of named patches, with *digests* (hashes) of the workspace that
they were made for. See `patches`.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bayesnuis import validation
from bayesnuis.errors import ModelError
from bayesnuis.execution.files import PathLike
from bayesnuis.formats.documents import fold_case, parse_json
from bayesnuis.formats.histfactory.parser import parse_workspace
from bayesnuis.formats.histfactory.patches import (
    Patch,
    is_patchset,
    parse_patches,
    read_patches,
    select_patch,
)
from bayesnuis.formats.reader_utils import format_load_call, pause_garbage_collection
from bayesnuis.formats.text import locate_errors
from bayesnuis.likelihood.description import ModelDescription
from bayesnuis.models.histogram.collector import RATE_FORMULA
from bayesnuis.models.histogram.model_builder import build_model
from bayesnuis.models.model import Model
from bayesnuis.models.scalar_models import OptionalBounds


class WorkspaceOptions(NamedTuple):
    """The options of `bn.load` that are the same for every patch of a patchset."""

    measurement: str | None
    poi: str | None
    bounds: OptionalBounds
    verify_digest: bool


def read_workspace(
    path: PathLike,
    text: str,
    *,
    patch: PathLike | Sequence[PathLike] | None,
    patch_name: str | None,
    measurement: str | None,
    poi: str | None,
    bounds: OptionalBounds,
    verify_digest: bool,
) -> Model:
    """Build the model of a workspace file, with its patches applied in order.

    Parameters
    ----------
    path : str or os.PathLike
        The file, for messages and the model's description.
    text : str
        Its content.
    patch, patch_name, measurement, poi, bounds, verify_digest
        As in `bn.load`.

    Returns
    -------
    Model
        The model with its observed data.

    Raises
    ------
    ModelError
        If the workspace or a patch is invalid, or they do not match.
    """
    workspace = _parse_workspace_json(path, text)
    patch_paths: list[Any] = []
    if patch is not None:
        patch_paths = list(patch) if isinstance(patch, list | tuple) else [patch]
    patches = [select_patch(read_patches(patch_path), patch_name) for patch_path in patch_paths]
    if patch_name is not None and not any(selected.is_in_patchset for selected in patches):
        raise ModelError(f"the patch name {patch_name!r} needs a patchset: patch= (--patch)")
    notes: tuple[str, ...] = ()
    for selected_patch in patches:
        notes += selected_patch.check_digests(workspace, verify_digest)
        workspace = selected_patch.apply_to_workspace(workspace)
    options = WorkspaceOptions(measurement, poi, bounds, verify_digest)
    return _build_workspace_model(path, workspace, patches, options, notes)


class PatchedModels:
    """The models of a patchset, each built on demand.

    Iteration yields ``(name, values, model)`` for each patch, where ``values`` maps the patchset's
    labels, such as two masses, to the coordinates of the patch.

    Parameters
    ----------
    path : str or os.PathLike
        The workspace file.
    text : str
        Its content.
    patch_path : str or os.PathLike
        The patchset file.
    options : WorkspaceOptions
        The options for every model.

    Attributes
    ----------
    patches : list of Patch
        The patches, in the order of the file.
    """

    def __init__(
        self, path: PathLike, text: str, patch_path: PathLike, options: WorkspaceOptions
    ) -> None:
        self._path = path
        self._options = options
        self._workspace = _parse_workspace_json(path, text)
        self.patches: list[Patch] = read_patches(patch_path)
        # All the patches of a patchset have the same digests.
        self._notes = self.patches[0].check_digests(self._workspace, options.verify_digest)

    def __len__(self) -> int:
        return len(self.patches)

    def __iter__(self) -> Iterator[tuple[str, dict[str, float | str], Model]]:
        return ((patch.name, patch.values, self.build_model(patch)) for patch in self.patches)

    @pause_garbage_collection()
    def build_model(self, patch: Patch) -> Model:
        """Build the model of the workspace with one of `patches` applied."""
        workspace = patch.apply_to_workspace(self._workspace)
        return _build_workspace_model(self._path, workspace, [patch], self._options, self._notes)


def _parse_workspace_json(path: PathLike, text: str) -> Any:
    """Return the JSON document of a workspace, which is validated only after it is patched."""
    with locate_errors(path):
        document = parse_json(text)
        if isinstance(document, list) or is_patchset(document):
            names = validation.format_name_list(
                patch.name for patch in parse_patches(document, str(path))
            )
            file_type = "a JSON patch" if isinstance(document, list) else f"a patchset ({names})"
            raise ModelError(
                f"is {file_type}, not a workspace; give the workspace, and this as patch= (--patch)"
            )
        if isinstance(document, dict) and "channels" in document:
            return document
        return fold_case(document)  # patches address keys in lower case


def _build_workspace_model(
    path: PathLike,
    workspace: Any,
    patches: list[Patch],
    options: WorkspaceOptions,
    notes: tuple[str, ...],
) -> Model:
    """Build the model of ``workspace``, to which ``patches`` have been applied."""
    description = ModelDescription(
        f"HistFactory workspace {Path(path).name}",
        formulas=(RATE_FORMULA,),
        inputs=tuple(("patch", patch.name) for patch in patches),
        code=_format_workspace_load_call(path, patches, options),
        notes=notes,
    )
    location = str(path) + "".join(f" with the patch {patch.name!r}" for patch in patches)
    with locate_errors(location):
        spec = parse_workspace(workspace, measurement=options.measurement, poi=options.poi)
        return build_model(spec, description, options.bounds)


def _format_workspace_load_call(
    path: PathLike, patches: list[Patch], options: WorkspaceOptions
) -> str:
    """Return the source of the `bn.load` call that gives the same model."""
    sources = [patch.source for patch in patches]
    patch_argument = sources[0] if len(sources) == 1 else sources
    return format_load_call(
        path,
        patch=patch_argument or None,
        patch_name=next((patch.name for patch in patches if patch.is_in_patchset), None),
        measurement=options.measurement,
        poi=options.poi,
        verify_digest=None if options.verify_digest else False,
        bounds=options.bounds,
    )
