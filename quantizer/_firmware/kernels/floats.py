"""The runtime's float functions, with those replaced that would call the C library."""

import math
from collections.abc import Callable
from functools import partial

from quantizer._graph import Node
from quantizer._numerics import DType
from quantizer._ops import UnsupportedError
from quantizer._runtime.codegen.ir import F32, I32, Value
from quantizer._runtime.codegen.kernels import floats
from quantizer._runtime.codegen.kernels.floats import polynomial
from quantizer._runtime.schedule.support import ON_FLOATS

_WHOLE = 2.0**23  # Every float from here on is a whole number.
_SMALLEST_NORMAL = 2.0**-126


def _nearest(x: Value) -> Value:
    """Ties go to even."""
    size = x.intrinsic("fabs")
    return size.compare("lt", _WHOLE).select((size + _WHOLE) - _WHOLE, size).intrinsic("copysign", x)


def _floor(x: Value) -> Value:
    near = _nearest(x)
    return near.compare("gt", x).select(near - 1.0, near)


def _split(x: Value) -> tuple[Value, Value]:
    """A positive number as fraction * 2**power, with the fraction between the roots of 1/2 and of 2."""
    is_tiny = x.compare("lt", _SMALLEST_NORMAL)
    bits = is_tiny.select(x * 2.0**24, x).view(I32)
    power = (bits - 0x3F3504F3) >> 23
    return (bits - (power << 23)).view(F32), is_tiny.select(power - 24, power)


def _where_positive(x: Value, result: Value, at_zero: Value | float) -> Value:
    outside = x.compare("eq", 0.0).select(x.like(at_zero), x.compare("gt", 0.0).select(x, math.nan))
    return (x.compare("gt", 0.0) & x.compare("lt", math.inf)).select(result, outside)


def square_root(x: Value) -> Value:
    fraction, power = _split(x)
    fraction = (power & 1).compare("ne", 0).select(fraction * 2.0, fraction)
    root = fraction * 0.4 + 0.58
    for _ in range(3):
        root = (root + fraction / root) * 0.5
    return _where_positive(x, (root.view(I32) + ((power >> 1) << 23)).view(F32), x)


def logarithm(x: Value) -> Value:
    fraction, power = _split(x)
    ratio = (fraction - 1.0) / (fraction + 1.0)
    series = ratio * polynomial(ratio * ratio, [2 / 9, 2 / 7, 2 / 5, 2 / 3, 2.0])
    return _where_positive(x, power.to(F32) * math.log(2) + series, -math.inf)


def _wave(x: Value, phase: float) -> Value:
    """sin(x + phase * pi). Pi comes in parts of few bits, whose multiples are exact up to x of 25,000."""
    turns = _nearest(x * (1 / math.pi) + phase)
    rest, parts = x, [3.140625, 9.67502593994140625e-4]
    for part in (*parts, math.pi - sum(parts)):
        rest -= (turns - phase) * part
    rest = rest.clamp(-2.0, 2.0)
    sine = rest * polynomial(rest * rest, [(-1) ** n / math.factorial(2 * n + 1) for n in range(6, -1, -1)])
    is_even = _nearest(turns * 0.5).compare("eq", turns * 0.5)
    return is_even.select(sine, sine * -1.0)


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "ROUND": _nearest,
    "FLOOR": _floor,
    "CEIL": lambda x: _floor(x * -1.0) * -1.0,
    "SQRT": square_root,
    "RSQRT": lambda x: 1.0 / square_root(x),
    "LOG": logarithm,
    "SIN": partial(_wave, phase=0.0),
    "COS": partial(_wave, phase=0.5),
}


def function_for(node: Node) -> Callable[..., Value]:
    is_float = all(tensor.dtype is DType.FLOAT32 for tensor in node.present_inputs)
    if not is_float or node.op not in (*_FUNCTIONS, *ON_FLOATS):
        raise UnsupportedError("no kernel for float32")
    return _FUNCTIONS.get(node.op) or partial(floats.compute, node)
