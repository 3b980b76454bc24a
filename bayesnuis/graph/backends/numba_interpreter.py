"""The bytecode interpreter: one Numba function, `run_bytecode`, that evaluates every graph.

Its memory has shape (slot_count, lane_count). A *slot* is one element of a node, and a *lane* is
one point of a batch, so each instruction is a simple loop that the compiler vectorizes.

An instruction is a row (opcode, output slot, left slot, right slot, size, index offset, number
offset). The two offsets locate its entries in the index table and the number table:

===============  ========================================  ===================================
Opcode           Index table                               Number table
===============  ========================================  ===================================
TAKE             the index of each element
LINEAR, PRODUCT  row starts, columns                       weights
BANDED           as LINEAR, first columns, band lengths    weights, weights of the dense band
INTERPOLATE      (end, operand index) of each run          see `_interpolate`
CALL             arity, slot of the last operand
===============  ========================================  ===================================

``CALL`` evaluates every operation that has no dedicated instruction, by calling a C function (see
`operations.c_functions`) for each element. In place of a number offset it has the address of that
function. Addresses are thus data, and the compiled code that is cached on disk contains none.

A *run* is a range of consecutive elements with the same interpolation parameter, and a *band* is a
row of a matrix that is stored densely from its first entry to its last. A *direction* is the vector
of parameter changes along which a derivative is taken; the interpreter sets it to each unit vector
in turn, and one such pass is a *sweep*.

Indices are unsigned because Numba tests signed ones for wraparound, which prevents vectorization.
"""

import math
from functools import partial
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy import uint64

from bayesnuis.graph.operations import ELEMENTWISE_OPERATIONS
from bayesnuis.numerics.arrays import Floats, Ints
from bayesnuis.numerics.jit import borrow_array, jit, jit_internal

# Numba's disk cache is invalidated only by changes to this file, so the opcodes are defined here.
ADD, SUBTRACT, MULTIPLY, DIVIDE, TIMES, QUOTIENT, EXP, LOG, POISSON, LESS, EQUAL = range(11)
MAXIMUM, MINIMUM, SQRT, POWER, LOG1P, EXPM1, SIGMOID, SOFTPLUS, ABS, SIGN, FLOOR = range(11, 22)
SIN, COS, ARCTAN, TANH, ERF, ERFC, GAMMALN = range(22, 29)
COPY, TAKE, LINEAR, PRODUCT, INTERPOLATE, BANDED, CALL = range(29, 36)
OPCODES = {
    name: CALL if operation.c_function else globals()[name.upper()]
    for name, operation in ELEMENTWISE_OPERATIONS.items()
} | {
    "copy": COPY,
    "take": TAKE,
    "linear": LINEAR,
    "product": PRODUCT,
    "interpolate": INTERPOLATE,
    "banded": BANDED,
}

# The columns of an instruction.
INSTRUCTION_WIDTH = 7
_OPCODE, _OUTPUT, _LEFT, _RIGHT, _SIZE, _INDEX_OFFSET, _NUMBER_OFFSET = range(INSTRUCTION_WIDTH)
ADDRESS_COLUMN = _NUMBER_OFFSET  # of a CALL instruction

_ONE = uint64(1)  # adding a signed literal would change the type of an unsigned index
_MIN_VECTORIZED_COPY_LANES = 16  # from this many lanes, inputs and outputs are copied slot by slot

# ln 2 in two parts. The first has so few bits that its integer multiples are exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = -2.1219444005469058e-4
# Beyond these arguments exp(x) is already infinity and 0.
_MAX_EXP_ARGUMENT = 710.0
_MIN_EXP_ARGUMENT = -746.0
# Taylor coefficients of exp(r) and of 2 atanh(s)/s − 2 in s², highest order first.
_EXP_SERIES = tuple(1 / math.factorial(k) for k in range(13, -1, -1))
_ATANH_SERIES = tuple(2 / (2 * k + 1) for k in range(10, 0, -1))
# The IEEE 754 double format.
_MANTISSA_BITS = 52
_EXPONENT_BIAS = 1023
_SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
_SUBNORMAL_THRESHOLD = 1e-300  # smaller arguments of log are scaled by 2⁵⁴, to normalize them

# For formulas whose accuracy depends on the order of the additions.
_jit_without_reordering = partial(jit_internal, reorder=False)


@_jit_without_reordering
def _apply_exp(values: Floats, start: uint64, count: uint64) -> None:
    """Apply exp in place to ``count`` values from ``start``, to about one ulp.

    It uses x = power · ln 2 + r and the Taylor series of exp(r). A call to the C library would
    prevent vectorization.
    """
    for k in range(start, start + count):
        x = values[k]
        clipped = (
            _MAX_EXP_ARGUMENT
            if x > _MAX_EXP_ARGUMENT
            else (x if x > _MIN_EXP_ARGUMENT else _MIN_EXP_ARGUMENT)
        )
        float_power = np.floor(clipped * (1 / math.log(2)) + 0.5)
        r = clipped - float_power * _LN2_HIGH - float_power * _LN2_LOW
        # Horner's rule for exp(r), with |r| ≤ ln 2 / 2.
        result = 0.0
        for coefficient in _EXP_SERIES:
            result = result * r + coefficient
        # 2^power is applied in two halves, so that the result can be subnormal.
        power = np.int64(np.int32(float_power))
        half_power = power >> 1
        result *= np.int64((half_power + _EXPONENT_BIAS) << _MANTISSA_BITS).view(np.float64)
        result *= np.int64((power - half_power + _EXPONENT_BIAS) << _MANTISSA_BITS).view(np.float64)
        values[k] = result if x == x else x  # propagates NaN


@_jit_without_reordering
def _apply_log(values: Floats, start: uint64, count: uint64) -> None:
    """Apply log in place to ``count`` values from ``start``.

    It uses x = 2^power · (1 + f) and ln(1 + f) = 2 atanh(s), with s = f / (2 + f).
    """
    for k in range(start, start + count):
        x = values[k]
        bits = np.float64(x * 2.0**54 if x < _SUBNORMAL_THRESHOLD else x).view(np.int64)
        # Split the exponent off the bit pattern, so that 1 + f is in [√½, √2).
        power = (bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS
        f = np.int64(bits - (power << _MANTISSA_BITS)).view(np.float64) - 1.0
        s = f / (2.0 + f)
        series = 0.0
        for coefficient in _ATANH_SERIES:
            series = (series + coefficient) * (s * s)
        float_power = np.int32(power) - (54.0 if x < _SUBNORMAL_THRESHOLD else 0.0)
        # 2 atanh(s) = 2s + s · series, and 2s = f − s · f. The small terms are added first.
        result = float_power * _LN2_HIGH + (f - (s * (f - series) - float_power * _LN2_LOW))
        if x == 0:
            value = -math.inf
        elif x < 0:
            value = math.nan
        else:
            value = result if x < math.inf else x  # propagates infinity and NaN
        values[k] = value


@_jit_without_reordering
def _finish_poisson(
    values: Floats, out: uint64, counts: uint64, rates: uint64, length: uint64
) -> None:
    """Convert ln(rate / count) at the offset ``out`` to ln P(count | rate) − ln P(count | count).

    That is count · (ln(ratio) − (ratio − 1)), with ratio = rate / count. The rounding error of the
    ratio cancels between the two terms, even at 10¹¹ counts. ``counts`` and ``rates`` are offsets
    in ``values`` too.
    """
    for k in range(length):
        count, rate = values[counts + k], values[rates + k]
        ratio = rate / count
        value = count * (values[out + k] - (ratio - 1.0)) if abs(ratio) < math.inf else count - rate
        values[out + k] = value if (rate >= 0) & (rate < math.inf) else -math.inf


@intrinsic
def _call_c_function(typing_context: Any, address_type: Any, operands_type: Any) -> Any:
    """Call ``double f(double, ..., int)``. Call it in a kernel, with an address and a tuple.

    The tuple has the operands, and the ``int`` is 0. As a Numba intrinsic, this function receives
    the types of those two arguments, and returns a signature and a generator of LLVM code.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, operand_tuple = arguments
        operands = [builder.extract_value(operand_tuple, i) for i in range(len(operands_type))]
        function_type = types.ExternalFunctionPointer(
            types.float64(*operands_type, types.intc), get_pointer=None
        )
        function = builder.inttoptr(address, context.get_function_pointer_type(function_type))
        return builder.call(function, [*operands, context.get_constant(types.intc, 0)])

    return types.float64(address_type, operands_type), generate_code


@jit_internal
def _apply_scalar_operation(opcode: int, a: float, b: float) -> float:
    """Compute op(a) or op(a, b), for an infrequent operation that has no vectorized loop."""
    if opcode == POWER:
        return a**b
    if opcode == SQRT:
        return math.sqrt(a)
    if opcode == EQUAL:
        return 1.0 if a == b else 0.0
    if opcode == LOG1P:
        return math.log1p(a)
    if opcode == EXPM1:
        return math.expm1(a)
    if opcode == SIGMOID:
        return 1.0 / (1.0 + math.exp(-a))
    if opcode == SOFTPLUS:
        return max(a, 0.0) + math.log1p(math.exp(-abs(a)))
    if opcode == FLOOR:
        return np.floor(a)
    if opcode == SIN:
        return math.sin(a)
    if opcode == COS:
        return math.cos(a)
    if opcode == ARCTAN:
        return math.atan(a)
    if opcode == TANH:
        return math.tanh(a)
    if opcode == ERF:
        return math.erf(a)
    if opcode == ERFC:
        return math.erfc(a)
    return math.lgamma(a)  # GAMMALN


@jit_internal
def _interpolate(
    table: Floats,
    offset: uint64,
    stride: uint64,
    values: Floats,
    out: uint64,
    source: uint64,
    size: uint64,
    lane_count: uint64,
) -> None:
    """Evaluate `interpolation.evaluate_interpolation` for ``size`` elements with the same α.

    Their coefficients start at ``table[offset]``, in 11 rows that are ``stride`` apart. The first
    7 rows are c₀ … c₆, for Σ cₖαᵏ. The others are (rate, factor) for α ≥ 1 and then for α ≤ −1,
    for factor · exp(rate · α). ``source`` and ``out`` are the offsets in ``values`` of α and of
    the result.
    """
    # The offset of each row: cₖ = c0 + k · stride, and the tails are rows 7 and 9.
    c0 = offset
    c1, c2, c3 = c0 + stride, c0 + uint64(2) * stride, c0 + uint64(3) * stride
    c4, c5, c6 = c1 + c3 - c0, c2 + c3 - c0, c3 + c3 - c0
    upper_tail, lower_tail = c6 + stride, c6 + c3 - c0

    if lane_count == 1:  # vectorize over the elements
        alpha = values[source]
        if abs(alpha) >= 1:
            tail = upper_tail if alpha > 0 else lower_tail
            for k in range(size):
                values[out + k] = table[tail + k] * alpha
            _apply_exp(values, out, size)
            for k in range(size):
                values[out + k] *= table[tail + stride + k]
        else:
            for k in range(size):
                high_terms = table[c3 + k] + alpha * (
                    table[c4 + k] + alpha * (table[c5 + k] + alpha * table[c6 + k])
                )
                values[out + k] = table[c0 + k] + alpha * (
                    table[c1 + k] + alpha * (table[c2 + k] + alpha * high_terms)
                )
        return

    # Vectorize over the lanes: compute both branches, then select.
    for k in range(size):
        upper_rate, lower_rate = table[upper_tail + k], table[lower_tail + k]
        target = out + k * lane_count
        for lane in range(lane_count):
            alpha = values[source + lane]
            values[target + lane] = alpha * (upper_rate if alpha > 0 else lower_rate)
    _apply_exp(values, out, size * lane_count)
    for k in range(size):
        p0, p1, p2, p3 = table[c0 + k], table[c1 + k], table[c2 + k], table[c3 + k]
        p4, p5, p6 = table[c4 + k], table[c5 + k], table[c6 + k]
        upper_factor, lower_factor = table[upper_tail + stride + k], table[lower_tail + stride + k]
        target = out + k * lane_count
        for lane in range(lane_count):
            alpha = values[source + lane]
            high_terms = p3 + alpha * (p4 + alpha * (p5 + alpha * p6))
            polynomial = p0 + alpha * (p1 + alpha * (p2 + alpha * high_terms))
            exponential = values[target + lane] * (upper_factor if alpha > 0 else lower_factor)
            values[target + lane] = exponential if abs(alpha) >= 1 else polynomial


@jit
def run_bytecode(
    instructions: np.ndarray,
    index_table: np.ndarray,
    number_table: Floats,
    layout: Ints,
    memory: Floats,
    points: Floats,
    data: Floats,
    data_rows: Ints,
    outputs: Floats,
    derivatives: Floats,
) -> None:
    """Evaluate a program at each of ``points``, and its derivative along each unit direction.

    The instructions form three stages. The constant stage runs once, the point stage once for
    each group of lanes, and the direction stage once for each *sweep* of that group. A *job* is
    the work of one lane in one group: a point or, if ``derivatives`` has several rows for each
    point, one replica of a point, which computes a consecutive range of its directions.

    This is one long function because Numba optimizes a callee again inside each caller.

    Parameters
    ----------
    instructions : ndarray of uint64, shape (instruction_count, INSTRUCTION_WIDTH)
    index_table : ndarray of uint32
    number_table : ndarray of float
        The program, as the module's docstring describes.
    layout : ndarray of int
        The first instructions of the point stage and of the direction stage, the first slot and
        the size of the direction, the first slots of the output and of the derivative, and then
        the column of ``data`` for each data slot.
    memory : ndarray, shape (slot_count, lane_count)
        The memory, with the constants loaded, the direction zeroed and the last slot unused.
    points : ndarray, shape (point_count, parameter_count)
        The values of the parameters.
    data : ndarray, shape (data_row_count, data_width)
        The rows of data.
    data_rows : ndarray, shape (point_count,) or (0,)
        The row of ``data`` for each point. If empty, ``data`` has one row for each point, or one
        row for all.
    outputs : ndarray, shape (point_count, output_size)
        Receives the output.
    derivatives : ndarray, shape (point_count * replica_count, sweep_count, derivative_size)
        Receives the derivative in each sweep of each job. It is empty if none is required.
    """
    point_stage_start, direction_stage_start = layout[0], layout[1]
    direction_slot, direction_count = layout[2], layout[3]
    output_slot, derivative_slot = layout[4], layout[5]
    data_columns = layout[6:]

    memory, number_table = borrow_array(memory), borrow_array(number_table)
    values = memory.reshape(-1)
    lane_count = uint64(memory.shape[1])
    parameter_count = points.shape[1]
    job_count = max(len(points), len(derivatives))
    replica_count = job_count // max(len(points), 1)
    sweep_count = derivatives.shape[1]
    has_replicas = replica_count > 1  # testing this saves a division for each lane
    loaded_rows = memory[-1]  # the row of data that each lane holds
    for lane in range(len(loaded_rows)):
        loaded_rows[lane] = -1.0

    first_job = 0
    sweep = -1  # −1 is the point stage
    while first_job < job_count:
        # Load the points and the data, or set the unit directions.
        active_count = min(memory.shape[1], job_count - first_job)
        copies_by_slot = (
            sweep < 0 and active_count >= _MIN_VECTORIZED_COPY_LANES and not has_replicas
        )
        if copies_by_slot:  # the longer loop, over lanes, is innermost
            for j in range(parameter_count):
                for k in range(uint64(active_count)):
                    memory[j, k] = points[uint64(first_job) + k, j]
        loads_data = sweep < 0 and (first_job == 0 or len(data) > 1)
        # Here and below, a range of length 0 skips a loop whose work is done elsewhere.
        for lane in range(active_count if loads_data or not copies_by_slot else 0):
            job = first_job + lane
            if sweep < 0:
                point_index = job // replica_count if has_replicas else job
                for j in range(0 if copies_by_slot else parameter_count):
                    memory[j, lane] = points[point_index, j]
                default_row = point_index if len(data) > 1 else 0
                data_row = data_rows[point_index] if len(data_rows) else default_row
                if not loads_data or loaded_rows[lane] == data_row:
                    continue
                loaded_rows[lane] = data_row
                for j in range(len(data_columns)):
                    memory[parameter_count + j, lane] = data[data_row, data_columns[j]]
                continue
            # Replica r of a point computes the directions from r · sweep_count onwards.
            direction = sweep + (job % replica_count * sweep_count if has_replicas else 0)
            if direction < direction_count:
                memory[direction_slot + direction, lane] = 1.0

        # Execute one stage. The first group also executes the constant stage.
        if sweep < 0:
            begin, end = (point_stage_start if first_job else 0), direction_stage_start
        else:
            begin, end = direction_stage_start, len(instructions)
        for i in range(begin, end):
            op, size = instructions[i, _OPCODE], instructions[i, _SIZE]
            index_offset = instructions[i, _INDEX_OFFSET]
            number_offset = instructions[i, _NUMBER_OFFSET]
            # Offsets in `values`, and the number of values in all lanes.
            out = instructions[i, _OUTPUT] * lane_count
            left = instructions[i, _LEFT] * lane_count
            right = instructions[i, _RIGHT] * lane_count
            count = size * lane_count
            if op == ADD:
                for k in range(count):
                    values[out + k] = values[left + k] + values[right + k]
            elif op == SUBTRACT:
                for k in range(count):
                    values[out + k] = values[left + k] - values[right + k]
            elif op == MULTIPLY:
                for k in range(count):
                    values[out + k] = values[left + k] * values[right + k]
            elif op == DIVIDE:
                for k in range(count):
                    values[out + k] = values[left + k] / values[right + k]
            elif op == TIMES:
                for k in range(count):
                    a, b = values[left + k], values[right + k]
                    values[out + k] = 0.0 if (a == 0) | (b == 0) else a * b
            elif op == QUOTIENT:
                for k in range(count):
                    a, b = values[left + k], values[right + k]
                    values[out + k] = 0.0 if a == 0 else a / b
            elif op == LESS:
                for k in range(count):
                    values[out + k] = 1.0 if values[left + k] < values[right + k] else 0.0
            elif op in (MAXIMUM, MINIMUM):
                for k in range(count):  # NaN in either operand propagates
                    a, b = values[left + k], values[right + k]
                    values[out + k] = a if ((a < b) == (op == MINIMUM) and b == b) or a != a else b
            elif op in (COPY, EXP, LOG):
                for k in range(count):
                    values[out + k] = values[left + k]
                if op == EXP:
                    _apply_exp(values, out, count)
                elif op == LOG:
                    _apply_log(values, out, count)
            elif op == POISSON:
                for k in range(count):
                    values[out + k] = values[right + k] / values[left + k]
                _apply_log(values, out, count)
                _finish_poisson(values, out, left, right, count)
            elif op == TAKE and lane_count == 1:
                for k in range(size):
                    values[out + k] = values[left + index_table[index_offset + k]]
            elif op == TAKE:
                for row in range(size):
                    target = out + row * lane_count
                    source = left + index_table[index_offset + row] * lane_count
                    for k in range(lane_count):
                        values[target + k] = values[source + k]
            elif op == BANDED and lane_count == 1:
                # Skip the sparse format. The dense band vectorizes along each row.
                entry_count = uint64(index_table[index_offset + size])
                index_offset = index_offset + size + _ONE + entry_count
                number_offset = number_offset + entry_count
                for row in range(size):
                    source = left + index_table[index_offset + row]
                    length = uint64(index_table[index_offset + size + row])
                    total = 0.0
                    for k in range(length):
                        weight, b = number_table[number_offset + k], values[source + k]
                        total += weight * (b if weight != 0 else 0.0)  # ignores NaN in a gap
                    values[out + row] = total
                    number_offset = number_offset + length
            elif op in (LINEAR, PRODUCT, BANDED):
                # CSR format: `size + 1` row starts, followed by the column of each entry.
                columns_offset = index_offset + size + _ONE
                for row in range(size):
                    row_start = uint64(index_table[index_offset + row])
                    row_end = uint64(index_table[index_offset + row + _ONE])
                    target = out + row * lane_count
                    if lane_count == 1 and op == LINEAR:
                        total = 0.0
                        for entry in range(row_start, row_end):
                            column = index_table[columns_offset + entry]
                            total += number_table[number_offset + entry] * values[left + column]
                        values[target] = total
                    elif lane_count == 1:
                        product = 1.0
                        for entry in range(row_start, row_end):
                            product *= values[left + index_table[columns_offset + entry]]
                        values[target] = product
                    else:
                        for k in range(lane_count):
                            values[target + k] = 1.0 if op == PRODUCT else 0.0
                        for entry in range(row_start, row_end):
                            source = left + index_table[columns_offset + entry] * lane_count
                            weight = number_table[number_offset + entry]
                            if op != PRODUCT:
                                for k in range(lane_count):
                                    values[target + k] += weight * values[source + k]
                            else:
                                for k in range(lane_count):
                                    values[target + k] *= values[source + k]
            elif op == INTERPOLATE:
                # Each run has a pair (end, operand index) in the index table.
                run_start = uint64(0)
                while run_start < size:
                    length = index_table[index_offset] - run_start
                    target = out + run_start * lane_count
                    source = left + index_table[index_offset + _ONE] * lane_count
                    offset = number_offset + run_start
                    _interpolate(
                        number_table, offset, size, values, target, source, length, lane_count
                    )
                    run_start = run_start + length
                    index_offset = index_offset + _ONE + _ONE
            elif op in (ABS, SIGN):
                for k in range(count):
                    a = values[left + k]
                    sign = 1.0 if a > 0 else (-1.0 if a < 0 else a)
                    values[out + k] = abs(a) if op == ABS else sign
            elif op == CALL:
                # `last` is the offset of the third operand. With fewer, it repeats the last.
                address = instructions[i, ADDRESS_COLUMN]
                arity = index_table[index_offset]
                last = index_table[index_offset + _ONE] * lane_count
                for k in range(count):
                    a, b, c = values[left + k], values[right + k], values[last + k]
                    if arity == 1:
                        values[out + k] = _call_c_function(address, (a,))
                    elif arity == 2:
                        values[out + k] = _call_c_function(address, (a, b))
                    else:
                        values[out + k] = _call_c_function(address, (a, b, c))
            else:
                for k in range(count):
                    a, b = values[left + k], values[right + k]
                    values[out + k] = _apply_scalar_operation(op, a, b)

        # Store the outputs, or store the derivatives and reset the directions.
        for j in range(outputs.shape[1] if copies_by_slot else 0):
            for k in range(uint64(active_count)):
                outputs[uint64(first_job) + k, j] = values[uint64(output_slot + j) * lane_count + k]
        for lane in range(0 if copies_by_slot else active_count):
            job = first_job + lane
            if sweep < 0:
                point_index = job // replica_count if has_replicas else job
                for j in range(outputs.shape[1]):
                    outputs[point_index, j] = memory[output_slot + j, lane]
                continue
            for j in range(derivatives.shape[2]):
                derivatives[job, sweep, j] = memory[derivative_slot + j, lane]
            direction = sweep + (job % replica_count * sweep_count if has_replicas else 0)
            if direction < direction_count:
                memory[direction_slot + direction, lane] = 0.0

        # Advance to the next sweep, or to the point stage of the next group.
        if sweep + 1 < sweep_count:
            sweep += 1
        else:
            first_job += active_count
            sweep = -1
