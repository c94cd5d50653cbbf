"""The inner loops for the DSP extension of Cortex-M4, M7 and M33."""

import numpy as np

from quantizer._firmware.kernels.copying import alignment
from quantizer._firmware.kernels.cores.portable import Sums, Taps, Tile
from quantizer._firmware.kernels.layers import PAIRED_SUM_LIMIT, Layer
from quantizer._firmware.routine import Cursor, RoutineBuilder
from quantizer._numerics import Array
from quantizer._runtime.codegen.ir import I16, I32, Index, Pointer, Value


def even_bytes(word: Value) -> Value:
    """SXTB16: bytes 0 and 2 as two int16."""
    return word.call("llvm.arm.sxtb16", word)


def odd_bytes(word: Value) -> Value:
    return even_bytes(word.intrinsic("fshr", word, 8))


def add_two_products(total: Value, left: Value, right: Value) -> Value:
    return total.call("llvm.arm.smlad", left, right, total)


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

    def sums(self, patches: Pointer, pitch: int, weights: Cursor, biases: Cursor) -> Sums:
        emit, inputs = self.emit, self.emit.cursor(patches)
        totals = self._first_sums(biases)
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

    def pack_bias(self, channels: Array) -> bytes:
        bias = self.layer.bias[channels]
        bias[1::2] = bias[::2] + 256 * bias[1::2]
        return bias.astype("<i4").tobytes()

    def pack_weights(self, channels: Array) -> bytes:
        weights = self._weights(channels).astype(np.int16)
        return (weights[:, ::2] + 256 * weights[:, 1::2])[:, :, [0, 2, 1, 3]].astype("<i2").tobytes()

    def _factors(self, first: Value, second: Value) -> list[list[Value]]:
        return [[even_bytes(first), even_bytes(second)], [first, second]]

    def sums(self, patches: Pointer, pitch: int, weights: Cursor, biases: Cursor) -> Sums:
        sums = super().sums(patches, pitch, weights, biases)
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

    def sums(self, patches: Pointer, pitch: int, weights: Cursor, biases: Cursor) -> Sums:
        emit, inputs = self.emit, self.emit.cursor(patches)
        firsts, boths = self._first_sums(biases)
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


class DspTaps(Taps):
    """Two taps at a time. PKHBT and PKHTB bring their bytes together for SXTB16 and SMLAD."""

    def _pack_weights(self, weights: Array) -> bytes:
        whole = len(weights) // 2 * 2
        pairs, last = weights[:whole].reshape(-1, 2, 4).swapaxes(1, 2), weights[whole:, [0, 2, 1, 3]]
        return pairs.astype("<i2").tobytes() + last.astype("<i2").tobytes()

    def _sums(self, totals: list[Value], cells: list[Pointer], weights: Cursor) -> list[Value]:
        emit = self.emit
        for one, other in zip(cells[::2], cells[1::2], strict=False):
            first, second = one.view(I32).load(), other.view(I32).load()
            lower, upper = (
                (first & 0xFFFF) | (second << 16),
                first.shift_right_unsigned(16) | (second & -0x10000),
            )
            for at, word in ((0, lower), (2, upper)):
                factors = weights.take(I32), weights.take(I32)
                totals[at] = add_two_products(totals[at], even_bytes(word), factors[0])
                totals[at + 1] = add_two_products(totals[at + 1], odd_bytes(word), factors[1])
                totals[at : at + 2] = map(emit.pinned, totals[at : at + 2])
        if len(cells) % 2:
            word, factors = cells[-1].view(I32).load(), (weights.take(I32), weights.take(I32))
            for at, pair in enumerate((even_bytes(word), odd_bytes(word))):
                totals[at] = pair.call("llvm.arm.smlabb", pair, factors[at], totals[at])
                totals[at + 2] = pair.call("llvm.arm.smlatt", pair, factors[at], totals[at + 2])
        return totals
