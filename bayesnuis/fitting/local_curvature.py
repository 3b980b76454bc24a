"""The quadratic approximation of ln L around one maximum: its covariance and the POI's width.

The *conditional width* of the POI (parameter of interest) is measured with the other parameters
fixed. The width of its *profile*, in which they are fitted again at each POI value, is larger if
they are correlated with the POI.
"""

import math
from functools import cached_property, partial

import numpy as np

from bayesnuis.fitting.fit import MAX_HESSIAN_PARAMETERS, compute_likelihood_slice
from bayesnuis.fitting.strategies import can_share_hessian, maximize_from_covariance
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.numerics.arrays import Floats
from bayesnuis.numerics.linalg import pseudo_invert_scaled_hessian
from bayesnuis.numerics.optimize import bfgs
from bayesnuis.numerics.optimize.newton import Maxima
from bayesnuis.numerics.optimize.peak import compute_half_width

# BFGS underestimates its remaining gain at times, so its fits of the observed data use this
# tolerance, which is far below the default.
STRICT_BFGS_TOLERANCE = 1e-13
# A direction of the Hessian is flat if its eigenvalue is below this fraction of the largest.
_MIN_RELATIVE_EIGENVALUE = 1e-13
# `bfgs` gives a parameter without curvature a variance above this, which stands for infinity.
_MAX_FINITE_VARIANCE = 1e299
_MAX_WIDTH_RATIO = 100.0  # of the profile's width to the conditional width


def has_expensive_hessian(likelihood: Likelihood) -> bool:
    """Return whether a Hessian costs many gradients, but is still affordable once."""
    return (
        can_share_hessian(likelihood.fixed_mask[None])
        and len(likelihood.names) <= MAX_HESSIAN_PARAMETERS
    )


class LocalCurvature:
    """A maximum of ln L, and the quantities that follow from the curvature there.

    Each quantity is computed on first use. `hessian` and `covariance` need no POI.

    Parameters
    ----------
    likelihood : Likelihood
    data : ndarray, shape (column_count,)
        The data that were fitted.
    point : ndarray, shape (parameter_count,)
        The position of the maximum.
    value : float
        ln L at ``point``.
    start : ndarray, shape (parameter_count,)
        The start point of the fit. The magnitude of its POI is the last fallback for a width.

    Attributes
    ----------
    poi_mask : ndarray of bool, shape (parameter_count,)
        True for the primary POI, if there is one.
    """

    def __init__(
        self, likelihood: Likelihood, data: Floats, point: Floats, value: float, start: Floats
    ) -> None:
        self.likelihood = likelihood
        self.data = data
        self.point = point
        self.value = value
        self.poi_mask = ~likelihood.layout.nuisance_mask
        self._start = start

    @cached_property
    def hessian(self) -> Floats:
        """The Hessian of ln L, shape (parameter_count, parameter_count)."""
        _, hessians = self.likelihood.hessian_program.evaluate_with_jacobian(self.point, self.data)
        return hessians[0]

    @cached_property
    def covariance(self) -> Floats:
        """The pseudo-inverse of −`hessian`.

        It is 0 for a parameter that is fixed, at a bound, or without negative curvature.
        """
        is_interior = (self.point > self.likelihood.lower) & (self.point < self.likelihood.upper)
        return pseudo_invert_scaled_hessian(-self.hessian, _MIN_RELATIVE_EIGENVALUE, is_interior)

    @cached_property
    def bfgs_covariance(self) -> Floats | None:
        """The covariance at a fixed POI, from which `fit_with_bfgs` starts.

        It is None unless the likelihood `has_expensive_hessian`, or if the Hessian is unusable.
        """
        if not has_expensive_hessian(self.likelihood):
            return None
        return bfgs.estimate_covariance(self.hessian, self.likelihood.fixed_mask | self.poi_mask)

    def fit_with_bfgs(self, starts: Floats, tolerance: float = STRICT_BFGS_TOLERANCE) -> Maxima:
        """Fit the nuisance parameters by BFGS. `bfgs_covariance` must not be None.

        Parameters
        ----------
        starts : ndarray, shape (fit_count, parameter_count)
            The start points, whose POI stays fixed.
        tolerance : float, default 1e-13
            As in `FitProblem`.

        Returns
        -------
        Maxima
            Occasionally a fit stops short of the maximum, although it reports convergence.
        """
        likelihood = self.likelihood
        assert self.bfgs_covariance is not None
        starts = np.where(
            self.poi_mask, starts, np.clip(starts, likelihood.lower, likelihood.upper)
        )
        return maximize_from_covariance(
            likelihood, self.data, starts, self.bfgs_covariance, tolerance
        )

    @cached_property
    def conditional_width(self) -> float:
        """The distance in the POI at which ln L falls by 1/2, the other parameters being fixed.

        If it never does, this is the length of the POI's range, or else the magnitude of the POI's
        start value, or else 1.
        """
        likelihood = self.likelihood
        poi_index = likelihood.layout.poi_index
        low, high = likelihood.lower[poi_index], likelihood.upper[poi_index]
        evaluate_slice = partial(
            compute_likelihood_slice, likelihood, self.point, self.data, poi_index
        )
        width = compute_half_width(evaluate_slice, low, high, self.point[poi_index], self.value)
        if math.isfinite(width) and width > 0:
            return width
        if math.isfinite(high - low):
            return float(high - low)
        return abs(float(self._start[poi_index])) or 1.0

    @cached_property
    def poi_step(self) -> float:
        """A cheap estimate of the profile's width, which sets the first step of a search.

        It is `conditional_width`, widened by the correlations with the nuisance parameters if
        there is a `bfgs_covariance`.
        """
        covariance = self.bfgs_covariance
        if covariance is None:
            return self.conditional_width
        poi_index = self.likelihood.layout.poi_index
        poi_row = self.hessian[poi_index]
        finite_covariance = np.where(covariance < _MAX_FINITE_VARIANCE, covariance, 0.0)
        conditional_curvature = -poi_row[poi_index]
        # The Schur complement of the nuisance parameters in −Hessian. A width is ∝ 1/√curvature.
        profile_curvature = conditional_curvature - poi_row @ finite_covariance @ poi_row
        if not 0 < profile_curvature <= conditional_curvature:
            return self.conditional_width
        width_ratio = math.sqrt(conditional_curvature / profile_curvature)
        return self.conditional_width * min(width_ratio, _MAX_WIDTH_RATIO)
