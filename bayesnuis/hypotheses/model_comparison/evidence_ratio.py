"""The Bayes factor of two models, each with a fixed POI, that may share improper priors.

The *evidence* of a model is ∫ L π dθ over its nuisance parameters θ, where π is the unnormalized
prior of `hypotheses.nuisance_prior`. A parameter is *shared* if it has the same name and the same
`_get_prior_signature` in both models.
"""

import math
from functools import partial

import numpy as np

from bayesnuis import validation
from bayesnuis.errors import NotApplicable
from bayesnuis.graph import structure
from bayesnuis.hypotheses.nuisance_prior import compute_log_nuisance_prior, integrate_over_parameter
from bayesnuis.likelihood.densities import Power
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats

_MAX_NORMALIZATION_ERROR = 1e-3  # relative; an integral with more is taken to diverge
_INDEPENDENCE_STEP = 0.1  # of the way to the best fit
_INDEPENDENCE_TOLERANCE = 1e-8  # in the log prior; above rounding error


def compute_log_bayes_factor(model0: Model, model1: Model, seed: int) -> tuple[float, float]:
    """Compute ln B₁₀ and its error.

    Each evidence is divided by its prior, integrated over the parameters that only that model has
    and evaluated at the same values of the shared ones. A shared prior thus need not be proper.

    Parameters
    ----------
    model0, model1 : Model
        The hypotheses H0 and H1, each with a fixed POI.
    seed : int
        The seed of any draws for the evidences.

    Returns
    -------
    log_bayes_factor, error : float
        The logarithm of the ratio of H1's evidence to H0's, and its numerical error.

    Raises
    ------
    NotApplicable
        If the priors of the parameters of one model only are improper or correlated.
    """
    from bayesnuis.bayes.evidence import compute_log_evidence

    shared_names = [
        name
        for name in model0.nuisances
        if name in model1.nuisances
        and _get_prior_signature(model0, name) == _get_prior_signature(model1, name)
    ]
    log_evidences, errors = [], []
    for model in (model0, model1):
        # In both models, the shared parameters take their start values in model0.
        point = model.profile.start.copy()
        for name in shared_names:
            point[model.parameters.index(name)] = model0.profile.start[
                model0.parameters.index(name)
            ]
        unshared_names = [name for name in model.nuisances if name not in shared_names]
        log_normalization, normalization_error = _integrate_prior(model, point, unshared_names)
        if model.nuisances:
            log_integral, error = compute_log_evidence(model, seed=seed)
        else:
            log_integral, error = -model.twice_nll(point) / 2, 0.0
        log_evidences.append(log_integral - log_normalization)
        errors += [error, normalization_error]
    return log_evidences[1] - log_evidences[0], math.hypot(*errors)


def _get_prior_signature(model: Model, name: str) -> tuple[object, ...]:
    """Return the properties of a parameter that must agree for two models to share its prior."""
    parameter = model.likelihood.parameters[model.parameters.index(name)]
    return (
        parameter.lower,
        parameter.upper,
        parameter.prior.format_label(),
        parameter.measured is None,
    )


def _integrate_prior(model: Model, point: Floats, names: list[str]) -> tuple[float, float]:
    """Return the log, and its error, of the prior at ``point`` integrated over ``names``.

    Those parameters must be independent, so that the integral factorizes:
    ∫ π dθ₁ … dθₙ = π(point) × Πᵢ [∫ π dθᵢ / π(point)].
    """
    likelihood = model.likelihood
    compute_log_prior = partial(compute_log_nuisance_prior, model)
    # A measurement, a penalty or a prior term can make an improper base prior integrable.
    auxiliary_arguments = [
        argument
        for observation in likelihood.observations
        if observation.auxiliary
        for argument in observation.arguments
    ]
    constrained_names = structure.collect_parameter_names(
        [*auxiliary_arguments, likelihood.prior, likelihood.penalty]
    )
    log_density = float(compute_log_prior(point[None])[0])
    log_total, total_error = log_density, 0.0
    for name in names:
        index = likelihood.names.index(name)
        parameter = likelihood.parameters[index]
        support = np.clip(parameter.prior.support, parameter.lower, parameter.upper)
        has_improper_base_prior = isinstance(parameter.prior, Power) and np.isinf(support).any()
        log_integral, error = integrate_over_parameter(model, compute_log_prior, point, index)
        is_improper = has_improper_base_prior and name not in constrained_names
        if is_improper or not error < _MAX_NORMALIZATION_ERROR:
            raise NotApplicable(
                f"{name} is in one hypothesis only and its prior is improper; fix it, or give "
                "it bounds or a proper prior"
            )
        log_total = log_total + log_integral - log_density
        total_error += error
    if len(names) > 1:
        _validate_independence(model, point, names, log_density)
    return log_total, total_error


def _validate_independence(
    model: Model, point: Floats, names: list[str], log_density: float
) -> None:
    """Raise `NotApplicable` unless steps in ``names`` change the log prior additively.

    ``log_density`` is the log prior at ``point``.
    """
    indices = [model.parameters.index(name) for name in names]
    # Row i steps in names[i] alone. The row that is appended below takes all steps together.
    steps = np.zeros((len(names), len(point)))
    steps[np.arange(len(names)), indices] = (
        _INDEPENDENCE_STEP * (model.profile.best - point)[indices]
    )
    shifted_points = point + np.vstack([steps, steps.sum(axis=0)])
    changes = compute_log_nuisance_prior(model, shifted_points) - log_density
    separate_changes, joint_change = changes[:-1], changes[-1]
    if abs(separate_changes.sum() - joint_change) > _INDEPENDENCE_TOLERANCE:
        raise NotApplicable(
            f"the priors of {validation.format_name_list(names, 5)} are correlated and in one "
            "hypothesis "
            'only; use nuisance="marginal"'
        )
