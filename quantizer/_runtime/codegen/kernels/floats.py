"""Elementwise operators on float32 vectors. The functions are good to a few units in the last place."""

import math
from collections.abc import Callable

from quantizer._graph import Node
from quantizer._ops.floating import LARGEST_FLOAT
from quantizer._ops.integer import fused_activation
from quantizer._runtime.codegen.ir import F32, I8, I32, Value

_ROUNDER = 1.5 * 2**23  # Adding this leaves the nearest integer in the low bits.


def polynomial(x: Value, coefficients: list[float]) -> Value:
    """The highest power comes first."""
    result = x.like(coefficients[0])
    for coefficient in coefficients[1:]:
        result = result.times_plus(x, coefficient)
    return result


def _reduced(x: Value) -> tuple[Value, Value]:
    """exp(x) as fraction * 2**power. The power is in the low bits of a float."""
    shifted = x.times_plus(math.log2(math.e), _ROUNDER)
    power = shifted - _ROUNDER
    # The first part of ln 2 has few bits, so its product with the power is exact.
    rest = power.times_plus(0.693359375 - math.log(2), power.times_plus(-0.693359375, x))
    return polynomial(rest, [1 / math.factorial(degree) for degree in range(6, -1, -1)]), shifted.view(I32)


def exp_of_negative(x: Value) -> Value:
    fraction, power = _reduced(x)
    return x.compare("lt", -87.0).select(x.like(0), fraction * ((power + 127) << 23).view(F32))


def exp(x: Value) -> Value:
    fraction, power = _reduced(x.clamp(-104.0, 89.0))
    power = (power << 16) >> 16
    # In two steps, since the power alone can lie outside the normal floats.
    first, second = (((part + 127) << 23).view(F32) for part in (power >> 1, power - (power >> 1)))
    return fraction * first * second


def _negated_magnitude(x: Value) -> Value:
    return x.intrinsic("copysign", -1.0)


def logistic(x: Value) -> Value:
    small = exp_of_negative(_negated_magnitude(x))
    return x.compare("lt", 0.0).select(small, 1.0) / (small + 1.0)


def tanh(x: Value) -> Value:
    small = exp_of_negative(_negated_magnitude(x) * 2.0)
    far = ((1.0 - small) / (small + 1.0)).intrinsic("copysign", x)
    near = x * polynomial(x * x, [-17 / 315, 2 / 15, -1 / 3, 1.0])  # The subtraction above cancels here.
    return x.intrinsic("fabs").compare("lt", 0.15).select(near, far)


def gelu(node: Node, x: Value) -> Value:
    if node.options.get("approximate"):
        return x * logistic(x * (x * x).times_plus(0.044715, 1.0) * (2 * math.sqrt(2 / math.pi)))
    # Abramowitz and Stegun 26.2.17: the tail of the normal distribution, to within 7.5e-8.
    t = 1.0 / x.intrinsic("fabs").times_plus(0.2316419, 1.0)
    series = [1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530]
    tail = (
        t * polynomial(t, [each / math.sqrt(2 * math.pi) for each in series]) * exp_of_negative(x * x * -0.5)
    )
    return x * x.compare("lt", 0.0).select(tail, 1.0 - tail)


_UNARY: dict[str, Callable[[Value], Value]] = {
    "ABS": lambda x: x.intrinsic("fabs"),
    "CEIL": lambda x: x.intrinsic("ceil"),
    "ELU": lambda x: x.compare("lt", 0.0).select(exp_of_negative(x.minimum(0.0)) - 1.0, x),
    "EXP": exp,
    "FLOOR": lambda x: x.intrinsic("floor"),
    "HARD_SWISH": lambda x: x * x.times_plus(1 / 6, 0.5).clamp(0.0, 1.0),
    "LOGISTIC": logistic,
    "NEG": lambda x: x * -1.0,
    "RELU": lambda x: x.maximum(0.0),
    "RELU6": lambda x: x.clamp(0.0, 6.0),
    "RELU_0_TO_1": lambda x: x.clamp(0.0, 1.0),
    "RELU_N1_TO_1": lambda x: x.clamp(-1.0, 1.0),
    "ROUND": lambda x: x.intrinsic("rint"),
    "RSQRT": lambda x: 1.0 / x.intrinsic("sqrt"),
    "SQRT": lambda x: x.intrinsic("sqrt"),
    "SQUARE": lambda x: x * x,
    "TANH": tanh,
}
_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "ADD": Value.__add__,
    "SUB": Value.__sub__,
    "MUL": Value.__mul__,
    "DIV": Value.__truediv__,
    "PRELU": lambda x, slope: x.compare("lt", 0.0).select(x * slope, x),
    "SQUARED_DIFFERENCE": lambda x, y: _UNARY["SQUARE"](x - y),
}
RELATIONS = {
    "EQUAL": "eq",
    "NOT_EQUAL": "ne",
    "LESS": "lt",
    "LESS_EQUAL": "le",
    "GREATER": "gt",
    "GREATER_EQUAL": "ge",
}


def compute(node: Node, *operands: Value) -> Value:
    if node.op in _UNARY:
        return _UNARY[node.op](*operands)
    if node.op in RELATIONS:
        return operands[0].compare(RELATIONS[node.op], operands[1]).to(I8, unsigned=True)
    if node.op == "GELU":
        return gelu(node, *operands)
    if node.op == "LEAKY_RELU":
        return _BINARY["PRELU"](operands[0], operands[0].like(node.options.get("alpha", 0.0)))
    activation = fused_activation(node)
    assert activation is not None
    # LiteRT never lets these overflow, which keeps a row that is all masked with -inf from becoming NaN.
    limit = LARGEST_FLOAT if node.op in ("ADD", "SUB", "MUL", "DIV") else math.inf
    bounds = max(activation.bounds.low, -limit), min(activation.bounds.high, limit)
    return _BINARY[node.op](*operands).clamp(*bounds)
