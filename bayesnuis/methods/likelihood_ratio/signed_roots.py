"""The base class of methods that compare a signed root with standard normal quantiles.

The signed likelihood root is r(μ) = sign(μ̂ − μ) √(−2 ln λ(μ)), where μ is the parameter of
interest (POI), μ̂ its best fit, and λ the profile likelihood ratio. Each subclass of
`SignedRootMethod` defines a variant of it. In this module, "root" means that statistic.

In large samples r is standard normal at the true μ, and it decreases with μ. The 95% central
interval therefore extends from the μ at which r = +1.96 to the μ at which r = −1.96. Those two
values of r are the *thresholds*.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from bayesnuis import validation
from bayesnuis.errors import ConvergenceError, NotApplicable
from bayesnuis.methods.base import Method, Outcomes, build_outcomes
from bayesnuis.methods.classical_limits import compute_tail_probabilities
from bayesnuis.methods.counts import require_roles
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.numerics.optimize.roots import SearchDirection, find_decreasing_root

# The best fit is treated as infinite if −2 ln λ is below `_MAX_FLAT_STATISTIC` at a distance above
# it of `_DISTANT_SCALE_FACTOR` times the scale of the POI.
_DISTANT_SCALE_FACTOR = 1e3
_MAX_FLAT_STATISTIC = 1e-4
# The limits on the initial guess for the distance from the best fit to an end of the interval. The
# unit is `model.profile.width`, the distance at which −2 ln λ = 1.
_MIN_GUESS_WIDTHS = 0.1
_MAX_GUESS_WIDTHS = 6.0
# An end is computed as best fit ± distance. If the distance exceeds |end| by more than this factor,
# the sum loses digits, so the distance is solved again with the tolerance `_REFINED_RTOL`.
_CANCELLATION_RATIO = 1e3
_REFINED_RTOL = 1e-14


def require_finite_estimate(model: Model) -> None:
    """Raise `NotApplicable` if the profile likelihood does not decrease above the best fit."""
    profile = model.profile
    estimate = profile.best[model.layout.poi_index]
    poi_scale = max(abs(estimate), profile.width)
    distant_value = estimate + _DISTANT_SCALE_FACTOR * poi_scale
    _, upper_bound = model.bounds
    if (
        distant_value < upper_bound
        and profile.compute_profile_statistic(distant_value) < _MAX_FLAT_STATISTIC
    ):
        raise NotApplicable(f"the likelihood is highest at an infinite {model.poi}; use Minos")


@dataclass(frozen=True, kw_only=True)
class SignedRootMethod(Method):
    """A method whose statistic decreases with the POI and is assumed to be standard normal.

    A subclass implements `compute_signed_roots`, which `judge` calls in coverage studies, and
    `interval`, for which it can use `find_ends`.

    Parameters
    ----------
    kind : {"central", "upper", "lower"}, default "central"
        The kind of interval.
    """

    kind: str = "central"

    def __post_init__(self) -> None:
        # The dataclass is frozen, so a plain assignment would raise an error.
        object.__setattr__(self, "kind", validation.validate_kind(self.kind))

    def check(self, model: Model) -> None:
        """Raise `ModelError` if ``model`` has a prior whose role in a fit is undeclared."""
        require_roles(model)

    def compute_signed_roots(self, model: Model, data: Floats, value: float) -> Floats:
        """Compute the statistic of each toy (simulated data set).

        Parameters
        ----------
        model : Model
            The model to fit.
        data : ndarray, shape (toy_count, column_count)
            One toy in each row.
        value : float
            The tested value of the POI.

        Returns
        -------
        ndarray, shape (toy_count,)
            The statistic; NaN where a fit failed.
        """
        raise NotImplementedError

    def compute_thresholds(self, level: float) -> tuple[float, float]:
        """Compute the values of the statistic at the two ends of the interval.

        Parameters
        ----------
        level : float
            The confidence level.

        Returns
        -------
        lower_threshold, upper_threshold : float
            The statistic at the lower and at the upper end. At the level 0.95, they are
            (1.96, −1.96) for a central interval and (∞, −1.64) for an upper limit.
        """
        lower_tail, upper_tail = compute_tail_probabilities(self.kind, level)
        # `ndtri` is the quantile function of the standard normal distribution.
        return -float(special.ndtri(lower_tail)), float(special.ndtri(upper_tail))

    def find_ends(
        self, model: Model, level: float, compute_root: Callable[[float], float]
    ) -> tuple[float, float, float]:
        """Find the POI values at which the statistic crosses its two thresholds.

        Parameters
        ----------
        model : Model
            The model, with the observed data.
        level : float
            The confidence level.
        compute_root : callable
            Maps a POI value to the statistic of the observed data, or to NaN if a fit fails.

        Returns
        -------
        lower, upper : float
            The ends, within the bounds of the POI.
        error : float
            The larger of their numerical errors.

        Raises
        ------
        ConvergenceError
            If ``compute_root`` returns NaN.
        """
        estimate = float(model.profile.best[model.layout.poi_index])
        width = model.profile.width
        lower_bound, upper_bound = model.bounds

        def compute_valid_root(value: float) -> float:
            root = compute_root(value)
            if math.isnan(root):
                raise ConvergenceError(f"the fit at {model.poi} = {value:g} did not converge")
            return root

        root_at_estimate = compute_valid_root(estimate)

        def find_end(threshold: float) -> tuple[float, float]:
            """Return the POI value at which the statistic equals ``threshold``, and its error."""
            # The statistic decreases, so it reaches a smaller threshold above the estimate.
            is_above_estimate = root_at_estimate > threshold
            sign = 1 if is_above_estimate else -1
            bound = upper_bound if is_above_estimate else lower_bound
            if math.isinf(threshold) or bound == estimate:
                return bound, 0.0
            # The search variable is the distance from the estimate towards the bound.
            direction = SearchDirection(origin=estimate, bound=bound)

            def compute_residual(distance: float) -> float:
                """Return a value that is positive before the end, and negative beyond it."""
                root = compute_valid_root(direction.convert_to_value(distance))
                return sign * (root - threshold)

            # For a Gaussian likelihood, the statistic changes by 1 over each `width`.
            width_count = abs(root_at_estimate - threshold)
            guess = width * min(max(width_count, _MIN_GUESS_WIDTHS), _MAX_GUESS_WIDTHS)
            distance, error = find_decreasing_root(compute_residual, guess, direction.max_distance)

            end = direction.convert_to_value(distance)
            has_cancellation = _CANCELLATION_RATIO * abs(end) < distance
            if has_cancellation and distance < direction.max_distance:
                distance, error = find_decreasing_root(
                    compute_residual, distance, direction.max_distance, rtol=_REFINED_RTOL
                )
            return direction.convert_to_value(distance), error

        lower_threshold, upper_threshold = self.compute_thresholds(level)
        lower, lower_error = find_end(lower_threshold)
        upper, upper_error = find_end(upper_threshold)
        return lower, upper, max(lower_error, upper_error)

    def judge(
        self,
        model: Model,
        data: Floats,
        value: float,
        *,
        levels: Sequence[float],
        rng: np.random.Generator,
    ) -> Outcomes:
        """Classify the interval of each toy relative to the true POI value, without computing it.

        The interval contains ``value`` if the statistic at ``value`` is between the thresholds.

        Parameters
        ----------
        model, data, value
            As for `compute_signed_roots`.
        levels : sequence of float
            The confidence levels.
        rng : numpy.random.Generator
            Unused.

        Returns
        -------
        ndarray of int8, shape (level_count, toy_count)
            The `Outcome` of each toy at each level.
        """
        roots = self.compute_signed_roots(model, data, value)
        thresholds = np.array([self.compute_thresholds(level) for level in levels])
        # Columns of shape (level_count, 1), which broadcast against the toys.
        lower_thresholds, upper_thresholds = thresholds[:, :1], thresholds[:, 1:]
        return build_outcomes(
            above_mask=roots > lower_thresholds,  # the whole interval is above `value`
            below_mask=roots < upper_thresholds,
            failed_mask=np.isnan(roots),
        )
