"""From integer sums to output codes, with the same roundings as the NumPy kernels."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from quantizer._graph import Tensor
from quantizer._numerics import Array, DType, QParams
from quantizer._numerics.fixed_point import INT32_MAX, Multiplier
from quantizer._ops.weighted import Rescaling
from quantizer._runtime.codegen.ir import F64, I8, I16, I32, I64, Emitter, Index, Value, element_of
from quantizer._runtime.codegen.ir.values import split

_SATURATED = 2**17  # Steps beyond every output type.


class PerChannel:
    """A number for each packed channel, or one for all."""

    def __init__(self, emit: Emitter, values: ArrayLike, dtype: type = np.int32) -> None:
        array: Array = np.asarray(values).astype(dtype).reshape(-1)
        self._emit, self._element, self._first = emit, element_of(array.dtype), array[0].item()
        self._table = None if np.all(array == array[0]) else emit.table(array)

    def at(self, channel: Index, lanes: int) -> Value:
        if self._table is None:
            return self._emit.constant(self._element, self._first, lanes)
        return (self._table + channel).load(lanes)


def _even_lanes(values: Value) -> Value:
    """As int64. In this form the CPU multiplies them without widening them first."""
    return (values.view(I64) << 32) >> 32


class Rescale:
    """`Multiplier.apply` on an even number of int32 lanes.

    `clips_negatives` promises that negative results are all clamped to zero afterwards, as by a RELU.
    """

    def __init__(self, emit: Emitter, multiplier: Multiplier, clips_negatives: bool = False) -> None:
        mantissa, left = multiplier.mantissa, multiplier.left_shift
        right = np.where(mantissa == 0, 1, multiplier.right_shift)  # Zero stays zero at any shift.
        self._mantissas = _by_parity(emit, mantissa)
        self._left = (PerChannel(emit, left), PerChannel(emit, INT32_MAX >> left)) if left.any() else None
        # For results above zero, two roundings that each add a half are one that adds both.
        self._rounds_once = right.min() > 0
        self._clips_negatives = clips_negatives
        if self._rounds_once:
            self._nudges = _by_parity(emit, 2**30 + (2**30 << right))
            self._right = PerChannel(emit, right - 1)
        else:
            self._nudges = _by_parity(emit, 2**30)
            self._right, self._mask = PerChannel(emit, right), PerChannel(emit, (1 << right) - 1)

    def __call__(self, values: Value, channel: Index = 0) -> Value:
        lanes = values.lanes
        if self._left:
            left, limit = (table.at(channel, lanes) for table in self._left)
            values = values.clamp(0 - limit, limit) << left
        products = []
        halves = values, values.shuffle(lane | 1 for lane in range(lanes))
        for half, mantissa, nudge in zip(halves, self._mantissas, self._nudges, strict=True):
            product = _even_lanes(half) * _even_lanes(mantissa(channel, lanes)) + nudge(channel, lanes)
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


def _by_parity(emit: Emitter, values: ArrayLike) -> list[Callable[[Index, int], Value]]:
    """The int64 of the even channels from a channel on, and those of the odd ones."""
    array = np.asarray(values, np.int64).reshape(-1)
    if np.all(array == array[0]):
        return [lambda channel, lanes: emit.constant(I64, array[0], lanes // 2)] * 2
    even, odd = (emit.table(array[first::2]).view(I32) for first in (0, 1))
    return [
        lambda channel, lanes: (even + channel).load(lanes).view(I64),
        lambda channel, lanes: (odd + channel).load(lanes).view(I64),
    ]


def rescaler(
    emit: Emitter, factors: Array, how: Rescaling, clips_negatives: bool
) -> Callable[[Value, Index], Value]:
    """From int32 or int64 sums to int32 steps of the output."""
    if how is Rescaling.FLOAT64:
        table = PerChannel(emit, factors, np.float64)

        def in_float64(sums: Value, at: Index) -> Value:
            steps = sums.to(F64) * table.at(at, sums.lanes)
            if sums.element == I64 or factors.max() > 1:
                steps = steps.clamp(-_SATURATED, _SATURATED)
            return steps.rounded(is_negative_clipped=clips_negatives)

        return in_float64
    multiplier = Multiplier.of(factors)
    if how is Rescaling.DOUBLE:
        rescale = Rescale(emit, multiplier, clips_negatives)
        return lambda sums, at: rescale(sums.to(I32), at)
    shifts = np.maximum(15 - multiplier.exponent, 1)
    mantissa, half, shift = (
        PerChannel(emit, v, np.int64) for v in (multiplier.short_mantissa, 1 << (shifts - 1), shifts)
    )
    return lambda sums, at: (
        ((sums.to(I64) * mantissa.at(at, sums.lanes) + half.at(at, sums.lanes)) >> shift.at(at, sums.lanes))
        .clamp(-_SATURATED, _SATURATED)
        .to(I32)
    )


def centred(codes: Value, tensor: Tensor, element: str = I32) -> Value:
    return codes.to(element, unsigned=tensor.dtype.numpy.kind == "u") - tensor.params.zero_point


def ordered(values: Value, tensor: Tensor) -> Value:
    """uint8 as int8 of the same order, and back. Values compare as signed."""
    return values ^ -128 if tensor.dtype is DType.UINT8 else values


def to_codes(emit: Emitter, steps: Value, params: QParams, bounds: tuple[int, int] | None = None) -> Value:
    """Add the zero point, clamp and narrow."""
    low, high = bounds or params.dtype.limits
    if params.dtype.bits != 8:
        clamped = steps.clamp(low - params.zero_point, high - params.zero_point)
        return (clamped + params.zero_point).to(element_of(params.dtype.numpy))
    shift = params.dtype.limits[0] + 128  # uint8 is narrowed as int8.
    if emit.isa.has("avx2") and emit.isa.lanes < steps.lanes <= 4 * emit.isa.lanes:
        codes = _packed(steps, emit.isa.lanes, params.zero_point - shift)
    else:  # Each of these is one saturating instruction.
        codes = steps.saturate(I16).intrinsic("sadd.sat", params.zero_point - shift).saturate(I8)
    codes = codes.maximum(low - shift) if low - shift > -128 else codes
    codes = codes.minimum(high - shift) if high - shift < 127 else codes
    return codes ^ -128 if shift else codes


def _packed(steps: Value, lanes: int, zero_point: int) -> Value:
    """x86 narrows two vectors into one, within each 128 bits. A last permutation restores the order."""

    def pack(name: str, element: str, one: Value, other: Value) -> Value:
        full_name = f"llvm.x86.avx512.{name}.512" if lanes == 16 else f"llvm.x86.avx2.{name}"
        return one.view(element).call(full_name, one, other)

    parts = split(steps.resized(lanes * (4 if steps.lanes > 2 * lanes else 2)), lanes)
    if 2 * lanes < steps.lanes <= 3 * lanes:
        parts[3] = parts[2]
    words = [
        pack("packssdw", I16, one, other).intrinsic("sadd.sat", zero_point)
        for one, other in zip(parts[::2], parts[1::2], strict=True)
    ]
    order = np.arange(lanes).reshape(-1, 4).T.reshape(-1).tolist()
    return pack("packsswb", I8, words[0], words[-1]).view(I32).shuffle(order).view(I8).resized(steps.lanes)
