"""DEPTHWISE_CONV_2D, a block of channels at a time.

With dot products, a word holds one channel of four rows, so one instruction does a column of taps.
Otherwise codes are multiplied as floats too. Their sums are exact there, and one instruction does each tap.
"""

import math
from dataclasses import dataclass

import numpy as np

from quantizer._graph import Node
from quantizer._numerics import Array, DType
from quantizer._ops.window import Sweep
from quantizer._runtime.codegen.ir import F32, F64, I16, I32, Emitter, Index, Pointer, Value
from quantizer._runtime.codegen.ir.values import BITS
from quantizer._runtime.codegen.kernels.encoding import Encodings
from quantizer._runtime.codegen.kernels.finishes import Finish
from quantizer._runtime.codegen.kernels.layers import LayerConstants, Packed
from quantizer._runtime.codegen.kernels.products import Product, Quads, Sums
from quantizer._runtime.codegen.kernels.rows import Epilogue
from quantizer._runtime.codegen.kernels.staging import Band, Image
from quantizer._runtime.codegen.kernels.tasks import band_of_task, band_size
from quantizer._runtime.codegen.kernels.tiles import slots_of
from quantizer._runtime.schedule import Group
from quantizer._runtime.schedule.arena import round_up

_EXACT_TAPS = 2**24 // (255 * 255)  # How many products of bytes float32 can sum without rounding.
_STAGED_BYTES, _SOURCE_BYTES = 28_000, 300_000  # For the first cache, and for the second.
_UNROLLED_TAPS = 8


@dataclass(frozen=True)
class _Lines:
    """Staged lines of words. Line n holds `group` rows of the band, from row n * `spacing`."""

    rows: Sweep
    group: int = 1
    spacing: int = 1

    @classmethod
    def of_four(cls, rows: Sweep) -> "_Lines":
        """Lines overlap by half where that saves multiplications."""
        return min((cls(rows, 4, spacing) for spacing in (4, 2)), key=lambda lines: lines.per_window)

    @property
    def phases(self) -> range:
        """The rows of its first line at which a window can start."""
        return range(0, self.spacing, math.gcd(self.rows.stride, self.spacing))

    @property
    def per_window(self) -> int:
        return self.rows.taps if self.group == 1 else -(-(self.phases[-1] + self.rows.reach) // self.group)

    @property
    def step(self) -> int:
        """From one line of a window to its next."""
        return self.rows.dilation if self.group == 1 else self.group // self.spacing

    def count(self, outputs: int) -> int:
        return (outputs - 1) * self.rows.stride // self.spacing + (self.per_window - 1) * self.step + 1

    def arrange(self, filters: Array) -> Array:
        """From (block, channel, row, column) to (block, phase, line, column, channel, row in the word)."""
        if self.group == 1:
            return filters.transpose(0, 2, 3, 1)
        blocks, width, _, columns = filters.shape
        spread = np.zeros((blocks, len(self.phases), width, self.per_window * 4, columns), filters.dtype)
        for at, phase in enumerate(self.phases):
            spread[:, at, :, phase : phase + self.rows.reach : self.rows.dilation] = filters
        return spread.reshape(*spread.shape[:3], -1, 4, columns).transpose(0, 1, 3, 5, 2, 4)


def _product(emit: Emitter, image: Image) -> tuple[Product, _Lines]:
    dtype, lines = image.tensor.dtype, _Lines.of_four(image.rows)
    if dtype is DType.INT8 and emit.isa.has_dot_products and lines.per_window < image.rows.taps:
        return Quads(image.tensor, emit.isa), lines
    is_exact = dtype.bits == 8 and image.rows.taps * image.columns.taps <= _EXACT_TAPS
    element = F32 if dtype is DType.FLOAT32 or is_exact else F64
    return Product(image.tensor, emit.isa, element), _Lines(image.rows)


def _tile(product: Product, width: int, channels: int) -> tuple[int, int]:
    """Pixels and vectors. Neighbours share their loads, and wide blocks are staged and stored cheaply."""
    sums, most = (16, 4) if product.registers > 16 else (10, 2)

    def cost(tile: tuple[int, int]) -> float:
        pixels, vectors = tile
        blocks = -(-channels // (vectors * product.lanes))
        return -(-width // pixels) * blocks * (pixels * (vectors + 0.075 * most) + most / 2)

    return min(((p, v) for v in range(1, most + 1) for p in range(1, min(width, sums // v) + 1)), key=cost)


def convolution(emit: Emitter, group: Group) -> None:
    node, image = group.head, Image.of(emit, group)
    assert node is not None
    (batch, _, _, channels), rows, columns = image.shape, image.rows, image.columns
    product, lines = _product(emit, image)
    # Where a pixel has too few channels for whole vectors, neighbours count as one pixel.
    joined = product.lanes // math.gcd(channels, product.lanes)
    if columns.stride > 1 or columns.steps % joined or joined * channels > product.lanes**2 // 4:
        joined = 1
    steps, outputs = columns.steps // joined, joined * channels
    pixels, vectors = _tile(product.for_channels(outputs), steps, outputs)
    if joined > 1:
        vectors = outputs // product.lanes
        pixels = min(pixels, max(product.registers // 2 // vectors, 1))
    width = vectors * product.lanes
    pitch = channels if joined > 1 else width

    height = _band_height(emit, node, image, lines, pitch)
    number, first_row = band_of_task(emit, rows.steps, height, batch)
    encodings = Encodings.of(emit, node, number)
    band = Band(emit, product, image, image.rows_for(height), min(pitch, channels), pitch, encodings)
    band.clear_borders(first_row)
    line = band.line if lines.group == 1 else 4 * round_up(band.line, 4 * emit.isa.lanes)
    words = band.first if lines.group == 1 else emit.scratch(product.staged, lines.count(height) * line)

    slots = slots_of(outputs, width) % channels
    constants = LayerConstants(emit, node, product, slots, encodings)
    filters = lines.arrange(constants.by_slot.reshape(-1, width, rows.taps, columns.taps))
    weights = constants.pack(filters, width, is_reused=True)
    per_phase = lines.per_window * columns.taps * vectors
    pixel_step, tap_step = (pitch * lines.group * n for n in (joined * columns.stride, columns.dilation))
    window = _Window(lines.per_window, lines.step * line, columns.taps, tap_step, pixel_step)

    first_pixel = (number * rows.steps + first_row) * columns.steps
    with Epilogue(emit, group, first_pixel, height * columns.steps) as target:
        for block, channel in emit.tiles(outputs, width):
            band.load(number, first_row, channel)
            if lines.group > 1:
                _interleave(emit, band, words, line, lines, height)
            for y in emit.loop(height):
                top = y * rows.stride
                phase = top % lines.spacing // lines.phases.step if len(lines.phases) > 1 else 0
                factors = weights + (block * len(lines.phases) + phase) * per_phase
                for _, x in emit.tiles(steps, pixels):
                    corner = words + (top // lines.spacing * line + x * pixel_step)
                    slot = block * width
                    sums = window.sums(
                        emit, product, constants.finish, corner, factors, slot, pixels, vectors
                    )
                    place = target + ((y * steps + x) * outputs + channel)
                    constants.finish.store(sums, slot, place, outputs, min(width, outputs))


def _band_height(emit: Emitter, node: Node, image: Image, lines: _Lines, pitch: int) -> int:
    """Rows that two bands share are staged twice, so a band should be much taller than the window."""
    (batch, _, width, channels), rows, columns = image.shape, image.rows, image.columns
    staged = 4 if lines.group == 1 else 1 + 4 // lines.spacing  # Bytes for each input.
    fitting = min(
        _STAGED_BYTES // (staged * pitch * columns.padded_size),
        _SOURCE_BYTES // (width * channels * image.tensor.dtype.numpy.itemsize),
    )
    largest = max((fitting - rows.reach) // rows.stride + 1, 4 * (rows.reach - rows.stride) // rows.stride, 2)
    work = math.prod(emit.shape(node.output)) * (rows.taps * columns.taps + 20)
    return band_size(emit, rows.steps, largest, work, len(lines.phases), batch)


def _interleave(emit: Emitter, band: Band, words: Pointer, line: int, lines: _Lines, height: int) -> None:
    """Make each four rows of bytes one line of words. Rows beyond the band only meet weights of zero."""
    size = 4 * emit.isa.lanes

    def row(number: Index, start: Index) -> Value:
        values = (band.first + (emit.index(number).minimum(band.height - 1) * band.line + start)).load(size)
        if not emit.isa.is_x86:
            return values
        # x86 interleaves within each 128 bits. This order makes the words come out in theirs.
        order = np.arange(size // 4).reshape(4, -1).T.reshape(-1).tolist()
        return values.view(I32).shuffle(order).opaque().view(values.element)

    def zipped(one: Value, other: Value) -> list[Value]:
        span = 128 // BITS[one.element] if emit.isa.is_x86 else one.lanes
        order = np.arange(2 * one.lanes).reshape(2, -1, 2, span // 2).transpose(2, 1, 3, 0).reshape(2, -1)
        halves = [one.shuffle(half, other).view(I16) for half in order.tolist()]
        return [half.opaque() for half in halves] if emit.isa.is_x86 else halves

    def pair(number: Index, start: Index) -> list[Value]:
        return zipped(row(number, start), row(number + 1, start))

    for start in emit.loop(band.line, step=size):
        carried = [emit.variable(half) for half in pair(0, start)] if lines.spacing == 2 else None
        for number in emit.loop(lines.count(height)):
            upper = [half.value for half in carried] if carried else pair(number * 4, start)
            lower = pair(number * lines.spacing + 2, start)
            place = words + (number * line + start * 4)
            for at, values in enumerate(v for both in zip(upper, lower, strict=True) for v in zipped(*both)):
                (place + at * size).store(values)
            for variable, half in zip(carried or (), lower, strict=False):
                variable.value = half


@dataclass(frozen=True)
class _Window:
    """Distances are in staged values."""

    lines: int
    line_step: int
    taps: int  # In a line.
    tap_step: int
    pixel_step: int

    def sums(
        self,
        emit: Emitter,
        product: Product,
        finish: Finish,
        corner: Pointer,
        weights: Packed,
        slot: Index,
        pixels: int,
        vectors: int,
    ) -> Sums:
        size, slots = product.lanes * product.group, [slot + at * product.lanes for at in range(vectors)]
        initial = [finish.start(each) for each in slots]
        sums = [[emit.variable(value) for value in initial] for _ in range(pixels)]
        for y in emit.loop(self.lines):
            for x, count in emit.chunks(self.taps, _UNROLLED_TAPS):
                inputs = corner + (y * self.line_step + x * self.tap_step)
                packed = weights + (y * self.taps + x) * vectors
                readers: dict[int, list[tuple[int, int]]] = {}  # Of each place: (pixel, tap).
                for pixel in range(pixels):
                    for tap in range(count):
                        readers.setdefault(pixel * self.pixel_step + tap * self.tap_step, []).append(
                            (pixel, tap)
                        )
                for vector, each in enumerate(slots):
                    factors = [(packed + (tap * vectors + vector)).load(each) for tap in range(count)]
                    totals = [variables[vector].value for variables in sums]
                    for place in sorted(readers):
                        value = (inputs + (place + vector * size)).load(size)
                        for pixel, tap in readers[place]:
                            totals[pixel] = product.add(totals[pixel], value, factors[tap])
                    for variables, total in zip(sums, totals, strict=True):
                        variables[vector].value = total
        return [[variable.value for variable in variables] for variables in sums]
