"""The Bayes factor of a signal, under a proper prior, against one value of the POI.

The subscript in B10 names the signal hypothesis (1) and then the null (0). `bayes.evidence`
computes the integrals; this module normalizes the prior, repeats the calculation for wider and
narrower priors, and adds the p-value for comparison.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesnuis import validation
from bayesnuis.bayes import evidence
from bayesnuis.bayes.solver import PosteriorSolver
from bayesnuis.columns import VALUE_COLUMNS, Column
from bayesnuis.errors import BayesnuisError, ModelError
from bayesnuis.hypotheses.model_comparison.results import MAX_LOG_FLOAT
from bayesnuis.hypotheses.significance.problem import SignificanceProblem
from bayesnuis.hypotheses.significance.significance import run_automatic_test
from bayesnuis.methods.counts import require_roles
from bayesnuis.models.active_bounds import describe_bounds, find_fit_bounds
from bayesnuis.models.model import Model, require_model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.priors.prior import ResolvedPrior
from bayesnuis.results import PoiResult

DEFAULT_PRIOR_SCALES = tuple(10.0 ** (k / 2) for k in range(-4, 9))


@dataclass(frozen=True, repr=False)
class BayesFactor(PoiResult):
    """The result of `bayes_factor`.

    Attributes
    ----------
    value, error : float
        B10, in favor of the signal, and its numerical error. B10 is infinite beyond 10³⁰⁸.
    log_value, log_error : float
        ln B10, which does not overflow, and its numerical error.
    prior : str
        The label of the prior.
    null : float
        The POI value of the null hypothesis.
    engine : {"quadrature", "nuts"}
        The method of integration.
    p, z : float
        Those of `bn.significance`, which no prior enters; NaN if a note says why there are none.
    scan : tuple of dict
        ``log_value`` and ``log_error`` with the prior scaled about the null by each ``width``.
    notes : tuple of str
    seed : int or None
    poi, unit : str
        The name and unit of the POI.
    """

    value: float
    error: float
    log_value: float
    log_error: float
    prior: str
    null: float
    engine: str
    p: float = math.nan
    z: float = math.nan
    scan: tuple[dict[str, float], ...] = ()

    @property
    def title(self) -> str:
        """The heading of the printed table."""
        return f"Bayes factor B10 of {self.poi} ~ {self.prior} against {self.poi} = {self.null:g}"

    def build_table_rows(self) -> list[dict[str, Any]]:
        """Return one row, with B10 beside the p-value."""
        return [
            {
                "value": self.value,
                "error": self.error,
                "log_value": self.log_value,
                "p": self.p,
                "z": self.z,
            }
        ]

    def declare_columns(self) -> Iterable[Column]:
        """Declare the Bayes factor and its numerical error."""
        return VALUE_COLUMNS


def bayes_factor(
    model: Model,
    prior: Any,
    *,
    null: float = 0,
    widths: Sequence[float] = DEFAULT_PRIOR_SCALES,
    engine: str = "auto",
    seed: int | None = None,
) -> BayesFactor:
    """Compute B10 = ∫ L π dmu / L(``null``), with the nuisance parameters integrated out of both.

    B10 falls as one over the width of a wide prior while the p-value does not change (the
    Jeffreys–Lindley effect), so it is also computed for scaled copies of the prior.

    Parameters
    ----------
    model : Model
        Its POI must be free.
    prior
        A proper prior on the POI, in any form that `bn.posterior` takes. It is normalized within
        the POI's bounds.
    null : float, default 0
        The POI value of the null hypothesis, within the bounds.
    widths : sequence of float, default 0.01 to 10⁴ in steps of √10
        The factors by which the prior is scaled about ``null``. A factor whose calculation fails is
        left out of the scan.
    engine : str, default "auto"
        As for `bn.posterior`.
    seed : int, optional
        The seed of any draws and toys. By default a fresh one is drawn and recorded.

    Returns
    -------
    BayesFactor

    Raises
    ------
    ModelError
        If ``prior`` is improper, ``null`` is outside the bounds, or the POI is fixed.
    """
    require_model(model).require_free_poi()
    null = validation.validate_number(null, "null")
    if not model.bounds[0] <= null <= model.bounds[1]:
        raise ModelError(f"the null {model.poi} = {null:g} is outside the bounds {model.bounds}")
    scales = [validation.validate_positive(width, "a width") for width in widths]
    # The evidence ratio uses the unnormalized prior, so divide it by the prior's integral.
    solver = PosteriorSolver(model, engine, seed=seed)
    resolved_prior = solver.resolve_prior(prior)
    log_normalization = evidence.compute_log_normalization(resolved_prior, model)
    log_value, log_error = evidence.compute_log_evidence_ratio(solver, resolved_prior, null)
    log_value -= log_normalization
    scan = _scan_prior_scales(solver, prior, model, null, scales)

    # Add the frequentist p-value, or a note if it cannot be computed.
    notes = []
    try:
        require_roles(model)
        _, p_value = run_automatic_test(SignificanceProblem(model, null, solver.seed))
        p, z = p_value.p, p_value.z
    except BayesnuisError as error:
        p = z = math.nan
        notes.append(f"The p-value is left out: {error}.")
    # The scan shows the effect of the POI's range, so only nuisance parameters get a note.
    bounds = find_fit_bounds(model, [null], include_nearby=True)
    notes += describe_bounds(
        bound for bound in bounds if bound.parameter_index != model.layout.poi_index
    )
    value = math.exp(log_value) if log_value < MAX_LOG_FLOAT else math.inf
    return BayesFactor(
        value=value,
        error=value * log_error,
        log_value=log_value,
        log_error=log_error,
        prior=resolved_prior.label,
        null=null,
        engine="quadrature" if evidence.uses_quadrature(solver) else "nuts",
        p=p,
        z=z,
        scan=scan,
        notes=(*notes, *model.notes),
        seed=solver.seed,
        poi=model.poi,
        unit=model.unit,
    )


def _scan_prior_scales(
    solver: PosteriorSolver, prior_spec: Any, model: Model, null: float, scales: Sequence[float]
) -> tuple[dict[str, float], ...]:
    """Compute ln B10 for each of the ``scales`` of the prior, omitting those that fail."""
    rows = []
    for scale in scales:
        with suppress(BayesnuisError):
            prior = _scale_prior(prior_spec, model, null, scale)
            log_value, log_error = evidence.compute_log_evidence_ratio(
                solver, prior, null, reuse_flat_posterior=True
            )
            log_value -= evidence.compute_log_normalization(prior, model)
            rows.append({"width": scale, "log_value": log_value, "log_error": log_error})
    return tuple(rows)


def _scale_prior(prior_spec: Any, model: Model, null: float, scale: float) -> ResolvedPrior:
    """Multiply every distance from ``null`` by ``scale``, and truncate the prior to the bounds."""
    prior = PosteriorSolver(model).resolve_prior(prior_spec)

    def compute_log_density(poi_values: Floats, data: Floats) -> Floats:
        return prior.log_density(np.clip(null + (poi_values - null) / scale, *prior.support), data)

    low, high = (null + (end - null) * scale for end in prior.support)
    support = max(low, model.bounds[0]), min(high, model.bounds[1])
    if not support[0] < support[1]:
        raise ModelError(
            f"the prior scaled by {scale:g} has support ({low:g}, {high:g}), which does not "
            f"overlap bounds={model.bounds} of {model.poi}"
        )
    breakpoints = tuple(null + (value - null) * scale for value in prior.breakpoints)
    return dataclasses.replace(
        prior, support=support, log_density=compute_log_density, breakpoints=breakpoints
    )
