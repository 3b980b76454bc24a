"""The joint posterior in the unbounded variables that NUTS samples.

A *point of the target* is (t, u): the POI's coordinate on its `AxisTransform`, and the
integrand's nuisance variables. `TargetDensity` evaluates the density there, finds its mode, and
derives a first `Whitening` from the Hessian. The POI's prior is separate, as a `SamplingPrior`, so
that one compiled program serves every prior.

t and u are unbounded transforms of the POI and of the nuisance parameters. A *program* is a
compiled expression graph. For *pivots*, see `funnels`.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from bayesnuis.bayes.density.integrand import BoundsTransform, Integrand, clip_counts_to_one
from bayesnuis.bayes.mcmc.callbacks import LogDensity, NativeDensity
from bayesnuis.bayes.mcmc.folding import ModeFolding
from bayesnuis.bayes.mcmc.funnels import FunnelTransform
from bayesnuis.bayes.mcmc.kernels import add_log_prior
from bayesnuis.bayes.mcmc.whitening import Whitening
from bayesnuis.fitting.fit import MAX_HESSIAN_PARAMETERS
from bayesnuis.graph import expression as ex
from bayesnuis.graph.backends.program import Program, build_gradient_program, build_hessian_program
from bayesnuis.graph.expression import Expr
from bayesnuis.numerics.arrays import Bools, Floats, Ints
from bayesnuis.numerics.integrate.axis import AxisTransform
from bayesnuis.numerics.integrate.cubature import find_integrand_peaks
from bayesnuis.numerics.linalg import scale_to_unit_diagonal, transform_eigenvalues
from bayesnuis.priors.base import get_prior_exponent

_MODE_TOLERANCE = 1e-7
# Added to the precision of a logarithm or a logit, whose features are about 1 wide even where the
# density is locally flat.
_LOGARITHMIC_PRECISION = 0.3
# An eigenvalue of the scaled precision below the first value is singular or negative, and is
# replaced by its magnitude, but at least the second value.
_MIN_EIGENVALUE = 1e-14
_FALLBACK_EIGENVALUE = 0.1


@dataclass(frozen=True)
class SamplingPrior:
    """The POI's prior as the sampler uses it: a piecewise linear log-density in t.

    It need only approximate the requested prior, since reweighting corrects the difference exactly.

    Attributes
    ----------
    knots : ndarray, shape (knot_count,)
        At least two values of t, in strictly ascending order.
    log_densities : ndarray, shape (knot_count,)
        The log of the prior per unit of the POI. It is constant beyond the knots.
    """

    knots: Floats
    log_densities: Floats

    def __call__(self, t: Floats) -> Floats:
        """Return the log-density at ``t``."""
        return self.evaluate_with_derivatives(np.ravel(t))[:, 0].reshape(np.shape(t))

    def evaluate_with_derivatives(self, t: Floats) -> Floats:
        """Return the log-density and its derivative at each of ``t``: shape (len(t), 2)."""
        outputs = np.zeros((len(t), 2))
        add_log_prior(np.ascontiguousarray(t, dtype=float), *self.kernel_arrays, outputs)
        return outputs

    @cached_property
    def kernel_arrays(self) -> tuple[Floats, Floats]:
        """The fields as contiguous arrays, as `kernels` takes them."""
        return np.array(self.knots, dtype=float), np.array(self.log_densities, dtype=float)


def _build_poi_graphs(name: str, axis: AxisTransform | None, fixed_poi: float) -> tuple[Expr, Expr]:
    """Return the POI as a graph in t, and the term that this adds to the log-density."""
    t = ex.parameters(name)
    if axis is None:
        return ex.constant(fixed_poi), -0.5 * (t * t) - 0.5 * math.log(2 * math.pi)
    if math.isinf(axis.lower) and math.isinf(axis.upper):  # center + width × sinh t
        exp_plus, exp_minus = ex.exp(t), ex.exp(-t)
        poi = axis.center + axis.width / 2 * (exp_plus - exp_minus)
        return poi, ex.log(axis.width / 2 * (exp_plus + exp_minus))
    low, high, scale = (np.array([value]) for value in (axis.lower, axis.upper, axis.width))
    return BoundsTransform((name,), low, high, scale).build_graphs(np.zeros(1))


class TargetDensity:
    """ln(integrand × dPOI/dt) at points (t, u), whose columns are those of ``integrand.layout``.

    Parameters
    ----------
    integrand : Integrand
        The likelihood times the base priors.
    axis : AxisTransform or None
        The map from t to the POI. With None the POI is fixed, and t is an independent standard
        normal variable, which leaves the integral unchanged.
    fixed_poi : float, optional
        The value of the POI if ``axis`` is None.
    funnels : FunnelTransform, optional
        Its pivots in u are replaced by their standardized values.
    """

    def __init__(
        self,
        integrand: Integrand,
        axis: AxisTransform | None,
        fixed_poi: float = math.nan,
        funnels: FunnelTransform | None = None,
    ) -> None:
        self.integrand = integrand
        self.axis = axis
        self.funnels = funnels
        self.layout = integrand.layout
        self._fixed_poi = fixed_poi
        poi_name = self.layout.poi_name
        poi, log_jacobian = _build_poi_graphs(poi_name, axis, fixed_poi)
        terms = funnels.transform_terms(integrand.terms) if funnels else integrand.terms
        self._graph = ex.sum_all([*ex.substitute(terms, (poi_name,), poi), log_jacobian])

    @cached_property
    def _gradient_program(self) -> Program:
        """Gives the log-density, then its gradient."""
        return build_gradient_program(
            self._graph, self.layout.names, self.integrand.likelihood.column_slices
        )

    @cached_property
    def _hessian_program(self) -> Program:
        """Gives the same outputs, and the Hessian as its Jacobian."""
        return build_hessian_program(
            self._graph, self.layout.names, self.integrand.likelihood.column_slices
        )

    # Changes of variables

    def convert_to_natural(self, points: Floats) -> Floats:
        """Map rows of points of the target to points of the likelihood."""
        return self.integrand.convert_to_natural(self.to_integrand_points(points))

    def to_integrand_points(self, points: Floats) -> Floats:
        """Map rows of points of the target to points of the integrand."""
        points = self._replace_t_with_poi(points)
        return self.funnels.map_forward(points) if self.funnels else points

    def _replace_t_with_poi(self, points: Floats) -> Floats:
        """Return a copy of ``points`` with the POI in the column of t."""
        t = points[:, self.layout.poi_index]
        poi_values = self._fixed_poi if self.axis is None else self.axis.to_x(t)
        return self.layout.build_points(poi_values, points[:, self.layout.nuisance_indices])

    def add_funnel_transform(self, funnels: FunnelTransform) -> TargetDensity:
        """Return a copy that samples in the variables of ``funnels``."""
        return TargetDensity(self.integrand, self.axis, self._fixed_poi, funnels)

    def standardize_pivots(self, points: Floats, source: TargetDensity | None = None) -> Floats:
        """Map points of ``source``, by default the target without `funnels`, to this target."""
        mapped = source.to_integrand_points(points) if source else self._replace_t_with_poi(points)
        if self.funnels:
            mapped = self.funnels.map_backward(mapped)
        layout = self.layout
        return layout.build_points(points[:, layout.poi_index], mapped[:, layout.nuisance_indices])

    @property
    def additive_indices(self) -> Ints:
        """The variables that are logarithms of a parameter that tends to add to a rate.

        These are a POI with a lower bound, and nonnegative parameters with a flat base prior.
        """
        integrand = self.integrand
        is_additive = np.zeros(len(self.layout.names), dtype=bool)
        is_additive[self.layout.poi_index] = self.axis is not None and self.axis.lower > -math.inf
        is_additive[self.layout.nuisance_indices] = [
            low >= 0 and get_prior_exponent(parameter) == 0
            for parameter, low in zip(integrand.parameters, integrand.transform.low, strict=True)
        ]
        return np.flatnonzero(is_additive)

    # The density

    def compute_log_densities(
        self, points: Floats, data: Floats, sampling_prior: SamplingPrior | None
    ) -> Floats:
        """Compute the unnormalized log-density at points of the target.

        Parameters
        ----------
        points : ndarray, shape (point_count, dimension)
            The rows (t, u).
        data : ndarray, shape (column_count,)
            The data.
        sampling_prior : SamplingPrior or None
            The prior of the POI; None for a flat one.

        Returns
        -------
        ndarray, shape (point_count,)
            The log-densities, with −∞ in place of NaN.
        """
        log_priors = sampling_prior(points[:, self.layout.poi_index]) if sampling_prior else 0.0
        log_densities = self._gradient_program(points, data)[:, 0] + log_priors
        return np.where(np.isnan(log_densities), -np.inf, log_densities)

    def build_log_density(
        self, data: Floats, whitening: Whitening | ModeFolding, sampling_prior: SamplingPrior | None
    ) -> LogDensity | NativeDensity:
        """Build the density that `run_nuts` samples.

        Parameters
        ----------
        data : ndarray, shape (column_count,)
            The data.
        whitening : Whitening or ModeFolding
            The map from the sampler's variables z to points of the target.
        sampling_prior : SamplingPrior or None
            The prior of the POI; None for a flat one.

        Returns
        -------
        NativeDensity or callable
            The log-density in z with its gradient. It is a Python function for a `ModeFolding`,
            or if the program cannot run without Python.
        """
        if isinstance(whitening, Whitening) and (
            program_arrays := self._gradient_program.kernel_arrays
        ):
            prior = sampling_prior or SamplingPrior(np.empty(0), np.empty(0))
            arrays = (np.ascontiguousarray(data), *whitening.kernel_arrays, *prior.kernel_arrays)
            return NativeDensity((*program_arrays, *arrays))
        evaluate_program = self._gradient_program.bind_data(data)
        poi_index = self.layout.poi_index

        def evaluate_with_prior(point: Floats) -> Floats:
            outputs = evaluate_program(point).copy()
            if sampling_prior:
                t = point[poi_index : poi_index + 1]
                log_prior, derivative = sampling_prior.evaluate_with_derivatives(t)[0]
                outputs[0] += log_prior
                outputs[1 + poi_index] += derivative
            return outputs

        return whitening.build_log_density(evaluate_with_prior)

    # The normal approximation

    @cached_property
    def _is_logarithmic(self) -> Bools:
        """Which variables are logarithms or logits. t counts as one."""
        is_logarithmic = np.ones(len(self.layout.names), dtype=bool)
        is_logarithmic[self.layout.nuisance_indices] = self.integrand.transform.is_logarithmic
        return is_logarithmic

    def find_conditional_mode(self, start: Floats, data: Floats) -> tuple[Floats, float, Floats]:
        """Maximize the density over u at fixed t.

        Parameters
        ----------
        start : ndarray, shape (dimension,)
            A point of the target, which also sets t.
        data : ndarray, shape (column_count,)
            The data.

        Returns
        -------
        point : ndarray, shape (dimension,)
            The mode. With too many variables for a dense Hessian, only a feasible start.
        log_density : float
            The log-density there, without a prior of the POI.
        precision : ndarray, shape (dimension, dimension)
            The negative Hessian, with its diagonal made positive.
        """
        integrand, nuisances = self.integrand, self.layout.nuisance_indices
        points = start[None].copy()
        if not self._gradient_program(points, data)[0, 0] > -np.inf:
            feasible_points = integrand.find_feasible_points(self.to_integrand_points(points))
            points[:, nuisances] = feasible_points[:, nuisances]

        @cache
        def soften_data() -> Floats:
            # Raise empty bins to one count (see `clip_counts_to_one`), except where the rate is 0.
            count_mask = integrand.likelihood.poisson_mask
            count_mask[count_mask] = (
                integrand.compute_rates(self.to_integrand_points(points))[0] > 0
            )
            return clip_counts_to_one(data, count_mask)

        def compute_derivatives(
            trials: Floats, _: Ints, is_softened: bool
        ) -> tuple[Floats, Floats]:
            return self._hessian_program.evaluate_with_jacobian(
                trials, soften_data() if is_softened else data
            )

        labels = np.zeros(1, dtype=np.intp)
        if len(start) <= MAX_HESSIAN_PARAMETERS:
            fixed_count = nuisances.start  # t precedes u, and is not optimized
            points, hessians = find_integrand_peaks(
                compute_derivatives,
                self._is_logarithmic,
                points,
                labels,
                fixed_count,
                _MODE_TOLERANCE,
            )
        else:
            _, hessians = compute_derivatives(points, labels, False)
        log_density = float(self._gradient_program(points, data)[0, 0])
        precision = -np.nan_to_num(hessians[0], posinf=0.0, neginf=0.0)
        diagonal = np.abs(np.diagonal(precision)) + _LOGARITHMIC_PRECISION * self._is_logarithmic
        np.fill_diagonal(precision, np.where(diagonal > 0, diagonal, 1.0))
        return points[0], log_density, precision

    def compute_laplace_approximation(self, start: Floats, data: Floats) -> tuple[Floats, float]:
        """Return the mode at the t of ``start``, and Laplace's estimate of ln ∫ density du."""
        point, log_density, precision = self.find_conditional_mode(start, data)
        factor = self._compute_nuisance_factor(precision)
        log_volume = Whitening(point[self.layout.nuisance_indices], factor).log_volume
        return point, log_density + log_volume + len(factor) * 0.5 * math.log(2 * math.pi)

    def build_whitening(
        self, start: Floats, data: Floats, t_width: float | None = None
    ) -> Whitening:
        """Build a whitening from the Hessian at the conditional mode.

        Parameters
        ----------
        start : ndarray, shape (dimension,)
            A point of the target, whose t is the center of the posterior.
        data : ndarray, shape (column_count,)
            The data.
        t_width : float, optional
            The posterior's standard deviation in t. The default is that from the Hessian, but at
            most 1.

        Returns
        -------
        Whitening
            In it, t depends on one component of z, and u follows its conditional mode.
        """
        poi, nuisances = self.layout.poi_index, self.layout.nuisance_indices
        point, _, precision = self.find_conditional_mode(start, data)
        nuisance_factor = self._compute_nuisance_factor(precision)
        is_dense = nuisance_factor.ndim == 2
        # For the precision P and F Fᵀ = P_uu⁻¹, couplings = Fᵀ P_ut. The marginal precision of t is
        # then P_tt − |couplings|², and the mode of u moves by −F · couplings per unit t.
        couplings = nuisance_factor.T @ precision[nuisances, poi] if is_dense else np.zeros(1)
        if t_width is None:
            t_width = max(precision[poi, poi] - couplings @ couplings, 1.0) ** -0.5
        if not is_dense:
            return Whitening(point, self.layout.build_points(t_width, nuisance_factor))
        factor = np.zeros_like(precision)
        factor[poi, poi] = t_width
        factor[nuisances, nuisances] = nuisance_factor
        factor[nuisances, poi] = -t_width * nuisance_factor @ couplings
        return Whitening(point, factor)

    def _compute_nuisance_factor(self, precision: Floats) -> Floats:
        """Return a square root of the covariance of u at fixed t; for very many, its diagonal."""
        nuisances = self.layout.nuisance_indices
        if len(precision) > MAX_HESSIAN_PARAMETERS:
            return 1 / np.sqrt(np.diagonal(precision)[nuisances])

        def compute_inverse_roots(eigenvalues: Floats) -> Floats:
            replacements = np.maximum(np.abs(eigenvalues), _FALLBACK_EIGENVALUE)
            return np.where(eigenvalues > _MIN_EIGENVALUE, eigenvalues, replacements) ** -0.5

        scaled_precision, widths = scale_to_unit_diagonal(precision[nuisances, nuisances])
        return widths[:, None] * transform_eigenvalues(scaled_precision, compute_inverse_roots)
