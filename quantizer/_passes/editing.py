"""Small edits and questions that several rewrites share."""

from collections.abc import Container

import numpy as np

from quantizer._graph import Buffer, Graph, Node, Tensor
from quantizer._numerics import Array, DType, Shape

_INT32_CODE = 2  # In the schema.


def private_producer(graph: Graph, tensor: Tensor, ops: Container[str]) -> Node | None:
    """The node behind a tensor, if it is one of `ops` and nothing else needs what it computes."""
    node = tensor.producer
    return node if node and node.op in ops and graph.consumer_count(tensor) == 1 else None


def same_encoding(one: Tensor, other: Tensor) -> bool:
    return (one.dtype, one.qparams) == (other.dtype, other.qparams)


def is_plain_float(tensor: Tensor) -> bool:
    """A constant that is neither compressed nor sparse."""
    return tensor.is_constant and tensor.dtype is DType.FLOAT32 and tensor.sparsity is None


def floats_in(buffer: Buffer, shape: Shape) -> Array:
    return Tensor("", DType.FLOAT32, shape, buffer=buffer).value


def bypass(graph: Graph, node: Node, source: Tensor) -> bool:
    """Remove a node whose output equals `source`. An output of the graph keeps its tensor and name."""
    result, producer = node.output, source.producer
    if result not in graph.outputs:
        graph.redirect_uses(result, source)
        graph.remove(node)
        return True
    if producer is None or source in graph.outputs:
        return False  # Both have names that callers know, so some operator must lie between them.
    graph.remove(node)
    graph.rewire(producer, outputs=[result if tensor is source else tensor for tensor in producer.outputs])
    graph.redirect_uses(source, result)
    return True


def replace_node(graph: Graph, old: Node, *new: Node) -> None:
    for node in new:
        graph.add(node, before=old)
    graph.remove(old)


def integer_constant(name: str, values: Shape) -> Tensor:
    return Tensor.constant(name, np.array(values, np.int32), DType.INT32)


def shape_node(source: Tensor, name: str) -> Node:
    sizes = Tensor(name, DType.INT32, (len(source.shape),))
    return Node("SHAPE", (source,), (sizes,), {"out_type": _INT32_CODE})


def reshape_node(source: Tensor, target: Tensor, dimensions: Shape) -> Node:
    return Node("RESHAPE", (source, integer_constant(f"{target.name}/shape", dimensions)), (target,))
