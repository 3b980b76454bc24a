"""PyTensor operations that have no equivalent in the expression graph.

`isolate_node` copies one node out of a PyTensor graph, and `PyTensorOperation` wraps it as an
external operation that PyTensor evaluates and differentiates. PyTensor always runs in its Python
mode here, so no compiler is needed.

An *external operation* is a Python callable that an expression graph calls on batches of rows. A
value is *symbolic* if it depends on a parameter or on observed data. For a Jacobian J, the
*pullback* maps an *adjoint* v to vᵀJ (reverse mode), and the *pushforward* maps a *tangent* t to
J t (forward mode).
"""

import copyreg
import hashlib
import io
import math
import pickle
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cloudpickle
import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from pytensor.compile.ops import FromFunctionOp
from pytensor.gradient import NullTypeGradError
from pytensor.graph.basic import Apply, Constant
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.graph.traversal import ancestors
from pytensor.graph.utils import MethodNotDefined
from pytensor.scan.op import Scan

from bayesnuis.errors import ModelError
from bayesnuis.graph import expression as ex
from bayesnuis.graph.expression import Expr
from bayesnuis.graph.finite_differences import FiniteDifferenceOperation
from bayesnuis.graph.shaped import Shape, ShapedExpr
from bayesnuis.numerics.arrays import Floats

# One operation is a call to NumPy or SciPy: compiling it would cost seconds and gain little.
PYTHON_MODE = Mode(linker="py", optimizer=RewriteDatabaseQuery(include=["fast_compile"]))
# The additional rewrites infer the shape of an output without evaluating the operation.
_SHAPE_INFERENCE_MODE = Mode(
    linker="py",
    optimizer=RewriteDatabaseQuery(include=["fast_compile", "ShapeOpt", "canonicalize"]),
)


@contextmanager
def suppress_warnings_and_compiler() -> Iterator[None]:
    """Suppress Python and floating-point warnings, and disable PyTensor's C++ compiler."""
    with warnings.catch_warnings(), np.errstate(all="ignore"), pytensor.config.change_flags(cxx=""):
        warnings.simplefilter("ignore")
        yield


class _GraphPickler(cloudpickle.Pickler):
    """A pickler for PyTensor graphs that may contain a user's local functions."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FromFunctionOp):
            # Its `__reduce__` looks the function up in a module, which fails for a local one.
            return copyreg.__newobj__, (FromFunctionOp,), vars(value)  # type: ignore[attr-defined]
        if type(value) is FunctionGraph:
            # The features that compilation attaches cannot be unpickled, so they are omitted.
            return _build_function_graph, (value.inputs, value.outputs)
        return super().reducer_override(value)


def _build_function_graph(inputs: list[Any], outputs: list[Any]) -> Any:
    """Rebuild a pickled `FunctionGraph`, without features."""
    return FunctionGraph(inputs, outputs, clone=False)


def serialize_graph(value: Any) -> bytes:
    """Pickle an object that contains PyTensor graphs, for `pickle.loads` in any process."""
    buffer = io.BytesIO()
    _GraphPickler(buffer).dump(value)
    return buffer.getvalue()


def _copy_node(node: Any) -> Any:
    """Return a copy of ``node`` whose non-constant inputs are new root variables."""
    inputs = [
        variable if isinstance(variable, Constant) else variable.type() for variable in node.inputs
    ]
    return Apply(node.op, inputs, [output.type() for output in node.outputs])


def evaluate_node(node: Any, values: Sequence[Any]) -> list[Any]:
    """Evaluate one PyTensor node, without modifying it.

    Parameters
    ----------
    node : pytensor.graph.basic.Apply
        The node.
    values : sequence
        The numeric value of each input.

    Returns
    -------
    list
        The numeric value of each output.
    """
    if hasattr(node.op, "inner_outputs"):  # an inner graph, as of a Scan, must be compiled
        _, outputs, _ = isolate_node(node, values)
        return list(pytensor.function([], outputs, mode=PYTHON_MODE)())
    node = _copy_node(node)  # evaluation may attach unpicklable attributes to the node
    # `perform` stores each output in a list of one element.
    output_cells: list[list[Any]] = [[None] for _ in node.outputs]
    node.op.prepare_node(node, None, None, "py")
    node.op.perform(node, list(values), output_cells)
    return [cell[0] for cell in output_cells]


def isolate_node(node: Any, values: Sequence[Any]) -> tuple[list[Any], list[Any], list[Shape]]:
    """Build a PyTensor graph that applies only the operation of ``node``.

    Parameters
    ----------
    node : pytensor.graph.basic.Apply
        The node.
    values : sequence
        For each input, a `ShapedExpr` if it is symbolic, and otherwise its numeric value.

    Returns
    -------
    inputs : list of TensorVariable
        A float64 vector for each symbolic value, with its elements in row-major order.
    outputs : list of TensorVariable
        The outputs of the operation.
    shapes : list of tuple
        The shape of each output. If ``inputs`` is empty, a length may be ``None``.
    """
    # Replace each symbolic input by a new flat vector, and each other input by a constant.
    inputs, arguments = [], []
    for variable, value in zip(node.inputs, values, strict=True):
        if isinstance(value, ShapedExpr):
            flat_input = pt.tensor(dtype="float64", shape=(value.flat.size,))
            inputs.append(flat_input)
            array = flat_input.reshape(value.shape).astype(variable.dtype)
            is_tensor = isinstance(variable.type, pt.TensorType)
            arguments.append(array if is_tensor else pt.scalar_from_tensor(array))
        else:
            arguments.append(
                variable.type.make_constant(variable.type.filter(value, allow_downcast=True))
            )
    outputs = _copy_node(node).clone_with_new_inputs(arguments, strict=False).outputs
    shapes = [output.type.shape for output in outputs]
    # If a static shape is incomplete, compute the shapes for dummy inputs.
    if inputs and any(None in shape for shape in shapes):
        compute_shapes = pytensor.function(
            inputs,
            [output.shape for output in outputs],
            mode=_SHAPE_INFERENCE_MODE,
            on_unused_input="ignore",
        )
        dummy_values = [np.ones(flat_input.type.shape) for flat_input in inputs]
        shapes = [tuple(map(int, shape)) for shape in compute_shapes(*dummy_values)]
    return inputs, outputs, shapes


class PyTensorOperation(FiniteDifferenceOperation):
    """An external operation that PyTensor evaluates.

    Its derivatives come from PyTensor, or from finite differences if PyTensor has none.

    Parameters
    ----------
    inputs : sequence of TensorVariable
        The arguments, as float64 vectors of known length.
    output : TensorVariable
        The result, as a graph in ``inputs``.
    shape : tuple of int
        The shape of ``output``.
    derivative_order : int, default 0
        How many times the user's operation was differentiated to give ``output``.
    """

    def __init__(
        self, inputs: Sequence[Any], output: Any, shape: Shape, derivative_order: int = 0
    ) -> None:
        self.size = math.prod(shape)
        self.derivative_order = derivative_order
        self.inputs = list(inputs)
        self.output = pt.as_tensor(output).astype("float64").reshape((self.size,))
        variables = list(ancestors([self.output]))
        self._has_scan = any(
            variable.owner and isinstance(variable.owner.op, Scan) for variable in variables
        )
        # The printed graph abbreviates large constants, so their bytes are hashed too.
        hasher = hashlib.sha256(pytensor.dprint(self.output, file="str").encode())
        for variable in variables:
            if isinstance(variable, Constant) and isinstance(variable.data, np.ndarray):
                hasher.update(variable.data.tobytes())
        self.key = hasher.hexdigest()
        self._functions: dict[bool, Any] = {}
        self._pullbacks: dict[int, PyTensorOperation | None] = {}

    def __getstate__(self) -> bytes:
        return serialize_graph({**self.__dict__, "_functions": {}, "_pullbacks": {}})

    def __setstate__(self, state: bytes) -> None:
        self.__dict__.update(pickle.loads(state))

    def __call__(self, *values: Floats) -> Floats:
        """Evaluate the operation on a batch of arguments.

        Parameters
        ----------
        *values : ndarray, shape (batch_size, argument_size)
            The values of each input.

        Returns
        -------
        ndarray, shape (batch_size, size)
            The results, with NaN in each row that is outside the domain of the operation.
        """
        # Try one vectorized call, and otherwise evaluate row by row.
        batch_size = len(values[0])
        if batch_size > 1:
            try:
                batched_function = self._get_function(is_batched=True)
                return np.broadcast_to(batched_function(*values), (batch_size, self.size))
            except Exception:  # a row is invalid, or the operation cannot be vectorized
                pass
        results = np.full((batch_size, self.size), np.nan)
        function = self._get_function(is_batched=False)
        for row_index, arguments in enumerate(zip(*values, strict=True)):
            try:
                results[row_index] = function(*arguments)
            except ValueError, ArithmeticError, AssertionError, IndexError:
                continue  # outside the domain of the operation, as for a singular matrix
            except Exception as error:
                cause = str(error).partition("\n")[0]
                raise ModelError(f"an operation of the model failed: {cause}") from error
        return results

    def _get_function(self, *, is_batched: bool) -> Any:
        """Return the cached PyTensor function for one row, or for a batch of rows."""
        if is_batched not in self._functions:
            inputs, output = self.inputs, self.output
            with suppress_warnings_and_compiler():
                if is_batched:
                    inputs = [
                        pt.tensor(dtype="float64", shape=(None, *variable.type.shape))
                        for variable in inputs
                    ]
                    output = vectorize_graph(output, dict(zip(self.inputs, inputs, strict=True)))
                self._functions[is_batched] = pytensor.function(
                    inputs, output, mode=PYTHON_MODE, on_unused_input="ignore"
                )
        return self._functions[is_batched]

    def _get_pullback(self, argument_index: int) -> PyTensorOperation | None:
        """Return the cached vector-Jacobian product for one input, or ``None`` if there is none.

        The arguments of the result are `inputs`, followed by the adjoint of `output`.
        """
        if self.derivative_order and self._has_scan:
            return None  # PyTensor's higher derivatives of a Scan can be wrong
        if argument_index not in self._pullbacks:
            adjoint = pt.tensor(dtype="float64", shape=(self.size,))
            argument = self.inputs[argument_index]
            try:
                with suppress_warnings_and_compiler():
                    gradient = pytensor.grad(
                        (adjoint * self.output).sum(), argument, disconnected_inputs="ignore"
                    )
                self._pullbacks[argument_index] = PyTensorOperation(
                    [*self.inputs, adjoint],
                    gradient,
                    argument.type.shape,
                    self.derivative_order + 1,
                )
            except NullTypeGradError, NotImplementedError, MethodNotDefined:
                self._pullbacks[argument_index] = None
        return self._pullbacks[argument_index]

    def build_argument_adjoint(
        self, args: Sequence[Expr], argument_index: int, adjoint: Expr
    ) -> Expr:
        """Build the gradient of ``adjoint`` · result with respect to one argument.

        Parameters
        ----------
        args : sequence of Expr
            The graphs to which the operation is applied.
        argument_index : int
            The index in ``args`` of the argument to differentiate by.
        adjoint : Expr
            One coefficient for each element of the result.

        Returns
        -------
        Expr
            A vector of the size of ``args[argument_index]``.
        """
        pullback = self._get_pullback(argument_index)
        if pullback is None:
            return super().build_argument_adjoint(args, argument_index, adjoint)
        return ex.apply_external(pullback, [*args, adjoint])

    def build_argument_tangent(
        self, args: Sequence[Expr], argument_index: int, tangent: Expr
    ) -> Expr:
        """Build the derivative of the result along the ``tangent`` of one argument.

        Parameters
        ----------
        args : sequence of Expr
            The graphs to which the operation is applied.
        argument_index : int
            The index in ``args`` of the argument to differentiate by.
        tangent : Expr
            The direction, a vector of the size of that argument.

        Returns
        -------
        Expr
            A vector of the size of the result.
        """
        # A pullback is linear in its adjoint, so its pullback with respect to that adjoint is the
        # Jacobian-vector product, at any value of the adjoint.
        pullback = self._get_pullback(argument_index)
        pushforward = None if pullback is None else pullback._get_pullback(len(args))
        if pushforward is None:
            return super().build_argument_tangent(args, argument_index, tangent)
        return ex.apply_external(pushforward, [*args, ex.broadcast(1.0, self.size), tangent])
