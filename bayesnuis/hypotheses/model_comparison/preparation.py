"""Prepare two models for comparison: fix their POIs, limit their angles and match their data.

`two_hypotheses` applies `restrict_to_periods`, `convert_to_hypothesis` and `match_observations`, in
that order. A *measurement* is an auxiliary observation, and all other observations are *main*.
"""

import math
from collections.abc import Mapping

import numpy as np

from bayesnuis.errors import ModelError
from bayesnuis.graph import expression as ex
from bayesnuis.likelihood.components import Parameter
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Bools, Ints

_PLACEHOLDER_POI = "(hypothesis)"
# The fractions of a period at which the likelihood must repeat. They are unevenly spaced, so that
# no symmetry makes them agree by accident.
_PERIOD_PROBE_FRACTIONS = np.array([0.07, 0.23, 0.41, 0.62, 0.87])
_PERIOD_TOLERANCE = 0.01  # of the range of ln L; it admits a period typed to four digits
_ROUNDING_TOLERANCE = 1e-9  # in ln L, relative and absolute
_DATA_RTOL = 1e-12  # two models' data may differ only by rounding


def convert_to_hypothesis(model: Model) -> Model:
    """Return a model with a fixed POI. A free POI becomes the first nuisance parameter.

    A fixed placeholder, on which nothing depends, is inserted before it as the new POI. The former
    POI keeps any prior that the model declares for it.
    """
    likelihood = model.likelihood
    if likelihood.missing_role_message:
        raise ModelError(likelihood.missing_role_message)
    if likelihood.fixed_mask[model.layout.poi_index]:
        return model
    new_likelihood = Likelihood(
        [Parameter(_PLACEHOLDER_POI, 0.0, 0.0), *likelihood.parameters],
        likelihood.observations,
        penalty=likelihood.penalty,
        prior=ex.sum_all([likelihood.prior, likelihood.poi_prior or ex.zeros(0)]),
        may_be_multimodal=likelihood.may_be_multimodal,
        poi_count=1,  # the placeholder alone
    )
    return _replace_likelihood(model, new_likelihood)


def get_former_poi_index(model: Model) -> int | None:
    """Return the index of the free POI that `convert_to_hypothesis` made a nuisance parameter."""
    return model.layout.nuisance_indices.start if model.poi == _PLACEHOLDER_POI else None


def _replace_likelihood(model: Model, likelihood: Likelihood) -> Model:
    """Build a model of ``likelihood`` with the description and data of ``model``."""
    new_model = Model.from_likelihood(likelihood, model.description)
    new_model.data = model.data
    return new_model


def restrict_to_periods(model: Model, periods: Mapping[str, float]) -> Model:
    """Return the model in which each free parameter in ``periods`` spans at most one period.

    ``periods`` maps names to periods. A wider range keeps its lower bound, or else its upper bound,
    and an unbounded one becomes (0, period).

    Raises
    ------
    ModelError
        If the likelihood does not repeat over a period.
    """
    if not periods:
        return model
    likelihood = model.likelihood
    periods_by_index = {
        likelihood.names.index(name): period
        for name, period in periods.items()
        if name in likelihood.names and not likelihood.fixed_mask[likelihood.names.index(name)]
    }
    changes = {}
    for index, period in periods_by_index.items():
        lower, upper = likelihood.lower[index], likelihood.upper[index]
        if upper - lower > period:
            if not math.isfinite(lower):
                lower = upper - period if math.isfinite(upper) else 0.0
            changes[index] = {"lower": float(lower), "upper": float(lower + period)}
    restricted_model = _replace_likelihood(model, likelihood.with_parameter_fields(changes))
    for index, period in periods_by_index.items():
        _validate_period(restricted_model, index, period)
    return restricted_model


def _validate_period(model: Model, parameter_index: int, period: float) -> None:
    """Raise `ModelError` unless ln L repeats after ``period`` at several probe values."""
    likelihood = model.likelihood
    log_likelihoods = []
    for offset in (0.0, period):
        points = np.tile(model.profile.start, (len(_PERIOD_PROBE_FRACTIONS), 1))
        period_start = likelihood.lower[parameter_index] + offset
        points[:, parameter_index] = period_start + period * _PERIOD_PROBE_FRACTIONS
        log_likelihoods.append(likelihood.compute_log_likelihood(points, model.data))
    is_finite = np.isfinite(log_likelihoods[0])
    first, second = (values[is_finite] for values in log_likelihoods)
    atol = _PERIOD_TOLERANCE * np.ptp(first) + _ROUNDING_TOLERANCE
    if not np.allclose(first, second, rtol=_ROUNDING_TOLERANCE, atol=atol):
        raise ModelError(
            f"the likelihood is not periodic in {model.parameters[parameter_index]} over {period:g}"
        )


def list_main_observations(model: Model) -> list[str]:
    """List the names of the observations that are not auxiliary."""
    observations = model.likelihood.observations
    return [observation.name for observation in observations if not observation.auxiliary]


def find_column_indices(model: Model, observation_names: tuple[str, ...]) -> Ints:
    """Return the indices of the columns of data of these observations, in that order."""
    indices = np.arange(len(model.data))
    return np.concatenate(
        [indices[model.likelihood.column_slices[name]] for name in observation_names]
    )


def match_observations(model0: Model, model1: Model) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the names, in each model, of the observations that both have, in matching order.

    Main observations are paired by name, or else in order. A measurement may be in one model only.

    Raises
    ------
    ModelError
        If the paired observations differ in size, in value, or in being discrete.
    """
    main_names0, main_names1 = list_main_observations(model0), list_main_observations(model1)
    if set(main_names0) == set(main_names1):
        main_names1 = main_names0
    # A measurement is shared if both its name and the labels of its values agree.
    measurements1 = [
        (observation.name, observation.labels)
        for observation in model1.likelihood.observations
        if observation.auxiliary
    ]
    shared_measurements = [
        observation.name
        for observation in model0.likelihood.observations
        if observation.auxiliary and (observation.name, observation.labels) in measurements1
    ]
    names0 = (*main_names0, *shared_measurements)
    names1 = (*main_names1, *shared_measurements)
    _validate_same_data(
        model0, find_column_indices(model0, names0), model1, find_column_indices(model1, names1)
    )
    return names0, names1


def _validate_same_data(model0: Model, indices0: Ints, model1: Model, indices1: Ints) -> None:
    """Raise `ModelError` unless these columns of the two models' data agree."""
    prefix = "the two models must describe the same data, but"
    if len(indices0) != len(indices1):
        size0, size1 = ((~model.likelihood.auxiliary_mask).sum() for model in (model0, model1))
        raise ModelError(f"{prefix} one has {size0} observed values and the other {size1}")

    values0, values1 = model0.data[indices0], model1.data[indices1]
    has_other_value: Bools = ~np.isclose(values0, values1, rtol=_DATA_RTOL, atol=0)
    if has_other_value.any():
        i = has_other_value.argmax()
        raise ModelError(
            f"{prefix} {model0.likelihood.column_labels[indices0[i]]} is {values0[i]:.15g} in one "
            f"and {values1[i]:.15g} in the other"
        )
    has_other_type = (
        model0.likelihood.discrete_mask[indices0] != model1.likelihood.discrete_mask[indices1]
    )
    if has_other_type.any():
        label = model0.likelihood.column_labels[indices0[has_other_type.argmax()]]
        raise ModelError(f"{prefix} {label} is a count in one and continuous in the other")
