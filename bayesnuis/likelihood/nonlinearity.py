"""Detects, from the graph alone, the parameters in which a likelihood's arguments are not affine.

A rate such as a + b·c + d·c² takes each value twice, so the likelihood can have several maxima.
Sets of parameters are stored as bit masks, in which bit i stands for parameter i.

The *arguments* are those of the observations' distributions, such as Poisson rates. A *shape
parameter* is one that enters an operation in `_SHAPE_OPS`, or a power with a variable exponent.
"""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import or_
from typing import Any

import numpy as np

from bayesnuis.graph import expression as ex
from bayesnuis.graph import structure
from bayesnuis.graph.expression import Expr
from bayesnuis.likelihood.families.events import EventFamily
from bayesnuis.likelihood.layout import ParameterLayout
from bayesnuis.likelihood.likelihood import Likelihood
from bayesnuis.numerics.arrays import Bools

_AFFINE_OPS = frozenset(
    {"constant", "parameters", "block", "take", "concat", "linear", "add", "subtract"}
)
_PRODUCT_OPS = frozenset({"multiply", "times"})
_RATIO_OPS = frozenset({"divide", "quotient"})
# Interpolated and log-normal systematics, and the shapes of spectra, are made of these.
_SHAPE_OPS = frozenset({"abs", "interpolate", "product", "exp", "log", "external"})


def get_variable_arguments(likelihood: Likelihood) -> list[Expr]:
    """Return the non-constant arguments of every observation, except those of unbinned events."""
    return [
        argument
        for observation in likelihood.observations
        if not isinstance(observation.family, EventFamily)
        for argument in observation.arguments
        if argument.op != "constant"
    ]


def find_nonlinear_parameters(likelihood: Likelihood) -> Bools:
    """Find the free parameters that enter an argument non-linearly, the others being constant.

    Systematics that are interpolated or exponentiated are excluded, as are the shape parameters
    of a likelihood that has ``may_be_multimodal``. The modules `fitting.multimodal.branches` and
    `fitting.multimodal.mode_search` search those.

    Parameters
    ----------
    likelihood : Likelihood

    Returns
    -------
    ndarray of bool, shape (parameter_count,)
        True for each such parameter. In a · b neither is non-linear; in a · a or 1 / a, a is.
    """
    nonlinear_mask, shape_mask = likelihood.get_cached_for_graph(
        "nonlinear parameters",
        lambda: _classify_parameters(get_variable_arguments(likelihood), likelihood.layout),
    )
    if not nonlinear_mask.any():
        return nonlinear_mask
    is_searched_elsewhere = [
        likelihood.may_be_multimodal or parameter.measured is not None
        for parameter in likelihood.parameters
    ]
    excluded_mask = shape_mask & likelihood.layout.nuisance_mask & is_searched_elsewhere
    return nonlinear_mask & ~excluded_mask & ~likelihood.fixed_mask


def find_polynomial_parameters(likelihood: Likelihood) -> Bools:
    """Find the parameters that enter the Poisson rates, and only through sums and products.

    Parameters
    ----------
    likelihood : Likelihood

    Returns
    -------
    ndarray of bool, shape (parameter_count,)
        True for each parameter in which every rate is a polynomial, the others being
        constant.
    """

    def analyze_graph() -> Bools:
        node_bits = _compute_node_bits([likelihood.rate_graph], likelihood.names)
        # Exclude the parameters of a denominator, and of any other non-polynomial operation.
        excluded_bits = 0
        for node, bits in node_bits.items():
            if node.op in _RATIO_OPS:
                excluded_bits |= node_bits[node.args[1]]
            elif node.op not in _AFFINE_OPS | _PRODUCT_OPS:
                excluded_bits |= bits
        return _unpack_bits(
            node_bits[likelihood.rate_graph] & ~excluded_bits, len(likelihood.names)
        )

    return likelihood.get_cached_for_graph("polynomial parameters", analyze_graph)


def _compute_node_bits(outputs: Sequence[Expr], names: Sequence[str]) -> dict[Expr, int]:
    """Return for each node a superset of the parameters on which any of its elements depends."""
    bit_by_name = {name: 1 << index for index, name in enumerate(names)}
    node_bits: dict[Expr, int] = {}
    for node in ex.sort_topologically(outputs):
        if node.op == "parameters":
            input_bits = [bit_by_name[name] for name in node.detail]
        else:
            input_bits = [node_bits[argument] for argument in node.args]
        node_bits[node] = reduce(or_, input_bits, 0)
    return node_bits


def _classify_parameters(outputs: Sequence[Expr], layout: ParameterLayout) -> tuple[Bools, Bools]:
    """Return the masks of the parameters that are non-linear, and that enter `_SHAPE_OPS`."""
    names = layout.names
    node_bits = _compute_node_bits(outputs, names)
    shape_bits = 0
    for node, bits in node_bits.items():
        has_variable_exponent = node.op == "power" and node_bits[node.args[1]]
        if node.op in _SHAPE_OPS or has_variable_exponent:
            shape_bits |= bits
    nonlinear_bits = _collect_nonlinear_bits(node_bits)
    poi_bit = 1 << layout.poi_index if layout.has_poi else 0
    if nonlinear_bits & ~shape_bits or nonlinear_bits & poi_bit:
        # The analysis by node may report too many parameters. That by element is slower.
        nonlinear_bits = _collect_nonlinear_bits(
            structure.compute_dependence_masks_by_node(outputs, names)
        )
    return _unpack_bits(nonlinear_bits, len(names)), _unpack_bits(shape_bits, len(names))


def _collect_nonlinear_bits(dependence: Mapping[Expr, Any]) -> int:
    """Return the bits on both sides of a product, in a denominator, or in another non-affine node.

    ``dependence`` maps each node to one bit mask, or to an array with one for each element.
    """
    nonlinear_bits = 0
    for node, bits in dependence.items():
        if node.op in _AFFINE_OPS:
            continue
        if node.op in _PRODUCT_OPS:
            bits = dependence[node.args[0]] & dependence[node.args[1]]
        elif node.op in _RATIO_OPS:
            bits = dependence[node.args[1]]
        nonlinear_bits |= bits if isinstance(bits, int) else reduce(or_, bits.tolist(), 0)
    return nonlinear_bits


def _unpack_bits(bits: int, bit_count: int) -> Bools:
    """Convert a bit mask to a boolean array of length ``bit_count``."""
    packed = np.frombuffer(bits.to_bytes(bit_count // 8 + 1, "little"), dtype=np.uint8)
    return np.unpackbits(packed, count=bit_count, bitorder="little").astype(bool)
