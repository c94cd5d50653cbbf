"""The inner loops of every matrix product: a tile of pixels against a block of packed channels."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from quantizer._numerics import Array
from quantizer._runtime.codegen.ir import F32, Emitter, Index, Pointer, Value, Variable
from quantizer._runtime.codegen.ir.emitter import tile_start
from quantizer._runtime.codegen.ir.values import BITS
from quantizer._runtime.codegen.kernels.finishes import Finish
from quantizer._runtime.codegen.kernels.layers import Packed
from quantizer._runtime.codegen.kernels.products import Product, Sums
from quantizer._runtime.schedule.arena import CACHE_LINE, round_up

_MOST_ADDRESSES = 8  # Registers for the rows of a tile that lie at no constant distances.
_MOST_ROWS = 16
_UNROLLED_STEPS = 48  # Multiplications in one turn of the inner loop, at most.
_CACHED_BYTES = 32_768  # Larger weights are fetched ahead.


def slots_of(channels: int, width: int) -> Array:
    """The channel in each lane of blocks of this width. The last block overlaps the one before."""
    starts = np.minimum(np.arange(0, channels, width), max(channels - width, 0))
    return np.minimum(starts[:, None] + np.arange(width), channels - 1).reshape(-1)


@dataclass(frozen=True)
class Tiling:
    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @classmethod
    def choose(
        cls,
        product: Product,
        pixels: int,
        channels: int,
        is_regular: Callable[[int], bool] = lambda rows: True,
        spare: int = 0,
    ) -> "Tiling":
        """The quickest on a CPU that does two multiplications and two loads in a cycle.

        `is_regular` says whether the rows of such tiles lie at constant distances.
        `spare` registers stay free.
        """

        def cycles(tiling: Tiling) -> float:
            rows, vectors = round_up(tiling.rows, product.pixels), tiling.vectors
            each = max(rows * vectors / 2, (rows + vectors) / 2, product.latency) + (rows + vectors) / 8
            return -(-pixels // tiling.rows) * -(-channels // tiling.width) * each

        most = min(pixels, _MOST_ROWS, (product.registers + 2) // 2)
        fitting = (
            cls(rows, vectors, product.lanes)
            for rows in range(1, most + 1)
            if rows <= _MOST_ADDRESSES or is_regular(rows)
            for vectors in (1, 2, 3, 4, 8)
            if vectors * (round_up(rows, product.pixels) + (rows > 1)) <= product.registers - spare
        )
        return min(fitting, key=cycles)


@dataclass(frozen=True)
class Reads:
    """What one output pixel reads: a grid of runs of consecutive staged values."""

    origins: Array  # Of each pixel's first run.
    length: int
    grid: tuple[int, int] = (1, 1)
    strides: tuple[int, int] = (0, 0)
    # A run may have several taps, each `length` long, side by side. The pixels of a tile then share loads.
    taps: int = 1

    def words(self, product: Product) -> int:
        """In one run. What a last word holds beyond the run meets weights of zero."""
        return -(-self.length // product.group) * self.taps

    def distances(self, rows: int) -> list[int] | None:
        """Of a tile's pixels from its first, if all tiles have the same."""
        count = len(self.origins)
        starts = np.array([tile_start(number, count, rows) for number in range(-(-count // rows))])
        distances = self.origins[starts[:, None] + np.arange(rows)] - self.origins[starts, None]
        return distances[0].tolist() if (distances == distances[0]).all() else None

    def is_regular(self, rows: int) -> bool:
        return self.distances(rows) is not None


class Multiplication:
    def __init__(
        self, emit: Emitter, product: Product, tiling: Tiling, reads: Reads, weights: Packed, finish: Finish
    ) -> None:
        self._emit, self._product, self._tiling, self._reads = emit, product, tiling, reads
        self._weights, self._finish = weights, finish
        steps = set(np.diff(reads.origins).tolist())  # np.unique would import numpy.ma, which is slow.
        self._step = min(steps, default=0)
        self._origins = emit.table(reads.origins, np.int64) if len(steps) > 1 else None
        self._distances = reads.distances(tiling.rows)
        self._words, self._runs = reads.words(product), math.prod(reads.grid)
        most = max(_UNROLLED_STEPS // (tiling.rows * tiling.vectors), weights.words)
        sizes = range(weights.words, most + 1, weights.words)
        fitting = max(size for size in sizes if self._words % size == 0)
        self._unroll = reads.taps if reads.taps > 1 else fitting

    def emit(
        self, source: Pointer, target: Pointer, channels: int, pitch: int, first_block: Index = 0
    ) -> None:
        """One block's weights stay in the cache while every pixel meets them."""
        emit, rows, width = self._emit, self._tiling.rows, self._tiling.width
        for block, channel in emit.tiles(channels, width):
            for number, pixel in emit.tiles(len(self._reads.origins), rows):
                origins = self._origins and self._origins + pixel
                if self._distances:
                    first = source + (origins.load() if origins else pixel * self._step)
                    starts = [first + distance for distance in self._distances]
                else:
                    assert origins is not None
                    starts = [source + (origins + row).load() for row in range(rows)]
                sums = self._tile(starts, first_block + block, number)
                corner, slot = target + (pixel * pitch + channel), (first_block + block) * width
                self._finish.store(sums, slot, corner, pitch, min(width, channels), pixel)

    def _tile(self, starts: list[Pointer], block: Index, number: Index) -> Sums:
        emit, product, reads, tiling = self._emit, self._product, self._reads, self._tiling
        slots = [block * tiling.width + vector * tiling.lanes for vector in range(tiling.vectors)]
        starts = starts + starts[-1:] * (-len(starts) % product.pixels)
        initial = product.rearranged([[self._finish.start(slot) for slot in slots]] * len(starts))
        sums = [[emit.variable(value) for value in values] for values in initial]
        scaled = _ScaledSums(emit, product, tiling) if self._weights.block_scales else None

        packed = self._weights + block * (self._runs * self._words * tiling.vectors)
        for y in emit.loop(reads.grid[0]):
            for x in emit.loop(reads.grid[1]):
                run = y * reads.grid[1] + x
                for word in emit.loop(self._words, step=self._unroll):
                    self._fetch_ahead(packed, number, run * self._words + word)
                    weights = packed + (run * self._words + word) * tiling.vectors
                    at = y * reads.strides[0] + x * reads.strides[1] + word // reads.taps * product.group
                    columns = (
                        [column.to(product.staged) for column in each]
                        for each in weights.load_words(self._unroll, slots)
                    )
                    add = self._add_taps if reads.taps > 1 else self._add_words
                    assign(sums, add(values_of(sums), [start + at for start in starts], columns))
                if scaled and (scales := self._weights.block_scales):
                    factors = scales + (block * self._runs + run) * tiling.vectors
                    scaled.add(product.rearranged(values_of(sums)), factors)
                    assign(sums, initial)
        return scaled.totals() if scaled else product.rearranged(values_of(sums))[: tiling.rows]

    def _add_words(self, sums: Sums, rows: list[Pointer], words: Iterable[list[Value]]) -> Sums:
        for k, columns in enumerate(words):
            sums = self._product.add_to_tile(sums, [row + k * self._product.group for row in rows], columns)
        return sums

    def _add_taps(self, sums: Sums, rows: list[Pointer], taps: Iterable[list[Value]]) -> Sums:
        """What one pixel reads for its first tap, its neighbour reads for its second."""
        assert self._distances is not None
        readers: dict[int, list[tuple[int, list[Value]]]] = {}
        for tap, columns in enumerate(taps):
            for row, distance in enumerate(self._distances):
                readers.setdefault(distance + tap * self._reads.length, []).append((row, columns))
        for place in sorted(readers):
            word = self._product.word(rows[0] + place)
            for row, columns in readers[place]:
                sums[row] = [self._product.add(t, word, c) for t, c in zip(sums[row], columns, strict=True)]
        return sums

    def _fetch_ahead(self, packed: Packed, number: Index, word: Index) -> None:
        """Each tile asks for its share of the next block's weights, so that nothing waits for memory."""
        if self._weights.size <= _CACHED_BYTES:
            return
        words, tiles = self._runs * self._words, -(-len(self._reads.origins) // self._tiling.rows)
        if tiles == 1:  # One stream, which the CPU follows by itself.
            return
        following = (packed + words * self._tiling.vectors).first
        word_bytes = self._tiling.vectors * packed.step * BITS[following.element] // 8
        share = -(-word_bytes // tiles)
        first = following.view("i8") + (number * words + word) * share
        for offset in range(0, share * self._unroll, CACHE_LINE):
            (first + offset).prefetch()


class _ScaledSums:
    """For weights in blocks: the float totals of a tile. Its integer sums fill the registers."""

    def __init__(self, emit: Emitter, product: Product, tiling: Tiling) -> None:
        self._as_floats = product.as_floats
        first, self._lanes = emit.scratch(F32, tiling.rows * tiling.width), tiling.lanes
        self._places = [
            [first + (row * tiling.width + at) for at in range(0, tiling.width, tiling.lanes)]
            for row in range(tiling.rows)
        ]
        for place in (place for places in self._places for place in places):
            place.store(emit.constant(F32, 0, tiling.lanes))

    def add(self, sums: Sums, scales: Packed) -> None:
        for vector in range(len(sums[0])):
            factor = (scales + vector).load(0)
            for places, values in zip(self._places, sums, strict=False):
                total = self._as_floats(values[vector]).times_plus(factor, places[vector].load(self._lanes))
                places[vector].store(total)

    def totals(self) -> Sums:
        return [[place.load(self._lanes) for place in places] for places in self._places]


def values_of(sums: list[list[Variable]]) -> Sums:
    return [[variable.value for variable in row] for row in sums]


def assign(sums: list[list[Variable]], totals: Sums) -> None:
    for variables, values in zip(sums, totals, strict=True):
        for variable, value in zip(variables, values, strict=True):
            variable.value = value
