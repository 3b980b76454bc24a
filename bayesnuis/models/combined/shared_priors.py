"""Detection of a prior that the models of a combination contain in different roles.

A PyMC prior has the role of a *measurement* (an auxiliary observation, which enters fits) in a
model that it constrains, and of a *prior term* (which enters posteriors only) in a model whose data
make it negligible. In a combination of the two models it must be counted once.

The two forms have different graphs, so they are compared numerically, at a few *probe values* of
the parameter. A *penalty* is a term that enters fits without an observation, and the *base prior*
is the prior before any measurement.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from bayesnuis.errors import ModelError
from bayesnuis.graph import expression as ex
from bayesnuis.graph import structure
from bayesnuis.models.combined.builder import strip_element_index
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats

# Fractions of the distance from a parameter's start to a bound, at which densities are compared.
_PROBE_FRACTIONS = np.array([-0.4, -0.1, 0.1, 0.4])
# Two forms of the same prior give log-density differences that agree up to rounding errors.
_DENSITY_RTOL = 1e-7
_DENSITY_ATOL = 1e-12


def find_repeated_priors(parts: Mapping[str, Model], shared_names: Iterable[str]) -> set[str]:
    """Find the shared parameters whose prior enters fits in only some models, or only partly.

    Parameters
    ----------
    parts : mapping of str to Model
        The models of the combination, by label.
    shared_names : iterable of str
        The nuisance parameters that several of the models have.

    Returns
    -------
    set of str
        The names of the parameters that have both a prior term and a measurement or penalty,
        in at least two models altogether.

    Raises
    ------
    ModelError
        If the priors of such a parameter differ between the models.
    """
    names_in_prior_terms = {
        label: structure.collect_parameter_names([model.likelihood.prior])
        for label, model in parts.items()
    }
    repeated_names = set()
    for name in shared_names:
        prior_labels = [label for label in parts if name in names_in_prior_terms[label]]
        if not prior_labels:
            continue
        constraint_labels = [label for label in parts if _has_fit_constraint(parts[label], name)]
        labels = list(dict.fromkeys([*prior_labels, *constraint_labels]))
        if constraint_labels and len(labels) > 1:
            _validate_equal_priors(parts, labels, name)
            repeated_names.add(name)
    return repeated_names


def _validate_equal_priors(parts: Mapping[str, Model], labels: list[str], name: str) -> None:
    """Raise `ModelError` unless the models ``labels`` have proportional priors on ``name``."""
    first_label, *other_labels = labels
    values = _build_probe_values(parts[first_label], name)
    expected = _compute_log_prior(parts[first_label], name, values)
    for other_label in other_labels:
        actual = _compute_log_prior(parts[other_label], name, values)
        # Differences between probe values do not depend on the normalization.
        if not np.allclose(
            np.diff(actual), np.diff(expected), rtol=_DENSITY_RTOL, atol=_DENSITY_ATOL
        ):
            raise ModelError(
                f"{first_label} and {other_label} have different priors for {name!r}, or a joint "
                "one in different roles; keep it in one model, give it the same role in both with "
                f"roles=, or give separate=[{strip_element_index(name)!r}]"
            )


def _has_fit_constraint(model: Model, name: str) -> bool:
    """Return whether an auxiliary observation or a penalty constrains ``name`` in fits."""
    likelihood = model.likelihood
    is_measured = any(
        observation.auxiliary and name in observation.labels
        for observation in likelihood.observations
    )
    return is_measured or name in structure.collect_parameter_names([likelihood.penalty])


def _build_probe_values(model: Model, name: str) -> Floats:
    """Return values of the parameter ``name`` on both sides of its start, inside its bounds."""
    index = model.parameters.index(name)
    start = model.penalized_profile.start[index]
    bounds = np.where(
        _PROBE_FRACTIONS < 0, model.likelihood.lower[index], model.likelihood.upper[index]
    )
    # The distance is capped at |start| + 1, since a bound may be infinite.
    return start + _PROBE_FRACTIONS * np.minimum(np.abs(bounds - start), abs(start) + 1)


def _compute_log_prior(model: Model, name: str, values: Floats) -> Floats:
    """Sum the log base prior and all constraint terms of the parameter ``name`` at ``values``.

    The result is NaN if one of those terms also depends on another parameter.
    """
    likelihood = model.likelihood
    measurement_terms = [
        terms
        for observation, terms in zip(
            likelihood.observations, likelihood.observation_terms, strict=True
        )
        if observation.auxiliary and name in observation.labels
    ]
    # Keep only the elements that depend on this parameter.
    terms = ex.concat([*measurement_terms, likelihood.penalty, likelihood.prior])
    terms = structure.restrict_to_elements(
        terms, np.flatnonzero(structure.compute_dependence_masks(terms, [name]))
    )
    if structure.collect_parameter_names([terms]) != {name}:
        return np.full(len(values), np.nan)
    # The terms read no other parameter, so every column may hold the same value.
    points = np.repeat(values[:, None], len(model.parameters), axis=1)
    log_constraints = likelihood.evaluate_graph(terms, points, model.data).sum(axis=1)
    base_prior = likelihood.parameters[model.parameters.index(name)].prior
    return log_constraints + base_prior.compute_log_density(values)
