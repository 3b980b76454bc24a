"""The parameters, such as a mass, across whose ranges a signal is searched for.

A parameter that enters the rates non-linearly can give the likelihood several *modes* (local
maxima), one for each fluctuation of the data. `ModeGrid` has the number of modes along each one.
"""

from functools import partial

import numpy as np

from bayesnuis.fitting.multimodal.mode_search import ModeGrid
from bayesnuis.graph import structure
from bayesnuis.graph.derivatives import build_tangents
from bayesnuis.likelihood.families.standard import Family
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Bools, Floats


def find_searchable_parameters(model: Model) -> Bools:
    """Return the mask of free nuisance parameters that are bounded, unmeasured and nonlinear."""
    likelihood = model.likelihood
    mask = np.isfinite(likelihood.upper - likelihood.lower) & ~likelihood.fixed_mask
    mask &= np.array([parameter.measured is None for parameter in likelihood.parameters])
    mask &= model.layout.nuisance_mask
    for i in np.flatnonzero(mask):
        name = likelihood.names[i]
        mask[i] = likelihood.get_cached_for_graph(
            ("may be nonlinear", name), partial(_may_be_nonlinear, likelihood, name)
        )
    return mask


def _may_be_nonlinear(likelihood: Likelihood, name: str) -> bool:
    """Return whether some family's argument is nonlinear in ``name``, or a family has no mean."""
    observations = likelihood.observations
    # A family has no mean if it inherits `build_asimov_values` from the base class.
    if any(
        type(observation.family).build_asimov_values is Family.build_asimov_values
        for observation in observations
    ):
        return True
    arguments = [argument for observation in observations for argument in observation.arguments]
    # The arguments are linear in a parameter if their derivatives do not depend on it.
    return name in structure.collect_parameter_names(build_tangents(arguments, [name]))


def build_search_grid(
    model: Model, point: Floats, searched_mask: Bools, min_point_count: int
) -> Floats:
    """Build copies of ``point`` whose searched parameters fill their ranges, several per mode.

    Parameters
    ----------
    model : Model
    point : ndarray, shape (parameter_count,)
        The values of the parameters that are not searched.
    searched_mask : ndarray of bool, shape (parameter_count,)
        The parameters that vary across the grid.
    min_point_count : int
        The minimum number of rows, however few the modes are.

    Returns
    -------
    ndarray, shape (point_count, parameter_count)
    """
    mode_search = model.profile.mode_grid
    if mode_search:
        mode_counts = np.where(searched_mask, np.maximum(mode_search.mode_counts, 1), 0)
        lower, upper = mode_search.low, mode_search.high
    else:
        mode_counts = np.where(searched_mask, 1, 0)
        lower, upper = model.likelihood.lower, model.likelihood.upper
    grid = ModeGrid(mode_counts, lower, upper).build_values(min_point_count)
    points = np.tile(point, (len(grid), 1))
    points[:, searched_mask] = grid
    return points
