"""CONV_2D and FULLY_CONNECTED. The windows of a few pixels are gathered, and then meet all the weights."""

import numpy as np

from quantizer._firmware.geometry import Axis
from quantizer._firmware.isa import Unit
from quantizer._firmware.kernels import nibbles
from quantizer._firmware.kernels.copying import alignment, copy_bytes, fill_bytes, store_first_bytes
from quantizer._firmware.kernels.cores import tile_for
from quantizer._firmware.kernels.layers import Layer, layer_of
from quantizer._firmware.kernels.requantize import requantizer_for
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


def _taps_inside(emit: RoutineBuilder, axis: Axis, start: Index) -> tuple[Index, Index]:
    """The first tap that lies in the image, and the one after the last. There may be none."""
    if not axis.is_padded:
        return 0, axis.taps
    first, stop = (
        emit.index(edge - start + axis.dilation - 1).maximum(0) // axis.dilation for edge in (0, axis.size)
    )
    return first, stop.minimum(axis.taps)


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
        self._halves = nibbles.in_upper_halves(layer)
        self._tile = tile_for(emit, self._halves or layer, columns.steps if emit.in_strips else self._pixels)
        self._requantizer = requantizer_for(emit, layer, self._tile.lanes)
        self._align = alignment(self._group_depth * self._size)
        emit.reads_past_end |= self._tile.depth > layer.weights.shape[1]

    def run(self, source: Pointer, target: Pointer) -> None:
        emit, layer, tile = self._emit, self._layer, self._tile
        tables = [(emit.table(packed), len(packed) // self._groups) for packed in self._packed()]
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
                    weights, *constants = (start + group * size for start, size in tables)
                    kind = nibbles.NibbleCursor if self._halves else Cursor
                    cursors = [emit.cursor(weights, kind), *map(emit.cursor, constants)]
                    self._all_channels(patches, pitch, cursors, outputs + first * layer.channels)

    def _packed(self) -> list[Array]:
        """All that the tiles read, in that order. Shared or int4 weights get a table of their own."""
        tile, count = self._tile, self._group_channels
        weights = bytearray()
        constants = bytearray() if self._layer.shares_weights or self._halves else weights
        for group in range(self._groups):
            for start in _starts(count, tile.channels):
                channels = group * count + np.minimum(start + np.arange(tile.channels), count - 1)
                parts = [(constants, tile.pack_bias(channels)), (weights, tile.pack_weights(channels))]
                for table, part in reversed(parts) if tile.adds_bias_last else parts:
                    table.extend(part)
                constants.extend(b"".join(map(self._requantizer.pack, channels.reshape(-1, tile.lanes or 1))))
        if self._halves:
            weights = bytearray(nibbles.pack_nibbles(bytes(weights), tile.piece))
        tables = [weights] if constants is weights else [weights, constants]
        return [np.frombuffer(table, np.int8) for table in tables]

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

        spans = is_inside(rows, top, rows.reach), is_inside(columns, left, columns.reach)
        for is_interior in emit.either(emit.all_of(*spans)):
            if is_interior:
                is_short = across == depth and rows.taps * run <= 64 * max(emit.isa.lanes, 1)
                for row in range(rows.taps) if is_short else emit.loop(rows.taps):
                    self._copy_taps(patch + row * run, corner + row * down, columns.taps)
                continue
            fill_bytes(emit, patch, layer.zero, round_up(rows.taps * run * self._size, 4), 4)
            (first, stop), (begin, end) = _taps_inside(emit, rows, top), _taps_inside(emit, columns, left)
            for has_cells in emit.either(emit.index(stop - first).minimum(end - begin).compare("gt", 0)):
                for row in emit.loop(stop, first) if has_cells else ():
                    target = patch + (row * run + begin * depth)
                    source = corner + (row * down + begin * across)
                    self._copy_taps(target, source, end - begin, is_padded=True)

    def _copy_taps(self, target: Pointer, source: Pointer, count: Index, *, is_padded: bool = False) -> None:
        """Of one row. Unless padding follows, a copy may run on into what is written next."""
        emit, columns, size = self._emit, self._layer.columns, self._group_depth * self._size
        across = columns.dilation * self._layer.depth
        is_run = across == self._group_depth
        if is_run and isinstance(count, int):
            copy_bytes(emit, target, source, count * size, self._align, may_overrun=not is_padded)
        elif is_run and emit.isa.unit is Unit.HELIUM and columns.taps * size <= 16:
            emit.reads_past_end = True
            store_first_bytes(emit, target, source.view(I8).load(16), count * size)
        else:
            reading, writing = emit.cursor(source), emit.cursor(target)
            for _ in emit.repeat(count, reading, writing):
                copy_bytes(
                    emit, writing.pointer, reading.pointer, size, self._align, may_overrun=not is_padded
                )
                reading.pointer += across
                writing.pointer += self._group_depth

    def _all_channels(self, patches: Pointer, pitch: int, cursors: list[Cursor], outputs: Pointer) -> None:
        emit, tile, count = self._emit, self._tile, self._group_channels
        width = max(tile.lanes, 1)
        tiles, place = -(-count // tile.channels), emit.cursor(outputs)
        last = outputs + max(count - tile.channels, 0)
        for _ in emit.repeat(tiles, *cursors, place):
            here = place.pointer.at_most(last) if count % tile.channels else place.pointer
            place.pointer += tile.channels
            all_sums = tile.sums(patches, pitch, cursors[0], cursors[-1])
            for at, sums in zip(range(0, tile.channels, width), all_sums, strict=True):
                emit.barrier()
                constants = self._requantizer.load(cursors[-1])
                for pixel, total in enumerate(sums if at < count else []):
                    total = total.shift_right_exactly(nibbles.BITS) if self._halves else total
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
