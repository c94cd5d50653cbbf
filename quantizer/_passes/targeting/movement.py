"""Operators that move data, in terms of RESHAPE, STRIDED_SLICE, CONCATENATION and PAD."""

import numpy as np

from quantizer._graph import Node, Tensor
from quantizer._numerics import Shape
from quantizer._passes.targeting.builder import Rewrite, RewriteBuilder, require
from quantizer._targets import operands as of

_MOST_COPIES = 16  # That one CONCATENATION may stand in for.
_MOST_REVERSED = 256


def _with_size(dimensions: Shape, axis: int, size: int) -> Shape:
    return (*dimensions[:axis], size, *dimensions[axis + 1 :])


def _as_reshape(builder: RewriteBuilder, node: Node) -> None:
    """SQUEEZE(x),  EXPAND_DIMS(x)    =>    RESHAPE(x)"""
    builder.end_reshaped(node.input(0))


def _pack(builder: RewriteBuilder, node: Node) -> None:
    """PACK(a, b)    =>    CONCATENATION(RESHAPE(a), RESHAPE(b))"""
    dimensions = builder.dimensions(node.output, None)
    axis = node.options.get("axis", 0) % len(dimensions)
    parts = [builder.reshaped(part, _with_size(dimensions, axis, 1)) for part in node.present_inputs]
    builder.end_joined(parts, axis)


def _join_in_steps(builder: RewriteBuilder, node: Node) -> None:
    """CONCATENATION(a, b, ..., z)    =>    CONCATENATION(CONCATENATION(a, b, ...), ..., z)"""
    for part in node.present_inputs:
        builder.dimensions(part)
    builder.end_joined(node.present_inputs, node.options.get("axis", 0))


def _cut(
    builder: RewriteBuilder, source: Tensor, axis: int, start: int, size: int, into: Tensor | None
) -> Tensor:
    """The masks leave every other axis whole, whatever its size."""
    rank = len(source.shape)
    limits = (_with_size((0,) * rank, axis, start), _with_size(source.shape, axis, start + size), (1,) * rank)
    operands, mask = (source, *map(builder.integers, limits)), 2**rank - 1 - 2**axis
    if into is None:
        shape = _with_size(source.dimensions, axis, size)
        return builder.add("STRIDED_SLICE", *operands, like=shape, begin_mask=mask, end_mask=mask)
    builder.write(into, "STRIDED_SLICE", *operands, begin_mask=mask, end_mask=mask)
    return into


def _split(builder: RewriteBuilder, node: Node) -> None:
    """SPLIT(x),  SPLIT_V(x)    =>    a STRIDED_SLICE(x) for each part"""
    source, axes = of.source_of(node), of.integers_at(node, 0 if node.op == "SPLIT" else 2)
    require(axes)
    axis, start = (axes or [0])[0] % len(builder.dimensions(source)), 0
    for part in node.outputs:
        size = builder.dimensions(part)[axis]
        require(size > 0)
        _cut(builder, source, axis, start, size, part)
        start += size


def _unpack(builder: RewriteBuilder, node: Node) -> None:
    """UNPACK(x)    =>    a RESHAPE(STRIDED_SLICE(x)) for each part"""
    axis = node.options.get("axis", 0) % len(builder.dimensions(node.input(0)))
    for start, part in enumerate(node.outputs):
        builder.end_reshaped(_cut(builder, node.input(0), axis, start, 1, None), part)


def _reverse(builder: RewriteBuilder, node: Node) -> None:
    """REVERSE_V2(x)    =>    PACK(the parts of UNPACK(x), from the last)

    This keeps a bidirectional LSTM on an accelerator. A CONCATENATION in tflite-micro takes ten parts.
    """
    dimensions, axes = builder.dimensions(node.input(0), 0), of.integers_at(node, 1) or []
    require(len(axes) == 1 and len(dimensions) > 1 and 1 < dimensions[axes[0]] <= _MOST_REVERSED)
    axis = axes[0] % len(dimensions)
    count, shape = dimensions[axis], (*dimensions[:axis], *dimensions[axis + 1 :])
    parts = builder.add_several("UNPACK", node.input(0), like=shape, count=count, num=count, axis=axis)
    builder.end("PACK", *reversed(parts), values_count=count, axis=axis)


def _tile(builder: RewriteBuilder, node: Node) -> None:
    """TILE(x, [1, 3])    =>    CONCATENATION(x, x, x), for each axis in turn"""
    tiled, counts = node.input(0), of.integers_at(node, 1) or [0]
    require(min(counts) > 0 and 1 < max(counts) <= _MOST_COPIES)
    *first, (last_axis, last_count) = [(axis, count) for axis, count in enumerate(counts) if count > 1]
    for axis, count in first:
        shape = _with_size(tiled.dimensions, axis, builder.dimensions(node.output)[axis])
        tiled = builder.add("CONCATENATION", *builder.few([tiled] * count, axis), like=shape, axis=axis)
    builder.end_joined([tiled] * last_count, last_axis)


def _pad_by_joining(builder: RewriteBuilder, node: Node) -> None:
    """PAD(x), along one axis    =>    CONCATENATION(zeros, x, zeros)"""
    dimensions, flat = builder.dimensions(node.input(0), 0), of.integers_at(node, 1) or []
    axes = {position // 2 for position, amount in enumerate(flat) if amount}
    require(len(axes) == 1 and min(flat) >= 0 and node.optional_input(2) is None)
    (axis,) = axes
    before, after = (
        [builder.floats(np.zeros(_with_size(dimensions, axis, amount)))] if amount else []
        for amount in flat[2 * axis : 2 * axis + 2]
    )
    builder.end("CONCATENATION", *before, node.input(0), *after, axis=axis)


def _pad_before_blocks(builder: RewriteBuilder, node: Node) -> None:
    """SPACE_TO_BATCH_ND(x, block, padding)    =>    SPACE_TO_BATCH_ND(PAD(x), block, none)"""
    dimensions, flat = builder.dimensions(node.input(0)), of.integers_at(node, 2) or []
    require(any(flat))
    spatial = list(zip(flat[::2], flat[1::2], strict=True))
    amounts = [(0, 0), *spatial, *[(0, 0)] * (len(dimensions) - 1 - len(spatial))]
    shape = tuple(size + sum(pair) for size, pair in zip(dimensions, amounts, strict=True))
    padded = builder.add("PAD", node.input(0), builder.integers(amounts), like=shape)
    builder.end(node.op, padded, node.input(1), builder.integers([(0, 0)] * len(spatial)))


REWRITES: dict[str, list[Rewrite]] = {
    "CONCATENATION": [_join_in_steps],
    "EXPAND_DIMS": [_as_reshape],
    "PACK": [_pack],
    "PAD": [_pad_by_joining],
    "REVERSE_V2": [_reverse],
    "SPACE_TO_BATCH_ND": [_pad_before_blocks],
    "SPLIT": [_split],
    "SPLIT_V": [_split],
    "SQUEEZE": [_as_reshape],
    "TILE": [_tile],
    "UNPACK": [_unpack],
}
