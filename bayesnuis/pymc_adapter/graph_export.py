"""Translation of expression graphs to PyTensor graphs.

`GraphExporter` translates each node to a PyTensor vector. An element-wise operation uses the
scalar operation that its definition names, unless `_ELEMENTWISE_BUILDERS` overrides it.

A node (`Expr`) has the name of its operation in ``op``, its operands in ``args``, and any constant
data of the operation in ``detail``: values, names, indices or a matrix. An *external* operation is
a Python callable that the graph calls on batches of rows.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.tensor.elemwise import Elemwise

from bayesnuis.errors import NotApplicable
from bayesnuis.graph import expression as ex
from bayesnuis.graph.expression import Expr, ExternalOperation
from bayesnuis.graph.sparse import SparseMatrix
from bayesnuis.numerics.arrays import Floats
from bayesnuis.numerics.poisson import MAX_LOG1P_ARGUMENT
from bayesnuis.pymc_adapter.scalar_operations import SCALAR_CLASSES


def _replace_nan_by_zero(result: Any, *operands: Any) -> Any:
    """Return ``result``, with 0 where it is NaN and one of its one or two ``operands`` is 0."""
    has_zero_operand = pt.eq(operands[0], 0) | pt.eq(operands[-1], 0)
    return pt.switch(has_zero_operand & pt.isnan(result), 0.0, result)


def _build_poisson_term(count: Any, rate: Any) -> Any:
    """Build count × ln(rate/count) − (rate − count), which is −∞ for a negative rate."""
    # Both branches of a switch must be finite, or its gradient is NaN.
    is_zero_count = pt.eq(count, 0)
    numerator = pt.switch(is_zero_count, 1.0, rate)
    denominator = pt.switch(is_zero_count, 1.0, count)
    excess = (numerator - denominator) / denominator
    is_small = pt.abs(excess) < MAX_LOG1P_ARGUMENT
    log_ratio = pt.switch(
        is_small, pt.log1p(pt.switch(is_small, excess, 0.0)), pt.log(numerator / denominator)
    )
    return pt.switch(rate >= 0, count * log_ratio - (rate - count), -np.inf)


# The operations that PyTensor lacks, or whose operands are not all floats there.
_ELEMENTWISE_BUILDERS: dict[str, Callable[..., Any]] = {
    # "times" defines 0 × ∞ as 0, and "quotient" defines 0/0 as 0.
    "times": lambda left, right: _replace_nan_by_zero(left * right, left, right),
    "quotient": lambda left, right: _replace_nan_by_zero(left / right, left),
    "poisson": _build_poisson_term,
    "polygamma": lambda order, argument: pt.polygamma(order.astype("int64"), argument),
}


class GraphExporter:
    """A callable that translates expression graphs to PyTensor vectors.

    A node that several graphs share is translated once.

    Parameters
    ----------
    point : TensorVariable or None
        The vector of parameter values, or ``None`` if the graphs have no parameters.
    names : sequence of str
        The name of each element of ``point``.
    blocks : mapping of str to array or TensorVariable
        The values of each data block.
    """

    def __init__(self, point: Any, names: Sequence[str], blocks: Mapping[str, Any]) -> None:
        self._point = point
        self._blocks = blocks
        self._index_by_name = {name: index for index, name in enumerate(names)}
        self._tensors: dict[Expr, Any] = {}

    def __call__(self, graph: Expr) -> Any:
        """Return the PyTensor vector, of length ``graph.size``, that computes ``graph``."""
        for node in ex.sort_topologically([graph]):
            if node not in self._tensors:
                arguments = [self._tensors[argument] for argument in node.args]
                self._tensors[node] = self._translate_node(node, arguments)
        return self._tensors[graph]

    def _translate_node(self, node: Expr, arguments: list[Any]) -> Any:
        """Apply the operation of ``node`` to its translated ``arguments``."""
        match node.op:
            case "constant":
                return pt.constant(node.detail)
            case "parameters":
                return self._point[np.array([self._index_by_name[name] for name in node.detail])]
            case "block":
                return pt.as_tensor(self._blocks[node.detail])
            case "take":
                return arguments[0][node.detail]
            case "concat":
                return pt.concatenate(arguments)
            case "linear":
                return _build_linear_map(node.detail, arguments[0])
            case "product":
                return _build_row_products(node.detail, arguments[0])
            case "interpolate":
                return _build_interpolation(arguments[0], *node.detail)
            case "external":
                argument_sizes = tuple(argument.size for argument in node.args)
                return _Foreign(node.detail, argument_sizes)(*arguments)
        if node.op in _ELEMENTWISE_BUILDERS:
            return _ELEMENTWISE_BUILDERS[node.op](*arguments)
        if node.op not in SCALAR_CLASSES:
            raise NotApplicable(f"PyTensor has no operation {node.op!r}, so it cannot be exported")
        result = Elemwise(SCALAR_CLASSES[node.op]())(*arguments)
        return result.astype("float64") if result.dtype == "bool" else result


def _build_linear_map(matrix: SparseMatrix, vector: Any) -> Any:
    """Build the product of a constant sparse ``matrix`` and ``vector``."""
    entries = vector[matrix.columns] * matrix.weights
    if matrix.row_count == 1:
        return entries.sum(keepdims=True)
    # Add each entry to the element of its row; repeated indices accumulate.
    return pt.zeros(matrix.row_count)[matrix.entry_rows].inc(entries)


def _build_row_products(pattern: SparseMatrix, factors: Any) -> Any:
    """Build, for each row of ``pattern``, the product of the ``factors`` that it selects."""
    # Short rows are padded with the index of an appended factor of 1.
    factor_indices = np.full(
        (pattern.row_count, np.diff(pattern.row_starts).max()), pattern.column_count
    )
    offsets_in_row = np.arange(len(pattern.entry_rows)) - pattern.row_starts[pattern.entry_rows]
    factor_indices[pattern.entry_rows, offsets_in_row] = pattern.columns
    padded_factors = pt.concatenate([factors, np.ones(1)])
    factor_table = padded_factors[factor_indices.ravel()].reshape(factor_indices.shape)
    return pt.prod(factor_table, axis=1, no_zeros_in_input=True)


def _build_interpolation(alpha: Any, table: Floats, order: int) -> Any:
    """Build the derivative of that ``order`` of a polynomial-exponential interpolation.

    Each row of ``table`` has the logarithms of the values at alpha = 1 and alpha = −1, which
    define the exponentials for |alpha| ≥ 1, followed by the coefficients of alpha, alpha², ... in
    the polynomial for |alpha| < 1.
    """
    exponent = pt.switch(alpha > 0, table[:, 0], -table[:, 1])
    # Prepend the constant term, 1, and evaluate the derivative by Horner's method.
    coefficients = np.vstack([np.ones(len(table)), table[:, 2:].T])
    polynomial = pt.zeros_like(alpha)
    for coefficient in np.polynomial.polynomial.polyder(coefficients, order)[::-1]:
        polynomial = polynomial * alpha + coefficient
    return pt.switch(pt.abs(alpha) < 1, polynomial, exponent**order * pt.exp(exponent * alpha))


class _Foreign(Op):
    """A PyTensor operation that calls an external operation of the expression graph.

    The name of this class enters the fingerprint of an exported model that is read back.
    """

    def __init__(self, external: ExternalOperation, argument_sizes: tuple[int, ...]) -> None:
        self.external = external
        self.argument_sizes = argument_sizes

    def make_node(self, *inputs: Any) -> Any:
        output = pt.tensor(dtype="float64", shape=(self.external.size,))
        return Apply(self, [pt.as_tensor(value) for value in inputs], [output])

    def perform(self, node: Any, inputs: Sequence[Floats], outputs: list[list[Any]]) -> None:
        batched_inputs = [value[None] for value in inputs]
        with np.errstate(all="ignore"):
            outputs[0][0] = np.array(self.external(*batched_inputs)[0])

    def pullback(self, inputs: Sequence[Any], outputs: Any, adjoints: Sequence[Any]) -> list[Any]:
        # Differentiate on placeholder blocks, and export the result with tensors as their values.
        sizes = [*self.argument_sizes, self.external.size]
        *arguments, adjoint = (ex.input_block(str(index), size) for index, size in enumerate(sizes))
        blocks = {str(index): tensor for index, tensor in enumerate([*inputs, *adjoints])}
        exporter = GraphExporter(None, (), blocks)
        return [exporter(gradient) for gradient in self.external.build_adjoints(arguments, adjoint)]
