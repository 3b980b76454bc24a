"""Reads and writes the manifest, which lists the files of an export with their digests."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from bayesnuis.errors import ModelError
from bayesnuis.execution.files import atomic_write

FILE_NAME = ".bayesnuis-export.json"
FORMAT, VERSION = "bayesnuis-export", 1


@dataclass(frozen=True)
class Manifest:
    """The exported files of one analysis.

    Attributes
    ----------
    analysis_key : str
        Identifies the model, the prior, the level and the kind of interval.
    digests : dict of str to list of str
        The SHA-256 digests by file name. A file has two while an export replaces it.
    """

    analysis_key: str
    digests: dict[str, list[str]]

    def find_unmodified_files(self, directory: Path) -> dict[str, list[str]]:
        """Return ``{name: [digest]}`` for each file in ``directory`` that matches ``digests``."""
        return {
            path.name: [digest]
            for path in directory.iterdir()
            if path.name in self.digests
            and path.is_file()
            and (digest := compute_digest(path.read_bytes())) in self.digests[path.name]
        }


def compute_digest(content: bytes) -> str:
    """Return the SHA-256 digest of ``content``, in hexadecimal."""
    return hashlib.sha256(content).hexdigest()


def read_manifest(directory: Path) -> Manifest | None:
    """Return the manifest in ``directory``, or ``None`` if there is none."""
    path = directory / FILE_NAME
    try:
        document = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read the export manifest {path}: {error}; delete it") from None
    match document:
        case {"format": str(format_name), "version": version} if format_name == FORMAT:
            if version != VERSION:
                raise ModelError(
                    f"{path} has format version {version!r:.20}, and this bayesnuis reads "
                    f"version {VERSION}; upgrade bayesnuis"
                )
            key, digests = document.get("analysis"), document.get("sha256")
            if isinstance(digests, dict) and all(isinstance(d, list) for d in digests.values()):
                return Manifest(str(key), digests)
    raise ModelError(f"{path} is not a valid export manifest; delete it")


def write_manifest(directory: Path, manifest: Manifest) -> None:
    """Replace the manifest in ``directory`` atomically."""
    document = {
        "format": FORMAT,
        "version": VERSION,
        "analysis": manifest.analysis_key,
        "sha256": manifest.digests,
    }
    atomic_write(directory / FILE_NAME, json.dumps(document, indent=1, sort_keys=True) + "\n")
