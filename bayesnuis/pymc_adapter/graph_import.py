"""Translation of PyTensor graphs to expression graphs, without compilation.

`GraphImporter` traverses a graph from its inputs. A variable that depends on a parameter or on an
observed value is *symbolic* and is translated to a `ShapedExpr`; any other variable is evaluated
to its NumPy value. `tensor_operations` and `scalar_operations` have the native translations. Any
other operation is wrapped as an external operation, and a graph that contains one runs in NumPy
instead of in the compiled kernel.

In PyTensor, a *node* (`Apply`) applies an operation to input variables, and is the ``owner`` of its
outputs. A *root* variable has no owner. A `ShapedExpr` is a flat expression graph with a shape.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pymc.logprob.abstract import MeasurableOp
from pymc.logprob.utils import CheckParameterValue
from pymc.pytensorf import constant_fold
from pytensor.assumptions.specify import SpecifyAssumptions
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import DeepCopyOp, ViewOp
from pytensor.graph.basic import Constant
from pytensor.printing import Print
from pytensor.tensor.basic import (
    AllocEmpty,
    ExtractDiag,
    ScalarFromTensor,
    Split,
    TensorFromScalar,
)
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.extra_ops import Repeat
from pytensor.tensor.math import Sum
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from bayesnuis.errors import ModelError
from bayesnuis.graph import expression as ex
from bayesnuis.graph.shaped import (
    ShapedExpr,
    as_shaped,
    log_sum_exp,
    map_elementwise,
    rearrange_elements,
)
from bayesnuis.pymc_adapter.external_operations import (
    PyTensorOperation,
    evaluate_node,
    isolate_node,
)
from bayesnuis.pymc_adapter.tensor_operations import (
    get_op_class,
    has_symbolic_value,
    select_shape_output,
    translate_node,
)

# Both sets are matched by exact class: the subclasses of `ViewOp`, for example, change gradients.
# These operations return the value of their first input.
IDENTITY_OPS: frozenset[type] = frozenset(
    {
        DeepCopyOp,
        Print,
        ScalarFromTensor,
        SpecifyAssumptions,
        SpecifyShape,
        TensorFromScalar,
        ViewOp,
    }
)
# These operations copy elements of their first input, which their other inputs select.
SELECTION_OPS: frozenset[type] = frozenset(
    {AdvancedSubtensor, DimShuffle, ExtractDiag, Repeat, Reshape, Split, Subtensor}
)


class GraphImporter:
    """A callable that translates PyTensor variables to expression graphs.

    Parameters
    ----------
    values : mapping, optional
        The initial `values`. It must cover the random variables and the root variables that the
        graphs use, other than constants and shared variables.

    Attributes
    ----------
    values : dict
        The `ShapedExpr` or NumPy value of each PyTensor variable that is defined or translated.
    """

    def __init__(self, values: Mapping[Any, Any] | None = None) -> None:
        self.values = dict(values or {})

    def __call__(self, variable: Any) -> ShapedExpr:
        """Translate ``variable`` to a graph, which is constant if the variable is not symbolic."""
        return as_shaped(self.compute_value(variable))

    def compute_value(self, variable: Any) -> Any:
        """Translate ``variable`` if it is symbolic, and evaluate it otherwise.

        Parameters
        ----------
        variable : pytensor.graph.basic.Variable
            The variable.

        Returns
        -------
        ShapedExpr or ndarray

        Raises
        ------
        ModelError
            If ``variable`` depends on a random variable or an input that is not in `values`.
        """
        # An explicit stack, since a graph may be deeper than Python's recursion limit. A variable
        # stays on it until its inputs, and then the variable itself, have values.
        stack = [variable]
        while stack:
            current = stack[-1]
            node = current.owner
            if current in self.values:
                stack.pop()
            elif node is None:
                self.values[current] = _get_root_value(current)
            # The shape of a random variable is known without its value.
            elif get_op_class(current) in (Shape, Shape_i) and _is_random(node.inputs[0].owner):
                self.values[current] = select_shape_output(node, self.compute_shape(node.inputs[0]))
            elif _is_random(node):
                raise ModelError(
                    f"the random variable {current} is used in the model but is not one of its "
                    "variables; give it a name, in place of calling .dist()"
                )
            elif pending_inputs := [source for source in node.inputs if source not in self.values]:
                stack += pending_inputs
            else:
                results = self._compute_outputs(node)
                for output, result in zip(node.outputs, results, strict=True):
                    self.values[output] = _unwrap_constant(result, output)
        return self.values[variable]

    def compute_shape(self, random_variable: Any) -> tuple[int, ...]:
        """Return the shape of a random variable, without drawing from it."""
        if random_variable in self.values:
            return self(random_variable).shape
        if None not in random_variable.type.shape:
            return tuple(random_variable.type.shape)
        lengths = constant_fold(tuple(random_variable.shape), raise_not_constant=False)
        return tuple(
            int(self.compute_value(length) if hasattr(length, "owner") else length)
            for length in lengths
        )

    def _compute_outputs(self, node: Any) -> list[Any]:
        """Return the value of each output of ``node``, whose inputs are all in `values`."""
        op, op_class = node.op, get_op_class(node.outputs[0])
        inputs = [self.values[variable] for variable in node.inputs]
        if isinstance(op, OpFromGraph):  # a subgraph, which is inlined
            inner_importer = GraphImporter(dict(zip(op.inner_inputs, inputs, strict=True)))
            return [inner_importer.compute_value(output) for output in op.inner_outputs]
        if op_class in IDENTITY_OPS:
            return inputs[:1]
        if op_class is AllocEmpty:
            return [np.zeros(tuple(map(int, inputs)), dtype=op.dtype)]

        is_symbolic = has_symbolic_value(inputs)
        if is_symbolic and op_class in SELECTION_OPS and not has_symbolic_value(inputs[1:]):
            # Applying the operation to the flat indices of the array shows what it selects.
            array = as_shaped(inputs[0])
            selections = evaluate_node(node, [array.flat_indices, *inputs[1:]])
            return [array.take(indices) for indices in selections]
        # PyTensor evaluates 1/3 in single precision, so constant floats are translated too.
        is_float_elemwise = isinstance(op, Elemwise) and node.outputs[0].dtype.startswith("float")
        if is_symbolic or is_float_elemwise or isinstance(op, CheckParameterValue):
            result = self._translate_stable_log(node) or translate_node(node, inputs)
            if result is not None:
                return [result]
        return _build_external_outputs(node, inputs) if is_symbolic else evaluate_node(node, inputs)

    def _translate_stable_log(self, node: Any) -> ShapedExpr | None:
        """Translate the log of an exp, a sigmoid or a sum of exps without overflow or underflow.

        PyTensor stabilizes these patterns only when it compiles a graph. The result is ``None``
        for any other node.
        """
        if not isinstance(node.op, Elemwise) or type(node.op.scalar_op) is not ps.Log:
            return None
        (argument,) = node.inputs
        op_class = get_op_class(argument)
        if op_class is ps.Exp:
            return self(argument.owner.inputs[0])
        if op_class is ps.Sigmoid:
            logits = self(argument.owner.inputs[0])
            return map_elementwise(lambda logit: -ex.apply_elementwise("softplus", -logit), logits)

        # Match ln Σ exp, where the sum is over axes (Sum) or over several operands (Add).
        total = argument
        if op_class is DimShuffle and get_op_class(argument.owner.inputs[0]) is Sum:
            if argument.owner.op.is_transpose:
                return None
            total = argument.owner.inputs[0]  # a sum with keepdims=True
        if get_op_class(total) not in (Sum, ps.Add):
            return None
        summands = total.owner.inputs
        if any(get_op_class(summand) is not ps.Exp for summand in summands):
            return None
        exponents = [self(summand.owner.inputs[0]) for summand in summands]
        if get_op_class(total) is ps.Add:
            stacked = rearrange_elements(
                lambda *arrays: np.stack(np.broadcast_arrays(*arrays)), *exponents
            )
            return log_sum_exp(stacked, [0])
        return ShapedExpr(log_sum_exp(exponents[0], total.owner.op.axis).flat, self(argument).shape)


def _is_random(node: Any) -> bool:
    """Return whether ``node``, which may be ``None``, draws random values."""
    return node is not None and isinstance(node.op, RandomVariable | MeasurableOp)


def _get_root_value(variable: Any) -> Any:
    """Return the value of a constant, or the current value of a shared variable."""
    if isinstance(variable, Constant):
        return variable.data
    if isinstance(variable, SharedVariable):
        return variable.get_value()
    raise ModelError(f"the input {variable} is neither a variable of the model nor pm.Data")


def _unwrap_constant(value: Any, variable: Any) -> Any:
    """Convert the ``value`` of ``variable`` to a NumPy array if it is a constant graph."""
    if not isinstance(value, ShapedExpr) or value.flat.op != "constant":
        return value
    array = value.flat.detail.reshape(value.shape)
    return array if variable.dtype.startswith("float") else array.astype(variable.dtype)


def _build_external_outputs(node: Any, values: list[Any]) -> list[ShapedExpr]:
    """Wrap each output of ``node`` as an external operation of its symbolic inputs."""
    arguments = [value.flat for value in values if isinstance(value, ShapedExpr)]
    inputs, outputs, shapes = isolate_node(node, values)
    return [
        ShapedExpr(ex.apply_external(PyTensorOperation(inputs, output, shape), arguments), shape)
        for output, shape in zip(outputs, shapes, strict=True)
    ]
