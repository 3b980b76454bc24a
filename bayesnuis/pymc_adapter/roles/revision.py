"""Revision of the roles after the joint fit.

The fit shows whether the integrals over random effects are accurate and which priors are
negligible. This package lies below `bayesnuis.models`, so the caller supplies the function that
builds a model, and `DraftModel` states what is needed from it.

A *draft* is the model that is built with the roles before this revision. A term is *automatic* if
the fit decides its role (see `weak_priors`). A *waiting time* is the alternative form of a gamma
prior in `PriorMeasurement.waiting_time`.
"""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Protocol

import numpy as np

from bayesnuis.errors import BayesnuisError
from bayesnuis.graph import expression as ex
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.numerics.arrays import Floats
from bayesnuis.pymc_adapter.roles.measurements import PriorMeasurement
from bayesnuis.pymc_adapter.roles.prior_terms import ModelSpecification, build_probe_point
from bayesnuis.pymc_adapter.roles.weak_priors import demote_negligible_terms

if TYPE_CHECKING:
    from bayesnuis.fitting.profile import Profile

_MAX_QUADRATURE_ERROR = 1e-3  # in ln L; it moves the end of a 1σ interval by 0.1% of σ


class DraftModel(Protocol):
    """A likelihood with its data and its fit. `bayesnuis.Model` implements this protocol."""

    likelihood: Likelihood
    data: Floats

    @property
    def profile(self) -> Profile:
        """The cached fit of `likelihood` to `data`."""


def revise_roles[ModelT: DraftModel](
    specification: ModelSpecification,
    draft: ModelT,
    build_model: Callable[[ModelSpecification], ModelT],
) -> tuple[ModelT, ModelSpecification]:
    """Fit a model if its roles depend on the fit, and build the model with the final roles.

    Parameters
    ----------
    specification : ModelSpecification
        The roles before the fit.
    draft : DraftModel
        The result of ``build_model(specification)``.
    build_model : callable
        Builds the model for a specification.

    Returns
    -------
    model : DraftModel
        The final model. If no role changes it is ``draft``, which keeps its cached fit.
    base_specification : ModelSpecification
        The specification from which to select the roles for other data: ``specification``, or its
        unintegrated version if the integrals over the random effects are inaccurate.
    """
    latent = specification.latent
    best_fit = None
    if not specification.fit_error_message and (latent or specification.has_automatic_terms):
        # The posterior may exist although the fit fails. Any later fit raises the error again.
        with suppress(BayesnuisError):
            best_fit = draft.profile.local_curvature
    # If the integrals over the random effects are inaccurate, start again without them.
    if latent and specification.unintegrated:
        point = best_fit.point if best_fit else draft.profile.start
        quadrature_error = latent.estimate_error(draft.likelihood, point, draft.data)
        if not quadrature_error < _MAX_QUADRATURE_ERROR:  # also true for NaN
            unintegrated = specification.unintegrated
            return revise_roles(unintegrated, build_model(unintegrated), build_model)

    revised = demote_negligible_terms(specification, best_fit) if best_fit else specification
    revised = _substitute_waiting_times(revised)
    model = draft if revised is specification else build_model(revised)
    return model, specification


def _substitute_waiting_times(specification: ModelSpecification) -> ModelSpecification:
    """Read gamma priors as waiting times instead of counts if the data exclude θ = 0.

    A toy may redraw a small count as 0, which implies θ = 0 under the base prior 1/θ.
    """
    waiting_times = {
        term: term.measurement.waiting_time
        for term in specification.terms
        if term.measurement and term.measurement.waiting_time
    }
    if not waiting_times:
        return specification
    likelihood = specification.build_likelihood()
    gamma_names = [name for term in waiting_times for name in term.elements]
    # Compare the data's terms at a generic point, and there with the gamma parameters at 0.
    probe_point = build_probe_point(likelihood.parameters)
    zero_point = np.where(np.isin(likelihood.names, gamma_names), 0.0, probe_point)
    # Positive counts represent all toys, so the result does not depend on the observed counts.
    data = np.where(
        likelihood.discrete_mask, np.maximum(likelihood.observed, 1), likelihood.observed
    )
    data_terms = ex.concat(likelihood.observation_terms[: len(specification.observations)])
    is_finite_at_probe, is_finite_at_zero = np.isfinite(
        likelihood.evaluate_graph(data_terms, np.array([probe_point, zero_point]), data)
    )
    if (is_finite_at_zero | ~is_finite_at_probe).all():  # θ = 0 makes no value impossible
        return specification
    terms = tuple(
        dataclasses.replace(term, measurement=PriorMeasurement(waiting_times[term], "waiting time"))
        if term in waiting_times
        else term
        for term in specification.terms
    )
    return dataclasses.replace(specification, terms=terms)
