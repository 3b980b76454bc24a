"""`systematics`: the breakdown of the uncertainty by source, pulls, constraints and impacts.

The classes are those of Sinervo (PHYSTAT 2003): 1, constrained by an auxiliary measurement;
2, from an assumption; 3, from theory.

A nuisance parameter's *pull* is the shift of its fit from its auxiliary measurement, and its
*constraint* is its fitted error, both in units of that measurement's error. Its *impact* is the
shift of the POI's fit when the parameter is fixed one fitted error from its best fit.
"""

import dataclasses
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from bayesnuis import validation
from bayesnuis.diagnostics.systematics.breakdown import (
    NEGLIGIBLE_ERROR_FRACTION,
    compute_components,
    compute_poi_errors,
)
from bayesnuis.diagnostics.systematics.impacts import add_posterior_impacts, compute_impacts
from bayesnuis.diagnostics.systematics.result import (
    SPLIT_SOURCES,
    Breakdown,
    NuisanceImpact,
    Systematics,
)
from bayesnuis.errors import ConvergenceError, ImproperPosterior, ModelError, NotApplicable
from bayesnuis.fitting.profile import Profile
from bayesnuis.models.active_bounds import (
    describe_bounds,
    find_bounds_at,
    find_fit_bounds,
    select_bound_notes,
)
from bayesnuis.models.model import Model, require_model
from bayesnuis.status import Status

MAX_NUISANCE_COUNT = 1000
_MIN_NOTED_IMPACT_FRACTION = 0.02  # of the total error; a smaller one-sided impact gets no note
_MAX_LISTED_NAMES = 5
_DEFAULT_CATEGORY_REASONS = {
    1: "taken as class 1, since an observation constrains them",
    2: "taken as class 2, since only a penalty or a range constrains them",
    None: "counted as statistical, since the main data alone determine them",
}


def systematics(
    model: Model,
    *,
    class1: str = "systematic",
    posterior: bool = True,
    prior: Any = None,
    seed: int | None = None,
) -> Systematics:
    """Compute the POI's uncertainty by source, and each nuisance parameter's pull and impact.

    Uncertainties are distances to Δ(−2 ln L) = 1. The statistical one has every systematic
    parameter fixed at its best fit. The contribution of a source is the amount, in quadrature, by
    which fixing its parameters reduces the total.

    Parameters
    ----------
    model : Model
        The model and its data.
    class1 : {"systematic", "statistical"}, default "systematic"
        How class 1 is counted in the headline. The result has both splits.
    posterior : bool, default True
        Whether to compute impacts from the posterior too, which requires sampling.
    prior : optional
        The prior on the POI for those impacts, as in `posterior`. The default is the prior that
        the model declares, or else a flat one.
    seed : int, optional
        The seed of the sampler. By default a new one is drawn.

    Returns
    -------
    Systematics

    Raises
    ------
    ModelError
        If the model has more than 1,000 free nuisance parameters.
    """
    class1 = validation.validate_choice(class1, SPLIT_SOURCES, "class1")
    seed = validation.resolve_seed(seed)
    require_model(model).require_free_poi()
    if len(model.nuisances) > MAX_NUISANCE_COUNT:
        raise ModelError(
            f"impacts take at most {MAX_NUISANCE_COUNT} nuisance parameters, "
            f"got {len(model.nuisances)}; fix some with model.fix"
        )
    # The results from fits: a row for each nuisance parameter, and the uncertainty by source.
    profile = _select_profile(model)
    rows = compute_impacts(profile) if model.nuisances else []
    breakdown = Breakdown(compute_components(profile, rows), model.poi, model.unit)
    notes = _build_notes(model, profile, rows, breakdown)
    breakdown = dataclasses.replace(breakdown, notes=tuple(select_bound_notes(notes)))

    prior_label = ""
    if posterior and rows:
        try:
            rows, prior_label = add_posterior_impacts(model, rows, prior, seed)
        except (ImproperPosterior, ConvergenceError, NotApplicable) as error:
            notes.append(f"No impacts from the posterior: {error}")

    # Sort the rows by decreasing impact.
    min_impact = NEGLIGIBLE_ERROR_FRACTION * np.nan_to_num(breakdown["total"].size, posinf=0.0)
    if prior_label and not any(row.impact > min_impact for row in rows):
        notes.append(f"No parameter moves the fit of {model.poi}, so the posterior ranks them.")
        rows.sort(key=lambda row: -abs(row.posterior_up - row.posterior_down))
    else:
        # Rows without an impact come first, where the printed table shows them.
        rows.sort(key=lambda row: -math.inf if math.isnan(row.impact) else -row.impact)
    return Systematics(
        rows=tuple(rows),
        breakdown=breakdown,
        estimate=float(profile.best[model.layout.poi_index]),
        class1=class1,
        prior=prior_label,
        notes=(*notes, *model.notes),
        seed=seed if prior_label else None,
        poi=model.poi,
        unit=model.unit,
    )


def _select_profile(model: Model) -> Profile:
    """Return the fit without the POI's bounds, at which every impact would vanish, if possible."""
    bounded_profile = model.profile
    # Beyond the bounds, a multimodal likelihood may have other maxima that have no meaning.
    if (
        model.likelihood.may_be_multimodal
        and bounded_profile.best[model.layout.poi_index] not in model.bounds
    ):
        return bounded_profile
    unbounded_profile = Profile(model.with_bounds((None, None)).likelihood, model.data)
    unbounded_profile.set_start_points(bounded_profile.start, bounded_profile.best)
    with suppress(ConvergenceError):
        error_down, _ = compute_poi_errors(unbounded_profile)
        if np.isfinite(error_down):
            return unbounded_profile
    return bounded_profile


def _build_notes(
    model: Model, profile: Profile, rows: Sequence[NuisanceImpact], breakdown: Breakdown
) -> list[str]:
    """Return the caveats on the fit, the impacts, the default classes and the bounds."""
    notes = _describe_poi_fit(model, profile, breakdown, has_nuisances=bool(rows))
    min_impact = _MIN_NOTED_IMPACT_FRACTION * breakdown["total"].size
    one_sided_names = [
        row.name
        for row in sorted(rows, key=lambda row: -np.nan_to_num(row.impact))
        if np.sign(row.impact_down) == np.sign(row.impact_up) and row.impact > min_impact
    ]
    if one_sided_names:
        notes.append(
            f"{model.poi} moves the same way for both shifts of {_format_names(one_sided_names)}, "
            "as when the up and down variations lie on one side of the nominal yield. Impacts from "
            "the posterior leave that part out."
        )
    if len(profile.modes.value) > 1:
        notes.append("The likelihood has several maxima; the fits are those around the highest.")

    # An untagged parameter is one whose class the user has not declared.
    parameters = model.likelihood.parameters
    tagged_names = {parameter.name for parameter in parameters if parameter.category}
    untagged_rows = [row for row in rows if row.name not in tagged_names]
    for category, reason in _DEFAULT_CATEGORY_REASONS.items():
        if names := [row.name for row in untagged_rows if row.category == category]:
            notes.append(f"Untagged parameters {reason}: {_format_names(names)}.")
    if failed_names := [row.name for row in rows if row.status == Status.FAILED]:
        notes.append(f"A refit did not converge for {_format_names(failed_names)}.")

    # Errors and impacts move each parameter by a standard deviation, so a nearby bound matters.
    bounds = find_fit_bounds(model, include_nearby=True)
    bounds += [
        bound
        for bound in find_bounds_at(model, profile.best)
        if bound.parameter_index != model.layout.poi_index
    ]
    return [*notes, *describe_bounds(bounds)]


def _describe_poi_fit(
    model: Model, profile: Profile, breakdown: Breakdown, *, has_nuisances: bool
) -> list[str]:
    """Return notes on a fit of the POI that is near or beyond its bounds."""
    estimate = profile.best[model.layout.poi_index]
    lower, upper = model.bounds
    total = breakdown["total"]
    notes = []
    if estimate - total.down <= lower or estimate + total.up >= upper:
        if profile is model.profile:
            notes.append(f"A bound of {model.poi} cuts its errors and impacts short.")
        else:
            notes.append(
                f"The fits let {model.poi} leave its bounds, which would hide the impacts."
            )
    if estimate < 0 <= lower and has_nuisances:
        notes.append(
            f"The fitted {model.poi} is negative, where a parameter that scales the "
            "signal acts with the other sign than it does on a limit."
        )
    if estimate < lower and breakdown["statistical"].down == 0:
        notes.append(
            "The fit ends where an expected count is 0, so there is no statistical error below it."
        )
    return notes


def _format_names(names: Sequence[str]) -> str:
    """List the first few of ``names``."""
    return validation.format_name_list(names, _MAX_LISTED_NAMES)
