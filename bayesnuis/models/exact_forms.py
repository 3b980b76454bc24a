"""Detection of the standard problems that have exact methods.

`find_exact_form` inspects the expression graph, so the result is the same for a built-in model,
a file and a PyMC model. In each form ``mu`` is the POI, and ``data`` is a row of data.

A *form* is one such problem, with its constants. A column of the data is *informative* if its
distribution depends on a free parameter; a form has one such column for each free parameter.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bayesnuis.graph import expression as ex
from bayesnuis.graph import structure
from bayesnuis.graph.derivatives import build_gradient
from bayesnuis.graph.expression import Expr
from bayesnuis.likelihood.families.standard import Family, NormalFamily, PoissonFamily
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.models.model import Model

# The derivative of these operations is 0, so a constant gradient does not imply an affine graph.
_STEP_OPERATIONS = ("less", "equal", "sign", "floor")


@dataclass(frozen=True)
class KnownBackgroundForm:
    """``data[column] ~ Poisson(signal × mu + background)``, with signal > 0 and background ≥ 0."""

    column: int
    signal: float
    background: float


@dataclass(frozen=True)
class KnownSigmaForm:
    """``data[column] ~ Normal(coefficient × mu + offset, sigma)``, with coefficient > 0."""

    column: int
    coefficient: float
    offset: float
    sigma: float


@dataclass(frozen=True)
class OnOffForm:
    """A count and its sideband, with a free background b ≥ 0.

    ``data[column] ~ Poisson(signal × mu + b)`` and ``data[off_column] ~ Poisson(tau × b)``.
    """

    column: int
    off_column: int
    signal: float
    tau: float


@dataclass(frozen=True)
class PoissonRatioForm:
    """A ratio of Poisson means, with a free rate r ≥ 0.

    ``data[column] ~ Poisson(scale × mu × r)`` and ``data[other_column] ~ Poisson(r)``.
    """

    column: int
    other_column: int
    scale: float


ExactForm = KnownBackgroundForm | KnownSigmaForm | OnOffForm | PoissonRatioForm


class _ColumnDistribution(NamedTuple):
    """The distribution of one data column, with constants for the fixed parameters."""

    column: int
    family_class: type[Family]
    arguments: list[Expr]


class _AffineFunction(NamedTuple):
    """``offset + poi_coefficient × mu + nuisance_coefficient × nuisance``."""

    offset: float
    poi_coefficient: float
    nuisance_coefficient: float = 0.0

    @property
    def is_proportional_to_nuisance(self) -> bool:
        """Whether the function is a positive multiple of the nuisance parameter."""
        return self.offset == 0 and self.poi_coefficient == 0 and self.nuisance_coefficient > 0


def find_exact_form(model: Model) -> ExactForm | None:
    """Find the standard problem that ``model`` is equivalent to.

    Parameters
    ----------
    model : Model
        The model. Its data and the bounds of its POI do not affect the result.

    Returns
    -------
    ExactForm or None
        The constants of the problem, or ``None`` if the model matches no form.
    """
    likelihood = model.likelihood
    if len(model.nuisances) > 1 or likelihood.missing_role_message:
        return None
    unbounded = likelihood.unbounded_poi_copy
    return unbounded.get_cached("form", lambda: _match_form(unbounded, model.nuisances))


def _match_form(likelihood: Likelihood, nuisance_names: tuple[str, ...]) -> ExactForm | None:
    """Match a likelihood with a free POI and at most one free nuisance parameter."""
    poi_name = likelihood.layout.poi_name
    free_names = {poi_name, *nuisance_names}
    columns = np.flatnonzero(likelihood.informative_mask).tolist()
    if len(columns) != len(free_names):
        return None
    if structure.collect_parameter_names([likelihood.penalty]) & free_names:
        return None
    distributions = []
    for column in columns:
        distribution = _extract_distribution(likelihood, column)
        if distribution is None:
            return None
        distributions.append(distribution)
    # One column measures the POI alone. Otherwise two counts measure it and a nuisance parameter on
    # [0, ∞), and either count may be the control.
    if not nuisance_names:
        return _match_single_column(distributions[0], poi_name)

    (nuisance_name,) = nuisance_names
    nuisance = likelihood.parameters[likelihood.names.index(nuisance_name)]
    if (nuisance.lower, nuisance.upper) != (0, math.inf):
        return None
    if any(distribution.family_class is not PoissonFamily for distribution in distributions):
        return None
    first, second = distributions
    form = _match_count_pair(first, second, poi_name, nuisance_name)
    return form or _match_count_pair(second, first, poi_name, nuisance_name)


def _extract_distribution(likelihood: Likelihood, column: int) -> _ColumnDistribution | None:
    """Return the distribution of ``column`` if it is Poisson or normal and reads no other data."""
    # Find the observation that contains the column; the column slices are in increasing order.
    observation = next(
        observation
        for observation in likelihood.observations
        if column < likelihood.column_slices[observation.name].stop
    )
    if type(observation.family) not in (PoissonFamily, NormalFamily):
        return None
    element_indices = np.array([column - likelihood.column_slices[observation.name].start])
    arguments = [
        structure.restrict_to_elements(argument, element_indices)
        for argument in observation.arguments
    ]
    fixed_names = [likelihood.names[index] for index in np.flatnonzero(likelihood.fixed_mask)]
    arguments = ex.substitute(arguments, fixed_names, likelihood.lower[likelihood.fixed_mask])
    # A "block" node reads data.
    if any(node.op == "block" for node in ex.sort_topologically(arguments)):
        return None
    return _ColumnDistribution(column, type(observation.family), arguments)


def _match_single_column(distribution: _ColumnDistribution, poi_name: str) -> ExactForm | None:
    """Match a count with a known background, or a normal value with a known sigma."""
    mean = _extract_affine_function(distribution.arguments[0], [poi_name])
    if mean is None or not mean.poi_coefficient > 0:
        return None
    if distribution.family_class is PoissonFamily:
        if not mean.offset >= 0:
            return None
        return KnownBackgroundForm(distribution.column, mean.poi_coefficient, mean.offset)
    sigma = distribution.arguments[1].uniform_value
    if sigma is None:
        return None
    return KnownSigmaForm(distribution.column, mean.poi_coefficient, mean.offset, sigma)


def _match_count_pair(
    main: _ColumnDistribution, control: _ColumnDistribution, poi_name: str, nuisance_name: str
) -> ExactForm | None:
    """Match an on/off problem or a ratio, in which ``control`` measures the nuisance parameter."""
    names = [poi_name, nuisance_name]
    control_rate = _extract_affine_function(control.arguments[0], names)
    if control_rate is None or not control_rate.is_proportional_to_nuisance:
        return None

    # On/off: the main rate is a × mu + b × nuisance, with positive a and b.
    rate_graph = main.arguments[0]
    main_rate = _extract_affine_function(rate_graph, names)
    if (
        main_rate is not None
        and main_rate.offset == 0
        and min(main_rate.poi_coefficient, main_rate.nuisance_coefficient) > 0
    ):
        tau = control_rate.nuisance_coefficient / main_rate.nuisance_coefficient
        return OnOffForm(main.column, control.column, main_rate.poi_coefficient, tau)

    # The rate is c × mu × r if its derivative in mu is c × r and it vanishes at mu = 0.
    derivative = _extract_affine_function(build_gradient(rate_graph, [poi_name]), names)
    (rate_at_zero,) = ex.substitute([rate_graph], [poi_name], 0.0)
    if (
        derivative is not None
        and derivative.is_proportional_to_nuisance
        and rate_at_zero.uniform_value == 0
    ):
        scale = derivative.nuisance_coefficient / control_rate.nuisance_coefficient
        return PoissonRatioForm(main.column, control.column, scale)
    return None


def _extract_affine_function(graph: Expr, names: list[str]) -> _AffineFunction | None:
    """Return the coefficients of ``graph``, if it is affine in ``names``: (POI[, nuisance])."""
    # Graphs fold constants, so an affine function has a "constant" gradient node, whose `detail`
    # holds its values.
    coefficients = build_gradient(graph, names)
    if coefficients.op != "constant":
        return None
    if any(node.op in _STEP_OPERATIONS for node in ex.sort_topologically([graph])):
        return None
    (offset,) = ex.substitute([graph], names, np.zeros(len(names)))
    return _AffineFunction(float(offset.detail[0]), *coefficients.detail.tolist())
