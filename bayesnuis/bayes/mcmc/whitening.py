"""The map from the sampler's variables z, which are nearly standard normal, to target points.

NUTS with a diagonal mass matrix is efficient only if the variables are roughly uncorrelated.
`Whitening` starts from the Hessian at the mode, and is refitted to the draws of pilot runs.

A *point of the target* is a point in the posterior's unbounded variables; see `target`. A *pilot
run* is a short run of NUTS to tune on.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from bayesnuis.bayes.mcmc.callbacks import LogDensity
from bayesnuis.bayes.mcmc.kernels import unwhiten_rows, whiten_density
from bayesnuis.numerics.arrays import Floats, Ints

_MIN_SCALE_UPDATE = 1e-6  # keeps the factor invertible if a chain did not move
# Measured correlations have the weight of their draws, and the identity this many per variable.
_SHRINKAGE_DRAWS_PER_VARIABLE = 10
_MIN_RIDGE_RATIO = 3  # of the marginal to the conditional width of the POI


@dataclass(frozen=True)
class Whitening:
    """The affine map v = center + factor · z, optionally followed by a softplus transform.

    The softplus transform replaces a variable v that is the log of a parameter by
    offset + ln softplus(v). The parameter is then linear in z above exp(offset), so a ridge such
    as signal + background = n stays straight.

    Attributes
    ----------
    center : ndarray, shape (dimension,)
        The value of v at z = 0.
    factor : ndarray, shape (dimension, dimension) or (dimension,)
        A square root of the covariance of v. For very many variables, only a diagonal.
    softplus_indices : ndarray of int, shape (softplus_count,)
        The variables with a softplus transform.
    softplus_offsets : ndarray, shape (softplus_count,)
        Their offsets.
    """

    center: Floats
    factor: Floats
    softplus_indices: Ints = field(default_factory=lambda: np.empty(0, dtype=np.intp))
    softplus_offsets: Floats = field(default_factory=lambda: np.empty(0))

    @cached_property
    def kernel_arrays(self) -> tuple[Floats, Floats, Ints, Floats]:
        """The fields as `kernels` takes them: contiguous, and with `factor` flattened."""
        return (
            np.array(self.center, dtype=float),
            np.array(self.factor, dtype=float, order="C").reshape(-1),
            np.array(self.softplus_indices, dtype=np.intp),
            np.array(self.softplus_offsets, dtype=float),
        )

    def _unwhiten_with_terms(self, z: Floats) -> tuple[Floats, Floats]:
        """Return the points for ``z``, shape (..., dimension), and terms of `unwhiten_rows`."""
        rows = np.ascontiguousarray(z, dtype=float).reshape(-1, len(self.center))
        points = np.empty_like(rows)
        softplus_terms = np.empty((len(rows), 2 * len(self.softplus_indices)))
        unwhiten_rows(rows, *self.kernel_arrays, points, softplus_terms)
        return points.reshape(z.shape), softplus_terms

    def _get_softplus_derivatives(self, softplus_terms: Floats) -> Floats:
        """Return the derivatives of ln softplus(v), shape (row_count, softplus_count)."""
        return softplus_terms[:, : len(self.softplus_indices)]

    def unwhiten_points(self, z: Floats) -> Floats:
        """Map ``z``, shape (..., dimension), to points of the target."""
        return self._unwhiten_with_terms(z)[0]

    def _invert_softplus(self, points: Floats) -> Floats:
        """Return the v of points of the target."""
        softplus = np.exp(points[..., self.softplus_indices] - self.softplus_offsets)
        v = points.copy()
        v[..., self.softplus_indices] = softplus + np.log(-np.expm1(-softplus))
        return v

    def whiten_points(self, points: Floats) -> Floats:
        """Map points of the target, shape (point_count, dimension), to z."""
        offsets = self._invert_softplus(points) - self.center
        if self.factor.ndim == 1:
            return offsets / self.factor
        return np.linalg.solve(self.factor, offsets.T).T.astype(float)

    @property
    def log_volume(self) -> float:
        """ln |det factor|."""
        if self.factor.ndim == 1:
            return float(np.log(self.factor).sum())
        return float(np.linalg.slogdet(self.factor)[1])

    def compute_log_densities(
        self, z: Floats, compute_log_target: Callable[[Floats], Floats]
    ) -> Floats:
        """Return the log-density of each row of ``z``, given a function for that of points."""
        points, softplus_terms = self._unwhiten_with_terms(z)
        log_jacobians = np.log(self._get_softplus_derivatives(softplus_terms)).sum(axis=1)
        return compute_log_target(points) + self.log_volume + log_jacobians

    def build_log_density(self, evaluate_target: Callable[[Floats], Floats]) -> LogDensity:
        """Build the log-density of z with its gradient, without the constant `log_volume`.

        ``evaluate_target`` maps one point to a new array: the log-density, then its gradient.
        """
        _, factor, indices, _ = self.kernel_arrays

        def evaluate_whitened(z: Floats) -> tuple[float, Floats]:
            point, softplus_terms = self._unwhiten_with_terms(z)
            outputs, gradient = evaluate_target(point), np.empty(len(z))
            log_density = whiten_density(outputs, factor, indices, softplus_terms[0], gradient)
            return log_density, gradient

        return evaluate_whitened

    def fit_to_draws(self, z: Floats) -> Whitening:
        """Return the whitening that standardizes the draws ``z``, shape (draw_count, dimension).

        Their correlations are shrunk towards 0, more so if there are few draws per variable.
        """
        draw_count, dimension = z.shape
        # The center is a value of v, so it is mapped without the softplus transform.
        center = Whitening(self.center, self.factor).unwhiten_points(z.mean(axis=0))
        factor = self.factor * np.maximum(z.std(axis=0), _MIN_SCALE_UPDATE)
        if factor.ndim == 2:
            weight = draw_count / (draw_count + _SHRINKAGE_DRAWS_PER_VARIABLE * dimension)
            correlation = np.nan_to_num(np.corrcoef(z, rowvar=False).reshape(dimension, dimension))
            shrunk = weight * correlation + (1 - weight) * np.eye(dimension)
            factor = factor @ np.linalg.cholesky(shrunk)
        return Whitening(center, factor, self.softplus_indices, self.softplus_offsets)

    def has_ridge(self, index: int) -> bool:
        """Return whether variable ``index`` is much narrower given the others than marginally."""
        if self.factor.ndim == 1:
            return False
        # The covariance is F Fᵀ for the factor F, so the precision is F⁻ᵀ F⁻¹.
        inverse_conditional_width = np.linalg.norm(np.linalg.inv(self.factor)[:, index])
        marginal_width = np.linalg.norm(self.factor[index])
        return bool(inverse_conditional_width * marginal_width > _MIN_RIDGE_RATIO)

    def add_softplus_transform(self, indices: Ints, points: Floats) -> Whitening:
        """Return a copy with a softplus transform of ``indices``, fitted to the draws ``points``.

        `factor` must be a matrix. The transform turns from logarithmic to linear one conditional
        standard deviation above the bound, so that the curved part of a ridge is short.
        """
        conditional_widths = 1 / np.linalg.norm(np.linalg.inv(self.factor), axis=0)[indices]
        offsets = self.center[indices] + np.log(np.minimum(conditional_widths, 1.0))
        transformed = dataclasses.replace(self, softplus_indices=indices, softplus_offsets=offsets)
        # Choose the center and the factor in the new v so that, at z = 0, the map keeps its value
        # and its derivative.
        center = transformed._invert_softplus(self.center)
        transformed = dataclasses.replace(transformed, center=center)
        _, softplus_terms = transformed._unwhiten_with_terms(np.zeros(len(center)))
        row_scales = np.ones(len(center))
        row_scales[indices] = 1 / transformed._get_softplus_derivatives(softplus_terms)[0]
        transformed = Whitening(center, row_scales[:, None] * self.factor, indices, offsets)
        return transformed.fit_to_draws(transformed.whiten_points(points))
