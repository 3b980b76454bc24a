"""The simplified likelihood: a binned model whose background is given by its moments.

The background of each bin is a + b z + c z², where the z are correlated standard normal variables.
The coefficients a, b and c reproduce the given mean, covariance and third moments. The covariance
of b z is factorized as R Rᵀ, so that b z = R θ with independent standard normal parameters θ. These
are called *modes*, and the matrix R their *loadings*.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from bayesnuis import validation
from bayesnuis.errors import ModelError
from bayesnuis.likelihood.description import ModelDescription
from bayesnuis.models.histogram.model_builder import build_model
from bayesnuis.models.histogram.spec import (
    BinnedModelSpec,
    ChannelSpec,
    CorrelatedShift,
    Modifier,
    NormalConstraint,
    NormFactor,
    ParameterSpec,
    SampleSpec,
    name_bin_parameters,
)
from bayesnuis.models.model import Model
from bayesnuis.models.scalar_models import NumberOrSequence, OptionalBounds, format_model_options
from bayesnuis.numerics.arrays import Floats

# The factorization is dense: its memory is quadratic in the number of bins, and its time cubic.
MAX_CORRELATED_BIN_COUNT = 2000
# The description of a larger model has no source code, which would list the entire covariance.
_MAX_BIN_COUNT_FOR_CODE = 200
# The largest accepted difference between a correlation and its transpose.
_SYMMETRY_TOLERANCE = 1e-6
# A correlation matrix may have eigenvalues down to this through the rounding of a published table.
_MIN_EIGENVALUE = -1e-4
# Smaller eigenvalues of a correlation matrix are rounding errors of 0, and get no parameter.
_RANK_TOLERANCE = 1e-12

_INCOMPATIBLE_MOMENTS_MESSAGE = "no quadratic form has both this covariance and these third_moments"
_MODE_PARAMETER = ParameterSpec(
    "background mode", constraint=NormalConstraint(0.0, 1.0), has_generated_name=True
)


def simplified(
    n: NumberOrSequence,
    *,
    signal: NumberOrSequence,
    background: NumberOrSequence,
    covariance: Any,
    third_moments: NumberOrSequence | None = None,
    bounds: OptionalBounds = None,
    unit: str = "",
) -> Model:
    """Build the model n ~ Poisson(mu × signal + B) from the moments of the background B.

    This is the simplified likelihood of CMS NOTE-2017/001. The nuisance parameters ``theta[i]``
    are independent, and in units of standard deviations.

    Parameters
    ----------
    n : array_like, shape (bin_count,)
        The observed counts.
    signal : array_like, shape (bin_count,)
        The signal yields at ``mu`` = 1.
    background : array_like, shape (bin_count,)
        The mean of B.
    covariance : array_like, shape (bin_count, bin_count)
        The covariance of B, for at most 2000 bins. It may be singular.
    third_moments : array_like, shape (bin_count,), optional
        The third central moments of B, 0 by default. With them B is quadratic in the nuisance
        parameters, as in Buckley et al., JHEP 04 (2019) 064.
    bounds : (float or None, float or None), optional
        The range of the POI ``mu``, 0 to infinity by default. ``None`` is no bound.
    unit : str, default ""
        The POI's unit, for plots and reports.

    Returns
    -------
    Model
        The model with its observed data.

    Raises
    ------
    ModelError
        If the shapes differ, ``covariance`` is not symmetric and positive semi-definite, or no
        quadratic form has the given moments.
    """
    inputs = {"n": n, "signal": signal, "background": background, "third_moments": third_moments}
    arrays = {
        key: validation.validate_array(value, key)
        for key, value in inputs.items()
        if value is not None
    }
    bin_count = len(arrays["n"])
    for key, values in arrays.items():
        if len(values) != bin_count:
            raise ModelError(f"n has {bin_count} bins but {key} has {len(values)}")
    matrix = _validate_covariance(covariance, bin_count)
    spec = _build_spec(arrays, matrix)

    code = None
    if bin_count <= _MAX_BIN_COUNT_FOR_CODE:
        arguments = ", ".join(f"{key}={values.tolist()}" for key, values in arrays.items())
        options = format_model_options(bounds, unit)
        code = f"simplified({arguments}, covariance={matrix.tolist()}{options})"
    description = ModelDescription(
        f"simplified likelihood of {bin_count} bins",
        ("n ~ Poisson(mu × signal + background(theta)), in each bin",),
        code=code,
        unit=unit,
    )
    return build_model(spec, description, bounds)


def _build_spec(arrays: Mapping[str, Floats], covariance: Floats) -> BinnedModelSpec:
    """Return the specification for the validated arguments of `simplified`, by name."""
    bin_count = len(covariance)
    third_moments = arrays.get("third_moments", np.zeros(bin_count))
    quadratic_part, linear_covariance = _match_moments(covariance, third_moments)
    loadings = _factorize_covariance(linear_covariance, "third_moments" in arrays)
    loadings.flags.writeable = False

    mode_names = tuple(name_bin_parameters("theta", loadings.shape[1]))
    modifiers: tuple[Modifier, ...] = ()
    if mode_names:
        # With s = b z, the term c z² is (c / b²) s².
        variances = np.diagonal(linear_covariance)
        coefficients = np.divide(
            quadratic_part, variances, out=np.zeros(bin_count), where=variances > 0
        )
        modifiers = (CorrelatedShift(mode_names, loadings, tuple(coefficients.tolist())),)
    # The mean of a + b z + c z² is a + c.
    background_yields = tuple((arrays["background"] - quadratic_part).tolist())
    counts = tuple(
        validation.validate_count(count, "the count of 'bin'") for count in arrays["n"].tolist()
    )
    return BinnedModelSpec(
        channels=(ChannelSpec("bin", counts),),
        samples=(
            SampleSpec("signal", "bin", tuple(arrays["signal"].tolist()), (NormFactor("mu"),)),
            SampleSpec("background", "bin", background_yields, modifiers),
        ),
        parameters={
            "mu": ParameterSpec("normfactor", lower=0.0, initial_value=1.0),
            **dict.fromkeys(mode_names, _MODE_PARAMETER),
        },
        poi="mu",
    )


def _validate_covariance(covariance: Any, bin_count: int) -> Floats:
    """Return ``covariance`` as a finite, exactly symmetric matrix for ``bin_count`` bins."""
    if bin_count > MAX_CORRELATED_BIN_COUNT:
        raise ModelError(
            f"a covariance has at most {MAX_CORRELATED_BIN_COUNT} bins, got {bin_count}"
        )
    try:
        matrix = np.array(covariance, dtype=float, ndmin=2)
    except TypeError, ValueError:
        raise ModelError(
            f"covariance must be a matrix of numbers, got {covariance!r:.60}"
        ) from None
    if matrix.shape != (bin_count, bin_count) or not np.isfinite(matrix).all():
        raise ModelError(
            f"covariance must be {bin_count} × {bin_count} and finite, got shape {matrix.shape}"
        )
    validation.validate_non_negative(np.diagonal(matrix).min(), "a variance")
    sigma = np.sqrt(np.diagonal(matrix))
    if (np.abs(matrix - matrix.T) > _SYMMETRY_TOLERANCE * np.outer(sigma, sigma)).any():
        raise ModelError("covariance must be symmetric")
    return (matrix + matrix.T) / 2


def _match_moments(covariance: Floats, third_moments: Floats) -> tuple[Floats, Floats]:
    """Return c, and the covariance of b z, such that a + b z + c z² has these moments.

    For standard normal z and z′ with correlation ρ, the moments are variance = b² + 2c²,
    third = 6b²c + 8c³ and covariance = b b′ρ + 2c c′ρ².
    """
    bin_count = len(third_moments)
    if not third_moments.any():
        return np.zeros(bin_count), covariance
    variance = np.diagonal(covariance)
    skewed_mask = third_moments != 0
    # The skewness reaches its maximum √8 at b = 0, where the background is a scaled χ².
    invalid_mask = skewed_mask & (third_moments**2 >= 8 * variance**3)
    if invalid_mask.any():
        raise ModelError(
            f"the skewness of bin {invalid_mask.argmax()} must be below √8 in magnitude"
        )
    skewness = np.divide(third_moments, variance**1.5, out=np.zeros(bin_count), where=skewed_mask)
    # The trigonometric solution of the cubic equation third = 6 variance c − 4c³.
    c = np.sqrt(2 * variance) * np.sin(np.arcsin(skewness / math.sqrt(8)) / 3)
    b = np.sqrt(variance - 2 * c * c)
    # The root of the quadratic equation in ρ, in the form that is stable as c goes to 0.
    b_products = np.outer(b, b)
    discriminant = b_products * b_products + 8 * np.outer(c, c) * covariance
    if (discriminant < 0).any():
        raise ModelError(_INCOMPATIBLE_MOMENTS_MESSAGE)
    linear_covariance = np.divide(
        2 * covariance * b_products,
        b_products + np.sqrt(discriminant),
        out=np.zeros_like(b_products),
        where=b_products > 0,
    )
    return c, linear_covariance


def _factorize_covariance(covariance: Floats, has_third_moments: bool) -> Floats:
    """Return a matrix R with R Rᵀ = ``covariance``, and no more columns than its rank."""
    try:
        return np.linalg.cholesky(covariance).astype(float)
    except np.linalg.LinAlgError:
        pass
    # Cholesky fails for a singular or indefinite matrix. Use R = diag(sigma) V √Λ instead, from the
    # eigenvectors V and the positive eigenvalues Λ of the correlation matrix.
    sigma = np.sqrt(np.diagonal(covariance))
    scale = np.where(sigma > 0, sigma, 1.0)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / np.outer(scale, scale))
    if eigenvalues[0] < _MIN_EIGENVALUE:
        if has_third_moments:
            raise ModelError(_INCOMPATIBLE_MOMENTS_MESSAGE)
        raise ModelError(
            "covariance must be positive semi-definite, but its correlation matrix has "
            f"the eigenvalue {eigenvalues[0]:.3g}"
        )
    positive_mask = eigenvalues > _RANK_TOLERANCE
    return sigma[:, None] * eigenvectors[:, positive_mask] * np.sqrt(eigenvalues[positive_mask])
