"""A layer as matrix products: for each group, `patches @ matrix`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from quantizer._graph import Node
from quantizer._numerics import Array, Shape
from quantizer._ops.window import Sweep, Window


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

    def patch_sum(self, values: Array) -> Array:
        """The sum of all patches, as a single one."""
        (patches,) = self.patches([values], np.arange(self.positions(values.shape)))
        return np.asarray(patches.sum(0, np.float64, keepdims=True))

    def products(self, patches: Array, matrices: Array) -> Array:
        """[group, position, channel]."""
        return np.asarray(self.by_group(patches) @ matrices)

    def by_group(self, patches: Array) -> Array:
        """[group, position, feature]."""
        count, taps, _ = patches.shape
        grouped = patches.reshape(count, taps, self.groups, -1).transpose(2, 0, 1, 3)
        return np.ascontiguousarray(grouped).reshape(self.groups, count, -1)


class _WindowView(MatmulView, ABC):
    @abstractmethod
    def _length(self, sweep: Sweep) -> int:
        """Of the output, along one axis."""

    @abstractmethod
    def _cells(self, sweep: Sweep, steps: Array) -> Array:
        """[step, tap]: the input's cell that is read along one axis. It may lie outside."""

    def _sweeps(self, shape: Shape) -> tuple[Sweep, Sweep]:
        window = Window.of(self.node, shape, self.shape[1:3])
        return window.rows, window.columns

    def positions(self, shape: Shape) -> int:
        return shape[0] * math.prod(map(self._length, self._sweeps(shape))) if all(shape) else 0

    def patches(self, inputs: Sequence[Array], positions: Array) -> list[Array]:
        (count, height, width, depth), (down, across) = inputs[0].shape, self._sweeps(inputs[0].shape)
        batch, row, column = np.unravel_index(positions, (count, self._length(down), self._length(across)))
        rows, columns = self._cells(down, row)[:, :, None], self._cells(across, column)[:, None, :]
        outside = ((rows < 0) | (rows >= height) | (columns < 0) | (columns >= width)).reshape(len(batch), -1)
        cells = ((batch[:, None, None] * height + rows) * width + columns).reshape(len(batch), -1)
        found = [values.reshape(-1, depth).take(cells, 0, mode="clip") for values in inputs]
        for patches in found:
            patches[outside] = 0
        return found

    def patch_sum(self, values: Array) -> Array:
        for axis, sweep in enumerate(self._sweeps(values.shape), 1):
            cells = self._cells(sweep, np.arange(self._length(sweep)))
            read = (tap[(tap >= 0) & (tap < sweep.size)] for tap in cells.T)
            values = np.stack([values.take(each, axis).sum(axis, np.float64) for each in read], axis)
        return np.reshape(values.sum(0), (1, -1, values.shape[3]))


class ConvView(_WindowView):
    def __init__(self, node: Node, input_shape: Shape) -> None:
        super().__init__(node, input_shape)
        self.groups = input_shape[3] // self.shape[3]

    def _length(self, sweep: Sweep) -> int:
        return sweep.steps

    def _cells(self, sweep: Sweep, steps: Array) -> Array:
        return np.asarray(
            steps[:, None] * sweep.stride + np.arange(sweep.taps) * sweep.dilation - sweep.before
        )


class DepthwiseView(ConvView):
    def __init__(self, node: Node, input_shape: Shape) -> None:
        super().__init__(node, input_shape)
        self.groups = input_shape[3]

    def matrices(self, weights: Array) -> Array:
        return weights.reshape(-1, self.groups, weights.shape[3] // self.groups).transpose(1, 0, 2)

    def weights(self, matrices: Array) -> Array:
        return matrices.transpose(1, 0, 2).reshape(self.shape)

    def products(self, patches: Array, matrices: Array) -> Array:
        taps = np.ascontiguousarray(matrices.T)
        return np.stack([np.einsum("ptg,tg->pg", patches, each).T for each in taps], 2)

    def by_group(self, patches: Array) -> Array:
        """With the positions last in memory, since NumPy is slow along an axis as short as the taps."""
        return np.ascontiguousarray(patches.transpose(1, 2, 0)).transpose(1, 2, 0)


class TransposedConvView(_WindowView):
    """A convolution over the input with zeros between its cells. The output has its usual size."""

    def _length(self, sweep: Sweep) -> int:
        return (sweep.size - 1) * sweep.stride + (sweep.stride if sweep.is_padded else sweep.taps)

    def _cells(self, sweep: Sweep, steps: Array) -> Array:
        forward = sweep._replace(size=self._length(sweep))  # From the output to the input.
        cells, between = np.divmod(steps[:, None] + forward.before - np.arange(sweep.taps), sweep.stride)
        return np.where(between, -1, cells)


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
