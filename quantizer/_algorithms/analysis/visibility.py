"""The values of a tensor that its readers can tell apart. Codes beyond them are wasted."""

import math

from quantizer._graph import Graph, Node, Tensor
from quantizer._numerics import Array
from quantizer._numerics.qparams import Range
from quantizer._ops.integer import fused_activation
from quantizer._ops.layout import RESHAPES
from quantizer._passes.editing import is_plain_float
from quantizer._passes.families import LAYOUT

Bounds = tuple[Array | float, Array | float]  # Numbers, or one for each channel.

LOGISTIC_REACH = math.log(2**9)  # From here on, an 8-bit LOGISTIC gives its first or last code.
EVERYTHING = Range(-math.inf, math.inf)
_FLAT_OUTSIDE = {
    "HARD_SWISH": Range(-3, math.inf),
    "GELU": Range(-4, math.inf),
    "ELU": Range(-7, math.inf),
    "RELU": Range(0, math.inf),
    "RELU6": Range(0, 6),
    "RELU_0_TO_1": Range(0, 1),
    "RELU_N1_TO_1": Range(-1, 1),
    "LOGISTIC": Range(-LOGISTIC_REACH, LOGISTIC_REACH),
    "TANH": Range(-LOGISTIC_REACH / 2, LOGISTIC_REACH / 2),
}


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
    return node.op in RESHAPES and node.input(0).shape[-1:] == node.output.shape[-1:]


def _flat_outside(graph: Graph, node: Node) -> Range:
    if node.op in LAYOUT and graph.consumer_count(node.output) == 1 and node.output.consumers:
        return _flat_outside(graph, node.output.consumers[0])
    return _FLAT_OUTSIDE.get(node.op, EVERYTHING)


def gate_of(product: Node, tensor: Tensor) -> list[Node]:
    """The operators of `gate` in a product `tensor * gate(tensor)`, where the gate works value by value."""
    others = [t for t in product.present_inputs if t is not tensor] if product.op == "MUL" else []
    path: list[Node] = []
    source = others[0] if len(others) == 1 else None
    while source is not tensor:
        node = source.producer if source else None
        if node is None or len(path) == 2 or not (node.op == "LOGISTIC" or _is_channel_scaling(node)):
            return []
        path.insert(0, node)
        source = node.input(0)
    return path


def _is_channel_scaling(node: Node) -> bool:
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
        shut = -LOGISTIC_REACH - 0.5  # Where the first code, which is zero, begins.
    elif activation and activation.bounds.low == 0:
        shut = 0.0
    else:
        return None
    if first.op == "LOGISTIC":
        return shut
    weights, bias = first.input(1).value.ravel(), first.optional_input(2)
    return (shut - (bias.value.ravel() if bias else 0)) / weights if (weights > 0).all() else None
