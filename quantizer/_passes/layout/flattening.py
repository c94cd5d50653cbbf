"""Takes the TRANSPOSE in front of a classifier's dense layer into that layer's weights."""

import math
from collections.abc import Container

from quantizer._graph import Buffer, Graph, Node, Tensor
from quantizer._ops import Trait, has_trait
from quantizer._passes.editing import integer_constant, private_producer, same_encoding
from quantizer._passes.layout.forms import inverse, permuted, stored_constant
from quantizer._passes.shapes import KnownShapes


def absorb_into_dense(graph: Graph, shared: Container[Buffer]) -> bool:
    """It adds the opposite TRANSPOSE, and `push_transposes` then cancels the two.

    TRANSPOSE -> TANH -> RESHAPE(flat) -> DENSE(W)    =>    TANH -> RESHAPE(flat) -> DENSE(W, reordered)
    """
    changed = False
    for node in (node for node in graph.nodes if node.op == "FULLY_CONNECTED"):
        flatten = private_producer(graph, node.input(0), ("RESHAPE",))
        if not flatten or not (mover := _transpose_before(graph, flatten)):
            continue
        source, weights = flatten.input(0), stored_constant(node.input(1))
        sizes, order = KnownShapes(graph).dimensions(source), mover.input(1).value.tolist()
        if not (weights and weights.buffer and sizes) or node.options.get("weights_format"):
            continue
        is_own = len(weights.uses) == len(node.input(1).uses) == 1 and weights.buffer not in shared
        has_layout = weights.sparsity or weights.scale_tensors or (weights.qparams and weights.qparams.axis)
        keeps_batch = order[:1] == [0] and sorted(order) == list(range(len(sizes))) and -1 not in sizes[1:]
        if not is_own or has_layout or not keeps_batch or weights.shape[1:] != (math.prod(sizes[1:]),):
            continue
        back, trained = inverse(tuple(order)), weights.buffer.trained
        weights.buffer = Buffer.of(weights.value.reshape(-1, *sizes[1:]).transpose(back), weights.dtype)
        weights.buffer.trained = trained
        signature = source.signature and permuted(source.signature, back)
        moved = source.clone(
            name=f"{source.name}/reordered", shape=permuted(source.shape, back), signature=signature
        )
        graph.add(
            Node("TRANSPOSE", (source, integer_constant(f"{moved.name}/order", back)), (moved,)),
            before=flatten,
        )
        graph.set_input(flatten, 0, moved)
        flatten.output.name += "/reordered"
        changed = True
    return changed


def _transpose_before(graph: Graph, flatten: Node) -> Node | None:
    """The only one that it reads, through an activation at most, if nothing else needs their results."""
    between, movers, pending = {flatten}, set[Node](), [flatten.input(0)]
    tensors: set[Tensor] = set()
    while pending:
        tensors.add(tensor := pending.pop())
        node = tensor.producer
        if (
            node
            and node.op == "TRANSPOSE"
            and node.input(1).is_constant
            and same_encoding(node.input(0), tensor)
        ):
            movers.add(node)
        elif not (node and has_trait(node, Trait.ELEMENTWISE) and tensor.shape == flatten.input(0).shape):
            return None
        elif node not in between:
            between.add(node)
            pending += [t for t in node.present_inputs if not (t.is_constant and math.prod(t.shape) == 1)]
    is_private = all(t not in graph.outputs and between.issuperset(t.consumers) for t in tensors)
    return movers.pop() if len(movers) == 1 and is_private else None
