"""A whitened posterior as C functions, so that nutpie's chains run in parallel without Python.

A call through Python costs about 10 µs, several times the gradient of most models. The C function
is compiled once for all models: it reads the model's program, the data, the whitening and the
sampling prior from a table of addresses, which `NativeDensity` builds. It calls the same
`kernels` as the Python branch of `TargetDensity.build_log_density`.

*Whitened* means in the sampler's variables z; see `whitening`. The *program* is the bytecode of the
log-density and its gradient, which `numba_interpreter` runs.
"""

import ctypes
import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba import carray, types
from numba.extending import intrinsic

from bayesnuis.bayes.mcmc import kernels
from bayesnuis.bayes.mcmc.kernels import add_log_prior, unwhiten_rows, whiten_density
from bayesnuis.graph import expression as ex
from bayesnuis.graph.backends import numba_interpreter
from bayesnuis.graph.backends.numba_interpreter import run_bytecode
from bayesnuis.graph.backends.program import build_gradient_program
from bayesnuis.numerics.arrays import Floats
from bayesnuis.numerics.jit import compile_c_function

# Maps one point, shape (dimension,), to its log-density and the gradient.
LogDensity = Callable[[Floats], tuple[float, Floats]]

# The rows of the address table: the interpreter's program, the data, the fields of `Whitening`,
# and the fields of `SamplingPrior`.
_CODE, _INDEX, _NUMBERS, _LAYOUT, _CONSTANTS, _SIZES = range(6)
_DATA = 6
_CENTER, _FACTOR, _SOFTPLUS_INDICES, _SOFTPLUS_OFFSETS = range(7, 11)
_PRIOR_KNOTS, _PRIOR_LOG_DENSITIES = range(11, 13)
_ARRAY_COUNT = 13

_INSTRUCTION_WIDTH = 7  # integers in one instruction of the interpreter
_DOUBLE_POINTER = types.CPointer(types.double)


@dataclass(frozen=True)
class NativeDensity:
    """The arguments of the compiled log-density, whose first variable is that of the POI.

    Attributes
    ----------
    arrays : tuple of ndarray
        Contiguous arrays, in the order of the rows of the address table.
    """

    arrays: tuple[np.ndarray, ...]

    def build_address_table(self) -> np.ndarray:
        """Return each array's address and size, which are valid while this object exists."""
        return np.array([(array.ctypes.data, array.size) for array in self.arrays], dtype=np.int64)

    def build_python_function(self) -> LogDensity:
        """Wrap the C function for Python. The result is for one thread, and gives −∞ if invalid."""
        evaluate_log_density = compile_callbacks()[0].ctypes
        table = self.build_address_table()
        dimension = len(self.arrays[_CENTER])
        point, gradient, value = np.empty(dimension), np.empty(dimension), np.empty(1)
        pointer_type = ctypes.POINTER(ctypes.c_double)
        pointers = [array.ctypes.data_as(pointer_type) for array in (point, gradient, value)]
        table_pointer = table.ctypes.data_as(ctypes.c_void_p)

        # The default argument keeps the arrays in the table alive.
        def evaluate_point(z: Floats, _owner: NativeDensity = self) -> tuple[float, Floats]:
            point[:] = z
            status = evaluate_log_density(dimension, *pointers, table_pointer)
            return (-math.inf if status else float(value[0])), gradient.copy()

        return evaluate_point


def build_standard_normal_density() -> NativeDensity:
    """Build the log-density −z²/2 of one variable, against which a caller can be checked."""
    z = ex.parameters("z")
    program_arrays = build_gradient_program(-0.5 * (z * z), ("z",), {}).kernel_arrays
    assert program_arrays is not None
    empty = np.empty(0)
    whitening_arrays = (np.zeros(1), np.ones(1), np.empty(0, dtype=np.intp), empty)
    return NativeDensity((*program_arrays, empty, *whitening_arrays, empty, empty))


@intrinsic
def _cast_to_pointer(context: Any, address: Any) -> Any:
    """Convert an integer address to a void pointer, in compiled code."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(address), generate_code


@cache
def compile_callbacks() -> tuple[Any, Any]:
    """Compile nutpie's two callbacks.

    Returns
    -------
    evaluate_log_density : numba cfunc
        Writes the log-density and its gradient at z. It returns 0, or a positive code if they are
        not finite. Its user data is the result of `NativeDensity.build_address_table`.
    store_draw : numba cfunc
        Copies z to the trace.
    """
    # nutpie treats any positive code as an invalid point. Numba's disk cache depends on a closure's
    # variables but not on other files, so this hash invalidates it when a callee changes.
    source_paths = (Path(numba_interpreter.__file__), Path(kernels.__file__))
    source_hash = hashlib.sha256(b"".join(map(Path.read_bytes, source_paths))).hexdigest()
    invalid_point_code = 1 + int(source_hash[:7], 16)

    def evaluate_log_density(
        dimension: Any, z_pointer: Any, gradient_pointer: Any, value_pointer: Any, user_data: Any
    ) -> int:
        n = np.int64(dimension)
        table = carray(user_data, (_ARRAY_COUNT, 2), np.int64)

        def view_floats(row: int) -> Any:
            return carray(_cast_to_pointer(table[row, 0]), table[row, 1], np.float64)

        def view_integers(row: int) -> Any:
            return carray(_cast_to_pointer(table[row, 0]), table[row, 1], np.intp)

        # Unlike `reshape`, this compiles quickly. The result does not keep ``vector`` alive.
        def view_matrix(vector: Any, row_count: Any, column_count: Any) -> Any:
            pointer = _cast_to_pointer(vector.ctypes.data)
            return carray(pointer, (row_count, column_count), np.float64)

        gradient = carray(gradient_pointer, n)
        factor = view_floats(_FACTOR)
        softplus_indices = view_integers(_SOFTPLUS_INDICES)
        term_count = 2 * len(softplus_indices)

        # Chains share the table, so each call allocates its workspace. The slice `outputs` keeps
        # it alive up to the last kernel.
        sizes = view_integers(_SIZES)
        memory_size, constants_offset = sizes[0], sizes[1]
        workspace = np.empty(2 * n + 1 + term_count + memory_size)
        point = workspace[:n]
        outputs = workspace[n : 2 * n + 1]  # the log-density, then its gradient at the point
        softplus_terms = workspace[2 * n + 1 : 2 * n + 1 + term_count]
        memory = workspace[2 * n + 1 + term_count :]
        constants = view_floats(_CONSTANTS)
        for i in range(len(constants)):
            memory[constants_offset + i] = constants[i]

        # Map z to a point of the target.
        unwhiten_rows(
            carray(z_pointer, (1, n)),
            view_floats(_CENTER),
            factor,
            softplus_indices,
            view_floats(_SOFTPLUS_OFFSETS),
            view_matrix(point, 1, n),
            view_matrix(softplus_terms, 1, term_count),
        )

        # Evaluate the model's program at that one point.
        code_shape = (table[_CODE, 1] // _INSTRUCTION_WIDTH, _INSTRUCTION_WIDTH)
        run_bytecode(
            carray(_cast_to_pointer(table[_CODE, 0]), code_shape, np.uint64),
            carray(_cast_to_pointer(table[_INDEX, 0]), table[_INDEX, 1], np.uint32),
            view_floats(_NUMBERS),
            view_integers(_LAYOUT),
            view_matrix(memory, memory_size, 1),
            view_matrix(point, 1, n),
            carray(_cast_to_pointer(table[_DATA, 0]), (1, table[_DATA, 1]), np.float64),
            sizes[:0],  # no row indices
            view_matrix(outputs, 1, n + 1),
            carray(gradient_pointer, (0, 0, 0)),  # no Jacobian
        )

        # Add the POI's prior to the value and to the derivative in t, which are the first two
        # outputs. Then convert the gradient to z.
        knots = view_floats(_PRIOR_KNOTS)
        if len(knots):
            log_priors = view_floats(_PRIOR_LOG_DENSITIES)
            add_log_prior(point[:1], knots, log_priors, view_matrix(outputs, 1, 2))
        log_density = whiten_density(outputs, factor, softplus_indices, softplus_terms, gradient)

        value_pointer[0] = log_density
        checksum = log_density  # finite only if every output is
        for i in range(n):
            checksum += gradient[i]
        return 0 if math.isfinite(checksum) else invalid_point_code

    def store_draw(dimension: Any, output_size: Any, z: Any, output: Any, user_data: Any) -> int:
        for i in range(dimension):
            output[i] = z[i]
        return 0

    size, status, array = numba.uint64, numba.int64, _DOUBLE_POINTER
    return (
        compile_c_function(evaluate_log_density, status(size, array, array, array, types.voidptr)),
        compile_c_function(store_draw, status(size, size, array, array, types.voidptr)),
    )
