"""Takes the TRANSPOSE in front of a classifier's dense layer into that layer's weights."""

import math
from collections.abc import Container

from quantizer._graph import Buffer, Graph
from quantizer._passes.editing import private_producer, same_encoding
from quantizer._passes.layout.forms import inverse, stored_constant
from quantizer._passes.shapes import KnownShapes


def absorb_into_dense(graph: Graph, shared: Container[Buffer]) -> bool:
    """x -> TRANSPOSE -> RESHAPE(flat) -> DENSE(W)    =>    x -> RESHAPE(flat) -> DENSE(W, reordered)"""
    changed = False
    for node in graph.nodes:
        flatten = (
            private_producer(graph, node.input(0), ("RESHAPE",)) if node.op == "FULLY_CONNECTED" else None
        )
        mover = flatten and private_producer(graph, flatten.input(0), ("TRANSPOSE",))
        if not (
            flatten and mover and mover.input(1).is_constant and same_encoding(mover.input(0), mover.output)
        ):
            continue
        weights, sizes = stored_constant(node.input(1)), KnownShapes(graph).dimensions(mover.output)
        if not weights or not sizes or min(sizes[1:], default=-1) < 0 or node.options.get("weights_format"):
            continue
        order = tuple((mover.input(1).value % len(sizes)).tolist())
        is_own = len(weights.uses) == len(node.input(1).uses) == 1 and weights.buffer not in shared
        has_layout = weights.sparsity or weights.scale_tensors or (weights.qparams and weights.qparams.axis)
        if order[0] or not is_own or has_layout or weights.shape[1:] != (math.prod(sizes[1:]),):
            continue
        old = weights.buffer
        assert old
        weights.buffer = Buffer.of(
            weights.value.reshape(-1, *sizes[1:]).transpose(inverse(order)), weights.dtype
        )
        weights.buffer.trained = old.trained
        graph.set_input(flatten, 0, mover.input(0))
        flatten.output.name += "/reordered"
        changed = True
    return changed
