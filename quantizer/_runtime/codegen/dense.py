"""CONV_2D and FULLY_CONNECTED: a tile of pixels against a block of packed output channels."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from quantizer._graph import Node
from quantizer._numerics import Array
from quantizer._numerics.fixed_point import Multiplier
from quantizer._ops.weighted import CONV_WEIGHTS, Layer, conv_window, dense_layer
from quantizer._runtime.codegen.emitter import Emitter
from quantizer._runtime.codegen.memory import round_up
from quantizer._runtime.codegen.rescale import LANES, PerChannel, Rescale, to_int8
from quantizer._runtime.codegen.staging import stage_flat, stage_image
from quantizer._runtime.codegen.values import F64, I16, I32, Index, Pointer, Value

_BLOCK = 2 * LANES  # Output channels in a tile.
_TILE_HEIGHTS = (5, 4)  # Pixels in a tile. Its sums and its operands must fit 16 vector registers.
_UNROLL = 5  # Pairs in one turn of the inner loop, at most.


@dataclass(frozen=True)
class _Reads:
    """What one output pixel reads: a grid of runs of consecutive staged values."""

    origins: Array  # Of each pixel's first run.
    length: int
    grid: tuple[int, int] = (1, 1)
    strides: tuple[int, int] = (0, 0)


def convolution(emit: Emitter, node: Node) -> None:
    layer, shape = Layer.of(node, CONV_WEIGHTS, rank=4), emit.shape(node.input(0))
    window, depth = conv_window(node, shape), layer.weights.shape[3]
    rows, columns, groups = window.rows, window.columns, shape[3] // depth
    staged = stage_image(emit, emit.tensor(node.input(0)), shape, window, layer.source.zero_point)

    line = columns.padded_size * shape[3]
    image, y, x = np.indices(emit.shape(node.output)[:3]).reshape(3, -1)
    origins = (image * rows.padded_size + y * rows.stride) * line + x * columns.stride * shape[3]
    strides = rows.dilation * line, columns.dilation * shape[3]
    if groups == 1 and columns.dilation == 1:  # The taps of a row lie side by side.
        reads = _Reads(origins, columns.taps * depth, (rows.taps, 1), strides)
    else:
        reads = _Reads(origins, depth, (rows.taps, columns.taps), strides)

    multiplier = Multiplier.of(_by_block(layer.factors, groups, "edge"))
    rescale = Rescale(emit, multiplier, clips_negatives=layer.bounds[0] >= layer.target.zero_point)
    _Product(emit, layer, reads, groups, rescale).emit(staged, emit.tensor(node.output))


def fully_connected(emit: Emitter, node: Node) -> None:
    layer, count = dense_layer(node), math.prod(emit.shape(node.input(0)))
    depth = layer.weights.shape[1]
    staged = stage_flat(emit, emit.tensor(node.input(0)), count, layer.source.zero_point)
    factors = PerChannel(emit, _by_block(layer.factors, 1, "edge"), np.float64)

    def rescale(sums: Value, channel: Index) -> Value:
        return (sums.to(F64) * factors.at(channel)).clamp(-256.0, 256.0).intrinsic("round").to(I32)

    reads = _Reads(np.arange(0, count, depth), depth)
    _Product(emit, layer, reads, 1, rescale).emit(staged, emit.tensor(node.output))


def _by_block(values: Array, groups: int, mode: str = "constant") -> Array:
    """Pad axis 0, so that each group has whole blocks of output channels."""
    grouped = values.reshape(groups, -1, *values.shape[1:])
    widths = [(0, 0), (0, -grouped.shape[1] % _BLOCK), *[(0, 0)] * (values.ndim - 1)]
    padded: Array = np.pad(grouped, widths, mode)  # type: ignore[call-overload]
    return padded.reshape(-1, *values.shape[1:])


class _Product:
    def __init__(
        self,
        emit: Emitter,
        layer: Layer,
        reads: _Reads,
        groups: int,
        rescale: Callable[[Value, Index], Value],
    ) -> None:
        self._emit, self._layer, self._reads, self._groups, self._rescale = (
            emit,
            layer,
            reads,
            groups,
            rescale,
        )
        self._pairs = round_up(reads.length, 2) // 2
        self._bias = PerChannel(emit, _by_block(layer.bias, groups))

        runs = _by_block(layer.weights.reshape(len(layer.weights), -1, reads.length), groups)
        runs = np.pad(runs, [(0, 0), (0, 0), (0, reads.length % 2)])
        self._per_channel = runs[0].size
        # Order: block, pair of inputs, channel in the block, input in the pair.
        packed = runs.reshape(-1, _BLOCK, self._per_channel // 2, 2).transpose(0, 2, 1, 3)
        # Weights that are used for a tile or two are quicker to widen than to fetch wide.
        is_reused = len(reads.origins) > 2 * _TILE_HEIGHTS[0]
        self._weights = emit.table(packed.astype(np.int16 if is_reused else np.int8))

    def emit(self, staged: Pointer, target: Pointer) -> None:
        emit, origins = self._emit, self._reads.origins
        channels, depth = len(self._layer.weights), self._layer.weights.shape[-1]
        per_group = channels // self._groups
        steps = np.unique(np.diff(origins))
        table = emit.table(origins.astype(np.int64)) if len(steps) > 1 else None
        step = int(steps[0]) if len(steps) else 0

        height = min(_TILE_HEIGHTS, key=lambda height: len(origins) % height > 0)
        for pixel, count in emit.chunks(len(origins), height):
            if table:
                starts = [staged + (table + pixel + row).load() for row in range(count)]
            else:
                first = staged + pixel * step
                starts = [first + row * step for row in range(count)]
            for group in emit.loop(self._groups):
                for channel, width in emit.chunks(per_group, _BLOCK):
                    slot = group * round_up(per_group, _BLOCK) + channel
                    tile = self._tile([start + group * depth for start in starts], slot, width)
                    corner = target + pixel * channels + group * per_group + channel
                    for row, codes in enumerate(tile):
                        (corner + row * channels).store(codes)

    def _tile(self, starts: list[Pointer], slot: Index, width: int) -> list[Value]:
        """The codes of `width` channels, from `slot` in the packed tables, for each pixel."""
        emit, reads, layer = self._emit, self._reads, self._layer
        offsets = range(0, width, LANES)
        biases = [self._bias.at(slot + offset) for offset in offsets]
        sums = [[emit.variable(bias) for bias in biases] for _ in starts]
        unroll = max(size for size in range(1, _UNROLL + 1) if self._pairs % size == 0)

        block = self._weights + slot * self._per_channel
        for y in emit.loop(reads.grid[0]):
            for x in emit.loop(reads.grid[1]):
                for pair in emit.loop(self._pairs, step=unroll):
                    weights = block + ((y * reads.grid[1] + x) * self._pairs + pair) * (2 * _BLOCK)
                    at = y * reads.strides[0] + x * reads.strides[1] + 2 * pair
                    rows = [start + at for start in starts]
                    for k in range(unroll):
                        columns = [(weights + 2 * (k * _BLOCK + o)).load(2 * LANES).to(I16) for o in offsets]
                        for row, totals in zip(rows, sums, strict=True):
                            inputs = (row + 2 * k).view(I32).load().splat(LANES).view(I16)
                            for total, column in zip(totals, columns, strict=True):
                                total.value = emit.add_pair_products(total.value, inputs, column)

        tile = []
        for totals in sums:
            halves = [self._rescale(total.value, slot + o) for total, o in zip(totals, offsets, strict=True)]
            scaled = halves[0].join(halves[1]) if len(halves) == 2 else halves[0]
            tile.append(to_int8(scaled, layer.target.zero_point, layer.bounds).first(width))
        return tile
