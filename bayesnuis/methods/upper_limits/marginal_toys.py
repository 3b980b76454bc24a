"""Toys of the marginal ensemble, with importance weights for any hypothesis.

A toy consists of an offset of the nuisance parameters, as defined in `marginal_tails`, and signal
data. The toys are drawn from an equal mixture of three hypotheses, the *sources*.

A toy's weight under a hypothesis is its density there over its density in that mixture.
`marginal_ensemble` defines signal and subsidiary data, `nuisance_density` the *deviates*, and
`nuisance_shrinkage` the shift of the subsidiary data.
"""

import numpy as np

from bayesnuis.fitting import fit as fits
from bayesnuis.likelihood.simulation import can_simulate, simulate_data
from bayesnuis.methods.upper_limits.marginal_ensemble import FIT_TOLERANCE, MarginalEnsemble
from bayesnuis.numerics.arrays import Bools, Floats
from bayesnuis.toys.ensemble import LOG_FLOOR, compute_log_sum_exp

SOURCE_COUNT = 3
# The indices, along the toy axis of `MarginalToys.data`, of the data that follow the toys.
OBSERVED_INDEX = -2
ROUNDED_OBSERVED_INDEX = -1

# The unbounded fit is only a source of toys, so it need not be precise.
_PROPOSAL_FIT_TOLERANCE = 1e-2


class MarginalToys:
    """Weighted toys for each row of an ensemble, which are efficient near one POI value.

    Parameters
    ----------
    ensemble : MarginalEnsemble
    center : float
        The POI value of the first source. The second source has no signal.
    toy_count : int
        The number of toys for each row. It is rounded down to a multiple of `SOURCE_COUNT`.
    rng : numpy.random.Generator
    proposal_point : ndarray, shape (parameter_count,), optional
        The third source. By default it is each row's fit with an unbounded POI.

    Attributes
    ----------
    data : ndarray, shape (row_count, toy_count + 2, signal_column_count)
        The signal data of the toys, in one block for each source. The observed data follow, as they
        are and rounded to integers, so that their statistic is computed exactly as for a toy.
    center_points : ndarray, shape (row_count, 1, parameter_count)
        The conditional fits at ``center``, with start values where one failed.
    is_fitted : ndarray of bool, shape (row_count,)
        Whether the conditional fits at ``center`` and without signal both succeeded.
    subsidiary_shifts : ndarray
        The shift, in deviates, of each toy's subsidiary data and true parameters. It broadcasts to
        the shape (row_count, toy_count, deviate_count).
    null_log_weights : ndarray, shape (row_count, toy_count)
        The normalized log-weights without signal.
    """

    def __init__(
        self,
        ensemble: MarginalEnsemble,
        center: float,
        toy_count: int,
        rng: np.random.Generator,
        proposal_point: Floats | None = None,
    ) -> None:
        self.ensemble = ensemble
        self.center = center
        self.toy_count = toy_count // SOURCE_COUNT * SOURCE_COUNT

        center_fits = ensemble.fit_hypothesis(center)
        self.is_fitted = ~np.isnan(center_fits + ensemble.null_points).any(axis=(1, 2))
        self.center_points = ensemble.replace_failed_fits(center_fits)
        sources = [
            self.center_points,
            ensemble.replace_failed_fits(ensemble.null_points),
            self._fit_unbounded() if proposal_point is None else proposal_point[None, None],
        ]

        # Draw an equal block of toys from each source, and join the blocks along the toy axis.
        blocks = [self._draw_block(source, rng) for source in sources]
        self._offsets, toy_data, is_valid = (
            np.concatenate(parts, axis=1) for parts in zip(*blocks, strict=True)
        )
        observed = ensemble.signal_data[:, None]
        self.data = np.concatenate([toy_data, observed, np.rint(observed)], axis=1)
        self.subsidiary_shifts = self._compute_subsidiary_shifts(self._offsets)

        # The mixture density, up to a constant factor that the normalization removes.
        log_densities = [self._compute_log_density(source) for source in sources]
        log_mixture = compute_log_sum_exp(np.stack(log_densities, axis=-1))[..., 0]
        # An infinite density gives an invalid toy a weight of 0.
        self._log_mixture = np.where(is_valid & (log_mixture > -np.inf), log_mixture, np.inf)
        center_log_density, null_log_density, _ = log_densities
        self.null_log_weights = self._normalize_weights(null_log_density)
        self._cached_value = center
        self._cached_log_weights = self._normalize_weights(center_log_density)

    def _fit_unbounded(self) -> Floats:
        """Return each row's fit with an unbounded POI, shape (row_count, 1, parameter_count)."""
        ensemble = self.ensemble
        likelihood = ensemble.model.likelihood.unbounded_poi_copy
        bounded_fit = ensemble.model.profile.fit_data(ensemble.data, tolerance=FIT_TOLERANCE)
        start = ensemble.replace_failed_fits(bounded_fit.point)
        fit_result = fits.maximize_likelihood(
            likelihood,
            ensemble.rows,
            [start],
            likelihood.fixed_mask,
            tolerance=_PROPOSAL_FIT_TOLERANCE,
            retry=False,
        )
        return np.where(fit_result.value[:, None] > -np.inf, fit_result.point, start)[:, None]

    def _compute_subsidiary_shifts(self, offsets: Floats) -> Floats:
        """Return the part of each toy's displacement that goes to the subsidiary data."""
        shrinkage = self.ensemble.shrinkage
        if shrinkage is None:
            return np.zeros(1)
        return (self.ensemble.density.center_deviates - offsets) * shrinkage

    def _draw_block(self, source: Floats, rng: np.random.Generator) -> tuple[Floats, Floats, Bools]:
        """Return offsets, signal data, and whether each draw gave a valid distribution."""
        density = self.ensemble.density
        signal = self.ensemble.split.signal
        shape = (len(source), self.toy_count // SOURCE_COUNT)
        deviates = rng.standard_normal((*shape, len(density.indices)))
        offsets = deviates - density.compute_deviates(source)
        points = density.build_points(source, deviates + self._compute_subsidiary_shifts(offsets))
        points = points.reshape(-1, source.shape[-1])
        is_valid = can_simulate(signal, points)
        data = np.zeros((len(points), len(signal.observed)))
        if is_valid.any():
            valid_count = int(is_valid.sum())
            data[is_valid] = simulate_data(
                signal, points[is_valid], valid_count, rng, signal.observed
            )
        return offsets, data.reshape(*shape, -1), is_valid.reshape(shape)

    def _compute_log_density(self, points: Floats) -> Floats:
        """Return the joint log-density of each toy's offsets and data under a hypothesis."""
        density = self.ensemble.density
        deviates = self._offsets + density.compute_deviates(points)
        toy_points = density.build_points(points, deviates + self.subsidiary_shifts)
        log_likelihoods = self.evaluate_signal(toy_points, self.data[:, : self.toy_count])
        return log_likelihoods - 0.5 * np.einsum("ijk,ijk->ij", deviates, deviates)

    def _normalize_weights(self, log_density: Floats) -> Floats:
        """Return the self-normalized importance log-weights for the target ``log_density``."""
        log_weights = log_density - self._log_mixture
        return log_weights - np.maximum(compute_log_sum_exp(log_weights), LOG_FLOOR)

    def evaluate_signal(self, points: Floats, data: Floats) -> Floats:
        """Evaluate the log-likelihood of signal data.

        Parameters
        ----------
        points : ndarray, shape (row_count, 1 or sample_count, parameter_count)
        data : ndarray, shape (row_count, sample_count, signal_column_count)

        Returns
        -------
        ndarray, shape (row_count, sample_count)
            The log-likelihoods, with −inf in place of NaN.
        """
        if len(points) > 1:
            points = np.broadcast_to(points, (*data.shape[:2], points.shape[-1]))
        log_likelihoods = self.ensemble.split.signal.compute_log_likelihood(
            points.reshape(-1, points.shape[-1]), data.reshape(-1, data.shape[-1])
        )
        return np.fmax(log_likelihoods, -np.inf).reshape(data.shape[:2])

    def compute_log_weights(self, value: float) -> Floats:
        """Return the normalized log-weights at the POI ``value``, shape (row_count, toy_count).

        The most recent result is cached.
        """
        if value != self._cached_value:
            points = self.ensemble.replace_failed_fits(self.ensemble.fit_hypothesis(value))
            self._cached_log_weights = self._normalize_weights(self._compute_log_density(points))
            self._cached_value = value
        return self._cached_log_weights
