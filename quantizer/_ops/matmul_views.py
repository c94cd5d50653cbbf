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


class TransposedConvView(MatmulView):
    """A convolution over the input with zeros between its cells. The output has its usual size."""

    def _window(self, shape: Shape) -> Window:
        """That of the forward convolution, from the output to the input."""
        window = Window.of(self.node, shape, self.shape[1:3])
        rows, columns = (
            sweep._replace(
                size=(sweep.size - 1) * sweep.stride + (sweep.stride if sweep.is_padded else sweep.taps)
            )
            for sweep in (window.rows, window.columns)
        )
        return Window(rows, columns)

    def positions(self, shape: Shape) -> int:
        window = self._window(shape)
        return shape[0] * window.rows.size * window.columns.size if all(shape) else 0

    def patches(self, inputs: Sequence[Array], positions: Array) -> list[Array]:
        window = self._window(inputs[0].shape)
        batch, *cells = np.unravel_index(positions, (len(inputs[0]), window.rows.size, window.columns.size))
        rows, columns = (
            np.divmod(cell[:, None] + sweep.before - np.arange(sweep.taps), sweep.stride)
            for cell, sweep in zip(cells, (window.rows, window.columns), strict=True)
        )
        return _gathered(inputs, batch, *(np.where(between, -1, step) for step, between in (rows, columns)))


class BatchMatmulView(MatmulView):
    """Each matrix of the constant operand is a group. If that is on the left, all counts as transposed."""

    def __init__(self, node: Node, input_shape: Shape) -> None:
        at = int(node.input(1).is_constant)
        self.node, self.shape = node, node.input(at).shape
        self.groups = math.prod(self.shape[:-2])
        swapped = [bool(node.options.get(name)) == bool(at) for name in ("adj_x", "adj_y")]
        self._swaps_weights, self._swaps_input = swapped[at], swapped[1 - at]

    def matrices(self, weights: Array) -> Array:
        matrices = weights.reshape(self.groups, *self.shape[-2:])
        return matrices.swapaxes(1, 2) if self._swaps_weights else matrices

    def weights(self, matrices: Array) -> Array:
        return (matrices.swapaxes(1, 2) if self._swaps_weights else matrices).reshape(self.shape)

    def positions(self, shape: Shape) -> int:
        batches = math.prod(np.broadcast_shapes(shape[:-2], self.shape[:-2]))
        return batches // self.groups * shape[-1 if self._swaps_input else -2]

    def patches(self, inputs: Sequence[Array], positions: Array) -> list[Array]:
        return [self._rows(values)[positions] for values in inputs]

    def _rows(self, values: Array) -> Array:
        values = values.swapaxes(-1, -2) if self._swaps_input else values
        batches = np.broadcast_shapes(values.shape[:-2], self.shape[:-2])
        own = [axis for axis in range(-len(self.shape), -2) if self.shape[axis] > 1]
        values = np.broadcast_to(values, (*batches, *values.shape[-2:]))
        return np.moveaxis(values, own, range(-1 - len(own), -1)).reshape(
            -1, 1, self.groups * values.shape[-1]
        )


class BlockView(MatmulView):
    """Another view, with the features of each group cut into blocks that count as groups of their own."""

    def __init__(self, whole: MatmulView, features: int, most_features: int) -> None:
        self._whole, self._features, self._blocks = whole, features, -(-features // most_features)
        self._padding = (0, -features % self._blocks)
        self.node, self.shape, self.groups = whole.node, whole.shape, whole.groups * self._blocks

    def matrices(self, weights: Array) -> Array:
        padded = np.pad(self._whole.matrices(weights), ((0, 0), self._padding, (0, 0)), "edge")
        return padded.reshape(self.groups, -1, padded.shape[2])

    def weights(self, matrices: Array) -> Array:
        return self._whole.weights(
            matrices.reshape(self._whole.groups, -1, matrices.shape[2])[:, : self._features]
        )

    def positions(self, shape: Shape) -> int:
        return self._whole.positions(shape)

    def patches(self, inputs: Sequence[Array], positions: Array) -> list[Array]:
        return self._whole.patches(inputs, positions)

    def by_group(self, patches: Array) -> Array:
        padded = np.pad(self._whole.by_group(patches), ((0, 0), (0, 0), self._padding))
        blocks = padded.reshape(*padded.shape[:2], self._blocks, -1).swapaxes(1, 2)
        return np.ascontiguousarray(blocks).reshape(self.groups, len(patches), -1)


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
