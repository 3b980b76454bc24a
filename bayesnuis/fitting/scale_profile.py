"""Fits of likelihoods that depend on a scale τ ≥ 0 through τ², as with extra scatter.

The gradient in τ vanishes at τ = 0 for all data, so an optimizer that reaches or starts at 0
stops there even if the likelihood rises with τ. `ScaleProfile` detects such parameters
numerically, and repeats each fit that ends at 0 from a positive τ.

The *restart value* of such a scale is a τ that changes ln L appreciably. The *main terms* of ln L
are those of the observations that are not auxiliary measurements.
"""

from functools import cached_property, partial

import numpy as np

from bayesnuis.fitting.fit import compute_likelihood_slice, maximize_likelihood
from bayesnuis.fitting.problem import (
    DEFAULT_TOLERANCE,
    ReplacementTolerance,
    select_batch_rows,
    update_best_fits,
)
from bayesnuis.fitting.profile import Profile
from bayesnuis.graph import expression as ex
from bayesnuis.graph.expression import Expr
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.numerics.arrays import Bools, Floats
from bayesnuis.numerics.optimize.newton import Maxima
from bayesnuis.numerics.optimize.peak import compute_half_width

_PROBE_FRACTIONS = np.geomspace(1e-16, 1, 17)  # of the probe point, whose units are unknown
_MIN_CHANGE = 1e-9  # a smaller relative change of the log-likelihood may be rounding noise
_ORDER_TOLERANCE = 0.1  # on the estimated power of τ
_RESTART_FRACTIONS = 3.0 ** -np.arange(5)  # of the restart value, tried as start values
_ZERO_FRACTION = 0.01  # of the restart value; a fit that ends below this may have stopped at 0
_RESTART_TOLERANCE = ReplacementTolerance(converged=_MIN_CHANGE, recovered=_MIN_CHANGE)


class ScaleProfile(Profile):
    """A `Profile` that repeats each fit that ends at 0 in a parameter that enters as its square."""

    def fit_data(
        self,
        data: Floats | None = None,
        *,
        poi: float | Floats | None = None,
        start: Floats | None = None,
        fixed_mask: Bools | None = None,
        tolerance: float = DEFAULT_TOLERANCE,
    ) -> Maxima:
        """Fit as `Profile.fit_data` does, and restart the fits that end at a scale of 0.

        The arguments and the result are those of `Profile.fit_data`. A restarted fit replaces the
        first only if it converges to a higher ln L.
        """
        fits = super().fit_data(
            data, poi=poi, start=start, fixed_mask=fixed_mask, tolerance=tolerance
        )
        data = np.atleast_2d(self.data if data is None else data)
        all_fixed_mask = np.zeros(fits.point.shape, dtype=bool)
        if fixed_mask is not None:
            all_fixed_mask |= fixed_mask
        if poi is not None:
            all_fixed_mask |= self._poi_mask

        for index, restart_value in self._restart_values.items():
            # Restart only the fits in which this scale is free and has ended near 0.
            is_at_zero = np.abs(fits.point[:, index]) < _ZERO_FRACTION * restart_value
            rows = np.flatnonzero(is_at_zero & ~all_fixed_mask[:, index])
            if not len(rows):
                continue
            row_data = select_batch_rows(data, rows)
            starts = self._select_restart_points(
                fits.select_rows(rows), row_data, index, restart_value
            )
            candidates = maximize_likelihood(
                self.likelihood,
                row_data,
                [starts],
                all_fixed_mask[rows],
                tolerance=tolerance,
                retry=False,
            )
            update_best_fits(fits, rows, candidates, tolerance=_RESTART_TOLERANCE)
        return fits

    @cached_property
    def _restart_values(self) -> dict[int, float]:
        """For the index of each free scale, a value at which it changes the likelihood."""
        likelihood = self.likelihood
        best = self.best
        # The probe is the best fit, except that parameters that are at a lower bound of 0 move.
        probe_point = np.where(best > _ZERO_FRACTION * self.start, best, self.start)
        probe_point = np.where(likelihood.lower == 0, probe_point, best)
        restart_values = {}
        for index in _find_squared_scales(likelihood, probe_point, self.data):
            upper = likelihood.upper[index]
            evaluate_slice = partial(compute_likelihood_slice, likelihood, best, self.data, index)
            width = compute_half_width(
                evaluate_slice, 0.0, upper, best[index], self.max_log_likelihood
            )
            if not np.isfinite(width):
                width = self.start[index]
            restart_values[index] = float(min(np.fmax(best[index], width), upper))
        return restart_values

    def _select_restart_points(
        self, fits: Maxima, data: Floats, index: int, restart_value: float
    ) -> Floats:
        """Return the points of ``fits`` with a scale that raises ln L, or with ``restart_value``.

        From a point with a lower ln L, Newton's first step may return to 0.
        """
        starts = fits.point.copy()
        starts[:, index] = restart_value
        max_values = fits.value
        trial_points = fits.point.copy()
        for fraction in _RESTART_FRACTIONS:
            trial_points[:, index] = fraction * restart_value
            values = self.likelihood.compute_log_likelihood(trial_points, data)
            starts[values > max_values, index] = fraction * restart_value
            max_values = np.fmax(max_values, values)
        return starts


def _find_squared_scales(likelihood: Likelihood, point: Floats, data: Floats) -> list[int]:
    """Return the indices of the parameters ≥ 0 in which the main terms are quadratic at 0.

    If f(τ) − f(0) ∝ τᵏ, then k = log₂((f(4τ) − f(2τ)) / (f(2τ) − f(τ))). This is evaluated at the
    smallest τ at which the differences exceed rounding noise.
    """
    indices = np.flatnonzero((likelihood.lower == 0) & ~likelihood.fixed_mask)
    if not len(indices):
        return []

    def build_main_terms() -> Expr:
        pairs = zip(likelihood.observations, likelihood.observation_terms, strict=True)
        return ex.sum_all(terms for observation, terms in pairs if not observation.auxiliary)

    # The axes are (candidate, τ, multiple of τ, parameter).
    points = np.tile(point, (len(indices), len(_PROBE_FRACTIONS), 3, 1))
    # In the points of each candidate, multiply only its own column, to give τ, 2τ and 4τ.
    points[np.arange(len(indices)), ..., indices] *= np.outer(_PROBE_FRACTIONS, [1, 2, 4])
    program = likelihood.get_program("main terms", build_main_terms)
    values = program(points.reshape(-1, len(point)), data).reshape(points.shape[:-1])

    scale_indices = []
    for index, triples in zip(indices.tolist(), values, strict=True):
        with np.errstate(all="ignore"):
            near_differences, far_differences = np.diff(triples).T
            is_resolved = np.abs(near_differences) > _MIN_CHANGE * (1 + np.abs(triples[:, 0]))
            orders = np.log2(far_differences / near_differences)[is_resolved]
        if len(orders) and abs(orders[0] - 2) < _ORDER_TOLERANCE:
            scale_indices.append(index)
    return scale_indices
