"""DEPTHWISE_CONV_2D, a block of channels at a time.

Codes are multiplied as floats too. Their sums are exact there, and one instruction does each tap.
"""

import math

from quantizer._numerics import DType
from quantizer._runtime.codegen.ir import F32, F64, Emitter, Index, Pointer
from quantizer._runtime.codegen.kernels.layers import LayerConstants, Packed
from quantizer._runtime.codegen.kernels.products import Product
from quantizer._runtime.codegen.kernels.rescale import LANES
from quantizer._runtime.codegen.kernels.rows import Epilogue
from quantizer._runtime.codegen.kernels.staging import Band, Image
from quantizer._runtime.codegen.kernels.tasks import band_of_task, band_size
from quantizer._runtime.codegen.kernels.tiles import slots_of
from quantizer._runtime.schedule import Group

_EXACT_TAPS = 2**24 // (255 * 128)  # How many int8 products float32 can sum without rounding.
_SUMS = 10  # Vectors in a tile.
_STAGED_BYTES, _SOURCE_BYTES = 28_000, 300_000  # For the first cache, and for the second.
_UNROLLED_TAPS = 8


def _tile(width: int, channels: int) -> tuple[int, int]:
    """Pixels and vectors. Neighbours share their loads, and two vectors are narrowed as cheaply as one."""

    def cost(tile: tuple[int, int]) -> float:
        pixels, vectors = tile
        return -(-width // pixels) * -(-channels // (vectors * LANES)) * (pixels * (vectors + 0.15) + 1)

    return min(((p, v) for v in (1, 2) for p in range(1, min(width, _SUMS // v) + 1)), key=cost)


def convolution(emit: Emitter, group: Group) -> None:
    node, image = group.head, Image.of(emit, group)
    assert node is not None
    (batch, _, width, channels), rows, columns = image.shape, image.rows, image.columns
    dtype, taps = image.tensor.dtype, rows.taps * columns.taps
    product = Product(
        image.tensor, F32 if dtype is DType.FLOAT32 or (dtype is DType.INT8 and taps <= _EXACT_TAPS) else F64
    )
    pixels, vectors = _tile(columns.steps, channels)
    lanes = vectors * LANES

    # Rows that two bands share are staged twice, so a band should be much taller than the window.
    fitting = min(
        _STAGED_BYTES // (4 * lanes * columns.padded_size),
        _SOURCE_BYTES // (width * channels * dtype.numpy.itemsize),
    )
    largest = max((fitting - rows.reach) // rows.stride + 1, 4 * (rows.reach - rows.stride) // rows.stride, 2)
    height = band_size(
        emit, rows.steps, largest, math.prod(emit.shape(node.output)) * (taps + 20), repeats=batch
    )
    number, first_row = band_of_task(emit, rows.steps, height, batch)
    band = Band(emit, product, image, image.rows_for(height), min(lanes, channels), lanes)
    band.clear_borders(first_row)

    constants = LayerConstants(emit, node, product, slots_of(channels, lanes))
    # Order: block, tap, channel in the block.
    weights = constants.pack(constants.by_slot.reshape(-1, lanes, taps).transpose(0, 2, 1), is_reused=True)
    tile = _Tile(emit, product, image, band.line, constants, pixels, vectors)
    with Epilogue(
        emit, group, (number * rows.steps + first_row) * columns.steps, height * columns.steps
    ) as target:
        for block, channel in emit.tiles(channels, lanes):
            band.load(number, first_row, channel)
            for y in emit.loop(height):
                for _, x in emit.tiles(columns.steps, pixels):
                    corner = band.first + (y * (rows.stride * band.line) + x * (columns.stride * lanes))
                    outputs = target + ((y * columns.steps + x) * channels + channel)
                    tile.emit(corner, weights + block * (taps * vectors), block * lanes, outputs)


class _Tile:
    def __init__(
        self,
        emit: Emitter,
        product: Product,
        image: Image,
        line: int,
        constants: LayerConstants,
        pixels: int,
        vectors: int,
    ) -> None:
        self._emit, self._product, self._image, self._line = emit, product, image, line
        self._finish, self._pixels, self._vectors = constants.finish, pixels, vectors

    def emit(self, corner: Pointer, weights: Packed, slot: Index, target: Pointer) -> None:
        emit, rows, columns, vectors = self._emit, self._image.rows, self._image.columns, self._vectors
        lanes, slots = vectors * LANES, [slot + vector * LANES for vector in range(vectors)]
        initial = [self._finish.start(each) for each in slots]
        sums = [[emit.variable(value) for value in initial] for _ in range(self._pixels)]
        for y in emit.loop(rows.taps):
            for x, count in emit.chunks(columns.taps, _UNROLLED_TAPS):
                inputs = corner + (y * (rows.dilation * self._line) + x * (columns.dilation * lanes))
                packed = weights + (y * columns.taps + x) * vectors
                readers: dict[int, list[tuple[int, int]]] = {}  # Of each column: (pixel, tap).
                for pixel in range(self._pixels):
                    for tap in range(count):
                        readers.setdefault(pixel * columns.stride + tap * columns.dilation, []).append(
                            (pixel, tap)
                        )
                for vector, each in enumerate(slots):
                    factors = [(packed + (tap * vectors + vector)).load(each) for tap in range(count)]
                    totals = [variables[vector].value for variables in sums]
                    for column in sorted(readers):
                        value = (inputs + (column * lanes + vector * LANES)).load(LANES)
                        for pixel, tap in readers[column]:
                            totals[pixel] = self._product.add(totals[pixel], value, factors[tap])
                    for variables, total in zip(sums, totals, strict=True):
                        variables[vector].value = total
        channels = self._image.shape[3]
        for pixel, variables in enumerate(sums):
            outputs = self._finish.end([variable.value for variable in variables], slot)
            (target + pixel * channels).store(outputs.resized(min(lanes, channels)))
