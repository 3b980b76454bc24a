"""Dependence analysis of a graph, the extraction of subgraphs, and digests.

A graph consists of `Expr` nodes, each a flat array of *elements*. The functions here distinguish
these values of ``node.op``, and read the operation's fixed data from ``node.detail``:

- ``"parameters"``: the model parameters whose names are in ``detail``
- ``"constant"``: the values ``detail``
- ``"block"``: a named input that is not a parameter, such as the data
- ``"take"``: the elements of the argument at the indices ``detail``
- ``"concat"``: the concatenation of the arguments
- ``"linear"``, ``"product"``: for each row of the sparse matrix ``detail``, the weighted sum, or
  the product, of the argument's elements in that row's columns
- ``"external"``: a Python function, in which any element may depend on any input
- any other: an element-wise operation

A *dependence mask* is a Python integer in which bit ``i`` is set if an element depends on the
parameter ``names[i]``. With the names ``["a", "b", "c"]``, the mask of ``a * c`` is ``0b101``.
Arrays of masks have dtype ``object``, to allow any number of parameters.
"""

import hashlib
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from bayesnuis.graph import expression as ex
from bayesnuis.graph.expression import Expr
from bayesnuis.graph.sparse import SparseMatrix
from bayesnuis.numerics.arrays import Ints


def collect_parameter_names(outputs: Sequence[Expr]) -> set[str]:
    """Collect the names of all parameters in the graph of ``outputs``."""
    parameter_nodes = (node for node in ex.sort_topologically(outputs) if node.op == "parameters")
    return {name for node in parameter_nodes for name in node.detail}


def compute_dependence_masks(output: Expr, names: Sequence[str]) -> np.ndarray:
    """Compute which of the parameters ``names`` each element of ``output`` depends on.

    Returns
    -------
    ndarray of int objects, shape (output.size,)
        Bit ``i`` of an element is set if it depends on ``names[i]``.
    """
    return compute_dependence_masks_by_node([output], names)[output]


def compute_dependence_masks_by_node(
    outputs: Sequence[Expr], names: Sequence[str]
) -> dict[Expr, np.ndarray]:
    """Apply `compute_dependence_masks` to every node in the graph of ``outputs``.

    Returns
    -------
    dict of Expr to ndarray
        The masks of each node, in topological order.
    """
    bit_by_name = {name: 1 << i for i, name in enumerate(names)}
    masks_by_node: dict[Expr, np.ndarray] = {}
    for node in ex.sort_topologically(outputs):
        arg_masks = [masks_by_node[arg] for arg in node.args]
        if node.op == "parameters":
            masks = np.array([bit_by_name.get(name, 0) for name in node.detail], dtype=object)
        elif not arg_masks:  # a constant or an input block
            masks = np.zeros(node.size, dtype=object)
        elif node.op == "take":
            masks = arg_masks[0][node.detail]
        elif node.op == "concat":
            masks = np.concatenate(arg_masks)
        elif node.op in ("linear", "product"):
            matrix: SparseMatrix = node.detail
            entry_masks = arg_masks[0][matrix.columns]
            masks = matrix.reduce_rows(np.bitwise_or, entry_masks, identity=0)
        elif node.op == "external":
            union_mask = np.bitwise_or.reduce(np.concatenate(arg_masks))
            masks = np.full(node.size, union_mask, dtype=object)
        else:  # element-wise
            masks = arg_masks[0].copy()
            for other_masks in arg_masks[1:]:
                masks = masks | other_masks
            # A product with a constant 0 depends on nothing. "times" is a product with 0 × ∞ = 0.
            for arg in node.args:
                if node.op in ("multiply", "times") and arg.op == "constant":
                    masks[arg.detail == 0] = 0
        masks_by_node[node] = masks
    return masks_by_node


def find_coupled_groups(masks: np.ndarray) -> list[int]:
    """Partition the parameters into groups such that no element depends on two groups.

    For example, the masks ``0b0011``, ``0b0110`` and ``0b1000`` give the groups ``0b0111`` and
    ``0b1000``.

    Parameters
    ----------
    masks : ndarray of int objects, shape (element_count,)
        The dependence mask of each element.

    Returns
    -------
    list of int
        The mask of each group. A parameter on which no element depends is in none.
    """
    groups: list[int] = []
    grouped_mask = 0  # the union of `groups`
    for mask in dict.fromkeys(masks.tolist()):  # the distinct masks, in order
        if mask & grouped_mask:
            # Merge all groups that share a parameter with this element.
            merged_mask = mask
            for group in groups:
                if group & mask:
                    merged_mask |= group
            groups = [group for group in groups if not group & mask] + [merged_mask]
        elif mask:
            groups.append(mask)
        grouped_mask |= mask
    return groups


def restrict_to_elements(output: Expr, indices: Ints) -> Expr:
    """Build ``output[indices]`` as a graph that computes only what those elements require.

    A pass from the output to the inputs finds the required elements of each node. A pass in the
    other direction rebuilds each node with only those elements.

    Parameters
    ----------
    output : Expr
        The output of the graph.
    indices : ndarray of int, shape (index_count,)
        The elements to keep, in any order.

    Returns
    -------
    Expr
        A node of size ``index_count``.
    """
    nodes = ex.sort_topologically([output])
    required_indices = _find_required_indices(nodes, output, indices)
    restricted_nodes: dict[Expr, Expr] = {}  # each has only the elements `required_indices[node]`

    def take_restricted(node: Expr, element_indices: Ints) -> Expr:
        """Build ``node[element_indices]`` from the restricted copy of ``node``."""
        if not element_indices.size:
            return ex.zeros(0)
        new_indices = np.searchsorted(required_indices[node], element_indices)
        return ex.take(restricted_nodes[node], new_indices)

    for node in nodes:
        if node not in required_indices:
            continue
        element_indices = required_indices[node]
        indices_by_arg = _find_argument_indices(node, element_indices)
        args = [
            take_restricted(arg, arg_indices)
            for arg, arg_indices in zip(node.args, indices_by_arg, strict=True)
        ]
        restricted_nodes[node] = _restrict_node(node, element_indices, args)
    return take_restricted(output, indices)


def _find_required_indices(nodes: list[Expr], output: Expr, indices: Ints) -> dict[Expr, Ints]:
    """Find the sorted indices of the elements of each node that ``output[indices]`` requires.

    ``nodes`` is the graph in topological order. A node that is not required is not in the result.
    """
    # For each node, the indices that each of its consumers reads.
    requests: dict[Expr, list[Ints]] = {output: [indices]}
    required_indices: dict[Expr, Ints] = {}
    for node in reversed(nodes):
        if node not in requests:
            continue
        required_indices[node] = np.unique(np.concatenate(requests[node]))
        indices_by_arg = _find_argument_indices(node, required_indices[node])
        for arg, arg_indices in zip(node.args, indices_by_arg, strict=True):
            if arg_indices.size:
                requests.setdefault(arg, []).append(arg_indices)
    return required_indices


def _find_argument_indices(node: Expr, indices: Ints) -> list[Ints]:
    """Find the elements of each argument that ``node[indices]`` reads, for sorted ``indices``."""
    if node.op == "take":
        return [node.detail[indices]]
    if node.op in ("linear", "product"):
        matrix: SparseMatrix = node.detail
        _, column_indices = matrix.select_rows(indices)
        return [column_indices]
    if node.op == "external":
        return [np.arange(arg.size) for arg in node.args]
    if node.op == "concat":
        offsets = np.cumsum([0, *(arg.size for arg in node.args)])
        # Argument i holds the elements `indices[splits[i] : splits[i + 1]]`.
        splits = np.searchsorted(indices, offsets)
        return [indices[splits[i] : splits[i + 1]] - offsets[i] for i in range(len(node.args))]
    return [indices] * len(node.args)  # element-wise


def _restrict_node(node: Expr, indices: Ints, args: list[Expr]) -> Expr:
    """Build ``node[indices]`` from new arguments.

    ``args`` hold only the elements that `_find_argument_indices` lists, in that order.
    """
    if not args:
        return ex.take(node, indices)
    if node.op == "external":
        return ex.take(ex.rebuild_node(node, args), indices)
    if node.op == "take":
        return args[0]  # the restriction of the argument has already selected the elements
    if node.op in ("linear", "product"):
        matrix: SparseMatrix = node.detail
        submatrix, _ = matrix.select_rows(indices)
        build_node = ex.apply_matrix if node.op == "linear" else ex.multiply_rows
        return build_node(submatrix, args[0])
    if node.op == "interpolate":
        # This operation is element-wise, but has a row of coefficients for each element.
        coefficients, derivative_order = node.detail
        return ex.interpolate(args[0], coefficients[indices], derivative_order)
    return ex.rebuild_node(node, args)


def split_into_stages(
    outputs: Sequence[Expr], names: Collection[str], block_name: str
) -> tuple[Expr, list[Expr]]:
    """Split a graph in two, so that a scan of some parameters repeats only the second stage.

    For example, with ``names=["mu"]``, the output ``mu * exp(a) + b`` has the first stage
    ``[exp(a), b]`` and the second stage ``mu * block[0] + block[1]``.

    Parameters
    ----------
    outputs : sequence of Expr
        The outputs of the graph.
    names : collection of str
        The scanned parameters.
    block_name : str
        The name of the input block through which the second stage reads the first.

    Returns
    -------
    first_stage : Expr
        The concatenated intermediate results that do not depend on ``names``.
    second_stage : list of Expr
        ``outputs`` as functions of ``names`` and of the block, which must hold ``first_stage``.
    """
    # After this, the parameters of each node are either all scanned or all unscanned.
    outputs = ex.replace_nodes(outputs, lambda node: _split_parameter_node(node, names))

    # The second stage consists of the nodes that depend on a scanned parameter.
    dependent_nodes: dict[Expr, None] = {}  # an ordered set
    for node in ex.sort_topologically(outputs):
        is_scanned = node.op == "parameters" and node.detail[0] in names
        if is_scanned or any(arg in dependent_nodes for arg in node.args):
            dependent_nodes[node] = None

    # The first stage computes the other nodes that the second stage reads or returns.
    dependent_args = [arg for node in dependent_nodes for arg in node.args]
    first_stage_nodes = [
        node
        for node in dict.fromkeys([*dependent_args, *outputs])
        if node not in dependent_nodes and node.op != "constant"
    ]

    # The second stage reads each of those from a slice of the input block.
    offsets = np.cumsum([0, *(node.size for node in first_stage_nodes)])
    stage_block = ex.input_block(block_name, int(offsets[-1]))
    replacements = {
        node: stage_block[offsets[i] : offsets[i + 1]] for i, node in enumerate(first_stage_nodes)
    }
    return ex.concat(first_stage_nodes), ex.replace_nodes(outputs, replacements.get)


def _split_parameter_node(node: Expr, scanned_names: Collection[str]) -> Expr | None:
    """Rebuild a parameter node from two: one of ``scanned_names``, and one of its other names.

    The result has the same value as ``node``. It is ``None`` unless ``node`` is a
    ``"parameters"`` node with names of both kinds.
    """
    if node.op != "parameters" or node.size == 1 or set(scanned_names).isdisjoint(node.detail):
        return None
    unscanned = ex.parameters(*(name for name in node.detail if name not in scanned_names))
    scanned = ex.parameters(*(name for name in node.detail if name in scanned_names))
    if not unscanned.size:
        return None
    # The node is created directly, because `ex.concat` would merge the two nodes again.
    reordered = Expr("concat", (unscanned, scanned), node.size)
    # Element i of `reordered` is element `permutation[i]` of `node`.
    permutation = np.argsort([name in scanned_names for name in node.detail], kind="stable")
    inverse_permutation = np.argsort(permutation)
    return ex.take(reordered, inverse_permutation)


def compute_graph_digest(outputs: Sequence[Expr], *extra: Any) -> str:
    """Compute a SHA-256 digest of a graph, which is the same in every process.

    Parameters
    ----------
    outputs : sequence of Expr
        The outputs of the graph.
    *extra
        Further values to include: arrays, nested sequences, or objects with a stable ``str``.

    Returns
    -------
    str
        The digest in hexadecimal.
    """
    hasher = hashlib.sha256()

    def hash_value(value: Any) -> None:
        """Add ``value`` to the digest, followed by a separator."""
        if isinstance(value, SparseMatrix):
            hash_value((value.row_starts, value.columns, value.weights))
        elif isinstance(value, tuple | list):
            for item in value:
                hash_value(item)
        elif isinstance(value, np.ndarray):
            # Little-endian float64, so that the bytes are the same on every platform.
            hasher.update(np.ascontiguousarray(value, dtype="<f8").tobytes())
        else:  # a scalar or a string, or an `ExternalOperation`, which is identified by its key
            hasher.update(str(getattr(value, "key", value)).encode())
        hasher.update(b";")

    index_by_node = {node: i for i, node in enumerate(ex.sort_topologically(outputs))}
    for node in index_by_node:
        hash_value((node.op, node.size, [index_by_node[arg] for arg in node.args], node.detail))
    hash_value(extra)
    return hasher.hexdigest()
