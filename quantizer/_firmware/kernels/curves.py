"""Functions of one quantized value that is too wide for a table of all its results."""

from collections.abc import Callable

import numpy as np

from quantizer._firmware.kernels.rescale import (
    Rescale,
    high_multiply,
    saturating_shift_left,
    shift_with_ties_away,
    to_codes,
)
from quantizer._firmware.routine import RoutineBuilder
from quantizer._graph import Node
from quantizer._numerics import DType, tables
from quantizer._numerics import fixed_point as fixed
from quantizer._numerics.fixed_point import INT32_MAX, Multiplier
from quantizer._ops import Trait, UnsupportedError, definition_of, has_trait
from quantizer._ops.curves import ROOT_FRACTION_BITS, root_multiplier, sigmoid_input_scaling
from quantizer._ops.integer import code_bounds
from quantizer._runtime.codegen.ir import I32, I64, Pointer, Value
from quantizer._runtime.codegen.kernels.rescale import centred


def function_for(emit: RoutineBuilder, node: Node) -> tuple[Callable[[Value], Value], bool]:
    """And whether it takes vectors."""
    source, target = node.input(0), node.output
    ratio, bounds = source.params.scale / target.params.scale, None
    steps: Callable[[Value], Value] = Rescale(emit, Multiplier.of(ratio))
    identity = steps
    if has_trait(node, Trait.CLAMPS):
        bounds = code_bounds(target.params, definition_of(node).bounds)
    elif node.op == "ABS":
        steps = lambda x: identity(x.maximum(0 - x))  # noqa: E731
    elif node.op == "LEAKY_RELU":
        slope = source.params.scale * node.options.get("alpha", 0.0) / target.params.scale
        negative = Rescale(emit, Multiplier.of(slope))
        steps = lambda x: x.compare("ge", 0).select(identity(x), negative(x))  # noqa: E731
    elif node.op in ("LOGISTIC", "TANH") and source.dtype is DType.INT16:
        steps = Sigmoid(emit, node.op, *sigmoid_input_scaling(node))
    elif node.op == "RSQRT":
        steps = lambda x: _inverse_root(emit, node, x)  # noqa: E731
    elif node.op != "QUANTIZE":
        raise UnsupportedError(f"no kernel for {source.dtype}")
    takes_vectors = node.op not in ("LOGISTIC", "TANH", "RSQRT")
    return lambda codes: to_codes(steps(centred(codes, source)), target, bounds), takes_vectors


class Sigmoid:
    """`tables.table_logistic` or `tables.table_tanh`, of an int16 times `factor` / 2**`shift`."""

    def __init__(self, emit: RoutineBuilder, op: str, factor: int, shift: int) -> None:
        self._is_tanh, self._factor, self._shift = op == "TANH", factor, shift
        self._table: Pointer = emit.table(tables.sigmoid_table(), np.uint16)

    def __call__(self, codes: Value) -> Value:
        if self._factor < 2**15:
            x = (codes * self._factor + (1 << self._shift >> 1)) >> self._shift
        else:
            x = (codes.to(I64) * self._factor).clamp(-(2**20), 2**20).to(I32)
        bits, ceiling = (8, (2**16 - 1) << 8) if self._is_tanh else (9, (2**15 - 1) << 10)
        size = x.maximum(0 - x)
        segment = size >> bits
        low, high = (
            (self._table + (segment.minimum(254) + at)).load().to(I32, unsigned=True) for at in (0, 1)
        )
        inside = (low << bits) + (size & ((1 << bits) - 1)) * (high - low)
        upper, is_positive = segment.compare("le", 254).select(inside, ceiling), x.compare("ge", 0)
        if self._is_tanh:
            return (is_positive.select(upper - 2**23, (2**23 - 1) - upper) + 2**7) >> 8
        return (is_positive.select(upper, (2**25 - 1) - upper) + 2**9) >> 10


def bit_length(emit: RoutineBuilder, value: Value) -> Value:
    return int(value.element[1:]) - emit.call(
        value, f"llvm.ctlz.{value.element}", value, emit.constant("i1", 0)
    )


def shift_left(value: Value, bits: Value) -> Value:
    """A negative count shifts right."""
    return (value << bits.maximum(0)) >> (0 - bits).maximum(0)


def inverse_sqrt(emit: RoutineBuilder, value: Value) -> tuple[Value, Value]:
    """`fixed_point.inverse_sqrt`: the mantissa and the exponent."""
    whole = value.maximum(1)
    pairs = (29 - bit_length(emit, whole)) >> 1
    half = ((shift_left(whole, pairs * 2) >> 1) + 1) >> 1
    root = emit.variable(whole.like(2**28))
    for _ in emit.repeat(5):
        square = high_multiply(emit, root.value, root.value)
        cube = saturating_shift_left(high_multiply(emit, square, root.value), 6)
        step = high_multiply(emit, root.value, 3 << 27) - high_multiply(emit, half, cube)
        root.value = saturating_shift_left(step, 3)
    exponent = pairs - 11
    mantissa = high_multiply(emit, root.value, fixed.q31(0.5**0.5)) << exponent.maximum(0)
    return whole.compare("ne", 1).select(mantissa, INT32_MAX), exponent.minimum(0)


def multiply(emit: RoutineBuilder, value: Value, mantissa: Value, exponent: Value) -> Value:
    """`Multiplier.apply`, for a factor that is only known at run time."""
    shifted = saturating_shift_left(value, exponent.maximum(0))
    return shift_with_ties_away(high_multiply(emit, shifted, mantissa), (0 - exponent).maximum(0))


def _inverse_root(emit: RoutineBuilder, node: Node, x: Value) -> Value:
    mantissa, exponent = inverse_sqrt(emit, x)
    root = multiply(emit, x.like(1), mantissa, exponent + ROOT_FRACTION_BITS)
    return x.compare("gt", 0).select(Rescale(emit, root_multiplier(node))(root), 2**16)
