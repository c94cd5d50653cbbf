"""SOFTMAX of one row. On codes it follows the NumPy kernel step for step."""

import math

import numpy as np

from quantizer._graph import Node
from quantizer._numerics import DType
from quantizer._ops.softmax import SUM_INTEGER_BITS, Int16Softmax, exp_table
from quantizer._runtime.codegen.ir import F32, F64, I16, I32, I64, Emitter, Pointer, Value
from quantizer._runtime.codegen.kernels.fixed_point import (
    interpolate,
    one_over_one_plus,
    rounding_shift_right,
)
from quantizer._runtime.codegen.kernels.floats import exp_of_negative
from quantizer._runtime.codegen.kernels.reductions import across_lanes, padded, row_width
from quantizer._runtime.codegen.kernels.rescale import Rescale, ordered


def softmax_row(emit: Emitter, node: Node, source: Pointer, target: Pointer, length: int) -> None:
    kernels = {32: _on_floats, 8: _on_bytes, 16: _on_int16}
    kernels[node.input(0).dtype.bits](emit, node, source, target, length)


def _largest(emit: Emitter, node: Node, source: Pointer, length: int, lowest: float) -> Value:
    width = row_width(length)
    largest = emit.variable(emit.constant(source.element, lowest, width))
    for start, lanes in emit.chunks(length, width):
        values = ordered((source + start).load(lanes), node.input(0))
        largest.value = largest.value.maximum(padded(values, largest.value.like(lowest)))
    return across_lanes(largest.value, Value.maximum)


def _on_floats(emit: Emitter, node: Node, source: Pointer, target: Pointer, length: int) -> None:
    largest, width = (
        _largest(emit, node, source, length, -math.inf),
        min(row_width(length), 2 * emit.isa.lanes),
    )
    # Not in the target: another thread may be computing the same row there.
    exps, total = emit.scratch(F32, length), emit.variable(emit.constant(F32, 0, width))
    for start, lanes in emit.chunks(length, width):
        values = exp_of_negative(
            ((source + start).load(lanes) - largest.splat(lanes)) * node.options.get("beta", 0.0)
        )
        (exps + start).store(values)
        total.value += padded(values, total.value.like(0))
    factor = 1.0 / across_lanes(total.value, Value.__add__)
    for start, lanes in emit.chunks(length, width):
        (target + start).store((exps + start).load(lanes) * factor.splat(lanes))


def _on_bytes(emit: Emitter, node: Node, source: Pointer, target: Pointer, length: int) -> None:
    table, exps = emit.table(exp_table(node), np.int32), emit.scratch(I32, length)
    largest, width = _largest(emit, node, source, length, -128).to(I32), row_width(length, emit.isa.lanes)
    sums = emit.variable(emit.constant(I64, 0, width))
    for start, lanes in emit.chunks(length, width):
        below = largest.splat(lanes) - ordered((source + start).load(lanes), node.input(0)).to(I32)
        values = table.gather(below)
        (exps + start).store(values)
        shares = rounding_shift_right(values, values.like(SUM_INTEGER_BITS)).to(I64, unsigned=True)
        sums.value += padded(shares, sums.value.like(0))

    total = across_lanes(sums.value, Value.__add__)
    bits = _bit_length(total)
    reciprocal = one_over_one_plus(((total << (62 - bits)) >> 30) - 2**31).to(I32)
    shift = bits - (32 - SUM_INTEGER_BITS) + (31 - node.output.dtype.bits)
    lowest, highest = node.output.dtype.limits
    for start, lanes in emit.chunks(length, emit.isa.lanes):
        left, right = (
            each.to(I64, unsigned=True) for each in ((exps + start).load(lanes), reciprocal.splat(lanes))
        )
        steps = rounding_shift_right((left * right + 2**30).shift_right_unsigned(31), shift.splat(lanes)).to(
            I32
        )
        (target + start).store((steps + lowest).minimum(highest).to(target.element))


def _on_int16(emit: Emitter, node: Node, source: Pointer, target: Pointer, length: int) -> None:
    constants, (lowest, highest) = Int16Softmax.of(node), DType.INT16.limits
    curve, inverse = emit.table(constants.exps), emit.table(constants.reciprocals)
    rescale, exps = Rescale(emit, constants.multiplier), emit.scratch(I32, length)
    largest, total = (
        _largest(emit, node, source, length, lowest).to(I32),
        emit.variable(emit.constant(I64, 0)),
    )
    for start, lanes in emit.chunks(length, emit.isa.lanes):
        below = (source + start).load(lanes).resized(emit.isa.lanes).to(I32) - largest.splat(emit.isa.lanes)
        (exps + start).store((rescale(below) + highest).maximum(lowest).resized(lanes))
    for index in emit.loop(length):
        exp = interpolate(curve, (exps + index).load().to(I64))
        (exps + index).store(exp.to(I32))
        total.value += exp

    bits = _bit_length(total.value)
    fraction = ((((total.value << 18) >> bits) + 1) >> 1) - 2**16
    reciprocal = interpolate(inverse, (fraction + lowest).clamp(lowest, highest))
    for start, lanes in emit.chunks(length, emit.isa.lanes):
        products = (exps + start).load(lanes).to(I64) * reciprocal.splat(lanes)
        (target + start).store(
            rounding_shift_right(products, (bits - 1).splat(lanes)).minimum(highest).to(I16)
        )


def _bit_length(value: Value) -> Value:
    return (value.to(F64).view(I64) >> 52) - 1022
