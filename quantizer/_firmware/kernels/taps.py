"""The inner loops of a depthwise layer: all taps of one pixel, for a slice of the channels."""

import numpy as np

from quantizer._firmware.isa import Unit
from quantizer._firmware.kernels.layers import Layer
from quantizer._firmware.kernels.requantize import requantizer_for
from quantizer._firmware.kernels.tiles import SUM_TYPES, add_two_products, as_words, even_bytes, odd_bytes
from quantizer._firmware.routine import Cursor, RoutineBuilder
from quantizer._numerics import Array
from quantizer._runtime.codegen.ir import F32, I8, I16, I32, Pointer, Value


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
        bias = self.layer.bias[channels[self.parts]].astype(SUM_TYPES[self.layer.sums]).tobytes()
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


class HeliumTaps(Taps):
    """Sixteen channels. Products are made and added in pairs as int16, and only then widened."""

    def _parts(self) -> Array:
        return np.arange(16).reshape(4, 4).T

    def _sums(self, totals: list[Value], cells: list[Pointer], weights: Cursor) -> list[Value]:
        emit, halves = self.emit, self.emit.constant(I16, 0, 8)
        is_aligned = self.layer.channels > 2
        waiting: dict[int, Value] = {}
        for tap, cell in enumerate(cells):
            values, factors = (
                self._bytes(cell.view(I32).load(4)) if is_aligned else cell.load(16),
                self._bytes(weights.take(I32, 4)),
            )
            products = [
                emit.call(halves, "llvm.arm.mve.vmull.v8i16.v16i8", values, factors, 0, odd) for odd in (0, 1)
            ]
            # The even and the odd channels take turns to wait, so that eight registers are enough.
            for odd, product in enumerate(products):
                if odd in waiting:
                    product += waiting.pop(odd)
                elif tap % 2 == odd and tap + 1 < len(cells):
                    waiting[odd] = product
                    continue
                words = emit.call(totals[0], "llvm.arm.mve.vreinterpretq.v4i32.v8i16", product)
                totals[odd] += (words << 16) >> 16
                totals[odd + 2] = emit.call(
                    words, "llvm.arm.mve.vqdmlah.v4i32", totals[odd + 2], words, 2**15
                )
            totals = [emit.pinned(total) for total in totals]
        return totals

    def _bytes(self, words: Value) -> Value:
        """The offset of a load of words reaches four times as far."""
        return self.emit.call(self.emit.constant(I8, 0, 16), "llvm.arm.mve.vreinterpretq.v16i8.v4i32", words)

    def _finish(self, sums: list[Value], constants: Cursor) -> list[Value]:
        emit, layer = self.emit, self.layer
        steps = []
        for total in sums:
            emit.barrier()
            steps.append(self.requantizer.steps(total, self.requantizer.load(constants)))
        halves = (self._interleaved(steps[odd], steps[odd + 2], I16) for odd in (0, 1))
        even, odd = (each.intrinsic("sadd.sat", layer.target.params.zero_point) for each in halves)
        codes, (low, high) = self._interleaved(even, odd, I8), layer.code_bounds
        codes = codes.maximum(low) if low > -128 else codes
        return [codes.minimum(high) if high < 127 else codes]

    def _interleaved(self, even: Value, odd: Value, element: str) -> Value:
        """Saturated to half the width."""
        result = Value(even.text, element, 2 * even.lanes, "poison")
        name = f"llvm.arm.mve.vqmovn.v{result.lanes}{element}.v{even.lanes}{even.element}"
        for is_top, values in enumerate((even, odd)):
            result = self.emit.call(result, name, result, values, 0, 0, is_top)
        return result


def taps_for(emit: RoutineBuilder, layer: Layer) -> Taps:
    if layer.element == I8 and emit.isa.unit is Unit.DSP:
        return DspTaps(emit, layer)
    # Two products of -128 with itself would not fit an int16.
    if layer.element == I8 and emit.isa.unit is Unit.HELIUM and layer.weights.min() > -128:
        return HeliumTaps(emit, layer)
    return Taps(emit, layer)
