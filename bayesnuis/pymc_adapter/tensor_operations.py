"""The expression graph for each supported tensor operation of PyTensor.

`translate_node` selects a translator by the class of the operation. Each translator takes the node
and the value of each of its inputs, which is a `ShapedExpr` if it is symbolic and a NumPy value
otherwise. It returns the value of the node's only output, or ``None`` if that case has no native
translation and must be an external operation.

A value is *symbolic* if it depends on a parameter or on observed data. An *external operation* is
one that PyTensor evaluates (see `external_operations`). PyTensor's `Blockwise` vectorizes a *core*
operation over leading batch axes.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pymc.distributions.dist_math import SplineWrapper
from pymc.logprob.utils import CheckParameterValue
from pytensor.conditional.op import IfElse
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc, Join, MakeVector
from pytensor.tensor.blas import BatchedDot
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.extra_ops import CumOp, SearchsortedOp
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.solvers.general import Solve
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
)

from bayesnuis.errors import ModelError
from bayesnuis.graph import expression as ex
from bayesnuis.graph.expression import Expr
from bayesnuis.graph.shaped import (
    ShapedExpr,
    accumulate_along_axis,
    as_shaped,
    cholesky,
    map_elementwise,
    matmul,
    rearrange_elements,
    reduce_over_axes,
    solve_lower_triangular,
    sum_over_axes,
    sum_over_table,
)
from bayesnuis.numerics.arrays import Ints
from bayesnuis.pymc_adapter.scalar_operations import (
    ASSOCIATIVE_OPERATIONS,
    LOGICAL_OPERATIONS,
    SCALAR_BUILDERS,
    convert_to_boolean,
    truncate_to_integer,
)

# Above these sizes PyTensor's routines are faster than an unrolled graph.
_MAX_MATRIX_DIMENSION = 50
_MAX_TABLE_SIZE = 10**5  # the number of table entries times the number of lookups


def get_op_class(variable: Any) -> Any:
    """Return the class of the operation that computes a PyTensor variable.

    Parameters
    ----------
    variable : pytensor.graph.basic.Variable
        The variable.

    Returns
    -------
    type
        The class of the scalar operation of an `Elemwise`, of the core operation of a `Blockwise`,
        and otherwise of the operation itself. It is ``NoneType`` for a root variable.
    """
    op = variable.owner and variable.owner.op
    return type(op.scalar_op if isinstance(op, Elemwise) else _get_core_op(op))


def has_symbolic_value(values: list[Any]) -> bool:
    """Return whether any of ``values`` is a `ShapedExpr`."""
    return any(isinstance(value, ShapedExpr) for value in values)


def select_shape_output(node: Any, shape: tuple[int, ...]) -> Ints:
    """Return the output of a `Shape` or `Shape_i` node whose input has this ``shape``."""
    lengths = np.array(shape, dtype=np.int64)
    return np.asarray(lengths[node.op.i]) if isinstance(node.op, Shape_i) else lengths


def translate_node(node: Any, values: list[Any]) -> ShapedExpr | Ints | None:
    """Translate one PyTensor node to native operations of the expression graph.

    Parameters
    ----------
    node : pytensor.graph.basic.Apply
        The node.
    values : list
        For each input, a `ShapedExpr` if it is symbolic, and otherwise its NumPy value.

    Returns
    -------
    ShapedExpr, ndarray or None
        The value of the only output, or ``None`` if the node has no native translation.

    Raises
    ------
    ModelError
        If an element-wise operation has a complex type.
    """
    op, op_class = node.op, get_op_class(node.outputs[0])
    if _get_core_op(op) is not op and op_class not in _BATCHABLE_OPS:
        return None
    if isinstance(op, Elemwise):
        return _translate_elemwise(node, values)
    if isinstance(op, CAReduce):
        return _translate_reduction(node, values)
    if isinstance(op, CheckAndRaise):
        return _translate_assertion(node, values)
    translate = TENSOR_TRANSLATORS.get(op_class)
    return None if translate is None else translate(node, values)


def _get_core_op(op: Any) -> Any:
    """Return the operation that a `Blockwise` vectorizes, and any other ``op`` unchanged."""
    return getattr(op, "core_op", op)


def _translate_elemwise(node: Any, values: list[Any]) -> ShapedExpr | None:
    """Translate an element-wise application of a scalar operation."""
    op_class = type(node.op.scalar_op)
    input_dtype = node.inputs[0].dtype
    output_dtype = node.outputs[0].dtype
    build_graph = SCALAR_BUILDERS.get(op_class)
    if op_class is ps.Cast:
        build_graph = _select_cast(input_dtype, output_dtype)
    if build_graph is None or (op_class in LOGICAL_OPERATIONS and output_dtype != "bool"):
        return None
    if "complex" in input_dtype or "complex" in output_dtype:
        raise ModelError(
            "complex numbers are not supported; write out the real and imaginary parts"
        )
    return map_elementwise(build_graph, *map(as_shaped, values))


def _select_cast(input_dtype: str, output_dtype: str) -> Callable[..., Any]:
    """Return the function that changes a float as a cast between these types would."""
    if output_dtype == "bool":
        return convert_to_boolean
    if input_dtype.startswith("float") and not output_dtype.startswith("float"):
        return truncate_to_integer
    return SCALAR_BUILDERS[ps.Identity]


def _translate_reduction(node: Any, values: list[Any]) -> ShapedExpr | None:
    """Translate a sum, product, maximum, minimum, ``all`` or ``any`` over axes."""
    op_class = type(node.op.scalar_op)
    array = as_shaped(values[0])
    if op_class is ps.Add:
        return sum_over_axes(array, node.op.axis)
    if op_class not in ASSOCIATIVE_OPERATIONS:
        return None
    if op_class in LOGICAL_OPERATIONS and node.inputs[0].dtype != "bool":
        array = map_elementwise(convert_to_boolean, array)
    operation = ASSOCIATIVE_OPERATIONS[op_class]
    return reduce_over_axes(operation.graph_op, array, node.op.axis, operation.identity)


def _translate_assertion(node: Any, values: list[Any]) -> ShapedExpr:
    """Translate a runtime check. If it fails, a log-density is −∞ and any other value is NaN."""
    failure_value = -np.inf if isinstance(node.op, CheckParameterValue) else np.nan
    # The inputs are the value and then the conditions. The minimum of booleans is their "all".
    conditions = [
        reduce_over_axes("minimum", as_shaped(condition), None, 1.0).flat
        for condition in values[1:]
    ]
    is_valid = convert_to_boolean(ex.as_expression(SCALAR_BUILDERS[ps.AND](*conditions)))
    return map_elementwise(
        lambda value: ex.where(is_valid, value, failure_value), as_shaped(values[0])
    )


def _translate_shape(node: Any, values: list[Any]) -> Ints:
    """Return the shape of a symbolic array, which is constant."""
    return select_shape_output(node, as_shaped(values[0]).shape)


def _translate_make_vector(node: Any, values: list[Any]) -> ShapedExpr:
    """Translate the stacking of scalars."""
    return rearrange_elements(lambda *scalars: np.array(scalars), *map(as_shaped, values))


def _translate_join(node: Any, values: list[Any]) -> ShapedExpr:
    """Translate a concatenation."""
    return rearrange_elements(
        lambda *arrays: np.concatenate(arrays, node.op.axis), *map(as_shaped, values)
    )


def _translate_alloc(node: Any, values: list[Any]) -> ShapedExpr | None:
    """Translate broadcasting to a constant shape."""
    if has_symbolic_value(values[1:]):
        return None
    array = as_shaped(values[0])
    return array.take(np.broadcast_to(array.flat_indices, tuple(map(int, values[1:]))))


def _translate_dot(node: Any, values: list[Any]) -> ShapedExpr | None:
    """Translate a matrix product, unless it is a `Blockwise` whose core inputs are vectors."""
    is_blockwise = bool(getattr(node.op, "signature", ""))
    if is_blockwise and any(len(core_axes) != 2 for core_axes in node.op.inputs_sig):
        return None
    left, right = map(as_shaped, values)
    return matmul(left, right)


def _translate_cumulative(node: Any, values: list[Any]) -> ShapedExpr:
    """Translate a cumulative sum or product."""
    graph_op = "add" if node.op.mode == "add" else "multiply"
    return accumulate_along_axis(graph_op, as_shaped(values[0]), node.op.axis)


def _translate_cholesky(node: Any, values: list[Any]) -> ShapedExpr | None:
    """Translate the Cholesky decomposition of a small matrix."""
    matrix = as_shaped(values[0])
    if matrix.shape[-1] > _MAX_MATRIX_DIMENSION:
        return None
    if _get_core_op(node.op).lower:
        return cholesky(matrix)
    return cholesky(matrix.transposed).transposed


def _translate_solve(node: Any, values: list[Any]) -> ShapedExpr | None:
    """Translate a linear system whose matrix is constant, or is small and triangular."""
    op = _get_core_op(node.op)
    matrix, right_side = as_shaped(values[0]), as_shaped(values[1])
    is_vector = op.b_ndim == 1
    if is_vector:
        right_side = right_side[..., None]
    if type(op) is SolveTriangular:
        if matrix.shape[-1] > _MAX_MATRIX_DIMENSION or op.unit_diagonal:
            return None
        # Reversing its rows and columns makes an upper triangular system lower triangular.
        order = slice(None, None, 1 if op.lower else -1)
        solution = solve_lower_triangular(matrix[..., order, order], right_side[..., order, :])[
            ..., order, :
        ]
    elif op.assume_a == "gen" and matrix.flat.op == "constant":
        inverse = np.linalg.inv(matrix.flat.detail.reshape(matrix.shape))
        solution = matmul(as_shaped(inverse), right_side)
    else:
        return None
    return solution[..., 0] if is_vector else solution


def _translate_linear_spline(node: Any, values: list[Any]) -> ShapedExpr | None:
    """Translate the density of ``pm.Interpolated``: piecewise linear, and 0 outside its knots."""
    spline = _get_core_op(node.op).spline
    points = as_shaped(values[0])
    knots, knot_values = spline.get_knots(), spline.get_coeffs()
    # Only a spline of degree 1 has one coefficient for each knot.
    is_linear = len(knots) == len(knot_values)
    is_zero_outside = spline.ext == 1
    if not (is_linear and is_zero_outside) or points.flat.size * len(knots) > _MAX_TABLE_SIZE:
        return None

    def build_segment(
        point: Expr, left: Expr, right: Expr, left_value: Expr, derivative: Expr
    ) -> Expr:
        """Build the line through one segment, times 1 for left ≤ point < right and 0 elsewhere."""
        is_inside = (1.0 - ex.apply_elementwise("less", point, left)) * ex.apply_elementwise(
            "less", point, right
        )
        return ex.multiply_absorbing_zero(is_inside, left_value + derivative * (point - left))

    # Segments exclude their right edge, except that the last one includes the last knot.
    right_edges = np.append(knots[1:-1], np.nextafter(knots[-1], np.inf))
    derivatives = np.diff(knot_values) / np.diff(knots)
    return sum_over_table(
        build_segment, points, knots[:-1], right_edges, knot_values[:-1], derivatives
    )


def _translate_lookup(node: Any, values: list[Any]) -> ShapedExpr | None:
    """Translate a search in a vector, or a symbolic index into it, as a sum over that vector."""
    op = _get_core_op(node.op)
    has_slice = any(isinstance(entry, slice) for entry in getattr(op, "idx_list", ()))
    if len(values) != 2 or has_slice or node.inputs[1].dtype == "bool":
        return None
    table, keys = as_shaped(values[0]), as_shaped(values[1])
    # Without its batch axes, the table must be a vector and the key a scalar.
    core_ranks = [len(axes) for axes in getattr(node.op, "inputs_sig", [table.shape, ()])]
    if core_ranks != [1, 0] or table.flat.size * keys.flat.size > _MAX_TABLE_SIZE:
        return None
    if type(op) is SearchsortedOp:
        # The insertion index is the number of entries that precede the key.
        return sum_over_table(SCALAR_BUILDERS[ps.GT if op.side == "left" else ps.GE], keys, table)
    table_length = table.shape[-1]

    def select_entry(key: Expr, index: Expr, entry: Expr) -> Expr:
        # A negative key counts from the end.
        is_selected = ex.apply_elementwise("equal", key, index) + ex.apply_elementwise(
            "equal", key, index - table_length
        )
        return ex.multiply_absorbing_zero(is_selected, entry)

    return sum_over_table(select_entry, keys, np.arange(table_length), table)


def _translate_if_else(node: Any, values: list[Any]) -> ShapedExpr | None:
    """Translate a lazy conditional with one output as a switch, which evaluates both branches."""
    if len(node.outputs) != 1:
        return None
    return map_elementwise(SCALAR_BUILDERS[ps.Switch], *map(as_shaped, values))


def _translate_update(node: Any, values: list[Any]) -> ShapedExpr | None:
    """Translate ``set_subtensor`` or ``inc_subtensor`` at constant indices."""
    if has_symbolic_value(values[2:]):
        return None
    op = node.op
    target, update = as_shaped(values[0]), as_shaped(values[1])
    target_size = target.flat.size
    target_indices = target.flat_indices[_build_numpy_index(op, values[2:])]
    update_indices = np.broadcast_to(update.flat_indices, np.shape(target_indices))
    # For each element of the target, the last element of the update that addresses it, or −1.
    last_update_indices = np.full(target_size, -1)
    last_update_indices[target_indices] = update_indices
    if op.set_instead_of_inc:
        # Select from the concatenation [target, update], in which the update starts at target_size.
        source_indices = np.where(
            last_update_indices < 0, np.arange(target_size), target_size + last_update_indices
        )
        return ShapedExpr(
            ex.take(ex.concat([target.flat, update.flat]), source_indices), target.shape
        )
    if getattr(op, "ignore_duplicates", False):  # only the last update of an element is added
        target_indices = np.flatnonzero(last_update_indices >= 0)
        update_indices = last_update_indices[target_indices]
    increments = ex.scatter_add(
        ex.take(update.flat, update_indices), np.ravel(target_indices), target_size
    )
    return ShapedExpr(target.flat + increments, target.shape)


def _build_numpy_index(op: Any, index_values: list[Any]) -> tuple[Any, ...]:
    """Fill the placeholders in the index template of ``op`` with ``index_values``, in order."""
    remaining_values = iter(index_values)

    def fill_entry(entry: Any) -> Any:
        if isinstance(entry, slice):
            return slice(*map(fill_entry, (entry.start, entry.stop, entry.step)))
        return None if entry is None else next(remaining_values)

    return tuple(map(fill_entry, op.idx_list)) if hasattr(op, "idx_list") else tuple(index_values)


# Keyed by the exact class, because a subclass may have other values or derivatives.
TENSOR_TRANSLATORS: dict[type, Callable[[Any, list[Any]], ShapedExpr | Ints | None]] = {
    Shape: _translate_shape,
    Shape_i: _translate_shape,
    MakeVector: _translate_make_vector,
    Join: _translate_join,
    Alloc: _translate_alloc,
    Dot: _translate_dot,
    BatchedDot: _translate_dot,
    CumOp: _translate_cumulative,
    Cholesky: _translate_cholesky,
    Solve: _translate_solve,
    SolveTriangular: _translate_solve,
    SplineWrapper: _translate_linear_spline,
    SearchsortedOp: _translate_lookup,
    Subtensor: _translate_lookup,
    AdvancedSubtensor: _translate_lookup,
    IfElse: _translate_if_else,
    IncSubtensor: _translate_update,
    AdvancedIncSubtensor: _translate_update,
}
# The operations whose translators also support a `Blockwise` of the operation.
_BATCHABLE_OPS = frozenset(
    {Dot, Cholesky, Solve, SolveTriangular, SplineWrapper, SearchsortedOp, Subtensor}
)
