"""Export of any likelihood as a native PyMC model.

Each parameter is exported as a flat variable, each observation as an observed variable, and all
priors and penalties as Potentials. Tags on these (``auxiliary``, ``family``, ``role`` and
``base_priors``) record what PyMC cannot express, so that reading the model back gives the same
fits and toys.

A *base prior* is the prior of one parameter, `Parameter.prior`. A *penalty* is a term that enters
fits and the posterior, and a *prior* term enters only the posterior. A *block* is a named input of
an expression graph, which holds the values of one observation.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import Interval

from bayesnuis.fitting.fit import find_default_start
from bayesnuis.graph import expression as ex
from bayesnuis.graph.expression import Expr
from bayesnuis.graph.finite_differences import FiniteDifferenceOperation
from bayesnuis.likelihood.components import Observation
from bayesnuis.likelihood.densities import CustomDensity, Power
from bayesnuis.likelihood.families.standard import (
    BinomialFamily,
    MultivariateNormalFamily,
    NormalFamily,
    PoissonFamily,
)
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.numerics.arrays import Floats
from bayesnuis.pymc_adapter.external_operations import suppress_warnings_and_compiler
from bayesnuis.pymc_adapter.graph_export import GraphExporter

# Above this count, PyMC's Poisson log-density has significant rounding errors.
_MAX_NATIVE_COUNT = 1e7
# A sampler soon finds the mode from an initial point whose ln L is lower by at most this.
_MAX_INITIAL_LOG_LIKELIHOOD_LOSS = 100.0


def export_model(likelihood: Likelihood, data: Floats) -> Any:
    """Build a PyMC model with the same posterior as a likelihood and its priors.

    Parameters
    ----------
    likelihood : Likelihood
        The likelihood. Its fixed parameters are replaced by constants.
    data : ndarray, shape (column_count,)
        The observed values.

    Returns
    -------
    pymc.Model
    """
    with suppress_warnings_and_compiler(), pm.Model(model=None) as model:
        point, names = _add_parameters(likelihood, data)
        blocks = {name: data[columns] for name, columns in likelihood.column_slices.items()}
        exporter = GraphExporter(point, names, blocks)
        fixed_names = [likelihood.names[index] for index in np.flatnonzero(likelihood.fixed_mask)]
        fixed_values = likelihood.lower[likelihood.fixed_mask]

        def export_graph(graph: Expr) -> Any:
            return exporter(ex.substitute([graph], fixed_names, fixed_values)[0])

        for observation in likelihood.observations:
            name = _find_unused_name(model, observation.name)
            variable = _add_observation(name, observation, blocks, export_graph)
            variable.tag.auxiliary = observation.auxiliary

        # Add each non-constant term as a Potential. The entries are (name, graph, tags).
        base_priors = {
            parameter.name: parameter.prior
            for parameter in likelihood.parameters
            if parameter.name not in fixed_names
        }
        exported_priors = {_sanitize_name(name): prior for name, prior in base_priors.items()}
        potentials: list[tuple[str, Expr, dict[str, Any]]] = [
            ("base_priors", _build_base_prior_terms(base_priors), {"base_priors": exported_priors}),
            ("penalty", likelihood.penalty, {"role": "penalty"}),
            (
                "prior",
                likelihood.prior,
                {} if likelihood.missing_role_message else {"role": "prior"},
            ),
            ("poi_prior", likelihood.poi_prior or ex.zeros(0), {"role": "poi"}),
        ]
        for name, graph, tags in potentials:
            if graph.op != "constant":
                potential = pm.Potential(_find_unused_name(model, name), export_graph(graph).sum())
                vars(potential.tag).update(tags)
    return model


def _sanitize_name(name: str) -> str:
    """Replace each slash, which PyMC 6 rejects because it is a path separator in traces."""
    return name.replace("/", "_")


def _find_unused_name(model: Any, name: str) -> str:
    """Sanitize ``name``, and append underscores until no variable of ``model`` has that name."""
    name = _sanitize_name(name)
    while name in model.named_vars:
        name += "_"
    return name


def _add_parameters(likelihood: Likelihood, data: Floats) -> tuple[Any, list[str]]:
    """Add the free parameters to the current model.

    Returns them as one PyTensor vector, and the name of each of its elements.
    """
    supports = np.array([parameter.prior.support for parameter in likelihood.parameters])
    lower = np.maximum(likelihood.lower, supports[:, 0])
    upper = np.minimum(likelihood.upper, supports[:, 1])
    initial_point = _select_initial_point(likelihood, data, lower, upper)
    scalars, vectors, names = [], [], []
    for name, indices in _group_parameters(likelihood, lower, upper).items():
        initial_value = None if initial_point is None else initial_point[indices]
        variable = _add_flat_variable(
            _sanitize_name(name), lower[indices], upper[indices], initial_value
        )
        if variable.ndim:
            vectors.append(variable)
        else:
            scalars.append(variable)
        names += [likelihood.names[index] for index in np.atleast_1d(indices)]
    stacked_scalars = pt.stack(scalars) if scalars else np.zeros(0)
    # `_group_parameters` lists the scalars first, so this order matches `names`.
    return pt.concatenate([stacked_scalars, *vectors]), names


def _add_flat_variable(
    name: str, lower: Floats, upper: Floats, initial_value: Floats | None
) -> Any:
    """Add a variable with a flat prior, whose transform enforces ``lower`` and ``upper``."""
    options = {"shape": np.shape(lower), "initval": initial_value}
    if np.isfinite(upper - lower).all():
        return pm.Uniform(name, lower, upper, **options)
    if np.all(lower == 0):
        return pm.HalfFlat(name, **options)
    bounds = [bound if np.isfinite(bound).all() else None for bound in (lower, upper)]
    if any(bound is not None for bound in bounds):
        options["default_transform"] = Interval(bounds_fn=lambda *_: bounds)
    return pm.Flat(name, **options)


def _group_parameters(likelihood: Likelihood, lower: Floats, upper: Floats) -> dict[str, Any]:
    """Return the parameter index of each scalar variable, then the indices of each vector.

    The elements ``name[0]``, ``name[1]``, ... form a vector if none is missing or fixed and if
    the same bounds are finite for all of them.
    """
    indices_by_vector: dict[str, list[int]] = defaultdict(list)
    for index in np.flatnonzero(~likelihood.fixed_mask).tolist():
        indices_by_vector[likelihood.names[index].partition("[")[0]].append(index)
    scalars, vectors = {}, {}
    for vector_name, indices in indices_by_vector.items():
        index_by_name = {likelihood.names[index]: index for index in indices}
        element_indices = [index_by_name.get(f"{vector_name}[{i}]") for i in range(len(indices))]
        bound_patterns = {(math.isinf(lower[index]), math.isinf(upper[index])) for index in indices}
        if None in element_indices or len(bound_patterns) > 1:
            scalars.update(index_by_name)
        else:
            vectors[vector_name] = np.array(element_indices)
    return {**scalars, **vectors}


def _select_initial_point(
    likelihood: Likelihood, data: Floats, lower: Floats, upper: Floats
) -> Floats | None:
    """Return explicit initial values, or ``None`` if PyMC's defaults are adequate.

    The defaults are preferred because ``pm.do`` and copying reject explicit initial values.
    """
    # PyMC's defaults: the midpoint for Uniform, 1 for HalfFlat, and 0 for Flat.
    pymc_point = np.where(lower == 0, 1.0, 0.0)
    pymc_point = np.where(np.isfinite(upper - lower), (lower + upper) / 2, pymc_point)
    with np.errstate(invalid="ignore"):
        # Each value at or beyond a bound moves to a distance of 1 inside that bound.
        interior_point = np.clip(
            pymc_point, lower + (pymc_point <= lower), upper - (pymc_point >= upper)
        )

    def is_valid(point: Floats) -> Any:
        return ((lower < point) & (point < upper)) | likelihood.fixed_mask

    # Compare them with the start of a fit, moved strictly inside the bounds.
    fit_start = find_default_start(likelihood, data)
    fit_start = np.where(is_valid(fit_start), fit_start, interior_point)
    pymc_value, start_value = likelihood.compute_log_likelihood(
        np.array([pymc_point, fit_start]), data
    )
    if is_valid(pymc_point).all() and pymc_value > start_value - _MAX_INITIAL_LOG_LIKELIHOOD_LOSS:
        return None
    return fit_start


def _are_native_counts(values: Floats) -> bool:
    """Return whether ``values`` are integers for which PyMC's log-densities are accurate."""
    return bool((values % 1 == 0).all() and values.max() <= _MAX_NATIVE_COUNT)


def _add_observation(
    name: str,
    observation: Observation,
    blocks: dict[str, Floats],
    export_graph: Callable[[Expr], Any],
) -> Any:
    """Add an observed variable, with a standard distribution of PyMC if one is equivalent."""
    family = observation.family
    values = blocks[observation.name]
    arguments = [export_graph(argument) for argument in observation.arguments]
    index = 0 if len(values) == 1 else slice(None)  # a single value is exported as a scalar
    if type(family) is NormalFamily:
        return pm.Normal(name, arguments[0][index], arguments[1][index], observed=values[index])
    if type(family) is PoissonFamily and _are_native_counts(values):
        return pm.Poisson(name, arguments[0][index], observed=values[index])
    if type(family) is BinomialFamily and _are_native_counts(values):
        trials = observation.arguments[0].detail
        if _are_native_counts(trials):
            return pm.Binomial(name, trials[index], arguments[1][index], observed=values[index])
    if type(family) is MultivariateNormalFamily and family.vector_count == 1:
        return pm.MvNormal(name, arguments[0], cov=family.covariance, observed=values)
    return _add_custom_observation(name, observation, blocks, arguments)


def _add_custom_observation(
    name: str, observation: Observation, blocks: dict[str, Floats], arguments: list[Any]
) -> Any:
    """Add a ``pm.CustomDist`` with the log-density and the sampler of the observation's family."""
    family = observation.family
    values = blocks[observation.name]
    # The null character keeps these block names distinct from the names of observations.
    placeholders = [
        ex.input_block(f"\0{index}", argument.size)
        for index, argument in enumerate(observation.arguments)
    ]
    # A constant argument is kept, since a family may have a simpler density for it.
    graphs = [
        argument if argument.op == "constant" else placeholder
        for argument, placeholder in zip(observation.arguments, placeholders, strict=True)
    ]
    density = ex.sum_all(
        [
            family.build_log_terms(observation.symbol, *graphs),
            family.build_log_constant(observation.symbol, *graphs),
        ]
    )

    def build_log_density(value: Any, _: Any, *tensors: Any) -> Any:
        """Build the log-density for PyMC, with ``tensors`` as the values of the placeholders."""
        argument_blocks = {
            placeholder.detail: tensor
            for placeholder, tensor in zip(placeholders, tensors, strict=True)
        }
        exporter = GraphExporter(None, (), {**blocks, observation.name: value, **argument_blocks})
        # The graph is a vector of length 1, and PyMC expects a scalar.
        return exporter(density)[0]

    def draw_values(_: Floats, *arrays: Floats, rng: np.random.Generator, size: Any) -> Floats:
        """Draw for PyMC: flatten the batch axes to rows for the family, and then restore them."""
        batch_shape = tuple(size or ())
        rows = [
            np.broadcast_to(array, (*batch_shape, array.shape[-1])).reshape(
                math.prod(batch_shape), -1
            )
            for array in arrays
        ]
        return family.draw_values(rng, *rows).reshape(*batch_shape, len(values))

    # The first argument of the distribution only gives PyMC the number of values, n.
    input_signatures = ["(n)", *(f"(a{index})" for index in range(len(arguments)))]
    variable = pm.CustomDist(
        name,
        values,
        *arguments,
        logp=build_log_density,
        random=draw_values,
        signature=",".join(input_signatures) + "->(n)",
        observed=values,
    )
    variable.tag.family = family
    return variable


class _CustomPriorOperation(FiniteDifferenceOperation):
    """The log-density of a user's base prior, as an external operation; NaN outside its support."""

    size = 1

    def __init__(self, density: CustomDensity) -> None:
        self.density = density
        self.key = density.name

    def __call__(self, *values: Floats) -> Floats:
        (points,) = values
        lower, upper = self.density.support
        is_inside = (lower < points) & (points < upper)
        log_densities = np.full(is_inside.shape, np.nan)
        log_densities[is_inside] = self.density.compute_log_density(points[is_inside])
        return log_densities


def _build_base_prior_terms(priors: dict[str, Power | CustomDensity]) -> Expr:
    """Build the log-densities of the base priors that are not flat."""
    exponents = {
        name: prior.exponent
        for name, prior in priors.items()
        if isinstance(prior, Power) and prior.exponent
    }
    terms = [ex.log(ex.parameters(*exponents)) * list(exponents.values())] if exponents else []
    terms += [
        ex.apply_external(_CustomPriorOperation(prior), [ex.parameters(name)])
        for name, prior in priors.items()
        if isinstance(prior, CustomDensity)
    ]
    return ex.concat(terms)
