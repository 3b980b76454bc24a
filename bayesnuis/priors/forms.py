"""Priors that are written as text with arguments, such as ``"uniform:0:10"``."""

import math
from typing import Any

from bayesnuis import validation
from bayesnuis.errors import ModelError
from bayesnuis.likelihood.densities import Power
from bayesnuis.text_forms import parse_number, split_form

_SYNTAX_BY_NAME = {
    "power": "EXPONENT[:LOW:HIGH]",
    "uniform": "LOW:HIGH",
    "normal": "MEAN:SIGMA",
    "halfnormal": "SIGMA",
    "exponential": "MEAN",
    "lognormal": "MEDIAN:KAPPA",
}


def parse_prior_form(text: str, label: str = "prior") -> Any:
    """Build the density that ``text`` describes.

    Parameters
    ----------
    text : str
        A name and its arguments, separated by colons, as listed in `_SYNTAX_BY_NAME`. A power law
        may leave a cutoff empty, as in ``"power:-0.5::20"``. The KAPPA of a log-normal density is
        exp(σ), where σ is the standard deviation of the logarithm.
    label : str, default "prior"
        The name of the argument or option, for error messages.

    Returns
    -------
    Power or frozen SciPy distribution
    """
    name, arguments = split_form(text, label, _SYNTAX_BY_NAME)
    if name == "power":
        exponent, *cutoffs = arguments
        low, high = (parse_number(end, label) if end else None for end in cutoffs or ["", ""])
        return Power(parse_number(exponent, label), low=low, high=high)
    values = [parse_number(argument, label) for argument in arguments]
    if name == "uniform":
        low, high = validation.validate_bounds(values)
        return Power(0, low=low, high=high)

    from scipy import stats

    if name == "normal":
        mean, sigma = values
        return stats.norm(mean, validation.validate_positive(sigma, f"the sigma of {label}"))
    scale = validation.validate_positive(values[0], f"the scale of {label}")
    if name == "lognormal":
        kappa = values[1]
        if kappa <= 1:
            raise ModelError(f"the kappa of {label} must be above 1, got {kappa:g}")
        return stats.lognorm(math.log(kappa), scale=scale)
    return stats.halfnorm(scale=scale) if name == "halfnormal" else stats.expon(scale=scale)
