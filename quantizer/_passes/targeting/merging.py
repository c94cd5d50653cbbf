"""Several operators that become one. Each function gives those that it removed, with the heir of each."""

import math
from collections.abc import Callable

from quantizer._graph import Graph, Node, Tensor
from quantizer._passes.dequantization import is_pure
from quantizer._passes.dilation import merge_blocks
from quantizer._passes.editing import integer_constant
from quantizer._passes.targeting.shapes import sized_while_running
from quantizer._targets import Target, violation_of

Heirs = dict[Node, Node]


def merge_as_compiler(graph: Graph, target: Target) -> Heirs:
    """What the target's own compiler does before it places operators."""
    merges: dict[str, Callable[[Graph, Callable[[Node], bool]], Heirs]]
    merges = {"blocked_convolutions": merge_blocks, "reshape_sizes": _drop_computed_sizes}
    heirs: Heirs = {}
    for name in target.compiler_merges:
        heirs |= merges[name](graph, lambda node: not violation_of(target, node))
    return heirs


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
