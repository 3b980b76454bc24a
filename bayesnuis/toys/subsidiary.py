"""Split a likelihood into its signal part and its subsidiary part, which the POI does not enter.

The subsidiary data are the auxiliary measurements and the signal-free control regions.

A *column* is one value of the data. The *purity* of a bin is the fraction of its rate that is
signal, and its *sensitivity* is its signal yield times its purity.
"""

import dataclasses
from dataclasses import dataclass

import numpy as np

from bayesnuis.graph import expression as ex
from bayesnuis.graph import structure
from bayesnuis.likelihood.components import Observation
from bayesnuis.likelihood.families.standard import BinomialFamily, NormalFamily, PoissonFamily
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.numerics.arrays import Bools, Floats
from bayesnuis.toys.mixture import compute_poisson_rates

# Of the total, for all control regions: ignoring their signal weakens a limit by under 1%.
_MAX_CONTROL_SENSITIVITY = 0.01
_MAX_CONTROL_PURITY = 0.1  # of the purest bin
_PROBE_SETTING_COUNT = 3  # random settings of the nuisance parameters
# Probed after one random value. They span any unit of the POI.
_PROBE_POI_VALUES = np.array([-1e60, -1e3, -1.0, 0.0, 1e-30, 1.0, 1e3, 1e60])


def is_separable(observation: Observation) -> bool:
    """Return whether the values are independent, each with one element of every argument."""
    size = len(observation.values)
    return type(observation.family) in (PoissonFamily, NormalFamily, BinomialFamily) and all(
        argument.size == size for argument in observation.arguments
    )


def _build_probe_points(likelihood: Likelihood) -> Floats:
    """Build generic points, shape (setting_count, poi_value_count, parameter_count).

    They lie within the bounds and do not depend on the data.
    """
    lower, upper = likelihood.lower, likelihood.upper
    poi_index = likelihood.layout.poi_index
    fractions = np.random.default_rng(0).uniform(0.1, 0.9, (_PROBE_SETTING_COUNT, 1, len(lower)))
    # A range of width 2, as close to (−1, 1) as the bounds allow.
    low = np.maximum(lower, np.minimum(upper, 1.0) - 2)
    high = np.minimum(upper, np.maximum(lower, -1.0) + 2)
    points = (low + fractions * (high - low)).repeat(1 + len(_PROBE_POI_VALUES), axis=1)
    points[:, 1:, poi_index] = np.clip(_PROBE_POI_VALUES, lower[poi_index], upper[poi_index])
    return points


def find_signal_columns(likelihood: Likelihood) -> Bools:
    """Return the mask, shape (column_count,), of the data whose distribution depends on the POI.

    A bin whose signal yield is 0 has the POI in its graph, so the graph is also evaluated.
    """

    def compute_mask() -> Bools:
        points = _build_probe_points(likelihood)
        masks = []
        for observation in likelihood.observations:
            size = len(observation.values)
            arguments = ex.concat(observation.arguments or [0.0])
            # One flag for each element of each argument: whether its graph contains the POI.
            uses_poi = (
                structure.compute_dependence_masks(arguments, (likelihood.layout.poi_name,)) != 0
            )
            if not (uses_poi.any() and is_separable(observation)):
                masks.append(np.full(size, uses_poi.any()))
                continue
            if (
                not likelihood.may_be_multimodal
            ):  # the probes would miss a peak whose position is free
                # Keep the flag only where varying the POI (axis 1) changes the element's value.
                flat_points = points.reshape(-1, points.shape[-1])
                values = likelihood.evaluate_graph(arguments, flat_points, likelihood.observed)
                values = values.reshape(*points.shape[:2], -1)
                uses_poi &= (values != values[:, :1]).any(axis=(0, 1))
            # The rows of the reshaped flags are the arguments; any of them makes a signal column.
            masks.append(uses_poi.reshape(-1, size).any(axis=0))
        return np.concatenate(masks).astype(bool)

    return likelihood.get_cached("signal columns", compute_mask)


def select_columns(likelihood: Likelihood, column_mask: Bools, *, with_penalty: bool) -> Likelihood:
    """Build the likelihood of some columns of the data, with all the parameters.

    Parameters
    ----------
    likelihood : Likelihood
    column_mask : ndarray of bool, shape (column_count,)
        It must select all or none of an observation's columns, unless that `is_separable`.
    with_penalty : bool
        Whether to keep the penalty terms.

    Returns
    -------
    Likelihood
        Its parameters have no measured values.
    """

    def build_likelihood() -> Likelihood:
        observations = []
        for observation in likelihood.observations:
            indices = np.flatnonzero(column_mask[likelihood.column_slices[observation.name]])
            if len(indices) == len(observation.values):
                observations.append(observation)
            elif len(indices):
                arguments = tuple(
                    structure.restrict_to_elements(argument, indices)
                    for argument in observation.arguments
                )
                values = observation.values[indices]
                observations.append(
                    dataclasses.replace(observation, values=values, arguments=arguments, labels=())
                )
        return Likelihood(
            likelihood.parameters,
            observations,
            penalty=likelihood.penalty if with_penalty else None,
            poi_count=likelihood.layout.poi_count,
        )

    key = ("selected columns", column_mask.tobytes(), with_penalty)
    # A measured value is a graph in the data, whose columns the result may lack.
    parameters = [
        dataclasses.replace(parameter, measured=None) for parameter in likelihood.parameters
    ]
    return likelihood.get_cached_for_graph(key, build_likelihood).with_parameters(parameters)


@dataclass(frozen=True)
class LikelihoodSplit:
    """The two factors of a likelihood.

    Attributes
    ----------
    signal, subsidiary : Likelihood
        The factors, each with all the parameters. ``subsidiary`` has the penalty terms.
    subsidiary_mask : ndarray of bool, shape (column_count,)
        The subsidiary columns of the original data.
    constrained_mask : ndarray of bool, shape (parameter_count,)
        The free nuisance parameters on which ``subsidiary`` depends.
    """

    signal: Likelihood
    subsidiary: Likelihood
    subsidiary_mask: Bools
    constrained_mask: Bools


def split_likelihood(likelihood: Likelihood, subsidiary_mask: Bools) -> LikelihoodSplit | None:
    """Split off the columns of data in ``subsidiary_mask``.

    Returns
    -------
    LikelihoodSplit or None
        ``None`` if those columns constrain no free parameter, if there are no other columns, or
        if the distribution of one observation depends on the value of another.
    """

    def build_split() -> LikelihoodSplit | None:
        arguments = [
            argument
            for observation in likelihood.observations
            for argument in observation.arguments
        ]
        nodes = ex.sort_topologically([*arguments, likelihood.penalty])
        depends_on_data = any(node.op == "block" for node in nodes)
        if subsidiary_mask.all() or not subsidiary_mask.any() or depends_on_data:
            return None
        subsidiary = select_columns(likelihood, subsidiary_mask, with_penalty=True)
        used_names = structure.collect_parameter_names([subsidiary.log_likelihood_graph]) - {
            likelihood.layout.poi_name
        }
        is_used = np.array([name in used_names for name in likelihood.names])
        constrained_mask = is_used & ~likelihood.fixed_mask
        if not constrained_mask.any():
            return None
        signal = select_columns(likelihood, ~subsidiary_mask, with_penalty=False)
        return LikelihoodSplit(signal, subsidiary, subsidiary_mask, constrained_mask)

    return likelihood.get_cached(("split", subsidiary_mask.tobytes()), build_split)


def find_contaminated_controls(
    likelihood: Likelihood, background_point: Floats, poi_value: float
) -> Bools:
    """Find the count columns that act as control regions although they contain a little signal.

    Their purity, and their fraction of the sensitivity to the signal, are negligible.

    Parameters
    ----------
    likelihood : Likelihood
    background_point : ndarray, shape (parameter_count,)
        The point without signal.
    poi_value : float
        The size of the signal.

    Returns
    -------
    ndarray of bool, shape (column_count,)
        The mask. It is all false unless those columns constrain a free parameter that no data
        without signal do.
    """
    layout = likelihood.layout
    is_signal = find_signal_columns(likelihood)
    control_mask = np.zeros_like(likelihood.poisson_mask)
    is_separable_count = likelihood.poisson_mask & likelihood.select_columns(is_separable)
    # The candidates are the independent counts that depend on the POI.
    column_indices = np.flatnonzero(is_signal & is_separable_count)
    is_unmeasured = np.array([parameter.measured is None for parameter in likelihood.parameters])
    is_unmeasured &= ~likelihood.fixed_mask
    if len(column_indices) < 2 or not is_unmeasured[layout.nuisance_indices].any():
        return control_mask

    signal_point = layout.build_points(poi_value, background_point[layout.nuisance_indices])
    null_rates, rates = compute_poisson_rates(
        likelihood, np.array([background_point, signal_point])
    )
    with np.errstate(all="ignore"):
        signal_yields = np.abs(rates - null_rates)[column_indices]
        purities = np.nan_to_num(signal_yields / np.maximum(rates, null_rates)[column_indices])
    # Take the least pure bins while their total sensitivity remains negligible.
    order = np.argsort(purities)
    sensitivities = np.cumsum((signal_yields * purities)[order])
    is_negligible = sensitivities < _MAX_CONTROL_SENSITIVITY * sensitivities[-1]
    is_negligible &= purities[order] < _MAX_CONTROL_PURITY * purities.max()
    control_mask[column_indices[order][is_negligible]] = True

    # Keep them only if they constrain more parameters than the signal-free data alone.
    if control_mask.any():
        old_split = split_likelihood(likelihood, ~is_signal)
        new_split = split_likelihood(likelihood, ~is_signal | control_mask)
        old_count = 0 if old_split is None else old_split.constrained_mask.sum()
        if new_split is None or new_split.constrained_mask.sum() == old_count:
            control_mask[:] = False
    return control_mask
