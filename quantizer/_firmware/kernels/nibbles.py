"""Weights of four bits, two to a byte.

Each is used as the upper half of an int8, which needs no sign extension. So the sums come out 16 times as
large. A tile takes its weights in pairs of equal pieces, and one stored piece holds such a pair.
"""

from dataclasses import replace

import numpy as np

from quantizer._firmware.kernels.layers import Layer
from quantizer._firmware.routine import Cursor
from quantizer._numerics.fixed_point import INT32_MAX
from quantizer._runtime.codegen.ir import I8, Value

BITS = 4


def in_upper_halves(layer: Layer) -> Layer | None:
    """None unless the file has int4 weights, and the larger sums fit."""
    if not layer.has_nibbles or layer.largest_sums.max() > INT32_MAX >> BITS:
        return None
    return replace(layer, weights=layer.weights << BITS, bias=layer.bias << BITS)


def pack_nibbles(weights: bytes, piece: int) -> bytes:
    first, second = np.frombuffer(weights, np.uint8).reshape(-1, 2, piece).swapaxes(0, 1)
    return bytes((first | second >> BITS).tobytes())


class NibbleCursor(Cursor):
    _second: Value | None = None

    def take(self, element: str, lanes: int = 0, align: int | None = None) -> Value:
        if waiting := self._second:
            self._second = None
            return waiting
        both, mask = super().take(element, lanes, align), -0x10 if element == I8 else -0x0F0F0F10
        self._second = (both << BITS) & mask
        return both & mask
