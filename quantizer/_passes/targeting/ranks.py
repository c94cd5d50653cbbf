"""Operators on more than four axes, as the same on merged ones."""

import math
from itertools import groupby

from quantizer._graph import Node, Tensor
from quantizer._numerics import Shape
from quantizer._passes.editing import is_plain_float
from quantizer._passes.targeting.builder import Rewrite, RewriteBuilder, require
from quantizer._targets import operands as of

_MAX_RANK = 4


def _shaped(builder: RewriteBuilder, tensor: Tensor, shape: Shape) -> Tensor:
    if is_plain_float(tensor):
        return builder.floats(tensor.value.reshape(shape))
    return builder.reshaped(tensor, shape)


def _transposed(builder: RewriteBuilder, source: Tensor, shape: Shape, order: list[int]) -> Tensor:
    result = tuple(shape[axis] for axis in order)
    return builder.add("TRANSPOSE", builder.reshaped(source, shape), builder.integers(order), like=result)


def _transpose(builder: RewriteBuilder, node: Node) -> None:
    """Axes that stay neighbours are one. While more than four are left, one at a time moves to its place.

    TRANSPOSE(x [a, b, c, d, e], [0, 1, 2, 4, 3])    =>    TRANSPOSE(x [a * b * c, d, e], [0, 2, 1])
    """
    shape, moved = builder.dimensions(node.input(0), 0), node.input(0)
    require(_MAX_RANK < len(shape) == len(order := of.integers_at(node, 1) or []))
    present = [axis for axis, size in enumerate(shape) if size > 1]
    wanted = [axis % len(shape) for axis in order if shape[axis] > 1]

    def size(axes: list[int]) -> int:
        return math.prod(shape[axis] for axis in axes)

    for place, axis in enumerate(wanted):
        steps = groupby(enumerate(wanted), lambda pair: present.index(pair[1]) - pair[0])
        runs = [[each for _, each in run] for _, run in steps]
        if len(runs) <= _MAX_RANK:
            before = sorted(runs, key=lambda run: present.index(run[0]))
            moved = _transposed(builder, moved, tuple(map(size, before)), list(map(before.index, runs)))
            break
        if (at := present.index(axis)) > place:
            parts = present[:place], present[place:at], [axis], present[at + 1 :]
            moved = _transposed(builder, moved, tuple(map(size, parts)), [0, 2, 1, 3])
            present.insert(place, present.pop(at))
    builder.end_reshaped(moved)


def _broadcasting(builder: RewriteBuilder, node: Node) -> None:
    """Neighbouring axes are one if each operand has both or neither. A product keeps its matrices.

    MAXIMUM(x [a, b, c, d, e], y [d, e])    =>    MAXIMUM(x [a * b * c, d * e], y [1, d * e])
    """
    shapes = [builder.dimensions(tensor, 0) for tensor in (node.input(0), node.input(1), node.output)]
    rank = len(shapes[2])
    require(rank > _MAX_RANK)
    outer = rank - 2 if node.op == "BATCH_MATMUL" else rank
    shapes = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    axes = (axis for axis in range(outer) if shapes[2][axis] > 1)
    runs = [list(run) for _, run in groupby(axes, lambda axis: (shapes[0][axis] > 1, shapes[1][axis] > 1))]
    left, right, result = (
        (*(math.prod(shape[axis] for axis in run) for run in runs), *shape[outer:]) for shape in shapes
    )
    operands = _shaped(builder, node.input(0), left), _shaped(builder, node.input(1), right)
    builder.end_reshaped(builder.add(node.op, *operands, like=result, **node.options))


def _dense(builder: RewriteBuilder, node: Node) -> None:
    """FULLY_CONNECTED(x [a, b, c, d, e])    =>    FULLY_CONNECTED(x [a * b * c * d, e])"""
    shape, (channels, depth) = builder.dimensions(node.input(0), 0), node.input(1).shape
    require(len(shape) > _MAX_RANK)
    rows = builder.reshaped(node.input(0), (math.prod(shape) // depth, depth))
    options = node.options | {"keep_num_dims": False}
    builder.end_reshaped(
        builder.add(node.op, rows, *node.inputs[1:], like=(rows.shape[0], channels), **options)
    )


REWRITES: dict[str, list[Rewrite]] = {
    "BATCH_MATMUL": [_broadcasting],
    "FULLY_CONNECTED": [_dense],
    "MAXIMUM": [_broadcasting],
    "MINIMUM": [_broadcasting],
    "PRELU": [_broadcasting],
    "TRANSPOSE": [_transpose],
}
