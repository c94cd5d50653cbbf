"""The inner loops for Helium."""

import numpy as np

from quantizer._firmware.kernels.copying import alignment
from quantizer._firmware.kernels.cores.portable import Sums, Taps, Tile
from quantizer._firmware.kernels.layers import Layer
from quantizer._firmware.routine import Cursor, RoutineBuilder
from quantizer._numerics import Array
from quantizer._runtime.codegen.ir import I8, I16, I32, Pointer, Value, Variable

_STRAIGHT_STEPS, _LOOPED_STEPS = 9, 3  # Of a sweep: the most without a loop, and those in a turn of one.


class HeliumTile(Tile):
    """VMLADAVA sums into the even core registers, of which six are free. Two sweeps thus fill four lanes."""

    most_pixels, channels, lanes = 3, 4, 4
    adds_bias_last = True

    def __init__(self, emit: RoutineBuilder, layer: Layer, pixels: int) -> None:
        super().__init__(emit, layer, pixels)
        self.step = 16 if layer.element == I8 else 8
        self._sweeps = [[0, 1, 2, 3]] if self.pixels == 1 else [[0, 2], [1, 3]]  # One VMOV sets such a pair.

    def pack_weights(self, channels: Array) -> bytes:
        return b"".join(self._weights(channels[sweep]).tobytes() for sweep in self._sweeps)

    def sums(self, patches: Pointer, pitch: int, weights: Cursor, biases: Cursor) -> Sums:
        emit = self.emit
        vectors = [Value(patches.text, I32, 4, "poison")] * self.pixels
        for sweep in self._sweeps:
            for lane, totals in zip(sweep, self._sweep(patches, pitch, weights, len(sweep)), strict=True):
                vectors = [
                    vector.with_lane(lane, total.value) for vector, total in zip(vectors, totals, strict=True)
                ]
            vectors = [emit.pinned(vector) for vector in vectors]
        bias = biases.take(I32, 4)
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
        straight, looped = (1, 1) if emit.is_compact else (_STRAIGHT_STEPS, _LOOPED_STEPS)
        turns = 0 if steps <= straight else (steps - 1) // looped
        for _ in range(steps - turns * looped):
            add_step()
            for total in (total for row in totals for total in row):
                total.value = emit.pinned(total.value)
        for _ in emit.repeat(turns, weights, *inputs):
            for _ in range(looped):
                add_step()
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
