"""The distribution that subsidiary data give the nuisance parameters, as a map of normal deviates.

It is centered on the fit to the subsidiary data and has that fit's covariance. No base prior
enters. A parameter with a normal or log-normal measurement keeps that shape. One that counts
determine is gamma-distributed, in the Wilson–Hilferty approximation, with its estimate as the mean.
A Gaussian copula correlates the parameters.

The *subsidiary* data are the auxiliary measurements and the control regions; see `toys.subsidiary`.
The *deviates* are independent standard normal variables, one for each parameter that those data
constrain. A *base prior* is the prior of a parameter before its measurement.
"""

from dataclasses import dataclass

import numpy as np

from bayesnuis.fitting import fit as fits
from bayesnuis.graph import expression as ex
from bayesnuis.graph import structure
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.numerics.arrays import Bools, Floats, Ints
from bayesnuis.toys.subsidiary import LikelihoodSplit

# A correlation matrix with a smaller eigenvalue leaves a direction unconstrained.
_MIN_EIGENVALUE = 1e-7
# The Wilson–Hilferty approximation degenerates at a relative standard deviation of 3.
_MAX_GAMMA_RELATIVE_SIGMA = 2.0
# This keeps the deviate of a parameter on its bound finite.
_MAX_DEVIATE = 1e3
# The exponential of a larger number is close to overflow.
_MAX_EXPONENT = 700


@dataclass(frozen=True)
class NuisanceDensity:
    """The distribution of the constrained parameters, for each row of a batch of data.

    Attributes
    ----------
    indices : ndarray, shape (deviate_count,)
        The indices of the constrained parameters.
    center, sigma : ndarray, shape (row_count, 1, deviate_count)
        The location and the standard deviation of each parameter.
    correlation_root, inverse_root : ndarray, shape (row_count, deviate_count, deviate_count)
        The symmetric square root of each correlation matrix, and its inverse. They are ``None``
        for independent parameters.
    is_lognormal, is_gamma : ndarray of bool, shape (deviate_count,)
        The shape of each parameter's distribution. The others are normal.
    lower, upper : ndarray, shape (deviate_count,)
        The bounds to which the parameters are clipped.
    is_valid : ndarray of bool, shape (row_count,)
        Whether the fit converged and constrains every direction.
    """

    indices: Ints
    center: Floats
    sigma: Floats
    correlation_root: Floats | None
    inverse_root: Floats | None
    is_lognormal: Bools
    is_gamma: Bools
    lower: Floats
    upper: Floats
    is_valid: Bools

    @property
    def estimates(self) -> Floats:
        """The fit to the subsidiary data, shape (row_count, 1, deviate_count)."""
        return np.clip(self.center, self.lower, self.upper)

    @property
    def center_deviates(self) -> Floats:
        """The deviates at which `build_points` gives ``center``; non-zero for gamma shapes."""
        relative_sigma = self.sigma / np.where(self.center > 0, self.center, np.inf)
        deviates = self.is_gamma * np.minimum(relative_sigma, _MAX_GAMMA_RELATIVE_SIGMA) / 3
        return deviates if self.inverse_root is None else deviates @ self.inverse_root

    def _compute_relative_sigma(self, mask: Bools) -> Floats:
        """Return sigma / center of the parameters in ``mask``; 0 unless the center is positive."""
        center = self.center[..., mask]
        return self.sigma[..., mask] / np.where(center > 0, center, np.inf)

    def build_points(self, base_points: Floats, deviates: Floats) -> Floats:
        """Map independent standard normal deviates to points.

        Parameters
        ----------
        base_points : ndarray, shape (row_count, 1 or draw_count, parameter_count)
            The values of the parameters that are not in ``indices``.
        deviates : ndarray
            They broadcast to the shape (row_count, draw_count, deviate_count).

        Returns
        -------
        ndarray, shape (row_count, draw_count, parameter_count)
        """
        if self.correlation_root is not None:
            deviates = deviates @ self.correlation_root
        values = self.center + self.sigma * deviates
        if self.is_lognormal.any():
            mask = self.is_lognormal
            exponents = self._compute_relative_sigma(mask) * deviates[..., mask]
            factors = np.exp(np.minimum(exponents, _MAX_EXPONENT))
            values[..., mask] = self.center[..., mask] * factors
        if self.is_gamma.any():
            # Wilson–Hilferty: the cube root of a gamma variable is nearly normal.
            mask = self.is_gamma
            widths = np.minimum(self._compute_relative_sigma(mask), _MAX_GAMMA_RELATIVE_SIGMA) / 3
            cube_roots = 1 - widths**2 + widths * deviates[..., mask]
            values[..., mask] = self.center[..., mask] * (cube_roots * cube_roots * cube_roots)
        points = np.broadcast_to(base_points, (*values.shape[:2], base_points.shape[-1])).copy()
        points[..., self.indices] = np.clip(values, self.lower, self.upper)
        return points

    def compute_deviates(self, points: Floats) -> Floats:
        """Invert `build_points`, giving deviates relative to `center_deviates`.

        Parameters
        ----------
        points : ndarray, shape (row_count, point_count, parameter_count)

        Returns
        -------
        ndarray, shape (row_count, point_count, deviate_count)
        """
        values = points[..., self.indices]
        with np.errstate(all="ignore"):
            widths = np.minimum(self.sigma / self.center, _MAX_GAMMA_RELATIVE_SIGMA) / 3
            ratios = values / self.center
            deviates = np.select(
                [self.is_lognormal, self.is_gamma],
                [np.log(ratios) * self.center / self.sigma, (np.cbrt(ratios) - 1) / widths],
                default=(values - self.center) / self.sigma,
            )
        deviates = np.nan_to_num(deviates, posinf=0.0, neginf=0.0).clip(-_MAX_DEVIATE, _MAX_DEVIATE)
        return deviates if self.inverse_root is None else deviates @ self.inverse_root


def _classify_shapes(
    likelihood: Likelihood, subsidiary: Likelihood, indices: Ints
) -> tuple[Bools, Bools]:
    """Return which of the parameters at ``indices`` are log-normal, and which are gamma."""
    continuous_arguments = [
        argument
        for observation in subsidiary.observations
        if not observation.family.is_discrete
        for argument in observation.arguments
    ]
    continuous_names = structure.collect_parameter_names(continuous_arguments)
    continuous_names |= structure.collect_parameter_names([subsidiary.penalty])
    parameters = [likelihood.parameters[index] for index in indices]
    is_measured_in_log = [
        parameter.measured is not None
        and any(node.op == "exp" for node in ex.sort_topologically([parameter.measured]))
        for parameter in parameters
    ]
    # A parameter in [0, 1] is a binomial probability, which is not skewed like a rate.
    is_gamma = [
        parameter.name not in continuous_names and parameter.lower >= 0 and parameter.upper != 1
        for parameter in parameters
    ]
    is_non_negative = subsidiary.lower[indices] >= 0
    return is_non_negative & is_measured_in_log, np.array(is_gamma)


def _factor_correlations(scaled_precision: Floats) -> tuple[Floats, Floats, Floats, Bools]:
    """Factor the correlation matrix of each precision matrix with a unit diagonal.

    Returns
    -------
    correlation_root, inverse_root : ndarray, shape (row_count, deviate_count, deviate_count)
        The symmetric square root of the correlation matrix, and its inverse.
    sigma_ratios : ndarray, shape (row_count, deviate_count)
        The marginal standard deviations, divided by the conditional ones.
    has_full_rank : ndarray of bool, shape (row_count,)
    """
    eigenvalues, vectors = np.linalg.eigh(scaled_precision)
    has_full_rank = eigenvalues[:, 0] > _MIN_EIGENVALUE
    eigenvalues = np.maximum(eigenvalues, _MIN_EIGENVALUE)
    # Invert the precision, and rescale the inverse to a unit diagonal.
    covariance = (vectors / eigenvalues[:, None]) @ vectors.mT
    sigma_ratios = np.sqrt(np.diagonal(covariance, axis1=1, axis2=2))
    correlation = covariance / sigma_ratios[:, :, None] / sigma_ratios[:, None, :]

    eigenvalues, vectors = np.linalg.eigh(correlation)
    factors = np.sqrt(np.maximum(eigenvalues, _MIN_EIGENVALUE**2))[:, None]
    correlation_root = (vectors * factors) @ vectors.mT
    inverse_root = (vectors / factors) @ vectors.mT
    return correlation_root, inverse_root, sigma_ratios, has_full_rank


def fit_nuisance_density(
    likelihood: Likelihood, split: LikelihoodSplit, data: Floats, start: Floats
) -> NuisanceDensity:
    """Fit the subsidiary part of each row of data, and return the implied distribution.

    Parameters
    ----------
    likelihood : Likelihood
        The full likelihood.
    split : LikelihoodSplit
        Its division into signal and subsidiary parts.
    data : ndarray, shape (row_count, column_count)
    start : ndarray, shape (parameter_count,)
        The start values of parameters without a measured value, and the fallback for the others.

    Returns
    -------
    NuisanceDensity
        One distribution for each row. Its ``is_valid`` marks the rows that have a usable one.
    """
    subsidiary = split.subsidiary
    subsidiary_data = data[:, split.subsidiary_mask]
    indices = np.flatnonzero(split.constrained_mask)
    # Fit the constrained parameters to the subsidiary data, and take the curvature there.
    measured = likelihood.compute_measured_values(data)
    is_measured = split.constrained_mask & ~np.isnan(measured)
    start_points = [np.where(is_measured, measured, start), start]
    fit_result = fits.maximize_likelihood(
        subsidiary, subsidiary_data, start_points, ~split.constrained_mask
    )
    outputs, hessians = subsidiary.hessian_program.evaluate_with_jacobian(
        fit_result.point, subsidiary_data
    )
    gradients = outputs[:, 1:][:, indices]  # output 0 is ln L
    precision = -np.nan_to_num(hessians[:, indices][:, :, indices], posinf=0, neginf=0)
    center = fit_result.point[:, indices]
    lower, upper = subsidiary.lower[indices], subsidiary.upper[indices]
    is_lognormal, is_gamma = _classify_shapes(likelihood, subsidiary, indices)

    # An empty sideband gives a rate of exactly 0, which is the conservative value for a limit.
    diagonal = np.diagonal(precision, axis1=1, axis2=2)
    is_fixed = (is_gamma & (center == 0)) | ((diagonal <= 0) & (center == lower))
    is_valid = fit_result.converged & ((diagonal > 0) | is_fixed).all(axis=1)
    conditional_sigma = 1 / np.sqrt(np.where(is_fixed | (diagonal <= 0), np.inf, diagonal))

    # Scale the precision to a unit diagonal. Off-diagonal elements then give the correlations, and
    # turn the conditional standard deviations into marginal ones.
    identity = np.eye(len(indices))
    scaled_precision = precision * conditional_sigma[:, :, None] * conditional_sigma[:, None, :]
    scaled_precision = np.where(identity == 1, 1.0, scaled_precision)
    sigma = conditional_sigma
    correlation_root = inverse_root = None
    if (scaled_precision != identity).any():
        correlation_root, inverse_root, sigma_ratios, has_full_rank = _factor_correlations(
            scaled_precision
        )
        sigma = conditional_sigma * sigma_ratios
        is_valid &= has_full_rank

    # A normal measurement may lie beyond a bound. The distribution is then centered there.
    is_clipped = ((center == lower) | (center == upper)) & ~(is_lognormal | is_gamma)
    newton_steps = np.nan_to_num(gradients * conditional_sigma**2)
    center = np.where(is_clipped, center + newton_steps, center)
    return NuisanceDensity(
        indices,
        center[:, None],
        sigma[:, None],
        correlation_root,
        inverse_root,
        is_lognormal,
        is_gamma,
        lower,
        upper,
        is_valid,
    )
