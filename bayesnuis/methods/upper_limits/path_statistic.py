"""A test statistic for toys of the marginal ensemble that needs no fit of a toy.

It is the likelihood ratio along the profile path of the observed data (Stein's least favorable
family). It equals the profile likelihood ratio for those data, for known nuisance parameters, and
in the Gaussian limit.

The *path* is the sequence of conditional fits of the observed data as the POI varies. A toy's ln L
is maximized over a few points of that path, instead of over all parameters. The *center* is the POI
value for which `MarginalToys` drew the toys.
"""

import numpy as np

from bayesnuis.methods.upper_limits.marginal_ensemble import FIT_TOLERANCE
from bayesnuis.methods.upper_limits.marginal_toys import MarginalToys
from bayesnuis.numerics.arrays import Bools, Floats
from bayesnuis.toys.mixture import compute_poisson_rates

# With a parabola through the highest three of these points, the statistic is accurate to 0.01.
_PATH_POINT_COUNT = 9
# A larger second difference of ln L over one step means that a neighboring point has a rate of 0.
_MAX_PATH_CURVATURE = 300.0


class PathStatistic:
    """The one-sided likelihood ratio statistic of toys, for POI values near their center.

    Results have the shape (row_count, sample_count). The samples are those of `MarginalToys.data`:
    the toys, followed by the observed data.

    Parameters
    ----------
    toys : MarginalToys

    Attributes
    ----------
    tie_ratios : ndarray, shape (row_count, sample_count)
        A log-likelihood ratio for known nuisance parameters. Samples with equal values are ties.
    """

    def __init__(self, toys: MarginalToys) -> None:
        self._toys = toys
        self._ensemble = toys.ensemble
        self._maxima, self._poi_estimates = self._maximize_along_path()
        self.tie_ratios = self._compute_tie_ratios()

    def compute_statistics(self, value: float, tested_points: Floats) -> Floats:
        """Compute the statistic of each sample, which is 0 if its estimate is at least ``value``.

        Parameters
        ----------
        value : float
            The tested value of the POI.
        tested_points : ndarray, shape (row_count, 1, parameter_count)
            The conditional fit of each row's observed data at ``value``.

        Returns
        -------
        ndarray, shape (row_count, sample_count)
        """
        log_likelihoods = self._evaluate_likelihood(tested_points)[:, 0]
        statistics = np.fmax(2 * (self._maxima - log_likelihoods), 0.0)
        statistics[self._poi_estimates >= value] = 0.0
        return statistics

    def _evaluate_signal(self, points: Floats) -> Floats:
        """Return ln L of the signal data, up to a constant, for every point and sample.

        ``points`` has the shape (row_count, point_count, parameter_count), and the result has the
        shape (row_count, point_count, sample_count).
        """
        signal = self._ensemble.split.signal
        data = self._toys.data
        if signal.poisson_mask.all():  # ln L is linear in counts, so one matrix product gives it
            rates = compute_poisson_rates(signal, points.reshape(-1, points.shape[-1]))
            rates = rates.reshape(*points.shape[:2], -1)
            # Rates are taken relative to the observed counts, so that large counts lose no digits.
            reference = np.maximum(self._ensemble.signal_data[:, None], 1.0)
            log_rates = np.log(np.maximum(rates / reference, 1e-300))
            constants = np.where(rates >= 0, rates - reference, np.inf).sum(axis=-1, keepdims=True)
            return log_rates @ data.mT - constants
        single_points = np.split(points, points.shape[1], axis=1)
        return np.stack(
            [self._toys.evaluate_signal(point, data) for point in single_points], axis=1
        )

    def _evaluate_likelihood(self, points: Floats) -> Floats:
        """Return `_evaluate_signal` plus the subsidiary terms and the penalties."""
        ensemble = self._ensemble
        subsidiary_data = ensemble.rows[:, ensemble.split.subsidiary_mask].repeat(
            points.shape[1], axis=0
        )
        subsidiary_terms = ensemble.split.subsidiary.compute_log_likelihood(
            points.reshape(len(subsidiary_data), -1), subsidiary_data
        )
        subsidiary_terms = np.fmax(subsidiary_terms, -np.inf).reshape(len(points), -1, 1)
        log_likelihoods = self._evaluate_signal(points) + subsidiary_terms
        if ensemble.shrinkage is not None:  # the cross term of −(deviates − shifts)² / 2
            deviates = ensemble.density.compute_deviates(points)
            cross_terms = deviates @ self._toys.subsidiary_shifts.mT
            log_likelihoods[..., : self._toys.toy_count] += cross_terms
        return log_likelihoods

    def _fit_path(self, poi_values: Floats) -> Floats:
        """Return each row's conditional fits, shape (row_count, value_count, parameter_count)."""
        ensemble = self._ensemble
        null = ensemble.null
        center = self._toys.center
        # The path is nearly straight, so interpolation between two fits gives good start points.
        null_points = ensemble.replace_failed_fits(ensemble.fit_hypothesis(null))
        center_points = ensemble.replace_failed_fits(ensemble.fit_hypothesis(center))
        fractions = np.maximum(poi_values - null, 0)[:, None] / (center - null)
        start_points = null_points + fractions * (center_points - null_points)
        row_count, value_count, parameter_count = start_points.shape
        start_points = start_points.reshape(-1, parameter_count)
        fit_result = ensemble.model.profile.fit_data(
            ensemble.rows.repeat(value_count, axis=0),
            poi=np.tile(poi_values, row_count),
            start=start_points,
            tolerance=FIT_TOLERANCE,
        )
        points = np.where(fit_result.converged[:, None], fit_result.point, start_points)
        return points.reshape(row_count, value_count, parameter_count)

    def _maximize_along_path(self) -> tuple[Floats, Floats]:
        """Return each sample's highest ln L on the path up to the center, and the POI there."""
        ensemble = self._ensemble
        center = self._toys.center
        min_value = max(ensemble.model.bounds[0], 2 * ensemble.null - center)
        poi_values = np.linspace(min_value, center, _PATH_POINT_COUNT)
        path = self._fit_path(poi_values)
        log_likelihoods = self._evaluate_likelihood(path)
        log_likelihoods[self._find_overshoots(path)] = -np.inf

        # Axis 1 is the path. Refine each maximum by a parabola through three adjacent points, with
        # `steps` and `positions` in units of the grid spacing.
        peak_indices = log_likelihoods.argmax(axis=1, keepdims=True)
        middle_indices = peak_indices.clip(1, _PATH_POINT_COUNT - 2)
        left, middle, right = (
            np.take_along_axis(log_likelihoods, middle_indices + offset, axis=1)
            for offset in (-1, 0, 1)
        )
        with np.errstate(all="ignore"):
            gradients = (right - left) / 2
            curvatures = left + right - 2 * middle
            steps = -gradients / curvatures
            can_refine = (
                (np.abs(steps) < 1) & (curvatures < 0) & (curvatures > -_MAX_PATH_CURVATURE)
            )
            grid_maxima = log_likelihoods.max(axis=1, keepdims=True)
            maxima = np.where(can_refine, middle + gradients * steps / 2, grid_maxima)
        positions = np.where(can_refine, middle_indices + steps, peak_indices)
        spacing = poi_values[1] - poi_values[0]
        return maxima[:, 0], min_value + positions[:, 0] * spacing

    def _find_overshoots(self, path: Floats) -> Bools:
        """Return which points of each row's ``path`` have more signal events than its last point.

        A conditional fit can compensate a larger POI with a much lower efficiency. Such points
        would make toys with many events look background-like.
        """
        ensemble = self._ensemble
        layout = ensemble.model.layout
        signal = ensemble.split.signal
        points = path.reshape(-1, path.shape[-1])
        background_points = layout.build_points(ensemble.null, points[:, layout.nuisance_indices])
        signal_rates = compute_poisson_rates(signal, points) - compute_poisson_rates(
            signal, background_points
        )
        yields = np.nansum(np.abs(signal_rates), axis=1).reshape(path.shape[:2])
        return (yields > yields[:, -1:]) & (path[..., layout.poi_index] > ensemble.null)

    def _compute_tie_ratios(self) -> Floats:
        """Return a log-likelihood ratio with the nuisance parameters at their estimates.

        With the statistic itself, unequal uncertainties would separate outcomes that should tie,
        such as (1, 0) and (0, 1) in two channels of equal purity, however small they are.
        """
        ensemble = self._ensemble
        center = self._toys.center
        points = self._toys.center_points.repeat(2, axis=1)
        points[..., ensemble.density.indices] = ensemble.density.estimates
        points[..., ensemble.model.layout.poi_index] = center, (center + ensemble.null) / 2
        with np.errstate(invalid="ignore"):
            return np.diff(self._evaluate_signal(points), axis=1)[:, 0]
