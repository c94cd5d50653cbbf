"""The reference kernels' fixed-point multiplication, in each core's own instructions."""

from quantizer._firmware.isa import Unit
from quantizer._firmware.routine import RoutineBuilder
from quantizer._graph import Tensor
from quantizer._numerics.fixed_point import INT32_MAX, INT32_MIN, Multiplier
from quantizer._runtime.codegen.ir import I32, I64, Value, element_of
from quantizer._runtime.codegen.kernels import fixed_point

_HIGH_MULTIPLY = {
    (Unit.HELIUM, True): "llvm.arm.mve.vqrdmulh.v4i32",
    (Unit.HELIUM, False): "llvm.arm.mve.vqdmulh.v4i32",
    (Unit.NEON, True): "llvm.aarch64.neon.sqrdmulh.v4i32",
    (Unit.NEON, False): "llvm.aarch64.neon.sqdmulh.v4i32",
}


def has_rounding_instructions(emit: RoutineBuilder, lanes: int) -> bool:
    return lanes == 4 and emit.isa.unit in (Unit.HELIUM, Unit.NEON)


def upper_word(emit: RoutineBuilder, left: Value, right: Value, addend: Value, *, rounds: bool) -> Value:
    """addend + left * right / 2**32, where `right` is not negative. One SMMLA, if the core has it."""
    if emit.isa.unit is not Unit.THUMB:
        start = (addend.to(I64, unsigned=True) << 32) | (2**31 * rounds)
        return (left.to(I64) * right.to(I64) + start).shift_right_unsigned(32).to(I32)
    low, high, right_low, right_high = left & 0xFFFF, left >> 16, right & 0xFFFF, right >> 16
    first = high * right_low + (low * right_low).shift_right_unsigned(16)
    second = low * right_high + (first & 0xFFFF) + 2**15 * rounds
    return high * right_high + (first >> 16) + second.shift_right_unsigned(16) + addend


def high_multiply(emit: RoutineBuilder, left: Value, right: Value | int, *, rounds: bool = True) -> Value:
    """left * right / 2**31 on int32. A vector on the right is not negative."""
    is_positive, right = isinstance(right, Value) or right >= 0, left.like(right)
    if emit.isa.unit is Unit.SSE2 and left.lanes and is_positive:
        # It has only unsigned products, so the left side is raised by 2**31.
        product = (left ^ INT32_MIN).to(I64, unsigned=True) * right.to(I64, unsigned=True)
        return (product + 2**30 * rounds).shift_right_unsigned(31).to(I32) - right
    if has_rounding_instructions(emit, left.lanes):
        return left.call(_HIGH_MULTIPLY[emit.isa.unit, rounds], left, right)
    if rounds:
        return fixed_point.high_multiply(left.to(I64), right.to(I64)).to(I32)
    return (left.to(I64) * right.to(I64) >> 31).to(I32)


def shift_with_ties_up(emit: RoutineBuilder, values: Value, left_bits: Value) -> Value:
    """For a core with rounding instructions, which take a negative count to shift right."""
    if emit.isa.unit is Unit.NEON:
        return values.call("llvm.aarch64.neon.srshl.v4i32", values, left_bits)
    return emit.call(values, "llvm.arm.mve.vshl.vector.v4i32.v4i32", values, left_bits, 0, 1, 0)


def shift_with_ties_away(values: Value, bits: Value | int) -> Value:
    """values / 2**bits, for 0 to 31 bits."""
    mask = (values.like(1) << bits) - 1
    is_past_half = (values & mask).compare("gt", mask.shift_right_unsigned(1) - (values >> 31))
    return (values >> bits) + is_past_half.to(values.element, unsigned=True)


def saturating_shift_left(values: Value, bits: Value | int) -> Value:
    limit = values.like(INT32_MAX) >> bits
    return values.clamp(limit ^ -1, limit) << bits


class Rescale:
    """`Multiplier.apply` with one factor, on int32.

    `clips_negatives` promises that negative results are all clamped to zero afterwards, as by a RELU.
    """

    def __init__(self, emit: RoutineBuilder, multiplier: Multiplier, clips_negatives: bool = False) -> None:
        self._emit, self._clips_negatives = emit, clips_negatives
        self._mantissa = int(multiplier.mantissa)
        self._left, self._right = int(multiplier.left_shift), int(multiplier.right_shift)

    def __call__(self, values: Value) -> Value:
        emit, right = self._emit, self._right
        if self._left:
            values = saturating_shift_left(values, self._left)
        high = high_multiply(emit, values, self._mantissa)
        if not right:
            return high
        if right > 31:
            return values.like(0)
        if not self._clips_negatives:
            high += high >> 31  # Ties below zero go down.
        if has_rounding_instructions(emit, values.lanes):
            return shift_with_ties_up(emit, high, high.like(-right))
        return ((high >> (right - 1)) + 1) >> 1


def clamped(codes: Value, tensor: Tensor, bounds: tuple[int, int] | None = None) -> Value:
    """In the tensor's type."""
    return codes.clamp(*(bounds or tensor.dtype.limits)).to(element_of(tensor.dtype.numpy))


def to_codes(steps: Value, tensor: Tensor, bounds: tuple[int, int] | None = None) -> Value:
    """Add the zero point, clamp and narrow. The steps may be any int32."""
    (low, high), zero_point = bounds or tensor.dtype.limits, tensor.params.zero_point
    return (steps.clamp(low - zero_point, high - zero_point) + zero_point).to(element_of(tensor.dtype.numpy))
