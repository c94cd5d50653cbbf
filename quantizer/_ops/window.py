"""The geometry of a sliding window over an NHWC tensor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from quantizer._graph import Node
from quantizer._numerics import Array, Shape

SAME_PADDING, VALID_PADDING = 0, 1


class Sweep(NamedTuple):
    """How a window moves along one axis."""

    size: int
    taps: int
    stride: int
    dilation: int
    is_padded: bool

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def steps(self) -> int:
        room = self.size if self.is_padded else self.size - self.reach + 1
        return max(-(-room // self.stride), 0)

    @property
    def padded_size(self) -> int:
        return max((self.steps - 1) * self.stride + self.reach, self.size)

    @property
    def before(self) -> int:
        """An odd amount of padding has its extra cell at the end."""
        return (self.padded_size - self.size) // 2

    def tap(self, index: int) -> slice:
        """The cells of the padded axis that one tap reads, one for each step."""
        start = index * self.dilation
        return slice(start, start + (self.steps - 1) * self.stride + 1 if self.steps else start, self.stride)


@dataclass(frozen=True)
class Window:
    rows: Sweep
    columns: Sweep

    @classmethod
    def of(cls, node: Node, shape: Shape, taps: Shape) -> "Window":
        if len(shape) != 4:
            raise ValueError(f"the input has shape {list(shape)}, where rank 4 is needed")
        options = node.options
        is_padded = options.get("padding") == SAME_PADDING
        sweeps = [
            Sweep(
                size, count, options.get(f"stride_{x}", 0), options.get(f"dilation_{x}_factor", 1), is_padded
            )
            for size, count, x in zip(shape[1:3], taps, "hw", strict=True)
        ]
        if any(min(sweep.taps, sweep.stride, sweep.dilation) < 1 for sweep in sweeps):
            raise ValueError("window sizes, strides and dilations must be positive")
        return cls(*sweeps)

    def output_shape(self, batch: int, channels: int) -> Shape:
        return batch, self.rows.steps, self.columns.steps, channels

    def views(self, values: Array, fill: int) -> list[Array]:
        """For each tap, in row order, what it reads at every output position."""
        spatial = [(s.before, s.padded_size - s.size - s.before) for s in (self.rows, self.columns)]
        padded = np.pad(values, [(0, 0), *spatial, (0, 0)], constant_values=fill)
        return [
            padded[:, self.rows.tap(row), self.columns.tap(column)]
            for row in range(self.rows.taps)
            for column in range(self.columns.taps)
        ]

    def scatter(self, shape: Shape, of_tap: Callable[[int, int], Array]) -> Array:
        """The reverse of `views`: adds up, in an input of this shape, what each tap hands back."""
        rows, columns = self.rows, self.columns
        padded = np.zeros((shape[0], rows.padded_size, columns.padded_size, shape[3]), np.float32)
        for row, column in np.ndindex(rows.taps, columns.taps):
            padded[:, rows.tap(row), columns.tap(column)] += of_tap(row, column)
        return padded[:, rows.before : rows.before + shape[1], columns.before : columns.before + shape[2]]
