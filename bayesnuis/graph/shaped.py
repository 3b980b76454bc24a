"""Multidimensional arrays on top of the flat graph: broadcasting, reductions and linear algebra.

A node of the expression graph (`Expr`) is a one-dimensional array of floats that is evaluated
later. `ShapedExpr` adds a shape to a node. The functions here build new nodes; they do not
evaluate them.

Shapes and indices are resolved while the graph is built. NumPy applies the operation to an array
of indices into the node, and ``ex.take`` then selects those elements. For example, a 2 × 3 array
has the flat indices ``[[0, 1, 2], [3, 4, 5]]``, so its transpose is
``ex.take(flat, [0, 3, 1, 4, 2, 5])`` with the shape (3, 2).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesnuis.graph import expression as ex
from bayesnuis.graph.expression import Expr, Operand
from bayesnuis.graph.sparse import SparseMatrix
from bayesnuis.numerics.arrays import Ints

Shape = tuple[int, ...]

# `log_sum_exp` subtracts at least this value, to avoid −∞ − (−∞) if every element is −∞.
_MIN_LOG_SHIFT = -1e300


@dataclass(frozen=True, eq=False)
class ShapedExpr:
    """A graph node with an array shape. It supports NumPy's indexing.

    Attributes
    ----------
    flat : Expr
        The elements, in row-major order.
    shape : tuple of int
        The length of each axis.
    """

    flat: Expr
    shape: Shape

    @property
    def flat_indices(self) -> Ints:
        """The index in `flat` of each element, as an array of shape `shape`."""
        return np.arange(self.flat.size).reshape(self.shape)

    def take(self, indices: Any) -> ShapedExpr:
        """Build the array of the elements ``flat[indices]``, with the shape of ``indices``."""
        return ShapedExpr(ex.take(self.flat, indices), np.shape(indices))

    def __getitem__(self, index: Any) -> ShapedExpr:
        return self.take(self.flat_indices[index])

    @property
    def transposed(self) -> ShapedExpr:
        """The array with its last two axes swapped."""
        return self.take(self.flat_indices.swapaxes(-1, -2))

    def broadcast_flat(self, shape: Shape) -> Expr:
        """Broadcast the array to ``shape``, and return its flattened elements."""
        return ex.take(self.flat, np.broadcast_to(self.flat_indices, shape))

    def build_reduction_indices(self, axes: Sequence[int] | None) -> tuple[Ints, Shape]:
        """Group the flat indices for a reduction over ``axes``, or over all axes for ``None``.

        Returns
        -------
        indices : ndarray, shape (result_size, reduced_size)
            For each element of the result, the flat indices of the elements to combine.
        result_shape : tuple of int
            The shape of the result.
        """
        axes = range(len(self.shape)) if axes is None else axes
        indices = np.moveaxis(self.flat_indices, list(axes), range(-len(axes), 0))
        result_ndim = len(self.shape) - len(axes)
        result_shape = indices.shape[:result_ndim]
        reduced_size = math.prod(indices.shape[result_ndim:])
        return indices.reshape(math.prod(result_shape), reduced_size), result_shape


def as_shaped(value: Any) -> ShapedExpr:
    """Convert an array-like to a constant `ShapedExpr`. A `ShapedExpr` is returned unchanged."""
    if isinstance(value, ShapedExpr):
        return value
    return ShapedExpr(ex.constant(value), np.shape(value))


def map_elementwise(function: Callable[..., Operand], *arrays: ShapedExpr) -> ShapedExpr:
    """Apply an element-wise function to arrays, with NumPy's broadcasting.

    Parameters
    ----------
    function : callable
        Takes one `Expr` for each of ``arrays`` and builds the result, as ``ex.exp`` does.
    *arrays : ShapedExpr
        The arguments.

    Returns
    -------
    ShapedExpr
        The result, with the broadcast shape of ``arrays``.
    """
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    if 0 in shape:
        return as_shaped(np.zeros(shape))
    # Scalars are broadcast as late as possible, so that operations on them run once.
    args = [array.flat if array.flat.size == 1 else array.broadcast_flat(shape) for array in arrays]
    return ShapedExpr(ex.broadcast(function(*args), math.prod(shape)), shape)


def rearrange_elements(function: Callable[..., Any], *arrays: ShapedExpr) -> ShapedExpr:
    """Apply a NumPy function that only copies elements, such as ``np.concatenate``, to arrays.

    Parameters
    ----------
    function : callable
        Takes one integer array for each of ``arrays``, with the same shape, and returns an array
        of some of those integers. Each integer identifies one element of ``arrays``.
    *arrays : ShapedExpr
        The arguments.

    Returns
    -------
    ShapedExpr
        The elements that ``function`` selected, with the shape of its result.
    """
    all_elements = ex.concat(array.flat for array in arrays)
    offsets = np.cumsum([0, *(array.flat.size for array in arrays)])
    arg_indices = [np.asarray(array.flat_indices + offsets[i]) for i, array in enumerate(arrays)]
    indices = function(*arg_indices)
    return ShapedExpr(ex.take(all_elements, indices), np.shape(indices))


def _build_weighted_sums(source: Expr, indices: Ints, weights: Any) -> Expr:
    """Build the weighted sum of each row of ``source[indices]``, as a sparse matrix product.

    Parameters
    ----------
    source : Expr
        The values to sum.
    indices : ndarray of int, shape (sum_count, term_count)
        The index in ``source`` of each term of each sum.
    weights : float or ndarray, shape (sum_count * term_count,)
        The factor of each term, in row-major order, or one factor for all.

    Returns
    -------
    Expr
        The ``sum_count`` sums.
    """
    sum_count, term_count = indices.shape
    rows = np.repeat(np.arange(sum_count), term_count)
    matrix = SparseMatrix.from_entries(rows, indices.ravel(), weights, (sum_count, source.size))
    return ex.apply_matrix(matrix, source)


def sum_over_axes(array: ShapedExpr, axes: Sequence[int] | None) -> ShapedExpr:
    """Build the sum of ``array`` over ``axes``, or over all axes for ``None``."""
    indices, shape = array.build_reduction_indices(axes)
    return ShapedExpr(_build_weighted_sums(array.flat, indices, 1.0), shape)


def reduce_over_axes(
    op: str, array: ShapedExpr, axes: Sequence[int] | None, identity: float
) -> ShapedExpr:
    """Build a reduction by pairwise application of an element-wise operation.

    Parameters
    ----------
    op : str
        An associative and commutative operation, such as ``"maximum"``.
    array : ShapedExpr
        The array to reduce.
    axes : sequence of int or None
        The axes to reduce. ``None`` means all.
    identity : float
        The result of a reduction of no elements.

    Returns
    -------
    ShapedExpr
        The result, without the reduced axes.
    """
    indices, shape = array.build_reduction_indices(axes)
    if not indices.size:
        return as_shaped(np.full(shape, identity))
    flat = array.flat
    # Row i of `indices` lists the elements of `flat` that remain to be combined into element i of
    # the result. Each iteration combines the first half of every row with its last half.
    row_count = len(indices)
    while indices.shape[1] > 1:
        half_length = indices.shape[1] // 2
        first_half = ex.take(flat, indices[:, :half_length])
        last_half = ex.take(flat, indices[:, -half_length:])
        middle = ex.take(flat, indices[:, half_length:-half_length])  # empty for an even length
        combined = ex.apply_elementwise(op, first_half, last_half)
        flat = ex.concat([combined, middle])
        combined_indices = np.arange(combined.size).reshape(row_count, -1)
        middle_indices = combined.size + np.arange(middle.size).reshape(row_count, -1)
        indices = np.hstack([combined_indices, middle_indices])
    return ShapedExpr(ex.take(flat, indices), shape)


def accumulate_along_axis(op: str, array: ShapedExpr, axis: int | None) -> ShapedExpr:
    """Build a cumulative sum or product, in a number of steps logarithmic in the length.

    This is a parallel prefix scan: for the strides 1, 2, 4, ..., every element is combined with
    the one that precedes it by that stride.

    Parameters
    ----------
    op : {"add", "multiply"}
        The operation.
    array : ShapedExpr
        The array to accumulate.
    axis : int or None
        The axis. ``None`` flattens the array.

    Returns
    -------
    ShapedExpr
        The cumulative values, with the shape of ``array``; one-dimensional if ``axis`` is ``None``.
    """
    if axis is None:
        array = ShapedExpr(array.flat, (array.flat.size,))
        axis = 0
    identity = 1.0 if op == "multiply" else 0.0
    axis_indices = np.indices(array.shape)[axis]  # each element's index along `axis`
    flat = array.flat
    stride = 1
    while stride < array.shape[axis]:
        # An element with no predecessor at this stride is combined with the appended identity.
        padded = ex.concat([flat, identity])
        identity_index = flat.size
        shifted_indices = np.roll(array.flat_indices, stride, axis)
        previous_indices = np.where(axis_indices < stride, identity_index, shifted_indices)
        flat = ex.apply_elementwise(op, flat, ex.take(padded, previous_indices))
        stride *= 2
    return ShapedExpr(flat, array.shape)


def log_sum_exp(
    array: ShapedExpr, axes: Sequence[int] | None, *, keepdims: bool = False
) -> ShapedExpr:
    """Build ln Σ exp(x) as s + ln Σ exp(x − s), where a shift s near max(x) prevents overflow.

    Parameters
    ----------
    array : ShapedExpr
        The values x.
    axes : sequence of int or None
        The axes to sum over. ``None`` means all.
    keepdims : bool, default False
        Whether the result keeps ``axes``, with length 1.
    """
    axes = tuple(range(len(array.shape)) if axes is None else axes)
    maximum = reduce_over_axes("maximum", array, axes, -np.inf)
    clipped_maximum = ex.apply_elementwise("maximum", maximum.flat, _MIN_LOG_SHIFT)
    # The result does not depend on the shift. The derivative of `floor` is 0, so rounding the
    # shift keeps the maximum out of the gradient's graph.
    flat_shift = ex.apply_elementwise("floor", clipped_maximum)
    keepdims_shape = np.expand_dims(maximum.flat_indices, axes).shape
    shift = ShapedExpr(flat_shift, keepdims_shape)
    exponentials = map_elementwise(lambda value, offset: ex.exp(value - offset), array, shift)
    sums = sum_over_axes(exponentials, axes)
    return ShapedExpr(ex.log(sums.flat) + flat_shift, keepdims_shape if keepdims else maximum.shape)


def matmul(left: ShapedExpr, right: ShapedExpr) -> ShapedExpr:
    """Build ``left @ right``, with NumPy's rules for vectors and for batch dimensions."""
    is_left_vector = len(left.shape) == 1
    is_right_vector = len(right.shape) == 1
    # A vector is treated as a matrix with one row on the left, or one column on the right.
    left_indices = left.flat_indices[None] if is_left_vector else left.flat_indices
    right_indices = right.flat_indices[:, None] if is_right_vector else right.flat_indices
    # After this, element [..., i, j, k] of the two arrays is the flat index of left[..., i, k] and
    # of right[..., k, j]. The result is the sum of their products over k.
    left_indices, right_indices = np.broadcast_arrays(
        left_indices[..., None, :], right_indices.swapaxes(-1, -2)[..., None, :, :]
    )
    *batch_shape, row_count, column_count, inner_size = left_indices.shape
    shape = tuple(batch_shape)
    if not is_left_vector:
        shape += (row_count,)
    if not is_right_vector:
        shape += (column_count,)

    # One row for each element of the result.
    left_indices = left_indices.reshape(-1, inner_size)
    right_indices = right_indices.reshape(-1, inner_size)
    # With a constant operand, whose values are in `detail`, the product is one linear node.
    if left.flat.op == "constant":
        weights = left.flat.detail[left_indices.ravel()]
        return ShapedExpr(_build_weighted_sums(right.flat, right_indices, weights), shape)
    if right.flat.op == "constant":
        weights = right.flat.detail[right_indices.ravel()]
        return ShapedExpr(_build_weighted_sums(left.flat, left_indices, weights), shape)
    products = ex.take(left.flat, left_indices) * ex.take(right.flat, right_indices)
    sums = sum_over_axes(ShapedExpr(products, left_indices.shape), axes=[1])
    return ShapedExpr(sums.flat, shape)


def cholesky(matrix: ShapedExpr) -> ShapedExpr:
    """Build the lower triangular L such that L Lᵀ = ``matrix``, column by column.

    ``matrix`` and L have the shape (..., size, size). L evaluates to NaN in some elements if
    ``matrix`` is not positive definite.
    """
    columns = []  # the part of each column of L on and below the diagonal
    # The block that remains to be factorized. It loses its first row and column in each iteration.
    schur_complement = matrix
    for _ in range(matrix.shape[-1]):
        first_column = schur_complement[..., 0]
        top_left = schur_complement[..., :1, 0]
        column = map_elementwise(
            lambda entry, pivot: entry / ex.apply_elementwise("sqrt", pivot), first_column, top_left
        )
        columns.append(column)
        # Subtract the outer product of the column with itself.
        schur_complement = map_elementwise(
            _subtract_product,
            schur_complement[..., 1:, 1:],
            column[..., 1:, None],
            column[..., None, 1:],
        )

    def assemble_factor(zero_index: Ints, *column_indices: Ints) -> Ints:
        """Arrange the columns in a lower triangle, with the constant 0 above the diagonal."""
        factor_indices = np.full(matrix.shape, zero_index)
        for j, indices in enumerate(column_indices):
            factor_indices[..., j:, j] = indices
        return factor_indices

    return rearrange_elements(assemble_factor, as_shaped(0.0), *columns)


def solve_lower_triangular(matrix: ShapedExpr, right_side: ShapedExpr) -> ShapedExpr:
    """Solve L X = ``right_side`` for X by forward substitution.

    L is the lower triangle of ``matrix``, shape (..., size, size). ``right_side`` and X have shape
    (..., size, column_count).
    """
    solution_rows = []
    residual = right_side  # rows j and later, minus the terms of the rows of X that are known
    for j in range(matrix.shape[-1]):
        diagonal_entry = matrix[..., j, j, None, None]
        below_diagonal = matrix[..., j + 1 :, j, None]
        row = map_elementwise(Expr.__truediv__, residual[..., :1, :], diagonal_entry)
        solution_rows.append(row)
        residual = map_elementwise(_subtract_product, residual[..., 1:, :], below_diagonal, row)
    return rearrange_elements(lambda *parts: np.concatenate(parts, axis=-2), *solution_rows)


def solve_transposed_triangular(matrix: ShapedExpr, right_side: ShapedExpr) -> ShapedExpr:
    """Solve Lᵀ X = ``right_side`` for X, with L and the shapes of `solve_lower_triangular`."""
    # Lᵀ is upper triangular. Reversing its rows and columns makes it lower triangular.
    lower_triangular = matrix.transposed[..., ::-1, ::-1]
    reversed_solution = solve_lower_triangular(lower_triangular, right_side[..., ::-1, :])
    return reversed_solution[..., ::-1, :]


def _subtract_product(value: Expr, left: Expr, right: Expr) -> Expr:
    """Build ``value - left * right``, the update in one step of Gaussian elimination."""
    return value - left * right


def sum_over_table(
    function: Callable[..., Operand], values: ShapedExpr, *columns: Any
) -> ShapedExpr:
    """Build, for each of ``values``, the sum of ``function(value, *row)`` over a table's rows.

    For example, a ``function`` that is 1 where ``value > entry`` counts the entries of a column
    that are below each value, as ``np.searchsorted`` does.

    Parameters
    ----------
    function : callable
        An element-wise function of one `Expr` for the values and one for each column.
    values : ShapedExpr
        The first argument of ``function``.
    *columns : ShapedExpr or array_like, shape (row_count,)
        The columns of the table.

    Returns
    -------
    ShapedExpr
        The sums, with the shape of ``values``.
    """
    terms = map_elementwise(function, values[..., None], *map(as_shaped, columns))
    return sum_over_axes(terms, axes=[-1])
