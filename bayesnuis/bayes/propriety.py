"""Detects improper posteriors, and formats the notes and errors about them.

An improper base prior can make the integral over a nuisance parameter diverge.
`find_diverging_nuisances` tests each such parameter: a negligible divergence gets a cutoff and a
note, and any other raises `ImproperPosterior`. Divergences along the POI are detected by the
engines, which report them with `build_improper_error`.

A *base prior* is the prior of a nuisance parameter before its auxiliary measurement. A *cutoff*
truncates a divergent integral. A *gamma measurement* is a Poisson count that measures one nuisance
parameter. An *e-fold* is a factor of e in a parameter.
"""

import math
from collections.abc import Sequence

import numpy as np

from bayesnuis import validation
from bayesnuis.bayes.density.integrand import Integrand
from bayesnuis.errors import ImproperPosterior
from bayesnuis.formatting import format_significant_digits
from bayesnuis.graph import expression as ex
from bayesnuis.likelihood.densities import Power
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Bools, Floats, Ints
from bayesnuis.numerics.integrate.axis import CUTOFF_DECADES, AxisTransform, is_divergent
from bayesnuis.priors import base

MAX_CUTOFF_SHIFT = 1e-3  # the relative change of a result between the extreme cutoffs
NUISANCE_CUTOFF = 1e-8  # in units of a nuisance parameter's scale

# In e-folds: the distance of the first probe of a tail, and from there to the second.
_PROBE_DISTANCE = math.log(1 / NUISANCE_CUTOFF)
_PROBE_STEP = 5
# The height of a flat tail, relative to the peak, that shifts a result by `MAX_CUTOFF_SHIFT`. The
# extreme cutoffs are 14 e-folds apart, and a peak may be as narrow as 0.1 e-folds.
_MAX_LOG_TAIL_HEIGHT = math.log(MAX_CUTOFF_SHIFT / 140)


def find_gamma_count_columns(model: Model) -> Bools:
    """Find the counts that measure a parameter θ whose base prior is 1/θ or steeper.

    Parameters
    ----------
    model : Model
        The model.

    Returns
    -------
    ndarray of bool, shape (column_count,)
        True for each such column of data, if its observed count is positive.
    """
    likelihood = model.likelihood
    names = {
        parameter.name
        for parameter in base.get_free_nuisances(likelihood)
        if base.get_prior_exponent(parameter) <= -1 and parameter.lower == 0
    }
    if not names:
        return np.zeros(len(likelihood.observed), dtype=bool)
    is_measurement = np.array([label in names for label in likelihood.column_labels])
    return is_measurement & likelihood.poisson_mask & (likelihood.observed > 0)


def fix_zero_count_parameters(model: Model, data: Floats) -> Model:
    """Fix at 0 each parameter whose gamma measurement has a count of 0 in a toy.

    Its gamma density is then improper, and tends to a point mass at 0.

    Parameters
    ----------
    model : Model
        The model.
    data : ndarray, shape (column_count,)
        The data of the toy.

    Returns
    -------
    Model
        ``model`` itself if there is no such parameter.
    """
    is_zero = data == 0
    if not is_zero.any():
        return model
    columns = np.flatnonzero(find_gamma_count_columns(model) & is_zero)
    if not len(columns):
        return model
    names = tuple(model.likelihood.column_labels[column] for column in columns)
    return model.get_cached(("collapsed", names), lambda: model.fix(**dict.fromkeys(names, 0.0)))


def find_diverging_nuisances(
    model: Model, point: Floats, extra_exponents: Floats | None = None
) -> list[str]:
    """Find the nuisance parameters whose integrals diverge, but too slowly to affect a result.

    Parameters
    ----------
    model : Model
        The model and its data.
    point : ndarray, shape (parameter_count,)
        A point near the peak, from which one parameter at a time is moved into its tails.
    extra_exponents : ndarray, shape (free_nuisance_count,), optional
        Added to the exponents of the base priors.

    Returns
    -------
    list of str
        The parameters that need a cutoff near 0.

    Raises
    ------
    ImproperPosterior
        If an integral diverges at +∞, or at the lower end with a tail that is not negligible.
    """
    integrand = Integrand.get_shared(model.likelihood)
    transform, names = integrand.transform, integrand.layout.nuisance_names
    exponents = np.array([base.get_prior_exponent(parameter) for parameter in integrand.parameters])
    if extra_exponents is None:
        extra_exponents = np.zeros_like(exponents)
    is_measured = np.array([p.measured is not None for p in integrand.parameters], dtype=bool)
    # Select the tails to test. At 0, ∫ θ^exponent dθ diverges for an exponent of at most −1. At
    # infinity, only a parameter without a measurement can diverge.
    may_diverge_below = np.where(
        transform.low == 0,
        exponents + extra_exponents <= -1,
        np.isinf(transform.low) & ~is_measured,
    )
    may_diverge_above = np.isinf(transform.high) & ~is_measured
    sides, variables = np.nonzero(np.array([may_diverge_below, may_diverge_above]))
    if not len(sides):
        return []

    # A tail diverges if its mass per e-fold does not decrease from one probe to the next.
    at_peak, at_first, at_second = _probe_tails(
        model, integrand, point, sides, variables, extra_exponents
    ).T
    with np.errstate(invalid="ignore"):
        divergent_mask = is_divergent((at_second - at_first) / _PROBE_STEP)
        is_significant = divergent_mask & (
            (sides == 1) | (at_first - at_peak > _MAX_LOG_TAIL_HEIGHT)
        )
    if is_significant.any():
        tail_index = is_significant.argmax()
        variable = variables[tail_index]
        name = names[variable]
        lower_limit = "0" if transform.low[variable] == 0 else "−∞"
        limit = "∞" if sides[tail_index] else lower_limit
        raise ImproperPosterior(
            f"the posterior is improper: the integral over {name} diverges at {limit}, where its "
            f"base prior has infinite weight and the likelihood does not vanish. Give {name} "
            "another base prior, a measurement or bounds"
        )
    return [names[variable] for variable in variables[divergent_mask]]


def _probe_tails(
    model: Model,
    integrand: Integrand,
    point: Floats,
    sides: Ints,
    variables: Ints,
    extra_exponents: Floats,
) -> Floats:
    """Return ln of the mass per e-fold at ``point`` and at two probes: shape (tail_count, 3).

    Tail i is the lower (``sides[i]`` is 0) or upper (1) tail of the variable ``variables[i]``.
    """
    transform, layout = integrand.transform, integrand.layout
    tail_indices = np.arange(len(sides))
    is_logarithmic = transform.is_logarithmic[variables, None]
    # Offsets in u, shape (tail_count, 2). For an untransformed variable they are exponentiated, so
    # that its two probes are also `_PROBE_STEP` e-folds apart.
    distances = np.where(
        is_logarithmic,
        [_PROBE_DISTANCE, _PROBE_DISTANCE + _PROBE_STEP],
        np.exp([2 * _PROBE_DISTANCE, 2 * _PROBE_DISTANCE + _PROBE_STEP]),
    )
    offsets = np.column_stack([np.zeros(len(sides)), (2 * sides[:, None] - 1) * distances])
    # Three copies of `point` for each tail, in which only the variable of that tail is moved.
    u = np.tile(integrand.convert_to_unbounded(point), (len(sides), 3, 1))
    u[tail_indices, :, variables] += offsets
    probes = layout.build_points(point[model.layout.poi_index], u).reshape(-1, len(layout.names))

    blocks = {
        name: model.data[None, columns] for name, columns in model.likelihood.column_slices.items()
    }
    terms = ex.evaluate(integrand.terms, integrand.names, probes, blocks)
    with np.errstate(invalid="ignore"):
        log_densities = np.hstack(terms).sum(axis=1).reshape(-1, 3)
    log_distances = transform.compute_log_distances(u)[tail_indices, :, variables]
    # An untransformed variable needs the Jacobian |u| to give a mass per e-fold.
    return log_densities + np.where(
        is_logarithmic, extra_exponents[variables, None] * log_distances, np.log1p(np.abs(offsets))
    )


def apply_nuisance_cutoffs(model: Model, names: Sequence[str]) -> Model:
    """Return ``model`` with the base priors of ``names`` truncated below `NUISANCE_CUTOFF`."""
    return model.with_base_priors(
        {
            parameter.name: Power(
                base.get_prior_exponent(parameter),
                low=NUISANCE_CUTOFF * base.get_parameter_scale(parameter),
                high=getattr(parameter.prior, "high", None),
            )
            for parameter in model.likelihood.parameters
            if parameter.name in names
        }
    )


def format_nuisance_note(names: Sequence[str]) -> str:
    """Return the note for a result whose nuisance parameters ``names`` have a cutoff."""
    return (
        f"The posterior is formally improper where {validation.format_name_list(names, 5)} "
        "reaches 0, but the likelihood there is so small that changing the cutoff "
        f"({NUISANCE_CUTOFF:g} of the parameter's scale) by a factor of 10 moves the result by "
        f"less than {MAX_CUTOFF_SHIFT:.1%}."
    )


def format_divergence(axis: AxisTransform, is_divergent: Bools, poi: str) -> str:
    """Format the clause of a message that says where the integral over the POI diverges.

    Parameters
    ----------
    axis : AxisTransform
        The axis of the POI, which gives its bounds.
    is_divergent : ndarray of bool, shape (2,)
        Whether the integral diverges at the lower and at the upper bound.
    poi : str
        The name of the POI.

    Returns
    -------
    str
        For example, ``"its integral diverges at mu = 0 and at ∞"``.
    """
    limits = [
        f"{bound:g}".replace("inf", "∞")
        for bound, is_marked in zip((axis.lower, axis.upper), is_divergent, strict=True)
        if is_marked
    ]
    return f"its integral diverges at {poi} = {' and at '.join(limits)}"


def build_improper_error(
    axis: AxisTransform,
    is_divergent: Bools,
    poi: str,
    prior_label: str,
    results: Sequence[float] = (),
) -> ImproperPosterior:
    """Build the error for a result that depends on the POI's cutoff, with cause and remedy.

    Parameters
    ----------
    axis : AxisTransform
        The axis of the POI.
    is_divergent : ndarray of bool, shape (2,)
        Whether the integral diverges at the lower and at the upper end.
    poi, prior_label : str
        The names to quote.
    results : sequence of float, optional
        The result at each of `CUTOFF_DECADES`.

    Returns
    -------
    ImproperPosterior
        Its ``cutoffs`` pairs each cutoff with its result.
    """
    side = 1 if is_divergent[1] else -1
    if math.isfinite(axis.get_bound(side)):
        cause = "the prior has infinite weight there, and the likelihood does not vanish"
        remedy = (
            "Use 'jeffreys', 'reference' or 'flat', or state a cutoff with Power(exponent, low=...)"
        )
    else:
        cause = "the likelihood falls too slowly, as when an efficiency may be 0"
        remedy = (
            "Use the 'reference' prior, a LogNormal or Gamma efficiency, or state a cutoff with "
            "Power(0, high=...)"
        )
    message = (
        f"the posterior under the prior {prior_label} is improper: "
        f"{format_divergence(axis, is_divergent, poi)} ({cause}). "
    )
    cutoffs = (axis.compute_cutoff(side, decades) for decades in CUTOFF_DECADES)
    cutoff_results = tuple(zip(cutoffs, results, strict=False))
    if cutoff_results:
        # A fourth digit is shown if it is needed to see that the results differ.
        digit_count = 3 if np.ptp(results) > 0.02 * np.abs(results).max() else 4
        listing = ", ".join(
            f"{format_significant_digits(result, digit_count)} with a cutoff at {cutoff:.3g}"
            for cutoff, result in cutoff_results
        )
        message += f"The result would be {listing}. "
    return ImproperPosterior(message + remedy, cutoff_results)
