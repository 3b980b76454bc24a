"""Integrates normal random effects out of a log-likelihood that is quadratic in them, exactly.

Let z be the standardized variables, ℓ(z) the conditional log-likelihood, g its gradient at z = 0
and H its Hessian. With the Cholesky factorization 1 − H = L Lᵀ, the integrand has its mode at
ẑ = (L Lᵀ)⁻¹ g, and the marginal log-likelihood is

    ℓ(ẑ) − ẑᵀẑ / 2 − Σ ln Lᵢᵢ.

H is block diagonal, with one block for each *group* of coupled variables. All groups are padded
to one size and factorized together.

A *loading* is the derivative of a value's mean with respect to a variable. `random_effects` defines
random effects and their standardized variables.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bayesnuis.graph import expression as ex
from bayesnuis.graph import shaped, structure
from bayesnuis.graph.backends.program import Program
from bayesnuis.graph.derivatives import build_gradient, build_tangents
from bayesnuis.graph.expression import Expr, apply_elementwise
from bayesnuis.graph.finite_differences import FiniteDifferenceOperation
from bayesnuis.graph.shaped import ShapedExpr
from bayesnuis.likelihood.components import Observation
from bayesnuis.likelihood.families.additional import LogNormalFamily
from bayesnuis.likelihood.families.standard import MultivariateNormalFamily, NormalFamily
from bayesnuis.likelihood.latent.marginal_families import (
    MarginalFamily,
    NotIntegrable,
    find_dependent_operations,
    find_variable_indices,
    split_into_batches,
)
from bayesnuis.likelihood.latent.random_effects import (
    MAX_CORRELATED_EFFECTS,
    RandomEffect,
    StandardNormal,
)
from bayesnuis.likelihood.numerical_information import (
    build_information_pairs,
)
from bayesnuis.numerics.arrays import Floats, Ints
from bayesnuis.numerics.linalg import compute_square_roots

# A graph with these may have a constant Hessian almost everywhere, without being quadratic.
_NONSMOOTH_OPERATIONS = frozenset({"less", "equal", "sign", "floor", "abs", "maximum", "minimum"})


class GaussianMarginal(MarginalFamily):
    """A `MarginalFamily` of normal effects in a log-likelihood that is quadratic in them.

    Raises
    ------
    NotIntegrable
        If the model has another form, or a group has more than `MAX_CORRELATED_EFFECTS` variables.
    """

    method = "exactly"

    def __init__(self, observations: Sequence[Observation], effects: Sequence[RandomEffect]):
        super().__init__(observations, effects)
        if not all(isinstance(effect.distribution, StandardNormal) for effect in effects):
            raise NotIntegrable("they are not normal")
        score = build_gradient(self.conditional_terms, self.variable_names)
        if not self._is_quadratic(score):
            raise NotIntegrable("the log-likelihood is not quadratic in them")
        self._group_members = self._group_variables()
        group_size = self._group_members.shape[1]
        if group_size > MAX_CORRELATED_EFFECTS:
            raise NotIntegrable(
                f"{group_size} are coupled, and the limit is {MAX_CORRELATED_EFFECTS}"
            )

        # Factorize 1 − H = L Lᵀ, shape (group_count, group_size, group_size), and compute L⁻¹ g.
        hessian_columns = map(self._arrange_by_group, self._build_tangents(score))
        hessian = shaped.rearrange_elements(
            lambda *columns: np.stack(columns, axis=-1), *hessian_columns
        )
        precision = shaped.map_elementwise(
            Expr.__sub__, shaped.as_shaped(np.eye(group_size)), hessian
        )
        self._cholesky_factor = shaped.cholesky(precision)
        (score_at_zero,) = self._evaluate_at_zero([score])
        whitened_score = shaped.solve_lower_triangular(
            self._cholesky_factor, self._arrange_by_group(score_at_zero)[..., None]
        )
        self._whitened_score = whitened_score.flat

        # At the mode no large terms cancel, however far the parameters are from the data.
        grouped_mode = shaped.solve_transposed_triangular(
            self._cholesky_factor, whitened_score
        ).flat
        # The index of each variable in the flattened groups. The padding sorts last.
        variable_positions = np.argsort(self._group_members, axis=None)[: len(self.variable_names)]
        mode = ex.take(grouped_mode, variable_positions)
        diagonal = self._cholesky_factor[:, np.arange(group_size), np.arange(group_size)].flat
        (terms_at_mode,) = ex.substitute([self.conditional_terms], self.variable_names, mode)
        self.marginal_terms = ex.concat([terms_at_mode, -0.5 * (mode * mode), -ex.log(diagonal)])

    def _is_quadratic(self, score: Expr) -> bool:
        """Return whether the conditional terms are smooth, with a constant Hessian."""
        names = self.variable_names
        (hessian_product,) = build_tangents([score], names, ex.input_block("direction", len(names)))
        operations = find_dependent_operations(self.conditional_terms, names)
        is_smooth = _NONSMOOTH_OPERATIONS.isdisjoint(operations)
        return is_smooth and not find_dependent_operations(hessian_product, names)

    def _group_variables(self) -> Ints:
        """Return a row of variable indices for each group, padded with the number of variables.

        For three variables, of which 0 and 2 share a term, the rows are [0, 2] and [1, 3].
        """
        variable_count = len(self.variable_names)
        # In these masks, bit i represents variable i. `variable_bits` puts an unused variable in a
        # group of its own.
        term_bits = structure.compute_dependence_masks(self.conditional_terms, self.variable_names)
        variable_bits = np.array([1 << index for index in range(variable_count)], dtype=object)
        groups = structure.find_coupled_groups(np.concatenate([term_bits, variable_bits]))
        group_size = max(group.bit_count() for group in groups)
        members = np.full((len(groups), group_size), variable_count)
        for row, group in zip(members, groups, strict=True):
            row[: group.bit_count()] = [i for i in range(group.bit_length()) if group >> i & 1]
        return members

    def _arrange_by_group(self, values: Expr) -> ShapedExpr:
        """Reshape one value for each variable to (group_count, group_size), padded with 0."""
        padded_values = ShapedExpr(ex.concat([values, 0.0]), (len(self.variable_names) + 1,))
        return padded_values.take(self._group_members)

    def _build_tangents(self, graph: Expr) -> list[Expr]:
        """Return for each k the derivative of ``graph`` along the k-th variable of all groups."""
        indices = np.arange(len(self.variable_names))
        return [
            build_tangents([graph], self.variable_names, np.isin(indices, members))[0]
            for members in self._group_members.T
        ]

    def _evaluate_at_zero(self, graphs: Sequence[Expr]) -> list[Expr]:
        """Substitute 0 for every standardized variable."""
        return ex.substitute(graphs, self.variable_names, np.zeros(len(self.variable_names)))

    def build_independent_observations(self) -> list[Observation] | None:
        """Add the variance of the effects to each σ², where the values remain independent.

        Returns
        -------
        list of Observation, or None
            The marginal observations. None if two values share an effect, or if an observation
            is neither normal nor log-normal.
        """
        observations = self.observations
        if not all(
            type(observation.family) in (NormalFamily, LogNormalFamily)
            for observation in observations
        ):
            return None
        value_bits = structure.compute_dependence_masks(
            self._build_conditional_mean(), self.variable_names
        )
        # The counts of bits differ if some variable enters the means of several values.
        use_count = sum(bits.bit_count() for bits in value_bits)
        if use_count > np.bitwise_or.reduce(value_bits).bit_count():
            return None
        marginal_observations = []
        for observation in observations:
            mean, sigma = observation.arguments
            loadings = self._build_tangents(mean)
            variance = sum((loading * loading for loading in loadings), sigma * sigma)
            arguments = tuple(self._evaluate_at_zero([mean, apply_elementwise("sqrt", variance)]))
            marginal_observations.append(dataclasses.replace(observation, arguments=arguments))
        return marginal_observations

    def _build_conditional_mean(self) -> Expr:
        """Concatenate the first argument of every observation."""
        return ex.concat(observation.arguments[0] for observation in self.observations)

    def _build_information_root(self) -> _NormalInformationRoot | None:
        """Collect the moments of the values, or of their logarithms if they are log-normal.

        Return None if an observation is not of a normal family.
        """
        from scipy.linalg import block_diag

        sigmas, covariances = [], []
        for observation in self.observations:
            family = observation.family
            value_count = len(observation.values)
            if isinstance(family, MultivariateNormalFamily):
                sigmas.append(ex.zeros(value_count))
                covariances.append(np.kron(np.eye(family.vector_count), family.covariance))
            elif type(family) in (NormalFamily, LogNormalFamily):
                sigmas.append(observation.arguments[1])
                covariances.append(np.zeros((value_count, value_count)))
            else:
                return None
        mean = self._build_conditional_mean()
        # Find the group of each value. The extra element receives the padding, and is read for a
        # value that depends on no variable (index −1), whose loadings are 0.
        variable_groups = np.empty(len(self.variable_names) + 1, dtype=np.intp)
        variable_groups[self._group_members] = np.arange(len(self._group_members))[:, None]
        value_groups = variable_groups[find_variable_indices(mean, self.variable_names)]
        moments = self._evaluate_at_zero([mean, ex.concat(sigmas), *self._build_tangents(mean)])
        return _NormalInformationRoot(self.names, moments, block_diag(*covariances), value_groups)

    def build_information(self, *arguments: Expr) -> list[tuple[Expr, Expr]]:
        root = self._build_information_root()
        if root is None:
            return super().build_information(*arguments)
        return build_information_pairs(root, arguments[0]) if self.names else []

    def build_asimov_values(self, *arguments: Expr) -> Expr:
        """Build the Asimov values, which exist for normal values with a constant covariance."""
        root = self._build_information_root()
        has_log_normal_values = any(
            isinstance(observation.family, LogNormalFamily) for observation in self.observations
        )
        if root is None or has_log_normal_values:
            return super().build_asimov_values(*arguments)
        mean, *covariance_factors = root.moments
        if structure.collect_parameter_names(covariance_factors):
            return super().build_asimov_values(*arguments)
        return ex.substitute([mean], self.names, arguments[0])[0]

    def draw_variables(self, rng: np.random.Generator, points: Floats, data: Floats) -> Floats:
        """Draw z = L⁻ᵀ (L⁻¹ g + ε), where ε is standard normal.

        The arguments and the result are those of `MarginalFamily.draw_variables`.
        """
        program = self._build_program(ex.concat([self._whitened_score, self._cholesky_factor.flat]))
        # The last column receives the padding of the groups.
        draws = np.empty((len(points), len(self.variable_names) + 1))
        for rows in split_into_batches(len(points), program.output.size):
            outputs = program(points[rows], data)
            whitened_draws, factors = np.split(outputs, [self._whitened_score.size], axis=1)
            whitened_draws += rng.standard_normal(whitened_draws.shape)
            transposed_factors = factors.reshape(-1, *self._cholesky_factor.shape).swapaxes(-1, -2)
            solutions = np.linalg.solve(
                transposed_factors, whitened_draws.reshape(-1, *self._group_members.shape, 1)
            )
            draws[rows, self._group_members] = solutions[..., 0]
        return draws[:, :-1]


@dataclass(eq=False)
class _NormalInformationRoot(FiniteDifferenceOperation):
    """Maps each point to a flattened root of the Fisher information of a normal vector.

    The vector has mean m and covariance Σ = ``constant_covariance`` + diag(σ²) + BᵀB, where BᵀB
    couples only elements with equal ``value_groups``. ``moments`` holds m, σ and the rows of the
    loading matrix B, as graphs in the parameters ``names``.

    A *root* of the information matrix I is a matrix R with RᵀR = I.
    """

    names: Sequence[str]
    moments: list[Expr]
    constant_covariance: Floats
    value_groups: Ints

    def __post_init__(self) -> None:
        self.size = len(self.names) ** 2
        self.key = structure.compute_graph_digest(
            self.moments, self.constant_covariance, self.value_groups
        )

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_program"}

    @cached_property
    def _program(self) -> Program:
        graph = ex.concat(self.moments)
        return Program(graph, self.names, {}, (graph, self.names))

    def __call__(self, *values: Floats) -> Floats:
        points = values[0]
        roots = np.full((len(points), self.size), np.nan)
        floats_per_row = self.constant_covariance.size * len(self.names)
        for rows in split_into_batches(len(points), floats_per_row):
            matrices = self._compute_information(points[rows])
            is_valid = np.isfinite(matrices).all(axis=(1, 2))
            roots[rows][is_valid] = compute_square_roots(matrices[is_valid]).reshape(-1, self.size)
        return roots

    def _compute_information(self, points: Floats) -> Floats:
        """Return ∂mᵀ Σ⁻¹ ∂m + tr(Σ⁻¹ ∂Σ Σ⁻¹ ∂Σ) / 2 at each point; NaN where Σ is singular."""
        value_count = len(self.value_groups)
        moments, derivatives = self._program.evaluate_with_jacobian(points)
        # The axes are (point, parameter, moment, value).
        moments = moments.reshape(len(points), 1, -1, value_count)
        derivatives = derivatives.reshape(len(points), len(self.names), -1, value_count)
        is_coupled = self.value_groups[:, None] == self.value_groups
        identity = np.eye(value_count)

        def multiply_factors(left: Floats) -> Floats:
            """Return BᵀB + diag(σ²), with the first factor of each product taken from ``left``."""
            loading_product = left[..., 2:, :].swapaxes(-1, -2) @ moments[..., 2:, :]
            sigma_product = left[..., 1:2, :] * moments[..., 1:2, :]
            return loading_product * is_coupled + sigma_product * identity

        covariance = self.constant_covariance + multiply_factors(moments)
        is_singular = ~(np.linalg.slogdet(covariance).logabsdet > -np.inf)
        covariance[is_singular] = identity
        precision = np.linalg.inv(covariance)
        precision[is_singular] = np.nan

        # By the product rule, ∂Σ is the sum of `half_derivatives` and its transpose.
        half_derivatives = multiply_factors(derivatives)
        relative_derivatives = precision @ (half_derivatives + half_derivatives.swapaxes(-1, -2))
        # n is the point, a and b are parameters, and i and j are values.
        traces = np.einsum("naij,nbji->nab", relative_derivatives, relative_derivatives)
        mean_derivatives = derivatives[:, :, 0]
        mean_information = mean_derivatives @ precision[:, 0] @ mean_derivatives.swapaxes(-1, -2)
        return mean_information + 0.5 * traces
