"""Wald's interval: the estimate plus or minus a multiple of its standard deviation."""

import dataclasses
import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bayesnuis.errors import ConvergenceError, NotApplicable
from bayesnuis.likelihood.simulation import find_unique_rows
from bayesnuis.methods.classical_limits import build_unclipped_interval
from bayesnuis.methods.likelihood_ratio.minos import remove_poi_bounds
from bayesnuis.methods.likelihood_ratio.signed_roots import (
    SignedRootMethod,
    require_finite_estimate,
)
from bayesnuis.models.exact_forms import KnownBackgroundForm, KnownSigmaForm, find_exact_form
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.numerics.linalg import pseudo_invert_scaled_hessian
from bayesnuis.results import Interval

# The precision of a fitted estimate, in standard deviations.
_FIT_PRECISION = 2e-5
# The rate of an empty bin is fitted to 0, where the information is infinite. The information is
# therefore evaluated this fraction of the way from the fit to the start point.
_INTERIOR_OFFSET = 1e-9
# A second offset, which measures how much the standard deviation depends on the first.
_COMPARISON_OFFSET = 1e-8
# Relative eigenvalues of the information below this are rounding errors of a flat direction.
_SINGULAR_RTOL = 1e-14


@dataclass(frozen=True, kw_only=True)
class EstimateRms(SignedRootMethod):
    """Wald's interval: the unbounded estimate ± z standard deviations, such as n ± √n.

    The variance is the inverse of the Fisher information at the estimate. The ends are not clipped
    to the bounds of the POI.

    Parameters
    ----------
    kind : {"central", "upper", "lower"}, default "central"
        The kind of interval.
    """

    # `bayesnuis.compare` ignores this method when it decides whether the methods agree.
    crude: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return "estimate ± rms"

    def check(self, model: Model) -> None:
        super().check(model)
        likelihood = model.likelihood
        if len(model.nuisances) >= likelihood.informative_mask.sum() + likelihood.penalty.size:
            raise NotApplicable("a variance needs an observation for each parameter; use Minos")

    def compute_signed_roots(self, model: Model, data: Floats, value: float) -> Floats:
        """Return the Wald statistic, (estimate − ``value``) / rms, for each row of ``data``.

        The parameters and the result are those of `SignedRootMethod.compute_signed_roots`.
        """
        unique_rows, inverse_indices = find_unique_rows(data)
        estimates, rms = _compute_estimates_and_rms(model, unique_rows)
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(estimates == value, 0.0, (estimates - value) / rms)[inverse_indices]

    def interval(self, model: Model, *, level: float, rng: np.random.Generator) -> Interval:
        """Compute the estimate ± z standard deviations; see `Method.interval`."""
        require_finite_estimate(model)
        observed = model.data[None]
        estimate, rms = (float(array[0]) for array in _compute_estimates_and_rms(model, observed))
        if not math.isfinite(estimate + rms):
            raise ConvergenceError(f"{model.poi} has no finite estimate and variance; use Minos")
        thresholds = self.compute_thresholds(level)
        lower, upper = (estimate - z * rms if math.isfinite(z) else -z for z in thresholds)
        result = build_unclipped_interval(self, model, level, lower, upper)
        if isinstance(find_exact_form(model), KnownBackgroundForm | KnownSigmaForm):
            return result

        # Without a closed form, the errors of the fit and of the offset enter the ends.
        _, comparison_rms = _compute_estimates_and_rms(model, observed, _COMPARISON_OFFSET)
        error_bound = _FIT_PRECISION * rms + abs(float(comparison_rms[0]) - rms)
        max_z = max(abs(z) for z in thresholds if math.isfinite(z))
        return dataclasses.replace(result, error=(1 + max_z) * error_bound)


def _compute_estimates_and_rms(
    model: Model, rows: Floats, interior_offset: float = _INTERIOR_OFFSET
) -> tuple[Floats, Floats]:
    """Return each row's unbounded estimate of the POI (NaN on failure) and its deviation."""
    form = find_exact_form(model)
    if isinstance(form, KnownBackgroundForm):
        counts = rows[:, form.column]
        return (counts - form.background) / form.signal, np.sqrt(counts) / form.signal

    unbounded_model = remove_poi_bounds(model)
    likelihood = unbounded_model.likelihood
    fit_result = unbounded_model.profile.fit_data(rows)
    interior_points = fit_result.point + interior_offset * (model.profile.start - fit_result.point)
    try:
        information = likelihood.compute_fisher_information(interior_points)
    except NotApplicable:  # no expected information: use the observed information
        information = -likelihood.hessian_program.evaluate_with_jacobian(fit_result.point, rows)[1]

    poi_index = model.layout.poi_index
    information = np.nan_to_num(information, posinf=0.0, neginf=0.0)
    free_mask = ~likelihood.fixed_mask
    with np.errstate(all="ignore"):
        covariances = pseudo_invert_scaled_hessian(information, _SINGULAR_RTOL, free_mask)
        rms = np.sqrt(covariances[:, poi_index, poi_index])
    has_information = free_mask[poi_index] & (information[:, poi_index, poi_index] > 0)
    is_valid = fit_result.converged & has_information
    return np.where(is_valid, fit_result.point[:, poi_index], np.nan), rms
