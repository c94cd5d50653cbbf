"""The values of a tensor that its readers can tell apart. Quantized values beyond them are wasted."""

import math

from quantizer._graph import Graph, Node, Tensor
from quantizer._numerics import Array
from quantizer._numerics.qparams import Range
from quantizer._ops import Trait, definition_of, has_trait
from quantizer._ops.curves import LOGISTIC_REACH
from quantizer._ops.definition import EVERYTHING
from quantizer._ops.integer import fused_activation
from quantizer._passes.editing import is_plain_float

GATE_SHUT = -LOGISTIC_REACH - 0.5  # Where a LOGISTIC's first code, which is zero, begins.

Bounds = tuple[Array | float, Array | float]  # Numbers, or one for each channel.


def visible_bounds(graph: Graph, tensor: Tensor) -> Bounds:
    readers = tensor.consumers
    if tensor in graph.outputs or not readers:
        return EVERYTHING
    if (floor := _closing_point(graph, tensor)) is not None:
        return floor, math.inf
    spans = [_flat_outside(graph, reader) for reader in readers]
    return min(span.low for span in spans), max(span.high for span in spans)


def softmax_behind(graph: Graph, tensor: Tensor) -> Node | None:
    """The SOFTMAX that alone reads a tensor, with its last axis as it is."""
    while graph.consumer_count(tensor) == 1 and tensor.consumers:
        (node,) = tensor.consumers
        if node.op == "SOFTMAX":
            return node
        if not keeps_channels(node):
            break
        tensor = node.output
    return None


def keeps_channels(node: Node) -> bool:
    return has_trait(node, Trait.RESHAPES) and node.input(0).shape[-1:] == node.output.shape[-1:]


def _flat_outside(graph: Graph, node: Node) -> Range:
    moves = has_trait(node, Trait.LAYOUT) or node.op == "CONCATENATION"
    if moves and graph.consumer_count(node.output) == 1 and node.output.consumers:
        return _flat_outside(graph, node.output.consumers[0])
    return definition_of(node).flat_outside


def gate_of(product: Node, tensor: Tensor) -> list[Node]:
    """The operators of `gate` in a product `tensor * gate(tensor)`, where the gate works value by value."""
    others = [t for t in product.present_inputs if t is not tensor] if product.op == "MUL" else []
    path: list[Node] = []
    source = others[0] if len(others) == 1 else None
    while source is not tensor:
        node = source.producer if source else None
        if node is None or len(path) == 2 or not (node.op == "LOGISTIC" or is_channel_scaling(node)):
            return []
        path.insert(0, node)
        source = node.input(0)
    return path


def is_channel_scaling(node: Node) -> bool:
    return (
        node.op == "DEPTHWISE_CONV_2D"
        and node.input(1).shape == (1, 1, 1, node.input(0).shape[-1])
        and node.input(0).shape == node.output.shape
        and all(map(is_plain_float, node.present_inputs[1:]))
    )


def _closing_point(graph: Graph, tensor: Tensor) -> Array | float | None:
    """Below this, the gate of a tensor that is only read as `tensor * gate(tensor)` is shut."""
    readers = tensor.consumers
    path = gate_of(readers[0], tensor) or gate_of(readers[-1], tensor)
    if len(readers) != 2 or not path or any(graph.consumer_count(node.output) != 1 for node in path):
        return None
    first, activation = path[0], fused_activation(path[-1])
    if path[-1].op == "LOGISTIC":
        shut = GATE_SHUT
    elif activation and activation.bounds.low == 0:
        shut = 0.0
    else:
        return None
    if first.op == "LOGISTIC":
        return shut
    weights, bias = first.input(1).value.ravel(), first.optional_input(2)
    return (shut - (bias.value.ravel() if bias else 0)) / weights if (weights > 0).all() else None
