"""Refuses an operator whose operands cannot be right, before a pass or a native kernel reaches for them."""

import math

from quantizer._errors import ModelError
from quantizer._graph import Model, Node
from quantizer._numerics import DType
from quantizer._ops import OPERATORS, Operator, Trait, UnsupportedError
from quantizer._ops.control import CALLS, call_passages
from quantizer._ops.recurrent.companions import check_companions

_OPTIONAL = {"RESHAPE": 1, "RMS_NORM": 2, "PAD": 2, "PADV2": 2}  # Besides biases.
_LARGE = 2**25  # Elements.


def check_operands(model: Model) -> None:
    for node in model.nodes():
        definition = OPERATORS.get(node.op)
        check_companions(node)
        if node.op in (*CALLS, "CALL_ONCE"):
            _check_call(node)
        elif node.op == "VAR_HANDLE" and node.output.dtype not in (DType.RESOURCE, DType.INT32):
            raise ModelError(f"{node} gives a handle, and not {node.output.dtype}")
        elif definition and (definition.kernel or definition.constraint):
            _check_presence(node, definition)
            _check_large_shapes(node, definition)


def _check_call(node: Node) -> None:
    if not node.bodies:
        raise ModelError(f"{node} names no subgraph")
    if node.op == "WHILE":
        condition = node.bodies.get("cond_subgraph_index")
        if not condition or len(condition[0].outputs) != 1:
            raise ModelError(f"{node} has no condition with one output")
    list(call_passages(node))  # It raises if the subgraphs do not fit.


def _check_presence(node: Node, definition: Operator) -> None:
    roles = definition.weights
    optional = roles.bias_position if roles else _OPTIONAL.get(node.op)
    needed = () if definition.has(Trait.RECURRENT) else range(len(node.inputs))
    for position in sorted({0, *needed} - {optional}):
        node.input(position)  # It raises.
    if not node.outputs:
        raise ModelError(f"{node} has no output")
    if roles:
        weights = node.input(roles.position)
        if weights.is_constant and len(weights.shape) <= max(roles.channel_axis, 1):
            raise ModelError(f"{node} cannot have weights of the shape {list(weights.shape)}")


def _check_large_shapes(node: Node, definition: Operator) -> None:
    """Stored shapes are often stale, and that does no harm until LiteRT sets aside memory for a vast one."""
    computed = [tensor for tensor in (*node.present_inputs, node.output) if not tensor.is_constant]
    if not definition.shape or all(math.prod(tensor.shape) < _LARGE for tensor in computed):
        return
    if not all(tensor.shape and -1 not in tensor.dimensions for tensor in computed):
        return
    try:
        expected = definition.shape(node, [tensor.shape if tensor else () for tensor in node.inputs])
    except (UnsupportedError, ModelError):
        return  # The shape depends on values.
    except (ValueError, IndexError, KeyError, ZeroDivisionError):
        shapes = ", ".join(str(list(tensor.shape)) for tensor in node.present_inputs[:3])
        raise ModelError(f"{node} cannot take inputs of the shapes {shapes}") from None
    if math.prod(node.output.shape) > math.prod(expected) + _LARGE:
        raise ModelError(f"{node} gives the shape {list(expected)}, and not {list(node.output.shape)}")
