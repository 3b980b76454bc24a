"""A cache of programs by the structure of their graphs.

Differentiating and assembling a small model takes longer than running it. `GraphTemplate`
separates the constants from a graph, so that models that differ only in their constants and
parameter names use the same bytecode. For example, ``3.1 * mu + 0.7`` and ``5.2 * s + 1.9`` both
become ``c[0] * p + c[1]``, where ``p`` is the parameter named "0" and ``c`` is an input block
(`expression.input_block`). The nodes that move into that block are *extracted*.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache

import numpy as np

from bayesnuis.graph import expression as ex
from bayesnuis.graph.backends.bytecode import CONSTANTS_BLOCK, BlockColumns, find_data_reads
from bayesnuis.graph.backends.program import Program
from bayesnuis.graph.expression import Expr
from bayesnuis.graph.sparse import SparseMatrix
from bayesnuis.numerics.arrays import Ints

# Builds a program from (output, parameter names, columns), as `build_gradient_program` does.
ProgramBuilder = Callable[[Expr, Sequence[str], BlockColumns], Program]

_DATA_AND_CONSTANTS_BLOCK = "\0settings"  # the only input block of a template with `lift_data`
_STRUCTURAL_CONSTANTS = (0.0, 1.0, -1.0, 2.0)  # these allow simplifications, so they stay in place
_MAX_CACHED_GRAPH_SIZE = 2000  # elements and matrix entries; a larger graph rarely recurs
_MAX_CACHED_PROGRAMS = 192


class GraphTemplate:
    """The structure of a graph. Templates are equal if their graphs differ only in constants.

    Parameters
    ----------
    outputs : list of Expr
        The outputs of the graph.
    names : sequence of str
        The parameter in each column of a point.
    columns : mapping of str to slice
        The columns of each input block in a row of data.
    lift_data : bool, default False
        Whether to extract the reads of the data too. The template's graphs then read one block,
        which holds the `data_columns` of the data followed by the `constant_values`.

    Attributes
    ----------
    names : list of str
        The names of the parameters in the template's graphs: "0", "1" and so on.
    columns : mapping of str to slice
        The columns of each input block of the template's graphs.
    data_columns : ndarray of int
        The extracted columns of the data. It is empty without ``lift_data``.
    constant_values : ndarray of float
        The extracted constants.
    """

    def __init__(
        self,
        outputs: list[Expr],
        names: Sequence[str],
        columns: BlockColumns,
        lift_data: bool = False,
    ) -> None:
        self._outputs = outputs
        self._nodes = ex.sort_topologically(outputs)
        self._index_by_name = {name: i for i, name in enumerate(names)}
        self._block_name = _DATA_AND_CONSTANTS_BLOCK if lift_data else CONSTANTS_BLOCK

        # Select the nodes to extract, in their order in the block: data reads, then constants.
        data_reads: dict[Expr, Ints] = {}
        if lift_data:
            operands = {node: node.args for node in self._nodes}
            data_reads = find_data_reads(self._nodes, outputs, columns, operands)
        constants = [
            node
            for node in self._nodes
            if node.op == "constant" and node.uniform_value not in _STRUCTURAL_CONSTANTS
        ]
        self._extracted_nodes = [*data_reads, *constants]
        self.names = [str(i) for i in range(len(names))]
        self.data_columns = np.concatenate([np.empty(0, dtype=np.intp), *data_reads.values()])
        self.constant_values = np.concatenate([np.empty(0), *(node.detail for node in constants)])
        block_size = len(self.data_columns) + len(self.constant_values)
        self.columns = {self._block_name: slice(0, block_size)} if lift_data else columns

    @cached_property
    def _key(self) -> tuple[object, ...]:
        """A hashable description of the graph, without the values of the extracted nodes."""
        # Extracted nodes have negative identifiers. The others have their index in `key`.
        node_ids: dict[Expr, int] = {node: ~i for i, node in enumerate(self._extracted_nodes)}
        key: list[object] = [self._block_name, len(self.names)]
        key += [node.size for node in self._extracted_nodes]
        is_data_extracted = self._block_name == _DATA_AND_CONSTANTS_BLOCK
        for node in self._nodes:
            if node in node_ids or (node.op == "block" and is_data_extracted):
                continue
            node_ids[node] = len(key)
            arg_ids = [node_ids[arg] for arg in node.args]
            # Arguments are encoded as identifiers, so equal keys imply equal connections.
            key.append((node.op, node.size, self._encode_detail(node), *arg_ids))
        return (*key, tuple(node_ids[output] for output in self._outputs))

    def _encode_detail(self, node: Expr) -> object:
        """Convert ``node.detail`` to a hashable value that is independent of parameter names."""
        op = node.op
        if op == "constant":
            return node.uniform_value
        if op == "parameters":
            return tuple([self._index_by_name[name] for name in node.detail])
        if op == "block":
            return node.detail, self.columns[node.detail].start
        if op == "take":
            return node.detail.tobytes()
        if op in ("linear", "product"):
            matrix: SparseMatrix = node.detail
            return matrix.row_starts.tobytes(), matrix.columns.tobytes(), matrix.weights.tobytes()
        if op == "interpolate":
            table, order = node.detail
            return table.tobytes(), order
        if op == "external":
            return node.detail.key
        return node.detail

    @cached_property
    def _is_cacheable(self) -> bool:
        """Whether the graph is small and runs in the Numba interpreter."""
        size = sum(node.size for node in self._nodes)
        size += sum(
            len(node.detail.columns) for node in self._nodes if node.op in ("linear", "product")
        )
        return size <= _MAX_CACHED_GRAPH_SIZE and all(node.op != "external" for node in self._nodes)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GraphTemplate) and other._key == self._key

    def build_graphs(self) -> list[Expr]:
        """Build the outputs in the parameters `names`, with the extracted values as an input."""
        offsets = np.cumsum([0, *(node.size for node in self._extracted_nodes)])
        block = ex.input_block(self._block_name, int(offsets[-1]))
        replacements = {
            node: block[offsets[i] : offsets[i + 1]] for i, node in enumerate(self._extracted_nodes)
        }

        def find_replacement(node: Expr) -> Expr | None:
            if node.op == "parameters":
                return ex.parameters(*(str(self._index_by_name[name]) for name in node.detail))
            return replacements.get(node)

        return ex.replace_nodes(self._outputs, find_replacement)

    def build_program(self, builder: ProgramBuilder) -> Program:
        """Build the program of the only output, or reuse that of an equal template.

        Parameters
        ----------
        builder : callable
            Builds a program from (output, names, columns). It is part of the cache key.

        Returns
        -------
        Program
            The program, with the constants of this template.
        """
        if not self._is_cacheable:
            return builder(self._outputs[0], list(self._index_by_name), self.columns)
        return _build_cached_program(self, builder).with_constants(self.constant_values)


@lru_cache(maxsize=_MAX_CACHED_PROGRAMS)
def _build_cached_program(template: GraphTemplate, builder: ProgramBuilder) -> Program:
    """Build the program of ``template``, whose constants are not yet set."""
    return builder(template.build_graphs()[0], template.names, template.columns)
