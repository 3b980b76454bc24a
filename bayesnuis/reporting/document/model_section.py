"""The section of a report that states the model: its formulas, its data and its parameters."""

import math
from collections.abc import Iterator

import numpy as np

from bayesnuis.errors import BayesnuisError
from bayesnuis.likelihood.families.standard import NormalFamily, PoissonFamily
from bayesnuis.models.event_data import find_event_observation
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.reporting.document.blocks import Block, TableBlock, TextBlock
from bayesnuis.reporting.document.context import ReportContext

# Bounds the size of the page.
_MAX_ROW_COUNT = 5000
# The shift of an auxiliary observation, in standard deviations, for linear error propagation.
_PROPAGATION_STEP = 1e-4


def generate_model_blocks(context: ReportContext) -> Iterator[Block]:
    """Yield the model's description, its inputs, its data and its nuisance parameters."""
    model = context.model
    description = model.description
    unit_clause = f", in {model.unit}," if model.unit else ""
    nuisance_count = len(model.nuisances)
    if nuisance_count == 1:
        nuisance_sentence = "There is 1 nuisance parameter."
    else:
        nuisance_sentence = f"There are {nuisance_count or 'no'} nuisance parameters."
    yield TextBlock(
        f"Model: {description.title}. The parameter of interest is {model.poi}{unit_clause} with "
        f"the range {_format_range(*model.bounds)}. {nuisance_sentence}"
    )
    for formula in description.formulas:
        yield TextBlock(formula, "formula")
    yield from _generate_table("Inputs", ["input", "value"], list(map(list, description.inputs)))
    yield from _generate_data_table(model)
    yield from _generate_nuisance_table(model)


def _generate_table(
    caption: str, headings: list[str], rows: list[list[str]]
) -> Iterator[TableBlock]:
    """Yield a table of at most `_MAX_ROW_COUNT` rows, or nothing if there are no rows."""
    if len(rows) > _MAX_ROW_COUNT:
        caption += f": the first {_MAX_ROW_COUNT} of {len(rows)}"
    if rows:
        yield TableBlock(caption, [headings, *rows[:_MAX_ROW_COUNT]])


def _format_value(value: float, digit_count: int = 6) -> str:
    return "-" if math.isnan(value) else f"{value:.{digit_count}g}".replace("inf", "∞")


def _format_range(lower: float, upper: float) -> str:
    return f"{_format_value(lower)} to {_format_value(upper)}"


def _generate_data_table(model: Model) -> Iterator[TableBlock]:
    """Yield the main observations and their means, unless they are events or among the inputs."""
    likelihood = model.likelihood
    main_columns = np.flatnonzero(~likelihood.auxiliary_mask)
    all_labels = likelihood.column_labels
    labels = [all_labels[column] for column in main_columns]
    input_names = {name for name, _ in model.description.inputs}
    if find_event_observation(model) or input_names.issuperset(labels):
        return
    columns = {
        "observation": labels,
        "observed": [_format_value(value, 15) for value in model.data[main_columns]],
    }
    try:
        # Add a column of means for the POI at 0 and at 1, if the model has Asimov data.
        poi_values = np.clip([0.0, 1.0], *model.bounds)
        nuisance_values = model.profile.compute_nominal_points()[0, model.layout.nuisance_indices]
        points = model.layout.build_points(poi_values, nuisance_values)
        for poi_value, means in zip(
            poi_values, likelihood.compute_asimov_data(points), strict=True
        ):
            heading = f"expected at {model.poi} = {poi_value:g}"
            columns[heading] = [_format_value(mean, 4) for mean in means[main_columns]]
        caption = "Data, and their means with the nuisance parameters as measured"
    except BayesnuisError:
        caption = "Data"
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    yield from _generate_table(caption, list(columns), rows)


def _compute_measurements(model: Model) -> tuple[Floats, Floats]:
    """Return each parameter's measured value and its standard error, or NaN where it has none.

    The errors come from linear propagation: every normal or Poisson auxiliary value is shifted by
    a small fraction of its standard deviation, and the measured values are computed again.
    """
    likelihood = model.likelihood
    measured_values = likelihood.compute_constraint_centers(model.data)[0]
    shifted_data = model.data.copy()
    for observation in likelihood.observations:
        columns = likelihood.column_slices[observation.name]
        if observation.auxiliary and type(observation.family) is NormalFamily:
            _, sigma = observation.arguments
            sigma_values = likelihood.evaluate_graph(sigma, measured_values, model.data)[0]
            shifted_data[columns] += _PROPAGATION_STEP * sigma_values
        elif observation.auxiliary and type(observation.family) is PoissonFamily:
            shifted_data[columns] += _PROPAGATION_STEP * np.sqrt(model.data[columns])
    shifted_values = likelihood.compute_constraint_centers(shifted_data)[0]
    errors = np.abs(shifted_values - measured_values) / _PROPAGATION_STEP
    return measured_values, np.where(errors > 0, errors, np.nan)


def _generate_nuisance_table(model: Model) -> Iterator[TableBlock]:
    """Yield the measurement, the range and the base prior of each free nuisance parameter.

    The base prior, `Parameter.prior`, is the factor that multiplies the measurement in a posterior.
    """
    values, errors = _compute_measurements(model)
    rows = [
        [
            parameter.name,
            _format_value(value),
            _format_value(error, 3),
            _format_range(parameter.lower, parameter.upper),
            parameter.prior.format_label("θ"),
        ]
        for parameter, value, error in zip(model.likelihood.parameters, values, errors, strict=True)
        if parameter.name != model.poi and parameter.lower != parameter.upper
    ]
    headings = ["name", "measured", "±", "range", "base prior"]
    yield from _generate_table("Nuisance parameters", headings, rows)
