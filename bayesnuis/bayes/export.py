"""Exports posterior draws as ArviZ's ``DataTree``, and as a NetCDF file.

Parameters named ``name[i]`` or ``name[i,j]`` are joined into arrays, and names that NetCDF or
ArviZ does not allow are replaced.
"""

import math
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bayesnuis.execution.files import atomic_write, check_writable
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Bools, Floats, Ints

NETCDF_VERSION = 2
_CHAIN_COUNT = 4
_SAMPLE_DIMENSIONS = ("chain", "draw")
_ELEMENT_NAME = re.compile(r"(.+)\[(\d+(?:,\d+)*)\]", re.DOTALL)
# HDF5 reads "/" as a path separator and "." as the current group; NetCDF forbids control codes.
_ILLEGAL_CHARACTERS = re.compile(r"[/\x00-\x1f\x7f]|^\.$")


class _Variable(NamedTuple):
    """A scalar or an array of parameters.

    ``columns`` has the array's shape and holds each element's index in a point. ``coordinates``
    holds the element indices along each axis.
    """

    name: str
    columns: Ints
    coordinates: tuple[Ints, ...]


def _parse_element_name(name: str) -> tuple[str, tuple[int, ...]]:
    """Split ``"a[1,2]"`` into ``("a", (1, 2))``. Any other name has an empty index."""
    match = _ELEMENT_NAME.fullmatch(name)
    if not match:
        return name, ()
    index = tuple(map(int, match[2].split(",")))
    if ",".join(map(str, index)) != match[2]:  # "a[01]" is a name, not a[1]
        return name, ()
    return match[1], index


def _group_parameters(names: Sequence[str], fixed_mask: Bools) -> list[_Variable]:
    """Join the elements ``name[i]`` and ``name[i,j]`` into arrays.

    An array keeps its fixed elements, so that position and index agree. Arrays and scalars with
    no free element are omitted.
    """
    # (stem, number of indices) → {index: column}. For example, the names "a[0]", "mu" and "a[1]"
    # give {("a", 1): {(0,): 0, (1,): 2}, ("mu", 0): {(): 1}}.
    elements: dict[tuple[str, int], dict[tuple[int, ...], int]] = {}
    for column, name in enumerate(names):
        stem, index = _parse_element_name(name)
        elements.setdefault((stem, len(index)), {})[index] = column

    variables = []
    for (stem, _), column_by_index in elements.items():
        indices = sorted(column_by_index)
        columns = np.array([column_by_index[index] for index in indices])
        if fixed_mask[columns].all():
            continue
        coordinates = tuple(np.unique(axis) for axis in zip(*indices, strict=True))
        shape = tuple(len(axis) for axis in coordinates)
        if math.prod(shape) == len(columns):
            variables.append(_Variable(stem, columns.reshape(shape), coordinates))
        else:  # the indices do not fill a grid
            free_columns = columns[~fixed_mask[columns]]
            variables += [_Variable(names[i], np.array(i), ()) for i in free_columns]
    return variables


def _assign_legal_names(names: Iterable[str], used_names: set[str]) -> list[str]:
    """Return distinct NetCDF names, and add them to ``used_names``.

    A legal name is kept in preference to one that equals it only after substitution.
    """
    names = list(names)
    legal_names = [_ILLEGAL_CHARACTERS.sub("_", name) for name in names]
    # False sorts first, so the unchanged names are assigned first.
    for index in sorted(range(len(names)), key=lambda i: legal_names[i] != names[i]):
        while legal_names[index] in used_names:
            legal_names[index] += "_"
        used_names.add(legal_names[index])
    return legal_names


def build_data_tree(
    model: Model,
    points: Floats,
    diverging: Bools | None,
    attributes: Mapping[str, str],
    seed: int = 0,
) -> Any:
    """Return the ``DataTree`` of draws.

    Parameters
    ----------
    model : Model
        The model, which names the parameters.
    points : ndarray, shape (chain_count * draw_count, parameter_count)
        The draws of four chains, one chain after another.
    diverging : ndarray of bool, shape (chain_count, draw_count), or None
        The divergent transitions; None for resampled draws.
    attributes : mapping of str to str
        Attributes of the group ``posterior``.
    seed : int, default 0
        Seeds the draws of random effects that are integrated out.

    Returns
    -------
    xarray.DataTree
        It has the group ``posterior``, and ``sample_stats`` unless ``diverging`` is None.

    Notes
    -----
    Each variable has the model's name for it in the attribute ``parameter``, since a name that
    NetCDF or ArviZ reserves is changed.
    """
    import xarray as xr

    # The appended random effects are never fixed.
    parameter_names, points = model.append_latent_draws(points, np.random.default_rng(seed))
    fixed_mask = np.pad(
        model.likelihood.fixed_mask, (0, len(parameter_names) - len(model.parameters))
    )
    chains = points.reshape(_CHAIN_COUNT, -1, points.shape[1])
    variables = _group_parameters(parameter_names, fixed_mask)
    used_names = set(_SAMPLE_DIMENSIONS)
    names = _assign_legal_names((variable.name for variable in variables), used_names)
    sample_coordinates = {"chain": np.arange(_CHAIN_COUNT), "draw": np.arange(chains.shape[1])}
    # Each entry is xarray's triple (dimensions, values, attributes).
    arrays = {}
    coordinates = dict(sample_coordinates)
    for name, variable in zip(names, variables, strict=True):
        axis_names = (f"{name}_dim_{axis}" for axis in range(variable.columns.ndim))
        dimensions = _assign_legal_names(axis_names, used_names)
        coordinates.update(zip(dimensions, variable.coordinates, strict=True))
        arrays[name] = (
            (*_SAMPLE_DIMENSIONS, *dimensions),
            chains[..., variable.columns],
            {"parameter": variable.name},
        )
    common_attributes = {"sample_dims": list(_SAMPLE_DIMENSIONS), "inference_library": "bayesnuis"}
    posterior_attributes = {**common_attributes, **attributes, "bayesnuis_format": NETCDF_VERSION}
    groups = {"posterior": xr.Dataset(arrays, coordinates, posterior_attributes)}
    if diverging is not None:
        statistics = {"diverging": (_SAMPLE_DIMENSIONS, diverging)}
        groups["sample_stats"] = xr.Dataset(statistics, sample_coordinates, common_attributes)
    return xr.DataTree.from_dict(groups)


def write_netcdf(build_tree: Callable[[], Any], path: str | os.PathLike[str]) -> Path:
    """Write the result of ``build_tree``, which is not called if ``path`` cannot be written."""
    check_writable(path)
    with tempfile.TemporaryDirectory() as directory:
        temporary_path = Path(directory) / "posterior.nc"
        build_tree().to_netcdf(str(temporary_path), engine="h5netcdf")
        return atomic_write(path, temporary_path.read_bytes())
