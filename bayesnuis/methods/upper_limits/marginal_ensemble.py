"""The marginal (Cousins–Highland) ensemble, for a batch of data sets.

The subsidiary data stay as observed. The parameters that they constrain follow their
`NuisanceDensity` under both hypotheses, and all others are at their conditional fit under each.
Toys depart from this for parameters that the main data constrain better: see `compute_shrinkage`.

The *subsidiary* data are the auxiliary measurements and the control regions, and the *signal* data
are the rest; see `toys.subsidiary`. The two hypotheses are the tested POI value and the *null*, the
value without signal. A *conditional fit* is a fit at a fixed POI value.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayesnuis.methods.upper_limits.nuisance_density import NuisanceDensity, fit_nuisance_density
from bayesnuis.methods.upper_limits.nuisance_shrinkage import compute_shrinkage, find_count_columns
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.toys.mixture import compute_poisson_rates
from bayesnuis.toys.subsidiary import (
    LikelihoodSplit,
    find_contaminated_controls,
    find_signal_columns,
    split_likelihood,
)

# The tolerance of the fits that define hypotheses and the profile path for a batch of data.
FIT_TOLERANCE = 1e-6
# The signal, in widths of the profile, at which the purity of a bin is measured: a typical limit.
_TYPICAL_LIMIT_WIDTHS = 2.0


@dataclass(frozen=True)
class MarginalEnsemble:
    """The marginal ensemble of each row of data.

    Attributes
    ----------
    model : Model
    null : float
        The POI value without signal.
    split : LikelihoodSplit
        The division of the likelihood into signal and subsidiary parts.
    data : ndarray, shape (row_count, column_count), or None
        The data sets. ``None`` means the observed data of ``model``, as a single row.
    """

    model: Model
    null: float
    split: LikelihoodSplit
    data: Floats | None = None

    @classmethod
    def build(cls, model: Model, null: float) -> MarginalEnsemble | None:
        """Return the cached ensemble of the observed data, with no signal at the POI ``null``.

        Returns ``None`` if no subsidiary data can break ties between counts. Control regions that
        leave a combination of parameters unconstrained count as main data.
        """

        def build_ensemble() -> MarginalEnsemble | None:
            likelihood = model.likelihood
            signal_mask = find_signal_columns(likelihood)
            if not find_count_columns(likelihood)[signal_mask].any():
                return None
            # The statistic of a search needs a fit of every toy. Only empty data have ties there.
            if model.profile.nuisance_mode_grid and model.data[signal_mask].any():
                return None
            typical_limit = null + _TYPICAL_LIMIT_WIDTHS * model.profile.conditional_width
            null_point = model.profile.fit_conditional_point(null)
            contaminated_mask = find_contaminated_controls(likelihood, null_point, typical_limit)
            # The candidates for the subsidiary columns, from the largest set to the smallest.
            for subsidiary_mask in (
                ~signal_mask | contaminated_mask,
                ~signal_mask,
                ~signal_mask & likelihood.auxiliary_mask,
            ):
                split = split_likelihood(likelihood, subsidiary_mask)
                if split is not None:
                    ensemble = cls(model, null, split)
                    if ensemble.density.is_valid[0]:
                        return ensemble
            return None

        return model.get_cached(("marginal ensemble", null), build_ensemble)

    @property
    def rows(self) -> Floats:
        """The data sets, shape (row_count, column_count)."""
        return self.model.data[None] if self.data is None else self.data

    @property
    def signal_data(self) -> Floats:
        """The columns of `rows` that are not subsidiary."""
        return self.rows[:, ~self.split.subsidiary_mask]

    @cached_property
    def density(self) -> NuisanceDensity:
        """The distribution of the nuisance parameters that each row's subsidiary data give."""
        layout = self.model.layout
        start = layout.build_points(self.null, self.model.profile.start[layout.nuisance_indices])
        return fit_nuisance_density(self.model.likelihood, self.split, self.rows, start)

    @cached_property
    def null_points(self) -> Floats:
        """The result of `fit_hypothesis` without signal."""
        return self.fit_hypothesis(self.null)

    @cached_property
    def shrinkage(self) -> Floats | None:
        """The result of `compute_shrinkage` at the fits without signal."""
        points = self.replace_failed_fits(self.null_points)
        return compute_shrinkage(self.split.signal, self.density, points)

    def fit_hypothesis(self, value: float) -> Floats:
        """Fit each row with the POI fixed at ``value``.

        Returns
        -------
        ndarray, shape (row_count, 1, parameter_count)
            The conditional fits; NaN where one failed.
        """
        profile = self.model.profile
        if self.data is None:
            return profile.fit_hypothesis_point(value)[None, None]
        fit_result = profile.fit_data(self.data, poi=value, tolerance=FIT_TOLERANCE)
        # A row that is impossible at `value` uses the conditional fit of the observed data.
        fallback = np.where(
            fit_result.value[:, None] == -np.inf, profile.fit_conditional_point(value), np.nan
        )
        return np.where(fit_result.converged[:, None], fit_result.point, fallback)[:, None]

    def replace_failed_fits(self, points: Floats) -> Floats:
        """Return ``points`` with the start values of the model in place of NaN."""
        return np.where(np.isnan(points), self.model.profile.start, points)

    def compute_rates(self, points: Floats) -> Floats:
        """Return the rate of the first signal column, shape (row_count, draw_count).

        ``points`` has the shape (row_count, draw_count, parameter_count).
        """
        rates = compute_poisson_rates(self.split.signal, points.reshape(-1, points.shape[-1]))
        return rates[:, 0].reshape(points.shape[:2])

    def is_single_count(self, value: float) -> bool:
        """Return whether the signal data are one count whose rate is higher at POI ``value``."""
        signal = self.split.signal
        if len(signal.observed) > 1 or not signal.poisson_mask[0]:
            return False
        points = np.tile(self.model.profile.start, (1, 2, 1))
        points[..., self.model.layout.poi_index] = self.null, value
        return bool(np.diff(self.compute_rates(points)).item() > 0)
