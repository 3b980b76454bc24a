"""The random variables of a PyMC model: their values as graphs, their supports and densities.

`ModelVariables` defines each observed variable as a data block and each free variable in terms of
parameters, so that any PyTensor graph of the model can be translated. The bounds of the parameters
come from the variable's transforms or, if those declare none, from probing its density.

A *data block* is a named input of an expression graph that holds observed values. A *box* is a
support with constant bounds on each element. A PyMC transform maps a variable *forward* to
unconstrained coordinates, and those coordinates *backward* to the variable. The *parents* of a
variable are the random variables that enter its distribution.
"""

import math
from dataclasses import dataclass
from types import NoneType
from typing import Any

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.data import MinibatchOp
from pymc.distributions.censored import CensoredRV
from pymc.distributions.continuous import FlatRV, WaldRV
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.distribution import support_point
from pymc.distributions.mixture import MixtureRV, _HurdleRV
from pymc.distributions.transforms import LogExpM1, _default_transform
from pymc.distributions.truncated import TruncatedRV
from pymc.logprob.transforms import (
    ChainedTransform,
    CircularTransform,
    LogOddsTransform,
    LogTransform,
)
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorType
from pytensor.tensor.random.basic import CauchyRV, LaplaceRV, MvNormalRV, NormalRV, StudentTRV

from bayesnuis.errors import ModelError
from bayesnuis.graph import expression as ex
from bayesnuis.graph.expression import Expr
from bayesnuis.graph.shaped import Shape, ShapedExpr
from bayesnuis.numerics.arrays import Bools, Floats
from bayesnuis.pymc_adapter.graph_import import GraphImporter
from bayesnuis.pymc_adapter.tensor_operations import get_op_class

# The range of the backward map of each transform that has no arguments.
_TRANSFORM_RANGES: dict[type, tuple[float, float]] = {
    NoneType: (-math.inf, math.inf),
    LogTransform: (0.0, math.inf),
    LogExpM1: (0.0, math.inf),
    LogOddsTransform: (0.0, 1.0),
    CircularTransform: (-math.pi, math.pi),
}
# PyMC creates a subclass of one of these for each ``pm.CustomDist``.
CUSTOM_DISTRIBUTIONS = (CustomDistRV, CustomSymbolicDistRV)
# The transforms of these do not reflect the supports of the distributions inside them.
_COMPOSITE_DISTRIBUTIONS = (*CUSTOM_DISTRIBUTIONS, MixtureRV, TruncatedRV)
# Any other distribution without a default transform may have an undeclared bound, as LogitNormal.
_REAL_LINE_DISTRIBUTIONS = frozenset(
    {FlatRV, NormalRV, MvNormalRV, StudentTRV, CauchyRV, LaplaceRV}
)

# Two ranges that differ by less than this differ only by rounding errors.
_RANGE_RTOL = 1e-12
# A support is probed at 0 and at these magnitudes of either sign, 20 in each decade.
_MIN_PROBE_MAGNITUDE = 1e-60
_PROBE_MAGNITUDES = np.geomspace(_MIN_PROBE_MAGNITUDE, 1e60, 2401)
# Enough to reduce the interval between two probes to the resolution of a float64.
_BISECTION_STEP_COUNT = 60


@dataclass(frozen=True, eq=False)
class FreeVariable:
    """A free random variable, and the parameters that represent it.

    If its support is a box, the parameters are its elements. Otherwise (a simplex, an ordered
    vector, or bounds that depend on other parameters) they are PyMC's unconstrained coordinates.

    Attributes
    ----------
    variable : TensorVariable
        The random variable.
    names : list of str
        The names of the parameters.
    lower, upper : ndarray, shape (len(names),)
        Their bounds.
    initial_values : ndarray, shape (len(names),)
        Their initial values, or NaN where the model declares none.
    log_jacobian : Expr or None
        For unconstrained coordinates, the log-Jacobian, which is part of the prior. It is ``None``
        if the parameters are the elements.
    """

    variable: Any
    names: list[str]
    lower: Floats
    upper: Floats
    initial_values: Floats
    log_jacobian: Expr | None = None


def get_distribution_name(variable: Any) -> str:
    """Return the name of a variable's distribution for display: "Normal" for ``NormalRV``."""
    return get_op_class(variable).__name__.removesuffix("RV")


def _build_element_names(name: str, shape: Shape) -> list[str]:
    """Return ``name[0,0]``, ``name[0,1]``, ... in row-major order, or ``name`` for a scalar."""
    if not shape:
        return [name]
    return [f"{name}[{','.join(map(str, index))}]" for index in np.ndindex(shape)]


def _broadcast_range(bounds: Any, shape: Shape) -> Floats:
    """Convert (lower, upper) to an array of shape (2, *shape), with infinities for ``None``."""
    lower, upper = bounds
    return np.array(
        [
            np.full(shape, -math.inf if lower is None else lower, float),
            np.full(shape, math.inf if upper is None else upper, float),
        ]
    )


def _is_constant_range(bounds: Any) -> bool:
    """Return whether ``bounds`` is a (lower, upper) pair that depends on no parameter."""
    return bounds is not None and not any(isinstance(bound, ShapedExpr) for bound in bounds)


class ModelVariables:
    """The random variables of a PyMC model, which is read without being modified.

    Parameters
    ----------
    model : pymc.Model
        The model.

    Attributes
    ----------
    model : pymc.Model
        The model.
    translate : GraphImporter
        Translates any PyTensor variable of the model.
    placeholders : dict
        For each random variable, a root variable of the same type and with the same translation.
    data : dict
        The observed values of each observed variable, as an array of its shape.
    free_variables : list of FreeVariable
        The free variables, in the model's order.
    notes : list of str
        Notes for the user on supports that transforms restrict.

    Raises
    ------
    ModelError
        If a variable or its observed values are not supported.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.translate = GraphImporter()
        self.placeholders = {variable: variable.type(variable.name) for variable in model.basic_RVs}
        self.data: dict[Any, Floats] = {}
        self.notes: list[str] = []
        for variable in model.basic_RVs:
            if not isinstance(variable.type, TensorType):
                raise ModelError(
                    f"{variable.name} comes from pymc.dims, which is not supported; "
                    "use PyMC's ordinary distributions, with dims="
                )
        for variable in model.observed_RVs:
            values = self._read_observed_values(variable)
            self.data[variable] = values
            self._set_value(
                variable, ShapedExpr(ex.input_block(variable.name, values.size), values.shape)
            )
        self.free_variables = [self._read_free_variable(variable) for variable in model.free_RVs]

    def find_parents(self, variable: Any) -> list[Any]:
        """Return the other random variables that enter the distribution of ``variable``."""
        sources = ancestors(variable.owner.inputs, blockers=list(self.placeholders))
        return [source for source in sources if source in self.placeholders]

    def detach_from_parents(self, variable: Any) -> Any:
        """Return ``variable`` with placeholders for its parents, to condition on their values."""
        replacements = {parent: self.placeholders[parent] for parent in self.find_parents(variable)}
        return clone_replace(variable, replacements) if replacements else variable

    def translate_arguments(self, variable: Any) -> list[ShapedExpr]:
        """Return the distribution arguments of ``variable``, in the order of its operation."""
        node = variable.owner
        return [self.translate(argument) for argument in node.op.dist_params(node)]

    def build_log_density(self, variable: Any) -> Expr:
        """Translate PyMC's log-density of ``variable`` given its parents, without a Jacobian.

        Raises
        ------
        ModelError
            If PyMC cannot derive the log-density.
        """
        try:
            log_density = pm.logp(
                self.detach_from_parents(variable), self.placeholders[variable], warn_rvs=False
            )
        except NotImplementedError:
            raise ModelError(f"PyMC knows no log-density for {variable.name}") from None
        return self.translate(log_density).flat

    def build_support_point(self, variable: Any) -> Expr:
        """Translate PyMC's typical value of ``variable``, as a graph in its parents."""
        return self.translate(support_point(self.detach_from_parents(variable))).flat

    def has_custom_transform(self, variable: Any) -> bool:
        """Return whether ``variable`` has a transform other than its distribution's default."""
        transform = self.model.rvs_to_transforms[variable]
        default_transform = _default_transform(variable.owner.op, variable)
        return transform is not None and type(transform) is not type(default_transform)

    def _set_value(self, variable: Any, value: ShapedExpr) -> None:
        """Define the translation of the random ``variable`` and of its placeholder."""
        self.translate.values[variable] = value
        self.translate.values[self.placeholders[variable]] = value

    def _resolve_value(self, value: Any) -> Any:
        """Evaluate or translate ``value`` if it is a PyTensor variable, and return it otherwise."""
        return self.translate.compute_value(value) if hasattr(value, "owner") else value

    def _read_observed_values(self, variable: Any) -> Floats:
        """Return the validated data of an observed variable."""
        source = self.model.rvs_to_values[variable]
        # PyMC casts counts to integers. Those in a pm.Data keep their fractions below the cast.
        while get_op_class(source) is ps.Cast:
            source = source.owner.inputs[0]
        if get_op_class(variable) is MinibatchRandomVariable or get_op_class(source) is MinibatchOp:
            raise ModelError(f"{variable.name} is observed in minibatches; give all of its data")
        values = np.array(self.translate.compute_value(source), dtype=float)
        if not np.isfinite(values).all():
            invalid_value = values[~np.isfinite(values)][0]
            raise ModelError(
                f"the observed values of {variable.name} must be finite, got {invalid_value}"
            )
        return values

    def _read_free_variable(self, variable: Any) -> FreeVariable:
        """Define the parameters of a free variable, and find their bounds.

        If the ranges of its transforms form a box, the parameters are its elements. Otherwise they
        are its unconstrained coordinates.
        """
        distribution = get_op_class(variable)
        if not variable.dtype.startswith("float"):
            raise ModelError(
                f"{variable.name} is a discrete parameter ({get_distribution_name(variable)}); "
                "sum it out, as pm.Mixture does, or make it continuous"
            )
        if distribution in (CensoredRV, _HurdleRV):
            raise ModelError(
                f"the prior of {variable.name} has point masses; use pm.Truncated in its place"
            )
        shape = self.translate.compute_shape(variable)
        initial_values = self._read_initial_values(variable, shape)
        transform = self.model.rvs_to_transforms[variable]
        default_transform = _default_transform(variable.owner.op, variable)
        box = self._compute_box(variable, shape, [default_transform, transform])
        if box is None:
            return self._read_unconstrained_variable(
                variable, transform or default_transform, initial_values
            )

        names = _build_element_names(variable.name, shape)
        self._set_value(variable, ShapedExpr(ex.parameters(*names), shape))
        lower, upper = box
        may_have_undeclared_bounds = issubclass(distribution, _COMPOSITE_DISTRIBUTIONS) or (
            default_transform is None and distribution not in _REAL_LINE_DISTRIBUTIONS
        )
        if may_have_undeclared_bounds:
            lower, upper = self._probe_support(
                variable, names, lower, upper, initial_values.ravel()
            )
        if isinstance(transform, CircularTransform) and not isinstance(
            default_transform, CircularTransform | None
        ):
            self.notes.append(
                f"The circular transform wraps {variable.name} into (−π, π), so PyMC restricts it "
                f"to ({lower.min():.4g}, {upper.max():.4g})."
            )
        if not (lower < upper).all():
            raise ModelError(f"the support of {variable.name} is empty; check its bounds")
        return FreeVariable(variable, names, lower, upper, initial_values.ravel())

    def _read_initial_values(self, variable: Any, shape: Shape) -> Floats:
        """Broadcast the ``initval`` of ``variable`` to ``shape``; NaN if it is not constant."""
        initial_value = self._resolve_value(self.model.rvs_to_initial_values[variable])
        if initial_value is None or isinstance(initial_value, str | ShapedExpr):
            initial_value = np.nan
        return np.broadcast_to(np.asarray(initial_value, dtype=float), shape)

    def _compute_box(
        self, variable: Any, shape: Shape, transforms: list[Any]
    ) -> tuple[Floats, Floats] | None:
        """Intersect the ranges of ``transforms``, or return ``None`` unless all are constant."""
        ranges = [self._compute_range(variable, shape, transform) for transform in transforms]
        if get_op_class(variable) is WaldRV:  # its transform ignores its shift, the last input
            ranges.append((self.translate.compute_value(variable.owner.inputs[-1]), None))
        if not all(map(_is_constant_range, ranges)):
            return None
        lower, upper = np.full(shape, -np.inf), np.full(shape, np.inf)
        for range_lower, range_upper in ranges:
            if range_lower is not None:
                lower = np.maximum(lower, range_lower)
            if range_upper is not None:
                upper = np.minimum(upper, range_upper)
        return np.ravel(lower), np.ravel(upper)

    def _compute_range(self, variable: Any, shape: Shape, transform: Any) -> Any:
        """Return the (lower, upper) range of ``transform.backward``, or ``None`` if not a box.

        A bound is ``None`` if it is absent, and a `ShapedExpr` if it depends on parameters.
        """
        if hasattr(transform, "args_fn"):  # an interval transform
            bounds = transform.args_fn(*variable.owner.inputs)
            return [self._resolve_value(bound) for bound in bounds]
        if isinstance(transform, ChainedTransform):
            return self._compute_chain_range(variable, shape, transform.transform_list)
        return _TRANSFORM_RANGES.get(type(transform))

    def _compute_chain_range(self, variable: Any, shape: Shape, links: list[Any]) -> Floats | None:
        """Return the range of a chain of transforms, shape (2, *shape), or ``None`` if not a box.

        PyMC chains ``transform=`` after the default transform, so the range of the last link
        passes through the backward maps of the earlier links, which are monotone.
        """
        link_ranges = [self._compute_range(variable, shape, link) for link in links]
        if not all(map(_is_constant_range, link_ranges)):
            return None
        bounds = _broadcast_range(link_ranges[-1], shape)
        # Apply the backward maps from the second-to-last link to the first.
        for link, link_range in zip(links[-2::-1], link_ranges[-2::-1], strict=True):
            link_bounds = _broadcast_range(link_range, shape)
            if isinstance(link, CircularTransform):  # wraps unless its input lies in one period
                is_unwrapped = (bounds[0] >= link_bounds[0]) & (bounds[1] <= link_bounds[1])
                if (~is_unwrapped & (bounds[1] - bounds[0] < 2 * math.pi)).any():
                    raise ModelError(
                        f"the transforms of {variable.name} wrap its range around ±π; pass its "
                        "transform as default_transform=, which replaces the circular one"
                    )
                bounds = np.where(is_unwrapped, bounds, link_bounds)
                continue
            images = [
                link.backward(pt.constant(bound, dtype="float64"), *variable.owner.inputs)
                for bound in bounds
            ]
            # A decreasing map swaps the lower and the upper bound.
            bounds = np.sort([self.translate.compute_value(image) for image in images], axis=0)
            bounds = np.clip(bounds, *link_bounds)
        default_bounds = _broadcast_range(link_ranges[0], shape)
        if not np.allclose(bounds, default_bounds, rtol=_RANGE_RTOL, atol=0):
            self.notes.append(
                f"PyMC applies transform= after the default transform, which restricts "
                f"{variable.name} to ({bounds[0].min():.4g}, {bounds[1].max():.4g}); "
                "default_transform= replaces the default instead."
            )
        return bounds

    def _probe_support(
        self, variable: Any, names: list[str], lower: Floats, upper: Floats, initial_values: Floats
    ) -> tuple[Floats, Floats]:
        """Narrow ``lower`` and ``upper`` to the range in which the log-density is finite.

        They are unchanged if the variable has parents, or if its density is not element-wise.
        """
        if self.find_parents(variable):
            return lower, upper
        density = self.build_log_density(variable)
        if density.size != len(names):
            return lower, upper
        probe_values = np.concatenate([-_PROBE_MAGNITUDES[::-1], [0.0], _PROBE_MAGNITUDES])
        # A narrow support may lie between two probes, so add points that are probably inside it.
        likely_points = [
            np.where(np.isfinite(upper - lower), (lower + upper) / 2, 0.0),
            self.build_support_point(variable).detail,
            np.nan_to_num(initial_values),
        ]
        # The grid has shape (probe_count, element_count), with each column sorted.
        grid = np.tile(probe_values[:, None], len(names))
        grid = np.sort(np.vstack([grid, *likely_points]), axis=0)
        support_lower = _find_support_edge(density, names, grid, -np.inf)
        support_upper = _find_support_edge(density, names, grid[::-1], np.inf)
        return np.maximum(lower, support_lower), np.minimum(upper, support_upper)

    def _read_unconstrained_variable(
        self, variable: Any, transform: Any, initial_values: Floats
    ) -> FreeVariable:
        """Define ``variable`` as the backward map of ``transform`` applied to new parameters."""
        if transform is None or get_op_class(variable) is WaldRV:
            raise ModelError(f"the support of {variable.name} moves in a way that is not supported")
        inputs = variable.owner.inputs
        placeholder = self.placeholders[variable]
        # Map the initial values forward. That also gives the shape of the coordinates.
        transformed = transform.forward(placeholder, *inputs)
        initial_importer = GraphImporter(
            {**self.translate.values, placeholder: np.array(initial_values)}
        )
        initial_coordinates = initial_importer(transformed)
        shape = initial_coordinates.shape

        # Make the coordinates parameters, with the name that PyMC gives the transformed variable.
        names = _build_element_names(f"{variable.name}_{transform.name}__", shape)
        coordinates = transformed.type()
        self.translate.values[coordinates] = ShapedExpr(ex.parameters(*names), shape)
        self._set_value(variable, self.translate(transform.backward(coordinates, *inputs)))
        log_jacobian = self.translate(transform.log_jac_det(coordinates, *inputs)).flat

        start = np.zeros(len(names))
        if initial_coordinates.flat.op == "constant":
            values = initial_coordinates.flat.detail
            start = np.where(np.isfinite(values), values, 0.0)
        upper = np.full(len(names), np.inf)
        return FreeVariable(variable, names, -upper, upper, start, log_jacobian)


def _find_support_edge(density: Expr, names: list[str], grid: Floats, default: float) -> Floats:
    """Find, by bisection, where each element of ``density`` is first finite along ``grid``.

    ``grid`` has shape (probe_count, len(names)), with monotone columns. The result is ``default``
    for an element that is finite at the first probe, or at none.
    """

    def is_finite(points: Floats) -> Bools:
        return np.isfinite(ex.evaluate([density], names, points, {})[0])

    # The edge lies between the first finite probe of each column and the probe before it.
    first_indices = is_finite(grid).argmax(axis=0)
    columns = np.arange(len(names))
    inside = grid[first_indices, columns]
    outside = grid[first_indices - 1, columns]
    for _ in range(_BISECTION_STEP_COUNT):
        midpoint = (inside + outside) / 2
        is_inside = is_finite(midpoint[None])[0]
        inside = np.where(is_inside, midpoint, inside)
        outside = np.where(is_inside, outside, midpoint)
    # An edge within the smallest probe magnitude of 0 is exactly 0.
    edges = np.where(abs(inside) > _MIN_PROBE_MAGNITUDE, inside, 0)
    return np.where(first_indices == 0, default, edges)
