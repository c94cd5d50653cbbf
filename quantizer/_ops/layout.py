"""Operators that rearrange or pad one tensor. Their kernels work on elements of any type."""

import math
from collections.abc import Sequence

import numpy as np

from quantizer._graph import Node
from quantizer._numerics import Array, Shape
from quantizer._ops.definition import Compute, Constraint, Operator, UnsupportedError, Versions, above_rank

RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")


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
    params = node.output.qparams if node.output.is_quantized else None
    zero = params.zero_points[0] if params else 0

    def compute(values: Array, widths: Array, fill: Array | None = None) -> Array:
        return np.pad(values, widths, constant_values=zero if fill is None else fill.reshape(()))

    return compute


def _transpose_version(node: Node) -> int | None:
    return {5: 4, 6: 6}.get(len(node.input(0).shape))


def _blocks_version(node: Node) -> int | None:
    return 3 if len(node.input(0).shape) != 4 else None


PAD_VERSIONS = Versions(2, 3, by_feature=above_rank(4, version=4), runtimes={3: "2.4.0", 4: "2.6.0"})
_BLOCKS_VERSIONS = Versions(2, 4, by_feature=_blocks_version, runtimes={3: "2.3.0", 4: "2.12.0"})

OPERATORS = [
    Operator("RESHAPE", Constraint.TIED, Versions(1, 1), _reshape, _reshape_shape, propagates_backward=True),
    Operator("SQUEEZE", Constraint.TIED, Versions(1, 1), _squeeze, _squeeze_shape),
    Operator(
        "EXPAND_DIMS",
        Constraint.TIED,
        Versions(1, 1),
        lambda node: lambda values, axis: np.expand_dims(values, axis.item()),
    ),
    Operator(
        "TRANSPOSE",
        Constraint.TIED,
        Versions(2, 5, by_feature=_transpose_version, runtimes={4: "2.3.0", 5: "2.4.0", 6: "2.12.0"}),
        lambda node: lambda values, order: values.transpose(order.tolist()),
        propagates_backward=True,
    ),
    Operator("PAD", Constraint.TIED, PAD_VERSIONS, pad_kernel),
    Operator("MIRROR_PAD", Constraint.TIED, Versions(2, 3, runtimes={2: "2.3.0", 3: "2.12.0"})),
    Operator("TILE", Constraint.TIED, Versions(3, runtimes={3: "2.8.0"})),
    Operator("REVERSE_V2", Constraint.TIED, Versions(3, 3, runtimes={3: "2.5.0"})),
    Operator("BROADCAST_TO", Constraint.TIED, Versions(3, 3, other=2, runtimes={2: "2.5.0", 3: "2.5.0"})),
    Operator("FILL", Constraint.TIED, Versions(3, 3, runtimes={3: "2.5.0"}), data=(1,)),
    Operator("SPACE_TO_DEPTH", Constraint.TIED, Versions(2)),
    Operator("DEPTH_TO_SPACE", Constraint.TIED, Versions(2, runtimes={2: "2.5.0"})),
    Operator("SPACE_TO_BATCH_ND", Constraint.TIED, _BLOCKS_VERSIONS),
    Operator("BATCH_TO_SPACE_ND", Constraint.TIED, _BLOCKS_VERSIONS),
]
