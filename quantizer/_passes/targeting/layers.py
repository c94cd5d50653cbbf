"""Layers, pools and reductions in the forms that accelerators take."""

import math

import numpy as np

from quantizer._graph import Node, Tensor
from quantizer._numerics import Shape
from quantizer._ops.integer import fused_activation
from quantizer._ops.window import VALID_PADDING, Window
from quantizer._passes.editing import is_plain_float
from quantizer._passes.targeting.builder import Rewrite, RewriteBuilder, require
from quantizer._targets import operands as of

_GROUP_BYTES = 512  # Of the tables for one more SLICE and CONV_2D.


def merged(sizes: Shape) -> int:
    return -1 if -1 in sizes else math.prod(sizes)


def _explicit_padding(builder: RewriteBuilder, node: Node) -> None:
    """CONV_2D(x, same)    =>    CONV_2D(PAD(x), valid)"""
    batch, _, _, depth = dimensions = builder.dimensions(node.input(0))
    window = Window.of(node, dimensions, of.window_of(node))
    sweeps = window.rows, window.columns
    amounts = [
        (0, 0),
        *((each.before, each.padded_size - each.size - each.before) for each in sweeps),
        (0, 0),
    ]
    shape = batch, window.rows.padded_size, window.columns.padded_size, depth
    padded = builder.add("PAD", node.input(0), builder.integers(amounts), like=shape)
    builder.end(node.op, padded, *node.inputs[1:], **node.options | {"padding": VALID_PADDING})


def _spread_filter(builder: RewriteBuilder, node: Node) -> None:
    """CONV_2D(x, [a b], dilation 2)    =>    CONV_2D(x, [a 0 b])"""
    weights, (down, across) = node.input(1), of.dilations_of(node)
    require(is_plain_float(weights) and down * across > 1)
    first, height, width, last = weights.shape
    spread = np.zeros((first, (height - 1) * down + 1, (width - 1) * across + 1, last), np.float32)
    spread[:, ::down, ::across] = weights.value
    options = node.options | {"dilation_h_factor": 1, "dilation_w_factor": 1}
    builder.end(node.op, node.input(0), builder.floats(spread), *node.inputs[2:], **options)


def _groups_as_depthwise(builder: RewriteBuilder, node: Node) -> None:
    """CONV_2D(x, one input channel to a group)    =>    DEPTHWISE_CONV_2D(x)"""
    weights, depth = node.input(1), builder.dimensions(node.input(0))[3]
    require(is_plain_float(weights) and weights.shape[3] == 1 < depth)
    options = node.options | {"depth_multiplier": weights.shape[0] // depth}
    options.pop("quantized_bias_type", None)
    turned = builder.floats(weights.value.transpose(3, 1, 2, 0))
    builder.end("DEPTHWISE_CONV_2D", node.input(0), turned, *node.inputs[2:], **options)


def _groups_as_one(builder: RewriteBuilder, node: Node) -> None:
    """For a small layer, zeros take less of the file than an operator for each group.

    CONV_2D(x, [a; b], groups)    =>    CONV_2D(x, [a 0; 0 b])
    """
    weights, depth = node.input(1), builder.dimensions(node.input(0))[3]
    groups = depth // weights.shape[3]
    require(is_plain_float(weights) and 0 < math.prod(weights.shape) * (groups - 1) <= _GROUP_BYTES * groups)
    blocks = np.repeat(np.repeat(np.eye(groups), weights.shape[0] // groups, 0), weights.shape[3], 1)
    spread = np.tile(weights.value, groups) * blocks[:, None, None]
    builder.end(node.op, node.input(0), builder.floats(spread), *node.inputs[2:], **node.options)


def _groups_apart(builder: RewriteBuilder, node: Node) -> None:
    """CONV_2D(x, groups)    =>    CONCATENATION(CONV_2D(SLICE(x)), ...)"""
    source, weights, bias = builder.dimensions(node.input(0)), node.input(1), node.input(2)
    depth = weights.shape[3]
    require(is_plain_float(weights) and is_plain_float(bias) and depth < source[3])
    groups = (np.split(constant.value, source[3] // depth) for constant in (weights, bias))
    parts = []
    for group, constants in enumerate(zip(*groups, strict=True)):
        part = _sliced(builder, node.input(0), (0, 0, 0, group * depth), (*source[:3], depth))
        shape = *builder.dimensions(node.output)[:3], len(constants[0])
        parts.append(builder.add(node.op, part, *map(builder.floats, constants), like=shape, **node.options))
    builder.end_joined(parts, 3)


def _sliced(builder: RewriteBuilder, source: Tensor, start: Shape, shape: Shape) -> Tensor:
    return builder.add("SLICE", source, builder.integers(start), builder.integers(shape), like=shape)


def _crop_after(builder: RewriteBuilder, node: Node) -> None:
    """TRANSPOSE_CONV(x, same, relu)    =>    RELU(SLICE(TRANSPOSE_CONV(x, valid)))"""
    source, result = builder.dimensions(node.input(2), 0), builder.dimensions(node.output, 0)
    starts, sizes = of.cropped_by(node), []
    for size, taps, stride in zip(source[1:3], of.window_of(node), of.strides_of(node), strict=True):
        sizes.append((size - 1) * stride + max(taps, stride))
    whole, clamp = (result[0], *sizes, result[3]), fused_activation(node)
    require(any(starts) and clamp is not None)
    options = node.options | {"padding": VALID_PADDING, "fused_activation_function": 0}
    uncut = builder.add(node.op, builder.integers(whole), *node.inputs[1:], like=whole, **options)
    if clamp:
        uncut = builder.add(clamp.name, uncut, like=uncut)
    builder.end("SLICE", uncut, builder.integers((0, *starts, 0)), builder.integers(result))


def _batch_as_channels(builder: RewriteBuilder, node: Node) -> None:
    """POOL(x [n, h, w, c])    =>    TRANSPOSE(POOL(TRANSPOSE(x) [1, h, w, n * c]))"""
    batch, height, width, depth = builder.dimensions(node.input(0), 0)
    plane, order = builder.dimensions(node.output, 0)[1:3], builder.integers([1, 2, 0, 3])
    require(batch > 1)
    moved = builder.add("TRANSPOSE", node.input(0), order, like=(height, width, batch, depth))
    single = builder.reshaped(moved, (1, height, width, batch * depth))
    pooled = builder.add(node.op, single, like=(1, *plane, batch * depth), **node.options)
    builder.end("TRANSPOSE", builder.reshaped(pooled, (*plane, batch, depth)), builder.integers([2, 0, 1, 3]))


def _dense_as_convolution(builder: RewriteBuilder, node: Node) -> None:
    """FULLY_CONNECTED(x [rows, depth])    =>    RESHAPE(CONV_2D(RESHAPE(x, [1, 1, rows, depth]), 1 x 1))"""
    weights, rows = node.input(1), math.prod(builder.dimensions(node.output, 0)[:-1])
    require(is_plain_float(weights) and rows > 1)
    channels, depth = weights.shape
    options = dict.fromkeys(("stride_h", "stride_w", "dilation_h_factor", "dilation_w_factor"), 1)
    options |= {
        "padding": VALID_PADDING,
        "fused_activation_function": node.options.get("fused_activation_function", 0),
    }
    operands = (
        builder.reshaped(node.input(0), (1, 1, rows, depth)),
        builder.floats(weights.value[:, None, None]),
        node.optional_input(2) or builder.floats(np.zeros(channels)),
    )
    builder.end_reshaped(builder.add("CONV_2D", *operands, like=(1, 1, rows, channels), **options))


def _transpose_left(builder: RewriteBuilder, node: Node) -> None:
    """BATCH_MATMUL(x, y, adj_x)    =>    BATCH_MATMUL(TRANSPOSE(x), y)"""
    *outer, rows, columns = builder.dimensions(node.input(0))
    require(node.options.get("adj_x"))
    order = builder.integers([*range(len(outer)), len(outer) + 1, len(outer)])
    left = builder.add("TRANSPOSE", node.input(0), order, like=(*outer, columns, rows))
    builder.end(node.op, left, node.input(1), **node.options | {"adj_x": False})


def _flat_dense(builder: RewriteBuilder, node: Node) -> None:
    """FULLY_CONNECTED(x, w, keep_num_dims)    =>    RESHAPE(FULLY_CONNECTED(x, w, bias))"""
    *outer, channels = builder.dimensions(node.output, None)
    operands = *node.inputs[:2], node.optional_input(2) or builder.floats(np.zeros(node.input(1).shape[0]))
    options = node.options | {"keep_num_dims": False}
    if len(outer) == 1:
        builder.end(node.op, *operands, **options)
    else:
        builder.end_reshaped(
            builder.add(node.op, *operands, like=(merged(tuple(outer)), channels), **options)
        )


def _matmul_as_dense(builder: RewriteBuilder, node: Node) -> None:
    """BATCH_MATMUL(x, constant)    =>    RESHAPE(FULLY_CONNECTED(x, constant', zeros))"""
    right = node.input(1)
    require(is_plain_float(right) and math.prod(right.shape[:-2]) == 1 and not node.options.get("adj_x"))
    matrix = right.value.reshape(right.shape[-2:])
    weights = matrix if node.options.get("adj_y") else matrix.T
    rows = merged(builder.dimensions(node.output, None)[:-1])
    operands = node.input(0), builder.floats(weights), builder.floats(np.zeros(len(weights)))
    builder.end_reshaped(builder.add("FULLY_CONNECTED", *operands, like=(rows, len(weights))))


def _separate_activation(builder: RewriteBuilder, node: Node) -> None:
    """POOL(x, relu)    =>    RELU(POOL(x)), and so for other operators"""
    clamp = fused_activation(node)
    require(clamp and node.options.get("fused_activation_function"))
    options = node.options | {"fused_activation_function": 0}
    builder.end(clamp.name if clamp else "", builder.add(node.op, *node.inputs, like=node.output, **options))


def _pool_in_steps(builder: RewriteBuilder, node: Node, op: str, windows: list[tuple[int, int]]) -> None:
    pooled = node.input(0)
    for height, width in windows:
        batch, rows, columns, depth = pooled.dimensions
        options = {"filter_height": height, "filter_width": width, "stride_h": 1, "stride_w": 1}
        shape = batch, rows - height + 1, columns - width + 1, depth
        pooled = builder.add(op, pooled, like=shape, padding=VALID_PADDING, **options)
    builder.end_reshaped(pooled)


def _whole_plane(builder: RewriteBuilder, node: Node) -> tuple[int, int]:
    """The height and width of an input that the node takes the mean of."""
    dimensions = builder.dimensions(node.input(0))
    require(len(dimensions) == 4 and not node.options.get("fused_activation_function"))
    plane = dimensions[1], dimensions[2]
    if node.op == "MEAN":
        require(of.reduced_axes(node) == [1, 2])
    else:
        require(of.window_of(node) == plane and builder.dimensions(node.output)[1:3] == (1, 1))
    return plane


def _mean_as_pool(builder: RewriteBuilder, node: Node) -> None:
    """MEAN(x, [1, 2])    =>    RESHAPE(AVERAGE_POOL_2D(x, H x W))"""
    _pool_in_steps(builder, node, "AVERAGE_POOL_2D", [_whole_plane(builder, node)])


def _mean_as_two_pools(builder: RewriteBuilder, node: Node) -> None:
    """MEAN(x, [1, 2])    =>    RESHAPE(AVERAGE_POOL_2D(AVERAGE_POOL_2D(x, 1 x W), H x 1))"""
    height, width = _whole_plane(builder, node)
    _pool_in_steps(builder, node, "AVERAGE_POOL_2D", [(1, width), (height, 1)])


def _reduce_one_axis(builder: RewriteBuilder, node: Node) -> None:
    """MEAN(x [a, b, c, d], [2, 3])    =>    RESHAPE(MEAN(RESHAPE(x, [1, a * b, c * d, 1]), [2]))"""
    dimensions, axes = builder.dimensions(node.input(0)), of.reduced_axes(node)
    require(axes and axes == list(range(axes[0], axes[-1] + 1)))
    parts = dimensions[: axes[0]], dimensions[axes[0] : axes[-1] + 1], dimensions[axes[-1] + 1 :]
    outer, count, inner = map(merged, parts)
    source = builder.reshaped(node.input(0), (1, outer, count, inner))
    builder.end_reshaped(
        builder.add(node.op, source, builder.integers([2]), like=(1, outer, 1, inner), keep_dims=True)
    )


def _softmax_of_rows(builder: RewriteBuilder, node: Node) -> None:
    """SOFTMAX(x [a, b, c])    =>    RESHAPE(SOFTMAX(RESHAPE(x, [a * b, c])))"""
    dimensions = builder.dimensions(node.input(0))
    require(dimensions)
    rows = builder.reshaped(node.input(0), (merged(dimensions[:-1]), dimensions[-1]))
    builder.end_reshaped(builder.add(node.op, rows, like=rows, **node.options))


REWRITES: dict[str, list[Rewrite]] = {
    "AVERAGE_POOL_2D": [_separate_activation, _mean_as_two_pools, _batch_as_channels],
    "BATCH_MATMUL": [_matmul_as_dense, _transpose_left],
    "CONV_2D": [_explicit_padding, _spread_filter, _groups_as_depthwise, _groups_as_one, _groups_apart],
    "DEPTHWISE_CONV_2D": [_spread_filter],
    "FULLY_CONNECTED": [_flat_dense, _dense_as_convolution],
    "MAX_POOL_2D": [_separate_activation, _batch_as_channels],
    "MEAN": [_reduce_one_axis, _mean_as_pool, _mean_as_two_pools],
    "SOFTMAX": [_softmax_of_rows],
    "TRANSPOSE_CONV": [_separate_activation, _crop_after],
}
