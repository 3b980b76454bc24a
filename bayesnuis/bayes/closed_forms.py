"""Marginal likelihoods in closed form, which need neither Numba nor a fit.

There are three cases: a model without free nuisance parameters, the ratio of two Poisson means,
and the on/off problem. The last two need a power law as the nuisance parameter's base prior.

The *on/off problem* has a count with the mean s + b in the signal region, and one with the mean τ·b
in a control region. A *base prior* is the prior of a nuisance parameter before its auxiliary
measurement.
"""

import math
from collections.abc import Callable

import numpy as np

from bayesnuis.likelihood.densities import Power
from bayesnuis.models.exact_forms import OnOffForm, PoissonRatioForm, find_exact_form
from bayesnuis.models.model import Model
from bayesnuis.numerics.arrays import Floats
from bayesnuis.priors import base
from bayesnuis.priors.weights import PriorWeight

# Maps POI values, shape (poi_value_count,), to the log marginal likelihood at each.
LogMarginal = Callable[[Floats], Floats]

_MAX_ON_COUNT = 400  # the on/off sum has a term for each event; above this, quadrature is faster
_MAX_INTERPRETED_COLUMNS = 2000  # with more observed values, the graph is compiled


def build_closed_form(model: Model, weight: PriorWeight | None) -> LogMarginal | None:
    """Build ln ∫ L × base priors × ``weight`` dθ, up to a constant, as a function of the POI.

    Parameters
    ----------
    model : Model
        The model and its data.
    weight : PriorWeight or None
        The factor of the prior that depends on the nuisance parameters θ.

    Returns
    -------
    callable or None
        The function, or None if no closed form is known.
    """
    likelihood = model.likelihood
    if not model.nuisances:
        return _build_log_likelihood(model, weight)
    if weight is not None or likelihood.prior.size:
        return None
    form = find_exact_form(model)
    if not isinstance(form, OnOffForm | PoissonRatioForm) or model.bounds[0] < 0:
        return None
    (nuisance,) = base.get_free_nuisances(likelihood)
    if not isinstance(nuisance.prior, Power) or base.get_prior_support(nuisance) != (0, math.inf):
        return None

    # Integrating over the nuisance parameter gives a gamma function, whose argument (`power` or
    # `gamma_shape`) must be positive for the integral to exist.
    count = float(model.data[form.column])
    if isinstance(form, PoissonRatioForm):
        power = count + model.data[form.other_column] + nuisance.prior.exponent + 1
        return _build_ratio_marginal(count, power, form.scale) if power > 0 else None
    gamma_shape = model.data[form.off_column] + nuisance.prior.exponent + 1
    if count % 1 or count > _MAX_ON_COUNT or gamma_shape <= 0:
        return None
    return _build_on_off_marginal(int(count), gamma_shape, form)


def _build_log_likelihood(model: Model, weight: PriorWeight | None) -> LogMarginal:
    """Build ln L with its prior terms and ``weight``, for a model with only the POI free."""
    likelihood = model.likelihood
    graph = likelihood.log_likelihood_graph
    if likelihood.prior.size:
        graph = graph + likelihood.prior.sum()
    if weight:
        graph = graph + weight.graph

    def compute_log_marginal(poi_values: Floats) -> Floats:
        # A fixed parameter has its value as its lower bound.
        points = np.tile(likelihood.lower, (len(poi_values), 1))
        points[:, likelihood.layout.poi_index] = poi_values
        if len(model.data) <= _MAX_INTERPRETED_COLUMNS:
            outputs = likelihood.evaluate_graph(graph, points, model.data)
        else:
            program = likelihood.get_program(("marginal", weight), lambda: graph)
            outputs = program(points, model.data)
        log_values = outputs[:, 0]
        if weight and weight.function:
            log_values = log_values + weight.function(points)
        return np.where(np.isnan(log_values), -np.inf, log_values)

    return compute_log_marginal


def _build_ratio_marginal(count: float, power: float, scale: float) -> LogMarginal:
    """Build ln[r^count / (1 + r)^power], where r = ``scale`` × POI.

    It is evaluated relative to its peak, so that large counts lose no precision.
    """
    peak_ratio = max(count, 1.0) / max(power - count, 1.0)

    def compute_log_marginal(poi_values: Floats) -> Floats:
        r = scale * poi_values
        with np.errstate(divide="ignore"):
            log_numerator = count * np.log(r / peak_ratio) if count else 0.0
            return log_numerator - power * np.log1p((r - peak_ratio) / (1 + peak_ratio))

    return compute_log_marginal


def _build_on_off_marginal(n: int, gamma_shape: float, form: OnOffForm) -> LogMarginal:
    """Build ln[e^(−s) Σ_k C(n, k) s^(n−k) Γ(gamma_shape + k) / (1 + τ)^k], up to a constant.

    This is the binomial expansion of (s + b)^n for the signal s and the count n in the signal
    region, with each power of the background b averaged over its gamma density.
    """
    k = np.arange(n + 1)
    # The ratio of the coefficients of terms k + 1 and k, which avoids gamma functions.
    coefficient_ratios = (n - k[:-1]) / (k[:-1] + 1) * (gamma_shape + k[:-1]) / (1 + form.tau)
    log_coefficients = np.append(0.0, np.cumsum(np.log(coefficient_ratios)))

    def compute_log_marginal(poi_values: Floats) -> Floats:
        signal = form.signal * poi_values
        # Shape (poi_value_count, n + 1), summed over k by log-sum-exp.
        log_terms = log_coefficients + (n - k) * np.log(np.clip(signal, 1e-300, 1e300))[:, None]
        max_log_term = log_terms.max(axis=1)
        scaled_sum = np.exp(log_terms - max_log_term[:, None]).sum(axis=1)
        return max_log_term + np.log(scaled_sum) - signal

    return compute_log_marginal
