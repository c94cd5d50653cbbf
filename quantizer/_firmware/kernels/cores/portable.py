"""The inner loops that any core can run, and that the others refine.

A `Tile` of a dense layer is a few pixels by a few output channels, with all sums in registers.
The `Taps` of a depthwise layer are all those of one pixel, for a slice of the channels.
"""

import numpy as np

from quantizer._firmware.kernels.layers import Layer
from quantizer._firmware.kernels.requantize import requantizer_for
from quantizer._firmware.routine import Cursor, RoutineBuilder
from quantizer._numerics import Array
from quantizer._runtime.codegen.ir import F32, I8, I32, I64, Index, Pointer, Value, Variable
from quantizer._runtime.schedule.arena import round_up

_SUM_TYPES = {I32: "<i4", I64: "<i8", F32: "<f4"}
Sums = list[list[Value]]  # For each channel or vector of channels, one for each pixel.


def as_words(values: Array) -> bytes:
    content = values.tobytes()
    return content + bytes(-len(content) % 4)


class Tile:
    """One product at a time. It serves every core for floats, and for sums that need 64 bits."""

    most_pixels, channels, lanes = 2, 2, 0
    step = 1  # Inputs that are taken together. The weights are padded with zeros to a multiple.
    adds_bias_last = False
    staged: str | None = None  # The type to which it converts the inputs of its pixels first, if it does.

    def __init__(self, emit: RoutineBuilder, layer: Layer, pixels: int) -> None:
        self.emit, self.layer, self.pixels = emit, layer, min(pixels, self.most_pixels)

    @property
    def depth(self) -> int:
        return round_up(self.layer.weights.shape[1], self.step)

    @property
    def piece(self) -> int:
        """The bytes of weights that it takes at a time."""
        return self.step

    def _weights(self, channels: Array) -> Array:
        """By step, channel and place in the step."""
        rows = self.layer.weights[channels]
        padded = np.pad(rows, [(0, 0), (0, self.depth - rows.shape[1])])
        return padded.reshape(len(channels), -1, self.step).swapaxes(0, 1)

    def pack_bias(self, channels: Array) -> bytes:
        return self.layer.bias[channels].astype(_SUM_TYPES[self.layer.sums]).tobytes()

    def pack_weights(self, channels: Array) -> bytes:
        return as_words(self._weights(channels))

    def stage(self, staged: Pointer, pixel: Index, patch: Pointer, align: int) -> None:
        """Converts the inputs of one pixel. Only a tile with a `staged` type has this."""
        raise NotImplementedError

    def _first_sums(self, biases: Cursor) -> list[list[Variable]]:
        values = [biases.take(self.layer.sums, align=4) for _ in range(self.channels)]
        return [[self.emit.variable(value) for _ in range(self.pixels)] for value in values]

    def sums(self, patches: Pointer, pitch: int, weights: Cursor, biases: Cursor) -> Sums:
        """The two cursors may be one, since it reads in the order that the tile was packed in."""
        emit, kind = self.emit, self.layer.sums
        totals = self._first_sums(biases)
        inputs, product = emit.cursor(patches), F32 if kind == F32 else I32
        for _ in emit.unrolled(self.depth, 2, inputs, weights):
            values = [(inputs.pointer + pixel * pitch).load().to(product) for pixel in range(self.pixels)]
            inputs.pointer += 1
            for row in totals:
                weight = weights.take(F32 if kind == F32 else I8).to(product)
                for total, value in zip(row, values, strict=True):
                    total.value += (value * weight).to(kind)
        weights.pointer += -self.depth * self.channels % 4 * (kind != F32)
        return [[total.value for total in row] for row in totals]


class Taps:
    """One product at a time in each lane, on any core and in any type."""

    def __init__(self, emit: RoutineBuilder, layer: Layer) -> None:
        self.emit, self.layer = emit, layer
        self.lanes = emit.isa.lanes if layer.sums == I32 else 0
        self.parts = self._parts()  # The channels of the slice that each scalar or vector of sums stands for.
        self.channels = self.parts.size
        self.requantizer = requantizer_for(emit, layer, self.lanes)

    def _parts(self) -> Array:
        return np.arange(8).reshape(2, 4) if self.lanes else np.arange(4).reshape(4, 1)

    def pack(self, channels: Array) -> bytes:
        bias = self.layer.bias[channels[self.parts]].astype(_SUM_TYPES[self.layer.sums]).tobytes()
        constants = b"".join(map(self.requantizer.pack, channels[self.parts]))
        return bias + self._pack_weights(self.layer.weights[channels].T) + constants

    def _pack_weights(self, weights: Array) -> bytes:
        """They come by tap and channel."""
        return as_words(weights)

    def outputs(self, cells: list[Pointer], constants: Cursor) -> list[Value]:
        """Scalars or vectors, in the order of their channels. `cells` has the inputs for each tap."""
        biases = [constants.take(self.layer.sums, self.lanes, align=4) for _ in self.parts]
        return self._finish(self._sums(biases, cells, constants), constants)

    def _sums(self, totals: list[Value], cells: list[Pointer], weights: Cursor) -> list[Value]:
        kind, lanes = self.layer.sums, self.lanes
        product, stored = (F32, F32) if kind == F32 else (I32, I8)
        for cell in cells:
            for at, part in enumerate(self.parts):
                value = (cell + int(part[0])).load(lanes).to(product)
                totals[at] += (value * weights.take(stored, lanes).to(product)).to(kind)
                totals[at] = self.emit.pinned(totals[at])
        return totals

    def _finish(self, sums: list[Value], constants: Cursor) -> list[Value]:
        results = []
        for total in sums:
            self.emit.barrier()
            results.append(self.requantizer.outputs(total, self.requantizer.load(constants)))
        return results
