"""SOFTMAX, step for step as the NumPy kernel computes it."""

import math

import numpy as np
from llvmlite import ir

from quantizer._graph import Node
from quantizer._numerics import fixed_point as fixed
from quantizer._ops.softmax import SUM_INTEGER_BITS, exp_table
from quantizer._runtime.codegen.emitter import Emitter
from quantizer._runtime.codegen.rescale import LANES
from quantizer._runtime.codegen.values import I8, I32, I64, Value


def softmax(emit: Emitter, node: Node) -> None:
    *outer, depth = emit.shape(node.input(0))
    table, exps = emit.table(exp_table(node).astype(np.int32)), emit.scratch(I32, depth)
    sources, targets = emit.tensor(node.input(0)), emit.tensor(node.output)
    for row in emit.loop(math.prod(outer)):
        source, target = sources + row * depth, targets + row * depth

        largest = emit.variable(emit.constant(I8, -128))
        for start, lanes in emit.chunks(depth, 4 * LANES):
            largest.value = largest.value.maximum((source + start).load(lanes).reduce("smax"))

        total = emit.variable(emit.constant(I64, 0))
        for index in emit.loop(depth):
            exp = (table + (largest.value.to(I64) - (source + index).load().to(I64))).load()
            (exps + index).store(exp)
            total.value += _rounding_shift_right(exp.to(I64), emit.constant(I64, SUM_INTEGER_BITS))

        bits = 64 - total.value.call("llvm.ctlz.i64", I64, emit.constant(ir.IntType(1), 0))
        reciprocal = _one_over_one_plus(((total.value << (62 - bits)) >> 30) - 2**31)
        shift = bits - (32 - SUM_INTEGER_BITS) + (31 - 8)
        for start, lanes in emit.chunks(depth, LANES):
            shares = _high_multiply((exps + start).load(lanes).to(I64), reciprocal.splat(lanes))
            steps = _rounding_shift_right(shares, shift.splat(lanes)).to(I32)
            (target + start).store((steps.minimum(255) - 128).to(I8))


def _high_multiply(left: Value, right: Value | int) -> Value:
    return (left * right + 2**30) >> 31


def _rounding_shift_right(values: Value, bits: Value) -> Value:
    """For values that are not negative, and at least one bit."""
    return (values + (values.like(1) << (bits - 1))).shift_right_unsigned(bits)


def _one_over_one_plus(value: Value) -> Value:
    half_denominator = (value + 2**31) >> 1
    estimate = _high_multiply(half_denominator, fixed.NEWTON_SLOPE) + fixed.NEWTON_INTERCEPT
    for _ in range(fixed.NEWTON_STEPS):
        error = 2**29 - _high_multiply(half_denominator, estimate)
        estimate += _high_multiply(estimate, error) << 2
    return (estimate << 1).minimum(fixed.INT32_MAX)
