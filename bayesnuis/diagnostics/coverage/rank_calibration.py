"""Simulation-based calibration: a check of the posterior itself, under a proper prior.

1. Draw true values of all parameters from their priors, and a data set (a *toy*) from each.
2. Compute each toy's posterior of the POI. Its CDF at the true value is the toy's *rank*.
3. Test the ranks for uniformity on [0, 1], which a correct posterior implies.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bayesnuis import validation
from bayesnuis.bayes.nuisance_prior import draw_feasible_points
from bayesnuis.bayes.posterior import posterior
from bayesnuis.columns import ERROR_COLUMN, Column, ColumnKind
from bayesnuis.diagnostics.coverage import verdicts
from bayesnuis.errors import ConvergenceError, ImproperPosterior, ModelError, NotApplicable
from bayesnuis.execution.chunks import compute_chunk_sizes, create_chunk_rng, map_chunks
from bayesnuis.graph import structure
from bayesnuis.likelihood.simulation import find_unique_rows, simulate_data
from bayesnuis.models.active_bounds import describe_bounds, find_fit_bounds
from bayesnuis.models.event_data import align_generator_grid
from bayesnuis.models.model import Model, require_model
from bayesnuis.numerics.arrays import Floats, StoredFloats
from bayesnuis.priors.prior import ResolvedPrior, format_prior_label, resolve_prior
from bayesnuis.priors.registry import MARGINAL_REFERENCE
from bayesnuis.results import PoiResult, format_percent

MIN_TOY_COUNT, MAX_TOY_COUNT = 10, 1_000_000
_INITIAL_TOY_COUNT = 1000
_TOY_GROWTH = 4
_MAX_POSTERIOR_COUNT = 250  # distinct data sets, above which no toys are added
_POSTERIORS_PER_CHUNK = 16  # on average
# Up to 0.1 √n of n toys may fail. That moves the Kolmogorov–Smirnov statistic by at most 0.1 / √n,
# a small part of its critical value.
_MAX_FAILURES_PER_ROOT_TOY = 0.1
_LEVELS = (0.5, 0.6827, 0.9, 0.95)

# The nodes of the prior's CDF, as distances from its breakpoints. They span any unit of the POI.
_NODE_DISTANCES = np.geomspace(1e-60, 1e60, 24_001)
# A prior is improper if the outermost two decades at either end hold this fraction of its mass.
_MIN_MAGNITUDE, _MAX_MAGNITUDE = 1e-58, 1e58
_MAX_EXTREME_MASS_FRACTION = 1e-5


@dataclass(frozen=True, repr=False)
class RankCalibration(PoiResult):
    """The ranks of true values in their posteriors. `simulation_calibration` returns it.

    Attributes
    ----------
    ranks : ndarray, shape (ranked_toy_count,)
        Each toy's posterior CDF at its true value, sorted. They are uniform if the posterior is
        correct.
    statistic, p : float
        The statistic and the p-value of the Kolmogorov–Smirnov test of uniformity.
    failed : int
        The number of toys that have no posterior, and so no rank.
    prior : str
        The label of the prior on the POI.
    """

    ranks: StoredFloats
    statistic: float
    p: float
    failed: int
    prior: str

    @property
    def title(self) -> str:
        """The heading, with the POI and its prior."""
        return f"Simulation-based calibration of {self.poi} under {self.prior}"

    @property
    def verdict(self) -> str:
        """The results of the uniformity test and of the coverage tests, in words."""
        is_rejected = self.p < verdicts.ERROR_RATE
        conclusion = "are not uniform" if is_rejected else "are compatible with uniform"
        levels_by_status: dict[str, list[str]] = {}
        for record in self.build_table_rows():
            levels_by_status.setdefault(record["verdict"], []).append(
                format_percent(record["level"])
            )
        clauses = "; ".join(
            f"{status} at {', '.join(levels)}" for status, levels in levels_by_status.items()
        )
        return (
            f"The ranks of {len(self.ranks):,} toys {conclusion} (p = {self.p:.2g}). "
            f"The verdict on central intervals, averaged over the prior: {clauses}."
        )

    def build_table_rows(self) -> list[dict[str, Any]]:
        """Return the coverage of central intervals at four levels, averaged over the prior.

        A toy with no posterior is a miss in ``coverage``, and never causes a decision.
        """
        toy_count = len(self.ranks) + self.failed
        records = []
        for level in _LEVELS:
            # A central interval covers if the rank is within level / 2 of 1/2.
            coverage = int(np.sum(np.abs(2 * self.ranks - 1) <= level)) / toy_count
            status = verdicts.decide_from_toys(
                coverage, coverage + self.failed / toy_count, toy_count, level, len(_LEVELS)
            )
            error = math.sqrt(level * (1 - level) / toy_count)
            records.append(
                {"level": level, "coverage": coverage, "error": error, "verdict": status}
            )
        return records

    def declare_columns(self) -> Iterable[Column]:
        """Declare the coverage and its binomial error."""
        return Column("coverage", ColumnKind.ESTIMATE, "error"), ERROR_COLUMN

    def collect_remarks(self) -> tuple[str, ...]:
        """Return the verdict and the notes."""
        return (self.verdict, *self.notes)


def simulation_calibration(
    model: Model,
    prior: Any = None,
    *,
    toys: int | None = None,
    generator: Model | None = None,
    engine: str = "auto",
    seed: int | None = None,
    executor: Any = None,
) -> RankCalibration:
    """Draw all parameters from their priors and data from them; rank the truth in the posterior.

    The posterior CDF at the truth is then uniform (Cook, Gelman and Rubin, J. Comput. Graph.
    Stat. 15 (2006) 675). Auxiliary observations are fixed, since they define the nuisance priors.

    Parameters
    ----------
    model : Model
        The model whose posterior is checked.
    prior : optional
        A proper prior on the POI alone, in any form that `posterior` accepts. The default is the
        prior that the model declares.
    toys : int, optional
        The number of toys. The default is 1,000. If most toys have the same data as another toy,
        and so need no separate posterior, it is raised until it decides the coverage of central
        intervals.
    generator : Model, optional
        Another model with the same main observations to draw the toys from, which shows how a
        misspecified model distorts the ranks.
    engine : str, default "auto"
        As in `posterior`.
    seed : int, optional
        The seed of the toys and the posteriors. By default a new one is drawn.
    executor : optional
        Where the posteriors are computed, as in `coverage`.

    Returns
    -------
    RankCalibration

    Raises
    ------
    NotApplicable
        If the prior is improper, or depends on nuisance parameters.
    ConvergenceError
        If so many toys have no posterior that the ranks would be biased.
    """
    require_model(model).require_free_poi()
    if generator is None:
        generator = model
    else:
        model, generator = align_generator_grid(model, require_model(generator))
    requested_count = validation.validate_integer(
        _INITIAL_TOY_COUNT if toys is None else toys, "toys", MIN_TOY_COUNT, MAX_TOY_COUNT
    )
    seed = validation.resolve_seed(seed)
    if (~model.likelihood.auxiliary_mask).sum() != (~generator.likelihood.auxiliary_mask).sum():
        raise ModelError("the generator must have the same main observations as the model")
    poi_prior = _resolve_independent_prior(generator, prior, model.poi)
    rng = create_chunk_rng(seed)
    quantile_function = _build_quantile_function(generator, poi_prior)

    # Draw the toys, and more of them while few distinct data sets need a posterior.
    toy_count = requested_count
    truths, data = _draw_toys(model, generator, quantile_function, toy_count, rng)
    # Invalid arguments raise here, instead of failing in every toy.
    observed_posterior = posterior(model, prior, engine=engine, seed=seed)
    # The Monte Carlo error of a sampled posterior would be common to all toys with its data.
    if toys is None and observed_posterior.engine != "nuts":
        decisive_count = verdicts.estimate_decisive_toy_count(max(_LEVELS), len(_LEVELS))
        while toy_count < decisive_count and _count_distinct_rows(data) <= _MAX_POSTERIOR_COUNT:
            toy_count *= _TOY_GROWTH
            truths, data = _draw_toys(model, generator, quantile_function, toy_count, rng)

    # Rank each true value in its posterior. A toy that has no posterior gives NaN.
    compute_ranks = partial(_compute_ranks, model, prior, engine)
    chunks = _split_toys(model, truths, data, rng)
    chunk_ranks = map_chunks(compute_ranks, chunks, executor=executor, description="Posteriors")
    ranks = np.concatenate(chunk_ranks)
    ranks = np.sort(ranks[~np.isnan(ranks)])
    failed_count = toy_count - len(ranks)
    _validate_failure_count(failed_count, toy_count, requested_count)
    statistic, p_value = _compute_uniformity_test(ranks, failed_count)

    notes = [f"{failed_count} toys had no posterior and have no rank."] if failed_count else []
    notes += describe_bounds(find_fit_bounds(model, include_nearby=True))
    return RankCalibration(
        ranks=ranks,
        statistic=statistic,
        p=p_value,
        failed=failed_count,
        prior=poi_prior.label,
        poi=model.poi,
        unit=model.unit,
        notes=(*notes, *model.notes),
        seed=seed,
    )


def _resolve_independent_prior(generator: Model, prior_spec: Any, poi: str) -> ResolvedPrior:
    """Resolve ``prior_spec``, and raise `NotApplicable` if it involves nuisance parameters."""
    if format_prior_label(prior_spec) != MARGINAL_REFERENCE:
        prior = resolve_prior(generator, prior_spec)
        likelihood = generator.likelihood
        joint_names = structure.collect_parameter_names([likelihood.prior, likelihood.penalty])
        # A weight is a factor of the prior that involves the nuisance parameters.
        if not prior.weight and generator.poi not in joint_names:
            return prior
    raise NotApplicable(
        f"this prior ties {poi} to the nuisance parameters; give a proper prior on "
        f"{poi} alone, or use bn.coverage"
    )


def _build_quantile_function(model: Model, prior: ResolvedPrior) -> Callable[[Floats], Floats]:
    """Return the prior's quantile function, by a midpoint rule that no posterior uses."""
    lower, upper = prior.support
    breakpoints = [
        value for value in (lower, upper, 0.0, *prior.breakpoints) if math.isfinite(value)
    ]
    # The cells widen geometrically on both sides of each breakpoint.
    nodes = [value + sign * _NODE_DISTANCES for value in breakpoints for sign in (-1, 1)]
    edges = np.unique(np.clip(np.concatenate([breakpoints, *nodes]), lower, upper))
    midpoints = (edges[1:] + edges[:-1]) / 2
    with np.errstate(all="ignore"):
        log_masses = prior.log_density(midpoints, model.data[None])[0] + np.log(np.diff(edges))
    log_masses = np.where(log_masses < np.inf, log_masses, -np.inf)
    masses = np.exp(log_masses - log_masses.max())
    # A prior that diverges at 0 or at infinity has mass in the outermost cells.
    is_extreme = (np.abs(midpoints) > _MAX_MAGNITUDE) | (np.abs(midpoints) < _MIN_MAGNITUDE)
    if not masses[is_extreme].sum() < _MAX_EXTREME_MASS_FRACTION * masses.sum():
        raise NotApplicable(
            f"true values cannot be drawn from the improper prior {prior.label}; give a proper "
            "one, such as Power(0, high=...), or use bn.coverage"
        )
    cdf = np.append(0.0, np.cumsum(masses)) / masses.sum()
    return lambda probabilities: np.asarray(np.interp(probabilities, cdf, edges))


def _draw_toys(
    model: Model,
    generator: Model,
    quantile_function: Callable[[Floats], Floats],
    toy_count: int,
    rng: np.random.Generator,
) -> tuple[Floats, Floats]:
    """Draw the generator's prior predictive; return the true POI values and the model's data."""

    def draw_poi_values(count: int) -> Floats:
        return quantile_function(rng.random(count))

    points = draw_feasible_points(generator, math.nan, toy_count, rng, draw_poi_values)
    generator_data = simulate_data(generator.likelihood, points, toy_count, rng, generator.data)
    # Only the main columns come from the generator; the auxiliary ones stay as observed.
    data = np.tile(model.data, (toy_count, 1))
    data[:, ~model.likelihood.auxiliary_mask] = generator_data[
        :, ~generator.likelihood.auxiliary_mask
    ]
    return points[:, generator.layout.poi_index], data


def _count_distinct_rows(data: Floats) -> int:
    """Return the number of posteriors that the toys ``data`` need."""
    unique_rows, _ = find_unique_rows(data)
    return len(unique_rows)


def _split_toys(
    model: Model, truths: Floats, data: Floats, rng: np.random.Generator
) -> list[tuple[Floats, Floats, int]]:
    """Split the toys into chunks (truths, data, seed), sorted so that equal toys are adjacent."""
    toy_count = len(truths)
    order = np.lexsort(data[:, ~model.likelihood.auxiliary_mask].T)
    chunk_size = _POSTERIORS_PER_CHUNK * toy_count // _count_distinct_rows(data)
    boundaries = np.cumsum(compute_chunk_sizes(toy_count, chunk_size))[:-1]
    return [
        (truths[indices], data[indices], int(rng.integers(2**32)))
        for indices in np.split(order, boundaries)
    ]


def _compute_ranks(
    model: Model, prior_spec: Any, engine: str, chunk: tuple[Floats, Floats, int]
) -> Floats:
    """Return each toy's posterior CDF at its truth, or NaN. Equal toys use one posterior."""
    truths, data, chunk_seed = chunk
    ranks = np.full(len(truths), np.nan)
    unique_rows, row_indices = find_unique_rows(data)
    for i, row in enumerate(unique_rows):
        seed = int(create_chunk_rng(chunk_seed, i).integers(2**32))
        toy_mask = row_indices == i
        try:
            toy_posterior = posterior(model.with_data(row), prior_spec, engine=engine, seed=seed)
            ranks[toy_mask] = toy_posterior.cdf(truths[toy_mask])
        except ConvergenceError, ImproperPosterior:
            continue
    return ranks


def _validate_failure_count(failed_count: int, toy_count: int, requested_count: int) -> None:
    """Raise `ConvergenceError` if the failed toys can bias the ranks."""
    # Added toys must not turn a failure rate that the requested toys tolerate into an error.
    scaled_count = failed_count * requested_count / toy_count
    if scaled_count > max(_MAX_FAILURES_PER_ROOT_TOY * math.sqrt(requested_count), 1):
        raise ConvergenceError(
            f"{failed_count} of {toy_count} toys have no posterior, enough to bias the ranks; "
            "bound the nuisance parameters or narrow the prior"
        )


def _compute_uniformity_test(ranks: Floats, failed_count: int) -> tuple[float, float]:
    """Return the Kolmogorov–Smirnov statistic, and a p-value that allows for the failed toys."""
    from scipy import stats

    statistic = float(stats.kstest(ranks, "uniform").statistic)
    # The missing ranks can move the empirical CDF by at most their fraction.
    min_statistic = max(statistic - failed_count / len(ranks), 0.0)
    return statistic, float(stats.kstwo.sf(min_statistic, len(ranks)))
