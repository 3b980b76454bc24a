"""`Program`, which evaluates a graph and optionally a Jacobian on batches of points.

A program runs in the Numba interpreter, or in NumPy if its graph has an external operation (one
that is implemented in Python). A *point* is a row with a value for each parameter. A row of *data*
contains the input blocks (`expression.input_block`), side by side. The Jacobian is computed by
forward-mode differentiation, with one *direction* (a unit vector) for each of its parameters.
"""

import copy
import math
from collections.abc import Callable, Sequence

import numpy as np

from bayesnuis.graph import expression as ex
from bayesnuis.graph.backends.bytecode import DIRECTION_BLOCK, BlockColumns, Bytecode
from bayesnuis.graph.derivatives import build_gradient, build_tangents
from bayesnuis.graph.expression import Expr
from bayesnuis.numerics.arrays import Floats, Ints

# The default of `rows`: the data have one row for each point, or one row for all.
NO_ROWS = np.empty(0, dtype=np.intp)
_NO_DATA = np.empty((1, 0))
_NO_DERIVATIVES = np.empty((0, 0, 0))

_MAX_NUMPY_FLOAT_COUNT = 2**23  # limits the intermediate values of a NumPy evaluation to 64 MiB
# With more directions than this, a small batch uses its idle lanes for different directions.
_MAX_SEQUENTIAL_DIRECTIONS = 8


class Program:
    """A graph as a function of points and of rows of data.

    Parameters
    ----------
    output : Expr
        The node to evaluate.
    names : sequence of str
        The parameter in each column of a point.
    columns : mapping of str to slice
        The columns of each input block in a row of data.
    jacobian : (Expr, sequence of str), optional
        A node, and the parameters with respect to which `evaluate_with_jacobian` differentiates
        it.

    Attributes
    ----------
    output, names, columns
        The arguments.
    direction_count : int
        The number of parameters of the Jacobian, or 0 if there is none.
    """

    def __init__(
        self,
        output: Expr,
        names: Sequence[str],
        columns: BlockColumns,
        jacobian: tuple[Expr, Sequence[str]] | None = None,
    ) -> None:
        self.output = output
        self.names = tuple(names)
        self.columns = columns
        self.direction_count = 0
        self._derivative = ex.zeros(0)
        if jacobian:
            differentiated, jacobian_names = jacobian
            self.direction_count = len(jacobian_names)
            direction = ex.input_block(DIRECTION_BLOCK, self.direction_count)
            (self._derivative,) = build_tangents([differentiated], jacobian_names, direction)

        outputs = [self.output, self._derivative]
        self._nodes = ex.sort_topologically(outputs)
        self._bytecode: Bytecode | None = None
        if not any(node.op == "external" for node in self._nodes):
            self._bytecode = Bytecode(
                self._nodes, outputs, self.names, columns, self.direction_count
            )

    def with_constants(self, values: Floats) -> Program:
        """Return a copy in which the block `bytecode.CONSTANTS_BLOCK` holds ``values``.

        Parameters
        ----------
        values : ndarray, shape (block_size,)
            The constants that `program_cache.GraphTemplate` extracted from a graph.

        Returns
        -------
        Program
            A copy that shares its instructions with this one.
        """
        assert self._bytecode is not None
        program = copy.copy(self)
        program._bytecode = self._bytecode.with_constants(values)
        return program

    def __call__(self, points: Floats, data: Floats = _NO_DATA, rows: Ints = NO_ROWS) -> Floats:
        """Evaluate the output.

        Parameters
        ----------
        points : ndarray, shape (batch_size, parameter_count)
            The points. Without ``rows``, a single point broadcasts against the rows of ``data``.
        data : ndarray, shape (data_row_count, data_width), optional
            The data. Without ``rows``, it has one row for each point, or one row for all.
        rows : ndarray, shape (batch_size,), optional
            The index in ``data`` of each point's row.

        Returns
        -------
        ndarray, shape (batch_size, output.size)
            The value of `output` at each point.

        Raises
        ------
        ValueError
            If the shapes of the arguments are inconsistent.
        """
        return self._evaluate(points, data, rows, 0)[0]

    def evaluate_with_jacobian(
        self, points: Floats, data: Floats = _NO_DATA, rows: Ints = NO_ROWS
    ) -> tuple[Floats, Floats]:
        """Evaluate the output and the Jacobian.

        Parameters
        ----------
        points, data, rows
            As in `__call__`.

        Returns
        -------
        outputs : ndarray, shape (batch_size, output.size)
            The value of `output` at each point.
        jacobians : ndarray, shape (batch_size, direction_count, size of the differentiated node)
            ``jacobians[b, i, j]`` is the derivative of element j with respect to parameter i of
            the Jacobian, at point b.
        """
        return self._evaluate(points, data, rows, self.direction_count)

    @property
    def kernel_arrays(self) -> tuple[np.ndarray, ...] | None:
        """`Bytecode.kernel_arrays`, for compiled callers. ``None`` if the program runs in NumPy."""
        return self._bytecode.kernel_arrays if self._bytecode else None

    def bind_data(self, data: Floats) -> Callable[[Floats], Floats]:
        """Create a low-overhead function of one point, for one row of ``data``.

        Parameters
        ----------
        data : ndarray, shape (data_width,) or (1, data_width)
            The data of every call. They are copied.

        Returns
        -------
        callable
            Maps a point, shape (parameter_count,), to the output, shape (output.size,). Each call
            overwrites the array that the previous call returned.
        """
        data = np.array(data, dtype=float, ndmin=2)
        if self._bytecode is None:
            return lambda point: self(point[None], data)[0]
        kernel = self._bytecode.kernel
        arrays = (*self._bytecode.arrays, self._bytecode.allocate_memory(1))
        points = np.empty((1, len(self.names)))
        outputs = np.empty((1, self.output.size))
        point_buffer, output_buffer = points[0], outputs[0]

        def evaluate_point(point: Floats) -> Floats:
            point_buffer[:] = point
            kernel(*arrays, points, data, NO_ROWS, outputs, _NO_DERIVATIVES)
            return output_buffer

        return evaluate_point

    def _evaluate(
        self, points: Floats, data: Floats, rows: Ints, direction_count: int
    ) -> tuple[Floats, Floats]:
        """Validate the shapes, then evaluate the output and ``direction_count`` derivatives."""
        points, data = _convert_to_kernel_array(points), _convert_to_kernel_array(data)
        if len(points) == 1 and len(data) != 1 and not len(rows):
            points = np.repeat(points, len(data), axis=0)
        batch_size = len(points)
        if points.shape[1] != len(self.names) or len(rows) not in (0, batch_size):
            raise ValueError(
                f"points of shape {points.shape} do not match {len(self.names)} parameters and "
                f"{len(rows)} row indices"
            )
        if not len(rows) and len(data) not in (1, batch_size) and batch_size:
            raise ValueError(f"{len(data)} rows of data do not match {batch_size} points")
        bytecode = self._bytecode
        if bytecode is None:
            return self._evaluate_in_numpy(
                points, data[rows] if len(rows) else data, direction_count
            )
        if data.shape[1] < bytecode.data_width:
            raise ValueError(f"data of width {data.shape[1]} is too narrow for the model")

        # The interpreter evaluates `lane_count` points at once. In a smaller batch each point is
        # replicated, and each replica computes `sweep_count` of the directions.
        replica_count = 1
        if direction_count > _MAX_SEQUENTIAL_DIRECTIONS:
            replica_count = max(min(bytecode.lane_count // max(batch_size, 1), direction_count), 1)
        job_count = batch_size * replica_count
        sweep_count = math.ceil(direction_count / replica_count)
        derivative_size = self._derivative.size
        outputs = np.empty((batch_size, self.output.size))
        derivatives = np.empty((job_count, sweep_count, derivative_size))
        memory = bytecode.allocate_memory(max(min(bytecode.lane_count, job_count), 1))
        bytecode.kernel(*bytecode.arrays, memory, points, data, rows, outputs, derivatives)
        # Join the replicas of each point. Sweeps beyond `direction_count` are padding.
        jacobians = derivatives.reshape(batch_size, replica_count * sweep_count, derivative_size)
        return outputs, jacobians[:, :direction_count]

    def _evaluate_in_numpy(
        self, points: Floats, data: Floats, direction_count: int
    ) -> tuple[Floats, Floats]:
        """Evaluate the graph in chunks of points. ``data`` has one row, or one for each point."""
        outputs = np.empty((len(points), self.output.size))
        jacobians = np.empty((len(points), direction_count, self._derivative.size))
        chunk_size = max(_MAX_NUMPY_FLOAT_COUNT // sum(node.size for node in self._nodes), 1)
        for start in range(0, len(points), chunk_size):
            chunk = slice(start, start + chunk_size)
            chunk_data = data[chunk] if len(data) > 1 else data
            blocks = {name: chunk_data[:, columns] for name, columns in self.columns.items()}
            (outputs[chunk],) = ex.evaluate([self.output], self.names, points[chunk], blocks)
            for i, direction in enumerate(np.eye(direction_count)):
                blocks[DIRECTION_BLOCK] = direction[None]
                (derivative,) = ex.evaluate([self._derivative], self.names, points[chunk], blocks)
                jacobians[chunk, i] = derivative
        return outputs, jacobians


def _convert_to_kernel_array(values: Floats) -> Floats:
    """Convert to a writable, C-contiguous 2-D float array, so that Numba compiles one signature."""
    values = np.ascontiguousarray(values, dtype=float)
    values = values if values.ndim == 2 else values[None]
    return values if values.flags.writeable else values.copy()


def build_gradient_program(value: Expr, names: Sequence[str], columns: BlockColumns) -> Program:
    """Build a program whose output is a scalar followed by its gradient.

    Parameters
    ----------
    value : Expr
        The scalar, a node of size 1.
    names, columns
        As for `Program`. The gradient is with respect to all of ``names``.

    Returns
    -------
    Program
        Its output has size ``1 + len(names)``.
    """
    return Program(ex.concat([value, build_gradient(value, names)]), names, columns)


def build_hessian_program(
    value: Expr, names: Sequence[str], columns: BlockColumns, wrt: Sequence[str] | None = None
) -> Program:
    """Build a program like that of `build_gradient_program`, whose Jacobian is the Hessian.

    Parameters
    ----------
    value, names, columns
        As in `build_gradient_program`.
    wrt : sequence of str, optional
        The parameters of the gradient and the Hessian. By default they are ``names``.

    Returns
    -------
    Program
        Its `Program.evaluate_with_jacobian` returns arrays of shapes (batch_size, 1 +
        len(wrt)) and (batch_size, len(wrt), len(wrt)).
    """
    wrt = names if wrt is None else wrt
    value_gradient = build_gradient(value, wrt)
    output = ex.concat([value, value_gradient])
    return Program(output, names, columns, jacobian=(value_gradient, wrt))
