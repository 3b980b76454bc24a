"""Reduce a model to a `Hypothesis`: a source of toys, and one likelihood value for any data.

The nuisance parameters are either profiled or marginalized. *Shared data* are rows with only the
observations that both compared models have, in matching order.

A *rule* is a set of points with weights, whose weighted mean approximates the average over the
priors of the nuisance parameters: the nodes of a Gauss quadrature, or random draws.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bayesnuis.errors import ConvergenceError
from bayesnuis.hypotheses.model_comparison.preparation import find_column_indices
from bayesnuis.likelihood.simulation import can_simulate, find_unique_rows
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats, Ints
from bayesnuis.toys.mixture import ProposalMixture, compute_data_log_constant
from bayesnuis.toys.statistics import extract_max_log_likelihoods

# The sizes of successive rules for the average over the priors: nodes per parameter of a Gauss
# rule, and random draws.
_GAUSS_ORDERS = tuple(2**k for k in range(3, 10))
_DRAW_COUNTS = tuple(2**k for k in range(3, 15))
_MAX_NODE_COUNT = 2**15
# The fraction of the prior that may have a negative rate. Gauss rules converge erratically across
# that truncation.
_MAX_TRUNCATED_FRACTION = 1e-3
_MARGINAL_TOLERANCE = 0.02  # in ln L, for the data and as a root mean square over toys
_CONVERGENCE_TOY_COUNT = 100
_INFINITE_CHANGE = 1e3  # replaces an infinite change of ln L; far above the tolerance


@dataclass(frozen=True)
class SharedDataSource:
    """A `ProposalMixture`, restricted to the observations that two models share.

    Attributes
    ----------
    mixture : ProposalMixture
    observation_names : tuple of str
        The shared observations, as the mixture's model names them.
    column_indices : ndarray, shape (shared_column_count,)
        Their columns in that model's data.
    """

    mixture: ProposalMixture
    observation_names: tuple[str, ...]
    column_indices: Ints

    @classmethod
    def from_points(
        cls,
        model: Model,
        observation_names: tuple[str, ...],
        points: Floats,
        weights: Floats | None = None,
    ) -> SharedDataSource:
        """Build the source that draws from ``model`` at a mixture of ``points``.

        Parameters
        ----------
        model : Model
        observation_names : tuple of str
            The shared observations, in the order of the shared data.
        points : ndarray, shape (point_count, parameter_count)
        weights : ndarray, shape (point_count,), optional
            The unnormalized weights of the points; by default equal.

        Returns
        -------
        SharedDataSource
        """
        if weights is None:
            weights = np.ones(len(points))
        mixture = ProposalMixture(
            model.likelihood, model.data, points, weights / weights.sum(), observation_names
        )
        return cls(mixture, observation_names, find_column_indices(model, observation_names))

    def expand_rows(self, shared_data: Floats) -> Floats:
        """Expand shared data to full rows of the model, with its other columns as observed."""
        rows = np.tile(self.mixture.data, (len(shared_data), 1))
        rows[:, self.column_indices] = shared_data
        return rows

    def draw_toys(self, toy_count: int, rng: np.random.Generator) -> Floats:
        """Draw shared data, shape (toy_count, shared_column_count)."""
        return self.mixture.draw_toys(toy_count, rng)[:, self.column_indices]

    def compute_log_density(self, shared_data: Floats) -> Floats:
        """Compute the normalized log-density of each row of ``shared_data``."""
        rows = self.expand_rows(shared_data)
        constant = compute_data_log_constant(self.mixture.likelihood, rows, self.observation_names)
        return self.mixture.compute_log_density(rows) + constant


@dataclass(frozen=True)
class Hypothesis:
    """One of two compared hypotheses.

    Attributes
    ----------
    model : Model
        Its POI is fixed.
    source : SharedDataSource
        The distribution of the data under this hypothesis.
    compute_log_likelihood : callable
        Maps shared data to the profiled or marginal ln L of each row; NaN where a fit failed.
    best_point : ndarray, shape (parameter_count,)
        The best fit to the observed data.
    log_likelihood_error : float
        The numerical error of a marginal ln L.
    """

    model: Model
    source: SharedDataSource
    compute_log_likelihood: Callable[[Floats], Floats]
    best_point: Floats
    log_likelihood_error: float = 0.0

    @property
    def observed_data(self) -> Floats:
        """The observed shared data, shape (1, shared_column_count)."""
        return self.model.data[None, self.source.column_indices]

    @property
    def true_point_count(self) -> int:
        """The number of points at which toys are drawn: 1 unless they are marginalized."""
        return len(self.source.mixture.points)


type HypothesisPair = tuple[Hypothesis, Hypothesis]


def compute_ratio_statistic(hypotheses: HypothesisPair, shared_data: Floats) -> Floats:
    """Compute t = −2 ln(L₀/L₁) for each row of data.

    Parameters
    ----------
    hypotheses : (Hypothesis, Hypothesis)
        H0 and H1.
    shared_data : ndarray, shape (row_count, shared_column_count)

    Returns
    -------
    ndarray, shape (row_count,)
        NaN where a fit failed or both likelihoods are 0.
    """
    null, alternative = hypotheses
    rows, inverse_indices = find_unique_rows(shared_data)
    with np.errstate(invalid="ignore"):
        log_ratios = alternative.compute_log_likelihood(rows) - null.compute_log_likelihood(rows)
        return 2 * log_ratios[inverse_indices]


def build_profiled_hypothesis(model: Model, observation_names: tuple[str, ...]) -> Hypothesis:
    """Build the hypothesis whose toys come from the best fit, and whose ln L is each toy's maximum.

    Raises
    ------
    ConvergenceError
        If the fit to the observed data fails.
    """
    if not model.nuisances:
        point = model.likelihood.lower  # every parameter is fixed at its lower bound
        source = SharedDataSource.from_points(model, observation_names, point[None])
        return Hypothesis(model, source, source.compute_log_density, point)
    best_fit = model.profile.fit_data(model.data)
    if not best_fit.converged[0]:
        raise ConvergenceError("the fit of a hypothesis to the data did not converge")
    source = SharedDataSource.from_points(model, observation_names, best_fit.point)

    def compute_log_likelihood(shared_data: Floats) -> Floats:
        rows = source.expand_rows(shared_data)
        maxima = extract_max_log_likelihoods(model.profile.fit_data(rows))
        return maxima + compute_data_log_constant(model.likelihood, rows, observation_names)

    return Hypothesis(model, source, compute_log_likelihood, best_fit.point[0])


def build_marginalized_hypothesis(
    model: Model, observation_names: tuple[str, ...], rng: np.random.Generator
) -> Hypothesis:
    """Build the hypothesis whose toys and likelihood follow the prior predictive distribution.

    The average over the priors uses a Gauss rule where it can, and otherwise random draws. The rule
    is doubled until ln L changes by less than 0.02, for the data and for typical toys.

    Parameters
    ----------
    model : Model
        Its POI is fixed.
    observation_names : tuple of str
        The shared main observations. The auxiliary ones are part of the priors.
    rng : numpy.random.Generator
        For the draws from the priors, and the toys that test convergence.

    Returns
    -------
    Hypothesis
        Its source is a mixture over the points of the rule, and its ln L is that mixture's
        log-density.

    Raises
    ------
    ConvergenceError
        If the largest rule is not enough.
    """
    from bayesnuis.bayes.nuisance_prior import draw_feasible_points

    profiled = build_profiled_hypothesis(model, observation_names)
    if not model.nuisances:
        return profiled

    # Convergence is tested on row 0, the observed data, and on prior predictive toys.
    poi_value = model.likelihood.lower[model.layout.poi_index]
    draws = draw_feasible_points(model, poi_value, _DRAW_COUNTS[-1], rng)
    predictive = SharedDataSource.from_points(model, observation_names, draws)
    toys = predictive.draw_toys(_CONVERGENCE_TOY_COUNT, rng)
    test_data = np.vstack([profiled.observed_data, toys])

    # The weights sum to 1, less those of the nodes that cannot be simulated.
    first_rule = _build_gauss_rule(model, _GAUSS_ORDERS[0])
    uses_gauss_rule = first_rule is not None and first_rule[1].sum() > 1 - _MAX_TRUNCATED_FRACTION
    previous_log_densities = np.full(len(test_data), np.inf)
    # `order` is the number of nodes per parameter, or else the number of draws.
    for order in _GAUSS_ORDERS if uses_gauss_rule else _DRAW_COUNTS:
        if uses_gauss_rule and order ** len(model.nuisances) > _MAX_NODE_COUNT:
            break
        rule = _build_gauss_rule(model, order) if uses_gauss_rule else None
        points, weights = rule or (draws[:order], np.ones(order))
        source = SharedDataSource.from_points(model, observation_names, points, weights)
        log_densities = source.compute_log_density(test_data)
        with np.errstate(invalid="ignore"):
            changes = log_densities - previous_log_densities
        changes = np.nan_to_num(changes, posinf=_INFINITE_CHANGE, neginf=_INFINITE_CHANGE)
        error = float(max(abs(changes[0]), np.sqrt(np.mean(changes**2))))
        if error < _MARGINAL_TOLERANCE:
            return Hypothesis(model, source, source.compute_log_density, profiled.best_point, error)
        previous_log_densities = log_densities
    raise ConvergenceError(
        "the data constrain the nuisance parameters too tightly for an average over their priors "
        'in every toy; use nuisance="profile", which still gives the Bayes factor'
    )


def _build_gauss_rule(model: Model, order: int) -> tuple[Floats, Floats] | None:
    """Return the points that can be simulated, and their weights, of the priors' Gauss rule."""
    from bayesnuis.bayes.nuisance_prior import build_nuisance_rule

    rule = build_nuisance_rule(model, order)
    if rule is None:
        return None
    nodes, weights = rule
    points = np.where(model.likelihood.fixed_mask, model.likelihood.lower, nodes)
    is_possible = can_simulate(model.likelihood, points)
    return points[is_possible], weights[is_possible]
