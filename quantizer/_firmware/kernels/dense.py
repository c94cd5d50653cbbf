"""CONV_2D and FULLY_CONNECTED. The windows of a few pixels are gathered, and then meet all the weights."""

import numpy as np

from quantizer._firmware.geometry import Axis
from quantizer._firmware.kernels.copying import alignment, copy_bytes, fill_bytes
from quantizer._firmware.kernels.layers import Layer, layer_of
from quantizer._firmware.kernels.requantize import Requantizer, requantizer_for
from quantizer._firmware.kernels.tiles import Tile, tile_for
from quantizer._firmware.routine import OVERREAD, Cursor, Overlap, RoutineBuilder
from quantizer._graph import Node
from quantizer._numerics import Array
from quantizer._runtime.codegen.ir import I8, Index, Pointer, Value
from quantizer._runtime.schedule.arena import round_up


def convolution(emit: RoutineBuilder, node: Node) -> None:
    layer = layer_of(node)
    kernel = Convolution(emit, layer)
    kernel.run(emit.tensor(layer.source), emit.tensor(layer.target))
    if (lead := kernel.lead()) is not None:
        emit.overlaps[layer.source] = Overlap(lead)
    if node.op == "CONV_2D" and layer.images == 1:
        emit.row_axes[layer.source] = layer.rows


def is_inside(axis: Axis, start: Index, count: int = 1) -> Value | bool:
    """Whether `count` cells from `start` are all part of the image."""
    if not axis.is_padded or count > axis.size:
        return not axis.is_padded
    return (
        0 <= start <= axis.size - count if isinstance(start, int) else start.is_below(axis.size - count + 1)
    )


def _starts(count: int, width: int) -> Array:
    """The last tile overlaps the one before, so it needs no code of its own."""
    return np.minimum(np.arange(0, count, width), max(count - width, 0))


class Convolution:
    def __init__(self, emit: RoutineBuilder, layer: Layer) -> None:
        self._emit, self._layer = emit, layer
        rows, columns = layer.rows, layer.columns
        self._size = layer.source.dtype.numpy.itemsize
        self._group_depth = layer.weights.shape[1] // (rows.taps * columns.taps)
        self._groups = layer.depth // self._group_depth
        self._group_channels = layer.channels // self._groups
        self._is_pointwise = rows.is_identity and columns.is_identity and self._groups == 1
        self._pixels = rows.steps * columns.steps
        self._tile: Tile = tile_for(emit, layer, columns.steps if emit.in_strips else self._pixels)
        self._requantizer: Requantizer = requantizer_for(emit, layer, self._tile.lanes)
        self._align = alignment(self._group_depth * self._size)
        emit.reads_past_end |= self._tile.depth > layer.weights.shape[1]

    def run(self, source: Pointer, target: Pointer) -> None:
        emit, layer, tile = self._emit, self._layer, self._tile
        packed = self._packed()
        weights = emit.table(packed).view(I8)
        staged = emit.scratch(tile.staged, tile.pixels * tile.depth) if tile.staged else None
        pitch, gathered = layer.depth, None
        if not self._is_pointwise:
            pitch = round_up(layer.weights.shape[1], 4)
            gathered = emit.scratch(layer.element, pitch * (1 if staged else tile.pixels) + OVERREAD)

        begin, end = (row * layer.columns.steps for row in emit.rows(layer.rows.steps))
        for image in emit.loop(layer.images):
            for group in emit.loop(self._groups):
                inputs = source + (image * layer.rows.size * layer.columns.size * layer.depth)
                inputs += group * self._group_depth
                outputs = target + (image * self._pixels * layer.channels + group * self._group_channels)
                for at in emit.loop(end, begin, tile.pixels):
                    is_even = (layer.columns.steps if emit.in_strips else self._pixels) % tile.pixels == 0
                    first = at if is_even else emit.index(at).minimum(end - tile.pixels)
                    patches = self._patches(inputs, first, gathered, pitch, staged)
                    cursor = emit.cursor(weights + group * (len(packed) // self._groups))
                    self._all_channels(patches, pitch, cursor, outputs + first * layer.channels)

    def _packed(self) -> Array:
        tile, count, records = self._tile, self._group_channels, []
        for group in range(self._groups):
            for start in _starts(count, tile.channels):
                channels = group * count + np.minimum(start + np.arange(tile.channels), count - 1)
                records.append(tile.pack(channels))
                records += map(self._requantizer.pack, channels.reshape(-1, max(tile.lanes, 1)))
        return np.frombuffer(b"".join(records), np.int8)

    def _patches(
        self, inputs: Pointer, first: Index, gathered: Pointer | None, pitch: int, staged: Pointer | None
    ) -> Pointer:
        """What the tile of pixels from `first` multiplies."""
        emit, tile = self._emit, self._tile
        if not (gathered or staged):
            return inputs + first * pitch
        for pixel in emit.loop(tile.pixels):
            if gathered:
                patch = gathered if staged else gathered + pixel * pitch
                self._gather(inputs, first + pixel, patch)
            else:
                patch = inputs + (first + pixel) * pitch
            if staged:
                tile.stage(staged, pixel, patch, 4 if gathered else self._align)
        return staged or gathered or inputs

    def _gather(self, inputs: Pointer, pixel: Index, patch: Pointer) -> None:
        emit, layer, depth = self._emit, self._layer, self._group_depth
        rows, columns = layer.rows, layer.columns
        top, left = rows.start(pixel // columns.steps), columns.start(pixel % columns.steps)
        corner = inputs + (top * columns.size + left) * layer.depth
        down, across = rows.dilation * columns.size * layer.depth, columns.dilation * layer.depth
        run = columns.taps * depth

        def copy(target: Pointer, source: Pointer, count: int) -> None:
            copy_bytes(emit, target, source, count * self._size, self._align, may_overrun=True)

        def copy_row(target: Pointer, source: Pointer) -> None:
            if across == depth:
                copy(target, source, run)
                return
            for tap in emit.loop(columns.taps):
                copy(target + tap * depth, source + tap * across, depth)

        def fill(target: Pointer, count: int) -> None:
            fill_bytes(emit, target, layer.zero, count * self._size, self._align)

        spans = is_inside(rows, top, rows.reach), is_inside(columns, left, columns.reach)
        for is_interior in emit.either(emit.all_of(*spans)):
            if is_interior:
                is_short = across == depth and rows.taps * run <= 64 * max(emit.isa.lanes, 1)
                for row in range(rows.taps) if is_short else emit.loop(rows.taps):
                    copy_row(patch + row * run, corner + row * down)
                continue
            for row in emit.loop(rows.taps):
                target, source = patch + row * run, corner + row * down
                for has_row in emit.either(is_inside(rows, top + row * rows.dilation)):
                    if not has_row:
                        fill(target, run)
                        continue
                    for tap in emit.loop(columns.taps):
                        for has_cell in emit.either(is_inside(columns, left + tap * columns.dilation)):
                            if has_cell:
                                copy(target + tap * depth, source + tap * across, depth)
                            else:
                                fill(target + tap * depth, depth)

    def _all_channels(self, patches: Pointer, pitch: int, weights: Cursor, outputs: Pointer) -> None:
        emit, tile, count = self._emit, self._tile, self._group_channels
        width = max(tile.lanes, 1)
        tiles, place = -(-count // tile.channels), emit.cursor(outputs)
        last = outputs + max(count - tile.channels, 0)
        for _ in emit.repeat(tiles, weights, place):
            here = place.pointer.at_most(last) if count % tile.channels else place.pointer
            place.pointer += tile.channels
            for at, sums in zip(
                range(0, tile.channels, width), tile.sums(patches, pitch, weights), strict=True
            ):
                emit.barrier()
                constants = self._requantizer.load(weights)
                for pixel, total in enumerate(sums if at < count else []):
                    result = self._requantizer.outputs(total, constants)
                    result = result.resized(min(width, count - at)) if tile.lanes else result
                    (here + (pixel * self._layer.channels + at)).store(result)

    def lead(self) -> int | None:
        """How far the outputs ever get ahead of the first input that is still needed."""
        layer, count = self._layer, self._tile.pixels
        if layer.images > 1 or self._groups > 1:
            return None
        is_read_once = self._tile.staged or not self._is_pointwise
        top, left = (np.maximum(axis.start(np.arange(axis.steps)), 0) for axis in (layer.rows, layer.columns))
        corners = (top[:, None] * layer.columns.size + left).reshape(-1) * layer.depth
        needed = np.minimum.accumulate(corners[::-1])[::-1][starts := _starts(self._pixels, count)]
        written = (starts + count) * layer.channels
        ahead = written[:-1] - needed[1:] if is_read_once else written - needed
        return int(ahead.max(initial=0)) * self._size
