"""Replace the data of a model by values that do not depend on its signal region.

`build_blind_model` determines true parameter values from the readable data, and replaces the data
by their expected values there with no signal (*Asimov data*). A data set has one *column* for each
observed value. These columns are *readable*:

- *Auxiliary* columns, which measure nuisance parameters.
- *Control* columns: main observations that have no signal, or that the user has named.
- *Negligible* columns, which together have almost none of the information on the POI.

A nuisance parameter is *free* here if it has no measured value, and its *nominal* value is
`Parameter.start`. *Roles* say how the priors of a PyMC model enter its likelihood; see `Model`.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from bayesnuis import validation
from bayesnuis.diagnostics.expected.control_data import (
    find_negligible_columns,
    find_undetermined_parameters,
    has_fixed_signal_shape,
)
from bayesnuis.errors import ConvergenceError, ModelError, NotApplicable
from bayesnuis.fitting import fit
from bayesnuis.graph import structure
from bayesnuis.likelihood.families.events import EventFamily
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Bools, Floats
from bayesnuis.toys.regimes import get_background_only_poi
from bayesnuis.toys.subsidiary import find_signal_columns, is_separable, select_columns
from bayesnuis.toys.surrogate_data import build_surrogate_data, has_asimov_values

_MAX_LISTED_NAMES = 5
# Of the information on the POI. The last moves an estimate by about 0.03 standard deviations.
_NEGLIGIBLE_FRACTIONS = (1e-9, 1e-6, 1e-4, 1e-3)


@dataclass(frozen=True)
class _BlindFit:
    """The true parameter values of a blind analysis, and the data that they come from.

    Attributes
    ----------
    point : ndarray, shape (parameter_count,)
        The true values, with no signal.
    readable_mask, negligible_mask : ndarray of bool, shape (column_count,)
        The columns that were read, and those among them that contain a negligible signal.
    free_mask, fitted_mask, undetermined_mask : ndarray of bool, shape (parameter_count,)
        The parameters that are not measured, those of them that were fitted, and those that have
        neither a nominal value nor enough readable data.
    """

    point: Floats
    readable_mask: Bools
    negligible_mask: Bools
    free_mask: Bools
    fitted_mask: Bools
    undetermined_mask: Bools


def build_blind_model(model: Model, control_regions: Sequence[str] = ()) -> tuple[Model, list[str]]:
    """Replace the data of ``model`` by background-only Asimov data.

    Main data are read only in bins without signal, in bins that together carry a negligible
    fraction of the information on the POI, and in ``control_regions``. Measured parameters take
    their measured values. The other free parameters are fitted to the readable data, or else take
    their nominal values.

    Parameters
    ----------
    model : Model
        The model with its observed data.
    control_regions : sequence of str, default ()
        Channels or bins that may be read although they contain some signal.

    Returns
    -------
    blind_model : Model
        The model with the replaced data.
    notes : list of str
        Which data were read, and where the true values come from.

    Raises
    ------
    NotApplicable
        If a free parameter has no nominal value, and the readable data do not determine it.
    """
    # The first pass, which is the only one unless the model is from PyMC.
    initial_model = model.reselect_roles(None)
    blind_fit = _fit_control_data(initial_model, control_regions)
    data = _build_asimov_data(initial_model, blind_fit)
    if model.rebuild:
        # A PyMC model's roles come from a fit to the signal region too, so they are selected
        # again with Asimov data in its place.
        main_columns = {
            observation.name: initial_model.likelihood.column_slices[observation.name]
            for observation in initial_model.likelihood.observations
            if not observation.auxiliary
        }
        data = np.where(blind_fit.readable_mask, initial_model.data, data)
        model = model.reselect_roles(
            {name: data[columns] for name, columns in main_columns.items()}
        )
        # The rebuilt model may have other auxiliary columns, so the mask is copied by observation.
        negligible_mask = np.zeros(len(model.data), dtype=bool)
        for name, columns in main_columns.items():
            negligible_mask[model.likelihood.column_slices[name]] = blind_fit.negligible_mask[
                columns
            ]
        initial_values = dict(zip(initial_model.parameters, blind_fit.point.tolist(), strict=True))
        control_mask = _find_control_columns(model, control_regions)
        blind_fit = _fit_readable_columns(model, control_mask, negligible_mask)

        # A parameter that has lost its prior and has no readable data keeps its initial value.
        fallback_point = [initial_values.get(name, np.nan) for name in model.parameters]
        point = np.where(np.isnan(blind_fit.point), fallback_point, blind_fit.point)
        blind_fit = replace(blind_fit, point=point)
        data = _build_asimov_data(model, blind_fit)
    return model.with_data(data), _describe_blind_fit(model, blind_fit, control_regions)


def _build_asimov_data(model: Model, blind_fit: _BlindFit) -> Floats:
    """Return the data that replace those of ``model``, at the point of ``blind_fit``."""
    return build_surrogate_data(
        model.likelihood, blind_fit.point, model.data, blind_fit.readable_mask
    )


def _find_control_columns(model: Model, control_regions: Sequence[str]) -> Bools:
    """Return a mask of the main columns that have no signal or are in ``control_regions``."""
    likelihood = model.likelihood
    control_mask = ~find_signal_columns(likelihood)
    for name in control_regions:
        control_mask |= likelihood.select_named_columns(name)
    for observation in likelihood.observations:
        is_control = control_mask[likelihood.column_slices[observation.name]]
        if not is_separable(observation) and is_control.any() and not is_control.all():
            raise ModelError(
                f"control_regions names a part of {observation.name}, whose values are not "
                "independent; name all of it or none"
            )
    return control_mask & ~likelihood.auxiliary_mask


def _fit_control_data(model: Model, control_regions: Sequence[str]) -> _BlindFit:
    """Fit the control data, adding in stages the bins that contain a negligible signal.

    Each stage measures the fractions at the fit of the previous one, so that an unrealistic start
    cannot make a sensitive bin appear negligible.
    """
    likelihood = model.likelihood
    control_mask = _find_control_columns(model, control_regions)
    negligible_mask = np.zeros_like(control_mask)
    blind_fit = _fit_readable_columns(model, control_mask, negligible_mask)
    blind_mask = ~blind_fit.readable_mask
    if blind_fit.free_mask.any() and blind_mask.sum() > 1:
        for max_fraction in _NEGLIGIBLE_FRACTIONS:
            # An undetermined parameter is NaN, and needs some value within its bounds.
            point = np.nan_to_num(blind_fit.point, nan=1.0)
            point = np.clip(point, likelihood.lower, likelihood.upper)
            free_mask = blind_fit.free_mask
            if likelihood.may_be_multimodal and not has_fixed_signal_shape(
                likelihood, point, free_mask
            ):
                break  # a peak may move into any bin
            selected_mask = blind_mask & find_negligible_columns(
                likelihood,
                point,
                negligible_mask,
                max_fraction,
                use_variances=not blind_fit.undetermined_mask.any(),
            )
            if (selected_mask & ~blind_fit.negligible_mask).any():
                negligible_mask = negligible_mask | selected_mask
                # The fit may fail on a few bins, and succeed on those of a later stage.
                with suppress(ConvergenceError):
                    blind_fit = _fit_readable_columns(model, control_mask, negligible_mask)
    if blind_fit.undetermined_mask.any():
        raise NotApplicable(
            "the data outside the signal region and the priors do not determine "
            f"{_format_parameters(model, blind_fit.undetermined_mask)}, and there is no nominal "
            "value; name more bins in control_regions=, or fix the parameters with model.fix"
        )
    return blind_fit


def _fit_readable_columns(model: Model, control_mask: Bools, negligible_mask: Bools) -> _BlindFit:
    """Determine the true values from the auxiliary columns and those in the two masks."""
    likelihood = model.likelihood
    readable_mask = control_mask | negligible_mask | likelihood.auxiliary_mask
    # The blind columns are NaN, so a parameter is NaN unless readable data measure it.
    data = np.where(readable_mask, model.data, np.nan)
    point = np.array(likelihood.compute_measured_values(data)[0])
    point[model.layout.poi_index] = get_background_only_poi(model)
    free_mask = np.isnan(point)
    _require_independent_of_events(model, free_mask)

    # A free parameter starts at its nominal value, or else at the middle of a finite range.
    starts = np.array([parameter.start for parameter in likelihood.parameters])
    starts = np.clip(starts, likelihood.lower, likelihood.upper)
    point = np.where(free_mask, starts, point)
    is_bounded = np.isnan(point) & np.isfinite(likelihood.upper - likelihood.lower)
    point[is_bounded] = (likelihood.lower[is_bounded] + likelihood.upper[is_bounded]) / 2
    point, fitted_mask = _fit_free_parameters(model, point, readable_mask, free_mask)

    # The start of a dispersion, such as the width of a normal sample, may come from blind data.
    unfitted_dispersion_mask = _find_dispersion_parameters(likelihood) & free_mask & ~fitted_mask
    undetermined_mask = np.isnan(point) | unfitted_dispersion_mask
    if not undetermined_mask.any():
        # The start of a parameter of a PyMC model is a typical value of its prior.
        starts_from_prior = [
            parameter.is_nominal_fitted or parameter.name.partition("[")[0] in model.roles
            for parameter in likelihood.parameters
        ]
        checked_mask = free_mask & (np.isnan(starts) | starts_from_prior)
        undetermined_mask = find_undetermined_parameters(
            likelihood, point, data, readable_mask, checked_mask, fitted_mask
        )
    return _BlindFit(
        point, readable_mask, negligible_mask, free_mask, fitted_mask, undetermined_mask
    )


def _find_dispersion_parameters(likelihood: Likelihood) -> Bools:
    """Return a mask of the parameters of those observations that have no Asimov values."""
    arguments = [
        argument
        for observation in likelihood.observations
        if not has_asimov_values(observation)
        for argument in observation.arguments
    ]
    names = structure.collect_parameter_names(arguments)
    return np.array([name in names for name in likelihood.names])


def _require_independent_of_events(model: Model, free_mask: Bools) -> None:
    """Raise `NotApplicable` if an unbinned model's graph or nominal values come from its events."""
    event_families = [
        observation.family
        for observation in model.likelihood.observations
        if isinstance(observation.family, EventFamily)
    ]
    if not event_families:
        return
    has_free_yield = (free_mask & (model.likelihood.upper == np.inf)).any()
    if has_free_yield or any(len(family.events) for family in event_families):
        raise NotApplicable(
            "an unbinned model takes its grid and its free yields from the events, so it cannot be "
            "blinded afterwards; build it with events=[] and a value or a measurement for "
            "background_yield"
        )


def _fit_free_parameters(
    model: Model, point: Floats, column_mask: Bools, free_mask: Bools
) -> tuple[Floats, Bools]:
    """Fit those parameters in ``free_mask`` that the data in ``column_mask`` constrain.

    Returns
    -------
    point : ndarray, shape (parameter_count,)
        The input ``point`` with the fitted values inserted.
    fitted_mask : ndarray of bool, shape (parameter_count,)
        The parameters that were fitted.
    """
    likelihood = model.likelihood
    if not (free_mask.any() and column_mask.any()):
        return point, np.zeros_like(free_mask)
    subsidiary = select_columns(likelihood, column_mask, with_penalty=True)
    data = model.data[column_mask]
    finite_point = np.where(
        np.isnan(point), np.clip(1.0, likelihood.lower, likelihood.upper), point
    )
    # The selected data constrain a parameter if ln L has a slope or a curvature along it.
    outputs, hessians = subsidiary.hessian_program.evaluate_with_jacobian(finite_point, data)
    gradient = outputs[0, 1:]  # the first output column is ln L
    fitted_mask = free_mask & ((gradient != 0) | (np.diagonal(hessians[0]) != 0))
    if not fitted_mask.any():
        return point, fitted_mask

    # Equal bounds fix all other parameters.
    fixed_bounds = {
        index: {"lower": finite_point[index], "upper": finite_point[index]}
        for index in np.flatnonzero(~fitted_mask).tolist()
    }
    subsidiary = subsidiary.with_parameter_fields(fixed_bounds)
    fit_result = fit.maximize_likelihood(
        subsidiary, data, [fit.find_default_start(subsidiary, data)], subsidiary.fixed_mask
    )
    if not fit_result.converged[0]:
        raise ConvergenceError(
            f"the fit of {_format_parameters(model, fitted_mask)} to the control regions did not "
            "converge; fix those that they do not constrain with model.fix"
        )
    return np.where(fitted_mask, fit_result.point[0], point), fitted_mask


def _format_parameters(model: Model, parameter_mask: Bools, point: Floats | None = None) -> str:
    """List the names of the masked parameters, with their values if ``point`` is passed."""
    entries = [
        model.parameters[i] if point is None else f"{model.parameters[i]} = {point[i]:.4g}"
        for i in np.flatnonzero(parameter_mask)
    ]
    return validation.format_name_list(entries, _MAX_LISTED_NAMES)


def _describe_blind_fit(
    model: Model, blind_fit: _BlindFit, control_regions: Sequence[str]
) -> list[str]:
    """Return notes on the data that were read, and on the source of each true value."""
    exception = ""
    if control_regions:
        exception = f", except {validation.format_name_list(control_regions, _MAX_LISTED_NAMES)}"
    condition = "is not negligible" if blind_fit.negligible_mask.any() else "contributes"
    notes = [f"Blind: no data were read in bins where the signal {condition}{exception}."]
    if blind_fit.negligible_mask.any():
        labels = list(compress(model.likelihood.column_labels, blind_fit.negligible_mask))
        notes.append(
            f"Read as control data, since together they have under {_NEGLIGIBLE_FRACTIONS[-1]:.1%} "
            f"of the information on {model.poi}: "
            f"{validation.format_name_list(labels, len(labels))}."
        )
    measured_mask = model.layout.nuisance_mask & ~blind_fit.free_mask & ~model.likelihood.fixed_mask
    if measured_mask.any():
        notes.append("The true nuisance parameters are as measured.")
    if blind_fit.fitted_mask.any():
        fitted_values = _format_parameters(model, blind_fit.fitted_mask, blind_fit.point)
        notes.append(f"Fitted to the auxiliary and control data with no signal: {fitted_values}.")
    nominal_mask = blind_fit.free_mask & ~blind_fit.fitted_mask
    if nominal_mask.any():
        nominal_values = _format_parameters(model, nominal_mask, blind_fit.point)
        notes.append(
            f"At their nominal values, since no signal-free bin constrains them: {nominal_values}. "
            "control_regions names bins to fit although they have some signal."
        )
    return notes
