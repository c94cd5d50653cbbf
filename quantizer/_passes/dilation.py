"""TensorFlow writes a dilated convolution as a plain one on rows that were moved into the batch.

SPACE_TO_BATCH_ND(block) -> CONV_2D -> BATCH_TO_SPACE_ND    =>    CONV_2D(dilation = block)

A Conv1D has a reshape on each side of its CONV_2D, and keeps them.
"""

from collections.abc import Callable, Container

import numpy as np

from quantizer._graph import Graph, Node, Tensor
from quantizer._numerics import DType, Shape
from quantizer._ops import Trait, operators_with
from quantizer._ops.window import SAME_PADDING, VALID_PADDING
from quantizer._passes.editing import private_producer, replace_node, reshape_node, same_encoding
from quantizer._targets import operands as of

_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")
_RESHAPES = operators_with(Trait.RESHAPES)
_PLANE = ({"SPACE_TO_BATCH_ND"}, _CONVOLUTIONS)
_LINE = ({"SPACE_TO_BATCH_ND"}, _RESHAPES, _CONVOLUTIONS, _RESHAPES)


def dilate_convolutions(graph: Graph) -> bool:
    return bool(merge_blocks(graph, lambda node: True, with_lines=True))


def merge_blocks(
    graph: Graph, is_taken: Callable[[Node], bool], *, with_lines: bool = False
) -> dict[Node, Node]:
    """Gives the operators that it removed, each with the convolution that took its place."""
    heirs: dict[Node, Node] = {}
    for last in graph.nodes:
        if last.op != "BATCH_TO_SPACE_ND":
            continue
        chain = _chain(graph, last, _PLANE) or (_chain(graph, last, _LINE) if with_lines else [])
        if chain and (nodes := _dilated(chain)) and all(map(is_taken, nodes)):
            replace_node(graph, last, *nodes)
            for node in chain[:-1]:
                graph.remove(node)
            heirs |= dict.fromkeys(chain, next(node for node in nodes if node.op in _CONVOLUTIONS))
    return heirs


def _chain(graph: Graph, last: Node, kinds: tuple[Container[str], ...]) -> list[Node]:
    chain = [last]
    for ops in reversed(kinds):
        if not (node := private_producer(graph, chain[0].input(0), ops)):
            return []
        chain.insert(0, node)
    return chain


def _dilated(chain: list[Node]) -> list[Node]:
    first, layer, last = chain[0], chain[len(chain) // 2], chain[-1]
    block, pads, crops = (of.integers_at(node, at) or [] for node, at in ((first, 1), (first, 2), (last, 2)))
    axes = 2 if len(chain) == 3 else 1
    is_plain = {*of.strides_of(layer), *of.dilations_of(layer)} == {1}
    keeps_codes = all(same_encoding(node.input(0), node.output) for node in chain if node is not layer)
    ranks = len(first.input(0).shape), len(last.output.shape), len(layer.input(1).shape)
    fits = (len(block), len(pads), len(crops), *ranks) == (axes, 2 * axes, 2 * axes, axes + 2, axes + 2, 4)
    if not (is_plain and keeps_codes and fits and block == of.integers_at(last, 1)):
        return []
    margins = [pad - crop for pad, crop in zip(pads, crops, strict=True)]
    if layer.options.get("padding") != VALID_PADDING or min(margins) < 0:
        return []
    if axes == 2:
        return _convolution(layer, first.input(0), last.output, block, margins)

    axis = _added_axis(chain)
    if axis is None or -1 in (*first.input(0).dimensions[1:], *last.output.dimensions[1:]):
        return []
    block.insert(axis - 1, 1)
    margins[2 * axis - 2 : 2 * axis - 2] = 0, 0
    source, result = (_with_axis(tensor, axis) for tensor in (first.input(0), last.output))
    return [
        reshape_node(first.input(0), source, source.dimensions),
        *_convolution(layer, source, result, block, margins),
        reshape_node(result, last.output, last.output.dimensions),
    ]


def _inserted(shape: Shape, axis: int) -> Shape:
    return (*shape[:axis], 1, *shape[axis:])


def _added_axis(chain: list[Node]) -> int | None:
    """The height or width of 1 that the first reshape adds and the second takes away."""
    first, _, layer, narrowing, _ = chain
    pairs = (first.output, layer.input(0)), (narrowing.output, layer.output)
    for axis in (1, 2):
        if of.window_of(layer)[axis - 1] == 1 and all(
            _inserted(line.dimensions, axis) == plane.dimensions for line, plane in pairs
        ):
            return axis
    return None


def _with_axis(tensor: Tensor, axis: int) -> Tensor:
    signature = tensor.signature and _inserted(tensor.signature, axis)
    return Tensor(
        f"{tensor.name}/plane", tensor.dtype, _inserted(tensor.shape, axis), signature, tensor.qparams
    )


def _convolution(
    layer: Node, source: Tensor, result: Tensor, block: list[int], margins: list[int]
) -> list[Node]:
    """What is padded, less what is cropped, becomes the layer's own padding, or else a PAD."""
    options = layer.options | {"dilation_h_factor": block[0], "dilation_w_factor": block[1]}
    spans = [(size - 1) * step for size, step in zip(of.window_of(layer), block, strict=True)]
    padding = []
    if margins == [side for span in spans for side in (span // 2, span - span // 2)]:
        options["padding"] = SAME_PADDING
    elif any(margins):
        padding = [_pad(source, [0, 0, *margins, 0, 0], f"{layer.name}/padded")]
    inputs = padding[0].output if padding else source, *layer.inputs[1:]
    return [*padding, layer.clone(inputs=inputs, outputs=(result,), options=options, version=None)]


def _pad(source: Tensor, margins: list[int], name: str) -> Node:
    pairs = np.array(margins, np.int32).reshape(4, 2)
    grown = tuple((source.shape + pairs.sum(axis=1)).tolist())
    signature = source.signature and tuple(
        -1 if old < 0 else new for old, new in zip(source.signature, grown, strict=True)
    )
    result = Tensor(name, source.dtype, grown, signature, source.qparams)
    return Node("PAD", (source, Tensor.constant(f"{name}/margins", pairs, DType.INT32)), (result,))
