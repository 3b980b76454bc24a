"""JSON patches (RFC 6902) and pyhf's patchsets, which put a signal into a workspace.

A *workspace* is the JSON document of a HistFactory model, often with backgrounds only. A *patch*
is a list of operations that edit it, such as::

    [{"op": "add", "path": "/channels/0/samples/0", "value": {"name": "signal", ...}}]

A *patchset* is a file with one named patch for each signal hypothesis, and with digests (hashes)
that identify the workspace to which they apply.

To use a file, call `read_patches`, `select_patch`, `Patch.check_digests` and
`Patch.apply_to_workspace`, in that order.
"""

import copy
import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jsonpatch

from bayesnuis import validation
from bayesnuis.errors import ModelError
from bayesnuis.execution.files import PathLike
from bayesnuis.formats.documents import fold_case, parse_json, validate_document
from bayesnuis.formats.histfactory.schema import PatchSetDocument
from bayesnuis.formats.text import locate_errors, read_text

# The maximum number of JSON values that the "copy" operations of one patch may copy in total.
# Each can double the size of the workspace, so a short patch could otherwise exhaust the memory.
MAX_COPIED_VALUE_COUNT = 10**6
# Limits on how much of the input an error message quotes.
_MAX_CAUSE_LENGTH = 120
_MAX_PATH_LENGTH = 80
_MAX_LABELS_LENGTH = 200
_MAX_LISTED_PATCH_COUNT = 200
# The SHAKE algorithms have no fixed digest length.
_DIGEST_ALGORITHMS = sorted(name for name in hashlib.algorithms_guaranteed if "shake" not in name)
# Operations are not validated beforehand, so a malformed one may raise any of these.
_OPERATION_ERRORS = (
    jsonpatch.JsonPatchException,
    jsonpatch.JsonPointerException,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
)


@dataclass(frozen=True)
class Patch:
    """A JSON patch, from a separate file or from a patchset.

    Attributes
    ----------
    source : str
        The path of the file.
    name : str
        The patch's name in its patchset, or else the file's name without ``.json``.
    operations : list
        The operations of RFC 6902, not yet validated.
    values : dict of str to float or str
        The parameters of the signal hypothesis by label, such as ``{"m1": 300, "m2": 100}``.
        Empty if the file is not a patchset.
    is_in_patchset : bool
        Whether the file is a patchset.
    digests : dict of str to str
        The hexadecimal digests of the workspace that the patchset was made for, by algorithm.
    """

    source: str
    name: str
    operations: list[Any]
    values: dict[str, float | str] = field(default_factory=dict)
    is_in_patchset: bool = False
    digests: dict[str, str] = field(default_factory=dict)

    def check_digests(self, workspace: Any, verify_digest: bool) -> tuple[str, ...]:
        """Check that the patchset was made for ``workspace``.

        Parameters
        ----------
        workspace : Any
            The parsed JSON of the workspace, before any patch is applied.
        verify_digest : bool
            Whether to compare the digests. ``False`` skips the check.

        Returns
        -------
        tuple of str
            Notes for the user: one if the check of existing digests was skipped, otherwise none.

        Raises
        ------
        ModelError
            If ``verify_digest`` is true and a digest differs.
        """
        if not self.digests:
            return ()
        if not verify_digest:
            return (
                f"The digest of {Path(self.source).name} is not verified (verify_digest=False).",
            )
        if mismatches := self._find_digest_mismatches(workspace):
            digests = ", ".join(f'"{key}": "{value}"' for key, value in mismatches.items())
            raise ModelError(
                f"{self.source}: the patchset was made for another workspace: their digests "
                "differ. Patches address channels by index, so the signal could enter the wrong "
                "one. If you edited the workspace and kept the order of its channels and samples, "
                f"give verify_digest=False (--no-verify-digest), or write {digests} in the "
                "patchset's /metadata/digests"
            )
        return ()

    def apply_to_workspace(self, workspace: Any) -> Any:
        """Return the patched workspace, without changing ``workspace``.

        The result shares with ``workspace`` every part that the patch does not modify.

        Parameters
        ----------
        workspace : Any
            The parsed JSON of the workspace, with keys in lower case.

        Raises
        ------
        ModelError
            If an operation is malformed or does not apply.
        """
        location = f"{self.source}: patch {self.name!r}" if self.is_in_patchset else self.source
        with locate_errors(location):  # prefixes the message of a `ModelError`
            operations = fold_case(self.operations)  # a copy with keys in lower case
        remaining_copy_count = MAX_COPIED_VALUE_COUNT
        for i, operation in enumerate(operations):
            try:
                # This validates the operation. It keeps a reference, so it sees the edits below.
                json_patch = jsonpatch.JsonPatch([operation])
                for pointer_key in ("path", "from"):
                    if pointer_key in operation:
                        operation[pointer_key] = operation[pointer_key].lower()
                        # Copy on write, so that `in_place=True` leaves the caller's object intact.
                        workspace = _copy_containers(workspace, operation[pointer_key])
                if operation["op"] == "copy":
                    copied_value = jsonpatch.JsonPointer(operation["from"]).resolve(workspace)
                    remaining_copy_count -= _count_values(copied_value, remaining_copy_count)
                    if remaining_copy_count < 0:
                        raise ValueError(
                            f"the patch copies more than {MAX_COPIED_VALUE_COUNT} values"
                        )
                workspace = json_patch.apply(workspace, in_place=True)
            except _OPERATION_ERRORS as error:
                raise _create_operation_error(location, i, operation, error) from None
        return workspace

    def _find_digest_mismatches(self, workspace: Any) -> dict[str, str]:
        """Return the digests of ``workspace``, by algorithm, that differ from the patchset's.

        As in pyhf, a digest is that of the JSON text with sorted keys.
        """
        text = json.dumps(workspace, sort_keys=True, ensure_ascii=False)
        content = text.encode(errors="surrogatepass")
        mismatches = {}
        for algorithm, expected_digest in self.digests.items():
            actual_digest = hashlib.new(algorithm, content, usedforsecurity=False).hexdigest()
            if actual_digest != expected_digest:
                mismatches[algorithm] = actual_digest
        return mismatches


def _create_operation_error(
    location: str, index: int, operation: Any, error: Exception
) -> ModelError:
    """Create a one-line error for operation ``index`` of a patch, which raised ``error``."""
    cause = " ".join(str(error)[:_MAX_CAUSE_LENGTH].split())
    target = operation.get("path") if isinstance(operation, dict) else operation
    target_text = repr(target)[:_MAX_PATH_LENGTH]
    return ModelError(
        f"{location}: operation {index} ({target_text}) does not apply to this workspace: {cause}"
    )


def read_patches(path: PathLike) -> list[Patch]:
    """Read the patches in the file ``path``: one from a JSON patch, or all of a patchset.

    Raises
    ------
    ModelError
        If the file cannot be read or is invalid. The message starts with ``path``.
    """
    text = read_text(path)
    with locate_errors(path):
        return parse_patches(parse_json(text), str(path))


def is_patchset(document: Any) -> bool:
    """Return whether a JSON document has the key ``patches``, in any letter case."""
    return isinstance(document, dict) and any(key.lower() == "patches" for key in document)


def parse_patches(document: Any, source: str) -> list[Patch]:
    """Return the one patch of a JSON patch, or all those of a patchset.

    Parameters
    ----------
    document : Any
        The parsed JSON.
    source : str
        The path of its file.

    Raises
    ------
    ModelError
        If the document is neither, or is an invalid patchset.
    """
    if isinstance(document, list):
        return [Patch(source, Path(source).name.removesuffix(".json"), document)]
    if not is_patchset(document):
        # The caller's `locate_errors` puts the path before the message.
        raise ModelError("is neither a JSON patch (a list of operations) nor a patchset")
    if "metadata" in document:
        # The schema ignores unknown keys in the metadata. Without the conversion to lower case, a
        # key spelled "Digests" would be dropped, and the workspace would not be verified.
        document = document | {"metadata": fold_case(document["metadata"])}
    patchset: PatchSetDocument = validate_document(PatchSetDocument, document)

    metadata = patchset["metadata"]
    digests = {
        algorithm: digest.lower() for algorithm, digest in metadata.get("digests", {}).items()
    }
    with locate_errors("/metadata/digests"):
        for algorithm in digests:
            validation.validate_choice(algorithm, _DIGEST_ALGORITHMS, "digest algorithm")
    labels = metadata["labels"]
    if len(set(labels)) < len(labels):
        labels_text = validation.format_name_list(labels)[:_MAX_LABELS_LENGTH]
        raise ModelError(f"/metadata/labels: a label is repeated in {labels_text}")

    patches_by_name: dict[str, Patch] = {}
    for i, entry in enumerate(patchset["patches"]):
        name, values = entry["metadata"]["name"], entry["metadata"]["values"]
        if name in patches_by_name:
            raise ModelError(f"/patches/{i}: two patches are named {name!r}")
        if len(values) != len(labels):
            raise ModelError(f"/patches/{i}: {len(values)} values for {len(labels)} labels")
        values_by_label = dict(zip(labels, values, strict=True))
        patches_by_name[name] = Patch(
            source, name, entry["patch"], values_by_label, is_in_patchset=True, digests=digests
        )
    return list(patches_by_name.values())


def select_patch(patches: list[Patch], name: str | None) -> Patch:
    """Return one of the patches of a file.

    Parameters
    ----------
    patches : list of Patch
        The result of `read_patches`.
    name : str or None
        The name in a patchset. It may be ``None`` if there is only one patch, and is ignored if
        the file is not a patchset.

    Raises
    ------
    ModelError
        If ``name`` is unknown, or is required and missing.
    """
    first_patch = patches[0]
    patches_by_name = {patch.name: patch for patch in patches}
    with locate_errors(first_patch.source):
        if name is not None and first_patch.is_in_patchset:
            return patches_by_name[validation.validate_choice(name, patches_by_name, "patch name")]
        if len(patches) > 1:
            names_text = validation.format_name_list(patches_by_name, _MAX_LISTED_PATCH_COUNT)
            raise ModelError(
                f"is a patchset; choose one of its {len(patches)} patches with patch_name= "
                f"(--patch-name): {names_text}"
            )
    return first_patch


def _copy_containers(document: Any, pointer: str) -> Any:
    """Return ``document`` with shallow copies of the containers that lead to ``pointer``.

    For the JSON pointer ``"/channels/0/samples"``, those are the document, its ``"channels"`` list
    and the first channel. The target can then be added, replaced or removed in place, without a
    change to the original ``document``. This is far less work than a deep copy.
    """
    parts = jsonpatch.JsonPointer(pointer).parts
    if not parts:
        return document
    root = parent = copy.copy(document)
    for part in parts[:-1]:
        key = int(part) if isinstance(parent, list) else part
        if isinstance(parent, dict) and key not in parent:
            raise ValueError(f"it has no {part!r}")
        parent[key] = copy.copy(parent[key])
        parent = parent[key]
    return root


def _count_values(document: Any, max_count: int) -> int:
    """Count the scalars, lists and objects in ``document``, stopping at ``max_count`` + 1."""
    pending_values = [document]
    count = 0
    while pending_values and count <= max_count:
        value = pending_values.pop()
        count += 1
        if isinstance(value, dict):
            pending_values += value.values()
        elif isinstance(value, list):
            pending_values += value
    return count
