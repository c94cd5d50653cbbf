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


def _q31(real: float) -> int:
    return round(real * 2**31)


def exp_of_negative(values: Array) -> Array:
    """exp(x) in Q0.31, for x <= 0 in Q5.26."""
    quarter = 1 << 24
    within_quarter = (values & (quarter - 1)) - quarter

    # A Taylor series around -1/8 covers [-1/4, 0).
    x = (within_quarter << 5) + _q31(1 / 8)
    x2 = doubling_high_multiply(x, x)
    x3 = doubling_high_multiply(x2, x)
    x4 = doubling_high_multiply(x2, x2)
    tail = doubling_high_multiply(rounding_shift_right(x4, 2) + x3, _q31(1 / 3)) + x2
    centre = _q31(math.exp(-1 / 8))
    result = centre + doubling_high_multiply(centre, x + rounding_shift_right(tail, 1))

    # Each bit of what is left stands for one constant factor.
    rest = within_quarter - values
    for power in range(-2, 5):
        scaled = doubling_high_multiply(result, _q31(math.exp(-(2.0**power))))
        result = np.where(rest & (1 << (26 + power)), scaled, result)
    return np.where(values == 0, INT32_MAX, result)


# The first guess of Newton's division, 48/17 - 32/17 * d, in Q2.29.
NEWTON_INTERCEPT, NEWTON_SLOPE = round(48 / 17 * 2**29), round(-32 / 17 * 2**29)
NEWTON_STEPS = 3


def one_over_one_plus(values: Array) -> Array:
    """1 / (1 + x) for x in [0, 1), both in Q0.31."""
    half_denominator = (values + 2**31) >> 1
    estimate = NEWTON_INTERCEPT + doubling_high_multiply(half_denominator, NEWTON_SLOPE)
    for _ in range(NEWTON_STEPS):
        error = 2**29 - doubling_high_multiply(half_denominator, estimate)
        estimate = estimate + (doubling_high_multiply(estimate, error) << 2)
    return saturating_shift_left(estimate, 1)
