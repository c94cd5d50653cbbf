"""From integer sums to output codes, with the same roundings as the NumPy kernels."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from quantizer._graph import Tensor
from quantizer._numerics import Array, DType, QParams
from quantizer._numerics.fixed_point import INT32_MAX, Multiplier
from quantizer._ops.weighted import Rescaling
from quantizer._runtime.codegen.ir import F64, I8, I16, I32, I64, Emitter, Index, Value, element_of

LANES = 8
_SATURATED = 2**17  # Steps beyond every output type.


class PerChannel:
    """A number for each packed channel, or one for all."""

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
    """`Multiplier.apply` on int32 lanes: eight for a factor for each channel, else any even number.

    `clips_negatives` promises that negative results are all clamped to zero afterwards, as by a RELU.
    """

    def __init__(self, emit: Emitter, multiplier: Multiplier, clips_negatives: bool = False) -> None:
        mantissa, left = multiplier.mantissa, multiplier.left_shift
        right = np.where(mantissa == 0, 1, multiplier.right_shift)  # Zero stays zero at any shift.
        self._mantissas = _by_parity(emit, mantissa, np.int32)
        self._left = (PerChannel(emit, left), PerChannel(emit, INT32_MAX >> left)) if left.any() else None
        # For results above zero, two roundings that each add a half are one that adds both.
        self._rounds_once = right.min() > 0
        self._clips_negatives = clips_negatives
        if self._rounds_once:
            self._nudges = _by_parity(emit, 2**30 + (2**30 << right), np.int64)
            self._right = PerChannel(emit, right - 1)
        else:
            self._nudges = _by_parity(emit, 2**30, np.int64)
            self._right, self._mask = PerChannel(emit, right), PerChannel(emit, (1 << right) - 1)

    def __call__(self, values: Value, channel: Index = 0) -> Value:
        lanes = values.lanes
        if self._left:
            left, limit = (table.at(channel, lanes) for table in self._left)
            values = values.clamp(0 - limit, limit) << left
        products = []
        halves = values, values.shuffle(lane | 1 for lane in range(lanes))
        for half, mantissa, nudge in zip(halves, self._mantissas, self._nudges, strict=True):
            product = _even_lanes(half) * _even_lanes(mantissa.at(channel, lanes)) + nudge.at(
                channel, lanes // 2
            )
            if self._rounds_once and not self._clips_negatives:
                product -= half.view(I64) & 2**31  # Below zero, the second rounding takes ties down.
            products.append(product)
        even, odd = products
        right = self._right.at(channel, lanes)
        if self._rounds_once:
            return (
                even.view(I32).shuffle(
                    (lane + (lanes if lane % 2 else 1) for lane in range(lanes)), odd.view(I32)
                )
                >> right
            )
        order = (lane + lanes * (lane % 2) for lane in range(lanes))
        high, mask = (
            even.shift_right_unsigned(31).view(I32).shuffle(order, (odd << 1).view(I32)),
            self._mask.at(channel, lanes),
        )
        return (high >> right) - (high & mask).compare("gt", (mask >> 1) - (high >> 31)).to(I32)


def _by_parity(emit: Emitter, values: ArrayLike, dtype: type) -> list[PerChannel]:
    """A table for the even channels and one for the odd, each laid out to be loaded at the channel."""
    array = np.asarray(values).reshape(-1)
    if array.size == 1:
        return [PerChannel(emit, array, dtype)] * 2
    halves = array.reshape(-1, LANES // 2, 2).transpose(2, 0, 1)
    # An int32 is read from every other lane. Four int64 fill a vector, and four more are skipped.
    spread = halves.repeat(2, axis=2) if dtype is np.int32 else np.tile(halves, 2)
    return [PerChannel(emit, table, dtype) for table in spread]


def rescaler(
    emit: Emitter, factors: Array, how: Rescaling, clips_negatives: bool
) -> Callable[[Value, Index], Value]:
    """From int32 or int64 sums to int32 steps of the output."""
    if how is Rescaling.FLOAT64:
        table = PerChannel(emit, factors, np.float64)
        return lambda sums, at: (sums.to(F64) * table.at(at)).clamp(-_SATURATED, _SATURATED).rounded()
    multiplier = Multiplier.of(factors)
    if how is Rescaling.DOUBLE:
        rescale = Rescale(emit, multiplier, clips_negatives)
        return lambda sums, at: rescale(sums.to(I32), at)
    shifts = np.maximum(15 - multiplier.exponent, 1)
    mantissa, half, shift = (
        PerChannel(emit, v, np.int64) for v in (multiplier.short_mantissa, 1 << (shifts - 1), shifts)
    )
    return lambda sums, at: (
        ((sums.to(I64) * mantissa.at(at) + half.at(at)) >> shift.at(at))
        .clamp(-_SATURATED, _SATURATED)
        .to(I32)
    )


def centred(codes: Value, tensor: Tensor, element: str = I32) -> Value:
    return codes.to(element, unsigned=tensor.dtype.numpy.kind == "u") - tensor.params.zero_point


def to_codes(steps: Value, params: QParams, bounds: tuple[int, int] | None = None) -> Value:
    """Add the zero point, clamp and narrow."""
    low, high = bounds or params.dtype.limits
    if params.dtype is not DType.INT8:
        clamped = steps.clamp(low - params.zero_point, high - params.zero_point)
        return (clamped + params.zero_point).to(element_of(params.dtype.numpy))
    # Each of these is one saturating instruction.
    codes = steps.saturate(I16).intrinsic("sadd.sat", params.zero_point).saturate(I8)
    codes = codes.maximum(low) if low > -128 else codes
    return codes.minimum(high) if high < 127 else codes
