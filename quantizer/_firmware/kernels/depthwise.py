"""DEPTHWISE_CONV_2D, one slice of the channels after another.

The slice's rows under the window are copied to a small buffer that has the padding around them. So the inner
loop knows no border, and the output can take the place of the input.
"""

import numpy as np

from quantizer._firmware.isa import Unit
from quantizer._firmware.kernels.copying import alignment, copy_bytes, fill_bytes, store_first_bytes
from quantizer._firmware.kernels.cores import taps_for
from quantizer._firmware.kernels.dense import is_inside
from quantizer._firmware.kernels.layers import Layer, layer_of
from quantizer._firmware.routine import Overlap, RoutineBuilder
from quantizer._graph import Node
from quantizer._runtime.codegen.ir import I8, Index, Pointer, Value


def convolution(emit: RoutineBuilder, node: Node) -> None:
    layer = layer_of(node)
    _Depthwise(emit, layer).run()
    rows, columns = layer.rows, layer.columns
    if layer.images == 1:
        emit.row_axes[layer.source] = rows
    # No output may land on a row that has yet to be copied.
    copied = np.maximum(rows.start(np.arange(rows.steps - 1)) + max(rows.reach, rows.stride), 0)
    trails = np.all(np.arange(1, rows.steps) * columns.steps <= copied * columns.size)
    if trails and (layer.images == 1 or (rows.steps, columns.steps) == (rows.size, columns.size)):
        emit.overlaps[layer.source] = Overlap(is_exact=True)


class _Depthwise:
    def __init__(self, emit: RoutineBuilder, layer: Layer) -> None:
        self._emit, self._layer, self._taps = emit, layer, taps_for(emit, layer)
        self._size, self._width = layer.source.dtype.numpy.itemsize, self._taps.channels
        # Several pixels of few channels fill one vector together.
        together, rest = divmod(self._width, layer.channels)
        fits = (
            self._taps.lanes
            and not rest
            and layer.columns.stride == 1
            and layer.columns.steps % together == 0
        )
        self._pixels = together if fits else 1
        self._cell = self._width // self._pixels  # The channels of a pixel in the buffer.
        self._pitch = layer.columns.span * self._cell
        self._buffer = emit.scratch(layer.element, layer.rows.reach * self._pitch)
        self._row_align = alignment(self._pitch * self._size)
        emit.reads_past_end |= layer.channels % self._cell != 0

    def run(self) -> None:
        emit, layer, rows, columns = self._emit, self._layer, self._layer.rows, self._layer.columns
        starts = range(0, layer.channels, self._cell)
        within = np.arange(self._width) % self._cell
        records = [self._taps.pack(np.minimum(start + within, layer.channels - 1)) for start in starts]
        source, target = emit.tensor(layer.source), emit.tensor(layer.target)
        packed = emit.table(np.frombuffer(b"".join(records), np.int8))
        if columns.is_padded:
            self._pad(self._buffer, rows.reach)

        first, stop = emit.rows(rows.steps)
        for image in emit.loop(layer.images):
            for number in emit.loop(len(starts)):
                channel = number * self._cell
                inputs = source + (image * rows.size * columns.size * layer.channels + channel)
                outputs = target + (image * rows.steps * columns.steps * layer.channels + channel)
                kept = emit.variable(emit.index(0))
                for row in emit.loop(stop, first):
                    for slot in emit.loop(rows.reach, kept.value):
                        self._load_row(inputs, rows.start(row) + slot, self._buffer + slot * self._pitch)
                    line = outputs + row * (columns.steps * layer.channels)
                    self._compute_row(packed + number * len(records[0]), line, layer.channels - channel)
                    if rows.reach > rows.stride and rows.steps > 1:
                        count = (rows.reach - rows.stride) * self._pitch * self._size
                        later = self._buffer + rows.stride * self._pitch
                        copy_bytes(emit, self._buffer, later, count, self._row_align)
                        kept.value = emit.index(rows.reach - rows.stride)

    def _pad(self, start: Pointer, rows: int) -> None:
        fill_bytes(self._emit, start, self._layer.zero, rows * self._pitch * self._size, self._row_align)

    def _load_row(self, inputs: Pointer, row: Index, slot: Pointer) -> None:
        emit, layer, columns = self._emit, self._layer, self._layer.columns
        count = len(columns.cells(0, columns.steps))
        align = alignment(layer.channels * self._size)
        for has_row in emit.either(is_inside(layer.rows, row)):
            if not has_row:
                self._pad(slot, 1)
                continue
            source, target = (
                inputs + row * (columns.size * layer.channels),
                slot + columns.before * self._cell,
            )
            if self._cell == layer.channels:
                copy_bytes(emit, target, source, count * self._cell * self._size, align)
                continue
            reading, writing = emit.cursor(source), emit.cursor(target)
            for _ in emit.unrolled(count, 6, reading, writing):
                copy_bytes(emit, writing.pointer, reading.pointer, self._cell * self._size, align)
                reading.pointer += layer.channels
                writing.pointer += self._cell

    def _compute_row(self, record: Pointer, line: Pointer, channels_left: Index) -> None:
        emit, layer, rows, columns = self._emit, self._layer, self._layer.rows, self._layer.columns
        offsets = [
            row * rows.dilation * self._pitch + column * columns.dilation * self._cell
            for row, column in np.ndindex(rows.taps, columns.taps)
        ]
        window, outputs = emit.cursor(self._buffer), emit.cursor(line)
        for _ in emit.repeat(columns.steps // self._pixels, window, outputs):
            corner = window.pointer
            results = self._taps.outputs([corner + offset for offset in offsets], emit.cursor(record))
            self._store(results, outputs.pointer, channels_left)
            window.pointer += columns.stride * self._width
            outputs.pointer += layer.channels * self._pixels

    def _store(self, results: list[Value], target: Pointer, channels_left: Index) -> None:
        """The last slice may have fewer channels."""
        emit, rest = self._emit, self._layer.channels % self._cell
        if rest and emit.isa.unit is Unit.HELIUM and (results[0].element, results[0].lanes) == (I8, 16):
            store_first_bytes(emit, target, results[0], channels_left)
            return
        is_short = rest > 0 and (isinstance(channels_left, int) or channels_left.compare("lt", self._cell))
        for is_last in emit.either(is_short):
            count, width = rest if is_last else self._width, max(results[0].lanes, 1)
            for at, result in zip(range(0, count, width), results, strict=False):
                (target + at).store(result.resized(min(width, count - at)) if result.lanes else result)
