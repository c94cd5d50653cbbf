"""Several operators that become one. Each function gives those that it removed, with the heir of each."""

import math
from collections.abc import Callable

import numpy as np

from quantizer._graph import Graph, Node, Tensor
from quantizer._numerics import DType
from quantizer._ops.window import SAME_PADDING, VALID_PADDING
from quantizer._passes.dequantization import is_pure
from quantizer._passes.editing import integer_constant, private_producer, replace_node, same_encoding
from quantizer._passes.targeting.shapes import sized_while_running
from quantizer._targets import Target, violation_of
from quantizer._targets import operands as of

Heirs = dict[Node, Node]


def merge_as_compiler(graph: Graph, target: Target) -> Heirs:
    """What the target's own compiler does before it places operators."""
    merges = {"blocked_convolutions": merge_blocks, "reshape_sizes": _drop_computed_sizes}
    heirs: Heirs = {}
    for name in target.compiler_merges:
        heirs |= merges[name](graph, lambda node: not violation_of(target, node))
    return heirs


def merge_blocks(graph: Graph, is_taken: Callable[[Node], bool]) -> Heirs:
    """SPACE_TO_BATCH_ND(block) -> CONV_2D -> BATCH_TO_SPACE_ND    =>    CONV_2D(dilation = block)"""
    heirs: Heirs = {}
    for last in graph.nodes:
        if last.op != "BATCH_TO_SPACE_ND":
            continue
        layer = private_producer(graph, last.input(0), ("CONV_2D", "DEPTHWISE_CONV_2D"))
        first = layer and private_producer(graph, layer.input(0), ("SPACE_TO_BATCH_ND",))
        if layer and first and (dilated := _dilated(first, layer, last)) and all(map(is_taken, dilated)):
            replace_node(graph, last, *dilated)
            graph.remove(layer)
            graph.remove(first)
            heirs |= dict.fromkeys((first, layer, last), dilated[-1])
    return heirs


def _dilated(first: Node, layer: Node, last: Node) -> list[Node]:
    """What is padded, less what is cropped, becomes the layer's own padding, or else a PAD."""
    block, pads, crops = (of.integers_at(node, at) or [] for node, at in ((first, 1), (first, 2), (last, 2)))
    is_plain = {*of.strides_of(layer), *of.dilations_of(layer)} == {1} and layer.options.get(
        "padding"
    ) == VALID_PADDING
    keeps_codes = all(same_encoding(node.input(0), node.output) for node in (first, last))
    fits = (len(block), len(pads), len(crops)) == (2, 4, 4) and block == of.integers_at(last, 1)
    if not (is_plain and keeps_codes and fits):
        return []
    options = layer.options | {"dilation_h_factor": block[0], "dilation_w_factor": block[1]}
    spans = [(size - 1) * step for size, step in zip(of.window_of(layer), block, strict=True)]
    margins = [pad - crop for pad, crop in zip(pads, crops, strict=True)]
    source, padding = first.input(0), []
    if min(margins) < 0 or len(source.shape) != 4:
        return []
    if margins == [side for span in spans for side in (span // 2, span - span // 2)]:
        options["padding"] = SAME_PADDING
    elif any(margins):
        padding = [_pad(source, [0, 0, *margins, 0, 0], f"{first.name}/padded")]
    inputs = padding[0].output if padding else source, *layer.inputs[1:]
    return [*padding, layer.clone(inputs=inputs, outputs=last.outputs, options=options, version=None)]


def _pad(source: Tensor, margins: list[int], name: str) -> Node:
    pairs = np.array(margins, np.int32).reshape(4, 2)
    grown = tuple((source.shape + pairs.sum(axis=1)).tolist())
    signature = source.signature and tuple(
        -1 if old < 0 else new for old, new in zip(source.signature, grown, strict=True)
    )
    result = Tensor(name, source.dtype, grown, signature, source.qparams)
    return Node("PAD", (source, Tensor.constant(f"{name}/margins", pairs, DType.INT32)), (result,))


def _drop_computed_sizes(graph: Graph, is_taken: Callable[[Node], bool]) -> Heirs:
    """RESHAPE(x, PACK(STRIDED_SLICE(SHAPE(x)), 512))    =>    RESHAPE(x, [-1, 512])"""
    heirs: Heirs = {}
    unsettled = set(sized_while_running(graph))
    readers: dict[Tensor, Node] = {}  # For a size or a step towards it, the RESHAPE that needed it.
    for node in reversed(graph.nodes):
        heir = next((readers[tensor] for tensor in node.outputs if tensor in readers), None)
        if heir and is_pure(node) and not any(map(graph.consumer_count, node.outputs)):
            graph.remove(node)
            heirs[node] = heir
            readers |= dict.fromkeys(node.present_inputs, heir)
        elif node not in unsettled and _states_computed_size(node) and is_taken(node):
            readers[node.input(1)] = node
            graph.set_input(node, 1, integer_constant(f"{node.name}/shape", node.output.dimensions))
    return heirs


def _states_computed_size(node: Node) -> bool:
    sizes = node.optional_input(1) if node.op == "RESHAPE" else None
    if sizes is None or sizes.is_constant or node.output.dimensions.count(-1) > 1:
        return False
    follows_batch = (-1 in node.input(0).dimensions) == (-1 in node.output.dimensions)
    return follows_batch and math.prod(node.input(0).shape) == math.prod(node.output.shape)
