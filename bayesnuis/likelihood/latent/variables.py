"""Integrates random effects out of a list of observations, and draws them again given the data.

`integrate_effects` is the entry point. `random_effects` defines random effects and their
standardized variables, and `marginal_families` the conditional and the marginal density.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bayesnuis.graph import expression as ex
from bayesnuis.graph import structure
from bayesnuis.graph.expression import Expr
from bayesnuis.likelihood.components import Observation
from bayesnuis.likelihood.latent.gaussian_marginal import GaussianMarginal
from bayesnuis.likelihood.latent.marginal_families import MarginalFamily, NotIntegrable
from bayesnuis.likelihood.latent.quadrature_marginal import QuadratureMarginal
from bayesnuis.likelihood.latent.random_effects import RandomEffect, get_standard_names
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.numerics.arrays import Floats


@dataclass(frozen=True, eq=False)
class LatentVariables:
    """The random effects that have been integrated out of a likelihood.

    Attributes
    ----------
    effects : tuple of RandomEffect
        Their graphs are in standardized variables and in the parameters that remain.
    families : tuple of MarginalFamily
        The families that integrate them. An effect that enters no observation is in none.
    """

    effects: tuple[RandomEffect, ...]
    families: tuple[MarginalFamily, ...]

    @property
    def names(self) -> list[str]:
        """The names of all elements of the effects."""
        return [name for effect in self.effects for name in effect.names]

    def get_method(self, element_name: str) -> str:
        """Return how an element is integrated out: ``"exactly"`` or ``"by quadrature"``."""
        (variable_name,) = get_standard_names([element_name])
        for family in self.families:
            if variable_name in family.variable_names:
                return family.method
        return "exactly"

    def estimate_error(self, likelihood: Likelihood, point: Floats, data: Floats) -> float:
        """Estimate the maximum absolute error in the logarithm of an integral.

        Parameters
        ----------
        likelihood : Likelihood
            The marginal likelihood.
        point : ndarray, shape (parameter_count,)
            The values of its parameters.
        data : ndarray, shape (column_count,)
            The values of all observations.

        Returns
        -------
        float
            The largest estimate among `families`, or 0 if there are none.
        """
        errors = [
            family.estimate_error(*_select_family_inputs(family, likelihood, point, data))
            for family in self.families
        ]
        return float(np.max(errors, initial=0.0))

    def draw_values(
        self, likelihood: Likelihood, points: Floats, data: Floats, rng: np.random.Generator
    ) -> Floats:
        """Draw the effects from their distribution given each point and the data.

        Parameters
        ----------
        likelihood : Likelihood
            The marginal likelihood.
        points : ndarray, shape (point_count, parameter_count)
            The values of its parameters, such as posterior samples.
        data : ndarray, shape (column_count,)
            The values of all observations.
        rng : numpy.random.Generator

        Returns
        -------
        ndarray, shape (point_count, len(names))
            One draw of every effect for each point.
        """
        # Append draws of the standardized variables to the points, as further columns.
        column_names = list(likelihood.names)
        column_blocks = [points]
        for family in self.families:
            family_points, family_data = _select_family_inputs(family, likelihood, points, data)
            column_names += family.variable_names
            column_blocks.append(family.draw_variables(rng, family_points, family_data))
        for effect in self.effects:
            variable_names = get_standard_names(effect.names)
            if variable_names[0] not in column_names:  # it enters no observation
                shapes = ex.evaluate(effect.shapes, likelihood.names, points, {})
                column_names += variable_names
                column_blocks.append(effect.distribution.draw_values(rng, *shapes))
        # Convert the standardized variables to the effects.
        graph = ex.concat(effect.value for effect in self.effects)
        data_blocks = {
            name: data[None, columns] for name, columns in likelihood.column_slices.items()
        }
        return ex.evaluate([graph], column_names, np.hstack(column_blocks), data_blocks)[0]


def _select_family_inputs(
    family: MarginalFamily, likelihood: Likelihood, points: Floats, data: Floats
) -> tuple[Floats, Floats]:
    """Return the columns of ``points`` and ``data`` that ``family`` reads."""
    parameter_indices = [likelihood.names.index(name) for name in family.names]
    data_blocks = [
        data[likelihood.select_named_columns(observation.name)]
        for observation in family.observations
    ]
    return points[..., parameter_indices], np.concatenate(data_blocks)


def integrate_effects(
    observations: Sequence[Observation], effects: Sequence[RandomEffect]
) -> tuple[list[Observation], LatentVariables]:
    """Replace the observations that depend on random effects by their marginal distributions.

    Observations that share effects, directly or through others, form a cluster. Each cluster
    becomes one observation of a `MarginalFamily`, unless its values remain independent.

    Parameters
    ----------
    observations : sequence of Observation
        Their arguments are graphs in the effects and in other parameters.
    effects : sequence of RandomEffect
        Each effect must come after those on which it depends.

    Returns
    -------
    marginal_observations : list of Observation
        In the order of ``observations``.
    latent_variables : LatentVariables
        The record from which the effects can be drawn again.

    Raises
    ------
    NotIntegrable
        If some of the effects cannot be integrated out.
    """
    effects = _standardize_effects(effects)
    conditional_observations = [
        dataclasses.replace(
            observation, arguments=_substitute_effects(observation.arguments, effects)
        )
        for observation in observations
    ]
    # Bit i of a mask is set if the observation depends on effect i.
    effect_bits = [
        _find_effect_bits(observation, effects) for observation in conditional_observations
    ]
    observations_by_index = {
        index: observation
        for index, observation in enumerate(observations)
        if not effect_bits[index]
    }
    # Integrate each cluster. A merged observation takes the index of its first member.
    families = []
    for cluster_bits in structure.find_coupled_groups(np.array(effect_bits, dtype=object)):
        indices = [index for index, bits in enumerate(effect_bits) if bits & cluster_bits]
        family = _build_marginal_family(
            [conditional_observations[index] for index in indices],
            [effect for i, effect in enumerate(effects) if cluster_bits >> i & 1],
        )
        families.append(family)
        independent_observations = None
        if isinstance(family, GaussianMarginal):
            independent_observations = family.build_independent_observations()
        if independent_observations:
            observations_by_index.update(zip(indices, independent_observations, strict=True))
        else:
            observations_by_index[indices[0]] = family.build_observation()

    marginal_observations = [observations_by_index[i] for i in sorted(observations_by_index)]
    _validate_data_references(marginal_observations)
    return marginal_observations, LatentVariables(tuple(effects), tuple(families))


def _standardize_effects(effects: Sequence[RandomEffect]) -> list[RandomEffect]:
    """Rewrite the value of each effect in standardized variables, in place of earlier effects."""
    effect_names = {name for effect in effects for name in effect.names}
    standardized_effects: list[RandomEffect] = []
    for effect in effects:
        if effect_names & structure.collect_parameter_names(effect.shapes):
            raise NotIntegrable("the shape of one's distribution depends on another")
        (value,) = _substitute_effects([effect.value], standardized_effects)
        standardized_effects.append(dataclasses.replace(effect, value=value))
    return standardized_effects


def _substitute_effects(
    graphs: Sequence[Expr], effects: Sequence[RandomEffect]
) -> tuple[Expr, ...]:
    """Replace the parameters of each effect in ``graphs`` by the graph of its value."""
    names = [name for effect in effects for name in effect.names]
    return tuple(ex.substitute(graphs, names, ex.concat(effect.value for effect in effects)))


def _find_effect_bits(observation: Observation, effects: Sequence[RandomEffect]) -> int:
    """Return a bit mask of the ``effects`` whose standardized variables enter ``observation``."""
    used_names = structure.collect_parameter_names(observation.arguments)
    return sum(
        1 << index
        for index, effect in enumerate(effects)
        if not used_names.isdisjoint(get_standard_names(effect.names))
    )


def _build_marginal_family(
    observations: Sequence[Observation], effects: Sequence[RandomEffect]
) -> MarginalFamily:
    """Return the exact marginal if there is one, else that by quadrature."""
    try:
        return GaussianMarginal(observations, effects)
    except NotIntegrable:
        return QuadratureMarginal(observations, effects)


def _validate_data_references(observations: Sequence[Observation]) -> None:
    """Raise `NotIntegrable` if an argument reads an observation that was merged into another."""
    observation_names = {observation.name for observation in observations}
    arguments = [graph for observation in observations for graph in observation.arguments]
    for node in ex.sort_topologically(arguments):
        if node.op == "block" and node.detail not in observation_names:
            raise NotIntegrable("another distribution depends on observed values that share them")
