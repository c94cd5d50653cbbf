"""From int32 sums to output codes, with the same roundings as `Multiplier.apply`."""

import numpy as np
from numpy.typing import ArrayLike

from quantizer._numerics import Array
from quantizer._numerics.fixed_point import INT32_MAX, Multiplier
from quantizer._runtime.codegen.emitter import Emitter, element_of
from quantizer._runtime.codegen.values import I8, I16, I32, I64, Index, Value

LANES = 8
_HIGH_HALVES = [1, 9, 3, 11, 5, 13, 7, 15]


class PerChannel:
    """A number for each channel, or one for all. The table must be padded to whole vectors."""

    def __init__(self, emit: Emitter, values: ArrayLike, dtype: type = np.int32) -> None:
        array: Array = np.asarray(values).astype(dtype).reshape(-1)
        self._emit, self._element, self._first = emit, element_of(array.dtype), array[0].item()
        self._table = None if np.all(array == array[0]) else emit.table(array)

    def at(self, channel: Index, lanes: int = LANES) -> Value:
        if self._table is None:
            return self._emit.constant(self._element, self._first, lanes)
        return (self._table + channel).load(lanes)


def _even_lanes(values: Value) -> Value:
    """As int64. In this form the CPU multiplies them without widening them first."""
    return (values.view(I64) << 32) >> 32


class Rescale:
    """Multiplies eight int32 lanes by a fixed-point factor.

    `clips_negatives` promises that negative results are all clamped to zero afterwards, as by a RELU.
    """

    def __init__(self, emit: Emitter, multiplier: Multiplier, clips_negatives: bool = False) -> None:
        mantissa, left, right = multiplier.mantissa, multiplier.left_shift, multiplier.right_shift
        # A channel whose factor is zero gives zero at any shift.
        right = np.where(mantissa == 0, 1, right)
        self._mantissas = _by_parity(emit, mantissa, np.int32)
        self._left = (PerChannel(emit, left), PerChannel(emit, INT32_MAX >> left)) if left.any() else None
        # For results above zero, two roundings that each add a half are one that adds both.
        self._rounds_once = clips_negatives and right.min() > 0
        if self._rounds_once:
            self._nudges = _by_parity(emit, 2**30 + (2**30 << right), np.int64)
            self._right = PerChannel(emit, right - 1)
        else:
            self._nudges = _by_parity(emit, 2**30, np.int64)
            self._right, self._mask = PerChannel(emit, right), PerChannel(emit, (1 << right) - 1)

    def __call__(self, values: Value, channel: Index = 0) -> Value:
        if self._left:
            left, limit = (table.at(channel) for table in self._left)
            values = values.clamp(0 - limit, limit) << left
        odd_values = values.shuffle([1, 1, 3, 3, 5, 5, 7, 7])
        even, odd = (
            _even_lanes(half) * _even_lanes(mantissa.at(channel)) + nudge.at(channel, LANES // 2)
            for half, mantissa, nudge in zip((values, odd_values), self._mantissas, self._nudges, strict=True)
        )
        if self._rounds_once:
            return even.view(I32).shuffle(_HIGH_HALVES, odd.view(I32)) >> self._right.at(channel)
        high = (
            even.shift_right_unsigned(31).view(I32).shuffle([0, 9, 2, 11, 4, 13, 6, 15], (odd << 1).view(I32))
        )
        mask = self._mask.at(channel)
        rounds_up = (high & mask).compare(">", (mask >> 1) - (high >> 31))
        return (high >> self._right.at(channel)) - rounds_up.to(I32)


def _by_parity(emit: Emitter, values: ArrayLike, dtype: type) -> list[PerChannel]:
    """A table for the even channels and one for the odd, each laid out to be loaded at the channel."""
    array = np.asarray(values).reshape(-1)
    if array.size == 1:
        return [PerChannel(emit, array, dtype)] * 2
    halves = array.reshape(-1, LANES // 2, 2).transpose(2, 0, 1)
    # An int32 is read from every other lane. Four int64 fill a vector, and four more are skipped.
    spread = halves.repeat(2, axis=2) if dtype is np.int32 else np.tile(halves, 2)
    return [PerChannel(emit, table, dtype) for table in spread]


def to_int8(values: Value, zero_point: int, bounds: tuple[int, int], order: list[int] | None = None) -> Value:
    """Add the zero point, clamp and narrow, in steps that each match one saturating instruction."""
    words = values.saturate(I16)
    if order:
        words = words.shuffle(order)
    codes = words.intrinsic("sadd.sat", zero_point).saturate(I8)
    if bounds[0] > -128:
        codes = codes.maximum(bounds[0])
    return codes.minimum(bounds[1]) if bounds[1] < 127 else codes
