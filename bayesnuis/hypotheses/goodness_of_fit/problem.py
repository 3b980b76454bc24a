"""The input of every goodness-of-fit test, with the fits and toy budgets that the tests share.

A *sample* is a set of continuous values or events whose shape is tested, and the *deviance* tests
the other data. See `discrepancies` for both, and `data_parts` for the partition into them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bayesnuis.hypotheses.goodness_of_fit.data_parts import DataPartition
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Bools, Floats
from bayesnuis.toys.p_values import PValue
from bayesnuis.toys.tail_estimation import (
    compute_batch_size,
    compute_default_toy_count,
    estimate_tail_probability,
)

SAMPLE_VALUE_BUDGET = 3 * 10**6  # the sample values drawn by default, in all toys together
MIN_DEFAULT_TOYS = 100

_MAX_DEFAULT_TOYS = 100_000
_MAX_SAMPLE_VALUES_PER_BATCH = 2**17
_NEGLIGIBLE_DEVIANCE = 1e-6  # what a converged fit may leave of a deviance that it can remove


@dataclass(frozen=True)
class GoodnessOfFitProblem:
    """A model to be tested against its data, with the options of `goodness_of_fit`.

    In the methods, ``cost_per_toy`` is the number of sample values that are drawn for one toy.

    Attributes
    ----------
    model : Model
    calculator : {"auto", "asymptotic", "toys"}
        The source of the p-value, as for `goodness_of_fit`.
    prior
        The prior on the POI for the posterior predictive check, or ``None``.
    toy_count : int or None
        A fixed number of toys.
    seed : int
    """

    model: Model
    calculator: str
    prior: Any
    toy_count: int | None
    seed: int

    @property
    def has_free_parameters(self) -> bool:
        """Whether any parameter is fitted."""
        return not self.model.likelihood.fixed_mask.all()

    @property
    def best_point(self) -> Floats:
        """The best fit to the data, or the values of the parameters if all are fixed."""
        return self.model.profile.best if self.has_free_parameters else self.model.likelihood.lower

    @cached_property
    def partition(self) -> DataPartition:
        """The parts of the data, auxiliary measurements included."""
        return DataPartition(self.model, include_measurements=True)

    @property
    def is_single_sample(self) -> bool:
        """Whether the shape of one sample is all that the fit leaves to be tested."""
        partition = self.partition
        if len(partition.samples) > 1 or partition.deviance_mask.any():
            return False
        if partition.event_samples and not self.has_free_parameters:
            return False
        # Only the number of events remains. A free normalization fits it exactly.
        deviance = partition.compute_deviance(self.best_point[None], self.model.data)[0]
        return bool(deviance < _NEGLIGIBLE_DEVIANCE)

    def fit_toys(self, toys: Floats) -> tuple[Floats, Bools]:
        """Return the best-fit point of each row of ``toys``, and whether its fit converged."""
        if not self.has_free_parameters:
            return np.tile(self.best_point, (len(toys), 1)), np.ones(len(toys), dtype=bool)
        fits = self.model.profile.fit_data(toys)
        return fits.point, fits.converged

    def compute_batch_size(self, cost_per_toy: int) -> int:
        """Compute the largest number of toys to keep in memory at once."""
        size_by_samples = max(_MAX_SAMPLE_VALUES_PER_BATCH // (cost_per_toy + 1), 1)
        return min(compute_batch_size(self.model.likelihood), size_by_samples)

    def compute_max_toy_count(self, cost_per_toy: int) -> int:
        """Compute the budget of toys for a ``toy_count`` of ``None``."""
        count_by_fits = compute_default_toy_count(self.model.likelihood, _MAX_DEFAULT_TOYS)
        count_by_samples = max(SAMPLE_VALUE_BUDGET // (cost_per_toy + 1), MIN_DEFAULT_TOYS)
        return min(count_by_fits, count_by_samples)

    def estimate_p_value(
        self, draw_statistics: Callable[[int], Floats], observed: float, cost_per_toy: int = 0
    ) -> PValue:
        """Estimate P(statistic ≥ ``observed``) by `TailSums.estimate_unweighted_p_value`.

        Parameters
        ----------
        draw_statistics : callable
            Maps a number n to the statistics of n new toys, shape (n,); NaN where a fit failed.
        observed : float
            The statistic of the data.
        cost_per_toy : int, default 0
            It limits the size of a batch and the default number of toys.

        Returns
        -------
        PValue
        """
        return estimate_tail_probability(
            lambda toy_count: (draw_statistics(toy_count), np.zeros(toy_count)),
            observed,
            toy_count=self.toy_count,
            max_toy_count=self.compute_max_toy_count(cost_per_toy),
            batch_size=self.compute_batch_size(cost_per_toy),
        )
