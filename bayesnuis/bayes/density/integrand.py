"""The likelihood times the base priors, as a function of unbounded variables.

Quadrature and NUTS both need a smooth density on the whole real line. `BoundsTransform` maps
unbounded variables u to nuisance parameters θ within their bounds, and `Integrand` combines it
with the transform of `rate_transform`. *Natural* refers to the likelihood's parameters, as
opposed to u.

A *base prior* is the prior of a nuisance parameter before its auxiliary measurement. A *weight* is
a factor of the POI's prior that depends on the nuisance parameters. A *zero-rate boundary* is where
the expected count of a Poisson bin reaches 0. A *graph* is a symbolic expression, an `Expr`.
"""

import math
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np

from bayesnuis.bayes.density.rate_transform import build_rate_transform
from bayesnuis.errors import ModelError
from bayesnuis.graph import expression as ex
from bayesnuis.graph import structure
from bayesnuis.graph.backends.program import Program, build_hessian_program
from bayesnuis.graph.expression import Expr
from bayesnuis.likelihood.layout import ParameterLayout
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.numerics.arrays import Bools, Floats, Ints
from bayesnuis.priors import base
from bayesnuis.priors.weights import PriorWeight

_COMPRESSION_ONSET = 2.0  # e-folds below its scale at which a parameter starts to be compressed
# A base prior θ^exponent is compressed from −1, where it becomes improper, up to this exponent.
_MAX_COMPRESSED_EXPONENT = -0.6
_MAX_EXPONENT_ARGUMENT = 700  # keeps exp from overflowing
_BOUND_START_OFFSET = 2.0  # |u| of a start that was on a bound

_MIN_RATE_BLOCK = "\0floor"  # the data block that holds the smallest acceptable rate
_MIN_RATES = (0.05, 1e-3, 1e-6)  # tried in turn, since the feasible region may be narrow
_FEASIBILITY_TOLERANCE = 1e-2  # coarse, since any feasible point suffices


class BoundsTransform:
    """The map θ(u) from the real line to the range of each of several parameters.

    It is the identity without bounds, an exponential with one bound, and a logistic with two.

    Parameters
    ----------
    names : sequence of str
        The parameters. In graphs, u has the same names as θ.
    low, high : ndarray, shape (variable_count,)
        The bounds, which may be infinite.
    scale : ndarray, shape (variable_count,)
        The distance of θ from a single bound at u = 0.
    is_compressed : ndarray of bool, shape (variable_count,), optional
        The parameters that approach 0 as a double exponential. A density such as θ^(1/K − 1)
        extends over K e-folds, which this compresses to ln K.

    Attributes
    ----------
    is_logarithmic : ndarray of bool, shape (variable_count,)
        Whether u is a logarithm or a logit, which is so for every bounded parameter.
    """

    def __init__(
        self,
        names: Sequence[str],
        low: Floats,
        high: Floats,
        scale: Floats,
        is_compressed: Bools | None = None,
    ) -> None:
        self.names = tuple(names)
        self.low, self.high = low, high
        self.scale = scale
        if is_compressed is None:
            is_compressed = np.zeros(len(low), dtype=bool)
        self._is_compressed = is_compressed
        self._has_two_bounds = np.isfinite(low) & np.isfinite(high)
        self._has_one_bound = np.isfinite(low) ^ np.isfinite(high)
        self.is_logarithmic = self._has_two_bounds | self._has_one_bound
        # For a single bound: its value, and the direction from it into the range.
        self._bound = np.where(np.isfinite(low), low, high)
        self._sign = np.where(np.isfinite(low), 1.0, -1.0)

    def build_graphs(self, exponents: Floats) -> tuple[Expr, Expr]:
        """Build the graphs of the transform, as functions of u.

        Parameters
        ----------
        exponents : ndarray, shape (variable_count,)
            The exponent of each parameter's power-law base prior.

        Returns
        -------
        theta : Expr
            The parameters, in the order of `names`.
        log_measure : Expr
            Terms that sum to ln Π θ^exponent dθ/du.
        """
        values, log_measures, order = [], [], []
        for mask, build_graphs in (
            (self._has_one_bound, self._build_exponential),
            (self._has_two_bounds, self._build_logistic),
            (~self.is_logarithmic, self._build_identity),
        ):
            indices = np.flatnonzero(mask)
            if not indices.size:
                continue
            u = ex.parameters(*(self.names[i] for i in indices))
            # θ may underflow at a bound of 0, so there its power is written in terms of u.
            folded_exponents = exponents[indices] * (self.low[indices] == 0)
            theta, log_measure = build_graphs(u, indices, folded_exponents)
            values.append(theta)
            log_power = ex.multiply_absorbing_zero(
                exponents[indices] - folded_exponents, ex.log(theta)
            )
            log_measures.append(log_measure + log_power)
            order += indices.tolist()
        # The values are grouped by kind of transform; restore the order of `names`.
        return ex.take(ex.concat(values), np.argsort(order)), ex.concat(log_measures)

    def _build_exponential(self, u: Expr, indices: Ints, exponents: Floats) -> tuple[Expr, Expr]:
        """Return θ and ln(θ^exponent dθ/du) for parameters with one bound."""
        sign, scale = self._sign[indices], self.scale[indices]
        compression_factors = self._is_compressed[indices].astype(float)
        # θ = bound + sign · scale · exp(log_distance). Compression subtracts exp(−u − onset) from
        # log_distance, which multiplies dθ/du by 1 + exp(−u − onset).
        onset_distance = -u - _COMPRESSION_ONSET
        log_distance = u * sign - ex.multiply_absorbing_zero(
            compression_factors, ex.exp(onset_distance)
        )
        theta = self._bound[indices] + (sign * scale) * ex.exp(log_distance)
        log_measure = (log_distance + np.log(scale)) * (1 + exponents)
        log_compression = ex.multiply_absorbing_zero(
            compression_factors, ex.apply_elementwise("softplus", onset_distance)
        )
        return theta, log_measure + log_compression

    def _build_logistic(self, u: Expr, indices: Ints, exponents: Floats) -> tuple[Expr, Expr]:
        """Return θ and ln(θ^exponent dθ/du) for parameters with two bounds."""
        span = self.high[indices] - self.low[indices]
        # θ = low + span · f for the logistic function f(u), whose derivative is f² e^(−u).
        log_fraction = -ex.apply_elementwise("softplus", -u)
        theta = self.low[indices] + span * ex.exp(log_fraction)
        return theta, log_fraction * (2 + exponents) - u + np.log(span) * (1 + exponents)

    def _build_identity(self, u: Expr, indices: Ints, exponents: Floats) -> tuple[Expr, Expr]:
        """Return θ and ln(dθ/du) for parameters without bounds."""
        return u, ex.zeros(len(indices))

    def compute_log_distances(self, u: Floats) -> Floats:
        """Return ln(θ/scale), which is valid for parameters with the range (0, ∞)."""
        compressions = np.exp(np.minimum(-u - _COMPRESSION_ONSET, _MAX_EXPONENT_ARGUMENT))
        return u - np.where(self._is_compressed, compressions, 0.0)

    def convert_to_natural(self, u: Floats) -> Floats:
        """Map ``u``, shape (point_count, variable_count), to θ."""
        theta, _ = self.build_graphs(np.zeros(len(self.names)))
        return ex.evaluate([theta], self.names, u, {})[0] if self.names else u

    def convert_to_unbounded(self, theta: Floats) -> Floats:
        """Map ``theta``, shape (..., variable_count), to u approximately, for start points.

        A value on a bound is moved into the range.
        """
        onset = _COMPRESSION_ONSET
        with np.errstate(all="ignore"):
            logits = np.log((theta - self.low) / (self.high - theta))
            logarithms = self._sign * np.log(self._sign * (theta - self._bound) / self.scale)
            u = np.where(self._has_one_bound, logarithms, logits)
            # An approximate inverse of the compression.
            u = np.where(self._is_compressed & (u < -onset), -onset - np.log1p(-onset - u), u)
        is_nearer_low = theta - self.low < self.high - theta
        fallback = np.where(is_nearer_low, -_BOUND_START_OFFSET, _BOUND_START_OFFSET)
        return np.where(self.is_logarithmic, np.where(np.isfinite(u), u, fallback), theta)


class Integrand:
    """ln(L × base priors × weight × Jacobian), in the POI and the unbounded variables u.

    A *point of the integrand* has the columns of `layout`: the untransformed POI, and u for each
    free nuisance parameter. Use `get_shared` to create an instance.

    Parameters
    ----------
    likelihood : Likelihood
        The model.
    weight : PriorWeight, optional
        A factor of the prior that is included in the integrand.
    transform_rates : bool, default True
        Whether to remove the boundaries at which a Poisson rate is 0.
    poi_may_be_negative : bool, default False
        See `build_rate_transform`.

    Attributes
    ----------
    layout : ParameterLayout
        The columns of a point of the integrand, whose names are `names`.
    parameters : sequence of Parameter
        The free nuisance parameters.
    free_indices : ndarray of int, shape (variable_count,)
        Their columns in a point of the likelihood.
    transform : BoundsTransform
        Removes their bounds.
    rate_transform : RateTransform or None
        Applied after `transform`, it removes zero-rate boundaries. It may depend on the POI.
    log_correction : Expr or None
        Set if the terms are smoothed. Adding it gives the exact log-density.

    Raises
    ------
    ModelError
        If a base prior is 0 everywhere within its parameter's bounds.
    """

    def __init__(
        self,
        likelihood: Likelihood,
        weight: PriorWeight | None = None,
        transform_rates: bool = True,
        poi_may_be_negative: bool = False,
    ) -> None:
        self.likelihood = likelihood
        self.weight = weight
        self.log_correction: Expr | None = None
        self.parameters = base.get_free_nuisances(likelihood)
        self.free_indices = np.flatnonzero(likelihood.layout.nuisance_mask & ~likelihood.fixed_mask)
        self.names = (likelihood.layout.poi_name, *(p.name for p in self.parameters))
        self.layout = ParameterLayout(self.names)

        exponents = np.array([base.get_prior_exponent(parameter) for parameter in self.parameters])
        self.transform = self._build_bounds_transform(exponents)
        self._theta, self._log_measure = self.transform.build_graphs(exponents)
        unbounded_mask = np.zeros(len(likelihood.names), dtype=bool)
        unbounded_mask[self.free_indices] = transform_rates & ~self.transform.is_logarithmic
        self.rate_transform = build_rate_transform(
            likelihood, unbounded_mask, self._draw_probe_points, poi_may_be_negative
        )

    @classmethod
    def get_shared(
        cls, likelihood: Likelihood, weight: PriorWeight | None = None, transform_rates: bool = True
    ) -> Integrand:
        """Return the integrand that all models with this graph, bounds and base priors share.

        Parameters
        ----------
        likelihood : Likelihood
            The model. The POI's bounds matter only in whether it can be negative.
        weight : PriorWeight, optional
            A factor of the prior that is included in the integrand.
        transform_rates : bool, default True
            Whether to remove the boundaries at which a Poisson rate is 0.

        Returns
        -------
        Integrand
            A cached instance, which must not be modified.
        """
        poi_may_be_negative = bool(likelihood.lower[likelihood.layout.poi_index] < 0)
        shared_likelihood = likelihood.unbounded_poi_copy
        options = (weight, transform_rates, poi_may_be_negative)
        return shared_likelihood.get_cached(
            ("integrand", *options), lambda: cls(shared_likelihood, *options)
        )

    def _build_bounds_transform(self, exponents: Floats) -> BoundsTransform:
        """Return the transform for which u = 0 is the start of each parameter with one bound."""
        likelihood, names = self.likelihood, self.layout.nuisance_names
        low, high = np.array([base.get_prior_support(p) for p in self.parameters]).reshape(-1, 2).T
        is_empty = ~(low < high)
        if is_empty.any():
            name = names[is_empty.argmax()]
            raise ModelError(f"the base prior of {name} is zero everywhere within its bounds")
        starts = np.array([parameter.start for parameter in self.parameters])
        with np.errstate(invalid="ignore"):
            distances = starts - np.where(np.isfinite(low), low, high)
            scale = np.where(np.isfinite(distances) & (distances != 0), np.abs(distances), 1.0)
        is_compressed = (exponents > -1) & (exponents < _MAX_COMPRESSED_EXPONENT)
        is_compressed &= (low == 0) & np.isinf(high)
        if is_compressed.any():  # a count of 1 or more already keeps a parameter away from 0
            is_compressed &= ~(
                likelihood.compute_measured_values(likelihood.observed)[0, self.free_indices] > 0
            )
        return BoundsTransform(names, low, high, scale, is_compressed)

    def _draw_probe_points(self, count: int, rng: np.random.Generator) -> Floats:
        """Return the nominal point, then random ones. Only the second half has a nonzero POI."""
        poi_index = self.layout.poi_index
        points = rng.uniform(-0.5, 0.5, (count, len(self.names)))
        points[0] = 0.0
        points[: count // 2, poi_index] = 0.0
        points[:, poi_index] = np.abs(points[:, poi_index])
        starts = np.nan_to_num([parameter.start for parameter in self.parameters])
        points[:, self.layout.nuisance_indices] += np.where(
            self.transform.is_logarithmic, 0.0, starts
        )
        return self._apply_bounds_transform(points)

    # Graphs

    def transform_graphs(self, graphs: Sequence[Expr]) -> list[Expr]:
        """Rewrite graphs in the likelihood's parameters as graphs in the integrand's variables."""
        if self.rate_transform:
            graphs = ex.substitute(graphs, self.rate_transform.names, self.rate_transform.forward)
        return self._substitute_bounds_transform(graphs)

    def _substitute_bounds_transform(self, graphs: Sequence[Expr]) -> list[Expr]:
        """Replace each free nuisance parameter by θ(u), and each fixed one by its value."""
        likelihood = self.likelihood
        fixed_indices = np.flatnonzero(likelihood.layout.nuisance_mask & likelihood.fixed_mask)
        names = [*self.layout.nuisance_names, *(likelihood.names[i] for i in fixed_indices)]
        values = ex.concat([self._theta, likelihood.lower[fixed_indices]])
        return ex.substitute(graphs, names, values)

    @cached_property
    def natural_terms(self) -> list[Expr]:
        """The terms without power-law priors and Jacobians, in the likelihood's parameters."""
        likelihood = self.likelihood
        terms = [
            *likelihood.observation_terms,
            likelihood.penalty,
            base.build_non_power_prior_terms(likelihood),
        ]
        if self.weight:
            terms.append(self.weight.graph)
        return [term for term in terms if term.size]

    def replace_terms(self, natural_terms: list[Expr]) -> None:
        """Set `natural_terms`, and discard the cached `terms`."""
        self.natural_terms = natural_terms
        vars(self).pop("terms", None)

    @cached_property
    def terms(self) -> list[Expr]:
        """Graphs in the integrand's variables, whose elements sum to its logarithm."""
        terms, rate_transform = self.natural_terms, self.rate_transform
        if rate_transform:
            terms = ex.substitute(terms, rate_transform.names, rate_transform.forward)
            terms = [*terms, rate_transform.log_jacobian]
        return [*self._substitute_bounds_transform(terms), self._log_measure]

    @cached_property
    def coupled_bitmasks(self) -> list[int]:
        """The sets of variables that must be integrated jointly. Bit i is nuisance variable i.

        For example, ``[0b011, 0b100]`` means that variables 0 and 1 share a term, and that
        variable 2 is independent of both.
        """
        if len(self.free_indices) < 2:
            return [1] * len(self.free_indices)
        dependence = structure.compute_dependence_masks(
            ex.concat(self.terms), self.layout.nuisance_names
        )
        return structure.find_coupled_groups(dependence)

    # Points

    def convert_to_natural(self, points: Floats) -> Floats:
        """Map rows of points of the integrand to points of the likelihood."""
        points = self._apply_bounds_transform(points)
        if self.rate_transform:
            return self._apply_rate_graph(points, self.rate_transform.forward)
        return points

    def convert_to_unbounded(self, point: Floats) -> Floats:
        """Map one or more points of the likelihood to u approximately, for start points.

        The result has shape (..., variable_count), without a column for the POI.
        """
        if self.rate_transform:
            shifted = self._apply_rate_graph(np.atleast_2d(point), self.rate_transform.backward)
            point = np.where(np.isfinite(shifted), shifted, point).reshape(point.shape)
        return self.transform.convert_to_unbounded(point[..., self.free_indices])

    def _apply_bounds_transform(self, points: Floats) -> Floats:
        """Map points of the integrand to the likelihood's columns, without `rate_transform`."""
        likelihood = self.likelihood
        result = np.tile(
            np.where(likelihood.fixed_mask, likelihood.lower, math.nan), (len(points), 1)
        )
        result[:, likelihood.layout.poi_index] = points[:, self.layout.poi_index]
        result[:, self.free_indices] = self.transform.convert_to_natural(
            points[:, self.layout.nuisance_indices]
        )
        return result

    def _apply_rate_graph(self, points: Floats, graph: Expr) -> Floats:
        """Return ``points`` with the values of ``graph`` for the parameters of `rate_transform`."""
        assert self.rate_transform is not None
        likelihood = self.likelihood
        indices = [likelihood.names.index(name) for name in self.rate_transform.names]
        result = points.copy()
        result[:, indices] = likelihood.get_program(graph, lambda: graph)(
            points, likelihood.observed
        )
        return result

    def is_near_pole(self, points: Floats) -> Bools:
        """Return, for each point of the integrand, whether the Jacobian of the rates is near 0."""
        if not (self.rate_transform and self.rate_transform.near_pole.size):
            return np.zeros(len(points), dtype=bool)
        flags = self.likelihood.evaluate_graph(
            self.rate_transform.near_pole,
            self._apply_bounds_transform(points),
            self.likelihood.observed,
        )
        return np.asarray(flags.any(axis=1))

    # Feasibility

    def compute_rates(self, points: Floats) -> Floats:
        """Return the Poisson rates, shape (point_count, bin_count), at points of the integrand."""
        return self.likelihood.compute_rates(
            self.convert_to_natural(points), self.likelihood.observed
        )

    @cached_property
    def _feasibility_program(self) -> Program:
        """−Σ min(rate/min_rate − 1, 0)², with derivatives in u. min_rate is the last datum."""
        (rates,) = self.transform_graphs([self.likelihood.rate_graph])
        column_count = len(self.likelihood.observed)
        columns = {
            **self.likelihood.column_slices,
            _MIN_RATE_BLOCK: slice(column_count, column_count + 1),
        }
        violations = ex.apply_elementwise(
            "minimum", rates / ex.input_block(_MIN_RATE_BLOCK, 1) - 1.0, 0.0
        )
        objective = -(violations * violations).sum()
        return build_hessian_program(objective, self.names, columns, self.layout.nuisance_names)

    def find_feasible_points(self, points: Floats) -> Floats:
        """Find start points inside the zero-rate boundaries that `rate_transform` does not remove.

        Parameters
        ----------
        points : ndarray, shape (point_count, 1 + variable_count)
            Points of the integrand.

        Returns
        -------
        ndarray
            A copy in which u is moved, where that is possible, until every rate is positive.
        """
        from bayesnuis.numerics.optimize.newton import maximize_newton

        layout, variable_count = self.layout, len(self.free_indices)
        points = points.copy()
        if not (variable_count and self.likelihood.rate_graph.size):
            return points
        infinity = np.full(variable_count, np.inf)
        fixed_mask = np.zeros(variable_count, dtype=bool)
        max_steps = np.where(self.transform.is_logarithmic, 1.0, np.inf)

        def evaluate_objective(
            min_rate: float, poi_values: Floats, u: Floats, rows: Ints
        ) -> tuple[Floats, Floats]:
            data = np.append(self.likelihood.observed, min_rate)
            trial_points = layout.build_points(poi_values[rows], u)
            return self._feasibility_program.evaluate_with_jacobian(trial_points, data)

        # Minimize the violations of each minimum rate in turn, in the rows that still have a
        # negative rate.
        pending_rows = np.arange(len(points))
        for min_rate in _MIN_RATES:
            if not len(pending_rows):
                break
            result = maximize_newton(
                partial(evaluate_objective, min_rate, points[pending_rows, layout.poi_index]),
                points[pending_rows, layout.nuisance_indices],
                -infinity,
                infinity,
                fixed_mask,
                tolerance=_FEASIBILITY_TOLERANCE,
                max_step=max_steps,
            )
            points[pending_rows, layout.nuisance_indices] = result.point
            pending_rows = pending_rows[(self.compute_rates(points[pending_rows]) < 0).any(axis=1)]
        return points


def clip_counts_to_one(data: Floats, count_mask: Bools) -> Floats:
    """Return ``data`` with each count below 1 in the columns ``count_mask`` raised to 1.

    An empty bin's likelihood peaks on its zero-rate boundary, where Newton's method converges
    poorly. With one count, the peak is an e-fold inside the boundary.
    """
    return np.where(count_mask & (data < 1), 1.0, data)
