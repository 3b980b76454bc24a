"""The order of the parameters in a point, and which of them are parameters of interest."""

from dataclasses import dataclass

import numpy as np

from bayesnuis.errors import ModelError
from bayesnuis.numerics.arrays import Floats


@dataclass(frozen=True)
class ParameterLayout:
    """The columns of a point, by role.

    A point is a row with one value for each parameter. The parameters of interest (POIs) are
    stored first, so each role is a slice, and indexing by it returns a view. One-dimensional
    results are for the *primary* POI, which is the first, and treat every other parameter as a
    nuisance parameter.

    Parameters
    ----------
    names : tuple of str
        The name of each column.
    poi_count : int, default 1
        The number of POIs. It is 0 for a model that is only fitted or tested as a whole.

    Examples
    --------
    >>> layout = ParameterLayout(("mu", "background", "efficiency"))
    >>> point = layout.build_points(2.0, [3.1, 0.9])
    >>> point[layout.poi_index], point[layout.nuisance_indices]
    (np.float64(2.0), array([3.1, 0.9]))
    """

    names: tuple[str, ...]
    poi_count: int = 1

    def __post_init__(self) -> None:
        if not 0 <= self.poi_count <= len(self.names):
            raise ModelError(
                f"poi_count must be from 0 to the number of parameters, {len(self.names)}, "
                f"got {self.poi_count}"
            )

    @property
    def has_poi(self) -> bool:
        """Whether there is at least one POI."""
        return self.poi_count > 0

    @property
    def poi_index(self) -> int:
        """The column of the primary POI. Raises `ModelError` if there is no POI."""
        if not self.poi_count:
            raise ModelError("this calculation needs a parameter of interest; the model has none")
        return 0

    @property
    def poi_name(self) -> str:
        """The name of the primary POI. Raises `ModelError` if there is no POI."""
        return self.names[self.poi_index]

    @property
    def poi_indices(self) -> slice:
        """The columns of all POIs."""
        return slice(0, self.poi_count)

    @property
    def poi_names(self) -> tuple[str, ...]:
        """The names of all POIs, the primary one first."""
        return self.names[self.poi_indices]

    @property
    def nuisance_indices(self) -> slice:
        """The columns that one-dimensional results eliminate: all but the primary POI."""
        return slice(min(self.poi_count, 1), len(self.names))

    @property
    def nuisance_names(self) -> tuple[str, ...]:
        """The names of the columns `nuisance_indices`."""
        return self.names[self.nuisance_indices]

    @property
    def nuisance_mask(self) -> np.ndarray:
        """A new boolean array, shape (parameter_count,), that is true at `nuisance_indices`."""
        mask = np.zeros(len(self.names), dtype=bool)
        mask[self.nuisance_indices] = True
        return mask

    def build_points(self, poi_values: Floats | float, nuisance_values: Floats) -> Floats:
        """Assemble points from values of the primary POI and of the other parameters.

        Parameters
        ----------
        poi_values : float or ndarray, shape (...)
            The values of the primary POI.
        nuisance_values : ndarray, shape (..., parameter_count - 1)
            The values of the columns `nuisance_indices`.

        Returns
        -------
        ndarray, shape (..., parameter_count)
            The points. The leading dimensions of the two arguments broadcast.
        """
        batch_shape = np.broadcast_shapes(np.shape(poi_values), np.shape(nuisance_values)[:-1])
        points = np.empty((*batch_shape, len(self.names)))
        points[..., self.poi_index] = poi_values
        points[..., self.nuisance_indices] = nuisance_values
        return points
