"""Lets NUTS sample separate modes with their true weights, by mapping them onto one another.

Each mode k of the target p has a whitening x = T_k(z), and q is the mixture of their normal
densities with weights w. The folded density φ(z) Σ_k w_k p(T_k z)/q(T_k z), where φ is the
standard normal density, is unimodal if q is close to p. A draw of z from it, mapped by T_k with a
probability proportional to the k-th term, is an exact draw from p, however inaccurate q is. This
is the Warp-U transformation of Wang and Meng.

A *whitening* is an affine map from z, in which its mode is nearly standard normal. T_k z is called
the k-th *image* of z.
"""

from collections.abc import Callable, Sequence

import numpy as np

from bayesnuis.bayes.mcmc.callbacks import LogDensity
from bayesnuis.bayes.mcmc.whitening import Whitening
from bayesnuis.numerics.arrays import Floats

# Added to each mode's relative weight, so that q near a mode is never dominated by another's tail.
_MIN_MODE_WEIGHT = 1e-3


class ModeFolding:
    """A random map between z and a multimodal target, with the interface of `Whitening`.

    Parameters
    ----------
    modes : sequence of Whitening
        An affine whitening for each mode.
    compute_log_target : callable
        Returns ln p at points of shape (point_count, dimension).
    rng : numpy.random.Generator
        Selects the mode for each point that is mapped.

    Attributes
    ----------
    centers : ndarray, shape (mode_count, dimension)
        The center of each mode.
    factors : ndarray, shape (mode_count, dimension, dimension)
        The factor of each mode.
    center, factor : ndarray
        Those of the first mode.
    """

    def __init__(
        self,
        modes: Sequence[Whitening],
        compute_log_target: Callable[[Floats], Floats],
        rng: np.random.Generator,
    ) -> None:
        self._compute_log_target = compute_log_target
        self._rng = rng
        self.centers = np.array([mode.center for mode in modes])
        self.factors = np.array(
            [mode.factor if mode.factor.ndim == 2 else np.diag(mode.factor) for mode in modes]
        )
        self.center = self.centers[0]
        self.factor = self.factors[0]
        self._inverse_factors = np.linalg.inv(self.factors)
        log_volumes = np.array([mode.log_volume for mode in modes])
        log_masses = compute_log_target(self.centers) + log_volumes  # Laplace's approximation
        self._log_weights = np.log(np.exp(log_masses - log_masses.max()) + _MIN_MODE_WEIGHT)
        self._log_peak_densities = self._log_weights - log_volumes

    def compute_images(self, z: Floats) -> Floats:
        """Return T_k z for every mode k: shape (..., mode_count, dimension)."""
        return self.centers + np.einsum("kij,...j->...ki", self.factors, z)

    def _compute_mixture_terms(self, points: Floats) -> tuple[Floats, Floats]:
        """Return each mode's z for ``points``, and the log of that mode's term of q."""
        offsets = points[..., None, :] - self.centers
        z = np.einsum("kij,...kj->...ki", self._inverse_factors, offsets)
        return z, self._log_peak_densities - 0.5 * (z**2).sum(axis=-1)

    def _compute_folded_terms(
        self, z: Floats, compute_log_target: Callable[[Floats], Floats]
    ) -> tuple[Floats, Floats]:
        """Return the images of ``z``, and ln(w_k p/q) at each."""
        images = self.compute_images(z)
        log_p = compute_log_target(images.reshape(-1, z.shape[-1])).reshape(images.shape[:-1])
        _, log_mixture_terms = self._compute_mixture_terms(images)
        log_q = np.logaddexp.reduce(log_mixture_terms, axis=-1)
        return images, self._log_weights + log_p - log_q

    def _select_randomly(self, candidates: Floats, log_weights: Floats) -> Floats:
        """Select one mode's candidate for each point, by the Gumbel-max method."""
        indices = (log_weights + self._rng.gumbel(size=log_weights.shape)).argmax(axis=-1)
        return np.take_along_axis(candidates, indices[..., None, None], axis=-2)[..., 0, :]

    def unwhiten_points(self, z: Floats) -> Floats:
        """Map ``z``, shape (..., dimension), to points of the target, each by a random mode."""
        return self._select_randomly(*self._compute_folded_terms(z, self._compute_log_target))

    def whiten_points(self, points: Floats) -> Floats:
        """Map points of the target to z, each by a mode drawn in proportion to its term of q."""
        return self._select_randomly(*self._compute_mixture_terms(points))

    def compute_log_densities(
        self, z: Floats, compute_log_target: Callable[[Floats], Floats]
    ) -> Floats:
        """Return the log of the folded density at each row of ``z``."""
        _, log_terms = self._compute_folded_terms(z, compute_log_target)
        return np.logaddexp.reduce(log_terms, axis=-1) - 0.5 * (z**2).sum(axis=-1)

    def fit_to_draws(self, z: Floats) -> ModeFolding:
        """Return this folding unchanged: unlike a `Whitening`, it is not adapted."""
        return self

    def build_log_density(self, evaluate_target: Callable[[Floats], Floats]) -> LogDensity:
        """Build the folded log-density with its gradient. See `Whitening.build_log_density`."""

        def evaluate_folded(z: Floats) -> tuple[float, Floats]:
            images = self.compute_images(z)
            outputs = np.array([evaluate_target(image) for image in images])
            log_p, log_p_gradients = outputs[:, 0], outputs[:, 1:]
            whitened_images, log_mixture_terms = self._compute_mixture_terms(images)
            log_q = np.logaddexp.reduce(log_mixture_terms, axis=1)
            log_terms = np.where(log_p < np.inf, self._log_weights + log_p - log_q, -np.inf)
            log_sum = np.logaddexp.reduce(log_terms)

            # −∇ ln q at image k is the sum over modes j of F_j⁻ᵀ z_kj, weighted by j's fraction of
            # q there. F_j is the factor of mode j, and z_kj is image k whitened by mode j.
            responsibilities = np.exp(log_mixture_terms - log_q[:, None])
            minus_log_q_gradients = np.einsum(
                "kj,jil,kji->kl", responsibilities, self._inverse_factors, whitened_images
            )
            # Average the gradients of ln(p/q) over the images, mapping each to z by its F_kᵀ. The
            # normal density φ adds −z.
            fractions = np.exp(log_terms - log_sum)
            term_gradients = np.where(
                fractions[:, None] > 0, log_p_gradients + minus_log_q_gradients, 0.0
            )
            gradient = np.einsum("k,ki,kij->j", fractions, term_gradients, self.factors) - z
            return log_sum - 0.5 * z @ z, gradient

        return evaluate_folded
