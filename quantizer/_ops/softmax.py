"""Operators that normalize the last axis."""

import numpy as np

from quantizer._graph import Node
from quantizer._numerics import Array, DType, QParams
from quantizer._numerics import fixed_point as fixed
from quantizer._ops.activations import SIGNED_UNIT_INTERVAL, UNIT_INTERVAL
from quantizer._ops.definition import Compute, Constraint, Operator, UnsupportedError, Versions, same_shape
from quantizer._ops.integer import int8_params, to_codes

SUM_INTEGER_BITS = 12
# The reference kernels abort on scales near 2**-26. At this one, all the logits are equal anyway.
_MIN_LOGIT_SCALE = 2**-20


def exp_table(node: Node) -> Array:
    """In Q0.31, exp(beta * x) for an x that lies 0 to 255 codes below the largest of its row."""
    source, target = int8_params(node.input(0), node.output)
    if target.zero_point != -128 or abs(target.scale * 256 - 1) > 1e-3:
        raise UnsupportedError("its output does not have the fixed parameters")
    factor = min(node.options.get("beta", 0.0) * source.scale * 2**26, fixed.INT32_MAX)
    if not factor >= 0:
        raise UnsupportedError("its beta is negative")
    multiplier = fixed.Multiplier.of(factor)
    radius = int(31 * 2.0 ** (26 - int(multiplier.exponent)))
    distances = np.arange(256)
    return np.where(distances <= radius, fixed.exp_of_negative(multiplier.apply(-distances)), 0)


def _softmax(node: Node) -> Compute:
    table, target = exp_table(node), node.output.params

    def compute(codes: Array) -> Array:
        exps = table[codes.max(axis=-1, keepdims=True).astype(np.int16) - codes]
        total = fixed.rounding_shift_right(exps, SUM_INTEGER_BITS).sum(axis=-1, keepdims=True)
        # Write the sum as 2**k * (1 + x). In 64 bits this also holds for the wide, flat rows
        # on which the reference kernel aborts.
        bits = np.frexp(total)[1].astype(np.int64)
        reciprocal = fixed.one_over_one_plus(((total << (62 - bits)) >> 30) - 2**31)
        shift = bits - (32 - SUM_INTEGER_BITS) + (31 - 8)
        return to_codes(
            fixed.rounding_shift_right(fixed.doubling_high_multiply(reciprocal, exps), shift), target
        )

    return compute


OPERATORS = [
    Operator(
        "SOFTMAX",
        Constraint.FIXED,
        Versions(2, 3, runtimes={3: "2.3.0"}),
        _softmax,
        same_shape,
        fixed=UNIT_INTERVAL,
        min_input_scale=_MIN_LOGIT_SCALE,
    ),
    Operator(
        "LOG_SOFTMAX",
        Constraint.FIXED,
        Versions(2),
        fixed={DType.INT8: QParams.of(DType.INT8, 16 / 256, 127)},
        min_input_scale=_MIN_LOGIT_SCALE,
    ),
    Operator("L2_NORMALIZATION", Constraint.FIXED, Versions(2), fixed=SIGNED_UNIT_INTERVAL),
]
