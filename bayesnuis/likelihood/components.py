"""The records from which a `Likelihood` is built: parameters and observations.

A *graph* is an expression in the parameters and the data (`graph.expression.Expr`). An *auxiliary*
observation is a calibration measurement of a nuisance parameter, and that parameter's *base prior*
is its prior before the measurement.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from bayesnuis import validation
from bayesnuis.graph import expression as ex
from bayesnuis.graph.expression import Expr, Operand
from bayesnuis.likelihood.densities import FLAT, UnivariateDensity
from bayesnuis.likelihood.families.standard import Family
from bayesnuis.numerics.arrays import Floats


@dataclass(frozen=True)
class Parameter:
    """One real-valued parameter.

    Attributes
    ----------
    name : str
        The elements of a vector are separate parameters named ``name[0]``, ``name[1]``, ...
    lower, upper : float
        The bounds. Equal bounds fix the parameter.
    start : float
        The start value of fits, inside the bounds. NaN if a search must find the scale.
    measured : Expr or None
        The graph of the measured value, as a function of the auxiliary observations.
    prior : Power or CustomDensity
        The base prior, which never enters a fit.
    category : int or None
        Sinervo's class of systematic uncertainty: 1, 2 or 3. See `diagnostics.systematics.study`.
    groups : tuple of str
        The names of the groups of systematics to which the parameter belongs.
    is_nominal_fitted : bool
        Whether ``measured`` is only the center of a prior, so that the true value for toys,
        Asimov data and Jeffreys priors comes from a fit.
    """

    name: str
    lower: float = -math.inf
    upper: float = math.inf
    start: float = math.nan
    measured: Expr | None = None
    prior: UnivariateDensity = FLAT
    category: int | None = None
    groups: tuple[str, ...] = ()
    is_nominal_fitted: bool = False


@dataclass(frozen=True, eq=False)
class Observation:
    """Observed values and their distribution.

    Attributes
    ----------
    name : str
        The name of the observation, and of its data block in graphs.
    values : ndarray, shape (value_count,)
        The observed values. For a discrete family, a value within rounding error of an integer
        is stored as that integer.
    family : Family
        The type of distribution.
    arguments : tuple of Expr
        The arguments of ``family``, as graphs in the parameters.
    auxiliary : bool
        Whether this is a calibration measurement, as opposed to main data.
    labels : tuple of str
        A name for each value, or empty. The labels of an auxiliary observation are the names of
        the parameters that it measures, where there is one for each value.
    """

    name: str
    values: Floats
    family: Family
    arguments: tuple[Expr, ...]
    auxiliary: bool = False
    labels: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.family.is_discrete:
            object.__setattr__(self, "values", validation.snap_counts(self.values))

    @property
    def symbol(self) -> Expr:
        """The graph node that reads this observation's columns of a data row."""
        return ex.input_block(self.name, len(self.values))

    @property
    def element_names(self) -> list[str]:
        """The default labels: ``name`` for a single value, else ``name[0]``, ``name[1]``, ..."""
        if len(self.values) == 1:
            return [self.name]
        return [f"{self.name}[{index}]" for index in range(len(self.values))]


def build_observation(
    name: str,
    values: Operand,
    family: Family,
    *arguments: Operand,
    auxiliary: bool = False,
    labels: Sequence[str] = (),
) -> Observation:
    """Build an observation of independent values.

    Parameters
    ----------
    name : str
        The name by which graphs and users refer to the observation.
    values : float or array_like
        The observed values.
    family : Family
        The type of distribution.
    *arguments : Expr, float or array_like
        The arguments of ``family``. Each is broadcast to one element for each value.
    auxiliary : bool, default False
        Whether the observation is a calibration measurement.
    labels : sequence of str, optional
        A name for each value.

    Returns
    -------
    Observation
    """
    observed_values = ex.as_expression(values).detail
    graphs = tuple(ex.broadcast(argument, len(observed_values)) for argument in arguments)
    return Observation(name, observed_values, family, graphs, auxiliary, tuple(labels))


def find_name_indices(name: str, names: Sequence[str]) -> list[int]:
    """Return the indices at which ``names`` holds ``name``, or an element of the vector ``name``.

    Examples
    --------
    >>> find_name_indices("b", ["mu", "b[0]", "b[1]", "beta"])
    [1, 2]
    """
    element_prefix = name + "["
    return [
        index
        for index, candidate in enumerate(names)
        if candidate == name or candidate.startswith(element_prefix)
    ]
