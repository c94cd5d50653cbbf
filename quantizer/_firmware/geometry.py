"""Where a window lies in an image, and how large tensors and layers are."""

import math
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from quantizer._graph import Node, Tensor
from quantizer._numerics import Array, Shape
from quantizer._ops import Trait, has_trait
from quantizer._ops.window import Window
from quantizer._runtime.codegen.ir import Index

Position = TypeVar("Position", int, Index, Array)
NO_PADDING = (0, 0), (0, 0)


def size_of(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.numpy.itemsize


def multiply_adds(node: Node) -> int:
    if node.op == "BATCH_MATMUL":
        return math.prod(node.output.shape) * node.input(0).shape[-2 if node.options.get("adj_x") else -1]
    if not has_trait(node, Trait.MULTIPLIES_MATRICES | Trait.RECURRENT):
        return 0
    matrices = (tensor for tensor in node.present_inputs[1:] if tensor.is_constant and len(tensor.shape) > 1)
    return math.prod(node.output.shape[:-1]) * sum(math.prod(tensor.shape) for tensor in matrices)


class StoredShapes(dict[Tensor, Shape]):
    """For the runtime's helpers. After flattening, each tensor's stored shape is its true one."""

    def __missing__(self, tensor: Tensor) -> Shape:
        return tensor.shape


@dataclass(frozen=True)
class Axis:
    """How a window moves along the rows, or the columns, of an input that has no padding in memory."""

    size: int
    steps: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def span(self) -> int:
        """The cells that all steps cover, with those of the padding."""
        return (self.steps - 1) * self.stride + self.reach

    @property
    def is_padded(self) -> bool:
        return self.before > 0 or self.span - self.before > self.size

    @property
    def is_identity(self) -> bool:
        return self == Axis(self.size, self.size, dilation=self.dilation)

    def start(self, step: Position) -> Position:
        start: Position = step * self.stride - self.before
        return start

    def cells(self, first: int, stop: int) -> range:
        """What the steps from `first` to before `stop` read."""
        low, high = np.clip([self.start(first), self.start(stop - 1) + self.reach], 0, self.size).tolist()
        return range(low, high)


def axes_of(node: Node, taps: Shape) -> tuple[Axis, Axis]:
    """With the PAD that was fused into the node, if any."""
    (batch, *sizes, channels), padding = node.input(0).shape, node.extras.get("padding", NO_PADDING)
    padded = [size + sum(widths) for size, widths in zip(sizes, padding, strict=True)]
    window = Window.of(node, (batch, *padded, channels), taps)
    rows, columns = (
        Axis(size, sweep.steps, sweep.taps, sweep.stride, sweep.dilation, sweep.before + before)
        for size, sweep, (before, _) in zip(sizes, (window.rows, window.columns), padding, strict=True)
    )
    return rows, columns
