"""Measures of how far data are from a model.

Counts and normal values of known width have a deviance. Other continuous data are treated as a
sample (`ContinuousSample`, `EventSample`), which has a Kolmogorov–Smirnov distance.

The *saturated model* has a free mean for each value, and the *deviance* is −2 ln λ against it.
The *distance* D is the largest gap between a sample's empirical CDF and the model's CDF, and the
*scaled distance* of n values is √n D. *Main* data are those that are not auxiliary measurements.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

from bayesnuis import validation
from bayesnuis.errors import NotApplicable
from bayesnuis.graph import expression as ex
from bayesnuis.graph import structure
from bayesnuis.likelihood.components import Observation
from bayesnuis.likelihood.families.additional import MultinomialFamily
from bayesnuis.likelihood.families.events import EventFamily
from bayesnuis.likelihood.families.split_normal import SplitNormalFamily
from bayesnuis.likelihood.families.standard import (
    BinomialFamily,
    MultivariateNormalFamily,
    NormalFamily,
    PoissonFamily,
)
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.models import event_data
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Bools, Floats, Ints

# The log-likelihood terms of these families are already relative to the saturated model.
_SATURATED_FAMILIES = (
    PoissonFamily
    | BinomialFamily
    | MultinomialFamily
    | MultivariateNormalFamily
    | SplitNormalFamily
)
_CDF_REPLICA_COUNT = 16  # simulated copies of a sample whose CDF has no formula
_HISTOGRAM_DRAW_COUNT = 10**5  # simulated values, for the expected contents of a histogram


def has_deviance(observation: Observation) -> bool:
    """Return whether the family of ``observation`` has a saturated model."""
    return isinstance(observation.family, _SATURATED_FAMILIES | NormalFamily)


def compute_moments(observation: Observation, arguments: Sequence[Floats]) -> tuple[Floats, Floats]:
    """Compute the mean and variance of each value of an observation that `has_deviance`.

    ``arguments`` are the values of its family's arguments at one point.
    """
    family = observation.family
    if isinstance(family, BinomialFamily):
        trial_counts, probabilities = arguments[0], arguments[1]
        means = trial_counts * probabilities
        return means, means * (1 - probabilities)
    means = arguments[0]
    if isinstance(family, MultivariateNormalFamily):
        return means, np.tile(np.diagonal(family.covariance), family.vector_count)
    if isinstance(family, NormalFamily | SplitNormalFamily):
        return means, arguments[1] * arguments[-1]  # σ², or the product of the two widths
    return means, means


def compute_deviance(
    likelihood: Likelihood, points: Floats, data: Floats, column_mask: Bools
) -> Floats:
    """Compute −2 ln λ of some columns against the saturated model, which fits each one exactly.

    See Baker and Cousins, NIM 221 (1984) 437. For normal data it is χ².

    Parameters
    ----------
    likelihood : Likelihood
    points : ndarray, shape (batch_size, parameter_count) or (parameter_count,)
    data : ndarray, shape (batch_size, column_count) or (column_count,)
    column_mask : ndarray of bool, shape (column_count,)
        The columns of data whose terms are summed.

    Returns
    -------
    ndarray, shape (batch_size,)

    Raises
    ------
    NotApplicable
        If a selected observation has no saturated model.
    """

    def build_graph() -> ex.Expr:
        selected_terms = []
        pairs = zip(likelihood.observations, likelihood.observation_terms, strict=True)
        for observation, terms in pairs:
            family = observation.family
            value_mask = column_mask[likelihood.column_slices[observation.name]]
            if not value_mask.any():
                continue
            if not has_deviance(observation):
                raise NotApplicable(f"a {family.name} observation has no saturated model")
            if isinstance(family, NormalFamily):
                mean, sigma = observation.arguments
                terms = -0.5 * ((observation.symbol - mean) / sigma) ** 2
            # The terms of a multivariate normal do not correspond to single values, so keep all.
            is_joint = isinstance(family, MultivariateNormalFamily)
            selected_terms.append(terms if is_joint else terms[value_mask])
        return -2.0 * ex.sum_all(selected_terms)

    program = likelihood.get_program(("deviance", column_mask.tobytes()), build_graph)
    return np.maximum(program(points, data)[:, 0], 0)


def _compute_scaled_ks_distances(sorted_cdf: Floats, sample_sizes: Ints) -> Floats:
    """Compute √n times the largest gap between each sample's empirical CDF and the model's.

    Each row of ``sorted_cdf`` has the model's CDF at the n sorted values of one sample, and then
    any padding.
    """
    n = sample_sizes[:, None]
    ranks = np.arange(sorted_cdf.shape[1])
    # At the value of rank i, the empirical CDF steps from i/n to (i + 1)/n.
    with np.errstate(invalid="ignore", divide="ignore"):
        gaps = np.maximum(sorted_cdf - ranks / n, (ranks + 1) / n - sorted_cdf)
    return np.sqrt(sample_sizes) * np.where(ranks < n, gaps, 0.0).max(axis=1)


class ContinuousSample:
    """Continuous observations, pooled into one sample for the Kolmogorov–Smirnov test.

    Normal values are replaced by their CDFs, so they need not be identically distributed. For
    other families, the CDF is that of replicas drawn at the same point.

    Attributes
    ----------
    name : str
        The names of the observations, for notes and labels.
    observed_values : ndarray, shape (sample_size,)
    has_exact_cdf : bool
        ``False`` if the CDF is simulated.
    cost_per_toy : int
        The number of values that are drawn for one toy.
    """

    def __init__(self, model: Model, observations: Sequence[Observation]) -> None:
        self.model = model
        self._observation_names = [observation.name for observation in observations]
        self._column_mask = model.likelihood.select_named_columns(self._observation_names)
        self.name = validation.format_name_list(self._observation_names, 3)
        self.has_exact_cdf = all(
            isinstance(observation.family, NormalFamily) for observation in observations
        )
        self.observed_values = model.data[self._column_mask]
        copy_count = 1 if self.has_exact_cdf else _CDF_REPLICA_COUNT
        self.cost_per_toy = len(self.observed_values) * copy_count

    def extract_samples(self, toys: Floats, true_points: Floats, rng: np.random.Generator) -> Any:
        """Return the sample of each toy.

        Parameters
        ----------
        toys : ndarray, shape (toy_count, column_count)
            Rows of data. A subclass may modify them in place.
        true_points : ndarray, shape (parameter_count,) or (toy_count, parameter_count)
            The points at which ``toys`` were drawn.
        rng : numpy.random.Generator
            For a subclass that draws the values again.

        Returns
        -------
        ndarray, shape (toy_count, sample_size)
        """
        return toys[:, self._column_mask]

    def draw_toys(
        self, true_points: Floats, toy_count: int, rng: np.random.Generator
    ) -> tuple[Floats, Any]:
        """Draw rows of data, and the sample of each.

        Parameters
        ----------
        true_points : ndarray, shape (parameter_count,) or (toy_count, parameter_count)
            One point for all toys, or one for each.
        toy_count : int
        rng : numpy.random.Generator

        Returns
        -------
        toys : ndarray, shape (toy_count, column_count)
        samples
            The result of `extract_samples`.
        """
        toys = self.model.simulate(true_points, toy_count, rng)
        return toys, self.extract_samples(toys, true_points, rng)

    def compute_scaled_distances(
        self, points: Floats, samples: Any, rng: np.random.Generator
    ) -> Floats:
        """Compute √n times the Kolmogorov–Smirnov distance of each sample from the model.

        Parameters
        ----------
        points : ndarray, shape (point_count, parameter_count)
        samples : ndarray, shape (point_count, sample_size)
            Row i is compared with the model at ``points[i]``.
        rng : numpy.random.Generator
            For the replicas, if the CDF is simulated.

        Returns
        -------
        ndarray, shape (point_count,)
        """
        likelihood = self.model.likelihood
        sample_size = len(self.observed_values)
        if self.has_exact_cdf:
            pairs = zip(
                likelihood.observations, likelihood.compute_family_arguments(points), strict=True
            )
            sample_arguments = [
                arguments
                for observation, arguments in pairs
                if observation.name in self._observation_names
            ]
            # Join the observations along their values, to shape (2, point_count, sample_size).
            means, sigmas = np.concatenate(sample_arguments, axis=2)
            cdf = special.ndtr((samples - means) / sigmas)
        else:
            cdf = np.empty((len(points), sample_size))
            for i, point in enumerate(points):
                _, replicas = self.draw_toys(point, _CDF_REPLICA_COUNT, rng)
                sorted_values = np.sort(replicas, axis=None)
                cdf[i] = np.searchsorted(sorted_values, samples[i]) / len(sorted_values)
        return _compute_scaled_ks_distances(np.sort(cdf, axis=1), np.full(len(points), sample_size))

    def compute_expected_histogram(self, point: Floats, bin_count: int) -> tuple[Floats, Floats]:
        """Return the edges of ``bin_count`` bins, and their expected contents at ``point``."""
        edges = np.histogram_bin_edges(self.observed_values, bin_count)
        replica_count = 1 + _HISTOGRAM_DRAW_COUNT // len(self.observed_values)
        _, replicas = self.draw_toys(point, replica_count, np.random.default_rng(0))
        return edges, np.histogram(replicas, edges)[0] / replica_count


class EventSample(ContinuousSample):
    """The events of the unbinned observation ``name``, whose number differs from toy to toy."""

    def __init__(self, model: Model, name: str) -> None:
        self.model = model
        self.name = name
        self.has_exact_cdf = True
        self.observed_values = event_data.get_observed_events(model, name)
        self.cost_per_toy = len(self.observed_values)

    def extract_samples(self, toys: Floats, true_points: Floats, rng: np.random.Generator) -> Any:
        """Draw the events of each toy at ``true_points``, and update ``toys`` in place to match.

        The parameters are those of `ContinuousSample.extract_samples`. A row of data holds only
        weights on a grid, so the events must be drawn again. The result is a list with an array for
        each toy.
        """
        return event_data.redraw_events(self.model, true_points, toys, rng, self.name)

    def compute_scaled_distances(
        self, points: Floats, samples: Any, rng: np.random.Generator
    ) -> Floats:
        """Compute √n times the distance of each sample from the model at its point.

        As `ContinuousSample.compute_scaled_distances`, but ``samples`` is a sequence of sorted
        arrays of any lengths, and ``rng`` is unused.
        """
        sample_sizes = np.array([len(sample) for sample in samples])
        # Store the samples as the rows of one array, padded on the right with NaN.
        padded = np.full((len(sample_sizes), max(sample_sizes.max(), 1)), np.nan)
        padded[np.arange(padded.shape[1]) < sample_sizes[:, None]] = np.concatenate(samples)
        cdf = event_data.event_cdf(self.model, points, padded, self.name)
        return _compute_scaled_ks_distances(cdf, sample_sizes)

    def compute_expected_histogram(self, point: Floats, bin_count: int) -> tuple[Floats, Floats]:
        """Return equal bins over the range of the events, and their expected contents."""
        edges = np.linspace(*event_data.get_event_range(self.model, self.name), bin_count + 1)
        return edges, np.diff(
            event_data.compute_expected_below(self.model, point, edges, self.name)[0]
        )


def build_single_sample(model: Model) -> ContinuousSample:
    """Build the sample of the one set of events, or of all main data if they are continuous.

    Raises
    ------
    NotApplicable
        If the main data are neither, or there are no events.
    """
    if event_observation := event_data.find_event_observation(model):
        events = EventSample(model, event_observation.name)
        if not len(events.observed_values):
            raise NotApplicable("there are no events, so their distribution cannot be tested")
        return events
    main_observations = [
        observation for observation in model.likelihood.observations if not observation.auxiliary
    ]
    if any(
        observation.family.is_discrete or isinstance(observation.family, EventFamily)
        for observation in main_observations
    ):
        raise NotApplicable(
            "the Kolmogorov–Smirnov test needs continuous data or one set of events; "
            'use the test "auto"'
        )
    return ContinuousSample(model, main_observations)


def list_sample_observations(model: Model) -> list[Observation]:
    """List the continuous main observations that the deviance cannot test.

    They have no saturated model, or a fitted width, which would absorb any deviance.
    """
    free_names = set(model.free_parameters)

    def has_free_width(observation: Observation) -> bool:
        return bool(structure.collect_parameter_names(observation.arguments[1:]) & free_names)

    return [
        observation
        for observation in model.likelihood.observations
        if not (observation.auxiliary or observation.family.is_discrete)
        and (not has_deviance(observation) or has_free_width(observation))
    ]


def is_binned(model: Model) -> bool:
    """Return whether the deviance tests all main data."""
    return not list_sample_observations(model)
