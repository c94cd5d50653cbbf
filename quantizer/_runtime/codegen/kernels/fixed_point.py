"""Steps of the reference kernels' fixed-point arithmetic, for scalars and vectors of any core."""

from quantizer._numerics import fixed_point as fixed
from quantizer._runtime.codegen.ir import Pointer, Value


def interpolate(table: Pointer, code: Value) -> Value:
    """`tables.interpolate`, in the type of `code`."""
    segment = table + ((code >> 7) + 256)
    first, second = segment.load().to(code.element), (segment + 1).load().to(code.element)
    return first + (((second - first) * (code & 127) + 64) >> 7)


def high_multiply(left: Value, right: Value | int) -> Value:
    """On int64 that hold int32."""
    return (left * right + 2**30) >> 31


def rounding_shift_right(values: Value, bits: Value) -> Value:
    """For values that are not negative, and at least one bit."""
    return (values + (values.like(1) << (bits - 1))).shift_right_unsigned(bits)


def one_over_one_plus(value: Value) -> Value:
    """In Q0.31, on int64."""
    half_denominator = (value + 2**31) >> 1
    estimate = high_multiply(half_denominator, fixed.NEWTON_SLOPE) + fixed.NEWTON_INTERCEPT
    for _ in range(fixed.NEWTON_STEPS):
        error = 2**29 - high_multiply(half_denominator, estimate)
        estimate += high_multiply(estimate, error) << 2
    return (estimate << 1).minimum(fixed.INT32_MAX)
