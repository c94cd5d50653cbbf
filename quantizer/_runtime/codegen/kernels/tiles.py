"""The inner loops of every matrix product: a tile of pixels against a block of packed channels."""

from dataclasses import dataclass

import numpy as np

from quantizer._numerics import Array
from quantizer._runtime.codegen.ir import Emitter, Index, Pointer
from quantizer._runtime.codegen.kernels.layers import Finish, Packed
from quantizer._runtime.codegen.kernels.products import Product
from quantizer._runtime.codegen.kernels.rescale import LANES

_MOST_ROWS = 8  # Each may need a register for its address.
_UNROLLED_STEPS = 48  # Multiplications in one turn of the inner loop, at most.


def slots_of(channels: int, width: int) -> Array:
    """The channel in each lane of blocks of this width. The last block overlaps the one before."""
    starts = np.minimum(np.arange(0, channels, width), max(channels - width, 0))
    return np.minimum(starts[:, None] + np.arange(width), channels - 1).reshape(-1)


@dataclass(frozen=True)
class Tiling:
    rows: int
    vectors: int

    @property
    def width(self) -> int:
        return self.vectors * LANES

    @classmethod
    def choose(cls, product: Product, pixels: int, channels: int) -> "Tiling":
        """The quickest on a CPU that does two multiplications and two loads in a cycle."""

        def cycles(tiling: Tiling) -> float:
            rows, vectors = tiling.rows, tiling.vectors
            each = max(rows * vectors / 2, (rows + vectors) / 2, product.latency) + (rows + vectors) / 8
            return -(-pixels // rows) * -(-channels // tiling.width) * each

        fitting = (
            cls(rows, vectors)
            for rows in range(1, min(pixels, _MOST_ROWS) + 1)
            for vectors in (1, 2, 3, 4, 8)
            if vectors * (rows + (rows > 1)) <= product.registers
        )
        return min(fitting, key=cycles)


@dataclass(frozen=True)
class Reads:
    """What one output pixel reads: a grid of runs of consecutive staged values."""

    origins: Array  # Of each pixel's first run.
    length: int
    grid: tuple[int, int] = (1, 1)
    strides: tuple[int, int] = (0, 0)

    def words(self, product: Product) -> int:
        """In one run. What a last word holds beyond the run meets weights of zero."""
        return -(-self.length // product.group)


class Multiplication:
    def __init__(
        self, emit: Emitter, product: Product, tiling: Tiling, reads: Reads, weights: Packed, finish: Finish
    ) -> None:
        self._emit, self._product, self._tiling, self._reads = emit, product, tiling, reads
        self._weights, self._finish = weights, finish
        steps = set(np.diff(reads.origins).tolist())  # np.unique would import numpy.ma, which is slow.
        self._step = min(steps, default=0)
        self._origins = emit.table(reads.origins, np.int64) if len(steps) > 1 else None

    def emit(
        self, source: Pointer, target: Pointer, channels: int, pitch: int, first_block: Index = 0
    ) -> None:
        """One block's weights stay in the cache while every pixel meets them."""
        emit, rows, width = self._emit, self._tiling.rows, self._tiling.width
        for block, channel in emit.tiles(channels, width):
            for _, pixel in emit.tiles(len(self._reads.origins), rows):
                if self._origins:
                    origins = self._origins + pixel
                    starts = [source + (origins + row).load() for row in range(rows)]
                else:
                    first = source + pixel * self._step
                    starts = [first + row * self._step for row in range(rows)]
                self._tile(
                    starts,
                    first_block + block,
                    target + (pixel * pitch + channel),
                    pitch,
                    min(width, channels),
                )

    def _tile(self, starts: list[Pointer], block: Index, target: Pointer, pitch: int, width: int) -> None:
        emit, product, reads, vectors = self._emit, self._product, self._reads, self._tiling.vectors
        words, slot = reads.words(product), block * self._tiling.width
        slots = [slot + vector * LANES for vector in range(vectors)]
        initial = [self._finish.start(each) for each in slots]
        sums = [[emit.variable(value) for value in initial] for _ in starts]
        most = max(_UNROLLED_STEPS // (len(starts) * vectors), 1)
        unroll = max(size for size in range(1, most + 1) if words % size == 0)

        packed = self._weights + block * (reads.grid[0] * reads.grid[1] * words * vectors)
        for y in emit.loop(reads.grid[0]):
            for x in emit.loop(reads.grid[1]):
                for word in emit.loop(words, step=unroll):
                    weights = packed + ((y * reads.grid[1] + x) * words + word) * vectors
                    at = y * reads.strides[0] + x * reads.strides[1] + word * product.group
                    rows = [start + at for start in starts]
                    totals = [[variable.value for variable in row] for row in sums]
                    for k in range(unroll):
                        columns = [(weights + (k * vectors + v)).load(each) for v, each in enumerate(slots)]
                        columns = [column.to(product.staged) for column in columns]
                        for source, values in zip(rows, totals, strict=True):
                            inputs = product.word(source + k * product.group)
                            values[:] = [
                                product.add(t, inputs, c) for t, c in zip(values, columns, strict=True)
                            ]
                    for variables, values in zip(sums, totals, strict=True):
                        for variable, value in zip(variables, values, strict=True):
                            variable.value = value

        for row, variables in enumerate(sums):
            for first in range(0, min(vectors, -(-width // LANES)), 2):
                outputs = self._finish.end(
                    [variable.value for variable in variables[first : first + 2]], slots[first]
                )
                (target + (row * pitch + first * LANES)).store(
                    outputs.resized(min(outputs.lanes, width - first * LANES))
                )
