"""Returns the columns of one output as several outputs, each of which can then have its own scale.

boxes --+-> CONCAT -> output    =>    boxes -> output/boxes
scores -'                             scores -> output/scores
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from quantizer._graph import Graph, Model, Node, Tensor
from quantizer._ops import Trait, has_trait
from quantizer._passes.editing import integer_constant, reshape_node


def split_output(model: Model, position: int, axis: int, parts: Mapping[str, range]) -> None:
    """The parts take its place among the outputs of the first graph. What only it needed is now dead code."""
    graph = model.graphs[0]
    whole, tensors = graph.outputs[position], []
    for label, columns in parts.items():
        part = _part(graph, whole, axis, columns)
        tensors.append(part.clone(name=f"{whole.name}/{label}"))
        graph.add(reshape_node(part, tensors[-1], part.dimensions))
    graph.outputs = [*graph.outputs[:position], *tensors, *graph.outputs[position + 1 :]]

    def renamed(name: str, at: int) -> list[tuple[str, int]]:
        if at == position:
            return [(f"{name}_{label}", at + step) for step, label in enumerate(parts)]
        return [(name, at + (len(parts) - 1) * (at > position))]

    model.signatures = [
        replace(each, outputs=tuple(new for old in each.outputs for new in renamed(*old)))
        if each.graph is graph
        else each
        for each in model.signatures
    ]


def _part(graph: Graph, tensor: Tensor, axis: int, columns: range) -> Tensor:
    """It is cut out as early as can be, since any tensor that holds all columns would round them alike."""
    if len(columns) == tensor.shape[axis]:
        return tensor
    shape, signature = (
        (*sizes[:axis], len(columns), *sizes[axis + 1 :]) for sizes in (tensor.shape, tensor.dimensions)
    )
    name, node = f"{tensor.name}/{columns.start}:{columns.stop}", tensor.producer
    result = tensor.clone(name=name, shape=shape, signature=tensor.signature and signature)

    def like(node: Node, *inputs: Tensor) -> Node:
        return node.clone(inputs=inputs, outputs=(result,))

    if node and node.op == "CONCATENATION":
        is_along, start, pieces = node.options.get("axis", 0) % len(shape) == axis, 0, []
        for source in node.present_inputs:
            if own := range(max(columns.start - start, 0), min(columns.stop - start, source.shape[axis])):
                pieces.append(_part(graph, source, axis, own))
            start += source.shape[axis] * is_along
        if len(pieces) == 1:
            return pieces[0]
        graph.add(like(node, *pieces))
    elif node and node.op == "TRANSPOSE" and node.input(1).is_constant:
        before = int(node.input(1).value[axis]) % len(shape)
        graph.add(like(node, _part(graph, node.input(0), before, columns), node.input(1)))
    elif node and has_trait(node, Trait.RESHAPES) and (kept := _same_axis(node, axis)) is not None:
        graph.add(reshape_node(_part(graph, node.input(0), kept, columns), result, signature))
    else:
        begin = tuple(columns.start * (at == axis) for at in range(len(shape)))
        limits = integer_constant(f"{name}/begin", begin), integer_constant(f"{name}/size", signature)
        graph.add(Node("SLICE", (tensor, *limits), (result,)))
    return result


def _same_axis(reshape: Node, axis: int) -> int | None:
    """That of the input, if the operator leaves this axis of its output as it is."""
    before, after = reshape.input(0).shape, reshape.output.shape
    place = after[axis], math.prod(after[:axis])
    return next((at for at, size in enumerate(before) if (size, math.prod(before[:at])) == place), None)
