"""gemmlowp's 16-bit logistic and tanh, which only LiteRT's fused LSTM uses. Results are in Q0.15."""

import math

import numpy as np

from quantizer._numerics.dtypes import Array
from quantizer._numerics.fixed_point import NEWTON_STEPS, rounding_shift_right

_ONE = 2**15 - 1
_ONE_IN_Q2 = 2**13


def _times(left: Array | int, right: Array | int) -> Array:
    return np.asarray((np.multiply(left, right, dtype=np.int64) + 2**14) >> 15)


def _q15(real: float) -> int:
    return round(real * 2**15)


def _doubled(values: Array, times: int) -> Array:
    return np.asarray(np.clip(values << times, -_ONE - 1, _ONE))


def _exp_of_negative(values: Array, integer_bits: int) -> Array:
    """The steps are those of `fixed_point.exp_of_negative`, but here sums saturate."""
    fraction_bits = 15 - integer_bits
    quarter = 1 << (fraction_bits - 2)
    within_quarter = (values & (quarter - 1)) - quarter

    x = (within_quarter << integer_bits) + _q15(1 / 8)
    x2 = _times(x, x)
    tail = _times(rounding_shift_right(_times(x2, x2), 2) + _times(x2, x), _q15(1 / 3)) + x2
    centre = _q15(math.exp(-1 / 8))
    result = np.minimum(centre + _times(centre, x + rounding_shift_right(tail, 1)), _ONE)

    rest = within_quarter - values
    for power in range(-2, integer_bits):
        scaled = _times(result, _q15(math.exp(-(2.0**power))))
        result = np.where(rest & (1 << (fraction_bits + power)), scaled, result)
    return np.where(values == 0, _ONE, result)


def _two_over_one_plus(values: Array) -> Array:
    """In Q2.13, by Newton's division."""
    half_denominator = (values + _ONE + 1) >> 1
    estimate = round(48 / 17 * _ONE_IN_Q2) + _times(half_denominator, round(-32 / 17 * _ONE_IN_Q2))
    for _ in range(NEWTON_STEPS):
        estimate = estimate + _doubled(_times(estimate, _ONE_IN_Q2 - _times(half_denominator, estimate)), 2)
    return np.asarray(estimate)


def logistic(values: Array) -> Array:
    """From Q3.12."""
    upper = _doubled(_two_over_one_plus(_exp_of_negative(-np.abs(values), 3)), 1)
    return np.select([values > 0, values < 0], [upper, _ONE - upper], _q15(1 / 2))


def tanh(values: Array, integer_bits: int) -> Array:
    """With one more integer bit, the same bits are the 2x of 2 / (1 + exp(-2x)) - 1."""
    upper = _two_over_one_plus(_exp_of_negative(-np.abs(values), integer_bits + 1)) - _ONE_IN_Q2
    return np.asarray(np.sign(values) * _doubled(upper, 2))
