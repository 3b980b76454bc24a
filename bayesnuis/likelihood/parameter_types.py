"""Subclasses of `Parameter` that mark a special role.

The role is a type, so that `dataclasses.replace` preserves it in every variant of a model.

A *base prior* is the prior of a nuisance parameter before its auxiliary measurement. `combine` is
the function of `bayesnuis.models` that joins several models into one.
"""

import dataclasses
from dataclasses import dataclass

from bayesnuis.errors import ModelError
from bayesnuis.likelihood.components import Parameter
from bayesnuis.likelihood.densities import Power
from bayesnuis.likelihood.likelihood import Likelihood


class GeneratedParameter(Parameter):
    """A parameter that the analyst did not name, such as ``background`` or ``staterror_SR[0]``.

    `combine` does not share it between models.
    """


@dataclass(frozen=True)
class NormalizationParameter(Parameter):
    """A parameter that may be negative in fits, and whose base prior is always cut off at 0.

    Raises
    ------
    ModelError
        If the support of ``prior`` has no positive values.
    """

    def __post_init__(self) -> None:
        prior = self.prior
        low, high = prior.support
        if low >= 0:
            return
        if high <= 0:
            raise ModelError(
                f"{self.name} is a normalisation, so its base prior must have weight above 0, but "
                f"{prior.format_label('theta')} has none; give {self.name} a range in the datacard"
            )
        if isinstance(prior, Power):
            prior = dataclasses.replace(prior, low=0.0)
        else:
            prior = dataclasses.replace(prior, support=(0.0, high))
        object.__setattr__(self, "prior", prior)


class _GeneratedNormalizationParameter(GeneratedParameter, NormalizationParameter):
    """A `NormalizationParameter` that `combine` renamed."""


def mark_generated(parameter: Parameter) -> GeneratedParameter:
    """Return a copy of ``parameter`` that is also a `GeneratedParameter`."""
    if isinstance(parameter, NormalizationParameter):
        return _GeneratedNormalizationParameter(**vars(parameter))
    return GeneratedParameter(**vars(parameter))


def mark_normalization(parameter: Parameter) -> NormalizationParameter:
    """Return a copy of ``parameter`` that is also a `NormalizationParameter`."""
    if isinstance(parameter, GeneratedParameter):
        return _GeneratedNormalizationParameter(**vars(parameter))
    return NormalizationParameter(**vars(parameter))


def get_prior_floor(parameter: Parameter) -> float:
    """Return the minimum value of ``parameter`` in a posterior, under any base prior."""
    if isinstance(parameter, NormalizationParameter):
        return max(parameter.lower, 0.0)
    return parameter.lower


def restrict_to_prior_floors(likelihood: Likelihood) -> Likelihood:
    """Bound each `NormalizationParameter` at 0, as in a posterior.

    Parameters
    ----------
    likelihood : Likelihood

    Returns
    -------
    Likelihood
        A copy with the new bounds, or ``likelihood`` itself if no bound changes.
    """

    def find_changes() -> dict[int, dict[str, float]]:
        return {
            index: {"lower": 0.0}
            for index, parameter in enumerate(likelihood.parameters)
            if parameter.lower < get_prior_floor(parameter) < parameter.upper
        }

    changes = likelihood.get_cached("prior floors", find_changes)
    return likelihood.with_parameter_fields(changes) if changes else likelihood
