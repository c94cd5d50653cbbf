"""The sums of products behind convolutions and dense layers, in any one type, and their gradients."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from quantizer._graph import Node
from quantizer._numerics import Array, Shape
from quantizer._ops.gradients import Backward
from quantizer._ops.window import Window

_MOST_TAPS_AT_ONCE = 49  # Each takes the memory of one row of the image.


def conv_shape(node: Node, shapes: Sequence[Shape]) -> Shape:
    window, (channels, _, _, depth) = Window.of(node, shapes[0], shapes[1][1:3]), shapes[1]
    groups, extra = divmod(shapes[0][3], depth)
    if extra or not groups or channels % groups:
        raise ValueError(f"an input of {shapes[0][3]} channels does not fit weights {list(shapes[1])}")
    return window.output_shape(shapes[0][0], channels)


def conv_sums(node: Node, values: Array, weights: Array) -> Array:
    shape = conv_shape(node, [values.shape, weights.shape])
    channels, _, _, depth = weights.shape
    groups, pixels = values.shape[3] // depth, math.prod(shape[:3])
    taps = weights.reshape(groups, channels // groups, -1, depth).transpose(2, 0, 3, 1)
    views = Window.of(node, values.shape, weights.shape[1:3]).views(values, fill=0)
    sums = np.zeros((groups, pixels, channels // groups), values.dtype)
    for view, tap in zip(views, taps, strict=True):
        sums += view.reshape(pixels, groups, depth).transpose(1, 0, 2) @ tap
    return sums.transpose(1, 0, 2).reshape(shape)


def conv_gradient(step: Backward, position: int) -> Array:
    gradient, shape, weights = step.gradient, step.operand(0).shape, step.operand(1)
    groups = shape[3] // weights.shape[3]
    by_group = gradient.reshape(-1, groups, len(weights) // groups).transpose(1, 0, 2)

    def of_tap(row: int, column: int) -> Array:
        products = by_group @ weights[:, row, column].reshape(groups, -1, weights.shape[3])
        return np.asarray(products.transpose(1, 0, 2).reshape(*gradient.shape[:3], -1))

    if weights.shape[1:3] == (1, 1) and gradient.shape[1:3] == shape[1:3]:
        return of_tap(0, 0)
    return Window.of(step.node, shape, weights.shape[1:3]).scatter(shape, of_tap)


def depthwise_shape(node: Node, shapes: Sequence[Shape]) -> Shape:
    window, (leading, _, _, channels) = Window.of(node, shapes[0], shapes[1][1:3]), shapes[1]
    if leading != 1 or not shapes[0][3] or channels % shapes[0][3]:
        raise ValueError(f"an input of {shapes[0][3]} channels does not fit weights {list(shapes[1])}")
    return window.output_shape(shapes[0][0], channels)


def depthwise_sums(node: Node, values: Array, weights: Array) -> Array:
    sums = np.zeros(depthwise_shape(node, [values.shape, weights.shape]), values.dtype)
    channels = weights.shape[3]
    repeated = values.repeat(channels // values.shape[3], axis=3)
    views = Window.of(node, values.shape, weights.shape[1:3]).views(repeated, fill=0)
    for view, tap in zip(views, weights.reshape(-1, channels), strict=True):
        sums += view * tap
    return sums


def depthwise_gradient(step: Backward, position: int) -> Array:
    shape, weights = step.operand(0).shape, step.operand(1)
    window = Window.of(step.node, shape, weights.shape[1:3])
    rows, columns = window.rows, window.columns
    if rows.stride == columns.stride == 1 and rows.taps * columns.taps <= _MOST_TAPS_AT_ONCE:
        widened = _filtered_in_reverse(window, step.gradient, weights[0])
    else:
        widened = window.scatter(
            (*shape[:3], weights.shape[3]), lambda y, x: step.gradient * weights[0, y, x]
        )
    return widened if widened.shape == shape else np.asarray(widened.reshape(*shape, -1).sum(-1))


def _filtered_in_reverse(window: Window, gradient: Array, taps: Array) -> Array:
    """With a stride of 1, the gradient is that of the output under the mirrored filter, in a single pass."""
    rows, columns, depth = window.rows, window.columns, gradient.shape[3]
    edges = [(each.reach - 1 - each.before, each.size - each.steps + each.before) for each in (rows, columns)]
    padded = np.pad(gradient, [(0, 0), *edges, (0, 0)])
    # Whole rows of the image are the innermost axis, since NumPy is slow on a short one.
    shifted = sliding_window_view(
        padded.reshape(*padded.shape[:2], -1), (rows.size, columns.size * depth), (1, 2)
    )
    shifted = shifted[:, :: rows.dilation, :: columns.dilation * depth]
    sums = np.einsum("nyxhw,yxw->nhw", shifted, np.tile(taps[::-1, ::-1], columns.size))
    return np.reshape(sums, (len(gradient), rows.size, columns.size, depth))


def transposed_sums(node: Node, values: Array, weights: Array, output_shape: Array) -> Array:
    batch, height, width, channels = shape = tuple(output_shape.tolist())
    if values.ndim != 4 or (batch, channels) != (len(values), len(weights)) or min(shape) < 0:
        raise ValueError(f"an output of {list(shape)} does not fit the input and the weights")
    # The window is that of the forward convolution, from this output to this input.
    window = Window.of(node, shape, weights.shape[1:3])
    rows, columns = (
        sweep._replace(size=max((steps - 1) * sweep.stride + sweep.reach, sweep.padded_size), is_padded=False)
        for sweep, steps in zip((window.rows, window.columns), values.shape[1:3], strict=True)
    )
    sums = np.zeros((batch, rows.size, columns.size, channels), values.dtype)
    for row, column in np.ndindex(rows.taps, columns.taps):
        reached = sums[:, rows.tap(row), columns.tap(column)][:, : values.shape[1], : values.shape[2]]
        reached += values @ weights[:, row, column].T
    top, left = window.rows.before, window.columns.before
    return sums[:, top : top + height, left : left + width]


def transposed_gradient(step: Backward, position: int) -> Array:
    """The forward convolution. The output's shape is an operand, and may not lead back to the input's."""
    (_, height, width, _), weights = step.operand(2).shape, step.operand(1)
    sums = conv_sums(step.node, step.gradient, weights.transpose(3, 1, 2, 0))[:, :height, :width]
    return np.pad(sums, [(0, 0), (0, height - sums.shape[1]), (0, width - sums.shape[2]), (0, 0)])


def dense_shape(node: Node, shapes: Sequence[Shape]) -> Shape:
    channels, depth = shapes[1]
    rows, extra = divmod(math.prod(shapes[0]), depth)
    keeps_rank = node.options.get("keep_num_dims")
    if extra or (keeps_rank and shapes[0][-1:] != (depth,)):
        raise ValueError(f"an input of shape {list(shapes[0])} does not fit weights {list(shapes[1])}")
    return (*shapes[0][:-1], channels) if keeps_rank else (rows, channels)


def dense_sums(node: Node, values: Array, weights: Array) -> Array:
    shape = dense_shape(node, [values.shape, weights.shape])
    return np.reshape(values.reshape(-1, weights.shape[1]) @ weights.T, shape)


def dense_gradient(step: Backward, position: int) -> Array:
    weights = step.operand(1)
    return np.reshape(step.gradient.reshape(-1, len(weights)) @ weights, step.operand(0).shape)


def matmul_sums(node: Node, left: Array, right: Array) -> Array:
    if min(left.ndim, right.ndim) < 2:
        raise ValueError("both inputs need at least two axes")
    left = left.swapaxes(-1, -2) if node.options.get("adj_x") else left
    right = right.swapaxes(-1, -2) if node.options.get("adj_y") else right
    return np.asarray(left @ right)


def matmul_gradient(step: Backward, position: int) -> Array:
    swapped = [bool(step.node.options.get(name)) for name in ("adj_x", "adj_y")]
    other = step.operand(1 - position)
    other = other if swapped[1 - position] else other.swapaxes(-1, -2)
    gradient = other @ step.gradient if position else step.gradient @ other
    return np.asarray(gradient.swapaxes(-1, -2) if swapped[position] else gradient)
