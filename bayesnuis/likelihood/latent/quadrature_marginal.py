"""Integrates random effects of any distribution out, by one quadrature for each effect.

Each term of the conditional log-likelihood depends on at most one standardized variable z (defined
in `random_effects`), so the integral is a product of one-dimensional ones:

    ln L = Σⱼ ln ∫ exp(sum of the terms in zⱼ) p(zⱼ) dzⱼ + sum of the other terms.
"""

from collections.abc import Sequence

import numpy as np

from bayesnuis.errors import NotApplicable
from bayesnuis.graph import expression as ex
from bayesnuis.graph import structure
from bayesnuis.graph.expression import Expr
from bayesnuis.likelihood.components import Observation
from bayesnuis.likelihood.latent.marginal_families import (
    DATA_BLOCK,
    MarginalFamily,
    NotIntegrable,
    find_dependent_operations,
    find_variable_indices,
    split_into_batches,
)
from bayesnuis.likelihood.latent.quadrature import SEARCH_RADIUS, VARIABLE_BLOCK, GraphQuadrature
from bayesnuis.likelihood.latent.random_effects import RandomEffect, get_standard_names
from bayesnuis.numerics.arrays import Floats

_DRAW_ORDER = 128  # nodes on each side of the mode, among which a conditional draw is selected
# The reference grid of the error estimate: a fine one around the mode, plus the full search range.
_LOCAL_REFERENCE_SIZE = 1000
_GLOBAL_REFERENCE_GRID = np.linspace(-SEARCH_RADIUS, SEARCH_RADIUS, 4001)
_INTERMEDIATE_FLOATS_PER_TERM = 16  # an allowance for the memory that NumPy evaluation needs


class QuadratureMarginal(MarginalFamily):
    """A `MarginalFamily` in which each value depends on at most one standardized variable.

    Raises
    ------
    NotIntegrable
        If a value depends on several variables, or a variable enters an external operation.
    """

    method = "by quadrature"

    def __init__(self, observations: Sequence[Observation], effects: Sequence[RandomEffect]):
        super().__init__(observations, effects)
        names = self.variable_names
        terms = self.conditional_terms
        if any(bits.bit_count() > 1 for bits in structure.compute_dependence_masks(terms, names)):
            raise NotIntegrable(
                "one observed value depends on several of them, and they are not normal effects "
                "on the mean of normal observations"
            )
        if "external" in find_dependent_operations(terms, names):
            raise NotIntegrable("they enter an operation that runs in PyTensor")

        # Sum the terms of each variable, and integrate each sum.
        term_variables = find_variable_indices(terms, names)
        dependent_indices = np.flatnonzero(term_variables >= 0)
        independent_indices = np.flatnonzero(term_variables < 0)
        variable_indices = term_variables[dependent_indices]
        self._quadrature = self._build_quadrature(
            ex.scatter_add(
                structure.restrict_to_elements(terms, dependent_indices),
                variable_indices,
                len(names),
            )
        )
        self._log_integrals = self._quadrature.build_log_integrals()

        # The values that share an effect get equal parts of its integral, so that each has a term.
        term_counts = np.bincount(variable_indices)[variable_indices]
        dependent_terms = ex.take(self._log_integrals, variable_indices) / term_counts
        # No variable affects the other terms, so substituting 0 only removes the names.
        (independent_terms,) = ex.substitute(
            [structure.restrict_to_elements(terms, independent_indices)],
            names,
            np.zeros(len(names)),
        )
        original_order = np.argsort([*dependent_indices, *independent_indices])
        self.marginal_terms = ex.take(
            ex.concat([dependent_terms, independent_terms]), original_order
        )

    def _build_quadrature(self, log_likelihoods: Expr) -> GraphQuadrature:
        """Build the integrals of each variable's conditional likelihood times its density."""
        log_densities = []
        for effect in self.effects:
            variables = ex.parameters(*get_standard_names(effect.names))
            log_densities.append(effect.distribution.build_log_density(variables, *effect.shapes))
        (log_integrand,) = ex.substitute(
            [log_likelihoods + ex.concat(log_densities)],
            self.variable_names,
            ex.input_block(VARIABLE_BLOCK, len(self.variable_names)),
        )
        lower = ex.concat(effect.limits[0] for effect in self.effects)
        upper = ex.concat(effect.limits[1] for effect in self.effects)
        return GraphQuadrature(log_integrand, lower, upper)

    def build_information(self, *arguments: Expr) -> list[tuple[Expr, Expr]]:
        raise NotApplicable(
            "the Fisher information is not known for random effects that are integrated out by "
            "quadrature; use a flat or a custom prior, or give the effects the role "
            "'prior' for an objective prior that is conditional on them"
        )

    def draw_variables(self, rng: np.random.Generator, points: Floats, data: Floats) -> Floats:
        """Select a node of a fine rule in proportion to its mass, by the Gumbel-max method.

        That is the argmax of the log-masses plus Gumbel noise. The arguments and the result are
        those of `MarginalFamily.draw_variables`.
        """
        nodes, log_masses = self._quadrature.build_rule(_DRAW_ORDER)
        program = self._build_program(ex.concat([nodes.flat, log_masses.flat]))
        draws = np.empty((len(points), len(self.variable_names)))
        for rows in split_into_batches(len(points), program.output.size):
            # The axes are (point, node position or log-mass, node, variable).
            outputs = program(points[rows], data).reshape(-1, 2, *nodes.shape)
            node_values, log_mass_values = outputs[:, 0], outputs[:, 1]
            node_indices = (log_mass_values + rng.gumbel(size=log_mass_values.shape)).argmax(axis=1)
            draws[rows] = np.take_along_axis(node_values, node_indices[:, None], axis=1)[:, 0]
        return draws

    def estimate_error(self, point: Floats, data: Floats) -> float:
        """Compare with the trapezoid rule on a dense grid, which also covers other modes."""
        from scipy.special import logsumexp

        quadrature = self._quadrature
        variable_count = len(self.variable_names)
        blocks = {DATA_BLOCK: data[None]}
        graphs = [quadrature.build_rule()[0].flat, quadrature.lower, quadrature.upper]
        nodes, lower, upper, log_integrals = ex.evaluate(
            [*graphs, self._log_integrals], self.names, point[None], blocks
        )
        # Build a column of the grid for each variable: the range of the rule's nodes, and the
        # search range.
        nodes = nodes.reshape(-1, variable_count)
        local_grid = np.linspace(nodes.min(axis=0), nodes.max(axis=0), _LOCAL_REFERENCE_SIZE)
        grid = np.vstack([local_grid, np.tile(_GLOBAL_REFERENCE_GRID[:, None], variable_count)])
        grid = np.sort(np.clip(grid, lower, upper), axis=0)

        # Integrate on the grid, with the local spacing as the weight of each value.
        log_values = np.empty(grid.shape)
        floats_per_row = _INTERMEDIATE_FLOATS_PER_TERM * self.conditional_terms.size
        for rows in split_into_batches(len(grid), floats_per_row):
            blocks[VARIABLE_BLOCK] = grid[rows]
            (log_values[rows],) = ex.evaluate(
                [quadrature.log_integrand], self.names, point[None], blocks
            )
        log_values = np.where(log_values < np.inf, log_values, -np.inf)
        reference_log_integrals = logsumexp(log_values, b=np.gradient(grid, axis=0), axis=0)
        return float(np.abs(reference_log_integrals - log_integrals[0]).max())
