"""Split data of several kinds into parts that each have a discrepancy, and combine those.

A *discrepancy* is a number that grows as data depart from the model. For a *sample* of continuous
values it is n D², with the Kolmogorov–Smirnov distance D. For counts and normal values it is the
*deviance*, −2 ln λ against the saturated model. Both are in `discrepancies`. `compute_fisher_terms`
converts them to one scale, on which they can be summed.
"""

from typing import Any

import numpy as np
from scipy import special

from bayesnuis.hypotheses.goodness_of_fit.discrepancies import (
    ContinuousSample,
    EventSample,
    compute_deviance,
    has_deviance,
    list_sample_observations,
)
from bayesnuis.likelihood.families.events import EventFamily
from bayesnuis.models import event_data
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Bools, Floats
from bayesnuis.numerics.poisson import compute_poisson_log_ratio
from bayesnuis.numerics.special import compute_poisson_z

# A floor on a discrepancy's mean and variance. It keeps a part that hardly varies from magnifying
# the noise of the fits.
_MIN_MOMENT = 1e-3


class DataPartition:
    """The parts of a model's data: each sample, and last all data that have a deviance.

    The last part includes the size of each set of events, which its shape does not test.

    Parameters
    ----------
    model : Model
    include_measurements : bool
        Whether the deviance includes the auxiliary data that depend on a free parameter.

    Attributes
    ----------
    event_samples : list of EventSample
    samples : list of ContinuousSample
        The event samples, and then one for any other continuous data.
    deviance_mask : ndarray of bool, shape (column_count,)
        The columns of the last part.
    cost_per_toy : int
        The number of sample values that are drawn for one toy.
    part_names : list of str
        A description of each part, for notes.
    """

    def __init__(self, model: Model, *, include_measurements: bool) -> None:
        self.model = model
        likelihood = model.likelihood
        sample_observations = list_sample_observations(model)
        self.event_samples: list[EventSample] = []
        other_observations = []
        for observation in sample_observations:
            if isinstance(observation.family, EventFamily):
                self.event_samples.append(EventSample(model, observation.name))
            else:
                other_observations.append(observation)
        self.samples: list[ContinuousSample] = [*self.event_samples]
        if other_observations:
            self.samples.append(ContinuousSample(model, other_observations))

        sample_mask = likelihood.select_named_columns(
            observation.name for observation in sample_observations
        )
        self.deviance_mask: Bools = ~likelihood.auxiliary_mask & ~sample_mask
        if include_measurements:
            is_testable = likelihood.informative_mask & likelihood.select_columns(has_deviance)
            self.deviance_mask |= likelihood.auxiliary_mask & is_testable
        self.cost_per_toy = sum(sample.cost_per_toy for sample in self.samples)
        self.part_names = [f"the shape of {sample.name}" for sample in self.samples]
        self.part_names.append("the counts and measurements")

    def compute_deviance(self, points: Floats, data: Floats) -> Floats:
        """Compute the deviance of the last part at each of ``points``, shape (point_count,)."""
        likelihood = self.model.likelihood
        deviances = np.zeros(len(points))
        if self.deviance_mask.any():
            deviances += compute_deviance(likelihood, points, data, self.deviance_mask)
        # Add the Poisson deviance of each number of events, which is the sum of its columns.
        for sample in self.event_samples:
            event_columns = np.atleast_2d(data)[:, likelihood.column_slices[sample.name]]
            event_counts = np.rint(event_columns.sum(axis=1))
            expected_counts = event_data.compute_expected_total(self.model, points, sample.name)
            with np.errstate(all="ignore"):
                deviances -= 2 * compute_poisson_log_ratio(event_counts, expected_counts)
        return np.maximum(deviances, 0.0)

    def draw_toys(
        self, true_points: Floats, toy_count: int, rng: np.random.Generator
    ) -> tuple[Floats, list[Any]]:
        """Draw rows of data, and the values of each sample in every row.

        Parameters
        ----------
        true_points : ndarray, shape (parameter_count,) or (toy_count, parameter_count)
            One point for all toys, or one for each.
        toy_count : int
        rng : numpy.random.Generator

        Returns
        -------
        toys : ndarray, shape (toy_count, column_count)
        sample_values : list
            For each of `samples`, the result of its ``extract_samples``.
        """
        toys = self.model.simulate(true_points, toy_count, rng)
        return toys, [sample.extract_samples(toys, true_points, rng) for sample in self.samples]

    def compute_discrepancies(
        self, points: Floats, data: Floats, sample_values: list[Any], rng: np.random.Generator
    ) -> Floats:
        """Compute the discrepancy of each part, for data as `draw_toys` returns them.

        Parameters
        ----------
        points : ndarray, shape (point_count, parameter_count)
            The point with which each row of data is compared.
        data : ndarray, shape (point_count, column_count) or (column_count,)
        sample_values : list
            For each of `samples`, its values in each of the ``point_count`` rows.
        rng : numpy.random.Generator
            For the samples whose CDF is simulated.

        Returns
        -------
        ndarray, shape (point_count, part_count)
            For each sample n D², with its Kolmogorov–Smirnov distance D, and last the deviance. The
            square makes the two kinds similarly distributed.
        """
        squared_distances = [
            sample.compute_scaled_distances(points, values, rng) ** 2
            for sample, values in zip(self.samples, sample_values, strict=True)
        ]
        return np.column_stack([*squared_distances, self.compute_deviance(points, data)])

    def compute_observed_discrepancies(self, points: Floats, rng: np.random.Generator) -> Floats:
        """Apply `compute_discrepancies` to the observed data at each of ``points``."""
        sample_values = [
            np.tile(sample.observed_values, (len(points), 1)) for sample in self.samples
        ]
        return self.compute_discrepancies(points, self.model.data, sample_values, rng)


def compute_fisher_terms(discrepancies: Floats, reference_discrepancies: Floats) -> Floats:
    """Compute −2 ln p of each discrepancy. The sum over the parts is Fisher's statistic.

    Each p is that of the gamma distribution with the mean and variance of the part's reference
    discrepancies. The gamma only gives the parts equal weight: toys calibrate the sum.

    Parameters
    ----------
    discrepancies : ndarray, shape (row_count, part_count)
        Values that are not finite are returned unchanged.
    reference_discrepancies : ndarray, shape (toy_count, part_count)
        The discrepancies of toys. A row with a value that is not finite is ignored.

    Returns
    -------
    ndarray, shape (row_count, part_count)
    """
    reference = reference_discrepancies[np.isfinite(reference_discrepancies).all(axis=1)]
    if len(reference) > 1:
        means = np.maximum(reference.mean(axis=0), _MIN_MOMENT)
        variances = np.maximum(reference.var(axis=0), _MIN_MOMENT)
    else:
        means = variances = np.ones(discrepancies.shape[1])
    is_finite = np.isfinite(discrepancies)
    # The gamma has the shape k = mean²/variance and the scale variance/mean. Its CDF is
    # P(N ≥ k) = Φ(−z) for a Poisson mean of discrepancy/scale, so p = Φ(z).
    z = compute_poisson_z(
        means**2 / variances, np.where(is_finite, discrepancies, 0.0) * means / variances
    )
    return np.where(is_finite, -2 * special.log_ndtr(z), discrepancies)
