"""Changes to the list of operators that keep every output byte, and save time or memory."""

from collections import Counter
from dataclasses import replace

import numpy as np

from quantizer._firmware.flatten import Listing
from quantizer._firmware.geometry import StoredShapes
from quantizer._firmware.tables import tabulate
from quantizer._graph import Node, Tensor
from quantizer._numerics import QParams
from quantizer._ops import Trait, has_trait
from quantizer._runtime.schedule.lowering import lower

_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")
_WITH_EFFECTS = ("COPY", "LABEL", "JUMP")


def rewrite(listing: Listing) -> Listing:
    nodes = [lowered for node in listing.nodes for lowered in _lower(_single_channel_as_convolution(node))]
    nodes = _mark_shared_weights(_fuse_pads(tabulate(nodes, listing.outputs)))
    return _without_dead_code(replace(listing, nodes=nodes))


def is_view(node: Node) -> bool:
    """Whether its output is its input's bytes under another shape."""
    return has_trait(node, Trait.RESHAPES) and not node.input(0).is_constant


def _lower(node: Node) -> list[Node]:
    """The runtime's lowering, but for that of a resize, which would store an image of int32."""
    return [node] if node.op == "RESIZE_BILINEAR" else lower(node, StoredShapes())


def _single_channel_as_convolution(node: Node) -> Node:
    """DEPTHWISE_CONV_2D of one channel    =>    CONV_2D"""
    if node.op != "DEPTHWISE_CONV_2D" or node.input(0).shape[3] != 1:
        return node
    weights = node.input(1)
    params = QParams.of(weights.dtype, weights.params.scales) if weights.is_quantized else None
    if params and any(weights.params.zero_points):
        return node
    filters = Tensor.constant(weights.name, weights.value.transpose(3, 1, 2, 0), weights.dtype, params)
    inputs = node.input(0), filters, *node.inputs[2:]
    return node.clone(op="CONV_2D", inputs=inputs, extras={"origin": node})


def _fuse_pads(nodes: list[Node]) -> list[Node]:
    """PAD(rows and columns) -> convolution    =>    convolution, which fills in the border as it goes"""
    pads: dict[Tensor, Node] = {}
    fused = []
    for node in nodes:
        if node.op == "LABEL":
            pads.clear()  # A loop keeps alive only what it was given, which is the padded image.
        elif _pads_image(node):
            pads[node.output] = node
        if node.op in _CONVOLUTIONS and (pad := pads.get(node.input(0))):
            extras = node.extras | {"padding": pad.input(1).value[1:3].tolist()}
            node = node.clone(inputs=(pad.input(0), *node.inputs[1:]), extras=extras)
        fused.append(node)
    return fused


def _pads_image(node: Node) -> bool:
    if node.op != "PAD" or len(node.output.shape) != 4:
        return False
    source = node.input(0)
    return (
        source.qparams == node.output.qparams
        and 0 not in source.shape
        and not np.any(node.input(1).value[::3])
    )


def _mark_shared_weights(nodes: list[Node]) -> list[Node]:
    weights = {
        node: node.input(1).value.tobytes() for node in nodes if node.op in ("CONV_2D", "FULLY_CONNECTED")
    }
    uses = Counter(weights.values())
    return [
        node.clone(extras=node.extras | {"shares_weights": True})
        if uses[weights.get(node, b"")] > 1
        else node
        for node in nodes
    ]


def _without_dead_code(listing: Listing) -> Listing:
    needed, kept = set(listing.outputs), []
    for node in reversed(listing.nodes):
        has_effect = node.op in _WITH_EFFECTS or any(tensor.is_variable for tensor in node.present_inputs)
        if has_effect or needed.intersection(node.outputs):
            needed.update(node.present_inputs)
            kept.append(node)
    return replace(listing, nodes=kept[::-1])
