"""The marginal likelihood of the POI, computed adaptively by quadrature.

`MarginalLikelihood` starts each value of the POI with Laplace's approximation, and applies finer
cubature rules only where the estimated error exceeds the caller's tolerance.

The *marginal likelihood* is the likelihood times the base priors, integrated over the nuisance
parameters θ. A *weight* is a factor of the POI's prior that depends on θ. A *base prior* is the
prior of a nuisance parameter before its auxiliary measurement.
"""

import dataclasses

import numpy as np

from bayesnuis.bayes.quadrature.nuisance_integral import LAPLACE_APPROXIMATION
from bayesnuis.bayes.quadrature.sectors import SectorIntegral
from bayesnuis.numerics.arrays import Floats, Ints
from bayesnuis.numerics.integrate.cubature import CubatureRule
from bayesnuis.priors.weights import PriorWeight

# Rules from coarse to fine. Finer ones also extend further into the tails, and use nested grids.
_STEPS = (0.7, 0.5, 0.35, 0.25, 0.17, 0.11, 0.06, 0.025, 0.01)
RULES = tuple(
    CubatureRule(step, min(17 + 2.5 * i, 28), step < 0.45) for i, step in enumerate(_STEPS)
)
# The cost of a rule grows exponentially with the dimension, so large grids stop at coarser rules.
_RULES_BY_DIMENSION = {1: RULES[1:9], 2: RULES[1:7], 3: RULES[:4]}
_FALLBACK_RULES = RULES[:2]
_SAMPLED_SWEEP_RULES = RULES[:6]

_ERROR_CHECK_STRIDE = 4  # the error varies slowly with the POI, so only some values measure it
_RELATIVE_ROUNDING_ERROR = 1e-14  # of a log integral; no rule can improve on it


def _select_rules(integral: SectorIntegral) -> list[CubatureRule]:
    """Return the rules to try in turn. A nested one is tried in both orders of its variables."""
    if integral.uses_sampling:
        return list(_SAMPLED_SWEEP_RULES)
    rules = []
    for rule in _RULES_BY_DIMENSION.get(integral.grid_dimension, _FALLBACK_RULES):
        rules.append(rule)
        if rule.nested and integral.grid_dimension > 1:
            rules.append(dataclasses.replace(rule, reverse_order=True))
    return rules


class MarginalLikelihood:
    """The log marginal likelihood of a model's data, cached for every POI value requested.

    Parameters
    ----------
    integral : SectorIntegral
        The integral over the nuisance parameters, with the weights that callers may select.
    """

    def __init__(self, integral: SectorIntegral) -> None:
        self.integral = integral
        self._rules = _select_rules(integral)
        # The cache has a row for each POI value, in ascending order, and a column for no weight
        # and for each weight.
        self._poi_values = np.empty(0)
        self._log_integrals = np.empty((0, 1 + len(integral.weights)))
        self._errors = np.empty_like(self._log_integrals)
        self._next_rule_indices = np.empty(0, dtype=int)
        # Priors that share their panels pass the same array, whose rows need no second lookup.
        self._last_request = np.empty(0)
        self._last_rows = np.empty(0, dtype=int)

    def __call__(
        self, poi_values: Floats, tolerances: Floats, weight: PriorWeight | None = None
    ) -> tuple[Floats, Floats]:
        """Evaluate ln ∫ L × base priors × ``weight`` dθ.

        Parameters
        ----------
        poi_values : ndarray, shape (poi_value_count,)
            The values of the POI.
        tolerances : ndarray, shape (poi_value_count,)
            The target absolute error of each logarithm.
        weight : PriorWeight, optional
            One of ``integral.weights``.

        Returns
        -------
        log_integrals, errors : ndarray, shape (poi_value_count,)
            An error exceeds its tolerance if even the finest rule does not reach it.
        """
        if poi_values is not self._last_request:
            self._last_rows = self._find_or_add_rows(poi_values)
            self._last_request = poi_values
        rows = self._last_rows
        column = 0 if weight is None else 1 + self.integral.weights.index(weight)
        for rule_index, rule in enumerate(self._rules):
            rounding_errors = _RELATIVE_ROUNDING_ERROR * np.abs(self._log_integrals[rows, 0])
            is_inaccurate = self._errors[rows, column] > tolerances + rounding_errors
            if not is_inaccurate.any():
                break
            pending_rows = rows[is_inaccurate & (self._next_rule_indices[rows] <= rule_index)]
            if len(pending_rows):
                self._refine_rows(np.unique(pending_rows), rule)
                self._next_rule_indices[pending_rows] = rule_index + 1
        return self._log_integrals[rows, column], self._errors[rows, column]

    def _find_or_add_rows(self, poi_values: Floats) -> Ints:
        """Return the cache rows of ``poi_values``. New rows start with Laplace's approximation."""
        cached_values = self._poi_values
        rows = np.minimum(np.searchsorted(cached_values, poi_values), len(cached_values) - 1)
        missing = (
            poi_values[cached_values[rows] != poi_values] if len(cached_values) else poi_values
        )
        new_values = np.unique(missing)
        if not len(new_values):
            return rows
        (log_integrals,), _ = self.integral(new_values, LAPLACE_APPROXIMATION)
        errors = np.full_like(log_integrals, 1.0 if self.integral.grid_dimension else 0.0)
        rule_indices = np.zeros(len(new_values), dtype=int)
        # Merge the new rows into the sorted cache. An error of 1 means that it is not yet measured.
        self._poi_values, order = np.unique(np.append(cached_values, new_values), return_index=True)
        self._log_integrals = np.concatenate([self._log_integrals, log_integrals])[order]
        self._errors = np.concatenate([self._errors, errors])[order]
        self._next_rule_indices = np.append(self._next_rule_indices, rule_indices)[order]
        return np.searchsorted(self._poi_values, poi_values)

    def _refine_rows(self, rows: Ints, rule: CubatureRule) -> None:
        """Apply ``rule`` to ``rows``, with a shifted grid at some of them to measure the error."""
        row_count = len(rows)
        indices = np.arange(row_count)
        # Every `_ERROR_CHECK_STRIDE`-th row and the last are also evaluated on the shifted grid.
        check_indices = np.minimum(
            np.arange(0, row_count + _ERROR_CHECK_STRIDE - 1, _ERROR_CHECK_STRIDE), row_count - 1
        )
        poi_values = self._poi_values[np.concatenate([rows, rows[check_indices]])]
        shift_mask = np.arange(len(poi_values)) >= row_count
        (table,), (edge_mass_fractions,) = self.integral(poi_values, rule, shift_mask=shift_mask)
        log_integrals, shifted = table[:row_count], table[row_count:]
        unshifted = log_integrals[check_indices]
        with np.errstate(invalid="ignore"):
            differences = np.where(shifted == unshifted, 0.0, np.fmin(abs(shifted - unshifted), 1))

        # Each row takes the larger difference of the checked rows on either side of it.
        next_check = np.searchsorted(check_indices, indices)
        previous_check = np.searchsorted(check_indices, indices, side="right") - 1
        errors = np.maximum(differences[previous_check], differences[next_check])
        errors = errors + edge_mass_fractions[:row_count, None]
        # One order of nesting may be far worse than the other, even with a finer step.
        is_improved = ~(errors > self._errors[rows]) | (self._errors[rows] >= 1)
        self._log_integrals[rows] = np.where(is_improved, log_integrals, self._log_integrals[rows])
        self._errors[rows] = np.where(is_improved, errors, self._errors[rows])
