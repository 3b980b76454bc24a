"""The distribution of a measurement with asymmetric errors.

The density is exp(−(θ − y)² / 2σ²) / (√(π/2) (σ_below + σ_above)), where σ is σ_below if θ < y and
σ_above otherwise. `standard.Family` documents the methods.
"""

import math

import numpy as np

from bayesnuis.graph import expression as ex
from bayesnuis.graph.expression import Expr, apply_elementwise
from bayesnuis.likelihood.families.standard import Family
from bayesnuis.numerics.arrays import Floats


class SplitNormalFamily(Family):
    """Two halves of normal densities, joined at their mode: RooFit's ``RooBifurGauss``.

    Arguments: the true value θ, and the constant widths that apply where θ is below and above
    the measured value y.
    """

    name = "split normal"

    def build_log_terms(self, y: Expr, *arguments: Expr) -> Expr:
        theta, sigma_below, sigma_above = arguments
        pull = (theta - y) / ex.where(apply_elementwise("less", theta, y), sigma_below, sigma_above)
        return -0.5 * (pull * pull)

    def build_log_constant(self, y: Expr, *arguments: Expr) -> Expr:
        _, sigma_below, sigma_above = arguments
        return -ex.log(math.sqrt(math.pi / 2) * (sigma_below + sigma_above))

    def build_information(self, *arguments: Expr) -> list[tuple[Expr, Expr]]:
        theta, sigma_below, sigma_above = arguments
        return [(theta, 1.0 / (sigma_below * sigma_above))]

    def build_asimov_values(self, *arguments: Expr) -> Expr:
        """Return the mode, because a fit to Asimov data must recover the true value."""
        theta, _, _ = arguments
        return theta

    def draw_values(self, rng: np.random.Generator, *arguments: Floats) -> Floats:
        theta, sigma_below, sigma_above = arguments
        # Select a side with a probability proportional to its width, then draw a half-normal.
        is_theta_below = rng.random(theta.shape) * (sigma_below + sigma_above) < sigma_below
        signed_sigma = np.where(is_theta_below, sigma_below, -sigma_above)
        return theta + signed_sigma * np.abs(rng.standard_normal(theta.shape))


SPLIT_NORMAL = SplitNormalFamily()
