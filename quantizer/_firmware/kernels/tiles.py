"""The inner loops of a dense layer: a few pixels by a few output channels, with all sums in registers.

A tile reads its bias and its weights in one sweep through memory, in the order that `pack` gave them.
"""

import numpy as np

from quantizer._firmware.isa import Unit
from quantizer._firmware.kernels.copying import alignment
from quantizer._firmware.kernels.layers import PAIRED_SUM_LIMIT, Layer
from quantizer._firmware.routine import Cursor, RoutineBuilder
from quantizer._numerics import Array, DType
from quantizer._runtime.codegen.ir import F32, I8, I16, I32, I64, Index, Pointer, Value, Variable
from quantizer._runtime.codegen.kernels.products import Pairs, Quads
from quantizer._runtime.codegen.kernels.rescale import LANES
from quantizer._runtime.codegen.processors import Processor
from quantizer._runtime.schedule.arena import round_up

SUM_TYPES = {I32: "<i4", I64: "<i8", F32: "<f4"}
_STRAIGHT_STEPS, _LOOPED_STEPS = 9, 3  # Of Helium's inner loop: the most without a loop, and those in a turn.
Sums = list[list[Value]]  # For each channel or vector of channels, one for each pixel.


def as_words(values: Array) -> bytes:
    content = values.tobytes()
    return content + bytes(-len(content) % 4)


def even_bytes(word: Value) -> Value:
    """SXTB16: bytes 0 and 2 as two int16."""
    return word.call("llvm.arm.sxtb16", word)


def odd_bytes(word: Value) -> Value:
    return even_bytes(word.intrinsic("fshr", word, 8))


def add_two_products(total: Value, left: Value, right: Value) -> Value:
    return total.call("llvm.arm.smlad", left, right, total)


class Tile:
    """One product at a time. It serves every core for floats, and for sums that need 64 bits."""

    most_pixels, channels, lanes = 2, 2, 0
    step = 1  # Inputs that are taken together. The weights are padded with zeros to a multiple.
    staged: str | None = None  # The type to which it converts the inputs of its pixels first, if it does.

    def __init__(self, emit: RoutineBuilder, layer: Layer, pixels: int) -> None:
        self.emit, self.layer, self.pixels = emit, layer, min(pixels, self.most_pixels)

    @property
    def depth(self) -> int:
        return round_up(self.layer.weights.shape[1], self.step)

    def _weights(self, channels: Array) -> Array:
        """By step, channel and place in the step."""
        rows = self.layer.weights[channels]
        padded = np.pad(rows, [(0, 0), (0, self.depth - rows.shape[1])])
        return padded.reshape(len(channels), -1, self.step).swapaxes(0, 1)

    def _bias(self, channels: Array) -> bytes:
        return self.layer.bias[channels].astype(SUM_TYPES[self.layer.sums]).tobytes()

    def pack(self, channels: Array) -> bytes:
        return self._bias(channels) + as_words(self._weights(channels))

    def stage(self, staged: Pointer, pixel: Index, patch: Pointer, align: int) -> None:
        raise NotImplementedError

    def sums(self, patches: Pointer, pitch: int, weights: Cursor) -> Sums:
        emit, kind = self.emit, self.layer.sums
        biases = [weights.take(kind, align=4) for _ in range(self.channels)]
        totals = [[emit.variable(bias) for _ in range(self.pixels)] for bias in biases]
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


class ThumbTile(Tile):
    """Only unsigned bytes load in one instruction, so the weights are stored 128 higher."""

    most_pixels, channels = 1, 4

    def pack(self, channels: Array) -> bytes:
        return self._bias(channels) + as_words(self._weights(channels).view(np.uint8) ^ 128)

    def sums(self, patches: Pointer, pitch: int, weights: Cursor) -> Sums:
        emit, inputs = self.emit, self.emit.cursor(patches)
        totals = [emit.variable(weights.take(I32)) for _ in range(self.channels)]
        excess = emit.variable(emit.index(0))
        for _ in emit.unrolled(self.depth, 8, inputs, weights):
            value = inputs.take(patches.element).to(I32)
            excess.value = emit.pinned(excess.value + value)
            for total in totals:
                total.value = emit.pinned(total.value + weights.take(I8).to(I32, unsigned=True) * value)
        return [[total.value - (excess.value << 7)] for total in totals]


class DspTile(Tile):
    """SMLAD on pairs of int16. Bytes are widened once for all channels, unless there is only one pixel."""

    most_pixels, step = 3, 4

    def __init__(self, emit: RoutineBuilder, layer: Layer, pixels: int) -> None:
        super().__init__(emit, layer, pixels)
        self._is_wide = layer.element == I16
        self.channels = 4 if self.pixels == 1 and layer.channels > 2 else 2
        self.staged = I16 if self.pixels > 1 else None

    def _weights(self, channels: Array) -> Array:
        """SXTB16 pairs every other byte. Inputs in int16 come paired with their neighbours."""
        weights = super()._weights(channels)
        return weights[:, :, [0, 2, 1, 3]] if self._is_wide else weights

    def _pairs(self, inputs: Cursor, align: int) -> list[Value]:
        """The next four inputs."""
        if self._is_wide:
            return [inputs.take(I32, align=align) for _ in range(2)]
        word = inputs.take(I32, align=align)
        return [even_bytes(word), odd_bytes(word)]

    def stage(self, staged: Pointer, pixel: Index, patch: Pointer, align: int) -> None:
        """The pixels take turns, so that one pointer walks through them all."""
        inputs, outputs = self.emit.cursor(patch), self.emit.cursor(staged.view(I32) + 2 * pixel)
        for _ in self.emit.unrolled(self.depth // 4, 4, inputs, outputs):
            for pair in self._pairs(inputs, align):
                outputs.put(pair)
            outputs.pointer += 2 * (self.pixels - 1)

    def _inputs(self, inputs: Cursor, pitch: int) -> list[Value]:
        if self.staged:
            return [inputs.take(I32), inputs.take(I32)]
        return self._pairs(inputs, alignment(pitch * (1 + self._is_wide)))

    def sums(self, patches: Pointer, pitch: int, weights: Cursor) -> Sums:
        emit, inputs = self.emit, self.emit.cursor(patches)
        biases = [weights.take(I32) for _ in range(self.channels)]
        totals = [[emit.variable(bias) for _ in range(self.pixels)] for bias in biases]
        for _ in emit.unrolled(self.depth // 4, 8, inputs, weights):
            pairs = [] if self.staged else self._inputs(inputs, pitch)
            for first in range(0, self.channels, 2):
                factors = self._factors(weights.take(I32), weights.take(I32))
                for pixel in range(self.pixels):
                    pairs = self._inputs(inputs, pitch) if self.staged else pairs
                    for row, both in zip(totals[first : first + 2], factors, strict=True):
                        for pair, factor in zip(pairs, both, strict=True):
                            row[pixel].value = add_two_products(row[pixel].value, pair, factor)
                        row[pixel].value = emit.pinned(row[pixel].value)
        return [[total.value for total in row] for row in totals]

    def _factors(self, first: Value, second: Value) -> list[list[Value]]:
        """For two channels, the weights for both pairs of inputs."""
        return [[even_bytes(word), odd_bytes(word)] for word in (first, second)]


class PairedTile(DspTile):
    """Half of the weights need no widening.

    An int16 holds `a + 256 * b` for the weights of two channels. SXTB16 gives `a`, and thus the first sum.
    Used as it is, the int16 gives the first sum plus 256 times the second, so a subtraction recovers that.
    """

    @staticmethod
    def suits(layer: Layer) -> bool:
        return bool(layer.weights.min() > -128 and layer.largest_sums.max() < PAIRED_SUM_LIMIT)

    def pack(self, channels: Array) -> bytes:
        bias, weights = self.layer.bias[channels], self._weights(channels).astype(np.int16)
        bias[1::2] = bias[::2] + 256 * bias[1::2]
        halves = (weights[:, ::2] + 256 * weights[:, 1::2])[:, :, [0, 2, 1, 3]]
        return bias.astype("<i4").tobytes() + halves.astype("<i2").tobytes()

    def _factors(self, first: Value, second: Value) -> list[list[Value]]:
        return [[even_bytes(first), even_bytes(second)], [first, second]]

    def sums(self, patches: Pointer, pitch: int, weights: Cursor) -> Sums:
        sums = super().sums(patches, pitch, weights)
        for second in range(1, self.channels, 2):
            pairs = zip(sums[second - 1], sums[second], strict=True)
            sums[second] = [(both - first).shift_right_exactly(8) for first, both in pairs]
        return sums


class TripleTile(PairedTile):
    """Three pixels, in an order that needs thirteen registers and leaves one for counting."""

    def stage(self, staged: Pointer, pixel: Index, patch: Pointer, align: int) -> None:
        inputs, outputs = self.emit.cursor(patch), self.emit.cursor(staged.view(I32) + pixel)
        for _ in self.emit.unrolled(self.depth // 4, 8, inputs, outputs):
            for pair in self._pairs(inputs, align):
                outputs.pointer.store(pair)
                outputs.pointer += 3

    def sums(self, patches: Pointer, pitch: int, weights: Cursor) -> Sums:
        emit, inputs = self.emit, self.emit.cursor(patches)
        firsts, boths = (
            [emit.variable(bias) for _ in range(3)] for bias in [weights.take(I32), weights.take(I32)]
        )
        for _ in emit.unrolled(self.depth // 4, 8, inputs, weights):
            words, widened = [weights.take(I32), weights.take(I32)], {}
            for start in range(0, 6, 2):
                for at, pair in enumerate([inputs.take(I32), inputs.take(I32)], start):
                    half, pixel = divmod(at, 3)
                    if pixel == 0:
                        widened[half] = even_bytes(words[half])
                    for total, factor in ((boths[pixel], words[half]), (firsts[pixel], widened[half])):
                        total.value = emit.pinned(add_two_products(total.value, pair, factor))
        seconds = [
            (both.value - first.value).shift_right_exactly(8)
            for first, both in zip(firsts, boths, strict=True)
        ]
        return [[total.value for total in firsts], seconds]


class HeliumTile(Tile):
    """VMLADAVA sums into the even core registers, of which six are free. Two sweeps thus fill four lanes."""

    most_pixels, channels, lanes = 3, 4, 4

    def __init__(self, emit: RoutineBuilder, layer: Layer, pixels: int) -> None:
        super().__init__(emit, layer, pixels)
        self.step = 16 if layer.element == I8 else 8
        self._sweeps = [[0, 1, 2, 3]] if self.pixels == 1 else [[0, 2], [1, 3]]  # One VMOV sets such a pair.

    def pack(self, channels: Array) -> bytes:
        return b"".join(self._weights(channels[sweep]).tobytes() for sweep in self._sweeps) + self._bias(
            channels
        )

    def sums(self, patches: Pointer, pitch: int, weights: Cursor) -> Sums:
        emit = self.emit
        vectors = [Value(patches.text, I32, 4, "poison")] * self.pixels
        for sweep in self._sweeps:
            for lane, totals in zip(sweep, self._sweep(patches, pitch, weights, len(sweep)), strict=True):
                vectors = [
                    vector.with_lane(lane, total.value) for vector, total in zip(vectors, totals, strict=True)
                ]
            vectors = [emit.pinned(vector) for vector in vectors]
        bias = weights.take(I32, 4)
        return [[vector + bias for vector in vectors]]

    def _sweep(self, patches: Pointer, pitch: int, weights: Cursor, channels: int) -> list[list[Variable]]:
        emit, element, step = self.emit, self.layer.element, self.step
        name, size = f"llvm.arm.mve.vmldava.v{step}{element}", 16 // step
        totals = [[emit.variable(emit.index(0)) for _ in range(self.pixels)] for _ in range(channels)]
        inputs = [emit.cursor(patches + pixel * pitch) for pixel in range(self.pixels)]

        def add_step() -> None:
            factors = [weights.take(I8, step, align=4).to(element) for _ in totals]
            for pixel, cursor in enumerate(inputs):
                values = cursor.take(element, step, align=max(alignment(pitch * size), size))
                for row, factor in zip(totals, factors, strict=True):
                    total = row[pixel].value
                    row[pixel].value = emit.call(total, name, 0, 0, 0, total, values, factor)

        # A barrier would cost a loop its loop instructions, so only the steps outside it get one.
        steps = self.depth // step
        turns = 0 if steps <= _STRAIGHT_STEPS else (steps - 1) // _LOOPED_STEPS
        for _ in range(steps - turns * _LOOPED_STEPS):
            add_step()
            for total in (total for row in totals for total in row):
                total.value = emit.pinned(total.value)
        for _ in emit.repeat(turns, weights, *inputs):
            for _ in range(_LOOPED_STEPS):
                add_step()
        return totals


class VectorTile(Tile):
    """The runtime's products, for the cores that it knows too."""

    most_pixels, channels, lanes = 4, LANES, 4

    def __init__(self, emit: RoutineBuilder, layer: Layer, pixels: int) -> None:
        super().__init__(emit, layer, pixels)
        has_dots = emit.isa.unit is Unit.NEON and layer.source.dtype is DType.INT8
        processor = Processor(emit.isa.triple, emit.isa.cpu, emit.isa.features)
        self._product = (Quads if has_dots else Pairs)(layer.source, processor)
        self._product.sums = I32  # The layer's bounds allow it.
        self.step, self.staged = self._product.group, self._product.staged

    def stage(self, staged: Pointer, pixel: Index, patch: Pointer, align: int) -> None:
        for start, lanes in self.emit.chunks(self.depth, 16):
            (staged + (pixel * self.depth + start)).store((patch + start).load(lanes).to(staged.element))

    def sums(self, patches: Pointer, pitch: int, weights: Cursor) -> Sums:
        emit, product, inputs = self.emit, self._product, self.emit.cursor(patches)
        bias = weights.take(I32, LANES)
        totals = [emit.variable(bias) for _ in range(self.pixels)]
        for _ in emit.repeat(self.depth // self.step):
            factors = weights.take(I8, LANES * self.step)
            for pixel, total in enumerate(totals):
                total.value = product.add(
                    total.value, product.word(inputs.pointer + pixel * self.depth), factors
                )
            inputs.pointer += self.step
        return [[total.value.shuffle(range(at, at + 4)) for total in totals] for at in range(0, LANES, 4)]


def tile_for(emit: RoutineBuilder, layer: Layer, pixels: int) -> Tile:
    """Of at most this many pixels."""
    if layer.sums != I32:
        return Tile(emit, layer, pixels)
    if emit.isa.unit is Unit.DSP:
        if layer.element == I8 and PairedTile.suits(layer) and pixels >= 3:
            return TripleTile(emit, layer, pixels)
        return (PairedTile if layer.element == I8 and PairedTile.suits(layer) else DspTile)(
            emit, layer, pixels
        )
    return {Unit.THUMB: ThumbTile, Unit.HELIUM: HeliumTile}.get(emit.isa.unit, VectorTile)(
        emit, layer, pixels
    )
