"""SOFTMAX, LOG_SOFTMAX and L2_NORMALIZATION. Each reads a row several times, and stores only its result."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from quantizer._firmware.kernels import floats
from quantizer._firmware.kernels.curves import bit_length, inverse_sqrt, multiply, shift_left
from quantizer._firmware.kernels.rescale import (
    Rescale,
    high_multiply,
    saturating_shift_left,
    shift_with_ties_away,
    to_codes,
)
from quantizer._firmware.routine import Overlap, RoutineBuilder
from quantizer._graph import Node
from quantizer._numerics import DType
from quantizer._numerics.fixed_point import INT32_MAX, exp_of_negative, q31
from quantizer._ops import UnsupportedError
from quantizer._ops.softmax import SUM_INTEGER_BITS, Int16Softmax, exp_table, logits_below_largest
from quantizer._runtime.codegen.ir import F32, I32, I64, Pointer, Value
from quantizer._runtime.codegen.kernels import floats as shared_floats
from quantizer._runtime.codegen.kernels.fixed_point import (
    interpolate,
    one_over_one_plus,
    rounding_shift_right,
)
from quantizer._runtime.codegen.kernels.rescale import centred


class _Row:
    def __init__(self, emit: RoutineBuilder, source: Pointer, target: Pointer, length: int) -> None:
        self._emit, self._source, self._target, self._length = emit, source, target, length
        self._wide = F32 if source.element == F32 else I32

    def _values(self) -> Iterator[Value]:
        cursor, element = self._emit.cursor(self._source), self._source.element
        for _ in self._emit.repeat(self._length):
            yield cursor.take(element).to(self._wide)

    def largest(self) -> Value:
        largest = self._emit.variable(self._source.load().to(self._wide))
        for value in self._values():
            largest.value = largest.value.maximum(value)
        return largest.value

    def total(self, element: str, term: Callable[[Value], Value]) -> Value:
        total = self._emit.variable(self._emit.constant(element, 0))
        for value in self._values():
            total.value += term(value).to(element)
        return total.value

    def write(self, result: Callable[[Value], Value]) -> None:
        cursor = self._emit.cursor(self._target)
        for value in self._values():
            cursor.put(result(value).to(self._target.element))


def normalize(emit: RoutineBuilder, node: Node) -> None:
    source, target = node.input(0), node.output
    kernel = _KERNELS.get((node.op, source.dtype))
    if kernel is None or not source.shape:
        raise UnsupportedError(f"no kernel for {source.dtype}")
    length = source.shape[-1]
    for row in emit.loop(math.prod(source.shape[:-1])):
        kernel(
            emit,
            node,
            _Row(emit, emit.tensor(source) + row * length, emit.tensor(target) + row * length, length),
        )
    if source.dtype is target.dtype:
        emit.overlaps[source] = Overlap()


def _softmax_int8(emit: RoutineBuilder, node: Node, row: _Row) -> None:
    table, largest = emit.table(exp_table(node), np.int32), row.largest()

    def exp(code: Value) -> Value:
        return (table + (largest - code)).load()

    total = row.total(I64, lambda code: rounding_shift_right(exp(code), code.like(SUM_INTEGER_BITS)))
    bits = bit_length(emit, total)
    reciprocal = one_over_one_plus(((total << (62 - bits)) >> 30) - 2**31).to(I32)
    # Past 32 bits, nothing is left either way.
    shift = (bits.to(I32) - (32 - SUM_INTEGER_BITS) + (31 - node.output.dtype.bits)).minimum(32)
    row.write(
        lambda code: to_codes(
            ((high_multiply(emit, exp(code), reciprocal) >> (shift - 1)) + 1) >> 1, node.output
        )
    )


def _softmax_int16(emit: RoutineBuilder, node: Node, row: _Row) -> None:
    constants, (lowest, highest) = Int16Softmax.of(node), DType.INT16.limits
    curve, rescale, largest = emit.table(constants.exps), Rescale(emit, constants.multiplier), row.largest()

    def exp(code: Value) -> Value:
        return interpolate(curve, (rescale(code - largest) + highest).maximum(lowest))

    total = row.total(I64, exp)
    bits = bit_length(emit, total)
    fraction = (((((total << 18) >> bits) + 1) >> 1) - 2**16).to(I32)
    reciprocal = interpolate(emit.table(constants.reciprocals), (fraction + lowest).clamp(lowest, highest))
    shift = (bits.to(I32) - 1).minimum(31)
    row.write(lambda code: rounding_shift_right(exp(code) * reciprocal, shift).clamp(0, highest))


def _log_softmax_int8(emit: RoutineBuilder, node: Node, row: _Row) -> None:
    logits, counts = logits_below_largest(node.input(0).params.scale)
    exps = emit.table(np.where(counts, exp_of_negative(logits), 0), np.int32)
    below, largest = emit.table(np.where(counts, logits, -INT32_MAX), np.int32), row.largest()
    total = row.total(
        I32, lambda code: rounding_shift_right((exps + (largest - code)).load(), code.like(SUM_INTEGER_BITS))
    )
    log_total = _log_of_sum(emit, total, 31 - SUM_INTEGER_BITS)

    def result(code: Value) -> Value:
        logit = (
            (below + (largest - code)).load().maximum(-(17 << 26))
        )  # Below this, all give the lowest code.
        return to_codes(shift_with_ties_away(logit - log_total, 26 - 4), node.output)

    row.write(result)


def _log_of_sum(emit: RoutineBuilder, value: Value, fraction_bits: int) -> Value:
    """`fixed_point.log_of_sum`."""

    def times(left: Value, right: Value | int) -> Value:
        return high_multiply(emit, left, right)

    root_half, root_root_two = q31(0.5**0.5), 2**0.25
    bits, lowered_bits = bit_length(emit, value), bit_length(emit, times(value, root_half))
    r = saturating_shift_left(times(shift_left(value, 31 - bits), root_half), 1)
    r = r.minimum(shift_left(value.to(I64), (31 - lowered_bits).to(I64)).minimum(INT32_MAX).to(I32))
    power = ((bits * 4 - 3).maximum(lowered_bits * 4 - 1) - 4 * fraction_bits) << 23

    centre = q31(1 / root_root_two)
    mean, offset = (r + (centre + 1)).shift_right_unsigned(1), (r - centre) * 2
    square = times(offset, offset)
    numerator = times(offset, r) + times(times(offset, square), q31(11 / 240 * root_root_two))
    series = offset + q31(2 / root_root_two - root_root_two) + times(square, q31(root_root_two / 20))
    reciprocal = one_over_one_plus((times(mean, series) + times(offset, q31(root_root_two / 4))).to(I64)).to(
        I32
    )
    return saturating_shift_left(
        times(power, q31(math.log(2))) + times(shift_with_ties_away(numerator, 6), reciprocal), 1
    )


def _l2_normalization_int8(emit: RoutineBuilder, node: Node, row: _Row) -> None:
    def square(code: Value) -> Value:
        x = centred(code, node.input(0))
        return x * x

    mantissa, exponent = inverse_sqrt(emit, row.total(I32, square))
    row.write(
        lambda code: to_codes(
            multiply(emit, centred(code, node.input(0)), mantissa, exponent + 7), node.output
        )
    )


def _softmax_float(emit: RoutineBuilder, node: Node, row: _Row) -> None:
    largest, is_log = row.largest(), node.op == "LOG_SOFTMAX"

    def exp(x: Value) -> Value:
        return shared_floats.exp_of_negative(
            (x - largest) * (1.0 if is_log else node.options.get("beta", 0.0))
        )

    total = row.total(F32, exp)
    log_total = floats.logarithm(total) if is_log else None
    row.write(lambda x: x - largest - log_total if log_total else exp(x) / total)


def _l2_normalization_float(emit: RoutineBuilder, node: Node, row: _Row) -> None:
    norm = floats.square_root(row.total(F32, lambda x: x * x)).maximum(1e-6)
    row.write(lambda x: x / norm)


_KERNELS: dict[tuple[str, DType], Callable[[RoutineBuilder, Node, _Row], None]] = {
    ("SOFTMAX", DType.INT8): _softmax_int8,
    ("SOFTMAX", DType.INT16): _softmax_int16,
    ("SOFTMAX", DType.FLOAT32): _softmax_float,
    ("LOG_SOFTMAX", DType.INT8): _log_softmax_int8,
    ("LOG_SOFTMAX", DType.FLOAT32): _softmax_float,
    ("L2_NORMALIZATION", DType.INT8): _l2_normalization_int8,
    ("L2_NORMALIZATION", DType.FLOAT32): _l2_normalization_float,
}
