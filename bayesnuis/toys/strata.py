"""Stratify toys by a statistic whose distribution is known exactly.

The log-likelihood ratio of two fixed points is a weighted sum of the data, so its characteristic
function is a product of known factors. It also ranks toys almost as the profile likelihood ratio
does. Toys are therefore sorted by it (`StratificationStatistic`), and each stratum of a few
consecutive toys is given its exact probability (`compute_cell_probabilities`). Sampling noise then
remains only where the two rankings disagree, which takes far fewer toys to average out.

A toy's *rank* is the CDF of that sum at the toy, in (0, 1). Its *cell probability* is the
probability of its stratum over the number of toys in the stratum.

Any coefficients in the sum would leave a result unbiased; poor ones only reduce the variance less.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from bayesnuis.likelihood.components import Observation
from bayesnuis.likelihood.families.events import EventFamily
from bayesnuis.likelihood.families.standard import (
    BinomialFamily,
    MultivariateNormalFamily,
    NormalFamily,
    PoissonFamily,
)
from bayesnuis.numerics.arrays import Floats
from bayesnuis.numerics.integrate import panels
from bayesnuis.toys.mixture import ProposalMixture

_TOYS_PER_STRATUM = 6
_MIN_STRATUM_PROBABILITY = 1e-15  # keeps the logarithm of a weight finite
_TAIL_SIGMAS = 5.7  # Bernstein's inequality leaves a probability of 10⁻⁷ beyond it
_FREQUENCY_COUNT = 512  # about this many values of the characteristic function are computed
_CDF_GRID_SIZE = 8192
_MAX_COMPONENTS = 12  # each component of the mixture needs a table of the CDF
_NEGLIGIBLE_MEAN_COUNT = 1e-9  # a term this rare does not widen the table
_LOG_RATIO_FLOOR = 1e-3  # of the larger value; keeps a coefficient finite where one rate is 0
# The smoothing must exceed the rounding error of the sum, and its square must be representable.
_MIN_RELATIVE_SMOOTHING = 1e-11
_MIN_SMOOTHING = 1e-100
_MAX_SMOOTHING = 1e100
_EXTRA_ERROR_TERMS = 3  # see `combine_error_terms`

# A panel of unbinned events is subdivided, since exp(i t × coefficient) oscillates within it.
_SUBPANEL_COUNT = 4
_SUBPANEL_OFFSETS = np.arange(1 - _SUBPANEL_COUNT, _SUBPANEL_COUNT, 2)[:, None]
_SUBPANEL_INTERPOLATION = panels.compute_lagrange_basis(
    ((panels.NODES + _SUBPANEL_OFFSETS) / _SUBPANEL_COUNT).ravel()
)


@dataclass
class _WeightedSumDistribution:
    """The distribution of a weighted sum of independent normal, Poisson and binomial terms.

    ``count_terms`` has a column for each count. Its rows are the coefficient, the mean count, and
    the number of trials (0 for a Poisson count).
    """

    mean: float = 0.0
    normal_variance: float = 0.0
    count_terms: Floats = field(default_factory=lambda: np.empty((3, 0)))

    def add_observation(
        self, observation: Observation, coefficients: Floats, arguments: list[Floats]
    ) -> None:
        """Add ``coefficients`` times the observation's values, given its family's ``arguments``."""
        family = observation.family
        means = arguments[0] * arguments[1] if isinstance(family, BinomialFamily) else arguments[0]
        self.mean += float(coefficients @ means)
        if isinstance(family, NormalFamily):
            self.normal_variance += float(((coefficients * arguments[1]) ** 2).sum())
        elif isinstance(family, MultivariateNormalFamily):
            by_copy = coefficients.reshape(family.vector_count, -1)
            self.normal_variance += float((by_copy @ family.covariance * by_copy).sum())
        else:
            if isinstance(family, EventFamily):
                coefficients, means = _subdivide_panels(coefficients, means)
            trial_counts = arguments[0] if isinstance(family, BinomialFamily) else 0.0
            terms = np.array(np.broadcast_arrays(coefficients, means, trial_counts))
            is_random = (coefficients != 0) & (means > 0)
            self.count_terms = np.hstack([self.count_terms, terms[:, is_random]])

    @property
    def max_deviation(self) -> float:
        """A bound on the distance of the sum from its mean, by Bernstein's inequality."""
        coefficients, means, _ = self.count_terms
        standard_deviation = math.sqrt(self.normal_variance + means @ coefficients**2)
        max_coefficient = float(np.abs(coefficients[means > _NEGLIGIBLE_MEAN_COUNT]).max(initial=0))
        return _TAIL_SIGMAS * standard_deviation + _TAIL_SIGMAS**2 / 3 * max_coefficient

    def tabulate_cdf(self, smoothing_width: float) -> tuple[Floats, Floats]:
        """Return a grid, and there the CDF of the sum plus normal noise of ``smoothing_width``.

        Gil-Pelaez's formula, F(x) = 1/2 − (1/π) ∫ Im[exp(−i t x) φ(t)] dt/t, is evaluated by the
        midpoint rule and an FFT. φ is the characteristic function of the centered sum.
        """
        half_range = self.max_deviation + _TAIL_SIGMAS * smoothing_width
        variance = self.normal_variance + smoothing_width**2
        # The normal part makes φ negligible beyond t = _TAIL_SIGMAS / √variance.
        frequency_count = math.ceil(_TAIL_SIGMAS * half_range / math.pi / math.sqrt(variance))
        orders = np.arange(frequency_count) + 0.5
        t = orders * math.pi / half_range
        # ln φ(t) is a sum over the terms. With the phase θ = t × coefficient, a Poisson count adds
        # mean × (exp(iθ) − 1 − iθ), and a binomial one n ln(1 + p (exp(iθ) − 1)) − iθ × mean.
        log_phi = -0.5 * variance * t**2 + 0j

        _, _, all_trial_counts = self.count_terms
        coefficients, means, _ = self.count_terms[:, all_trial_counts == 0]  # Poisson
        phases = t[:, None] * coefficients
        log_phi += -2 * np.sin(phases / 2) ** 2 @ means + 1j * ((np.sin(phases) - phases) @ means)

        coefficients, means, trial_counts = self.count_terms[:, all_trial_counts > 0]  # binomial
        phases = t[:, None] * coefficients
        log_phi_per_trial = np.log(1 + means / trial_counts * np.expm1(1j * phases))
        log_phi += log_phi_per_trial @ trial_counts - 1j * (phases @ means)

        # x runs over [−1, 1), in units of half_range. The two phase factors correct the FFT for the
        # start at −1 and for the half-integer orders.
        x = np.arange(_CDF_GRID_SIZE) * 2 / _CDF_GRID_SIZE - 1
        sums = np.fft.fft(np.exp(log_phi + 1j * math.pi * orders) / orders, _CDF_GRID_SIZE)
        cdf = 0.5 - (sums * np.exp(-0.5j * math.pi * (x + 1))).imag / math.pi
        return self.mean + half_range * x, np.maximum.accumulate(np.clip(cdf, 0.0, 1.0))


def _subdivide_panels(coefficients: Floats, means: Floats) -> tuple[Floats, Floats]:
    """Interpolate the coefficients and mean counts at quadrature nodes to those of subpanels."""
    fine_coefficients = coefficients.reshape(-1, panels.ORDER) @ _SUBPANEL_INTERPOLATION.T
    densities = means.reshape(-1, panels.ORDER) / panels.WEIGHTS @ _SUBPANEL_INTERPOLATION.T
    fine_means = densities * np.tile(panels.WEIGHTS, _SUBPANEL_COUNT) / _SUBPANEL_COUNT
    return fine_coefficients.ravel(), fine_means.ravel()


def _compute_floored_log_ratio(numerator: Floats, denominator: Floats) -> Floats:
    """Compute ln(numerator / denominator), regularized to be finite where one of them is 0."""
    floor = _LOG_RATIO_FLOOR * np.maximum(numerator, denominator)
    return np.log((numerator + floor) / (denominator + floor))


def _compute_coefficients(
    observation: Observation, first_arguments: list[Floats], second_arguments: list[Floats]
) -> Floats:
    """Compute each value's coefficient in the log-likelihood ratio; 0 for an unsupported family."""
    family = observation.family
    if isinstance(family, PoissonFamily | EventFamily):
        return _compute_floored_log_ratio(first_arguments[0], second_arguments[0])
    if isinstance(family, BinomialFamily):
        trial_counts, first_p, second_p = *first_arguments[:2], second_arguments[1]
        log_success_ratio = _compute_floored_log_ratio(first_p, second_p)
        log_failure_ratio = _compute_floored_log_ratio(1 - first_p, 1 - second_p)
        return (log_success_ratio - log_failure_ratio) * (trial_counts % 1 == 0)
    if isinstance(family, NormalFamily):
        mean_shifts = first_arguments[0] - second_arguments[0]
        return mean_shifts / (first_arguments[1] * second_arguments[1])
    if isinstance(family, MultivariateNormalFamily):
        mean_shifts = (first_arguments[0] - second_arguments[0]).reshape(family.vector_count, -1)
        return np.linalg.solve(family.covariance, mean_shifts.T).T.ravel().astype(float)
    return np.zeros(1)


@dataclass(frozen=True)
class StratificationStatistic:
    """A weighted sum of the data, with its exact distribution under a `ProposalMixture`.

    Attributes
    ----------
    coefficients : ndarray, shape (column_count,)
    smoothing_width : float
        The standard deviation of the normal noise that breaks ties between equal counts.
    component_weights : ndarray, shape (component_count,)
        Those of the mixture.
    cdf_tables : list of (ndarray, ndarray)
        For each component, a grid and the CDF of the smoothed sum on it.
    """

    coefficients: Floats
    smoothing_width: float
    component_weights: Floats
    cdf_tables: list[tuple[Floats, Floats]]

    @classmethod
    def from_points(
        cls, mixture: ProposalMixture, first_point: Floats, second_point: Floats
    ) -> StratificationStatistic | None:
        """Build the statistic that is the log-likelihood ratio of two points.

        Parameters
        ----------
        mixture : ProposalMixture
            The distribution of the toys, under which the CDF is tabulated.
        first_point, second_point : ndarray, shape (parameter_count,)
            The points of the ratio's numerator and denominator.

        Returns
        -------
        StratificationStatistic or None
            ``None`` if the mixture has too many components, or if no observation of a supported
            family distinguishes the points.
        """
        likelihood = mixture.likelihood
        if len(mixture.points) > _MAX_COMPONENTS:
            return None
        coefficients = np.zeros(len(mixture.data))
        distributions = [_WeightedSumDistribution() for _ in mixture.points]
        all_arguments = likelihood.compute_family_arguments(
            np.vstack([first_point, second_point, mixture.points])
        )
        # Points 0 and 1 give each drawn observation's coefficients. The others are the mixture's
        # components, each with its own distribution of the sum.
        drawn_names = mixture.observation_names
        for observation, arguments in zip(likelihood.observations, all_arguments, strict=True):
            if drawn_names is not None and observation.name not in drawn_names:
                continue
            columns = likelihood.column_slices[observation.name]
            arguments_by_point = [list(row) for row in zip(*arguments, strict=True)]
            with np.errstate(all="ignore"):
                raw_coefficients = _compute_coefficients(
                    observation, arguments_by_point[0], arguments_by_point[1]
                )
                coefficients[columns] = np.nan_to_num(raw_coefficients, posinf=0, neginf=0)
            if mixture.zero_count_mask is not None:
                coefficients[mixture.zero_count_mask] = 0.0
            if coefficients[columns].any():
                for distribution, values in zip(distributions, arguments_by_point[2:], strict=True):
                    distribution.add_observation(observation, coefficients[columns], values)

        # Choose the smoothing at which `tabulate_cdf` needs about _FREQUENCY_COUNT frequencies.
        max_deviation = max(distribution.max_deviation for distribution in distributions)
        max_mean = max(abs(distribution.mean) for distribution in distributions)
        smoothing_width = max_deviation * _TAIL_SIGMAS / math.pi / _FREQUENCY_COUNT
        min_width = _MIN_RELATIVE_SMOOTHING * max_mean + _MIN_SMOOTHING
        if not min_width < smoothing_width < _MAX_SMOOTHING:
            return None
        cdf_tables = [distribution.tabulate_cdf(smoothing_width) for distribution in distributions]
        return cls(coefficients, smoothing_width, mixture.component_weights, cdf_tables)

    def compute_ranks(self, data: Floats, rng: np.random.Generator) -> Floats:
        """Compute the CDF at each row of ``data``. For toys of the mixture it is uniform."""
        sums = data @ self.coefficients + self.smoothing_width * rng.standard_normal(len(data))
        return self.component_weights @ [np.interp(sums, *table) for table in self.cdf_tables]


def compute_cell_probabilities(sorted_ranks: Floats) -> Floats:
    """Compute the probability that each toy represents: that of its stratum over its size.

    Parameters
    ----------
    sorted_ranks : ndarray, shape (toy_count,)
        The toys' ranks in (0, 1), in increasing order. They need not be uniform.

    Returns
    -------
    ndarray, shape (toy_count,)
        The probabilities, which sum to 1.
    """
    toy_count = len(sorted_ranks)
    # The first toy of each stratum after the first. The last stratum also takes the remainder.
    start_indices = np.arange(
        _TOYS_PER_STRATUM, toy_count - _TOYS_PER_STRATUM + 1, _TOYS_PER_STRATUM
    )
    boundaries = (sorted_ranks[start_indices - 1] + sorted_ranks[start_indices]) / 2
    probabilities = np.diff(boundaries, prepend=0.0, append=1.0)
    sizes = np.diff(start_indices, prepend=0, append=toy_count)
    return np.repeat(np.maximum(probabilities, _MIN_STRATUM_PROBABILITY) / sizes, sizes)


def compute_stratified_error_terms(terms: Floats, cell_probabilities: Floats) -> Floats:
    """Compute the error terms of a stratified sum, from differences between neighbors in rank.

    Neighbors would be equal but for sampling noise, so their differences measure it.

    Parameters
    ----------
    terms : ndarray, shape (..., toy_count)
        The terms of the sum, which contain ``cell_probabilities`` as a factor.
    cell_probabilities : ndarray, shape (toy_count,)

    Returns
    -------
    ndarray, shape (..., toy_count - 1)
        The input of `combine_error_terms`.
    """
    differences = np.diff(terms / cell_probabilities, axis=-1)
    return differences * np.sqrt(cell_probabilities[1:] * cell_probabilities[:-1] / 2)


def combine_error_terms(error_terms: Floats) -> Floats:
    """Combine error terms e over the last axis into √(Σe² + 3 Σe⁴/Σe²).

    The second part adds three terms of typical size, since a sample with few large terms may have
    too few by chance.
    """
    squares = error_terms**2
    variance = squares.sum(axis=-1)
    margin = _EXTRA_ERROR_TERMS * (squares**2).sum(axis=-1) / np.maximum(variance, 1e-300)
    return np.sqrt(variance + margin)
