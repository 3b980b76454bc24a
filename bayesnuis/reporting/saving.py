"""Writes a result in the format that the suffix of the path names."""

import io
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bayesnuis.errors import ModelError
from bayesnuis.execution.files import PathLike, atomic_write, check_writable
from bayesnuis.reporting import tables
from bayesnuis.results import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _render_json(result: Result) -> str:
    from bayesnuis.reporting import storage  # imports pydantic

    return storage.serialize_result(result)


_TEXT_RENDERERS: dict[str, Callable[[Result], str]] = {
    ".json": _render_json,
    ".csv": tables.to_csv,
    ".md": tables.to_markdown,
    ".tex": tables.to_latex,
    ".txt": lambda result: f"{result!r}\n",
}
# Without dates and versions in the metadata, the same figure gives the same bytes.
_FIGURE_METADATA: dict[str, dict[str, Any]] = {
    ".pdf": {"CreationDate": None},
    ".png": {"Software": None},
    ".svg": {"Date": None, "Creator": None},
}
_FIGURE_SETTINGS: dict[Any, Any] = {
    "pdf.fonttype": 42,  # TrueType; journals reject Matplotlib's default, Type 3
    "svg.fonttype": "path",
    "svg.hashsalt": "bayesnuis",  # makes the identifiers in an SVG file reproducible
}
_FIGURE_DPI = 160
_RESULT_SUFFIXES = (*_TEXT_RENDERERS, *_FIGURE_METADATA)
_NETCDF_SUFFIX = ".nc"


def validate_output_path(path: PathLike, suffixes: tuple[str, ...] = _RESULT_SUFFIXES) -> str:
    """Check that ``path`` has a known suffix and can be written.

    Parameters
    ----------
    path : str or os.PathLike
        The output file.
    suffixes : tuple of str, optional
        The accepted suffixes. By default, those in which every result can be saved.

    Returns
    -------
    str
        The suffix in lower case, with its dot.

    Raises
    ------
    ModelError
        If the suffix is not accepted, or the file cannot be written.
    """
    if not isinstance(path, str | os.PathLike):
        raise ModelError(f"path must be the name of a file, got {path!r:.60}")
    suffix = Path(path).suffix.lower()
    if suffix not in suffixes:
        raise ModelError(f"cannot tell the format of {path}; end it with {', '.join(suffixes)}")
    check_writable(path)
    return suffix


def render_text(result: Result, suffix: str) -> str:
    """Return ``result`` in the format ``.json``, ``.csv``, ``.md``, ``.tex`` or ``.txt``."""
    return _TEXT_RENDERERS[suffix](result)


def render_figure(figure: Figure, suffix: str) -> bytes:
    """Return ``figure`` as a reproducible ``.pdf``, ``.png`` or ``.svg`` file."""
    import matplotlib

    output = io.BytesIO()
    with matplotlib.rc_context(_FIGURE_SETTINGS), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        figure.savefig(
            output,
            format=suffix.removeprefix("."),
            dpi=_FIGURE_DPI,
            metadata=_FIGURE_METADATA[suffix],
        )
    return output.getvalue()


def save(result: Any, path: PathLike, **plot_options: Any) -> Path:
    """Write a result to a file, atomically.

    Parameters
    ----------
    result : Result or Posterior
        The output of any function of bayesnuis.
    path : str or os.PathLike
        The suffix selects the format. ``.json`` stores the result for `bn.load_result`. ``.csv``,
        ``.md``, ``.tex`` and ``.txt`` hold its table, and ``.pdf``, ``.png`` and ``.svg`` its
        plot. ``.nc`` holds the draws of a posterior, for ArviZ.
    **plot_options
        Options of `bn.plot`, for a figure.

    Returns
    -------
    pathlib.Path
        ``path`` with ``~`` expanded.

    Raises
    ------
    ModelError
        If the suffix is unknown, or the file cannot be written.
    """
    is_posterior = hasattr(result, "to_netcdf")
    suffixes = (*_RESULT_SUFFIXES, _NETCDF_SUFFIX) if is_posterior else _RESULT_SUFFIXES
    suffix = validate_output_path(path, suffixes)
    if suffix in _FIGURE_METADATA:
        from bayesnuis.reporting import plots

        atomic_write(path, render_figure(plots.create_figure(result, **plot_options), suffix))
    elif suffix == _NETCDF_SUFFIX:
        result.to_netcdf(path)
    else:
        record = result.summary() if is_posterior else result
        if not isinstance(record, Result):
            raise ModelError(
                f"bn.save takes a result and then a path, got a {type(result).__name__}"
            )
        atomic_write(path, render_text(record, suffix))
    return Path(os.path.expanduser(path))
