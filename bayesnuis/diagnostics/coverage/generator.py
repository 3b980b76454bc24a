"""Convert the toys of one model to data for another, whose constraints may have other shapes.

A Gaussian constraint observes the estimate of a parameter, a log-normal one its logarithm, and a
sideband a count. The conversion preserves the estimate.

The *generator* is the model that draws the toys (simulated data sets). A data set has one *column*
for each observed value. A *constraint* is an auxiliary observation that measures a nuisance
parameter, and the *estimate* is the value that it gives: `Parameter.measured`, a function of the
data.
"""

from typing import NamedTuple

import numpy as np

from bayesnuis import validation
from bayesnuis.errors import ModelError
from bayesnuis.graph import expression as ex
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats

NO_SOURCE = -1  # in `ToyTranslator.source_columns`

# These three tolerances admit rounding errors only.
_SAME_ESTIMATE_RTOL = 1e-12
_LINEARITY_RTOL = 1e-9
_INTEGER_ATOL = 1e-11
# The spacing of the trial values of a column, relative to its observed value.
_TRIAL_RELATIVE_STEP = 0.05


class _ColumnConversion(NamedTuple):
    """A data column as ``offset + slope * x``, where x is an estimate or its logarithm."""

    column: int
    is_logarithmic: bool
    offset: float
    slope: float


class ToyTranslator:
    """A conversion from the data columns of ``generator`` to those of ``model``.

    Main observations are matched by label, or else in order. Auxiliary observations are matched
    by the parameter that they measure, or else by label.

    Attributes
    ----------
    source_columns : ndarray of int, shape (model_column_count,)
        For each column of the model, the generator's column from which it is computed. It is
        `NO_SOURCE` for an auxiliary column that the generator lacks, which keeps its observed
        value.

    Raises
    ------
    ModelError
        If the main observations do not match, or a measurement cannot be converted.
    """

    def __init__(self, generator: Model, model: Model) -> None:
        self.generator = generator
        self.model = model
        generator_columns = {label: i for i, label in enumerate(generator.likelihood.column_labels)}
        self.source_columns = np.array(
            [generator_columns.get(label, NO_SOURCE) for label in model.likelihood.column_labels]
        )
        self._match_main_columns()

        # By parameter name, for the measurements whose scale differs between the two models.
        self._conversions: dict[str, _ColumnConversion] = {}
        generator_measurement_columns = _find_measurement_columns(generator)
        for name, column in _find_measurement_columns(model).items():
            if name in generator_measurement_columns:
                self.source_columns[column] = generator_measurement_columns[name]
                if not self._has_same_scale(name, column):
                    self._conversions[name] = self._fit_conversion(name, column)

    def translate(self, rows: Floats) -> Floats:
        """Convert data sets of the generator to data sets of the model.

        Parameters
        ----------
        rows : ndarray, shape (row_count, generator_column_count)

        Returns
        -------
        ndarray, shape (row_count, model_column_count)
            A row contains NaN if the model cannot have such data, as for a log-normal estimate
            below 0.
        """
        # Copy each column from its source, or use the observed value if it has none.
        is_missing = self.source_columns == NO_SOURCE
        data = np.where(is_missing, self.model.data, rows[:, self.source_columns])
        if self._conversions:
            # Recompute the columns whose scale differs from the generator's estimates. Each of
            # these four arrays is one field of `_ColumnConversion`, shape (conversion_count,).
            columns, is_logarithmic, offsets, slopes = np.array(list(self._conversions.values())).T
            estimates = _compute_estimates(self.generator, list(self._conversions), rows)
            log_estimates = np.log(np.where(estimates > 0, estimates, np.nan))
            values = offsets + slopes * np.where(is_logarithmic, log_estimates, estimates)
            # A count must remain an exact integer despite rounding errors.
            integers = np.rint(values)
            is_integer = abs(values - integers) < _INTEGER_ATOL
            data[:, columns.astype(int)] = np.where(is_integer, integers, values)
        count_mask = self.model.likelihood.poisson_mask
        data[:, count_mask] = np.maximum(data[:, count_mask], 0.0)
        return data

    def _match_main_columns(self) -> None:
        """Match the main columns in order, unless each of them has been matched by label."""
        main_mask = ~self.model.likelihood.auxiliary_mask
        if (self.source_columns[main_mask] != NO_SOURCE).all():
            return
        generator_main_columns = np.flatnonzero(~self.generator.likelihood.auxiliary_mask)
        if main_mask.sum() != len(generator_main_columns):
            main_labels = np.array(self.model.likelihood.column_labels)[main_mask]
            raise ModelError(
                f"the generator has {len(generator_main_columns)} main observations and the model "
                f"has {main_mask.sum()} ({validation.format_name_list(main_labels, 5)}); "
                "they must match, by name or in order"
            )
        self.source_columns[main_mask] = generator_main_columns

    def _build_trial_values(self, column: int) -> Floats:
        """Return three equally spaced values above the model's observed value in ``column``."""
        observed_value = self.model.data[column]
        step = _TRIAL_RELATIVE_STEP * abs(observed_value) or 1.0
        return observed_value + step * np.arange(1.0, 4.0)

    def _has_same_scale(self, name: str, column: int) -> bool:
        """Return whether both models derive the same estimate of ``name`` from the same value."""
        values = self._build_trial_values(column)
        model_estimates = _scan_estimate(self.model, name, column, values)
        generator_estimates = _scan_estimate(
            self.generator, name, self.source_columns[column], values
        )
        return np.allclose(model_estimates, generator_estimates, rtol=_SAME_ESTIMATE_RTOL, atol=0)

    def _fit_conversion(self, name: str, column: int) -> _ColumnConversion:
        """Express the model's ``column`` as linear in the estimate of ``name`` or its logarithm."""
        values = self._build_trial_values(column)
        estimates = _scan_estimate(self.model, name, column, values)
        for is_logarithmic in (False, True):
            with np.errstate(all="ignore"):
                abscissas = np.log(estimates) if is_logarithmic else estimates
            first_step, second_step = np.diff(abscissas)
            # The trial values are equally spaced, so a linear relation gives equal steps.
            if abs(second_step - first_step) <= _LINEARITY_RTOL * abs(first_step):
                slope = (values[1] - values[0]) / first_step
                offset = values[0] - slope * abscissas[0]
                return _ColumnConversion(column, is_logarithmic, offset, slope)
        raise ModelError(
            f"the generator's measurement of {name} cannot be expressed as the model's; "
            "give both models the same auxiliary observation"
        )


def _compute_estimates(model: Model, names: list[str], data: Floats) -> Floats:
    """Return the unclipped measured values of ``names``, shape (len(data), len(names))."""
    likelihood = model.likelihood
    graphs = (likelihood.parameters[likelihood.names.index(name)].measured for name in names)
    joined_graph = ex.concat(graph for graph in graphs if graph is not None)
    estimates = likelihood.evaluate_graph(joined_graph, np.zeros(len(likelihood.names)), data)
    return np.broadcast_to(estimates, (len(data), len(names)))


def _scan_estimate(model: Model, name: str, column: int, values: Floats) -> Floats:
    """Return the estimate of the parameter ``name`` with each of ``values`` in ``column``."""
    rows = np.tile(model.data, (len(values), 1))
    rows[:, column] = values
    with np.errstate(all="ignore"):
        return _compute_estimates(model, [name], rows).ravel()


def _find_measurement_columns(model: Model) -> dict[str, int]:
    """Map each parameter whose estimate depends on exactly one auxiliary column to that column."""
    parameters = model.likelihood.parameters
    names = [parameter.name for parameter in parameters if parameter.measured is not None]
    columns = np.flatnonzero(model.likelihood.auxiliary_mask)
    if not names or not len(columns):
        return {}
    # Row i perturbs columns[i] by an arbitrary amount, and the last row is unperturbed.
    rows = np.tile(model.data, (len(columns) + 1, 1))
    rows[np.arange(len(columns)), columns] += 0.5 + 0.01 * np.abs(model.data[columns])
    with np.errstate(all="ignore"):
        estimates = _compute_estimates(model, names, rows)
    # Element [i, j] is whether the estimate of names[j] depends on columns[i].
    changed_mask = estimates[:-1] != estimates[-1]
    return {
        name: int(columns[changed_mask[:, i].argmax()])
        for i, name in enumerate(names)
        if changed_mask[:, i].sum() == 1
    }
