"""Intervals from a profile likelihood that is adjusted for fitting the nuisance parameters.

`higher_order` computes the adjustments. This module maximizes the adjusted profile, and compares
its signed root with normal quantiles.

The signed root is sign(estimate − value) √(2 Δ), where Δ is the decrease of the adjusted
log-likelihood from its maximum. A row of data is *regular* if it has an adjustment; see
`TangentExponentialModel.regular_mask`.
"""

import dataclasses
from dataclasses import dataclass

import numpy as np

from bayesnuis import validation
from bayesnuis.errors import NotApplicable
from bayesnuis.likelihood.simulation import find_unique_rows
from bayesnuis.methods.likelihood_ratio.higher_order import (
    TangentExponentialModel,
    require_regular_family,
    split_into_batches,
)
from bayesnuis.methods.likelihood_ratio.minos import Minos
from bayesnuis.methods.likelihood_ratio.signed_roots import SignedRootMethod
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.results import Interval

_ADJUSTMENT_LABELS = {"barndorff-nielsen": "modified profile", "cox-reid": "Cox–Reid"}
# The Cox–Reid adjustment inverts an information matrix for each nuisance parameter and each node.
_MAX_COX_REID_NUISANCES = 12
# The spacings of the successive parabolas that locate the maximum, and the largest step that one
# of them may take, in standard deviations.
_PARABOLA_SPACINGS = (0.3, 0.15, 0.03, 0.003)
_MAX_STEP_SIGMAS = 2
# The center of a parabola stays this many spacings from a bound, so all its points are inside.
_BOUND_MARGIN = 1.01
# In standard deviations. At 10⁹ counts, rounding in the adjustment has moved an end by 4e-5.
_ADJUSTMENT_ERROR = 1e-4


@dataclass(frozen=True, kw_only=True)
class ModifiedProfile(SignedRootMethod):
    """The MINOS interval of an adjusted profile likelihood, maximized within the POI's bounds.

    If the unbounded fit lies on a boundary, as for a count of 0, there is no adjustment and the
    interval is that of `Minos`.

    Parameters
    ----------
    adjustment : {"barndorff-nielsen", "cox-reid"}, default "barndorff-nielsen"
        Barndorff-Nielsen's adjustment (Biometrika 70 (1983) 343) does not depend on the
        parameterization of the nuisance parameters. For that of Cox and Reid (J. R. Stat. Soc. B
        49 (1987) 1), they are made orthogonal to the POI.
    kind : {"central", "upper", "lower"}, default "central"
        The kind of interval.
    """

    adjustment: str = "barndorff-nielsen"

    def __post_init__(self) -> None:
        super().__post_init__()
        adjustment = validation.validate_choice(self.adjustment, _ADJUSTMENT_LABELS, "adjustment")
        object.__setattr__(self, "adjustment", adjustment)

    @property
    def name(self) -> str:
        return _ADJUSTMENT_LABELS[self.adjustment]

    def check(self, model: Model) -> None:
        require_regular_family(model)
        if self.adjustment == "cox-reid" and len(model.nuisances) > _MAX_COX_REID_NUISANCES:
            raise NotApplicable(
                f"Cox–Reid takes at most {_MAX_COX_REID_NUISANCES} nuisance parameters; "
                "use ModifiedProfile()"
            )

    def compute_signed_roots(self, model: Model, data: Floats, value: float) -> Floats:
        """Return each row's adjusted signed root, or that of `Minos` if it has no adjustment.

        The parameters and the result are those of `SignedRootMethod.compute_signed_roots`.
        """
        rows, inverse_indices = find_unique_rows(data)
        roots = np.concatenate(
            [
                _AdjustedProfiles(model, batch, self.adjustment).compute_signed_roots(value)
                for batch in split_into_batches(model, rows)
            ]
        )
        is_unadjusted = np.isnan(roots)
        if is_unadjusted.any():
            roots[is_unadjusted] = Minos().compute_signed_roots(model, rows[is_unadjusted], value)
        return roots[inverse_indices]

    def interval(self, model: Model, *, level: float, rng: np.random.Generator) -> Interval:
        """Solve for the POI values at which the adjusted signed root is ±z.

        The parameters and the result are those of `Method.interval`.
        """
        observed = model.data[None]
        profiles = _AdjustedProfiles(model, observed, self.adjustment)
        if not np.isfinite(profiles.maxima).any():
            result = Minos(kind=self.kind).interval(model, level=level, rng=rng)
            note = "The fit is on a boundary or a ridge, so the profile is not adjusted."
            return dataclasses.replace(result, method=self.name, notes=(note, *result.notes))

        def compute_root(value: float) -> float:
            root = profiles.compute_signed_roots(value)[0]
            if np.isnan(root):
                root = Minos().compute_signed_roots(model, observed, value)[0]
            return float(root)

        lower, upper, error = self.find_ends(model, level, compute_root)
        if model.nuisances:
            error += _ADJUSTMENT_ERROR * float(profiles.tangent_model.poi_sigmas[0])
        return self.build_interval(model, level, lower, upper, error=error)


class _AdjustedProfiles:
    """The adjusted profile log-likelihood of each regular row of data.

    Attributes
    ----------
    tangent_model : TangentExponentialModel
    regular_rows : ndarray, shape (regular_count,)
        The indices of the rows that have an adjustment.
    estimates, maxima : ndarray, shape (regular_count,)
        The position and the value of each profile's maximum within the bounds of the POI.
    """

    def __init__(self, model: Model, rows: Floats, adjustment: str) -> None:
        self.tangent_model = TangentExponentialModel(model, rows)
        if adjustment == "cox-reid":
            self._compute_adjustment = self.tangent_model.compute_cox_reid_adjustment
        else:
            self._compute_adjustment = self.tangent_model.compute_barndorff_nielsen_adjustment
        self.regular_rows = np.flatnonzero(self.tangent_model.regular_mask)
        self.estimates, self.maxima = self._maximize_profiles(*model.bounds)

    def _maximize_profiles(self, low: float, high: float) -> tuple[Floats, Floats]:
        """Return the position and value of each maximum, by successive parabolic interpolation."""
        estimates = np.clip(self.tangent_model.poi_estimates[self.regular_rows], low, high)
        maxima = self._evaluate_profiles(estimates)
        sigmas = np.minimum(self.tangent_model.poi_sigmas[self.regular_rows], high - low)
        max_steps = _MAX_STEP_SIGMAS * sigmas
        for relative_spacing in _PARABOLA_SPACINGS:
            spacing = relative_spacing * sigmas
            margin = _BOUND_MARGIN * spacing
            centers = np.clip(estimates, low + margin, high - margin)
            left, middle, right = (
                self._evaluate_profiles(centers + side * spacing) for side in (-1, 0, 1)
            )
            with np.errstate(all="ignore"):
                # The vertex of the parabola, in spacings from the center. If the parabola is not
                # concave, this is the largest allowed step in the direction of increase.
                vertices = (right - left) / (2 * np.maximum(2 * middle - left - right, 1e-300))
                steps = np.clip(spacing * vertices, -max_steps, max_steps)
                candidates = np.clip(centers + steps, low, high)
            candidates = np.where(np.isfinite(candidates), candidates, estimates)
            log_likelihoods = self._evaluate_profiles(candidates)
            estimates = np.where(log_likelihoods > maxima, candidates, estimates)
            maxima = np.fmax(log_likelihoods, maxima)
        return estimates, maxima

    def _evaluate_profiles(self, poi_values: Floats) -> Floats:
        """Return each regular row's adjusted log-likelihood at its POI value; NaN if not finite."""
        if not len(self.regular_rows):
            return np.empty(0)
        points, roots = self.tangent_model.fit_conditionally(poi_values, self.regular_rows)
        with np.errstate(all="ignore"):
            log_likelihoods = self._compute_adjustment(points, self.regular_rows) - roots**2 / 2
        return np.where(np.isfinite(log_likelihoods), log_likelihoods, np.nan)

    def compute_signed_roots(self, value: float) -> Floats:
        """Return the signed root of every row at the POI ``value``; NaN without an adjustment."""
        roots = np.full(len(self.tangent_model.rows), np.nan)
        log_ratios = self.maxima - self._evaluate_profiles(np.full(len(self.regular_rows), value))
        magnitudes = np.sqrt(np.maximum(2 * log_ratios, 0.0))
        roots[self.regular_rows] = np.sign(self.estimates - value) * magnitudes
        return roots
