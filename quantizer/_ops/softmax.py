"""Operators that normalize the last axis."""

import math
from dataclasses import dataclass

import numpy as np

from quantizer._graph import Node
from quantizer._numerics import Array, DType, QParams, Range, tables
from quantizer._numerics import fixed_point as fixed
from quantizer._ops.curves import SIGNED_UNIT_INTERVAL, UNIT_INTERVAL, exp_rounded_once, require_fixed_output
from quantizer._ops.definition import (
    REFERENCE_KERNELS,
    Compute,
    Constraint,
    Operator,
    UnsupportedError,
    Versions,
    same_shape,
)
from quantizer._ops.floating import by_type
from quantizer._ops.gradients import Backward
from quantizer._ops.integer import byte_params, centred, code_params, follows_micro, to_codes

SUM_INTEGER_BITS = 12
# The reference kernels abort on scales near 2**-26. At this one, all the logits are equal anyway.
_MIN_LOGIT_SCALE = 2**-20
_LOG_PROBABILITIES = {DType.INT8: QParams.of(DType.INT8, 16 / 256, 127)}
# The reference kernels sum a row's exponentials, each at most 1, in 32 bits of which 19 are fraction.
WIDEST_SOFTMAX = 511  # From a sum of 512, the last shift to an 8-bit result exceeds 31 bits.
WIDEST_FINE_SOFTMAX = 8191  # With a 16-bit result, only the sum itself can overflow.
_WIDEST_LOG_SOFTMAX = 4095  # This kernel reads the sum as signed.
# The int16 kernel gives each class at least 2 / 32767 of the winner's weight: here a quarter in all.
_WIDEST_INT16_SOFTMAX = 4095
# What an 8-bit SOFTMAX writes if its output is int16. Of all other operators, only QUANTIZE can read it.
FINE_PROBABILITIES = QParams.of(DType.INT16, 2**-16, -(2**15))


def has_fine_result(node: Node) -> bool:
    return (
        node.op == "SOFTMAX" and node.input(0).dtype.bits == 8 and node.output.qparams == FINE_PROBABILITIES
    )


def _beta(node: Node) -> float:
    beta: float = node.options.get("beta", 0.0)
    if not 0 <= beta < np.inf:
        raise UnsupportedError("its beta is negative or not finite")
    return beta


def logits_below_largest(scale: float) -> tuple[Array, Array]:
    """For 0 to 255 codes below the largest of a row: the value in Q5.26, and whether it counts at all."""
    multiplier = fixed.Multiplier.of(min(scale * 2**26, fixed.INT32_MAX))
    radius = int(31 * 2.0 ** (26 - int(multiplier.exponent)))
    distances = np.arange(256)
    return multiplier.apply(-distances), distances <= radius


def exp_table(node: Node) -> Array:
    """In Q0.31, exp(beta * x) for an int8 x that lies 0 to 255 codes below the largest of its row."""
    if not has_fine_result(node):
        byte_params(node.input(0), node.output)
        require_fixed_output(node, UNIT_INTERVAL)
    (source,) = byte_params(node.input(0))
    logits, counts = logits_below_largest(_beta(node) * source.scale)
    return np.where(counts, fixed.exp_of_negative(logits), 0)


def _below_largest(codes: Array) -> Array:
    return np.asarray(codes.max(axis=-1, keepdims=True).astype(np.int64) - codes)


def _row_sums(exps: Array) -> Array:
    return np.asarray(fixed.rounding_shift_right(exps, SUM_INTEGER_BITS).sum(axis=-1, keepdims=True))


@dataclass(frozen=True)
class Int16Softmax:
    """The constants of an int16 SOFTMAX. The tables give Q0.15, and are read with `tables.interpolate`."""

    multiplier: fixed.Multiplier  # From a difference of codes to steps of 10/65535.
    exps: Array  # exp(x) for x from -10 to 0.
    reciprocals: Array  # 1 / (1 + x) for x from 0 to 1.

    @classmethod
    def of(cls, node: Node) -> "Int16Softmax":
        source, _ = code_params(node.input(0), node.output)
        require_fixed_output(node, UNIT_INTERVAL)
        (lowest, highest), steps = DType.INT16.limits, 2**16 - 1
        precision = np.float32 if follows_micro(node) else np.float64
        return cls(
            fixed.Multiplier.of(source.scale * _beta(node) / (10 / steps)),
            tables.segment_table(exp_rounded_once, 10 / steps, highest, 2 / steps, precision),
            tables.segment_table(lambda x: 1 / (1 + x), 1 / steps, lowest, 2 / steps, precision),
        )

    def __call__(self, codes: Array) -> Array:
        lowest, highest = DType.INT16.limits
        logits = np.maximum(self.multiplier.apply(-_below_largest(codes)) + highest, lowest)
        exps = tables.interpolate(self.exps, logits).astype(np.int64)
        # Write the sum as 2**(bits - 1) * (1 + x), with x in Q0.16.
        total = exps.sum(axis=-1, keepdims=True)
        bits = fixed.bit_length(total)
        fraction = (((total << 18 >> bits) + 1) >> 1) - 2**16
        reciprocal = tables.interpolate(self.reciprocals, np.minimum(fraction + lowest, highest))
        return np.clip(fixed.rounding_shift_right(exps * reciprocal, bits - 1), 0, highest).astype(np.int16)


def _softmax(node: Node) -> Compute:
    if node.input(0).dtype is DType.INT16:
        return Int16Softmax.of(node)
    table, target = exp_table(node), node.output.params

    def compute(codes: Array) -> Array:
        exps = table[_below_largest(codes)]
        total = _row_sums(exps)
        # Write the sum as 2**k * (1 + x). In 64 bits this also holds for the wide, flat rows
        # on which the reference kernel aborts.
        bits = fixed.bit_length(total)
        reciprocal = fixed.one_over_one_plus(((total << (62 - bits)) >> 30) - 2**31)
        shift = bits - (32 - SUM_INTEGER_BITS) + (31 - target.dtype.bits)
        return to_codes(
            fixed.rounding_shift_right(fixed.doubling_high_multiply(reciprocal, exps), shift), target
        )

    return compute


def _log_softmax(node: Node) -> Compute:
    source, target = byte_params(node.input(0), node.output)
    require_fixed_output(node, _LOG_PROBABILITIES)
    logits, counts = logits_below_largest(source.scale)
    exps = np.where(counts, fixed.exp_of_negative(logits), 0)

    def compute(codes: Array) -> Array:
        distances = _below_largest(codes)
        log_total = fixed.log_of_sum(_row_sums(exps[distances]), 31 - SUM_INTEGER_BITS)
        sixteenths = fixed.rounding_shift_right(logits[distances] - log_total, 26 - 4)
        return to_codes(np.where(counts[distances], sixteenths, -256), target)

    return compute


def _l2_normalization(node: Node) -> Compute:
    source, target = byte_params(node.input(0), node.output)
    require_fixed_output(node, SIGNED_UNIT_INTERVAL)
    if node.options.get("fused_activation_function"):
        raise UnsupportedError("it has a fused activation")

    def compute(codes: Array) -> Array:
        x = centred(codes, source)
        inverse = fixed.inverse_sqrt(np.sum(x * x, axis=-1, keepdims=True))
        is_unsigned = source.dtype is DType.UINT8  # That kernel shifts the values, and not the factor.
        return to_codes(inverse.apply(x << 7) if is_unsigned else inverse.shifted(7).apply(x), target)

    return compute


def _float_softmax(node: Node) -> Compute:
    beta = np.float32(node.options.get("beta", 0.0))

    def compute(x: Array) -> Array:
        exps = np.exp((x - x.max(axis=-1, keepdims=True)) * beta)
        return np.asarray(exps / exps.sum(axis=-1, keepdims=True))

    return compute


def _float_log_softmax(x: Array) -> Array:
    logits = x - x.max(axis=-1, keepdims=True)
    return np.asarray(logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True)))


def _norms(x: Array) -> Array:
    return np.asarray(np.maximum(np.sqrt(np.sum(x * x, axis=-1, keepdims=True)), 1e-6))


def _softmax_gradient(step: Backward, position: int) -> Array:
    weighted = step.gradient * step.result * np.float32(step.node.options.get("beta", 1))
    return np.asarray(weighted - step.result * weighted.sum(-1, keepdims=True))


def _log_softmax_gradient(step: Backward, position: int) -> Array:
    return np.asarray(step.gradient - np.exp(step.result) * step.gradient.sum(-1, keepdims=True))


def _l2_normalization_gradient(step: Backward, position: int) -> Array:
    along = step.result * np.sum(step.gradient * step.result, -1, keepdims=True)
    return np.asarray((step.gradient - along) / _norms(step.operand(0)))


def row_length(node: Node) -> float:
    """Of the last axis of the input. Infinite where the file leaves it open."""
    length = (1, *node.input(0).dimensions)[-1]
    return math.inf if length < 0 else length


def _softmax_fault(node: Node, dtype: DType) -> str | None:
    length = row_length(node)
    if node.op == "SOFTMAX" and dtype.bits == 8 and node.output.dtype is not DType.INT16:
        limit, effect = WIDEST_SOFTMAX, f"{REFERENCE_KERNELS} abort on a flat row"
    elif length == math.inf:  # The other limits are far off, and no integer form is without one.
        return None
    elif node.op == "LOG_SOFTMAX":
        limit, effect = _WIDEST_LOG_SOFTMAX, f"{REFERENCE_KERNELS} overflow on a flat row"
    elif dtype.bits == 8:
        limit, effect = WIDEST_FINE_SOFTMAX, f"{REFERENCE_KERNELS} overflow or abort on a flat row"
    else:
        limit, effect = _WIDEST_INT16_SOFTMAX, "its kernel gives the unlikely classes far too much"
    if length <= limit:
        return None
    return f"in {dtype}, {effect} of more than {limit:,} classes, and it has " + (
        "any number" if length == math.inf else f"{length:,}"
    )


OPERATORS = [
    Operator(
        "SOFTMAX",
        Constraint.FIXED,
        Versions(2, 3, runtimes={3: "2.3.0"}),
        by_type(_float_softmax, _softmax),
        same_shape,
        fixed=UNIT_INTERVAL,
        min_input_scale=_MIN_LOGIT_SCALE,
        gradient=_softmax_gradient,
        bounds=Range(0, 1),
        fault=_softmax_fault,
    ),
    Operator(
        "LOG_SOFTMAX",
        Constraint.FIXED,
        Versions(2),
        by_type(lambda node: _float_log_softmax, _log_softmax),
        same_shape,
        fixed=_LOG_PROBABILITIES,
        min_input_scale=_MIN_LOGIT_SCALE,
        gradient=_log_softmax_gradient,
        fault=_softmax_fault,
    ),
    Operator(
        "L2_NORMALIZATION",
        Constraint.FIXED,
        Versions(2),
        by_type(lambda node: lambda x: x / _norms(x), _l2_normalization),
        same_shape,
        fixed=SIGNED_UNIT_INTERVAL,
        gradient=_l2_normalization_gradient,
    ),
]
