"""The inner loop for Armv6-M."""

import numpy as np

from quantizer._firmware.kernels.cores.portable import Sums, Tile, as_words
from quantizer._firmware.routine import Cursor
from quantizer._numerics import Array
from quantizer._runtime.codegen.ir import I8, I32, Pointer


class ThumbTile(Tile):
    """Only unsigned bytes load in one instruction, so the weights are stored 128 higher."""

    most_pixels, channels = 1, 4

    def pack_weights(self, channels: Array) -> bytes:
        return as_words(self._weights(channels).view(np.uint8) ^ 128)

    def sums(self, patches: Pointer, pitch: int, weights: Cursor, biases: Cursor) -> Sums:
        emit, inputs = self.emit, self.emit.cursor(patches)
        totals = [total for (total,) in self._first_sums(biases)]
        excess = emit.variable(emit.index(0))
        for _ in emit.unrolled(self.depth, 8, inputs, weights):
            value = inputs.take(patches.element).to(I32)
            excess.value = emit.pinned(excess.value + value)
            for total in totals:
                total.value = emit.pinned(total.value + weights.take(I8).to(I32, unsigned=True) * value)
        return [[total.value - (excess.value << 7)] for total in totals]
