"""The fixed-point arithmetic of the reference kernels, on int64 arrays that hold int32 values."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from quantizer._numerics.dtypes import Array
from quantizer._numerics.qparams import round_half_away

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1


class Multiplier(NamedTuple):
    """A real factor as mantissa / 2**31 * 2**exponent. Both parts are scalars, or one per channel."""

    mantissa: Array
    exponent: Array

    @classmethod
    def of(cls, real: ArrayLike) -> "Multiplier":
        fraction, exponent = np.frexp(np.asarray(real, np.float64))
        mantissa = round_half_away(fraction * 2.0**31).astype(np.int64)
        carried = mantissa == 2**31
        mantissa, exponent = mantissa >> carried, exponent.astype(np.int64) + carried
        vanishes = exponent < -31
        return cls(np.where(vanishes, 0, mantissa), np.where(vanishes, 0, exponent))

    @property
    def left_shift(self) -> Array:
        # Any value but zero saturates at this shift already.
        return np.asarray(np.clip(self.exponent, 0, 30))

    @property
    def right_shift(self) -> Array:
        return np.asarray(np.maximum(-self.exponent, 0))

    def shifted(self, bits: int) -> "Multiplier":
        """This factor times 2**bits."""
        return Multiplier(self.mantissa, self.exponent + bits)

    def apply(self, values: ArrayLike) -> Array:
        """Multiply with gemmlowp's two roundings. Where its left shift would overflow, ours saturates."""
        shifted = saturating_shift_left(values, self.left_shift)
        return rounding_shift_right(doubling_high_multiply(shifted, self.mantissa), self.right_shift)

    @property
    def short_mantissa(self) -> Array:
        return np.asarray(np.minimum((self.mantissa + 2**15) >> 16, 2**15 - 1))

    def apply_reduced(self, values: ArrayLike) -> Array:
        """For int64 sums: a 16-bit mantissa, and one rounding with ties up."""
        shift = np.maximum(15 - self.exponent, 1)
        return np.asarray(
            (np.multiply(values, self.short_mantissa, dtype=np.int64) + (1 << (shift - 1))) >> shift
        )


def saturating_shift_left(values: ArrayLike, bits: ArrayLike) -> Array:
    wide = np.asarray(values, np.int64)
    return np.asarray(np.clip(wide << np.asarray(bits), INT32_MIN, INT32_MAX)) if np.any(bits) else wide


def doubling_high_multiply(left: ArrayLike, right: ArrayLike) -> Array:
    """left * right / 2**31, with ties rounded up."""
    return np.asarray((np.multiply(left, right, dtype=np.int64) + 2**30) >> 31)


def rounding_shift_right(values: Array, bits: ArrayLike) -> Array:
    """values / 2**bits, with ties rounded away from zero."""
    count = np.asarray(bits, np.int64)
    half = (1 << count) >> 1
    return np.asarray((values + half - ((values < 0) & (count > 0))) >> count)


def q31(real: float) -> int:
    return round(real * 2**31)


def bit_length(values: Array) -> Array:
    return np.asarray(np.frexp(values)[1], np.int64)


def exp_of_negative(values: Array, integer_bits: int = 5) -> Array:
    """exp(x) in Q0.31, for x <= 0 with at most 5 integer bits, by default in Q5.26."""
    fraction_bits = 31 - integer_bits
    quarter = 1 << (fraction_bits - 2)
    within_quarter = (values & (quarter - 1)) - quarter

    # A Taylor series around -1/8 covers [-1/4, 0).
    x = (within_quarter << integer_bits) + q31(1 / 8)
    x2 = doubling_high_multiply(x, x)
    x3 = doubling_high_multiply(x2, x)
    x4 = doubling_high_multiply(x2, x2)
    tail = doubling_high_multiply(rounding_shift_right(x4, 2) + x3, q31(1 / 3)) + x2
    centre = q31(math.exp(-1 / 8))
    result = centre + doubling_high_multiply(centre, x + rounding_shift_right(tail, 1))

    # Each bit of what is left stands for one constant factor.
    rest = within_quarter - values
    for power in range(-2, integer_bits):
        scaled = doubling_high_multiply(result, q31(math.exp(-(2.0**power))))
        result = np.where(rest & (1 << (fraction_bits + power)), scaled, result)
    return np.where(values == 0, INT32_MAX, result)


# The first guess of Newton's division, 48/17 - 32/17 * d, in Q2.29.
NEWTON_INTERCEPT, NEWTON_SLOPE = round(48 / 17 * 2**29), round(-32 / 17 * 2**29)
NEWTON_STEPS = 3


def _two_over_one_plus(values: Array) -> Array:
    """2 / (1 + x) in Q2.29, for x in [0, 1) in Q0.31."""
    half_denominator = (values + 2**31) >> 1
    estimate = NEWTON_INTERCEPT + doubling_high_multiply(half_denominator, NEWTON_SLOPE)
    for _ in range(NEWTON_STEPS):
        error = 2**29 - doubling_high_multiply(half_denominator, estimate)
        estimate = estimate + (doubling_high_multiply(estimate, error) << 2)
    return estimate


def one_over_one_plus(values: Array) -> Array:
    """1 / (1 + x) for x in [0, 1), both in Q0.31."""
    return saturating_shift_left(_two_over_one_plus(values), 1)


def logistic(values: Array) -> Array:
    """From Q4.27 to Q0.31."""
    upper = one_over_one_plus(exp_of_negative(-np.abs(values), integer_bits=4))
    return np.select([values > 0, values < 0], [upper, INT32_MAX - upper], q31(1 / 2))


def tanh(values: Array) -> Array:
    """From Q4.27 to Q0.31. Read as Q5.26, the same bits are the 2x of 2 / (1 + exp(-2x)) - 1."""
    upper = saturating_shift_left(_two_over_one_plus(exp_of_negative(-np.abs(values))) - 2**29, 2)
    return np.asarray(np.sign(values) * upper)


def _shift_left(values: Array, bits: Array) -> Array:
    """A negative count shifts right."""
    return np.asarray(values << np.maximum(bits, 0) >> np.maximum(-bits, 0))


def inverse_sqrt(values: Array) -> Multiplier:
    """1 / sqrt(n) for whole numbers. Those below 1 count as 1."""
    # Powers of 4 bring n into [2**27, 2**29), where five of Newton's steps in Q3.28 are enough.
    whole = np.maximum(values, 1)
    pairs = (29 - bit_length(whole)) // 2
    half = rounding_shift_right(_shift_left(whole, 2 * pairs) >> 1, 1)
    root = np.full_like(half, 2**28)
    for _ in range(5):
        cube = saturating_shift_left(doubling_high_multiply(doubling_high_multiply(root, root), root), 6)
        root = saturating_shift_left(
            doubling_high_multiply(3 << 27, root) - doubling_high_multiply(half, cube), 3
        )
    exponent = pairs - 11
    mantissa = doubling_high_multiply(root, q31(math.sqrt(0.5))) << np.maximum(exponent, 0)
    return Multiplier(np.where(whole == 1, INT32_MAX, mantissa), np.minimum(exponent, 0))


def log_of_sum(values: Array, fraction_bits: int) -> Array:
    """log(x) in Q5.26, for x >= 1."""
    times, root_half, root_root_two = doubling_high_multiply, q31(0.5**0.5), 2**0.25

    # Write x as r * 2**power, with r in [sqrt(1/2), 1) and the power, in Q6.25, a multiple of 1/2 less 1/4.
    bits, lowered_bits = bit_length(values), bit_length(times(values, root_half))
    r = np.minimum(
        saturating_shift_left(times(_shift_left(values, 31 - bits), root_half), 1),
        np.minimum(_shift_left(values, 31 - lowered_bits), INT32_MAX),
    )
    power = (np.maximum(4 * bits - 3, 4 * lowered_bits - 1) - 4 * fraction_bits) << 23

    # A rational function around the middle of that interval gives the rest.
    centre = q31(1 / root_root_two)
    mean, offset = (r + centre + 1) >> 1, 2 * (r - centre)
    square = times(offset, offset)
    numerator = times(offset, r) + times(times(offset, square), q31(11 / 240 * root_root_two))
    series = q31(2 / root_root_two - root_root_two) + offset + times(square, q31(root_root_two / 20))
    reciprocal = one_over_one_plus(times(mean, series) + times(offset, q31(root_root_two / 4)))
    rest = times(rounding_shift_right(numerator, 6), reciprocal)
    return saturating_shift_left(times(power, q31(math.log(2))) + rest, 1)
