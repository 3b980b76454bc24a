"""Assembly of a graph into instructions for `numba_interpreter`, which documents their format.

Each element of a node is stored in one *slot* of the interpreter's memory. The slots are, in
order: the point, the data, the direction of the derivative, the constants, the temporaries, and
one slot for the interpreter's bookkeeping.

A *lane* is one point of a batch; the interpreter has a copy of every slot for each lane. A *block*
is a named input that is not a parameter (`expression.input_block`). `Expr` lists the values of
``node.op`` and ``node.detail``.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bayesnuis.graph.expression import Expr
from bayesnuis.graph.operations import ELEMENTWISE_OPERATIONS
from bayesnuis.graph.sparse import SparseMatrix
from bayesnuis.numerics.arrays import Floats, Ints

# The columns of each input block in a row of data, by the name of the block.
BlockColumns = Mapping[str, slice]

# Reserved names of input blocks. The null character keeps them distinct from users' names.
DIRECTION_BLOCK = "\0direction"  # the direction of a derivative
CONSTANTS_BLOCK = "\0numbers"  # constants that are set after assembly, by `with_constants`

# The stage of a node determines how often it is evaluated.
_CONSTANT_STAGE = 0  # once per call
_POINT_STAGE = 1  # once per point
_DIRECTION_STAGE = 2  # once per point and direction

_CACHE_FLOAT_COUNT = 2**16  # the interpreter's memory should fit the processor's L2 cache
_LANE_MULTIPLE = 16  # lane counts are multiples of this, so that loops fill the vector registers
_MAX_LANE_COUNT = 128
_MAX_MULTILANE_SLOT_COUNT = 2**19  # a larger program gets one lane, to limit its memory

# A matrix is also stored as a band if it is large, has long rows, and the band is not much larger.
_MIN_BANDED_ENTRY_COUNT = 128
_MIN_BANDED_ENTRIES_PER_ROW = 8
_MAX_BAND_SIZE_RATIO = 3


class Bytecode:
    """The instructions and the memory layout of a graph.

    Parameters
    ----------
    nodes : list of Expr
        All nodes of the graph, in topological order.
    outputs : list of Expr
        The output, and the directional derivative that is evaluated for each direction.
    names : sequence of str
        The parameter in each column of a point.
    columns : mapping of str to slice
        The columns of each input block in a row of data.
    direction_count : int
        The size of the block `DIRECTION_BLOCK`.

    Attributes
    ----------
    kernel : callable
        `numba_interpreter.run_bytecode`.
    arrays : tuple of ndarray
        The first four arguments of `kernel`: instructions, index table, number table and layout.
        The instructions contain addresses of C functions, which are valid only in this process.
        Pickle the `Bytecode`, which resolves them again, and never these arrays.
    data_width : int
        The minimum number of columns in a row of data.
    lane_count : int
        The number of points to evaluate simultaneously.
    """

    def __init__(
        self,
        nodes: list[Expr],
        outputs: list[Expr],
        names: Sequence[str],
        columns: BlockColumns,
        direction_count: int,
    ) -> None:
        from bayesnuis.graph.backends import numba_interpreter  # imports Numba, which is slow

        self.kernel = numba_interpreter.run_bytecode
        self._opcodes = numba_interpreter.OPCODES
        self._address_column = numba_interpreter.ADDRESS_COLUMN
        self._called_ops: dict[int, str] = {}  # by the index of each CALL instruction
        self._index_by_name = {name: i for i, name in enumerate(names)}
        self._instructions: list[tuple[int, ...]] = []
        self._index_chunks: list[np.ndarray] = [np.empty(0, dtype=np.intp)]
        self._number_chunks: list[Floats] = [np.empty(0)]
        self._index_table_size = 0
        self._number_table_size = 0
        self._slot_by_node: dict[Expr, int] = {}  # the first slot of each node
        self._free_slots_by_size: dict[int, list[int]] = defaultdict(list)
        self._slot_count = len(names)

        # Merge equivalent nodes, and drop those that no instruction reads.
        canonical_nodes = _find_canonical_nodes(nodes)
        nodes = [node for node in nodes if canonical_nodes[node] is node]
        outputs = [canonical_nodes[output] for output in outputs]
        self._operands = {
            node: [canonical_nodes[arg] for arg in _get_operands(node)] for node in nodes
        }
        used_nodes = {*outputs, *(arg for args in self._operands.values() for arg in args)}
        nodes = [node for node in nodes if node in used_nodes]

        # Assign the slots in their order in memory. Emitting instructions allocates temporaries.
        data_columns = self._allocate_data_slots(columns, nodes, outputs)
        direction_slot = self._allocate_slots(direction_count)
        self._allocate_constant_slots(nodes)
        stage_starts = self._emit_stages(nodes, outputs, direction_slot)
        self._slot_count += 1  # the interpreter's bookkeeping slot

        # Pack the arguments of the kernel. `run_bytecode` reads `layout` by index.
        layout = [
            stage_starts[_POINT_STAGE],
            stage_starts[_DIRECTION_STAGE],
            direction_slot,
            direction_count,
            *(self._slot_by_node[output] for output in outputs),
        ]
        instructions = np.array(self._instructions, dtype=np.uint64)
        self.arrays = (
            instructions.reshape(-1, numba_interpreter.INSTRUCTION_WIDTH),
            np.concatenate(self._index_chunks).astype(np.uint32),
            np.concatenate(self._number_chunks),
            np.concatenate([layout, data_columns]).astype(np.intp),
        )
        self._resolve_addresses()
        self.data_width = int(data_columns.max(initial=-1)) + 1
        self.lane_count = _choose_lane_count(self._slot_count)

    def __getstate__(self) -> dict[str, Any]:
        instructions = self.arrays[0].copy()
        instructions[list(self._called_ops), self._address_column] = 0
        # Numba would compile an unpickled kernel again, without its disk cache.
        return {**self.__dict__, "kernel": None, "arrays": (instructions, *self.arrays[1:])}

    def __setstate__(self, state: dict[str, Any]) -> None:
        from bayesnuis.graph.backends import numba_interpreter

        self.__dict__.update(state, kernel=numba_interpreter.run_bytecode)
        self._resolve_addresses()

    def with_constants(self, values: Floats) -> Bytecode:
        """Return a copy in which the block `CONSTANTS_BLOCK` holds ``values``.

        Parameters
        ----------
        values : ndarray, shape (block_size,)
            All elements of the block.

        Returns
        -------
        Bytecode
            A copy that shares its instructions and tables with this one.
        """
        bytecode = object.__new__(Bytecode)  # `copy.copy` would resolve the addresses again
        bytecode.__dict__.update(self.__dict__)
        bytecode._constants = self._constants.copy()
        bytecode._constants[: len(self._deferred_indices)] = values[self._deferred_indices]
        return bytecode

    @property
    def kernel_arrays(self) -> tuple[np.ndarray, ...]:
        """`arrays`, the constants, and the pair (slot count, slot of the first constant)."""
        sizes = np.array([self._slot_count, self._first_constant_slot], dtype=np.intp)
        return (*self.arrays, self._constants, sizes)

    def allocate_memory(self, lane_count: int) -> Floats:
        """Allocate the interpreter's memory, shape (slot_count, lane_count), with its constants."""
        memory = np.zeros((self._slot_count, lane_count))
        start = self._first_constant_slot
        memory[start : start + len(self._constants)] = self._constants[:, None]
        return memory

    def _resolve_addresses(self) -> None:
        """Write into each CALL instruction the address of its C function in this process."""
        for instruction_index, op in self._called_ops.items():
            operation = ELEMENTWISE_OPERATIONS[op]
            assert operation.c_function is not None
            address = operation.c_function.resolve_address(operation.arity)
            self.arrays[0][instruction_index, self._address_column] = address

    def _allocate_slots(self, size: int) -> int:
        """Return the first of ``size`` consecutive slots, reusing a free range of that size."""
        if self._free_slots_by_size[size]:
            return self._free_slots_by_size[size].pop()
        self._slot_count += size
        return self._slot_count - size

    def _allocate_data_slots(
        self, columns: BlockColumns, nodes: list[Expr], outputs: list[Expr]
    ) -> Ints:
        """Allocate slots for the data that the graph reads, and return the column of each slot."""
        data_reads = find_data_reads(nodes, outputs, columns, self._operands)
        for node in nodes:
            if node in data_reads:
                self._slot_by_node[node] = self._allocate_slots(node.size)
            elif _is_data_block(node):
                self._slot_by_node[node] = 0  # unused: each "take" of this block is loaded directly
        return np.concatenate([np.empty(0, dtype=np.intp), *data_reads.values()])

    def _allocate_constant_slots(self, nodes: list[Expr]) -> None:
        """Allocate slots for the nodes that read `CONSTANTS_BLOCK`, then for literal constants."""
        # For each node, the elements of the block that `with_constants` later copies to its slots.
        deferred_indices: dict[Expr, Ints] = {}
        for node in nodes:
            if _is_constants_block(node):
                deferred_indices[node] = np.arange(node.size)
            elif node.op == "take" and _is_constants_block(self._operands[node][0]):
                deferred_indices[node] = node.detail
        literals = [node for node in nodes if node.op == "constant"]

        self._first_constant_slot = self._slot_count
        for node in [*deferred_indices, *literals]:
            self._slot_by_node[node] = self._allocate_slots(node.size)
        self._deferred_indices = np.concatenate(
            [np.empty(0, dtype=np.intp), *deferred_indices.values()]
        )
        placeholders = np.full(len(self._deferred_indices), np.nan)
        self._constants = np.concatenate([placeholders, *(node.detail for node in literals)])

    def _emit_stages(
        self, nodes: list[Expr], outputs: list[Expr], direction_slot: int
    ) -> list[int]:
        """Emit the instructions stage by stage, and return the index at which each stage starts."""
        # An input has the stage of its type, and an operation the latest stage of its operands.
        stages: dict[Expr, int] = {}
        for node in nodes:
            if node.args:
                stages[node] = max([stages[arg] for arg in self._operands[node]])
            elif node.op == "block" and node.detail == DIRECTION_BLOCK:
                stages[node] = _DIRECTION_STAGE
                self._slot_by_node[node] = direction_slot
            elif node.op == "constant" or _is_constants_block(node):
                stages[node] = _CONSTANT_STAGE
            else:
                stages[node] = _POINT_STAGE

        # The slots of outputs, of inputs and of nodes that a later stage reads are never reused.
        persistent_nodes = {*outputs, *self._slot_by_node}
        persistent_nodes.update(
            arg for node in nodes for arg in self._operands[node] if stages[arg] < stages[node]
        )
        stage_starts = []
        for stage in (_CONSTANT_STAGE, _POINT_STAGE, _DIRECTION_STAGE):
            stage_starts.append(len(self._instructions))
            self._emit_nodes([node for node in nodes if stages[node] == stage], persistent_nodes)
        return stage_starts

    def _emit_nodes(self, nodes: list[Expr], persistent_nodes: set[Expr]) -> None:
        """Emit the nodes of one stage, freeing the slots of each temporary after its last use."""
        last_readers = {arg: node for node in nodes for arg in self._operands[node]}
        for node in nodes:
            if node in self._slot_by_node:
                continue
            if node.op == "parameters":
                self._emit_parameters(node, persistent_nodes)
                continue
            self._slot_by_node[node] = self._allocate_slots(node.size)
            self._emit_operation(node)
            for arg in dict.fromkeys(self._operands[node]):
                if last_readers[arg] is node and arg not in persistent_nodes:
                    self._free_slots_by_size[arg.size].append(self._slot_by_node[arg])

    def _emit_parameters(self, node: Expr, persistent_nodes: set[Expr]) -> None:
        """Use the point's slots for consecutive parameters, and otherwise gather them."""
        indices = [self._index_by_name[name] for name in node.detail]
        if indices == list(range(indices[0], indices[0] + node.size)):
            self._slot_by_node[node] = indices[0]
            persistent_nodes.add(node)
            return
        output_slot = self._slot_by_node[node] = self._allocate_slots(node.size)
        self._emit_instruction("take", output_slot, 0, 0, node.size, np.array(indices))

    def _emit_operation(self, node: Expr) -> None:
        """Emit the instructions of a node whose operands have been computed."""
        operands = self._operands[node]
        output_slot = self._slot_by_node[node]
        if node.op == "concat":
            for arg in operands:
                self._emit_instruction("copy", output_slot, self._slot_by_node[arg], 0, arg.size)
                output_slot += arg.size
            return

        op = node.op
        indices, numbers = None, None
        if op == "take":
            indices = node.detail
        elif op in ("linear", "product"):
            op, indices, numbers = _select_matrix_instruction(op, node.detail)
        elif op == "interpolate":
            indices = _encode_interpolation_runs(node)
            numbers = _encode_interpolation_table(*node.detail)
        elif ELEMENTWISE_OPERATIONS[op].c_function:
            self._called_ops[len(self._instructions)] = op
            # An instruction has only two operand slots, so the index table stores a third.
            indices = np.array([len(operands), self._slot_by_node[operands[-1]]])
        left_slot = self._slot_by_node[operands[0]]
        right_slot = self._slot_by_node[operands[1]] if len(operands) > 1 else left_slot
        self._emit_instruction(op, output_slot, left_slot, right_slot, node.size, indices, numbers)

    def _emit_instruction(
        self,
        op: str,
        output_slot: int,
        left_slot: int,
        right_slot: int,
        size: int,
        indices: Ints | None = None,
        numbers: Floats | None = None,
    ) -> None:
        """Append one instruction, and append its ``indices`` and ``numbers`` to the tables."""
        slots = (output_slot, left_slot, right_slot)
        table_offsets = (self._index_table_size, self._number_table_size)
        self._instructions.append((self._opcodes[op], *slots, size, *table_offsets))
        if indices is not None:
            self._index_chunks.append(indices)
            self._index_table_size += len(indices)
        if numbers is not None:
            self._number_chunks.append(numbers)
            self._number_table_size += len(numbers)


def find_data_reads(
    nodes: Sequence[Expr],
    outputs: Sequence[Expr],
    columns: BlockColumns,
    operands: Mapping[Expr, Sequence[Expr]],
) -> dict[Expr, Ints]:
    """Find the nodes that copy data: each "take" of a block, and each block that is read in full.

    Parameters
    ----------
    nodes : sequence of Expr
        All nodes of a graph.
    outputs : sequence of Expr
        Its outputs.
    columns : mapping of str to slice
        The columns of each input block in a row of data.
    operands : mapping of Expr to sequence of Expr
        The nodes that each node reads.

    Returns
    -------
    dict of Expr to ndarray of int, shape (node.size,)
        The columns of the data that each such node copies, in the order of ``nodes``.
    """
    fully_read = {arg for node in nodes if node.op != "take" for arg in operands[node]}
    fully_read.update(outputs)
    data_reads: dict[Expr, Ints] = {}
    for node in nodes:
        if node.op == "take" and _is_data_block(block := operands[node][0]):
            data_reads[node] = columns[block.detail].start + node.detail
        elif _is_data_block(node) and node in fully_read:
            data_reads[node] = columns[node.detail].start + np.arange(node.size)
    return data_reads


def _find_canonical_nodes(nodes: list[Expr]) -> dict[Expr, Expr]:
    """Map each node to the first equivalent node (common subexpression elimination)."""
    node_by_key: dict[tuple[object, ...], Expr] = {}
    canonical_nodes: dict[Expr, Expr] = {}
    for node in nodes:
        # Replace each array in `detail` by a hashable value.
        detail = node.detail
        if node.op == "constant":
            detail = id(detail) if node.uniform_value is None else (node.uniform_value,)
        elif node.op == "take":
            detail = detail.tobytes()
        elif node.op == "interpolate":
            table, order = detail
            detail = (id(table), order)
        key = (node.op, node.size, detail, *[canonical_nodes[arg] for arg in node.args])
        canonical_nodes[node] = node_by_key.setdefault(key, node)
    return canonical_nodes


def _get_operands(node: Expr) -> tuple[Expr, ...]:
    """Return the nodes whose slots the instruction of ``node`` reads.

    An interpolation of a "take" reads the source of that "take" directly, which avoids copying
    each interpolation parameter once per element.
    """
    if node.op == "interpolate" and node.args[0].op == "take":
        return node.args[0].args
    return node.args


def _is_data_block(node: Expr) -> bool:
    """Test whether ``node`` is an input block whose values are in a row of data."""
    return node.op == "block" and node.detail not in (DIRECTION_BLOCK, CONSTANTS_BLOCK)


def _is_constants_block(node: Expr) -> bool:
    """Test whether ``node`` is the input block `CONSTANTS_BLOCK`."""
    return node.op == "block" and node.detail == CONSTANTS_BLOCK


def _choose_lane_count(slot_count: int) -> int:
    """Choose the number of lanes so that the memory fits in the cache, if possible."""
    if slot_count > _MAX_MULTILANE_SLOT_COUNT:
        return 1
    lane_count = min(max(_CACHE_FLOAT_COUNT // slot_count, _LANE_MULTIPLE), _MAX_LANE_COUNT)
    return lane_count - lane_count % _LANE_MULTIPLE


def _select_matrix_instruction(op: str, matrix: SparseMatrix) -> tuple[str, Ints, Floats | None]:
    """Select the fastest instruction for a "linear" or "product" node.

    Returns the name of the instruction, and its entries in the index table and the number table.
    "banded" is a "linear" that also stores each row as a dense range of columns, its *band*.
    """
    columns, weights = matrix.columns, matrix.weights
    entry_count = len(columns)
    has_one_entry_per_row = (
        entry_count == matrix.row_count and (np.diff(matrix.row_starts) == 1).all()
    )
    if has_one_entry_per_row and (weights == 1).all():
        return "take", columns, None

    indices = np.concatenate([matrix.row_starts, columns])
    min_banded_entries = max(
        _MIN_BANDED_ENTRIES_PER_ROW * matrix.row_count, _MIN_BANDED_ENTRY_COUNT
    )
    if op == "product" or entry_count < min_banded_entries:
        return op, indices, weights
    first_columns = matrix.reduce_rows(np.minimum, columns, 0)
    band_lengths = matrix.reduce_rows(np.maximum, columns, -1) - first_columns + 1
    if band_lengths.sum() > _MAX_BAND_SIZE_RATIO * entry_count:
        return op, indices, weights

    # Each row of the band is dense from the row's first column to its last.
    # The entry (row, column) has the index `row_offsets[row] + column` in `band_weights`.
    row_offsets = band_lengths.cumsum() - band_lengths - first_columns
    band_weights = np.bincount(row_offsets[matrix.entry_rows] + columns, weights)
    indices = np.concatenate([indices, first_columns, band_lengths])
    return "banded", indices, np.concatenate([weights, band_weights])


def _encode_interpolation_runs(node: Expr) -> Ints:
    """List (end, operand index) for each run of elements that have the same parameter α.

    For example, the operand indices [4, 4, 4, 7, 7] give the flat array [3, 4, 5, 7].
    """
    alpha = node.args[0]
    operand_indices = alpha.detail if alpha.op == "take" else np.arange(node.size)
    last_indices = np.flatnonzero(np.diff(operand_indices, append=-1))
    return np.column_stack([last_indices + 1, operand_indices[last_indices]]).reshape(-1)


def _encode_interpolation_table(table: Floats, order: int) -> Floats:
    """Encode derivative ``order`` of ``table`` for `numba_interpreter._interpolate`."""
    coefficients = np.zeros((len(table), 7))
    polynomial = np.column_stack([np.ones(len(table)), table[:, 2:]])
    coefficients[:, : 7 - order] = np.polynomial.polynomial.polyder(polynomial, order, axis=1)
    # The derivative of exp(rate · α) is rate^order · exp(rate · α).
    upper_rate = table[:, 0]
    lower_rate = -table[:, 1]
    rows = [*coefficients.T, upper_rate, upper_rate**order, lower_rate, lower_rate**order]
    return np.concatenate(rows)
