"""A compressed sparse row matrix that, unlike SciPy's, takes only microseconds to construct."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from bayesnuis.numerics.arrays import Floats, Ints


@dataclass(frozen=True, eq=False)
class SparseMatrix:
    """An immutable matrix in compressed sparse row (CSR) format.

    Attributes
    ----------
    row_starts : ndarray, shape (row_count + 1,)
        Row ``i`` has the entries ``row_starts[i]:row_starts[i + 1]``.
    columns : ndarray, shape (entry_count,)
        The column of each entry. Entries in the same row and column add up.
    weights : ndarray, shape (entry_count,)
        The value of each entry.
    column_count : int
        The number of columns.

    Examples
    --------
    >>> matrix = SparseMatrix.from_dense(np.array([[5.0, 0.0, 6.0], [0.0, 7.0, 0.0]]))
    >>> matrix.row_starts.tolist(), matrix.columns.tolist(), matrix.weights.tolist()
    ([0, 2, 3], [0, 2, 1], [5.0, 6.0, 7.0])
    """

    row_starts: Ints
    columns: Ints
    weights: Floats
    column_count: int

    @classmethod
    def from_entries(
        cls, rows: ArrayLike, columns: ArrayLike, weights: ArrayLike, shape: tuple[int, int]
    ) -> SparseMatrix:
        """Build a matrix from a list of entries, omitting those that are 0.

        Parameters
        ----------
        rows, columns : array_like, shape (entry_count,)
            The indices of each entry. Entries with equal indices add up.
        weights : float or array_like, shape (entry_count,)
            The value of each entry.
        shape : (int, int)
            The numbers of rows and of columns.
        """
        row_count, column_count = shape
        rows = np.asarray(rows, dtype=np.intp)
        columns = np.asarray(columns, dtype=np.intp)
        values = np.full(rows.shape, weights, dtype=float)
        # Sort the nonzero entries by row. Each row then starts at its insertion index.
        entry_indices = np.flatnonzero(values)
        entry_indices = entry_indices[np.argsort(rows[entry_indices], kind="stable")]
        row_starts = np.searchsorted(rows[entry_indices], np.arange(row_count + 1))
        return cls(row_starts, columns[entry_indices], values[entry_indices], column_count)

    @classmethod
    def from_dense(cls, matrix: Floats) -> SparseMatrix:
        """Build a matrix from the nonzero elements of a two-dimensional array."""
        rows, columns = np.nonzero(matrix)
        shape = (len(matrix), matrix.shape[1])
        return cls.from_entries(rows, columns, matrix[rows, columns], shape)

    @property
    def row_count(self) -> int:
        """The number of rows."""
        return len(self.row_starts) - 1

    @cached_property
    def entry_rows(self) -> Ints:
        """The row of each entry, shape (entry_count,)."""
        return np.repeat(np.arange(self.row_count), self.row_starts[1:] - self.row_starts[:-1])

    @cached_property
    def transposed(self) -> SparseMatrix:
        """The transposed matrix."""
        return SparseMatrix.from_entries(
            self.columns, self.entry_rows, self.weights, (self.column_count, self.row_count)
        )

    def select_rows(self, row_indices: Ints) -> tuple[SparseMatrix, Ints]:
        """Extract rows, and drop the columns in which they have no entry.

        Parameters
        ----------
        row_indices : ndarray of int, shape (selected_count,)
            The rows to extract, in their new order.

        Returns
        -------
        submatrix : SparseMatrix
            The rows ``row_indices``.
        column_indices : ndarray, shape (submatrix.column_count,)
            The original index of each of its columns, in increasing order.
        """
        row_lengths = self.row_starts[row_indices + 1] - self.row_starts[row_indices]
        new_starts = np.concatenate([[0], np.cumsum(row_lengths)])
        # An entry's original index is its new index plus the displacement of its row.
        offsets = np.repeat(self.row_starts[row_indices] - new_starts[:-1], row_lengths)
        entry_indices = offsets + np.arange(new_starts[-1])
        column_indices, new_columns = np.unique(self.columns[entry_indices], return_inverse=True)
        weights = self.weights[entry_indices]
        return SparseMatrix(new_starts, new_columns, weights, len(column_indices)), column_indices

    def reduce_rows(self, ufunc: np.ufunc, entries: np.ndarray, identity: float) -> np.ndarray:
        """Reduce one value for each entry to one value for each row.

        Parameters
        ----------
        ufunc : numpy.ufunc
            The binary operation.
        entries : ndarray, shape (..., entry_count)
            The values to reduce.
        identity : float
            The result for a row with no entries.

        Returns
        -------
        ndarray, shape (..., row_count)
        """
        result = np.full((*entries.shape[:-1], self.row_count), identity, dtype=entries.dtype)
        # `reduceat` does not return the identity for an empty range, so empty rows are excluded.
        nonempty_mask = self.row_starts[1:] > self.row_starts[:-1]
        if entries.shape[-1]:
            nonempty_starts = self.row_starts[:-1][nonempty_mask]
            result[..., nonempty_mask] = ufunc.reduceat(entries, nonempty_starts, axis=-1)
        return result
