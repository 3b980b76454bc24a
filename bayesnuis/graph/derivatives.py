"""Automatic differentiation of a graph. Each derivative is itself a graph.

`build_tangents` is forward mode, and `build_gradient` is reverse mode. A *tangent* is the
directional derivative of a node, and an *adjoint* is the gradient of the output with respect to
a node.

Both modes apply the chain rule node by node. For y = f(a, b):

- forward: tangent(y) = ∂f/∂a · tangent(a) + ∂f/∂b · tangent(b)
- reverse: adjoint(a) += ∂f/∂a · adjoint(y), and likewise for b

`Expr` lists the values of ``node.op``. `operations` defines the element-wise partial derivatives.
"""

from collections.abc import Container, Sequence

import numpy as np

from bayesnuis.graph import expression as ex
from bayesnuis.graph.expression import Expr, Operand, apply_elementwise, multiply_absorbing_zero
from bayesnuis.graph.operations import ELEMENTWISE_OPERATIONS
from bayesnuis.graph.sparse import SparseMatrix

_PIECEWISE_CONSTANT_OPS = frozenset(
    name for name, operation in ELEMENTWISE_OPERATIONS.items() if operation.is_piecewise_constant
)


def build_tangents(
    outputs: Sequence[Expr], names: Sequence[str], direction: Operand = 1.0
) -> list[Expr]:
    """Build directional derivatives by forward-mode differentiation.

    Parameters
    ----------
    outputs : sequence of Expr
        The nodes to differentiate.
    names : sequence of str
        The parameters that vary.
    direction : Expr or array_like, default 1
        The rate of change of each of those parameters. A single value broadcasts.

    Returns
    -------
    list of Expr
        The derivative of each output along ``direction``, with the size of that output.
    """
    index_by_name = {name: i for i, name in enumerate(names)}
    # The appended zero is the tangent of every parameter that is not in `names`.
    padded_direction = ex.concat([ex.broadcast(direction, len(names)), 0.0])
    tangents: dict[Expr, Expr] = {}  # only those that are not identically zero
    for node in ex.sort_topologically(outputs):
        if node.op == "parameters" and not index_by_name.keys().isdisjoint(node.detail):
            indices = [index_by_name.get(name, len(names)) for name in node.detail]
            node_tangent = ex.take(padded_direction, indices)
        elif node.op not in _PIECEWISE_CONSTANT_OPS and any(arg in tangents for arg in node.args):
            arg_tangents = [tangents.get(arg) or ex.zeros(arg.size) for arg in node.args]
            node_tangent = _propagate_tangents(node, arg_tangents)
        else:
            continue
        if node_tangent.uniform_value != 0:
            tangents[node] = node_tangent
    return [tangents.get(output) or ex.zeros(output.size) for output in outputs]


def build_gradient(output: Expr, names: Sequence[str]) -> Expr:
    """Build a gradient by reverse-mode differentiation.

    Parameters
    ----------
    output : Expr
        The node to differentiate. Its elements are summed.
    names : sequence of str
        The parameters with respect to which it is differentiated.

    Returns
    -------
    Expr
        The gradient, of size ``len(names)``.
    """
    index_by_name = {name: i for i, name in enumerate(names)}
    # Forward pass: find the nodes whose derivative with respect to `names` may be nonzero.
    dependent_nodes: dict[Expr, None] = {}  # an ordered set
    for node in ex.sort_topologically([output]):
        if node.op == "parameters":
            if not index_by_name.keys().isdisjoint(node.detail):
                dependent_nodes[node] = None
        elif node.op not in _PIECEWISE_CONSTANT_OPS and any(
            arg in dependent_nodes for arg in node.args
        ):
            dependent_nodes[node] = None

    # Backward pass: in reverse order, an adjoint is complete before it is propagated.
    adjoints = {output: ex.broadcast(1.0, output.size)}
    gradient_terms: list[Expr] = []
    gradient_indices: list[int] = []
    for node in reversed(dependent_nodes):
        if node not in adjoints:
            continue
        if node.op == "parameters":
            element_indices = [i for i, name in enumerate(node.detail) if name in index_by_name]
            gradient_terms.append(ex.take(adjoints[node], element_indices))
            gradient_indices += [index_by_name[node.detail[i]] for i in element_indices]
            continue
        for arg, term in _propagate_adjoint(node, adjoints[node], dependent_nodes):
            adjoints[arg] = adjoints[arg] + term if arg in adjoints else term
    # A parameter may occur in several nodes, so its terms are summed.
    if not gradient_terms:
        return ex.zeros(len(names))
    return ex.scatter_add(ex.concat(gradient_terms), gradient_indices, len(names))


def _propagate_tangents(node: Expr, arg_tangents: list[Expr]) -> Expr:
    """Build the tangent of ``node`` from the tangents of its arguments."""
    if node.op in ("take", "concat", "linear"):
        # A linear operation is its own derivative.
        return ex.rebuild_node(node, arg_tangents)
    if node.op == "product":
        # d(Π xᵢ) = Π xᵢ · Σ dxᵢ / xᵢ
        return node * ex.apply_matrix(node.detail, arg_tangents[0] / node.args[0])
    if node.op == "external":
        operation: ex.ExternalOperation = node.detail
        return operation.build_tangent(node.args, arg_tangents)
    if node.op == "subtract":
        return arg_tangents[0] - arg_tangents[1]
    terms = [
        _apply_chain_rule(node, arg_index, arg_tangent)
        for arg_index, arg_tangent in enumerate(arg_tangents)
        if arg_tangent.uniform_value != 0
    ]
    return sum(terms[1:], terms[0])


def _propagate_adjoint(
    node: Expr, adjoint: Expr, dependent_nodes: Container[Expr]
) -> list[tuple[Expr, Expr]]:
    """List the dependent arguments of ``node``, each with the term to add to its adjoint."""
    source = node.args[0]
    # The adjoint of a linear operation applies its transpose.
    if node.op == "take":
        return [(source, ex.scatter_add(adjoint, node.detail, source.size))]
    if node.op in ("linear", "product"):
        matrix: SparseMatrix = node.detail
        if node.op == "linear":
            return [(source, ex.apply_matrix(matrix.transposed, adjoint))]
        return [(source, ex.apply_matrix(matrix.transposed, adjoint * node) / source)]
    if node.op == "external":
        operation: ex.ExternalOperation = node.detail
        return list(zip(node.args, operation.build_adjoints(node.args, adjoint), strict=True))
    if node.op == "concat":
        ends = np.cumsum([arg.size for arg in node.args])
        return [
            (arg, ex.take(adjoint, np.arange(end - arg.size, end)))
            for arg, end in zip(node.args, ends, strict=True)
            if arg in dependent_nodes
        ]
    return [
        (arg, _apply_chain_rule(node, arg_index, adjoint))
        for arg_index, arg in enumerate(node.args)
        if arg in dependent_nodes
    ]


def _apply_chain_rule(node: Expr, arg_index: int, factor: Expr) -> Expr:
    """Multiply ``factor`` by the partial derivative of an element-wise node in one argument."""
    if node.op == "add" or (node.op == "subtract" and arg_index == 0):
        return factor
    if node.op == "interpolate":
        table, order = node.detail
        return multiply_absorbing_zero(factor, ex.interpolate(node.args[0], table, order + 1))
    if node.op == "multiply" and node.args[0] is node.args[1]:
        # A square: the first argument gets both terms.
        return (
            multiply_absorbing_zero(factor, 2.0 * node.args[0])
            if arg_index == 0
            else ex.zeros(node.size)
        )
    build_partial = ELEMENTWISE_OPERATIONS[node.op].partials[arg_index]
    return multiply_absorbing_zero(factor, build_partial(apply_elementwise, node, *node.args))
