"""A layer as matrix products: for each group, `patches @ matrix`."""

import math
from collections.abc import Sequence

import numpy as np

from quantizer._graph import Node
from quantizer._numerics import Array, Shape
from quantizer._ops.window import Window


class MatmulView:
    """That of a FULLY_CONNECTED, from which the others differ in a few points."""

    def __init__(self, node: Node, input_shape: Shape) -> None:
        self.node, self.shape, self.groups = node, node.input(1).shape, 1

    def matrices(self, weights: Array) -> Array:
        """From an array in the shape of the weights to [group, feature, channel]."""
        return weights.reshape(self.groups, len(weights) // self.groups, -1).transpose(0, 2, 1)

    def weights(self, matrices: Array) -> Array:
        return matrices.transpose(0, 2, 1).reshape(self.shape)

    def positions(self, shape: Shape) -> int:
        """How many patches an input of this shape has."""
        return math.prod(shape) // self.shape[1]

    def patches(self, inputs: Sequence[Array], positions: Array) -> list[Array]:
        """[position, tap, input channel], for each of several inputs of one shape."""
        return [values.reshape(-1, 1, self.shape[1])[positions] for values in inputs]

    def by_group(self, patches: Array) -> Array:
        """[group, position, feature]."""
        count, taps, _ = patches.shape
        grouped = patches.reshape(count, taps, self.groups, -1).transpose(2, 0, 1, 3)
        return np.ascontiguousarray(grouped).reshape(self.groups, count, -1)


class ConvView(MatmulView):
    def __init__(self, node: Node, input_shape: Shape) -> None:
        super().__init__(node, input_shape)
        self.groups = input_shape[3] // self.shape[3]

    def positions(self, shape: Shape) -> int:
        return math.prod(Window.of(self.node, shape, self.shape[1:3]).output_shape(shape[0], 1))

    def patches(self, inputs: Sequence[Array], positions: Array) -> list[Array]:
        window = Window.of(self.node, inputs[0].shape, self.shape[1:3])
        batch, *steps = np.unravel_index(positions, window.output_shape(len(inputs[0]), 1)[:3])
        rows, columns = (
            step[:, None] * sweep.stride + np.arange(sweep.taps) * sweep.dilation - sweep.before
            for step, sweep in zip(steps, (window.rows, window.columns), strict=True)
        )
        return _gathered(inputs, batch, rows, columns)


class DepthwiseView(ConvView):
    def __init__(self, node: Node, input_shape: Shape) -> None:
        super().__init__(node, input_shape)
        self.groups = input_shape[3]

    def matrices(self, weights: Array) -> Array:
        return weights.reshape(-1, self.groups, weights.shape[3] // self.groups).transpose(1, 0, 2)

    def weights(self, matrices: Array) -> Array:
        return matrices.transpose(1, 0, 2).reshape(self.shape)


def _gathered(inputs: Sequence[Array], batch: Array, rows: Array, columns: Array) -> list[Array]:
    """`rows` and `columns` are [position, tap]. What lies outside the image is zero."""
    _, height, width, depth = inputs[0].shape
    rows, columns = rows[:, :, None], columns[:, None, :]
    outside = ((rows < 0) | (rows >= height) | (columns < 0) | (columns >= width)).reshape(len(batch), -1)
    cells = ((batch[:, None, None] * height + rows) * width + columns).reshape(len(batch), -1)
    found = [values.reshape(-1, depth).take(cells, 0, mode="clip") for values in inputs]
    for patches in found:
        patches[outside] = 0
    return found
