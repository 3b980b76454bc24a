"""Properties of a model that upper limits share: its null, its toy budget and its count regime.

The regime decides whether the asymptotic formulae apply or toys are needed.
"""

from itertools import compress

import numpy as np

from bayesnuis.graph import expression as ex
from bayesnuis.likelihood.components import Observation
from bayesnuis.likelihood.families.events import EventFamily
from bayesnuis.likelihood.families.standard import NormalFamily
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Bools, Floats

# From this many effective events on, the asymptotic limit is within about 2% of the true one.
MIN_ASYMPTOTIC_EVENTS = 200
_COST_BUDGET = 10**8  # toys × parameters × (parameters + observed values)
_MIN_TOY_BUDGET = 600
_FIT_TOLERANCE = 1e-6  # the fits only select a regime, so they can be approximate
_MIN_RATE = 1e-9  # keeps the logarithm of a ratio of rates finite


def get_background_only_poi(model: Model) -> float:
    """Return the POI value of the background-only hypothesis: 0, or the bound nearest to it."""
    lower, upper = model.bounds
    return min(max(0.0, lower), upper)


def replace_poi_lower_bound(model: Model, lower_bound: float) -> Model:
    """Return the (cached) model whose POI, and so its estimate, has this ``lower_bound``."""
    bounds = (lower_bound, model.bounds[1])
    if bounds == model.bounds:
        return model
    return model.get_cached(("within", bounds), lambda: model.with_bounds(bounds))


def compute_toy_budget(model: Model, limit_count: int = 1) -> int:
    """Compute the largest number of toys for each of ``limit_count`` limits.

    It follows from the size of the model and not from a timing, so that results are reproducible.
    """
    free_count = len(model.nuisances) + 1
    mode_search = model.profile.mode_grid
    # A search over several modes of the likelihood takes several fits for each toy.
    search_factor = len(mode_search.values) // 4 if mode_search else 1
    cost_per_toy = search_factor * free_count * (free_count + len(model.data))
    return max(_COST_BUDGET // (limit_count * cost_per_toy), _MIN_TOY_BUDGET)


def has_few_events(model: Model, data: Floats, poi_value: float) -> Bools:
    """Return whether each row has too few `count_effective_events` for asymptotic formulae.

    Parameters
    ----------
    model : Model
    data : ndarray, shape (row_count, column_count)
    poi_value : float
        The tested signal, which determines the bins that matter.

    Returns
    -------
    ndarray of bool, shape (row_count,)
    """
    return count_effective_events(model, data, poi_value) < MIN_ASYMPTOTIC_EVENTS


def has_known_normal_width(observation: Observation) -> bool:
    """Return whether ``observation`` is univariate normal with a constant standard deviation."""
    return (
        isinstance(observation.family, NormalFamily) and observation.arguments[1].op == "constant"
    )


def _build_rate_graph(likelihood: Likelihood, observation: Observation) -> ex.Expr | None:
    """Build the graph of the observation's Poisson rates, or return ``None`` if it has none."""
    # The nodes of an unbinned likelihood act as fine bins, unless the signal's position is free.
    if isinstance(observation.family, EventFamily) and not likelihood.may_be_multimodal:
        return observation.family.build_asimov_values(*observation.arguments)
    return observation.family.build_rates(*observation.arguments)


def count_effective_events(model: Model, data: Floats, poi_value: float) -> Floats:
    """Compute, for each row, the count of one bin whose likelihood ratio is equally skewed.

    The ratio is that of ``poi_value`` to no signal, so bins that cannot distinguish the two, such
    as high-count control regions, do not raise the result. With the rates ν at ``poi_value`` and
    w = abs(ln(ν / ν₀)), it is (Σ ν w² + Σ Δ²)³ / (Σ ν w³)², where Δ is the shift of each Gaussian
    mean in standard deviations.

    Parameters
    ----------
    model : Model
    data : ndarray, shape (row_count, column_count)
    poi_value : float

    Returns
    -------
    ndarray, shape (row_count,)
        The counts. They are infinite for Gaussian data of known width. They are 0 for other data
        that are not counts or events, and for a signal whose position is searched for, which the
        asymptotic formulae do not describe.
    """
    likelihood = model.likelihood
    if model.profile.nuisance_mode_grid:
        return np.zeros(len(data))
    # Collect the Poisson rates. Main data that are neither counts nor Gaussian give 0.
    is_gaussian = [has_known_normal_width(observation) for observation in likelihood.observations]
    rate_graphs = []
    for observation in likelihood.observations:
        rate_graph = _build_rate_graph(likelihood, observation)
        if rate_graph is not None:
            rate_graphs.append(rate_graph)
        elif not (observation.auxiliary or has_known_normal_width(observation)):
            return np.zeros(len(data))
    if not rate_graphs:
        return np.full(len(data), np.inf)

    def build_graph() -> ex.Expr:
        standardized_means = [
            observation.arguments[0] / observation.arguments[1]
            for observation in compress(likelihood.observations, is_gaussian)
        ]
        return ex.concat([*rate_graphs, *standardized_means])

    program = likelihood.get_program("rates and pulls", build_graph)

    def compute_expectations(true_value: float) -> Floats:
        fits = model.profile.fit_data(data, poi=true_value, tolerance=_FIT_TOLERANCE)
        return program(fits.point, data)

    # Each row holds the rates, and then the Gaussian means in standard deviations.
    without_signal = compute_expectations(get_background_only_poi(model))
    with_signal = compute_expectations(poi_value)
    rate_count = sum(graph.size for graph in rate_graphs)
    null_rates, rates = np.maximum(
        [without_signal[:, :rate_count], with_signal[:, :rate_count]], _MIN_RATE
    )
    weights = np.abs(np.log(rates / null_rates))
    variance = (rates * weights**2).sum(axis=1)
    variance += ((with_signal - without_signal)[:, rate_count:] ** 2).sum(axis=1)
    third_cumulant = (rates * weights**3).sum(axis=1)
    with np.errstate(all="ignore"):
        counts = np.where(third_cumulant == 0, np.inf, variance**3 / third_cumulant**2)
    return np.fmax(counts, 0.0)
