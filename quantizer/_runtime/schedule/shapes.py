"""The shape of every tensor in a region, from those of its inputs.

Stored shapes are never used. Generated code checks no bounds, so this is where misfits are refused.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from quantizer._graph import Node, Tensor
from quantizer._numerics import Shape
from quantizer._ops import definition_of
from quantizer._ops.reductions import reduced_axes
from quantizer._runtime.constants import is_static, static_value
from quantizer._runtime.partition import Region
from quantizer._runtime.reference import blamed_on
from quantizer._runtime.schedule.moves import move
from quantizer._runtime.schedule.support import Kind, data_positions, kind_of
from quantizer._runtime.schedule.windows import window_result


def infer_shapes(region: Region, input_shapes: Sequence[Shape]) -> dict[Tensor, Shape]:
    shapes = dict(zip(region.inputs, input_shapes, strict=True))
    for node in region.nodes:
        with blamed_on(node):
            shapes.update(
                (t, _static_shape(t)) for t in node.present_inputs if t not in shapes and is_static(t)
            )
            shapes.update(zip(node.outputs, _output_shapes(node, shapes), strict=True))
    return shapes


def _static_shape(tensor: Tensor) -> Shape:
    node = tensor.producer
    if node is None:
        return tensor.shape
    if node.op in (
        "DEQUANTIZE",
        "DENSIFY",
        "CAST",
        "SUB",
        "MUL",
    ):  # These need not be expanded to be measured.
        return np.broadcast_shapes(*map(_static_shape, node.present_inputs))
    return static_value(tensor).shape


def _output_shapes(node: Node, shapes: dict[Tensor, Shape]) -> list[Shape]:
    kind, given = kind_of(node), [shapes[tensor] for tensor in node.present_inputs]
    if node.op == "ASSIGN":
        if shapes.get(node.output, given[0]) != given[0]:
            raise ValueError("the shape of a result varies")
        return given
    if kind is Kind.CONTROL:
        if given and math.prod(given[0]) != 1:
            raise ValueError("its condition is not one value")
        return [()] * len(node.outputs)
    if kind is Kind.WINDOW:
        return [window_result(node, shapes)]
    if kind in (Kind.MOVEMENT, Kind.RESHAPE):
        hollow = [
            np.broadcast_to(np.int8(0), shapes[node.input(position)]) for position in data_positions(node)
        ]
        return [result.shape for result in move(node, hollow)]
    if kind is Kind.ELEMENTWISE:
        return [np.broadcast_shapes(*given)]
    if kind is Kind.REDUCTION:
        axes, keeps = reduced_axes(static_value(node.input(1)), len(given[0])), node.options.get("keep_dims")
        return [
            tuple(1 if at in axes else size for at, size in enumerate(given[0]) if keeps or at not in axes)
        ]
    if kind is Kind.RESIZE:
        (batch, _, _, channels), (height, width) = given[0], static_value(node.input(1)).tolist()
        return [_checked((batch, height, width, channels))]
    if kind is Kind.LOOKUP:
        table, axis, indices = lookup_operands(node, shapes)
        return [(*shapes[table][:axis], *shapes[indices], *shapes[table][axis + 1 :])]
    if kind is Kind.MATMUL:
        (*left_batch, rows, depth), (*right_batch, other_depth, columns) = matmul_operand_shapes(node, shapes)
        if depth != other_depth:
            raise ValueError(f"the shapes {list(given[0])} and {list(given[1])} do not fit")
        return [(*np.broadcast_shapes(tuple(left_batch), tuple(right_batch)), rows, columns)]
    if kind is Kind.SOFTMAX and not given[0]:
        raise ValueError("its input has no axis")
    weights = definition_of(node).weights
    if weights and shapes[node.input(weights.position)] != node.input(weights.position).shape:
        raise ValueError("its weights do not have the shape that the file states")
    if node.op == "TRANSPOSE_CONV":
        batch, height, width, channels = static_value(node.input(0)).tolist()
        if len(given[2]) != 4 or (batch, given[2][3], channels) != (given[2][0], given[1][3], given[1][0]):
            raise ValueError(f"an input of shape {list(given[2])} does not fit its weights and output shape")
        return [_checked((batch, height, width, channels))]
    rule = definition_of(node).shape
    assert rule is not None
    return [rule(node, given)]


def _checked(shape: Shape) -> Shape:
    if min(shape) < 0:
        raise ValueError(f"it asks for the shape {list(shape)}")
    return shape


def matmul_operand_shapes(node: Node, shapes: Mapping[Tensor, Shape]) -> list[Shape]:
    """As they are multiplied, after any adjoint."""
    pairs = (
        (shapes[node.input(at)], node.options.get(option)) for at, option in enumerate(("adj_x", "adj_y"))
    )
    return [(*shape[:-2], shape[-1], shape[-2]) if is_adjoint else shape for shape, is_adjoint in pairs]


def lookup_operands(node: Node, shapes: Mapping[Tensor, Shape]) -> tuple[Tensor, int, Tensor]:
    """The table, the axis that is indexed, and the indices."""
    table, indices = (node.input(0), node.input(1)) if node.op == "GATHER" else (node.input(1), node.input(0))
    return table, range(len(shapes[table]))[node.options.get("axis", 0)], indices
