"""Additional sources of toys that fill the tails of the likelihood ratio of two hypotheses.

The *bridge* is the exponential family through both best fits, which lie at 0 and 1 of its parameter
s. Its members are the best proposals for those tails. A search also needs toys with the signal at
other positions.

Along the bridge, a rate is rate₀ × (rate₁/rate₀)^s and a normal mean is mean₀ + s (mean₁ − mean₀).
A *source* is a `SharedDataSource`: a distribution of the data that both models have.
"""

import dataclasses
from contextlib import suppress

import numpy as np

from bayesnuis.errors import NotApplicable
from bayesnuis.graph import expression as ex
from bayesnuis.hypotheses.model_comparison.hypothesis import (
    Hypothesis,
    HypothesisPair,
    SharedDataSource,
    compute_ratio_statistic,
)
from bayesnuis.hypotheses.model_comparison.preparation import get_former_poi_index
from bayesnuis.hypotheses.significance.search import build_search_grid
from bayesnuis.likelihood.components import Observation, Parameter
from bayesnuis.likelihood.families.events import EventFamily
from bayesnuis.likelihood.families.standard import (
    BinomialFamily,
    MultivariateNormalFamily,
    NormalFamily,
    PoissonFamily,
)
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats

# After s come two switches, 0 or 1, for the rates that are positive only under H0 or only under H1.
_BRIDGE_PARAMETERS = ("s", "allowed by H0", "allowed by H1")
_ZERO_RATE_DIVISOR = 10  # a rate of 0 at one end is replaced by the other end's over this
# The values of s that are tried: dense between the hypotheses, and sparse far beyond them.
_BRIDGE_GRID = np.sinh(np.linspace(-6, 6, 97)) / 2 + 0.5
_MAX_EXTRAPOLATION_FACTOR = 1e4  # on the size of the data, relative to that near the hypotheses
_MIN_STATISTIC_RANGE = 1e-6  # over the grid; a smaller range is the noise of the fits
_SIGNAL_SCALE_LIMITS = (0.02, 50)  # on the factor that keeps a moved signal's significance


def build_bridge_source(hypotheses: HypothesisPair, observed: float) -> SharedDataSource | None:
    """Build a source of toys from the bridge between the two best fits.

    Two thirds of its toys are drawn where the statistic ``observed`` is typical. The others lie
    between the hypotheses, for the power of the test.

    Returns
    -------
    SharedDataSource or None
        ``None`` unless the models have matching observations of supported families.
    """
    bridge = _build_bridge_model(hypotheses)
    if bridge is None:
        return None
    s = _find_bridge_position(hypotheses, bridge, observed)
    # The columns are `_BRIDGE_PARAMETERS`: s, and the switches of H0 and H1.
    points = np.array([[s, 1, 0], [s, 0, 1], [0.25, 1, 0], [0.5, 1, 1], [0.75, 0, 1]])
    weights = np.array([3.0, 3.0, 1.0, 1.0, 1.0])
    observation_names = hypotheses[0].source.observation_names
    return SharedDataSource.from_points(bridge, observation_names, points, weights)


def _list_fitted_observations(hypothesis: Hypothesis) -> list[tuple[Observation, list[Floats]]]:
    """List each shared observation with the values of its family's arguments at the best fit."""
    likelihood = hypothesis.model.likelihood
    all_arguments = likelihood.compute_family_arguments(hypothesis.best_point)
    by_name = {
        observation.name: (observation, [values[0] for values in arguments])
        for observation, arguments in zip(likelihood.observations, all_arguments, strict=True)
    }
    return [by_name[name] for name in hypothesis.source.observation_names]


def _build_bridge_model(hypotheses: HypothesisPair) -> Model | None:
    """Build the bridge, which is linear in normal means and geometric in all other arguments."""
    fitted0, fitted1 = map(_list_fitted_observations, hypotheses)
    if len(fitted0) != len(fitted1):
        return None
    s, switch0, switch1 = map(ex.parameters, _BRIDGE_PARAMETERS)
    clipped_s = ex.apply_elementwise("minimum", ex.apply_elementwise("maximum", s, 0.0), 1.0)

    def interpolate_geometrically(values0: Floats, values1: Floats) -> ex.Expr:
        """Build values0 × (values1/values0)^s, with a switch on each value that is 0 at one end."""
        is_positive0, is_positive1 = values0 > 0, values1 > 0
        # 1 if both ends are positive, the switch of the only positive end, or 0 if neither is.
        switch = (
            is_positive0 * is_positive1
            + switch0 * is_positive0 * (values1 <= 0)
            + switch1 * (values0 <= 0) * is_positive1
        )
        start = np.where(is_positive0, values0, values1 / _ZERO_RATE_DIVISOR)
        stop = np.where(is_positive1, values1, values0 / _ZERO_RATE_DIVISOR)
        ratio = np.divide(stop, start, out=np.ones(len(values0)), where=start > 0)
        # A rate that is 0 at one end is not extrapolated.
        exponent = ex.where(1.0 * is_positive0 * is_positive1, s, clipped_s)
        return switch * start * ex.exp(exponent * np.log(ratio))

    # Copy each observation of H0, with arguments that are graphs in the bridge parameters.
    observations = []
    for (observation0, arguments0), (observation1, arguments1) in zip(
        fitted0, fitted1, strict=True
    ):
        family = observation0.family
        is_normal = isinstance(family, NormalFamily | MultivariateNormalFamily)
        if not (
            (is_normal or isinstance(family, PoissonFamily | BinomialFamily | EventFamily))
            and type(family) is type(observation1.family)
            and len(observation0.values) == len(observation1.values)
        ):
            return None
        arguments = []
        for i, (values0, values1) in enumerate(zip(arguments0, arguments1, strict=True)):
            if is_normal and i == 0:  # the mean
                arguments.append(values0 + s * (values1 - values0))
            else:
                arguments.append(interpolate_geometrically(values0, values1))
        observations.append(dataclasses.replace(observation0, arguments=tuple(arguments)))
    likelihood = Likelihood([Parameter(name) for name in _BRIDGE_PARAMETERS], observations)
    return Model.from_likelihood(likelihood, hypotheses[0].model.description)


def _find_bridge_position(hypotheses: HypothesisPair, bridge: Model, observed: float) -> float:
    """Find the s whose Asimov data have the statistic ``observed``; 0.5 if s has no effect."""
    points = np.outer(_BRIDGE_GRID, [1, 0, 0])  # rows (s, 0, 0): both switches are off
    asimov = bridge.likelihood.compute_asimov_data(points)
    # Omit the values of s at which the extrapolated data are invalid or extremely large.
    is_near_hypotheses = np.abs(_BRIDGE_GRID - 0.5) < 1
    max_values = _MAX_EXTRAPOLATION_FACTOR * (1 + np.abs(asimov[is_near_hypotheses]).max(axis=0))
    is_usable = np.isfinite(bridge.likelihood.compute_log_likelihood(points, asimov))
    is_usable &= (np.abs(asimov) < max_values).all(axis=1)

    statistics = compute_ratio_statistic(hypotheses, asimov[is_usable])
    is_finite = np.isfinite(statistics)
    statistics, positions = statistics[is_finite], _BRIDGE_GRID[is_usable][is_finite]
    if not (len(statistics) and np.ptp(statistics) > _MIN_STATISTIC_RANGE):
        return 0.5
    # Invert t(s) by interpolation, for which the running maximum makes it monotone.
    return float(np.interp(observed, np.maximum.accumulate(statistics), positions))


def build_search_source(hypothesis: Hypothesis) -> SharedDataSource | None:
    """Build a source of toys with the signal at every position in the hypothesis's search range.

    A background that fluctuates anywhere resembles the signal, not only at the fitted position.

    Returns
    -------
    SharedDataSource or None
        ``None`` if the hypothesis has no search range, or is marginalized.
    """
    model, best_point = hypothesis.model, hypothesis.best_point
    likelihood = model.likelihood
    mode_search = model.profile.mode_grid
    if mode_search is None or hypothesis.true_point_count > 1:
        return None
    points = build_search_grid(model, best_point, mode_search.searched_mask, min_point_count=0)
    signal_index = get_former_poi_index(model)
    if signal_index is not None and not mode_search.searched_mask[signal_index]:
        # Scale a free signal so that it has the same significance at every position.
        with suppress(NotApplicable), np.errstate(all="ignore"):
            matrices = likelihood.compute_fisher_information(np.vstack([best_point, points]))
            information = matrices[:, signal_index, signal_index]
            scales = np.nan_to_num(np.sqrt(information[0] / information[1:]), nan=1)
            points[:, signal_index] *= np.clip(scales, *_SIGNAL_SCALE_LIMITS)
    points = np.clip(points, likelihood.lower, likelihood.upper)
    points = points[np.isfinite(likelihood.compute_log_likelihood(points, model.data))]
    return SharedDataSource.from_points(model, hypothesis.source.observation_names, points)
