"""Finds the declared bounds that affect a result, and formats the note that results carry.

A bound is *declared* unless it is natural: 0, 1 for a measured fraction, the edge of the
likelihood's domain, or the end of a period. A declared bound is *active* if a fit lies on it or,
for posteriors and toys, close to it. A natural bound of a nuisance parameter is reported here only
if a fit lies on it; `bayes.truncation` also reports a posterior with mass at an unmeasured 0.

A *point* is a row with a value for every parameter, and *toys* are simulated data sets. Arrays of
shape (2, parameter_count) have the lower bounds in row 0 and the upper bounds in row 1; that row
index is called the *side*.
A *base prior* is a nuisance parameter's prior before its measurement; it enters posteriors, but
never fits.
"""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bayesnuis import validation
from bayesnuis.errors import BayesnuisError
from bayesnuis.graph.structure import collect_parameter_names
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Bools, Floats

if TYPE_CHECKING:
    from bayesnuis.fitting.profile import Profile

_NOTE_PREFIX = "The result rests on the bound of "
# HistFactory writes 1e-10 for the lower bound of a positive factor.
_ZERO_TOLERANCE = 1e-9
# A bound within two standard deviations of a fit cuts off over 2% of a posterior, or of toys.
_NEAR_TWICE_NLL = 4.0
# Larger models are factorised, so that moving one parameter hardly changes the fit of the others.
_MAX_REFITTED_PARAMETERS = 50
_MAX_LISTED_BOUNDS = 5
# In ln L. The test against `_NEAR_TWICE_NLL` needs no more precision.
_REFIT_TOLERANCE = 1e-2
# The step past a bound is this fraction of its size, or of the minimum size for a bound near 0.
_RELATIVE_STEP = 1e-6
_MIN_STEP_SCALE = 1e-3


class ParameterBound(NamedTuple):
    """One end of the range of the parameter at ``parameter_index``, declared or natural."""

    parameter_index: int
    is_upper: bool
    name: str
    value: float
    is_declared: bool = True

    def __str__(self) -> str:
        return f"{self.name} {'≤' if self.is_upper else '≥'} {self.value:g}"

    def step_outside(self) -> float:
        """Return a value just beyond the bound."""
        step = _RELATIVE_STEP * max(abs(self.value), _MIN_STEP_SCALE)
        return self.value + step if self.is_upper else self.value - step


class BoundTable(NamedTuple):
    """The bounds of all parameters.

    Attributes
    ----------
    values : ndarray, shape (2, parameter_count)
        The lower bounds, then the upper bounds.
    is_declared : ndarray of bool, shape (2, parameter_count)
        Whether each may be a declared one. `select_bounds` also tests the likelihood's domain.
    """

    values: Floats
    is_declared: Bools


def _may_have_declared_bounds(likelihood: Likelihood) -> bool:
    """Return whether a free parameter has a finite bound other than 0, as in few models."""
    return any(
        _ZERO_TOLERANCE < abs(parameter.lower) < math.inf
        or _ZERO_TOLERANCE < abs(parameter.upper) < math.inf
        for parameter in likelihood.parameters
        if parameter.lower < parameter.upper
    )


def find_constrained_parameters(likelihood: Likelihood) -> Bools:
    """Return the mask, shape (parameter_count,), of those with a measurement, penalty or prior."""
    with_prior = collect_parameter_names([likelihood.prior, likelihood.penalty])
    return np.array(
        [
            parameter.measured is not None or parameter.name in with_prior
            for parameter in likelihood.parameters
        ]
    )


def get_bound_table(likelihood: Likelihood, *, with_base_priors: bool = False) -> BoundTable:
    """Return the parameters' bounds, narrowed to their base priors' supports on request."""

    def compute_limits() -> BoundTable:
        values = np.array([likelihood.lower, likelihood.upper])
        if with_base_priors:
            lower, upper = np.array(
                [parameter.prior.support for parameter in likelihood.parameters]
            ).T
            values = np.array([np.maximum(values[0], lower), np.minimum(values[1], upper)])
        is_zero = np.abs(values) <= _ZERO_TOLERANCE
        is_declared = np.isfinite(values) & ~is_zero & ~likelihood.fixed_mask
        # The upper bound of a constrained parameter on [0, 1], such as an efficiency, is natural.
        if (is_fraction := is_zero[0] & (values[1] == 1)).any():
            is_declared[1] &= ~(is_fraction & find_constrained_parameters(likelihood))
        return BoundTable(values, is_declared)

    return likelihood.get_cached(("limits", with_base_priors), compute_limits)


def select_bounds(
    model: Model, limits: BoundTable, is_active: Bools, point: Floats
) -> list[ParameterBound]:
    """Return the active bounds that are declared, and not natural.

    Parameters
    ----------
    model : Model
        The model whose likelihood is evaluated beyond each bound.
    limits : BoundTable
        The result of `get_bound_table`.
    is_active : ndarray of bool, shape (2, parameter_count)
        The bounds to test.
    point : ndarray, shape (parameter_count,)
        Any point of non-zero likelihood. It gives the other parameters' values in each test.

    Returns
    -------
    list of ParameterBound
        In order of parameter index.
    """
    bounds = _list_bounds(model, limits, is_active & limits.is_declared)
    return [bound for bound in bounds if not _is_natural(model, limits, bound, point)]


def _list_bounds(model: Model, limits: BoundTable, mask: Bools) -> list[ParameterBound]:
    """Return the bounds that ``mask``, shape (2, parameter_count), selects from ``limits``."""
    return [
        ParameterBound(
            index,
            bool(side),
            model.parameters[index],
            float(limits.values[side, index]),
            bool(limits.is_declared[side, index]),
        )
        for index, side in np.argwhere(mask.T).tolist()
    ]


def _is_natural(model: Model, limits: BoundTable, bound: ParameterBound, point: Floats) -> bool:
    """Whether the likelihood is undefined beyond ``bound``, or repeats there."""
    # Evaluate just inside the bound, just outside it, and one period of 2π back from outside.
    outside = bound.step_outside()
    lower, upper = limits.values[:, bound.parameter_index]
    wrapped = outside - math.copysign(2 * math.pi, outside - bound.value)
    probes = np.tile(point, (3, 1))
    probes[:, bound.parameter_index] = 2 * bound.value - outside, outside, wrapped
    inside_value, outside_value, wrapped_value = model.likelihood.evaluate_graph(
        model.likelihood.log_likelihood_graph, probes, model.data
    )[:, 0]
    if math.isfinite(inside_value) and not math.isfinite(outside_value):
        return True
    is_full_turn = math.isclose(upper - lower, 2 * math.pi, rel_tol=1e-6)
    return is_full_turn and math.isclose(outside_value, wrapped_value, abs_tol=1e-9)


def find_bounds_at(model: Model, points: Floats) -> list[ParameterBound]:
    """Return the bounds on which any row of ``points`` lies, except the POI's natural ones.

    Parameters
    ----------
    model : Model
        The model, with the data that were fitted.
    points : ndarray, shape (point_count, parameter_count)
        The results of fits. A single point may be one-dimensional.

    Returns
    -------
    list of ParameterBound
        The declared bounds, and then the natural bounds of nuisance parameters.
    """
    likelihood = model.likelihood
    nuisance_mask = model.layout.nuisance_mask
    points = np.atleast_2d(points)
    is_active = np.array([points <= likelihood.lower, points >= likelihood.upper]).any(axis=1)
    is_active &= ~likelihood.fixed_mask
    is_active[0] &= nuisance_mask | (likelihood.lower != 0)  # ignore the POI's bound at 0
    if not is_active.any():
        return []
    limits = get_bound_table(likelihood)
    is_active &= np.isfinite(limits.values)
    declared = select_bounds(model, limits, is_active, points[0])
    natural = _list_bounds(model, limits, is_active & ~limits.is_declared)
    return declared + [bound for bound in natural if nuisance_mask[bound.parameter_index]]


def find_bounds_near(
    model: Model, profile: Profile, limits: BoundTable, points: Floats
) -> list[ParameterBound]:
    """Return the declared bounds of nuisance parameters within two standard deviations of a fit.

    The squared distance to a bound is the rise of −2 ln L when that parameter is fixed there too.

    Parameters
    ----------
    model : Model
        The model, with the data that were fitted.
    profile : Profile
        The fitter that produced ``points``. Its likelihood measures the distances.
    limits : BoundTable
        The result of `get_bound_table`.
    points : ndarray, shape (point_count, parameter_count)
        Fits of the nuisance parameters, each at a fixed POI.

    Returns
    -------
    list of ParameterBound
    """
    likelihood = profile.likelihood
    nuisance_mask = model.layout.nuisance_mask
    sides, indices = np.nonzero(limits.is_declared & nuisance_mask)
    if not len(indices):
        return []
    # Each row tests one bound, with the POI and that bound's parameter fixed.
    rows = np.arange(len(indices))
    is_fixed = np.zeros((len(indices), len(model.parameters)), dtype=bool)
    is_fixed[:, ~nuisance_mask] = True
    is_fixed[rows, indices] = True
    is_active = np.zeros_like(limits.is_declared)
    for point in points:
        probes = np.tile(point, (len(indices), 1))
        probes[rows, indices] = limits.values[sides, indices]
        values = likelihood.compute_log_likelihood(probes, model.data)
        # In a small model, refit any remaining free parameters. `fmax` ignores a NaN result.
        if 2 < (~likelihood.fixed_mask).sum() <= _MAX_REFITTED_PARAMETERS:
            values = np.fmax(
                values,
                profile.fit_data(
                    start=probes, fixed_mask=is_fixed, tolerance=_REFIT_TOLERANCE
                ).value,
            )
        twice_nll_rise = 2 * (likelihood.compute_log_likelihood(point, model.data)[0] - values)
        is_active[sides, indices] |= twice_nll_rise < _NEAR_TWICE_NLL
        # The fit ignores a base prior's support, and may lie beyond it.
        is_beyond = np.array([point <= limits.values[0], point >= limits.values[1]])
        is_active |= is_beyond & nuisance_mask
    return select_bounds(model, limits, is_active, points[0])


def find_bounds_within_errors(model: Model, points: Floats) -> list[ParameterBound]:
    """Return the declared bounds within two errors of any row of ``points``, the POI's included.

    The errors are those of the fit to the data. This is for the true values of toys, whose fits
    scatter that far.

    Parameters
    ----------
    model : Model
        The model, with the data that were fitted.
    points : ndarray, shape (point_count, parameter_count)
        The true parameter values of the toys.

    Returns
    -------
    list of ParameterBound
    """
    limits = get_bound_table(model.likelihood)
    if not limits.is_declared.any():
        return []
    try:
        errors = np.sqrt(np.maximum(np.diagonal(model.profile.covariance), 0.0))
        if limits.is_declared[:, ~model.layout.nuisance_mask].any():
            errors[model.layout.poi_index] = model.profile.width
    except BayesnuisError:
        errors = np.zeros(len(model.parameters))
    distances = np.array(
        [points.min(axis=0) - limits.values[0], limits.values[1] - points.max(axis=0)]
    )
    return select_bounds(model, limits, distances <= math.sqrt(_NEAR_TWICE_NLL) * errors, points[0])


def _is_within_poi_bounds(model: Model, value: float) -> bool:
    lower, upper = model.bounds
    return math.isfinite(value) and lower <= value <= upper


def find_fit_bounds(
    model: Model, poi_values: Iterable[float] = (), *, include_nearby: bool = False
) -> list[ParameterBound]:
    """Return the bounds that are active in the fits behind a frequentist result.

    Parameters
    ----------
    model : Model
        The model, with the data of the result.
    poi_values : iterable of float
        The POI values at which the result tests, or draws toys. The best fit is always included.
    include_nearby : bool, default False
        Whether a declared bound close to one of those fits counts too, as when toys are fitted.

    Returns
    -------
    list of ParameterBound
        Empty if the model has no declared bounds, or if a fit fails.
    """
    if not _may_have_declared_bounds(model.likelihood):
        return []
    limits = get_bound_table(model.likelihood)
    if not limits.is_declared.any():
        return []
    profile = model.profile
    values = [value for value in poi_values if _is_within_poi_bounds(model, value)]
    try:
        points = np.array([profile.best, *map(profile.fit_conditional_point, values)])
        bounds = find_bounds_at(model, points)
        if include_nearby:
            bounds += find_bounds_near(model, profile, limits, points)
            bounds += find_bounds_within_errors(model, points)
    except BayesnuisError:  # a result that needs no fit can exist where the fit does not
        return []
    return bounds


def describe_bounds(bounds: Iterable[ParameterBound]) -> tuple[str, ...]:
    """Return the note on active ``bounds``, or no note if there are none."""
    ordered = sorted(set(bounds))
    if not ordered:
        return ()
    names = validation.format_name_list(
        dict.fromkeys(bound.name for bound in ordered), _MAX_LISTED_BOUNDS
    )
    note = f"{_NOTE_PREFIX}{names}."
    if declared := [str(bound) for bound in ordered if bound.is_declared]:
        ranges = validation.format_name_list(declared, _MAX_LISTED_BOUNDS)
        note += f" It depends on the declared range: {ranges}."
    return (note,)


def select_bound_notes(notes: Iterable[str]) -> list[str]:
    """Return those of ``notes`` that report a bound, for a table that summarises results."""
    return [note for note in notes if note.startswith(_NOTE_PREFIX)]
