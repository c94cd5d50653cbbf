"""Merges the Focus layer of YOLOv5 and YOLOX into its convolution. Fast runtimes refuse strided slices."""

import math

import numpy as np

from quantizer._graph import Graph, Node, Tensor
from quantizer._numerics import Array, DType
from quantizer._ops import UnsupportedError, definition_of
from quantizer._ops.window import VALID_PADDING
from quantizer._passes.editing import integer_constant, is_plain_float
from quantizer._passes.shapes import KnownShapes

_BLOCK = 2
_STEPS = ("stride_h", "stride_w", "dilation_h_factor", "dilation_w_factor")
_ORDERS = ((0, 1, 2, 3), (0, 2, 3, 1))  # From the image's own layout to NHWC.


def merge_focus(graph: Graph) -> bool:
    """x -> 4 x STRIDED_SLICE -> CONCAT -> CONV_2D(3 x 3)    =>    x -> CONV_2D(6 x 6, stride 2)"""
    changed = False
    for node in graph.nodes:
        if node.op == "CONV_2D" and _is_plain(node) and (found := _slicing(graph, node.input(0))):
            image, movers = found
            shape = KnownShapes(graph).static(image)
            if shape and len(shape) == 4 and (numbers := _numbered(image, movers)) is not None:
                changed |= any(_merge(graph, node, image, order, numbers) for order in _ORDERS)
    return changed


def _is_plain(layer: Node) -> bool:
    weights = layer.input(1)
    is_own = (
        is_plain_float(weights) and len(weights.uses) == 1 and not (weights.buffer and weights.buffer.trained)
    )
    is_centred = layer.options.get("padding") == VALID_PADDING or all(size % 2 for size in weights.shape[1:3])
    return is_own and is_centred and all(layer.options.get(step, 1) == 1 for step in _STEPS)


def _slicing(graph: Graph, tensor: Tensor) -> tuple[Tensor, list[Node]] | None:
    """The one tensor from which slices, a join and TRANSPOSEs alone make this one, and those operators."""
    last = tensor.producer
    join = last.input(0).producer if last and last.op == "TRANSPOSE" else last
    if not last or not join or join.op != "CONCATENATION" or len(join.inputs) != _BLOCK**2:
        return None
    movers, sources = {join, last}, set()
    for source in join.present_inputs:
        while (node := source.producer) and node.op in ("STRIDED_SLICE", "TRANSPOSE"):
            movers.add(node)
            source = node.input(0)
        sources.add(source)
    image = sources.pop()
    if sources or image.dtype is not DType.FLOAT32 or image.is_constant:
        return None
    if not all(t.is_constant for node in movers - {join} for t in node.present_inputs[1:]):
        return None
    return image, [node for node in graph.nodes if node in movers]


def _numbered(image: Tensor, movers: list[Node]) -> Array | None:
    """For each value of the last operator's result, its place in the image."""
    values = {image: np.arange(math.prod(image.shape)).reshape(image.shape)}
    for node in movers:
        kernel = definition_of(node).kernel
        assert kernel
        try:
            compute = kernel(node)
        except UnsupportedError:
            return None
        operands = (t.value if t.is_constant else values[t] for t in node.present_inputs)
        values[node.output] = np.asarray(compute(*operands))
    return values[movers[-1].output]


def _merge(graph: Graph, layer: Node, image: Tensor, order: tuple[int, ...], numbers: Array) -> bool:
    places = np.arange(math.prod(image.shape)).reshape(image.shape).transpose(order)
    batch, height, width, depth = places.shape
    weights, shape = layer.input(1).value, (batch, height // _BLOCK, width // _BLOCK, depth * _BLOCK**2)
    if (
        height % _BLOCK
        or width % _BLOCK
        or numbers.shape != shape
        or weights.shape[3] != shape[3]
        or not numbers.size
    ):
        return False
    blocks = places.reshape(*shape[:2], _BLOCK, shape[2], _BLOCK, depth).swapaxes(2, 3).reshape(shape)
    channels = np.argsort(numbers[0, 0, 0])[np.argsort(np.argsort(blocks[0, 0, 0]))]
    if not np.array_equal(numbers[..., channels], blocks):
        return False
    count, rows, columns, _ = weights.shape
    spread = weights[..., channels].reshape(count, rows, columns, _BLOCK, _BLOCK, depth).swapaxes(2, 3)
    spread = spread.reshape(count, rows * _BLOCK, columns * _BLOCK, depth)
    if order != _ORDERS[0]:
        moved = image.clone(name=f"{image.name}/channels_last", shape=places.shape, signature=None)
        graph.add(
            Node("TRANSPOSE", (image, integer_constant(f"{moved.name}/order", order)), (moved,)), before=layer
        )
        image = moved
    graph.set_input(layer, 0, image)
    graph.set_input(layer, 1, Tensor.constant(layer.input(1).name, spread, DType.FLOAT32))
    layer.options |= {"stride_h": _BLOCK, "stride_w": _BLOCK}
    return True
