"""The first step of a convolution: a band of its input, padded and in the type that is multiplied.

No inner loop then has a border case. A PAD in front of the convolution only moves the borders.
"""

from dataclasses import dataclass

from quantizer._graph import Tensor
from quantizer._numerics import Shape
from quantizer._ops.weighted import conv_window
from quantizer._ops.window import Sweep
from quantizer._runtime.codegen.ir import I32, Emitter, Index, Pointer, Value
from quantizer._runtime.codegen.kernels.encoding import Encodings
from quantizer._runtime.codegen.kernels.products import Product
from quantizer._runtime.constants import static_value
from quantizer._runtime.schedule import Group


@dataclass(frozen=True)
class Image:
    """A convolution's input before any padding, and where it lies within the padded one."""

    tensor: Tensor
    shape: Shape
    rows: Sweep
    columns: Sweep
    top: int
    left: int

    @classmethod
    def of(cls, emit: Emitter, group: Group) -> "Image":
        assert group.head is not None
        window = conv_window(group.head, emit.shape(group.head.input(0)))
        tensor = (group.pad or group.head).input(0)
        top, left = static_value(group.pad.input(1))[1:3, 0].tolist() if group.pad else (0, 0)
        return cls(
            tensor,
            emit.shape(tensor),
            window.rows,
            window.columns,
            top + window.rows.before,
            left + window.columns.before,
        )

    def rows_for(self, outputs: int) -> int:
        """The padded rows that this many rows of output read."""
        return (outputs - 1) * self.rows.stride + self.rows.reach


def convert(emit: Emitter, product: Product, source: Pointer, target: Pointer, count: int) -> None:
    for start, lanes in emit.chunks(count, 4 * emit.isa.lanes):
        (target + start).store(product.stage((source + start).load(lanes)))


def _fill(emit: Emitter, value: Value, target: Pointer, count: int) -> None:
    for start, lanes in emit.chunks(count, 4 * emit.isa.lanes):
        (target + start).store(value.splat(lanes))


class Band:
    """Scratch memory for some padded rows, with `depth` channels of each pixel, `pitch` apart.

    A hybrid layer's image has `encodings`, whose zero point pads it.
    """

    def __init__(
        self,
        emit: Emitter,
        product: Product,
        image: Image,
        height: int,
        depth: int,
        pitch: int,
        encodings: Encodings | None,
    ) -> None:
        self._emit, self._product, self._image = emit, product, image
        self.height, self._depth, self._pitch = height, depth, pitch
        self._zero = emit.constant(product.staged, product.zero)
        if encodings:
            self._zero = (encodings.load()[1].to(I32) + product.zero).to(product.staged)
        self.line = image.columns.padded_size * pitch
        self.first = emit.scratch(product.staged, height * self.line)

    def clear_borders(self, first_row: Index) -> None:
        """Once for each task. What lies inside the image is then written for each block of channels."""
        emit, image = self._emit, self._image
        before = image.left * self._pitch
        after = before + image.shape[2] * self._pitch
        for row in emit.loop(self.height):
            line, y = (
                self.first + row * self.line,
                emit.index(first_row * image.rows.stride + row - image.top),
            )
            _fill(emit, self._zero, line, before)
            _fill(emit, self._zero, line + after, self.line - after)
            if image.rows.padded_size > image.shape[1]:
                with emit.when(y.compare("lt", 0) | y.compare("ge", image.shape[1])):
                    _fill(emit, self._zero, line + before, after - before)

    def load(self, number: Index, first_row: Index, channel: Index = 0) -> None:
        emit, image = self._emit, self._image
        _, height, width, channels = image.shape
        for row in emit.loop(self.height):
            y = emit.index(first_row * image.rows.stride + row - image.top)
            with emit.when(y.compare("ge", 0) & y.compare("lt", height)):
                source = emit.tensor(image.tensor) + ((number * height + y) * (width * channels) + channel)
                target = self.first + (row * self.line + image.left * self._pitch)
                if self._depth == self._pitch == channels:
                    convert(emit, self._product, source, target, width * channels)
                    continue
                for x, count in emit.chunks(width, 4 if width > 8 else width):
                    sources, targets = source + x * channels, target + x * self._pitch
                    for at in range(count):
                        values = self._product.stage((sources + at * channels).load(self._depth))
                        (targets + at * self._pitch).store(values.resized(self._pitch))
