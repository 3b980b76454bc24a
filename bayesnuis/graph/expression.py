"""The expression graph in which every model is written: operations on flat arrays of floats.

A graph is data, so one compiled interpreter runs every model, and no model needs compilation.
The constructors simplify as they build: they fold constants and drop identities such as ``x + 0``
and ``x * 1``. This module is imported as ``ex``, and its constructors are named as in NumPy. The
functions at the end traverse, rewrite and evaluate graphs.

Examples
--------
>>> rate = 3.0 * parameters("mu") + [1.0, 2.0]
>>> rate.op, rate.size
('add', 2)
>>> evaluate([rate], ["mu"], np.array([[0.0], [1.0]]), {})[0].tolist()
[[1.0, 2.0], [4.0, 5.0]]
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from bayesnuis.graph.interpolation import evaluate_interpolation
from bayesnuis.graph.operations import ELEMENTWISE_OPERATIONS
from bayesnuis.graph.sparse import SparseMatrix
from bayesnuis.numerics.arrays import Floats

type Operand = Expr | float | Sequence[float] | np.ndarray

# A longer sum is one matrix product, which has fewer nodes than a chain of additions.
_MAX_CHAINED_ADDITIONS = 8


class Expr:
    """A node of a graph, whose value is a flat array of floats.

    Build nodes with the arithmetic operators and the functions of this module. An operand of size
    1 broadcasts. Nodes are hashed and compared by identity.

    Attributes
    ----------
    op : str
        The operation: a key of `ELEMENTWISE_OPERATIONS`, or one of those listed under `detail`.
    args : tuple of Expr
        The arguments of the operation.
    size : int
        The number of elements.
    detail : object
        The fixed data of the operation, which depend on `op`:

        - ``"constant"``: the values
        - ``"parameters"``: the tuple of parameter names
        - ``"block"``: the name of the input block
        - ``"take"``: the indices
        - ``"linear"``, ``"product"``: a `SparseMatrix`
        - ``"interpolate"``: the coefficient table and the order of the derivative
        - ``"external"``: an `ExternalOperation`
        - ``"concat"`` and element-wise operations: ``None``
    uniform_value : float or None
        The value of a constant whose elements are all equal. ``None`` for any other node.
    """

    __slots__ = ("args", "detail", "op", "size", "uniform_value")
    __array_ufunc__ = None  # makes NumPy delegate ``array * expr`` to `__rmul__`

    def __init__(self, op: str, args: tuple[Expr, ...], size: int, detail: Any = None) -> None:
        self.op = op
        self.args = args
        self.size = size
        self.detail = detail
        self.uniform_value: float | None = None

    def __add__(self, other: Operand) -> Expr:
        return apply_elementwise("add", self, other)

    def __sub__(self, other: Operand) -> Expr:
        return apply_elementwise("subtract", self, other)

    def __mul__(self, other: Operand) -> Expr:
        return apply_elementwise("multiply", self, other)

    def __truediv__(self, other: Operand) -> Expr:
        return apply_elementwise("divide", self, other)

    def __pow__(self, other: Operand) -> Expr:
        return apply_elementwise("power", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return apply_elementwise("subtract", other, self)

    def __rtruediv__(self, other: Operand) -> Expr:
        return apply_elementwise("divide", other, self)

    def __rpow__(self, other: Operand) -> Expr:
        return apply_elementwise("power", other, self)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Expr:
        return self * -1.0

    def __getitem__(self, index: Any) -> Expr:
        return take(self, np.arange(self.size)[index])

    def sum(self) -> Expr:
        """Build the sum of all elements, a node of size 1."""
        size = self.size
        if size == 1:
            return self
        row_of_ones = SparseMatrix(np.array([0, size]), np.arange(size), np.ones(size), size)
        return apply_matrix(row_of_ones, self)


class ExternalOperation(Protocol):
    """An operation implemented in Python. A graph that has one is evaluated in NumPy.

    Attributes
    ----------
    size : int
        The number of elements of the result.
    key : str
        An identifier that is equal for equal operations, in any process.
    """

    size: int
    key: str

    def __call__(self, *values: Floats) -> Floats:
        """Compute the result, shape (batch_size, size), from arrays (batch_size, arg.size)."""

    def build_tangent(self, args: Sequence[Expr], tangents: Sequence[Expr]) -> Expr:
        """Build the directional derivative of the result, from the tangent of each argument."""

    def build_adjoints(self, args: Sequence[Expr], adjoint: Expr) -> Sequence[Expr]:
        """Build the gradient of ``adjoint · result`` with respect to each argument."""


def constant(values: ArrayLike) -> Expr:
    """Build a constant from a flattened copy of ``values``."""
    flat_values = np.array(values, dtype=float).reshape(-1)
    size = flat_values.size
    node = Expr("constant", (), size, flat_values)
    if size == 1 or (size and (flat_values == flat_values[0]).all()):
        node.uniform_value = float(flat_values[0])
    return node


def zeros(size: int) -> Expr:
    """Build a constant of ``size`` zeros."""
    node = Expr("constant", (), size, np.zeros(size))
    node.uniform_value = 0.0
    return node


def parameters(*names: str) -> Expr:
    """Build the vector of the named parameters. A name means the same parameter in any graph."""
    return Expr("parameters", (), len(names), names)


def input_block(name: str, size: int) -> Expr:
    """Build a named input that is not a parameter, such as the values of an observation."""
    return Expr("block", (), size, name)


def as_expression(value: Operand) -> Expr:
    """Convert numbers to a constant node. A node is returned unchanged."""
    return value if isinstance(value, Expr) else constant(value)


def broadcast(value: Operand, size: int) -> Expr:
    """Repeat a ``value`` of size 1 ``size`` times.

    Raises
    ------
    ValueError
        If the size of ``value`` is neither 1 nor ``size``.
    """
    node = as_expression(value)
    if node.size == size:
        return node
    if node.size != 1:
        raise ValueError(f"sizes {node.size} and {size} do not match")
    return take(node, np.zeros(size, dtype=np.intp))


def _create_node(op: str, args: tuple[Expr, ...], size: int, detail: Any = None) -> Expr:
    """Create a node, folded to a constant if all of its arguments are constant."""
    node = Expr(op, args, size, detail)
    if size == 0:
        return zeros(0)
    for arg in args:
        if arg.op != "constant":
            return node
    with np.errstate(all="ignore"):
        return constant(_evaluate_node(node, [arg.detail[None] for arg in args]))


def apply_elementwise(op: str, *operands: Operand) -> Expr:
    """Build an element-wise operation.

    Parameters
    ----------
    op : str
        A key of `ELEMENTWISE_OPERATIONS`. ``"times"`` is a product that is 0 if either factor is
        0, and ``"quotient"`` a ratio that is 0 if the numerator is 0, even if the other operand
        is NaN or infinite.
    *operands : Expr or array_like
        As many operands as the arity of the operation. One of size 1 broadcasts.

    Returns
    -------
    Expr
        A node of the broadcast size. After simplification it may have another ``op``.
    """
    args = [as_expression(operand) for operand in operands]
    if len(args) == 1:
        return _create_node(op, (args[0],), args[0].size)
    if len(args) > 2:
        size = next((arg.size for arg in args if arg.size != 1), 1)
        return _create_node(op, tuple(broadcast(arg, size) for arg in args), size)
    # Binary operations are simplified if an operand is a constant 0 or 1, or an exponent is 2.
    size = args[1].size if args[0].size == 1 else args[0].size
    left, right = broadcast(args[0], size), broadcast(args[1], size)
    if op in ("multiply", "times"):
        if left.uniform_value == 0 or right.uniform_value == 1:
            return left
        if right.uniform_value == 0 or left.uniform_value == 1:
            return right
    elif op in ("add", "subtract"):
        if right.uniform_value == 0:
            return left
        if left.uniform_value == 0 and op == "add":
            return right
    elif op in ("divide", "quotient"):
        if left.uniform_value == 0 or right.uniform_value == 1:
            return left
    elif op == "power":
        if right.uniform_value == 0:
            return broadcast(1.0, size)
        if right.uniform_value == 1:
            return left
        if right.uniform_value == 2:
            return left * left
    return _create_node(op, (left, right), size)


def exp(value: Operand) -> Expr:
    """Build the element-wise exponential."""
    return apply_elementwise("exp", value)


def log(value: Operand) -> Expr:
    """Build the element-wise natural logarithm."""
    return apply_elementwise("log", value)


def multiply_absorbing_zero(left: Operand, right: Operand) -> Expr:
    """Build a product that is 0 where either factor is 0, even if the other is NaN or infinite."""
    return apply_elementwise("times", left, right)


def where(condition: Operand, if_true: Operand, if_false: Operand) -> Expr:
    """Select elements from two branches. NaN in the branch that is not selected is ignored.

    Parameters
    ----------
    condition : Expr or array_like
        Each element must be 0 or 1.
    if_true, if_false : Expr or array_like
        The values where ``condition`` is 1, and where it is 0. Both are always evaluated.

    Returns
    -------
    Expr
        A node of the broadcast size of the three arguments.
    """
    return multiply_absorbing_zero(condition, if_true) + multiply_absorbing_zero(
        1.0 - as_expression(condition), if_false
    )


def take(source: Expr, indices: ArrayLike) -> Expr:
    """Build ``source[indices]``, for non-negative ``indices``, which are flattened.

    Parameters
    ----------
    source : Expr
        The node to index.
    indices : array_like of int
        The elements to select, which may repeat.

    Returns
    -------
    Expr
        A node with one element for each index.
    """
    indices = np.asarray(indices, dtype=np.intp).reshape(-1)
    size = indices.size
    # Simplify a selection of parameters, a nested "take", and the identity.
    if source.op == "parameters" and size <= source.size:
        return parameters(*(source.detail[i] for i in indices)) if size else zeros(0)
    if source.op == "take":
        return take(source.args[0], source.detail[indices])
    if size == source.size and (size == 1 or (indices == np.arange(size)).all()):
        return source
    if source.op == "concat" and size:
        # If all indices are in one part, the result does not depend on the other parts.
        min_index, max_index = int(indices.min()), int(indices.max())
        offset = 0
        for part in source.args:
            if offset <= min_index and max_index < offset + part.size:
                return take(part, indices - offset)
            offset += part.size
    return _create_node("take", (source,), size, indices)


def concat(values: Iterable[Operand]) -> Expr:
    """Build the concatenation of ``values``."""
    parts = [part for part in map(as_expression, values) if part.size]
    if len(parts) == 1:
        return parts[0]
    if parts and all(part.op == "parameters" for part in parts):
        return parameters(*(name for part in parts for name in part.detail))
    return _create_node("concat", tuple(parts), sum(part.size for part in parts))


def sum_all(values: Iterable[Operand]) -> Expr:
    """Build the sum of all elements of all ``values``, a node of size 1."""
    sums = [as_expression(value).sum() for value in values]
    if len(sums) > _MAX_CHAINED_ADDITIONS:
        return concat(sums).sum()
    return sum(sums, zeros(1))


def apply_matrix(matrix: SparseMatrix, source: Expr) -> Expr:
    """Build ``matrix @ source``."""
    if source.uniform_value == 0 or not matrix.columns.size:
        return zeros(matrix.row_count)
    if matrix.row_count == 1 and matrix.columns.size == 1:
        return take(source, matrix.columns) * matrix.weights
    return _create_node("linear", (source,), matrix.row_count, matrix)


def scatter_add(source: Expr, indices: ArrayLike, size: int) -> Expr:
    """Build sums of elements by target index, as ``numpy.bincount`` with weights does.

    Parameters
    ----------
    source : Expr
        The terms.
    indices : array_like of int, shape (source.size,)
        ``source[i]`` is added to the element ``indices[i]`` of the result.
    size : int
        The size of the result.

    Returns
    -------
    Expr
        The sums. An element that is not in ``indices`` is 0.
    """
    indices = np.asarray(indices, dtype=np.intp)
    if size == 1:
        return source.sum()
    if source.size == size and (indices == np.arange(size)).all():
        return source
    matrix = SparseMatrix.from_entries(indices, np.arange(source.size), 1, (size, source.size))
    return apply_matrix(matrix, source)


def multiply_rows(pattern: SparseMatrix, source: Expr) -> Expr:
    """Build, for each row of ``pattern``, the product of the elements of ``source`` in its columns.

    The weights of ``pattern`` must be 1. Derivatives divide by the factors, so no factor may be
    exactly 0.
    """
    if not pattern.columns.size:
        return broadcast(1.0, pattern.row_count)
    return _create_node("product", (source,), pattern.row_count, pattern)


def interpolate(alpha: Expr, table: Floats, order: int = 0) -> Expr:
    """Build the function `interpolation.evaluate_interpolation` of ``alpha``.

    Parameters
    ----------
    alpha : Expr
        The interpolation parameter of each element.
    table : ndarray, shape (alpha.size, 8)
        The coefficients of each element.
    order : int, default 0
        The order of the derivative with respect to ``alpha``.

    Returns
    -------
    Expr
        A node of size ``alpha.size``.
    """
    return _create_node("interpolate", (alpha,), alpha.size, (table, order))


def apply_external(operation: ExternalOperation, args: Sequence[Expr]) -> Expr:
    """Build the node that calls ``operation`` on ``args``."""
    return _create_node("external", tuple(args), operation.size, operation)


def sort_topologically(outputs: Iterable[Expr]) -> list[Expr]:
    """List ``outputs`` and all nodes that they depend on, each once and after its arguments."""
    # Depth-first search with an explicit stack, because a graph can exceed the recursion limit.
    visited: dict[Expr, None] = {}
    # Each entry is a node and its unexamined arguments. The first is a root above all outputs.
    stack: list[tuple[Any, Iterator[Expr]]] = [(None, iter(outputs))]
    while True:
        remaining_args = stack[-1][1]
        for arg in remaining_args:
            if arg not in visited:
                if arg.args:
                    stack.append((arg, iter(arg.args)))
                    break
                visited[arg] = None
        else:  # every argument has been visited
            if len(stack) == 1:
                return list(visited)
            node, _ = stack.pop()
            visited[node] = None


def rebuild_node(node: Expr, args: Sequence[Expr]) -> Expr:
    """Apply the operation of ``node`` to other arguments, and simplify the result."""
    if node.op in ELEMENTWISE_OPERATIONS:
        return apply_elementwise(node.op, *args)
    if node.op == "take":
        return take(args[0], node.detail)
    if node.op == "concat":
        return concat(args)
    if node.op == "linear":
        return apply_matrix(node.detail, args[0])
    return _create_node(node.op, tuple(args), node.size, node.detail)


def replace_nodes(
    outputs: Sequence[Expr], find_replacement: Callable[[Expr], Expr | None]
) -> list[Expr]:
    """Rebuild a graph with some of its nodes replaced.

    Parameters
    ----------
    outputs : sequence of Expr
        The outputs of the graph.
    find_replacement : callable
        Returns the replacement of a node, or ``None`` to keep its operation.

    Returns
    -------
    list of Expr
        The new outputs. Unchanged nodes are shared with the original graph.
    """
    replacements: dict[Expr, Expr] = {}
    for node in sort_topologically(outputs):
        replacement = find_replacement(node)
        if replacement is None:
            args = tuple([replacements[arg] for arg in node.args])
            replacement = node if args == node.args else rebuild_node(node, args)
        replacements[node] = replacement
    return [replacements[output] for output in outputs]


def substitute(
    outputs: Sequence[Expr],
    names: Sequence[str] = (),
    values: Operand = (),
    blocks: Mapping[str, Expr] | None = None,
) -> list[Expr]:
    """Replace parameters and input blocks by expressions.

    Parameters
    ----------
    outputs : sequence of Expr
        The outputs of the graph.
    names : sequence of str
        The parameters to replace.
    values : Expr or array_like
        Their replacements, one element for each name.
    blocks : mapping of str to Expr, optional
        The replacements of input blocks, by name.

    Returns
    -------
    list of Expr
        The new outputs.
    """
    source = as_expression(values)
    index_by_name = {name: i for i, name in enumerate(names)}

    def find_replacement(node: Expr) -> Expr | None:
        if node.op == "block":
            return (blocks or {}).get(node.detail)
        if node.op != "parameters" or index_by_name.keys().isdisjoint(node.detail):
            return None
        replaced_mask = np.array([name in index_by_name for name in node.detail])
        indices = [index_by_name[name] for name in node.detail if name in index_by_name]
        replaced = take(source, indices)
        unchanged = parameters(*(name for name in node.detail if name not in index_by_name))
        # The inner argsort lists the unchanged elements first; the outer one inverts that order.
        original_order = np.argsort(np.argsort(replaced_mask, kind="stable"))
        return take(concat([unchanged, replaced]), original_order)

    return replace_nodes(outputs, find_replacement)


def evaluate(
    outputs: Sequence[Expr], names: Sequence[str], points: Floats, blocks: Mapping[str, Floats]
) -> list[Floats]:
    """Evaluate a graph in NumPy, without Numba.

    Parameters
    ----------
    outputs : sequence of Expr
        The nodes to evaluate.
    names : sequence of str
        The parameter in each column of ``points``.
    points : ndarray, shape (batch_size or 1, len(names))
        The values of the parameters.
    blocks : mapping of str to ndarray, shape (batch_size or 1, block_size)
        The values of each input block.

    Returns
    -------
    list of ndarray, shape (batch_size, output.size)
        The value of each output, as a read-only view.
    """
    index_by_name = {name: i for i, name in enumerate(names)}
    values: dict[Expr, Floats] = {}
    with np.errstate(all="ignore"):
        for node in sort_topologically(outputs):
            if node.op == "constant":
                values[node] = node.detail[None]
            elif node.op == "parameters":
                values[node] = points[:, [index_by_name[name] for name in node.detail]]
            elif node.op == "block":
                values[node] = blocks[node.detail]
            else:
                values[node] = _evaluate_node(node, [values[arg] for arg in node.args])
    batch_size = max([len(points), *(len(value) for value in blocks.values())])
    return [np.broadcast_to(values[output], (batch_size, output.size)) for output in outputs]


def _evaluate_node(node: Expr, values: Sequence[Floats]) -> Floats:
    """Evaluate ``node`` from its arguments' ``values``, each of shape (batch_size or 1, size)."""
    op = node.op
    if op in ELEMENTWISE_OPERATIONS:
        return ELEMENTWISE_OPERATIONS[op].evaluate(*values)
    if op == "take":
        return values[0][:, node.detail]
    if op in ("linear", "product"):
        matrix: SparseMatrix = node.detail
        entries = values[0][:, matrix.columns]
        if op == "linear":
            return matrix.reduce_rows(np.add, entries * matrix.weights, 0.0)
        return matrix.reduce_rows(np.multiply, entries, 1.0)
    if op == "interpolate":
        return evaluate_interpolation(values[0], *node.detail)
    batch_size = max(len(value) for value in values)
    values = [np.broadcast_to(value, (batch_size, value.shape[1])) for value in values]
    if op == "concat":
        return np.concatenate(values, axis=1)
    operation: ExternalOperation = node.detail
    return operation(*values)
