"""Integrates the likelihood over the nuisance parameters with one given cubature rule.

`NuisanceIntegral` integrates each independent factor around its peak, for a batch of POI values
and toys, and combines the factors. `sectors` adds such integrals over the modes of a model, and
`marginal` refines the rule until the error is small enough.

A *factor* is a part of the integrand that shares no nuisance parameter with the others; `factors`
defines it and its *Laplace-transform terms*. A *weight* is a factor of the POI's prior that depends
on the nuisance parameters. The *score* is the derivative of the log integral in the POI. A variable
with many modes is *swept*: it is integrated across its entire range by `integrate_multimodal`.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from bayesnuis.bayes.density.integrand import Integrand, clip_counts_to_one
from bayesnuis.bayes.quadrature.factors import (
    LAPLACE_NODES,
    LAPLACE_WEIGHTS,
    POI_COLUMN,
    SCALE_COLUMN,
    VARIABLE_COLUMNS,
    FactorGroup,
    factorize_integrand,
)
from bayesnuis.fitting.multimodal.mode_search import ModeGrid
from bayesnuis.likelihood.simulation import find_unique_rows
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Bools, Floats, Ints
from bayesnuis.numerics.integrate.cubature import (
    CubatureResult,
    CubatureRule,
    IntegrandFamily,
    integrate_family,
)
from bayesnuis.numerics.integrate.multimodal import (
    MAX_GRID_DIMENSION,
    ModeLayout,
    integrate_multimodal,
)
from bayesnuis.priors.weights import PriorWeight

LAPLACE_APPROXIMATION = CubatureRule(0)

_MAX_BATCH_SIZE = 2**15  # integrals in one call of the cubature, which limits its memory
# A logistic map sends these fractions of the range of modes to ±1.8 scales from its center.
_SWEEP_FRACTIONS = np.array([0.05, 0.95])
_SWEEP_WIDTH_IN_SCALES = 3.6


def _plan_sweep(mode_grid: ModeGrid | None, integrand: Integrand) -> tuple[int, ModeLayout | None]:
    """Return the variable that has many modes and how they are spaced, or (−1, None)."""
    if mode_grid is None or (parameter_index := mode_grid.dominant_nuisance_index) is None:
        return -1, None
    variable = int(np.searchsorted(integrand.free_indices, parameter_index))
    mode_count = int(mode_grid.mode_counts[parameter_index])
    low, high = mode_grid.low[parameter_index], mode_grid.high[parameter_index]
    if low <= integrand.transform.low[variable] and high >= integrand.transform.high[variable]:
        return variable, ModeLayout(mode_count)
    # The modes occupy part of the range, so center and scale the sweep on that part, in u.
    end_points = np.zeros((2, len(mode_grid.low)))
    end_points[:, parameter_index] = low + (high - low) * _SWEEP_FRACTIONS
    first, last = integrand.convert_to_unbounded(end_points)[:, variable]
    scale = abs(last - first) / _SWEEP_WIDTH_IN_SCALES
    return variable, ModeLayout(mode_count, (first + last) / 2, scale)


class NuisanceIntegral:
    """Computes ln ∫ L × base priors dθ for any values of the POI and any data.

    Parameters
    ----------
    model : Model
        The model, whose data are the default.
    integrand : Integrand
        Its likelihood times base priors.
    weights : sequence of PriorWeight
        The integral is also computed with each of these as an additional factor.
    include_score : bool, default False
        Whether to compute the derivative of the unweighted log integral in the POI.

    Attributes
    ----------
    grid_dimension : int
        The largest number of variables in one factor, not counting a swept one; at least 1 if
        there is a sweep.
    uses_sampling : bool
        Whether the variables beside a swept one are too many for a grid, and are sampled.
    """

    def __init__(
        self,
        model: Model,
        integrand: Integrand,
        weights: Sequence[PriorWeight],
        include_score: bool = False,
    ) -> None:
        self._model = model
        self._integrand = integrand
        self.weights = tuple(weights)
        self._groups, self._has_laplace_terms = integrand.likelihood.get_cached(
            ("factors", integrand, self.weights, include_score),
            lambda: factorize_integrand(integrand, weights, include_score),
        )
        # The outputs of a factor: its log, the weights, the Laplace-transform terms, the score.
        laplace_count = len(LAPLACE_NODES) if self._has_laplace_terms else 0
        self._weight_columns = slice(1, 1 + len(weights))
        self._laplace_columns = slice(1 + len(weights), 1 + len(weights) + laplace_count)
        self._output_count = self._laplace_columns.stop + include_score

        profile = model.penalized_profile
        self._swept_variable, self._sweep = _plan_sweep(profile.nuisance_mode_grid, integrand)
        dimensions = [
            (group.variables != self._swept_variable).sum(axis=1).max() for group in self._groups
        ]
        self.grid_dimension: int = max(*dimensions, int(self._sweep is not None))
        self.uses_sampling = self._sweep is not None and self.grid_dimension > MAX_GRID_DIMENSION
        self._interior_point = profile.start
        self.set_start(self._interior_point)

    def set_start(self, point: Floats) -> None:
        """Start the search for the integrand's peaks from this point of the likelihood."""
        # The peaks for the model's data, sorted by POI, start the search at new values and in toys.
        self._cached_poi_values = point[[self._model.layout.poi_index]]
        self._cached_peaks = self._integrand.convert_to_unbounded(point)[None]

    def __call__(
        self,
        poi_values: Floats,
        rule: CubatureRule,
        toys: Floats | None = None,
        shift_mask: Bools | None = None,
    ) -> tuple[Floats, Floats]:
        """Evaluate the integrals.

        Parameters
        ----------
        poi_values : ndarray, shape (poi_value_count,)
            The values of the POI.
        rule : CubatureRule
            The cubature rule.
        toys : ndarray, shape (toy_count, column_count), optional
            The data. The default is the model's, as one toy.
        shift_mask : ndarray of bool, shape (poi_value_count,), optional
            Where to shift the grid by half a step, which reverses the sign of the leading error.

        Returns
        -------
        table : ndarray, shape (toy_count, poi_value_count, 1 + weight_count + include_score)
            The log integral, the log integral with each weight, and optionally the score.
        edge_mass_fractions : ndarray, shape (toy_count, poi_value_count)
            An estimate of the fraction of the integral that lies outside the grids.
        """
        if shift_mask is None:
            shift_mask = np.zeros(len(poi_values), dtype=bool)
        data = self._model.data[None] if toys is None else toys
        if toys is not None and not np.isin(poi_values, self._cached_poi_values).all():
            self(poi_values, LAPLACE_APPROXIMATION)  # caches the peaks for the model's data
        peaks = self._get_nearest_peaks(poi_values)
        scales = self._compute_information_scales(poi_values, data)

        # Sum the outputs of all factors, for each toy and POI value.
        weight_columns, laplace_columns = self._weight_columns, self._laplace_columns
        total = np.zeros((len(data), len(poi_values), self._output_count))
        edge_mass_fractions = np.zeros(total.shape[:2])
        batch_size = max(_MAX_BATCH_SIZE // (len(data) * len(poi_values)), 1)
        for group in self._groups:
            for first in range(0, len(group.variables), batch_size):
                factors = np.arange(len(group.variables))[first : first + batch_size]
                tables, fractions = self._integrate_factors(
                    group, factors, poi_values, scales, data, peaks, rule, shift_mask
                )
                # The means multiply across factors, so their logarithms add.
                with np.errstate(divide="ignore", invalid="ignore"):
                    tables[..., weight_columns] = np.log(tables[..., weight_columns])
                    if self._has_laplace_terms:
                        terms = tables[..., laplace_columns]
                        terms[...] = np.log1p(-np.minimum(terms, 1.0))
                total += tables.sum(axis=0)
                edge_mass_fractions += fractions.sum(axis=0)

        if toys is None:
            self._cache_peaks(poi_values, peaks)
        if self._has_laplace_terms:
            total = self._reduce_laplace_terms(total, scales)
        # Convert the log of each weight's mean to the log of the weighted integral.
        total[..., weight_columns] += total[..., :1]
        total[total[..., 0] == -np.inf, : weight_columns.stop] = -np.inf
        return total, edge_mass_fractions

    # Start points

    def _get_nearest_peaks(self, poi_values: Floats) -> Floats:
        """Return a copy of the cached peak that is nearest to each POI value."""
        midpoints = (self._cached_poi_values[1:] + self._cached_poi_values[:-1]) / 2
        return self._cached_peaks[np.searchsorted(midpoints, poi_values)]

    def _cache_peaks(self, poi_values: Floats, peaks: Floats) -> None:
        """Add peaks to the cache, replacing older ones at the same POI values."""
        all_values = np.append(poi_values, self._cached_poi_values)
        self._cached_poi_values, order = np.unique(all_values, return_index=True)
        self._cached_peaks = np.vstack([peaks, self._cached_peaks])[order]

    def _repeat_interior_start(self, poi_values: Floats) -> Floats:
        """Return the variables of the fit's start point, once for each POI value."""
        return np.tile(
            self._integrand.convert_to_unbounded(self._interior_point), (len(poi_values), 1)
        )

    def _find_feasible_starts(self, poi_values: Floats) -> Floats:
        """Return, for each POI value, variables at which no rate is negative, if there are any."""
        layout = self._integrand.layout
        points = layout.build_points(poi_values, self._repeat_interior_start(poi_values))
        is_infeasible = (self._integrand.compute_rates(points) < 0).any(axis=1)
        if is_infeasible.any():
            points[is_infeasible] = self._integrand.find_feasible_points(points[is_infeasible])
        return points[:, layout.nuisance_indices]

    # The weight that contains √I

    def _compute_information_scales(self, poi_values: Floats, data: Floats) -> Floats:
        """Return a typical information I at each POI value, or ones if no weight needs it."""
        if not self._has_laplace_terms:
            return np.ones(len(poi_values))
        likelihood, layout = self._model.likelihood, self._model.layout
        points = layout.build_points(poi_values, self._interior_point[layout.nuisance_indices])
        return likelihood.evaluate_graph(likelihood.poi_information_terms, points, data[:1]).sum(
            axis=1
        )

    def _reduce_laplace_terms(self, table: Floats, scales: Floats) -> Floats:
        """Add ln of the mean of √I to its weight's column, and drop the terms that gave it."""
        # The columns hold ln of the mean of e^(−sI/scale), at each node s.
        mean_roots = -np.expm1(table[..., self._laplace_columns]) @ LAPLACE_WEIGHTS
        column = 1 + next(i for i, weight in enumerate(self.weights) if weight.information)
        with np.errstate(divide="ignore", invalid="ignore"):
            table[..., column] += np.log(mean_roots) + np.log(scales) / 2
        return np.delete(table, np.arange(table.shape[2])[self._laplace_columns], axis=2)

    # One batch of factors

    def _integrate_factors(
        self,
        group: FactorGroup,
        factors: Ints,
        poi_values: Floats,
        scales: Floats,
        data: Floats,
        peaks: Floats,
        rule: CubatureRule,
        shift_mask: Bools,
    ) -> tuple[Floats, Floats]:
        """Return tables and edge mass fractions, with leading axes (factor, toy, POI value).

        A *case* is a factor with its data. Toys that agree in a factor's columns share one case.
        ``peaks`` gives the start points, and is updated in place if there is one toy.
        """
        # One row (factor index, its data) for each factor and toy. The distinct rows are the cases.
        factor_data = data[:, group.data_columns[factors]].transpose(1, 0, 2)
        factor_data = factor_data.reshape(len(factors) * len(data), -1)
        cases, case_indices = find_unique_rows(
            np.column_stack([np.repeat(factors, len(data)), factor_data])
        )
        case_factors, case_data = cases[:, 0].astype(np.intp), cases[:, 1:]
        variables = group.variables[case_factors]
        family = self._build_family(group, case_factors, case_data)
        integrate_rows = self._select_integrator(variables)

        # The cubature takes a row for each pair of a case and a POI value.
        row_shape = (len(cases), len(poi_values))
        labels = np.repeat(np.arange(len(cases)), len(poi_values))
        shift_mask = np.tile(shift_mask, len(cases))
        starts = np.empty((*row_shape, VARIABLE_COLUMNS.start + variables.shape[1]))
        starts[..., POI_COLUMN] = poi_values
        starts[..., SCALE_COLUMN] = scales
        starts[..., VARIABLE_COLUMNS] = peaks[:, variables].transpose(1, 0, 2)
        starts = starts.reshape(len(labels), -1)
        integrals = integrate_rows(family, starts, labels, rule, shift_mask)

        # A start at which the integrand is 0 gives no result, so other starts are tried.
        for find_starts in (self._repeat_interior_start, self._find_feasible_starts):
            is_failed = ~np.isfinite(integrals.table[:, 0])
            if not (variables.size and is_failed.any()):
                break
            new_starts = find_starts(poi_values)[:, variables].transpose(1, 0, 2)
            starts[:, VARIABLE_COLUMNS] = new_starts.reshape(len(labels), -1)
            retried = integrate_rows(
                family, starts[is_failed], labels[is_failed], rule, shift_mask[is_failed]
            )
            for array, replacement in zip(integrals, retried, strict=True):
                array[is_failed] = replacement

        if len(data) == 1:
            new_peaks = integrals.peaks[:, VARIABLE_COLUMNS].reshape(*row_shape, -1)
            peaks[:, variables] = new_peaks.transpose(1, 0, 2)
        # Expand the cases to all pairs of a factor and a toy.
        shape = (len(factors), len(data), len(poi_values))
        tables = integrals.table.reshape(*row_shape, -1)[case_indices].reshape(*shape, -1)
        return tables, integrals.edge_mass_fraction.reshape(row_shape)[case_indices].reshape(shape)

    def _build_family(
        self, group: FactorGroup, case_factors: Ints, case_data: Floats
    ) -> IntegrandFamily:
        """Return the cases as functions for the cubature, whose labels are indices of cases."""
        constants = group.constants[case_factors]
        program_data = np.hstack([case_data, constants])

        def compute_values(points: Floats, labels: Ints) -> Floats:
            table = group.value_program(points, program_data, labels)
            for column, weight in enumerate(self.weights, start=1):
                if weight.function:
                    natural = self._integrand.convert_to_natural(
                        np.delete(points, SCALE_COLUMN, axis=1)
                    )
                    with np.errstate(all="ignore"):
                        product = table[:, column] * np.exp(weight.function(natural))
                    table[:, column] = np.where(np.isfinite(product), product, 0.0)
            return table

        def compute_derivatives(
            points: Floats, labels: Ints, is_softened: bool
        ) -> tuple[Floats, Floats]:
            assert group.hessian_program is not None
            if not is_softened:
                return group.hessian_program.evaluate_with_jacobian(points, program_data, labels)
            count_mask = self._model.likelihood.poisson_mask[group.data_columns[case_factors]]
            softened_data = np.hstack([clip_counts_to_one(case_data, count_mask), constants])
            return group.hessian_program.evaluate_with_jacobian(points, softened_data, labels)

        is_logarithmic = self._integrand.transform.is_logarithmic[group.variables].any(axis=0)
        return IntegrandFamily(
            compute_values, compute_derivatives, np.asarray(is_logarithmic), len(self.weights)
        )

    def _select_integrator(self, variables: Ints) -> Callable[..., CubatureResult]:
        """Return the multimodal integrator if ``variables`` include the swept one."""
        is_swept = (variables == self._swept_variable).any(axis=0)
        if self._sweep and is_swept.any():
            return partial(
                integrate_multimodal, variable_index=int(is_swept.argmax()), modes=self._sweep
            )
        return integrate_family
