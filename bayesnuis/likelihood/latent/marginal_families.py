"""The base class of the families whose random effects are integrated out, and its graph helpers.

The subclasses are in `gaussian_marginal` (closed form) and `quadrature_marginal`.

With z the standardized variables of the effects (defined in `random_effects`) and θ the remaining
parameters, the *conditional* density of the values y is p(y | z, θ), and their *marginal* density
is p(y | θ) = ∫ p(y | z, θ) p(z | θ) dz.
"""

from collections.abc import Sequence

import numpy as np

from bayesnuis.errors import NotApplicable
from bayesnuis.graph import expression as ex
from bayesnuis.graph import structure
from bayesnuis.graph.backends.program import Program
from bayesnuis.graph.expression import Expr
from bayesnuis.likelihood.components import Observation
from bayesnuis.likelihood.families.standard import Family
from bayesnuis.likelihood.latent.random_effects import RandomEffect, get_standard_names
from bayesnuis.numerics.arrays import Floats, Ints

DATA_BLOCK = "\0marginal data"  # the null character keeps it apart from a user's names
_MAX_BATCH_FLOATS = 2**21


class NotIntegrable(NotApplicable):
    """The random effects cannot be integrated out.

    The message is the cause, as a clause in which "they" are the effects.
    """


class MarginalFamily(Family):
    """The joint distribution of some observations, averaged over their random effects.

    Arguments: one vector of the remaining parameters, in the order of `names`.

    Parameters
    ----------
    observations : sequence of Observation
        The observations given the effects. Their arguments are graphs in the standardized
        variables of ``effects`` and in the remaining parameters.
    effects : sequence of RandomEffect
        The effects to integrate out.

    Attributes
    ----------
    names : list of str
        The remaining parameters, sorted.
    variable_names : list of str
        The standardized variables.
    value_count : int
        The number of observed values.
    conditional_terms : Expr
        Terms whose sum is the normalized log-density of the values, given the variables.
    marginal_terms : Expr
        Terms whose sum is the marginal log-density, as a graph in `names` and `DATA_BLOCK`. The
        subclass sets it.
    method : str
        How the subclass integrates, in words.

    Raises
    ------
    NotIntegrable
        If a distribution depends on observed values other than those of ``observations``.
    """

    method: str
    marginal_terms: Expr

    def __init__(self, observations: Sequence[Observation], effects: Sequence[RandomEffect]):
        self.observations = tuple(observations)
        self.effects = tuple(effects)
        family_names = " and ".join(observation.family.name for observation in observations)
        self.name = f"{family_names} with random effects"
        self.is_discrete = all(observation.family.is_discrete for observation in observations)
        self.variable_names = [
            name for effect in effects for name in get_standard_names(effect.names)
        ]
        self.value_count = sum(len(observation.values) for observation in observations)
        self.conditional_terms = self._build_conditional_terms()

        graphs = [self.conditional_terms]
        for effect in effects:
            graphs += effect.shapes
        # Terms may read only the values of `observations`, which are in `DATA_BLOCK`.
        if any(
            node.op == "block" and node.detail != DATA_BLOCK
            for node in ex.sort_topologically(graphs)
        ):
            raise NotIntegrable("a distribution that they enter depends on other observed values")
        for observation in observations:
            graphs += observation.arguments
        self.names = sorted(structure.collect_parameter_names(graphs) - set(self.variable_names))

    def _build_conditional_terms(self) -> Expr:
        """Concatenate the log-density terms and constants of all observations."""
        data = ex.input_block(DATA_BLOCK, self.value_count)
        parts = []
        start = 0
        for observation in self.observations:
            stop = start + len(observation.values)
            terms = observation.family.build_log_terms(data[start:stop], *observation.arguments)
            constant = observation.family.build_log_constant(
                data[start:stop], *observation.arguments
            )
            if terms.size == constant.size:
                parts.append(terms + constant)
            else:
                parts += [terms, constant]
            start = stop
        return ex.concat(part for part in parts if part.uniform_value != 0)

    def build_observation(self) -> Observation:
        """Build the one observation of this family that replaces the conditional ones."""
        parts = self.observations
        labels = [label for part in parts for label in part.element_names]
        return Observation(
            name="+".join(part.name for part in parts),
            values=np.concatenate([part.values for part in parts]),
            family=self,
            arguments=(ex.parameters(*self.names) if self.names else ex.zeros(0),),
            auxiliary=all(part.auxiliary for part in parts),
            labels=tuple(labels) if len(parts) > 1 else (),
        )

    def build_log_terms(self, y: Expr, *arguments: Expr) -> Expr:
        (parameters,) = arguments
        return ex.substitute([self.marginal_terms], self.names, parameters, {DATA_BLOCK: y})[0]

    def draw_values(self, rng: np.random.Generator, *arguments: Floats) -> Floats:
        """Draw the effects, and then the values given the effects."""
        (points,) = arguments
        columns = [points]
        for effect in self.effects:
            shapes = ex.evaluate(effect.shapes, self.names, points, {})
            columns.append(effect.distribution.draw_values(rng, *shapes))
        extended_names = [*self.names, *self.variable_names]
        extended_points = np.hstack(columns)
        value_blocks = []
        for observation in self.observations:
            values = ex.evaluate(observation.arguments, extended_names, extended_points, {})
            value_blocks.append(observation.family.draw_values(rng, *values))
        return np.hstack(value_blocks)

    def draw_variables(self, rng: np.random.Generator, points: Floats, data: Floats) -> Floats:
        """Draw the standardized variables from their distribution given the data.

        Parameters
        ----------
        rng : numpy.random.Generator
        points : ndarray, shape (point_count, len(names))
            Values of the remaining parameters.
        data : ndarray, shape (value_count,)
            The values of `observations`, concatenated.

        Returns
        -------
        ndarray, shape (point_count, len(variable_names))
            One draw from p(z | y, θ) for each point.
        """
        raise NotImplementedError

    def estimate_error(self, point: Floats, data: Floats) -> float:
        """Estimate the maximum absolute error in the logarithm of an integral.

        Parameters
        ----------
        point : ndarray, shape (len(names),)
            Values of the remaining parameters.
        data : ndarray, shape (value_count,)
            The values of `observations`, concatenated.

        Returns
        -------
        float
            0 for an exact integral.
        """
        return 0.0

    def _build_program(self, graph: Expr) -> Program:
        """Compile a graph in `names` and `DATA_BLOCK`."""
        return Program(graph, self.names, {DATA_BLOCK: slice(0, self.value_count)})


def find_dependent_operations(graph: Expr, names: Sequence[str]) -> set[str]:
    """Return the operations in ``graph`` whose result depends on the parameters ``names``."""
    source_names = set(names)
    dependent_nodes: set[Expr] = set()
    for node in ex.sort_topologically([graph]):
        is_source = node.op == "parameters" and not source_names.isdisjoint(node.detail)
        if is_source or not dependent_nodes.isdisjoint(node.args):
            dependent_nodes.add(node)
    return {node.op for node in dependent_nodes}


def find_variable_indices(graph: Expr, names: Sequence[str]) -> Ints:
    """Return for each element of ``graph`` the index of the last of ``names`` it uses, or −1.

    Parameters
    ----------
    graph : Expr
        The node whose elements are examined.
    names : sequence of str
        The candidate parameters.

    Returns
    -------
    ndarray of int, shape (graph.size,)
        Indices into ``names``.
    """
    return np.array(
        [bits.bit_length() - 1 for bits in structure.compute_dependence_masks(graph, names)]
    )


def split_into_batches(row_count: int, floats_per_row: int) -> list[slice]:
    """Return slices that cover ``row_count`` rows, each within a fixed memory limit."""
    batch_size = max(_MAX_BATCH_FLOATS // floats_per_row, 1)
    return [slice(start, start + batch_size) for start in range(0, row_count, batch_size)]
