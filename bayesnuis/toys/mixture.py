"""The proposal distribution of toys: the model's distribution of data, mixed over several points.

All weighted toys come from a `ProposalMixture`. A toy's weight at a true point is its density there
over its density in the mixture (the balance heuristic; Veach and Guibas, SIGGRAPH 1995).
"""

from dataclasses import dataclass

import numpy as np

from bayesnuis.graph import expression as ex
from bayesnuis.graph.backends.program import NO_ROWS
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.likelihood.simulation import simulate_data
from bayesnuis.numerics.arrays import Bools, Floats, Ints

# Up to this many components are simulated by one call each, and more by one call for all.
_MAX_SEPARATE_COMPONENTS = 8


def compute_poisson_rates(likelihood: Likelihood, points: Floats) -> Floats:
    """Compute the Poisson rate of each column of data.

    Parameters
    ----------
    likelihood : Likelihood
    points : ndarray, shape (point_count, parameter_count) or (parameter_count,)

    Returns
    -------
    ndarray, shape (point_count, column_count)
        The rates; NaN in the columns that are not Poisson counts.
    """
    rates = np.full((len(np.atleast_2d(points)), len(likelihood.observed)), np.nan)
    if likelihood.poisson_mask.any():
        rates[:, likelihood.poisson_mask] = likelihood.compute_rates(points, likelihood.observed)
    return rates


def compute_data_log_density(
    likelihood: Likelihood,
    points: Floats,
    data: Floats,
    observation_names: tuple[str, ...] | None = None,
    row_indices: Ints = NO_ROWS,
) -> Floats:
    """Compute ln P(data | point), up to terms in the data alone. Penalties are excluded.

    Parameters
    ----------
    likelihood : Likelihood
    points : ndarray, shape (point_count, parameter_count) or (parameter_count,)
    data : ndarray, shape (row_count, column_count) or (column_count,)
    observation_names : tuple of str, optional
        The observations to include; by default all.
    row_indices : ndarray, shape (point_count,), optional
        The row of ``data`` for each point. By default points and rows broadcast.

    Returns
    -------
    ndarray, shape (batch_size,)
        The log-densities, with −∞ instead of NaN.
    """

    def build_graph() -> ex.Expr:
        pairs = zip(likelihood.observations, likelihood.observation_terms, strict=True)
        return ex.sum_all(
            terms
            for observation, terms in pairs
            if observation_names is None or observation.name in observation_names
        )

    program = likelihood.get_program(("density of", observation_names), build_graph)
    return np.fmax(program(points, data, row_indices)[:, 0], -np.inf)


def compute_data_log_constant(
    likelihood: Likelihood, data: Floats, observation_names: tuple[str, ...]
) -> Floats:
    """Compute the terms that `compute_data_log_density` omits, for each row of ``data``.

    Parameters
    ----------
    likelihood : Likelihood
    data : ndarray, shape (row_count, column_count)
    observation_names : tuple of str
        The observations to include.

    Returns
    -------
    ndarray, shape (row_count,)
        The sum of the terms that depend on no parameter, such as −ln n! for a count.
    """

    def build_graph() -> ex.Expr:
        return ex.sum_all(
            observation.family.build_log_constant(observation.symbol, *observation.arguments)
            for observation in likelihood.observations
            if observation.name in observation_names
        )

    program = likelihood.get_program(("constant of", observation_names), build_graph)
    return program(np.zeros(len(likelihood.names)), data)[:, 0]


@dataclass(frozen=True)
class ProposalMixture:
    """The distribution of the data at one of ``points``, selected at random.

    Attributes
    ----------
    likelihood : Likelihood
    data : ndarray, shape (column_count,)
        The values of the observations that are not drawn.
    points : ndarray, shape (component_count, parameter_count)
    component_weights : ndarray, shape (component_count,)
        The probability of each point. They sum to 1.
    observation_names : tuple of str, optional
        The observations that are drawn; by default all.
    zero_count_mask : ndarray of bool, shape (column_count,), optional
        The counts that are conditioned to be 0.
    """

    likelihood: Likelihood
    data: Floats
    points: Floats
    component_weights: Floats
    observation_names: tuple[str, ...] | None = None
    zero_count_mask: Bools | None = None

    def draw_toys(self, toy_count: int, rng: np.random.Generator) -> Floats:
        """Draw toys, shape (toy_count, column_count), grouped by component in order.

        Each component gives its fraction of the toys, rounded at random (systematic sampling).
        """
        # Rounding the cumulative counts with one random offset keeps each count unbiased and the
        # total exact.
        cumulative_weights = np.minimum(np.cumsum(self.component_weights), 1.0)
        cumulative_counts = np.floor(toy_count * cumulative_weights + rng.random())
        counts = np.diff(np.append(cumulative_counts[:-1], toy_count), prepend=0).astype(np.intp)
        fixed_mask = None
        if self.observation_names is not None:
            fixed_mask = ~self.likelihood.select_named_columns(self.observation_names)

        batches = list(zip(self.points, counts.tolist(), strict=True))
        if len(batches) > _MAX_SEPARATE_COMPONENTS:
            batches = [(np.repeat(self.points, counts, axis=0), toy_count)]
        toys = np.concatenate(
            [
                simulate_data(self.likelihood, points, batch_size, rng, self.data, fixed_mask)
                for points, batch_size in batches
                if batch_size
            ]
        )
        if self.zero_count_mask is None:
            return toys
        return np.where(self.zero_count_mask, 0.0, toys)

    def compute_log_weights(self, true_point: Floats, data: Floats) -> Floats:
        """Compute ln[P(row | ``true_point``) / mixture density] for each row of ``data``."""
        log_target = compute_data_log_density(
            self.likelihood, true_point, data, self.observation_names
        )
        return log_target - self.compute_log_density(data)

    def compute_log_density(self, data: Floats) -> Floats:
        """Compute the log-density of each row of ``data``, up to terms in the data alone."""
        log_density = np.full(len(data), -np.inf)
        for point, weight in zip(self.points, self.component_weights, strict=True):
            if weight > 0:
                log_component = compute_data_log_density(
                    self.likelihood, point, data, self.observation_names
                )
                if self.zero_count_mask is not None:
                    # Conditioning on counts of 0 divides the density by exp(−rate).
                    log_component += compute_poisson_rates(self.likelihood, point)[
                        0, self.zero_count_mask
                    ].sum()
                log_density = np.logaddexp(log_density, log_component + np.log(weight))
        return log_density
