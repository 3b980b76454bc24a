"""The `hypothesis_test` function: the likelihood ratio of two models, and its distributions.

The hypotheses are not nested, so Wilks' theorem does not apply: −2 ln λ is a sum over events or
bins, and tends to a normal distribution, not to χ² (Cousins, PhyStat-ν 2016).

One comparison, `_compare_models`, has these steps:

1. Reduce each model to a `Hypothesis`, with its nuisance parameters profiled or marginalized.
2. Build the *ensemble*: values of t, with weights under both hypotheses (`ratio_ensemble`). Its
   rows come from the *sources* of toys of H0, of H1 and of the *bridge* between them (`proposals`).
3. Compute the p-values (`tails`), the Bayes factor and the summaries of both distributions.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesnuis import progress, validation
from bayesnuis.errors import BayesnuisError, ModelError
from bayesnuis.hypotheses.model_comparison import preparation, proposals, ratio_ensemble, tails
from bayesnuis.hypotheses.model_comparison.evidence_ratio import compute_log_bayes_factor
from bayesnuis.hypotheses.model_comparison.hypothesis import (
    Hypothesis,
    HypothesisPair,
    build_marginalized_hypothesis,
    build_profiled_hypothesis,
    compute_ratio_statistic,
)
from bayesnuis.hypotheses.model_comparison.results import (
    MAX_LOG_FLOAT,
    HypothesisScan,
    HypothesisTest,
)
from bayesnuis.models.active_bounds import describe_bounds, find_fit_bounds
from bayesnuis.models.event_data import move_to_common_grid
from bayesnuis.models.model import Model, require_model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.toys.fractional_counts import list_integer_neighbors
from bayesnuis.toys.p_values import PValue
from bayesnuis.toys.tail_estimation import compute_default_toy_count, validate_toy_count

_NUISANCE_TREATMENTS = {
    "profile": "profile",
    "marginal": "marginal",
    "marginalise": "marginal",
    "marginalize": "marginal",
}

_MAX_REQUESTED_TOYS = 10**7  # the statistics and weights of all toys are stored
_MAX_DEFAULT_TOYS = 60_000
_MAX_DEFAULT_TOYS_PER_SCAN_VALUE = _MAX_DEFAULT_TOYS // 4
_DEFAULT_SOURCE_COUNT = 3  # H0, H1 and the bridge between them
# The budget for evaluating mixture densities: toys × nodes × observed values. It never reduces the
# number of toys below the minimum.
_DENSITY_COST_BUDGET = 3 * 10**7
_MIN_TOYS_FOR_DENSITY_BUDGET = 1800

_MAX_SCAN_VALUES = 1000
_DEFAULT_SCAN_STEPS = 24
_FULL_PERIOD_FRACTION = 0.999  # admits a period typed to four digits


@dataclass(frozen=True)
class _ComparisonOptions:
    """The validated options of `hypothesis_test`."""

    nuisance: str
    toy_count: int | None
    seed: int
    max_default_toy_count: int


def hypothesis_test(
    model0: Model,
    model1: Model,
    *,
    nuisance: str = "profile",
    scan: str | None = None,
    values: Sequence[float] | None = None,
    periodic: Mapping[str, float] | None = None,
    toys: int | None = None,
    seed: int | None = None,
) -> HypothesisTest | HypothesisScan:
    """Test two models of the same data against each other, by t = −2 ln(L₀/L₁).

    Parameters
    ----------
    model0, model1 : Model
        The hypotheses H0 and H1, usually ``model.fix(mu=...)``. A POI that is left free is treated
        as a nuisance parameter.
    nuisance : {"profile", "marginal"}, default "profile"
        ``"profile"`` fits each hypothesis to each toy, and draws the toys at the fits to the
        data. ``"marginal"`` averages over the priors, both in the ratio and in the toys.
    scan : str, optional
        The name of a parameter to fix at each of ``values`` in both models.
    values : sequence of float, optional
        The values of ``scan``; by default 24 steps across its range.
    periodic : mapping of str to float, optional
        The period of each parameter that is an angle: ``{"delta": 2 * math.pi}``.
    toys : int, optional
        The total number of toys, for each value of a scan. By default a few counts are summed over
        exactly, and otherwise the size of the models sets the number.
    seed : int, optional
        The seed of the toys. By default a fresh one is drawn and recorded.

    Returns
    -------
    HypothesisTest or HypothesisScan
        The latter if ``scan`` is given.

    Raises
    ------
    ModelError
        If an argument is invalid, the models have different data, or both forbid the data.
    ConvergenceError
        If a fit to the data fails, the toys whose fits fail have a probability above 5% under a
        hypothesis, or the average over the priors does not converge.
    """
    nuisance = validation.validate_choice(
        nuisance, _NUISANCE_TREATMENTS, "treatment of nuisance parameters"
    )
    options = _ComparisonOptions(
        _NUISANCE_TREATMENTS[nuisance],
        validate_toy_count(toys, _MAX_REQUESTED_TOYS),
        validation.resolve_seed(seed),
        _MAX_DEFAULT_TOYS if scan is None else _MAX_DEFAULT_TOYS_PER_SCAN_VALUE,
    )
    model0, model1 = move_to_common_grid(require_model(model0), require_model(model1))
    periods = _validate_periods(periodic)
    known_names = dict.fromkeys(model0.parameters + model1.parameters)
    for name in periods if scan is None else [*periods, scan]:
        if name not in known_names:
            raise ModelError(
                f"unknown parameter {name!r}; known: {validation.format_name_list(known_names)}"
            )
    if scan is None and values is not None:
        raise ModelError("values= needs scan=, the name of the parameter that takes them")

    model0 = preparation.restrict_to_periods(model0, periods)
    model1 = preparation.restrict_to_periods(model1, periods)
    if scan is None:
        return _compare_models(model0, model1, options)
    return _scan_parameter(model0, model1, scan, values, periods.get(scan, math.nan), options)


def _validate_periods(periodic: Any) -> dict[str, float]:
    """Return the ``periodic`` argument as a dictionary of positive periods."""
    if not isinstance(periodic or {}, Mapping):
        raise ModelError(
            f"periodic gives each angle's period: {{'delta': 6.283}}, got {periodic!r}"
        )
    return {
        name: validation.validate_positive(period, f"the period of {name}")
        for name, period in (periodic or {}).items()
    }


def _scan_parameter(
    model0: Model, model1: Model, name: str, values: Any, period: float, options: _ComparisonOptions
) -> HypothesisScan:
    """Compare the models at each value of the parameter ``name``. ``period`` may be NaN."""
    grid = _build_scan_grid((model0, model1), name, values, period)
    rows = []
    with progress.track_task(f"Scanning {name}", len(grid)) as advance:
        for value in grid.tolist():
            fixed_model0 = _fix_scanned_parameter(model0, name, value, period)
            fixed_model1 = _fix_scanned_parameter(model1, name, value, period)
            with progress.use_display(None):  # hides the progress of each comparison
                rows.append(_compare_models(fixed_model0, fixed_model1, options))
            advance(1)
    return HypothesisScan(
        parameter=name,
        values=grid,
        rows=tuple(rows),
        p0=max(row.p0 for row in rows),
        p1=max(row.p1 for row in rows),
        cls=max(row.cls for row in rows),
        period=period,
        notes=tuple(dict.fromkeys(note for row in rows for note in row.notes)),
        seed=options.seed if any(row.seed is not None for row in rows) else None,
    )


def _get_free_range(model: Model, name: str) -> tuple[float, float] | None:
    """Return the bounds of the parameter ``name``; ``None`` if it is absent or fixed."""
    if name not in model.parameters:
        return None
    parameter = model.likelihood.parameters[model.parameters.index(name)]
    return (parameter.lower, parameter.upper) if parameter.lower < parameter.upper else None


def _build_scan_grid(models: Sequence[Model], name: str, values: Any, period: float) -> Floats:
    """Return the validated ``values``, or an even grid over the range that the models share."""
    ranges = [bounds for model in models if (bounds := _get_free_range(model, name))]
    if not ranges:
        raise ModelError(f"{name} is fixed in both models, so it cannot be scanned")
    if values is not None:
        grid = validation.validate_array(values, "values")
        if len(grid) > _MAX_SCAN_VALUES:
            raise ModelError(f"a scan has at most {_MAX_SCAN_VALUES} values, got {len(grid)}")
        return grid
    low = max(lower for lower, _ in ranges)
    high = min(upper for _, upper in ranges)
    if not 0 < high - low < math.inf:
        raise ModelError(f"{name} has no finite range to scan; give values=, or its period")
    if high - low > _FULL_PERIOD_FRACTION * period:  # the last value would repeat the first
        return np.linspace(low, high, _DEFAULT_SCAN_STEPS, endpoint=False)
    return np.linspace(low, high, _DEFAULT_SCAN_STEPS + 1)


def _fix_scanned_parameter(model: Model, name: str, value: float, period: float) -> Model:
    """Fix ``name``, if it is free in ``model``, at ``value``, wrapped if it has a period."""
    bounds = _get_free_range(model, name)
    if bounds is None:
        return model
    lower, upper = bounds
    if period > 0 and not lower <= value <= upper:
        value = lower + (value - lower) % period
    return model.fix(**{name: value})


def _compare_models(model0: Model, model1: Model, options: _ComparisonOptions) -> HypothesisTest:
    """Run one test of ``model0`` against ``model1``."""
    rng = np.random.default_rng(options.seed)
    hypotheses = _build_hypotheses(model0, model1, options.nuisance, rng)
    observed = float(compute_ratio_statistic(hypotheses, hypotheses[0].observed_data)[0])
    if math.isnan(observed):
        raise ModelError("the data are impossible under both hypotheses")
    ensemble = _build_ensemble(hypotheses, observed, options, rng)
    p_values, notes = _compute_p_values(ensemble, hypotheses, options.nuisance)
    notes += _describe_hypotheses((model0, model1), hypotheses, options.nuisance)

    try:
        log_factor, log_factor_error = _estimate_log_bayes_factor(hypotheses, observed, options)
    except BayesnuisError as error:
        log_factor = log_factor_error = math.nan
        notes.append(f"There is no Bayes factor: {error}.")
    if p_values.is_cls_saturated:
        notes.append(
            "Too few fitted toys of H0 are as low as the data, so CLs is given as its bound, 1."
        )
    for model in (model0, model1):
        notes += describe_bounds(find_fit_bounds(model, include_nearby=True))

    # The expected p0 is that of the median of t under H1.
    spreads, thresholds, edges = ratio_ensemble.summarize_distributions(ensemble)
    median = spreads[1].median
    expected_tail = PValue(math.inf) if median == math.inf else ensemble.estimate_tail(0, 1, median)
    return HypothesisTest(
        statistic=observed,
        p0=p_values.p0.p,
        p1=p_values.p1.p,
        cls=p_values.cls,
        bayes_factor=math.inf if log_factor > MAX_LOG_FLOAT else math.exp(log_factor),
        log_bayes_factor=log_factor,
        log_bayes_factor_error=log_factor_error,
        tails=(p_values.p0, p_values.p1),
        spreads=spreads,
        thresholds=thresholds,
        edges=edges,
        nuisance=options.nuisance,
        toys=ensemble.toy_count,
        notes=tuple(dict.fromkeys([*notes, *model0.notes, *model1.notes])),
        seed=options.seed if ensemble.toy_count or log_factor_error else None,
        expected_tail=expected_tail,
    )


def _build_hypotheses(
    model0: Model, model1: Model, nuisance: str, rng: np.random.Generator
) -> HypothesisPair:
    """Build both hypotheses on their shared data. Marginal ones use the main data alone."""

    def build_hypothesis(model: Model, shared_names: tuple[str, ...]) -> Hypothesis:
        if nuisance == "profile":
            return build_profiled_hypothesis(model, shared_names)
        main_names = preparation.list_main_observations(model)
        names = tuple(name for name in shared_names if name in main_names)
        return build_marginalized_hypothesis(model, names, rng)

    model0 = preparation.convert_to_hypothesis(model0)
    model1 = preparation.convert_to_hypothesis(model1)
    names0, names1 = preparation.match_observations(model0, model1)
    return build_hypothesis(model0, names0), build_hypothesis(model1, names1)


def _build_ensemble(
    hypotheses: HypothesisPair,
    observed: float,
    options: _ComparisonOptions,
    rng: np.random.Generator,
) -> ratio_ensemble.LikelihoodRatioEnsemble:
    """Enumerate the likely outcomes if that is possible and allowed, and otherwise draw toys."""
    sources = [hypothesis.source for hypothesis in hypotheses]
    if bridge_source := proposals.build_bridge_source(hypotheses, observed):
        sources.append(bridge_source)
    # A marginalized hypothesis is a mixture over many nodes; a profiled one has a single node.
    node_count = max(hypothesis.true_point_count for hypothesis in hypotheses)
    if options.toy_count is None and node_count == 1:
        ensemble = ratio_ensemble.enumerate_ensemble(hypotheses, sources)
        if ensemble is not None:
            return ensemble

    for hypothesis in hypotheses:
        if search_source := proposals.build_search_source(hypothesis):
            sources.append(search_source)
    toy_count = options.toy_count
    if toy_count is None:
        # The default is limited by the cost of the fits, and by that of the mixture densities.
        max_per_source = options.max_default_toy_count // _DEFAULT_SOURCE_COUNT
        count_by_fit_cost = _DEFAULT_SOURCE_COUNT * min(
            compute_default_toy_count(hypothesis.model.likelihood, max_per_source)
            for hypothesis in hypotheses
        )
        density_cost = node_count * len(sources[0].column_indices)
        count_by_density_cost = _DENSITY_COST_BUDGET // density_cost
        toy_count = min(count_by_fit_cost, max(count_by_density_cost, _MIN_TOYS_FOR_DENSITY_BUDGET))
    return ratio_ensemble.draw_ensemble(hypotheses, sources, toy_count, rng)


def _compute_p_values(
    ensemble: ratio_ensemble.LikelihoodRatioEnsemble, hypotheses: HypothesisPair, nuisance: str
) -> tuple[tails.ComparisonPValues, list[str]]:
    """Compute the p-values of the data and their notes. Profiled ones have ties restored."""
    model = hypotheses[0].model
    neighbors = list_integer_neighbors(model, all_main=True) or [(1.0, model.data)]
    p_values = tails.compute_p_values(ensemble, hypotheses, neighbors)
    notes = [*p_values.p0.notes, *p_values.p1.notes]
    if nuisance != "profile":
        return p_values, notes
    corrected = tails.restore_ties(p_values, hypotheses, neighbors)
    if corrected != p_values:
        notes.append(
            "The p-values count outcomes with the observed counts as ties, as for known "
            "nuisance parameters."
        )
    return corrected, notes


def _describe_hypotheses(
    original_models: Sequence[Model], hypotheses: HypothesisPair, nuisance: str
) -> list[str]:
    """Build the notes on free POIs, and on measurements that the models do not share."""
    notes = [
        f"{model.poi} is free in H{i}, and is treated as a nuisance parameter."
        for i, model in enumerate(original_models)
        if model.has_free_poi
    ]
    has_unshared_measurements = any(
        len(hypothesis.source.observation_names) < len(hypothesis.model.likelihood.observations)
        for hypothesis in hypotheses
    )
    if nuisance == "profile" and has_unshared_measurements:
        notes.append("Measurements that only one hypothesis has stay fixed in the toys.")
    return notes


def _estimate_log_bayes_factor(
    hypotheses: HypothesisPair, observed: float, options: _ComparisonOptions
) -> tuple[float, float]:
    """Return ln B₁₀ and its error. It is t/2 unless nuisance parameters were profiled."""
    null, alternative = hypotheses
    if options.nuisance == "profile" and (null.model.nuisances or alternative.model.nuisances):
        return compute_log_bayes_factor(null.model, alternative.model, options.seed)
    return observed / 2, math.hypot(null.log_likelihood_error, alternative.log_likelihood_error)
