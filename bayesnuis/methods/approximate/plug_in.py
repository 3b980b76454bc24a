"""Intervals with the nuisance parameters fixed at their estimates, as if they were known."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from bayesnuis.likelihood.simulation import find_unique_rows
from bayesnuis.methods.base import Method, Outcome, Outcomes, adapt_method
from bayesnuis.methods.counts import require_roles
from bayesnuis.methods.likelihood_ratio.minos import Minos
from bayesnuis.methods.likelihood_ratio.signed_roots import (
    SignedRootMethod,
    require_finite_estimate,
)
from bayesnuis.methods.nuisance_estimates import (
    estimate_nuisances,
    fix_nuisances,
    has_nuisance_estimates,
)
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.results import Interval


@dataclass(frozen=True)
class PlugIn(SignedRootMethod):
    """Another method, applied with the nuisance parameters fixed at their estimates.

    The interval ignores the uncertainties of the nuisance parameters, so it tends to contain the
    true value of the parameter of interest (POI) less often than its level states. Compare it
    with another method to see how much those uncertainties matter.

    Parameters
    ----------
    method : Method, optional
        The method to apply, called the inner method below. The default is ``Minos(kind=kind)``.
    kind : {"central", "upper", "lower"}, default "central"
        The kind of interval. If ``method`` is given, its kind is used instead.
    """

    method: Any = None
    # `bayesnuis.compare` ignores this method when it decides whether the methods agree.
    crude: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "kind", self._inner_method.kind)  # the dataclass is frozen

    @property
    def _inner_method(self) -> Method:
        """``method`` as a full `Method`, or the default if it is ``None``."""
        return Minos(kind=self.kind) if self.method is None else adapt_method(self.method)

    @property
    def name(self) -> str:
        return f"plug-in {self._inner_method.name}"

    def check(self, model: Model) -> None:
        """Raise an error unless ``model`` can be fitted and the inner method applies to it."""
        require_roles(model)
        self._inner_method.check(_build_plug_in_model(model))

    def sums_over_counts(self, model: Model, level: float) -> bool:
        """Return whether the inner method sums over integer counts; see `Method`."""
        return self._inner_method.sums_over_counts(_build_plug_in_model(model), level)

    def interval(self, model: Model, *, level: float, rng: np.random.Generator) -> Interval:
        """Compute the interval of the inner method with fixed nuisance parameters."""
        require_finite_estimate(model)
        result = self._inner_method.interval(_build_plug_in_model(model), level=level, rng=rng)
        notes = ("The uncertainties of the nuisance parameters are left out.", *result.notes)
        return dataclasses.replace(result, method=f"plug-in {result.method}", notes=notes)

    def compute_signed_roots(self, model: Model, data: Floats, value: float) -> Floats:
        """Compute the signed root of the plug-in likelihood ratio for each data set.

        With POI μ, its best fit μ̂, and the nuisance parameters fixed at their estimates θ̂ from
        the same data set, the signed root is sign(μ̂ − μ) √q, where q = 2 ln[L(μ̂, θ̂) / L(μ, θ̂)].

        Parameters
        ----------
        model : Model
            The model whose likelihood is L.
        data : ndarray, shape (row_count, column_count)
            One data set in each row.
        value : float
            The tested value μ of the POI.

        Returns
        -------
        ndarray, shape (row_count,)
            The signed roots. NaN where the nuisance estimate or the fit of the POI failed.
        """
        poi_index = model.layout.poi_index
        unique_rows, inverse_indices = find_unique_rows(data)
        estimates = estimate_nuisances(model, unique_rows)

        # The points (μ, θ̂). A failed estimate gets the default start value; its root is discarded.
        tested_points = np.where(np.isnan(estimates), model.profile.start, estimates)
        tested_points[:, poi_index] = value
        best_fit = model.profile.fit_data(
            unique_rows, start=tested_points, fixed_mask=model.layout.nuisance_mask
        )
        max_log_likelihoods = best_fit.value
        tested_log_likelihoods = model.likelihood.compute_log_likelihood(tested_points, unique_rows)

        q = 2 * (max_log_likelihoods - tested_log_likelihoods)
        signs = np.sign(best_fit.point[:, poi_index] - value)
        roots = signs * np.sqrt(np.maximum(q, 0.0))  # rounding can make q slightly negative
        is_valid = best_fit.converged & has_nuisance_estimates(model, estimates)
        return np.where(is_valid, roots, np.nan)[inverse_indices]

    def judge(
        self,
        model: Model,
        data: Floats,
        value: float,
        *,
        levels: Sequence[float],
        rng: np.random.Generator,
    ) -> Outcomes:
        """Classify the interval of each toy (simulated data set) relative to the true POI value.

        Parameters
        ----------
        model : Model
            The model that generated the toys.
        data : ndarray, shape (toy_count, column_count)
            One toy in each row.
        value : float
            The true value of the POI.
        levels : sequence of float
            The confidence levels.
        rng : numpy.random.Generator
            The random number generator for the inner method.

        Returns
        -------
        ndarray of int8, shape (level_count, toy_count)
            The `Outcome` of each toy at each level; ``FAILED`` if it has no nuisance estimates.
        """
        if self.method is None:
            # For `Minos`, the base class classifies all toys at once from `compute_signed_roots`.
            return super().judge(model, data, value, levels=levels, rng=rng)

        estimates = estimate_nuisances(model, data)
        outcomes = np.full((len(levels), len(data)), Outcome.FAILED, dtype=np.int8)
        valid_rows = np.flatnonzero(has_nuisance_estimates(model, estimates))

        # Toys with equal estimates have the same plug-in model, so they are classified together.
        nuisance_values = estimates[valid_rows, model.layout.nuisance_indices]
        _, group_indices = np.unique(nuisance_values, axis=0, return_inverse=True)
        for group_index in np.unique(group_indices):
            rows = valid_rows[group_indices.reshape(-1) == group_index]
            first_row = rows[0]
            plug_in_model = fix_nuisances(model.with_data(data[first_row]), estimates[first_row])
            outcomes[:, rows] = self._inner_method.judge(
                plug_in_model, data[rows], value, levels=levels, rng=rng
            )
        return outcomes


def _build_plug_in_model(model: Model) -> Model:
    """Return ``model`` with the nuisance parameters fixed at their estimates from its data."""
    estimates = estimate_nuisances(model)  # one row, for the observed data
    return fix_nuisances(model, estimates[0])
