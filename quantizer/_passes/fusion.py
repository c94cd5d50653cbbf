"""Fuses an activation, or arithmetic with a constant, into the layer before it."""

import math
from collections.abc import Container

import numpy as np

from quantizer._graph import Buffer, Graph, Node, Tensor
from quantizer._numerics import Array, DType, Shape
from quantizer._numerics.statistics import MASK_MAGNITUDE
from quantizer._ops import OPERATORS, Trait, definition_of, operators_with
from quantizer._ops.integer import Activation
from quantizer._passes.editing import bypass, is_plain_float, private_producer, replace_node, reshape_node
from quantizer._passes.shapes import KnownShapes

_LAYERS = tuple(name for name, operator in OPERATORS.items() if operator.weights)
_TAKES_ACTIVATION = (*_LAYERS, "ADD", "SUB", "MUL", "MAX_POOL_2D", "AVERAGE_POOL_2D")
_RESHAPES = operators_with(Trait.RESHAPES)
_ARITHMETIC = {"MUL": (0, 1), "ADD": (0, 1), "SUB": (0,)}  # With the positions that the layer may have.


def _bare_producer(graph: Graph, tensor: Tensor, ops: Container[str]) -> Node | None:
    node = private_producer(graph, tensor, ops)
    is_bare = node and tensor.dtype is DType.FLOAT32 and not node.options.get("fused_activation_function")
    return node if is_bare else None


def _takes_activation_of(layer: Node, node: Node) -> bool:
    """LiteRT's GPU delegate refuses a TRANSPOSE_CONV with an activation, which CMSIS-NN ignores."""
    clamps = node.op in Activation.__members__ or node.options.get("fused_activation_function")
    return not (clamps and layer.op == "TRANSPOSE_CONV")


def _set_activation(node: Node, activation: int) -> None:
    node.options["fused_activation_function"] = activation
    if node.op == "TRANSPOSE_CONV":  # Its version depends on having a bias.
        node.version = max(node.version or 1, definition_of(node).version_for(node))


def _hand_back_name(graph: Graph, source: Tensor, result: Tensor) -> None:
    """The layer now computes what `result` held. A name must keep standing for the same values."""
    if result in graph.outputs:
        source.name = f"{result.name}/fused"
    else:
        source.name, result.name = result.name, f"{result.name}/reshaped"


def fuse_activations(graph: Graph) -> bool:
    """CONV_2D -> RELU    =>    CONV_2D(relu)"""
    changed = False
    for node in graph.nodes:
        if node.op in Activation.__members__ and (
            layer := _bare_producer(graph, node.input(0), _TAKES_ACTIVATION)
        ):
            # With marks it is part of a dequantization, which must stay recognizable.
            if layer.marks or not _takes_activation_of(layer, node):
                continue
            _set_activation(layer, Activation[node.op])
            _hand_back_name(graph, node.input(0), node.output)
            changed |= bypass(graph, node, node.input(0))
    return changed


def fuse_constant_arithmetic(graph: Graph, shared: Container[Buffer]) -> bool:
    """Compressed weights are never changed, and weights that are `shared` are never copied.

    CONV_2D(w, b) -> MUL(c)    =>    CONV_2D(w * c, b * c)
    CONV_2D(w, b) -> ADD(c)    =>    CONV_2D(w, b + c)
    """
    shapes, changed = KnownShapes(graph), False
    for node in graph.nodes:
        for position in _ARITHMETIC.get(node.op, ()):
            source, constant = node.input(position), node.input(1 - position)
            layer = _bare_producer(graph, source, _LAYERS)
            if layer is None or not is_plain_float(constant) or not _takes_activation_of(layer, node):
                continue
            # A constant of higher rank adds axes of 1, and a RESHAPE has to take that over.
            adds_axes, dimensions = (
                len(constant.shape) > len(source.shape),
                shapes.as_reshape_operand(node.output),
            )
            if (adds_axes and dimensions is None) or not _fold_into(
                graph, layer, node.op, constant.value, shared
            ):
                continue
            _set_activation(layer, node.options.get("fused_activation_function", 0))
            _hand_back_name(graph, source, node.output)
            if adds_axes and dimensions is not None:
                replace_node(graph, node, reshape_node(source, node.output, dimensions))
            else:
                bypass(graph, node, source)
            changed = True
            break
    return changed


def fuse_through_reshapes(graph: Graph, shared: Container[Buffer]) -> bool:
    """A Conv1D, or a projection into attention heads, has a RESHAPE before its bias and activation.

    CONV_2D(w, b) -> RESHAPE -> ADD(c, relu)    =>    CONV_2D(w, b + c, relu) -> RESHAPE
    """
    shapes, changed = KnownShapes(graph), False
    for node in graph.nodes:
        is_activation = node.op in Activation.__members__
        for position in (0,) if is_activation else _ARITHMETIC.get(node.op, ()):
            source = node.input(position)
            reshape = private_producer(graph, source, _RESHAPES)
            layer = reshape and _bare_producer(graph, reshape.input(0), _LAYERS)
            if layer is None or layer.marks or not _takes_activation_of(layer, node):
                continue
            if not is_activation:
                row = _as_row(node.input(1 - position), shapes.dimensions(source), layer.output.shape[-1:])
                if row is None or not _fold_into(graph, layer, node.op, row, shared):
                    continue
            activation = (
                Activation[node.op] if is_activation else node.options.get("fused_activation_function", 0)
            )
            _set_activation(layer, activation)
            layer.output.name = f"{node.name}/unshaped"
            _hand_back_name(graph, source, node.output)
            bypass(graph, node, source)
            changed = True
            break
    return changed


def _as_row(constant: Tensor, dimensions: Shape | None, channels: Shape) -> Array | None:
    """Its value for each channel, if it varies only along the last axes, into which those were reshaped."""
    if dimensions is None or not is_plain_float(constant) or len(constant.shape) > len(dimensions):
        return None
    if constant.value.size == 1:
        return constant.value.reshape(1)
    for count in range(1, len(dimensions) + 1):
        axes, own = dimensions[-count:], constant.shape[-count:]
        fits = all(size in (1, axis) for size, axis in zip(own[::-1], axes[::-1], strict=False))
        if (
            -1 not in axes
            and (math.prod(axes),) == channels
            and fits
            and math.prod(own) == constant.value.size
        ):
            return np.broadcast_to(constant.value.reshape(own), axes).reshape(-1)
    return None


def _fold_into(graph: Graph, layer: Node, op: str, values: Array, shared: Container[Buffer]) -> bool:
    roles = definition_of(layer).weights
    assert roles is not None
    weights, bias = layer.input(roles.position), layer.optional_input(roles.bias_position)
    if len(weights.shape) <= roles.channel_axis or (bias and not is_plain_float(bias)):
        return False
    channels = weights.shape[roles.channel_axis]
    is_per_channel = values.size in (1, channels) and math.prod(values.shape[:-1]) == 1
    if not is_per_channel or not np.abs(values).max() < MASK_MAGNITUDE:  # A mask must stay visible.
        return False
    row = np.broadcast_to(values.reshape(-1), channels)
    offsets = bias.value.reshape(-1) if bias else np.zeros(channels, np.float32)

    if op == "MUL":
        if not is_plain_float(weights) or len(weights.uses) > 1 or weights.buffer in shared:
            return False
        factors = row.reshape(-1, *[1] * (len(weights.shape) - 1 - roles.channel_axis))
        graph.set_input(
            layer, roles.position, Tensor.constant(weights.name, weights.value * factors, DType.FLOAT32)
        )
        if bias is None:
            return True
    offsets = {"MUL": np.multiply, "ADD": np.add, "SUB": np.subtract}[op](offsets, row)
    graph.set_input(layer, roles.bias_position, Tensor.constant(f"{layer.name}/bias", offsets, DType.FLOAT32))
    return True
