"""Writes a report's tables, figures and results into a directory, beside the user's files.

An export never overwrites a file that the user wrote or modified. The *manifest*
(`export_manifest`) records the digest of each exported file, and only a file that still has that
digest is replaced. *Legacy* files appear to be from an export that has no manifest; they are moved
to a backup directory. The *analysis key* identifies the model, the prior, the level and the kind of
interval.
"""

import itertools
import json
import os
from collections.abc import Container, Iterable, Mapping
from pathlib import Path

from bayesnuis import validation
from bayesnuis.errors import ModelError
from bayesnuis.execution.files import PathLike, atomic_write, check_writable
from bayesnuis.priors.prior import format_prior_label
from bayesnuis.reporting import saving, storage
from bayesnuis.reporting.document.blocks import FigureBlock, Section
from bayesnuis.reporting.document.context import ReportContext
from bayesnuis.reporting.document.export_manifest import (
    Manifest,
    compute_digest,
    read_manifest,
    write_manifest,
)
from bayesnuis.reporting.document.paragraph import methods_paragraph
from bayesnuis.reporting.document.sections import SECTIONS
from bayesnuis.results import Result

_RESULT_SUFFIXES = (".json", ".tex", ".md", ".csv")
_PARAGRAPH_FILE = "methods.tex"
# Few reports have these, so a user's file of that name is a conflict only once one is rendered.
_RARE_FILES = {"volume.pdf"}


def prepare_directory(path: PathLike, section_names: Iterable[str]) -> Path:
    """Create the export directory, and check before any work that the sections can be written."""
    directory = Path(os.path.expanduser(path))
    try:
        directory.mkdir(exist_ok=True)
    except OSError as error:
        raise ModelError(f"cannot create the directory {directory}: {error.strerror}") from None
    check_writable(directory / "interval.json")
    manifest = read_manifest(directory)
    replaceable = (
        manifest.find_unmodified_files(directory) if manifest else _find_legacy_files(directory)
    )
    _check_overwrites(directory, _list_file_names(section_names) - _RARE_FILES, replaceable)
    return directory


def write_files(directory: Path, context: ReportContext, sections: list[Section]) -> None:
    """Write each result in every table format, each figure, the methods paragraph and a manifest.

    Unmodified files of the earlier export are deleted, unless they belong to other sections of the
    same analysis.

    Parameters
    ----------
    directory : pathlib.Path
        The result of `prepare_directory`.
    context : ReportContext
        It holds the results.
    sections : list of Section
        The sections that were run, which hold the figures.

    Raises
    ------
    ModelError
        If a file of the user would be overwritten, or a file cannot be written or removed.
    """
    # Render everything and check for conflicts before the directory is changed.
    contents = _render_files(context.results, sections)
    analysis_key = _compute_analysis_key(context)
    manifest = read_manifest(directory)
    unmodified_files = manifest.find_unmodified_files(directory) if manifest else {}
    legacy_files = set() if manifest else _find_legacy_files(directory)
    _check_overwrites(directory, contents, {*unmodified_files, *legacy_files})

    # Remove the files of the earlier export that this one does not write again.
    stale_files = unmodified_files.keys() - contents.keys()
    if manifest and manifest.analysis_key == analysis_key:
        stale_files &= _list_file_names(section.name for section in sections)
    try:
        _back_up_files(directory, legacy_files)
        for name in stale_files:
            (directory / name).unlink()
            del unmodified_files[name]
    except OSError as error:
        raise ModelError(f"cannot remove {error.filename}: {error.strerror}") from None

    digests = {name: [compute_digest(content)] for name, content in contents.items()}
    # With both digests of each file, an interrupted export remains replaceable.
    pending = {name: unmodified_files.get(name, []) + digests[name] for name in digests}
    write_manifest(directory, Manifest(analysis_key, unmodified_files | pending))
    for name, content in contents.items():
        atomic_write(directory / name, content)
    write_manifest(directory, Manifest(analysis_key, unmodified_files | digests))


def _render_files(results: Mapping[str, Result], sections: list[Section]) -> dict[str, bytes]:
    """Return the contents of every file of the export, by file name."""
    contents = {
        f"{name}{suffix}": saving.render_text(result, suffix).encode()
        for name, result in results.items()
        for suffix in _RESULT_SUFFIXES
    }
    for block in (block for section in sections for block in section.blocks):
        if isinstance(block, FigureBlock):
            contents[f"{block.name}.pdf"] = saving.render_figure(block.figure, ".pdf")
    contents[_PARAGRAPH_FILE] = methods_paragraph(*results.values()).latex().encode()
    return contents


def _compute_analysis_key(context: ReportContext) -> str:
    """Compute a digest of the model, the prior, the level and the kind of interval."""
    prior_label = None if context.prior is None else format_prior_label(context.prior)
    inputs = [context.model.fingerprint, prior_label, context.level, context.kind]
    return compute_digest(json.dumps(inputs).encode())


def _list_result_files(stem: str) -> set[str]:
    """Return the names of the JSON file and the tables of the result ``stem``."""
    return {f"{stem}{suffix}" for suffix in _RESULT_SUFFIXES}


def _list_file_names(section_names: Iterable[str]) -> set[str]:
    """Return the names of all files that an export of these sections can write."""
    names = {_PARAGRAPH_FILE, *_list_result_files("interval")}
    for section_name in section_names:
        spec = SECTIONS[section_name]
        names.update(*map(_list_result_files, spec.result_names))
        names.update(f"{stem}.pdf" for stem in spec.figure_names)
    return names


def _check_overwrites(directory: Path, names: Iterable[str], replaceable: Container[str]) -> None:
    """Raise if one of ``names`` exists in ``directory`` and is not in ``replaceable``."""
    conflicts = [n for n in sorted(names) if n not in replaceable and (directory / n).exists()]
    if conflicts:
        raise ModelError(
            f"the export would overwrite {validation.format_name_list(conflicts, 5)} in "
            f"{directory}, which no earlier export wrote, or which was modified since; rename "
            "each file, or export into another directory"
        )


def _find_legacy_files(directory: Path) -> set[str]:
    """Return the files that appear to be from an export that has no manifest.

    These are each stored result that has all its tables, its figures, and the methods paragraph.
    """
    existing = {path.name for path in directory.iterdir() if path.is_file()}
    names: set[str] = set()
    section_stems = [(spec.result_names, spec.figure_names) for spec in SECTIONS.values()]
    for result_stems, figure_stems in [(("interval",), ()), *section_stems]:
        for stem in result_stems:
            result_files = _list_result_files(stem)
            if result_files <= existing and storage.is_stored_result(directory / f"{stem}.json"):
                # A figure that is named after another result belongs to that one.
                other_stems = set(result_stems) - {stem}
                figure_files = {f"{name}.pdf" for name in set(figure_stems) - other_stems}
                names |= {_PARAGRAPH_FILE, *result_files, *figure_files}
    return names & existing


def _back_up_files(directory: Path, names: set[str]) -> None:
    """Move files into a new subdirectory. Without digests, any of them may hold a user's edits."""
    if not names:
        return
    candidates = (directory / f"export-backup-{index}" for index in itertools.count(1))
    backup_directory = next(path for path in candidates if not path.exists())
    backup_directory.mkdir()
    for name in names:
        (directory / name).rename(backup_directory / name)
