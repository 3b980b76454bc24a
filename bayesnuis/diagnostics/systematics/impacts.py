"""The pull, the constraint and the impacts of each nuisance parameter.

A parameter's *nominal* value and *pre-fit* errors come from a fit to its auxiliary observations
and penalties alone. With ``value``, ``down`` and ``up`` from the fit to all data:

    pull = (value − nominal) / (the pre-fit error on that side)
    constraint = (down + up) / (the sum of the two pre-fit errors)
    impact = the shift of the POI's fit, with the parameter fixed at value − down or value + up

Its ``category`` is its class of uncertainty; see `study`.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bayesnuis import progress
from bayesnuis.bayes.posterior import posterior
from bayesnuis.diagnostics.systematics.refits import (
    SIDE_SIGNS,
    Refitter,
    compute_prefit_constraints,
    find_measured_names,
)
from bayesnuis.diagnostics.systematics.result import NuisanceImpact
from bayesnuis.errors import NotApplicable
from bayesnuis.fitting.profile import Profile
from bayesnuis.likelihood.components import Parameter
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.status import Status

_RANGE_RTOL = 1e-9  # rounding, in the test of whether the errors span a parameter's range

_DRAW_COUNT = 16_000
_POSTERIOR_RTOL = 0.01
_ONE_SIGMA_LEVEL = 0.6827
# Posterior impacts are refused if more modes than this are within this much of the highest ln L.
_MAX_MODE_COUNT = 2
_MODE_LOG_LIKELIHOOD_RANGE = 4.0


def compute_impacts(profile: Profile) -> list[NuisanceImpact]:
    """Return a row for each free nuisance parameter, without the impacts from the posterior."""
    likelihood = profile.likelihood
    refitter = Refitter(profile)
    nominal_values, prefit_errors = compute_prefit_constraints(profile)
    measured_names = find_measured_names(likelihood)
    indices = np.flatnonzero(likelihood.layout.nuisance_mask & ~likelihood.fixed_mask).tolist()
    rows = []
    with progress.track_task("Impacts", len(indices)) as advance:
        for index in indices:
            is_measured = likelihood.names[index] in measured_names
            nominal = float(nominal_values[index])
            rows.append(
                _compute_impact(refitter, index, nominal, prefit_errors[index], is_measured)
            )
            advance(1)
    return rows


def _compute_impact(
    refitter: Refitter, index: int, nominal: float, prefit_errors: Floats, is_measured: bool
) -> NuisanceImpact:
    """Return the row of one parameter. ``nominal`` is NaN if it has no constraint."""
    parameter = refitter.likelihood.parameters[index]
    value = float(refitter.best_point[index])
    profile_errors = refitter.find_profile_errors(index)
    down, up = profile_errors.distances.tolist()
    impact_down, impact_up = profile_errors.poi_shifts.tolist()

    has_constraint = math.isfinite(nominal)
    pull = prefit_down = prefit_up = math.nan
    if has_constraint:
        prefit_shifts = refitter.compute_poi_shifts(index, SIDE_SIGNS * prefit_errors)
        prefit_down, prefit_up = prefit_shifts.tolist()
        pull = _compute_pull(parameter, value, nominal, prefit_errors)

    # The default class is 1 if an auxiliary observation measures the parameter, and 2 if only a
    # penalty or its range constrains it.
    range_width = parameter.upper - parameter.lower
    spans_range = math.isfinite(range_width) and down + up >= range_width * (1 - _RANGE_RTOL)
    if is_measured:
        default_category = 1
    elif has_constraint or spans_range:
        default_category = 2
    else:
        default_category = None

    if math.isnan(down + up):
        status = Status.FAILED
    elif math.isinf(down + up):
        status = Status.UNCONSTRAINED
    else:
        status = Status.OK
    return NuisanceImpact(
        name=parameter.name,
        category=parameter.category or default_category,
        groups=parameter.groups,
        value=value,
        down=down,
        up=up,
        nominal=nominal,
        pull=pull,
        constraint=(down + up) / float(prefit_errors.sum()),
        impact_down=impact_down,
        impact_up=impact_up,
        prefit_down=prefit_down,
        prefit_up=prefit_up,
        status=status,
    )


def _compute_pull(
    parameter: Parameter, value: float, nominal: float, prefit_errors: Floats
) -> float:
    """Return ``value - nominal`` in units of the pre-fit error on that side."""
    error_down, error_up = prefit_errors
    if value > nominal:
        error, distance_to_bound = error_up, parameter.upper - nominal
    else:
        error, distance_to_bound = error_down, nominal - parameter.lower
    # An error that a bound truncates is not a standard deviation, so the larger one replaces it.
    unit = error if error < distance_to_bound else prefit_errors.max()
    return (value - nominal) / float(unit)


def add_posterior_impacts(
    model: Model, rows: Sequence[NuisanceImpact], prior: Any, seed: int
) -> tuple[list[NuisanceImpact], str]:
    """Add the shifts of the POI's median with each parameter at its 16% and 84% quantiles.

    With ρ the correlation of the normal scores of the parameter and the POI, the shifted medians
    are the POI's quantiles Φ(∓ρ). That needs no moments to exist, and is invariant under a
    monotonic reparametrization. For a Gaussian posterior the shifts are ∓ρσ.

    Parameters
    ----------
    model : Model
        The model to sample.
    rows : sequence of NuisanceImpact
        The rows from `compute_impacts`.
    prior
        The prior on the POI, as in `posterior`.
    seed : int
        The seed of the sampler.

    Returns
    -------
    rows : list of NuisanceImpact
        Copies with the fields ``posterior_down``, ``posterior_up`` and ``posterior_error``.
    prior_label : str
        The label of the prior.

    Raises
    ------
    NotApplicable, ImproperPosterior, ConvergenceError
        If the posterior has many modes, or cannot be sampled.
    """
    from scipy import special, stats

    _require_few_modes(model.penalized_profile)
    result = posterior(model, prior, engine="nuts", rtol=_POSTERIOR_RTOL, seed=seed)
    result.interval(_ONE_SIGMA_LEVEL)  # extends the chains to the precision that this needs

    # The normal score of a draw is Φ⁻¹(rank / (draw count + 1)). Every column has the same scores
    # in another order, so all have the norm of ``poi_scores``.
    columns = [model.layout.poi_index, *(model.parameters.index(row.name) for row in rows)]
    ranks = stats.rankdata(result.draws(_DRAW_COUNT)[:, columns], axis=0)
    scores = special.ndtri(ranks / (_DRAW_COUNT + 1))
    poi_scores, nuisance_scores = scores[:, 0], scores[:, 1:]  # in the order of ``columns``
    rho = nuisance_scores.T @ poi_scores / (poi_scores @ poi_scores)
    diagnostics = result.diagnostics
    effective_sample_size = diagnostics["ess"] * diagnostics["weight_efficiency"]
    rho_error = (1 - rho**2) * math.sqrt(1 / effective_sample_size + 1 / _DRAW_COUNT)

    # One call evaluates four quantiles for each row, and then the median.
    z_scores = np.concatenate([-rho, rho, rho - rho_error, rho + rho_error, [0.0]])
    quantiles = result.quantile(special.ndtr(z_scores))
    shifts = (quantiles[:-1] - quantiles[-1]).reshape(4, len(rows)).T.tolist()
    updated_rows = [
        dataclasses.replace(
            row, posterior_down=down, posterior_up=up, posterior_error=(max_up - min_up) / 2
        )
        for row, (down, up, min_up, max_up) in zip(rows, shifts, strict=True)
    ]
    return updated_rows, result.prior


def _require_few_modes(profile: Profile) -> None:
    """Raise `NotApplicable` if the likelihood has many modes with a comparable ln L."""
    if not profile.mode_grid:
        return
    is_comparable = profile.modes.value > profile.max_log_likelihood - _MODE_LOG_LIKELIHOOD_RANGE
    if is_comparable.sum() > _MAX_MODE_COUNT:
        raise NotApplicable(
            "it has many modes, across which a correlation is not informative; fix the parameter "
            "that is searched over with model.fix"
        )
