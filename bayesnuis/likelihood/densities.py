"""Densities of one variable that need no model, which a user may pass as a prior.

`Power` and `CustomDensity` have one interface: ``support``, ``compute_log_density`` and
``format_label``. `build_univariate_density` converts user input to one of them.
"""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from bayesnuis import validation
from bayesnuis.errors import ModelError
from bayesnuis.numerics.arrays import Floats

# The labels of the power laws that have names, by exponent. The field takes the variable's name.
_POWER_LABEL_TEMPLATES = {0.0: "flat", -1.0: "1/{}", -0.5: "1/sqrt({})"}
# The cumulative probabilities of a SciPy distribution's breakpoints: median, ±1σ and both tails.
_BREAKPOINT_PROBABILITIES = (1e-9, 1e-3, 0.16, 0.5, 0.84, 1 - 1e-3, 1 - 1e-9)


@dataclass(frozen=True)
class Power:
    """The unnormalized density x^``exponent``, between optional cutoffs.

    Parameters
    ----------
    exponent : float
        0 gives a flat density, and −1 a density that is flat in ln x.
    low, high : float or None, default None
        The density is 0 below ``low`` and above ``high``. None means no cutoff.
    pooled : bool, default False
        For internal use. It marks a default base prior (the prior of a nuisance parameter before
        its measurement) that is flat in the sum of all parameters with this mark. `combine`
        computes its exponent again.

    Raises
    ------
    ModelError
        If ``exponent`` is not a number, or the cutoffs are not a valid range.

    Examples
    --------
    >>> Power(-0.5, high=20).format_label()
    '1/sqrt(mu) below 20'
    """

    exponent: float
    _: KW_ONLY
    low: float | None = None
    high: float | None = None
    pooled: bool = field(default=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        validation.validate_number(self.exponent, "the exponent")
        validation.validate_bounds((self.low, self.high))

    @property
    def support(self) -> tuple[float, float]:
        """The cutoffs, with ±∞ in place of None."""
        return validation.validate_bounds((self.low, self.high))

    def compute_log_density(self, x: Floats) -> Floats:
        """Compute ``exponent`` × ln x for an array ``x``. The caller applies `support`."""
        if self.exponent == 0:
            return np.zeros_like(x)
        with np.errstate(divide="ignore"):
            return self.exponent * np.log(x)

    def format_label(self, variable: str = "mu") -> str:
        """Format the density for tables, as a function of the parameter named ``variable``."""
        if self.exponent in _POWER_LABEL_TEMPLATES:
            label = _POWER_LABEL_TEMPLATES[self.exponent].format(variable)
        else:
            label = f"{variable}^{self.exponent:.4g}"
        if self.low is not None:
            label += f" above {self.low:g}"
        if self.high is not None:
            label += f" below {self.high:g}"
        return label


@dataclass(frozen=True)
class CustomDensity:
    """A user's log-density, or that of a frozen SciPy distribution.

    Attributes
    ----------
    function : callable
        The log-density. It may take arrays, or one float at a time.
    name : str
        The label for tables and error messages.
    support : tuple of float
        The range outside which the density is 0.
    breakpoints : tuple of float
        Values around which the density is known to have mass.
    """

    function: Callable[[Any], Any]
    name: str
    support: tuple[float, float] = (-math.inf, math.inf)
    breakpoints: tuple[float, ...] = ()

    def compute_log_density(self, x: Floats) -> Floats:
        """Compute the log-density at each element of ``x``.

        Parameters
        ----------
        x : ndarray
            Values of the variable, of any shape.

        Returns
        -------
        ndarray
            The log-density, with the shape of ``x``. The caller applies `support`.

        Raises
        ------
        ModelError
            If ``function`` raises an error or returns NaN.
        """
        with np.errstate(all="ignore"):
            try:
                values = np.broadcast_to(np.asarray(self.function(x), dtype=float), x.shape)
            except TypeError, ValueError:  # the function is not vectorized
                scalars = [self._evaluate_scalar(float(element)) for element in x.flat]
                values = np.array(scalars).reshape(x.shape)
        if np.isnan(values).any():
            raise ModelError(
                f"the prior {self.name} gives NaN at {x[np.isnan(values)][0]:g}; "
                "it must return a log-density, which is -inf where the density is 0"
            )
        return values

    def _evaluate_scalar(self, x: float) -> float:
        """Call ``function`` on one float, and convert its errors to `ModelError`."""
        try:
            return float(self.function(x))
        except (TypeError, ValueError, ArithmeticError) as error:
            raise ModelError(f"the prior {self.name} fails at {x:g}: {error}") from error

    def format_label(self, variable: str = "mu") -> str:
        """Return ``name``, which does not depend on ``variable``."""
        return self.name


UnivariateDensity = Power | CustomDensity
FLAT = Power(0.0)


@lru_cache(maxsize=64)
def get_named_powers(*variables: str) -> dict[str, Power]:
    """Return the power laws that have names, by name.

    Parameters
    ----------
    *variables : str
        The accepted names of the variable. ``"mu"`` gives the keys ``"flat"``, ``"1/mu"`` and
        ``"1/sqrt(mu)"``.

    Returns
    -------
    dict of str to Power
        A cached dictionary, which must not be modified.
    """
    return {
        template.format(variable): Power(exponent)
        for variable in variables
        for exponent, template in _POWER_LABEL_TEMPLATES.items()
    }


def build_univariate_density(prior_spec: Any) -> UnivariateDensity:
    """Convert a user's prior to the common interface of `Power` and `CustomDensity`.

    Parameters
    ----------
    prior_spec : Power, CustomDensity, SciPy distribution or callable
        A callable is a log-density.

    Returns
    -------
    Power or CustomDensity

    Raises
    ------
    ModelError
        If ``prior_spec`` has another type, or is a SciPy distribution without valid arguments.
    """
    if isinstance(prior_spec, Power | CustomDensity):
        return prior_spec
    if hasattr(prior_spec, "logpdf") and hasattr(prior_spec, "support"):
        return _wrap_scipy_distribution(prior_spec)
    if callable(prior_spec):
        return CustomDensity(prior_spec, getattr(prior_spec, "__name__", "custom").strip("<>"))
    raise ModelError(
        f"a prior is a name, a Power, a frozen continuous SciPy distribution or a callable "
        f"log-density, got {prior_spec!r}"
    )


def _wrap_scipy_distribution(distribution: Any) -> CustomDensity:
    """Wrap a frozen distribution (with ``ppf``) or a SciPy random variable (with ``icdf``)."""
    name = str(distribution)
    if hasattr(distribution, "dist"):
        arguments = [f"{argument:g}" for argument in distribution.args]
        arguments += [f"{keyword}={value:g}" for keyword, value in distribution.kwds.items()]
        name = f"{distribution.dist.name}({', '.join(arguments)})"
    elif callable(distribution):
        raise ModelError(
            f"give the SciPy distribution its arguments, as in {distribution.name}(...)"
        )
    low, high = map(float, distribution.support())
    if not low < high:
        raise ModelError(f"the prior {name} has invalid arguments")
    compute_quantiles = getattr(distribution, "ppf", None) or distribution.icdf
    breakpoints = compute_quantiles(np.array(_BREAKPOINT_PROBABILITIES))
    return CustomDensity(distribution.logpdf, name, (low, high), tuple(map(float, breakpoints)))
