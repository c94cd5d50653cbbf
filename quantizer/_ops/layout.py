"""Operators that rearrange or pad one tensor. Their kernels work on elements of any type."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from quantizer._graph import Node
from quantizer._numerics import Array, Shape
from quantizer._ops.definition import (
    Compute,
    Constraint,
    Kernel,
    Operator,
    ShapeRule,
    UnsupportedError,
    Versions,
    above_rank,
)
from quantizer._ops.gradients import Backward
from quantizer._ops.integer import padding_value
from quantizer._ops.traits import Trait


def requested_shape(node: Node) -> Shape | None:
    """What a RESHAPE asks for, possibly with one -1. None if it is computed at run time."""
    operand = node.optional_input(1)
    if operand is not None and len(operand.shape) == 1:
        if operand.is_constant:
            return tuple(operand.value.tolist())
        return () if operand.dimensions == (0,) else None
    from_options = node.options.get("new_shape")
    # Old converters wrote [0] for a scalar.
    return () if from_options is None or tuple(from_options) == (0,) else tuple(map(int, from_options))


def _reshape_shape(node: Node, shapes: Sequence[Shape]) -> Shape:
    requested, count = requested_shape(node), math.prod(shapes[0])
    if requested is None:
        raise UnsupportedError("its shape is computed at run time")
    known = math.prod(size for size in requested if size != -1)
    shape = tuple(count // max(known, 1) if size == -1 else size for size in requested)
    if math.prod(shape) != count or min(shape, default=0) < 0:
        raise ValueError(f"cannot reshape {list(shapes[0])} to {list(requested)}")
    return shape


def _reshape(node: Node) -> Compute:
    if requested_shape(node) is None:
        return lambda values, shape: values.reshape(shape.tolist())
    return lambda values, *_: values.reshape(_reshape_shape(node, [values.shape]))


def _squeeze_shape(node: Node, shapes: Sequence[Shape]) -> Shape:
    shape, listed = shapes[0], node.options.get("squeeze_dims")
    if listed is None or len(listed) == 0:
        return tuple(size for size in shape if size != 1)
    axes = {axis + len(shape) if axis < 0 else axis for axis in listed}
    if not all(0 <= axis < len(shape) and shape[axis] == 1 for axis in axes):
        raise ValueError(f"cannot squeeze axes {sorted(map(int, axes))} of {list(shape)}")
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def _squeeze(node: Node) -> Compute:
    return lambda values: values.reshape(_squeeze_shape(node, [values.shape]))


def pad_kernel(node: Node) -> Compute:
    zero = padding_value(node.output)

    def compute(values: Array, widths: Array, fill: Array | None = None) -> Array:
        if not values.ndim:
            return values
        return np.pad(values, widths, constant_values=zero if fill is None else fill.reshape(()))

    return compute


def _mirror_pad(node: Node) -> Compute:
    repeats_edge = bool(node.options.get("mode"))

    def compute(values: Array, widths: Array) -> Array:
        for length, pair in zip(values.shape, widths.tolist(), strict=True):
            if max(pair) > max(length - (not repeats_edge), 0):
                raise ValueError(f"an axis of {length} is too short to mirror {max(pair)} elements")
        return np.pad(values, widths, "symmetric" if repeats_edge else "reflect")

    return compute


def _tile(values: Array, counts: Array) -> Array:
    if counts.shape != (values.ndim,):
        raise ValueError(f"the counts {counts.tolist()} do not fit the shape {list(values.shape)}")
    return np.tile(values, counts.tolist())


def _reverse(values: Array, axes: Array) -> Array:
    return np.flip(values, tuple(axes.reshape(-1).tolist()))


def _broadcast(values: Array, shape: Array) -> Array:
    return np.broadcast_to(values, shape.tolist()).copy()


def _fill(shape: Array, value: Array) -> Array:
    return np.full(shape.tolist(), value.reshape(()))


def _space_to_depth(node: Node) -> Compute:
    block = node.options.get("block_size", 0)

    def compute(values: Array) -> Array:
        batch, height, width, depth = values.shape
        rows, columns = height // block, width // block
        blocks = values.reshape(batch, rows, block, columns, block, depth)
        return blocks.swapaxes(2, 3).reshape(batch, rows, columns, block * block * depth)

    return compute


def _depth_to_space(node: Node) -> Compute:
    block = node.options.get("block_size", 0)

    def compute(values: Array) -> Array:
        batch, rows, columns, channels = values.shape
        depth = channels // block**2
        blocks = values.reshape(batch, rows, columns, block, block, depth)
        return blocks.swapaxes(2, 3).reshape(batch, rows * block, columns * block, depth)

    return compute


def _space_to_batch(node: Node) -> Compute:
    zero = padding_value(node.output)

    def compute(values: Array, block: Array, widths: Array) -> Array:
        sizes, rank = block.tolist(), len(block)
        untouched = [(0, 0)] * (values.ndim - 1 - rank)
        padded = np.pad(values, [(0, 0), *widths.tolist(), *untouched], constant_values=zero)
        steps = [length // size for length, size in zip(padded.shape[1:], sizes, strict=False)]
        rest = values.shape[1 + rank :]
        blocks = padded.reshape(len(values), *chain(*zip(steps, sizes, strict=True)), *rest)
        by_offset = np.moveaxis(blocks, range(2, 2 * rank + 1, 2), range(rank))
        return by_offset.reshape(len(values) * math.prod(sizes), *steps, *rest)

    return compute


def _batch_to_space(values: Array, block: Array, crops: Array) -> Array:
    sizes, rank = block.tolist(), len(block)
    batch = len(values) // math.prod(sizes)
    lengths = [steps * size for steps, size in zip(values.shape[1:], sizes, strict=False)]
    if crops.min() < 0 or np.any(crops.sum(axis=1) > lengths):
        raise ValueError(f"cannot crop {crops.tolist()} from {lengths}")
    by_offset = values.reshape(*sizes, batch, *values.shape[1:])
    blocks = np.moveaxis(by_offset, range(rank), range(2, 2 * rank + 1, 2))
    kept = [slice(start, length - end) for length, (start, end) in zip(lengths, crops.tolist(), strict=True)]
    return blocks.reshape(batch, *lengths, *values.shape[1 + rank :])[(slice(None), *kept)]


def _reshape_gradient(step: Backward, position: int) -> Array:
    return step.gradient.reshape(step.operand(0).shape)


def _reshaping(name: str, kernel: Kernel, shape: ShapeRule | None = None, **more: Any) -> Operator:
    traits = Trait.RESHAPES | Trait.HOMOGENEOUS
    return Operator(
        name,
        Constraint.TIED,
        Versions(1, 1),
        kernel,
        shape,
        traits=traits,
        gradient=_reshape_gradient,
        **more,
    )


def _transpose_version(node: Node) -> int | None:
    return {5: 4, 6: 6}.get(len(node.input(0).shape))


def _blocks_version(node: Node) -> int | None:
    return 3 if len(node.input(0).shape) != 4 else None


PAD_VERSIONS = Versions(2, 3, by_feature=above_rank(4, version=4), runtimes={3: "2.4.0", 4: "2.6.0"})
_BLOCKS_VERSIONS = Versions(2, 4, by_feature=_blocks_version, runtimes={3: "2.3.0", 4: "2.12.0"})

OPERATORS = [
    _reshaping("RESHAPE", _reshape, _reshape_shape, propagates_backward=True),
    _reshaping("SQUEEZE", _squeeze, _squeeze_shape),
    _reshaping("EXPAND_DIMS", lambda node: lambda values, axis: np.expand_dims(values, axis.item())),
    Operator(
        "TRANSPOSE",
        Constraint.TIED,
        Versions(2, 5, by_feature=_transpose_version, runtimes={4: "2.3.0", 5: "2.4.0", 6: "2.12.0"}),
        lambda node: lambda values, order: values.transpose(order.tolist()),
        propagates_backward=True,
        traits=Trait.HOMOGENEOUS | Trait.PERMUTES,
    ),
    Operator("PAD", Constraint.TIED, PAD_VERSIONS, pad_kernel, data=(0, 2), traits=Trait.HOMOGENEOUS),
    Operator(
        "MIRROR_PAD",
        Constraint.TIED,
        Versions(2, 3, runtimes={2: "2.3.0", 3: "2.12.0"}),
        _mirror_pad,
        traits=Trait.HOMOGENEOUS,
    ),
    Operator("TILE", Constraint.TIED, Versions(3, runtimes={3: "2.8.0"}), lambda node: _tile),
    Operator("REVERSE_V2", Constraint.TIED, Versions(3, 3, runtimes={3: "2.5.0"}), lambda node: _reverse),
    Operator(
        "BROADCAST_TO",
        Constraint.TIED,
        Versions(3, 3, other=2, uint8=2, runtimes={2: "2.5.0", 3: "2.5.0"}),
        lambda node: _broadcast,
    ),
    Operator("FILL", Constraint.TIED, Versions(3, 3, runtimes={3: "2.5.0"}), lambda node: _fill, data=(1,)),
    Operator("SPACE_TO_DEPTH", Constraint.TIED, Versions(2), _space_to_depth, traits=Trait.HOMOGENEOUS),
    Operator(
        "DEPTH_TO_SPACE",
        Constraint.TIED,
        Versions(2, runtimes={2: "2.5.0"}),
        _depth_to_space,
        options_table="DepthToSpaceOptions",
        traits=Trait.HOMOGENEOUS,
    ),
    Operator("SPACE_TO_BATCH_ND", Constraint.TIED, _BLOCKS_VERSIONS, _space_to_batch),
    Operator("BATCH_TO_SPACE_ND", Constraint.TIED, _BLOCKS_VERSIONS, lambda node: _batch_to_space),
]
