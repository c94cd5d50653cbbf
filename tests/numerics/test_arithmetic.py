"""Against exact arithmetic on Python's fractions."""

import math
from fractions import Fraction

import numpy as np
import pytest

from quantizer._numerics import DType, QParams, Range, round_half_away
from quantizer._numerics import fixed_point as fixed
from quantizer._numerics.dtypes import pack_bits, unpack_bits

RNG = np.random.default_rng(0)


def test_rounding_is_right_on_both_sides_of_a_tie():
    below = np.nextafter(np.float32(0.5), np.float32(0))
    assert round_half_away(np.float32([0.5, -0.5, 2.5, -2.5, below, -below])).tolist() == [1, -1, 3, -3, 0, 0]


@pytest.mark.parametrize("real", [0.25, 0.5, 1.0, 3.7, 1 - 2**-40, 1e-5, 0.3])
def test_a_multiplier_rounds_twice(real):
    values = RNG.integers(-(2**20), 2**20, 300)
    mantissa, exponent = map(int, multiplier := fixed.Multiplier.of(real))
    assert 2**30 <= mantissa < 2**31
    assert mantissa * 2.0 ** (exponent - 31) == pytest.approx(real, rel=1e-9)

    def exact(value):
        high = math.floor(Fraction(value * mantissa << max(exponent, 0), 2**31) + Fraction(1, 2))
        return int(
            math.copysign(math.floor(Fraction(abs(high), 2 ** max(-exponent, 0)) + Fraction(1, 2)), high)
        )

    assert multiplier.apply(values).tolist() == [exact(value) for value in values.tolist()]


def test_fixed_point_functions_are_close_to_the_real_ones():
    x = RNG.uniform(0, 1, 500)
    np.testing.assert_allclose(
        fixed.exp_of_negative((-20 * x * 2**26).astype(int)) / 2**31, np.exp(-20 * x), atol=1e-6
    )
    np.testing.assert_allclose(
        fixed.one_over_one_plus((x * 2**31).astype(int)) / 2**31, 1 / (1 + x), atol=1e-7
    )


@pytest.mark.parametrize("dtype", [DType.INT8, DType.UINT8, DType.INT16])
@pytest.mark.parametrize("span", [Range(-1, 3), Range(2, 5), Range(-7, -6), Range(0, 0), Range(-1e-30, 1e37)])
def test_parameters_cover_their_range_and_an_exact_zero(span, dtype):
    params = QParams.covering(span, dtype)
    values = np.float32([0, *span])
    restored = params.dequantize(params.quantize(values))
    assert restored[0] == 0 < params.scale < math.inf
    np.testing.assert_allclose(restored, values, atol=params.scale * 0.501)


def test_a_range_leaves_out_fills():
    assert Range.of(np.float32([np.nan, -np.inf, np.finfo(np.float32).min, -1, 2])) == (-1, 2)
    assert Range.of(np.float32([np.inf])) is None


@pytest.mark.parametrize(
    ("dtype", "values", "packed"),
    [
        (DType.INT4, [-8, 7, -1], [0x78, 0x0F]),
        (DType.UINT4, [15, 1], [0x1F]),
        (DType.INT2, [1, -2, -1, 0], [0b111001]),
    ],
)
def test_the_first_value_is_in_the_lowest_bits(dtype, values, packed):
    assert pack_bits(np.array(values), dtype).tolist() == packed
    assert unpack_bits(np.uint8(packed), dtype, len(values)).tolist() == values
