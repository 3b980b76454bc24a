"""A correction that keeps the nuisance parameters of marginal toys compatible with the main data.

A toy of the marginal ensemble displaces the true nuisance parameters from their fit, and keeps the
subsidiary data. A toy of the LHC ensemble displaces the subsidiary data instead. In the Gaussian
limit only the difference matters, so any division of the displacement gives the same p-value.
Beyond that limit, true values that the main data exclude distort the distribution of the statistic.
For parameters that the main data constrain, the displacement therefore goes to the subsidiary data.

The *shrinkage* is the fraction that goes there, for each *deviate* of `nuisance_density`. The
package docstring of `upper_limits` defines the two ensembles and the subsidiary data.
"""

import numpy as np

from bayesnuis.likelihood.families.events import EventFamily
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.methods.upper_limits.nuisance_density import NuisanceDensity
from bayesnuis.numerics.arrays import Bools, Floats
from bayesnuis.toys.mixture import compute_poisson_rates
from bayesnuis.toys.surrogate_data import compute_partial_asimov

# In standard deviations of the density: one step for the derivative, and two secants that detect a
# non-linear response.
_PROBE_STEPS = np.array([0.01, -2.0, 2.0])
# In Poisson standard deviations. Clipping a response to this size avoids an overflow.
_MAX_RESPONSE = 1e5


def find_count_columns(likelihood: Likelihood) -> Bools:
    """Return a mask of the columns that are discrete, or are nodes of an unbinned likelihood."""
    return likelihood.select_columns(
        lambda observation: (
            observation.family.is_discrete or isinstance(observation.family, EventFamily)
        )
    )


def _compute_mean_counts(signal: Likelihood, points: Floats) -> Floats:
    """Return the mean of each column of `find_count_columns` at each of ``points``."""
    if signal.poisson_mask.all():
        return compute_poisson_rates(signal, points)
    means = compute_partial_asimov(signal, points, np.zeros(len(signal.observed)))
    return means[:, find_count_columns(signal)]


def compute_shrinkage(
    signal: Likelihood, density: NuisanceDensity, points: Floats
) -> Floats | None:
    """Compute the fraction of the displacement of each deviate that goes to the subsidiary data.

    If the signal data have J times the information of the subsidiary data on a deviate, the
    fraction is 1 − 1/J, and 0 for J ≤ 1.

    Parameters
    ----------
    signal : Likelihood
        The likelihood of the signal data.
    density : NuisanceDensity
        The distribution that the subsidiary data give the nuisance parameters.
    points : ndarray, shape (row_count, 1, parameter_count)
        The fits without signal.

    Returns
    -------
    ndarray, shape (row_count, 1, deviate_count), or None
        The fractions, or ``None`` if all of them are 0.
    """
    dimension = len(density.indices)
    # Row 0 is no step. Then each probe step is applied to each deviate in turn.
    steps = np.vstack([np.zeros(dimension), *(step * np.eye(dimension) for step in _PROBE_STEPS)])
    deviates = density.compute_deviates(points) + density.center_deviates + steps
    probes = density.build_points(points, deviates)
    with np.errstate(all="ignore"):
        means = _compute_mean_counts(signal, probes.reshape(-1, probes.shape[-1]))
        means = means.reshape(*probes.shape[:2], -1)
        central_means, displaced_means = means[:, :1], means[:, 1:]
        # A total variance of at least one event keeps the information finite at a rate of 0.
        sigmas = np.sqrt(np.maximum(central_means, 1 / means.shape[-1]))
        responses = np.nan_to_num((displaced_means - central_means) / sigmas)
    # A response is the change of a mean count, in Poisson standard deviations, per unit deviate.
    # The axes are (row, probe step, deviate, column). The information is the product of responses,
    # summed over columns and averaged over steps.
    responses = responses.reshape(len(points), len(_PROBE_STEPS), dimension, -1)
    responses = responses.clip(-_MAX_RESPONSE, _MAX_RESPONSE) / _PROBE_STEPS[:, None, None]
    information = (responses @ responses.mT).mean(axis=1)
    # Absolute row sums bound the matrix. Its eigenvectors are unsuitable: a direction without
    # information is the tangent of a curved ridge, and a displacement along it leaves the ridge.
    fractions = 1 - 1 / np.maximum(np.abs(information).sum(axis=1, keepdims=True), 1.0)
    return fractions if fractions.any() else None
