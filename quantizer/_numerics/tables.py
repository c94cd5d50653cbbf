"""The interpolated tables with which the int16 kernels compute curves."""

from collections.abc import Callable
from functools import cache

import numpy as np

from quantizer._numerics.dtypes import Array, DType
from quantizer._numerics.qparams import round_half_away

_LOWEST, _HIGHEST = DType.INT16.limits
_SEGMENTS = 512

Precision = type[np.float32 | np.float64]


def segment_table(
    function: Callable[[Array], Array],
    input_scale: float,
    input_zero_point: int,
    output_scale: float,
    precision: Precision = np.float32,
) -> Array:
    """The 513 ends of the straight segments that stand for `function` over all int16 codes."""
    first, last = (precision(input_scale) * (code - input_zero_point) for code in (_LOWEST, _HIGHEST))
    step = (last - first) / _SEGMENTS
    to_steps = 2**16 / (precision(output_scale) * _HIGHEST - precision(output_scale) * _LOWEST)
    counts: Array = np.arange(_SEGMENTS + 1, dtype=precision)
    ends = first + counts * step
    with np.errstate(all="ignore"):
        exact = function(ends) * to_steps
        starts = round_half_away(exact[:-1])
        # Each start moves by half of what its chord misses in the middle.
        middles = round_half_away(function(ends[:-1] + step / 2) * to_steps)
        misses = round_half_away((starts + exact[1:]) / 2) - middles
        final = round_half_away(function(np.array([last])) * to_steps)
        table = np.append(starts - round_half_away(misses / 2), final)
    # An overflow leaves NaN, which fmin turns into the highest code.
    return np.asarray(np.fmax(np.fmin(table, _HIGHEST), _LOWEST)).astype(np.int16)


def interpolate(table: Array, codes: Array) -> Array:
    """The upper 9 bits of a code pick a segment, and the lower 7 a place on it. Slopes wrap in 16 bits."""
    wide = codes.astype(np.int64)
    segment = (wide >> 7) + _SEGMENTS // 2
    rise = (np.diff(table)[segment] * (wide & 127) + 64) >> 7
    return np.asarray(table[segment] + rise).astype(np.int16)


@cache
def sigmoid_table() -> Array:
    """sigmoid(i / 24) in Q0.16, raised by half of what the next chord misses in its middle."""
    start, middle, end = (2**16 / (1 + np.exp(-(np.arange(255) + part) / 24)) for part in (0, 0.5, 1))
    return np.append(np.round(start + (middle - (start + end) / 2) / 2), 2**16 - 1).astype(np.int64)


def _sigmoid(magnitudes: Array, fraction_bits: int, ceiling: int) -> Array:
    """In Q0.(16 + fraction_bits), for positions in the table that have that many fractional bits."""
    table = sigmoid_table()
    segment, fraction = np.divmod(magnitudes, 1 << fraction_bits)
    inside = np.minimum(segment, 254)
    return np.where(
        segment > 254, ceiling, (table[inside] << fraction_bits) + fraction * np.diff(table)[inside]
    )


# The arguments of the two functions below count in steps of 1 / SIGMOID_STEPS. The results are in Q0.15.
SIGMOID_STEPS = 3 * 2**12


def table_logistic(values: Array) -> Array:
    upper = _sigmoid(np.abs(values), 9, ceiling=_HIGHEST << 10)
    return np.asarray((np.where(values >= 0, upper, 2**25 - 1 - upper) + 2**9) >> 10)


def table_tanh(values: Array) -> Array:
    """tanh(x) = 2 * sigmoid(2 * x) - 1."""
    upper = _sigmoid(np.abs(values), 8, ceiling=(2**16 - 1) << 8) - 2**23
    return np.asarray((np.where(values >= 0, upper, -1 - upper) + 2**7) >> 8)
