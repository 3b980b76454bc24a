"""The Jeffreys prior of the model whose nuisance parameters are integrated out.

This is method 2 of Demortier, Jain and Prosper, Phys. Rev. D 82 (2010) 034002. The prior is
√I(mu), where I is the variance of the score ∂ ln p(x | mu)/∂mu of the marginal model. It is
computed by a sum for a single count and from toys otherwise, and interpolated in the POI mu.

A *toy* is a simulated data set, and t is the unbounded variable of the POI's `AxisTransform`.
"""

import math
from functools import lru_cache

import numpy as np

from bayesnuis.bayes.nuisance_prior import draw_nuisances
from bayesnuis.bayes.quadrature.applicability import find_likelihood_peak, get_unsupported_reason
from bayesnuis.bayes.quadrature.marginal import RULES
from bayesnuis.bayes.quadrature.sectors import SectorIntegral
from bayesnuis.errors import NotApplicable
from bayesnuis.likelihood.simulation import can_simulate, find_unique_rows, simulate_data
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.numerics.integrate.axis import AxisTransform
from bayesnuis.numerics.integrate.cubature import CubatureRule
from bayesnuis.numerics.integrate.rules import build_chebyshev_basis
from bayesnuis.priors import objective
from bayesnuis.priors.prior import ResolvedPrior
from bayesnuis.priors.registry import MARGINAL_REFERENCE

_MAX_CACHED_CURVES = 4096

# The interpolant: its degree, its range in decades of the peak's width towards a finite and an
# infinite bound, and the inner panel edges in t, relative to one width above the peak.
_CHEBYSHEV_DEGREE = 10
_DECADES_TO_BOUND = 6
_DECADES_TO_INFINITY = 3
_PANEL_OFFSETS = np.array([-6.0, -2.0, 2.0])
_MAX_EXTRAPOLATION = 1e3  # in t; keeps the result finite at a bound, where t is infinite

_TOY_COUNT = 8192
_TOY_RULE = CubatureRule(1.1, 9)  # coarse, since the toys' statistical error dominates
_RATE_DRAW_COUNT = 2048  # enough for the range and the spread of a count's rate
_MAX_INFEASIBLE_FRACTION = 1e-3  # of the nuisance parameters' prior

# Counts up to this are summed individually. Above, the sum is replaced by an integral.
_MAX_SUMMED_COUNT = 60
_TRANSITION_WIDTH = 6.5  # in counts, of the error function that blends the sum and the integral
_TAIL_SIGMAS = 9  # Poisson standard deviations covered beyond the extreme rates
_MAX_LOG_COUNT_STEP = 0.08


def build_marginal_reference_prior(model: Model) -> ResolvedPrior:
    """Build the prior ``"reference-marginal"``.

    Parameters
    ----------
    model : Model
        The model and its data.

    Returns
    -------
    ResolvedPrior
        It depends on the auxiliary data, and is recomputed for each toy in which those differ.

    Raises
    ------
    NotApplicable
        If quadrature does not support the model, or the nuisance parameters' prior gives
        negative rates.
    """
    if not model.nuisances:
        return ResolvedPrior(
            MARGINAL_REFERENCE, model.bounds, objective.build_jeffreys_log_density(model)
        )
    if reason := get_unsupported_reason(model):
        raise NotApplicable(f"{MARGINAL_REFERENCE} needs quadrature, but {reason}; use 'reference'")
    auxiliary_mask = model.likelihood.auxiliary_mask
    axis = find_likelihood_peak(model).build_axis(model.bounds)

    # An array is not hashable, so the key is the bytes of the auxiliary data.
    @lru_cache(maxsize=_MAX_CACHED_CURVES)
    def build_curve(auxiliary_bytes: bytes) -> _InformationCurve:
        data = model.data.copy()
        data[auxiliary_mask] = np.frombuffer(auxiliary_bytes)
        return _InformationCurve(model.with_data(data), axis)

    def compute_log_density(poi_values: Floats, data: Floats) -> Floats:
        return np.array([build_curve(row[auxiliary_mask].tobytes())(poi_values) for row in data])

    error = build_curve(model.data[auxiliary_mask].tobytes()).error
    return ResolvedPrior(MARGINAL_REFERENCE, model.bounds, compute_log_density, error=error)


class _InformationCurve:
    """ln √I(mu): Chebyshev panels in the axis variable t, and a power law beyond them."""

    def __init__(self, model: Model, axis: AxisTransform) -> None:
        self._model = model
        self._axis = axis
        self._integral = SectorIntegral(model, None, (), include_score=True)
        self._main_columns = np.flatnonzero(~model.likelihood.auxiliary_mask)
        self._nuisance_draws = draw_nuisances(model, _TOY_COUNT, np.random.default_rng(0))
        self._edges = _build_panel_edges(axis)

        # Evaluate ln √I at the Chebyshev nodes of each panel: shape (panel_count, degree + 1).
        nodes, to_coefficients = build_chebyshev_basis(_CHEBYSHEV_DEGREE)
        t = self._edges[:-1, None] + np.diff(self._edges)[:, None] * nodes
        is_single_count = (
            len(self._main_columns) == 1 and model.likelihood.poisson_mask[self._main_columns[0]]
        )
        estimate = self._sum_over_counts if is_single_count else self._average_over_toys
        log_values, errors = np.array([estimate(poi_value) for poi_value in axis.to_x(t).flat]).T
        log_values = log_values.reshape(t.shape)
        self._coefficients = log_values @ to_coefficients
        # A power law is linear in t. Its slope comes from the two outermost nodes.
        self._lower_slope = np.diff(log_values[0, :2]) / np.diff(t[0, :2])
        self._upper_slope = np.diff(log_values[-1, -2:]) / np.diff(t[-1, -2:])
        self.error = float(np.median(errors) + np.median(np.abs(self._coefficients[:, -1])))

    def __call__(self, poi_values: Floats) -> Floats:
        """Return ln √I at ``poi_values``."""
        t, edges = self._axis.to_t(poi_values), self._edges
        clipped_t = np.clip(t, edges[0], edges[-1])
        panels = np.minimum(np.searchsorted(edges[1:], clipped_t), len(edges) - 2)
        # The position within the panel, from −1 to 1.
        x = 2 * (clipped_t - edges[panels]) / np.diff(edges)[panels] - 1
        log_values = np.polynomial.chebyshev.chebval(x, self._coefficients[panels].T, tensor=False)
        slopes = np.where(t < clipped_t, self._lower_slope, self._upper_slope)
        return log_values + np.clip(t - clipped_t, -_MAX_EXTRAPOLATION, _MAX_EXTRAPOLATION) * slopes

    def _build_feasible_points(self, poi_value: float) -> Floats:
        """Return the nuisance draws at ``poi_value``, repeating some to replace infeasible ones."""
        layout = self._model.layout
        points = layout.build_points(poi_value, self._nuisance_draws[:, layout.nuisance_indices])
        is_feasible = can_simulate(self._model.likelihood, points)
        # A truncation that depends on the POI leaves the marginal model unnormalized, and I
        # undefined.
        infeasible_fraction = 1 - is_feasible.mean()
        if infeasible_fraction > _MAX_INFEASIBLE_FRACTION:
            raise NotApplicable(
                f"{MARGINAL_REFERENCE} averages over the nuisance parameters, but at "
                f"{self._model.poi} = {poi_value:.3g} a fraction {infeasible_fraction:.2g} of "
                "their prior gives a negative rate; bound the parameters, or use 'reference'"
            )
        return np.resize(points[is_feasible], points.shape)

    def _sum_over_counts(self, poi_value: float) -> tuple[float, float]:
        """Return ln √I and its error from Σ_n p(n | mu) score(n)², for a single count n."""
        model, column = self._model, self._main_columns[0]
        points = self._build_feasible_points(poi_value)[:_RATE_DRAW_COUNT]
        counts, weights = _build_count_rule(model.likelihood.compute_asimov_data(points)[:, column])
        data = np.tile(model.data, (len(counts), 1))
        data[:, column] = counts
        table, _ = self._integral(np.array([poi_value]), RULES[1], data)
        # The axes of `table` are (count, POI value, output). The first output is the log marginal
        # likelihood, and the last is the score.
        log_probabilities = table[:, 0, 0] + model.likelihood.compute_log_constant(data)
        masses = weights * np.exp(log_probabilities - log_probabilities.max())
        scores = np.where(masses > 0, table[:, 0, -1], 0.0)
        information = masses @ scores**2 / masses.sum()
        # The exact mean score is 0, so its computed value measures the error of the sum.
        mean_score = float(masses @ scores / masses.sum())
        return math.log(information) / 2, abs(mean_score) / math.sqrt(information)

    def _average_over_toys(self, poi_value: float) -> tuple[float, float]:
        """Return ln √I and its error from the mean squared score of toys."""
        likelihood = self._model.likelihood
        toys = simulate_data(
            likelihood,
            self._build_feasible_points(poi_value),
            _TOY_COUNT,
            np.random.default_rng(1),
            self._model.data,
            likelihood.auxiliary_mask,
        )
        unique_toys, toy_indices = find_unique_rows(toys)
        table, _ = self._integral(np.array([poi_value]), _TOY_RULE, unique_toys)
        squared_scores = table[toy_indices, 0, -1] ** 2
        information = squared_scores.mean()
        error = float(squared_scores.std() / information) / 2 / math.sqrt(_TOY_COUNT)
        return math.log(information) / 2, error


def _build_panel_edges(axis: AxisTransform) -> Floats:
    """Return the edges in t of the interpolant's panels. The outer panels are at least 1 wide."""
    ends = []
    for side in (-1, 1):
        is_bounded = math.isfinite(axis.get_bound(side))
        ends.append(
            axis.compute_cutoff(side, _DECADES_TO_BOUND if is_bounded else _DECADES_TO_INFINITY)
        )
    first, last = axis.to_t(np.array(ends))
    inner = axis.to_t(np.array([axis.center + axis.width]))[0] + _PANEL_OFFSETS
    return np.array([first, *inner[(inner > first + 1) & (inner < last - 1)], last])


def _build_count_rule(rates: Floats) -> tuple[Floats, Floats]:
    """Return nodes and weights for a sum over a count n whose Poisson rate is drawn from ``rates``.

    An error function blends the sum over small counts into the trapezoid rule in ln n.
    """
    from scipy.special import erfc

    min_rate, median_rate, max_rate = np.quantile(rates, [0, 0.5, 1])
    max_count = max_rate + 3 * (max_rate - median_rate) + _TAIL_SIGMAS * math.sqrt(max_rate) + 25
    integers = np.arange(min(math.ceil(max_count), _MAX_SUMMED_COUNT) + 1.0)
    if max_count <= _MAX_SUMMED_COUNT:
        return integers, np.ones(len(integers))
    # For large counts, Σ f(n) ≈ ∫ f(n) n d(ln n), so a node has the weight n × step.
    min_count = max(min_rate**2 / median_rate - _TAIL_SIGMAS * math.sqrt(min_rate), 5.0)
    count_std = math.hypot(float(rates.std()), math.sqrt(median_rate))
    step = min(0.5 * count_std / median_rate, _MAX_LOG_COUNT_STEP)
    nodes = np.exp(np.arange(math.log(min_count), math.log(max_count), step))
    counts = np.append(integers, nodes)
    sum_weights = erfc((counts - _MAX_SUMMED_COUNT / 2) / _TRANSITION_WIDTH) / 2
    node_weights = (1 - sum_weights[len(integers) :]) * nodes * step
    return counts, np.append(sum_weights[: len(integers)], node_weights)
