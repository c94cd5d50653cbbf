"""Keeps one value for each row in the shape of a column, so that a normalization fuses into one loop.

    MEAN [n] -> ADD -> RSQRT -> RESHAPE [1, n, 1] -> MUL    =>    MEAN [1, n, 1] -> ADD -> RSQRT -> MUL

Converters drop the reduced axis and restore it later. A reshape only remains where something else needs it.
"""

import math
from collections.abc import Collection

from quantizer._graph import Node, Tensor
from quantizer._numerics import Shape
from quantizer._ops.reductions import reduced_axes
from quantizer._runtime.constants import is_static, static_value
from quantizer._runtime.schedule.lowering import origin_of
from quantizer._runtime.schedule.support import Kind, kind_of


def reduces_rows(node: Node, shapes: dict[Tensor, Shape]) -> bool:
    """Whether it reduces the last axis, and no other that has a length."""
    shape = shapes[node.input(0)]
    axes = reduced_axes(static_value(node.input(1)), len(shape))
    return len(shape) - 1 in axes and math.prod(shape[axis] for axis in axes) == shape[-1]


def keep_columns(nodes: list[Node], shapes: dict[Tensor, Shape], outputs: Collection[Tensor]) -> list[Node]:
    result: list[Node] = []
    columns: dict[Tensor, Tensor] = {}  # What stands in for a tensor.
    missing: dict[Tensor, Node] = {}  # Those that nothing computes so far, each with the node that did.

    def restore(tensor: Tensor) -> None:
        if node := missing.pop(tensor, None):
            options, extras = {"new_shape": shapes[tensor]}, {"origin": origin_of(node)}
            result.append(Node("RESHAPE", (columns[tensor],), (tensor,), options, extras=extras))

    for node in nodes:
        kind, inputs = kind_of(node), node.inputs
        if kind is Kind.RESHAPE and node.input(0) in columns and node.input(0).qparams == node.output.qparams:
            columns[node.output], missing[node.output] = columns[node.input(0)], node
            continue
        shape = _column_shape(node, shapes, columns)
        if kind is Kind.ELEMENTWISE:
            inputs = tuple(
                columns[t] if t in columns and (shape or shapes[columns[t]] == shapes[t]) else t
                for t in inputs
            )
        for tensor in filter(None, inputs):
            restore(tensor)
        written = node.outputs
        if shape and shape != shapes[node.output]:
            column = node.output.clone(shape=shape, signature=None)
            shapes[column], columns[node.output], missing[node.output], written = (
                shape,
                column,
                node,
                (column,),
            )
        elif shape:
            columns[node.output] = node.output
        is_same = (inputs, written) == (node.inputs, node.outputs)
        extras = {"origin": origin_of(node)}
        result.append(node if is_same else node.clone(inputs=inputs, outputs=written, extras=extras))
    for tensor in outputs:
        restore(tensor)
    return result


def _column_shape(node: Node, shapes: dict[Tensor, Shape], columns: dict[Tensor, Tensor]) -> Shape | None:
    """If the node's result is one value for each row of some tensor."""
    if kind_of(node) is Kind.REDUCTION and reduces_rows(node, shapes):
        return (*shapes[node.input(0)][:-1], 1)
    varying = [t for t in node.present_inputs if not (is_static(t) and math.prod(shapes[t]) == 1)]
    if kind_of(node) is not Kind.ELEMENTWISE or not all(tensor in columns for tensor in varying):
        return None
    forms = {(shapes[columns[tensor]], shapes[tensor]) for tensor in varying}
    if len(forms) != 1:
        return None
    ((shape, own),) = forms
    return (
        shape
        if own == shapes[node.output]
        and all(len(shapes[t]) <= len(shape) for t in node.present_inputs if t not in varying)
        else None
    )
