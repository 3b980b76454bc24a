"""Derivatives by finite differences, for external operations that provide none.

An *external operation* is a node that a Python function evaluates (`expression.ExternalOperation`).
Its tangents and adjoints (defined in `derivatives`) are products with its Jacobian. The Jacobian is
itself an external operation of this type, so derivatives of higher order are nested differences.
"""

from collections.abc import Sequence

import numpy as np

from bayesnuis.errors import ModelError
from bayesnuis.graph import expression as ex
from bayesnuis.graph.expression import Expr
from bayesnuis.graph.shaped import ShapedExpr, matmul
from bayesnuis.numerics.arrays import Floats

_MAX_JACOBIAN_SIZE = 10**6  # entries; the Jacobian is dense
# Near the optimum for a fourth-order rule, and large enough to apply twice for a Hessian.
_RELATIVE_STEP = 1e-3
_SCALE_AT_ZERO = 1e-3  # replaces |x| as the scale of an argument that is exactly 0
_ROUNDING_RTOL = 1e-14  # the assumed relative error of the operation's values
_STENCIL = np.array([-2.0, -1.0, 1.0, 2.0])  # in steps


class FiniteDifferenceOperation:
    """Base class of an `ExternalOperation` that is differentiated by finite differences.

    A subclass sets `size` and `key` and implements ``__call__``. It may override
    `build_argument_tangent` and `build_argument_adjoint` where it has exact derivatives.
    """

    size: int
    key: str

    def __call__(self, *values: Floats) -> Floats:
        """Compute the result, shape (batch_size, size), from arrays (batch_size, arg.size)."""
        raise NotImplementedError

    def build_argument_tangent(
        self, args: Sequence[Expr], arg_index: int, arg_tangent: Expr
    ) -> Expr:
        """Build the derivative of the result as ``args[arg_index]`` moves along ``arg_tangent``.

        Parameters
        ----------
        args : sequence of Expr
            All arguments of the operation.
        arg_index : int
            The index in ``args`` of the argument that varies.
        arg_tangent : Expr
            The rate of change of each element of that argument.

        Returns
        -------
        Expr
            The Jacobian-vector product, of size `size`.
        """
        vector = ShapedExpr(arg_tangent, (arg_tangent.size,))
        return matmul(vector, self._build_jacobian(args, arg_index)).flat

    def build_argument_adjoint(self, args: Sequence[Expr], arg_index: int, adjoint: Expr) -> Expr:
        """Build the gradient of ``adjoint · result`` with respect to ``args[arg_index]``.

        Parameters
        ----------
        args : sequence of Expr
            All arguments of the operation.
        arg_index : int
            The index in ``args`` of the argument that varies.
        adjoint : Expr
            The weight of each element of the result, of size `size`.

        Returns
        -------
        Expr
            The vector-Jacobian product, of size ``args[arg_index].size``.
        """
        vector = ShapedExpr(adjoint, (adjoint.size,))
        return matmul(self._build_jacobian(args, arg_index), vector).flat

    def build_tangent(self, args: Sequence[Expr], tangents: Sequence[Expr]) -> Expr:
        """Build the directional derivative of the result, from the tangent of each argument."""
        terms = (
            self.build_argument_tangent(args, arg_index, arg_tangent)
            for arg_index, arg_tangent in enumerate(tangents)
            if arg_tangent.uniform_value != 0
        )
        return sum(terms, ex.zeros(self.size))

    def build_adjoints(self, args: Sequence[Expr], adjoint: Expr) -> Sequence[Expr]:
        """Build the gradient of ``adjoint · result`` with respect to each argument."""
        return [
            self.build_argument_adjoint(args, arg_index, adjoint) for arg_index in range(len(args))
        ]

    def _build_jacobian(self, args: Sequence[Expr], arg_index: int) -> ShapedExpr:
        """Build the Jacobian with respect to ``args[arg_index]``, shape (arg_size, size)."""
        arg_size = args[arg_index].size
        jacobian = _JacobianOperation(self, arg_index, arg_size)
        return ShapedExpr(ex.apply_external(jacobian, args), (arg_size, self.size))


class _JacobianOperation(FiniteDifferenceOperation):
    """The flattened Jacobian of ``operation`` with respect to one of its arguments."""

    def __init__(self, operation: FiniteDifferenceOperation, arg_index: int, arg_size: int) -> None:
        self.operation = operation
        self.arg_index = arg_index
        self.size = arg_size * operation.size
        self.key = f"d({operation.key})/d{arg_index}"
        if self.size > _MAX_JACOBIAN_SIZE:
            raise ModelError(
                f"an operation without a gradient needs {self.size} numerical derivatives, and "
                f"the limit is {_MAX_JACOBIAN_SIZE}; give the operation a gradient"
            )

    def __call__(self, *values: Floats) -> Floats:
        arg_size = values[self.arg_index].shape[1]
        return np.hstack([self._compute_derivative(values, i) for i in range(arg_size)])

    def _compute_derivative(self, values: Sequence[Floats], element_index: int) -> Floats:
        """Differentiate with respect to one element x, by a fourth-order central difference.

        The scale of x is unknown, so steps proportional to |x| and to 1 are both evaluated. The
        derivative with the smaller estimated error is returned, shape (batch_size, size).
        """
        # Evaluate all shifts of x, at both scales, in one call.
        x = values[self.arg_index][:, element_index]
        scales = np.stack([np.where(x == 0, _SCALE_AT_ZERO, np.abs(x)), np.ones_like(x)])
        steps = _RELATIVE_STEP * scales
        offsets = _STENCIL[:, None, None] * steps  # shape (stencil, scale, batch)
        shifted_args = [np.tile(value, (len(_STENCIL) * len(scales), 1)) for value in values]
        shifted_args[self.arg_index][:, element_index] += offsets.ravel()
        results = self.operation(*shifted_args).reshape(*offsets.shape, -1)

        # Richardson extrapolation of the central differences at ±h and ±2h cancels their h² error.
        steps = steps[..., None]
        inner_difference = (results[2] - results[1]) / (2 * steps)
        outer_difference = (results[3] - results[0]) / (4 * steps)
        derivatives = (4 * inner_difference - outer_difference) / 3
        truncation_errors = _RELATIVE_STEP * np.abs(inner_difference - outer_difference)
        errors = truncation_errors + _ROUNDING_RTOL * np.abs(results[2]) / steps
        unit_scale_mask = (errors[1] < errors[0]) | np.isnan(errors[0])
        return np.where(unit_scale_mask, derivatives[1], derivatives[0])
