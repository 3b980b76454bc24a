"""Conversion of the observed variables of a PyMC model to observations.

A distribution that matches a built-in family uses that family, which has closed forms for the
Fisher information and the Asimov data. Any other distribution uses `PyMCFamily`, which takes the
log-density and the sampler from PyMC.

A `Family` is a type of distribution, and an `Observation` is a flat array of values with a family
and the graphs of its arguments. The *parents* of a variable are the random variables that enter its
distribution.
"""

import copy
import dataclasses
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions.mixture import MixtureRV
from pymc.distributions.shape_utils import change_dist_size
from pymc.pytensorf import compile as compile_random
from pymc.pytensorf import find_rng_nodes, reseed_rngs
from pytensor.tensor.random.basic import (
    BernoulliRV,
    BetaRV,
    BinomialRV,
    CauchyRV,
    ExponentialRV,
    GammaRV,
    LogNormalRV,
    MultinomialRV,
    MvNormalRV,
    NegBinomialRV,
    NormalRV,
    PoissonRV,
    StudentTRV,
)

from bayesnuis.errors import ModelError, NotApplicable
from bayesnuis.graph import expression as ex
from bayesnuis.graph import structure
from bayesnuis.graph.expression import Expr, Operand
from bayesnuis.graph.shaped import Shape, ShapedExpr
from bayesnuis.likelihood import numerical_information
from bayesnuis.likelihood.components import Observation, build_observation
from bayesnuis.likelihood.families import additional
from bayesnuis.likelihood.families.standard import (
    BINOMIAL,
    NORMAL,
    POISSON,
    Family,
    MultivariateNormalFamily,
)
from bayesnuis.numerics.arrays import Floats
from bayesnuis.pymc_adapter.external_operations import (
    PYTHON_MODE,
    serialize_graph,
    suppress_warnings_and_compiler,
)
from bayesnuis.pymc_adapter.tensor_operations import get_op_class
from bayesnuis.pymc_adapter.variables import ModelVariables, get_distribution_name

# A built-in family and its arguments.
_FamilyMatch = tuple[Family, tuple[Operand, ...]]

# For each distribution that always has a built-in family, the function that converts its arguments.
_FAMILY_CONVERTERS: dict[type, Callable[..., _FamilyMatch]] = {
    PoissonRV: lambda rate: (POISSON, (rate,)),
    NormalRV: lambda mean, sigma: (NORMAL, (mean, sigma)),
    BernoulliRV: lambda probability: (BINOMIAL, (1.0, probability)),
    LogNormalRV: lambda log_median, sigma: (additional.LogNormalFamily(), (log_median, sigma)),
    ExponentialRV: lambda scale: (additional.GammaFamily(), (1.0, scale)),
    GammaRV: lambda alpha, scale: (additional.GammaFamily(), (alpha, scale)),
    BetaRV: lambda alpha, beta: (additional.BetaFamily(), (alpha, beta)),
    StudentTRV: lambda nu, location, scale: (additional.StudentTFamily(), (location, scale, nu)),
    CauchyRV: lambda location, scale: (additional.StudentTFamily(), (location, scale, 1.0)),
}
# The two added distributions have a built-in family only if their argument n is constant.
_UNIVARIATE_DISTRIBUTIONS = frozenset({*_FAMILY_CONVERTERS, BinomialRV, NegBinomialRV})

_SEED_LIMIT = 2**62  # seeds for PyMC's generators are drawn below this; it fits in an int64


def read_observed_variable(
    variables: ModelVariables, variable: Any, is_auxiliary: bool
) -> Observation:
    """Convert an observed variable to an observation.

    Parameters
    ----------
    variables : ModelVariables
        The variables of the model.
    variable : TensorVariable
        The observed variable.
    is_auxiliary : bool
        Whether the variable is a calibration: a measurement of nuisance parameters.

    Returns
    -------
    Observation
        The flattened data and their distribution.

    Raises
    ------
    ModelError
        If a count is negative, or if the data and the arguments have incompatible shapes.
    """
    data, name = variables.data[variable], variable.name
    exported_family = getattr(variable.tag, "family", None)  # set by `Model.to_pymc`
    if exported_family is not None:
        # The first argument of the exported distribution only gives the number of values.
        arguments = tuple(argument.flat for argument in variables.translate_arguments(variable)[1:])
        return Observation(name, data.ravel(), exported_family, arguments, is_auxiliary)

    is_count = (
        variable.dtype.startswith("int") and get_op_class(variable) in _UNIVARIATE_DISTRIBUTIONS
    )
    if is_count and data.min() < 0:
        raise ModelError(f"the count {name} must not be negative, got {data.min():g}")
    if family_match := _match_builtin_family(variables, variable, data.shape):
        family, operands = family_match
        observation = build_observation(name, data, family, *operands, auxiliary=is_auxiliary)
    else:
        pymc_family = PyMCFamily(variables, variable)
        observation = Observation(
            name, data.ravel(), pymc_family, pymc_family.arguments, is_auxiliary
        )
    # A distribution that depends on other data cannot be simulated from the parameters alone.
    if any(parent in variables.data for parent in variables.find_parents(variable)):
        label = f"{observation.family.name} (given other observed values)"
        return dataclasses.replace(
            observation, family=additional.OpaqueFamily(label, observation.family)
        )
    return observation


def _match_builtin_family(
    variables: ModelVariables, variable: Any, shape: Shape
) -> _FamilyMatch | None:
    """Return the built-in family of ``variable`` and its arguments, broadcast to ``shape``."""
    distribution = get_op_class(variable)
    if distribution is MvNormalRV:
        mean, covariance = variables.translate_arguments(variable)
        family = build_multivariate_normal(variable.name, covariance, shape)
        return (family, (mean.broadcast_flat(shape),)) if family else None
    if distribution is MultinomialRV:
        trials, probabilities = variables.translate_arguments(variable)
        # A trailing axis of length 1 broadcasts each number of trials over the categories.
        trials_column = ShapedExpr(trials.flat, (*trials.shape, 1))
        expected_counts = trials_column.broadcast_flat(shape) * probabilities.broadcast_flat(shape)
        if trials.flat.op != "constant":
            return None
        return additional.MultinomialFamily(shape[-1]), (expected_counts,)
    if distribution not in _UNIVARIATE_DISTRIBUTIONS:
        return None

    shaped_arguments = variables.translate_arguments(variable)
    try:
        arguments = [argument.broadcast_flat(shape) for argument in shaped_arguments]
    except ValueError:
        raise ModelError(f"the data of {variable.name}, of shape {shape}, do not fit it") from None
    if distribution in _FAMILY_CONVERTERS:
        return _FAMILY_CONVERTERS[distribution](*arguments)
    n, p = arguments
    if n.op != "constant":
        return None
    if distribution is BinomialRV:
        return BINOMIAL, (n, p)
    mean_graph = _build_negative_binomial_mean(variables, variable, shape, n, p)
    return additional.NegativeBinomialFamily(), (mean_graph, n)


def _build_negative_binomial_mean(
    variables: ModelVariables, variable: Any, shape: Shape, n: Expr, p: Expr
) -> Operand:
    """Build the mean n (1 − p)/p of a negative binomial with a constant ``n``.

    If the user gave the mean, PyMC stores p = n/(mean + n), and 1 − p loses the precision of a
    small mean. In that case the original mean is extracted from the graph of p.
    """
    # Match the graph of p against the pattern n / (mean + n).
    probability = variable.owner.inputs[-1]
    if get_op_class(probability) is ps.TrueDiv:
        numerator, denominator = probability.owner.inputs
        if get_op_class(denominator) is ps.Add:
            summands = [
                variables.translate(summand).broadcast_flat(shape)
                for summand in denominator.owner.inputs
            ]
            numerator_graph = variables.translate(numerator).broadcast_flat(shape)
            if len(summands) == 2 and all(
                graph.op == "constant" and (graph.detail == n.detail).all()
                for graph in (summands[1], numerator_graph)
            ):
                return summands[0]
    return n * (1.0 - p) / p


def build_multivariate_normal(
    name: str, covariance: ShapedExpr, shape: Shape
) -> MultivariateNormalFamily | None:
    """Build the built-in family of a multivariate normal variable.

    Parameters
    ----------
    name : str
        The name of the variable, for error messages.
    covariance : ShapedExpr
        The covariance argument of its distribution.
    shape : tuple of int
        The shape of the variable, whose last axis is the vector.

    Returns
    -------
    MultivariateNormalFamily or None
        ``None`` unless all vectors have the same constant covariance.

    Raises
    ------
    ModelError
        If the covariance is not positive definite.
    """
    dimension = shape[-1]
    if covariance.flat.op != "constant" or covariance.flat.size != dimension**2:
        return None
    try:
        matrix = covariance.flat.detail.reshape(dimension, dimension)
        return MultivariateNormalFamily(matrix, int(np.prod(shape[:-1])))
    except np.linalg.LinAlgError:
        raise ModelError(f"the covariance of {name} is not positive definite") from None


class PyMCFamily(Family):
    """The family of any PyMC distribution, defined by PyMC's log-density and sampler.

    Parameters
    ----------
    variables : ModelVariables
        The variables of the model.
    variable : TensorVariable
        The observed variable.

    Attributes
    ----------
    log_density : Expr
        The log-density, as a graph in the parameters and the data block of ``variable``.
    arguments : tuple of Expr
        The arguments of the family: first the vector of all parameters that enter it, which the
        log-density uses, and then the value of each parent variable, which the sampler uses.
    """

    def __init__(self, variables: ModelVariables, variable: Any) -> None:
        # The class of a CustomDist is named "CustomDist_<variable name>".
        self.name = get_distribution_name(variable).partition("_")[0]
        self.is_discrete = not variable.dtype.startswith("float")
        self.log_density = variables.build_log_density(variable)
        self._block_name = variable.name
        self._shape = variables.data[variable].shape
        self._is_univariate = getattr(variable.owner.op, "ndim_supp", None) == 0

        parents = variables.find_parents(variable)
        parent_values = [variables.translate(parent) for parent in parents]
        parent_graphs = [value.flat for value in parent_values]
        self._parent_shapes = [value.shape for value in parent_values]
        self._parameter_names = sorted(
            structure.collect_parameter_names([self.log_density, *parent_graphs])
        )
        theta = ex.parameters(*self._parameter_names) if self._parameter_names else ex.zeros(0)
        self.arguments = (theta, *parent_graphs)

        # A serialized copy keeps the current pm.Data, and does not reseed the model's generators.
        inputs = [variables.placeholders[parent] for parent in parents]
        detached = variables.detach_from_parents(variable)
        self._serialized_graph = serialize_graph((inputs, detached))
        # The numerical information needs pilot draws from every mixture component, however rare.
        self._serialized_pilot_graph = self._serialized_graph
        if get_op_class(variable) is MixtureRV:
            self._serialized_pilot_graph = serialize_graph((inputs, _equalize_weights(detached)))
        self._samplers: dict[bool, tuple[Any, Any]] = {}

    def __getstate__(self) -> dict[str, Any]:
        # `copy.copy` also calls this method, so a copy compiles its samplers again.
        return {**self.__dict__, "_samplers": {}}

    def build_log_terms(self, y: Expr, *arguments: Expr) -> Expr:
        """Build the terms of the log-density at the values ``y``."""
        blocks = {self._block_name: y}
        return ex.substitute([self.log_density], self._parameter_names, arguments[0], blocks)[0]

    def build_information(self, *arguments: Expr) -> list[tuple[Expr, Expr]]:
        """Build the Fisher information by quadrature, which needs independent scalar values."""
        if not self._parameter_names:
            return []
        if not self._is_univariate or self.log_density.size != np.prod(self._shape):
            return super().build_information(*arguments)
        pilot_family = copy.copy(self)
        pilot_family._serialized_graph = self._serialized_pilot_graph
        return numerical_information.build_numerical_information(
            pilot_family, self.log_density.size, self._parameter_names, self.arguments, arguments[0]
        )

    def draw_values(self, rng: np.random.Generator, *arguments: Floats) -> Floats:
        """Draw values of shape (toy_count, size) with PyMC's sampler, one for each argument row."""
        toy_count = len(arguments[0])
        parent_values = arguments[1:]
        try:
            with suppress_warnings_and_compiler():
                # If all rows of arguments are equal, one call draws every toy.
                if toy_count > 1 and all((values == values[0]).all() for values in arguments):
                    sample = self._prepare_sampler(rng, is_batched=True)
                    draws = [sample(*self._select_parent_row(parent_values, 0), toy_count)]
                else:
                    sample = self._prepare_sampler(rng, is_batched=False)
                    draws = [
                        sample(*self._select_parent_row(parent_values, row_index))
                        for row_index in range(toy_count)
                    ]
        except NotImplementedError:
            raise NotApplicable(
                f"{self._block_name} cannot be simulated; give its CustomDist random= or dist="
            ) from None
        return np.array(draws, dtype=float).reshape(toy_count, int(np.prod(self._shape)))

    def _select_parent_row(self, parent_values: Sequence[Floats], row_index: int) -> list[Floats]:
        """Return one row of each parent's values, in the shape of that parent."""
        return [
            np.reshape(values[row_index], shape)
            for values, shape in zip(parent_values, self._parent_shapes, strict=True)
        ]

    def _prepare_sampler(self, rng: np.random.Generator, *, is_batched: bool) -> Any:
        """Return the cached sampling function, after reseeding it from ``rng``.

        Its arguments are the values of the parents and, if ``is_batched``, the number of draws.
        """
        if is_batched not in self._samplers:
            inputs, variable = pickle.loads(self._serialized_graph)
            if is_batched:
                draw_count = pt.lscalar()
                inputs = [*inputs, draw_count]
                variable = change_dist_size(variable, (draw_count,), expand=True)
            function = compile_random(
                inputs,
                variable,
                mode=PYTHON_MODE,
                on_unused_input="ignore",
                allow_input_downcast=True,
            )
            self._samplers[is_batched] = function, find_rng_nodes([variable])
        function, generators = self._samplers[is_batched]
        reseed_rngs(generators, int(rng.integers(_SEED_LIMIT)))
        return function


def _equalize_weights(mixture: Any) -> Any:
    """Return a copy of the variable ``mixture`` in which all components have equal weight."""
    node = mixture.owner
    generator, weights, *components = node.inputs
    equal_weights = (pt.ones_like(weights) / weights.shape[-1]).astype(weights.dtype)
    return node.op.make_node(generator, equal_weights, *components).default_output()
