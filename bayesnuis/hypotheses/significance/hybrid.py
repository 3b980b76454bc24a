"""The hybrid test: the p-value averaged over the priors of the nuisance parameters.

It is Z_N of Cousins, Linnemann and Tucker (NIM A 595 (2008) 480) for a Gaussian background, and
equals the binomial test for a sideband. It is not a frequentist p-value, and may be too small.

The prior is that of `hypotheses.nuisance_prior`. The toys redraw only the main data: the auxiliary
measurements are part of the prior, and stay as observed.
"""

import contextlib
import math

import numpy as np
from scipy import special

from bayesnuis.errors import ConvergenceError, NotApplicable
from bayesnuis.hypotheses.nuisance_prior import compute_log_nuisance_prior, integrate_over_parameter
from bayesnuis.hypotheses.significance.problem import SignificanceProblem
from bayesnuis.hypotheses.significance.statistics import build_root_statistic
from bayesnuis.likelihood.components import Observation
from bayesnuis.likelihood.families.standard import PoissonFamily
from bayesnuis.likelihood.simulation import can_simulate, simulate_data
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.numerics.special import compute_poisson_z
from bayesnuis.toys.mixture import compute_data_log_density
from bayesnuis.toys.p_values import PValue
from bayesnuis.toys.tail_estimation import compute_batch_size, estimate_tail_probability

# Each component of the proposal shifts the prior by this fraction of the way from its median to the
# fit under the null. The first is the target distribution; the others draw data with a signal.
_PRIOR_SHIFT_FRACTIONS = np.array([0.0, 0.0, 0.35, 0.7, 1.0, 1.0, 1.0, 1.3])
_MIN_WEIGHTED_ROOT = 0.5  # a smaller excess is common, and needs no importance sampling
_MEDIAN_DRAW_COUNT = 1001
_MAX_QUADRATURE_ERROR = 1e-3  # relative; above it, toys are used instead


def run_hybrid_test(problem: SignificanceProblem) -> PValue:
    """Average p over the priors: by quadrature for one count and one parameter, else by toys.

    Raises
    ------
    NotApplicable
        If no nuisance parameter affects the null, or if ``problem`` is a search.
    """
    from bayesnuis.bayes.nuisance_prior import draw_feasible_points

    model = problem.reduced_model
    if not model.nuisances:
        raise NotApplicable('no nuisance parameter affects the null, so use the test "auto"')
    if problem.is_search:
        raise NotApplicable('the hybrid test cannot search over a parameter; use the test "toys"')
    if problem.is_impossible:
        return PValue(math.inf)
    draws = draw_feasible_points(model, problem.null, _MEDIAN_DRAW_COUNT, np.random.default_rng(0))
    prior_median = np.median(draws, axis=0)

    likelihood = model.likelihood
    main = [observation for observation in likelihood.observations if not observation.auxiliary]
    is_one_count = (~likelihood.auxiliary_mask).sum() == 1 and isinstance(
        main[0].family, PoissonFamily
    )
    if is_one_count and len(model.nuisances) == 1 and problem.toy_count is None:
        # Quadrature can fail where the prior is truncated at a rate of 0.
        with contextlib.suppress(ConvergenceError):
            return _average_by_quadrature(model, problem.null, main[0])
    return _average_by_toys(problem, prior_median, tuple(observation.name for observation in main))


def _compute_log_truncated_prior(model: Model, points: Floats) -> Floats:
    """Compute the log prior, up to a constant, truncated to the points that can be simulated."""
    is_possible = can_simulate(model.likelihood, points)
    return np.where(is_possible, compute_log_nuisance_prior(model, points), -np.inf)


def _average_by_quadrature(model: Model, null: float, observation: Observation) -> PValue:
    """Integrate P(N ≥ n) of the count ``observation`` over the only free nuisance parameter."""
    likelihood = model.likelihood
    null_point = model.profile.fit_conditional_point(null)
    parameter_index = likelihood.names.index(model.nuisances[0])
    (count,) = model.data[likelihood.column_slices[observation.name]]
    if count == 0:
        return PValue(-math.inf)

    def integrate_tail(sign: int) -> tuple[float, float]:
        """Integrate the prior times P(N ≥ n) if ``sign`` is 1, or times P(N < n) if it is −1."""

        def compute_log_integrand(points: Floats) -> Floats:
            rates = likelihood.evaluate_graph(observation.arguments[0], points, model.data)[:, 0]
            # ln Φ(−Z) is ln P(N ≥ n), and ln Φ(Z) is ln P(N < n).
            log_tails = special.log_ndtr(-sign * compute_poisson_z(count, np.maximum(rates, 0.0)))
            return np.fmax(_compute_log_truncated_prior(model, points) + log_tails, -np.inf)

        return integrate_over_parameter(model, compute_log_integrand, null_point, parameter_index)

    log_upper, upper_error = integrate_tail(1)
    log_lower, lower_error = integrate_tail(-1)
    error = upper_error + lower_error
    if not error < _MAX_QUADRATURE_ERROR:
        raise ConvergenceError("the average over the prior did not converge")
    # The two integrals sum to the prior's normalization. The smaller one gives Z more precisely.
    log_smaller_tail = min(log_upper, log_lower) - np.logaddexp(log_upper, log_lower)
    z = float(special.ndtri_exp(log_smaller_tail))
    return PValue(-z if log_upper < log_lower else z, error)


def _average_by_toys(
    problem: SignificanceProblem, prior_median: Floats, main_names: tuple[str, ...]
) -> PValue:
    """Estimate p from toys whose true nuisance parameters and data are shifted towards the excess.

    A toy of component k has the true point θ + ``prior_shifts[k]``, with θ from the prior, and its
    main data are drawn at θ + ``data_shifts[k]``. Its weight is q₀ / mean(qₖ), where qₖ is the
    joint density of the true point and the data in component k (see `toys.mixture`). Component 0
    has no shifts, so it is the target distribution.
    """
    from bayesnuis.bayes.nuisance_prior import draw_feasible_points

    model = problem.reduced_model
    likelihood = model.likelihood
    rng = np.random.default_rng(problem.seed)
    reduced_problem = SignificanceProblem(model, problem.null, problem.seed)
    compute_statistics = build_root_statistic(reduced_problem)
    # Build the shifts, shape (component_count, parameter_count).
    is_weighted = (
        problem.uses_importance_sampling and reduced_problem.signed_root > _MIN_WEIGHTED_ROOT
    )
    component_count = len(_PRIOR_SHIFT_FRACTIONS) if is_weighted else 1
    fractions = _PRIOR_SHIFT_FRACTIONS[:component_count, None]
    prior_shifts = fractions * (reduced_problem.null_point - prior_median)
    data_shifts = np.tile(reduced_problem.best_point - prior_median, (component_count, 1))
    data_shifts[0] = 0.0

    def shift_where_possible(points: Floats, shifts: Floats) -> Floats:
        """Shift each point within the bounds, unless the result cannot be simulated."""
        shifted = np.clip(points + shifts, likelihood.lower, likelihood.upper)
        return np.where(can_simulate(likelihood, shifted)[:, None], shifted, points)

    def draw_batch(toy_count: int) -> tuple[Floats, Floats]:
        """Draw toys, and return their statistics and their log-weights."""
        prior_draws = draw_feasible_points(model, problem.null, toy_count, rng)
        component_indices = rng.integers(component_count, size=toy_count)
        points = shift_where_possible(prior_draws, data_shifts[component_indices])
        toys = simulate_data(
            likelihood, points, toy_count, rng, model.data, likelihood.auxiliary_mask
        )
        if not is_weighted:
            return compute_statistics(toys), np.zeros(toy_count)

        # Compute ln qₖ of every toy for each k, from the prior draw that would have given it.
        true_points = prior_draws + prior_shifts[component_indices]
        log_densities = []
        for prior_shift, data_shift in zip(prior_shifts, data_shifts, strict=True):
            unshifted = true_points - prior_shift
            data_points = shift_where_possible(unshifted, data_shift)
            log_densities.append(
                _compute_log_truncated_prior(model, unshifted)
                + compute_data_log_density(likelihood, data_points, toys, main_names)
            )
        with np.errstate(invalid="ignore"):
            log_ratios = log_densities[0] - np.logaddexp.reduce(log_densities)
        return compute_statistics(toys), np.fmax(log_ratios + math.log(component_count), -np.inf)

    return estimate_tail_probability(
        draw_batch,
        float(compute_statistics(model.data[None])[0]),
        toy_count=problem.toy_count,
        max_toy_count=problem.max_toy_count,
        batch_size=compute_batch_size(likelihood),
        rtol=problem.rtol,
        max_weight=component_count,
    )
