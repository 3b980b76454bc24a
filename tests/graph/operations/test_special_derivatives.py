"""Derivatives of special functions against closed forms and integrals, also in their tails."""

import numpy as np
import pytest
from scipy import integrate, special, stats

from bayesnuis.graph import expression as ex
from bayesnuis.graph.backends.program import build_gradient_program


def compute_gradient(name, *operands):
    names = "abc"[: len(operands)]
    graph = ex.apply_elementwise(name, *map(ex.parameters, names))
    return build_gradient_program(graph, names, {})(np.array(operands, dtype=float))[0, 1:]


@pytest.mark.parametrize("shape", [0.05, 1.0, 3.5, 400.0])
@pytest.mark.parametrize("tail_probability", [0.4, 1e-3, 1e-9])
@pytest.mark.parametrize("name", ["gammainc", "gammaincc"])
def test_incomplete_gamma_gradient_matches_integral_of_score(name, shape, tail_probability):
    """The derivative in the shape is the integral of ln t − ψ(shape) over the tail."""
    distribution = stats.gamma(shape)
    quantile, sign = (special.gammaincinv, 1) if name == "gammainc" else (special.gammainccinv, -1)
    x = quantile(shape, tail_probability)

    def compute_score(fraction):
        return np.log(quantile(shape, fraction * tail_probability)) - special.psi(shape)

    mean_score, _ = integrate.quad(compute_score, 0, 1, epsabs=0, epsrel=1e-10)
    expected = [tail_probability * mean_score, sign * distribution.pdf(x)]

    # The truncation error is (10⁻³ ln p)⁴ / 30, which is 6e-9 at p = 1e-9.
    assert compute_gradient(name, shape, x) == pytest.approx(expected, rel=2e-8, abs=0)


@pytest.mark.parametrize("shape", [0.05, 1.0, 3.5, 40.0])
@pytest.mark.parametrize("x", [0.6, 0.9])
def test_incomplete_beta_gradient_matches_power_law(shape, x):
    """I(a, 1, x) = xᵃ, and I(1, b, 1 − x) = 1 − xᵇ."""
    shape_derivative, density = x**shape * np.log(x), shape * x ** (shape - 1)

    first_gradient = compute_gradient("betainc", shape, 1.0, x)
    second_gradient = compute_gradient("betainc", 1.0, shape, 1 - x)

    assert first_gradient[[0, 2]] == pytest.approx([shape_derivative, density], rel=1e-9)
    assert second_gradient[1:] == pytest.approx([-shape_derivative, density], rel=1e-9, abs=1e-11)


@pytest.mark.parametrize("x", [-30.0, -0.5, 0.0, 2.0])
@pytest.mark.parametrize("order", [0, 1])
def test_bessel_derivative_matches_scipy(order, x):
    derivative = special.ivp(order, x)
    scaled_derivative = np.exp(-abs(x)) * (derivative - np.sign(x) * special.iv(order, x))

    assert compute_gradient(f"i{order}", x)[0] == pytest.approx(derivative, rel=1e-13)
    assert compute_gradient(f"i{order}e", x)[0] == pytest.approx(scaled_derivative, rel=1e-11)
